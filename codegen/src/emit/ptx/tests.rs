//! Assembles every operation, with registers and with immediates, at the version printed for it.

use crate::Arch;
use crate::arch::{SM_75, SM_80, SM_90A};
use gemmc_element::Elem;
use gemmc_ir::*;
use std::process::Command;

const BUFFER: u32 = 1;
const GLOBAL: Space = Space::Buffer(BUFFER);

fn builder() -> Builder {
    let b = Builder::new(128);
    b.configure(|function| function.subgroup_size = Some(32));
    b.add_param(Param::Buffer { writable: true });
    b.allocate_shared(32 * 1024, 1024);
    b
}

fn access(space: Space, bytes: u8, caching: Caching) -> Access {
    Access { space, displacement: 32, bytes, base_align: 16, caching }
}

fn offset(b: &Builder, space: Space) -> Value {
    let bytes = b.mul(b.special(Special::ThreadIndex), 16);
    if space == GLOBAL { b.widen(bytes) } else { bytes }
}

fn unknown(b: &Builder, ty: Type) -> Value {
    let word = b.load(access(GLOBAL, 4, Caching::Coherent), offset(b, GLOBAL))[0];
    match ty {
        Type::Bool => b.eq(word, 7),
        Type::Word => word,
        Type::Wide => b.widen(word),
        Type::F32 => b.bitcast(word),
    }
}

fn keep(b: &Builder, values: &[Value]) {
    for &value in values {
        let word = match b.type_of(value) {
            Type::Bool => b.select(value, b.word(3), 5),
            Type::Word => value,
            Type::Wide => b.alu(Alu::Narrow, &[b.shr(value, 9)]),
            Type::F32 => b.bitcast(value),
        };
        b.store(access(GLOBAL, 4, Caching::Coherent), offset(b, GLOBAL), &[word]);
    }
}

fn print(b: Builder, arch: &Arch) -> String {
    let function = b.finish();
    verify(&function).unwrap();
    String::from_utf8(crate::emit(&function, arch).unwrap()).unwrap()
}

fn assert_assembles(b: Builder, arch: &Arch) {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("in.ptx"), print(b, arch)).unwrap();
    let arguments = ["--gpu-name", arch.name, "in.ptx"];
    let output = Command::new("ptxas").current_dir(&directory).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}: {}", arch.name, String::from_utf8_lossy(&output.stderr));
}

fn signatures() -> Vec<(Alu, Vec<Type>)> {
    use {Alu::*, Type::*};
    let mut all = Vec::new();
    let mut add = |alus: &[Alu], types: &[Type]| {
        all.extend(alus.iter().map(|&alu| (alu, types.to_vec())));
    };
    for how in [Comparison::Eq, Comparison::Ne, Comparison::Lt, Comparison::Le] {
        add(&[Compare(how), CompareSigned(how)], &[Word; 2]);
        add(&[Compare(how)], &[F32; 2]);
    }
    for half in [Half::F16, Half::BF16] {
        add(&[false, true].map(|high| UnpackHalf { half, high }), &[Word]);
        add(&[PackHalves(half)], &[F32; 2]);
        add(&[PairAdd(half), PairMul(half)], &[Word; 2]);
        add(&[PairFma(half)], &[Word; 3]);
    }
    for ty in [Bool, Word, Wide, F32] {
        add(&[Select], &[Bool, ty, ty]);
    }
    add(&[Add, Sub, Mul, Div, Rem, Min, Max, MaxSigned], &[Word; 2]);
    add(&[And, Or, Xor, Shl, Shr, ShrSigned], &[Word; 2]);
    add(&[Add, Sub, Mul], &[Wide; 2]);
    add(&[Shl, Shr], &[Wide, Word]);
    add(&[And, Or, Xor], &[Bool; 2]);
    add(&[Add, Sub, Mul, Div, DivExact, Min, Max], &[F32; 2]);
    add(&[PackFp8(Elem::E4M3), PackFp8(Elem::E5M2)], &[F32; 2]);
    add(&[BitSelect, AndOr, Permute, FunnelShr], &[Word; 3]);
    add(&[Dot4], &[Word; 3]);
    add(&[Popcount, UnsignedToFloat, SignedToFloat, E4m3ToHalves], &[Word]);
    add(&[FloatToSigned, Abs, Neg, Sqrt, Exp2, Log2], &[F32]);
    add(&[Fma], &[F32; 3]);
    all
}

#[test]
#[ignore = "needs ptxas"]
fn arithmetic_assembles() {
    for arch in [&SM_75, &SM_80, &SM_90A] {
        let b = builder();
        for (alu, types) in signatures() {
            for immediate in 0..=types.len() {
                let argument = |(index, &ty): (usize, &Type)| match index == immediate {
                    true => b.constant(ty, if ty == Type::Bool { 1 } else { 3 }),
                    false => unknown(&b, ty),
                };
                let args: Vec<_> = types.iter().enumerate().map(argument).collect();
                keep(&b, &[b.alu(alu, &args)]);
            }
        }
        assert_assembles(b, arch);
    }
}

#[test]
#[ignore = "needs ptxas"]
fn memory_and_control_assemble() {
    for arch in [&SM_75, &SM_80, &SM_90A] {
        let b = builder();
        b.add_constants(&[u32::MAX; 600]);
        b.effect(Op::WaitForPrevious, &[]);
        b.for_range(0, b.param(0, Type::Word), 1, |index| {
            for (space, caching) in [
                (GLOBAL, Caching::Normal),
                (GLOBAL, Caching::Streamed),
                (GLOBAL, Caching::Coherent),
                (GLOBAL, Caching::Once),
                (Space::Shared, Caching::Normal),
                (Space::Constant, Caching::Normal),
            ] {
                for bytes in [1, 2, 4, 8, 16] {
                    let load = || b.load(access(space, bytes, caching), offset(&b, space)).to_vec();
                    let mut words = b.or_zeros(b.lt(index, u32::from(bytes)), load);
                    keep(&b, &words);
                    words[0] = b.word(0x1234_5678);
                    let to = access(Space::Shared, bytes, Caching::Normal);
                    b.store(to, offset(&b, Space::Shared), &words);
                }
            }
            b.effect(Op::Barrier { global: true }, &[]);
        });
        for space in [GLOBAL, Space::Shared] {
            keep(&b, &b.inst(Op::AtomicAdd(space), &[offset(&b, space), b.word(1)], &[Type::Word]));
        }
        let specials = [Special::BlockIndex, Special::LaneIndex, Special::SubgroupIndex];
        keep(&b, &specials.map(|which| b.special(which)));
        for op in [Op::SubgroupBarrier, Op::DeviceFence, Op::ReleaseNext] {
            b.effect(op, &[]);
        }
        let float = unknown(&b, Type::F32);
        keep(&b, &b.inst(Op::SubgroupSum, &[float], &[Type::F32]));
        keep(&b, &b.inst(Op::Shuffle(Shuffle::Index), &[float, b.word(3)], &[Type::F32]));
        if arch.has.async_copy {
            for (bytes, valid) in [(16, b.word(16)), (4, unknown(&b, Type::Word))] {
                let args = [offset(&b, Space::Shared), offset(&b, GLOBAL), valid];
                b.effect(Op::AsyncCopy { buffer: BUFFER, bytes }, &args);
            }
            for op in [Op::AsyncCommit, Op::AsyncWait(0)] {
                b.effect(op, &[]);
            }
        }
        assert_assembles(b, arch);
    }
}

#[test]
#[ignore = "needs ptxas"]
fn matrix_instructions_assemble() {
    let cases = [
        (&SM_75, [16, 8, 8], Elem::F16),
        (&SM_75, [8, 8, 16], Elem::Int(8)),
        (&SM_80, [16, 8, 16], Elem::BF16),
        (&SM_80, [16, 8, 8], Elem::TF32),
        (&SM_80, [16, 8, 32], Elem::UInt(8)),
        (&crate::arch::SM_89, [16, 8, 32], Elem::E4M3),
    ];
    for (arch, shape, elem) in cases {
        let b = builder();
        let [m, n, k] = shape.map(usize::from);
        let load = Op::LoadMatrix { transposed: true };
        let word = b.inst(load, &[offset(&b, Space::Shared)], &[Type::Word])[0];
        let sums = vec![if elem.is_float() { Type::F32 } else { Type::Word }; m * n / 32];
        let mut args = vec![word; (m + n) * k * elem.bits() as usize / 1024];
        args.extend(sums.iter().map(|&ty| b.constant(ty, 0)));
        let mma = Mma { unit: MatrixUnit::Nvidia, shape, a: elem, b: elem };
        keep(&b, &b.inst(Op::Mma(mma), &args, &sums));
        assert_assembles(b, arch);
    }
}

#[test]
#[ignore = "needs ptxas"]
fn hopper_operations_assemble() {
    use HopperOp::*;
    let b = builder();
    b.configure(|function| function.cluster = 2);
    let map = b.add_param(Param::TensorMap);
    let (at, one, word) = (b.word(1024), b.word(1), unknown(&b, Type::Word));
    let run = |op, args: &[Value]| b.effect(Op::Hopper(op), args);
    for op in [BarrierInit, BarrierArriveExpect, BarrierArriveRemote, BarrierWait] {
        run(op, &[at, one]);
    }
    for op in [BarrierArrive, AsyncCopyArrive] {
        run(op, &[at]);
    }
    for op in [NamedArrive, NamedBarrier] {
        run(op, &[one, b.word(128)]);
    }
    run(StoreMatrix { transposed: true }, &[at, word, one]);
    run(BulkCopy { buffer: BUFFER, streamed: true }, &[at, b.wide(16), word, at]);
    run(TensorLoad { map, multicast: true, streamed: true }, &[at, at, word, one, b.word(3)]);
    run(TensorStore { map }, &[at, word, one, word]);
    run(TensorPrefetch { map }, &[word, one]);
    run(Sleep, &[word]);
    for op in [FenceBarrierInit, ClusterArrive, ClusterWait, PrefetchMap { map }] {
        run(op, &[]);
    }
    for op in [FenceProxy, BulkCommit, BulkWait(0)] {
        run(op, &[]);
    }
    for elem in [Elem::F16, Elem::BF16, Elem::TF32, Elem::E4M3, Elem::Int(8)] {
        let ty = if elem.is_float() { Type::F32 } else { Type::Word };
        let sums: Vec<_> = (0..8).map(|_| b.declare(ty)).collect();
        let transposed = (elem == Elem::F16).then_some(1024);
        let b_shared = SharedOperand { swizzle_bytes: 128, stride_bytes: 1024, transposed };
        run(WgmmaFence, &[]);
        for (a_shared, a) in [(Some(b_shared), &[at][..]), (None, &[word; 4])] {
            let sums = sums.clone();
            let product = gemmc_ir::Wgmma { a: elem, b: elem, a_shared, b_shared, sums };
            run(Wgmma(Box::new(product)), &[a, &[at, b.bool(a_shared.is_none())]].concat());
        }
        for op in [WgmmaCommit, WgmmaWait(0)] {
            run(op, &[]);
        }
        keep(&b, &[b.get(sums[0])]);
    }
    assert_assembles(b, &SM_90A);
}

#[test]
fn a_guarded_load_needs_no_branch_and_no_copy() {
    let b = builder();
    let load = || b.load(access(GLOBAL, 16, Caching::Normal), offset(&b, GLOBAL)).to_vec();
    keep(&b, &b.or_zeros(unknown(&b, Type::Bool), load));
    let text = print(b, &SM_75);
    let guarded: Vec<_> = text.lines().filter(|line| line.contains('@')).collect();
    assert!(matches!(guarded[..], [only] if only.contains("ld.global.v4")), "{text}");
    assert!(text.starts_with(".version 6.3\n"), "{text}");
}
