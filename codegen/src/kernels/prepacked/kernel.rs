//! The kernel: warps load both operands' fragments straight from the workspace, a group at a time.

use crate::lower::Step;
use gemmc_bundle::Check;
use gemmc_ir::{Half, Var};

use crate::arch::AtomKind;
use crate::index::Index;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::tile::atom::MmaAtom;
use crate::tile::epilogue::driver::finish_fragments;
use crate::tile::feed::promote;
use crate::tile::prepass::fragments::{
    HeldRecord, RECORD_ACCUMULATORS, RECORD_BYTES, RECORD_LINES, Records,
};
use crate::tile::prepass::unpack::CODE_GROUP;
use crate::tile::scheduler::work::TileGrid;
use crate::tile::thread::{WARP_SIZE, warp_index};

#[derive(Clone, Copy)]
pub struct Shape {
    /// Warps down and along a block's tile, and records down and along a warp's share.
    pub warps: [u32; 2],
    pub records: [u32; 2],
}

impl Shape {
    pub fn tile(self) -> [u32; 3] {
        let [m, n] = [0, 1].map(|side| self.warps[side] * self.records[side] * RECORD_LINES);
        [m, n, CODE_GROUP]
    }

    pub fn threads(self) -> u32 {
        self.warps[0] * self.warps[1] * WARP_SIZE
    }

    pub fn name(self) -> String {
        let ([m, n, k], [rows, columns]) =
            (self.tile(), self.records.map(|count| count * RECORD_LINES));
        format!("arranged-{m}x{n}x{k}-by{rows}x{columns}")
    }
}

/// By record of rows and by record of columns, in the order of [`RECORD_ACCUMULATORS`].
type Accumulators = Vec<Vec<[Var; 8]>>;

pub fn multiply(
    problem: &Problem,
    shape: Shape,
    records: &[Records; 2],
    needs: &mut Vec<Check>,
) -> Step {
    let (launch, [m, n, _]) = (Launch::new(problem, shape.threads()), shape.tile());
    let (b, grid) = (&launch.b, TileGrid::new(problem, [m, n]));
    b.configure(|function| function.subgroup_size = Some(WARP_SIZE));
    let work = grid.own(&launch);
    let warp = Index::below(warp_index(b), shape.threads() / WARP_SIZE);
    let position: [Index; 2] = warp.div_rem(b, shape.warps[1]).into();
    // Where a warp's record starts within the tile.
    let local =
        |side: usize, own: u32| (position[side].clone() * shape.records[side] + own) * RECORD_LINES;
    let starts = [0, 1].map(|side| {
        let number =
            |own| (work.origin[side].clone() + local(side, own)).div_rem(b, RECORD_LINES).0;
        let start = |own| records[side].start(&launch, number(own).value(b));
        (0..shape.records[side]).map(start).collect::<Vec<_>>()
    });
    let zeros = |_| [(); 8].map(|()| b.var(b.float(0.0)));
    let sums: Accumulators =
        (0..shape.records[0]).map(|_| (0..shape.records[1]).map(zeros).collect()).collect();
    // Other warps hide the loads' latency: fetching a group ahead takes too many registers.
    b.for_range(0, launch.word(problem.k() / CODE_GROUP), 1, |group| {
        let passed = b.widen(b.mul(group, RECORD_BYTES));
        let held = [0, 1].map(|side| {
            let read = |&start| records[side].read(&launch, b.add(start, passed));
            starts[side].iter().map(read).collect()
        });
        accumulate(&launch, &sums, &held);
    });
    let fragments = sums.iter().zip(0..).flat_map(|(row, down)| {
        row.iter().zip(0..).map(move |(sums, along)| ([local(0, down), local(1, along)], &sums[..]))
    });
    needs.extend(finish_fragments(&work, &RECORD_ACCUMULATORS, &fragments.collect::<Vec<_>>()));
    launch.clone().finish(grid.tiles())
}

/// Multiplies a warp's records of one group, and adds that to the accumulators under its factors.
fn accumulate(launch: &Launch, sums: &Accumulators, [rows, columns]: &[Vec<HeldRecord>; 2]) {
    let (b, has_offset) = (&launch.b, launch.problem.dots[0][1].analysis.has_offset());
    let Some(atom) = MmaAtom::m16n8k16(launch.problem.arch, AtomKind::Probed, Half::F16) else {
        return;
    };
    for (x, sums) in rows.iter().zip(sums) {
        for (w, sums) in columns.iter().zip(sums) {
            for (half, codes) in w.codes.iter().enumerate() {
                let depths = x.codes.iter().zip(codes.chunks(2));
                let products = depths
                    .fold([b.float(0.0); 4], |sums, (x, w)| atom.apply_halves(b, [x, w], sums));
                for (index, product) in products.into_iter().enumerate() {
                    let (row, column) = (index / 2, 2 * half + index % 2);
                    let [x_scale, x_sum] = x.factors.each_ref().map(|it| Some(b.bitcast(it[row])));
                    let [scale, offset] = w.factors.each_ref().map(|it| b.bitcast(it[column]));
                    let (sum, factors) =
                        (sums[4 * row + column], (scale, has_offset.then_some(offset)));
                    b.set(sum, promote(b, b.get(sum), product, factors, [x_sum, x_scale]));
                }
            }
        }
    }
}
