//! One warp's product of 16 rows by one span.

use gemmc_ir::Value;

use super::k_order::{Aim, KOrder, KSegment, Scaling, Site};
use super::operands::{SkinnyOperands, TILE_ROWS};
use super::shape::SkinnyTiling;
use crate::decode::{Decoder, half_pair};
use crate::index::Index;
use crate::lower::launch::Launch;
use crate::tile::atom::interleaved;
use crate::tile::feed::promote;
use crate::tile::scheduler::ranges::RowRange;
use crate::tile::thread::quad_and_lane;

/// Independent chains of matrix instructions that keep a warp busy.
const CHAINS: usize = 4;

/// The activations of one span, for eight columns.
pub struct Fragments {
    /// By segment and step.
    pub words: Vec<Vec<[Value; 2]>>,
    /// By segment and column: the scale of quantized activations.
    pub scales: Option<Vec<[Value; 2]>>,
}

/// Those, with what follows from them alone.
pub struct Prepared {
    fragments: Fragments,
    /// By segment and column: the sum of the activations, which an offset multiplies.
    totals: Vec<[Value; 2]>,
}

pub struct SkinnyMma<'a> {
    pub launch: &'a Launch<'a>,
    pub operands: &'a SkinnyOperands<'a>,
    pub shape: &'a SkinnyTiling,
    pub k_order: &'a KOrder,
}

/// A block's products.
pub struct Share<'a> {
    pub mma: SkinnyMma<'a>,
    pub range: RowRange<'a>,
}

impl Share<'_> {
    /// Its tiles of 16 rows.
    pub fn tiles(&self) -> Value {
        self.mma.launch.b.div(self.mma.launch.b.add(self.range.rows, TILE_ROWS - 1), TILE_ROWS)
    }

    /// The first row of one of its tiles, among those of the weights.
    pub fn first_row(&self, tile: Value) -> Value {
        self.mma.launch.b.add(self.range.first_row(), self.mma.launch.b.mul(tile, TILE_ROWS))
    }

    /// Its rows from the start of a tile on.
    pub fn rows_from(&self, tile: Value) -> Value {
        self.mma.launch.b.sub(self.range.rows, self.mma.launch.b.mul(tile, TILE_ROWS))
    }

    /// Where a lane decodes. Rows past the block's last repeat that one, unless they are the
    /// padding of a line.
    pub fn site(&self, tile: Value, span: Value) -> Site {
        let b = &self.mma.launch.b;
        let (quad, last) = (quad_and_lane(b).0, b.sub(self.rows_from(tile), 1));
        let within = [0, 8].map(|below| b.min(b.add(quad, below), last));
        let line = Index::of(b.add(self.range.first_line, tile));
        let rows = [0, 1].map(|row| match self.mma.operands.line_rows {
            1 => Index::of(b.add(self.first_row(tile), within[row])),
            _ => line.clone() * TILE_ROWS + Index::below(quad, 8) + 8 * row as u32,
        });
        // Blocks of few tokens have too few registers to hold each field's offset across the main loop.
        let lane = quad_and_lane(b).1;
        let lane = if self.mma.shape.tokens <= 2 { b.no_hoist(lane) } else { lane };
        let start = Index::of(span) * self.mma.shape.span + self.mma.k_order.lane_start(b, lane);
        Site {
            rows: rows.map(|row| self.range.row_point(&row)),
            start,
            end: None,
            has_second_row: true,
        }
    }
}

/// One row's share of a segment.
struct Decoded {
    words: Vec<[Value; 2]>,
    scale: Value,
    offset: Option<Value>,
}

impl SkinnyMma<'_> {
    pub fn prepare(&self, fragments: Fragments) -> Prepared {
        let (b, half) = (&self.launch.b, self.operands.half);
        let ones = [half_pair(b, half, [1.0; 2]); 4];
        let zeros = vec![[b.float(0.0); 4]; self.k_order.segments.len()];
        let totals = self.interleave(zeros, |segment, step, sums| {
            self.operands.atom.apply_halves(b, [&ones, &fragments.words[segment][step]], sums)
        });
        Prepared { fragments, totals: totals.iter().map(|sums| [sums[0], sums[1]]).collect() }
    }

    /// Folds each segment's steps into its own sums, a few segments abreast, since an instruction
    /// takes several times as long to finish as to issue.
    fn interleave<T: Copy>(&self, mut sums: Vec<T>, add: impl Fn(usize, usize, T) -> T) -> Vec<T> {
        let abreast = if self.k_order.scaling == Scaling::LaneSums { CHAINS / 2 } else { CHAINS };
        for first in (0..sums.len()).step_by(abreast) {
            for step in 0..self.k_order.segments[first].steps.len() {
                for (segment, sums) in sums.iter_mut().enumerate().skip(first).take(abreast) {
                    *sums = add(segment, step, *sums);
                }
            }
        }
        sums
    }

    /// Adds the span's products to `sums`, which has four for each of `tokens`.
    pub fn multiply(
        &self,
        decoder: &mut Decoder,
        (site, aim): (&Site, Aim),
        tokens: &[Prepared],
        sums: &mut [[Value; 4]],
    ) {
        let (b, atom, segments) = (&self.launch.b, &self.operands.atom, &self.k_order.segments);
        let rows = (0..1 + usize::from(site.has_second_row)).map(|row| {
            aim(decoder, row);
            segments.iter().map(|it| self.decode(decoder, site, row, it)).collect()
        });
        let rows: Vec<Vec<Decoded>> = rows.collect();
        let zeros = [b.float(0.0); 4];
        let scales_weights = self.k_order.scaling == Scaling::Weights;
        // A segment has a chain for each tile of tokens. Too few chains are each cut in two.
        let is_short_of_chains = tokens.len() == 1
            && segments.len() < CHAINS
            && self.k_order.scaling != Scaling::LaneSums;
        let splits = !scales_weights && is_short_of_chains && segments[0].steps.len() > 4;
        let step = |segment: usize, step: usize, mut chains: [[Value; 4]; 2]| {
            let weights = [0, 1]
                .map(|row| rows.get(row).map_or([b.word(0); 2], |it| it[segment].words[step]));
            for (tile, prepared) in tokens.iter().enumerate() {
                let chain = &mut chains[if splits { step % 2 } else { tile }];
                let column = &prepared.fragments.words[segment][step];
                *chain = atom.apply_halves(b, [&interleaved(weights), column], *chain);
            }
            chains
        };
        let chains = match scales_weights {
            false => self.interleave(vec![[zeros; 2]; segments.len()], step),
            true => {
                let mut chains = vec![[zeros; 2]; if tokens.len() == 1 { 3 } else { 1 }];
                let steps = (0..segments.len()).flat_map(|segment| {
                    (0..segments[segment].steps.len()).map(move |i| (segment, i))
                });
                for ((segment, i), chain) in steps.zip((0..chains.len()).cycle()) {
                    chains[chain] = step(segment, i, chains[chain]);
                }
                chains
            }
        };
        let add = |x: [Value; 4], y: [Value; 4]| [0, 1, 2, 3].map(|i| b.add(x[i], y[i]));
        for (index, chains) in chains.into_iter().enumerate() {
            for (tile, (prepared, sums)) in tokens.iter().zip(&mut *sums).enumerate() {
                let codes = if splits { add(chains[0], chains[1]) } else { chains[tile] };
                for (i, sum) in sums.iter_mut().enumerate().take(2 * rows.len()) {
                    *sum = match scales_weights {
                        true => b.add(*sum, codes[i]),
                        false => {
                            let (row, column) = (&rows[i / 2][index], i % 2);
                            let scale =
                                prepared.fragments.scales.as_ref().map(|all| all[index][column]);
                            promote(
                                b,
                                *sum,
                                codes[i],
                                (row.scale, row.offset),
                                [Some(prepared.totals[index][column]), scale],
                            )
                        }
                    };
                }
            }
        }
    }

    fn decode(
        &self,
        decoder: &mut Decoder,
        site: &Site,
        row: usize,
        segment: &KSegment,
    ) -> Decoded {
        let (b, it) = (&self.launch.b, self.operands);
        let first = segment.steps[0][0];
        let inside = site.end.map(|end| b.lt((site.start.clone() + first).value(b), end));
        let or_zero = |value: Value| inside.map_or(value, |inside| b.select(inside, value, 0));
        let mut gain = 1.0;
        let words = segment.steps.iter().map(|step| {
            let points = step.map(|k| site.point(it, row, k));
            if self.k_order.scaling == Scaling::Weights {
                return decoder.halves(&points, it.half).map(or_zero);
            }
            let (words, own_gain) = decoder.summed_codes(&points, it.half);
            gain = own_gain / self.k_order.gain;
            words.map(or_zero)
        });
        let words = words.collect();
        let point = site.point(it, row, first);
        let scale = or_zero(b.mul(decoder.scale(&point), gain));
        Decoded { words, scale, offset: decoder.summed_offset(&point, it.half).map(or_zero) }
    }
}
