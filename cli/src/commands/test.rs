use crate::console::Console;
use crate::session::{CompileArgs, DeviceArgs, Session, SourceArgs, no_such_variant, quoted};
use gemmc_harness::tester::{self, Coverage, Finding, Report};
use gemmc_harness::{DimList, Error, Result, is_emulated};
use serde_json::json;

/// Variants that fail, or are skipped, beyond this many are only counted.
const MOST_PRINTED: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    #[command(flatten)]
    devices: DeviceArgs,
    /// Seeds the data
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Also try every edge of every tile and threshold, empty shapes, broadcasts and all offsets
    #[arg(long)]
    thorough: bool,
    /// Test at these sizes instead, such as M=1,8,N=64,K=256
    #[arg(long, conflicts_with = "thorough")]
    dims: Option<DimList>,
    /// Test this many cases instead, whose shapes, strides and offsets follow from the seed
    #[arg(long, value_name = "COUNT", conflicts_with_all = ["thorough", "dims", "huge"], value_parser = clap::value_parser!(u32).range(1..=10_000))]
    drawn: Option<u32>,
    /// Launch each case this often, and require the same bits
    #[arg(long, value_name = "COUNT", default_value_t = 2, value_parser = clap::value_parser!(u32).range(2..))]
    repeats: u32,
    /// Test on tensors of over 4 GiB instead, comparing samples; it needs a GPU
    #[arg(long, conflicts_with_all = ["thorough", "dims", "case", "repeats"])]
    huge: bool,
    /// Only the case of this name, such as wide, deep, long, tiny or full
    #[arg(long)]
    case: Option<String>,
    /// Print the counts and the failures as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    how: CompileArgs,
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let session = Session::open(&args.source, &args.how, console)?;
    session.require_kernels()?;
    let coverage = match (&args.dims, args.drawn) {
        (Some(dims), _) => Coverage::Sizes(dims.clone()),
        (_, Some(count)) => Coverage::Drawn { count, seed: args.seed },
        _ if args.thorough => Coverage::Thorough,
        _ => Coverage::Quick,
    };
    session.kernels.iter().try_for_each(|kernel| coverage.require_fit(kernel))?;
    let named = args.how.named_variants();
    let devices = args.devices.open()?;
    if args.huge && devices.iter().any(|named| is_emulated(&named.device)) {
        return Err(Error::Input("--huge needs a GPU; `gemmc devices` lists those here".into()));
    }
    let subjects = session.subjects(&devices, &named)?;
    let options = tester::Options {
        seed: args.seed,
        coverage,
        case: args.case.clone(),
        repeats: args.repeats,
    };
    let report = match args.huge {
        true => tester::test_huge(&subjects, console),
        false => tester::test(&subjects, &options, console),
    };
    if report.variants + report.skipped.len() + report.failures.len() == 0 {
        return Err(no_such_variant(
            &args.how,
            subjects.iter().map(|subject| subject.kernel.build()),
        ));
    }
    args.print(&report, console);
    match (report.failures.len(), report.cases) {
        (0, 0) => Err(Error::Input("no case could run".into())),
        (0, _) => Ok(()),
        (failed, _) => Err(Error::Input(format!("{failed} failed"))),
    }
}

/// The first finding about each variant.
pub fn first_of_each(findings: &[Finding]) -> impl Iterator<Item = &Finding> {
    let same = |a: &Finding, b: &Finding| {
        (&a.kernel, &a.device, &a.variant) == (&b.kernel, &b.device, &b.variant)
    };
    findings.chunk_by(same).map(|findings| &findings[0])
}

/// A note for each of the first variants, and one that counts the rest.
fn notes(findings: &[Finding], describe: impl Fn(&Finding) -> String) -> Vec<String> {
    let mut firsts = first_of_each(findings);
    let mut notes: Vec<String> = firsts.by_ref().take(MOST_PRINTED).map(describe).collect();
    let rest = firsts.count();
    notes.extend((rest > 0).then(|| format!("and {rest} more, which `--json` lists")));
    notes
}

impl Args {
    fn print(&self, report: &Report, console: &Console) {
        let failed = |it: &Finding| format!("FAILED {it}\n  replay: {}", self.replay(it));
        let skips = notes(&report.skipped, |skip| format!("skipped {skip}"));
        for note in notes(&report.failures, failed).into_iter().chain(skips) {
            console.note(note);
        }
        let Report { variants, cases, failures, skipped } = report;
        if self.json {
            let replays = failures.iter().map(|failure| {
                let mut object = json!(failure);
                object["replay"] = self.replay(failure).into();
                object
            });
            console.print_json(&json!({
                "variants": variants, "cases": cases, "failed": failures.len(), "skipped": skipped.len(),
                "seed": self.seed, "failures": replays.collect::<Vec<_>>(), "skips": skipped,
            }));
        } else {
            let (failed, wrong, skipped) =
                (failures.len(), first_of_each(failures).count(), skipped.len());
            let among = if failed == 0 { String::new() } else { format!(" in {wrong} variants") };
            console.print(format!(
                "{variants} variants, {cases} cases: {failed} failed{among}, {skipped} skipped"
            ));
        }
    }

    fn replay(&self, failure: &Finding) -> String {
        // A name with knobs in it stands for another schedule than the instance's own.
        let with_knobs = match &self.source.kernels[..] {
            [spec] if spec.contains('=') => Some(spec),
            _ => None,
        };
        let mut words =
            vec!["gemmc".into(), "test".into(), self.source.file.to_string_lossy().into_owned()];
        let valued = [
            ("--kernel", Some(with_knobs.unwrap_or(&failure.kernel).clone())),
            ("--device", Some(failure.device.clone())),
            ("--variant", Some(failure.variant.clone())),
            ("--case", failure.case.clone().filter(|_| !self.huge)),
            ("--repeats", (self.repeats > 2).then(|| self.repeats.to_string())),
            (
                "--dims",
                failure.dims.as_ref().map(ToString::to_string).filter(|_| self.dims.is_some()),
            ),
            ("--drawn", self.drawn.map(|count| count.to_string())),
            ("--seed", Some(self.seed.to_string())),
        ];
        words.extend(
            valued.into_iter().filter_map(|(flag, value)| Some([flag.into(), value?])).flatten(),
        );
        let switches = [
            ("--thorough", self.thorough),
            ("--huge", self.huge),
            ("--wide", self.how.wide),
            ("--cubin", self.how.cubin),
        ];
        words.extend(switches.into_iter().filter(|(_, is_on)| *is_on).map(|(flag, _)| flag.into()));
        words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variants_that_are_not_printed_are_counted() {
        let notes_about = |variants: usize| {
            let finding = |case: usize| Finding {
                kernel: "linear".into(),
                device: "sim".into(),
                variant: format!("v{}", case / 2),
                case: None,
                dims: None,
                message: String::new(),
            };
            notes(&Vec::from_iter((0..2 * variants).map(finding)), |it| it.variant.clone())
        };
        assert_eq!(notes_about(12)[11..], ["v11"]);
        assert_eq!(notes_about(20)[11..], ["v11", "and 8 more, which `--json` lists"]);
    }
}
