//! Integer arithmetic as circuits.

use super::circuit::{Bit, Circuit, FALSE, TRUE};
use std::rc::Rc;

/// Bits from the lowest up. Those of one operation are equally many, unless it says otherwise.
pub type Number = Rc<[Bit]>;

/// So many low bits of a product of two unknowns tell what it is a multiple of.
const EXACT_PRODUCT_BITS: usize = 12;

pub fn constant(value: u64, width: usize) -> Number {
    (0..width).map(|bit| if value >> bit & 1 == 1 { TRUE } else { FALSE }).collect()
}

pub fn value_of(number: &[Bit]) -> Option<u64> {
    let known = |bit| [FALSE, TRUE].iter().position(|it| it == bit);
    number.iter().rev().try_fold(0, |value, bit| Some(value << 1 | known(bit)? as u64))
}

/// `width` bits from bit `first` on, with zeros below the number and `fill` above it.
pub fn window(number: &[Bit], first: isize, width: usize, fill: Bit) -> Number {
    let bit = |at| usize::try_from(at).map_or(FALSE, |at| number.get(at).copied().unwrap_or(fill));
    (first..).take(width).map(bit).collect()
}

pub fn resized(number: &[Bit], width: usize) -> Number {
    window(number, 0, width, FALSE)
}

/// Numbers so changed compare as the signed ones do.
pub fn biased(number: &[Bit]) -> Number {
    number.iter().zip(1..).map(|(&bit, at)| if at == number.len() { !bit } else { bit }).collect()
}

pub fn inverted(number: &[Bit]) -> Number {
    number.iter().map(|&bit| !bit).collect()
}

impl Circuit {
    pub fn unknown(&mut self, width: usize) -> Number {
        (0..width).map(|_| self.free()).collect()
    }

    pub fn bitwise(&mut self, a: &[Bit], b: &[Bit], op: fn(&mut Self, Bit, Bit) -> Bit) -> Number {
        a.iter().zip(b).map(|(&a, &b)| op(self, a, b)).collect()
    }

    pub fn choose(&mut self, condition: Bit, then: &[Bit], otherwise: &[Bit]) -> Number {
        then.iter().zip(otherwise).map(|(&a, &b)| self.select(condition, a, b)).collect()
    }

    pub fn equal(&mut self, a: &[Bit], b: &[Bit]) -> Bit {
        self.bitwise(a, b, Self::xor).iter().fold(TRUE, |all, &differs| self.and(all, !differs))
    }

    pub fn is(&mut self, a: &[Bit], value: u64) -> Bit {
        self.equal(a, &constant(value, a.len()))
    }

    /// Unsigned.
    pub fn less(&mut self, a: &[Bit], b: &[Bit]) -> Bit {
        a.iter().zip(b).fold(FALSE, |below, (&a, &b)| {
            let differ = self.xor(a, b);
            self.select(differ, b, below)
        })
    }

    fn add_carrying(&mut self, a: &[Bit], b: &[Bit], mut carry: Bit) -> Number {
        let digit = |(&a, &b)| {
            let differ = self.xor(a, b);
            let sum = self.xor(differ, carry);
            carry = self.select(differ, carry, a);
            sum
        };
        a.iter().zip(b).map(digit).collect()
    }

    pub fn add(&mut self, a: &[Bit], b: &[Bit]) -> Number {
        self.add_carrying(a, b, FALSE)
    }

    pub fn subtract(&mut self, a: &[Bit], b: &[Bit]) -> Number {
        self.add_carrying(a, &inverted(b), TRUE)
    }

    /// The low bits of a product: all of them if a factor is known.
    pub fn low_product(&mut self, a: &[Bit], b: &[Bit]) -> Number {
        let (a, b) = if value_of(a).is_some() { (b, a) } else { (a, b) };
        let width = if value_of(b).is_some() { a.len() } else { EXACT_PRODUCT_BITS };
        let zero = constant(0, width);
        b.iter().take(width).zip(0..).fold(zero.clone(), |sum, (&bit, at)| {
            let term = self.choose(bit, &window(a, -at, width, FALSE), &zero);
            self.add(&sum, &term)
        })
    }

    /// Shifts right if `direction` is 1, and left if it is -1.
    pub fn shift(&mut self, a: &[Bit], amount: &[Bit], direction: isize, fill: Bit) -> Number {
        amount.iter().zip(0..).fold(a.into(), |number, (&bit, at)| {
            self.choose(bit, &window(&number, direction << at, a.len(), fill), &number)
        })
    }
}
