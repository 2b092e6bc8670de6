//! Split-K: partial sums meet in the workspace and are added in a fixed order, by the last block
//! to arrive or by a second launch. Nothing ever waits for another block.

use crate::lower::Step;
use gemmc_bundle::{COUNTER_BYTES, Check, Formula};
use gemmc_ir::{Access, Caching, Op, Space, Special, Type, Value};

use super::work::{TileGrid, WorkTile};
use crate::index::{Index, gcd};
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::scratch::{Scratch, workspace};
use crate::tile::epilogue::driver::{LONG_RUN, RUN, finish_run};
use crate::tile::thread::{block_index, divide};

/// The most tiles that can meet within a launch.
pub const COUNTERS: u32 = COUNTER_BYTES / 4;

const THREADS: u32 = 128;

/// Partial sums that are loaded together.
const PARTS_IN_FLIGHT: u32 = 4;

/// The partial sums lie as `f32[part, dot, flat row, column]`, where a flat row is
/// `batch * m + row`. Columns are padded to a whole [`LONG_RUN`].
pub struct SplitK {
    /// The number of parts. Where it is 1 at launch, nothing may be stored: there is no room.
    pub count: Formula,
    /// The main launch finishes by itself, through [`SplitK::when_last`].
    pub in_launch: bool,
    offset: Formula,
    row_bytes: Formula,
    dot_bytes: Formula,
}

impl SplitK {
    /// Adds the second launch, unless `in_launch` is asked for and the architecture allows it.
    pub fn new(
        problem: &Problem,
        scratch: &mut Scratch,
        count: Formula,
        in_launch: bool,
    ) -> SplitK {
        let row_bytes = problem.n().round_up(LONG_RUN) * 4;
        let dot_bytes = problem.batch() * problem.m() * &row_bytes;
        let bytes = count.at_least(2) * &count * &dot_bytes * problem.dots.len() as u32;
        let in_launch = in_launch && problem.arch.has.device_fence;
        let split =
            SplitK { count, in_launch, offset: scratch.reserve(bytes), row_bytes, dot_bytes };
        if !in_launch {
            scratch.after.push(split.second_launch(problem));
        }
        split
    }

    /// The precondition that each of `tiles` has a counter.
    pub fn has_counters(tiles: &Formula) -> Check {
        Check {
            holds: tiles.at_most(COUNTERS),
            text: format!("there are at most {COUNTERS} tiles"),
        }
    }

    /// This block's tile, and its part of K.
    pub fn own<'l>(
        split: Option<&SplitK>,
        grid: &'l TileGrid,
        launch: &'l Launch,
    ) -> (WorkTile<'l>, Value) {
        let parts = split.map_or(launch.b.word(1), |split| launch.word(&split.count));
        let (tile, part) = divide(&launch.b, block_index(&launch.b), parts);
        (grid.locate(launch, tile, None), part)
    }

    /// The first of `steps` that belongs to `part`, and the first that belongs to the next.
    pub fn range(&self, launch: &Launch, part: Value, steps: &Formula) -> [Value; 2] {
        let b = &launch.b;
        let (each, spare) = (launch.word(steps / &self.count), launch.word(steps % &self.count));
        [part, b.add(part, 1)].map(|part| b.add(b.mul(part, each), b.min(part, spare)))
    }

    /// Where `len` sums of the first part lie, and the widest access to them.
    fn place(
        &self,
        launch: &Launch,
        dot: usize,
        row: Value,
        column: &Index,
        len: u32,
    ) -> PartialsAddress {
        let b = &launch.b;
        let width = [column.step(), column.constant as u64, len.into()].into_iter().fold(4, gcd);
        let start = launch.wide(&self.offset + &self.dot_bytes * dot as u32);
        let row = b.mul(b.widen(row), launch.wide(&self.row_bytes));
        let offset = b.sum(start, [row, b.shl(b.widen(column.value(b)), 2)]);
        let caching = if self.in_launch { Caching::Coherent } else { Caching::Normal };
        let access = Access { caching, ..Access::aligned(workspace(launch), 4 * width as u8) };
        let part_bytes = launch.wide(&self.dot_bytes * launch.problem.dots.len() as u32);
        PartialsAddress { access, offset, part_bytes }
    }

    /// Stores one part's `F32` sums for the columns from `column` on.
    pub fn store(
        &self,
        launch: &Launch,
        part: Value,
        dot: usize,
        row: Value,
        column: &Index,
        sums: &[Value],
    ) {
        let (b, place) = (&launch.b, self.place(launch, dot, row, column, sums.len() as u32));
        let bytes = u32::from(place.access.bytes);
        for (piece, index) in sums.chunks(bytes as usize / 4).zip(0..) {
            let words: Vec<Value> = piece.iter().map(|&sum| b.bitcast(sum)).collect();
            b.store(place.access.at(index * bytes), place.of(launch, part), &words);
        }
    }

    /// The finished sums of `len` columns from `column` on.
    pub fn total(
        &self,
        launch: &Launch,
        dot: usize,
        row: Value,
        column: &Index,
        len: u32,
    ) -> Vec<Value> {
        let (b, place) = (&launch.b, self.place(launch, dot, row, column, len));
        let count = launch.word(&self.count);
        let load = |part: Value| -> Vec<Value> {
            let offset = place.of(launch, b.min(part, b.sub(count, 1)));
            let pieces = (0..4 * len).step_by(place.access.bytes.into());
            pieces.flat_map(|at| b.load(place.access.at(at), offset)).collect()
        };
        let totals: Vec<_> = (0..len).map(|_| b.var(b.float(0.0))).collect();
        b.for_range(0, count, PARTS_IN_FLIGHT, |first| {
            let parts = (0..PARTS_IN_FLIGHT).map(|i| b.add(first, i));
            let loaded: Vec<_> = parts.map(|part| (b.lt(part, count), load(part))).collect();
            for (i, &total) in totals.iter().enumerate() {
                let add = |sum, (exists, words): &(Value, Vec<Value>)| {
                    b.add(sum, b.select(*exists, b.bitcast(words[i]), 0.0))
                };
                b.set(total, loaded.iter().fold(b.get(total), add));
            }
        });
        totals.into_iter().map(|total| b.get(total)).collect()
    }

    /// Adds up a run of columns, and finishes it as [`finish_run`] does.
    pub fn finish_run(&self, launch: &Launch, row: Value, column: &Index) {
        let (b, problem) = (&launch.b, launch.problem);
        b.when(b.lt(column.value(b), launch.word(problem.n())), || {
            let total = |dot| self.total(launch, dot, row, column, RUN);
            let sums: Vec<_> = (0..problem.dots.len()).map(total).collect();
            let dims = [&problem.batches[..], &problem.rows].concat();
            finish_run(launch, &launch.unflatten(&dims, &Index::of(row)), column, &sums);
        });
    }

    /// Runs `finish` in the block that is the last to have stored its part of `tile`. All threads
    /// call this. `flag` is the offset of a word of shared memory, which it overwrites.
    pub fn when_last(&self, launch: &Launch, tile: Value, flag: u32, finish: impl FnOnce()) {
        let (b, count) = (&launch.b, launch.word(&self.count));
        let flag = Access::aligned(Space::Shared, 4).at(flag);
        let add = |amount: Value| {
            let counter = b.widen(b.mul(tile, 4));
            b.inst(Op::AtomicAdd(workspace(launch)), &[counter, amount], &[Type::Word])[0]
        };
        b.effect(Op::Barrier { global: true }, &[]);
        b.when(b.eq(b.special(Special::ThreadIndex), 0), || {
            b.effect(Op::DeviceFence, &[]);
            let arrived = b.add(add(b.word(1)), 1);
            b.when(b.eq(arrived, count), || {
                b.effect(Op::DeviceFence, &[]);
                add(b.sub(b.word(0), count));
            });
            b.store(flag, b.word(0), &[arrived]);
        });
        b.effect(Op::Barrier { global: true }, &[]);
        b.when(b.eq(b.load(flag, b.word(0))[0], count), finish);
    }

    fn second_launch(&self, problem: &Problem) -> Step {
        let launch = Launch::new(problem, THREADS);
        let b = &launch.b;
        launch.wait_for_previous();
        launch.release_next();
        let blocks_in_row = problem.n().ceil_div(THREADS * RUN);
        let (block, divisor) = (b.special(Special::BlockIndex), launch.word(&blocks_in_row));
        let run = b.add(b.mul(b.rem(block, divisor), THREADS), b.special(Special::ThreadIndex));
        self.finish_run(&launch, b.div(block, divisor), &(Index::of(run) * RUN));
        launch.finish(self.count.at_least(2) * problem.batch() * problem.m() * blocks_in_row)
    }
}

struct PartialsAddress {
    access: Access,
    offset: Value,
    part_bytes: Value,
}

impl PartialsAddress {
    fn of(&self, launch: &Launch, part: Value) -> Value {
        let b = &launch.b;
        b.add(self.offset, b.mul(b.widen(part), self.part_bytes))
    }
}
