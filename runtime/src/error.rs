//! Everything that can go wrong. A launch that is refused has touched nothing.

/// A result whose error is the runtime's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a device, a kernel or a launch was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// No kind of device has this name.
    #[error("unknown device `{name}`; this program has: {known}")]
    UnknownDevice { name: String, known: String },
    /// The driver, the device or a feature that it needs is missing.
    #[error("device `{device}` is not available: {reason}")]
    Unavailable { device: String, reason: String },
    /// A call into the driver failed, or the simulator found a fault.
    #[error("{call}: {message}")]
    Driver { call: &'static str, message: String },
    /// The bundle cannot be read.
    #[error(transparent)]
    Bundle(#[from] gemmc_bundle::Error),
    /// A tensor cannot be repacked on the host, or read from its cached bytes.
    #[error(transparent)]
    Repack(#[from] gemmc_bundle::RepackError),
    /// The kernel was not built for this device.
    #[error("`{kernel}` was built for {built}, but {device} runs {runs}")]
    NoBuild { kernel: String, built: String, device: String, runs: String },
    /// The driver refused every build that could have served.
    #[error("{device} (driver {driver}) cannot load `{kernel}`: {reasons}")]
    Load { kernel: String, device: String, driver: String, reasons: String },
    /// Things of two devices were used together.
    #[error("{what} belongs to another device")]
    WrongDevice { what: String },
    /// Too many or too few dimensions, parameters, buffers or strides.
    #[error("`{name}` takes {expected} {what}, but got {found}")]
    Count { name: String, what: &'static str, expected: usize, found: usize },
    /// A parameter was given the wrong kind of value, format or layout.
    #[error("`{name}` must be {expected}, but got {found}")]
    Kind { name: String, expected: String, found: String },
    /// A dimension is out of range, or disagrees with another.
    #[error("wrong shape for `{kernel}`: {problem}")]
    Shape { kernel: String, problem: String },
    /// A buffer is too short for its shape and strides.
    #[error("`{name}` needs {needed} bytes, but has {found}")]
    Length { name: String, needed: u64, found: u64 },
    /// A buffer's address is not aligned to its elements.
    #[error("the address of `{name}` must be a multiple of {needed}")]
    Alignment { name: String, needed: u32 },
    /// The result or the workspace shares memory with something that it may not.
    #[error("`{written}` overlaps {other}")]
    Overlap { written: String, other: String },
    /// The workspace is missing or too small.
    #[error("variant `{variant}` needs a workspace of {needed} bytes, but got {found}")]
    Workspace { variant: String, needed: u64, found: u64 },
    /// A size is past what the device can address.
    #[error("{what} is {found}, but this device allows at most {limit}")]
    Limit { what: String, found: u64, limit: u64 },
    /// No variant can serve the launch.
    #[error("no variant of `{kernel}` can serve {dims}: {reasons}")]
    NoVariant { kernel: String, dims: String, reasons: String },
    /// A variant that was asked for cannot serve the launch, or run on the device.
    #[error("variant `{variant}` cannot run: {reason}")]
    Unsuitable { variant: String, reason: String },
    /// A variant, parameter or kernel that does not exist was asked for.
    #[error("there is no {what} `{name}`; there are: {known}")]
    NotFound { what: &'static str, name: String, known: String },
    /// The variant was left out when the kernel was loaded. A launch never loads one.
    #[error("variant `{variant}` is not loaded; call `load_variant` before launching")]
    NotLoaded { variant: String },
}

impl Error {
    /// A failed call into a driver.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn driver(call: &'static str, message: impl ToString) -> Error {
        Error::Driver { call, message: message.to_string() }
    }

    /// Its message, without the name of a device that is not available.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn reason(&self) -> String {
        match self {
            Error::Unavailable { reason, .. } => reason.clone(),
            other => other.to_string(),
        }
    }

    /// A device that cannot be opened.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn unavailable(device: &str, reason: impl ToString) -> Error {
        Error::Unavailable { device: device.into(), reason: reason.to_string() }
    }
}

/// Items joined by commas, for a message.
pub(crate) fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(", ") }
}
