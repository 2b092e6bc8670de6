//! The shapes of the direct variants.

use super::operands::Oriented;
use super::shapes::BASELINE_THREADS;
use crate::lower::source::Source;
use crate::tile::mma::simt::shape::{LONGEST_PIECE, SimtTiling, Tier, WeightRoute, loaded_words};

/// A lane's run of records. It makes whole words of the short ones, and takes both nibbles of a byte
/// where those lie 32 elements apart.
const RECORD_DEPTH: u32 = 64;

/// The registers that a step's loads may fill. Unpacking takes about as many again, and with 128 in
/// all, half of a SIMD's waves still fit.
const MOST_LOADED_WORDS: u32 = 67;

/// What a step covers of K where few blocks must hide their latency.
const LONG_STEP: u32 = 2048;

impl Oriented<'_> {
    pub fn goes_direct(&self) -> bool {
        self.problem.arch.tuning.direct_gemv
    }

    /// One with short steps, one with long, and perhaps a stopgap. Every group of lanes would quantize
    /// the token again, so only the second, which serves few blocks, spares the launch that does that.
    pub fn direct_shapes(&self, tier: Tier) -> Vec<SimtTiling> {
        let prepared = self.traits.prepared.contains(&true);
        let direct = |shape| SimtTiling { direct: true, staged: false, prepared, ..shape };
        let mut shapes = match self.traits.layout {
            WeightRoute::Lines => self.along_lines(direct(self.natural(tier, 1))),
            _ => {
                let short = self.preferred(tier, 1).map(direct);
                short.into_iter().chain(short.and_then(|it| self.with_long_steps(it))).collect()
            }
        };
        shapes.retain(|shape| self.fits(shape, self.shared_limit()));
        shapes
    }

    /// Whether it is there only for a K that is an odd number of short records.
    pub fn is_stopgap(&self, shape: SimtTiling) -> bool {
        let is_short = self.record_depth().is_some() && shape.depth < RECORD_DEPTH;
        shape.direct && is_short && !self.quantizes_itself(shape.prepared)
    }

    fn quantizes_itself(&self, prepared: bool) -> bool {
        !prepared && self.traits.prepared.contains(&true)
    }

    fn record_depth(&self) -> Option<u32> {
        let lines = self.lines().filter(|_| self.traits.layout == WeightRoute::Lines)?;
        Some(lines.unit_depth).filter(|&depth| depth >= 16)
    }

    fn along_lines(&self, natural: SimtTiling) -> Vec<SimtTiling> {
        let (warp, record) = (self.lanes_in_a_warp(), self.record_depth());
        let shape = |depth: u32, lanes: u32, most_rows: u32, prepared: bool| SimtTiling {
            depth,
            lanes,
            rows: self.rows_that_fit(depth).min(most_rows),
            groups: (BASELINE_THREADS / lanes).max(1),
            prepared,
            ..natural
        };
        let long = |depth: u32, most_rows, prepared| {
            shape(depth, (LONG_STEP / depth).clamp(warp, 256), most_rows, prepared)
        };
        let (depth, prepared) = (record.map_or(natural.depth, |_| RECORD_DEPTH), natural.prepared);
        let short = shape(depth, if depth >= 32 { 16 } else { warp }, 4, prepared);
        if self.quantizes_itself(self.traits.prepared[0]) {
            return vec![short, long(LONGEST_PIECE, 4, false)];
        }
        let has_stopgap = record.is_some_and(|record| !record.is_multiple_of(RECORD_DEPTH));
        let stopgap = has_stopgap.then(|| shape(RECORD_DEPTH / 2, warp, 2, prepared));
        [short, long(depth, 2, prepared)].into_iter().chain(stopgap).collect()
    }

    /// The more rows a thread has, the less its token costs each weight.
    fn rows_that_fit(&self, depth: u32) -> u32 {
        let words = |source: &Source| match source.dense_elem() {
            Some(elem) => depth * elem.bytes() / 4,
            None => loaded_words(&self.problem, source, depth),
        };
        let of_row: u32 = self.problem.dots.iter().map(|[_, w]| words(w)).sum();
        // A quantized token is bytes by the time that weights are unpacked.
        let x = &self.problem.dots[0][0];
        let token = if x.is_quantized() { depth / 4 } else { words(x) };
        1 << (MOST_LOADED_WORDS.saturating_sub(token) / of_row.max(1)).max(1).ilog2()
    }
}
