//! Where a stage of the ring holds each buffer of the weights, and where a lane finds its rows.

use super::across::Across;
use super::banks::{BANKS_BYTES, SECTOR_BYTES, pitch_for};
use super::deal::quad_and_lane;
use super::operands::{COPY_GRAIN, Operands, TILE_ROWS};
use super::shape::Shape;
use super::share::Share;
use crate::decode::{Decoder, Lines, Matrix, Region};
use crate::index::{Index, gcd};
use gemmc_ir::{Alu, Value};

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
pub struct Part {
    pub buffer: usize,
    pub lines: Lines,
    pub start: u32,
    pub pitch: u32,
    /// Bytes of a line that all warps take in one step.
    pub chunk_bytes: u32,
    /// A line may start anywhere in a grain, and lies at the same place in one here.
    pub has_phase: bool,
    /// The bits of a line's offset, above its phase, that its place here has too.
    pub skew_mask: u32,
}

/// How a stage holds 16 rows of one chunk: a span for each warp.
#[derive(Clone)]
pub struct Stage {
    pub parts: Vec<Part>,
    /// With where each starts.
    pub boxes: Vec<(Across, u32)>,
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

    /// Has `decoder` read one of a lane's two rows from the stage that holds a tile of a chunk.
    pub fn aim(
        &self,
        share: &Share,
        decoder: &mut Decoder,
        matrix: &Matrix,
        row: usize,
        (stage, tile, chunk): (Value, Value, Value),
    ) {
        let b = &share.launch.b;
        for (across, start) in &self.boxes {
            let region = across.region(share, (tile, chunk), b.add(stage, *start));
            decoder.set_region(across.buffer, region);
        }
        for part in &self.parts {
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
