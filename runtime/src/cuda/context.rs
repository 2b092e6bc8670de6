//! A context, and the handles that are made in it.

use super::sys::{self, Handle};
use crate::transfers::{Known, RawStream, Transfers};
use crate::{Error, Result};
use std::any::Any;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::Arc;

/// Calls a driver function that gives its result through its first argument.
macro_rules! fetch {
    ($function:ident($($arg:expr),* $(,)?)) => {
        $crate::cuda::context::written(|out| $crate::cuda::sys::$function(out, $($arg),*))
    };
}

/// # Safety
/// `call` writes a valid value when it succeeds.
pub(super) unsafe fn written<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

/// Starts the driver, and gives the number of cards.
pub(super) fn start() -> Result<i32> {
    // SAFETY: neither takes a handle.
    let count = unsafe { sys::cuInit(0).and_then(|()| fetch!(cuDeviceGetCount())) };
    count.map_err(|error| match error {
        Error::Driver { .. } => Error::unavailable("cuda", error),
        _ => error,
    })
}

/// A context that stays alive as long as this does.
pub(super) struct Context {
    pub raw: Handle,
    /// The CUDA version that the driver supports, such as 12040.
    pub version: i32,
    device: i32,
    /// The caller's handle on it; `None` where it is the primary context, retained here.
    adopted: Option<Arc<dyn Any + Send + Sync>>,
    known: Known,
    transfers: Handle,
    event: Handle,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// The one that CUDA's runtime API uses, so that memory and streams made there work here.
    pub fn primary(device: i32) -> Result<Context> {
        // SAFETY: the driver checks the device, and the context is retained until the drop.
        unsafe { Context::new(fetch!(cuDevicePrimaryCtxRetain(device))?, device, None) }
    }

    /// # Safety
    /// `raw` is a context of `device`. `adopted` keeps it alive, or else it has been retained.
    pub unsafe fn new(
        raw: Handle,
        device: i32,
        adopted: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Result<Context> {
        let (known, transfers, event) = (Known::default(), null_mut(), null_mut());
        let mut new = Context { raw, version: 0, device, adopted, known, transfers, event };
        // SAFETY: the flags are the driver's, and the drop destroys what is made.
        unsafe {
            new.version = fetch!(cuDriverGetVersion())?;
            new.transfers =
                new.beside_captures(|| fetch!(cuStreamCreate(sys::STREAM_NON_BLOCKING)))?;
            new.event = new.beside_captures(|| fetch!(cuEventCreate(sys::EVENT_DISABLE_TIMING)))?;
        }
        Ok(new)
    }

    /// Runs `work` with this context current, and leaves the thread's as it was.
    pub fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is alive, and each push is matched by a pop.
        unsafe {
            if fetch!(cuCtxGetCurrent())? == self.raw {
                return work();
            }
            sys::cuCtxPushCurrent_v2(self.raw)?;
            let result = work();
            fetch!(cuCtxPopCurrent_v2())?;
            result
        }
    }

    /// [`Context::with`], for work that no graph depends on. Otherwise the driver would end any
    /// thread's capture at an allocation or a wait.
    pub fn beside_captures<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = sys::CAPTURE_RELAXED;
        // SAFETY: it swaps one number, and the second call puts the thread's own back.
        self.with(|| unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut mode)?;
            let result = work();
            sys::cuThreadExchangeStreamCaptureMode(&mut mode).and(result)
        })
    }

    /// Waits for what `work` enqueues on the stream that it is given.
    pub fn transfer(&self, work: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
        self.beside_captures(|| {
            // SAFETY: the stream lives as long as the context.
            work(self.transfers).and(unsafe { sys::cuStreamSynchronize(self.transfers) })
        })
    }

    /// [`Context::transfer`] after earlier work.
    pub fn transfer_in_order(&self, work: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
        self.transfer(|stream| self.follow_all().and_then(|()| work(stream)))
    }

    /// Waits for earlier work.
    pub fn wait(&self) -> Result<()> {
        self.transfer_in_order(|_| Ok(()))
    }
}

impl Transfers for Context {
    fn known(&self) -> &Known {
        &self.known
    }

    unsafe fn is_captured(&self, stream: RawStream) -> bool {
        let mut status = 0;
        // SAFETY: the caller's promise. It fails for the default stream while one that blocks is captured.
        unsafe { sys::cuStreamIsCapturing(stream, &mut status) }.is_err() || status != 0
    }

    unsafe fn record_event(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::cuEventRecord(self.event, stream) }
    }

    fn await_event(&self) -> Result<()> {
        // SAFETY: both live as long as the context.
        unsafe { sys::cuStreamWaitEvent(self.transfers, self.event, 0) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made in it has been dropped, and a primary one was retained once.
        unsafe {
            if !self.event.is_null() {
                let _ = self.with(|| sys::cuEventDestroy_v2(self.event));
            }
            if !self.transfers.is_null() {
                let _ = self.with(|| sys::cuStreamDestroy_v2(self.transfers));
            }
            if self.adopted.is_none() {
                let _ = sys::cuDevicePrimaryCtxRelease_v2(self.device);
            }
        }
    }
}

/// A handle that the driver made in a context, and that is destroyed on drop.
pub(super) struct Owned<T: Copy> {
    pub raw: T,
    pub context: Arc<Context>,
    destroy: unsafe fn(T) -> Result<()>,
    /// Launches in flight may be using it, and the driver does not promise to wait for them.
    waits: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Owned<T> {
    /// # Safety
    /// `raw` was made in `context`, has no other owner, and is what `destroy` takes.
    pub unsafe fn new(context: &Arc<Context>, raw: T, destroy: unsafe fn(T) -> Result<()>) -> Self {
        Owned { raw, context: context.clone(), destroy, waits: false }
    }

    /// Makes its drop wait for earlier work.
    pub fn used_by_launches(mut self) -> Self {
        self.waits = true;
        self
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.waits {
            let _ = self.context.wait();
        }
        // SAFETY: the promise made to `new`.
        let _ = self.context.beside_captures(|| unsafe { (self.destroy)(self.raw) });
    }
}
