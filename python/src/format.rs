//! Quantizing to a format and decoding it, a matrix at a time.

use crate::array::{Array, BYTE};
use crate::value_error;
use gemmc_dsl::model;
use gemmc_element::Elem;
use gemmc_quantize::{Loss, Weights, dequantize_into, lengths, quantize_into};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

/// Equal for formats that store the same values in the same bits, whatever they are called.
pub fn fingerprint(format: &model::Format) -> u64 {
    let mut hasher = DefaultHasher::new();
    format!("{:?}", model::Format { name: String::new(), ..format.clone() }).hash(&mut hasher);
    hasher.finish()
}

/// The number of matrices in a tensor, and the shape of each.
fn matrices(shape: &[u64]) -> PyResult<(usize, [u64; 2])> {
    let wrong = || value_error(format!("a format holds matrices, but the shape is {shape:?}"));
    let (stack, &matrix) = shape.split_last_chunk().ok_or_else(wrong)?;
    Ok((stack.iter().fold(1, |count: usize, &size| count.saturating_mul(size as usize)), matrix))
}

pub fn bytearrays<'py>(py: Python<'py>, buffers: Vec<Vec<u8>>) -> Vec<Bound<'py, PyByteArray>> {
    buffers.into_iter().map(|bytes| PyByteArray::new(py, &bytes)).collect()
}

#[pyclass(frozen, module = "gemmc._core")]
pub struct Format {
    pub model: Arc<model::Format>,
    #[pyo3(get)]
    pub fingerprint: u64,
    /// The tokens that the user wrote of it, which later releases spell the same way.
    #[pyo3(get)]
    declaration: String,
}

impl Format {
    pub fn new(declaration: String, model: Arc<model::Format>) -> Format {
        Format { fingerprint: fingerprint(&model), declaration, model }
    }
}

#[pymethods]
impl Format {
    #[getter]
    fn name(&self) -> &str {
        &self.model.name
    }

    #[getter]
    fn buffers(&self) -> Vec<&str> {
        self.model.buffers.iter().map(|buffer| &*buffer.name).collect()
    }

    /// The bytes of each buffer.
    fn lengths(&self, shape: Vec<u64>) -> PyResult<Vec<usize>> {
        let (count, matrix) = matrices(&shape)?;
        let each = lengths(&self.model, matrix).map_err(value_error)?;
        Ok(each.into_iter().map(|bytes| bytes.saturating_mul(count)).collect())
    }

    /// The buffers, and the relative error.
    fn quantize<'py>(
        &self,
        py: Python<'py>,
        weights: &Bound<'py, PyAny>,
        importance: Option<Vec<f32>>,
    ) -> PyResult<(Vec<Bound<'py, PyByteArray>>, f64)> {
        let array = Array::on_host("weights", weights, &[Elem::F32, Elem::F16, Elem::BF16])?;
        let ((count, shape), mut loss) = (matrices(&array.shape)?, Loss::default());
        let (elem, importance) = (array.elem, importance.as_deref());
        let buffers = py.detach(|| {
            let (all, lengths) = (array.read()?, self.lengths(array.shape.clone())?);
            let mut buffers = Vec::from_iter(lengths.into_iter().map(|bytes| vec![0; bytes]));
            for index in 0..count {
                let part = |bytes: usize| bytes / count * index..bytes / count * (index + 1);
                let weights = Weights { shape, elem, bytes: &all[part(all.len())], importance };
                let own = buffers.iter_mut().map(|all| (part(all.len()), all));
                let mut own = Vec::from_iter(own.map(|(part, all)| &mut all[part]));
                loss += quantize_into(&self.model, &weights, &mut own, &|_| ())
                    .map_err(|why| value_error(format!("cannot quantize `weights`: {why}")))?;
            }
            PyResult::Ok(buffers)
        })?;
        Ok((bytearrays(py, buffers), loss.relative()))
    }

    /// Fills `values`, which has the tensor's shape.
    fn dequantize(
        &self,
        py: Python,
        buffers: Vec<Bound<PyAny>>,
        values: &Bound<PyAny>,
    ) -> PyResult<()> {
        let values = Array::on_host("values", values, &[Elem::F32])?;
        let buffers = buffers.iter().map(|buffer| Array::on_host("buffers", buffer, &[BYTE]));
        let buffers = buffers.collect::<PyResult<Vec<_>>>()?;
        let (count, shape) = matrices(&values.shape)?;
        py.detach(|| {
            let buffers = buffers.iter().map(|it| it.read()).collect::<PyResult<Vec<_>>>()?;
            let mut bytes = vec![0; values.bytes() as usize];
            for index in 0..count {
                let part = |bytes: usize| bytes / count * index..bytes / count * (index + 1);
                let own = Vec::from_iter(buffers.iter().map(|all| &all[part(all.len())]));
                let out = &mut bytes[part(values.bytes() as usize)];
                dequantize_into(&self.model, shape, &own, (Elem::F32, out), &|_| ())
                    .map_err(value_error)?;
            }
            values.write(&bytes);
            Ok(())
        })
    }
}
