//! The epilogue of a warpgroup's accumulators: stored by TMA through shared memory, or straight
//! from registers where there are few.

pub mod broadcast;
pub mod deferred;
pub mod inputs;
pub mod scatter;
pub mod staging;
pub mod store;
