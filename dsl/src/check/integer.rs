//! The exact integer behind a float, for a name that is used in brackets or a result of `i32`.

use super::builder::ANY_INT;
use super::tensor::KernelChecker;
use crate::diagnostic::Result;
use crate::limits;
use crate::model::{Binary, Expr, NodeId, Span, TensorOp, Unary};
use gemmc_element::Elem;

/// `id` as an integer, if it is made of integers by operations that mean the same on them.
pub fn of(body: &mut KernelChecker, id: NodeId, span: Span) -> Result<Option<NodeId>> {
    if let Some(&known) = body.scope.integers.get(&id) {
        return Ok(known);
    }
    let expr = body.graph.node(id).expr.clone();
    let operands = match (&expr, expr.tensor_op()) {
        _ if body.depth(id) > limits::EXPRESSION_DEPTH => return Ok(None),
        (&Expr::Unary(Unary::ToFloat, int), _) => return Ok(Some(int)),
        (&Expr::Float(value), _) if value.fract() == 0.0 && value.abs() <= 16777216.0 => {
            return body.graph.add(Expr::Int(value as i64), ANY_INT, span).map(Some);
        }
        (_, Some((TensorOp::Param(param), _))) => {
            let is_integer =
                body.scope.signature.params[param].elem().is_some_and(|it| !it.is_float());
            let leaf = is_integer.then(|| body.leaf(TensorOp::Integer(param), &[], ANY_INT, span));
            return leaf.transpose();
        }
        (_, Some((TensorOp::At(_), &[value, _]))) => vec![value],
        (&Expr::Unary(Unary::Neg | Unary::Abs, a), _) => vec![a],
        (
            &Expr::Binary(
                Binary::Add | Binary::Sub | Binary::Mul | Binary::Min | Binary::Max,
                a,
                b,
            ),
            _,
        )
        | (&Expr::Select(_, a, b), _) => vec![a, b],
        _ => return Ok(None),
    };
    let integers = operands.iter().map(|&operand| of(body, operand, span));
    let integers = integers.collect::<Result<Option<Vec<_>>>>()?;
    let converted = integers.map(|integers| {
        let new = |old| operands.iter().position(|&it| it == old).map_or(old, |at| integers[at]);
        body.graph.add(expr.with_operands(new), ANY_INT, span)
    });
    let converted = converted.transpose()?;
    body.scope.integers.insert(id, converted);
    Ok(converted)
}

/// The same where no arithmetic touches it, since outside brackets that is in `f32`.
pub fn copied(body: &mut KernelChecker, id: NodeId, span: Span) -> Result<Option<NodeId>> {
    let mut source = &body.graph.node(id).expr;
    while let Some((TensorOp::At(_), operands)) = source.tensor_op() {
        source = &body.graph.node(operands[0]).expr;
    }
    let params = &body.scope.signature.params;
    match (source, source.tensor_op()) {
        (_, Some((TensorOp::Param(param), _))) if params[param].elem() != Some(Elem::UInt(32)) => {
            of(body, id, span)
        }
        (Expr::Unary(Unary::ToFloat, _), _) => of(body, id, span),
        _ => Ok(None),
    }
}
