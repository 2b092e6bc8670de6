//! A warp's part of a tile, on its way from accumulators to the result.

use std::ops::Range;

use gemmc_bundle::Check;
use gemmc_dsl::model::ParamId;
use gemmc_element::Elem;
use gemmc_ir::{Builder, HopperOp, Special, Value};

use super::broadcast::{Broadcast, Held};
use super::deferred::Deferred;
use super::inputs::{Arrived, Inputs};
use super::scatter::{Band, ColumnInputs, Scatter};
use super::staging::{CHUNK_BYTES, Staging};
use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::math::pack;
use crate::tile::epilogue::driver::{Epilogue, Run, StandIn};
use crate::tile::epilogue::evaluate::Evaluator;
use crate::tile::mma::warpgroup::promote::WarpgroupAccumulators;
use crate::tile::mma::warpgroup::tiling::{ACCUMULATORS, WARPGROUP_SIZE, WGMMA_M, WarpgroupTiling};
use crate::tile::operand::tma::LINE_BYTES;
use crate::tile::pipeline::{Pipeline, PipelineState};
use crate::tile::scheduler::persistent::{Persistent, TileSegment};
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::{elect, issue};

/// Elements whose inputs a thread loads at once, which takes registers. Storing them from
/// there takes twice as many again.
const EVALUATED_TOGETHER: usize = 72;

#[derive(Clone)]
pub struct TileStore {
    shape: WarpgroupTiling,
    staging: Option<Staging>,
    scatter: Option<Scatter>,
    pub inputs: Option<Inputs>,
    broadcasts: Vec<Broadcast>,
}

/// A consumer's state from tile to tile.
pub struct Stores<'a> {
    output: &'a TileStore,
    /// Given where the output is staged.
    deferred: Option<Deferred<'a>>,
}

/// The inputs that wait in registers while a tile is multiplied.
pub struct Waiting<'a> {
    held: Vec<Held<'a>>,
    of_columns: ColumnInputs,
}

impl TileStore {
    pub fn new(problem: &Problem, shape: &WarpgroupTiling) -> TileStore {
        TileStore {
            shape: *shape,
            staging: Staging::new(problem, shape),
            scatter: Scatter::new(problem, shape),
            inputs: None,
            broadcasts: Vec::new(),
        }
    }

    pub fn staging(&self) -> Option<&Staging> {
        self.staging.as_ref()
    }

    pub fn is_staged(&self) -> bool {
        self.staging.is_some()
    }

    /// Of shared memory.
    pub fn bytes(&self) -> u32 {
        let staged = self.staging.as_ref().map_or(0, |staging| staging.buffers * CHUNK_BYTES);
        self.shape.storing_warps() * if self.scatter.is_some() { Scatter::BYTES } else { staged }
    }

    /// Gives it `room` bytes from `offset` on, of which it takes what it has use for.
    pub fn place(&mut self, offset: u32, room: u32) {
        if let Some(staging) = &mut self.staging {
            staging.buffers =
                staging.chunks().min(room / (self.shape.storing_warps() * CHUNK_BYTES));
            staging.offset = offset;
        }
        self.scatter.iter_mut().for_each(|scatter| scatter.offset = offset);
    }

    /// Lets its large inputs follow a tile through `pipeline`. Where it is staged, small inputs wait
    /// in `spare` registers, and so do chunks that there is no room for, if they `may_defer`.
    pub fn share(&mut self, problem: &Problem, pipeline: &Pipeline, spare: u32, may_defer: bool) {
        let by_tma = self.staging.as_ref().filter(|_| self.shape.uses_tma(problem.arch));
        self.inputs = Inputs::new(problem, &self.shape, by_tma, pipeline);
        let Some(staging) = &mut self.staging else { return };
        self.broadcasts = Broadcast::all(problem, &self.shape, spare);
        // Where inputs follow a tile through the pipeline, deferring its stores is slower.
        if may_defer && !self.shape.ping_pong && self.inputs.is_none() {
            let spare = spare - self.broadcasts.iter().map(|input| input.registers).sum::<u32>();
            staging.deferred =
                (spare / staging.chunk_words()).min(staging.chunks() - staging.buffers);
        }
    }

    pub fn start<'a>(&'a self, launch: &'a Launch) -> Stores<'a> {
        Stores { output: self, deferred: self.staging.as_ref().map(|it| Deferred::new(launch, it)) }
    }

    /// Elements along the columns that are inside the result or outside it together.
    fn run_length(&self) -> u32 {
        self.staging.as_ref().map_or(1, |staging| if staging.turned { 1 } else { 2 })
    }

    pub fn needs(&self, launch: &Launch) -> Vec<Check> {
        let copies = self.staging.iter().flat_map(|staging| staging.view.needs.clone());
        let runs = self.scatter.iter().flat_map(|_| Scatter::needs(launch));
        let inputs = self.inputs.iter().flat_map(Inputs::needs);
        copies
            .chain(runs)
            .chain(inputs)
            .chain(Epilogue::new(launch, self.run_length()).needs)
            .collect()
    }

    /// Brings the tile's part of each large input of the epilogue into L2, while it is multiplied.
    fn prefetch(&self, place: &WorkTile) {
        let (launch, inputs) = (place.launch, self.inputs.as_ref());
        let (b, problem) = (&launch.b, launch.problem);
        let Some(Staging { turned, .. }) = self.staging else { return };
        let rows = (&problem.rows, &place.origin[0], self.shape.rows(), problem.m());
        let columns = (&problem.columns, &place.origin[1], self.shape.columns, problem.n());
        let [outer, inner] = if turned { [columns, rows] } else { [rows, columns] };
        let threads = self.shape.partners() * WARPGROUP_SIZE;
        for (_, source) in Evaluator::new(launch)
            .whole_inputs()
            .filter(|(param, _)| !inputs.is_some_and(|it| it.holds(*param)))
        {
            let per_line = LINE_BYTES / source.dense_elem().map_or(1, Elem::bytes);
            let lines = inner.2.div_ceil(per_line);
            let first = b.rem(b.special(Special::ThreadIndex), threads);
            b.for_range(first, lines * outer.2, threads, |line| {
                let steps = [b.div(line, lines), b.mul(b.rem(line, lines), per_line)];
                let mut point = place.batch.clone();
                for ((dims, start, _, size), step) in [&outer, &inner].into_iter().zip(steps) {
                    let at = b.min(b.add(start.value(b), step), launch.word(size - 1));
                    point = point.and(&launch.unflatten(dims, &Index::of(at)));
                }
                let offset = Matrix::bind(launch, source, &point).line_offset(0, &point);
                let buffer = launch.buffer(source.buffers[0].arg.clone());
                issue(b, HopperOp::Prefetch { buffer }, &[offset]);
            });
        }
    }

    /// Finishes and stores this warp's part of a tile.
    fn write(
        &self,
        place: &WorkTile,
        accumulators: &WarpgroupAccumulators,
        (inputs, Waiting { held, of_columns }): (Option<&Arrived>, &Waiting),
        deferred: Option<&Deferred>,
    ) {
        let (launch, b) = (place.launch, &place.launch.b);
        let first = b.add(place.origin[0].value(b), self.shape.first_row(b));
        let arrived = inputs.map_or(0, |arrived| arrived.inputs.count() as usize);
        for mma_row in 0..self.shape.mma_rows {
            let accumulators =
                accumulators.iter().map(|mma_rows| &mma_rows[mma_row as usize][..]).collect();
            let band = Band {
                place,
                row: b.add(first, mma_row * WGMMA_M),
                column: place.origin[1].value(b),
                accumulators,
            };
            if let Some(scatter) = &self.scatter {
                scatter.finish(&band, of_columns);
                continue;
            }
            let count = band.accumulators[0].len();
            let Some((staging, deferred)) = self.staging.as_ref().zip(deferred) else {
                let together = count.div_ceil(count.div_ceil(EVALUATED_TOGETHER / 3));
                let together = together.next_multiple_of(4);
                for first in (0..count).step_by(together) {
                    self.evaluate(&band.part(first..count.min(first + together)), &[]);
                }
                continue;
            };
            let origin = staging.view.coordinates(
                launch,
                staging.corner([first, band.column]),
                &place.batch,
            );
            let in_chunk = staging.columns as usize / 2;
            // With nothing left to load, the first chunk need not wait for others.
            let loads = Evaluator::new(launch).input_count() > held.len() + arrived;
            let together =
                if loads { (EVALUATED_TOGETHER / in_chunk).max(1) } else { 1 } * in_chunk;
            for first in (0..count).step_by(together) {
                let part = band.part(first..count.min(first + together));
                let earlier = ((mma_row as usize * count + first) / in_chunk) as u32;
                let chunks = earlier..earlier + (part.accumulators[0].len() / in_chunk) as u32;
                let mut fetched = inputs.map_or(Vec::new(), |inputs| inputs.read(b, chunks));
                let accumulators = first..first + part.accumulators[0].len();
                fetched.extend(held.iter().map(|held| held.read(b, mma_row, accumulators.clone())));
                self.evaluate(&part, &fetched);
                for (results, number) in part.accumulators[0].chunks(in_chunk).zip(earlier..) {
                    let results: Vec<Value> = results.iter().map(|&result| b.get(result)).collect();
                    deferred.offer(
                        &origin,
                        number,
                        &pack(b, launch.problem.kernel.result_elem, &results),
                    );
                }
            }
        }
    }

    /// Runs the epilogue, and stores its results or leaves them to be staged.
    ///
    /// An element outside the result has one that this thread does own stand in for it.
    fn evaluate(&self, band: &Band, fetched: &[(ParamId, Vec<Value>)]) {
        let (launch, b, run) = (band.place.launch, &band.place.launch.b, self.run_length());
        let (rows, runs) = (launch.word(launch.problem.m()), b.div(band.place.end[1], run));
        let [row, column] = band.corner();
        b.when(b.and(b.lt(row, rows), b.lt(b.div(column, run), runs)), || {
            let (row, first) = (b.no_hoist(row), b.div(b.no_hoist(column), run));
            let own = |first: Value, past: u32, count: Value| {
                let moved = b.add(first, past);
                Index::of(if past == 0 {
                    first
                } else {
                    b.select(b.lt(moved, count), moved, first)
                })
            };
            let columns = band.columns(|past| own(first, past / run, runs) * run + past % run);
            let element = |index: usize| {
                let [down, along] = ACCUMULATORS.offset(index);
                let start = band
                    .place
                    .batch
                    .and(&launch.unflatten(&launch.problem.rows, &own(row, down, rows)));
                let is_inside =
                    b.and(b.lt(b.add(row, down), rows), b.lt(b.add(first, along), runs));
                let accumulators = band
                    .accumulators
                    .iter()
                    .map(|accumulators| b.get(accumulators[index]))
                    .collect();
                Run::one(start.and(&columns[index / 4 * 2 + index % 2]), is_inside, accumulators)
            };
            let elements: Vec<Run> = (0..band.accumulators[0].len()).map(element).collect();
            let mut epilogue = Epilogue::new(launch, run);
            if !self.is_staged() {
                return epilogue.finish(&elements, StandIn::Thread);
            }
            let evaluate = |(index, element): (usize, &Run)| {
                let given: Vec<_> = fetched.iter().map(|(id, all)| (*id, all[index])).collect();
                epilogue.evaluate(element, &given)[0]
            };
            let results: Vec<Value> = elements.iter().enumerate().map(evaluate).collect();
            for ((&var, element), result) in band.accumulators[0].iter().zip(&elements).zip(results)
            {
                b.when(b.bool(result != element.sums[0][0]), || b.set(var, result));
            }
        });
    }
}

impl<'a> Stores<'a> {
    /// Starts the loads of a tile's inputs, which arrive while it is multiplied.
    pub fn begin(&self, work: &WorkTile) -> Waiting<'a> {
        let TileStore { broadcasts, shape, scatter, .. } = self.output;
        self.output.prefetch(work);
        let held = broadcasts.iter().map(|input| input.load(work.launch, work, shape)).collect();
        Waiting { held, of_columns: scatter.as_ref().map_or(Vec::new(), |it| it.begin(work)) }
    }

    /// Stores what waits of the tile before, when its turn comes.
    pub fn after_step(&self, step: Value) {
        self.deferred.iter().for_each(|deferred| deferred.after_step(step));
    }

    /// Finishes a segment's tile, if `join` says that this warp now has the whole of K.
    pub fn finish(
        &self,
        (scheduler, segment): (&Persistent, &TileSegment),
        pipeline: &PipelineState,
        (accumulators, held): (&WarpgroupAccumulators, &Waiting),
        join: impl FnOnce() -> Value,
    ) {
        let (b, deferred) = (&segment.tile.launch.b, self.deferred.as_ref());
        deferred.iter().for_each(|deferred| deferred.plan(scheduler, segment));
        // They arrive before any partial tile is handed over, since one may be the result's buffer.
        let inputs = self.output.inputs.as_ref().map(|inputs| inputs.arrive(pipeline));
        let write =
            || self.output.write(&segment.tile, accumulators, (inputs.as_ref(), held), deferred);
        b.branch(join(), write, || deferred.iter().for_each(|deferred| deferred.clear()));
        inputs.iter().for_each(|inputs| inputs.release(b, pipeline));
    }

    /// Waits for the copies that a thread has started, as it must before it ends.
    pub fn drain(&self, b: &Builder) {
        if self.output.is_staged() {
            elect(b, || issue(b, HopperOp::BulkWait(0), &[]));
        }
    }
}

impl Band<'_> {
    /// The columns that some of a thread's accumulators lie in, from a multiple of four of them on.
    fn part(&self, accumulators: Range<usize>) -> Self {
        let column =
            self.place.launch.b.add(self.column, ACCUMULATORS.offset(accumulators.start)[1]);
        Band {
            column,
            accumulators: self.accumulators.iter().map(|all| &all[accumulators.clone()]).collect(),
            ..*self
        }
    }

    /// The row and column of this thread's first sum.
    fn corner(&self) -> [Value; 2] {
        let b = &self.place.launch.b;
        let lane = b.no_hoist(b.special(Special::LaneIndex));
        let column = b.add(self.column, b.mul(b.rem(lane, 4), 2));
        [b.add(self.row, b.div(lane, 4)), column]
    }

    /// The coordinates of a thread's columns. `at` gives each from its distance past the first.
    fn columns(&self, at: impl Fn(u32) -> Index) -> Vec<Point> {
        let launch = self.place.launch;
        let column = |number: u32| {
            let column = self.place.unsorted(1, at(number / 2 * 8 + number % 2));
            launch.unflatten(&launch.problem.columns, &column)
        };
        (0..self.accumulators[0].len() as u32 / 2).map(column).collect()
    }
}
