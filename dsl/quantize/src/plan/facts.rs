//! What each node of a format's value depends on.

use crate::window::Matrix;
use gemmc_dsl::model::{Binary, Expr, FormatLeaf, NodeId};

/// The run along a side that a node does not depend on.
const EVERYWHERE: u64 = 1 << 31;

#[derive(Clone, Copy)]
pub struct Facts {
    pub reads_data: bool,
    /// About how many rows and columns share its value. It only ranks nodes from coarse to fine:
    /// which elements share a number is found from their addresses.
    run: [u64; 2],
    /// It is the same everywhere, or no less further down and further right.
    pub is_monotone: bool,
}

impl Facts {
    /// Of every node.
    pub fn of(matrix: &Matrix) -> Vec<Facts> {
        let mut all = Vec::new();
        while all.len() < matrix.nodes.len() {
            all.push(Facts::next(matrix, &all));
        }
        all
    }

    /// Of the node after those that `known` describes.
    pub fn next(matrix: &Matrix, known: &[Facts]) -> Facts {
        let (format, expr) = (matrix.format, &matrix.nodes[known.len()].expr);
        let operands = || expr.operands().map(|id| known[id]);
        let mut own = Facts {
            reads_data: matrix.read(known.len()).is_some() || operands().any(|it| it.reads_data),
            run: [0, 1].map(|side| operands().map(|it| it.run[side]).fold(EVERYWHERE, u64::min)),
            is_monotone: false,
        };
        let constant = |id: NodeId| known[id].is_constant().then(|| constant(matrix, id));
        match *expr {
            Expr::Leaf(FormatLeaf::Axis(axis)) => {
                own.run[format.root_of(axis)] = format.step_of(axis).min(EVERYWHERE);
                let mut above = std::iter::successors(format.axes[axis].digit, |digit| {
                    format.axes[digit.parent].digit
                });
                own.is_monotone = above.all(|digit| digit.modulus.is_none());
            }
            Expr::Binary(op @ (Binary::Div | Binary::Shr), a, b) if !own.reads_data => {
                if let Some(by) = constant(b).filter(|&by| by >= 1.0).map(|by| by as u64) {
                    let side = usize::from(own.varies_along(1));
                    let times = if op == Binary::Div { by } else { 1 << by.min(31) };
                    if own.varies_along(side) {
                        own.run[side] = own.run[side].saturating_mul(times).min(EVERYWHERE - 1);
                    }
                    own.is_monotone = known[a].is_monotone;
                }
            }
            Expr::Binary(Binary::Add, a, b) => {
                own.is_monotone = known[a].is_monotone && known[b].is_monotone;
            }
            Expr::Binary(Binary::Mul, a, b) => {
                let scales = |a: NodeId, b| known[a].is_monotone && constant(b) >= Some(0.0);
                own.is_monotone = scales(a, b) || scales(b, a);
            }
            _ => {}
        }
        own.is_monotone |= own.is_constant();
        own
    }

    pub fn varies_along(&self, side: usize) -> bool {
        self.run[side] < EVERYWHERE
    }

    pub fn is_constant(&self) -> bool {
        !self.reads_data && !self.varies_along(0) && !self.varies_along(1)
    }

    /// About how many elements share its value.
    pub fn area(&self) -> u64 {
        self.run[0] * self.run[1]
    }
}

/// The value of a node that depends on nothing but the shape.
pub fn constant(matrix: &Matrix, id: NodeId) -> f64 {
    matrix.copies([0, 0], 1).value(id).data[0]
}
