use crate::console::Console;
use crate::session::SourceArgs;
use gemmc_build::{Cache, Compiler};
use gemmc_codegen::Arch;
use gemmc_dsl::{Diagnostic, Program};
use gemmc_harness::Result;
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// Print the instances, or the errors with their places, as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let checked = check(args, console);
    let errors = match &checked {
        Ok(_) => Vec::new(),
        Err(gemmc_build::Error::Source(diagnostics)) => {
            let error = |(error, place): (&Diagnostic, &Option<(String, usize, usize)>)| {
                let place = place.as_ref();
                json!({
                    "message": error.message, "help": error.help, "file": place.map(|it| &it.0),
                    "line": place.map(|it| it.1), "column": place.map(|it| it.2),
                })
            };
            diagnostics.errors().iter().zip(diagnostics.places()).map(error).collect()
        }
        Err(other) => vec![json!({"message": other.to_string()})],
    };
    if args.json {
        console
            .print_json(&json!({"kernels": checked.as_deref().unwrap_or(&[]), "errors": errors}));
    }
    Ok(checked.map(drop)?)
}

/// Gives the instances' names. Only the planner knows whether a target can realise a schedule, so
/// kernels that have one are planned too.
fn check(args: &Args, console: &Console) -> gemmc_build::Result<Vec<String>> {
    let program = Program::open(&args.source.file)?;
    let kernels = gemmc_build::instances(&program, &args.source.kernels)?;
    let scheduled = kernels.iter().filter(|kernel| kernel.schedule != Default::default());
    let jobs: Vec<_> = scheduled.flat_map(|kernel| Arch::ALL.map(|arch| (kernel, arch))).collect();
    Compiler { cache: Cache::of_user(), observer: console, ..Compiler::default() }
        .plan(&program, &jobs)?;
    Ok(kernels.into_iter().map(|kernel| kernel.name).collect())
}
