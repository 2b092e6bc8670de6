use crate::matrices::{a_at, b_at, product, words};
use crate::{INPUT, Kernel, OUTPUT, Run, check, counting};
use gemmc_element::Elem;
use gemmc_ir::HopperOp::{self, *};
use gemmc_ir::Space::Shared;
use gemmc_ir::{Op, Param, SharedOperand, Type, Value, swizzled};
use gemmc_sim::FaultKind::*;
use gemmc_sim::{Argument, TensorMap};

const FULL: u32 = 8000;
const EMPTY: u32 = 8008;

impl Kernel {
    fn on(&self, op: HopperOp, args: &[u32]) {
        self.hopper(op, &args.iter().map(|&arg| self.word(arg)).collect::<Vec<_>>());
    }

    fn in_thread(&self, thread: u32, body: impl FnOnce()) {
        self.when(self.eq(self.thread(), thread), body);
    }

    fn init_barriers(&self, is_fenced: bool) {
        self.in_thread(0, || {
            [FULL, EMPTY].into_iter().for_each(|barrier| self.on(BarrierInit, &[barrier, 1]));
            is_fenced.then(|| self.on(FenceBarrierInit, &[]));
        });
    }

    fn cluster_barrier(&self) {
        self.on(ClusterArrive, &[]);
        self.on(ClusterWait, &[]);
    }
}

impl Run {
    /// Adds a map of a parameter's words, in rows of 16, with tiles of 4 rows of 8.
    fn add_map(&mut self, param: usize, extents: [u64; 2]) {
        let (buffer, extents, strides, tile) =
            (*self.buffer(param), extents.into(), vec![64], vec![8, 4]);
        let map = TensorMap { buffer, elem_bytes: 4, extents, strides, tile, swizzle_bytes: 32 };
        self.launch.args.push(Argument::TensorMap(map));
    }
}

#[test]
fn a_ring_of_bulk_copies_needs_both_its_barriers() {
    let program = |planted: &str| {
        let k = Kernel::new(64, Some(32));
        let unless = |name: &str, body: &dyn Fn()| (planted != name).then(body).unwrap_or(());
        let wait =
            |barrier, parity: Value| k.hopper(BarrierWait, &[k.word(barrier), k.and(parity, 1)]);
        k.init_barriers(planted != "no fence");
        unless("no barrier after init", &|| k.barrier());
        let produce = |round: Value| {
            unless("no wait for room", &|| wait(EMPTY, k.add(round, 1)));
            k.on(BarrierArriveExpect, &[FULL, if planted == "too many bytes" { 144 } else { 128 }]);
            let args = [k.word(0), k.offset(INPUT, round, 128), k.word(128), k.word(FULL)];
            k.hopper(BulkCopy { buffer: 1, streamed: false }, &args);
        };
        let consume = |round: Value| {
            unless("no wait for data", &|| wait(FULL, round));
            k.write(OUTPUT, k.add(k.mul(round, 32), k.thread()), k.read(Shared, k.thread()));
            unless("one lane speaks for all", &|| k.effect(Op::SubgroupBarrier, &[]));
            k.in_thread(0, || k.on(BarrierArrive, &[EMPTY]));
        };
        k.in_thread(32, || k.for_range(0, 3, 1, produce));
        k.when(k.lt(k.thread(), 32), || k.for_range(0, 3, 1, consume));
        k.run(1, &counting(96), 96)
    };
    let faults = [
        ("no fence", MissingFence),
        ("no wait for room", Unawaited),
        ("too many bytes", Deadlock),
        ("one lane speaks for all", Race),
    ];
    check(program, counting(96), &faults);
    // Which check fires first depends on which subgroup runs first.
    for planted in ["no barrier after init", "no wait for data"] {
        assert!(matches!(program(planted), Err(Race | Undefined | Unawaited)), "{planted}");
    }
}

#[test]
fn a_multicast_tile_arrives_swizzled_and_padded_with_zeros() {
    let program = |planted: &str| {
        let k = Kernel::new(32, Some(32));
        k.configure(|function| function.cluster = 2);
        let map = k.add_param(Param::TensorMap);
        k.init_barriers(true);
        if planted == "no cluster barrier" {
            k.barrier()
        } else {
            k.cluster_barrier()
        }
        k.in_thread(0, || {
            k.on(BarrierArriveExpect, &[FULL, 128]);
            let load = TensorLoad { map, multicast: true, streamed: false };
            k.when(k.eq(k.block(), 0), || k.on(load, &[128, FULL, 8, !0, 0b11]));
        });
        k.on(BarrierWait, &[FULL, 0]);
        k.write(
            OUTPUT,
            k.add(k.mul(k.block(), 32), k.thread()),
            k.read(Shared, k.add(k.thread(), 32)),
        );
        k.in_thread(0, || k.hopper(BarrierArriveRemote, &[k.word(EMPTY), k.xor(k.block(), 1)]));
        if planted != "ends before the arrival" {
            k.on(BarrierWait, &[EMPTY, 0]);
        }
        let mut run = k.prepare(2, &counting(48), 64);
        run.add_map(1, [14, 3]);
        run.outcome()
    };
    let element =
        |at: u32| if at / 8 == 0 || at % 8 >= 6 { 0 } else { (at / 8 - 1) * 16 + 8 + at % 8 };
    let wanted = (0..64).map(|at| element(swizzled(128 + at % 32 * 4, 32) / 4 - 32)).collect();
    check(program, wanted, &[("ends before the arrival", Unawaited)]);
    assert!(program("no cluster barrier").is_err());
}

#[test]
fn a_tensor_store_needs_a_proxy_fence_and_a_wait() {
    let program = |planted: &str| {
        let k = Kernel::new(32, Some(32));
        let map = k.add_param(Param::TensorMap);
        k.write(Shared, k.thread(), k.thread());
        (planted != "no fence").then(|| k.on(FenceProxy, &[]));
        k.on(NamedBarrier, &[1, 32]);
        k.in_thread(0, || {
            k.on(TensorStore { map }, &[0, 0, 0, 0]);
            k.on(BulkCommit, &[]);
            k.on(BulkWait(u8::from(planted == "no wait")), &[]);
        });
        let mut run = k.prepare(1, &[], 24);
        run.add_map(2, [if planted == "ragged" { 7 } else { 4 }, 2]);
        run.outcome()
    };
    let wanted = (0..24).map(|at| if at % 16 < 4 { at / 16 * 8 + at % 16 } else { !0 }).collect();
    check(
        program,
        wanted,
        &[("no fence", MissingFence), ("no wait", Unawaited), ("ragged", Misaligned)],
    );
}

#[test]
fn copies_can_signal_a_barrier() {
    let program = |planted: &str| {
        let k = Kernel::new(32, Some(32));
        let (thread, at) = (k.thread(), k.mul(k.thread(), 4));
        k.in_thread(0, || k.on(BarrierInit, &[FULL, 32]));
        k.barrier();
        k.effect(Op::AsyncCopy { buffer: 1, bytes: 4 }, &[k.add(at, 128), k.widen(at), k.word(4)]);
        k.on(if planted == "a plain arrival" { BarrierArrive } else { AsyncCopyArrive }, &[FULL]);
        k.on(BarrierWait, &[FULL, 0]);
        k.write(OUTPUT, thread, k.read(Shared, k.xor(thread, 33)));
        k.run(1, &counting(32), 32)
    };
    let wanted = (0..32).map(|at| at ^ 1).collect();
    check(program, wanted, &[("a plain arrival", Unawaited)]);
}

/// A product of 64 x 16 by 16 x 32, with both operands in shared memory.
fn wgmma(layout: SharedOperand, planted: &str) -> Result<Vec<u32>, gemmc_sim::FaultKind> {
    let k = Kernel::new(128, Some(32));
    k.configure(|function| function.shared_bytes = 16384);
    let unless = |name: &str, op| (planted != name).then(|| k.on(op, &[]));
    k.stage(4096);
    unless("no proxy fence", FenceProxy);
    k.barrier();
    let sums: Vec<_> = (0..16).map(|_| k.declare(Type::F32)).collect();
    let (a_shared, elem) = (Some(layout), Elem::BF16);
    let op = gemmc_ir::Wgmma { a: elem, b: elem, a_shared, b_shared: layout, sums: sums.clone() };
    let a_start = if planted == "subgroups disagree" { k.shr(k.thread(), 6) } else { k.word(0) };
    unless("no fence", WgmmaFence);
    for accumulate in [planted == "never overwritten", true] {
        k.hopper(Wgmma(op.clone().into()), &[a_start, k.word(512), k.bool(accumulate)]);
    }
    unless("no commit", WgmmaCommit);
    unless("no wait", WgmmaWait(0));
    if planted == "overwritten while in use" {
        k.in_thread(0, || k.write(Shared, k.word(2048), k.word(1)));
    }
    for (index, &sum) in (0..).zip(&sums) {
        k.write(OUTPUT, k.add(k.mul(k.thread(), 16), index), k.get(sum));
    }
    let mut halves = vec![0.0; 8192];
    for (start, side, value) in [(0, 64, a_at as fn(u32, u32) -> f64), (8192, 32, b_at)] {
        for (index, depth) in (0..side * 16).map(|at| (at / 16, at % 16)) {
            halves[layout.offset_of(start, index, depth, 2) as usize / 2] = value(index, depth);
        }
    }
    k.run(1, &words(elem, 8192, |at| halves[at as usize]), 2048)
}

#[test]
fn a_warpgroup_multiplies_every_layout_between_its_fences() {
    let wanted = words(Elem::F32, 2048, |at| {
        let (thread, i) = (at / 16, at % 16);
        let row = thread / 32 * 16 + thread % 32 / 4 + (i & 2) * 4;
        2.0 * product(row, i / 4 * 8 + thread % 4 * 2 + i % 2, 16)
    });
    let faults = [
        ("no proxy fence", MissingFence),
        ("no fence", MissingFence),
        ("no commit", Unawaited),
        ("no wait", Unawaited),
        ("never overwritten", Undefined),
        ("subgroups disagree", Divergence),
    ];
    for swizzle_bytes in [32, 64, 128] {
        for transposed in [None, Some(16 * swizzle_bytes)] {
            let layout =
                SharedOperand { swizzle_bytes, stride_bytes: 8 * swizzle_bytes, transposed };
            check(|planted| wgmma(layout, planted), wanted.clone(), &faults);
            assert!(matches!(wgmma(layout, "overwritten while in use"), Err(Race | Unawaited)));
        }
    }
}

#[test]
fn registers_can_be_taken_only_as_they_are_given_up() {
    for (kept, outcome) in [(40, Ok(vec![])), (48, Err(Deadlock))] {
        let k = Kernel::new(384, Some(32));
        let set = |count, increase| k.on(SetRegisters { count, increase }, &[]);
        k.branch(k.lt(k.thread(), 128), || set(kept, false), || set(232, true));
        assert_eq!(k.run(1, &[], 0), outcome);
    }
}

/// The other tests place their data by these two functions, so here they meet the PTX ISA's table
/// of canonical layouts, as (size, stride) in elements, and its `Swizzle<B, 4, 3>`.
#[test]
fn swizzles_and_descriptors_are_those_of_the_isa() {
    let flatten = |mut index: u32, modes: &[(u32, u32)]| -> u32 {
        let mut digit = |size| (index % size, index /= size).0;
        modes.iter().map(|&(size, stride)| digit(size) * stride).sum()
    };
    let (t, sbo, lbo) = (8, 512, 2048);
    for bits in 1..=3 {
        let swizzle = |at: u32| at ^ ((at >> 7) % (1 << bits)) << 4;
        let (w, swizzle_bytes) = (1 << bits, 16 << bits);
        assert!((0..4096).all(|at| swizzled(at, swizzle_bytes) == swizzle(at)));
        let k_major = [vec![(8, w * t), (8, sbo)], vec![(t, 1), (2, t)]];
        let mn_major = [vec![(t, 1), (w, t), (4, lbo)], vec![(8, w * t), (2, sbo)]];
        for (transposed, [along_mn, along_k]) in [(None, k_major), (Some(2 * lbo), mn_major)] {
            let layout = SharedOperand { swizzle_bytes, stride_bytes: 2 * sbo, transposed };
            for (index, k) in (0..64 * 16).map(|at| (at / 16, at % 16)) {
                let wanted = swizzle(2 * (flatten(index, &along_mn) + flatten(k, &along_k)));
                assert_eq!(layout.offset_of(0, index, k, 2), wanted, "{layout:?}");
            }
        }
    }
}
