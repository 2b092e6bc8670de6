//! Integer arithmetic over what is known at launch. It is how a bundle states sizes, conditions
//! and costs without the runtime knowing any kernel family.

use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::ops;
use std::sync::Arc;

/// Names a parameter or a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Tensor {
    /// An index into [`crate::Signature::params`].
    Param(u32),
    /// An index into [`crate::Signature::results`].
    Result(u32),
}

/// Something that is known only at launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Input {
    /// The size of one of the signature's dimensions, or of a digit.
    Dim(u32),
    /// A dense tensor's stride in elements along its `axis`-th dimension; 0 where that has size 1.
    Stride {
        /// Whose it is.
        tensor: Tensor,
        /// Counted from the outermost.
        axis: u32,
    },
    /// The greatest power of two, up to 256, that divides a buffer's address. A dense tensor has
    /// only buffer 0. For a `repacked` parameter, `buffer` counts the layout's.
    Alignment {
        /// Whose it is.
        tensor: Tensor,
        /// Which of its buffers.
        buffer: u32,
    },
    /// Multiprocessors, compute units or cores of the device; an estimate where it does not say.
    Processors,
    /// Bytes that the device reads from its memory in a nanosecond; 0 where it does not say.
    Bandwidth,
    /// A CUDA device's compute capability, times ten; 0 for any other.
    Capability,
    /// One of the cost model's [`crate::Prices`] for the device; 0 where it has none of its own.
    Price(u32),
    /// The bits by which a stride of a format's buffer exceeds the one that it would have if it were
    /// contiguous. It may be negative, and is 0 where the dimension has size 1.
    Gap {
        /// An index into [`crate::Signature::params`].
        param: u32,
        /// Which of its buffers.
        buffer: u32,
        /// Counted from the outermost.
        axis: u32,
    },
}

/// Comparisons give 0 or 1. `Div` and `Rem` are Rust's, and give 0 for a zero divisor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Operator {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a * b`.
    Mul,
    /// `a / b`.
    Div,
    /// `a % b`.
    Rem,
    /// `a / b`, rounded up.
    CeilDiv,
    /// The lesser.
    Min,
    /// The greater.
    Max,
    /// `a & b`.
    And,
    /// `a | b`.
    Or,
    /// `a ^ b`.
    Xor,
    /// `a << b`.
    Shl,
    /// `a >> b`.
    Shr,
    /// `a == b`.
    Eq,
    /// `a <= b`.
    Le,
    /// `b`, on `a` of the whole device's processors and their share of its bandwidth.
    Share,
}

impl Operator {
    /// Saturates, so that an absurd size fails a limit instead of wrapping past it.
    pub fn apply(self, a: i64, b: i64) -> i64 {
        match self {
            Operator::Add => a.saturating_add(b),
            Operator::Sub => a.saturating_sub(b),
            Operator::Mul => a.saturating_mul(b),
            Operator::Div => a.checked_div(b).unwrap_or(0),
            Operator::Rem => a.checked_rem(b).unwrap_or(0),
            Operator::CeilDiv => {
                Operator::Div.apply(a, b).saturating_add((Operator::Rem.apply(a, b) > 0).into())
            }
            Operator::Min => a.min(b),
            Operator::Max => a.max(b),
            Operator::And => a & b,
            Operator::Or => a | b,
            Operator::Xor => a ^ b,
            Operator::Shl => a.saturating_mul(2i64.saturating_pow(b.clamp(0, 63) as u32)),
            Operator::Shr => a >> b.clamp(0, 63),
            Operator::Eq => (a == b).into(),
            Operator::Le => (a <= b).into(),
            Operator::Share => b,
        }
    }
}

/// An integer that is worked out at launch. As a condition, it holds unless it is 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Formula {
    /// A number.
    Const(i64),
    /// A fact about the launch.
    Input(Input),
    /// An operator with its two operands.
    Apply(Operator, Arc<[Formula; 2]>),
}

/// The values that formulas' parts last had, since one formula may hold a part hundreds of times. It
/// knows a part by its address: use it with one set of inputs, on formulas that outlive it.
pub struct ValueCache([Cell<(CacheKey, i64)>; 128]);

/// A part, and the share of the processors that it was worked out on.
type CacheKey = (usize, Option<i64>);

impl Default for ValueCache {
    fn default() -> ValueCache {
        ValueCache([const { Cell::new(((0, None), 0)) }; _])
    }
}

impl ValueCache {
    fn get_or(&self, key: CacheKey, work_out: impl FnOnce() -> i64) -> i64 {
        let hash = (key.0 as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let slot = &self.0[hash as usize % self.0.len()];
        if slot.get().0 != key {
            slot.set((key, work_out()));
        }
        slot.get().1
    }
}

impl Formula {
    /// The condition that always holds.
    pub const TRUE: Formula = Formula::Const(1);

    /// Its value, given that of each input.
    pub fn eval(&self, input: &impl Fn(Input) -> i64) -> i64 {
        self.eval_on(None, input, None)
    }

    /// The same, without working out again what `cache` has.
    pub fn eval_cached(&self, input: &impl Fn(Input) -> i64, cache: Option<&ValueCache>) -> i64 {
        self.eval_on(None, input, cache)
    }

    fn eval_on(
        &self,
        share: Option<i64>,
        input: &impl Fn(Input) -> i64,
        cache: Option<&ValueCache>,
    ) -> i64 {
        let on = |share, formula: &Formula| formula.eval_on(share, input, cache);
        match (self, share) {
            (Formula::Const(value), _) => *value,
            (Formula::Input(Input::Processors), Some(share)) => share,
            (Formula::Input(Input::Bandwidth), Some(share)) => Operator::Div
                .apply(input(Input::Bandwidth).saturating_mul(share), input(Input::Processors)),
            (Formula::Input(which), _) => input(*which),
            (Formula::Apply(Operator::Share, args), _) => on(Some(on(None, &args[0])), &args[1]),
            (Formula::Apply(op, args), _) => {
                let work_out = || op.apply(on(share, &args[0]), on(share, &args[1]));
                // The operands take more bytes than there are operators, so this is no other part's.
                let part = Arc::as_ptr(args).addr() + *op as usize;
                cache.map_or_else(work_out, |cache| cache.get_or((part, share), work_out))
            }
        }
    }

    /// Whether it reads an input that `picks`.
    pub fn reads(&self, picks: &impl Fn(Input) -> bool) -> bool {
        match self {
            Formula::Const(_) => false,
            Formula::Input(input) => picks(*input),
            Formula::Apply(_, args) => args.iter().any(|arg| arg.reads(picks)),
        }
    }

    /// The same, with the inputs for which `replace` gives a formula replaced.
    pub fn substitute(&self, replace: &impl Fn(Input) -> Option<Formula>) -> Formula {
        match self {
            Formula::Const(_) => self.clone(),
            Formula::Input(input) => replace(*input).unwrap_or_else(|| self.clone()),
            Formula::Apply(op, args) => {
                args[0].substitute(replace).apply(*op, args[1].substitute(replace))
            }
        }
    }

    /// Its value, if it is a plain number.
    pub fn constant(&self) -> Option<i64> {
        match self {
            Formula::Const(value) => Some(*value),
            _ => None,
        }
    }

    /// `self op other`, folded where either side decides it.
    pub fn apply(&self, op: Operator, other: impl Into<Formula>) -> Formula {
        use Operator::*;
        let other = other.into();
        match (op, self.constant(), other.constant()) {
            (_, Some(a), Some(b)) => Formula::Const(op.apply(a, b)),
            (Add | Sub, _, Some(0)) | (Mul | Div | CeilDiv, _, Some(1)) => self.clone(),
            (Add, Some(0), _) | (Mul, Some(1), _) => other,
            (Mul, Some(0), _) | (Mul, _, Some(0)) | (Rem, _, Some(1)) => Formula::Const(0),
            _ => Formula::Apply(op, Arc::new([self.clone(), other])),
        }
    }

    /// `self / other`, rounded up.
    pub fn ceil_div(&self, other: impl Into<Formula>) -> Formula {
        self.apply(Operator::CeilDiv, other)
    }

    /// The least multiple that is not below it.
    pub fn round_up(&self, multiple: u32) -> Formula {
        self.ceil_div(multiple) * multiple
    }

    /// The lesser of the two.
    pub fn min(&self, other: impl Into<Formula>) -> Formula {
        self.apply(Operator::Min, other)
    }

    /// The greater of the two.
    pub fn max(&self, other: impl Into<Formula>) -> Formula {
        self.apply(Operator::Max, other)
    }

    /// The condition `self == other`.
    pub fn equals(&self, other: impl Into<Formula>) -> Formula {
        self.apply(Operator::Eq, other)
    }

    /// The condition `self <= other`.
    pub fn at_most(&self, other: impl Into<Formula>) -> Formula {
        self.apply(Operator::Le, other)
    }

    /// The condition `self >= other`.
    pub fn at_least(&self, other: impl Into<Formula>) -> Formula {
        other.into().at_most(self)
    }

    /// The condition `self % other == 0`.
    pub fn is_multiple_of(&self, other: impl Into<Formula>) -> Formula {
        self.apply(Operator::Rem, other).equals(0)
    }

    /// `then` where `self` is 1 and `otherwise` where it is 0.
    pub fn select(&self, then: impl Into<Formula>, otherwise: impl Into<Formula>) -> Formula {
        self * then + self.equals(0) * otherwise
    }
}

impl From<&Formula> for Formula {
    fn from(formula: &Formula) -> Formula {
        formula.clone()
    }
}

impl From<Input> for Formula {
    fn from(input: Input) -> Formula {
        Formula::Input(input)
    }
}

macro_rules! from_integers {
    ($($int:ty),*) => {$(
        impl From<$int> for Formula {
            fn from(value: $int) -> Formula {
                Formula::Const(i64::try_from(i128::from(value)).unwrap_or(i64::MAX))
            }
        }
    )*};
}
from_integers!(i32, u32, i64, u64);

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<T: Into<Formula>> ops::$trait<T> for Formula {
            type Output = Formula;
            fn $method(self, other: T) -> Formula {
                self.apply(Operator::$op, other)
            }
        }
        impl<T: Into<Formula>> ops::$trait<T> for &Formula {
            type Output = Formula;
            fn $method(self, other: T) -> Formula {
                self.apply(Operator::$op, other)
            }
        }
    )*};
}
operators!(
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem, BitAnd bitand And, BitOr bitor Or
);

/// Something that must hold at launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    /// Non-zero when it holds.
    pub holds: Formula,
    /// What is required, for people: "K is a multiple of 256".
    pub text: String,
}
