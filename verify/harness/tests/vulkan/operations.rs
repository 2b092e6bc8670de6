//! Each operation does on a driver what the IR says.

use super::*;
use gemmc_bundle::Feature;
use gemmc_element::Elem;
use gemmc_ir::*;

/// The device, for a test that is about one of its optional features.
fn open_with(feature: Feature) -> Device {
    let device = open("");
    assert!(
        device.info().features.iter().flatten().any(|it| *it == feature),
        "it lacks {feature:?}"
    );
    device
}

/// Checks operations that take `arity` arguments of `ty`, and give lanes of `lane`.
fn check_arithmetic(device: &Device, cases: &[(Alu, Type, usize, Elem)]) {
    let mut rng = fastrand::Rng::with_seed(1);
    // As floats these span the halves' range, subnormals and overflow included, with many ties.
    let mut float = || rng.u32(..) << rng.u32(..20) & 0x807f_ffff | rng.u32(98..146) << 23;
    let input: Vec<u32> = (0..4 * 1024).map(|_| float()).collect();
    let restrict = |alu, position| match (alu, position) {
        (Alu::Shl | Alu::Shr | Alu::ShrSigned, 1) | (Alu::FunnelShr, 2) => 31,
        (Alu::Permute, 2) => 0x7777,
        _ => !0,
    };
    let (b, index) = builder(64);
    let loaded = load(&b, INPUT, 16, index);
    for (&(alu, ty, arity, _), case) in cases.iter().zip(0..) {
        let typed = |word| if ty == Type::F32 { b.bitcast(word) } else { word };
        let args: Vec<_> = (0..arity).map(|i| typed(b.and(loaded[i], restrict(alu, i)))).collect();
        let result = b.alu(alu, &args);
        let word = match b.type_of(result) {
            Type::Bool => b.select(result, b.word(1), 0),
            Type::F32 => b.bitcast(result),
            _ => result,
        };
        store(&b, OUTPUT, 4, b.add(index, 1024 * case), &[word]);
    }
    let output = run(device, b, 16, &input, 1024 * cases.len());
    for (&(alu, ty, _, lane), results) in cases.iter().zip(output.chunks(1024)) {
        for (args, &actual) in input.chunks(4).zip(results) {
            let expected =
                evaluate(alu, ty, [0, 1, 2].map(|i| (args[i] & restrict(alu, i)).into()));
            for shift in (0..32).step_by(lane.bits() as usize) {
                let [want, got] = [expected as u32, actual].map(|word| lane.decode(word >> shift));
                assert!(
                    want == got || want.is_nan() && got.is_nan(),
                    "{alu:?} {args:x?}: {got} for {want}"
                );
            }
        }
    }
}

fn conversions() -> Vec<(Alu, Type, usize, Elem)> {
    let mut cases = vec![
        (Alu::E4m3ToHalves, Type::Word, 1, Elem::F16),
        (Alu::PackFp8(Elem::E4M3), Type::F32, 2, Elem::E4M3),
    ];
    for half in [Half::F16, Half::BF16] {
        cases.push((Alu::PackHalves(half), Type::F32, 2, half.elem()));
        cases.push((Alu::UnpackHalf { half, high: true }, Type::Word, 1, Elem::F32));
    }
    cases.push((Alu::UnpackHalf { half: Half::F16, high: false }, Type::Word, 1, Elem::F32));
    cases
}

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn baseline_arithmetic_is_exact() {
    use Alu::*;
    let device = open(":baseline");
    let mut cases = conversions();
    let comparisons = [Comparison::Eq, Comparison::Ne, Comparison::Lt, Comparison::Le];
    let both = [Add, Sub, Mul, Min, Max].into_iter().chain(comparisons.map(Compare));
    let integer = [Div, Rem, MaxSigned, And, Or, Xor, Shl, Shr, ShrSigned];
    let integer = both.clone().chain(integer).chain(comparisons.map(CompareSigned));
    let word = Elem::UInt(32);
    cases.extend(integer.map(|alu| (alu, Type::Word, 2, word)));
    cases.extend(both.chain([DivExact]).map(|alu| (alu, Type::F32, 2, word)));
    cases.extend([BitSelect, AndOr, Permute, FunnelShr].map(|alu| (alu, Type::Word, 3, word)));
    cases.extend([Popcount, UnsignedToFloat, SignedToFloat].map(|alu| (alu, Type::Word, 1, word)));
    cases.extend([Abs, Neg, FloatToSigned].map(|alu| (alu, Type::F32, 1, word)));
    check_arithmetic(&device, &cases);
}

#[test]
#[ignore = "needs a Vulkan driver with f16 arithmetic"]
fn f16_arithmetic_is_exact() {
    let pairs = [Alu::PairAdd(Half::F16), Alu::PairMul(Half::F16)];
    let cases = [conversions(), pairs.map(|alu| (alu, Type::Word, 2, Elem::F16)).into()].concat();
    check_arithmetic(&open_with(Feature::HalfArithmetic), &cases);
}

#[test]
#[ignore = "needs a Vulkan driver with integer dot products"]
fn integer_dot_products_are_exact() {
    let dots = [(Alu::Dot4, Type::Word, 3, Elem::Int(32))];
    check_arithmetic(&open_with(Feature::IntegerDot), &dots);
}

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn every_width_works_at_every_offset_and_spares_its_neighbours() {
    let device = open(":baseline");
    for width in [1, 2, 4, 8, 16] {
        // Elements go through shared memory, whose widest access sets its type, and swap ends.
        let (b, index) = builder(7);
        b.allocate_shared(128, 16);
        store(&b, Space::Shared, 16, b.word(7), &[index; 4]);
        store(&b, Space::Shared, width, index, &load(&b, INPUT, width, index));
        b.effect(Op::Barrier { global: false }, &[]);
        store(&b, OUTPUT, width, index, &load(&b, Space::Shared, width, b.sub(b.word(6), index)));
        let program = Loaded::new(&device, b);

        let (width, data) = (usize::from(width), Vec::from_iter((0..512).map(|i| (i * 7) as u8)));
        let input = device.upload(&data).unwrap();
        for start in (248..280).filter(|start| start % width == 0) {
            let output = device.upload(&[0xff; 512]).unwrap();
            let slices =
                [&input, &output].map(|it| it.view().slice(start as u64, 7 * width as u64));
            program.launch(&*device.backend().queue(), 1, slices.map(|it| it.unwrap().region()));
            let reversed = data[start..][..7 * width].rchunks(width).flatten().copied();
            let mut expected = vec![0xff; 512];
            expected.splice(start..start + 7 * width, reversed);
            assert_eq!(output.to_vec().unwrap(), expected, "{width} bytes at {start}");
        }
    }
}

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn a_long_grid_runs_each_block_once() {
    let device = open(":baseline");
    let (b, index) = builder(1);
    let table = b.add_constants(&[3, 5, 7, 11]);
    let amount = b.var(b.word(0));
    b.for_range(0, b.and(index, 3), 1, |i| {
        let entry = load(&b, Space::Constant, 4, b.add(i, table / 4))[0];
        b.set(amount, b.add(b.get(amount), entry));
    });
    let args = [offset(&b, OUTPUT, 4, index), b.add(b.get(amount), 1)];
    b.inst(Op::AtomicAdd(OUTPUT), &args, &[Type::Word]);
    let blocks = 65535 + 2;
    let expected = (0..blocks + 8).map(|i| if i < blocks { [1, 4, 9, 16][i % 4] } else { 0 });
    assert!(run(&device, b, blocks as u32, &[], blocks + 8).into_iter().eq(expected));
}

#[test]
#[ignore = "needs a Vulkan driver with subgroups"]
fn subgroups_hold_consecutive_threads() {
    let device = open_with(Feature::SubgroupArithmetic);
    let (b, index) = builder(128);
    let sum = b.inst(Op::SubgroupSum, &[b.alu(Alu::UnsignedToFloat, &[index])], &[Type::F32])[0];
    let [neighbour, second] = [Shuffle::Xor, Shuffle::Index]
        .map(|how| b.inst(Op::Shuffle(how), &[index, b.word(1)], &[Type::Word])[0]);
    let size = b.special(Special::SubgroupSize);
    store(&b, OUTPUT, 16, index, &[size, b.alu(Alu::FloatToSigned, &[sum]), neighbour, second]);
    for (index, found) in (0..).zip(run(&device, b, 2, &[], 4 * 256).chunks(4)) {
        let (size, first) = (found[0], index - index % found[0]);
        assert_eq!(found[1..], [(first..first + size).sum(), index ^ 1, first + 1]);
    }
}

#[test]
#[ignore = "needs a Vulkan driver with cooperative matrices"]
fn cooperative_matrices_multiply_at_every_listed_shape() {
    let device = open("");
    let features = device.info().features.clone().unwrap_or_default();
    let size = |it: &Feature| if let Feature::SubgroupSize(size) = it { Some(*size) } else { None };
    let shapes = Vec::from_iter(features.iter().filter_map(|feature| match *feature {
        Feature::CooperativeMatrix { shape, input } => Some((shape, input)),
        _ => None,
    }));
    assert!(!shapes.is_empty());
    for (shape, input) in shapes {
        check_product(&device, shape, input, features.iter().find_map(size).unwrap());
    }
}

fn check_product(device: &Device, [m, n, k]: [u32; 3], input: Elem, lanes: u32) {
    const PITCH: u32 = 144;
    const MATRIX: u32 = 32 * PITCH;
    let sum_elem = if input.is_float() { Elem::F32 } else { Elem::Int(32) };
    let (b, lane) = builder(lanes);
    b.configure(|function| function.subgroup_size = Some(lanes));
    b.allocate_shared(2 * MATRIX, 16);
    let copy = |from, to| {
        b.effect(Op::Barrier { global: false }, &[]);
        b.for_range(lane, 2 * MATRIX / 16, lanes, |i| store(&b, to, 16, i, &load(&b, from, 16, i)));
        b.effect(Op::Barrier { global: false }, &[]);
    };
    let fragment =
        |role, elem, rows, columns| b.add_fragment(FragmentType { role, elem, rows, columns });
    let (x, w) = (fragment(FragmentRole::A, input, m, k), fragment(FragmentRole::B, input, k, n));
    let sum = fragment(FragmentRole::Sum, sum_elem, m, n);
    let [rows, columns] =
        [false, true].map(|column_major| SharedMatrix { pitch: PITCH, column_major });
    copy(INPUT, Space::Shared);
    b.effect(Op::Fragment(FragmentOp::Zero(sum)), &[]);
    b.effect(Op::Fragment(FragmentOp::Load(x, rows)), &[b.word(0)]);
    b.effect(Op::Fragment(FragmentOp::Load(w, columns)), &[b.word(MATRIX)]);
    b.effect(Op::Fragment(FragmentOp::MultiplyAdd { a: x, b: w, sum }), &[]);
    b.effect(Op::SubgroupBarrier, &[]);
    b.effect(Op::Fragment(FragmentOp::Store(sum, rows)), &[b.word(0)]);
    copy(Space::Shared, OUTPUT);

    let (mut rng, per_row) = (fastrand::Rng::with_seed(2), PITCH / input.bytes());
    let values: Vec<f64> = (0..64 * per_row).map(|_| rng.i8(-9..9).into()).collect();
    let encode =
        |&value: &f64| input.encode(value).to_le_bytes().into_iter().take(input.bytes() as usize);
    let data = words(&values.iter().flat_map(encode).collect::<Vec<u8>>());
    let output = run(device, b, 1, &data, data.len());
    for (row, column) in (0..m * n).map(|i| (i / n, i % n)) {
        let term = |i| {
            values[(row * per_row + i) as usize] * values[((32 + column) * per_row + i) as usize]
        };
        let found = sum_elem.decode(output[(row * PITCH / 4 + column) as usize]);
        assert_eq!(found, (0..k).map(term).sum::<f64>(), "{input} {m}x{n}x{k} at {row}, {column}");
    }
}
