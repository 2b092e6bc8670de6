//! The values that codes can take, and the ways of spreading weights over them that are tried.

use crate::levels::Levels;
use crate::plan::{Plan, selections};
use crate::window::Codebook;

/// How many levels in from the end a part's extreme weight is put. Below 0 it is clipped.
const RUNGS: [f64; 7] = [0.0, 1.0, 0.5, -0.4, -0.85, 1.5, 2.0];
/// The same for a grid, as the ratio of its spread to the scaled weights'.
const GRID_RUNGS: [f64; 4] = [1.0, 1.25, 0.8, 1.55];
/// The first rungs, which are tried with both signs of the scale to choose one.
pub const FIRST_RUNGS: usize = 2;

/// A grid's patterns are padded to a multiple of this.
pub const GRID_LANES: usize = 32;

pub struct Alphabet {
    /// For each phase, if codes are rounded one by one. All have the same values.
    pub levels: Vec<Levels>,
    /// Otherwise, for each phase, the value of each pattern.
    pub columns: Vec<Vec<f32>>,
    /// The codes that stand for a part's least and greatest weight: at full use, and on each rung.
    pub ends: [f64; 2],
    pub rungs: Vec<[f64; 2]>,
    /// Whether a negative scale gains nothing.
    pub is_symmetric: bool,
}

/// Lengthens a column to whole lanes. Patterns that are not finite, or are padding, never win.
pub fn padded(mut column: Vec<f32>) -> Vec<f32> {
    column.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = 1e15);
    let count = column.len();
    column.extend((count..count.next_multiple_of(GRID_LANES)).map(|_| f32::NAN));
    column
}

impl Alphabet {
    /// One for each value of the selector.
    pub fn all(plan: &Plan, codebooks: &[Codebook]) -> Vec<Alphabet> {
        let choices = plan.selector.map_or(vec![None], |it| selections(&plan.factors[it]));
        let has_own_offset = plan.offset.factors().into_iter().any(|it| !plan.scale.has(it));
        let of = |choice| match plan.is_scalar {
            true => {
                let levels = plan.code.levels(&plan.matrix, codebooks, choice);
                Alphabet::of_levels(levels, has_own_offset, plan.offset.0.is_empty())
            }
            false => {
                let column = |phase| plan.code.column(&plan.matrix, phase, codebooks, choice);
                Alphabet::of_grid(
                    (0..plan.code.phases.len()).map(column).collect(),
                    plan.sign.is_some(),
                )
            }
        };
        choices.into_iter().map(of).collect()
    }

    fn of_levels(levels: Vec<Levels>, has_own_offset: bool, has_no_offset: bool) -> Alphabet {
        let own = &levels[0];
        let tops = [false, true].map(|is_high| Vec::from_iter(own.inwards(is_high).take(5)));
        let reach = |tops: &[f64], depth: f64| {
            let above = (depth.max(0.0) as usize).min(tops.len().saturating_sub(2));
            let next = tops.get(above + 1).unwrap_or(&tops[above]);
            tops[above] + (depth - above as f64) * (next - tops[above])
        };
        let centre = if has_own_offset { own.min.midpoint(own.max) } else { 0.0 };
        Alphabet {
            ends: own.ends(),
            rungs: RUNGS.iter().map(|&depth| [0, 1].map(|it| reach(&tops[it], depth))).collect(),
            is_symmetric: (has_own_offset || has_no_offset) && own.is_symmetric(centre),
            columns: Vec::new(),
            levels,
        }
    }

    /// A grid's ends are one deviation from its mean, and so are those of the weights.
    fn of_grid(columns: Vec<Vec<f32>>, has_signs: bool) -> Alphabet {
        let values =
            || columns.iter().flatten().filter(|it| it.is_finite()).map(|&it| f64::from(it));
        let count = values().count().max(1) as f64;
        let mean = if has_signs { 0.0 } else { values().sum::<f64>() / count };
        let deviation = (values().map(|it| (it - mean) * (it - mean)).sum::<f64>() / count).sqrt();
        let ends = |times: f64| [mean - times * deviation, mean + times * deviation];
        Alphabet {
            levels: Vec::new(),
            ends: ends(1.0),
            rungs: GRID_RUNGS.map(ends).into(),
            is_symmetric: has_signs,
            columns: columns.into_iter().map(padded).collect(),
        }
    }
}
