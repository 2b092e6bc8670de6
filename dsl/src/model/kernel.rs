//! One instance of a kernel: its signature, and its body as a graph of tensors.

use super::{
    Conversion, DimId, DimSet, Dims, Expr, Format, Leaf, Node, NodeId, Part, Precision, Product,
    Schedule, Work,
};
use gemmc_element::Elem;
use std::sync::Arc;

/// An index into [`Kernel::params`], or past them into [`Kernel::temporaries`].
pub type ParamId = usize;

#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    /// The instance's name, such as `linear<q4_k>`.
    pub name: String,
    /// The text of its `///` comments.
    pub doc: String,
    /// The dimensions whose sizes a launch passes, in order of first appearance.
    pub dims: Vec<String>,
    /// The same, and then the digits.
    pub all_dims: Dims,
    pub params: Vec<Param>,
    pub results: Vec<Output>,
    /// What it computes. Operands come before their users.
    pub nodes: Vec<Node<TensorLeaf>>,
    /// What each node varies over.
    pub over: Vec<DimSet>,
    /// The stores in order, and then the results.
    pub writes: Vec<Write>,
    pub schedule: Schedule,
    /// The same work, cut into pieces that run in turn.
    pub parts: Vec<Part>,
    /// What passes between those.
    pub temporaries: Vec<Param>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    pub name: String,
    pub storage: Storage,
    /// Dimensions that share no digit; none for a scalar.
    pub dims: Vec<DimId>,
    pub is_const: bool,
    /// It is a dense tensor that stores write, and nothing reads.
    pub is_mut: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Storage {
    /// A scalar or dense tensor of an 8, 16 or 32-bit type.
    Dense(Elem),
    /// The last two dimensions are the format's `n` and `k`.
    Packed { format: Arc<Format>, repacked: bool },
}

/// A dense tensor that is written.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    pub name: String,
    pub elem: Elem,
    pub dims: Vec<DimId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// An index into [`Kernel::results`].
    Result(usize),
    Param(ParamId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Write {
    pub target: Target,
    /// A float, or an integer for a target of `i32`.
    pub value: NodeId,
    /// For a store, the integer that replaces the target's first dimension.
    pub index: Option<NodeId>,
}

/// What is not arithmetic on single elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TensorLeaf {
    pub op: TensorOp,
    pub operands: Vec<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorOp {
    /// A parameter's elements, as floats.
    Param(ParamId),
    /// Those of a dense one of integers, as such.
    Integer(ParamId),
    /// An integer.
    Size(DimId),
    /// The coordinate, an integer.
    Index(DimId),
    /// `(value)`, rounded to this type.
    Round(Elem),
    /// `(value, index)`: the value at another coordinate; 0 where that is out of range.
    At(DimId),
    /// `(value)`.
    Reduce(Reduction, DimId),
    /// `(a, b)`.
    Dot { summed: DimId, conversions: [Option<Conversion>; 2], precision: Precision },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    /// An integer.
    ArgMax,
}

/// The integer that stands for one which left `i32`, or came of a division by zero. Arithmetic
/// passes it on, and it is in no dimension's range.
pub const NO_INDEX: i64 = i32::MIN as i64;

impl Leaf for TensorLeaf {
    fn indices(&self) -> &[NodeId] {
        &self.operands
    }

    fn indices_mut(&mut self) -> &mut [NodeId] {
        &mut self.operands
    }
}

impl Expr<TensorLeaf> {
    /// A leaf's operation and operands.
    pub fn tensor_op(&self) -> Option<(TensorOp, &[NodeId])> {
        let Expr::Leaf(TensorLeaf { op, operands }) = self else { return None };
        Some((*op, operands))
    }
}

impl Target {
    /// The `mut` parameter or the temporary that it is.
    pub fn param(self) -> Option<ParamId> {
        if let Target::Param(id) = self { Some(id) } else { None }
    }
}

impl Param {
    /// The type of a dense tensor's elements.
    pub fn elem(&self) -> Option<Elem> {
        if let Storage::Dense(elem) = self.storage { Some(elem) } else { None }
    }
}

impl Kernel {
    /// The product that is all of the kernel, unless it is a layer of several parts or has no `dot`.
    pub fn product(&self) -> Option<&Product> {
        match &self.parts[..] {
            [Part { work: Work::Product(product), .. }] if self.all_dims.splits.is_empty() => {
                Some(product)
            }
            _ => None,
        }
    }

    pub fn products(&self) -> impl Iterator<Item = &Product> {
        self.parts.iter().filter_map(Part::product)
    }

    /// A parameter or a temporary.
    pub fn tensor(&self, id: ParamId) -> &Param {
        self.params.get(id).unwrap_or_else(|| &self.temporaries[id - self.params.len()])
    }

    /// The parameter whose elements a node has, at whatever coordinates.
    pub fn source(&self, mut id: NodeId) -> Option<ParamId> {
        loop {
            match self.nodes[id].expr.tensor_op()? {
                (TensorOp::Param(param), _) => return Some(param),
                (TensorOp::At(_), operands) => id = operands[0],
                _ => return None,
            }
        }
    }

    pub fn output(&self, target: Target) -> Output {
        match target {
            Target::Result(index) => self.results[index].clone(),
            Target::Param(id) => {
                let tensor @ Param { name, dims, .. } = self.tensor(id);
                let elem = tensor.elem().unwrap_or(Elem::F32);
                Output { name: name.clone(), elem, dims: dims.clone() }
            }
        }
    }

    /// What a launch writes: the results, and then the `mut` parameters.
    pub fn written(&self) -> Vec<Target> {
        let stored = (0..self.params.len()).filter(|&id| self.params[id].is_mut);
        (0..self.results.len()).map(Target::Result).chain(stored.map(Target::Param)).collect()
    }

    /// Whether a parameter may be the one result's own buffer: the part that writes that reads
    /// each of its elements only to make the same one. A temporary never is.
    pub fn may_alias_result(&self, id: ParamId) -> bool {
        let Some(param) = self.params.get(id) else { return false };
        let is_in_place = |part: &Part| match &part.work {
            Work::General(general) => general.reads.get(&id) != Some(&false),
            Work::Product(product) => {
                product.inputs().enumerate().all(|(position, (param, ids))| {
                    let is_plain = position >= 2 * product.dots.len() && ids.is_none();
                    is_plain || param != id && ids != Some(id)
                })
            }
        };
        let is_alike = |result: &Output| {
            self.all_dims.set_of(&result.dims) == self.all_dims.set_of(&param.dims)
        };
        let is_last = |part: &&Part| part.target == Target::Result(0);
        matches!(&self.results[..], [result] if self.parts.len() == 1 || is_alike(result))
            && !self.params[id].is_mut
            && self.parts.last().filter(is_last).is_some_and(is_in_place)
    }

    /// The size of every dimension and digit, given those that a launch passes.
    pub fn sizes(&self, launch: &[u64]) -> Vec<u64> {
        (0..self.all_dims.names.len()).map(|dim| self.all_dims.size(dim, launch)).collect()
    }

    /// The sizes of `dims`, given those that a launch passes.
    pub fn shape(&self, dims: &[DimId], launch: &[u64]) -> Vec<u64> {
        self.all_dims.shape(dims, launch)
    }
}
