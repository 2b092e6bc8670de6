//! NVIDIA cards, through the driver alone. A device address is a [`Region`]'s `offset`.
//!
//! `Device::open("cuda")` uses the card's primary context, as CUDA's runtime API and cudarc do, so
//! their memory and streams work with it. The feature `cuda` adds what takes cudarc's own types.

#[macro_use]
mod context;
#[cfg(feature = "cuda")]
mod adopt;
mod module;
mod queue;
mod sys;

#[cfg(feature = "cuda")]
pub use {adopt::*, cudarc, cudarc::driver::sys::CUstream};

use crate::backend::{self, Backend, Region, downcast};
use crate::device::pick_card;
use crate::{Device, DeviceInfo, Error, Limits, Result, Stream};
use context::{Context, Owned};
use gemmc_arch::Arch;
use gemmc_bundle::{Feature, Step};
use queue::{Graph, Queue};
use std::any::Any;
use std::ffi::CStr;

use std::sync::Arc;

/// The driver's handle for a stream. With the feature `cuda` it is cudarc's type of that name.
#[cfg(not(feature = "cuda"))]
pub type CUstream = *mut std::ffi::c_void;

pub(crate) fn open(options: &[&str], passed_over: &mut Vec<String>) -> Result<Device> {
    let (mut ordinal, mut arch) = (None, None);
    for &option in options {
        match option.parse::<u16>() {
            Ok(number) => ordinal = Some(number),
            Err(_) => arch = Some(option),
        }
    }
    // SAFETY: the driver checks the ordinal.
    let card = |ordinal| unsafe { fetch!(cuDeviceGet(ordinal)) };
    let (ordinal, info) =
        pick_card("cuda", context::start()?, ordinal, passed_over, |it| describe(card(it)?, arch))?;
    Cuda::open(info, Context::primary(card(ordinal)?)?)
}

/// Launches on the caller's `CUstream` or `cudaStream_t`; null is the default stream.
///
/// # Safety
/// It belongs to the device's context, and outlives the [`Stream`].
pub unsafe fn adopt_raw_stream(device: &Device, stream: CUstream) -> Result<Stream> {
    // SAFETY: the caller's promise.
    unsafe { wrap_stream(device, stream.cast(), None) }
}

/// # Safety
/// `raw` belongs to the device's context. It outlives the [`Stream`], or `owner` keeps it alive.
unsafe fn wrap_stream(
    device: &Device,
    raw: sys::Handle,
    owner: Option<Arc<dyn Any + Send + Sync>>,
) -> Result<Stream> {
    let zeros = &downcast::<Cuda>(device.backend())?.queue.zeros;
    // SAFETY: the caller's promise.
    Ok(unsafe { Stream::from_queue(device, Arc::new(Queue::new(zeros, raw, owner))) })
}

/// The driver's handle for a stream, to enqueue other work on it. In [`Device::record`] that work
/// is recorded too.
#[cfg_attr(feature = "internals", visibility::make(pub))]
pub(crate) fn raw_stream(stream: &Stream) -> Result<CUstream> {
    Ok(downcast::<Queue>(stream.queue())?.raw.cast())
}

/// Whether what is launched on a stream now goes into a graph.
#[cfg(feature = "internals")]
pub fn is_capturing(stream: &Stream) -> Result<bool> {
    use crate::transfers::Transfers;
    let Queue { context, raw, .. } = downcast(stream.queue())?;
    // SAFETY: the stream is alive, and its context is current.
    Ok(!raw.is_null() && context.with(|| Ok(unsafe { context.is_captured(*raw) }))?)
}

/// A node of one capture, whose number no other capture in the process has.
#[cfg(feature = "internals")]
#[derive(Clone, Copy, PartialEq)]
pub struct LastNode(u64, usize);

/// What the next launch on a capturing stream will follow, if that is one node and nothing else.
#[cfg(feature = "internals")]
pub fn last_node(stream: &Stream) -> Option<LastNode> {
    use std::ptr::{null, null_mut};
    let Queue { context, raw, .. } = downcast(stream.queue()).ok()?;
    let (mut status, mut id, mut nodes, mut count) = (0, 0, null(), 0);
    // SAFETY: the stream is alive, and an active capture's list lasts until the next call on it.
    let found = context.with(|| unsafe {
        let (status, count) = (&mut status, &mut count);
        sys::cuStreamGetCaptureInfo_v2(*raw, status, &mut id, null_mut(), &mut nodes, count)?;
        Ok((*status == sys::CAPTURE_ACTIVE && *count == 1).then(|| (*nodes).addr()))
    });
    Some(LastNode(id, found.ok()??))
}

/// Runs `work` with the device's context current, as other CUDA libraries expect.
#[cfg_attr(feature = "internals", visibility::make(pub))]
pub(crate) fn with_context<T>(device: &Device, work: impl FnOnce() -> T) -> Result<T> {
    downcast::<Cuda>(device.backend())?.context().with(|| Ok(work()))
}

/// Bytes of the card's memory that are not in use.
#[cfg_attr(feature = "internals", visibility::make(pub))]
pub(crate) fn free_bytes(device: &Device) -> Result<u64> {
    let mut total = 0;
    // SAFETY: both pointers are to a `usize`, and the context is current.
    Ok(with_context(device, || unsafe { fetch!(cuMemGetInfo_v2(&mut total)) })?? as u64)
}

struct Cuda {
    info: DeviceInfo,
    queue: Arc<Queue>,
}

impl Cuda {
    fn open(info: DeviceInfo, context: Context) -> Result<Device> {
        // Like a stream of `cudaStreamCreate`, it keeps order with the default one.
        let zeros = Arc::new(allocate(&Arc::new(context), 256)?);
        let queue = Arc::new(Queue::create(&zeros, sys::STREAM_DEFAULT)?);
        Ok(Device::from_backend(Cuda { info, queue }))
    }

    fn context(&self) -> &Arc<Context> {
        &self.queue.context
    }
}

fn describe(device: i32, only_arch: Option<&str>) -> Result<DeviceInfo> {
    // SAFETY: the device is one of the driver's.
    let get = |what| unsafe { fetch!(cuDeviceGetAttribute(what, device)).map(|n| n as u32) };
    let mut name = [0u8; 256];
    // SAFETY: the buffer is longer than is stated.
    unsafe { sys::cuDeviceGetName(name.as_mut_ptr(), 255, device)? };
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();

    let major = get(sys::COMPUTE_CAPABILITY_MAJOR)?;
    let minor = get(sys::COMPUTE_CAPABILITY_MINOR)?;
    let capability = 10 * major + minor;
    let runs = Arch::for_card(capability).into_iter();
    let runs: Vec<_> = runs.map(|arch| arch.name.to_string()).collect();
    let wanted = |arch: &&String| only_arch.is_none_or(|only| only == *arch);
    let archs: Vec<_> = runs.iter().filter(wanted).cloned().collect();
    if archs.is_empty() {
        let (asked, runs) = (only_arch.unwrap_or(gemmc_arch::SM_75.name), crate::error::list(runs));
        let reason =
            format!("{name} (capability {major}.{minor}) cannot run `{asked}`; it runs: {runs}");
        return Err(Error::unavailable("cuda", reason));
    }
    let limits = Limits {
        threads: get(sys::MAX_THREADS_PER_BLOCK)?,
        shared_bytes: get(sys::MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        cluster: if major >= 9 { 8 } else { 1 },
        blocks: get(sys::MAX_GRID_DIM_X)?,
        ..Limits::NONE
    };
    let processors = get(sys::MULTIPROCESSOR_COUNT)?;
    // Two transfers a cycle, of which reads reach about 95%.
    let [kilohertz, bits] = [sys::MEMORY_CLOCK_RATE, sys::GLOBAL_MEMORY_BUS_WIDTH]
        .map(|it| f64::from(get(it).unwrap_or(0)));
    let bandwidth = Some((0.955 * 2e-6 * kilohertz * bits / 8.0) as u32).filter(|&rate| rate > 0);
    // SAFETY: it writes one number.
    let number = unsafe { fetch!(cuDriverGetVersion())? };
    // CUDA 12.4 brought PTX 8.4.
    let newest_ptx = (number / 1000 - 4) * 10 + number % 1000 / 10;
    let versions = (81..=newest_ptx as u32).map(Feature::Ptx);
    let features = Some(versions.chain([Feature::Family(major)]).collect());
    let driver = format!("CUDA {}", sys::version_text(number));
    Ok(DeviceInfo {
        kind: "cuda",
        name,
        driver,
        archs,
        features,
        limits,
        processors,
        bandwidth,
        capability: Some(capability),
    })
}

/// Zeroed memory.
fn allocate(context: &Arc<Context>, bytes: u64) -> Result<Owned<sys::Address>> {
    let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
    // SAFETY: the new memory has one owner, and nothing else uses it yet.
    unsafe {
        let address = context.beside_captures(|| fetch!(cuMemAlloc_v2(bytes)))?;
        let memory = Owned::new(context, address, sys::cuMemFree_v2).used_by_launches();
        context.transfer(|stream| sys::cuMemsetD8Async(address, 0, bytes, stream))?;
        Ok(memory)
    }
}

impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn backend::Memory>> {
        Ok(Box::new(Memory { address: allocate(self.context(), bytes)?, bytes }))
    }

    unsafe fn copy(&self, from: Region, to: Region) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context().transfer_in_order(|stream| unsafe {
            sys::cuMemcpyDtoDAsync_v2(to.offset, from.offset, from.bytes as usize, stream)
        })
    }

    fn load(&self, _arch: &str, step: &Step) -> Result<Box<dyn backend::Module>> {
        let load = || module::Module::load(self.context(), &self.info.limits, step);
        Ok(Box::new(self.context().beside_captures(load)?))
    }

    fn wait(&self) -> Result<()> {
        self.context().wait()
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
    address: Owned<sys::Address>,
    bytes: u64,
}

impl backend::Memory for Memory {
    fn region(&self) -> Region {
        Region { object: 0, offset: self.address.raw, bytes: self.bytes }
    }

    unsafe fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the copy has ended before `data` is given back.
        self.address.context.transfer_in_order(|stream| unsafe {
            sys::cuMemcpyHtoDAsync_v2(self.address.raw + offset, data.as_ptr(), data.len(), stream)
        })
    }

    unsafe fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: as for a write.
        self.address.context.transfer_in_order(|stream| unsafe {
            sys::cuMemcpyDtoHAsync_v2(
                data.as_mut_ptr(),
                self.address.raw + offset,
                data.len(),
                stream,
            )
        })
    }
}
