use super::*;
use crate::{Access, Caching, Param, Space, Type, evaluate};

/// A function that stores `alu` of its parameters, with a constant for the last if one is given.
fn expanded(alu: Alu, ty: Type, arity: usize, last: Option<u32>) -> Function {
    let b = Builder::new(1);
    let mut args: Vec<Value> =
        (0..arity).map(|_| b.param(b.add_param(Param::Scalar(ty)), ty)).collect();
    if let Some(last) = last {
        args[arity - 1] = b.word(last);
    }
    let result = b.alu(alu, &args);
    let word = if b.type_of(result) == Type::F32 { b.bitcast(result) } else { result };
    let (space, caching) = (Space::Shared, Caching::Normal);
    let access = Access { space, displacement: 0, bytes: 4, base_align: 4, caching };
    b.store(access, b.word(0), &[word]);
    let function = expand(&b.finish(), |_| true).into_owned();
    function.for_each_inst(|inst| assert_ne!(inst.op, Op::Alu(alu)));
    function
}

/// Runs it on a device whose division is `skew` units off.
fn run(function: &Function, params: [u32; 3], skew: i64) -> u32 {
    let (mut values, mut stored) = (vec![0; function.values.len()], 0);
    function.for_each_inst(|inst| {
        let args = [0, 1, 2].map(|i| inst.args.get(i).map_or(0, |arg| values[arg.0 as usize]));
        values[inst.results.first().unwrap_or(&Value(0)).0 as usize] = match inst.op {
            Op::Const(bits) => bits,
            Op::Param(index) => params[index as usize - 1].into(),
            Op::Alu(Alu::Div) => evaluate(Alu::Div, Type::F32, args).wrapping_add_signed(skew),
            Op::Alu(alu) => evaluate(alu, function.type_of(inst.args[0]), args),
            _ => return stored = args[1] as u32,
        };
    });
    stored
}

/// Checks `alu`, whose result is lanes of `lane`, on the arguments that `draw` makes.
fn check(
    alu: Alu,
    ty: Type,
    arity: usize,
    lane: Elem,
    draw: impl Fn(&mut fastrand::Rng) -> [u32; 3],
) {
    let function = expanded(alu, ty, arity, None);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let args = draw(&mut rng);
        let expected = evaluate(alu, ty, args.map(u64::from)) as u32;
        let actual = run(&function, args, rng.i64(-2..=2));
        for shift in (0..32).step_by(lane.bits() as usize) {
            let [expected, actual] = [expected, actual].map(|word| lane.decode(word >> shift));
            let same =
                expected.to_bits() == actual.to_bits() || expected.is_nan() && actual.is_nan();
            assert!(same, "{alu:?} of {args:x?} gave {actual}, not {expected}");
        }
    }
}

fn words(rng: &mut fastrand::Rng) -> [u32; 3] {
    [(); 3].map(|()| rng.u32(..))
}

/// Floats rich in ties, subnormals of every width, zeros, infinities and NaNs.
fn floats(rng: &mut fastrand::Rng) -> [u32; 3] {
    [(); 3].map(|()| {
        let exponent = [0, 255, rng.u32(..256), rng.u32(98..146), rng.u32(98..146)][rng.usize(..5)];
        let mantissa = (rng.u32(..) << rng.u32(..25)).wrapping_add(rng.u32(..4) / 3);
        rng.u32(..) & SIGN | exponent << 23 | mantissa & (HIDDEN_BIT - 1)
    })
}

#[test]
fn integer_operations_keep_their_bits() {
    for alu in [Alu::BitSelect, Alu::AndOr, Alu::Dot4] {
        check(alu, Type::Word, 3, Elem::UInt(32), words);
    }
    for (alu, mask) in [(Alu::Permute, !0x8888), (Alu::FunnelShr, 31)] {
        let draw = |rng: &mut fastrand::Rng| [rng.u32(..), rng.u32(..), rng.u32(..) & mask];
        check(alu, Type::Word, 3, Elem::UInt(32), draw);
        let mut rng = fastrand::Rng::with_seed(2);
        for args in (0..500).map(|_| draw(&mut rng)) {
            let actual = run(&expanded(alu, Type::Word, 3, Some(args[2])), args, 0);
            assert_eq!(u64::from(actual), evaluate(alu, Type::Word, args.map(u64::from)));
        }
    }
}

#[test]
fn conversions_round_to_even_and_keep_subnormals() {
    for half in [Half::F16, Half::BF16] {
        check(Alu::PackHalves(half), Type::F32, 2, half.elem(), floats);
        for high in [false, true] {
            check(Alu::UnpackHalf { half, high }, Type::Word, 1, Elem::F32, words);
        }
    }
    for elem in [Elem::E4M3, Elem::E5M2] {
        check(Alu::PackFp8(elem), Type::F32, 2, elem, floats);
    }
    check(Alu::E4m3ToHalves, Type::Word, 1, Elem::F16, words);
}

#[test]
fn pair_operations_round_once() {
    for half in [Half::F16, Half::BF16] {
        check(Alu::PairAdd(half), Type::Word, 2, half.elem(), words);
        check(Alu::PairMul(half), Type::Word, 2, half.elem(), words);
    }
    check(Alu::PairFma(Half::F16), Type::Word, 3, Elem::F16, words);
    let moderate = |rng: &mut _| words(rng).map(|word| word & 0x87ff_87ff | 0x4000_4000);
    check(Alu::PairFma(Half::BF16), Type::Word, 3, Elem::BF16, moderate);
    // 3 * 683 is halfway between two halves, and the least subnormal decides which.
    let function = expanded(Alu::PairFma(Half::F16), Type::Word, 3, None);
    let [a, b] = [3.0, 683.0].map(|value| Elem::F16.encode(value));
    assert_eq!(Elem::F16.decode(run(&function, [a, b, 1], 0)), 2050.0);
}

#[test]
fn division_is_exact_on_hardware_that_is_not() {
    check(Alu::DivExact, Type::F32, 2, Elem::F32, floats);
    check(Alu::DivExact, Type::F32, 2, Elem::F32, words);
}
