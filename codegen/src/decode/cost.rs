//! Counts what unpacking takes, by generating it.

use super::{Matrix, Packing, Region};
use crate::Arch;
use crate::index::{Index, Point, gcd};
use crate::lower::{launch::Launch, problem::Problem, source::Source, trial::Trials};
use gemmc_ir::{Access, Alu, Builder, Op, Space, Special, Stmt, Value};

/// The elements of one row that a lane unpacks at a time.
const RUN: u32 = 64;
/// About what a pair of `e4m3` takes where no instruction widens it.
const WIDENING: u32 = 6;

/// A way to unpack, with the factors that it leaves to be applied to sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unpacking {
    /// Whole values.
    Values(gemmc_ir::Half),
    Codes(Packing),
}

/// The instructions, loads included, that one weight takes on average where a lane unpacks a run
/// of it from shared memory.
pub fn instructions_per_weight(problem: &Problem, source: &Source, how: Unpacking) -> f32 {
    static COUNTS: Trials<Count> = Trials::empty();
    let input = (problem.on_trial(), source, how);
    let count = COUNTS.run(&input, |(problem, source, how)| instructions(problem, source, *how));
    count.per_weight(problem.arch)
}

/// The instructions of one run.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    others: u32,
    widenings: u32,
}

impl Count {
    pub fn per_weight(self, arch: &Arch) -> f32 {
        let widening = if arch.has.fp8_conversion { 1 } else { WIDENING };
        (self.others + self.widenings * widening) as f32 / RUN as f32
    }
}

/// The first position along K of a lane's `count` elements, and the distance from it to each.
pub(super) fn share(b: &Builder, source: &Source, lane: Index, count: u32) -> (Index, Vec<u32>) {
    let run = source.lane_run.unwrap_or(count);
    let (team, member) = lane.div_rem(b, 4);
    (team * (4 * count) + member * run, (0..count).map(|i| i / run * 4 * run + i % run).collect())
}

pub(super) fn instructions(problem: &Problem, source: &Source, how: Unpacking) -> Count {
    let launch = Launch::new(problem, 32);
    let (b, k) = (&launch.b, problem.kernel.summed);
    let lane = b.special(Special::LaneIndex);
    let origin =
        source.dims.iter().fold(Point::default(), |at, &dim| at.with(dim, Index::of(lane)));
    let mut matrix = Matrix::bind(&launch, source, &origin);
    matrix.stage_codebooks();
    b.for_range(0, launch.blocks(), 1, |step| {
        let mut decoder = matrix.decoder();
        for buffer in 0..source.buffers.len() {
            if let Some(lines) = source.lines(buffer, k) {
                let unit = lines.bytes(RUN * 4).unwrap_or(1);
                let line = Region::shared_line(step, 1 << unit.trailing_zeros().min(4));
                decoder.set_region(buffer, Region { may_overread: true, ..line });
            }
        }
        let (start, steps) = share(b, source, Index::below(b.and(lane, 3), 4), RUN);
        let points: Vec<Point> = steps.iter().map(|&i| origin.with(k, start.clone() + i)).collect();
        let packing = match how {
            Unpacking::Values(half) => Packing::Halves(half),
            Unpacking::Codes(packing) => packing,
        };
        let lanes = if source.lane_run.is_some() { 4 } else { 1 };
        let group = gcd((source.analysis.group / lanes).into(), RUN.into()).max(4);
        let mut words: Vec<Value> = Vec::new();
        for group in points.chunks(group as usize) {
            for four in decoder.order(group, packing) {
                let four = four.map(|i| group[i].clone());
                match (how, packing) {
                    (Unpacking::Values(half), _) => words.extend(decoder.halves(&four, half)),
                    (_, Packing::Halves(half)) => words.extend(decoder.summed_codes(&four, half).0),
                    (_, Packing::Bytes) => words.push(decoder.bytes(&four)),
                }
            }
            if how == Unpacking::Codes(packing) {
                let factors = [Some(decoder.scale(&group[0])), decoder.offset(&group[0])];
                words.extend(factors.into_iter().flatten());
            }
        }
        for word in words {
            b.store(Access::aligned(Space::Shared, 4), step, &[word]);
        }
    });
    let mut count = Count::default();
    if let Some(Stmt::Loop { body, .. }) = launch.b.finish().body.last() {
        gemmc_ir::for_each_inst(body, &mut |inst| match inst.op {
            Op::Alu(Alu::E4m3ToHalves) => count.widenings += 1,
            Op::Alu(_) | Op::Load(_) => count.others += 1,
            _ => {}
        });
    }
    count
}
