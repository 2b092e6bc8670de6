//! Decodes an A operand into the registers that the tensor core takes it from.

use gemmc_ir::{Alu, Builder, Half, Shuffle, Value};

use super::stages::StageLayout;
use crate::decode::{Decoder, HalfFactors};
use crate::index::{Index, Point};
use crate::lower::source::Source;
use crate::math::tf32_parts;
use crate::tile::atom::interleaved;
use crate::tile::feed::{Factors, Feed};
use crate::tile::operand::tma::OFFSETS;
use crate::tile::thread::QUAD;

/// Where lanes decode runs: the elements of one, and of a quad's four.
const LANE_RUN: u32 = 16;
const QUAD_RUN: u32 = QUAD * LANE_RUN;

/// One MMA row of an A operand for one round.
pub struct RegisterA {
    /// For each k-step.
    pub words: Vec<[Value; 4]>,
    /// For each k-step too, where the MMA takes them.
    pub scales: Vec<Value>,
    /// Of each of the thread's two rows, where they are left to the promotion.
    pub factors: [Factors; 2],
}

/// One thread's two rows of one MMA row, from `k` on.
pub struct ADecoder<'a> {
    b: &'a Builder,
    layout: &'a StageLayout<'a>,
    points: [Point; 2],
    /// One for each row, or one for both.
    decoders: Vec<Decoder<'a>>,
    k: Index,
    lane: Value,
    lane_runs: bool,
    /// The depth of a group, if a quad's lanes work out the factors of one each and exchange them.
    dealt: Option<u32>,
    /// For each row, the group whose factors were fetched last, and those.
    fetched: [Option<(u32, Factors)>; 2],
    /// The same where the weights are evaluated in 16 bits. A word holds a factor of both rows.
    fetched_halves: Option<(u32, HalfFactors)>,
}

/// The depth of a group, if four fit a k-tile and their factors take more work than a shuffle.
fn dealt_group(layout: &StageLayout, source: &Source) -> Option<u32> {
    let (analysis, operands) = (&source.analysis, &layout.operands);
    let is_plain = analysis.scale_bits() == Some(11) && !analysis.has_offset();
    let suits = match operands.feed {
        Feed::Halves(half) => analysis.constant_zero().is_some() && analysis.has_half_factors(half),
        Feed::Rounded(_) => false,
        _ => true,
    };
    let fits =
        analysis.group.is_multiple_of(16) && layout.depth.is_multiple_of(QUAD * analysis.group);
    // A lane whose run is a whole group has nothing to share.
    // And a lane finds its group only if a quad's run starts with one, or lies within one.
    let nests = QUAD_RUN.is_multiple_of(analysis.group) || analysis.group.is_multiple_of(QUAD_RUN);
    let is_shared = !layout.shape.lane_runs || analysis.group > LANE_RUN && nests;
    (suits && fits && is_shared && analysis.has_scale() && !is_plain).then_some(analysis.group)
}

impl<'a> ADecoder<'a> {
    /// `whole` is the operand, if a whole k-tile of it is to be decoded.
    pub fn new(
        b: &'a Builder,
        layout: &'a StageLayout,
        points: [Point; 2],
        decoders: Vec<Decoder<'a>>,
        k: Index,
        lane: Value,
        whole: Option<&Source>,
    ) -> ADecoder<'a> {
        ADecoder {
            b,
            layout,
            points,
            decoders,
            k,
            lane,
            lane_runs: layout.shape.lane_runs && whole.is_some(),
            dealt: whole.and_then(|source| dealt_group(layout, source)),
            fetched: [None; 2],
            fetched_halves: None,
        }
    }

    /// The `depth` elements from `along` on. `starts_group` says whether their offset is to count.
    pub fn decode(&mut self, along: u32, depth: u32, starts_group: Value) -> RegisterA {
        let (b, operands) = (self.b, &self.layout.operands);
        let (slices, mut scales) =
            ((along..along + depth).step_by(operands.atom.shape[2] as usize), Vec::new());
        let slice = |along: u32| {
            let mut rows = [0, 1].map(|row| self.words(row, along));
            scales.extend(
                operands.block_group().map(|group| self.block_scales(along, group, &mut rows)),
            );
            let [upper, lower] = rows;
            interleaved([[upper[0], upper[1]], [lower[0], lower[1]]])
        };
        let words = slices.map(slice).collect();
        let factors = [0, 1].map(|row| {
            let (scale, offset) = match self.dealt.filter(|_| operands.promotion.is_some()) {
                Some(group) => self.fetch(row, along / group, group),
                _ if !scales.is_empty() => (b.float(1.0), None),
                None => {
                    let point = self.point(row, Index::constant(along));
                    operands.feed.factors(b, self.decoder(row), &point)
                }
            };
            let offset = offset.filter(|_| operands.offsets_depth.is_none());
            (scale, offset.map(|offset| b.select(starts_group, offset, 0.0)))
        });
        RegisterA { words, scales, factors }
    }

    /// A k-step's scales, of the upper row in even lanes and of the lower in odd ones. Their signs
    /// go to the `words` of both rows.
    fn block_scales(&mut self, along: u32, group: u32, words: &mut [Vec<Value>; 2]) -> Value {
        let (b, depth) = (self.b, self.layout.operands.atom.shape[2]);
        let [upper, lower] = [0, 1].map(|row| {
            let groups = (along..along + depth).step_by(group as usize);
            let points = Vec::from_iter(groups.map(|k| self.point(row, Index::constant(k))));
            let scales = self.decoder(row).block_scales(&points);
            if !self.decoder(row).has_signed_scales() {
                return scales;
            }
            for (word, first) in words[row].iter_mut().zip([0, depth / 2]) {
                let own = (self.quad_lane() * (depth / 8) + first).div_rem(b, group).0;
                let sign = b.and(b.shr(scales, (own * 8 + 7).value(b)), 1);
                *word = b.xor(*word, b.mul(sign, 0x8888_8888));
            }
            b.and(scales, 0x7f7f_7f7f)
        });
        b.select(b.eq(b.rem(self.lane, 2), 0), upper, lower)
    }

    /// The offsets of eight groups from `along` on, as two k-steps of `tf32` that add up to them.
    /// Groups past the `last` repeat it.
    pub fn offsets(&mut self, along: u32, last: Option<Value>) -> RegisterA {
        let (b, operands) = (self.b, &self.layout.operands);
        let parts = [(0, 0), (1, 0), (0, QUAD), (1, QUAD)].map(|(row, first)| {
            let own = self.quad_lane() + first;
            let own =
                last.map_or(own.clone(), |last| Index::below(b.min(own.value(b), last), OFFSETS));
            let point = self.point(row, own * operands.promotion.unwrap_or(0) + along);
            let (_, offset) = operands.feed.factors(b, self.decoder(row), &point);
            tf32_parts(b, offset.unwrap_or(b.float(0.0)))
        });
        let words = [0, 1].map(|part| parts.map(|parts| b.bitcast(parts[part]))).into();
        RegisterA { words, scales: Vec::new(), factors: [(b.float(1.0), None); 2] }
    }

    /// A row's two words of one k-step.
    fn words(&mut self, row: usize, along: u32) -> Vec<Value> {
        let (b, operands) = (self.b, &self.layout.operands);
        let per_word = operands.depth_of(4);
        let (run, second, along, past) = match self.lane_runs {
            true => (LANE_RUN, per_word, along / QUAD_RUN * QUAD_RUN, along % QUAD_RUN / QUAD),
            false => (per_word, QUAD * per_word, along, 0),
        };
        let first = self.quad_lane() * run + (along + past);
        let places = (0..per_word).chain(second..second + per_word);
        let points: Vec<Point> = places.map(|at| self.point(row, first.clone() + at)).collect();
        let (Some(group), Feed::Halves(half), Some(four)) =
            (self.dealt, operands.feed, points.first_chunk())
        else {
            return operands.feed.words(b, self.decoder(row), &points);
        };
        let both = self.fetch_halves(along / group, group, half);
        let factors = both.map(|word| b.permute(word, word, [0x1010, 0x3232][row]));
        self.decoder(row).scaled_halves(four, half, [factors; 2]).into()
    }

    /// Where this lane works out factors for the `number`-th group's turn, and the lane that has
    /// that group's.
    fn deal(&self, row: usize, number: u32, group: u32) -> (Point, Value) {
        let own = self.point(row, (self.quad_lane() + number / QUAD * QUAD) * group);
        let (b, run) = (self.b, if self.lane_runs { LANE_RUN } else { 0 });
        let later = b.div(b.mul(self.quad_lane().value(b), run), group);
        (own, b.add(b.or(b.and(self.lane, !(QUAD - 1)), number % QUAD), later))
    }

    /// The factors of the `number`-th group, from the lane that has them.
    fn fetch(&mut self, row: usize, number: u32, group: u32) -> Factors {
        if let Some((_, factors)) = self.fetched[row].filter(|&(last, _)| last == number) {
            return factors;
        }
        let (b, operands, (own, owner)) =
            (self.b, &self.layout.operands, self.deal(row, number, group));
        let shuffled = |value| b.shuffle(Shuffle::Index, value, owner);
        let (scale, offset) = operands.feed.factors(b, self.decoder(row), &own);
        self.fetched[row].insert((number, (shuffled(scale), offset.map(shuffled)))).1
    }

    fn fetch_halves(&mut self, number: u32, group: u32, half: Half) -> HalfFactors {
        if let Some((_, factors)) = self.fetched_halves.filter(|&(last, _)| last == number) {
            return factors;
        }
        let (b, [(upper, owner), (lower, _)]) =
            (self.b, [0, 1].map(|row| self.deal(row, number, group)));
        let upper = self.decoder(0).half_factors(&upper, half);
        let both = upper.zip(self.decoder(1).half_factors(&lower, half), |upper, lower| {
            b.shuffle(Shuffle::Index, b.alu(Alu::PackHalves(half), &[upper, lower]), owner)
        });
        self.fetched_halves.insert((number, both)).1
    }

    fn quad_lane(&self) -> Index {
        Index::below(self.b.rem(self.lane, QUAD), QUAD)
    }

    fn point(&self, row: usize, along: Index) -> Point {
        self.points[row].with(self.layout.problem.kernel.summed, self.k.clone() + along)
    }

    fn decoder(&mut self, row: usize) -> &mut Decoder<'a> {
        let last = self.decoders.len() - 1;
        &mut self.decoders[row.min(last)]
    }
}
