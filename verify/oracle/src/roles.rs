//! The part that each dimension plays in a kernel's product, and arithmetic on shapes.

use gemmc_dsl::model::{DimId, Operand, ParamId, Product, Storage};

/// A product's dimensions, as its first `dot` uses them.
#[derive(Clone, Debug)]
pub struct Roles {
    /// Those that only the first operand has, and a routed product's ids.
    pub rows: Vec<DimId>,
    /// Those that only the second operand has.
    pub columns: Vec<DimId>,
    pub batches: Vec<DimId>,
    pub summed: DimId,
    /// The dimension that `w[ids]` indexes.
    pub experts: Option<DimId>,
    /// For each operand, whether the summed dimension is its contiguous one.
    pub sums_along_rows: [bool; 2],
    /// The activations, then the weights.
    pub operands: [ParamId; 2],
}

/// The size of a product in the usual terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Extents {
    pub batch: u64,
    pub m: u64,
    pub n: u64,
    pub k: u64,
}

impl Roles {
    pub fn of(kernel: &Product) -> Roles {
        let operands = &kernel.dots[0].operands;
        let own = |operand: &Operand| &kernel.params[operand.param].dims;
        // Weights give the columns on whichever side they stand.
        let is_weight = |operand: &Operand| {
            operand.ids.is_some()
                || matches!(kernel.params[operand.param].storage, Storage::Packed { .. })
        };
        let [a, b] = match is_weight(&operands[0]) && !is_weight(&operands[1]) {
            true => [&operands[1], &operands[0]],
            false => [&operands[0], &operands[1]],
        };
        let with = |in_a: &[bool], in_b: bool| -> Vec<DimId> {
            let has =
                |dim: &DimId| in_a.contains(&own(a).contains(dim)) && own(b).contains(dim) == in_b;
            kernel.result_dims.iter().copied().filter(has).collect()
        };
        Roles {
            rows: with(&[true, false], false),
            columns: with(&[false], true),
            batches: with(&[true], true),
            summed: kernel.summed,
            operands: [a.param, b.param],
            experts: [b, a].into_iter().find(|side| side.ids.is_some()).map(|side| own(side)[0]),
            sums_along_rows: [a, b].map(|side| own(side).last() == Some(&kernel.summed)),
        }
    }

    /// `dims` has the size of every dimension and digit.
    pub fn extents(&self, dims: &[u64]) -> Extents {
        let size = |ids: &[DimId]| elements(&Vec::from_iter(ids.iter().map(|&dim| dims[dim])));
        let (batch, m, n) = (size(&self.batches), size(&self.rows), size(&self.columns));
        Extents { batch, m, n, k: dims[self.summed] }
    }
}

pub fn elements(shape: &[u64]) -> u64 {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// Steps through every index of `shape` in row-major order.
pub fn for_each_index(shape: &[u64], mut visit: impl FnMut(&[u64])) {
    let mut indices = vec![0; shape.len()];
    for _ in 0..elements(shape) {
        visit(&indices);
        for (index, &size) in indices.iter_mut().zip(shape).rev() {
            *index += 1;
            if *index < size {
                break;
            }
            *index = 0;
        }
    }
}

/// The indices of the `position`-th element of `shape`.
pub fn indices_of(mut position: u64, shape: &[u64]) -> Vec<u64> {
    let mut indices = vec![0; shape.len()];
    for (index, &size) in indices.iter_mut().zip(shape).rev() {
        (*index, position) = (position % size, position / size);
    }
    indices
}

#[inline]
pub fn offset_of(indices: &[u64], strides: &[u64]) -> u64 {
    indices.iter().zip(strides).map(|(index, stride)| index * stride).sum()
}
