//! Reads a tensor of torch's through DLPack's C interface. Its attributes would take several times as long.

use crate::array::{Described, dtype};
use crate::{error, value_error};
use gemmc_element::Elem;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;
use pyo3::{ffi, intern};
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

/// `DLTensor`.
#[repr(C)]
struct Tensor {
    data: usize,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const u64,
    strides: *const i64,
    byte_offset: u64,
}

// `DLDeviceType`.
const CPU: i32 = 1;
const CUDA: i32 = 2;

type Read = unsafe extern "C" fn(*mut ffi::PyObject, *mut Tensor) -> c_int;

/// The start of `DLPackExchangeAPI`, as every version 1.x has it.
#[repr(C)]
struct Exchange {
    _version: [u32; 2],
    _others: [*const c_void; 4],
    read: Option<Read>,
}

pub struct Torch {
    class: Py<PyAny>,
    /// The module that allocates tensors and knows the current stream.
    pub library: Py<PyAny>,
    read: Read,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

/// From now on, instances of `class` are torch's tensors.
#[pyfunction]
pub fn use_torch(class: Bound<PyAny>, library: Py<PyAny>) -> PyResult<()> {
    let unusable = || error("gemmc needs torch 2.10 or later, with version 1 of DLPack");
    let capsule = class.getattr("__dlpack_c_exchange_api__").map_err(|_| unusable())?;
    let api = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?;
    // SAFETY: a capsule of this name holds a table that starts with its major version, and that
    // lasts as long as the process.
    let read =
        unsafe { (api.cast::<u32>().read() == 1).then(|| api.cast::<Exchange>().as_ref().read) };
    let (py, read) = (class.py(), read.flatten().ok_or_else(unusable)?);
    TORCH.get_or_init(py, || Torch { class: class.unbind(), library, read });
    Ok(())
}

impl Torch {
    /// `None` unless `object` is a tensor.
    pub fn of(object: &Bound<PyAny>) -> Option<&'static Torch> {
        let torch = TORCH.get(object.py())?;
        object.get_type().is_subclass(torch.class.bind(object.py())).ok()?.then_some(torch)
    }

    /// Describes a tensor that [`Torch::of`] took.
    pub fn describe(&self, name: &str, object: &Bound<PyAny>) -> PyResult<Described> {
        let py = object.py();
        if object.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            && self.library.call_method0(py, intern!(py, "is_grad_enabled"))?.is_truthy(py)?
        {
            return Err(value_error(format!(
                "`{name}` requires a gradient, which a kernel does not give: detach it, or call \
                 the kernel under `torch.no_grad()` or in a `torch.autograd.Function`"
            )));
        }
        if object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
            return Err(value_error(format!(
                "`{name}` is a negated view: pass its `resolve_neg()`"
            )));
        }
        let mut tensor = MaybeUninit::uninit();
        // SAFETY: the object is of the class that gave the function, which fills `tensor` if it gives 0.
        let tensor = match unsafe { (self.read)(object.as_ptr(), tensor.as_mut_ptr()) } {
            // SAFETY: as above.
            0 => unsafe { tensor.assume_init() },
            _ => return refuse(name, object, Some(PyErr::fetch(py))),
        };
        let card = match tensor.device_type {
            CPU => None,
            CUDA => Some(tensor.device_id as u16),
            _ => return refuse(name, object, None),
        };
        let (shape, strides) = match tensor.rank as usize {
            0 => (Vec::new(), Vec::new()),
            // SAFETY: each has that many numbers until Python runs again, and no size is negative.
            rank => unsafe {
                let shape = slice::from_raw_parts(tensor.shape, rank);
                (shape.into(), slice::from_raw_parts(tensor.strides, rank).into())
            },
        };
        let ty = match elem(&tensor) {
            Some(elem) => dtype(elem).into(),
            None => object.getattr("dtype")?.to_string().replace("torch.", ""),
        };
        let address = tensor.data + tensor.byte_offset as usize;
        Ok(Described(address, ty, shape, strides, card, true))
    }
}

/// By `DLDataTypeCode`.
fn elem(tensor: &Tensor) -> Option<Elem> {
    Some(match (tensor.code, tensor.bits, tensor.lanes) {
        (0, bits, 1) => Elem::Int(bits),
        (1, bits, 1) => Elem::UInt(bits),
        (2, 16, 1) => Elem::F16,
        (2, 32, 1) => Elem::F32,
        (4, 16, 1) => Elem::BF16,
        (10, 8, 1) => Elem::E4M3,
        (12, 8, 1) => Elem::E5M2,
        _ => return None,
    })
}

fn refuse<T>(name: &str, tensor: &Bound<PyAny>, cause: Option<PyErr>) -> PyResult<T> {
    let layout = tensor.getattr("layout")?.to_string();
    let device = tensor.getattr("device")?.to_string();
    Err(match cause {
        _ if layout != "torch.strided" => {
            PyTypeError::new_err(format!("`{name}` must be a dense tensor, not {layout}"))
        }
        Some(cause) if device == "cpu" || device.starts_with("cuda") => {
            // A backtrace follows its first line.
            let cause = cause.value(tensor.py()).to_string();
            value_error(format!("`{name}` cannot be read: {}", cause.lines().next().unwrap_or("")))
        }
        _ => value_error(format!("`{name}` is on {device}, not on the CPU or an NVIDIA card")),
    })
}
