//! Element types, and exact conversions between their bits and `f64`.

mod float;

pub use float::FloatLayout;

use serde::{Deserialize, Serialize};
use std::fmt;

/// The type of one stored number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Elem {
    /// An unsigned integer of 1 to 32 bits.
    UInt(u8),
    /// A two's complement integer of 2 to 32 bits.
    Int(u8),
    /// IEEE binary32.
    F32,
    /// An `f32` of which ten mantissa bits count. Only casts produce it.
    TF32,
    /// IEEE binary16.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// OCP 8-bit float with a NaN and no infinity.
    E4M3,
    /// OCP 8-bit float: the upper half of an `f16`.
    E5M2,
    /// OCP 4-bit float.
    E2M1,
    /// OCP 6-bit float with three mantissa bits.
    E2M3,
    /// OCP 6-bit float with two mantissa bits.
    E3M2,
    /// OCP power-of-two scale: 2^(bits - 127), and NaN for 255.
    E8M0,
}

const FLOAT_NAMES: [(Elem, &str); 10] = [
    (Elem::F32, "f32"),
    (Elem::TF32, "tf32"),
    (Elem::F16, "f16"),
    (Elem::BF16, "bf16"),
    (Elem::E4M3, "e4m3"),
    (Elem::E5M2, "e5m2"),
    (Elem::E2M1, "e2m1"),
    (Elem::E2M3, "e2m3"),
    (Elem::E3M2, "e3m2"),
    (Elem::E8M0, "e8m0"),
];

impl Elem {
    /// The type that the language calls `name`.
    pub fn from_name(name: &str) -> Option<Elem> {
        let floats = FLOAT_NAMES.into_iter().map(|(elem, _)| elem);
        let mut all = floats.chain((1..=32).map(Elem::UInt)).chain((2..=32).map(Elem::Int));
        all.find(|elem| elem.to_string() == name)
    }

    /// Width in storage.
    pub fn bits(self) -> u32 {
        match self {
            Elem::UInt(bits) | Elem::Int(bits) => bits.into(),
            Elem::F32 | Elem::TF32 => 32,
            Elem::F16 | Elem::BF16 => 16,
            Elem::E4M3 | Elem::E5M2 | Elem::E8M0 => 8,
            Elem::E2M3 | Elem::E3M2 => 6,
            Elem::E2M1 => 4,
        }
    }

    /// Width in storage, rounded up to whole bytes.
    pub fn bytes(self) -> u32 {
        self.bits().div_ceil(8)
    }

    /// The least and greatest value of an integer type.
    pub fn int_range(self) -> Option<(i64, i64)> {
        match self {
            Elem::UInt(bits) => Some((0, (1 << bits) - 1)),
            Elem::Int(bits) => Some((-(1 << (bits - 1)), (1 << (bits - 1)) - 1)),
            _ => None,
        }
    }

    /// Whether this is any of the floating-point types.
    pub fn is_float(self) -> bool {
        self.int_range().is_none()
    }

    /// The value that the low bits of `bits` stand for.
    #[inline]
    pub fn decode(self, bits: u32) -> f64 {
        let unused = 32 - self.bits();
        let bits = bits << unused >> unused;
        match (self, self.float_layout()) {
            (Elem::F32, _) => f32::from_bits(bits).into(),
            (Elem::TF32, Some(layout)) => layout.decode(bits >> 13),
            (_, Some(layout)) => layout.decode(bits),
            (Elem::E8M0, _) if bits == 255 => f64::NAN,
            (Elem::E8M0, _) => float::power_of_two(bits as i32 - 127),
            (Elem::Int(_), _) => ((bits << unused) as i32 >> unused).into(),
            _ => bits.into(),
        }
    }

    /// The bits of the nearest value, ties to even. Types of 16 bits and more overflow to
    /// infinity; smaller floats and integers saturate.
    #[inline]
    pub fn encode(self, value: f64) -> u32 {
        match (self, self.float_layout(), self.int_range()) {
            (Elem::F32, ..) => (value as f32).to_bits(),
            (Elem::TF32, Some(layout), _) => layout.encode(value) << 13,
            (_, Some(layout), _) => layout.encode(value),
            (_, _, Some((min, max))) => {
                (value.round_ties_even() as i64).clamp(min, max) as u32
                    & (u32::MAX >> (32 - self.bits()))
            }
            _ if value.is_nan() => 255,
            _ => (value.abs().log2().round() + 127.0).clamp(0.0, 254.0) as u32,
        }
    }

    /// `value` after a trip through this type.
    #[inline]
    pub fn round(self, value: f64) -> f64 {
        self.decode(self.encode(value))
    }

    /// The fields of a float that has a sign, an exponent and a mantissa.
    #[inline]
    pub fn float_layout(self) -> Option<FloatLayout> {
        let (exponent_bits, mantissa_bits) = match self {
            Elem::F32 => (8, 23),
            Elem::TF32 => (8, 10),
            Elem::F16 => (5, 10),
            Elem::BF16 => (8, 7),
            Elem::E4M3 => (4, 3),
            Elem::E5M2 => (5, 2),
            Elem::E2M1 => (2, 1),
            Elem::E2M3 => (2, 3),
            Elem::E3M2 => (3, 2),
            Elem::UInt(_) | Elem::Int(_) | Elem::E8M0 => return None,
        };
        Some(FloatLayout { exponent_bits, mantissa_bits })
    }
}

impl fmt::Display for Elem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Elem::UInt(bits) => write!(f, "u{bits}"),
            Elem::Int(bits) => write!(f, "i{bits}"),
            float => {
                let named = FLOAT_NAMES.iter().find(|(elem, _)| elem == float);
                f.write_str(named.ok_or(fmt::Error)?.1)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Elem::{self, *};

    #[test]
    fn extremes_match_the_specifications() {
        let cases = [
            (F16, 0x7bff, 65504.0),
            (F16, 1, 2f64.powi(-24)),
            (BF16, 0xc2f7, -123.5),
            (E4M3, 0x7e, 448.0),
            (E4M3, 1, 2f64.powi(-9)),
            (E5M2, 0x7b, 57344.0),
            (E2M1, 0xf, -6.0),
            (E2M1, 1, 0.5),
            (E2M3, 0x1f, 7.5),
            (E3M2, 0x1f, 28.0),
            (E8M0, 0, 2f64.powi(-127)),
            (Int(4), 8, -8.0),
            (UInt(32), u32::MAX, 4294967295.0),
        ];
        for (elem, bits, value) in cases {
            assert_eq!(elem.decode(bits), value, "{elem}");
        }
        assert!(E4M3.decode(0x7f).is_nan() && E8M0.decode(255).is_nan());
        assert_eq!(E5M2.decode(0x7c), f64::INFINITY);
    }

    #[test]
    fn every_finite_code_round_trips() {
        for elem in [F16, BF16, E4M3, E5M2, E2M1, E2M3, E3M2, E8M0, Int(5), UInt(3)] {
            for bits in (0..1 << elem.bits()).filter(|&bits| elem.decode(bits).is_finite()) {
                assert_eq!(elem.encode(elem.decode(bits)), bits, "{elem}");
            }
        }
    }

    #[test]
    fn rounding_is_to_even_and_only_wide_types_overflow() {
        assert_eq!(F16.round(2049.0), 2048.0);
        assert_eq!(F16.round(2051.0), 2052.0);
        assert_eq!(F16.round(65519.9), 65504.0);
        assert_eq!(F16.round(65520.0), f64::INFINITY);
        assert_eq!(TF32.round(1.0 + 2f64.powi(-11)), 1.0);
        assert_eq!(E4M3.round(f64::INFINITY), 448.0);
        assert_eq!(E5M2.round(-1e9), -57344.0);
    }

    #[test]
    fn names_are_exact() {
        assert_eq!(Elem::from_name("u7"), Some(UInt(7)));
        for bad in ["i1", "u33", "u04", "f64", ""] {
            assert_eq!(Elem::from_name(bad), None);
        }
    }
}
