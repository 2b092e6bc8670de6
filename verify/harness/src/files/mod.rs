//! Files of tensors: safetensors and GGUF.

mod gguf;

use crate::{Error, Result};
use gemmc_element::Elem;
use memmap2::Mmap;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const DTYPES: [(Dtype, Elem); 12] = [
    (Dtype::F32, Elem::F32),
    (Dtype::F16, Elem::F16),
    (Dtype::BF16, Elem::BF16),
    (Dtype::F8_E4M3, Elem::E4M3),
    (Dtype::F8_E5M2, Elem::E5M2),
    (Dtype::F8_E8M0, Elem::E8M0),
    (Dtype::U8, Elem::UInt(8)),
    (Dtype::I8, Elem::Int(8)),
    (Dtype::U16, Elem::UInt(16)),
    (Dtype::I16, Elem::Int(16)),
    (Dtype::U32, Elem::UInt(32)),
    (Dtype::I32, Elem::Int(32)),
];

/// What a file says of one tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    /// Outermost first, in elements.
    pub shape: Vec<u64>,
    pub kind: StoredKind,
    pub(crate) offset: u64,
    bytes: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum StoredKind {
    Dense(Elem),
    /// Rows of blocks, in the standard format of this name.
    Blocks(&'static str),
    /// A type that the language lacks.
    Other(String),
}

impl fmt::Display for StoredKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            StoredKind::Dense(elem) => elem.fmt(f),
            StoredKind::Blocks(name) => f.write_str(name),
            StoredKind::Other(name) => f.write_str(name),
        }
    }
}

/// The header of a safetensors or GGUF file.
#[derive(Debug, Default)]
pub struct Index {
    pub tensors: BTreeMap<String, Stored>,
    /// GGUF metadata that are unsigned integers.
    pub integers: BTreeMap<String, u64>,
    /// Those that are `f32`.
    pub floats: BTreeMap<String, f32>,
}

impl Index {
    /// Reads either kind of file. The error says what is wrong with it.
    pub fn parse(file: &[u8]) -> Result<Index, String> {
        if file.starts_with(gguf::MAGIC) {
            return gguf::read_header(file);
        }
        let (header_bytes, metadata) = SafeTensors::read_metadata(file)
            .map_err(|why| format!("it is neither GGUF nor valid safetensors ({why})"))?;
        let tensors = metadata.tensors().into_iter().map(|(name, info)| {
            let (start, end) = info.data_offsets;
            let kind = match DTYPES.iter().find(|(dtype, _)| *dtype == info.dtype) {
                Some(&(_, elem)) => StoredKind::Dense(elem),
                None => StoredKind::Other(info.dtype.to_string()),
            };
            let shape = info.shape.iter().map(|&size| size as u64).collect();
            let offset = (size_of::<u64>() + header_bytes + start) as u64;
            (name, Stored { shape, kind, offset, bytes: (end - start) as u64 })
        });
        Ok(Index { tensors: tensors.collect(), ..Index::default() })
    }
}

/// Whether `path` is a file whose first bytes are `magic`.
pub fn starts_with(path: &Path, magic: &[u8]) -> bool {
    let mut start = vec![0; magic.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == magic
}

/// Whether `path` is a GGUF file, or is named like one.
pub fn is_gguf(path: &Path) -> bool {
    starts_with(path, gguf::MAGIC) || path.extension().is_some_and(|extension| extension == "gguf")
}

/// An open safetensors or GGUF file.
pub struct TensorFile {
    path: PathBuf,
    map: Mmap,
    pub index: Index,
}

impl TensorFile {
    pub fn open(path: &Path) -> Result<TensorFile> {
        let fail = |why: String| Error::Input(format!("cannot read {}: {why}", path.display()));
        let file = File::open(path).map_err(|why| fail(why.to_string()))?;
        // SAFETY: the map is only read. As with every mapped model, it must not be rewritten in
        // place while it is open; our own writes replace files by renaming.
        let map = unsafe { Mmap::map(&file) }.map_err(|why| fail(why.to_string()))?;
        let index = Index::parse(&map).map_err(fail)?;
        Ok(TensorFile { path: path.into(), map, index })
    }

    /// A tensor's description and bytes.
    pub fn tensor(&self, name: &str) -> Result<(&Stored, &[u8])> {
        let path = self.path.display();
        let stored = self.index.tensors.get(name).ok_or_else(|| {
            let mut names: Vec<&str> = self.index.tensors.keys().map(String::as_str).collect();
            if names.len() > 12 {
                names.splice(12.., [".."]);
            }
            Error::Input(format!("{path} has no tensor `{name}`; it has [{}]", names.join(", ")))
        })?;
        let rest = usize::try_from(stored.offset).ok().and_then(|offset| self.map.get(offset..));
        let bytes = rest.and_then(|rest| rest.get(..usize::try_from(stored.bytes).ok()?));
        let truncated = || Error::Input(format!("{path} ends before its tensor `{name}` does"));
        Ok((stored, bytes.ok_or_else(truncated)?))
    }
}

/// One tensor to write: name, type, shape and contiguous bytes.
pub type Named<'t> = (&'t str, Elem, &'t [u64], &'t [u8]);

/// Writes a safetensors file, leaving any earlier one whole if it fails.
pub fn write_safetensors(path: &Path, tensors: &[Named<'_>]) -> Result<()> {
    let fail = |why: String| Error::Input(format!("cannot write {}: {why}", path.display()));
    let mut views = Vec::new();
    for &(name, elem, shape, bytes) in tensors {
        let known = DTYPES.iter().find(|(_, known)| *known == elem);
        let dtype = known.ok_or_else(|| fail(format!("safetensors has no type {elem}")))?.0;
        let shape = shape.iter().map(|&size| size as usize).collect();
        let view = TensorView::new(dtype, shape, bytes).map_err(|why| fail(why.to_string()))?;
        views.push((name, view));
    }
    let bytes = safetensors::serialize(views, None).map_err(|why| fail(why.to_string()))?;
    Ok(gemmc_build::write_file(path, &bytes)?)
}
