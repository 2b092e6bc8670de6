//! Finds the formats whose codes and scales a block-scaled MMA takes as they are.

use super::analysis::{Analysis, Code};
use super::bits::{Bits, gather};
use super::evaluate::Decoder;
use crate::index::Point;
use crate::math::pack;
use gemmc_dsl::model::{Binary, Expr, NodeId, Unary};
use gemmc_element::Elem;
use gemmc_ir::Value;

/// A value that is a small float, times one byte's scale for each group, times what the whole matrix shares.
#[derive(Clone, Copy, PartialEq)]
pub struct Blocks {
    pub code: Elem,
    pub scale: Elem,
    pub group: u32,
}

impl Analysis {
    pub fn blocks(&self) -> Option<Blocks> {
        let Code::Float(code) = self.code else { return None };
        let scale = self.scale_type(self.block_factors()?.0)?;
        (!self.has_offset() && !self.has_sign()).then_some(Blocks {
            code,
            scale,
            group: self.group,
        })
    }

    /// The one factor of the scale that changes within a matrix, and the others.
    fn block_factors(&self) -> Option<(NodeId, Vec<NodeId>)> {
        let (mut pending, mut own, mut shared) = (vec![self.form.scale?], None, Vec::new());
        while let Some(id) = pending.pop() {
            match self.graph[id].expr {
                _ if (self.periods[id], self.row_period(id)) == (0, 0) => shared.push(id),
                Expr::Binary(Binary::Mul, x, y) => pending.extend([x, y]),
                _ if own.replace(id).is_some() => return None,
                _ => {}
            }
        }
        Some((own?, shared))
    }

    /// A node, past any choices between it and zero.
    fn unless_zero(&self, id: NodeId) -> NodeId {
        let is_zero = |arm: NodeId| self.graph[arm].expr == Expr::Float(0.0);
        match self.graph[id].expr {
            Expr::Select(_, zero, arm) | Expr::Select(_, arm, zero) if is_zero(zero) => {
                self.unless_zero(arm)
            }
            _ => id,
        }
    }

    /// The 8-bit type that holds every value of a node. `e8m0` has no zero.
    fn scale_type(&self, id: NodeId) -> Option<Elem> {
        let arm = self.unless_zero(id);
        Some(self.encoding(arm)).filter(|&it| it == Elem::E4M3 || it == Elem::E8M0 && arm == id)
    }
}

impl Decoder<'_> {
    /// The scales of up to four groups, a byte each. The format must have [`Analysis::blocks`].
    pub fn block_scales(&mut self, points: &[Point]) -> Value {
        let own = self.analysis.block_factors().map_or(0, |(own, _)| own);
        if let Expr::Select(..) = self.analysis.graph[own].expr {
            let scales = Vec::from_iter(points.iter().map(|point| self.float_at(point, own)));
            return pack(self.b, Elem::E4M3, &scales)[0];
        }
        let mut bytes = Vec::from_iter(points.iter().map(|point| self.stored_at(point, own, None)));
        bytes.resize(4, Bits::default());
        gather(self.b, &bytes, 0)
    }

    /// What [`Decoder::block_scales`] leaves out, as an `F32`.
    pub fn matrix_scale(&mut self, point: &Point) -> Option<Value> {
        let (b, (_, shared)) = (self.b, self.analysis.block_factors()?);
        shared.into_iter().map(|id| self.float_at(point, id)).reduce(|x, y| b.mul(x, y))
    }

    /// Whether a group's scale may have its sign set, which the MMA cannot take.
    pub fn has_signed_scales(&self) -> bool {
        let analysis = &self.analysis;
        let is_signed = |id: NodeId| match analysis.graph[id].expr {
            Expr::Unary(Unary::FromBits(_), bits)
                if analysis.range(bits).0 >= 0 && analysis.range(bits).1 < 128 =>
            {
                false
            }
            _ => analysis.encoding(id) == Elem::E4M3,
        };
        analysis.block_factors().is_some_and(|(own, _)| is_signed(analysis.unless_zero(own)))
    }
}
