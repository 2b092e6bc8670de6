//! The numbers that a kernel is evaluated in: plain `f64`s here, and intervals in the tester.

use super::{binary, quantize, unary};
use crate::model::{
    Binary, Conversion, Kernel, NodeId, ParamId, Precision, Reduction, TensorOp, Unary,
};
use gemmc_element::Elem;

/// One side of a product.
#[derive(Clone, Copy)]
pub struct Operand {
    pub dot: NodeId,
    pub side: usize,
    /// The parameter and the row of it that this is, where it lies along the last dimension.
    pub stored: Option<(ParamId, u64)>,
}

pub trait Arithmetic {
    type Number: Copy;
    /// An operand's elements along the summed dimension, once converted.
    type Row;

    fn exact(&self, value: f64) -> Self::Number;
    /// The element of a format at a row-major position, which `value` decodes.
    fn decoded(&self, param: ParamId, position: u64, value: impl FnOnce() -> f64) -> Self::Number;
    /// The one value that a number can have, if it has no other.
    fn certain(number: Self::Number) -> Option<f64>;
    /// What comes of an index that is not certain.
    fn unknown(&self) -> Self::Number;
    fn unary(&self, op: Unary, a: Self::Number) -> Self::Number;
    fn binary(&self, op: Binary, a: Self::Number, b: Self::Number) -> Self::Number;
    fn select(&self, condition: Self::Number, a: Self::Number, b: Self::Number) -> Self::Number;
    fn round(&self, elem: Elem, a: Self::Number) -> Self::Number;
    /// Each term comes with its coordinate.
    fn reduce(&self, how: Reduction, terms: &[(u64, Self::Number)]) -> Self::Number;
    fn row(&self, operand: Operand, elements: impl Iterator<Item = Self::Number>) -> Self::Row;
    fn dot(&self, dot: NodeId, rows: [&Self::Row; 2]) -> Self::Number;
}

/// A kernel's arithmetic in `f64`, with only the roundings that it asks for.
pub struct Plain<'k>(pub &'k Kernel);

/// A reduction of plain numbers.
pub fn reduce(how: Reduction, terms: impl Iterator<Item = (u64, f64)> + Clone) -> f64 {
    let sum = terms.clone().fold(0.0, |sum, (_, term)| sum + term);
    let first_greatest = terms.clone().reduce(|best, next| {
        if next.1 > best.1 || next.1.is_nan() && !best.1.is_nan() { next } else { best }
    });
    match how {
        Reduction::Sum => sum,
        Reduction::Mean => sum / terms.count() as f64,
        Reduction::Max => first_greatest.map_or(f64::NEG_INFINITY, |(_, term)| term),
        Reduction::ArgMax => first_greatest.map_or(-1.0, |(coordinate, _)| coordinate as f64),
    }
}

impl Arithmetic for Plain<'_> {
    type Number = f64;
    type Row = Vec<f64>;

    fn exact(&self, value: f64) -> f64 {
        value
    }

    fn decoded(&self, _: ParamId, _: u64, value: impl FnOnce() -> f64) -> f64 {
        (value() as f32).into()
    }

    fn certain(number: f64) -> Option<f64> {
        Some(number)
    }

    fn unknown(&self) -> f64 {
        f64::NAN
    }

    fn unary(&self, op: Unary, a: f64) -> f64 {
        unary(op, a)
    }

    fn binary(&self, op: Binary, a: f64, b: f64) -> f64 {
        binary(op, a, b)
    }

    fn select(&self, condition: f64, a: f64, b: f64) -> f64 {
        if condition != 0.0 { a } else { b }
    }

    fn round(&self, elem: Elem, a: f64) -> f64 {
        elem.round(a)
    }

    fn reduce(&self, how: Reduction, terms: &[(u64, f64)]) -> f64 {
        reduce(how, terms.iter().copied())
    }

    fn row(
        &self,
        Operand { dot, side, .. }: Operand,
        elements: impl Iterator<Item = f64>,
    ) -> Vec<f64> {
        let mut row = Vec::from_iter(elements);
        if let Some((TensorOp::Dot { conversions, precision, .. }, _)) =
            self.0.nodes[dot].expr.tensor_op()
        {
            if let Some(Conversion::Quantize { elem, group, scale }) = conversions[side] {
                let run = group.map_or(row.len().max(1), |group| group as usize);
                row.chunks_mut(run).for_each(|run| quantize(run, elem, scale));
            }
            if let Precision::Cast(elem) = precision {
                row.iter_mut().for_each(|x| *x = elem.round(*x));
            }
        }
        row
    }

    fn dot(&self, _: NodeId, [a, b]: [&Vec<f64>; 2]) -> f64 {
        a.iter().zip(b).fold(0.0, |sum, (a, b)| sum + a * b)
    }
}
