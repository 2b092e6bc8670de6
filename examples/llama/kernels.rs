//! The kernels of llama.gemm. A file chooses each weight's format, so the `gemmc` program builds
//! the instances that it needs, and the launches are untyped.

use crate::Result;
use gemmc::runtime::bundle::{Archive, Storage};
use gemmc::runtime::{Args, Operand};
use gemmc::{Device, Kernel, Stream, View};
use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

/// One launch. Every kernel calls a dimension by the same name, so one table has all the sizes.
pub struct Call<'m> {
    pub instance: String,
    pub sizes: BTreeMap<&'static str, u64>,
    /// The tensors among the parameters, in order.
    pub tensors: Vec<View<'m>>,
    /// Any scalar among them.
    pub eps: f32,
    pub result: View<'m>,
}

#[derive(Default)]
pub struct Kernels(BTreeMap<String, Kernel>);

/// `GEMMC_PROGRAM`, else the one in this checkout under `cargo run`, else the installed one.
fn compiler() -> Command {
    match (std::env::var_os("GEMMC_PROGRAM"), std::env::var_os("CARGO")) {
        (None, Some(cargo)) => {
            let mut command = Command::new(cargo);
            command.args(["run", "--release", "--package", "gemmc-cli", "--"]);
            command
        }
        (program, _) => Command::new(program.unwrap_or("gemmc".into())),
    }
}

impl Kernels {
    /// The program keeps a cache, so only a model's first run waits for this.
    pub fn build(device: &Device, calls: &[Call]) -> Result<Kernels> {
        let (names, folder) =
            (BTreeSet::from_iter(calls.iter().map(|it| &it.instance)), tempfile::tempdir()?);
        let source = folder.path().join("llama.gemm");
        std::fs::write(&source, include_str!("llama.gemm"))?;
        let mut build = compiler();
        build
            .arg("build")
            .arg(source)
            .args(["--target", device.arch(), "--out"])
            .arg(folder.path());
        build.args(names.iter().flat_map(|name| ["--kernel", name])).stdout(std::io::stderr());
        if !build.status().map_err(|error| format!("cannot run `gemmc`: {error}"))?.success() {
            return Err("the model's kernels could not be built".into());
        }
        let archive = Archive::read(folder.path().join("llama.bundle"))?;
        // A driver compiles what is loaded, so only the variants for these launches are.
        let load = |name: &String| {
            let dims = &archive.entry(name)?.signature.dims;
            let sizes = |call: &Call| {
                Vec::from_iter(dims.iter().map(|dim| (dim.as_str(), call.sizes[dim.as_str()])))
            };
            let all =
                BTreeSet::from_iter(calls.iter().filter(|it| it.instance == *name).map(sizes));
            let all = Vec::from_iter(all.iter().map(Vec::as_slice));
            Ok((name.clone(), Kernel::from_archive_for(device, &archive, name, &all)?))
        };
        Ok(Kernels(names.into_iter().map(load).collect::<Result<_>>()?))
    }

    fn bind(&self, call: &Call) -> (&Kernel, Vec<u64>) {
        let kernel = &self.0[&call.instance];
        (kernel, kernel.signature().dims.iter().map(|dim| call.sizes[dim.as_str()]).collect())
    }

    pub fn workspace_bytes(&self, call: &Call) -> gemmc::Result<u64> {
        let (kernel, dims) = self.bind(call);
        kernel.chooser().workspace_bound(&dims)
    }

    pub fn launch(&self, stream: &Stream, call: &Call, workspace: View) -> gemmc::Result<()> {
        let ((kernel, dims), mut tensors) = (self.bind(call), call.tensors.chunks(1));
        let params = kernel.signature().params.iter().filter_map(|param| match param.storage {
            _ if param.dims.is_empty() => Some(Operand::Scalar(call.eps)),
            Storage::Dense(_) => Some(Operand::Dense(tensors.next()?[0])),
            Storage::Packed { .. } => Some(Operand::Packed(tensors.next()?)),
        });
        let (params, workspace) = (&Vec::from_iter(params), Some(workspace));
        kernel.launch(stream, &Args { dims: &dims, params, result: call.result, workspace })
    }
}
