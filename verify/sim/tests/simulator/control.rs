use crate::{INPUT, Kernel, OUTPUT, check, counting};
use gemmc_ir::{Alu, Op, Shuffle, Special, Type};
use gemmc_sim::FaultKind::*;

#[test]
fn lanes_leave_loops_and_take_branches_on_their_own() {
    for size in [4, 8, 16, 32, 64, 128] {
        let k = Kernel::new(150, None);
        let (thread, sum) = (k.thread(), k.var(k.word(0)));
        let before = k.get(sum);
        k.for_range(0, thread, 1, |i| {
            let add = |amount| k.set(sum, k.add(k.get(sum), amount));
            k.branch(k.eq(k.rem(i, 3), 0), || add(i), || k.for_range(0, 2, 1, |_| add(thread)));
        });
        k.write(OUTPUT, thread, k.add(k.get(sum), before));
        let mut run = k.prepare(1, &[], 150);
        run.launch.subgroup_size = size;
        let wanted = (0..150).map(|t| (0..t).map(|i| if i % 3 == 0 { i } else { 2 * t }).sum());
        assert_eq!(run.outcome(), Ok(wanted.collect()), "subgroups of {size}");
    }
}

#[test]
fn wide_arithmetic_carries_between_its_words() {
    let (a, b) = (0x1_ffff_fff0u64, 0x3_8000_0021u64);
    let k = Kernel::new(32, None);
    let (thread, var) = (k.thread(), k.var(k.wide(a)));
    let mixed = k.mul(k.add(k.get(var), k.widen(thread)), k.wide(b));
    let shifted = k.shr(k.shl(k.sub(mixed, k.wide(b)), thread), k.sub(k.word(31), thread));
    let result = k.select(k.lt(thread, 30), shifted, k.wide(b));
    k.write(OUTPUT, thread, k.alu(Alu::Narrow, &[k.add(result, k.shr(result, 31))]));
    let wanted = (0..32).map(|t| {
        let result =
            if t < 30 { (a + t).wrapping_mul(b).wrapping_sub(b) << t >> (31 - t) } else { b };
        result.wrapping_add(result >> 31) as u32
    });
    assert_eq!(k.run(1, &[], 32), Ok(wanted.collect()));
}

#[test]
fn collectives_need_every_lane() {
    let program = |planted: &str| {
        let k = Kernel::new(64, Some(16));
        let limit = if planted == "a lane is absent" { 63 } else { 64 };
        k.when(k.lt(k.read(INPUT, k.thread()), limit), || {
            let distance = k.word(if planted == "no such lane" { 16 } else { 15 });
            let lane = k.special(Special::LaneIndex);
            let other = k.inst(Op::Shuffle(Shuffle::Xor), &[lane, distance], &[Type::Word])[0];
            let own = k.alu(Alu::UnsignedToFloat, &[k.thread()]);
            let sum = k.inst(Op::SubgroupSum, &[own], &[Type::F32])[0];
            k.write(OUTPUT, k.thread(), k.add(k.alu(Alu::FloatToSigned, &[sum]), other));
        });
        k.run(1, &counting(64), 64)
    };
    let wanted = (0..64).map(|t| t / 16 * 256 + 120 + 15 - t % 16).collect();
    check(program, wanted, &[("a lane is absent", Divergence), ("no such lane", Undefined)]);
}

#[test]
fn a_barrier_needs_every_thread() {
    for (limit, has_other_barrier) in [(5, false), (32, false), (32, true)] {
        let k = Kernel::new(64, Some(32));
        let other = || {
            if has_other_barrier {
                k.barrier();
            }
        };
        k.branch(k.lt(k.thread(), limit), || k.barrier(), other);
        assert_eq!(k.run(1, &[], 0), Err(Divergence));
    }
}

#[test]
fn a_loop_that_never_ends_is_stopped() {
    let k = Kernel::new(32, None);
    k.for_range(0, 1, k.read(INPUT, k.word(0)), |_| ());
    let mut run = k.prepare(1, &[0], 0);
    run.launch.iteration_limit = 1000;
    assert_eq!(run.outcome(), Err(Runaway));
}

#[test]
fn an_unset_variable_is_a_fault_only_where_it_is_used() {
    let program = |planted: &str| {
        let k = Kernel::new(32, None);
        let (thread, var) = (k.thread(), k.declare(Type::Word));
        k.when(k.lt(thread, 16), || k.set(var, thread));
        let (value, is_set) = (k.get(var), k.lt(thread, 16));
        match planted {
            "stored" => k.write(OUTPUT, thread, value),
            "address" => k.write(OUTPUT, value, thread),
            "branch" => k.when(k.lt(value, 9), || k.write(OUTPUT, thread, thread)),
            _ => k.write(OUTPUT, thread, k.select(is_set, value, thread)),
        }
        k.run(1, &[], 32)
    };
    check(program, counting(32), &["stored", "address", "branch"].map(|use_| (use_, Undefined)));
}

#[test]
fn every_block_runs_once() {
    let k = Kernel::new(1, None);
    k.write(OUTPUT, k.block(), k.block());
    assert_eq!(k.run(37, &[], 37), Ok(counting(37)));
}
