//! An engine's own CUDA stream and memory, with the launch captured in the engine's own graph.
//!
//! `cargo run --example cuda_graph`. It needs an NVIDIA card. An engine turns on the feature `cuda`.

use gemmc::cuda::cudarc::driver::CudaContext;
use gemmc::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use gemmc::{Packed, Tensor, cuda, f16, gemm};

const N: usize = 16;
const K: usize = 4096;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // cudarc panics where there is no driver, so let gemmc look first.
    let device = gemmc::Device::open("cuda")?;

    // What the engine already has. Every weight of row i is i.
    let context = CudaContext::new(0)?;
    // SAFETY: all work is on one stream. cudarc's events cannot cross into a capture.
    unsafe { context.disable_event_tracking() };
    let stream = context.new_stream()?;
    let row = |code: u8| [&f16::ONE.to_le_bytes()[..], &[code; 32]].concat().repeat(K / 32);
    let weights = stream.clone_htod(&(0..N as u8).flat_map(row).collect::<Vec<u8>>())?;
    let mut input = stream.alloc_zeros::<f32>(K)?;
    let (mut staged, mut output) = (stream.alloc_zeros::<f32>(K)?, stream.alloc_zeros::<f32>(N)?);

    // Loading and allocating come before the capture.
    let linear = gemm! {
        kernel linear(x: f32[M, K], const w: q8_0[N, K]) -> f32[M, N] { dot(x, w) }
        schedule linear { allow_slow = true; }
    };
    let linear = linear.load(&device)?;
    let workspace = linear.workspace(&[("M", 1), ("N", N), ("K", K)])?;
    let launches = cuda::adopt_stream(&device, &stream)?;
    stream.synchronize()?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
    stream.memcpy_dtod(&input, &mut staged)?;
    let (x, w) = (Tensor::new(&staged, [1, K]), Packed::new([&weights], [N, K]).settled());
    linear.launch(&launches, &x, &w, &mut Tensor::new(&mut output, [1, N]), &workspace)?;
    let flags = CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    let graph = stream.end_capture(flags)?.ok_or("nothing was captured")?;

    for value in [1.0, 2.0, 3.0] {
        stream.memcpy_htod(&[value; K], &mut input)?;
        graph.launch()?;
        let y = stream.clone_dtoh(&output)?;
        stream.synchronize()?;
        println!("x = {value}: {:?} ..", &y[..4]);
        assert_eq!(y, Vec::from_iter((0..N).map(|row| value * (row * K) as f32)));
    }
    Ok(())
}
