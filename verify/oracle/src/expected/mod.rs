//! The `f64` result of a launch, and a bound for each element. Every bound is derived from the
//! data and the language's promise of accuracy. A variant's own roundings can only tighten it, so
//! on data that needs no rounding it is zero.

mod bound;
mod interval;
mod rows;

pub use bound::Arithmetic;
pub use interval::Interval;

use crate::data::Inputs;
use crate::roles::{elements, indices_of, shape_of};
use bound::{Rules, Sum};

use gemmc_dsl::model::{Conversion, Dot, EpilogueLeaf, Kernel, ParamId, Precision, Storage};
use gemmc_element::Elem;
use rayon::prelude::*;
use rows::{Row, Rows};
use std::collections::BTreeSet;
use std::fmt;

/// The exact products behind some elements of a result. One serves every variant.
pub struct Expected {
    /// Row-major positions in the result.
    positions: Vec<u64>,
    rules: Vec<Rules>,
    /// For each position, one sum for each `dot`.
    sums: Vec<Sum>,
}

/// An element that lies outside its bound.
#[derive(Clone, Debug)]
pub struct Mismatch {
    pub indices: Vec<u64>,
    pub found: f64,
    pub expected: Interval,
    /// How many elements are wrong, of how many compared.
    pub wrong: usize,
    pub compared: usize,
    /// How many of those are NaN, as an element that was never written is.
    pub not_numbers: usize,
    /// Along each dimension, the indices at which any is wrong.
    pub spread: Vec<BTreeSet<u64>>,
}

impl Expected {
    pub fn all(kernel: &Kernel, inputs: &Inputs) -> Expected {
        let count = elements(&shape_of(&kernel.result_dims, &inputs.dims));
        Expected::at(kernel, inputs, (0..count).collect())
    }

    /// Decodes only the rows that `positions` need.
    pub fn at(kernel: &Kernel, inputs: &Inputs, positions: Vec<u64>) -> Expected {
        let dots = kernel.dots.iter().map(|dot| {
            dot.operands.each_ref().map(|operand| Rows::new(kernel, operand, dot.precision, inputs))
        });
        let dots: Vec<[Rows; 2]> = dots.collect();
        let sums = (0..positions.len() * dots.len()).into_par_iter().map(|index| {
            let point = Point::at(kernel, inputs, positions[index / dots.len()]);
            match dots[index % dots.len()].each_ref().map(|rows| point.row(rows)) {
                [Some(left), Some(right)] => Sum::of(left, right),
                _ => Sum::ZERO,
            }
        });
        let sums = sums.collect();
        let rules = kernel.dots.iter().zip(&dots);
        let rules = rules.map(|(dot, sides)| rules_of(dot, sides, inputs.dims[kernel.summed]));
        Expected { rules: rules.collect(), positions, sums }
    }

    pub fn positions(&self) -> &[u64] {
        &self.positions
    }

    /// For each position, the exact value of the first `dot` and the sum of its |terms|.
    pub fn products(&self) -> impl Iterator<Item = [f64; 2]> {
        self.sums.iter().step_by(self.rules.len()).map(|sum| [sum.value, sum.terms])
    }

    /// For each position, what a variant with these roundings may give, in the result's type.
    pub fn intervals(
        &self,
        kernel: &Kernel,
        inputs: &Inputs,
        arithmetic: &Arithmetic,
    ) -> Vec<Interval> {
        let elements = self.positions.par_iter().zip(self.sums.par_chunks(self.rules.len()));
        let interval = |nodes: &mut Vec<Interval>, (&position, sums): (&u64, &[Sum])| {
            let point = Point::at(kernel, inputs, position);
            let exact = interval::evaluate(&kernel.epilogue, nodes, |leaf| match *leaf {
                EpilogueLeaf::Dot(dot) => sums[dot].interval(&self.rules[dot], arithmetic),
                EpilogueLeaf::Param(param) => Interval::point(point.element(param, None)),
                EpilogueLeaf::Routed { param, ids } => {
                    Interval::point(point.element(param, Some(ids)))
                }
                EpilogueLeaf::Dim(dim) => Interval::point(inputs.dims[dim] as f64),
            });
            let [low, high] = [exact.low, exact.high].map(|edge| kernel.result_elem.round(edge));
            if exact.is_open() { exact } else { Interval { low, high, ..exact } }
        };
        elements.map_init(Vec::new, interval).collect()
    }

    /// Compares one found value with each of `intervals`, and gives the first that is wrong.
    pub fn compare(
        &self,
        shape: &[u64],
        intervals: &[Interval],
        found: &[f64],
    ) -> Option<Mismatch> {
        let is_wrong = |&index: &usize| !intervals[index].admits(found[index]);
        let wrong: Vec<usize> = (0..intervals.len()).filter(is_wrong).collect();
        let (&first, mut spread) = (wrong.first()?, vec![BTreeSet::new(); shape.len()]);
        for &index in &wrong {
            for (along, at) in spread.iter_mut().zip(indices_of(self.positions[index], shape)) {
                along.insert(at);
            }
        }
        Some(Mismatch {
            indices: indices_of(self.positions[first], shape),
            found: found[first],
            expected: intervals[first],
            wrong: wrong.len(),
            not_numbers: wrong.iter().filter(|&&index| found[index].is_nan()).count(),
            spread,
            compared: intervals.len(),
        })
    }
}

fn rules_of(dot: &Dot, sides: &[Rows; 2], depth: u64) -> Rules {
    let is_quantized = dot.operands.iter().any(|operand| {
        matches!(operand.conversion, Some(Conversion::Quantize { elem: Elem::Int(8), .. }))
    });
    let has_codes = |side: &Rows| side.has_integer_codes() || side.is_fp8();
    let is_codes = dot.precision == Precision::Codes;
    Rules {
        precision: dot.precision,
        narrow: match dot.precision {
            Precision::Cast(elem) | Precision::Half(elem) => Some(elem),
            Precision::Codes if !is_quantized && !sides.iter().all(has_codes) => Some(Elem::F16),
            Precision::Single | Precision::Codes => None,
        },
        depth,
        computed_operands: sides.iter().filter(|side| side.is_computed()).count() as u32,
        may_sum_in_fp8: is_codes
            && !is_quantized
            && sides.iter().any(|side| !side.has_integer_codes()),
        keeps_infinities: sides.iter().all(|side| !side.is_computed() && !side.has_integer_codes()),
    }
}

/// One element of the result.
struct Point<'k> {
    kernel: &'k Kernel,
    inputs: &'k Inputs,
    /// Its index along each of the kernel's dimensions.
    along: smallvec::SmallVec<[u64; 8]>,
}

impl<'k> Point<'k> {
    fn at(kernel: &'k Kernel, inputs: &'k Inputs, mut position: u64) -> Point<'k> {
        let mut along = smallvec::smallvec![0; inputs.dims.len()];
        for &dim in kernel.result_dims.iter().rev() {
            (along[dim], position) = (position % inputs.dims[dim], position / inputs.dims[dim]);
        }
        Point { kernel, inputs, along }
    }

    /// Its place among a parameter's dimensions but the summed one; `None` if its id is out of range.
    fn position_in(&self, param: ParamId, ids: Option<ParamId>) -> Option<u64> {
        let (mut dims, mut outer) = (&self.kernel.params[param].dims[..], 0);
        if let Some(ids) = ids {
            let id = self.element(ids, None);
            outer = (0.0..self.inputs.dims[dims[0]] as f64).contains(&id).then_some(id as u64)?;
            dims = &dims[1..];
        }
        let kept = dims.iter().filter(|&&dim| dim != self.kernel.summed);
        Some(kept.fold(outer, |index, &dim| index * self.inputs.dims[dim] + self.along[dim]))
    }

    fn element(&self, param: ParamId, ids: Option<ParamId>) -> f64 {
        let Storage::Dense(elem) = self.kernel.params[param].storage else { return f64::NAN };
        let read = |position| self.inputs.params[param][0].element(elem, position);
        self.position_in(param, ids).map_or(0.0, read)
    }

    fn row<'r>(&self, rows: &'r Rows) -> Option<&'r Row> {
        Some(rows.row(self.position_in(rows.operand.param, rows.operand.ids)?))
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Interval { value, low, high } = self.expected;
        write!(f, "out{:?} is {:?}, but should be ", self.indices, self.found as f32)?;
        match self.expected.is_point() {
            true => write!(f, "exactly {:?}", low as f32)?,
            false => write!(f, "{value:?} (from {:?} to {:?})", low as f32, high as f32)?,
        }
        write!(f, "; {} of {} elements are wrong", self.wrong, self.compared)?;
        if self.wrong > 1 {
            let spread: Vec<String> = self.spread.iter().map(describe_runs).collect();
            write!(f, " ({} NaN), within [{}]", self.not_numbers, spread.join(", "))?;
        }
        Ok(())
    }
}

/// Such as `0-7 16-23 40`.
fn describe_runs(indices: &BTreeSet<u64>) -> String {
    const MOST_RUNS: usize = 6;
    let indices = Vec::from_iter(indices.iter().copied());
    let runs = indices.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let mut runs: Vec<String> = runs.collect();
    if runs.len() > MOST_RUNS {
        runs.splice(MOST_RUNS - 1..runs.len() - 1, ["..".into()]);
    }
    runs.join(" ")
}
