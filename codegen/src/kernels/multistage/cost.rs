//! Estimates a variant's time from what one step asks of an SM.

use gemmc_bundle::Formula;
use gemmc_element::Elem;
use gemmc_ir::MatrixUnit;

use super::plan::Plan;
use crate::arch::{AtomKind, Rates};
use crate::cost::{Model, Resources};
use crate::decode::{Matrix, Unpacking, instructions_per_weight};
use crate::lower::problem::{all_hold, dim, sm_count};
use crate::lower::source::Source;
use crate::tile::epilogue::evaluate::epilogue_instructions;

/// Nanoseconds to start a launch, and for a load from memory to arrive.
const LAUNCH: u32 = 2500;
const LATENCY: u32 = 600;

/// How many times as long a step takes when it is staged element by element.
const LOOSE_PENALTY: u32 = 6;

/// What a weight takes by its format, and most where records are not whole words. It was measured
/// only beside `mma.sync`.
fn decoding(plan: &Plan, source: &Source) -> u32 {
    let is_odd = |buffer| {
        let lines = source.lines(buffer, plan.problem.kernel.summed);
        lines.is_some_and(|lines| lines.unit_bits > 32 && !lines.unit_bits.is_multiple_of(32))
    };
    let applies = plan.tiling.method.atom.kind == AtomKind::Mma(MatrixUnit::Nvidia);
    let times = if (0..source.buffers.len()).any(is_odd) { 5.0 } else { 2.0 };
    let half = plan.problem.half_precision().filter(|_| applies);
    half.map_or(0, |half| {
        (times * instructions_per_weight(plan.problem, source, Unpacking::Values(half))) as u32
    })
}

/// What a weight takes more where its table is left among constants that are read lane by lane.
fn scattered_lookups(plan: &Plan, source: &Source) -> u32 {
    let is_left = !plan.stages_codebooks && Matrix::codebook_bytes(source) > 0;
    30 * u32::from(is_left && plan.problem.arch.tuning.serial_constants)
}

/// Nanoseconds that one step keeps an SM busy.
fn step_time(plan: &Plan) -> Formula {
    let atom = &plan.tiling.method.atom;
    let ([m, n, k], dots) = (plan.tile, plan.operands.dots.len() as u32);
    let products = m * n * k * dots;
    let matrix = |rates: &Rates| match atom.kind {
        AtomKind::Simt => 0,
        _ if atom.elem == Elem::F32 => products * 4 / rates.matrix_fmas.max(600),
        _ => products / 2 * atom.elem.bytes() / rates.matrix_fmas,
    };
    let lanes = if atom.kind == AtomKind::Simt { products / atom.packing() * 5 / 4 } else { 0 };
    let scaling = plan.tiling.method.group.map_or(0, |group| 6 * products / group);
    // Where no instruction rounds to `bf16`.
    let rounding = 8 * u32::from(atom.elem == Elem::BF16 && !plan.problem.arch.has.bf16);
    let staging = plan.shared_tiles.iter().map(|shared_tile| {
        let elements = shared_tile.size[0] * shared_tile.size[1] / shared_tile.group.unwrap_or(1);
        let readers = plan.tiling.warps[1 - shared_tile.operand.side];
        let source = &shared_tile.operand.source;
        let converting = match source.dense_elem() {
            _ if shared_tile.is_copied => 0,
            _ if shared_tile.group.is_some() => 16,
            Some(_) => 1,
            None => 6 + rounding + decoding(plan, source) + scattered_lookups(plan, source),
        };
        elements * converting + elements * shared_tile.layout.bytes * (1 + readers) / 3
    });
    let unstaged = if plan.stages == 0 { 8 * products } else { 0 };
    let prices = plan.problem.arch.tuning.step_prices.iter().find(|it| it.0 == atom.kind);
    let prices = prices.map_or([2; 3], |it| it.1);
    let lanes = prices[1] * (lanes + scaling + unstaged) + prices[2] * staging.sum::<u32>();
    plan.problem.at_rates(|rates| (prices[0] * matrix(rates) + lanes / rates.lane_instructions) / 2)
}

/// Nanoseconds for a variant of `launches` launches, all of which run.
pub fn estimate(plan: &Plan, launches: u32) -> Formula {
    let problem = plan.problem;
    let (parts, mut tiles, mut bytes) = (plan.parts(), plan.grid.tiles(), problem.operand_bytes());
    if let Some((_, routing)) = &plan.grid.routing {
        // Rows are taken to spread evenly, and leave the last tile of each expert half full.
        let experts = dim(routing.experts).max(1);
        let chosen = experts.min(problem.m());
        let down = (problem.m() / plan.tile[0] + &chosen / 2).max(&chosen);
        tiles = problem.batch() * down * problem.n().ceil_div(plan.tile[1]);
        bytes = bytes / experts * chosen;
    }
    let blocks = (tiles * &parts).ceil_div(sm_count());
    let steps = problem.k().ceil_div(plan.tile[2]).ceil_div(&parts);
    let all_copied = plan.shared_tiles.iter().all(|shared_tile| shared_tile.is_copied);
    let ahead = if all_copied { plan.stages.max(2) - 1 } else { 1 };
    let (rounds, busy) = (blocks.ceil_div(plan.blocks_per_sm()), step_time(plan));
    let step = (&blocks * &busy).max(&rounds * (busy / 2 + LATENCY / ahead));
    let penalty = match plan.is_general {
        true => all_hold(&plan.patch_needs()).equals(0) * (LOOSE_PENALTY - 1) + 1,
        false => Formula::Const(1),
    };
    let accumulators = plan.tile[0] * plan.tile[1] * plan.operands.dots.len() as u32;
    let finishing = 9 + epilogue_instructions(problem.kernel);
    let ends = blocks
        * problem.at_rates(|rates| finishing * accumulators / rates.lane_instructions)
        + rounds * (2 * LATENCY);
    let partials = problem.batch() * problem.m() * problem.n() * &parts * 4 / problem.bandwidth();
    let meeting = parts.at_least(2) * (partials + LAUNCH);
    let (work, waiting) = (steps * step * penalty, ends + meeting + launches * LAUNCH);
    Resources { bytes: bytes + problem.result_bytes(), work, waiting }
        .nanoseconds(problem, Model::Tiled)
}
