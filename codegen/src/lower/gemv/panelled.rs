//! The loop's side of the multipliers that read the first operand from panels.

use super::block::Sums;
use super::filler::Fillers;
use super::stream::Chunk;
use gemmc_ir::{Builder, Value, Var};

/// Sums that a thread keeps in variables.
pub trait Partials {
    fn vars(&self, dot: usize) -> &[Var];

    /// What a `dot`'s variables hold after one more chunk.
    fn accumulated(&self, dot: usize, step: Value, chunk: &mut Chunk) -> Vec<Value>;

    /// As [`Sums::publish`].
    fn publish(&self);

    /// As [`Sums::total`].
    fn total(&self, dot: u32, output: Value) -> Value;
}

pub struct Panelled<'l, P> {
    pub b: &'l Builder,
    pub fillers: Fillers<'l>,
    pub partials: P,
}

impl<P: Partials> Sums for Panelled<'_, P> {
    fn rehearse(&self, dot: usize, chunk: &mut Chunk) {
        self.partials.accumulated(dot, self.b.word(0), chunk);
    }

    fn fetch_first(&mut self, step: Value) {
        self.fillers.fetch(step);
    }

    fn fill(&self, step: Value) {
        self.fillers.fill(step);
    }

    fn advance(&mut self, step: Value, steps: Value) {
        self.fillers.advance(step, steps);
    }

    fn multiply(&mut self, step: Value, chunks: &mut [Chunk]) {
        for (dot, chunk) in chunks.iter_mut().enumerate() {
            let sums = self.partials.accumulated(dot, step, chunk);
            self.partials.vars(dot).iter().zip(sums).for_each(|(&var, sum)| self.b.set(var, sum));
        }
    }

    fn publish(&self) {
        self.partials.publish();
    }

    fn total(&self, dot: u32, output: Value) -> Value {
        self.partials.total(dot, output)
    }
}
