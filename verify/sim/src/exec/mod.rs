//! Runs a launch: clusters in a shuffled order, and the subgroups of each in shuffled turns.

mod access;
mod arguments;
mod barrier;
mod collective;
mod copy;
mod fragment;
mod mbarrier;
mod spaces;
mod subgroup;
mod wgmma;

use crate::fault::{Outcome, Trap};
use crate::matrix::{Multiplier, Packed};
use crate::order::{Clock, EventId, Identity, Knowledge};
use crate::program::{Call, Step};
use crate::registers::first_lane;
use crate::{Fault, FaultKind, Launch, Memory, Place, Program};
use barrier::Gate;
use gemmc_ir::{HopperOp, Op};
use mbarrier::Mbarrier;
use rustc_hash::FxHashMap;
use spaces::{GlobalSpace, SharedSpace};
use subgroup::Subgroup;

/// What a subgroup does after an instruction.
#[derive(PartialEq, Eq)]
enum Flow {
    Next,
    /// It goes on after the others have had a turn.
    Yield,
    /// It runs the instruction again after the others have had a turn.
    Blocked,
}

/// What the subgroups of a block have in common, besides their shared array.
#[derive(Default)]
struct Block {
    /// The block's barrier, then the named ones.
    gates: [Gate; 16],
    mbarriers: FxHashMap<u32, Mbarrier>,
    /// By subgroup and `mbarrier`, the latest event that must reach this block before it ends.
    incoming: FxHashMap<(u32, u32), EventId>,
    running: usize,
    /// What its finished subgroups knew.
    last_knowledge: Knowledge,
    /// Registers that `SetRegisters` has given up.
    spare_registers: u32,
}

struct Machine<'a> {
    program: &'a Program,
    launch: &'a Launch,
    lanes: usize,
    global: GlobalSpace<'a>,
    shared: SharedSpace,
    /// By rank in the cluster.
    blocks: Vec<Block>,
    cluster_gate: Gate,
    /// Subgroups and `mbarrier`s of the cluster.
    agents: u32,
    /// Whether anything has happened in this round of turns.
    progressed: bool,
    operands: [Packed; 2],
    multiplier: Multiplier,
}

pub fn run(program: &Program, memory: &mut Memory, launch: &Launch) -> Result<(), Fault> {
    let windows = arguments::windows(program, memory, launch)?;
    let (blocks, lanes) = arguments::geometry(program, launch)?;
    let starts = (0..program.threads).step_by(lanes as usize);
    let places = (0..program.cluster).flat_map(|rank| starts.clone().map(move |at| (rank, at)));
    let mut subgroups: Vec<Subgroup> =
        places.map(|(rank, start)| Subgroup::new(program, launch, lanes, rank, start)).collect();
    let mut machine = Machine {
        program,
        launch,
        lanes: lanes as usize,
        global: GlobalSpace::new(program, memory, launch, windows),
        shared: SharedSpace::new(program),
        blocks: Vec::new(),
        cluster_gate: Gate::default(),
        agents: 0,
        progressed: false,
        operands: Default::default(),
        multiplier: Multiplier::new(launch.rounding),
    };
    let mut random = fastrand::Rng::with_seed(launch.seed);
    for cluster in shuffled(blocks / program.cluster, &mut random) {
        machine.start(cluster, &mut subgroups);
        machine.finish(&mut subgroups, &mut random)?;
    }
    Ok(())
}

/// Each number below `count` once, without listing them.
fn shuffled(count: u32, random: &mut fastrand::Rng) -> impl Iterator<Item = u32> + use<> {
    let span = u64::from(count).next_power_of_two();
    let (start, odd_step) = (random.u64(..span), random.u64(..span) | 1);
    let all = (0..span).map(move |index| (start + index * odd_step) % span);
    all.filter(move |&number| number < count.into()).map(|number| number as u32)
}

impl Machine<'_> {
    fn start(&mut self, cluster: u32, subgroups: &mut [Subgroup]) {
        let size = self.program.cluster;
        let running = subgroups.len() / size as usize;
        self.blocks = (0..size).map(|_| Block { running, ..Block::default() }).collect();
        self.shared.reset(self.program);
        self.cluster_gate = Gate::default();
        self.agents = subgroups.len() as u32;
        for (agent, subgroup) in (0..).zip(subgroups) {
            let block = cluster * size + subgroup.rank as u32;
            subgroup.start(self.program, Identity { cluster, agent, block, ..subgroup.agent.who });
        }
    }

    fn finish(
        &mut self,
        subgroups: &mut [Subgroup],
        random: &mut fastrand::Rng,
    ) -> Result<(), Fault> {
        let mut running: Vec<usize> = (0..subgroups.len()).collect();
        while !running.is_empty() {
            random.shuffle(&mut running);
            self.progressed = false;
            for &index in &running {
                let subgroup = &mut subgroups[index];
                self.resume(subgroup).map_err(|trap| self.fault(subgroup, *trap))?;
            }
            running.retain(|&index| subgroups[index].step < self.program.steps.len());
            if !self.progressed {
                running.sort_unstable();
                return Err(self.deadlock(running.iter().map(|&index| &subgroups[index]).collect()));
            }
        }
        let warpgroups = subgroups.chunks(4).filter(|_| self.program.threads.is_multiple_of(128));
        for warpgroup in warpgroups {
            wgmma::check_agreement(warpgroup).map_err(|trap| self.fault(&warpgroup[0], *trap))?;
        }
        Ok(())
    }

    /// Runs a subgroup until it ends or must wait.
    fn resume(&mut self, subgroup: &mut Subgroup) -> Outcome {
        let steps = &self.program.steps[..];
        while let Some(step) = steps.get(subgroup.step) {
            let flow = match step {
                Step::Compute(operation, regs) => {
                    subgroup.regs.compute(operation, regs);
                    Flow::Next
                }
                Step::Call(call) => self.call(subgroup, call)?,
                Step::Touch { guard, .. } => {
                    subgroup.warpgroup.touch(*guard, &self.shared.history, subgroup.mask)?;
                    Flow::Next
                }
                _ => subgroup.steer(step, self.launch.iteration_limit).map(|()| Flow::Next)?,
            };
            if flow == Flow::Blocked {
                return Ok(());
            }
            subgroup.step += 1;
            self.progressed = true;
            if flow == Flow::Yield && subgroup.step < steps.len() {
                return Ok(());
            }
        }
        self.progressed = true;
        self.retire(subgroup)
    }

    fn retire(&mut self, subgroup: &Subgroup) -> Outcome {
        let history = &self.shared.history;
        let kinds = [
            (&subgroup.copies, "an AsyncCopy"),
            (&subgroup.bulk_stores, "a TensorStore"),
            (&subgroup.warpgroup.products, "a Wgmma"),
        ];
        for (groups, what) in kinds {
            let lanes = groups.abandoned(history);
            if lanes != 0 {
                trap!(Unawaited, first_lane(lanes), "the thread ends while {what} is pending");
            }
        }
        let block = &mut self.blocks[subgroup.rank];
        block.running -= 1;
        block.last_knowledge.join(&subgroup.agent.knowledge);
        let mut incoming = block.incoming.values().map(|&id| history.event(id));
        if block.running == 0
            && let Some(event) =
                incoming.find(|event| !block.last_knowledge.covers(event, Clock::Shared))
        {
            let Identity { block, first_thread, .. } = event.who;
            let sender = format!("the subgroup at thread {first_thread} of block {block}");
            trap!(Unawaited, 0, "the block ends before a copy or arrival from {sender} must have");
        }
        Ok(())
    }

    #[inline(never)]
    fn call(&mut self, subgroup: &mut Subgroup, call: &Call) -> Outcome<Flow> {
        match call.inst.op {
            Op::Load(access) => self.load(subgroup, call, access)?,
            Op::Store(access) => self.store(subgroup, call, access)?,
            Op::AtomicAdd(space) | Op::AcquiringAdd(space) => {
                self.atomic(subgroup, call, space)?;
                if matches!(call.inst.op, Op::AcquiringAdd(_)) {
                    subgroup.agent.acquire_apart();
                }
                return Ok(Flow::Yield);
            }
            Op::Barrier { global } => return self.block_barrier(subgroup, call, global),
            Op::SubgroupBarrier => {
                subgroup.require_all_lanes()?;
                match self.program.is_for_nvidia {
                    true => subgroup.agent.converge(&[Clock::Shared, Clock::Global]),
                    false => subgroup.agent.converge(&[Clock::Shared]),
                }
            }
            Op::DeviceFence => subgroup.agent.device_fence(subgroup.mask),
            Op::Shuffle(how) => subgroup.shuffle(call, how, self.lanes)?,
            Op::SubgroupSum => subgroup.sum(call, self.lanes)?,
            Op::Mma(mma) => self.mma(subgroup, call, mma)?,
            Op::LoadMatrix { transposed } => self.load_matrix(subgroup, call, transposed)?,
            Op::AsyncCopy { buffer, bytes } => {
                self.async_copy(subgroup, call, buffer, bytes.into())?
            }
            Op::AsyncCommit => subgroup.copies.commit(subgroup.mask),
            Op::AsyncWait(keep) => {
                subgroup.copies.wait(
                    &mut self.shared.history,
                    &mut subgroup.agent,
                    subgroup.mask,
                    keep,
                );
            }
            Op::WaitForPrevious => subgroup.wait_for_previous(),
            Op::Fragment(ref op) => self.fragment(subgroup, call, op)?,
            Op::Hopper(ref op) => return self.hopper(subgroup, call, op),
            Op::ReleaseNext => {}
            Op::Const(_) | Op::Param(_) | Op::Special(_) | Op::Alu(_) | Op::Get(_) | Op::Set(_) => {
                unreachable!("these are decoded to steps of their own")
            }
        }
        Ok(Flow::Next)
    }

    fn hopper(&mut self, subgroup: &mut Subgroup, call: &Call, op: &HopperOp) -> Outcome<Flow> {
        use HopperOp::*;
        let mask = subgroup.mask;
        match *op {
            BarrierInit => self.barrier_init(subgroup, call)?,
            FenceBarrierInit => self.fence_barriers(subgroup),
            BarrierArrive | BarrierArriveExpect | BarrierArriveRemote | AsyncCopyArrive => {
                self.barrier_arrive(subgroup, call, op)?;
            }
            BarrierWait => return self.barrier_wait(subgroup, call),
            NamedBarrier | NamedArrive => return self.named_barrier(subgroup, call, op),
            ClusterArrive => self.cluster_arrive(subgroup)?,
            ClusterWait => return subgroup.cluster_wait(),
            BulkCopy { buffer, .. } => self.bulk_copy(subgroup, call, buffer)?,
            TensorLoad { map, multicast, .. } => {
                self.tensor_load(subgroup, call, map, multicast)?
            }
            TensorStore { map } => self.tensor_store(subgroup, call, map)?,
            BulkCommit => subgroup.bulk_stores.commit(mask),
            BulkWait(keep) => {
                subgroup.bulk_stores.wait(
                    &mut self.shared.history,
                    &mut subgroup.agent,
                    mask,
                    keep,
                );
            }
            FenceProxy => {
                self.fence_barriers(subgroup);
                subgroup.agent.proxy_fence(mask);
            }
            StoreMatrix { transposed } => self.store_matrix(subgroup, call, transposed)?,
            Wgmma(_) | WgmmaFence | WgmmaCommit | WgmmaWait(_) | SetRegisters { .. } => {
                return self.warpgroup_op(subgroup, call, op);
            }
            PrefetchMap { .. } | TensorPrefetch { .. } | Prefetch { .. } | Sleep => {}
        }
        Ok(Flow::Next)
    }

    fn fault(&self, subgroup: &Subgroup, trap: Trap) -> Fault {
        let other = trap.other.and_then(|site| self.program.site(site));
        let message = trap.message + &other.map_or(String::new(), |inst| format!(" (`{inst}`)"));
        let lane = if trap.lane < self.lanes { trap.lane } else { first_lane(subgroup.mask) };
        let place = Place {
            block: subgroup.agent.who.block,
            thread: subgroup.agent.who.first_thread + lane as u32,
            instruction: self.program.describe(subgroup.step),
        };
        Fault { kind: trap.kind, message, place: Some(Box::new(place)) }
    }

    fn deadlock(&self, mut waiting: Vec<&Subgroup>) -> Fault {
        let per_block = (self.program.threads as usize).div_ceil(self.lanes);
        let left_behind = waiting.iter().find(|subgroup| {
            matches!(&self.program.steps[subgroup.step], Step::Call(call)
                if matches!(call.inst.op, Op::Barrier { .. }))
                && self.blocks[subgroup.rank].running < per_block
        });
        if let Some(subgroup) = left_behind {
            let message = format_args!("other threads of the block ended without this barrier");
            return self.fault(subgroup, *Trap::new(FaultKind::Divergence, 0, message));
        }
        waiting.dedup_by_key(|subgroup| (subgroup.rank, subgroup.step));
        let others = waiting[1..].iter().take(4).map(|subgroup| {
            let Identity { block, first_thread, .. } = subgroup.agent.who;
            let at = self.program.describe(subgroup.step);
            format!("; thread {first_thread} of block {block} waits at `{at}`")
        });
        let message = format_args!("no thread can go on{}", others.collect::<String>());
        self.fault(waiting[0], *Trap::new(FaultKind::Deadlock, usize::MAX, message))
    }
}
