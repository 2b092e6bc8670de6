//! Finding the driver, calling it, and making a context current.

use crate::{Error, Result};
use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUresult};
use libloading::Library;
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Arc, OnceLock};

/// CUDA 12.0, the first with every function that is called here.
const OLDEST_VERSION: i32 = 12000;

/// Calls a driver function, and names it in the error.
macro_rules! call {
    ($function:ident($($arg:expr),* $(,)?)) => {
        $crate::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($arg),*))
    };
}

/// Calls a driver function that gives its result through its first argument.
macro_rules! fetch {
    ($function:ident($($arg:expr),* $(,)?)) => {
        $crate::cuda::driver::written(|out| call!($function(out, $($arg),*)))
    };
}

pub(super) fn check(call: &'static str, result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        failure => Err(Error::driver(call, describe(failure))),
    }
}

fn describe(failure: CUresult) -> String {
    let mut text = ptr::null();
    // SAFETY: on success the driver gives a static C string.
    let text = unsafe {
        let known = sys::cuGetErrorString(failure, &mut text) == CUresult::CUDA_SUCCESS;
        if known { CStr::from_ptr(text) } else { c"no description" }
    };
    format!("{} ({failure:?})", text.to_string_lossy())
}

/// # Safety
/// `call` writes a valid value when it succeeds.
pub(super) unsafe fn written<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

type ElapsedTime = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult;
type LaunchKernel = unsafe extern "C" fn(
    *const sys::CUlaunchConfig,
    sys::CUfunction,
    *const *const c_void,
    *const *const c_void,
) -> CUresult;
type EncodeTiled = unsafe extern "C" fn(
    *mut sys::CUtensorMap,
    sys::CUtensorMapDataType,
    u32,
    *mut c_void,
    *const u64,
    *const u64,
    *const u32,
    *const u32,
    sys::CUtensorMapInterleave,
    sys::CUtensorMapSwizzle,
    sys::CUtensorMapL2promotion,
    sys::CUtensorMapFloatOOBfill,
) -> CUresult;

/// An initialised driver that is new enough.
pub(super) struct Driver {
    /// `12.4`, as the CUDA version that it supports.
    pub version: String,
    /// The same as a number: 12040.
    pub number: i32,
    /// cudarc offers this under one of two names, by the toolkit that it was built beside.
    pub elapsed_time: ElapsedTime,
    /// cudarc would look these two up, and allocate, during the first launch.
    pub launch_kernel: LaunchKernel,
    pub encode_tiled: EncodeTiled,
    _library: Library,
}

impl Driver {
    /// cudarc panics where the library or a function is missing, so this comes before any call.
    pub fn get() -> Result<&'static Driver> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        let driver = DRIVER.get_or_init(Driver::load).as_ref();
        driver.map_err(|reason| Error::unavailable("cuda", reason))
    }

    fn load() -> Result<Driver, String> {
        let names: &[_] =
            if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so", "libcuda.so.1"] };
        // SAFETY: this is the library that cudarc loads, and its functions have cuda.h's types.
        unsafe {
            let library = names.iter().find_map(|name| Library::new(*name).ok());
            let missing =
                || format!("NVIDIA's driver library ({}) was not found", names.join(", "));
            let library = library.ok_or_else(missing)?;
            call!(cuInit(0)).map_err(|why| why.to_string())?;
            let number = fetch!(cuDriverGetVersion()).map_err(|why| why.to_string())?;
            let version = format!("{}.{}", number / 1000, number % 1000 / 10);
            if number < OLDEST_VERSION {
                return Err(format!("the driver supports CUDA {version}, but 12.0 is needed"));
            }
            let absent = |why: libloading::Error| why.to_string();
            Ok(Driver {
                version,
                number,
                elapsed_time: *library.get("cuEventElapsedTime").map_err(absent)?,
                launch_kernel: *library.get("cuLaunchKernelEx").map_err(absent)?,
                encode_tiled: *library.get("cuTensorMapEncodeTiled").map_err(absent)?,
                _library: library,
            })
        }
    }
}

/// A context that stays alive as long as this does.
pub(super) struct Context {
    pub raw: sys::CUcontext,
    pub device: sys::CUdevice,
    /// The caller's handle on it; `None` where it is the primary context, retained here.
    adopted: Option<Arc<CudaContext>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// The one that CUDA's runtime API uses, so that memory and streams made there work here.
    pub fn primary(ordinal: i32) -> Result<Context> {
        Driver::get()?;
        // SAFETY: the driver is loaded, and checks the ordinal.
        unsafe {
            let count = fetch!(cuDeviceGetCount())?;
            if ordinal >= count {
                let reason = format!("there is no card {ordinal}: the driver sees {count}");
                return Err(Error::unavailable("cuda", reason));
            }
            let device = fetch!(cuDeviceGet(ordinal))?;
            Ok(Context { raw: fetch!(cuDevicePrimaryCtxRetain(device))?, device, adopted: None })
        }
    }

    pub fn adopt(context: &Arc<CudaContext>) -> Result<Context> {
        Driver::get()?;
        Ok(Context {
            raw: context.cu_ctx(),
            device: context.cu_device(),
            adopted: Some(context.clone()),
        })
    }

    /// Runs `work` with this context current, and leaves the thread's as it was.
    pub fn with<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is alive, and each push is matched by a pop.
        unsafe {
            if fetch!(cuCtxGetCurrent())? == self.raw {
                return work();
            }
            call!(cuCtxPushCurrent_v2(self.raw))?;
            let result = work();
            fetch!(cuCtxPopCurrent_v2())?;
            result
        }
    }

    /// Runs `work` once every stream of the context is idle.
    pub fn when_idle<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.with(|| self.wait().and_then(|()| work()))
    }

    /// Waits for every stream. The context is current.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        unsafe { call!(cuCtxSynchronize()) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.adopted.is_none() {
            // SAFETY: it was retained once, and all that was made in it has been dropped.
            let _ = unsafe { call!(cuDevicePrimaryCtxRelease_v2(self.device)) };
        }
    }
}

/// A handle that the driver made in a context, and that is destroyed on drop.
pub(super) struct Owned<T: Copy> {
    pub raw: T,
    pub context: Arc<Context>,
    destroy: unsafe fn(T) -> CUresult,
    /// Launches in flight may be using it, and the driver would not wait for them.
    waits: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Owned<T> {
    /// # Safety
    /// `raw` was made in `context`, has no other owner, and is what `destroy` takes.
    pub unsafe fn new(context: &Arc<Context>, raw: T, destroy: unsafe fn(T) -> CUresult) -> Self {
        Owned { raw, context: context.clone(), destroy, waits: false }
    }

    /// Makes its drop wait for the context's launches.
    pub fn used_by_launches(mut self) -> Self {
        self.waits = true;
        self
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        let _ = self.context.with(|| {
            if self.waits {
                let _ = self.context.wait();
            }
            // SAFETY: the promise made to `new`.
            check("destroying a handle", unsafe { (self.destroy)(self.raw) })
        });
    }
}
