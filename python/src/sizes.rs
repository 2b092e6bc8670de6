//! The sizes of a kernel's dimensions, and the shapes that follow from them.

use crate::{error, value_error};
use gemmc_bundle::{Formula, Input, Operator, Origin, Signature};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

/// The dimensions that no parameter has. A caller gives their sizes after the arguments.
pub fn unnamed(signature: &Signature) -> impl Iterator<Item = u32> {
    let is_named = |dim: &u32| signature.params.iter().any(|param| param.dims.contains(dim));
    (0..signature.dims.len() as u32).filter(move |dim| !is_named(dim))
}

/// The size of each dimension, from the shape of each argument and the [`unnamed`] ones' sizes.
pub fn of_shapes<'a>(
    signature: &Signature,
    shapes: impl Iterator<Item = &'a [u64]>,
    rest: impl Iterator<Item = Bound<'a, PyAny>>,
) -> PyResult<Vec<u64>> {
    let mut sizes = signature.known_sizes();
    for (dim, given) in unnamed(signature).zip(rest) {
        let wrong = |_| value_error(format!("`{}` must be a size", signature.dim_name(dim)));
        sizes
            .set(dim, given.extract().map_err(wrong)?, Origin::Given("the call"))
            .map_err(value_error)?;
    }
    for (param, shape) in signature.params.iter().zip(shapes) {
        sizes.set_shape(&param.name, &param.dims, shape).map_err(value_error)?;
    }
    Ok(sizes.finish().map_err(value_error)?.to_vec())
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
