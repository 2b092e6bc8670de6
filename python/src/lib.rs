//! `gemmc._core`. It is private to the package, whose Python vouches for every address it passes.

mod array;
mod call;
mod chain;
mod checkpoint;
mod device;
mod format;
mod kernel;
mod program;
mod sizes;
mod tensor;

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyUserWarning, PyValueError};
use pyo3::prelude::*;
use std::ffi::{CString, OsString};
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};

pyo3::create_exception!(gemmc, Error, PyRuntimeError, "A program, file or device is of no use.");

fn error(cause: impl Display) -> PyErr {
    Error::new_err(cause.to_string())
}

fn value_error(cause: impl Display) -> PyErr {
    PyValueError::new_err(cause.to_string())
}

fn wrong_type(name: &str, wanted: &str, given: &Bound<PyAny>) -> PyErr {
    let found = given.get_type().name();
    found.map_or_else(
        |it| it,
        |it| PyTypeError::new_err(format!("`{name}` must be {wanted}, not {it}")),
    )
}

/// A caller's mistakes are `ValueError`s.
fn runtime_error(cause: gemmc_runtime::Error) -> PyErr {
    use gemmc_runtime::Error::*;
    match cause {
        Count { .. } | Shape { .. } | Length { .. } | Alignment { .. } | Overlap { .. } => {
            value_error(cause)
        }
        _ => error(cause),
    }
}

/// Only a thread that is detached from Python may call it, since the holder may need to attach.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Hands the compiler's warnings to Python's.
struct Warnings;

impl gemmc_build::Observer for Warnings {
    fn warning(&self, message: &str) {
        let message = CString::new(message.replace('\0', " ")).unwrap_or_default();
        Python::attach(|py| {
            if let Err(raised) = PyErr::warn(py, &py.get_type::<PyUserWarning>(), &message, 2) {
                raised.write_unraisable(py, None);
            }
        });
    }
}

/// The `gemmc` program.
#[pyfunction]
fn run(py: Python, args: Vec<OsString>) -> bool {
    py.detach(|| gemmc_cli::run(args))
}

#[pymodule]
fn _core(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("Error", module.py().get_type::<Error>())?;
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<checkpoint::Checkpoint>()?;
    module.add_class::<format::Format>()?;
    module.add_class::<kernel::Kernel>()?;
    module.add_class::<program::Bundle>()?;
    module.add_class::<program::Program>()?;
    module.add_function(wrap_pyfunction!(device::get_device, module)?)?;
    module.add_function(wrap_pyfunction!(device::set_device, module)?)?;
    module.add_function(wrap_pyfunction!(tensor::use_torch, module)?)?;
    module.add_function(wrap_pyfunction!(run, module)?)
}
