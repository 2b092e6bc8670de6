//! Finds the sizes nearest to those wanted at which a variant's conditions hold. The conditions
//! are formulas, so it searches among the constants that they mention.

use super::placement::Placement;
use gemmc_bundle::{Formula, Input, Operator};
use gemmc_dsl::model::{DimId, Kernel};
use std::collections::BTreeSet;

/// Larger constants are limits on addresses, not sizes to aim at.
const LARGEST_SIZE: i64 = 1 << 17;

/// The parts of a condition that must each hold.
pub(crate) fn conjuncts(formula: &Formula) -> Vec<Formula> {
    match formula {
        Formula::Apply(Operator::And | Operator::Mul, both) if both.iter().all(is_condition) => {
            both.iter().flat_map(conjuncts).collect()
        }
        _ => vec![formula.clone()],
    }
}

fn is_condition(formula: &Formula) -> bool {
    match formula {
        Formula::Apply(Operator::Eq | Operator::Le, _) => true,
        Formula::Apply(Operator::And | Operator::Or | Operator::Mul, both) => {
            both.iter().all(is_condition)
        }
        _ => matches!(formula.constant(), Some(0 | 1)),
    }
}

fn leaves(formula: &Formula) -> Vec<&Formula> {
    match formula {
        Formula::Apply(_, both) => both.iter().flat_map(leaves).collect(),
        leaf => vec![leaf],
    }
}

/// The constants of those conditions that mention `dim`.
pub(super) fn constants_near(conditions: &[Formula], dim: DimId) -> BTreeSet<u64> {
    let own = Formula::Input(Input::Dim(dim as u32));
    let mentioning = conditions.iter().map(leaves).filter(|leaves| leaves.contains(&&own));
    let constants = mentioning.flatten().filter_map(Formula::constant);
    constants.filter(|value| (1..=LARGEST_SIZE).contains(value)).map(|value| value as u64).collect()
}

/// Sizes to try in place of `wanted`, best first: those a little larger keep the tiles it has.
fn alternatives(wanted: u64, constants: &BTreeSet<u64>) -> Vec<u64> {
    let multiples = (1..=13).map(|power| 1 << power).chain(constants.iter().copied());
    let rounded =
        multiples.flat_map(|step| [wanted.next_multiple_of(step), wanted / step * step, step]);
    let thresholds = constants.iter().flat_map(|&value| [value - 1, value + 1]);
    let mut sizes: Vec<u64> =
        rounded.chain(thresholds).chain([1]).filter(|&size| size > 0).collect();
    sizes.sort_by_key(|&size| (size < wanted, size.abs_diff(wanted)));
    sizes.dedup();
    sizes
}

/// A placement near `wanted` for which every condition holds, if the search finds one.
pub(super) fn nearest(
    kernel: &Kernel,
    wanted: &[u64],
    conditions: &[Formula],
) -> Option<Placement> {
    let (mut best, mut broken) = Placement::easiest(kernel, wanted, conditions);
    while broken > 0 {
        let improve = |dim: DimId| {
            let sizes = alternatives(wanted[dim], &constants_near(conditions, dim));
            let tries = sizes.into_iter().map(|size| {
                let mut dims = best.dims.clone();
                dims[dim] = size;
                Placement::easiest(kernel, &dims, conditions)
            });
            tries.min_by_key(|(_, still_broken)| *still_broken).filter(|tried| tried.1 < broken)
        };
        // Of the dimensions that help, the one that moves least.
        let moved = |(placement, _): &(Placement, usize)| {
            let ratios =
                placement.dims.iter().zip(wanted).map(|(&a, &b)| 16 * a.max(b) / a.min(b).max(1));
            ratios.sum::<u64>()
        };
        (best, broken) = (0..wanted.len()).filter_map(improve).min_by_key(moved)?;
    }
    Some(best)
}
