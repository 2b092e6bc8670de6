//! The launch that multiplies.

use crate::lower::Step;
use gemmc_bundle::Check;
use gemmc_element::Elem;
use gemmc_ir::{FragmentOp, FragmentRole, FragmentType, Op, Value};

use crate::index::Index;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::tile::mma::workgroup::{Operand, STRETCH, add_scaled, finish_workgroup};
use crate::tile::prepass::unpack::Unpacked;
use crate::tile::scheduler::work::TileGrid;

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    /// Launches before turn operands into `f16`.
    Values,
    /// So too for the first, but the second's `value` is a decode callback. It spares the workspace.
    Callback,
    /// Launches before turn both into exact codes, and each group's products are scaled in `f32`.
    Codes,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub tile: [u32; 3],
    pub threads: u32,
    pub method: Method,
}

/// The second operand is the tensor core's A, which is the side that the driver decodes well.
pub fn multiply(
    problem: &Problem,
    shape: Shape,
    sources: &[Unpacked; 2],
    needs: &mut Vec<Check>,
) -> Step {
    let (launch, [m, n, depth]) = (Launch::new(problem, shape.threads), shape.tile);
    let b = &launch.b;
    let grid = TileGrid::new(problem, [m, n]);
    let work = grid.own(&launch);
    let tile =
        |role, elem, rows, columns| b.add_fragment(FragmentType { role, elem, rows, columns });
    let inputs =
        [tile(FragmentRole::B, Elem::F16, depth, m), tile(FragmentRole::A, Elem::F16, n, depth)];
    let sum = tile(FragmentRole::Sum, Elem::F32, n, m);
    let of_codes = sources[0].factors.as_ref().map(|_| tile(FragmentRole::Sum, Elem::F32, n, m));
    let operands =
        [0, 1].map(|side| Operand::new(&work, side, &sources[side], (inputs[side], depth)));
    b.effect(Op::Fragment(FragmentOp::Zero(sum)), &[]);

    let stretch = |index: Value| {
        let start = Index::of(index) * STRETCH;
        if operands[1].has_factors() {
            b.effect(Op::Barrier { global: false }, &[]);
            operands.iter().for_each(|operand| operand.share_factors(index, shape.threads));
            b.effect(Op::Barrier { global: false }, &[]);
        }
        for within in (0..STRETCH).step_by(depth as usize) {
            operands.iter().for_each(|operand| operand.load(&start, within));
            let add_to = |sum| {
                b.effect(
                    Op::Fragment(FragmentOp::MultiplyAdd { a: inputs[1], b: inputs[0], sum }),
                    &[],
                )
            };
            let Some(of_codes) = of_codes else {
                add_to(sum);
                continue;
            };
            b.effect(Op::Fragment(FragmentOp::Zero(of_codes)), &[]);
            add_to(of_codes);
            add_scaled(&operands, within, sum, of_codes);
        }
    };
    // Where registers allow, the driver overlaps better across two stretches.
    let (count, in_pass) =
        (problem.k() / STRETCH, if shape.method == Method::Values { 2 } else { 1 });
    let whole = launch.word(&count / in_pass * in_pass);
    b.for_range(0, whole, in_pass, |first| (0..in_pass).for_each(|i| stretch(b.add(first, i))));
    if in_pass > 1 {
        b.when(b.lt(whole, launch.word(count)), || stretch(b.no_hoist(whole)));
    }
    needs.push(finish_workgroup(&work, sum));
    launch.clone().finish(grid.tiles())
}
