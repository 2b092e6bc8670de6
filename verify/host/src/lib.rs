//! Devices that run the real output for AMD and Apple GPUs on the host processor.
//!
//! Each program becomes a shared library that runs one GPU thread. A block's threads are fibers,
//! which call back here for whatever only a GPU has: their indices, barriers, shuffles and matrix
//! products. The code runs natively, so unlike the simulator nothing catches a stray access.

mod amdgpu;
mod code_object;
mod device;
mod fibers;
mod intrinsic;
mod listing;
mod matrix;
mod msl;
mod program;

pub use code_object::{CodeObject, KernelArgument};
pub use listing::Listing;
pub use msl::lint;

use gemmc_codegen::Arch;
use gemmc_runtime::{Device, Error, Result};

/// The kinds of device that [`open`] knows.
pub const KINDS: [&str; 2] = ["amdgpu-host", "msl-host"];

/// Opens `msl-host`, `amdgpu-host`, or one architecture of it such as `amdgpu-host:gfx942`. Other
/// kinds of device give `None`.
pub fn open(name: &str) -> Option<Result<Device>> {
    let (kind, arch) = name.split_once(':').map_or((name, None), |(kind, arch)| (kind, Some(arch)));
    let kind = KINDS.into_iter().find(|&known| known == kind)?;
    let mut archs = Arch::matching(kind.trim_end_matches("-host"));
    let known: Vec<_> = archs.iter().map(|arch| arch.name).collect();
    archs.retain(|known| arch.is_none_or(|name| name == known.name));
    if archs.is_empty() {
        return Some(Err(Error::unavailable(name, format!("it runs {}", known.join(", ")))));
    }
    let driver = if kind == "msl-host" { msl::check_tools() } else { amdgpu::check_tools() };
    let driver = driver.map_err(|reason| Error::unavailable(name, reason));
    Some(driver.map(|driver| Device::from_backend(device::Host::new(kind, archs, driver))))
}
