//! The CUDA backend against a mock driver.

use crate::fixture::*;
use crate::{counting::allocations, launch::repacking, refused};
use gemmc_bundle::{self as bundle, Arg, Feature, Formula, Input, Tensor, TensorMap, Variant};
use gemmc_runtime::{Device, Kernel, Stream, cuda};
use libloading::Library;
use std::ffi::{CStr, c_char};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

/// Once a library is loaded, the system gives it to whoever asks for its `soname`.
fn load(soname: &str, source: &str) -> Library {
    let folder = tempfile::tempdir().unwrap();
    let [input, library] = ["driver.c", soname].map(|name| folder.path().join(name));
    std::fs::write(&input, source).unwrap();
    let tools = std::env::var("GEMMC_TOOLS").unwrap_or_default();
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", &format!("-Wl,-soname,{soname}"), &format!("-I{tools}/include")]);
    assert!(cc.arg(input).arg("-o").arg(&library).status().unwrap().success());
    // SAFETY: it has no initialisers.
    unsafe { Library::new(&library) }.unwrap()
}

/// Every test also has a toolkit's stub at hand, which must not be taken for the driver.
fn mock() -> &'static Library {
    static MOCK: LazyLock<[Library; 2]> = LazyLock::new(|| {
        let stub = "#include <cuda.h>\nCUresult cuInit(unsigned flags) { return CUDA_ERROR_STUB_LIBRARY; }";
        [load("libcuda.so", stub), load("libcuda.so.1", include_str!("mock_cuda.c"))]
    });
    &MOCK[1]
}

/// Calls one of the mock's own functions.
fn tell(function: &str, value: usize) {
    // SAFETY: each of them takes one number.
    unsafe { mock().get::<unsafe extern "C" fn(usize)>(function).unwrap()(value) }
}

/// This thread's calls since the last time.
fn calls() -> Vec<String> {
    // SAFETY: the mock defines it so, and gives a C string.
    let text = unsafe {
        let take = mock().get::<unsafe extern "C" fn() -> *const c_char>("mock_take_calls");
        CStr::from_ptr(take.unwrap()())
    };
    text.to_string_lossy().lines().map(String::from).collect()
}

fn open(name: &str) -> Device {
    mock();
    Device::open(name).unwrap()
}

fn adopt(device: &Device, stream: usize) -> Stream {
    // SAFETY: the mock never looks behind a caller's stream.
    unsafe { cuda::adopt_raw_stream(device, std::ptr::without_provenance_mut(stream)) }.unwrap()
}

/// Uses every kind of argument and launch attribute.
fn hopper(version: &str) -> Variant {
    let stride = Formula::from(Input::Stride { tensor: Tensor::Param(0), axis: 0 });
    let map = TensorMap {
        base: input(0),
        offset: 0.into(),
        elem_bytes: 4,
        extents: vec![K, M],
        strides: vec![stride * 4],
        tile: vec![32, 8],
        tile_lines: None,
        swizzle_bytes: 128,
    };
    let mut step = step(&format!(".version {version}\n uw--wft"));
    (step.cluster, step.shared_bytes, step.blocks) = (2, 200_000, M * 2);
    step.args.push(Arg::TensorMap(Box::new(map)));
    Variant { steps: vec![step], ..variant("hopper", 1) }
}

#[test]
#[ignore = "needs cuda.h"]
fn a_launch_is_one_call_on_the_callers_stream_and_allocates_nothing() {
    let device = open("cuda");
    let (kernel, buffers) =
        (Kernel::load(&device, kernel(vec![hopper("8.0")])).unwrap(), Buffers::new(&device));
    let stream = adopt(&device, 7);
    let (call, x) = (buffers.call(), buffers.call().x.region().offset);
    calls();
    let launch = |stream: &Stream, dims| {
        let launch =
            || Call { dims, ..call }.with_args(|args| kernel.launch(stream, args)).unwrap();
        assert_eq!(allocations(launch), 0);
        calls().join("; ").replace(&x.to_string(), "x")
    };
    assert_eq!(
        launch(&stream, [2, 3, 8]),
        "launch 4x64 shared 200000 on 7 overlap 1 cluster 2x1x1: 2 x 8 0.5 map(8x2,32,32x8)"
    );
    assert_eq!(
        launch(&stream.without_overlap(), [1, 3, 5]),
        "launch 2x64 shared 200000 on 7 cluster 2x1x1: 1 x 0 0.5 map(5x1,32,32x8)"
    );
    assert!(launch(&stream, [2, 3, 0]).ends_with("map(1x1,16,32x8)"));
}

#[test]
#[ignore = "needs cuda.h"]
fn the_driver_is_given_the_padding_that_keeps_blocks_apart() {
    let (device, mut variant) = (open("cuda"), Variant { cost: 9000.into(), ..hopper("8.0") });
    // The most that the compiler gives a block on half of an SM.
    let [half, _] = gemmc_arch::SM_90A.shared_bytes_among(2);
    (variant.steps[0].shared_bytes, variant.steps[0].blocks) = (half, M * 66);
    let (kernel, buffers) =
        (Kernel::load(&device, kernel(vec![variant])).unwrap(), Buffers::new(&device));
    calls();
    // Two rows have a block for each SM.
    for (rows, bytes) in [(1, half), (2, 116_224), (2, half)] {
        Call { dims: [rows, 3, 8], ..buffers.call() }.launch(&kernel).unwrap();
        let call = calls().concat();
        assert!(call.contains(&format!(" shared {bytes} overlap 1")), "{call}");
    }
}

#[test]
#[ignore = "needs cuda.h"]
fn a_repeated_launch_gets_its_own_numbers_however_many_it_has() {
    let device = open("cuda");
    let mut variant = hopper("8.0");
    let idle = bundle::Step { blocks: M - M, ..step(".version 8.0\n uw--wf") };
    for skipped in [0, 62] {
        variant.steps.splice(..0, vec![idle.clone(); skipped]);
        let kernel = Kernel::load(&device, kernel(vec![variant.clone()])).unwrap();
        let buffers = Buffers::new(&device);
        calls();
        for rows in [2, 3, 2, 3] {
            Call { dims: [rows, 3, 8], ..buffers.call() }.launch(&kernel).unwrap();
            let call = calls().concat();
            assert!(call.starts_with(&format!("launch {}x64", 2 * rows)), "{call}");
            assert!(call.ends_with(&format!(" 8 0.5 map(8x{rows},32,32x8)")), "{call}");
        }
    }
}

#[test]
#[ignore = "needs cuda.h"]
fn the_runtimes_own_writes_finish_before_it_returns() {
    let device = open("cuda");
    calls();
    let buffer = device.alloc(5).unwrap();
    assert_eq!(calls(), ["allocate", "fill", "wait for stream"]);
    buffer.write(0, &[1, 2]).unwrap();
    buffer.copy_from(3, buffer.view().slice(0, 2).unwrap()).unwrap();
    assert_eq!(calls(), ["after own", "after 0", "copy", "wait for stream"].repeat(2));
    assert_eq!(buffer.to_vec().unwrap(), [1, 2, 0, 1, 2]);
    refused(buffer.write(4, &[0; 2]), "needs 6 bytes, but has 5");
    refused(device.alloc(1 << 40), "CUDA_ERROR_OUT_OF_MEMORY");
    assert_eq!(device.alloc(0).unwrap().to_vec().unwrap(), []);
    calls();
    drop((device, buffer));
    let free = ["after own", "after 0", "wait for stream", "free"];
    assert_eq!(calls(), [&free[..], &free, &["release context"]].concat());
}

#[test]
#[ignore = "needs cuda.h"]
fn a_recording_is_a_graph_timed_by_events() {
    let device = open("cuda");
    let (kernel, buffers) =
        (Kernel::load(&device, kernel(vec![hopper("8.0")])).unwrap(), Buffers::new(&device));
    calls();
    let launch = |stream: &Stream| buffers.call().with_args(|args| kernel.launch(stream, args));
    let mut recording = device.record(launch).unwrap();
    assert!(calls()[0].contains("captured overlap 1"));
    assert_eq!(recording.replay().unwrap(), Duration::from_micros(1500));
    assert_eq!(calls(), ["event", "graph", "event", "wait for event"]);
}

#[test]
#[ignore = "needs cuda.h"]
fn a_refused_program_falls_back_or_names_both_versions() {
    let old_driver = open("cuda:1");
    let mut source = kernel(vec![hopper("8.0")]);
    source.builds[0].variants[0].steps[0].program.native = b"foreign cubin".into();
    let arch = |device: &Device, source: &bundle::Kernel| {
        Kernel::load(device, source.clone()).map(|kernel| kernel.build().arch.clone())
    };
    refused(
        arch(&old_driver, &source),
        "Mock 1 (driver CUDA 12.4) cannot load `scale<bytes>`: sm_90a",
    );
    refused(arch(&old_driver, &source), "for PTX 8.0\ncurrent version is '7.8'");

    source.builds.extend(["sm_75", "sm_80"].map(|arch| build(arch, vec![hopper("7.0")])));
    assert_eq!(arch(&old_driver, &source).unwrap(), "sm_80");
    assert_eq!(arch(&open("cuda"), &source).unwrap(), "sm_90a");
    assert_eq!(arch(&open("cuda:0:sm_75"), &source).unwrap(), "sm_75");
}

#[test]
#[ignore = "needs cuda.h"]
fn a_card_that_cannot_serve_says_why() {
    mock();
    refused(Device::open("cuda:2"), "Mock 2 (capability 7.0) cannot run `sm_75`");
    tell("mock_set_oldest_card", 0);
    assert_eq!(open("cuda").info().name, "Mock 1");
    assert_eq!(open("cuda").info().bandwidth, Some(3201));
    assert_eq!(open("cuda:sm_80").info().capability, Some(90));
    refused(Device::open("cuda:0"), "Mock 0 (capability 7.0)");
    tell("mock_set_oldest_card", 2);
    refused(Device::open("cuda:3"), "there is no card 3: the driver sees 3");
    refused(
        Device::open("cuda:sm_70"),
        "it runs: sm_90a, sm_89, sm_86, sm_80, sm_75, sm_100, sm_120",
    );
    refused(Device::open("cdua"), "unknown device `cdua`; this program has: cuda");
}

#[test]
#[ignore = "needs cuda.h"]
fn a_transfer_comes_after_adopted_streams_and_after_those_that_are_gone() {
    let device = open("cuda");
    let (buffer, stream) = (device.alloc(1).unwrap(), adopt(&device, 6));
    calls();
    buffer.to_vec().unwrap();
    assert_eq!(calls(), ["after own", "after 6", "after 0", "copy", "wait for stream"]);
    drop(stream);
    buffer.to_vec().unwrap();
    assert_eq!(calls(), ["after 6", "after own", "after 0", "copy", "wait for stream"]);
}

#[test]
#[ignore = "needs cuda.h"]
fn buffers_and_kernels_leave_another_threads_capture_alone() {
    let device = open("cuda");
    // The first and third block, and only the first two are known to the device.
    for captured in [7, 6, 9, 8] {
        let _streams = [6, 7].map(|stream| adopt(&device, stream));
        tell("mock_capture", captured);
        let buffer = device.upload(&[1, 2]).unwrap();
        buffer.copy_from(1, buffer.view().slice(0, 1).unwrap()).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [1, 1]);
        let kernel = Kernel::unloaded(&device, kernel(vec![hopper("8.0")])).unwrap();
        kernel.load_variant(0).unwrap();
        drop((buffer, kernel));
        device.stream().synchronize().unwrap();
        tell("mock_capture", 0);
        let calls = calls();
        assert!(
            calls.contains(&"free".into()) && !calls.contains(&"capture ruined".into()),
            "{calls:?}"
        );
    }
}

#[test]
#[ignore = "needs cuda.h"]
fn repacking_waits_for_the_default_stream() {
    let device = open("cuda");
    let mut source = repacking();
    source.builds[0].layouts[0].pack[0].program.code = b".version 8.0\n u--".into();
    let (kernel, declared) = (Kernel::load(&device, source).unwrap(), device.alloc(24).unwrap());
    calls();
    kernel.repack("w", &[3, 8], &[declared.view()]).unwrap();
    let calls = calls().join("; ");
    assert!(calls.contains("after 0; wait for stream; launch 3x64"), "{calls}");
}

#[test]
#[ignore = "needs cuda.h"]
fn an_old_driver_loses_only_what_it_cannot_compile_or_capture() {
    mock();
    let newer = Variant {
        name: "newer".into(),
        cost: 0.into(),
        features: vec![Feature::Ptx(84)],
        ..hopper("8.4")
    };
    for (version, chosen, overlaps) in
        [(12020, 0, false), (12030, 0, true), (12040, 1, true), (13000, 1, true)]
    {
        tell("mock_set_version", version);
        let device = open("cuda");
        let kernel = Kernel::load(&device, kernel(vec![hopper("8.0"), newer.clone()])).unwrap();
        assert_eq!(kernel.chooser().choose(&[2, 3, 8][..]).unwrap(), chosen);
        if chosen == 0 {
            refused(kernel.load_variant(1), "needs PTX 8.4, and so a driver for CUDA 12.4");
        }
        let buffers = Buffers::new(&device);
        let launch = |stream: &Stream| buffers.call().with_args(|args| kernel.launch(stream, args));
        calls();
        launch(&device.stream()).unwrap();
        let _recording = device.record(launch).unwrap();
        let launches = calls().into_iter().filter(|call| call.starts_with("launch"));
        assert_eq!(Vec::from_iter(launches.map(|call| call.contains("overlap"))), [true, overlaps]);
    }
}
