//! How the user wants the work cut up. Only the compiler knows which targets and knobs are legal,
//! so each carries the place to blame.

use super::{DimId, Graph};

/// A range of bytes in one of a program's files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    pub file: u32,
    pub start: u32,
    pub end: u32,
}

impl Span {
    /// The `file` of the text that a program was parsed from.
    pub const ROOT: u32 = 0;
    /// The `file` of the text that names an instance or a format.
    pub const SPEC: u32 = u32::MAX;

    /// From the start of this span to the end of `last`.
    pub(crate) fn to(self, last: Span) -> Span {
        Span { end: last.end.max(self.end), ..self }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schedule {
    pub rules: Vec<Rule>,
    pub batch_invariant: bool,
    /// The kernel is known to miss the fast paths, so nothing warns of that.
    pub allow_slow: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    pub span: Span,
    /// A target or architecture, unchecked.
    pub on: Option<(String, Span)>,
    /// A condition on the sizes of dimensions, over integers and bools.
    pub when: Option<Graph<DimId>>,
    /// Each combination of `|` alternatives.
    pub variants: Vec<Knobs>,
}

/// A knob left out is derived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Knobs {
    pub tile: Option<[u32; 3]>,
    pub split_k: Option<u32>,
    pub warps: Option<u32>,
    pub stages: Option<u32>,
    pub cluster: Option<u32>,
    pub unit: Option<Unit>,
}

/// The arithmetic unit that multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    Fma,
    Dot4,
    Matrix,
}
