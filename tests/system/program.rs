//! Runs the `gemmc` program in a folder of its own.

use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A file with one small variant to build: `--variant only` names it.
pub const SMALL: &str = "
kernel plain(x: f32[M, K], w: f32[K, N]) -> f32[M, N] { dot(x, w) }
schedule plain { only { tile = [16, 16, 16]; unit = fma; } }
";

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// A temporary folder that holds `k.gemm` and the cache.
pub struct Folder(tempfile::TempDir);

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn with(source: &str) -> Folder {
        let folder = Folder(tempfile::tempdir().unwrap());
        folder.write("k.gemm", source);
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    pub fn copy(&self, from: &str, name: &str) {
        fs::copy(root().join(from), self.path(name)).unwrap();
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).env("GEMMC_CACHE", self.path("cache"));
        command
    }

    /// `args` are split at spaces.
    pub fn prepare(&self, args: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_gemmc"));
        command.args(args.split_whitespace());
        command
    }

    pub fn gemmc(&self, args: &str) -> Outcome {
        Outcome::of(&mut self.prepare(args))
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Outcome {
        let output = command.output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        Outcome { status: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn succeeds(self) -> Outcome {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Outcome {
        assert!(self.stderr.contains(text), "`{text}` is not in: {}", self.stderr);
        self
    }

    #[track_caller]
    pub fn refuses(self, cause: &str) {
        assert_eq!(self.status, Some(1), "{}{}", self.stdout, self.stderr);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        self.says(cause);
    }

    #[track_caller]
    pub fn json(self) -> Vec<Value> {
        self.succeeds().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
