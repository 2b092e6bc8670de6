//! Planning and emitting many kernels at once.

use crate::native::Tool;
use crate::tuning::Tuning;
use crate::{Cache, Error, Observer, Result, Stage, VariantFilter};
use gemmc_bundle::{self as bundle, Build, Bundle, Entry, Pack};
use gemmc_codegen::{self as codegen, Arch, Options, Space, Target};
use gemmc_dsl::{Program, model};
use gemmc_ir::Function;
use rayon::prelude::*;
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::panic::{self, AssertUnwindSafe};

/// How to build. The default has no cache and no tuning, and reports nothing.
#[derive(Clone)]
pub struct Compiler<'o> {
    /// Plans the whole tuning space, not only the variants built by default.
    pub wide: bool,
    /// Which variants are built. Naming any leaves the tuning file out of the choice among them.
    pub variants: VariantFilter,
    /// The targets whose machine code is added, by the vendor's own compiler.
    pub native: Vec<Target>,
    /// A program that the vendor's compiler refuses, as an old one may, is left to the driver.
    pub is_native_optional: bool,
    /// The measured winners to compile in.
    pub tuning: Tuning,
    /// Where plans and code are kept between builds.
    pub cache: Cache,
    /// Hears of progress and warnings.
    pub observer: &'o dyn Observer,
}

impl Default for Compiler<'_> {
    fn default() -> Self {
        let (variants, tuning, cache) = Default::default();
        let (native, is_native_optional) = (Vec::new(), false);
        Compiler { wide: false, variants, native, is_native_optional, tuning, cache, observer: &() }
    }
}

impl Compiler<'_> {
    /// Builds each of `kernels`, which are instances of `program`, for each of `archs`.
    pub fn bundle(
        &self,
        program: &Program,
        kernels: &[model::Kernel],
        archs: &[&'static Arch],
    ) -> Result<Bundle> {
        let jobs: Vec<_> = kernels
            .iter()
            .flat_map(|kernel| archs.iter().map(move |&arch| (kernel, arch)))
            .collect();
        let mut builds = self.plan(program, &jobs)?;
        let programs = builds.iter_mut().zip(&jobs).flat_map(|(build, &(_, arch))| {
            build.programs_mut(|_| true).map(move |program| (arch, program))
        });
        self.emit(programs.collect())?;
        let mut builds = builds.into_iter();
        let kernels = kernels.iter().map(|kernel| bundle::Kernel {
            signature: codegen::signature(kernel),
            builds: builds
                .by_ref()
                .take(archs.len())
                .filter(|build| !build.variants.is_empty())
                .collect(),
        });
        Ok(Bundle { kernels: kernels.filter(|kernel| !kernel.builds.is_empty()).collect() })
    }

    /// The same compiler, adding machine code for `target` if the vendor's compiler is at hand.
    pub fn native_if_possible(mut self, target: Target) -> Self {
        if !self.native.contains(&target) && Tool::find(target).is_ok() {
            self.native.push(target);
            self.is_native_optional = true;
        }
        self
    }

    /// The contents of a bundle's file, compressed on all cores.
    pub fn encode(&self, bundle: &Bundle) -> Result<Vec<u8>> {
        let entries = bundle.kernels.par_iter().map(|kernel| {
            let signature = &kernel.signature;
            let pack = |builds| {
                self.cache.value(&("pack", signature, builds), || Pack::new(signature, builds))
            };
            let packs = Vec::from_iter(Pack::groups(&kernel.builds)).into_par_iter().map(pack);
            Ok(Entry::new(signature.clone(), packs.collect::<Result<_, _>>()?))
        });
        Ok(bundle::file_of(entries.collect::<Result<_>>()?)?)
    }

    /// Lowers the variants of each job to IR, leaving their code empty.
    pub fn plan(
        &self,
        program: &Program,
        jobs: &[(&model::Kernel, &'static Arch)],
    ) -> Result<Vec<Build>> {
        let stage = Stage::start(self.observer, "planning", jobs.len());
        let plan = |&(kernel, arch): &(&model::Kernel, &Arch)| {
            let plan = |keep| self.plan_cached(kernel, arch, keep);
            let build = match self.variants.0.is_empty() {
                true => self.tuning.apply(program, kernel, arch, plan, self.observer),
                false => plan(self.tuning.winners(kernel, arch)),
            };
            stage.finished(
                build.map(|build| Build { prices: self.tuning.prices_for(arch), ..build }),
            )
        };
        let builds: Vec<_> = jobs.par_iter().map(plan).collect();
        let blame =
            |(build, (kernel, arch)): (Result<Build, codegen::Error>, &(&model::Kernel, &Arch))| {
                build.map_err(|error| {
                    explain(error, &format!("`{}` for {}", kernel.name, arch.name), Some(program))
                })
            };
        let builds = builds.into_iter().zip(jobs).map(blame).collect::<Result<Vec<_>>>()?;
        match builds.iter().all(|build| build.variants.is_empty()) && !jobs.is_empty() {
            true => Err(self.no_such_variant(jobs)),
            false => Ok(builds),
        }
    }

    fn no_such_variant(&self, jobs: &[(&model::Kernel, &'static Arch)]) -> Error {
        let names = RefCell::new(BTreeSet::new());
        let note = |name: &str| {
            names.borrow_mut().insert(name.to_owned());
            false
        };
        for (kernel, arch) in jobs {
            let _ = guarded(|| codegen::plan_named(kernel, arch, &self.options(Vec::new()), &note));
        }
        let (wanted, names) = (self.variants.0.join(" or "), Vec::from_iter(names.take()));
        Error::Input(format!("no variant is named {wanted}; there are: {}", names.join(", ")))
    }

    fn options(&self, keep: Vec<String>) -> Options {
        Options { space: if self.wide { Space::Wide } else { Space::Default }, keep }
    }

    fn plan_cached(
        &self,
        kernel: &model::Kernel,
        arch: &Arch,
        keep: Vec<String>,
    ) -> Result<Build, codegen::Error> {
        let (options, filter) = (self.options(keep), &self.variants);
        let key = format!("{kernel:?} {} {options:?} {filter:?}", arch.name);
        let plan = || codegen::plan_named(kernel, arch, &options, &|name| filter.takes(name));
        self.cache.value(&("plan", key), || guarded(plan))
    }

    /// Fills in each program's code. Identical programs are emitted once.
    pub fn emit(&self, programs: Vec<(&'static Arch, &mut bundle::Program)>) -> Result<()> {
        let is_used = |target: &&Target| programs.iter().any(|(arch, _)| arch.target == **target);
        let tools =
            self.native.iter().filter(is_used).map(|&target| Ok((target, Tool::find(target)?)));
        let tools: HashMap<Target, Tool> = tools.collect::<Result<_>>()?;
        let mut distinct: Vec<(&Arch, &[u8])> = Vec::new();
        let mut known = HashMap::new();
        let numbers = programs.iter().map(|(arch, program)| {
            *known.entry((arch.processor(), &program.ir)).or_insert_with(|| {
                distinct.push((arch, &program.ir));
                distinct.len() - 1
            })
        });
        let numbers: Vec<usize> = numbers.collect();

        let stage = Stage::start(self.observer, "emitting", distinct.len());
        let emit = |&(arch, ir): &(&Arch, &[u8])| {
            stage.finished(self.emit_one(arch, ir, tools.get(&arch.target)))
        };
        let emitted: Vec<_> =
            distinct.par_iter().with_max_len(1).map(emit).collect::<Result<_>>()?;
        for ((_, program), number) in programs.into_iter().zip(numbers) {
            (program.code, program.native) = emitted[number].clone();
        }
        Ok(())
    }

    fn emit_one(&self, arch: &Arch, ir: &[u8], tool: Option<&Tool>) -> Result<(Vec<u8>, Vec<u8>)> {
        let version = codegen::emit::tool_version(arch).to_le_bytes();
        let emitted = |form: &[u8], emit: &dyn Fn(&Function) -> Result<Vec<u8>, codegen::Error>| {
            let code =
                self.cache.get_or_make(&[form, arch.processor().as_bytes(), &version, ir], || {
                    let function = Function::from_bytes(ir)
                        .map_err(|why| codegen::Error::Internal(why.to_string()))?;
                    guarded(|| emit(&function))
                });
            code.map_err(|error| explain(error, arch.name, None))
        };
        let code = emitted(b"code", &|function| codegen::emit(function, arch))?;
        if arch.target == Target::Spirv {
            return Ok((code, emitted(b"halves", &codegen::emit::emit_with_halves)?));
        }
        let native = tool.map(|tool| {
            let key = [b"native", arch.name.as_bytes(), &tool.version, &code];
            let native = self.cache.get_or_make(&key, || tool.compile(&code, arch));
            if self.is_native_optional { Ok(native.unwrap_or_default()) } else { native }
        });
        Ok((code, native.transpose()?.unwrap_or_default()))
    }
}

/// Turns a panic in the compiler into an error, which can then name the kernel.
pub(crate) fn guarded<T>(
    work: impl FnOnce() -> Result<T, codegen::Error>,
) -> Result<T, codegen::Error> {
    let panicked = |_| Err(codegen::Error::Internal("the compiler panicked".into()));
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)
}

fn explain(error: codegen::Error, subject: &str, program: Option<&Program>) -> Error {
    let message = format!("cannot build {subject}: {error}");
    match (error, program) {
        (codegen::Error::MissingTool(advice), _) => Error::MissingTool(advice),
        (codegen::Error::Unrealisable { help, span: Some(span), .. }, Some(program)) => {
            program.error_at(span, &message, Some(&help)).into()
        }
        (codegen::Error::Unrealisable { help, .. }, _) => {
            Error::Input(format!("{message}\n  = help: {help}"))
        }
        (codegen::Error::Internal(_), _) => Error::Input(message),
    }
}
