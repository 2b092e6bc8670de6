//! The devices that calls run on, with a workspace for each stream.

use crate::chain::Chain;
use crate::{lock, runtime_error};
use gemmc_runtime::{Buffer, Device, Kernel, Result, Stream, cuda};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::{Arc, Mutex};

/// Where arrays of the host are copied to.
static FOR_HOST: Mutex<Option<Arc<Site>>> = Mutex::new(None);
/// The cards that torch's tensors are on, by ordinal.
static CARDS: Mutex<BTreeMap<u16, Arc<Site>>> = Mutex::new(BTreeMap::new());

/// An open device.
///
/// On a card of torch's nothing is ever freed or copied. A graph may hold any kernel, and the
/// runtime would first wait for each stream that it has adopted, which its owner may have destroyed.
pub struct Site {
    pub device: Device,
    /// `None` where arrays are copied to it.
    pub card: Option<u16>,
    lanes: Mutex<BTreeMap<usize, Arc<Lane>>>,
    kept: Mutex<Vec<Kernel>>,
}

impl Site {
    fn new(device: Device, card: Option<u16>) -> Arc<Site> {
        Arc::new(Site { device, card, lanes: Mutex::default(), kept: Mutex::default() })
    }

    /// A card in its primary context, which is torch's; or else the device for the host's arrays.
    pub fn get(card: Option<u16>) -> Result<Arc<Site>> {
        let Some(ordinal) = card else {
            let mut site = lock(&FOR_HOST);
            // Unlike `Device::best`, this takes a software driver, which outruns the simulator.
            let best = || Device::all().find_map(|it| it.1.ok()).map_or_else(Device::best, Ok);
            return match &*site {
                Some(site) => Ok(site.clone()),
                None => Ok(site.insert(Site::new(best()?, None)).clone()),
            };
        };
        Ok(match lock(&CARDS).entry(ordinal) {
            Entry::Occupied(site) => site.get().clone(),
            Entry::Vacant(site) => {
                site.insert(Site::new(Device::open(&format!("cuda:{ordinal}"))?, card)).clone()
            }
        })
    }

    /// On a card, `stream` is the handle of torch's current one there.
    pub fn lane(&self, stream: usize) -> Result<Arc<Lane>> {
        let mut lanes = lock(&self.lanes);
        if let Some(lane) = lanes.get(&stream) {
            return Ok(lane.clone());
        }
        let handle = std::ptr::with_exposed_provenance_mut(stream);
        let adopted = match self.card {
            // SAFETY: it is of the primary context, and is used only while torch names it as current.
            Some(_) => unsafe { cuda::adopt_raw_stream(&self.device, handle)? },
            None => self.device.stream(),
        };
        let (device, buffers, chain) = (self.device.clone(), Mutex::default(), Mutex::default());
        let lane = Lane { stream: adopted, device, buffers, chain };
        Ok(lanes.entry(stream).or_insert(Arc::new(lane)).clone())
    }

    pub fn keep(&self, kernel: &Kernel) {
        if self.card.is_some() {
            lock(&self.kept).push(kernel.clone());
        }
    }
}

/// A stream and its workspace.
pub struct Lane {
    pub stream: Stream,
    device: Device,
    /// The last is the workspace. Launches in flight may use the others, which add up to less.
    buffers: Mutex<Vec<Buffer>>,
    /// The last that was captured on it.
    pub chain: Mutex<Option<Chain>>,
}

impl Lane {
    /// The workspace, grown to `bytes` if it has less.
    pub fn workspace(&self, bytes: u64) -> Result<Option<Buffer>> {
        let mut buffers = lock(&self.buffers);
        if buffers.last().map_or(0, Buffer::bytes) < bytes {
            let most = self.device.info().limits.buffer_bytes;
            buffers.push(self.device.alloc(bytes.next_power_of_two().min(most).max(bytes))?);
        }
        Ok(buffers.last().cloned())
    }
}

/// The kind and the name of the device that arrays of the host are copied to.
#[pyfunction]
pub fn get_device(py: Python) -> PyResult<(&'static str, String)> {
    let site = py.detach(|| Site::get(None)).map_err(runtime_error)?;
    Ok((site.device.info().kind, site.device.info().name.clone()))
}

#[pyfunction]
pub fn set_device(py: Python, name: Option<&str>) -> PyResult<()> {
    py.detach(|| {
        let device = name.map(Device::open).transpose().map_err(runtime_error)?;
        *lock(&FOR_HOST) = device.map(|device| Site::new(device, None));
        Ok(())
    })
}
