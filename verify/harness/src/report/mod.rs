//! A folder that shows measurements: a table, plots of time against rows, and a roofline.

mod chart;
pub mod formats;
mod survey;

use crate::bench::survey::Summary;
use crate::bench::{Measurement, geometric_mean};
use crate::{Error, Result};
use chart::{Chart, Mark, Series};
use gemmc_build::{DistinctNames, OutputFolder, file_name, is_same_file};
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Okabe and Ito's colours, which stay apart under colour blindness.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
const CUBLAS_COLOUR: &str = "#222";
const ROOF_COLOUR: &str = "#888";

/// One kernel's fastest correct measurement of each case.
struct Results<'m> {
    kernel: &'m str,
    colour: &'static str,
    cases: Vec<&'m Measurement>,
}

type Figure = fn(&Measurement) -> Option<f64>;
const CUBLAS: Figure = |it| it.cublas_us.or(it.cublas_f16_us);

/// Reads what `bench --json` printed.
pub fn read(path: &Path) -> Result<Vec<Measurement>> {
    let fail = |why: String| Error::Input(format!("cannot read {}: {why}", path.display()));
    let text = std::fs::read_to_string(path).map_err(|why| fail(why.to_string()))?;
    let lines = serde_json::Deserializer::from_str(text.trim_start_matches('\u{feff}')).into_iter();
    lines.collect::<Result<_, _>>().map_err(|why| fail(why.to_string()))
}

const PAGE: &str = "README.md";
const RESULTS: &str = "results.jsonl";

/// Refuses a folder in which a report would replace the user's files, before anything is timed.
pub fn require_room(folder: &Path) -> Result<()> {
    let folder = OutputFolder::open(folder)?;
    let names = [PAGE, RESULTS, "time.svg", "roofline.svg", "survey.svg", "floor.svg"];
    Ok(names.iter().try_for_each(|name| folder.require_replaceable(name))?)
}

/// Writes `README.md`, `results.jsonl` and the plots, and gives the paths. The measurements were read from `inputs`.
pub fn write(
    measurements: &[Measurement],
    inputs: &[PathBuf],
    folder: &Path,
) -> Result<Vec<PathBuf>> {
    let all = by_kernel(measurements)?;
    let device = &all[0].cases[0].device;
    let (page, charts) = match measurements.iter().all(|it| it.floor_us.is_some()) {
        true => survey::page_and_charts(&Summary::of(measurements.iter().filter(is_sound)), device),
        false => page_and_charts(&all, device),
    };
    let lines =
        measurements.iter().filter_map(|it| serde_json::to_string(it).ok()).map(|line| line + "\n");
    let mut files = vec![(PAGE.to_owned(), page)];
    if !matches!(inputs, [only] if is_same_file(only, &folder.join(RESULTS))) {
        files.push((RESULTS.into(), lines.collect()));
    }
    files
        .extend(charts.into_iter().map(|(name, chart)| (format!("{name}.svg"), chart.to_string())));
    let files = files.into_iter().map(|(name, text)| (name, text.into_bytes()));
    Ok(OutputFolder::open(folder)?.write(&Vec::from_iter(files))?)
}

/// `time.svg`, `roofline.svg`, and `time-KERNEL.svg` for each kernel if there are several.
fn page_and_charts(all: &[Results], device: &str) -> (String, Vec<(String, Chart)>) {
    let mut charts = vec![
        ("time".to_owned(), time_chart(all, device)),
        ("roofline".into(), roofline(all, device)),
    ];
    let mut names = DistinctNames::default();
    for results in all.chunks(1).filter(|_| all.len() > 1) {
        let name = names.take(file_name(results[0].kernel));
        charts.push((format!("time-{name}"), time_chart(results, device)));
    }
    let mut page =
        format!("# Measured on {device}\n\n![Time](time.svg)\n\n![Roofline](roofline.svg)\n");
    page.extend(all.iter().map(Results::table));
    (page, charts)
}

fn is_sound(it: &&Measurement) -> bool {
    let others = [it.probe_us, CUBLAS(it), it.floor_us, it.llama_cpp_us].into_iter().flatten();
    let mut figures = [it.us, it.gbps, it.tflops, it.rows as f64].into_iter().chain(others);
    it.wrong.is_none() && figures.all(|figure| (1e-12..1e15).contains(&figure))
}

fn by_kernel(measurements: &[Measurement]) -> Result<Vec<Results<'_>>> {
    let mut all: Vec<Results> = Vec::new();
    for measurement in measurements.iter().filter(is_sound) {
        let known = all
            .iter()
            .position(|results| results.kernel == measurement.kernel)
            .unwrap_or_else(|| {
                all.push(Results {
                    kernel: &measurement.kernel,
                    colour: COLOURS[all.len() % COLOURS.len()],
                    cases: vec![],
                });
                all.len() - 1
            });
        match all[known].cases.iter_mut().find(|case| case.dims == measurement.dims) {
            Some(case) if measurement.us < case.us => *case = measurement,
            Some(_) => {}
            None => all[known].cases.push(measurement),
        }
    }
    match BTreeSet::from_iter(measurements.iter().map(|it| &it.device)).len() {
        _ if all.is_empty() => {
            Err(Error::Input("there is no correct measurement to report".into()))
        }
        1 => Ok(all),
        _ => Err(Error::Input(
            "a report is about one device, but these measurements are of several".into(),
        )),
    }
}

impl Results<'_> {
    /// For each number of rows, the geometric mean over the shapes, if all have the figure.
    fn curve(&self, figure: Figure) -> Vec<[f64; 2]> {
        let mut by_rows: BTreeMap<u64, Vec<Option<f64>>> = BTreeMap::new();
        self.cases.iter().for_each(|case| by_rows.entry(case.rows).or_default().push(figure(case)));
        let point = |(rows, figures): (u64, Vec<_>)| {
            Some([rows as f64, geometric_mean(figures.into_iter().collect::<Option<Vec<_>>>()?)])
        };
        by_rows.into_iter().filter_map(point).collect()
    }

    /// A line, unless the other sizes change along with the rows.
    fn mark(&self) -> Mark {
        let work_per_row = self.curve(|it| Some(it.tflops * it.us / it.rows as f64));
        let is_steady = |[_, work]: &[f64; 2]| (work / work_per_row[0][1] - 1.0).abs() < 0.01;
        if work_per_row.iter().all(is_steady) { Mark::Line } else { Mark::Points }
    }

    fn cublas_name(&self) -> &'static str {
        if self.cases.iter().any(|case| case.cublas_f16_us.is_some()) {
            "cuBLAS, f16 weights"
        } else {
            "cuBLAS"
        }
    }

    fn table(&self) -> String {
        let mut table = format!(
            "\n## `{}`\n\n| Sizes | Variant | µs | Isolated µs | GB/s | TFLOP/s | Of probe | Against {} |\n|---|---|--:|--:|--:|--:|--:|--:|\n",
            self.kernel,
            self.cublas_name()
        );
        for case in &self.cases {
            let Measurement { variant, us, gbps, tflops, .. } = case;
            let isolated =
                case.isolated_us.map_or(String::new(), |isolated| format!("{isolated:.2}"));
            let probe =
                case.probe_us.map_or(String::new(), |probe| format!("{:.0}%", 100.0 * probe / us));
            let cublas =
                CUBLAS(case).map_or(String::new(), |cublas| format!("{:.2}x", cublas / us));
            let sizes = case.dims.to_string().replace(',', ", ");
            table += &format!(
                "| {sizes} | `{variant}` | {us:.2} | {isolated} | {gbps:.0} | {tflops:.1} | {probe} | {cublas} |\n"
            );
        }
        table
    }
}

fn time_chart(all: &[Results], device: &str) -> Chart {
    let mut series = Vec::new();
    for results in all {
        let Results { kernel, colour, .. } = *results;
        series.push(Series {
            name: kernel.into(),
            colour,
            mark: results.mark(),
            points: results.curve(|it| Some(it.us)),
        });
        if all.len() <= 3 {
            let (name, points) =
                ("  only reading its bytes".into(), results.curve(|it| it.probe_us));
            series.push(Series { name, colour, mark: Mark::Dashes, points });
        }
    }
    // Kernels share cuBLAS's line only where they share its times.
    let cublas: Vec<_> =
        all.iter().map(|results| (results.cublas_name(), results.curve(CUBLAS))).collect();
    if cublas.iter().all(|(_, curve)| *curve == cublas[0].1) {
        let (name, points) = cublas[0].clone();
        series.insert(
            0,
            Series { name: name.into(), colour: CUBLAS_COLOUR, mark: all[0].mark(), points },
        );
    }
    let rows =
        BTreeSet::from_iter(all.iter().flat_map(|results| &results.cases).map(|case| case.rows));
    let is_mean = |results: &Results| results.curve(|it| Some(it.us)).len() < results.cases.len();
    let mean = if all.iter().any(is_mean) { "; geometric mean over the shapes" } else { "" };
    Chart {
        title: "Time for one product".into(),
        subtitle: format!("{device}{mean}; lower is better"),
        axis_names: ["M (rows of activations)", "microseconds"],
        ticks: rows.into_iter().map(|rows| rows as f64).collect(),
        series,
    }
}

fn roofline(all: &[Results], device: &str) -> Chart {
    let point = |case: &&Measurement| [1e3 * case.tflops / case.gbps, case.tflops];
    let dots = |results: &Results| Series {
        name: results.kernel.into(),
        colour: results.colour,
        mark: Mark::Points,
        points: results.cases.iter().map(point).collect(),
    };
    let mut series: Vec<Series> = all.iter().map(dots).collect();
    let cases = || all.iter().flat_map(|results| &results.cases);
    let [least, most] = [f64::min, f64::max]
        .map(|pick| cases().map(|case| point(case)[0]).reduce(pick).unwrap_or(1.0));
    let memory = cases()
        .filter_map(|case| Some(case.gbps * case.us / case.probe_us? / 1e3))
        .reduce(f64::max);
    let cublas =
        cases().filter_map(|case| Some(case.tflops * case.us / CUBLAS(case)?)).reduce(f64::max);
    if let Some(memory) = memory {
        // cuBLAS marks the arithmetic roof only if some case was bound by arithmetic.
        let ridge =
            cublas.map(|best| best / memory).filter(|&ridge| least < ridge && 2.0 * ridge < most);
        let top = ridge.unwrap_or(most);
        let (name, points) = (
            format!("probe, {memory:.2} TB/s"),
            vec![[least, least * memory], [top, top * memory]],
        );
        series.push(Series { name, colour: ROOF_COLOUR, mark: Mark::Dashes, points });
        series.extend(ridge.map(|ridge| Series {
            name: format!("cuBLAS at best, {:.0} TFLOP/s", ridge * memory),
            colour: CUBLAS_COLOUR,
            mark: Mark::Dashes,
            points: vec![[ridge, ridge * memory], [most, ridge * memory]],
        }));
    }
    Chart {
        title: "Roofline".into(),
        subtitle: format!("{device}; one dot for each case; higher is better"),
        axis_names: ["operations per byte", "TFLOP/s"],
        ticks: Vec::new(),
        series,
    }
}
