//! Loading a cubin or PTX.

use super::context::{Context, Owned};
use super::sys::{self, Handle};
use crate::{Error, Result, backend};
use gemmc_bundle::{Arg, ENTRY_POINT, Step};
use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;

/// A program with less shared memory than this reads through L1, which shrinks as that grows.
const STAGED_BYTES: u32 = 16 * 1024;

pub(super) struct Module {
    pub function: Handle,
    _module: Owned<Handle>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Module {}
// SAFETY: as above.
unsafe impl Sync for Module {}

impl backend::Module for Module {}

impl Module {
    /// Takes the cubin where there is one that suits the card, and otherwise compiles the PTX.
    /// The context is current.
    pub fn load(context: &Arc<Context>, step: &Step) -> Result<Module> {
        let program = &step.program;
        let module =
            load_image(context, &program.native).or_else(|_| load_image(context, &program.code))?;
        let name = [ENTRY_POINT.as_bytes(), b"\0"].concat();
        // SAFETY: the module is loaded, and the name ends in a zero.
        unsafe {
            let function = fetch!(cuModuleGetFunction(module.raw, name.as_ptr()))?;
            let set = |attribute, value| sys::cuFuncSetAttribute(function, attribute, value);
            set(sys::MAX_DYNAMIC_SHARED_SIZE_BYTES, step.shared_bytes as i32)?;
            let is_handed_on = |arg: &Arg| matches!(arg, Arg::Workspace | Arg::Temporary(_));
            let has_partners = step.overlaps && step.args.iter().any(is_handed_on);
            if step.shared_bytes >= STAGED_BYTES || has_partners {
                // Blocks of two launches can share a processor only under one carve-out.
                set(sys::PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            }
            Ok(Module { function, _module: module.used_by_launches() })
        }
    }
}

fn load_image(context: &Arc<Context>, image: &[u8]) -> Result<Owned<Handle>> {
    const CALL: &str = "cuModuleLoadDataEx";
    if image.is_empty() {
        return Err(Error::driver(CALL, "the program has no code"));
    }
    let terminated = [image, b"\0"].concat();
    let mut log = vec![0u8; 8192];
    let mut options = [sys::ERROR_LOG_BUFFER, sys::ERROR_LOG_BUFFER_SIZE_BYTES];
    let mut values: [*mut c_void; 2] =
        [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len() - 1)];
    // SAFETY: the image ends in a zero, and the log has the length that is stated.
    let loaded = unsafe {
        let (image, options, values) =
            (terminated.as_ptr(), options.as_mut_ptr(), values.as_mut_ptr());
        let module = fetch!(cuModuleLoadDataEx(image, 2, options, values));
        module.map(|module| Owned::new(context, module, sys::cuModuleUnload))
    };
    loaded.map_err(|error| {
        let Error::Driver { message, .. } = error else { return error };
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        let text = String::from_utf8_lossy(image);
        let version = text.lines().find_map(|line| line.strip_prefix(".version ")).unwrap_or("?");
        Error::driver(CALL, format!("{message}, for PTX {version}\n{log}").trim_end())
    })
}
