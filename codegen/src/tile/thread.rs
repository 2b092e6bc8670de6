//! Where a thread stands in its block, and how threads meet and exchange values.

use gemmc_ir::{Builder, HopperOp, Op, Shuffle, Special, Value};

/// Lanes in a warp, wherever a kernel fixes their number.
pub const WARP_SIZE: u32 = 32;
/// The lanes that share a row of NVIDIA's fragments.
pub const QUAD: u32 = 4;

pub fn thread_index(b: &Builder) -> Value {
    b.special(Special::ThreadIndex)
}

pub fn warp_index(b: &Builder) -> Value {
    b.special(Special::SubgroupIndex)
}

pub fn block_index(b: &Builder) -> Value {
    b.special(Special::BlockIndex)
}

pub(super) fn lane_index(b: &Builder) -> Value {
    b.special(Special::LaneIndex)
}

/// A lane's quad, and its place in that.
pub(super) fn quad_and_lane(b: &Builder) -> (Value, Value) {
    (b.shr(lane_index(b), 2), b.and(lane_index(b), 3))
}

/// Runs `body` in one lane of the warp.
pub fn elect(b: &Builder, body: impl FnOnce()) {
    b.when(b.eq(lane_index(b), 0), body);
}

pub fn sync_block(b: &Builder) {
    b.effect(Op::Barrier { global: false }, &[]);
}

pub fn sync_warp(b: &Builder) {
    b.effect(Op::SubgroupBarrier, &[]);
}

pub fn issue(b: &Builder, op: HopperOp, args: &[Value]) {
    b.effect(Op::Hopper(op), args);
}

/// A value that all lanes have. The broadcast lets `ptxas` keep what follows in uniform registers.
pub(super) fn uniform(b: &Builder, value: Value) -> Value {
    b.shuffle(Shuffle::Index, value, 0)
}

/// Quotient and remainder of a value that all lanes have.
pub fn divide_uniformly(b: &Builder, value: Value, divisor: Value) -> (Value, Value) {
    let quotient = uniform(b, b.div(value, divisor));
    (quotient, b.sub(value, b.mul(quotient, divisor)))
}

/// Quotient and remainder, by one division.
pub(super) fn divide(b: &Builder, value: Value, divisor: Value) -> (Value, Value) {
    let quotient = b.div(value, divisor);
    (quotient, b.sub(value, b.mul(quotient, divisor)))
}

/// Combines a `Word` or an `F32` over each `lanes` neighbouring lanes, a power of two.
pub fn across_lanes(
    b: &Builder,
    word: Value,
    lanes: u32,
    combine: impl Fn(Value, Value) -> Value,
) -> Value {
    (0..lanes.ilog2())
        .fold(word, |word, bit| combine(word, b.shuffle(Shuffle::Xor, word, 1 << bit)))
}

/// Combines at least one value pairwise, which keeps the chain of dependent instructions short.
pub fn reduce_tree<T: Copy>(mut values: Vec<T>, combine: impl Fn(T, T) -> T) -> T {
    while values.len() > 1 {
        let pair = |pair: &[T]| pair.get(1).map_or(pair[0], |&second| combine(pair[0], second));
        values = values.chunks(2).map(pair).collect();
    }
    values[0]
}
