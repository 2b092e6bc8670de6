//! The runtime's own buffers, and transfers through a staging buffer.

use super::Checked;
use super::commands::barrier;
use super::context::{Context, lock};
use super::heaps::Piece;
use crate::backend::{Memory, Queue, Region};
use crate::{Error, Result};
use ash::vk::{self, Handle};
use std::sync::Arc;

const STAGING_BYTES: usize = 8 << 20;

type Flags = vk::MemoryPropertyFlags;

/// A buffer with its memory. Its methods take the context that made it.
#[derive(Default)]
pub struct Allocation {
    pub buffer: vk::Buffer,
    piece: Piece,
}

impl Allocation {
    /// An integrated GPU's local memory may be a small part of the system's, whose rest is as near.
    /// A discrete one would read the system's across the bus, many times slower.
    pub fn on_device(context: &Context, bytes: u64) -> Result<Allocation> {
        let fallback =
            if context.support.is_discrete { Flags::DEVICE_LOCAL } else { Flags::empty() };
        Allocation::new(context, bytes, [Flags::DEVICE_LOCAL, fallback])
    }

    fn for_staging(context: &Context) -> Result<Allocation> {
        let mapped = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        Allocation::new(context, STAGING_BYTES as u64, [mapped | Flags::HOST_CACHED, mapped])
    }

    fn new(context: &Context, bytes: u64, preferences: [Flags; 2]) -> Result<Allocation> {
        type Usage = vk::BufferUsageFlags;
        let limit = context.heaps.largest().min(context.support.largest_allocation);
        if bytes > limit {
            return Err(Error::Limit { what: "a buffer's size".into(), found: bytes, limit });
        }
        let (device, mut new) = (&context.device, Allocation::default());
        let usage = Usage::STORAGE_BUFFER
            | Usage::UNIFORM_BUFFER
            | Usage::TRANSFER_SRC
            | Usage::TRANSFER_DST;
        let info = vk::BufferCreateInfo::default().size(bytes).usage(usage);
        // SAFETY: the handles are this device's, and destroying a null one does nothing.
        unsafe {
            let mut create = || {
                new.buffer = device.create_buffer(&info, None).checked("vkCreateBuffer")?;
                let needs = device.get_buffer_memory_requirements(new.buffer);
                new.piece = context.heaps.take(context, needs, preferences)?;
                let bound =
                    device.bind_buffer_memory(new.buffer, new.piece.memory, new.piece.range.start);
                bound.checked("vkBindBufferMemory")
            };
            create().inspect_err(|_| new.destroy(context))?;
        }
        Ok(new)
    }

    fn region(&self, offset: u64, bytes: u64) -> Region {
        Region { object: self.buffer.as_raw(), offset, bytes }
    }

    /// # Safety
    /// Nothing is using it, or will.
    pub unsafe fn destroy(&self, context: &Context) {
        // SAFETY: the caller vouches that these are idle.
        unsafe {
            context.device.destroy_buffer(self.buffer, None);
            context.heaps.give_back(context, &self.piece);
        }
    }
}

/// Copies after earlier work, and waits.
///
/// # Safety
/// Both regions are live, of one length, and apart.
pub unsafe fn copy(context: &Context, from: Region, to: Region) -> Result<()> {
    let range = vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size: from.bytes };
    let [from, to] = [from, to].map(|region| vk::Buffer::from_raw(region.object));
    context.submit(|commands| {
        // SAFETY: the buffer is recording, and the caller vouches for the regions.
        unsafe {
            barrier(context, commands.buffer, vk::PipelineStageFlags::TRANSFER);
            context.device.cmd_copy_buffer(commands.buffer, from, to, &[range]);
            barrier(context, commands.buffer, vk::PipelineStageFlags::HOST);
        }
        Ok(())
    })?;
    context.synchronize()
}

pub struct DeviceBuffer {
    context: Arc<Context>,
    allocation: Allocation,
    bytes: u64,
}

impl DeviceBuffer {
    pub fn zeroed(context: Arc<Context>, bytes: u64) -> Result<DeviceBuffer> {
        // Programs touch whole words.
        let bytes = bytes.max(1).saturating_add(3) & !3;
        let allocation = Allocation::on_device(&context, bytes)?;
        let new = DeviceBuffer { context, allocation, bytes };
        new.context.submit(|commands| {
            // SAFETY: the command buffer is recording, and the range is the whole buffer.
            unsafe {
                // Earlier work may have written this memory as another buffer's.
                barrier(&new.context, commands.buffer, vk::PipelineStageFlags::TRANSFER);
                new.context.device.cmd_fill_buffer(
                    commands.buffer,
                    new.allocation.buffer,
                    0,
                    bytes,
                    0,
                )
            };
            Ok(())
        })?;
        new.context.synchronize()?;
        Ok(new)
    }

    /// Calls `transfer` for each piece of a range, with the piece's start in that range, the
    /// staging buffer's address and region, and this buffer's region.
    fn in_pieces(
        &self,
        offset: u64,
        bytes: usize,
        mut transfer: impl FnMut(usize, *mut u8, Region, Region) -> Result<()>,
    ) -> Result<()> {
        let (context, mut slot) = (&*self.context, lock(&self.context.staging));
        let made = slot.take().map_or_else(|| Allocation::for_staging(context), Ok)?;
        let staging = slot.insert(made);
        let Piece { memory, range } = staging.piece.clone();
        // SAFETY: the memory is visible to the host, and the lock keeps others from mapping it.
        let mapped = unsafe {
            context.device.map_memory(memory, range.start, STAGING_BYTES as u64, Default::default())
        }
        .checked("vkMapMemory")?;
        let result = (0..bytes).step_by(STAGING_BYTES).try_for_each(|start| {
            let length = STAGING_BYTES.min(bytes - start) as u64;
            let own = self.allocation.region(offset + start as u64, length);
            transfer(start, mapped.cast(), staging.region(0, length), own)
        });
        // SAFETY: it is mapped, and the address is not used again.
        unsafe { context.device.unmap_memory(memory) };
        result
    }
}

impl Memory for DeviceBuffer {
    fn region(&self) -> Region {
        self.allocation.region(0, self.bytes)
    }

    unsafe fn write(&self, offset: u64, data: &[u8]) -> Result<()> {
        // SAFETY: each piece lies within `data`, the staging buffer and this one.
        self.in_pieces(offset, data.len(), |start, mapped, staging, own| unsafe {
            mapped.copy_from_nonoverlapping(data[start..].as_ptr(), own.bytes as usize);
            copy(&self.context, staging, own)
        })
    }

    unsafe fn read(&self, offset: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: each piece lies within `data`, the staging buffer and this one.
        self.in_pieces(offset, data.len(), |start, mapped, staging, own| unsafe {
            copy(&self.context, own, staging)?;
            mapped.copy_to_nonoverlapping(data[start..].as_mut_ptr(), own.bytes as usize);
            Ok(())
        })
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        let _ = self.context.drain();
        // SAFETY: the device's own queue is idle, and recordings keep their buffers alive.
        unsafe { self.allocation.destroy(&self.context) }
    }
}
