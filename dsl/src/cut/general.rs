//! Finds what a general part computes by itself, and what it needs in temporaries.

use super::Cutter;
use crate::model::{DimSet, General, NodeId, TensorOp, Write};
use rustc_hash::FxHashSet;

/// How a node is reached from the element being written.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Path {
    /// The dimensions along which brackets have moved.
    moved: DimSet,
    is_in_reduction: bool,
}

impl Cutter<'_> {
    pub(super) fn general(&mut self, Write { value, index, .. }: Write) -> General {
        let rows = index.map(|index| self.kernel.over[index]);
        let mut general = General { value, index, rows, ..General::default() };
        // A store looks through the whole of its index for a later row with the same id.
        let scanned = index.map(|index| (index, Path { moved: !0, is_in_reduction: true }));
        let mut pending = Vec::from_iter(scanned.into_iter().chain([(value, Path::default())]));
        let mut seen = FxHashSet::default();
        while let Some((id, path)) = pending.pop() {
            if !seen.insert((id, path)) {
                continue;
            }
            let is_in_place = path == Path::default();
            let known = general.inputs.get(&id).copied();
            let keep = || self.reason_to_keep(id, path, &general).map(|why| self.keep(id, why));
            if let Some(temporary) = known.or_else(keep) {
                *general.moved.entry(temporary).or_default() |= path.moved;
                general.inputs.insert(id, temporary);
                general.reads.insert(temporary, false);
                continue;
            }
            match self.op(id) {
                Some((TensorOp::Param(param) | TensorOp::Integer(param), _)) => {
                    *general.reads.entry(param).or_insert(true) &= is_in_place;
                }
                Some((TensorOp::At(dim), operands)) => {
                    let moved = path.moved | self.kernel.all_dims.finest(dim);
                    pending.extend([(operands[0], Path { moved, ..path }), (operands[1], path)]);
                }
                Some((TensorOp::Reduce(..), operands)) => {
                    general.rows = Some(self.kernel.over[id]);
                    general.reductions.push(id);
                    pending.push((operands[0], Path { moved: 0, is_in_reduction: true }));
                }
                _ => pending.extend(self.kernel.nodes[id].expr.operands().map(|id| (id, path))),
            }
        }
        general.reductions.retain(|id| !general.inputs.contains_key(id));
        general.reductions.sort_unstable();
        general.reductions.dedup();
        general
    }

    fn reason_to_keep(&self, id: NodeId, path: Path, general: &General) -> Option<&'static str> {
        let over = self.kernel.over[id];
        let is_param =
            |id| matches!(self.op(id), Some((TensorOp::Param(_) | TensorOp::Integer(_), _)));
        match self.op(id) {
            _ if self.plan(id).is_some() => Some(match path {
                Path { is_in_reduction: true, .. } => "a reduction needs all of this product",
                Path { moved: 1.., .. } => "this product is read at other coordinates",
                _ => "what follows this product is more than an epilogue",
            }),
            Some((TensorOp::Reduce(..), _)) if path.moved & over != 0 || path.moved == !0 => {
                Some("this reduction is read at other coordinates")
            }
            Some((TensorOp::Reduce(..), _)) if general.rows.is_some_and(|rows| rows != over) => {
                Some("this reduction leaves other dimensions than its user's rows")
            }
            // Each level of brackets could double the work.
            Some((TensorOp::At(_), operands)) if path.moved != 0 && !is_param(operands[0]) => {
                Some("it is read at other coordinates twice over")
            }
            _ => None,
        }
    }
}
