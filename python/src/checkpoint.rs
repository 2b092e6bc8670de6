//! Reading GGUF and safetensors files.

use crate::array::dtype;
use crate::error;
use gemmc_checkpoint::{StoredKind, TensorFile, Value};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use std::path::PathBuf;

#[pyclass(frozen, module = "gemmc._core")]
pub struct Checkpoint(TensorFile);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(path: PathBuf) -> PyResult<Checkpoint> {
        let path = TensorFile::usual_in(&path).unwrap_or(path);
        Ok(Checkpoint(TensorFile::open(&path).map_err(error)?))
    }

    /// The number or the text under `key`, if there is one.
    fn metadata(&self, py: Python, key: &str) -> PyResult<Py<PyAny>> {
        let value = self.0.index.metadata.get(key);
        match (value.and_then(Value::integer), value.and_then(Value::float)) {
            (Some(integer), _) => integer.into_py_any(py),
            (_, Some(float)) => float.into_py_any(py),
            _ => value.and_then(Value::text).into_py_any(py),
        }
    }

    /// The name, the type or format, whether that is a format, and the shape of each tensor.
    fn tensors(&self) -> Vec<(&str, String, bool, &[u64])> {
        let tensors = self.0.index.in_order().into_iter().map(|(name, stored)| {
            let ty = match &stored.kind {
                StoredKind::Dense(elem) => dtype(*elem).into(),
                other => other.to_string(),
            };
            (name, ty, matches!(stored.kind, StoredKind::Blocks(_)), &stored.shape[..])
        });
        tensors.collect()
    }

    fn read<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyByteArray>> {
        let bytes = PyByteArray::new(py, self.0.tensor(name).map_err(error)?.1);
        self.0.release();
        Ok(bytes)
    }
}
