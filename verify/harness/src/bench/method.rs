//! How anything is timed: one recording of back-to-back launches whose weights rotate through more
//! memory than any cache holds, and the median of its replays.

use crate::subject::is_emulated;
use gemmc_runtime::{Device, Result, Stream};
use std::time::Duration;

/// The most launches in one recording.
const MAX_LAUNCHES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Method {
    /// How long one replay should take.
    pub length: Duration,
    pub replays: usize,
    /// Weights rotate over more than this many bytes.
    pub rotation_bytes: u64,
}

/// Enqueues the launch with this number, on the copy of the weights whose turn that is.
pub(crate) type Launch<'l> = dyn Fn(&Stream, u64) -> Result<()> + 'l;

impl Method {
    pub const STANDARD: Method =
        Method { length: Duration::from_millis(3), replays: 7, rotation_bytes: 256 << 20 };
    /// For sweeps: a seventh of the time, and about 1% noisier.
    pub const QUICK: Method =
        Method { length: Duration::from_millis(1), replays: 3, ..Method::STANDARD };
    /// A single launch, for a device that the host emulates.
    const ONCE: Method = Method { length: Duration::ZERO, replays: 1, rotation_bytes: 0 };

    pub(crate) fn on(self, device: &Device) -> Method {
        if is_emulated(device) { Method::ONCE } else { self }
    }

    /// Copies of weights of which each launch reads `bytes`.
    pub(crate) fn copies(&self, bytes: u64) -> u64 {
        (self.rotation_bytes / bytes.max(1) + 1).min(MAX_LAUNCHES)
    }

    /// A first idea of one launch's microseconds, from a few of them, which also warms up.
    pub(crate) fn estimate(&self, device: &Device, launch: &Launch) -> Result<f64> {
        let single = median(device, 1, 1, launch)?;
        let count = (self.length.as_secs_f64() * 1e6 / 10.0 / single) as u64;
        if single > 2000.0 || self.length.is_zero() {
            return Ok(single);
        }
        // From the second copy on, so that the first launch has not left them in a cache.
        median(device, count.clamp(1, 24), 1, &|stream, turn| launch(stream, turn + 1))
    }

    /// Microseconds for one launch, given an `estimate` of that.
    pub(crate) fn time(
        &self,
        device: &Device,
        copies: u64,
        estimate: f64,
        launch: &Launch,
    ) -> Result<f64> {
        let wanted = (self.length.as_secs_f64() * 1e6 / estimate).clamp(1.0, MAX_LAUNCHES as f64);
        // Whole rounds of the copies, unless a launch is so slow that memory is no part of its time.
        let count = match wanted * 3.0 >= copies as f64 {
            true => (wanted / copies as f64).round().max(1.0) as u64 * copies,
            false => wanted.ceil() as u64,
        };
        median(device, count, self.replays, launch)
    }
}

fn median(device: &Device, count: u64, replays: usize, launch: &Launch) -> Result<f64> {
    let mut recording =
        device.record(|stream| (0..count).try_for_each(|turn| launch(stream, turn)))?;
    let mut times = (0..replays).map(|_| recording.replay()).collect::<Result<Vec<_>>>()?;
    times.sort_unstable();
    Ok((times[replays / 2].as_secs_f64() * 1e6 / count as f64).max(1e-3))
}
