//! A subgroup's registers: a word and its poison for each lane.

use crate::arithmetic::Operation;
use crate::fault::Outcome;

pub type Reg = u32;
/// It always holds zero.
pub const ZERO: Reg = 0;

/// A register is one row, or several for a subgroup of more lanes.
pub const ROW_LANES: usize = 32;
pub type Row = [u32; ROW_LANES];

/// A bit for each lane.
pub type Mask = u128;

#[inline(always)]
pub fn lanes(mask: Mask) -> impl Iterator<Item = usize> {
    let (mut bits, mut later, mut base) = (mask as u64, (mask >> 64) as u64, 0);
    std::iter::from_fn(move || {
        if bits == 0 {
            (bits, later, base) = (later, 0, 64);
        }
        let lane = (bits != 0).then(|| base + bits.trailing_zeros() as usize)?;
        bits &= bits - 1;
        Some(lane)
    })
}

pub fn first_lane(mask: Mask) -> usize {
    mask.trailing_zeros() as usize
}

/// Up to 16 bytes, lowest first.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Datum {
    pub bits: u128,
    pub poison: u128,
}

pub struct Registers {
    values: Vec<Row>,
    poison: Vec<Row>,
    /// False where a register is known to have no poison.
    dirty: Vec<bool>,
    rows_each: usize,
}

impl Registers {
    pub fn new(count: usize, lanes: usize) -> Registers {
        let rows_each = lanes.div_ceil(ROW_LANES);
        let rows = || vec![[0; ROW_LANES]; count * rows_each];
        Registers { values: rows(), poison: rows(), dirty: vec![false; count], rows_each }
    }

    #[inline(always)]
    fn rows(&self, reg: Reg) -> std::ops::Range<usize> {
        reg as usize * self.rows_each..(reg as usize + 1) * self.rows_each
    }

    #[inline(always)]
    pub fn values(&self, reg: Reg) -> &[u32] {
        self.values[self.rows(reg)].as_flattened()
    }

    #[inline(always)]
    pub fn poison(&self, reg: Reg) -> &[u32] {
        self.poison[self.rows(reg)].as_flattened()
    }

    #[inline(always)]
    pub fn values_mut(&mut self, reg: Reg) -> &mut [u32] {
        let rows = self.rows(reg);
        self.values[rows].as_flattened_mut()
    }

    #[inline(always)]
    pub fn poison_mut(&mut self, reg: Reg) -> &mut [u32] {
        self.dirty[reg as usize] = true;
        let rows = self.rows(reg);
        self.poison[rows].as_flattened_mut()
    }

    #[inline(always)]
    pub fn is_dirty(&self, reg: Reg) -> bool {
        self.dirty[reg as usize]
    }

    #[inline(always)]
    pub fn clean(&mut self, reg: Reg) {
        if self.is_dirty(reg) {
            self.poison_mut(reg).fill(0);
            self.dirty[reg as usize] = false;
        }
    }

    #[inline(always)]
    pub fn compute(&mut self, operation: &Operation, regs: &[Reg; 4]) {
        let [result, a, b, c] = *regs;
        if operation.is_partial | self.is_dirty(a) | self.is_dirty(b) | self.is_dirty(c) {
            self.dirty[result as usize] =
                (operation.poison)(&mut self.poison, &self.values, self.rows_each, regs);
        } else {
            self.clean(result);
        }
        (operation.value)(&mut self.values, self.rows_each, regs);
    }

    #[inline]
    fn copy(&mut self, to: Reg, from: Reg) {
        let dirty = self.is_dirty(to) | self.is_dirty(from);
        for (to, from) in self.rows(to).zip(self.rows(from)) {
            self.values[to] = self.values[from];
            if dirty {
                self.poison[to] = self.poison[from];
            }
        }
        self.dirty[to as usize] = self.is_dirty(from);
    }

    /// Copies the lanes of `mask`.
    #[inline]
    pub fn blend(&mut self, to: Reg, from: Reg, mask: Mask) {
        if mask == Mask::MAX {
            return self.copy(to, from);
        }
        let blend = vectorized!(fn(rows: &mut [Row], to: usize, from: usize, mask: u32) {
            let (source, target) = (rows[from], &mut rows[to]);
            for lane in 0..ROW_LANES {
                let taken = (mask >> lane & 1).wrapping_neg();
                target[lane] = source[lane] & taken | target[lane] & !taken;
            }
        });
        let dirty = self.is_dirty(to) | self.is_dirty(from);
        for (row, (to, from)) in self.rows(to).zip(self.rows(from)).enumerate() {
            let mask = (mask >> (row * ROW_LANES)) as u32;
            blend(&mut self.values, to, from, mask);
            if dirty {
                blend(&mut self.poison, to, from, mask);
            }
        }
        if dirty {
            self.dirty[to as usize] = self.poison(to).iter().fold(0, |any, bits| any | bits) != 0;
        }
    }

    /// The lanes of `mask` in which a `Bool` holds.
    #[inline]
    pub fn truth(&self, reg: Reg, mask: Mask) -> Outcome<Mask> {
        let low_bits = vectorized!(fn(rows: &[Row]) -> Mask {
            let mut all = 0;
            for row in rows.iter().rev() {
                let mut bits = 0;
                for (lane, word) in row.iter().enumerate() {
                    bits |= (word & 1) << lane;
                }
                all = all << ROW_LANES | Mask::from(bits);
            }
            all
        });
        if self.is_dirty(reg) {
            let undefined = low_bits(&self.poison[self.rows(reg)]) & mask;
            if undefined != 0 {
                trap!(Undefined, first_lane(undefined), "a condition is undefined");
            }
        }
        Ok(low_bits(&self.values[self.rows(reg)]) & mask)
    }

    /// One lane of a register that steers an instruction, and so must be defined.
    #[inline(always)]
    pub fn defined(&self, reg: Reg, lane: usize) -> Outcome<u32> {
        if self.is_dirty(reg) && self.poison(reg)[lane] != 0 {
            trap!(Undefined, lane, "an address, size or count is undefined");
        }
        Ok(self.values(reg)[lane])
    }

    #[inline(always)]
    pub fn defined_wide(&self, low: Reg, high: Reg, lane: usize) -> Outcome<u64> {
        Ok(u64::from(self.defined(high, lane)?) << 32 | u64::from(self.defined(low, lane)?))
    }

    /// The value that all lanes of `mask` must agree on.
    pub fn uniform(&self, reg: Reg, mask: Mask) -> Outcome<u32> {
        let first = self.defined(reg, first_lane(mask))?;
        for lane in lanes(mask) {
            let own = self.defined(reg, lane)?;
            if own != first {
                trap!(Divergence, lane, "an argument is {own} here, and {first} in the first lane");
            }
        }
        Ok(first)
    }

    /// One lane of up to four registers.
    #[inline(always)]
    pub fn gather(&self, regs: &[Reg], lane: usize) -> Datum {
        let mut datum = Datum::default();
        for &reg in regs.iter().rev() {
            let poison = if self.is_dirty(reg) { self.poison(reg)[lane] } else { 0 };
            datum.bits = datum.bits << 32 | u128::from(self.values(reg)[lane]);
            datum.poison = datum.poison << 32 | u128::from(poison);
        }
        datum
    }

    /// Sets one lane of up to four registers, which must have been cleaned.
    #[inline(always)]
    pub fn scatter(&mut self, regs: &[Reg], lane: usize, mut datum: Datum) {
        for &reg in regs {
            self.values.as_flattened_mut()[reg as usize * self.rows_each * ROW_LANES + lane] =
                datum.bits as u32;
            if datum.poison as u32 != 0 {
                self.poison_mut(reg)[lane] = datum.poison as u32;
            }
            datum = Datum { bits: datum.bits >> 32, poison: datum.poison >> 32 };
        }
    }
}
