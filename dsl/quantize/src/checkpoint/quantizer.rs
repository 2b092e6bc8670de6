//! Decides which of a checkpoint's tensors to quantize, and does so.

use super::contents::Contents;
use super::packed::{Record, Records, stem};
use super::{Container, Counter, Progress, about, gguf_type, matrices, product};
use crate::matrix::decode_dense;
use crate::{Elem, Error, Format, Loss, Program, Result, Weights, check, lengths, quantize_into};
use gemmc_checkpoint::{Stored, StoredKind, TensorFile};
use std::collections::BTreeSet;
use std::fs::File;

/// Parts of the names of GGUF's matrices that llama.cpp does not multiply by, or that choose experts.
#[rustfmt::skip]
const UNQUANTIZED: [&str; 13] = [
    "_norm", "gate_inp", "conv", "patch_embd", "position_embd", "pos_embd", "token_types", "rel_b",
    "rel_pos", "time_mix_first", "lerp", "altup", "laurel",
];

/// What to quantize.
pub struct Quantizer<'q> {
    /// The program that the formats come from.
    pub program: &'q Program,
    /// The checkpoint.
    pub input: &'q TensorFile,
    /// Whether the tensor of this name is wanted.
    pub picks: &'q dyn Fn(&str) -> bool,
    /// For some tensors, the importance of each column: under the same name, or as llama.cpp's
    /// `NAME.in_sum2`. A stack of matrices has one row of them, or one for each matrix.
    pub importance: Option<&'q TensorFile>,
}

/// One tensor in one format.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// Its name in the input.
    pub tensor: String,
    /// In weights.
    pub shape: Vec<u64>,
    /// The format's name.
    pub format: String,
    /// Of all its buffers, padding included.
    pub bytes: u64,
    /// How near it comes.
    pub loss: Loss,
    /// Whether its columns had importances.
    pub is_weighted: bool,
}

/// A tensor that was left as it is.
#[derive(Clone, Debug)]
pub struct Kept {
    /// Its name.
    pub tensor: String,
    /// What the input says of it.
    pub stored: Stored,
    /// The reason, as a sentence about "it".
    pub why: String,
}

/// What became of each tensor, in the input's order.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "each field is named after its type")]
pub struct Report {
    pub quantized: Vec<Quantized>,
    pub kept: Vec<Kept>,
}

struct Chosen<'c> {
    name: &'c str,
    shape: &'c [u64],
    elem: Elem,
    bytes: &'c [u8],
    importance: Option<Vec<f32>>,
}

fn wide_float(stored: &Stored) -> Option<Elem> {
    match stored.kind {
        StoredKind::Dense(elem @ (Elem::F32 | Elem::F16 | Elem::BF16)) => Some(elem),
        _ => None,
    }
}

fn bytes_in(format: &Format, shape: &[u64]) -> Result<u64> {
    let (count, matrix) = matrices(shape);
    Ok(count.saturating_mul(lengths(format, matrix)?.iter().map(|&it| it as u64).sum()))
}

/// Refuses a matrix that `format` cannot or should not hold. GGUF has blocks of `block`.
fn require_fit(name: &str, stored: &Stored, format: &Format, block: Option<u64>) -> Result<()> {
    let matrix @ [_, k] = matrices(&stored.shape).1;
    // A layer's other tensors are biases, and the parameters of state-space models.
    let is_special = name.starts_with("blk.") && !name.ends_with("weight")
        || UNQUANTIZED.iter().any(|part| name.contains(part));
    let why = match block {
        Some(_) if is_special => "llama.cpp needs it unquantized".into(),
        Some(block) if k % block != 0 => {
            format!("GGUF needs its rows to be whole blocks of {block}")
        }
        _ if bytes_in(format, &stored.shape)? > stored.bytes => {
            format!("it would grow as {}", format.name)
        }
        _ => return check(format, matrix),
    };
    Err(Error(why))
}

impl<'q> Quantizer<'q> {
    /// Measures each format on the tensors that all of them fit. It writes nothing, and keeps one
    /// quantized matrix in memory.
    pub fn compare(&self, formats: &[&Format], progress: Progress) -> Result<Report> {
        let (chosen, mut report) = self.choose(formats, None)?;
        let counter = self.counter(&chosen, formats.len(), progress);
        for tensor in &chosen {
            for format in formats {
                report
                    .quantized
                    .push(tensor.quantize(format, None, &|it| counter.add(it, &|| ()))?);
            }
        }
        Ok(report)
    }

    /// Writes the whole checkpoint to `out`, which is empty and open for reading and writing.
    pub fn write(
        &self,
        format: &Format,
        container: Container,
        out: &File,
        progress: Progress,
    ) -> Result<Report> {
        let mut contents = Contents::new(self.input, container)?;
        let foreign = || Error(format!("GGUF has no type {}; write safetensors", format.name));
        let ty = (container == Container::Gguf).then(|| gguf_type(format).ok_or_else(foreign));
        let ty = ty.transpose()?;
        let (chosen, mut report) = self.choose(&[format], ty.as_ref().map(|ty| ty.1))?;
        let mut entries = Vec::new();
        for (name, Stored { shape, .. }) in self.input.index.in_order() {
            match &ty {
                _ if chosen.get(entries.len()).is_none_or(|it| it.name != name) => {
                    contents.keep(name)?
                }
                Some((kind, _)) => {
                    entries.push(contents.add(name, kind.clone(), shape, bytes_in(format, shape)?))
                }
                None => {
                    let record = Record::new(Some(self.program), format, shape);
                    entries.push(contents.add_buffers(name, format, record)?);
                }
            }
        }
        let counter = self.counter(&chosen, 1, progress);
        contents.write(out, |draft| {
            for (tensor, entries) in chosen.iter().zip(entries) {
                report.quantized.push(draft.fill(entries, |buffers, release| {
                    tensor.quantize(format, Some(buffers), &|it| counter.add(it, release))
                })?);
            }
            Ok(())
        })?;
        Ok(report)
    }

    fn counter(&self, chosen: &[Chosen], times: usize, progress: Progress<'q>) -> Counter<'q> {
        let weights: u64 = chosen.iter().map(|it| product(it.shape)).sum();
        Counter::new(self.input, progress, weights * times as u64)
    }

    fn choose(&self, formats: &[&Format], block: Option<u64>) -> Result<(Vec<Chosen<'q>>, Report)> {
        let (all, records) = (self.input.index.in_order(), Records::of(self.input)?);
        // The floats beside a matrix of integers or of narrow floats are its scales.
        let are_codes = |stored: &Stored| {
            let is_dense = matches!(stored.kind, StoredKind::Dense(_));
            is_dense && stored.shape.len() >= 2 && wide_float(stored).is_none()
        };
        let stems = all.iter().filter(|it| are_codes(it.1)).filter_map(|it| stem(it.0));
        let packed = BTreeSet::from_iter(stems.chain(records.0.keys().map(String::as_str)));
        let fitting = |name: &str, stored: &Stored| match wide_float(stored) {
            _ if !(self.picks)(name) => Err("it was not picked".into()),
            _ if stem(name).is_some_and(|it| packed.contains(it)) => {
                Err("it is part of a quantized matrix".into())
            }
            _ if stored.shape.len() < 2 || stored.bytes == 0 => Err("it is no matrix".into()),
            None => Err("it is not f32, f16 or bf16".into()),
            Some(elem) => {
                let fits = formats.iter().try_for_each(|it| require_fit(name, stored, it, block));
                fits.map(|()| elem).map_err(|why| why.0)
            }
        };
        let (mut chosen, mut report) = (Vec::new(), Report::default());
        for (name, stored) in all {
            match fitting(name, stored) {
                Ok(elem) => {
                    let (shape, bytes) = (&stored.shape[..], self.input.tensor(name)?.1);
                    let importance = self.importance_of(name, shape).map_err(about(name))?;
                    chosen.push(Chosen { name, shape, elem, bytes, importance });
                }
                Err(why) => {
                    report.kept.push(Kept { tensor: name.into(), stored: stored.clone(), why })
                }
            }
        }
        if chosen.is_empty() {
            let largest =
                report.kept.iter().max_by_key(|it| ((self.picks)(&it.tensor), it.stored.bytes));
            let why = largest.map(|it| format!("; `{}` is kept because {}", it.tensor, it.why));
            let (path, why) = (self.input.path().display(), why.unwrap_or_default());
            return Err(Error(format!("no tensor of {path} can be quantized{why}")));
        }
        match self.importance.filter(|_| chosen.iter().all(|it| it.importance.is_none())) {
            Some(file) => Err(Error(format!(
                "{} has no importance for `{}`, or for any other tensor",
                file.path().display(),
                chosen[0].name
            ))),
            None => Ok((chosen, report)),
        }
    }

    fn importance_of(&self, name: &str, shape: &[u64]) -> Result<Option<Vec<f32>>> {
        let Some(file) = self.importance else { return Ok(None) };
        let mut names = [name.into(), format!("{name}.in_sum2")].into_iter();
        let Some(own) = names.find(|it| file.index.tensors.contains_key(it)) else {
            return Ok(None);
        };
        let ((stored, bytes), (count, [_, k])) = (file.tensor(&own)?, matrices(shape));
        let Some(elem) =
            wide_float(stored).filter(|_| [k, count * k].contains(&product(&stored.shape)))
        else {
            let (kind, shape) = (&stored.kind, &stored.shape);
            return Err(Error(format!(
                "it has {k} columns, but its importance is {kind} {shape:?}"
            )));
        };
        let mut all = Vec::new();
        decode_dense(elem, bytes, &mut all);
        Ok(Some(all))
    }
}

impl Chosen<'_> {
    /// Into `buffers` if there are any, one matrix after another.
    fn quantize(
        &self,
        format: &Format,
        mut buffers: Option<Vec<&mut [u8]>>,
        progress: &dyn Fn(u64),
    ) -> Result<Quantized> {
        let (count, shape) = matrices(self.shape);
        let (lengths, mut loss) = (lengths(format, shape)?, Loss::default());
        let mut importance =
            self.importance.iter().flat_map(|it| it.chunks(shape[1] as usize)).cycle();
        for (at, bytes) in self.bytes.chunks(self.bytes.len() / count as usize).enumerate() {
            let mut scratch;
            let mut own = match &mut buffers {
                Some(all) => {
                    let all = all.iter_mut().zip(&lengths);
                    Vec::from_iter(all.map(|(all, &each)| &mut all[at * each..][..each]))
                }
                None => {
                    scratch = Vec::from_iter(lengths.iter().map(|&each| vec![0; each]));
                    scratch.iter_mut().map(Vec::as_mut_slice).collect()
                }
            };
            let weights = Weights { shape, elem: self.elem, bytes, importance: importance.next() };
            let place = |why| if count > 1 { Error(format!("matrix {at}: {why}")) } else { why };
            let outcome = quantize_into(format, &weights, &mut own, progress);
            loss += outcome.map_err(place).map_err(about(self.name))?;
        }
        Ok(Quantized {
            tensor: self.name.into(),
            shape: self.shape.into(),
            format: format.name.clone(),
            bytes: bytes_in(format, self.shape)?,
            loss,
            is_weighted: self.importance.is_some(),
        })
    }
}
