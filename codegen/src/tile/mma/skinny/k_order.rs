//! How the four lanes of a quad share a span.
//!
//! The weights are the A operand of `mma.m16n8k16`, so lane (g, t) decodes rows g and g + 8, and
//! the four lanes t share the span. A sum may take K in any order, so the activations are put in
//! the order in which the weights are cheapest to unpack.

use gemmc_ir::{Builder, Value};

use super::operands::SkinnyOperands;
use super::shape::{SkinnyTiling, TILE_TOKENS};
use crate::decode::{Decoder, Packing};
use crate::index::{Index, Point};
use crate::tile::thread::quad_and_lane;

/// Where the scales are applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scaling {
    /// To each weight.
    Weights,
    /// To the sums over a group, which all four lanes share.
    QuadSums,
    /// To the sums over a group that each lane has to itself. With at most two tokens there are
    /// columns to spare: lane t's activations stand only in columns 2t and 2t + 1.
    LaneSums,
    /// To the sums over a group that two lanes share. With at most four tokens, the activations of
    /// each pair stand only in its own four columns.
    PairSums,
}

impl Scaling {
    /// The groups that one instruction sums apart, each in its own share of the columns.
    pub fn groups(self) -> u32 {
        match self {
            Scaling::Weights | Scaling::QuadSums => 1,
            Scaling::PairSums => 2,
            Scaling::LaneSums => 4,
        }
    }
}

/// How a span is dealt to lanes and instructions.
#[derive(Clone, Debug, PartialEq)]
pub struct KOrder {
    /// The two bits of k that t supplies, the lower first.
    pub lane_bits: [u32; 2],
    pub scaling: Scaling,
    pub segments: Vec<KSegment>,
    /// A factor of all codes that is left for the finished sums.
    pub gain: f32,
}

/// Instructions that add into the same sums, under the same scales.
#[derive(Clone, Debug, PartialEq)]
pub struct KSegment {
    /// For each instruction, a lane's four elements, from its first.
    pub steps: Vec<[u32; 4]>,
}

/// The elements that a lane decodes.
#[derive(Clone)]
pub struct Site {
    /// Its two rows.
    pub rows: [Point; 2],
    /// Its first element along K.
    pub start: Index,
    /// K, where the span may pass it.
    pub end: Option<Value>,
    /// Otherwise that row's sums are left as they are.
    pub has_second_row: bool,
}

/// Makes a decoder read the given one of a lane's two rows.
pub type Aim<'a> = &'a dyn Fn(&mut Decoder, usize);

impl Site {
    pub fn point(&self, it: &SkinnyOperands, row: usize, offset: u32) -> Point {
        self.rows[row].with(it.problem.kernel.summed, self.start.clone() + offset)
    }
}

impl KOrder {
    /// The segments before any order is chosen, unless a scale would change inside an instruction.
    pub fn new(
        it: &SkinnyOperands,
        shape: &SkinnyTiling,
        lane_bits: [u32; 2],
        scaling: Scaling,
    ) -> Option<KOrder> {
        let mask = 1 << lane_bits[0] | 1 << lane_bits[1];
        let own: Vec<u32> = (0..shape.span).filter(|k| k & mask == 0).collect();
        let mut group = it.group(shape.span).min(shape.grain(it));
        // Longer chains would wait on themselves, and quantized sums must stay exact in `f32`.
        let longest =
            if it.quantized.is_some() { (16 * scaling.groups() as usize).min(32) } else { 32 };
        let is_shared = mask < group;
        let is_legal = match scaling {
            // The zeros in another group's columns would turn an infinite weight into NaN.
            Scaling::LaneSums | Scaling::PairSums if it.weights_may_be_infinite() => false,
            Scaling::Weights => it.may_scale_weights,
            Scaling::QuadSums => it.may_scale_sums && is_shared,
            Scaling::LaneSums => it.may_scale_sums && !is_shared && shape.tokens <= 2,
            Scaling::PairSums => {
                let is_paired = !is_shared && 1 << lane_bits[0] < group;
                it.may_scale_sums && is_paired && (3..=4).contains(&shape.tokens)
            }
        };
        while own.partition_point(|&k| k < group) > longest {
            group /= 2;
        }
        let runs = own.chunk_by(|a, b| a / group == b / group);
        let segment = |run: &[u32]| {
            let (fours, rest) = run.as_chunks::<4>();
            rest.is_empty().then(|| KSegment { steps: fours.into() })
        };
        let segments = runs.map(segment).collect::<Option<_>>().filter(|_| is_legal)?;
        Some(KOrder { lane_bits, scaling, segments, gain: 1.0 })
    }

    /// The first element within a span of a `lane` of the quad.
    pub fn lane_start(&self, b: &Builder, lane: Value) -> Index {
        let [low, high] = self.lane_bits;
        if high == low + 1 {
            return Index::below(lane, 4) * (1 << low);
        }
        Index::below(b.and(lane, 1), 2) * (1 << low) + Index::below(b.shr(lane, 1), 2) * (1 << high)
    }

    /// Orders each segment to suit the storage.
    pub fn fit(&mut self, it: &SkinnyOperands, decoder: &mut Decoder, site: &Site, aim: Aim) {
        aim(decoder, 0);
        for segment in &mut self.segments {
            let offsets = segment.steps.concat();
            let points: Vec<Point> = offsets.iter().map(|&k| site.point(it, 0, k)).collect();
            let order = decoder.order(&points, Packing::Halves(it.half));
            segment.steps = order.into_iter().map(|four| four.map(|at| offsets[at])).collect();
        }
        let points = self.segments[0].steps[0].map(|k| site.point(it, 0, k));
        let is_plain = it.quantized.is_none() && decoder.offset(&points[0]).is_none();
        if is_plain && self.scaling != Scaling::Weights {
            self.gain = decoder.summed_codes(&points, it.half).1;
        }
    }

    /// Accumulators that a lane keeps for each tile of tokens.
    pub fn sums_per_lane(&self, shape: &SkinnyTiling) -> u32 {
        if self.scaling == Scaling::LaneSums && shape.tokens == 1 { 2 } else { 4 }
    }

    /// The token in a lane's column of B, and whether that column takes the lane's activations.
    pub fn column_token(&self, b: &Builder, tile: u32) -> (Value, Value) {
        let (quad, lane) = quad_and_lane(b);
        match self.scaling.groups() {
            1 => (b.add(quad, tile * TILE_TOKENS), b.bool(true)),
            groups => {
                let columns = TILE_TOKENS / groups;
                (b.rem(quad, columns), b.eq(b.div(quad, columns), b.div(lane, 4 / groups)))
            }
        }
    }

    /// The token in one of a lane's two columns of sums.
    pub fn sum_token(&self, b: &Builder, lane: Value, tile: u32, column: u32) -> Value {
        b.add(b.shl(b.rem(lane, 4 / self.scaling.groups()), 1), tile * TILE_TOKENS + column)
    }
}
