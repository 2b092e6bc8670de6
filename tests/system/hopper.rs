//! The warp-specialised family, on kernels and rules that `kernels.gemm` has nothing like.

use super::program::Folder;
use gemmc_build::Compiler;
use gemmc_dsl::Program;
use gemmc_runtime::{Chooser, Device, DeviceInfo};

#[track_caller]
fn passes(args: &str) {
    let folder = Folder::with(include_str!("hopper.gemm"));
    let report = folder.gemmc(&format!("test k.gemm --json --device sim:sm_90a {args}")).json();
    assert_eq!(report[0]["failed"], 0);
    assert!(report[0]["cases"].as_u64() > Some(0), "nothing ran");
}

#[test]
fn every_way_into_the_unit_is_right() {
    passes("--variant wgmma-128x128* --variant wgmma-16x* --variant clustered --variant narrow");
}

#[test]
fn rows_of_f32_are_rounded_on_their_way_from_a_panel() {
    passes("-k rounded --wide --variant wgmma-64x256* --variant wgmma-128x256x64");
}

#[test]
fn a_cluster_prefetches_long_panels_in_one_wave_and_in_several() {
    passes("-k biased --variant wgmma-64x256x64-w4-c4 --dims M=70,N=200,264,K=712");
}

#[test]
fn chunks_that_wait_for_the_next_tile_land_in_their_own() {
    let chosen = "--variant wgmma-128x256x64-c2 --variant wgmma-256x128x64-swap";
    passes(&format!("-k stacked -k turned_stack {chosen} --dims B=5,M=20,N=264,K=520"));
}

#[test]
fn a_long_k_is_shared_in_pieces_and_in_runs() {
    // The simulator has four processors, which one tile and five leave part idle.
    let variants = "--variant wgmma-16x* --variant wgmma-128x128*swap";
    passes(&format!("-k columns_packed {variants} --dims M=9,N=128,640,K=3104"));
}

#[test]
fn dense_weights_that_outgrow_the_cache_are_shared_in_runs_only_to_spare_most_of_a_wave() {
    let source = "kernel k(x: f16[M, K], const w: f16[N, K]) -> f16[M, N] { dot(x, w) }";
    let (program, archs) = (Program::from_text(source).unwrap(), [&gemmc_codegen::arch::SM_90A]);
    let bundle = Compiler::default().bundle(&program, program.default_instances(), &archs).unwrap();
    let kernel = &bundle.kernels[0];
    let h100 = DeviceInfo { processors: 132, ..Device::open("sim:sm_90a").unwrap().info().clone() };
    let chooser = Chooser { signature: &kernel.signature, build: &kernel.builds[0], device: &h100 };
    // Only tiles that are shared take a workspace.
    let shares = |m: u64, n: u64| {
        let dims = &[m, 5120, n][..];
        let chosen = &chooser.build.variants[chooser.choose(dims).unwrap()];
        chooser.workspace_bytes(chosen, dims).unwrap() > 0
    };
    assert_eq!([shares(512, 5120), shares(1500, 5120), shares(512, 17408)], [false, false, true]);
}

#[test]
fn lines_that_end_within_a_byte_are_left_to_another_family() {
    let folder = Folder::with(include_str!("hopper.gemm"));
    let unaligned = "k.gemm --json --device sim:sm_90a -k unaligned --dims M=1,N=19,K=32";
    let report = folder.gemmc(&format!("test {unaligned}")).json();
    assert!(report[0]["failed"] == 0 && report[0]["cases"].as_u64() > Some(0), "{report:?}");

    let program = Program::from_text(include_str!("hopper.gemm")).unwrap();
    let job = (&program.instance("unaligned").unwrap(), &gemmc_codegen::arch::SM_90A);
    let build = &Compiler::default().plan(&program, &[job]).unwrap()[0];
    let (signature, device) =
        (&gemmc_codegen::signature(job.0), Device::open("sim:sm_90a").unwrap());
    let chooser = Chooser { signature, build, device: device.info() };
    let takes_wgmma = |n: u64| {
        let mut own = build.variants.iter().filter(|it| it.geometry.family == "specialised");
        own.any(|variant| chooser.obstacle(variant, &[1, 32, n][..]).unwrap().is_none())
    };
    // A line of 19 records is 47.5 bytes, which rounds up to a multiple of 16.
    assert_eq!([32, 19].map(takes_wgmma), [true, false]);
}
