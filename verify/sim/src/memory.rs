//! Global memory: sparse pages that know which of their bytes have been written.

use crate::port::SLACK;
use crate::{Fault, FaultKind};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) const PAGE_BYTES: usize = 4096;
/// Allocations start here, so that an address cut to 32 bits is in none of them.
const FIRST_ADDRESS: u64 = 1 << 40;
const LAST_ADDRESS: u64 = 1 << 62;
/// What an unwritten byte holds: a NaN in every float type that has one.
pub(crate) const GARBAGE: u8 = 0xff;

#[derive(Clone)]
pub(crate) struct Page {
    pub bytes: [u8; PAGE_BYTES + SLACK],
    /// All ones for each byte that is unwritten.
    pub poison: [u8; PAGE_BYTES + SLACK],
}

static UNWRITTEN: Page = Page { bytes: [GARBAGE; _], poison: [0xff; _] };
static ZEROED: Page = Page { bytes: [0; _], poison: [0; _] };

/// A device's memory. Only pages that have been written take room.
#[derive(Clone, Default)]
pub struct Memory {
    pages: FxHashMap<u64, Box<Page>>,
    /// Whether absent pages hold zeros or are unwritten, from each page number up to the next.
    zeroed_from: BTreeMap<u64, bool>,
    /// The size of each allocation, by its address.
    allocations: BTreeMap<u64, u64>,
    used_addresses: u64,
}

impl Memory {
    pub fn new() -> Memory {
        Memory::default()
    }

    /// Gives the address, a multiple of 4096, of new unwritten bytes.
    pub fn allocate(&mut self, bytes: u64) -> Result<u64, Fault> {
        let address = FIRST_ADDRESS + self.used_addresses;
        if bytes >= LAST_ADDRESS.saturating_sub(address) {
            return Err(Fault::new(FaultKind::Invalid, format!("cannot allocate {bytes} bytes")));
        }
        self.used_addresses += (bytes + 1).next_multiple_of(PAGE_BYTES as u64);
        self.allocations.insert(address, bytes);
        Ok(address)
    }

    /// Like [`Memory::allocate`], but the bytes are zeros.
    pub fn allocate_zeroed(&mut self, bytes: u64) -> Result<u64, Fault> {
        let address = self.allocate(bytes)?;
        self.blank(pages_of(address, bytes), true);
        Ok(address)
    }

    /// Releases the allocation that starts at `address`, if there is one.
    pub fn free(&mut self, address: u64) {
        if let Some(bytes) = self.allocations.remove(&address) {
            self.blank(pages_of(address, bytes), false);
        }
    }

    /// Drops whole pages, which then hold zeros or are unwritten.
    fn blank(&mut self, numbers: Range<u64>, zeroed: bool) {
        if numbers.end - numbers.start < self.pages.len() as u64 {
            numbers.clone().for_each(|number| drop(self.pages.remove(&number)));
        } else {
            self.pages.retain(|number, _| !numbers.contains(number));
        }
        let runs = [(numbers.start, zeroed), (numbers.end, self.is_zeroed(numbers.end))];
        self.zeroed_from.extract_if(numbers.start..=numbers.end, |_, _| true).for_each(drop);
        for (start, zeroed) in runs {
            if self.is_zeroed(start) != zeroed {
                self.zeroed_from.insert(start, zeroed);
            }
        }
    }

    fn is_zeroed(&self, number: u64) -> bool {
        self.zeroed_from.range(..=number).next_back().is_some_and(|(_, &zeroed)| zeroed)
    }

    pub fn write(&mut self, address: u64, mut bytes: &[u8]) -> Result<(), Fault> {
        self.check(address, bytes.len() as u64)?;
        for (number, range) in pieces(address, bytes.len() as u64) {
            let page = self.page_mut(number);
            let (piece, rest) = bytes.split_at(range.len());
            page.bytes[range.clone()].copy_from_slice(piece);
            page.poison[range].fill(0);
            bytes = rest;
        }
        Ok(())
    }

    /// Unwritten bytes read as 0xff.
    pub fn read(&self, address: u64, mut bytes: &mut [u8]) -> Result<(), Fault> {
        self.check(address, bytes.len() as u64)?;
        for (number, range) in pieces(address, bytes.len() as u64) {
            let (piece, rest) = bytes.split_at_mut(range.len());
            piece.copy_from_slice(&self.page(number).bytes[range]);
            bytes = rest;
        }
        Ok(())
    }

    /// Makes a range unwritten again.
    pub fn forget(&mut self, address: u64, bytes: u64) -> Result<(), Fault> {
        self.check(address, bytes)?;
        let (size, end) = (PAGE_BYTES as u64, address + bytes);
        let first_whole = address.next_multiple_of(size).min(end);
        let last_whole = (end / size * size).max(first_whole);
        self.blank(first_whole / size..last_whole / size, false);
        let edges =
            pieces(address, first_whole - address).chain(pieces(last_whole, end - last_whole));
        for (number, range) in edges {
            let page = self.page_mut(number);
            page.bytes[range.clone()].fill(GARBAGE);
            page.poison[range].fill(0xff);
        }
        Ok(())
    }

    pub(crate) fn check(&self, address: u64, bytes: u64) -> Result<(), Fault> {
        let found = self.allocations.range(..=address).next_back();
        let room = found.and_then(|(start, size)| (start + size).checked_sub(address));
        if bytes > room.unwrap_or(0) {
            let message = format!("no allocation holds {bytes} bytes at {address:#x}");
            return Err(Fault::new(FaultKind::OutOfBounds, message));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn page(&self, number: u64) -> &Page {
        match self.pages.get(&number) {
            Some(page) => page,
            None => self.absent_page(number),
        }
    }

    #[inline]
    pub(crate) fn page_mut(&mut self, number: u64) -> &mut Page {
        let absent =
            if self.pages.contains_key(&number) { &ZEROED } else { self.absent_page(number) };
        self.pages.entry(number).or_insert_with(|| Box::new(absent.clone()))
    }

    #[inline(never)]
    fn absent_page(&self, number: u64) -> &'static Page {
        if self.is_zeroed(number) { &ZEROED } else { &UNWRITTEN }
    }
}

fn pages_of(address: u64, bytes: u64) -> Range<u64> {
    address / PAGE_BYTES as u64..(address + bytes).div_ceil(PAGE_BYTES as u64)
}

/// The pages that a range covers, each with its part of the range.
fn pieces(address: u64, bytes: u64) -> impl Iterator<Item = (u64, Range<usize>)> {
    let (mut at, end) = (address, address + bytes);
    std::iter::from_fn(move || {
        let (number, start) = (at / PAGE_BYTES as u64, at as usize % PAGE_BYTES);
        let length = (end - at).min((PAGE_BYTES - start) as u64);
        at += length;
        (length > 0).then_some((number, start..start + length as usize))
    })
}
