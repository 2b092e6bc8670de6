//! The launch that quantizes an operand, or takes apart one that arrives quantized, and the ways in
//! which it lays out the codes and scales.

use crate::lower::Step;
use gemmc_bundle::{Arg, Formula};
use gemmc_dsl::model::DimId;
use gemmc_element::Elem;
use gemmc_ir::{Access, Alu, Builder, Half, Op, Space, Special, Type, Value};

use super::rows::{LONG_PIECE, PREPASS_THREADS, Rows, SHORT_PIECE};
use crate::index::{Index, MAX_EXTENT, gcd};
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, dim};
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::math::{pack, tf32_parts};
use crate::tile::feed::nibbles;
use crate::tile::quantize::{Quantizer, Rounding, magnitude_bits, widened_codes};
use crate::tile::scheduler::routing::Routing;
use crate::tile::thread::across_lanes;

/// Codes in a word.
const IN_WORD: u32 = 4;
/// Rows whose factors are interleaved with each other's.
pub const FACTOR_ROWS: u32 = 16;

/// An operand that stands for `codes * scales`.
#[derive(Clone, PartialEq)]
pub struct Quantized {
    pub codes: Source,
    /// `f32`. Its coordinate along K is the number of the group.
    pub scales: Source,
    /// `None` for the whole row.
    pub group: Option<u32>,
    /// Each group's sum of `codes * scales`, as [`GroupSums`] asked for it.
    pub sums: Vec<Source>,
    /// The dimensions along which factors are contiguous, and interleaved.
    along: Vec<DimId>,
    /// The type of the scales, if each `f32` of `scales` is in truth a word of four of them.
    scale_bytes: Option<Elem>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum GroupSums {
    Unwanted,
    LikeScales,
    /// As two `tf32` parts, each contiguous along the groups, for a tensor core to multiply.
    Split,
}

/// What [`quantize_arranged`] writes.
#[derive(Clone, Copy)]
pub struct Arrangement<'a> {
    /// Codes as `f16` or `e2m1`, in place of bytes. Groups must then be multiples of four, or of eight.
    pub codes: Option<Elem>,
    /// Scales as a block-scaled MMA takes them.
    pub in_blocks: bool,
    pub sums: GroupSums,
    /// The dimensions along which scales are contiguous, and interleaved. With none, a row's are.
    pub factors_along: &'a [DimId],
}

/// The codes and scales of a `source` whose conversion is `quantize`; `None` for any other.
pub fn quantize_operand(
    problem: &Problem,
    scratch: &mut Scratch,
    source: &Source,
    routing: Option<&Routing>,
) -> Option<Quantized> {
    let (elem, group) = source.quantization()?;
    let rows = Rows::new(problem, source, routing);
    let groups = group_count(problem, group);
    let codes = rows.reserve_runs(scratch, elem, problem.k());
    let scales = rows.reserve(scratch, Elem::F32, (&groups * 4).round_up(16));
    let quantized =
        Quantized { codes, scales, group, sums: Vec::new(), along: Vec::new(), scale_bytes: None };
    scratch.before.push(quantizing(problem, &rows, &quantized, (source, elem), [1, SHORT_PIECE]));
    Some(quantized)
}

/// Like [`quantize_operand`], for a tensor core that wants the factors of neighbouring rows together.
/// It takes any source that has [`Source::scaled_bytes`].
pub fn quantize_arranged(
    problem: &Problem,
    scratch: &mut Scratch,
    source: &Source,
    arrangement: Arrangement,
) -> Option<Quantized> {
    let (elem, group) = source.scaled_bytes()?;
    let is_along_rows = !arrangement.factors_along.is_empty();
    let scale_bytes = source.blocks().filter(|_| arrangement.in_blocks).map(|it| it.scale);
    let groups = group_count(problem, group).ceil_div(scale_bytes.map_or(1, |_| IN_WORD));
    let (rows, stored) = (Rows::new(problem, source, None), arrangement.codes.unwrap_or(elem));
    let in_place = source.stored_bytes().filter(|codes| codes.holds(stored));
    let codes = in_place.unwrap_or_else(|| rows.reserve_runs(scratch, stored, problem.k()));
    let is_inner = |(id, _): &(DimId, Formula)| arrangement.factors_along.contains(id);
    let outer = rows.dims.iter().filter(|entry| !is_inner(entry)).cloned();
    let inner = arrangement.factors_along.iter().map(|&id| (id, dim(id)));
    let dims: Vec<_> = outer.chain([(rows.summed, groups.clone())]).chain(inner).collect();
    let mut factors = || {
        let (mut strides, mut bytes) = (Vec::new(), Formula::Const(4));
        for (id, size) in dims.iter().rev() {
            let is_line = *id == rows.summed && is_along_rows;
            bytes = if is_line { bytes.round_up(4 * FACTOR_ROWS) } else { bytes };
            strides.insert(0, bytes.clone());
            bytes = bytes * size;
        }
        let ids: Vec<DimId> = dims.iter().map(|(id, _)| *id).collect();
        let home = (Arg::Workspace, scratch.reserve(bytes));
        Source::strided(&source.name, Elem::F32, &ids, strides, home)
    };
    let scales = factors();
    let sums = match arrangement.sums {
        GroupSums::Unwanted => Vec::new(),
        GroupSums::LikeScales => vec![factors()],
        GroupSums::Split => {
            [(); 2].map(|()| rows.reserve(scratch, Elem::F32, (&groups * 4).round_up(16))).into()
        }
    };
    let quantized = Quantized {
        codes,
        scales,
        group,
        sums,
        along: arrangement.factors_along.into(),
        scale_bytes,
    };
    scratch.before.push(quantizing(
        problem,
        &rows,
        &quantized,
        (source, elem),
        [if is_along_rows { FACTOR_ROWS } else { 1 }, LONG_PIECE],
    ));
    Some(quantized)
}

/// Where a row's factor lies: a lane of a tensor core has two of every eight rows, and finds four
/// factors together.
pub fn interleaved(b: &Builder, row: Value) -> Value {
    let moved = b.or(b.shl(b.and(row, 6), 1), b.shr(b.and(row, 8), 2));
    b.or(b.and(row, !14), moved)
}

/// Groups in a row.
pub fn group_count(problem: &Problem, group: Option<u32>) -> Formula {
    group.map_or(problem.k().min(1), |group| problem.k().ceil_div(group))
}

/// A team of threads takes each group, in runs of at most `longest`. Neighbouring teams take the
/// same group of `band` rows. A group that is too long for one run each is read twice.
fn quantizing(
    problem: &Problem,
    rows: &Rows,
    to: &Quantized,
    (source, elem): (&Source, Elem),
    [band, longest]: [u32; 2],
) -> Step {
    let launch = Launch::new(problem, PREPASS_THREADS);
    let b = &launch.b;
    launch.wait_for_previous();
    launch.release_next();
    let size = to.group.unwrap_or(0);
    let run = (gcd(size.into(), longest.into()) as u32).max(IN_WORD);
    let team_size =
        to.group.map_or(PREPASS_THREADS, |group| group.div_ceil(run).next_power_of_two());
    let (is_held, team_size) =
        (to.group.is_some() && team_size <= PREPASS_THREADS, team_size.min(PREPASS_THREADS));
    let thread = Index::below(b.special(Special::ThreadIndex), PREPASS_THREADS);
    let (team, member) = thread.div_rem(b, team_size);

    let (teams, groups) = (PREPASS_THREADS / team_size, group_count(problem, to.group));
    let task = b.add(b.mul(b.special(Special::BlockIndex), teams), team.value(b));
    let (of_band, in_row) = (b.div(task, band), launch.word(&groups));
    let wanted = b.add(b.mul(b.div(of_band, in_row), band), b.rem(task, band));
    let (exists, group) = (b.lt(wanted, launch.word(&rows.count)), b.rem(of_band, in_row));
    let mut row = rows.locate(&launch, b.select(exists, wanted, 0));
    row.is_read_once &= is_held;
    row.reads_codes = !source.is_quantized();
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

    let quantizer = source.is_quantized().then(|| {
        let largest = b.var(b.word(0));
        for_each_run(&|_, values| {
            let magnitudes = values.iter().map(|&value| magnitude_bits(b, value));
            b.set(largest, magnitudes.fold(b.get(largest), |x, y| b.max(x, y)));
        });
        let largest = across_team(&launch, team_size, b.get(largest), Alu::Max);
        Quantizer::new(b, Rounding::of(source), largest)
    });
    let scale = quantizer.as_ref().map_or_else(|| row.scale(&start), |it| it.scale);
    let scale_byte = to.scale_bytes.map(|elem| match elem {
        _ if quantizer.is_none() => row.block_scale(&start),
        Elem::E8M0 => b.shr(b.bitcast(scale), 23),
        _ => pack(b, elem, &[scale])[0],
    });
    // The MMA's scales have no sign, so the codes take it.
    let sign = scale_byte
        .filter(|_| to.scale_bytes == Some(Elem::E4M3))
        .map_or(b.word(0), |it| b.and(it, 0x80));
    let word = |quad: &[Value; 4]| {
        let codes = quantizer.map_or_else(|| pack(b, elem, quad)[0], |it| it.codes(b, *quad));
        b.xor(codes, b.mul(sign, 0x0101_0101))
    };

    let total = b.var(b.float(0.0));
    b.when(exists, || {
        for_each_run(&|k, values| {
            let codes: Vec<Value> = values.as_chunks().0.iter().map(word).collect();
            b.set(total, b.add(b.get(total), sum_of_codes(b, elem, &codes)));
            if to.codes.buffers[0].arg != Arg::Workspace {
                return;
            }
            if to.codes.dense_elem() == Some(Elem::F16) {
                let halves = codes.iter().flat_map(|&word| widened_codes(b, elem, word));
                return row.write(&to.codes, k, &halves.collect::<Vec<_>>(), 2 * run);
            }
            if to.codes.dense_elem() == Some(Elem::E2M1) {
                let words = Vec::from_iter(codes.chunks(2).map(|bytes| nibbles(b, bytes)));
                return row.write(&to.codes, &k.div_rem(b, 2).0, &words, run / 2);
            }
            if size.is_multiple_of(IN_WORD) {
                return row.write(&to.codes, k, &codes, run);
            }
            for (k, lane) in (0..IN_WORD).map(|lane| (k.clone() + lane, lane)) {
                let code = b.shr(codes[0], 8 * lane);
                b.when(b.lt(k.value(b), end), || row.write(&to.codes, &k, &[code], 1));
            }
        });
    });
    let sum = || b.mul(across_team(&launch, team_size, b.get(total), Alu::Add), scale);
    let factors = match &to.sums[..] {
        [] => Vec::new(),
        [whole] => vec![(whole, sum(), true)],
        parts => {
            parts.iter().zip(tf32_parts(b, sum())).map(|(to, part)| (to, part, false)).collect()
        }
    };
    b.when(b.and(exists, b.eq(member.value(b), 0)), || {
        let flat = to.along.iter().fold(b.word(0), |flat, &id| {
            b.add(b.mul(flat, launch.dim(id)), row.to.at(id).value(b))
        });
        let place = launch.unflatten(&to.along, &Index::of(interleaved(b, flat)));
        let mut moved = row.clone();
        moved.to = row.to.and(&place);
        if let Some(byte) = scale_byte {
            return moved.write_byte(&to.scales, group, b.xor(byte, sign));
        }
        for (home, factor, moves) in factors.into_iter().chain([(&to.scales, scale, true)]) {
            if moves { &moved } else { &row }.write(
                home,
                &Index::of(group),
                &[b.bitcast(factor)],
                4,
            );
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
    let add = |sum, &word| b.alu(Alu::Dot4, &[word, b.word(0x0101_0101), sum]);
    b.alu(Alu::SignedToFloat, &[words.iter().fold(b.word(0), add)])
}

/// Joins a value from each of `size` neighbouring threads. All of the block must call it.
fn across_team(launch: &Launch, size: u32, own: Value, join: Alu) -> Value {
    let (b, ty) = (&launch.b, launch.b.type_of(own));
    if size <= launch.problem.arch.subgroup_size.unwrap_or(1) {
        return across_lanes(b, own, size, |x, y| b.alu(join, &[x, y]));
    }
    let recast = |value| if ty == Type::F32 { b.bitcast(value) } else { value };
    let thread = b.special(Special::ThreadIndex);
    let shared = Access::aligned(Space::Shared, 4).at(b.allocate_shared(4 * PREPASS_THREADS, 16));
    b.store(shared, b.mul(thread, 4), &[recast(own)]);
    b.effect(Op::Barrier { global: false }, &[]);
    let of_team = Access { base_align: (4 * size).min(16) as u8, ..shared };
    let offset = b.mul(b.div(thread, size), 4 * size);
    let of_member = |i: u32| recast(b.load(of_team.at(shared.displacement + 4 * i), offset)[0]);
    (1..size).fold(of_member(0), |value, i| b.alu(join, &[value, of_member(i)]))
}
