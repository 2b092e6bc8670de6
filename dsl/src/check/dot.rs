//! Products: their operands, the dimension that they sum over, and their precision.

use super::body::{Spanned, Value};
use super::kernel::Signature;
use super::tensor::{KernelChecker, Place, Tensor};
use crate::diagnostic::{Result, error, listed};
use crate::model::{
    Conversion, DimId, Expr, FACTORS, NodeId, Param, Precision, Span, TensorOp, Type,
};
use gemmc_element::Elem;

const CASTS: [Elem; 3] = [Elem::TF32, Elem::F16, Elem::BF16];

pub fn cast(
    body: &mut KernelChecker,
    value: &Spanned<Place>,
    elem: Elem,
    span: Span,
) -> Result<Tensor> {
    if !CASTS.contains(&elem) {
        return Err(error(span, format!("cannot cast a tensor to `{elem}`")).help(format!(
            "casts are to {}; `quantize` gives `i8`, `e4m3` or `e2m1`",
            listed(CASTS)
        )));
    }
    converted(body, value, Conversion::Cast(elem))
}

/// A value that was cast already is rounded first.
fn converted(
    body: &mut KernelChecker,
    value: &Spanned<Place>,
    conversion: Conversion,
) -> Result<Tensor> {
    let mut tensor = body.tensor(value.clone())?;
    if tensor.conversion.is_some() {
        (tensor.node, tensor.param) = (body.read(value.clone())?, None);
    }
    let node = body.graph.as_float(tensor.node, value.1)?;
    Ok(Tensor { node, conversion: Some(conversion), ..tensor })
}

pub fn quantize(body: &mut KernelChecker, arguments: &[Spanned<Place>]) -> Result<Tensor> {
    let Value::Type(elem @ (Elem::Int(8) | Elem::E4M3 | Elem::E2M1)) = arguments[1].0 else {
        return Err(error(arguments[1].1, "`quantize` gives `i8`, `e4m3` or `e2m1`"));
    };
    let scale = match arguments.get(3) {
        None => Elem::F32,
        Some(&(Value::Type(scale @ (Elem::F32 | Elem::E8M0 | Elem::E4M3)), _)) => scale,
        Some(&(_, at)) => return Err(error(at, "a scale is `f32`, `e8m0` or `e4m3`")),
    };
    let (size, at) = (body.read(arguments[2].clone())?, arguments[2].1);
    let (group, whole_row) = match (&arguments[2].0, &body.graph.node(size).expr) {
        (&Value::Place(Place::Dim(dim)), _) => (None, Some((dim, at))),
        (_, &Expr::Float(size)) if size.fract() == 0.0 && (1.0..=16777216.0).contains(&size) => {
            (Some(size as u32), None)
        }
        _ => {
            return Err(error(
                at,
                "a group's size is a whole number from 1 to 16777216, or the summed dimension",
            ));
        }
    };
    Ok(Tensor {
        whole_row,
        ..converted(body, &arguments[0], Conversion::Quantize { elem, group, scale })?
    })
}

pub fn dot(body: &mut KernelChecker, arguments: &[Spanned<Place>], span: Span) -> Result<NodeId> {
    let tensors = [body.tensor(arguments[0].clone())?, body.tensor(arguments[1].clone())?];
    let summed = match arguments.get(2) {
        Some(named) => super::tensor::dimension(named)?,
        None => implied(body, &tensors, span)?,
    };
    let Signature { params, dims, .. } = body.scope.signature;
    let name = &dims.names[summed];
    for (tensor, &(_, span)) in tensors.iter().zip(arguments) {
        if dims.finest(summed) & !body.over(tensor.node) != 0 {
            return Err(error(span, format!("this lacks `{name}`, which is summed over")));
        }
        if let Some((dim, at)) = tensor.whole_row.filter(|&(dim, _)| dim != summed) {
            return Err(error(at, format!("groups run along `{name}`, not `{}`", dims.names[dim])));
        }
        if let Some(elem) = plain_elem(params, tensor).filter(|elem| !FACTORS.contains(elem)) {
            return Err(error(span, format!("`dot` cannot multiply `{elem}`"))
                .help(format!("it takes formats and {}", listed(FACTORS))));
        }
    }
    let conversions = tensors.each_ref().map(|tensor| tensor.conversion);
    let op = TensorOp::Dot { summed, conversions, precision: precision(params, &tensors, span)? };
    body.leaf(op, &tensors.map(|tensor| tensor.node), Type::Float, span)
}

/// The one dimension that both operands have, and nothing that is written has.
fn implied(body: &mut KernelChecker, [a, b]: &[Tensor; 2], span: Span) -> Result<DimId> {
    let Signature { params, results, dims } = body.scope.signature;
    let stored = params.iter().filter(|param| param.is_mut).map(|param| &param.dims);
    let written = stored.chain(results.iter().map(|result| &result.dims));
    let kept = written.fold(0, |set, own| set | dims.set_of(own));
    let shared = body.over(a.node) & body.over(b.node) & !kept;
    let found = match dims.cover(shared, &[])[..] {
        [summed] => return Ok(summed),
        [] => "there is no dimension to sum over".into(),
        _ => format!("cannot sum over all of {}", listed(dims.names_of(shared))),
    };
    Err(error(span, found).help(
        "`dot` sums over the one dimension that both operands have and no result has; \
         `dot(a, b, K)` names another",
    ))
}

/// The type of a dense operand that is not converted. An expression's is `f32`.
fn plain_elem(params: &[Param], tensor: &Tensor) -> Option<Elem> {
    let elem = tensor.param.map_or(Some(Elem::F32), |param| params[param].elem());
    elem.filter(|_| tensor.conversion.is_none())
}

fn precision(params: &[Param], tensors: &[Tensor; 2], span: Span) -> Result<Precision> {
    let cast = |tensor: &Tensor| match tensor.conversion {
        Some(Conversion::Cast(elem)) => Some(elem),
        _ => None,
    };
    let has = |elem| tensors.iter().any(|tensor| plain_elem(params, tensor) == Some(elem));
    Ok(match tensors.each_ref().map(cast) {
        [Some(a), Some(b)] if a != b => {
            return Err(error(
                span,
                format!("one operand is cast to `{a}` and the other to `{b}`"),
            )
            .help("one cast rounds both"));
        }
        [Some(elem), _] | [_, Some(elem)] => Precision::Cast(elem),
        _ if has(Elem::F32) || has(Elem::F16) && has(Elem::BF16) => Precision::Single,
        _ => [Elem::F16, Elem::BF16]
            .into_iter()
            .find(|&elem| has(elem))
            .map_or(Precision::Codes, Precision::Half),
    })
}
