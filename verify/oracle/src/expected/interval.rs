//! Carries a product's bound through the epilogue, adding what each `f32` operation may round.

use gemmc_dsl::model::{Binary, Expr, Graph, Unary};
use gemmc_dsl::reference;
use gemmc_element::Elem;

pub(super) const HALF_UNIT: f64 = f32::EPSILON as f64 / 2.0;
/// The error allowed to `log`, `tanh`, `erf`, `sin` and `cos`, both relative and absolute.
const FUNCTION_ERROR: f64 = 16.0 * HALF_UNIT;

/// An exact value, and the range in which a correct kernel's must lie. A condition is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Interval {
    pub(super) fn point(value: f64) -> Interval {
        Interval { value, low: value, high: value }
    }

    pub(super) fn around(value: f64, radius: f64) -> Interval {
        Interval { value, low: value - radius, high: value + radius }
    }

    /// For a result that the language leaves open.
    pub(super) fn anything(value: f64) -> Interval {
        Interval { value, low: f64::NEG_INFINITY, high: f64::INFINITY }
    }

    pub fn is_open(&self) -> bool {
        self.low == f64::NEG_INFINITY && self.high == f64::INFINITY
    }

    pub fn is_point(&self) -> bool {
        self.low == self.high || self.low.is_nan()
    }

    pub fn admits(&self, found: f64) -> bool {
        self.is_open()
            || (self.low..=self.high).contains(&found)
            || self.low.is_nan() && found.is_nan()
    }

    /// Once it is rounded to `elem`.
    pub(super) fn stored_as(self, elem: Elem) -> Interval {
        let [low, high] = [self.low, self.high].map(|edge| elem.round(edge));
        if self.is_open() { self } else { Interval { low, high, ..self } }
    }

    /// The least interval that holds `value` and `corners`.
    pub(super) fn spanning(value: f64, corners: &[f64]) -> Interval {
        if corners.iter().all(|corner| corner.is_nan()) {
            return Interval::point(f64::NAN);
        }
        if corners.iter().any(|corner| corner.is_nan()) {
            return Interval::anything(value);
        }
        let (low, high) = corners
            .iter()
            .fold((value, value), |(low, high), &corner| (low.min(corner), high.max(corner)));
        Interval { value, low, high }
    }

    pub(super) fn widened(self, relative: f64, absolute: f64) -> Interval {
        let step = |edge: f64, outward: f64| {
            let moved =
                edge + outward * (relative * edge.abs() + absolute + f64::from(f32::MIN_POSITIVE));
            // What overflows an `f32` is infinite from here on.
            let overflowed = f64::from(if edge.is_finite() { moved } else { edge } as f32);
            if overflowed.is_finite() { moved } else { overflowed }
        };
        Interval { low: step(self.low, -1.0), high: step(self.high, 1.0), ..self }
    }

    /// After one correctly rounded operation, which may also have been fused with the next.
    pub(super) fn rounded(self) -> Interval {
        let is_exact = self.low == self.high && f64::from(self.low as f32) == self.low;
        if is_exact { self } else { self.widened(HALF_UNIT, 0.0) }
    }

    pub(super) fn unary(self, op: Unary) -> Interval {
        let [value, low, high] = [self.value, self.low, self.high].map(|x| reference::unary(op, x));
        let range = Interval::spanning(value, &[low, high]);
        let size = self.low.abs().max(self.high.abs()).min(200.0);
        match op {
            _ if self.is_open() => Interval::anything(value),
            Unary::Not => {
                Interval { value: 1.0 - self.value, low: 1.0 - self.high, high: 1.0 - self.low }
            }
            Unary::Abs if self.low < 0.0 && self.high > 0.0 => Interval { low: 0.0, ..range },
            Unary::Exp => range.widened((8.0 + 6.0 * size) * HALF_UNIT, 0.0),
            Unary::ToFloat => range.rounded(),
            Unary::Sin | Unary::Cos
                if !self.is_point() && !range.low.is_nan() && !range.is_open() =>
            {
                // Neither moves faster than its argument.
                let reach = (self.high - self.low) / 2.0;
                let (low, high) = ((range.low - reach).max(-1.0), (range.high + reach).min(1.0));
                Interval { value, low, high }.widened(0.0, FUNCTION_ERROR)
            }
            Unary::Sin | Unary::Cos => range.widened(0.0, FUNCTION_ERROR),
            Unary::Sqrt => range.widened(8.0 * HALF_UNIT, 0.0),
            Unary::Log | Unary::Tanh | Unary::Erf => range.widened(FUNCTION_ERROR, FUNCTION_ERROR),
            _ => range,
        }
    }

    pub(super) fn binary(self, op: Binary, other: Interval) -> Interval {
        let apply = |a, b| reference::binary(op, a, b);
        let corners = [self.low, self.high].map(|a| [apply(a, other.low), apply(a, other.high)]);
        let range = Interval::spanning(apply(self.value, other.value), corners.as_flattened());
        let may_be_equal = self.low <= other.high && other.low <= self.high;
        match op {
            _ if self.is_open() || other.is_open() => Interval::anything(range.value),
            Binary::Div if other.low <= 0.0 && other.high >= 0.0 && !other.is_point() => {
                Interval::anything(range.value)
            }
            Binary::Div => range.widened(6.0 * HALF_UNIT, 0.0),
            Binary::Add | Binary::Sub | Binary::Mul => range.rounded(),
            Binary::Eq | Binary::Ne if may_be_equal && !(self.is_point() && other.is_point()) => {
                Interval { low: 0.0, high: 1.0, ..range }
            }
            _ => range,
        }
    }

    pub(super) fn select(self, then: Interval, otherwise: Interval) -> Interval {
        let taken = if self.value != 0.0 { then } else { otherwise };
        match self.is_point() {
            true => taken,
            false => Interval::spanning(
                taken.value,
                &[then.low, then.high, otherwise.low, otherwise.high],
            ),
        }
    }
}

/// `nodes` is scratch space, kept by the caller between elements.
pub(super) fn evaluate<L>(
    graph: &Graph<L>,
    nodes: &mut Vec<Interval>,
    leaf: impl Fn(&L) -> Interval,
) -> Interval {
    nodes.clear();
    for node in &graph.nodes {
        nodes.push(match &node.expr {
            &Expr::Bool(value) => Interval::point(u8::from(value).into()),
            &Expr::Int(value) => Interval::point(value as f64),
            &Expr::Float(value) => Interval::point(value.into()),
            Expr::Leaf(which) => leaf(which).rounded_on_entry(),
            &Expr::Unary(op, a) => nodes[a].unary(op),
            &Expr::Binary(op, a, b) => nodes[a].binary(op, nodes[b]),
            &Expr::Select(condition, a, b) => nodes[condition].select(nodes[a], nodes[b]),
        });
    }
    nodes[graph.root]
}

impl Interval {
    /// A product's bound already covers its last rounding; a wide integer's conversion is one more.
    fn rounded_on_entry(self) -> Interval {
        if self.low == self.high { self.rounded() } else { self }
    }
}
