//! What a new file will hold: its tensors' names, types and shapes, and its metadata.

use super::packed::{Record, Records};
use super::{Container, about, matrices, product, seal, standard_format};
use crate::{Elem, Error, Format, Result, lengths};
use gemmc_checkpoint::{Draft, Entry, Metadata, StoredKind, TensorFile, Value, gguf};
use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;

/// The bytes that are copied between two releases of pages.
const COPIED: usize = 1 << 22;

pub struct Contents<'c> {
    input: &'c TensorFile,
    container: Container,
    pub records: Records,
    entries: Vec<Entry>,
    /// Entries that take their bytes from the input.
    copies: Vec<(usize, &'c [u8])>,
}

/// The type and the shape of one matrix's buffer of `bytes`: an array of its only field if
/// checkpoints have that type, or else rows of bytes.
fn tensor_of(format: &Format, buffer: usize, [n, k]: [u64; 2], bytes: u64) -> (Elem, Vec<u64>) {
    let fields = Vec::from_iter(format.fields.iter().filter(|field| field.buffer == buffer));
    if let [only] = fields[..]
        && matches!(only.elem.bits(), 8 | 16 | 32)
    {
        let elem = if only.elem == Elem::E8M0 { Elem::UInt(8) } else { only.elem };
        return (elem, only.dims.iter().map(|dim| dim.extent.eval(n, k)).collect());
    }
    let dims = fields.iter().take(1).flat_map(|field| &field.dims);
    let growing = Vec::from_iter(dims.filter(|dim| dim.extent.constant().is_none()));
    let row = growing.iter().nth_back(1).map(|dim| dim.stride.eval(n, k));
    let row = row.filter(|&bits| bits > 0 && bits % 8 == 0).map(|bits| bits / 8);
    (Elem::UInt(8), row.map_or(vec![bytes], |row| vec![bytes / row, row]))
}

impl<'c> Contents<'c> {
    pub fn new(input: &'c TensorFile, container: Container) -> Result<Self> {
        if container == Container::Gguf && !input.index.is_gguf {
            let why = "safetensors lack the metadata that GGUF needs; convert the model first";
            return Err(Error(why.into()));
        }
        let (records, entries, copies) = (Records::of(input)?, Vec::new(), Vec::new());
        Ok(Contents { input, container, records, entries, copies })
    }

    /// Adds a tensor, and gives the numbers of its entries.
    pub fn add(&mut self, name: &str, kind: StoredKind, shape: &[u64], bytes: u64) -> Range<usize> {
        self.entries.push(Entry { name: name.into(), kind, shape: shape.into(), bytes });
        self.entries.len() - 1..self.entries.len()
    }

    /// Adds a tensor for each buffer of `format`.
    pub fn add_buffers(
        &mut self,
        name: &str,
        format: &Format,
        record: Record,
    ) -> Result<Range<usize>> {
        let ((count, matrix), start) = (matrices(&record.shape), self.entries.len());
        let stack = &record.shape[..record.shape.len().saturating_sub(2)];
        for (number, bytes) in lengths(format, matrix).map_err(about(name))?.into_iter().enumerate()
        {
            let (elem, shape) = tensor_of(format, number, matrix, bytes as u64);
            let name = format!("{name}.{}", format.buffers[number].name);
            let bytes = count.saturating_mul(bytes as u64);
            self.add(&name, StoredKind::Dense(elem), &[stack, &shape].concat(), bytes);
        }
        self.records.0.insert(name.into(), record);
        Ok(start..self.entries.len())
    }

    /// Adds one of the input's tensors as it is.
    pub fn keep(&mut self, name: &str) -> Result<()> {
        let (stored, bytes) = self.input.tensor(name)?;
        let entries = match (&stored.kind, self.container) {
            (StoredKind::Blocks(ty), Container::Safetensors)
                if let Some(it) = standard_format(ty) =>
            {
                self.add_buffers(name, &it, Record::new(None, &it, &stored.shape))?
            }
            _ => self.add(name, stored.kind.clone(), &stored.shape, stored.bytes),
        };
        self.copies.push((entries.start, bytes));
        Ok(())
    }

    /// The input's, less what is no longer true.
    fn metadata(&self) -> Metadata {
        let mut metadata = self.input.index.metadata.clone();
        let of_shards = ["split.no", "split.count", "split.tensors.count"];
        metadata.0.retain(|(key, _)| !of_shards.contains(&&key[..]));
        self.records.store(&mut metadata);
        if self.container == Container::Gguf {
            let mut weights = BTreeMap::new();
            for entry in &self.entries {
                *weights.entry(gguf::file_type(&entry.kind)).or_insert(0) += product(&entry.shape);
            }
            let commonest = weights.into_iter().max_by_key(|it| it.1).and_then(|it| it.0);
            if let (Some(number), Some(_)) = (commonest, metadata.get("general.file_type")) {
                metadata.set("general.file_type", Value::U32(number));
            }
            if self.entries.iter().any(|entry| matches!(entry.kind, StoredKind::Blocks(_))) {
                metadata.set("general.quantization_version", Value::U32(2));
            }
        }
        seal::reserve(&mut metadata);
        metadata
    }

    /// Writes the file, with `fill` giving the entries that are not copies their bytes.
    pub fn write(self, out: &File, fill: impl FnOnce(&mut Draft) -> Result<()>) -> Result<()> {
        let failed = |why| Error(format!("cannot write the output: {why}"));
        let (is_gguf, metadata) = (self.container == Container::Gguf, self.metadata());
        let mut draft = Draft::create(out, is_gguf, &metadata, &self.entries).map_err(failed)?;
        fill(&mut draft)?;
        for (entry, bytes) in self.copies {
            draft.fill(entry..entry + 1, |mut own, release| {
                for (to, from) in own[0].chunks_mut(COPIED).zip(bytes.chunks(COPIED)) {
                    to.copy_from_slice(from);
                    self.input.release();
                    release();
                }
            });
        }
        draft.finish().and_then(|()| seal::finish(out)).map_err(failed)
    }
}
