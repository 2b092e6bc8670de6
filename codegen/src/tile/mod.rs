//! The tile layer: what every kernel is made of, as a library over [`gemmc_ir::Builder`].
//!
//! Only this layer knows which lane holds an element, or where in shared memory it lies. A kernel
//! picks the pieces and keeps control of their order.

pub mod atom;
pub mod banks;
pub mod epilogue;
pub mod feed;
pub mod graph;
pub mod layout;
pub mod mma;
pub mod operand;
pub mod pipeline;
pub mod prefetch;
pub mod prepass;
pub mod quantize;
pub mod scheduler;
pub mod shared;
#[cfg(test)]
mod tests;
pub mod thread;
