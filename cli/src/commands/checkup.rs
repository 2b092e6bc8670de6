//! What the owner of a GPU runs: tests and times, in one report.

use super::devices;
use super::test::first_of_each;
use crate::console::Console;
use crate::session::{CompileArgs, Session, SourceArgs, open_device};
use gemmc_dsl::model;
use gemmc_harness::bench::survey::Summary;
use gemmc_harness::bench::{self, Contenders, Job, Measurement, Method, Suite, geometric_mean};
use gemmc_harness::tester::{self, Finding, Report};
use gemmc_harness::{DimList, Error, NamedDevice, Result, is_emulated};
use gemmc_runtime::{Chooser, DeviceInfo};
use std::collections::BTreeMap;
use std::env::consts::{ARCH, OS};
use std::path::PathBuf;
use std::slice;

const HEADING: &str = "# gemmc checkup\n";

/// The survey's kernels that are timed, each on its first product.
const TIMED: [&str; 6] = [
    "linear<f16, q4_k>",
    "linear<f16, q6_k>",
    "linear<f16, q4_0>",
    "linear<f16, q8_0>",
    "linear<bf16, q4_0>",
    "linear<f16, f16>",
];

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
    let tested = test(&session, &device, console);
    add(&tested.as_ref().map_or_else(stopped, findings))?;
    add("\n## Times\n\n")?;
    let mut cases = Vec::new();
    let timed = time(args, &device, console, &mut cases);
    add(&times(&cases))?;
    add(&timed.as_ref().err().map(stopped).unwrap_or_default())?;
    add(&costs(&cases, device.arch()?.rates.memory_bytes))?;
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

fn every_variant(_: &model::Kernel, chooser: &Chooser) -> Result<Vec<usize>> {
    Ok((0..chooser.build.variants.len()).collect())
}

fn test(session: &Session, device: &NamedDevice, console: &Console) -> Result<Report> {
    let subjects = session.subjects(slice::from_ref(device), &every_variant)?;
    Ok(tester::test(&subjects, &tester::Options::default(), console))
}

/// Every plausible variant is timed, so that a wrong choice among them shows.
fn time(
    args: &Args,
    device: &NamedDevice,
    console: &Console,
    cases: &mut Vec<Vec<Measurement>>,
) -> Result<()> {
    if is_emulated(&device.device) && args.dims.is_empty() {
        return Ok(());
    }
    let own_cases = |kernel: &model::Kernel| {
        let mut all = Suite::Survey.dims_for(kernel, &[]);
        let (weights, wanted) = (all[0][1..].to_vec(), Suite::Survey.dims_for(kernel, &args.dims));
        all.retain(|dims| dims[1..] == weights && wanted.contains(dims));
        all
    };
    let mut session =
        Session::of_suite(Suite::Survey, &TIMED.map(String::from), &args.how, console)?;
    args.dims.iter().try_for_each(|it| it.require_known("the survey", &session.kernels[0].dims))?;
    session.kernels.retain(|kernel| !own_cases(kernel).is_empty());
    if session.kernels.is_empty() {
        return Err(Error::Input("no case of the short survey fits --dims".into()));
    }
    let subjects = session.subjects(slice::from_ref(device), &every_variant)?;
    let jobs = subjects.iter().map(|subject| Job { subject, cases: own_cases(&subject.model) });
    let options = bench::Options {
        method: Method::QUICK,
        contenders: Contenders::All,
        baselines: true,
        after_other: false,
        is_survey: true,
        dense_stand_in: false,
    };
    bench::bench(device, &Vec::from_iter(jobs), &options, console, |case| cases.push(case))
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

/// What the cost model would have to count on for this device: its bandwidth, and for each
/// family the factor that fits its estimates best, by least squares of their logarithms.
fn costs(cases: &[Vec<Measurement>], assumed_gbps: u32) -> String {
    let right = || cases.iter().flatten().filter(|it| it.wrong.is_none() && it.model_us > 0.0);
    let mut families: BTreeMap<&str, Vec<f64>> = BTreeMap::new();
    for it in right() {
        let family = it.variant.split(['-', '.']).next().unwrap_or_default();
        families.entry(family).or_default().push(it.us / it.model_us);
    }
    if families.is_empty() {
        return String::new();
    }
    let mut text = String::from("\n## Costs\n\n");
    if let Some(gbps) =
        right().filter_map(|it| Some(it.gbps * it.us / it.probe_us?)).reduce(f64::max)
    {
        text += &format!(
            "The probe read up to {gbps:.0} GB/s. The architecture's record has {assumed_gbps}.\n\n"
        );
    }
    text += "| Family | Timings | Time over estimate | Least | Most |\n|---|--:|--:|--:|--:|\n";
    for (family, mut ratios) in families {
        ratios.sort_by(f64::total_cmp);
        let (count, mean) = (ratios.len(), geometric_mean(ratios.iter().copied()));
        let (least, most) = (ratios[0], ratios[count - 1]);
        text += &format!("| `{family}` | {count} | {mean:.2} | {least:.2} | {most:.2} |\n");
    }
    text
}

#[test]
fn each_family_gets_the_factor_that_fits_its_right_results() {
    let timed = |variant: &str, us: f64, wrong: Option<&str>| {
        let fields = serde_json::json!({
            "kernel": "k", "dims": {"M": 1}, "device": "card", "arch": "arch", "variant": variant,
            "rows": 1, "chosen": false, "us": us, "gbps": 800.0 / us, "tflops": 1, "model_us": 2,
            "probe_us": 2, "wrong": wrong,
        });
        serde_json::from_value::<Measurement>(fields).unwrap()
    };
    let case = vec![
        timed("gemv-a", 2.0, None),
        timed("gemv-b", 8.0, None),
        timed("gemv-c", 0.5, Some("NaN")),
        timed("tiled.small", 1.0, None),
    ];
    let text = costs(&[case], 864);
    assert!(text.contains("up to 400 GB/s. The architecture's record has 864."), "{text}");
    assert!(
        text.ends_with(
            "| `gemv` | 2 | 2.00 | 1.00 | 4.00 |\n| `tiled` | 1 | 0.50 | 0.50 | 0.50 |\n"
        )
    );
}
