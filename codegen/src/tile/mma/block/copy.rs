//! Brings one step of a shared tile into shared memory.

use gemmc_bundle::Formula;
use gemmc_ir::{Alu, Comparison, Op, Space, Special, Value};

use super::operand::{BlockOperand, Bound, Reader};
use super::shared_tile::SharedTile;
use crate::decode::{Matrix, Tape};
use crate::index::{Index, Point, gcd};
use crate::tile::scheduler::work::WorkTile;

/// Dense elements that a thread has in flight when it stages them one by one.
const LOOSE_ELEMENTS: u32 = 16;

/// What one thread fetches together, at every step.
struct Patch<'l> {
    /// Its first row and depth within the shared tile.
    local: [Index; 2],
    /// Whether this thread has it, where there are too few to go round.
    is_own: Value,
    /// Its batch and first row.
    point: Point,
    bound: Bound<'l>,
}

/// Stages by whole patches, which rests on the shared tile's needs.
pub struct Stager<'l> {
    work: &'l WorkTile<'l>,
    shared_tile: &'l SharedTile,
    patches: Vec<Patch<'l>>,
    /// The end of this block's part of K.
    end: Value,
}

/// The coordinates in a `grid` of its `item`-th cell.
fn cell(work: &WorkTile, shared_tile: &SharedTile, grid: [u32; 2], item: &Index) -> [Index; 2] {
    let (slow, fast) =
        item.div_rem(&work.launch.b, grid[usize::from(!shared_tile.threads_along_rows)]);
    if shared_tile.threads_along_rows { [fast, slow] } else { [slow, fast] }
}

impl<'l> Stager<'l> {
    /// `tables` is the shared tile's operand with its codebooks staged.
    pub fn new(
        work: &'l WorkTile<'l>,
        shared_tile: &'l SharedTile,
        tables: &Matrix,
        end: Value,
    ) -> Stager<'l> {
        let (b, threads) = (&work.launch.b, shared_tile.threads);
        let (thread, grid) = (b.special(Special::ThreadIndex), shared_tile.patches());
        let patch = |first: u32| {
            let left = grid[0] * grid[1] - first;
            let item = Index::below(thread, threads).div_rem(b, left.min(threads)).1 + first;
            let [row, k] = cell(work, shared_tile, grid, &item);
            let local = [row * shared_tile.patch[0], k * shared_tile.patch[1]];
            let point = work.point(shared_tile.operand.side, &local[0], shared_tile.patch[0]);
            let mut bound = shared_tile.operand.bind(work.launch, &point);
            bound.values.share_codebooks(tables);
            let is_own = if left < threads { b.lt(thread, left) } else { b.bool(true) };
            Patch { local, is_own, point, bound }
        };
        let patches = (0..grid[0] * grid[1]).step_by(threads as usize).map(patch).collect();
        Stager { work, shared_tile, patches, end }
    }

    /// Whether a patch lies before the end at `step`.
    fn is_inside(&self, patch: &Patch, step: Value) -> Value {
        let b = &self.work.launch.b;
        b.lt(b.add(b.mul(step, self.shared_tile.size[1]), patch.local[1].value(b)), self.end)
    }

    /// The axis along which the patches follow each other at one distance in memory, and how many
    /// rows or depths that is. Their addresses then need no registers between steps.
    fn spacing(&self) -> Option<(usize, u32)> {
        let (axis, side) =
            (usize::from(self.shared_tile.threads_along_rows), self.shared_tile.operand.side);
        let (threads, grid) = (self.shared_tile.threads, self.shared_tile.patches());
        let dims = self.work.launch.problem.side(side);
        let is_plain = self.shared_tile.operand.source.dims.contains(dims.first()?)
            && dims.len() == 1
            && (side == 1 || self.work.grid.routing.is_none());
        let is_even =
            threads.is_multiple_of(grid[1 - axis]) && (grid[0] * grid[1]).is_multiple_of(threads);
        (is_even && (is_plain || axis == 1)).then_some((axis, threads / grid[1 - axis]))
    }

    /// Starts one of several `shares` of the asynchronous copy of `step` to the stage at `base`.
    pub fn copy(&self, step: Value, base: Value, [share, shares]: [u32; 2]) {
        let (launch, operand) = (self.work.launch, &self.shared_tile.operand);
        let (b, problem) = (&launch.b, launch.problem);
        let stride = |axis: usize| {
            let rows = problem.side(operand.side).last();
            let wanted = [rows, Some(&problem.kernel.summed)][axis];
            let mut strides =
                operand.source.dims.iter().zip(operand.source.strides.iter().flatten());
            strides
                .find(|(id, _)| Some(*id) == wanted)
                .map_or(Formula::Const(0), |(_, s)| s.clone())
        };
        let depth = b.mul(step, self.shared_tile.size[1]);
        let advance = b.mul(b.widen(depth), launch.wide(stride(1)));
        let (first, mut previous) = (&self.patches[0], None);
        let [start, end] =
            [share, share + 1].map(|i| (self.patches.len() as u32 * i).div_ceil(shares));
        for (patch, number) in self.patches.iter().zip(0..end) {
            let (matrix, [row, k]) = (&patch.bound.values, &patch.local);
            let Space::Buffer(buffer) = matrix.regions[0].space else { continue };
            let (from, is_wanted) = match self.spacing().zip(previous) {
                Some(((axis, distance), previous)) => {
                    let rows =
                        b.select(self.is_inside(first, step), self.work.count(operand.side), 0);
                    let left =
                        b.sub([rows, b.sub(self.end, depth)][axis], first.local[axis].value(b));
                    let is_left = Alu::CompareSigned(Comparison::Lt);
                    let from = b.add(previous, launch.wide(stride(axis) * distance));
                    (from, b.alu(is_left, &[b.word(number * distance), left]))
                }
                None => {
                    let start =
                        matrix.line_offset(0, &patch.point.with(problem.kernel.summed, k.clone()));
                    (b.add(start, advance), self.is_inside(patch, step))
                }
            };
            previous = Some(from);
            if number < start {
                continue;
            }
            let to = self.shared_tile.place(b, base, row, k).address(b);
            let args = [to, from, b.select(is_wanted, b.word(16), 0)];
            b.when(patch.is_own, || b.effect(Op::AsyncCopy { buffer, bytes: 16 }, &args));
        }
    }

    /// Loads `step`, or the last that there is, onto `tape`.
    pub fn fetch(&self, step: Value, tape: &Tape) {
        let step = Tape::position(&self.work.launch.b, step);
        for patch in &self.patches {
            self.convert(patch, step, &mut patch.bound.reader(tape));
        }
    }

    /// Converts what was fetched of `step`, and stores it in the stage at `base`.
    pub fn store(&self, step: Value, tape: &Tape, base: Value) {
        let b = &self.work.launch.b;
        let step = Tape::position(b, step);
        for patch in &self.patches {
            let mut reader = patch.bound.reader(tape);
            let pieces = self.convert(patch, step, &mut reader);
            let is_inside =
                b.or(self.is_inside(patch, step), b.bool(self.shared_tile.has_whole_steps));
            b.when(patch.is_own, || {
                for ([row, k], words) in pieces {
                    let words: Vec<_> = words.iter().map(|&w| b.select(is_inside, w, 0)).collect();
                    let [row, k] = [patch.local[0].clone() + row, patch.local[1].clone() + k];
                    self.shared_tile.place(b, base, &row, &k).store(b, &words);
                }
            });
        }
    }

    /// A patch's words, in pieces that are neighbours in the shared tile, each with its row and depth.
    fn convert(
        &self,
        patch: &Patch,
        step: Value,
        reader: &mut Reader,
    ) -> Vec<([u32; 2], Vec<Value>)> {
        let (launch, shared_tile) = (self.work.launch, self.shared_tile);
        let (b, problem, [rows, depth]) = (&launch.b, launch.problem, shared_tile.patch);
        let last = |size: u32| launch.word(problem.k().ceil_div(size).max(1) - 1);
        let k = match self.shared_tile.has_whole_steps {
            true => {
                Index::of(b.min(step, last(shared_tile.size[1]))) * shared_tile.size[1]
                    + patch.local[1].clone()
            }
            false => {
                let within = patch.local[1].div_rem(b, depth).0.value(b);
                Index::of(b.min(b.add(b.mul(step, shared_tile.patches()[1]), within), last(depth)))
                    * depth
            }
        };
        let row_dim = problem.side(shared_tile.operand.side).last();
        let point = |[down, along]: [u32; 2]| {
            let point = patch.point.with(problem.kernel.summed, k.clone() + along);
            row_dim.map_or(point.clone(), |&id| point.with(id, point.at(id) + down))
        };
        if let Some(group) = shared_tile.group {
            let starts = (0..depth).step_by(group as usize);
            return starts.map(|k| ([0, k], reader.factors(&point([0, k])))).collect();
        }
        let (unit, mn_major) = (shared_tile.operand.unit(), shared_tile.layout.mn_major);
        let extent = unit_extent(shared_tile);
        let (lines, length) = if mn_major { (1, 0) } else { (0, 1) };
        let units_in_piece =
            (16 * lines_of_unit(shared_tile) / (unit * shared_tile.layout.bytes)) as usize;
        let mut pieces = Vec::new();
        for line in (0..[rows, depth][lines]).step_by(extent[lines] as usize) {
            let starts = (0..[rows, depth][length]).step_by(extent[length] as usize);
            let starts: Vec<_> =
                starts.map(|at| if mn_major { [at, line] } else { [line, at] }).collect();
            for piece in starts.chunks(units_in_piece) {
                let words = piece.iter().flat_map(|&[row, k]| {
                    let points = (0..unit).map(|i| point([row + i % extent[0], k + i % extent[1]]));
                    reader.words(&points.collect::<Vec<_>>())
                });
                let [row, k] = piece[0];
                let parts = by_line(shared_tile, words.collect());
                pieces.extend(parts.map(|(along, words)| ([row, k + along], words)));
            }
        }
        pieces
    }
}

/// The rows and depth of the elements that are converted together.
fn unit_extent(shared_tile: &SharedTile) -> [u32; 2] {
    match shared_tile.group {
        Some(group) => [1, group],
        None if shared_tile.packs_rows() => [shared_tile.operand.unit(), 1],
        None => [1, shared_tile.operand.unit()],
    }
}

/// The lines of shared memory over which a unit lies: two, where a line holds a pair of each row.
fn lines_of_unit(shared_tile: &SharedTile) -> u32 {
    match shared_tile.layout.pack {
        1 => 1,
        pack => shared_tile.operand.unit() / pack,
    }
}

/// Deals the words of neighbouring units out to their lines, each with its depth within a unit.
fn by_line(shared_tile: &SharedTile, words: Vec<Value>) -> impl Iterator<Item = (u32, Vec<Value>)> {
    let (lines, pack) = (lines_of_unit(shared_tile), shared_tile.layout.pack);
    (0..lines).map(move |line| {
        (line * pack, words.iter().copied().skip(line as usize).step_by(lines as usize).collect())
    })
}

/// Stages `step` element by element, which needs nothing. `operand` is the shared tile's, without
/// promises.
pub fn stage_loosely(
    work: &WorkTile,
    shared_tile: &SharedTile,
    operand: &BlockOperand,
    [step, end, base]: [Value; 3],
) {
    let (launch, threads) = (work.launch, shared_tile.threads);
    let b = &launch.b;
    let extent = unit_extent(shared_tile);
    let grid = [0, 1].map(|axis| shared_tile.size[axis] / extent[axis]);
    let items = grid[0] * grid[1];
    let convert = |item: Value| {
        let [row, k] = cell(work, shared_tile, grid, &Index::below(item, items));
        let (row, k) = (row * extent[0], k * extent[1]);
        let start = b.add(b.mul(step, shared_tile.size[1]), k.value(b));
        let count = if shared_tile.group.is_some() { 1 } else { operand.unit() };
        let depths: Vec<Value> = (0..count).map(|i| b.add(start, i % extent[1])).collect();
        let rows: Vec<Point> =
            (0..extent[0]).map(|i| work.point(operand.side, &(row.clone() + i), 1)).collect();
        let point = |(&k, row): (&Value, &Point)| {
            row.with(launch.problem.kernel.summed, Index::of(b.min(k, b.sub(end, 1))))
        };
        let points: Vec<Point> = depths.iter().zip(rows.iter().cycle()).map(point).collect();
        let bound = operand.bind(launch, &points[0]);
        let words = match shared_tile.group {
            Some(_) => bound.reader(&Tape::default()).factors(&points[0]),
            None => bound.reader(&Tape::default()).words(&points),
        };
        let lanes = (depths.len() / words.len()).max(1);
        let bits = 32 / lanes as u32;
        let masked = words.iter().zip(depths.chunks(lanes).cycle()).map(|(&word, depths)| {
            let lane = |(&k, lane): (&Value, u32)| {
                b.select(b.lt(k, end), b.word(u32::MAX >> (32 - bits) << (lane * bits)), 0)
            };
            b.and(word, depths.iter().zip(0..).map(lane).fold(b.word(0), |x, y| b.or(x, y)))
        });
        let first = shared_tile.place(b, base, &row, &k);
        let parts = by_line(shared_tile, masked.collect()).map(|(along, words)| match along {
            0 => (first, words),
            _ => (shared_tile.place(b, base, &row, &(k.clone() + along)), words),
        });
        parts.collect::<Vec<_>>()
    };
    let is_light = operand.source.dense_elem().is_some() && shared_tile.group.is_none();
    let wanted = if is_light { LOOSE_ELEMENTS / operand.unit() } else { 1 };
    let together = if items.is_multiple_of(threads) {
        gcd(wanted.into(), (items / threads).into()) as u32
    } else {
        1
    };
    b.for_range(b.special(Special::ThreadIndex), items, together * threads, |first| {
        let converted: Vec<_> =
            (0..together).flat_map(|i| convert(b.add(first, i * threads))).collect();
        for (place, words) in converted {
            place.store(b, &words);
        }
    });
}
