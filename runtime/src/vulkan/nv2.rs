//! `VK_NV_cooperative_matrix2`, which `ash` does not declare.

use ash::vk;
use std::ffi::{CStr, c_void};
use std::ptr;

pub const NAME: &CStr = c"VK_NV_cooperative_matrix2";

/// `VkPhysicalDeviceCooperativeMatrix2FeaturesNV`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Features {
    s_type: vk::StructureType,
    pub p_next: *mut c_void,
    workgroup_scope: vk::Bool32,
    flexible_dimensions: vk::Bool32,
    reductions: vk::Bool32,
    conversions: vk::Bool32,
    per_element_operations: vk::Bool32,
    tensor_addressing: vk::Bool32,
    block_loads: vk::Bool32,
}

// SAFETY: the structure starts with its type and a next pointer, and extends this one.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Features {}
// SAFETY: as above.
unsafe impl vk::ExtendsDeviceCreateInfo for Features {}

impl Features {
    pub const NAMES: [&str; 5] = [
        "cooperativeMatrixWorkgroupScope",
        "cooperativeMatrixFlexibleDimensions",
        "cooperativeMatrixPerElementOperations",
        "cooperativeMatrixTensorAddressing",
        "cooperativeMatrixBlockLoads",
    ];

    /// With those that kernels use all on, or all off.
    pub fn new(on: bool) -> Features {
        Features {
            s_type: vk::StructureType::from_raw(1_000_593_000),
            p_next: ptr::null_mut(),
            workgroup_scope: on.into(),
            flexible_dimensions: on.into(),
            reductions: vk::FALSE,
            conversions: vk::FALSE,
            per_element_operations: on.into(),
            tensor_addressing: on.into(),
            block_loads: on.into(),
        }
    }

    pub fn suffice(&self) -> bool {
        let matrices = self.workgroup_scope & self.flexible_dimensions;
        matrices & self.per_element_operations & self.tensor_addressing & self.block_loads != 0
    }
}

/// `VkCooperativeMatrixFlexibleDimensionsPropertiesNV`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Dimensions {
    s_type: vk::StructureType,
    p_next: *mut c_void,
    granularity: [u32; 3],
    types: [vk::ComponentTypeKHR; 4],
    saturates: vk::Bool32,
    scope: vk::ScopeKHR,
    threads: u32,
}

type ListDimensions =
    unsafe extern "system" fn(vk::PhysicalDevice, *mut u32, *mut Dimensions) -> vk::Result;

/// Whether workgroups of 128 and 256 threads multiply `f16` into `f32` at every multiple of
/// 32 x 32 x 32, which is what [`gemmc_bundle::Feature::CooperativeMatrix2`] stands for.
///
/// # Safety
/// `physical` belongs to `instance`, and has the extension.
pub unsafe fn has_shapes(
    entry: &ash::Entry,
    instance: &ash::Instance,
    physical: vk::PhysicalDevice,
) -> bool {
    let name = c"vkGetPhysicalDeviceCooperativeMatrixFlexibleDimensionsPropertiesNV";
    let blank = Dimensions {
        s_type: vk::StructureType::from_raw(1_000_593_001),
        p_next: ptr::null_mut(),
        granularity: [0; 3],
        types: Default::default(),
        saturates: vk::FALSE,
        scope: vk::ScopeKHR::default(),
        threads: 0,
    };
    // SAFETY: the function of that name has this type, and fills at most `count` entries.
    let all = unsafe {
        let Some(function) = entry.get_instance_proc_addr(instance.handle(), name.as_ptr()) else {
            return false;
        };
        let list = std::mem::transmute::<unsafe extern "system" fn(), ListDimensions>(function);
        let mut count = 0;
        let _ = list(physical, &mut count, ptr::null_mut());
        let mut all = vec![blank; count as usize];
        let _ = list(physical, &mut count, all.as_mut_ptr());
        all
    };
    let (half, single) = (vk::ComponentTypeKHR::FLOAT16, vk::ComponentTypeKHR::FLOAT32);
    let serves = |shape: &Dimensions| {
        shape.scope == vk::ScopeKHR::WORKGROUP
            && shape.types == [half, half, single, single]
            && shape.granularity.iter().all(|&step| 32u32.is_multiple_of(step))
    };
    [128, 256]
        .iter()
        .all(|&threads| all.iter().any(|shape| shape.threads == threads && serves(shape)))
}
