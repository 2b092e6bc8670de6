//! The language's operations on `f32` and `bool`, in IR.

use gemmc_dsl::model::{Binary, Unary};
use gemmc_element::Elem;
use gemmc_ir::{Alu, Builder, Half, Value};
use std::f32::consts::{FRAC_2_SQRT_PI, FRAC_PI_4, LN_2, LOG2_E, TAU};

pub fn unary(b: &Builder, op: Unary, x: Value) -> Value {
    match op {
        Unary::Neg => b.alu(Alu::Neg, &[x]),
        Unary::Not => b.not(x),
        Unary::Abs => abs(b, x),
        Unary::Exp => b.alu(Alu::Exp2, &[b.mul(x, LOG2_E)]),
        Unary::Log => b.mul(b.alu(Alu::Log2, &[x]), LN_2),
        Unary::Tanh => tanh(b, x),
        Unary::Erf => erf(b, x),
        Unary::Sqrt => b.alu(Alu::Sqrt, &[x]),
        Unary::Sin => sine(b, x, 0),
        Unary::Cos => sine(b, x, 1),
        // These take integers, which reach here only as floats already.
        Unary::Popcount | Unary::ToFloat | Unary::FromBits(_) => x,
    }
}

pub fn binary(b: &Builder, op: Binary, x: Value, y: Value) -> Value {
    let of_bools = b.type_of(x) == gemmc_ir::Type::Bool;
    match op {
        Binary::Add | Binary::WrappingAdd => b.add(x, y),
        Binary::Sub => b.sub(x, y),
        Binary::Mul | Binary::WrappingMul | Binary::Shl => b.mul(x, y),
        Binary::Div | Binary::Shr | Binary::Rem => b.div(x, y),
        Binary::And => b.and(x, y),
        Binary::Or => b.or(x, y),
        Binary::Xor => b.xor(x, y),
        Binary::Min => b.min(x, y),
        Binary::Max => b.max(x, y),
        Binary::Eq if of_bools => b.not(b.xor(x, y)),
        Binary::Ne if of_bools => b.xor(x, y),
        Binary::Eq => b.eq(x, y),
        Binary::Ne => b.ne(x, y),
        Binary::Lt => b.lt(x, y),
        Binary::Le => b.le(x, y),
        Binary::Gt => b.lt(y, x),
        Binary::Ge => b.le(y, x),
    }
}

/// `x` rounded to the nearest `f16`, `bf16` or `tf32`, as an `F32`. Other types leave it alone.
pub fn round_to(b: &Builder, elem: Elem, x: Value) -> Value {
    match (elem, Half::of(elem)) {
        (_, Some(half)) => {
            b.alu(Alu::UnpackHalf { half, high: false }, &[b.alu(Alu::PackHalves(half), &[x, x])])
        }
        (Elem::TF32, _) => {
            let bits = b.bitcast(x);
            let to_even = b.add(b.and(b.shr(bits, 13), 1), 0xfff);
            b.select(b.ne(x, x), x, b.bitcast(b.and(b.add(bits, to_even), !0x1fff)))
        }
        _ => x,
    }
}

/// Two `F32`s that add up to `x`. The first is a `tf32`, and the second has at most one bit more.
pub fn tf32_parts(b: &Builder, x: Value) -> [Value; 2] {
    // A NaN may come out of this as a number, but the second part then keeps it.
    let high = b.bitcast(b.and(b.add(b.bitcast(x), 0x1000), !0x1fff));
    [high, b.sub(x, high)]
}

/// Rounds `F32`s to `elem` and packs them into words.
pub fn pack(b: &Builder, elem: Elem, values: &[Value]) -> Vec<Value> {
    let pairs = |op: Alu| -> Vec<Value> {
        values.chunks(2).map(|pair| b.alu(op, &[pair[0], pair[pair.len() - 1]])).collect()
    };
    match (elem, Half::of(elem)) {
        (_, Some(half)) => pairs(Alu::PackHalves(half)),
        (Elem::E4M3 | Elem::E5M2, _) => (pairs(Alu::PackFp8(elem)).chunks(2))
            .map(|pair| b.permute(pair[0], pair[pair.len() - 1], 0x5410))
            .collect(),
        (Elem::Int(8) | Elem::UInt(8), _) => {
            let byte = |value| b.and(b.alu(Alu::FloatToSigned, &[value]), 0xff);
            let join = |word, &value| b.or(b.shl(word, 8), byte(value));
            values.chunks(4).map(|four| four.iter().rev().fold(b.word(0), join)).collect()
        }
        _ => values.iter().map(|&value| b.bitcast(round_to(b, elem, value))).collect(),
    }
}

fn abs(b: &Builder, x: Value) -> Value {
    b.alu(Alu::Abs, &[x])
}

fn with_sign_of(b: &Builder, magnitude: Value, x: Value) -> Value {
    b.bitcast(b.alu(Alu::BitSelect, &[b.word(1 << 31), b.bitcast(x), b.bitcast(magnitude)]))
}

/// `coefficients` are those of the highest power first.
fn polynomial(b: &Builder, x: Value, coefficients: &[f32]) -> Value {
    coefficients[1..].iter().fold(b.float(coefficients[0]), |sum, &next| b.fma(sum, x, next))
}

/// `|x|`, but no more than `limit`; a NaN stays one.
fn magnitude_up_to(b: &Builder, x: Value, limit: f32) -> Value {
    b.select(b.lt(b.float(limit), abs(b, x)), b.float(limit), abs(b, x))
}

/// `1 - 2 / (e^2x + 1)` cancels near zero, where the Taylor series serves instead.
fn tanh(b: &Builder, x: Value) -> Value {
    const SERIES: [f32; 6] =
        [-1382.0 / 155925.0, 62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    let magnitude = magnitude_up_to(b, x, 10.0);
    let near = b.mul(x, polynomial(b, b.mul(x, x), &SERIES));
    let exponential = b.alu(Alu::Exp2, &[b.mul(magnitude, 2.0 * LOG2_E)]);
    let far = b.sub(b.float(1.0), b.div(b.float(2.0), b.add(exponential, 1.0)));
    b.select(b.lt(magnitude, 0.4), near, with_sign_of(b, far, x))
}

/// `|x| / 2 pi` modulo 1, in units of 2^-32, for `|x|` of one half or more. It is found in integers,
/// since Vulkan's `fma` may round twice. Only those bits of `1 / 2 pi` are taken that reach the fraction.
fn turns(b: &Builder, x: Value) -> Value {
    const RECIPROCAL: [u32; 7] =
        [0, 0x28be_60db, 0x9391_054a, 0x7f09_d5f4, 0x7d4d_3770, 0x36d8_a566, 0x4f10_e410];
    let bits = b.bitcast(x);
    let (mantissa, first_bit) =
        (b.or(b.and(bits, 0x7f_ffff), 1 << 23), b.sub(b.and(b.shr(bits, 23), 255), 118));
    let word = |ahead: usize| {
        let pick = |word, at: u32| {
            b.select(
                b.le(b.word(32 * at), first_bit),
                b.word(RECIPROCAL[at as usize + ahead]),
                word,
            )
        };
        (1..5).fold(b.word(RECIPROCAL[ahead]), pick)
    };
    let shift = b.and(first_bit, 31);
    let window =
        |ahead| b.or(b.shl(word(ahead), shift), b.shr(b.shr(word(ahead + 1), 1), b.xor(shift, 31)));
    let (high, low) = (window(0), b.shr(window(1), 12));
    let carried =
        [b.shr(b.mul(b.shr(mantissa, 12), low), 8), b.shr(b.mul(b.and(mantissa, 0xfff), low), 20)];
    b.sum(b.mul(mantissa, high), carried)
}

/// The sine of `x` plus so many quarter turns, at any magnitude.
fn sine(b: &Builder, x: Value, quarters: u32) -> Value {
    const SINE: [f32; 5] = [1.0 / 362880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0, 1.0];
    const COSINE: [f32; 5] = [1.0 / 40320.0, -1.0 / 720.0, 1.0 / 24.0, -0.5, 1.0];
    let turns = b.select(b.lt(x, 0.0), b.sub(b.word(0), turns(b, x)), turns(b, x));
    let (is_small, nearest) = (b.lt(abs(b, x), FRAC_PI_4), b.and(b.add(turns, 1 << 29), 3 << 30));
    let rest =
        b.mul(b.alu(Alu::SignedToFloat, &[b.sub(turns, nearest)]), TAU / (1u64 << 32) as f32);
    let (rest, quadrant) =
        (b.select(is_small, x, rest), b.select(is_small, b.word(0), b.shr(nearest, 30)));
    let (square, quadrant) = (b.mul(rest, rest), b.add(quadrant, quarters));
    let is_odd = b.ne(b.and(quadrant, 1), 0);
    let value =
        b.select(is_odd, polynomial(b, square, &COSINE), b.mul(rest, polynomial(b, square, &SINE)));
    let value = b.bitcast(b.xor(b.bitcast(value), b.shl(b.and(quadrant, 2), 30)));
    b.select(b.lt(abs(b, x), f32::INFINITY), value, f32::NAN)
}

/// Minimax fits of `erf(x) / x` below one half and of `log2(1 - erf(x))` above it.
fn erf(b: &Builder, x: Value) -> Value {
    const NEAR: &[f32] = &[-0.024401035, 0.11246072, -0.37610775, FRAC_2_SQRT_PI];
    const FAR: &[f32] = &[
        0.00029773268,
        -0.0045776065,
        0.032914832,
        -0.15181673,
        -0.9170791,
        -1.6281737,
        0.00001799634,
    ];
    let magnitude = magnitude_up_to(b, x, 4.0);
    let near = b.mul(x, polynomial(b, b.mul(x, x), NEAR));
    let far = b.sub(b.float(1.0), b.alu(Alu::Exp2, &[polynomial(b, magnitude, FAR)]));
    b.select(b.lt(magnitude, 0.5), near, with_sign_of(b, far, x))
}

/// A minimax fit of `log2(1 - erf(x)) / x`, which falls without bound past its range.
const ERF_TAIL: [f32; 5] = [-0.002965526, 0.029676402, -0.14878057, -0.91845185, -1.6278975];

/// `1 + erf(gain * x)` for a moderate, positive `gain`. It needs no relative accuracy near zero, so
/// one fit serves all of its range.
pub fn one_plus_erf(b: &Builder, gain: f32, x: Value) -> Value {
    let powers =
        std::iter::successors(Some(f64::from(gain)), |power| Some(power * f64::from(gain)));
    let terms = ERF_TAIL.iter().rev().zip(powers);
    let mut fit: Vec<f32> = terms.map(|(&term, power)| (f64::from(term) * power) as f32).collect();
    fit.reverse();
    let tail = b.alu(Alu::Exp2, &[b.mul(abs(b, x), polynomial(b, abs(b, x), &fit))]);
    b.add(with_sign_of(b, b.sub(b.float(1.0), tail), x), 1.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sines_are_right_at_every_magnitude() {
        let mut rng = fastrand::Rng::with_seed(1);
        let drawn = (0..4000).map(|_| f32::from_bits(rng.u32(..)));
        for x in drawn.chain([0.0, 0.78, 0.79, 1e6, -1e6, f32::MAX, f32::INFINITY]) {
            for op in [Unary::Sin, Unary::Cos] {
                let b = Builder::new(1);
                let found =
                    f32::from_bits(b.constant_of(unary(&b, op, b.float(x))).unwrap() as u32);
                let exact = gemmc_dsl::reference::unary(op, x.into());
                let is_near = (f64::from(found) - exact).abs() <= 2.0 * f64::from(f32::EPSILON);
                assert!(is_near || found.is_nan() && exact.is_nan(), "{op:?} of {x} is {found}");
            }
        }
    }

    #[test]
    fn the_fit_of_erf_leaves_half_of_the_testers_bound_to_the_hardware() {
        for x in (0..8000).map(|step| step as f32 / 1000.0).chain([30.0, 1e10, f32::INFINITY]) {
            let exponent =
                x * ERF_TAIL[1..].iter().fold(ERF_TAIL[0], |sum, &it| sum.mul_add(x, it));
            let exact = gemmc_dsl::reference::unary(Unary::Erf, x.into());
            let error = (1.0 - f64::from(exponent).exp2() - exact).abs();
            assert!(error <= 4.0 * f64::from(f32::EPSILON) * (1.0 + exact), "{error:e} at {x}");
        }
    }
}
