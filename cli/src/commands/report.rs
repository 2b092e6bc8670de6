use crate::console::Console;
use gemmc_harness::{Result, report};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// What `gemmc bench --json` printed
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// Where the table and the plots go
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Print the files that were written as JSON
    #[arg(long)]
    json: bool,
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let measurements =
        args.files.iter().map(|file| report::read(file)).collect::<Result<Vec<_>>>()?;
    let written = report::write(&measurements.concat(), &args.files, &args.out)?;
    if args.json {
        let files = Vec::from_iter(written.iter().map(|path| path.to_string_lossy()));
        console.print_json(&serde_json::json!({"files": files}));
    }
    Ok(())
}
