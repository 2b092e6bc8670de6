//! Rewrites arithmetic that a target lacks as simpler arithmetic with the same bits.

use crate::rebuild::{self, Rewrite};
use crate::{Alu, Builder, Function, Half, Op, Value};
use gemmc_element::{Elem, FloatLayout};
use std::borrow::Cow;

const SIGN: u32 = 0x8000_0000;
const INFINITY: u32 = 0x7f80_0000;
const HIDDEN_BIT: u32 = 0x0080_0000;

/// `function` without the operations for which `lacks` holds, among `BitSelect`, `AndOr`,
/// `Permute`, `FunnelShr`, `Dot4`, `DivExact`, `Reciprocal`, and those on halves and 8-bit floats.
///
/// Results keep their bits, but for which NaN is made. Only the `bf16` pair operations rely on
/// the target's `f32` subnormals, and their `PairFma` needs a product in the normal range of `f32`.
pub fn expand(function: &Function, lacks: impl Fn(Alu) -> bool) -> Cow<'_, Function> {
    let mut is_lacking = false;
    function.for_each_inst(|inst| is_lacking |= matches!(inst.op, Op::Alu(alu) if lacks(alu)));
    match is_lacking {
        true => Cow::Owned(expand_some(function, |alu, _| lacks(alu))),
        false => Cow::Borrowed(function),
    }
}

/// As [`expand`], for a target that has an operation only with some constants. `lacks` is also
/// given the last argument, if that is constant.
pub fn expand_some(function: &Function, lacks: impl Fn(Alu, Option<u64>) -> bool) -> Function {
    let b = rebuild::start(function);
    rebuild::copy(function, &b, &Expander { b: &b, lacks: &lacks });
    b.finish()
}

struct Expander<'a> {
    b: &'a Builder,
    lacks: &'a dyn Fn(Alu, Option<u64>) -> bool,
}

impl Rewrite for Expander<'_> {
    fn inst(&self, op: &Op, args: &[Value]) -> Option<Vec<Value>> {
        let Op::Alu(alu) = *op else { return None };
        Some(vec![self.alu(alu, args)])
    }
}

impl Expander<'_> {
    fn alu(&self, alu: Alu, args: &[Value]) -> Value {
        let b = self.b;
        match (alu, args) {
            _ if !(self.lacks)(alu, args.last().and_then(|&last| b.constant_of(last))) => {
                b.alu(alu, args)
            }
            (Alu::BitSelect, &[mask, ones, zeros]) => {
                b.or(b.and(ones, mask), b.and(zeros, b.xor(mask, !0)))
            }
            (Alu::AndOr, &[a, mask, other]) => b.or(b.and(a, mask), other),
            (Alu::Permute, &[low, high, selector]) => self.permute(low, high, selector),
            (Alu::FunnelShr, &[low, high, amount]) => {
                let upper = match b.constant_of(amount) {
                    Some(0) => b.word(0),
                    Some(amount) => b.shl(high, 32 - amount as u32),
                    None => b.shl(b.shl(high, 1), b.xor(amount, 31)),
                };
                b.or(b.shr(low, amount), upper)
            }
            (Alu::Dot4, &[x, y, sum]) => (0..4).fold(sum, |sum, lane| {
                b.add(sum, b.mul(self.signed_byte(x, lane), self.signed_byte(y, lane)))
            }),
            (Alu::Reciprocal, &[x]) => b.div(b.float(1.0), x),
            (Alu::DivExact, &[x, y]) => self.divide(b.bitcast(x), b.bitcast(y)),
            (Alu::UnpackHalf { half, high }, &[word]) => self.unpack(half, high, word),
            (Alu::PackHalves(half), &[low, high]) => self.pack(half.elem(), low, high),
            (Alu::PackFp8(elem), &[low, high]) => self.pack(elem, low, high),
            (Alu::PairAdd(half), _) => self.lanewise(half, args, |x| b.add(x[0], x[1])),
            (Alu::PairMul(half), _) => self.lanewise(half, args, |x| b.mul(x[0], x[1])),
            (Alu::PairFma(half), _) => {
                self.lanewise(half, args, |x| self.add_to_odd(b.mul(x[0], x[1]), x[2]))
            }
            (Alu::E4m3ToHalves, &[word]) => self.e4m3_to_halves(word),
            _ => b.alu(alu, args),
        }
    }

    fn signed_byte(&self, word: Value, lane: u32) -> Value {
        let b = self.b;
        b.alu(Alu::ShrSigned, &[b.shl(word, 24 - 8 * lane), b.word(24)])
    }

    fn permute(&self, low: Value, high: Value, selector: Value) -> Value {
        let b = self.b;
        let Some(selector) = b.constant_of(selector) else {
            return (0..4).fold(b.word(0), |word, lane| {
                let index = b.shr(selector, 4 * lane);
                let source = b.select(b.eq(b.and(index, 4), 0), low, high);
                let byte = b.and(b.shr(source, b.shl(b.and(index, 3), 3)), 0xff);
                b.or(word, b.shl(byte, 8 * lane))
            });
        };
        // Bytes that travel the same distance from the same word share a shift and a mask.
        let mut masks = std::collections::BTreeMap::new();
        for lane in 0..4 {
            let index = (selector >> (4 * lane) & 7) as i32;
            *masks.entry((index / 4, lane - index % 4)).or_insert(0) |= 0xff_u32 << (8 * lane);
        }
        let parts = masks.into_iter().map(|((source, distance), mask)| {
            let (source, bits) = ([low, high][source as usize], 8 * distance.unsigned_abs());
            (if distance < 0 { b.shr(source, bits) } else { b.shl(source, bits) }, mask)
        });
        // Constant bytes come first, so that they join the first mask in one operation.
        let mut parts: Vec<(Value, u32)> = parts.collect();
        parts.sort_by_key(|&(moved, _)| b.constant_of(moved).is_none());
        parts.into_iter().fold(b.word(0), |word, (moved, mask)| match b.constant_of(word) {
            Some(1..) => self.alu(Alu::AndOr, &[moved, b.word(mask), word]),
            _ => b.or(word, b.and(moved, mask)),
        })
    }

    fn unpack(&self, half: Half, high: bool, word: Value) -> Value {
        let b = self.b;
        let upper = if high { b.and(word, 0xffff_0000) } else { b.shl(word, 16) };
        if half == Half::BF16 {
            return b.bitcast(upper);
        }
        let code = b.and(b.shr(upper, 16), 0x7fff);
        let rebias = b.select(b.lt(code, 0x7c00), b.word(112 << 23), 224 << 23);
        let normal = b.add(b.shl(code, 13), rebias);
        let subnormal = b.mul(b.alu(Alu::UnsignedToFloat, &[code]), 1.0 / (1 << 24) as f32);
        let magnitude = b.select(b.lt(code, 0x400), b.bitcast(subnormal), normal);
        b.bitcast(b.or(magnitude, b.and(upper, SIGN)))
    }

    fn pack(&self, elem: Elem, low: Value, high: Value) -> Value {
        let b = self.b;
        let layout = elem.float_layout().expect("only floats are packed");
        let [low, high] = [low, high].map(|value| self.encode(layout, b.bitcast(value)));
        b.or(low, b.shl(high, elem.bits()))
    }

    /// The code nearest to the `f32` with these bits.
    fn encode(&self, layout: FloatLayout, bits: Value) -> Value {
        let b = self.b;
        let magnitude = b.and(bits, !SIGN);
        let dropped = 23 - layout.mantissa_bits;
        let code = if layout.exponent_bits == 8 {
            self.shift_to_even(magnitude, b.word(dropped))
        } else {
            let least_normal = 128 - layout.bias() as u32;
            let exponent = b.min(b.shr(magnitude, 23), least_normal);
            let rebiased = b.sub(b.add(magnitude, HIDDEN_BIT), b.shl(exponent, 23));
            let shift = b.min(b.sub(b.word(dropped + least_normal), exponent), 31);
            let overflows_to_infinity = layout.sign_bit() >= 15;
            let limit = layout.max_finite() + u32::from(overflows_to_infinity);
            b.min(self.shift_to_even(rebiased, shift), limit)
        };
        let signed = b.or(code, b.shl(b.shr(bits, 31), layout.sign_bit()));
        b.select(b.le(magnitude, INFINITY), signed, (1 << layout.sign_bit()) - 1)
    }

    /// `value >> shift`, rounded to nearest even. `shift` is at least 1.
    fn shift_to_even(&self, value: Value, shift: Value) -> Value {
        let b = self.b;
        let below_half = b.sub(b.shl(b.word(1), b.sub(shift, 1)), 1);
        b.shr(b.add(b.add(value, below_half), b.and(b.shr(value, shift), 1)), shift)
    }

    fn lanewise(&self, half: Half, words: &[Value], op: impl Fn(&[Value]) -> Value) -> Value {
        let lanes = [false, true].map(|high| {
            let unpack = |&word: &Value| self.alu(Alu::UnpackHalf { half, high }, &[word]);
            op(&words.iter().map(unpack).collect::<Vec<Value>>())
        });
        self.alu(Alu::PackHalves(half), &lanes)
    }

    /// `x + y`, made odd where it is inexact, so that a second rounding gives what one would.
    fn add_to_odd(&self, x: Value, y: Value) -> Value {
        let b = self.b;
        let sum = b.add(x, y);
        let share_of_y = b.sub(sum, x);
        let error = b.add(b.sub(x, b.sub(sum, share_of_y)), b.sub(y, share_of_y));
        let bits = b.bitcast(sum);
        let rounded_outward = b.shr(b.xor(bits, b.bitcast(error)), 31);
        let inexact = b.lt(b.float(0.0), b.alu(Alu::Abs, &[error]));
        b.bitcast(b.select(inexact, b.or(b.sub(bits, rounded_outward), 1), bits))
    }

    fn e4m3_to_halves(&self, word: Value) -> Value {
        let b = self.b;
        let spread = self.alu(Alu::Permute, &[word, b.word(0), b.word(0x1404)]);
        let magnitudes = b.and(spread, 0x7f00_7f00);
        let small = b.or(b.shr(magnitudes, 1), b.and(spread, 0x8000_8000));
        let scaled = self.alu(Alu::PairMul(Half::F16), &[small, b.word(0x5c00_5c00)]);
        let nans = b.and(b.add(magnitudes, 0x0100_0100), 0x8000_8000);
        b.or(scaled, b.sub(nans, b.shr(nans, 15)))
    }

    /// The 24-bit significand and biased exponent, perhaps negative, of a magnitude.
    fn normalise(&self, magnitude: Value) -> (Value, Value) {
        let b = self.b;
        let subnormal = b.lt(magnitude, HIDDEN_BIT);
        let scaled = b.bitcast(b.alu(Alu::UnsignedToFloat, &[magnitude]));
        let bits = b.select(subnormal, scaled, magnitude);
        let exponent = b.sub(b.shr(bits, 23), b.select(subnormal, b.word(149), 0));
        (b.or(b.and(bits, HIDDEN_BIT - 1), HIDDEN_BIT), exponent)
    }

    /// `x / y` for a ratio in [1, 2), as 25 bits and a last that says whether any more are set.
    fn divide_significands(&self, x: Value, y: Value) -> Value {
        let b = self.b;
        let float = |word| b.alu(Alu::UnsignedToFloat, &[word]);
        let estimate = b.mul(b.div(float(x), float(y)), (1 << 24) as f32);
        // The hardware is off by at most 6 units, so the exact remainder fits a word.
        let mut quotient = b.sub(b.alu(Alu::FloatToSigned, &[estimate]), 8);
        let mut remainder = b.sub(b.shl(x, 24), b.mul(quotient, y));
        for step in [8, 4, 2, 1] {
            let fits = b.le(b.mul(y, step), remainder);
            quotient = b.select(fits, b.add(quotient, step), quotient);
            remainder = b.select(fits, b.sub(remainder, b.mul(y, step)), remainder);
        }
        b.or(b.shl(quotient, 1), b.min(remainder, 1))
    }

    fn divide(&self, x_bits: Value, y_bits: Value) -> Value {
        let b = self.b;
        let [x, y] = [x_bits, y_bits].map(|bits| b.and(bits, !SIGN));
        let [(top, top_exponent), (bottom, bottom_exponent)] = [x, y].map(|m| self.normalise(m));
        let doubling = b.select(b.lt(top, bottom), b.word(1), 0);
        let quotient = self.divide_significands(b.shl(top, doubling), bottom);
        let steps = b.sub(b.add(b.sub(top_exponent, bottom_exponent), 126), doubling);
        let normal_steps = b.alu(Alu::MaxSigned, &[steps, b.word(0)]);
        let shift = b.min(b.add(b.sub(normal_steps, steps), 2), 31);
        let finite = b.add(b.shl(normal_steps, 23), self.shift_to_even(quotient, shift));

        let infinite = b.or(b.eq(x, INFINITY), b.eq(y, 0));
        let zero = b.or(b.eq(x, 0), b.eq(y, INFINITY));
        let has_nan = b.lt(b.word(INFINITY), b.max(x, y));
        let magnitude = b.select(infinite, b.word(INFINITY), b.min(finite, INFINITY));
        let magnitude = b.select(zero, b.word(0), magnitude);
        let signed = b.or(magnitude, b.and(b.xor(x_bits, y_bits), SIGN));
        b.bitcast(b.select(b.or(has_nan, b.and(infinite, zero)), b.word(!SIGN), signed))
    }
}

#[cfg(test)]
mod tests;
