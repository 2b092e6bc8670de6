//! A real driver, made to answer as a poorer one would.

use super::engine::{Engine, compile};
use gemmc_bundle::Feature;
use gemmc_runtime::vulkan::ash::{self, vk};
use gemmc_runtime::vulkan::{self, Adopted, Support};
use gemmc_runtime::{Device, Kernel};
use std::cell::{Cell, RefCell};
use std::ffi::{CStr, c_char};
use std::mem::transmute;

const LOCAL_BYTES: u64 = 8 << 20;

thread_local! {
    static REAL: RefCell<Option<(ash::Entry, ash::Instance, ash::Device)>> = const { RefCell::new(None) };
    static LOCAL_TAKEN: Cell<u64> = const { Cell::new(0) };
    static ALLOCATIONS: Cell<u32> = const { Cell::new(0) };
    static REFUSED_MODULES: Cell<u32> = const { Cell::new(0) };
}

fn real() -> (ash::Entry, ash::Instance, ash::Device) {
    REAL.with_borrow(|real| real.clone().unwrap())
}

/// Type 0 is a small local heap, and type 1 the system's memory. Both are the real type 0.
unsafe extern "system" fn memory_properties(
    physical: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceMemoryProperties,
) {
    // SAFETY: the caller keeps the real function's contract.
    let (mut all, out) =
        unsafe { (real().1.get_physical_device_memory_properties(physical), &mut *out) };
    let (local, flags) =
        (vk::MemoryPropertyFlags::DEVICE_LOCAL, all.memory_types[0].property_flags);
    (all.memory_type_count, all.memory_heap_count) = (2, 2);
    all.memory_heaps[1] = all.memory_heaps[0];
    all.memory_heaps[0].size = LOCAL_BYTES;
    all.memory_types[0] = vk::MemoryType { property_flags: local, heap_index: 0 };
    all.memory_types[1] = vk::MemoryType { property_flags: flags & !local, heap_index: 1 };
    *out = all;
}

unsafe extern "system" fn requirements(
    _: vk::Device,
    buffer: vk::Buffer,
    out: *mut vk::MemoryRequirements,
) {
    // SAFETY: as above.
    unsafe { *out = real().2.get_buffer_memory_requirements(buffer).memory_type_bits(0b11) };
}

unsafe extern "system" fn allocate(
    device: vk::Device,
    info: *const vk::MemoryAllocateInfo,
    callbacks: *const vk::AllocationCallbacks,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    // SAFETY: as above.
    let info = unsafe { *info };
    if info.memory_type_index == 0 {
        if LOCAL_TAKEN.get() + info.allocation_size > LOCAL_BYTES {
            return vk::Result::ERROR_OUT_OF_DEVICE_MEMORY;
        }
        LOCAL_TAKEN.set(LOCAL_TAKEN.get() + info.allocation_size);
    }
    ALLOCATIONS.set(ALLOCATIONS.get() + 1);
    // SAFETY: as above.
    unsafe {
        (real().2.fp_v1_0().allocate_memory)(device, &info.memory_type_index(0), callbacks, out)
    }
}

/// It lists the shape that NVIDIA's lanes are for.
unsafe extern "system" fn matrices(
    _: vk::PhysicalDevice,
    count: *mut u32,
    out: *mut vk::CooperativeMatrixPropertiesKHR,
) -> vk::Result {
    let (half, float) = (vk::ComponentTypeKHR::FLOAT16, vk::ComponentTypeKHR::FLOAT32);
    let shape = vk::CooperativeMatrixPropertiesKHR::default().m_size(16).n_size(8).k_size(16);
    let shape = shape.a_type(half).b_type(half).c_type(float).result_type(float);
    // SAFETY: as above.
    unsafe {
        *count = 1;
        out.as_mut().into_iter().for_each(|out| *out = shape.scope(vk::ScopeKHR::SUBGROUP));
    }
    vk::Result::SUCCESS
}

/// It has subgroups of 32 too.
unsafe extern "system" fn properties(
    physical: vk::PhysicalDevice,
    out: *mut vk::PhysicalDeviceProperties2,
) {
    // SAFETY: as above, and each structure of the chain says what it is.
    unsafe {
        (real().1.fp_v1_1().get_physical_device_properties2)(physical, out);
        let mut link = out.cast::<vk::BaseOutStructure>();
        while let Some(structure) = link.as_ref() {
            if structure.s_type
                == vk::StructureType::PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES
            {
                let sizes = &mut *link.cast::<vk::PhysicalDeviceSubgroupSizeControlProperties>();
                sizes.max_subgroup_size = sizes.max_subgroup_size.max(32);
                sizes.required_subgroup_size_stages = vk::ShaderStageFlags::COMPUTE;
            }
            link = (*link).p_next;
        }
    }
}

/// It refuses the first module, which is the check of those lanes.
unsafe extern "system" fn create_module(
    device: vk::Device,
    info: *const vk::ShaderModuleCreateInfo,
    callbacks: *const vk::AllocationCallbacks,
    out: *mut vk::ShaderModule,
) -> vk::Result {
    if REFUSED_MODULES.replace(1) == 0 {
        return vk::Result::ERROR_UNKNOWN;
    }
    // SAFETY: as above.
    unsafe { (real().2.fp_v1_0().create_shader_module)(device, info, callbacks, out) }
}

fn replacement(name: &CStr) -> vk::PFN_vkVoidFunction {
    let function = match name.to_bytes() {
        b"vkGetPhysicalDeviceMemoryProperties" => memory_properties as *const (),
        b"vkGetBufferMemoryRequirements" => requirements as _,
        b"vkAllocateMemory" => allocate as _,
        b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR" => matrices as _,
        b"vkGetPhysicalDeviceProperties2" => properties as _,
        b"vkCreateShaderModule" => create_module as _,
        _ => return None,
    };
    // SAFETY: Vulkan gives every function as this type.
    Some(unsafe { transmute::<*const (), unsafe extern "system" fn()>(function) })
}

unsafe extern "system" fn look_up(
    instance: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    // SAFETY: as above.
    unsafe { replacement(CStr::from_ptr(name)).or(real().0.get_instance_proc_addr(instance, name)) }
}

/// Runs `check` on the engine's device, seen through those functions.
fn with_stingy_device(check: impl FnOnce(&Support, Device)) {
    let engine = Engine::new().unwrap();
    REAL.set(Some((engine.entry.clone(), engine.instance.clone(), engine.device.clone())));
    // SAFETY: each replacement keeps its function's contract, and the engine is dropped last.
    unsafe {
        let entry = ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr: look_up });
        let instance = ash::Instance::load(entry.static_fn(), engine.instance.handle());
        let logical = engine.device.handle();
        let load = |name: &CStr| {
            replacement(name).or(instance.get_device_proc_addr(logical, name.as_ptr()))
        };
        let device = ash::Device::load_with(
            |name| load(name).map_or(std::ptr::null(), |it| it as _),
            logical,
        );
        let physical = instance.enumerate_physical_devices().unwrap()[0];
        let support = Support::query(&entry, &instance, vk::API_VERSION_1_2, physical).unwrap();
        let adopted = Adopted {
            instance,
            device,
            support: support.clone(),
            queue_family: 0,
            queue: engine.queue,
        };
        check(&support, vulkan::adopt(adopted).unwrap());
    }
}

#[test]
#[ignore = "needs lavapipe"]
fn buffers_outnumber_allocations_and_outgrow_local_memory() {
    with_stingy_device(|_, device| {
        let many = Vec::from_iter((0..5000).map(|_| device.alloc(4096).unwrap()));
        let large = device.alloc(2 * LOCAL_BYTES).unwrap();
        assert!(
            LOCAL_TAKEN.get() > LOCAL_BYTES / 2 && ALLOCATIONS.get() < 40,
            "{}",
            ALLOCATIONS.get()
        );
        let some = || many.iter().step_by(99).chain([&large]).zip(1..);
        some().for_each(|(buffer, byte)| buffer.write(0, &[byte; 4096]).unwrap());
        some().for_each(|(buffer, byte)| assert!(buffer.to_vec().unwrap()[..4096] == [byte; 4096]));
        assert!(many[1].to_vec().unwrap() == [0; 4096]);
    });
}

#[test]
#[ignore = "needs lavapipe"]
fn a_check_of_the_lanes_that_cannot_run_costs_only_that_tier() {
    with_stingy_device(|listed, device| {
        let mut rest = listed.features().to_vec();
        rest.retain(|feature| *feature != Feature::NvidiaLanes);
        assert!(rest.len() < listed.features().len() && REFUSED_MODULES.get() == 1);
        assert_eq!(device.info().features, Some(rest));
        let text = "kernel k(x: f32[M, K], w: f32[N, K]) -> f32[M, N] { dot(x, w) }";
        let kernel = Kernel::unloaded(&device, compile(text)).unwrap();
        kernel.load_variant(kernel.chooser().find("tiled.general").unwrap()).unwrap();
    });
}
