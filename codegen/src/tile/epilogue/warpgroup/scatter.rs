//! Finishes a wide tile whose columns are routed, so that each goes to a place of its own. A band is
//! turned through shared memory, after which a lane has whole columns: it then finds few places, and
//! stores long runs.

use gemmc_bundle::Check;
use gemmc_ir::{Access, Op, Space, Special, Value, Var};

use crate::index::Index;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::tile::epilogue::driver::{Epilogue, Run, StandIn};
use crate::tile::mma::warpgroup::tiling::{ACCUMULATORS, WARP_ROWS, WarpgroupTiling};
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::WARP_SIZE;

/// Rows that are inside the result or outside it together.
const RUN: u32 = 8;
/// Bytes from one column to the next, which keeps both stores and loads free of bank conflicts.
const PITCH: u32 = 4 * (WARP_ROWS + 4);
/// Accumulators that a lane finishes at once, for which it loads all the inputs together.
const TOGETHER: usize = 48;

/// A warp's sixteen rows of one MMA row.
pub struct Band<'a> {
    pub place: &'a WorkTile<'a>,

    pub row: Value,
    pub column: Value,
    /// For each `dot`. The first's come to hold the results.
    pub accumulators: Vec<&'a [Var]>,
}

#[derive(Clone)]
pub struct Scatter {
    /// In shared memory.
    pub offset: u32,
}

impl Scatter {
    /// Of shared memory, for each warp.
    pub const BYTES: u32 = WARP_SIZE * PITCH;

    pub fn new(problem: &Problem, shape: &WarpgroupTiling) -> Option<Scatter> {
        let rows_are_contiguous =
            problem.rows[..] == *problem.kernel.result_dims.last_chunk::<1>()?;
        (shape.routed && !shape.is_narrow() && rows_are_contiguous).then_some(Scatter { offset: 0 })
    }

    pub fn needs(launch: &Launch) -> Vec<Check> {
        let text = format!("the result's rows are whole runs of {RUN}");
        let whole = Check { holds: launch.problem.m().is_multiple_of(RUN), text };
        [Epilogue::new(launch, RUN).needs, vec![whole]].concat()
    }

    pub fn finish(&self, band: &Band) {
        let (launch, b) = (band.place.launch, &band.place.launch.b);
        let (lane, end) = (b.no_hoist(b.special(Special::LaneIndex)), band.place.end[1]);
        let (width, rows) =
            (2 * band.accumulators[0].len() as u32, launch.word(launch.problem.m()));
        let firsts = (0..width).step_by(WARP_SIZE as usize);
        // A lane without a column finishes the tile's last, but does not store it.
        let columns = firsts.map(|first| {
            let position = b.add(b.add(band.column, lane), first);
            (
                first,
                b.lt(position, end),
                band.place.unsorted(1, Index::of(b.min(position, b.sub(end, 1)))),
            )
        });
        let columns: Vec<_> = columns.collect();
        let together = (TOGETHER / WARP_ROWS as usize / band.accumulators.len()).max(1);
        b.when(b.lt(band.row, rows), || {
            for columns in columns.chunks(together) {
                let mut runs = Vec::new();
                for &(first, exists, ref column) in columns {
                    let own = first as usize / 2..(first + WARP_SIZE).min(width) as usize / 2;
                    let accumulators = band
                        .accumulators
                        .iter()
                        .map(|accumulators| self.turn(launch, &accumulators[own.clone()], lane));
                    let accumulators: Vec<Vec<Value>> = accumulators.collect();
                    let column =
                        band.place.batch.and(&launch.unflatten(&launch.problem.columns, column));
                    for down in (0..WARP_ROWS).step_by(RUN as usize) {
                        let row = b.add(band.row, down);
                        let start = Index::of(b.div(b.min(row, b.sub(rows, RUN)), RUN)) * RUN;
                        let start = column.and(&launch.unflatten(&launch.problem.rows, &start));
                        let own = accumulators.iter().map(|accumulators| {
                            accumulators[down as usize..][..RUN as usize].to_vec()
                        });
                        runs.push(Run::new(
                            start,
                            b.and(exists, b.lt(row, rows)),
                            &own.collect::<Vec<_>>(),
                        ));
                    }
                }
                Epilogue::new(launch, RUN).finish(&runs, StandIn::Warp);
            }
        });
    }

    /// Takes a thread's accumulators of up to 32 columns, and gives it all of one column's.
    fn turn(&self, launch: &Launch, accumulators: &[Var], lane: Value) -> Vec<Value> {
        let b = &launch.b;
        let own = b.add(b.mul(b.special(Special::SubgroupIndex), Scatter::BYTES), self.offset);
        let corner = b.sum(own, [b.mul(b.rem(lane, 4), 2 * PITCH), b.mul(b.div(lane, 4), 4)]);
        b.effect(Op::SubgroupBarrier, &[]);
        for (index, &sum) in accumulators.iter().enumerate() {
            let [down, along] = ACCUMULATORS.offset(index);
            let access = Access::aligned(Space::Shared, 4).at(along * PITCH + 4 * down);
            b.store(access, corner, &[b.bitcast(b.get(sum))]);
        }
        b.effect(Op::SubgroupBarrier, &[]);
        let column = b.add(own, b.mul(b.min(lane, 2 * accumulators.len() as u32 - 1), PITCH));
        let four = |row: u32| b.load(Access::aligned(Space::Shared, 16).at(4 * row), column);
        (0..WARP_ROWS).step_by(4).flat_map(four).map(|word| b.bitcast(word)).collect()
    }
}
