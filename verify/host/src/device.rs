//! The runtime's backend traits, over ordinary memory. A launch has ended when it returns.

use crate::program::Program;
use crate::{amdgpu, msl};
use gemmc_bundle::Step;
use gemmc_codegen::{Arch, Target};
use gemmc_runtime::backend::{
    Backend, Launch, Memory, Module, Queue, Region, Replay, Value, downcast,
};
use gemmc_runtime::{DeviceInfo, Error, Limits, Result};
use memmap2::{MmapMut, MmapRaw};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// What split-K plans for: few enough that small tests split.
const PROCESSORS: u32 = 8;

pub(crate) struct Host {
    info: DeviceInfo,
    archs: Vec<&'static Arch>,
    queue: Arc<Immediate>,
}

impl Host {
    pub fn new(kind: &'static str, archs: Vec<&'static Arch>, driver: String) -> Host {
        let (threads, shared_bytes) = (archs[0].max_threads, archs[0].max_shared_bytes);
        let info = DeviceInfo {
            kind,
            name: format!("{kind}:{}", archs[0].name),
            driver,
            archs: archs.iter().map(|arch| arch.name.to_owned()).collect(),
            features: None,
            limits: Limits { threads, shared_bytes, cluster: 1, ..Limits::NONE },
            processors: PROCESSORS,
            bandwidth: None,
            capability: None,
        };
        Host { info, archs, queue: Arc::new(Immediate) }
    }
}

impl Backend for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn Memory>> {
        let pages = MmapMut::map_anon(bytes as usize).map_err(|why| Error::driver("mmap", why))?;
        Ok(Box::new(Pages(pages.into())))
    }

    unsafe fn copy(&self, from: Region, to: Region) -> Result<()> {
        let (source, target) = (from.offset as *const u8, to.offset as *mut u8);
        // SAFETY: the caller promises that both are live, and as long as each other.
        unsafe { std::ptr::copy(source, target, from.bytes as usize) };
        Ok(())
    }

    fn load(&self, arch: &str, step: &Step) -> Result<Box<dyn Module>> {
        let program = match self.archs.iter().find(|known| known.name == arch) {
            Some(arch) if arch.target == Target::Msl => msl::load(step),
            Some(arch) => amdgpu::load(arch, step),
            None => Err(format!("it does not run {arch}")),
        };
        Ok(Box::new(Loaded(Arc::new(program.map_err(|why| Error::driver(self.info.kind, why))?))))
    }

    fn queue(&self) -> Arc<dyn Queue> {
        self.queue.clone()
    }

    fn record(
        &self,
        work: &mut dyn FnMut(Arc<dyn Queue>) -> Result<()>,
    ) -> Result<Box<dyn Replay>> {
        let recorder = Recorder::default();
        work(Arc::new(recorder.clone()))?;
        Ok(Box::new(recorder))
    }
}

struct Pages(MmapRaw);

impl Memory for Pages {
    fn region(&self) -> Region {
        Region { object: 0, offset: self.0.as_mut_ptr() as u64, bytes: self.0.len() as u64 }
    }

    unsafe fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the runtime has checked the range.
        unsafe { self.0.as_mut_ptr().add(offset as usize).copy_from(data.as_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the runtime has checked the range.
        unsafe { self.0.as_ptr().add(offset as usize).copy_to(data.as_mut_ptr(), data.len()) };
        Ok(())
    }
}

struct Loaded(Arc<Program>);

impl Module for Loaded {}

/// A launch with its arguments laid out.
struct Dispatch {
    program: Arc<Program>,
    blocks: u32,
    arguments: Vec<u64>,
}

impl Dispatch {
    fn new(launch: &Launch<'_>) -> Result<Dispatch> {
        let program = downcast::<Loaded>(launch.module)?.0.clone();
        let bits = launch.values.iter().map(|value| match *value {
            Value::Buffer(region) => Ok(region.offset),
            Value::U32(word) => Ok(word.into()),
            Value::Wide(wide) => Ok(wide),
            Value::F32(float) => Ok(float.to_bits().into()),
            Value::TensorMap(_) => Err(Error::driver("launch", "there are no tensor maps here")),
        });
        let arguments = program.lay_out(&bits.collect::<Result<Vec<u64>>>()?);
        Ok(Dispatch { program, blocks: launch.blocks, arguments })
    }

    /// # Safety
    /// The buffers among its arguments are live.
    unsafe fn run(&self) -> Result<()> {
        // SAFETY: the caller's promise.
        let outcome = unsafe { self.program.run(self.blocks, &self.arguments) };
        outcome.map_err(|why| Error::driver("launch", why))
    }
}

struct Immediate;

impl Queue for Immediate {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller promises that every region is live.
        unsafe { Dispatch::new(launch)?.run() }
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<Dispatch>>>);

impl Queue for Recorder {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(Dispatch::new(launch)?);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Err(Error::driver("synchronize", "launches that are being recorded have not run"))
    }
}

impl Replay for Recorder {
    fn run(&mut self) -> Result<Duration> {
        let start = Instant::now();
        for dispatch in self.0.lock().unwrap_or_else(PoisonError::into_inner).iter() {
            // SAFETY: a recording keeps its buffers alive.
            unsafe { dispatch.run() }?;
        }
        Ok(start.elapsed())
    }
}
