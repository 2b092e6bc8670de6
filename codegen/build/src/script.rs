//! Compiling from a Cargo build script.

use crate::tuning::Tuning;
use crate::{Cache, Compiler, Error, Observer, Result};
use gemmc_dsl::Program;
use std::path::{Path, PathBuf};
use std::{env, process};

/// Builds a `.gemm` file into `$OUT_DIR/<stem>.bundle`, where `gemmc::include_bundle!` finds it.
///
/// ```no_run
/// gemmc_build::Script::new("kernels.gemm").kernel("linear<q4_k>").target("ptx").run();
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is built until `run`"]
pub struct Script {
    file: PathBuf,
    kernels: Vec<String>,
    targets: Vec<String>,
}

struct CargoWarnings;

impl Observer for CargoWarnings {
    fn warning(&self, message: &str) {
        message.lines().for_each(|line| println!("cargo::warning={line}"));
    }
}

impl Script {
    /// `file` is relative to the crate's `Cargo.toml`.
    pub fn new(file: impl Into<PathBuf>) -> Script {
        Script { file: file.into(), kernels: Vec::new(), targets: Vec::new() }
    }

    /// Adds an instance, with any knobs. Without one, the file's default instances are built.
    pub fn kernel(mut self, instance: &str) -> Script {
        self.kernels.push(instance.into());
        self
    }

    /// Adds a target or an architecture. Without one, `ptx`, `spirv` and `msl` are built.
    /// `amdgpu` needs this crate's feature of that name.
    pub fn target(mut self, name: &str) -> Script {
        self.targets.push(name.into());
        self
    }

    /// Gives the bundle's path, or prints the errors and ends the build.
    pub fn run(self) -> PathBuf {
        self.build().unwrap_or_else(|error| {
            eprintln!("error: {}", error.to_string().trim_start_matches("error: "));
            process::exit(1)
        })
    }

    fn build(&self) -> Result<PathBuf> {
        let unset = || Error::Input("OUT_DIR is not set: `Script` runs in a build script".into());
        let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or_else(unset)?);
        let (program, tuning) = (Program::open(&self.file)?, Tuning::path_for(&self.file));
        let sources = program.sources().iter().map(|source| Path::new(&source.name));
        for path in sources.chain([&*tuning]).filter(|path| path.is_file()) {
            println!("cargo::rerun-if-changed={}", path.display());
        }
        let archs = match &self.targets[..] {
            [] => crate::architectures(&["ptx", "spirv", "msl"])?,
            named => crate::architectures(named)?,
        };
        let (tuning, cache) = (Tuning::load(&tuning, &CargoWarnings), Cache::at(&folder));
        let compiler = Compiler { tuning, cache, observer: &CargoWarnings, ..Compiler::default() };
        let kernels = crate::instances(&program, &self.kernels)?;
        let bundle = compiler.bundle(&program, &kernels, &archs)?;
        for slow in crate::slow_kernels(&kernels, &archs, &self.targets)? {
            CargoWarnings.warning(&slow.to_string());
        }
        let path = folder.join(self.file.file_name().unwrap_or_default()).with_extension("bundle");
        crate::write_file(&path, &compiler.encode(&bundle)?)?;
        Ok(path)
    }
}
