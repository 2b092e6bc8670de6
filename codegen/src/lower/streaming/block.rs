//! The program of one block.
//!
//! For each chunk of K, each warp puts its span of the activations in registers and walks the
//! panel's tiles, adding to sums of its own. Then the block adds those up and runs the epilogue.

use super::banks::BANKS_BYTES;
use super::deal::quad_and_lane;
use super::layout::Layout;
use super::operands::{Operands, TILE_ROWS};
use super::product::{Prepared, Product, Site};
use super::ring::Ring;
use super::shape::Shape;
use super::share::{Panel, Share, Tokens, Turn};
use super::slab::Slab;
use super::sums::Sums;
use super::warm::warm;
use crate::decode::{Decoder, Matrix, Tape};
use crate::index::Index;
use crate::lower::launch::Launch;
use gemmc_bundle::Step;
use gemmc_ir::{Builder, HopperOp, Op, Special, Value, Var};

struct Block<'a> {
    b: &'a Builder,
    share: &'a Share<'a>,
    product: Product<'a>,
    weights: &'a [Matrix<'a>],
    ring: Option<&'a Ring<'a>>,
    slab: Slab<'a>,
    sums: Sums<'a>,
}

/// Words that were loaded one step early.
struct Ahead {
    tokens: Vec<Var>,
    /// For each `dot`, what its next tile needs of the buffers that are not staged.
    weights: Vec<Vec<Var>>,
}

/// One warp's product of one tile and one span.
#[derive(Clone, Copy)]
struct Job {
    /// Where the lane keeps its sums for the tile.
    sums: Value,
    tile: Value,
    chunk: Value,
    span: Value,
}

pub fn lower(it: &Operands, shape: &Shape, layout: &Layout) -> Step {
    let has_ring = layout.stage.bytes > 0;
    let launch = Launch::new(&it.problem, 32 * (shape.warps + u32::from(has_ring)));
    let b = &launch.b;
    b.configure(|function| function.resident_blocks = shape.resident_blocks(it));
    launch.release_next();
    let arena = b.allocate_shared(layout.arena_bytes, BANKS_BYTES);
    let zeros = Slab::zeros(&launch, layout);
    let barriers = has_ring.then(|| Ring::initialise(&launch, shape, layout));
    let share = Share::new(&launch, it, shape, layout);
    let ring = barriers.map(|barriers| Ring::new(&share, arena, barriers));
    if !it.can_fetch_early() {
        launch.wait_for_previous();
    }
    let bind = |source| {
        let mut matrix = Matrix::bind(&launch, source, &share.batch);
        matrix.stage_codebooks();
        matrix
    };
    let weights: Vec<Matrix> = it.weights.iter().map(bind).collect();
    b.effect(Op::Barrier { global: false }, &[]);
    let consume = || {
        if let Tokens::Chosen(group) = &share.which_tokens {
            group.list_rows(&launch);
        }
        let sums_start = launch.word(&layout.slab_bytes * shape.warps + arena);
        let block = Block {
            b,
            share: &share,
            product: Product { launch: &launch, operands: it, deal: &layout.deal },
            weights: &weights,
            ring: ring.as_ref(),
            slab: Slab::new(&share, arena, zeros),
            sums: Sums { share: &share, start: sums_start },
        };
        block.consume();
    };
    match &ring {
        None => consume(),
        Some(ring) => {
            let consumes = b.lt(b.special(Special::SubgroupIndex), shape.warps);
            b.branch(consumes, consume, || ring.produce(&weights));
        }
    }
    launch.finish(layout.blocks(it))
}

impl Block<'_> {
    fn consume(&self) {
        let (b, share) = (self.b, self.share);
        let hold = |words: Vec<Value>| words.into_iter().map(|word| b.var(word)).collect();
        if self.ring.is_some() && share.operands.can_fetch_early() {
            self.weights.iter().for_each(|matrix| warm(share, matrix));
        }
        b.when(b.eq(share.rows, 0), || share.launch.wait_for_previous());
        share.for_each_panel(|panel| {
            self.sums.clear(panel);
            let turn = share.turn(b.word(0));
            let weights = self.fetch_unstaged(self.first_tile(panel, turn), turn.span);
            let weights = weights.into_iter().map(hold).collect();
            share.launch.wait_for_previous();
            let ahead = Ahead { weights, tokens: hold(self.slab.request(turn.span)) };
            share.for_each_chunk(|chunk| self.multiply_chunk(panel, chunk, &ahead));
            self.meet();
            self.sums.finish(panel);
            b.when(b.lt(b.mul(panel.end, TILE_ROWS), share.rows), || self.meet());
        });
    }

    /// A barrier of the warps that multiply.
    fn meet(&self) {
        let (b, threads) = (self.b, 32 * self.share.shape.warps);
        match self.ring {
            Some(_) => b.effect(Op::Hopper(HopperOp::NamedBarrier), &[b.word(1), b.word(threads)]),
            None => b.effect(Op::Barrier { global: false }, &[]),
        }
    }

    /// A warp's first tile in a chunk, or any if it has none.
    fn first_tile(&self, panel: Panel, turn: Turn) -> Value {
        self.b.min(self.b.add(panel.first, turn.team), self.b.sub(panel.end, 1))
    }

    fn multiply_chunk(&self, panel: Panel, chunk: Value, ahead: &Ahead) {
        let (b, share) = (self.b, self.share);
        let (turn, next_turn) = (share.turn(chunk), share.turn(b.add(chunk, 1)));
        let keep = |(&var, word): (&Var, Value)| b.set(var, word);
        let fragments = self.slab.receive(turn.span, &ahead.tokens);
        b.when(share.has_chunk_after(chunk), || {
            ahead.tokens.iter().zip(self.slab.request(next_turn.span)).for_each(keep);
        });
        let tokens: Vec<_> = fragments.into_iter().map(|it| self.product.prepare(it)).collect();
        let own_tile = b.var(b.add(panel.first, turn.team));
        // Were this derived from the tile, `ptxas` would work it out from the lane each time.
        let own_sums = b.var(self.sums.own_start(turn.team));
        b.for_range(panel.first, panel.end, 1, |tile| {
            let multiply = || {
                let read = |vars: &Vec<Var>| vars.iter().map(|&var| b.get(var)).collect();
                let words: Vec<Vec<Value>> = ahead.weights.iter().map(read).collect();
                let next_tile = b.add(tile, turn.teams);
                b.set(own_tile, next_tile);
                let goes_on = b.lt(next_tile, panel.end);
                let next = self.fetch_unstaged(
                    b.select(goes_on, next_tile, self.first_tile(panel, next_turn)),
                    b.select(goes_on, turn.span, next_turn.span),
                );
                let job = Job { sums: b.get(own_sums), tile, chunk, span: turn.span };
                for (dot, words) in words.iter().enumerate() {
                    self.take_stage(|stage| self.multiply_tile(job, dot, stage, &tokens, words));
                }
                b.set(own_sums, b.add(job.sums, b.mul(turn.teams, self.sums.tile_bytes())));
                ahead.weights.iter().flatten().zip(next.concat()).for_each(keep);
            };
            let pass = || self.weights.iter().for_each(|_| self.take_stage(|_| ()));
            b.branch(b.eq(tile, b.get(own_tile)), multiply, pass);
        });
    }

    fn take_stage(&self, work: impl FnOnce(Value)) {
        match &self.ring {
            Some(ring) => ring.take(work),
            None => work(self.b.word(0)),
        }
    }

    /// Where a lane decodes. Rows past the block's last repeat that one, unless they are the
    /// padding of a line.
    fn site(&self, tile: Value, span: Value) -> Site {
        let (b, share) = (self.b, self.share);
        let (quad, last) = (quad_and_lane(b).0, b.sub(share.rows_from(tile), 1));
        let within = [0, 8].map(|below| b.min(b.add(quad, below), last));
        let line = Index::of(b.add(share.first_line, tile));
        let rows = [0, 1].map(|row| match share.operands.line_rows {
            1 => Index::of(b.add(share.first_row(tile), within[row])),
            _ => line.clone() * TILE_ROWS + Index::below(quad, 8) + 8 * row as u32,
        });
        let start = Index::of(span) * share.shape.span + share.layout.deal.lane_start(b);
        Site { rows: rows.map(|row| share.row_point(&row)), start, end: None, has_second_row: true }
    }

    fn fetch_unstaged(&self, tile: Value, span: Value) -> Vec<Vec<Value>> {
        let (share, site) = (self.share, self.site(tile, span));
        let fetch = |matrix: &Matrix| {
            let mut decoder = matrix.decoder();
            if share.operands.staged.contains(&None) {
                decoder.swap_tape(Tape::Recording(Vec::new()));
                // Nothing that is read from the ring is kept, so any stage will do.
                let aim = |decoder: &mut Decoder, row: usize| {
                    share.layout.stage.aim(share, decoder, matrix, row, (tile, tile, span));
                };
                self.product.multiply(&mut decoder, (&site, &aim), &[], &mut []);
            }
            decoder.swap_tape(Tape::Off).into_words()
        };
        self.weights.iter().map(fetch).collect()
    }

    fn multiply_tile(
        &self,
        job: Job,
        dot: usize,
        stage: Value,
        tokens: &[Prepared],
        unstaged: &[Value],
    ) {
        let (b, share, matrix) = (self.b, self.share, &self.weights[dot]);
        let (site, place) = (self.site(job.tile, job.span), (stage, job.tile, job.chunk));
        let aim = |decoder: &mut Decoder, row: usize| {
            share.layout.stage.aim(share, decoder, matrix, row, place);
        };
        let multiply = |end: Option<Value>, has_second_row: bool| {
            let mut decoder = matrix.decoder();
            decoder.swap_tape(Tape::Replaying(Vec::from(unstaged).into_iter()));
            let site = Site { end, has_second_row, ..site.clone() };
            self.sums.update(job.sums, dot, |sums| {
                self.product.multiply(&mut decoder, (&site, &aim), tokens, sums);
            });
        };
        let depth = share.launch.word(share.operands.problem.k());
        let is_whole = match share.shape.ragged {
            true => b.lt(job.span, b.div(depth, share.shape.span)),
            false => b.bool(true),
        };
        // A block's last tile is as likely as not to end in its upper half.
        let is_tall = match share.shape.skips_half_tiles(share.operands) {
            true => b.lt(b.word(TILE_ROWS / 2), share.rows_from(job.tile)),
            false => b.bool(true),
        };
        let whole = || b.branch(is_tall, || multiply(None, true), || multiply(None, false));
        b.branch(is_whole, whole, || multiply(Some(depth), true));
    }
}
