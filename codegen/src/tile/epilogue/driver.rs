//! Evaluates the epilogue on runs of elements, rounds them once, and stores them.
//!
//! An input of the epilogue may be the result's own buffer. So no thread may read an element that
//! another could have stored, and this is the one place that sees to it.

use gemmc_bundle::{Check, Formula};
use gemmc_dsl::model::{ParamId, Product};
use gemmc_ir::{Value, Var};

use super::evaluate::Evaluator;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::all_hold;
use crate::math::pack;
use crate::tile::layout::Layout;
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::{WARP_SIZE, lane_index, sync_warp};

/// Columns in a run, unless it is long.
pub const RUN: u32 = 4;
pub const LONG_RUN: u32 = 8;

/// Neighbouring elements along the result's last dimension.
pub struct Run {
    /// The first. Where the run is outside the result, it is one that stands in for it.
    pub start: Point,
    pub is_inside: Value,
    /// For each element, the finished sum of each `dot`.
    pub sums: Vec<Vec<Value>>,
    /// Inputs that the caller has fetched, and that all the elements share.
    pub given: Vec<(ParamId, Value)>,
}

/// Whose elements stand in for runs that are outside the result. Loads then need no guard, and go
/// out together.
#[derive(Clone, Copy, PartialEq)]
pub enum StandIn {
    Thread,
    Warp,
    Any,
}

impl Run {
    /// `by_dot` has all the elements' sums of each `dot`.
    pub fn new(start: Point, is_inside: Value, by_dot: &[Vec<Value>]) -> Run {
        let element = |i: usize| by_dot.iter().map(|sums| sums[i]).collect();
        Run {
            start,
            is_inside,
            sums: (0..by_dot[0].len()).map(element).collect(),
            given: Vec::new(),
        }
    }

    pub fn one(start: Point, is_inside: Value, sums: Vec<Value>) -> Run {
        Run { start, is_inside, sums: vec![sums], given: Vec::new() }
    }
}

/// Make one for each stretch of straight-line code: it reuses what it has loaded, such as a bias.
pub struct Epilogue<'l> {
    launch: &'l Launch<'l>,
    evaluator: Evaluator<'l>,
    run: u32,
    /// What accesses to whole runs rest on.
    pub needs: Vec<Check>,
}

impl<'l> Epilogue<'l> {
    /// For runs that start at multiples of `run`.
    pub fn new(launch: &'l Launch<'l>, run: u32) -> Epilogue<'l> {
        let mut evaluator = Evaluator::new(launch);
        let needs = if run > 1 { evaluator.promise_runs(run) } else { Vec::new() };
        Epilogue { launch, evaluator, run, needs }
    }

    /// Whether an input could be the result's own buffer.
    pub fn may_alias(kernel: &Product) -> bool {
        kernel.params.iter().any(|param| param.dims == kernel.result_dims)
    }

    /// Loads the inputs of the element at `point` now, for later. None may alias the result.
    pub fn prefetch(&mut self, point: &Point) {
        let zeros = vec![self.launch.b.float(0.0); self.launch.problem.dots.len()];
        self.evaluator.evaluate(point, &zeros, &[]);
    }

    /// A run's results as `F32`s. `given` has the inputs that the caller has fetched, if the run
    /// is one element.
    pub fn evaluate(&mut self, run: &Run, given: &[(ParamId, Value)]) -> Vec<Value> {
        let (start, last) = (&run.start, self.launch.problem.kernel.result_dims.last());
        let element = |(sums, past): (&Vec<Value>, u32)| {
            let moved = last.filter(|_| past > 0).map(|&dim| start.with(dim, start.at(dim) + past));
            self.evaluator.evaluate(moved.as_ref().unwrap_or(start), sums, given)
        };
        run.sums.iter().zip(0..).map(element).collect()
    }

    pub fn finish(&mut self, runs: &[Run], stand_in: StandIn) {
        let (launch, b, kernel) = (self.launch, &self.launch.b, self.launch.problem.kernel);
        if stand_in == StandIn::Any && Epilogue::may_alias(kernel) {
            for run in runs {
                let own = Run {
                    is_inside: b.bool(true),
                    start: run.start.clone(),
                    sums: run.sums.clone(),
                    given: run.given.clone(),
                };
                b.when(run.is_inside, || {
                    Epilogue::new(launch, self.run).finish(&[own], StandIn::Thread)
                });
            }
            return;
        }
        let rounded = |run: &Run| pack(b, kernel.result_elem, &self.evaluate(run, &run.given));
        let results: Vec<Vec<Value>> = runs.iter().map(rounded).collect();
        b.when(b.bool(stand_in == StandIn::Warp), || sync_warp(b));
        for (run, words) in runs.iter().zip(results) {
            b.when(run.is_inside, || {
                self.evaluator.store(&run.start, &words, run.sums.len() as u32)
            });
        }
    }
}

/// Stores a warp's fragments of one `dot` straight from registers. Each has its corner within the
/// tile, and runs that lie inside the result or outside it together. Gives what that needs.
pub fn finish_fragments(
    work: &WorkTile,
    layout: &Layout,
    fragments: &[([Index; 2], &[Var])],
) -> Vec<Check> {
    let (b, len) = (&work.launch.b, layout.run());
    let (own, mut runs) = (layout.origin(b, &Index::below(lane_index(b), WARP_SIZE)), Vec::new());
    for (corner, registers) in fragments {
        for (sums, first) in registers.chunks(len as usize).zip((0..).step_by(len as usize)) {
            let [row, column] = [0, 1]
                .map(|side| corner[side].clone() + own[side].clone() + layout.offset(first)[side]);
            let sums = [sums.iter().map(|&sum| b.get(sum)).collect()];
            runs.push(Run::new(
                work.element([&row, &column], len),
                work.contains([&row, &column]),
                &sums,
            ));
        }
    }
    let mut epilogue = Epilogue::new(work.launch, len);
    epilogue.finish(&runs, StandIn::Any);
    epilogue.needs
}

/// Finishes a run of columns from `column`, a multiple of its length, up to the last. It takes
/// wide accesses where the launch's alignment allows. `row` holds the coordinates of the row and
/// batch, and `sums` a run for each `dot`.
pub fn finish_run(launch: &Launch, row: &Point, column: &Index, sums: &[Vec<Value>]) {
    let (b, problem) = (&launch.b, launch.problem);
    let (first, columns) = (column.value(b), launch.word(problem.n()));
    let len = sums[0].len() as u32;
    let mut wide = Epilogue::new(launch, len);
    let aligned = match problem.columns.last() {
        last @ Some(_) if last == problem.kernel.result_dims.last() => all_hold(&wide.needs),
        _ => Formula::Const(0),
    };
    let at_once = || {
        let start = row.and(&launch.unflatten_run(&problem.columns, column, len));
        wide.finish(&[Run::new(start, b.bool(true), sums)], StandIn::Thread);
    };
    let one_by_one = || {
        b.for_range(0, b.min(b.sub(columns, first), len), 1, |i| {
            let pick = |run: &Vec<Value>| {
                (1..len).fold(run[0], |value, at| b.select(b.eq(i, at), run[at as usize], value))
            };
            let point = row.and(&launch.unflatten(&problem.columns, &Index::of(b.add(first, i))));
            let element = Run::one(point, b.bool(true), sums.iter().map(pick).collect());
            Epilogue::new(launch, 1).finish(&[element], StandIn::Thread);
        });
    };
    b.when(b.lt(first, columns), || b.branch(launch.holds(aligned), at_once, one_by_one));
}
