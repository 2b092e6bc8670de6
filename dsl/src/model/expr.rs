//! Expressions, as a graph without duplicate nodes. `let` and `fn` are already inlined.

use gemmc_element::Elem;
use std::ops::Index;

/// An index into [`Graph::nodes`].
pub type NodeId = usize;

/// An expression over leaves of type `L`. A node's operands come before it, and the root reaches
/// every node.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph<L> {
    pub nodes: Vec<Node<L>>,
    pub root: NodeId,
}

impl<L> Index<NodeId> for Graph<L> {
    type Output = Node<L>;

    fn index(&self, id: NodeId) -> &Node<L> {
        &self.nodes[id]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node<L> {
    pub expr: Expr<L>,
    pub ty: Type,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Bool,
    /// An exact integer. In a format the range fits `i32` or `u32`, and holds wherever the node's
    /// value is used: on a branch that is not taken it may be anything.
    Int {
        min: i64,
        max: i64,
    },
    /// An `f32`.
    Float,
}

/// Both operands of a binary node, and both arms of a select, are of one kind of [`Type`].
#[derive(Clone, Debug, PartialEq)]
pub enum Expr<L> {
    Bool(bool),
    Int(i64),
    Float(f32),
    Leaf(L),
    Unary(Unary, NodeId),
    Binary(Binary, NodeId, NodeId),
    /// Condition, then, else. What only the other arm needs has no effect on the result.
    Select(NodeId, NodeId, NodeId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Neg,
    /// Logical on a bool; `-x - 1` on an integer.
    Not,
    Abs,
    /// Set bits among the low 32.
    Popcount,
    /// Integer to the nearest `f32`.
    ToFloat,
    /// The value of this type that the operand's low bits encode.
    FromBits(Elem),
    Exp,
    Log,
    Tanh,
    Erf,
    Sqrt,
    Sin,
    Cos,
}

/// Operators with Rust's meaning. `And`, `Or` and `Xor` also take bools; `Rem`, the shifts and the
/// wrapping ones take only integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Shl,
    Shr,
    And,
    Or,
    Xor,
    Min,
    Max,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    /// The low 32 bits of the sum, as a `u32`.
    WrappingAdd,
    /// The low 32 bits of the product, as a `u32`.
    WrappingMul,
}

/// What a [`Graph`] reads.
pub trait Leaf: Clone {
    /// The nodes that index it.
    fn indices(&self) -> &[NodeId] {
        &[]
    }

    fn indices_mut(&mut self) -> &mut [NodeId] {
        &mut []
    }
}

impl Leaf for super::DimId {}

impl Leaf for super::EpilogueLeaf {}

impl Leaf for super::FormatLeaf {
    fn indices(&self) -> &[NodeId] {
        match self {
            Self::Field { indices, .. } | Self::Table { indices, .. } => indices,
            Self::Axis(_) | Self::Extent(_) => &[],
        }
    }

    fn indices_mut(&mut self) -> &mut [NodeId] {
        match self {
            Self::Field { indices, .. } | Self::Table { indices, .. } => indices,
            Self::Axis(_) | Self::Extent(_) => &mut [],
        }
    }
}

impl<L: Leaf> Expr<L> {
    /// The nodes that this one reads, a leaf's indices included.
    pub fn operands(&self) -> impl Iterator<Item = NodeId> {
        let (fixed, count, indices): (_, _, &[NodeId]) = match *self {
            Expr::Bool(_) | Expr::Int(_) | Expr::Float(_) => ([0; 3], 0, &[]),
            Expr::Leaf(ref leaf) => ([0; 3], 0, leaf.indices()),
            Expr::Unary(_, a) => ([a, 0, 0], 1, &[]),
            Expr::Binary(_, a, b) => ([a, b, 0], 2, &[]),
            Expr::Select(a, b, c) => ([a, b, c], 3, &[]),
        };
        fixed.into_iter().take(count).chain(indices.iter().copied())
    }

    /// The same operation on other nodes.
    pub fn with_operands(&self, mut new: impl FnMut(NodeId) -> NodeId) -> Expr<L> {
        let mut expr = self.clone();
        match &mut expr {
            Expr::Bool(_) | Expr::Int(_) | Expr::Float(_) => {}
            Expr::Leaf(leaf) => leaf.indices_mut().iter_mut().for_each(|id| *id = new(*id)),
            Expr::Unary(_, a) => *a = new(*a),
            Expr::Binary(_, a, b) => (*a, *b) = (new(*a), new(*b)),
            Expr::Select(a, b, c) => (*a, *b, *c) = (new(*a), new(*b), new(*c)),
        }
        expr
    }
}

impl<L: Leaf> Graph<L> {
    /// The graph of what `root` reads, and the old number of each of its nodes.
    pub fn rooted_at(nodes: &[Node<L>], root: NodeId) -> (Graph<L>, Vec<NodeId>) {
        let mut reached = vec![false; root + 1];
        reached[root] = true;
        for id in (0..=root).rev() {
            if reached[id] {
                nodes[id].expr.operands().for_each(|operand| reached[operand] = true);
            }
        }
        let kept: Vec<NodeId> = (0..=root).filter(|&id| reached[id]).collect();
        let renumber = |old| kept.partition_point(|&id| id < old);
        let node =
            |&id: &NodeId| Node { expr: nodes[id].expr.with_operands(renumber), ty: nodes[id].ty };
        (Graph { nodes: kept.iter().map(node).collect(), root: kept.len() - 1 }, kept)
    }
}

impl Unary {
    /// The exact result on an integer, for the operators that give one.
    pub fn on_int(self, a: i64) -> Option<i64> {
        match self {
            Unary::Neg => a.checked_neg(),
            Unary::Not => Some(!a),
            Unary::Abs => a.checked_abs(),
            Unary::Popcount => Some((a as u32).count_ones().into()),
            _ => None,
        }
    }
}

impl Binary {
    pub fn is_comparison(self) -> bool {
        self.compare(0, 0).is_some()
    }

    pub fn wraps(self) -> bool {
        matches!(self, Binary::WrappingAdd | Binary::WrappingMul)
    }

    /// The result of a comparison; `None` for other operators.
    #[inline]
    pub fn compare<T: PartialOrd>(self, a: T, b: T) -> Option<bool> {
        Some(match self {
            Binary::Eq => a == b,
            Binary::Ne => a != b,
            Binary::Lt => a < b,
            Binary::Le => a <= b,
            Binary::Gt => a > b,
            Binary::Ge => a >= b,
            _ => return None,
        })
    }

    /// The exact result on integers, with 0 and 1 for bools. `None` if there is none in an `i64`.
    #[inline]
    pub fn on_ints(self, a: i64, b: i64) -> Option<i64> {
        let shift = || u32::try_from(b).ok().filter(|&bits| bits < 63);
        match self {
            Binary::Add => a.checked_add(b),
            Binary::Sub => a.checked_sub(b),
            Binary::Mul => a.checked_mul(b),
            Binary::Div => a.checked_div(b),
            Binary::Rem => a.checked_rem(b),
            Binary::Shl => a.checked_mul(1 << shift()?),
            Binary::Shr => Some(a >> shift()?),
            Binary::And => Some(a & b),
            Binary::Or => Some(a | b),
            Binary::Xor => Some(a ^ b),
            Binary::Min => Some(a.min(b)),
            Binary::Max => Some(a.max(b)),
            Binary::WrappingAdd => Some((a as u32).wrapping_add(b as u32).into()),
            Binary::WrappingMul => Some((a as u32).wrapping_mul(b as u32).into()),
            _ => self.compare(a, b).map(i64::from),
        }
    }

    /// The result of arithmetic on floats. `min` and `max` ignore a NaN, as Rust's do.
    #[inline]
    pub fn on_floats(self, a: f64, b: f64) -> Option<f64> {
        Some(match self {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a * b,
            Binary::Div => a / b,
            Binary::Min => a.min(b),
            Binary::Max => a.max(b),
            _ => return None,
        })
    }

    /// How the language writes it.
    pub fn symbol(self) -> &'static str {
        const SYMBOLS: [&str; 20] = [
            "+",
            "-",
            "*",
            "/",
            "%",
            "<<",
            ">>",
            "&",
            "|",
            "^",
            "min",
            "max",
            "==",
            "!=",
            "<",
            "<=",
            ">",
            ">=",
            "wrapping_add",
            "wrapping_mul",
        ];
        SYMBOLS[self as usize]
    }
}
