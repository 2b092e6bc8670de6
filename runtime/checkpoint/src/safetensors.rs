//! Safetensors files.

use crate::draft::Layout;
use crate::{Elem, Entry, Error, Index, Metadata, Named, Stored, StoredKind};
use safetensors::tensor::{self, Dtype, TensorView};
use serde_json::{Map, json};
use std::cmp::Reverse;
use std::io;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const DTYPES: [(Dtype, Elem); 15] = [
    (Dtype::F32, Elem::F32),
    (Dtype::F16, Elem::F16),
    (Dtype::BF16, Elem::BF16),
    (Dtype::F8_E4M3, Elem::E4M3),
    (Dtype::F8_E5M2, Elem::E5M2),
    (Dtype::F8_E8M0, Elem::E8M0),
    (Dtype::F6_E2M3, Elem::E2M3),
    (Dtype::F6_E3M2, Elem::E3M2),
    (Dtype::F4, Elem::E2M1),
    (Dtype::U8, Elem::UInt(8)),
    (Dtype::I8, Elem::Int(8)),
    (Dtype::U16, Elem::UInt(16)),
    (Dtype::I16, Elem::Int(16)),
    (Dtype::U32, Elem::UInt(32)),
    (Dtype::I32, Elem::Int(32)),
];

/// The tensors themselves may be missing, as from a download that has only begun.
pub(crate) fn read_header(file: &[u8]) -> Result<Index, String> {
    const NEITHER: &str = "it is neither GGUF nor valid safetensors";
    let split = file.split_first_chunk().map(|(length, rest)| (u64::from_le_bytes(*length), rest));
    let (length, rest) = split.filter(|(length, _)| *length <= MAX_HEADER_BYTES).ok_or(NEITHER)?;
    let text = rest.get(..length as usize).ok_or("the file ends inside its header")?;
    let header: tensor::Metadata =
        serde_json::from_slice(text).map_err(|why| format!("{NEITHER} ({why})"))?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        let kind = match DTYPES.iter().find(|(dtype, _)| *dtype == info.dtype) {
            Some(&(_, elem)) => StoredKind::Dense(elem),
            None => StoredKind::Other(info.dtype.to_string().to_lowercase()),
        };
        let shape = info.shape.iter().map(|&size| size as u64).collect();
        let offset = (size_of::<u64>() as u64 + length).saturating_add(start as u64);
        (name, Stored::new(shape, kind, (end - start) as u64, offset))
    });
    let mut pairs = Vec::from_iter(header.metadata().iter().flatten());
    pairs.sort_unstable();
    let metadata = pairs.into_iter().map(|(key, text)| (key.clone(), text[..].into()));
    Ok(Index { tensors: tensors.collect(), metadata: Metadata(metadata.collect()), is_gguf: false })
}

fn dtype(name: &str, kind: &StoredKind) -> Result<Dtype, Error> {
    let named = serde_json::from_value(kind.to_string().to_uppercase().into()).ok();
    let known = DTYPES.iter().find(|(_, elem)| StoredKind::Dense(*elem) == *kind);
    let dtype = known.map(|known| known.0).or(named);
    dtype.ok_or_else(|| Error(format!("safetensors has no type {kind} for `{name}`")))
}

pub(crate) fn lay_out(metadata: &Metadata, entries: &[Entry]) -> io::Result<Layout> {
    let dtypes = entries.iter().map(|entry| dtype(&entry.name, &entry.kind));
    let dtypes = dtypes.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
    let texts = metadata.0.iter().filter_map(|(key, it)| Some((key.clone(), it.text()?.into())));
    let mut header = Map::from_iter([("__metadata__".into(), Map::from_iter(texts).into())]);
    // No gap is allowed, so only putting the widest types first aligns them all.
    let mut order = Vec::from_iter(0..entries.len());
    order.sort_by_key(|&at| Reverse(dtypes[at].bitsize()));
    let (mut offsets, mut end) = (vec![0; entries.len()], 0u64);
    for at in order {
        let Entry { name, shape, bytes, .. } = &entries[at];
        (offsets[at], end) = (end, end.checked_add(*bytes).ok_or(io::ErrorKind::FileTooLarge)?);
        let info = json!({"dtype": dtypes[at], "shape": shape, "data_offsets": [offsets[at], end]});
        if header.insert(name.clone(), info).is_some() {
            return Err(io::Error::other(format!("two tensors would be named `{name}`")));
        }
    }
    let mut text = serde_json::to_vec(&header)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok(Layout {
        header: [&(text.len() as u64).to_le_bytes(), &text[..]].concat(),
        offsets,
        bytes: end,
    })
}

/// The contents of one file. Its metadata can only be text.
pub fn encode(metadata: &[(&str, &str)], tensors: &[Named<'_>]) -> Result<Vec<u8>, Error> {
    let fail = |why: safetensors::SafeTensorError| Error(why.to_string());
    let mut views = Vec::new();
    for (name, kind, shape, bytes) in tensors {
        let shape = shape.iter().map(|&size| size as usize).collect();
        views.push((name, TensorView::new(dtype(name, kind)?, shape, bytes).map_err(fail)?));
    }
    let pairs = metadata.iter().map(|&(key, text)| (key.into(), text.into()));
    safetensors::serialize(views, (!metadata.is_empty()).then(|| pairs.collect())).map_err(fail)
}
