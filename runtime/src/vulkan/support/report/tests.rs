//! What is made of the properties of devices that are not at hand.

use super::*;
use crate::vulkan::adapt::{KEEP_SUBNORMALS, ROUND_TO_EVEN, adapt};

const NONE: vk::ShaderFloatControlsIndependence = vk::ShaderFloatControlsIndependence::NONE;

/// A GPU with subgroups, and every float control at each width on its own.
fn capable() -> (Report, Enabler) {
    let (mut report, mut offered) = (Report::default(), Enabler::blank(Vec::new()));
    report.v11 = (report.v11)
        .subgroup_size(32)
        .subgroup_supported_stages(vk::ShaderStageFlags::COMPUTE)
        .subgroup_supported_operations(vk::SubgroupFeatureFlags::from_raw(0xff));
    report.v12 = (report.v12)
        .denorm_behavior_independence(vk::ShaderFloatControlsIndependence::ALL)
        .rounding_mode_independence(vk::ShaderFloatControlsIndependence::ALL)
        .shader_denorm_preserve_float16(true)
        .shader_denorm_preserve_float32(true)
        .shader_rounding_mode_rte_float16(true)
        .shader_rounding_mode_rte_float32(true)
        .shader_signed_zero_inf_nan_preserve_float16(true);
    offered.v12 = offered.v12.shader_float16(true);
    offered.sizes = offered.sizes.subgroup_size_control(true).compute_full_subgroups(true);
    (report, offered)
}

/// Whether it has `f16` arithmetic and subgroups after `edit`, and the modes that a program gets.
fn after(edit: impl Fn(&mut Report)) -> ([bool; 2], Vec<[u32; 2]>) {
    let (mut report, offered) = capable();
    edit(&mut report);
    let features = report.features(&offered, Vec::new(), false);
    let modes = [KEEP_SUBNORMALS, ROUND_TO_EVEN].map(|mode| [4 << 16 | 16, 1, mode, 16]);
    let words = [&[0x0723_0203, 0, 0, 0, 0], modes.as_flattened()].concat();
    let code = Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes));
    let (adapted, _) = adapt(&code, report.floats(), None).unwrap();
    let tiers = [Feature::HalfArithmetic, Feature::SubgroupArithmetic];
    (
        tiers.map(|it| features.contains(&it)),
        adapted[5..].chunks(4).map(|it| [it[2], it[3]]).collect(),
    )
}

#[test]
fn modes_that_are_not_independent_are_asked_for_at_both_widths() {
    let (keep, round) = (KEEP_SUBNORMALS, ROUND_TO_EVEN);
    assert_eq!(after(|_| ()), ([true; 2], vec![[keep, 16], [round, 16]]));
    let rounding = after(|it| it.v12.rounding_mode_independence = NONE);
    assert_eq!(rounding, ([true; 2], vec![[keep, 16], [round, 32], [round, 16]]));
    let subnormals = after(|it| it.v12.denorm_behavior_independence = NONE);
    assert_eq!(subnormals, ([true; 2], vec![[keep, 32], [keep, 16], [round, 16]]));
}

#[test]
fn a_device_that_flushes_halves_keeps_its_subgroups() {
    let flushes = after(|it| it.v12.shader_denorm_preserve_float16 = vk::FALSE);
    assert_eq!(flushes, ([false, true], Vec::new()));
    let tied_to_flushing_singles = after(|it| {
        it.v12 = it.v12.denorm_behavior_independence(NONE).shader_denorm_preserve_float32(false);
    });
    assert_eq!(tied_to_flushing_singles, flushes);
}

#[test]
fn moltenvk_has_subgroups_on_all_but_amd() {
    let on = |vendor| {
        after(|it| (it.v12.driver_id, it.core.vendor_id) = (vk::DriverId::MOLTENVK, vendor))
    };
    assert_eq!([on(0x106b).0, on(AMD).0], [[true, true], [true, false]]);
}

#[test]
fn an_enabler_gives_the_same_chain_each_time() {
    let mut enabler = Enabler::blank(KNOWN_EXTENSIONS.to_vec());
    for _ in 0..3 {
        let first = enabler.create_info().p_next.cast::<vk::BaseInStructure>();
        // SAFETY: each link is null, or points at a structure of the enabler.
        let chain = unsafe { std::iter::successors(first.as_ref(), |it| it.p_next.as_ref()) };
        assert_eq!(chain.take(10).count(), 6);
    }
}

#[test]
fn matrices_of_bf16_need_their_feature() {
    let shape = Feature::CooperativeMatrix { shape: [16; 3], input: Elem::BF16 };
    for is_offered in [false, true] {
        let (report, mut offered) = capable();
        offered.v12 = offered.v12.vulkan_memory_model(true).vulkan_memory_model_device_scope(true);
        offered.bfloat16 = bfloat16::Features::new(is_offered);
        let features = report.features(&offered, vec![shape.clone()], false);
        assert_eq!(features.contains(&shape), is_offered);
    }
}
