//! The C library. `include/gemmc.h` documents each function, and what its caller must ensure.
//!
//! Handles cross the boundary as `Option<&T>` and `Option<Box<T>>`, so a null one is an error.

#![allow(clippy::missing_safety_doc, reason = "the header states each contract")]

mod boundary;
mod device;
mod kernel;
mod signature;
#[cfg(feature = "vulkan")]
mod vulkan;

pub use boundary::{Status, gemmc_last_error};
pub use device::*;
pub use kernel::*;
pub use signature::*;
#[cfg(feature = "vulkan")]
pub use vulkan::*;

/// `GEMMC_API_VERSION` of the header. It rises with each release that adds to that.
#[unsafe(no_mangle)]
pub extern "C" fn gemmc_api_version() -> u32 {
    2
}
