//! The arguments that commands share, and what they open.

use crate::console::Console;
use gemmc_build::tuning::Tuning;
use gemmc_build::{Cache, Compiler, VariantFilter};
use gemmc_codegen::Target;
use gemmc_dsl::{Program, model};
use gemmc_harness::bench::{Suite, cases_for, survey};
use gemmc_harness::model::Shape;
use gemmc_harness::{DimList, Error, NamedDevice, Result, Select, Subject};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A file, and which of its kernels are meant.
#[derive(clap::Args)]
pub struct SourceArgs {
    /// The .gemm file
    pub file: PathBuf,
    /// Only this instance, such as 'linear<q4_k>', or all those of a kernel; may be repeated
    #[arg(long = "kernel", short, value_name = "NAME")]
    pub kernels: Vec<String>,
}

/// The devices that a test runs on.
#[derive(clap::Args)]
pub struct DeviceArgs {
    /// cuda, cuda:ARCH, vulkan, hip, metal, sim:ARCH, or sim for every architecture; may be
    /// repeated [default: the best GPU, else sim]
    #[arg(long = "device", value_name = "DEVICE", value_delimiter = ',')]
    devices: Vec<String>,
}

impl DeviceArgs {
    pub fn open(&self) -> Result<Vec<NamedDevice>> {
        let names = if self.devices.is_empty() {
            vec![NamedDevice::best()?.name]
        } else {
            self.devices.clone()
        };
        let open = |name: &String| NamedDevice::open_each_arch(name);
        Ok(names.iter().map(open).collect::<Result<Vec<_>>>()?.concat())
    }
}

/// How kernels are compiled.
#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Compiling")]
pub struct CompileArgs {
    /// Only variants of this name, in which * stands for any text; may be repeated
    #[arg(long = "variant", value_name = "NAME", value_delimiter = ',')]
    pub variants: Vec<String>,
    /// Open the whole tuning space, not only the variants that are built by default
    #[arg(long)]
    pub wide: bool,
    /// Add NVIDIA machine code, made by ptxas
    #[arg(long)]
    pub cubin: bool,
    /// Ignore the tuning file
    #[arg(long)]
    pub untuned: bool,
    /// Neither read nor write the cache
    #[arg(long)]
    pub no_cache: bool,
}

impl CompileArgs {
    pub fn filter(&self) -> VariantFilter {
        VariantFilter(self.variants.clone())
    }

    /// Selects those that `--variant` names. A layer's build also has others, for its other parts.
    pub fn named_variants(&self) -> Box<Select<'static>> {
        let filter = self.filter();
        Box::new(move |_, chooser| {
            let variants = &chooser.build.variants;
            Ok((0..variants.len()).filter(|&index| filter.takes(&variants[index].name)).collect())
        })
    }
}

/// A checked file with its chosen instances, and a compiler for them.
pub struct Session<'c> {
    pub program: Program,
    pub kernels: Vec<model::Kernel>,
    pub compiler: Compiler<'c>,
}

impl<'c> Session<'c> {
    pub fn open(
        source: &SourceArgs,
        how: &CompileArgs,
        console: &'c Console,
    ) -> Result<Session<'c>> {
        let program = Program::open(&source.file).map_err(gemmc_build::Error::from)?;
        let kernels = gemmc_build::instances(&program, &source.kernels)?;
        Ok(Session::new(program, kernels, &source.file, how, console))
    }

    /// Like [`Session::open`], but a kernel with a bare `<W>` may be named without a format, which
    /// [`Session::add_formats_of`] then takes from a model.
    pub fn open_for_model(
        source: &SourceArgs,
        how: &CompileArgs,
        console: &'c Console,
    ) -> Result<Session<'c>> {
        let program = Program::open(&source.file).map_err(gemmc_build::Error::from)?;
        let is_bare = |name: &&String| {
            program.kernel_names().any(|known| known == *name) && program.instances(name).is_err()
        };
        let listed = Vec::from_iter(source.kernels.iter().filter(|name| !is_bare(name)));
        let kernels = match listed.is_empty() && !source.kernels.is_empty() {
            true => Vec::new(),
            false => gemmc_build::instances(&program, &listed)?,
        };
        Ok(Session::new(program, kernels, &source.file, how, console))
    }

    /// A suite's own kernels, or those of them that are `named`.
    pub fn of_suite(
        suite: Suite,
        named: &[String],
        how: &CompileArgs,
        console: &'c Console,
    ) -> Result<Session<'c>> {
        if suite != Suite::Survey {
            let why = "only the survey has kernels of its own; name a .gemm file";
            return Err(Error::Input(why.into()));
        }
        let (program, all) = survey::program()?;
        let kernels = if named.is_empty() { all } else { gemmc_build::instances(&program, named)? };
        let how = CompileArgs { untuned: true, ..how.clone() };
        Ok(Session::new(program, kernels, Path::new(""), &how, console))
    }

    fn new(
        program: Program,
        kernels: Vec<model::Kernel>,
        file: &Path,
        how: &CompileArgs,
        console: &'c Console,
    ) -> Session<'c> {
        let tuning = (!how.untuned).then(|| Tuning::load(&Tuning::path_for(file), console));
        let compiler = Compiler {
            wide: how.wide,
            variants: how.filter(),
            native: how.cubin.then_some(Target::Ptx).into_iter().collect(),
            tuning: tuning.unwrap_or_default(),
            cache: if how.no_cache { Cache::default() } else { Cache::of_user() },
            observer: console,
            is_native_optional: false,
        };
        Session { program, kernels, compiler }
    }

    /// The files that the program was read from.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.program.sources().iter().map(|source| Path::new(&source.name))
    }

    /// Refuses a file that gives a command nothing to do.
    pub fn require_kernels(&self) -> Result<()> {
        match self.kernels.is_empty() {
            true => Err(Error::Input(
                "the file lists no kernel instance; name one with --kernel".into(),
            )),
            false => Ok(()),
        }
    }

    /// Each kernel's cases. Of kernels that nobody named, it keeps those that the shapes are for.
    pub fn keep_fitting(
        &mut self,
        source: &SourceArgs,
        suite: Option<Suite>,
        lists: &[DimList],
    ) -> Result<Vec<Vec<Vec<u64>>>> {
        self.require_kernels()?;
        let names = BTreeSet::from_iter(self.kernels.iter().flat_map(|kernel| kernel.dims.clone()));
        let names = Vec::from_iter(names);
        lists.iter().try_for_each(|list| list.require_known("the kernel", &names))?;
        let cases = |kernel: &model::Kernel| match cases_for(kernel, suite, lists)? {
            none if none.is_empty() => {
                Err(Error::Input(format!("no case of the suite fits `{}` and --dims", kernel.name)))
            }
            cases => Ok(cases),
        };
        let is_meant = |kernel: &model::Kernel| {
            suite.is_none_or(|suite| suite.is_about(kernel)) && cases(kernel).is_ok()
        };
        if source.kernels.is_empty() && self.kernels.iter().any(is_meant) {
            self.kernels.retain(is_meant);
        }
        self.kernels.iter().map(cases).collect()
    }

    /// Adds an instance for each format among `shapes` to each kernel that was named without
    /// arguments, or to every kernel if none was named. One that takes no format is left alone.
    pub fn add_formats_of(&mut self, source: &SourceArgs, shapes: &[Shape]) {
        let is_open =
            |name: &&str| source.kernels.is_empty() || source.kernels.iter().any(|it| it == name);
        let formats = BTreeSet::from_iter(shapes.iter().flat_map(|shape| shape.formats.names()));
        for name in BTreeSet::from_iter(self.program.kernel_names().filter(is_open)) {
            for format in &formats {
                let kernel = self.program.instance(&format!("{name}<{format}>")).ok();
                self.kernels.extend(kernel.filter(|kernel| !self.kernels.contains(kernel)));
            }
        }
    }

    /// Compiles the variants that `select` picks for each kernel, and loads them on each device.
    pub fn subjects(&self, devices: &[NamedDevice], select: &Select) -> Result<Vec<Subject>> {
        let models: Vec<_> = self.kernels.iter().cloned().map(Arc::new).collect();
        Subject::compile(&self.compiler, &self.program, &models, devices, select)
    }
}

/// The device of that name, or the best one.
pub fn open_device(name: Option<&str>) -> Result<NamedDevice> {
    name.map_or_else(NamedDevice::best, NamedDevice::open)
}

/// The error for a `--variant` that matched nothing.
pub fn no_such_variant<'b>(
    how: &CompileArgs,
    builds: impl Iterator<Item = &'b gemmc_bundle::Build>,
) -> Error {
    let mut names: Vec<&str> =
        builds.flat_map(|build| &build.variants).map(|variant| &*variant.name).collect();
    names.sort_unstable();
    names.dedup();
    let (wanted, names) = (how.variants.join(" or "), names.join(", "));
    Error::Input(format!("no variant that can serve is named {wanted}; there are: {names}"))
}

/// `text` as one word for a shell.
pub fn quoted(text: &str) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "_-.,/:=+".contains(letter);
    if text.chars().all(is_plain) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}
