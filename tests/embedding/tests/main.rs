//! The three routes from a `.gemm` file to a launch, on the simulator.

#[path = "../../../runtime/tests/runtime/counting.rs"]
mod counting;
mod errors;
mod launches;
mod routes;

use gemmc::{Device, f16};

fn simulator() -> Device {
    Device::open("sim:sm_80").unwrap()
}

/// One q8_0 block for each row, all of whose values are half that row's code.
fn rows_of(codes: &[u8]) -> Vec<u8> {
    let block = |&code| [&f16::from_f32(0.5).to_le_bytes()[..], &[code; 32]].concat();
    codes.iter().flat_map(block).collect()
}
