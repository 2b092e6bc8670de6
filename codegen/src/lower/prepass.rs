//! Launches that convert an operand once, into the workspace, before the product.
//!
//! What they write is dense with K last, and its rows start at multiples of 16 bytes. Given a
//! [`Routing`], they write the first operand's rows in sorted order: the last of the problem's
//! `rows` then stands for the position, and the others are gone.

use super::epilogue::pack;
use super::launch::Launch;
use super::output::all_hold;
use super::problem::{Problem, dim, processors, product};
use super::quantize::{Quantizer, magnitude_bits};
use super::routing::Routing;
use super::scratch::Scratch;
use super::source::Source;
use crate::decode::{Matrix, half_pair};
use crate::index::{Index, MAX_EXTENT, Point, gcd};
use gemmc_bundle::{Arg, Formula, Step};
use gemmc_dsl::model::{Conversion, DimId};
use gemmc_element::Elem;
use gemmc_ir::{Access, Alu, Builder, Half, Op, Shuffle, Space, Special, Type, Value};

const THREADS: u32 = 128;
const RESIDENT_BLOCKS: u32 = 16;

/// Elements that are converted together, and the runs of them that a thread takes at a time.
const QUAD: u32 = 4;
const RUN: u32 = 8;
const LONG_RUN: u32 = 16;
/// Rows whose factors fill one sector of memory, where they lie together.
const FACTOR_ROWS: u32 = 8;

/// An operand that stands for `codes * scales`.
#[derive(Clone, PartialEq)]
pub struct Quantized {
    pub codes: Source,
    /// `f32`. Its coordinate along K is the number of the group.
    pub scales: Source,
    /// `None` for the whole row.
    pub group: Option<u32>,
    /// Each group's sum of `codes * scales`, laid out like `scales`, if that was asked for.
    pub sums: Option<Source>,
}

/// What [`quantize_arranged`] writes.
#[derive(Clone, Copy)]
pub struct Arrangement<'a> {
    /// Codes as `f16`. Groups must then be multiples of four.
    pub halves: bool,
    pub sums: bool,
    /// The dimensions along which scales and sums are contiguous.
    pub factors_along: &'a [DimId],
}

/// `source` rounded to `elem`.
pub fn cast(
    problem: &Problem,
    scratch: &mut Scratch,
    source: &Source,
    elem: Elem,
    routing: Option<&Routing>,
) -> Source {
    let rows = Rows::new(problem, source, routing);
    let stored = if elem == Elem::TF32 { Elem::F32 } else { elem };
    let result = rows.reserve_runs(scratch, stored, problem.k());

    let launch = Launch::new(problem, THREADS);
    let b = &launch.b;
    launch.wait_for_previous();
    launch.release_next();
    let convert = |row: &Row, run: Value| {
        let k = Index::of(run) * RUN;
        let words = pack(b, elem, &row.read(&k, RUN, launch.word(problem.k())));
        row.write(&result, &k, &words, RUN * stored.bytes());
    };
    let blocks = match source.dims.last() == Some(&problem.kernel.summed) {
        true => along_rows(&launch, &rows, convert),
        false => across_rows(&launch, &rows, convert),
    };
    scratch.before.push(launch.finish(blocks * problem.k().min(1)));
    result
}

/// Visits every run, with neighbouring threads along K, and gives the number of blocks.
fn along_rows(launch: &Launch, rows: &Rows, visit: impl Fn(&Row, Value)) -> Formula {
    let (b, runs) = (&launch.b, launch.problem.k().ceil_div(RUN));
    // Starting a block takes longer than one pass of it, so there are no more than fill the device.
    let enough = (processors() * RESIDENT_BLOCKS).ceil_div(rows.count.max(1));
    let blocks_in_row = runs.ceil_div(THREADS).min(enough).max(1);
    let (block, divisor) = (b.special(Special::BlockIndex), launch.word(&blocks_in_row));
    let row = rows.locate(launch, b.div(block, divisor));
    let first = b.add(b.mul(b.rem(block, divisor), THREADS), b.special(Special::ThreadIndex));
    b.for_range(first, launch.word(runs), b.mul(divisor, THREADS), |run| visit(&row, run));
    &rows.count * blocks_in_row
}

/// The same for a source that is not contiguous along K. A thread takes a few runs of one row.
fn across_rows(launch: &Launch, rows: &Rows, visit: impl Fn(&Row, Value)) -> Formula {
    const FEW: u32 = 4;
    let (b, runs) = (&launch.b, launch.problem.k().ceil_div(RUN));
    let blocks_across = rows.count.ceil_div(THREADS).max(1);
    let (block, divisor) = (b.special(Special::BlockIndex), launch.word(&blocks_across));
    let flat = b.add(b.mul(b.rem(block, divisor), THREADS), b.special(Special::ThreadIndex));
    let first = b.mul(b.div(block, divisor), FEW);
    b.when(b.lt(flat, launch.word(&rows.count)), || {
        let (row, end) = (rows.locate(launch, flat), b.min(b.add(first, FEW), launch.word(&runs)));
        b.for_range(first, end, 1, |run| visit(&row, run));
    });
    blocks_across * runs.ceil_div(FEW)
}

/// The codes and scales of a `source` whose conversion is `quantize`; `None` for any other.
pub fn quantize(
    problem: &Problem,
    scratch: &mut Scratch,
    source: &Source,
    routing: Option<&Routing>,
) -> Option<Quantized> {
    let Some(Conversion::Quantize { elem, group }) = source.conversion else { return None };
    let rows = Rows::new(problem, source, routing);
    let groups = group_count(problem, group);
    let codes = rows.reserve_runs(scratch, elem, problem.k());
    let scales = rows.reserve(scratch, Elem::F32, (&groups * 4).round_up(16));
    let quantized = Quantized { codes, scales, group, sums: None };
    scratch.before.push(quantizing(problem, &rows, &quantized, elem, [1, RUN]));
    Some(quantized)
}

/// Like [`quantize`], for a unit that wants the factors of neighbouring rows together.
pub fn quantize_arranged(
    problem: &Problem,
    scratch: &mut Scratch,
    source: &Source,
    arrangement: Arrangement,
) -> Option<Quantized> {
    let Some(Conversion::Quantize { elem, group }) = source.conversion else { return None };
    let (rows, groups) = (Rows::new(problem, source, None), group_count(problem, group));
    let stored = if arrangement.halves { Elem::F16 } else { elem };
    let codes = rows.reserve_runs(scratch, stored, problem.k());
    let is_inner = |(id, _): &(DimId, Formula)| arrangement.factors_along.contains(id);
    let outer = rows.dims.iter().filter(|entry| !is_inner(entry)).cloned();
    let inner = arrangement.factors_along.iter().map(|&id| (id, dim(id)));
    let dims: Vec<_> = outer.chain([(rows.summed, groups.clone())]).chain(inner).collect();
    let mut factors = || {
        let (mut strides, mut bytes) = (Vec::new(), Formula::Const(4));
        for (id, size) in dims.iter().rev() {
            bytes = if *id == rows.summed { bytes.round_up(16) } else { bytes };
            strides.insert(0, bytes.clone());
            bytes = bytes * size;
        }
        let ids: Vec<DimId> = dims.iter().map(|(id, _)| *id).collect();
        let home = (Arg::Workspace, scratch.reserve(bytes));
        Source::strided(&source.name, Elem::F32, &ids, strides, home)
    };
    let quantized =
        Quantized { codes, scales: factors(), group, sums: arrangement.sums.then(factors) };
    scratch.before.push(quantizing(problem, &rows, &quantized, elem, [FACTOR_ROWS, LONG_RUN]));
    Some(quantized)
}

/// Groups in a row.
pub fn group_count(problem: &Problem, group: Option<u32>) -> Formula {
    group.map_or(problem.k().min(1), |group| problem.k().ceil_div(group))
}

/// A word of four `i8` or `e4m3` codes as two of `f16`.
fn widened_codes(b: &Builder, elem: Elem, codes: Value) -> [Value; 2] {
    if elem == Elem::E4M3 {
        return [codes, b.shr(codes, 16)].map(|pair| b.alu(Alu::E4m3ToHalves, &[pair]));
    }
    // Under the exponent of 1024, a byte counts in ones.
    let (raised, bias) = (b.xor(codes, 0x8080_8080), half_pair(b, Half::F16, [-1152.0; 2]));
    [0x4140, 0x4342].map(|bytes| {
        b.alu(Alu::PairAdd(Half::F16), &[b.permute(raised, b.word(0x64), bytes), bias])
    })
}

/// A team of threads takes each group, in runs of at most `longest`. Neighbouring teams take the
/// same group of `band` rows. A group that is too long for one run each is read twice.
fn quantizing(
    problem: &Problem,
    rows: &Rows,
    to: &Quantized,
    elem: Elem,
    [band, longest]: [u32; 2],
) -> Step {
    let launch = Launch::new(problem, THREADS);
    let b = &launch.b;
    launch.wait_for_previous();
    launch.release_next();
    let size = to.group.unwrap_or(0);
    let run = (gcd(size.into(), longest.into()) as u32).max(QUAD);
    let team_size = to.group.map_or(THREADS, |group| group.div_ceil(run).next_power_of_two());
    let (is_held, team_size) = (to.group.is_some() && team_size <= THREADS, team_size.min(THREADS));
    let thread = Index::below(b.special(Special::ThreadIndex), THREADS);
    let (team, member) = thread.div_rem(b, team_size);

    let (teams, groups) = (THREADS / team_size, group_count(problem, to.group));
    let task = b.add(b.mul(b.special(Special::BlockIndex), teams), team.value(b));
    let (of_band, in_row) = (b.div(task, band), launch.word(&groups));
    let wanted = b.add(b.mul(b.div(of_band, in_row), band), b.rem(task, band));
    let (exists, group) = (b.lt(wanted, launch.word(&rows.count)), b.rem(of_band, in_row));
    let row = rows.locate(&launch, b.select(exists, wanted, 0));
    let start = Index::of(group) * size;
    let end =
        b.min(b.add(start.value(b), to.group.unwrap_or(MAX_EXTENT)), launch.word(problem.k()));
    let own = start.clone() + member.clone() * run;
    let held = is_held.then(|| row.read(&own, run, end));
    let for_each_run = |visit: &dyn Fn(&Index, &[Value])| match &held {
        Some(values) => b.when(b.lt(own.value(b), end), || visit(&own, values)),
        None => {
            let runs = b.div(b.add(b.sub(end, start.value(b)), run - 1), run);
            b.for_range(member.value(b), runs, team_size, |number| {
                let k = start.clone() + Index::of(number) * run;
                visit(&k, &row.read(&k, run, end));
            });
        }
    };

    let largest = b.var(b.word(0));
    for_each_run(&|_, values| {
        let magnitudes = values.iter().map(|&value| magnitude_bits(b, value));
        b.set(largest, magnitudes.fold(b.get(largest), |x, y| b.max(x, y)));
    });
    let largest = across_team(&launch, team_size, b.get(largest), Alu::Max);
    let quantizer = Quantizer::new(b, elem, largest);

    let total = b.var(b.float(0.0));
    b.when(exists, || {
        for_each_run(&|k, values| {
            let quads = values.as_chunks().0.iter();
            let codes: Vec<Value> = quads.map(|&quad| quantizer.codes(b, quad)).collect();
            b.set(total, b.add(b.get(total), sum_of_codes(b, elem, &codes)));
            if to.codes.dense_elem() == Some(Elem::F16) {
                let halves = codes.iter().flat_map(|&word| widened_codes(b, elem, word));
                return row.write(&to.codes, k, &halves.collect::<Vec<_>>(), 2 * run);
            }
            if size.is_multiple_of(QUAD) {
                return row.write(&to.codes, k, &codes, run);
            }
            for (k, lane) in (0..QUAD).map(|lane| (k.clone() + lane, lane)) {
                let code = b.shr(codes[0], 8 * lane);
                b.when(b.lt(k.value(b), end), || row.write(&to.codes, &k, &[code], 1));
            }
        });
    });
    let sum = to.sums.iter().map(|sums| {
        let total = across_team(&launch, team_size, b.get(total), Alu::Add);
        (sums, b.mul(total, quantizer.scale))
    });
    let factors: Vec<_> = sum.chain([(&to.scales, quantizer.scale)]).collect();
    b.when(b.and(exists, b.eq(member.value(b), 0)), || {
        for (factors, factor) in factors {
            row.write(factors, &Index::of(group), &[b.bitcast(factor)], 4);
        }
    });
    launch.finish((rows.count.round_up(band) * groups).ceil_div(teams))
}

/// Of words of four codes, as an `F32`.
fn sum_of_codes(b: &Builder, elem: Elem, words: &[Value]) -> Value {
    if elem == Elem::E4M3 {
        let pairs = words.iter().flat_map(|&word| widened_codes(b, elem, word));
        let codes = pairs.flat_map(|pair| {
            [false, true].map(|high| b.alu(Alu::UnpackHalf { half: Half::F16, high }, &[pair]))
        });
        return codes.fold(b.float(0.0), |sum, code| b.add(sum, code));
    }
    let add = |sum, &word| b.alu(Alu::Dot4 { a_signed: true }, &[word, b.word(0x0101_0101), sum]);
    b.alu(Alu::SignedToFloat, &[words.iter().fold(b.word(0), add)])
}

/// Joins a value from each of `size` neighbouring threads. All of the block must call it.
fn across_team(launch: &Launch, size: u32, own: Value, join: Alu) -> Value {
    let (b, ty) = (&launch.b, launch.b.type_of(own));
    if size <= launch.problem.arch.subgroup_size.unwrap_or(1) {
        return (0..size.ilog2()).fold(own, |value, bit| {
            let other = b.inst(Op::Shuffle(Shuffle::Xor), &[value, b.word(1 << bit)], &[ty])[0];
            b.alu(join, &[value, other])
        });
    }
    let recast = |value| if ty == Type::F32 { b.bitcast(value) } else { value };
    let thread = b.special(Special::ThreadIndex);
    let shared = Access::aligned(Space::Shared, 4).at(b.allocate_shared(4 * THREADS, 16));
    b.store(shared, b.mul(thread, 4), &[recast(own)]);
    b.effect(Op::Barrier { global: false }, &[]);
    let of_team = Access { base_align: (4 * size).min(16) as u8, ..shared };
    let offset = b.mul(b.div(thread, size), 4 * size);
    let of_member = |i: u32| recast(b.load(of_team.at(shared.displacement + 4 * i), offset)[0]);
    (1..size).fold(of_member(0), |value, i| b.alu(join, &[value, of_member(i)]))
}

/// The rows of a converted operand.
struct Rows<'a> {
    source: &'a Source,
    routing: Option<&'a Routing>,
    summed: DimId,
    /// The result's dimensions before K, with their sizes.
    dims: Vec<(DimId, Formula)>,
    count: Formula,
}

/// One of them, with its coordinates in the source and in the result.
struct Row<'l> {
    launch: &'l Launch<'l>,
    source: Source,
    from: Point,
    to: Point,
}

impl<'a> Rows<'a> {
    fn new(problem: &Problem, source: &'a Source, routing: Option<&'a Routing>) -> Rows<'a> {
        let summed = problem.kernel.summed;
        let sorted = if routing.is_some() { &problem.rows[..] } else { &[] };
        let kept = source.dims.iter().filter(|&id| *id != summed && !sorted.contains(id));
        let position = sorted.last().map(|&last| (last, product(sorted)));
        let dims: Vec<_> = kept.map(|&id| (id, dim(id))).chain(position).collect();
        let count = dims.iter().fold(Formula::Const(1), |count, (_, size)| count * size);
        Rows { source, routing, summed, dims, count }
    }

    fn reserve(&self, scratch: &mut Scratch, elem: Elem, row_bytes: Formula) -> Source {
        let result = scratch.tensor(&self.source.name, elem, &self.dims, (self.summed, row_bytes));
        Source { ids: self.source.ids, ..result }
    }

    /// Rows of `depth` elements, with room for a whole last run.
    fn reserve_runs(&self, scratch: &mut Scratch, elem: Elem, depth: Formula) -> Source {
        self.reserve(scratch, elem, depth.round_up(LONG_RUN) * elem.bytes())
    }

    fn locate<'l>(&self, launch: &'l Launch<'l>, flat: Value) -> Row<'l> {
        let (b, source) = (&launch.b, Source { ids: None, ..self.source.clone() });
        let dims: Vec<DimId> = self.dims.iter().map(|(id, _)| *id).collect();
        let (Some(routing), Some((&last, outer))) = (self.routing, dims.split_last()) else {
            let point = launch.unflatten(&dims, &Index::of(flat));
            return Row { launch, source, from: point.clone(), to: point };
        };
        let positions = launch.word(launch.problem.m());
        let outer = launch.unflatten(outer, &Index::of(b.div(flat, positions)));
        let position = b.rem(flat, positions);
        let row = Index::of(routing.row(launch, position));
        let from = outer.and(&launch.unflatten(&launch.problem.rows, &row));
        Row { launch, source, from, to: outer.with(last, Index::of(position)) }
    }
}

impl Row<'_> {
    /// `count` elements from `k`. Those from `end` on, which is not 0, are zero.
    fn read(&self, k: &Index, count: u32, end: Value) -> Vec<Value> {
        let (launch, b) = (self.launch, &self.launch.b);
        let summed = launch.problem.kernel.summed;
        let values: Vec<_> = (0..count).map(|_| b.var(b.float(0.0))).collect();
        let read = |source: &Source, is_whole: bool| {
            let mut decoder = Matrix::bind(launch, source, &self.from).decoder();
            for (&value, k) in values.iter().zip((0..count).map(|i| k.clone() + i)) {
                let inside = if is_whole { b.bool(true) } else { b.lt(k.value(b), end) };
                let k = if is_whole { k } else { Index::of(b.min(k.value(b), b.sub(end, 1))) };
                b.set(value, b.select(inside, decoder.value(&self.from.with(summed, k)), 0.0));
            }
        };
        let mut wide = self.source.clone();
        let aligned = match wide.dense_elem() {
            Some(elem) if wide.dims.last() == Some(&summed) && k.step().is_multiple_of(4) => {
                all_hold(&[wide.promise(0, (count * elem.bytes()).min(16))])
            }
            _ => Formula::Const(0),
        };
        let is_whole = b.and(launch.holds(aligned), b.le(b.add(k.value(b), count), end));
        b.branch(is_whole, || read(&wide, true), || read(&self.source, false));
        values.into_iter().map(|value| b.get(value)).collect()
    }

    fn write(&self, result: &Source, k: &Index, words: &[Value], bytes: u32) {
        let point = self.to.with(self.launch.problem.kernel.summed, k.clone());
        let result = Source { ids: None, ..result.clone() };
        Matrix::bind(self.launch, &result, &point).store(&point, words, bytes);
    }
}
