use crate::console::Console;
use crate::session::{CompileArgs, DeviceArgs, Session, SourceArgs};
use gemmc_bundle::Variant;
use gemmc_codegen::repack::Repacking;
use gemmc_codegen::{explain, signature};
use gemmc_dsl::Program;
use gemmc_dsl::model::{Format, Kernel, Storage};
use gemmc_harness::{DimList, Error, NamedDevice, Result, Sizes};
use gemmc_runtime::{Chooser, Verdict};
use serde_json::json;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(clap::Args)]
pub struct Args {
    /// The .gemm file, which a standard format does not need
    #[arg(required_unless_present = "formats")]
    file: Option<PathBuf>,
    /// Only this instance, such as 'linear<q4_k>', or all those of a kernel; may be repeated
    #[arg(long = "kernel", short, value_name = "NAME", requires = "file")]
    kernels: Vec<String>,
    /// Draw this format, such as q4_k or 'awq<64>'; may be repeated [default: those in the file]
    #[arg(long = "format", value_name = "FORMAT")]
    formats: Vec<String>,
    /// Say which variant serves these sizes and why, such as M=1,N=4096,K=4096
    #[arg(long, value_name = "SIZES", requires = "file")]
    dims: Option<DimList>,
    /// One JSON line for each format, and for each variant at each size
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    devices: DeviceArgs,
    #[command(flatten)]
    compile: CompileArgs,
}

impl Args {
    fn named_formats(&self, program: &Program) -> Result<Vec<Arc<Format>>> {
        let named = self.formats.iter().map(|name| program.format(name));
        Ok(named.collect::<Result<_, _>>().map_err(gemmc_build::Error::from)?)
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
    let Some(file) = args.file.clone() else {
        let standard = Program::from_text("").map_err(gemmc_build::Error::from)?;
        return args.named_formats(&standard).map(|formats| args.draw(&formats, console));
    };
    let source = SourceArgs { file, kernels: args.kernels.clone() };
    let mut session = Session::open(&source, &args.compile, console)?;
    let about_kernels = args.dims.is_some() || !args.kernels.is_empty();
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
    let cases = match &args.dims {
        Some(dims) => session.keep_fitting(&source, None, std::slice::from_ref(dims))?,
        None => vec![Vec::new(); session.kernels.len()],
    };
    for device in args.devices.open()? {
        for (kernel, cases) in session.kernels.iter().zip(&cases) {
            let build =
                session.compiler.plan(&session.program, &[(kernel, device.arch()?)])?.remove(0);
            let signature = &signature(kernel);
            let chooser = Chooser { signature, build: &build, device: device.device.info() };
            let print = if args.json { choices_as_json } else { choices };
            print(kernel, &device, &chooser, cases, console)?;
        }
    }
    Ok(())
}

fn choices_as_json(
    kernel: &Kernel,
    device: &NamedDevice,
    chooser: &Chooser,
    cases: &[Vec<u64>],
    console: &Console,
) -> Result<()> {
    let line = |variant: &Variant| {
        let (it, needs) = (&variant.geometry, variant.needs.iter().map(|need| &need.text));
        json!({
            "kernel": kernel.name, "device": device.name, "variant": variant.name,
            "family": it.family, "tile": it.tile, "split_k": it.split_k, "warps": it.warps,
            "stages": it.stages, "unit": it.unit, "launches": variant.steps.len(),
            "needs": Vec::from_iter(needs),
            "unsupported": chooser.unsupported(variant).map(|obstacle| obstacle.to_string()),
        })
    };
    let variants = &chooser.build.variants;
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
    device: &NamedDevice,
    chooser: &Chooser,
    cases: &[Vec<u64>],
    console: &Console,
) -> Result<()> {
    let (arch, build) = (device.arch()?, chooser.build);
    let processors = chooser.device.processors;
    console.print(format!(
        "kernel {} on {} ({}, {processors} processors)",
        kernel.name, device.name, arch.name
    ));
    for (id, param) in kernel.params.iter().enumerate() {
        if let Some(repacking) = Repacking::of(kernel, id) {
            console.print(format!("  {} is {}", param.name, explain::layout(&repacking)));
        }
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
