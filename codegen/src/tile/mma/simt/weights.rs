//! The second operand on its way to the threads, a step ahead of its use.

use gemmc_bundle::Check;
use gemmc_dsl::model::DimId;
use gemmc_ir::{Alu, Value};

use super::place::ThreadPlace;
use super::shape::{SimtPlan, WeightRoute, code_buffers};
use crate::decode::{Decoder, Matrix, Region, Tape};
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::dim;
use crate::lower::source::Source;
use crate::tile::operand::copy::RegisterCopy;
use crate::tile::operand::packed::{COPY_BYTES, PackedTile};
use crate::tile::prefetch::{Prefetch, Prefetched};
use crate::tile::shared::padded_pitch;

/// A second operand, and those of its buffers that pass through shared memory.
pub struct Weights {
    pub source: Source,
    pub stages: Vec<PackedTile>,
}

impl Weights {
    /// Stages the buffers of codes from `*used` on, or else promises the alignment that lets
    /// threads load them widely. `None` if they cannot be staged.
    pub fn new(
        plan: &SimtPlan,
        source: &Source,
        used: &mut u32,
        needs: &mut Vec<Check>,
    ) -> Option<Weights> {
        let (problem, shape) = (plan.problem, plan.shape);
        let (mut source, mut stages) = (source.clone(), Vec::new());
        if let (WeightRoute::Columns, Some(&last)) = (plan.layout, problem.columns.last()) {
            let text = format!("{} is a multiple of {}", problem.kernel.dims[last], shape.rows);
            needs.push(Check { holds: dim(last).is_multiple_of(shape.rows), text });
        }
        for buffer in code_buffers(&source).collect::<Vec<_>>() {
            if shape.staged {
                let stage =
                    stages.push_mut(staged_tile(plan, &source, buffer)?.placed(used, COPY_BYTES));
                needs.extend(stage.needs.clone());
                continue;
            }
            let align = match (source.lines(buffer, problem.kernel.summed), source.dense_elem()) {
                (Some(lines), _) => lines.align(plan.depth_unit()),
                (None, Some(elem)) => Some((shape.rows * elem.bytes()).min(16)),
                (None, None) => Some(16),
            };
            if let Some(align) = align.filter(|&align| align > source.buffers[buffer].align) {
                needs.push(source.promise(buffer, align));
            }
        }
        Some(Weights { source, stages })
    }
}

/// `None` unless a step is whole records of the buffer's lines, and threads divide among rows.
fn staged_tile(plan: &SimtPlan, source: &Source, buffer: usize) -> Option<PackedTile> {
    let (shape, k) = (plan.shape, plan.problem.kernel.summed);
    let (lines, size) = (source.lines(buffer, k)?, [shape.block_rows(), shape.step_depth()]);
    let dims = [plan.problem.columns.last().copied().unwrap_or(k), k];
    let mut tile =
        PackedTile::new(source, (buffer, false, lines), dims, size, [1, plan.depth_unit()])?;
    let is_even = lines.rows == 1
        && shape.threads().is_multiple_of(size[0])
        && lines.bytes(size[1]).is_some();
    let has_no_gaps =
        source.dense_elem().is_none() || lines.align(plan.depth_unit())? == COPY_BYTES;
    tile.may_overread = tile.align < 4;
    tile.pitch = padded_pitch(RegisterCopy::units(&tile) * COPY_BYTES, COPY_BYTES);
    (is_even && has_no_gaps).then_some(tile)
}

pub struct Stream<'l> {
    launch: &'l Launch<'l>,
    plan: &'l SimtPlan<'l>,
    place: &'l ThreadPlace<'l>,
    weights: &'l Weights,
    matrix: Matrix<'l>,
    /// For each stage, the next step's bytes.
    held: Vec<RegisterCopy<'l>>,
    /// The next step's words of the other buffers.
    ahead: Prefetch,
}

impl<'l> Stream<'l> {
    pub fn open(
        launch: &'l Launch,
        plan: &'l SimtPlan,
        place: &'l ThreadPlace<'l>,
        weights: &'l Weights,
    ) -> Self {
        let mut matrix = Matrix::bind(launch, &weights.source, &place.work.batch);
        if plan.shape.staged || plan.shape.direct || weights.source.dense_elem().is_some() {
            matrix = matrix.streamed();
        }
        matrix.regions.iter_mut().for_each(|region| region.has_narrow_terms = plan.shape.direct);
        matrix.stage_codebooks();
        let held = weights
            .stages
            .iter()
            .map(|stage| RegisterCopy::new(&launch.b, stage, plan.shape.threads()))
            .collect();
        Stream { launch, plan, place, weights, matrix, held, ahead: Prefetch::default() }
    }

    /// Starts the loads of a step. `decode` reads what the step will, and has no effect.
    pub fn fetch(&mut self, step: Value, decode: impl FnOnce(&mut Chunk)) {
        let (launch, b, shape) = (self.launch, &self.launch.b, self.plan.shape);
        for copy in &self.held {
            let row = self.place.work.point(1, &Index::of(copy.line(b)), 1);
            copy.fetch(launch, &self.matrix, &row, b.mul(step, copy.tile.run_bytes));
        }
        if self.held.len() < self.weights.source.buffers.len() {
            let step = Tape::position(b, step);
            let last_chunk = launch.word(launch.problem.k() / shape.depth - 1);
            let lane = b.min(self.place.lane, b.sub(last_chunk, b.mul(step, shape.lanes)));
            let mut ahead = std::mem::take(&mut self.ahead);
            ahead.load(b, |tape| decode(&mut self.chunk_of(step, lane, tape)));
            self.ahead = ahead;
        }
    }

    /// Stages what was fetched, and gives the rest.
    pub fn land(&self) -> Prefetched {
        self.held.iter().for_each(|copy| copy.store(&self.launch.b));
        self.ahead.take(&self.launch.b)
    }

    /// The thread's share of a step that has landed. It must lie before K.
    pub fn chunk(&self, step: Value, taken: Prefetched) -> Chunk<'l> {
        self.chunk_of(step, self.place.lane, &taken.tape_here(&self.launch.b))
    }

    /// The same of a step that was not fetched, which loads what it reads.
    pub fn unfetched_chunk(&self, step: Value) -> Chunk<'l> {
        self.chunk_of(step, self.place.lane, &Tape::default())
    }

    fn chunk_of(&self, step: Value, lane: Value, tape: &Tape) -> Chunk<'l> {
        let (launch, b, shape) = (self.launch, &self.launch.b, self.plan.shape);
        let row = |row: u32| {
            let (point, in_block) = self.place.own_column(row);
            let region = |tile: &PackedTile| {
                let address = b.alu(Alu::Narrow, &[self.matrix.line_offset(tile.buffer, &point)]);
                let byte = b.mul(step, tile.run_bytes);
                (
                    tile.buffer,
                    tile.line_region(
                        b,
                        b.word(0),
                        byte,
                        tile.line_place(b, in_block, address, byte),
                    ),
                )
            };
            Row { regions: self.weights.stages.iter().map(region).collect(), point }
        };
        Chunk {
            decoder: self.matrix.decoder().on(tape),
            rows: (0..shape.rows).map(row).collect(),
            summed: launch.problem.kernel.summed,
            start: self.plan.chunk_start(step, lane),
        }
    }
}

struct Row {
    point: Point,
    /// The buffers that are read from shared memory.
    regions: Vec<(usize, Region)>,
}

/// One thread's rows of the second operand in one step.
pub struct Chunk<'l> {
    pub decoder: Decoder<'l>,
    rows: Vec<Row>,
    summed: DimId,
    start: Index,
}

impl Chunk<'_> {
    /// Turns the decoder to a row, and gives the point of its `within`-th element.
    pub fn turn_to(&mut self, row: usize, within: u32) -> Point {
        for &(buffer, region) in &self.rows[row].regions {
            self.decoder.set_region(buffer, region);
        }
        self.rows[row].point.with(self.summed, self.start.clone() + within)
    }

    pub fn four(&mut self, row: usize, within: u32, four: [usize; 4]) -> [Point; 4] {
        four.map(|i| self.turn_to(row, within + i as u32))
    }
}
