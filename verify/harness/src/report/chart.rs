//! A chart with two logarithmic axes, as SVG.

use std::fmt::{self, Write};

const PLOT: [f64; 2] = [520.0, 340.0];
const LEFT: f64 = 68.0;
const TOP: f64 = 62.0;
const LEGEND_GAP: f64 = 22.0;
const LETTER_WIDTH: f64 = 7.0;
const LINE_HEIGHT: f64 = 20.0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    /// Points joined by a line.
    Line,
    Dashes,
    Points,
    /// Points that are small and faint, since there are hundreds.
    Cloud,
    /// One point, with a thin line to its name. They come from the highest to the lowest.
    Named,
}

pub(super) struct Series {
    pub name: String,
    pub colour: &'static str,
    pub mark: Mark,
    pub points: Vec<[f64; 2]>,
}

pub(super) struct Chart {
    pub title: String,
    pub subtitle: String,
    pub axis_names: [&'static str; 2],
    /// The labelled values of the horizontal axis; round ones if there are none.
    pub ticks: Vec<f64>,
    pub series: Vec<Series>,
}

/// The range of an axis, in logarithms.
struct Scale(f64, f64);

impl Scale {
    fn covering(values: impl Iterator<Item = f64>) -> Scale {
        let (low, high) = values
            .map(f64::log10)
            .fold((f64::MAX, f64::MIN), |(low, high), x| (low.min(x), high.max(x)));
        let margin = (0.05 * (high - low)).max((0.8 - (high - low)) / 2.0);
        Scale(low - margin, high + margin)
    }

    fn share(&self, value: f64) -> f64 {
        (value.log10() - self.0) / (self.1 - self.0)
    }

    fn round_values(&self) -> Vec<f64> {
        let leading: &[f64] = if self.1 - self.0 > 3.5 { &[1.0] } else { &[1.0, 2.0, 5.0] };
        let decades = self.0.floor() as i32..=self.1.ceil() as i32;
        let values =
            decades.flat_map(|decade| leading.iter().map(move |digit| digit * 10f64.powi(decade)));
        values.filter(|&value| (0.0..=1.0).contains(&self.share(value))).collect()
    }
}

fn escaped(text: &str) -> String {
    let text: String = text.chars().filter(|letter| !letter.is_control()).collect();
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn label(svg: &mut impl Write, [x, y]: [f64; 2], attributes: &str, text: &str) -> fmt::Result {
    writeln!(svg, r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{}</text>"#, escaped(text))
}

fn polyline(svg: &mut impl Write, points: &[[f64; 2]], attributes: &str) -> fmt::Result {
    let points: Vec<String> = points.iter().map(|[x, y]| format!("{x:.1},{y:.1}")).collect();
    writeln!(svg, r#"<polyline points="{}" fill="none" {attributes}/>"#, points.join(" "))
}

impl Series {
    fn draw(&self, svg: &mut impl Write, line: &[[f64; 2]], dots: &[[f64; 2]]) -> fmt::Result {
        let colour = self.colour;
        match self.mark {
            Mark::Line => polyline(svg, line, &format!(r#"stroke="{colour}" stroke-width="2.2""#))?,
            Mark::Dashes => {
                return polyline(
                    svg,
                    line,
                    &format!(r#"stroke="{colour}" stroke-width="1.4" stroke-dasharray="5 4""#),
                );
            }
            Mark::Points | Mark::Cloud | Mark::Named => {}
        }
        let (radius, opacity) = match self.mark {
            Mark::Points => (3.2, 0.7),
            Mark::Cloud => (2.4, 0.35),
            _ => (3.2, 1.0),
        };
        dots.iter().try_for_each(|[x, y]| {
            writeln!(svg, r#"<circle cx="{x:.1}" cy="{y:.1}" r="{radius}" fill="{colour}" fill-opacity="{opacity}"/>"#)
        })
    }
}

impl Chart {
    fn draw_axes(&self, svg: &mut impl Write, [across, up]: &[Scale; 2]) -> fmt::Result {
        const GRID: &str = r##"stroke="#e4e4e4""##;
        let (right, bottom) = (LEFT + PLOT[0], TOP + PLOT[1]);
        let mut last_labelled = f64::MIN;
        for value in if self.ticks.is_empty() { across.round_values() } else { self.ticks.clone() }
        {
            let (x, text) = (LEFT + PLOT[0] * across.share(value), (value as f32).to_string());
            let has_room = x - last_labelled > LETTER_WIDTH * (text.len() + 1) as f64;
            if has_room && (LEFT..=right).contains(&x) {
                polyline(svg, &[[x, TOP], [x, bottom]], GRID)?;
                label(svg, [x, bottom + 18.0], r#"text-anchor="middle""#, &text)?;
                last_labelled = x;
            }
        }
        for value in up.round_values() {
            let y = bottom - PLOT[1] * up.share(value);
            polyline(svg, &[[LEFT, y], [right, y]], GRID)?;
            label(svg, [LEFT - 8.0, y + 4.0], r#"text-anchor="end""#, &(value as f32).to_string())?;
        }
        polyline(svg, &[[LEFT, TOP], [LEFT, bottom], [right, bottom]], r##"stroke="#555""##)?;
        label(
            svg,
            [LEFT + PLOT[0] / 2.0, bottom + 40.0],
            r#"text-anchor="middle""#,
            self.axis_names[0],
        )?;
        label(
            svg,
            [-TOP - PLOT[1] / 2.0, 20.0],
            r#"text-anchor="middle" transform="rotate(-90)""#,
            self.axis_names[1],
        )
    }
}

impl fmt::Display for Chart {
    fn fmt(&self, svg: &mut fmt::Formatter<'_>) -> fmt::Result {
        let series: Vec<&Series> =
            self.series.iter().filter(|series| !series.points.is_empty()).collect();
        let points = || series.iter().flat_map(|series| &series.points);
        let scales = [0, 1].map(|axis| Scale::covering(points().map(|point| point[axis])));
        let legend = LEFT + PLOT[0] + LEGEND_GAP;
        let longest = series.iter().map(|series| series.name.chars().count()).max().unwrap_or(0);
        let width = legend + 44.0 + LETTER_WIDTH * longest as f64;
        let height = TOP + (PLOT[1] + 54.0).max(LINE_HEIGHT * (series.len() + 1) as f64);
        writeln!(
            svg,
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" font-size="12" fill="#222">"##
        )?;
        writeln!(svg, r#"<rect width="{width}" height="{height}" fill="white"/>"#)?;
        label(svg, [LEFT, 26.0], r#"font-size="16" font-weight="bold""#, &self.title)?;
        label(svg, [LEFT, 46.0], r##"fill="#666""##, &self.subtitle)?;
        self.draw_axes(svg, &scales)?;
        let (count, mut above) = (series.len(), 0.0);
        for (row, series) in series.iter().enumerate() {
            let place = |&[x, y]: &[f64; 2]| {
                [LEFT + PLOT[0] * scales[0].share(x), TOP + PLOT[1] * (1.0 - scales[1].share(y))]
            };
            let placed: Vec<[f64; 2]> = series.points.iter().map(place).collect();
            series.draw(svg, &placed, &placed)?;
            let mut y = TOP + 8.0 + LINE_HEIGHT * row as f64;
            if series.mark == Mark::Named {
                let lowest = height - 0.7 * LINE_HEIGHT * (count - row) as f64;
                y = placed[0][1].max(above + 0.7 * LINE_HEIGHT).min(lowest);
                let leader = [placed[0], [legend - LEGEND_GAP, placed[0][1]], [legend + 28.0, y]];
                polyline(svg, &leader, r##"stroke="#999" stroke-width="0.6""##)?;
                above = y;
            } else {
                series.draw(svg, &[[legend, y], [legend + 24.0, y]], &[[legend + 12.0, y]])?;
            }
            label(svg, [legend + 32.0, y + 4.0], "", &series.name)?;
        }
        writeln!(svg, "</svg>")
    }
}
