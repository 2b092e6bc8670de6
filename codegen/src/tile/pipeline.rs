//! Pipelines: the stages in shared memory through which loads run ahead of the MMAs.

use gemmc_ir::{Builder, HopperOp, Op, Value, Var};

use super::thread::{WARP_SIZE, issue, lane_index, sync_block, sync_warp};
use crate::Arch;

/// Swizzle patterns repeat at this many bytes, so every stage that has one starts at a multiple.
pub const STAGE_ALIGN: u32 = 1024;
/// What the `mbarrier`s of one stage take.
pub const BARRIER_BYTES: u32 = 16;

/// Stages that producers and consumers hand each other by two `mbarrier`s each: full, and empty.
#[derive(Clone, Copy)]
pub struct Pipeline {
    pub data: u32,
    pub barriers: u32,
    pub stages: u32,
    pub stage_bytes: u32,
    /// Blocks of the cluster that fill each other's stages; 1 for none.
    pub cluster: u32,
    pub release: Release,
}

/// How a warp gives a stage back.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    /// One lane does, since only `wgmma` read the stage.
    Elected,
    /// The lanes meet first.
    Met,
    /// Each lane for itself.
    EachLane,
}

impl Release {
    /// For a stage that lanes load from. Before bulk copies, arrivals take a pass each through the
    /// banks. With them, compute-sanitizer orders only an arriving lane's own reads.
    pub fn after_loads(arch: &Arch) -> Release {
        if arch.has.bulk_copy { Release::EachLane } else { Release::Met }
    }
}

/// One thread's place in a pipeline. It runs on from tile to tile.
pub struct PipelineState<'b> {
    b: &'b Builder,
    pipeline: Pipeline,
    data: Value,
    pub stages: Value,
    /// It takes every so many stages, from `first` on.
    stride: u32,
    first: Value,
    stage: Var,
    phase: Var,
}

/// A stage that a thread has waited for.
#[derive(Clone, Copy)]
pub struct Stage {
    pub data: Value,
    /// `data` in the units of a matrix descriptor.
    pub sixteenths: Value,
    pub full: Value,
}

impl Stage {
    /// The part that starts `offset` bytes in.
    pub fn at(self, b: &Builder, offset: u32) -> Stage {
        Stage { data: b.add(self.data, offset), ..self }
    }

    /// Arrives as a producer, and has the stage wait for copies of so many bytes too.
    pub fn expect(&self, b: &Builder, bytes: Value) {
        issue(b, HopperOp::BarrierArriveExpect, &[self.full, bytes]);
    }

    /// Arrives as a producer once this thread's `cp.async`s have landed.
    pub fn commit_copies(&self, b: &Builder) {
        issue(b, HopperOp::AsyncCopyArrive, &[self.full]);
    }
}

impl Pipeline {
    /// Sets up the barriers of so many `stages`. One thread runs this, and then [`publish_barriers`].
    pub fn initialise(&self, b: &Builder, stages: Value, producers: u32, consumer_warps: u32) {
        let consumers = consumer_warps
            * self.cluster
            * if self.release == Release::EachLane { WARP_SIZE } else { 1 };
        let initialise = |full: Value| {
            issue(b, HopperOp::BarrierInit, &[full, b.word(producers)]);
            issue(b, HopperOp::BarrierInit, &[b.add(full, 8), b.word(consumers)]);
        };
        let end = b.add(b.mul(stages, BARRIER_BYTES), self.barriers);
        match b.constant_of(end) {
            Some(end) => (self.barriers..end as u32)
                .step_by(BARRIER_BYTES as usize)
                .for_each(|full| initialise(b.word(full))),
            None => b.for_range(self.barriers, end, BARRIER_BYTES, initialise),
        }
    }

    pub fn state<'b>(&self, b: &'b Builder) -> PipelineState<'b> {
        self.placed(b, b.word(self.data), b.word(self.stages))
    }

    /// The state where the launch decides the place and the number of the stages.
    pub fn placed<'b>(&self, b: &'b Builder, data: Value, stages: Value) -> PipelineState<'b> {
        let [stage, phase] = [(); 2].map(|()| b.var(b.word(0)));
        PipelineState {
            b,
            pipeline: *self,
            data,
            stages,
            stride: 1,
            first: b.word(0),
            stage,
            phase,
        }
    }

    /// The state of a consumer that takes only every so many stages, which divides their number.
    pub fn every<'b>(&self, b: &'b Builder, stride: u32, first: Value) -> PipelineState<'b> {
        let state = PipelineState { stride, first, ..self.state(b) };
        b.when(b.bool(stride > 1), || b.set(state.stage, first));
        state
    }
}

/// Shows new barriers to TMA and the cluster. A barrier of the block or cluster must follow.
pub fn publish_barriers(b: &Builder, arch: &Arch) {
    b.when(b.bool(arch.has.bulk_copy), || issue(b, HopperOp::FenceBarrierInit, &[]));
}

impl PipelineState<'_> {
    /// Waits until consumers have left the next stage, and moves on to it.
    pub fn acquire(&self) -> Stage {
        self.take(8, 1)
    }

    /// For a consumer that also fills: waits until all have left the stage that is so far `ahead`
    /// of its next, by less than a lap.
    pub fn acquire_ahead(&self, ahead: Value) -> Stage {
        let b = self.b;
        let (position, phase) = (b.add(b.get(self.stage), ahead), b.get(self.phase));
        let wraps = b.le(self.stages, position);
        let stage = b.select(wraps, b.sub(position, self.stages), position);
        let (empty, parity) =
            (b.add(self.full_barrier(stage), 8), b.select(wraps, phase, b.xor(phase, 1)));
        issue(b, HopperOp::BarrierWait, &[empty, parity]);
        self.stage(stage)
    }

    /// Waits until the next stage is filled, and moves on to it.
    pub fn wait(&self) -> Stage {
        self.take(0, 0)
    }

    /// Waits until a stage is first filled. Only a producer that has not come round can.
    pub fn wait_for_first(&self, stage: Value) {
        issue(self.b, HopperOp::BarrierWait, &[self.full_barrier(stage), self.b.word(0)]);
    }

    /// Waits until consumers have left every stage.
    pub fn drain(&self) {
        self.b.for_range(0, self.stages, 1, |_| _ = self.acquire());
    }

    /// Moves past stages that are for other consumers.
    pub fn skip(&self, count: Value) {
        let b = self.b;
        let stage = b.add(b.get(self.stage), count);
        b.set(self.stage, b.rem(stage, self.stages));
        b.set(self.phase, b.xor(b.get(self.phase), b.and(b.div(stage, self.stages), 1)));
    }

    fn take(&self, barrier: u32, flip: u32) -> Stage {
        let b = self.b;
        let (stage, phase) = (b.get(self.stage), b.get(self.phase));
        let full = self.full_barrier(stage);
        issue(b, HopperOp::BarrierWait, &[b.add(full, barrier), b.xor(phase, flip)]);
        let wraps = b.eq(stage, b.add(b.sub(self.stages, self.stride), self.first));
        b.set(self.stage, b.select(wraps, self.first, b.add(stage, self.stride)));
        b.set(self.phase, b.select(wraps, b.xor(phase, 1), phase));
        self.stage(stage)
    }

    fn stage(&self, stage: Value) -> Stage {
        let (b, stage_bytes, full) = (self.b, self.pipeline.stage_bytes, self.full_barrier(stage));
        let sixteenths = b.add(b.mul(stage, stage_bytes / 16), b.div(self.data, 16));
        Stage { data: b.add(b.mul(stage, stage_bytes), self.data), sixteenths, full }
    }

    fn full_barrier(&self, stage: Value) -> Value {
        self.b.add(self.b.mul(stage, BARRIER_BYTES), self.pipeline.barriers)
    }

    /// Gives a stage back on behalf of this warp, where `condition` holds. `age` is 1 for the stage
    /// taken last, and 2 for the one before.
    pub fn release(&self, age: u32, condition: Value) {
        let back = self.b.sub(self.b.get(self.stage), age * self.stride);
        self.arrive(self.full_barrier(self.b.min(back, self.b.add(back, self.stages))), condition);
    }

    /// Runs `work` on the next stage once it is filled, and then gives that back.
    pub fn consume(&self, work: impl FnOnce(Stage)) {
        let stage = self.wait();
        work(stage);
        self.arrive(stage.full, self.b.bool(true));
    }

    fn arrive(&self, full: Value, condition: Value) {
        let (b, cluster, empty) = (self.b, self.pipeline.cluster, self.b.add(full, 8));
        let arrive = |rank: Value| match cluster {
            1 => issue(b, HopperOp::BarrierArrive, &[empty]),
            _ => issue(b, HopperOp::BarrierArriveRemote, &[empty, rank]),
        };
        let lane = lane_index(b);
        b.when(b.bool(self.pipeline.release == Release::Met), || sync_warp(b));
        match self.pipeline.release {
            Release::EachLane => {
                b.when(condition, || (0..cluster).for_each(|rank| arrive(b.word(rank))))
            }
            _ => b.when(b.and(b.lt(lane, cluster), condition), || arrive(lane)),
        }
    }
}

/// Keeps few of a producer's stages in flight on its first lap, so that what is needed first, or by
/// another producer, does not queue behind them.
pub struct Opening {
    in_flight: u32,
    filled: Var,
}

impl Opening {
    pub fn new(b: &Builder, in_flight: u32) -> Opening {
        Opening { in_flight, filled: b.var(b.word(0)) }
    }

    /// Runs before each stage is acquired.
    pub fn throttle(&self, state: &PipelineState) {
        let (b, filled) = (state.b, state.b.get(self.filled));
        let waits = b.and(b.le(b.word(self.in_flight), filled), b.lt(filled, state.stages));
        b.when(waits, || state.wait_for_first(b.sub(filled, self.in_flight)));
        b.set(self.filled, b.add(filled, 1));
    }
}

/// Stages that all of a block's threads both fill and use, with one barrier a step. `cp.async`
/// runs all but one stage ahead, and what passes through registers one.
#[derive(Clone, Copy)]
pub struct Lockstep {
    pub stages: u32,
    pub has_copies: bool,
}

/// A position in a [`Lockstep`].
#[derive(Clone, Copy)]
pub struct LockstepStage {
    /// Among all the stages, for what is copied.
    pub copied: Value,
    /// Among two at most, for what passes through registers.
    pub stored: Value,
}

impl Lockstep {
    /// One of the stages that are filled before the loop.
    pub fn stage(b: &Builder, number: u32) -> LockstepStage {
        LockstepStage { copied: b.word(number), stored: b.word(0) }
    }

    /// Ends the copies of one stage.
    pub fn commit(&self, b: &Builder) {
        b.when(b.bool(self.has_copies), || b.effect(Op::AsyncCommit, &[]));
    }

    /// Makes the next stage visible to the block, and frees the one before.
    pub fn advance(&self, b: &Builder) {
        self.wait(b, self.stages.saturating_sub(2));
    }

    fn wait(&self, b: &Builder, pending: u32) {
        b.when(b.bool(self.has_copies), || b.effect(Op::AsyncWait(pending as u8), &[]));
        sync_block(b);
    }

    /// Gives `body` each step with its stage, the next, and the one that is free for copies. It
    /// must [`Lockstep::advance`] once. Shared memory is free afterwards.
    pub fn for_each(
        &self,
        b: &Builder,
        [first, end]: [Value; 2],
        body: impl FnOnce(Value, [LockstepStage; 3]),
    ) {
        let [copied, stored, vacant] = [0, 0, self.stages - 1].map(|stage| b.var(b.word(stage)));
        b.for_range(first, end, 1, |step| {
            let now = LockstepStage { copied: b.get(copied), stored: b.get(stored) };
            let after = b.add(now.copied, 1);
            let next = LockstepStage {
                copied: b.select(b.eq(after, self.stages), b.word(0), after),
                stored: b.xor(now.stored, u32::from(self.stages > 1)),
            };
            body(step, [now, next, LockstepStage { copied: b.get(vacant), ..now }]);
            b.set(vacant, now.copied);
            b.set(copied, next.copied);
            b.set(stored, next.stored);
        });
        self.wait(b, 0);
    }
}
