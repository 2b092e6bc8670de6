//! What was measured, and its geometric means.

use super::workload::Workload;
use crate::Sizes;
use crate::oracle::Mismatch;
use crate::roles::Roles;
use crate::subject::Subject;
use serde::{Deserialize, Serialize};
use std::fmt;

/// One variant's time on one case. Times are in microseconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measurement {
    pub kernel: String,
    pub dims: Sizes,
    pub device: String,
    pub arch: String,
    /// What the cost model knows of the device.
    pub processors: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capability: Option<u32>,
    pub variant: String,
    /// The variant's index in its build.
    #[serde(skip)]
    pub index: usize,
    /// The product's rows.
    pub rows: u64,
    /// A launch would choose this variant.
    pub chosen: bool,
    pub us: f64,
    pub gbps: f64,
    pub tflops: f64,
    /// The cost model's estimate.
    pub model_us: f64,
    /// Without overlapping launches.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub isolated_us: Option<f64>,
    /// After a kernel that lets no launch start early, as another library's does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after_other_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cublas_us: Option<f64>,
    /// cuBLASLt on the same shape with `f16` operands, for a quantized kernel.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cublas_f16_us: Option<f64>,
    /// In the survey: the model and its product.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layer: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub floor_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub llama_cpp_us: Option<f64>,
    /// It was so much slower than another that only a few launches were timed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rough: bool,
    /// A sampled element was wrong, so the time means nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wrong: Option<String>,
}

impl Measurement {
    pub(super) fn new(
        subject: &Subject,
        index: usize,
        workload: &Workload,
        us: f64,
        wrong: Option<Mismatch>,
    ) -> Measurement {
        let (chooser, dims) = (subject.kernel.chooser(), &workload.inputs.dims[..]);
        Measurement {
            kernel: subject.model.name.clone(),
            dims: Sizes::new(&subject.model.dims, dims),
            processors: Some(chooser.device.processors),
            bandwidth: chooser.device.bandwidth,
            capability: chooser.device.capability,
            device: chooser.device.name.clone(),
            arch: chooser.build.arch.clone(),
            variant: subject.variant(index).name.clone(),
            index,
            rows: subject
                .model
                .products()
                .next()
                .map_or(1, |first| Roles::of(first).extents(&subject.model.sizes(dims)).m),
            chosen: chooser.choose(dims).ok() == Some(index),
            us,
            gbps: workload.bytes as f64 / us / 1e3,
            tflops: workload.flops / us / 1e6,
            model_us: chooser.explain(dims).map_or(0.0, |verdicts| verdicts[index].1 as f64 / 1e3),
            isolated_us: None,
            after_other_us: None,
            probe_us: None,
            cublas_us: None,
            cublas_f16_us: None,
            layer: None,
            floor_us: None,
            llama_cpp_us: None,
            rough: false,
            wrong: wrong.map(|mismatch| mismatch.to_string()),
        }
    }
}

/// The figures of one measurement, or the geometric means of several.
struct Figures<'m>(&'m [&'m Measurement]);

pub fn geometric_mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value.ln(), count + 1.0));
    f64::exp(sum / count)
}

impl Figures<'_> {
    fn mean(&self, figure: impl Fn(&Measurement) -> Option<f64>) -> Option<f64> {
        self.0
            .iter()
            .map(|measurement| figure(measurement))
            .collect::<Option<Vec<_>>>()
            .map(geometric_mean)
    }
}

impl fmt::Display for Figures<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let always =
            |figure: fn(&Measurement) -> f64| self.mean(|it| Some(figure(it))).unwrap_or(f64::NAN);
        let (us, gbps, tflops) = (always(|it| it.us), always(|it| it.gbps), always(|it| it.tflops));
        write!(f, "{us:8.2} us {gbps:5.0} GB/s {tflops:6.1} TFLOP/s")?;
        if let Some(probe) = self.mean(|it| it.probe_us) {
            write!(f, " {:3.0}% of probe", 100.0 * probe / us)?;
        }
        if let Some(cublas) = self.mean(|it| it.cublas_us) {
            write!(f, "  {:.2}x cuBLAS", cublas / us)?;
        }
        if let Some(cublas) = self.mean(|it| it.cublas_f16_us) {
            write!(f, "  {:.2}x cuBLAS f16", cublas / us)?;
        }
        if let Some(floor) = self.mean(|it| it.floor_us) {
            write!(f, " {:3.0}% of floor", 100.0 * floor / us)?;
        }
        if let Some(peer) = self.mean(|it| it.llama_cpp_us) {
            write!(f, "  {:.2}x llama.cpp", peer / us)?;
        }
        if let Some(isolated) = self.mean(|it| it.isolated_us) {
            write!(f, "  isolated {isolated:.2}")?;
        }
        self.mean(|it| it.after_other_us)
            .map_or(Ok(()), |after| write!(f, "  after other {after:.2}"))
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:22} {}  {}", self.kernel, self.dims, Figures(&[self]), self.variant)?;
        self.wrong.as_ref().map_or(Ok(()), |wrong| write!(f, "  WRONG: {wrong}"))
    }
}

/// The cases of each kernel with each number of rows, in order of first appearance.
fn by_rows(cases: &[Vec<Measurement>]) -> Vec<Vec<&[Measurement]>> {
    let mut groups: Vec<Vec<&[Measurement]>> = Vec::new();
    for case in cases.iter().filter(|case| !case.is_empty()) {
        let key = |case: &[Measurement]| (case[0].kernel.clone(), case[0].rows);
        match groups.iter_mut().find(|group| key(group[0]) == key(case)) {
            Some(group) => group.push(case),
            None => groups.push(vec![case]),
        }
    }
    groups
}

/// Geometric means over the shapes, for each kernel and number of rows, then for each kernel.
/// Each case's measurements come fastest first. Where there are several, the first line is of the
/// fastest, and the next of the variants by their mean distance from that.
pub fn summarise(cases: &[Vec<Measurement>]) -> String {
    let mut text = String::new();
    let groups = by_rows(cases);
    for kernel in groups.chunk_by(|a, b| a[0][0].kernel == b[0][0].kernel) {
        let name = &kernel[0][0][0].kernel;
        for group in kernel {
            text += &summary_line(&format!("{name} M={}", group[0][0].rows), group);
            text += &ranking(group);
        }
        if kernel.len() > 1 {
            text += &summary_line(&format!("{name} all"), &kernel.concat());
        }
    }
    text
}

fn summary_line(title: &str, cases: &[&[Measurement]]) -> String {
    let fastest: Vec<&Measurement> = cases.iter().map(|case| &case[0]).collect();
    let flag = if fastest.iter().any(|it| it.wrong.is_some()) { "  WRONG" } else { "" };
    format!("{title:28} {}  ({} shapes){flag}\n", Figures(&fastest), cases.len())
}

fn ranking(cases: &[&[Measurement]]) -> String {
    const SHOWN: usize = 8;
    if cases.iter().all(|case| case.len() == 1) {
        return String::new();
    }
    let distance = |is_meant: &dyn Fn(&Measurement) -> bool| {
        let ratio = |case: &&[Measurement]| {
            Some(case.iter().find(|it| is_meant(it) && it.wrong.is_none())?.us / case[0].us)
        };
        cases.iter().map(ratio).collect::<Option<Vec<_>>>().map(geometric_mean)
    };
    let everywhere = cases[0]
        .iter()
        .filter_map(|one| Some((distance(&|it| it.index == one.index)?, &one.variant[..])));
    let mut ranked: Vec<(f64, &str)> = everywhere.collect();
    ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
    let chosen = distance(&|it| it.chosen).map(|distance| (distance, "(chosen)"));
    let items = chosen.into_iter().chain(ranked.into_iter().take(SHOWN));
    let items: Vec<String> =
        items.map(|(distance, name)| format!("{name} +{:.1}%", 100.0 * (distance - 1.0))).collect();
    format!("    {}\n", items.join(", "))
}
