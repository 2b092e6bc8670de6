//! A thread-level intermediate representation for GPU programs, with structured control flow.
//!
//! A [`Function`] is what every thread of every block runs. Instructions define SSA [`Value`]s,
//! which are visible in the rest of their block and the blocks nested in it. Whatever must leave
//! a block or survive an iteration goes through a mutable [`Var`].
//!
//! Registers are scalars of four [`Type`]s. Narrower numbers travel packed in a word, lowest lane
//! in the lowest bits. Memory is addressed in bytes: a buffer parameter and an offset, or an
//! offset into the block's one shared array.

mod builder;
mod expand;
mod fold;
mod fragment;
mod function;
mod hopper;
mod merge;
mod nest;
mod numbering;
mod op;
mod optimize;
mod print;
mod rebuild;
mod serial;
mod tile;
mod verify;

pub use builder::{Builder, Operand};
pub use expand::{expand, expand_some};
pub use fold::evaluate;
pub use fragment::*;
pub use function::*;
pub use gemmc_arch::{MatrixUnit, Rounding};
pub use hopper::*;
pub use merge::side_by_side;
pub use nest::nest_buffer;
pub use op::*;
pub use serial::ReadError;
pub use tile::{TileOp, callback_of, emulate_tiles, has_tiles};
pub use verify::{Invalid, MAX_NESTING, verify};
