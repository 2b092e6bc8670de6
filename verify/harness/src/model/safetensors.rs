//! The matrices of a safetensors checkpoint, whose tensors hold them in many ways.

use super::Formats;
use super::config::Config;
use super::roles::{Facts, Matrix, is_embedding, is_number, is_product, last_part};
use crate::fit::Group;
use gemmc_build::Observer;
use gemmc_checkpoint::{Stored, StoredKind, TensorFile};
use gemmc_dsl::Program;
use gemmc_element::Elem;
use std::collections::{BTreeSet, HashMap};

/// Parts of the names of the towers that only images or sound go through.
const OTHER_TOWERS: [&str; 5] = ["vision", "visual", "audio", "modal_projector", "mm_projector"];
/// Parts of the last part of the name of a tensor that goes with a matrix, or is none.
const ACCESSORIES: [&str; 11] =
    ["scale", "zero", "bias", "absmax", "quant", "mask", "A_log", "ape", "token", "cache", "_ids"];

struct Reader<'r> {
    file: &'r TensorFile,
    config: Option<&'r Config>,
    program: &'r Program,
    /// The formats that fit, by a matrix's shape and the type and shape of its codes.
    known: HashMap<String, Vec<String>>,
}

pub(super) fn facts(config: Option<&Config>) -> Result<Facts, String> {
    Ok(Facts {
        taken: config.map_or(Ok(None), Config::taken)?,
        kv_heads: config.map_or(Ok(None), Config::kv_heads)?,
        output_groups: config.map_or(Ok(None), |it| it.size(&["o_groups"]))?,
    })
}

pub(super) fn matrices(
    file: &TensorFile,
    config: Option<&Config>,
    program: &Program,
    observer: &dyn Observer,
) -> Result<Vec<Matrix>, String> {
    let mut reader = Reader { file, config, program, known: HashMap::new() };
    let (mut matrices, mut stacks, mut unknown) = (Vec::new(), Vec::new(), BTreeSet::new());
    for (name, stored) in &file.index.tensors {
        let (module, last) = name.rsplit_once('.').unwrap_or(("", name));
        if stored.shape.len() < 2 || OTHER_TOWERS.iter().any(|tower| name.contains(tower)) {
            continue;
        }
        if let Some(module) = name.strip_suffix("_blocks").or(name.strip_suffix(".blocks")) {
            matrices.push(reader.matrix(module, "blocks", stored)?);
        } else if ["weight", "qweight", "weight_packed"].contains(&last) {
            if stored.shape.len() < 4 && (is_product(module) || is_embedding(module)) {
                matrices.push(reader.matrix(module, last, stored)?);
            }
        } else if ACCESSORIES.iter().any(|part| last.contains(part)) || !is_product(name) {
        } else if !is_float(stored) {
            return Err(format!("it is not known how `{name}` holds its matrix"));
        } else if name.contains("experts") {
            stacks.push((name, stored));
        } else {
            unknown.insert(last);
        }
    }
    if !unknown.is_empty() {
        let names = Vec::from_iter(unknown).join("`, `");
        observer.warning(&format!("the tensors named `{names}` are not taken for weights"));
    }
    let hidden = matrices.iter().find(|it| is_embedding(&it.name)).map(|it| it.k);
    for (name, stored) in stacks {
        let stack = stacked_experts(name, stored, hidden, config);
        matrices.push(stack.ok_or(format!("it is not known how `{name}` holds its experts"))?);
    }
    // GPT-2 stores its matrices as [K, N], which its queries, keys and values give away.
    if matrices.iter().any(|it| last_part(&it.name) == "c_attn" && it.k == 3 * it.n) {
        let own = matrices.iter_mut().filter(|it| last_part(&it.name).starts_with("c_"));
        own.for_each(|it| (it.n, it.k) = (it.k, it.n));
    }
    Ok(with_experts_stacked(matrices))
}

fn is_float(stored: &Stored) -> bool {
    matches!(stored.kind, StoredKind::Dense(elem) if elem.is_float())
}

/// One tensor for all the experts, which some models store transposed and some flattened. A
/// projection down has the hidden size as its N, and any other as its K.
fn stacked_experts(
    name: &str,
    stored: &Stored,
    hidden: Option<u64>,
    config: Option<&Config>,
) -> Option<Matrix> {
    let (count, sides) = match stored.shape[..] {
        [count, rows, columns] => (count, [rows, columns]),
        [rows, columns] => {
            let count = config?.size(&["moe_num_experts"]).ok()??;
            (count, [rows.is_multiple_of(count).then_some(rows / count)?, columns])
        }
        _ => return None,
    };
    let hidden = hidden?;
    let other = sides[1 - sides.iter().position(|&side| side == hidden)?];
    let is_down = ["down_proj", "w2"].contains(&last_part(name));
    let (n, k) = if is_down { (hidden, other) } else { (other, hidden) };
    let formats = Formats::Any(vec![stored.kind.to_string()]);
    Some(Matrix { name: name.into(), count: Some(count), n, k, formats })
}

/// Makes one stack of `experts.0.up`, `experts.1.up` and so on.
fn with_experts_stacked(matrices: Vec<Matrix>) -> Vec<Matrix> {
    let (mut stacked, mut places) = (Vec::<Matrix>::new(), HashMap::new());
    for matrix in matrices {
        let numbered = matrix.name.split_once("experts.").and_then(|(start, rest)| {
            let (number, end) = rest.split_once('.')?;
            is_number(number).then(|| format!("{start}experts.{end}"))
        });
        let Some(name) = numbered else {
            stacked.push(matrix);
            continue;
        };
        let at = *places.entry((name.clone(), matrix.n, matrix.k)).or_insert_with(|| {
            stacked.push(Matrix { name, count: Some(0), ..matrix });
            stacked.len() - 1
        });
        stacked[at].count = stacked[at].count.map(|count| count + 1);
    }
    stacked
}

impl Reader<'_> {
    /// The matrix of `module`, whose codes or values are `stored` under the name `part`.
    fn matrix(&mut self, module: &str, part: &str, stored: &Stored) -> Result<Matrix, String> {
        let shape = self.shape(module, part, stored).filter(|it| it.iter().all(|&it| it < 1 << 31));
        let (count, n, k) = match shape.as_deref() {
            Some(&[n, k]) => (None, n, k),
            Some(&[count, n, k]) => (Some(count), n, k),
            _ => return Err(format!("nothing says what shape `{module}` has before it is packed")),
        };
        let formats = match stored.kind {
            StoredKind::Dense(elem)
                if elem.is_float() && elem.bits() > 8 && shape.as_ref() == Some(&stored.shape) =>
            {
                vec![elem.to_string()]
            }
            _ => {
                let (group, known) =
                    (Group { file: self.file, prefix: module }, [count, Some(n), Some(k)]);
                let known = &known[usize::from(count.is_none())..];
                let key = format!("{} {:?} {known:?}", stored.kind, stored.shape);
                self.known.entry(key).or_insert_with(|| group.formats(self.program, known)).clone()
            }
        };
        Ok(Matrix { name: module.into(), count, n, k, formats: Formats::Any(formats) })
    }

    /// The shape of a matrix before it was packed. The format's declaration cannot give it, since
    /// codes of half the bits along twice the depth may fill tensors of the same shapes.
    fn shape(&self, module: &str, part: &str, stored: &Stored) -> Option<Vec<u64>> {
        let beside = |name: &str| self.file.index.tensors.get(&format!("{module}.{name}"));
        let bytes_of = |name: &str| Some(self.file.tensor(&format!("{module}.{name}")).ok()?.1);
        let (&columns, outer) = stored.shape.split_last()?;
        let with_depth = |k: Option<u64>| Some([outer, &[k?]].concat());
        let last_size = |name| beside(name)?.shape.last().copied();
        if let Some(shape) = self.file.unpacked_shape(&format!("{module}.{part}")) {
            return Some(shape);
        }
        match (part, &stored.kind) {
            ("blocks", _) => {
                let (groups, outer) = outer.split_last()?;
                Some([outer, &[groups.checked_mul(columns)?.checked_mul(2)?]].concat())
            }
            // GPTQ packs its codes along K, and AWQ along N. Both pack their zero points along N.
            ("qweight", _) => match (outer, last_size("scales")?, last_size("qzeros")?) {
                (&[rows], n, zeros) if n == columns => {
                    Some(vec![n, rows.checked_mul(n)?.checked_div(zeros)?])
                }
                (&[k], n, zeros) if zeros == columns => Some(vec![n, k]),
                _ => None,
            },
            ("weight_packed", StoredKind::Dense(Elem::UInt(8))) => {
                with_depth(columns.checked_mul(2))
            }
            ("weight_packed", _) => {
                let width = beside("weight_shape")?.bytes as usize / stored.shape.len();
                let size =
                    |bytes: &[u8]| bytes.iter().rfold(0, |size, &byte| size << 8 | u64::from(byte));
                Some(bytes_of("weight_shape")?.chunks(width.max(1)).map(size).collect())
            }
            _ if is_float(stored) => Some(stored.shape.clone()),
            (_, StoredKind::Dense(Elem::UInt(32))) => {
                let all = &self.config?.quantization;
                let group = all[module]["group_size"].as_u64().or(all["group_size"].as_u64())?;
                with_depth(last_size("scales")?.checked_mul(group))
            }
            // Bytes with a scale for each 16 or 32 codes hold two each, and with one for a row, one.
            (_, StoredKind::Dense(Elem::UInt(8) | Elem::Int(8))) => {
                let scale = ["weight_scale", "scale", "SCB"].into_iter().find_map(beside)?;
                match (&scale.kind, scale.shape.last()) {
                    (StoredKind::Dense(Elem::E4M3), Some(&groups)) if columns / 8 == groups => {
                        with_depth(columns.checked_mul(2))
                    }
                    (StoredKind::Dense(Elem::E8M0), Some(&groups)) if columns / 16 == groups => {
                        with_depth(columns.checked_mul(2))
                    }
                    _ if stored.kind == StoredKind::Dense(Elem::Int(8))
                        && scale.shape.iter().skip(1).all(|&it| it == 1) =>
                    {
                        with_depth(Some(columns))
                    }
                    _ => None,
                }
            }
            _ => None,
        }
    }
}
