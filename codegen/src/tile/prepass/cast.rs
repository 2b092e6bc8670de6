//! The launch that rounds an operand to another type.

use gemmc_bundle::Formula;
use gemmc_element::Elem;
use gemmc_ir::{Special, Value};

use super::rows::{PREPASS_THREADS, Row, Rows, SHORT_PIECE};
use crate::index::Index;
use crate::lower::Step;
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, sm_count};
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::math::pack;
use crate::tile::scheduler::routing::Routing;

/// Threads that take neighbouring runs of one row.
const TEAM: u32 = 32;
const RESIDENT_BLOCKS: u32 = 16;
/// `source` rounded to `elem`.
pub fn cast_operand(
    problem: &Problem,
    scratch: &mut Scratch,
    source: &Source,
    elem: Elem,
    routing: Option<&Routing>,
) -> Source {
    let rows = Rows::new(problem, source, routing);
    let stored = if elem == Elem::TF32 { Elem::F32 } else { elem };
    let result = rows.reserve_runs(scratch, stored, problem.k());

    let launch = Launch::new(problem, PREPASS_THREADS);
    let b = &launch.b;
    launch.wait_for_previous();
    launch.release_next();
    let convert = |row: &Row, run: Value| {
        let k = Index::of(run) * SHORT_PIECE;
        let words = pack(b, elem, &row.read(&k, SHORT_PIECE, launch.word(problem.k())));
        row.write(&result, &k, &words, SHORT_PIECE * stored.bytes());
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
    let (b, runs) = (&launch.b, launch.problem.k().ceil_div(SHORT_PIECE));
    // Starting a block takes longer than one pass of it, so there are no more than fill the device.
    let enough = sm_count() * (RESIDENT_BLOCKS * PREPASS_THREADS / TEAM) / rows.count.max(1);
    let teams_in_row = runs.ceil_div(TEAM).min(enough.max(PREPASS_THREADS / TEAM)).max(1);
    let (thread, divisor) = (b.special(Special::ThreadIndex), launch.word(&teams_in_row));
    let team =
        b.add(b.mul(b.special(Special::BlockIndex), PREPASS_THREADS / TEAM), b.div(thread, TEAM));
    let flat = b.div(team, divisor);
    b.when(b.lt(flat, launch.word(&rows.count)), || {
        let row = rows.locate(launch, flat);
        let first = b.add(b.mul(b.rem(team, divisor), TEAM), b.rem(thread, TEAM));
        b.for_range(first, launch.word(runs), b.mul(divisor, TEAM), |run| visit(&row, run));
    });
    (&rows.count * teams_in_row).ceil_div(PREPASS_THREADS / TEAM)
}

/// The same for a source that is not contiguous along K. A thread takes a few runs of one row.
fn across_rows(launch: &Launch, rows: &Rows, visit: impl Fn(&Row, Value)) -> Formula {
    const FEW: u32 = 4;
    let (b, runs) = (&launch.b, launch.problem.k().ceil_div(SHORT_PIECE));
    let blocks_across = rows.count.ceil_div(PREPASS_THREADS).max(1);
    let (block, divisor) = (b.special(Special::BlockIndex), launch.word(&blocks_across));
    let flat =
        b.add(b.mul(b.rem(block, divisor), PREPASS_THREADS), b.special(Special::ThreadIndex));
    let first = b.mul(b.div(block, divisor), FEW);
    b.when(b.lt(flat, launch.word(&rows.count)), || {
        let (row, end) = (rows.locate(launch, flat), b.min(b.add(first, FEW), launch.word(&runs)));
        b.for_range(first, end, 1, |run| visit(&row, run));
    });
    blocks_across * runs.ceil_div(FEW)
}

/// The same problem on copies of its operands whose rows are aligned, and the launches that make
/// those. `None` unless all are dense, of 16 bits, and picked by no ids.
pub fn realigned<'p>(problem: &Problem<'p>) -> Option<(Problem<'p>, Vec<Step>)> {
    let (mut scratch, [[a, b]]) = (Scratch::new(problem), &problem.dots[..]) else { return None };
    let mut copy = |source: &Source| {
        let elem = source.dense_elem().filter(|elem| elem.bits() == 16 && source.ids.is_none())?;
        source.conversion.is_none().then(|| cast_operand(problem, &mut scratch, source, elem, None))
    };
    let dots = vec![[copy(a)?, copy(b)?]];
    Some((Problem { dots, reserved: scratch.reserved(), ..problem.clone() }, scratch.before))
}
