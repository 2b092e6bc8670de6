//! Memory as a driver names it.

mod traits;

#[cfg_attr(feature = "internals", visibility::make(pub))]
pub(crate) use traits::*;

/// A range of device memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    /// The API's buffer object, such as a `VkBuffer`, whose start is aligned to 256 bytes. It is 0
    /// where memory is named by its address.
    pub object: u64,
    /// Bytes from the start of `object`, or the address.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
}
