//! Fits the cost model to one device.

use crate::card::Card;
use crate::console::Console;
use crate::session::{CompileArgs, Session, open_device};
use gemmc_build::tuning::{Prices, Tuning};
use gemmc_dsl::model;
use gemmc_harness::bench::refit::{Fit, Sample};
use gemmc_harness::bench::{self, Contenders, Job, Measurement, Method, Suite};
use gemmc_harness::{DimList, Error, NamedDevice, Result, is_emulated, report};
use gemmc_runtime::{Chooser, DeviceInfo};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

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
    /// The .gemm file whose tuning file gets the prices [default: they are only printed]
    file: Option<PathBuf>,
    /// cuda, cuda:ARCH, vulkan, hip or metal [default: the best GPU]
    #[arg(long)]
    device: Option<String>,
    /// Time nothing, and fit what `gemmc bench --suite survey --json` printed
    #[arg(long, value_name = "FILE", conflicts_with = "device")]
    from: Option<PathBuf>,
    /// Print the prices as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    how: CompileArgs,
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let source = args.file.as_deref();
    source.map(gemmc_dsl::Program::open).transpose().map_err(gemmc_build::Error::from)?;
    let path = source.map(Tuning::path_for);
    let tuning = path.as_deref().map(|path| Tuning::read(path, console)).transpose()?;
    let mut measured = args.from.as_deref().map(report::read).transpose()?.unwrap_or_default();
    if args.from.is_none() {
        let device = open_device(args.device.as_deref())?;
        if is_emulated(&device.device) {
            return Err(Error::Input(format!("{} is no GPU, so its times fit none", device.name)));
        }
        time(&device, (&[], false), &args.how, console, |case| measured.extend(case))?;
    }
    let (fit, Measurement { device, arch, .. }) =
        (fit(&measured, &args.how, console)?, &measured[0]);
    match args.json {
        true => console.print_json(&fit),
        false => console.print(&fit),
    }
    if let Some((mut tuning, path)) = tuning.zip(path) {
        tuning.set_prices(Prices {
            device: device.clone(),
            arch: arch.clone(),
            prices: fit.prices,
        });
        tuning.save(&path)?;
        console.note(format!("wrote {}", path.display()));
    }
    Ok(())
}

/// Times every plausible variant on a short survey, or on those of its cases that fit `lists`.
pub fn time(
    device: &NamedDevice,
    (lists, baselines): (&[DimList], bool),
    how: &CompileArgs,
    console: &Console,
    report: impl FnMut(Vec<Measurement>),
) -> Result<()> {
    let own_cases = |kernel: &model::Kernel| {
        let mut all = Suite::Survey.dims_for(kernel, &[]);
        let (weights, wanted) = (all[0][1..].to_vec(), Suite::Survey.dims_for(kernel, lists));
        all.retain(|dims| dims[1..] == weights && wanted.contains(dims));
        all
    };
    let mut session = Session::of_suite(Suite::Survey, &TIMED.map(String::from), how, console)?;
    lists.iter().try_for_each(|it| it.require_known("the survey", &session.kernels[0].dims))?;
    session.kernels.retain(|kernel| !own_cases(kernel).is_empty());
    if session.kernels.is_empty() {
        return Err(Error::Input("no case of the short survey fits --dims".into()));
    }
    let every = |_: &_, chooser: &Chooser| Ok((0..chooser.build.variants.len()).collect());
    let subjects = session.subjects(std::slice::from_ref(device), &every)?;
    let jobs = subjects.iter().map(|subject| Job { subject, cases: own_cases(&subject.model) });
    let options = bench::Options {
        method: Method::QUICK,
        contenders: Contenders::All,
        baselines,
        after_other: false,
        is_survey: true,
        dense_stand_in: false,
    };
    bench::bench(device, &Vec::from_iter(jobs), &options, console, report)
}

/// It passes over wrong results, and variants that this compiler does not build.
pub fn fit(measured: &[Measurement], how: &CompileArgs, console: &Console) -> Result<Fit> {
    let is_alike = |first: &&Measurement| {
        measured.iter().all(|it| (&it.device, &it.arch) == (&first.device, &first.arch))
    };
    let Some(first) = measured.first().filter(is_alike) else {
        return Err(Error::Input(
            "a fit needs times of one device, with one architecture's code".into(),
        ));
    };
    let names = Vec::from_iter(BTreeSet::from_iter(measured.iter().map(|it| it.kernel.clone())));
    let session = Session::of_suite(Suite::Survey, &names, how, console)?;
    let card = &Card::open(gemmc_build::architectures(&[&first.arch])?[0].name)?[0];
    let jobs = Vec::from_iter(session.kernels.iter().map(|kernel| (kernel, card.arch)));
    let mut cases: BTreeMap<_, Vec<Sample>> = BTreeMap::new();
    for (build, (kernel, _)) in session.compiler.plan(&session.program, &jobs)?.iter().zip(&jobs) {
        let (signature, typical) = (&gemmc_codegen::signature(kernel), card.info_for(build));

        for it in measured.iter().filter(|it| it.kernel == kernel.name && it.wrong.is_none()) {
            let processors = it.processors.unwrap_or(typical.processors);
            let device = &DeviceInfo {
                processors,
                bandwidth: it.bandwidth,
                capability: it.capability,
                ..typical.clone()
            };
            let size = |name: &String| it.dims.0.iter().find(|own| own.0 == *name).map(|own| own.1);
            let dims = Vec::from_iter(kernel.dims.iter().filter_map(size));
            if let Some(variant) = build.variants.iter().find(|known| known.name == it.variant) {
                let cost = Chooser { signature, build, device }.cost_by_prices(variant, &dims)?;
                cases.entry((&it.kernel, dims)).or_default().push(Sample { cost, us: it.us });
            }
        }
    }
    match cases.values().any(|case| case.len() > 1) {
        true => Ok(Fit::of(card.arch, cases.into_values().collect())),
        false => Err(Error::Input(
            "a fit needs several variants of a case: time them with --cheapest 4".into(),
        )),
    }
}
