//! One thread's products in one step.

use gemmc_ir::{Alu, Builder, Half, Value};

use super::activations::{ActivationTile, dot_bytes};
use super::shape::{SimtFeed, SimtPlan, Tier, byte_shift, pair_order};
use super::weights::Chunk;
use crate::decode::Code;
use crate::index::{Index, Point};
use crate::lower::source::Source;
use crate::math;
use crate::tile::feed::promote;

pub struct ChunkProduct<'a, 'l> {
    pub b: &'a Builder,
    pub plan: &'a SimtPlan<'a>,
    pub dot: usize,
    pub x_tile: &'a ActivationTile<'a>,
    pub chunk: &'a mut Chunk<'l>,
}

impl ChunkProduct<'_, '_> {
    fn source(&self) -> &Source {
        &self.plan.problem.dots[self.dot][1]
    }

    /// Adds to `sums`, which go by row and then by token, the chunk, which is at `in_x_tile`.
    pub fn accumulate(&mut self, sums: &mut [Value], in_x_tile: &Index) {
        for start in (0..self.plan.shape.depth).step_by(self.plan.segment as usize) {
            let in_x_tile = in_x_tile.clone() + start;
            let fours = self.x_tile.fours.clone().unwrap_or_else(|| self.float_order(start));
            match self.plan.methods[self.dot] {
                SimtFeed::Bytes => self.byte_segment(sums, &fours, start, &in_x_tile),
                SimtFeed::Factored => self.factored_segment(sums, &fours, start, &in_x_tile),
                SimtFeed::Values | SimtFeed::Halves => {
                    self.multiply_floats(sums, &fours, start, &in_x_tile)
                }
            }
        }
    }

    fn byte_segment(
        &mut self,
        sums: &mut [Value],
        fours: &[[usize; 4]],
        k: u32,
        in_x_tile: &Index,
    ) {
        let (b, tokens) = (self.b, self.plan.shape.tokens);
        let unpack = |row: usize| {
            let word = |&four| {
                let points = self.chunk.four(row, k, four);
                self.chunk.decoder.bytes(&points)
            };
            let (words, first) = (fours.iter().map(word).collect(), self.chunk.turn_to(row, k));
            (words, self.chunk.decoder.byte_factors(&first))
        };
        let rows: Vec<(Vec<Value>, _)> = (0..sums.len() / tokens as usize).map(unpack).collect();
        for token in 0..tokens {
            let x = self.x_tile.words(b, Index::constant(token), in_x_tile, fours.len() as u32);
            let [x_scale, x_sum] = self.x_tile.segment_factors(b, token, in_x_tile);
            // Still in integers, the shift cancels exactly.
            let total = dot_bytes(b, &x, &vec![b.word(0x0101_0101); x.len()]);
            let shifted = b.mul(total, byte_shift(self.source()));
            for ((w, factors), sums) in rows.iter().zip(sums.chunks_mut(tokens as usize)) {
                let product = b.alu(Alu::SignedToFloat, &[b.add(dot_bytes(b, w, &x), shifted)]);
                let product = b.mul(product, x_scale.unwrap_or(b.float(1.0)));
                sums[token as usize] =
                    promote(b, sums[token as usize], product, *factors, [x_sum, None]);
            }
        }
    }

    fn factored_segment(
        &mut self,
        sums: &mut [Value],
        fours: &[[usize; 4]],
        k: u32,
        in_x_tile: &Index,
    ) {
        let (b, tokens) = (self.b, self.plan.shape.tokens);
        let mut products = vec![b.float(0.0); sums.len()];
        self.multiply_floats(&mut products, fours, k, in_x_tile);
        let x_sum = |token| self.x_tile.segment_factors(b, token, in_x_tile)[1];
        let x_sums: Vec<Option<Value>> = (0..tokens).map(x_sum).collect();
        let rows = sums.chunks_mut(tokens as usize).zip(products.chunks(tokens as usize));
        for (row, (sums, products)) in rows.enumerate() {
            let first = self.chunk.turn_to(row, k);
            let factors = (self.chunk.decoder.scale(&first), self.chunk.decoder.offset(&first));
            for ((sum, &product), &x_sum) in sums.iter_mut().zip(products).zip(&x_sums) {
                *sum = promote(b, *sum, product, factors, [x_sum, None]);
            }
        }
    }

    fn multiply_floats(
        &mut self,
        sums: &mut [Value],
        fours: &[[usize; 4]],
        k: u32,
        in_x_tile: &Index,
    ) {
        let (b, tokens) = (self.b, self.plan.shape.tokens);
        // Each aligned run of the activation tile is loaded when it is first wanted.
        let mut runs: Vec<Option<Vec<Vec<Value>>>> = vec![None; fours.len()];
        for &four in fours {
            let x = four.map(|i| {
                let at = in_x_tile.clone() + (i as u32 & !3);
                let load = || {
                    (0..tokens)
                        .map(|token| self.x_tile.words(b, Index::constant(token), &at, 4))
                        .collect()
                };
                let words = runs[i / 4].get_or_insert_with(load).iter();
                words.map(|words| b.bitcast(words[i % 4])).collect::<Vec<_>>()
            });
            for (row, sums) in sums.chunks_mut(tokens as usize).enumerate() {
                let points = self.chunk.four(row, k, four);
                for (w, x) in self.weights(&points).into_iter().zip(&x) {
                    sums.iter_mut().zip(x).for_each(|(sum, &x)| *sum = b.fma(w, x, *sum));
                }
            }
        }
    }

    /// Whether codes become floats fastest two at a time, by way of `f16`.
    fn unpacks_pairs(&self) -> bool {
        let (source, analysis) = (self.source(), &self.source().analysis);
        let is_cheap = self.plan.problem.arch.has.byte_permute
            || !matches!(analysis.code, Code::Lookup { .. });
        let is_packed = source.dense_elem().is_none_or(|elem| elem.bits() <= 8);
        self.plan.shape.tier > Tier::Baseline
            && is_cheap
            && is_packed
            && analysis.has_exact_codes(Half::F16)
    }

    fn float_order(&self, start: u32) -> Vec<[usize; 4]> {
        let (problem, segment) = (self.plan.problem, self.plan.segment);
        if !self.unpacks_pairs() {
            return Vec::from_iter(0..segment as usize).as_chunks().0.to_vec();
        }
        pair_order(problem, self.source(), start..start + segment)
    }

    /// Four codes where the scale is factored out, and otherwise four values.
    fn weights(&mut self, points: &[Point; 4]) -> [Value; 4] {
        let (b, is_factored) = (self.b, self.plan.methods[self.dot] == SimtFeed::Factored);
        if let Some(cast) = self.plan.problem.cast(self.dot) {
            let is_exact = self.source().dense_elem() == Some(cast);
            let values = points.each_ref().map(|point| self.chunk.decoder.value(point));
            return values
                .map(|value| if is_exact { value } else { math::round_to(b, cast, value) });
        }
        let codes = match (self.unpacks_pairs(), is_factored) {
            (true, _) => self.paired_codes(points),
            (false, true) => points.each_ref().map(|point| self.chunk.decoder.code(point)),
            (false, false) => {
                return points.each_ref().map(|point| self.chunk.decoder.value(point));
            }
        };
        if is_factored {
            return codes;
        }
        match (self.chunk.decoder.scale(&points[0]), self.chunk.decoder.offset(&points[0])) {
            (scale, Some(offset)) => codes.map(|code| b.fma(code, scale, offset)),
            (scale, None) => codes.map(|code| b.mul(code, scale)),
        }
    }

    fn paired_codes(&mut self, points: &[Point; 4]) -> [Value; 4] {
        let (b, half) = (self.b, Half::F16);
        let words = self.chunk.decoder.half_codes(points, half).plain(b, half);
        [0, 1, 2, 3].map(|i| b.alu(Alu::UnpackHalf { half, high: i % 2 == 1 }, &[words[i / 2]]))
    }
}
