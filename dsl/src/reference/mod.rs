//! What a program means, computed plainly and slowly. Every number is an `f64`, and a bool is 0 or 1.

mod arithmetic;
mod decoder;
mod evaluator;

pub use arithmetic::{Arithmetic, Operand, Plain, reduce};
pub use decoder::Decoder;
pub use evaluator::Evaluator;

use crate::model::{Binary, NO_INDEX, Unary};
use gemmc_element::Elem;

/// An operator on a float or a bool.
#[inline]
pub fn unary(op: Unary, x: f64) -> f64 {
    match op {
        Unary::Neg => -x,
        Unary::Not => f64::from(x == 0.0),
        Unary::Abs => x.abs(),
        Unary::Popcount => (x as i64 as u32).count_ones().into(),
        Unary::ToFloat => x,
        Unary::FromBits(elem) => elem.decode(x as i64 as u32),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Tanh => x.tanh(),
        Unary::Erf => libm::erf(x),
        Unary::Sqrt => x.sqrt(),
        Unary::Sin => libm::sin(x),
        Unary::Cos => libm::cos(x),
    }
}

/// An operator on floats or bools.
#[inline]
pub fn binary(op: Binary, a: f64, b: f64) -> f64 {
    op.on_floats(a, b)
        .or_else(|| op.compare(a, b).map(f64::from))
        .unwrap_or_else(|| op.on_ints(a as i64, b as i64).unwrap_or(0) as f64)
}

/// An operator on an integer in a kernel's brackets.
fn index_unary(op: Unary, a: i64) -> i64 {
    as_index(op.on_int(a).filter(|_| a != NO_INDEX))
}

fn index_binary(op: Binary, a: i64, b: i64) -> i64 {
    let is_too_far = matches!(op, Binary::Shl | Binary::Shr) && b > 31;
    as_index(op.on_ints(a, b).filter(|_| a != NO_INDEX && b != NO_INDEX && !is_too_far))
}

fn as_index(value: Option<i64>) -> i64 {
    value.and_then(|value| i32::try_from(value).ok()).map_or(NO_INDEX, i64::from)
}

/// Replaces each value of one run by what `quantize` to `elem`, with a scale of this type, stands for.
pub fn quantize(run: &mut [f64], elem: Elem, scale: Elem) {
    if run.iter().any(|&x| !(x as f32).is_finite()) {
        return run.fill(f64::NAN);
    }
    let largest = run.iter().fold(0.0, |largest: f32, &x| largest.max((x as f32).abs()));
    let step = largest / elem.round(f64::INFINITY) as f32;
    if !step.is_normal() {
        return run.fill(0.0);
    }
    let step = rounded_up(step.into(), scale) as f32;
    for x in run {
        let scaled = f64::from(*x as f32 * (1.0 / step));
        let code =
            if elem.is_float() { elem.round(scaled) } else { scaled.round().clamp(-127.0, 127.0) };
        *x = code * f64::from(step);
    }
}

/// The least scale of this type that is no less than `step`, or else the greatest.
pub fn rounded_up(step: f64, scale: Elem) -> f64 {
    let nearest = scale.encode(step);
    match scale {
        Elem::F32 => step,
        _ if scale.decode(nearest) >= step || nearest == scale.encode(f64::INFINITY) => {
            scale.decode(nearest)
        }
        _ => scale.decode(nearest + 1),
    }
}

/// The `width` bits from bit `start`, given each byte.
#[inline]
fn read_bits(start: u64, width: u32, byte: impl Fn(u64) -> u8) -> u32 {
    let bytes = start / 8..(start + u64::from(width)).div_ceil(8);
    let word = bytes.rev().fold(0, |word, at| word << 8 | u64::from(byte(at)));
    (word >> (start % 8) & ((1 << width) - 1)) as u32
}
