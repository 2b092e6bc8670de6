//! A warpgroup's accumulators, and the MMAs that it starts into them.

use gemmc_element::Elem;
use gemmc_ir::{HopperOp, Special, Type, Value, Var, Wgmma};

use super::decode::{ADecoder, RegisterA};
use super::packed::{PackedOperand, PackedPosition};
use super::promote::{Promotion, Scaling, Site, WarpgroupAccumulators};
use super::scales::{self, BySide, ScaleLoader};
use super::stages::{OperandA, StageLayout};
use super::synchronous::Product;
use super::tiling::{WARP_ROWS, WGMMA_M};
use super::wide::WideReader;
use crate::decode::Matrix;
use crate::index::Index;
use crate::lower::launch::Launch;
use crate::tile::operand::packed::Origin;
use crate::tile::operand::tma::{LINE_BYTES, MMA_K_BYTES, ScaleTile, TmaTile};
use crate::tile::pipeline::Stage;
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::issue;

#[derive(Clone)]
pub struct WarpgroupMma<'a> {
    pub launch: &'a Launch<'a>,
    pub layout: &'a StageLayout<'a>,
    /// For each A operand, with its codebooks staged.
    matrices: &'a [Matrix<'a>],
    pub accumulators: WarpgroupAccumulators,
    /// The tensor core's own accumulators, if they are promoted.
    partial: Vec<Var>,
    offset_partial: Vec<Var>,
    /// Worked out after registers have been traded, or what follows from it would be spilled.
    pub(super) lane: Value,
}

/// What a thread needs of one tile to decode one A operand.
pub struct Decoded<'a> {
    packed: &'a PackedOperand,
    matrix: Matrix<'a>,
    origins: Vec<Origin>,
}

/// Products that are started together.
pub struct Round {
    /// Elements from where its [`ADecoder`] start.
    pub along: u32,
    pub depth: u32,
    /// Elements from the start of the stage of TMA tiles.
    pub within: Value,
    /// That stage is to be released after it.
    pub ends_stage: bool,
}

impl<'a> WarpgroupMma<'a> {
    pub fn new(
        launch: &'a Launch,
        layout: &'a StageLayout,
        matrices: &'a [Matrix],
    ) -> WarpgroupMma<'a> {
        let (b, operands) = (&launch.b, &layout.operands);
        let mma_row = |ty: Type| (0..layout.shape.columns / 2).map(|_| b.declare(ty)).collect();
        let dot = |_| (0..layout.shape.mma_rows).map(|_| mma_row(Type::F32)).collect();
        let unit = if operands.elems[0].is_float() { Type::F32 } else { Type::Word };
        WarpgroupMma {
            launch,
            layout,
            matrices,
            lane: b.rem(b.no_hoist(b.special(Special::ThreadIndex)), 32),
            accumulators: operands.dots.iter().map(dot).collect(),
            partial: operands.promotion.map_or(Vec::new(), |_| mma_row(unit)),
            offset_partial: operands.offsets_depth.map_or(Vec::new(), |_| mma_row(Type::F32)),
        }
    }

    /// Gives `work` the accumulators of the first of `widths` that has so many `columns`.
    pub fn with_width(&self, columns: Value, widths: &[u32], work: &dyn Fn(&WarpgroupMma<'a>)) {
        let (b, &[width, _, ..]) = (&self.launch.b, widths) else { return work(self) };
        let mut narrow = self.clone();
        let all = narrow.accumulators.iter_mut().flatten().chain([&mut narrow.partial]);
        for sums in all {
            // `ptxas` serialises products of different widths that share registers.
            let fresh =
                |sum: &Var| b.declare(b.configure(|function| function.vars[sum.0 as usize]));
            *sums = sums.iter().take(width as usize / 2).map(fresh).collect();
        }
        let wider = || self.with_width(columns, &widths[1..], work);
        b.branch(b.le(columns, width), || work(&narrow), wider);
    }

    pub fn scale_loader(&self, work: &WorkTile<'a>, first: Value) -> ScaleLoader<'a> {
        ScaleLoader::new(self.layout, work, self.lane, first)
    }

    fn first_mma_row(&self) -> Value {
        self.layout.shape.first_mma_row(&self.launch.b)
    }

    /// Zeroes the accumulators for a tile, and gives what decoding each A takes there.
    pub fn begin(&self, work: &WorkTile) -> Vec<Option<Decoded<'a>>> {
        let b = &self.launch.b;
        self.accumulators.iter().flatten().flatten().for_each(|&sum| b.set(sum, b.float(0.0)));
        (0..self.layout.a_operands.len()).map(|at| self.decoded(at, work)).collect()
    }

    /// Must come between making an A, or using the accumulators, and an MMA that takes them.
    pub fn fence(&self) {
        self.layout.shape.order(&self.launch.b, HopperOp::WgmmaFence);
    }

    /// Closes a group of MMAs.
    pub fn commit(&self) {
        self.layout.shape.order(&self.launch.b, HopperOp::WgmmaCommit);
    }

    /// Waits until at most so many groups are `pending`.
    pub fn wait(&self, pending: u8) {
        self.layout.shape.order(&self.launch.b, HopperOp::WgmmaWait(pending));
    }

    /// By A and MMA row: one line of a stage of `f32`, `within` elements into it, rounded.
    pub fn read_wide(&self, stage: Stage, within: Value) -> Vec<Vec<RegisterA>> {
        let (b, layout) = (&self.launch.b, self.layout);
        let of_operand = |a_operand: &OperandA| {
            let OperandA::Wide(tma_tile, offset) = a_operand else { return Vec::new() };
            let (elem, start) = (layout.operands.elems[0], b.add(stage.data, *offset));
            let reader = WideReader { b, tma_tile, elem, start, lane: self.lane };
            let read = |mma_row| reader.fragment(b.add(self.first_mma_row(), mma_row), within);
            (0..layout.shape.mma_rows).map(read).collect()
        };
        layout.a_operands.iter().map(of_operand).collect()
    }

    fn decoded(&self, a_operand: usize, place: &WorkTile) -> Option<Decoded<'a>> {
        let OperandA::Packed(packed) = &self.layout.a_operands[a_operand] else {
            return None;
        };
        let bound = Matrix::bind(self.launch, &packed.source, &place.batch);
        let origins = packed.origins(self.launch, &bound, &place.batch);
        let mut matrix = self.matrices[a_operand].clone();
        matrix.regions = bound.regions;
        Some(Decoded { packed, matrix, origins })
    }

    /// By A operand and MMA row; none for a TMA tile. Rows past the matrix repeat its last. The
    /// k-tile starts at `k`, and `skipped` is given where only a part of it is decoded.
    pub fn rows(
        &self,
        decoded: &[Option<Decoded<'a>>],
        place: &WorkTile,
        (k, skipped): (&Index, Option<Index>),
        stage: Option<Stage>,
    ) -> Vec<Vec<ADecoder<'a>>> {
        let (launch, b, problem) = (self.launch, &self.launch.b, &self.layout.problem);
        // What a rare short k-tile derives from the lane must not be kept through the main loop.
        let lane = if skipped.is_some() { b.no_hoist(self.lane) } else { self.lane };
        let inner_row = place.inner_row();
        let of_mma_row = |decoded: &Decoded<'a>, stage: Stage, mma_row: u32| {
            let warp = b.rem(b.special(Special::SubgroupIndex), 4);
            let own = b.add(b.mul(b.add(self.first_mma_row(), mma_row), WGMMA_M / WARP_ROWS), warp);
            let band = b.add(place.inner_row().div_rem(b, WARP_ROWS).0.value(b), own);
            let within = Index::below(b.div(lane, 4), 8);
            let rows = [0, 8].map(|down| match decoded.packed.is_banded() {
                true => {
                    let last = launch.word(problem.m().ceil_div(WARP_ROWS) - 1);
                    Index::of(b.min(band, last)) * WARP_ROWS + within.clone() + down
                }
                false => {
                    let row = Index::of(band) * WARP_ROWS + within.clone() + down;
                    Index::of(b.min(row.value(b), launch.word(problem.m() - 1)))
                }
            });
            let at = PackedPosition { corner: [&inner_row, k], stage, origins: &decoded.origins };
            let decoder = |row| decoded.packed.decoder(launch, &decoded.matrix, &at, row);
            let distinct = &rows[..if decoded.packed.shares_lines() { 1 } else { 2 }];
            let decoders = distinct.iter().map(decoder).collect();
            let points = rows.map(|row| place.batch.with(problem.rows[0], row));
            let first = k.clone() + skipped.clone().unwrap_or_default();
            let whole = skipped.is_none().then_some(&decoded.packed.source);
            ADecoder::new(b, self.layout, points, decoders, first, lane, whole)
        };
        let of_operand = |decoded: &Option<Decoded<'a>>| match decoded.as_ref().zip(stage) {
            Some((decoded, stage)) => (0..self.layout.shape.mma_rows)
                .map(|mma_row| of_mma_row(decoded, stage, mma_row))
                .collect(),
            None => Vec::new(),
        };
        decoded.iter().map(of_operand).collect()
    }

    /// By A operand and MMA row, like `rows`.
    pub fn decode_all(&self, round: &Round, rows: &mut [Vec<ADecoder>]) -> Vec<Vec<RegisterA>> {
        let (b, promotion) = (&self.launch.b, self.layout.operands.promotion);
        // A short k-tile may take several rounds over a group, whose sum is to count once.
        let starts_group = b.eq(b.rem(round.within, promotion.unwrap_or(1)), 0);
        let decode = |rows: &mut ADecoder| rows.decode(round.along, round.depth, starts_group);
        rows.iter_mut().map(|mma_rows| mma_rows.iter_mut().map(decode).collect()).collect()
    }

    /// Starts a round's products into the true accumulators.
    pub fn round(&self, round: &Round, decoded: &[Vec<RegisterA>], stage: Stage) {
        if !self.layout.shape.is_async() {
            let dots = self.layout.operands.dots.iter().zip(&self.accumulators);
            let products = dots.flat_map(|(&dot, all)| {
                all.iter().enumerate().map(move |(mma_row, accumulators)| {
                    let site = Site { dot, mma_row, slice: 0, first_column: 0 };
                    Product { site, decoded: decoded[dot[0]].get(mma_row), accumulators }
                })
            });
            return self.multiply_in_warp(
                (stage, round.within),
                self.slices(round),
                &Vec::from_iter(products),
            );
        }
        self.fence();
        for slice in 0..self.slices(round) {
            self.start_k_step(round.within, decoded, stage, slice);
        }
        self.commit();
    }

    /// Starts the products of one k-step of the round that is `within` elements into the stage.
    pub fn start_k_step(
        &self,
        within: Value,
        decoded: &[Vec<RegisterA>],
        stage: Stage,
        slice: usize,
    ) {
        for (&dot, mma_rows) in self.layout.operands.dots.iter().zip(&self.accumulators) {
            for (mma_row, accumulators) in mma_rows.iter().enumerate() {
                let site = Site { dot, mma_row, slice, first_column: 0 };
                self.start(within, stage, site, decoded[dot[0]].get(mma_row), accumulators);
            }
        }
    }

    /// Multiplies an MMA row at a time, and adds what comes of it to the true accumulators, scaled.
    pub fn promoted_round<'s>(
        &'s self,
        round: &Round,
        (decoded, loaded): (&[Vec<RegisterA>], &BySide<Value>),
        stage: Stage,
        promotion: &mut Promotion<'s>,
    ) {
        let (b, layout) = (&self.launch.b, self.layout);
        promotion.round(&self.accumulators, &self.partial, round.ends_stage, |site, partial| {
            let fragment = decoded[site.dot[0]].get(site.mma_row);
            if layout.shape.is_async() {
                for slice in 0..self.slices(round) {
                    self.start(round.within, stage, Site { slice, ..site }, fragment, partial);
                }
            } else {
                let product = Product { site, decoded: fragment, accumulators: partial };
                self.multiply_in_warp((stage, round.within), self.slices(round), &[product]);
            }
            let is_whole = b.constant_of(round.within).is_some();
            let lane = if is_whole { self.lane } else { b.no_hoist(self.lane) };
            let first = b.add(stage.data, b.mul(b.rem(lane, 4), 16));
            let in_lines = if layout.operands.offsets_depth.is_some() { 1 } else { 2 };
            let of_columns =
                layout.factors[site.dot[1]].iter().take(in_lines).map(|(factors, offset)| {
                    b.add(
                        b.add(first, factors.offset_of(b, round.within)),
                        offset + 4 * site.first_column,
                    )
                });
            let own = [0, 1].map(|side| *loaded[side].get(site.dot[side])?);
            let scales = scales::of_rows(self.launch, own, (lane, site.mma_row as u32));
            let scales = scales.unwrap_or([b.float(1.0); 2]).map(|scale| (scale, None));
            Scaling {
                of_rows: fragment.map_or(scales, |it| it.factors),
                of_columns: of_columns.collect(),
            }
        });
    }

    /// Multiplies a stage's offsets by their groups' sums, if that is the tensor core's job. Both
    /// come in two parts, and the product of the lesser ones is too small to count.
    pub fn offsets_round<'s>(
        &'s self,
        rows: &mut [Vec<ADecoder>],
        (along, last): (u32, Option<Value>),
        stage: Stage,
        promotion: &mut Promotion<'s>,
    ) {
        let (b, layout) = (&self.launch.b, self.layout);
        if layout.operands.offsets_depth.is_none() {
            return;
        }
        let of_operand = |mma_rows: &mut Vec<ADecoder>| {
            mma_rows.iter_mut().map(|rows| rows.offsets(along, last)).collect()
        };
        let offsets: Vec<Vec<RegisterA>> = rows.iter_mut().map(of_operand).collect();
        promotion.round(&self.accumulators, &self.offset_partial, false, |site, partial| {
            let fragment = &offsets[site.dot[0]][site.mma_row];
            for (a_operand, b_operand) in [(1, 0), (0, 1), (0, 0)] {
                let start =
                    layout.factors[site.dot[1]][1 + b_operand].1 + site.first_column * MMA_K_BYTES;
                let rest = [b.add(stage.sixteenths, start / 16), b.bool(a_operand == 0)];
                let (a, b_shared) = (Elem::TF32, ScaleTile::LAYOUT);
                let product = Wgmma { a, b: a, a_shared: None, b_shared, sums: partial.to_vec() };
                issue(
                    b,
                    HopperOp::Wgmma(Box::new(product)),
                    &[&fragment.words[a_operand][..], &rest].concat(),
                );
            }
            Scaling { of_rows: fragment.factors, of_columns: Vec::new() }
        });
    }

    fn slices(&self, round: &Round) -> usize {
        (round.depth / self.layout.operands.atom.shape[2]) as usize
    }

    /// Starts one product instruction. `fragment` is its A operand, unless that is a TMA tile.
    fn start(
        &self,
        within: Value,
        stage: Stage,
        site: Site,
        fragment: Option<&RegisterA>,
        accumulators: &[Var],
    ) {
        let (b, layout) = (&self.launch.b, self.layout);
        let Site { dot: [a_operand, b_operand], mma_row, slice, first_column } = site;
        let skipped = layout.operands.bytes_of(b, within);
        let along = b.add(skipped, slice as u32 * MMA_K_BYTES);
        let operand = |tma_tile: &TmaTile, start: Value, offset: u32| {
            b.add(start, b.div(b.add(tma_tile.offset_of(b, along), offset), 16))
        };
        let (mut args, a_shared) = match &layout.a_operands[a_operand] {
            OperandA::Tma(tma_tile, offset) => {
                let first = b.add(
                    stage.sixteenths,
                    b.mul(self.first_mma_row(), tma_tile.mma_row_bytes() / 16),
                );
                let offset = offset + mma_row as u32 * tma_tile.mma_row_bytes();
                (vec![operand(tma_tile, first, offset)], Some(tma_tile.layout()))
            }
            OperandA::Wide(..) | OperandA::Packed(_) => {
                (fragment.iter().flat_map(|it| it.words[slice]).collect(), None)
            }
        };
        let (tma_tile, offset) = &layout.b_operands[b_operand];
        let accumulates = b.bool(layout.operands.promotion.is_none() || slice > 0);
        args.extend([
            operand(tma_tile, stage.sixteenths, offset + first_column * LINE_BYTES),
            accumulates,
        ]);
        let ([a, other], b_shared) = (layout.operands.elems, tma_tile.layout());
        let product = Wgmma { a, b: other, a_shared, b_shared, sums: accumulators.to_vec() };
        issue(b, HopperOp::Wgmma(Box::new(product)), &args);
    }
}
