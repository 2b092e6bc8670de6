//! Tile schedulers: which block works on which tile, and on which part of K.

pub mod groups;
pub mod persistent;
pub mod ranges;
pub mod routing;
pub mod split_k;
pub mod stream_k;
pub mod work;
