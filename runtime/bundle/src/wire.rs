//! The encoding, which is MessagePack with names. A formula is stored flat, so that no file can
//! make its reader recurse far.

use crate::{Error, Formula, Input, MAX_BYTES, Operator};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::cell::RefCell;
use std::sync::Arc;

/// How deeply a formula may nest.
pub const MAX_FORMULA_DEPTH: usize = 256;

/// How deeply anything else may.
const MAX_NESTING: usize = 32;

/// One element of a formula in postfix order.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

/// Makes equal formulas one, so that a launch works each out once. Most of a build's are repeats.
#[derive(Default)]
struct Interner {
    /// Each with its depth.
    formulas: Vec<(Formula, usize)>,
    /// By the last term, and the indices of its operands.
    indices: FxHashMap<(Term, [usize; 2]), usize>,
}

thread_local! {
    /// That of the `decode` in progress, since serde hands nothing down.
    static INTERNER: RefCell<Option<Interner>> = const { RefCell::new(None) };
}

impl Interner {
    fn formula(&mut self, terms: Vec<Term>) -> Option<Formula> {
        let (Interner { formulas, indices }, mut stack) = (self, Vec::new());
        for term in terms {
            let is_leaf = !matches!(term, Term::Apply(_));
            let [b, a] = if is_leaf { [0; 2] } else { [stack.pop()?, stack.pop()?] };
            let index = *indices.entry((term, [a, b])).or_insert_with(|| {
                formulas.push(match term {
                    Term::Const(value) => (Formula::Const(value), 1),
                    Term::Input(input) => (Formula::Input(input), 1),
                    Term::Apply(op) => {
                        let [a, b] = [a, b].map(|operand| formulas[operand].clone());
                        (Formula::Apply(op, Arc::new([a.0, b.0])), a.1.max(b.1) + 1)
                    }
                });
                formulas.len() - 1
            });
            if formulas[index].1 > MAX_FORMULA_DEPTH {
                return None;
            }
            stack.push(index);
        }
        stack.pop().filter(|_| stack.is_empty()).map(|index| formulas[index].0.clone())
    }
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
        let terms = Vec::deserialize(deserializer)?;
        let formula = INTERNER.with_borrow_mut(|shared| {
            shared.as_mut().unwrap_or(&mut Interner::default()).formula(terms)
        });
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
    INTERNER.set(Some(Interner::default()));
    let value = T::deserialize(&mut reader);
    INTERNER.set(None);
    value.map_err(|why| Error::Unknown(why.to_string()))
}
