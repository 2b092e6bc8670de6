//! Affine indices: the mixed-radix algebra shared by thread layouts and a format's axes.
//!
//! A coordinate such as `256 * step + 64 * lane + 5` keeps its structure through `/` and `%`. That
//! is how the decoder learns, while compiling, which word and bit an element lies in.

use gemmc_dsl::model::DimId;
use gemmc_ir::{Builder, Value};
use std::ops::{Add, Mul};

/// `coefficient * value`, where `value` is a `Word` in `0..=max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    pub value: Value,
    pub coefficient: u32,
    pub max: u32,
}

/// A constant plus terms, greatest coefficient first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Index {
    pub terms: Vec<Term>,
    pub constant: i64,
}

/// The greatest size of a dimension.
pub const MAX_EXTENT: u32 = i32::MAX as u32;

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

impl Index {
    pub fn constant(constant: impl Into<i64>) -> Index {
        Index { terms: Vec::new(), constant: constant.into() }
    }

    /// A value that is less than `count`.
    pub fn below(value: Value, count: u32) -> Index {
        let term = Term { value, coefficient: 1, max: count.saturating_sub(1) };
        Index { terms: if count > 1 { vec![term] } else { Vec::new() }, constant: 0 }
    }

    /// A value that is bounded only by a dimension.
    pub fn of(value: Value) -> Index {
        Index::below(value, MAX_EXTENT)
    }

    pub fn as_constant(&self) -> Option<i64> {
        self.terms.is_empty().then_some(self.constant)
    }

    pub fn max(&self) -> i64 {
        let reach = |term: &Term| i64::from(term.coefficient).saturating_mul(term.max.into());
        self.terms.iter().map(reach).fold(self.constant, i64::saturating_add)
    }

    /// What the terms are all multiples of; 0 if there are none.
    pub fn step(&self) -> u64 {
        self.terms.iter().fold(0, |step, term| gcd(step, term.coefficient.into()))
    }

    /// The index as a `Word`.
    pub fn value(&self, b: &Builder) -> Value {
        let terms = self.terms.iter().map(|term| b.mul(term.value, term.coefficient));
        b.add(b.sum(b.word(0), terms), self.constant as u32)
    }

    /// Quotient and remainder of an index that is not negative. Arithmetic is emitted only for
    /// the terms that straddle `divisor`.
    pub fn div_rem(&self, b: &Builder, divisor: u32) -> (Index, Index) {
        if divisor == 1 {
            return (self.clone(), Index::default());
        }
        let (mut quotient, rest) = self.split(divisor);
        if rest.max() < divisor.into() {
            return (quotient, rest);
        }
        let mut unit = divisor;
        let mut units = rest.terms.iter().map(|term| {
            unit = gcd(unit.into(), term.coefficient.into()) as u32;
            unit
        });
        let unit = units.find(|&unit| rest.split(unit).1.max() < unit.into()).unwrap_or(1);
        let (units, fine) = rest.split(unit);
        let (value, radix) = (units.value(b), divisor / unit);
        let count = (units.max() / i64::from(radix) + 1).min(MAX_EXTENT.into()) as u32;
        quotient = quotient + Index::below(b.div(value, radix), count);
        (quotient, Index::below(b.rem(value, radix), radix) * unit + fine)
    }

    /// `(whole, rest)` such that the index is `whole * unit + rest`.
    fn split(&self, unit: u32) -> (Index, Index) {
        let mut whole = Index::constant(self.constant.div_euclid(unit.into()));
        let mut rest = Index::constant(self.constant.rem_euclid(unit.into()));
        for &term in &self.terms {
            if term.coefficient.is_multiple_of(unit) {
                whole.terms.push(Term { coefficient: term.coefficient / unit, ..term });
            } else {
                rest.terms.push(term);
            }
        }
        (whole, rest)
    }
}

impl Add for Index {
    type Output = Index;

    fn add(mut self, other: Index) -> Index {
        self.constant += other.constant;
        self.terms.extend(other.terms);
        self.terms.sort_by_key(|term| (std::cmp::Reverse(term.coefficient), term.value));
        self
    }
}

impl Add<u32> for Index {
    type Output = Index;

    fn add(self, constant: u32) -> Index {
        Index { constant: self.constant + i64::from(constant), ..self }
    }
}

impl Mul<u32> for Index {
    type Output = Index;

    /// Coefficients wrap like the `Word`s that they multiply.
    fn mul(mut self, factor: u32) -> Index {
        self.constant = self.constant.wrapping_mul(factor.into());
        self.terms.retain_mut(|term| {
            term.coefficient = term.coefficient.wrapping_mul(factor);
            term.coefficient != 0
        });
        self
    }
}

/// A coordinate along some of a kernel's dimensions. The others read as 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Point(Vec<(DimId, Index)>);

impl Point {
    pub fn has(&self, dim: DimId) -> bool {
        self.0.iter().any(|(known, _)| *known == dim)
    }

    pub fn at(&self, dim: DimId) -> Index {
        let found = self.0.iter().rfind(|(known, _)| *known == dim);
        found.map(|(_, index)| index.clone()).unwrap_or_default()
    }

    pub fn with(&self, dim: DimId, index: Index) -> Point {
        self.and(&Point(vec![(dim, index)]))
    }

    /// The coordinates of both; `other`'s win.
    pub fn and(&self, other: &Point) -> Point {
        Point([&self.0[..], &other.0].concat())
    }
}
