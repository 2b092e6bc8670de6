//! An engine's own Vulkan device, buffer and command buffer, with a launch recorded into that.
//!
//! `cargo run --example vulkan_commands`. Any Vulkan 1.2 driver will do, lavapipe too.

use gemmc::vulkan::ash::{self, vk};
use gemmc::vulkan::{self, Adopted, Support};
use gemmc::{Tensor, gemm};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// One buffer holds every tensor: `a[2, 3]`, `b[3, 2]` and `c[2, 2]`.
const FLOATS: usize = 6 + 6 + 4;
const BYTES: u64 = 4 * FLOATS as u64;

/// A device that has what gemmc's kernels can use of the first physical one.
fn create_device(entry: &ash::Entry) -> Result<Adopted> {
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
    // SAFETY: each handle comes from the calls before it.
    unsafe {
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        let instance = entry.create_instance(&info, None)?;
        let physical = *instance.enumerate_physical_devices()?.first().ok_or("no Vulkan device")?;
        let families = instance.get_physical_device_queue_family_properties(physical);
        let family =
            families.iter().position(|it| it.queue_flags.contains(vk::QueueFlags::COMPUTE));
        let queue_family = family.ok_or("no queue can compute")? as u32;

        let support = Support::query(entry, &instance, vk::API_VERSION_1_2, physical)?;
        println!("enabling {:?}", support.feature_names());
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(queue_family)
            .queue_priorities(&[1.0])];
        let mut enabler = support.enabler();
        let device = instance.create_device(
            physical,
            &enabler.create_info().queue_create_infos(&queues),
            None,
        )?;
        let queue = device.get_device_queue(queue_family, 0);
        Ok(Adopted { instance, device, support, queue_family, queue })
    }
}

/// A buffer, with its memory and where the host sees that.
fn create_buffer(engine: &Adopted) -> Result<(vk::Buffer, vk::DeviceMemory, *mut [f32; FLOATS])> {
    let device = &engine.device;
    // SAFETY: each handle comes from the calls before it.
    unsafe {
        let info =
            vk::BufferCreateInfo::default().size(BYTES).usage(vk::BufferUsageFlags::STORAGE_BUFFER);
        let buffer = device.create_buffer(&info, None)?;
        let needs = device.get_buffer_memory_requirements(buffer);
        let physical = engine.instance.enumerate_physical_devices()?[0];
        let types = engine.instance.get_physical_device_memory_properties(physical).memory_types;
        let mapped = vk::MemoryPropertyFlags::HOST_VISIBLE | vk::MemoryPropertyFlags::HOST_COHERENT;
        let fits = |&i: &u32| {
            needs.memory_type_bits >> i & 1 == 1
                && types[i as usize].property_flags.contains(mapped)
        };
        let index = (0..32).find(fits).ok_or("no memory can be mapped")?;
        let info =
            vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(index);
        let memory = device.allocate_memory(&info, None)?;
        device.bind_buffer_memory(buffer, memory, 0)?;
        Ok((buffer, memory, device.map_memory(memory, 0, BYTES, Default::default())?.cast()))
    }
}

/// Records one product, and submits it three times on new numbers.
///
/// # Safety
/// The command buffer, and the buffer that is mapped at `floats`, are the engine's and are idle.
unsafe fn multiply(
    engine: Adopted,
    commands: vk::CommandBuffer,
    buffer: vk::Buffer,
    floats: *mut [f32; FLOATS],
) -> Result<()> {
    let (raw, queue) = (engine.device.clone(), engine.queue);
    // SAFETY: the caller's promise. All that gemmc makes lives until the queue is idle, and only
    // this thread uses that.
    unsafe {
        let device = vulkan::adopt(engine)?;
        let product = gemm! {
            kernel product(a: f32[M, K], b: f32[K, N]) -> f32[M, N] { dot(a, b) }
            schedule product { allow_slow = true; }
        };
        let product = product.load(&device)?;
        let workspace = product.workspace(&[("M", 2), ("N", 2), ("K", 3)])?;
        let at =
            |offset, shape| Tensor::new(vulkan::view(buffer, 0, BYTES), shape).with_offset(offset);

        raw.begin_command_buffer(commands, &Default::default())?;
        let stream = vulkan::stream(&device, commands)?;
        product.launch(&stream, &at(0, [2, 3]), &at(6, [3, 2]), &mut at(12, [2, 2]), &workspace)?;
        let written = vk::MemoryBarrier::default()
            .src_access_mask(vk::AccessFlags::SHADER_WRITE)
            .dst_access_mask(vk::AccessFlags::HOST_READ);
        let (compute, host) =
            (vk::PipelineStageFlags::COMPUTE_SHADER, vk::PipelineStageFlags::HOST);
        raw.cmd_pipeline_barrier(commands, compute, host, Default::default(), &[written], &[], &[]);
        raw.end_command_buffer(commands)?;

        for scale in [1.0, 2.0, 3.0] {
            floats.write(std::array::from_fn(|i| if i < 6 { scale } else { i as f32 }));
            raw.queue_submit(
                queue,
                &[vk::SubmitInfo::default().command_buffers(&[commands])],
                vk::Fence::null(),
            )?;
            raw.queue_wait_idle(queue)?;
            let c = &floats.read()[12..];
            println!("{c:?} on {}", device.info().name);
            assert_eq!(c, [24.0, 27.0, 24.0, 27.0].map(|sum| scale * sum));
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    // SAFETY: each handle comes from the calls before it, and is destroyed after its last use.
    unsafe {
        let entry = ash::Entry::load()?;
        let engine = create_device(&entry)?;
        let (instance, device) = (engine.instance.clone(), engine.device.clone());
        let (buffer, memory, floats) = create_buffer(&engine)?;
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(engine.queue_family);
        let pool = device.create_command_pool(&info, None)?;
        let info =
            vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);

        multiply(engine, device.allocate_command_buffers(&info)?[0], buffer, floats)?;

        device.destroy_command_pool(pool, None);
        device.destroy_buffer(buffer, None);
        device.free_memory(memory, None);
        device.destroy_device(None);
        instance.destroy_instance(None);
    }
    Ok(())
}
