//! Arithmetic. No fast-math flag is ever set, so LLVM keeps every rounding.

use super::internal;
use super::ir::unnamed;
use super::kernel::Kernel;
use super::llvm::{self, Opcode, Predicate, Val};
use crate::{Arch, Error};
use gemmc_ir::{Alu, Comparison, Half, MatrixUnit, Op, Type};
use std::collections::HashMap;

pub(super) fn lacks(alu: Alu, arch: &Arch) -> bool {
    use Alu::*;
    match alu {
        E4m3ToHalves => !arch.has.fp8_conversion,
        // LLVM puts `BitSelect` together again.
        BitSelect | PackFp8(_) | Reciprocal => true,
        UnpackHalf { half, .. } | PackHalves(half) => half == Half::BF16,
        PairAdd(half) | PairMul(half) | PairFma(half) => half == Half::BF16,
        _ => false,
    }
}

fn opcode(alu: Alu, ty: Type) -> Option<Opcode> {
    Some(match (alu, ty) {
        (Alu::Add, Type::F32) => Opcode::FAdd,
        (Alu::Sub, Type::F32) => Opcode::FSub,
        (Alu::Mul, Type::F32) => Opcode::FMul,
        (Alu::Div | Alu::DivExact, Type::F32) => Opcode::FDiv,
        (Alu::Add, _) => Opcode::Add,
        (Alu::Sub, _) => Opcode::Sub,
        (Alu::Mul, _) => Opcode::Mul,
        (Alu::Div, _) => Opcode::UDiv,
        (Alu::Rem, _) => Opcode::URem,
        (Alu::And, _) => Opcode::And,
        (Alu::Or, _) => Opcode::Or,
        (Alu::Xor, _) => Opcode::Xor,
        _ => return None,
    })
}

/// An intrinsic whose result has the type of its arguments.
fn intrinsic(alu: Alu, ty: Type) -> Option<&'static str> {
    Some(match (alu, ty) {
        (Alu::Min, Type::F32) => "llvm.minimumnum.f32",
        (Alu::Max, Type::F32) => "llvm.maximumnum.f32",
        (Alu::Min, _) => "llvm.umin.i32",
        (Alu::Max, _) => "llvm.umax.i32",
        (Alu::MaxSigned, _) => "llvm.smax.i32",
        (Alu::Popcount, _) => "llvm.ctpop.i32",
        (Alu::Fma, _) => "llvm.fma.f32",
        (Alu::Abs, _) => "llvm.fabs.f32",
        (Alu::Sqrt, _) => "llvm.sqrt.f32",

        (Alu::Exp2, _) => "llvm.exp2.f32",
        (Alu::Log2, _) => "llvm.log2.f32",
        _ => return None,
    })
}

impl<'c> Kernel<'_, 'c> {
    /// `alu` on `args`, whose first has type `ty`.
    pub fn arithmetic(&self, alu: Alu, ty: Type, args: &[Val<'c>]) -> Result<Val<'c>, Error> {
        let (ir, a) = (&self.ir, args[0]);
        if let Some(opcode) = opcode(alu, ty) {
            return Ok(ir.binary(opcode, a, args[1]));
        } else if let Some(name) = intrinsic(alu, ty) {
            return Ok(ir.call(name, a.ty(), args));
        }
        Ok(match alu {
            Alu::Shl => self.shift(Opcode::Shl, a, args[1]),
            Alu::Shr => self.shift(Opcode::LShr, a, args[1]),
            Alu::ShrSigned => self.shift(Opcode::AShr, a, args[1]),
            Alu::FunnelShr => ir.call("llvm.fshr.i32", ir.i32(), &[args[1], a, args[2]]),
            Alu::Compare(how) => self.compare(how, false, a, args[1]),
            Alu::CompareSigned(how) => self.compare(how, true, a, args[1]),
            Alu::Select => llvm::BuildSelect(ir.builder, a, args[1], args[2], unnamed()),
            Alu::Neg => llvm::BuildFNeg(ir.builder, a, unnamed()),
            Alu::AndOr => {
                let pinned = args[2].as_integer().and_then(|bits| self.pinned.get(&bits));
                ir.binary(
                    Opcode::Or,
                    ir.binary(Opcode::And, a, args[1]),
                    *pinned.unwrap_or(&args[2]),
                )
            }
            Alu::Permute => self.permute(a, args[1], args[2]),
            Alu::Dot4 => self.dot4(a, args[1], args[2]),
            Alu::Widen => ir.cast(Opcode::ZExt, a, ir.int(64)),
            Alu::Narrow => ir.cast(Opcode::Trunc, a, ir.i32()),
            Alu::Bitcast => ir.bitcast(a, if ty == Type::F32 { ir.i32() } else { ir.f32() }),
            Alu::UnsignedToFloat => ir.cast(Opcode::UIToFP, a, ir.f32()),
            Alu::SignedToFloat => ir.cast(Opcode::SIToFP, a, ir.f32()),
            // Work whose result a select discards may be out of range, and must not be poison.
            Alu::FloatToSigned => ir.call("llvm.fptosi.sat.i32.f32", ir.i32(), args),
            _ => self.halves(alu, args)?,
        })
    }

    /// An instruction of CDNA takes only one operand that all lanes share. Of the two constants of
    /// a `v_and_or_b32`, the second must then be in a vector register, or LLVM makes two instructions.
    pub fn pin_constants(&mut self) {
        if self.arch.matrix_unit() != Some(MatrixUnit::Cdna3) {
            return;
        }
        let (function, mut constants) = (self.function, HashMap::new());
        function.for_each_inst(|inst| match inst.op {
            Op::Const(bits) => _ = constants.insert(inst.results[0], bits),
            Op::Alu(Alu::AndOr) if constants.contains_key(&inst.args[1]) => {
                let bits = constants.get(&inst.args[2]).copied();
                if let Some(bits) = bits.filter(|bits| !self.pinned.contains_key(bits)) {
                    self.pinned.insert(bits, self.in_each_lane(self.ir.word(bits as u32)));
                }
            }
            _ => {}
        });
    }

    fn shift(&self, opcode: Opcode, value: Val<'c>, amount: Val<'c>) -> Val<'c> {
        let ir = &self.ir;
        let amount = ir.binary(Opcode::And, amount, ir.word(31));
        ir.binary(opcode, value, ir.cast(Opcode::ZExt, amount, value.ty()))
    }

    fn compare(&self, how: Comparison, signed: bool, a: Val<'c>, b: Val<'c>) -> Val<'c> {
        use Predicate::*;
        let (float, integer) = match how {
            Comparison::Eq => (OrderedEq, Eq),
            Comparison::Ne => (UnorderedNe, Ne),
            Comparison::Lt => (OrderedLt, if signed { SignedLt } else { UnsignedLt }),
            Comparison::Le => (OrderedLe, if signed { SignedLe } else { UnsignedLe }),
        };
        match a.ty() == self.ir.f32() {
            true => llvm::BuildFCmp(self.ir.builder, float, a, b, unnamed()),
            false => llvm::BuildICmp(self.ir.builder, integer, a, b, unnamed()),
        }
    }

    /// `v_perm_b32` takes the high word first, and a byte of selector where the IR has a nibble.
    fn permute(&self, low: Val<'c>, high: Val<'c>, nibbles: Val<'c>) -> Val<'c> {
        let ir = &self.ir;
        let perm = |args: [Val<'c>; 3]| ir.call("llvm.amdgcn.perm", ir.i32(), &args);
        let selector = match nibbles.as_integer() {
            Some(bits) => {
                ir.word(u32::from_le_bytes([0, 4, 8, 12].map(|at| (bits >> at & 7) as u8)))
            }
            None => {
                let odd = ir.binary(Opcode::LShr, nibbles, ir.word(4));
                let spread = perm([odd, nibbles, ir.word(0x0501_0400)]);
                ir.binary(Opcode::And, spread, ir.word(0x0707_0707))
            }
        };
        perm([high, low, selector])
    }

    fn dot4(&self, a: Val<'c>, b: Val<'c>, sum: Val<'c>) -> Val<'c> {
        let ir = &self.ir;
        let (yes, no_clamp) = (ir.flag(true), ir.flag(false));
        if matches!(self.arch.matrix_unit(), Some(MatrixUnit::Rdna3 | MatrixUnit::Rdna4)) {
            let args = [yes, a, yes, b, sum, no_clamp];
            return ir.call("llvm.amdgcn.sudot4", ir.i32(), &args);
        }
        ir.call("llvm.amdgcn.sdot4", ir.i32(), &[a, b, sum, no_clamp])
    }

    fn halves(&self, alu: Alu, args: &[Val<'c>]) -> Result<Val<'c>, Error> {
        let ir = &self.ir;
        let half = ir.f16();
        let pair = half.vector(2);
        let lanes = |index: usize| ir.bitcast(args[index], pair);
        let result = match alu {
            Alu::UnpackHalf { high, .. } => {
                return Ok(ir.cast(Opcode::FPExt, ir.split(lanes(0))[usize::from(high)], ir.f32()));
            }
            Alu::Dot2 if self.arch.has.dot2 => {
                let args = [lanes(0), lanes(1), args[2], ir.flag(false)];
                return Ok(ir.call("llvm.amdgcn.fdot2", ir.f32(), &args));
            }
            Alu::PackHalves(_) => {
                let narrow = |index: usize| ir.cast(Opcode::FPTrunc, args[index], half);
                ir.join(&[narrow(0), narrow(1)], pair)
            }
            Alu::PairAdd(_) => ir.binary(Opcode::FAdd, lanes(0), lanes(1)),
            Alu::PairMul(_) => ir.binary(Opcode::FMul, lanes(0), lanes(1)),
            Alu::PairFma(_) => ir.call("llvm.fma.v2f16", pair, &[lanes(0), lanes(1), lanes(2)]),
            Alu::E4m3ToHalves => {
                let (floats, upper_half) = (ir.f32().vector(2), ir.flag(false));
                let floats = ir.call("llvm.amdgcn.cvt.pk.f32.fp8", floats, &[args[0], upper_half]);
                // Every e4m3 is an f16, so rounding toward zero loses nothing.
                ir.call("llvm.amdgcn.cvt.pkrtz", pair, &ir.split(floats))
            }
            _ => return Err(internal(format!("AMDGPU has no {alu:?}"))),
        };
        Ok(ir.bitcast(result, ir.i32()))
    }
}
