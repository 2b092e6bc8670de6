//! The `gemmc` program, as an executable.

mod memory;

use std::process::ExitCode;

fn main() -> ExitCode {
    if gemmc_cli::run(std::env::args_os()) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
