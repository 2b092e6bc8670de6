//! Reads an expression of `N` and `K` as a [`Size`]. No such size falls as the matrix grows, and
//! none is 0 unless the matrix is empty, so a clamped index always has a number to read.

use crate::limits;
use crate::model::{Binary, Expr, Graph, NodeId, Size};

pub struct Length {
    pub size: Size,
    /// Each division that does not round up, as its two operands. It must leave no remainder.
    pub exact: Vec<(Size, u64)>,
}

/// A size plus a constant, which may be negative on the way, as in `(K + GROUP - 1) / GROUP`.
struct Sum(Size, i64);

struct Reader<'g, L, F> {
    graph: &'g Graph<L>,
    extent: F,
    exact: Vec<(Size, u64)>,
    terms: usize,
}

impl Length {
    /// `None` unless `node` is made of sums, products and divisions by constants. `extent` says
    /// which leaves are `N` and `K`.
    pub fn of<L>(
        graph: &Graph<L>,
        node: NodeId,
        extent: impl Fn(&L) -> Option<Size>,
    ) -> Option<Length> {
        let mut reader = Reader { graph, extent, exact: Vec::new(), terms: 0 };
        let size = reader.size(node)?;
        Some(Length { size, exact: reader.exact })
    }
}

impl<L, F: Fn(&L) -> Option<Size>> Reader<'_, L, F> {
    fn constant(&self, id: NodeId) -> Option<i64> {
        match self.graph[id].expr {
            Expr::Int(value) if value.unsigned_abs() <= limits::EXTENT => Some(value),
            _ => None,
        }
    }

    fn size(&mut self, id: NodeId) -> Option<Size> {
        let Sum(size, constant) = self.sum(id)?;
        Some(size.plus(Size::Const(constant.try_into().ok()?)))
            .filter(|size| *size != Size::Const(0))
    }

    fn sum(&mut self, id: NodeId) -> Option<Sum> {
        self.terms += 1;
        if self.terms > limits::LENGTH_TERMS {
            return None;
        }
        let (op, a, b) = match &self.graph[id].expr {
            Expr::Leaf(leaf) => return Some(Sum((self.extent)(leaf)?, 0)),
            &Expr::Binary(op, a, b) => (op, a, b),
            _ => return Some(Sum(Size::Const(0), self.constant(id)?)),
        };
        match (op, self.constant(a), self.constant(b)) {
            (Binary::Add, Some(more), _) => self.raised(b, more),
            (Binary::Add, _, Some(more)) => self.raised(a, more),
            (Binary::Sub, _, Some(less)) => self.raised(a, -less),
            (Binary::Add, ..) => {
                let (a, b) = (self.sum(a)?, self.sum(b)?);
                Some(Sum(a.0.plus(b.0), a.1 + b.1))
            }
            (Binary::Mul, ..) => Some(Sum(self.size(a)?.times(self.size(b)?), 0)),
            (Binary::Shl, _, Some(bits @ 0..31)) => {
                Some(Sum(self.size(a)?.times(Size::Const(1 << bits)), 0))
            }
            _ => self.quotient(id, 0),
        }
    }

    /// A quotient takes the constant in, since `K / 64 + 1` rounds up as `(K + 64) / 64` does.
    fn raised(&mut self, id: NodeId, more: i64) -> Option<Sum> {
        match self.graph[id].expr {
            Expr::Binary(Binary::Div | Binary::Shr, ..) if more > 0 => self.quotient(id, more),
            _ => self.sum(id).map(|Sum(size, constant)| Sum(size, constant + more)),
        }
    }

    fn quotient(&mut self, id: NodeId, more: i64) -> Option<Sum> {
        let Expr::Binary(op, a, b) = self.graph[id].expr else { return None };
        let divisor = match (op, self.constant(b)?) {
            (Binary::Div, divisor @ 1..) => divisor,
            (Binary::Shr, bits @ 0..31) => 1 << bits,
            _ => return None,
        };
        let Sum(size, constant) = self.sum(a)?;
        let constant = u64::try_from(constant + more * divisor).ok()?;
        let divisor = divisor as u64;
        let rounded_up = constant.checked_sub(divisor - 1);
        let dividend = size.plus(Size::Const(rounded_up.unwrap_or(constant)));
        if rounded_up.is_none() {
            self.exact.push((dividend.clone(), divisor));
        }
        Some(Sum(dividend.ceil_div(divisor), 0))
    }
}
