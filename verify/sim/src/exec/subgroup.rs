//! The state of one subgroup, and its control flow.

use super::arguments::scalar;
use super::barrier::Ticket;
use super::wgmma::Warpgroup;
use crate::fault::Outcome;
use crate::matrix::Packed;
use crate::order::{Agent, Groups, Identity};
use crate::program::{Preset, Step};
use crate::registers::{Mask, Reg, Registers, first_lane};
use crate::{Launch, Program};
use gemmc_ir::Special;

/// An open `If` or `Loop`.
struct Frame {
    /// The lanes that entered it.
    outer: Mask,
    /// Those that take its `Else`.
    others: Mask,
}

pub struct Subgroup {
    pub regs: Registers,
    pub agent: Agent,
    /// Its block's rank in the cluster.
    pub rank: usize,
    /// The lanes that are threads of the block, and those of them that are active.
    pub all: Mask,
    pub mask: Mask,
    pub step: usize,
    frames: Vec<Frame>,
    iterations: u64,
    /// The lanes that have run `WaitForPrevious` themselves.
    pub waited_for_previous: Mask,
    /// The barrier that it waits at, and the cluster's that it has arrived at.
    pub ticket: Option<Ticket>,
    pub cluster_ticket: Option<Ticket>,
    pub copies: Groups,
    pub bulk_stores: Groups,
    pub warpgroup: Warpgroup,
    /// Without words until they are set.
    pub fragments: Vec<Packed>,
}

impl Subgroup {
    pub fn new(program: &Program, launch: &Launch, lanes: u32, rank: u32, start: u32) -> Subgroup {
        let mut regs = Registers::new(program.registers, lanes as usize);
        for (reg, preset) in (0..).zip(&program.presets) {
            let (first, step) = match *preset {
                Preset::Constant(bits) => (bits, 0),
                Preset::Param { index, shift } => ((scalar(launch, index) >> shift) as u32, 0),
                Preset::Special(Special::ThreadIndex) => (start, 1),
                Preset::Special(Special::LaneIndex) => (0, 1),
                Preset::Special(Special::SubgroupIndex) => (start / lanes, 0),
                Preset::Special(Special::SubgroupSize) => (lanes, 0),
                Preset::Special(Special::BlockIndex) | Preset::Variable => continue,
            };
            (0..).zip(regs.values_mut(reg)).for_each(|(lane, value)| *value = first + lane * step);
        }
        Subgroup {
            regs,
            agent: Agent::new(Identity { first_thread: start, ..Identity::default() }),
            rank: rank as usize,
            all: Mask::MAX >> (Mask::BITS - lanes.min(program.threads - start)),
            mask: 0,
            step: 0,
            frames: Vec::new(),
            iterations: 0,
            waited_for_previous: 0,
            ticket: None,
            cluster_ticket: None,
            copies: Groups::default(),
            bulk_stores: Groups::default(),
            warpgroup: Warpgroup::default(),
            fragments: vec![Packed::default(); program.fragments.len()],
        }
    }

    /// Makes it the same subgroup of another block.
    pub fn start(&mut self, program: &Program, who: Identity) {
        for (reg, preset) in (0 as Reg..).zip(&program.presets) {
            match preset {
                Preset::Special(Special::BlockIndex) => self.regs.values_mut(reg).fill(who.block),
                Preset::Variable => self.regs.poison_mut(reg).fill(!0),
                _ => {}
            }
        }
        self.agent = Agent::new(who);
        (self.mask, self.step, self.iterations, self.waited_for_previous) = (self.all, 0, 0, 0);
        (self.cluster_ticket, self.copies, self.bulk_stores) = Default::default();
        self.warpgroup = Warpgroup::new(program);
        self.fragments.iter_mut().for_each(|fragment| fragment.reset(0, 0));
    }

    /// Runs a step of control flow, or one on a variable. The step after `self.step` comes next.
    #[inline(always)]
    pub fn steer(&mut self, step: &Step, iteration_limit: u64) -> Outcome {
        let skip = match *step {
            Step::Get { to, from } => {
                self.regs.blend(to, from, Mask::MAX);
                return Ok(());
            }
            Step::Set { to, from } => {
                self.regs.blend(to, from, self.mask | !self.all);
                return Ok(());
            }
            Step::If { ref condition, skip } => {
                let taken = self.regs.truth(condition.reg, self.mask)?;
                self.frames.push(Frame { outer: self.mask, others: self.mask & !taken });
                self.mask = taken;
                skip
            }
            Step::Else { skip } => {
                self.mask = self.frames.last().map_or(0, |frame| frame.others);
                skip
            }
            Step::Loop => {
                self.frames.push(Frame { outer: self.mask, others: 0 });
                return Ok(());
            }
            Step::While { ref condition, skip } => {
                self.mask = self.regs.truth(condition.reg, self.mask)?;
                self.iterations += 1;
                if self.iterations > iteration_limit {
                    trap!(Runaway, usize::MAX, "loops have run {iteration_limit} times");
                }
                skip
            }
            Step::Repeat { skip } => {
                self.step = skip - 1;
                return Ok(());
            }
            _ => {
                self.mask = self.frames.pop().map_or(self.all, |frame| frame.outer);
                return Ok(());
            }
        };
        if self.mask == 0 {
            self.step = skip - 1;
        }
        Ok(())
    }

    #[inline]
    pub fn require_all_lanes(&self) -> Outcome {
        if self.mask != self.all {
            let absent = first_lane(self.all & !self.mask);
            trap!(Divergence, first_lane(self.mask), "lane {absent} does not take part");
        }
        Ok(())
    }

    /// Like `require_all_lanes`, for what a short last subgroup cannot run.
    #[inline]
    pub fn require_whole(&self, lanes: usize) -> Outcome {
        if self.all >> (lanes - 1) == 0 {
            trap!(Divergence, 0, "the block ends within this subgroup");
        }
        self.require_all_lanes()
    }

    pub fn wait_for_previous(&mut self) {
        self.waited_for_previous |= self.mask;
        self.agent.has_waited_for_previous = true;
    }
}
