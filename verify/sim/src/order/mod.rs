//! What happens before what.
//!
//! Each subgroup is an [`Agent`] with its own time, which advances when it synchronises, and
//! [`Knowledge`] of how far the others had come. An `mbarrier` is an agent too, whose time is its
//! phase. Memory remembers the [`Event`]s that last wrote and read it.

mod groups;
mod history;
mod shadow;

pub use groups::Groups;
pub use history::{Event, EventId, History, Kind};
pub use shadow::{LINE_BYTES, Line, Rules, Visit, WHOLE_SUBGROUP};

use crate::registers::Mask;
use std::collections::BTreeMap;

/// The kinds of order that are tracked apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Clock {
    Shared,
    Global,
    /// Global accesses that a `DeviceFence` has released.
    Fenced,
    /// Shared accesses that a `FenceProxy` has shown to the async proxy.
    Proxy,
}

/// How many of the atomic additions to one word are known of.
#[derive(Clone, Copy, Default)]
struct Turns {
    observed: u32,
    /// Those observed before a `DeviceFence`.
    acquired: u32,
}

#[derive(Clone, Default)]
pub struct Knowledge {
    /// For each agent of the cluster, the last time known on each [`Clock`].
    times: Vec<[u32; 4]>,
    atomics: BTreeMap<u64, Turns>,
    pub previous_has_ended: bool,
}

impl Knowledge {
    #[inline]
    fn time(&self, agent: u32, clock: Clock) -> u32 {
        self.times.get(agent as usize).map_or(0, |times| times[clock as usize])
    }

    pub fn learn(&mut self, agent: u32, clock: Clock, time: u32) {
        if self.times.len() <= agent as usize {
            self.times.resize(agent as usize + 1, [0; 4]);
        }
        let known = &mut self.times[agent as usize][clock as usize];
        *known = time.max(*known);
    }

    pub fn join(&mut self, other: &Knowledge) {
        self.times.resize(self.times.len().max(other.times.len()), [0; 4]);
        let pairs = self.times.as_flattened_mut().iter_mut().zip(other.times.as_flattened());
        pairs.for_each(|(own, &other)| *own = other.max(*own));
        for (&address, other) in &other.atomics {
            let own = self.atomics.entry(address).or_default();
            own.observed = own.observed.max(other.observed);
            own.acquired = own.acquired.max(other.acquired);
        }
        self.previous_has_ended |= other.previous_has_ended;
    }

    fn turns(&self, address: u64) -> Turns {
        self.atomics.get(&address).copied().unwrap_or_default()
    }

    /// Whether `event`, which is of this cluster, is known to have happened.
    #[inline]
    pub fn covers(&self, event: &Event, clock: Clock) -> bool {
        let signalled = |(barrier, phase)| self.time(barrier, clock) >= phase;
        self.time(event.who.agent, clock) >= event.time || event.signal.is_some_and(signalled)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Identity {
    pub cluster: u32,
    /// Its index among the agents of its cluster.
    pub agent: u32,
    pub block: u32,
    pub first_thread: u32,
}

#[derive(Default)]
pub struct Agent {
    pub who: Identity,
    /// What it knows of its own time is what all its lanes are ordered after.
    pub knowledge: Knowledge,
    /// Some lane has run `WaitForPrevious`.
    pub has_waited_for_previous: bool,
    time: u32,
    /// For shared and global memory, the lanes with accesses that the others are not ordered after.
    unordered: [Mask; 2],
    /// For shared and global memory, the event of plain accesses at the current time.
    events: [Option<EventId>; 2],
    /// The lanes with atomic additions that the others are not ordered after.
    adders: Mask,
    /// A fence speaks only for its own lane until the lanes meet. This is the time of the last
    /// that released for several, and whether one acquired for only some.
    fenced_apart: u32,
    has_acquired_apart: bool,
}

impl Agent {
    pub fn new(who: Identity) -> Agent {
        Agent { who, time: 1, ..Agent::default() }
    }

    /// An event of this subgroup at the current time.
    pub fn now(&self, kind: Kind) -> Event {
        Event { who: self.who, time: self.time, signal: None, kind }
    }

    /// An event that has begun, and ends only when it is signalled or waited for.
    pub fn pending(&self, kind: Kind) -> Event {
        Event { time: Event::PENDING, ..self.now(kind) }
    }

    /// The event of a plain access by the lanes of `mask`.
    #[inline]
    pub fn access(&mut self, history: &mut History, mask: Mask) -> EventId {
        let space = history.clock as usize;
        self.unordered[space] |= mask;
        let now = self.now(Kind::Plain);
        *self.events[space].get_or_insert_with(|| history.add(now))
    }

    fn advance(&mut self) {
        self.time += 1;
        self.events = [None; 2];
    }

    /// Orders all lanes after each other's accesses on `clocks`.
    pub fn converge(&mut self, clocks: &[Clock]) {
        for &clock in clocks {
            self.knowledge.learn(self.who.agent, clock, self.time);
            self.unordered[clock as usize] = 0;
        }
        if clocks.contains(&Clock::Global) {
            self.knowledge.learn(self.who.agent, Clock::Fenced, self.fenced_apart);
            self.adders = 0;
            if std::mem::take(&mut self.has_acquired_apart) {
                self.acquire();
            }
        }
        self.knowledge.previous_has_ended |= self.has_waited_for_previous;
        self.advance();
    }

    /// Whether `mask` has all the lanes whose accesses are not yet ordered.
    fn speaks_for_all(&self, mask: Mask, clock: Clock) -> bool {
        self.unordered[clock as usize] & !mask == 0
    }

    /// Tells `listener` what the lanes of `mask` know and have done.
    pub fn release(&mut self, mask: Mask, listener: &mut Knowledge) {
        listener.join(&self.knowledge);
        listener.previous_has_ended |= self.has_waited_for_previous;
        for clock in [Clock::Shared, Clock::Global] {
            if self.speaks_for_all(mask, clock) {
                listener.learn(self.who.agent, clock, self.time);
            }
        }
        self.advance();
    }

    pub fn device_fence(&mut self, mask: Mask) {
        let is_alone = mask.is_power_of_two();
        if self.adders == 0 || is_alone {
            self.acquire();
        } else {
            self.has_acquired_apart = true;
        }
        if self.speaks_for_all(mask, Clock::Global) {
            if is_alone || self.unordered[Clock::Global as usize] == 0 {
                self.converge(&[Clock::Global]);
            } else {
                self.fenced_apart = self.time;
                self.advance();
            }
        }
        self.promote(Clock::Global, Clock::Fenced);
    }

    /// Notes that the lanes of `mask` have added to a word of global memory.
    pub fn add_atomically(&mut self, mask: Mask) {
        self.adders |= mask;
    }

    /// Notes an acquire that holds for the other lanes only once they have met.
    pub fn acquire_apart(&mut self) {
        self.has_acquired_apart = true;
    }

    fn acquire(&mut self) {
        self.knowledge.atomics.values_mut().for_each(|turns| turns.acquired = turns.observed);
    }

    pub fn proxy_fence(&mut self, mask: Mask) {
        self.promote(Clock::Shared, Clock::Proxy);
        if self.speaks_for_all(mask, Clock::Shared) {
            self.knowledge.learn(self.who.agent, Clock::Proxy, self.time);
        }
        self.advance();
    }

    fn promote(&mut self, from: Clock, to: Clock) {
        for times in &mut self.knowledge.times {
            times[to as usize] = times[to as usize].max(times[from as usize]);
        }
    }
}
