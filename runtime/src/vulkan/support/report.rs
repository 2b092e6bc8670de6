//! What a driver says of a device, and which of that can be trusted.

use super::enabler::{Enabler, chain};
use super::{FloatControls, Support, launch_limits, may_have_nvidia_lanes};
use crate::vulkan::{Checked, bfloat16, nv2, unavailable};
use crate::{DeviceInfo, Result};
use ash::{amd, ext, khr, nv, vk};
use gemmc_bundle::Feature;
use gemmc_element::Elem;
use std::ffi::CStr;

/// A PCI vendor.
const AMD: u32 = 0x1002;

const KNOWN_EXTENSIONS: [&CStr; 9] = [
    khr::portability_subset::NAME,
    khr::push_descriptor::NAME,
    ext::subgroup_size_control::NAME,
    khr::shader_integer_dot_product::NAME,
    khr::cooperative_matrix::NAME,
    nv2::NAME,
    bfloat16::NAME,
    nv::shader_sm_builtins::NAME,
    amd::shader_core_properties2::NAME,
];

fn text(name: Result<&CStr, impl Sized>) -> String {
    name.map(CStr::to_string_lossy).unwrap_or_default().into_owned()
}

/// Everything that is asked of the driver.
#[derive(Default)]
struct Report {
    core: vk::PhysicalDeviceProperties,
    v11: vk::PhysicalDeviceVulkan11Properties<'static>,
    v12: vk::PhysicalDeviceVulkan12Properties<'static>,
    sizes: vk::PhysicalDeviceSubgroupSizeControlProperties<'static>,
    dots: vk::PhysicalDeviceShaderIntegerDotProductProperties<'static>,
    nvidia: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>,
    amd: vk::PhysicalDeviceShaderCoreProperties2AMD<'static>,
}

impl Support {
    /// Asks a device what it has. `api_version` is the one that `instance` was created with.
    ///
    /// # Safety
    /// `physical` belongs to `instance`, which `entry` created.
    pub unsafe fn query(
        entry: &ash::Entry,
        instance: &ash::Instance,
        api_version: u32,
        physical: vk::PhysicalDevice,
    ) -> Result<Support> {
        // SAFETY: the caller vouches for the handles.
        let (core, listed) = unsafe {
            let listed = instance.enumerate_device_extension_properties(physical);
            (instance.get_physical_device_properties(physical), listed)
        };
        let version = api_version.min(core.api_version);
        if version < vk::API_VERSION_1_2 {
            let (name, minor) = (text(core.device_name_as_c_str()), vk::api_version_minor(version));
            return Err(unavailable(format!("{name} has Vulkan 1.{minor}, and kernels need 1.2")));
        }
        let listed = listed.checked("vkEnumerateDeviceExtensionProperties")?;
        let has = |name: &CStr| listed.iter().any(|it| it.extension_name_as_c_str() == Ok(name));
        let mut offered =
            Enabler::blank(KNOWN_EXTENSIONS.into_iter().filter(|it| has(it)).collect());
        let mut report = Report { core, ..Report::default() };
        let head = vk::PhysicalDeviceProperties2::default();
        let mut properties = chain!(head.push_next(&mut report.v11).push_next(&mut report.v12), has,
            ext::subgroup_size_control::NAME => report.sizes,
            khr::shader_integer_dot_product::NAME => report.dots,
            nv::shader_sm_builtins::NAME => report.nvidia,
            amd::shader_core_properties2::NAME => report.amd);
        let mut features = offered.offer();
        // SAFETY: the device has Vulkan 1.2, and the extension of each structure and function.
        let (shapes, has_nv2) = unsafe {
            instance.get_physical_device_properties2(physical, &mut properties);
            instance.get_physical_device_features2(physical, &mut features);
            let shapes = match offered.matrices.cooperative_matrix {
                vk::FALSE => Vec::new(),
                _ => matrix_shapes(
                    &khr::cooperative_matrix::Instance::new(entry, instance),
                    physical,
                ),
            };
            (shapes, offered.nv2.suffice() && nv2::has_shapes(entry, instance, physical))
        };
        let features = report.features(&offered, shapes, has_nv2 && version >= vk::API_VERSION_1_3);
        Ok(Support {
            physical,
            info: report.info(features),
            limits: core.limits,
            largest_allocation: u64::MAX,
            is_software: report.is_software(),
            is_discrete: core.device_type == vk::PhysicalDeviceType::DISCRETE_GPU,
            is_amd: report.core.vendor_id == AMD,
            has_push_descriptors: has(khr::push_descriptor::NAME),
            subgroup_size: report.v11.subgroup_size,
            floats: report.floats(),
            is_portability_subset: has(khr::portability_subset::NAME),
        })
    }
}

/// The subgroup-wide products that sum into 32 bits.
///
/// # Safety
/// `physical` belongs to the instance, and has the extension.
unsafe fn matrix_shapes(
    instance: &khr::cooperative_matrix::Instance,
    physical: vk::PhysicalDevice,
) -> Vec<Feature> {
    type Component = vk::ComponentTypeKHR;
    // SAFETY: the caller vouches for the device.
    let listed = unsafe { instance.get_physical_device_cooperative_matrix_properties(physical) };
    let feature = |it: vk::CooperativeMatrixPropertiesKHR| {
        let input = match (it.a_type, it.c_type) {
            (Component::FLOAT16, Component::FLOAT32) => Elem::F16,
            (bfloat16::COMPONENT, Component::FLOAT32) => Elem::BF16,
            (Component::SINT8, Component::SINT32) => Elem::Int(8),
            _ => return None,
        };
        let is_plain =
            it.scope == vk::ScopeKHR::SUBGROUP && it.saturating_accumulation == vk::FALSE;
        let shape = [it.m_size, it.n_size, it.k_size];
        (is_plain && it.b_type == it.a_type && it.result_type == it.c_type)
            .then_some(Feature::CooperativeMatrix { shape, input })
    };
    listed.unwrap_or_default().into_iter().filter_map(feature).collect()
}

impl Report {
    fn is_software(&self) -> bool {
        self.core.device_type == vk::PhysicalDeviceType::CPU
    }

    fn floats(&self) -> FloatControls {
        let v12 = &self.v12;
        let [ties_subnormals, ties_rounding] =
            [v12.denorm_behavior_independence, v12.rounding_mode_independence]
                .map(|it| it == vk::ShaderFloatControlsIndependence::NONE);
        let modes = v12.shader_denorm_preserve_float16
            & v12.shader_rounding_mode_rte_float16
            & v12.shader_signed_zero_inf_nan_preserve_float16;
        FloatControls {
            keeps_special_singles: v12.shader_signed_zero_inf_nan_preserve_float32 == vk::TRUE,
            has_exact_halves: modes == vk::TRUE
                && (!ties_subnormals || v12.shader_denorm_preserve_float32 == vk::TRUE)
                && (!ties_rounding || v12.shader_rounding_mode_rte_float32 == vk::TRUE),
            ties_subnormals,
            ties_rounding,
        }
    }

    /// Some drivers list cooperative matrices that are broken, or slower than plain arithmetic.
    fn has_useful_matrices(&self) -> bool {
        match self.v12.driver_id {
            // Mixed-sign dot products came with the matrix unit, in RDNA 3.
            vk::DriverId::AMD_PROPRIETARY | vk::DriverId::AMD_OPEN_SOURCE => {
                self.dots.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated == vk::TRUE
            }
            // Subgroups of 8 went with Xe2.
            vk::DriverId::INTEL_PROPRIETARY_WINDOWS | vk::DriverId::INTEL_OPEN_SOURCE_MESA => {
                self.sizes.min_subgroup_size >= 16
            }
            // lavapipe lists its matrices at every subgroup size, and crashes at all but one.
            vk::DriverId::MESA_LLVMPIPE => self.v11.subgroup_size == 8,
            _ => true,
        }
    }

    fn subgroup_features(&self, offered: &Enabler) -> Vec<Feature> {
        type Kinds = vk::SubgroupFeatureFlags;
        let compute = vk::ShaderStageFlags::COMPUTE;
        let usable = offered.sizes.compute_full_subgroups & offered.sizes.subgroup_size_control
            != 0
            && self.v11.subgroup_size >= 4
            && self.v11.subgroup_supported_stages.contains(compute)
            && self.v11.subgroup_supported_operations.contains(Kinds::ARITHMETIC | Kinds::SHUFFLE);
        // MoltenVK lists them on AMD's GPUs too, where they give wrong sums.
        let are_broken = self.v12.driver_id == vk::DriverId::MOLTENVK && self.core.vendor_id == AMD;
        if !usable || are_broken {
            return Vec::new();
        }
        let range = match self.sizes.required_subgroup_size_stages.contains(compute) {
            true => self.sizes.min_subgroup_size..=self.sizes.max_subgroup_size,
            false => self.v11.subgroup_size..=self.v11.subgroup_size,
        };
        let sizes = range.filter(|size| size.is_power_of_two()).map(Feature::SubgroupSize);
        [Feature::SubgroupArithmetic].into_iter().chain(sizes).collect()
    }

    /// A software device is there to test variants, so it gets those that it is merely able to run.
    fn features(&self, offered: &Enabler, mut shapes: Vec<Feature>, has_nv2: bool) -> Vec<Feature> {
        let v12 = &offered.v12;
        let mut features = self.subgroup_features(offered);
        if v12.shader_float16 == vk::TRUE && (self.floats().has_exact_halves || self.is_software())
        {
            features.push(Feature::HalfArithmetic);
        }
        let fast_dots = self.dots.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE;
        if offered.dots.shader_integer_dot_product == vk::TRUE && (fast_dots || self.is_software())
        {
            features.push(Feature::IntegerDot);
        }
        // Once the model is on, even programs that do not use it need this for their atomics.
        let has_model = v12.vulkan_memory_model & v12.vulkan_memory_model_device_scope == vk::TRUE;
        if has_model && self.has_useful_matrices() {
            shapes.retain(|shape| match shape {
                Feature::CooperativeMatrix { input: Elem::F16, .. } => true,
                Feature::CooperativeMatrix { input: Elem::BF16, .. } => offered.bfloat16.suffice(),
                _ => v12.shader_int8 == vk::TRUE,
            });
            features.extend(shapes);
            if may_have_nvidia_lanes(&features) {
                features.push(Feature::NvidiaLanes);
            }
            if has_nv2 && v12.buffer_device_address == vk::TRUE {
                features.push(Feature::CooperativeMatrix2);
            }
        }
        features
    }

    fn info(&self, features: Vec<Feature>) -> DeviceInfo {
        let reported = self.nvidia.shader_sm_count.max(self.amd.active_compute_unit_count);
        let estimate =
            if self.core.device_type == vk::PhysicalDeviceType::DISCRETE_GPU { 32 } else { 8 };
        let driver = [self.v12.driver_name_as_c_str(), self.v12.driver_info_as_c_str()].map(text);
        DeviceInfo {
            kind: "vulkan",
            name: text(self.core.device_name_as_c_str()),
            driver: driver.join(" "),
            archs: vec![gemmc_arch::VULKAN.name.into()],
            features: Some(features),
            limits: launch_limits(&self.core.limits),
            processors: if reported > 0 { reported } else { estimate },
            bandwidth: None,
            capability: None,
        }
    }
}

#[cfg(test)]
mod tests;
