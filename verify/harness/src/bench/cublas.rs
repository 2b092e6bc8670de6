//! cuBLASLt, loaded at run time and timed by the same method, with its own first choice of algorithm.

use super::method::Method;
use crate::data::Bytes;
use crate::roles::{Extents, Roles};
use crate::staged::Slot;
use crate::{Error, Result};
use gemmc_dsl::model::{Kernel, Precision, Storage};
use gemmc_element::Elem;
use gemmc_runtime::{self as runtime, Buffer, Device, Stream, cuda};
use libloading::Library;
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

const FILES: [&str; 4] =
    ["libcublasLt.so.13", "libcublasLt.so.12", "cublasLt64_13.dll", "cublasLt64_12.dll"];
const TOOLKIT_FOLDER: &str = "/usr/local/cuda/lib64/";
const WORKSPACE_BYTES: u64 = 32 << 20;

// From cublasLt.h, cublas_api.h and library_types.h.
const DESC_TRANSA: i32 = 3;
const DESC_TRANSB: i32 = 4;
const LAYOUT_BATCH_COUNT: i32 = 5;
const LAYOUT_STRIDED_BATCH_OFFSET: i32 = 6;
const PREF_MAX_WORKSPACE_BYTES: i32 = 1;
const COMPUTE_32F: i32 = 68;
const COMPUTE_32I: i32 = 72;
const COMPUTE_32F_FAST_TF32: i32 = 77;
const DATA_TYPES: [(Elem, i32); 8] = [
    (Elem::F32, 0),
    (Elem::TF32, 0),
    (Elem::F16, 2),
    (Elem::Int(8), 3),
    (Elem::Int(32), 10),
    (Elem::BF16, 14),
    (Elem::E4M3, 28),
    (Elem::E5M2, 29),
];

type Handle = *mut c_void;
type Address = *const c_void;
type Destroy = unsafe extern "C" fn(Handle) -> i32;
type SetAttribute = unsafe extern "C" fn(Handle, i32, Address, usize) -> i32;
#[rustfmt::skip]
type GetHeuristic = unsafe extern "C" fn(
    Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut Heuristic, *mut i32,
) -> i32;
#[rustfmt::skip]
type Matmul = unsafe extern "C" fn(
    Handle, Handle, Address, Address, Handle, Address, Handle, Address, Address, Handle, Address,
    Handle, *const Heuristic, Address, usize, Handle,
) -> i32;

/// `cublasLtMatmulHeuristicResult_t`, which starts with the algorithm.
type Heuristic = [u64; 12];

/// A product of two tensors of one type, with no epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Gemm {
    extents: Extents,
    sums_along_rows: [bool; 2],
    elem: Elem,
}

impl Gemm {
    /// The same product in the type that the kernel multiplies in, and whether that is the
    /// kernel's own work. It is not where weights are quantized, which `f16` ones stand in for.
    pub fn like(kernel: &Kernel, dims: &[u64]) -> Option<(Gemm, bool)> {
        let kernel = kernel.product()?;
        let (roles, [dot]) = (Roles::of(kernel), &kernel.dots[..]) else { return None };
        let storage = dot.operands.each_ref().map(|operand| &kernel.params[operand.param].storage);
        let own = match (storage, dot.precision) {
            ([Storage::Packed { .. }, _] | [_, Storage::Packed { .. }], _) => None,
            (_, Precision::Cast(elem) | Precision::Half(elem)) => Some(elem),
            (_, Precision::Single) => Some(Elem::F32),
            ([_, &Storage::Dense(elem)], Precision::Codes) => Some(elem),
        };
        let (extents, sums_along_rows) = (roles.extents(dims), roles.sums_along_rows);
        let gemm = Gemm { extents, sums_along_rows, elem: own.unwrap_or(Elem::F16) };
        roles.experts.is_none().then_some((gemm, own.is_some()))
    }

    /// The result's type, the type of its sums, and the compute type.
    fn types(&self) -> (Elem, Elem, i32) {
        match self.elem {
            Elem::TF32 => (Elem::F32, Elem::F32, COMPUTE_32F_FAST_TF32),
            Elem::Int(8) => (Elem::Int(32), Elem::Int(32), COMPUTE_32I),
            Elem::E4M3 | Elem::E5M2 => (Elem::BF16, Elem::F32, COMPUTE_32F),
            elem => (elem, Elem::F32, COMPUTE_32F),
        }
    }
}

/// One of the library's objects, destroyed when dropped.
struct Object(Handle, Destroy);

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: it was made by the matching function, of a library that is never unloaded.
        unsafe { self.1(self.0) };
    }
}

pub(super) struct Cublas {
    library: &'static Library,
    handle: Object,
    workspace: Buffer,
    times: HashMap<Gemm, f64>,
}

fn check(call: &'static str, status: i32) -> runtime::Result<()> {
    if status == 0 { Ok(()) } else { Err(runtime::Error::driver(call, format!("status {status}"))) }
}

/// # Safety
/// `F` is the function's type.
unsafe fn function<F: Copy>(library: &Library, name: &'static str) -> runtime::Result<F> {
    // SAFETY: the caller vouches for the type.
    let symbol = unsafe { library.get::<F>(name) };
    Ok(*symbol.map_err(|why| runtime::Error::driver(name, why))?)
}

/// Calls the function `cublasLt{kind}Create` with `args` after its first, which receives the object.
macro_rules! create {
    ($library:expr, $kind:literal $(, $arg:expr => $ty:ty)*) => {{
        let (name, mut handle) = (concat!("cublasLt", $kind, "Create"), null_mut());
        let create: unsafe extern "C" fn(*mut Handle $(, $ty)*) -> i32 = function($library, name)?;
        check(name, create(&mut handle $(, $arg)*))?;
        Object(handle, function($library, concat!("cublasLt", $kind, "Destroy"))?)
    }};
}

fn data_type(elem: Elem) -> runtime::Result<i32> {
    let known = DATA_TYPES.iter().find(|(known, _)| *known == elem);
    Ok(known.ok_or_else(|| runtime::Error::driver("cuBLASLt", format!("it has no type {elem}")))?.1)
}

impl Cublas {
    pub fn open(device: &Device) -> Result<Cublas> {
        let mut paths = ["", TOOLKIT_FOLDER]
            .into_iter()
            .flat_map(|folder| FILES.map(|file| format!("{folder}{file}")));
        // SAFETY: NVIDIA's library runs nothing at load that asks anything of its caller.
        let library = paths.find_map(|path| unsafe { Library::new(path) }.ok());
        let missing =
            || Error::Input(format!("{} is not on the library path (LD_LIBRARY_PATH)", FILES[0]));
        let library: &'static Library = Box::leak(Box::new(library.ok_or_else(missing)?));
        let handle = cuda::with_context(device, || -> runtime::Result<_> {
            // SAFETY: `cublasLtCreate` takes only the place for the handle.
            Ok(unsafe { create!(library, "") })
        })??;
        Ok(Cublas {
            library,
            handle,
            workspace: device.alloc(WORKSPACE_BYTES)?,
            times: HashMap::new(),
        })
    }

    /// Microseconds for one product.
    pub fn time(&mut self, method: &Method, gemm: Gemm) -> Result<f64> {
        if !self.times.contains_key(&gemm) {
            let time = cuda::with_context(self.workspace.device(), || self.measure(method, gemm))??;
            self.times.insert(gemm, time);
        }
        Ok(self.times[&gemm])
    }

    /// # Safety
    /// `name` sets attributes of objects of this kind, and this one has the type `T`.
    unsafe fn set<T>(
        &self,
        name: &'static str,
        object: &Object,
        attribute: i32,
        value: T,
    ) -> runtime::Result<()> {
        // SAFETY: all such functions have one signature, and read `size_of::<T>()` bytes.
        unsafe {
            let set: SetAttribute = function(self.library, name)?;
            check(name, set(object.0, attribute, from_ref(&value).cast(), size_of::<T>()))
        }
    }

    /// A batch of column-major matrices.
    fn layout(&self, elem: Elem, [rows, columns]: [u64; 2], batch: u64) -> runtime::Result<Object> {
        const SET: &str = "cublasLtMatrixLayoutSetAttribute";
        let ty = data_type(elem)?;
        // SAFETY: the arguments and attributes have the header's types.
        unsafe {
            let layout = create!(self.library, "MatrixLayout", ty => i32, rows => u64, columns => u64, rows => u64);
            self.set(SET, &layout, LAYOUT_BATCH_COUNT, batch as i32)?;
            self.set(SET, &layout, LAYOUT_STRIDED_BATCH_OFFSET, rows * columns)?;
            Ok(layout)
        }
    }

    /// The operation, the layouts of its operands and result, and the algorithm. cuBLAS is
    /// column-major, so it computes the transposed result, with the weights as its first operand.
    fn describe(&self, gemm: Gemm) -> runtime::Result<([Object; 4], Heuristic)> {
        const SET: &str = "cublasLtMatmulDescSetAttribute";
        let (Extents { batch, m, n, k }, [x_along_k, w_along_k]) =
            (gemm.extents, gemm.sums_along_rows);
        let (result, sums, compute) = gemm.types();
        let w = self.layout(gemm.elem, if w_along_k { [k, n] } else { [n, k] }, batch)?;
        let x = self.layout(gemm.elem, if x_along_k { [k, m] } else { [m, k] }, batch)?;
        let out = self.layout(result, [n, m], batch)?;
        let (mut heuristic, mut found) = (Heuristic::default(), 0);
        // SAFETY: the arguments and attributes have the header's types, and one result is asked for.
        unsafe {
            let operation =
                create!(self.library, "MatmulDesc", compute => i32, data_type(sums)? => i32);
            self.set(SET, &operation, DESC_TRANSA, i32::from(w_along_k))?;
            self.set(SET, &operation, DESC_TRANSB, i32::from(!x_along_k))?;
            let wishes = create!(self.library, "MatmulPreference");
            self.set(
                "cublasLtMatmulPreferenceSetAttribute",
                &wishes,
                PREF_MAX_WORKSPACE_BYTES,
                WORKSPACE_BYTES,
            )?;
            let name = "cublasLtMatmulAlgoGetHeuristic";
            let choose: GetHeuristic = function(self.library, name)?;
            check(
                name,
                choose(
                    self.handle.0,
                    operation.0,
                    w.0,
                    x.0,
                    out.0,
                    out.0,
                    wishes.0,
                    1,
                    &mut heuristic,
                    &mut found,
                ),
            )?;
            match found {
                0 => Err(runtime::Error::driver(name, "it has no algorithm for this product")),
                _ => Ok(([operation, w, x, out], heuristic)),
            }
        }
    }

    fn measure(&self, method: &Method, gemm: Gemm) -> Result<f64> {
        let (device, Extents { batch, m, n, k }) = (self.workspace.device(), gemm.extents);
        let ([operation, w_layout, x_layout, out_layout], algorithm) = self.describe(gemm)?;
        let (result, sums, _) = gemm.types();
        let x = Slot::upload(device, &Bytes::random(gemm.elem, batch * m * k))?;
        let w = Slot::upload(device, &Bytes::random(gemm.elem, batch * n * k))?;
        let copies = method.copies(w.bytes);
        let (w, out) =
            (w.replicated(copies)?, device.alloc(batch * m * n * u64::from(result.bytes()))?);
        let [one, zero] = [1.0, 0.0].map(|value| sums.encode(value));
        // SAFETY: this is the header's type.
        let matmul: Matmul = unsafe { function(self.library, "cublasLtMatmul")? };
        let address = |view: runtime::View| view.region().offset as Address;
        let launch = |stream: &Stream, turn| {
            let (w, x, out) = (address(w.view(turn)?), address(x.view(0)?), address(out.view()));
            let (workspace, stream) =
                (address(self.workspace.view()), cuda::raw_stream(stream)?.cast());
            // SAFETY: each buffer has its layout's size, and outlives the replays, which wait.
            check("cublasLtMatmul", unsafe {
                matmul(
                    self.handle.0,
                    operation.0,
                    from_ref(&one).cast(),
                    w,
                    w_layout.0,
                    x,
                    x_layout.0,
                    from_ref(&zero).cast(),
                    out,
                    out_layout.0,
                    out,
                    out_layout.0,
                    &algorithm,
                    workspace,
                    WORKSPACE_BYTES as usize,
                    stream,
                )
            })
        };
        // Its first launch loads code, which cannot be done in a recording.
        launch(&device.stream(), 0)?;
        device.stream().synchronize()?;
        Ok(method.time(device, copies, method.estimate(device, &launch)?, &launch)?)
    }
}
