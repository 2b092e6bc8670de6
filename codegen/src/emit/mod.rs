//! Printers from the IR to each target. None of them knows what a GEMM is.

#[cfg(feature = "amdgpu")]
pub mod amdgpu;
mod msl;
mod ptx;
mod spirv;

use crate::{Arch, Error, Target};
use gemmc_bundle::Feature;
use gemmc_ir::Function;

/// PTX or MSL text, a SPIR-V module or an AMDGPU code object.
pub fn emit(function: &Function, arch: &Arch) -> Result<Vec<u8>, Error> {
    match arch.target {
        Target::Ptx => ptx::emit(function, arch),
        Target::Spirv => spirv::emit(function),
        Target::Msl => msl::emit(function, arch),
        #[cfg(feature = "amdgpu")]
        Target::Amdgpu => amdgpu::emit(function, arch),
        #[cfg(not(feature = "amdgpu"))]
        Target::Amdgpu => Err(Error::MissingTool(
            "AMDGPU code is built by the `gemmc` program, or with the cargo feature `amdgpu`"
                .into(),
        )),
    }
}

/// A faster form of [`emit`]'s SPIR-V, for devices that have [`Feature::HalfArithmetic`] although
/// the function does not need it. It is empty where there is no such form.
pub fn emit_with_halves(function: &Function) -> Result<Vec<u8>, Error> {
    spirv::emit_with_halves(function)
}

/// The version of the tool that [`emit`] runs for `arch`, which its output depends on; 0 for none.
pub fn tool_version(arch: &Arch) -> u32 {
    match arch.target {
        #[cfg(feature = "amdgpu")]
        Target::Amdgpu => amdgpu::llvm_version().unwrap_or(0),
        _ => 0,
    }
}

/// What only some devices of `arch` have, and `function` needs.
pub(crate) fn features(function: &Function, arch: &Arch) -> Vec<Feature> {
    match arch.target {
        Target::Spirv => spirv::features(function),
        Target::Ptx => {
            let version = ptx::newer_version(function, arch).map(Feature::Ptx);
            version.into_iter().chain(ptx::family(function, arch).map(Feature::Family)).collect()
        }
        Target::Msl => msl::features(function),
        Target::Amdgpu => Vec::new(),
    }
}

/// Refuses a block that `arch` cannot hold.
fn check_block(function: &Function, arch: &Arch) -> Result<(), Error> {
    let (asked, limit, what, help) = if function.threads > arch.max_threads {
        (function.threads, arch.max_threads, "threads", "lower `warps`")
    } else if function.shared_bytes > arch.max_shared_bytes {
        let help = "lower `stages` or `tile`";
        (function.shared_bytes, arch.max_shared_bytes, "bytes of shared memory", help)
    } else {
        return Ok(());
    };
    let message = format!("a block needs {asked} {what}, and {} has {limit}", arch.name);
    Err(Error::unrealisable(message, help))
}
