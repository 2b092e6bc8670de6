use crate::console::Console;
use crate::weights::{WeightArgs, print_table, progress, refusal, shape_text};
use gemmc_dsl::model::Format;
use gemmc_harness::{Error, Result, report};
use gemmc_quantize::Loss;
use gemmc_quantize::checkpoint::{Kept, Quantized, Quantizer, Report, TensorFile};
use serde::Serialize;
use serde_json::json;
use std::path::PathBuf;
use std::sync::Arc;

/// The length of the bar for the greatest error.
const BAR: f64 = 40.0;

#[derive(clap::Args)]
pub struct Args {
    /// Such as q4_k or 'awq<64>'; several are compared
    #[arg(long = "format", value_name = "FORMAT", required = true)]
    formats: Vec<String>,
    /// The .gguf or .safetensors file to write [default: only measure]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Each column's importance, under its tensor's name, or as llama-imatrix writes it
    #[arg(long, value_name = "FILE")]
    importance: Option<PathBuf>,
    /// Plot each format's error against its bits, as DIR/error.svg
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
    #[command(flatten)]
    weights: WeightArgs,
}

/// Splits at the commas that are outside angle brackets.
fn split_list(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    list.split(move |letter| {
        depth += i32::from(letter == '<') - i32::from(letter == '>');
        letter == ',' && depth == 0
    })
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let weights = args.weights.open()?;
    let mut formats: Vec<Arc<Format>> = Vec::new();
    for name in args.formats.iter().flat_map(|list| split_list(list)) {
        let format = weights.program.format(name).map_err(gemmc_build::Error::from)?;
        formats.extend(Some(format).filter(|format| !formats.contains(format)));
    }
    let formats = Vec::from_iter(formats.iter().map(|format| &**format));
    let importance = args.importance.as_deref().map(TensorFile::open).transpose()?;
    args.report.as_deref().map(report::formats::require_room).transpose()?;
    let quantizer = Quantizer {
        program: &weights.program,
        input: &weights.input,
        picks: &|name| weights.picks(name),
        importance: importance.as_ref(),
    };
    let progress = &progress(console);
    let report = match (&args.output, &formats[..]) {
        (None, _) => quantizer.compare(&formats, progress).map_err(refusal)?,
        (Some(output), [format]) => weights.write(output, importance.as_ref(), |file| {
            quantizer.write(format, weights.container(output), file, progress)
        })?,
        _ => return Err(Error::Input("--output takes one format; leave it out to compare".into())),
    };
    let of_format = |format: &&Format| {
        let own = report.quantized.iter().filter(|it| it.format == format.name);
        Figures::of(&format.name, own)
    };
    let mut totals = Vec::from_iter(formats.iter().map(of_format));
    totals.sort_by(|a, b| a.bits_per_weight.total_cmp(&b.bits_per_weight));
    if args.weights.json {
        print_json(&report, &totals, console)
    } else {
        print(&report, &totals, console)
    }
    if let Some(folder) = &args.report {
        let points = totals.iter().map(|it| (&it.format[..], [it.bits_per_weight, it.error]));
        let name = weights.input.path().file_name().unwrap_or_default().to_string_lossy();
        let subtitle = format!("{} weights of {name}", totals[0].weights);
        report::formats::write(&Vec::from_iter(points), &subtitle, folder)?;
    }
    Ok(())
}

/// Of one tensor in one format, or of them all.
#[derive(Serialize)]
struct Figures {
    format: String,
    weights: u64,
    bits_per_weight: f64,
    error: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    weighted_error: Option<f64>,
}

impl Figures {
    fn of<'q>(format: &str, tensors: impl IntoIterator<Item = &'q Quantized>) -> Figures {
        let (mut weights, mut bytes, mut all, mut weighted) = (0, 0, Loss::default(), None);
        for tensor in tensors {
            weights += tensor.shape.iter().product::<u64>();
            bytes += tensor.bytes;
            all += tensor.loss;
            if tensor.is_weighted {
                *weighted.get_or_insert_default() += tensor.loss;
            }
        }
        Figures {
            format: format.into(),
            weights,
            bits_per_weight: 8.0 * bytes as f64 / weights as f64,
            error: all.relative(),
            weighted_error: weighted.as_ref().map(Loss::weighted),
        }
    }

    fn cells(&self, first: [&str; 2]) -> Vec<String> {
        let Figures { format, bits_per_weight: bits, error, weighted_error, .. } = self;
        let weighted = weighted_error.map_or(String::new(), |error| format!("{error:.5}"));
        let own = [format.clone(), format!("{bits:.3}"), format!("{error:.5}"), weighted];
        first.map(String::from).into_iter().chain(own).collect()
    }
}

fn print(report: &Report, totals: &[Figures], console: &Console) {
    let kept = report.kept.iter().map(|Kept { tensor, stored, why }| {
        vec![tensor.clone(), shape_text(&stored.shape), stored.kind.to_string(), why.clone()]
    });
    if !report.kept.is_empty() {
        let heading = ["kept", "shape", "type", "because"].map(String::from).into();
        print_table(console, &Vec::from_iter([heading].into_iter().chain(kept)), |_| false);
        console.print("");
    }
    let weighted = if totals[0].weighted_error.is_some() { "weighted" } else { "" };
    let heading = ["tensor", "shape", "format", "bits", "error", weighted, ""];
    let mut rows = vec![heading.map(String::from).into()];
    rows.extend(
        report
            .quantized
            .iter()
            .map(|it| Figures::of(&it.format, [it]).cells([&it.tensor, &shape_text(&it.shape)])),
    );
    rows.push(Vec::new());
    let greatest = totals.iter().map(|it| it.error).fold(f64::MIN_POSITIVE, f64::max);
    for total in totals {
        let bar = "#".repeat((BAR * total.error / greatest).round() as usize);
        let mut row = total.cells(["all", ""]);
        row.extend((totals.len() > 1).then_some(bar));
        rows.push(row);
    }
    print_table(console, &rows, |column| (3..6).contains(&column));
}

fn print_json(report: &Report, totals: &[Figures], console: &Console) {
    #[derive(Serialize)]
    struct Line<'l> {
        tensor: &'l str,
        shape: &'l [u64],
        #[serde(flatten)]
        figures: Figures,
    }
    for it @ Quantized { tensor, shape, format, .. } in &report.quantized {
        console.print_json(&Line { tensor, shape, figures: Figures::of(format, [it]) });
    }
    for Kept { tensor, stored, why } in &report.kept {
        let (shape, kind) = (&stored.shape, stored.kind.to_string());
        console.print_json(&json!({"tensor": tensor, "shape": shape, "type": kind, "kept": why}));
    }
    totals.iter().for_each(|total| console.print_json(total));
}
