//! Kernels that miss the fast paths are warned of, and `explain` says why.

use crate::program::Folder;
use gemmc_codegen::slowness::absent_families;
use gemmc_codegen::{Arch, FAMILY_COUNT};
use gemmc_dsl::Program;

fn kernel(params: &str, body: &str) -> String {
    format!("kernel k({params}) -> f16[M, N] {{ {body} }}\n")
}

fn warnings(source: &str, options: &str) -> Vec<String> {
    let printed = Folder::with(source).gemmc(&format!("check k.gemm --json {options}")).json();
    let text = |it: &serde_json::Value| format!("{}; {}", it["message"], it["help"]);
    printed[0]["warnings"].as_array().unwrap().iter().map(text).collect()
}

#[test]
fn each_warning_names_the_cause_and_its_advice_ends_it() {
    let one = |x: &str, w: &str| format!("x: {x}[M, K], const w: {w}[N, K]");
    let two = format!("{}, const v: q8_0[N, K]", one("f16", "q4_0"));
    let plain = "dot(x, w)";
    let invariant = format!("{plain} }} schedule k {{ batch_invariant = true;");
    for (params, body, target, said, [from, to]) in [
        (one("f32", "q4_k"), plain, "", "no tensor core: `x` is `f32`", ["(x,", "(x as f16,"]),
        (one("f16", "bf16"), plain, "", "`f16` by `bf16`", ["(x,", "(x as bf16,"]),
        (one("f32", "f32"), "dot(x as tf32, w)", "cuda,vulkan", "on vulkan:", ["tf32", "f16"]),
        (one("q8_0", "q4_0"), plain, "", "both `x` and `w` have", ["x: q8_0", "x: f16"]),
        (one("f16", "q8_0"), "dot(quantize(x, i8, K), w)", "", "for few rows", ["K),", "32),"]),
        (one("f16", "iq2_xs"), "dot(x as tf32, w)", "", "in `tf32`", ["tf32", "f16"]),
        (one("e4m3", "bnb_nf4"), plain, "", "core for many rows", ["(x,", "(x as f16,"]),
        (one("f16", "q2_k"), "dot(quantize(x, i8, 32), w)", "", "divide 16", ["32),", "16),"]),
        (two, "dot(x, w) * dot(x, v)", "", "different formats", ["q8_0", "q4_0"]),
        (one("f16", "q4_0"), &invariant, "", "`batch_invariant` fixes", ["true", "false"]),
    ] {
        let source = kernel(&params, body);
        let options = if target.is_empty() { String::new() } else { format!("--target {target}") };
        let found = warnings(&source, &options);
        assert!(found.len() == 1 && found[0].contains(said), "{source}{found:?}");
        assert_eq!(warnings(&source.replace(from, to), &options), [""; 0], "{source}");
    }
}

#[test]
fn a_build_warns_unless_the_kernel_says_that_it_is_meant() {
    let source = kernel("x: f32[M, K], w: f32[N, K]", "dot(x, w)");
    let build = "build k.gemm --target sm_80 --variant tiled.general";
    let said = Folder::with(&source).gemmc(build).succeeds();
    said.says("warning: `k` gets no tensor core on sm_80").says("`x as f16`").says("allow_slow");
    assert_eq!(warnings(&source, "--kernel k<allow_slow=true>"), [""; 0]);
    for (schedule, count) in [
        ("allow_slow = true;", 0),
        ("allow_slow = false;", 1),
        ("all { unit = fma; }", 0),
        ("some when M < 4 { unit = fma; }", 1),
    ] {
        assert_eq!(warnings(&format!("{source} schedule k {{ {schedule} }}"), "").len(), count);
    }
    assert_eq!(warnings(include_str!("../../kernels.gemm"), ""), [""; 0]);
}

#[test]
fn allowing_slowness_keeps_a_kernels_tuning() {
    let source = kernel("x: f32[M, K], w: f32[N, K]", "dot(x, w)");
    let of = |rest: &str| Program::from_text(&format!("{source}{rest}")).unwrap().source_of("k");
    assert_eq!(of("schedule k { allow_slow = true; }"), of(""));
    let rule = of("schedule k { r { warps = 4; } }");
    assert_eq!(of("schedule k { allow_slow = true; r { warps = 4; } }"), rule);
    assert_ne!(rule, of(""));
}

#[test]
fn explain_accounts_for_every_family() {
    let folder = Folder::with(&kernel("x: f32[M, K], w: f16[N, K]", "dot(x, w)"));
    let printed = folder.gemmc("explain k.gemm -k k --device sm_90a").succeeds().stdout;
    assert!(printed.contains("no `specialised` variant: `x` is `f32`"), "{printed}");
    assert!(printed.contains("no `nv2` variant: it needs Vulkan's"), "{printed}");
    let lines = folder.gemmc("explain k.gemm -k k --device sm_90a --json").json();
    let mut families = Vec::from_iter(lines.iter().map(|line| line["family"].as_str().unwrap()));
    families.sort_unstable();
    families.dedup();
    assert_eq!(families.len(), FAMILY_COUNT);
}

/// Each family's name and hardware are stated apart from the code that decides what it offers.
#[test]
fn a_family_is_called_absent_exactly_where_it_has_no_variant() {
    let source = kernel("x: f16[M, K], const w: q8_0[N, K]", "dot(quantize(x, i8, 32), w)");
    let kernel = Program::from_text(&source).unwrap().instance("k").unwrap();
    for arch in Arch::ALL {
        let absent = absent_families(kernel.product().unwrap(), arch, &|_| false).unwrap();
        let mut serving = 0;
        for family in 0..FAMILY_COUNT {
            let first = |_: &[&str]| vec![0];
            let options = Default::default();
            let build =
                gemmc_codegen::plan_picked(&kernel, arch, &options, family..family + 1, &first);
            for variant in build.unwrap().variants {
                assert!(absent.iter().all(|(name, _)| *name != variant.geometry.family));
                serving += 1;
            }
        }
        assert_eq!(serving + absent.len(), FAMILY_COUNT, "{}: {absent:?}", arch.name);
    }
}
