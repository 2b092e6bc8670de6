//! How a variant shares out rows among blocks, and shared memory within one. The sizes depend on
//! the launch, so that whatever few tokens or few rows leave over goes to the pipeline.

use gemmc_bundle::{Check, Formula};

use crate::arch::DRIVER_SHARED_BYTES;
use crate::decode::Matrix;
use crate::lower::problem::sm_count;
use crate::tile::banks::BANKS_BYTES;
use crate::tile::mma::skinny::activations::Row;
use crate::tile::mma::skinny::fused;
use crate::tile::mma::skinny::k_order::KOrder;
use crate::tile::mma::skinny::operands::{SkinnyOperands, TILE_ROWS};
use crate::tile::mma::skinny::search::Ranked;
use crate::tile::mma::skinny::shape::SkinnyTiling;
use crate::tile::mma::skinny::weights::WeightStage;
use crate::tile::pipeline::BARRIER_BYTES;
use crate::tile::scheduler::groups::GROUPING_BYTES;
use crate::tile::scheduler::ranges::RowRanges;

/// About what an SM reads while one launch hands over to the next. Accumulators give way to it.
const PIPELINE_BYTES: u32 = 54 * 1024;
/// With so many weights and rows for each SM, a launch gains more by a second block of its own there
/// than the next loses by starting late.
const LONG_WEIGHTS: u32 = 1 << 19;
const LEAST_LONG_ROWS: u32 = 56;
/// Where nothing is fetched early, so many cycles of an SM's warps are enough.
const LONG_CYCLES: u32 = 24_000;
const MOST_PASS_TILES: u32 = 16;
const MOST_ROW_BYTES: u32 = 32 * 1024;

pub struct Plan {
    pub k_order: KOrder,
    /// An estimate for one warp's product of one span.
    pub cycles: u32,
    /// One for each `dot`.
    pub weights: Vec<WeightStage>,
    /// Bytes that the parts below share.
    pub arena_bytes: u32,
    /// One warp's activations. The slabs come first.
    pub slab_bytes: Formula,
    /// Tiles whose sums are kept at once.
    pub pass_tiles: Formula,
    /// Where the part before leaves its row.
    pub row_start: Formula,
    pub needs: Vec<Check>,
    pub pipeline_start: Formula,
    pub stages: Formula,
    pub ranges: RowRanges,
}

impl Plan {
    pub fn new(it: &SkinnyOperands, shape: &SkinnyTiling, ranked: &Ranked) -> Option<Plan> {
        let (problem, k_order) = (&it.problem, ranked.k_order.clone());
        let stage = |source| WeightStage::new(it, source, shape, ranked.pitch_residue);
        let weights: Vec<WeightStage> = it.weights.iter().map(stage).collect::<Option<_>>()?;
        let stage = &weights[0];
        let row = Row::new(it, shape);
        let sums_bytes = 32 * 4 * k_order.sums_per_lane(shape);
        let tile_bytes = sums_bytes * shape.token_tiles() * shape.warps * it.weights.len() as u32;
        let codebooks: u32 = it.weights.iter().map(Matrix::codebook_bytes).sum();
        let tables =
            codebooks + fused::reduction_bytes(it) + GROUPING_BYTES * u32::from(it.is_grouped);
        let fixed = (BARRIER_BYTES * SkinnyTiling::MOST_STAGES + tables)
            .next_multiple_of(BANKS_BYTES)
            + row.pitch;
        // On Hopper the other block is the next launch's, whose copies start while this one runs.
        let blocks_per_sm = shape.blocks_per_sm(it);
        // A launch that prepares the activations comes between the two, and needs a place as well.
        let between = if problem.reserved.is_some() { DRIVER_SHARED_BYTES } else { 0 };
        let own_bytes = problem.arch.shared_bytes_among(blocks_per_sm)[0] - between;
        let limit = (own_bytes / BANKS_BYTES * BANKS_BYTES).checked_sub(fixed)?;
        let slabs = (shape.tokens * row.pitch).next_multiple_of(BANKS_BYTES) * shape.warps;
        let for_sums = limit.checked_sub(slabs + 2 * stage.bytes)?;
        if for_sums < tile_bytes {
            return None;
        }

        let row_bytes = fused::row_bytes(it);
        let most_row_bytes =
            problem.before.map_or(0, |_| MOST_ROW_BYTES.min(for_sums - tile_bytes));
        let text = format!("a row of {} takes at most {most_row_bytes} bytes", it.tokens.name);
        let needs = Vec::from_iter(
            problem.before.map(|_| Check { holds: row_bytes.at_most(most_row_bytes), text }),
        );
        let leaves_room = problem.arch.has_room_for_next() && stage.bytes > 0 && !it.is_grouped;
        let own_blocks = match leaves_room {
            true => takes_whole_sms(it, shape, ranked.cycles) + 1,
            false => blocks_per_sm.into(),
        };
        let blocks = sm_count() * own_blocks;
        let ranges = RowRanges::new(
            problem,
            it.row_unit(),
            [shape.tokens, shape.warps],
            it.is_grouped,
            blocks,
        );
        let lines = problem.n().ceil_div(it.row_unit()).ceil_div(&ranges.parts);
        let tiles = lines.ceil_div(TILE_ROWS / it.row_unit()).max(1);
        let slab_bytes = (problem.m().min(shape.tokens) * row.pitch).round_up(BANKS_BYTES);
        let least_pipeline = stage.bytes * (PIPELINE_BYTES / stage.bytes.max(1)).max(2);
        let spare = Formula::from(limit - least_pipeline.min(limit))
            - &slab_bytes * shape.warps
            - &row_bytes;
        let most_tiles = (spare / tile_bytes).min(MOST_PASS_TILES).max(1);
        let pass_tiles = tiles.ceil_div(tiles.ceil_div(most_tiles));
        let row_start = &slab_bytes * shape.warps + &pass_tiles * tile_bytes;
        let pipeline_start = &row_start + row_bytes;
        let stages = ((Formula::from(limit) - &pipeline_start) / stage.bytes).min(shape.stages);
        let most_used = slabs + MOST_PASS_TILES * tile_bytes + shape.stages * stage.bytes;
        let arena_bytes = limit.min(most_used + most_row_bytes / BANKS_BYTES * BANKS_BYTES);
        Some(Plan {
            k_order,
            cycles: ranked.cycles,
            weights,
            arena_bytes,
            slab_bytes,
            pass_tiles,
            row_start,
            needs,
            pipeline_start,
            stages,
            ranges,
        })
    }

    pub fn is_staged(&self) -> bool {
        self.weights[0].bytes > 0
    }

    /// Were an SM left empty, the next launch would put two blocks on it, and so would each
    /// one after that.
    pub fn blocks(&self) -> Formula {
        let sharers = self.ranges.sharers.clone();
        if self.is_staged() { sharers.max(sharers.min(1) * sm_count()) } else { sharers }
    }
}

/// Whether the launch takes both halves of each SM. A warp takes so many `cycles` for a span of a tile.
fn takes_whole_sms(it: &SkinnyOperands, shape: &SkinnyTiling, cycles: u32) -> Formula {
    let problem = &it.problem;
    let mut least = if shape.tokens > 2 { LONG_WEIGHTS / 2 } else { LONG_WEIGHTS };
    if !it.can_fetch_early() {
        least = least.min(LONG_CYCLES * TILE_ROWS * shape.span / cycles.max(1));
    }
    let rows = problem.batch() * problem.n();
    (&rows * problem.k() * it.weights.len() as u32).at_least(sm_count() * least)
        & rows.at_least(sm_count() * LEAST_LONG_ROWS)
        & u32::from(problem.before.is_none())
}
