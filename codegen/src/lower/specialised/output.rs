//! Runs the epilogue on a subgroup's sums and stores them: by the copy engine, through shared
//! memory, or straight from registers where there are few.

use super::broadcast::Held;
use super::deferred::Deferred;
use super::design::{GROUP, SLAB, Shape};
use super::inputs::{Arrived, Inputs};
use super::panel::LINE_BYTES;
use super::product::Sums;
use super::ring::{in_first_lane, run};
use super::scatter::Scatter;
use super::staging::{CHUNK_BYTES, Staging, position};
use super::strip::BAND;
use super::work::Place;
use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::epilogue::Epilogue;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::routing::Routing;
use gemmc_bundle::Check;
use gemmc_dsl::model::ParamId;
use gemmc_element::Elem;
use gemmc_ir::{Builder, HopperOp, Special, Value, Var};
use std::ops::Range;

/// Elements whose inputs a thread loads at once, which takes registers. Storing them from
/// there takes twice as many again.
const EVALUATED_TOGETHER: usize = 72;

#[derive(Clone)]
pub struct Output {
    shape: Shape,
    staging: Option<Staging>,
    scatter: Option<Scatter>,
}

/// A warpgroup's part of a tile.
pub struct Tile<'a> {
    pub place: &'a Place,
    pub routing: Option<&'a Routing>,
    pub first_slab: Value,
    pub inputs: Option<&'a Arrived<'a>>,
    pub held: &'a [Held<'a>],
    /// Given where the output is staged.
    pub deferred: Option<&'a Deferred<'a>>,
}

/// A subgroup's sixteen rows of one slab.
pub struct Band<'a> {
    pub launch: &'a Launch<'a>,
    pub place: &'a Place,
    routing: Option<&'a Routing>,
    pub row: Value,
    pub column: Value,
    /// For each `dot`. The first's come to hold the results.
    pub sums: Vec<&'a [Var]>,
}

impl Output {
    pub fn new(problem: &Problem, shape: &Shape) -> Output {
        Output {
            shape: *shape,
            staging: Staging::new(problem, shape),
            scatter: Scatter::new(problem, shape),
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
        4 * self.shape.groups * if self.scatter.is_some() { Scatter::BYTES } else { staged }
    }

    /// Gives it `room` bytes from `offset` on, of which it takes what it has use for.
    pub fn place(&mut self, offset: u32, room: u32) {
        if let Some(staging) = &mut self.staging {
            staging.buffers = staging.chunks().min(room / (4 * self.shape.groups * CHUNK_BYTES));
            staging.offset = offset;
        }
        self.scatter.iter_mut().for_each(|scatter| scatter.offset = offset);
    }

    /// Gives it `registers` to keep chunks in that staging has no room for.
    pub fn defer(&mut self, registers: u32) {
        if let Some(staging) = &mut self.staging {
            let most = registers / staging.chunk_words();
            staging.deferred = most.min(staging.chunks() - staging.buffers);
        }
    }

    /// Elements along the columns that are inside the result or outside it together.
    fn run_length(&self) -> u32 {
        self.staging.as_ref().map_or(1, |staging| if staging.turned { 1 } else { 2 })
    }

    fn epilogue<'l>(&self, launch: &'l Launch) -> (Epilogue<'l>, Vec<Check>) {
        let mut epilogue = Epilogue::new(launch);
        let needs = if self.run_length() > 1 { epilogue.promise_runs(2) } else { Vec::new() };
        (epilogue, needs)
    }

    pub fn needs(&self, launch: &Launch) -> Vec<Check> {
        let copies = self.staging.iter().flat_map(|staging| staging.view.needs.clone());
        let runs = self.scatter.iter().flat_map(|_| Scatter::needs(launch));
        copies.chain(runs).chain(self.epilogue(launch).1).collect()
    }

    /// Brings the tile's part of each large input of the epilogue into L2, while it is multiplied.
    pub fn prefetch(&self, launch: &Launch, place: &Place, inputs: Option<&Inputs>) {
        let (b, problem) = (&launch.b, launch.problem);
        let Some(Staging { turned, .. }) = self.staging else { return };
        let rows = (&problem.rows, &place.row, self.shape.rows(), problem.m());
        let columns = (&problem.columns, &place.column, self.shape.columns, problem.n());
        let [outer, inner] = if turned { [columns, rows] } else { [rows, columns] };
        let threads = self.shape.partners() * GROUP;
        for (_, source) in Epilogue::new(launch)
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
                run(b, HopperOp::Prefetch { buffer }, &[offset]);
            });
        }
    }

    /// Finishes and stores this subgroup's part of a tile.
    pub fn write(&self, launch: &Launch, tile: &Tile, sums: &Sums) {
        let (b, &Tile { place, routing, first_slab, inputs, held, deferred }) = (&launch.b, tile);
        let warp = b.rem(b.special(Special::SubgroupIndex), 4);
        let first = b.sum(place.row.value(b), [b.mul(first_slab, SLAB), b.mul(warp, BAND)]);
        let epilogue = Epilogue::new(launch);
        let arrived = inputs.map_or(0, |arrived| arrived.inputs.count() as usize);
        for slab in 0..self.shape.slabs {
            let sums = sums.iter().map(|slabs| &slabs[slab as usize][..]).collect();
            let band = Band {
                launch,
                place,
                routing,
                row: b.add(first, slab * SLAB),
                column: place.column.value(b),
                sums,
            };
            if let Some((scatter, routing)) = self.scatter.as_ref().zip(routing) {
                scatter.finish(&band, routing);
                continue;
            }
            let count = band.sums[0].len();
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
            let loads = epilogue.input_count() > held.len() + arrived;
            let together =
                if loads { (EVALUATED_TOGETHER / in_chunk).max(1) } else { 1 } * in_chunk;
            for first in (0..count).step_by(together) {
                let part = band.part(first..count.min(first + together));
                let earlier = ((slab as usize * count + first) / in_chunk) as u32;
                let chunks = earlier..earlier + (part.sums[0].len() / in_chunk) as u32;
                let mut fetched = inputs.map_or(Vec::new(), |inputs| inputs.read(b, chunks));
                let sums = first..first + part.sums[0].len();
                fetched.extend(held.iter().map(|held| held.read(b, slab, sums.clone())));
                self.evaluate(&part, &fetched);
                for (results, number) in part.sums[0].chunks(in_chunk).zip(earlier..) {
                    let results: Vec<Value> = results.iter().map(|&result| b.get(result)).collect();
                    deferred.offer(&origin, number, &epilogue.pack(&results));
                }
            }
        }
    }

    /// Waits for the copies that a thread has started, as it must before it ends.
    pub fn finish(&self, b: &Builder) {
        if self.is_staged() {
            in_first_lane(b, || run(b, HopperOp::BulkWait(0), &[]));
        }
    }

    /// Runs the epilogue, and stores its results or leaves them to be staged.
    ///
    /// An element outside the result takes its inputs from one that this thread does own, so that
    /// no load needs a guard, and none races with a store to the same buffer.
    fn evaluate(&self, band: &Band, fetched: &[(ParamId, Vec<Value>)]) {
        let (launch, b, run) = (band.launch, &band.launch.b, self.run_length());
        let (rows, runs) = (launch.word(launch.problem.m()), b.div(band.place.column_end, run));
        let [row, column] = band.corner();
        b.when(b.and(b.lt(row, rows), b.lt(b.div(column, run), runs)), || {
            let (row, first) = (b.pinned(row), b.div(b.pinned(column), run));
            let own = |first: Value, past: u32, count: Value| {
                let moved = b.add(first, past);
                Index::of(if past == 0 {
                    first
                } else {
                    b.select(b.lt(moved, count), moved, first)
                })
            };
            let mut epilogue = self.epilogue(launch).0;
            let columns = band.columns(|past| own(first, past / run, runs) * run + past % run);
            let point = |index: usize| {
                band.point(&own(row, position(index)[0], rows), &columns[index / 4 * 2 + index % 2])
            };
            let evaluate = |index: usize| {
                let dots: Vec<Value> = band.sums.iter().map(|sums| b.get(sums[index])).collect();
                let given: Vec<_> = fetched.iter().map(|(id, all)| (*id, all[index])).collect();
                (index, epilogue.evaluate_given(&point(index), &dots, &given), dots[0])
            };
            for (index, result, sum) in (0..band.sums[0].len()).map(evaluate).collect::<Vec<_>>() {
                if !self.is_staged() {
                    let [down, across] = position(index);
                    let inside =
                        b.and(b.lt(b.add(row, down), rows), b.lt(b.add(first, across), runs));
                    b.when(inside, || epilogue.store(&point(index), &[result]));
                } else if result != sum {
                    b.set(band.sums[0][index], result);
                }
            }
        });
    }
}

impl Band<'_> {
    /// The columns that some of a thread's sums lie in, from a multiple of four of them on.
    fn part(&self, sums: Range<usize>) -> Self {
        let column = self.launch.b.add(self.column, position(sums.start)[1]);
        Band { column, sums: self.sums.iter().map(|all| &all[sums.clone()]).collect(), ..*self }
    }

    /// The row and column of this thread's first sum.
    fn corner(&self) -> [Value; 2] {
        let b = &self.launch.b;
        let lane = b.pinned(b.special(Special::LaneIndex));
        let column = b.add(self.column, b.mul(b.rem(lane, 4), 2));
        [b.add(self.row, b.div(lane, 4)), column]
    }

    /// The coordinates of a thread's columns. `at` gives each from its distance past the first.
    fn columns(&self, at: impl Fn(u32) -> Index) -> Vec<Point> {
        let launch = self.launch;
        let column = |number: u32| {
            let position = at(number / 2 * 8 + number % 2);
            let sorted = |routing: &Routing| routing.row(launch, position.value(&launch.b));
            let column = self.routing.map(sorted).map_or(position.clone(), Index::of);
            launch.unflatten(&launch.problem.columns, &column)
        };
        (0..self.sums[0].len() as u32 / 2).map(column).collect()
    }

    pub fn point(&self, row: &Index, column: &Point) -> Point {
        self.place.batch.and(&self.launch.unflatten(&self.launch.problem.rows, row)).and(column)
    }
}
