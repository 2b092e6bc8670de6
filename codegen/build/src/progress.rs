//! Reports on long work.

use std::sync::atomic::{AtomicUsize, Ordering};

/// Hears of the work, from any thread. `()` ignores it.
pub trait Observer: Sync {
    /// `done` of the `total` items of a stage, such as "planning", are finished.
    fn progress(&self, _stage: &str, _done: usize, _total: usize) {}

    /// Something was left out, and the work goes on.
    fn warning(&self, _message: &str) {}

    /// A device has stopped answering, so the work may never go on.
    fn stalled(&self, message: &str) {
        self.warning(message);
    }
}

impl Observer for () {}

/// Counts the items of one stage.
pub struct Stage<'o> {
    observer: &'o dyn Observer,
    name: &'o str,
    done: AtomicUsize,
    total: usize,
}

impl<'o> Stage<'o> {
    /// Tells `observer` that none of `total` items is done yet.
    pub fn start(observer: &'o dyn Observer, name: &'o str, total: usize) -> Stage<'o> {
        observer.progress(name, 0, total);
        Stage { observer, name, done: AtomicUsize::new(0), total }
    }

    /// Counts one item, and passes its result through.
    pub fn finished<T>(&self, result: T) -> T {
        let done = self.done.fetch_add(1, Ordering::Relaxed) + 1;
        self.observer.progress(self.name, done, self.total);
        result
    }
}
