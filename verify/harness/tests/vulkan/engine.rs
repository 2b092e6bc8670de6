//! Recording and replay, alone and inside an engine that owns the device.

use super::*;
use gemmc_element::Elem;
use gemmc_runtime::vulkan::ash::{self, vk};
use gemmc_runtime::vulkan::{self, Adopted, Support};
use gemmc_runtime::{Args, Kernel, Operand};

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn a_recording_replays_in_order_on_new_inputs() {
    for options in ["", ":baseline"] {
        let device = open(options);
        let (b, index) = builder(4);
        store(&b, OUTPUT, 4, index, &[b.add(load(&b, INPUT, 4, b.xor(index, 1))[0], 1)]);
        let program = Loaded::new(&device, b);
        let buffers = [(); 2].map(|()| device.alloc(16).unwrap());
        let regions = buffers.each_ref().map(|buffer| buffer.view().region());
        // More launches than one descriptor pool holds.
        let mut work = |queue: std::sync::Arc<dyn Queue>| {
            (0..300).for_each(|i| program.launch(&*queue, 1, [regions[i % 2], regions[1 - i % 2]]));
            Ok(())
        };
        let mut recording = device.backend().record(&mut work).unwrap();
        for start in [0, 1000, 5000] {
            buffers[0].write(0, &bytes(&[start, 1, 2, 3])).unwrap();
            assert!(!recording.run().unwrap().is_zero());
            assert_eq!(words(&buffers[0].to_vec().unwrap()), [start + 300, 301, 302, 303]);
        }
        let cache = vulkan::export_pipelines(&device).unwrap();
        // SAFETY: the data has just been exported.
        unsafe { vulkan::import_pipelines(&device, &cache) }.unwrap();
        device.stream().synchronize().unwrap();
    }
}

/// What an engine would own: a device, one mapped buffer, and a command buffer.
pub struct Engine {
    pub entry: ash::Entry,
    pub instance: ash::Instance,
    pub device: ash::Device,
    pub support: Support,
    pub queue: vk::Queue,
    pool: vk::CommandPool,
    commands: vk::CommandBuffer,
    memory: vk::DeviceMemory,
    arena: vk::Buffer,
}

const ARENA_HALVES: usize = 1024;

impl Engine {
    pub fn new() -> Result<Engine, Box<dyn std::error::Error>> {
        let version = vk::API_VERSION_1_2;
        let application = vk::ApplicationInfo::default().api_version(version);
        let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
        let buffer = vk::BufferCreateInfo::default().size(2 * ARENA_HALVES as u64);
        // SAFETY: each handle is used with the one that it was made from.
        unsafe {
            let entry = ash::Entry::load()?;
            let info = vk::InstanceCreateInfo::default().application_info(&application);
            let instance = entry.create_instance(&info, None)?;
            let physical = *instance.enumerate_physical_devices()?.first().ok_or("no device")?;
            let support = Support::query(&entry, &instance, version, physical)?;
            let mut enabler = support.enabler();
            let device = instance.create_device(
                physical,
                &enabler.create_info().queue_create_infos(&queues),
                None,
            )?;

            let arena =
                device.create_buffer(&buffer.usage(vk::BufferUsageFlags::STORAGE_BUFFER), None)?;
            let types = instance.get_physical_device_memory_properties(physical).memory_types;
            let coherent = |it: &vk::MemoryType| {
                it.property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT)
            };
            let info = vk::MemoryAllocateInfo::default()
                .allocation_size(device.get_buffer_memory_requirements(arena).size)
                .memory_type_index(
                    types.iter().position(coherent).ok_or("no mapped memory")? as u32
                );
            let memory = device.allocate_memory(&info, None)?;
            device.bind_buffer_memory(arena, memory, 0)?;
            let pool = device.create_command_pool(&Default::default(), None)?;
            let one =
                vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
            let (commands, queue) =
                (device.allocate_command_buffers(&one)?[0], device.get_device_queue(0, 0));
            Ok(Engine { entry, instance, device, support, queue, pool, commands, memory, arena })
        }
    }

    /// Submits the command buffer on these contents of the arena, and gives the new ones.
    fn run(&self, mut halves: [u16; ARENA_HALVES]) -> [u16; ARENA_HALVES] {
        let (device, commands) = (&self.device, [self.commands]);
        // SAFETY: the memory is that large, and the queue is idle while the host touches it.
        unsafe {
            let mapped =
                device.map_memory(self.memory, 0, vk::WHOLE_SIZE, Default::default()).unwrap();
            std::ptr::swap(mapped.cast(), &mut halves);
            let submit = vk::SubmitInfo::default().command_buffers(&commands);
            device.queue_submit(self.queue, &[submit], vk::Fence::null()).unwrap();
            device.queue_wait_idle(self.queue).unwrap();
            std::ptr::swap(mapped.cast(), &mut halves);
            device.unmap_memory(self.memory);
        }
        halves
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // SAFETY: all that was made from these has been dropped.
        unsafe {
            self.device.destroy_command_pool(self.pool, None);
            self.device.destroy_buffer(self.arena, None);
            self.device.free_memory(self.memory, None);
            self.device.destroy_device(None);
            self.instance.destroy_instance(None);
        }
    }
}

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn a_kernel_runs_in_an_engines_command_buffer_at_odd_offsets() {
    let engine = Engine::new().unwrap();
    let Engine { queue, commands, arena, .. } = engine;
    let (instance, logical) = (engine.instance.clone(), engine.device.clone());
    let adopted = Adopted {
        instance,
        device: logical,
        support: engine.support.clone(),
        queue_family: 0,
        queue,
    };
    // SAFETY: the engine is dropped last, and has one thread.
    let device = unsafe { vulkan::adopt(adopted) }.unwrap();

    let text = "kernel k(x: f16[M, K], w: f16[N, K]) -> f16[M, N] { dot(x, w) }";
    let kernel = Kernel::unloaded(&device, compile(text)).unwrap();
    let (x, w, out) = (1, 131, 301);
    // SAFETY: each range lies in the arena.
    let view =
        |start: usize, count: u64| unsafe { vulkan::view(arena, 2 * start as u64, 2 * count) };
    let params = &[view(x, 33), view(w, 3 * 33)].map(Operand::Dense);
    let args = Args { dims: &[1, 33, 3], params, result: view(out, 3), workspace: None };
    kernel.load_variant(kernel.chooser().choose(&args).unwrap()).unwrap();
    // SAFETY: the command buffer is the device's, and the stream outlives its runs.
    let stream = unsafe {
        engine.device.begin_command_buffer(commands, &Default::default()).unwrap();
        let stream = vulkan::stream(&device, commands).unwrap();
        kernel.launch(&stream, &args).unwrap();
        engine.device.end_command_buffer(commands).unwrap();
        stream
    };
    assert!(stream.synchronize().is_err());

    let half = |value: usize| Elem::F16.encode(value as f64) as u16;
    for factor in 1..=3 {
        let mut before = [0xffff; ARENA_HALVES];
        before[x..][..33].fill(half(factor));
        (0..3).for_each(|row| before[w + 33 * row..][..33].fill(half(row + 1)));
        let mut expected = before;
        (0..3).for_each(|row| expected[out + row] = half(33 * factor * (row + 1)));
        assert_eq!(engine.run(before), expected);
    }
}

pub fn compile(text: &str) -> gemmc_bundle::Kernel {
    let program = gemmc_dsl::Program::from_text(text).unwrap();
    let model = &program.default_instances()[0];
    let mut build = gemmc_codegen::plan(model, &VULKAN, &Default::default()).unwrap();
    for step in build.variants.iter_mut().flat_map(|variant| &mut variant.steps) {
        let function = gemmc_ir::Function::from_bytes(&step.program.ir).unwrap();
        step.program.code = gemmc_codegen::emit(&function, &VULKAN).unwrap();
    }
    gemmc_bundle::Kernel { signature: gemmc_codegen::signature(model), builds: vec![build] }
}
