//! The program: warpgroups that multiply, then one whose subgroups keep them supplied.

use super::cost::Times;
use super::design::{Design, GROUP};
use super::handover::Handover;
use super::output::Tile;
use super::product::Product;
use super::ring::{Slot, in_first_lane, run};
use super::strip::{COPIERS, Position, Strips};
use super::work::{Segment, Sharing, Work};
use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::source::Source;
use gemmc_bundle::{Formula, Geometry, NO_RULE, Variant};
use gemmc_ir::{HopperOp, Op, Special};

struct Roles<'a> {
    launch: &'a Launch<'a>,
    design: &'a Design<'a>,
    work: &'a Work,
    handover: Option<&'a Handover<'a>>,
}

pub fn lower(design: &Design) -> Variant {
    let (problem, shape) = (&design.problem, &design.shape);
    let sharing = match shape.pieces {
        _ if shape.alternating || shape.routed => Sharing::Never,
        Some(1) => Sharing::Never,
        Some(pieces) => Sharing::Pieces(pieces),
        None => Sharing::Weighed,
    };
    let tile = [shape.rows(), shape.columns, design.depth];
    let times = Times::of(design);
    let work = Work::new(design, sharing, times);
    let mut scratch = design.operands.scratch.clone();
    let shares = !matches!(sharing, Sharing::Never);
    let handover = shares.then(|| Handover::new(design, &work, &mut scratch));
    let launch = Launch::new(problem, shape.threads());
    launch.b.configure(|function| {
        function.cluster = shape.cluster;
        function.resident_blocks = shape.resident;
        function.shared_bytes = design.shared_bytes;
    });
    Roles { launch: &launch, design, work: &work, handover: handover.as_ref() }.run();

    let mut needs = [design.needs(), design.output.needs(&launch), vec![work.need()]].concat();
    needs.extend(handover.iter().map(Handover::need));
    let stated = if shape.swapped { problem.transposed() } else { problem.clone() };
    let tile = if shape.swapped { [tile[1], tile[0], tile[2]] } else { tile };
    Variant {
        name: String::new(),
        rule: NO_RULE,
        when: Formula::TRUE,
        needs,
        features: Vec::new(),
        cost: times.total(design, &work),
        workspace: scratch.bytes(),
        steps: scratch.steps(launch.finish(work.blocks())),
        geometry: Geometry {
            split_k: shape.pieces.unwrap_or(1),
            stages: design.panel_ring.stages,
            unit: "matrix".into(),
            ..stated.geometry("specialised", tile, 4 * shape.groups)
        },
        numerics: design.operands.numerics(),
    }
}

impl<'a> Roles<'a> {
    fn run(&self) {
        let (b, design) = (&self.launch.b, self.design);
        self.launch.release_next();
        let matrices = self.prepare();
        let (warp, consumers) = (b.special(Special::SubgroupIndex), 4 * design.shape.groups);
        let trade = |role: usize| {
            if let Some(registers) = design.registers {
                let (count, increase) = (registers[role] as u16, role == 1);
                run(b, HopperOp::SetRegisters { count, increase }, &[]);
            }
        };
        let consume = || {
            trade(1);
            self.consume(&matrices);
        };
        b.branch(b.lt(warp, consumers), consume, || {
            trade(0);
            let panels = |early| in_first_lane(b, || self.load_panels(early));
            let others = || match design.fetches_lefts_early() {
                true => b.when(b.eq(warp, consumers + 1), || panels(true)),
                false => self.load_strips(),
            };
            b.branch(b.eq(warp, consumers), || panels(false), others);
        });
    }

    /// Sets up the barriers and codebooks. Gives each left operand, not yet bound to a batch.
    fn prepare(&self) -> Vec<Matrix<'a>> {
        let (launch, b, design) = (self.launch, &self.launch.b, self.design);
        let warps = 4 * design.shape.partners();
        b.when(b.eq(b.special(Special::ThreadIndex), 0), || {
            for (panel, ..) in design.panels() {
                run(b, HopperOp::PrefetchMap { map: panel.view.bind(launch) }, &[]);
            }
            design.panel_ring.initialise(b, 1 + u32::from(design.fetches_lefts_early()), warps);
            if let Some(ring) = design.strip_ring {
                ring.initialise(b, design.strip_arrivals(), warps);
            }
            run(b, HopperOp::FenceBarrierInit, &[]);
        });
        let stage = |source: &Source| {
            let unrouted = Source { ids: None, ..source.clone() };
            let mut matrix = Matrix::bind(launch, &unrouted, &Point::default());
            matrix.stage_codebooks();
            matrix
        };
        let matrices = design.operands.lefts.iter().map(stage).collect();
        if design.shape.cluster > 1 {
            run(b, HopperOp::ClusterArrive, &[]);
            run(b, HopperOp::ClusterWait, &[]);
        } else {
            b.effect(Op::Barrier { global: false }, &[]);
        }
        matrices
    }

    /// Loads the panels that are fetched `early`, or all the rest.
    fn load_panels(&self, early: bool) {
        let (launch, b, design) = (self.launch, &self.launch.b, self.design);
        let (cursor, per_step) = (design.panel_ring.cursor(b), design.depth / design.panel_depth);
        let stages = launch.word(design.problem.k().ceil_div(design.panel_depth));
        let is_early = |is_left: bool| is_left && design.fetches_lefts_early();
        let own = || design.panels().filter(|&(.., is_left)| is_early(is_left) == early);
        let early_panels = design.panels().filter(|&(.., is_left)| is_early(is_left));
        let early_bytes: u32 = early_panels.map(|(panel, ..)| panel.bytes()).sum();
        let bytes = b.word(if early { early_bytes } else { design.panel_bytes - early_bytes });
        if design.shape.routed {
            launch.wait_for_previous();
        }
        self.work.for_each(launch, |segment| {
            let place = self.work.place(launch, segment);
            let end = b.min(b.mul(segment.end, per_step), stages);
            // By now the first tile's place is worked out, which a launch that overlaps gains by.
            if !early {
                launch.wait_for_previous();
            }
            b.for_range(b.mul(segment.first, per_step), end, 1, |stage| {
                let slot = cursor.take_empty();
                run(b, HopperOp::BarrierArriveExpect, &[slot.full, bytes]);
                for (panel, offset, is_left) in own() {
                    let first = if is_left { &place.row } else { &place.column };
                    let corner = [first.value(b), b.mul(stage, design.panel_depth)];
                    let slot = Slot { data: b.add(slot.data, offset), ..slot };
                    let streamed = is_left && design.shape.is_narrow();
                    panel.load(launch, slot, corner, &place.batch, streamed);
                }
                for (factors, offset) in design.factors.iter().flatten().filter(|_| !early) {
                    let corner = [place.column.value(b), b.mul(stage, design.panel_depth)];
                    let slot = Slot { data: b.add(slot.data, *offset), ..slot };
                    factors.load(launch, slot, corner, &place.batch);
                }
            });
            match &design.inputs {
                Some(inputs) if early => inputs.pass(b, &cursor),
                Some(inputs) => inputs.load(launch, &cursor, &place),
                None => {}
            }
        });
        // Other blocks arrive at this one's barriers, so it stays until they have.
        if design.shape.cluster > 1 {
            cursor.drain();
        }
    }

    fn load_strips(&self) {
        let (launch, b, design) = (self.launch, &self.launch.b, self.design);
        let Some(ring) = design.strip_ring else { return };
        let cursor = ring.cursor(b);
        let copier = b.sub(b.special(Special::ThreadIndex), design.shape.threads() - COPIERS);
        if !design.operands.lefts_are_ready() {
            launch.wait_for_previous();
        }
        let copies_chunks = design.strips().any(Strips::copies_chunks);
        self.work.for_each(launch, |segment| {
            let place = self.work.place(launch, segment);
            let origins = |strips: &Strips| {
                strips.origins(
                    launch,
                    &Matrix::bind(launch, &strips.source, &place.batch),
                    &place.batch,
                )
            };
            let origins: Vec<_> = design.strips().map(origins).collect();
            b.for_range(segment.first, segment.end, 1, |step| {
                let (slot, k) = (cursor.take_empty(), Index::of(step) * design.depth);
                // A subgroup's idle lanes would otherwise fall a whole turn of the ring behind.
                b.effect(Op::SubgroupBarrier, &[]);
                for (strips, origins) in design.strips().zip(&origins) {
                    let at = Position { corner: [&place.inner_row, &k], slot, origins };
                    strips.load(launch, &at, copier, design.shape.is_narrow());
                }
                if copies_chunks {
                    run(b, HopperOp::AsyncCopyArrive, &[slot.full]);
                }
            });
        });
        if copies_chunks {
            cursor.drain();
        }
    }

    fn consume(&self, matrices: &[Matrix]) {
        let (launch, b, design) = (self.launch, &self.launch.b, self.design);
        let product = Product::new(launch, design, matrices);
        launch.wait_for_previous();
        let group = b.div(b.special(Special::SubgroupIndex), 4);
        let turn = b.var(b.word(0));
        self.work.for_each(launch, |segment| {
            if !design.shape.alternating {
                return self.finish_segment(&product, segment, || ());
            }
            let meet = |op, group| run(b, op, &[b.add(group, 1), b.word(2 * GROUP)]);
            let now = b.get(turn);
            b.set(turn, b.add(now, 1));
            let take_turn = || {
                b.when(b.ne(now, 0), || meet(HopperOp::NamedBarrier, group));
                self.finish_segment(&product, segment, || {
                    b.when(segment.has_next, || meet(HopperOp::NamedArrive, b.xor(group, 1)))
                });
            };
            let skip = || product.panels.skip(b.sub(segment.end, segment.first));
            b.branch(b.eq(b.rem(now, 2), group), take_turn, skip);
        });
        design.output.finish(b);
        self.work.keep_place(launch);
    }

    fn finish_segment(&self, product: &Product, segment: &Segment, started: impl FnOnce()) {
        let (launch, b) = (self.launch, &self.launch.b);
        let place = self.work.place(launch, segment);
        self.design.output.prefetch(launch, &place, self.design.inputs.as_ref());
        product.multiply(segment, &place, started);
        // They arrive before any piece is handed over, since one may be the result's own buffer.
        let inputs = self.design.inputs.as_ref().map(|inputs| inputs.arrive(&product.panels));
        let sums = product.sums.concat().concat();
        let finished = self.handover.map_or(b.bool(true), |h| h.join(launch, segment, &sums));
        let (output, routing) = (&self.design.output, self.design.operands.routing.as_ref());
        let tile = Tile {
            place: &place,
            routing,
            first_slab: product.first_slab(),
            inputs: inputs.as_ref(),
        };
        b.when(finished, || output.write(launch, &tile, &product.sums));
        inputs.iter().for_each(|inputs| inputs.release(b, &product.panels));
    }
}
