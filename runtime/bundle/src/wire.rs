//! The stored form of the schema's two recursive types. It is flat, so that no file can make its
//! reader recurse.

use crate::{Arg, Formula, Input, Operator, Tensor};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::sync::Arc;

/// How deeply a formula may nest.
pub const MAX_FORMULA_DEPTH: usize = 256;

/// One element of a formula in postfix order.
#[derive(Serialize, Deserialize)]
enum Term {
    Const(i64),
    Input(Input),
    Apply(Operator),
}

fn push_terms(formula: &Formula, terms: &mut Vec<Term>) {
    let term = match formula {
        Formula::Const(value) => Term::Const(*value),
        Formula::Input(input) => Term::Input(*input),
        Formula::Apply(op, args) => {
            args.iter().for_each(|arg| push_terms(arg, terms));
            Term::Apply(*op)
        }
    };
    terms.push(term);
}

fn from_terms(terms: Vec<Term>) -> Option<Formula> {
    let mut stack: Vec<(Formula, usize)> = Vec::new();
    for term in terms {
        let (formula, depth) = match term {
            Term::Const(value) => (Formula::Const(value), 1),
            Term::Input(input) => (Formula::Input(input), 1),
            Term::Apply(op) => {
                let (b, a) = (stack.pop()?, stack.pop()?);
                (Formula::Apply(op, Arc::new([a.0, b.0])), a.1.max(b.1) + 1)
            }
        };
        if depth > MAX_FORMULA_DEPTH {
            return None;
        }
        stack.push((formula, depth));
    }
    stack.pop().filter(|_| stack.is_empty()).map(|(formula, _)| formula)
}

impl Serialize for Formula {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut terms = Vec::new();
        push_terms(self, &mut terms);
        terms.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Formula {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Formula, D::Error> {
        let formula = from_terms(Vec::deserialize(deserializer)?);
        formula.ok_or_else(|| de::Error::custom("a formula is unbalanced or nests too deeply"))
    }
}

/// Reads a tensor map's base, which is one of the first three kinds of [`Arg`].
pub(crate) fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Arg, D::Error> {
    #[derive(Deserialize)]
    enum Address {
        Buffer { tensor: Tensor, buffer: u32 },
        Repacked { param: u32, buffer: u32 },
        Workspace,
    }
    Ok(match Address::deserialize(deserializer)? {
        Address::Buffer { tensor, buffer } => Arg::Buffer { tensor, buffer },
        Address::Repacked { param, buffer } => Arg::Repacked { param, buffer },
        Address::Workspace => Arg::Workspace,
    })
}
