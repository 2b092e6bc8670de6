//! Tests, times and tunes gemmc kernels. The `gemmc` program is a thin shell around it.
//!
//! ```
//! use gemmc_harness::{NamedDevice, Subject, tester};
//!
//! let text = "kernel plain(a: f32[M, K], b: f32[K, N]) -> f32[M, N] { dot(a, b) }";
//! let program = gemmc_dsl::Program::from_text(text)?;
//! let kernels = [program.instance("plain")?.into()];
//! let devices = [NamedDevice::open("sim:sm_80")?];
//! let all = |_: &_, chooser: &gemmc_runtime::Chooser| Ok((0..chooser.build.variants.len()).collect());
//! let subjects = Subject::compile(&Default::default(), &program, &kernels, &devices, &all)?;
//! let report = tester::test(&subjects, &Default::default(), &());
//! assert!(report.cases > 0 && report.failures.is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

pub mod bench;
mod dims;
pub mod files;
mod fit;
pub mod model;
pub mod mutation;
pub mod report;
pub mod run;
mod staged;
pub mod stress;
mod subject;
pub mod tester;
pub mod tuner;
mod watchdog;

pub use dims::{DimList, Sizes};
pub use gemmc_oracle::{data, expected as oracle};
pub use roles::Extents;
pub use subject::{NamedDevice, Select, Subject, is_emulated};

use gemmc_oracle::{format, roles};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Something that the user gave cannot be used. The text says why.
    #[error("{0}")]
    Input(String),
    #[error("{0}")]
    Build(#[from] gemmc_build::Error),
    #[error("{0}")]
    Runtime(#[from] gemmc_runtime::Error),
    #[error("{0}")]
    Checkpoint(#[from] gemmc_checkpoint::Error),
}
