//! What the macros' output calls. It is not part of the API.

use crate::storage::{Loan, Receipt};
use crate::{Compiled, Packed, Readable, Repacked, Workspace};
use gemmc_runtime::bundle::{Archive, Signature};
use gemmc_runtime::{Args, Device, Error, Kernel, Operand, Result, Stream, View};
use smallvec::SmallVec;
use std::marker::PhantomData;
use std::mem;

/// One argument of a typed launch, with its type forgotten.
pub struct Bound<'a> {
    pub(crate) shape: &'a [u64],
    pub(crate) kind: Kind<'a>,
}

#[allow(clippy::large_enum_variant, reason = "a launch may not allocate")]
pub(crate) enum Kind<'a> {
    Dense(Loan<'a>),
    Packed { views: SmallVec<[View<'a>; 6]>, _receipts: SmallVec<[Receipt<'a>; 6]> },
    Repacked(&'a gemmc_runtime::Repacked),
    Scalar(f32),
}

impl Bound<'_> {
    pub fn scalar(value: f32) -> Self {
        Bound { shape: &[], kind: Kind::Scalar(value) }
    }

    fn operand(&self) -> Operand<'_> {
        match &self.kind {
            Kind::Dense(loan) => Operand::Dense(loan.0),
            Kind::Packed { views, .. } => Operand::Packed(views),
            Kind::Repacked(repacked) => Operand::Repacked(repacked),
            Kind::Scalar(value) => Operand::Scalar(*value),
        }
    }
}

pub const fn compiled<K>(load: fn(&Device) -> Result<K>) -> Compiled<K> {
    Compiled(load)
}

pub fn load(device: &Device, bundle: &[u8], name: &str) -> Result<Kernel> {
    Kernel::from_archive(device, &Archive::from_bytes(bundle)?, name)
}

pub fn workspace_bytes(kernel: &Kernel, dims: &[(&str, usize)]) -> Result<u64> {
    let named: Vec<_> = dims.iter().map(|&(name, size)| (name, size as u64)).collect();
    kernel.chooser().workspace_bound(&kernel.dims(&named)?)
}

/// `tensors` are the parameters, and then the results.
pub fn launch(kernel: &Kernel, stream: &Stream, tensors: &[Bound], room: &Workspace) -> Result<()> {
    let (params, written) = tensors.split_at(kernel.signature().params.len());
    // These are filled in place: moving them would be a good part of a launch's time.
    let mut dims = SmallVec::<[u64; 16]>::new();
    let mut operands = SmallVec::<[Operand; 16]>::new();
    let mut results = SmallVec::<[View; 8]>::new();
    let (signature, passed) = (kernel.signature(), kernel.signature().dims.len());
    dims.resize(passed + signature.digits.len(), UNKNOWN);
    find_dims(signature, tensors, &mut dims)?;
    require_digits(signature, &dims)?;
    operands.extend(params.iter().map(Bound::operand));
    results.extend(written.iter().map(|tensor| match tensor.kind {
        Kind::Dense(Loan(view, _)) => view,
        _ => unreachable!("a generated launch ends with dense results"),
    }));
    let (dims, params, result) = (&dims[..passed], &operands[..], &results[..]);
    kernel.launch(stream, &Args { dims, params, result, workspace: Some(room.view()) })
}

const UNKNOWN: u64 = u64::MAX;

/// Finds the size of each dimension, on which all tensors must agree.
fn find_dims(signature: &Signature, tensors: &[Bound], sizes: &mut [u64]) -> Result<()> {
    let params = signature.params.iter().map(|param| (param.name.as_str(), &param.dims));
    let named = params.chain(signature.results.iter().map(|it| (it.name.as_str(), &it.dims)));
    for ((name, dims), tensor) in named.clone().zip(tensors) {
        for (dim, &size) in dims.iter().zip(tensor.shape) {
            let known = mem::replace(&mut sizes[*dim as usize], size.min(UNKNOWN - 1));
            if known != size && known != UNKNOWN {
                let first =
                    named.clone().find(|(_, dims)| dims.contains(dim)).map_or(name, |it| it.0);
                let dim = signature.dim_name(*dim);
                let problem =
                    format!("`{first}` has {dim} = {known}, but `{name}` has {dim} = {size}");
                return Err(Error::Shape { kernel: signature.name.clone(), problem });
            }
        }
    }
    Ok(())
}

/// `sizes` has those that the tensors give the dimensions, and then the digits.
fn require_digits(signature: &Signature, sizes: &[u64]) -> Result<()> {
    let (passed, digits) = sizes.split_at(signature.dims.len());
    for (dim, &found) in (passed.len() as u32..).zip(digits).filter(|it| *it.1 != UNKNOWN) {
        let (name, size) = (signature.dim_name(dim), signature.size_of(dim, passed));
        if size != found {
            let problem =
                format!("its split gives {name} = {size}, but a tensor has {name} = {found}");
            return Err(Error::Shape { kernel: signature.name.clone(), problem });
        }
    }
    Ok(())
}

pub fn repack<F, const RANK: usize>(
    kernel: &Kernel,
    stream: &Stream,
    param: &str,
    tensor: &Packed<F, RANK, impl Readable<u8>>,
) -> Result<Repacked<F, RANK>> {
    let Bound { shape, kind: Kind::Packed { views, _receipts } } = tensor.bind(stream)? else {
        unreachable!("a packed tensor binds its buffers");
    };
    stream.synchronize()?;
    Ok(Repacked(kernel.repack(param, shape, &views)?, PhantomData))
}
