//! A block's share of the product, and the order in which its warps go through it.
//!
//! Its rows are cut into panels of tiles, and K into chunks of one span for each warp. Where the
//! last chunk has too few spans to go round, the warps form teams that take its tiles in turn.

use super::groups::Assignment;
use super::layout::Layout;
use super::operands::{Operands, TILE_ROWS};
use super::shape::Shape;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::routing::experts;
use gemmc_bundle::Formula;
use gemmc_ir::{Shuffle, Special, Value};

pub struct Share<'a> {
    pub launch: &'a Launch<'a>,
    pub operands: &'a Operands<'a>,
    pub shape: &'a Shape,
    pub layout: &'a Layout,
    pub batch: Point,
    pub first_line: Value,
    pub rows: Value,
    pub which_tokens: Tokens,
    pub tokens: Value,
    chunks: Value,
    last_turn: Turn,
}

pub enum Tokens {
    /// Neighbours, starting at this row.
    From(Value),
    Chosen(Assignment),
}

/// Some of a block's tiles.
#[derive(Clone, Copy)]
pub struct Panel {
    pub first: Value,
    pub end: Value,
}

/// What a warp does in one chunk.
#[derive(Clone, Copy)]
pub struct Turn {
    pub span: Value,
    /// Its first tile within a panel, which may be past the end, and the step to its next.
    pub team: Value,
    pub teams: Value,
}

impl<'a> Share<'a> {
    pub fn new(
        launch: &'a Launch<'a>,
        operands: &'a Operands<'a>,
        shape: &'a Shape,
        layout: &'a Layout,
    ) -> Share<'a> {
        let (b, problem, line_rows) = (&launch.b, &operands.problem, operands.line_rows);
        // A broadcast lets ptxas keep what follows from a value in uniform registers.
        let uniform = |value| b.shuffle(Shuffle::Index, value, 0);
        let split = |index: Value, count| {
            let count = launch.word(count);
            let quotient = uniform(b.div(index, count));
            (quotient, b.sub(index, b.mul(quotient, count)))
        };
        let has_share = b.lt(b.special(Special::BlockIndex), launch.word(layout.sharers(operands)));
        let block = b.select(has_share, b.special(Special::BlockIndex), 0);
        let (batch, block) = match problem.batches.is_empty() {
            true => (b.word(0), block),
            false => split(block, &layout.batch_blocks),
        };
        let mut batch = launch.unflatten(&problem.batches, &Index::of(batch));
        let lines = problem.n().ceil_div(line_rows);
        let (part, [each, extra], which_tokens, tokens) = match operands.is_grouped {
            false => {
                let ((group, part), each) = (split(block, &layout.parts), &lines / &layout.parts);
                let first = b.mul(group, shape.tokens);
                let tokens = match shape.tokens {
                    1 => b.word(1),
                    most => b.min(b.sub(launch.word(problem.m()), first), most),
                };
                let extra = lines - &each * &layout.parts;
                (part, [each, extra].map(|count| launch.word(count)), Tokens::From(first), tokens)
            }
            true => {
                let work = Assignment::new(launch, shape, block, launch.word(&layout.batch_blocks));
                batch = batch.with(experts(problem), Index::of(uniform(work.matrix(launch))));
                let lines = launch.word(lines);
                let counts = [b.div(lines, work.parts), b.rem(lines, work.parts)].map(uniform);
                let (part, tokens) = (uniform(work.part), uniform(work.tokens));
                (part, counts, Tokens::Chosen(work), tokens)
            }
        };
        let first_line = b.add(b.mul(part, each), b.min(part, extra));
        let own_lines = b.select(b.lt(part, extra), b.add(each, 1), each);
        let left = b.sub(launch.word(problem.n()), b.mul(first_line, line_rows));
        let rows = b.select(has_share, b.min(b.mul(own_lines, line_rows), left), 0);

        let spans = problem.k().ceil_div(shape.span);
        let chunks = spans.ceil_div(shape.warps);
        let passed = (&chunks - 1) * shape.warps;
        let team_size = (spans - &passed).max(1);
        let (team, member) = split(b.special(Special::SubgroupIndex), &team_size);
        let teams = launch.word(Formula::from(shape.warps) / &team_size);
        let team = b.select(b.lt(team, teams), team, 1 << 30);
        Share {
            launch,
            operands,
            shape,
            layout,
            batch,
            first_line,
            rows,
            which_tokens,
            tokens,
            chunks: launch.word(chunks),
            last_turn: Turn { span: b.add(launch.word(passed), member), team, teams },
        }
    }

    pub fn tiles(&self) -> Value {
        self.launch.b.div(self.launch.b.add(self.rows, TILE_ROWS - 1), TILE_ROWS)
    }

    pub fn for_each_panel(&self, body: impl FnOnce(Panel)) {
        let (b, tiles) = (&self.launch.b, self.tiles());
        let step = self.launch.word(&self.layout.panel_tiles);
        let panel = |first| Panel { first, end: b.min(b.add(first, step), tiles) };
        b.for_range(0, tiles, step, |first| body(panel(first)));
    }

    pub fn for_each_chunk(&self, body: impl FnOnce(Value)) {
        self.launch.b.for_range(0, self.chunks, 1, body);
    }

    pub fn has_chunk_after(&self, chunk: Value) -> Value {
        self.launch.b.lt(self.launch.b.add(chunk, 1), self.chunks)
    }

    /// Past the last chunk, it is that one's.
    pub fn turn(&self, chunk: Value) -> Turn {
        let (b, last, is_whole) = (&self.launch.b, self.last_turn, self.has_chunk_after(chunk));
        let span = b.add(b.mul(chunk, self.shape.warps), b.special(Special::SubgroupIndex));
        Turn {
            span: b.select(is_whole, span, last.span),
            team: b.select(is_whole, b.word(0), last.team),
            teams: b.select(is_whole, b.word(1), last.teams),
        }
    }

    /// The first row of one of its tiles, among those of the weights.
    pub fn first_row(&self, tile: Value) -> Value {
        let b = &self.launch.b;
        b.add(b.mul(self.first_line, self.operands.line_rows), b.mul(tile, TILE_ROWS))
    }

    /// Its rows from the start of a tile on.
    pub fn rows_from(&self, tile: Value) -> Value {
        self.launch.b.sub(self.rows, self.launch.b.mul(tile, TILE_ROWS))
    }

    pub fn row_point(&self, row: &Index) -> Point {
        self.batch.and(&self.launch.unflatten(&self.operands.problem.columns, row))
    }

    /// The coordinates of one of its tokens.
    pub fn token_point(&self, token: Value) -> Point {
        let b = &self.launch.b;
        let flat = Index::of(match &self.which_tokens {
            Tokens::From(first) => b.add(*first, token),
            Tokens::Chosen(group) => group.row(b, token),
        });
        self.batch.and(&self.launch.unflatten(&self.operands.problem.rows, &flat))
    }
}
