//! The encoding, which is MessagePack with names. A formula is stored flat, so that no file can
//! make its reader recurse far.

use crate::{Error, Formula, Input, MAX_BYTES, Operator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::sync::Arc;

/// How deeply a formula may nest.
pub const MAX_FORMULA_DEPTH: usize = 256;

/// How deeply anything else may.
const MAX_NESTING: usize = 32;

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

pub(crate) fn malformed(why: impl ToString) -> Error {
    Error::Malformed(why.to_string())
}

pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>, Error> {
    let bytes = rmp_serde::to_vec_named(value).map_err(malformed)?;
    let header_room = 64;
    if bytes.len() + header_room > MAX_BYTES { Err(Error::TooLarge) } else { Ok(bytes) }
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    let mut reader = rmp_serde::Deserializer::from_read_ref(bytes);
    reader.set_max_depth(MAX_NESTING);
    T::deserialize(&mut reader).map_err(|why| Error::Unknown(why.to_string()))
}
