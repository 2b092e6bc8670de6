//! Labels a family's code object as one chip's own.
//!
//! HIP loads generic code objects only from ROCm 6.4 on. Their code is right on each chip of the
//! family, and a loader tells a code object's chip and version from its ELF header alone:
//! <https://llvm.org/docs/AMDGPUUsage.html#header>.

use crate::{Error, Result};

const HEADER_BYTES: usize = 64;
const ABI_VERSION: usize = 8;
const CODE_OBJECT_V5: u8 = 3;
/// The lowest and the highest byte of `e_flags`.
const MACHINE: usize = 48;
const GENERIC_VERSION: usize = 51;

/// `code` for the chip of this `EF_AMDGPU_MACH`, if its metadata says that it was compiled for the
/// chip's generic `processor`. Any other stays as it is, for HIP to judge.
pub(super) fn for_chip(code: &[u8], processor: &str, machine: u8) -> Result<Vec<u8>> {
    // HIP is given no length, so it must not be given something that has no header.
    if !code.starts_with(b"\x7fELF") || code.len() < HEADER_BYTES {
        return Err(Error::driver("hipModuleLoadData", "the program is not a code object"));
    }
    let mut image = code.to_vec();
    let target = format!("amdhsa--{processor}");
    if image[GENERIC_VERSION] != 0 && code.windows(target.len()).any(|it| it == target.as_bytes()) {
        (image[ABI_VERSION], image[MACHINE], image[GENERIC_VERSION]) = (CODE_OBJECT_V5, machine, 0);
    }
    Ok(image)
}
