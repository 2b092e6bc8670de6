//! What a physical device offers that kernels use, and how to enable it.

use super::pipeline::MOST_BUFFERS;
use super::{Checked, nv2, unavailable};
use crate::{DeviceInfo, Limits, Result};
use ash::{amd, ext, khr, nv, vk};
use gemmc_bundle::Feature;
use gemmc_element::Elem;
use std::ffi::{CStr, c_char};

/// The part of a physical device that the runtime will use. Create the logical device with these
/// [`extensions`](Support::extensions) and [`feature_names`](Support::feature_names), by hand or
/// through [`Support::enabler`].
#[derive(Clone, Debug)]
pub struct Support {
    pub(super) physical: vk::PhysicalDevice,
    pub(super) info: DeviceInfo,
    pub(super) limits: vk::PhysicalDeviceLimits,
    /// A larger buffer is refused without asking the driver.
    pub(super) largest_allocation: u64,
    pub(super) is_software: bool,
    pub(super) is_discrete: bool,
    pub(super) is_amd: bool,
    pub(super) has_push_descriptors: bool,
    /// What a program gets that does not ask for a size.
    pub(super) subgroup_size: u32,
    pub(super) floats: FloatControls,
    is_portability_subset: bool,
}

/// Which execution modes the device accepts.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct FloatControls {
    pub keeps_special_singles: bool,
    /// Subnormals, signed zeros, infinities and NaNs are kept, and rounding is to nearest even.
    pub has_exact_halves: bool,
    /// Subnormals, and rounding, must be asked for at 32 bits as they are at 16.
    pub ties_subnormals: bool,
    pub ties_rounding: bool,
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

/// The structures that turn features on, to be chained into a `VkDeviceCreateInfo`.
pub struct Enabler {
    extensions: Vec<&'static CStr>,
    pointers: Vec<*const c_char>,
    v12: vk::PhysicalDeviceVulkan12Features<'static>,
    sizes: vk::PhysicalDeviceSubgroupSizeControlFeatures<'static>,
    dots: vk::PhysicalDeviceShaderIntegerDotProductFeatures<'static>,
    matrices: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>,
    nv2: nv2::Features,
}

/// Chains each structure whose extension `$has`.
macro_rules! chain {
    ($head:expr, $has:expr, $($name:expr => $structure:expr),*) => {{
        let mut head = $head;
        $(if $has($name) { head = head.push_next(&mut $structure); })*
        head
    }};
}

macro_rules! chain_features {
    ($head:expr, $enabler:expr) => {
        chain!($head.push_next(&mut $enabler.v12), |name| $enabler.extensions.contains(&name),
            ext::subgroup_size_control::NAME => $enabler.sizes,
            khr::shader_integer_dot_product::NAME => $enabler.dots,
            khr::cooperative_matrix::NAME => $enabler.matrices,
            nv2::NAME => $enabler.nv2)
    };
}

impl Enabler {
    fn blank(extensions: Vec<&'static CStr>) -> Enabler {
        Enabler {
            pointers: extensions.iter().map(|name| name.as_ptr()).collect(),
            extensions,
            v12: Default::default(),
            sizes: Default::default(),
            dots: Default::default(),
            matrices: Default::default(),
            nv2: nv2::Features::new(false),
        }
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
        ];
        links.into_iter().for_each(|link| *link = std::ptr::null_mut());
        chain_features!(vk::DeviceCreateInfo::default(), self)
            .enabled_extension_names(&self.pointers)
    }
}

/// A PCI vendor.
const AMD: u32 = 0x1002;

const KNOWN_EXTENSIONS: [&CStr; 8] = [
    khr::portability_subset::NAME,
    khr::push_descriptor::NAME,
    ext::subgroup_size_control::NAME,
    khr::shader_integer_dot_product::NAME,
    khr::cooperative_matrix::NAME,
    nv2::NAME,
    nv::shader_sm_builtins::NAME,
    amd::shader_core_properties2::NAME,
];

fn text(name: Result<&CStr, impl Sized>) -> String {
    name.map(CStr::to_string_lossy).unwrap_or_default().into_owned()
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
        let mut features = chain_features!(vk::PhysicalDeviceFeatures2::default(), offered);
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
            is_amd: report.core.vendor_id == 0x1002,
            has_push_descriptors: has(khr::push_descriptor::NAME),
            subgroup_size: report.v11.subgroup_size,
            floats: report.floats(),
            is_portability_subset: has(khr::portability_subset::NAME),
        })
    }

    /// The optional features that variants may use.
    pub fn features(&self) -> &[Feature] {
        self.info.features.as_deref().unwrap_or_default()
    }

    /// Gives up the features for which `keep` is false, so that they need not be enabled.
    pub fn retain(&mut self, keep: impl FnMut(&Feature) -> bool) {
        let features = self.info.features.get_or_insert_default();
        features.retain(keep);
        if !may_have_nvidia_lanes(features) {
            features.retain(|feature| *feature != Feature::NvidiaLanes);
        }
    }

    /// Gives up all that a Vulkan 1.2 device may lack, and keeps to the least limits that the
    /// specification's table "Required Limits" allows.
    pub fn keep_to_baseline(&mut self) {
        self.retain(|_| false);
        self.has_push_descriptors = false;
        self.floats = FloatControls::default();
        self.largest_allocation = 1 << 30;
        self.limits = vk::PhysicalDeviceLimits {
            max_compute_shared_memory_size: 16 * 1024,
            max_compute_work_group_count: [65535; 3],
            max_compute_work_group_invocations: 128,
            max_compute_work_group_size: [128, 128, 64],
            max_memory_allocation_count: 4096,
            max_per_stage_descriptor_storage_buffers: 4,
            max_push_constants_size: 128,
            max_storage_buffer_range: 1 << 27,
            min_storage_buffer_offset_alignment: 256,
            ..self.limits
        };
        self.info.limits = launch_limits(&self.limits);
    }

    pub(super) fn has(&self, feature: Feature) -> bool {
        self.features().contains(&feature)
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
        all.into_iter().chain(nv2).filter(|(on, _)| *on == vk::TRUE).map(|(_, name)| name).collect()
    }

    /// Enables those extensions and features, for a caller who needs no others.
    pub fn enabler(&self) -> Enabler {
        let mut on = Enabler::blank(self.extensions());
        let subgroups = self.has(Feature::SubgroupArithmetic);
        let takes_bytes = |it: &Feature| matches!(it, Feature::CooperativeMatrix { input, .. } if !input.is_float());
        on.v12 = (on.v12)
            .shader_float16(self.has(Feature::HalfArithmetic))
            .shader_int8(self.features().iter().any(takes_bytes))
            .vulkan_memory_model(self.has_matrices())
            .vulkan_memory_model_device_scope(self.has_matrices())
            .buffer_device_address(self.has(Feature::CooperativeMatrix2));
        on.sizes = on.sizes.subgroup_size_control(subgroups).compute_full_subgroups(subgroups);
        on.dots = on.dots.shader_integer_dot_product(self.has(Feature::IntegerDot));
        on.matrices = on.matrices.cooperative_matrix(self.has_matrices());
        on.nv2 = nv2::Features::new(self.has(Feature::CooperativeMatrix2));
        on
    }
}

fn launch_limits(limits: &vk::PhysicalDeviceLimits) -> Limits {
    let [columns, rows, _] = limits.max_compute_work_group_count;
    Limits {
        threads: limits
            .max_compute_work_group_invocations
            .min(limits.max_compute_work_group_size[0]),
        shared_bytes: limits.max_compute_shared_memory_size,
        cluster: 1,
        blocks: columns.saturating_mul(rows).min(Limits::NONE.blocks),
        buffers: limits.max_per_stage_descriptor_storage_buffers.min(MOST_BUFFERS),
        // A binding starts up to 255 bytes early, and ends on a word.
        buffer_bytes: u64::from(limits.max_storage_buffer_range).saturating_sub(260),
        narrow_addresses: true,
    }
}

/// Whether the device can run the check that decides, once it is open.
fn may_have_nvidia_lanes(features: &[Feature]) -> bool {
    let matrices = Feature::CooperativeMatrix { shape: [16, 8, 16], input: Elem::F16 };
    [matrices, Feature::HalfArithmetic, Feature::SubgroupArithmetic, Feature::SubgroupSize(32)]
        .iter()
        .all(|needed| features.contains(needed))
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
            shapes.retain(|shape| {
                let takes_halves =
                    matches!(shape, Feature::CooperativeMatrix { input: Elem::F16, .. });
                takes_halves || v12.shader_int8 == vk::TRUE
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
        }
    }
}

#[cfg(test)]
mod tests;
