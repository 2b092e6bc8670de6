//! The loops that compute values. They apply [`evaluate`], or a form of it that vectorises.

use super::narrow::{fma_to_odd, round, widen, widen_e4m3};
use super::{Limb, ValueLoop, funnel_right, permute, rows_of};
use crate::registers::{ROW_LANES, Reg, Row};
use gemmc_element::Elem;
use gemmc_ir::Type::{F32, Word};
use gemmc_ir::{Alu, Comparison, Half, Type, evaluate};

macro_rules! lanewise {
    (|$a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {
        vectorized!(fn(values: &mut [Row], rows_each: usize, regs: &[Reg; 4]) {
            for row in 0..rows_each {
                let at = rows_of(regs, rows_each, row);
                let args = (&values[at[1]], &values[at[2]], &values[at[3]]);
                let mut results = [0; ROW_LANES];
                for (lane, result) in results.iter_mut().enumerate() {
                    let ($a, $b, $c) = (args.0[lane], args.1[lane], args.2[lane]);
                    *result = $result;
                }
                values[at[0]] = results;
            }
        })
    };
}

macro_rules! evaluated {
    ($alu:expr, $ty:expr) => {
        lanewise!(|a, b, c| evaluate($alu, $ty, [a.into(), b.into(), c.into()]) as u32)
    };
}

macro_rules! compared {
    ($how:expr, $alu:path, $ty:expr) => {
        match $how {
            Comparison::Eq => evaluated!($alu(Comparison::Eq), $ty),
            Comparison::Ne => evaluated!($alu(Comparison::Ne), $ty),
            Comparison::Lt => evaluated!($alu(Comparison::Lt), $ty),
            Comparison::Le => evaluated!($alu(Comparison::Le), $ty),
        }
    };
}

/// A loop for each 16-bit type, which `$result` knows as `HALF`.
macro_rules! for_half {
    ($half:expr, $($result:tt)+) => {
        match $half {
            Half::F16 => {
                const HALF: Half = Half::F16;
                lanewise!($($result)+)
            }
            Half::BF16 => {
                const HALF: Half = Half::BF16;
                lanewise!($($result)+)
            }
        }
    };
}

/// Applies `$result` to both 16-bit lanes.
macro_rules! paired {
    ($half:expr, |$a:pat_param, $b:pat_param, $c:pat_param| $result:expr) => {
        for_half!($half, |a, b, c| {
            let ($a, $b, $c) = (widen(HALF, a), widen(HALF, b), widen(HALF, c));
            let low = round(HALF, $result);
            let ($a, $b, $c) = (widen(HALF, a >> 16), widen(HALF, b >> 16), widen(HALF, c >> 16));
            low | round(HALF, $result) << 16
        })
    };
}

pub fn of(alu: Alu, ty: Type) -> ValueLoop {
    use Alu::*;
    match (alu, ty) {
        // NVIDIA's sums give one NaN, so that they commute to the bit. The host's keep an operand's.
        (Add, F32) => lanewise!(|a, b, _| {
            let sum = f32::from_bits(a) + f32::from_bits(b);
            if sum.is_nan() { 0x7fff_ffff } else { sum.to_bits() }
        }),
        (Sub, F32) => evaluated!(Sub, F32),
        (Mul, F32) => evaluated!(Mul, F32),
        (Div, F32) | (DivExact, _) => evaluated!(DivExact, F32),
        (Min, F32) => evaluated!(Min, F32),
        (Max, F32) => evaluated!(Max, F32),
        (Compare(how), F32) => compared!(how, Compare, F32),
        (Add, _) => evaluated!(Add, Word),
        (Sub, _) => evaluated!(Sub, Word),
        (Mul, _) => evaluated!(Mul, Word),
        (Div, _) => evaluated!(Div, Word),
        (Rem, _) => evaluated!(Rem, Word),
        (Min, _) => evaluated!(Min, Word),
        (Max, _) => evaluated!(Max, Word),
        (MaxSigned, _) => evaluated!(MaxSigned, Word),
        (And, _) => evaluated!(And, Word),
        (Or, _) => evaluated!(Or, Word),
        (Xor, _) => evaluated!(Xor, Word),
        (Shl, _) => evaluated!(Shl, Word),
        (Shr, _) => evaluated!(Shr, Word),
        (ShrSigned, _) => evaluated!(ShrSigned, Word),
        (Compare(how), _) => compared!(how, Compare, Word),
        (CompareSigned(how), _) => compared!(how, CompareSigned, Word),
        (Select, _) => lanewise!(|a, b, c| if a != 0 { b } else { c }),
        (BitSelect, _) => evaluated!(BitSelect, Word),
        (AndOr, _) => evaluated!(AndOr, Word),
        (Permute, _) => lanewise!(|a, b, c| permute(a, b, c)),
        (FunnelShr, _) => lanewise!(|a, b, c| funnel_right(a, b, c)),
        (Popcount, _) => evaluated!(Popcount, Word),
        (Dot4, _) => lanewise!(|a, b, c| dot4(a, b).wrapping_add(c)),
        (Dot2, _) => lanewise!(|a, b, c| {
            let product =
                |by: u32| f64::from(widen(Half::F16, a >> by) * widen(Half::F16, b >> by));
            ((product(0) + product(16) + f64::from(f32::from_bits(c))) as f32).to_bits()
        }),
        (Widen | Narrow | Bitcast, _) => of_limb(Limb::Copy),
        (UnsignedToFloat, _) => evaluated!(UnsignedToFloat, Word),
        (SignedToFloat, _) => evaluated!(SignedToFloat, Word),
        (FloatToSigned, _) => evaluated!(FloatToSigned, F32),
        (Fma, _) => evaluated!(Fma, F32),
        (Abs, _) => evaluated!(Abs, F32),
        (Neg, _) => evaluated!(Neg, F32),
        (Sqrt, _) => evaluated!(Sqrt, F32),
        (Reciprocal, _) => evaluated!(Reciprocal, F32),
        (Exp2, _) => evaluated!(Exp2, F32),
        (Log2, _) => evaluated!(Log2, F32),
        (UnpackHalf { half, high: false }, _) => {
            for_half!(half, |a, _, _| widen(HALF, a).to_bits())
        }
        (UnpackHalf { half, .. }, _) => for_half!(half, |a, _, _| widen(HALF, a >> 16).to_bits()),
        (PackHalves(half), _) => {
            for_half!(half, |a, b, _| pack(HALF, f32::from_bits(a), f32::from_bits(b)))
        }
        (PairAdd(half), _) => paired!(half, |a, b, _| a + b),
        (PairMul(half), _) => paired!(half, |a, b, _| a * b),
        (PairFma(half), _) => paired!(half, |a, b, c| fma_to_odd(a, b, c)),
        (E4m3ToHalves, _) => {
            lanewise!(|a, _, _| pack(Half::F16, widen_e4m3(a), widen_e4m3(a >> 8)))
        }
        (PackFp8(Elem::E4M3), _) => lanewise!(|a, b, _| pack_fp8(Elem::E4M3, a, b)),
        (PackFp8(_), _) => lanewise!(|a, b, _| pack_fp8(Elem::E5M2, a, b)),
    }
}

pub fn of_limb(limb: Limb) -> ValueLoop {
    match limb {
        Limb::Copy => lanewise!(|a, _, _| a),
        Limb::Carry => lanewise!(|a, b, _| u32::from(a > !b)),
        Limb::AddThree => lanewise!(|a, b, c| a.wrapping_add(b).wrapping_add(c)),
        Limb::SubtractTwo => lanewise!(|a, b, c| a.wrapping_sub(b).wrapping_sub(c)),
        Limb::MultiplyHigh => lanewise!(|a, b, _| ((u64::from(a) * u64::from(b)) >> 32) as u32),
        Limb::MultiplyAdd => lanewise!(|a, b, c| a.wrapping_mul(b).wrapping_add(c)),
        Limb::FunnelLeft => lanewise!(|low, high, by| high << (by & 31) | low >> 1 >> (!by & 31)),
    }
}

#[inline(always)]
fn pack(half: Half, low: f32, high: f32) -> u32 {
    round(half, low) | round(half, high) << 16
}

#[inline(never)]
fn pack_fp8(elem: Elem, low: u32, high: u32) -> u32 {
    evaluate(Alu::PackFp8(elem), F32, [low.into(), high.into(), 0]) as u32
}

#[inline(always)]
fn dot4(a: u32, b: u32) -> u32 {
    let product = |left: u32| ((a << left) as i32 >> 24) * ((b << left) as i32 >> 24);
    (product(0) + product(8) + product(16) + product(24)) as u32
}
