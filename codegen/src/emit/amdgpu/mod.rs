//! Compiles code objects for AMD GPUs with LLVM, which is loaded when the first one is built.
//!
//! The grid is two-dimensional, in rows of [`gemmc_bundle::AMDGPU_GRID_WIDTH`] blocks. The shared
//! array is static, so a launch asks for no dynamic LDS.

mod arithmetic;
mod disassemble;
mod host;
mod ir;
mod kernel;
mod lanes;
mod llvm;
mod loads;
mod matrix;
mod memory;
mod toolchain;
mod unit;

pub use disassemble::{Instruction, disassemble};
pub use host::{HostLibrary, host_library};

use crate::{Arch, Error};
use gemmc_ir::Function;
use std::ffi::CStr;
use toolchain::Toolchain;
use unit::{Effort, Unit};

const TRIPLE: &CStr = c"amdgcn-amd-amdhsa";

/// The IR arrives unrolled, folded and hoisted, so little of LLVM's middle end has work to do.
const PASSES: &CStr = c"function(mem2reg,instcombine<no-verify-fixpoint>,simplifycfg,early-cse)";

/// Loads LLVM and finds its linker, and gives its major version. An error says how to get them.
pub fn llvm_version() -> Result<u32, Error> {
    Toolchain::get().map(|toolchain| toolchain.version)
}

pub(super) fn emit(function: &Function, arch: &Arch) -> Result<Vec<u8>, Error> {
    Toolchain::get()?.link(&optimized_module(function, arch)?.into_object_file()?)
}

fn optimized_module(function: &Function, arch: &Arch) -> Result<Unit, Error> {
    super::check_block(function, arch)?;
    let mut unit = Unit::new([TRIPLE, &ir::c_string(arch.processor()), c""], Effort::Default)?;
    let function = gemmc_ir::expand(function, |alu| arithmetic::lacks(alu, arch));
    kernel::build(unit.ir(), &function, arch)?;
    unit.run_passes(PASSES)?;
    Ok(unit)
}

fn internal(error: impl ToString) -> Error {
    Error::Internal(error.to_string())
}
