//! The pieces that a kernel is cut into. Each writes one tensor, and has variants of its own.

use super::{
    DimId, DimSet, Expr, Graph, Kernel, NodeId, Param, ParamId, Schedule, Target, TensorOp,
};
use gemmc_element::Elem;
use std::collections::BTreeMap;

/// The types of dense tensors that a product takes as they are.
pub const FACTORS: [Elem; 7] =
    [Elem::F32, Elem::F16, Elem::BF16, Elem::E4M3, Elem::E5M2, Elem::Int(8), Elem::UInt(8)];

/// Of a product. Each has accumulators of its own.
pub const MOST_DOTS: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub target: Target,
    pub work: Work,
    /// For a temporary, why its value is not computed where it is used.
    pub why: Option<&'static str>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    Product(Box<Product>),
    General(General),
}

/// Elementwise work, reductions, gathers and stores, on the kernel's own nodes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct General {
    pub value: NodeId,
    /// For a store, the integer that replaces the target's first dimension.
    pub index: Option<NodeId>,
    /// What its reductions leave, and a store's index varies over. `None` if it has neither.
    pub rows: Option<DimSet>,
    /// Those that it computes, once for each row, in order.
    pub reductions: Vec<NodeId>,
    /// The nodes that earlier parts have left in temporaries.
    pub inputs: BTreeMap<NodeId, ParamId>,
    /// Each tensor that it reads, and whether only at the element being written.
    pub reads: BTreeMap<ParamId, bool>,
    /// For each of `inputs`, the digits along which brackets move the place at which it is read.
    pub moved: BTreeMap<ParamId, DimSet>,
}

/// Products of tensors over one dimension, and the epilogue that follows them.
#[derive(Clone, Debug, PartialEq)]
pub struct Product {
    /// The kernel's name.
    pub name: String,
    /// The names of its dimensions and digits.
    pub dims: Vec<String>,
    /// Its parameters, and then its temporaries.
    pub params: Vec<Param>,
    /// The `repacked` ones whose layout must suit other parts too.
    pub shared: Vec<ParamId>,
    /// Those that are not tensors of their own.
    pub sections: BTreeMap<ParamId, Section>,
    pub result_elem: Elem,
    pub result_dims: Vec<DimId>,
    pub dots: Vec<Dot>,
    /// The dimension that every `dot` sums over.
    pub summed: DimId,
    /// The result before rounding. All of its nodes are floats or bools.
    pub epilogue: Graph<EpilogueLeaf>,
    pub schedule: Schedule,
}

/// One of `count` equal shares of a tensor along one of its axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Section {
    pub of: ParamId,
    pub axis: usize,
    pub index: u32,
    pub count: u32,
    /// The shares take turns along the axis. Otherwise each follows the one before.
    pub is_interleaved: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dot {
    pub operands: [Operand; 2],
    pub precision: Precision,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub param: ParamId,
    /// The integer tensor of `w[ids]`.
    pub ids: Option<ParamId>,
    pub conversion: Option<Conversion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Conversion {
    /// To `tf32`, `f16` or `bf16`.
    Cast(Elem),
    /// To `i8`, `e4m3` or `e2m1`, in runs of `group`; `None` is the whole row. Each run's scale is
    /// rounded up to `f32`, `e8m0` or `e4m3`.
    Quantize { elem: Elem, group: Option<u32>, scale: Elem },
}

/// The row of the language's numerics table that a product falls under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Both operands are rounded to this type.
    Cast(Elem),
    /// True `f32`.
    Single,
    /// Products in `f16` or `bf16`, in which a format's value may be evaluated.
    Half(Elem),
    /// Exact codes scaled in `f32` where both operands have them, otherwise `f16`.
    Codes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum EpilogueLeaf {
    /// An index into [`Product::dots`].
    Dot(usize),
    /// A scalar, or a dense tensor whose dimensions the result has too.
    Param(ParamId),
    /// `param[ids]`, of a dense tensor; zero for an id out of range.
    Routed { param: ParamId, ids: ParamId },
    /// A dimension's size.
    Dim(DimId),
}

impl Part {
    pub fn product(&self) -> Option<&Product> {
        if let Work::Product(product) = &self.work { Some(product) } else { None }
    }

    /// Whether it must follow `earlier`.
    pub fn depends_on(&self, earlier: &Part) -> bool {
        self.target == earlier.target
            || earlier.target.param().is_some_and(|id| self.reads().contains(&id))
    }

    /// The tensors that it reads, perhaps more than once each.
    pub fn reads(&self) -> Vec<ParamId> {
        match &self.work {
            Work::General(general) => general.reads.keys().copied().collect(),
            Work::Product(product) => {
                product.inputs().flat_map(|(id, ids)| [id].into_iter().chain(ids)).collect()
            }
        }
    }
}

impl General {
    /// The dimension that each of its reductions takes out.
    pub fn reduced(&self, kernel: &Kernel) -> impl Iterator<Item = DimId> {
        self.reductions.iter().filter_map(|&id| match kernel.nodes[id].expr.tensor_op()? {
            (TensorOp::Reduce(_, dim), _) => Some(dim),
            _ => None,
        })
    }
}

impl Product {
    /// An operand's dimensions once `ids` has replaced the first.
    pub fn operand_dims(&self, operand: &Operand) -> Vec<DimId> {
        let own = &self.params[operand.param].dims;
        match operand.ids {
            Some(ids) => [&self.params[ids].dims, &own[1..]].concat(),
            None => own.clone(),
        }
    }

    /// The operands and then the epilogue's inputs, each with the ids that index it.
    pub fn inputs(&self) -> impl Iterator<Item = (ParamId, Option<ParamId>)> {
        let operands = self.dots.iter().flat_map(|dot| &dot.operands);
        let inputs = self.epilogue.nodes.iter().filter_map(|node| match node.expr {
            Expr::Leaf(EpilogueLeaf::Param(param)) => Some((param, None)),
            Expr::Leaf(EpilogueLeaf::Routed { param, ids }) => Some((param, Some(ids))),
            _ => None,
        });
        operands.map(|operand| (operand.param, operand.ids)).chain(inputs)
    }
}
