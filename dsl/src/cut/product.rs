//! Makes one part of some products and the arithmetic that follows them.

use super::Cutter;
use crate::model::{
    Conversion, DimId, DimSet, Dims, Dot, EpilogueLeaf, Expr, FACTORS, Graph, MOST_DOTS, Node,
    NodeId, Operand, Output, ParamId, Precision, Product, TensorOp, Type, Unary,
};
use gemmc_element::Elem;

pub(super) struct Plan {
    root: NodeId,
    summed: DimId,
    dots: Vec<NodeId>,
    /// The summed dimension, and those that the parameters among the operands name.
    named: Vec<DimId>,
    /// The rest of what the root varies over.
    others: Vec<DimId>,
    /// What only the weights vary over.
    columns: Vec<DimId>,
}

/// A parameter that is read where it lies.
struct InPlace {
    param: ParamId,
    /// The integer that replaces its first dimension, and that one's own dimensions.
    index: Option<(NodeId, Vec<DimId>)>,
    dims: Vec<DimId>,
}

impl Plan {
    pub fn result_dims(&self) -> Vec<DimId> {
        let mut dims = [&self.named[1..], &self.others].concat();
        dims.sort_by_key(|dim| (self.columns.contains(dim), *dim));
        dims
    }
}

/// Whether each of `own` is one of `named`, or shares no digit with them.
fn agree(dims: &Dims, own: &[DimId], named: &[DimId]) -> bool {
    own.iter().all(|dim| named.contains(dim) || dims.finest(*dim) & dims.set_of(named) == 0)
}

impl Cutter<'_> {
    /// The products that `root` is an epilogue of, if there are any.
    pub(super) fn plan(&self, root: NodeId) -> Option<Plan> {
        let (dims, over) = (&self.kernel.all_dims, &self.kernel.over);
        let owns_any = self.owners[root] == Some(root) && self.kernel.nodes[root].ty == Type::Float;
        let candidates = if owns_any { 0..=root } else { root..=root };
        let mut plan: Option<Plan> = None;
        for id in candidates.filter(|&id| id == root || self.owners[id] == Some(root)) {
            let Some((TensorOp::Dot { summed, .. }, operands)) =
                self.kernel.nodes[id].expr.tensor_op()
            else {
                continue;
            };
            let is_apart = |plan: &Plan| plan.summed != summed || plan.dots.len() == MOST_DOTS;
            if dims.finest(summed) & over[root] != 0 || plan.as_ref().is_some_and(is_apart) {
                continue;
            }
            let mut named = plan.as_ref().map_or(vec![summed], |plan| plan.named.clone());
            let is_packed = |side: usize| {
                self.kernel
                    .source(operands[side])
                    .is_some_and(|it| self.kernel.params[it].elem().is_none())
            };
            let weights = usize::from(!is_packed(0) || is_packed(1));
            let direct = [weights, 1 - weights].map(|side| self.direct(id, side));
            // Copying weights costs more than a part of their own.
            if plan.is_some() && direct[0].as_ref().is_some_and(|it| !agree(dims, &it.dims, &named))
            {
                continue;
            }
            for InPlace { dims: own, .. } in direct.iter().flatten() {
                if agree(dims, own, &named) {
                    named.extend(Vec::from_iter(own.iter().filter(|dim| !named.contains(dim))));
                }
            }
            let routed =
                direct[0].as_ref().and_then(|it| it.index.as_ref()).map_or(0, |it| over[it.0]);
            let own = over[operands[weights]] & !over[operands[1 - weights]] & !routed;
            let others = dims.cover(over[root] & !dims.set_of(&named), &[]);
            let columns = named.iter().chain(&others).filter(|&&dim| dims.finest(dim) & own != 0);
            let (columns, mut dots) =
                (columns.copied().collect(), plan.map_or(vec![], |it| it.dots));
            dots.push(id);
            plan = Some(Plan { root, summed, dots, named, others, columns });
        }
        plan
    }

    pub(super) fn can_write(&self, plan: &Plan, Output { elem, dims, .. }: &Output) -> bool {
        let all = &self.kernel.all_dims;
        let has_no_scalar_temporary =
            !dims.is_empty() || self.epilogue_inputs(plan, dims).is_empty();
        elem.is_float()
            && !dims.contains(&plan.summed)
            && agree(all, dims, &plan.named)
            && !all.is_padded(dims)
            && has_no_scalar_temporary
    }

    fn in_place(&self, id: NodeId) -> Option<InPlace> {
        let (all, param) = (&self.kernel.all_dims, self.kernel.source(id)?);
        let own = &self.kernel.params[param];
        let (TensorOp::At(dim), operands) = self.op(id)? else {
            return Some(InPlace { param, index: None, dims: own.dims.clone() });
        };
        let outer = match self.op(operands[1]) {
            Some((TensorOp::Integer(ids), _)) => self.kernel.params[ids].dims.clone(),
            _ => all.cover(self.kernel.over[operands[1]], &[]),
        };
        let picks_whole = own.dims[0] == dim && (own.elem().is_some() || own.dims.len() > 2);
        let is_routed = picks_whole
            && self.op(operands[0])?.0 == TensorOp::Param(param)
            && !outer.is_empty()
            && all.set_of(&outer) & all.set_of(&own.dims[1..]) == 0
            && !all.is_padded(&own.dims);
        let dims = [&outer[..], &own.dims[1..]].concat();
        is_routed.then_some(InPlace { param, index: Some((operands[1], outer)), dims })
    }

    /// An operand that a product can read where it lies.
    fn direct(&self, dot: NodeId, side: usize) -> Option<InPlace> {
        let (TensorOp::Dot { summed, conversions, .. }, operands) = self.op(dot)? else {
            return None;
        };
        let found = self.in_place(operands[side])?;
        let param = &self.kernel.params[found.param];
        let is_summed_along = match param.elem() {
            Some(elem) if !FACTORS.contains(&elem) && conversions[side].is_none() => false,
            Some(_) => param.dims[usize::from(found.index.is_some())..].contains(&summed),
            None => param.dims.last() == Some(&summed),
        };
        let replaces_summed = found.index.is_some() && param.dims[0] == summed;
        (is_summed_along && !replaces_summed && self.cut_short(dot, side) == 0).then_some(found)
    }

    /// The digits of the splits that may end within a sum. The operand must be 0 past their ends.
    fn cut_short(&self, dot: NodeId, side: usize) -> DimSet {
        let Some((TensorOp::Dot { summed, .. }, operands)) = self.op(dot) else { return 0 };
        let (dims, over) = (&self.kernel.all_dims, &self.kernel.over);
        let both = over[operands[0]] | over[operands[1]];
        let wholes = dims.ragged(both).map(|split| split.whole).filter(|&whole| {
            dims.finest(whole) & dims.finest(summed) != 0
                && !dims.contains(summed, whole)
                && dims.has_first(over[operands[side]], whole)
        });
        dims.set_of(&Vec::from_iter(wholes)) & both
    }

    pub(super) fn product(
        &mut self,
        plan: Plan,
        result_elem: Elem,
        result_dims: Vec<DimId>,
    ) -> Product {
        let dots = plan.dots.iter().filter_map(|&id| self.dot(id, &result_dims)).collect();
        let epilogue = self.epilogue(&plan, &result_dims);
        let (name, schedule) = (self.kernel.name.clone(), self.kernel.schedule.clone());
        let (dims, params, shared, sections) = Default::default();
        let summed = plan.summed;
        Product {
            name,
            dims,
            params,
            shared,
            sections,
            result_elem,
            result_dims,
            dots,
            summed,
            epilogue,
            schedule,
        }
    }

    /// Those of `dims` that have a digit of `set`.
    fn touching(&self, set: DimSet, dims: &[DimId]) -> Vec<DimId> {
        dims.iter().copied().filter(|&dim| self.kernel.all_dims.finest(dim) & set != 0).collect()
    }

    fn ids(&mut self, found: InPlace) -> (ParamId, Option<ParamId>) {
        let ids = found.index.map(|(index, dims)| match self.op(index) {
            Some((TensorOp::Integer(ids), _)) => ids,
            _ => self.shape(index, Elem::Int(32), dims, "it picks the matrices of a product"),
        });
        (found.param, ids)
    }

    fn dot(&mut self, id: NodeId, result_dims: &[DimId]) -> Option<Dot> {
        let (TensorOp::Dot { summed, conversions, mut precision }, nodes) = self.op(id)? else {
            return None;
        };
        let all = [result_dims, &[summed]].concat();
        let operands = [0, 1].map(|side| {
            let (node, conversion) = (nodes[side], conversions[side]);
            let found =
                self.direct(id, side).filter(|it| it.dims.iter().all(|dim| all.contains(dim)));
            if let Some((param, ids)) = found.map(|found| self.ids(found)) {
                return Operand { param, ids, conversion };
            }
            let source = self.kernel.source(node).map(|param| &self.kernel.params[param]);
            let stored =
                source.and_then(|param| param.elem()).filter(|elem| FACTORS.contains(elem));
            let elem = match (precision, stored) {
                (_, Some(elem)) => elem,
                _ if matches!(conversion, Some(Conversion::Quantize { .. })) => Elem::F32,
                (Precision::Cast(elem) | Precision::Half(elem), _) if elem != Elem::TF32 => elem,
                // The codes of a format that is decoded first are gone.
                (Precision::Codes, _) => {
                    precision = Precision::Single;
                    Elem::F32
                }
                _ => Elem::F32,
            };
            let why = match source {
                Some(_) => "a product cannot read it in the order stored",
                None => "it is an operand of a product",
            };
            // A stack is copied once, and not once for each id.
            let is_routed = |it: &InPlace| {
                it.index.is_some()
                    && self.kernel.params[it.param].dims[1..].contains(&summed)
                    && it.dims.iter().all(|dim| all.contains(dim))
            };
            let routed =
                self.in_place(node).filter(is_routed).filter(|_| self.cut_short(id, side) == 0);
            if let Some((found, (_, at))) = routed.zip(self.op(node)) {
                let dims = self.kernel.params[found.param].dims.clone();
                return Operand {
                    param: self.shape(at[0], elem, dims, why),
                    ids: self.ids(found).1,
                    conversion,
                };
            }
            let mut dims = self.touching(self.kernel.over[node] | self.cut_short(id, side), &all);
            // A copy of a parameter runs the way that the parameter does.
            dims.sort_by_key(|dim| source.is_some_and(|param| param.dims.last() == Some(dim)));
            Operand { param: self.shape(node, elem, dims, why), ids: None, conversion }
        });
        Some(Dot { operands, precision })
    }

    /// Whether an epilogue has `id` with no temporary: as arithmetic, or as a leaf of its own.
    fn is_at_hand(&self, plan: &Plan, id: NodeId, result_dims: &[DimId]) -> bool {
        let is_dense_in_place = |found: InPlace| {
            self.kernel.params[found.param].elem().is_some()
                && found.dims.iter().all(|dim| result_dims.contains(dim))
        };
        match self.op(id) {
            Some((TensorOp::Dot { .. }, _)) => plan.dots.contains(&id),
            Some((TensorOp::Size(_), _)) => true,
            Some(_) => self.in_place(id).is_some_and(is_dense_in_place),
            None => id == plan.root || self.plan(id).is_none(),
        }
    }

    /// Which nodes the epilogue reaches.
    fn reached(&self, plan: &Plan, result_dims: &[DimId]) -> Vec<NodeId> {
        let mut is_reached = vec![false; plan.root + 1];
        is_reached[plan.root] = true;
        for id in (0..=plan.root).rev() {
            if is_reached[id] && self.op(id).is_none() && self.is_at_hand(plan, id, result_dims) {
                self.kernel.nodes[id]
                    .expr
                    .operands()
                    .for_each(|operand| is_reached[operand] = true);
            }
        }
        (0..=plan.root).filter(|&id| is_reached[id]).collect()
    }

    fn epilogue_inputs(&self, plan: &Plan, result_dims: &[DimId]) -> Vec<NodeId> {
        let mut reached = self.reached(plan, result_dims);
        reached.retain(|&id| !self.is_at_hand(plan, id, result_dims));
        reached
    }

    fn epilogue(&mut self, plan: &Plan, result_dims: &[DimId]) -> Graph<EpilogueLeaf> {
        let (mut nodes, mut renamed) = (Vec::new(), vec![0; plan.root + 1]);
        for id in self.reached(plan, result_dims) {
            let Node { expr, mut ty } = self.kernel.nodes[id].clone();
            let expr = match expr.with_operands(|old| renamed.get(old).copied().unwrap_or(0)) {
                _ if !self.is_at_hand(plan, id, result_dims) => {
                    let mut dims = self.touching(self.kernel.over[id], result_dims);
                    dims.extend(result_dims.last().filter(|_| dims.is_empty()));
                    let why = "an epilogue reads it, and cannot compute it";
                    Expr::Leaf(EpilogueLeaf::Param(self.shape(id, Elem::F32, dims, why)))
                }
                // Only a size is an integer here, and its leaf is a float already.
                Expr::Unary(Unary::ToFloat, size) => {
                    renamed[id] = size;
                    continue;
                }
                Expr::Bool(value) => Expr::Bool(value),
                Expr::Int(value) => Expr::Int(value),
                Expr::Float(value) => Expr::Float(value),
                Expr::Unary(op, a) => Expr::Unary(op, a),
                Expr::Binary(op, a, b) => Expr::Binary(op, a, b),
                Expr::Select(a, b, c) => Expr::Select(a, b, c),
                Expr::Leaf(leaf) => {
                    ty = Type::Float;
                    Expr::Leaf(match (leaf.op, self.in_place(id).map(|found| self.ids(found))) {
                        (_, Some((param, Some(ids)))) => EpilogueLeaf::Routed { param, ids },
                        (_, Some((param, None))) => EpilogueLeaf::Param(param),
                        (TensorOp::Size(dim), _) => EpilogueLeaf::Dim(dim),
                        _ => EpilogueLeaf::Dot(plan.dots.partition_point(|&dot| dot < id)),
                    })
                }
            };
            renamed[id] = nodes.len();
            nodes.push(Node { expr, ty });
        }
        Graph { root: nodes.len() - 1, nodes }
    }
}
