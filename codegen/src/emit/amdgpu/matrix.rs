//! WMMA and MFMA.

use super::internal;
use super::kernel::Kernel;
use super::llvm::{self, Val};
use crate::Error;
use gemmc_element::Elem;
use gemmc_ir::{MatrixUnit, Mma};

/// The intrinsic's name after `llvm.amdgcn.`.
fn intrinsic(mma: &Mma) -> String {
    let [m, n, k] = mma.shape;
    let name = |elem: Elem| match elem {
        Elem::E4M3 => "fp8",
        Elem::E5M2 => "bf8",
        Elem::F16 => "f16",
        Elem::BF16 => "bf16",
        Elem::F32 => "f32",
        _ => "iu8",
    };
    let (a, sum) = (name(mma.a), if mma.a.is_float() { "f32" } else { "i32" });
    if mma.unit == MatrixUnit::Cdna3 {
        // The later instructions have a dot before their types.
        let types = match (mma.a, k) {
            (Elem::E4M3 | Elem::E5M2, _) => format!(".{a}.{}", name(mma.b)),
            (Elem::Int(_), 32) => ".i8".into(),
            (Elem::Int(_), _) => "i8".into(),
            (_, 32) => format!(".{a}"),
            (Elem::BF16, _) => "bf16.1k".into(),
            _ => a.into(),
        };
        return format!("mfma.{sum}.{m}x{n}x{k}{types}");
    }
    let words = mma.a.bits() / if mma.unit == MatrixUnit::Rdna3 { 2 } else { 4 };
    let (types, operand) = match mma.a {
        Elem::F16 => (a.into(), format!("v{}f16", 2 * words)),
        Elem::BF16 => (a.into(), format!("v{}i16", 2 * words)),
        Elem::E4M3 | Elem::E5M2 => (format!("{a}.{}", name(mma.b)), format!("v{words}i32")),
        _ => (a.into(), format!("v{words}i32")),
    };
    format!("wmma.{sum}.{m}x{n}x{k}.{types}.v8{sum}.{operand}")
}

impl<'c> Kernel<'_, 'c> {
    pub fn multiply(&self, mma: &Mma, args: &[Val<'c>]) -> Result<Vec<Val<'c>>, Error> {
        let ir = &self.ir;
        let missing = || internal(format!("{} has no {mma:?}", self.arch.name));
        if !mma.exists_on(self.arch) {
            return Err(missing());
        }
        let name = format!("llvm.amdgcn.{}", intrinsic(mma));
        let is_mfma = mma.unit == MatrixUnit::Cdna3;
        let sums = usize::from(mma.shape[0]).pow(2) / if is_mfma { 64 } else { 32 };
        let words = args.len().checked_sub(sums).ok_or_else(missing)? / 2;
        let operand_type = match mma.a {
            Elem::F16 => ir.f16().vector(2 * words),
            Elem::BF16 if mma.shape[2] == 32 => llvm::BFloatTypeInContext(ir.context).vector(8),
            Elem::BF16 => ir.int(16).vector(2 * words),
            Elem::F32 => ir.f32().vector(words),
            _ if is_mfma => ir.int(32 * words as u32),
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
