//! Products by warpgroups, whose B is a swizzled tile that TMA brought. A is another such tile, or
//! is decoded in registers from its packed bytes.

pub mod decode;
pub mod multiply;
pub mod operands;
pub mod packed;
pub mod promote;
pub mod stages;
pub mod tiling;
pub mod wide;
