//! A producer's loop, which one thread runs: it keeps the ring of panels filled.

use super::design::{Design, Side};
use super::ring::{Cursor, Slot, run};
use super::work::{Place, Work};
use crate::lower::launch::Launch;
use crate::lower::prepass::CACHED_BYTES;
use gemmc_bundle::Formula;
use gemmc_ir::{HopperOp, Value, Var};

/// Large stages that are asked for before the first has arrived. More would hold that one up.
const OPENING_STAGES: u32 = 2;
const LARGE_STAGE_BYTES: u32 = 48 << 10;
/// How many stages before its copy a panel is brought into L2.
const PREFETCH_STAGES: u32 = 8;

pub struct Supply<'a> {
    pub launch: &'a Launch<'a>,
    pub design: &'a Design<'a>,
    pub work: &'a Work,
    /// It loads the panels of [`Design::early_side`], or else all the rest.
    pub early: bool,
}

impl Supply<'_> {
    pub fn run(&self) {
        let (launch, b, design) = (self.launch, &self.launch.b, self.design);
        let (cursor, per_step) = (design.panel_ring.cursor(b), design.depth / design.panel_depth);
        let stages = launch.word(design.problem.k().ceil_div(design.panel_depth));
        let is_opening = self.opens_slowly().then(|| b.var(b.bool(true)));
        if design.shape.routed {
            launch.wait_for_previous();
        }
        self.work.for_each(launch, |segment| {
            let place = self.work.place(launch, segment);
            let first = b.mul(segment.first, per_step);
            let end = b.min(b.mul(segment.end, per_step), stages);
            let prefetches = self.first_prefetches(&place, first);
            // By now the first tile's place is worked out, which a launch that overlaps gains by.
            if !self.early {
                launch.wait_for_previous();
            }
            b.for_range(first, end, 1, |stage| {
                if let Some(is_opening) = is_opening {
                    let pauses = b.eq(stage, b.add(first, OPENING_STAGES));
                    b.when(b.and(b.get(is_opening), pauses), || cursor.wait_for_first());
                }
                self.load(&cursor, &place, stage);
                self.prefetch(&prefetches, &place, stage, end);
            });
            is_opening.into_iter().for_each(|it| b.set(it, b.bool(false)));
            match &design.inputs {
                Some(inputs) if self.early => inputs.pass(b, &cursor),
                Some(inputs) => inputs.load(launch, &cursor, &place),
                None => {}
            }
        });
        // Other blocks arrive at this one's barriers, so it stays until they have.
        if design.shape.cluster > 1 {
            cursor.drain();
        }
    }

    fn opens_slowly(&self) -> bool {
        let Design { shape, strip_ring, panel_ring, .. } = self.design;
        let is_large = panel_ring.stage_bytes >= LARGE_STAGE_BYTES;
        is_large && strip_ring.is_none() && !shape.is_narrow() && !shape.routed
    }

    fn has(&self, side: Side) -> bool {
        (self.design.early_side() == Some(side)) == self.early
    }

    /// Whether a side is to leave L2 first: weights that nothing reads again, beside activations
    /// that can stay.
    fn passes_through(&self, side: Side) -> Formula {
        let design = self.design;
        if design.shape.is_narrow() {
            return u32::from(side == Side::Left).into();
        }
        if !self.early || design.waits_on_latency() {
            return Formula::Const(0);
        }
        let activations = &design.problem.dots[0][1 - side as usize];
        self.work.reads_at_once(side) & activations.bytes().at_most(CACHED_BYTES)
    }

    fn load(&self, cursor: &Cursor, place: &Place, stage: Value) {
        let (launch, b, design) = (self.launch, &self.launch.b, self.design);
        let early = design.panels().filter(|&(.., side)| design.early_side() == Some(side));
        let early_bytes: u32 = early.map(|(panel, ..)| panel.bytes()).sum();
        let bytes = if self.early { early_bytes } else { design.panel_bytes - early_bytes };
        let (slot, k) = (cursor.take_empty(), b.mul(stage, design.panel_depth));
        run(b, HopperOp::BarrierArriveExpect, &[slot.full, b.word(bytes)]);
        for (panel, offset, side) in design.panels().filter(|&(.., side)| self.has(side)) {
            let slot = Slot { data: b.add(slot.data, offset), ..slot };
            let corner = [place.first(side).value(b), k];
            let load = |streamed| panel.load(launch, slot, corner, &place.batch, streamed);
            b.branch(launch.holds(self.passes_through(side)), || load(true), || load(false));
        }
        for (factors, offset) in design.factors.iter().flatten().filter(|_| !self.early) {
            let slot = Slot { data: b.add(slot.data, *offset), ..slot };
            factors.load(launch, slot, [place.column.value(b), k], &place.batch);
        }
    }

    /// For each side that is prefetched, the next stage that falls to this block. The tiles that
    /// read the same panels take turns.
    fn first_prefetches(&self, place: &Place, first: Value) -> Vec<(Side, Var)> {
        let b = &self.launch.b;
        let sides = [Side::Left, Side::Right].into_iter();
        let sides = sides.filter(|&side| self.has(side) && self.design.waits_on_latency());
        let next = |side| b.add(b.add(first, PREFETCH_STAGES), place.among_readers(side));
        sides.map(|side| (side, b.var(next(side)))).collect()
    }

    fn prefetch(&self, prefetches: &[(Side, Var)], place: &Place, stage: Value, end: Value) {
        let (launch, b, design) = (self.launch, &self.launch.b, self.design);
        for &(side, next) in prefetches {
            let ahead = b.add(stage, PREFETCH_STAGES);
            b.when(b.and(b.eq(ahead, b.get(next)), b.lt(ahead, end)), || {
                let corner = [place.first(side).value(b), b.mul(ahead, design.panel_depth)];
                for (panel, ..) in design.panels().filter(|&(.., own)| own == side) {
                    panel.prefetch(launch, corner, &place.batch);
                }
                b.set(next, b.add(ahead, launch.word(self.work.readers(side))));
            });
        }
    }
}
