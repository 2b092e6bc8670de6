//! Why a bundle cannot be read or written.

use crate::{MAX_BYTES, VERSION};
use std::path::PathBuf;

/// Why a bundle cannot be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// The file cannot be read.
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: std::io::Error },
    /// It does not start as a bundle does.
    #[error("this is not a gemmc bundle")]
    NotABundle,
    /// A later release wrote it.
    #[error("this bundle has version {0}, but this release reads versions 1 to {VERSION}")]
    Version(u32),
    /// Its checksum is wrong.
    #[error("this bundle is cut short or altered: its checksum does not match")]
    Damaged,
    /// It is past [`MAX_BYTES`].
    #[error("a bundle, and each kernel in it, may have at most {MAX_BYTES} bytes")]
    TooLarge,
    /// Its parts do not fit together.
    #[error("malformed bundle: {0}")]
    Malformed(String),
    /// It holds something that this release does not know.
    #[error("this bundle is malformed, or needs a later release: {0}")]
    Unknown(String),
    /// It has no kernel of that name.
    #[error("this bundle has no kernel `{name}`; it has: {}", known.join(", "))]
    NoKernel { name: String, known: Vec<String> },
}
