//! The same products on `mma.sync`, for which each warp loads its own fragments from the swizzled
//! tiles.

use gemmc_ir::{Value, Var};

use super::decode::RegisterA;
use super::multiply::WarpgroupMma;
use super::promote::Site;
use super::stages::OperandA;
use super::tiling::WGMMA_M;
use crate::tile::atom::MmaAtom;
use crate::tile::operand::tma::{FragmentReader, MMA_K_BYTES};
use crate::tile::pipeline::Stage;
use crate::tile::thread::sync_warp;

/// The columns of one MMA.
const MMA_N: u32 = 8;
/// So many are loaded together, and their MMAs interleaved: each takes longer to finish than to issue.
const COLUMNS_ABREAST: u32 = 32;

/// Accumulators that some k-steps add to, with their A if that was decoded.
pub(super) struct Product<'a> {
    pub site: Site,
    pub decoded: Option<&'a RegisterA>,
    pub accumulators: &'a [Var],
}

impl WarpgroupMma<'_> {
    /// Multiplies `steps` k-steps, from `within` elements into the stage. The `products` have the same
    /// columns, so each fragment of B is loaded once for all.
    pub(super) fn multiply_in_warp(
        &self,
        (stage, within): (Stage, Value),
        steps: usize,
        products: &[Product],
    ) {
        let (b, layout, shape) = (&self.launch.b, self.layout, &self.layout.shape);
        let (atom, elems) = (MmaAtom::new(&layout.operands.atom), layout.operands.elems);
        let along =
            |step: usize| b.add(layout.operands.bytes_of(b, within), step as u32 * MMA_K_BYTES);
        // What a rare short k-tile derives from the lane must not be kept through the main loop.
        let is_whole = b.constant_of(within).is_some();
        let lane = if is_whole { self.lane } else { b.no_hoist(self.lane) };
        let reader = |tile, offset: u32, first| FragmentReader {
            b,
            tile,
            start: b.add(stage.data, offset),
            first,
            lane,
        };
        let a = |product: &Product, step: usize| match &layout.a_operands[product.site.dot[0]] {
            OperandA::Tma(tile, offset) => reader(tile, *offset, shape.first_row(b))
                .a(product.site.mma_row as u32 * WGMMA_M, along(step)),
            _ => product.decoded.iter().flat_map(|it| it.words[step]).collect(),
        };
        let (first_column, width) =
            (products[0].site.first_column, 2 * products[0].accumulators.len() as u32);
        for first in (0..steps).step_by(2) {
            let count = (steps - first).min(2);
            let of_product =
                |product| Vec::from_iter((first..first + count).map(|step| a(product, step)));
            let a: Vec<_> = products.iter().map(of_product).collect();
            for abreast in (0..width).step_by(COLUMNS_ABREAST as usize) {
                let columns =
                    (abreast..width.min(abreast + COLUMNS_ABREAST)).step_by(MMA_N as usize);
                // No load moves past a barrier. `ptxas` would start all at once, and spill.
                let syncs = layout.fills_registers() && abreast.is_multiple_of(2 * COLUMNS_ABREAST);
                b.when(b.bool(syncs), || sync_warp(b));
                // One k-step of eight columns is half of what an `ldmatrix` can load.
                let in_pairs = |at: usize| {
                    let (tile, offset) = &layout.b_operands[at];
                    let (reader, pairs) =
                        (reader(tile, *offset, b.word(0)), columns.clone().step_by(2));
                    Vec::from_iter(
                        pairs.flat_map(|it| reader.b_pair(first_column + it, along(first))),
                    )
                };
                let paired = (count == 1 && layout.fills_registers())
                    .then(|| Vec::from_iter((0..layout.b_operands.len()).map(in_pairs)));
                let of_column = |column: u32| {
                    let word = (column - abreast) as usize / 4;
                    let read = |at: usize| {
                        let (tile, offset) = &layout.b_operands[at];
                        let reader = reader(tile, *offset, b.word(0));
                        let (column, depth) =
                            (first_column + column, b.add(within, first as u32 * atom.shape[2]));
                        let words = match &paired {
                            Some(paired) => paired[at][word..word + 2].to_vec(),
                            None if shape.lane_runs && is_whole => {
                                reader.b_in_runs(column, along(first))
                            }
                            None => reader.b(column, along(first), count),
                        };
                        (words, self.column_scales((stage, at), [lane, depth], column, count))
                    };
                    (column as usize / 2, Vec::from_iter((0..layout.b_operands.len()).map(read)))
                };
                let loaded: Vec<_> = columns.map(of_column).collect();
                for step in 0..count {
                    for ((at, words), (product, a)) in loaded
                        .iter()
                        .flat_map(|it| products.iter().zip(&a).map(move |with| (it, with)))
                    {
                        let own = &product.accumulators[*at..at + 4];
                        let restarts = layout.operands.promotion.is_some() && first + step == 0;
                        let zero = if elems[0].is_float() { b.float(0.0) } else { b.word(0) };
                        let before = Vec::from_iter(
                            own.iter().map(|&var| if restarts { zero } else { b.get(var) }),
                        );
                        let (words, of_column) = &words[product.site.dot[1]];
                        let of_row = product.decoded.and_then(|it| it.scales.get(first + step));
                        let scales = of_row.into_iter().chain(of_column.get(step));
                        let words =
                            Vec::from_iter(words[2 * step..][..2].iter().chain(scales).copied());
                        let after = atom.apply(b, elems, [&a[step], &words], &before);
                        own.iter().zip(after).for_each(|(&var, sum)| b.set(var, sum));
                    }
                }
            }
        }
    }
}
