//! How far one product may lie from its exact value.
//!
//! The language promises a bound whichever variant runs. What a variant says of its own roundings
//! gives a second one, and the lesser holds.

use super::interval::{HALF_UNIT, Interval};
use super::rows::{Row, Side, Summary};
use gemmc_bundle::Numerics;
use gemmc_dsl::model::{Conversion, Precision};
use gemmc_element::Elem;

const F32_BITS: u32 = 24;

/// What rounding in `f32` may cost a short sum, as a share of the terms' magnitudes.
const SUM_ERROR: f64 = 50.0 * HALF_UNIT;
/// The roundings of its own size by which a decoded element may be off.
const PROMISED_ROUNDINGS: u32 = 4;
/// The bits that tensor cores keep of an `f32` sum, and of one of fp8 over so many terms.
const PROMISED_BITS: u32 = 23;
const FP8_BITS: u32 = 13;
const FP8_DEPTH: u64 = 128;

/// What is known of how a variant computes on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Arithmetic {
    pub numerics: Numerics,
    /// The device's tensor cores may miss even a sum that needs no rounding.
    pub has_inexact_tensor_cores: bool,
}

/// What the language says of one `dot`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub precision: Precision,
    /// The type to which operands may be rounded.
    pub narrow: Option<Elem>,
    pub depth: u64,
    /// Those that are decoded or quantized, so that a cast may come before or after their scale.
    pub computed_operands: u32,
    pub may_sum_in_fp8: bool,
    /// Both operands are stored floats, so no offset is summed apart to cancel an infinity.
    pub keeps_infinities: bool,
}

impl Rules {
    pub fn of(precision: Precision, sides: [&Side; 2], depth: u64) -> Rules {
        let is_quantized = sides.iter().any(|side| {
            matches!(side.conversion, Some(Conversion::Quantize { elem: Elem::Int(8), .. }))
        });
        let has_codes = |side: &&Side| side.has_integer_codes() || side.is_fp8();
        Rules {
            precision,
            narrow: match precision {
                Precision::Cast(elem) | Precision::Half(elem) => Some(elem),
                Precision::Codes if !is_quantized && !sides.iter().all(has_codes) => {
                    Some(Elem::F16)
                }
                Precision::Single | Precision::Codes => None,
            },
            depth,
            computed_operands: sides.iter().filter(|side| side.is_computed()).count() as u32,
            may_sum_in_fp8: precision == Precision::Codes
                && !is_quantized
                && sides.iter().any(|side| !side.has_integer_codes()),
            keeps_infinities: sides
                .iter()
                .all(|side| !side.is_computed() && !side.has_integer_codes()),
        }
    }

    /// The coarsest arithmetic that the promise allows.
    pub fn loosest(&self) -> Arithmetic {
        let has_tensor_cores = self.precision != Precision::Single;
        let numerics = Numerics {
            operand_type: self.narrow,
            operand_roundings: PROMISED_ROUNDINGS * self.computed_operands,
            truncated_sum_bits: has_tensor_cores.then_some(if self.may_sum_in_fp8 {
                FP8_BITS
            } else {
                PROMISED_BITS
            }),
            promotion_depth: self.may_sum_in_fp8.then_some(FP8_DEPTH as u32),
        };
        Arithmetic { numerics, has_inexact_tensor_cores: has_tensor_cores }
    }
}

/// One element of one product.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sum {
    pub value: f64,
    /// The sum of |terms|.
    pub terms: f64,
    /// The same if no offset cancelled.
    magnitude: f64,
    /// The sum of |partial sums| along K, each of which an addition may round.
    running: f64,
    rows: [Summary; 2],
}

impl Sum {
    pub const ZERO: Sum =
        Sum { value: 0.0, terms: 0.0, magnitude: 0.0, running: 0.0, rows: [Summary::ZEROS; 2] };

    pub fn of(left: &Row, right: &Row) -> Sum {
        let (mut value, mut terms, mut magnitude, mut running) = (0.0, 0.0, 0.0, 0.0);
        for (a, b) in left.entries.iter().zip(&right.entries) {
            value += a.value * b.value;
            terms += (a.value * b.value).abs();
            magnitude += f64::from(a.magnitude) * f64::from(b.magnitude);
            running += value.abs();
        }
        Sum { value, terms, magnitude, running, rows: [left.summary, right.summary] }
    }

    pub fn interval(&self, rules: &Rules, arithmetic: &Arithmetic) -> Interval {
        if self.value.is_nan() && self.rows.iter().any(|row| row.total.is_nan()) {
            return Interval::point(f64::NAN);
        }
        if self.value.is_infinite() && rules.keeps_infinities {
            return Interval::point(self.value);
        }
        let numerics = &arithmetic.numerics;
        let is_rounded = rules.precision != Precision::Codes || numerics.operand_type.is_some();
        let is_half = is_rounded && rules.narrow == Some(Elem::F16);
        let greatest = if is_half { 65504.0 } else { f32::MAX.into() };
        if self.magnitude > f32::MAX.into() || self.rows.iter().any(|row| row.peak > greatest) {
            return Interval::anything(self.value);
        }
        let cast = self.cast_error(rules, numerics);
        let allowed = self.rounded(rules.narrow, PROMISED_ROUNDINGS * rules.computed_operands);
        let rounding =
            cast + self.rounded(numerics.operand_type, numerics.operand_roundings).min(allowed);
        let summing = self.sum_error(rules, arithmetic, rounding == 0.0);
        let summing =
            summing.min(self.promised_sum_error(rules)) + self.subnormal_error(rules, arithmetic);
        Interval::around(self.value, rounding + summing)
    }

    /// The bound where operands may also differ from their rows, by `spread` over all terms.
    pub fn with_spread(&self, rules: &Rules, spread: f64) -> Interval {
        // Roundings then grow with the terms, and no sum is known to be exact.
        let (terms, magnitude) = (self.terms + spread, self.magnitude + spread);
        let sum = Sum { terms, magnitude, ..*self };
        let bound = sum.interval(rules, &rules.loosest());
        let more = if spread > 0.0 { spread + sum.promised_sum_error(rules) } else { 0.0 };
        Interval { low: bound.low - more, high: bound.high + more, ..bound }
    }

    /// What so many roundings of each term to `elem` may cost.
    fn rounded(&self, elem: Option<Elem>, roundings: u32) -> f64 {
        let inexact = elem.filter(|&elem| !self.rows.iter().all(|row| row.is_exact_in(elem)));
        let Some(layout) = inexact.and_then(Elem::float_layout) else { return 0.0 };
        let half_unit = 0.5f64.powi(layout.mantissa_bits as i32 + 1);
        let least = 2.0 * half_unit * 0.5f64.powi(layout.bias() - 1);
        ((1.0 + half_unit).powi(roundings as i32) - 1.0) * self.terms
            + f64::from(roundings) * least * (self.rows[0].total + self.rows[1].total)
    }

    /// Truncating to tf32, or rounding a value that was computed another way, moves a whole unit.
    /// Only a tensor core does the first.
    fn cast_error(&self, rules: &Rules, numerics: &Numerics) -> f64 {
        let is_computed = rules.computed_operands > 0;
        match rules.precision {
            Precision::Cast(Elem::TF32) if is_computed || numerics.truncated_sum_bits.is_some() => {
                self.rounded(rules.narrow, 4)
            }
            Precision::Cast(_) => self.rounded(rules.narrow, 2 * rules.computed_operands),
            _ => 0.0,
        }
    }

    /// RDNA3 can miss each term by a unit in the last place, and aligns a subnormal as the least
    /// normal number.
    fn subnormal_error(&self, rules: &Rules, arithmetic: &Arithmetic) -> f64 {
        let applies =
            arithmetic.has_inexact_tensor_cores && arithmetic.numerics.truncated_sum_bits.is_some();
        let peak = self.rows[0].peak.max(self.rows[1].peak);
        if applies {
            0.5f64.powi(PROMISED_BITS as i32 + 14) * peak * rules.depth as f64
        } else {
            0.0
        }
    }

    fn flushed(rules: &Rules) -> f64 {
        f64::from(f32::MIN_POSITIVE) * rules.depth as f64
    }

    fn promised_sum_error(&self, rules: &Rules) -> f64 {
        let lost = |bits: u32, depth: u64| 0.5f64.powi(bits as i32) * depth as f64;
        let in_fp8 = if rules.may_sum_in_fp8 { rules.depth.min(FP8_DEPTH) } else { 0 };
        (SUM_ERROR + lost(PROMISED_BITS, rules.depth) + lost(FP8_BITS, in_fp8)) * self.magnitude
            + Sum::flushed(rules)
    }

    fn sum_error(&self, rules: &Rules, arithmetic: &Arithmetic, operands_are_exact: bool) -> f64 {
        let Numerics { truncated_sum_bits, promotion_depth, .. } = arithmetic.numerics;
        let bits = truncated_sum_bits.map_or(F32_BITS, |bits| bits.min(F32_BITS));
        let grain = self.rows[0].grain + self.rows[1].grain;
        let drained = promotion_depth.map_or(rules.depth, |depth| rules.depth.min(depth.into()));
        // No partial sum between two promotions to `f32` is greater than this.
        let partial = self.magnitude.min(drained as f64 * self.rows[0].peak * self.rows[1].peak);
        let fits = |size: f64, bits: u32| size < 2f64.powi(grain + bits as i32);
        let is_exact = operands_are_exact
            && grain >= f32::MIN_EXP - 1
            && fits(self.magnitude, F32_BITS)
            && fits(partial, bits);
        if is_exact && !(arithmetic.has_inexact_tensor_cores && truncated_sum_bits.is_some()) {
            return 0.0;
        }
        let per_term = truncated_sum_bits.map_or(0.0, |bits| 0.5f64.powi(bits as i32));
        (SUM_ERROR * self.magnitude).max(HALF_UNIT * self.running)
            + per_term * drained as f64 * self.magnitude
            + Sum::flushed(rules)
    }
}
