//! A consumer's loop along K: when it takes and releases stages, and what it decodes beside which MMAs.

use gemmc_ir::{Builder, HopperOp, Value};

use super::multiply::{Decoded, Round, WarpgroupMma};
use super::promote::Promotion;
use super::scales::ScaleLoader;
use super::slices::Slice;
use super::stages::{StageLayout, WIDE_LINE_DEPTH};
use super::unified::UnifiedCopies;
use crate::index::Index;
use crate::tile::pipeline::{PipelineState, Stage};
use crate::tile::scheduler::persistent::TileSegment;
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::{issue, sync_warp};

pub struct Mainloop<'a> {
    pub b: &'a Builder,
    pub layout: &'a StageLayout<'a>,
    pub mma: &'a WarpgroupMma<'a>,
    pub tiles: &'a PipelineState<'a>,
    pub packed: Option<&'a PipelineState<'a>>,
    /// Given where there are no producers.
    pub copies: Option<&'a UnifiedCopies<'a>>,
}

impl<'a> Mainloop<'a> {
    /// Leaves a segment's sums in the accumulators. `after_step` runs beside the MMAs of each whole
    /// k-tile, and `started` once the last MMA has started.
    pub fn multiply(
        &self,
        (segment, slice): (&TileSegment<'a>, &Slice),
        after_step: impl Fn(Value),
        started: &dyn Fn(),
    ) {
        let (&Mainloop { b, layout, mma, .. }, work) = (self, &segment.tile);
        let decoded = &mma.begin(work);
        let first = slice.enter(segment);
        let scales = mma.scale_loader(work, first);
        let whole_steps = work.launch.word(layout.problem.k() / layout.depth);
        let end = if layout.decodes() { b.min(segment.end, whole_steps) } else { segment.end };
        b.for_range(first, end, layout.shape.slices, |step| {
            let later = b.ne(step, first);
            match layout.has_wide_a_operands() {
                true => self.wide_step(later),
                false => self.whole_step((decoded, &scales), work, step, later),
            }
            after_step(step);
        });
        started();
        if layout.operands.promotion.is_none() && layout.shape.is_async() {
            mma.wait(0);
            self.release(1, b.lt(first, end));
        }
        if layout.decodes() {
            b.when(b.and(b.lt(end, segment.end), slice.has(end, first)), || {
                self.short_step(decoded, work, b.no_hoist(end))
            });
        }
        mma.apply_matrix_scales(work);
    }

    /// `wgmma` reads through the async proxy, which `cp.async` does not write through.
    fn wait(&self) -> Stage {
        let (stage, shape) = (self.tiles.wait(), &self.layout.shape);
        let crosses = shape.is_async() && !shape.has_tma_b(self.layout.problem.arch);
        self.b.when(self.b.bool(crosses), || issue(self.b, HopperOp::FenceProxy, &[]));
        stage
    }

    /// One lane releases a stage for all, so the others must be done with any tile of `f32`.
    fn release(&self, age: u32, condition: Value) {
        self.b.when(self.b.bool(self.layout.has_wide_a_operands()), || sync_warp(self.b));
        self.tiles.release(age, condition);
    }

    /// One round is decoded while the one before is multiplied. `later` is whether the tile had a
    /// k-tile before this one.
    fn whole_step(
        &self,
        (decoded, scales): (&[Option<Decoded<'a>>], &ScaleLoader),
        work: &WorkTile,
        step: Value,
        later: Value,
    ) {
        let &Mainloop { b, layout, mma, tiles, packed, copies } = self;
        let (k, depth) = (Index::of(step) * layout.depth, layout.round_k);
        let mut rows = mma.rows(decoded, work, (&k, None), packed.map(PipelineState::wait));
        let (mut held, mut promotion, mut early) =
            (None, Promotion::new(b, layout, tiles), b.mark());
        for along in (0..layout.depth).step_by(depth as usize) {
            let within = along % layout.stage_k;
            let ends_stage = within + depth == layout.stage_k;
            let round = Round { along, depth, within: b.word(within), ends_stage };
            // Loads run a round ahead, but not into registers that an MMA may still be reading.
            let (start, fragments) = (b.mark(), mma.decode_all(&round, &mut rows));
            let words = fragments.iter().flatten().flat_map(|fragment| fragment.words.concat());
            if layout.operands.promotion.is_none() && layout.shape.is_async() {
                b.hoist_loads(start, early, &words.collect::<Vec<_>>());
            }
            packed
                .iter()
                .filter(|_| along + depth == layout.depth)
                .for_each(|it| it.release(1, b.bool(true)));
            promotion.make_way();
            let loaded = scales.take(&(k.clone() + along));
            let stage = held.filter(|_| within > 0).unwrap_or_else(|| self.wait());
            (held, early) = (Some(stage), b.mark());
            if layout.operands.promotion.is_some() {
                if within == 0 {
                    mma.offsets_round(&mut rows, (along, None), stage, &mut promotion);
                }
                mma.promoted_round(&round, (&fragments, &loaded), stage, &mut promotion);
                continue;
            }
            mma.round(&round, &fragments, stage);
            mma.wait(1);
            // By now the other warps too are likely to have left the stages before.
            if let Some(copies) = copies.filter(|_| within == 0) {
                copies.refill_tiles(b.add(k.value(b), along));
                b.when(b.bool(along == 0), || copies.refill_packed(step));
            }
            if !layout.shape.is_async() {
                b.when(b.bool(ends_stage), || tiles.release(1, b.bool(true)));
            } else if within == 0 {
                tiles.release(2, if along > 0 { b.bool(true) } else { later });
            }
        }
        promotion.finish();
    }

    /// An MMA from registers holds its warpgroup up until it starts. So each line of `f32` is loaded
    /// while the one before is multiplied, and the stage before is left as soon as one MMA has started.
    fn wide_step(&self, later: Value) {
        let &Mainloop { b, layout, mma, tiles, .. } = self;
        let (stage, mut early) = (tiles.wait(), b.mark());
        for along in (0..layout.depth).step_by(WIDE_LINE_DEPTH as usize) {
            let (start, within) = (b.mark(), b.word(along));
            let fragments = mma.read_wide(stage, within);
            b.hoist_loads(start, early, &[]);
            early = b.mark();
            mma.fence();
            mma.start_k_step(within, &fragments, stage, 0);
            if along == 0 {
                mma.commit();
                mma.wait(1);
                self.release(2, later);
            }
            mma.start_k_step(within, &fragments, stage, 1);
            mma.commit();
            b.when(b.bool(along > 0), || mma.wait(1));
        }
    }

    /// The k-tile that K ends in. What lies past K may not be a number, so it is not multiplied.
    fn short_step(&self, decoded: &[Option<Decoded<'a>>], work: &WorkTile, step: Value) {
        let &Mainloop { b, layout, mma, tiles, packed, copies } = self;
        let (k, promoted_k) = (Index::of(step) * layout.depth, layout.operands.promotion);
        let grain_k = layout.operands.grain();
        let grains = b.div(b.sub(work.launch.word(layout.problem.k()), k.value(b)), grain_k);
        let (per_stage, codes) = (layout.stage_k / grain_k, packed.map(PipelineState::wait));
        // The rows from the `number`-th run of so many grains on.
        let rows = |number: Value, grains: u32| {
            let skipped =
                Index::below(number, layout.depth / grain_k / grains) * (grains * grain_k);
            mma.rows(decoded, work, (&k, Some(skipped)), codes)
        };
        b.for_range(0, grains, per_stage, |first| {
            let (stage, mut promotion) = (self.wait(), Promotion::new(b, layout, tiles));
            copies.iter().for_each(|it| it.refill_tiles(b.add(k.value(b), b.mul(first, grain_k))));
            let last =
                b.sub(b.div(b.mul(b.sub(grains, first), grain_k), promoted_k.unwrap_or(1)), 1);
            let mut of_stage = rows(b.div(first, per_stage), per_stage);
            mma.offsets_round(&mut of_stage, (0, Some(last)), stage, &mut promotion);
            promotion.finish();
            b.for_range(first, b.min(b.add(first, per_stage), grains), 1, |grain| {
                let (mut rows, depth) =
                    (rows(grain, 1), promoted_k.map_or(grain_k, |it| it.min(grain_k)));
                for along in (0..grain_k).step_by(depth as usize) {
                    let within = b.add(b.mul(b.sub(grain, first), grain_k), along);
                    let round = Round { along, depth, within, ends_stage: false };
                    let fragments = mma.decode_all(&round, &mut rows);
                    if promoted_k.is_some() {
                        mma.promoted_round(
                            &round,
                            (&fragments, &Default::default()),
                            stage,
                            &mut promotion,
                        );
                        promotion.finish();
                    } else {
                        mma.round(&round, &fragments, stage);
                        mma.wait(0);
                    }
                }
            });
            tiles.release(1, b.bool(true));
        });
        packed.iter().for_each(|packed| packed.release(1, b.bool(true)));
    }
}
