//! Derives the reading of any format from its declaration.
//!
//! [`Analysis`] finds `scale * code + offset` in a format's `value`. A [`Decoder`] then evaluates
//! the declaration symbolically at the coordinates that a thread owns. Those are affine, so each
//! field turns out to be a known slice of a loaded word, and the slices of several elements can be
//! moved into place together. What no rule covers is evaluated element by element.

mod analysis;
mod bits;
mod blocks;
mod codes;
mod cost;
mod evaluate;
mod halves;
mod integer;
mod lines;
mod matrix;
mod memory;
mod order;
mod packed;
#[cfg(test)]
mod tests;

pub use analysis::{Analysis, Code};
pub use blocks::Blocks;
pub use cost::{Unpacking, instructions_per_weight};
pub use evaluate::Decoder;
pub use halves::HalfFactors;
pub use lines::Lines;
pub use matrix::Matrix;
pub use memory::{Region, Tape};
pub use order::Packing;
pub use packed::half_pair;
