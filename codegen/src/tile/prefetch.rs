//! Loads that are carried round a loop in registers, so that they run a step ahead of their use.

use gemmc_ir::{Builder, Type, Value, Var};

use crate::decode::Tape;

/// Words that decoders have loaded early, and will ask for again.
#[derive(Default)]
pub struct Prefetch(Vec<Var>);

impl Prefetch {
    /// Makes the loads of the decoders that `read` puts on the tape. It must have no effect, and
    /// read the same pattern each time.
    pub fn load(&mut self, b: &Builder, read: impl FnOnce(&Tape)) {
        let words = Tape::record(read);
        self.0.resize_with(words.len(), || b.declare(Type::Word));
        self.0.iter().zip(words).for_each(|(&var, word)| b.set(var, word));
    }

    /// Frees the registers for the next load.
    pub fn take(&self, b: &Builder) -> Prefetched {
        Prefetched(self.0.iter().map(|&var| b.get(var)).collect())
    }
}

pub struct Prefetched(Vec<Value>);

impl Prefetched {
    pub fn tape(&self) -> Tape {
        Tape::replaying(self.0.clone())
    }

    /// What is decoded from this one stays in the current block.
    pub fn tape_here(&self, b: &Builder) -> Tape {
        Tape::replaying(self.0.iter().map(|&word| b.no_hoist(word)).collect())
    }
}
