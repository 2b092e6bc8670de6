//! Remembers what lowering on trial found. Many tiles of many architectures ask the same question.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// With more bytes of questions than these, all are forgotten.
const MOST_BYTES: usize = 16 << 20;

/// The answers of one kind of trial.
pub struct Trials<T>(Mutex<BTreeMap<String, Arc<OnceLock<T>>>>);

impl<T: Clone> Trials<T> {
    pub const fn empty() -> Trials<T> {
        Trials(Mutex::new(BTreeMap::new()))
    }

    /// `trial` sees nothing but `input`, whose text is the key, so no answer can be stale.
    pub fn run<I: Debug>(&self, input: &I, trial: fn(&I) -> T) -> T {
        let (key, mut known) =
            (format!("{input:?}"), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        if !known.contains_key(&key) && known.keys().map(String::len).sum::<usize>() > MOST_BYTES {
            known.clear();
        }
        let answer = known.entry(key).or_default().clone();
        drop(known);
        answer.get_or_init(|| trial(input)).clone()
    }
}
