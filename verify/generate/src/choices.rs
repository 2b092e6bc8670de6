//! Random choices that have names, so that changing one leaves the others as they were.

use fastrand::Rng;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

/// Each choice is a number, of which 0 is the plainest. It follows from the seed and its name.
#[derive(Clone, Debug)]
pub struct Choices {
    seed: u64,
    /// Upper bounds that shrinking has set.
    caps: BTreeMap<String, usize>,
    made: RefCell<Vec<(String, usize)>>,
}

impl Choices {
    pub fn new(seed: u64) -> Choices {
        Choices { seed, caps: BTreeMap::new(), made: RefCell::default() }
    }

    pub(crate) fn scope(&self, name: &str) -> Scope<'_> {
        Scope { choices: self, prefix: name.into() }
    }
}

/// The choices of one part of a program.
pub(crate) struct Scope<'c> {
    choices: &'c Choices,
    prefix: String,
}

impl<'c> Scope<'c> {
    pub fn part(&self, name: &str) -> Scope<'c> {
        Scope { choices: self.choices, prefix: format!("{}.{name}", self.prefix) }
    }

    /// For bulk, such as a table's entries, that shrinking leaves alone.
    pub fn rng(&self, name: &str) -> Rng {
        let mix = |state: u64, byte: u8| Rng::with_seed(state ^ u64::from(byte)).u64(..);
        let start = Rng::with_seed(self.choices.seed).u64(..);
        Rng::with_seed(self.part(name).prefix.bytes().fold(start, mix))
    }

    fn choose(&self, name: &str, draw: impl FnOnce(&mut Rng) -> usize) -> usize {
        let (drawn, key) = (draw(&mut self.rng(name)), self.part(name).prefix);
        let choice = self.choices.caps.get(&key).map_or(drawn, |&cap| cap.min(drawn));
        self.choices.made.borrow_mut().push((key, choice));
        choice
    }

    /// True `percent` times in a hundred.
    pub fn chance(&self, name: &str, percent: u32) -> bool {
        self.choose(name, |rng| usize::from(rng.u32(..100) < percent)) == 1
    }

    pub fn pick<T: Clone>(&self, name: &str, options: &[T]) -> T {
        options[self.choose(name, |rng| rng.usize(..options.len()))].clone()
    }

    /// One of `options`, as often as the weight beside it says.
    pub fn weighted<T: Clone>(&self, name: &str, options: &[(u32, T)]) -> T {
        let tickets: Vec<usize> =
            (0..options.len()).flat_map(|index| vec![index; options[index].0 as usize]).collect();
        options[self.choose(name, |rng| tickets[rng.usize(..tickets.len())])].1.clone()
    }

    /// Shuffles `items` `percent` times in a hundred.
    pub fn shuffle<T>(&self, name: &str, percent: u32, items: &mut [T]) {
        if self.chance(name, percent) {
            self.rng(&format!("{name} order")).shuffle(items);
        }
    }
}

/// The plainest text that `make` gives, from `choices` on, of which `holds` is still true.
pub fn shrink(
    mut choices: Choices,
    make: impl Fn(&Choices) -> String,
    mut holds: impl FnMut(&str) -> bool,
) -> String {
    let mut rejected = BTreeSet::new();
    loop {
        choices.made.take();
        let mut best = make(&choices);
        let mut has_shrunk = false;
        for (name, choice) in choices.made.take() {
            for cap in BTreeSet::from([0, choice / 2]).into_iter().filter(|&cap| cap < choice) {
                let mut plainer = choices.clone();
                plainer.caps.entry(name.clone()).and_modify(|it| *it = cap.min(*it)).or_insert(cap);
                let text = make(&plainer);
                if text == best || rejected.contains(&text) {
                    continue;
                }
                if holds(&text) {
                    (choices, best, has_shrunk) = (plainer, text, true);
                    break;
                }
                rejected.insert(text);
            }
        }
        if !has_shrunk {
            return best;
        }
    }
}
