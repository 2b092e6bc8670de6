//! The vendors' own compilers, which add machine code beside a program's text.

use crate::{Error, Result};
use gemmc_codegen::{Arch, Target};
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

/// `ptxas` or Apple's Metal compiler, known to start.
pub(crate) struct Tool {
    program: PathBuf,
    leading_args: &'static [&'static str],
    /// What it prints when asked, so that the cache tells versions apart.
    pub version: Vec<u8>,
}

impl Tool {
    pub fn find(target: Target) -> Result<Tool> {
        let (program, leading_args, advice): (PathBuf, &[&str], _) = match target {
            Target::Msl => (
                "xcrun".into(),
                &["-sdk", "macosx", "metal"],
                "--metallib needs Apple's Metal compiler, which comes with Xcode",
            ),
            _ => (
                env::var_os("GEMMC_PTXAS").map_or("ptxas".into(), PathBuf::from),
                &[],
                "--cubin needs NVIDIA's ptxas: put it on PATH, or name it in GEMMC_PTXAS",
            ),
        };
        let mut tool = Tool { program, leading_args, version: Vec::new() };
        let version = tool.run(tool.command().arg("--version"));
        tool.version = version.map_err(|why| Error::MissingTool(format!("{advice} ({why})")))?;
        Ok(tool)
    }

    /// A cubin or metallib.
    pub fn compile(&self, code: &[u8], arch: &Arch) -> Result<Vec<u8>> {
        let folder = tempfile::tempdir().map_err(Error::io("create", &env::temp_dir()))?;
        // Relative names keep the temporary folder's out of the result.
        let (input, output) = (format!("program.{}", arch.target.extension()), "program.out");
        let (input_path, output_path) = (folder.path().join(&input), folder.path().join(output));
        fs::write(&input_path, code).map_err(Error::io("write", &input_path))?;
        let mut command = self.command();
        match arch.target {
            Target::Msl => {
                let has_bfloat = String::from_utf8_lossy(code).contains("simdgroup_bfloat8x8");
                let version = if has_bfloat { "-std=metal3.1" } else { "-std=metal3.0" };
                command.args([version, "-fno-fast-math", "-ffp-contract=off"])
            }
            _ => command.arg(format!("-arch={}", arch.name)),
        };
        self.run(command.args([&input, "-o", output]).current_dir(&folder))
            .map_err(Error::Input)?;
        fs::read(&output_path).map_err(Error::io("read", &output_path))
    }

    fn command(&self) -> Command {
        let has_folder = self.program.components().count() > 1;
        let absolute = has_folder.then(|| std::path::absolute(&self.program).ok()).flatten();
        let mut command = Command::new(absolute.as_ref().unwrap_or(&self.program));
        command.args(self.leading_args);
        command
    }

    fn run(&self, command: &mut Command) -> Result<Vec<u8>, String> {
        let name = self.program.display();
        let output = command.output().map_err(|why| format!("cannot start {name}: {why}"))?;
        match output.status.success() {
            true => Ok(output.stdout),
            false => Err(format!("{name} failed: {}", String::from_utf8_lossy(&output.stderr))),
        }
    }
}
