//! How a variant shares out rows among blocks, and shared memory within one. The sizes depend on
//! the launch, so that whatever few tokens or few rows leave over goes to the ring.

use super::banks::BANKS_BYTES;
use super::deal::Deal;
use super::groups;
use super::operands::{Operands, TILE_ROWS};
use super::ring::Ring;
use super::search::Ranked;
use super::shape::Shape;
use super::slab::Row;
use super::stage::Stage;
use crate::arch::DRIVER_SHARED_BYTES;
use crate::decode::Matrix;
use crate::lower::problem::processors;
use gemmc_bundle::Formula;

/// About what a processor reads while one launch hands over to the next. Sums give way to it.
const RING_BYTES: u32 = 54 * 1024;
const MOST_PANEL_TILES: u32 = 16;
const GROUPED_WAVES: u32 = 4;

pub struct Layout {
    pub deal: Deal,
    /// An estimate for one warp's product of one span.
    pub cycles: u32,
    pub stage: Stage,
    pub row: Row,
    /// Bytes that the three parts below share.
    pub arena_bytes: u32,
    /// One warp's activations. The slabs come first.
    pub slab_bytes: Formula,
    /// One warp's sums for one tile, one `dot` and eight tokens.
    pub sums_bytes: u32,
    /// Tiles whose sums are kept at once.
    pub panel_tiles: Formula,
    pub ring_start: Formula,
    pub stages: Formula,
    /// Blocks that share the rows of one matrix, for one group of tokens. Where ids choose the
    /// groups, it is the least number.
    pub parts: Formula,
    /// Blocks for one matrix of a batch.
    pub batch_blocks: Formula,
    pub token_groups: Formula,
}

impl Layout {
    pub fn new(it: &Operands, shape: &Shape, ranked: &Ranked) -> Option<Layout> {
        let (problem, deal) = (&it.problem, ranked.deal.clone());
        let stage = Stage::new(it, shape, ranked.pitch_residue)?;
        let row = Row::new(it, shape);
        let sums_bytes = 32 * 4 * deal.sums_per_lane(shape);
        let tile_bytes = sums_bytes * shape.token_tiles() * shape.warps * it.weights.len() as u32;
        let codebooks: u32 = it.weights.iter().map(Matrix::codebook_bytes).sum();
        let tables = codebooks + groups::SHARED_BYTES * u32::from(it.is_grouped);
        let fixed = (Ring::BARRIER_BYTES + tables).next_multiple_of(BANKS_BYTES) + row.pitch;
        // On Hopper the other block is the next launch's, whose copies start while this one runs.
        let resident = shape.resident_blocks(it);
        // A launch that prepares the activations comes between the two, and needs a place as well.
        let between = if problem.reserved.is_some() { DRIVER_SHARED_BYTES } else { 0 };
        let own_bytes = problem.arch.shared_bytes_among(resident) - between;
        let limit = (own_bytes / BANKS_BYTES * BANKS_BYTES).checked_sub(fixed)?;
        let slabs = (shape.tokens * row.pitch).next_multiple_of(BANKS_BYTES) * shape.warps;
        let for_sums = limit.checked_sub(slabs + 2 * stage.bytes)?;
        if for_sums < tile_bytes {
            return None;
        }

        let token_groups = match it.is_grouped {
            true => groups::most(problem, shape),
            false => problem.m().ceil_div(shape.tokens),
        };
        let leaves_room = stage.bytes > 0 && !it.is_grouped;
        let blocks = processors() * if leaves_room { 1 } else { resident };
        let (parts, batch_blocks) = match it.is_grouped {
            false => {
                let parts = (blocks / (problem.batch() * &token_groups).max(1)).max(1);
                (parts.clone(), parts * &token_groups)
            }
            // With few blocks to a group, their shares would differ widely. Several waves even that out.
            true => {
                let blocks = blocks / problem.batch().max(1);
                let waves = (&token_groups * 3).at_most(&blocks).select(1, GROUPED_WAVES);
                let blocks = (blocks * waves).max(&token_groups);
                (&blocks / &token_groups, blocks)
            }
        };
        let lines = problem.n().ceil_div(it.line_rows).ceil_div(&parts);
        let tiles = lines.ceil_div(TILE_ROWS / it.line_rows).max(1);
        let slab_bytes = (problem.m().min(shape.tokens) * row.pitch).round_up(BANKS_BYTES);
        let least_ring = stage.bytes * (RING_BYTES / stage.bytes.max(1)).max(2);
        let spare = Formula::from(limit - least_ring.min(limit)) - &slab_bytes * shape.warps;
        let most_tiles = (spare / tile_bytes).min(MOST_PANEL_TILES).max(1);
        let panel_tiles = tiles.ceil_div(tiles.ceil_div(most_tiles));
        let ring_start = &slab_bytes * shape.warps + &panel_tiles * tile_bytes;
        let stages = ((Formula::from(limit) - &ring_start) / stage.bytes).min(shape.stages);
        let most_used = slabs + MOST_PANEL_TILES * tile_bytes + shape.stages * stage.bytes;
        let arena_bytes = limit.min(most_used);
        Some(Layout {
            deal,
            cycles: ranked.cycles,
            stage,
            row,
            arena_bytes,
            slab_bytes,
            sums_bytes,
            panel_tiles,
            ring_start,
            stages,
            parts,
            batch_blocks,
            token_groups,
        })
    }

    /// The blocks that have a share of the product, even if that comes to no rows.
    pub fn sharers(&self, it: &Operands) -> Formula {
        it.problem.batch() * &self.batch_blocks
    }

    /// Were a processor left empty, the next launch would put two blocks on it, and so would each
    /// one after that.
    pub fn blocks(&self, it: &Operands) -> Formula {
        let sharers = self.sharers(it);
        if self.stage.bytes > 0 { sharers.max(sharers.min(1) * processors()) } else { sharers }
    }
}
