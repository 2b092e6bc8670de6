//! The general parts that a product of few tokens takes in. What passes between them and it stays
//! in shared memory.

use gemmc_bundle::{Check, Formula};

use gemmc_ir::Value;

use super::multiply::Share;
use super::operands::{SkinnyOperands, TILE_ROWS};
use super::reduce::{Pass, SkinnyAccumulators};
use crate::index::Index;
use crate::lower::general::GeneralPart;
use crate::tile::banks::BANKS_BYTES;
use crate::tile::graph::domain::Domain;
use crate::tile::graph::reduce::Team;
use crate::tile::graph::work::GraphWork;
use crate::tile::thread::{WARP_SIZE, thread_index};

/// With it, eight warps take a row of 4096 in one trip to memory.
const RUN: u32 = 16;

/// The bytes of the one token's activations that the part before leaves.
pub fn row_bytes(it: &SkinnyOperands) -> Formula {
    let bytes = it.problem.before.and(it.tokens.dense_elem()).map_or(0, |elem| elem.bytes());
    (it.problem.k() * bytes).round_up(BANKS_BYTES)
}

/// What the reductions of the part before take besides.
pub fn reduction_bytes(it: &SkinnyOperands) -> u32 {
    it.problem.before.map_or(0, |part| part.general.reductions.len() as u32 * BANKS_BYTES)
}

/// The consumers of each block make its token's activations, at `row`. They wait for the previous
/// launch on the way, and `meet` is their barrier. Gives what that needs.
pub fn run_before(share: &Share, part: GeneralPart, row: Value, meet: &dyn Fn()) -> Vec<Check> {
    let (launch, b) = (share.mma.launch, &share.mma.launch.b);
    let kept = part.target.param().map(|id| (id, row));
    let work = GraphWork::new(launch, Domain::new(part).by_lines(), RUN, kept);
    let place = work.place(&launch.problem.rows, &share.range.token_point(b.word(0)));
    let team = Team::new(b, WARP_SIZE * share.mma.shape.warps, meet);
    work.row(&team, (&place, b.bool(true)), || launch.wait_for_previous());
    meet();
    work.needs()
}

/// The consumers share out the results that a pass has left among its `sums`. Gives what that needs.
pub fn run_after(sums: &SkinnyAccumulators, part: GeneralPart, pass: Pass) -> Vec<Check> {
    let (share, mut needs) = (sums.share, Vec::new());
    let (launch, b, shape) = (share.mma.launch, &share.mma.launch.b, share.mma.shape);
    let (product, first_row) = (launch.problem.kernel, share.first_row(pass.first));
    let rows = b.min(share.rows_from(pass.first), b.mul(b.sub(pass.end, pass.first), TILE_ROWS));
    // These would otherwise be worked out early, and held across the main loop.
    let (thread, threads) = (b.no_hoist(thread_index(b)), WARP_SIZE * shape.warps);
    b.for_range(thread, b.mul(rows, shape.tokens), threads, |element| {
        let (row, token) = (b.div(element, shape.tokens), b.rem(element, shape.tokens));
        b.when(b.lt(token, share.range.tokens), || {
            let (tile, row) = (b.div(row, TILE_ROWS), b.add(first_row, row));
            let tile_row = b.add(first_row, b.mul(tile, TILE_ROWS));
            let line = b.sub(sums.result(tile, token, b.word(0)), b.mul(tile_row, 4));
            let kept = part.input_of(product).map(|id| (id, line));
            let work = GraphWork::new(launch, Domain::new(part), 1, kept);
            let point = share.range.row_point(&Index::of(row)).and(&share.range.token_point(token));
            let (place, coordinates) =
                (work.place(&product.result_dims, &point), &work.context.coordinates);
            coordinates.is_inside(&place, coordinates.dims.set_of(&product.result_dims), |_| true);
            work.elements(&[place]);
            needs = work.needs();
        });
    });
    needs
}
