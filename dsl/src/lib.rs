//! The `.gemm` language. Text goes in; checked, fully instantiated kernels and formats come out.
//!
//! ```
//! let text = "kernel linear<W in [q8_0]>(x: f16[M, K], w: W[N, K]) -> f16[M, N] { dot(x, w) }";
//! let program = gemmc_dsl::Program::from_text(text)?;
//! assert_eq!(program.default_instances()[0].name, "linear<q8_0>");
//! assert_eq!(program.instance("linear<awq<64>>")?.dims, ["M", "K", "N"]);
//! # Ok::<(), gemmc_dsl::Diagnostics>(())
//! ```

mod check;
mod cut;
mod diagnostic;
pub mod limits;
pub mod model;
mod program;
pub mod reference;
mod source;
mod standard;
mod syntax;

pub use diagnostic::{Diagnostic, Diagnostics};
pub use program::Program;
pub use source::{Disk, Loader, Source};
