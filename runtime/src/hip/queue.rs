//! Launching on a stream, and capturing one into a graph.

use super::Module;
use super::api::{Api, Card, Handle, Owned, STREAM_NON_BLOCKING};
use crate::Result;
use crate::backend::{self, Launch, downcast};
use crate::packed::pack;
use crate::transfers::Transfers;
use gemmc_bundle::AMDGPU_GRID_WIDTH;
use std::ffi::{c_int, c_uint};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::time::Duration;

const CAPTURE_THIS_THREAD: c_int = 1;

/// Tags in the `extra` list of a launch.
const BUFFER_POINTER: Handle = without_provenance_mut(1);
const BUFFER_SIZE: Handle = without_provenance_mut(2);
const END: Handle = without_provenance_mut(3);

pub(super) struct Queue {
    pub raw: Handle,
    pub card: Arc<Card>,
    _owner: Option<Owned>,
}

// SAFETY: a stream may be used from any thread.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    /// # Safety
    /// `raw` is a stream of the card. It outlives this, or is `owner`.
    pub unsafe fn new(card: Arc<Card>, raw: Handle, owner: Option<Owned>) -> Queue {
        // SAFETY: the caller's promise, and the drop forgets it.
        unsafe { card.watch(raw) };
        Queue { raw, card, _owner: owner }
    }

    /// A new stream with these flags.
    pub fn create(card: &Arc<Card>, flags: c_uint) -> Result<Queue> {
        // SAFETY: the two functions are a pair.
        unsafe {
            let create = |api: &Api, new: &mut Handle| api.hipStreamCreateWithFlags(new, flags);
            let stream = Owned::new(card, create, Api::hipStreamDestroy)?;
            Ok(Queue::new(card.clone(), stream.raw, Some(stream)))
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.card.beside_captures(|_| self.card.forget(self.raw));
    }
}

impl backend::Queue for Queue {
    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let function = downcast::<Module>(launch.module)?.function as Handle;
        let mut arguments = pack(launch.values)?;
        let mut bytes = arguments.len();
        let (pointer, size) = (arguments.as_mut_ptr().cast(), (&raw mut bytes).cast());
        let mut extra = [BUFFER_POINTER, pointer, BUFFER_SIZE, size, END];
        let (x, y) =
            (launch.blocks.min(AMDGPU_GRID_WIDTH), launch.blocks.div_ceil(AMDGPU_GRID_WIDTH));
        let (threads, stream, extra) = (launch.step.threads, self.raw, extra.as_mut_ptr());
        // SAFETY: the caller's promise. HIP copies the arguments before it returns.
        self.card.with(|api| unsafe {
            api.hipModuleLaunchKernel(
                function,
                x,
                y,
                1,
                threads,
                1,
                1,
                0,
                stream,
                null_mut(),
                extra,
            )
        })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.card.beside_captures(|api| unsafe { api.hipStreamSynchronize(self.raw) })
    }
}

/// Captured launches, with the events that time them.
pub(super) struct Graph {
    executable: Owned,
    /// Some releases of HIP share its nodes with the executable.
    _graph: Owned,
    events: [Owned; 2],
    queue: Arc<Queue>,
}

impl Graph {
    /// Captures what `work` launches, to be replayed on `queue`.
    pub fn capture(
        queue: &Arc<Queue>,
        work: &mut dyn FnMut(Arc<dyn backend::Queue>) -> Result<()>,
    ) -> Result<Graph> {
        let (card, capturing) =
            (&queue.card, Arc::new(Queue::create(&queue.card, STREAM_NON_BLOCKING)?));
        // It runs nothing, so no transfer need wait for it.
        card.with(|_| card.forget(capturing.raw))?;
        // SAFETY: each handle is destroyed by its own kind's function, and used only while alive.
        unsafe {
            card.with(|api| api.hipStreamBeginCapture(capturing.raw, CAPTURE_THIS_THREAD))?;
            let worked = work(capturing.clone());
            let end = |api: &Api, new: &mut Handle| api.hipStreamEndCapture(capturing.raw, new);
            let graph = worked.and(Owned::new(card, end, Api::hipGraphDestroy))?;
            let instantiate = |api: &Api, new: &mut Handle| {
                api.hipGraphInstantiate(new, graph.raw, null_mut(), null_mut(), 0)
            };
            let executable = Owned::new(card, instantiate, Api::hipGraphExecDestroy)?;
            let event = || {
                Owned::new(
                    card,
                    |api, new| api.hipEventCreateWithFlags(new, 0),
                    Api::hipEventDestroy,
                )
            };
            Ok(Graph {
                executable,
                _graph: graph,
                events: [event()?, event()?],
                queue: queue.clone(),
            })
        }
    }
}

impl backend::Replay for Graph {
    fn run(&mut self) -> Result<Duration> {
        let ([start, end], stream) = (&self.events, self.queue.raw);
        let mut milliseconds = 0.0;
        // SAFETY: the handles are alive, and a `Recording` keeps what the graph uses.
        self.queue.card.beside_captures(|api| unsafe {
            api.hipEventRecord(start.raw, stream)?;
            api.hipGraphLaunch(self.executable.raw, stream)?;
            api.hipEventRecord(end.raw, stream)?;
            api.hipEventSynchronize(end.raw)?;
            api.hipEventElapsedTime(&mut milliseconds, start.raw, end.raw)
        })?;
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}
