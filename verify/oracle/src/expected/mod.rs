//! The `f64` result of a launch, and a bound for each element. Every bound is derived from the
//! data and the language's promise of accuracy. A variant's own roundings can only tighten it, so
//! on data that needs no rounding it is zero.

mod bound;
mod interval;
mod layer;
mod product;
mod rows;

pub use bound::Arithmetic;
pub use interval::Interval;

use crate::data::Inputs;
use crate::roles::{elements, indices_of};
use gemmc_dsl::model::{Kernel, Output, Target};
use std::collections::BTreeSet;
use std::fmt;

/// The weights that may be decoded for the samples of a layer. One element can depend on all of
/// them, and those that need more are left open.
const SAMPLED_WEIGHTS: u64 = 1 << 25;

/// What is known of some elements that a launch writes. One serves every variant.
pub struct Expected {
    /// In the order of [`Kernel::written`].
    tensors: Vec<Written>,
    exact: Exact,
}

/// The compared elements of a result or a `mut` parameter.
pub struct Written {
    pub target: Target,
    pub output: Output,
    pub shape: Vec<u64>,
    /// Row-major.
    pub positions: Vec<u64>,
}

enum Exact {
    Product(product::Sums),
    /// A layer runs several variants, so only the language's promise bounds it.
    Layer(Vec<Interval>),
}

/// An element that lies outside its bound.
#[derive(Clone, Debug)]
pub struct Mismatch {
    pub tensor: String,
    pub indices: Vec<u64>,
    pub found: f64,
    pub expected: Interval,
    /// How many of the tensor's elements are wrong, of how many compared.
    pub wrong: usize,
    pub compared: usize,
    /// How many of those are NaN, as an element that was never written is.
    pub not_numbers: usize,
    /// Along each dimension, the indices at which any is wrong.
    pub spread: Vec<BTreeSet<u64>>,
}

impl Expected {
    pub fn all(kernel: &Kernel, inputs: &Inputs) -> Expected {
        Expected::new(kernel, inputs, u64::MAX, |count| (0..count).collect())
    }

    /// `pick` gives positions among so many elements. Only the rows that they need are decoded.
    pub fn sampled(
        kernel: &Kernel,
        inputs: &Inputs,
        pick: impl FnMut(u64) -> Vec<u64>,
    ) -> Expected {
        Expected::new(kernel, inputs, SAMPLED_WEIGHTS, pick)
    }

    fn new(
        kernel: &Kernel,
        inputs: &Inputs,
        budget: u64,
        mut pick: impl FnMut(u64) -> Vec<u64>,
    ) -> Expected {
        let written = |target| {
            let output = kernel.output(target);
            let shape = kernel.shape(&output.dims, &inputs.dims);
            Written { target, output, positions: pick(elements(&shape)), shape }
        };
        let tensors = Vec::from_iter(kernel.written().into_iter().map(written));
        let exact = match kernel.product() {
            Some(it) => Exact::Product(product::Sums::at(it, inputs, &tensors[0].positions)),
            None => Exact::Layer(layer::intervals(kernel, inputs, &tensors, budget)),
        };
        Expected { tensors, exact }
    }

    pub fn tensors(&self) -> &[Written] {
        &self.tensors
    }

    /// For each position, the exact value of the first `dot` and the sum of its |terms|. A layer
    /// has none.
    pub fn products(&self) -> impl Iterator<Item = [f64; 2]> {
        let sums = if let Exact::Product(sums) = &self.exact { Some(sums) } else { None };
        sums.into_iter().flat_map(product::Sums::first)
    }

    /// For each position of each tensor, what a variant with these roundings may store there.
    pub fn intervals(
        &self,
        kernel: &Kernel,
        inputs: &Inputs,
        arithmetic: &Arithmetic,
    ) -> Vec<Interval> {
        match (&self.exact, kernel.product()) {
            (Exact::Product(sums), Some(product)) => {
                sums.intervals(product, inputs, &self.tensors[0].positions, arithmetic)
            }
            (Exact::Layer(intervals), _) => intervals.clone(),
            (Exact::Product(_), None) => unreachable!("these sums are another kernel's"),
        }
    }

    /// Compares one found value with each of `intervals`, and gives the first that is wrong.
    pub fn compare(&self, intervals: &[Interval], found: &[f64]) -> Option<Mismatch> {
        let mut end = 0;
        self.tensors.iter().find_map(|tensor| {
            let own = end..end + tensor.positions.len();
            end = own.end;
            tensor.compare(&intervals[own.clone()], &found[own])
        })
    }
}

impl Written {
    fn compare(&self, intervals: &[Interval], found: &[f64]) -> Option<Mismatch> {
        let is_wrong = |&index: &usize| !intervals[index].admits(found[index]);
        let wrong: Vec<usize> = (0..intervals.len()).filter(is_wrong).collect();
        let (&first, mut spread) = (wrong.first()?, vec![BTreeSet::new(); self.shape.len()]);
        for &index in &wrong {
            for (along, at) in spread.iter_mut().zip(indices_of(self.positions[index], &self.shape))
            {
                along.insert(at);
            }
        }
        Some(Mismatch {
            tensor: self.output.name.clone(),
            indices: indices_of(self.positions[first], &self.shape),
            found: found[first],
            expected: intervals[first],
            wrong: wrong.len(),
            not_numbers: wrong.iter().filter(|&&index| found[index].is_nan()).count(),
            spread,
            compared: intervals.len(),
        })
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Interval { value, low, high } = self.expected;
        write!(f, "{}{:?} is {:?}, but should be ", self.tensor, self.indices, self.found as f32)?;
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
