//! The resources that a variant takes. Times are nanoseconds on an H100.

use gemmc_bundle::{Arg, Formula};

use super::plan::{Plan, is_between_products};
use crate::arch::{Arch, Rates};
use crate::cost::{Model, Resources};
use crate::lower::problem::{dim, sm_count};
use crate::lower::source::Source;
use crate::tile::epilogue::evaluate::{LOAD_INSTRUCTIONS, epilogue_instructions};
use crate::tile::feed::Feed;
use crate::tile::mma::warpgroup::tiling::{WARPGROUP_SIZE, WGMMA_M};
use crate::tile::mma::warpgroup::trial::decoding_instructions;
use crate::tile::operand::packed::COPY_BYTES;
use crate::tile::operand::tma::MMA_K_BYTES;
use crate::tile::scheduler::persistent::{Persistent, StreamKCosts};
use crate::tile::scheduler::routing::chosen;

/// For each column of one product instruction.
const COLUMN: f32 = 0.32;
/// For one instruction in each warp of a warpgroup, where the tensor core works beside them.
const INSTRUCTION: f32 = 1.14;
/// How much longer a fetch takes where each line of a tile lies in two of the cache's.
const STRADDLING: f32 = 1.5;
/// Bytes a nanosecond that an SM gets from L2, and that its shared memory moves.
const FETCH_RATE: f32 = 115.0;
const SHARED_RATE: f32 = 200.0;
const PREFETCHED_SHARED_RATE: f32 = 235.0;
/// The rate at which an SM is held up by what it fetches out of step with the others.
const ALONE_RATE: u32 = 800;
/// What a k-tile of dense operands takes longer when they miss L2. A cluster's blocks share it.
const MISS: u32 = 220;
/// From the end of the launch before to the first product, and what is added where they do not overlap.
const START: u32 = 1400;
const LATE_START: u32 = 1350;
/// To find a routed tile's rows and matrix, and to hand over one stage of those rows.
const ROUTED_TILE: u32 = 600;
const GATHERED_STAGE: u32 = 80;

pub struct Times {
    pub sharing: StreamKCosts,
    /// To finish and store a tile.
    store: u32,
}

impl Times {
    pub fn of(plan: &Plan) -> Times {
        let elements = plan.layout.shape.tile().iter().product::<u32>();
        let accumulators = plan.layout.operands.dots.len() as u32 * elements;
        let per_thousand = if plan.output.is_staged() { 20 } else { 150 };
        let spared = plan
            .output
            .inputs
            .as_ref()
            .map_or(0, |inputs| inputs.count() * (LOAD_INSTRUCTIONS - 2));
        let per_thousand =
            per_thousand + 5 * (epilogue_instructions(plan.layout.problem.kernel) - spared);
        let packed = plan.packed_pipeline.map_or(0, |it| it.stage_bytes);
        let tiles = plan.tile_pipeline.stage_bytes * (plan.layout.depth / plan.layout.stage_k);
        Times {
            sharing: StreamKCosts {
                step: step(plan, plan.layout.shape.columns, 1.0),
                alone: (packed + tiles) / ALONE_RATE,
                // Fetching codes again costs little.
                miss: if plan.layout.decodes() { 0 } else { MISS / plan.layout.shape.cluster },
                fix_up: 70 + accumulators / 42,
            },
            store: 200 + elements * per_thousand / 1000,
        }
    }

    pub fn total(&self, plan: &Plan, work: &Persistent) -> Formula {
        let (problem, shape) = (&plan.layout.problem, &plan.layout.shape);
        let whole = &self.sharing.step;
        let mut busy = match shape.ping_pong {
            true => {
                // One warpgroup has no other to hide its waits behind.
                let alone = self.store * 7 / 3;
                work.load.max((&work.load + &work.waves * alone) / 2) + alone
            }
            false => &work.load + &work.waves * self.store,
        };
        if plan.packed_pipeline.is_none() && shape.align == COPY_BYTES {
            let longer = step(plan, shape.columns, STRADDLING) - whole;
            let straddles =
                plan.layout.tma_tiles().map(|(tile, ..)| tile.view.straddles_cache_lines());
            let straddles = straddles.fold(Formula::Const(0), |any, it| any | it);
            let mut longer = straddles * longer;
            if shape.swapped && shape.columns < WGMMA_M {
                // A narrow tile's weights are evicted first, so a second reader may miss L2.
                longer = longer + work.readers(0).at_least(2) * (whole / 5);
            }
            busy = &busy + longer * &work.load / whole.max(1);
        }
        if let Some(routing) = &plan.layout.operands.routing {
            // With ids spread evenly, which leaves most experts a tile part empty.
            let (rows, experts) = (problem.n(), dim(routing.experts));
            let entries = (&rows / shape.columns + &experts / 2).max(chosen(&rows, &experts));
            let entries = entries.min(&rows).max(1);
            let waves = (problem.m().ceil_div(shape.rows()) * problem.batch() * &entries)
                .ceil_div(sm_count());
            let least = shape.widths()[0];
            let width = (rows / entries + shape.columns / 8).max(least).min(shape.columns);
            let narrowest = step(plan, least, 1.0).min(whole);
            let more = (&width - least) * (whole - &narrowest) / (shape.columns - least).max(1);
            let gathering = plan.layout.depth / plan.layout.stage_k * GATHERED_STAGE;
            let step = (more + narrowest) * 7 / 8 + gathering;
            busy = waves * (&work.steps * step + width * self.store / shape.columns + ROUTED_TILE);
        }
        let read = |source: &Source| match source.ids {
            Some(_) if shape.routed => {
                source.bytes() / dim(source.dims[0]) * chosen(&problem.n(), &dim(source.dims[0]))
            }
            Some(_) => source.bytes() / dim(source.dims[0]) * problem.batch(),
            None => source.bytes(),
        };

        let b_operands =
            plan.layout.operands.b_operands.iter().map(|b_operand| b_operand.codes.bytes());
        let b_operands = b_operands.fold(Formula::Const(0), |sum, bytes| sum + bytes);
        let bytes = plan.layout.operands.a_operands.iter().map(read).fold(b_operands, |a, b| a + b);
        let bytes = bytes + problem.result_bytes();
        let launches_before = plan.layout.operands.scratch.before.len() as u32;
        let b_codes = plan.layout.operands.b_operands.iter().map(|it| &it.codes);
        let all = plan.layout.operands.a_operands.iter().chain(b_codes);
        let made = all.filter(|it| it.buffers[0].arg == Arg::Workspace).map(Source::bytes);
        let made = made.fold(Formula::Const(0), |sum, bytes| sum + bytes);
        let start = start(problem.arch);
        // A conversion reads about twice the bytes that the product then does.
        let before = made * 2 / problem.bandwidth() + start * launches_before;
        // Weights cannot be asked for until their ids have arrived.
        let has_ids = plan.layout.operands.a_operands.iter().any(|it| it.ids.is_some());
        let is_early = shape.blocks_per_sm > 1 && is_between_products(problem, shape);
        let start = start * (2 + 3 * u32::from(has_ids) - u32::from(is_early)) / 2;
        // Nothing hides the last store.
        let waiting = before + start + &work.fix_up + self.store;
        let model = if shape.is_async() { Model::Wgmma } else { Model::Mma };
        Resources { bytes, work: (busy - self.store).max(0), waiting }.nanoseconds(problem, model)
    }
}

pub fn start(arch: &Arch) -> u32 {
    START + LATE_START * u32::from(!arch.has.dependent_launch)
}

/// What one row of `mma.sync`s takes on the tensor core, and beside it.
fn in_warps(plan: &Plan, rates: &Rates, columns: u32, instructions: f32) -> (f32, f32) {
    let shape = &plan.layout.shape;
    let cycle = WARPGROUP_SIZE as f32 / rates.lane_instructions as f32;
    let loading = (0.15 + 0.5 / shape.mma_rows as f32) * cycle;
    let column = 1100.0 / rates.matrix_fmas as f32 + loading;
    // A warp that is alone on its scheduler has no other to fill its stalls.
    let alone = if shape.groups == 1 { 1.3 } else { 1.0 };
    (alone * columns as f32 * column, alone * instructions * 1.5 * cycle)
}

/// Unlike `f32::hypot`, it rounds alike on every host.
fn hypot(a: f32, b: f32) -> f32 {
    (a * a + b * b).sqrt()
}

/// One k-tile of so many `columns`. The tensor core, decoding and fetching hide each other in part.
/// `fetching` scales the last.
fn step(plan: &Plan, columns: u32, fetching: f32) -> Formula {
    let (shape, operands) = (&plan.layout.shape, &plan.layout.operands);
    let mma_k = operands.depth_of(MMA_K_BYTES);
    let products = operands.dots.len() as u32 * shape.rows() / WGMMA_M * plan.layout.depth / mma_k;
    let per_weight =
        plan.layout.packed_operands().map(|packed| match (&packed.source, operands.feed) {
            (source, _) if source.dense_elem().is_some() => 1.0,
            (_, Feed::Raw(_)) => 0.5,
            (_, Feed::Fp8) => 2.0,
            _ => decoding_instructions(&plan.layout),
        });
    let decoding = per_weight.fold(0.0, f32::max) * mma_k as f32 / 2.0;
    let factors = plan.layout.factors.iter().map(Vec::len).max().unwrap_or(0) as u32;
    let factors = if operands.offsets_depth.is_some() { 1 } else { factors };
    let promoting =
        operands.promotion.map_or(0, |depth| (1 + factors) * columns / 2 * mma_k / depth);
    // Scales of columns come with loads, and with a wait for every few products.
    let promoting = if factors > 0 { promoting + 16 } else { promoting / 2 };
    let instructions = decoding + promoting as f32;
    let product = |rates: &Rates| {
        if shape.is_async() {
            return hypot(instructions * INSTRUCTION, columns as f32 * COLUMN);
        }
        let (unit, beside) = in_warps(plan, rates, columns, instructions);
        // A warp that starts its own MMAs decodes nothing meanwhile.
        hypot(unit, beside) + unit.min(beside) / 5.0
    };

    let stages = plan.layout.depth / plan.layout.stage_k;
    let scales = plan.layout.factors.iter().flatten().map(|(tile, _)| tile.bytes());
    let copied: u32 = plan.layout.tma_tiles().map(|(tile, ..)| tile.bytes()).chain(scales).sum();
    let written = copied * stages + plan.packed_pipeline.map_or(0, |pipeline| pipeline.stage_bytes);
    let b_bytes: u32 =
        plan.layout.b_operands.iter().map(|(tma_tile, _)| tma_tile.bytes() * stages).sum();
    let spared = b_bytes * (shape.columns - columns) / shape.columns;
    let (written, b_bytes) = (written - spared, b_bytes - spared);
    // Neighbouring blocks ask for the same tiles of B together, which is almost a cluster.
    let is_asked_together = plan.layout.has_wide_a_operands() && shape.cluster == 1;
    let own = if is_asked_together { b_bytes * 5 / 8 } else { b_bytes / shape.cluster };
    // The short lines of packed tiles come at half the rate.
    let fetched = written - b_bytes + own + plan.packed_pipeline.map_or(0, |it| it.stage_bytes);
    let a_lines = match plan.packed_pipeline {
        Some(_) => 0,
        None if plan.layout.has_wide_a_operands() => 2 * WGMMA_M,
        None => WGMMA_M,
    };
    let read = products * (columns + a_lines) * MMA_K_BYTES;
    let fetch_rate = FETCH_RATE * (shape.align + 2) as f32 / (COPY_BYTES + 2) as f32
        * if shape.uses_tma(plan.layout.problem.arch) { 1.0 } else { 0.55 }
        * if shape.leaves_l1() { 1.2 } else { 1.0 };
    let shared_rate = if plan.waits_on_latency() { PREFETCHED_SHARED_RATE } else { SHARED_RATE };
    plan.layout.problem.at_rates(|rates| {
        let multiplying = products as f32 * product(rates);
        let [slower, faster] = [f32::max, f32::min]
            .map(|pick| pick(multiplying, fetched as f32 * fetching / fetch_rate));
        let both = slower + faster * faster * faster / (slower * slower) * 0.25;
        both.max((written + read) as f32 / shared_rate) as u32
    })
}
