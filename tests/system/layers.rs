//! Layers worked out by hand, so that the reference cannot confirm a mistake that it shares.

use crate::program::Folder;
use crate::rig::{Case, floats, same};
use gemmc_element::Elem;
use gemmc_harness::data::Bytes;
use gemmc_harness::files::{TensorFile, write_safetensors};

const INFINITY: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

/// Requires of every variant these elements: the results', and then the `mut` parameters'.
#[track_caller]
fn gives_within(case: &Case, sizes: &str, expected: &[f64], error: f64) {
    for (who, found) in case.results(case.inputs(&case.sizes(sizes)[0])) {
        let is_near =
            |(&a, &b): (&f64, &f64)| same(a, b) || (a - b).abs() <= error * b.abs().max(1.0);
        assert!(
            found.len() == expected.len() && found.iter().zip(expected).all(is_near),
            "{who}: {found:?}"
        );
    }
}

#[track_caller]
fn gives(case: &Case, sizes: &str, expected: &[f64]) {
    gives_within(case, sizes, expected, 0.0);
}

#[test]
fn reductions_over_nothing_have_their_stated_values() {
    gives(&Case::of("reductions"), "M=1,K=0", &[0.0, NAN, -INFINITY, -1.0]);
}

#[test]
fn the_first_greatest_wins_and_a_nan_is_greatest() {
    let case = Case::of("reductions").vary("v", |at| match at {
        [0, 300 | 17 | 511] => 129.0,
        [1, 400 | 290] => NAN,
        [1, 3] => INFINITY,
        [2, _] => -INFINITY,
        _ => 1.0,
    });
    let columns = [
        [896.0, NAN, -INFINITY],
        [1.75, NAN, -INFINITY],
        [129.0, NAN, -INFINITY],
        [17.0, 290.0, 0.0],
    ];
    gives_within(&case, "M=3,K=512", columns.as_flattened(), 1e-6);
}

#[test]
fn what_lies_past_a_split_is_left_out_and_reads_as_zero() {
    let case = Case::of("groups").vary("v", |at| 10.0 * (at[0] + 1) as f64);
    let padded = [11.0, 21.0, 31.0, 41.0, 51.0, 0.0, 0.0, 0.0];
    gives_within(
        &case,
        "N=5",
        &[&[25.0, 50.0][..], &padded, &[20.0, 10.0, 40.0, 30.0, 0.0]].concat(),
        1e-6,
    );
}

#[test]
fn a_store_leaves_other_rows_and_skips_ids_out_of_range() {
    let case = Case::of("stored").set("cache", 7.0).vary("v", |at| (10 * at[0] + at[1]) as f64);
    let case = case.vary("slot", |at| [2.0, -1.0, 0.0, 4.0, 2.0][at[0] as usize]);
    gives(&case, "M=5,K=2,L=4", &[20.0, 21.0, 7.0, 7.0, 40.0, 41.0, 7.0, 7.0]);
    gives(&case, "M=0,K=1,L=2", &[7.0, 7.0]);
}

#[test]
fn a_formats_rows_are_picked_and_decoded() {
    let case = Case::of("picked")
        .vary("w.d", |at| (at[0] + 1) as f64 / 2.0)
        .vary("w.q", |at| at[2] as f64 - 1.0);
    let case = case.vary("ids", |at| [2.0, 3.0, 0.0][at[0] as usize]);
    gives(&case, "V=3,K=3,M=3", &[-1.5, 0.0, 1.5, 0.0, 0.0, 0.0, -0.5, 0.0, 0.5]);
}

#[test]
fn angles_reach_a_million() {
    let angles = [0.5, -3.0, 1e6, 999_999.5];
    let case = Case::of("turned")
        .vary("angle", move |at| angles[at[0] as usize])
        .vary("v", |at| 1.0 - at[1] as f64);
    gives_within(&case, "M=4,P=2", angles.map(|it: f64| [it.cos(), it.sin()]).as_flattened(), 1e-6);
}

#[test]
fn a_norm_before_a_product_takes_huge_and_tiny_residuals() {
    let mut subjects = crate::rig::compile("normed", &crate::rig::devices("normed"));
    subjects = crate::rig::affordable(subjects);
    let case =
        Case::with("normed", subjects).vary("x", |at| [1e6, -1e-6][at[0] as usize]).set("w.q", 3.0);
    gives(&case, "M=2,K=256,N=1", &[768.0, -768.0]);
}

#[test]
fn run_writes_results_and_stores_under_their_names() {
    let folder = Folder::with(
        "kernel k(v: f32[M, N], slot: i32[M], mut cache: f32[L, N]) -> (place: i32[M], sums: f32[M, G]) {
             split N = [G, J: 2];
             cache[slot] = -v;
             (argmax(v, N), sum(v, J))
         }",
    );
    let (v, cache) =
        (Bytes::encode(Elem::F32, [1.0, 5.0, 2.0]), Bytes::encode(Elem::F32, [9.0; 6]));
    let tensors = [
        ("v", Elem::F32, &[1, 3][..], v.pattern()),
        ("slot", Elem::Int(32), &[1], &[1, 0, 0, 0]),
        ("cache", Elem::F32, &[2, 3], cache.pattern()),
    ];
    write_safetensors(&folder.path("in.safetensors"), &tensors).unwrap();
    folder.gemmc("build k.gemm --target sm_80").succeeds();
    for source in ["k.gemm", "k.bundle"] {
        folder
            .gemmc(&format!(
                "run {source} --input in.safetensors --output out.safetensors --device sim"
            ))
            .succeeds();
        let file = TensorFile::open(&folder.path("out.safetensors")).unwrap();
        let read = |name, elem| floats(elem, file.tensor(name).unwrap().1);
        assert_eq!(read("place", Elem::Int(32)), [1.0]);
        assert_eq!(read("sums", Elem::F32), [6.0, 2.0]);
        assert_eq!(read("cache", Elem::F32), [9.0, 9.0, 9.0, -1.0, -5.0, -2.0]);
    }
}

#[test]
fn a_layer_is_timed_and_tuned_part_by_part() {
    let folder = Folder::with("kernel k(x: f32[M, K]) -> f32[K] { sum(softmax(x, K), M) }");
    folder.gemmc("bench k.gemm --dims M=4,K=16 --device sim:sm_80").succeeds();
    folder.gemmc("tune k.gemm --dims M=4,K=16 --device sim:sm_80").succeeds();
    let tuning = folder.text("k.tuning");
    assert!(tuning.contains("\"p1") && tuning.contains("\"p3."), "{tuning}");
    let explained = folder.gemmc("explain k.gemm --dims M=4,K=16 --device sim:sm_80").succeeds();
    assert!(explained.stdout.contains("p2 writes"), "{}", explained.stdout);
}

#[test]
fn a_stack_that_is_summed_over_its_rows_is_decoded_once() {
    let text = "kernel k(dy: f16[T, S, N], w: q8_0[E, N, K], ids: i32[T, S]) -> f32[T, S, K] { dot(dy, w[ids], N) }";
    let explained = Folder::with(text).gemmc("explain k.gemm --kernel k --device sm_80").succeeds();
    assert!(explained.stdout.contains("p1 writes w: f16[E, N, K]"), "{}", explained.stdout);
}

#[test]
fn a_kernel_of_scalars_is_tested_and_one_of_too_many_parts_is_refused() {
    let folder = Folder::with("kernel k(a: f32) -> f32 { a * 2 }");
    folder.gemmc("test k.gemm --device sim:sm_80").succeeds();
    let shifted = "[N = index(N) + 1]".repeat(30);
    let terms = Vec::from_iter((2..50).map(|factor| format!("(v * {factor}){shifted}")));
    let lets = String::from_iter(
        terms.iter().enumerate().map(|(at, term)| format!("let a{at} = {term};")),
    );
    let total = Vec::from_iter((0..terms.len()).map(|at| format!("a{at}"))).join(" + ");
    folder.write("k.gemm", format!("kernel k(v: f32[N]) -> f32[N] {{ {lets} {total} }}"));
    folder.gemmc("check k.gemm").refuses("parts in one kernel");
}

#[test]
fn qkv_is_one_launch_at_one_row_and_each_shared_launch_is_right() {
    let folder = Folder::with(include_str!("../../examples/layers.gemm"));
    for (rows, chosen) in
        [(1, &["p1-7."][..]), (8, &["p1.", "p2-7."]), (64, &["p1.", "p2-4.", "p5-7."])]
    {
        let dims = format!("M={rows},K=4096,Q=4096,C=1024,L=256");
        let text = folder
            .gemmc(&format!("explain k.gemm -k qkv --dims {dims} --device sm_90a"))
            .succeeds()
            .stdout;
        let lines = text.lines().filter(|line| line.contains("is chosen"));
        assert_eq!(
            Vec::from_iter(lines.map(|it| gemmc_bundle::split_part(it.trim()).0)),
            chosen,
            "{text}"
        );
    }
    let variants = "p1-7.*,p2-7.stream-8*,p2-4.wgmma-32*,p5-7.*";
    folder
        .gemmc(&format!("test k.gemm -k qkv --device sim:sm_90a --variant {variants}"))
        .succeeds();
}

#[test]
fn a_result_that_may_be_an_input_is_not_written_while_another_part_reads_that() {
    for (input, is_fused) in [("f32[M, N]", false), ("f32[M]", true)] {
        let folder = Folder::with(&format!(
            "kernel k(x: f16[M, K], r: {input}, const w: q8_0[N, K]) -> f32[M, N] {{
                 split N = [G, P: 2];
                 rotate(dot(x, w) + r, P, 1.0)
             }}"
        ));
        let text = folder.gemmc("explain k.gemm -k k --device sm_80").succeeds().stdout;
        assert_eq!(text.contains("p1-2."), is_fused, "{text}");
    }
}

#[test]
fn a_store_of_no_rows_reads_nothing() {
    let folder =
        Folder::with("kernel k(v: f32[M, K], slot: i32[M], mut to: f32[L, K]) { to[slot] = v; }");
    folder.gemmc("test k.gemm --device sim:sm_90a --dims M=0,K=8,L=2").succeeds();
}

#[test]
fn an_idle_member_of_a_team_does_not_read_an_input_that_may_be_the_result() {
    let folder = Folder::with(
        "kernel invented(x: f32[M, K], e0: f32, e1: f32, e3: f16[M, K]) -> f16[M, K] {
             rms_norm(x + e0 + e1, K, 1e-5) + e3
         }",
    );
    let case = "--variant team-256-x8 --seed 8005351 --drawn 24 --case drawn16";
    let run = folder.gemmc(&format!("test k.gemm --wide --device sim:metal3 {case}")).succeeds();
    assert!(run.stdout.contains("1 variants, 1 cases"), "{}", run.stdout);
}
