//! One instruction's checked access to one space.

use crate::fault::Outcome;
use crate::memory::{GARBAGE, PAGE_BYTES};
use crate::order::{LINE_BYTES, Line, Visit};
use crate::registers::Datum;
use crate::{Buffer, Launch, Memory};
use rustc_hash::FxHashMap;

/// Arrays of bytes end with this many spare ones, so that any piece can be read as 16.
pub const SLACK: usize = 16;

/// Pieces have 1 to 16 bytes, and lie within an aligned 16.
pub trait Port {
    /// The address of offset 0.
    fn base(&self) -> u64 {
        0
    }

    fn extent(&self) -> u64;

    fn read(&mut self, offset: u64, bytes: usize, lane: usize) -> Outcome<Datum>;

    #[inline(always)]
    fn check_bounds(&self, offset: u64, bytes: usize, lane: usize) -> Outcome {
        let extent = self.extent();
        if offset.saturating_add(bytes as u64) > extent {
            trap!(OutOfBounds, lane, "{bytes} bytes at offset {} of {extent}", offset as i64);
        }
        Ok(())
    }

    #[inline(always)]
    fn check_alignment(&self, offset: u64, align: usize, lane: usize) -> Outcome {
        let phase = self.base().wrapping_add(offset) & (align as u64 - 1);
        if phase != 0 {
            trap!(Misaligned, lane, "offset {offset} is {phase} past a multiple of {align} bytes");
        }
        Ok(())
    }
}

pub trait WritablePort: Port {
    /// A read that leaves no trace, for an instruction that goes on to write the same bytes.
    fn peek(&self, offset: u64, bytes: usize, lane: usize) -> Outcome<Datum>;

    fn write(&mut self, offset: u64, bytes: usize, lane: usize, datum: Datum) -> Outcome;
}

/// Ones in the low `bytes` bytes.
#[inline(always)]
pub fn low_bytes(bytes: usize) -> u128 {
    static MASKS: [u128; 17] = {
        let (mut masks, mut bytes) = ([0; 17], 1);
        while bytes <= 16 {
            masks[bytes] = u128::MAX >> (128 - 8 * bytes);
            bytes += 1;
        }
        masks
    };
    MASKS[bytes]
}

#[inline(always)]
fn get(array: &[u8], at: usize, bytes: usize) -> u128 {
    array[at..].first_chunk().map_or(0, |chunk| u128::from_le_bytes(*chunk)) & low_bytes(bytes)
}

#[inline(always)]
fn put(array: &mut [u8], at: usize, bytes: usize, bits: u128) {
    let source = bits.to_le_bytes();
    match bytes {
        2 => array[at..at + 2].copy_from_slice(&source[..2]),
        4 => array[at..at + 4].copy_from_slice(&source[..4]),
        16 => array[at..at + 16].copy_from_slice(&source),
        _ => array[at..at + bytes].copy_from_slice(&source[..bytes]),
    }
}

pub struct ConstantPort<'a>(pub &'a [u8]);

impl Port for ConstantPort<'_> {
    fn extent(&self) -> u64 {
        (self.0.len() - SLACK) as u64
    }

    #[inline(always)]
    fn read(&mut self, offset: u64, bytes: usize, lane: usize) -> Outcome<Datum> {
        self.check_bounds(offset, bytes, lane)?;
        Ok(Datum { bits: get(self.0, offset as usize, bytes), poison: 0 })
    }
}

/// A block's shared array.
#[derive(Default)]
pub struct Shared {
    bytes: Vec<u8>,
    poison: Vec<u8>,
    lines: Vec<Line>,
    /// Accesses from this byte on are not checked for races.
    unchecked: usize,
}

impl Shared {
    /// Makes it `size` unwritten bytes.
    pub fn reset(&mut self, size: usize, unchecked: usize) {
        self.unchecked = unchecked;
        for (array, byte) in [(&mut self.bytes, GARBAGE), (&mut self.poison, 0xff)] {
            array.clear();
            array.resize(size + SLACK, byte);
        }
        self.lines.clear();
        self.lines.resize(size.div_ceil(LINE_BYTES), Line::UNTOUCHED);
    }
}

pub struct SharedPort<'a> {
    pub shared: &'a mut Shared,
    pub visit: Visit<'a>,
}

impl Port for SharedPort<'_> {
    #[inline(always)]
    fn extent(&self) -> u64 {
        (self.shared.bytes.len() - SLACK) as u64
    }

    #[inline(always)]
    fn read(&mut self, offset: u64, bytes: usize, lane: usize) -> Outcome<Datum> {
        let (datum, at) = (self.peek(offset, bytes, lane)?, offset as usize);
        if at < self.shared.unchecked {
            self.visit.read(&mut self.shared.lines[at / LINE_BYTES], at, bytes, lane)?;
        }
        Ok(datum)
    }
}

impl WritablePort for SharedPort<'_> {
    #[inline(always)]
    fn peek(&self, offset: u64, bytes: usize, lane: usize) -> Outcome<Datum> {
        self.check_bounds(offset, bytes, lane)?;
        let (shared, at) = (&*self.shared, offset as usize);
        Ok(Datum { bits: get(&shared.bytes, at, bytes), poison: get(&shared.poison, at, bytes) })
    }

    #[inline(always)]
    fn write(&mut self, offset: u64, bytes: usize, lane: usize, datum: Datum) -> Outcome {
        self.check_bounds(offset, bytes, lane)?;
        let (shared, at) = (&mut *self.shared, offset as usize);
        let is_repeat = || get(&shared.bytes, at, bytes) == datum.bits & low_bytes(bytes);
        if at < shared.unchecked {
            self.visit.write(&mut shared.lines[at / LINE_BYTES], (at, bytes), lane, is_repeat)?;
        }
        put(&mut shared.bytes, at, bytes, datum.bits);
        put(&mut shared.poison, at, bytes, datum.poison);
        Ok(())
    }
}

/// Global memory during a launch.
pub struct Global<'m> {
    pub memory: &'m mut Memory,
    /// By page.
    pub lines: FxHashMap<u64, Box<[Line; PAGE_BYTES / LINE_BYTES]>>,
    pub launch: &'m Launch,
}

/// A buffer argument.
#[derive(Clone, Copy, Default)]
pub struct Window {
    pub buffer: Buffer,
    /// The launch may write some of it, so its reads can race.
    pub is_contended: bool,
}

pub struct GlobalPort<'a, 'm> {
    pub global: &'a mut Global<'m>,
    pub window: Window,
    pub visit: Visit<'a>,
}

fn line(
    lines: &mut FxHashMap<u64, Box<[Line; PAGE_BYTES / LINE_BYTES]>>,
    address: u64,
) -> &mut Line {
    let page = lines.entry(address / PAGE_BYTES as u64);
    &mut page.or_insert_with(|| Box::new([Line::UNTOUCHED; _]))
        [address as usize % PAGE_BYTES / LINE_BYTES]
}

impl GlobalPort<'_, '_> {
    /// A read that is not wholly within the buffer.
    #[cold]
    fn read_edge(&mut self, offset: u64, bytes: usize, lane: usize) -> Outcome<Datum> {
        let inside = |byte: usize| offset.wrapping_add(byte as u64) < self.extent();
        let words_touch = (0..bytes).step_by(4).all(|word| (word..word + 4).any(inside));
        if !(self.global.launch.reads_whole_words && bytes.is_multiple_of(4) && words_touch) {
            self.check_bounds(offset, bytes, lane)?;
        }
        let (first, count) =
            ((0..bytes).position(inside), (0..bytes).filter(|&b| inside(b)).count());
        let first = first.unwrap_or(0);
        let part = self.read(offset.wrapping_add(first as u64), count, lane)?;
        let outside = low_bytes(bytes) & !(low_bytes(count) << (8 * first));
        Ok(Datum {
            bits: part.bits << (8 * first) | outside,
            poison: part.poison << (8 * first) | outside,
        })
    }
}

impl Port for GlobalPort<'_, '_> {
    #[inline(always)]
    fn base(&self) -> u64 {
        self.window.buffer.address
    }

    #[inline(always)]
    fn extent(&self) -> u64 {
        self.window.buffer.bytes
    }

    #[inline(always)]
    fn read(&mut self, offset: u64, bytes: usize, lane: usize) -> Outcome<Datum> {
        if offset.saturating_add(bytes as u64) > self.extent() {
            return self.read_edge(offset, bytes, lane);
        }
        let address = self.base() + offset;
        if self.window.is_contended {
            self.visit.read(
                line(&mut self.global.lines, address),
                address as usize,
                bytes,
                lane,
            )?;
        }
        self.peek(offset, bytes, lane)
    }
}

impl WritablePort for GlobalPort<'_, '_> {
    #[inline(always)]
    fn peek(&self, offset: u64, bytes: usize, lane: usize) -> Outcome<Datum> {
        self.check_bounds(offset, bytes, lane)?;
        let address = self.base() + offset;
        let page = self.global.memory.page(address / PAGE_BYTES as u64);
        let at = address as usize % PAGE_BYTES;
        Ok(Datum { bits: get(&page.bytes, at, bytes), poison: get(&page.poison, at, bytes) })
    }

    #[inline(always)]
    fn write(&mut self, offset: u64, bytes: usize, lane: usize, datum: Datum) -> Outcome {
        self.check_bounds(offset, bytes, lane)?;
        let (address, used) = (self.base() + offset, low_bytes(bytes));
        if self.window.buffer.constant {
            trap!(ReadOnly, lane, "offset {offset} of a constant buffer is written");
        }
        if datum.poison & used != 0 && !self.global.launch.scratch.contains(&address) {
            let cause = "unwritten memory, an unset variable or an operand out of range";
            trap!(Undefined, lane, "what is stored at offset {offset} comes from {cause}");
        }
        let page = self.global.memory.page_mut(address / PAGE_BYTES as u64);
        let at = address as usize % PAGE_BYTES;
        let line = line(&mut self.global.lines, address);
        self.visit.write(line, (address as usize, bytes), lane, || false)?;
        put(&mut page.bytes, at, bytes, datum.bits);
        put(&mut page.poison, at, bytes, datum.poison);
        Ok(())
    }
}
