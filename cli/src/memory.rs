//! Ends the program with an error, where Rust would abort it, when memory runs out.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::{self, Write};

struct Reporting;

#[global_allocator]
static ALLOCATOR: Reporting = Reporting;

fn granted(pointer: *mut u8, bytes: usize) -> *mut u8 {
    if pointer.is_null() {
        // Writing to standard error allocates nothing.
        let _ = writeln!(io::stderr(), "error: out of memory: {bytes} more bytes were needed");
        std::process::exit(1);
    }
    pointer
}

// SAFETY: every call is passed to the system's allocator unchanged, and none unwinds.
unsafe impl GlobalAlloc for Reporting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        granted(unsafe { System.alloc(layout) }, layout.size())
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are those that `System` needs.
        granted(unsafe { System.alloc_zeroed(layout) }, layout.size())
    }

    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: `pointer` came from `System`, with this layout.
        granted(unsafe { System.realloc(pointer, layout, bytes) }, bytes)
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
