//! Command buffers: the runtime's own, a caller's, and timed recordings.

use super::Checked;
use super::context::{Context, lock};
use super::memory::Allocation;
use super::pipeline::{ARGUMENT_BYTES, DescriptorSets, Pipeline};
use crate::backend::{Launch, Queue, Replay};
use crate::{Error, Result};
use ash::vk;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Orders what follows in `commands` after earlier launches and transfers.
///
/// # Safety
/// `commands` is this device's, and is recording.
pub unsafe fn barrier(
    context: &Context,
    commands: vk::CommandBuffer,
    before: vk::PipelineStageFlags,
) {
    type Access = vk::AccessFlags;
    type Stage = vk::PipelineStageFlags;
    let accesses = match before {
        Stage::COMPUTE_SHADER => Access::SHADER_READ | Access::SHADER_WRITE | Access::UNIFORM_READ,
        Stage::TRANSFER => Access::TRANSFER_READ | Access::TRANSFER_WRITE,
        _ => Access::HOST_READ,
    };
    let memory = vk::MemoryBarrier::default()
        .src_access_mask(Access::SHADER_WRITE | Access::TRANSFER_WRITE)
        .dst_access_mask(accesses);
    let (after, flags) = (Stage::COMPUTE_SHADER | Stage::TRANSFER, vk::DependencyFlags::empty());
    // SAFETY: the caller vouches for the buffer.
    unsafe {
        context.device.cmd_pipeline_barrier(commands, after, before, flags, &[memory], &[], &[])
    }
}

/// A command buffer of the runtime's, with what it needs to run. Its methods take the context
/// that made it.
#[derive(Default)]
pub struct Commands {
    pub buffer: vk::CommandBuffer,
    pub sets: DescriptorSets,
    pool: vk::CommandPool,
    fence: vk::Fence,
}

impl Commands {
    pub fn new(context: &Context) -> Result<Commands> {
        let (device, mut new) = (&context.device, Commands::default());
        let pool = vk::CommandPoolCreateInfo::default().queue_family_index(context.queue_family);
        // SAFETY: the handles are this device's, and destroying a null one does nothing.
        unsafe {
            let mut create = || {
                new.fence = device.create_fence(&Default::default(), None)?;
                new.pool = device.create_command_pool(&pool, None)?;
                let one = vk::CommandBufferAllocateInfo::default().command_buffer_count(1);
                new.buffer = device.allocate_command_buffers(&one.command_pool(new.pool))?[0];
                Ok(())
            };
            create().checked("vkAllocateCommandBuffers").inspect_err(|_| new.destroy(context))?;
        }
        Ok(new)
    }

    /// Starts again. It is not running.
    pub fn begin(&mut self, context: &Context) -> Result<()> {
        let device = &context.device;
        // SAFETY: nothing else uses the pool or the sets.
        unsafe {
            self.sets.reset(context)?;
            device
                .reset_command_pool(self.pool, Default::default())
                .checked("vkResetCommandPool")?;
            device.begin_command_buffer(self.buffer, &Default::default())
        }
        .checked("vkBeginCommandBuffer")
    }

    pub fn end(&mut self, context: &Context) -> Result<()> {
        // SAFETY: it has been begun.
        unsafe { context.device.end_command_buffer(self.buffer) }.checked("vkEndCommandBuffer")
    }

    /// It has been ended and is not running, and the caller holds the queue's lock.
    pub fn submit(&mut self, context: &Context, queue: vk::Queue) -> Result<()> {
        let buffers = [self.buffer];
        let info = vk::SubmitInfo::default().command_buffers(&buffers);
        // SAFETY: the handles are this device's, and nothing else is using them.
        unsafe {
            context.device.reset_fences(&[self.fence]).checked("vkResetFences")?;
            context.device.queue_submit(queue, &[info], self.fence).checked("vkQueueSubmit")
        }
    }

    pub fn has_run(&self, context: &Context) -> bool {
        // SAFETY: the fence is this device's.
        unsafe { context.device.get_fence_status(self.fence) == Ok(true) }
    }

    pub fn wait(&self, context: &Context) -> Result<()> {
        // SAFETY: the fence is this device's.
        unsafe { context.device.wait_for_fences(&[self.fence], true, u64::MAX) }
            .checked("vkWaitForFences")
    }

    /// # Safety
    /// It is not running, and is not used again.
    pub unsafe fn destroy(&mut self, context: &Context) {
        // SAFETY: the caller vouches that these are idle.
        unsafe {
            self.sets.destroy(context);
            context.device.destroy_command_pool(self.pool, None);
            context.device.destroy_fence(self.fence, None);
        }
    }
}

/// A queue that records into a command buffer which someone else submits.
pub struct Recorder {
    context: Arc<Context>,
    /// The buffer is gone once its recording has ended.
    target: Mutex<(Option<vk::CommandBuffer>, DescriptorSets)>,
    /// Its own, since its command buffer may run on any queue.
    arguments: Allocation,
}

impl Recorder {
    pub fn new(context: Arc<Context>, commands: vk::CommandBuffer) -> Result<Recorder> {
        let target = Mutex::new((Some(commands), DescriptorSets::prepared(&context)?));
        let mut new = Recorder { context, target, arguments: Allocation::default() };
        new.arguments = Allocation::on_device(&new.context, ARGUMENT_BYTES.into())?;
        Ok(new)
    }
}

impl Queue for Recorder {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let (commands, sets) = &mut *lock(&self.target);
        let commands =
            commands.ok_or_else(|| Error::driver("launch", "the recording has ended"))?;
        // SAFETY: the caller vouches for the launch, and whoever made this for the buffer.
        unsafe { Pipeline::dispatch(commands, sets, &self.arguments, launch) }
    }

    fn synchronize(&self) -> Result<()> {
        Err(Error::driver("synchronize", "a command buffer is waited for by whoever submits it"))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        // SAFETY: a recorder lives until its command buffer has run for the last time.
        unsafe {
            lock(&self.target).1.destroy(&self.context);
            self.arguments.destroy(&self.context);
        }
    }
}

/// Launches between two timestamps.
pub struct Timed {
    commands: Commands,
    /// Null where the queue has no timestamps.
    timestamps: vk::QueryPool,
    recorder: Arc<Recorder>,
}

impl Timed {
    pub fn record(
        context: Arc<Context>,
        work: &mut dyn FnMut(Arc<dyn Queue>) -> Result<()>,
    ) -> Result<Timed> {
        let recorder = Arc::new(Recorder::new(context.clone(), vk::CommandBuffer::null())?);
        let commands = Commands::new(&context)?;
        let mut timed = Timed { commands, timestamps: vk::QueryPool::null(), recorder };
        timed.commands.begin(&context)?;
        let (device, buffer) = (&context.device, timed.commands.buffer);
        if context.timestamp_bits > 0 {
            let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
            // SAFETY: the buffer is recording, and the pool lives as long as it does.
            unsafe {
                let pool = device.create_query_pool(&info.query_count(2), None);
                timed.timestamps = pool.checked("vkCreateQueryPool")?;
                device.cmd_reset_query_pool(buffer, timed.timestamps, 0, 2);
            }
        }
        timed.stamp(0);
        lock(&timed.recorder.target).0 = Some(buffer);
        let recorded = work(timed.recorder.clone());
        lock(&timed.recorder.target).0 = None;
        recorded?;
        timed.stamp(1);
        timed.commands.end(&context)?;
        Ok(timed)
    }

    /// Records the time at which all earlier commands have ended.
    fn stamp(&self, query: u32) {
        let (context, stage) = (&self.recorder.context, vk::PipelineStageFlags::BOTTOM_OF_PIPE);
        if context.timestamp_bits > 0 {
            // SAFETY: the buffer is recording, and has reset the pool.
            unsafe {
                context.device.cmd_write_timestamp(
                    self.commands.buffer,
                    stage,
                    self.timestamps,
                    query,
                )
            }
        }
    }
}

impl Replay for Timed {
    fn run(&mut self) -> Result<Duration> {
        let context = &self.recorder.context;
        context.drain()?;
        let start = Instant::now();
        context.run(&mut self.commands)?;
        if context.timestamp_bits == 0 {
            return Ok(start.elapsed());
        }
        let (mut ticks, flags) =
            ([0u64; 2], vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT);
        // SAFETY: both queries have been written.
        unsafe { context.device.get_query_pool_results(self.timestamps, 0, &mut ticks, flags) }
            .checked("vkGetQueryPoolResults")?;
        let elapsed = ticks[1].wrapping_sub(ticks[0]) & u64::MAX >> (64 - context.timestamp_bits);
        let nanoseconds = elapsed as f64 * f64::from(context.support.limits.timestamp_period);
        Ok(Duration::from_nanos(nanoseconds as u64))
    }
}

impl Drop for Timed {
    fn drop(&mut self) {
        let context = &self.recorder.context;
        // SAFETY: every run was waited for.
        unsafe {
            self.commands.destroy(context);
            context.device.destroy_query_pool(self.timestamps, None);
        }
    }
}
