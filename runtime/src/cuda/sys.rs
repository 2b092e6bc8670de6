//! The part of `cuda.h` that is used, as CUDA 12.0 has it, from a library loaded at run time.
//! Nothing looks for a toolkit when gemmc is built.

#![allow(non_snake_case)]

use crate::{Error, Result};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

/// A context, stream, event, graph, library, module or function.
pub type Handle = *mut c_void;
pub type Address = u64;

/// CUDA 12.0, the first with every function that is called here.
const OLDEST_VERSION: c_int = 12000;

/// The driver installs `libcuda.so.1`. A toolkit's `libcuda.so` may be a stub that only links.
const LIBRARIES: &[&str] =
    if cfg!(windows) { &["nvcuda.dll"] } else { &["libcuda.so.1", "libcuda.so"] };

// `CUdevice_attribute`.
pub const MAX_THREADS_PER_BLOCK: c_int = 1;
pub const MAX_GRID_DIM_X: c_int = 5;
pub const MULTIPROCESSOR_COUNT: c_int = 16;
pub const MEMORY_CLOCK_RATE: c_int = 36;
pub const GLOBAL_MEMORY_BUS_WIDTH: c_int = 37;
pub const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub const COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;

// `CUfunction_attribute`.
pub const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
pub const PREFERRED_SHARED_MEMORY_CARVEOUT: c_int = 9;

// `CUjit_option`.
pub const ERROR_LOG_BUFFER: c_int = 5;
pub const ERROR_LOG_BUFFER_SIZE_BYTES: c_int = 6;

// `CUlaunchAttributeID`.
pub const CLUSTER_DIMENSION: c_int = 4;
pub const PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;

// `CUstreamCaptureMode`.
pub const CAPTURE_THREAD_LOCAL: c_int = 1;
pub const CAPTURE_RELAXED: c_int = 2;

// `CUstreamCaptureStatus`.
#[cfg(feature = "internals")]
pub const CAPTURE_ACTIVE: c_int = 1;

pub const STREAM_DEFAULT: c_uint = 0;
pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
pub const L2_PROMOTION_128B: c_int = 2;

#[derive(Clone, Copy)]
#[repr(C, align(128))]
pub struct TensorMap([u64; 16]);

#[repr(C, align(8))]
pub struct LaunchAttribute {
    id: c_int,
    padding: c_int,
    value: [c_uint; 16],
}

impl LaunchAttribute {
    pub fn new(id: c_int, first: &[c_uint]) -> LaunchAttribute {
        let value = std::array::from_fn(|index| first.get(index).copied().unwrap_or(0));
        LaunchAttribute { id, padding: 0, value }
    }
}

#[repr(C)]
pub struct LaunchConfig {
    pub grid: [c_uint; 3],
    pub block: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: Handle,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

type Describe = unsafe extern "system" fn(c_int, *mut *const c_char) -> c_int;

macro_rules! functions {
    ($($name:ident($($arg:ident: $ty:ty),*);)*) => {
        struct Functions {
            $($name: unsafe extern "system" fn($($ty),*) -> c_int,)*
            describe: [Describe; 2],
        }

        impl Functions {
            fn find(library: &'static Library) -> Result<Functions, libloading::Error> {
                // SAFETY: these are the header's signatures, and the library stays loaded.
                unsafe {
                    let describe = [*library.get("cuGetErrorString")?, *library.get("cuGetErrorName")?];
                    Ok(Functions { $($name: *library.get(stringify!($name))?,)* describe })
                }
            }
        }

        $(
            #[allow(clippy::too_many_arguments)]
            pub unsafe fn $name($($arg: $ty),*) -> Result<()> {
                let functions = functions()?;
                // SAFETY: the caller keeps the function's contract.
                functions.check(stringify!($name), unsafe { (functions.$name)($($arg),*) })
            }
        )*
    };
}

functions! {
    cuInit(flags: c_uint);
    cuDriverGetVersion(version: *mut c_int);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut c_int, ordinal: c_int);
    cuDeviceGetName(name: *mut u8, length: c_int, device: c_int);
    cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int);
    cuDevicePrimaryCtxRetain(context: *mut Handle, device: c_int);
    cuDevicePrimaryCtxRelease_v2(device: c_int);
    cuCtxGetCurrent(context: *mut Handle);
    cuCtxPushCurrent_v2(context: Handle);
    cuCtxPopCurrent_v2(context: *mut Handle);
    cuThreadExchangeStreamCaptureMode(mode: *mut c_int);
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    cuMemAlloc_v2(address: *mut Address, bytes: usize);
    cuMemFree_v2(address: Address);
    cuMemsetD8Async(to: Address, value: u8, bytes: usize, stream: Handle);
    cuMemcpyHtoDAsync_v2(to: Address, from: *const u8, bytes: usize, stream: Handle);
    cuMemcpyDtoHAsync_v2(to: *mut u8, from: Address, bytes: usize, stream: Handle);
    cuMemcpyDtoDAsync_v2(to: Address, from: Address, bytes: usize, stream: Handle);
    cuLibraryLoadData(
        library: *mut Handle, image: *const u8, options: *mut c_int, values: *mut *mut c_void, count: c_uint,
        library_options: *const c_int, library_values: *const *mut c_void, library_count: c_uint
    );
    cuLibraryGetModule(module: *mut Handle, library: Handle);
    cuLibraryUnload(library: Handle);
    cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const u8);
    cuFuncSetAttribute(function: Handle, attribute: c_int, value: c_int);
    cuTensorMapEncodeTiled(
        map: *mut TensorMap, elem: c_int, rank: c_uint, address: *mut c_void, extents: *const u64,
        strides: *const u64, tile: *const u32, steps: *const u32, interleave: c_int, swizzle: c_int,
        promotion: c_int, fill: c_int
    );
    cuLaunchKernelEx(
        config: *const LaunchConfig, function: Handle, params: *const *const c_void, extra: *const c_void
    );
    cuStreamCreate(stream: *mut Handle, flags: c_uint);
    cuStreamDestroy_v2(stream: Handle);
    cuStreamSynchronize(stream: Handle);
    cuStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    cuStreamIsCapturing(stream: Handle, status: *mut c_int);
    cuStreamGetCaptureInfo_v2(
        stream: Handle, status: *mut c_int, id: *mut u64, graph: *mut Handle, nodes: *mut *const Handle,
        count: *mut usize
    );
    cuStreamBeginCapture_v2(stream: Handle, mode: c_int);
    cuStreamEndCapture(stream: Handle, graph: *mut Handle);
    cuGraphInstantiateWithFlags(executable: *mut Handle, graph: Handle, flags: u64);
    cuGraphUpload(executable: Handle, stream: Handle);
    cuGraphLaunch(executable: Handle, stream: Handle);
    cuGraphExecDestroy(executable: Handle);
    cuGraphDestroy(graph: Handle);
    cuEventCreate(event: *mut Handle, flags: c_uint);
    cuEventRecord(event: Handle, stream: Handle);
    cuEventSynchronize(event: Handle);
    cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle);
    cuEventDestroy_v2(event: Handle);
}

/// `12.4` for 12040.
pub fn version_text(version: c_int) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn functions() -> Result<&'static Functions> {
    static LOADED: OnceLock<Result<Functions, String>> = OnceLock::new();
    LOADED.get_or_init(load).as_ref().map_err(|reason| Error::unavailable("cuda", reason))
}

fn load() -> Result<Functions, String> {
    let library = crate::library::open(LIBRARIES);
    let library = library.map_err(|why| format!("NVIDIA's driver could not be loaded ({why})"))?;
    let mut version = 0;
    // SAFETY: this is the header's signature, and it may be called before `cuInit`.
    let is_known = unsafe {
        let get =
            library.get::<unsafe extern "system" fn(*mut c_int) -> c_int>("cuDriverGetVersion");
        get.is_ok_and(|get| get(&mut version) == 0)
    };
    if is_known && version < OLDEST_VERSION {
        return Err(format!(
            "the driver supports CUDA {}, but 12.0 is needed",
            version_text(version)
        ));
    }
    Functions::find(library).map_err(|why| crate::library::cause(&why))
}

impl Functions {
    fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let [text, name] = self.describe.map(|describe| {
            let mut text = std::ptr::null();
            // SAFETY: on success the driver gives a static C string.
            unsafe {
                (describe(status, &mut text) == 0).then(|| CStr::from_ptr(text).to_string_lossy())
            }
        });
        let name = name.unwrap_or_else(|| status.to_string().into());
        Err(Error::driver(call, format!("{} ({name})", text.unwrap_or("no description".into()))))
    }
}
