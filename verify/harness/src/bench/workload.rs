//! One case to time: its data on the host, and its rotating buffers on the device.

use super::method::Method;
use crate::data::{Bytes, Data, Generator, Inputs, seeded};
use crate::oracle::{Expected, Mismatch};
use crate::roles::{Roles, elements, shape_of};
use crate::staged::{Argument, POISON, Slot, Staged};
use crate::subject::Subject;
use crate::{Error, Result};
use gemmc_dsl::model::{Kernel, ParamId, Storage};
use gemmc_runtime::{Device, cuda};
use rayon::prelude::*;
use std::collections::BTreeSet;

/// Elements of the result that are compared with the reference, besides its first and last.
const SAMPLES: usize = 14;

pub(crate) struct Workload {
    pub inputs: Inputs,
    expected: Expected,
    /// The parameters that rotate.
    weights: Vec<ParamId>,
    /// What one launch reads of them.
    weight_bytes: u64,
    /// All that it reads and writes.
    pub bytes: u64,
    pub flops: f64,
}

/// The operands that are `const` or have a format, or else the second ones.
fn weights(kernel: &Kernel) -> Vec<ParamId> {
    let is_weight = |&param: &ParamId| {
        kernel.params[param].is_const
            || matches!(kernel.params[param].storage, Storage::Packed { .. })
    };
    let pairs = kernel.dots.iter().map(|dot| dot.operands.each_ref().map(|operand| operand.param));
    let weights = pairs.map(|[a, b]| [b, a].into_iter().find(is_weight).unwrap_or(b));
    weights.collect::<BTreeSet<_>>().into_iter().collect()
}

fn have_like_weights(kernel: &Kernel, a: &[u64], b: &[u64]) -> bool {
    weights(kernel)
        .iter()
        .flat_map(|&param| &kernel.params[param].dims)
        .all(|&dim| a[dim] == b[dim])
}

/// The bytes of a parameter that a launch reads: of routed weights, only the experts named.
fn bytes_read(kernel: &Kernel, inputs: &Inputs, param: ParamId) -> u64 {
    let all: u64 = inputs.params[param].iter().map(Bytes::length).sum();
    let mut operands = kernel.dots.iter().flat_map(|dot| &dot.operands);
    let ids = operands.find_map(|operand| operand.ids.filter(|_| operand.param == param));
    match ids.map(|ids| (&inputs.params[ids][0], &kernel.params[ids].storage)) {
        Some((ids, &Storage::Dense(elem))) => {
            let count = ids.length() / u64::from(elem.bytes());
            let named: BTreeSet<i64> =
                (0..count).map(|index| ids.element(elem, index) as i64).collect();
            all / inputs.dims[kernel.params[param].dims[0]] * named.len() as u64
        }
        _ => all,
    }
}

fn result_bytes(kernel: &Kernel, dims: &[u64]) -> u64 {
    elements(&shape_of(&kernel.result_dims, dims)).saturating_mul(kernel.result_elem.bytes().into())
}

/// Refuses sizes whose tensors could not be on any device, before the host tries to describe them.
fn require_possible(kernel: &Kernel, dims: &[u64]) -> Result<()> {
    const MOST_ELEMENTS: u64 = 1 << 38;
    const LONGEST: u64 = 1 << 26;
    let tensors = kernel.params.iter().map(|param| &param.dims).chain([&kernel.result_dims]);
    let is_huge = |own: &Vec<usize>| {
        let mut shape = shape_of(own, dims);
        let count = elements(&shape);
        shape.sort_unstable();
        count > MOST_ELEMENTS
            || shape.last() > Some(&LONGEST)
            || count / dims[kernel.summed].max(1) > LONGEST && own.contains(&kernel.summed)
    };
    match tensors.into_iter().any(is_huge) {
        true => Err(Error::Input(format!(
            "`{}` is too large to time at these sizes: the limits are 2^38 elements in a tensor, and 2^26 rows",
            kernel.name
        ))),
        false => Ok(()),
    }
}

impl Workload {
    /// One for each of `cases`, on all cores. Neighbours whose weights have one shape share them,
    /// since some formats have no short pattern, and take seconds to make.
    pub fn all(kernel: &Kernel, cases: &[Vec<u64>]) -> Result<Vec<Workload>> {
        cases.iter().try_for_each(|dims| require_possible(kernel, dims))?;
        let (generator, weights) = (Generator::new(kernel), weights(kernel));
        let runs = cases.par_chunk_by(|a, b| have_like_weights(kernel, a, b)).flat_map(|run| {
            let first = generator.inputs(&run[0], Data::Timing, 0);
            let (generator, weights) = (&generator, &weights);
            run.par_iter().map(move |dims| {
                let params = (0..kernel.params.len()).map(|param| match weights.contains(&param) {
                    true => first.params[param].clone(),
                    false => generator.param(param, dims, Data::Timing, 0),
                });
                Workload::new(kernel, Inputs { dims: dims.clone(), params: params.collect() })
            })
        });
        Ok(runs.collect())
    }

    fn new(kernel: &Kernel, inputs: Inputs) -> Workload {
        let dims = &inputs.dims[..];
        let count = elements(&shape_of(&kernel.result_dims, dims));
        let mut rng = seeded(dims);
        let positions = (0..SAMPLES).map(|_| rng.u64(..count)).chain([0, count - 1]);
        let expected = Expected::at(kernel, &inputs, positions.collect());
        let (weights, read) = (weights(kernel), |param| bytes_read(kernel, &inputs, param));
        let product = Roles::of(kernel).extents(dims);
        let terms = elements(&[product.batch, product.m, product.n, product.k]);
        Workload {
            weight_bytes: weights.iter().map(|&param| read(param)).sum(),
            bytes: (0..kernel.params.len()).map(read).sum::<u64>() + result_bytes(kernel, dims),
            flops: 2.0 * terms as f64 * kernel.dots.len() as f64,
            weights,
            expected,
            inputs,
        }
    }

    pub fn copies(&self, method: &Method) -> u64 {
        method.copies(self.weight_bytes)
    }

    /// Device memory that it takes with `copies` of its weights, and one more while they are made.
    pub fn memory(&self, subject: &Subject, copies: u64) -> u64 {
        let size =
            |param: ParamId| self.inputs.params[param].iter().map(Bytes::length).sum::<u64>();
        let rotated: u64 = self.weights.iter().map(|&param| size(param)).sum();
        let once: u64 = (0..self.inputs.params.len()).map(size).sum();
        once + rotated.saturating_mul(copies)
            + result_bytes(&subject.model, &self.inputs.dims)
            + self.workspace_bytes(subject)
    }

    /// Enough for any of the loaded variants that can serve.
    fn workspace_bytes(&self, subject: &Subject) -> u64 {
        let (chooser, dims) = (subject.kernel.chooser(), &self.inputs.dims[..]);
        let variants = subject.variants.iter().map(|&index| subject.variant(index));
        let legal = variants.filter(|variant| matches!(chooser.obstacle(variant, dims), Ok(None)));
        legal.filter_map(|variant| chooser.workspace_bytes(variant, dims).ok()).max().unwrap_or(0)
    }

    /// Puts it on the device, with the weights of `earlier` if they have the same shapes.
    pub fn stage(&self, subject: &Subject, copies: u64, earlier: Option<Staged>) -> Result<Staged> {
        let (kernel, model, dims) = (&subject.kernel, &*subject.model, &self.inputs.dims);
        let device = kernel.device();
        let is_alike = |earlier: &Staged| {
            have_like_weights(model, &earlier.dims, dims) && Roles::of(model).experts.is_none()
        };
        let earlier = earlier.filter(is_alike).map(|earlier| earlier.params);
        let params = (0..model.params.len()).map(|param| {
            let stage = || {
                Argument::stage(kernel, &self.inputs, param, &[], |_, bytes| {
                    Slot::upload(device, bytes)
                })
            };
            match (&earlier, self.weights.contains(&param)) {
                (Some(earlier), true) => Ok(earlier[param].clone()),
                (None, true) => stage()?.replicated(copies),
                (_, false) => stage(),
            }
        });
        Ok(Staged {
            dims: dims.clone(),
            params: params.collect::<Result<_>>()?,
            result: device.alloc(result_bytes(model, dims))?.into(),
            result_strides: Vec::new(),
            workspace: Some(device.alloc(self.workspace_bytes(subject))?.into()),
        })
    }

    /// Spoils the sampled elements, so that a variant cannot pass on another's result.
    pub fn poison(&self, kernel: &Kernel, staged: &Staged) -> Result<()> {
        let size = kernel.result_elem.bytes() as usize;
        for position in self.expected.positions() {
            staged.result.buffer.write(position * size as u64, &[POISON; 4][..size])?;
        }
        Ok(())
    }

    /// Compares the sampled elements with the reference.
    pub fn check(
        &self,
        subject: &Subject,
        variant: usize,
        staged: &Staged,
    ) -> Result<Option<Mismatch>> {
        let kernel = &*subject.model;
        let size = kernel.result_elem.bytes() as usize;
        let found = self.expected.positions().iter().map(|position| {
            let mut bytes = [0; 4];
            staged.result.buffer.read(position * size as u64, &mut bytes[..size])?;
            Ok(kernel.result_elem.decode(u32::from_le_bytes(bytes)))
        });
        let found = found.collect::<Result<Vec<_>>>()?;
        let intervals = self.expected.intervals(
            kernel,
            &self.inputs,
            &crate::subject::arithmetic(&subject.kernel, variant),
        );
        Ok(self.expected.compare(
            &shape_of(&kernel.result_dims, &self.inputs.dims),
            &intervals,
            &found,
        ))
    }
}

/// Refuses work that needs more memory than the device has free, where its driver says.
pub(crate) fn require_memory(device: &Device, needed: u64) -> Result<()> {
    match cuda::free_bytes(device) {
        Ok(free) if needed > free => Err(Error::Input(format!(
            "this needs {} MiB of device memory, but only {} MiB are free",
            needed.div_ceil(1 << 20),
            free >> 20
        ))),
        _ => Ok(()),
    }
}
