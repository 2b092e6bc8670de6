//! Drives the compiler: from a checked program to a bundle, on all cores, through a cache, with
//! a tuning file's winners compiled in. The `gemmc` program and the `gemm!` macro both call it.
//!
//! ```
//! let text = "kernel plain(a: f32[M, K], b: f32[K, N]) -> f32[M, N] { dot(a, b) }";
//! let program = gemmc_dsl::Program::from_text(text)?;
//! let archs = gemmc_build::architectures(&["sm_80"])?;
//! let compiler = gemmc_build::Compiler::default();
//! let bundle = compiler.bundle(&program, program.default_instances(), &archs)?;
//! assert_eq!(bundle.kernels[0].builds[0].arch, "sm_80");
//! # Ok::<(), gemmc_build::Error>(())
//! ```

#![warn(missing_docs)]

mod cache;
mod compiler;
mod native;
mod output;
mod preface;
mod progress;
mod replace;
mod script;
mod select;
pub mod tuning;

pub use cache::{COMPILER, Cache};
pub use compiler::{Compiler, programs_of};
pub use gemmc_codegen::Arch;
pub use output::{DistinctNames, file_name, write_programs};
pub use progress::{Observer, Stage};
pub use replace::{OutputFolder, is_same_file, require_replaceable, starts_with, write_file};
pub use script::Script;
pub use select::{VariantFilter, architectures, available_architectures, instances};

use std::io;
use std::path::{Path, PathBuf};

/// A result whose error is the compiler's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why nothing was built.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Mistakes in the source, rendered in rustc's style.
    #[error("{0}")]
    Source(#[from] gemmc_dsl::Diagnostics),
    /// A library or program that a target needs is absent. The text says how to get it.
    #[error("{0}")]
    MissingTool(String),
    /// A request that cannot be met.
    #[error("{0}")]
    Input(String),
    /// A file cannot be read or written.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// A verb, such as `read`.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// A bundle cannot be read or written.
    #[error("{0}")]
    Bundle(#[from] gemmc_bundle::Error),
}

impl Error {
    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { action, path: path.into(), cause }
    }
}
