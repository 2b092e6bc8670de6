//! A warpgroup's accumulators, and the MMAs that it starts into them.

use gemmc_element::Elem;
use gemmc_ir::{HopperOp, Special, Type, Value, Var, Wgmma};

use super::decode::{ADecoder, RegisterA, dealt_group};
use super::packed::{PackedOperand, PackedPosition};
use super::promote::{Promotion, Scaling, Site, WarpgroupAccumulators};
use super::stages::{OperandA, StageLayout};
use super::tiling::{BAND, SLAB};
use super::wide::WideReader;
use crate::decode::Matrix;
use crate::index::Index;
use crate::lower::launch::Launch;
use crate::tile::operand::packed::Origin;
use crate::tile::operand::tma::{LINE_BYTES, SLICE_BYTES, ScaleTile, TmaTile};
use crate::tile::pipeline::Stage;
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::issue;

pub struct WarpgroupMma<'a> {
    pub launch: &'a Launch<'a>,
    pub design: &'a StageLayout<'a>,
    /// For each left operand, with its codebooks staged.
    matrices: &'a [Matrix<'a>],
    pub sums: WarpgroupAccumulators,
    /// The unit's own sums, if they are drained.
    partial: Vec<Var>,
    offset_partial: Vec<Var>,
    /// Worked out after registers have been traded, or what follows from it would be spilled.
    lane: Value,
}

/// What a thread needs of one tile to decode one left operand.
pub struct Decoded<'a> {
    strips: &'a PackedOperand,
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
        design: &'a StageLayout,
        matrices: &'a [Matrix],
    ) -> WarpgroupMma<'a> {
        let (b, operands) = (&launch.b, &design.operands);
        let slab = |ty: Type| (0..design.shape.columns / 2).map(|_| b.declare(ty)).collect();
        let dot = |_| (0..design.shape.slabs).map(|_| slab(Type::F32)).collect();
        let unit = if operands.elems[0].is_float() { Type::F32 } else { Type::Word };
        WarpgroupMma {
            launch,
            design,
            matrices,
            lane: b.rem(b.pinned(b.special(Special::ThreadIndex)), 32),
            sums: operands.dots.iter().map(dot).collect(),
            partial: operands.drain.map_or(Vec::new(), |_| slab(unit)),
            offset_partial: operands.offsets_depth.map_or(Vec::new(), |_| slab(Type::F32)),
        }
    }

    fn first_slab(&self) -> Value {
        self.design.shape.first_slab(&self.launch.b)
    }

    /// Zeroes the accumulators for a tile, and gives what decoding each A takes there.
    pub fn begin(&self, work: &WorkTile) -> Vec<Option<Decoded<'a>>> {
        let b = &self.launch.b;
        self.sums.iter().flatten().flatten().for_each(|&sum| b.set(sum, b.float(0.0)));
        (0..self.design.lefts.len()).map(|at| self.decoded(at, work)).collect()
    }

    /// Must come between making an A, or using the accumulators, and an MMA that takes them.
    pub fn fence(&self) {
        issue(&self.launch.b, HopperOp::WgmmaFence, &[]);
    }

    /// Closes a group of MMAs.
    pub fn commit(&self) {
        issue(&self.launch.b, HopperOp::WgmmaCommit, &[]);
    }

    /// Waits until at most so many groups are `pending`.
    pub fn wait(&self, pending: u8) {
        issue(&self.launch.b, HopperOp::WgmmaWait(pending), &[]);
    }

    /// By A and slab: one line of a stage of `f32`, `within` elements into it, rounded.
    pub fn read_wide(&self, stage: Stage, within: Value) -> Vec<Vec<RegisterA>> {
        let (b, design) = (&self.launch.b, self.design);
        let of_left = |left: &OperandA| {
            let OperandA::Wide(panel, offset) = left else { return Vec::new() };
            let (elem, start) = (design.operands.elems[0], b.add(stage.data, *offset));
            let reader = WideReader { b, panel, elem, start, lane: self.lane };
            let read = |slab| reader.fragment(b.add(self.first_slab(), slab), within);
            (0..design.shape.slabs).map(read).collect()
        };
        design.lefts.iter().map(of_left).collect()
    }

    fn decoded(&self, left: usize, place: &WorkTile) -> Option<Decoded<'a>> {
        let OperandA::PackedOperand(strips) = &self.design.lefts[left] else { return None };
        let bound = Matrix::bind(self.launch, &strips.source, &place.batch);
        let origins = strips.origins(self.launch, &bound, &place.batch);
        let mut matrix = self.matrices[left].clone();
        matrix.regions = bound.regions;
        Some(Decoded { strips, matrix, origins })
    }

    /// By left operand and slab; none for a panel. ADecoder past the matrix repeat its last. The
    /// step starts at `k`, and `skipped` is given where only a part of it is decoded.
    pub fn rows(
        &self,
        decoded: &[Option<Decoded<'a>>],
        place: &WorkTile,
        (k, skipped): (&Index, Option<Index>),
        slot: Option<Stage>,
    ) -> Vec<Vec<ADecoder<'a>>> {
        let (launch, b, problem) = (self.launch, &self.launch.b, &self.design.problem);
        // What a rare short k-tile derives from the lane must not be kept through the main loop.
        let lane = if skipped.is_some() { b.pinned(self.lane) } else { self.lane };
        let inner_row = place.inner_row();
        let of_slab = |decoded: &Decoded<'a>, slot: Stage, slab: u32| {
            let warp = b.rem(b.special(Special::SubgroupIndex), 4);
            let own = b.add(b.mul(b.add(self.first_slab(), slab), SLAB / BAND), warp);
            let band = b.add(place.inner_row().div_rem(b, BAND).0.value(b), own);
            let within = Index::below(b.div(lane, 4), 8);
            let rows = [0, 8].map(|down| match decoded.strips.is_banded() {
                true => {
                    let last = launch.word(problem.m().ceil_div(BAND) - 1);
                    Index::of(b.min(band, last)) * BAND + within.clone() + down
                }
                false => {
                    let row = Index::of(band) * BAND + within.clone() + down;
                    Index::of(b.min(row.value(b), launch.word(problem.m() - 1)))
                }
            });
            let at =
                PackedPosition { corner: [&inner_row, k], stage: slot, origins: &decoded.origins };
            let decoder = |row| decoded.strips.decoder(launch, &decoded.matrix, &at, row);
            let distinct = &rows[..if decoded.strips.shares_lines() { 1 } else { 2 }];
            let decoders = distinct.iter().map(decoder).collect();
            let points = rows.map(|row| place.batch.with(problem.rows[0], row));
            let dealt =
                dealt_group(self.design, &decoded.strips.source).filter(|_| skipped.is_none());
            let first = k.clone() + skipped.clone().unwrap_or_default();
            ADecoder::new(b, self.design, points, decoders, first, lane, dealt)
        };
        let of_left = |decoded: &Option<Decoded<'a>>| match decoded.as_ref().zip(slot) {
            Some((decoded, slot)) => {
                (0..self.design.shape.slabs).map(|slab| of_slab(decoded, slot, slab)).collect()
            }
            None => Vec::new(),
        };
        decoded.iter().map(of_left).collect()
    }

    /// By left operand and slab, like `rows`.
    pub fn decode_all(&self, round: &Round, rows: &mut [Vec<ADecoder>]) -> Vec<Vec<RegisterA>> {
        let (b, drain) = (&self.launch.b, self.design.operands.drain);
        // A short step may take several rounds over a group, whose sum is to count once.
        let starts_group = b.eq(b.rem(round.within, drain.unwrap_or(1)), 0);
        let decode = |rows: &mut ADecoder| rows.decode(round.along, round.depth, starts_group);
        rows.iter_mut().map(|slabs| slabs.iter_mut().map(decode).collect()).collect()
    }

    /// Starts a round's products into the true sums.
    pub fn round(&self, round: &Round, decoded: &[Vec<RegisterA>], slot: Stage) {
        self.fence();
        for slice in 0..self.slices(round) {
            self.start_slice(round.within, decoded, slot, slice);
        }
        self.commit();
    }

    /// Starts the products of one slice of the round that is `within` elements into the stage.
    pub fn start_slice(
        &self,
        within: Value,
        decoded: &[Vec<RegisterA>],
        slot: Stage,
        slice: usize,
    ) {
        for (&dot, slabs) in self.design.operands.dots.iter().zip(&self.sums) {
            for (slab, sums) in slabs.iter().enumerate() {
                let site = Site { dot, slab, slice, first_column: 0 };
                self.start(within, slot, site, decoded[dot[0]].get(slab), sums);
            }
        }
    }

    /// Multiplies a slab at a time, and adds what comes of it to the true sums, scaled.
    pub fn drained_round<'s>(
        &'s self,
        round: &Round,
        decoded: &[Vec<RegisterA>],
        slot: Stage,
        drain: &mut Promotion<'s>,
    ) {
        let (b, design) = (&self.launch.b, self.design);
        drain.round(&self.sums, &self.partial, round.ends_stage, |site, partial| {
            let fragment = decoded[site.dot[0]].get(site.slab);
            for slice in 0..self.slices(round) {
                self.start(round.within, slot, Site { slice, ..site }, fragment, partial);
            }
            let own = b.add(
                slot.data,
                b.mul(
                    b.rem(
                        if b.constant_of(round.within).is_some() {
                            self.lane
                        } else {
                            b.pinned(self.lane)
                        },
                        4,
                    ),
                    16,
                ),
            );
            let in_lines = if design.operands.offsets_depth.is_some() { 1 } else { 2 };
            let of_columns =
                design.factors[site.dot[1]].iter().take(in_lines).map(|(factors, offset)| {
                    b.add(
                        b.add(own, factors.offset_of(b, round.within)),
                        offset + 4 * site.first_column,
                    )
                });
            Scaling {
                of_rows: fragment.map_or([(b.float(1.0), None); 2], |it| it.factors),
                of_columns: of_columns.collect(),
            }
        });
    }

    /// Multiplies a stage's offsets by their groups' sums, if that is the unit's job. Both come in
    /// two parts, and the product of the lesser ones is too small to count.
    pub fn offsets_round<'s>(
        &'s self,
        rows: &mut [Vec<ADecoder>],
        (along, last): (u32, Option<Value>),
        slot: Stage,
        drain: &mut Promotion<'s>,
    ) {
        let (b, design) = (&self.launch.b, self.design);
        if design.operands.offsets_depth.is_none() {
            return;
        }
        let of_left = |slabs: &mut Vec<ADecoder>| {
            slabs.iter_mut().map(|rows| rows.offsets(along, last)).collect()
        };
        let offsets: Vec<Vec<RegisterA>> = rows.iter_mut().map(of_left).collect();
        drain.round(&self.sums, &self.offset_partial, false, |site, partial| {
            let fragment = &offsets[site.dot[0]][site.slab];
            for (left, right) in [(1, 0), (0, 1), (0, 0)] {
                let start =
                    design.factors[site.dot[1]][1 + right].1 + site.first_column * SLICE_BYTES;
                let rest = [b.add(slot.sixteenths, start / 16), b.bool(left == 0)];
                let (a, b_shared) = (Elem::TF32, ScaleTile::LAYOUT);
                let product = Wgmma { a, b: a, a_shared: None, b_shared, sums: partial.to_vec() };
                issue(
                    b,
                    HopperOp::Wgmma(Box::new(product)),
                    &[&fragment.words[left][..], &rest].concat(),
                );
            }
            Scaling { of_rows: fragment.factors, of_columns: Vec::new() }
        });
    }

    fn slices(&self, round: &Round) -> usize {
        (round.depth * self.design.operands.elem_bytes() / SLICE_BYTES) as usize
    }

    /// Starts one product instruction. `fragment` is its left operand, unless that is a panel.
    fn start(
        &self,
        within: Value,
        slot: Stage,
        site: Site,
        fragment: Option<&RegisterA>,
        sums: &[Var],
    ) {
        let (b, design) = (&self.launch.b, self.design);
        let Site { dot: [left, right], slab, slice, first_column } = site;
        let skipped = b.mul(within, design.operands.elem_bytes());
        let along = b.add(skipped, slice as u32 * SLICE_BYTES);
        let operand = |panel: &TmaTile, start: Value, offset: u32| {
            b.add(start, b.div(b.add(panel.offset_of(b, along), offset), 16))
        };
        let (mut args, a_shared) = match &design.lefts[left] {
            OperandA::TmaTile(panel, offset) => {
                let first =
                    b.add(slot.sixteenths, b.mul(self.first_slab(), panel.slab_bytes() / 16));
                let offset = offset + slab as u32 * panel.slab_bytes();
                (vec![operand(panel, first, offset)], Some(panel.layout()))
            }
            OperandA::Wide(..) | OperandA::PackedOperand(_) => {
                (fragment.iter().flat_map(|it| it.words[slice]).collect(), None)
            }
        };
        let (panel, offset) = &design.rights[right];
        let accumulates = b.bool(design.operands.drain.is_none() || slice > 0);
        args.extend([
            operand(panel, slot.sixteenths, offset + first_column * LINE_BYTES),
            accumulates,
        ]);
        let ([a, other], b_shared) = (design.operands.elems, panel.layout());
        let product = Wgmma { a, b: other, a_shared, b_shared, sums: sums.to_vec() };
        issue(b, HopperOp::Wgmma(Box::new(product)), &args);
    }
}
