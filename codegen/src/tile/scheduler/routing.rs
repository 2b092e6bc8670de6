//! Groups the rows of a product with `w[ids]` by the matrix that they choose, on the device.
//!
//! A first launch sorts the rows by expert and cuts each expert's into tiles. The number of tiles
//! depends only on the dimensions, so the product can be captured in a graph; the spare ones are
//! empty, and come last. Ids out of range make one more group, whose sums the epilogue replaces by zeros.

use crate::lower::Step;
use gemmc_bundle::{Check, Formula};
use gemmc_dsl::model::DimId;
use gemmc_ir::{Access, Builder, Op, Space, Type, Value};

use crate::decode::Matrix;
use crate::index::{Index, MAX_EXTENT, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, dim, sm_count};
use crate::lower::scratch::{Scratch, workspace};
use crate::tile::thread::{block_index, sync_block, thread_index};

const MOST_THREADS: u32 = 512;
/// Ids that a thread has in flight, where there are many.
const LOADED_TOGETHER: u32 = 8;
const TILE_BYTES: u32 = 16;
const WORD: Access = Access::aligned(Space::Shared, 4);

#[derive(Clone, Debug)]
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
    /// Whether their ids are in range.
    pub has_matrix: Value,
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

    /// Adds the launch that sorts the rows of a [`Routing::grouped`] problem. Products of a layer
    /// that sort alike share it.
    pub fn new(problem: &Problem, scratch: &mut Scratch, tile_rows: u32) -> Routing {
        let (experts, rows) = (experts(problem), problem.m());
        let (is_first, order) = (scratch.reserved().is_none(), scratch.reserve(&rows * 4));
        let mut routing = Routing { experts, rows, tile_rows, order, table: Formula::Const(0) };
        routing.table = scratch.reserve(routing.tiles() * TILE_BYTES);
        let (ids, dims) = (problem.dots[0][1].ids.filter(|_| is_first), &problem.rows);
        let name = |ids| format!("rows {dims:?} by {ids} among {experts}, in tiles of {tile_rows}");
        let leaves = ids.map(name).unwrap_or_default();
        scratch.before.push(Step { leaves, ..routing.sort(problem) });
        routing
    }

    /// The precondition that a word can count the rows.
    pub fn rows_fit(&self) -> Check {
        Check { holds: self.rows.at_most(MAX_EXTENT), text: "there are under 2^31 rows".into() }
    }

    /// The number of tiles, spare ones included.
    pub fn tiles(&self) -> Formula {
        (&self.rows / self.tile_rows + dim(self.experts) + 1).min(&self.rows)
    }

    pub fn tile(&self, launch: &Launch, tile: Value) -> RoutedTile {
        let words = launch.b.load(table_access(launch), self.table_offset(launch, tile));
        let expert = Point::default().with(self.experts, Index::of(words[0]));
        RoutedTile {
            expert,
            first: words[1],
            count: words[2],
            has_matrix: launch.b.ne(words[3], 0),
        }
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

    /// Every block counts all rows, with a thread for each of a window of groups, and places its own
    /// share of them. Their order within a group varies from run to run, which no result depends on.
    fn sort(&self, problem: &Problem) -> Step {
        let threads = MOST_THREADS.min(problem.arch.guaranteed_threads);
        let launch = Launch::new(problem, threads);
        let b = &launch.b;
        launch.release_next();
        launch.wait_for_previous();
        let blocks = self.rows.ceil_div(threads).min(sm_count()).max(1);
        let (thread, block, experts) = (thread_index(b), block_index(b), launch.dim(self.experts));
        let (rows, share) = (launch.word(&self.rows), launch.word(self.rows.ceil_div(&blocks)));
        let (first, groups) = (b.mul(block, share), b.add(experts, 1));
        // A group's rows before this block's share, and then its others.
        let counters = b.allocate_shared(8 * threads, 4);
        let counter = |group: Value| b.add(b.mul(group, 4), counters);
        let count = |at| b.inst(Op::AtomicAdd(Space::Shared), &[at, b.word(1)], &[Type::Word])[0];
        let (own, passed) = (counter(thread), [(); 2].map(|()| b.var(b.word(0))));
        b.for_range(0, groups, threads, |window| {
            let for_each_row = |[start, end]: [Value; 2], visit: &dyn Fn(Value, Value)| {
                b.for_range(b.add(start, thread), end, LOADED_TOGETHER * threads, |row| {
                    let rows = (0..LOADED_TOGETHER).map(|turn| b.add(row, turn * threads));
                    let chosen = |row| b.sub(choice(&launch, b.min(row, b.sub(end, 1))), window);
                    for (row, group) in Vec::from_iter(rows.map(|row| (row, chosen(row)))) {
                        let counts = b.and(b.lt(row, end), b.lt(group, threads));
                        b.when(counts, || visit(row, counter(group)));
                    }
                });
            };
            let halves = [WORD, WORD.at(4 * threads)];
            halves.into_iter().for_each(|half| b.store(half, own, &[b.word(0)]));
            sync_block(b);
            for_each_row([b.word(0), rows], &|row, at| {
                count(b.add(at, b.select(b.lt(row, first), b.word(0), 4 * threads)));
            });
            sync_block(b);

            let [earlier, others] = halves.map(|half| b.load(half, own)[0]);
            let size = b.add(earlier, others);
            let tiles = b.div(b.add(size, self.tile_rows - 1), self.tile_rows);
            let live = b.min(b.sub(groups, window), threads);
            let (before, totals) = prefix_sums(b, threads, live, [size, tiles]);
            let [start, first_tile] = [0, 1].map(|at| b.add(b.get(passed[at]), before[at]));
            (0..2).for_each(|at| b.set(passed[at], b.add(b.get(passed[at]), totals[at])));
            b.store(WORD, own, &[b.add(start, earlier)]);
            sync_block(b);
            for_each_row([first, b.min(b.add(first, share), rows)], &|row, at| {
                let offset = self.order_offset(&launch, count(at));
                b.store(Access::aligned(workspace(&launch), 4), offset, &[row]);
            });
            let group = b.add(window, thread);
            b.for_range(block, tiles, launch.blocks(), |tile| {
                let skipped = b.mul(tile, self.tile_rows);
                let words = [
                    b.min(group, b.sub(experts, 1)),
                    b.add(start, skipped),
                    b.min(b.sub(size, skipped), self.tile_rows),
                    b.select(b.lt(group, experts), b.word(1), 0),
                ];
                let offset = self.table_offset(&launch, b.add(first_tile, tile));
                b.store(table_access(&launch), offset, &words);
            });
            sync_block(b);
        });
        let spare = b.sum(b.get(passed[1]), [b.mul(block, threads), thread]);
        b.for_range(spare, launch.word(self.tiles()), b.mul(launch.blocks(), threads), |tile| {
            b.store(table_access(&launch), self.table_offset(&launch, tile), &[b.word(0); 4]);
        });
        launch.finish(blocks)
    }
}

/// For each of the first `live` of a block's `threads`, the sums of the pairs of those before it.
/// Then the sums of them all.
fn prefix_sums(
    b: &Builder,
    threads: u32,
    live: Value,
    own: [Value; 2],
) -> ([Value; 2], [Value; 2]) {
    let pair = Access::aligned(Space::Shared, 8).at(b.allocate_shared(8 * threads, 8));
    let (thread, sums, reach) = (thread_index(b), own.map(|it| b.var(it)), b.var(b.word(1)));
    let exchange = |other: Value| {
        b.store(pair, b.mul(thread, 8), &sums.map(|sum| b.get(sum)));
        sync_block(b);
        b.load(pair, b.mul(other, 8))
    };
    let header = || (b.lt(b.get(reach), live), b.get(reach));
    b.repeat_while(header, |distance| {
        let theirs = exchange(b.sub(thread, b.min(thread, distance)));
        sync_block(b);
        for (sum, theirs) in sums.into_iter().zip(theirs) {
            b.set(sum, b.add(b.get(sum), b.select(b.le(distance, thread), theirs, 0)));
        }
        b.set(reach, b.mul(distance, 2));
    });
    let totals = exchange(b.sub(live, 1));
    ([0, 1].map(|at| b.sub(b.get(sums[at]), own[at])), [totals[0], totals[1]])
}

fn table_access(launch: &Launch) -> Access {
    Access::aligned(workspace(launch), TILE_BYTES as u8)
}

/// The dimension that the ids choose along.
pub fn experts(problem: &Problem) -> DimId {
    problem.dots[0][1].dims[0]
}

/// About how many of the `experts` so many `rows` choose, if they are spread evenly.
pub fn chosen(rows: &Formula, experts: &Formula) -> Formula {
    // With x rows an expert, 16x / (4 + x)^2 is close to 1 - exp(-x), and reaches 1 at x = 4.
    let rows = rows.min(experts * 4);
    let sum = (&rows + experts * 4).max(1);
    (rows * experts * experts * 16).ceil_div(&sum * &sum)
}

/// The matrix that a row chooses, or the number of matrices if its id is out of range.
pub fn choice(launch: &Launch, row: Value) -> Value {
    let (problem, beyond) = (launch.problem, launch.dim(experts(launch.problem)));
    let point = launch.unflatten(&problem.rows, &Index::of(row));
    let route = Matrix::route(launch, &problem.dots[0][1], &point);
    route.map_or(beyond, |it| launch.b.select(it.in_range, it.index, beyond))
}
