//! Where repacking moves each bit, as data, and the conversion that follows from it on the host.
//!
//! A stored number has three coordinates: its row, its place along K, and one for whatever else
//! tells it apart. Each side of a [`Move`] is a mixed-radix map from those to a bit address, so
//! one description serves both directions. Its formulas read a matrix's N and K as dimensions 0
//! and 1.

use crate::{Formula, Input};
use gemmc_element::Elem;
use serde::{Deserialize, Serialize};

/// The bytes of a [`Sorting`]'s table before its first list.
pub const SORTING_HEADER_BYTES: u32 = 16;

/// Which way a conversion goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the declared bytes to the layout's.
    Pack,
    /// Back again.
    Unpack,
}

impl Direction {
    /// The one that is read and the one that is written, of a declared and a repacked thing.
    pub fn sides<T>(self, [declared, repacked]: &[T; 2]) -> (&T, &T) {
        if self == Direction::Pack { (declared, repacked) } else { (repacked, declared) }
    }
}

/// The conversion of one matrix. Bits that no move writes are zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conversion {
    /// The size of each declared buffer, and of each repacked one.
    pub bytes: [Vec<Formula>; 2],
    /// No two write the same bit.
    pub moves: Vec<Move>,
    /// How the layout reorders K, if it does.
    pub sorting: Option<Sorting>,
}

/// Some bits of every number in one field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Move {
    /// How many; at most 32.
    pub bits: u32,
    /// Declared, and repacked.
    pub places: [Placement; 2],
    /// The repacked side counts K in sorted order.
    pub is_sorted: bool,
}

/// An array of bit strings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// The buffer that holds it.
    pub buffer: u32,
    /// The first one's bit.
    pub offset: u32,
    /// Greatest stride first.
    pub digits: Vec<Digit>,
}

/// What a [`Digit`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Coordinate {
    /// The matrix's `n`.
    Row,
    /// Its `k`.
    Depth,
    /// The position among numbers with the same `n` and `k`.
    Other,
}

/// A dimension whose index is `coordinate / step % extent`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Digit {
    /// What it is a digit of.
    pub coordinate: Coordinate,
    /// At least 1.
    pub step: u32,
    /// Past the extent of a coordinate's greatest step, the array holds nothing.
    pub extent: Formula,
    /// In bits.
    pub stride: Formula,
    /// It is stored from its last index to its first.
    pub is_reversed: bool,
}

/// A stable sort of K by a stored group number.
///
/// Its table is 32-bit words. The first is 0 if that puts each group exactly in its own run, else
/// 1. After the header come the `k` at each sorted position, then the position of each `k`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sorting {
    /// The declared buffer of group numbers, which are clamped into range.
    pub keys: u32,
    /// Their type, of whole bytes.
    pub elem: Elem,
    /// The length of a run.
    pub group: u32,
    /// The repacked buffer of the table.
    pub table: u32,
}

impl Placement {
    /// Whether `digit` has the greatest step of its coordinate.
    pub fn leads(&self, digit: &Digit) -> bool {
        self.digits.iter().all(|d| d.coordinate != digit.coordinate || d.step <= digit.step)
    }

    /// The bits that each value of `coordinate` adds to an address; `None` where none is stored.
    fn offsets(&self, coordinate: Coordinate, shape: [u64; 2]) -> impl Fn(u64) -> Option<u64> {
        let digits = self.digits.iter().filter(|digit| digit.coordinate == coordinate);
        let sized = |d| (d, self.leads(d), [&d.extent, &d.stride].map(|size| eval(size, shape)));
        let digits: Vec<(&Digit, bool, [u64; 2])> = digits.map(sized).collect();
        move |value| {
            digits.iter().try_fold(0u64, |sum, &(digit, leads, [extent, stride])| {
                let index = value / u64::from(digit.step);
                let index = index.checked_rem(extent).filter(|_| !leads || index < extent)?;
                let index = if digit.is_reversed { extent - 1 - index } else { index };
                sum.checked_add(index.checked_mul(stride)?)
            })
        }
    }

    /// The values of `coordinate` that it stores.
    fn values(&self, coordinate: Coordinate, shape: [u64; 2]) -> impl Iterator<Item = u64> {
        let digits = self.digits.iter().filter(move |digit| digit.coordinate == coordinate);
        let step = digits.clone().map(|digit| digit.step).min().unwrap_or(1);
        let count = digits.fold(1u64, |count, d| count.saturating_mul(eval(&d.extent, shape)));
        (0..count.min(u32::MAX.into())).map(move |index| index * u64::from(step))
    }
}

fn eval(formula: &Formula, [n, k]: [u64; 2]) -> u64 {
    let input = |input| if input == Input::Dim(0) { n as i64 } else { k as i64 };
    formula.eval(&input).max(0) as u64
}

impl Conversion {
    /// The sizes of one matrix in the buffers that are read, and in those that are written.
    pub(crate) fn sizes(&self, direction: Direction, shape: [u64; 2]) -> [Vec<u64>; 2] {
        let (from, to) = direction.sides(&self.bytes);
        [from, to].map(|sizes| sizes.iter().map(|size| eval(size, shape)).collect())
    }

    /// Converts one matrix into zeroed buffers. `None` if anything lies outside its buffer.
    pub(crate) fn apply(
        &self,
        direction: Direction,
        shape: [u64; 2],
        from: &[&[u8]],
        to: &mut [&mut [u8]],
    ) -> Option<()> {
        let mut positions = Vec::new();
        if let Some(sorting) = self.sorting {
            let table: &[u8] = match direction {
                Direction::Pack => {
                    let table = to.get_mut(sorting.table as usize)?;
                    let words = sorting.table(from.get(sorting.keys as usize)?);
                    let slots = table.as_chunks_mut().0.iter_mut();
                    slots.zip(words).for_each(|(slot, word)| *slot = word.to_le_bytes());
                    table
                }
                Direction::Unpack => from.get(sorting.table as usize)?,
            };
            let list = table.get(SORTING_HEADER_BYTES as usize + 4 * shape[1] as usize..)?;
            positions.extend(list.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)));
        }
        self.moves.iter().try_for_each(|it| it.apply(direction, shape, &positions, from, to))
    }
}

impl Move {
    fn apply(
        &self,
        direction: Direction,
        shape: [u64; 2],
        positions: &[u32],
        from: &[&[u8]],
        to: &mut [&mut [u8]],
    ) -> Option<()> {
        let [declared, repacked] = &self.places;
        let pairs = |coordinate: Coordinate| -> Option<Vec<(u64, u64)>> {
            let offsets = [declared, repacked].map(|place| place.offsets(coordinate, shape));
            let is_sorted = self.is_sorted && coordinate == Coordinate::Depth;
            let pair = |value: u64| {
                let sorted = positions.get(value as usize).filter(|_| is_sorted);
                let both = [offsets[0](value)?, offsets[1](sorted.map_or(value, |&at| at.into()))?];
                let (from, to) = direction.sides(&both);
                Some((*from, *to))
            };
            declared.values(coordinate, shape).map(pair).collect()
        };
        let (source, target) = direction.sides(&self.places);
        let (from, to) = (from.get(source.buffer as usize)?, to.get_mut(target.buffer as usize)?);
        if from.is_empty() {
            return Some(());
        }
        let (depths, others) = (pairs(Coordinate::Depth)?, pairs(Coordinate::Other)?);
        let add = |a: (u64, u64), b: &(u64, u64)| (a.0.wrapping_add(b.0), a.1.wrapping_add(b.1));
        for row in pairs(Coordinate::Row)? {
            for other in &others {
                let start = add(add((source.offset.into(), target.offset.into()), &row), other);
                for depth in &depths {
                    let (read, written) = add(start, depth);
                    copy_bits(from, read, to, written, self.bits)?;
                }
            }
        }
        Some(())
    }
}

fn copy_bits(from: &[u8], read: u64, to: &mut [u8], written: u64, bits: u32) -> Option<()> {
    let span =
        |bit: u64| (bit / 8) as usize..(bit / 8 + (bit % 8 + u64::from(bits)).div_ceil(8)) as usize;
    let word = from.get(span(read))?.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
    let mut word = (word >> (read % 8) & ((1 << bits) - 1)) << (written % 8);
    for byte in to.get_mut(span(written))? {
        *byte |= word as u8;
        word >>= 8;
    }
    Some(())
}

impl Sorting {
    fn table(&self, keys: &[u8]) -> Vec<u32> {
        let keys = keys.chunks(self.elem.bytes() as usize);
        let last = (keys.len() as u32).saturating_sub(1) / self.group;
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u32::from(byte));
        let keys: Vec<u32> =
            keys.map(|key| (self.elem.decode(bits(key)) as u32).min(last)).collect();
        let mut order: Vec<u32> = (0..keys.len() as u32).collect();
        order.sort_by_key(|&k| keys[k as usize]);
        let mut header = vec![0; SORTING_HEADER_BYTES as usize / 4];
        let mut positions = order.clone();
        for (&k, position) in order.iter().zip(0..) {
            positions[k as usize] = position;
            header[0] |= u32::from(keys[k as usize] != position / self.group);
        }
        [header, order, positions].concat()
    }
}
