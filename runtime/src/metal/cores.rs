//! Counts a GPU's cores. Metal does not say, but its driver's entry in the I/O Registry does.

use objc2::rc::Retained;
use objc2::runtime::AnyObject;
use objc2_foundation::{NSNumber, NSString};
use std::ffi::{c_char, c_void};
use std::ptr::null;

const DEFAULT_MAIN_PORT: u32 = 0;
/// `kIORegistryIterateRecursively | kIORegistryIterateParents`.
const AMONG_ANCESTORS: u32 = 3;

// Core Foundation's strings and numbers are Foundation's.
#[link(name = "IOKit", kind = "framework")]
unsafe extern "C" {
    fn IORegistryEntryIDMatching(id: u64) -> *mut c_void;
    fn IOServiceGetMatchingService(port: u32, matching: *mut c_void) -> u32;
    fn IORegistryEntrySearchCFProperty(
        entry: u32,
        plane: *const c_char,
        key: &NSString,
        allocator: *const c_void,
        options: u32,
    ) -> *mut AnyObject;
    fn IOObjectRelease(object: u32) -> i32;
}

/// Of the `MTLDevice` with this `registryID`.
pub(super) fn of(registry_id: u64) -> Option<u32> {
    let key = NSString::from_str("gpu-core-count");
    // SAFETY: the look-up consumes the dictionary, the entry is released once, and the search gives
    // null or an object that its caller owns.
    let found = unsafe {
        let entry =
            IOServiceGetMatchingService(DEFAULT_MAIN_PORT, IORegistryEntryIDMatching(registry_id));
        if entry == 0 {
            return None;
        }
        let found = IORegistryEntrySearchCFProperty(
            entry,
            c"IOService".as_ptr(),
            &key,
            null(),
            AMONG_ANCESTORS,
        );
        IOObjectRelease(entry);
        Retained::from_raw(found)
    };
    Some(found?.downcast::<NSNumber>().ok()?.as_u32()).filter(|&cores| cores > 0)
}
