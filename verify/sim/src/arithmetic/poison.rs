//! The loops that say which bits of a result are undefined.
//!
//! A product with a defined zero is defined unless the other factor is infinite or NaN. Unwritten
//! bytes hold 0xff, so garbage that could be a NaN is one.

use super::narrow::widen;
use super::{Limb, PoisonLoop, funnel_right, permute, rows_of};
use crate::registers::{ROW_LANES, Reg, Row};
use gemmc_ir::Type::F32;
use gemmc_ir::{Alu, Half, Type};

#[derive(Clone, Copy)]
struct Word {
    bits: u32,
    poison: u32,
}

macro_rules! lanewise {
    (|$a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {
        vectorized!(fn(poison: &mut [Row], values: &[Row], rows_each: usize, regs: &[Reg; 4]) -> bool {
            let mut any = 0;
            for row in 0..rows_each {
                let at = rows_of(regs, rows_each, row);
                let arg = |index: usize| (&values[at[index]], &poison[at[index]]);
                let args = (arg(1), arg(2), arg(3));
                let mut results = [0; ROW_LANES];
                for (lane, result) in results.iter_mut().enumerate() {
                    let word = |arg: (&Row, &Row)| Word { bits: arg.0[lane], poison: arg.1[lane] };
                    let ($a, $b, $c) = (word(args.0), word(args.1), word(args.2));
                    *result = $result;
                    any |= *result;
                }
                poison[at[0]] = results;
            }
            any != 0
        })
    };
}

pub fn of(alu: Alu, ty: Type) -> PoisonLoop {
    use Alu::*;
    match (alu, ty) {
        (Mul, F32) | (Fma, _) => lanewise!(|a, b, c| all_if(float_product(a, b) | c.is_tainted())),
        (Compare(_) | CompareSigned(_), _) => lanewise!(|a, b, _| (a.poison | b.poison).min(1)),
        (Add | Sub | Div | Min | Max, F32) => everything(),
        (Add, _) => lanewise!(|a, b, _| sum(a, b)),
        (Sub, _) => lanewise!(|a, b, _| sum(a.not(), b)),
        (Mul, _) => lanewise!(|a, b, _| product(a, b)),
        (Div, _) => {
            lanewise!(|a, b, _| all_if(b.is_tainted() | (b.bits == 0)) | below(a, a.most()))
        }
        (Rem, _) => lanewise!(|a, b, _| all_if(b.is_tainted() | (b.bits == 0)) | below(a, b.bits)),
        (Min, _) => lanewise!(|a, b, _| below(a, a.most().min(b.most())) | below(b, a.most())),
        (And, _) => lanewise!(|a, b, _| a.and(b).poison),
        (Or, _) => lanewise!(|a, b, _| a.or(b).poison),
        (Xor, _) => lanewise!(|a, b, _| a.poison | b.poison),
        (AndOr, _) => lanewise!(|a, b, c| a.and(b).or(c).poison),
        (BitSelect, _) => lanewise!(|a, b, c| a.and(b).or(a.not().and(c)).poison),
        (Shl, _) => lanewise!(|a, b, _| a.poison.wrapping_shl(b.bits) | amount(b)),
        (Shr, _) => lanewise!(|a, b, _| a.poison.wrapping_shr(b.bits) | amount(b)),
        (ShrSigned, _) => {
            lanewise!(|a, b, _| (a.poison as i32).wrapping_shr(b.bits) as u32 | amount(b))
        }
        (FunnelShr, _) => lanewise!(|a, b, c| funnel_right(a.poison, b.poison, c.bits) | amount(c)),
        (Permute, _) => lanewise!(|a, b, c| permute(a.poison, b.poison, c.bits) | selector(c)),
        (Select, _) => lanewise!(|a, b, c| {
            let chosen = if a.bits != 0 { b.poison } else { c.poison };
            if a.poison & 1 == 0 { chosen } else { b.poison | c.poison | b.bits ^ c.bits }
        }),
        (Popcount, _) => lanewise!(|a, _, _| below(a, 32)),
        (Dot4, _) => lanewise!(|a, b, c| {
            let counts = bytes(a.poison) & bytes(b.most()) | bytes(b.poison) & bytes(a.most());
            all_if(counts | c.poison != 0)
        }),
        (Dot2, _) => lanewise!(|a, b, c| all_if(pair_product(Half::F16, a, b, c) != 0)),
        (Widen | Narrow | Bitcast | Neg, _) => of_limb(Limb::Copy),
        (FloatToSigned, _) => lanewise!(|a, _, _| {
            all_if(
                a.is_tainted() | !(-2147483648.0..2147483648.0).contains(&f32::from_bits(a.bits)),
            )
        }),
        (UnpackHalf { high: false, .. }, _) => lanewise!(|a, _, _| all_if(a.poison << 16 != 0)),
        (UnpackHalf { high: true, .. }, _) => lanewise!(|a, _, _| all_if(a.poison >> 16 != 0)),
        (PackHalves(_), _) => lanewise!(|a, b, _| halves(a.is_tainted(), b.is_tainted())),
        (PairAdd(_), _) => lanewise!(|a, b, _| {
            halves((a.poison | b.poison) << 16 != 0, (a.poison | b.poison) >> 16 != 0)
        }),
        (PairMul(Half::F16) | PairFma(Half::F16), _) => {
            lanewise!(|a, b, c| pair_product(Half::F16, a, b, c))
        }
        (PairMul(_) | PairFma(_), _) => lanewise!(|a, b, c| pair_product(Half::BF16, a, b, c)),
        (E4m3ToHalves, _) => {
            lanewise!(|a, _, _| halves(a.poison & 0xff != 0, a.poison & 0xff00 != 0))
        }
        (PackFp8(_), _) => {
            lanewise!(|a, b, _| halves(a.is_tainted(), b.is_tainted()) >> 8 & 0xffff)
        }
        _ => everything(),
    }
}

pub fn of_limb(limb: Limb) -> PoisonLoop {
    match limb {
        Limb::Copy => lanewise!(|a, _, _| a.poison),
        Limb::Carry => {
            lanewise!(|a, b, _| u32::from((a.most() > !b.most()) != (a.least() > !b.least())))
        }
        Limb::MultiplyHigh => lanewise!(|a, b, _| {
            let overflows = (u64::from(a.most()) * u64::from(b.most())) >> 32 != 0;
            all_if(overflows & (a.is_tainted() | b.is_tainted()))
        }),
        Limb::MultiplyAdd => lanewise!(|a, b, c| all_if(product(a, b) | c.poison != 0)),
        Limb::FunnelLeft => lanewise!(|a, b, c| {
            b.poison << (c.bits & 31) | a.poison >> 1 >> (!c.bits & 31) | amount(c)
        }),
        Limb::AddThree | Limb::SubtractTwo => everything(),
    }
}

fn everything() -> PoisonLoop {
    lanewise!(|a, b, c| all_if(a.poison | b.poison | c.poison != 0))
}

impl Word {
    #[inline(always)]
    fn is_tainted(self) -> bool {
        self.poison != 0
    }

    #[inline(always)]
    fn least(self) -> u32 {
        self.bits & !self.poison
    }

    #[inline(always)]
    fn most(self) -> u32 {
        self.bits | self.poison
    }

    #[inline(always)]
    fn not(self) -> Word {
        Word { bits: !self.bits, ..self }
    }

    #[inline(always)]
    fn and(self, other: Word) -> Word {
        let poison = (self.poison | other.poison) & self.most() & other.most();
        Word { bits: self.bits & other.bits, poison }
    }

    #[inline(always)]
    fn or(self, other: Word) -> Word {
        self.not().and(other.not()).not()
    }
}

#[inline(always)]
fn all_if(condition: bool) -> u32 {
    u32::from(condition).wrapping_neg()
}

#[inline(always)]
fn halves(low: bool, high: bool) -> u32 {
    all_if(low) >> 16 | all_if(high) << 16
}

/// The top bit of each byte that is not zero.
#[inline(always)]
fn bytes(word: u32) -> u32 {
    (((word & 0x7f7f_7f7f) + 0x7f7f_7f7f) | word) & 0x8080_8080
}

/// If `source` is tainted, every bit of a result that cannot pass `limit`.
#[inline(always)]
fn below(source: Word, mut limit: u32) -> u32 {
    for by in [1, 2, 4, 8, 16] {
        limit |= limit >> by;
    }
    limit & all_if(source.is_tainted())
}

/// A carry is defined where the least and the greatest sum agree on it.
#[inline(always)]
fn sum(a: Word, b: Word) -> u32 {
    a.poison | b.poison | a.least().wrapping_add(b.least()) ^ a.most().wrapping_add(b.most())
}

#[inline(always)]
fn product(a: Word, b: Word) -> u32 {
    let lowest = |bits: u32| bits & bits.wrapping_neg();
    let from = |tainted: Word, other: Word| {
        lowest(tainted.poison).wrapping_mul(lowest(other.most())).wrapping_neg()
    };
    let greatest = (u64::from(a.most()) * u64::from(b.most())).min(u32::MAX.into()) as u32;
    from(a, b) & below(a, greatest) | from(b, a) & below(b, greatest)
}

#[inline(always)]
fn amount(by: Word) -> u32 {
    all_if(by.is_tainted() | (by.bits > 31))
}

/// The bytes that a selector chooses by an undefined or illegal nibble.
#[inline(always)]
fn selector(selector: Word) -> u32 {
    let bad = selector.poison | selector.bits & 0x8888;
    let byte = |index: u32| all_if(bad >> (4 * index) & 15 != 0) & 0xff << (8 * index);
    byte(0) | byte(1) | byte(2) | byte(3)
}

#[inline(always)]
fn float_product(a: Word, b: Word) -> bool {
    let cancels = |zero: Word, other: Word| {
        !zero.is_tainted() & (zero.bits << 1 == 0) & f32::from_bits(other.bits).is_finite()
    };
    (a.is_tainted() | b.is_tainted()) & !cancels(a, b) & !cancels(b, a)
}

#[inline(always)]
fn pair_product(half: Half, a: Word, b: Word, c: Word) -> u32 {
    let low = float_product(lane(half, a, 0), lane(half, b, 0)) | (c.poison << 16 != 0);
    halves(low, float_product(lane(half, a, 16), lane(half, b, 16)) | (c.poison >> 16 != 0))
}

#[inline(always)]
fn lane(half: Half, pair: Word, shift: u32) -> Word {
    Word { bits: widen(half, pair.bits >> shift).to_bits(), poison: pair.poison >> shift & 0xffff }
}
