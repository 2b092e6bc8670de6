//! The survey's page and plots.

use super::COLOURS;
use super::chart::{Chart, Mark, Series};
use crate::bench::survey::{PEER, Ratio, Summary};

/// `floor.svg`, and `survey.svg` if llama.cpp was timed on this card.
pub(super) fn page_and_charts(all: &[Summary], device: &str) -> (String, Vec<(String, Chart)>) {
    let plots: [(_, _, _, Ratio, _); 2] = [
        (
            "survey",
            format!("Against {PEER}"),
            "times as fast",
            Summary::SPEEDUP,
            ("llama.cpp", 1.0),
        ),
        ("floor", "Against the floor".into(), "% of the floor", Summary::SHARE, ("floor", 100.0)),
    ];
    let (mut page, mut charts) = (format!("# Measured on {device}\n"), Vec::new());
    for (name, title, axis, ratio, (level, scale)) in plots {
        let point = |it| Some([rows(it)?, scale * ratio(it)?]);
        let mut series = Vec::new();
        for (summary, colour) in all.iter().zip(COLOURS.into_iter().cycle()) {
            let Some(mean) = summary.mean(ratio) else { continue };
            let (arch, points) = (summary.arch(), summary.counted().filter_map(point).collect());
            series.push(Series { name: format!("{arch} code"), colour, mark: Mark::Cloud, points });
            let bands = summary.bands().into_iter();
            let points =
                bands.filter_map(|(_, it)| Some([it.mean(rows)?, scale * it.mean(ratio)?]));
            let name =
                format!("{arch}, mean {:.*}", if scale == 1.0 { 2 } else { 0 }, scale * mean);
            series.push(Series { name, colour, mark: Mark::Line, points: points.collect() });
        }
        let across = || series.iter().flat_map(|it: &Series| &it.points).map(|point| point[0]);
        let [Some(least), Some(most)] = [f64::min, f64::max].map(|pick| across().reduce(pick))
        else {
            continue;
        };
        let points = vec![[least, scale], [most, scale]];
        series.push(Series { name: level.into(), colour: "#222", mark: Mark::Dashes, points });
        // No dot may hide a line.
        series.sort_by_key(|it| it.mark != Mark::Cloud);
        let ticks = (0..12).map(|power| f64::from(1 << power));
        page += &format!("\n![{title}]({name}.svg)\n");
        let chart = Chart {
            title,
            subtitle: format!(
                "{device}; one dot for each product of a real model; higher is better"
            ),
            axis_names: ["M (rows of activations)", axis],
            ticks: ticks.filter(|tick| (least..=most).contains(tick)).collect(),
            series,
        };
        charts.push((name.into(), chart));
    }
    page.extend(all.iter().map(|summary| format!("\n## {}\n\n{summary}\n", summary.arch())));
    (page, charts)
}

fn rows(it: &crate::bench::Measurement) -> Option<f64> {
    Some(it.rows as f64)
}
