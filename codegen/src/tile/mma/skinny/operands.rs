//! What the family needs of a problem, and what it makes of the operands' formats.

use gemmc_bundle::Check;
use gemmc_dsl::model::{Conversion, Precision};
use gemmc_element::Elem;
use gemmc_ir::{Half, MatrixUnit};

use crate::arch::AtomKind;
use crate::decode::Lines;
use crate::index::gcd;
use crate::lower::general::GeneralPart;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::atom::MmaAtom;
use crate::tile::operand::packed::COPY_BYTES;
use crate::tile::scheduler::routing::Routing;

/// Rows of the weights in one matrix instruction.
pub const TILE_ROWS: u32 = 16;
/// Activations that a lane fetches at once.
pub const PIECE: u32 = 8;
/// A box has at most 256 lines, and a k-tile is under 4096 deep.
const LEAST_BOX_LINE_DEPTH: u32 = 16;
const MOST_BOX_LINE_BYTES: u32 = 128;
const LONGEST_SPAN: u32 = 256;
const SHORTEST_SPAN: u32 = 64;

#[derive(Clone, Debug)]
pub struct SkinnyOperands<'p> {
    /// With the weights second.
    pub problem: Problem<'p>,
    pub half: Half,
    pub atom: MmaAtom,
    pub tokens: Source,
    /// The activations are 8-bit floats, which stay so until a lane takes them from its slab.
    pub widens_late: bool,
    /// One for each `dot`, all of one format.
    pub weights: Vec<Source>,
    /// The type and run length of `quantize`.
    pub quantized: Option<(Elem, u32)>,
    /// Scales may multiply the weights before the product.
    pub may_scale_weights: bool,
    /// Scales may multiply the sums after it.
    pub may_scale_sums: bool,
    /// For each buffer of the weights, its lines if they pass through shared memory.
    pub staged: Vec<Option<Lines>>,
    /// Scales whose lines run along N. They pass through it too: read where they lie, each would hold
    /// a warp up for a whole trip to the cache.
    pub mn_major: Vec<(usize, Lines)>,
    /// Rows in each line, staged or not.
    pub line_rows: u32,
    /// The rows are grouped by the matrix that their ids choose.
    pub is_grouped: bool,
    pub needs: Vec<Check>,
}

impl<'p> SkinnyOperands<'p> {
    pub fn of(problem: &Problem<'p>) -> Option<SkinnyOperands<'p>> {
        let (arch, summed) = (problem.arch, problem.kernel.summed);
        let is_dense = |source: &Source| source.dense_elem().is_some();
        let problem = problem.with_weights_second();
        let [mut tokens, first] = problem.dots[0].clone();
        let runs_along_k = |source: &Source| source.dims.last() == Some(&summed);
        let is_like_first = |[a, b]: &[Source; 2]| {
            *a == tokens
                && b.analysis.format == first.analysis.format
                && runs_along_k(b)
                && !matches!(b.conversion, Some(Conversion::Quantize { .. }))
        };
        let suits = problem.columns.len() == 1
            && runs_along_k(&tokens)
            && problem.dots.iter().all(is_like_first);
        let is_made_before = |part: GeneralPart| {
            let Some(id) = part.target.param() else { return false };
            let uses = problem.kernel.inputs().filter(|it| it.0 == id || it.1 == Some(id));
            tokens.buffers == Source::param(problem.kernel, id).buffers
                && uses.count() == problem.dots.len()
        };
        let suits = suits
            && problem.before.is_none_or(is_made_before)
            && (problem.after.is_none()
                || problem.kernel.result_dims.last() == problem.columns.last());
        let token_bytes = tokens.dense_elem().filter(|_| suits)?.bytes();

        let precision = problem.common_precision()?;
        let half = match precision {
            Precision::Codes => Half::F16,
            _ => problem.half_precision()?,
        };
        let atom = MmaAtom::m16n8k16(arch, AtomKind::Mma(MatrixUnit::Nvidia), half)?;
        let quantized = match tokens.quantization() {
            Some((elem, group)) => {
                let fits =
                    |run: &u32| run.is_power_of_two() && (PIECE..=LONGEST_SPAN).contains(run);
                Some((elem, group.filter(fits).filter(|_| precision == Precision::Codes)?))
            }
            _ => None,
        };
        let is_exact = first.analysis.has_exact_codes(half);
        if quantized.is_some() && !is_exact {
            return None;
        }

        let widens_late = tokens.dense_elem() == Some(Elem::E4M3)
            && tokens.conversion.is_none()
            && problem.before.is_none()
            && half == Half::F16;
        let piece = if widens_late { 2 * PIECE } else { PIECE };
        let mut needs = vec![tokens.promise(0, (piece * token_bytes).min(16))];
        let mut weights: Vec<Source> = problem.dots.iter().map(|[_, b]| b.clone()).collect();
        let (lines, line_rows) = usable_lines(&problem, &first);
        if lines.contains(&None) && line_rows > 1 {
            let text = format!("the rows of {} are a multiple of {line_rows}", first.name);
            needs.push(Check { holds: problem.n().is_multiple_of(line_rows), text });
        }
        let staged = lines.clone();
        let (has_pipeline, mut mn_major) = (staged.iter().any(Option::is_some), Vec::new());
        for (buffer, holds_codes) in first.analysis.code_buffers().into_iter().enumerate() {
            let span_bytes = lines[buffer].and_then(|lines| lines.bytes(LONGEST_SPAN));
            let align = gcd(span_bytes.unwrap_or(4).into(), 16) as u32;
            let is_left = has_pipeline && lines[buffer].is_none() && !holds_codes;
            let is_small = |lines: &Lines| {
                lines.bytes(TILE_ROWS).is_some_and(|bytes| bytes <= MOST_BOX_LINE_BYTES)
                    && lines.rows >= LEAST_BOX_LINE_DEPTH
            };
            let boxed =
                first.analysis.lines_across(buffer).filter(|lines| is_left && is_small(lines));
            mn_major.extend(boxed.map(|lines| (buffer, lines)));
            for source in &mut weights {
                match staged[buffer] {
                    Some(_) => {}
                    _ if is_dense(source) => needs.push(source.promise(buffer, COPY_BYTES)),
                    _ if holds_codes => needs.push(source.promise(buffer, align)),
                    _ => {}
                }
            }
        }
        Some(SkinnyOperands {
            may_scale_weights: !(precision == Precision::Codes && is_exact),
            may_scale_sums: is_exact
                || first.analysis.has_exact_table(half) && !first.analysis.has_offset(),
            problem,
            half,
            atom,
            tokens,
            widens_late,
            weights,
            quantized,
            staged,
            mn_major,
            line_rows,
            is_grouped: false,
            needs,
        })
    }

    /// The same with the tokens of each expert together, for a routed product.
    pub fn grouped(&self) -> Option<SkinnyOperands<'p>> {
        Some(SkinnyOperands {
            problem: Routing::grouped(&self.problem)?,
            is_grouped: true,
            ..self.clone()
        })
    }

    /// Whether the weights may be read while the previous launch still runs.
    pub fn can_fetch_early(&self) -> bool {
        self.problem.arch.has.dependent_launch
            && self.tokens.ids.is_none()
            && self.weights.iter().all(Source::is_ready)
    }

    /// Rows of the weights that a block takes all or none of.
    pub fn row_unit(&self) -> u32 {
        let neighbours = self.problem.after.and_then(|it| it.neighbourhood(self.problem.kernel));
        self.line_rows.max(neighbours.unwrap_or(1))
    }

    pub fn weights_may_be_infinite(&self) -> bool {
        let plan = self.weights[0].dense_elem().and_then(Elem::float_layout);
        plan.is_some_and(|plan| plan.has_infinity())
    }

    pub fn staged_lines(&self) -> impl Iterator<Item = (usize, Lines)> {
        self.staged.iter().enumerate().filter_map(|(buffer, lines)| Some((buffer, (*lines)?)))
    }

    /// The least span that holds whole units of the weights and whole runs of the activations.
    pub fn shortest_span(&self) -> u32 {
        let units = self.staged_lines().map(|(_, lines)| lines.unit_depth);
        units.chain(self.quantized.map(|(_, run)| run)).fold(SHORTEST_SPAN, u32::max)
    }

    /// The span that gives a warp 100 to 300 bytes of each row.
    pub fn natural_span(&self) -> u32 {
        let bits = self.weights[0].eighths_of_bits() / 8;
        let most_bits = if self.quantized.is_none() { 2304 } else { 1536 };
        let span = (most_bits / bits.max(1)).clamp(SHORTEST_SPAN, LONGEST_SPAN);
        (1 << span.ilog2()).max(self.shortest_span())
    }

    /// The aligned run along K, within a span, in which no scale changes.
    pub fn group(&self, span: u32) -> u32 {
        let run = self.quantized.map_or(0, |(_, run)| run);
        gcd(gcd(span.into(), self.weights[0].analysis.group.into()), run.into()) as u32
    }

    /// What K must be a multiple of for a span to end early, where it may.
    pub fn ragged_grain(&self, span: u32) -> Option<u32> {
        let is_whole = |grain: &u32| {
            self.staged.iter().all(|lines| lines.is_some_and(|lines| lines.bytes(*grain).is_some()))
        };
        [32, 64, 128].into_iter().filter(|&grain| grain < span).find(is_whole)
    }
}

/// The lines of each buffer, where they have as many rows as the largest buffer's, and that number.
fn usable_lines(problem: &Problem, weights: &Source) -> (Vec<Option<Lines>>, u32) {
    let usable =
        |lines: &Lines| [1, TILE_ROWS].contains(&lines.rows) && lines.bytes(LONGEST_SPAN).is_some();
    let lines = |buffer| weights.lines(buffer, problem.kernel.summed).filter(usable);
    let all: Vec<Option<Lines>> = (0..weights.buffers.len()).map(lines).collect();
    let largest = all.iter().flatten().max_by_key(|it| it.bytes(LONGEST_SPAN).map(|n| n / it.rows));
    let rows = largest.map_or(1, |lines| lines.rows);
    (all.iter().map(|lines| lines.filter(|lines| lines.rows == rows)).collect(), rows)
}
