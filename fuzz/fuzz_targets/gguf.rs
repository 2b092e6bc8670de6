//! Any bytes are the header of a tensor file or an error.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(gemmc_checkpoint::Index::parse(bytes)));
