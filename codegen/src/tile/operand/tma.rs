//! A dense operand that the tensor core reads straight from shared memory.

use gemmc_dsl::model::DimId;
use gemmc_ir::{Builder, HopperOp, SharedOperand, Special, Value};

use super::packed::MAX_BOX;
use super::tensor_map::TensorView;
use crate::index::Point;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::pipeline::Stage;
use crate::tile::prepass::quantized::{FACTOR_ROWS, group_count};
use crate::tile::thread::issue;

/// The offsets of a row that one `tf32` MMA takes.
pub const OFFSETS: u32 = 8;
/// Bytes in a swizzled line.
pub const LINE_BYTES: u32 = 128;
/// Bytes along K that one product takes.
pub const MMA_K_BYTES: u32 = 32;

/// A stage holds it as boxes of lines. Lines run along K, or across it if `transposed`.
#[derive(Clone)]
pub struct TmaTile {
    pub view: TensorView,
    transposed: bool,
    elem_bytes: u32,
    boxes: u32,
    lines: u32,
    /// Blocks that each copy a share of every box to them all.
    sharers: u32,
}

impl TmaTile {
    /// A TMA tile of `count` along the dimensions `side` by `depth` along `k`.
    pub fn new(
        source: &Source,
        (side, count): (&[DimId], u32),
        (k, depth): (DimId, u32),
        sharers: u32,
    ) -> Option<TmaTile> {
        let elem_bytes = source.dense_elem()?.bytes();
        let per_line = LINE_BYTES / elem_bytes;
        let tma_tile = |transposed: bool, dims: [&[DimId]; 2], along: u32, lines: u32| {
            let fits = along.is_multiple_of(per_line) && lines.is_multiple_of(8 * sharers);
            let view = TensorView::new(source, dims, [per_line, lines / sharers])?;
            (fits && lines / sharers <= MAX_BOX).then_some(TmaTile {
                view,
                transposed,
                elem_bytes,
                boxes: along / per_line,
                lines,
                sharers,
            })
        };
        tma_tile(false, [&[k], side], depth, count)
            .or_else(|| tma_tile(true, [side, &[k]], count, depth).filter(|_| elem_bytes == 2))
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
        let (b, map, multicast) = (&launch.b, self.view.bind(launch), self.sharers > 1);
        for (offset, coordinates) in self.shares(launch, corner, batch) {
            let mut args = [vec![b.add(stage.data, offset), stage.full], coordinates].concat();
            args.extend(multicast.then(|| b.word((1 << self.sharers) - 1)));
            issue(b, HopperOp::TensorLoad { map, multicast, streamed }, &args);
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
        let (inner, outer) = if self.transposed { (first, k) } else { (k, first) };
        let share = |index: u32| {
            let corner = [b.add(inner, index * LINE_BYTES / self.elem_bytes), b.add(outer, line)];
            let offset = b.mul(b.add(line, index * self.lines), LINE_BYTES);
            (offset, self.view.coordinates(launch, corner, batch))
        };
        (0..self.boxes).map(share).collect()
    }
}

/// The scales or accumulators of a quantized B operand. A stage holds a line of `f32` for each group,
/// or one k-step for each column where they are an operand of the tensor core.
#[derive(Clone)]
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
        is_operand: bool,
    ) -> Option<ScaleTile> {
        let nests = |group: u32| group.is_multiple_of(depth) || depth.is_multiple_of(group);
        let lines = group.map_or(1, |group| depth.div_ceil(group));
        let (side, k, groups) =
            (&problem.columns[..], [problem.kernel.summed], group_count(problem, group));
        let view = match is_operand {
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

    pub fn load(&self, launch: &Launch, stage: Stage, [first, k]: [Value; 2], batch: &Point) {
        let (b, map) = (&launch.b, self.view.bind(launch));
        let corner =
            if self.is_operand { [self.line(b, k), first] } else { [first, self.line(b, k)] };
        let coordinates = self.view.coordinates(launch, corner, batch);
        let args = [vec![stage.data, stage.full], coordinates].concat();
        issue(b, HopperOp::TensorLoad { map, multicast: false, streamed: false }, &args);
    }
}
