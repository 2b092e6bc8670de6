//! An operand that is decoded in registers. Its bytes reach shared memory as they are, a strip of
//! each buffer to a stage.

use super::ring::{Slot, run};
use crate::decode::{Decoder, Lines, Matrix, Region};
use crate::index::{Index, MAX_EXTENT, Point, gcd};
use crate::lower::launch::Launch;
use crate::lower::problem::dim;
use crate::lower::source::Source;
use gemmc_bundle::{Check, Formula, TensorMap};
use gemmc_dsl::model::DimId;
use gemmc_ir::{Alu, Builder, HopperOp, Op, Space, Value};

/// Three subgroups copy strips.
pub const COPIERS: u32 = 96;
/// K must be a multiple of this, the depth by which a last short step advances.
pub const GRAIN: u32 = 32;
/// The rows of a slab that one subgroup has.
pub const BAND: u32 = 16;
/// The copy engine is worth starting for a run of this many bytes.
const BULK_BYTES: u32 = 512;
const CHUNK: u32 = 16;
/// The most elements along one side of a tensor copy, and what its target is aligned to.
const MAX_BOX: u32 = 256;
const BOX_ALIGN: u32 = 128;

/// The part of one buffer that a step reads: the same run of bytes from each of some lines.
#[derive(Clone)]
struct Strip {
    buffer: usize,
    /// Its lines run along the rows, and `layout` has the two axes exchanged.
    across: bool,
    layout: Lines,
    /// Bytes from one line to the next, and how many of them it holds.
    stride: Formula,
    line_bytes: Formula,
    lines: u32,
    run_bytes: u32,
    /// What divides the address of every run. It keeps its place within 16 bytes when copied.
    align: u32,
    pitch: u32,
    /// From the start of the stage.
    offset: u32,
    /// Whether one tensor copy brings it, which takes evenly aligned lines.
    is_boxed: Formula,
}

/// Where a strip's buffer has one matrix: in bytes, and in lines.
#[derive(Clone, Copy)]
pub struct Origin {
    bytes: Value,
    line: Value,
}

#[derive(Clone)]
pub struct Strips {
    pub source: Source,
    /// The dimensions of its rows and of K.
    dims: [DimId; 2],
    strips: Vec<Strip>,
    pub needs: Vec<Check>,
}

impl Strip {
    fn new(source: &Source, buffer: usize, dims: [DimId; 2], tile: [u32; 2]) -> Option<Strip> {
        let (across, layout) = lines_of(source, buffer, dims)?;
        let [outer, inner] = if across { [tile[1], tile[0]] } else { tile };
        let nests = |a: u32, b: u32| a.is_multiple_of(b) || b.is_multiple_of(a);
        let run_bytes = layout.bytes(inner.max(layout.unit_depth))?;
        let line_bytes = source.line_bytes(&layout, dims[usize::from(!across)]);
        let (stride, least) = match &source.strides {
            Some(strides) => (strides[strides.len() - 2].clone(), CHUNK),
            None if across => (line_bytes.clone(), CHUNK),
            None if GRAIN.is_multiple_of(layout.unit_depth) => {
                (line_bytes.clone(), layout.bytes(GRAIN)?)
            }
            None => (line_bytes.clone(), layout.bytes(layout.unit_depth)?),
        };
        let align = gcd(gcd(run_bytes.into(), least.into()), CHUNK.into()) as u32;
        let suits = if across { align == CHUNK } else { BAND.is_multiple_of(layout.rows) };
        // A subgroup reads from eight lines at once, or from four if it takes whole words across.
        let bank_step = if across && layout.unit_bits == 32 { 2 * CHUNK } else { CHUNK };
        let pitch = ((run_bytes + CHUNK - align).div_ceil(bank_step) | 1) * bank_step;
        let lines = outer.div_ceil(layout.rows);
        let all_lines = source.buffer_bytes(buffer) / &line_bytes;
        let is_stack = source.strides.is_none() || source.dims.len() == 2;
        let is_boxed = (stride.is_multiple_of(CHUNK) & stride.at_least(1))
            * (all_lines.max(&stride).at_most(MAX_EXTENT))
            * u32::from(is_stack && lines.max(pitch / 4) <= MAX_BOX);
        (suits && nests(outer, layout.rows) && nests(inner, layout.unit_depth)).then_some(Strip {
            buffer,
            across,
            layout,
            stride,
            line_bytes,
            lines,
            run_bytes,
            align,
            pitch,
            offset: 0,
            is_boxed,
        })
    }

    fn is_bulk(&self) -> bool {
        let has_long_runs = self.align == CHUNK && self.run_bytes >= BULK_BYTES;
        has_long_runs && self.lines <= COPIERS && self.is_boxed.constant() == Some(0)
    }

    /// Threads that arrive at a stage's barrier, each to expect the bytes of a copy.
    fn arrivals(&self) -> u32 {
        if self.is_bulk() { self.lines } else { (self.is_boxed.constant() != Some(0)).into() }
    }

    /// All the buffer's lines, as words. Where it is not boxed, this is a harmless stand-in.
    fn tensor_map(&self, source: &Source) -> TensorMap {
        let home = &source.buffers[self.buffer];
        let extents = [&self.line_bytes / 4, source.buffer_bytes(self.buffer) / &self.line_bytes];
        TensorMap {
            base: home.arg.clone(),
            offset: home.offset.clone(),
            elem_bytes: 4,
            extents: extents.map(|extent| (extent * &self.is_boxed).max(1)).into(),
            strides: vec![(&self.stride * &self.is_boxed).max(CHUNK)],
            tile: vec![self.pitch / 4, self.lines],
            swizzle_bytes: 0,
        }
    }

    /// The first line of the strip that starts at a row and a k, and its first byte in each line.
    fn corner(&self, b: &Builder, [row, k]: [&Index; 2]) -> [Value; 2] {
        let (outer, inner) = if self.across { (k, row) } else { (row, k) };
        let run_depth = self.run_bytes * 8 / self.layout.unit_bits * self.layout.unit_depth;
        let byte = inner.div_rem(b, run_depth).0 * self.run_bytes;
        [outer.div_rem(b, self.layout.rows).0.value(b), byte.value(b)]
    }
}

/// Whether a buffer's lines run along the rows, and how they are made up.
pub fn lines_of(source: &Source, buffer: usize, [row, k]: [DimId; 2]) -> Option<(bool, Lines)> {
    let across = match *source.dims.last_chunk()? {
        last if last == [row, k] => false,
        last if last == [k, row] && source.dense_elem().is_some() => true,
        _ => return None,
    };
    let along = source.lines(buffer, if across { row } else { k }).map(|lines| (across, lines));
    along.or_else(|| Some((true, source.analysis.lines_across(buffer)?)))
}

impl Strips {
    /// Strips of `tile` rows and depth, laid in a stage from `*end` on. Buffers that have none are
    /// read where they are, unless they hold codes.
    pub fn new(source: &Source, dims: [DimId; 2], tile: [u32; 2], end: &mut u32) -> Option<Strips> {
        let (mut strips, mut needs, mut whole_bands) = (Vec::new(), Vec::new(), true);
        for (buffer, holds_codes) in source.analysis.code_buffers().into_iter().enumerate() {
            let Some(strip) = Strip::new(source, buffer, dims, tile) else {
                if holds_codes && lines_of(source, buffer, dims).is_some() {
                    return None;
                }
                whole_bands = false;
                continue;
            };
            let line_bits = dim(dims[0]).ceil_div(strip.layout.unit_depth) * strip.layout.unit_bits;
            let sizes = match (&source.strides, strip.across) {
                (Some(strides), _) => {
                    [&strides[..strides.len() - 1], std::slice::from_ref(&strip.line_bytes)]
                        .concat()
                }
                // A line that ends within a byte puts the next one out of step.
                (None, true) => vec![strip.stride.clone(), line_bits % 8],
                (None, false) => vec![source.buffer_bytes(buffer)],
            };
            let mut need = source.address_is_aligned(buffer, CHUNK);
            need.holds = sizes.iter().fold(need.holds, |all, s| all & s.is_multiple_of(CHUNK));
            need.text = format!("{} is laid out in whole units of 16 bytes", source.name);
            needs.push(need);
            whole_bands &= !strip.across && strip.layout.rows == BAND;
            let bytes = strip.lines * strip.pitch;
            strips.push(Strip { offset: *end, ..strip });
            *end += bytes.next_multiple_of(BOX_ALIGN);
        }
        let text = format!("{} has a multiple of {BAND} rows", source.name);
        let holds = dim(dims[0]).is_multiple_of(BAND);
        let mut made = Strips { source: source.clone(), dims, strips, needs };
        if made.is_banded() && !whole_bands {
            made.needs.push(Check { holds, text });
        }
        (!made.strips.is_empty()).then_some(made)
    }

    /// Whether rows are interleaved, so that decoding is cheap only with their places in a band known.
    pub fn is_banded(&self) -> bool {
        self.strips.iter().any(|strip| match strip.across {
            true => strip.layout.unit_depth > 1 || strip.layout.unit_bits < 8,
            false => strip.layout.rows > 1,
        })
    }

    /// Threads that arrive at a stage's barrier, each for a copy by the engine.
    pub fn bulk_arrivals(&self) -> u32 {
        self.strips.iter().map(Strip::arrivals).sum()
    }

    /// Whether the copiers must also arrive for their own asynchronous copies.
    pub fn copies_chunks(&self) -> bool {
        !self.strips.iter().all(Strip::is_bulk)
    }

    /// Where each strip's buffer has the matrix that `matrix` and `batch` pick.
    pub fn origins(&self, launch: &Launch, matrix: &Matrix, batch: &Point) -> Vec<Origin> {
        let b = &launch.b;
        let origin = |strip: &Strip| match self.source.strides {
            Some(_) => Origin { bytes: matrix.line_offset(0, batch), line: b.word(0) },
            None => {
                let position = b.alu(Alu::Narrow, &[matrix.position_in_stack(batch)]);
                let line = b.mul(position, launch.word(self.lines_in_matrix(strip)));
                Origin { bytes: matrix.regions[strip.buffer].base, line }
            }
        };
        self.strips.iter().map(origin).collect()
    }

    fn lines_in_matrix(&self, strip: &Strip) -> Formula {
        dim(self.dims[usize::from(strip.across)]).ceil_div(strip.layout.rows)
    }

    /// Starts one copier's share of the strips at `corner`, which is inside the matrix.
    pub fn load(&self, launch: &Launch, at: &Position, copier: Value, streamed: bool) {
        let (b, streamed) = (&launch.b, streamed && self.source.is_const);
        for (strip, &origin) in self.strips.iter().zip(at.origins) {
            let [line, byte] = strip.corner(b, at.corner);
            let is_boxed = launch.holds(strip.is_boxed.clone());
            if strip.is_boxed.constant() != Some(0) {
                b.when(b.eq(copier, 0), || {
                    let bytes = b.select(is_boxed, b.word(strip.lines * strip.pitch), 0);
                    run(b, HopperOp::BarrierArriveExpect, &[at.slot.full, bytes]);
                    let map = launch.tensor_map(strip.tensor_map(&self.source));
                    let corner = [b.mul(b.div(byte, CHUNK), 4), b.add(origin.line, line)];
                    let args =
                        [b.add(at.slot.data, strip.offset), at.slot.full, corner[0], corner[1]];
                    let copy = HopperOp::TensorLoad { map, multicast: false, streamed };
                    b.when(is_boxed, || run(b, copy, &args));
                });
            }
            b.when(b.not(is_boxed), || {
                let (stride, byte) = (launch.wide(&strip.stride), b.pinned(byte));
                let left = b.sub(launch.word(self.lines_in_matrix(strip)), line);
                let copy = Copy {
                    b,
                    strip,
                    buffer: launch.buffer(self.source.buffers[strip.buffer].arg.clone()),
                    from: b.sum(origin.bytes, [b.mul(b.widen(line), stride), b.widen(byte)]),
                    stride,
                    slot: at.slot,
                    lines: b.pinned(b.min(left, strip.lines)),
                    bytes: b.min(b.sub(launch.word(&strip.line_bytes), byte), strip.run_bytes),
                };
                match strip.is_bulk() {
                    true => copy.in_bulk(copier, streamed),
                    false => copy.in_chunks(copier),
                }
            });
        }
    }

    /// Whether one decoder serves a whole band of rows.
    pub fn shares_lines(&self) -> bool {
        self.strips.iter().all(|strip| strip.across || strip.layout.rows == BAND)
    }

    /// A decoder of `row` that reads the staged strips.
    pub fn decoder<'l>(
        &self,
        launch: &Launch,
        matrix: &Matrix<'l>,
        at: &Position,
        row: &Index,
    ) -> Decoder<'l> {
        let (b, mut decoder) = (&launch.b, matrix.decoder());
        for (strip, &origin) in self.strips.iter().zip(at.origins) {
            let [first_line, byte] = strip.corner(b, at.corner);
            let start = b.sub(b.add(at.slot.data, strip.offset), byte);
            let region = if strip.across {
                let base = b.sub(start, b.mul(first_line, strip.pitch));
                Region {
                    line_pitch: Some(strip.pitch),
                    ..Region::whole(Space::Shared, base, CHUNK)
                }
            } else {
                let line = row.div_rem(b, strip.layout.rows).0.value(b);
                let skipped = b.mul(line, launch.word(&strip.stride));
                let (address, low) =
                    (b.add(b.alu(Alu::Narrow, &[origin.bytes]), skipped), CHUNK - strip.align);
                // A line's place in the stage and its phase share one register through the loop.
                let both = b.add(b.mul(b.sub(line, first_line), strip.pitch), b.and(address, low));
                let within = match low {
                    0 => both,
                    _ => b.alu(Alu::BitSelect, &[b.word(low), b.add(both, byte), both]),
                };
                Region::shared_line(b.add(start, within), strip.align)
            };
            decoder.set_region(strip.buffer, region);
        }
        decoder
    }
}

/// One step of one tile: its first row and k, its stage, and what [`Strips::origins`] gave.
pub struct Position<'a> {
    pub corner: [&'a Index; 2],
    pub slot: Slot,
    pub origins: &'a [Origin],
}

/// The copy of one strip, cut short at the edges of the matrix.
struct Copy<'a> {
    b: &'a Builder,
    strip: &'a Strip,
    buffer: u32,
    from: Value,
    stride: Value,
    slot: Slot,
    lines: Value,
    bytes: Value,
}

impl Copy<'_> {
    /// Where a line's run starts in the buffer, and where its place in the stage does.
    fn line(&self, line: Value) -> [Value; 2] {
        let b = self.b;
        let to = b.add(b.add(b.mul(line, self.strip.pitch), self.strip.offset), self.slot.data);
        [b.add(self.from, b.mul(b.widen(line), self.stride)), to]
    }

    fn in_bulk(&self, copier: Value, streamed: bool) {
        let (b, full) = (self.b, self.slot.full);
        let apart = COPIERS / self.strip.lines;
        let line = b.div(copier, apart);
        b.when(b.and(b.eq(b.rem(copier, apart), 0), b.lt(line, self.strip.lines)), || {
            let ([from, to], exists) = (self.line(line), b.lt(line, self.lines));
            run(b, HopperOp::BarrierArriveExpect, &[full, b.select(exists, self.bytes, 0)]);
            let copy = HopperOp::BulkCopy { buffer: self.buffer, streamed };
            b.when(exists, || run(b, copy, &[to, from, self.bytes, full]));
        });
    }

    /// A copier's lines are so far apart that all have the same place within 16 bytes.
    fn in_chunks(&self, copier: Value) {
        let (b, &Strip { run_bytes, align, lines, pitch, .. }) = (self.b, self.strip);
        let (chunks, period) = ((run_bytes + CHUNK - align).div_ceil(CHUNK), CHUNK / align);
        let lanes = chunks.min(COPIERS / period);
        let together = COPIERS / lanes / period * period;
        let (line, along) = (b.div(copier, lanes), b.mul(b.rem(copier, lanes), CHUNK));
        let [from, to] = self.line(line);
        let phase = b.and(b.alu(Alu::Narrow, &[from]), CHUNK - align);
        let from = b.add(b.sub(from, b.widen(phase)), b.widen(along));
        let left = b.select(b.lt(line, b.min(self.lines, together)), b.sub(self.lines, line), 0);
        let [from, to] = [from, b.add(to, along)].map(|address| b.var(address));
        // Unrolled any further, the addresses would overflow a producer's few registers.
        let passes = lines.div_ceil(together).min(4);
        let batch = |done: Value| {
            let (mut source, target, left) = (b.get(from), b.get(to), b.sub(left, done));
            for passed in (0..passes).map(|pass| pass * together) {
                for skip in (0..chunks).step_by(lanes as usize).map(|chunk| chunk * CHUNK) {
                    let in_run = b.lt(b.add(along, skip), b.add(phase, self.bytes));
                    let target = b.add(target, skip + passed * pitch);
                    let args = [target, b.add(source, skip), b.word(CHUNK)];
                    let copy = Op::AsyncCopy { buffer: self.buffer, bytes: CHUNK as u8 };
                    b.when(b.and(in_run, b.lt(b.word(passed), left)), || b.effect(copy, &args));
                }
                source = b.add(source, b.mul(self.stride, together));
            }
            b.set(from, source);
            b.set(to, b.add(target, passes * together * pitch));
        };
        match lines <= passes * together {
            true => batch(b.word(0)),
            false => b.for_range(0, left, passes * together, batch),
        }
    }
}
