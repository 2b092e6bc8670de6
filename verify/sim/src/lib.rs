//! A checking simulator for the IR.
//!
//! A [`Program`] is a function decoded to flat steps over registers that hold a word for each
//! lane. Clusters run one after another, and within one a subgroup runs until it must wait.
//!
//! Every bit carries a *poison* bit, set where it is undefined. Poison flows through arithmetic,
//! and is a fault only in a global store, an address or a branch. Every access to shared or
//! written memory is checked against the earlier ones by vector clocks, so a race shows whichever
//! side happens to run first.

#[macro_use]
mod fault;
#[macro_use]
mod simd;

mod allocate;
mod arithmetic;
mod decode;
mod exec;
mod launch;
mod matrix;
mod memory;
mod order;
mod port;
mod program;
mod registers;

pub use fault::{Fault, FaultKind, Place};
pub use gemmc_ir::Rounding;
pub use launch::{Argument, Buffer, Launch, TensorMap};
pub use memory::Memory;
pub use program::Program;
