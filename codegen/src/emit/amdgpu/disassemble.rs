//! Reads machine code back, to check and report what LLVM made.

use super::toolchain::Toolchain;
use super::{TRIPLE, internal, ir, llvm};
use crate::{Arch, Error};
use std::ffi::CStr;
use std::ptr::{null, null_mut};

/// One machine instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instruction {
    /// Bytes from the start of the code.
    pub offset: usize,
    /// In LLVM's assembly syntax.
    pub text: String,
}

/// The instructions in `code`, which is a code object's kernel function.
pub fn disassemble(code: &[u8], arch: &Arch) -> Result<Vec<Instruction>, Error> {
    Toolchain::get()?;
    let cpu = ir::c_string(arch.processor());
    // SAFETY: the callbacks are optional.
    let decoder = unsafe {
        llvm::CreateDisasmCPU(TRIPLE.into(), cpu.as_c_str().into(), null_mut(), 0, null(), null())
    };
    let decoder =
        decoder.ok_or_else(|| internal(format!("LLVM cannot disassemble for {}", arch.name)))?;
    let (mut instructions, mut offset, mut line) = (Vec::new(), 0, [0u8; 256]);
    while offset < code.len() {
        let rest = &code[offset..];
        // SAFETY: LLVM only reads `rest`, and writes no more than `line` holds.
        let size = unsafe {
            let (bytes, at, text) = (rest.len() as u64, offset as u64, line.as_mut_ptr());
            llvm::DisasmInstruction(decoder, rest.as_ptr(), bytes, at, text, line.len())
        };
        let Some(text) = CStr::from_bytes_until_nul(&line).ok().filter(|_| size > 0) else { break };
        instructions.push(Instruction { offset, text: text.to_string_lossy().trim().to_owned() });
        offset += size;
    }
    // SAFETY: it was made above, and is not used again.
    unsafe { llvm::DisasmDispose(decoder) };
    if offset < code.len() {
        return Err(internal(format!("byte {offset} starts no {} instruction", arch.name)));
    }
    Ok(instructions)
}
