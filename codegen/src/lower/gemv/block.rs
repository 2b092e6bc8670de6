//! The program of one block: the loop along K, and the epilogue.

use super::Place;
use super::lanes::Lanes;
use super::matrix::Matrices;
use super::registers::Registers;
use super::shape::{Plan, Tier};
use super::stream::{Chunk, Stream, Taken, Weights};
use crate::decode::Matrix;
use crate::index::Point;
use crate::lower::epilogue::Epilogue;
use crate::lower::launch::Launch;
use gemmc_bundle::{Check, Formula, Step};
use gemmc_ir::{Builder, Op, Value};

/// What brings in the first operand, multiplies and keeps the sums.
pub trait Multiplier {
    /// Lays out its shared memory from `start` on. Gives the end, or `None` if that passes `limit`.
    fn lay_out(&mut self, start: u32, limit: u32, needs: &mut Vec<Check>) -> Option<u32>;

    /// Its state in one program.
    fn start<'l>(&'l self, launch: &'l Launch, place: &'l Place) -> Box<dyn Sums + 'l>;
}

pub trait Sums {
    /// Reads all of a chunk that [`Sums::multiply`] will, to no effect.
    fn rehearse(&self, dot: usize, chunk: &mut Chunk);

    /// Starts the first operand's loads for the first step.
    fn fetch_first(&mut self, step: Value);

    /// Brings in the first operand for `step`. Where the second is staged, this runs between two
    /// barriers.
    fn fill(&self, step: Value);

    /// Starts the first operand's loads for after `step` of `steps`.
    fn advance(&mut self, step: Value, steps: Value);

    fn multiply(&mut self, step: Value, chunks: &mut [Chunk]);

    /// Leaves the partial sums at the start of shared memory.
    fn publish(&self);

    /// A `dot`'s finished sum for one of the block's outputs.
    fn total(&self, dot: u32, output: Value) -> Value;
}

pub fn barrier(b: &Builder) {
    b.effect(Op::Barrier { global: false }, &[]);
}

/// The operands of a block, laid out in shared memory.
pub struct Block<'p> {
    plan: &'p Plan<'p>,
    weights: Vec<Weights>,
    multiplier: Box<dyn Multiplier + 'p>,
    pub arena_bytes: u32,
    pub needs: Vec<Check>,
}

impl<'p> Block<'p> {
    /// `None` if the shape does not suit the formats, or takes more than `limit` of shared memory.
    pub fn new(plan: &'p Plan<'p>, mut limit: u32) -> Option<Block<'p>> {
        let problem = plan.problem;
        let mut all = vec![
            problem.depth_is_multiple_of(plan.depth_unit()),
            problem.is_not_zero(problem.kernel.summed),
        ];
        let routed = problem.dots.iter().flatten().filter(|source| source.ids.is_some());
        all.extend(routed.map(|source| problem.is_not_zero(source.dims[0])));
        let (mut weights, mut used) = (Vec::new(), 0);
        for [_, source] in &problem.dots {
            for stage in &mut weights.push_mut(Weights::new(plan, source, &mut all)?).stages {
                (stage.offset, used) = (used, used + stage.bytes());
            }
            limit = limit.checked_sub(Matrix::codebook_bytes(source))?;
        }
        let mut multiplier: Box<dyn Multiplier> = match plan.shape.tier {
            Tier::Matrix => Box::new(Matrices::new(plan)),
            Tier::Registers => Box::new(Registers::new(plan)),
            _ => Box::new(Lanes::new(plan)),
        };
        let arena_bytes = multiplier.lay_out(used, limit, &mut all)?;
        let mut needs = Vec::new();
        for need in all {
            if !needs.contains(&need) {
                needs.push(need);
            }
        }
        Some(Block { plan, weights, multiplier, arena_bytes, needs })
    }

    pub fn blocks(&self) -> Formula {
        let (problem, shape) = (self.plan.problem, self.plan.shape);
        problem.batch()
            * problem.n().ceil_div(shape.block_rows())
            * problem.m().ceil_div(shape.tokens)
    }

    pub fn lower(&self) -> Step {
        let launch = Launch::new(self.plan.problem, self.plan.shape.threads());
        launch.b.allocate_shared(self.arena_bytes, 16);
        self.build(&launch);
        launch.finish(self.blocks())
    }

    fn build(&self, launch: &Launch) {
        let (b, plan, shape) = (&launch.b, self.plan, self.plan.shape);
        let dots = &plan.problem.dots;
        let starts_early = dots.iter().all(|[x, w]| w.is_const && w.ids.or(x.ids).is_none());
        launch.release_next();
        if !starts_early {
            launch.wait_for_previous();
        }
        let place = Place::new(launch, plan);
        let open = |weights| Stream::open(launch, plan, &place, weights);
        let mut streams: Vec<Stream> = self.weights.iter().map(open).collect();
        let mut sums = self.multiplier.start(launch, &place);
        // Not a constant, so that this pass makes the same loads as those in the loop.
        let first = b.get(b.var(b.word(0)));
        fetch(&mut streams, &*sums, first);
        if starts_early {
            launch.wait_for_previous();
        }
        sums.fetch_first(first);
        let mut epilogue = Epilogue::new(launch);
        let early_point = self.fetch_epilogue_inputs(launch, &place, &mut epilogue);
        if dots.iter().any(|[_, w]| Matrix::codebook_bytes(w) > 0) {
            barrier(b);
        }
        b.for_range(0, self.steps(launch), 1, |step| {
            self.step(launch, &place, &mut streams, &mut *sums, step)
        });
        barrier(b);
        sums.publish();
        barrier(b);
        b.for_range(place.thread, shape.outputs(), shape.threads(), |output| {
            let (point, is_inside) = place.output(launch, output);
            b.when(is_inside, || {
                let total = |dot| sums.total(dot, b.pinned(output));
                let totals: Vec<Value> = (0..dots.len() as u32).map(total).collect();
                epilogue.finish(early_point.as_ref().unwrap_or(&point), &totals);
            });
        });
    }

    /// Loads a bias or the like ahead of the loop, where each thread has at most one output and
    /// no input can be the result. Gives the point of that output.
    fn fetch_epilogue_inputs(
        &self,
        launch: &Launch,
        place: &Place,
        epilogue: &mut Epilogue,
    ) -> Option<Point> {
        let (kernel, shape) = (launch.problem.kernel, self.plan.shape);
        let may_alias = kernel.params.iter().any(|param| param.dims == kernel.result_dims);
        (!may_alias && shape.outputs() <= shape.threads()).then(|| {
            let point = place.output(launch, launch.b.rem(place.thread, shape.outputs())).0;
            epilogue.evaluate(&point, &vec![launch.b.float(0.0); self.weights.len()]);
            point
        })
    }

    fn steps(&self, launch: &Launch) -> Value {
        launch.word(launch.problem.k().ceil_div(self.plan.shape.step_depth()))
    }

    fn step(
        &self,
        launch: &Launch,
        place: &Place,
        streams: &mut [Stream],
        sums: &mut dyn Sums,
        step: Value,
    ) {
        let (b, shape, steps) = (&launch.b, self.plan.shape, self.steps(launch));
        let barrier_if_staged = || b.when(b.bool(shape.staged), || barrier(b));
        barrier_if_staged();
        // NVIDIA's compilers wait for all the loads that cross a branch at once, so every use of
        // the last step's comes before the first new one.
        sums.fill(step);
        let taken: Vec<Taken> = streams.iter().map(Stream::land).collect();
        let next = b.add(step, 1);
        b.when(b.lt(next, steps), || fetch(streams, sums, b.pinned(next)));
        sums.advance(step, steps);
        barrier_if_staged();
        let chunk = b.add(b.mul(step, shape.lanes), place.lane);
        b.when(b.lt(chunk, launch.word(launch.problem.k() / shape.depth)), || {
            let chunks = streams.iter().zip(taken).map(|(it, taken)| it.chunk(step, taken));
            sums.multiply(step, &mut chunks.collect::<Vec<_>>());
        });
    }
}

fn fetch(streams: &mut [Stream], sums: &dyn Sums, step: Value) {
    for (dot, stream) in streams.iter_mut().enumerate() {
        stream.fetch(step, |chunk| sums.rehearse(dot, chunk));
    }
}
