//! What `quantize` and `dequantize` share: their files, and the choice of tensors.

use crate::console::Console;
use gemmc_build::{LargeFile, Observer, matches};
use gemmc_dsl::Program;
use gemmc_harness::{Error, Result};
use gemmc_quantize::checkpoint::{Container, TensorFile, is_own};
use std::fs::File;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct WeightArgs {
    /// The .gemm file, which a standard format does not need
    file: Option<PathBuf>,
    /// A GGUF or safetensors file, any of its shards, or their folder
    #[arg(long, value_name = "FILE")]
    input: PathBuf,
    /// Only tensors of this name, in which * stands for any text; may be repeated
    #[arg(long = "tensor", value_name = "NAME")]
    tensors: Vec<String>,
    /// Keep tensors of this name as they are; may be repeated
    #[arg(long = "keep", value_name = "NAME")]
    kept: Vec<String>,
    /// One JSON line for each tensor
    #[arg(long)]
    pub json: bool,
}

/// The open files.
pub struct Weights<'w> {
    args: &'w WeightArgs,
    pub program: Program,
    pub input: TensorFile,
}

impl WeightArgs {
    pub fn open(&self) -> Result<Weights<'_>> {
        let program = self.file.as_deref().map_or_else(|| Program::from_text(""), Program::open);
        let program = program.map_err(gemmc_build::Error::from)?;
        let input = TensorFile::open(&self.input)?;
        // A mistyped pattern would otherwise show only as a worse model, or a larger one.
        for pattern in self.tensors.iter().chain(&self.kept) {
            let mut patterns = ["", ".*", "_*"].map(|end| format!("{pattern}{end}")).into_iter();
            if !patterns.any(|it| input.index.tensors.keys().any(|name| matches(&it, name))) {
                input.stored(pattern)?;
            }
        }
        Ok(Weights { args: self, program, input })
    }
}

impl Weights<'_> {
    pub fn picks(&self, name: &str) -> bool {
        let is_among = |patterns: &[String]| patterns.iter().any(|it| matches(it, name));
        (self.args.tensors.is_empty() || is_among(&self.args.tensors)) && !is_among(&self.args.kept)
    }

    /// The kind that the name of `output` says, or else the input's.
    pub fn container(&self, output: &Path) -> Container {
        let ends = |with: &str| output.extension().is_some_and(|it| it.eq_ignore_ascii_case(with));
        match ends("gguf") || self.input.index.is_gguf && !ends("safetensors") {
            true => Container::Gguf,
            false => Container::Safetensors,
        }
    }

    /// Has `work` fill a new file, which then becomes `output`. `also_read` is another input.
    pub fn write<T>(
        &self,
        output: &Path,
        also_read: Option<&TensorFile>,
        work: impl FnOnce(&File) -> gemmc_quantize::Result<T>,
    ) -> Result<T> {
        let sources = self.program.sources().iter().map(|source| Path::new(&source.name));
        let tensors = [&self.input].into_iter().chain(also_read).flat_map(TensorFile::paths);
        let inputs = Vec::from_iter(sources.chain(tensors));
        let large = LargeFile::create(output, &inputs, "a checkpoint as gemmc left it", is_own)?;
        let outcome = work(&large.file).map_err(refusal)?;
        large.finish()?;
        Ok(outcome)
    }
}

pub fn refusal(why: gemmc_quantize::Error) -> Error {
    Error::Input(why.to_string())
}

pub fn progress(console: &Console) -> impl Fn(u64, u64) {
    |done, total| {
        let [done, total] = [done, total].map(|it| it.div_ceil(1_000_000) as usize);
        console.progress("M weights", done, total);
    }
}

pub fn shape_text(shape: &[u64]) -> String {
    Vec::from_iter(shape.iter().map(u64::to_string)).join("x")
}

/// Prints rows in aligned columns, of which those that `is_number` names are set to the right.
pub fn print_table(console: &Console, rows: &[Vec<String>], is_number: impl Fn(usize) -> bool) {
    let width = |column: usize| {
        rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0)
    };
    let widths = Vec::from_iter((0..rows.first().map_or(0, Vec::len)).map(width));
    for row in rows {
        let cells = row.iter().zip(&widths).enumerate().map(|(column, (cell, &width))| {
            // A tensor's name may hold anything, and must not drive the terminal.
            let cell = cell.replace(char::is_control, "?");
            if is_number(column) { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        console.print(Vec::from_iter(cells).join("  ").trim_end());
    }
}
