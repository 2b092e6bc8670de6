//! Scales whose lines run along N. A stage's share of them is a small box, which one tensor copy
//! brings. Read where they lie, each would hold a warp up for a whole trip to the cache.

use super::operands::{COPY_GRAIN, TILE_ROWS};
use super::share::Share;
use crate::decode::{Lines, Matrix, Region};
use crate::index::MAX_EXTENT;
use crate::lower::problem::{Problem, dim};
use crate::lower::source::Source;
use gemmc_bundle::{Check, Formula, TensorMap};
use gemmc_ir::{Alu, HopperOp, Op, Space, Value};

/// A box has at most 256 lines, and a chunk is under 4096 deep.
const LEAST_LINE_DEPTH: u32 = 16;
const MOST_TILE_BYTES: u32 = 128;

#[derive(Clone, Copy)]
pub struct Across {
    pub buffer: usize,
    /// With the axes exchanged: its `rows` count along K, and its units along N.
    lines: Lines,
}

impl Across {
    pub fn new(source: &Source, buffer: usize) -> Option<Across> {
        let lines = source.analysis.lines_across(buffer)?;
        let is_small = lines.bytes(TILE_ROWS)? <= MOST_TILE_BYTES;
        (is_small && lines.rows >= LEAST_LINE_DEPTH).then_some(Across { buffer, lines })
    }

    fn line_bits(&self, problem: &Problem) -> Formula {
        problem.n().ceil_div(self.lines.unit_depth) * self.lines.unit_bits
    }

    fn all_lines(&self, problem: &Problem, source: &Source) -> Formula {
        source.buffer_bytes(self.buffer) * 8 / self.line_bits(problem).max(1)
    }

    pub fn needs(&self, problem: &Problem, source: &Source) -> [Check; 2] {
        let bits = self.line_bits(problem);
        let holds = bits.is_multiple_of(8 * COPY_GRAIN)
            & bits.max(self.all_lines(problem, source)).at_most(MAX_EXTENT);
        let text = format!("the scales of {} lie in whole units of 16 bytes", source.name);
        [source.address_is_aligned(self.buffer, COPY_GRAIN), Check { holds, text }]
    }

    /// A tile may start anywhere in a grain.
    fn pitch(&self) -> u32 {
        self.lines.bytes(TILE_ROWS).unwrap_or(0).next_multiple_of(COPY_GRAIN) + COPY_GRAIN
    }

    /// The lines that a chunk of this depth may touch.
    fn count(&self, depth: u32) -> u32 {
        depth.div_ceil(self.lines.rows) + u32::from(!depth.is_multiple_of(self.lines.rows))
    }

    pub fn box_bytes(&self, depth: u32) -> u32 {
        self.count(depth) * self.pitch()
    }

    /// The first line of a box, and its first byte in each.
    fn corner(&self, share: &Share, tile: Value, chunk: Value) -> [Value; 2] {
        let b = &share.launch.b;
        let unit = b.div(share.first_row(tile), self.lines.unit_depth);
        let byte = b.and(b.div(b.mul(unit, self.lines.unit_bits), 8), !(COPY_GRAIN - 1));
        [b.div(b.mul(chunk, share.shape.chunk_depth()), self.lines.rows), byte]
    }

    /// Starts the copy of a box to `place`, which counts towards the barrier `full`.
    pub fn copy(
        &self,
        share: &Share,
        matrix: &Matrix,
        (tile, chunk): (Value, Value),
        (place, full): (Value, Value),
    ) {
        let (launch, b, problem) = (share.launch, &share.launch.b, &share.operands.problem);
        let (source, line_bytes) = (&matrix.source, self.line_bits(problem) / 8);
        let home = &source.buffers[self.buffer];
        let map = launch.tensor_map(TensorMap {
            base: home.arg.clone(),
            offset: home.offset.clone(),
            elem_bytes: 4,
            extents: vec![(&line_bytes / 4).max(1), self.all_lines(problem, source).max(1)],
            strides: vec![line_bytes.max(COPY_GRAIN)],
            tile: vec![self.pitch() / 4, self.count(share.shape.chunk_depth())],
            swizzle_bytes: 0,
        });
        let in_matrix = launch.word(dim(problem.kernel.summed).ceil_div(self.lines.rows));
        let before = b.alu(Alu::Narrow, &[matrix.position_in_stack(&share.batch)]);
        let [line, byte] = self.corner(share, tile, chunk);
        let args = [place, full, b.div(byte, 4), b.add(b.mul(before, in_matrix), line)];
        b.effect(
            Op::Hopper(HopperOp::TensorLoad { map, multicast: false, streamed: false }),
            &args,
        );
    }

    /// The whole buffer, as it would lie around the box at `place`.
    pub fn region(&self, share: &Share, (tile, chunk): (Value, Value), place: Value) -> Region {
        let (b, [line, byte]) = (&share.launch.b, self.corner(share, tile, chunk));
        let base = b.sub(place, b.add(b.mul(line, self.pitch()), byte));
        Region { line_pitch: Some(self.pitch()), ..Region::whole(Space::Shared, base, COPY_GRAIN) }
    }
}
