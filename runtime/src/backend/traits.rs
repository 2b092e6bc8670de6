//! What a kind of device implements. Arguments are checked and the variant is chosen before any of
//! this is called, so a backend knows nothing of signatures.
//!
//! The traits extend [`Any`], so a backend gets its own types back with [`downcast`].

use super::Region;
use crate::{DeviceInfo, Error, Result};
use gemmc_bundle::{Signature, Step, TensorMap};
use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

/// One open device.
pub trait Backend: Any + Send + Sync {
    /// What the device is and can do.
    fn info(&self) -> &DeviceInfo;

    /// Whether it is a driver that runs on the CPU, which is used only when asked for by name.
    fn is_stand_in(&self) -> bool {
        false
    }

    /// Whether its tensor cores may miss even a sum of small integers, as RDNA3's do.
    fn has_inexact_tensor_cores(&self, arch: &str) -> bool {
        gemmc_arch::Arch::named(arch).is_some_and(|it| it.rounding == gemmc_arch::Rounding::Rdna3)
    }

    /// Zeroed memory, aligned to 256 bytes. `bytes` is not 0.
    fn allocate(&self, bytes: u64) -> Result<Box<dyn Memory>>;

    /// Copies between regions of one length that do not overlap, after all of the device's earlier
    /// work, and waits for the copy.
    ///
    /// # Safety
    /// Both regions are live memory of this device.
    unsafe fn copy(&self, from: Region, to: Region) -> Result<()>;

    /// Makes a step's program ready to launch. Many threads may call this at once. A program that
    /// the driver rejects is an [`Error::Driver`], after which an older architecture is tried.
    fn load(&self, arch: &str, step: &Step) -> Result<Box<dyn Module>>;

    /// The device's own queue: the same one each time.
    fn queue(&self) -> Arc<dyn Queue>;

    /// Waits for the device's earlier work: that of its own queue, and of any other that it can see.
    fn wait(&self) -> Result<()> {
        self.queue().synchronize()
    }

    /// Calls `work` once with a queue whose launches are kept for replay instead of being run.
    fn record(&self, work: &mut dyn FnMut(Arc<dyn Queue>) -> Result<()>)
    -> Result<Box<dyn Replay>>;
}

/// One allocation. Dropping it frees it, once launches on the device's own queue are done with it.
///
/// Nothing here checks a range, so safe code goes through [`crate::Buffer`]:
///
/// ```compile_fail,E0133
/// fn overrun(device: &gemmc_runtime::Device) -> gemmc_runtime::Result<()> {
///     device.backend().allocate(16)?.write(0, &[1; 4096])
/// }
/// ```
pub trait Memory: Any + Send + Sync {
    /// All of it.
    fn region(&self) -> Region;

    /// Uploads after the device's earlier work, and waits.
    ///
    /// # Safety
    /// The range is in bounds and not empty.
    unsafe fn write(&self, offset: u64, data: &[u8]) -> Result<()>;

    /// Downloads after the device's earlier work, and waits.
    ///
    /// # Safety
    /// As for [`Memory::write`].
    unsafe fn read(&self, offset: u64, data: &mut [u8]) -> Result<()>;
}

/// A loaded program: a function or a pipeline. It is dropped as [`Memory`] is.
pub trait Module: Any + Send + Sync {}

/// Where launches go, in order: a stream, a command buffer or an encoder.
pub trait Queue: Any + Send + Sync {
    /// Enqueues one launch, which sees all that earlier ones wrote.
    ///
    /// # Safety
    /// The module and every region belong to this queue's device, and live until the launch ends.
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()>;

    /// Waits for all that has been enqueued. It is an error where the caller submits the work.
    fn synchronize(&self) -> Result<()>;
}

/// Recorded launches.
pub trait Replay: Send {
    /// Runs them once after the device's earlier work, waits, and gives the time on the device.
    fn run(&mut self) -> Result<Duration>;
}

/// One step of a variant with its formulas evaluated.
pub struct Launch<'a> {
    /// What [`Backend::load`] made of `step`.
    pub module: &'a dyn Module,
    /// Gives the threads and the cluster, which are within the device's limits.
    pub step: &'a Step,
    /// From 1 to [`crate::Limits::blocks`]. A backend folds a grid that is too long for one axis.
    pub blocks: u32,
    /// What each block is given: the step's, or more to keep overlapping blocks apart.
    pub shared_bytes: u32,
    /// One for each of `step.args`.
    pub values: &'a [Value<'a>],
    /// It may be started before the previous launch has ended.
    pub overlap: bool,
    /// It is its variant's first, so the workspace's scratch holds nothing that it may rely on.
    pub is_first: bool,
    /// The kernel that it belongs to.
    pub signature: &'a Signature,
}

/// An argument of a program.
#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    /// Exactly the bytes that the program may touch. They may be none, and only element-aligned.
    Buffer(Region),
    /// A 32-bit integer.
    U32(u32),
    /// An offset, which is below 2^32 where [`crate::Limits::narrow_addresses`] holds.
    Wide(u64),
    /// A scalar parameter.
    F32(f32),
    /// A view for tensor copies.
    TensorMap(&'a TiledView<'a>),
}

/// A [`TensorMap`] with its formulas evaluated.
#[derive(Clone, Copy, Debug)]
pub struct TiledView<'a> {
    /// Gives the element size and swizzle, and by the tile's length the rank.
    pub map: &'a TensorMap,
    /// From the first element to the end of its buffer.
    pub region: Region,
    /// In elements, innermost first.
    pub extents: [u64; 5],
    /// In bytes, from the second dimension on.
    pub strides: [u64; 4],
    /// Elements that one copy moves along each dimension.
    pub tile: [u32; 5],
}

/// The backend's own type behind one of these traits.
pub fn downcast<T: Any>(object: &dyn Any) -> Result<&T> {
    object.downcast_ref().ok_or_else(|| Error::WrongDevice { what: "a handle".into() })
}
