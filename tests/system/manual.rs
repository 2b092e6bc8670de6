//! The commands in the manual work.

use crate::program::{Folder, Outcome, root};
use std::path::Path;
use std::{env, fs};

/// The fenced blocks of the README and of `docs/` that are marked with `language`.
fn blocks(language: &str) -> Vec<String> {
    let docs = root().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let is_page =
        |path: &std::path::PathBuf| path.is_file() && path.extension() == Some("md".as_ref());
    let pages = docs.chain([root().join("README.md")]).filter(is_page);
    let of_page = |page: String| {
        let starts = page.replace("\\\n", " ");
        let starts = Vec::from_iter(starts.split(&format!("```{language}\n")).map(String::from));
        starts.into_iter().skip(1).map(|rest| rest.split("```").next().unwrap().to_owned())
    };
    pages.map(|path| fs::read_to_string(path).unwrap()).flat_map(of_page).collect()
}

fn shell(folder: &Folder, script: &str) -> Outcome {
    let own = Path::new(env!("CARGO_BIN_EXE_gemmc")).parent().unwrap().to_owned();
    let others = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([own].into_iter().chain(env::split_paths(&others))).unwrap();
    Outcome::of(folder.command("sh").args(["-c", script]).env("PATH", path))
}

/// In a `console` block, each `$` line is run, and must print the lines below it. `..` stands for
/// any text.
#[test]
fn console_sessions_go_as_shown() {
    let sessions = blocks("console");
    assert!(!sessions.is_empty());
    let declared = blocks("gemm").into_iter().find(|it| it.contains("format q3s")).unwrap();
    for session in sessions {
        let folder = Folder::with("");
        folder.copy("kernels.gemm", "kernels.gemm");
        folder.write("q3s.gemm", &declared);
        for name in ["tests", "examples"] {
            std::os::unix::fs::symlink(root().join(name), folder.path(name)).unwrap();
        }
        for step in format!("\n{session}").split("\n$ ").skip(1) {
            let (command, shown) = step.split_once('\n').unwrap_or((step, ""));
            let outcome = shell(&folder, command).succeeds();
            let printed = outcome.stdout + &outcome.stderr;
            for part in shown.lines().flat_map(|line| line.split("..")) {
                assert!(
                    printed.contains(part.trim()),
                    "`{command}` printed no `{part}`:\n{printed}"
                );
            }
        }
    }
}

/// The commands of `sh` blocks need a GPU or the reader's files, so only their usage is checked.
#[test]
fn every_other_command_is_well_formed() {
    let (folder, all) = (Folder::with(""), blocks("sh").concat());
    let commands = Vec::from_iter(all.lines().filter(|line| line.starts_with("gemmc ")));
    assert!(!commands.is_empty());
    for line in commands {
        let command =
            [" #", " > ", " | "].iter().fold(line, |line, end| line.split(end).next().unwrap());
        let outcome = shell(&folder, &format!("{command} --help"));
        assert_eq!(outcome.status, Some(0), "{line}\n{}", outcome.stderr);
    }
}
