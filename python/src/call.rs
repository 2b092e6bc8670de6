//! One call: its arguments are checked, give the sizes and the device, and are launched.

use crate::array::{Array, BYTE, dtype};
use crate::chain::Chain;
use crate::device::{Lane, Site};
use crate::kernel::{Kernel, LayoutId};
use crate::{lock, runtime_error, sizes, value_error, wrong_type};
use gemmc_bundle::{COUNTER_BYTES, Param, Storage, Tensor};
use gemmc_runtime::{self as runtime, Args, Buffer, Operand, View, cuda};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyTuple;
use std::iter::repeat_n;

enum Argument {
    Scalar(f32),
    Dense(Array),
    Packed { shape: Vec<u64>, layout: Option<LayoutId>, buffers: Vec<Array> },
}

impl Argument {
    fn new(kernel: &Kernel, index: usize, given: &Bound<PyAny>) -> PyResult<Argument> {
        let Param { name, storage, dims, is_mut, .. } = &kernel.signature.params[index];
        match storage {
            Storage::Dense(_) if dims.is_empty() => given
                .extract()
                .map(Argument::Scalar)
                .map_err(|_| wrong_type(name, "a number", given)),
            Storage::Dense(elem) => {
                let array = Array::of(name, given, &[*elem])?;
                match *is_mut && !array.is_writable {
                    true => Err(value_error(format!("`{name}` is `mut`, but cannot be written"))),
                    false => Ok(Argument::Dense(array)),
                }
            }
            Storage::Packed { .. } => {
                let (shape, layout, buffers) = kernel.packed(index, given)?;
                Ok(Argument::Packed { shape, layout, buffers })
            }
        }
    }

    fn shape(&self) -> &[u64] {
        match self {
            Argument::Scalar(_) => &[],
            Argument::Dense(Array { shape, .. }) | Argument::Packed { shape, .. } => shape,
        }
    }

    fn arrays(&self) -> &[Array] {
        match self {
            Argument::Scalar(_) => &[],
            Argument::Dense(array) => std::slice::from_ref(array),
            Argument::Packed { buffers, .. } => buffers,
        }
    }
}

pub struct Call<'k> {
    kernel: &'k Kernel,
    args: Vec<Argument>,
    dims: Vec<u64>,
    card: Option<u16>,
    /// What a result has in place of its first dimension.
    rows: Option<Vec<u64>>,
}

impl<'k> Call<'k> {
    /// `given` has an argument for each of [`Kernel::params`].
    pub fn bind(kernel: &'k Kernel, given: &Bound<PyTuple>, folds: bool) -> PyResult<Call<'k>> {
        let (signature, mut given) = (&kernel.signature, given.iter());
        let (mut args, mut rows) = (Vec::new(), None);
        for ((index, param), given) in signature.params.iter().enumerate().zip(&mut given) {
            let mut arg = Argument::new(kernel, index, &given)?;
            if let (true, Argument::Dense(array)) = (folds, &mut arg)
                && param.dims[0] == signature.results[0].dims[0]
            {
                rows = array.fold(param.dims.len() - 1);
            }
            args.push(arg);
        }
        let dims = sizes::of_shapes(signature, args.iter().map(Argument::shape), given)?;
        Ok(Call { dims, card: card(kernel, &args)?, kernel, args, rows })
    }

    /// Gives the results, which are numpy's unless an argument is another library's.
    pub fn run(&self, py: Python) -> PyResult<Vec<Array>> {
        static NUMPY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let numpy = NUMPY.import(py, "gemmc", "_numpy")?;
        let mut libraries =
            self.args.iter().flat_map(Argument::arrays).map(|it| it.library.bind(py));
        let (library, mut results) =
            (libraries.find(|it| !it.is(numpy)).unwrap_or(numpy), Vec::new());
        for (index, result) in (0..).zip(&self.kernel.signature.results) {
            let shape = self.kernel.signature.shape_of(Tensor::Result(index), &self.dims);
            let unfolded = self.rows.as_ref().map(|rows| [rows, &shape[1..]].concat());
            let sizes = PyTuple::new(py, unfolded.as_ref().unwrap_or(&shape))?;
            let made = library
                .call_method1(intern!(py, "empty"), (sizes, dtype(result.elem), self.card))?;
            results.push(Array::fresh(library, made, (result.elem, shape, self.card))?);
        }
        let stream = match self.card {
            Some(card) => {
                library.call_method1(intern!(py, "current_stream"), (card,))?.extract()?
            }
            None => 0,
        };
        let library = library.as_unbound();
        py.detach(|| {
            let site = Site::get(self.card).map_err(runtime_error)?;
            let (loaded, lane) =
                (self.kernel.on(&site)?, site.lane(stream).map_err(runtime_error)?);
            self.check_layouts(&loaded)?;
            let arrays = self.args.iter().flat_map(Argument::arrays).chain(&results);
            match self.card {
                Some(_) => {
                    let views = Vec::from_iter(arrays.map(Array::view));
                    let is_captured = cuda::is_capturing(&lane.stream).map_err(runtime_error)?;
                    self.launch(&loaded, &lane, &views, is_captured.then_some(library))
                }
                None => self.launch_on_copies(&loaded, &lane, &results),
            }
        })?;
        let params = self.kernel.signature.params.iter().zip(&self.args);
        for array in params.filter(|(param, _)| param.is_mut).flat_map(|(_, arg)| arg.arrays()) {
            array.library.call_method1(py, intern!(py, "was_written"), (&array.object,))?;
        }
        Ok(results)
    }

    fn check_layouts(&self, loaded: &runtime::Kernel) -> PyResult<()> {
        for (index, arg) in (0..).zip(&self.args) {
            let Argument::Packed { layout: found, .. } = arg else { continue };
            let wanted = loaded.build().layouts.iter().find(|layout| layout.param == index);
            let remedy = match (wanted, found) {
                (None, None) => continue,
                (Some(it), Some((name, version))) if it.name == *name && it.version == *version => {
                    continue;
                }
                (None, Some(_)) => "is read as declared: pass what its `declared()` gives",
                (Some(_), _) => "is `repacked`: pass what this kernel's `repack` gives",
            };
            let name = &self.kernel.signature.params[index as usize].name;
            return Err(PyTypeError::new_err(format!("`{name}` {remedy}")));
        }
        Ok(())
    }

    fn launch_on_copies(
        &self,
        loaded: &runtime::Kernel,
        lane: &Lane,
        results: &[Array],
    ) -> PyResult<()> {
        let (device, mut buffers, mut written) = (loaded.device(), Vec::new(), Vec::new());
        for (param, arg) in self.kernel.signature.params.iter().zip(&self.args) {
            for array in arg.arrays() {
                written.extend(param.is_mut.then_some((array, buffers.len())));
                buffers.push(device.upload(&array.read()?).map_err(runtime_error)?);
            }
        }
        for array in results {
            written.push((array, buffers.len()));
            buffers.push(device.alloc(array.bytes()).map_err(runtime_error)?);
        }
        self.launch(loaded, lane, &Vec::from_iter(buffers.iter().map(Buffer::view)), None)?;
        for (array, index) in written {
            array.write(&buffers[index].to_vec().map_err(runtime_error)?);
        }
        Ok(())
    }

    /// `views` are those of the arguments and then of the results.
    ///
    /// A graph may be replayed on any stream, beside others that were captured on this one. So a
    /// captured launch takes its workspace from `graph`, which allocates in that graph's own pool.
    fn launch(
        &self,
        loaded: &runtime::Kernel,
        lane: &Lane,
        views: &[View],
        graph: Option<&Py<PyAny>>,
    ) -> PyResult<()> {
        let mut bytes = 0;
        loop {
            let outcome = match graph {
                None => {
                    let workspace = lane.workspace(bytes).map_err(runtime_error)?;
                    self.enqueue(loaded, lane, views, workspace.as_ref().map(Buffer::view))
                }
                Some(library) => {
                    let workspace =
                        (bytes > 0).then(|| self.scratch(library, bytes)).transpose()?;
                    let outcome =
                        self.capture(loaded, lane, views, workspace.as_ref().map(Array::view));
                    Python::attach(|_| drop(workspace));
                    outcome
                }
            };
            match outcome {
                Err(runtime::Error::Workspace { needed, .. }) if needed > bytes => bytes = needed,
                Err(runtime::Error::NotLoaded { variant }) => {
                    self.kernel.load_variant(loaded, &variant).map_err(runtime_error)?
                }
                outcome => return outcome.map_err(runtime_error),
            }
        }
    }

    fn enqueue(
        &self,
        loaded: &runtime::Kernel,
        lane: &Lane,
        mut views: &[View],
        workspace: Option<View>,
    ) -> runtime::Result<()> {
        let params = Vec::from_iter(self.args.iter().map(|arg| {
            let own;
            (own, views) = views.split_at(arg.arrays().len());
            match arg {
                Argument::Scalar(value) => Operand::Scalar(*value),
                Argument::Dense(_) => Operand::Dense(own[0]),
                Argument::Packed { .. } => Operand::Packed(own),
            }
        }));
        let args = Args { dims: &self.dims, params: &params, result: views, workspace };
        loaded.launch(&lane.stream, &args)
    }

    /// Only here can a view be settled. Elsewhere torch may still be copying a weight.
    fn capture(
        &self,
        loaded: &runtime::Kernel,
        lane: &Lane,
        views: &[View],
        workspace: Option<View>,
    ) -> runtime::Result<()> {
        let params = self.kernel.signature.params.iter().zip(&self.args);
        let params = Vec::from_iter(params.flat_map(|(it, arg)| repeat_n(it, arg.arrays().len())));
        let (before, mut chain) = (cuda::last_node(&lane.stream), lock(&lane.chain));
        let follows = chain.as_ref().filter(|chain| Some(chain.last) == before);
        let settle = |view: &_| match follows {
            Some(chain) if !chain.writes(view) => View::settled(*view),
            _ => *view,
        };
        let settled = Vec::from_iter(views.iter().map(settle));
        self.enqueue(loaded, lane, &settled, workspace)?;

        // A launch with no `const` tensor always starts early, so it cannot begin a chain.
        let is_chained = follows.is_some() || params.iter().any(|it| it.is_const);
        let last = cuda::last_node(&lane.stream).filter(|&it| is_chained && Some(it) != before);
        let earlier = chain.take().filter(|chain| Some(chain.last) == before);
        let is_written = |(index, _): &(usize, _)| params.get(*index).is_none_or(|it| it.is_mut);
        let written = views.iter().enumerate().filter(is_written).map(|it| it.1);
        *chain = last.map(|last| Chain::new(earlier, last, written));
        Ok(())
    }

    fn scratch(&self, library: &Py<PyAny>, bytes: u64) -> PyResult<Array> {
        Python::attach(|py| {
            let library = library.bind(py);
            let made = library.call_method1("workspace", (bytes, COUNTER_BYTES, self.card))?;
            Array::fresh(library, made, (BYTE, vec![bytes], self.card))
        })
    }
}

/// The card that every argument is on, or `None` if all are on the host.
fn card(kernel: &Kernel, args: &[Argument]) -> PyResult<Option<u16>> {
    let params = kernel.signature.params.iter().zip(args);
    let mut places =
        params.flat_map(|(param, arg)| arg.arrays().iter().map(|it| (&param.name, it.card)));
    let Some((first, card)) = places.next() else { return Ok(None) };
    let Some((name, other)) = places.find(|place| place.1 != card) else { return Ok(card) };
    let [card, other] = [card, other].map(|it| it.map_or("cpu".into(), |it| format!("cuda:{it}")));
    Err(value_error(format!("`{name}` is on {other}, but `{first}` is on {card}")))
}
