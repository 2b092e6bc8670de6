//! The arithmetic of `quantize`, each step correctly rounded as the language requires.

use gemmc_dsl::model::Conversion;
use gemmc_element::Elem;
use gemmc_ir::{Alu, Builder, Comparison, Half, Shuffle, Special, Value};

use super::thread::{across_lanes, reduce_tree};
use crate::Arch;
use crate::decode::half_pair;
use crate::lower::source::Source;

const INFINITY_BITS: u32 = 0x7f80_0000;
const HIDDEN_BIT: u32 = 0x0080_0000;

/// `|x|` as a `Word`. Their unsigned maximum is the greatest magnitude, and keeps a NaN.
pub fn magnitude_bits(b: &Builder, x: Value) -> Value {
    b.and(b.bitcast(x), 0x7fff_ffff)
}

/// A word of four `i8` or `e4m3` codes as two of `f16`.
pub fn widened_codes(b: &Builder, elem: Elem, codes: Value) -> [Value; 2] {
    if elem == Elem::E4M3 {
        return [codes, b.shr(codes, 16)].map(|pair| b.alu(Alu::E4m3ToHalves, &[pair]));
    }
    // Under the exponent of 1024, a byte counts in ones.
    let (raised, bias) = (b.xor(codes, 0x8080_8080), half_pair(b, Half::F16, [-1152.0; 2]));
    [0x4140, 0x4342].map(|bytes| {
        b.alu(Alu::PairAdd(Half::F16), &[b.permute(raised, b.word(0x64), bytes), bias])
    })
}

/// The types that codes and scales are rounded to.
#[derive(Clone, Copy)]
pub struct Rounding {
    code: Elem,
    scale: Elem,
}

impl Rounding {
    /// For a source that is quantized.
    pub fn of(source: &Source) -> Rounding {
        match source.conversion {
            Some(Conversion::Quantize { elem, scale, .. }) => Rounding { code: elem, scale },
            _ => unreachable!("`{}` is not quantized", source.name),
        }
    }

    /// The type whose bytes hold the codes.
    pub fn carrier(self) -> Elem {
        if self.code.is_float() { Elem::E4M3 } else { self.code }
    }

    fn largest_code(self) -> u32 {
        self.code.round(f64::INFINITY) as u32
    }

    /// Rounds a normal, positive scale up to its type, or down to that type's greatest.
    fn raise(self, b: &Builder, scale: Value) -> Value {
        let keeping = |bits: u32| {
            let dropped = (HIDDEN_BIT >> bits) - 1;
            b.bitcast(b.and(b.add(b.bitcast(scale), dropped), !dropped))
        };
        match self.scale {
            Elem::E8M0 => keeping(0),
            Elem::E4M3 => {
                // Its subnormals are the multiples of 2^-9 below 2^-6.
                let units = b.mul(b.min(scale, 1.0), 512.0);
                let whole = b.alu(Alu::SignedToFloat, &[b.alu(Alu::FloatToSigned, &[units])]);
                let small =
                    b.mul(b.select(b.lt(whole, units), b.add(whole, 1.0), whole), 1.0 / 512.0);
                b.select(b.lt(units, 8.0), small, b.min(keeping(3), 448.0))
            }
            _ => scale,
        }
    }

    /// A scaled value, made such that rounding it to the carrier gives its code.
    fn narrow(self, b: &Builder, x: Value) -> Value {
        match (self.code, self.scale) {
            (Elem::E2M1, _) => {
                let size = b.min(magnitude_bits(b, x), 6f32.to_bits());
                let to_even = b.add(b.and(b.shr(size, 22), 1), (1 << 21) - 1);
                let normal = b.and(b.add(size, to_even), !0 << 22);
                let is_zero = b.le(size, 0.25f32.to_bits());
                let small = b.select(is_zero, b.word(0), 0.5f32.to_bits());
                let size =
                    b.select(b.lt(size, 0.75f32.to_bits()), small, b.max(normal, 1f32.to_bits()));
                b.bitcast(b.or(size, b.and(b.bitcast(x), 1 << 31)))
            }
            // Only this scale can be too small for its run.
            (Elem::Int(_), Elem::E4M3) => b.max(b.min(x, 127.0), -127.0),
            _ => x,
        }
    }
}

/// What one run is quantized with.
#[derive(Clone, Copy)]
pub struct Quantizer {
    rounding: Rounding,
    /// The run's `d`: NaN if the run is not finite, and 0 if it would be subnormal.
    pub scale: Value,
    reciprocal: Value,
    usable: Value,
}

impl Quantizer {
    /// `largest` is the maximum of the run's [`magnitude_bits`].
    pub fn new(b: &Builder, rounding: Rounding, largest: Value) -> Quantizer {
        let limit = b.float(rounding.largest_code() as f32);
        let scale = b.alu(Alu::DivExact, &[b.bitcast(largest), limit]);
        let finite = b.lt(largest, INFINITY_BITS);
        let usable = b.and(finite, b.le(b.float(f32::MIN_POSITIVE), scale));
        let scale = rounding.raise(b, scale);
        let reciprocal = b.alu(Alu::DivExact, &[b.float(1.0), b.select(usable, scale, 1.0)]);
        let scale = b.select(usable, scale, b.select(finite, b.float(0.0), f32::NAN));
        Quantizer { rounding, scale, reciprocal, usable }
    }

    /// The same, in far fewer instructions on an architecture that cannot divide exactly.
    pub fn for_arch(b: &Builder, arch: &Arch, rounding: Rounding, largest: Value) -> Quantizer {
        if arch.has.exact_division {
            return Quantizer::new(b, rounding, largest);
        }
        let least = (rounding.largest_code() as f32 * f32::MIN_POSITIVE).to_bits();
        let usable = b.lt(b.sub(largest, least), INFINITY_BITS - least);
        let mut scale = normal_quotient(b, largest, rounding.largest_code());
        if rounding.scale != Elem::F32 {
            scale = b.bitcast(rounding.raise(b, b.bitcast(scale)));
        }
        let reciprocal = b.select(usable, b.bitcast(normal_reciprocal(b, scale)), 1.0);
        let otherwise = b.select(b.lt(largest, INFINITY_BITS), b.float(0.0), f32::NAN);
        let scale = b.select(usable, b.bitcast(scale), otherwise);
        Quantizer { rounding, scale, reciprocal, usable }
    }

    /// The one that another lane of the warp made.
    pub fn of_lane(&self, b: &Builder, lane: Value) -> Quantizer {
        let fetch = |value| b.shuffle(Shuffle::Index, value, lane);
        let (scale, reciprocal) = (fetch(self.scale), fetch(self.reciprocal));
        Quantizer { scale, reciprocal, usable: b.lt(b.float(0.0), scale), ..*self }
    }

    /// The `i8` code of one value of the run, as a signed `Word`.
    pub fn integer(&self, b: &Builder, value: Value) -> Value {
        let scaled = self.rounding.narrow(b, b.mul(value, self.reciprocal));
        round_half_away(b, b.select(self.usable, scaled, 0.0))
    }

    /// The codes of four values of the run, one in each byte.
    pub fn codes(&self, b: &Builder, values: [Value; 4]) -> Value {
        let scaled = values.map(|x| self.rounding.narrow(b, b.mul(x, self.reciprocal)));
        let pair = |low: Value, high: Value| match self.rounding.carrier() {
            Elem::E4M3 => b.alu(Alu::PackFp8(Elem::E4M3), &[low, high]),
            _ => b.permute(round_half_away(b, low), round_half_away(b, high), 0x0040),
        };
        let word = b.permute(pair(scaled[0], scaled[1]), pair(scaled[2], scaled[3]), 0x5410);
        b.select(self.usable, word, 0)
    }
}

/// The greatest [`magnitude_bits`] of a run, of which each of a `team` of lanes has some `values`.
pub fn largest_in_team(b: &Builder, values: &[Value], team: u32) -> Value {
    let greater = |x, y| b.max(x, y);
    let magnitudes = values.iter().map(|&value| magnitude_bits(b, value)).collect();
    across_lanes(b, reduce_tree(magnitudes, greater), team, greater)
}

/// For each of a lane's pieces, its codes in pairs, and the scale of the run that it is part of.
pub fn quantize_in_warp(
    b: &Builder,
    rounding: Rounding,
    run: u32,
    pieces: &[[Value; 8]],
) -> Vec<([[Value; 2]; 2], Value)> {
    let lanes = run / 8;
    let (lane, mut quantized) = (b.special(Special::LaneIndex), Vec::new());
    // The divisions are slow, so each lane of a run does those of another piece.
    for pieces in pieces.chunks(lanes as usize) {
        let (member, leader) = (b.rem(lane, lanes), b.and(lane, !(lanes - 1)));
        let largest = pieces.iter().map(|piece| largest_in_team(b, piece, lanes)).zip(0..);
        let own = largest.reduce(|(own, _), (next, i)| (b.select(b.eq(member, i), next, own), i));
        let own = Quantizer::new(b, rounding, own.map_or(b.word(0), |(own, _)| own));
        for (piece, i) in pieces.iter().zip(0..) {
            let quantizer = if pieces.len() > 1 { own.of_lane(b, b.add(leader, i)) } else { own };
            let codes =
                [0, 4].map(|first| quantizer.codes(b, [0, 1, 2, 3].map(|i| piece[first + i])));
            quantized.push((
                codes.map(|bytes| widened_codes(b, rounding.carrier(), bytes)),
                quantizer.scale,
            ));
        }
    }
    quantized
}

fn significand(b: &Builder, bits: Value) -> Value {
    b.or(b.and(bits, HIDDEN_BIT - 1), HIDDEN_BIT)
}

/// The bits of a positive float over `divisor`, where both it and the quotient are normal. The
/// divisor's odd part is below 128.
fn normal_quotient(b: &Builder, bits: Value, divisor: u32) -> Value {
    let (odd, significand) = (divisor >> divisor.trailing_zeros(), significand(b, bits));
    let doubling = b.select(b.lt(significand, odd << (23 - odd.ilog2())), b.word(1), 0);
    // An odd divisor leaves no ties.
    let rounded = b.div(b.add(b.shl(significand, b.add(doubling, odd.ilog2())), odd / 2), odd);
    b.add(b.shl(b.sub(b.shr(bits, 23), b.add(doubling, divisor.ilog2() + 1)), 23), rounded)
}

/// The bits of one over a positive float, where both are normal.
fn normal_reciprocal(b: &Builder, bits: Value) -> Value {
    let significand = significand(b, bits);
    let float = |word| b.alu(Alu::SignedToFloat, &[word]);
    let rough = b.div(b.float(1.0), float(significand));
    let times_rough = |x: Value| b.alu(Alu::FloatToSigned, &[b.mul(x, rough)]);
    // The hardware is off by at most 6 units, so the remainder of 2^47 is positive and fits a word.
    let first = b.sub(times_rough(b.float(2f32.powi(47))), 8);
    let remainder = |quotient| b.sub(b.word(0), b.mul(quotient, significand));
    // This is the floor, unless the quotient is nearly whole. The last step rounds either way.
    let second = b.add(first, times_rough(float(remainder(first))));
    let is_short =
        b.alu(Alu::CompareSigned(Comparison::Lt), &[significand, b.shl(remainder(second), 1)]);
    let rounded = b.add(second, b.select(is_short, b.word(1), 0));
    b.add(b.sub(b.word(252 << 23), b.and(bits, INFINITY_BITS)), rounded)
}

/// Adding the float just below one half carries a tie over, and nothing short of one.
fn round_half_away(b: &Builder, x: Value) -> Value {
    let nudge = b.alu(Alu::AndOr, &[b.bitcast(x), b.word(1 << 31), b.word(0x3eff_ffff)]);
    b.alu(Alu::FloatToSigned, &[b.add(x, b.bitcast(nudge))])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn roundings() -> impl Iterator<Item = Rounding> {
        let of = |code| [Elem::F32, Elem::E8M0, Elem::E4M3].map(|scale| Rounding { code, scale });
        [Elem::Int(8), Elem::E4M3, Elem::E2M1].into_iter().flat_map(of)
    }

    #[test]
    fn codes_and_scales_are_those_of_the_reference() {
        let mut rng = fastrand::Rng::with_seed(1);
        for rounding in roundings() {
            for _ in 0..2000 {
                // Few bits make ties, and scales that need no rounding.
                let size = 2f32.powi(rng.i32(-24..24));
                let run = [(); 4].map(|()| rng.i32(-48..=48) as f32 * size);
                let b = Builder::new(1);
                let largest = run.iter().map(|x| x.abs().to_bits()).max().unwrap();
                let quantizer = Quantizer::new(&b, rounding, b.word(largest));
                let [codes, scale] =
                    [quantizer.codes(&b, run.map(|x| b.float(x))), quantizer.scale]
                        .map(|it| b.constant_of(it).unwrap() as u32);
                let found = codes.to_le_bytes().map(|code| {
                    rounding.carrier().decode(code.into()) * f64::from(f32::from_bits(scale))
                });
                let mut expected = run.map(f64::from);
                gemmc_dsl::reference::quantize(&mut expected, rounding.code, rounding.scale);
                assert_eq!(
                    found, expected,
                    "{run:?} to {} under {}",
                    rounding.code, rounding.scale
                );
            }
        }
    }

    #[test]
    fn division_in_integers_gives_the_same_bits() {
        for rounding @ Rounding { code: elem, .. } in roundings() {
            let limit = rounding.largest_code() as f32;
            let edges = [0.0, f32::MIN_POSITIVE, limit * f32::MIN_POSITIVE, 1.0, limit, f32::MAX];
            let near = edges.map(f32::to_bits).map(|bits| bits.saturating_sub(3)..bits + 4);
            for largest in near.into_iter().flatten().chain((0..1 << 31).step_by(1_600_033)) {
                let b = Builder::new(1);
                let [exact, fast] = [&crate::arch::SM_80, &crate::arch::VULKAN].map(|arch| {
                    let it = Quantizer::for_arch(&b, arch, rounding, b.word(largest));
                    [it.scale, it.reciprocal, it.usable].map(|it| b.constant_of(it).unwrap())
                });
                assert_eq!(exact, fast, "{elem} at {largest:#x}");
            }
        }
    }
}
