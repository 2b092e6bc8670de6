//! NVIDIA cards, through the driver alone. A device address is a [`Region`]'s `offset`.
//!
//! `Device::open("cuda")` uses the card's primary context, as CUDA's runtime API and cudarc do, so
//! their memory and streams work with it.

#[macro_use]
mod driver;
mod module;
mod queue;

pub use cudarc;

use crate::backend::{self, Backend, Region, downcast};
use crate::{Device, DeviceInfo, Error, Limits, Result, Stream};
use cudarc::driver::sys::{self, CUdevice_attribute::*};
use cudarc::driver::{CudaContext, CudaStream};
use driver::{Context, Driver, Owned};
use gemmc_bundle::{Feature, Step};
use queue::{Graph, Queue};
use std::any::Any;
use std::ffi::CStr;
use std::ops::RangeInclusive;
use std::sync::Arc;

/// Each architecture, best first, with the compute capabilities that run it.
const ARCHS: [(&str, RangeInclusive<u32>); 3] =
    [("sm_90a", 90..=90), ("sm_80", 80..=u32::MAX), ("sm_75", 75..=u32::MAX)];

pub(crate) fn open(options: &[&str]) -> Result<Device> {
    let (mut ordinal, mut arch) = (0, None);
    for &option in options {
        match option.parse::<u16>() {
            Ok(number) => ordinal = number,
            Err(_) => arch = Some(option),
        }
    }
    Cuda::open(Context::primary(ordinal.into())?, arch)
}

/// A device in the caller's context.
pub fn adopt(context: &Arc<CudaContext>) -> Result<Device> {
    Cuda::open(Context::adopt(context)?, None)
}

/// Launches on the caller's stream, which may be capturing a graph.
pub fn adopt_stream(device: &Device, stream: &Arc<CudaStream>) -> Result<Stream> {
    if stream.context().cu_ctx() != downcast::<Cuda>(device.backend())?.context().raw {
        return Err(Error::WrongDevice { what: "the stream".into() });
    }
    wrap_stream(device, stream.cu_stream(), Some(stream.clone()))
}

/// Launches on the caller's `CUstream` or `cudaStream_t`; null is the default stream.
///
/// # Safety
/// It belongs to the device's context, and outlives the [`Stream`].
pub unsafe fn adopt_raw_stream(device: &Device, stream: sys::CUstream) -> Result<Stream> {
    wrap_stream(device, stream, None)
}

fn wrap_stream(
    device: &Device,
    raw: sys::CUstream,
    owner: Option<Arc<dyn Any + Send + Sync>>,
) -> Result<Stream> {
    let own = &downcast::<Cuda>(device.backend())?.queue;
    let queue = Queue { raw, context: own.context.clone(), zeros: own.zeros.clone(), owner };
    Ok(Stream::from_queue(device, Arc::new(queue)))
}

/// The driver's handle for a stream, to enqueue other work on it. In [`Device::record`] that work
/// is recorded too.
pub fn raw_stream(stream: &Stream) -> Result<sys::CUstream> {
    Ok(downcast::<Queue>(stream.queue())?.raw)
}

/// What [`adopt_stream`] made a stream from, if it did.
pub fn adopted_stream(stream: &Stream) -> Option<&CudaStream> {
    downcast::<Queue>(stream.queue()).ok()?.owner.as_deref()?.downcast_ref()
}

/// Runs `work` with the device's context current, as other CUDA libraries expect.
pub fn with_context<T>(device: &Device, work: impl FnOnce() -> T) -> Result<T> {
    downcast::<Cuda>(device.backend())?.context().with(|| Ok(work()))
}

/// Bytes of the card's memory that are not in use.
pub fn free_bytes(device: &Device) -> Result<u64> {
    let mut total = 0;
    // SAFETY: both pointers are to a `usize`, and the context is current.
    Ok(with_context(device, || unsafe { fetch!(cuMemGetInfo_v2(&mut total)) })?? as u64)
}

struct Cuda {
    info: DeviceInfo,
    queue: Arc<Queue>,
}

impl Cuda {
    fn open(context: Context, only_arch: Option<&str>) -> Result<Device> {
        let (info, context) = (describe(&context, only_arch)?, Arc::new(context));
        let queue = context.with(|| {
            let queue = Queue::create(&Arc::new(allocate(&context, 256)?))?;
            zero(&queue, queue.zeros.raw, 256).map(|()| Arc::new(queue))
        })?;
        Ok(Device::from_backend(Cuda { info, queue }))
    }

    fn context(&self) -> &Arc<Context> {
        &self.queue.context
    }
}

fn describe(context: &Context, only_arch: Option<&str>) -> Result<DeviceInfo> {
    // SAFETY: the device is one of the driver's.
    let get =
        |what| unsafe { fetch!(cuDeviceGetAttribute(what, context.device)).map(|n| n as u32) };
    let mut name = [0u8; 256];
    // SAFETY: the buffer is longer than is stated.
    unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, context.device))? };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();

    let major = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let runs = ARCHS.iter().filter(|(_, cards)| cards.contains(&(10 * major + minor)));
    let runs: Vec<_> = runs.map(|(arch, _)| arch.to_string()).collect();
    let wanted = |arch: &&String| only_arch.is_none_or(|only| only == *arch);
    let archs: Vec<_> = runs.iter().filter(wanted).cloned().collect();
    if archs.is_empty() {
        let (asked, runs) = (only_arch.unwrap_or("sm_75"), crate::error::list(runs));
        let reason =
            format!("{name} (capability {major}.{minor}) cannot run `{asked}`; it runs: {runs}");
        return Err(Error::unavailable("cuda", reason));
    }
    let limits = Limits {
        threads: get(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
        shared_bytes: get(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        cluster: if major >= 9 { 8 } else { 1 },
        blocks: get(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X)?,
        ..Limits::NONE
    };
    let processors = get(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
    let Driver { version, number, .. } = Driver::get()?;
    // CUDA 12.4 brought PTX 8.4.
    let newest_ptx = (number / 1000 - 4) * 10 + number % 1000 / 10;
    let features = Some((81..=newest_ptx as u32).map(Feature::Ptx).collect());
    let driver = format!("CUDA {version}");
    Ok(DeviceInfo { kind: "cuda", name, driver, archs, features, limits, processors })
}

/// The context is current.
fn allocate(context: &Arc<Context>, bytes: u64) -> Result<Owned<sys::CUdeviceptr>> {
    // SAFETY: the new memory has one owner.
    unsafe {
        let address = fetch!(cuMemAlloc_v2(usize::try_from(bytes).unwrap_or(usize::MAX)))?;
        Ok(Owned::new(context, address, sys::cuMemFree_v2).used_by_launches())
    }
}

/// Clears memory that [`allocate`] has just given, and waits.
fn zero(queue: &Queue, address: sys::CUdeviceptr, bytes: u64) -> Result<()> {
    // SAFETY: the range is one allocation, which nothing else uses yet.
    unsafe { call!(cuMemsetD8Async(address, 0, bytes as usize, queue.raw))? };
    backend::Queue::synchronize(queue)
}

impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn backend::Memory>> {
        self.context().with(|| {
            let address = allocate(self.context(), bytes)?;
            zero(&self.queue, address.raw, bytes)?;
            Ok(Box::new(Memory { address, bytes }) as _)
        })
    }

    unsafe fn copy(&self, from: Region, to: Region) -> Result<()> {
        self.context().when_idle(|| {
            // SAFETY: the caller's promise.
            unsafe { call!(cuMemcpyDtoD_v2(to.offset, from.offset, from.bytes as usize))? };
            self.context().wait()
        })
    }

    fn load(&self, _arch: &str, step: &Step) -> Result<Box<dyn backend::Module>> {
        Ok(Box::new(self.context().with(|| module::Module::load(self.context(), step))?))
    }

    fn queue(&self) -> Arc<dyn backend::Queue> {
        self.queue.clone()
    }

    fn record(
        &self,
        work: &mut dyn FnMut(Arc<dyn backend::Queue>) -> Result<()>,
    ) -> Result<Box<dyn backend::Replay>> {
        Ok(Box::new(self.context().with(|| Graph::capture(&self.queue, work))?))
    }
}

struct Memory {
    address: Owned<sys::CUdeviceptr>,
    bytes: u64,
}

impl backend::Memory for Memory {
    fn region(&self) -> Region {
        Region { object: 0, offset: self.address.raw, bytes: self.bytes }
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        let (context, to) = (&self.address.context, self.address.raw + offset);
        context.when_idle(|| {
            // SAFETY: the range is in bounds.
            unsafe { call!(cuMemcpyHtoD_v2(to, data.as_ptr().cast(), data.len()))? };
            // A copy from pageable memory may return before it has landed.
            context.wait()
        })
    }

    fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        let (context, from) = (&self.address.context, self.address.raw + offset);
        // SAFETY: the range is in bounds, and this copy returns only when it is done.
        context.when_idle(|| unsafe {
            call!(cuMemcpyDtoH_v2(data.as_mut_ptr().cast(), from, data.len()))
        })
    }
}
