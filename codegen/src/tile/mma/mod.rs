//! The ways in which a block's threads share the products of one tile.

pub mod block;
pub mod simt;
pub mod skinny;
pub mod warpgroup;
pub mod workgroup;
