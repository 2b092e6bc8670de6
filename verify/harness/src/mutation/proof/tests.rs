use super::arithmetic::Arithmetic;
use super::number::{constant, value_of};
use super::{Reason, prove};
use crate::mutation::site::sites;
use gemmc_bundle::{Arg, Formula, Input, Operator};
use gemmc_ir::{
    Access, Alu, Builder, Comparison, Half, HopperOp, Op, Param, Shuffle, Space, Special, Type,
    Value,
};

const SIZE: Formula = Formula::Input(Input::Dim(0));

fn edgy(rng: &mut fastrand::Rng) -> u64 {
    let magnitude = rng.u64(..) >> rng.u32(..64);
    if rng.bool() { magnitude } else { magnitude.wrapping_neg() }
}

#[test]
fn circuits_compute_what_the_ir_and_formulas_do() {
    use Alu::*;
    let (rng, mut it) = (&mut fastrand::Rng::with_seed(0), Arithmetic::new());
    let orders = [Comparison::Eq, Comparison::Ne, Comparison::Lt, Comparison::Le];
    let plain = [Add, Sub, Mul, Min, Max, MaxSigned, And, Or, Xor, BitSelect, AndOr];
    let all = [&plain[..], &[Shl, Shr, ShrSigned, FunnelShr, Permute]];
    for _ in 0..200 {
        for alu in
            [all.concat(), orders.map(Compare).into(), orders.map(CompareSigned).into()].concat()
        {
            let mut args = [(); 3].map(|()| edgy(rng) & u64::from(u32::MAX));
            match alu {
                Shl | Shr | ShrSigned => args[1] %= 32,
                FunnelShr => args[2] %= 32,
                Permute => args[2] &= 0x7777,
                _ => {}
            }
            let found = it.alu(alu, Type::Word, &args.map(|arg| constant(arg, 32)), 32);
            assert_eq!(
                value_of(&found),
                Some(gemmc_ir::evaluate(alu, Type::Word, args)),
                "{alu:?}"
            );
        }
        use Operator as Op;
        for op in [
            Op::Add,
            Op::Sub,
            Op::Mul,
            Op::Div,
            Op::Rem,
            Op::CeilDiv,
            Op::Min,
            Op::Max,
            Op::Eq,
            Op::Le,
        ] {
            let divides = matches!(op, Op::Div | Op::Rem | Op::CeilDiv);
            let [a, b] = [(); 2].map(|()| i64::from(edgy(rng) as i32));
            let b = if divides { 1 << rng.u32(..12) } else { b };
            let formula = Formula::Apply(op, [a, b].map(Formula::Const).into());
            let found = value_of(&Arithmetic::new().formula(&formula));
            assert_eq!(found, Some(op.apply(a, b) as u64), "{a} {op:?} {b}");
        }
    }
}

/// What is proved of each fault in the instructions named `op`, in order, where 64 threads run
/// `body` on their index and a size.
fn proofs(
    op: &str,
    needs: &[Formula],
    body: impl Fn(&Builder, Value, Value),
) -> Vec<Option<Reason>> {
    let b = Builder::new(64);
    b.configure(|function| function.subgroup_size = Some(32));
    b.add_param(Param::Buffer { writable: true });
    let size = b.param(b.add_param(Param::Scalar(Type::Word)), Type::Word);
    body(&b, b.special(Special::ThreadIndex), size);
    let (function, args) = (b.finish(), [Arg::U32(1.into()), Arg::Workspace, Arg::U32(SIZE)]);
    let sites = sites(&function).into_iter().filter(|site| site.describe(&function).contains(op));
    sites.map(|site| prove(&function, &site, &args, needs)).collect()
}

fn show(b: &Builder, value: Value) {
    b.store(Access::aligned(Space::Buffer(1), 4), b.wide(0), &[value]);
}

#[test]
fn a_shuffle_may_read_a_neighbour_only_where_that_holds_the_same() {
    let shuffle = |b: &Builder, how, value, by| {
        b.inst(Op::Shuffle(how), &[value, b.word(by)], &[Type::Word])[0]
    };
    let found = proofs("Shuffle", &[], |b, thread, size| {
        let pair = b.add(thread, shuffle(b, Shuffle::Xor, thread, 1));
        let difference = b.sub(thread, shuffle(b, Shuffle::Xor, thread, 1));
        for value in [pair, difference, size] {
            show(b, shuffle(b, Shuffle::Xor, value, 2));
        }
    });
    assert_eq!(found, [None, None, Some(Reason::Lanes), None, Some(Reason::Lanes)]);
}

#[test]
fn bits_that_are_dropped_or_only_prefetched_are_unused() {
    let found = proofs("And", &[], |b, _, size| show(b, b.shr(b.and(size, 0xff), 4)));
    assert_eq!(found, [Some(Reason::Unused), None]);
    let found = proofs("Shr", &[], |b, _, size| {
        b.effect(Op::Hopper(HopperOp::Prefetch { buffer: 1 }), &[b.widen(b.shr(size, 3))]);
    });
    assert_eq!(found, [Some(Reason::Unused)]);
}

#[test]
fn halves_may_change_places_only_where_they_are_of_one_number() {
    for (is_one, proof) in [(true, Some(Reason::Unused)), (false, None)] {
        let found = proofs("UnpackHalf", &[], |b, thread, size| {
            let floats = [thread, if is_one { thread } else { size }].map(|word| b.bitcast(word));
            let pair = b.alu(Alu::PackHalves(Half::F16), &floats);
            show(b, b.bitcast(b.alu(Alu::UnpackHalf { half: Half::F16, high: false }, &[pair])));
        });
        assert_eq!(found, [proof]);
    }
}

#[test]
fn a_clamp_may_be_looser_only_behind_its_condition() {
    for (is_guarded, looser) in [(true, Some(Reason::Values)), (false, None)] {
        let found = proofs("Min", &[], |b, thread, size| {
            let guard = if is_guarded { b.lt(thread, size) } else { b.le(thread, size) };
            b.when(guard, || show(b, b.min(thread, b.sub(size, 1))));
        });
        assert_eq!(found, [looser, None]);
    }
}

#[test]
fn a_quotient_may_hide_a_small_change() {
    let found = proofs("Min", &[], |b, _, size| show(b, b.div(b.min(size, 14), 7)));
    assert_eq!(found, [Some(Reason::Values), None]);
}

#[test]
fn a_loop_may_end_sooner_only_where_its_end_is_a_multiple_of_its_step() {
    let body = |b: &Builder, _, size| b.for_range(0, size, 8, |at| show(b, at));
    assert_eq!(proofs("Lt", &[], body), [None, None]);
    let found = proofs("Lt", &[SIZE.is_multiple_of(8)], body);
    assert_eq!(found, [Some(Reason::Values), None]);
}

#[test]
fn a_counter_keeps_its_start_only_in_a_loop_of_one_turn() {
    for (end, proof) in [(64, Some(Reason::Values)), (129, None)] {
        let found = proofs("Shr", &[], |b, thread, _| {
            b.for_range(thread, end, 64, |at| show(b, b.shr(at, 6)));
        });
        assert_eq!(found, [proof]);
    }
}

#[test]
fn what_a_loop_carries_round_is_seen() {
    let found = proofs("Shr", &[], |b, thread, size| {
        let last = b.var(thread);
        b.for_range(0, size, 1, |at| {
            show(b, b.get(last));
            b.set(last, b.shr(at, 2));
        });
    });
    assert_eq!(found, [None]);
}

#[test]
fn a_changed_effect_is_never_proved_harmless() {
    assert_eq!(proofs("Store", &[], |b, thread, _| show(b, thread)), [None]);
}
