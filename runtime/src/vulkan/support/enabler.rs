//! The extensions and features that a device must be created with.

use super::Support;
use crate::vulkan::{bfloat16, nv2};
use ash::{ext, khr, vk};
use gemmc_bundle::Feature;
use gemmc_element::Elem;
use std::ffi::{CStr, c_char};

/// The structures that turn features on, to be chained into a `VkDeviceCreateInfo`.
pub struct Enabler {
    extensions: Vec<&'static CStr>,
    pointers: Vec<*const c_char>,
    pub(super) v12: vk::PhysicalDeviceVulkan12Features<'static>,
    pub(super) sizes: vk::PhysicalDeviceSubgroupSizeControlFeatures<'static>,
    pub(super) dots: vk::PhysicalDeviceShaderIntegerDotProductFeatures<'static>,
    pub(super) matrices: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>,
    pub(super) nv2: nv2::Features,
    pub(super) bfloat16: bfloat16::Features,
}

/// Chains each structure whose extension `$has`.
macro_rules! chain {
    ($head:expr, $has:expr, $($name:expr => $structure:expr),*) => {{
        let mut head = $head;
        $(if $has($name) { head = head.push_next(&mut $structure); })*
        head
    }};
}

pub(super) use chain;

macro_rules! chain_features {
    ($head:expr, $enabler:expr) => {
        chain!($head.push_next(&mut $enabler.v12), |name| $enabler.extensions.contains(&name),
            ext::subgroup_size_control::NAME => $enabler.sizes,
            khr::shader_integer_dot_product::NAME => $enabler.dots,
            khr::cooperative_matrix::NAME => $enabler.matrices,
            nv2::NAME => $enabler.nv2,
            bfloat16::NAME => $enabler.bfloat16)
    };
}

impl Enabler {
    pub(super) fn blank(extensions: Vec<&'static CStr>) -> Enabler {
        Enabler {
            pointers: extensions.iter().map(|name| name.as_ptr()).collect(),
            extensions,
            v12: Default::default(),
            sizes: Default::default(),
            dots: Default::default(),
            matrices: Default::default(),
            nv2: nv2::Features::new(false),
            bfloat16: bfloat16::Features::new(false),
        }
    }

    /// For the driver to fill in with what it offers.
    pub(super) fn offer(&mut self) -> vk::PhysicalDeviceFeatures2<'_> {
        chain_features!(vk::PhysicalDeviceFeatures2::default(), self)
    }

    /// A `VkDeviceCreateInfo` that lacks only its queues.
    pub fn create_info(&mut self) -> vk::DeviceCreateInfo<'_> {
        // A structure that is still linked from an earlier call would be chained into a ring.
        let links = [
            &mut self.v12.p_next,
            &mut self.sizes.p_next,
            &mut self.dots.p_next,
            &mut self.matrices.p_next,
            &mut self.nv2.p_next,
            &mut self.bfloat16.p_next,
        ];
        links.into_iter().for_each(|link| *link = std::ptr::null_mut());
        chain_features!(vk::DeviceCreateInfo::default(), self)
            .enabled_extension_names(&self.pointers)
    }
}

impl Support {
    fn has_matrices_of(&self, elem: Elem) -> bool {
        let takes =
            |it: &Feature| matches!(*it, Feature::CooperativeMatrix { input, .. } if input == elem);
        self.features().iter().any(takes)
    }

    fn has_matrices(&self) -> bool {
        let is_matrix = |feature: &Feature| matches!(feature, Feature::CooperativeMatrix { .. });
        self.has(Feature::CooperativeMatrix2) || self.features().iter().any(is_matrix)
    }

    /// The device extensions to enable.
    pub fn extensions(&self) -> Vec<&'static CStr> {
        let all = [
            (self.is_portability_subset, khr::portability_subset::NAME),
            (self.has_push_descriptors, khr::push_descriptor::NAME),
            (self.has(Feature::SubgroupArithmetic), ext::subgroup_size_control::NAME),
            (self.has(Feature::IntegerDot), khr::shader_integer_dot_product::NAME),
            (self.has_matrices(), khr::cooperative_matrix::NAME),
            (self.has(Feature::CooperativeMatrix2), nv2::NAME),
            (self.has_matrices_of(Elem::BF16), bfloat16::NAME),
        ];
        all.into_iter().filter_map(|(wanted, name)| wanted.then_some(name)).collect()
    }

    /// The device features to enable, as Vulkan's specification spells them.
    pub fn feature_names(&self) -> Vec<&'static str> {
        let on = self.enabler();
        let all = [
            (on.v12.shader_float16, "shaderFloat16"),
            (on.v12.shader_int8, "shaderInt8"),
            (on.v12.vulkan_memory_model, "vulkanMemoryModel"),
            (on.v12.vulkan_memory_model_device_scope, "vulkanMemoryModelDeviceScope"),
            (on.v12.buffer_device_address, "bufferDeviceAddress"),
            (on.sizes.subgroup_size_control, "subgroupSizeControl"),
            (on.sizes.compute_full_subgroups, "computeFullSubgroups"),
            (on.dots.shader_integer_dot_product, "shaderIntegerDotProduct"),
            (on.matrices.cooperative_matrix, "cooperativeMatrix"),
        ];
        let nv2 = nv2::Features::NAMES.map(|name| (on.nv2.suffice().into(), name));
        let bfloat16 = bfloat16::Features::NAMES.map(|name| (on.bfloat16.suffice().into(), name));
        all.into_iter()
            .chain(nv2)
            .chain(bfloat16)
            .filter(|(on, _)| *on == vk::TRUE)
            .map(|(_, name)| name)
            .collect()
    }

    /// Enables those extensions and features, for a caller who needs no others.
    pub fn enabler(&self) -> Enabler {
        let mut on = Enabler::blank(self.extensions());
        let subgroups = self.has(Feature::SubgroupArithmetic);
        on.v12 = (on.v12)
            .shader_float16(self.has(Feature::HalfArithmetic))
            .shader_int8(self.has_matrices_of(Elem::Int(8)))
            .vulkan_memory_model(self.has_matrices())
            .vulkan_memory_model_device_scope(self.has_matrices())
            .buffer_device_address(self.has(Feature::CooperativeMatrix2));
        on.sizes = on.sizes.subgroup_size_control(subgroups).compute_full_subgroups(subgroups);
        on.dots = on.dots.shader_integer_dot_product(self.has(Feature::IntegerDot));
        on.matrices = on.matrices.cooperative_matrix(self.has_matrices());
        on.nv2 = nv2::Features::new(self.has(Feature::CooperativeMatrix2));
        on.bfloat16 = bfloat16::Features::new(self.has_matrices_of(Elem::BF16));
        on
    }
}
