//! The ring of stages through which one warp copies the weights ahead of those that multiply.

use super::layout::Layout;
use super::operands::{COPY_GRAIN, TILE_ROWS};
use super::shape::Shape;
use super::share::Share;
use super::stage::{Part, Stage};
use crate::decode::Matrix;
use crate::index::Index;
use crate::lower::launch::Launch;
use gemmc_ir::{Alu, Builder, HopperOp, Op, Space, Special, Value, Var};

/// Enough to keep memory nearly busy when nothing else is reading it.
const EARLY_BYTES_IN_FLIGHT: u32 = 20 * 1024;
const LATE_STAGES_IN_FLIGHT: u32 = 3;

pub struct Ring<'a> {
    share: &'a Share<'a>,
    stage: &'a Stage,
    start: Value,
    stages: Value,
    /// For each stage, a barrier that says it is full and then one that says it is empty.
    barriers: u32,
    position: Var,
    parity: Var,
}

impl<'a> Ring<'a> {
    pub const BARRIER_BYTES: u32 = 16 * Shape::MOST_STAGES;

    /// Sets up the barriers, and gives their place. A barrier of the block must follow.
    pub fn initialise(launch: &Launch, shape: &Shape, layout: &Layout) -> u32 {
        let (b, stages) = (&launch.b, launch.word(&layout.stages));
        let barriers = b.allocate_shared(Ring::BARRIER_BYTES, 16);
        b.when(b.eq(b.special(Special::ThreadIndex), 0), || {
            b.for_range(barriers, b.add(b.shl(stages, 4), barriers), 16, |full| {
                hopper(b, HopperOp::BarrierInit, &[full, b.word(1)]);
                hopper(b, HopperOp::BarrierInit, &[b.add(full, 8), b.word(32 * shape.warps)]);
            });
            hopper(b, HopperOp::FenceBarrierInit, &[]);
        });
        barriers
    }

    pub fn new(share: &'a Share<'a>, arena: u32, barriers: u32) -> Ring<'a> {
        let (launch, layout, b) = (share.launch, share.layout, &share.launch.b);
        let (start, stages) =
            (launch.word(&layout.ring_start + arena), launch.word(&layout.stages));
        let (position, parity) = (b.var(b.word(0)), b.var(b.word(0)));
        Ring { share, stage: &layout.stage, start, stages, barriers, position, parity }
    }

    /// The next stage's offset, its `full` barrier, and the parity of this lap.
    fn advance(&self) -> (Value, Value, Value) {
        let b = &self.share.launch.b;
        let (position, parity) = (b.get(self.position), b.get(self.parity));
        let next = b.add(position, 1);
        let wraps = b.eq(next, self.stages);
        b.set(self.position, b.select(wraps, b.word(0), next));
        b.set(self.parity, b.select(wraps, b.xor(parity, 1), parity));
        let offset = b.add(b.mul(position, self.stage.bytes), self.start);
        (offset, b.add(b.shl(position, 4), self.barriers), parity)
    }

    /// The whole work of the warp that copies.
    pub fn produce(&self, weights: &[Matrix]) {
        let (share, b) = (self.share, &self.share.launch.b);
        b.when(b.eq(b.special(Special::LaneIndex), 0), || {
            let filled = b.var(b.word(0));
            share.for_each_panel(|panel| {
                share.for_each_chunk(|chunk| {
                    b.for_range(panel.first, panel.end, 1, |tile| {
                        for matrix in weights {
                            self.give_way(b.get(filled));
                            self.fill(matrix, tile, chunk);
                            b.set(filled, b.add(b.get(filled), 1));
                        }
                    });
                });
            });
        });
    }

    /// Keeps few bytes in flight on the first lap. If earlier launches still run, that lets their
    /// reads go first, and leaves ours for the gap between them, when memory would be idle.
    /// Otherwise it has the first stages arrive sooner.
    fn give_way(&self, filled: Value) {
        let (b, operands) = (&self.share.launch.b, self.share.operands);
        let in_flight = match operands.can_fetch_early() {
            true => (EARLY_BYTES_IN_FLIGHT / self.stage.bytes).max(1),
            false if operands.is_grouped => return,
            false => LATE_STAGES_IN_FLIGHT,
        };
        b.when(b.and(b.le(b.word(in_flight), filled), b.lt(filled, self.stages)), || {
            let full = b.add(b.shl(b.sub(filled, in_flight), 4), self.barriers);
            hopper(b, HopperOp::BarrierWait, &[full, b.word(0)]);
        });
    }

    fn fill(&self, matrix: &Matrix, tile: Value, chunk: Value) {
        let (share, b) = (self.share, &self.share.launch.b);
        let line_rows = share.operands.line_rows;
        let (stage, full, parity) = self.advance();
        let first = Index::of(b.div(share.first_row(tile), line_rows)) * line_rows;
        let lines = b.div(b.add(b.min(share.rows_from(tile), TILE_ROWS), line_rows - 1), line_rows);
        hopper(b, HopperOp::BarrierWait, &[b.add(full, 8), b.xor(parity, 1)]);
        let mut boxed_bytes = 0;
        for (across, start) in &self.stage.boxes {
            across.copy(share, matrix, (tile, chunk), (b.add(stage, *start), full));
            boxed_bytes += across.box_bytes(share.shape.chunk_depth());
        }
        let copies = self.stage.parts.iter().map(|part| {
            let from = matrix.line_offset(part.buffer, &share.row_point(&first));
            self.copy_lines(matrix, part, (from, lines, chunk), (stage, full))
        });
        let total = b.sum(b.word(boxed_bytes), copies);
        hopper(b, HopperOp::BarrierArriveExpect, &[full, total]);
    }

    /// Starts the copies of one chunk of some lines, and gives their bytes.
    fn copy_lines(
        &self,
        matrix: &Matrix,
        part: &Part,
        (first, lines, chunk): (Value, Value, Value),
        (stage, full): (Value, Value),
    ) -> Value {
        let (share, b) = (self.share, &self.share.launch.b);
        let Space::Buffer(buffer) = matrix.regions[part.buffer].space else { return b.word(0) };
        let copy = HopperOp::BulkCopy { buffer, streamed: share.operands.can_fetch_early() };
        let start =
            |row: u32| matrix.line_offset(part.buffer, &share.row_point(&Index::constant(row)));
        let stride = b.sub(start(part.lines.rows), start(0));
        let passed = b.mul(chunk, part.chunk_bytes);
        let line_bytes =
            matrix.source.line_bytes(&part.lines, share.operands.problem.kernel.summed);
        let bytes = b.min(b.sub(share.launch.word(&line_bytes), passed), part.chunk_bytes);
        // Lines with a phase are counted in words from a whole grain, which is cheaper to round.
        let slack = if part.has_phase { COPY_GRAIN - 1 } else { 0 };
        let narrow = |wide: Value| b.alu(Alu::Narrow, &[wide]);
        let first = b.add(first, b.widen(passed));
        // The skews are those of the first tile's rows, so that all tiles are read alike.
        let model = Index::of(share.first_row(b.word(0)));
        let model = narrow(matrix.line_offset(part.buffer, &share.row_point(&model)));
        let phase = b.or(b.and(narrow(first), slack), b.and(b.add(model, passed), part.skew_mask));
        let origin = b.sub(first, b.widen(phase));
        let (from, stride) = if part.has_phase { (phase, narrow(stride)) } else { (first, stride) };
        let (from, to) = (b.var(from), b.var(b.add(stage, part.start)));
        let (left, total) = (b.var(lines), b.var(b.word(0)));
        let copy_lines = |count: u32, is_exact: bool| {
            let (mut line, mut place) = (b.get(from), b.get(to));
            let phase = if is_exact && part.has_phase { b.and(line, slack) } else { b.word(slack) };
            let length = b.and(b.add(b.add(bytes, slack), phase), !slack);
            for _ in 0..count {
                let rounded = || b.add(origin, b.widen(b.and(line, !slack)));
                let start = if part.has_phase { rounded() } else { line };
                let skew = if part.has_phase { b.and(line, part.skew_mask) } else { b.word(0) };
                hopper(b, copy.clone(), &[b.add(place, skew), start, length, full]);
                (line, place) = (b.add(line, stride), b.add(place, part.pitch));
            }
            b.set(from, line);
            b.set(to, place);
            b.set(total, b.add(b.get(total), b.mul(length, count)));
            b.set(left, b.sub(b.get(left), count));
        };
        if part.lines.rows == 1 {
            // This thread takes its issue slots from warps that multiply. So most copies have the
            // length that suits any phase, and only the last, which may end the buffer, its own.
            let (unrolled, least) = match part.has_phase {
                true => (5, line_bytes.at_least(COPY_GRAIN).select(6, TILE_ROWS + 1)),
                false => (4, 4.into()),
            };
            let while_left = |least: Value| move || (b.le(least, b.get(left)), ());
            b.repeat_while(while_left(share.launch.word(least)), |()| copy_lines(unrolled, false));
            b.repeat_while(while_left(b.word(1)), |()| copy_lines(1, true));
        } else {
            copy_lines(1, true);
        }
        if part.has_phase { b.get(total) } else { b.mul(bytes, lines) }
    }

    /// Runs `work` on the offset of the next stage once it is full, and then frees it.
    pub fn take(&self, work: impl FnOnce(Value)) {
        let b = &self.share.launch.b;
        let (stage, full, parity) = self.advance();
        hopper(b, HopperOp::BarrierWait, &[full, parity]);
        work(stage);
        // Each lane arrives for itself, or compute-sanitizer does not see its reads as ordered.
        hopper(b, HopperOp::BarrierArrive, &[b.add(full, 8)]);
    }
}

fn hopper(b: &Builder, op: HopperOp, args: &[Value]) {
    b.effect(Op::Hopper(op), args);
}
