//! `gemmc check`, `build`, `test`, `bench` and `devices`, as scripts use them.

use crate::program::{Folder, Outcome, SMALL};
use gemmc_build::{Order, Text};
use gemmc_bundle::Bundle;
use std::fs;
use std::path::PathBuf;

const BUILD: &str = "build k.gemm --variant only";

fn archs(folder: &Folder) -> Vec<String> {
    let bundle = Bundle::from_bytes(&folder.read("k.bundle")).unwrap();
    bundle.kernels[0].builds.iter().map(|build| build.arch.clone()).collect()
}

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.is_file().then_some(path)),
    }
}

#[test]
fn builds_in_other_folders_and_on_other_cores_give_the_same_bytes() {
    let source = "kernel linear(x: f16[M, K], const w: q4_0[N, K]) -> f16[M, N] { dot(x, w) }";
    let [first, second] = [source, &format!("\u{feff}// café\r\n\t{source}\r\n")].map(Folder::with);
    let targets = "--target sm_90a --target spirv --target msl";
    first.gemmc(&format!("build k.gemm {targets}")).succeeds();
    let mut elsewhere = first.prepare(&format!("build --no-cache --out there {targets}"));
    Outcome::of(elsewhere.arg(second.path("k.gemm")).env("RAYON_NUM_THREADS", "1")).succeeds();
    assert!(first.read("k.bundle") == first.read("there/k.bundle"));
}

#[test]
fn the_program_compiles_for_the_macro_only_what_that_would_have() {
    let folder = Folder::with(SMALL);
    let (text, archs) = (Text::File(folder.path("k.gemm")), vec!["sm_75".into(), "metal3".into()]);
    let program = &text.open().unwrap();
    let spec = program.default_instances()[0].name.clone();
    let kernel = &program.instance(&spec).unwrap();
    let order = Order { text, spec, archs, named: Vec::new(), simulated: Vec::new() };
    let send = || order.send(&order.key(program, kernel), folder.prepare(""));
    assert!(send().unwrap() == order.fill(program, kernel).unwrap());
    fs::write(folder.path("k.gemm"), SMALL.replace("dot(", "-dot(")).unwrap();
    assert!(send().unwrap_err().contains("not for this compiler"));
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs LLVM, which Rust ships for Linux")]
fn all_four_targets_are_built_by_default_and_emitted_on_request() {
    let [folder, other] = [SMALL; 2].map(Folder::with);
    folder.gemmc(&format!("{BUILD} --emit")).succeeds();
    assert_eq!(archs(&folder).len(), gemmc_codegen::Arch::ALL.len());
    let files = files_under(folder.path("k.programs"));
    for extension in ["ptx", "hsaco", "spv", "metal", "ir"] {
        assert!(files.iter().any(|file| file.extension().unwrap() == extension), "{files:?}");
    }
    other.gemmc(BUILD).succeeds();
    assert!(folder.read("k.bundle") == other.read("k.bundle"));
}

#[test]
fn without_llvm_the_other_targets_are_built() {
    let folder = Folder::with(SMALL);
    let without =
        |args: &str| Outcome::of(folder.prepare(args).env("GEMMC_LLVM", folder.path("no")));
    without(BUILD).succeeds().says("the amdgpu target is left out").says("set GEMMC_LLVM");
    let others = gemmc_codegen::Arch::ALL.map(|arch| arch.name).into_iter();
    let others: Vec<&str> = others.filter(|name| !name.starts_with("gfx")).collect();
    assert_eq!(archs(&folder), others);
    without(&format!("{BUILD} --target amdgpu")).refuses("needs LLVM 22");
    assert_eq!(archs(&folder), others);
}

#[test]
fn the_cache_follows_content_and_survives_damage() {
    let (folder, build) = (Folder::with(SMALL), format!("{BUILD} --target sm_80"));
    let state = || {
        folder.gemmc(&build).succeeds();
        let mut entries = files_under(folder.path("cache"));
        entries.sort();
        let stamp = |path: PathBuf| (path.metadata().unwrap().modified().unwrap(), path);
        (folder.read("k.bundle"), Vec::from_iter(entries.into_iter().map(stamp)))
    };
    let (bundle, entries) = state();
    assert!(!entries.is_empty());
    assert!(state() == (bundle.clone(), entries.clone()), "a rebuild made something again");
    for (_, path) in &entries {
        let mut bytes = fs::read(path).unwrap();
        bytes[0] ^= 1;
        fs::write(path, bytes).unwrap();
    }
    assert!(state().0 == bundle);
    folder.write("k.gemm", SMALL.replace("dot(x, w)", "2.0 * dot(x, w)"));
    assert!(state().0 != bundle);
}

#[test]
fn a_failed_build_leaves_the_previous_bundle() {
    let (folder, build) = (Folder::with(SMALL), format!("{BUILD} --target sm_80"));
    folder.gemmc(&build).succeeds();
    let bundle = folder.read("k.bundle");
    let no_ptxas = folder.path("no");
    Outcome::of(folder.prepare(&build).arg("--cubin").env("GEMMC_PTXAS", no_ptxas))
        .refuses("ptxas");
    folder.gemmc("build k.gemm --variant none --target sm_80").refuses("only");
    folder.write("k.gemm", SMALL.replace("dot(x, w)", "dot(x, v)"));
    folder.gemmc(&build).refuses("k.gemm:2:");
    assert!(folder.read("k.bundle") == bundle);
}

/// A limit on the size of files ends the program in the middle of writing the bundle.
#[cfg(unix)]
#[test]
fn an_interrupted_build_leaves_the_previous_bundle() {
    let folder = Folder::with(SMALL);
    folder.gemmc(&format!("{BUILD} --target sm_80")).succeeds();
    let bundle = folder.read("k.bundle");
    let script = format!("ulimit -c 0; ulimit -f 1; exec \"$0\" {BUILD} --target ptx --no-cache");
    let cut = Outcome::of(folder.command("sh").args(["-c", &script, env!("CARGO_BIN_EXE_gemmc")]));
    assert_ne!(cut.status, Some(0));
    assert!(folder.read("k.bundle") == bundle);
}

#[test]
fn schedules_past_the_limits_are_refused() {
    let many = Vec::from_iter((1..=40).map(|count| count.to_string())).join(" | ");
    for (knobs, cause) in [
        (format!("split_k = {many}; stages = {many};"), "1024"),
        ("tile = [4096, 4096, 64];".into(), "tile"),
        ("tile = [64, 64, 1048576]; stages = 2;".into(), "tile"),
        ("tile = [2147483647, 2147483647, 2147483647];".into(), "tile"),
        ("stages = 1000000;".into(), "stages"),
        ("warps = 1000000;".into(), "warps"),
        ("cluster = 1000000;".into(), "cluster"),
    ] {
        for rule in ["only", "only when M <= 8"] {
            let signature = "(x: f16[M, K], const w: q4_0[N, K]) -> f16[M, N]";
            let source = format!(
                "kernel k{signature} {{ dot(x, w) }} schedule k {{ {rule} {{ {knobs} }} }}"
            );
            let outcome = Folder::with(&source).gemmc(&format!("{BUILD} --target sm_80,spirv"));
            assert!(!outcome.stderr.contains("internal"), "{source}\n{}", outcome.stderr);
            let (_, advice) = outcome.stderr.rsplit_once('^').expect(&source);
            let headline = outcome.stderr.lines().next().unwrap();
            assert!(advice.contains(cause) || headline.contains(cause), "{}", outcome.stderr);
            outcome.refuses("k.gemm:1:");
        }
    }
}

#[test]
fn a_deep_tile_or_many_splits_are_not_unrolled() {
    for knobs in ["tile = [16, 16, 1048576]; stages = 0;", "split_k = 2000000000;"] {
        let folder = Folder::with(&SMALL.replace("tile = [16, 16, 16];", knobs));
        folder.gemmc(&format!("{BUILD} --target sm_80")).succeeds();
        assert!(folder.read("k.bundle").len() < 1 << 18);
    }
}

#[test]
fn bad_input_exits_with_1_and_bad_usage_with_2() {
    let folder = Folder::with(SMALL);
    folder.gemmc("check k.gemm --kernel plain").succeeds();
    folder.gemmc("check missing.gemm").refuses("missing.gemm");
    folder.gemmc("check k.gemm --kernel plian").refuses("plain");
    folder.gemmc("build k.gemm --target sm_1").refuses("sm_90a");
    folder.gemmc("test k.gemm --device abacus").refuses("cuda");
    folder.gemmc("test k.gemm --device sim --dims M=1,N=1").refuses("`K`");
    folder.gemmc("bench k.gemm --device sim --dims M=1,N=1,K=0").refuses("size of 0");
    for args in ["", "build", "bench k.gemm", "test k.gemm --dims M=-1", "frobnicate k.gemm"] {
        assert_eq!(folder.gemmc(args).status, Some(2), "{args}");
    }
}

#[test]
fn test_bench_and_devices_print_their_promised_fields() {
    let folder = Folder::with(SMALL);
    let counts =
        folder.gemmc("test k.gemm --device sim:sm_80 --variant only --json").json().remove(0);
    assert_eq!(["variants", "cases", "failed", "skipped"].map(|key| &counts[key]), [1, 5, 0, 0]);

    let bench = "bench k.gemm --device sim:sm_80 --variant only --dims M=1,8,N=16,K=32 --json";
    let lines = folder.gemmc(&format!("{bench} --report report")).json();
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["dims"]["M"])), [1, 8]);
    assert_eq!(
        ["kernel", "device", "variant"].map(|key| &lines[0][key]),
        ["plain", "sim:sm_80", "only"]
    );
    assert!(["us", "gbps", "tflops"].iter().all(|key| lines[0][key].as_f64().unwrap() > 0.0));
    assert!(folder.text("report/README.md").contains("| M=8, N=16, K=32 | `only` |"));
    folder.gemmc("report report/results.jsonl --out again").succeeds();
    for picture in ["time.svg", "roofline.svg"] {
        assert_eq!(folder.text(&format!("again/{picture}")).matches("<circle").count(), 3);
    }

    let devices = folder.gemmc("devices --json").json();
    assert!(devices.iter().any(|it| it["device"] == "sim" && it["available"] == true));
    assert!(devices.iter().all(|it| it["available"] == true || it["reason"].is_string()));
}

#[test]
fn the_survey_needs_no_file_and_is_drawn_for_each_architecture() {
    let (folder, survey) = (Folder::with(""), "bench --suite survey --dims M=1,2,3,N=128");
    let timed = folder.gemmc(&format!("{survey} --device sim:sm_90a --json --report new"));
    let lines = timed.says("Share of the floor").json();
    assert_eq!(Vec::from_iter(lines.iter().map(|line| &line["dims"]["M"])), [1, 2]);
    assert_eq!(lines[0]["layer"], "qwen2.5-0.5b key");
    assert!(lines[0]["floor_us"].as_f64() > Some(1.0));
    assert!(lines[0]["llama_cpp_us"].is_null() && !folder.path("new/survey.svg").exists());

    let named = format!("{survey} --device sim:sm_90a --variant tiled.small --json");
    let other = folder
        .gemmc(&named)
        .succeeds()
        .stdout
        .replace(r#""arch":"sm_90a""#, r#""arch":"a<b","llama_cpp_us":9"#);
    folder.write("old.jsonl", other);
    folder.gemmc("report new/results.jsonl old.jsonl --out both").succeeds();
    assert!(folder.text("both/README.md").contains("by `tiled.small`"));
    assert!(
        ["sm_90a code", "a&lt;b code"].iter().all(|it| folder.text("both/floor.svg").contains(it))
    );
    assert!(!folder.text("both/survey.svg").contains("sm_90a code"));
    folder.gemmc("bench --suite decode").refuses(".gemm file");
    folder.gemmc("bench --suite survey --dims N=1 --device sim").refuses("no case");
}

#[test]
fn a_kind_of_device_stands_for_its_target() {
    let folder = Folder::with(SMALL);
    let built = folder.gemmc(&format!("{BUILD} --target cuda,vulkan,metal --json")).json();
    let names = gemmc_codegen::Arch::ALL.map(|arch| arch.name).into_iter();
    assert_eq!(archs(&folder), Vec::from_iter(names.filter(|name| !name.starts_with("gfx"))));
    assert_eq!(built[0]["archs"], serde_json::json!(archs(&folder)));
}

#[test]
fn check_and_explain_print_json_and_a_standard_format_needs_no_file() {
    let folder = Folder::with(SMALL);
    assert_eq!(folder.gemmc("check k.gemm --json").json()[0]["kernels"][0], "plain");
    let lines = folder.gemmc("explain k.gemm --dims M=1,N=8,K=8 --device sim:sm_75 --json").json();
    let chosen = lines.iter().filter(|line| line["chosen"] == true);
    assert_eq!(Vec::from_iter(chosen.map(|line| &line["variant"])), ["only"]);
    assert_eq!(folder.gemmc("explain --format q4_k --json").json()[0]["bits_per_weight"], 4.5);
    assert_eq!(folder.gemmc("explain").status, Some(2));

    folder.write("k.gemm", SMALL.replace("dot(x, w)", "dot(x, é)"));
    let failed = folder.gemmc("check k.gemm --json");
    let error = &serde_json::from_str::<serde_json::Value>(&failed.stdout).unwrap()["errors"][0];
    assert_eq!([&error["line"], &error["column"]], [2, 64]);
    failed.refuses(error["message"].as_str().unwrap());
}

#[test]
fn a_model_says_which_instances_are_built() {
    let folder = Folder::with(
        "kernel rows<W in [q2_k]>(const w: W[V, K], ids: i32[M]) -> f32[M, K] { w[ids] }",
    );
    folder.copy("tests/vectors/smollm2-sample.gguf", "model.gguf");
    folder.gemmc("build k.gemm --model model.gguf --target sm_80").succeeds();
    let archive = gemmc_bundle::Archive::read(folder.path("k.bundle")).unwrap();
    let names = Vec::from_iter(archive.entries().iter().map(|it| &*it.signature.name));
    assert_eq!(names, ["rows<q4_k>", "rows<q5_0>", "rows<q6_k>", "rows<q8_0>"]);
}
