//! One launch on tensors from files. It needs only a signature, so it also serves bundles.

mod sizes;
mod sources;

pub use sources::Sources;

use crate::data::{Bytes, Inputs};
use crate::roles::elements;
use crate::staged::{Argument, Slot, Staged};
use crate::{Error, Result, is_emulated};
use gemmc_bundle::Signature;
use gemmc_runtime::Kernel;

/// The most bytes that a result may have, since the host holds all of it.
const MAX_RESULT_BYTES: u64 = 1 << 36;

fn refuse<T>(message: String) -> Result<T> {
    Err(Error::Input(message))
}

/// The bytes that Linux could still give. It grants more, and then kills whoever uses them.
fn free_host_memory() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |key: &str| {
        let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()?.checked_mul(1024)
    };
    bytes("MemAvailable:")?.checked_add(bytes("SwapFree:")?)
}

/// The shape of a launch's result.
pub fn result_shape(signature: &Signature, dims: &[u64]) -> Vec<u64> {
    signature.results[0].dims.iter().map(|&dim| dims[dim as usize]).collect()
}

/// Launches a loaded variant on contiguous copies of `inputs`, and gives the result's bytes.
pub fn launch(kernel: &Kernel, variant: usize, inputs: &Inputs) -> Result<Vec<u8>> {
    let (device, signature) = (kernel.device(), kernel.signature());
    let shape = result_shape(signature, &inputs.dims);
    let bytes = elements(&shape).saturating_mul(signature.results[0].elem.bytes().into());
    if bytes > MAX_RESULT_BYTES {
        return refuse(format!(
            "a result of shape {shape:?} is past the limit of {} GiB",
            MAX_RESULT_BYTES >> 30
        ));
    }
    // The host holds the result and its file, or the result and an emulated device's memory.
    let uploaded =
        inputs.params.iter().flatten().map(Bytes::length).filter(|_| is_emulated(device));
    let needed = 2 * bytes + uploaded.sum::<u64>();
    if let Some(free) = free_host_memory().filter(|&free| free < needed) {
        let (needed, free) = (needed.div_ceil(1 << 20), free >> 20);
        return refuse(format!("out of memory: this needs {needed} MiB, and {free} MiB are free"));
    }
    let stage =
        |param| Argument::stage(kernel, inputs, param, &[], |_, bytes| Slot::upload(device, bytes));
    let workspace =
        kernel.chooser().workspace_bytes(&kernel.build().variants[variant], &inputs.dims[..])?;
    let staged = Staged {
        dims: inputs.dims.clone(),
        params: (0..signature.params.len()).map(stage).collect::<Result<_>>()?,
        result: device.alloc(bytes)?.into(),
        result_strides: Vec::new(),
        workspace: Some(device.alloc(workspace)?.into()),
    };
    staged.with_args(0, |args| kernel.launch_variant(variant, &device.stream(), args))?;
    Ok(staged.result.buffer.to_vec()?)
}
