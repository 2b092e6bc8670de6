//! Programs and bundles, which kernels and formats come from.

use crate::format::Format;
use crate::kernel::{Kernel, Source};
use crate::{Warnings, error, value_error};
use gemmc_build::tuning::Tuning;
use gemmc_bundle::Archive;
use pyo3::prelude::*;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[pyclass(frozen, module = "gemmc._core")]
pub struct Program {
    program: Arc<gemmc_dsl::Program>,
    tuning: Arc<Tuning>,
}

#[pymethods]
impl Program {
    /// From the name and text of each file. The first may `use` the others.
    #[new]
    fn new(py: Python, files: Vec<(String, String)>) -> PyResult<Program> {
        let (name, text) = files.first().ok_or_else(|| value_error("a program needs a text"))?;
        let mut read = |path: &Path| {
            let text =
                files.iter().find(|(name, _)| Path::new(name) == path).map(|it| it.1.clone());
            text.ok_or_else(|| io::Error::other("this text is not in a folder"))
        };
        let program = py.detach(|| gemmc_dsl::Program::parse(name, text, &mut read));
        Ok(Program { program: program.map_err(error)?.into(), tuning: Arc::default() })
    }

    #[staticmethod]
    fn open(py: Python, path: PathBuf) -> PyResult<Program> {
        py.detach(|| {
            let program = gemmc_dsl::Program::open(&path).map_err(error)?.into();
            Ok(Program {
                program,
                tuning: Tuning::load(&Tuning::path_for(&path), &Warnings).into(),
            })
        })
    }

    fn files(&self) -> Vec<(&str, &str)> {
        self.program.sources().iter().map(|source| (&*source.name, &*source.text)).collect()
    }

    fn format_names(&self) -> Vec<&str> {
        self.program.format_names().collect()
    }

    fn kernel_names(&self) -> Vec<&str> {
        self.program.kernel_names().collect()
    }

    fn format(&self, spec: &str) -> PyResult<Format> {
        let format = self.program.format(spec).map_err(error)?;
        Ok(Format::new(self.program.source_of(&format.name), format))
    }

    fn kernel(&self, spec: &str) -> PyResult<Kernel> {
        let model = self.program.instance(spec).map_err(error)?.into();
        let (program, tuning) = (self.program.clone(), self.tuning.clone());
        Kernel::new(Source::Text { program, tuning, model })
    }
}

#[pyclass(frozen, module = "gemmc._core")]
pub struct Bundle(Arc<Archive>);

#[pymethods]
impl Bundle {
    #[new]
    fn new(py: Python, path: PathBuf) -> PyResult<Bundle> {
        Ok(Bundle(py.detach(|| Archive::read(path)).map_err(error)?.into()))
    }

    fn kernel_names(&self) -> Vec<&str> {
        self.0.entries().iter().map(|entry| &*entry.signature.name).collect()
    }

    fn kernel(&self, name: String) -> PyResult<Kernel> {
        Kernel::new(Source::Bundle { archive: self.0.clone(), name })
    }
}
