//! What everything made from one device shares, and the device's own queue.

use super::commands::Commands;
use super::heaps::Heaps;
use super::memory::Allocation;
use super::open::Owned;
use super::pipeline::{ARGUMENT_BYTES, Pipeline};
use super::{Adopted, Checked, Support};
use crate::Result;
use crate::backend::{Launch, Queue};
use ash::{khr, vk};
use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock};

pub struct Context {
    pub device: ash::Device,
    pub support: Support,
    pub push_descriptors: Option<khr::push_descriptor::Device>,
    pub heaps: Heaps,
    pub queue_family: u32,
    pub timestamp_bits: u32,
    /// Written only to merge another into it.
    pub pipeline_cache: RwLock<vk::PipelineCache>,
    /// Bound in place of an empty buffer, since a descriptor's range cannot be empty.
    pub placeholder: Allocation,
    /// For the launches on the device's own queue whose arguments outgrow its push constants.
    pub arguments: Allocation,
    /// Made at the first upload or download.
    pub staging: Mutex<Option<Allocation>>,
    submissions: Mutex<Submissions>,
    owned: Option<Owned>,
}

struct Submissions {
    queue: vk::Queue,
    /// Oldest first.
    running: VecDeque<Commands>,
    idle: Vec<Commands>,
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Context {
    /// # Safety
    /// As for [`super::adopt`].
    pub unsafe fn new(adopted: Adopted, owned: Option<Owned>) -> Result<Context> {
        let Adopted { instance, device, support, queue_family, queue } = adopted;
        // SAFETY: the caller vouches for the handles.
        let (memory_types, families, cache) = unsafe {
            (
                instance.get_physical_device_memory_properties(support.physical),
                instance.get_physical_device_queue_family_properties(support.physical),
                device.create_pipeline_cache(&Default::default(), None),
            )
        };
        let push = || khr::push_descriptor::Device::new(&instance, &device);
        let mut context = Context {
            push_descriptors: support.has_push_descriptors.then(push),
            timestamp_bits: families
                .get(queue_family as usize)
                .map_or(0, |it| it.timestamp_valid_bits),
            pipeline_cache: RwLock::new(cache.checked("vkCreatePipelineCache")?),
            placeholder: Allocation::default(),
            arguments: Allocation::default(),
            staging: Mutex::new(None),
            submissions: Mutex::new(Submissions {
                queue,
                running: VecDeque::new(),
                idle: Vec::new(),
            }),
            device,
            support,
            heaps: Heaps::new(memory_types),
            queue_family,
            owned,
        };
        context.placeholder = Allocation::on_device(&context, 16)?;
        context.arguments = Allocation::on_device(&context, ARGUMENT_BYTES.into())?;
        Ok(context)
    }

    pub fn check_validation(&self) -> Result<()> {
        self.owned.as_ref().map_or(Ok(()), Owned::check_validation)
    }

    /// Submits what `record` records, without waiting. Command buffers that have run are used again.
    pub fn submit(&self, record: impl FnOnce(&mut Commands) -> Result<()>) -> Result<()> {
        let mut submissions = lock(&self.submissions);
        let Submissions { queue, running, idle } = &mut *submissions;
        idle.extend(running.pop_front_if(|oldest| oldest.has_run(self)));
        let mut commands = idle.pop().map_or_else(|| Commands::new(self), Ok)?;
        let submitted = commands.begin(self).and_then(|()| {
            record(&mut commands)?;
            commands.end(self)?;
            commands.submit(self, *queue)
        });
        match submitted {
            Ok(()) => running.push_back(commands),
            Err(_) => idle.push(commands),
        }
        submitted
    }

    /// Submits finished commands, and waits for them.
    pub fn run(&self, commands: &mut Commands) -> Result<()> {
        commands.submit(self, lock(&self.submissions).queue)?;
        commands.wait(self)?;
        self.check_validation()
    }

    /// Waits for all that `submit` has submitted.
    pub fn drain(&self) -> Result<()> {
        let mut submissions = lock(&self.submissions);
        let Submissions { running, idle, .. } = &mut *submissions;
        running.iter().try_for_each(|commands| commands.wait(self))?;
        idle.extend(running.drain(..));
        Ok(())
    }

    pub fn export_pipelines(&self) -> Result<Vec<u8>> {
        let cache = self.pipeline_cache.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the cache is this device's.
        unsafe { self.device.get_pipeline_cache_data(*cache) }.checked("vkGetPipelineCacheData")
    }

    /// # Safety
    /// `data` came whole from `export_pipelines`.
    pub unsafe fn import_pipelines(&self, data: &[u8]) -> Result<()> {
        let cache = self.pipeline_cache.write().unwrap_or_else(PoisonError::into_inner);
        let info = vk::PipelineCacheCreateInfo::default().initial_data(data);
        // SAFETY: the caller vouches for the data, and the lock keeps others from the cache.
        unsafe {
            let extra =
                self.device.create_pipeline_cache(&info, None).checked("vkCreatePipelineCache")?;
            let merged = self.device.merge_pipeline_caches(*cache, &[extra]);
            self.device.destroy_pipeline_cache(extra, None);
            merged.checked("vkMergePipelineCaches")
        }
    }
}

impl Queue for Context {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        self.submit(|commands| {
            // SAFETY: the caller vouches for the launch, and `submit` has begun the buffer.
            unsafe {
                Pipeline::dispatch(commands.buffer, &mut commands.sets, &self.arguments, launch)
            }
        })
    }

    fn synchronize(&self) -> Result<()> {
        self.drain()?;
        self.check_validation()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = self.drain();
        let submissions = &mut *lock(&self.submissions);
        let cache = self.pipeline_cache.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: nothing is running, or the device is lost, and nothing else holds these.
        unsafe {
            for commands in submissions.idle.iter_mut().chain(&mut submissions.running) {
                commands.destroy(self);
            }
            for allocation in lock(&self.staging).iter().chain([&self.placeholder, &self.arguments])
            {
                allocation.destroy(self);
            }
            self.device.destroy_pipeline_cache(*cache, None);
        }
    }
}
