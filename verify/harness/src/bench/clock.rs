//! Keeps a Vulkan device at its full clock. NVIDIA's driver lowers it, to as little as a quarter,
//! after a few seconds of light load, and raises it after a few tenths of a second of full load.

use super::probe::Probe;
use crate::subject::NamedDevice;
use gemmc_runtime::{Recording, Result};
use std::cell::RefCell;
use std::time::Duration;

/// A load for this long raises the clock.
const RISE: Duration = Duration::from_millis(600);
/// The reference takes this many times as long only at a lower clock.
const SLOW: f64 = 1.03;

/// It does nothing on other devices.
pub(crate) struct Clock(Option<RefCell<(Recording, Reference)>>);

impl Clock {
    pub const NONE: Clock = Clock(None);

    pub fn new(named: &NamedDevice) -> crate::Result<Clock> {
        if named.device.info().kind != "vulkan" || named.device.backend().is_stand_in() {
            return Ok(Clock::NONE);
        }
        Ok(Clock(Some(RefCell::new((Probe::small_launches(named)?, Reference(Duration::ZERO))))))
    }

    /// Runs `time` at the full clock, and once more if the clock has fallen meanwhile.
    pub fn at_full<T>(&self, time: impl Fn() -> Result<T>) -> Result<T> {
        let Some(state) = &self.0 else { return time() };
        let (recording, reference) = &mut *state.borrow_mut();
        reference.at_full(|| recording.replay(), time)
    }
}

/// What many small launches take at the full clock, which their time follows. Zero until known.
struct Reference(Duration);

impl Reference {
    fn at_full<T>(
        &mut self,
        mut replay: impl FnMut() -> Result<Duration>,
        time: impl Fn() -> Result<T>,
    ) -> Result<T> {
        self.raise(&mut replay)?;
        let timed = time()?;
        // The first replay after other work may find the caches cold.
        if self.is_met(replay()?) || self.is_met(replay()?) {
            return Ok(timed);
        }
        self.raise(&mut replay)?;
        time()
    }

    fn is_met(&self, time: Duration) -> bool {
        time <= self.0.mul_f64(SLOW)
    }

    /// Loads the device until its clock is full. The best that a long load gets counts as that.
    fn raise(&mut self, replay: &mut impl FnMut() -> Result<Duration>) -> Result<()> {
        let (mut times, mut spent) = (Vec::new(), Duration::ZERO);
        while spent < if self.0.is_zero() { RISE } else { 2 * RISE } {
            let time = *times.push_mut(replay()?);
            if self.is_met(time) {
                return Ok(());
            }
            spent += time;
        }
        times.sort_unstable();
        self.0 = times[times.len() / 4];
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    /// The replays before the timing that was kept. Times are in tenths of a second.
    fn replays_before(reference: &mut Reference, times: &[u64]) -> usize {
        let count = Cell::new(0);
        let replay = || Ok(Duration::from_millis(100 * times[count.replace(count.get() + 1)]));
        reference.at_full(replay, || Ok(count.get())).unwrap()
    }

    #[test]
    fn a_timing_waits_for_the_clock_and_is_repeated_if_that_fell() {
        let reference = &mut Reference(Duration::ZERO);
        assert_eq!(replays_before(reference, &[3, 1, 1, 1, 1]), 4);
        assert_eq!(replays_before(reference, &[1, 2, 1]), 1);
        assert_eq!(replays_before(reference, &[3, 2, 1, 1]), 3);
        assert_eq!(replays_before(reference, &[1, 2, 2, 2, 1]), 5);
    }

    #[test]
    fn a_clock_that_will_not_rise_is_waited_for_once() {
        let reference = &mut Reference(Duration::from_millis(100));
        assert_eq!(replays_before(reference, &[4; 4]), 3);
        assert_eq!(replays_before(reference, &[4; 2]), 1);
    }
}
