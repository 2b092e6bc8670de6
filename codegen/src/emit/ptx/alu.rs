//! Arithmetic. Float instructions name their rounding, which keeps `ptxas` from contracting them.

use super::{Class, Operand, Printer, list};
use gemmc_ir::{Alu, Comparison, Half, Inst, Op, Type, Value};

const BF16_ONES: u64 = 0x3f80_3f80;
const BF16_NEGATIVE_ZEROS: u64 = 0x8000_8000;

impl Printer<'_> {
    /// `ty` is the type of the first argument.
    pub(super) fn alu(&mut self, alu: Alu, ty: Type, args: &[Operand], result: Operand) {
        let [a, b, c] = [0, 1, 2].map(|index| args[index.min(args.len() - 1)]);
        let bits = Class::of(ty).suffix();
        let (number, rounded) = match ty {
            Type::F32 => ("f32", "rn.f32"),
            Type::Wide => ("u64", "u64"),
            _ => ("u32", "u32"),
        };
        let (name, suffix) = match (alu, ty) {
            (Alu::Add, _) => ("add", rounded),
            (Alu::Sub, _) => ("sub", rounded),
            (Alu::Mul, Type::F32) => ("mul", rounded),
            (Alu::Mul, _) => ("mul.lo", number),
            (Alu::Div, Type::F32) => ("div.full", number),
            (Alu::Div | Alu::DivExact, _) => ("div", rounded),
            (Alu::Rem, _) => ("rem", number),
            (Alu::Min, _) => ("min", number),
            (Alu::Max, _) => ("max", number),
            (Alu::MaxSigned, _) => ("max", "s32"),
            (Alu::And, _) => ("and", bits),
            (Alu::Or, _) => ("or", bits),
            (Alu::Xor, _) => ("xor", bits),
            (Alu::Shl, _) => ("shl", bits),
            (Alu::Shr, _) => ("shr", number),
            (Alu::ShrSigned, _) => ("shr", "s32"),
            (Alu::Compare(Comparison::Ne), Type::F32) => ("setp.neu", number),
            (Alu::Compare(how), _) => (comparison(how), number),
            (Alu::CompareSigned(how), _) => (comparison(how), "s32"),
            (Alu::Permute, _) => ("prmt", bits),
            (Alu::FunnelShr, _) => ("shf.r.wrap", bits),
            (Alu::Popcount, _) => ("popc", bits),
            (Alu::Dot4, _) => ("dp4a.s32", "s32"),
            (Alu::Widen, _) => ("cvt.u64", number),
            (Alu::Narrow, _) => ("cvt.u32", number),
            (Alu::Bitcast, _) => ("mov", bits),
            (Alu::UnsignedToFloat, _) => ("cvt.rn.f32", number),
            (Alu::SignedToFloat, _) => ("cvt.rn.f32", "s32"),
            (Alu::FloatToSigned, _) => ("cvt.rzi.s32", number),
            (Alu::Fma, _) => ("fma", rounded),
            (Alu::Abs, _) => ("abs", number),
            (Alu::Neg, _) => ("neg", number),
            (Alu::Sqrt, _) => ("sqrt.approx", number),
            (Alu::Reciprocal, _) => ("rcp.approx.ftz", number),
            (Alu::Exp2, _) => ("ex2.approx", number),
            (Alu::Log2, _) => ("lg2.approx", number),
            (Alu::Select, _) => return self.select(a, b, c, result),
            (Alu::BitSelect, _) => return put!(self, "lop3.b32 {result}, {a}, {b}, {c}, 0xca"),
            (Alu::AndOr, _) => return put!(self, "lop3.b32 {result}, {a}, {b}, {c}, 0xea"),
            (Alu::UnpackHalf { half, high }, _) => return self.unpack(half, high, a, result),
            (Alu::PackHalves(half), _) => return self.pack(half, a, b, result),
            (Alu::PairAdd(Half::BF16), _) if !self.arch.has.bf16_add => {
                return self.pair("fma", Half::BF16, &[a, Operand::Integer(BF16_ONES), b], result);
            }
            (Alu::PairMul(Half::BF16), _) if !self.arch.has.bf16_add => {
                let args = [a, b, Operand::Integer(BF16_NEGATIVE_ZEROS)];
                return self.pair("fma", Half::BF16, &args, result);
            }
            (Alu::PairAdd(half), _) => return self.pair("add", half, args, result),
            (Alu::PairMul(half), _) => return self.pair("mul", half, args, result),
            (Alu::PairFma(half), _) => return self.pair("fma", half, args, result),
            (Alu::Dot2, _) => unreachable!("no NVIDIA architecture has `dot2`"),
            (Alu::E4m3ToHalves, _) => {
                put!(self, "cvt.u16.u32 %low, {a}");
                return put!(self, "cvt.rn.f16x2.e4m3x2 {result}, %low");
            }
            (Alu::PackFp8(elem), _) => {
                put!(self, "cvt.rn.satfinite.{elem}x2.f32 %low, {b}, {a}");
                return put!(self, "cvt.u32.u16 {result}, %low");
            }
        };
        put!(self, "{name}.{suffix} {result}, {}", list(args));
    }

    /// The word of which an instruction only repeats one half, and whether that is the high one.
    pub(super) fn repeated_half(&self, inst: &Inst) -> Option<(Value, bool)> {
        match (&inst.op, &inst.args[..]) {
            (Op::Alu(Alu::Permute), &[word, _, selector]) => match self.constant(selector)? {
                0x1010 => Some((word, false)),
                0x3232 => Some((word, true)),
                _ => None,
            },
            (&Op::Alu(Alu::PackHalves(packed)), &[low, high]) if low == high => {
                let source = self.definition(low)?;
                let Op::Alu(Alu::UnpackHalf { half, high }) = source.op else { return None };
                (half == packed).then_some((source.args[0], high))
            }
            _ => None,
        }
    }

    /// In this form it costs nothing, since arithmetic on pairs can read one half twice.
    pub(super) fn repeat_half(&mut self, word: Value, high: bool, result: Operand) {
        let (word, half) = (self.operand(word), if high { "%high" } else { "%low" });
        put!(self, "mov.b32 {{%low, %high}}, {}", self.in_register(word));
        put!(self, "mov.b32 {result}, {{{half}, {half}}}");
    }

    fn select(&mut self, condition: Operand, then: Operand, otherwise: Operand, result: Operand) {
        match result {
            Operand::Register(class @ (Class::Bits32 | Class::Bits64), _) => {
                put!(self, "selp.{} {result}, {then}, {otherwise}, {condition}", class.suffix());
            }
            _ => {
                put!(self, "xor.pred {result}, {then}, {otherwise}");
                put!(self, "and.pred {result}, {result}, {condition}");
                put!(self, "xor.pred {result}, {result}, {otherwise}");
            }
        }
    }

    fn unpack(&mut self, half: Half, high: bool, word: Operand, result: Operand) {
        match (half, high) {
            (Half::BF16, false) => put!(self, "shl.b32 {result}, {word}, 16"),
            (Half::BF16, true) => put!(self, "and.b32 {result}, {word}, 0xffff0000"),
            (Half::F16, _) => {
                put!(self, "mov.b32 {{%low, %high}}, {word}");
                put!(self, "cvt.f32.f16 {result}, {}", if high { "%high" } else { "%low" });
            }
        }
    }

    fn pack(&mut self, half: Half, low: Operand, high: Operand, result: Operand) {
        // Packed conversions came with `bf16`.
        if self.arch.has.bf16 {
            return put!(self, "cvt.rn.{}x2.f32 {result}, {high}, {low}", half.elem());
        }
        put!(self, "cvt.rn.f16.f32 %low, {low}");
        put!(self, "cvt.rn.f16.f32 %high, {high}");
        put!(self, "mov.b32 {result}, {{%low, %high}}");
    }

    fn pair(&mut self, name: &str, half: Half, args: &[Operand], result: Operand) {
        let args = self.in_registers(args);
        put!(self, "{name}.rn.{}x2 {result}, {}", half.elem(), list(&args));
    }
}

fn comparison(how: Comparison) -> &'static str {
    match how {
        Comparison::Eq => "setp.eq",
        Comparison::Ne => "setp.ne",
        Comparison::Lt => "setp.lt",
        Comparison::Le => "setp.le",
    }
}
