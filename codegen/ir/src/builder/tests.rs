use super::*;
use crate::Space;

#[test]
fn small_numbers_are_divided_exactly_and_without_a_division() {
    let mut rng = fastrand::Rng::with_seed(1);
    for bits in 1..=SMALL_DIVIDEND.ilog2() {
        let (greatest, mut divisors) = ((1u32 << bits) - 1, vec![3, 7, 96, 32_767]);
        divisors.extend([rng.u32(1..=greatest), greatest]);
        for divisor in divisors {
            let b = Builder::new(1);
            let number =
                b.and(b.param(b.add_param(Param::Scalar(Type::Word)), Type::Word), greatest);
            let results = [b.div(number, divisor), b.rem(number, divisor)];
            b.store(Access::aligned(Space::Shared, 8), b.word(0), &results);
            let function = b.finish();
            let mut values = vec![0; function.values.len()];
            for number in 0..=greatest {
                function.for_each_inst(|inst| {
                    let arg = |i| inst.args.get(i).map_or(0, |it: &Value| values[it.0 as usize]);
                    let args = [0, 1, 2].map(arg);
                    values[inst.results.first().map_or(0, |it| it.0 as usize)] = match inst.op {
                        Op::Const(bits) => bits,
                        Op::Param(_) => number.into(),
                        Op::Alu(Alu::Div | Alu::Rem) => panic!("it divides by {divisor}"),
                        Op::Alu(alu) => evaluate(alu, Type::Word, args),
                        _ => {
                            return assert_eq!(
                                args[1..],
                                [number / divisor, number % divisor].map(u64::from)
                            );
                        }
                    };
                });
            }
        }
    }
}
