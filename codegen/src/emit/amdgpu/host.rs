//! Compiles the optimised module of a code object for this machine's SM instead.

use super::ir::Ir;
use super::llvm::Opcode::{LShr, Trunc, ZExt};
use super::llvm::{self, Linkage, Val};
use super::memory::SHARED_SYMBOL;
use super::toolchain::Toolchain;
use super::unit::Effort;
use super::{internal, optimized_module};
use crate::{Arch, Error};
use gemmc_bundle::ENTRY_POINT;
use gemmc_ir::Function;

/// Words that hold an intrinsic's arguments, and then its result.
const EXCHANGED_WORDS: u64 = 32;

/// An ELF shared library that runs one thread of a kernel. It exports:
///
/// - `void gemmc_thread(const void *kernarg_segment)`;
/// - `void (*gemmc_intrinsic)(uint32_t index, uint32_t words[32])`, which the caller must set. It
///   stands in for every AMDGPU intrinsic: arguments are packed into `words`, and results replace them;
/// - `gemmc_shared`, the LDS, if the kernel uses any.
pub struct HostLibrary {
    /// The library's file.
    pub file: Vec<u8>,
    /// For each `index`, the intrinsic's name after `llvm.amdgcn.`.
    pub intrinsics: Vec<String>,
}

/// The module that [`crate::emit()`] gives to the AMDGPU back end, compiled by the host's.
pub fn host_library(function: &Function, arch: &Arch) -> Result<HostLibrary, Error> {
    let toolchain = Toolchain::get()?;
    let mut unit = optimized_module(function, arch)?;
    let host = [llvm::GetDefaultTargetTriple(), llvm::GetHostCPUName(), llvm::GetHostCPUFeatures()];
    unit.retarget(host.each_ref().map(|it| it.text()), Effort::None)?;
    let ir = unit.ir();
    let callback = ir.global(c"gemmc_intrinsic", 0, llvm::ConstNull(ir.pointer(0)));
    let mut intrinsics = Vec::new();
    let all =
        std::iter::successors(llvm::GetFirstFunction(ir.module), |&it| llvm::GetNextFunction(it));
    for declared in all.collect::<Vec<_>>() {
        if let Some(name) = declared.name().strip_prefix("llvm.amdgcn.") {
            let body = ir.add_function("emulated", llvm::GlobalGetValueType(declared));
            llvm::SetLinkage(body, Linkage::Internal);
            llvm::ReplaceAllUsesWith(declared, body);
            forward(&ir, body, intrinsics.len() as u32, callback);
            intrinsics.push(name.to_owned());
        }
    }
    if let Some(shared) = llvm::GetNamedGlobal(ir.module, SHARED_SYMBOL.into()) {
        llvm::SetLinkage(shared, Linkage::External);
    }
    let kernel = ir.find_function(ENTRY_POINT).ok_or_else(|| internal("the kernel is gone"))?;
    llvm::SetFunctionCallConv(kernel, 0);
    define_thread(&ir, kernel);
    define_narrowing(&ir);
    Ok(HostLibrary { file: toolchain.link(&unit.into_object_file()?)?, intrinsics })
}

/// Defines `function` to pass its arguments to the callback.
fn forward<'c>(ir: &Ir<'c>, function: Val<'c>, index: u32, callback: Val<'c>) {
    let size = |value: Val| llvm::StoreSizeOfType(llvm::GetModuleDataLayout(ir.module), value.ty());
    ir.enter(ir.add_block(function));
    let (words, mut used) = (ir.local(llvm::ArrayType2(ir.i32(), EXCHANGED_WORDS)), 0);
    for param in function.params() {
        let value = if size(param) < 4 { ir.cast(ZExt, param, ir.i32()) } else { param };
        llvm::SetAlignment(ir.store(ir.offset(words, ir.word(used)), value), 4);
        used += size(value) as u32;
    }
    let ty = ir.void().function(&[ir.i32(), ir.pointer(0)]);
    ir.call_pointer(ir.load(ir.pointer(0), callback), ty, &[ir.word(index), words]);
    let ty = llvm::GetReturnType(llvm::GlobalGetValueType(function));
    let result = (llvm::GetTypeKind(ty) != llvm::VOID_KIND).then(|| ir.load(ty, words));
    llvm::BuildRet(ir.builder, result.inspect(|&loaded| llvm::SetAlignment(loaded, 4)));
}

/// The host's back end moves a `bfloat` as an `f32`, and calls this to narrow it again, which is
/// exact. A `half` is returned in the same register.
fn define_narrowing(ir: &Ir) {
    let function = ir.add_function("__truncsfbf2", ir.f16().function(&[ir.f32()]));
    ir.enter(ir.add_block(function));
    let upper = ir.binary(LShr, ir.bitcast(function.params()[0], ir.i32()), ir.word(16));
    llvm::BuildRet(ir.builder, Some(ir.bitcast(ir.cast(Trunc, upper, ir.int(16)), ir.f16())));
}

/// Defines `gemmc_thread`, which reads the arguments where the GPU's calling convention has them:
/// each is aligned to its size.
fn define_thread<'c>(ir: &Ir<'c>, kernel: Val<'c>) {
    let thread = ir.add_function("gemmc_thread", ir.void().function(&[ir.pointer(0)]));
    ir.enter(ir.add_block(thread));
    let (segment, mut args, mut end) = (thread.params()[0], Vec::new(), 0u32);
    for ty in kernel.params().into_iter().map(Val::ty) {
        let bytes = llvm::StoreSizeOfType(llvm::GetModuleDataLayout(ir.module), ty) as u32;
        let start = end.next_multiple_of(bytes);
        args.push(ir.load(ty, ir.offset(segment, ir.word(start))));
        end = start + bytes;
    }
    ir.call(ENTRY_POINT, ir.void(), &args);
    llvm::BuildRet(ir.builder, None);
}
