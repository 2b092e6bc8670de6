//! The few functions of `hip_runtime_api.h` that are used, from a library loaded at run time.

use crate::transfers::{Known, RawStream, Transfers};
use crate::{Error, Result, library};
use libloading::Library;
use std::cmp::Reverse;
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::fs::DirEntry;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::Arc;

/// A stream, event, graph, module, function or device address.
pub(super) type Handle = *mut c_void;

/// Versioned names come first: they find a copy that the program has already loaded.
const NAMES: &[&str] = match cfg!(windows) {
    true => &["amdhip64_7.dll", "amdhip64_6.dll"],
    false => &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"],
};

pub(super) const STREAM_DEFAULT: c_uint = 0;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
const EVENT_DISABLE_TIMING: c_uint = 2;
const CAPTURE_RELAXED: c_int = 2;

/// Where the system's loader looks, then in each installation under `roots`. The Core SDK
/// keeps its libraries in `core-VERSION`.
fn libraries(roots: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    let installations = roots.into_iter().flat_map(|root| {
        let inside = std::fs::read_dir(&root).into_iter().flatten().flatten();
        let is_core = |entry: &DirEntry| entry.file_name().as_encoded_bytes().starts_with(b"core");
        let mut cores = Vec::from_iter(inside.filter(is_core).map(|entry| entry.path()));
        // Newest first, where 7.10 is newer than 7.9.
        cores.sort_by_key(|path| Reverse((path.as_os_str().len(), path.clone())));
        [root].into_iter().chain(cores)
    });
    let folders = installations.map(|it| it.join(if cfg!(windows) { "bin" } else { "lib" }));
    let files = folders.flat_map(|folder| NAMES.iter().map(move |name| folder.join(name)));
    NAMES.iter().map(PathBuf::from).chain(files.filter(|file| file.exists())).collect()
}

/// `hipDeviceProp_t` changed in ROCm 6. Each form has its own function, and offset of `gcnArchName`.
const PROPERTIES: [(&str, usize); 2] =
    [("hipGetDevicePropertiesR0600", 1160), ("hipGetDeviceProperties", 396)];

macro_rules! functions {
    ($($name:ident($($arg:ident: $ty:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub(super) struct Api {
            $($name: unsafe extern "C" fn($($ty),*) -> c_int,)*
            describe: unsafe extern "C" fn(c_int) -> *const c_char,
            library: &'static Library,
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl Api {
            fn bind(library: &'static Library) -> Result<Api, libloading::Error> {
                // SAFETY: these are the header's signatures, and the library stays loaded.
                unsafe {
                    let describe = *library.get("hipGetErrorString")?;
                    Ok(Api { $($name: *library.get(stringify!($name))?,)* describe, library })
                }
            }

            $(pub unsafe fn $name(&self, $($arg: $ty),*) -> Result<()> {
                // SAFETY: the caller keeps the function's contract.
                self.check(stringify!($name), unsafe { (self.$name)($($arg),*) })
            })*
        }
    };
}

functions! {
    hipRuntimeGetVersion(version: &mut c_int);
    hipGetDeviceCount(count: &mut c_int);
    hipGetDevice(ordinal: &mut c_int);
    hipSetDevice(ordinal: c_int);
    hipDeviceGetAttribute(value: &mut c_int, attribute: c_int, ordinal: c_int);
    hipThreadExchangeStreamCaptureMode(mode: &mut c_int);
    hipMalloc(address: &mut Handle, bytes: usize);
    hipFree(address: Handle);
    hipMemsetAsync(address: Handle, value: c_int, bytes: usize, stream: Handle);
    hipMemcpyAsync(to: Handle, from: *const c_void, bytes: usize, kind: c_int, stream: Handle);
    hipModuleLoadData(module: &mut Handle, image: *const u8);
    hipModuleGetFunction(function: &mut Handle, module: Handle, name: *const c_char);
    hipModuleUnload(module: Handle);
    hipModuleLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint,
        block_x: c_uint, block_y: c_uint, block_z: c_uint, dynamic_shared: c_uint,
        stream: Handle, params: *mut Handle, extra: *mut Handle
    );
    hipStreamCreateWithFlags(stream: &mut Handle, flags: c_uint);
    hipStreamDestroy(stream: Handle);
    hipStreamSynchronize(stream: Handle);
    hipStreamWaitEvent(stream: Handle, event: Handle, flags: c_uint);
    hipStreamIsCapturing(stream: Handle, status: &mut c_int);
    hipStreamBeginCapture(stream: Handle, mode: c_int);
    hipStreamEndCapture(stream: Handle, graph: &mut Handle);
    hipGraphInstantiate(
        executable: &mut Handle, graph: Handle, failed: *mut Handle, log: *mut c_char, bytes: usize
    );
    hipGraphLaunch(executable: Handle, stream: Handle);
    hipGraphExecDestroy(executable: Handle);
    hipGraphDestroy(graph: Handle);
    hipEventCreateWithFlags(event: &mut Handle, flags: c_uint);
    hipEventRecord(event: Handle, stream: Handle);
    hipEventSynchronize(event: Handle);
    hipEventElapsedTime(milliseconds: &mut f32, start: Handle, end: Handle);
    hipEventDestroy(event: Handle);
}

impl Api {
    /// Loads the library at `path`, or else the system's.
    pub fn load(path: Option<&OsStr>) -> Result<Api> {
        let roots = ["ROCM_PATH", "HIP_PATH"].into_iter().filter_map(std::env::var_os);
        let usual = || libraries(roots.map(PathBuf::from).chain(["/opt/rocm".into()]));
        let library = library::open(&path.map_or_else(usual, |path| vec![path.into()]));
        let unusable =
            |why| Error::unavailable("hip", format!("AMD's runtime could not be loaded ({why})"));
        library.and_then(|it| Api::bind(it).map_err(|why| library::cause(&why))).map_err(unusable)
    }

    fn check(&self, call: &'static str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static C string for any status.
        let text = unsafe { CStr::from_ptr((self.describe)(status)) };
        Err(Error::driver(call, format!("{} ({status})", text.to_string_lossy())))
    }

    /// A card's name, and its architecture without feature flags.
    pub fn names(&self, ordinal: c_int) -> Result<(String, String)> {
        type Get = unsafe extern "C" fn(*mut u64, c_int) -> c_int;
        // SAFETY: both functions have this signature.
        let find =
            |&(call, offset)| Some((call, *unsafe { self.library.get::<Get>(call) }.ok()?, offset));
        let found = PROPERTIES.iter().find_map(find);
        let (call, get, offset) =
            found.ok_or(Error::unavailable("hip", "it cannot name a card"))?;
        let mut properties = [0u64; 1024];
        // SAFETY: the buffer is several times the size of either struct.
        self.check(call, unsafe { get(properties.as_mut_ptr(), ordinal) })?;
        let bytes: Vec<u8> = properties.iter().flat_map(|word| word.to_ne_bytes()).collect();
        let text = |at: usize| CStr::from_bytes_until_nul(&bytes[at..]).unwrap_or_default();
        let arch = text(offset).to_string_lossy().split(':').next().map(str::to_owned);
        Ok((text(0).to_string_lossy().into_owned(), arch.unwrap_or_default()))
    }
}

pub(super) struct Card {
    pub api: Api,
    ordinal: c_int,
    known: Known,
    transfers: Handle,
    event: Handle,
}

// SAFETY: HIP's handles may be used from any thread.
unsafe impl Send for Card {}
// SAFETY: as above.
unsafe impl Sync for Card {}

impl Card {
    pub fn new(api: Api, ordinal: c_int) -> Result<Card> {
        let (mut transfers, mut event) = (null_mut(), null_mut());
        let mut card = Card { api, ordinal, known: Known::default(), transfers, event };
        // SAFETY: the flags are HIP's, and the drop destroys what is made.
        let made = card.beside_captures(|api| unsafe {
            api.hipStreamCreateWithFlags(&mut transfers, STREAM_NON_BLOCKING)?;
            api.hipEventCreateWithFlags(&mut event, EVENT_DISABLE_TIMING)
        });
        (card.transfers, card.event) = (transfers, event);
        made.map(|()| card)
    }

    /// Runs `work` with this card current, and leaves the thread's as it was.
    pub fn with<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let mut previous = 0;
        // SAFETY: HIP checks the ordinals.
        unsafe {
            self.api.hipGetDevice(&mut previous)?;
            if previous == self.ordinal {
                return work(&self.api);
            }
            self.api.hipSetDevice(self.ordinal)?;
            let result = work(&self.api);
            self.api.hipSetDevice(previous).and(result)
        }
    }

    /// [`Card::with`], for work that no graph depends on. Otherwise HIP would end any thread's
    /// capture at an allocation or a wait.
    pub fn beside_captures<T>(&self, work: impl FnOnce(&Api) -> Result<T>) -> Result<T> {
        let mut mode = CAPTURE_RELAXED;
        // SAFETY: it swaps one number, and the second call puts the thread's own back.
        self.with(|api| unsafe {
            api.hipThreadExchangeStreamCaptureMode(&mut mode)?;
            let result = work(api);
            api.hipThreadExchangeStreamCaptureMode(&mut mode).and(result)
        })
    }

    /// After earlier work, waits for what `work` enqueues on the stream that it is given.
    pub fn transfer(&self, work: impl FnOnce(&Api, Handle) -> Result<()>) -> Result<()> {
        self.beside_captures(|api| {
            let enqueued = self.follow_all().and_then(|()| work(api, self.transfers));
            // SAFETY: the stream lives as long as the card.
            enqueued.and(unsafe { api.hipStreamSynchronize(self.transfers) })
        })
    }

    /// Waits for earlier work.
    pub fn wait(&self) -> Result<()> {
        self.transfer(|_, _| Ok(()))
    }
}

impl Transfers for Card {
    fn known(&self) -> &Known {
        &self.known
    }

    unsafe fn is_captured(&self, stream: RawStream) -> bool {
        let mut status = 0;
        // SAFETY: the caller's promise. It fails for the default stream while one that blocks is captured.
        unsafe { self.api.hipStreamIsCapturing(stream, &mut status) }.is_err() || status != 0
    }

    unsafe fn record_event(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.api.hipEventRecord(self.event, stream) }
    }

    fn await_event(&self) -> Result<()> {
        // SAFETY: both live as long as the card.
        unsafe { self.api.hipStreamWaitEvent(self.transfers, self.event, 0) }
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        let made: [(Handle, Destroy); 2] =
            [(self.event, Api::hipEventDestroy), (self.transfers, Api::hipStreamDestroy)];
        for (handle, destroy) in made.into_iter().filter(|(handle, _)| !handle.is_null()) {
            // SAFETY: each was made for this card alone.
            let _ = self.beside_captures(|api| unsafe { destroy(api, handle) });
        }
    }
}

type Destroy = unsafe fn(&Api, Handle) -> Result<()>;

/// A handle that is destroyed on drop.
pub(super) struct Owned {
    pub raw: Handle,
    pub card: Arc<Card>,
    destroy: Destroy,
}

// SAFETY: HIP's handles may be used from any thread.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// # Safety
    /// When `create` succeeds it has written a new handle of the kind that `destroy` takes.
    pub unsafe fn new(
        card: &Arc<Card>,
        create: impl FnOnce(&Api, &mut Handle) -> Result<()>,
        destroy: Destroy,
    ) -> Result<Owned> {
        let mut raw = null_mut();
        card.beside_captures(|api| create(api, &mut raw))?;
        Ok(Owned { raw, card: card.clone(), destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the promise made to `new`.
        let _ = self.card.beside_captures(|api| unsafe { (self.destroy)(api, self.raw) });
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn an_installation_is_searched_from_its_newest_core_and_a_broken_library_is_named() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            "lib/libamdhip64.so",
            "core-7.10/lib/libamdhip64.so.7",
            "core-7.9/lib/libamdhip64.so.7",
        ];
        let files = files.map(|file| root.path().join(file));
        for file in &files {
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, "no library").unwrap();
        }
        assert_eq!(libraries([root.path().into(), "/absent".into()])[NAMES.len()..], files);
        let why =
            library::open(&[&files[0].with_file_name("libabsent.so"), &files[1]]).unwrap_err();
        assert!(why.contains("core-7.10/lib/libamdhip64.so.7: file too short"), "{why}");
    }
}
