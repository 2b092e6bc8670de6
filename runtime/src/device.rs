//! Opening a device by name, and what it says about itself.

use crate::backend::Backend;
use crate::error::list;
use crate::pace::Pace;
use crate::turns::Turns;
use crate::{Error, Result};
use gemmc_bundle::Feature;
use std::fmt;
use std::io::{self, Write};
use std::sync::{Arc, Once};

/// Opens one kind of device, given the parts of its name after each colon. For each GPU that
/// its driver sees and that cannot serve, it adds the reason to the list.
type Open = fn(&[&str], &mut Vec<String>) -> Result<Device>;

/// The kinds that this program has, best first.
const KINDS: &[(&str, Open)] = &[
    #[cfg(feature = "cuda-driver")]
    ("cuda", crate::cuda::open),
    #[cfg(feature = "hip")]
    ("hip", crate::hip::open),
    #[cfg(all(feature = "metal", target_os = "macos"))]
    ("metal", crate::metal::open),
    #[cfg(all(feature = "metal", not(target_os = "macos")))]
    ("metal", |_, _| Err(Error::unavailable("metal", "it needs macOS"))),
    #[cfg(feature = "vulkan")]
    ("vulkan", crate::vulkan::open),
    #[cfg(feature = "sim")]
    ("sim", |options, _| crate::sim::open(options)),
];

/// An open device. Clones are the same device.
#[derive(Clone)]
pub struct Device(Arc<Shared<dyn Backend>>);

struct Shared<B: ?Sized> {
    turns: Turns,
    pace: Pace,
    backend: B,
}

/// What a device is and can do.
#[derive(Clone, Debug, PartialEq)]
pub struct DeviceInfo {
    /// `cuda`, `vulkan`, `hip`, `metal`, `sim`, or the like.
    pub kind: &'static str,
    /// The driver's name for it, which tuned entries go by.
    pub name: String,
    /// The driver's version.
    pub driver: String,
    /// The architectures whose builds it runs, best first. There is at least one.
    pub archs: Vec<String>,
    /// The optional features that it has; `None` for an emulator that has them all.
    pub features: Option<Vec<Feature>>,
    /// What one launch may ask of it.
    pub limits: Limits,
    /// Multiprocessors, compute units or cores; an estimate where the driver does not say.
    pub processors: u32,
    /// The GB/s at which it reads its memory, where the driver says.
    pub bandwidth: Option<u32>,
    /// A CUDA device's compute capability, times ten.
    pub capability: Option<u32>,
}

/// The most that one launch may ask of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Threads in a block.
    pub threads: u32,
    /// Shared memory of a block.
    pub shared_bytes: u32,
    /// Blocks in a cluster; 1 where there are no clusters.
    pub cluster: u32,
    /// Blocks in a launch, once the grid is folded.
    pub blocks: u32,
    /// Buffer arguments of a program.
    pub buffers: u32,
    /// Bytes that one buffer argument may span.
    pub buffer_bytes: u64,
    /// Offsets are 32 bits wide.
    pub narrow_addresses: bool,
}

impl Limits {
    /// No limits but those of the bundle's own types.
    pub const NONE: Limits = Limits {
        threads: u32::MAX,
        shared_bytes: u32::MAX,
        cluster: u32::MAX,
        blocks: i32::MAX as u32,
        buffers: u32::MAX,
        buffer_bytes: i64::MAX as u64,
        narrow_addresses: false,
    };
}

impl Device {
    /// Opens `cuda`, `vulkan`, `hip`, `metal` or `sim`, where its Cargo feature is on. Options
    /// follow colons: `cuda:1` is the second card, `cuda:sm_80` takes an older architecture's
    /// builds, `sim:gfx942` simulates that architecture, and `sim:vulkan1_2:64` sets the subgroup
    /// size too.
    pub fn open(name: &str) -> Result<Device> {
        let parts: Vec<_> = name.split(':').collect();
        let (_, open) = KINDS.iter().find(|(kind, _)| *kind == parts[0]).ok_or_else(|| {
            let known = list(KINDS.iter().map(|(kind, _)| kind));
            Error::UnknownDevice { name: name.into(), known }
        })?;
        open(&parts[1..], &mut Vec::new())
    }

    /// The best device that opens: a GPU, else the simulator. If it passed over a GPU or found
    /// none, it says why on standard error, once in a process.
    pub fn best() -> Result<Device> {
        static WARNED: Once = Once::new();
        let (device, warning) = Device::best_with_warning()?;
        if let Some(warning) = warning {
            WARNED.call_once(|| _ = writeln!(io::stderr(), "warning: {warning}"));
        }
        Ok(device)
    }

    /// [`Device::best`], giving its warning to the caller instead of printing it.
    pub fn best_with_warning() -> Result<(Device, Option<String>)> {
        let (mut passed_over, mut failures) = (Vec::new(), Vec::new());
        for (kind, open) in KINDS {
            let mut refused = Vec::new();
            let opened = open(&[], &mut refused);
            // A driver that fails in a call has a GPU to fail on.
            if let (Err(error @ Error::Driver { .. }), []) = (&opened, &refused[..]) {
                refused.push(error.reason());
            }
            let line = |reason: &String| format!("\n  {kind}: {reason}");
            passed_over.extend(refused.iter().map(line));
            let reason = match opened {
                Ok(device) if !device.backend().is_stand_in() => {
                    let warning = warning_of(device.info(), &passed_over, &failures);
                    return Ok((device, warning));
                }
                Ok(device) => Some(format!("{} is not a GPU", device.info().name)),
                Err(error) => refused.is_empty().then(|| error.reason()),
            };
            failures.extend(refused.iter().chain(&reason).map(line));
        }
        Err(Error::unavailable("any", format!("these were tried:{}", failures.concat())))
    }

    /// Each kind's name with its default device, or why there is none; best first.
    pub fn all() -> impl Iterator<Item = (&'static str, Result<Device>)> {
        KINDS.iter().map(|(kind, open)| (*kind, open(&[], &mut Vec::new())))
    }

    /// A device of any kind, such as one defined outside this crate.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn from_backend(backend: impl Backend) -> Device {
        Device(Arc::new(Shared { turns: Turns::default(), pace: Pace::default(), backend }))
    }

    /// The implementation, for [`crate::backend::downcast`].
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn backend(&self) -> &dyn Backend {
        &self.0.backend
    }

    /// What it is and can do.
    pub fn info(&self) -> &DeviceInfo {
        self.backend().info()
    }

    /// The architecture whose builds suit it best.
    pub fn arch(&self) -> &str {
        &self.info().archs[0]
    }

    pub(crate) fn turns(&self) -> &Turns {
        &self.0.turns
    }

    pub(crate) fn pace(&self) -> &Pace {
        &self.0.pace
    }

    pub(crate) fn require_same(&self, other: &Device, what: impl fmt::Display) -> Result<()> {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ok(());
        }
        Err(Error::WrongDevice { what: what.to_string() })
    }
}

fn warning_of(chosen: &DeviceInfo, passed_over: &[String], failures: &[String]) -> Option<String> {
    let DeviceInfo { kind, name, .. } = chosen;
    let slow = "gemmc runs on its simulator, which is far slower than a GPU";
    match *kind {
        "sim" if failures.is_empty() => {
            Some(format!("{slow}: this program has no GPU's Cargo feature"))
        }
        "sim" => Some(format!("{slow}, since none opens:{}", failures.concat())),
        _ if passed_over.is_empty() => None,
        _ => Some(format!(
            "gemmc runs on {name} by `{kind}`, and passed over:{}",
            passed_over.concat()
        )),
    }
}

/// The first of a driver's `count` cards that `describe` accepts, or only the one that is `named`.
/// An integrated GPU or an old card often comes before the one that is meant.
#[cfg(any(feature = "cuda-driver", feature = "hip"))]
pub(crate) fn pick_card<T>(
    kind: &str,
    count: i32,
    named: Option<u16>,
    passed_over: &mut Vec<String>,
    describe: impl Fn(i32) -> Result<T>,
) -> Result<(i32, T)> {
    let first = named.map_or(0, i32::from);
    if first >= count {
        return Err(Error::unavailable(
            kind,
            format!("there is no card {first}: the driver sees {count}"),
        ));
    }
    let mut describe = |ordinal| {
        let described = describe(ordinal).inspect_err(|error| passed_over.push(error.reason()));
        described.map(|info| (ordinal, info))
    };
    let mut others = (1..count).filter(|_| named.is_none());
    describe(first).or_else(|error| others.find_map(|ordinal| describe(ordinal).ok()).ok_or(error))
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info().fmt(f)
    }
}
