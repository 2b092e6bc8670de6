//! AMD cards, through HIP. A device address is a [`Region`]'s `offset`.
//!
//! Memory and streams that the program has made with HIP work here as they are. `GEMMC_HIP` names
//! the library where it is not the system's.

mod api;
mod code_object;
mod queue;

use crate::backend::{self, Backend, Region, downcast};
use crate::device::pick_card;
use crate::error::list;
use crate::{Device, DeviceInfo, Error, Limits, Result, Stream};
use api::{Api, Card, Handle, Owned};
use gemmc_arch::Arch;
use gemmc_bundle::{ENTRY_POINT, Step};
use queue::{Graph, Queue};
use std::ffi::{CString, OsStr, c_int, c_void};
use std::sync::Arc;

/// Releases of ROCm. Those between the two are let try.
const TOO_OLD: (c_int, c_int) = (5, 2);
const KNOWN_TO_WORK: (c_int, c_int) = (6, 3);
const ADVICE: &str = "ROCm 6.3 and later can";

const MAX_THREADS_PER_BLOCK: c_int = 56;
const MULTIPROCESSOR_COUNT: c_int = 63;
const MAX_SHARED_MEMORY_PER_BLOCK: c_int = 74;

const HOST_TO_DEVICE: c_int = 1;
const DEVICE_TO_HOST: c_int = 2;
const DEVICE_TO_DEVICE: c_int = 3;

pub(crate) fn open(options: &[&str], passed_over: &mut Vec<String>) -> Result<Device> {
    let ordinal = match options {
        [] => Some(None),
        [number] => number.parse().ok().map(Some),
        _ => None,
    };
    let ordinal = ordinal.ok_or(Error::unavailable("hip", "its only option is a card's number"))?;
    let library = std::env::var_os("GEMMC_HIP").filter(|path| !path.is_empty());
    open_card(library.as_deref(), ordinal, passed_over)
}

/// Opens a card through the HIP library at `library`, or else the system's. With no `ordinal` it
/// is the first that kernels are built for.
#[cfg_attr(feature = "internals", visibility::make(pub))]
pub(crate) fn open_card(
    library: Option<&OsStr>,
    ordinal: impl Into<Option<u16>>,
    passed_over: &mut Vec<String>,
) -> Result<Device> {
    let (api, mut count, mut version) = (Api::load(library)?, 0, 0);
    // SAFETY: each writes one number.
    let asked =
        unsafe { api.hipGetDeviceCount(&mut count).and(api.hipRuntimeGetVersion(&mut version)) };
    asked.map_err(|why| Error::unavailable("hip", why))?;
    let version = (version / 10_000_000, version / 100_000 % 100);
    let driver = format!("HIP {}.{}", version.0, version.1);
    if version <= TOO_OLD {
        let reason = format!("{driver} cannot read code objects of version 5; {ADVICE}");
        passed_over.extend((count > 0).then(|| reason.clone()));
        return Err(Error::unavailable("hip", reason));
    }
    let (ordinal, (info, machine)) =
        pick_card("hip", count, ordinal.into(), passed_over, |it| describe(&api, it, &driver))?;
    // Like a stream of `hipStreamCreate`, it keeps order with the default one.
    let queue = Arc::new(Queue::create(&Arc::new(Card::new(api, ordinal)?), api::STREAM_DEFAULT)?);
    Ok(Device::from_backend(Hip {
        info,
        machine,
        queue,
        is_known_to_work: version >= KNOWN_TO_WORK,
    }))
}

/// Launches on the caller's `hipStream_t`, which may be capturing a graph; null is the default one.
///
/// # Safety
/// It belongs to the device's card, and outlives the [`Stream`].
pub unsafe fn adopt_stream(device: &Device, stream: *mut c_void) -> Result<Stream> {
    let card = downcast::<Hip>(device.backend())?.queue.card.clone();
    // SAFETY: the caller's promise.
    Ok(unsafe { Stream::from_queue(device, Arc::new(Queue::new(card, stream, None))) })
}

/// The `hipStream_t` of a stream, to enqueue other work on it.
#[cfg_attr(feature = "internals", visibility::make(pub))]
pub(crate) fn raw_stream(stream: &Stream) -> Result<*mut c_void> {
    Ok(downcast::<Queue>(stream.queue())?.raw)
}

/// A card, and its `EF_AMDGPU_MACH`.
fn describe(api: &Api, ordinal: c_int, driver: &str) -> Result<(DeviceInfo, u8)> {
    let (name, arch) = api.names(ordinal)?;
    let Some((machine, archs)) = Arch::for_chip(&arch) else {
        let chips = Arch::ALL.iter().flat_map(|it| it.amd).flat_map(|amd| amd.chips);
        let built = list(chips.map(|(chip, _)| chip));
        let reason = format!("{name} is a {arch}, and code is built for {built}");
        return Err(Error::unavailable("hip", reason));
    };
    let get = |what| {
        let mut value = 0;
        // SAFETY: it writes one number.
        unsafe { api.hipDeviceGetAttribute(&mut value, what, ordinal) }.map(|()| value as u32)
    };
    let (threads, shared_bytes) = (get(MAX_THREADS_PER_BLOCK)?, get(MAX_SHARED_MEMORY_PER_BLOCK)?);
    let info = DeviceInfo {
        kind: "hip",
        name,
        driver: driver.into(),
        archs: archs.iter().map(|arch| arch.name.into()).collect(),
        features: Some(Vec::new()),
        limits: Limits { threads, shared_bytes, cluster: 1, ..Limits::NONE },
        processors: get(MULTIPROCESSOR_COUNT)?,
        // A build for another chip of the family holds that chip's.
        bandwidth: Some(archs[0].rates.memory_bytes),
        capability: None,
    };
    Ok((info, machine))
}

struct Hip {
    info: DeviceInfo,
    machine: u8,
    queue: Arc<Queue>,
    is_known_to_work: bool,
}

impl Hip {
    /// Adds the likely cause to the refusal of a code object.
    fn advise(&self, error: Error) -> Error {
        match error {
            Error::Driver { call, message } if !self.is_known_to_work => Error::driver(
                call,
                format!("{message}. This HIP may not read code objects of version 5; {ADVICE}"),
            ),
            other => other,
        }
    }
}

impl Backend for Hip {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn backend::Memory>> {
        let (card, size) = (&self.queue.card, bytes as usize);
        // SAFETY: `hipFree`, which waits for the card, takes what `hipMalloc` gives.
        unsafe {
            let address = Owned::new(card, |api, new| api.hipMalloc(new, size), Api::hipFree)?;
            card.transfer(|api, stream| api.hipMemsetAsync(address.raw, 0, size, stream))?;
            Ok(Box::new(Memory { address, bytes }))
        }
    }

    unsafe fn copy(&self, from: Region, to: Region) -> Result<()> {
        let (source, target, bytes) = (from.offset as Handle, to.offset as Handle, from.bytes);
        // SAFETY: the caller's promise.
        self.queue.card.transfer(|api, stream| unsafe {
            api.hipMemcpyAsync(target, source, bytes as usize, DEVICE_TO_DEVICE, stream)
        })
    }

    fn load(&self, _arch: &str, step: &Step) -> Result<Box<dyn backend::Module>> {
        let processor = Arch::named(&self.info.archs[0]).map_or("", Arch::processor);
        let image = code_object::for_chip(&step.program.code, processor, self.machine)?;
        let card = &self.queue.card;
        let name = CString::new(ENTRY_POINT).unwrap_or_default();
        let mut function = std::ptr::null_mut();
        // SAFETY: the image outlives the module, and the name ends in NUL.
        let module = unsafe {
            let load = |api: &Api, new: &mut Handle| api.hipModuleLoadData(new, image.as_ptr());
            let module =
                Owned::new(card, load, Api::hipModuleUnload).map_err(|it| self.advise(it))?;
            card.beside_captures(|api| {
                api.hipModuleGetFunction(&mut function, module.raw, name.as_ptr())
            })?;
            module
        };
        Ok(Box::new(Module { function: function as usize, module, _image: image }))
    }

    fn wait(&self) -> Result<()> {
        self.queue.card.wait()
    }

    fn queue(&self) -> Arc<dyn backend::Queue> {
        self.queue.clone()
    }

    fn record(
        &self,
        work: &mut dyn FnMut(Arc<dyn backend::Queue>) -> Result<()>,
    ) -> Result<Box<dyn backend::Replay>> {
        Ok(Box::new(Graph::capture(&self.queue, work)?))
    }
}

struct Module {
    function: usize,
    module: Owned,
    /// Some releases of HIP read the image again after loading it.
    _image: Vec<u8>,
}

impl backend::Module for Module {}

impl Drop for Module {
    fn drop(&mut self) {
        // Launches may still be running its code.
        let _ = self.module.card.wait();
    }
}

struct Memory {
    address: Owned,
    bytes: u64,
}

impl Memory {
    fn at(&self, offset: u64) -> Handle {
        self.address.raw.wrapping_byte_add(offset as usize)
    }
}

impl backend::Memory for Memory {
    fn region(&self) -> Region {
        Region { object: 0, offset: self.address.raw as u64, bytes: self.bytes }
    }

    unsafe fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the copy has ended before `data` is given back.
        self.address.card.transfer(|api, stream| unsafe {
            api.hipMemcpyAsync(
                self.at(offset),
                data.as_ptr().cast(),
                data.len(),
                HOST_TO_DEVICE,
                stream,
            )
        })
    }

    unsafe fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise, and the copy has ended before `data` is given back.
        self.address.card.transfer(|api, stream| unsafe {
            api.hipMemcpyAsync(
                data.as_mut_ptr().cast(),
                self.at(offset),
                data.len(),
                DEVICE_TO_HOST,
                stream,
            )
        })
    }
}
