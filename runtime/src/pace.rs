//! Keeps launches that take half of every SM from crowding onto a few.
//!
//! Such a launch gets one block on each SM beside one of its own kind. Beside any other, the SMs that
//! fall free first would each take two, so it would last twice as long, and so would each one after
//! it. There it is given more shared memory than two blocks can have, which still leaves room for
//! the next launch's.

use crate::{DeviceInfo, Limits};
use gemmc_arch::DRIVER_SHARED_BYTES;
use gemmc_bundle::Step;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// How the last launch leaves the SMs. It is one for all of a device's streams, since a mistake
/// costs only time.
#[derive(Default)]
pub(crate) struct Pace(AtomicU8);

/// The next launch finds the same room on each SM.
const EVEN: u8 = 0;
/// So does the one after that, which is placed while this one runs.
const LONG: u8 = 1;
const UNEVEN: u8 = 2;

impl Pace {
    /// The shared memory that keeps a step's blocks apart, if it takes half of an SM.
    pub fn padded(limits: &Limits, step: &Step) -> Option<u32> {
        let half = limits.shared_bytes / 2;
        (step.overlaps && step.shared_bytes <= half.saturating_sub(DRIVER_SHARED_BYTES))
            .then_some(half)
    }

    /// Notes a launch, and gives the shared memory of each of its blocks.
    pub fn admit(
        &self,
        device: &DeviceInfo,
        (step, blocks): (&Step, u32),
        starts_early: bool,
        is_long: bool,
    ) -> u32 {
        let padded = Pace::padded(&device.limits, step).filter(|_| blocks == device.processors);
        let before = if starts_early { self.0.load(Relaxed) } else { EVEN };
        let after = match (padded, is_long, before) {
            _ if !step.overlaps => EVEN,
            (Some(_), true, _) => LONG,
            (Some(_), false, LONG) => EVEN,
            // A short launch's idle blocks have left before the next one's are placed.
            _ => UNEVEN,
        };
        self.0.store(after, Relaxed);
        padded.filter(|_| is_long && before == UNEVEN).unwrap_or(step.shared_bytes)
    }
}
