use crate::console::Console;
use crate::session::SourceArgs;
use gemmc_build::{Cache, Compiler, Observer, Slow};
use gemmc_codegen::Arch;
use gemmc_dsl::{Diagnostic, Program};
use gemmc_harness::Result;
use serde_json::json;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// A target or an architecture, as for `build`; may be repeated [default: all]
    #[arg(long = "target", value_name = "TARGET", value_delimiter = ',')]
    targets: Vec<String>,
    /// Print the instances and warnings, or the errors with their places, as one JSON object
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
    let (kernels, warnings) = checked.as_ref().cloned().unwrap_or_default();
    warnings.iter().for_each(|slow| console.warning(&slow.to_string()));
    if args.json {
        console.print_json(&json!({"kernels": kernels, "errors": errors, "warnings": warnings}));
    }
    Ok(checked.map(drop)?)
}

/// Gives the instances' names, and which are slow. Only the planner knows whether a target can
/// realise a rule, so kernels that have one are planned too.
fn check(args: &Args, console: &Console) -> gemmc_build::Result<(Vec<String>, Vec<Slow>)> {
    let program = Program::open(&args.source.file)?;
    let kernels = gemmc_build::instances(&program, &args.source.kernels)?;
    let archs = match args.targets.is_empty() {
        true => Arch::ALL.to_vec(),
        false => gemmc_build::architectures(&args.targets)?,
    };
    let scheduled =
        kernels.iter().filter(|it| !it.schedule.rules.is_empty() || it.schedule.batch_invariant);
    let jobs: Vec<_> =
        scheduled.flat_map(|kernel| archs.iter().map(move |&arch| (kernel, arch))).collect();
    Compiler { cache: Cache::of_user(), observer: console, ..Compiler::default() }
        .plan(&program, &jobs)?;
    let slow = gemmc_build::slow_kernels(&kernels, &archs, &args.targets)?;
    Ok((kernels.into_iter().map(|kernel| kernel.name).collect(), slow))
}
