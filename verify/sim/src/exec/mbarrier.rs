//! Barriers in shared memory, which count arrivals and the bytes of copies.
//!
//! A copy moves its data at once. Its event is vouched for only by the barrier's phase, so a thread
//! that uses the data without waiting for that phase is caught all the same.

use super::subgroup::Subgroup;
use super::{Flow, Machine};
use crate::fault::Outcome;
use crate::order::{Clock, Event, EventId, Kind, Knowledge};
use crate::port::{Port, WritablePort};
use crate::program::Call;
use crate::registers::{Datum, lanes};
use gemmc_ir::HopperOp;

/// What a live barrier's eight bytes hold here.
const LIVE: Datum = Datum { bits: 0x6d62_6172_7269_6572, poison: 0 };
/// The range of its counts of arrivals and of bytes.
const MAX_COUNT: u32 = (1 << 20) - 1;

#[derive(Default)]
pub struct Mbarrier {
    agent: u32,
    /// The subgroup that made it, until that has fenced it.
    unfenced_by: Option<u32>,
    arrivals: u32,
    pending_arrivals: u32,
    pending_bytes: i64,
    completed_phases: u32,
    /// What arrivals have released so far, and what they had when the last phase ended.
    gathered: Knowledge,
    completed: Knowledge,
}

impl Mbarrier {
    /// What vouches for an event of the current phase.
    fn signal(&self) -> (u32, u32) {
        (self.agent, self.completed_phases + 1)
    }

    fn count(&mut self, arrivals: u32, bytes: i64, lane: usize) -> Outcome {
        let Some(pending) = self.pending_arrivals.checked_sub(arrivals) else {
            trap!(Misuse, lane, "a phase gets more than its {} arrivals", self.arrivals);
        };
        (self.pending_arrivals, self.pending_bytes) = (pending, self.pending_bytes + bytes);
        if self.pending_bytes.abs() > MAX_COUNT.into() {
            trap!(Misuse, lane, "a phase has more than {MAX_COUNT} bytes pending");
        }
        if pending == 0 && self.pending_bytes == 0 {
            self.completed_phases += 1;
            self.pending_arrivals = self.arrivals;
            self.gathered.learn(self.agent, Clock::Shared, self.completed_phases);
            self.completed.join(&self.gathered);
        }
        Ok(())
    }
}

/// A barrier of some block of the cluster, as one lane names it.
#[derive(Clone, Copy)]
pub struct Target {
    pub rank: usize,
    pub offset: u32,
    pub lane: usize,
}

impl Machine<'_> {
    pub(super) fn barrier_init(&mut self, subgroup: &mut Subgroup, call: &Call) -> Outcome {
        let event = self.shared.plain(subgroup);
        let mut port = self.shared.port(subgroup.rank, &subgroup.agent, event, call);
        for lane in lanes(subgroup.mask) {
            let offset = subgroup.regs.defined(call.args[0], lane)?;
            let arrivals = subgroup.regs.defined(call.args[1], lane)?;
            if !(1..=MAX_COUNT).contains(&arrivals) {
                trap!(Misuse, lane, "{arrivals} arrivals are not 1 to {MAX_COUNT}");
            }
            port.check_alignment(offset.into(), 8, lane)?;
            port.write(offset.into(), 8, lane, LIVE)?;
            let barrier = Mbarrier {
                agent: self.agents,
                unfenced_by: Some(subgroup.agent.who.agent),
                arrivals,
                pending_arrivals: arrivals,
                ..Mbarrier::default()
            };
            self.agents += 1;
            self.blocks[subgroup.rank].mbarriers.insert(offset, barrier);
        }
        Ok(())
    }

    pub(super) fn fence_barriers(&mut self, subgroup: &Subgroup) {
        for barrier in self.blocks[subgroup.rank].mbarriers.values_mut() {
            barrier.unfenced_by.take_if(|maker| *maker == subgroup.agent.who.agent);
        }
    }

    /// The barrier, which this thread must know to be alive.
    fn barrier(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        target: Target,
    ) -> Outcome<&mut Mbarrier> {
        let Target { rank, offset, lane } = target;
        match self.blocks.get(rank) {
            None => trap!(OutOfBounds, lane, "the cluster has no block of rank {rank}"),
            Some(block) if block.running == 0 => {
                trap!(Unawaited, lane, "the block of rank {rank} has ended before this reaches it")
            }
            Some(_) => {}
        }
        let event = subgroup.agent.access(&mut self.shared.history, 0);
        let mut port = self.shared.port(rank, &subgroup.agent, event, call);
        port.check_alignment(offset.into(), 8, lane)?;
        let is_live = port.read(offset.into(), 8, lane)? == LIVE;
        match self.blocks[rank].mbarriers.get_mut(&offset) {
            Some(barrier) if is_live => Ok(barrier),
            _ => trap!(Undefined, lane, "shared byte {offset} does not hold a barrier"),
        }
    }

    /// Begins an event that reaches a barrier from a copy engine or another block.
    fn begin_incoming(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        target: Target,
        event: Event,
    ) -> Outcome<EventId> {
        let barrier = self.barrier(subgroup, call, target)?;
        if barrier.unfenced_by.is_some() {
            trap!(MissingFence, target.lane, "the barrier has had no FenceBarrierInit");
        }
        let signal = barrier.signal();
        let id = self.shared.history.add(Event { signal: Some(signal), ..event });
        self.blocks[target.rank].incoming.insert((event.who.agent, signal.0), id);
        Ok(id)
    }

    /// The event of a copy of `bytes` bytes, which are counted towards the barrier.
    pub(super) fn deliver(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        target: Target,
        kind: Kind,
        bytes: u64,
    ) -> Outcome<EventId> {
        let event = self.begin_incoming(subgroup, call, target, subgroup.agent.pending(kind))?;
        if let Some(barrier) = self.blocks[target.rank].mbarriers.get_mut(&target.offset) {
            barrier.count(0, -(bytes as i64), target.lane)?;
        }
        Ok(event)
    }

    pub(super) fn barrier_arrive(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        op: &HopperOp,
    ) -> Outcome {
        let (mask, mut released) = (subgroup.mask, Knowledge::default());
        if *op != HopperOp::AsyncCopyArrive {
            subgroup.agent.release(mask, &mut released);
        }
        let mut last_told = None;
        for lane in lanes(mask) {
            let offset = subgroup.regs.defined(call.args[0], lane)?;
            let second = call.args.get(1).map_or(Ok(0), |&reg| subgroup.regs.defined(reg, lane))?;
            let is_remote = *op == HopperOp::BarrierArriveRemote;
            let (rank, bytes) =
                if is_remote { (second as usize, 0) } else { (subgroup.rank, second) };
            let target = Target { rank, offset, lane };
            if rank != subgroup.rank {
                self.begin_incoming(subgroup, call, target, subgroup.agent.now(Kind::Plain))?;
            }
            let barrier = self.barrier(subgroup, call, target)?;
            let signal = barrier.signal();
            if last_told.replace(signal.0) != Some(signal.0) {
                barrier.gathered.join(&released);
            }
            barrier.count(1, bytes.into(), lane)?;
            if *op == HopperOp::AsyncCopyArrive
                && let Some(event) = subgroup.copies.signal(&mut self.shared.history, mask, signal)
            {
                self.blocks[rank].incoming.insert((subgroup.agent.who.agent, signal.0), event);
            }
        }
        Ok(())
    }

    pub(super) fn barrier_wait(&mut self, subgroup: &mut Subgroup, call: &Call) -> Outcome<Flow> {
        let mut last = None;
        for lane in lanes(subgroup.mask) {
            let offset = subgroup.regs.defined(call.args[0], lane)?;
            let parity = subgroup.regs.defined(call.args[1], lane)?;
            if last.replace((offset, parity)) == Some((offset, parity)) {
                continue;
            }
            if parity > 1 {
                trap!(Misuse, lane, "the parity {parity} is neither 0 nor 1");
            }
            let barrier =
                self.barrier(subgroup, call, Target { rank: subgroup.rank, offset, lane })?;
            if barrier.completed_phases % 2 == parity {
                return Ok(Flow::Blocked);
            }
            subgroup.agent.knowledge.join(&barrier.completed);
        }
        Ok(Flow::Next)
    }
}
