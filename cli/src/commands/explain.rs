use crate::card::Card;
use crate::console::Console;
use crate::session::{CompileArgs, Session, SourceArgs};
use gemmc_bundle::Variant;
use gemmc_codegen::repack::Repacking;
use gemmc_codegen::slowness::{Reason, absent_families};
use gemmc_codegen::{explain, layer, signature};
use gemmc_dsl::Program;
use gemmc_dsl::model::{Format, Kernel, Storage};
use gemmc_harness::bench::Suite;
use gemmc_harness::{DimList, Error, NamedDevice, Result, Sizes};
use gemmc_runtime::{Chooser, Verdict};
use serde_json::json;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").args(["file", "suite"]).multiple(true))]
pub struct Args {
    /// The .gemm file, which a standard format and the survey do not need
    #[arg(required_unless_present_any = ["formats", "suite"])]
    file: Option<PathBuf>,
    /// Only this instance, such as 'linear<q4_k>', or all those of a kernel; may be repeated
    #[arg(long = "kernel", short, value_name = "NAME", requires = "source")]
    kernels: Vec<String>,
    /// Draw this format, such as q4_k or 'awq<64>'; may be repeated [default: those in the file]
    #[arg(long = "format", value_name = "FORMAT")]
    formats: Vec<String>,
    /// Say which variant serves these sizes and why, such as M=1,N=4096,K=4096
    #[arg(long, value_name = "SIZES", requires = "source")]
    dims: Option<DimList>,
    /// Say the same of each case of survey, decode, prefill, speech, dense or moe; --dims filters them
    #[arg(long)]
    suite: Option<Suite>,
    /// One JSON line for each format, and for each variant at each size
    #[arg(long)]
    json: bool,
    /// A GPU, such as cuda or vulkan, or an architecture, such as sm_89, for a model of its typical
    /// card; may be repeated [default: the best GPU, else every architecture]
    #[arg(long = "device", value_name = "DEVICE", value_delimiter = ',')]
    devices: Vec<String>,
    #[command(flatten)]
    compile: CompileArgs,
}

impl Args {
    fn named_formats(&self, program: &Program) -> Result<Vec<Arc<Format>>> {
        let named = self.formats.iter().map(|name| program.format(name));
        Ok(named.collect::<Result<_, _>>().map_err(gemmc_build::Error::from)?)
    }

    fn cards(&self) -> Result<Vec<Card>> {
        if self.devices.is_empty() {
            return Card::open(&NamedDevice::best()?.name);
        }
        let each = self.devices.iter().map(|name| Card::open(name));
        Ok(each.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    fn draw(&self, formats: &[Arc<Format>], console: &Console) {
        for format in formats {
            let text = explain::format(format);
            let buffers = Vec::from_iter(format.buffers.iter().map(|buffer| &buffer.name));
            match self.json {
                true => console.print_json(&json!({
                    "format": format.name, "bits_per_weight": explain::bits_per_weight(format),
                    "buffers": buffers, "text": text,
                })),
                false => console.print(text + "\n"),
            }
        }
    }
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let source =
        SourceArgs { file: args.file.clone().unwrap_or_default(), kernels: args.kernels.clone() };
    let mut session = match (&args.file, args.suite) {
        (Some(_), _) => Session::open(&source, &args.compile, console)?,
        (None, Some(suite)) => Session::of_suite(suite, &args.kernels, &args.compile, console)?,
        (None, None) => {
            let standard = Program::from_text("").map_err(gemmc_build::Error::from)?;
            return args.named_formats(&standard).map(|formats| args.draw(&formats, console));
        }
    };
    let has_cases = args.dims.is_some() || args.suite.is_some();
    let about_kernels = has_cases || !args.kernels.is_empty();
    let mut formats = args.named_formats(&session.program)?;
    if formats.is_empty() && !about_kernels {
        let own =
            session.program.format_names().filter_map(|name| session.program.format(name).ok());
        let used =
            session.kernels.iter().flat_map(|kernel| &kernel.params).filter_map(
                |param| match &param.storage {
                    Storage::Packed { format, .. } => Some(format.clone()),
                    Storage::Dense(_) => None,
                },
            );
        for format in own.chain(used) {
            if !formats.contains(&format) {
                formats.push(format);
            }
        }
        if formats.is_empty() {
            return Err(Error::Input(
                "the file has no format; give --format, or --kernel and --dims".into(),
            ));
        }
    }
    args.draw(&formats, console);
    if !about_kernels {
        return Ok(());
    }
    let cases = match has_cases {
        true => session.keep_fitting(&source, args.suite, args.dims.as_slice())?,
        false => vec![Vec::new(); session.kernels.len()],
    };
    for card in args.cards()? {
        let jobs = Vec::from_iter(session.kernels.iter().map(|kernel| (kernel, card.arch)));
        let builds = session.compiler.plan(&session.program, &jobs)?;
        for ((kernel, cases), build) in session.kernels.iter().zip(&cases).zip(&builds) {
            let (signature, device) = (&signature(kernel), &card.info_for(build));
            let print = if args.json { choices_as_json } else { choices };
            print(kernel, &card, &Chooser { signature, build, device }, cases, console)?;
        }
    }
    Ok(())
}

fn choices_as_json(
    kernel: &Kernel,
    card: &Card,
    chooser: &Chooser,
    cases: &[Vec<u64>],
    console: &Console,
) -> Result<()> {
    let line = |variant: &Variant| {
        let (it, needs) = (&variant.geometry, variant.needs.iter().map(|need| &need.text));
        json!({
            "kernel": kernel.name, "device": card.name, "arch": card.arch.name, "variant": variant.name,
            "family": it.family, "tile": it.tile, "split_k": it.split_k, "warps": it.warps,
            "stages": it.stages, "unit": it.unit, "launches": variant.steps.len(),
            "needs": Vec::from_iter(needs),
            "unsupported": chooser.unsupported(variant).map(|obstacle| obstacle.to_string()),
        })
    };
    let variants = &chooser.build.variants;
    if cases.is_empty() {
        for part in explain::parts(kernel) {
            console.print_json(&json!({
                "kernel": kernel.name, "device": card.name, "arch": card.arch.name,
                "part": part.name, "writes": part.writes, "work": part.work, "cut": part.cut,
            }));
        }
        for (family, Reason { why, help }) in absent(kernel, card, chooser)? {
            console.print_json(&json!({
                "kernel": kernel.name, "device": card.name, "arch": card.arch.name,
                "family": family, "absent": why, "help": help,
            }));
        }
    }
    variants.iter().filter(|_| cases.is_empty()).for_each(|it| console.print_json(&line(it)));
    for dims in cases {
        for ((verdict, cost), variant) in chooser.explain(&dims[..])?.into_iter().zip(variants) {
            let mut line = line(variant);
            line["dims"] = json!(Sizes::new(&kernel.dims, dims));
            line["verdict"] = verdict.to_string().into();
            line["chosen"] = (rank(verdict) == 0).into();
            line["model_us"] = (rank(verdict) < 3).then_some(cost as f64 / 1e3).into();
            console.print_json(&line);
        }
    }
    Ok(())
}

/// With no cases, it lists the variants and their needs.
fn choices(
    kernel: &Kernel,
    card: &Card,
    chooser: &Chooser,
    cases: &[Vec<u64>],
    console: &Console,
) -> Result<()> {
    let (arch, build) = (card.arch, chooser.build);
    let place = match card.is_model {
        true => format!("a model of the {}", arch.card.name),
        false => card.name.clone(),
    };
    let processors = chooser.device.processors;
    console.print(format!(
        "kernel {} on {place} ({}, {processors} processors)",
        kernel.name, arch.name
    ));
    for (id, param) in kernel.params.iter().enumerate() {
        if let Some(repacking) = Repacking::of(&layer::reader(kernel, id), id) {
            console.print(format!("  {} is {}", param.name, explain::layout(&repacking)));
        }
    }
    for part in explain::parts(kernel) {
        console.print(format!("  {part}"));
    }
    for (family, Reason { why, help }) in absent(kernel, card, chooser)? {
        let help = help.map_or(String::new(), |help| format!("; {help}"));
        console.print(format!("  no `{family}` variant: {why}{help}"));
    }
    let width = build.variants.iter().map(|variant| variant.name.len()).max().unwrap_or(0);
    for variant in build.variants.iter().filter(|_| cases.is_empty()) {
        console.print(format!("  {:width$}  {}", variant.name, describe(variant)));
        let unsupported = chooser.unsupported(variant).map(|obstacle| obstacle.to_string());
        for need in unsupported
            .into_iter()
            .chain(variant.needs.iter().map(|it| format!("needs that {}", it.text)))
        {
            console.print(format!("  {:width$}    {need}", ""));
        }
    }
    for dims in cases {
        console.print(format!(
            "\n  at {}, with contiguous and aligned tensors:",
            Sizes::new(&kernel.dims, dims)
        ));
        let mut verdicts: Vec<_> =
            chooser.explain(&dims[..])?.into_iter().zip(&build.variants).collect();
        verdicts.sort_by_key(|&((verdict, cost), _)| (rank(verdict), cost));
        verdicts.sort_by_key(|(_, variant)| variant.part);
        for ((verdict, cost), variant) in verdicts {
            let estimate = if rank(verdict) < 3 {
                format!("{:.1} us", cost as f64 / 1e3)
            } else {
                String::new()
            };
            console.print(format!("  {:width$} {estimate:>11}  {verdict}", variant.name));
            if rank(verdict) == 0 {
                let workspace = chooser.workspace_bytes(variant, &dims[..])?;
                console.print(format!(
                    "  {:width$} {:11}    {}, {workspace} bytes of workspace",
                    "",
                    "",
                    describe(variant)
                ));
            }
        }
    }
    console.print("");
    Ok(())
}

/// The families that have no variant in the build, unless only `--variant` left them out.
fn absent(kernel: &Kernel, card: &Card, chooser: &Chooser) -> Result<Vec<(String, Reason)>> {
    let mut all = Vec::new();
    for (part, product) in
        kernel.parts.iter().enumerate().filter_map(|(at, it)| Some((at, it.product()?)))
    {
        let own = || chooser.build.variants.iter().filter(|it| it.part as usize == part);
        let absent =
            absent_families(product, card.arch, &|name| own().any(|it| it.geometry.family == name));
        let absent = absent.map_err(|error| Error::Input(error.to_string()))?;
        all.extend(
            absent.into_iter().map(|(family, why)| (layer::prefix(kernel, part) + family, why)),
        );
    }
    Ok(all)
}

fn rank(verdict: Verdict) -> u8 {
    match verdict {
        Verdict::Cheapest | Verdict::Tuned(_) => 0,
        Verdict::Slower => 1,
        Verdict::LaterRule => 2,
        Verdict::NotMeant => 3,
        Verdict::Blocked(_) => 4,
    }
}

/// In the words of a schedule.
fn describe(variant: &Variant) -> String {
    let (it, launches) = (&variant.geometry, variant.steps.len());
    format!(
        "{}: tile = {:?}; split_k = {}; warps = {}; stages = {}; unit = {}; {launches} launch{}",
        it.family,
        it.tile,
        it.split_k,
        it.warps,
        it.stages,
        it.unit,
        if launches == 1 { "" } else { "es" }
    )
}
