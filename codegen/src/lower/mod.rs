//! Builds the IR of a variant. The families share operand loading, epilogues and launches.

pub(crate) mod arranged;
pub mod epilogue;
pub(crate) mod gemv;
pub mod launch;
mod mma;
pub mod output;
pub mod prepass;
pub mod problem;
pub mod quantize;
pub mod reduce;
pub mod routing;
pub mod scratch;
pub mod source;
pub(crate) mod specialised;
pub(crate) mod streaming;
pub(crate) mod tiled;
pub(crate) mod workgroup;
