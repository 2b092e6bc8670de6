//! Apple GPUs, from the M1 on. A [`Region`]'s `object` is the address of an `MTLBuffer`.

mod cores;
mod pipeline;
mod queue;

pub use objc2_metal;

use crate::backend::{self, Backend, Region, downcast};
use crate::{Device, DeviceInfo, Error, Limits, Result, Stream, View};
use gemmc_bundle::{Feature, Step};
use gemmc_element::Elem;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSProcessInfo;
use objc2_metal::{
    MTLBlitCommandEncoder, MTLBuffer, MTLCommandBuffer, MTLCommandEncoder,
    MTLComputeCommandEncoder, MTLCopyAllDevices, MTLDevice, MTLGPUFamily, MTLResource,
    MTLResourceOptions, MTLStorageMode,
};
use pipeline::Pipeline;
use queue::{Adopted, OwnQueue, Recorder};
use std::ffi::c_void;
use std::sync::Arc;

type Id<T> = Retained<ProtocolObject<T>>;

const LANES: u32 = 32;

/// For a GPU whose cores the system does not count, as in a virtual machine.
const ESTIMATED_CORES: u32 = 16;

pub(crate) fn open(options: &[&str], passed_over: &mut Vec<String>) -> Result<Device> {
    if !options.is_empty() {
        return Err(Error::unavailable("metal", "it takes no options"));
    }
    let devices = MTLCopyAllDevices();
    let device = devices.iter().find(|device| is_supported(device)).or(devices.firstObject());
    let device = device.ok_or(Error::unavailable("metal", "there is no Metal device"))?;
    adopt(device).inspect_err(|error| passed_over.push(error.reason()))
}

fn is_supported(device: &ProtocolObject<dyn MTLDevice>) -> bool {
    device.supportsFamily(MTLGPUFamily::Metal3) && device.supportsFamily(MTLGPUFamily::Apple7)
}

/// It came with macOS 14, and gives every Apple GPU `bfloat`.
fn has_metal_3_1() -> bool {
    NSProcessInfo::processInfo().operatingSystemVersion().majorVersion >= 14
}

/// A device on the caller's `MTLDevice`.
pub fn adopt(device: Retained<ProtocolObject<dyn MTLDevice>>) -> Result<Device> {
    let name = device.name().to_string();
    if !is_supported(&device) {
        let reason = format!("{name} is not an Apple GPU with Metal 3 and simdgroup matrices");
        return Err(Error::unavailable("metal", reason));
    }
    let matrix = |input| Feature::CooperativeMatrix { shape: [8; 3], input };
    let subgroups = [Feature::SubgroupArithmetic, Feature::SubgroupSize(LANES)];
    let arithmetic = [Feature::HalfArithmetic, matrix(Elem::F16), matrix(Elem::F32)];
    let bfloat = has_metal_3_1().then(|| matrix(Elem::BF16));
    let limits = Limits {
        threads: device.maxThreadsPerThreadgroup().width as u32,
        shared_bytes: device.maxThreadgroupMemoryLength() as u32,
        cluster: 1,
        buffer_bytes: device.maxBufferLength() as u64,
        ..Limits::NONE
    };
    let info = DeviceInfo {
        kind: "metal",
        name,
        driver: NSProcessInfo::processInfo().operatingSystemVersionString().to_string(),
        archs: vec![gemmc_arch::METAL.name.into()],
        features: Some(subgroups.into_iter().chain(arithmetic).chain(bfloat).collect()),
        limits,
        processors: cores::of(device.registryID()).unwrap_or(ESTIMATED_CORES),
        bandwidth: None,
        capability: None,
    };
    let placeholder = new_buffer(&device, 256)?;
    Ok(Device::from_backend(Metal { info, queue: Arc::new(OwnQueue::new(device, placeholder)?) }))
}

/// Launches by encoding into the caller's encoder, whose pipeline state and bindings it replaces.
/// In a concurrent encoder each launch starts with a barrier on buffers.
///
/// # Safety
/// The encoder belongs to the device. While a launch runs it is open and no other thread uses it.
pub unsafe fn adopt_encoder(
    device: &Device,
    encoder: Retained<ProtocolObject<dyn MTLComputeCommandEncoder>>,
) -> Result<Stream> {
    let placeholder = downcast::<Metal>(device.backend())?.queue.placeholder.clone();
    // SAFETY: the caller vouches that the encoder is the device's.
    Ok(unsafe { Stream::from_queue(device, Arc::new(Adopted { encoder, placeholder })) })
}

/// As [`adopt_encoder`], from an `id<MTLComputeCommandEncoder>`, which it retains.
///
/// # Safety
/// As for [`adopt_encoder`], and the pointer is null or to such an encoder.
pub unsafe fn adopt_raw_encoder(device: &Device, encoder: *mut c_void) -> Result<Stream> {
    // SAFETY: the caller's promise.
    unsafe {
        let encoder = Retained::retain(encoder.cast());
        adopt_encoder(device, encoder.ok_or_else(|| Error::driver("adopt", "the encoder is null"))?)
    }
}

/// All of the caller's buffer, as an argument.
///
/// # Safety
/// It belongs to the device that it is used on, and lives until those launches have ended.
pub unsafe fn view(buffer: &ProtocolObject<dyn MTLBuffer>) -> View<'_> {
    // SAFETY: the caller's promise.
    unsafe { View::from_raw(region_of(buffer)) }
}

fn region_of(buffer: &ProtocolObject<dyn MTLBuffer>) -> Region {
    Region { object: std::ptr::from_ref(buffer) as u64, offset: 0, bytes: buffer.length() as u64 }
}

/// # Safety
/// `region` came from [`region_of`], and its buffer outlives the result.
unsafe fn buffer_of<'a>(region: Region) -> Result<&'a ProtocolObject<dyn MTLBuffer>> {
    // SAFETY: the caller's promise.
    let buffer = unsafe { (region.object as *const ProtocolObject<dyn MTLBuffer>).as_ref() };
    buffer.ok_or_else(|| Error::WrongDevice { what: "a buffer".into() })
}

/// Metal zeroes it.
fn new_buffer(device: &ProtocolObject<dyn MTLDevice>, bytes: u64) -> Result<Id<dyn MTLBuffer>> {
    let shared = MTLResourceOptions::StorageModeShared;
    let buffer = device.newBufferWithLength_options(bytes as usize, shared);
    buffer.ok_or_else(|| Error::driver("newBufferWithLength", format!("no room for {bytes} bytes")))
}

struct Metal {
    info: DeviceInfo,
    queue: Arc<OwnQueue>,
}

impl Backend for Metal {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn backend::Memory>> {
        let buffer = new_buffer(&self.queue.device, bytes)?;
        Ok(Box::new(Memory { buffer, queue: self.queue.clone() }))
    }

    unsafe fn copy(&self, from: Region, to: Region) -> Result<()> {
        // SAFETY: the caller promises that both are live.
        let (source, target) = unsafe { (buffer_of(from)?, buffer_of(to)?) };
        let [read_at, write_at, bytes] = [from.offset, to.offset, from.bytes].map(|n| n as usize);
        self.queue.wait()?;
        if [source, target].iter().all(|buffer| buffer.storageMode() == MTLStorageMode::Shared) {
            // SAFETY: the ranges are in bounds, and the device's own work on them has ended.
            unsafe {
                source
                    .contents()
                    .cast::<u8>()
                    .add(read_at)
                    .copy_to(target.contents().cast().add(write_at), bytes)
            };
            return Ok(());
        } else if (read_at | write_at | bytes) % 4 != 0 {
            return Err(Error::Alignment { name: "a range of a private buffer".into(), needed: 4 });
        }
        self.queue.submit(|commands| {
            let blit = commands.blitCommandEncoder();
            let blit =
                blit.ok_or_else(|| Error::driver("blitCommandEncoder", "Metal gave none"))?;
            // SAFETY: the ranges are in bounds.
            unsafe {
                blit.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size(
                    source, read_at, target, write_at, bytes,
                );
            }
            blit.endEncoding();
            Ok(())
        })?;
        self.queue.wait()
    }

    fn load(&self, _arch: &str, step: &Step) -> Result<Box<dyn backend::Module>> {
        Ok(Box::new(autoreleasepool(|_| Pipeline::new(&self.queue.device, step))?))
    }

    fn queue(&self) -> Arc<dyn backend::Queue> {
        self.queue.clone()
    }

    fn record(
        &self,
        work: &mut dyn FnMut(Arc<dyn backend::Queue>) -> Result<()>,
    ) -> Result<Box<dyn backend::Replay>> {
        let recorder = Recorder::new(self.queue.clone());
        work(Arc::new(recorder.clone()))?;
        Ok(Box::new(recorder))
    }
}

/// Command buffers retain what they use, so dropping this needs no wait.
struct Memory {
    buffer: Id<dyn MTLBuffer>,
    queue: Arc<OwnQueue>,
}

// SAFETY: a buffer may be used from any thread; the runtime orders accesses to its contents.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// The address of a byte, once the device's own work has ended.
    fn settled(&self, offset: u64) -> Result<*mut u8> {
        self.queue.wait()?;
        Ok(self.buffer.contents().cast::<u8>().as_ptr().wrapping_add(offset as usize))
    }
}

impl backend::Memory for Memory {
    fn region(&self) -> Region {
        region_of(&self.buffer)
    }

    unsafe fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.settled(offset)?.copy_from(data.as_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the range.
        unsafe { self.settled(offset)?.copy_to(data.as_mut_ptr(), data.len()) };
        Ok(())
    }
}
