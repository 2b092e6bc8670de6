//! Arithmetic on whole registers. Each operation is a pair of loops over lanes, chosen once.

pub mod narrow;
mod poison;
mod value;

use crate::registers::{Reg, Row};
use gemmc_ir::{Alu, Type};

/// `(values, rows in a register, [result, a, b, c])`.
type ValueLoop = fn(&mut [Row], usize, &[Reg; 4]);
/// `(poison, values, rows in a register, [result, a, b, c])`, saying whether the result has any.
type PoisonLoop = fn(&mut [Row], &[Row], usize, &[Reg; 4]) -> bool;

#[derive(Clone, Copy)]
pub struct Operation {
    pub value: ValueLoop,
    pub poison: PoisonLoop,
    /// Defined arguments may still give an undefined result.
    pub is_partial: bool,
}

/// The steps from which arithmetic on two words is made.
#[derive(Clone, Copy)]
pub enum Limb {
    Copy,
    /// The carry of `a + b`.
    Carry,
    AddThree,
    /// `a - b - c`.
    SubtractTwo,
    /// The high word of `a * b`.
    MultiplyHigh,
    MultiplyAdd,
    /// The high word of `(low, high)` shifted left.
    FunnelLeft,
}

impl Operation {
    /// `alu` on one-word arguments, the first of type `ty`. `last` is the last if it is constant.
    pub fn of(alu: Alu, ty: Type, last: Option<u32>) -> Operation {
        let is_partial = match alu {
            Alu::Div | Alu::Rem => ty == Type::Word && last.is_none_or(|divisor| divisor == 0),
            Alu::Shl | Alu::Shr | Alu::ShrSigned | Alu::FunnelShr => last.is_none_or(|by| by > 31),
            Alu::Permute => last.is_none_or(|selector| selector & 0x8888 != 0),
            Alu::FloatToSigned => true,
            _ => false,
        };
        Operation { value: value::of(alu, ty), poison: poison::of(alu, ty), is_partial }
    }

    pub fn limb(limb: Limb) -> Operation {
        Operation { value: value::of_limb(limb), poison: poison::of_limb(limb), is_partial: false }
    }
}

/// Where one row of each of `regs` is.
#[inline(always)]
fn rows_of(regs: &[Reg; 4], rows_each: usize, row: usize) -> [usize; 4] {
    let at = |index: usize| regs[index] as usize * rows_each + row;
    [at(0), at(1), at(2), at(3)]
}

#[inline(always)]
fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let byte = |index: u32| {
        let choice = selector >> (4 * index);
        (if choice & 4 == 0 { low } else { high } >> (8 * (choice & 3)) & 0xff) << (8 * index)
    };
    byte(0) | byte(1) | byte(2) | byte(3)
}

#[inline(always)]
fn funnel_right(low: u32, high: u32, by: u32) -> u32 {
    low >> (by & 31) | high << 1 << (!by & 31)
}

#[cfg(test)]
mod tests;
