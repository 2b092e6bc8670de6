//! Builds a typed graph, folding constants and sharing equal nodes.

use crate::diagnostic::{Result, error, over_limit};
use crate::limits;
use crate::model::{Binary, Expr, Graph, Leaf, Node, NodeId, Span, Type, Unary};
use rustc_hash::FxHashMap;
use std::hash::Hash;

/// An integer whose range is not known yet.
pub const ANY_INT: Type = Type::Int { min: i64::MIN, max: i64::MAX };

/// What the numbers of a body are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Numbers {
    /// 32-bit integers and floats, in a format.
    Mixed,
    /// Only floats, in a kernel.
    Floats,
    /// Integers of 32 bits and floats, in a kernel's brackets.
    Coordinates,
    /// Only integers, of 64 bits, in sizes and conditions.
    Integers,
}

#[derive(PartialEq, Eq, Hash)]
enum Key<L> {
    Bool(bool),
    Int(i64),
    Float(u32),
    Leaf(L),
    Unary(Unary, NodeId),
    Binary(Binary, NodeId, NodeId),
    Select(NodeId, NodeId, NodeId),
}

pub struct Builder<L> {
    pub numbers: Numbers,
    nodes: Vec<Node<L>>,
    /// Where each node is first written.
    spans: Vec<Span>,
    known: FxHashMap<Key<L>, NodeId>,
}

pub fn describe(ty: Type) -> &'static str {
    match ty {
        Type::Bool => "a condition",
        Type::Int { .. } => "an integer",
        Type::Float => "a float",
    }
}

impl<L: Leaf + Eq + Hash> Builder<L> {
    pub fn new(numbers: Numbers) -> Self {
        Builder { numbers, nodes: Vec::new(), spans: Vec::new(), known: FxHashMap::default() }
    }

    pub fn node(&self, id: NodeId) -> &Node<L> {
        &self.nodes[id]
    }

    pub fn nodes(&self) -> &[Node<L>] {
        &self.nodes
    }

    /// Where a node is first written.
    pub fn span(&self, id: NodeId) -> Span {
        self.spans[id]
    }

    /// The graph of `root`, and where each of its nodes is written.
    pub fn finish(&self, root: NodeId) -> (Graph<L>, Vec<Span>) {
        let (graph, kept) = Graph::rooted_at(&self.nodes, root);
        (graph, kept.into_iter().map(|id| self.spans[id]).collect())
    }

    pub fn add(&mut self, expr: Expr<L>, ty: Type, span: Span) -> Result<NodeId> {
        if ty == Type::Float && self.numbers == Numbers::Integers {
            return Err(error(span, "expected an integer, found a float"));
        }
        let key = match expr.clone() {
            Expr::Bool(value) => Key::Bool(value),
            Expr::Int(value) => Key::Int(value),
            Expr::Float(value) => Key::Float(value.to_bits()),
            Expr::Leaf(leaf) => Key::Leaf(leaf),
            Expr::Unary(op, a) => Key::Unary(op, a),
            Expr::Binary(op, a, b) => Key::Binary(op, a, b),
            Expr::Select(a, b, c) => Key::Select(a, b, c),
        };
        let id = *self.known.entry(key).or_insert(self.nodes.len());
        if id == limits::OPERATIONS {
            return Err(over_limit(span, "operations in one body", limits::OPERATIONS));
        }
        if id == self.nodes.len() {
            self.nodes.push(Node { expr, ty });
            self.spans.push(span);
        }
        Ok(id)
    }

    pub fn bool(&mut self, value: bool, span: Span) -> Result<NodeId> {
        self.add(Expr::Bool(value), Type::Bool, span)
    }

    pub fn int(&mut self, value: i64, span: Span) -> Result<NodeId> {
        match self.numbers {
            Numbers::Floats => self.float(value as f32, span),
            _ => self.add(Expr::Int(value), Type::Int { min: value, max: value }, span),
        }
    }

    pub fn float(&mut self, value: f32, span: Span) -> Result<NodeId> {
        self.add(Expr::Float(value), Type::Float, span)
    }

    /// A folded integer, unless it is one that the range check must get to refuse.
    fn foldable(&self, value: Option<i64>) -> Option<i64> {
        let fits = |value: &i64| (i64::from(i32::MIN)..=u32::MAX.into()).contains(value);
        value.filter(|value| self.numbers == Numbers::Integers || fits(value))
    }

    fn mismatch(&self, id: NodeId, wanted: &str, span: Span) -> Box<crate::Diagnostic> {
        let ty = self.nodes[id].ty;
        let mismatch = error(span, format!("expected {wanted}, found {}", describe(ty)));
        match ty {
            Type::Bool => mismatch.help("choose numbers with `if .. { 1 } else { 0 }`"),
            _ if wanted == describe(Type::Bool) => mismatch.help("compare it, as in `x != 0`"),
            _ if self.numbers == Numbers::Floats => mismatch.help("a kernel's body runs in `f32`"),
            _ if self.numbers == Numbers::Coordinates => mismatch.help(
                "an index is made of whole numbers, `index(..)`, sizes and tensors of integers; \
                 divide inside the brackets, where that is exact",
            ),
            _ => mismatch,
        }
    }

    pub fn require_bool(&self, id: NodeId, span: Span) -> Result<NodeId> {
        match self.nodes[id].ty {
            Type::Bool => Ok(id),
            _ => Err(self.mismatch(id, describe(Type::Bool), span)),
        }
    }

    pub fn require_int(&self, id: NodeId, span: Span) -> Result<NodeId> {
        match self.nodes[id].ty {
            Type::Int { .. } => Ok(id),
            _ => Err(self.mismatch(id, describe(ANY_INT), span)),
        }
    }

    pub fn require_number(&self, id: NodeId, span: Span) -> Result<NodeId> {
        match self.nodes[id].ty {
            Type::Bool => Err(self.mismatch(id, "a number", span)),
            _ => Ok(id),
        }
    }

    pub fn as_float(&mut self, id: NodeId, span: Span) -> Result<NodeId> {
        match self.nodes[self.require_number(id, span)?] {
            Node { ty: Type::Float, .. } => Ok(id),
            Node { expr: Expr::Int(value), .. } => self.float(value as f32, span),
            _ => self.add(Expr::Unary(Unary::ToFloat, id), Type::Float, span),
        }
    }

    /// Brings two values to one type: an integer that meets a float becomes one.
    fn unify(&mut self, [(a, at), (b, bt)]: [(NodeId, Span); 2]) -> Result<(NodeId, NodeId, Type)> {
        Ok(match (self.nodes[a].ty, self.nodes[b].ty) {
            (Type::Bool, Type::Bool) => (a, b, Type::Bool),
            (Type::Int { .. }, Type::Int { .. }) => (a, b, ANY_INT),
            _ => {
                self.require_number(a, at).and(self.require_number(b, bt))?;
                (self.as_float(a, at)?, self.as_float(b, bt)?, Type::Float)
            }
        })
    }

    pub fn unary(&mut self, op: Unary, (a, at): (NodeId, Span), span: Span) -> Result<NodeId> {
        if matches!(op, Unary::FromBits(_)) && self.numbers == Numbers::Coordinates {
            return Err(error(span, "only a format's value can use `from_bits`"));
        }
        let a = match op {
            Unary::Neg | Unary::Abs => self.require_number(a, at)?,
            Unary::Not if self.nodes[a].ty == Type::Bool => a,
            Unary::Not | Unary::Popcount | Unary::FromBits(_) => self.require_int(a, at)?,
            _ => self.as_float(a, at)?,
        };
        let ty = match (op, self.nodes[a].ty) {
            (Unary::FromBits(elem), _) if elem.is_float() => Type::Float,
            (_, Type::Int { .. }) => ANY_INT,
            (_, ty) => ty,
        };
        match (op, &self.nodes[a].expr) {
            (_, &Expr::Bool(value)) => return self.bool(!value, span),
            (Unary::Neg, &Expr::Float(value)) => return self.float(-value, span),
            (_, &Expr::Int(value)) => {
                if let Some(value) = self.foldable(op.on_int(value)) {
                    return self.int(value, span);
                }
            }
            _ => {}
        }
        self.add(Expr::Unary(op, a), ty, span)
    }

    pub fn binary(
        &mut self,
        op: Binary,
        operands: [(NodeId, Span); 2],
        span: Span,
    ) -> Result<NodeId> {
        use Binary::*;
        if op.wraps() && self.numbers != Numbers::Mixed {
            return Err(error(span, format!("only a format's value can use `{}`", op.symbol())));
        }
        let on_bools = operands.iter().all(|&(id, _)| self.nodes[id].ty == Type::Bool);
        for (id, at) in operands {
            match op {
                And | Or | Xor | Eq | Ne if on_bools => id,
                And | Or | Xor | Rem | Shl | Shr | WrappingAdd | WrappingMul => {
                    self.require_int(id, at)?
                }
                _ => self.require_number(id, at)?,
            };
        }
        let (a, b, ty) = self.unify(operands)?;
        if on_bools && matches!(op, Eq | Ne) {
            let differ = self.binary(Xor, operands, span)?;
            return if op == Ne {
                Ok(differ)
            } else {
                self.unary(Unary::Not, (differ, span), span)
            };
        }
        match self.fold(op, a, b) {
            Some(Expr::Bool(value)) => self.bool(value, span),
            Some(Expr::Int(value)) => self.int(value, span),
            Some(Expr::Float(value)) => self.float(value, span),
            _ => self.add(
                Expr::Binary(op, a, b),
                if op.is_comparison() { Type::Bool } else { ty },
                span,
            ),
        }
    }

    fn fold(&self, op: Binary, a: NodeId, b: NodeId) -> Option<Expr<L>> {
        match (&self.nodes[a].expr, &self.nodes[b].expr) {
            (&Expr::Bool(a), &Expr::Bool(b)) => {
                Some(Expr::Bool(op.on_ints(a.into(), b.into())? != 0))
            }
            (&Expr::Int(a), &Expr::Int(b)) => {
                op.compare(a, b).map(Expr::Bool).or(self.foldable(op.on_ints(a, b)).map(Expr::Int))
            }
            (&Expr::Float(a), &Expr::Float(b)) => op.compare(a, b).map(Expr::Bool).or_else(|| {
                let value = op.on_floats(a.into(), b.into())? as f32;
                value.is_finite().then_some(Expr::Float(value))
            }),
            _ => None,
        }
    }

    pub fn select(
        &mut self,
        condition: NodeId,
        arms: [(NodeId, Span); 2],
        span: Span,
    ) -> Result<NodeId> {
        let (a, b, ty) = self.unify(arms)?;
        match self.nodes[condition].expr {
            Expr::Bool(taken) => Ok(if taken { a } else { b }),
            _ if a == b => Ok(a),
            _ => self.add(Expr::Select(condition, a, b), ty, span),
        }
    }
}
