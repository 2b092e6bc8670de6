//! Safetensors files.

use crate::{Elem, Error, Index, Metadata, Named, Stored, StoredKind};
use safetensors::tensor::{self, Dtype, TensorView};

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
        (name, Stored { shape, kind, bytes: (end - start) as u64, shard: 0, offset })
    });
    let mut pairs = Vec::from_iter(header.metadata().iter().flatten());
    pairs.sort_unstable();
    let metadata = pairs.into_iter().map(|(key, text)| (key.clone(), text[..].into()));
    Ok(Index { tensors: tensors.collect(), metadata: Metadata(metadata.collect()), is_gguf: false })
}

/// The contents of one file. Its metadata can only be text.
pub fn encode(metadata: &[(&str, &str)], tensors: &[Named<'_>]) -> Result<Vec<u8>, Error> {
    let fail = |why: safetensors::SafeTensorError| Error(why.to_string());
    let mut views = Vec::new();
    for (name, kind, shape, bytes) in tensors {
        let named = serde_json::from_value(kind.to_string().to_uppercase().into()).ok();
        let known = DTYPES.iter().find(|(_, elem)| StoredKind::Dense(*elem) == *kind);
        let dtype = known.map(|known| known.0).or(named);
        let dtype = dtype.ok_or_else(|| Error(format!("safetensors has no type {kind}")))?;
        let shape = shape.iter().map(|&size| size as usize).collect();
        views.push((name, TensorView::new(dtype, shape, bytes).map_err(fail)?));
    }
    let pairs = metadata.iter().map(|&(key, text)| (key.into(), text.into()));
    safetensors::serialize(views, (!metadata.is_empty()).then(|| pairs.collect())).map_err(fail)
}
