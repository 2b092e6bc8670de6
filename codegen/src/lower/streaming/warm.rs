//! What the warps that multiply bring into L2 while they wait for the previous launch.

use super::operands::TILE_ROWS;
use super::share::Share;
use crate::decode::{Lines, Matrix};
use crate::index::Index;
use gemmc_ir::{HopperOp, Op, Space, Special, Value};

const CACHE_LINE_BYTES: u32 = 128;
/// A small part of the cache.
const MOST_SCALE_BYTES: u32 = 4 << 20;
/// A turn this short leaves a block waiting for memory.
const LIGHT_TURN_CYCLES: u32 = 220;

pub fn warm(share: &Share, matrix: &Matrix) {
    for (buffer, holds_codes) in matrix.source.analysis.code_buffers().into_iter().enumerate() {
        match share.operands.staged[buffer] {
            Some(lines) => next_stages(share, matrix, buffer, lines),
            None if !holds_codes => scales(share, matrix, buffer),
            _ => {}
        }
    }
}

fn prefetch(share: &Share, matrix: &Matrix, buffer: usize, offset: Value) {
    if let Space::Buffer(buffer) = matrix.regions[buffer].space {
        share.launch.b.effect(Op::Hopper(HopperOp::Prefetch { buffer }), &[offset]);
    }
}

/// The block's slice of a buffer that is not staged. Such words are loaded only one step ahead,
/// which hides no more than the cache's latency.
fn scales(share: &Share, matrix: &Matrix, buffer: usize) {
    let (b, blocks) = (&share.launch.b, share.launch.blocks());
    let first =
        b.add(b.mul(b.special(Special::ThreadIndex), blocks), b.special(Special::BlockIndex));
    let count = matrix.source.matrix_bytes(buffer).min(MOST_SCALE_BYTES) / CACHE_LINE_BYTES;
    b.for_range(first, share.launch.word(count), b.mul(blocks, 32 * share.shape.warps), |line| {
        let offset = b.widen(b.mul(line, CACHE_LINE_BYTES));
        prefetch(share, matrix, buffer, b.add(matrix.regions[buffer].base, offset));
    });
}

/// The stages that come after the ring's first lap.
fn next_stages(share: &Share, matrix: &Matrix, buffer: usize, lines: Lines) {
    let (launch, b) = (share.launch, &share.launch.b);
    let chunk_bytes = lines.bytes(share.shape.span).unwrap_or(1) * share.shape.warps;
    let line_bytes = launch.word(matrix.source.line_bytes(&lines, launch.problem.kernel.summed));
    let per_line = chunk_bytes.div_ceil(CACHE_LINE_BYTES);
    let per_stage = per_line * TILE_ROWS / lines.rows;
    let tiles = b.max(b.min(share.tiles(), launch.word(&share.layout.panel_tiles)), 1);
    let thread = b.special(Special::ThreadIndex);
    // These reads compete with the first ones of the launch before, which then starts later.
    let stages =
        if share.shape.tokens <= 2 || share.layout.cycles <= LIGHT_TURN_CYCLES { 2 } else { 1 };
    b.for_range(thread, per_stage * stages, 32 * share.shape.warps, |job| {
        let stage = b.add(b.div(job, per_stage), launch.word(&share.layout.stages));
        let (chunk, tile) = (b.div(stage, tiles), b.rem(stage, tiles));
        let row = b.mul(b.div(b.rem(job, per_stage), per_line), lines.rows);
        let along = b.add(b.mul(chunk, chunk_bytes), b.mul(b.rem(job, per_line), CACHE_LINE_BYTES));
        b.when(b.and(b.lt(along, line_bytes), b.lt(row, share.rows_from(tile))), || {
            let row = share.row_point(&Index::of(b.add(share.first_row(tile), row)));
            prefetch(
                share,
                matrix,
                buffer,
                b.add(matrix.line_offset(buffer, &row), b.widen(along)),
            );
        });
    });
}
