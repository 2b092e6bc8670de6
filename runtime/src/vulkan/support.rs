//! What a physical device offers that kernels use.

mod enabler;
mod report;

pub use enabler::Enabler;

use super::pipeline::MOST_BUFFERS;
use crate::{DeviceInfo, Limits};
use ash::vk;
use gemmc_bundle::Feature;
use gemmc_element::Elem;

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

impl Support {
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
