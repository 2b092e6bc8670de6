//! Groups the rows of a product with `w[ids]` by the matrix that they choose, on the device.
//!
//! A first launch sorts the rows by expert and cuts each expert's into tiles. The number of tiles
//! depends only on the dimensions, so the product can be captured in a graph; the spare ones are
//! empty. Ids out of range make one more group, whose sums the epilogue replaces by zeros.

use crate::lower::Step;
use gemmc_bundle::{Check, Formula};
use gemmc_dsl::model::DimId;
use gemmc_ir::{Access, Op, Space, Special, Type, Value};

use crate::decode::Matrix;
use crate::index::{Index, MAX_EXTENT, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, dim};
use crate::lower::scratch::{Scratch, workspace};

const MOST_THREADS: u32 = 256;
/// Ids that a thread has in flight, where there are many.
const LOADED_TOGETHER: u32 = 8;
const TILE_BYTES: u32 = 16;

#[derive(Clone)]
pub struct Routing {
    /// The dimension that the ids choose along.
    pub experts: DimId,
    rows: Formula,
    tile_rows: u32,
    /// Workspace offsets of the sorted rows, and of the tiles.
    order: Formula,
    table: Formula,
}

/// Some rows that chose one expert.
pub struct RoutedTile {
    /// The coordinate to bind the second operands at. It is in range even where the ids were not.
    pub expert: Point,
    /// The position of its first row in the sorted order.
    pub first: Value,
    /// How many rows it has; 0 for a spare tile.
    pub count: Value,
}

impl Routing {
    /// `problem` with the dimensions of the ids among its rows, if the same ids pick every second
    /// operand and no first one.
    pub fn grouped<'k>(problem: &Problem<'k>) -> Option<Problem<'k>> {
        let (kernel, weights) = (problem.kernel, &problem.dots[0][1]);
        let (ids, experts) = (weights.ids?, weights.dims[0]);
        let alike = problem
            .dots
            .iter()
            .all(|[x, w]| x.ids.is_none() && w.ids == Some(ids) && w.dims[0] == experts);
        let is_routed = |id: &DimId| kernel.params[ids].dims.contains(id);
        let dims = kernel.result_dims.iter().copied();
        let rows = dims.filter(|id| is_routed(id) || problem.rows.contains(id)).collect();
        let batches = problem.batches.iter().copied().filter(|id| !is_routed(id)).collect();
        let grouped = Problem { rows, batches, ..problem.clone() };
        (alike && !kernel.result_dims.contains(&experts)).then_some(grouped)
    }

    /// Adds the launch that sorts the rows of a [`Routing::grouped`] problem.
    pub fn new(problem: &Problem, scratch: &mut Scratch, tile_rows: u32) -> Routing {
        let (experts, rows) = (experts(problem), problem.m());
        let order = scratch.reserve(&rows * 4);
        let mut routing = Routing { experts, rows, tile_rows, order, table: Formula::Const(0) };
        routing.table = scratch.reserve(routing.tiles() * TILE_BYTES);
        scratch.before.push(routing.sort(problem));
        routing
    }

    /// The precondition that a word can count the rows.
    pub fn rows_fit(&self) -> Check {
        Check { holds: self.rows.at_most(MAX_EXTENT), text: "there are under 2^31 rows".into() }
    }

    /// The number of tiles, spare ones included.
    pub fn tiles(&self) -> Formula {
        &self.rows / self.tile_rows + dim(self.experts) + 1
    }

    pub fn tile(&self, launch: &Launch, tile: Value) -> RoutedTile {
        let words = launch.b.load(table_access(launch), self.table_offset(launch, tile));
        let expert = Point::default().with(self.experts, Index::of(words[0]));
        RoutedTile { expert, first: words[1], count: words[2] }
    }

    /// The flat row at a `position` in the sorted order.
    pub fn row(&self, launch: &Launch, position: Value) -> Value {
        let access = Access::aligned(workspace(launch), 4);
        launch.b.load(access, self.order_offset(launch, position))[0]
    }

    fn order_offset(&self, launch: &Launch, position: Value) -> Value {
        launch.b.add(launch.wide(&self.order), launch.b.mul(launch.b.widen(position), 4))
    }

    fn table_offset(&self, launch: &Launch, tile: Value) -> Value {
        launch.b.add(launch.wide(&self.table), launch.b.mul(launch.b.widen(tile), TILE_BYTES))
    }

    /// A block for each group counts the rows before its own, then lists those. Their order within
    /// the group varies from run to run, which no row's result depends on.
    fn sort(&self, problem: &Problem) -> Step {
        let threads = MOST_THREADS.min(problem.arch.guaranteed_threads);
        let launch = Launch::new(problem, threads);
        let b = &launch.b;
        launch.wait_for_previous();
        launch.release_next();
        let (thread, group) = (b.special(Special::ThreadIndex), b.special(Special::BlockIndex));
        let experts = launch.dim(self.experts);
        let for_each_row = |visit: &dyn Fn(Value, Value)| {
            let count = launch.word(&self.rows);
            let batch = LOADED_TOGETHER * threads;
            let batched = b.mul(b.div(count, batch), batch);
            b.for_range(thread, batched, batch, |first| {
                let rows = (0..LOADED_TOGETHER).map(|turn| b.add(first, turn * threads));
                let choices: Vec<_> = rows.map(|row| (row, choice(&launch, row))).collect();
                choices.into_iter().for_each(|(row, chosen)| visit(row, chosen));
            });
            b.for_range(b.add(batched, thread), count, threads, |row| {
                visit(row, choice(&launch, row))
            });
        };
        let word = Access::aligned(Space::Shared, 4);
        let [earlier, own, listed] = [(); 3].map(|()| b.word(b.allocate_shared(4, 4)));
        let add = |counter: Value, amount: Value| {
            b.inst(Op::AtomicAdd(Space::Shared), &[counter, amount], &[Type::Word])[0]
        };
        b.when(b.eq(thread, 0), || {
            [earlier, own, listed].into_iter().for_each(|at| b.store(word, at, &[b.word(0)]));
        });
        b.effect(Op::Barrier { global: false }, &[]);

        let tallies = [b.var(b.word(0)), b.var(b.word(0))];
        for_each_row(&|_, chosen| {
            for (tally, counts) in
                tallies.into_iter().zip([b.lt(chosen, group), b.eq(chosen, group)])
            {
                b.set(tally, b.add(b.get(tally), b.select(counts, b.word(1), 0)));
            }
        });
        add(earlier, b.get(tallies[0]));
        add(own, b.get(tallies[1]));
        b.effect(Op::Barrier { global: false }, &[]);

        let [start, count] = [earlier, own].map(|counter| b.load(word, counter)[0]);
        for_each_row(&|row, chosen| {
            b.when(b.eq(chosen, group), || {
                let offset = self.order_offset(&launch, b.add(start, add(listed, b.word(1))));
                b.store(Access::aligned(workspace(&launch), 4), offset, &[row]);
            });
        });

        // One spare tile for each group makes room for its ragged end, whatever the others hold.
        let first_tile = |row: Value, group: Value| b.add(b.div(row, self.tile_rows), group);
        let (first, end) =
            (first_tile(start, group), first_tile(b.add(start, count), b.add(group, 1)));
        b.for_range(thread, b.sub(end, first), threads, |tile| {
            let skipped = b.min(b.mul(tile, self.tile_rows), count);
            let rows = b.min(b.sub(count, skipped), self.tile_rows);
            let words = [b.min(group, b.sub(experts, 1)), b.add(start, skipped), rows, b.word(0)];
            b.store(table_access(&launch), self.table_offset(&launch, b.add(first, tile)), &words);
        });
        launch.finish(dim(self.experts) + 1)
    }
}

fn table_access(launch: &Launch) -> Access {
    Access::aligned(workspace(launch), TILE_BYTES as u8)
}

/// The dimension that the ids choose along.
pub fn experts(problem: &Problem) -> DimId {
    problem.dots[0][1].dims[0]
}

/// The matrix that a row chooses, or the number of matrices if its id is out of range.
pub fn choice(launch: &Launch, row: Value) -> Value {
    let (problem, beyond) = (launch.problem, launch.dim(experts(launch.problem)));
    let point = launch.unflatten(&problem.rows, &Index::of(row));
    let route = Matrix::route(launch, &problem.dots[0][1], &point);
    route.map_or(beyond, |it| launch.b.select(it.in_range, it.index, beyond))
}
