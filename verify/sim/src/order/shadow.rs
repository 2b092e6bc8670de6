//! Who last wrote and read each piece of memory, and the check of each new access against them.

use super::history::Order;
use super::{Agent, Clock, Event, EventId, History, Kind};
use crate::FaultKind;
use crate::fault::{Outcome, Trap};
use std::ops::Range;

pub const LINE_BYTES: usize = 128;
/// The lane of an access that no one lane owns.
pub const WHOLE_SUBGROUP: usize = 255;

/// Where the cells of [`LINE_BYTES`] of memory are. They are as large as its accesses allow.
#[derive(Clone, Copy)]
pub struct Line {
    first_cell: u32,
    /// The base-two logarithm of the bytes in a cell.
    shift: u32,
}

impl Line {
    pub const UNTOUCHED: Line = Line { first_cell: 0, shift: LINE_BYTES.ilog2() };
}

#[derive(Clone, Copy, Default)]
pub(super) struct Cell {
    write: EventId,
    /// The latest of a list of [`Reader`]s since then; 0 for none.
    readers: u32,
    write_site: u16,
    write_lane: u8,
    /// The lane of the latest reader.
    read_lane: u8,
}

/// Cells that were read alike share their lists.
#[derive(Clone, Copy, Default)]
pub(super) struct Reader {
    event: EventId,
    earlier: u32,
    site: u16,
}

/// What more a read asks of the write that it sees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rules {
    Any,
    /// A processor's own cache may serve it, so no other block may have written it.
    Cached,
    /// Nothing in the launch may have written it.
    Streamed,
    /// An ordinary write must have been fenced.
    AsyncProxy,
}

/// The accesses of one instruction. Its lanes mostly meet the same past, which is judged once.
pub struct Visit<'a> {
    history: &'a mut History,
    agent: &'a Agent,
    event: EventId,
    site: u16,
    rules: Rules,
    judged_write: (EventId, Order),
    /// A list of readers, what this read makes of it, and how it is ordered after its latest.
    extended: (u32, u32, Order),
    judged_readers: (u32, Order),
}

impl<'a> Visit<'a> {
    pub fn new(history: &'a mut History, agent: &'a Agent, event: EventId, site: u16) -> Visit<'a> {
        let (nothing, extended) = ((0, Order::AllLanes), (u32::MAX, 0, Order::None));
        let (judged_write, judged_readers, rules) = (nothing, nothing, Rules::Any);
        Visit { history, agent, event, site, rules, judged_write, extended, judged_readers }
    }

    pub fn set_rules(&mut self, rules: Rules) {
        self.rules = rules;
    }

    /// The cells of `bytes` bytes that lie within an aligned 16.
    #[inline(always)]
    fn cells(&mut self, line: &mut Line, at: usize, bytes: usize, finest: u32) -> Range<usize> {
        let shift = (at | bytes | 16).trailing_zeros().max(finest);
        if shift < line.shift {
            self.split(line, shift);
        }
        let (first, at) = (line.first_cell as usize, at % LINE_BYTES);
        first + (at >> line.shift)..first + ((at + bytes - 1) >> line.shift) + 1
    }

    #[inline(never)]
    fn split(&mut self, line: &mut Line, shift: u32) {
        let cells = &mut self.history.cells;
        let (first_cell, count) = (cells.len(), LINE_BYTES >> shift);
        cells.resize(first_cell + count, Cell::default());
        if line.shift != Line::UNTOUCHED.shift {
            for index in 0..count {
                let whole = line.first_cell as usize + (index >> (line.shift - shift));
                cells[first_cell + index] = cells[whole];
            }
        }
        *line = Line { first_cell: first_cell as u32, shift };
    }

    #[inline(always)]
    pub fn read(&mut self, line: &mut Line, at: usize, bytes: usize, lane: usize) -> Outcome {
        for index in self.cells(line, at, bytes, self.history.finest) {
            let cell = self.history.cells[index];
            if cell.write != self.judged_write.0 {
                self.judge_for_read(cell, at, lane)?;
            }
            if !follows(self.judged_write.1, cell.write_lane, lane) {
                return Err(self.after_write(cell, "read", at, lane));
            }
            let (readers, order) = if cell.readers == self.extended.0 {
                (self.extended.1, self.extended.2)
            } else if self.history.readers[cell.readers as usize].event == self.event {
                (cell.readers, Order::SameLane)
            } else {
                self.extend(cell.readers)
            };
            let is_joint = order == Order::SameLane && usize::from(cell.read_lane) != lane;
            let cell = &mut self.history.cells[index];
            cell.readers = readers;
            cell.read_lane = if is_joint { WHOLE_SUBGROUP } else { lane } as u8;
        }
        Ok(())
    }

    /// Plain writes that race with each other pass if they agree and may: `is_repeat`.
    #[inline(always)]
    pub fn write(
        &mut self,
        line: &mut Line,
        (at, bytes): (usize, usize),
        lane: usize,
        is_repeat: impl Fn() -> bool,
    ) -> Outcome {
        for index in self.cells(line, at, bytes, 0) {
            let cell = self.history.cells[index];
            if cell.write != self.judged_write.0 {
                self.judged_write = (cell.write, self.history.order(cell.write, self.agent));
            }
            if !follows(self.judged_write.1, cell.write_lane, lane) {
                match [cell.write, self.event].map(|id| self.history.event(id).kind) {
                    [Kind::Atomic { .. }, Kind::Atomic { .. }] => {}
                    [Kind::Plain, Kind::Plain] if is_repeat() => {}
                    _ => return Err(self.after_write(cell, "write", at, lane)),
                }
            }
            if cell.readers != self.judged_readers.0 {
                self.judge_readers(cell.readers, at, lane)?;
            }
            if !follows(self.judged_readers.1, cell.read_lane, lane) {
                return Err(self.after_read(cell.readers, at, lane));
            }
            self.history.cells[index] = Cell {
                write: self.event,
                write_site: self.site,
                write_lane: lane as u8,
                ..Cell::default()
            };
        }
        Ok(())
    }

    #[inline(never)]
    fn judge_for_read(&mut self, cell: Cell, at: usize, lane: usize) -> Outcome {
        let order = self.history.order(cell.write, self.agent);
        self.judged_write = (cell.write, order);
        let write = self.history.event(cell.write);
        let unfenced =
            || write.kind != Kind::AsyncProxy && !self.agent.knowledge.covers(write, Clock::Proxy);
        let (kind, why) = match self.rules {
            _ if cell.write == 0 || order == Order::None => return Ok(()),
            Rules::Streamed => (FaultKind::Misuse, "is streamed, yet follows"),
            Rules::Cached if write.who.block != self.agent.who.block => {
                (FaultKind::MissingFence, "is not coherent, yet follows")
            }
            Rules::AsyncProxy if unfenced() => {
                (FaultKind::MissingFence, "needs a FenceProxy after")
            }
            _ => return Ok(()),
        };
        let (place, other) = (self.place(at), describe(write, cell.write_lane.into()));
        let message = format_args!("a read of {place} {why} a write by {other}");
        Err(Box::new(Trap { other: Some(cell.write_site), ..*Trap::new(kind, lane, message) }))
    }

    #[inline(never)]
    fn extend(&mut self, readers: u32) -> (u32, Order) {
        let latest = self.history.readers[readers as usize];
        let order = self.history.order(latest.event, self.agent);
        // Whoever is ordered after this read is ordered after the one that it replaces.
        let replaces = order == Order::AllLanes
            || order == Order::SameLane && self.history.event(self.event).kind == Kind::Plain;
        let earlier = if replaces { latest.earlier } else { readers };
        self.history.readers.push(Reader { event: self.event, earlier, site: self.site });
        self.extended = (readers, self.history.readers.len() as u32 - 1, order);
        (self.extended.1, order)
    }

    #[inline(never)]
    fn judge_readers(&mut self, readers: u32, at: usize, lane: usize) -> Outcome {
        self.judged_readers = (readers, Order::AllLanes);
        let mut index = readers;
        while index != 0 {
            let reader = self.history.readers[index as usize];
            match self.history.order(reader.event, self.agent) {
                Order::None => return Err(self.after_read(index, at, lane)),
                order if index == readers => self.judged_readers.1 = order,
                _ => {}
            }
            index = reader.earlier;
        }
        Ok(())
    }

    fn place(&self, at: usize) -> String {
        match self.history.clock {
            Clock::Shared => format!("shared byte {at}"),
            _ => format!("address {at:#x}"),
        }
    }

    #[cold]
    fn after_write(&self, cell: Cell, access: &str, at: usize, lane: usize) -> Box<Trap> {
        let write = self.history.event(cell.write);
        let (place, other) = (self.place(at), describe(write, cell.write_lane.into()));
        let message = format!("a {access} of {place} is not ordered after a write by {other}");
        conflict(write, cell.write_site, lane, message)
    }

    #[cold]
    fn after_read(&self, reader: u32, at: usize, lane: usize) -> Box<Trap> {
        let reader = self.history.readers[reader as usize];
        let read = self.history.event(reader.event);
        let (place, other) = (self.place(at), describe(read, WHOLE_SUBGROUP));
        let message = format!("a write of {place} is not ordered after a read by {other}");
        conflict(read, reader.site, lane, message)
    }
}

#[inline(always)]
fn follows(order: Order, earlier_lane: u8, lane: usize) -> bool {
    order == Order::AllLanes
        || order == Order::SameLane && usize::from(earlier_lane) == lane && lane != WHOLE_SUBGROUP
}

fn describe(event: &Event, lane: usize) -> String {
    let (block, first) = (event.who.block, event.who.first_thread as usize);
    match lane {
        WHOLE_SUBGROUP => format!("the subgroup at thread {first} of block {block}"),
        _ => format!("thread {} of block {block}", first + lane),
    }
}

fn conflict(earlier: &Event, site: u16, lane: usize, message: String) -> Box<Trap> {
    let kind = if earlier.time == Event::PENDING { FaultKind::Unawaited } else { FaultKind::Race };
    Box::new(Trap { kind, message, lane, other: Some(site) })
}
