//! A tile of one of a format's buffers in shared memory, with its bytes as they are stored: the same
//! run of bytes from each of some lines. Decoders then read it in place of the buffer.

use gemmc_bundle::{Check, Formula};
use gemmc_dsl::model::DimId;
use gemmc_ir::{Alu, Builder, Space, Value};

use crate::decode::{Lines, Matrix, Region};
use crate::index::{Index, MAX_EXTENT, Point, gcd};
use crate::lower::launch::Launch;
use crate::lower::problem::dim;
use crate::lower::source::Source;

/// Copies move units of this many bytes, between addresses that are multiples of it.
pub const COPY_BYTES: u32 = 16;
pub const CACHE_LINE_BYTES: u32 = 128;
/// The most elements along one side of a TMA box, and what its target is aligned to.
pub const MAX_BOX: u32 = 256;
pub const BOX_ALIGN: u32 = 128;

#[derive(Clone, Debug)]
pub struct PackedTile {
    pub buffer: usize,
    /// Its lines run along the rows and not along K, and `layout` has the two axes exchanged.
    pub is_mn_major: bool,
    pub layout: Lines,
    /// In the buffer: bytes from one line to the next, those that a line holds, and a matrix's lines.
    pub stride: Formula,
    pub line_bytes: Formula,
    pub matrix_lines: Formula,
    pub lines: u32,
    pub run_bytes: u32,
    /// What divides the address of every run. A run keeps its phase within 16 bytes when copied.
    pub align: u32,
    /// The bits of a line's address, above its phase, that its place here has too.
    pub skew_mask: u32,
    /// The pitch has room for the word that realigning a run reads past its end.
    pub may_overread: bool,
    pub pitch: u32,
    /// From the start of the stage.
    pub offset: u32,
    pub needs: Vec<Check>,
}

/// Where a buffer has one matrix: in bytes, and in lines.
#[derive(Clone, Copy)]
pub struct Origin {
    pub bytes: Value,
    pub line: Value,
}

impl PackedTile {
    /// A tile of `size` rows and depth along `dims`. Its first row is a multiple of `grain[0]`, and
    /// K one of `grain[1]`. The pitch is the least, which the caller pads against bank conflicts.
    pub fn new(
        source: &Source,
        (buffer, is_mn_major, layout): (usize, bool, Lines),
        dims: [DimId; 2],
        size: [u32; 2],
        grain: [u32; 2],
    ) -> Option<PackedTile> {
        let [outer_side, along] = if is_mn_major { [1, 0] } else { [0, 1] };
        let run_bytes = layout.bytes(size[along].max(layout.unit_depth))?;
        let least = match source.strides {
            _ if is_mn_major && grain[0] < size[0] => 1,
            None if !is_mn_major => layout.align(grain[1])?,
            _ => COPY_BYTES,
        };
        let align = gcd(run_bytes.into(), least.into()) as u32;
        let line_bytes = source.line_bytes(&layout, dims[along]);
        let whole = source.whole.as_deref().unwrap_or(source);
        let position = source.dims.iter().position(|&id| id == dims[outer_side]);
        let (stride, sizes) = match &source.strides {
            Some(strides) => (
                position.map_or(0.into(), |at| strides[at].clone()),
                [&strides[..strides.len() - 1], std::slice::from_ref(&line_bytes)].concat(),
            ),
            // A line that ends within a byte puts the next one out of step.
            None if is_mn_major => {
                let bits = dim(dims[0]).ceil_div(layout.unit_depth) * layout.unit_bits;
                (line_bytes.clone(), vec![line_bytes.clone(), bits % 8])
            }
            // A copy is rounded outwards, which must not take it out of the buffer.
            None => (
                &line_bytes + source.gap(buffer, source.dims.len() - 2) / 8,
                vec![whole.span(buffer)],
            ),
        };
        let aligned = whole.address_is_aligned(buffer, COPY_BYTES).holds;
        let aligned = source
            .whole
            .iter()
            .fold(aligned, |all, _| all & source.buffers[buffer].offset.is_multiple_of(align));
        let gaps = source.buffers[buffer].gaps.iter();
        let aligned = gaps.fold(aligned, |all, gap| all & gap.is_multiple_of(8 * align));
        let longest = if source.row_bits(buffer).is_some() { &stride } else { &line_bytes };
        let needs = vec![
            Check {
                holds: sizes
                    .iter()
                    .fold(aligned, |all, size| all & size.is_multiple_of(COPY_BYTES)),
                text: format!("{} is laid out in whole units of 16 bytes", source.name),
            },
            Check {
                holds: longest.at_most(MAX_EXTENT / 16),
                text: format!("the rows of {} are under 128 MiB", source.name),
            },
        ];
        let straddles = is_mn_major && !nests(size[1], layout.rows);
        Some(PackedTile {
            buffer,
            is_mn_major,
            layout,
            stride,
            line_bytes,
            matrix_lines: dim(dims[outer_side]).ceil_div(layout.rows),
            lines: size[outer_side].div_ceil(layout.rows) + u32::from(straddles),
            run_bytes,
            align,
            skew_mask: 0,
            may_overread: false,
            pitch: (run_bytes + COPY_BYTES - align).next_multiple_of(COPY_BYTES),
            offset: 0,
            needs,
        })
    }

    pub fn bytes(&self) -> u32 {
        self.lines * self.pitch
    }

    /// Lays it in a stage at `*end`, and moves that on to a multiple of `align`.
    pub fn placed(self, end: &mut u32, align: u32) -> PackedTile {
        let offset = std::mem::replace(end, *end + self.bytes().next_multiple_of(align));
        PackedTile { offset, ..self }
    }

    /// The bits of an address that a line's place has too.
    pub fn phase_mask(&self) -> u32 {
        (COPY_BYTES - self.align) | self.skew_mask
    }

    /// Where the buffer has the matrix that `matrix` and `batch` pick.
    pub fn origin(&self, launch: &Launch, matrix: &Matrix, batch: &Point) -> Origin {
        let b = &launch.b;
        if matrix.source.strides.is_some() {
            return Origin { bytes: matrix.line_offset(0, batch), line: b.word(0) };
        }
        let position = b.alu(Alu::Narrow, &[matrix.position_in_stack(batch)]);
        let line = b.mul(position, launch.word(&self.matrix_lines));
        Origin { bytes: matrix.regions[self.buffer].base, line }
    }

    /// The first line of the tile that starts at a row and a k, and its first byte in each line.
    pub fn corner(&self, b: &Builder, [row, k]: [&Index; 2]) -> [Value; 2] {
        let (outer, inner) = if self.is_mn_major { (k, row) } else { (row, k) };
        let Lines { rows, unit_depth, unit_bits } = self.layout;
        let units = 8 / gcd(unit_bits.into(), 8) as u32;
        let byte = inner.div_rem(b, units * unit_depth).0 * (units * unit_bits / 8);
        [outer.div_rem(b, rows).0.value(b), byte.value(b)]
    }

    /// The whole buffer, as it would lie around an MN-major tile at `corner` in the `stage`.
    pub fn region(&self, b: &Builder, stage: Value, [line, byte]: [Value; 2]) -> Region {
        let byte = if self.align < COPY_BYTES { b.and(byte, !(COPY_BYTES - 1)) } else { byte };
        let base = b.sub(b.sub(b.add(stage, self.offset), byte), b.mul(line, self.pitch));
        Region { line_pitch: Some(self.pitch), ..Region::whole(Space::Shared, base, COPY_BYTES) }
    }

    /// Where in the tile its `line`-th line has the `byte`, given the low word of the line's address.
    pub fn line_place(&self, b: &Builder, line: Value, address: Value, byte: Value) -> Value {
        // A line's place and its phase share one register through the loop.
        let mask = self.phase_mask();
        let both = b.add(b.mul(line, self.pitch), b.and(address, mask));
        match self.run_bytes & mask {
            0 => both,
            _ => b.alu(Alu::BitSelect, &[b.word(mask), b.add(both, byte), both]),
        }
    }

    /// One line of the buffer, whose `byte` lies at a `place` of the tile in the `stage`.
    pub fn line_region(&self, b: &Builder, stage: Value, byte: Value, place: Value) -> Region {
        let base = b.add(b.sub(b.add(stage, self.offset), byte), place);
        Region { may_overread: self.may_overread, ..Region::shared_line(base, self.align) }
    }
}

/// Whether one of two sizes is a multiple of the other.
pub fn nests(x: u32, y: u32) -> bool {
    x.is_multiple_of(y) || y.is_multiple_of(x)
}
