//! A GPU program as a loaded shared library, with the interface that
//! [`gemmc_codegen::emit::amdgpu::HostLibrary`] describes.

use crate::fibers::{self, Block, Callback, Entry};
use crate::intrinsic::Intrinsic;
use gemmc_bundle::{Arg, Step};
use libloading::Library;
use std::ops::Range;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

/// Shared memory starts each block as NaNs of every type.
const POISON: u8 = 0xff;

/// How a target's launches reach the library.
pub(crate) struct Interface {
    pub intrinsics: Vec<Intrinsic>,
    pub lanes: u32,
    /// Blocks in a row of the folded grid.
    pub grid_width: u32,
    pub shared_bytes: usize,
    /// For each of the step's arguments, its bytes in the argument segment, and whether it is a
    /// pointer.
    pub slots: Vec<(Range<usize>, bool)>,
}

pub(crate) struct Program {
    interface: Interface,
    threads: u32,
    entry: Entry,
    /// The address of the library's one shared array, which launches take turns to use.
    shared: Mutex<usize>,
    _library: Library,
}

impl Program {
    pub fn load(path: &Path, interface: Interface, step: &Step) -> Result<Program, String> {
        let wanted = step.args.iter().map(|arg| match arg {
            Arg::U32(_) | Arg::Scalar(_) => (4, false),
            Arg::Wide(_) => (8, false),
            _ => (8, true),
        });
        let found = interface.slots.iter().map(|(bytes, is_pointer)| (bytes.len(), *is_pointer));
        if !wanted.eq(found) {
            return Err("the program's parameters are not those that its step passes".to_owned());
        }
        // SAFETY: the library was just compiled to this interface, and has no initialisers.
        let opened = unsafe { Program::open(path, interface, step.threads) };
        opened.map_err(|error| match std::error::Error::source(&error) {
            Some(cause) => cause.to_string(),
            None => error.to_string(),
        })
    }

    unsafe fn open(
        path: &Path,
        interface: Interface,
        threads: u32,
    ) -> Result<Program, libloading::Error> {
        // SAFETY: the caller vouches for the library, which outlives these pointers into it.
        unsafe {
            let library = Library::new(path)?;
            library.get::<*mut Callback>("gemmc_intrinsic")?.write(fibers::callback);
            let entry = *library.get::<Entry>("gemmc_thread")?;
            let shared = match interface.shared_bytes {
                0 => 0,
                _ => *library.get::<*mut u8>("gemmc_shared")? as usize,
            };
            Ok(Program { interface, threads, entry, shared: Mutex::new(shared), _library: library })
        }
    }

    /// The argument segment that holds these bits.
    pub fn lay_out(&self, values: &[u64]) -> Vec<u64> {
        let end = self.interface.slots.iter().map(|(bytes, _)| bytes.end).max().unwrap_or(0);
        let mut segment = vec![POISON; end.next_multiple_of(8)];
        for ((bytes, _), value) in self.interface.slots.iter().zip(values) {
            segment[bytes.clone()].copy_from_slice(&value.to_le_bytes()[..bytes.len()]);
        }
        segment.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect()
    }

    /// Runs every block of the folded grid, the surplus of its last row included.
    ///
    /// # Safety
    /// `arguments` came from [`Program::lay_out`], and the buffers in it are live.
    pub unsafe fn run(&self, blocks: u32, arguments: &[u64]) -> Result<(), String> {
        let Interface { ref intrinsics, lanes, grid_width, shared_bytes, .. } = self.interface;
        let shared = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        let width = blocks.min(grid_width);
        // Backwards, since a GPU promises no order and programs must not rely on the usual one.
        for index in (0..blocks.next_multiple_of(width)).rev() {
            let position = [index % width, index / width];
            let block = Block { intrinsics, threads: self.threads, lanes, position, width };
            // SAFETY: the array has that many bytes, and the lock is held. The rest is the
            // caller's promise.
            let outcome = unsafe {
                if shared_bytes > 0 {
                    (*shared as *mut u8).write_bytes(POISON, shared_bytes);
                }
                block.run(self.entry, arguments.as_ptr())
            };
            outcome.map_err(|fault| format!("in block {index}, {fault}"))?;
        }
        Ok(())
    }
}
