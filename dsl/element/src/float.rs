//! One codec for every sign-exponent-mantissa type.

/// Field widths of a floating-point type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FloatLayout {
    /// Width of the biased exponent.
    pub exponent_bits: u32,
    /// Width of the stored fraction.
    pub mantissa_bits: u32,
}

#[inline]
pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

impl FloatLayout {
    /// What is added to an exponent to store it.
    #[inline]
    pub fn bias(self) -> i32 {
        (1 << (self.exponent_bits - 1)) - 1
    }

    /// Position of the sign, which is also the width of the magnitude.
    #[inline]
    pub fn sign_bit(self) -> u32 {
        self.exponent_bits + self.mantissa_bits
    }

    /// Whether the top exponent is reserved for infinity and NaN.
    #[inline]
    pub fn has_infinity(self) -> bool {
        self.exponent_bits >= 5
    }

    /// The bits of the greatest finite value.
    #[inline]
    pub fn max_finite(self) -> u32 {
        let all_ones = (1 << self.sign_bit()) - 1;
        match self.exponent_bits {
            5.. => all_ones - (1 << self.mantissa_bits),
            4 => all_ones - 1,
            _ => all_ones,
        }
    }

    #[inline]
    pub(crate) fn decode(self, bits: u32) -> f64 {
        let code = bits & ((1 << self.sign_bit()) - 1);
        let magnitude = if code <= self.max_finite() {
            let exponent = (code >> self.mantissa_bits).max(1);
            let significand = code - ((exponent - 1) << self.mantissa_bits);
            let unit = exponent as i32 - self.bias() - self.mantissa_bits as i32;
            f64::from(significand) * power_of_two(unit)
        } else if self.has_infinity() && code == self.max_finite() + 1 {
            f64::INFINITY
        } else {
            f64::NAN
        };
        if bits >> self.sign_bit() & 1 == 1 { -magnitude } else { magnitude }
    }

    #[inline]
    pub(crate) fn encode(self, value: f64) -> u32 {
        if value.is_nan() {
            return (1 << self.sign_bit()) - 1;
        }
        let magnitude = value.abs().min(1e300);
        let exponent = ((magnitude.to_bits() >> 52) as i32 - 1023).max(1 - self.bias());
        let units = magnitude * power_of_two(self.mantissa_bits as i32 - exponent);
        let code = (((exponent + self.bias() - 1) as u64) << self.mantissa_bits)
            + units.round_ties_even() as u64;
        let overflows_to_infinity = self.sign_bit() >= 15;
        let limit = self.max_finite() + u32::from(overflows_to_infinity);
        code.min(limit.into()) as u32 | u32::from(value.is_sign_negative()) << self.sign_bit()
    }
}
