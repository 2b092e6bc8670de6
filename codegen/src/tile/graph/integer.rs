//! The exact arithmetic of a kernel's brackets, on signed `Word`s. What leaves `i32` becomes
//! `NO_INDEX`, which every operation passes on.

use gemmc_dsl::model::{Binary, NO_INDEX, Unary};
use gemmc_ir::{Alu, Builder, Comparison, Value};

pub const NONE: u32 = NO_INDEX as u32;

fn less(b: &Builder, x: Value, y: Value) -> Value {
    b.alu(Alu::CompareSigned(Comparison::Lt), &[x, y])
}

fn is_negative(b: &Builder, x: Value) -> Value {
    less(b, x, b.word(0))
}

/// `x`, negated where `sign` is negative.
fn with_sign(b: &Builder, x: Value, sign: Value) -> Value {
    b.select(is_negative(b, sign), b.sub(b.word(0), x), x)
}

pub fn unary(b: &Builder, op: Unary, x: Value) -> Value {
    let result = match op {
        Unary::ToFloat => return b.alu(Alu::SignedToFloat, &[x]),
        Unary::Neg => b.sub(b.word(0), x),
        Unary::Abs => with_sign(b, x, x),
        Unary::Popcount => b.alu(Alu::Popcount, &[x]),
        _ => b.xor(x, !0),
    };
    b.select(b.eq(x, NONE), x, result)
}

pub fn binary(b: &Builder, op: Binary, x: Value, y: Value) -> Value {
    let [left, right] = [x, y].map(|value| with_sign(b, value, value));
    let (divisor, amount, never) = (b.max(right, 1), b.and(y, 31), b.bool(false));
    let (result, fails) = match op {
        Binary::Eq => return b.eq(x, y),
        Binary::Ne => return b.ne(x, y),
        Binary::Lt => return less(b, x, y),
        Binary::Gt => return less(b, y, x),
        Binary::Le => return b.not(less(b, y, x)),
        Binary::Ge => return b.not(less(b, x, y)),
        Binary::Mul if b.constant_of(x).is_some() && b.constant_of(y).is_none() => {
            return binary(b, op, y, x);
        }
        Binary::Add | Binary::WrappingAdd => {
            let sum = b.add(x, y);
            (sum, is_negative(b, b.and(b.xor(x, sum), b.xor(y, sum))))
        }
        Binary::Sub => {
            let difference = b.sub(x, y);
            (difference, is_negative(b, b.and(b.xor(x, y), b.xor(x, difference))))
        }
        Binary::Mul | Binary::WrappingMul => {
            (b.mul(x, y), b.lt(b.div(b.word(i32::MAX as u32), divisor), left))
        }
        Binary::Div => (with_sign(b, b.div(left, divisor), b.xor(x, y)), b.eq(y, 0)),
        Binary::Rem => (with_sign(b, b.rem(left, divisor), x), b.eq(y, 0)),
        Binary::Shl => {
            let shifted = b.shl(x, amount);
            (shifted, b.or(b.ne(amount, y), b.ne(b.alu(Alu::ShrSigned, &[shifted, amount]), x)))
        }
        Binary::Shr => (b.alu(Alu::ShrSigned, &[x, amount]), b.ne(amount, y)),
        Binary::And => (b.and(x, y), never),
        Binary::Or => (b.or(x, y), never),
        Binary::Xor => (b.xor(x, y), never),
        Binary::Min => (b.select(less(b, x, y), x, y), never),
        Binary::Max => (b.select(less(b, x, y), y, x), never),
    };
    b.select(b.or(b.or(b.eq(x, NONE), b.eq(y, NONE)), fails), b.word(NONE), result)
}

/// The nearest `i32`, ties to even. It saturates, and a NaN gives 0.
pub fn nearest(b: &Builder, x: Value) -> Value {
    const WHOLE_FROM: u32 = 1 << 23;
    let magnitude = b.alu(Alu::Abs, &[x]);
    let (is_small, fits) = (b.lt(magnitude, WHOLE_FROM as f32), b.lt(magnitude, NONE as f32));
    // Adding 2^23 rounds, and leaves the integer in the low bits.
    let small =
        b.sub(b.bitcast(b.add(magnitude, WHOLE_FROM as f32)), (WHOLE_FROM as f32).to_bits());
    let large = b.alu(Alu::FloatToSigned, &[b.select(fits, magnitude, 0.0)]);
    let whole = with_sign(b, b.select(is_small, small, large), b.bitcast(x));
    let saturated = b.add(b.shr(b.bitcast(x), 31), i32::MAX as u32);
    b.select(fits, whole, b.select(b.eq(x, x), saturated, 0))
}
