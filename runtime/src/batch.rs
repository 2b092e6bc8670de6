//! Gathers launches into command buffers. On Metal each of those costs some tens of microseconds,
//! and a queue blocks once it holds its most.

use crate::Result;

/// While this many command buffers are running, launches wait for company.
const ENOUGH_RUNNING: usize = 2;
/// Launches in a command buffer.
const MOST_LAUNCHES: usize = 128;

/// Where batches of launches go.
pub(crate) trait Commit {
    type Launch;

    /// How many command buffers have not ended.
    fn running(&mut self) -> usize;

    /// Commits one command buffer.
    fn commit(&mut self, launches: &[Self::Launch]) -> Result<()>;
}

pub(crate) struct Batch<Q: Commit> {
    queue: Q,
    held: Vec<Q::Launch>,
}

impl<Q: Commit> Batch<Q> {
    pub fn new(queue: Q) -> Batch<Q> {
        Batch { queue, held: Vec::with_capacity(MOST_LAUNCHES) }
    }

    /// Commits it at once if the GPU is short of work.
    pub fn push(&mut self, launch: Q::Launch) -> Result<()> {
        self.held.push(launch);
        if self.held.len() == MOST_LAUNCHES || self.queue.running() < ENOUGH_RUNNING {
            self.flushed()?;
        }
        Ok(())
    }

    /// The queue, with every launch so far committed to it.
    pub fn flushed(&mut self) -> Result<&mut Q> {
        if !self.held.is_empty() {
            let committed = self.queue.commit(&self.held);
            self.held.clear();
            committed?;
        }
        Ok(&mut self.queue)
    }
}

impl<Q: Commit> Drop for Batch<Q> {
    fn drop(&mut self) {
        let _ = self.flushed();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A GPU that has ended `ended` of its command buffers.
    #[derive(Default)]
    struct Mock {
        committed: Vec<Vec<u32>>,
        ended: usize,
    }

    impl Commit for Mock {
        type Launch = u32;

        fn running(&mut self) -> usize {
            self.committed.len() - self.ended
        }

        fn commit(&mut self, launches: &[u32]) -> Result<()> {
            self.committed.push(launches.to_vec());
            Ok(())
        }
    }

    #[test]
    fn a_busy_gpu_gets_few_command_buffers_and_an_idle_one_gets_work_at_once() {
        let mut batch = Batch::new(Mock::default());
        (0..300).for_each(|launch| batch.push(launch).unwrap());
        batch.queue.ended = 4;
        (300..305).for_each(|launch| batch.push(launch).unwrap());
        let committed = &batch.flushed().unwrap().committed;
        assert_eq!(Vec::from_iter(committed.iter().map(Vec::len)), [1, 1, 128, 128, 43, 1, 3]);
        assert!(committed.concat().into_iter().eq(0..305));
    }
}
