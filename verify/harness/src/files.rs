//! The files of tensors that `gemmc run` reads and writes.

use crate::Result;
use gemmc_checkpoint::{StoredKind, safetensors};
use gemmc_element::Elem;
use std::path::Path;

pub use crate::fit::{Found, matrices_in};
pub use gemmc_checkpoint::TensorFile;

/// The metadata that mark a file as a launch's results, which the next launch may replace.
const MARK: (&str, &str) = ("producer", "gemmc run");

/// One tensor to write: name, type, shape and contiguous bytes.
pub type Named<'t> = (&'t str, Elem, &'t [u64], &'t [u8]);

/// Writes a safetensors file, leaving any earlier one whole if it fails.
pub fn write_safetensors(path: &Path, tensors: &[Named<'_>]) -> Result<()> {
    write(path, &[], tensors)
}

/// Like [`write_safetensors`], for a file that [`holds_results`] will know.
pub fn write_results(path: &Path, tensors: &[Named<'_>]) -> Result<()> {
    write(path, &[MARK], tensors)
}

/// Whether `path` has the mark, or nothing but a tensor `out`.
pub fn holds_results(path: &Path) -> bool {
    TensorFile::open(path).is_ok_and(|TensorFile { index, .. }| {
        index.metadata.text(MARK.0) == Some(MARK.1)
            || !index.is_gguf && index.metadata.0.is_empty() && index.tensors.keys().eq(["out"])
    })
}

fn write(path: &Path, metadata: &[(&str, &str)], tensors: &[Named<'_>]) -> Result<()> {
    let stored =
        tensors.iter().map(|&(name, elem, shape, it)| (name, StoredKind::Dense(elem), shape, it));
    let bytes = safetensors::encode(metadata, &Vec::from_iter(stored))?;
    Ok(gemmc_build::write_file(path, &bytes)?)
}
