//! `gemm!`: from a request to a bundle and the type that launches it.

use crate::bindings::{self, BUNDLE};
use crate::expansion::Expansion;
use crate::request::{Printed, Request, Source};
use crate::tokens::{self, Failure, Result, text_of};
use gemmc_build::tuning::Tuning;
use gemmc_build::{Cache, Error, Order, Text};
use gemmc_bundle::Archive;
use gemmc_dsl::{Diagnostics, Program, model};
use proc_macro::{Delimiter, Group, Literal, TokenStream, TokenTree};
use rayon::prelude::*;
use std::env;
use std::ffi::CStr;
use std::path::Path;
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
            simulated(&archs)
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

    let (text, tuning) = match &request.source {
        Source::File(path) => (Text::File(path.clone()), Some(Tuning::path_for(path))),
        Source::Inline(printed) => (Text::Inline(printed.text.clone()), None),
    };
    let program =
        &text.open().map_err(|diagnostics| locate(request, &request.specs[0], diagnostics))?;
    let on_disk = program.sources().iter().skip(matches!(request.source, Source::Inline(_)).into());
    let mut files: Vec<_> = on_disk.map(|file| file.name.clone()).collect();
    files.extend(tuning.as_deref().map(text_of).transpose()?);
    if files.iter().any(|file| !known.contains(file)) {
        return Ok(Expansion { files, ..Expansion::default() });
    }

    let (mut orders, mut specs) = (Vec::new(), Vec::new());
    for spec in &request.specs {
        let located = |diagnostics| locate(request, spec, diagnostics);
        let names =
            match (&spec.text[..], program.kernel_names().count(), program.default_instances()) {
                ("", _, all @ [_]) | ("", 1, all @ [_, ..]) => {
                    all.iter().map(|it| &*it.name).collect()
                }
                ("", ..) => {
                    return Err(Failure::new(
                        "name the instance to compile after the items, as in `linear<q4_k>`",
                    ));
                }
                (spec, ..) => vec![spec],
            };
        for name in names {
            for kernel in program.instances(name).map_err(located)? {
                let order = Order {
                    text: text.clone(),
                    spec: name.into(),
                    archs: archs.iter().map(|&arch| arch.into()).collect(),
                    named: named_targets(),
                    simulated: simulated(archs),
                };
                orders.push((order, kernel));
                specs.push(spec);
            }
        }
    }
    let each = orders.par_iter().with_max_len(1);
    let filled: Vec<_> = each.map(|(order, kernel)| fill(order, program, kernel, cache)).collect();

    let (mut bundle, mut instances, mut warnings) = (Vec::new(), Vec::new(), String::new());
    for ((filled, spec), (_, kernel)) in filled.into_iter().zip(specs).zip(&orders) {
        let filled = filled.map_err(|error| match error {
            Error::Source(diagnostics) => locate(request, spec, diagnostics),
            other => Failure::new(other),
        })?;
        let said = CStr::from_bytes_until_nul(&filled).map_err(Failure::new)?;
        let bytes = &filled[said.count_bytes() + 1..];
        let archive = Archive::from_bytes(bytes).map_err(Failure::new)?;
        let signature = archive.entry(&kernel.name).map_err(Failure::new)?.signature.clone();
        instances.push((signature, bundle.len()..bundle.len() + bytes.len()));
        bundle.extend_from_slice(bytes);
        warnings += &said.to_string_lossy();
    }
    let name = match &request.declared {
        Some((_, name)) => name.clone(),
        None => bindings::Names::default().fresh(&bindings::type_name(&instances[0].0.name)),
    };
    let instances = Vec::from_iter(instances.iter().map(|(it, bytes)| (it, bytes.clone())));
    Ok(Expansion { files, methods: bindings::methods(&name, &instances)?, name, warnings, bundle })
}

/// An edit that leaves this kernel alone finds it in the cache. The `gemmc` program gives the same
/// bytes several times as fast, so it is asked first.
fn fill(
    order: &Order,
    program: &Program,
    kernel: &model::Kernel,
    cache: &Cache,
) -> Result<Vec<u8>, Error> {
    let key = order.key(program, kernel);
    cache.get_or_make(&[key.as_bytes()], || {
        let command = Command::new(env::var_os("GEMMC_PROGRAM").unwrap_or("gemmc".into()));
        let archs = gemmc_build::architectures(&order.archs)?;
        // AMD's code needs LLVM, and a second LLVM cannot be loaded into rustc.
        let needs_it = gemmc_build::architectures(&["amdgpu"])?.iter().any(|it| archs.contains(it));
        order.send(&key, command).or_else(|why| match needs_it {
            false => order.fill(program, kernel),
            true => Err(Error::MissingTool(format!(
                "the feature `hip` needs the `gemmc` program of this version, but {why}\n\
                 help: install the gemmc-cli crate with `cargo install`, or name it in GEMMC_PROGRAM"
            ))),
        })
    })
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

/// IR doubles a build's size. Only the one that `sim` prefers has it, unless `GEMMC_ARCHS` chose them.
fn simulated(archs: &[&str]) -> Vec<String> {
    let preferred = [gemmc_build::Arch::SIMULATED.name];
    let kept = match archs {
        _ if !cfg!(feature = "sim") => &[],
        _ if named_targets().is_empty() && archs.contains(&preferred[0]) => &preferred[..],
        _ => archs,
    };
    kept.iter().map(|&arch| arch.into()).collect()
}

fn braced(tokens: TokenStream) -> TokenTree {
    Group::new(Delimiter::Brace, tokens).into()
}
