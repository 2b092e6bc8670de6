//! The sizes of a kernel's dimensions, and the shapes that follow from them.

use crate::{error, value_error};
use gemmc_bundle::{Formula, Input, Operator, Param, Signature};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

/// The dimensions that no parameter has. A caller gives their sizes after the arguments.
pub fn unnamed(signature: &Signature) -> impl Iterator<Item = u32> {
    let is_named = |dim: &u32| signature.params.iter().any(|param| param.dims.contains(dim));
    (0..signature.dims.len() as u32).filter(move |dim| !is_named(dim))
}

pub fn names<'s>(signature: &'s Signature, dims: &[u32]) -> Vec<&'s str> {
    dims.iter().map(|&dim| signature.dim_name(dim)).collect()
}

/// The size of each dimension, from the shape of each argument and the [`unnamed`] ones' sizes.
pub fn of_shapes<'a>(
    signature: &Signature,
    shapes: impl Iterator<Item = &'a [u64]> + Clone,
    rest: &[Bound<PyAny>],
) -> PyResult<Vec<u64>> {
    let (mut sizes, args) = (vec![0; signature.dims.len()], signature.params.iter().zip(shapes));
    for (dim, given) in unnamed(signature).zip(rest) {
        let wrong = |_| value_error(format!("`{}` must be a size", signature.dim_name(dim)));
        sizes[dim as usize] = given.extract().map_err(wrong)?;
    }
    for (Param { name, dims, .. }, shape) in args.clone() {
        if shape.len() != dims.len() {
            let dims = names(signature, dims).join(", ");
            return Err(value_error(format!("`{name}` must be [{dims}], but is {shape:?}")));
        }
    }
    let all = args.flat_map(|(param, shape)| {
        param.dims.iter().zip(shape).map(move |(&dim, &size)| (&param.name, dim, size))
    });
    for (_, dim, size) in all.clone().filter(|it| (it.1 as usize) < signature.dims.len()) {
        sizes[dim as usize] = size;
    }
    let is_wrong = |&(_, dim, size): &(_, u32, u64)| signature.size_of(dim, &sizes) != size;
    let Some((name, dim, size)) = all.clone().find(is_wrong) else { return Ok(sizes) };
    let (dim_name, wanted) = (signature.dim_name(dim), signature.size_of(dim, &sizes));
    let why = match all.clone().find(|it| (it.1, it.2) == (dim, wanted)) {
        Some((other, ..)) => format!("{wanted} in `{other}`"),
        None => format!("must be {wanted}"),
    };
    Err(value_error(format!("{dim_name} is {size} in `{name}`, but {why}")))
}

/// [`Signature::size_of`] in Python's arithmetic, so that `sizes`, by name, may be torch's symbols.
pub fn symbolic<'py>(
    signature: &Signature,
    size: &Formula,
    sizes: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let of = |formula| symbolic(signature, formula, sizes);
    match size {
        Formula::Const(value) => value.into_bound_py_any(sizes.py()),
        Formula::Input(Input::Dim(dim)) => {
            match (*dim as usize).checked_sub(signature.dims.len()) {
                Some(digit) => of(&signature.digits[digit].size),
                None => sizes.get_item(signature.dim_name(*dim)),
            }
        }
        Formula::Apply(Operator::Mul, args) => of(&args[0])?.mul(of(&args[1])?),
        Formula::Apply(Operator::CeilDiv, args) => {
            let divisor = of(&args[1])?;
            of(&args[0])?.add(&divisor)?.sub(1)?.floor_div(divisor)
        }
        _ => Err(error(format!("cannot trace the shapes of `{}`", signature.name))),
    }
}
