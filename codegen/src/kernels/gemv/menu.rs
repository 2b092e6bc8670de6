//! Which shapes get a variant.

use gemmc_dsl::model::{Knobs, Unit};
use gemmc_element::Elem;

use super::operands::Oriented;
use crate::tile::mma::block::method::BlockFeed;
use crate::tile::mma::simt::shape::{SimtTiling, Tier};

/// What lets two blocks share an SM on any queue of NVIDIA's Vulkan driver.
const PAIRED_SHARED_BYTES: u32 = 24 * 1024;

pub const MOST_TOKENS: u32 = 8;

impl Oriented<'_> {
    /// Whether tiles serve more than four rows. An atom of `f32` is too slow for that.
    fn leaves_rows_to_tiles(&self) -> bool {
        let is_fast = |it: &BlockFeed| it.atom.unit() == Unit::Matrix && it.atom.elem != Elem::F32;
        self.problem.arch.tuning.few_rows_in_tiles
            && BlockFeed::all(&self.problem).iter().any(is_fast)
    }

    /// The tiers and numbers of tokens that get a variant.
    fn offers(&self) -> Vec<(Tier, u32)> {
        let mut offers = [1, 4, MOST_TOKENS].map(|tokens| (self.best_tier(), tokens)).to_vec();
        if self.problem.arch.has.optional_features {
            offers.extend([(Tier::Baseline, 1), (Tier::Baseline, 4)]);
            if self.atom().is_some() {
                offers.extend([(Tier::Matrix, 8), (Tier::Matrix, 16)]);
                offers.extend([1, 4, MOST_TOKENS].map(|tokens| (Tier::Registers, tokens)));
            }
        } else if self.atom().is_some() {
            // A split variant takes over from two tokens on.
            offers.truncate(1);
        }
        offers.retain(|&(_, tokens)| tokens == 1 || !self.problem.rows.is_empty());
        offers
    }

    pub fn default_shapes(&self) -> Vec<SimtTiling> {
        let shapes = |(tier, tokens)| {
            let direct = (tokens == 1 && self.goes_direct()).then(|| self.direct_shapes(tier));
            if let Some(shapes) = direct.filter(|shapes| !shapes.is_empty()) {
                return shapes;
            }
            if tokens > 1 && self.leaves_rows_to_tiles() {
                return Vec::from_iter(
                    self.preferred(tier, tokens).filter(|_| tokens < MOST_TOKENS),
                );
            }
            if tier == Tier::Matrix {
                return self
                    .on_matrices(tokens)
                    .into_iter()
                    .filter(|it| self.fits(it, PAIRED_SHARED_BYTES))
                    .take(2)
                    .collect();
            }
            if tier == Tier::Registers {
                // A long step keeps more bytes in flight, and a short one more blocks on an SM.
                let lanes: &[u32] = if tokens == MOST_TOKENS { &[16, 8] } else { &[16] };
                return self.in_registers(tokens, lanes);
            }
            let preferred = self.preferred(tier, tokens);
            let long = preferred.filter(|_| tier > Tier::Baseline && tokens < MOST_TOKENS);
            Vec::from_iter(
                preferred.into_iter().chain(long.and_then(|it| self.with_long_steps(it))),
            )
        };
        let split = Vec::from_iter(self.split_shapes().iter().filter_map(|it| it.first().copied()));
        let mut offers = self.offers();
        offers.retain(|&offer| split.iter().all(|it| (it.tier, it.tokens) != offer));
        offers.into_iter().flat_map(shapes).chain(split).collect()
    }

    pub fn wide_shapes(&self) -> Vec<SimtTiling> {
        let offers = self.offers().into_iter().filter(|&(tier, _)| tier != Tier::Baseline);
        let shapes = offers.flat_map(|(tier, tokens)| self.worth_measuring(tier, tokens));
        let shapes = shapes.flat_map(|shape| {
            let may_go_direct = shape.tokens == 1 && !shape.staged && self.goes_direct();
            [shape].into_iter().chain(may_go_direct.then_some(SimtTiling { direct: true, ..shape }))
        });
        let split = self.split_shapes().concat();
        shapes.filter(|shape| self.fits(shape, PAIRED_SHARED_BYTES)).chain(split).collect()
    }

    /// The shape that a rule's knobs describe, if there is one.
    pub fn scheduled(&self, knobs: &Knobs) -> Option<SimtTiling> {
        let tier = match knobs.unit {
            None => self.best_tier(),
            Some(Unit::Fma) => Tier::Subgroups,
            Some(Unit::Dot4) if self.traits.has_byte_codes => Tier::Dot4,
            Some(_) => return None,
        };
        let own = self.preferred(tier, knobs.tile.map_or(MOST_TOKENS, |[tokens, ..]| tokens))?;
        let [_, block_rows, step_depth] =
            knobs.tile.unwrap_or([0, own.block_rows(), own.step_depth()]);
        let threads = knobs.warps.map(|warps| warps.saturating_mul(self.lanes_in_a_warp()));
        let staged = knobs.stages.map_or(own.staged, |stages| stages > 0);
        let depths = (2..=own.depth.max(32).ilog2()).rev().map(|log| 1 << log);
        let shapes = depths.flat_map(|depth| {
            let (lanes, groups) = (step_depth / depth, |rows| block_rows / rows);
            [4, 2, 1, 8].map(|rows| SimtTiling {
                rows,
                depth,
                lanes,
                groups: groups(rows),
                staged,
                ..own
            })
        });
        let most = self.problem.arch.max_threads;
        shapes
            .filter(|shape| (1..=most).contains(&shape.lanes) && (1..=most).contains(&shape.groups))
            .find(|shape| {
                (shape.block_rows(), shape.step_depth()) == (block_rows, step_depth)
                    && threads.is_none_or(|threads| threads == shape.threads())
                    && self.fits(shape, self.problem.arch.max_shared_bytes)
            })
    }
}
