//! Formats that nobody has seen, through every family of kernels.

use crate::program::Folder;
use gemmc_dsl::Program;
use gemmc_generate::Choices;
use gemmc_harness::tester::{self, Coverage, Options};
use gemmc_harness::{NamedDevice, Subject};
use gemmc_runtime::Chooser;
use std::collections::BTreeSet;

const KERNELS: [&str; 4] = [
    "(x: f16[M, K], const w: invented[N, K]) -> f32[M, N] { dot(x, w) }",
    "(x: f16[M, K], const w: repacked invented[N, K]) -> f32[M, N] { dot(x, w) }",
    "(x: f32[M, K], const w: invented[N, K]) -> f32[M, N] { dot(quantize(x, i8, 32), w) }",
    "(x: bf16[M, K], const w: repacked invented[N, K]) -> f32[M, N] { dot(x, w) }",
];

/// The variant with the smallest tile in each family.
fn one_of_each_family(chooser: &Chooser) -> Vec<usize> {
    let geometry = |at: usize| &chooser.build.variants[at].geometry;
    let mut all = Vec::from_iter(0..chooser.build.variants.len());
    all.sort_by_key(|&at| (&geometry(at).family, geometry(at).tile[0] * geometry(at).tile[1]));
    all.dedup_by_key(|at| &geometry(*at).family);
    all
}

/// `GEMMC_TEST_FORMATS` says how many to invent.
#[test]
fn invented_formats_are_right_in_every_family() {
    let count = std::env::var("GEMMC_TEST_FORMATS").map_or(8, |count| count.parse().unwrap());
    let devices = ["sim:sm_90a", "sim:vulkan1_2"].map(|name| NamedDevice::open(name).unwrap());
    let (mut families, mut failures) = (BTreeSet::new(), Vec::new());
    for seed in 0..count {
        let format = gemmc_generate::format(&Choices::new(seed), "invented");
        let text = format!("{format}\nkernel product{}", KERNELS[seed as usize % KERNELS.len()]);
        let program = Program::from_text(&text).unwrap();
        let kernel = [program.instance("product").unwrap().into()];
        let select = |_: &_, chooser: &Chooser| Ok(one_of_each_family(chooser));
        let subjects =
            Subject::compile(&Default::default(), &program, &kernel, &devices, &select).unwrap();
        let options =
            Options { seed, coverage: Coverage::Drawn { count: 2, seed }, ..Default::default() };
        let report = tester::test(&subjects, &options, &());
        assert!(report.cases > 0, "{text}");
        failures.extend(report.failures.iter().map(|failure| format!("{text}\n{failure}")));
        for subject in &subjects {
            families.extend(
                subject.variants.iter().map(|&at| subject.variant(at).geometry.family.clone()),
            );
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
    assert!(families.len() >= 5, "only {families:?} ran");
}

#[test]
fn explain_draws_a_format_and_says_which_variant_serves() {
    let folder = Folder::with(&format!("format invented = awq; kernel product{}", KERNELS[0]));
    let printed = |args: &str| folder.gemmc(&format!("explain k.gemm {args}")).succeeds().stdout;
    assert!(printed("").contains("format invented: 4.1563 bits per weight"));
    assert!(printed("--format q4_k").contains("a record of 144 bytes"));
    let choice = printed("--kernel product --dims M=1,N=64,K=100 --device sim:metal3");
    assert_eq!(choice.matches("is chosen").count(), 1, "{choice}");
    assert!(choice.contains("needs that K is a multiple of"), "{choice}");
}

#[test]
fn explain_models_a_card_that_is_not_there_at_the_cases_of_a_suite() {
    let folder = Folder::with("");
    let survey = "explain --suite survey --kernel linear<f16,q6_k> --variant tiled.*";
    for device in ["gfx942", "sim:gfx942"] {
        let printed = folder.gemmc(&format!("{survey} --device {device}")).succeeds().stdout;
        assert!(printed.contains("a model of the MI300X (gfx942, 304 processors)"), "{printed}");
    }
    let lines = folder.gemmc(&format!("{survey} --dims M=3,N=3072 --device hip:gfx942 --json"));
    let chosen = Vec::from_iter(lines.json().into_iter().filter(|line| line["chosen"] == true));
    let dims = serde_json::json!({"M": 3, "N": 3072, "K": 2048});
    assert_eq!((&chosen[0]["arch"], &chosen[0]["dims"]), (&"gfx942".into(), &dims));
    folder.gemmc("explain --suite decode").refuses("only the survey has kernels of its own");
    folder.gemmc(&format!("{survey} --device hip:sm_80")).refuses("hip");
}
