//! What the survey's measurements come to: means by bands of rows, the worst cases, and the cliffs.

use super::PEER;
use crate::bench::{Measurement, geometric_mean};
use std::fmt;

/// The most rows of each band.
const BANDS: [u64; 6] = [1, 8, 32, 128, 512, u64::MAX];
const WORST: usize = 8;
/// A case is a cliff if it takes this many times as long as the same product with more rows.
const CLIFF: f64 = 1.1;

/// A figure of one case that is better when higher.
pub(crate) type Ratio = fn(&Measurement) -> Option<f64>;

/// The survey on one architecture's code. It prints as Markdown.
pub struct Summary<'m> {
    /// Each case's correct measurements.
    cases: Vec<Vec<&'m Measurement>>,
}

impl<'m> Summary<'m> {
    pub(crate) const SHARE: Ratio = |it| Some(it.floor_us? / it.us);
    pub(crate) const SPEEDUP: Ratio = |it| Some(it.llama_cpp_us? / it.us);

    /// One for each architecture among those `measurements` that are of the survey.
    pub fn of(measurements: impl IntoIterator<Item = &'m Measurement>) -> Vec<Summary<'m>> {
        let mut all: Vec<Summary> = Vec::new();
        for it in measurements.into_iter().filter(|it| it.floor_us.is_some() && it.wrong.is_none())
        {
            let Some(Summary { cases }) = all.iter_mut().find(|known| known.arch() == it.arch)
            else {
                all.push(Summary { cases: vec![vec![it]] });
                continue;
            };
            match cases
                .iter_mut()
                .find(|case| case[0].kernel == it.kernel && case[0].dims == it.dims)
            {
                Some(case) => case.push(it),
                None => cases.push(vec![it]),
            }
        }
        // What counts for a case is the variant that a launch would choose, or else the fastest.
        for case in all.iter_mut().flat_map(|summary| &mut summary.cases) {
            case.sort_by(|a, b| b.chosen.cmp(&a.chosen).then(a.us.total_cmp(&b.us)));
        }
        all
    }

    pub(crate) fn arch(&self) -> &'m str {
        &self.cases[0][0].arch
    }

    pub(crate) fn counted(&self) -> impl Iterator<Item = &'m Measurement> {
        self.cases.iter().map(|case| case[0])
    }

    /// The bands that have cases, each with its name.
    pub(crate) fn bands(&self) -> Vec<(String, Summary<'m>)> {
        let firsts = [1].into_iter().chain(BANDS.map(|last| last.saturating_add(1)));
        let band = |(first, last): (u64, u64)| {
            let name = match last {
                1 => "1".into(),
                u64::MAX => format!("{first}+"),
                _ => format!("{first}-{last}"),
            };
            let cases = self.cases.iter().filter(|case| (first..=last).contains(&case[0].rows));
            (name, Summary { cases: cases.cloned().collect() })
        };
        firsts.zip(BANDS).map(band).filter(|(_, band)| !band.cases.is_empty()).collect()
    }

    /// The cases that have `ratio`, worst first.
    fn ranked(&self, ratio: Ratio) -> Vec<(f64, &'m Measurement)> {
        let mut ranked = Vec::from_iter(self.counted().filter_map(|it| Some((ratio(it)?, it))));
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked
    }

    pub(crate) fn mean(&self, ratio: Ratio) -> Option<f64> {
        Some(geometric_mean(self.counted().filter_map(ratio))).filter(|mean| mean.is_finite())
    }

    /// The mean of the highest `ratio` that any of a case's variants has.
    fn mean_of_best(&self, ratio: Ratio) -> Option<f64> {
        let best =
            |case: &Vec<&Measurement>| case.iter().filter_map(|it| ratio(it)).reduce(f64::max);
        Some(geometric_mean(self.cases.iter().filter_map(best))).filter(|mean| mean.is_finite())
    }

    /// Each cliff, with the fastest case of the same product with more rows.
    fn cliffs(&self) -> Vec<(&'m Measurement, &'m Measurement)> {
        let cliff = |few: &'m Measurement| {
            let is_longer = |it: &&Measurement| {
                it.kernel == few.kernel && it.layer == few.layer && it.rows > few.rows
            };
            let many = self.counted().filter(is_longer).min_by(|a, b| a.us.total_cmp(&b.us))?;
            (few.us > CLIFF * many.us).then_some((few, many))
        };
        self.counted().filter_map(cliff).collect()
    }

    /// One column of the table. A line that no band has a figure for is left out.
    fn column(&self) -> [(&'static str, Option<String>); 9] {
        let percent = |share: Option<f64>| share.map(|it| format!("{:.1}%", 100.0 * it));
        let times = |ratio: Option<f64>| ratio.map(|it| format!("{it:.2}"));
        let (shares, speedups) = (self.ranked(Self::SHARE), self.ranked(Self::SPEEDUP));
        let has_choice = self.cases.iter().any(|case| case.len() > 1);
        let slower = speedups.iter().filter(|(ratio, _)| *ratio < 1.0).count();
        [
            ("Cases", Some(self.cases.len().to_string())),
            ("Share of the floor", percent(self.mean(Self::SHARE))),
            ("  fifth percentile", percent(shares.get(shares.len() / 20).map(|it| it.0))),
            (
                "  by the fastest variant",
                percent(self.mean_of_best(Self::SHARE).filter(|_| has_choice)),
            ),
            (
                "  after another library",
                percent(self.mean_of_best(|it| Some(it.floor_us? / it.after_other_us?))),
            ),
            ("Times llama.cpp", times(self.mean(Self::SPEEDUP))),
            ("  least", times(speedups.first().map(|it| it.0))),
            ("  slower in", speedups.first().map(|_| format!("{slower} of {}", speedups.len()))),
            (
                "  after another library",
                times(self.mean_of_best(|it| Some(it.llama_cpp_us? / it.after_other_us?))),
            ),
        ]
    }

    fn table(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bands = self.bands();
        let bands = bands.iter().map(|(name, band)| (&name[..], band)).chain([("all", self)]);
        let (names, columns): (Vec<_>, Vec<_>) =
            bands.map(|(name, it)| (name, it.column())).unzip();
        let mut line = |title: &str, cells: Vec<&str>| {
            let cells = String::from_iter(cells.iter().map(|cell| format!(" {cell:>10} |")));
            writeln!(f, "| {title:24} |{cells}")
        };
        line("Rows", names.clone())?;
        line("---", vec!["--:"; names.len()])?;
        for (index, (title, _)) in self.column().iter().enumerate().filter(|(_, it)| it.1.is_some())
        {
            line(title, columns.iter().map(|it| it[index].1.as_deref().unwrap_or("")).collect())?;
        }
        Ok(())
    }
}

fn described(it: &Measurement) -> String {
    let layer = it.layer.as_deref().unwrap_or_default();
    format!("`{}` {} ({layer}): {:.2} us by `{}`", it.kernel, it.dims, it.us, it.variant)
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let device = &self.cases[0][0].device;
        writeln!(
            f,
            "The survey on {device}, with the code for {}. Means are geometric.\n",
            self.arch()
        )?;
        self.table(f)?;
        writeln!(f, "\nFurthest from the floor:")?;
        for (share, it) in self.ranked(Self::SHARE).into_iter().take(WORST) {
            writeln!(f, "- {:.0}% {}", 100.0 * share, described(it))?;
        }
        for (rank, (ratio, it)) in self.ranked(Self::SPEEDUP).into_iter().take(WORST).enumerate() {
            if rank == 0 {
                writeln!(f, "\nWorst against {PEER}:")?;
            }
            writeln!(f, "- {ratio:.2}x {}", described(it))?;
        }
        let cliffs = self.cliffs();
        write!(f, "\nOver 10% slower than the same product with more rows: {}", cliffs.len())?;
        cliffs.into_iter().try_for_each(|(few, many)| {
            let Measurement { us, rows, variant, .. } = many;
            write!(f, "\n- {}, but {us:.2} at M={rows} by `{variant}`", described(few))
        })
    }
}

#[test]
fn the_chosen_variant_counts_in_its_band_and_a_cliff_is_named() {
    let timed = |rows: u64, variant: &str, us: f64| {
        let fields = serde_json::json!({
            "kernel": "k", "dims": {"M": rows}, "device": "card", "arch": "arch", "layer": "up",
            "variant": variant, "rows": rows, "chosen": variant == "own", "us": us,
            "gbps": 1, "tflops": 1, "model_us": 1, "floor_us": 2, "llama_cpp_us": 5,
        });
        serde_json::from_value::<Measurement>(fields).unwrap()
    };
    let all = [
        timed(2, "other", 2.0),
        timed(2, "own", 8.0),
        timed(8, "own", 2.0),
        timed(9, "own", 4.3),
        timed(600, "own", 4.0),
    ];
    let text = Summary::of(&all)[0].to_string();
    let text = Vec::from_iter(text.split(' ').filter(|word| !word.is_empty())).join(" ");
    for expected in [
        "| Rows | 2-8 | 9-32 | 513+ | all |",
        "| Share of the floor | 50.0% | 46.5% | 50.0% | 49.1% |",
        "| fifth percentile | 25.0% | 46.5% | 50.0% | 25.0% |",
        "| by the fastest variant | 100.0% | | | 69.4% |",
        "| Times llama.cpp | 1.25 | 1.16 | 1.25 | 1.23 |",
        "| slower in | 1 of 2 | 0 of 1 | 0 of 1 | 1 of 4 |",
        "floor:\n- 25% `k` M=2 (up): 8.00 us by `own`\n- 47%",
        "more rows: 1\n- `k` M=2 (up): 8.00 us by `own`, but 2.00 at M=8",
    ] {
        assert!(text.contains(expected), "`{expected}` is not in:\n{text}");
    }
}
