//! Shares the rows of the weights evenly among the blocks, for products of few tokens. Each block
//! takes its rows along all of K, so nothing is added across blocks.

use gemmc_bundle::Formula;
use gemmc_ir::{Special, Value};

use super::groups::{Assignment, most_groups};
use super::routing::experts;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::tile::thread::{divide_uniformly, uniform};

/// Where ids choose the groups, few blocks to a group would get shares that differ widely. So many
/// waves even that out.
const GROUPED_WAVES: u32 = 4;

pub struct RowRanges {
    /// Rows that are dealt together.
    line_rows: u32,
    /// Tokens of a block, and the warps that need them.
    block: [u32; 2],
    is_grouped: bool,
    /// Blocks that share the rows of one matrix, for one group of tokens. Where ids choose the
    /// groups, it is the least number.
    pub parts: Formula,
    /// Blocks for one matrix of a batch.
    batch_blocks: Formula,
    pub token_groups: Formula,
    /// The blocks that have a share of the product, even if that comes to no rows.
    pub sharers: Formula,
}

/// A block's rows of the weights, and its tokens.
pub struct RowRange<'a> {
    launch: &'a Launch<'a>,
    line_rows: u32,
    pub batch: Point,
    pub first_line: Value,
    pub rows: Value,
    pub which_tokens: Tokens,
    pub tokens: Value,
}

pub enum Tokens {
    /// Neighbours, starting at this row.
    From(Value),
    Chosen(Assignment),
}

impl RowRanges {
    /// For about so many `blocks` at once.
    pub fn new(
        problem: &Problem,
        line_rows: u32,
        block: [u32; 2],
        is_grouped: bool,
        blocks: Formula,
    ) -> RowRanges {
        let token_groups = if is_grouped {
            most_groups(problem, block[0])
        } else {
            problem.m().ceil_div(block[0])
        };
        let (parts, batch_blocks) = if is_grouped {
            let blocks = blocks / problem.batch().max(1);
            let waves = (&token_groups * 3).at_most(&blocks).select(1, GROUPED_WAVES);
            let blocks = (blocks * waves).max(&token_groups);
            (&blocks / &token_groups, blocks)
        } else {
            let parts = (blocks / (problem.batch() * &token_groups).max(1)).max(1);
            (parts.clone(), parts * &token_groups)
        };
        let sharers = problem.batch() * &batch_blocks;
        RowRanges { line_rows, block, is_grouped, parts, batch_blocks, token_groups, sharers }
    }

    /// All threads run this.
    pub fn own<'a>(&self, launch: &'a Launch<'a>) -> RowRange<'a> {
        let (b, problem, line_rows) = (&launch.b, launch.problem, self.line_rows);
        let split = |index, count| divide_uniformly(b, index, launch.word(count));
        let has_share = b.lt(b.special(Special::BlockIndex), launch.word(&self.sharers));
        let block = b.select(has_share, b.special(Special::BlockIndex), 0);
        let (batch, block) = match problem.batches.is_empty() {
            true => (b.word(0), block),
            false => split(block, &self.batch_blocks),
        };
        let mut batch = launch.unflatten(&problem.batches, &Index::of(batch));
        let lines = problem.n().ceil_div(line_rows);
        let (part, [each, extra], which_tokens, tokens) = match self.is_grouped {
            false => {
                let ((group, part), each) = (split(block, &self.parts), &lines / &self.parts);
                let first = b.mul(group, self.block[0]);
                let tokens = match self.block[0] {
                    1 => b.word(1),
                    most => b.min(b.sub(launch.word(problem.m()), first), most),
                };
                let extra = lines - &each * &self.parts;
                (part, [each, extra].map(|count| launch.word(count)), Tokens::From(first), tokens)
            }
            true => {
                let work =
                    Assignment::new(launch, self.block, block, launch.word(&self.batch_blocks));
                batch = batch.with(experts(problem), Index::of(uniform(b, work.matrix(launch))));
                let lines = launch.word(lines);
                let counts = [b.div(lines, work.parts), b.rem(lines, work.parts)]
                    .map(|count| uniform(b, count));
                let (part, tokens) = (uniform(b, work.part), uniform(b, work.tokens));
                (part, counts, Tokens::Chosen(work), tokens)
            }
        };
        let first_line = b.add(b.mul(part, each), b.min(part, extra));
        let own_lines = b.select(b.lt(part, extra), b.add(each, 1), each);
        let left = b.sub(launch.word(problem.n()), b.mul(first_line, line_rows));
        let rows = b.select(has_share, b.min(b.mul(own_lines, line_rows), left), 0);

        RowRange { launch, line_rows, batch, first_line, rows, which_tokens, tokens }
    }
}

impl RowRange<'_> {
    /// Its first row, among those of the weights.
    pub fn first_row(&self) -> Value {
        self.launch.b.mul(self.first_line, self.line_rows)
    }

    pub fn row_point(&self, row: &Index) -> Point {
        self.batch.and(&self.launch.unflatten(&self.launch.problem.columns, row))
    }

    /// The coordinates of one of its tokens.
    pub fn token_point(&self, token: Value) -> Point {
        let b = &self.launch.b;
        let flat = Index::of(match &self.which_tokens {
            Tokens::From(first) => b.add(*first, token),
            Tokens::Chosen(group) => group.row(b, token),
        });
        self.batch.and(&self.launch.unflatten(&self.launch.problem.rows, &flat))
    }
}
