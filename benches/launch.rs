//! The host time of a typed launch, beside that of the one driver call that it comes down to.
//!
//! `cargo bench --bench launch`. It needs an NVIDIA card.

use gemmc::cuda::cudarc::driver::{DriverError, result, sys};
use gemmc::runtime::backend::{Launch, Queue, Value};
use gemmc::{Device, Packed, Stream, Tensor, cuda, gemm};
use gemmc_bundle::{ENTRY_POINT, Step};
use std::ffi::{CString, c_void};
use std::sync::{Arc, Mutex};
use std::time::Instant;

#[path = "../runtime/tests/runtime/counting.rs"]
mod counting;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Few enough that the driver's queue never fills, which would make a launch wait for the card.
const BATCH: usize = 200;
const BATCHES: usize = 101;

/// Each launch's step, blocks and argument bits.
#[derive(Default)]
struct Spy(Mutex<Vec<(Step, u32, Vec<u64>)>>);

impl Queue for Spy {
    unsafe fn launch(&self, launch: &Launch) -> gemmc::Result<()> {
        let bits = |value: &Value| match *value {
            Value::Buffer(region) => Ok(region.offset),
            Value::U32(word) => Ok(word.into()),
            Value::Wide(offset) => Ok(offset),
            Value::F32(scalar) => Ok(scalar.to_bits().into()),
            Value::TensorMap(_) => {
                Err(gemmc::Error::driver("the bare launch", "it takes no tensor maps"))
            }
        };
        let bits = launch.values.iter().map(bits).collect::<gemmc::Result<_>>()?;
        self.0.lock().unwrap().push((launch.step.clone(), launch.blocks, bits));
        Ok(())
    }

    fn synchronize(&self) -> gemmc::Result<()> {
        Ok(())
    }
}

/// The same program with the same arguments, all prepared ahead. The device's context is current.
fn bare_launch(
    stream: sys::CUstream,
    step: &Step,
    blocks: u32,
    bits: &[u64],
) -> Result<impl FnMut() -> Result<()>> {
    let (code, entry) = (CString::new(step.program.code.clone())?, CString::new(ENTRY_POINT)?);
    let shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    // SAFETY: the code is PTX that defines the entry point.
    let function = unsafe {
        let function =
            result::module::get_function(result::module::load_data(code.as_ptr().cast())?, entry)?;
        result::function::set_function_attribute(function, shared, step.shared_bytes as i32)?;
        function
    };
    // SAFETY: a configuration is plain numbers and pointers, and zero means none.
    let mut config: sys::CUlaunchConfig = unsafe { std::mem::zeroed() };
    (config.gridDimX, config.gridDimY, config.gridDimZ) = (blocks, 1, 1);
    (config.blockDimX, config.blockDimY, config.blockDimZ) = (step.threads, 1, 1);
    (config.sharedMemBytes, config.hStream) = (step.shared_bytes, stream);
    let mut params: Vec<*mut c_void> =
        bits.iter().map(|bits| std::ptr::from_ref(bits).cast_mut().cast()).collect();
    Ok(move || {
        // SAFETY: these are the arguments that the runtime checked, and they are still alive.
        let launched = unsafe {
            sys::cuLaunchKernelEx(&config, function, params.as_mut_ptr(), std::ptr::null_mut())
        };
        Ok(launched.result().map_err(|error: DriverError| error.to_string())?)
    })
}

/// Microseconds a launch, over one batch.
fn time(stream: &Stream, launch: &mut dyn FnMut() -> Result<()>) -> Result<f64> {
    stream.synchronize()?;
    let start = Instant::now();
    (0..BATCH).try_for_each(|_| launch())?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / BATCH as f64)
}

fn compare(device: &Device) -> Result<()> {
    let (m, n, k) = (1, 256, 1024);
    let linear = gemm!(linear<q8_0>).load(device)?;
    let x = Tensor::zeros(device, [m, k])?;
    let w = Packed::new([device.alloc((n * k / 32 * 34) as u64)?], [n, k]);
    let (mut y, workspace) =
        (Tensor::zeros(device, [m, n])?, linear.workspace(&[("M", m), ("N", n), ("K", k)])?);
    let mut typed = |stream: &Stream| linear.launch(stream, &x, &w, &mut y, &workspace);

    let (stream, spy) = (device.stream().without_overlap(), Arc::new(Spy::default()));
    // SAFETY: the spy launches nothing.
    typed(&unsafe { Stream::from_queue(device, spy.clone()) })?;
    let launches = spy.0.lock().unwrap();
    let [(step, blocks, bits)] = &launches[..] else {
        return Err("the variant has several steps".into());
    };
    let mut bare = bare_launch(cuda::raw_stream(&stream)?, step, *blocks, bits)?;

    let (mut bare_us, mut typed_us) = (Vec::new(), Vec::new());
    for _ in 0..BATCHES {
        bare_us.push(time(&stream, &mut bare)?);
        typed_us.push(time(&stream, &mut || Ok(typed(&stream)?))?);
    }
    let [bare_us, typed_us] = [bare_us, typed_us]
        .map(|mut times| *times.select_nth_unstable_by(BATCHES / 2, f64::total_cmp).1);
    let allocations = counting::allocations(|| typed(&stream).unwrap());
    println!(
        "{}: cuLaunchKernelEx {bare_us:.2} µs, typed launch {typed_us:.2} µs",
        device.info().name
    );
    println!("ratio {:.2}, allocations {allocations}", typed_us / bare_us);
    Ok(stream.synchronize()?)
}

fn main() -> Result<()> {
    match Device::open("cuda") {
        Ok(device) => cuda::with_context(&device, || compare(&device))??,
        Err(why) => println!("skipped: {why}"),
    }
    Ok(())
}
