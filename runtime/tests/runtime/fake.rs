//! A device with no memory, which lists its launches.

use gemmc_bundle::Step;
use gemmc_runtime::backend::{self, Backend, Launch, Region, Value, downcast};
use gemmc_runtime::{Device, DeviceInfo, Limits, Result};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

#[derive(Debug, Default, PartialEq)]
pub struct Launched {
    pub name: String,
    pub overlap: bool,
    pub shared_bytes: u32,
    pub buffer_bytes: Vec<u64>,
}

struct Fake {
    info: DeviceInfo,
    log: Arc<Log>,
}

#[derive(Default)]
struct Log(Mutex<Vec<Launched>>);

/// It holds a reference to the log, by which [`live_buffers`] counts it.
struct Memory(Region, #[allow(dead_code, reason = "only counted")] Arc<Log>);

struct Nothing;

struct Replay(Weak<Log>);

pub fn info(limits: Limits) -> DeviceInfo {
    let (name, archs, features) = ("Fake".into(), vec!["sm_90a".into()], Some(Vec::new()));
    DeviceInfo {
        kind: "fake",
        name,
        driver: "1".into(),
        archs,
        features,
        limits,
        processors: 4,
        bandwidth: None,
        capability: None,
    }
}

pub fn device(limits: Limits) -> Device {
    Device::from_backend(Fake { info: info(limits), log: Arc::default() })
}

fn log(device: &Device) -> &Arc<Log> {
    &downcast::<Fake>(device.backend()).unwrap().log
}

/// Those since the last call.
pub fn launches(device: &Device) -> Vec<Launched> {
    std::mem::take(&mut log(device).0.lock().unwrap())
}

pub fn live_buffers(device: &Device) -> usize {
    Arc::strong_count(log(device)) - 1
}

impl Backend for Fake {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn backend::Memory>> {
        static OBJECTS: AtomicU64 = AtomicU64::new(1);
        let object = OBJECTS.fetch_add(1, Ordering::Relaxed);
        Ok(Box::new(Memory(Region { object, offset: 0, bytes }, self.log.clone())))
    }

    unsafe fn copy(&self, _: Region, _: Region) -> Result<()> {
        Ok(())
    }

    fn load(&self, _: &str, _: &Step) -> Result<Box<dyn backend::Module>> {
        Ok(Box::new(Nothing))
    }

    fn queue(&self) -> Arc<dyn backend::Queue> {
        self.log.clone()
    }

    fn record(
        &self,
        work: &mut dyn FnMut(Arc<dyn backend::Queue>) -> Result<()>,
    ) -> Result<Box<dyn backend::Replay>> {
        work(self.queue()).map(|()| Box::new(Replay(Arc::downgrade(&self.log))) as _)
    }
}

impl backend::Memory for Memory {
    fn region(&self) -> Region {
        self.0
    }

    unsafe fn write(&self, _: u64, _: &[u8]) -> Result<()> {
        Ok(())
    }

    unsafe fn read(&self, _: u64, _: &mut [u8]) -> Result<()> {
        Ok(())
    }
}

impl backend::Module for Nothing {}

impl backend::Replay for Replay {
    fn run(&mut self) -> Result<Duration> {
        let replay = Launched { name: "replay".into(), ..Launched::default() };
        self.0.upgrade().unwrap().0.lock().unwrap().push(replay);
        std::thread::yield_now();
        Ok(Duration::ZERO)
    }
}

impl backend::Queue for Log {
    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let bytes = |value: &Value| match value {
            Value::Buffer(region) => Some(region.bytes),
            _ => None,
        };
        self.0.lock().unwrap().push(Launched {
            name: String::from_utf8_lossy(&launch.step.program.code).into(),
            overlap: launch.overlap,
            shared_bytes: launch.shared_bytes,
            buffer_bytes: launch.values.iter().filter_map(bytes).collect(),
        });
        // Another thread's launch would come next, if nothing kept it out.
        std::thread::yield_now();
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}
