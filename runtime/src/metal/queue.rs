//! Encoding launches: into the device's own command buffers, a caller's encoder, or a recording.

use super::pipeline::Pipeline;
use super::{Id, buffer_of};
use crate::backend::{self, Launch, Value, downcast};
use crate::batch::{Batch, Commit};
use crate::packed::{Packed, pack};
use crate::{Error, Result};
use objc2::Message;
use objc2::rc::autoreleasepool;
use objc2::runtime::ProtocolObject;
use objc2_metal::{
    MTLBarrierScope, MTLBuffer, MTLCommandBuffer, MTLCommandBufferStatus, MTLCommandEncoder,
    MTLCommandQueue, MTLComputeCommandEncoder, MTLComputePipelineState, MTLDevice, MTLDispatchType,
    MTLSize,
};
use smallvec::SmallVec;
use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Threadgroups in a row of the grid, which keeps each axis below 2^32 threads.
const GRID_WIDTH: usize = 1 << 20;

/// One launch, holding all that it uses.
struct Dispatch {
    pipeline: Id<dyn MTLComputePipelineState>,
    scalars: Packed,
    buffers: SmallVec<[(Id<dyn MTLBuffer>, usize); 32]>,
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
}

// SAFETY: pipelines and buffers may be retained, bound and released on any thread.
unsafe impl Send for Dispatch {}

impl Dispatch {
    /// # Safety
    /// As for [`backend::Queue::launch`].
    unsafe fn new(launch: &Launch<'_>, placeholder: &Id<dyn MTLBuffer>) -> Result<Dispatch> {
        let buffers = launch.values.iter().filter_map(|value| match *value {
            // Metal refuses an offset at a buffer's end.
            Value::Buffer(region) if region.bytes == 0 => Some(Ok((placeholder.clone(), 0))),
            Value::Buffer(region) => {
                // SAFETY: the caller promises that it is live.
                Some(unsafe { buffer_of(region) }.map(|it| (it.retain(), region.offset as usize)))
            }
            _ => None,
        });
        Ok(Dispatch {
            pipeline: downcast::<Pipeline>(launch.module)?.0.clone(),
            scalars: pack(launch.values.iter().filter(|value| !matches!(value, Value::Buffer(_))))?,
            buffers: buffers.collect::<Result<_>>()?,
            blocks: launch.blocks as usize,
            threads: launch.step.threads as usize,
            shared_bytes: launch.step.shared_bytes.next_multiple_of(16) as usize,
        })
    }

    fn encode(&self, encoder: &ProtocolObject<dyn MTLComputeCommandEncoder>) {
        encoder.setComputePipelineState(&self.pipeline);
        // SAFETY: these are the bindings that the program declares, each offset is inside its
        // buffer, and Metal copies the scalars.
        unsafe {
            let scalars = NonNull::from(self.scalars.as_slice()).cast();
            encoder.setBytes_length_atIndex(scalars, self.scalars.len(), 0);
            for ((buffer, offset), index) in self.buffers.iter().zip(1..) {
                encoder.setBuffer_offset_atIndex(Some(buffer), *offset, index);
            }
            // Also when it is 0, so that an earlier launch's does not count against the limit.
            encoder.setThreadgroupMemoryLength_atIndex(self.shared_bytes, 0);
        }
        let (width, height) = (self.blocks.min(GRID_WIDTH), self.blocks.div_ceil(GRID_WIDTH));
        encoder.dispatchThreadgroups_threadsPerThreadgroup(
            MTLSize { width, height, depth: 1 },
            MTLSize { width: self.threads, height: 1, depth: 1 },
        );
    }
}

/// Command buffers, of which the queue holds this many before it blocks. Its default is 64.
const QUEUE_DEPTH: usize = 1024;

struct Committed {
    queue: Id<dyn MTLCommandQueue>,
    /// Not yet seen to succeed; oldest first.
    pending: VecDeque<Id<dyn MTLCommandBuffer>>,
}

impl Committed {
    /// Commits a command buffer that `fill` has encoded into.
    fn submit(
        &mut self,
        fill: impl FnOnce(&ProtocolObject<dyn MTLCommandBuffer>) -> Result<()>,
    ) -> Result<Id<dyn MTLCommandBuffer>> {
        autoreleasepool(|_| {
            let commands = self.queue.commandBuffer();
            let commands =
                commands.ok_or_else(|| Error::driver("commandBuffer", "Metal gave none"))?;
            fill(&commands)?;
            commands.commit();
            self.pending.push_back(commands.clone());
            Ok(commands)
        })
    }
}

fn encode_all(
    commands: &ProtocolObject<dyn MTLCommandBuffer>,
    dispatches: &[Dispatch],
) -> Result<()> {
    let none = || Error::driver("computeCommandEncoder", "Metal gave none");
    let encoder = commands.computeCommandEncoder().ok_or_else(none)?;
    dispatches.iter().for_each(|dispatch| dispatch.encode(&encoder));
    encoder.endEncoding();
    Ok(())
}

impl Commit for Committed {
    type Launch = Dispatch;

    fn running(&mut self) -> usize {
        while self
            .pending
            .pop_front_if(|it| it.status() == MTLCommandBufferStatus::Completed)
            .is_some()
        {}
        self.pending.len()
    }

    fn commit(&mut self, dispatches: &[Dispatch]) -> Result<()> {
        self.submit(|commands| encode_all(commands, dispatches)).map(drop)
    }
}

pub(super) struct OwnQueue {
    pub device: Id<dyn MTLDevice>,
    /// Bound in place of a buffer that has no bytes.
    pub placeholder: Id<dyn MTLBuffer>,
    batch: Mutex<Batch<Committed>>,
}

// SAFETY: devices and queues are thread-safe, and committed command buffers are only waited for.
unsafe impl Send for OwnQueue {}
// SAFETY: as above.
unsafe impl Sync for OwnQueue {}

impl OwnQueue {
    pub fn new(device: Id<dyn MTLDevice>, placeholder: Id<dyn MTLBuffer>) -> Result<OwnQueue> {
        let queue = device.newCommandQueueWithMaxCommandBufferCount(QUEUE_DEPTH);
        let queue = queue.ok_or_else(|| Error::driver("newCommandQueue", "Metal gave none"))?;
        let batch = Mutex::new(Batch::new(Committed { queue, pending: VecDeque::new() }));
        Ok(OwnQueue { device, placeholder, batch })
    }

    fn batch(&self) -> MutexGuard<'_, Batch<Committed>> {
        self.batch.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Commits a command buffer that `fill` has encoded into, after earlier launches.
    pub fn submit(
        &self,
        fill: impl FnOnce(&ProtocolObject<dyn MTLCommandBuffer>) -> Result<()>,
    ) -> Result<Id<dyn MTLCommandBuffer>> {
        self.batch().flushed()?.submit(fill)
    }

    /// Waits for every launch so far, and reports the first failure.
    pub fn wait(&self) -> Result<()> {
        let mut batch = self.batch();
        let pending = &mut batch.flushed()?.pending;
        autoreleasepool(|_| {
            pending.iter().for_each(|commands| commands.waitUntilCompleted());
            let failure = pending.drain(..).find_map(|commands| commands.error());
            failure.map_or(Ok(()), |why| Err(Error::driver("commit", why.localizedDescription())))
        })
    }
}

impl backend::Queue for OwnQueue {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let dispatch = unsafe { Dispatch::new(launch, &self.placeholder) }?;
        self.batch().push(dispatch)
    }

    fn synchronize(&self) -> Result<()> {
        self.wait()
    }
}

pub(super) struct Adopted {
    pub encoder: Id<dyn MTLComputeCommandEncoder>,
    pub placeholder: Id<dyn MTLBuffer>,
}

// SAFETY: whoever adopted the encoder promised to use it from one thread at a time.
unsafe impl Send for Adopted {}
// SAFETY: as above.
unsafe impl Sync for Adopted {}

impl backend::Queue for Adopted {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let dispatch = unsafe { Dispatch::new(launch, &self.placeholder) }?;
        if self.encoder.dispatchType() == MTLDispatchType::Concurrent {
            self.encoder.memoryBarrierWithScope(MTLBarrierScope::Buffers);
        }
        dispatch.encode(&self.encoder);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Err(Error::driver("synchronize", "the caller commits this encoder's command buffer"))
    }
}

/// A command buffer runs only once, so a recording is encoded afresh for each replay.
#[derive(Clone)]
pub(super) struct Recorder {
    queue: Arc<OwnQueue>,
    dispatches: Arc<Mutex<Vec<Dispatch>>>,
}

impl Recorder {
    pub fn new(queue: Arc<OwnQueue>) -> Recorder {
        Recorder { queue, dispatches: Arc::default() }
    }
}

impl backend::Queue for Recorder {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        // SAFETY: the caller's promise.
        let dispatch = unsafe { Dispatch::new(launch, &self.queue.placeholder) }?;
        self.dispatches.lock().unwrap_or_else(PoisonError::into_inner).push(dispatch);
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Err(Error::driver("synchronize", "launches that are being recorded have not run"))
    }
}

impl backend::Replay for Recorder {
    fn run(&mut self) -> Result<Duration> {
        self.queue.wait()?;
        let dispatches = self.dispatches.lock().unwrap_or_else(PoisonError::into_inner);
        let commands = self.queue.submit(|commands| encode_all(commands, &dispatches))?;
        self.queue.wait()?;
        Ok(Duration::from_secs_f64((commands.GPUEndTime() - commands.GPUStartTime()).max(0.0)))
    }
}
