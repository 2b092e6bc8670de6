//! Files that a build leaves.

use crate::preface::preface;
use crate::{Error, Result};
use gemmc_bundle::{Build, Bundle, Step, Variant};
use gemmc_codegen::{Arch, Target};
use gemmc_ir::Function;
use std::path::{Path, PathBuf};

/// Replaces a file by renaming, so that a failure leaves the old one whole.
pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    gemmc_bundle::write_atomically(path, bytes).map_err(Error::io("write", path))
}

/// Writes each program as `folder/ARCH/KERNEL/VARIANT.EXTENSION`, and gives the paths. A variant
/// of several steps has `VARIANT.0.EXTENSION` and so on. Beside each is its IR, as `.ir`. Metal
/// source starts with a comment that says how to launch it.
pub fn write_programs(bundle: &Bundle, folder: &Path) -> Result<Vec<PathBuf>> {
    let mut written = Vec::new();
    for kernel in &bundle.kernels {
        for build in &kernel.builds {
            let Some(arch) = Arch::ALL.into_iter().find(|arch| arch.name == build.arch) else {
                continue;
            };
            let folder = folder.join(arch.name).join(file_name(&kernel.signature.name));
            let native = match arch.target {
                Target::Msl => "metallib",
                Target::Spirv => "f16.spv",
                _ => "cubin",
            };
            for (name, variant, step) in named_steps(build) {
                let ir = Function::from_bytes(&step.program.ir);
                let ir = ir.map(|function| function.to_string().into_bytes()).unwrap_or_default();
                let mut code = step.program.code.clone();
                if arch.target == Target::Msl {
                    code.splice(0..0, preface(&kernel.signature, variant, step).into_bytes());
                }
                let files =
                    [(arch.target.extension(), &code), (native, &step.program.native), ("ir", &ir)];
                for (extension, bytes) in files.into_iter().filter(|(_, bytes)| !bytes.is_empty()) {
                    let path = folder.join(format!("{name}.{extension}"));
                    write_file(&path, bytes)?;
                    written.push(path);
                }
            }
        }
    }
    Ok(written)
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

/// `linear<awq<64>>` becomes `linear-awq-64`. No name contains a hyphen, so none are confused.
pub fn file_name(instance: &str) -> String {
    let words = instance.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-")
}
