//! A plot of formats' errors against their sizes.

use super::COLOURS;
use super::chart::{Chart, Mark, Series};
use crate::Result;
use gemmc_build::OutputFolder;
use std::path::Path;

const PLOT: &str = "error.svg";

/// Refuses a folder in which the plot would replace a file of the user's.
pub fn require_room(folder: &Path) -> Result<()> {
    Ok(OutputFolder::open(folder)?.require_replaceable(PLOT)?)
}

/// Writes `error.svg`, from each format's name, bits per weight and relative error.
pub fn write(formats: &[(&str, [f64; 2])], subtitle: &str, folder: &Path) -> Result<()> {
    let dot = |&(name, [bits, error]): &(&str, [f64; 2])| Series {
        name: name.into(),
        colour: COLOURS[0],
        mark: Mark::Named,
        // A logarithmic axis has no 0, so an exact format lies at the precision of `f32`.
        points: vec![[bits, error.max(f32::EPSILON.into())]],
    };
    let mut formats = formats.to_vec();
    formats.sort_by(|a, b| b.1[1].total_cmp(&a.1[1]));
    let chart = Chart {
        title: "Error of each format".into(),
        subtitle: format!("{subtitle}; lower and further left is better"),
        axis_names: ["bits per weight", "relative error"],
        ticks: vec![1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 12.0, 16.0, 32.0],
        series: formats.iter().map(dot).collect(),
    };
    OutputFolder::open(folder)?.write(&[(PLOT.into(), chart.to_string().into_bytes())])?;
    Ok(())
}
