//! From accumulators to the result: one driver, and the ways in which a tile's elements reach it.

pub mod driver;
pub mod evaluate;
pub mod reduce;
pub mod staged;
pub mod warpgroup;
