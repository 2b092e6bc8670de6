//! How a block shares out its work, and what follows from that and the operands' formats.

use super::matrix::THREADS_IN_LINE;
use super::registers::QUAD;
use crate::Target;
use crate::decode::{Code, Lines, Matrix, Packing};
use crate::index::{Index, Point, gcd};
use crate::lower::launch::Launch;
use crate::lower::prepass::{self, Quantized};
use crate::lower::problem::Problem;
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use gemmc_dsl::model::Conversion;
use gemmc_element::Elem;
use gemmc_ir::Half;
use std::ops::Range;

/// The most elements of the first operand that one thread converts at once.
const LONGEST_PIECE: u32 = 32;

/// What a variant may ask of the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// Only 32-bit arithmetic and shared memory.
    Baseline,
    /// Also pairs of `f16`, and exchanges within a subgroup.
    Subgroups,
    /// Also dot products of four bytes, which all of its products use.
    Dot4,
    /// Cooperative matrices of `f16`, in subgroups of 32.
    Matrix,
    /// Those, filled in registers in NVIDIA's lane layout.
    Registers,
}

/// Each thread multiplies `tokens` rows of the first operand by `rows` of the second, over `depth`
/// consecutive elements in each step. A block has `lanes` threads along K and `groups` across it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub tier: Tier,
    pub tokens: u32,
    pub rows: u32,
    pub depth: u32,
    pub lanes: u32,
    pub groups: u32,
    /// The second operand goes through shared memory, so that any layout is read in long runs.
    pub staged: bool,
    /// The first operand is quantized by a launch before, instead of by every block.
    pub prepared: bool,
}

impl Shape {
    pub fn threads(&self) -> u32 {
        self.lanes * self.groups
    }

    pub fn block_rows(&self) -> u32 {
        self.rows * self.groups
    }

    pub fn step_depth(&self) -> u32 {
        self.lanes * self.depth
    }

    pub fn outputs(&self) -> u32 {
        self.tokens * self.block_rows()
    }

    pub fn name(&self) -> String {
        let tier = ["base", "sub", "dot4", "khr", "mma"][self.tier as usize];
        let Shape { tokens, rows, depth, .. } = *self;
        let (block_rows, step_depth) = (self.block_rows(), self.step_depth());
        let staged = if self.staged { "-staged" } else { "" };
        let prepared = if self.prepared { "-pre" } else { "" };

        format!("gemv-{tier}-{tokens}x{block_rows}x{step_depth}-by{rows}x{depth}{staged}{prepared}")
    }
}

/// How one `dot` multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Codes by codes in `i32`, scaled once a segment.
    Bytes,
    /// Codes by values in `f32`, scaled once a segment.
    Factored,
    /// Values by values.
    Values,
    /// Values by values in `f16`, on the matrix unit.
    Halves,
}

/// How the rows of the second operand lie in memory. Of several, the last listed counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Layout {
    /// Each is together along K.
    Lines,
    /// They take turns by whole words, as when repacked.
    Interleaved,
    /// Neighbouring rows lie side by side, and may share words.
    Columns,
}

/// What the operands' formats allow, whatever the shape.
pub struct Traits {
    pub layout: Layout,
    pub has_byte_codes: bool,
    /// The choices that there are for [`Shape::prepared`].
    pub prepared: &'static [bool],
}

/// The buffers whose contents change from element to element.
pub fn code_buffers(source: &Source) -> impl Iterator<Item = usize> {
    let flags = source.analysis.code_buffers().into_iter().enumerate();
    flags.filter_map(|(buffer, holds_codes)| holds_codes.then_some(buffer))
}

/// The type that a source is quantized to, and the run that shares a scale: 0 for the whole row.
pub fn quantization(source: &Source) -> Option<(Elem, u32)> {
    match source.conversion? {
        Conversion::Quantize { elem, group } => Some((elem, group.unwrap_or(0))),
        _ => None,
    }
}

/// What a source's codes exceed the signed bytes that stand for them by.
pub fn byte_shift(source: &Source) -> u32 {
    source.analysis.byte_codes().map_or(0, |bytes| bytes.shift as u32)
}

/// The order in which a `run` of elements along K is cheapest to unpack.
pub fn order(
    problem: &Problem,
    source: &Source,
    run: Range<u32>,
    packing: Packing,
) -> Vec<[usize; 4]> {
    let (scratch, origin) = (Launch::new(problem, 1), Point::default());
    let point = |k| origin.with(problem.kernel.summed, Index::constant(k));
    let points: Vec<Point> = run.map(point).collect();
    let mut matrix = Matrix::bind(&scratch, source, &origin);
    // All of a thread's segments share one order of bytes, wherever in a word each starts.
    if packing != Packing::Bytes {
        matrix.regions.iter_mut().for_each(|region| region.align = 16);
    }
    matrix.decoder().order(&points, packing)
}

/// The order that is cheapest to unpack into pairs of `f16`.
pub fn pair_order(problem: &Problem, source: &Source, run: Range<u32>) -> Vec<[usize; 4]> {
    let fours = order(problem, source, run, Packing::Halves(Half::F16));
    // Without a byte permute, a mask pairs bytes 0 and 2.
    let is_bytes = matches!(source.analysis.code, Code::Int { min, max } if max - min >= 128);
    let masks = is_bytes && problem.arch.target == Target::Spirv;
    fours.into_iter().map(|[a, b, c, d]| if masks { [a, c, b, d] } else { [a, b, c, d] }).collect()
}

/// Whether looking codes up by byte permutes is cheap.
pub fn permutes(problem: &Problem) -> bool {
    matches!(problem.arch.target, Target::Ptx | Target::Amdgpu)
}

/// Whether neighbouring lanes share the runs that a block quantizes. That shortens a launch, and
/// pays where none overlaps the one before.
pub fn quantizes_in_teams(problem: &Problem, tier: Tier) -> bool {
    problem.arch.target == Target::Spirv && tier == Tier::Dot4
}

impl Traits {
    /// `None` if the family cannot serve the problem.
    pub fn of(problem: &Problem) -> Option<Traits> {
        let serves = |[x, w]: &[Source; 2]| {
            !w.is_quantized() && quantization(x).is_none_or(|(_, run)| run.is_multiple_of(4))
        };
        let layout = |[_, w]: &[Source; 2]| {
            let lines = |buffer| w.lines(buffer, problem.kernel.summed);
            match code_buffers(w).all(|buffer| lines(buffer).is_some_and(|lines| lines.rows == 1)) {
                true => Layout::Lines,
                false if w.lane_run.is_some() => Layout::Interleaved,
                false => Layout::Columns,
            }
        };
        let fits_bytes = |source: &Source| {
            let is_looked_up = !matches!(source.analysis.code, Code::Int { .. });
            source.analysis.byte_codes().is_some() && (permutes(problem) || !is_looked_up)
        };
        let multiplies_bytes = |(dot, [x, w]): (usize, &[Source; 2])| {
            let x_is_bytes = match quantization(x) {
                Some((elem, _)) => !elem.is_float(),
                None => fits_bytes(x) && !x.analysis.has_offset() && byte_shift(x) == 0,
            };
            x_is_bytes && fits_bytes(w) && problem.cast(dot).is_none()
        };
        let runs = || problem.dots.iter().filter_map(|[x, _]| quantization(x)).map(|(_, run)| run);
        let fit_a_thread = runs().all(|run| run > 0 && LONGEST_PIECE.is_multiple_of(run));
        problem.dots.iter().all(serves).then(|| Traits {
            prepared: match (runs().count(), fit_a_thread) {
                (0, _) => &[false],
                (_, true) => &[false, true],
                (_, false) => &[true],
            },
            layout: problem.dots.iter().map(layout).fold(Layout::Lines, Layout::max),
            has_byte_codes: problem.arch.target != Target::Msl
                && problem.dots.iter().enumerate().all(multiplies_bytes),
        })
    }
}

/// What is derived from a shape.
pub struct Plan<'p> {
    pub problem: &'p Problem<'p>,
    pub shape: Shape,
    pub layout: Layout,
    /// For each `dot`, its first operand as an earlier launch has quantized it.
    pub prepared: Vec<Option<Quantized>>,
    /// The run along K over which every factored scale is constant. It divides `shape.depth`.
    pub segment: u32,
    pub methods: Vec<Method>,
    /// Lanes whose sums are added in registers before they meet in shared memory.
    pub fold: u32,
}

impl<'p> Plan<'p> {
    pub fn new(problem: &'p Problem<'p>, traits: &Traits, shape: Shape) -> Plan<'p> {
        let in_bytes = shape.tier == Tier::Dot4;
        let group = |it: &Source| quantization(it).map_or(it.analysis.group, |(_, group)| group);
        let factored = problem
            .dots
            .iter()
            .flat_map(|[x, w]| [Some(w), (in_bytes || shape.prepared).then_some(x)]);
        let groups = factored.flatten().map(group).chain([shape.depth, LONGEST_PIECE]);
        let segment = groups.fold(0, |segment, group| gcd(segment, group.into())) as u32;
        let method = |(dot, [_, w]): (usize, &[Source; 2])| {
            // Factoring saves an instruction a weight, and costs two a token and segment.
            let pays = w.analysis.has_scale() && 4 * shape.tokens < segment;
            match in_bytes {
                true => Method::Bytes,
                false if shape.tier >= Tier::Matrix => Method::Halves,
                false if pays && problem.cast(dot).is_none() => Method::Factored,
                false => Method::Values,
            }
        };
        let sums = shape.tokens * shape.rows * problem.dots.len() as u32;
        let whole_subgroups = problem.arch.subgroup_size.filter(|&size| {
            let pays = sums <= 8 || problem.arch.target == Target::Msl;
            pays && traits.layout == Layout::Lines && shape.lanes.is_multiple_of(size)
        });
        Plan {
            problem,
            shape,
            layout: traits.layout,
            prepared: vec![None; problem.dots.len()],
            segment,
            methods: problem.dots.iter().enumerate().map(method).collect(),
            fold: match shape.tier {
                Tier::Baseline => 1,
                Tier::Matrix => THREADS_IN_LINE,
                Tier::Registers => QUAD,
                _ => whole_subgroups.unwrap_or(4),
            },
        }
    }

    /// Adds the launches that quantize the first operands.
    pub fn prepare(&mut self, scratch: &mut Scratch) {
        let dots = &self.problem.dots;
        for (dot, [x, _]) in dots.iter().enumerate() {
            self.prepared[dot] = match dots[..dot].iter().position(|[known, _]| known == x) {
                Some(earlier) => self.prepared[earlier].clone(),
                None => prepass::quantize(self.problem, scratch, x, None),
            };
        }
    }

    /// What K must be a multiple of. A subgroup uses the matrix unit as a whole.
    pub fn depth_unit(&self) -> u32 {
        self.shape.depth * if self.shape.tier >= Tier::Matrix { self.fold } else { 1 }
    }

    /// What the address of a row's line, and of each step in it, is a multiple of, given that K is
    /// a multiple of [`Plan::depth_unit`].
    pub fn line_align(&self, lines: &Lines) -> Option<u32> {
        let bytes = lines.bytes(self.depth_unit()).or_else(|| lines.bytes(lines.unit_depth))?;
        Some(gcd(bytes.into(), 16) as u32)
    }
}
