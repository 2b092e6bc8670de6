//! What `gemm!` wants compiled. The `gemmc` program can fill the order as well as the macro can, and
//! is optimised, which Cargo's macros are not.

use crate::tuning::Tuning;
use crate::{COMPILER, Compiler, Error, Observer, Result, architectures, cache, slow_kernels};
use gemmc_dsl::{Diagnostics, Disk, Program, model::Kernel};
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};

/// Where a program's text is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Text {
    /// In this file, which may have a tuning file.
    File(PathBuf),
    /// In the macro's call.
    Inline(String),
}

impl Text {
    /// Reads and checks it.
    pub fn open(&self) -> Result<Program, Diagnostics> {
        match self {
            Text::File(path) => Program::open(path),
            Text::Inline(text) => Program::parse("gemm!", text, &mut Disk),
        }
    }

    fn tuning(&self, observer: &dyn Observer) -> Tuning {
        let Text::File(path) = self else { return Tuning::default() };
        Tuning::load(&Tuning::path_for(path), observer)
    }
}

/// One instance, for some architectures.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    /// The program that has it.
    pub text: Text,
    /// It names the instance, among others perhaps.
    pub spec: String,
    /// The names of the architectures.
    pub archs: Vec<String>,
    /// The targets that the user named, on each of which a slow kernel is worth a warning.
    pub named: Vec<String>,
    /// The architectures that keep their IR, which only the simulator reads.
    pub simulated: Vec<String>,
}

#[derive(Default)]
struct Warnings(Mutex<String>);

impl Observer for Warnings {
    fn warning(&self, message: &str) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *all += &format!("warning: gemm!: {message}\n").replace('\0', "");
    }
}

impl Order {
    /// A hash of all that decides what [`Order::fill`] gives, the compiler included.
    pub fn key(&self, program: &Program, kernel: &Kernel) -> String {
        let warnings = Warnings::default();
        let (source, tuning) = (program.source_of(&kernel.name), self.text.tuning(&warnings));
        let (asked, warnings) = ((&self.archs, &self.named, &self.simulated), warnings.0);
        let all = format!("{:?}", (COMPILER, kernel, source, tuning, warnings, asked));
        cache::hash(&[all.as_bytes()]).to_hex().to_string()
    }

    /// The text of any warnings, a zero, and the bundle.
    pub fn fill(&self, program: &Program, kernel: &Kernel) -> Result<Vec<u8>> {
        let (warnings, kernels) = (Warnings::default(), std::slice::from_ref(kernel));
        let (tuning, archs) = (self.text.tuning(&warnings), architectures(&self.archs)?);
        let compiler = Compiler { tuning, observer: &warnings, ..Compiler::default() };
        let slow = || slow_kernels(kernels, &archs, &self.named);
        let (bundle, slow) = rayon::join(|| compiler.bundle(program, kernels, &archs), slow);
        let mut bundle = bundle?;
        let builds = bundle.kernels.iter_mut().flat_map(|kernel| &mut kernel.builds);
        for build in builds.filter(|build| !self.simulated.contains(&build.arch)) {
            build.programs_mut(|_| true).for_each(|program| program.ir.clear());
        }
        let bundle = compiler.encode(&bundle)?;
        for slow in slow? {
            warnings.warning(&slow.to_string());
        }
        let warnings = warnings.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        Ok([warnings.as_bytes(), b"\0", &bundle].concat())
    }

    /// What the `gemmc` program that `command` runs makes of it, if that finds the same `key`.
    pub fn send(&self, key: &str, mut command: Command) -> Result<Vec<u8>, String> {
        let request = serde_json::to_vec(&(key, self)).map_err(|why| why.to_string())?;
        command.arg("embed").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().map_err(|why| format!("it cannot be run: {why}"))?;
        // A program that does not read it fails, and says why.
        let _ = child.stdin.take().map(|mut input| input.write_all(&request));
        let output = child.wait_with_output().map_err(|why| why.to_string())?;
        let filled = output.stdout.strip_prefix(key.as_bytes()).filter(|_| output.status.success());
        let why = || format!("it failed:\n{}", String::from_utf8_lossy(&output.stderr).trim_end());
        filled.map(Vec::from).ok_or_else(why)
    }

    /// The program's answer to [`Order::send`].
    pub fn receive(request: impl std::io::Read) -> Result<Vec<u8>> {
        let other = || Error::Input(format!("the order is not for this compiler, {COMPILER}"));
        let (key, order): (String, Order) =
            serde_json::from_reader(request).map_err(|_| other())?;
        let program = &order.text.open()?;
        let kernels = program.instances(&order.spec)?;
        let kernel = kernels.iter().find(|it| order.key(program, it) == key).ok_or_else(other)?;
        Ok([key.into_bytes(), order.fill(program, kernel)?].concat())
    }
}
