//! How far one product may lie from its exact value, given a variant's roundings.

use super::interval::Interval;
use super::rows::{Row, Summary};
use gemmc_bundle::Numerics;
use gemmc_dsl::model::Precision;
use gemmc_element::Elem;

/// What rounding in `f32` may cost, as a share of the terms' magnitudes: 50 half-units.
const SUM_ERROR: f64 = 3e-6;
/// True `f32` and integer products stay within this plus `SUM_ERROR` times the sum of |terms|.
const PROMISED_FLOOR: f64 = 3e-5;
const F32_BITS: u32 = 24;

/// What the language says of one `dot`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub precision: Precision,
    pub depth: u64,
    /// An operand is decoded or quantized, so a cast may come before or after its scale.
    pub has_computed_operand: bool,
    pub has_promised_bound: bool,
    /// Both operands are stored floats, so no offset is summed apart to cancel an infinity.
    pub keeps_infinities: bool,
}

/// One element of one product.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sum {
    pub value: f64,
    /// The sum of |terms|.
    pub terms: f64,
    /// The same if no parts of an element cancelled.
    magnitude: f64,
    /// What that would grow by if every code grew by one.
    slope: f64,
    rows: [Summary; 2],
}

impl Sum {
    pub const ZERO: Sum =
        Sum { value: 0.0, terms: 0.0, magnitude: 0.0, slope: 0.0, rows: [Summary::ZEROS; 2] };

    pub fn of(left: &Row, right: &Row) -> Sum {
        let (mut value, mut terms, mut magnitude, mut slope) = (0.0, 0.0, 0.0, 0.0);
        let (left_entries, right_entries) = (&left.entries[..], &right.entries[..]);
        let mut k = 0;
        while k < left_entries.len() {
            let (a, b) = (&left_entries[k], &right_entries[k]);
            value += a.value * b.value;
            terms += (a.value * b.value).abs();
            magnitude += f64::from(a.magnitude) * f64::from(b.magnitude);
            slope += f64::from(a.magnitude * b.slope + a.slope * b.magnitude);
            k += 1;
        }
        Sum { value, terms, magnitude, slope, rows: [left.summary, right.summary] }
    }

    pub fn interval(&self, rules: &Rules, numerics: &Numerics) -> Interval {
        if self.value.is_nan() && self.rows.iter().any(|row| row.total.is_nan()) {
            return Interval::point(f64::NAN);
        }
        if self.value.is_infinite() && rules.keeps_infinities {
            return Interval::point(self.value);
        }
        let narrow = match rules.precision {
            Precision::Cast(elem) | Precision::Half(elem) => Some(elem),
            Precision::Single | Precision::Codes => numerics.operand_type,
        };
        let greatest = if narrow == Some(Elem::F16) { 65504.0 } else { f32::MAX.into() };
        if self.magnitude > f32::MAX.into() || self.rows.iter().any(|row| row.peak > greatest) {
            return Interval::anything(self.value);
        }
        let rounding = self.operand_error(rules, numerics);
        let mut radius = rounding + self.sum_error(rules, numerics, rounding == 0.0);
        if rules.has_promised_bound {
            radius = radius.min(PROMISED_FLOOR + SUM_ERROR * self.terms);
        }
        Interval::around(self.value, radius)
    }

    fn operand_error(&self, rules: &Rules, numerics: &Numerics) -> f64 {
        let declared = numerics.operand_type.map(|elem| (elem, numerics.operand_roundings));
        // Truncating to tf32, or rounding a value that was computed another way, moves a whole unit.
        // Only a unit that truncates its sums does the first.
        let may_move = numerics.truncated_sum_bits.is_some() || rules.has_computed_operand;
        let allowed = match rules.precision {
            Precision::Cast(Elem::TF32) if may_move => Some((Elem::TF32, 4)),
            Precision::Cast(elem) if rules.has_computed_operand => Some((elem, 2)),
            _ => None,
        };
        let error = |(elem, roundings): (Elem, u32)| {
            let layout = elem.float_layout()?;
            if self.rows.iter().all(|row| row.is_exact_in(elem)) {
                return None;
            }
            let half_unit = 0.5f64.powi(layout.mantissa_bits as i32 + 1);
            let underflow = half_unit * 0.5f64.powi(layout.bias() - 1);
            let relative = (1.0 + half_unit).powi(roundings as i32) - 1.0;
            let magnified = f64::from(roundings) * f64::from(numerics.largest_code.max(1));
            let totals = self.rows[0].total + self.rows[1].total;
            Some(relative * self.magnitude + magnified * underflow * totals)
        };
        declared.into_iter().chain(allowed).filter_map(error).sum()
    }

    fn sum_error(&self, rules: &Rules, numerics: &Numerics, operands_are_exact: bool) -> f64 {
        let raised = self.magnitude + f64::from(numerics.code_bias) * self.slope;
        let bits = numerics.truncated_sum_bits.map_or(F32_BITS, |bits| bits.min(F32_BITS));
        let grain = self.rows[0].grain + self.rows[1].grain;
        let drained =
            numerics.drain_depth.map_or(rules.depth, |depth| rules.depth.min(depth.into()));
        // No partial sum between two drains is greater than this.
        let partial = match numerics.code_bias {
            0 => raised.min(drained as f64 * self.rows[0].peak * self.rows[1].peak),
            _ => raised,
        };
        let fits = |size: f64, bits: u32| size < 2f64.powi(grain + bits as i32);
        let is_normal = grain >= f32::MIN_EXP - 1;
        if operands_are_exact && is_normal && fits(raised, F32_BITS) && fits(partial, bits) {
            return 0.0;
        }
        let per_term = numerics.truncated_sum_bits.map_or(0.0, |bits| 0.5f64.powi(bits as i32));
        let flushed = f64::from(f32::MIN_POSITIVE) * rules.depth as f64;
        (SUM_ERROR + per_term * drained as f64) * raised + flushed
    }
}
