//! How tensor cores add. None of them rounds a sum as `f32` arithmetic would.
//!
//! NVIDIA's rule is the one that MMA-Sim measured (<https://pypi.org/project/mmasim>), and RDNA3's
//! the one in <https://github.com/ROCm/rocm-systems/issues/12056>.

use super::BLOCK;
use gemmc_element::Elem;
use gemmc_ir::Rounding;

type Lanes<T> = [T; BLOCK];

/// Far below any exponent, so that a product with zero sets no alignment.
const ZERO_EXPONENT: i32 = -1000;

/// An operand as the adder sees it, in which a subnormal is not normalised.
#[derive(Default)]
pub(super) struct Factors {
    /// Signed, and below 2.
    significands: Vec<f32>,
    exponents: Vec<i32>,
}

#[inline(always)]
fn exponent_of(value: f32) -> i32 {
    if value == 0.0 { ZERO_EXPONENT } else { ((value.to_bits() >> 23 & 0xff) as i32).max(1) - 127 }
}

/// Zero if it is below the range of `f32`.
#[inline(always)]
fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((exponent + 127).clamp(0, 254) as u32) << 23)
}

/// The significand and exponent of a value. One that is not finite counts as zero.
#[inline(always)]
fn split(value: f32, least_exponent: i32) -> (f32, i32) {
    let value = if value.is_finite() { value } else { 0.0 };
    let exponent = exponent_of(value).max(least_exponent);
    let significand = value * power_of_two(1 - exponent) * 0.5;
    (significand, if value == 0.0 { ZERO_EXPONENT } else { exponent })
}

/// `significand * 2^shift`, toward zero.
#[inline(always)]
fn units(significand: f32, shift: i32) -> i32 {
    // SAFETY: `split` gives finite significands below 2, so one or a product of two is below 4.
    unsafe { (significand * power_of_two(shift.min(28))).to_int_unchecked() }
}

#[inline(always)]
fn scaled(units: f64, exponent: i32) -> f64 {
    units * f64::from_bits(((exponent.max(ZERO_EXPONENT) + 1023) as u64) << 52)
}

impl Factors {
    pub fn set(&mut self, values: &[f32], elem: Elem) {
        let fill = vectorized!(fn(values: &[f32], least: i32, to: &mut [f32], exponents: &mut [i32]) {
            for ((&value, significand), exponent) in values.iter().zip(to).zip(exponents) {
                (*significand, *exponent) = split(value, least);
            }
        });
        self.significands.resize(values.len(), 0.0);
        self.exponents.resize(values.len(), 0);
        let least = elem.float_layout().map_or(-126, |layout| 1 - layout.bias());
        fill(values, least, &mut self.significands, &mut self.exponents);
    }
}

/// One step of the adder: the words along K that it takes together, of both operands.
#[derive(Clone, Copy)]
struct Step<'a> {
    factors: &'a [Factors; 2],
    sides: [usize; 2],
    /// Elements in a word, and words in the operands and in the step.
    planes: usize,
    words: [usize; 2],
    first_word: usize,
    /// Bits that terms keep below the greatest, and that the result keeps.
    bits: [i32; 2],
}

impl Step<'_> {
    /// The significands and exponents of one depth's products, for a row and some columns.
    #[inline(always)]
    fn products(&self, plane: usize, word: usize, at: [usize; 2]) -> (Lanes<f32>, Lanes<i32>) {
        let (depth, [a, b]) = (plane * self.words[0] + self.first_word + word, self.factors);
        let [row, column] = [depth * self.sides[0] + at[0], depth * self.sides[1] + at[1]];
        let (factor, exponent) = (a.significands[row], a.exponents[row]);
        let (factors, exponents) =
            (&b.significands[column..][..BLOCK], &b.exponents[column..][..BLOCK]);
        let mut products = ([0.0; BLOCK], [0; BLOCK]);
        for j in 0..BLOCK {
            (products.0[j], products.1[j]) = (factor * factors[j], exponent + exponents[j]);
        }
        products
    }

    #[inline(always)]
    fn add_truncated(&self, at: [usize; 2], sums: &mut Lanes<f32>) {
        let ([bits, kept], mut own, mut top) = (self.bits, [0.0; BLOCK], [0; BLOCK]);
        for j in 0..BLOCK {
            (own[j], top[j]) = split(sums[j], -126);
        }
        let own_exponents = top;
        for plane in 0..self.planes {
            for word in 0..self.words[1] {
                let exponents = self.products(plane, word, at).1;
                (0..BLOCK).for_each(|j| top[j] = top[j].max(exponents[j]));
            }
        }
        let mut total = [0.0; BLOCK];
        for j in 0..BLOCK {
            total[j] = f64::from(units(own[j], own_exponents[j] - top[j] + bits));
        }
        // A plane's eight terms cannot overflow 32 bits.
        for plane in 0..self.planes {
            let mut sum = [0; BLOCK];
            for word in 0..self.words[1] {
                let (products, exponents) = self.products(plane, word, at);
                (0..BLOCK).for_each(|j| sum[j] += units(products[j], exponents[j] - top[j] + bits));
            }
            (0..BLOCK).for_each(|j| total[j] += f64::from(sum[j]));
        }
        for j in 0..BLOCK {
            let cut = scaled(total[j], top[j] - bits).to_bits() & u64::MAX << (52 - kept);
            sums[j] = if sums[j].is_finite() { f64::from_bits(cut) as f32 } else { sums[j] };
        }
    }

    #[inline(always)]
    fn add_pair(&self, at: [usize; 2], sums: &mut Lanes<f32>) {
        let ((p, p_exponents), (q, q_exponents)) =
            (self.products(0, 0, at), self.products(1, 0, at));
        for j in 0..BLOCK {
            let (own, own_exponent) = split(sums[j], -126);
            let grid = (p_exponents[j].max(q_exponents[j]) - 24).max(own_exponent - 26);
            let term = |significand: f32, exponent: i32| {
                let size = units(significand.abs(), exponent - grid);
                if significand.is_sign_negative() == own.is_sign_negative() { size } else { !size }
            };
            let total =
                term(own, own_exponent) + term(p[j], p_exponents[j]) + term(q[j], q_exponents[j]);
            let sum = (scaled(total.into(), grid) * f64::from(1f32.copysign(own))) as f32 + 0.0;
            sums[j] = if sums[j].is_finite() { sum } else { sums[j] };
        }
    }
}

/// Adds the products of the finite factors to `sums`, which go row by row. Only the rows and
/// blocks of columns that are `used` have any but zeros.
pub(super) fn add(
    rounding: Rounding,
    factors: &[Factors; 2],
    elem: Elem,
    used: [&[bool]; 2],
    sums: &mut [f32],
) {
    let run = vectorized!(fn(step: Step, used: [&[bool]; 2], sums: &mut [f32]) {
        for (row, sums) in sums.chunks_exact_mut(step.sides[1]).enumerate() {
            for (block, sums) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                match step.words[1] {
                    _ if !(used[0][row] && used[1][block]) => {}
                    1 => step.add_pair([row, block * BLOCK], sums),
                    _ => step.add_truncated([row, block * BLOCK], sums),
                }
            }
        }
    });
    let (sides, planes) = ([used[0].len(), used[1].len() * BLOCK], 32 / elem.bits() as usize);
    let all = factors[0].exponents.len() / sides[0] / planes;
    let (together, bits) = match rounding {
        Rounding::Rdna3 => (1, [0, 0]),
        _ if elem.bits() == 8 => (if rounding == Rounding::Hopper { 8 } else { 4 }, [13, 13]),
        Rounding::Hopper => (8, [25, 23]),
        _ => (4, [24, 23]),
    };
    for first_word in (0..all).step_by(together) {
        let words = [all, together.min(all - first_word)];
        run(Step { factors, sides, planes, words, first_word, bits }, used, sums);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `start` plus the products of some pairs of `f16`s, in an instruction that is 16 deep.
    fn sum(rounding: Rounding, start: f32, pairs: &[[f32; 2]]) -> f32 {
        let factors = [1, BLOCK].map(|side| {
            let (mut values, mut factors) = (vec![0.0; 16 * side], Factors::default());
            for (k, pair) in pairs.iter().enumerate() {
                values[(k % 2 * 8 + k / 2) * side] = pair[usize::from(side > 1)];
            }
            factors.set(&values, Elem::F16);
            factors
        });
        let mut sums = [start; BLOCK];
        add(rounding, &factors, Elem::F16, [&[true], &[true]], &mut sums);
        sums[0]
    }

    #[test]
    fn nvidias_tensor_cores_cut_off_small_terms_and_the_result() {
        let (unit, small) = (f32::EPSILON, [[2f32.powi(-12), 2f32.powi(-13)]; 8]);
        assert_eq!(sum(Rounding::Ampere, 1.0, &small), 1.0);
        assert_eq!(sum(Rounding::Hopper, 1.0, &small), 1.0 + 2.0 * unit);
        assert_eq!(sum(Rounding::Hopper, 1.0, &small[..7]), 1.0 + unit);
    }

    #[test]
    fn rdna3_misses_a_sum_of_small_integers_of_both_signs() {
        let pairs = [[3.0, 8.0], [8.0, 4.0]];
        assert_eq!(sum(Rounding::Rdna3, 1.0, &pairs), 57.0);
        let missed = sum(Rounding::Rdna3, -1.0, &pairs);
        assert!(missed != 55.0 && (missed - 55.0).abs() < 1e-5, "{missed}");
    }
}
