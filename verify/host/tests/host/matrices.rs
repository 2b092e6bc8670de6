//! Every matrix instruction, against the simulator's own lane maps.

use crate::support::*;
use gemmc_codegen::arch::{GFX1100, METAL};
use gemmc_element::Elem::{self, *};
use gemmc_ir::{
    Builder, FragmentOp, FragmentRole, FragmentType, MatrixUnit, Mma, Op, SharedMatrix, Space,
    Special, Type, Value,
};

fn instructions(arch: &gemmc_codegen::Arch) -> Vec<Mma> {
    let (unit, elems) =
        (arch.matrix_unit().unwrap(), [F16, BF16, F32, Int(8), UInt(8), E4M3, E5M2]);
    let pairs = elems.into_iter().flat_map(|a| elems.map(|b| (a, b)));
    let all = pairs.flat_map(|(a, b)| [4, 16, 32].map(|k| Mma { unit, shape: [16, 16, k], a, b }));
    all.filter(|mma| mma.exists_on(arch)).collect()
}

/// A word of small whole numbers, whose products and sums are exact: on RDNA3, only if of one sign.
fn small_numbers(elem: Elem, random: &mut fastrand::Rng) -> u32 {
    let number = |random: &mut fastrand::Rng| match elem.is_float() {
        true => elem.encode(random.u8(..=8).into()),
        false => random.u32(..256),
    };
    (0..32).step_by(elem.bits() as usize).map(|shift| number(random) << shift).sum()
}

/// Multiplies operands that it appends to `input`. Lanes `distinct` apart get the same ones.
fn multiply(b: &Builder, mma: Mma, lanes: u32, distinct: u32, input: &mut Vec<u32>) -> Vec<Value> {
    let ([m, _, k], mut random) =
        (mma.shape.map(u32::from), fastrand::Rng::with_seed(input.len() as u64));
    let mut operand = |elem: Elem, words: u32, lanes: u32| {
        let first = input.len().next_multiple_of(words as usize);
        input.resize(first, 0);
        input.extend((0..lanes * words).map(|_| small_numbers(elem, &mut random)));
        read(b, b.add(b.rem(b.special(Special::LaneIndex), lanes), first as u32 / words), words)
    };
    let words = m * k * mma.a.bits() / 32 / if mma.unit == MatrixUnit::Rdna3 { 16 } else { lanes };
    let mut args = [operand(mma.a, words, distinct), operand(mma.b, words, distinct)].concat();
    let (elem, ty) = if mma.a.is_float() { (F32, Type::F32) } else { (Int(32), Type::Word) };
    let sums = operand(elem, m * m / lanes, lanes);
    args.extend(sums.iter().map(|&sum| if ty == Type::F32 { b.bitcast(sum) } else { sum }));
    b.inst(Op::Mma(mma), &args, &vec![ty; sums.len()]).to_vec()
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs LLVM, which Rust ships for Linux")]
fn amd_instructions_place_every_element() {
    for (arch, device) in hosts(gemmc_codegen::Target::Amdgpu) {
        let (Some(unit), Some(lanes)) = (arch.matrix_unit(), arch.subgroup_size) else { continue };
        let (b, mut input) = (builder(arch, lanes), Vec::new());
        let distinct = if unit == MatrixUnit::Rdna3 { 16 } else { lanes };
        let products = instructions(arch).into_iter();
        let sums: Vec<_> =
            products.flat_map(|mma| multiply(&b, mma, lanes, distinct, &mut input)).collect();
        assert_agrees(&device, arch, finish(b, &sums), 1, &input);
    }
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs LLVM, which Rust ships for Linux")]
fn gfx11_operands_that_are_not_repeated_are_reported() {
    let device = host_device(&GFX1100);
    let (b, mut input) = (builder(&GFX1100, 32), Vec::new());
    let sums = multiply(&b, instructions(&GFX1100)[0], 32, 32, &mut input);
    let (function, outputs) = finish(b, &sums);
    let error = run(&device, &package(&function, &GFX1100, 1), &input, outputs).unwrap_err();
    assert!(error.to_string().contains("lane 16 does not repeat lane 0"), "{error}");
}

#[test]
#[ignore = "needs clang"]
fn simdgroup_matrices_load_multiply_and_store_either_way_round() {
    const PITCH: u32 = 48;
    let device = host_device(&METAL);
    for (elem, column_major) in [(F16, false), (BF16, false), (F32, true)] {
        let b = builder(&METAL, 32);
        let [operands, product] = [16, 8].map(|rows| b.allocate_shared(rows * PITCH, 16));
        let lane = b.special(Special::LaneIndex);
        for (word, index) in read(&b, lane, 6).into_iter().zip(0..) {
            b.store(access(Space::Shared, operands + 4 * index, 4), b.mul(lane, 24), &[word]);
        }
        b.effect(Op::SubgroupBarrier, &[]);
        let roles = [(FragmentRole::A, elem), (FragmentRole::B, elem), (FragmentRole::Sum, F32)];
        let [a, w, sum] = roles
            .map(|(role, elem)| b.add_fragment(FragmentType { role, elem, rows: 8, columns: 8 }));
        let layout = |column_major| SharedMatrix { pitch: PITCH, column_major };
        let run = |op, offsets: &[u32]| {
            b.effect(
                Op::Fragment(op),
                &offsets.iter().map(|&offset| b.word(offset)).collect::<Vec<_>>(),
            );
        };
        run(FragmentOp::Zero(sum), &[]);
        run(FragmentOp::Load(a, layout(column_major)), &[operands]);
        run(FragmentOp::Load(w, layout(!column_major)), &[operands + 8 * PITCH]);
        (0..2).for_each(|_| run(FragmentOp::MultiplyAdd { a, b: w, sum }, &[]));
        run(FragmentOp::Store(sum, layout(column_major)), &[product]);
        b.effect(Op::SubgroupBarrier, &[]);
        let own = b.add(b.mul(b.div(lane, 4), PITCH), b.mul(b.rem(lane, 4), 8));
        let sums = b.load(access(Space::Shared, product, 8), own);
        let mut random = fastrand::Rng::with_seed(3);
        let input: Vec<u32> = (0..192).map(|_| small_numbers(elem, &mut random)).collect();
        assert_agrees(&device, &METAL, finish(b, &sums), 1, &input);
    }
}
