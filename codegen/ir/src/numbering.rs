//! Finds the value that a pure operation already has.
//!
//! Lowering asks this far more than anything else, and `gemm!` runs it unoptimised, where a
//! `HashMap` takes several times as long.

use crate::{Alu, Special, Type, Value};

const BUCKET_BITS: u32 = 13;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pure {
    Const(Type),
    Param(Type),
    Special(Special),
    Alu(Alu),
}

/// An operation, and its arguments or its bits.
#[derive(Clone, Copy)]
pub(crate) struct Key(pub Pure, pub u32, pub u32, pub u32);

impl Key {
    #[inline(always)]
    fn bucket(&self) -> usize {
        let mixed =
            self.1 as u64 * 0x3779_b9e1 + self.2 as u64 * 0x05eb_ca6b + self.3 as u64 * 0x02b2_ae35;
        (mixed as u32 >> (30 - BUCKET_BITS)) as usize % (1 << BUCKET_BITS)
    }
}

#[derive(Clone)]
struct Entry {
    key: Key,
    /// `None` once the block that defines it has ended.
    value: Option<Value>,
    /// The position of the entry before it in its bucket.
    earlier: u32,
}

#[derive(Clone)]
pub(crate) struct Numbering {
    /// The position of each bucket's newest entry.
    buckets: Box<[u32]>,
    entries: Vec<Entry>,
}

impl Numbering {
    pub fn new() -> Numbering {
        Numbering { buckets: vec![u32::MAX; 1 << BUCKET_BITS].into(), entries: Vec::new() }
    }

    #[inline(always)]
    pub fn get(&self, key: &Key) -> Option<Value> {
        let (entries, mut at) = (self.entries.as_slice(), self.buckets[key.bucket()]);
        while at != u32::MAX {
            let Entry { key: its, value, earlier } = &entries[at as usize];
            if its.1 == key.1 && its.2 == key.2 && its.3 == key.3 && its.0 == key.0 {
                return *value;
            }
            at = *earlier;
        }
        None
    }

    /// Gives the entry's position.
    pub fn insert(&mut self, key: Key, value: Value) -> u32 {
        let at = self.entries.len() as u32;
        let earlier = std::mem::replace(&mut self.buckets[key.bucket()], at);
        self.entries.push(Entry { key, value: Some(value), earlier });
        at
    }

    pub fn forget(&mut self, at: u32) {
        self.entries[at as usize].value = None;
    }
}
