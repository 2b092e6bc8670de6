//! Launches that convert an operand once, into the workspace, before the product.
//!
//! What they write is dense with K last, and its rows start at multiples of 16 bytes. Given a
//! [`Routing`], they write the first operand's rows in sorted order: the last of the problem's
//! `rows` then stands for the position, and the others are gone.

mod quantized;
mod rows;

pub use quantized::{
    Arrangement, FACTOR_ROWS, Quantized, Sums, group_count, quantize, quantize_arranged,
};

use super::epilogue::pack;
use super::launch::Launch;
use super::problem::{Problem, processors};
use super::routing::Routing;
use super::scratch::Scratch;
use super::source::Source;
use crate::index::Index;
use gemmc_bundle::Formula;
use gemmc_element::Elem;
use gemmc_ir::{Special, Value};
use rows::{Row, Rows};

const THREADS: u32 = 128;
/// Threads that take neighbouring runs of one row.
const TEAM: u32 = 32;
const RESIDENT_BLOCKS: u32 = 16;
/// What stays in Hopper's L2 beside a stream of other data.
pub const CACHED_BYTES: u32 = 20 << 20;

/// Elements that a thread takes at a time.
const RUN: u32 = 8;
const LONG_RUN: u32 = 16;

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
    let enough = processors() * (RESIDENT_BLOCKS * THREADS / TEAM) / rows.count.max(1);
    let teams_in_row = runs.ceil_div(TEAM).min(enough.max(THREADS / TEAM)).max(1);
    let (thread, divisor) = (b.special(Special::ThreadIndex), launch.word(&teams_in_row));
    let team = b.add(b.mul(b.special(Special::BlockIndex), THREADS / TEAM), b.div(thread, TEAM));
    let flat = b.div(team, divisor);
    b.when(b.lt(flat, launch.word(&rows.count)), || {
        let row = rows.locate(launch, flat);
        let first = b.add(b.mul(b.rem(team, divisor), TEAM), b.rem(thread, TEAM));
        b.for_range(first, launch.word(runs), b.mul(divisor, TEAM), |run| visit(&row, run));
    });
    (&rows.count * teams_in_row).ceil_div(THREADS / TEAM)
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
