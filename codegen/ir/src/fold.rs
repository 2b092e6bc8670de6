//! The meaning of every arithmetic operation, on bits.

use crate::{Alu, Comparison, Half, Type};
use gemmc_element::Elem;

/// The result of `alu` on `args`, whose first has type `ty`. Unused arguments are ignored, and a
/// `Wide` is 64 bits.
#[inline(always)]
pub fn evaluate(alu: Alu, ty: Type, args: [u64; 3]) -> u64 {
    let [a, b, c] = args.map(|arg| arg as u32);
    let [x, y, z] = [a, b, c].map(f32::from_bits);
    let word = match (alu, ty) {
        (Alu::Select, _) => return if a != 0 { args[1] } else { args[2] },
        (Alu::Add, Type::Wide) => return args[0].wrapping_add(args[1]),
        (Alu::Sub, Type::Wide) => return args[0].wrapping_sub(args[1]),
        (Alu::Mul, Type::Wide) => return args[0].wrapping_mul(args[1]),
        (Alu::Shl, Type::Wide) => return args[0].wrapping_shl(b),
        (Alu::Shr, Type::Wide) => return args[0].wrapping_shr(b),
        (Alu::Add, Type::F32) => (x + y).to_bits(),
        (Alu::Sub, Type::F32) => (x - y).to_bits(),
        (Alu::Mul, Type::F32) => (x * y).to_bits(),
        (Alu::Div, Type::F32) | (Alu::DivExact, _) => (x / y).to_bits(),
        (Alu::Min, Type::F32) => x.min(y).to_bits(),
        (Alu::Max, Type::F32) => x.max(y).to_bits(),
        (Alu::Compare(how), Type::F32) => compare(how, x, y),
        (Alu::Add, _) => a.wrapping_add(b),
        (Alu::Sub, _) => a.wrapping_sub(b),
        (Alu::Mul, _) => a.wrapping_mul(b),
        (Alu::Div, _) => a.checked_div(b).unwrap_or(u32::MAX),
        (Alu::Rem, _) => a.checked_rem(b).unwrap_or(u32::MAX),
        (Alu::Min, _) => a.min(b),
        (Alu::Max, _) => a.max(b),
        (Alu::MaxSigned, _) => (a as i32).max(b as i32) as u32,
        (Alu::And, _) => a & b,
        (Alu::Or, _) => a | b,
        (Alu::Xor, _) => a ^ b,
        (Alu::Shl, _) => a.wrapping_shl(b),
        (Alu::Shr, _) => a.wrapping_shr(b),
        (Alu::ShrSigned, _) => (a as i32).wrapping_shr(b) as u32,
        (Alu::Compare(how), _) => compare(how, a, b),
        (Alu::CompareSigned(how), _) => compare(how, a as i32, b as i32),
        (Alu::BitSelect, _) => a & b | !a & c,
        (Alu::AndOr, _) => a & b | c,
        (Alu::Permute, _) => {
            let bytes = pair(a, b).to_le_bytes();
            u32::from_le_bytes([0, 4, 8, 12].map(|nibble| bytes[(c >> nibble & 7) as usize]))
        }
        (Alu::FunnelShr, _) => (pair(a, b) >> (c & 31)) as u32,
        (Alu::Popcount, _) => a.count_ones(),
        (Alu::Dot4, _) => dot4(a, b).wrapping_add(c),
        (Alu::Widen | Alu::Narrow | Alu::Bitcast, _) => a,
        (Alu::UnsignedToFloat, _) => (a as f32).to_bits(),
        (Alu::SignedToFloat, _) => (a as i32 as f32).to_bits(),
        (Alu::FloatToSigned, _) => x as i32 as u32,
        (Alu::Fma, _) => x.mul_add(y, z).to_bits(),
        (Alu::Dot2, _) => {
            let product = |shift: u32| Elem::F16.decode(a >> shift) * Elem::F16.decode(b >> shift);
            ((product(0) + product(16) + f64::from(z)) as f32).to_bits()
        }
        (Alu::Abs, _) => x.abs().to_bits(),
        (Alu::Neg, _) => (-x).to_bits(),
        (Alu::Sqrt, _) => x.sqrt().to_bits(),
        (Alu::Reciprocal, _) => x.recip().to_bits(),
        (Alu::Exp2, _) => x.exp2().to_bits(),
        (Alu::Log2, _) => x.log2().to_bits(),
        (Alu::UnpackHalf { half, high }, _) => {
            (half.elem().decode(if high { a >> 16 } else { a }) as f32).to_bits()
        }
        (Alu::PackHalves(half), _) => pack(half.elem(), x.into(), y.into()),
        (Alu::PairAdd(half), _) => lanewise(half, [a, b, c], |[a, b, _]| a + b),
        (Alu::PairMul(half), _) => lanewise(half, [a, b, c], |[a, b, _]| a * b),
        (Alu::PairFma(half), _) => lanewise(half, [a, b, c], |[a, b, c]| add_to_odd(a * b, c)),
        (Alu::E4m3ToHalves, _) => pack(Elem::F16, Elem::E4M3.decode(a), Elem::E4M3.decode(a >> 8)),
        (Alu::PackFp8(elem), _) => pack(elem, x.into(), y.into()),
    };
    word.into()
}

/// `a + b` rounded to odd, so that rounding it again to a narrower type is rounding once.
fn add_to_odd(a: f64, b: f64) -> f64 {
    let sum = a + b;
    let error = (a - (sum - (sum - a))) + (b - (sum - a));
    let toward_zero = sum.to_bits().wrapping_sub((sum.to_bits() ^ error.to_bits()) >> 63);
    if error.abs() > 0.0 { f64::from_bits(toward_zero | 1) } else { sum }
}

#[inline(always)]
fn compare<T: PartialOrd>(how: Comparison, a: T, b: T) -> u32 {
    u32::from(match how {
        Comparison::Eq => a == b,
        Comparison::Ne => a != b,
        Comparison::Lt => a < b,
        Comparison::Le => a <= b,
    })
}

#[inline(always)]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline]
fn dot4(a: u32, b: u32) -> u32 {
    let lanes = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
    lanes.map(|(a, b)| i32::from(a as i8) * i32::from(b as i8)).sum::<i32>() as u32
}

#[inline]
fn pack(elem: Elem, low: f64, high: f64) -> u32 {
    elem.encode(low) | elem.encode(high) << elem.bits()
}

#[inline]
fn lanewise(half: Half, words: [u32; 3], op: impl Fn([f64; 3]) -> f64) -> u32 {
    let lane = |shift: u32| op(words.map(|word| half.elem().decode(word >> shift)));
    pack(half.elem(), lane(0), lane(16))
}
