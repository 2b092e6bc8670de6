//! Arithmetic on ranges of integers. A bool is 0 or 1.

use crate::model::{Binary, Unary};

/// Ends saturate here, far outside 32 bits and far from overflowing.
const HUGE: i64 = 1 << 62;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interval {
    pub min: i64,
    pub max: i64,
}

impl Interval {
    pub const EMPTY: Interval = Interval { min: HUGE, max: -HUGE };
    pub const ALL: Interval = Interval { min: -HUGE, max: HUGE };
    pub const EITHER: Interval = Interval { min: 0, max: 1 };
    pub const I32: Interval = Interval { min: i32::MIN as i64, max: i32::MAX as i64 };
    pub const U32: Interval = Interval { min: 0, max: u32::MAX as i64 };

    pub fn new(min: i64, max: i64) -> Interval {
        Interval { min: min.clamp(-HUGE, HUGE), max: max.clamp(-HUGE, HUGE) }
    }

    pub fn point(value: i64) -> Interval {
        Interval::new(value, value)
    }

    pub fn single(self) -> Option<i64> {
        (self.min == self.max).then_some(self.min)
    }

    pub fn is_empty(self) -> bool {
        self.min > self.max
    }

    pub fn within(self, outer: Interval) -> bool {
        outer.min <= self.min && self.max <= outer.max
    }

    pub fn fits_a_word(self) -> bool {
        self.within(Interval::I32) || self.within(Interval::U32)
    }

    pub fn magnitude(self) -> i64 {
        self.max.max(-self.min)
    }

    pub fn union(self, other: Interval) -> Interval {
        Interval { min: self.min.min(other.min), max: self.max.max(other.max) }
    }

    pub fn intersection(self, other: Interval) -> Interval {
        Interval { min: self.min.max(other.min), max: self.max.min(other.max) }
    }

    /// Each value moved into `bounds`.
    pub fn clamped(self, bounds: Interval) -> Interval {
        Interval {
            min: self.min.clamp(bounds.min, bounds.max),
            max: self.max.clamp(bounds.min, bounds.max),
        }
    }

    /// For an operator that takes and gives an integer.
    pub fn unary(self, op: Unary) -> Interval {
        let Interval { min, max } = self;
        match (op, self.single()) {
            (Unary::FromBits(elem), Some(bits)) => Interval::point(elem.decode(bits as u32) as i64),
            (Unary::FromBits(elem), None) => {
                let all =
                    elem.int_range().map_or(Interval::ALL, |(min, max)| Interval { min, max });
                if self.within(all) { self } else { all }
            }
            (Unary::Neg, _) => Interval::new(-max, -min),
            (Unary::Not, _) => Interval::new(!max, !min),
            (Unary::Abs, _) => Interval::new(min.max(-max).max(0), self.magnitude()),
            (_, Some(value)) => op.on_int(value).map_or(Interval::ALL, Interval::point),
            _ if min < 0 => Interval::new(0, 32),
            _ => Interval::new(0, ones_covering(max).count_ones().min(32).into()),
        }
    }

    /// A divisor of zero, or a shift outside a word, gives some range and is reported elsewhere.
    pub fn binary(self, op: Binary, b: Interval) -> Interval {
        let a = self;
        if let Some(exact) = a.single().zip(b.single()).and_then(|(a, b)| op.on_ints(a, b)) {
            return Interval::point(exact);
        }
        let shifts = b.clamped(Interval::new(0, 31));
        match op {
            Binary::Add => a.corners(b, i64::saturating_add),
            Binary::Sub => a.corners(b, i64::saturating_sub),
            Binary::Mul => a.corners(b, i64::saturating_mul),
            Binary::WrappingAdd => a.binary(Binary::Add, b).wrapped(),
            Binary::WrappingMul => a.binary(Binary::Mul, b).wrapped(),
            Binary::Min => a.corners(b, i64::min),
            Binary::Max => a.corners(b, i64::max),
            Binary::Shl => a.corners(shifts, |a, bits| a.saturating_mul(1 << bits)),
            Binary::Shr => a.corners(shifts, |a, bits| a >> bits),
            Binary::Div if b.min > 0 || b.max < 0 => a.corners(b, |a, b| a / b),
            Binary::Div => Interval::new(-a.magnitude(), a.magnitude()),
            Binary::Rem => {
                let most = (b.magnitude() - 1).max(0);
                Interval::new(a.min.clamp(-most, 0), a.max.clamp(0, most))
            }
            Binary::And | Binary::Or | Binary::Xor => a.bitwise(op, b),
            Binary::Eq | Binary::Ne if a.intersection(b).is_empty() => {
                Interval::point((op == Binary::Ne).into())
            }
            Binary::Eq | Binary::Ne => Interval::EITHER,
            _ => a.corners(b, |a, b| (op.compare(a, b) == Some(true)).into()),
        }
    }

    fn wrapped(self) -> Interval {
        if self.within(Interval::U32) { self } else { Interval::U32 }
    }

    /// For a function that is monotonic in each operand.
    fn corners(self, b: Interval, f: impl Fn(i64, i64) -> i64) -> Interval {
        let corners =
            [f(self.min, b.min), f(self.min, b.max), f(self.max, b.min), f(self.max, b.max)];
        corners.map(Interval::point).into_iter().fold(Interval::EMPTY, Interval::union)
    }

    fn bitwise(self, op: Binary, b: Interval) -> Interval {
        let a = self;
        let ones = ones_covering(a.max.max(b.max).max(!a.min).max(!b.min));
        let most = ones.min(a.max.saturating_add(b.max));
        match (op, a.min >= 0, b.min >= 0) {
            (Binary::And, true, true) => Interval::new(0, a.max.min(b.max)),
            (Binary::And, true, false) => Interval::new(0, a.max),
            (Binary::And, false, true) => Interval::new(0, b.max),
            (Binary::Or, true, true) => Interval::new(a.min.max(b.min), most),
            (_, true, true) => Interval::new(0, most),
            _ => Interval::new(!ones, ones),
        }
    }
}

/// The least `2^n - 1` that is no less than `value`.
fn ones_covering(value: i64) -> i64 {
    u64::MAX.checked_shr(value.leading_zeros()).unwrap_or(0) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn intervals() -> impl Iterator<Item = Interval> {
        const ENDS: [i64; 9] = [-9, -8, -1, 0, 1, 2, 5, 8, 15];
        ENDS.into_iter()
            .flat_map(|min| ENDS.map(|max| Interval { min, max }))
            .filter(|i| !i.is_empty())
    }

    #[test]
    fn every_result_lies_in_its_range() {
        use Binary::*;
        for (a, b) in intervals().flat_map(|a| intervals().map(move |b| (a, b))) {
            let arithmetic = [Add, Sub, Mul, Div, Rem, Min, Max, WrappingAdd, WrappingMul];
            for op in arithmetic.into_iter().chain([Shl, Shr, And, Or, Xor, Eq, Ne, Lt, Le, Gt, Ge])
            {
                let results = (a.min..=a.max)
                    .flat_map(|x| (b.min..=b.max).filter_map(move |y| op.on_ints(x, y)));
                let seen = results.map(Interval::point).fold(Interval::EMPTY, Interval::union);
                assert!(seen.within(a.binary(op, b)), "{a:?} {op:?} {b:?}");
            }
        }
        for a in intervals() {
            for op in [Unary::Neg, Unary::Not, Unary::Abs, Unary::Popcount] {
                let mut results = (a.min..=a.max).filter_map(|x| op.on_int(x));
                assert!(results.all(|x| Interval::point(x).within(a.unary(op))), "{op:?} {a:?}");
            }
        }
    }
}
