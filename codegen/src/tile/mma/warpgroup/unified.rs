//! The `cp.async`s of a block without producers, whose warps start them between their own MMAs. It has
//! fewer threads, and so more registers for each.

use gemmc_ir::Value;

use super::stages::StageLayout;
use crate::tile::operand::packed::Origin;
use crate::tile::pipeline::PipelineState;
use crate::tile::scheduler::persistent::TileSegment;
use crate::tile::thread::thread_index;

/// Keeps all but one stage of each pipeline filled, within one segment.
pub struct UnifiedCopies<'a> {
    layout: &'a StageLayout<'a>,
    tiles: &'a PipelineState<'a>,
    packed: Option<&'a PipelineState<'a>>,
    segment: &'a TileSegment<'a>,
    origins: Vec<Vec<Origin>>,
}

impl<'a> UnifiedCopies<'a> {
    /// Starts the first copies. The states are those by which the stages are consumed.
    pub fn start(
        layout: &'a StageLayout<'a>,
        (tiles, packed): (&'a PipelineState<'a>, Option<&'a PipelineState<'a>>),
        segment: &'a TileSegment<'a>,
    ) -> UnifiedCopies<'a> {
        let (b, origins) = (&segment.tile.launch.b, layout.origins(&segment.tile));
        let copies = UnifiedCopies { layout, tiles, packed, segment, origins };
        let most = packed.iter().fold(tiles.stages, |most, it| b.max(most, it.stages));
        b.for_range(0, b.sub(most, 1), 1, |ahead| {
            let has_room = |state: &PipelineState| b.lt(ahead, b.sub(state.stages, 1));
            if let Some(state) = packed {
                b.when(has_room(state), || copies.load_packed(state, segment.first, ahead));
            }
            b.when(has_room(tiles), || {
                copies.load_tiles(b.mul(segment.first, layout.depth), ahead)
            });
        });
        copies
    }

    /// Refills the stage before the one that was taken last, which starts at `k`.
    pub fn refill_tiles(&self, k: Value) {
        let b = &self.segment.tile.launch.b;
        self.load_tiles(b.add(k, self.layout.stage_k), b.sub(self.tiles.stages, 2));
    }

    /// The same for packed tiles, of which those of `step` were taken last.
    pub fn refill_packed(&self, step: Value) {
        let b = &self.segment.tile.launch.b;
        self.packed.iter().for_each(|it| self.load_packed(it, b.add(step, 1), b.sub(it.stages, 2)));
    }

    /// Fills a stage so far `ahead` of the next, which starts at `k`.
    fn load_tiles(&self, k: Value, ahead: Value) {
        let (UnifiedCopies { layout, tiles, .. }, work) = (self, &self.segment.tile);
        let (b, end) = (&work.launch.b, layout.end_k(self.segment));
        let k = b.add(k, b.mul(ahead, layout.stage_k));
        b.when(b.lt(k, end), || {
            let (stage, thread) = (tiles.acquire_ahead(ahead), b.no_hoist(thread_index(b)));
            layout.load_by_threads((work, k), stage, (thread, layout.shape.threads()));
            stage.commit_copies(b);
        });
    }

    fn load_packed(&self, state: &PipelineState, next: Value, ahead: Value) {
        let (work, b) = (&self.segment.tile, &self.segment.tile.launch.b);
        let step = b.add(next, ahead);
        b.when(b.lt(step, self.segment.end), || {
            let (stage, thread) = (state.acquire_ahead(ahead), b.no_hoist(thread_index(b)));
            self.layout.load_packed((work, step), stage, &self.origins, thread)
        });
    }
}
