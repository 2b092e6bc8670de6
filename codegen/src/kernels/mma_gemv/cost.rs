//! The resources that a variant takes.

use gemmc_bundle::Formula;

use super::plan::Plan;
use crate::cost::{Model, Resources};
use crate::lower::problem::{dim, sm_count};
use crate::tile::mma::skinny::operands::{SkinnyOperands, TILE_ROWS};
use crate::tile::mma::skinny::shape::{SkinnyTiling, TILE_TOKENS};
use crate::tile::scheduler::routing::{chosen, experts};
use crate::tile::thread::WARP_SIZE;

/// What a general part takes for each element of a thread.
const GENERAL_TURN: u32 = 900;
/// From the end of the launch before to the last store, and what waiting for the first weights adds.
const LAUNCH: u32 = 800;
const LATE_FETCH: u32 = 1700;
/// To take in a k-tile's activations, and to start and finish a tile. A group's tiles take longer.
const CHUNK: u32 = 360;
const TILE: u32 = 230;
const GROUPED_TILE: u32 = 550;

/// Reading and multiplying overlap, and a launch adds a fixed wait.
pub fn nanoseconds(it: &SkinnyOperands, shape: &SkinnyTiling, plan: &Plan) -> Formula {
    let groups =
        if it.is_grouped { likely_groups(it, shape) } else { plan.ranges.token_groups.clone() };
    let (bytes, work) = (reading(it, plan, &groups), multiplying(it, shape, plan, &groups));
    let grouping = (it.problem.m() * 3 + 1500) * u32::from(it.is_grouped);
    let waiting = grouping
        + LAUNCH
        + LATE_FETCH * u32::from(!it.can_fetch_early())
        + 50 * u32::from(shape.ragged);
    let results = it.problem.n().ceil_div(&plan.ranges.parts) * it.problem.m().min(shape.tokens);
    let turns = results.ceil_div(WARP_SIZE * shape.warps) * u32::from(it.problem.after.is_some());
    let taken_in = (turns + u32::from(it.problem.before.is_some())) * GENERAL_TURN;
    Resources { bytes, work, waiting: waiting + taken_in }.nanoseconds(&it.problem, Model::Stream)
}

/// With ids spread evenly: one for each matrix that is chosen, or more where the rows crowd them.
fn likely_groups(it: &SkinnyOperands, shape: &SkinnyTiling) -> Formula {
    let (rows, matrices) = (it.problem.m(), dim(experts(&it.problem)));
    (&rows / shape.tokens + &matrices * 3 / 8).max(chosen(&rows, &matrices)).min(rows)
}

fn reading(it: &SkinnyOperands, plan: &Plan, groups: &Formula) -> Formula {
    let (problem, first) = (&it.problem, &it.weights[0]);
    let buffers = (0..first.buffers.len()).map(|buffer| first.matrix_bytes(buffer));
    let matrix = match first.dense_elem() {
        Some(elem) => problem.n() * problem.k() * elem.bytes(),
        None => buffers.fold(Formula::Const(0), |sum, bytes| sum + bytes),
    };
    // Groups of tokens that share their weights find about half of them in the cache.
    let halves = if it.is_grouped { groups * 2 } else { groups + 1 };
    let bytes = matrix * it.weights.len() as u32 * problem.batch() * halves / 2;
    bytes * if plan.is_staged() { 2 } else { 3 } / 2
}

fn multiplying(
    it: &SkinnyOperands,
    shape: &SkinnyTiling,
    plan: &Plan,
    groups: &Formula,
) -> Formula {
    let problem = &it.problem;
    let rows = problem.n().ceil_div(&plan.ranges.parts);
    let (tiles, eighths) = match it.is_grouped {
        // The blocks share all the groups' tiles about evenly.
        true => {
            let all = problem.n().ceil_div(TILE_ROWS) * problem.batch() * groups;
            let blocks = shape.blocks_per_sm(it);
            (all.ceil_div(sm_count() * blocks), Formula::from(7 * blocks + 1))
        }
        // Two blocks on an SM hide a little of each other's waits.
        false => (
            rows.ceil_div(TILE_ROWS),
            ((problem.batch() * groups * &plan.ranges.parts).ceil_div(sm_count())
                * if shape.blocks_per_sm(it) > 1 { 7 } else { 8 })
            .max(8),
        ),
    };
    let spans = problem.k().ceil_div(shape.span);
    // Warps are left over where the last k-tile's spans do not divide them.
    let last = &spans % shape.warps;
    let in_last = tiles.ceil_div(Formula::from(shape.warps) / last.max(1)) * last.min(1);
    let turns = match it.weights[0].ids {
        Some(_) => (&tiles * it.weights.len() as u32 * &spans).ceil_div(shape.warps),
        None => (&tiles * (&spans / shape.warps) + in_last) * it.weights.len() as u32,
    };
    // The pipes of logic and of arithmetic overlap more than a trial counts on.
    let instructions = plan.cycles * 7 / 10 * shape.warps.next_multiple_of(4) * WARP_SIZE;
    let fmas = TILE_ROWS * TILE_TOKENS * shape.token_tiles() * shape.chunk_depth();
    let turn = problem.at_rates(|rates| {
        let lanes = instructions / rates.lane_instructions;
        // Where the tensor core is slow, even one tile of tokens keeps it busy.
        lanes.max(lanes / 2 + fmas / rates.matrix_fmas)
    });
    let chunks = spans.ceil_div(shape.warps) * tiles.ceil_div(&plan.pass_tiles);
    let chunk = match it.quantized {
        Some(_) => (400 + 200 * shape.tokens) * shape.span / 256,
        None => CHUNK + 6 * shape.tokens,
    };
    let ends = &tiles * if it.is_grouped { GROUPED_TILE } else { TILE } * it.weights.len() as u32;
    // A last tile that ends in its upper half is a third shorter.
    let has_half = ((rows - 1) % TILE_ROWS).at_most(TILE_ROWS / 2 - 1)
        * u32::from(shape.skips_half_tiles(it) && !it.is_grouped);
    let thirds = (tiles * 3).max(1);
    let products = turns * turn * (&thirds - has_half) / thirds;
    // Where each id gets only a block or two, a product takes longer than its turns add up to.
    let has_ids = it.weights[0].ids.is_some() && !it.is_grouped;
    let in_waves = problem.batch().at_least(sm_count() / 2) * u32::from(has_ids);
    (products + chunks * chunk + ends) * eighths * (in_waves + 2) / 16
}
