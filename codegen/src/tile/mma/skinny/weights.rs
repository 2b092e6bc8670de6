//! The weights on their way to a warp: a stage holds 16 rows of one k-tile, which is a span for each
//! warp.

use gemmc_bundle::Check;
use gemmc_ir::{Alu, HopperOp, Value};

use super::multiply::{Share, SkinnyMma};
use super::operands::{SkinnyOperands, TILE_ROWS};
use super::shape::SkinnyTiling;
use crate::decode::{Decoder, Matrix, Region};
use crate::index::Index;
use crate::lower::source::Source;
use crate::tile::banks::{BANKS_BYTES, SECTOR_BYTES, pitch_for};
use crate::tile::operand::copy::PackedCopy;
use crate::tile::operand::packed::{BOX_ALIGN, CACHE_LINE_BYTES, COPY_BYTES, PackedTile};
use crate::tile::pipeline::PipelineState;
use crate::tile::thread::{WARP_SIZE, block_index, issue, lane_index, quad_and_lane, thread_index};

/// A small part of L2.
const MOST_SCALE_BYTES: u32 = 4 << 20;

/// The tiles of one `dot`'s weights. Every `dot` has the same, but for their strides.
#[derive(Clone)]
pub struct WeightStage {
    tiles: Vec<PackedTile>,
    pub bytes: u32,
    pub needs: Vec<Check>,
}

impl WeightStage {
    /// Its rows have a pitch of `residue`, modulo the width of the banks.
    pub fn new(
        it: &SkinnyOperands,
        source: &Source,
        shape: &SkinnyTiling,
        residue: u32,
    ) -> Option<WeightStage> {
        let (dims, mut end) = ([it.problem.columns[0], it.problem.kernel.summed], 0);
        let (size, grain) = ([TILE_ROWS, shape.chunk_depth()], [1, shape.grain(it)]);
        let (mut tiles, mut needs) = (Vec::new(), Vec::new());
        for (buffer, lines) in it.staged_lines() {
            lines.bytes(shape.span)?;
            let tile = PackedTile::new(source, (buffer, false, lines), dims, size, grain)?;
            let has_phase = tile.align < COPY_BYTES;
            let keeps_sector = has_phase && lines.rows == 1 && residue.is_multiple_of(SECTOR_BYTES);
            let skew_mask = if keeps_sector { SECTOR_BYTES - COPY_BYTES } else { 0 };
            // Room for the phase, and for what the decoder reads past a misaligned run.
            let room = skew_mask + if has_phase { 2 * COPY_BYTES } else { 0 };
            let pitch = pitch_for(tile.run_bytes + room, residue);
            let is_full = pitch == tile.run_bytes;
            tiles.push(
                PackedTile { pitch, skew_mask, may_overread: true, ..tile }
                    .placed(&mut end, BANKS_BYTES),
            );
            // A line's last run may be misaligned, and the word past it must not be the next stage's.
            if is_full && (pitch * tiles[tiles.len() - 1].lines).is_multiple_of(BANKS_BYTES) {
                end += BANKS_BYTES;
            }
        }
        for &(buffer, lines) in &it.mn_major {
            let tile = PackedTile::new(source, (buffer, true, lines), dims, size, grain)?;
            let text = format!("the scales of {} are under 2^31 rows and bytes", source.name);
            needs.push(Check { holds: tile.has_tensor_map(source), text });
            tiles.push(tile.placed(&mut end, BOX_ALIGN));
        }
        needs.extend(tiles.iter().flat_map(|tile| tile.needs.clone()));
        Some(WeightStage { tiles, bytes: end, needs })
    }

    /// Has `decoder` read the rows of a trial from these addresses.
    pub fn aim_anywhere(&self, decoder: &mut Decoder, row: usize, bases: [Value; 2]) {
        for tile in self.tiles.iter().filter(|tile| !tile.is_mn_major) {
            let base = bases[if tile.layout.rows == 1 { row } else { 0 }];
            decoder.set_region(
                tile.buffer,
                Region { may_overread: true, ..Region::shared_line(base, tile.align) },
            );
        }
    }

    fn corner(share: &Share, packed: &PackedTile, tile: Value, chunk: Value) -> [Value; 2] {
        let (b, line_rows) = (&share.mma.launch.b, share.mma.operands.line_rows);
        let row = Index::of(b.div(share.first_row(tile), line_rows)) * line_rows;
        packed.corner(b, [&row, &(Index::of(chunk) * share.mma.shape.chunk_depth())])
    }

    /// The low word of the address of a row's line.
    fn address(share: &Share, matrix: &Matrix, packed: &PackedTile, row: Value) -> Value {
        let line = matrix.line_offset(packed.buffer, &share.range.row_point(&Index::of(row)));
        share.mma.launch.b.alu(Alu::Narrow, &[line])
    }

    /// Fills the next stage with a tile of a k-tile: one thread by bulk copies, or else a whole warp.
    pub fn load(
        &self,
        share: &Share,
        matrix: &Matrix,
        [tile, chunk]: [Value; 2],
        state: &PipelineState,
    ) {
        let SkinnyMma { launch, operands, .. } = share.mma;
        let (b, line_rows) = (&launch.b, operands.line_rows);
        let lines = b.div(b.add(b.min(share.rows_from(tile), TILE_ROWS), line_rows - 1), line_rows);
        let corners: Vec<_> =
            self.tiles.iter().map(|it| WeightStage::corner(share, it, tile, chunk)).collect();
        let (stage, has_bulk_copy) = (state.acquire(), operands.problem.arch.has.bulk_copy);
        let copies = self.tiles.iter().zip(corners).rev().map(|(packed, corner)| {
            let (source, origin) =
                (&matrix.source, packed.origin(launch, matrix, &share.range.batch));
            let streamed = operands.can_fetch_early() && !packed.is_mn_major;
            let copy = PackedCopy { launch, source, tile: packed, origin, corner, stage, streamed };
            if packed.is_mn_major {
                if has_bulk_copy {
                    copy.by_tma()
                } else {
                    copy.by_cp_async(lane_index(b), WARP_SIZE)
                }
                return b.word(packed.bytes());
            }
            // The skews are those of the first tile's rows, so that all tiles are read alike.
            copy.in_bulk(
                lines,
                WeightStage::address(share, matrix, packed, share.range.first_row()),
            )
        });
        let bytes = b.sum(b.word(0), copies);
        if has_bulk_copy { stage.expect(b, bytes) } else { stage.commit_copies(b) }
    }

    /// Has `decoder` read one of a lane's two rows from the stage that holds a tile of a k-tile.
    pub fn aim(
        &self,
        share: &Share,
        (decoder, matrix): (&mut Decoder, &Matrix),
        row: usize,
        [stage, tile, chunk]: [Value; 3],
    ) {
        let b = &share.mma.launch.b;
        for packed in &self.tiles {
            let corner @ [_, byte] = WeightStage::corner(share, packed, tile, chunk);
            if packed.is_mn_major {
                decoder.set_region(packed.buffer, packed.region(b, stage, corner));
                continue;
            }
            let phase = |row| {
                b.and(
                    b.add(WeightStage::address(share, matrix, packed, row), byte),
                    packed.phase_mask(),
                )
            };
            let place = if packed.layout.rows == 1 {
                // Rows that are a tile apart have the same phase, so none of this is redone for each.
                let start = |within| {
                    b.add(
                        b.mul(within, packed.pitch),
                        phase(b.add(share.range.first_row(), within)),
                    )
                };
                let last = b.sub(share.range.rows, 1);
                let is_last = b.eq(tile, b.div(last, TILE_ROWS));
                let limit = b.select(is_last, start(b.rem(last, TILE_ROWS)), u32::MAX);
                let (quad, below) = (quad_and_lane(b).0, 8 * row as u32);
                // Rows eight apart often lie alike too, and then one register serves both.
                let own = match (8 * packed.align).is_multiple_of(packed.skew_mask + COPY_BYTES) {
                    true => b.add(b.no_hoist(start(quad)), below * packed.pitch),
                    false => start(b.add(quad, below)),
                };
                b.min(own, limit)
            } else {
                phase(share.first_row(tile))
            };
            decoder.set_region(packed.buffer, packed.line_region(b, stage, byte, place));
        }
    }

    /// Has the consumers bring into L2 some `stages` of the first pass, which takes so many `tiles`,
    /// and their share of the scales that are not staged. Those are loaded only one step ahead,
    /// which hides no more than the cache's latency.
    pub fn prefetch(
        &self,
        share: &Share,
        matrix: &Matrix,
        tiles: Value,
        (first, count): (Value, u32),
    ) {
        let SkinnyMma { launch, operands, shape, .. } = share.mma;
        let (b, threads) = (&launch.b, WARP_SIZE * shape.warps);
        let prefetch = |buffer: usize, start: Value, past: Value| {
            let buffer = launch.buffer(matrix.source.buffers[buffer].arg.clone());
            issue(b, HopperOp::Prefetch { buffer }, &[b.add(start, b.widen(past))]);
        };
        for packed in self.tiles.iter().filter(|tile| !tile.is_mn_major) {
            let per_line = packed.run_bytes.div_ceil(CACHE_LINE_BYTES);
            let per_stage = per_line * packed.lines;
            b.for_range(thread_index(b), per_stage * count, threads, |job| {
                let stage = b.add(b.div(job, per_stage), first);
                let (chunk, tile) = (b.div(stage, tiles), b.rem(stage, tiles));
                let row = b.mul(b.div(b.rem(job, per_stage), per_line), packed.layout.rows);
                let along = b.add(
                    b.mul(chunk, packed.run_bytes),
                    b.mul(b.rem(job, per_line), CACHE_LINE_BYTES),
                );
                b.when(
                    b.and(
                        b.lt(along, launch.word(&packed.line_bytes)),
                        b.lt(row, share.rows_from(tile)),
                    ),
                    || {
                        let row =
                            share.range.row_point(&Index::of(b.add(share.first_row(tile), row)));
                        prefetch(packed.buffer, matrix.line_offset(packed.buffer, &row), along);
                    },
                );
            });
        }
        let holds_codes = matrix.source.analysis.code_buffers();
        for buffer in
            (0..holds_codes.len()).filter(|&at| !holds_codes[at] && operands.staged[at].is_none())
        {
            let own = b.add(b.mul(thread_index(b), launch.blocks()), block_index(b));
            let lines = matrix.source.matrix_bytes(buffer).min(MOST_SCALE_BYTES) / CACHE_LINE_BYTES;
            b.for_range(own, launch.word(lines), b.mul(launch.blocks(), threads), |line| {
                prefetch(buffer, matrix.regions[buffer].base, b.mul(line, CACHE_LINE_BYTES));
            });
        }
    }
}
