//! The events that memory remembers, and whether a subgroup is ordered after one.

use super::shadow::{Cell, Reader};
use super::{Agent, Clock, Identity, Knowledge};
use rustc_hash::FxHashMap;

/// An index into a [`History`]; 0 is before everything.
pub type EventId = u32;

/// Accesses by one subgroup that others learn of together.
#[derive(Clone, Copy)]
pub struct Event {
    pub who: Identity,
    pub time: u32,
    /// An `mbarrier`'s agent, and the phase whose end also vouches for it.
    pub signal: Option<(u32, u32)>,
    pub kind: Kind,
}

impl Event {
    pub const PENDING: u32 = u32::MAX;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Plain,
    /// An `AsyncCopy`.
    Copy,
    AsyncProxy,
    /// The `turn`th addition to a word.
    Atomic {
        address: u64,
        turn: u32,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Order {
    None,
    /// Only the lane that made the access is ordered after it.
    SameLane,
    AllLanes,
}

/// An atomic addition that followed a `DeviceFence`.
struct Release {
    address: u64,
    turn: u32,
    knowledge: Knowledge,
}

/// The past of global memory in a launch, or of shared memory in a cluster.
pub struct History {
    pub(super) clock: Clock,
    /// The base-two logarithm of the smallest write, below which accesses need not be told apart.
    pub(super) finest: u32,
    events: Vec<Event>,
    pub(super) cells: Vec<Cell>,
    pub(super) readers: Vec<Reader>,
    turns: FxHashMap<u64, u32>,
    /// By cluster.
    releases: FxHashMap<u32, Vec<Release>>,
}

impl History {
    pub fn new(clock: Clock, smallest_write: u32) -> History {
        History {
            clock,
            finest: smallest_write.ilog2(),
            events: vec![Agent::default().now(Kind::Plain)],
            cells: Vec::new(),
            readers: vec![Reader::default()],
            turns: FxHashMap::default(),
            releases: FxHashMap::default(),
        }
    }

    pub fn clear(&mut self) {
        self.events.truncate(1);
        self.readers.truncate(1);
        self.cells.clear();
        self.turns.clear();
    }

    pub fn add(&mut self, event: Event) -> EventId {
        self.events.push(event);
        self.events.len() as EventId - 1
    }

    #[inline]
    pub fn event(&self, id: EventId) -> &Event {
        &self.events[id as usize]
    }

    pub fn event_mut(&mut self, id: EventId) -> &mut Event {
        &mut self.events[id as usize]
    }

    /// The event of an atomic addition, which releases what `agent` has fenced.
    pub fn atomic(&mut self, agent: &mut Agent, address: u64) -> EventId {
        let turn = *self.turns.entry(address).and_modify(|turn| *turn += 1).or_insert(1);
        let knowledge = &mut agent.knowledge;
        knowledge.atomics.entry(address).or_default().observed = turn;
        if knowledge.times.iter().any(|times| times[Clock::Fenced as usize] != 0) {
            let knowledge = Knowledge { times: knowledge.times.clone(), ..Knowledge::default() };
            let releases = self.releases.entry(agent.who.cluster).or_default();
            releases.push(Release { address, turn, knowledge });
        }
        self.add(agent.now(Kind::Atomic { address, turn }))
    }

    pub(super) fn order(&self, id: EventId, agent: &Agent) -> Order {
        let (event, knowledge) = (self.event(id), &agent.knowledge);
        let is_near = event.who.cluster == agent.who.cluster;
        if id == 0 || is_near && knowledge.covers(event, self.clock) {
            return Order::AllLanes;
        }
        let observed = matches!(event.kind, Kind::Atomic { address, turn }
            if knowledge.turns(address).observed >= turn);
        let acquired = |release: &Release| {
            knowledge.turns(release.address).acquired >= release.turn
                && release.knowledge.covers(event, Clock::Fenced)
        };
        let releases = self.releases.get(&event.who.cluster);
        if observed || releases.is_some_and(|releases| releases.iter().rev().any(acquired)) {
            Order::AllLanes
        } else if is_near && event.who.agent == agent.who.agent && event.time != Event::PENDING {
            Order::SameLane
        } else {
            Order::None
        }
    }
}
