//! A variant's launches hand results on through the workspace, so those of another thread must not
//! come between them.

use crate::backend::Region;
use smallvec::SmallVec;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// The workspaces of one device on which launches are being enqueued.
#[derive(Default)]
pub(crate) struct Turns {
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Default)]
struct State {
    busy: SmallVec<[Region; 32]>,
    waiting: u32,
}

/// Until it is dropped, no other thread enqueues on these workspaces.
pub(crate) struct Turn<'a>(&'a Turns, &'a [Region]);

impl Turns {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take<'a>(&'a self, workspaces: &'a [Region]) -> Turn<'a> {
        let mut state = self.state();
        while state.busy.iter().any(|busy| workspaces.iter().any(|it| it.overlaps(*busy))) {
            state.waiting += 1;
            state = self.ended.wait(state).unwrap_or_else(PoisonError::into_inner);
            state.waiting -= 1;
        }
        state.busy.extend_from_slice(workspaces);
        Turn(self, workspaces)
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.busy.retain(|busy| !self.1.contains(busy));
        // Waking is a system call, even with no one to wake.
        if state.waiting > 0 {
            self.0.ended.notify_all();
        }
    }
}
