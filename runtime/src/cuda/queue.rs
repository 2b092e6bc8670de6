//! Launching on a stream, and capturing one into a graph.

use super::context::{Context, Owned};
use super::module::Module;
use super::sys::{self, Handle, LaunchAttribute};
use crate::Result;
use crate::backend::{self, Launch, TiledView, Value, downcast};
use crate::transfers::Transfers;
use smallvec::SmallVec;
use std::any::Any;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

/// CUDA 12.3, the first whose graphs have the edges that overlapping launches are captured as.
const CAPTURES_OVERLAP: i32 = 12030;

pub(super) struct Queue {
    pub raw: Handle,
    pub context: Arc<Context>,
    /// Zeroed memory, which stands in for a tensor that has no elements.
    pub zeros: Arc<Owned<sys::Address>>,
    /// Whatever keeps the stream alive.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub owner: Option<Arc<dyn Any + Send + Sync>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    /// # Safety
    /// `raw` is a stream of the context of `zeros`. It outlives this, or `owner` keeps it alive.
    pub unsafe fn new(
        zeros: &Arc<Owned<sys::Address>>,
        raw: Handle,
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Queue {
        // SAFETY: the caller's promise, and the drop forgets it.
        unsafe { zeros.context.watch(raw) };
        Queue { raw, context: zeros.context.clone(), zeros: zeros.clone(), owner }
    }

    /// A new stream with these flags.
    pub fn create(zeros: &Arc<Owned<sys::Address>>, flags: u32) -> Result<Queue> {
        let context = &zeros.context;
        // SAFETY: the driver checks the flags, and the new stream has one owner.
        unsafe {
            let raw = context.beside_captures(|| fetch!(cuStreamCreate(flags)))?;
            let stream = Arc::new(Owned::new(context, raw, sys::cuStreamDestroy_v2));
            Ok(Queue::new(zeros, raw, Some(stream)))
        }
    }

    fn encode(&self, view: &TiledView) -> Result<sys::TensorMap> {
        let TiledView { map, region, mut extents, mut strides, tile } = *view;
        let mut address = region.offset;
        // The driver refuses an extent of 0. One element of zeros reads the same.
        if extents.contains(&0) {
            (address, extents) = (self.zeros.raw, [1; 5]);
        }
        // It also checks the stride of a dimension of size 1, which nothing depends on.
        let mut covered = extents[0] * u64::from(map.elem_bytes);
        for (stride, &extent) in strides.iter_mut().zip(&extents[1..]) {
            if extent == 1 {
                *stride = covered.next_multiple_of(16);
            }
            covered = covered.max(stride.saturating_mul(extent)).min(1 << 39);
        }
        // Unsigned types count from 0 for one byte, and swizzles from 1 for 32 bytes.
        let elem = map.elem_bytes.ilog2() as i32;
        let swizzle = (map.swizzle_bytes / 16).checked_ilog2().unwrap_or(0) as i32;
        let (rank, steps, [no_interleave, zero_fill]) = (map.tile.len() as u32, [1; 5], [0; 2]);
        // SAFETY: each array has at least as many entries as the rank asks for.
        unsafe {
            fetch!(cuTensorMapEncodeTiled(
                elem,
                rank,
                address as *mut c_void,
                extents.as_ptr(),
                strides.as_ptr(),
                tile.as_ptr(),
                steps.as_ptr(),
                no_interleave,
                swizzle,
                sys::L2_PROMOTION_128B,
                zero_fill,
            ))
        }
    }

    /// # Safety
    /// As for [`backend::Queue::launch`], and the context is current.
    unsafe fn launch_here(&self, launch: &Launch) -> Result<()> {
        let mut maps = SmallVec::<[sys::TensorMap; 8]>::new();
        for value in launch.values {
            if let Value::TensorMap(view) = value {
                maps.push(self.encode(view)?);
            }
        }
        let mut maps = maps.iter();
        let pointer = |value: &Value| -> *const c_void {
            match value {
                Value::Buffer(region) => ptr::from_ref(&region.offset).cast(),
                Value::U32(word) => ptr::from_ref(word).cast(),
                Value::Wide(offset) => ptr::from_ref(offset).cast(),
                Value::F32(scalar) => ptr::from_ref(scalar).cast(),
                Value::TensorMap(_) => maps.next().map_or(ptr::null(), ptr::from_ref).cast(),
            }
        };
        let mut params = SmallVec::<[_; 64]>::new();
        params.extend(launch.values.iter().map(pointer));
        let attributes = self.attributes(launch);
        let config = sys::LaunchConfig {
            grid: [launch.blocks, 1, 1],
            block: [launch.step.threads, 1, 1],
            shared_bytes: launch.shared_bytes,
            stream: self.raw,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as u32,
        };
        let function = downcast::<Module>(launch.module)?.function;
        // SAFETY: there is one pointer for each parameter, and the driver only reads through them.
        unsafe { sys::cuLaunchKernelEx(&config, function, params.as_ptr(), ptr::null()) }
    }

    /// The context is current.
    fn attributes(&self, launch: &Launch) -> SmallVec<[LaunchAttribute; 2]> {
        let (context, mut attributes) = (&self.context, SmallVec::new());
        // SAFETY: the stream is alive.
        let is_lost =
            || context.version < CAPTURES_OVERLAP && unsafe { context.is_captured(self.raw) };
        if launch.overlap && !is_lost() {
            attributes.push(LaunchAttribute::new(sys::PROGRAMMATIC_STREAM_SERIALIZATION, &[1]));
        }
        if launch.step.cluster > 1 {
            attributes
                .push(LaunchAttribute::new(sys::CLUSTER_DIMENSION, &[launch.step.cluster, 1, 1]));
        }
        attributes
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.context.beside_captures(|| self.context.forget(self.raw));
    }
}

impl backend::Queue for Queue {
    unsafe fn launch(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the caller's promise, and the context is current.
        self.context.with(|| unsafe { self.launch_here(launch) })
    }

    fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context.beside_captures(|| unsafe { sys::cuStreamSynchronize(self.raw) })
    }
}

/// Captured launches, with the events that time them.
pub(super) struct Graph {
    executable: Owned<Handle>,
    events: [Owned<Handle>; 2],
    queue: Arc<Queue>,
}

impl Graph {
    /// Captures what `work` launches, to be replayed on `queue`. The context is current.
    pub fn capture(
        queue: &Arc<Queue>,
        work: &mut dyn FnMut(Arc<dyn backend::Queue>) -> Result<()>,
    ) -> Result<Graph> {
        let (context, mode) = (&queue.context, sys::CAPTURE_THREAD_LOCAL);
        let capturing = Arc::new(Queue::create(&queue.zeros, sys::STREAM_NON_BLOCKING)?);
        // It runs nothing, so no transfer need wait for it.
        context.forget(capturing.raw)?;
        // SAFETY: each handle comes from the call before, and is given one owner at once.
        unsafe {
            sys::cuStreamBeginCapture_v2(capturing.raw, mode)?;
            let worked = work(capturing.clone());
            let mut graph = ptr::null_mut();
            let ended = sys::cuStreamEndCapture(capturing.raw, &mut graph);
            let graph = ended.map(|()| Owned::new(context, graph, sys::cuGraphDestroy));
            let graph = worked.and(graph)?;

            let executable = fetch!(cuGraphInstantiateWithFlags(graph.raw, 0))?;
            let executable = Owned::new(context, executable, sys::cuGraphExecDestroy);
            sys::cuGraphUpload(executable.raw, queue.raw)?;
            let event = || {
                fetch!(cuEventCreate(0)).map(|raw| Owned::new(context, raw, sys::cuEventDestroy_v2))
            };
            Ok(Graph { executable, events: [event()?, event()?], queue: queue.clone() })
        }
    }
}

impl backend::Replay for Graph {
    fn run(&mut self) -> Result<Duration> {
        let ([start, end], stream) = (&self.events, self.queue.raw);
        let mut milliseconds = 0.0;
        // SAFETY: the graph, events and stream are alive, and a `Recording` keeps what the graph uses.
        self.queue.context.beside_captures(|| unsafe {
            sys::cuEventRecord(start.raw, stream)?;
            sys::cuGraphLaunch(self.executable.raw, stream)?;
            sys::cuEventRecord(end.raw, stream)?;
            sys::cuEventSynchronize(end.raw)?;
            sys::cuEventElapsedTime(&mut milliseconds, start.raw, end.raw)
        })?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}
