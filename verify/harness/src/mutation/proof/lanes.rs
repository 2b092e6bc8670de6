//! Which values are the same in both lanes of each pair, so that a shuffle may read either.

use gemmc_ir::{Alu, Function, Inst, Op, Shuffle, Special, Type, Value};
use rustc_hash::{FxHashMap, FxHashSet};

/// The values that lanes `2i` and `2i + 1` share, where both make them.
pub fn paired(function: &Function) -> FxHashSet<Value> {
    let (mut paired, mut makers) = (FxHashSet::default(), FxHashMap::<Value, &Inst>::default());
    function.for_each_inst(|inst| {
        // Whether `other` is the neighbour's `own`.
        let is_swapped = |own: Value, other: Value| {
            let swap = makers.get(&other).filter(|it| it.op == Op::Shuffle(Shuffle::Xor));
            swap.is_some_and(|it| it.args[0] == own && makers[&it.args[1]].op == Op::Const(1))
        };
        let commutes = |alu| {
            alu == Alu::Add
                || matches!(alu, Alu::Min | Alu::Max)
                    && function.type_of(inst.args[0]) == Type::Word
        };
        let is_paired = match (&inst.op, &inst.args[..]) {
            (Op::Const(_) | Op::Param(_), _) => true,
            (Op::Special(special), _) => {
                !matches!(special, Special::ThreadIndex | Special::LaneIndex)
            }
            (&Op::Alu(alu), &[a, b]) if commutes(alu) && is_swapped(a, b) => true,
            (Op::Shuffle(Shuffle::Index), [_, lane]) => paired.contains(lane),
            (Op::Alu(_) | Op::Shuffle(Shuffle::Xor), args) => {
                args.iter().all(|it| paired.contains(it))
            }
            _ => false,
        };
        paired.extend(inst.results.iter().copied().filter(|_| is_paired));
        makers.extend(inst.results.iter().map(|&result| (result, inst)));
    });
    paired
}
