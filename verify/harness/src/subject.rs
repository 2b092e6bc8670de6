//! Kernels compiled for a device and loaded on it, ready to be tested or timed.

use crate::{Error, Result};
use gemmc_build::{Compiler, Stage};
use gemmc_bundle::{self as bundle, Program};
use gemmc_codegen::{Arch, Target};
use gemmc_dsl::model;
use gemmc_runtime::{Chooser, Device, DeviceInfo, Kernel};
use rayon::prelude::*;
use std::sync::Arc;

/// A device, with the name that opens it.
#[derive(Clone, Debug)]
pub struct NamedDevice {
    pub name: String,
    pub device: Device,
}

impl NamedDevice {
    /// Opens any name that `--device` takes.
    pub fn open(name: &str) -> Result<NamedDevice> {
        let device = gemmc_host::open(name).unwrap_or_else(|| Device::open(name));
        let device = device.map_err(|error| match error {
            gemmc_runtime::Error::UnknownDevice { name, known } => {
                let known = format!("{known}, {}", gemmc_host::KINDS.join(", "));
                gemmc_runtime::Error::UnknownDevice { name, known }
            }
            other => other,
        });
        Ok(NamedDevice { name: name.into(), device: device? })
    }

    /// Like [`NamedDevice::open`], but an emulator of several architectures gives one for each
    /// that has code of its own.
    pub fn open_each_arch(name: &str) -> Result<Vec<NamedDevice>> {
        let named = NamedDevice::open(name)?;
        match &named.device.info().archs[..] {
            archs @ [_, _, ..] if is_emulated(&named.device) => {
                let own = archs.iter().filter(|it| !Arch::named(it).is_some_and(Arch::shares_code));
                own.map(|arch| NamedDevice::open(&format!("{name}:{arch}"))).collect()
            }
            _ => Ok(vec![named]),
        }
    }

    /// Every kind of device with why it does not open, best first.
    pub fn all() -> impl Iterator<Item = (&'static str, Result<Device>)> {
        let hosted =
            gemmc_host::KINDS.into_iter().filter_map(|kind| Some((kind, gemmc_host::open(kind)?)));
        Device::all().chain(hosted).map(|(kind, opened)| (kind, opened.map_err(Error::from)))
    }

    /// The best GPU, else the simulator.
    pub fn best() -> Result<NamedDevice> {
        let device = Device::best()?;
        Ok(NamedDevice { name: device.info().kind.into(), device })
    }

    /// The same GPU with its own architecture, where the name asks for an older one's code.
    pub(crate) fn card(&self) -> Result<NamedDevice> {
        let parts = Vec::from_iter(self.name.split(':').filter(|part| Arch::named(part).is_none()));
        match parts.join(":") {
            name if name == self.name || is_emulated(&self.device) => Ok(self.clone()),
            name => NamedDevice::open(&name),
        }
    }

    pub fn arch(&self) -> Result<&'static Arch> {
        Ok(gemmc_build::architectures(&[self.device.arch()])?[0])
    }
}

/// Whether it runs a program's IR, and so needs no code.
pub(crate) fn is_simulator(device: &Device) -> bool {
    device.info().kind == "sim"
}

/// Whether the host stands in for a GPU, so that times say nothing about one.
pub fn is_emulated(device: &Device) -> bool {
    is_simulator(device) || device.info().kind.ends_with("-host")
}

/// NVIDIA's driver compiles one program at a time, where ptxas can run on every core.
pub(crate) fn suited_to<'o>(devices: &[NamedDevice], compiler: Compiler<'o>) -> Compiler<'o> {
    match devices.iter().any(|named| named.device.info().kind == "cuda") {
        true => compiler.native_if_possible(Target::Ptx),
        false => compiler,
    }
}

/// Chooses the variants of one kernel that are wanted, by index.
pub type Select<'s> = dyn Fn(&model::Kernel, &Chooser) -> Result<Vec<usize>> + Sync + 's;

/// One kernel instance on one device.
#[derive(Clone)]
pub struct Subject {
    pub model: Arc<model::Kernel>,
    pub kernel: Kernel,
    /// As `--device` takes it.
    pub device_name: String,
    /// The wanted variants that are loaded.
    pub variants: Vec<usize>,
    /// The wanted variants that the device cannot run, with the reason.
    pub unsupported: Vec<(usize, String)>,
    /// The wanted variants that it should run but its driver rejected, with the message.
    pub rejected: Vec<(usize, String)>,
}

impl Subject {
    /// Plans every kernel for every device, then emits and loads the variants that `select`
    /// picks, all on every core.
    pub fn compile(
        compiler: &Compiler,
        program: &gemmc_dsl::Program,
        models: &[Arc<model::Kernel>],
        devices: &[NamedDevice],
        select: &Select,
    ) -> Result<Vec<Subject>> {
        let pairs: Vec<_> = models
            .iter()
            .flat_map(|model| devices.iter().map(move |device| (model, device)))
            .collect();
        let jobs = pairs.iter().map(|(model, device)| Ok((&***model, device.arch()?)));
        let jobs = jobs.collect::<Result<Vec<_>>>()?;
        let planned = pairs.into_iter().zip(&jobs).zip(compiler.plan(program, &jobs)?);
        let (rest, mut builds): (Vec<_>, Vec<_>) =
            planned.filter(|(_, build)| !build.variants.is_empty()).unzip();
        let (pairs, jobs): (Vec<_>, Vec<(_, _)>) =
            rest.into_iter().map(|(pair, &job)| (pair, job)).unzip();
        let mut wanted = Vec::new();
        let mut programs: Vec<(&Arch, &mut Program)> = Vec::new();
        for (((model, named), (_, arch)), build) in pairs.iter().zip(&jobs).zip(&mut builds) {
            let DeviceInfo { name, driver, .. } = named.device.info();
            if !is_emulated(&named.device) {
                compiler.tuning.warn_if_foreign(model, arch, [name, driver], compiler.observer);
            }
            let signature = gemmc_codegen::signature(model);
            let chooser = Chooser { signature: &signature, build, device: named.device.info() };
            let variants = select(model, &chooser)?;
            let runs = |&index: &usize| chooser.unsupported(&build.variants[index]).is_none();
            let emitted =
                Vec::from_iter(build.with_other_parts(&variants).into_iter().filter(runs));
            if !is_simulator(&named.device) && !emitted.is_empty() {
                let chosen = build.programs_mut(|index| emitted.contains(&index));
                programs.extend(chosen.map(|program| (*arch, program)));
            }
            wanted.push((signature, variants));
        }
        suited_to(devices, compiler.clone()).emit(programs)?;

        let total = wanted.iter().map(|(_, variants)| variants.len()).sum();
        let stage = Stage::start(compiler.observer, "loading", total);
        let subjects = pairs.into_par_iter().zip(builds).zip(wanted);
        let subjects = subjects.map(|(((model, device), build), (signature, variants))| {
            let compiled = bundle::Kernel { signature, builds: vec![build] };
            Subject::load_counted(model.clone(), compiled, device, &variants, &stage)
        });
        subjects.collect()
    }

    /// Loads some variants of a kernel that is already compiled, or only planned for a simulator.
    pub fn load(
        model: Arc<model::Kernel>,
        compiled: bundle::Kernel,
        device: &NamedDevice,
        variants: &[usize],
    ) -> Result<Subject> {
        Subject::load_counted(model, compiled, device, variants, &Stage::start(&(), "", 0))
    }

    fn load_counted(
        model: Arc<model::Kernel>,
        compiled: bundle::Kernel,
        device: &NamedDevice,
        wanted: &[usize],
        stage: &Stage,
    ) -> Result<Subject> {
        // One simulator runs one launch at a time, so each subject gets its own.
        let own = is_simulator(&device.device).then(|| Device::open(&device.name)).transpose()?;
        let kernel = Kernel::unloaded(own.as_ref().unwrap_or(&device.device), compiled)?;
        let load = |&index: &usize| (index, stage.finished(kernel.load_variant(index)));
        let mut outcomes: Vec<_> = wanted.par_iter().map(load).collect();
        let others = kernel.build().with_other_parts(wanted).into_par_iter();
        let others = others.filter(|index| !wanted.contains(index));
        let is_rejected = |outcome: &gemmc_runtime::Result<()>| {
            !matches!(outcome, Ok(()) | Err(gemmc_runtime::Error::Unsuitable { .. }))
        };
        outcomes.par_extend(
            others.map(|index| (index, kernel.load_variant(index))).filter(|it| is_rejected(&it.1)),
        );
        let (mut variants, mut unsupported, mut rejected) = (Vec::new(), Vec::new(), Vec::new());
        for (index, outcome) in outcomes {
            match outcome {
                Ok(()) => variants.push(index),
                Err(gemmc_runtime::Error::Unsuitable { reason, .. }) => {
                    unsupported.push((index, reason))
                }
                Err(error) => rejected.push((index, error.to_string())),
            }
        }
        let device_name = device.name.clone();
        Ok(Subject { model, kernel, device_name, variants, unsupported, rejected })
    }

    pub fn variant(&self, index: usize) -> &bundle::Variant {
        &self.kernel.build().variants[index]
    }
}

/// How a variant computes on the device that it is loaded on.
pub(crate) fn arithmetic(kernel: &Kernel, variant: usize) -> crate::oracle::Arithmetic {
    let (build, backend) = (kernel.build(), kernel.device().backend());
    crate::oracle::Arithmetic {
        numerics: build.variants[variant].numerics,
        has_inexact_tensor_cores: backend.has_inexact_tensor_cores(&build.arch),
    }
}
