//! Loading a cubin or PTX.

use super::context::{Context, Owned};
use super::sys::{self, Handle};
use crate::pace::Pace;
use crate::{Error, Limits, Result, backend};
use gemmc_bundle::{Arg, ENTRY_POINT, Step};
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, null, null_mut};
use std::sync::Arc;

/// A program with less shared memory than this reads through L1, which shrinks as that grows.
const STAGED_BYTES: u32 = 16 * 1024;

pub(super) struct Module {
    pub function: Handle,
    _library: Library,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl backend::Module for Module {}

impl Module {
    /// Takes the cubin where there is one that suits the card, and otherwise compiles the PTX.
    /// The context is current.
    pub fn load(context: &Arc<Context>, limits: &Limits, step: &Step) -> Result<Module> {
        let program = &step.program;
        let (library, function) =
            load_image(context, &program.native).or_else(|_| load_image(context, &program.code))?;
        // SAFETY: the function is loaded.
        unsafe {
            let set = |attribute, value| sys::cuFuncSetAttribute(function, attribute, value);
            let most = Pace::padded(limits, step).unwrap_or(step.shared_bytes);
            set(sys::MAX_DYNAMIC_SHARED_SIZE_BYTES, most as i32)?;
            let is_handed_on = |arg: &Arg| matches!(arg, Arg::Workspace | Arg::Temporary(_));
            let has_partners = step.overlaps && step.args.iter().any(is_handed_on);
            let leaves_room = step.shared_bytes <= limits.shared_bytes / 2;
            if leaves_room && (step.shared_bytes >= STAGED_BYTES || has_partners) {
                // Blocks of two launches can share a processor only under one carve-out. A larger
                // block is alone there, and keeps the rest as L1.
                set(sys::PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            }
            Ok(Module { function, _library: library })
        }
    }
}

/// Unlike `cuModuleLoadDataEx`, which takes turns, `cuLibraryLoadData` compiles on many threads at once.
struct Library {
    _handle: Owned<Handle>,
    /// The driver compiles a library again for each context that loads it, so these outlive it.
    _options: Box<Options>,
}

struct Options {
    names: [c_int; 2],
    values: [*mut c_void; 2],
    log: [u8; 4096],
}

/// A library, and its entry point, which is loaded into the current context.
fn load_image(context: &Arc<Context>, image: &[u8]) -> Result<(Library, Handle)> {
    const CALL: &str = "cuLibraryLoadData";
    if image.is_empty() {
        return Err(Error::driver(CALL, "the program has no code"));
    }
    let [code, name] = [image, ENTRY_POINT.as_bytes()].map(|text| [text, b"\0"].concat());
    let names = [sys::ERROR_LOG_BUFFER, sys::ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut options = Box::new(Options { names, values: [null_mut(); 2], log: [0; _] });
    let Options { names, values, log } = &mut *options;
    *values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
    let (names, values) = (names.as_mut_ptr(), values.as_mut_ptr());
    // SAFETY: both texts end in a zero, the log has the length that is stated, and the library has one owner.
    let load = || unsafe {
        let raw = fetch!(cuLibraryLoadData(code.as_ptr(), names, values, 2, null(), null(), 0))?;
        let handle = Owned::new(context, raw, sys::cuLibraryUnload);
        let module = fetch!(cuLibraryGetModule(raw))?;
        Ok((handle, fetch!(cuModuleGetFunction(module, name.as_ptr()))?))
    };
    match load() {
        Ok((handle, function)) => {
            Ok((Library { _handle: handle.used_by_launches(), _options: options }, function))
        }
        Err(Error::Driver { message, .. }) => {
            let log = CStr::from_bytes_until_nul(&options.log).unwrap_or_default();
            let (log, text) = (log.to_string_lossy(), String::from_utf8_lossy(image));
            let version = text.lines().find_map(|it| it.strip_prefix(".version ")).unwrap_or("?");
            Err(Error::driver(CALL, format!("{message}, for PTX {version}\n{log}").trim_end()))
        }
        Err(error) => Err(error),
    }
}
