//! Turns a checked kernel into variants: [`plan`] picks and lowers them, and [`emit()`] prints one
//! program for its target. Nothing here touches a file or a device, or knows a format by name.

mod bindings;
pub mod cost;
pub mod decode;
pub mod emit;
mod error;
pub mod explain;
pub mod fuse;
mod index;
mod kernels;
pub mod layer;
pub mod lower;
pub mod math;
mod plan;
pub mod repack;
mod sections;
mod signature;
pub mod slowness;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
pub mod tile;

pub use emit::emit;
pub use error::Error;
pub use gemmc_arch::{self as arch, Arch, Target};
pub use plan::{FAMILY_COUNT, Options, Space, plan, plan_named, plan_picked};
pub use signature::signature;
