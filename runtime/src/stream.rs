//! Where launches go, and recordings of them.

use crate::backend::{Queue, Region, Replay};
use crate::{Device, Result};
use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// What recorded launches use.
#[derive(Default)]
struct Uses {
    /// Kept alive for as long as they can be replayed.
    retained: Vec<Box<dyn Any + Send>>,
    workspaces: Vec<Region>,
}

fn lock(uses: &Mutex<Uses>) -> MutexGuard<'_, Uses> {
    uses.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An ordered queue of launches: the device's own, or a caller's stream, command buffer or encoder.
#[derive(Clone)]
pub struct Stream {
    pub(crate) device: Device,
    pub(crate) queue: Arc<dyn Queue>,
    pub(crate) overlap: bool,
    /// `Some` in a recording.
    uses: Option<Arc<Mutex<Uses>>>,
}

impl Stream {
    /// How a backend wraps a queue that it has adopted from a caller.
    ///
    /// # Safety
    /// The queue can launch the device's programs on the device's memory.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) unsafe fn from_queue(device: &Device, queue: Arc<dyn Queue>) -> Stream {
        Stream { device: device.clone(), queue, overlap: true, uses: None }
    }

    /// The implementation, for [`crate::backend::downcast`].
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn queue(&self) -> &dyn Queue {
        &*self.queue
    }

    /// The same queue, on which a launch starts only when the previous one has ended. By default
    /// it starts sooner where the device and the variant can.
    pub fn without_overlap(&self) -> Stream {
        Stream { overlap: false, ..self.clone() }
    }

    /// Waits for every launch so far.
    pub fn synchronize(&self) -> Result<()> {
        self.queue.synchronize()
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.uses.is_some()
    }

    pub(crate) fn retain(&self, resource: &(impl Any + Clone + Send)) {
        if let Some(uses) = &self.uses {
            lock(uses).retained.push(Box::new(resource.clone()));
        }
    }

    pub(crate) fn note_workspace(&self, workspace: Region) {
        let uses = self.uses.as_deref().filter(|_| workspace.bytes > 0).map(lock);
        if let Some(mut uses) = uses.filter(|uses| !uses.workspaces.contains(&workspace)) {
            uses.workspaces.push(workspace);
        }
    }
}

/// Launches that can be run again and again: a graph, or a command buffer. It keeps their kernels
/// and the runtime's own buffers alive.
pub struct Recording {
    replay: Box<dyn Replay>,
    device: Device,
    uses: Arc<Mutex<Uses>>,
}

impl Recording {
    /// Runs the launches, waits, and gives the time that they took on the device.
    pub fn replay(&mut self) -> Result<Duration> {
        let uses = lock(&self.uses);
        let _turn = self.device.turns().take(&uses.workspaces);
        self.replay.run()
    }
}

impl Device {
    /// The device's own stream.
    pub fn stream(&self) -> Stream {
        // SAFETY: it is the device's own queue.
        unsafe { Stream::from_queue(self, self.backend().queue()) }
    }

    /// Records what `work` launches on the stream that it is given, without running it. `work`
    /// must not allocate, upload, download or wait.
    pub fn record(&self, mut work: impl FnMut(&Stream) -> Result<()>) -> Result<Recording> {
        let uses = Arc::<Mutex<Uses>>::default();
        let replay = self.backend().record(&mut |queue| {
            work(&Stream { queue, uses: Some(uses.clone()), ..self.stream() })
        })?;
        Ok(Recording { replay, device: self.clone(), uses })
    }
}
