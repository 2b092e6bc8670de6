//! Loading a vendor's library at run time.

use libloading::Library;
use std::error::Error;
use std::ffi::OsStr;

/// The first that loads. It stays loaded, since drivers start threads of their own.
///
/// The error is the loader's own: for a library that is there but unusable, if there is one.
pub(crate) fn open(names: &[impl AsRef<OsStr>]) -> Result<&'static Library, String> {
    let mut errors = Vec::new();
    for name in names.iter().map(AsRef::as_ref) {
        // SAFETY: a driver's initialisers only set up its own state.
        match unsafe { Library::new(name) } {
            Ok(library) => return Ok(Box::leak(Box::new(library))),
            Err(error) => errors.push((name.display().to_string(), cause(&error))),
        }
    }
    let is_absent =
        |(name, why): &(String, String)| why.starts_with(&format!("{name}: cannot open"));
    let (name, why) = errors.into_iter().min_by_key(is_absent).unwrap_or_default();
    Err(if why.contains(&name) { why } else { format!("{name}: {why}") })
}

/// What the system said. `libloading`'s own message only names the call.
pub(crate) fn cause(error: &libloading::Error) -> String {
    error.source().map_or_else(|| error.to_string(), ToString::to_string)
}
