//! A repacked tensor in the host's memory, and the bytes in which it is cached.
//!
//! They are [`REPACKED_MAGIC`], the BLAKE3 hash of the rest, a header in postcard, and the buffers.

use crate::{Conversion, Direction, Layout};
use serde::{Deserialize, Serialize};

/// The first bytes of every cached tensor. The last is the version of what surrounds the buffers.
pub const REPACKED_MAGIC: &[u8; 8] = b"GEMMCRP1";

/// A tensor in a [`Layout`], in the host's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepackedBytes {
    /// The layout's name.
    pub layout: String,
    /// The layout's version.
    pub version: u32,
    /// The size of each of the parameter's dimensions.
    pub shape: Vec<u64>,
    /// The layout's buffers.
    pub buffers: Vec<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    layout: String,
    version: u32,
    shape: Vec<u64>,
    sizes: Vec<u64>,
}

/// Why a tensor cannot be converted on the host, or read back.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum RepackError {
    #[error("this is not a repacked tensor that this release can read")]
    NotRepacked,
    #[error("this repacked tensor is cut short or altered")]
    Damaged,
    #[error("this tensor is in layout `{}` version {}, not `{}` version {}", found.0, found.1, wanted.0, wanted.1)]
    Layout { found: (String, u32), wanted: (String, u32) },
    #[error("a shape needs at least two dimensions, each below 2^31, but this is {0:?}")]
    Shape(Vec<u64>),
    #[error("this shape takes buffers of {wanted:?} bytes, but they have {found:?}")]
    Sizes { found: Vec<u64>, wanted: Vec<u64> },
    #[error("there is no memory for a buffer of {0} bytes")]
    Memory(u64),
}

impl RepackedBytes {
    /// The bytes to cache.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (layout, version, shape) = (self.layout.clone(), self.version, self.shape.clone());
        let sizes = self.buffers.iter().map(|buffer| buffer.len() as u64).collect();
        let header = postcard::to_stdvec(&Header { layout, version, shape, sizes });
        let mut bytes = [&REPACKED_MAGIC[..], &[0; 32], &header.unwrap_or_default()].concat();
        self.buffers.iter().for_each(|buffer| bytes.extend_from_slice(buffer));
        let (hash, rest) = bytes[REPACKED_MAGIC.len()..].split_at_mut(32);
        hash.copy_from_slice(blake3::hash(rest).as_bytes());
        bytes
    }

    /// Refuses bytes that are cut short or altered.
    pub fn from_bytes(bytes: &[u8]) -> Result<RepackedBytes, RepackError> {
        let rest = bytes.strip_prefix(REPACKED_MAGIC).ok_or(RepackError::NotRepacked)?;
        let read = || {
            let (hash, rest) = rest.split_first_chunk::<32>()?;
            let (header, mut rest) =
                postcard::take_from_bytes(rest).ok().filter(|_| blake3::hash(rest) == *hash)?;
            let Header { layout, version, shape, sizes } = header;
            let take = |&size: &u64| Some(rest.split_off(..usize::try_from(size).ok()?)?.to_vec());
            let buffers = sizes.iter().map(take).collect::<Option<_>>()?;
            rest.is_empty().then_some(RepackedBytes { layout, version, shape, buffers })
        };
        read().ok_or(RepackError::Damaged)
    }
}

impl Layout {
    /// Converts a tensor's declared buffers on the host, into the bytes that `pack` would write.
    pub fn pack_bytes(
        &self,
        shape: &[u64],
        declared: &[&[u8]],
    ) -> Result<RepackedBytes, RepackError> {
        let buffers = self.conversion.convert(Direction::Pack, shape, declared)?;
        Ok(RepackedBytes {
            layout: self.name.clone(),
            version: self.version,
            shape: shape.to_vec(),
            buffers,
        })
    }

    /// The declared buffers that `repacked` was made from.
    pub fn unpack_bytes(&self, repacked: &RepackedBytes) -> Result<Vec<Vec<u8>>, RepackError> {
        let (found, wanted) =
            ((repacked.layout.clone(), repacked.version), (self.name.clone(), self.version));
        if found != wanted {
            return Err(RepackError::Layout { found, wanted });
        }
        let buffers: Vec<&[u8]> = repacked.buffers.iter().map(Vec::as_slice).collect();
        self.conversion.convert(Direction::Unpack, &repacked.shape, &buffers)
    }
}

impl Conversion {
    /// Sixteen hexadecimal digits that only an equal conversion shares.
    pub fn fingerprint(&self) -> String {
        blake3::hash(&postcard::to_stdvec(self).unwrap_or_default()).to_hex()[..16].into()
    }

    fn convert(
        &self,
        direction: Direction,
        shape: &[u64],
        from: &[&[u8]],
    ) -> Result<Vec<Vec<u8>>, RepackError> {
        let split = shape.split_last_chunk().filter(|_| shape.iter().all(|&size| size < 1 << 31));
        let (stack, &matrix) = split.ok_or_else(|| RepackError::Shape(shape.to_vec()))?;
        let matrices = stack.iter().fold(1u64, |count, &size| count.saturating_mul(size));
        let [read, written] = self.sizes(direction, matrix);
        let wanted: Vec<u64> = read.iter().map(|size| size.saturating_mul(matrices)).collect();
        let found: Vec<u64> = from.iter().map(|buffer| buffer.len() as u64).collect();
        if found != wanted {
            return Err(RepackError::Sizes { found, wanted });
        }
        let zeros = |size: &u64| {
            let (bytes, mut buffer) = (size.saturating_mul(matrices), Vec::new());
            buffer.try_reserve_exact(bytes as usize).map_err(|_| RepackError::Memory(bytes))?;
            buffer.resize(bytes as usize, 0);
            Ok(buffer)
        };
        let mut to = written.iter().map(zeros).collect::<Result<Vec<Vec<u8>>, _>>()?;
        let count = if to.iter().all(Vec::is_empty) { 0 } else { matrices };
        for index in 0..count {
            let part = |size: u64| (index * size) as usize..((index + 1) * size) as usize;
            let from: Vec<&[u8]> =
                from.iter().zip(&read).map(|(all, &size)| &all[part(size)]).collect();
            let parts = to.iter_mut().zip(&written).map(|(all, &size)| &mut all[part(size)]);
            self.apply(direction, matrix, &from, &mut parts.collect::<Vec<_>>())
                .ok_or(RepackError::Damaged)?;
        }
        Ok(to)
    }
}
