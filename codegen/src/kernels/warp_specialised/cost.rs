//! Estimates a variant's time in nanoseconds. The constants are fitted to an H100.

use gemmc_bundle::Formula;
use gemmc_ir::Half;

use super::plan::Plan;
use crate::decode::{Packing, Unpacking, instructions_per_weight};
use crate::lower::problem::{dim, processors};
use crate::lower::source::Source;
use crate::tile::epilogue::evaluate::{LOAD_INSTRUCTIONS, epilogue_instructions};
use crate::tile::feed::Feed;
use crate::tile::mma::warpgroup::tiling::SLAB;
use crate::tile::operand::tma::SLICE_BYTES;
use crate::tile::scheduler::persistent::Persistent;

/// For each column of one product instruction.
const COLUMN: f32 = 0.32;
/// For one instruction in each subgroup of a warpgroup, where the unit works beside them.
const INSTRUCTION: f32 = 1.3;
/// Bytes a nanosecond that a processor gets from L2, and that its shared memory moves.
const FETCH_RATE: f32 = 74.0;
const SHARED_RATE: f32 = 200.0;
const PREFETCHED_SHARED_RATE: f32 = 235.0;
/// From the end of the launch before to the first product, and what strips add to that.
const START: u32 = 1900;
const STRIPS_START: u32 = 1600;
/// What is gained at least by fetching the left panels, or the right ones, before that end.
const HEAD_START: [u32; 2] = [600, 200];

#[derive(Clone, Copy)]
pub struct Times {
    pub step: u32,
    /// To hand over one piece of a tile.
    pub handover: u32,
    /// To finish and store a tile.
    store: u32,
}

impl Times {
    pub fn of(design: &Plan) -> Times {
        let elements = design.layout.shape.rows() * design.layout.shape.columns;
        let per_thousand = if design.output.is_staged() { 20 } else { 110 };
        let spared = design
            .output
            .inputs
            .as_ref()
            .map_or(0, |inputs| inputs.count() * (LOAD_INSTRUCTIONS - 2));
        let per_thousand =
            per_thousand + 5 * (epilogue_instructions(design.layout.problem.kernel) - spared);
        Times {
            step: step(design) as u32,
            handover: 550 + design.layout.operands.dots.len() as u32 * elements / 11,
            store: 200 + elements * per_thousand / 1000,
        }
    }

    pub fn total(&self, design: &Plan, work: &Persistent) -> Formula {
        let (problem, shape) = (&design.layout.problem, &design.layout.shape);
        let mut busy = match shape.alternating {
            true => {
                // One warpgroup has no other to hide its waits behind.
                let alone = self.store * 7 / 3;
                work.load.max((&work.load + &work.waves * alone) / 2) + alone
            }
            false => &work.load + &work.waves * self.store,
        };
        if let Some(routing) = &design.layout.operands.routing {
            // With ids spread evenly, which leaves most experts a tile part empty.
            let filled =
                (problem.n() / shape.columns + dim(routing.experts) * 3 / 4).min(problem.n());
            let waves = (problem.m().ceil_div(shape.rows()) * problem.batch() * filled)
                .ceil_div(processors());
            busy = waves * (&work.steps * self.step + 2 * self.store);
        }
        let read = |source: &Source| match source.ids {
            Some(_) if shape.routed => {
                source.bytes() / dim(source.dims[0]) * dim(source.dims[0]).min(problem.n())
            }
            Some(_) => source.bytes() / dim(source.dims[0]) * problem.batch(),
            None => source.bytes(),
        };
        let rate = problem.arch.rates.memory_bytes * 15 / 16;
        let rights = design.layout.operands.rights.iter().map(|right| right.codes.bytes());
        let rights = rights.fold(Formula::Const(0), |sum, bytes| sum + bytes);
        let memory =
            design.layout.operands.lefts.iter().map(read).fold(rights.clone(), |a, b| a + b) / rate;
        let launches_before = design.layout.operands.scratch.before.len() as u32;
        let before = (rights * 2 / rate + START) * launches_before;
        let waits_for_strips = design.strip_ring.is_some() && shape.resident == 1;
        let start = START + if waits_for_strips { STRIPS_START } else { 0 };
        let start = start - design.early_side().map_or(0, |side| HEAD_START[side]);
        busy.max(&memory) + busy.min(memory) / 32 + before + start
    }
}

/// The slowest of the unit, with the decoding that it does not hide, L2, and shared memory.
fn step(design: &Plan) -> f32 {
    let (shape, operands) = (&design.layout.shape, &design.layout.operands);
    let slice_depth = SLICE_BYTES / operands.elem_bytes();
    let products =
        operands.dots.len() as u32 * shape.rows() / SLAB * design.layout.depth / slice_depth;
    let unpacking = match operands.feed {
        Feed::Halves(half) => Unpacking::Values(half),
        Feed::Rounded(_) => Unpacking::Values(Half::F16),
        Feed::HalfCodes => Unpacking::Codes(Packing::Halves(Half::F16)),
        _ => Unpacking::Codes(Packing::Bytes),
    };
    let per_weight = design.layout.strips().map(|strips| match (&strips.source, operands.feed) {
        (source, _) if source.dense_elem().is_some() => 1.0,
        (_, Feed::Raw(_)) => 0.5,
        (source, _) => instructions_per_weight(&design.layout.problem, source, unpacking) + 0.3,
    });
    let decoding = per_weight.fold(0.0, f32::max) * slice_depth as f32 / 2.0;
    let factors = design.layout.factors.iter().map(Vec::len).max().unwrap_or(0) as u32;
    let factors = if operands.offsets_depth.is_some() { 1 } else { factors };
    let draining =
        operands.drain.map_or(0, |depth| (1 + factors) * shape.columns / 2 * slice_depth / depth);
    // Scales of columns come with loads, and with a wait for every few products.
    let draining = if factors > 0 { draining + 16 } else { draining / 2 };
    let beside =
        (decoding + draining as f32) * INSTRUCTION * if shape.groups > 2 { 0.92 } else { 1.0 };
    let unit = shape.columns as f32 * COLUMN;
    let multiplying = products as f32 * (unit * unit + beside * beside).sqrt();

    let stages = design.layout.depth / design.layout.panel_depth;
    let scales = design.layout.factors.iter().flatten().map(|(tile, _)| tile.bytes());
    let copied: u32 = design.layout.panels().map(|(tile, ..)| tile.bytes()).chain(scales).sum();
    let written = copied * stages + design.strip_ring.map_or(0, |ring| ring.stage_bytes);
    let right_bytes: u32 =
        design.layout.rights.iter().map(|(panel, _)| panel.bytes() * stages).sum();
    // Neighbouring blocks ask for the same right panels together, which is almost a cluster.
    let is_asked_together = design.layout.has_wide_lefts() && shape.cluster == 1;
    let own = if is_asked_together { right_bytes * 5 / 8 } else { right_bytes / shape.cluster };
    let fetched = written - right_bytes + own;
    let left_lines = match design.strip_ring {
        Some(_) => 0,
        None if design.layout.has_wide_lefts() => 2 * SLAB,
        None => SLAB,
    };
    let read = products * (shape.columns + left_lines) * SLICE_BYTES;
    let alone = if shape.cluster > 1 { 1.0 } else { 1.015 };
    let shared_rate = if design.waits_on_latency() { PREFETCHED_SHARED_RATE } else { SHARED_RATE };
    alone * multiplying.max(fetched as f32 / FETCH_RATE).max((written + read) as f32 / shared_rate)
}
