//! The simulator as a device. It runs each program's IR on the calling thread, and a fault that it
//! finds is the launch's error.

use crate::backend::{self, Backend, Launch, Region, Value, downcast};
use crate::{Device, DeviceInfo, Error, Limits, Result};
use gemmc_arch::Arch;
use gemmc_bundle::{Arg, COUNTER_BYTES, Step, Tensor};
use gemmc_ir::Function;
use gemmc_sim::{Argument, Fault, Rounding};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Few, so that a small problem still takes several rounds of a persistent loop.
const PROCESSORS: u32 = 4;

pub(crate) fn open(options: &[&str]) -> Result<Device> {
    let (mut archs, mut subgroup_size) = (Arch::ALL.to_vec(), 32);
    archs.sort_by_key(|&arch| arch != Arch::SIMULATED);
    for &option in options {
        match option.parse::<u32>() {
            Ok(size @ (4 | 8 | 16 | 32 | 64 | 128)) => subgroup_size = size,
            _ if let Some(arch) = Arch::named(option) => archs = vec![arch],
            _ => {
                let reason = format!(
                    "`{option}` is neither an architecture ({}) nor a subgroup size (4, 8 .. 128)",
                    Arch::ALL.map(|arch| arch.name).join(", ")
                );
                return Err(Error::unavailable("sim", reason));
            }
        }
    }
    let limits = match archs[..] {
        [arch] if arch.narrow_addresses => {
            Limits { narrow_addresses: true, buffer_bytes: u32::MAX.into(), ..Limits::NONE }
        }
        _ => Limits::NONE,
    };
    let info = DeviceInfo {
        kind: "sim",
        name: [&["sim"], options].concat().join(":"),
        driver: env!("CARGO_PKG_VERSION").into(),
        archs: archs.iter().map(|arch| arch.name.into()).collect(),
        features: None,
        limits,
        processors: PROCESSORS,
        bandwidth: None,
        capability: None,
    };

    let machine = Arc::new(Machine { state: Mutex::default(), subgroup_size });
    Ok(Device::from_backend(Simulator { info, machine }))
}

/// Seeds the order in which blocks and subgroups run. Each launch after this takes the next seed.
#[cfg(feature = "internals")]
pub fn set_seed(device: &Device, seed: u64) -> Result<()> {
    downcast::<Simulator>(device.backend())?.machine.state().seed = seed;
    Ok(())
}

/// Makes a subgroup count as running away after this many loop iterations.
#[cfg(feature = "internals")]
pub fn set_iteration_limit(device: &Device, limit: u64) -> Result<()> {
    downcast::<Simulator>(device.backend())?.machine.state().iteration_limit = Some(limit);
    Ok(())
}

fn fault(fault: Fault) -> Error {
    Error::driver("simulator", fault)
}

struct Simulator {
    info: DeviceInfo,
    machine: Arc<Machine>,
}

struct Machine {
    state: Mutex<State>,
    subgroup_size: u32,
}

#[derive(Default)]
struct State {
    memory: gemmc_sim::Memory,
    seed: u64,
    iteration_limit: Option<u64>,
}

impl Machine {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn prepare(&self, launch: &Launch) -> Result<Job> {
        let module = downcast::<Module>(launch.module)?;
        let pairs = || launch.step.args.iter().zip(launch.values);
        let mut args =
            gemmc_sim::Launch::new(pairs().map(|(a, v)| argument(launch, a, v)).collect());
        args.subgroup_size = self.subgroup_size;
        args.reads_whole_words = module.narrow_addresses;
        args.rounding = module.rounding;
        args.overlaps = launch.step.overlaps;
        let workspace = pairs().find_map(|pair| match pair {
            (Arg::Workspace, Value::Buffer(region)) => Some(*region),
            _ => None,
        });
        if let Some(Region { offset, bytes, .. }) = workspace {
            args.scratch = offset + u64::from(COUNTER_BYTES)..offset + bytes;
        }
        let stale = workspace.filter(|_| launch.is_first);
        Ok(Job { program: module.program.clone(), args, stale })
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (state, counters) = (&mut *self.state(), u64::from(COUNTER_BYTES));
        if let Some(Region { offset, bytes, .. }) = job.stale.filter(|it| it.bytes > counters) {
            state.memory.forget(offset + counters, bytes - counters).map_err(fault)?;
        }
        job.args.seed = state.seed;
        job.args.iteration_limit = state.iteration_limit.unwrap_or(job.args.iteration_limit);
        state.seed = state.seed.wrapping_add(1);
        job.program.run(&mut state.memory, &job.args).map_err(fault)
    }
}

/// A launch that owns its arguments.
struct Job {
    program: Arc<gemmc_sim::Program>,
    args: gemmc_sim::Launch,
    /// A workspace whose scratch must not be read before it is written.
    stale: Option<Region>,
}

fn argument(launch: &Launch, arg: &Arg, value: &Value) -> Argument {
    // Only a conversion, which writes its parameter, sees both of that parameter's forms.
    let converts = |param| {
        let is_declared = |arg: &Arg| matches!(*arg, Arg::Buffer { tensor, .. } if tensor == Tensor::Param(param));
        let is_repacked =
            |arg: &Arg| matches!(*arg, Arg::Repacked { param: own, .. } if own == param);
        launch.step.args.iter().any(is_declared) && launch.step.args.iter().any(is_repacked)
    };
    let buffer = |arg: &Arg, region: Region| {
        let constant = match *arg {
            Arg::Buffer { tensor: Tensor::Param(param), .. } | Arg::Repacked { param, .. } => {
                launch.signature.params[param as usize].is_const && !converts(param)
            }
            _ => false,
        };
        gemmc_sim::Buffer { address: region.offset, bytes: region.bytes, constant }
    };
    match *value {
        Value::Buffer(region) => Argument::Buffer(buffer(arg, region)),
        Value::U32(word) => Argument::Scalar(word.into()),
        Value::Wide(offset) => Argument::Scalar(offset),
        Value::F32(scalar) => Argument::Scalar(scalar.to_bits().into()),
        Value::TensorMap(view) => Argument::TensorMap(gemmc_sim::TensorMap {
            buffer: buffer(&view.map.base, view.region),
            elem_bytes: view.map.elem_bytes,
            extents: view.extents[..view.map.extents.len()].to_vec(),
            strides: view.strides[..view.map.strides.len()].to_vec(),
            tile: view.tile[..view.map.tile.len()].to_vec(),
            swizzle_bytes: view.map.swizzle_bytes,
        }),
    }
}

impl Backend for Simulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn backend::Memory>> {
        let memory = &mut self.machine.state().memory;
        let offset = memory.allocate_zeroed(bytes).map_err(fault)?;
        let region = Region { object: 0, offset, bytes };
        Ok(Box::new(Memory { machine: self.machine.clone(), region }))
    }

    unsafe fn copy(&self, from: Region, to: Region) -> Result<()> {
        let (memory, mut data) = (&mut self.machine.state().memory, vec![0; from.bytes as usize]);
        memory.read(from.offset, &mut data).map_err(fault)?;
        memory.write(to.offset, &data).map_err(fault)
    }

    fn load(&self, arch: &str, step: &Step) -> Result<Box<dyn backend::Module>> {
        if step.program.ir.is_empty() {
            let why = "it has no IR; for `gemm!`, name its architecture in GEMMC_ARCHS";
            return Err(Error::driver("simulator", why));
        }
        let function = Function::from_bytes(&step.program.ir);
        let function = function.map_err(|why| Error::driver("reading the IR", why))?;
        let launched = (step.threads, step.cluster, step.shared_bytes);
        if launched != (function.threads, function.cluster, function.shared_bytes) {
            return Err(Error::driver("simulator", "a step's geometry is not its program's"));
        }
        let program = Arc::new(gemmc_sim::Program::new(&function).map_err(fault)?);
        Ok(Box::new(Module {
            program,
            narrow_addresses: function.narrow_addresses,
            rounding: Arch::named(arch).map_or(Rounding::Nearest, |arch| arch.rounding),
        }))
    }

    fn queue(&self) -> Arc<dyn backend::Queue> {
        self.machine.clone()
    }

    fn record(
        &self,
        work: &mut dyn FnMut(Arc<dyn backend::Queue>) -> Result<()>,
    ) -> Result<Box<dyn backend::Replay>> {
        let recorder = Arc::new(Recorder { machine: self.machine.clone(), jobs: Mutex::default() });
        work(recorder.clone())?;
        let jobs = std::mem::take(&mut *recorder.jobs());
        Ok(Box::new(Replay { machine: self.machine.clone(), jobs }))
    }
}

struct Memory {
    machine: Arc<Machine>,
    region: Region,
}

impl backend::Memory for Memory {
    fn region(&self) -> Region {
        self.region
    }

    unsafe fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        self.machine.state().memory.write(self.region.offset + offset, data).map_err(fault)
    }

    unsafe fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        self.machine.state().memory.read(self.region.offset + offset, data).map_err(fault)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.machine.state().memory.free(self.region.offset);
    }
}

struct Module {
    program: Arc<gemmc_sim::Program>,
    narrow_addresses: bool,
    rounding: Rounding,
}

impl backend::Module for Module {}

impl backend::Queue for Machine {
    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        self.run(&mut self.prepare(launch)?)
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }
}

struct Recorder {
    machine: Arc<Machine>,
    jobs: Mutex<Vec<Job>>,
}

impl Recorder {
    fn jobs(&self) -> MutexGuard<'_, Vec<Job>> {
        self.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl backend::Queue for Recorder {
    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        let job = self.machine.prepare(launch)?;
        self.jobs().push(job);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Err(Error::driver("simulator", "a recording cannot wait"))
    }
}

struct Replay {
    machine: Arc<Machine>,
    jobs: Vec<Job>,
}

impl backend::Replay for Replay {
    fn run(&mut self) -> Result<Duration> {
        let start = Instant::now();
        self.jobs.iter_mut().try_for_each(|job| self.machine.run(job))?;
        Ok(start.elapsed())
    }
}
