use crate::{INPUT, Kernel, OUTPUT, check};
use gemmc_element::Elem;
use gemmc_ir::MatrixUnit::*;
use gemmc_ir::Space::Shared;
use gemmc_ir::{
    FragmentOp, FragmentRole, FragmentType, HopperOp, Mma, Op, SharedMatrix, TileOp, Type, Value,
};
use gemmc_sim::FaultKind::*;

pub fn a_at(row: u32, k: u32) -> f64 {
    f64::from((row * 7 + k * 3 + row * k) % 9) - 4.0
}

pub fn b_at(column: u32, k: u32) -> f64 {
    f64::from((column * 5 + k * k + column * k) % 7) - 3.0
}

pub fn product(row: u32, column: u32, depth: u32) -> f64 {
    (0..depth).map(|k| a_at(row, k) * b_at(column, k)).sum::<f64>() + 0.0
}

/// `count` elements, packed into words.
pub fn words(elem: Elem, count: u32, value: impl Fn(u32) -> f64) -> Vec<u32> {
    let each = 32 / elem.bits();
    let word =
        |first: u32| (0..each).map(|i| elem.encode(value(first + i)) << (i * elem.bits())).sum();
    (0..count).step_by(each as usize).map(word).collect()
}

/// From a lane and the index of an element among its registers, to two coordinates.
type Map = fn(u32, u32) -> (u32, u32);

/// Elements, as the vendors' manuals state them: (row, k) of `a`, (column, k) of `b`, and
/// (row, column) of the sums.
fn layouts() -> Vec<(Mma, [Map; 3])> {
    let mma = |unit, shape, elem| Mma { unit, shape, a: elem, b: elem };
    let sums: Map = |lane, i| ((lane >> 2) + (i & 2) * 4, lane % 4 * 2 + (i & 1));
    let a16: Map = |lane, i| ((lane >> 2) + (i & 2) * 4, lane % 4 * 2 + (i & 1) + (i & 4) * 2);
    let b16: Map = |lane, i| (lane >> 2, lane % 4 * 2 + (i & 1) + (i & 2) * 4);
    let a8: Map = |lane, i| ((lane >> 2) + (i & 4) * 2, lane % 4 * 4 + (i & 3) + (i & 8) * 2);
    let b8: Map = |lane, i| (lane >> 2, lane % 4 * 4 + (i & 3) + (i & 4) * 4);
    let a32: Map = |lane, i| ((lane >> 2) + (i & 1) * 8, lane % 4 + (i & 2) * 2);
    let b32: Map = |lane, i| (lane >> 2, lane % 4 + i * 4);
    let whole: Map = |lane, i| (lane % 16, i);
    let eights: Map = |lane, i| (lane % 16, lane / 16 * 8 + i);
    let fours: Map = |lane, i| (lane % 16, lane / 16 * 4 + i % 4 + i / 4 * 8);
    let rdna4: Map = |lane, i| (lane / 16 * 8 + i, lane % 16);
    let cdna: Map = |lane, i| (lane / 16 * 4 + i, lane % 16);
    vec![
        (mma(Nvidia, [16, 8, 16], Elem::F16), [a16, b16, sums]),
        (mma(Nvidia, [16, 8, 8], Elem::F16), [a16, b16, sums]),
        (mma(Nvidia, [16, 8, 8], Elem::TF32), [a32, b32, sums]),
        (mma(Nvidia, [16, 8, 32], Elem::Int(8)), [a8, b8, sums]),
        (mma(Nvidia, [8, 8, 16], Elem::Int(8)), [a8, b8, sums]),
        (
            mma(Rdna3, [16, 16, 16], Elem::F16),
            [whole, whole, |lane, i| (2 * i + lane / 16, lane % 16)],
        ),
        (mma(Rdna4, [16, 16, 16], Elem::F16), [fours, fours, rdna4]),
        (mma(Rdna4, [16, 16, 16], Elem::E4M3), [eights, eights, rdna4]),
        (mma(Cdna3, [16, 16, 16], Elem::BF16), [fours, fours, cdna]),
        (mma(Cdna3, [16, 16, 32], Elem::Int(8)), [eights, eights, cdna]),
        (mma(Cdna3, [16, 16, 16], Elem::Int(8)), [fours, fours, cdna]),
        (mma(Cdna3, [16, 16, 32], Elem::F16), [eights, eights, cdna]),
        (mma(Cdna3, [16, 16, 32], Elem::E4M3), [eights, eights, cdna]),
    ]
}

#[test]
fn every_matrix_instruction_multiplies_in_its_vendors_layout() {
    for (mma, [a_map, b_map, sum_map]) in layouts() {
        let [m, n, depth] = mma.shape.map(u32::from);
        let lanes = if mma.unit == Cdna3 { 64 } else { 32 };
        let each = |side: u32| side * depth / if mma.unit == Rdna3 { 16 } else { lanes };
        let operand = |lane, side, map: Map, value: fn(u32, u32) -> f64| {
            words(mma.a, each(side), |i| value(map(lane, i).0, map(lane, i).1))
        };
        let held = |lane| [operand(lane, m, a_map, a_at), operand(lane, n, b_map, b_at)].concat();
        let input: Vec<u32> = (0..lanes).flat_map(held).collect();

        let k = Kernel::new(lanes, Some(lanes));
        let (regs, sums) = (input.len() as u32 / lanes, m * n / lanes);
        let (ty, elem) =
            if mma.a.is_float() { (Type::F32, Elem::F32) } else { (Type::Word, Elem::Int(32)) };
        let operands = (0..regs).map(|reg| k.read(INPUT, k.add(k.mul(k.thread(), regs), reg)));
        let starts = (0..sums).map(|i| k.constant(ty, elem.encode(i.into()).into()));
        let args: Vec<Value> = operands.chain(starts).collect();
        for (i, sum) in (0..).zip(k.inst(Op::Mma(mma), &args, &vec![ty; sums as usize])) {
            k.write(OUTPUT, k.add(k.mul(k.thread(), sums), i), sum);
        }
        let wanted = words(elem, m * n, |at| {
            let (row, column) = sum_map(at / sums, at % sums);
            product(row, column, depth) + f64::from(at % sums)
        });
        assert_eq!(k.run(1, &input, wanted.len()), Ok(wanted), "{mma:?}");
    }
}

#[test]
fn an_unwritten_row_spoils_only_its_own_sums() {
    let program = |planted: &str| {
        let k = Kernel::new(32, Some(32));
        let lane = k.thread();
        // Rows of 8 halves: `b`, then all of `a` but its last row.
        k.stage(23 * 4);
        k.barrier();
        let matrices = |first: u32, count| {
            let at = k.mul(k.add(lane, first), 16);
            k.inst(Op::LoadMatrix { transposed: first == 0 }, &[at], &[Type::Word; 2][..count])
        };
        let mma = Mma { unit: Nvidia, shape: [16, 8, 8], a: Elem::F16, b: Elem::F16 };
        let args = [&matrices(8, 2)[..], &matrices(0, 1), &[k.float(0.0); 4]].concat();
        let sums = k.inst(Op::Mma(mma), &args, &[Type::F32; 4]);
        let rows = if planted == "it is stored" { 8 } else { 7 };
        k.when(k.lt(k.shr(lane, 2), rows), || k.write(OUTPUT, lane, sums[2]));
        let b = words(Elem::F16, 64, |at| b_at(at % 8, at / 8));
        k.run(1, &[b, words(Elem::F16, 120, |at| a_at(at / 8, at % 8))].concat(), 4 * rows as usize)
    };
    let wanted = words(Elem::F32, 28, |lane| product(8 + lane / 4, lane % 4 * 2, 8));
    check(program, wanted, &[("it is stored", Undefined)]);
}

#[test]
fn a_stored_matrix_is_the_reverse_of_a_loaded_one() {
    for transposed in [false, true] {
        let k = Kernel::new(32, Some(32));
        let (lane, input) = (k.thread(), words(Elem::UInt(16), 64, f64::from));
        k.hopper(HopperOp::StoreMatrix { transposed }, &[k.mul(lane, 16), k.read(INPUT, lane)]);
        k.effect(Op::SubgroupBarrier, &[]);
        k.write(OUTPUT, lane, k.read(Shared, lane));
        let source = |at: u32| if transposed { at % 8 * 8 + at / 8 } else { at }.into();
        assert_eq!(k.run(1, &input, 32), Ok(words(Elem::UInt(16), 64, source)));
    }
}

#[test]
fn fragments_multiply_matrices_of_either_order() {
    let program = |planted: &str| {
        let k = Kernel::new(8, Some(8));
        let add =
            |role, elem, rows, columns| k.add_fragment(FragmentType { role, elem, rows, columns });
        let (a, b) =
            (add(FragmentRole::A, Elem::F16, 16, 8), add(FragmentRole::B, Elem::F16, 8, 8));
        let sum = add(FragmentRole::Sum, Elem::F32, 16, 8);
        let run = |op, args: &[Value]| k.effect(Op::Fragment(op), args);
        k.stage(96);
        k.barrier();
        if planted != "not zeroed" {
            run(FragmentOp::Zero(sum), &[]);
        }
        let start = if planted == "lanes disagree" { k.mul(k.thread(), 16) } else { k.word(0) };
        run(FragmentOp::Load(a, SharedMatrix { pitch: 16, column_major: false }), &[start]);
        run(FragmentOp::Load(b, SharedMatrix { pitch: 16, column_major: false }), &[k.word(256)]);
        run(FragmentOp::MultiplyAdd { a, b, sum }, &[]);
        run(FragmentOp::Store(sum, SharedMatrix { pitch: 64, column_major: true }), &[k.word(512)]);
        if planted != "no barrier" {
            k.effect(Op::SubgroupBarrier, &[]);
        }
        k.for_range(k.thread(), 128, 8, |at| k.write(OUTPUT, at, k.read(Shared, k.add(at, 128))));
        let a = words(Elem::F16, 128, |at| a_at(at / 8, at % 8));
        k.run(1, &[a, words(Elem::F16, 64, |at| b_at(at % 8, at / 8))].concat(), 128)
    };
    let faults = [("not zeroed", Undefined), ("lanes disagree", Divergence), ("no barrier", Race)];
    check(program, words(Elem::F32, 128, |at| product(at % 16, at / 16, 8)), &faults);
}

#[test]
fn a_blocks_tiles_do_not_order_its_shared_memory() {
    let program = |planted: &str| {
        let k = Kernel::new(64, Some(32));
        let (role, elem) = (FragmentRole::Sum, Elem::F32);
        let tile = k.add_fragment(FragmentType { role, elem, rows: 16, columns: 16 });
        let on_tile = |op| Op::Fragment(FragmentOp::Tile(tile, op));
        k.write(Shared, k.thread(), k.thread());
        if planted != "no barrier" {
            k.barrier();
        }
        k.effect(Op::Fragment(FragmentOp::Zero(tile)), &[]);
        let next = || {
            let types = [Type::Bool, Type::Word, Type::Word, Type::F32];
            let given = k.inst(on_tile(TileOp::Next), &[], &types);
            (given[0], given[1])
        };
        k.repeat_while(next, |line| {
            k.effect(on_tile(TileOp::Put), &[k.bitcast(k.read(Shared, line))])
        });
        let whole = [k.wide(0), k.word(64), k.word(0), k.word(0)];
        k.effect(on_tile(TileOp::Write { buffer: 2, elem }), &whole);
        k.run(1, &[], 256)
    };
    check(program, (0..256).map(|at| at / 16).collect(), &[("no barrier", Race)]);
}
