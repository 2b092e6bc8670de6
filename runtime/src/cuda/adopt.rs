//! An engine's cudarc context and streams.

use super::context::{self, Context};
use super::queue::Queue;
use super::{Cuda, describe, wrap_stream};
use crate::backend::downcast;
use crate::{Device, Error, Result, Stream};
use cudarc::driver::{CudaContext, CudaStream};
use std::sync::Arc;

/// A device in the caller's context.
pub fn adopt(context: &Arc<CudaContext>) -> Result<Device> {
    context::start()?;
    let (raw, device) = (context.cu_ctx().cast(), context.cu_device());
    // SAFETY: cudarc keeps its context alive while a clone of this is.
    Cuda::open(describe(device, None)?, unsafe {
        Context::new(raw, device, Some(context.clone()))?
    })
}

/// Launches on the caller's stream, which may be capturing a graph.
pub fn adopt_stream(device: &Device, stream: &Arc<CudaStream>) -> Result<Stream> {
    if stream.context().cu_ctx().cast() != downcast::<Cuda>(device.backend())?.context().raw {
        return Err(Error::WrongDevice { what: "the stream".into() });
    }
    // SAFETY: it is of that context, and lives while a clone of this does.
    unsafe { wrap_stream(device, stream.cu_stream().cast(), Some(stream.clone())) }
}

/// What [`adopt_stream`] made a stream from, if it did.
pub fn adopted_stream(stream: &Stream) -> Option<&CudaStream> {
    downcast::<Queue>(stream.queue()).ok()?.owner.as_deref()?.downcast_ref()
}
