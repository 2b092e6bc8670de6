//! Bundles, kernels and launches.

use crate::boundary::*;
use crate::{NamedDevice, RawView, TensorInfo};
use gemmc_runtime::bundle::{self, Archive, Storage};
use gemmc_runtime::{Args, Error, Kernel, Operand, Repacked, Stream, View};
use smallvec::SmallVec;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

pub struct NamedBundle {
    archive: Archive,
    kernels: Vec<CString>,
}

pub struct NamedKernel {
    pub(crate) kernel: Kernel,
    pub(crate) dims: Vec<CString>,
    /// The parameters, and then the results.
    pub(crate) tensors: Vec<TensorInfo>,
}

destructors!(gemmc_bundle_free: NamedBundle, gemmc_kernel_free: NamedKernel, gemmc_repacked_free: Repacked);

fn named(archive: std::result::Result<Archive, bundle::Error>) -> Result<NamedBundle> {
    let archive = archive.map_err(Error::from)?;
    let kernels = c_strings(archive.entries().iter().map(|entry| &entry.signature.name));
    Ok(NamedBundle { archive, kernels })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gemmc_bundle_open(path: *const c_char, out: Out<NamedBundle>) -> Status {
    // SAFETY: the header asks for a string.
    create(out, || named(Archive::read(unsafe { text(path, "path")? })))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gemmc_bundle_from_memory(
    data: *const u8,
    bytes: usize,
    out: Out<NamedBundle>,
) -> Status {
    // SAFETY: the header asks for that many bytes.
    create(out, || named(Archive::from_bytes(unsafe { array(data, bytes, "data")? })))
}

#[unsafe(no_mangle)]
pub extern "C" fn gemmc_bundle_kernel_name(
    bundle: Option<&NamedBundle>,
    index: usize,
) -> *const c_char {
    or_null(bundle.and_then(|bundle| bundle.kernels.get(index)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gemmc_kernel_load(
    device: Option<&NamedDevice>,
    bundle: Option<&NamedBundle>,
    name: *const c_char,
    out: Out<NamedKernel>,
) -> Status {
    create(out, || {
        let (device, bundle) = (given(device, "device")?, given(bundle, "bundle")?);
        // SAFETY: the header asks for a string.
        let name = unsafe { text(name, "name")? };
        let kernel = Kernel::from_archive(&device.device, &bundle.archive, name)?;
        let dims = c_strings(&kernel.signature().dims);
        Ok(NamedKernel { tensors: TensorInfo::all(kernel.signature()), kernel, dims })
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gemmc_kernel_workspace_bytes(
    kernel: Option<&NamedKernel>,
    dims: *const u64,
    dim_count: usize,
    bytes: Option<&mut MaybeUninit<u64>>,
) -> Status {
    status(|| {
        // SAFETY: the header asks for that many sizes.
        let dims = unsafe { array(dims, dim_count, "dims")? };
        let bound = given(kernel, "kernel")?.kernel.chooser().workspace_bound(dims)?;
        given(bytes, "bytes")?.write(bound);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gemmc_repack(
    kernel: Option<&NamedKernel>,
    param: *const c_char,
    shape: *const u64,
    rank: usize,
    buffers: *const RawView,
    buffer_count: usize,
    out: Out<Repacked>,
) -> Status {
    // SAFETY: the header asks for a string, arrays of these lengths, and views of the device.
    create(out, || unsafe {
        let views = array(buffers, buffer_count, "buffers")?.iter().map(|view| view.view());
        let views = views.collect::<Result<Vec<_>>>()?;
        let (param, shape) = (text(param, "param")?, array(shape, rank, "shape")?);
        Ok(given(kernel, "kernel")?.kernel.repack(param, shape, &views)?)
    })
}

#[repr(C)]
pub struct RawOperand<'a> {
    views: *const RawView,
    view_count: usize,
    repacked: Option<&'a Repacked>,
    scalar: f32,
}

/// `views` are those of all the operands, in order.
fn operands<'a>(
    kernel: &Kernel,
    raw: &[RawOperand<'a>],
    mut views: &'a [View],
) -> SmallVec<[Operand<'a>; 16]> {
    let operand = |(index, raw): (usize, &RawOperand<'a>)| {
        let storage = kernel.signature().params.get(index).map(|param| &param.storage);
        let own = views.split_off(..raw.view_count).unwrap_or_default();
        match (raw.repacked, own, storage) {
            (Some(repacked), ..) => Operand::Repacked(repacked),
            (_, [], _) => Operand::Scalar(raw.scalar),
            (_, &[view], Some(Storage::Dense(_))) => Operand::Dense(view),
            _ => Operand::Packed(own),
        }
    };
    raw.iter().enumerate().map(operand).collect()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gemmc_launch(
    kernel: Option<&NamedKernel>,
    stream: Option<&Stream>,
    dims: *const u64,
    dim_count: usize,
    params: *const RawOperand,
    param_count: usize,
    result: RawView,
    workspace: RawView,
) -> Status {
    // SAFETY: the header asks the same of both.
    unsafe {
        gemmc_launch_results(
            kernel,
            stream,
            dims,
            dim_count,
            params,
            param_count,
            &result,
            1,
            workspace,
        )
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn gemmc_launch_results(
    kernel: Option<&NamedKernel>,
    stream: Option<&Stream>,
    dims: *const u64,
    dim_count: usize,
    params: *const RawOperand,
    param_count: usize,
    results: *const RawView,
    result_count: usize,
    workspace: RawView,
) -> Status {
    // SAFETY: the header asks for arrays of these lengths, and views of the device.
    status(|| unsafe {
        let (kernel, params) =
            (&given(kernel, "kernel")?.kernel, array(params, param_count, "params")?);
        let mut views = SmallVec::<[View; 32]>::new();
        for param in params {
            for view in array(param.views, param.view_count, "an operand's views")? {
                views.push(view.view()?);
            }
        }
        let (dims, params) = (array(dims, dim_count, "dims")?, &operands(kernel, params, &views));
        let results = array(results, result_count, "results")?.iter().map(|view| view.view());
        let result = results.collect::<Result<SmallVec<[View; 8]>>>()?;
        let args = Args { dims, params, result, workspace: Some(workspace.view()?) };
        Ok(kernel.launch(given(stream, "stream")?, &args)?)
    })
}
