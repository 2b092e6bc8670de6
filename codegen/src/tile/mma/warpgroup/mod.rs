//! Products by warpgroups, on `wgmma` or `mma.sync`. B is a swizzled tile, as TMA brings it. A is
//! another such tile, or is decoded in registers from its packed bytes.

mod blocks;
pub mod decode;
pub mod gather;
pub mod mainloop;
pub mod multiply;
pub mod operands;
pub mod packed;
pub mod promote;
pub mod scales;
pub mod slices;
pub mod stages;
mod synchronous;
pub mod tiling;
pub mod trial;
pub mod unified;
pub mod wide;
