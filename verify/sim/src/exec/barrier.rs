//! Barriers at which whole subgroups meet: the block's, the named ones and the cluster's.

use super::subgroup::Subgroup;
use super::{Flow, Machine};
use crate::fault::Outcome;
use crate::order::{Clock, Knowledge};
use crate::program::Call;
use gemmc_ir::HopperOp;
use std::cell::RefCell;
use std::rc::Rc;

/// One use of a barrier.
pub struct Meeting {
    arrived: u32,
    expected: u32,
    knowledge: Knowledge,
    /// Where the first to arrive did so.
    site: u16,
}

pub type Ticket = Rc<RefCell<Meeting>>;

/// A barrier, with its meeting if one has begun.
#[derive(Default)]
pub struct Gate(Option<Ticket>);

impl Gate {
    fn arrive(
        &mut self,
        subgroup: &mut Subgroup,
        expected: u32,
        site: u16,
        clocks: &[Clock],
    ) -> Outcome<Ticket> {
        subgroup.require_all_lanes()?;
        let begin = || Meeting { arrived: 0, expected, knowledge: Knowledge::default(), site };
        let ticket = self.0.take().unwrap_or_else(|| Rc::new(RefCell::new(begin())));
        let mut meeting = ticket.borrow_mut();
        if meeting.site != site {
            trap!(Divergence, 0, "other threads of the block are at another barrier");
        }
        if meeting.expected != expected {
            trap!(Misuse, 0, "others expect {} threads here, not {expected}", meeting.expected);
        }
        subgroup.agent.converge(clocks);
        meeting.knowledge.join(&subgroup.agent.knowledge);
        meeting.arrived += subgroup.all.count_ones();
        self.0 = (meeting.arrived < expected).then(|| ticket.clone());
        drop(meeting);
        Ok(ticket)
    }
}

/// Gives up the ticket, and learns from its meeting, once that is complete.
fn pass(ticket: &mut Option<Ticket>, knowledge: &mut Knowledge) -> Flow {
    let is_complete = |ticket: &mut Ticket| ticket.borrow().arrived >= ticket.borrow().expected;
    let Some(ticket) = ticket.take_if(is_complete) else { return Flow::Blocked };
    knowledge.join(&ticket.borrow().knowledge);
    Flow::Next
}

const BOTH: [Clock; 2] = [Clock::Shared, Clock::Global];

impl Machine<'_> {
    pub(super) fn block_barrier(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        global: bool,
    ) -> Outcome<Flow> {
        if subgroup.ticket.is_none() {
            let is_of_tiles = global && self.program.tile_scratch.is_some();
            let clocks = &BOTH[is_of_tiles.into()..=global.into()];
            let gate = &mut self.blocks[subgroup.rank].gates[0];
            subgroup.ticket =
                Some(gate.arrive(subgroup, self.program.threads, call.site, clocks)?);
            self.progressed = true;
        }
        Ok(pass(&mut subgroup.ticket, &mut subgroup.agent.knowledge))
    }

    pub(super) fn named_barrier(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        op: &HopperOp,
    ) -> Outcome<Flow> {
        if subgroup.ticket.is_none() {
            let id = subgroup.regs.uniform(call.args[0], subgroup.mask)?;
            let threads = subgroup.regs.uniform(call.args[1], subgroup.mask)?;
            if !(1..16).contains(&id) {
                trap!(Misuse, 0, "barrier {id} is not 1 to 15");
            }
            if threads == 0 || !threads.is_multiple_of(32) || threads > self.program.threads {
                trap!(Misuse, 0, "{threads} threads are not whole subgroups of the block");
            }
            let gate = &mut self.blocks[subgroup.rank].gates[id as usize];
            let ticket = gate.arrive(subgroup, threads, 0, &BOTH)?;
            if *op == HopperOp::NamedArrive {
                return Ok(Flow::Next);
            }
            subgroup.ticket = Some(ticket);
            self.progressed = true;
        }
        Ok(pass(&mut subgroup.ticket, &mut subgroup.agent.knowledge))
    }

    pub(super) fn cluster_arrive(&mut self, subgroup: &mut Subgroup) -> Outcome {
        if subgroup.cluster_ticket.is_some() {
            trap!(Misuse, 0, "it arrives twice without a ClusterWait");
        }
        let threads = self.program.threads * self.program.cluster;
        subgroup.cluster_ticket = Some(self.cluster_gate.arrive(subgroup, threads, 0, &BOTH)?);
        Ok(())
    }
}

impl Subgroup {
    pub(super) fn cluster_wait(&mut self) -> Outcome<Flow> {
        self.require_all_lanes()?;
        if self.cluster_ticket.is_none() {
            trap!(Misuse, 0, "it waits without a ClusterArrive");
        }
        Ok(pass(&mut self.cluster_ticket, &mut self.agent.knowledge))
    }
}
