//! How a transfer comes after earlier work, on CUDA and HIP.
//!
//! Waiting for the whole device would ruin any graph that a thread is capturing. So transfers have
//! a stream of their own, which waits by an event for each stream that the device knows.

use crate::Result;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// A stream's handle. Null is the default stream, which waits for every stream that blocks.
pub(crate) type RawStream = *mut c_void;

/// The device's own stream, and those that it has adopted.
#[derive(Default)]
pub(crate) struct Known(Mutex<Vec<RawStream>>);

// SAFETY: a stream may be used from any thread.
unsafe impl Send for Known {}
// SAFETY: as above.
unsafe impl Sync for Known {}

impl Known {
    /// It also keeps other threads from the event.
    fn lock(&self) -> MutexGuard<'_, Vec<RawStream>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A driver's side of it. The device is current in every call.
pub(crate) trait Transfers {
    fn known(&self) -> &Known;

    /// Whether work on it would be captured, or would clash with a capture.
    ///
    /// # Safety
    /// It is a live stream of the device.
    unsafe fn is_captured(&self, stream: RawStream) -> bool;

    /// # Safety
    /// As for `is_captured`.
    unsafe fn record_event(&self, stream: RawStream) -> Result<()>;

    /// Makes the stream of transfers wait for the event.
    fn await_event(&self) -> Result<()>;

    /// # Safety
    /// It is a stream of the device, and lives until it is given to `forget`.
    unsafe fn watch(&self, stream: RawStream) {
        self.known().lock().push(stream);
    }

    /// Later transfers still come after what it holds now.
    fn forget(&self, stream: RawStream) -> Result<()> {
        let mut known = self.known().lock();
        let Some(index) = known.iter().position(|&it| it == stream) else { return Ok(()) };
        // SAFETY: the promise made to `watch`.
        unsafe { follow(self, known.swap_remove(index)) }
    }

    /// Makes the next transfer come after all that the known streams and the default one hold.
    fn follow_all(&self) -> Result<()> {
        let known = self.known().lock();
        let mut streams = known.iter().copied().chain([std::ptr::null_mut()]);
        // SAFETY: the promise made to `watch`.
        streams.try_for_each(|stream| unsafe { follow(self, stream) })
    }
}

/// # Safety
/// `stream` is a live stream of the device.
unsafe fn follow(driver: &(impl Transfers + ?Sized), stream: RawStream) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        if driver.is_captured(stream) {
            return Ok(());
        }
        driver.record_event(stream)?;
        // If a capture has begun meanwhile, waiting would draw the transfers into it.
        if driver.is_captured(stream) { Ok(()) } else { driver.await_event() }
    }
}
