//! `gemm!`: from a request to a bundle and the type that launches it.

use crate::bindings::{self, BUNDLE};
use crate::expansion::Expansion;
use crate::request::{Printed, Request, Source};
use crate::tokens::{self, Failure, Result, text_of};
use gemmc_build::tuning::Tuning;
use gemmc_build::{Cache, Compiler, Error, Observer};
use gemmc_bundle::{Archive, Build, Bundle};
use gemmc_dsl::{Diagnostics, Disk, Program, model};
use proc_macro::{Delimiter, Group, Literal, TokenStream, TokenTree};
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

pub fn expand(input: TokenStream) -> Result<TokenStream> {
    let request = Request::parse(input)?;
    let archs = architectures().map_err(Failure::new)?;
    let cache = Cache::at(Path::new(env!("OUT_DIR")));
    let (inline, files) = match &request.source {
        Source::File(path) => ("", vec![text_of(path)?, text_of(&Tuning::path_for(path))?]),
        Source::Inline(printed) => (&printed.text[..], Vec::new()),
    };
    let key = format!(
        "{:?}",
        (
            inline,
            Vec::from_iter(request.specs.iter().map(|it| &it.text)),
            &request.declared,
            &archs,
            named_targets(),
            KEEPS_IR
        )
    );
    let make = |known: &[String]| compile(&request, &archs, &cache, known);
    output(&request, Expansion::cached(&cache, &key, files, make)?)
}

/// Gives only the list of files, unless all of them are `known`.
fn compile(
    request: &Request,
    archs: &[&str],
    cache: &Cache,
    known: &[String],
) -> Result<Expansion> {
    // The language's parser needs spans that count bytes, which rustc's own do not.
    proc_macro2::fallback::force();

    let (program, tuning) = match &request.source {
        Source::File(path) => (Program::open(path), Some(Tuning::path_for(path))),
        Source::Inline(printed) => (Program::parse("gemm!", &printed.text, &mut Disk), None),
    };
    let program =
        &program.map_err(|diagnostics| locate(request, &request.specs[0], diagnostics))?;
    let on_disk = program.sources().iter().skip(matches!(request.source, Source::Inline(_)).into());
    let mut files: Vec<_> = on_disk.map(|file| file.name.clone()).collect();
    files.extend(tuning.as_deref().map(text_of).transpose()?);
    if files.iter().any(|file| !known.contains(file)) {
        return Ok(Expansion { files, ..Expansion::default() });
    }

    let (mut bundle, mut instances, mut warnings) = (Vec::new(), Vec::new(), String::new());
    for spec in &request.specs {
        let located = |diagnostics| locate(request, spec, diagnostics);
        let named = match (
            &spec.text[..],
            Vec::from_iter(program.kernel_names()),
            program.default_instances(),
        ) {
            ("", _, [only]) => vec![only.clone()],
            ("", names, all @ [_, ..]) if names.len() == 1 => all.to_vec(),
            ("", ..) => {
                return Err(Failure::new(
                    "name the instance to compile after the items, as in `linear<q4_k>`",
                ));
            }
            (spec, ..) => program.instances(spec).map_err(located)?,
        };
        for kernel in &named {
            let spec = if spec.text.is_empty() { &kernel.name } else { &spec.text };
            let job =
                Job { request, spec, program, kernel: kernel.clone(), tuning: tuning.clone() };
            let bytes = job.cached(archs, cache).map_err(|error| match error {
                Error::Source(diagnostics) => located(diagnostics),
                other => Failure::new(other),
            })?;
            let archive = Archive::from_bytes(&bytes).map_err(Failure::new)?;
            let signature = archive.entry(&kernel.name).map_err(Failure::new)?.signature.clone();
            instances.push((signature, bundle.len()..bundle.len() + bytes.len()));
            bundle.extend(&bytes);
            warnings += &slowness(kernel, archs).map_err(Failure::new)?;
        }
    }
    let name = match &request.declared {
        Some((_, name)) => name.clone(),
        None => bindings::Names::default().fresh(&bindings::type_name(&instances[0].0.name)),
    };
    let instances = Vec::from_iter(instances.iter().map(|(it, bytes)| (it, bytes.clone())));
    Ok(Expansion { files, methods: bindings::methods(&name, &instances)?, name, warnings, bundle })
}

fn slowness(kernel: &model::Kernel, archs: &[&str]) -> Result<String, Error> {
    let (kernels, archs) = (std::slice::from_ref(kernel), gemmc_build::architectures(archs)?);
    let slow = gemmc_build::slow_kernels(kernels, &archs, &named_targets())?;
    Ok(Vec::from_iter(slow.iter().map(|it| format!("warning: gemm!: {it}\n"))).concat())
}

fn named_targets() -> Vec<String> {
    let list = env::var("GEMMC_ARCHS").unwrap_or_default();
    list.split([',', ' ']).filter(|name| !name.is_empty()).map(String::from).collect()
}

fn output(request: &Request, expansion: Expansion) -> Result<TokenStream> {
    let Expansion { files, name, methods, warnings, bundle } = expansion;
    eprint!("{warnings}");
    // These make Cargo expand it again when the variable or a file changes.
    let mut body = String::from(
        r#"const _: ::core::option::Option<&str> = ::core::option_env!("GEMMC_ARCHS");"#,
    );
    for path in files.iter().map(Path::new).filter(|path| path.is_file()) {
        body += &format!("const _: &[u8] = {};", tokens::included(path)?);
    }
    let mut body = tokens::parse(&format!("{body} {methods} static {BUNDLE}: &[u8] ="));
    body.extend([TokenTree::from(Literal::byte_string(&bundle))]);
    body.extend(tokens::parse(";"));

    let head = request.declared.as_ref().map_or("struct", |(head, _)| head);
    let mut items = tokens::parse(&format!("{} const _: () =", bindings::declaration(head, &name)));
    items.extend([braced(body)].into_iter().chain(tokens::parse(";")));
    if request.declared.is_some() {
        return Ok(items);
    }
    items.extend(tokens::parse(&format!("::gemmc::glue::compiled({name}::load_only)")));
    Ok(braced(items).into())
}

/// The first error, at its token if that is in the call, and otherwise with its file and line.
fn locate(request: &Request, spec: &Printed, diagnostics: Diagnostics) -> Failure {
    let error = &diagnostics.errors()[0];
    let printed = match (error.span.file, &request.source) {
        (model::Span::SPEC, _) => spec,
        (model::Span::ROOT, Source::Inline(printed)) => printed,
        _ => return Failure::new(diagnostics.to_string().trim_start_matches("error: ")),
    };
    let help = error.help.iter().map(|help| format!("\nhelp: {help}"));
    let message = error.message.clone() + &help.collect::<String>();
    printed.blame(message, error.span.start as usize, error.span.end as usize)
}

/// The architectures that the features select and `GEMMC_ARCHS` leaves.
fn architectures() -> Result<Vec<&'static str>, Error> {
    let targets = [
        (cfg!(feature = "cuda"), "ptx"),
        (cfg!(feature = "hip"), "amdgpu"),
        (cfg!(feature = "metal"), "msl"),
        (cfg!(feature = "vulkan"), "spirv"),
    ];
    let targets: Vec<_> =
        targets.into_iter().filter_map(|(on, target)| on.then_some(target)).collect();
    let mut archs = gemmc_build::architectures(&targets)?;
    let only = gemmc_build::architectures(&named_targets())?;
    archs.retain(|arch| only.is_empty() || only.contains(arch));
    match archs[..] {
        [] if cfg!(feature = "sim") => Ok(vec![gemmc_build::Arch::SIMULATED.name]),
        [] if targets.is_empty() => Err(Error::Input(
            "no target is selected: turn on gemmc's feature `cuda-driver`, `vulkan`, `metal`, `hip` or `sim`".into(),
        )),
        [] => Err(Error::Input("GEMMC_ARCHS leaves none of the targets that features select".into())),
        _ => Ok(archs.iter().map(|arch| arch.name).collect()),
    }
}

/// Only the simulator reads a program's IR.
const KEEPS_IR: bool = cfg!(feature = "sim");

struct Warnings;

impl Observer for Warnings {
    fn warning(&self, message: &str) {
        eprintln!("warning: gemm!: {message}");
    }
}

struct Job<'a> {
    request: &'a Request,
    /// What `gemmc build` would call it.
    spec: &'a str,
    program: &'a Program,
    kernel: model::Kernel,
    tuning: Option<PathBuf>,
}

impl Job<'_> {
    /// The bundle's bytes. An edit that leaves this kernel alone finds them again.
    fn cached(&self, archs: &[&str], cache: &Cache) -> Result<Vec<u8>, Error> {
        let tuning = self.tuning.as_ref().map(|path| Tuning::load(path, &Warnings));
        let (tuning, cache) = (tuning.unwrap_or_default(), cache.clone());
        let compiler = Compiler { tuning, cache, observer: &Warnings, ..Compiler::default() };
        let source = self.program.source_of(&self.kernel.name);
        let key = format!("gemm! {:?}", (&self.kernel, source, archs, KEEPS_IR, &compiler.tuning));
        let build = || compiler.encode(&self.build(&compiler, archs)?);
        compiler.cache.get_or_make(&[key.as_bytes()], build)
    }

    fn build(&self, compiler: &Compiler, archs: &[&str]) -> Result<Bundle, Error> {
        let amd = gemmc_build::architectures(&["amdgpu"])?;
        let (amd, others): (Vec<_>, Vec<_>) =
            gemmc_build::architectures(archs)?.into_iter().partition(|arch| amd.contains(arch));
        let mut bundle =
            compiler.bundle(self.program, std::slice::from_ref(&self.kernel), &others)?;
        if !amd.is_empty() {
            let mut made = self.build_outside(amd.iter().map(|arch| arch.name))?;
            made.builds.extend(bundle.kernels.drain(..).flat_map(|kernel| kernel.builds));
            bundle.kernels.push(made);
        }
        if !KEEPS_IR {
            bundle.kernels.iter_mut().flat_map(|kernel| &mut kernel.builds).for_each(drop_ir);
        }
        Ok(bundle)
    }

    /// AMD's code needs LLVM, and a second LLVM cannot be loaded into rustc.
    fn build_outside<'n>(
        &self,
        archs: impl Iterator<Item = &'n str>,
    ) -> Result<gemmc_bundle::Kernel, Error> {
        let folder = tempfile::tempdir()
            .map_err(|why| Error::Input(format!("cannot make a folder: {why}")))?;
        let file = match &self.request.source {
            Source::File(path) => path.clone(),
            Source::Inline(printed) => {
                let path = folder.path().join("inline.gemm");
                gemmc_build::write_file(&path, printed.text.as_bytes()).map(|()| path)?
            }
        };

        let mut command = Command::new(env::var_os("GEMMC_PROGRAM").unwrap_or("gemmc".into()));
        command.arg("build").arg(&file).args(["--kernel", self.spec, "--out"]).arg(folder.path());
        command.args(archs.flat_map(|arch| ["--target", arch])).env("GEMMC_CACHE", env!("OUT_DIR"));
        let output = command.output().map_err(|why| {
            Error::MissingTool(format!(
                "the feature `hip` needs the `gemmc` program, which cannot be run: {why}\n\
                 help: install the gemmc-cli crate with `cargo install`, or name it in GEMMC_PROGRAM"
            ))
        })?;
        if !output.status.success() {
            return Err(Error::Input(format!(
                "`gemmc build` failed:\n{}",
                String::from_utf8_lossy(&output.stderr)
            )));
        }
        let made =
            folder.path().join(file.file_name().unwrap_or_default()).with_extension("bundle");
        Ok(Archive::read(made)?.entry(&self.kernel.name)?.decode(|_| true)?)
    }
}

fn braced(tokens: TokenStream) -> TokenTree {
    Group::new(Delimiter::Brace, tokens).into()
}

fn drop_ir(build: &mut Build) {
    build.programs_mut(|_| true).for_each(|program| program.ir.clear());
}
