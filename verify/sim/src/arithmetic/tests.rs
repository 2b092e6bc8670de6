use super::Operation;
use crate::registers::{ROW_LANES, Registers};
use gemmc_element::Elem;
use gemmc_ir::Type::{F32, Word};
use gemmc_ir::{Alu, Comparison, Half, Type, evaluate};

/// Each operation, with the type of its first argument and how many it has.
fn operations() -> Vec<(Alu, Type, usize)> {
    use Alu::*;
    let mut all = Vec::new();
    let mut add = |ty, count, alus: &[Alu]| all.extend(alus.iter().map(|&alu| (alu, ty, count)));
    add(Word, 1, &[Popcount, UnsignedToFloat, SignedToFloat, E4m3ToHalves]);
    add(Word, 2, &[Add, Sub, Mul, Div, Rem, Min, Max, MaxSigned, And, Or, Xor]);
    add(Word, 2, &[Shl, Shr, ShrSigned]);
    add(Word, 3, &[Select, BitSelect, AndOr, Permute, FunnelShr]);
    add(Word, 3, &[Dot4, Dot2]);
    add(F32, 1, &[FloatToSigned, Abs, Neg, Sqrt, Exp2, Log2]);
    add(
        F32,
        2,
        &[Add, Sub, Mul, Div, DivExact, Min, Max, PackFp8(Elem::E4M3), PackFp8(Elem::E5M2)],
    );
    add(F32, 3, &[Fma]);
    for how in [Comparison::Eq, Comparison::Ne, Comparison::Lt, Comparison::Le] {
        add(Word, 2, &[Compare(how), CompareSigned(how)]);
        add(F32, 2, &[Compare(how)]);
    }
    for half in [Half::F16, Half::BF16] {
        add(Word, 1, &[UnpackHalf { half, high: false }, UnpackHalf { half, high: true }]);
        add(Word, 2, &[PairAdd(half), PairMul(half)]);
        add(Word, 3, &[PairFma(half)]);
        add(F32, 2, &[PackHalves(half)]);
    }
    all
}

/// Random bits that are often small, sparse or near the range of `f16`.
fn word(random: &mut fastrand::Rng) -> u32 {
    let bits = random.u32(..);
    match random.u8(..5) {
        0 => bits >> random.u32(..32),
        1 => bits & random.u32(..) & random.u32(..),
        2 => bits & 0x807f_f000 | random.u32(100..145) << 23,
        _ => bits,
    }
}

/// The values and poison of `alu` on three registers' values and poison.
fn apply((alu, ty): (Alu, Type), args: &[[(u32, u32); ROW_LANES]; 3]) -> Vec<(u32, u32)> {
    let mut regs = Registers::new(4, ROW_LANES);
    for (reg, lanes) in (1..).zip(args) {
        regs.values_mut(reg).copy_from_slice(&lanes.map(|lane| lane.0));
        regs.poison_mut(reg).copy_from_slice(&lanes.map(|lane| lane.1));
    }
    regs.compute(&Operation::of(alu, ty, None), &[0, 1, 2, 3]);
    regs.values(0).iter().copied().zip(regs.poison(0).iter().copied()).collect()
}

#[test]
fn every_loop_computes_what_the_ir_defines() {
    let mut random = fastrand::Rng::with_seed(1);
    for (alu, ty, _) in operations() {
        for _ in 0..400 {
            let args = [(); 3].map(|()| [(); ROW_LANES].map(|()| (word(&mut random), 0)));
            for (lane, (found, _)) in apply((alu, ty), &args).into_iter().enumerate() {
                let own = args.each_ref().map(|arg| u64::from(arg[lane].0));
                let wanted = evaluate(alu, ty, own) as u32;
                let is_nan = |bits| alu.result_type(ty, ty) == F32 && f32::from_bits(bits).is_nan();
                let agree = found == wanted || is_nan(found) && is_nan(wanted);
                assert!(agree, "{alu:?} of {own:x?} gave {found:#x}, not {wanted:#x}");
            }
        }
    }
}

#[test]
fn no_defined_bit_of_an_integer_depends_on_an_undefined_one() {
    let mut random = fastrand::Rng::with_seed(2);
    let is_float = |alu| matches!(alu, Alu::PairMul(_) | Alu::PairFma(_) | Alu::Dot2);
    for (alu, ty, count) in operations().into_iter().filter(|it| it.1 == Word && !is_float(it.0)) {
        for _ in 0..100 {
            let mut lane = |arg: usize| {
                let used = if alu == Alu::Select && arg == 0 {
                    1
                } else {
                    u32::from(arg < count).wrapping_neg()
                };
                let poison = if random.bool() { 0 } else { word(&mut random) >> random.u32(..32) };
                (word(&mut random) & used, poison & used)
            };
            let args = [0, 1, 2].map(|arg| [(); ROW_LANES].map(|()| lane(arg)));
            let other =
                args.map(|arg| arg.map(|(bits, poison)| (bits ^ poison & random.u32(..), poison)));
            let pairs = apply((alu, ty), &args).into_iter().zip(apply((alu, ty), &other));
            for (lane, ((first, poison), (second, _))) in pairs.enumerate() {
                let own = args.each_ref().map(|arg| arg[lane]);
                assert_eq!((first ^ second) & !poison, 0, "{alu:?} of {own:x?}");
            }
        }
    }
}

#[test]
fn discarded_garbage_leaves_no_poison() {
    let (top, nan, one) = ((0xff00_0001, 0xff00_0000), (!0, !0), 1f32.to_bits());
    let cases = [
        (Alu::And, Word, [top, (0xff_ffff, 0), (0, 0)], 0),
        (Alu::Shl, Word, [top, (8, 0), (0, 0)], 0),
        (Alu::Add, Word, [top, (5, 0), (0, 0)], 0xff00_0000),
        (Alu::Mul, Word, [(3, 3), (4, 0), (0, 0)], 12),
        (Alu::Permute, Word, [top, nan, (0x2100, 0)], 0),
        (Alu::Select, Word, [(0, 0), nan, (1, 0)], 0),
        (Alu::Dot4, Word, [top, (0x7f7f, 0), (0, 0)], 0),
        (Alu::Mul, F32, [(one, !0), (0, 0), (0, 0)], 0),
        (Alu::Mul, F32, [nan, (0, 0), (0, 0)], !0),
        (Alu::PairAdd(Half::F16), Word, [top, (0, 0), (0, 0)], 0xffff_0000),
        (Alu::Shr, Word, [(1, 0), (32, 0), (0, 0)], !0),
        (Alu::Div, Word, [(1, 0), (0, 0), (0, 0)], !0),
    ];
    for (alu, ty, args, poison) in cases {
        assert_eq!(apply((alu, ty), &args.map(|arg| [arg; ROW_LANES]))[0].1, poison, "{alu:?}");
    }
}
