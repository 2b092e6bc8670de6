//! Inputs for any kernel, and the bounds within which its results must lie. Both follow from the
//! kernel's declaration: nothing here knows the compiler or a device.

pub mod data;
pub mod expected;
pub mod format;
pub mod roles;
