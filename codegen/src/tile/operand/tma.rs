//! A dense operand that the tensor core reads straight from shared memory.

use gemmc_dsl::model::DimId;
use gemmc_ir::{Access, Builder, HopperOp, Op, SharedOperand, Space, Special, Type, Value};

use super::packed::{COPY_BYTES, MAX_BOX};
use super::tensor_map::TensorView;
use crate::index::Point;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::pipeline::Stage;
use crate::tile::prepass::quantized::{FACTOR_ROWS, group_count, interleaved};
use crate::tile::thread::issue;

/// The offsets of a row that one `tf32` MMA takes.
pub const OFFSETS: u32 = 8;
/// Bytes in a swizzled line.
pub const LINE_BYTES: u32 = 128;
/// Bytes along K that one product takes.
pub const MMA_K_BYTES: u32 = 32;

/// A stage holds it as boxes of lines. Lines run along K, or across it if `transposed`.
#[derive(Clone, Debug)]
pub struct TmaTile {
    pub view: TensorView,
    /// See [`TmaTile::trimmed`].
    edge: Option<TensorView>,
    transposed: bool,
    elem_bytes: u32,
    /// Elements that share a byte. The view counts them as one.
    packing: u32,
    boxes: u32,
    lines: u32,
    /// Blocks that each copy a share of every box to them all.
    sharers: u32,
}

impl TmaTile {
    /// A TMA tile of `count` along the dimensions `side` by `depth` along `k`, which is copied in
    /// pieces of `unit` bytes.
    pub fn new(
        source: &Source,
        (side, count): (&[DimId], u32),
        (k, depth): (DimId, u32),
        [sharers, unit]: [u32; 2],
    ) -> Option<TmaTile> {
        let elem_bytes = source.dense_elem()?.bytes();
        let (per_line, packing) =
            (LINE_BYTES / elem_bytes, 8u32.div_ceil(source.dense_elem()?.bits()));
        let tma_tile = |transposed: bool, dims: [&[DimId]; 2], along: u32, lines: u32| {
            let fits = along.is_multiple_of(per_line) && lines.is_multiple_of(8 * sharers);
            let view = TensorView::in_units(source, dims, [per_line, lines / sharers], unit)?
                .packed(packing);
            (fits && lines / sharers <= MAX_BOX).then_some(TmaTile {
                view,
                edge: None,
                transposed,
                elem_bytes,
                packing,
                boxes: along / per_line,
                lines,
                sharers,
            })
        };
        tma_tile(false, [&[k], side], depth / packing, count)
            .or_else(|| tma_tile(true, [side, &[k]], count, depth).filter(|_| elem_bytes == 2))
    }

    /// The same without the rows past the matrix, whose lines of a stage keep what they held. TMA takes
    /// three times as long to fill a line with zeros as to copy it.
    pub fn trimmed(self) -> TmaTile {
        TmaTile { edge: self.is_k_major().then(|| self.view.edge()), ..self }
    }

    pub fn views(&self) -> impl Iterator<Item = &TensorView> {
        [&self.view].into_iter().chain(&self.edge)
    }

    /// Of so many `lines` from `first` on, those that are copied.
    fn present(&self, launch: &Launch, first: Value, lines: u32) -> Value {
        let b = &launch.b;
        self.edge.as_ref().map_or(b.word(lines), |edge| {
            let all = launch.word(edge.lines());
            b.min(b.sub(all, b.min(first, all)), lines)
        })
    }

    /// What [`TmaTile::load`] brings of the tile whose first row is `first`.
    pub fn loaded_bytes(&self, launch: &Launch, first: Value) -> Value {
        launch.b.mul(self.present(launch, first, self.lines), self.boxes * LINE_BYTES)
    }

    /// One of `count` rows that lie anywhere in the source.
    pub fn gathered(source: &Source, count: u32, depth: (DimId, u32)) -> Option<TmaTile> {
        let tile = TmaTile::new(source, (&[], count), depth, [1, COPY_BYTES])?;
        Some(TmaTile { view: tile.view.gathered(source), ..tile })
    }

    /// Copies one `chunk` of each box's `line`, from `k` on of the row at `start`.
    pub fn gather(
        &self,
        launch: &Launch,
        (stage, offset): (Stage, u32),
        [line, chunk]: [Value; 2],
        [start, k]: [Value; 2],
    ) {
        let b = &launch.b;
        let own = b.add(b.mul(line, LINE_BYTES), b.mul(b.xor(chunk, b.rem(line, 8)), COPY_BYTES));
        let first = b.add(b.div(k, self.packing), b.mul(chunk, COPY_BYTES / self.elem_bytes));
        for index in 0..self.boxes {
            let to = b.add(b.add(stage.data, own), offset + index * self.lines * LINE_BYTES);
            let along = b.add(first, index * LINE_BYTES / self.elem_bytes);
            self.view.copy_unit(launch, to, [start, along]);
        }
    }

    pub fn is_k_major(&self) -> bool {
        !self.transposed
    }

    pub fn bytes(&self) -> u32 {
        self.boxes * self.lines * LINE_BYTES
    }

    pub fn layout(&self) -> SharedOperand {
        let transposed = self.transposed.then_some(self.lines * LINE_BYTES);
        SharedOperand { swizzle_bytes: LINE_BYTES, stride_bytes: 8 * LINE_BYTES, transposed }
    }

    /// Bytes from one MMA row of 64 to the next.
    pub fn mma_row_bytes(&self) -> u32 {
        LINE_BYTES * if self.transposed { self.lines } else { 64 }
    }

    /// Bytes from the TMA tile's start to the operand that is `along` bytes into its depth.
    pub fn offset_of(&self, b: &Builder, along: Value) -> Value {
        if self.transposed {
            return b.mul(along, LINE_BYTES / self.elem_bytes);
        }
        b.add(b.mul(b.div(along, LINE_BYTES), self.lines * LINE_BYTES), b.rem(along, LINE_BYTES))
    }

    /// Starts the copies of the TMA tile whose first element is at `corner`: along its side, then K.
    pub fn load(
        &self,
        launch: &Launch,
        stage: Stage,
        corner: [Value; 2],
        batch: &Point,
        streamed: bool,
    ) {
        let (b, multicast, own) = (&launch.b, self.sharers > 1, self.lines / self.sharers);
        let shares = self.shares(launch, corner, batch);
        let copy = |view: &TensorView| {
            for (offset, coordinates) in &shares {
                let mut args =
                    [&[b.add(stage.data, *offset), stage.full], &coordinates[..]].concat();
                args.extend(multicast.then(|| b.word((1 << self.sharers) - 1)));
                issue(
                    b,
                    HopperOp::TensorLoad { map: view.bind(launch), multicast, streamed },
                    &args,
                );
            }
        };
        let present = self.present(launch, shares[0].1[1], own);
        let at_edge = || b.when(b.ne(present, 0), || self.edge.iter().for_each(copy));
        b.branch(b.eq(present, own), || copy(&self.view), at_edge);
    }

    /// The same without TMA, by so many `threads`, each with its number.
    pub fn load_by_threads(
        &self,
        launch: &Launch,
        stage: Stage,
        corner: [Value; 2],
        batch: &Point,
        threads: (Value, u32),
    ) {
        for (offset, coordinates) in self.shares(launch, corner, batch) {
            self.view.copy_by_threads(
                launch,
                launch.b.add(stage.data, offset),
                &coordinates,
                threads,
            );
        }
    }

    /// Starts to bring into L2 what [`TmaTile::load`] would copy.
    pub fn prefetch(&self, launch: &Launch, corner: [Value; 2], batch: &Point) {
        for (_, coordinates) in self.shares(launch, corner, batch) {
            issue(
                &launch.b,
                HopperOp::TensorPrefetch { map: self.view.bind(launch) },
                &coordinates,
            );
        }
    }

    /// This block's share of each box: its offset in the TMA tile, and its coordinates.
    fn shares(
        &self,
        launch: &Launch,
        [first, k]: [Value; 2],
        batch: &Point,
    ) -> Vec<(Value, Vec<Value>)> {
        let b = &launch.b;
        let rank = b.rem(b.special(Special::BlockIndex), self.sharers);
        let line = b.mul(rank, self.lines / self.sharers);
        let (inner, outer) =
            if self.transposed { (first, k) } else { (b.div(k, self.packing), first) };
        let share = |index: u32| {
            let corner = [b.add(inner, index * LINE_BYTES / self.elem_bytes), b.add(outer, line)];
            let offset = b.mul(b.add(line, index * self.lines), LINE_BYTES);
            (offset, self.view.coordinates(launch, corner, batch))
        };
        (0..self.boxes).map(share).collect()
    }
}

/// Loads a warp's fragments for `mma.sync` from a [`TmaTile`]. Each method takes a row, counting
/// from the warp's first, and a distance along K in bytes.
pub struct FragmentReader<'a> {
    pub b: &'a Builder,
    pub tile: &'a TmaTile,
    /// Of the tile, in shared memory.
    pub start: Value,
    /// The warp's first row, a multiple of 16.
    pub first: Value,
    pub lane: Value,
}

impl FragmentReader<'_> {
    /// Sixteen rows of one k-step.
    pub fn a(&self, row: u32, along: Value) -> Vec<Value> {
        let (b, lane) = (self.b, self.lane);
        self.matrices([b.and(lane, 8), b.div(lane, 16)], row, along, 4)
    }

    /// Eight rows of one or two k-steps.
    pub fn b(&self, row: u32, along: Value, steps: usize) -> Vec<Value> {
        let b = self.b;
        self.matrices(
            [b.word(0), b.rem(b.div(self.lane, 8), 2 * steps as u32)],
            row,
            along,
            2 * steps,
        )
    }

    /// Twice eight rows of one k-step.
    pub fn b_pair(&self, row: u32, along: Value) -> Vec<Value> {
        let (b, lane) = (self.b, self.lane);
        self.matrices([b.mul(b.div(lane, 16), 8), b.rem(b.div(lane, 8), 2)], row, along, 4)
    }

    /// Eight rows of two k-steps, in the order in which each lane of a quad has a quarter of a line.
    pub fn b_in_runs(&self, row: u32, along: Value) -> Vec<Value> {
        let (b, quad) = (self.b, self.b.div(self.lane, 4));
        let chunk = b.add(b.mul(b.rem(self.lane, 4), 2), b.rem(b.div(along, 2 * MMA_K_BYTES), 2));
        let address =
            self.address(b.div(along, LINE_BYTES), [b.add(self.first, quad), b.word(row)], chunk);
        b.load(Access::aligned(Space::Shared, 16), address).to_vec()
    }

    /// `own` is the first row and the chunk along K of the 8 by 8 matrix that this lane points into.
    fn matrices(&self, own: [Value; 2], row: u32, along: Value, count: usize) -> Vec<Value> {
        let (b, transposed) = (self.b, self.tile.transposed);
        let (within, first) = (b.rem(self.lane, 8), b.add(self.first, own[0]));
        let address = if transposed {
            let (row, line) = (b.add(first, row), b.add(within, b.mul(own[1], 8)));
            self.address(
                b.div(row, LINE_BYTES / 2),
                [line, b.div(along, 2)],
                b.rem(b.div(row, 8), 8),
            )
        } else {
            let chunk = b.add(own[1], b.div(b.rem(along, LINE_BYTES), 16));
            self.address(b.div(along, LINE_BYTES), [b.add(first, within), b.word(row)], chunk)
        };
        b.inst(Op::LoadMatrix { transposed }, &[address], &vec![Type::Word; count]).to_vec()
    }

    /// Of a 16-byte chunk of one box. Its line is a lane's own plus a multiple of eight.
    fn address(&self, index: Value, [own, below]: [Value; 2], chunk: Value) -> Value {
        let b = self.b;
        let swizzled = b.add(b.mul(own, LINE_BYTES), b.mul(b.xor(chunk, b.rem(own, 8)), 16));
        let past = b.mul(b.add(b.mul(index, self.tile.lines), below), LINE_BYTES);
        b.add(b.add(self.start, swizzled), past)
    }
}

/// The scales or sums of a quantized B operand. A stage holds a line of `f32` for each group,
/// or one k-step for each column where they are an operand of the tensor core.
#[derive(Clone, Debug)]
pub struct ScaleTile {
    pub view: TensorView,
    group: Option<u32>,
    lines: u32,
    line_bytes: u32,
    is_operand: bool,
}

impl ScaleTile {
    /// The span of their swizzle, as an operand.
    pub const ALIGN: u32 = 8 * MMA_K_BYTES;
    pub const LAYOUT: SharedOperand = SharedOperand {
        swizzle_bytes: MMA_K_BYTES,
        stride_bytes: ScaleTile::ALIGN,
        transposed: None,
    };

    pub fn new(
        problem: &Problem,
        source: &Source,
        group: Option<u32>,
        [columns, depth]: [u32; 2],
        [is_operand, is_gathered]: [bool; 2],
    ) -> Option<ScaleTile> {
        let nests = |group: u32| group.is_multiple_of(depth) || depth.is_multiple_of(group);
        let lines = group.map_or(1, |group| depth.div_ceil(group));
        let (side, k, groups) =
            (&problem.columns[..], [problem.kernel.summed], group_count(problem, group));
        let view = match is_operand {
            _ if is_gathered => TensorView::in_units(source, [&k, &[]], [lines, 1], 4)?
                .sized([groups, 1.into()])
                .gathered(source),
            true => {
                TensorView::new(source, [&k, side], [lines, columns])?.sized([groups, problem.n()])
            }
            false => TensorView::new(source, [side, &k], [columns, lines])?
                .sized([problem.n().round_up(FACTOR_ROWS), groups])
                .unswizzled(),
        };
        let fits = group.is_none_or(nests)
            && columns.is_multiple_of(FACTOR_ROWS)
            && (!is_operand || lines == OFFSETS);
        fits.then_some(ScaleTile { view, group, lines, line_bytes: 4 * columns, is_operand })
    }

    pub fn bytes(&self) -> u32 {
        self.lines * self.line_bytes
    }

    /// The number of the group that is `depth` elements along K.
    fn line(&self, b: &Builder, depth: Value) -> Value {
        self.group.map_or(b.word(0), |group| b.div(depth, group))
    }

    /// Bytes from the start to the line for the elements that are `depth` into the stage.
    pub fn offset_of(&self, b: &Builder, depth: Value) -> Value {
        b.mul(self.line(b, depth), self.line_bytes)
    }

    /// Copies the factors of one `column` from `k` on, out of the row at `start`.
    pub fn gather(&self, launch: &Launch, stage: Stage, column: Value, [start, k]: [Value; 2]) {
        let b = &launch.b;
        let own = b.add(stage.data, b.mul(interleaved(b, column), 4));
        for line in 0..self.lines {
            let (to, group) = (b.add(own, line * self.line_bytes), b.add(self.line(b, k), line));
            self.view.copy_unit(launch, to, [start, group]);
        }
    }

    /// By TMA, or else by so many `threads`, each with its number.
    pub fn load(
        &self,
        launch: &Launch,
        stage: Stage,
        [first, k]: [Value; 2],
        batch: &Point,
        threads: Option<(Value, u32)>,
    ) {
        let b = &launch.b;
        let corner =
            if self.is_operand { [self.line(b, k), first] } else { [first, self.line(b, k)] };
        let coordinates = self.view.coordinates(launch, corner, batch);
        if let Some(threads) = threads {
            return self.view.copy_by_threads(launch, stage.data, &coordinates, threads);
        }
        let (map, args) =
            (self.view.bind(launch), [vec![stage.data, stage.full], coordinates].concat());
        issue(b, HopperOp::TensorLoad { map, multicast: false, streamed: false }, &args);
    }
}
