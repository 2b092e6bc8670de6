//! The program: warpgroups that multiply, then one whose subgroups keep them supplied.

use super::broadcast::Broadcast;
use super::cost::Times;
use super::deferred::Deferred;
use super::design::{Design, GROUP};
use super::handover::Handover;
use super::output::Tile;
use super::product::Product;
use super::ring::{in_first_lane, run};
use super::strip::{COPIERS, Position, Strips};
use super::supply::Supply;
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
            let supply = |early| Supply { launch: self.launch, design, work: self.work, early };
            let panels = |early| in_first_lane(b, || supply(early).run());
            let others = || match design.early_side().is_some() {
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
            let result = design.output.staging().map(|staging| &staging.view);
            for view in design.panels().map(|(panel, ..)| &panel.view).chain(result) {
                run(b, HopperOp::PrefetchMap { map: view.bind(launch) }, &[]);
            }
            design.panel_ring.initialise(b, 1 + u32::from(design.early_side().is_some()), warps);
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
        let deferred = design.output.staging().map(|staging| Deferred::new(launch, staging));
        let deferred = deferred.as_ref();
        launch.wait_for_previous();
        let group = b.div(b.special(Special::SubgroupIndex), 4);
        let turn = b.var(b.word(0));
        self.work.for_each(launch, |segment| {
            if !design.shape.alternating {
                return self.finish_segment(&product, deferred, segment, || ());
            }
            let meet = |op, group| run(b, op, &[b.add(group, 1), b.word(2 * GROUP)]);
            let now = b.get(turn);
            b.set(turn, b.add(now, 1));
            let take_turn = || {
                b.when(b.ne(now, 0), || meet(HopperOp::NamedBarrier, group));
                self.finish_segment(&product, deferred, segment, || {
                    b.when(segment.has_next, || meet(HopperOp::NamedArrive, b.xor(group, 1)))
                });
            };
            let skip = || product.panels.skip(b.sub(segment.end, segment.first));
            b.branch(b.eq(b.rem(now, 2), group), take_turn, skip);
        });
        design.output.finish(b);
        self.work.keep_place(launch);
    }

    fn finish_segment(
        &self,
        product: &Product,
        deferred: Option<&Deferred>,
        segment: &Segment,
        started: impl FnOnce(),
    ) {
        let (launch, b) = (self.launch, &self.launch.b);
        let place = self.work.place(launch, segment);
        self.design.output.prefetch(launch, &place, self.design.inputs.as_ref());
        let hold = |input: &'a Broadcast| input.load(launch, &place, product.first_slab());
        let held: Vec<_> = self.design.broadcasts.iter().map(hold).collect();
        product.multiply(
            segment,
            &place,
            |step| deferred.iter().for_each(|it| it.after_step(step)),
            started,
        );
        deferred.iter().for_each(|deferred| deferred.plan(self.work, segment));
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
            held: &held,
            deferred,
        };
        let write = || output.write(launch, &tile, &product.sums);
        b.branch(finished, write, || deferred.iter().for_each(|deferred| deferred.clear()));
        inputs.iter().for_each(|inputs| inputs.release(b, &product.panels));
    }
}
