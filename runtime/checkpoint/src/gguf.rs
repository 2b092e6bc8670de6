//! GGUF, versions 2 and 3, in little-endian order.

use crate::draft::Layout;
use crate::metadata::{Reader, encode_string};
use crate::{Elem, Entry, Index, Metadata, Named, Stored, StoredKind};
use std::collections::BTreeSet;
use std::io::{self, Read, Write};

/// The first bytes of every file.
pub const MAGIC: &[u8] = b"GGUF";
const MAX_DIMENSIONS: u32 = 8;
const DEFAULT_ALIGNMENT: u64 = 32;

/// GGUF's tensor types: number, name, elements in a block and bytes in a block.
#[rustfmt::skip]
const TYPES: [(u32, &str, u64, u64); 35] = [
    (0, "f32", 1, 4), (1, "f16", 1, 2), (2, "q4_0", 32, 18), (3, "q4_1", 32, 20),
    (6, "q5_0", 32, 22), (7, "q5_1", 32, 24), (8, "q8_0", 32, 34), (9, "q8_1", 32, 36),
    (10, "q2_k", 256, 84), (11, "q3_k", 256, 110), (12, "q4_k", 256, 144), (13, "q5_k", 256, 176),
    (14, "q6_k", 256, 210), (15, "q8_k", 256, 292), (16, "iq2_xxs", 256, 66),
    (17, "iq2_xs", 256, 74), (18, "iq3_xxs", 256, 98), (19, "iq1_s", 256, 50),
    (20, "iq4_nl", 32, 18), (21, "iq3_s", 256, 110), (22, "iq2_s", 256, 82),
    (23, "iq4_xs", 256, 136), (24, "i8", 1, 1), (25, "i16", 1, 2), (26, "i32", 1, 4),
    (27, "i64", 1, 8), (28, "f64", 1, 8), (29, "iq1_m", 256, 56), (30, "bf16", 1, 2),
    (34, "tq1_0", 256, 54), (35, "tq2_0", 256, 66), (39, "mxfp4", 32, 17), (40, "nvfp4", 64, 36),
    (41, "q1_0", 128, 18), (42, "q2_0", 64, 18),
];

/// The numbers that llama.cpp gives whole files. Of a type's several mixes, this is the plainest.
#[rustfmt::skip]
const FILE_TYPES: [(u32, &str); 27] = [
    (0, "f32"), (1, "f16"), (2, "q4_0"), (3, "q4_1"), (7, "q8_0"), (8, "q5_0"), (9, "q5_1"),
    (10, "q2_k"), (11, "q3_k"), (14, "q4_k"), (16, "q5_k"), (18, "q6_k"), (19, "iq2_xxs"),
    (20, "iq2_xs"), (23, "iq3_xxs"), (24, "iq1_s"), (25, "iq4_nl"), (26, "iq3_s"), (28, "iq2_s"),
    (30, "iq4_xs"), (31, "iq1_m"), (32, "bf16"), (36, "tq1_0"), (37, "tq2_0"), (38, "mxfp4"),
    (39, "nvfp4"), (40, "q1_0"),
];

pub(crate) fn read_header(file: &[u8]) -> Result<Index, String> {
    let mut reader = Reader { rest: &file[MAGIC.len()..] };
    match reader.u32()? {
        2 | 3 => {}
        0x0200_0000 | 0x0300_0000 => return Err("it is a big-endian GGUF file".into()),
        version => return Err(format!("it is GGUF version {version}; only 2 and 3 are read")),
    }
    let (tensor_count, metadata_count) = (reader.u64()?, reader.u64()?);
    let mut header = Index { is_gguf: true, ..Index::default() };
    for _ in 0..metadata_count {
        let (key, ty) = (reader.name()?, reader.u32()?);
        header.metadata.0.push((key, reader.value(ty, 0)?));
    }
    for _ in 0..tensor_count {
        let name = reader.name()?;
        let tensor = read_tensor(&mut reader).map_err(|why| format!("tensor `{name}`: {why}"))?;
        if header.tensors.insert(name.clone(), tensor).is_some() {
            return Err(format!("it has two tensors named `{name}`"));
        }
    }
    let data = aligned((file.len() - reader.rest.len()) as u64, &header.metadata)?;
    for tensor in header.tensors.values_mut() {
        tensor.offset = tensor.offset.saturating_add(data);
    }
    Ok(header)
}

fn aligned(offset: u64, metadata: &Metadata) -> Result<u64, String> {
    let alignment = metadata.integer("general.alignment").unwrap_or(DEFAULT_ALIGNMENT);
    let aligned = offset.checked_next_multiple_of(alignment);
    aligned.ok_or_else(|| format!("its alignment of {alignment} is impossible"))
}

fn read_tensor(reader: &mut Reader) -> Result<Stored, String> {
    let rank = reader.u32()?;
    if rank > MAX_DIMENSIONS {
        return Err(format!("it has {rank} dimensions, and the limit is {MAX_DIMENSIONS}"));
    }
    let mut shape = (0..rank).map(|_| reader.u64()).collect::<Result<Vec<_>, _>>()?;
    shape.reverse();
    let (number, offset) = (reader.u32()?, reader.u64()?);
    let Some(&(_, name, block, block_bytes)) = TYPES.iter().find(|ty| ty.0 == number) else {
        return Ok(Stored::new(shape, StoredKind::Unknown(number), 0, offset));
    };
    let kind = match Elem::from_name(name) {
        Some(elem) => StoredKind::Dense(elem),
        None if block > 1 => StoredKind::Blocks(name),
        None => StoredKind::Other(name.into()),
    };
    let bytes = length(&shape, block, block_bytes).ok_or("its size overflows")?;
    Ok(Stored::new(shape, kind, bytes, offset))
}

fn length(shape: &[u64], block: u64, block_bytes: u64) -> Option<u64> {
    let (&row, outer) = shape.split_last().unwrap_or((&1, &[]));
    let factors = [row.div_ceil(block), block_bytes];
    outer.iter().chain(&factors).try_fold(1u64, |all, &n| all.checked_mul(n))
}

/// The kind of the ggml type of blocks that is called `name`, and the elements in one block.
pub fn blocks_named(name: &str) -> Option<(StoredKind, u64)> {
    let &(_, name, block, _) = TYPES.iter().find(|ty| ty.1 == name && ty.2 > 1)?;
    Some((StoredKind::Blocks(name), block))
}

/// The value of `general.file_type` for a model that is mostly of this kind.
pub fn file_type(kind: &StoredKind) -> Option<u32> {
    FILE_TYPES.iter().find(|(_, name)| *name == kind.to_string()).map(|known| known.0)
}

pub(crate) fn lay_out(metadata: &Metadata, entries: &[Entry]) -> io::Result<Layout> {
    let aligned = |offset| aligned(offset, metadata).map_err(io::Error::other);
    let counts = [entries.len(), metadata.0.len()].map(|count| (count as u64).to_le_bytes());
    let mut header = [MAGIC, &3u32.to_le_bytes(), counts.as_flattened()].concat();
    for (key, value) in &metadata.0 {
        encode_string(key.as_bytes(), &mut header);
        header.extend(value.type_number().to_le_bytes());
        value.encode(&mut header);
    }
    let (mut names, mut offsets, mut end) = (BTreeSet::new(), Vec::new(), 0u64);
    for Entry { name, kind, shape, bytes } in entries {
        let fits = |&&(_, known, block, block_bytes): &&(u32, &str, u64, u64)| {
            known == kind.to_string() && length(shape, block, block_bytes) == Some(*bytes)
        };
        let misfit = || format!("GGUF has no {kind} {shape:?} of {bytes} bytes for `{name}`");
        let number = TYPES.iter().find(fits).ok_or_else(|| io::Error::other(misfit()))?.0;
        if !names.insert(name) {
            return Err(io::Error::other(format!("two tensors would be named `{name}`")));
        }
        encode_string(name.as_bytes(), &mut header);
        header.extend((shape.len() as u32).to_le_bytes());
        header.extend(shape.iter().rev().flat_map(|size| size.to_le_bytes()));
        header.extend(number.to_le_bytes());
        header.extend(end.to_le_bytes());
        offsets.push(end);
        end = end.checked_add(aligned(*bytes)?).ok_or(io::ErrorKind::FileTooLarge)?;
    }
    header.resize(aligned(header.len() as u64)? as usize, 0);
    Ok(Layout { header, offsets, bytes: end })
}

/// Writes one file of version 3, with the metadata and the tensors in the order given.
pub fn write(out: &mut impl Write, metadata: &Metadata, tensors: &[Named<'_>]) -> io::Result<()> {
    let entries = tensors.iter().cloned().map(|(name, kind, shape, bytes)| Entry {
        name: name.into(),
        kind,
        shape: shape.into(),
        bytes: bytes.len() as u64,
    });
    let Layout { header, offsets, bytes } = lay_out(metadata, &Vec::from_iter(entries))?;
    out.write_all(&header)?;
    let ends = offsets.iter().skip(1).chain([&bytes]);
    for ((tensor, start), end) in tensors.iter().zip(&offsets).zip(ends) {
        io::copy(&mut tensor.3.chain(io::repeat(0)).take(end - start), out)?;
    }
    Ok(())
}
