//! The shapes that suit each tier, where a block walks all of K.

use super::kernel::Block;
use super::operands::Oriented;
use crate::tile::mma::simt::shape::{
    LINES, SimtPlan, SimtTiling, Tier, WeightRoute, quantizes_in_teams,
};
use crate::tile::thread::{QUAD, WARP_SIZE};

/// What every Vulkan device allows a block.
pub const BASELINE_THREADS: u32 = 128;

/// What most devices allow a block.
const COMMON_SHARED_BYTES: u32 = 32 * 1024;

/// The most `f32`s of the first operand that a thread reads in a step. Compilers load them early,
/// and spill beyond this.
const MOST_TOKEN_WORDS: u32 = 128;

impl Oriented<'_> {
    /// What lets a few blocks share an SM.
    pub fn shared_limit(&self) -> u32 {
        self.problem.arch.guaranteed_shared_bytes
    }

    pub fn fits(&self, shape: &SimtTiling, shared_limit: u32) -> bool {
        let arch = self.problem.arch;
        shape.threads() <= arch.max_threads
            && (shape.tier >= Tier::Matrix
                || shape.threads().is_multiple_of(arch.subgroup_size.unwrap_or(BASELINE_THREADS)))
            && shape.lanes.is_multiple_of(4)
            && shape.lanes.is_power_of_two()
            && Block::new(&SimtPlan::new(&self.problem, self.traits.layout, *shape), shared_limit)
                .is_some()
    }

    /// A shape with the depth that suits the weights' storage, for its threads to be filled in.
    /// Plain arrays of codes give a thread 16 bytes. Records are staged, since a thread cannot
    /// load them as widely by itself.
    pub fn natural(&self, tier: Tier, tokens: u32) -> SimtTiling {
        let (weights, lines) = (&self.problem.dots[0][1], self.lines());
        let (depth, has_records) = match (self.traits.layout, lines) {
            (WeightRoute::Interleaved, _) => (64, false),
            (WeightRoute::Lines, Some(lines)) if lines.unit_depth > 1 => (32, true),
            (WeightRoute::Lines, Some(_)) if tier == Tier::Dot4 => (32, false),
            (WeightRoute::Lines, Some(lines)) => {
                ((128 / lines.unit_bits.max(1)).next_power_of_two().clamp(4, 32), false)
            }
            _ if weights.dense_elem().is_some() => (4, false),
            _ => (16, false),
        };
        let per_element = tokens * self.problem.dots.len().next_power_of_two() as u32;
        let words = match self.traits.layout {
            _ if tier == Tier::Dot4 => 2 * MOST_TOKEN_WORDS,
            WeightRoute::Columns => MOST_TOKEN_WORDS / 2,
            _ => MOST_TOKEN_WORDS,
        };

        let staged = has_records && self.problem.arch.tuning.stages_records;
        // Each block quantizes all the tokens, which costs more than a launch if they are many.
        let is_many = tokens > if quantizes_in_teams(&self.problem, tier) { 4 } else { 1 };
        let prepared =
            self.traits.prepared[if is_many { self.traits.prepared.len() - 1 } else { 0 }];
        let depth = depth.min(words / per_element).max(4);
        SimtTiling {
            tier,
            tokens,
            rows: 1,
            depth,
            lanes: 1,
            groups: 1,
            staged,
            prepared,
            direct: false,
            split: false,
        }
    }

    /// The first that fits, going from long steps to short ones.
    pub fn preferred(&self, tier: Tier, tokens: u32) -> Option<SimtTiling> {
        let fits = |shape: &SimtTiling| self.fits(shape, self.shared_limit());
        let natural = self.natural(tier, tokens);
        let splits: &[(u32, u32)] = match self.traits.layout {
            WeightRoute::Columns => &[(8, 8), (4, 16), (4, 32)],
            WeightRoute::Interleaved => &[(2, 8), (2, 16)],
            // A whole simdgroup along K ends in one `simd_sum`.
            WeightRoute::Lines if !self.problem.arch.tuning.stages_records => {
                &[(2, 4), (2, 8), (1, 32)]
            }
            // Small blocks share the rows out evenly, and one token costs them little.
            WeightRoute::Lines
                if natural.staged
                    && tokens == 1
                    && matches!(tier, Tier::Subgroups | Tier::Dot2) =>
            {
                let holds_bytes =
                    self.lines().is_some_and(|lines| lines.unit_bits >= 8 * lines.unit_depth);
                if holds_bytes { &[(1, 8), (1, 32)] } else { &[(2, 4), (2, 8), (1, 32)] }
            }
            WeightRoute::Lines if natural.depth == 32 => &[(2, 8), (2, 16), (1, 32)],
            WeightRoute::Lines => &[(2, 4), (2, 8), (2, 16), (1, 32)],
        };
        let shapes = [natural.staged, false].into_iter().flat_map(|staged| {
            let split = move |&(rows, groups)| SimtTiling {
                rows,
                groups,
                lanes: BASELINE_THREADS / groups,
                staged,
                ..natural
            };
            splits.iter().map(split)
        });
        shapes.into_iter().find(fits)
    }

    /// A larger block for a grid that is too small to hide its latency: it takes fewer steps, and
    /// no launch before.
    pub fn with_long_steps(&self, short: SimtTiling) -> Option<SimtTiling> {
        let short = SimtTiling { prepared: self.traits.prepared[0], ..short };
        let deepest = if short.tokens == 1 && short.staged { 2 * short.depth } else { short.depth };
        let [deep, plain] = [deepest, short.depth].map(|depth| SimtTiling {
            depth,
            lanes: 2 * short.lanes,
            ..short
        });
        let narrow =
            SimtTiling { lanes: 4 * short.lanes, groups: short.groups.div_ceil(2), ..short };
        let narrow = Some(narrow).filter(|_| deepest > short.depth);
        // Without a funnel shift, deep chunks, which are whole words, cost far less.
        let whole = Some(SimtTiling { groups: short.groups.div_ceil(2), ..deep })
            .filter(|_| deepest > short.depth && !self.problem.arch.has.funnel_shift);
        let mut shapes = [deep].into_iter().chain(whole).chain(narrow).chain([plain]);
        shapes.find(|shape| self.fits(shape, COMMON_SHARED_BYTES))
    }

    /// Best first.
    pub fn on_matrices(&self, tokens: u32) -> Vec<SimtTiling> {
        let natural = SimtTiling { groups: LINES, ..self.natural(Tier::Matrix, tokens) };
        // A long stretch of records is loaded directly, if it is made of whole words.
        let staged =
            self.lines().is_some_and(|lines| lines.bytes(256).is_some_and(|it| it % 4 != 0));
        let depths: &[u32] = if self.has_wide_weights() { &[32, 64] } else { &[128, 64] };
        let mut shapes = Vec::new();
        for staged in [staged, !staged] {
            for &depth in depths {
                for (rows, lanes) in [(1, 8), (2, 4), (1, 4)] {
                    shapes.push(SimtTiling { rows, depth, lanes, staged, ..natural });
                }
            }
        }
        shapes
    }

    /// Those with so many `lanes` that fit. A lane takes about 64 bytes of a row at most.
    pub fn in_registers(&self, tokens: u32, lanes: &[u32]) -> Vec<SimtTiling> {
        let (depth, natural) =
            (if self.has_wide_weights() { 32 } else { 64 }, self.natural(Tier::Registers, tokens));
        let shape = |&lanes| SimtTiling {
            rows: 2,
            depth,
            lanes,
            groups: WARP_SIZE / QUAD,
            staged: self.traits.layout == WeightRoute::Lines,
            ..natural
        };
        lanes
            .iter()
            .map(shape)
            .filter(|it| self.fits(it, self.problem.arch.shared_bytes_among(1)[0]))
            .collect()
    }

    pub fn worth_measuring(&self, tier: Tier, tokens: u32) -> Vec<SimtTiling> {
        if tier == Tier::Registers {
            return self.in_registers(tokens, &[8, 16, 32]);
        }
        if tier == Tier::Matrix {
            return self.on_matrices(tokens);
        }
        let (natural, mut shapes) = (self.natural(tier, tokens), Vec::new());
        let all_rows: &[u32] =
            if self.traits.layout == WeightRoute::Columns { &[4, 8] } else { &[1, 2, 4] };
        let other = if natural.depth > 32 { natural.depth / 2 } else { 2 * natural.depth };
        let loads = [
            (natural.depth, natural.staged),
            (other, natural.staged),
            (natural.depth, !natural.staged),
            (other, !natural.staged),
        ];
        for ((depth, staged), &prepared) in
            loads.into_iter().flat_map(|it| self.traits.prepared.iter().map(move |to| (it, to)))
        {
            for (threads, groups) in
                [(128, 2), (128, 4), (128, 8), (128, 16), (256, 8), (256, 16), (256, 32)]
            {
                let lanes = threads / groups;
                let shape =
                    |&rows| SimtTiling { rows, depth, lanes, groups, staged, prepared, ..natural };
                shapes.extend(all_rows.iter().map(shape));
            }
        }
        shapes.retain(|shape| {
            (4..=64).contains(&shape.block_rows()) && shape.rows * shape.depth <= 128
        });
        shapes
    }
}
