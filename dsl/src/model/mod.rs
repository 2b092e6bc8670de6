//! What checking produces: plain data with every name resolved and every parameter substituted.

mod dims;
mod expr;
mod format;
mod kernel;
mod part;
mod schedule;

pub use dims::*;
pub use expr::*;
pub use format::*;
pub use kernel::*;
pub use part::*;
pub use schedule::*;
