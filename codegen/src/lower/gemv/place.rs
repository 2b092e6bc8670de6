//! Where a thread stands in its block, and the block in the result.

use super::shape::{Layout, Plan, Shape, Tier};
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use gemmc_ir::{Special, Value};

/// Rows and columns past the result's edge are clamped to it: they are computed, and not stored.
pub struct Place {
    shape: Shape,
    layout: Layout,
    pub thread: Value,
    pub lane: Value,
    pub group: Value,
    pub batch: Point,
    first_token: Value,
    first_column: Value,
}

impl Place {
    pub fn new(launch: &Launch, plan: &Plan) -> Place {
        let (b, problem, shape) = (&launch.b, launch.problem, plan.shape);
        let thread = b.special(Special::ThreadIndex);
        // Neighbouring threads read neighbouring bytes, but lanes that fold stay together.
        let adjacent = if plan.layout == Layout::Lines && shape.tier < Tier::Matrix {
            shape.lanes
        } else {
            plan.fold
        };
        let (near, rest) = (b.rem(thread, adjacent), b.div(thread, adjacent));
        let far = if adjacent == shape.lanes { b.word(0) } else { b.div(rest, shape.groups) };

        // Blocks that share weights run together.
        let block = b.special(Special::BlockIndex);
        let token_tiles = launch.word(problem.m().ceil_div(shape.tokens));
        let [token_tile, others] = [b.word(0), block].map(|value| b.var(value));
        // A division would delay the first loads.
        b.when(b.ne(token_tiles, 1), || {
            b.set(token_tile, b.rem(b.pinned(block), token_tiles));
            b.set(others, b.div(b.pinned(block), token_tiles));
        });
        let (token_tile, block) = (b.get(token_tile), b.get(others));
        let (batch, column_tile) = match problem.batches.is_empty() {
            true => (b.word(0), block),
            false => {
                let tiles = launch.word(problem.n().ceil_div(shape.block_rows()));
                (b.div(block, tiles), b.rem(block, tiles))
            }
        };
        Place {
            shape,
            layout: plan.layout,
            thread,
            lane: b.add(near, b.mul(far, adjacent)),
            group: b.rem(rest, shape.groups),
            batch: launch.unflatten(&problem.batches, &Index::of(batch)),
            first_token: b.mul(token_tile, shape.tokens),
            first_column: b.mul(column_tile, shape.block_rows()),
        }
    }

    /// The block's `token`-th row of the result.
    pub fn token(&self, launch: &Launch, token: Value) -> Point {
        let (b, problem) = (&launch.b, launch.problem);
        let flat = b.min(b.add(self.first_token, token), launch.word(problem.m() - 1));
        launch.unflatten(&problem.rows, &Index::of(flat))
    }

    /// The block's `column`-th column of the result, which is a row of the second operand.
    pub fn column(&self, launch: &Launch, column: Value) -> Point {
        let (b, problem) = (&launch.b, launch.problem);
        let flat = b.min(b.add(self.first_column, column), launch.word(problem.n() - 1));
        launch.unflatten(&problem.columns, &Index::of(flat))
    }

    /// The thread's `own`-th column with the batch, and its number in the block. Where columns
    /// share words, a thread's are known to be an aligned run.
    pub fn own_column(&self, launch: &Launch, own: u32) -> (Point, Value) {
        let (b, problem, rows) = (&launch.b, launch.problem, self.shape.rows);
        let first = b.mul(self.group, rows);
        // Quads that read together then take neighbouring rows, which start in different banks.
        let in_block = match self.shape.tier {
            Tier::Registers => b.add(self.group, own * self.shape.groups),
            _ => b.add(first, own),
        };
        let point = match problem.columns.last() {
            Some(&last) if self.layout == Layout::Columns => {
                let start = self.column(launch, first);
                let run = b.div(start.at(last).value(b), rows);
                start.with(last, Index::of(run) * rows + own)
            }
            _ => self.column(launch, in_block),
        };
        (self.batch.and(&point), in_block)
    }

    /// The block's `output`-th element, counted along rows, and whether the result has it.
    pub fn output(&self, launch: &Launch, output: Value) -> (Point, Value) {
        let (b, problem, columns) = (&launch.b, launch.problem, self.shape.block_rows());
        let (token, column) = (b.div(output, columns), b.rem(output, columns));
        let has_token = b.lt(b.add(self.first_token, token), launch.word(problem.m()));
        let has_column = b.lt(b.add(self.first_column, column), launch.word(problem.n()));
        let point = self.batch.and(&self.token(launch, token)).and(&self.column(launch, column));
        (point, b.and(has_token, has_column))
    }
}
