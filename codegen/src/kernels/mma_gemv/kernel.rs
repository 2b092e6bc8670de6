//! The kernel. A block takes its rows in passes of tiles, and K in k-tiles of one span for each warp.
//!
//! For each k-tile a warp puts its span of the activations in registers and walks the pass's tiles,
//! adding to partial sums of its own. Then the block adds those up and runs the epilogue. One more
//! warp produces, copying weights from before the previous launch has ended.

use crate::lower::Step;
use gemmc_bundle::{Check, Formula};
use gemmc_ir::{Builder, HopperOp, Value};

use super::plan::Plan;
use crate::decode::{Decoder, Matrix};
use crate::lower::launch::Launch;
use crate::tile::banks::BANKS_BYTES;
use crate::tile::mma::skinny::activations::ActivationSlab;
use crate::tile::mma::skinny::fused;
use crate::tile::mma::skinny::k_order::Site;
use crate::tile::mma::skinny::multiply::{Prepared, Share, SkinnyMma};
use crate::tile::mma::skinny::operands::{SkinnyOperands, TILE_ROWS};
use crate::tile::mma::skinny::reduce::{Pass, SkinnyAccumulators};
use crate::tile::mma::skinny::shape::SkinnyTiling;
use crate::tile::pipeline::{
    BARRIER_BYTES, Opening, Pipeline, PipelineState, Release, publish_barriers,
};
use crate::tile::prefetch::{Prefetch, Prefetched};
use crate::tile::scheduler::ranges::Tokens;
use crate::tile::thread::{
    WARP_SIZE, divide_uniformly, elect, issue, sync_block, thread_index, warp_index,
};

/// Enough to keep memory nearly busy when nothing else is reading it.
const EARLY_BYTES_IN_FLIGHT: u32 = 20 * 1024;
const LATE_STAGES_IN_FLIGHT: u32 = 3;
/// A span that takes this few cycles leaves a block waiting for memory.
const LIGHT_SPAN_CYCLES: u32 = 220;

struct Block<'a> {
    launch: &'a Launch<'a>,
    b: &'a Builder,
    plan: &'a Plan,
    share: &'a Share<'a>,
    weights: &'a [Matrix<'a>],
    pipeline: Option<PipelineState<'a>>,
    chunks: Value,
    last_turn: Turn,
}

/// What a warp does in one k-tile. Where the last has too few spans to go round, the warps form
/// teams that take its tiles in turn.
#[derive(Clone, Copy)]
struct Turn {
    span: Value,
    /// Its first tile within a pass, which may be past the end, and the step to its next.
    team: Value,
    teams: Value,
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

/// Also gives what the parts that it takes in need.
pub fn lower(it: &SkinnyOperands, shape: &SkinnyTiling, plan: &Plan) -> (Step, Vec<Check>) {
    let launch = &Launch::new(&it.problem, WARP_SIZE * (shape.warps + u32::from(plan.is_staged())));
    let (b, mma) = (&launch.b, SkinnyMma { launch, operands: it, shape, k_order: &plan.k_order });
    b.configure(|function| function.blocks_per_sm = shape.register_shares(it));
    launch.release_next();
    let arch = it.problem.arch;
    let (arena, zeros) =
        (b.allocate_shared(plan.arena_bytes, BANKS_BYTES), ActivationSlab::zeros(&mma));
    let pipeline = plan.is_staged().then(|| {
        let pipeline = Pipeline {
            data: arena,
            barriers: b.allocate_shared(BARRIER_BYTES * SkinnyTiling::MOST_STAGES, 16),
            stages: shape.stages,
            stage_bytes: plan.weights[0].bytes,
            cluster: 1,
            release: Release::after_loads(arch),
        };
        let stages = launch.word(&plan.stages);
        b.when(b.eq(thread_index(b), 0), || {
            pipeline.initialise(
                b,
                stages,
                if arch.has.bulk_copy { 1 } else { WARP_SIZE },
                shape.warps,
            );
            publish_barriers(b, arch);
        });
        pipeline.placed(b, launch.word(&plan.pipeline_start + arena), stages)
    });
    let share = &Share { mma, range: plan.ranges.own(launch) };
    let (chunks, last_turn) = last_turn(launch, shape);
    b.when(b.bool(!it.can_fetch_early()), || launch.wait_for_previous());
    let bind = |source| {
        let mut matrix = Matrix::bind(launch, source, &share.range.batch);
        matrix.stage_codebooks();
        matrix
    };
    let weights: Vec<Matrix> = it.weights.iter().map(bind).collect();
    sync_block(b);

    let block = Block { launch, b, plan, share, weights: &weights, pipeline, chunks, last_turn };
    let mut needs = Vec::new();
    let mut consume = || needs = block.consume(arena, zeros);
    match &block.pipeline {
        None => consume(),
        Some(state) => b.branch(b.lt(warp_index(b), shape.warps), consume, || {
            if arch.has.bulk_copy {
                return elect(b, || block.produce(state));
            }
            block.produce(state);
            state.drain();
        }),
    }
    (launch.clone().finish(plan.blocks()), needs)
}

/// The number of k-tiles, and a warp's turn in the last.
fn last_turn(launch: &Launch, shape: &SkinnyTiling) -> (Value, Turn) {
    let (b, spans) = (&launch.b, launch.problem.k().ceil_div(shape.span));
    let chunks = spans.ceil_div(shape.warps);
    let passed = (&chunks - 1) * shape.warps;
    let team_size = (spans - &passed).max(1);
    let (team, member) = divide_uniformly(b, warp_index(b), launch.word(&team_size));
    let teams = launch.word(Formula::from(shape.warps) / &team_size);
    let team = b.select(b.lt(team, teams), team, 1 << 30);
    (launch.word(chunks), Turn { span: b.add(launch.word(passed), member), team, teams })
}

impl Block<'_> {
    fn for_each_pass(&self, body: impl FnOnce(Pass)) {
        let (b, tiles, step) =
            (self.b, self.share.tiles(), self.launch.word(&self.plan.pass_tiles));
        b.for_range(0, tiles, step, |first| {
            body(Pass { first, end: b.min(b.add(first, step), tiles) })
        });
    }

    fn has_chunk_after(&self, chunk: Value) -> Value {
        self.b.lt(self.b.add(chunk, 1), self.chunks)
    }

    /// Past the last k-tile, it is that one's.
    fn turn(&self, chunk: Value) -> Turn {
        let (b, last, is_whole) = (self.b, self.last_turn, self.has_chunk_after(chunk));
        let span = b.add(b.mul(chunk, self.share.mma.shape.warps), warp_index(b));
        Turn {
            span: b.select(is_whole, span, last.span),
            team: b.select(is_whole, b.word(0), last.team),
            teams: b.select(is_whole, b.word(1), last.teams),
        }
    }

    fn produce(&self, state: &PipelineState) {
        let (b, opening) = (self.b, self.opening());
        self.for_each_pass(|pass| {
            b.for_range(0, self.chunks, 1, |chunk| {
                b.for_range(pass.first, pass.end, 1, |tile| {
                    for (stage, matrix) in self.plan.weights.iter().zip(self.weights) {
                        opening.iter().for_each(|it| it.throttle(state));
                        stage.load(self.share, matrix, [tile, chunk], state);
                    }
                });
            });
        });
    }

    /// Few bytes in flight let the reads of earlier launches go first, and leave ours for the gap
    /// between them, when memory would be idle. With no such launch, the first stages arrive sooner.
    fn opening(&self) -> Option<Opening> {
        let (b, operands) = (self.b, self.share.mma.operands);
        let in_flight = match operands.can_fetch_early() {
            true => (EARLY_BYTES_IN_FLIGHT / self.plan.weights[0].bytes).max(1),
            false if operands.is_grouped || !operands.problem.arch.has.bulk_copy => return None,
            false => LATE_STAGES_IN_FLIGHT,
        };
        Some(Opening::new(b, in_flight))
    }

    fn consume(&self, arena: u32, zeros: u32) -> Vec<Check> {
        let &Block { launch, b, plan, share, .. } = self;
        let (it, shape) = (share.mma.operands, share.mma.shape);
        if let Tokens::Chosen(group) = &share.range.which_tokens {
            group.list_rows(launch);
        }
        let sums = SkinnyAccumulators {
            share,
            start: launch.word(&plan.slab_bytes * shape.warps + arena),
        };
        let (before, mut needs) = (it.problem.before, Vec::new());
        let row = before.map(|_| launch.word(&plan.row_start + arena));
        let mut tokens =
            ActivationSlab::new(share, (arena, launch.word(&plan.slab_bytes)), zeros, row);
        if let Some(state) = self.pipeline.as_ref().filter(|_| it.can_fetch_early()) {
            // These reads compete with the first ones of the launch before, which then starts later.
            let count = if shape.tokens <= 2 || plan.cycles <= LIGHT_SPAN_CYCLES { 2 } else { 1 };
            // Memory would be idle while the part before is done.
            let count = count + u32::from(before.is_some());
            let tiles = b.max(b.min(share.tiles(), launch.word(&plan.pass_tiles)), 1);
            for (stage, matrix) in plan.weights.iter().zip(self.weights) {
                stage.prefetch(share, matrix, tiles, (state.stages, count));
            }
        }
        match before.zip(row) {
            Some((part, row)) => needs = fused::run_before(share, part, row, &|| self.meet()),
            None => b.when(b.eq(share.range.rows, 0), || launch.wait_for_previous()),
        }
        self.for_each_pass(|pass| {
            sums.clear(pass);
            let turn = self.turn(b.word(0));
            let mut unstaged: Vec<Prefetch> =
                self.weights.iter().map(|_| Prefetch::default()).collect();
            self.fetch_unstaged(&mut unstaged, self.first_tile(pass, turn), turn.span);
            launch.wait_for_previous();
            tokens.request(turn.span);
            b.for_range(0, self.chunks, 1, |chunk| {
                self.multiply_chunk((pass, chunk), &sums, &mut tokens, &mut unstaged)
            });
            self.meet();
            sums.finish(pass);
            if let Some(part) = it.problem.after {
                self.meet();
                needs.extend(fused::run_after(&sums, part, pass));
            }
            b.when(b.lt(b.mul(pass.end, TILE_ROWS), share.range.rows), || self.meet());
        });
        needs
    }

    /// A barrier of the consumers.
    fn meet(&self) {
        let (b, threads) = (self.b, WARP_SIZE * self.share.mma.shape.warps);
        match self.pipeline {
            Some(_) => issue(b, HopperOp::NamedBarrier, &[b.word(1), b.word(threads)]),
            None => sync_block(b),
        }
    }

    /// A warp's first tile in a k-tile, or any if it has none.
    fn first_tile(&self, pass: Pass, turn: Turn) -> Value {
        self.b.min(self.b.add(pass.first, turn.team), self.b.sub(pass.end, 1))
    }

    fn multiply_chunk(
        &self,
        (pass, chunk): (Pass, Value),
        sums: &SkinnyAccumulators,
        slab: &mut ActivationSlab,
        unstaged: &mut [Prefetch],
    ) {
        let (b, turn, next_turn) = (self.b, self.turn(chunk), self.turn(self.b.add(chunk, 1)));
        let fragments = slab.receive(turn.span);
        b.when(self.has_chunk_after(chunk), || slab.request(next_turn.span));
        let tokens: Vec<_> = fragments.into_iter().map(|it| self.share.mma.prepare(it)).collect();
        let own_tile = b.var(b.add(pass.first, turn.team));
        // Were this derived from the tile, `ptxas` would work it out from the lane each time.
        let own_sums = b.var(sums.own_start(turn.team));
        b.for_range(pass.first, pass.end, 1, |tile| {
            let multiply = || {
                let words: Vec<Prefetched> = unstaged.iter().map(|it| it.take(b)).collect();
                let next_tile = b.add(tile, turn.teams);
                b.set(own_tile, next_tile);
                let goes_on = b.lt(next_tile, pass.end);
                self.fetch_unstaged(
                    unstaged,
                    b.select(goes_on, next_tile, self.first_tile(pass, next_turn)),
                    b.select(goes_on, turn.span, next_turn.span),
                );
                let job = Job { sums: b.get(own_sums), tile, chunk, span: turn.span };
                for (dot, words) in words.iter().enumerate() {
                    self.take_stage(|stage| {
                        self.multiply_tile((job, dot, stage), sums, &tokens, words)
                    });
                }
                b.set(own_sums, b.add(job.sums, b.mul(turn.teams, sums.tile_bytes())));
            };
            let skip = || self.weights.iter().for_each(|_| self.take_stage(|_| ()));
            b.branch(b.eq(tile, b.get(own_tile)), multiply, skip);
        });
    }

    fn take_stage(&self, work: impl FnOnce(Value)) {
        match &self.pipeline {
            Some(state) => state.consume(|stage| work(stage.data)),
            None => work(self.b.word(0)),
        }
    }

    /// Starts the loads of what a tile needs of the buffers that are not staged, for each `dot`.
    fn fetch_unstaged(&self, unstaged: &mut [Prefetch], tile: Value, span: Value) {
        let (share, site) = (self.share, self.share.site(tile, span));
        let dots = unstaged.iter_mut().zip(&self.plan.weights).zip(self.weights);
        for ((held, stage), matrix) in dots.filter(|_| share.mma.operands.staged.contains(&None)) {
            // Nothing that is read from a stage is kept, so any will do.
            let aim = |decoder: &mut Decoder, row| {
                stage.aim(share, (decoder, matrix), row, [tile, tile, span])
            };
            held.load(self.b, |tape| {
                share.mma.multiply(&mut matrix.decoder().on(tape), (&site, &aim), &[], &mut [])
            });
        }
    }

    fn multiply_tile(
        &self,
        (job, dot, stage): (Job, usize, Value),
        sums: &SkinnyAccumulators,
        tokens: &[Prepared],
        unstaged: &Prefetched,
    ) {
        let (b, share, matrix) = (self.b, self.share, &self.weights[dot]);
        let (it, shape, site) =
            (share.mma.operands, share.mma.shape, share.site(job.tile, job.span));
        let aim = |decoder: &mut Decoder, row| {
            self.plan.weights[dot].aim(share, (decoder, matrix), row, [stage, job.tile, job.chunk]);
        };
        let multiply = |end: Option<Value>, has_second_row: bool| {
            let (mut decoder, site) = (
                matrix.decoder().on(&unstaged.tape()),
                Site { end, has_second_row, ..site.clone() },
            );
            sums.update(job.sums, dot, |sums| {
                share.mma.multiply(&mut decoder, (&site, &aim), tokens, sums)
            });
        };
        let depth = self.launch.word(it.problem.k());
        let is_whole = b.or(b.bool(!shape.ragged), b.lt(job.span, b.div(depth, shape.span)));
        // A block's last tile is as likely as not to end in its upper half.
        let is_tall = b.lt(b.word(TILE_ROWS / 2), share.rows_from(job.tile));
        let is_tall = b.or(b.bool(!shape.skips_half_tiles(it)), is_tall);
        let whole = || b.branch(is_tall, || multiply(None, true), || multiply(None, false));
        b.branch(is_whole, whole, || multiply(Some(depth), true));
    }
}
