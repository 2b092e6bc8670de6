//! Reductions by a team of threads, through shared memory, so that they ask nothing of subgroups.

use gemmc_dsl::model::Reduction;
use gemmc_ir::{Access, Alu, Builder, Space, Type, Value};

use crate::tile::thread::{sync_block, thread_index};

/// The threads that meet in one round.
const RADIX: u32 = 8;
const SIGN: u32 = 1 << 31;
const INFINITY_BITS: u32 = 0x7f80_0000;

/// Neighbouring threads of a block, a power of two of them, that share one row.
pub struct Team<'b> {
    b: &'b Builder,
    pub size: u32,
    pub member: Value,
    /// Two words for each thread.
    shared: u32,
}

/// What a thread has reduced so far: a sum and a count, or a key and a coordinate.
pub type Partial = [Value; 2];

impl<'b> Team<'b> {
    pub fn new(b: &'b Builder, size: u32) -> Team<'b> {
        let threads = b.configure(|function| function.threads);
        let shared = if size > 1 { b.allocate_shared(8 * threads, 16) } else { 0 };
        Team { b, size, member: b.rem(thread_index(b), size), shared }
    }

    /// The rounds in which a team of `size` meets.
    pub fn rounds(size: u32) -> u32 {
        size.ilog2().div_ceil(RADIX.ilog2())
    }

    /// Gives every member the same combination of all their values. The whole block must call it.
    pub fn combine(
        &self,
        mut own: Partial,
        combine: impl Fn(Partial, Partial) -> Partial,
    ) -> Partial {
        let (b, access) = (self.b, Access::aligned(Space::Shared, 8).at(self.shared));
        let (thread, is_float) = (thread_index(b), b.type_of(own[0]) == Type::F32);
        let recast =
            |[first, second]: Partial| [if is_float { b.bitcast(first) } else { first }, second];
        for stride in (0..Team::rounds(self.size)).map(|round| RADIX.pow(round)) {
            let count = RADIX.min(self.size / stride);
            b.store(access, b.mul(thread, 8), &recast(own));
            sync_block(b);
            let first = b.mul(b.and(thread, !((count - 1) * stride)), 8);
            let fetch = |other: u32| {
                let words = b.load(access.at(self.shared + 8 * other * stride), first);
                recast([words[0], words[1]])
            };
            own = (1..count).fold(fetch(0), |all, other| combine(all, fetch(other)));
            sync_block(b);
        }
        own
    }
}

/// A reduction of nothing.
pub fn empty(b: &Builder, how: Reduction) -> Partial {
    match how {
        Reduction::Sum | Reduction::Mean => [b.float(0.0), b.word(0)],
        Reduction::Max | Reduction::ArgMax => [b.word(0), b.word(!0)],
    }
}

/// A reduction of one term. Keys are in the order of their numbers, with both zeros alike and a NaN last.
pub fn term(b: &Builder, how: Reduction, value: Value, coordinate: Value) -> Partial {
    if matches!(how, Reduction::Sum | Reduction::Mean) {
        return [value, b.word(1)];
    }
    let (bits, magnitude) = (b.bitcast(value), b.and(b.bitcast(value), !SIGN));
    let key = b.select(b.le(bits, SIGN), b.or(bits, SIGN), b.xor(bits, !0));
    [b.select(b.le(magnitude, INFINITY_BITS), key, !0), coordinate]
}

pub fn join(b: &Builder, how: Reduction, [x, first]: Partial, [y, second]: Partial) -> Partial {
    match how {
        Reduction::Sum => [b.add(x, y), first],
        Reduction::Mean => [b.add(x, y), b.add(first, second)],
        Reduction::Max => [b.max(x, y), first],
        Reduction::ArgMax => {
            let wins = b.or(b.lt(x, y), b.and(b.eq(x, y), b.lt(second, first)));
            [b.max(x, y), b.select(wins, second, first)]
        }
    }
}

pub fn finish(b: &Builder, how: Reduction, [value, extra]: Partial) -> Value {
    match how {
        Reduction::Sum => value,
        Reduction::Mean => {
            let mean = b.div(value, b.alu(Alu::UnsignedToFloat, &[extra]));
            b.select(b.ne(extra, 0), mean, f32::NAN)
        }
        Reduction::Max => {
            let key = b.max(value, !f32::NEG_INFINITY.to_bits());
            b.bitcast(b.select(b.lt(key, SIGN), b.xor(key, !0), b.xor(key, SIGN)))
        }
        Reduction::ArgMax => extra,
    }
}
