//! Shared and global memory, each with its history.

use super::subgroup::Subgroup;
use crate::fault::Outcome;
use crate::order::{Agent, Clock, EventId, History, Visit};
use crate::port::{Global, GlobalPort, Shared, SharedPort, Window};
use crate::program::Call;
use crate::registers::first_lane;
use crate::{Launch, Memory, Program};

/// The shared arrays of a cluster, by rank.
pub struct SharedSpace {
    arrays: Vec<Shared>,
    pub history: History,
}

impl SharedSpace {
    pub fn new(program: &Program) -> SharedSpace {
        let arrays = (0..program.cluster).map(|_| Shared::default()).collect();
        SharedSpace { arrays, history: History::new(Clock::Shared, program.smallest_writes[0]) }
    }

    pub fn reset(&mut self, program: &Program) {
        let (size, unchecked) = (program.shared_bytes, program.tile_scratch.unwrap_or(u32::MAX));
        self.arrays.iter_mut().for_each(|array| array.reset(size as usize, unchecked as usize));
        self.history.clear();
    }

    /// The event of a plain access by the active lanes.
    #[inline]
    pub fn plain(&mut self, subgroup: &mut Subgroup) -> EventId {
        subgroup.agent.access(&mut self.history, subgroup.mask)
    }

    #[inline]
    pub fn port<'a>(
        &'a mut self,
        rank: usize,
        agent: &'a Agent,
        event: EventId,
        call: &Call,
    ) -> SharedPort<'a> {
        let visit = Visit::new(&mut self.history, agent, event, call.site);
        SharedPort { shared: &mut self.arrays[rank], visit }
    }
}

pub struct GlobalSpace<'m> {
    global: Global<'m>,
    pub history: History,
    /// By parameter.
    pub windows: Vec<Window>,
    /// The previous launch may still be running.
    pub overlaps: bool,
}

impl<'m> GlobalSpace<'m> {
    pub fn new(
        program: &Program,
        memory: &'m mut Memory,
        launch: &'m Launch,
        windows: Vec<Window>,
    ) -> GlobalSpace<'m> {
        GlobalSpace {
            global: Global { memory, lines: Default::default(), launch },
            history: History::new(Clock::Global, program.smallest_writes[1]),
            windows,
            overlaps: launch.overlaps || program.waits_for_previous,
        }
    }

    /// The event of a plain access to a parameter, once the active lanes are allowed one.
    #[inline]
    pub fn plain(&mut self, subgroup: &mut Subgroup, param: u32) -> Outcome<EventId> {
        let window = self.windows[param as usize];
        let early = subgroup.mask & !subgroup.waited_for_previous;
        if self.overlaps
            && !window.buffer.constant
            && early != 0
            && !subgroup.agent.knowledge.previous_has_ended
        {
            trap!(TooEarly, first_lane(early), "parameter {param} is not constant");
        }
        Ok(if window.is_contended {
            subgroup.agent.access(&mut self.history, subgroup.mask)
        } else {
            0
        })
    }

    #[inline]
    pub fn port<'a>(
        &'a mut self,
        param: u32,
        agent: &'a Agent,
        event: EventId,
        call: &Call,
    ) -> GlobalPort<'a, 'm> {
        let visit = Visit::new(&mut self.history, agent, event, call.site);
        GlobalPort { global: &mut self.global, window: self.windows[param as usize], visit }
    }
}
