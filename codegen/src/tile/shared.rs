//! Layouts of shared memory, and accesses to them.

use gemmc_ir::{Access, Builder, Space, Value};

use super::banks::BANKS_BYTES;
use crate::index::{Index, gcd};

/// A matrix of `rows` by depth, cut into lines.
#[derive(Clone, Debug)]
pub struct SharedLayout {
    /// A line holds all the rows at `pack` depths. Otherwise it holds one row.
    pub mn_major: bool,
    pub pack: u32,
    /// Of one element.
    pub bytes: u32,
    pub pitch: u32,
    /// Each line permutes its 16-byte chunks, in place of padding.
    swizzled: bool,
    lines: u32,
}

/// A position in shared memory.
#[derive(Clone, Copy)]
pub struct SharedAddress {
    pub offset: Value,
    pub displacement: u32,
    pub align: u32,
}

impl SharedAddress {
    pub fn of(b: &Builder, base: Value, bytes: &Index) -> SharedAddress {
        let offset = b.add(base, Index { constant: 0, ..bytes.clone() }.value(b));
        SharedAddress {
            offset,
            displacement: bytes.constant as u32,
            align: gcd(bytes.step(), 16) as u32,
        }
    }

    /// The whole offset.
    pub fn address(&self, b: &Builder) -> Value {
        b.add(self.offset, self.displacement)
    }

    fn access(&self, bytes: u32) -> Access {
        let access = Access::aligned(Space::Shared, bytes as u8).at(self.displacement);
        Access { base_align: self.align as u8, ..access }
    }

    pub fn load(&self, b: &Builder) -> Value {
        b.load(self.access(4), self.offset)[0]
    }

    /// Stores neighbouring words, as widely as their alignment allows.
    pub fn store(&self, b: &Builder, words: &[Value]) {
        let sizes = [self.displacement, 4 * words.len() as u32];
        let width = sizes.into_iter().fold(self.align.into(), |all, size| gcd(all, size.into()));
        for (piece, index) in words.chunks(width as usize / 4).zip(0..) {
            let at = self.displacement + index * width as u32;
            b.store(self.access(width as u32).at(at), self.offset, piece);
        }
    }
}

impl SharedLayout {
    pub fn new(
        mn_major: bool,
        pack: u32,
        bytes: u32,
        [rows, depth]: [u32; 2],
        padding: Option<u32>,
    ) -> SharedLayout {
        let (lines, length) = if mn_major { (depth / pack, rows * pack) } else { (rows, depth) };
        let length = length * bytes;
        let swizzled =
            padding.is_none() && (matches!(length, 32 | 64) || length.is_multiple_of(BANKS_BYTES));
        let pitch =
            if swizzled { length } else { length.next_multiple_of(32) + padding.unwrap_or(16) };
        SharedLayout { mn_major, pack, bytes, pitch, swizzled, lines }
    }

    pub fn size(&self) -> u32 {
        (self.lines * self.pitch).next_multiple_of(if self.swizzled { BANKS_BYTES } else { 16 })
    }

    /// The element at `row` and `k`, in a copy that starts at `base`.
    pub fn place(&self, b: &Builder, base: Value, row: &Index, k: &Index) -> SharedAddress {
        let (line, byte) = match self.mn_major {
            true => (k.div_rem(b, self.pack).0, row.clone() * (self.pack * self.bytes)),
            false => (row.clone(), k.clone() * self.bytes),
        };
        if !self.swizzled {
            return SharedAddress::of(b, base, &(line * self.pitch + byte));
        }
        let span = self.pitch.min(BANKS_BYTES);
        let phase = line.div_rem(b, 8).1.div_rem(b, BANKS_BYTES / span).0;
        let (spans, within) = byte.div_rem(b, span);
        let (chunk, within) = within.div_rem(b, 16);
        let chunk = Index::below(b.xor(chunk.value(b), phase.value(b)), span / 16);
        SharedAddress::of(b, base, &(line * self.pitch + spans * span + chunk * 16 + within))
    }
}

pub fn load_words(b: &Builder, at: &Index, count: u32) -> Vec<Value> {
    (0..count)
        .map(|word| SharedAddress::of(b, b.word(0), &(at.clone() + 4 * word)).load(b))
        .collect()
}

pub fn store_words(b: &Builder, at: &Index, words: &[Value]) {
    SharedAddress::of(b, b.word(0), at).store(b, words);
}

/// The least odd multiple of `step` that holds `bytes`. Lines that far apart start in different banks.
pub fn padded_pitch(bytes: u32, step: u32) -> u32 {
    (bytes.div_ceil(step) | 1) * step
}
