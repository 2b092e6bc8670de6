//! The language's exact integer arithmetic, kept symbolic for as long as it can be.

use super::bits::{Bits, ones};
use crate::index::Index;
use gemmc_dsl::model::Binary;
use gemmc_ir::{Alu, Builder, Comparison, Value};

#[derive(Clone, Debug)]
pub(super) enum Repr {
    /// A constant, or affine in the thread's coordinates.
    Index(Index),
    Bits(Bits),
    /// The low 32 bits.
    Word(Value),
}

/// An integer and the range that the checker found for it, which fits `i32` or `u32`.
#[derive(Clone, Debug)]
pub(super) struct Int {
    pub repr: Repr,
    pub min: i64,
    pub max: i64,
}

impl Int {
    pub fn constant(&self) -> Option<i64> {
        match &self.repr {
            Repr::Index(index) => index.as_constant(),
            Repr::Bits(bits) if bits.0.is_empty() => Some(0),
            _ => None,
        }
    }

    pub fn value(&self, b: &Builder) -> Value {
        match &self.repr {
            Repr::Index(index) => index.value(b),
            Repr::Bits(bits) => bits.value(b),
            Repr::Word(word) => *word,
        }
    }

    /// Its low 32 bits.
    pub fn bits(&self, b: &Builder) -> Bits {
        let len = if self.min < 0 { 32 } else { (64 - self.max.leading_zeros()).clamp(1, 32) };
        match &self.repr {
            Repr::Bits(bits) => bits.clone(),
            _ => Bits::of(self.value(b), 0, len),
        }
    }

    pub fn to_float(&self, b: &Builder) -> Value {
        let op = if self.min < 0 { Alu::SignedToFloat } else { Alu::UnsignedToFloat };
        b.alu(op, &[self.value(b)])
    }

    fn is_negative(&self, b: &Builder) -> Value {
        match self.min {
            0.. => b.bool(false),
            _ => b.alu(Alu::CompareSigned(Comparison::Lt), &[self.value(b), b.word(0)]),
        }
    }

    pub fn magnitude(&self, b: &Builder) -> Value {
        negated_if(b, self.is_negative(b), self.value(b))
    }

    /// The least and greatest value here, which coordinates may narrow.
    fn bounds(&self) -> (i64, i64) {
        match &self.repr {
            Repr::Index(index) => (index.constant, index.max()),
            _ => (self.min, self.max),
        }
    }
}

fn negated_if(b: &Builder, condition: Value, x: Value) -> Value {
    b.select(condition, b.sub(b.word(0), x), x)
}

/// `bits`, of a two's complement number `len` wide.
pub(super) fn sign_extended(b: &Builder, bits: &Bits, len: u32) -> Value {
    let top = match bits.single().filter(|slice| slice.len == len) {
        Some(slice) => b.shl(slice.word, 32 - slice.from - len),
        None => b.shl(bits.value(b), 32 - len),
    };
    b.alu(Alu::ShrSigned, &[top, b.word(32 - len)])
}

/// A comparison, as a `Bool`.
pub(super) fn compare(b: &Builder, op: Binary, x: &Int, y: &Int) -> Value {
    let ((x_min, x_max), (y_min, y_max)) = (x.bounds(), y.bounds());
    let how = match op {
        Binary::Gt => return compare(b, Binary::Lt, y, x),
        Binary::Ge => return b.not(compare(b, Binary::Lt, x, y)),
        Binary::Le => return b.not(compare(b, Binary::Lt, y, x)),
        Binary::Ne => return b.not(compare(b, Binary::Eq, x, y)),
        Binary::Lt if x_max < y_min || x_min >= y_max => return b.bool(x_max < y_min),
        Binary::Lt => Comparison::Lt,
        _ => Comparison::Eq,
    };
    let words = [x.value(b), y.value(b)];
    if x.min.min(y.min) >= 0 {
        return b.alu(Alu::Compare(how), &words);
    }
    if x.max.max(y.max) <= i32::MAX.into() {
        return b.alu(Alu::CompareSigned(how), &words);
    }
    let signs_differ = b.xor(x.is_negative(b), y.is_negative(b));
    let if_they_do = if how == Comparison::Lt { x.is_negative(b) } else { b.bool(false) };
    b.select(signs_differ, if_they_do, b.alu(Alu::Compare(how), &words))
}

/// Any operator that gives an integer.
pub(super) fn arithmetic(b: &Builder, op: Binary, x: &Int, y: &Int) -> Repr {
    affine(b, op, x, y)
        .map(Repr::Index)
        .or_else(|| sliced(b, op, x, y).map(Repr::Bits))
        .unwrap_or_else(|| {
            let word = computed(b, op, x, y);
            let signed = x.bounds().0.min(y.bounds().0) < 0 || op == Binary::Sub;
            match b.constant_of(word) {
                Some(bits) if !signed || bits <= i32::MAX as u64 => {
                    Repr::Index(Index::constant(bits as u32))
                }
                _ => Repr::Word(word),
            }
        })
}

fn affine(b: &Builder, op: Binary, x: &Int, y: &Int) -> Option<Index> {
    let (Repr::Index(index), Repr::Index(other)) = (&x.repr, &y.repr) else { return None };
    let factor = || u32::try_from(y.constant()?).ok();
    let divide =
        |divisor: u32| (index.constant >= 0 && divisor > 0).then(|| index.div_rem(b, divisor));
    match op {
        Binary::Add => Some(index.clone() + other.clone()),
        Binary::Sub => Some(index.clone() + Index::constant(-y.constant()?)),
        Binary::Mul if x.constant().is_some() && y.constant().is_none() => affine(b, op, y, x),
        Binary::Mul => Some(index.clone() * factor()?),
        Binary::Shl => Some(index.clone() * 1u32.checked_shl(factor()?)?),
        Binary::Div => Some(divide(factor()?)?.0),
        Binary::Rem => Some(divide(factor()?)?.1),
        Binary::Shr => Some(divide(1u32.checked_shl(factor()?)?)?.0),
        Binary::And => Some(divide(factor()?.checked_add(1).filter(|n| n.is_power_of_two())?)?.1),
        _ => None,
    }
}

fn sliced(b: &Builder, op: Binary, x: &Int, y: &Int) -> Option<Bits> {
    if x.constant().is_some() {
        let commutes = matches!(op, Binary::And | Binary::Mul) && y.constant().is_none();
        return commutes.then(|| sliced(b, op, y, x))?;
    }
    if x.min < 0 || y.min < 0 {
        return None;
    }
    let amount = || u32::try_from(y.constant()?).ok();
    let power = || amount().filter(|n| n.is_power_of_two()).map(u32::ilog2);
    match (op, &y.repr) {
        (Binary::Shl, _) => Some(x.bits(b).shl(amount()?)),
        (Binary::Mul, _) => Some(x.bits(b).shl(power()?)),
        (Binary::Div, _) => Some(x.bits(b).shr(power()?)),
        (Binary::Rem, _) => Some(x.bits(b).and(ones(power()?))),
        (Binary::And, _) => Some(x.bits(b).and(amount()?)),
        // The variable part of a shift is shared by the elements that differ in the constant.
        (Binary::Shr, Repr::Index(index)) if index.constant >= 0 && index.max() < 32 => {
            let variable = Index { constant: 0, ..index.clone() };
            let bits = match variable.as_constant() {
                Some(_) => x.bits(b),
                None => Bits::of(b.shr(x.value(b), variable.value(b)), 0, 32),
            };
            Some(bits.shr(index.constant as u32))
        }
        (Binary::Or | Binary::Add | Binary::Xor, Repr::Bits(other)) => {
            let bits = x.bits(b);
            (bits.mask() & other.mask() == 0).then(|| bits.join(other))
        }
        _ => None,
    }
}

/// Operands on a branch that is not taken may be anything, so divisors and shifts are kept legal.
fn computed(b: &Builder, op: Binary, x: &Int, y: &Int) -> Value {
    let (first, second) = (x.value(b), y.value(b));
    let divisor = || b.max(y.magnitude(b), 1);
    match op {
        Binary::Add | Binary::WrappingAdd => b.add(first, second),
        Binary::Sub => b.sub(first, second),
        Binary::Mul | Binary::WrappingMul => b.mul(first, second),
        Binary::Div => {
            let signs_differ = b.xor(x.is_negative(b), y.is_negative(b));
            negated_if(b, signs_differ, b.div(x.magnitude(b), divisor()))
        }
        Binary::Rem => negated_if(b, x.is_negative(b), b.rem(x.magnitude(b), divisor())),
        Binary::Shl => b.shl(first, b.min(second, 31)),
        Binary::Shr if x.min < 0 => b.alu(Alu::ShrSigned, &[first, b.min(second, 31)]),
        Binary::Shr => b.select(b.lt(second, 32), b.shr(first, b.and(second, 31)), 0),
        Binary::And => b.and(first, second),
        Binary::Or => b.or(first, second),
        Binary::Xor => b.xor(first, second),
        Binary::Min => b.select(compare(b, Binary::Lt, x, y), first, second),
        Binary::Max => b.select(compare(b, Binary::Lt, x, y), second, first),
        _ => b.select(compare(b, op, x, y), b.word(1), 0),
    }
}
