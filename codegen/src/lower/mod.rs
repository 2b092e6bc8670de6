//! What the lowering of every variant starts from: a kernel as matrix products, where each operand's
//! bytes lie, and the launches and workspace under construction.

pub mod launch;
pub mod problem;
pub mod scratch;
pub mod source;
