//! The ring of stages through which one warp copies the weights ahead of those that multiply.

use super::across::Across;
use super::banks::{BANKS_BYTES, SECTOR_BYTES, pitch_for};
use super::layout::Layout;
use super::operands::{COPY_GRAIN, Operands, TILE_ROWS};
use super::product::quad_and_lane;
use super::shape::Shape;
use super::share::Share;
use crate::decode::{Decoder, Lines, Matrix, Region};
use crate::index::{Index, gcd};
use crate::lower::launch::Launch;
use gemmc_ir::{Alu, Builder, HopperOp, Op, Space, Special, Value, Var};

/// Enough to keep memory nearly busy when nothing else is reading it.
const EARLY_BYTES_IN_FLIGHT: u32 = 20 * 1024;

/// What the start of every span of every line is a multiple of, up to a copy's grain.
fn alignment(it: &Operands, shape: &Shape, lines: Lines) -> u32 {
    match it.weights[0].dense_elem() {
        Some(_) => COPY_GRAIN,
        None => gcd(lines.bytes(shape.grain(it)).unwrap_or(1).into(), COPY_GRAIN.into()) as u32,
    }
}

/// A staged line whose first byte would be at `base`.
pub fn line_region(it: &Operands, shape: &Shape, lines: Lines, base: Value) -> Region {
    Region { may_overread: true, ..Region::shared_line(base, alignment(it, shape, lines)) }
}

/// One buffer's share of a stage.
#[derive(Clone, Copy)]
struct Part {
    buffer: usize,
    lines: Lines,
    start: u32,
    pitch: u32,
    /// Bytes of a line that all warps take in one step.
    chunk_bytes: u32,
    /// A line may start anywhere in a grain, and lies at the same place in one here.
    has_phase: bool,
    /// The bits of a line's offset, above its phase, that its place here has too.
    skew_mask: u32,
}

/// How a stage holds 16 rows of one chunk: a span for each warp.
#[derive(Clone)]
pub struct Stage {
    parts: Vec<Part>,
    /// With where each starts.
    boxes: Vec<(Across, u32)>,
    pub bytes: u32,
}

impl Stage {
    pub fn new(it: &Operands, shape: &Shape, pitch_residue: u32) -> Option<Stage> {
        let mut stage = Stage { parts: Vec::new(), boxes: Vec::new(), bytes: 0 };
        for (buffer, lines) in it.staged_lines() {
            let chunk_bytes = lines.bytes(shape.span)?.checked_mul(shape.warps)?;
            let has_phase = alignment(it, shape, lines) < COPY_GRAIN;
            let keeps_sector =
                has_phase && lines.rows == 1 && pitch_residue.is_multiple_of(SECTOR_BYTES);
            let skew_mask = if keeps_sector { SECTOR_BYTES - COPY_GRAIN } else { 0 };
            // Room for the phase, and for what the decoder reads past a misaligned run.
            let room = skew_mask + if has_phase { 2 * COPY_GRAIN } else { 0 };
            let pitch = pitch_for(chunk_bytes + room, pitch_residue);
            stage.parts.push(Part {
                buffer,
                lines,
                start: stage.bytes,
                pitch,
                chunk_bytes,
                has_phase,
                skew_mask,
            });
            stage.bytes += (TILE_ROWS / lines.rows * pitch).next_multiple_of(BANKS_BYTES);
        }
        for &across in &it.across {
            stage.boxes.push((across, stage.bytes));
            stage.bytes += across.box_bytes(shape.chunk_depth()).next_multiple_of(BANKS_BYTES);
        }
        Some(stage)
    }
}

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

    /// The first lap is filled while earlier launches still run. Keeping few bytes in flight lets
    /// their reads go first, and leaves ours for the gap between them, when memory would be idle.
    fn give_way(&self, filled: Value) {
        let b = &self.share.launch.b;
        if self.share.operands.can_fetch_early() {
            let in_flight = (EARLY_BYTES_IN_FLIGHT / self.stage.bytes).max(1);
            b.when(b.and(b.le(b.word(in_flight), filled), b.lt(filled, self.stages)), || {
                let full = b.add(b.shl(b.sub(filled, in_flight), 4), self.barriers);
                hopper(b, HopperOp::BarrierWait, &[full, b.word(0)]);
            });
        }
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

    /// Has `decoder` read one of a lane's two rows from the stage that holds a tile of a chunk.
    pub fn aim(
        &self,
        decoder: &mut Decoder,
        matrix: &Matrix,
        row: usize,
        (stage, tile, chunk): (Value, Value, Value),
    ) {
        let (share, b) = (self.share, &self.share.launch.b);
        for (across, start) in &self.stage.boxes {
            let region = across.region(share, (tile, chunk), b.add(stage, *start));
            decoder.set_region(across.buffer, region);
        }
        for part in &self.stage.parts {
            let passed = b.mul(chunk, part.chunk_bytes);
            let phase = |row: Value| {
                let line = matrix.line_offset(part.buffer, &share.row_point(&Index::of(row)));
                let mask = part.skew_mask | if part.has_phase { COPY_GRAIN - 1 } else { 0 };
                b.and(b.add(b.alu(Alu::Narrow, &[line]), passed), mask)
            };
            let line = if part.lines.rows == 1 {
                // Rows that are a tile apart have the same phase, so none of this is redone for each.
                let start = |within: Value| {
                    let row = b.add(share.first_row(b.word(0)), within);
                    b.add(b.mul(within, part.pitch), phase(row))
                };
                let last = b.sub(share.rows, 1);
                let is_last = b.eq(tile, b.div(last, TILE_ROWS));
                let limit = b.select(is_last, start(b.rem(last, TILE_ROWS)), u32::MAX);
                let (quad, below) = (quad_and_lane(b).0, 8 * row as u32);
                // Rows eight apart often lie alike too, and then one register serves both.
                let step = 8 * alignment(share.operands, share.shape, part.lines);
                let own = match step.is_multiple_of(part.skew_mask + COPY_GRAIN) {
                    true => b.add(b.pinned(start(quad)), below * part.pitch),
                    false => start(b.add(quad, below)),
                };
                b.min(own, limit)
            } else {
                phase(share.first_row(tile))
            };
            let base = b.sum(stage, [b.sub(b.word(part.start), passed), line]);
            decoder.set_region(
                part.buffer,
                line_region(share.operands, share.shape, part.lines, base),
            );
        }
    }
}

fn hopper(b: &Builder, op: HopperOp, args: &[Value]) {
    b.effect(Op::Hopper(op), args);
}
