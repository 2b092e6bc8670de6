//! Device memory, taken from the driver in blocks that buffers share. A device may allow only
//! 4,096 allocations, and a model has more tensors than that.

use super::Checked;
use super::context::{Context, lock};
use crate::{Error, Result};
use ash::vk;
use std::ops::Range;
use std::sync::Mutex;

/// A new block is an eighth of all so far, within these bounds, unless one buffer needs more.
const LEAST_BLOCK: u64 = 1 << 20;
const MOST_BLOCK: u64 = 256 << 20;

type Flags = vk::MemoryPropertyFlags;

/// Its methods take the context that holds it.
pub struct Heaps {
    properties: vk::PhysicalDeviceMemoryProperties,
    blocks: Mutex<Vec<Block>>,
}

struct Block {
    memory: vk::DeviceMemory,
    memory_type: u32,
    bytes: u64,
    /// In order, and never adjacent.
    free: Vec<Range<u64>>,
}

/// A part of a block.
#[derive(Clone, Default)]
pub struct Piece {
    pub memory: vk::DeviceMemory,
    pub range: Range<u64>,
}

impl Block {
    fn take(&mut self, bytes: u64, align: u64) -> Option<Piece> {
        let start = |free: &Range<u64>| free.start.next_multiple_of(align);
        let index = self.free.iter().position(|free| start(free) + bytes <= free.end)?;
        let free = self.free[index].clone();
        let range = start(&free)..start(&free) + bytes;
        let left = [free.start..range.start, range.end..free.end];
        self.free.splice(index..=index, left.into_iter().filter(|it| !it.is_empty()));
        Some(Piece { memory: self.memory, range })
    }

    fn give_back(&mut self, range: Range<u64>) {
        self.free.insert(self.free.partition_point(|free| free.start < range.start), range);
        self.free.dedup_by(|next, first| {
            let touch = first.end == next.start;
            if touch {
                first.end = next.end;
            }
            touch
        });
    }
}

impl Heaps {
    pub fn new(properties: vk::PhysicalDeviceMemoryProperties) -> Heaps {
        Heaps { properties, blocks: Mutex::default() }
    }

    /// The size of the largest heap.
    pub fn largest(&self) -> u64 {
        self.properties.memory_heaps_as_slice().iter().map(|heap| heap.size).max().unwrap_or(0)
    }

    /// From the first type of memory that has room, among those with the first of `preferences`
    /// and then those with the second.
    pub fn take(
        &self,
        context: &Context,
        needs: vk::MemoryRequirements,
        preferences: [Flags; 2],
    ) -> Result<Piece> {
        // Any other property takes a feature that is not enabled.
        let plain =
            Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
        let mut failure =
            Error::driver("vkAllocateMemory", format!("no heap holds {} bytes", needs.size));
        for wanted in preferences {
            for (it, index) in self.properties.memory_types_as_slice().iter().zip(0..) {
                let heap_bytes = self.properties.memory_heaps[it.heap_index as usize].size;
                let suits = it.property_flags.contains(wanted) && plain.contains(it.property_flags);
                if suits && needs.memory_type_bits >> index & 1 == 1 && needs.size <= heap_bytes {
                    match self.take_of_type(context, needs, index, heap_bytes) {
                        Ok(piece) => return Ok(piece),
                        Err(error) => failure = error,
                    }
                }
            }
        }
        Err(failure)
    }

    fn take_of_type(
        &self,
        context: &Context,
        needs: vk::MemoryRequirements,
        memory_type: u32,
        heap_bytes: u64,
    ) -> Result<Piece> {
        let (mut blocks, align) = (lock(&self.blocks), needs.alignment.max(256));
        let bytes = needs.size.next_multiple_of(256);
        let mut suitable = blocks.iter_mut().filter(|block| block.memory_type == memory_type);
        if let Some(piece) = suitable.find_map(|block| block.take(bytes, align)) {
            return Ok(piece);
        }
        let limit = context.support.limits.max_memory_allocation_count.into();
        if blocks.len() as u64 >= limit {
            return Err(Error::Limit {
                what: "the number of allocations".into(),
                found: limit + 1,
                limit,
            });
        }
        let allocate = |bytes: u64| {
            let info = vk::MemoryAllocateInfo::default().allocation_size(bytes);
            // SAFETY: the type is one of the device's, and its heap is at least that large.
            let memory = unsafe {
                context.device.allocate_memory(&info.memory_type_index(memory_type), None)
            };
            memory.checked("vkAllocateMemory").map(|memory| (memory, bytes))
        };
        let so_far: u64 = blocks.iter().map(|block| block.bytes).sum();
        let usual = (so_far / 8).clamp(LEAST_BLOCK, MOST_BLOCK).min(heap_bytes / 8);
        let (memory, block_bytes) = allocate(usual.max(bytes)).or_else(|_| allocate(bytes))?;
        let free = Vec::from_iter((bytes < block_bytes).then_some(bytes..block_bytes));
        blocks.push(Block { memory, memory_type, bytes: block_bytes, free });
        Ok(Piece { memory, range: 0..bytes })
    }

    /// Frees a block once all of it is back. A default piece is ignored.
    ///
    /// # Safety
    /// Nothing is using the piece, or will.
    pub unsafe fn give_back(&self, context: &Context, piece: &Piece) {
        let mut blocks = lock(&self.blocks);
        let Some(index) = blocks.iter().position(|block| block.memory == piece.memory) else {
            return;
        };
        let block = &mut blocks[index];
        block.give_back(piece.range.clone());
        if block.free[0] == (0..block.bytes) {
            // SAFETY: no piece of it is left.
            unsafe { context.device.free_memory(blocks.remove(index).memory, None) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_are_aligned_and_apart_and_join_again() {
        let free = Vec::from_iter(Some(0..1000));
        let mut block =
            Block { memory: vk::DeviceMemory::null(), memory_type: 0, bytes: 1000, free };
        let mut take = |bytes, align| block.take(bytes, align).map(|piece| piece.range);
        let taken = [take(10, 1), take(300, 256), take(200, 2), take(444, 4), take(47, 1)];
        assert_eq!(taken, [Some(0..10), Some(256..556), Some(10..210), Some(556..1000), None]);
        taken.into_iter().flatten().for_each(|range| block.give_back(range));
        assert_eq!((block.free.len(), &block.free[0]), (1, &(0..1000)));
    }
}
