//! Files that a build leaves.

use crate::preface::preface;
use crate::{OutputFolder, Result};
use gemmc_bundle::{Build, Bundle, Step, Variant};
use gemmc_codegen::{Arch, Target};
use gemmc_ir::Function;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// Writes each program as `folder/ARCH/KERNEL/VARIANT.EXTENSION`, and gives the paths. A variant
/// of several steps has `VARIANT.0.EXTENSION` and so on. Beside each is its IR, as `.ir`. Metal
/// source starts with a comment that says how to launch it.
pub fn write_programs(bundle: &Bundle, folder: &Path) -> Result<Vec<PathBuf>> {
    let (mut written, mut kernel_names) = (Vec::new(), DistinctNames::default());
    for kernel in &bundle.kernels {
        let kernel_name = kernel_names.take(file_name(&kernel.signature.name));
        for build in &kernel.builds {
            let Some(arch) = Arch::ALL.into_iter().find(|arch| arch.name == build.arch) else {
                continue;
            };
            let mut names = DistinctNames::default();
            let native = match arch.target {
                Target::Msl => "metallib",
                Target::Spirv => "f16.spv",
                _ => "cubin",
            };
            for (name, variant, step) in named_steps(build) {
                let name = format!("{}/{kernel_name}/{}", arch.name, names.take(name));
                let ir = Function::from_bytes(&step.program.ir);
                let ir = ir.map(|function| function.to_string().into_bytes()).unwrap_or_default();
                let mut code = step.program.code.clone();
                if arch.target == Target::Msl {
                    code.splice(0..0, preface(&kernel.signature, variant, step).into_bytes());
                }
                let files =
                    [(arch.target.extension(), &code), (native, &step.program.native), ("ir", &ir)];
                for (extension, bytes) in files.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
                    written.push((format!("{name}.{extension}"), bytes.clone()));
                }
            }
        }
    }
    OutputFolder::open(folder)?.write(&written)
}

fn named_steps(build: &Build) -> Vec<(String, Option<&Variant>, &Step)> {
    let variants =
        build.variants.iter().map(|variant| (variant.name.clone(), Some(variant), &variant.steps));
    let conversions = build.layouts.iter().flat_map(|layout| {
        [("pack", &layout.pack), ("unpack", &layout.unpack)]
            .map(|(direction, steps)| (format!("{direction}+{}", layout.param), None, steps))
    });
    let mut named = Vec::new();
    for (name, variant, steps) in variants.chain(conversions) {
        match &steps[..] {
            [only] => named.push((name, variant, only)),
            _ => named.extend(
                steps
                    .iter()
                    .enumerate()
                    .map(|(index, step)| (format!("{name}.{index}"), variant, step)),
            ),
        }
    }
    named
}

/// `linear<awq<64>>` becomes `linear-awq-64`, and `shift<-1>` becomes `shift--1`.
pub fn file_name(instance: &str) -> String {
    let words = instance.split(|letter: char| !letter.is_alphanumeric() && !"_-".contains(letter));
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-")
}

/// Keeps the names in one folder apart, even where it ignores case.
#[derive(Default)]
pub struct DistinctNames(HashMap<String, u32>);

impl DistinctNames {
    /// `name` the first time, then `name~2` and so on.
    pub fn take(&mut self, name: String) -> String {
        match *self.0.entry(name.to_lowercase()).and_modify(|count| *count += 1).or_insert(1) {
            1 => name,
            count => format!("{name}~{count}"),
        }
    }
}
