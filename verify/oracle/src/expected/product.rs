//! A kernel that is one product and its epilogue. Its sums are made once, and bounded for each
//! variant's own roundings.

use super::bound::{Arithmetic, Rules, Sum};
use super::interval::{self, Interval};
use super::rows::{Row, Rows, Side};
use crate::data::Inputs;
use gemmc_dsl::model::{Dot, EpilogueLeaf, Operand, ParamId, Product, Storage};
use rayon::prelude::*;

pub(super) struct Sums {
    rules: Vec<Rules>,
    /// For each position, one sum for each `dot`.
    sums: Vec<Sum>,
}

impl Sums {
    /// Decodes only the rows that `positions` need.
    pub fn at(kernel: &Product, inputs: &Inputs, positions: &[u64]) -> Sums {
        let rows = |dot: &Dot, Operand { param, conversion, .. }: &Operand| {
            let declared = &kernel.params[*param];
            let side = Side::new(Some(&declared.storage), *conversion, dot.precision);
            let axis = declared.dims.iter().position(|&dim| dim == kernel.summed).unwrap_or(0);
            let shape = declared.dims.iter().map(|&dim| inputs.dims[dim]).collect();
            Rows::new(side, &inputs.params[*param], shape, axis)
        };
        let dots = kernel.dots.iter().map(|dot| dot.operands.each_ref().map(|it| rows(dot, it)));
        let dots: Vec<[Rows; 2]> = dots.collect();
        let sums = (0..positions.len() * dots.len()).into_par_iter().map(|index| {
            let point = Point::at(kernel, inputs, positions[index / dots.len()]);
            let (dot, rows) = (&kernel.dots[index % dots.len()], &dots[index % dots.len()]);
            match [0, 1].map(|side| point.row(&dot.operands[side], &rows[side])) {
                [Some(left), Some(right)] => Sum::of(left, right),
                _ => Sum::ZERO,
            }
        });
        let rules = kernel.dots.iter().zip(&dots).map(|(dot, rows)| {
            let sides = rows.each_ref().map(|rows| &rows.side);
            Rules::of(dot.precision, sides, inputs.dims[kernel.summed])
        });
        Sums { sums: sums.collect(), rules: rules.collect() }
    }

    /// For each position, the exact value of the first `dot` and the sum of its |terms|.
    pub fn first(&self) -> impl Iterator<Item = [f64; 2]> {
        self.sums.iter().step_by(self.rules.len()).map(|sum| [sum.value, sum.terms])
    }

    pub fn intervals(
        &self,
        kernel: &Product,
        inputs: &Inputs,
        positions: &[u64],
        arithmetic: &Arithmetic,
    ) -> Vec<Interval> {
        let elements = positions.par_iter().zip(self.sums.par_chunks(self.rules.len()));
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
            exact.stored_as(kernel.result_elem)
        };
        elements.map_init(Vec::new, interval).collect()
    }
}

/// One element of the result.
struct Point<'k> {
    kernel: &'k Product,
    inputs: &'k Inputs,
    /// Its index along each of the kernel's dimensions.
    along: smallvec::SmallVec<[u64; 8]>,
}

impl<'k> Point<'k> {
    fn at(kernel: &'k Product, inputs: &'k Inputs, mut position: u64) -> Point<'k> {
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

    fn row<'r>(&self, operand: &Operand, rows: &'r Rows) -> Option<&'r Row> {
        Some(rows.row(self.position_in(operand.param, operand.ids)?))
    }
}
