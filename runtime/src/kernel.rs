//! A kernel on a device: one build, and the programs loaded from it.

use crate::backend::Module;
use crate::choice::Chooser;
use crate::error::list;
use crate::memo::Memo;
use crate::{Device, DeviceInfo, Error, Problem, Result, validate};
use gemmc_bundle::{self as bundle, Archive, Build, Signature, Step, Storage, Tensor, Variant};
use std::sync::{Arc, OnceLock};
use std::{fmt, panic, thread};

pub(crate) type Modules = Vec<Box<dyn Module>>;

/// A kernel that is ready to launch on one device. Clones share what is loaded.
#[derive(Clone)]
pub struct Kernel {
    pub(crate) loaded: Arc<Loaded>,
    pub(crate) memo: Arc<Memo>,
    info: Arc<DeviceInfo>,
}

pub(crate) struct Loaded {
    /// For each variant, one module for each step.
    pub variants: Vec<OnceLock<Modules>>,
    /// For each layout, those of `pack` and of `unpack`.
    pub conversions: Vec<[OnceLock<Modules>; 2]>,
    pub device: Device,
    source: Arc<bundle::Kernel>,
    build: usize,
}

impl Kernel {
    /// Loads every variant that the device can run, on all cores. Where the driver rejects the
    /// best build, an older architecture's is tried.
    pub fn load(device: &Device, source: impl Into<Arc<bundle::Kernel>>) -> Result<Kernel> {
        let source = source.into();
        let builds = checked_builds(device, &source)?.into_iter();
        Kernel::load_first(device, &source.signature, builds.map(|at| Ok((source.clone(), at))))
    }

    /// [`Kernel::load`] for one kernel of a bundle file. Only the builds that are tried are decoded.
    pub fn from_archive(device: &Device, archive: &Archive, name: &str) -> Result<Kernel> {
        Kernel::from_archive_for(device, archive, name, &[])
    }

    /// The same, but unless `sizes` is empty, it loads only the variants that serve contiguous tensors
    /// of those sizes, and one that serves anything. Other launches are then right, but slow.
    pub fn from_archive_for(
        device: &Device,
        archive: &Archive,
        name: &str,
        sizes: &[&[(&str, u64)]],
    ) -> Result<Kernel> {
        let entry = archive.entry(name)?;
        let archs: Vec<_> = entry.archs().collect();
        let order = suitable_builds(device, &entry.signature, &archs)?;
        let sizes = sizes
            .iter()
            .map(|named| ordered(&entry.signature, named))
            .collect::<Result<Vec<_>>>()?;
        let decode = |index: usize| {
            let mut kernel = entry.decode(|arch| arch == archs[index])?;
            if !sizes.is_empty() {
                let (signature, build) = (&kernel.signature, &kernel.builds[0]);
                let needed = Chooser { signature, build, device: device.info() }.needed(&sizes)?;
                kernel.builds[0].keep_variants(&needed);
            }
            Ok((Arc::new(kernel), 0))
        };
        Kernel::load_first(device, &entry.signature, order.into_iter().map(decode))
    }

    fn load_first(
        device: &Device,
        signature: &Signature,
        builds: impl Iterator<Item = Result<(Arc<bundle::Kernel>, usize)>>,
    ) -> Result<Kernel> {
        let mut reasons = Vec::new();
        for build in builds {
            let (source, build) = build?;
            let kernel = Kernel::of_build(device, source, build);
            match kernel.load_supported() {
                Ok(()) => return Ok(kernel),
                Err(error) => reasons.push(format!("{}: {error}", kernel.build().arch)),
            }
        }
        Err(Error::Load {
            kernel: signature.name.clone(),
            device: device.info().name.clone(),
            driver: device.info().driver.clone(),
            reasons: reasons.join("; "),
        })
    }

    /// Takes the best build but loads nothing yet: call [`Kernel::load_variant`] for each variant
    /// that will be launched. Only those need to have code.
    #[cfg(feature = "internals")]
    pub fn unloaded(device: &Device, source: impl Into<Arc<bundle::Kernel>>) -> Result<Kernel> {
        let source = source.into();
        let build = checked_builds(device, &source)?[0];
        Ok(Kernel::of_build(device, source, build))
    }

    fn of_build(device: &Device, source: Arc<bundle::Kernel>, build: usize) -> Kernel {
        let variants = source.builds[build].variants.iter().map(|_| OnceLock::new()).collect();
        let conversions = source.builds[build].layouts.iter().map(|_| Default::default()).collect();
        let loaded = Loaded { variants, conversions, device: device.clone(), source, build };
        Kernel {
            loaded: Arc::new(loaded),
            memo: Arc::default(),
            info: Arc::new(device.info().clone()),
        }
    }

    /// The same kernel, sharing what is loaded, but dividing its work as if the device had this
    /// many processors.
    #[cfg(feature = "internals")]
    pub fn with_processors(&self, processors: u32) -> Kernel {
        let info = DeviceInfo { processors: processors.max(1), ..(*self.info).clone() };
        Kernel { loaded: self.loaded.clone(), memo: Arc::default(), info: Arc::new(info) }
    }

    /// Loads one variant, unless it is loaded. Many threads may do so at once.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn load_variant(&self, index: usize) -> Result<()> {
        let variant = self.variant(index)?;
        if let Some(obstacle) = self.chooser().unsupported(variant) {
            let reason = format!("it {obstacle}");
            return Err(Error::Unsuitable { variant: variant.name.clone(), reason });
        }
        self.load_steps(&self.loaded.variants[index], &variant.steps).map(drop)
    }

    fn load_supported(&self) -> Result<()> {
        let variants = &self.build().variants;
        let workers = thread::available_parallelism().map_or(1, usize::from).min(variants.len());
        let load_share = |worker| {
            let share = (worker..variants.len()).step_by(workers);
            let supported = |&index: &usize| self.chooser().unsupported(&variants[index]).is_none();
            share.filter(supported).try_for_each(|index| self.load_variant(index))
        };
        thread::scope(|scope| {
            let spawn = |worker| scope.spawn(move || load_share(worker));
            let threads: Vec<_> = (0..workers).map(spawn).collect();
            let mut results = threads.into_iter().map(|thread| thread.join());
            results.try_for_each(|result| result.unwrap_or_else(|p| panic::resume_unwind(p)))
        })
    }

    pub(crate) fn load_steps<'k>(
        &self,
        slot: &'k OnceLock<Modules>,
        steps: &[Step],
    ) -> Result<&'k Modules> {
        if let Some(modules) = slot.get() {
            return Ok(modules);
        }
        let load = |step| self.device().backend().load(&self.build().arch, step);
        let modules = steps.iter().map(load).collect::<Result<_>>()?;
        Ok(slot.get_or_init(|| modules))
    }

    /// Where it runs.
    pub fn device(&self) -> &Device {
        &self.loaded.device
    }

    /// What a launch must pass.
    pub fn signature(&self) -> &Signature {
        &self.loaded.source.signature
    }

    /// The build that serves this device.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn build(&self) -> &Build {
        &self.loaded.source.builds[self.loaded.build]
    }

    /// What picks the variant of each launch. Its `workspace_bound(dims)` gives the bytes of workspace
    /// that are enough at those sizes, whatever the strides and alignments.
    pub fn chooser(&self) -> Chooser<'_> {
        Chooser { signature: self.signature(), build: self.build(), device: &self.info }
    }

    /// The sizes of the dimensions in the signature's order, from their names in any order.
    pub fn dims(&self, named: &[(&str, u64)]) -> Result<Vec<u64>> {
        ordered(self.signature(), named)
    }

    /// The bytes of each declared buffer at these dimensions, when it is contiguous: for each
    /// parameter, and then for each result. A scalar has none.
    pub fn buffer_bytes(&self, dims: &[u64]) -> Result<Vec<Vec<u64>>> {
        let (facts, signature) = (self.chooser().facts(dims.into())?, self.signature());
        let params = (0..).zip(&signature.params).map(|(index, param)| match &param.storage {
            Storage::Packed { buffers, .. } => {
                buffers.iter().map(|it| facts.size(&it.bytes)).collect()
            }
            Storage::Dense(_) if param.dims.is_empty() => Vec::new(),
            Storage::Dense(_) => vec![facts.span(Tensor::Param(index))],
        });
        let results = (0..signature.results.len() as u32).map(Tensor::Result);
        Ok(params.chain(results.map(|tensor| vec![facts.span(tensor)])).collect())
    }

    /// Bytes of workspace that the variant which serves `problem` needs.
    pub fn workspace_bytes<'p>(&self, problem: impl Into<Problem<'p>>) -> Result<u64> {
        let (chooser, problem) = (self.chooser(), problem.into());
        chooser.workspace_bytes(self.variant(chooser.choose(problem)?)?, problem)
    }

    pub(crate) fn variant(&self, index: usize) -> Result<&Variant> {
        let variants = &self.build().variants;
        let known = || list(0..variants.len());
        let missing =
            || Error::NotFound { what: "variant", name: index.to_string(), known: known() };
        variants.get(index).ok_or_else(missing)
    }
}

fn ordered(signature: &Signature, named: &[(&str, u64)]) -> Result<Vec<u64>> {
    let Signature { name, dims, .. } = signature;
    validate::count(name, "dimensions", dims.len(), named.len())?;
    let size = |dim: &String| {
        let problem = || format!("the size of {dim} is not given");
        let given = named.iter().find(|(name, _)| name == dim).map(|(_, size)| *size);
        given.ok_or_else(|| Error::Shape { kernel: name.clone(), problem: problem() })
    };
    dims.iter().map(size).collect()
}

fn checked_builds(device: &Device, source: &bundle::Kernel) -> Result<Vec<usize>> {
    source.validate()?;
    let archs: Vec<_> = source.builds.iter().map(|build| build.arch.as_str()).collect();
    suitable_builds(device, &source.signature, &archs)
}

/// Indices of the architectures that the device runs, best first. There is at least one.
fn suitable_builds(device: &Device, signature: &Signature, built: &[&str]) -> Result<Vec<usize>> {
    let info = device.info();
    let position = |arch: &String| built.iter().position(|built| built == arch);
    let builds: Vec<_> = info.archs.iter().filter_map(position).collect();
    if builds.is_empty() {
        let (kernel, device) = (signature.name.clone(), info.name.clone());
        return Err(Error::NoBuild { kernel, built: list(built), device, runs: list(&info.archs) });
    }
    Ok(builds)
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} for {}", self.signature().name, self.build().arch)
    }
}
