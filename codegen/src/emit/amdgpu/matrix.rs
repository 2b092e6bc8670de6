//! WMMA and MFMA.

use super::internal;
use super::kernel::Kernel;
use super::llvm::Val;
use crate::Error;
use gemmc_element::Elem;
use gemmc_ir::{MatrixUnit, Mma};

/// The intrinsic's name after `llvm.amdgcn.`, if the unit has the instruction.
fn intrinsic(mma: &Mma) -> Option<String> {
    use {Elem::*, MatrixUnit::*};
    let [m, n, k] = mma.shape;
    let fp8 = |elem| if elem == E4M3 { "fp8" } else { "bf8" };
    let wmma = |sum: &str, types: &str, operand: &str| {
        (mma.shape == [16; 3]).then(|| format!("wmma.{sum}.16x16x16.{types}.v8{sum}.{operand}"))
    };
    // The 32 x 32 form has half the depth of the 16 x 16 one.
    let mfma = |sum: &str, types: &str, depth: u8| {
        let exists = mma.shape == [16, 16, depth] || mma.shape == [32, 32, depth / 2];
        exists.then(|| format!("mfma.{sum}.{m}x{n}x{k}{types}"))
    };
    match (mma.unit, mma.a, mma.b) {
        (Rdna3, F16, F16) => wmma("f32", "f16", "v16f16"),
        (Rdna3, BF16, BF16) => wmma("f32", "bf16", "v16i16"),
        (Rdna3, Int(8) | UInt(8), Int(8) | UInt(8)) => wmma("i32", "iu8", "v4i32"),
        (Rdna4, F16, F16) => wmma("f32", "f16", "v8f16"),
        (Rdna4, BF16, BF16) => wmma("f32", "bf16", "v8i16"),
        (Rdna4, Int(8) | UInt(8), Int(8) | UInt(8)) => wmma("i32", "iu8", "v2i32"),
        (Rdna4, E4M3 | E5M2, E4M3 | E5M2) => {
            wmma("f32", &format!("{}.{}", fp8(mma.a), fp8(mma.b)), "v2i32")
        }
        (Cdna3, F16, F16) => mfma("f32", "f16", 16),
        (Cdna3, BF16, BF16) => mfma("f32", "bf16.1k", 16),
        (Cdna3, Int(8), Int(8)) => mfma("i32", ".i8", 32),
        (Cdna3, TF32, TF32) => mfma("f32", ".xf32", 8),
        (Cdna3, F32, F32) => mfma("f32", "f32", 4),
        _ => None,
    }
}

impl<'c> Kernel<'_, 'c> {
    pub fn multiply(&self, mma: &Mma, args: &[Val<'c>]) -> Result<Vec<Val<'c>>, Error> {
        let ir = &self.ir;
        let missing = || internal(format!("{} has no {mma:?}", self.arch.name));
        let name =
            intrinsic(mma).filter(|_| self.arch.has_atom(crate::arch::AtomKind::Mma(mma.unit)));
        let name = format!("llvm.amdgcn.{}", name.ok_or_else(missing)?);
        let is_mfma = mma.unit == MatrixUnit::Cdna3;
        let sums = usize::from(mma.shape[0]).pow(2) / if is_mfma { 64 } else { 32 };
        let words = args.len().checked_sub(sums).ok_or_else(missing)? / 2;
        let operand_type = match mma.a {
            Elem::F16 => ir.f16().vector(2 * words),
            Elem::BF16 => ir.int(16).vector(2 * words),
            Elem::F32 | Elem::TF32 => ir.f32().vector(words),
            _ if is_mfma => ir.int(64),
            _ => ir.i32().vector(words),
        };
        let a = ir.join(&args[..words], operand_type);
        let b = ir.join(&args[words..2 * words], operand_type);
        let sum_type = if mma.a.is_float() { ir.f32() } else { ir.i32() }.vector(sums);
        let c = ir.join(&args[2 * words..], sum_type);
        let is_signed = |elem| ir.flag(elem == Elem::Int(8));
        let (no_broadcast, no_clamp) = (ir.word(0), ir.flag(false));
        let args = match (is_mfma, mma.a.is_float()) {
            (true, _) => vec![a, b, c, no_broadcast, no_broadcast, no_broadcast],
            (false, true) => vec![a, b, c],
            (false, false) => vec![is_signed(mma.a), a, is_signed(mma.b), b, c, no_clamp],
        };
        Ok(ir.split(ir.call(&name, sum_type, &args)))
    }
}
