//! The compiler on invented programs, and the tester on planted faults.

use crate::program::{Folder, SMALL};
use crate::rig::{compile, devices};
use gemmc_build::Observer;
use gemmc_harness::tester;
use std::sync::Mutex;

#[test]
fn invented_programs_pass() {
    let report = &Folder::with("").gemmc("stress --device sim --programs 40 --json").json()[0];
    assert_eq!([&report["passed"], &report["failed"]], [40, 0], "{report}");
}

#[test]
fn a_seed_stands_for_a_program_that_can_be_saved() {
    let folder = Folder::with("");
    folder.write("k.gemm", folder.gemmc("stress --show --seed 5").succeeds().stdout);
    folder.gemmc("check k.gemm").succeeds();
}

#[test]
fn planted_faults_are_caught() {
    let args = "mutate k.gemm --device sim:sm_80 --variant only --kind shift,lost,narrowed --json";
    let mutants = Folder::with(SMALL).gemmc(args).json();
    assert_eq!(mutants.len(), 18);
    assert!(mutants.iter().all(|mutant| mutant["fate"] == "caught"), "{mutants:?}");
}

#[test]
fn the_first_failure_is_told_before_the_report() {
    struct Warnings(Mutex<Vec<String>>);
    impl Observer for Warnings {
        fn warning(&self, message: &str) {
            self.0.lock().unwrap().push(message.into());
        }
    }
    let spec = "product<f16, q8_0>";
    let (mut subjects, warnings) = (compile(spec, &devices(spec)), Warnings(Mutex::default()));
    for subject in &mut subjects {
        subject.rejected = subject.variants.drain(..).map(|it| (it, "refused".into())).collect();
    }
    assert!(tester::test(&subjects, &Default::default(), &warnings).failures.len() > 1);
    let told = warnings.0.into_inner().unwrap();
    assert!(matches!(&told[..], [only] if only.contains("has failed, first in")), "{told:?}");
}

/// Programs that were once wrong, each with the variant and the sizes that showed it.
#[test]
fn shrunk_failures_stay_fixed() {
    let folder = Folder::with(include_str!("shrunk.gemm"));
    for (kernel, variants, dims) in [
        ("turned_bytes", "wgmma-128*", "M=3,N=16,K=20"),
        ("odd_bits", "stream-8*", "M=2,N=128,K=32,128,256"),
        ("tiny_groups", "tiled.general", "M=12,N=9,K=7"),
        ("unsigned_codes", "tiled*", "M=32,N=1,K=256"),
        ("long_runs", "wgmma-64*", "M=64,N=128,K=64,128"),
        ("short_runs", "gemv*", "M=2,N=4,K=64"),
        ("shifted_codes", "gemv-dot4-1*", "M=8,N=32,K=32"),
        ("odd_groups", "tiled*", "M=3,N=7,K=160"),
        ("full_stage", "stream-1x256-w8", "M=1,N=2,K=4096"),
        ("small_scales", "tiled.general", "M=2,N=2000,K=1"),
        ("unlike_blocks", "*stream-8*", "M=3,N=40,K=256"),
    ] {
        let args = format!("-k {kernel} --device sim:sm_90a --variant {variants} --dims {dims}");
        folder.gemmc(&format!("test k.gemm {args}")).succeeds();
    }
    let in_lane_runs =
        "-k straddled_groups --device sim:sm_80 --variant mma-32* --dims M=8,N=16,K=384";
    folder.gemmc(&format!("test k.gemm {in_lane_runs}")).succeeds();
    let in_place = "-k routed_in_place --device sim:sm_90a --variant wgmma-144* --case tiny";
    folder.gemmc(&format!("test k.gemm {in_place}")).succeeds();
}
