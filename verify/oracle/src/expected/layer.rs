//! Bounds a whole layer, by running the reference on intervals.

use super::Written;
use super::bound::{Rules, Sum};
use super::interval::{HALF_UNIT, Interval};
use super::rows::{Row, Rows, Side};
use crate::data::Inputs;
use gemmc_dsl::model::{
    Binary, Conversion, Kernel, NodeId, ParamId, Precision, Reduction, TensorOp, Unary,
};
use gemmc_dsl::reference::{self, Evaluator, Operand};
use gemmc_element::Elem;
use rustc_hash::FxHashMap;
use std::cell::{Cell, RefCell};

/// What decoding a format's element in `f32` may cost, as a share of its parts' magnitude.
const DECODING_ERROR: f64 = 8.0 * HALF_UNIT;

/// For each position of each tensor, what may be stored there. At most `budget` weights are decoded.
pub(super) fn intervals(
    kernel: &Kernel,
    inputs: &Inputs,
    tensors: &[Written],
    budget: u64,
) -> Vec<Interval> {
    let bounds = Bounds::new(kernel, inputs, budget);
    let bytes = |param: ParamId, buffer: usize, at| inputs.params[param][buffer].byte(at);
    let (mut evaluator, mut all) =
        (Evaluator::new(kernel, &bounds, &inputs.dims, &bytes), Vec::new());
    for Written { target, output, positions, .. } in tensors {
        all.extend(positions.iter().map(|&at| evaluator.at(*target, at).stored_as(output.elem)));
    }
    all
}

struct Bounds<'k> {
    dots: FxHashMap<NodeId, (Rules, [Side<'k>; 2])>,
    /// The rows of each parameter that has any, along its last dimension, and their length.
    params: Vec<Option<(Rows<'k>, u64)>>,
    decoded: RefCell<FxHashMap<(ParamId, u64), Option<Row>>>,
    budget: Cell<u64>,
}

/// A converted row, and how far each element may lie from it; no `radii` if it is certain.
struct Blurred {
    row: Row,
    radii: Vec<f64>,
}

impl<'k> Bounds<'k> {
    fn new(kernel: &'k Kernel, inputs: &'k Inputs, budget: u64) -> Bounds<'k> {
        let dots = kernel.nodes.iter().enumerate().filter_map(|(id, node)| {
            let (TensorOp::Dot { summed, conversions, precision }, operands) =
                node.expr.tensor_op()?
            else {
                return None;
            };
            let storage =
                |side: usize| kernel.source(operands[side]).map(|it| &kernel.params[it].storage);
            let sides = [0, 1].map(|side| Side::new(storage(side), conversions[side], precision));
            let rules =
                Rules::of(precision, sides.each_ref(), kernel.all_dims.size(summed, &inputs.dims));
            Some((id, (rules, sides)))
        });
        let params = kernel.params.iter().zip(&inputs.params).map(|(param, buffers)| {
            let shape = kernel.shape(&param.dims, &inputs.dims);
            let (side, &depth) =
                (Side::new(Some(&param.storage), None, Precision::Single), shape.last()?);
            Some((Rows::new(side, buffers, shape, param.dims.len() - 1), depth))
        });
        Bounds {
            dots: dots.collect(),
            params: params.collect(),
            decoded: Default::default(),
            budget: budget.into(),
        }
    }

    fn stored(&self, param: ParamId, index: u64) -> Option<Row> {
        let (rows, depth) = self.params[param].as_ref()?;
        self.budget.set(self.budget.get().checked_sub(*depth)?);
        Some(rows.stored(index))
    }
}

impl reference::Arithmetic for Bounds<'_> {
    type Number = Interval;
    /// `None` if it could be anything.
    type Row = Option<Blurred>;

    fn exact(&self, value: f64) -> Interval {
        Interval::point(value)
    }

    fn decoded(&self, param: ParamId, position: u64, _: impl FnOnce() -> f64) -> Interval {
        let depth = self.params[param].as_ref().map_or(1, |it| it.1);
        let (mut decoded, index) = (self.decoded.borrow_mut(), position / depth);
        let Some(row) = decoded.entry((param, index)).or_insert_with(|| self.stored(param, index))
        else {
            return self.unknown();
        };
        let entry = row.entries[(position % depth) as usize];
        match Interval::point(entry.value) {
            _ if !entry.magnitude.is_finite() => Interval::anything(entry.value),
            exact if row.summary.is_exact_in(Elem::F32) => exact,
            near => near.widened(0.0, DECODING_ERROR * f64::from(entry.magnitude)),
        }
    }

    fn certain(number: Interval) -> Option<f64> {
        number.is_point().then_some(number.low)
    }

    fn unknown(&self) -> Interval {
        Interval::anything(f64::NAN)
    }

    fn unary(&self, op: Unary, a: Interval) -> Interval {
        a.unary(op)
    }

    fn binary(&self, op: Binary, a: Interval, b: Interval) -> Interval {
        a.binary(op, b)
    }

    fn select(&self, condition: Interval, a: Interval, b: Interval) -> Interval {
        condition.select(a, b)
    }

    fn round(&self, elem: Elem, a: Interval) -> Interval {
        Interval { value: elem.round(a.value), ..a.stored_as(elem) }
    }

    fn reduce(&self, how: Reduction, terms: &[(u64, Interval)]) -> Interval {
        let of = |how, edge: fn(&Interval) -> f64| {
            reference::reduce(how, terms.iter().map(move |(at, term)| (*at, edge(term))))
        };
        let value = of(how, |it| it.value);
        if terms.iter().any(|(_, term)| term.is_open()) {
            return Interval::anything(value);
        }
        let range = |how| {
            Interval::spanning(
                of(how, |it| it.value),
                &[of(how, |it| it.low), of(how, |it| it.high)],
            )
        };
        match how {
            Reduction::Sum => summed(range(how), terms),
            Reduction::Mean => summed(range(Reduction::Sum), terms)
                .binary(Binary::Div, Interval::point(terms.len() as f64)),
            Reduction::Max => range(how),
            Reduction::ArgMax => {
                // Only those can win that may pass the first of the greatest lower edges.
                let (first, least) = (of(how, |it| it.low), of(Reduction::Max, |it| it.low));
                let rivals = terms.iter().map(|(at, term)| (*at as f64, term.high));
                let rivals =
                    rivals.filter(|&(at, high)| high > least || high == least && at < first);
                Interval::spanning(value, &Vec::from_iter(rivals.map(|it| it.0).chain([first])))
            }
        }
    }

    fn row(&self, operand: Operand, elements: impl Iterator<Item = Interval>) -> Option<Blurred> {
        let side = &self.dots[&operand.dot].1[operand.side];
        if let Some((param, index)) = operand.stored {
            return Some(Blurred {
                row: side.converted(self.stored(param, index)?),
                radii: Vec::new(),
            });
        }
        let mut elements = Vec::from_iter(elements);
        elements.iter().all(|it| it.low.is_finite() && it.high.is_finite()).then_some(())?;
        let row =
            side.converted(Row::of(elements.iter().map(|it| it.value.clamp(it.low, it.high))));
        if elements.iter().all(Interval::is_point) {
            return Some(Blurred { row, radii: Vec::new() });
        }
        if let Some(Conversion::Quantize { elem, group, scale }) = side.conversion {
            let run = group.map_or(elements.len(), |group| group as usize);
            elements.chunks_mut(run).for_each(|run| quantize(run, elem, scale));
        }
        let radii = elements.iter().zip(&row.entries).map(|(&element, entry)| {
            let Interval { low, high, .. } =
                side.cast.map_or(element, |elem| element.stored_as(elem));
            (high - entry.value).max(entry.value - low)
        });
        let radii = Vec::from_iter(radii);
        radii.iter().all(|radius| radius.is_finite()).then_some(Blurred { row, radii })
    }

    fn dot(&self, dot: NodeId, rows: [&Option<Blurred>; 2]) -> Interval {
        let [Some(a), Some(b)] = rows else { return self.unknown() };
        let across = |own: &Blurred, other: &Blurred| -> f64 {
            own.radii
                .iter()
                .zip(&other.row.entries)
                .map(|(radius, it)| radius * f64::from(it.magnitude))
                .sum()
        };
        let both: f64 = a.radii.iter().zip(&b.radii).map(|(a, b)| a * b).sum();
        let (sum, spread) = (Sum::of(&a.row, &b.row), across(a, b) + across(b, a) + both);
        match spread.is_finite() {
            true => sum.with_spread(&self.dots[&dot].0, spread),
            false => Interval::anything(sum.value),
        }
    }
}

/// Adds what `f32` may round in a sum of `terms`, taken in any order.
fn summed(range: Interval, terms: &[(u64, Interval)]) -> Interval {
    let sizes = terms.iter().map(|(_, term)| term.low.abs().max(term.high.abs()));
    let finite = Row::of(sizes.filter(|size| size.is_finite())).summary;
    let is_exact = terms.iter().all(|(_, term)| term.is_point())
        && finite.total < 2f64.powi(finite.grain + f32::MANTISSA_DIGITS as i32);
    match finite.total {
        total if total > f32::MAX.into() => Interval::anything(range.value),
        _ if is_exact => range,
        total => range
            .widened(0.0, terms.len() as f64 * (HALF_UNIT * total + f64::from(f32::MIN_POSITIVE))),
    }
}

/// What a run may stand for once quantized: its step is uncertain too, and so are codes near a tie.
fn quantize(run: &mut [Interval], elem: Elem, scale: Elem) {
    let sizes = run.iter().map(|it| it.unary(Unary::Abs));
    let largest =
        sizes.fold(Interval::point(0.0), |largest, size| largest.binary(Binary::Max, size));
    let step = largest.binary(Binary::Div, Interval::point(elem.round(f64::INFINITY)));
    let may_vanish = step.low < f32::MIN_POSITIVE.into();
    let [value, low, high] =
        [step.value, step.low, step.high].map(|it| reference::rounded_up(it, scale));
    let step = Interval { value, low, high };
    for element in run {
        *element = match may_vanish {
            true => Interval::around(0.0, 4.0 * largest.high),
            false => {
                let codes = element.binary(Binary::Div, step).stored_as(elem);
                // No code is -128.
                let [low, high] =
                    [codes.low, codes.high].map(|code| code.max(-elem.round(f64::INFINITY)));
                Interval { low, high, ..codes }.binary(Binary::Mul, step)
            }
        };
    }
}
