//! Turns codes into 16-bit values, each within a few roundings of its own size.
//!
//! `scale * code + offset` in 16 bits is not that accurate as it stands. Where the two terms cancel,
//! their roundings are large beside the weight, and the same for a whole group. And a scale may
//! underflow `f16` where the weights do not.

use super::analysis::{Analysis, Code};
use super::evaluate::Decoder;
use super::packed::{half_pair, mantissa_bits};
use crate::index::Point;
use gemmc_bundle::Numerics;
use gemmc_dsl::model::{Binary, Expr, FormatLeaf, NodeId, Unary};
use gemmc_element::Elem;
use gemmc_ir::{Alu, Half, Value};

/// The least normal `f16`.
const LEAST_NORMAL: f32 = 1.0 / 16384.0;
/// Adding this rounds a small `f32` to an integer, which its low bits then hold.
const ROUNDER: f32 = (3 << 22) as f32;

/// How a format's values are evaluated in a 16-bit type.
#[derive(Clone, Copy, PartialEq)]
enum Method {
    /// In `f32`, and then rounded.
    Single,
    Pairs {
        /// Codes count from the one whose weight is nearest to zero, which becomes the offset.
        centres: bool,
        /// A scale that would be subnormal is lifted by 2^14, and the codes lowered as much.
        lifts: bool,
    },
}

/// What a group shares in `(code + shift) * gain * scale + offset`.
#[derive(Clone, Copy, Default)]
pub struct HalfFactors {
    shift: Option<Value>,
    gain: Option<Value>,
    scale: Option<Value>,
    offset: Option<Value>,
}

impl HalfFactors {
    /// Joins each factor with the same one of another group of the format.
    pub fn zip(self, other: HalfFactors, join: impl Fn(Value, Value) -> Value) -> HalfFactors {
        let both = |x: Option<Value>, y: Option<Value>| Some(join(x?, y?));
        HalfFactors {
            shift: both(self.shift, other.shift),
            gain: both(self.gain, other.gain),
            scale: both(self.scale, other.scale),
            offset: both(self.offset, other.offset),
        }
    }

    pub fn map(self, change: impl Fn(Value) -> Value) -> HalfFactors {
        self.zip(self, |factor, _| change(factor))
    }
}

/// What is known of every value of an expression.
#[derive(Clone, Copy)]
struct Digits {
    significant: u32,
    /// It is a multiple of 2 to this power.
    grain: i32,
    largest: f64,
}

impl Digits {
    const UNKNOWN: Digits = Digits { significant: 99, grain: -999, largest: f64::INFINITY };

    fn of_type(elem: Elem) -> Digits {
        match elem.float_layout() {
            Some(layout) => Digits {
                significant: layout.mantissa_bits + 1,
                grain: 1 - layout.bias() - layout.mantissa_bits as i32,
                largest: elem.decode(layout.max_finite()),
            },
            None if elem == Elem::E8M0 => Digits { significant: 1, ..Digits::UNKNOWN },
            None => Digits::UNKNOWN,
        }
    }

    /// Whether `half` holds it exactly, unless it overflows.
    fn fit(self, half: Half) -> bool {
        let room = Digits::of_type(half.elem());
        self.significant <= room.significant && self.grain >= room.grain
    }
}

impl Analysis {
    fn digits(&self, id: NodeId) -> Digits {
        match self.graph[id].expr {
            _ if self.is_int(id) => {
                let largest = self.range(id).0.abs().max(self.range(id).1);
                let significant = 64 - (largest - 1).max(1).leading_zeros();
                Digits { significant, grain: 0, largest: largest as f64 }
            }
            Expr::Float(value) => {
                let (bits, largest) = (value.to_bits(), value.abs().into());
                let zeros = bits.trailing_zeros().min(23);
                let grain = (bits >> 23 & 0xff) as i32 - 150 + zeros as i32;
                Digits { significant: 24 - zeros, grain, largest }
            }
            Expr::Unary(Unary::ToFloat | Unary::Neg, x) => self.digits(x),
            Expr::Binary(Binary::Mul, x, y) => {
                let [x, y] = [x, y].map(|id| self.digits(id));
                let significant = x.significant + y.significant
                    - u32::from(x.significant.min(y.significant) == 1);
                Digits { significant, grain: x.grain + y.grain, largest: x.largest * y.largest }
            }
            Expr::Binary(Binary::Add | Binary::Sub, x, y) | Expr::Select(_, x, y) => {
                let [x, y] = [x, y].map(|id| self.digits(id));
                let (grain, largest) = (x.grain.min(y.grain), x.largest + y.largest);
                Digits { grain, largest, ..Digits::UNKNOWN }
            }
            _ => Digits::of_type(self.encoding(id)),
        }
    }

    /// The entries of the format's own table of floats, if that is what its codes are.
    fn float_table(&self) -> Option<impl Iterator<Item = f64>> {
        let Expr::Leaf(FormatLeaf::Table { table, .. }) = self.graph[self.form.code].expr else {
            return None;
        };
        let table = &self.format.tables[table];
        table.elem.is_float().then(|| table.entries.iter().map(|&bits| table.elem.decode(bits)))
    }

    /// Whether the codes are a table's entries, all of which `half` holds. Rounding them would bias
    /// every group alike, and that error grows with K faster than the product does.
    pub fn has_exact_table(&self, half: Half) -> bool {
        let Code::Lookup { elem, .. } = self.code else { return false };
        match self.float_table() {
            Some(mut entries) => entries.all(|entry| half.elem().round(entry) == entry),
            None => elem.bits() <= 8 || elem == half.elem(),
        }
    }

    /// Whether a zero that changes from group to group can be added to the codes exactly.
    pub(super) fn has_exact_zero(&self, half: Half) -> bool {
        let (least, greatest) = self.form.zero.map_or((0, 0), |zero| self.range(zero));
        let exact = f64::from(2 << mantissa_bits(half));
        self.code_range().is_some_and(|(min, max)| {
            let reach = [min, max, 0.0].map(|code| [code + least as f64, code + greatest as f64]);
            reach.as_flattened().iter().all(|code| code.abs() <= exact)
        })
    }

    fn half_method(&self, half: Half) -> Method {
        let (form, is_exact) = (self.form, self.has_exact_codes(half));
        let has_zero = self.constant_zero().is_none();
        let is_small = |offset: NodeId| {
            matches!(self.graph[offset].expr, Expr::Binary(Binary::Mul, share, scale)
                if Some(scale) == form.scale && self.digits(share).largest <= 0.5)
        };
        let fits = |id: Option<NodeId>| id.is_none_or(|id| self.digits(id).fit(half));
        let is_one_fma = is_exact && fits(form.scale) && fits(form.offset);
        let spread = self.code_range().filter(|_| is_exact && self.is_int(form.code));
        let centres = match form.offset {
            _ if has_zero && !(is_exact && self.has_exact_zero(half)) => return Method::Single,
            None => false,
            Some(_) if is_one_fma => false,
            Some(offset) => match spread {
                Some(_) if is_small(offset) => false,
                Some((min, max)) if max - min <= f64::from(2 << mantissa_bits(half)) => true,
                _ => return Method::Single,
            },
        };
        if form.scale.is_some() && !is_exact && !self.has_exact_table(half) {
            return Method::Single;
        }
        let is_at_most_one = match self.float_table() {
            Some(mut entries) => entries.all(|entry| entry.abs() <= 1.0),
            None => self.code_range().is_some_and(|(min, max)| max.max(-min) <= 1.0 && !has_zero),
        };
        let may_underflow = form.scale.is_some_and(|scale| self.digits(scale).grain < -24);
        Method::Pairs { centres, lifts: half == Half::F16 && may_underflow && !is_at_most_one }
    }

    /// Whether [`Decoder::half_factors`] and [`Decoder::scaled_halves`] serve.
    pub fn has_half_factors(&self, half: Half) -> bool {
        self.half_method(half) != Method::Single
    }

    /// The roundings of [`Decoder::halves`], for one operand.
    pub fn half_numerics(&self, half: Half) -> Numerics {
        let (form, inexact) = (self.form, u32::from(!self.has_exact_codes(half)));
        let rounds = |id: Option<NodeId>| id.is_some_and(|id| !self.digits(id).fit(half));
        let operand_roundings = match self.half_method(half) {
            Method::Single => 1,
            _ if form.scale.or(form.offset).is_none() => inexact,
            // Half a step from zero, the scale's term is twice the weight and the offset as large.
            _ if form.offset.is_some() && (rounds(form.scale) || rounds(form.offset)) => 4,
            Method::Pairs { lifts, .. } => 1 + inexact + u32::from(rounds(form.scale) || lifts),
        };
        Numerics { operand_type: Some(half.elem()), operand_roundings, ..Numerics::default() }
    }
}

impl Decoder<'_> {
    /// Four elements in `half`, two to a word. Any four will do, but those of [`Decoder::order`]
    /// take the fewest instructions.
    pub fn halves(&mut self, points: &[Point; 4], half: Half) -> [Value; 2] {
        let b = self.b;
        let pack = |low, high| b.alu(Alu::PackHalves(half), &[low, high]);
        if !self.analysis.has_half_factors(half) {
            let values = points.each_ref().map(|point| self.value(point));
            return [0, 2].map(|i| pack(values[i], values[i + 1]));
        }
        let factors = points.each_ref().map(|point| self.half_factors(point, half));
        self.scaled_halves(points, half, [0, 2].map(|i| factors[i].zip(factors[i + 1], pack)))
    }

    /// The factors of the group at `point`, as `F32`s.
    pub fn half_factors(&mut self, point: &Point, half: Half) -> HalfFactors {
        let (b, analysis) = (self.b, self.analysis.clone());
        let Method::Pairs { centres, lifts } = analysis.half_method(half) else {
            return HalfFactors::default();
        };
        let zero = analysis.form.zero.filter(|_| analysis.constant_zero().is_none());
        let [shift, scale, offset] = [zero, analysis.form.scale, analysis.form.offset]
            .map(|id| id.map(|id| self.float_at(point, id)));
        let mut factors = HalfFactors { shift, gain: None, scale, offset };
        let centred = centres.then(|| self.offset(point).zip(analysis.code_range())).flatten();
        if let Some((offset, (min, max))) = centred {
            let scale = scale.unwrap_or(b.float(1.0));
            // Clamping the bits also takes in the NaN of a scale of zero.
            let [low, high] = [max, min].map(|code| (ROUNDER - code as f32).to_bits());
            let shift = b.fma(offset, b.alu(Alu::Reciprocal, &[scale]), ROUNDER);
            let shift = b.sub(b.bitcast(b.min(b.max(b.bitcast(shift), low), high)), ROUNDER);
            factors.shift = Some(shift);
            factors.offset = Some(b.fma(b.alu(Alu::Neg, &[shift]), scale, offset));
        }
        if let Some(scale) = scale.filter(|_| lifts) {
            let is_tiny = b.lt(b.alu(Alu::Abs, &[scale]), LEAST_NORMAL);
            factors.gain = Some(b.select(is_tiny, b.float(LEAST_NORMAL), 1.0));
            factors.scale = Some(b.select(is_tiny, b.mul(scale, 1.0 / LEAST_NORMAL), scale));
        }
        factors
    }

    /// [`Decoder::halves`], given each word's factors as pairs of `half`.
    pub fn scaled_halves(
        &mut self,
        points: &[Point; 4],
        half: Half,
        factors: [HalfFactors; 2],
    ) -> [Value; 2] {
        let (b, codes) = (self.b, self.half_codes(points, half));
        let affine = |word, factor: Option<Value>, addend: Option<Value>| match (factor, addend) {
            (Some(factor), Some(addend)) => b.alu(Alu::PairFma(half), &[word, factor, addend]),
            (Some(factor), None) => b.alu(Alu::PairMul(half), &[word, factor]),
            (None, Some(addend)) => b.alu(Alu::PairAdd(half), &[word, addend]),
            (None, None) => word,
        };
        let own_gain = (codes.gain != 1.0).then(|| half_pair(b, half, [codes.gain; 2]));
        let reach = self.shift_reach(half);
        [0, 1].map(|pair| {
            let HalfFactors { shift, gain, scale, offset } = factors[pair];
            let (mut word, mut addend) = (codes.words[pair], codes.unbias(b, half, pair));
            if let Some(shift) = shift {
                // One addition takes off the bias too, where their sum is exact.
                if codes.largest_bias() + reach > (2 << mantissa_bits(half)) as f32 {
                    word = affine(word, None, addend.take());
                }
                addend = Some(affine(shift, None, addend));
            }
            let gain = gain.map(|gain| affine(gain, own_gain, None)).or(own_gain);
            let word = affine(word, gain, addend.map(|addend| affine(addend, gain, None)));
            affine(word, scale, offset)
        })
    }

    /// The greatest magnitude of a group's shift.
    fn shift_reach(&self, half: Half) -> f32 {
        let analysis = &self.analysis;
        match (analysis.half_method(half), analysis.code_range()) {
            (Method::Pairs { centres: true, .. }, Some((min, max))) => max.max(-min) as f32,
            _ => analysis.form.zero.map_or(0.0, |zero| analysis.digits(zero).largest as f32),
        }
    }

    /// Four codes as they stand in `scale * code + offset` for [`Decoder::summed_offset`], less a
    /// gain. That may be past the range of `half`, so they can only go into an `f32` sum.
    pub fn summed_codes(&mut self, points: &[Point; 4], half: Half) -> ([Value; 2], f32) {
        if let Some(words) = self.subnormal_codes(points, half) {
            return (words, 2f32.powi(24));
        }
        let b = self.b;
        let Some(zero) = self.summed_zero(half) else {
            let mut codes = self.half_codes(points, half);
            codes.remove_bias(b, half);
            return (codes.words, codes.gain);
        };
        let zeros = points.each_ref().map(|point| self.float_at(point, zero));
        let shifts = [0, 2].map(|i| Some(b.alu(Alu::PackHalves(half), &zeros[i..i + 2])));
        let factors = shifts.map(|shift| HalfFactors { shift, ..HalfFactors::default() });
        (self.scaled_halves(points, half, factors), 1.0)
    }

    pub fn summed_offset(&mut self, point: &Point, half: Half) -> Option<Value> {
        if self.summed_zero(half).is_some() { None } else { self.offset(point) }
    }

    /// A group's zero, if it can come off the codes and leave no offset.
    fn summed_zero(&self, half: Half) -> Option<NodeId> {
        let analysis = &self.analysis;
        let suits = analysis.form.offset.is_none() && analysis.has_exact_zero(half);
        analysis.form.zero.filter(|_| suits && analysis.constant_zero().is_none())
    }
}
