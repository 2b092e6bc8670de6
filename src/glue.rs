//! What the macros' output calls. It is not part of the API.

use crate::storage::{Loan, Receipt};
use crate::{Compiled, Only, Packed, Readable, Repacked, Workspace};
use gemmc_runtime::bundle::{Archive, Param, Signature, Storage};
use gemmc_runtime::{Args, Device, Error, Kernel, Operand, Result, Stream, View};
use smallvec::SmallVec;
use std::marker::PhantomData;
use std::mem;
use std::sync::Arc;

/// One argument of a typed launch, with its type forgotten.
pub struct Bound<'a> {
    pub(crate) shape: &'a [u64],
    pub(crate) kind: Kind<'a>,
}

#[allow(clippy::large_enum_variant, reason = "a launch may not allocate")]
pub(crate) enum Kind<'a> {
    Dense(Loan<'a>),
    Packed {
        views: SmallVec<[View<'a>; 6]>,
        _receipts: SmallVec<[Receipt<'a>; 6]>,
        /// Where it is chosen at run time.
        format: Option<&'a str>,
        /// Its buffers hold nothing else, so a longer one is of another format or shape.
        is_whole: bool,
    },
    Repacked(&'a gemmc_runtime::Repacked),
    Scalar(f32),
}

impl Bound<'_> {
    pub fn scalar(value: f32) -> Self {
        Bound { shape: &[], kind: Kind::Scalar(value) }
    }

    fn format(&self) -> Option<&str> {
        if let Kind::Packed { format, .. } = self.kind { format } else { None }
    }

    fn operand(&self, param: &Param) -> Operand<'_> {
        match &self.kind {
            Kind::Packed { views, .. }
                if matches!(param.storage, Storage::Dense(_)) && views.len() == 1 =>
            {
                Operand::Dense(views[0])
            }
            Kind::Dense(loan) => Operand::Dense(loan.0),
            Kind::Packed { views, .. } => Operand::Packed(views),
            Kind::Repacked(repacked) => Operand::Repacked(repacked),
            Kind::Scalar(value) => Operand::Scalar(*value),
        }
    }
}

pub const fn compiled<K>(load: fn(&Device, &Only) -> Result<K>) -> Compiled<K> {
    Compiled(load)
}

/// What one type launches: instances that differ only in their formats, with each parameter's.
#[derive(Clone, Debug)]
pub struct Instances(Arc<[(Kernel, Vec<String>)]>);

fn format_of(param: &Param) -> String {
    match &param.storage {
        Storage::Dense(elem) => elem.to_string(),
        Storage::Packed { format, .. } => format.clone(),
    }
}

impl Instances {
    /// Each instance's name comes with a bundle that has it. `varying` are the parameters whose
    /// formats differ.
    pub fn load(
        device: &Device,
        all: &[(&str, &[u8])],
        varying: &[usize],
        only: &Only,
    ) -> Result<Instances> {
        let sizes = Vec::from_iter(only.sizes.iter().map(|named| widened(named)));
        let (sizes, mut loaded) = (Vec::from_iter(sizes.iter().map(Vec::as_slice)), Vec::new());
        let mut known = Vec::new();
        for (name, bundle) in all {
            let archive = Archive::from_bytes(bundle)?;
            let formats =
                Vec::from_iter(archive.entry(name)?.signature.params.iter().map(format_of));
            known.extend(varying.iter().map(|&param| formats[param].clone()));
            let is_wanted = |&param: &usize| {
                only.formats.is_empty() || only.formats.contains(&&*formats[param])
            };
            if varying.iter().all(is_wanted) {
                loaded.push((Kernel::from_archive_for(device, &archive, name, &sizes)?, formats));
            }
        }
        let unknown = only.formats.iter().find(|format| !known.iter().any(|it| it == *format));
        match unknown
            .filter(|_| !varying.is_empty())
            .or(only.formats.first().filter(|_| loaded.is_empty()))
        {
            Some(name) => Err(no_format(name, all.iter().map(|it| it.0))),
            None => Ok(Instances(loaded.into())),
        }
    }

    pub fn first(&self) -> &Kernel {
        &self.0[0].0
    }

    pub fn all(&self) -> impl Iterator<Item = &Kernel> {
        self.0.iter().map(|it| &it.0)
    }

    fn pick(&self, tensors: &[Bound]) -> Result<&Kernel> {
        let fits = |(tensor, own): (&Bound, &String)| tensor.format().is_none_or(|it| it == own);
        let found = self.0.iter().find(|(_, formats)| tensors.iter().zip(formats).all(fits));
        found.map(|it| &it.0).ok_or_else(|| {
            let given = Vec::from_iter(tensors.iter().filter_map(Bound::format)).join(", ");
            no_format(&given, self.all().map(|it| &*it.signature().name))
        })
    }

    pub fn workspace_bytes(&self, dims: &[(&str, usize)]) -> Result<u64> {
        let named = widened(dims);
        let bytes = |kernel: &Kernel| kernel.chooser().workspace_bound(&kernel.dims(&named)?);
        self.all().try_fold(0, |most, kernel| Ok(bytes(kernel)?.max(most)))
    }
}

fn widened<'n>(named: &[(&'n str, usize)]) -> Vec<(&'n str, u64)> {
    named.iter().map(|&(name, size)| (name, size as u64)).collect()
}

fn no_format<'n>(name: &str, instances: impl Iterator<Item = &'n str>) -> Error {
    let known = Vec::from_iter(instances).join(", ");
    Error::NotFound { what: "instance for the format", name: name.into(), known }
}

/// `tensors` are the parameters, and then the results.
pub fn launch(
    kernels: &Instances,
    stream: &Stream,
    tensors: &[Bound],
    room: &Workspace,
) -> Result<()> {
    let kernel = kernels.pick(tensors)?;
    let (params, written) = tensors.split_at(kernel.signature().params.len());
    // These are filled in place: moving them would be a good part of a launch's time.
    let mut dims = SmallVec::<[u64; 16]>::new();
    let mut operands = SmallVec::<[Operand; 16]>::new();
    let mut results = SmallVec::<[View; 8]>::new();
    let (signature, passed) = (kernel.signature(), kernel.signature().dims.len());
    dims.resize(passed + signature.digits.len(), UNKNOWN);
    find_dims(signature, tensors, &mut dims)?;
    require_digits(signature, &dims)?;
    require_lengths(signature, params, &dims)?;
    operands.extend(params.iter().zip(&signature.params).map(|(it, param)| it.operand(param)));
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

fn require_lengths(signature: &Signature, params: &[Bound], sizes: &[u64]) -> Result<()> {
    for (index, (tensor, param)) in params.iter().zip(&signature.params).enumerate() {
        let Kind::Packed { views, is_whole: true, .. } = &tensor.kind else { continue };
        for (buffer, found) in views.iter().map(View::bytes).enumerate() {
            if let Some(bytes) =
                signature.buffer_bytes(index, buffer, sizes).filter(|&it| it < found)
            {
                let (name, shape, format) = (&param.name, tensor.shape, format_of(param));
                let problem =
                    format!("`{name}` has {found} bytes, but {shape:?} of {format} take {bytes}");
                return Err(Error::Shape { kernel: signature.name.clone(), problem });
            }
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
    let Bound { shape, kind: Kind::Packed { views, _receipts, .. } } = tensor.bind(stream)? else {
        unreachable!("a packed tensor binds its buffers");
    };
    stream.synchronize()?;
    Ok(Repacked(kernel.repack(param, shape, &views)?, PhantomData))
}
