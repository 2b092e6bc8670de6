//! `VK_KHR_shader_bfloat16`, which `ash` does not declare.

use ash::vk;
use std::ffi::{CStr, c_void};

pub const NAME: &CStr = c"VK_KHR_shader_bfloat16";
pub const COMPONENT: vk::ComponentTypeKHR = vk::ComponentTypeKHR::from_raw(1_000_141_000);

/// `VkPhysicalDeviceShaderBfloat16FeaturesKHR`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Features {
    s_type: vk::StructureType,
    pub p_next: *mut c_void,
    has_type: vk::Bool32,
    dot_product: vk::Bool32,
    cooperative_matrix: vk::Bool32,
}

// SAFETY: the structure starts with its type and a next pointer, and extends this one.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Features {}
// SAFETY: as above.
unsafe impl vk::ExtendsDeviceCreateInfo for Features {}

impl Features {
    pub const NAMES: [&str; 2] = ["shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"];

    /// With those that kernels use both on, or both off.
    pub fn new(on: bool) -> Features {
        Features {
            s_type: vk::StructureType::from_raw(1_000_141_000),
            p_next: std::ptr::null_mut(),
            has_type: on.into(),
            dot_product: vk::FALSE,
            cooperative_matrix: on.into(),
        }
    }

    pub fn suffice(&self) -> bool {
        self.has_type & self.cooperative_matrix != 0
    }
}
