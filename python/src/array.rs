//! An array of numpy's or a tensor of torch's, as an address and a layout.

use crate::tensor::Torch;
use crate::value_error;
use gemmc_element::Elem;
use gemmc_runtime::View;
use gemmc_runtime::backend::Region;
use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use std::borrow::Cow;
use std::{ptr, slice};

pub const BYTE: Elem = Elem::UInt(8);

/// What numpy, torch and `ml_dtypes` all call a type.
pub fn dtype(elem: Elem) -> Cow<'static, str> {
    Cow::Borrowed(match elem {
        Elem::F32 => "float32",
        Elem::F16 => "float16",
        Elem::BF16 => "bfloat16",
        Elem::E4M3 => "float8_e4m3fn",
        Elem::E5M2 => "float8_e5m2",
        Elem::E8M0 => "float8_e8m0fnu",
        BYTE => "uint8",
        Elem::UInt(bits) => return format!("uint{bits}").into(),
        Elem::Int(bits) => return format!("int{bits}").into(),
        other => return other.to_string().into(),
    })
}

/// Address, type, shape, strides in elements, CUDA card if any, and whether it may be written.
#[derive(FromPyObject)]
pub struct Described(pub usize, pub String, pub Vec<u64>, pub Vec<i64>, pub Option<u16>, pub bool);

/// A dense tensor whose rows are contiguous.
pub struct Array {
    /// It keeps the memory alive. Every `unsafe` here rests on that.
    pub object: Py<PyAny>,
    /// The module that handles such objects.
    pub library: Py<PyAny>,
    address: usize,
    pub elem: Elem,
    pub shape: Vec<u64>,
    /// In elements, for each dimension but the last. None means that it is contiguous.
    strides: Vec<u64>,
    pub card: Option<u16>,
    pub is_writable: bool,
}

impl Array {
    /// Whatever array `given` is, if it holds one of `elems`.
    pub fn of(name: &str, given: &Bound<PyAny>, elems: &[Elem]) -> PyResult<Array> {
        static ADOPT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = given.py();
        let (object, library): (Bound<PyAny>, _) = match Torch::of(given) {
            Some(torch) => (given.clone(), torch.library.clone_ref(py)),
            None => ADOPT.import(py, "gemmc._arrays", "adopt")?.call1((name, given))?.extract()?,
        };
        let Described(address, found, shape, given, card, is_writable) = match Torch::of(&object) {
            Some(torch) => torch.describe(name, &object)?,
            None => library.bind(py).call_method1("describe", (name, &object))?.extract()?,
        };
        let Some(&elem) = elems.iter().find(|&&elem| dtype(elem) == *found) else {
            let wanted = Vec::from_iter(elems.iter().map(|&elem| dtype(elem))).join(" or ");
            return Err(PyTypeError::new_err(format!("`{name}` must be {wanted}, not {found}")));
        };
        let is_empty = shape.contains(&0);
        let steps = shape.iter().zip(&given).map(|(&size, &stride)| {
            if size == 1 || is_empty { Some(0) } else { u64::try_from(stride).ok() }
        });
        let strides = steps.collect::<Option<Vec<_>>>();
        let is_row_strided = !is_empty && shape.last() > Some(&1) && given.last() != Some(&1);
        let Some(mut strides) = strides.filter(|_| !is_row_strided) else {
            return Err(value_error(format!(
                "`{name}` has the strides {given:?}; the last must be 1, and none negative"
            )));
        };
        if address == 0 && !is_empty {
            return Err(value_error(format!("`{name}` has no memory of its own")));
        }
        strides.pop();
        Ok(Array {
            object: object.unbind(),
            library,
            address,
            elem,
            shape,
            strides,
            card,
            is_writable,
        })
    }

    /// Like [`Array::of`], for work that the host does.
    pub fn on_host(name: &str, given: &Bound<PyAny>, elems: &[Elem]) -> PyResult<Array> {
        let array = Array::of(name, given, elems)?;
        match array.card {
            None => Ok(array),
            Some(_) => Err(value_error(format!("`{name}` must be in the host's memory"))),
        }
    }

    /// Contiguous memory that `library` has just `made`: an object and its address.
    pub fn fresh(
        library: &Bound<PyAny>,
        made: Bound<PyAny>,
        (elem, shape, card): (Elem, Vec<u64>, Option<u16>),
    ) -> PyResult<Array> {
        let ((object, address), library) = (made.extract()?, library.clone().unbind());
        let (strides, is_writable) = (Vec::new(), true);
        Ok(Array { object, library, address, elem, shape, strides, card, is_writable })
    }

    /// Makes one dimension of all before its last `kept`, and gives them. It must be contiguous.
    pub fn fold(&mut self, kept: usize) -> Option<Vec<u64>> {
        let outer = self.shape.len().checked_sub(kept)?;
        let rows = self.shape[..outer].iter().product();
        self.strides.clear();
        Some(self.shape.splice(..outer, [rows]).collect())
    }

    /// The bytes of its elements.
    pub fn bytes(&self) -> u64 {
        self.shape.iter().fold(self.elem.bytes().into(), |bytes, &size| bytes.saturating_mul(size))
    }

    fn row_bytes(&self) -> u64 {
        self.shape.last().unwrap_or(&1) * u64::from(self.elem.bytes())
    }

    /// Itself, on its card.
    pub fn view(&self) -> View<'_> {
        let reach =
            self.shape.iter().zip(&self.strides).map(|(size, it)| size.saturating_sub(1) * it);
        let bytes = match self.strides.is_empty() || self.bytes() == 0 {
            true => self.bytes(),
            false => reach.sum::<u64>() * u64::from(self.elem.bytes()) + self.row_bytes(),
        };
        // SAFETY: it is launched on the stream on which torch orders the reuse of its memory.
        unsafe { View::from_raw(Region { object: 0, offset: self.address as u64, bytes }) }
            .with_strides(&self.strides)
    }

    /// Where a row starts.
    fn row(&self, mut index: u64) -> *mut u8 {
        let mut offset = if self.strides.is_empty() { index * self.row_bytes() } else { 0 };
        for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
            offset += index % size * stride * u64::from(self.elem.bytes());
            index /= size;
        }
        ptr::with_exposed_provenance_mut(self.address + offset as usize)
    }

    /// The elements of an array on the host, in order.
    pub fn read(&self) -> PyResult<Cow<'_, [u8]>> {
        assert!(self.card.is_none());
        let (bytes, row_bytes) = (self.bytes() as usize, self.row_bytes() as usize);
        if bytes == 0 {
            return Ok(Cow::Borrowed(&[]));
        }
        // SAFETY: each row is `row_bytes` of the host's memory.
        let row = |index| unsafe { slice::from_raw_parts(self.row(index as u64), row_bytes) };
        if self.shape.len() < 2 {
            return Ok(Cow::Borrowed(row(0)));
        }
        let mut all = Vec::new();
        all.try_reserve_exact(bytes).map_err(|why| PyMemoryError::new_err(why.to_string()))?;
        (0..bytes / row_bytes).for_each(|index| all.extend_from_slice(row(index)));
        Ok(Cow::Owned(all))
    }

    /// Replaces the elements of an array on the host, and leaves what lies between its rows.
    pub fn write(&self, bytes: &[u8]) {
        assert!(self.card.is_none() && self.is_writable && bytes.len() as u64 == self.bytes());
        for (index, row) in (0..).zip(bytes.chunks(self.row_bytes().max(1) as usize)) {
            // SAFETY: each row is that many bytes of the host's memory, which may be written.
            unsafe { ptr::copy(row.as_ptr(), self.row(index), row.len()) }
        }
    }
}
