//! Finds the tensors of a checkpoint that are in a format, and decodes them.

use super::contents::Contents;
use super::{Container, Counter, Progress, about, matrices, product, seal, standard_format};
use crate::{Elem, Error, Format, Program, Result, dequantize_into, lengths};
use gemmc_checkpoint::{Metadata, StoredKind, TensorFile};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;

const KEY: &str = "gemmc.formats";

/// What safetensors cannot say of a tensor whose buffers are `NAME.BUFFER`.
#[derive(Serialize, Deserialize)]
pub struct Record {
    format: String,
    pub shape: Vec<u64>,
    /// A hash of its tokens, unless the format is a standard one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    declaration: Option<String>,
}

impl Record {
    pub fn new(program: Option<&Program>, format: &Format, shape: &[u64]) -> Record {
        let is_own = standard_format(&format.name).is_none_or(|standard| *standard != *format);
        let hash = |it: &Program| blake3::hash(it.source_of(&format.name).as_bytes()).to_string();
        let declaration = program.filter(|_| is_own).map(hash);
        Record { format: format.name.clone(), shape: shape.into(), declaration }
    }

    fn format(&self, program: &Program) -> Result<Arc<Format>> {
        let name = &self.format;
        let refuse = |why: &str| Error(format!("its format {name} {why}"));
        if self.declaration.is_none() {
            return standard_format(name).ok_or_else(|| refuse("is unknown to this release"));
        }
        let format = program.format(name).map_err(|_| refuse("needs the file that declares it"))?;
        match Record::new(Some(program), &format, &[]).declaration == self.declaration {
            true => Ok(format),
            false => Err(refuse("was declared otherwise when it was quantized")),
        }
    }
}

/// By the tensor's name. They are one JSON text among the metadata.
pub struct Records(pub BTreeMap<String, Record>);

impl Records {
    pub fn of(input: &TensorFile) -> Result<Records> {
        seal::require_finished(input)?;
        let text = input.index.metadata.text(KEY).unwrap_or("{}");
        let damaged =
            |why| Error(format!("`{KEY}` in {} is damaged: {why}", input.path().display()));
        let mut all: BTreeMap<String, Record> = serde_json::from_str(text).map_err(damaged)?;
        // Another tool may have dropped tensors and kept the metadata.
        let stems = BTreeSet::from_iter(input.index.tensors.keys().filter_map(|it| stem(it)));
        all.retain(|name, _| stems.contains(&name[..]));
        Ok(Records(all))
    }

    pub fn store(&self, metadata: &mut Metadata) {
        metadata.0.retain(|(key, _)| key != KEY);
        let text = serde_json::to_string(&self.0).ok().filter(|_| !self.0.is_empty());
        metadata.0.extend(text.map(|text| (KEY.into(), text[..].into())));
    }
}

/// A tensor's name without its last part.
pub fn stem(name: &str) -> Option<&str> {
    Some(name.rsplit_once('.')?.0)
}

/// A matrix in a format, or a stack of them.
#[derive(Clone, Debug)]
pub struct Packed {
    /// What its values are to be called.
    pub name: String,
    /// Its declaration.
    pub format: Arc<Format>,
    /// In values, with N and K last.
    pub shape: Vec<u64>,
    /// The tensor that holds each buffer.
    pub buffers: Vec<String>,
}

impl Packed {
    /// Those of `input` that it names a format for, by a GGUF type or because a
    /// [`Quantizer`](super::Quantizer) wrote them, and that `picks` takes.
    pub fn all_in(
        input: &TensorFile,
        program: &Program,
        picks: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<Packed>> {
        let mut all = Vec::new();
        for (name, stored) in input.index.in_order().into_iter().filter(|it| picks(it.0)) {
            let StoredKind::Blocks(ty) = stored.kind else { continue };
            let unknown = || about(name)(Error(format!("no format declares its type {ty}")));
            let (format, shape) = (standard_format(ty).ok_or_else(unknown)?, stored.shape.clone());
            all.push(Packed { name: name.into(), format, shape, buffers: vec![name.into()] });
        }
        for (name, record) in Records::of(input)?.0.into_iter().filter(|it| picks(&it.0)) {
            let format = record.format(program).map_err(about(&name))?;
            let buffers = format.buffers.iter().map(|it| format!("{name}.{}", it.name)).collect();
            all.push(Packed { name, format, shape: record.shape, buffers });
        }
        Ok(all)
    }

    /// The bytes of each buffer, and how many of them one matrix has.
    fn bytes<'i>(&self, input: &'i TensorFile) -> Result<Vec<(&'i [u8], usize)>> {
        let (count, matrix) = matrices(&self.shape);
        let checked = |(name, each): (&String, usize)| {
            let (bytes, wanted) = (input.tensor(name)?.1, count.saturating_mul(each as u64));
            let (format, shape, found) = (&self.format.name, &self.shape, bytes.len());
            let why =
                || format!("{format} {shape:?} needs {wanted} bytes in `{name}`, not {found}");
            (found as u64 == wanted).then_some((bytes, each)).ok_or_else(|| Error(why()))
        };
        self.buffers.iter().zip(lengths(&self.format, matrix)?).map(checked).collect()
    }
}

/// Writes `input` to `out`, which is empty and open for reading and writing, with each of `packed`
/// replaced by its values as `f32`, `f16` or `bf16`.
pub fn dequantize(
    input: &TensorFile,
    packed: &[Packed],
    elem: Elem,
    (container, out): (Container, &File),
    progress: Progress,
) -> Result<()> {
    if !matches!(elem, Elem::F32 | Elem::F16 | Elem::BF16) {
        return Err(Error(format!("values are written as f32, f16 or bf16, not {elem}")));
    }
    let (mut contents, mut work) = (Contents::new(input, container)?, Vec::new());
    let owners = packed.iter().flat_map(|it| it.buffers.iter().map(move |name| (&name[..], it)));
    let owners = BTreeMap::from_iter(owners);
    let buffers = packed.iter().map(|it| Ok((&it.name, it.bytes(input).map_err(about(&it.name))?)));
    let buffers = buffers.collect::<Result<BTreeMap<_, _>>>()?;
    for (tensor, _) in input.index.in_order() {
        match owners.get(tensor) {
            None => contents.keep(tensor)?,
            Some(&it @ Packed { name, shape, .. }) if it.buffers[0] == tensor => {
                let bytes = product(shape).saturating_mul(elem.bytes().into());
                work.push((it, contents.add(name, StoredKind::Dense(elem), shape, bytes)));
                contents.records.0.remove(name);
            }
            Some(_) => {}
        }
    }
    let total = packed.iter().map(|it| product(&it.shape)).fold(0, u64::saturating_add);
    let counter = Counter::new(input, progress, total);
    contents.write(out, |draft| {
        work.into_iter().try_for_each(|(Packed { name, format, shape, .. }, entries)| {
            draft.fill(entries, |mut values, release| {
                let matrix = matrices(shape).1;
                let length = (product(&matrix) as usize * elem.bytes() as usize).max(1);
                values[0].chunks_mut(length).enumerate().try_for_each(|(at, values)| {
                    let own = buffers[name].iter().map(|&(all, each)| &all[at * each..][..each]);
                    let tick = |weights| counter.add(weights, release);
                    dequantize_into(format, matrix, &Vec::from_iter(own), (elem, values), &tick)
                        .map_err(about(name))
                })
            })
        })
    })
}
