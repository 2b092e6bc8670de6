//! No command replaces or removes what it did not write, by any path.

use crate::program::{Folder, SMALL};
use crate::run::{output, write_ones};
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::time::SystemTime;

const BUILD: &str = "build k.gemm --variant only --target sm_80";

fn make_read_only(folder: &Folder, name: &str) {
    let mut permissions = folder.path(name).metadata().unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(folder.path(name), permissions).unwrap();
}

#[test]
fn a_run_replaces_only_an_earlier_result_that_it_does_not_read() {
    let folder = Folder::with("use \"used.gemm\";");
    folder.write("used.gemm", SMALL);
    write_ones(&folder, &[("x", [2, 2]), ("w", [2, 2])]);
    let run = |more: &str| {
        folder.gemmc(&format!(
            "run k.gemm --input in.safetensors --device sim:sm_80 --variant only {more}"
        ))
    };
    folder.write("out.safetensors", "");
    run("--output out.safetensors").succeeds();
    run("--output out.safetensors").succeeds();
    fs::copy(folder.path("in.safetensors"), folder.path("model.safetensors")).unwrap();
    fs::copy(folder.path("out.safetensors"), folder.path("kept.safetensors")).unwrap();
    make_read_only(&folder, "kept.safetensors");
    fs::hard_link(folder.path("out.safetensors"), folder.path("hard")).unwrap();
    symlink("out.safetensors", folder.path("soft")).unwrap();
    symlink(".", folder.path("here")).unwrap();

    let names =
        ["k.gemm", "used.gemm", "in.safetensors", "model.safetensors", "out.safetensors", "hard"];
    let before = names.map(|name| folder.read(name));
    for (path, cause) in [
        ("k.gemm", "the input"),
        ("used.gemm", "the input"),
        ("in.safetensors", "the input"),
        ("out.safetensors", "the input"),
        ("hard", "the input"),
        ("soft", "the input"),
        ("here/./out.safetensors", "the input"),
        ("new/../out.safetensors", "the input"),
        ("new/../model.safetensors", "not an earlier result"),
        ("kept.safetensors", "read-only"),
        ("here", "a folder"),
    ] {
        run(&format!("--arg x=out.safetensors:out --output {path}")).refuses(cause);
    }
    assert!(names.map(|name| folder.read(name)) == before && !folder.path("new").exists());

    fs::remove_file(folder.path("out.safetensors")).unwrap();
    run("--output soft").succeeds();
    assert!(folder.path("soft").is_symlink());
    assert_eq!(output(&folder), [2.0; 4]);
}

#[test]
fn a_build_replaces_only_a_bundle_and_programs_as_it_left_them() {
    let (folder, emit) = (Folder::with(SMALL), format!("{BUILD} --emit"));
    symlink("k.gemm", folder.path("k.bundle")).unwrap();
    folder.gemmc(BUILD).refuses("the input k.gemm");
    fs::remove_file(folder.path("k.bundle")).unwrap();
    folder.write("k.bundle", "# v2 git bundle");
    folder.gemmc(&format!("{BUILD} --out new/..")).refuses("not a bundle");
    assert_eq!([folder.text("k.gemm"), folder.text("k.bundle")], [SMALL, "# v2 git bundle"]);

    fs::remove_file(folder.path("k.bundle")).unwrap();
    let (program, mut texts) = ("k.programs/sm_80/plain/only.ptx", Vec::new());
    for factor in ["2.0", "3.0"] {
        folder.write("k.gemm", SMALL.replace("dot(", &format!("{factor} * dot(")));
        folder.gemmc(&emit).succeeds();
        texts.push(folder.text(program));
    }
    assert_ne!(texts[0], texts[1]);
    folder.write(program, texts[1].clone() + "// Edited.");
    folder.gemmc(&emit).refuses("only.ptx");
    assert!(folder.text(program).ends_with("// Edited."));
}

#[test]
fn no_two_instances_are_emitted_to_one_folder() {
    let kernel = |name| {
        format!("kernel {name}<C in [-1, 1]>(x: f32[M, K], w: f32[K, N]) -> f32[M, N] {{ C * dot(x, w) }}
            schedule {name} {{ only {{ tile = [16, 16, 16]; unit = fma; }} }}")
    };
    let folder = Folder::with(&(kernel("ab") + &kernel("Ab")));
    folder.gemmc(&format!("{BUILD} --emit")).succeeds();
    let entries = folder.path("k.programs/sm_80").read_dir().unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
    names.sort();
    assert_eq!(names, ["Ab--1~2", "Ab-1~2", "ab--1", "ab-1"]);
}

#[test]
fn a_report_replaces_only_a_report_as_it_was_left() {
    let folder = Folder::with(SMALL);
    let bench = "bench k.gemm --device sim:sm_80 --variant only --dims M=1,N=16,K=16 --json";
    let saved = folder.gemmc(&format!("{bench} --report drawn")).succeeds().stdout + "\n";
    folder.gemmc(&format!("{bench} --report drawn")).succeeds();
    folder.write("results.jsonl", &saved);
    for name in ["README.md", "time.svg"] {
        folder.write(name, "mine");
        folder.gemmc("report results.jsonl --out .").refuses(name);
        assert!(folder.text(name) == "mine" && !folder.path("roofline.svg").exists());
        fs::remove_file(folder.path(name)).unwrap();
    }
    folder.gemmc("report results.jsonl --out .").succeeds();
    let refused = folder.gemmc(&format!("{bench} --report ."));
    assert_eq!([&refused.stdout, &folder.text("results.jsonl")], ["", &saved]);
    refused.refuses("results.jsonl");
    folder.write("drawn/README.md", folder.text("drawn/README.md") + "A remark.");
    folder.gemmc("report results.jsonl --out drawn").refuses("README.md");
}

#[test]
fn tuning_keeps_lines_that_it_cannot_read_and_a_read_only_file() {
    let (folder, tune) =
        (Folder::with(SMALL), "tune k.gemm --device sim:sm_80 --dims M=1,N=8,K=16");
    folder.write("k.tuning", "{\"gemmc_tuning\":1}\n# Measured with the fan off.\n");
    folder.gemmc(tune).succeeds();
    let text = folder.text("k.tuning");
    assert!(text.lines().count() == 3 && text.ends_with("the fan off.\n"), "{text}");
    make_read_only(&folder, "k.tuning");
    folder.gemmc(tune).refuses("read-only");
}

#[test]
fn the_cache_removes_only_the_old_entries_of_other_compilers() {
    let (folder, entry) = (Folder::with(SMALL), "0".repeat(64));
    let [stale, shared, linked] =
        ["0", "1", "2"].map(|digit| format!("v0.0.1-{}", digit.repeat(16)));
    let files = [("gcc-12", "cc1", true), ("gcc-12", &entry, true), (&stale, &entry, false)];
    let files = files.into_iter().chain([(&shared[..], "notes", true), (&shared, &entry, false)]);
    let path = |name: &str| folder.path("cache/compilers").join(name);
    for (parent, name, _) in files.clone() {
        fs::create_dir_all(path(parent)).unwrap();
        fs::write(path(parent).join(name), "old").unwrap();
        File::open(path(parent)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    }
    symlink("gcc-12", path(&linked)).unwrap();
    folder.gemmc(BUILD).succeeds();
    for (parent, name, is_kept) in files {
        assert_eq!(path(parent).join(name).exists(), is_kept, "{parent}/{name}");
    }
    assert!(!path(&stale).exists() && path(&linked).exists());
}
