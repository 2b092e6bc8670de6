//! Programs that must not compile. rustc takes them directly: Cargo would build the macro again.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

#[test]
fn mistakes_are_compile_errors_at_their_tokens() {
    let built = env::current_exe().unwrap().with_file_name("");
    let files = fs::read_dir(&built).unwrap().map(|entry| entry.unwrap().path());
    let is_library = |path: &Path| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libgemmc-") && name.ends_with(".rlib")
    };
    let libraries = files.filter(|path| is_library(path));
    let newest = libraries.max_by_key(|path| path.metadata().unwrap().modified().unwrap()).unwrap();
    for program in ["errors/language", "errors/types"] {
        let output = Command::new("rustc")
            .args([&format!("{program}.rs"), "--edition=2024", "--verbose"])
            .args(["--emit=metadata", "--out-dir", env!("CARGO_TARGET_TMPDIR")])
            .arg(format!("--extern=gemmc={}", newest.display()))
            .arg(format!("-Ldependency={}", built.display()))
            .output()
            .unwrap();
        // rustc spells out the path only where a feature brings in another `Format`.
        let found = String::from_utf8(output.stderr).unwrap().replace("gemmc::Format", "Format");
        let expected = fs::read_to_string(format!("{program}.stderr")).unwrap();
        assert!(found.lines().eq(expected.lines()), "{program}.rs now gives:\n{found}");
    }
}
