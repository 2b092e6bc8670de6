//! Asynchronous operations that each thread closes into groups, and waits for by count.

use super::{Agent, Clock, EventId, History, Kind};
use crate::registers::{Mask, lanes};

struct Pending {
    event: EventId,
    /// The lanes that have yet to wait for it.
    lanes: Mask,
    /// How many groups they had closed before it.
    group: u32,
}

#[derive(Default)]
pub struct Groups {
    /// How many each lane has closed; empty until any is.
    closed: Vec<u32>,
    pending: Vec<Pending>,
}

impl Groups {
    fn closed(closed: &[u32], lane: usize) -> u32 {
        closed.get(lane).copied().unwrap_or(0)
    }

    /// The event of a new operation by the lanes of `mask`.
    pub fn begin(
        &mut self,
        history: &mut History,
        agent: &Agent,
        mask: Mask,
        kind: Kind,
    ) -> EventId {
        let group = lanes(mask).map(|lane| Self::closed(&self.closed, lane)).max().unwrap_or(0);
        if let Some(last) = self.pending.last_mut()
            && last.group == group
            && history.event(last.event).signal.is_none()
        {
            last.lanes |= mask;
            return last.event;
        }
        let event = history.add(agent.pending(kind));
        self.pending.push(Pending { event, lanes: mask, group });
        event
    }

    pub fn commit(&mut self, mask: Mask) {
        self.closed.resize(Mask::BITS as usize, 0);
        lanes(mask).for_each(|lane| self.closed[lane] += 1);
    }

    /// Ends all but the `keep` latest groups of the lanes of `mask`.
    pub fn wait(&mut self, history: &mut History, agent: &mut Agent, mask: Mask, keep: u8) {
        self.pending.retain_mut(|pending| {
            for lane in lanes(pending.lanes & mask) {
                if Self::closed(&self.closed, lane) > pending.group + u32::from(keep) {
                    pending.lanes &= !(1 << lane);
                    agent.unordered[Clock::Shared as usize] |= 1 << lane;
                }
            }
            if pending.lanes == 0 {
                history.event_mut(pending.event).time = agent.time;
            }
            pending.lanes != 0
        });
    }

    /// Lets a phase of an `mbarrier` vouch for what the lanes of `mask` have begun, and gives the
    /// latest such event.
    pub fn signal(&mut self, history: &mut History, mask: Mask, by: (u32, u32)) -> Option<EventId> {
        let mut latest = None;
        for pending in self.pending.iter().rev().filter(|pending| pending.lanes & !mask == 0) {
            let signal = &mut history.event_mut(pending.event).signal;
            if signal.is_some() {
                break;
            }
            *signal = Some(by);
            latest = latest.or(Some(pending.event));
        }
        latest
    }

    /// The lanes with an operation that nothing will ever vouch for.
    pub fn abandoned(&self, history: &History) -> Mask {
        let unsignalled = self.pending.iter().filter(|p| history.event(p.event).signal.is_none());
        unsignalled.fold(0, |all, pending| all | pending.lanes)
    }
}
