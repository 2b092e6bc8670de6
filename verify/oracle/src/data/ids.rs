//! Integers that pick experts, rows and coordinates.

use super::Data;
use crate::roles::elements;
use fastrand::Rng;
use gemmc_dsl::model::{Kernel, NodeId, ParamId, TensorOp};

/// The values of `param`, if the kernel indexes with it.
pub(super) fn values(
    kernel: &Kernel,
    param: ParamId,
    dims: &[u64],
    data: Data,
    rng: &mut Rng,
) -> Option<Vec<i64>> {
    let shape = kernel.shape(&kernel.params[param].dims, dims);
    let size = |dim| kernel.all_dims.size(dim, dims) as i64;
    let mut operands = kernel.products().flat_map(|it| &it.dots).flat_map(|dot| &dot.operands);
    if let Some(routed) = operands.find(|operand| operand.ids == Some(param)) {
        return Some(experts(&shape, size(kernel.tensor(routed.param).dims[0]), data, rng));
    }
    kernel.product().is_none().then_some(())?;
    let op = |id: NodeId| kernel.nodes[id].expr.tensor_op();
    let is_it = |id: NodeId| matches!(op(id), Some((TensorOp::Integer(it), _)) if it == param);
    let gathered = (0..kernel.nodes.len()).find_map(|id| match op(id)? {
        (TensorOp::At(dim), operands) if is_it(operands[1]) => Some(dim),
        _ => None,
    });
    let store = kernel.writes.iter().find(|write| write.index.is_some_and(is_it));
    let dim = store.map(|write| kernel.output(write.target).dims[0]).or(gathered)?;
    Some(rows(elements(&shape), size(dim), data, rng))
}

/// Distinct rows while there are any. For tests, a few repeat and a few are out of range.
fn rows(count: u64, size: i64, data: Data, rng: &mut Rng) -> Vec<i64> {
    let mut all = Vec::from_iter(0..size.max(1));
    rng.shuffle(&mut all);
    let id = |(index, &row): (u64, &i64)| match rng.u32(..16) {
        _ if data == Data::Timing || index == 0 => row,
        0 => -1,
        1 => size + rng.i64(0..2) * 1000,
        2 => all[0],
        _ => row,
    };
    (0..count).zip(all.iter().cycle()).map(id).collect()
}

/// For timing, each token takes distinct experts evenly. For tests, one expert takes half of the
/// rows, another none, and some ids are out of range.
fn experts(shape: &[u64], experts: i64, data: Data, rng: &mut Rng) -> Vec<i64> {
    let count = elements(shape) as usize;
    if data == Data::Timing {
        let per_token = if shape.len() > 1 { shape[shape.len() - 1] as usize } else { 1 };
        let mut all: Vec<i64> = (0..experts.max(1)).collect();
        let mut ids = Vec::with_capacity(count);
        while ids.len() < count {
            rng.shuffle(&mut all);
            ids.extend(all.iter().cycle().take(per_token));
        }
        return ids;
    }
    let mut id = |index| match rng.u32(..16) {
        _ if index == 0 => experts - 1,
        0 => -1,
        1 => experts + rng.i64(0..2) * 1000,
        2..10 => experts - 1,
        _ => Some(rng.i64(0..experts.max(1))).filter(|&id| id != 1 || experts < 3).unwrap_or(0),
    };
    (0..count).map(&mut id).collect()
}
