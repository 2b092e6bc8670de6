//! Whole checkpoints, from GGUF or safetensors to either. Both files are mapped, so neither need
//! fit in memory.
//!
//! ```no_run
//! use gemmc_quantize::Program;
//! use gemmc_quantize::checkpoint::{Container, Quantizer, TensorFile};
//!
//! let (program, input) = (Program::from_text("")?, TensorFile::open("f16.gguf".as_ref())?);
//! let picks = &|name: &str| name.starts_with("blk.");
//! let quantizer = Quantizer { program: &program, input: &input, picks, importance: None };
//! let out = std::fs::File::create_new("q4_k.gguf")?;
//! let report = quantizer.write(&*program.format("q4_k")?, Container::Gguf, &out, &|_, _| ())?;
//! println!("{} were quantized, and {} kept", report.quantized.len(), report.kept.len());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod contents;
mod packed;
mod quantizer;
mod seal;

pub use gemmc_checkpoint::TensorFile;
pub use packed::{Packed, dequantize};
pub use quantizer::{Kept, Quantized, Quantizer, Report};
pub use seal::is_own;

use crate::{Error, Format, Program};
use gemmc_checkpoint::{StoredKind, gguf};
use std::cell::Cell;
use std::sync::{Arc, LazyLock};

/// A kind of file to write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Container {
    /// It takes only ggml's formats, and a GGUF input for its metadata.
    Gguf,
    /// A matrix in a format is a tensor `NAME.BUFFER` for each buffer.
    Safetensors,
}

/// Hears how many weights are done, and of how many.
pub type Progress<'p> = &'p dyn Fn(u64, u64);

/// Adds up the weights that are done, and keeps the files' pages from piling up.
struct Counter<'c> {
    input: &'c TensorFile,
    progress: Progress<'c>,
    calls: Cell<u64>,
    done: Cell<u64>,
    total: u64,
}

impl<'c> Counter<'c> {
    fn new(input: &'c TensorFile, progress: Progress<'c>, total: u64) -> Self {
        progress(0, total);
        Counter { input, progress, calls: Cell::new(0), done: Cell::new(0), total }
    }

    /// `release` frees the output's pages. That is done less often, since a batch of rows touches
    /// every page of a transposed buffer.
    fn add(&self, weights: u64, release: &dyn Fn()) {
        self.input.release();
        self.calls.update(|calls| calls + 1);
        if self.calls.get().is_multiple_of(8) {
            release();
        }
        self.done.update(|done| done + weights);
        (self.progress)(self.done.get(), self.total);
    }
}

fn standard_format(name: &str) -> Option<Arc<Format>> {
    static STANDARD: LazyLock<Option<Program>> = LazyLock::new(|| Program::from_text("").ok());
    STANDARD.as_ref()?.format(name).ok()
}

/// The GGUF type that has `format`'s declaration, under whatever name, and the length of its blocks.
pub fn gguf_type(format: &Format) -> Option<(StoredKind, u64)> {
    Program::standard_format_names().find_map(|name| {
        let (blocks, standard) = (gguf::blocks_named(name)?, standard_format(name)?);
        (Format { name: name.into(), ..format.clone() } == *standard).then_some(blocks)
    })
}

/// It saturates, and no file is as long as that.
fn product(sizes: &[u64]) -> u64 {
    sizes.iter().fold(1, |all, &size| all.saturating_mul(size))
}

/// How many matrices a tensor stacks, and their shape. A vector is one row.
fn matrices(shape: &[u64]) -> (u64, [u64; 2]) {
    match shape.split_last_chunk() {
        Some((stack, &matrix)) => (product(stack), matrix),
        None => (1, [1, product(shape)]),
    }
}

fn about(tensor: &str) -> impl Fn(Error) -> Error {
    move |why| Error(format!("tensor `{tensor}`: {why}"))
}
