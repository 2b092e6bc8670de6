//! The resources that a variant takes, as measured on an H100 under CUDA and Vulkan together.

use gemmc_bundle::Formula;
use gemmc_ir::Half;

use super::kernel::Block;
use crate::arch::Rates;
use crate::cost::{Model, Resources};
use crate::decode::{Matrix, Packing, Unpacking, instructions_per_weight};
use crate::lower::problem::{dim, sm_count};
use crate::lower::source::Source;
use crate::tile::mma::simt::shape::{SimtPlan, Tier, quantizes_in_teams};
use crate::tile::scheduler::split_k::COUNTERS;

const LAUNCH: u32 = 2000;
const QUANTIZING_LAUNCH: u32 = 2000;
/// What a launch gains where it starts before the one before has ended.
const HEAD_START: u32 = 640;
/// What a wave of blocks waits for in each step, and takes to start and end.
const STEP_LATENCY: u32 = 400;
const WAVE: u32 = 500;
/// What a step waits for at least, where that goes with its instructions.
const LEAST_LATENCY: u32 = 130;
/// The threads for which an SM issues an instruction in one clock.
const SM_LANES: u32 = 128;

/// For each byte of a table that a block copies, where constants are read lane by lane.
const TABLE_INSTRUCTIONS: u32 = 20;

/// What a split variant takes to add up its parts of K.
const MEETING: u32 = 3500;
const MOST_PARTS: u32 = 16;
const LEAST_SAVED_STEPS: u32 = 4;

/// Blocks run in waves, and each step waits for memory and then for its SM's instructions.
/// That overlaps with the transfer of the weights, but not wholly.
pub fn estimate(plan: &SimtPlan, block: &Block) -> Formula {
    let (problem, shape) = (plan.problem, plan.shape);
    let bytes =
        problem.dots.iter().fold(Formula::Const(0), |sum, [_, weights]| match weights.ids {
            Some(_) => sum + weights.bytes() / dim(weights.dims[0]) * problem.batch(),
            None => sum + weights.bytes(),
        });
    // Further tiles of tokens find the weights in a cache, and a split variant's less often.
    let reuse = if shape.split { 2 } else { 4 };
    let bytes = bytes * (problem.m().ceil_div(shape.tokens) + (reuse - 1)) / reuse;

    let parts = parts(plan, block);
    let share = (block.grid.tiles() * &parts).ceil_div(sm_count());
    let waves = share.ceil_div(blocks_per_sm(plan, block));
    let [instructions, products] = step_work(plan, block);
    let lanes = |rates: &Rates| instructions / rates.lane_instructions;
    let tuning = &problem.arch.tuning;
    // The steps of `dot4` are short, and wait for their tokens to be quantized.
    let latency = match tuning.serial_steps && shape.tier != Tier::Dot4 {
        true => problem
            .at_rates(|it| (lanes(it) * SM_LANES / shape.threads() * 3 / 4).max(LEAST_LATENCY)),
        false => STEP_LATENCY.into(),
    };
    let step =
        &waves * latency + &share * problem.at_rates(|it| lanes(it) + products / it.matrix_fmas);
    let tables: u32 = problem.dots.iter().map(|[_, w]| Matrix::codebook_bytes(w)).sum();
    let copying = u32::from(tuning.serial_constants) * tables * TABLE_INSTRUCTIONS;
    let ends = waves * WAVE + share * problem.at_rates(|it| copying / it.lane_instructions);
    let steps = problem.k().ceil_div(shape.step_depth()).ceil_div(&parts) * step + ends;
    let launches = LAUNCH + if shape.prepared { QUANTIZING_LAUNCH } else { 0 };
    let head_start = HEAD_START * u32::from(problem.arch.has.dependent_launch);
    // Weights cannot be asked for until their ids have arrived.
    let ids = STEP_LATENCY * u32::from(problem.dots.iter().any(|[_, it]| it.ids.is_some()));
    let waiting = parts.at_least(2) * MEETING + launches + ids - head_start;
    Resources { bytes, work: steps, waiting }.nanoseconds(problem, Model::Gemv)
}

/// The parts of K that fill the device, if they save more than adding them up takes.
pub fn parts(plan: &SimtPlan, block: &Block) -> Formula {
    if !plan.shape.split {
        return Formula::Const(1);
    }
    let steps = plan.problem.k().ceil_div(plan.shape.step_depth());
    let room = (sm_count() * blocks_per_sm(plan, block).min(2)).min(COUNTERS);
    let parts = (room / block.grid.tiles().max(1)).min(&steps).min(MOST_PARTS).max(1);
    (&steps - steps.ceil_div(&parts)).at_least(LEAST_SAVED_STEPS).select(&parts, 1)
}

fn blocks_per_sm(plan: &SimtPlan, block: &Block) -> u32 {
    let (arch, shape) = (plan.problem.arch, plan.shape);
    let shared = arch.tuning.gemv_shared_bytes.unwrap_or(arch.max_shared_bytes);
    // What the registers allow.
    let threads = match (shape.tier, shape.rows) {
        (Tier::Matrix, 1) => 384,
        (Tier::Matrix, _) => 256,
        _ if shape.split && (plan.atom.is_none() || shape.rows * shape.tokens > 32) => 256,
        (Tier::Subgroups, _) if arch.tuning.checks_bounds && shape.tokens > 1 => 384,
        _ if shape.direct => 1024,
        _ => 512,
    };
    (shared / block.arena_bytes.max(1)).min(threads / shape.threads()).max(1)
}

/// The instructions of all lanes in one step of one block, and the tensor core's multiply-adds.
fn step_work(plan: &SimtPlan, block: &Block) -> [u32; 2] {
    let (problem, shape) = (plan.problem, plan.shape);
    let weights = shape.block_rows() * shape.step_depth();
    let unpacking = problem.dots.iter().map(|[_, w]| unpacking(plan, w)).sum::<f32>();
    let unpacking = (unpacking * weights as f32) as u32;
    let Some(atom) = plan.atom else {
        return [unpacking + multiplying(plan), 0];
    };
    let staging = 2 * (block.staged_bytes() + shape.tokens * shape.step_depth());
    let products = weights * shape.tokens.max(atom.tokens()) * problem.dots.len() as u32;
    [unpacking + staging, products]
}

/// The instructions that unpack one weight.
fn unpacking(plan: &SimtPlan, w: &Source) -> f32 {
    let count = |how| instructions_per_weight(plan.problem, w, how);
    let looks_up = f32::from(Matrix::codebook_bytes(w) > 0);
    match (plan.atom, plan.shape.tier) {
        (Some(atom), _) => count(Unpacking::Values(atom.half)) + 3.0 * looks_up,
        (_, Tier::Matrix) => 12.0 + 3.0 * looks_up,
        _ if w.dense_elem().is_some_and(|elem| elem.bits() >= 16) => 0.0,
        (_, Tier::Subgroups) if w.analysis.has_exact_codes(Half::F16) => {
            3.5 + count(Unpacking::Codes(Packing::Halves(Half::F16))) / 2.0 + looks_up
        }
        (_, tier) => [7.0, 4.0, 2.0, 2.0][tier as usize] + 3.0 * looks_up,
    }
}

/// The instructions of a step that bring in the tokens, and multiply by them without an atom.
fn multiplying(plan: &SimtPlan) -> u32 {
    let (dots, shape) = (&plan.problem.dots, plan.shape);
    let of_four = dots.len() as u32 * [9, 5, 3, 3, 0][shape.tier as usize] * shape.tokens;
    let weights = shape.block_rows() * of_four / 4;
    let per_token = match !shape.prepared && dots.iter().any(|[x, _]| x.is_quantized()) {
        // Each group of a direct variant loads the token for itself.
        true if shape.direct => 12 * shape.groups,
        true if quantizes_in_teams(plan.problem, shape.tier) => 18,
        true => 40,
        false if shape.direct => shape.groups,
        false => 4,
    };
    shape.step_depth() * (weights + shape.tokens * per_token)
}
