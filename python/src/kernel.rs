//! A kernel, which is compiled for each device when it is first called there.

use crate::array::{Array, BYTE, dtype};
use crate::call::Call;
use crate::device::Site;
use crate::format::{Format, bytearrays, fingerprint};
use crate::{Warnings, error, lock, runtime_error, sizes, wrong_type};
use gemmc_build::tuning::Tuning;
use gemmc_build::{Cache, Compiler};
use gemmc_bundle::{self as bundle, Archive, Input, Param, RepackedBytes, Signature, Storage};
use gemmc_dsl::model;
use gemmc_runtime::{self as runtime, Buffer, Device, Repacked};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyTuple};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

pub enum Source {
    Text { program: Arc<gemmc_dsl::Program>, tuning: Arc<Tuning>, model: Box<model::Kernel> },
    Bundle { archive: Arc<Archive>, name: String },
}

/// A layout's name and version.
pub type LayoutId = (String, u32);

#[pyclass(frozen, module = "gemmc._core")]
pub struct Kernel {
    source: Source,
    pub signature: Signature,
    /// Of each parameter's format. A bundle has only their names.
    fingerprints: Vec<Option<u64>>,
    loaded: Mutex<Vec<(Arc<Site>, runtime::Kernel)>>,
}

impl Kernel {
    pub fn new(source: Source) -> PyResult<Kernel> {
        let of_param = |param: &model::Param| match &param.storage {
            model::Storage::Packed { format, .. } => Some(fingerprint(format)),
            model::Storage::Dense(_) => None,
        };
        let (signature, fingerprints) = match &source {
            Source::Text { model, .. } => {
                (gemmc_codegen::signature(model), model.params.iter().map(of_param).collect())
            }
            Source::Bundle { archive, name } => {
                let signature = &archive.entry(name).map_err(error)?.signature;
                (signature.clone(), vec![None; signature.params.len()])
            }
        };
        Ok(Kernel { source, signature, fingerprints, loaded: Mutex::default() })
    }

    pub fn on(&self, site: &Arc<Site>) -> PyResult<runtime::Kernel> {
        let mut loaded = lock(&self.loaded);
        if let Some((_, kernel)) = loaded.iter().find(|(known, _)| Arc::ptr_eq(known, site)) {
            return Ok(kernel.clone());
        }
        let kernel = self.compile(&site.device)?;
        site.keep(&kernel);
        loaded.push((site.clone(), kernel.clone()));
        Ok(kernel)
    }

    fn for_host(&self) -> PyResult<runtime::Kernel> {
        self.on(&Site::get(None).map_err(error)?)
    }

    /// A driver may take a second for each variant, so one is loaded when it first serves. Two
    /// threads must not load the same one, since the loser's would be freed.
    pub fn load_variant(&self, kernel: &runtime::Kernel, name: &str) -> runtime::Result<()> {
        let _alone = lock(&self.loaded);
        kernel.load_variant(kernel.chooser().find(name)?)
    }

    fn compile(&self, device: &Device) -> PyResult<runtime::Kernel> {
        let (program, tuning, model) = match &self.source {
            Source::Text { program, tuning, model } => (program, tuning, &**model),
            Source::Bundle { archive, name } => {
                return runtime::Kernel::from_archive(device, archive, name).map_err(error);
            }
        };
        let arch = gemmc_build::architectures(&[device.arch()]).map_err(error)?[0];
        let (tuning, cache) = (Tuning::clone(tuning), Cache::of_user());
        let compiler = Compiler { tuning, cache, observer: &Warnings, ..Compiler::default() };
        let mut builds = compiler.plan(program, &[(model, arch)]).map_err(error)?;
        // The simulator runs a program's IR.
        if device.info().kind != "sim" {
            let programs = builds[0].programs_mut(|_| true).map(|program| (arch, program));
            compiler.emit(programs.collect()).map_err(error)?;
        }
        let compiled = bundle::Kernel { signature: self.signature.clone(), builds };
        runtime::Kernel::unloaded(device, compiled).map_err(error)
    }

    /// The shape, the layout if it is repacked, and the buffers, of a tensor in `param`'s format.
    pub fn packed(
        &self,
        param: usize,
        given: &Bound<PyAny>,
    ) -> PyResult<(Vec<u64>, Option<LayoutId>, Vec<Array>)> {
        let Param { name, storage, .. } = &self.signature.params[param];
        let Storage::Packed { format: wanted, .. } = storage else {
            return Err(PyTypeError::new_err(format!("`{name}` takes no format")));
        };
        let parts = match given.is_exact_instance_of::<PyTuple>() {
            true => Ok(given.clone()),
            false => given.call_method0(intern!(given.py(), "_parts")),
        };
        let Ok((format, shape, layout, buffers)) =
            parts.and_then(|it| it.extract::<(Bound<Format>, _, _, Bound<PyAny>)>())
        else {
            return Err(wrong_type(name, &format!("a Packed of {wanted}"), given));
        };
        let (found, fingerprint) = (&format.get().model.name, format.get().fingerprint);
        if self.fingerprints[param].map_or(wanted == found, |it| it == fingerprint) {
            let buffers = buffers.try_iter()?.map(|it| Array::of(name, &it?, &[BYTE]));
            return Ok((shape, layout, buffers.collect::<PyResult<_>>()?));
        }
        let found = if wanted == found { "another format of that name" } else { found };
        Err(PyTypeError::new_err(format!("`{name}` must be {wanted}, not {found}")))
    }
}

/// They are on the host.
fn read_all(buffers: Vec<Array>) -> PyResult<Vec<Vec<u8>>> {
    buffers.iter().map(|it| Ok(it.read()?.into())).collect()
}

#[pymethods]
impl Kernel {
    #[getter]
    fn name(&self) -> &str {
        &self.signature.name
    }

    /// It is the same in every process, and differs for a kernel that takes or gives anything else.
    #[getter]
    fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        format!("{:?}", self.signature).hash(&mut hasher);
        hasher.finish()
    }

    /// The name, type or format, dimensions, kind and `mut` of each, and then of each size to pass.
    fn params(&self) -> Vec<(&str, String, Vec<&str>, &str, bool)> {
        let params = self.signature.params.iter().map(|param| {
            let (ty, kind) = match &param.storage {
                Storage::Dense(elem) if param.dims.is_empty() => (dtype(*elem).into(), "scalar"),
                Storage::Dense(elem) => (dtype(*elem).into(), "dense"),
                Storage::Packed { format, repacked: false, .. } => (format.clone(), "packed"),
                Storage::Packed { format, .. } => (format.clone(), "repacked"),
            };
            (&*param.name, ty, self.signature.dim_names(&param.dims), kind, param.is_mut)
        });
        let size = |dim| (self.signature.dim_name(dim), "int".into(), Vec::new(), "size", false);
        params.chain(sizes::unnamed(&self.signature).map(size)).collect()
    }

    /// The name, type and dimensions of each.
    fn results(&self) -> Vec<(&str, String, Vec<&str>)> {
        let (results, names) = (self.signature.results.iter(), |it| self.signature.dim_names(it));
        results.map(|it| (&*it.name, dtype(it.elem).into(), names(&it.dims))).collect()
    }

    /// The shape of each result, given the size of each dimension by name.
    fn shapes<'py>(&self, given: &Bound<'py, PyAny>) -> PyResult<Vec<Vec<Bound<'py, PyAny>>>> {
        let size = |&dim: &u32| sizes::symbolic(&self.signature, &Input::Dim(dim).into(), given);
        self.signature.results.iter().map(|it| it.dims.iter().map(size).collect()).collect()
    }

    /// Launches it, and gives its result, a tuple of several, or `None`.
    ///
    /// If it `folds`, its dense arguments are contiguous, and those with the result's first
    /// dimension may have any number in its place. The result has those of the last.
    fn call(&self, args: &Bound<PyTuple>, folds: bool) -> PyResult<Py<PyAny>> {
        let (py, mut results) = (args.py(), Call::bind(self, args, folds)?.run(args.py())?);
        match results.len() {
            0 | 1 => Ok(results.pop().map_or(py.None(), |it| it.object)),
            _ => Ok(PyTuple::new(py, results.into_iter().map(|it| it.object))?.into_any().unbind()),
        }
    }

    /// The layout of a `repacked` parameter, and the names of its buffers.
    fn layout(&self, py: Python, param: u32) -> PyResult<(LayoutId, Vec<String>)> {
        let kernel = py.detach(|| self.for_host())?;
        let layout = kernel.build().layouts.iter().find(|it| it.param == param);
        let layout = layout.ok_or_else(|| error("the parameter has no layout"))?;
        let names = layout.buffers.iter().map(|it| it.name.clone()).collect();
        Ok(((layout.name.clone(), layout.version), names))
    }

    /// The buffers of that layout, from the declared ones.
    fn repack<'py>(
        &self,
        py: Python<'py>,
        param: usize,
        given: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyByteArray>>> {
        let name = &self.signature.params[param].name;
        let (shape, _, buffers) = self.packed(param, given)?;
        let declared = read_all(buffers)?;
        let repacked = py.detach(|| {
            let kernel = self.for_host()?;
            let convert = || {
                let uploaded = declared.iter().map(|bytes| kernel.device().upload(bytes));
                let uploaded = uploaded.collect::<runtime::Result<Vec<_>>>()?;
                let views = Vec::from_iter(uploaded.iter().map(Buffer::view));
                kernel.repack(name, &shape, &views)?.download()
            };
            convert().map_err(runtime_error)
        })?;
        Ok(bytearrays(py, repacked.buffers))
    }

    /// The declared buffers that [`Kernel::repack`] was given.
    fn unpack<'py>(
        &self,
        py: Python<'py>,
        param: usize,
        given: &Bound<'py, PyAny>,
    ) -> PyResult<Vec<Bound<'py, PyByteArray>>> {
        let name = &self.signature.params[param].name;
        let (shape, layout, buffers) = self.packed(param, given)?;
        let ((layout, version), buffers) = (layout.unwrap_or_default(), read_all(buffers)?);
        let bytes = RepackedBytes { layout, version, shape, buffers };
        let declared = py.detach(|| {
            let kernel = self.for_host()?;
            let convert = || {
                let declared = kernel.unpack(name, &Repacked::upload(kernel.device(), &bytes)?)?;
                declared.iter().map(Buffer::to_vec).collect::<runtime::Result<_>>()
            };
            convert().map_err(runtime_error)
        })?;
        Ok(bytearrays(py, declared))
    }
}
