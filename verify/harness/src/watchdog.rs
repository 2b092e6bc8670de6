//! Names a launch that does not come back, since a GPU that is deadlocked says nothing.

use crate::subject::is_emulated;
use gemmc_build::Observer;
use gemmc_runtime::Device;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

/// Far longer than the replays of any well-scheduled product.
const PATIENCE_SECONDS: u64 = 10;

/// Ten launches, each ten times as slow as its estimate.
const ESTIMATES: u32 = 100;

/// `GEMMC_PATIENCE` allows more, for a sanitizer or an emulator behind the driver.
fn patience() -> Duration {
    let seconds = std::env::var("GEMMC_PATIENCE").ok().and_then(|text| text.parse().ok());
    Duration::from_secs(seconds.unwrap_or(PATIENCE_SECONDS))
}

/// Does `work`, and tells the observer if a GPU takes too long over it.
pub(crate) fn watch<T>(
    device: &Device,
    observer: &dyn Observer,
    what: &str,
    work: impl FnOnce() -> T,
) -> T {
    watch_slow(device, observer, what, Duration::ZERO, work)
}

/// [`watch`], with more time for launches that are `estimated` to take long.
pub(crate) fn watch_slow<T>(
    device: &Device,
    observer: &dyn Observer,
    what: &str,
    estimated: Duration,
    work: impl FnOnce() -> T,
) -> T {
    if is_emulated(device) || device.backend().is_stand_in() {
        return work();
    }
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let patience = patience().saturating_add(estimated.saturating_mul(ESTIMATES));
            if ended.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
                observer.stalled(&format!(
                    "{what} has not ended in {patience:.0?}, and is likely deadlocked"
                ));
            }
        });
        let _running = running;
        work()
    })
}
