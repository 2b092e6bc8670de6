//! Finishes a wide tile whose columns are routed, so that each goes to a place of its own. A band is
//! turned through shared memory, after which a lane has whole columns: it then finds few places, and
//! stores long runs.

use super::design::{LANES, Shape};
use super::output::Band;
use super::staging::position;
use super::strip::BAND;
use crate::index::{Index, Point};
use crate::lower::epilogue::Epilogue;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::routing::Routing;
use gemmc_bundle::Check;
use gemmc_ir::{Access, Op, Space, Special, Value, Var};

/// Rows that are inside the result or outside it together.
const RUN: u32 = 8;
/// Bytes from one column to the next, which keeps both stores and loads free of bank conflicts.
const PITCH: u32 = 4 * (BAND + 4);
/// Sums that a lane finishes at once, for which it loads all the inputs together.
const TOGETHER: usize = 48;

#[derive(Clone)]
pub struct Scatter {
    /// In shared memory.
    pub offset: u32,
}

impl Scatter {
    /// Of shared memory, for each subgroup.
    pub const BYTES: u32 = LANES * PITCH;

    pub fn new(problem: &Problem, shape: &Shape) -> Option<Scatter> {
        let rows_are_contiguous =
            problem.rows[..] == *problem.kernel.result_dims.last_chunk::<1>()?;
        (shape.routed && !shape.is_narrow() && rows_are_contiguous).then_some(Scatter { offset: 0 })
    }

    pub fn needs(launch: &Launch) -> Vec<Check> {
        let text = format!("the result's rows are whole runs of {RUN}");
        let whole = Check { holds: launch.problem.m().is_multiple_of(RUN), text };
        [Epilogue::new(launch).promise_runs(RUN), vec![whole]].concat()
    }

    pub fn finish(&self, band: &Band, routing: &Routing) {
        let (launch, b) = (band.launch, &band.launch.b);
        let (lane, end) = (b.pinned(b.special(Special::LaneIndex)), band.place.column_end);
        let (width, rows) = (2 * band.sums[0].len() as u32, launch.word(launch.problem.m()));
        let firsts = (0..width).step_by(LANES as usize);
        // A lane without a column finishes the tile's last, but does not store it.
        let columns = firsts.map(|first| {
            let position = b.add(b.add(band.column, lane), first);
            (first, b.lt(position, end), routing.row(launch, b.min(position, b.sub(end, 1))))
        });
        let columns: Vec<_> = columns.collect();
        let together = (TOGETHER / BAND as usize / band.sums.len()).max(1);
        b.when(b.lt(band.row, rows), || {
            for columns in columns.chunks(together) {
                let mut epilogue = Epilogue::new(launch);
                epilogue.promise_runs(RUN);
                let mut runs: Vec<(Value, Point, Vec<Value>)> = Vec::new();
                for &(first, exists, column) in columns {
                    let own = first as usize / 2..(first + LANES).min(width) as usize / 2;
                    let sums =
                        band.sums.iter().map(|sums| self.turn(launch, &sums[own.clone()], lane));
                    let sums: Vec<Vec<Value>> = sums.collect();
                    let column = launch.unflatten(&launch.problem.columns, &Index::of(column));
                    for down in (0..BAND).step_by(RUN as usize) {
                        let row = b.add(band.row, down);
                        let start = Index::of(b.div(b.min(row, b.sub(rows, RUN)), RUN)) * RUN;
                        let point = |row: u32| band.point(&(start.clone() + row), &column);
                        let results = (0..RUN).map(|row| {
                            let dots = sums.iter().map(|sums| sums[(down + row) as usize]);
                            epilogue.evaluate(&point(row), &dots.collect::<Vec<_>>())
                        });
                        let results: Vec<Value> = results.collect();
                        runs.push((
                            b.and(exists, b.lt(row, rows)),
                            point(0),
                            epilogue.pack(&results),
                        ));
                    }
                }
                let bytes = RUN * launch.problem.kernel.result_elem.bytes();
                // An input of the epilogue may be the result itself, and idle lanes read another's.
                b.effect(Op::SubgroupBarrier, &[]);
                for (inside, point, words) in runs {
                    b.when(inside, || epilogue.store_packed(&point, &words, bytes));
                }
            }
        });
    }

    /// Takes a thread's sums of up to 32 columns, and gives it all of one column's.
    fn turn(&self, launch: &Launch, sums: &[Var], lane: Value) -> Vec<Value> {
        let b = &launch.b;
        let own = b.add(b.mul(b.special(Special::SubgroupIndex), Scatter::BYTES), self.offset);
        let corner = b.sum(own, [b.mul(b.rem(lane, 4), 2 * PITCH), b.mul(b.div(lane, 4), 4)]);
        b.effect(Op::SubgroupBarrier, &[]);
        for (index, &sum) in sums.iter().enumerate() {
            let [down, across] = position(index);
            let access = Access::aligned(Space::Shared, 4).at(across * PITCH + 4 * down);
            b.store(access, corner, &[b.bitcast(b.get(sum))]);
        }
        b.effect(Op::SubgroupBarrier, &[]);
        let column = b.add(own, b.mul(b.min(lane, 2 * sums.len() as u32 - 1), PITCH));
        let four = |row: u32| b.load(Access::aligned(Space::Shared, 16).at(4 * row), column);
        (0..BAND).step_by(4).flat_map(four).map(|word| b.bitcast(word)).collect()
    }
}
