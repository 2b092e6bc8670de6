//! A ring of stages in shared memory, handed between producers and consumers by two barriers each.

use gemmc_ir::{Builder, HopperOp, Op, Special, Value, Var};

/// Swizzle patterns repeat at this many bytes, so every stage starts at a multiple of it.
pub const STAGE_ALIGN: u32 = 1024;
/// What the barriers of one stage take.
pub const BARRIER_BYTES: u32 = 16;

pub fn run(b: &Builder, op: HopperOp, args: &[Value]) {
    b.effect(Op::Hopper(op), args);
}

pub fn in_first_lane(b: &Builder, body: impl FnOnce()) {
    b.when(b.eq(b.special(Special::LaneIndex), 0), body);
}

#[derive(Clone, Copy)]
pub struct Ring {
    pub data: u32,
    pub barriers: u32,
    pub stages: u32,
    pub stage_bytes: u32,
    /// Blocks of the cluster that fill each other's stages; 1 for none.
    pub sharers: u32,
    /// Consumers read it by ordinary loads, so each lane releases it for itself.
    pub is_loaded_from: bool,
}

impl Ring {
    /// One thread runs this.
    pub fn initialise(&self, b: &Builder, fillers: u32, consumer_warps: u32) {
        let leavers = consumer_warps * if self.is_loaded_from { 32 } else { 1 };
        for stage in 0..self.stages {
            let full = self.barriers + stage * BARRIER_BYTES;
            run(b, HopperOp::BarrierInit, &[b.word(full), b.word(fillers)]);
            run(b, HopperOp::BarrierInit, &[b.word(full + 8), b.word(leavers * self.sharers)]);
        }
    }

    pub fn cursor<'b>(&self, b: &'b Builder) -> Cursor<'b> {
        Cursor { b, ring: *self, stage: b.var(b.word(0)), parity: b.var(b.word(0)) }
    }
}

/// One thread's place in a ring. It runs on from tile to tile.
pub struct Cursor<'b> {
    b: &'b Builder,
    ring: Ring,
    stage: Var,
    parity: Var,
}

/// A stage that a thread has waited for.
#[derive(Clone, Copy)]
pub struct Slot {
    pub data: Value,
    /// `data` in the units of a matrix descriptor.
    pub sixteenths: Value,
    pub full: Value,
}

impl Cursor<'_> {
    /// Waits until consumers have left the next stage, and moves on to it.
    pub fn take_empty(&self) -> Slot {
        self.take(8, 1)
    }

    /// Waits until the next stage is filled, and moves on to it.
    pub fn take_full(&self) -> Slot {
        self.take(0, 0)
    }

    /// Waits until the very first stage is filled. Only a producer that has not come round can.
    pub fn wait_for_first(&self) {
        run(self.b, HopperOp::BarrierWait, &[self.b.word(self.ring.barriers), self.b.word(0)]);
    }

    /// Waits until consumers have left every stage.
    pub fn drain(&self) {
        self.b.for_range(0, self.ring.stages, 1, |_| _ = self.take_empty());
    }

    /// Moves past stages that are for other consumers.
    pub fn skip(&self, count: Value) {
        let (b, stages) = (self.b, self.ring.stages);
        let stage = b.add(b.get(self.stage), count);
        b.set(self.stage, b.rem(stage, stages));
        b.set(self.parity, b.xor(b.get(self.parity), b.and(b.div(stage, stages), 1)));
    }

    fn take(&self, barrier: u32, flip: u32) -> Slot {
        let (b, Ring { data, stage_bytes, stages, .. }) = (self.b, self.ring);
        let (stage, parity) = (b.get(self.stage), b.get(self.parity));
        let full = self.full_barrier(stage);
        run(b, HopperOp::BarrierWait, &[b.add(full, barrier), b.xor(parity, flip)]);
        let wraps = b.eq(stage, stages - 1);
        b.set(self.stage, b.select(wraps, b.word(0), b.add(stage, 1)));
        b.set(self.parity, b.select(wraps, b.xor(parity, 1), parity));
        let sixteenths = b.add(b.mul(stage, stage_bytes / 16), data / 16);
        Slot { data: b.add(b.mul(stage, stage_bytes), data), sixteenths, full }
    }

    fn full_barrier(&self, stage: Value) -> Value {
        self.b.add(self.b.mul(stage, BARRIER_BYTES), self.ring.barriers)
    }

    /// Gives a stage back on behalf of this subgroup, where `condition` holds. `age` is 1 for the
    /// stage taken last, and 2 for the one before.
    pub fn release(&self, age: u32, condition: Value) {
        let (b, Ring { stages, sharers, .. }) = (self.b, self.ring);
        let back = b.sub(b.get(self.stage), age);
        let empty = b.add(self.full_barrier(b.min(back, b.add(back, stages))), 8);
        let arrive = |rank: Value| match sharers {
            1 => run(b, HopperOp::BarrierArrive, &[empty]),
            _ => run(b, HopperOp::BarrierArriveRemote, &[empty, rank]),
        };
        let lane = b.special(Special::LaneIndex);
        match self.ring.is_loaded_from {
            true => b.when(condition, || (0..sharers).for_each(|rank| arrive(b.word(rank)))),
            false => b.when(b.and(b.lt(lane, sharers), condition), || arrive(lane)),
        }
    }
}
