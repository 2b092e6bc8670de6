//! A consumer's loop along K.

use super::design::{Design, Left, SLAB};
use super::drain::{Drain, Scaling, Site};
use super::fragment::{Fragment, Rows, dealt_group};
use super::panel::{Factors, LINE_BYTES, Panel, SLICE_BYTES};
use super::ring::{Cursor, Slot, run};
use super::strip::{BAND, GRAIN, Origin, Position, Strips};
use super::wide;
use super::work::{Place, Segment};
use crate::decode::Matrix;
use crate::index::Index;
use crate::lower::launch::Launch;
use gemmc_element::Elem;
use gemmc_ir::{HopperOp, Op, Special, Type, Value, Var, Wgmma};

/// A thread's sums of each `dot`, by slab, in the instruction's order.
pub type Sums = Vec<Vec<Vec<Var>>>;

pub struct Product<'a> {
    pub launch: &'a Launch<'a>,
    pub design: &'a Design<'a>,
    /// For each left operand, with its codebooks staged.
    matrices: &'a [Matrix<'a>],
    pub panels: Cursor<'a>,
    strips: Option<Cursor<'a>>,
    pub sums: Sums,
    /// The unit's own sums, if they are drained.
    partial: Vec<Var>,
    offset_partial: Vec<Var>,
    /// Worked out after registers have been traded, or what follows from it would be spilled.
    pub lane: Value,
}

/// What a thread needs of one tile to decode one left operand.
struct Decoded<'a> {
    strips: &'a Strips,
    matrix: Matrix<'a>,
    origins: Vec<Origin>,
}

/// Products that are started together.
struct Round {
    /// Elements from where its [`Rows`] start.
    along: u32,
    depth: u32,
    /// Elements from the start of the stage of panels.
    within: Value,
    /// The thread's position among the four that share its rows.
    quad_lane: Value,
    /// The stage of panels is to be released after it.
    ends_stage: bool,
}

impl<'a> Product<'a> {
    pub fn new(launch: &'a Launch, design: &'a Design, matrices: &'a [Matrix]) -> Product<'a> {
        let (b, operands) = (&launch.b, &design.operands);
        let slab = |ty: Type| (0..design.shape.columns / 2).map(|_| b.declare(ty)).collect();
        let dot = |_| (0..design.shape.slabs).map(|_| slab(Type::F32)).collect();
        let unit = if operands.elems[0].is_float() { Type::F32 } else { Type::Word };
        Product {
            launch,
            design,
            matrices,
            lane: b.rem(b.pinned(b.special(Special::ThreadIndex)), 32),
            panels: design.panel_ring.cursor(b),
            strips: design.strip_ring.map(|ring| ring.cursor(b)),
            sums: operands.dots.iter().map(dot).collect(),
            partial: operands.drain.map_or(Vec::new(), |_| slab(unit)),
            offset_partial: operands.offsets_depth.map_or(Vec::new(), |_| slab(Type::F32)),
        }
    }

    /// Which of the tile's slabs is this warpgroup's first.
    pub fn first_slab(&self) -> Value {
        let (b, shape) = (&self.launch.b, &self.design.shape);
        let group = b.div(b.special(Special::SubgroupIndex), 4);
        b.mul(if shape.partners() == 1 { b.word(0) } else { group }, shape.slabs)
    }

    /// Leaves the sums of a segment in `sums`. `after_step` runs beside the products of each
    /// whole step, and `started` once the last product has started.
    pub fn multiply(
        &self,
        segment: &Segment,
        place: &Place,
        after_step: impl Fn(Value),
        started: impl FnOnce(),
    ) {
        let (b, design) = (&self.launch.b, self.design);
        self.sums.iter().flatten().flatten().for_each(|&sum| b.set(sum, b.float(0.0)));
        let decoded: Vec<_> = (0..design.lefts.len()).map(|at| self.decoded(at, place)).collect();
        let whole_steps = self.launch.word(design.problem.k() / design.depth);
        let end = if self.strips.is_some() { b.min(segment.end, whole_steps) } else { segment.end };
        b.for_range(segment.first, end, 1, |step| {
            let later = b.ne(step, segment.first);
            match design.has_wide_lefts() {
                true => wide::step(self, later),
                false => self.whole_step(&decoded, place, step, later),
            }
            after_step(step);
        });
        started();
        if design.operands.drain.is_none() {
            run(b, HopperOp::WgmmaWait(0), &[]);
            self.leave_panels(1, b.lt(segment.first, end));
        }
        if self.strips.is_some() {
            b.when(b.lt(end, segment.end), || self.short_step(&decoded, place, b.pinned(end)));
        }
    }

    fn decoded(&self, left: usize, place: &Place) -> Option<Decoded<'a>> {
        let Left::Strips(strips) = &self.design.lefts[left] else { return None };
        let bound = Matrix::bind(self.launch, &strips.source, &place.batch);
        let origins = strips.origins(self.launch, &bound, &place.batch);
        let mut matrix = self.matrices[left].clone();
        matrix.regions = bound.regions;
        Some(Decoded { strips, matrix, origins })
    }

    fn whole_step(
        &self,
        decoded: &[Option<Decoded<'a>>],
        place: &Place,
        step: Value,
        later: Value,
    ) {
        let (b, design) = (&self.launch.b, self.design);
        let (k, lane) = (Index::of(step) * design.depth, self.lane);
        let strips = self.strips.as_ref().map(Cursor::take_full);
        let mut rows = self.rows(decoded, place, (&k, None), strips, lane);
        let (mut slot, mut drain, mut early) =
            (None, Drain::new(b, design, &self.panels), b.mark());
        for along in (0..design.depth).step_by(design.round_depth as usize) {
            let within = along % design.panel_depth;
            let round = Round {
                along,
                depth: design.round_depth,
                within: b.word(within),
                quad_lane: b.rem(lane, 4),
                ends_stage: within + design.round_depth == design.panel_depth,
            };
            // Loads run a round ahead, but not into registers that the unit may still be reading.
            let (start, decoded) = (b.mark(), self.decode_all(&round, &mut rows));
            let words = decoded.iter().flatten().flat_map(|fragment| fragment.words.concat());
            if design.operands.drain.is_none() {
                b.hoist_loads(start, early, &words.collect::<Vec<_>>());
            }
            if along + design.round_depth == design.depth {
                self.strips.iter().for_each(|strips| strips.release(1, b.bool(true)));
            }
            let panels = slot.filter(|_| within > 0).unwrap_or_else(|| self.panels.take_full());
            (slot, early) = (Some(panels), b.mark());
            if design.operands.drain.is_some() {
                if within == 0 {
                    self.offsets_round(&mut rows, (along, None), panels, &mut drain);
                }
                self.drained_round(&round, &decoded, panels, &mut drain);
                continue;
            }
            self.round(&round, &decoded, panels);
            run(b, HopperOp::WgmmaWait(1), &[]);
            if within == 0 {
                self.panels.release(2, if along > 0 { b.bool(true) } else { later });
            }
        }
        drain.finish();
    }

    /// One lane releases a stage for all, so the others must be done with any wide panel.
    pub fn leave_panels(&self, age: u32, condition: Value) {
        if self.design.has_wide_lefts() {
            self.launch.b.effect(Op::SubgroupBarrier, &[]);
        }
        self.panels.release(age, condition);
    }

    /// The step that K ends in. What lies past K may not be a number, so it is not multiplied.
    fn short_step(&self, decoded: &[Option<Decoded<'a>>], place: &Place, step: Value) {
        let (b, design) = (&self.launch.b, self.design);
        let (k, lane) = (Index::of(step) * design.depth, b.pinned(self.lane));
        let grains = b.div(b.sub(self.launch.word(design.problem.k()), k.value(b)), GRAIN);
        let per_stage = design.panel_depth / GRAIN;
        let strips = self.strips.as_ref().map(Cursor::take_full);
        b.for_range(0, grains, per_stage, |first| {
            let (slot, mut drain) = (self.panels.take_full(), Drain::new(b, design, &self.panels));
            let skipped = Index::below(b.div(first, per_stage), design.depth / design.panel_depth)
                * design.panel_depth;
            let mut rows = self.rows(decoded, place, (&k, Some(skipped)), strips, b.pinned(lane));
            let groups =
                b.div(b.mul(b.sub(grains, first), GRAIN), design.operands.drain.unwrap_or(1));
            self.offsets_round(&mut rows, (0, Some(b.sub(groups, 1))), slot, &mut drain);
            drain.finish();
            b.for_range(first, b.min(b.add(first, per_stage), grains), 1, |grain| {
                let skipped = Index::below(grain, design.depth / GRAIN) * GRAIN;
                let mut rows =
                    self.rows(decoded, place, (&k, Some(skipped)), strips, b.pinned(lane));
                let depth = design.operands.drain.map_or(GRAIN, |drain| drain.min(GRAIN));
                for along in (0..GRAIN).step_by(depth as usize) {
                    let round = Round {
                        along,
                        depth,
                        within: b.add(b.mul(b.sub(grain, first), GRAIN), along),
                        quad_lane: b.rem(lane, 4),
                        ends_stage: false,
                    };
                    let decoded = self.decode_all(&round, &mut rows);
                    if design.operands.drain.is_some() {
                        self.drained_round(&round, &decoded, slot, &mut drain);
                        drain.finish();
                    } else {
                        self.round(&round, &decoded, slot);
                        run(b, HopperOp::WgmmaWait(0), &[]);
                    }
                }
            });
            self.panels.release(1, b.bool(true));
        });
        self.strips.iter().for_each(|strips| strips.release(1, b.bool(true)));
    }

    /// By left operand and slab; none for a panel. Rows past the matrix repeat its last. The
    /// step starts at `k`, and `skipped` is given where only a part of it is decoded.
    fn rows(
        &self,
        decoded: &[Option<Decoded<'a>>],
        place: &Place,
        (k, skipped): (&Index, Option<Index>),
        slot: Option<Slot>,
        lane: Value,
    ) -> Vec<Vec<Rows<'a>>> {
        let (launch, b, problem) = (self.launch, &self.launch.b, &self.design.problem);
        let of_slab = |decoded: &Decoded<'a>, slot: Slot, slab: u32| {
            let warp = b.rem(b.special(Special::SubgroupIndex), 4);
            let own = b.add(b.mul(b.add(self.first_slab(), slab), SLAB / BAND), warp);
            let band = b.add(place.inner_row.div_rem(b, BAND).0.value(b), own);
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
            let at = Position { corner: [&place.inner_row, k], slot, origins: &decoded.origins };
            let decoder = |row| decoded.strips.decoder(launch, &decoded.matrix, &at, row);
            let distinct = &rows[..if decoded.strips.shares_lines() { 1 } else { 2 }];
            let decoders = distinct.iter().map(decoder).collect();
            let points = rows.map(|row| place.batch.with(problem.rows[0], row));
            let dealt =
                dealt_group(self.design, &decoded.strips.source).filter(|_| skipped.is_none());
            let first = k.clone() + skipped.clone().unwrap_or_default();
            Rows::new(b, self.design, points, decoders, first, lane, dealt)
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
    fn decode_all(&self, round: &Round, rows: &mut [Vec<Rows>]) -> Vec<Vec<Fragment>> {
        let (b, drain) = (&self.launch.b, self.design.operands.drain);
        // A short step may take several rounds over a group, whose sum is to count once.
        let starts_group = b.eq(b.rem(round.within, drain.unwrap_or(1)), 0);
        let decode = |rows: &mut Rows| rows.decode(round.along, round.depth, starts_group);
        rows.iter_mut().map(|slabs| slabs.iter_mut().map(decode).collect()).collect()
    }

    /// Starts a round's products into the true sums.
    fn round(&self, round: &Round, decoded: &[Vec<Fragment>], slot: Slot) {
        let b = &self.launch.b;
        run(b, HopperOp::WgmmaFence, &[]);
        for slice in 0..self.slices(round) {
            self.start_slice(round.within, decoded, slot, slice);
        }
        run(b, HopperOp::WgmmaCommit, &[]);
    }

    /// Starts the products of one slice of the round that is `within` elements into the stage.
    pub fn start_slice(&self, within: Value, decoded: &[Vec<Fragment>], slot: Slot, slice: usize) {
        for (&dot, slabs) in self.design.operands.dots.iter().zip(&self.sums) {
            for (slab, sums) in slabs.iter().enumerate() {
                let site = Site { dot, slab, slice, first_column: 0 };
                self.start(within, slot, site, decoded[dot[0]].get(slab), sums);
            }
        }
    }

    /// Multiplies a slab at a time, and adds what comes of it to the true sums, scaled.
    fn drained_round<'s>(
        &'s self,
        round: &Round,
        decoded: &[Vec<Fragment>],
        slot: Slot,
        drain: &mut Drain<'s>,
    ) {
        let (b, design) = (&self.launch.b, self.design);
        drain.round(&self.sums, &self.partial, round.ends_stage, |site, partial| {
            let fragment = decoded[site.dot[0]].get(site.slab);
            for slice in 0..self.slices(round) {
                self.start(round.within, slot, Site { slice, ..site }, fragment, partial);
            }
            let own = b.add(slot.data, b.mul(round.quad_lane, 16));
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
    fn offsets_round<'s>(
        &'s self,
        rows: &mut [Vec<Rows>],
        (along, last): (u32, Option<Value>),
        slot: Slot,
        drain: &mut Drain<'s>,
    ) {
        let (b, design) = (&self.launch.b, self.design);
        if design.operands.offsets_depth.is_none() {
            return;
        }
        let of_left = |slabs: &mut Vec<Rows>| {
            slabs.iter_mut().map(|rows| rows.offsets(along, last)).collect()
        };
        let offsets: Vec<Vec<Fragment>> = rows.iter_mut().map(of_left).collect();
        drain.round(&self.sums, &self.offset_partial, false, |site, partial| {
            let fragment = &offsets[site.dot[0]][site.slab];
            for (left, right) in [(1, 0), (0, 1), (0, 0)] {
                let start =
                    design.factors[site.dot[1]][1 + right].1 + site.first_column * SLICE_BYTES;
                let rest = [b.add(slot.sixteenths, start / 16), b.bool(left == 0)];
                let (a, b_shared) = (Elem::TF32, Factors::LAYOUT);
                let product = Wgmma { a, b: a, a_shared: None, b_shared, sums: partial.to_vec() };
                run(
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
        slot: Slot,
        site: Site,
        fragment: Option<&Fragment>,
        sums: &[Var],
    ) {
        let (b, design) = (&self.launch.b, self.design);
        let Site { dot: [left, right], slab, slice, first_column } = site;
        let skipped = b.mul(within, design.operands.elem_bytes());
        let along = b.add(skipped, slice as u32 * SLICE_BYTES);
        let operand = |panel: &Panel, start: Value, offset: u32| {
            b.add(start, b.div(b.add(panel.offset_of(b, along), offset), 16))
        };
        let (mut args, a_shared) = match &design.lefts[left] {
            Left::Panel(panel, offset) => {
                let first =
                    b.add(slot.sixteenths, b.mul(self.first_slab(), panel.slab_bytes() / 16));
                let offset = offset + slab as u32 * panel.slab_bytes();
                (vec![operand(panel, first, offset)], Some(panel.layout()))
            }
            Left::Wide(..) | Left::Strips(_) => {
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
        run(b, HopperOp::Wgmma(Box::new(product)), &args);
    }
}
