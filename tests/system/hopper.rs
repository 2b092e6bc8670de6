//! The warp-specialised family, on kernels and rules that `kernels.gemm` has nothing like.

use super::program::Folder;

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
fn a_long_k_is_shared_in_pieces_and_in_runs() {
    // The simulator has four processors, which one tile and five leave part idle.
    passes("-k columns_packed --variant wgmma-16x* --dims M=9,N=128,640,K=3104");
}

#[test]
fn lines_that_end_within_a_byte_are_left_to_another_family() {
    let folder = Folder::with(include_str!("hopper.gemm"));
    let run =
        folder.gemmc("test k.gemm --json --device sim:sm_90a -k unaligned --dims M=1,N=19,K=32");
    assert_eq!(run.json()[0]["failed"], 0);
}
