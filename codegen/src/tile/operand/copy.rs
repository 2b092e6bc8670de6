//! The ways to copy a [`PackedTile`]: by TMA, by bulk copies, by `cp.async`, and through registers.

use gemmc_bundle::{Formula, TensorMap};
use gemmc_ir::{Access, Alu, Builder, HopperOp, Op, Space, Type, Value, Var};

use super::packed::{COPY_BYTES, MAX_BOX, Origin, PackedTile};
use crate::decode::Matrix;
use crate::index::{MAX_EXTENT, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::{dim, product};
use crate::lower::source::Source;
use crate::tile::pipeline::Stage;
use crate::tile::thread::{WARP_SIZE, issue, lane_index, thread_index};

/// The copy of one tile into a stage, cut short at the edges of the matrix.
pub struct PackedCopy<'a> {
    pub launch: &'a Launch<'a>,
    pub source: &'a Source,
    pub tile: &'a PackedTile,
    pub origin: Origin,
    /// From [`PackedTile::corner`], inside the matrix.
    pub corner: [Value; 2],
    pub stage: Stage,
    /// What it reads is to leave L2 first.
    pub streamed: bool,
}

impl PackedTile {
    /// Whether one TMA copy can bring it, which takes evenly aligned lines.
    pub fn has_tensor_map(&self, source: &Source) -> Formula {
        let is_stack = source.strides.is_none() || source.dims.len() == 2;
        let offset = &source.buffers[self.buffer].offset;
        ((&self.stride | offset).is_multiple_of(COPY_BYTES) & self.stride.at_least(1))
            * self.has_even_gaps(source)
            * self.all_lines(source).max(&self.stride).at_most(MAX_EXTENT)
            * u32::from(is_stack && self.lines.max(self.pitch / 4) <= MAX_BOX)
    }

    /// Whether a strided format's lines are whole units, and as far apart between matrices as within.
    fn has_even_gaps(&self, source: &Source) -> Formula {
        let Some((of_rows, of_stack)) = source.buffers[self.buffer].gaps.split_last() else {
            return Formula::TRUE;
        };
        let is_even = |(axis, gap): (usize, &Formula)| {
            let rows = product(&source.dims[axis + 1..source.dims.len() - 1]);
            gap.equals(rows * of_rows) | dim(source.dims[axis]).equals(1)
        };
        let whole = self.line_bytes.is_multiple_of(COPY_BYTES);
        of_stack.iter().enumerate().map(is_even).fold(whole, |all, even| all & even)
    }

    fn all_lines(&self, source: &Source) -> Formula {
        source.buffer_bytes(self.buffer) / self.line_bytes.max(1)
    }

    /// All the buffer's lines, as words. Where TMA cannot copy it, this is a harmless stand-in.
    fn tensor_map(&self, source: &Source) -> TensorMap {
        let (home, suits) = (&source.buffers[self.buffer], self.has_tensor_map(source));
        let extents = [&self.line_bytes / 4, self.all_lines(source)];
        TensorMap {
            base: home.arg.clone(),
            offset: &home.offset * &suits,
            elem_bytes: 4,
            extents: extents.map(|extent| (extent * &suits).max(1)).into(),
            strides: vec![(&self.stride * &suits).max(COPY_BYTES)],
            tile: vec![self.pitch / 4, self.lines],
            tile_lines: None,
            swizzle_bytes: 0,
        }
    }
}

impl PackedCopy<'_> {
    fn buffer(&self) -> u32 {
        self.launch.buffer(self.source.buffers[self.tile.buffer].arg.clone())
    }

    /// The lines of the tile that the matrix has.
    fn lines(&self) -> Value {
        let b = &self.launch.b;
        b.min(b.sub(self.launch.word(&self.tile.matrix_lines), self.corner[0]), self.tile.lines)
    }

    /// Where the first line's run starts in the buffer, the stride of the lines, and a run's bytes.
    fn extent(&self, byte: Value) -> [Value; 3] {
        let (launch, b, tile) = (self.launch, &self.launch.b, self.tile);
        let stride = launch.wide(&tile.stride);
        let from =
            b.sum(self.origin.bytes, [b.mul(b.widen(self.corner[0]), stride), b.widen(byte)]);
        [from, stride, b.min(b.sub(launch.word(&tile.line_bytes), byte), tile.run_bytes)]
    }

    /// One thread runs this. All of the tile's bytes count towards the stage's barrier.
    pub fn by_tma(&self) {
        let (b, [line, byte]) = (&self.launch.b, self.corner);
        let map = self.launch.tensor_map(self.tile.tensor_map(self.source));
        let to = self.stage.at(b, self.tile.offset);
        let args =
            [to.data, to.full, b.mul(b.div(byte, COPY_BYTES), 4), b.add(self.origin.line, line)];
        issue(b, HopperOp::TensorLoad { map, multicast: false, streamed: self.streamed }, &args);
    }

    /// One run of bytes: by one thread's bulk copy, or else by a whole warp's `cp.async`s.
    fn copy_run(&self, [to, from, bytes]: [Value; 3]) {
        let (b, buffer) = (&self.launch.b, self.buffer());
        if self.launch.problem.arch.has.bulk_copy {
            let copy = HopperOp::BulkCopy { buffer, streamed: self.streamed };
            return issue(b, copy, &[to, from, bytes, self.stage.full]);
        }
        let own = b.mul(lane_index(b), COPY_BYTES);
        let [to, from] = [b.add(to, own), b.add(from, b.widen(own))];
        for skip in (0..self.tile.run_bytes + COPY_BYTES - self.tile.align)
            .step_by((WARP_SIZE * COPY_BYTES) as usize)
        {
            let args = [b.add(to, skip), b.add(from, skip), b.word(COPY_BYTES)];
            b.when(b.lt(b.add(own, skip), bytes), || {
                b.effect(Op::AsyncCopy { buffer, bytes: COPY_BYTES as u8 }, &args)
            });
        }
    }

    /// Some of so many `copiers` take one aligned line each, and arrive for it. Every warp gets a
    /// share: one thread is too slow, and a warp that nothing waits for could miss a phase.
    pub fn by_lines(&self, copier: Value, copiers: u32) {
        let (b, tile) = (&self.launch.b, self.tile);
        let line =
            b.add(b.mul(b.rem(copier, WARP_SIZE), copiers / WARP_SIZE), b.div(copier, WARP_SIZE));
        let ([first, stride, bytes], exists) =
            (self.extent(self.corner[1]), b.lt(line, self.lines()));
        b.when(b.lt(line, tile.lines), || {
            let to = b.add(b.add(b.mul(line, tile.pitch), tile.offset), self.stage.data);
            self.stage.expect(b, b.select(exists, bytes, 0));
            b.when(exists, || {
                self.copy_run([to, b.add(first, b.mul(b.widen(line), stride)), bytes])
            });
        });
    }

    /// Copies so many `lines`, run by run, and gives the bytes that count towards the stage's barrier.
    /// They are skewed as if the first had the address `model`.
    pub fn in_bulk(&self, lines: Value, model: Value) -> Value {
        let (b, tile, has_phase) = (&self.launch.b, self.tile, self.tile.align < COPY_BYTES);

        let [first, stride, bytes] = self.extent(self.corner[1]);
        // Lines with a phase are counted in words from a whole unit, which is cheaper to round.
        let slack = if has_phase { COPY_BYTES - 1 } else { 0 };
        let narrow = |wide: Value| b.alu(Alu::Narrow, &[wide]);
        let phase =
            b.or(b.and(narrow(first), slack), b.and(b.add(model, self.corner[1]), tile.skew_mask));
        let origin = b.sub(first, b.widen(phase));
        let (from, stride) = if has_phase { (phase, narrow(stride)) } else { (first, stride) };
        let (from, to) = (b.var(from), b.var(b.add(self.stage.data, tile.offset)));
        let (left, total) = (b.var(lines), b.var(b.word(0)));
        let copy_lines = |count: u32, is_exact: bool| {
            let (mut line, mut place) = (b.get(from), b.get(to));
            let phase = if is_exact && has_phase { b.and(line, slack) } else { b.word(slack) };
            let length = b.and(b.add(b.add(bytes, slack), phase), !slack);
            for _ in 0..count {
                let rounded = || b.add(origin, b.widen(b.and(line, !slack)));
                let start = if has_phase { rounded() } else { line };
                let skew = if has_phase { b.and(line, tile.skew_mask) } else { b.word(0) };
                self.copy_run([b.add(place, skew), start, length]);
                (line, place) = (b.add(line, stride), b.add(place, tile.pitch));
            }
            b.set(from, line);
            b.set(to, place);
            b.set(total, b.add(b.get(total), b.mul(length, count)));
            b.set(left, b.sub(b.get(left), count));
        };
        if tile.lines > 1 {
            // This thread takes its issue slots from warps that multiply. So most copies have the
            // length that suits any phase, and only the last, which may end the buffer, its own.
            let (unrolled, least) = match has_phase {
                true => (5, tile.line_bytes.at_least(COPY_BYTES).select(6, tile.lines + 1)),
                false => (4, 4.into()),
            };
            let while_left = |least: Value| move || (b.le(least, b.get(left)), ());
            b.repeat_while(while_left(self.launch.word(least)), |()| copy_lines(unrolled, false));
            b.repeat_while(while_left(b.word(1)), |()| copy_lines(1, true));
        } else {
            copy_lines(1, true);
        }
        if has_phase { b.get(total) } else { b.mul(bytes, lines) }
    }

    /// So many `copiers` run this, each with its number. One's lines are so far apart that all have
    /// the same phase.
    pub fn by_cp_async(&self, copier: Value, copiers: u32) {
        let (b, &PackedTile { run_bytes, align, lines, pitch, offset, .. }) =
            (&self.launch.b, self.tile);
        let ([from, stride, bytes], present) =
            (self.extent(b.no_hoist(self.corner[1])), b.no_hoist(self.lines()));
        let (chunks, period) =
            ((run_bytes + COPY_BYTES - align).div_ceil(COPY_BYTES), COPY_BYTES / align);
        let lanes = chunks.min(copiers / period);
        let together = copiers / lanes / period * period;
        let (line, along) = (b.div(copier, lanes), b.mul(b.rem(copier, lanes), COPY_BYTES));
        let from = b.add(from, b.mul(b.widen(line), stride));
        let to = b.add(b.add(b.mul(line, pitch), offset), self.stage.data);
        let phase = b.and(b.alu(Alu::Narrow, &[from]), COPY_BYTES - align);
        let from = b.add(b.sub(from, b.widen(phase)), b.widen(along));
        let left = b.select(b.lt(line, b.min(present, together)), b.sub(present, line), 0);
        let [from, to] = [from, b.add(to, along)].map(|address| b.var(address));
        // Unrolled any further, the addresses would overflow a producer's few registers.
        let passes = lines.div_ceil(together).min(4);
        let batch = |done: Value| {
            let (mut source, target, left) = (b.get(from), b.get(to), b.sub(left, done));
            for passed in (0..passes).map(|pass| pass * together) {
                for skip in (0..chunks).step_by(lanes as usize).map(|chunk| chunk * COPY_BYTES) {
                    let in_run = b.lt(b.add(along, skip), b.add(phase, bytes));
                    let target = b.add(target, skip + passed * pitch);
                    let args = [target, b.add(source, skip), b.word(COPY_BYTES)];
                    let copy = Op::AsyncCopy { buffer: self.buffer(), bytes: COPY_BYTES as u8 };
                    b.when(b.and(in_run, b.lt(b.word(passed), left)), || b.effect(copy, &args));
                }
                source = b.add(source, b.mul(stride, together));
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

/// A thread's share of a tile, on its way through registers. All of a block's threads take part,
/// and copy aligned units whatever the size of the format's records.
pub struct RegisterCopy<'a> {
    pub tile: &'a PackedTile,
    /// Threads that copy each line.
    copiers: u32,
    held: Vec<[Var; 4]>,
}

impl<'a> RegisterCopy<'a> {
    /// `threads` is a multiple of the tile's lines.
    pub fn new(b: &Builder, tile: &'a PackedTile, threads: u32) -> RegisterCopy<'a> {
        let copiers = threads / tile.lines;
        let unit = |_| [(); 4].map(|()| b.declare(Type::Word));
        RegisterCopy {
            tile,
            copiers,
            held: (0..Self::units(tile).div_ceil(copiers)).map(unit).collect(),
        }
    }

    /// In a line, with its phase and what may be read past it.
    pub fn units(tile: &PackedTile) -> u32 {
        (tile.run_bytes + COPY_BYTES - tile.align + 4 * u32::from(tile.may_overread))
            .div_ceil(COPY_BYTES)
    }

    /// Which of the tile's lines this thread copies.
    pub fn line(&self, b: &Builder) -> Value {
        b.div(thread_index(b), self.copiers)
    }

    /// Starts the loads from `byte` on of the thread's line, which is that of `row`.
    pub fn fetch(&self, launch: &Launch, matrix: &Matrix, row: &Point, byte: Value) {
        let (b, tile) = (&launch.b, self.tile);
        let line = matrix.line_offset(tile.buffer, row);
        let phase = b.and(b.alu(Alu::Narrow, &[line]), tile.phase_mask());
        let last = b.and(b.add(phase, launch.word(&tile.line_bytes - 1)), !15);
        let first = b.and(b.add(phase, byte), !15);
        let own = b.add(first, b.mul(b.rem(thread_index(b), self.copiers), COPY_BYTES));
        let (start, region) = (b.sub(line, b.widen(phase)), matrix.regions[tile.buffer]);
        let access = Access { caching: region.caching, ..Access::aligned(region.space, 16) };
        // Past the run or the line, the last unit is read again.
        let last = b.min(last, b.add(first, COPY_BYTES * (Self::units(tile) - 1)));
        for (vars, round) in self.held.iter().zip(0..) {
            let within = b.min(b.add(own, round * COPY_BYTES * self.copiers), last);
            let words = b.load(access, b.add(start, b.widen(within)));
            vars.iter().zip(words).for_each(|(&var, word)| b.set(var, word));
        }
    }

    pub fn store(&self, b: &Builder) {
        let column = b.rem(thread_index(b), self.copiers);
        let own = b.add(b.mul(self.line(b), self.tile.pitch), b.mul(column, COPY_BYTES));
        for (vars, round) in self.held.iter().zip(0..) {
            let first = round * self.copiers;
            let access =
                Access::aligned(Space::Shared, 16).at(self.tile.offset + COPY_BYTES * first);
            let store = || b.store(access, own, &vars.map(|var| b.get(var)));
            b.when(b.lt(column, Self::units(self.tile) - first), store);
        }
    }
}
