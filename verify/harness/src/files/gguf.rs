//! The header of a GGUF file, versions 2 and 3.

use super::{Index, Stored, StoredKind};
use gemmc_element::Elem;

pub(super) const MAGIC: &[u8] = b"GGUF";
const MAX_DIMENSIONS: u32 = 8;
const MAX_ARRAY_NESTING: u32 = 8;
const DEFAULT_ALIGNMENT: u64 = 32;
const FLOAT_TYPE: u64 = 6;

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

pub(super) fn read_header(file: &[u8]) -> Result<Index, String> {
    let mut reader = Reader { rest: file.strip_prefix(MAGIC).ok_or("it is not a GGUF file")? };
    match reader.integer(4)? {
        2 | 3 => {}
        0x0200_0000 | 0x0300_0000 => return Err("it is a big-endian GGUF file".into()),
        version => return Err(format!("it is GGUF version {version}; only 2 and 3 are read")),
    }
    let (tensor_count, metadata_count) = (reader.integer(8)?, reader.integer(8)?);
    let mut header = Index::default();
    for _ in 0..metadata_count {
        let (key, ty) = (reader.text()?, reader.integer(4)?);
        if ty == FLOAT_TYPE {
            header.floats.insert(key, f32::from_bits(reader.integer(4)? as u32));
        } else if let Some(value) = reader.value(ty, 0)? {
            header.integers.insert(key, value);
        }
    }
    for _ in 0..tensor_count {
        let name = reader.text()?;
        let tensor = reader.tensor().map_err(|why| format!("tensor `{name}`: {why}"))?;
        if header.tensors.insert(name.clone(), tensor).is_some() {
            return Err(format!("it has two tensors named `{name}`"));
        }
    }
    let alignment = header.integers.get("general.alignment").copied().unwrap_or(DEFAULT_ALIGNMENT);
    let data = ((file.len() - reader.rest.len()) as u64)
        .checked_next_multiple_of(alignment)
        .ok_or(format!("its alignment of {alignment} is impossible"))?;
    for tensor in header.tensors.values_mut() {
        tensor.offset = tensor.offset.saturating_add(data);
    }
    Ok(header)
}

struct Reader<'f> {
    rest: &'f [u8],
}

impl<'f> Reader<'f> {
    fn take(&mut self, bytes: u64) -> Result<&'f [u8], String> {
        let taken = usize::try_from(bytes).ok().and_then(|bytes| self.rest.split_off(..bytes));
        taken.ok_or_else(|| "the file ends inside its header".into())
    }

    fn integer(&mut self, bytes: u64) -> Result<u64, String> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn string(&mut self) -> Result<&'f [u8], String> {
        let length = self.integer(8)?;
        self.take(length)
    }

    fn text(&mut self) -> Result<String, String> {
        Ok(String::from_utf8_lossy(self.string()?).into_owned())
    }

    /// Passes over one metadata value, and gives it if it is an unsigned integer.
    fn value(&mut self, ty: u64, depth: u32) -> Result<Option<u64>, String> {
        match ty {
            0 => return self.integer(1).map(Some),
            2 => return self.integer(2).map(Some),
            4 => return self.integer(4).map(Some),
            10 => return self.integer(8).map(Some),
            1 | 7 => self.take(1)?,
            3 => self.take(2)?,
            5 | 6 => self.take(4)?,
            11 | 12 => self.take(8)?,
            8 => self.string()?,
            9 if depth < MAX_ARRAY_NESTING => {
                let (item_type, count) = (self.integer(4)?, self.integer(8)?);
                for _ in 0..count {
                    self.value(item_type, depth + 1)?;
                }
                &[]
            }
            9 => return Err(format!("its metadata nest more than {MAX_ARRAY_NESTING} deep")),
            _ => return Err(format!("its metadata have the unknown type {ty}")),
        };
        Ok(None)
    }

    fn tensor(&mut self) -> Result<Stored, String> {
        let rank = self.integer(4)?;
        if rank > MAX_DIMENSIONS.into() {
            return Err(format!("it has {rank} dimensions, and the limit is {MAX_DIMENSIONS}"));
        }
        let mut shape = (0..rank).map(|_| self.integer(8)).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        let (number, offset) = (self.integer(4)?, self.integer(8)?);
        let Some(&(_, name, block, block_bytes)) =
            TYPES.iter().find(|ty| number == u64::from(ty.0))
        else {
            let kind = StoredKind::Other(format!("GGUF type {number}"));
            return Ok(Stored { shape, kind, offset, bytes: 0 });
        };
        let (&row, outer) = shape.split_last().unwrap_or((&1, &[]));
        let factors = [row.div_ceil(block), block_bytes];
        let bytes = outer.iter().chain(&factors).try_fold(1u64, |all, &n| all.checked_mul(n));
        let kind = match Elem::from_name(name) {
            Some(elem) => StoredKind::Dense(elem),
            None if block > 1 => StoredKind::Blocks(name),
            None => StoredKind::Other(name.into()),
        };
        Ok(Stored { shape, kind, offset, bytes: bytes.ok_or("its size overflows")? })
    }
}
