//! Remembers what a launch worked out, so that its repeats need not weigh the variants or evaluate
//! their formulas again.

use crate::args::Facts;
use crate::{Problem, Result};
use gemmc_bundle::Formula;
use rustc_hash::{FxBuildHasher, FxHashMap};
use smallvec::SmallVec;
use std::sync::{Mutex, PoisonError};

/// The table is made this large at load, and emptied rather than grown.
const ENTRIES: usize = 112;
/// A launch's later numbers are worked out every time.
const NUMBERS: usize = 128;

/// The variant that is forced, and everything that a formula can read: dimensions, strides and alignments.
type Key = SmallVec<[u64; 32]>;

/// The numbers that one launch works out. Launches with equal keys ask for them in the same order.
#[derive(Default)]
pub(crate) struct Tape {
    numbers: SmallVec<[i64; NUMBERS]>,
    position: usize,
}

impl Tape {
    fn recall(&mut self) -> Option<i64> {
        self.position += 1;
        self.numbers.get(self.position - 1).copied()
    }

    fn record(&mut self, number: i64) -> i64 {
        if self.numbers.len() < NUMBERS {
            self.numbers.push(number);
        }
        number
    }

    pub fn choice(&mut self, choose: impl FnOnce() -> Result<usize>) -> Result<usize> {
        match self.recall() {
            Some(index) => Ok(index as usize),
            None => Ok(self.record(choose()? as i64) as usize),
        }
    }

    pub fn eval(&mut self, facts: &Facts, formula: &Formula) -> i64 {
        self.recall().unwrap_or_else(|| self.record(facts.with_cache(|it| it.eval(formula))))
    }

    pub fn size(&mut self, facts: &Facts, formula: &Formula) -> u64 {
        self.eval(facts, formula).max(0) as u64
    }
}

pub(crate) struct Memo(Mutex<FxHashMap<Key, SmallVec<[i64; NUMBERS]>>>);

impl Default for Memo {
    fn default() -> Memo {
        Memo(Mutex::new(FxHashMap::with_capacity_and_hasher(ENTRIES, FxBuildHasher)))
    }
}

impl Memo {
    /// Runs `launch` with the tape of an earlier one like it, or else with a blank one to keep.
    pub fn run(
        &self,
        forced: Option<usize>,
        problem: Problem,
        launch: impl FnOnce(&mut Tape) -> Result<()>,
    ) -> Result<()> {
        let mut key = Key::new();
        key.push(forced.map_or(u64::MAX, |index| index as u64));
        key.extend_from_slice(problem.dims);
        for view in problem.views() {
            key.push((view.strides.len() as u64) << 32 | u64::from(view.region.alignment()));
            key.extend_from_slice(view.strides);
        }
        let table = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tape = Tape::default();
        let is_known =
            table().get(&key).map(|known| tape.numbers.extend_from_slice(known)).is_some();
        launch(&mut tape)?;
        if !is_known {
            let mut table = table();
            if table.len() == ENTRIES {
                table.clear();
            }
            table.insert(key, tape.numbers);
        }
        Ok(())
    }
}
