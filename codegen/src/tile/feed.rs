//! What an operand's elements become for an MMA atom, and how their scales reach the accumulators.

use gemmc_bundle::Numerics;
use gemmc_element::Elem;
use gemmc_ir::{Alu, Builder, Half, Value};

use super::quantize::widened_codes;
use crate::decode::{Decoder, half_pair};
use crate::index::Point;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::math::pack;

/// How elements are put in registers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Feed {
    /// As they are stored, in words of so many.
    Raw(u32),
    /// Values, evaluated in a 16-bit type.
    Halves(Half),
    /// Values, evaluated in `f32` and rounded once.
    Rounded(Elem),
    /// Codes in `f16`.
    HalfCodes,
    /// Codes in signed bytes.
    Bytes,
    /// Codes in 8-bit floats.
    Fp8,
}

/// The scale and offset of a group.
pub type Factors = (Value, Option<Value>);

impl Feed {
    /// Values in `half`, for a `dot` of `problem`. A cast rounds them exactly once.
    pub fn halves(problem: &Problem, half: Half) -> Feed {
        problem.cast(0).map_or(Feed::Halves(half), Feed::Rounded)
    }

    /// The words that `points` fill, in order. They come in fours, unless they are 32 bits wide.
    pub fn words(self, b: &Builder, decoder: &mut Decoder, points: &[Point]) -> Vec<Value> {
        let fours = points.as_chunks::<4>().0.iter();
        match self {
            Feed::Raw(count) => points.chunks(count as usize).map(|it| decoder.raw(it)).collect(),
            Feed::Halves(half) => fours.flat_map(|four| decoder.halves(four, half)).collect(),
            Feed::Rounded(elem) => {
                let values: Vec<Value> = points.iter().map(|point| decoder.value(point)).collect();
                pack(b, elem, &values)
            }
            Feed::HalfCodes => fours
                .flat_map(|four| decoder.half_codes(four, Half::F16).plain(b, Half::F16))
                .collect(),
            Feed::Bytes => fours.map(|four| decoder.bytes(four)).collect(),
            Feed::Fp8 => fours.map(|four| decoder.fp8(four)).collect(),
        }
    }

    /// What [`Feed::words`] leaves to be applied.
    pub fn factors(self, b: &Builder, decoder: &mut Decoder, point: &Point) -> Factors {
        match self {
            Feed::Halves(_) | Feed::Rounded(_) => (b.float(1.0), None),
            Feed::Bytes => decoder.byte_factors(point),
            _ => (decoder.scale(point), decoder.offset(point)),
        }
    }

    /// The most that it rounds any of `sources`, beyond what the language prescribes.
    pub fn numerics<'s>(self, sources: impl IntoIterator<Item = &'s Source>) -> Numerics {
        let Feed::Halves(half) = self else { return Numerics::default() };
        let each = sources.into_iter().map(|source| source.analysis.half_numerics(half));
        each.max_by_key(|each| each.operand_roundings).unwrap_or_default()
    }
}

/// Adds a group to an accumulator: `outer * (scale * product + offset * total)`. `product` is the
/// sum of the codes' products, and `total` and `outer` the other operand's sum and scale.
pub fn promote(
    b: &Builder,
    accumulator: Value,
    product: Value,
    (scale, offset): Factors,
    [total, outer]: [Option<Value>; 2],
) -> Value {
    let with_offset =
        |sum| offset.zip(total).map_or(sum, |(offset, total)| b.fma(total, offset, sum));
    match outer {
        Some(outer) => b.fma(with_offset(b.mul(product, scale)), outer, accumulator),
        None => with_offset(b.fma(product, scale, accumulator)),
    }
}

/// Eight `e2m1` codes in one word, from two words that have them as `e4m3`.
pub fn nibbles(b: &Builder, bytes: &[Value]) -> Value {
    // This takes their exponents to the bottom of an `f16`'s, where a half is a subnormal too.
    let lowering = half_pair(b, Half::F16, [1.0 / 16384.0; 2]);
    let byte = |pair: Value| {
        let low = b.alu(Alu::PairMul(Half::F16), &[pair, lowering]);
        let both = b.or(b.and(b.shr(low, 9), 0x0007_0007), b.and(b.shr(low, 12), 0x0008_0008));
        b.and(b.or(both, b.shr(both, 12)), 0xff)
    };
    let pairs = bytes.iter().flat_map(|&word| widened_codes(b, Elem::E4M3, word));
    pairs.zip(0..).fold(b.word(0), |word, (pair, at)| b.or(word, b.shl(byte(pair), 8 * at)))
}
