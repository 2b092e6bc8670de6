//! Layers of experts, and activations that arrive quantized.

use crate::program::Folder;
use gemmc_bundle::{Feature, Variant};
use gemmc_codegen::arch::{Arch, SM_80, SM_120};
use gemmc_codegen::plan_named;
use gemmc_dsl::Program;

const SOURCE: &str = include_str!("experts.gemm");

#[track_caller]
fn passes(args: &str) {
    let report = Folder::with(SOURCE).gemmc(&format!("test k.gemm --json {args}")).json();
    assert!(report[0]["failed"] == 0 && report[0]["cases"].as_u64() > Some(0), "{report:?}");
}

/// The variants of an instance whose names have `part`.
fn variants(instance: &str, arch: &Arch, part: &str) -> Vec<Variant> {
    let kernel = Program::from_text(SOURCE).unwrap().instance(instance).unwrap();
    let wanted = |name: &str| name.contains(part);
    let mut all = plan_named(&kernel, arch, &Default::default(), &wanted).unwrap().variants;
    all.retain(|it| wanted(&it.name));
    all
}

#[test]
fn a_layers_products_share_their_routing() {
    let routed = variants("layer", &SM_80, "routed");
    let left_by =
        |part: &str| &routed.iter().find(|it| it.name.starts_with(part)).unwrap().steps[0].leaves;
    assert!(!left_by("p1.").is_empty() && left_by("p1.") == left_by("p2."));
    passes("-k layer --device sim:sm_90a --variant *routed --dims T=40,S=2,E=3,K=64,N=32");
}

#[test]
fn a_routed_tile_is_right_at_every_width_and_takes_a_bias_by_other_ids() {
    let devices = "--device sim:sm_80 --device sim:sm_90a";
    passes(&format!("-k two_ids {devices} --variant *routed --dims T=30,180,S=1,E=2,K=72,N=8"));
}

#[test]
fn rows_are_sorted_by_several_blocks_among_more_experts_than_one_counts_at_once() {
    passes("-k two_ids --device sim:sm_80 --variant mma-32*routed --dims T=520,S=1,E=513,K=8,N=4");
}

#[test]
fn activations_in_a_format_take_the_fast_family() {
    let sizes = "--dims M=70,N=144,K=288";
    let tiles = "--variant wgmma-256x128* --variant wgmma-128x128* --variant wgmma-16x*";
    passes(&format!("-k block_fp8 --device sim:sm_90a {tiles} {sizes}"));
    for kernel in ["with_offsets", "microscaled"] {
        passes(&format!("-k {kernel} --device sim:sm_90a --variant wgmma-16x* {sizes}"));
    }
    let devices = "--device sim:sm_89 --device sim:sm_90a";
    passes(&format!("-k routed_fp8 {devices} --variant *routed --dims T=20,S=2,E=2,N=8,K=288"));
}

#[test]
fn gate_and_up_in_one_tensor_share_a_launch_with_their_activation() {
    let fused = "--variant p1-2.stream-1*ragged --variant p1-2.wgmma-64*routed";
    passes(&format!("-k interleaved --device sim:sm_90a {fused} --dims T=3,S=2,E=2,F=48,K=320"));
    passes(
        "-k joined --device sim:sm_80 --variant p1-2.mma-32x128*swap --dims M=5,F=48,N=24,K=288",
    );
    // A row that is left over has no partner, and a format may decode by the row's number.
    passes(
        "-k interleaved --device sim:sm_80 --variant p3.tiled.general --dims T=2,S=1,E=2,F=7,K=32",
    );
    assert!(variants("with_row_numbers", &SM_80, "p1-2.").is_empty());
}

#[test]
fn scales_in_bytes_on_both_sides_go_to_the_block_scaled_mma() {
    let formats = ["both_scaled<mxfp8>", "both_scaled<powers>", "both_scaled<two_levels>"];
    for instance in formats.into_iter().chain(["microscaled", "routed_fp4"]) {
        let tiles = variants(instance, &SM_120, "mma-32x128x256-swap");
        assert!(tiles.first().is_some_and(|it| it.features.contains(&Feature::Family(12))));
    }
    let tile = "--device sim:sm_120 --variant mma-32x128x256-swap*";
    passes(&format!("-k both_scaled -k microscaled {tile} --dims M=35,N=24,K=448"));
    passes(&format!("-k routed_fp4 {tile} --dims T=20,S=2,E=2,N=8,K=320"));
}

#[test]
fn a_thread_reduces_down_its_own_columns() {
    passes("-k down_columns --device sim:sm_80 --variant *each-x4 --dims N=0,3,21,K=12");
}
