//! Vulkan 1.2, loaded at run time: alone through [`Device::open`], or inside an engine.
//!
//! An engine asks [`Support::query`] what to enable, creates its device, and hands it to [`adopt`].
//! Kernels then launch into its command buffers through [`stream`], on its buffers through [`view`].

mod adapt;
mod bfloat16;
mod commands;
mod context;
mod heaps;
mod lanes;
mod memory;
mod nv2;
mod open;
mod pipeline;
mod support;

pub use ash;
pub(crate) use open::open;
pub use support::{Enabler, Support};

use crate::backend::{Backend, Memory, Module, Queue, Region, Replay, downcast};
use crate::{Device, DeviceInfo, Error, Result, Stream, View};
use ash::prelude::VkResult;
use ash::vk::{self, Handle};
use context::Context;
use gemmc_bundle::{Feature, Program, Step};
use std::sync::Arc;

/// A caller's device.
pub struct Adopted {
    /// The instance that `support` was queried from.
    pub instance: ash::Instance,
    /// Created with everything that `support` lists.
    pub device: ash::Device,
    /// What kernels may use.
    pub support: Support,
    /// The family of `queue`, which can compute.
    pub queue_family: u32,
    /// Serves [`Device::stream`], recordings and the runtime's own buffers. Nothing else uses it.
    pub queue: vk::Queue,
}

/// Runs kernels on a caller's device.
///
/// # Safety
/// The fields are as [`Adopted`] describes them. The device outlives all that is made from the
/// result, and no other thread uses the queue during a call that does.
pub unsafe fn adopt(adopted: Adopted) -> Result<Device> {
    // SAFETY: the caller vouches for the handles.
    unsafe { Vulkan::open(adopted, None) }
}

/// A stream that records into a caller's command buffer, which may be submitted any number of times.
///
/// Each launch starts with a barrier against earlier compute and transfer commands, and replaces
/// the compute pipeline, set 0 and the push constants. The barrier after the last is the caller's.
///
/// # Safety
/// `commands` belongs to the device, can compute, and is recording outside a render pass whenever
/// the stream is used. The stream, and the kernels and buffers of its launches, live until the
/// command buffer has run for the last time.
pub unsafe fn stream(device: &Device, commands: vk::CommandBuffer) -> Result<Stream> {
    let recorder = commands::Recorder::new(context_of(device)?.clone(), commands)?;
    // SAFETY: the caller vouches that the command buffer is the device's.
    Ok(unsafe { Stream::from_queue(device, Arc::new(recorder)) })
}

/// `bytes` of a caller's buffer, from any `offset` that suits the elements.
///
/// # Safety
/// The buffer has storage usage on the device where the view is used, and lives until those
/// launches end. It holds the range, with its end rounded up to a multiple of 4 bytes.
pub unsafe fn view<'a>(buffer: vk::Buffer, offset: u64, bytes: u64) -> View<'a> {
    // SAFETY: the caller vouches for the buffer.
    unsafe { View::from_raw(Region { object: buffer.as_raw(), offset, bytes }) }
}

/// The pipeline cache's contents, with which [`import_pipelines`] makes later loads faster.
pub fn export_pipelines(device: &Device) -> Result<Vec<u8>> {
    context_of(device)?.export_pipelines()
}

/// Adds to the pipeline cache. A driver ignores data of another device or version.
///
/// # Safety
/// `data` came whole from [`export_pipelines`]: drivers trust it.
pub unsafe fn import_pipelines(device: &Device, data: &[u8]) -> Result<()> {
    // SAFETY: the caller vouches for the data.
    unsafe { context_of(device)?.import_pipelines(data) }
}

fn context_of(device: &Device) -> Result<&Arc<Context>> {
    Ok(&downcast::<Vulkan>(device.backend())?.0)
}

fn unavailable(reason: impl ToString) -> Error {
    Error::unavailable("vulkan", reason)
}

/// Names the call that failed.
trait Checked<T> {
    fn checked(self, call: &'static str) -> Result<T>;
}

impl<T> Checked<T> for VkResult<T> {
    fn checked(self, call: &'static str) -> Result<T> {
        self.map_err(|code| Error::driver(call, format!("{code} ({code:?})")))
    }
}

struct Vulkan(Arc<Context>);

impl Vulkan {
    /// # Safety
    /// As for [`adopt`].
    unsafe fn open(adopted: Adopted, owned: Option<open::Owned>) -> Result<Device> {
        // SAFETY: the caller vouches for the handles.
        let mut context = Arc::new(unsafe { Context::new(adopted, owned)? });
        // A driver that cannot even run the check has no such lanes, but serves all else.
        if context.support.has(Feature::NvidiaLanes)
            && !lanes::are_nvidias(&context).unwrap_or(false)
        {
            let context = Arc::get_mut(&mut context).expect("the check keeps nothing");
            context.support.retain(|feature| *feature != Feature::NvidiaLanes);
        }
        Ok(Device::from_backend(Vulkan(context)))
    }
}

impl Backend for Vulkan {
    fn info(&self) -> &DeviceInfo {
        &self.0.support.info
    }

    fn has_inexact_tensor_cores(&self, _: &str) -> bool {
        self.0.support.is_amd
    }

    fn is_stand_in(&self) -> bool {
        self.0.support.is_software
    }

    fn allocate(&self, bytes: u64) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::DeviceBuffer::zeroed(self.0.clone(), bytes)?))
    }

    unsafe fn copy(&self, from: Region, to: Region) -> Result<()> {
        // SAFETY: the caller vouches for the regions.
        unsafe { memory::copy(&self.0, from, to) }
    }

    fn load(&self, _arch: &str, step: &Step) -> Result<Box<dyn Module>> {
        let Program { code, native, .. } = &step.program;
        let has_halves = !native.is_empty() && self.0.support.has(Feature::HalfArithmetic);
        let code = if has_halves { native } else { code };
        Ok(Box::new(pipeline::Pipeline::new(self.0.clone(), code, &step.args)?))
    }

    fn queue(&self) -> Arc<dyn Queue> {
        self.0.clone()
    }

    fn record(
        &self,
        work: &mut dyn FnMut(Arc<dyn Queue>) -> Result<()>,
    ) -> Result<Box<dyn Replay>> {
        Ok(Box::new(commands::Timed::record(self.0.clone(), work)?))
    }
}
