//! Pipelines, and the interface that programs are compiled to.
//!
//! Buffers are the bindings of set 0, in order. Push constants hold the scalars in order, and then
//! a byte for each buffer: how far past the start of its binding it begins. Specialisation
//! constant 0, where a program has it, is the subgroup size, and 0 by default if any will do.
//!
//! Arguments that outgrow the device's push constants go in a uniform buffer after those bindings.

use super::Checked;
use super::adapt::adapt;
use super::commands::barrier;
use super::context::Context;
use super::memory::Allocation;
use crate::backend::{Launch, Module, Region, Value, downcast};
use crate::{Error, Result};
use ash::vk::{self, Handle};
use gemmc_bundle::{Arg, ENTRY_POINT};
use smallvec::SmallVec;
use std::ffi::CString;
use std::sync::{Arc, PoisonError};

const STORAGE: vk::DescriptorType = vk::DescriptorType::STORAGE_BUFFER;
const UNIFORM: vk::DescriptorType = vk::DescriptorType::UNIFORM_BUFFER;
const COMPUTE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;

/// The size of a buffer that holds one launch's arguments: the least range of a uniform buffer.
pub const ARGUMENT_BYTES: u32 = 16 * 1024;

pub struct Pipeline {
    context: Arc<Context>,
    /// The binding of its arguments, where they are not push constants.
    uniform: Option<u32>,
    set_layout: vk::DescriptorSetLayout,
    layout: vk::PipelineLayout,
    pipeline: vk::Pipeline,
}

impl Module for Pipeline {}

fn at_most(what: &str, found: u32, limit: u32) -> Result<()> {
    if found <= limit {
        return Ok(());
    }
    Err(Error::Limit { what: what.into(), found: found.into(), limit: limit.into() })
}

impl Pipeline {
    pub fn new(context: Arc<Context>, code: &[u8], args: &[Arg]) -> Result<Pipeline> {
        let (set_layout, layout, pipeline) = Default::default();
        let mut new = Pipeline { context, uniform: None, set_layout, layout, pipeline };
        new.create_layouts(args)?;
        new.compile(code)?;
        new.context.check_validation()?;
        Ok(new)
    }

    fn create_layouts(&mut self, args: &[Arg]) -> Result<()> {
        let Context { device, support, .. } = &*self.context;
        let is_scalar = |arg: &&Arg| matches!(arg, Arg::U32(_) | Arg::Wide(_) | Arg::Scalar(_));
        let scalars = args.iter().filter(is_scalar).count() as u32;
        let buffers = args.len() as u32 - scalars;
        let push_bytes = 4 * scalars + buffers.next_multiple_of(4);
        at_most("a program's bytes of arguments", push_bytes, ARGUMENT_BYTES)?;
        at_most("a program's number of buffers", buffers, support.info.limits.buffers)?;
        self.uniform = (push_bytes > support.limits.max_push_constants_size).then_some(buffers);

        let binding = |index, ty| {
            let binding = vk::DescriptorSetLayoutBinding::default().binding(index);
            binding.descriptor_type(ty).descriptor_count(1).stage_flags(COMPUTE)
        };
        let storage = (0..buffers).map(|index| binding(index, STORAGE));
        let bindings =
            Vec::from_iter(storage.chain(self.uniform.map(|index| binding(index, UNIFORM))));
        let mut set = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        if support.has_push_descriptors {
            set.flags = vk::DescriptorSetLayoutCreateFlags::PUSH_DESCRIPTOR_KHR;
        }
        let ranges = [vk::PushConstantRange { stage_flags: COMPUTE, offset: 0, size: push_bytes }];
        let ranges = if self.uniform.is_some() { &[][..] } else { &ranges };
        // SAFETY: both descriptions are within the device's limits.
        unsafe {
            let set = device.create_descriptor_set_layout(&set, None);
            self.set_layout = set.checked("vkCreateDescriptorSetLayout")?;
            let sets = [self.set_layout];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
            let layout = device.create_pipeline_layout(&info.push_constant_ranges(ranges), None);
            self.layout = layout.checked("vkCreatePipelineLayout")?;
        }
        Ok(())
    }

    fn compile(&mut self, code: &[u8]) -> Result<()> {
        let Context { device, support, pipeline_cache, .. } = &*self.context;
        let (words, wanted_size) = adapt(code, support.floats, self.uniform)?;
        let size = wanted_size.filter(|&size| size != 0).unwrap_or(support.subgroup_size);
        let (entries, data) = ([vk::SpecializationMapEntry::default().size(4)], size.to_ne_bytes());
        let constants = vk::SpecializationInfo::default().map_entries(&entries).data(&data);
        let mut required = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(size);
        let name = CString::new(ENTRY_POINT).unwrap_or_default();
        let mut stage = vk::PipelineShaderStageCreateInfo::default().stage(COMPUTE).name(&name);
        if wanted_size.is_some() {
            let full = vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS;
            stage = stage.flags(full).specialization_info(&constants);
        }
        if size != support.subgroup_size {
            stage = stage.push_next(&mut required);
        }
        let cache = pipeline_cache.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the compiler made the code for this interface, and its features are enabled.
        unsafe {
            let module = device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&words), None);
            let module = module.checked("vkCreateShaderModule")?;
            let info = vk::ComputePipelineCreateInfo::default().stage(stage.module(module));
            let created =
                device.create_compute_pipelines(*cache, &[info.layout(self.layout)], None);
            device.destroy_shader_module(module, None);
            self.pipeline =
                created.map_err(|(_, code)| code).checked("vkCreateComputePipelines")?[0];
        }
        Ok(())
    }

    /// The binding that covers a region, and where in it the region starts.
    fn binding(&self, region: Region) -> (vk::DescriptorBufferInfo, u8) {
        if region.bytes == 0 {
            let buffer = self.context.placeholder.buffer;
            return (vk::DescriptorBufferInfo { buffer, offset: 0, range: vk::WHOLE_SIZE }, 0);
        }
        let start =
            region.offset % self.context.support.limits.min_storage_buffer_offset_alignment.max(16);
        let (offset, range) = (region.offset - start, (start + region.bytes).next_multiple_of(4));
        (
            vk::DescriptorBufferInfo { buffer: vk::Buffer::from_raw(region.object), offset, range },
            start as u8,
        )
    }

    /// Records one launch.
    ///
    /// # Safety
    /// `commands` is recording. It, `sets` and all that the launch names are of one device.
    /// `arguments` has [`ARGUMENT_BYTES`], and no other queue uses it while `commands` runs.
    pub unsafe fn dispatch(
        commands: vk::CommandBuffer,
        sets: &mut DescriptorSets,
        arguments: &Allocation,
        launch: &Launch<'_>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for all of them.
        unsafe {
            downcast::<Pipeline>(launch.module)?.record(
                commands,
                sets,
                arguments,
                launch.values,
                launch.blocks,
            )
        }
    }

    /// # Safety
    /// As for [`Pipeline::dispatch`].
    pub unsafe fn record(
        &self,
        commands: vk::CommandBuffer,
        sets: &mut DescriptorSets,
        arguments: &Allocation,
        values: &[Value<'_>],
        blocks: u32,
    ) -> Result<()> {
        let (context, point) = (&*self.context, vk::PipelineBindPoint::COMPUTE);
        let mut push = SmallVec::<[u8; 256]>::new();
        let mut bindings = SmallVec::<[_; MOST_BUFFERS as usize]>::new();
        for value in values {
            match *value {
                Value::Buffer(region) => bindings.push(self.binding(region)),
                Value::U32(word) => push.extend(word.to_le_bytes()),
                Value::Wide(offset) => push.extend((offset as u32).to_le_bytes()),
                Value::F32(float) => push.extend(float.to_le_bytes()),
                Value::TensorMap(_) => {
                    return Err(Error::driver("vkCmdDispatch", "no tensor maps here"));
                }
            }
        }
        push.extend(bindings.iter().map(|&(_, start)| start));
        push.resize(push.len().next_multiple_of(4), 0);

        let set = match context.push_descriptors {
            Some(_) => vk::DescriptorSet::null(),
            None => sets.take(context, self.set_layout)?,
        };
        let whole = [vk::DescriptorBufferInfo {
            buffer: arguments.buffer,
            offset: 0,
            range: vk::WHOLE_SIZE,
        }];
        let mut writes = SmallVec::<[_; MOST_BUFFERS as usize]>::new();
        for ((info, _), index) in bindings.iter().zip(0..) {
            let write = vk::WriteDescriptorSet::default().dst_set(set).dst_binding(index);
            writes.push(write.descriptor_type(STORAGE).buffer_info(std::slice::from_ref(info)));
        }
        writes.extend(self.uniform.map(|binding| {
            let write = vk::WriteDescriptorSet::default().dst_set(set).dst_binding(binding);
            write.descriptor_type(UNIFORM).buffer_info(&whole)
        }));
        let rows = blocks.div_ceil(context.support.limits.max_compute_work_group_count[0]);
        let device = &context.device;
        // SAFETY: the caller vouches for the handles, and the arguments match the layout.
        unsafe {
            if self.uniform.is_some() {
                barrier(context, commands, vk::PipelineStageFlags::TRANSFER);
                device.cmd_update_buffer(commands, arguments.buffer, 0, &push);
            } else {
                device.cmd_push_constants(commands, self.layout, COMPUTE, 0, &push);
            }
            barrier(context, commands, vk::PipelineStageFlags::COMPUTE_SHADER);
            device.cmd_bind_pipeline(commands, point, self.pipeline);
            match &context.push_descriptors {
                Some(pusher) => {
                    pusher.cmd_push_descriptor_set(commands, point, self.layout, 0, &writes)
                }
                None => {
                    device.update_descriptor_sets(&writes, &[]);
                    device.cmd_bind_descriptor_sets(commands, point, self.layout, 0, &[set], &[]);
                }
            }
            device.cmd_dispatch(commands, blocks.div_ceil(rows), rows, 1);
        }
        Ok(())
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        let (_, device) = (self.context.drain(), &self.context.device);
        // SAFETY: the device's own queue is idle, and recordings keep their kernels alive.
        unsafe {
            device.destroy_pipeline(self.pipeline, None);
            device.destroy_pipeline_layout(self.layout, None);
            device.destroy_descriptor_set_layout(self.set_layout, None);
        }
    }
}

/// With the uniform buffer, as many as every device with push descriptors can push.
pub const MOST_BUFFERS: u32 = 31;
const SETS_IN_A_POOL: u32 = 256;

/// One command buffer's descriptor sets, on a device that cannot push descriptors. Its methods
/// take the context of that device.
#[derive(Default)]
pub struct DescriptorSets {
    pools: Vec<vk::DescriptorPool>,
    taken: u32,
}

impl DescriptorSets {
    /// With room for the first launches.
    pub fn prepared(context: &Context) -> Result<DescriptorSets> {
        let mut sets = DescriptorSets::default();
        if context.push_descriptors.is_none() {
            sets.grow(context)?;
        }
        Ok(sets)
    }

    fn grow(&mut self, context: &Context) -> Result<()> {
        let sizes = [(STORAGE, MOST_BUFFERS), (UNIFORM, 1)].map(|(ty, each)| {
            vk::DescriptorPoolSize { ty, descriptor_count: SETS_IN_A_POOL * each }
        });
        let info =
            vk::DescriptorPoolCreateInfo::default().max_sets(SETS_IN_A_POOL).pool_sizes(&sizes);
        // SAFETY: the description is valid.
        let pool = unsafe { context.device.create_descriptor_pool(&info, None) };
        self.pools.push(pool.checked("vkCreateDescriptorPool")?);
        Ok(())
    }

    fn take(
        &mut self,
        context: &Context,
        layout: vk::DescriptorSetLayout,
    ) -> Result<vk::DescriptorSet> {
        let (pool, layouts) = ((self.taken / SETS_IN_A_POOL) as usize, [layout]);
        if pool == self.pools.len() {
            self.grow(context)?;
        }
        let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(self.pools[pool]);
        self.taken += 1;
        // SAFETY: nothing else uses the pool, and it has room.
        let sets = unsafe { context.device.allocate_descriptor_sets(&info.set_layouts(&layouts)) };
        Ok(sets.checked("vkAllocateDescriptorSets")?[0])
    }

    /// # Safety
    /// No command buffer that uses the sets will run again.
    pub unsafe fn reset(&mut self, context: &Context) -> Result<()> {
        self.taken = 0;
        // SAFETY: the caller vouches that the sets are idle.
        let reset =
            |&pool| unsafe { context.device.reset_descriptor_pool(pool, Default::default()) };
        self.pools.iter().try_for_each(reset).checked("vkResetDescriptorPool")
    }

    /// # Safety
    /// As for `reset`.
    pub unsafe fn destroy(&mut self, context: &Context) {
        for pool in self.pools.drain(..) {
            // SAFETY: the caller vouches that the sets are idle.
            unsafe { context.device.destroy_descriptor_pool(pool, None) }
        }
    }
}
