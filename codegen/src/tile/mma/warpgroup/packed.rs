//! An A that is decoded in registers. Its bytes reach shared memory as they are, a tile of each
//! buffer to a stage.

use gemmc_bundle::Check;
use gemmc_dsl::model::DimId;
use gemmc_ir::{Alu, Value};

use super::tiling::WARP_ROWS;
use crate::Arch;
use crate::decode::{Decoder, Lines, Matrix};
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::{dim, distinct};
use crate::lower::source::Source;
use crate::tile::operand::copy::PackedCopy;
use crate::tile::operand::packed::{BOX_ALIGN, COPY_BYTES, Origin, PackedTile, nests};
use crate::tile::pipeline::Stage;
use crate::tile::shared::padded_pitch;

/// Three warps copy packed tiles.
pub const PRODUCERS: u32 = 96;
/// What K is a multiple of, at least.
pub const K_ALIGN: u32 = 32;
/// A bulk copy is worth starting for a run of this many bytes.
const BULK_BYTES: u32 = 512;

#[derive(Clone, Debug)]
pub struct PackedOperand {
    pub source: Source,
    tiles: Vec<PackedTile>,
    has_bulk_copy: bool,
    pub needs: Vec<Check>,
}

/// One k-tile of one work tile: its first row and k, its stage, and what [`PackedOperand::origins`]
/// gave.
pub struct PackedPosition<'a> {
    pub corner: [&'a Index; 2],
    pub stage: Stage,
    pub origins: &'a [Origin],
}

/// Whether a buffer's lines run along the rows, and how they are made up.
pub fn lines_of(source: &Source, buffer: usize, [row, k]: [DimId; 2]) -> Option<(bool, Lines)> {
    let mn_major = match *source.dims.last_chunk()? {
        last if last == [row, k] => false,
        last if last == [k, row] && source.dense_elem().is_some() => true,
        _ => return None,
    };
    let along = source.lines(buffer, if mn_major { row } else { k }).map(|lines| (mn_major, lines));
    along.or_else(|| Some((true, source.analysis.lines_across(buffer)?)))
}

fn tile_of(source: &Source, buffer: usize, dims: [DimId; 2], size: [u32; 2]) -> Option<PackedTile> {
    let (is_mn_major, layout) = lines_of(source, buffer, dims)?;
    let tile =
        PackedTile::new(source, (buffer, is_mn_major, layout), dims, size, [size[0], K_ALIGN])?;
    let [outer, inner] = if is_mn_major { [size[1], size[0]] } else { size };
    let suits =
        if is_mn_major { tile.align == COPY_BYTES } else { WARP_ROWS.is_multiple_of(layout.rows) };
    // A warp reads from eight lines at once, or from four if it takes whole words across.
    let step = if is_mn_major && layout.unit_bits == 32 { 2 * COPY_BYTES } else { COPY_BYTES };
    (suits && nests(outer, layout.rows) && nests(inner, layout.unit_depth))
        .then(|| PackedTile { pitch: padded_pitch(tile.pitch, step), ..tile })
}

impl PackedOperand {
    /// Tiles of `size` rows and depth, laid in a stage from `*end` on. Buffers that have none are
    /// read where they are, unless they hold codes.
    pub fn new(
        (source, arch): (&Source, &Arch),
        dims: [DimId; 2],
        size: [u32; 2],
        end: &mut u32,
    ) -> Option<PackedOperand> {
        let (mut tiles, mut whole_bands) = (Vec::new(), true);
        for (buffer, holds_codes) in source.analysis.code_buffers().into_iter().enumerate() {
            let tile = tile_of(source, buffer, dims, size);
            if tile.is_none() && holds_codes && lines_of(source, buffer, dims).is_some() {
                return None;
            }
            whole_bands &=
                tile.as_ref().is_some_and(|it| !it.is_mn_major && it.layout.rows == WARP_ROWS);
            tiles.extend(tile.map(|tile| tile.placed(end, BOX_ALIGN)));
        }
        let needs = distinct(tiles.iter().flat_map(|tile| tile.needs.clone()));
        let mut made = PackedOperand {
            source: source.clone(),
            tiles,
            has_bulk_copy: arch.has.bulk_copy,
            needs,
        };
        if made.is_banded() && !whole_bands {
            let text = format!("{} has a multiple of {WARP_ROWS} rows", source.name);
            made.needs.push(Check { holds: dim(dims[0]).is_multiple_of(WARP_ROWS), text });
        }
        (!made.tiles.is_empty()).then_some(made)
    }

    /// Whether rows are interleaved, so that decoding is cheap only with their places among a
    /// warp's known.
    pub fn is_banded(&self) -> bool {
        self.tiles.iter().any(|tile| match tile.is_mn_major {
            true => tile.layout.unit_depth > 1 || tile.layout.unit_bits < 8,
            false => tile.layout.rows > 1,
        })
    }

    pub fn has_mn_major_tiles(&self) -> bool {
        self.tiles.iter().any(|tile| tile.is_mn_major)
    }

    /// Whether one decoder serves all of a warp's rows.
    pub fn shares_lines(&self) -> bool {
        self.tiles.iter().all(|tile| tile.is_mn_major || tile.layout.rows == WARP_ROWS)
    }

    fn may_use_tma(&self, tile: &PackedTile) -> bool {
        self.has_bulk_copy && tile.has_tensor_map(&self.source).constant() != Some(0)
    }

    fn is_bulk(&self, tile: &PackedTile) -> bool {
        let has_long_runs = tile.align == COPY_BYTES && tile.run_bytes >= BULK_BYTES;
        self.has_bulk_copy && has_long_runs && tile.lines <= PRODUCERS && !self.may_use_tma(tile)
    }

    /// Arrivals at a stage's barrier, each to expect the bytes of one copy.
    pub fn bulk_arrivals(&self) -> u32 {
        let copies = |tile: &PackedTile| {
            if self.is_bulk(tile) { tile.lines } else { self.may_use_tma(tile).into() }
        };
        self.tiles.iter().map(copies).sum()
    }

    /// Whether the producers must also arrive for their `cp.async`s.
    pub fn copies_chunks(&self) -> bool {
        !self.tiles.iter().all(|tile| self.is_bulk(tile))
    }

    pub fn origins(&self, launch: &Launch, matrix: &Matrix, batch: &Point) -> Vec<Origin> {
        self.tiles.iter().map(|tile| tile.origin(launch, matrix, batch)).collect()
    }

    /// Starts one copier's share of the tiles at a position inside the matrix.
    pub fn load(
        &self,
        launch: &Launch,
        at: &PackedPosition,
        (copier, copiers): (Value, u32),
        streamed: bool,
    ) {
        let (b, source, stage) = (&launch.b, &self.source, at.stage);
        for (tile, &origin) in self.tiles.iter().zip(at.origins) {
            let (corner, streamed) = (tile.corner(b, at.corner), streamed && source.is_const);
            let copy = PackedCopy { launch, source, tile, origin, corner, stage, streamed };
            let is_first = b.eq(copier, 0);
            if self.is_bulk(tile) {
                copy.by_lines(copier, copiers);
                continue;
            }
            let has_map = launch.holds(tile.has_tensor_map(source) & u32::from(self.has_bulk_copy));
            b.when(b.and(is_first, b.bool(self.may_use_tma(tile))), || {
                stage.expect(b, b.select(has_map, b.word(tile.bytes()), 0));
                b.when(has_map, || copy.by_tma());
            });
            b.when(b.not(has_map), || copy.by_cp_async(copier, copiers));
        }
    }

    /// A decoder of `row` that reads the staged tiles.
    pub fn decoder<'l>(
        &self,
        launch: &Launch,
        matrix: &Matrix<'l>,
        at: &PackedPosition,
        row: &Index,
    ) -> Decoder<'l> {
        let (b, mut decoder) = (&launch.b, matrix.decoder());
        for (tile, origin) in self.tiles.iter().zip(at.origins) {
            let corner @ [first, byte] = tile.corner(b, at.corner);
            let region = if tile.is_mn_major {
                tile.region(b, at.stage.data, corner)
            } else {
                let line = row.div_rem(b, tile.layout.rows).0.value(b);
                let skipped = b.mul(line, launch.word(&tile.stride));
                let address = b.add(b.alu(Alu::Narrow, &[origin.bytes]), skipped);
                let place = tile.line_place(b, b.sub(line, first), address, byte);
                tile.line_region(b, at.stage.data, byte, place)
            };
            decoder.set_region(tile.buffer, region);
        }
        decoder
    }
}
