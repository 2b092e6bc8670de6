//! The kernel: a block stages k-tiles of both operands in shared memory while its warps multiply
//! the one before, and then takes its accumulators through shared memory to the epilogue.

use crate::lower::Step;
use gemmc_ir::{Builder, Value, Var};

use super::plan::Plan;
use crate::arch::AtomKind;
use crate::decode::{Matrix, Tape};
use crate::index::Index;
use crate::lower::launch::Launch;
use crate::lower::problem::all_hold;
use crate::tile::epilogue::staged::finish_staged;
use crate::tile::mma::block::copy::{Stager, stage_loosely};
use crate::tile::mma::block::multiply::{BlockMma, Loaded};
use crate::tile::mma::block::shared_tile::SharedTile;
use crate::tile::pipeline::{Lockstep, LockstepStage};
use crate::tile::prefetch::Prefetch;
use crate::tile::scheduler::split_k::SplitK;
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::sync_block;

pub fn lower(plan: &Plan) -> Step {
    let launch = Launch::new(plan.problem, plan.tiling.threads());
    let (b, atom) = (&launch.b, &plan.tiling.method.atom);
    b.configure(|function| {
        function.blocks_per_sm = plan.blocks_per_sm().min(2);
        if atom.kind == AtomKind::Cooperative {
            function.subgroup_size = Some(atom.lanes);
        }
    });
    b.allocate_shared(plan.shared_bytes(), 128);
    launch.wait_for_previous();
    launch.release_next();
    let (work, part) = SplitK::own(plan.split.as_ref(), &plan.grid, &launch);
    let has_rows = if plan.grid.routing.is_some() { b.ne(work.count(0), 0) } else { b.bool(true) };
    b.when(has_rows, || {
        let mma = BlockMma::new(b, &plan.tiling, &plan.operands, &plan.shared_tiles);
        Mainloop::new(plan, &work, &mma, part).run();
        finish_staged(
            &work,
            &mma,
            plan.epilogue_tile,
            plan.split.as_ref().map(|split| (split, part)),
        );
    });
    launch.finish(plan.grid.tiles() * plan.parts())
}

/// A block's part of K.
struct Mainloop<'l> {
    b: &'l Builder,
    plan: &'l Plan<'l>,
    work: &'l WorkTile<'l>,
    mma: &'l BlockMma<'l>,
    /// The first k-tile, and the one after the last.
    steps: [Value; 2],
    /// The depth at which it ends.
    end: Value,
}

impl<'l> Mainloop<'l> {
    fn new(plan: &'l Plan, work: &'l WorkTile, mma: &'l BlockMma, part: Value) -> Mainloop<'l> {
        let (launch, b) = (work.launch, &work.launch.b);
        let (k, depth) = (launch.problem.k(), plan.tile[2]);
        let all = launch.word(k.ceil_div(depth));
        let steps = match &plan.split {
            Some(split) => (split.range(launch, part, &k.ceil_div(plan.granule)))
                .map(|granule| b.min(b.mul(granule, plan.granule / depth), all)),
            None => [b.word(0), all],
        };
        Mainloop { b, plan, work, mma, steps, end: b.min(b.mul(steps[1], depth), launch.word(k)) }
    }

    /// Shared memory is free again afterwards.
    fn run(&self) {
        let (b, plan) = (self.b, self.plan);
        b.when(b.lt(self.steps[0], self.steps[1]), || match (plan.stages, plan.is_general) {
            (0, _) => self.unstaged(),
            (_, false) => self.pipelined(),
            (_, true) => {
                let is_aligned = self.work.launch.holds(all_hold(&plan.patch_needs()));
                b.branch(is_aligned, || self.pipelined(), || self.loose());
            }
        });
    }

    /// Where each shared tile has a stage.
    fn bases(&self, stage: LockstepStage) -> Vec<Value> {
        let (b, mut start) = (self.b, 0);
        let base = |shared_tile: &SharedTile| {
            let number = if shared_tile.is_copied { stage.copied } else { stage.stored };
            let base = b.add(b.mul(number, shared_tile.layout.size()), start);
            start += shared_tile.layout.size() * self.plan.slots(shared_tile);
            base
        };
        self.plan.shared_tiles.iter().map(base).collect()
    }

    /// One for each shared tile.
    fn copies(&self) -> Vec<Stager<'l>> {
        let (work, plan) = (self.work, self.plan);
        let tables = plan.operands.all.iter().map(|operand| {
            let point = work.point(operand.side, &Index::default(), 1);
            let mut matrix = Matrix::bind(work.launch, &operand.source, &point);
            if plan.stages_codebooks {
                matrix.stage_codebooks();
            }
            matrix
        });
        let tables: Vec<Matrix> = tables.collect();
        if plan.stages_codebooks {
            sync_block(self.b);
        }
        let shared_tiles = plan.shared_tiles.iter();
        shared_tiles
            .map(|shared_tile| Stager::new(work, shared_tile, &tables[shared_tile.index], self.end))
            .collect()
    }

    /// `cp.async` runs `stages - 1` k-tiles ahead, loads into registers one, and loads from shared
    /// memory one MMA.
    fn pipelined(&self) {
        let (b, plan, mma) = (self.b, self.plan, self.mma);
        // What is known of the first k-tile must not fold loads that later ones make.
        let (copies, first) = (self.copies(), b.get(b.var(self.steps[0])));
        let which = |is_copied: bool| {
            copies
                .iter()
                .enumerate()
                .filter(move |(i, _)| plan.shared_tiles[*i].is_copied == is_copied)
        };
        let pipeline = Lockstep { stages: plan.stages, has_copies: which(true).count() > 0 };
        let copy = |step: Value, stage: LockstepStage, share: [u32; 2]| {
            let bases = self.bases(stage);
            which(true).for_each(|(i, copy)| copy.copy(step, bases[i], share));
            b.when(b.bool(share[0] + 1 == share[1]), || pipeline.commit(b));
        };
        let fetch = |step, tape: &Tape| which(false).for_each(|(_, copy)| copy.fetch(step, tape));
        let store = |step: Value, tape: Tape, bases: &[Value]| {
            which(false).for_each(|(i, copy)| copy.store(step, &tape, bases[i]));
        };
        let depth = |stride: u32| Index::constant(stride * plan.tiling.method.stride());
        let strides = plan.tile[2] / plan.tiling.method.stride();

        for ahead in 0..plan.stages - 1 {
            copy(b.add(first, ahead), Lockstep::stage(b, ahead), [0, 1]);
        }
        let bases = self.bases(Lockstep::stage(b, 0));
        store(first, Tape::replaying(Tape::record(|tape| fetch(first, tape))), &bases);
        // Loads cross the loop's back edge, or a vendor's compiler would move them next to their use.
        let mut in_flight = Prefetch::default();
        in_flight.load(b, |tape| fetch(b.add(first, 1), tape));
        pipeline.advance(b);
        let loaded = if mma.loads_apart() { mma.load(&bases, &depth(0)) } else { Vec::new() };
        let carried: Vec<Vec<Var>> =
            loaded.iter().map(|words| words.iter().map(|&word| b.var(word)).collect()).collect();

        pipeline.for_each(b, [first, self.steps[1]], |step, [now, next, free]| {
            let (following, bases, next_bases) =
                (b.add(step, 1), self.bases(now), self.bases(next));
            // Copies are spread among the MMAs, where later stages leave them the time.
            let shares = if plan.stages > 2 { strides.max(2) - 1 } else { 1 };
            let copy_share = |share: u32| {
                if share < shares {
                    copy(b.add(step, plan.stages - 1), free, [share, shares]);
                }
            };
            let mut advance = || {
                b.when(b.bool(plan.stages == 1), || sync_block(b));
                store(following, in_flight.take(b).tape(), &next_bases);
                in_flight.load(b, |tape| fetch(b.add(following, 1), tape));
                pipeline.advance(b);
            };
            if !mma.loads_apart() {
                for stride in 0..strides {
                    copy_share(stride);
                    mma.step(&bases, &depth(stride));
                }
                return advance();
            }
            let get = |vars: &Vec<Var>| vars.iter().map(|&var| b.get(var)).collect();
            let mut loaded: Loaded = carried.iter().map(get).collect();
            for stride in 1..strides {
                let ahead = mma.load(&bases, &depth(stride));
                copy_share(stride - 1);
                mma.multiply(&std::mem::replace(&mut loaded, ahead));
            }
            copy_share(strides - 1);
            advance();
            let ahead = mma.load(&next_bases, &depth(0));
            mma.multiply(&loaded);
            for (&var, &word) in carried.iter().flatten().zip(ahead.iter().flatten()) {
                b.set(var, word);
            }
        });
    }

    /// The same sums in the same order, from operands of any alignment.
    fn loose(&self) {
        let (b, plan, stride) = (self.b, self.plan, self.plan.tiling.method.stride());
        let bases = self.bases(Lockstep::stage(b, 0));
        b.for_range(self.steps[0], self.steps[1], 1, |step| {
            for (shared_tile, &base) in plan.shared_tiles.iter().zip(&bases) {
                stage_loosely(
                    self.work,
                    shared_tile,
                    &plan.operands.all[shared_tile.index],
                    [step, self.end, base],
                );
            }
            sync_block(b);
            let strides = plan.tile[2] / stride;
            b.for_range(0, strides, 1, |at| {
                self.mma.step(&bases, &(Index::below(at, strides) * stride))
            });
            sync_block(b);
        });
    }

    /// Each thread reads what it multiplies from the operands themselves.
    fn unstaged(&self) {
        let (b, work, plan) = (self.b, self.work, self.plan);
        let rows = plan.operands.all.iter().map(|operand| {
            let places = self.mma.places(operand.side, 0..plan.tiling.repeats[operand.side]);
            let points = places.into_iter().map(|[row, _]| work.point(operand.side, &row, 1));
            points.map(|point| (operand.bind(work.launch, &point), point)).collect()
        });
        let rows: Vec<Vec<_>> = rows.collect();
        b.for_range(b.mul(self.steps[0], plan.tile[2]), self.end, 1, |k| {
            let loaded = rows.iter().map(|rows| {
                let words = rows.iter().flat_map(|(bound, row)| {
                    let point = row.with(plan.problem.kernel.summed, Index::of(k));
                    bound.reader(&Tape::default()).words(&[point])
                });
                words.collect()
            });
            self.mma.multiply(&loaded.collect());
        });
    }
}
