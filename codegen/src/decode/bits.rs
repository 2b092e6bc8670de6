//! Integers that are still slices of loaded words, and the cheapest ways to move several of them
//! into the lanes of one word.

use gemmc_ir::{Alu, Builder, Value};

/// `len` bits of `word` starting at `from`, standing at bit `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub word: Value,
    pub from: u32,
    pub len: u32,
    pub to: u32,
}

/// An unsigned integer made of disjoint slices, lowest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bits(pub Vec<Slice>);

pub fn ones(len: u32) -> u32 {
    u32::MAX.checked_shr(32 - len).unwrap_or(0)
}

/// `pattern` in every lane of a word.
pub fn repeated(pattern: u32, lane_bits: u32) -> u32 {
    (0..32 / lane_bits).fold(0, |word, lane| word | pattern << (lane * lane_bits))
}

impl Slice {
    fn mask(&self) -> u32 {
        ones(self.len) << self.to
    }

    /// How far left it moves.
    fn travel(&self) -> i32 {
        self.to as i32 - self.from as i32
    }
}

impl Bits {
    pub fn of(word: Value, from: u32, len: u32) -> Bits {
        Bits(vec![Slice { word, from, len, to: 0 }])
    }

    pub fn mask(&self) -> u32 {
        self.0.iter().fold(0, |mask, slice| mask | slice.mask())
    }

    /// Its one slice, if it is nothing but that.
    pub fn single(&self) -> Option<Slice> {
        match self.0[..] {
            [slice] if slice.to == 0 => Some(slice),
            _ => None,
        }
    }

    pub fn and(&self, mask: u32) -> Bits {
        let mut kept = Vec::new();
        for slice in &self.0 {
            let mut rest = slice.mask() & mask;
            while rest != 0 {
                let to = rest.trailing_zeros();
                let len = (rest >> to).trailing_ones();
                kept.push(Slice { word: slice.word, from: slice.from + to - slice.to, len, to });
                rest &= !(ones(len) << to);
            }
        }
        Bits(kept)
    }

    pub fn shl(&self, amount: u32) -> Bits {
        let kept = self.and(u32::MAX.checked_shr(amount).unwrap_or(0)).0;
        Bits(kept.into_iter().map(|slice| Slice { to: slice.to + amount, ..slice }).collect())
    }

    pub fn shr(&self, amount: u32) -> Bits {
        let kept = self.and(u32::MAX.checked_shl(amount).unwrap_or(0)).0;
        Bits(kept.into_iter().map(|slice| Slice { to: slice.to - amount, ..slice }).collect())
    }

    /// Both together. They must not overlap.
    pub fn join(&self, other: &Bits) -> Bits {
        let mut slices: Vec<Slice> = self.0.iter().chain(&other.0).copied().collect();
        slices.sort_by_key(|slice| slice.to);
        Bits(slices)
    }

    pub fn value(&self, b: &Builder) -> Value {
        // Eight nibbles meet in two planes of four bytes, each of which a permute lines up.
        if self.0.len() == 8 && self.0.iter().all(|slice| slice.len == 4) {
            let plane = |first: usize| self.0[first..].iter().step_by(2).copied().collect();
            return (0..2).fold(b.word(0), |rest, first| gather_plane(b, rest, plane(first), 8));
        }
        self.0.iter().fold(b.word(0), |rest, slice| insert(b, rest, slice.word, &[*slice]))
    }
}

pub fn shift_left(b: &Builder, word: Value, amount: i32) -> Value {
    if amount < 0 { b.shr(word, amount.unsigned_abs()) } else { b.shl(word, amount as u32) }
}

/// Adds to `rest` slices of `word` that all travel as far as the first.
fn insert(b: &Builder, rest: Value, word: Value, slices: &[Slice]) -> Value {
    let mask = slices.iter().fold(0, |mask, slice| mask | slice.mask());
    b.alu(Alu::AndOr, &[shift_left(b, word, slices[0].travel()), b.word(mask), rest])
}

/// A word whose bytes are the given bytes of other words; `None` is any.
pub fn arrange(b: &Builder, bytes: [Option<(Value, u32)>; 4]) -> Value {
    let mut words: Vec<Value> = Vec::new();
    for (word, _) in bytes.into_iter().flatten() {
        if !words.contains(&word) {
            words.push(word);
        }
    }
    let Some(&first) = words.first() else { return b.word(0) };
    let second = words.get(1).copied().unwrap_or(first);
    let selector = (0..4).fold(0, |selector, at| {
        let choice = match bytes[at as usize] {
            Some((word, byte)) if word == first => byte,
            Some((word, byte)) if word == second => byte + 4,
            _ => at,
        };
        selector | choice << (4 * at)
    });
    let merged = b.permute(first, second, selector);
    if words.len() <= 2 {
        return merged;
    }
    let is_merged = |word: Value| word == first || word == second;
    let rest = [0, 1, 2, 3].map(|at| {
        bytes[at as usize].map(|byte| if is_merged(byte.0) { (merged, at) } else { byte })
    });
    arrange(b, rest)
}

/// A word with each of `lanes` in its own equal share, over the constant bits `fill`.
pub fn gather(b: &Builder, lanes: &[Bits], fill: u32) -> Value {
    let lane_bits = 32 / lanes.len() as u32;
    let placed = lanes.iter().zip(0..).map(|(bits, lane)| bits.shl(lane * lane_bits));
    let placed: Vec<Bits> = placed.collect();
    if let Some(word) = gather_whole_bytes(b, &placed, fill) {
        return word;
    }
    let planes = placed.iter().map(|bits| bits.0.len()).max().unwrap_or(0);
    (0..planes).fold(b.word(fill), |rest, plane| {
        let slices = placed.iter().filter_map(|bits| bits.0.get(plane).copied());
        gather_plane(b, rest, slices.collect(), lane_bits)
    })
}

fn gather_whole_bytes(b: &Builder, placed: &[Bits], fill: u32) -> Option<Value> {
    let mut bytes = [0, 1, 2, 3].map(|at| Some((b.word(fill), at)));
    for slice in placed.iter().flat_map(|bits| &bits.0) {
        if (slice.from | slice.len | slice.to) % 8 != 0 {
            return None;
        }
        for byte in 0..slice.len / 8 {
            bytes[(slice.to / 8 + byte) as usize] = Some((slice.word, slice.from / 8 + byte));
        }
    }
    // Two bytes of different words first meet by halves, which their neighbours then share.
    if let [Some((low, i)), Some((one, _)), Some((high, j)), Some((other, _))] = bytes
        && [one, other] == [b.word(fill); 2]
        && low != high
        && ![low, high].contains(&one)
    {
        let halves = [(low, i & 2), (low, i | 1), (high, j & 2), (high, j | 1)];
        let word = arrange(b, halves.map(Some));
        (bytes[0], bytes[2]) = (Some((word, i % 2)), Some((word, 2 + j % 2)));
    }
    Some(arrange(b, bytes))
}

fn gather_plane(b: &Builder, rest: Value, slices: Vec<Slice>, lane_bits: u32) -> Value {
    let first = slices[0];
    if slices.iter().all(|slice| slice.word == first.word && slice.travel() == first.travel()) {
        return insert(b, rest, first.word, &slices);
    }
    let lined_up = line_up_bytes(b, &slices, lane_bits).or_else(|| spread(b, &slices));
    if let Some(slices) = lined_up {
        return insert(b, rest, slices[0].word, &slices);
    }
    let runs = slices.chunk_by(|a, b| a.word == b.word);
    if runs.clone().any(|run| (3..slices.len()).contains(&run.len())) {
        return runs.fold(rest, |rest, run| gather_plane(b, rest, run.into(), lane_bits));
    }
    let together = |a: &Slice, b: &Slice| a.word == b.word && a.travel() == b.travel();
    slices.chunk_by(together).fold(rest, |rest, run| insert(b, rest, run[0].word, run))
}

/// Permutes into each lane the bytes around its slice, if all then travel equally. The window is
/// the widest possible, so that the slices beside these share the permute.
fn line_up_bytes(b: &Builder, slices: &[Slice], lane_bits: u32) -> Option<Vec<Slice>> {
    [lane_bits, 8].into_iter().find_map(|window| {
        let moved = slices.iter().map(|slice| Slice {
            from: slice.to / lane_bits * lane_bits + slice.from % window,
            ..*slice
        });
        let mut moved: Vec<Slice> = moved.collect();
        let fits = |slice: &Slice| slice.from % window + slice.len <= lane_bits;
        if !moved.iter().all(|slice| fits(slice) && slice.travel() == moved[0].travel()) {
            return None;
        }
        let mut bytes = [None; 4];
        for slice in slices {
            let (lane, start) = (slice.to / lane_bits, slice.from / window * window / 8);
            for byte in 0..(lane_bits / 8).min(4 - start) {
                bytes[(lane * lane_bits / 8 + byte) as usize] = Some((slice.word, start + byte));
            }
        }
        let word = arrange(b, bytes);
        moved.iter_mut().for_each(|slice| slice.word = word);
        Some(moved)
    })
}

/// Fans out slices that lie close together in one word, by one multiplication whose copies do
/// not overlap.
fn spread(b: &Builder, slices: &[Slice]) -> Option<Vec<Slice>> {
    let first = slices[0];
    let copies = slices.iter().map(|slice| u32::try_from(slice.travel() - first.travel()).ok());
    let copies: Vec<u32> = copies.collect::<Option<_>>()?;
    let gap = copies.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).min()?;
    let window = 1 << gap.checked_ilog2()?;
    let multiplier = copies.iter().fold(0u32, |sum, &copy| sum | 1u32.wrapping_shl(copy));
    if slices.len() > 2
        && let Some(word) = spread_alone(b, slices, gap, multiplier)
    {
        return Some(slices.iter().map(|&slice| Slice { word, from: slice.to, ..slice }).collect());
    }
    let start = first.from / window * window;
    let fits = |(slice, copy): (&Slice, &u32)| {
        let end = slice.from + slice.len;
        slice.word == first.word
            && slice.from >= start
            && end <= start + window
            && end - start + copy <= 32
    };
    if !slices.iter().zip(&copies).all(fits) {
        return None;
    }
    let word = b.mul(Bits::of(first.word, start, window).value(b), multiplier);
    let moved = slices.iter().zip(&copies);
    Some(moved.map(|(s, copy)| Slice { word, from: s.from - start + copy, ..*s }).collect())
}

/// Where the product serves only these slices, it may as well put them in their places.
fn spread_alone(b: &Builder, slices: &[Slice], gap: u32, multiplier: u32) -> Option<Value> {
    let first = slices[0];
    let is_near = |slice: &Slice| {
        slice.word == first.word
            && slice.from >= first.from
            && slice.from + slice.len <= first.from + gap
    };
    let lowered = first.travel().min(0).unsigned_abs().next_multiple_of(8).min(first.from);
    let raised = u32::try_from(first.travel() + lowered as i32)
        .ok()
        .filter(|_| slices.iter().all(is_near))?;
    let mask =
        slices.iter().fold(0, |mask, slice| mask | ones(slice.len) << (slice.from - lowered));
    Some(b.mul(b.and(b.shr(first.word, lowered), mask), multiplier << raised))
}
