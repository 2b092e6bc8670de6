//! Turns what the user named into instances, architectures and variants.

use crate::{Error, Observer, Result};
use gemmc_codegen::{Arch, Target};
use gemmc_dsl::{Program, model};

/// The instances that `specs` name, each once, or the file's defaults if there are none.
pub fn instances(program: &Program, specs: &[impl AsRef<str>]) -> Result<Vec<model::Kernel>> {
    if specs.is_empty() {
        return Ok(program.default_instances().to_vec());
    }
    let mut kernels: Vec<model::Kernel> = Vec::new();
    for spec in specs {
        for kernel in program.instances(spec.as_ref())? {
            match kernels.iter().find(|known| known.name == kernel.name) {
                None => kernels.push(kernel),
                Some(known) if *known == kernel => {}
                Some(_) => {
                    let name = kernel.name;
                    return Err(Error::Input(format!(
                        "`{name}` is named twice, with different knobs"
                    )));
                }
            }
        }
    }
    Ok(kernels)
}

/// The architectures that `names` stand for, each once, in a fixed order. A kind of device
/// stands for its target, and one of AMD's chips for the architecture that serves it.
pub fn architectures(names: &[impl AsRef<str>]) -> Result<Vec<&'static Arch>> {
    let target_of = |name| match name {
        "cuda" => Target::Ptx.name(),
        "hip" => Target::Amdgpu.name(),
        "vulkan" => Target::Spirv.name(),
        "metal" => Target::Msl.name(),
        other => Arch::for_chip(other).map_or(other, |(_, archs)| archs[0].name),
    };
    let names = || names.iter().map(|name| target_of(name.as_ref()));
    if let Some(unknown) = names().find(|name| Arch::matching(name).is_empty()) {
        let targets = Target::ALL.map(Target::name).join(", ");
        let archs = Arch::ALL.map(|arch| arch.name).join(", ");
        return Err(Error::Input(format!(
            "`{unknown}` is neither a target ({targets}) nor an architecture ({archs})"
        )));
    }
    let is_named = |arch: &&Arch| names().any(|name| Arch::matching(name).contains(arch));
    Ok(Arch::ALL.into_iter().filter(is_named).collect())
}

/// Every architecture, less those of a target whose tools are missing, of which it warns.
pub fn available_architectures(observer: &dyn Observer) -> Vec<&'static Arch> {
    let empty = gemmc_ir::Builder::new(64).finish();
    let is_available = |archs: &Vec<&Arch>| match gemmc_codegen::emit(&empty, archs[0]) {
        Err(gemmc_codegen::Error::MissingTool(advice)) => {
            observer
                .warning(&format!("the {} target is left out: {advice}", archs[0].target.name()));
            false
        }
        _ => true,
    };
    let targets = Target::ALL.map(|target| Arch::matching(target.name()));
    targets.into_iter().filter(is_available).flatten().collect()
}

/// Variant names, in which `*` stands for any text. With none, it takes every variant.
#[derive(Clone, Debug, Default)]
pub struct VariantFilter(pub Vec<String>);

impl VariantFilter {
    /// Whether the variant called `name` is wanted.
    pub fn takes(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.iter().any(|pattern| matches(pattern, name))
    }
}

/// Whether `name` fits `pattern`, in which `*` stands for any text.
pub fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let skip = |inner| {
        middle.split('*').try_fold(inner, |inner: &str, part| Some(inner.split_once(part)?.1))
    };
    inner.and_then(skip).is_some()
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_stands_for_any_text() {
        for pattern in ["stream-m8", "*", "stream*", "*m8", "s*m*8", "*-*", "stream-m8*"] {
            assert!(matches(pattern, "stream-m8"), "{pattern}");
        }
        for pattern in ["stream", "*m", "m*", "s*8*8", "stream-m*m8", ""] {
            assert!(!matches(pattern, "stream-m8"), "{pattern}");
        }
    }
}
