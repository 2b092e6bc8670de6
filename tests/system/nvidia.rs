//! What NVIDIA's architectures choose, away from the shapes that suit every variant.

use crate::program::Folder;
use gemmc_build::Compiler;
use gemmc_codegen::Arch;
use gemmc_dsl::Program;
use gemmc_runtime::{Chooser, Device, DeviceInfo};

const SOURCE: &str = "
kernel linear<W in [f16, q6_k]>(x: f16[M, K], const w: W[N, K]) -> f16[M, N] { dot(x, w) }
kernel packed(x: f16[M, K], const w: repacked bnb_nf4[N, K]) -> f16[M, N] { dot(x, w) }
kernel fixed(x: f16[M, K], const w: q4_k[N, K]) -> f16[M, N] { dot(x, w) }
schedule fixed { batch_invariant = true; }
kernel ruled(x: f32[M, K], w: f32[N, K]) -> f32[M, N] { dot(x, w) }
schedule ruled { ampere on sm_80 { unit = fma; } }
";

/// The variant that a card with this bandwidth and capability takes at each (M, K, N), and its cost.
fn choices(
    spec: &str,
    arch: &str,
    [bandwidth, capability]: [Option<u32>; 2],
    cases: &[[u64; 3]],
) -> Vec<(String, u64)> {
    let program = Program::from_text(SOURCE).unwrap();
    let (kernel, arch) = (&program.instance(spec).unwrap(), Arch::named(arch).unwrap());
    let build = &Compiler::default().plan(&program, &[(kernel, arch)]).unwrap()[0];
    let simulator = Device::open(&format!("sim:{}", arch.name)).unwrap();
    let device = &DeviceInfo {
        processors: arch.card.sms,
        bandwidth,
        capability,
        ..simulator.info().clone()
    };
    let chooser = Chooser { signature: &gemmc_codegen::signature(kernel), build, device };
    let choose = |dims: &[u64; 3]| {
        let index = chooser.choose(&dims[..]).unwrap();
        (build.variants[index].name.clone(), chooser.explain(&dims[..]).unwrap()[index].1)
    };
    cases.iter().map(choose).collect()
}

#[track_caller]
fn require_warp_specialised(spec: &str, arch: &str, cases: &[[u64; 3]]) {
    let chosen = choices(spec, arch, [None; 2], cases);
    assert!(chosen.iter().all(|(name, _)| name.contains("mma-")), "{chosen:?}");
}

#[test]
fn unaligned_rows_keep_the_fast_family() {
    let cases = [[1, 4100, 4096], [32, 4102, 4096], [2048, 3420, 4096]];
    for arch in ["sm_80", "sm_90a"] {
        require_warp_specialised("linear<f16>", arch, &cases);
    }
    require_warp_specialised("linear<f16>", "sm_90a", &[[256, 768, 50257], [2048, 768, 50257]]);
    let test = "test k.gemm -k linear<f16> --device sim:sm_80 --device sim:sm_90a --variant *align* --variant *direct";
    let report =
        Folder::with(SOURCE).gemmc(&format!("{test} --dims M=9,N=131,K=70,76,80 --json")).json();
    assert!(report[0]["failed"] == 0 && report[0]["cases"].as_u64() > Some(0), "{report:?}");
}

#[test]
fn a_batch_of_tens_and_an_invariant_kernel_keep_the_fast_family() {
    require_warp_specialised("linear<q6_k>", "sm_80", &[[32, 4096, 14336], [64, 4096, 14336]]);
    require_warp_specialised("fixed", "sm_90a", &[[1, 4096, 14336], [4096, 4096, 14336]]);
}

#[test]
fn reading_weights_is_priced_by_the_devices_own_bandwidth() {
    let bytes = 2 * 8192 * 8192;
    for (bandwidth, rate) in [(Some(250), 250), (Some(500), 500), (None, 950)] {
        let (name, cost) =
            &choices("linear<f16>", "sm_89", [bandwidth, None], &[[1, 8192, 8192]])[0];
        assert!((bytes / rate..bytes * 6 / 5 / rate).contains(cost), "{name}: {cost} at {rate}");
    }
}

#[test]
fn work_is_priced_at_the_rates_of_the_cards_own_architecture() {
    let cost = |capability| choices("linear<q6_k>", "sm_80", [None, capability], &[[4096; 3]])[0].1;
    let [unknown, a100, orin, rtx_3090, h100] =
        [None, Some(80), Some(87), Some(86), Some(90)].map(cost);
    assert_eq!([unknown, orin], [a100, rtx_3090]);
    assert!(h100 * 4 < a100 * 3 && a100 * 3 < rtx_3090 * 2, "{h100} {a100} {rtx_3090}");
}

#[test]
fn a_rule_for_sm_80_covers_the_architectures_that_extend_it() {
    let is_ruled = |arch| choices("ruled", arch, [None; 2], &[[64; 3]])[0].0 == "ampere";
    assert_eq!(["sm_75", "sm_86", "sm_90a", "sm_120"].map(is_ruled), [false, true, false, true]);
}

#[test]
fn one_row_streams_where_k_ends_inside_the_usual_span() {
    let chosen = choices("linear<fp8_block>", "sm_90a", [None; 2], &[[1, 896, 4864]]);
    assert!(chosen[0].0.starts_with("stream-"), "{chosen:?}");
}

#[test]
fn one_row_by_a_repacked_table_keeps_the_tensor_core() {
    let chosen = choices("packed", "sm_90a", [None; 2], &[[1, 4096, 14336], [1, 14336, 4096]]);
    assert!(chosen.iter().all(|(name, _)| name.starts_with("stream-")), "{chosen:?}");
}
