//! Checkpoints: GGUF and safetensors files, in one piece or in shards. Tensors are mapped, not
//! copied, and metadata are kept whole, so that a file can be written again.
//!
//! ```no_run
//! let model = gemmc_checkpoint::TensorFile::open("model-00001-of-00003.gguf".as_ref())?;
//! let layers = model.index.metadata.integer("llama.block_count");
//! let (stored, bytes) = model.tensor("blk.0.attn_v.weight")?;
//! println!("{layers:?} layers; {} {:?} in {} bytes", stored.kind, stored.shape, bytes.len());
//! # Ok::<(), gemmc_checkpoint::Error>(())
//! ```

#![warn(missing_docs)]

mod draft;
mod file;
pub mod gguf;
mod metadata;
pub mod safetensors;
mod shards;

pub use draft::{Draft, Entry};
pub use file::TensorFile;
pub use gemmc_element::Elem;
pub use metadata::{Array, Metadata, Value};

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

/// Why a checkpoint or one of its tensors cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    fn reading(path: &Path, why: impl fmt::Display) -> Error {
        Error(format!("cannot read {}: {why}", path.display()))
    }
}

/// What a file says of one tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// Outermost first, in elements.
    pub shape: Vec<u64>,
    /// The type of its elements.
    pub kind: StoredKind,
    /// Its length, which is 0 where the type is unknown.
    pub bytes: u64,
    shard: usize,
    offset: u64,
    /// The bytes of a number that the file has only as text.
    parsed: Option<[u8; 4]>,
}

impl Stored {
    fn new(shape: Vec<u64>, kind: StoredKind, bytes: u64, offset: u64) -> Stored {
        Stored { shape, kind, bytes, shard: 0, offset, parsed: None }
    }
}

/// The type of a tensor's elements.
#[derive(Clone, Debug, PartialEq)]
pub enum StoredKind {
    /// One of gemmc's element types.
    Dense(Elem),
    /// Rows of blocks of the ggml type that has this name, in lower case.
    Blocks(&'static str),
    /// Another type of element, such as `i64`.
    Other(String),
    /// A GGUF type that is newer than this reader, or was withdrawn.
    Unknown(u32),
}

impl fmt::Display for StoredKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            StoredKind::Dense(elem) => elem.fmt(f),
            StoredKind::Blocks(name) => f.write_str(name),
            StoredKind::Other(name) => f.write_str(name),
            StoredKind::Unknown(number) => write!(f, "GGUF type {number}"),
        }
    }
}

/// One tensor to write: name, type, shape and contiguous bytes.
pub type Named<'t> = (&'t str, StoredKind, &'t [u64], &'t [u8]);

/// The headers of a checkpoint.
#[derive(Debug, Default)]
pub struct Index {
    /// By name. The `nested_offset` in the JSON of a bitsandbytes `quant_state` counts as one.
    pub tensors: BTreeMap<String, Stored>,
    /// Those of the first shard.
    pub metadata: Metadata,
    /// Whether it is GGUF, and not safetensors.
    pub is_gguf: bool,
}

impl Index {
    /// Reads the header of one file of either kind. The error says what is wrong with it.
    pub fn parse(file: &[u8]) -> Result<Index, String> {
        if file.starts_with(gguf::MAGIC) {
            gguf::read_header(file)
        } else if file.starts_with(b"version https://git-lfs") {
            Err("it is a Git LFS pointer; `git lfs pull` fetches the file itself".into())
        } else if file.starts_with(b"PK\x03\x04") {
            Err("it is a zip archive, as PyTorch and numpy write; save it as safetensors".into())
        } else {
            safetensors::read_header(file)
        }
    }

    /// The tensors in the order in which they are stored.
    pub fn in_order(&self) -> Vec<(&str, &Stored)> {
        let mut all = Vec::from_iter(self.tensors.iter().map(|(name, it)| (&name[..], it)));
        all.retain(|(_, stored)| stored.parsed.is_none());
        all.sort_by_key(|(_, stored)| (stored.shard, stored.offset));
        all
    }
}
