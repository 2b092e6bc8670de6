use crate::console::Console;
use crate::session::{DeviceArgs, quoted};
use gemmc_harness::stress::{self, Failure, Options, Report};
use gemmc_harness::{Error, NamedDevice, Result};
use serde_json::json;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    devices: DeviceArgs,
    /// The first program's seed; each next program takes the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many programs to run, not counting those whose schedule the target refuses
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..))]
    programs: u32,
    /// Start no program after this many seconds
    #[arg(long)]
    seconds: Option<u64>,
    /// Shrink one failure of each kind, and write it to this folder as a .gemm file
    #[arg(long, value_name = "DIR")]
    shrink: Option<PathBuf>,
    /// Run only the programs that are whole layers
    #[arg(long)]
    layers: bool,
    /// Print the first program, and run nothing
    #[arg(long)]
    show: bool,
    /// Print the counts and the failures as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    if args.show {
        console.print(stress::program(args.seed).trim_end());
        return Ok(());
    }
    let (devices, time_limit) = (args.devices.open()?, args.seconds.map(Duration::from_secs));
    let options = Options {
        first_seed: args.seed,
        programs: args.programs as usize,
        time_limit,
        only_layers: args.layers,
    };
    let report = stress::stress(&devices, &options, console);
    args.print(&report, console);
    let mut kinds: BTreeMap<_, Vec<&Failure>> = BTreeMap::new();
    report.failures.iter().for_each(|it| kinds.entry(it.kind()).or_default().push(it));
    for alike in kinds.values() {
        let seeds: Vec<u64> = alike.iter().map(|failure| failure.seed).collect();
        let shortest = alike.iter().min_by_key(|failure| failure.text.len()).unwrap_or(&alike[0]);
        console.note(format!("FAILED seeds {seeds:?}; {}: {}", shortest.seed, shortest.finding));
        args.save_shrunk(&devices, shortest, console)?;
    }
    match report.failures.len() {
        0 if report.cases == 0 => Err(Error::Input("no program could run".into())),
        0 => Ok(()),
        failed => Err(Error::Input(format!("{failed} failed"))),
    }
}

impl Args {
    fn print(&self, report: &Report, console: &Console) {
        let Report { passed: families, refused, cases, failures, next_seed } = report;
        let (passed, failed) = (families.values().sum::<usize>(), failures.len());
        if self.json {
            let failures =
                failures.iter().map(|it| json!({"seed": it.seed, "finding": it.finding}));
            return console.print_json(&json!({
                "passed": passed, "failed": failed, "refused": refused, "cases": cases,
                "families": families, "next_seed": next_seed, "failures": Vec::from_iter(failures),
            }));
        }
        let families = families.iter().map(|(family, count)| format!("{family} {count}"));
        console.print(format!(
            "{passed} programs passed ({}) on {cases} cases, {failed} failed, {refused} were \
             refused; the next seed is {next_seed}",
            Vec::from_iter(families).join(", ")
        ));
    }

    fn save_shrunk(
        &self,
        devices: &[NamedDevice],
        failure: &Failure,
        console: &Console,
    ) -> Result<()> {
        let Some(folder) = &self.shrink else { return Ok(()) };
        let Failure { seed, text, finding } = stress::shrink(devices, failure, console);
        let name = format!("seed{seed}.gemm");
        let path = folder.join(&name);
        let mut replay = format!("gemmc test {} --wide", quoted(&path.to_string_lossy()));
        replay += &format!(" --device {} --seed {seed}", quoted(&finding.device));
        if !finding.variant.is_empty() {
            replay += &format!(" --variant {}", quoted(&finding.variant));
        }
        if let Some(case) = &finding.case {
            replay += &format!(" --drawn {} --case {case}", stress::MOST_CASES);
        }
        let comment = format!("{finding}\n{replay}").replace('\n', "\n// ");
        let file = (name, format!("// {comment}\n\n{text}").into_bytes());
        gemmc_build::OutputFolder::open(folder)?.write(&[file])?;
        console.note(format!("  shrunk to {finding}\n  replay: {replay}"));
        Ok(())
    }
}
