//! Launches that rewrite a whole operand into the workspace, a run along K to each thread.

use gemmc_dsl::model::DimId;
use gemmc_element::Elem;
use gemmc_ir::{Alu, Half, Special, Value};

use super::rows::PREPASS_THREADS;
use crate::decode::{Decoder, Matrix};
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, dim, product};
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::math::pack;
use crate::tile::quantize::{Quantizer, Rounding, largest_in_team};
use crate::tile::thread::{WARP_SIZE, across_lanes, sync_block};

/// The lanes that share a group of codes, so that each stores 16 bytes. K is a multiple of 256, so
/// the runs of a row fill whole warps.
const TEAM: u32 = 4;

/// The run of codes whose products are scaled together.
pub const CODE_GROUP: u32 = 32;

/// An operand as dense `f16`.
#[derive(Clone)]
pub struct Unpacked {
    pub elements: Source,
    /// Where the elements are codes, two `f32`s along K for each group: the scale, and then the
    /// offset of a format or the sum of quantized codes.
    pub factors: Option<Source>,
}

/// The values of `source`. K must be a multiple of 16.
pub fn unpack_values(problem: &Problem, scratch: &mut Scratch, source: &Source) -> Unpacked {
    let elements = reserve(problem, scratch, source, Elem::F16, 1);
    let run = if source.dense_elem().is_some() { 8 } else { 16 };
    for_each_run(problem, scratch, source, run, |launch, decoder, _, points| {
        let values: Vec<Value> = points.iter().map(|point| decoder.value(point)).collect();
        store(launch, &elements, &points[0], &values);
    });
    Unpacked { elements, factors: None }
}

/// The codes and factors of `source`, which is a format or is quantized to `i8` by whole groups.
pub fn unpack_codes(problem: &Problem, scratch: &mut Scratch, source: &Source) -> Unpacked {
    let elements = reserve(problem, scratch, source, Elem::F16, 1);
    let factors = reserve(problem, scratch, source, Elem::F32, CODE_GROUP / 2);
    for_each_run(problem, scratch, source, CODE_GROUP / TEAM, |launch, decoder, number, points| {
        let (b, first) = (&launch.b, &points[0]);
        let (codes, pair) = group_codes(launch, source, decoder, points);
        store(launch, &elements, first, &codes);
        let (group, member) = number.div_rem(b, TEAM);
        b.when(b.eq(member.value(b), 0), || {
            store(launch, &factors, &first.with(problem.kernel.summed, group * 2), &pair);
        });
    });
    Unpacked { elements, factors: Some(factors) }
}

/// Whether the first `dot` is of groups of bytes by codes that `f16` holds, under one scale.
pub fn multiplies_codes(problem: &Problem) -> bool {
    let [x, w] = &problem.dots[0];
    x.quantization() == Some((Elem::Int(8), Some(CODE_GROUP)))
        && problem.cast(0).is_none()
        && !w.is_quantized()
        && w.analysis.byte_codes().is_some()
        && w.analysis.has_exact_codes(Half::F16)
        && w.analysis.group.is_multiple_of(CODE_GROUP)
}

/// A lane's codes of a group that its team shares, as `F32`s, and the group's two factors.
pub(super) fn group_codes(
    launch: &Launch,
    source: &Source,
    decoder: &mut Decoder,
    points: &[Point],
) -> (Vec<Value>, [Value; 2]) {
    let b = &launch.b;
    if !source.is_quantized() {
        let pair = [decoder.scale(&points[0]), decoder.offset(&points[0]).unwrap_or(b.float(0.0))];
        return (points.iter().map(|point| decoder.code(point)).collect(), pair);
    }
    let values: Vec<Value> = points.iter().map(|point| decoder.value(point)).collect();
    let largest = largest_in_team(b, &values, TEAM);
    let quantizer = Quantizer::for_arch(b, launch.problem.arch, Rounding::of(source), largest);
    let codes: Vec<Value> = values.iter().map(|&value| quantizer.integer(b, value)).collect();
    let sum = across_lanes(b, b.sum(b.word(0), codes.iter().copied()), TEAM, |x, y| b.add(x, y));
    let float = |word| b.alu(Alu::SignedToFloat, &[word]);
    (codes.into_iter().map(float).collect(), [quantizer.scale, float(sum)])
}

fn outer_dims(problem: &Problem, source: &Source) -> Vec<DimId> {
    source.dims.iter().copied().filter(|&id| id != problem.kernel.summed).collect()
}

/// A tensor with an element for every `depth` of the source's.
fn reserve(
    problem: &Problem,
    scratch: &mut Scratch,
    source: &Source,
    elem: Elem,
    depth: u32,
) -> Source {
    let outer: Vec<_> = outer_dims(problem, source).into_iter().map(|id| (id, dim(id))).collect();
    let row = (problem.kernel.summed, problem.k() / depth * elem.bytes());
    scratch.tensor(&source.name, elem, &outer, row)
}

fn store(launch: &Launch, tensor: &Source, point: &Point, values: &[Value]) {
    let elem = tensor.dense_elem().unwrap_or(Elem::F32);
    let (words, bytes) = (pack(&launch.b, elem, values), values.len() as u32 * elem.bytes());
    Matrix::bind(launch, tensor, point).store(point, &words, bytes);
}

/// Adds a launch in which `work` is given each run's number in its row, and its points.
fn for_each_run(
    problem: &Problem,
    scratch: &mut Scratch,
    source: &Source,
    run: u32,
    work: impl FnOnce(&Launch, &mut Decoder, Index, &[Point]),
) {
    let (launch, outer) = (Launch::new(problem, PREPASS_THREADS), outer_dims(problem, source));
    let (b, in_row) = (&launch.b, problem.k() / run);
    // Besides whole teams, this brings the device's own conversions to `f16`.
    b.configure(|function| function.subgroup_size = Some(WARP_SIZE));
    // A block looks up too little to pay for copying a large table.
    let mut tables = Matrix::bind(&launch, source, &Point::default());
    if (1..=PREPASS_THREADS).contains(&Matrix::codebook_bytes(source)) {
        tables.stage_codebooks();
        sync_block(b);
    }
    let all = product(&outer) * &in_row;
    let first = b.mul(b.special(Special::BlockIndex), PREPASS_THREADS);
    let task = b.add(first, b.special(Special::ThreadIndex));
    b.when(b.lt(task, launch.word(&all)), || {
        let (task, in_row) = (b.no_hoist(task), launch.word(&in_row));
        let row = launch.unflatten(&outer, &Index::of(b.div(task, in_row)));
        let number = Index::of(b.rem(task, in_row));
        let point = |i| row.with(problem.kernel.summed, number.clone() * run + i);
        let points: Vec<Point> = (0..run).map(point).collect();
        let mut matrix = Matrix::bind(&launch, source, &row);
        matrix.share_codebooks(&tables);
        work(&launch, &mut matrix.decoder(), number, &points);
    });
    scratch.before.push(launch.finish(all.ceil_div(PREPASS_THREADS)));
}
