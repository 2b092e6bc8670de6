//! What the owner of a GPU runs: tests and times, in one report.

use super::test::first_of_each;
use super::{devices, refit};
use crate::console::Console;
use crate::session::{CompileArgs, Session, SourceArgs, open_device};
use gemmc_harness::bench::Measurement;
use gemmc_harness::bench::survey::Summary;
use gemmc_harness::tester::{self, Finding, Report};
use gemmc_harness::{DimList, Error, NamedDevice, Result, is_emulated};
use gemmc_runtime::DeviceInfo;
use std::env::consts::{ARCH, OS};
use std::path::PathBuf;
use std::slice;

const HEADING: &str = "# gemmc checkup\n";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// cuda, vulkan, hip or metal [default: the best GPU, else sim]
    #[arg(long)]
    device: Option<String>,
    /// Where the report goes
    #[arg(long, value_name = "FILE", default_value = "checkup.md")]
    out: PathBuf,
    /// Time only the cases of these sizes, such as M=1; without a GPU, nothing else is timed
    #[arg(long)]
    dims: Vec<DimList>,
    /// Print the counts as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    how: CompileArgs,
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let session = Session::open(&args.source, &args.how, console)?;
    session.require_kernels()?;
    gemmc_build::require_replaceable(&args.out, session.paths(), "a checkup's report", |path| {
        gemmc_build::starts_with(path, HEADING.as_bytes())
    })?;
    let device = open_device(args.device.as_deref())?;

    // A launch that hangs ends the process, so each part is saved before the next starts.
    let mut text = machine(&device);
    let mut add = |part: &str| {
        text += part;
        gemmc_build::write_file(&args.out, text.as_bytes())
    };
    add("\n## Tests\n\n")?;
    let tested = test(args, &session, &device, console);
    add(&tested.as_ref().map_or_else(stopped, findings))?;
    add("\n## Times\n\n")?;
    let mut cases = Vec::new();
    let timed = match is_emulated(&device.device) && args.dims.is_empty() {
        true => Ok(()),
        false => {
            refit::time(&device, (&args.dims, true), &args.how, console, |case| cases.push(case))
        }
    };
    add(&times(&cases))?;
    add(&timed.as_ref().err().map(stopped).unwrap_or_default())?;
    if let Ok(fit) = refit::fit(&cases.concat(), &args.how, console) {
        add(&format!("\n## Costs\n\n{fit}\n"))?;
    }
    console.note(format!("wrote {}", args.out.display()));

    let Report { variants, failures, .. } = timed.and(tested)?;
    let failed = failures.len() + cases.iter().flatten().filter(|it| it.wrong.is_some()).count();
    if args.json {
        console.print_json(&serde_json::json!({
            "report": args.out.to_string_lossy(), "variants": variants, "timed": cases.len(), "failed": failed,
        }));
    } else {
        console.print(format!(
            "{variants} variants tested, {} cases timed: {failed} failed",
            cases.len()
        ));
    }
    if failed == 0 { Ok(()) } else { Err(Error::Input(format!("{failed} failed"))) }
}

fn test(args: &Args, session: &Session, device: &NamedDevice, console: &Console) -> Result<Report> {
    let subjects = session.subjects(slice::from_ref(device), &args.how.named_variants())?;
    Ok(tester::test(&subjects, &tester::Options::default(), console))
}

/// Indented, so that no name or message can be taken for Markdown.
fn verbatim(lines: impl IntoIterator<Item = impl ToString>) -> String {
    let texts = Vec::from_iter(lines.into_iter().map(|line| line.to_string()));
    texts.iter().flat_map(|text| text.lines()).map(|line| format!("    {line}\n")).collect()
}

fn stopped(error: &Error) -> String {
    format!("\nThis part stopped:\n\n{}", verbatim([error]))
}

fn machine(device: &NamedDevice) -> String {
    let DeviceInfo { kind, name, driver, archs, features, limits, processors, .. } =
        device.device.info();
    let own = [
        format!("{name} by {kind}, driver {driver}"),
        format!("{processors} processors, with the code for {}", archs[0]),
        format!("{limits:?}"),
        format!("Features: {:?}", features.as_deref().unwrap_or_default()),
    ];
    let all = NamedDevice::all().map(|(kind, opened)| devices::line(kind, &opened));
    let host = if is_emulated(&device.device) { ", which **is no GPU**" } else { "" };
    format!(
        "{HEADING}\ngemmc {} on {OS}, {ARCH}. It ran on this device{host}:\n\n{}\nThe machine has:\n\n{}",
        env!("CARGO_PKG_VERSION"),
        verbatim(own),
        verbatim(all),
    )
}

fn findings(Report { variants, cases, failures, skipped }: &Report) -> String {
    let list = |title: &str, findings: &[Finding]| match findings {
        [] => String::new(),
        _ => format!("\n{title}:\n\n{}", verbatim(first_of_each(findings))),
    };
    format!(
        "{variants} variants, {cases} cases: {} failed, {} skipped.\n{}{}",
        failures.len(),
        skipped.len(),
        list("The first failure of each variant", failures),
        list("Skipped", skipped),
    )
}

fn times(cases: &[Vec<Measurement>]) -> String {
    if cases.is_empty() {
        return "Nothing was timed.\n".into();
    }
    let summary = Summary::of(cases.iter().flatten()).first().map(ToString::to_string);
    let line = |it: &Measurement| {
        format!("{it}  (estimate {:.2} us{})", it.model_us, if it.chosen { ", chosen" } else { "" })
    };
    let lines = verbatim(cases.iter().flatten().map(line));
    format!("{}\n\nEach variant, fastest first:\n\n{lines}", summary.unwrap_or_default())
}
