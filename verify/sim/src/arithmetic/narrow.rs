//! Floats of 8 and 16 bits, without branches or tables, so that loops over them vectorise.

use gemmc_ir::Half;

const NAN: u32 = 0x7fff;
const F32_INFINITY: u32 = 0x7f80_0000;

/// The value of the low 16 bits.
#[inline(always)]
pub fn widen(half: Half, bits: u32) -> f32 {
    if half == Half::BF16 {
        return f32::from_bits(bits << 16);
    }
    let code = bits & 0x7fff;
    let subnormal = (code as i32 as f32 / 16_777_216.0).to_bits();
    let rebiased = (code << 13) + if code >= 0x7c00 { 224 << 23 } else { 112 << 23 };
    f32::from_bits(if code < 0x400 { subnormal } else { rebiased } | (bits & 0x8000) << 16)
}

/// The nearest 16-bit float, ties to even.
#[inline(always)]
pub fn round(half: Half, value: f32) -> u32 {
    let magnitude = value.abs().to_bits();
    let nearest = |bits: u32, dropped: u32| {
        bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
    };
    let code = if half == Half::BF16 {
        nearest(magnitude, 16)
    } else {
        // Next to a half, an f32 has the spacing of f16's subnormals.
        let subnormal = (value.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
        let normal = nearest(magnitude.wrapping_sub(112 << 23), 13).min(0x7c00);
        if magnitude < 113 << 23 { subnormal } else { normal }
    };
    if magnitude > F32_INFINITY { NAN } else { code | value.to_bits() >> 16 & 0x8000 }
}

/// The value of the low 8 bits.
#[inline(always)]
pub fn widen_e4m3(bits: u32) -> f32 {
    let scaled = widen(Half::F16, (bits & 0x7f) << 7 | (bits & 0x80) << 8) * 256.0;
    if bits & 0x7f == 0x7f { f32::NAN } else { scaled }
}

/// `a * b + c` for 16-bit floats, rounded to odd so that rounding it again is rounding once.
#[inline(always)]
pub fn fma_to_odd(a: f32, b: f32, c: f32) -> f32 {
    let (product, sum) = (a * b, a.mul_add(b, c));
    let part = sum - product;
    let error = (product - (sum - part)) + (c - part);
    let toward_zero = sum.to_bits().wrapping_sub((sum.to_bits() ^ error.to_bits()) >> 31);
    if error.abs() > 0.0 { f32::from_bits(toward_zero | 1) } else { sum }
}
