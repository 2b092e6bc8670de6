//! The launch that multiplies.

use super::records::{GROUP, Held, LINES, QUAD, RECORD_BYTES, Records};
use super::{SUBGROUP, Shape};
use crate::index::{Index, Point};
use crate::lower::epilogue::Epilogue;

use crate::lower::launch::Launch;
use crate::lower::mma::multiply_halves;
use crate::lower::problem::Problem;
use gemmc_bundle::{Check, Step};
use gemmc_ir::{Builder, Half, Special, Value, Var};

/// The neighbouring columns of a lane's sums.
pub const RUN: u32 = 4;

/// A subgroup's records of one group, for each side.
type Group = [Vec<Held>; 2];

/// By record of rows, by record of columns, and then by the lane's two rows and its columns.
type Sums = Vec<Vec<[[Var; RUN as usize]; 2]>>;

pub fn multiply(
    problem: &Problem,
    shape: Shape,
    records: &[Records; 2],
    needs: &mut Vec<Check>,
) -> Step {
    let (launch, [m, n, _]) = (Launch::new(problem, shape.threads()), shape.tile());
    let b = &launch.b;
    b.configure(|function| function.subgroup_size = Some(SUBGROUP));
    let (block, down) = (b.special(Special::BlockIndex), launch.word(problem.m().ceil_div(m)));
    let subgroup = b.special(Special::SubgroupIndex);
    let tile = [b.rem(block, down), b.div(block, down)];
    let in_tile = [b.div(subgroup, shape.warps[1]), b.rem(subgroup, shape.warps[1])];
    let first = [0, 1].map(|side| {
        b.mul(b.add(b.mul(tile[side], shape.warps[side]), in_tile[side]), shape.records[side])
    });
    let starts = [0, 1].map(|side| {
        let start = |own| records[side].start(&launch, b.add(first[side], own));
        (0..shape.records[side]).map(start).collect::<Vec<_>>()
    });
    let zeros = |_| [(); 2].map(|()| [(); 4].map(|()| b.var(b.float(0.0))));
    let sums: Sums =
        (0..shape.records[0]).map(|_| (0..shape.records[1]).map(zeros).collect()).collect();
    let has_offset = problem.dots[0][1].analysis.has_offset();
    // Other subgroups hide the loads' latency: fetching a group ahead takes too many registers.
    b.for_range(0, launch.word(problem.k() / GROUP), 1, |group| {
        let passed = b.widen(b.mul(group, RECORD_BYTES));
        let held = [0, 1].map(|side| {
            let read = |&start| records[side].read(&launch, b.add(start, passed));
            starts[side].iter().map(read).collect()
        });
        accumulate(b, &sums, &held, has_offset);
    });
    needs.extend(finish(&launch, first, &sums));
    launch.finish(problem.m().ceil_div(m) * problem.n().ceil_div(n))
}

/// A group adds `x's scale * (scale * products + offset * x's sum)`.
fn accumulate(b: &Builder, sums: &Sums, [rows, columns]: &Group, has_offset: bool) {
    for (x, sums) in rows.iter().zip(sums) {
        for (w, sums) in columns.iter().zip(sums) {
            for (half, codes) in w.codes.iter().enumerate() {
                let depths = x.codes.iter().zip(codes.chunks(2));
                let products = depths.fold([b.float(0.0); 4], |sums, (x, w)| {
                    multiply_halves(b, Half::F16, x, w, sums)
                });
                for (index, product) in products.into_iter().enumerate() {
                    let (row, column) = (index / 2, 2 * half + index % 2);
                    let [x_scale, x_sum] = x.factors.each_ref().map(|it| b.bitcast(it[row]));
                    let [scale, offset] = w.factors.each_ref().map(|it| b.bitcast(it[column]));
                    let (product, sum) = (b.mul(product, scale), sums[row][column]);
                    let product = if has_offset { b.fma(x_sum, offset, product) } else { product };
                    b.set(sum, b.fma(product, x_scale, b.get(sum)));
                }
            }
        }
    }
}

/// Applies the epilogue and stores the sums of the records from `first` on. Gives what that needs.
fn finish(launch: &Launch, first: [Value; 2], sums: &Sums) -> Vec<Check> {
    let (b, problem, kernel) = (&launch.b, launch.problem, launch.problem.kernel);
    let (quad, member) = Index::below(b.special(Special::LaneIndex), SUBGROUP).div_rem(b, QUAD);
    let extents = [launch.word(problem.m()), launch.word(problem.n() / RUN)];
    let mut runs = Vec::new();
    for (sums, down) in sums.iter().zip(0u32..) {
        for (sums, along) in sums.iter().zip(0u32..) {
            for (sums, half) in sums.iter().zip([0, LINES / 2]) {
                let row = (Index::of(first[0]) + down) * LINES + quad.clone() + half;
                let run = (Index::of(first[1]) + along) * (LINES / RUN) + member.clone();
                let place = [row.value(b), run.value(b)];
                let [row, run] = [0, 1].map(|i| Index::of(b.min(place[i], b.sub(extents[i], 1))));
                let row = launch.unflatten(&problem.rows, &row);
                let points =
                    [0u32, 1, 2, 3].map(|i| row.with(problem.columns[0], run.clone() * RUN + i));
                let is_inside = b.and(b.lt(place[0], extents[0]), b.lt(place[1], extents[1]));
                runs.push((is_inside, points, sums));
            }
        }
    }
    let evaluate = |epilogue: &mut Epilogue, points: &[Point], sums: &[Var]| -> Vec<Value> {
        points
            .iter()
            .zip(sums)
            .map(|(point, &sum)| epilogue.evaluate(point, &[b.get(sum)]))
            .collect()
    };
    let mut shared = Epilogue::new(launch);
    let needs = shared.promise_runs(RUN);
    // A bias is loaded once for all rows. An input that may be the result is read only by its owner.
    let may_alias = kernel.params.iter().any(|param| param.dims == kernel.result_dims);
    let early = runs
        .iter()
        .map(|(_, points, sums)| (!may_alias).then(|| evaluate(&mut shared, points, *sums)));
    for (early, (is_inside, points, sums)) in early.collect::<Vec<_>>().into_iter().zip(&runs) {
        b.when(*is_inside, || {
            let mut own = Epilogue::new(launch);
            own.promise_runs(RUN);
            let values = early.unwrap_or_else(|| evaluate(&mut own, points, *sums));
            own.store(&points[0], &values);
        });
    }
    needs
}
