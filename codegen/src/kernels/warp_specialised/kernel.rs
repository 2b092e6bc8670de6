//! The kernel. Persistent blocks walk the tiles: one warpgroup's warps produce, keeping two
//! pipelines filled, and the other warpgroups consume. In a unified block the consumers fill them.

use gemmc_bundle::Formula;
use gemmc_ir::{Builder, HopperOp, Var};

use super::plan::Plan;
use crate::decode::Matrix;
use crate::index::Point;
use crate::lower::launch::Launch;
use crate::lower::source::Source;
use crate::tile::mma::warpgroup::gather::Gather;
use crate::tile::mma::warpgroup::mainloop::Mainloop;
use crate::tile::mma::warpgroup::multiply::WarpgroupMma;
use crate::tile::mma::warpgroup::slices::Slice;
use crate::tile::mma::warpgroup::stages::StageLayout;
use crate::tile::mma::warpgroup::tiling::WARPGROUP_SIZE;
use crate::tile::mma::warpgroup::unified::UnifiedCopies;
use crate::tile::pipeline::{Opening, PipelineState, publish_barriers};
use crate::tile::prepass::rows::CACHED_BYTES;
use crate::tile::scheduler::persistent::{Persistent, TileSegment};
use crate::tile::scheduler::stream_k::FixUp;
use crate::tile::thread::{WARP_SIZE, elect, issue, sync_block, thread_index, warp_index};

/// Large stages that are asked for before the first has arrived. More would hold that one up.
const OPENING_STAGES: u32 = 2;
const LARGE_STAGE_BYTES: u32 = 48 << 10;
/// Enough packed tiles to keep memory busy. The first tile of B would wait behind any more.
const PACKED_OPENING_BYTES: u32 = 36_000;
/// How many stages before its copy a TMA tile is brought into L2.
const PREFETCH_STAGES: u32 = 8;

struct Block<'a> {
    launch: &'a Launch<'a>,
    b: &'a Builder,
    plan: &'a Plan<'a>,
    layout: &'a StageLayout<'a>,
    scheduler: &'a Persistent,
    fix_up: Option<&'a FixUp<'a>>,
}

pub fn build(launch: &Launch, plan: &Plan, scheduler: &Persistent, fix_up: Option<&FixUp>) {
    let (b, layout, shape) = (&launch.b, &plan.layout, &plan.layout.shape);
    b.configure(|function| {
        (function.cluster, function.blocks_per_sm) = (shape.cluster, shape.blocks_per_sm);
        function.shared_bytes = plan.shared_bytes;
    });
    launch.release_next();
    let block = Block { launch, b, plan, layout, scheduler, fix_up };
    let matrices = block.set_up();
    if !shape.has_producers {
        return block.consume(&matrices);
    }
    let (warp, consumers) = (warp_index(b), 4 * shape.groups);
    let trade = |role: usize| {
        if let Some(registers) = plan.registers {
            let (count, increase) = (registers[role] as u16, role == 1);
            issue(b, HopperOp::SetRegisters { count, increase }, &[]);
        }
    };
    let consume = || {
        trade(1);
        block.consume(&matrices);
    };
    b.branch(b.lt(warp, consumers), consume, || {
        trade(0);
        let produce = |is_early| elect(b, || block.produce(is_early));
        let others = || match plan.early_side().is_some() {
            true => b.when(b.eq(warp, consumers + 1), || produce(true)),
            false => block.produce_packed(),
        };
        match plan.copying_threads() {
            _ if shape.routed => block.produce_routed(),
            None => b.branch(b.eq(warp, consumers), || produce(false), others),
            Some(threads) => b.branch(
                b.lt(warp, consumers + threads / WARP_SIZE),
                || block.produce_by_threads(threads),
                others,
            ),
        }
    });
}

impl<'a> Block<'a> {
    /// Sets up the barriers and codebooks. Gives each A, not yet bound to a batch.
    fn set_up(&self) -> Vec<Matrix<'a>> {
        let &Block { launch, b, plan, layout, .. } = self;
        b.when(b.eq(thread_index(b), 0), || {
            let result = plan.output.staging().map(|staging| &staging.view);
            let tiles = layout.tma_tiles().filter(|&(.., side)| side == 0 || !layout.shape.routed);
            let views = tiles.flat_map(|(tile, ..)| tile.views()).chain(result);
            for view in views.filter(|_| layout.shape.uses_tma(layout.problem.arch)) {
                issue(b, HopperOp::PrefetchMap { map: view.bind(launch) }, &[]);
            }
            let elected = 1 + u32::from(plan.early_side().is_some());
            let copying = plan.copying_threads().map(|it| it + u32::from(plan.mixes_copies()));
            let producers = [copying.unwrap_or(elected), layout.packed_arrivals()];
            for (pipeline, producers) in
                [&plan.tile_pipeline].into_iter().chain(&plan.packed_pipeline).zip(producers)
            {
                pipeline.initialise(
                    b,
                    b.word(pipeline.stages),
                    producers,
                    4 * layout.shape.partners(),
                );
            }
            publish_barriers(b, layout.problem.arch);
        });
        let stage = |source: &Source| {
            let unrouted = Source { ids: None, ..source.clone() };
            let mut matrix = Matrix::bind(launch, &unrouted, &Point::default());
            matrix.stage_codebooks();
            matrix
        };
        let matrices = layout.operands.a_operands.iter().map(stage).collect();
        if layout.shape.cluster > 1 {
            issue(b, HopperOp::ClusterArrive, &[]);
            issue(b, HopperOp::ClusterWait, &[]);
        } else {
            sync_block(b);
        }
        matrices
    }

    /// One thread loads the TMA tiles of [`Plan::early_side`], or else all the rest.
    fn produce(&self, is_early: bool) {
        let &Block { launch, b, plan, layout, scheduler, .. } = self;
        let (state, shape) = (plan.tile_pipeline.state(b), &layout.shape);
        let sides = [0, 1].map(|side| (plan.early_side() == Some(side)) == is_early);
        let is_large = plan.tile_pipeline.stage_bytes >= LARGE_STAGE_BYTES;
        let opens_slowly = is_large && !layout.decodes() && !shape.is_narrow();
        let is_opening = opens_slowly.then(|| b.var(b.bool(true)));
        // Weights that nothing reads again leave L2 first, beside activations that can stay.
        let streamed = |side: usize| match shape.is_narrow() {
            true => u32::from(side == 0).into(),
            false if !is_early || plan.waits_on_latency() => Formula::Const(0),
            false => {
                let activations = &layout.problem.dots[0][1 - side];
                scheduler.reads_at_once(side) & activations.bytes().at_most(CACHED_BYTES)
            }
        };
        scheduler.for_each(launch, |segment| {
            let (work, per_step) = (&segment.tile, layout.depth / layout.stage_k);
            let (first, stages) =
                (b.mul(segment.first, per_step), layout.problem.k().ceil_div(layout.stage_k));
            let end = b.min(b.mul(segment.end, per_step), launch.word(stages));
            // The tiles that read the same operand take turns to prefetch it.
            let prefetched = (0..2).filter(|&side| sides[side] && plan.waits_on_latency());
            let turn = |side: usize| {
                b.var(b.add(b.add(first, PREFETCH_STAGES), work.coordinate[1 - side]))
            };
            let turns: Vec<(usize, Var)> = prefetched.map(|side| (side, turn(side))).collect();
            // By now the first tile's place is worked out, which a launch that overlaps gains by.
            b.when(b.bool(!is_early), || launch.wait_for_previous());
            b.for_range(first, end, 1, |stage| {
                if let Some(is_opening) = is_opening {
                    let pauses = b.eq(stage, b.add(first, OPENING_STAGES));
                    b.when(b.and(b.get(is_opening), pauses), || state.wait_for_first(b.word(0)));
                }
                let (acquired, k) = (state.acquire(), b.mul(stage, layout.stage_k));
                layout.load((work, k), acquired, (sides, !is_early), streamed);
                for &(side, turn) in &turns {
                    let ahead = b.add(stage, PREFETCH_STAGES);
                    b.when(b.and(b.eq(ahead, b.get(turn)), b.lt(ahead, end)), || {
                        let corner = [work.origin[side].value(b), b.mul(ahead, layout.stage_k)];
                        for (tma_tile, ..) in layout.tma_tiles().filter(|&(.., own)| own == side) {
                            tma_tile.prefetch(launch, corner, &work.batch);
                        }
                        b.set(turn, b.add(ahead, launch.word(scheduler.readers(side))));
                    });
                }
            });
            is_opening.into_iter().for_each(|it| b.set(it, b.bool(false)));
            match &plan.output.inputs {
                Some(inputs) if is_early => inputs.pass(b, &state),
                Some(inputs) => inputs.load(launch, &state, work),
                None => {}
            }
        });
        // Other blocks arrive at this one's barriers, so it stays until they have.
        b.when(b.bool(shape.cluster > 1), || state.drain());
    }

    /// Without TMA, so many `threads` copy the same tiles.
    fn produce_by_threads(&self, threads: u32) {
        let &Block { launch, b, plan, layout, scheduler, .. } = self;
        let (state, thread) = (plan.tile_pipeline.state(b), b.rem(thread_index(b), threads));
        launch.wait_for_previous();
        scheduler.for_each(launch, |segment| {
            let end = layout.end_k(segment);
            b.for_range(b.mul(segment.first, layout.depth), end, layout.stage_k, |k| {
                let stage = state.acquire();
                layout.load_by_threads((&segment.tile, k), stage, (thread, threads));
                stage.commit_copies(b);
            });
        });
        state.drain();
    }

    /// Three warps load the packed tiles.
    fn produce_packed(&self) {
        let &Block { launch, b, layout, .. } = self;
        let Some(state) = self.plan.packed_pipeline.map(|it| it.state(b)) else { return };
        b.when(b.bool(!layout.operands.a_operands_are_ready()), || launch.wait_for_previous());
        let opening = Opening::new(b, (PACKED_OPENING_BYTES / layout.stage_bytes[1]).max(2));

        self.scheduler.for_each(launch, |segment| {
            let origins = layout.origins(&segment.tile);
            b.for_range(segment.first, segment.end, 1, |step| {
                opening.throttle(&state);
                layout.load_packed(
                    (&segment.tile, step),
                    state.acquire(),
                    &origins,
                    thread_index(b),
                )
            });
        });
        b.when(b.bool(layout.copies_chunks()), || state.drain());
    }

    /// All four warps gather B, so they fill both pipelines, in the order in which those are used.
    fn produce_routed(&self) {
        let &Block { launch, b, plan, layout, scheduler, .. } = self;
        let (tiles, packed) =
            (plan.tile_pipeline.state(b), plan.packed_pipeline.map(|it| it.state(b)));
        let thread = b.rem(thread_index(b), WARPGROUP_SIZE);
        let in_packed = |work: &dyn Fn(&PipelineState)| {
            let is_own = b.lt(b.word(4 * layout.shape.groups), warp_index(b));
            packed.iter().for_each(|state| b.when(is_own, || work(state)));
        };
        launch.wait_for_previous();
        scheduler.for_each(launch, |TileSegment { tile: work, end, .. }| {
            let (origins, gather) = (layout.origins(work), Gather::new(layout, work, thread));
            b.for_range(0, *end, 1, |step| {
                in_packed(&|state| {
                    layout.load_packed((work, step), state.acquire(), &origins, thread_index(b))
                });
                let first = b.mul(step, layout.depth);
                let end = b.min(b.add(first, layout.depth), launch.word(layout.problem.k()));
                b.for_range(first, end, layout.stage_k, |k| {
                    let stage = tiles.acquire();
                    let streamed = |_| u32::from(layout.shape.is_narrow()).into();
                    let by_tma = || layout.load((work, k), stage, ([true, false], false), streamed);
                    match plan.mixes_copies() {
                        true => b.when(b.eq(thread, 0), by_tma),
                        false => layout.load_by_threads((work, k), stage, (thread, WARPGROUP_SIZE)),
                    }
                    gather.load(stage, k);
                    stage.commit_copies(b);
                });
            });
        });
        tiles.drain();
        in_packed(&|state| b.when(b.bool(layout.copies_chunks()), || state.drain()));
    }

    fn consume(&self, matrices: &[Matrix]) {
        let &Block { launch, b, plan, layout, scheduler, fix_up } = self;
        let mma = WarpgroupMma::new(launch, layout, matrices);
        let slice = &Slice::new(b, &layout.shape, plan.sums_offset);
        let (tiles, packed) =
            (slice.state(&plan.tile_pipeline), plan.packed_pipeline.map(|it| slice.state(&it)));
        let stores = plan.output.start(launch);
        launch.wait_for_previous();
        let finish = |segment: &TileSegment, started: &dyn Fn()| {
            let copies = (!layout.shape.has_producers)
                .then(|| UnifiedCopies::start(layout, (&tiles, packed.as_ref()), segment));
            let held = stores.begin(&segment.tile);
            mma.with_width(segment.tile.count(1), &layout.shape.widths(), &|mma| {
                let (packed, copies) = (packed.as_ref(), copies.as_ref());
                let mainloop = Mainloop { b, layout, mma, tiles: &tiles, packed, copies };
                mainloop.multiply((segment, slice), |step| stores.after_step(step), started);
                let sums = mma.accumulators.concat().concat();
                let join = || fix_up.map_or(b.bool(true), |it| it.join(launch, segment, &sums));
                b.when(slice.join(&sums), || {
                    stores.finish((scheduler, segment), &tiles, (&mma.accumulators, &held), join)
                });
            });
        };
        let (group, turn) = (b.div(warp_index(b), 4), b.var(b.word(0)));
        scheduler.for_each(launch, |segment| {
            if !layout.shape.ping_pong {
                return finish(segment, &|| ());
            }
            // In ping-pong, a warpgroup lets the other start once its own last MMA has.
            let meet = |op, group| issue(b, op, &[b.add(group, 1), b.word(2 * WARPGROUP_SIZE)]);
            let now = b.get(turn);
            b.set(turn, b.add(now, 1));
            let take_turn = || {
                b.when(b.ne(now, 0), || meet(HopperOp::NamedBarrier, group));
                finish(segment, &|| {
                    b.when(segment.has_next, || meet(HopperOp::NamedArrive, b.xor(group, 1)))
                });
            };
            let skip = || tiles.skip(b.sub(segment.end, segment.first));
            b.branch(b.eq(b.rem(now, 2), group), take_turn, skip);
        });
        stores.drain(b);
        scheduler.keep_place(launch);
    }
}
