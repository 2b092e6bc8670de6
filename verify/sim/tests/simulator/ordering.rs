use crate::{COUNTERS, INPUT, Kernel, OUTPUT, access, check, counting};
use gemmc_ir::Space::Shared;
use gemmc_ir::{Access, Caching, Op, Type};
use gemmc_sim::FaultKind::*;

#[test]
fn shared_memory_needs_a_barrier_before_reading_and_before_reuse() {
    for (distance, barrier) in [(32, Op::Barrier { global: false }), (1, Op::SubgroupBarrier)] {
        let program = |planted: &str| {
            let k = Kernel::new(64, Some(32));
            let (thread, sum) = (k.thread(), k.var(k.word(0)));
            let barrier = |name: &str| (planted != name).then(|| k.effect(barrier.clone(), &[]));
            k.write(Shared, thread, k.word(99));
            k.barrier();
            k.for_range(0, 2, 1, |round| {
                k.write(Shared, thread, k.add(thread, round));
                barrier("none before reading");
                k.set(sum, k.add(k.get(sum), k.read(Shared, k.xor(thread, distance))));
                barrier("none before reuse");
            });
            k.write(OUTPUT, thread, k.get(sum));
            k.run(1, &[], 64)
        };
        let wanted = (0..64).map(|thread| 2 * (thread ^ distance) + 1).collect();
        check(program, wanted, &[("none before reading", Race), ("none before reuse", Race)]);
    }
}

#[test]
fn threads_may_write_neighbouring_bytes_or_the_same_shared_value() {
    let program = |planted: &str| {
        let k = Kernel::new(64, None);
        let thread = k.thread();
        k.store(access(Shared, 1), thread, &[thread]);
        k.write(Shared, k.word(16), if planted == "they disagree" { thread } else { k.word(7) });
        k.barrier();
        k.write(OUTPUT, thread, k.load(access(Shared, 1), k.add(thread, 1))[0]);
        if planted == "in global memory" {
            k.write(COUNTERS, k.word(0), k.word(7));
        }
        k.run(1, &[], 64)
    };
    let faults = [("they disagree", Race), ("in global memory", Race)];
    check(program, (1..64).chain([7]).collect(), &faults);
}

#[test]
fn an_output_may_replace_an_input_only_element_by_element() {
    let program = |planted: &str| {
        let k = Kernel::new(8, None);
        let own = k.add(k.mul(k.block(), 8), k.thread());
        let source = if planted == "another block's" { k.xor(own, 8) } else { own };
        k.write(OUTPUT, own, k.add(k.read(INPUT, source), 1));
        let mut run = k.prepare(2, &counting(16), 16);
        run.output = *run.buffer(1);
        *run.buffer(2) = run.output;
        run.outcome()
    };
    check(program, (1..17).collect(), &[("another block's", Race)]);
}

#[test]
fn the_last_block_to_arrive_sees_what_the_others_fenced() {
    let program = |planted: &str| {
        let k = Kernel::new(64, None);
        let (thread, zero) = (k.thread(), k.word(0));
        let fence = |name: &str| (planted != name).then(|| k.effect(Op::DeviceFence, &[]));
        let partial = |block| k.add(k.mul(block, 64), k.add(thread, 1));
        k.write(COUNTERS, partial(k.block()), k.add(thread, k.block()));
        k.effect(Op::Barrier { global: planted != "only thread 0 releases" }, &[]);
        k.when(k.eq(thread, 0), || {
            fence("no release");
            let turn = k.inst(Op::AtomicAdd(COUNTERS), &[k.wide(0), k.word(1)], &[Type::Word]);
            fence("no acquire");
            k.write(Shared, zero, turn[0]);
        });
        k.barrier();
        k.when(k.eq(k.read(Shared, zero), if planted == "not the last" { 1 } else { 2 }), || {
            let caching = if planted == "cached" { Caching::Normal } else { Caching::Coherent };
            let at = |block| k.offset(COUNTERS, partial(k.word(block)), 4);
            let part = |block| k.load(Access { caching, ..access(COUNTERS, 4) }, at(block))[0];
            k.write(OUTPUT, thread, k.add(k.add(part(0), part(1)), part(2)));
            k.when(k.eq(thread, 0), || k.write(COUNTERS, zero, zero));
        });
        k.run(3, &[], 64)
    };
    let faults = [
        ("no release", Race),
        ("no acquire", Race),
        ("only thread 0 releases", Race),
        ("not the last", Race),
        ("cached", MissingFence),
    ];
    check(program, (0..64).map(|thread| 3 * thread + 3).collect(), &faults);
}

#[test]
fn an_acquiring_addition_stands_for_the_fence_after_it() {
    let program = |planted: &str| {
        let k = Kernel::new(32, Some(32));
        let (thread, zero) = (k.thread(), k.word(0));
        let partial = |block| k.add(k.mul(block, 32), k.add(thread, 1));
        k.write(COUNTERS, partial(k.block()), thread);
        k.effect(Op::DeviceFence, &[]);
        k.effect(Op::Barrier { global: true }, &[]);
        k.when(k.eq(thread, 0), || {
            let add = if planted == "relaxed" { Op::AtomicAdd } else { Op::AcquiringAdd };
            k.write(Shared, zero, k.inst(add(COUNTERS), &[k.wide(0), k.word(1)], &[Type::Word])[0]);
        });
        k.effect(Op::Barrier { global: planted != "apart" }, &[]);
        k.when(k.eq(k.read(Shared, zero), 1), || {
            let other = k.offset(COUNTERS, partial(k.xor(k.block(), 1)), 4);
            let coherent = Access { caching: Caching::Coherent, ..access(COUNTERS, 4) };
            k.write(OUTPUT, thread, k.load(coherent, other)[0]);
        });
        k.run(2, &[], 32)
    };
    check(program, (0..32).collect(), &[("relaxed", Race), ("apart", Race)]);
}

#[test]
fn a_fence_speaks_for_other_lanes_only_once_they_have_met() {
    let program = |planted: &str| {
        let k = Kernel::new(32, Some(32));
        let (thread, zero) = (k.thread(), k.word(0));
        let meet = |name: &str| k.effect(Op::Barrier { global: planted != name }, &[]);
        let partial = |block| k.add(k.mul(block, 32), k.add(thread, 1));
        k.write(COUNTERS, partial(k.block()), thread);
        k.effect(Op::DeviceFence, &[]);
        meet("apart before the count");
        k.when(k.eq(thread, 0), || {
            let turn = k.inst(Op::AtomicAdd(COUNTERS), &[k.wide(0), k.word(1)], &[Type::Word]);
            k.write(Shared, zero, turn[0]);
        });
        meet("apart after the count");
        k.effect(Op::DeviceFence, &[]);
        k.when(k.eq(k.read(Shared, zero), 1), || {
            let other = k.offset(COUNTERS, partial(k.xor(k.block(), 1)), 4);
            let coherent = Access { caching: Caching::Coherent, ..access(COUNTERS, 4) };
            k.write(OUTPUT, thread, k.load(coherent, other)[0]);
        });
        k.run(2, &[], 32)
    };
    let faults = [("apart before the count", Race), ("apart after the count", Race)];
    check(program, (0..32).collect(), &faults);
}

#[test]
fn a_copy_is_visible_after_its_wait_and_a_barrier() {
    let program = |planted: &str| {
        let k = Kernel::new(64, Some(32));
        let thread = k.thread();
        for group in 0..2 {
            let index = k.add(thread, 64 * group);
            let valid = k.select(k.lt(index, 63), k.word(4), 0);
            let args = [k.offset(Shared, index, 4), k.offset(INPUT, index, 4), valid];
            k.effect(Op::AsyncCopy { buffer: 1, bytes: 4 }, &args);
            if planted != "no commit" {
                k.effect(Op::AsyncCommit, &[]);
            }
        }
        k.effect(Op::AsyncWait(if planted == "too few groups" { 2 } else { 1 }), &[]);
        if planted != "no barrier" {
            k.barrier();
        }
        k.write(OUTPUT, thread, k.read(Shared, k.xor(thread, 1)));
        if planted != "left pending" {
            k.effect(Op::AsyncWait(0), &[]);
        }
        k.run(1, &counting(63), 64)
    };
    let faults = [
        ("no commit", Unawaited),
        ("too few groups", Unawaited),
        ("no barrier", Race),
        ("left pending", Unawaited),
    ];
    check(program, (0..64).map(|thread| (thread ^ 1) % 63).collect(), &faults);
}
