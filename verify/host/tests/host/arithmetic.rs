//! Every arithmetic operation against its definition.

use crate::support::{builder, finish, hosts, on_each_target, package, read, run};
use gemmc_codegen::Target;
use gemmc_element::Elem;
use gemmc_ir::Type::{F32, Word};
use gemmc_ir::{Alu, Comparison, Half, Special, Type, evaluate};

const THREADS: u32 = 64;
const BLOCKS: u32 = 7;

/// Operations on `Word`s and `F32`s, with the type and number of their arguments.
fn operations() -> Vec<(Alu, Type, usize)> {
    use Alu::*;
    let mut all = Vec::new();
    let mut add = |ty, count, alus: &[Alu]| all.extend(alus.iter().map(|&alu| (alu, ty, count)));
    add(Word, 1, &[Popcount, UnsignedToFloat, SignedToFloat, E4m3ToHalves]);
    add(Word, 2, &[Add, Sub, Mul, Div, Rem, Min, Max, MaxSigned, And, Or, Xor]);
    add(Word, 2, &[Shl, Shr, ShrSigned]);
    add(Word, 3, &[BitSelect, AndOr, Permute, FunnelShr]);
    add(Word, 3, &[Dot4]);
    add(F32, 1, &[FloatToSigned, Abs, Neg, Sqrt, Exp2, Log2]);
    add(F32, 2, &[Add, Sub, Mul, Div, DivExact, Min, Max]);
    add(F32, 2, &[PackFp8(Elem::E4M3), PackFp8(Elem::E5M2)]);
    add(F32, 3, &[Fma]);
    for how in [Comparison::Eq, Comparison::Ne, Comparison::Lt, Comparison::Le] {
        add(Word, 2, &[Compare(how), CompareSigned(how)]);
        add(F32, 2, &[Compare(how)]);
    }
    for half in [Half::F16, Half::BF16] {
        add(Word, 1, &[false, true].map(|high| UnpackHalf { half, high }));
        add(Word, 2, &[PairAdd(half), PairMul(half)]);
        add(F32, 2, &[PackHalves(half)]);
    }
    add(Word, 3, &[PairFma(Half::F16)]);
    all
}

/// Random arguments, often extreme ones, for which `alu` is defined.
fn arguments(alu: Alu, random: &mut fastrand::Rng) -> [u32; 3] {
    let extremes = [0, 1, !0, 0x7f80_0000, 0xff80_0000, 0x7fc0_0000, 0x477f_f000, 0x8080_7f7f];
    let [a, b, c] = [(); 3].map(|()| match random.u8(..4) {
        0 => extremes[random.usize(..extremes.len())],
        1 => (random.f32() * 1000.0 - 500.0).to_bits(),
        _ => random.u32(..),
    });
    match alu {
        Alu::Div | Alu::Rem => [a, b.max(1), c],
        Alu::Shl | Alu::Shr | Alu::ShrSigned => [a, b % 32, c],
        Alu::FunnelShr => [a, b, c % 32],
        Alu::Permute => [a, b, c & !0x8888],
        Alu::FloatToSigned => [(a as i32 as f32 / 1024.0).to_bits(), b, c],
        _ => [a, b, c],
    }
}

/// `bits`, with every NaN made the same.
fn canonical(alu: Alu, ty: Type, bits: u32) -> Vec<u32> {
    let elem = match alu {
        Alu::PackHalves(half) | Alu::PairAdd(half) | Alu::PairMul(half) | Alu::PairFma(half) => {
            half.elem()
        }
        Alu::E4m3ToHalves => Elem::F16,
        Alu::PackFp8(elem) => elem,
        _ if alu.result_type(ty, ty) == F32 => Elem::F32,
        _ => Elem::UInt(32),
    };
    let lanes = (0..32).step_by(elem.bits() as usize).map(|shift| elem.decode(bits >> shift));
    lanes.map(|lane| if lane.is_nan() { u32::MAX } else { elem.encode(lane) }).collect()
}

fn every_operation_keeps_its_bits(target: Target) {
    let (operations, mut random) = (operations(), fastrand::Rng::with_seed(7));
    let cases = operations.iter().cycle().take(operations.len() * (THREADS * BLOCKS) as usize);
    let cases: Vec<_> = cases.map(|&(alu, ty, _)| (alu, ty, arguments(alu, &mut random))).collect();
    let input: Vec<u32> = cases.iter().flat_map(|case| case.2).collect();
    for (arch, device) in hosts(target) {
        let b = builder(arch, THREADS);
        let first = b.mul(b.special(Special::BlockIndex), THREADS);
        let words =
            read(&b, b.add(first, b.special(Special::ThreadIndex)), 3 * operations.len() as u32);
        let results = operations.iter().zip(words.chunks(3)).map(|(&(alu, ty, count), words)| {
            let typed =
                words[..count].iter().map(|&word| if ty == F32 { b.bitcast(word) } else { word });
            let result = b.alu(alu, &typed.collect::<Vec<_>>());
            if b.type_of(result) == Type::Bool { b.select(result, b.word(1), 0) } else { result }
        });
        let results: Vec<_> = results.collect();
        let (function, outputs) = finish(b, &results);
        let found =
            run(&device, &package(&function, arch, BLOCKS), &input, BLOCKS * outputs).unwrap();
        for (&(alu, ty, args), found) in cases.iter().zip(found) {
            let expected = evaluate(alu, ty, args.map(u64::from)) as u32;
            let [found, expected] = [found, expected].map(|bits| canonical(alu, ty, bits));
            assert_eq!(found, expected, "{alu:?} of {ty:?} {args:x?} on {}", arch.name);
        }
    }
}

on_each_target!(every_operation_keeps_its_bits);
