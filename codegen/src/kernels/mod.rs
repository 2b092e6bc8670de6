//! The kernel families. Each has a menu of tiles, and one kernel that is written in [`crate::tile`].

pub mod coopmat2;
pub mod gemv;
pub mod general;
pub mod mma_gemv;
pub mod multistage;
pub mod prepacked;
pub mod warp_specialised;
