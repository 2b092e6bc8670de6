//! The HIP runtime, against a mock that is compiled with AMD's header.

use crate::support::*;
use gemmc_codegen::arch::{GFX942, GFX1100};
use gemmc_host::CodeObject;
use gemmc_ir::Special;
use gemmc_runtime::{Device, Kernel, Operand, hip};
use std::ffi::CStr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

/// A copy of the mock, with state of its own.
struct Mock(tempfile::TempPath);

impl Mock {
    fn compile() -> Mock {
        let tools = std::env::var_os("GEMMC_TOOLS").map(|tools| Path::new(&tools).join("hip/usr"));
        let prefixes = tools.into_iter().chain(["/usr".into(), "/opt/rocm".into()]);
        let mut includes = prefixes.map(|prefix| prefix.join("include"));
        let include = includes.find(|include| include.join("hip/hip_runtime_api.h").exists());
        let include = include.expect("HIP's header is installed");
        let library = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", "-Wall", "-Werror", "-D__HIP_PLATFORM_AMD__", "-isystem"]);
        cc.arg(include).args(["tests/host/hip_mock.c", "-o"]).arg(&library);
        assert!(cc.status().unwrap().success());
        Mock(library)
    }

    fn open(&self, ordinal: u16) -> gemmc_runtime::Result<Device> {
        hip::open_card(Some(self.0.as_os_str()), ordinal, &mut Vec::new())
    }

    /// The calls since the last time, and the number of live handles.
    fn take_log(&self) -> (Vec<String>, i32) {
        let mut text = vec![0u8; 1 << 16];
        // SAFETY: this is the function's signature, and the buffer is as long as the mock's.
        let live = unsafe {
            let library = libloading::Library::new(self.0.as_os_str()).unwrap();
            library.get::<unsafe extern "C" fn(*mut u8) -> i32>("mock_take_log").unwrap()(
                text.as_mut_ptr(),
            )
        };
        let text = CStr::from_bytes_until_nul(&text).unwrap().to_string_lossy();
        (text.lines().map(str::to_owned).collect(), live)
    }

    fn take_names(&self) -> Vec<String> {
        self.take_log().0.iter().map(|call| call.split(' ').next().unwrap().to_owned()).collect()
    }
}

fn kernel(arch: &gemmc_codegen::Arch, blocks: u32) -> gemmc_bundle::Kernel {
    let b = builder(arch, 256);
    let thread = b.special(Special::ThreadIndex);
    package(&finish(b, &[thread]).0, arch, blocks)
}

#[test]
fn a_library_that_does_not_load_is_named() {
    let missing = hip::open_card(Some("libabsent.so".as_ref()), 0, &mut Vec::new()).unwrap_err();
    assert!(
        missing.to_string().contains("could not be loaded (")
            && missing.to_string().contains("libabsent.so")
    );
}

#[test]
#[ignore = "needs HIP's header"]
fn cards_are_described_or_refused_with_the_reason() {
    let mock = Mock::compile();
    assert!(mock.open(0).unwrap_err().to_string().contains("Mock Radeon is a gfx906"));
    assert!(mock.open(2).unwrap_err().to_string().contains("no card 2: the driver sees 2"));
    let mut passed_over = Vec::new();
    let device = hip::open_card(Some(mock.0.as_os_str()), None, &mut passed_over).unwrap();
    assert!(matches!(&passed_over[..], [only] if only.starts_with("Mock Radeon is a gfx906")));
    let info = device.info();
    assert_eq!((&*info.name, device.arch(), &*info.driver), ("Mock Instinct", "gfx942", "HIP 6.2"));
    assert_eq!((info.limits.threads, info.limits.shared_bytes, info.processors), (512, 65536, 304));
    assert!(device.alloc(1 << 30).unwrap_err().to_string().contains("hipMalloc: out of memory"));
    let mut mislabelled = kernel(&GFX1100, 1);
    mislabelled.builds[0].arch = "gfx942".into();
    let refused = Kernel::load(&device, mislabelled).err().unwrap().to_string();
    assert!(refused.contains("no kernel image") && refused.contains("ROCm 6.3"), "{refused}");
    // SAFETY: the mock defines it so, and no other thread has this copy.
    unsafe {
        let library = libloading::Library::new(mock.0.as_os_str()).unwrap();
        **library.get::<*mut i32>("mock_version").unwrap() = 50_221_153;
    }
    assert!(mock.open(1).unwrap_err().to_string().contains("HIP 5.2 cannot read code objects"));
}

#[test]
#[ignore = "needs HIP's header"]
fn a_chip_loads_its_familys_code_as_its_own() {
    let mock = Mock::compile();
    // SAFETY: the mock defines them so, and no other thread has this copy.
    unsafe {
        let library = libloading::Library::new(mock.0.as_os_str()).unwrap();
        **library.get::<*mut *const std::ffi::c_char>("mock_chip").unwrap() = c"gfx1103".as_ptr();
        **library.get::<*mut u32>("mock_flags").unwrap() = 0x44;
        let device = mock.open(1).unwrap();
        assert_eq!((device.arch(), device.info().bandwidth), ("gfx1150", Some(115)));
        Kernel::load(&device, kernel(&GFX1100, 1)).unwrap();
        let mut mislabelled = kernel(&gemmc_codegen::arch::GFX1201, 1);
        mislabelled.builds[0].arch = "gfx1100".into();
        assert!(Kernel::load(&device, mislabelled).is_err());
    }
}

#[test]
#[ignore = "needs HIP's header"]
fn memory_starts_zeroed_and_is_copied_each_way() {
    let mock = Mock::compile();
    let device = mock.open(1).unwrap();
    let (source, target) = (device.upload(&[1, 2, 3]).unwrap(), device.alloc(6).unwrap());
    target.copy_from(2, source.view()).unwrap();
    assert_eq!(target.to_vec().unwrap(), [0, 0, 1, 2, 3, 0]);
    let copies: Vec<_> =
        mock.take_log().0.into_iter().filter(|call| call.contains("Memcpy")).collect();
    assert_eq!(copies, ["up", "across", "down"].map(|way| format!("hipMemcpyAsync {way}")));
}

#[test]
#[ignore = "needs HIP's header"]
fn a_transfer_comes_after_the_callers_streams_and_leaves_a_capture_alone() {
    let mock = Mock::compile();
    let device = mock.open(1).unwrap();
    // SAFETY: the mock only logs such a stream.
    let _stream = unsafe { hip::adopt_stream(&device, std::ptr::without_provenance_mut(0xabc0)) };
    let buffer = device.upload(&[7]).unwrap();
    mock.take_log();
    // The mock aborts at a call that would end the capture.
    device.record(|_| buffer.to_vec().and(device.alloc(1)).map(drop)).unwrap();
    let calls = mock.take_log().0.join("; ");
    assert!(calls.contains("of 0xabc0; hipStreamWaitEvent of 0; hipMemcpyAsync down"), "{calls}");
}

#[test]
#[ignore = "needs HIP's header"]
fn a_launch_is_one_call_on_the_callers_stream_with_arguments_where_the_metadata_says() {
    const BLOCKS: u32 = i32::MAX as u32;
    let mock = Mock::compile();
    let (device, source) = (mock.open(1).unwrap(), kernel(&GFX942, BLOCKS));
    let loaded = Kernel::load(&device, source.clone()).unwrap();
    // SAFETY: the mock only logs a launch's stream.
    let stream =
        unsafe { hip::adopt_stream(&device, std::ptr::without_provenance_mut(0xabc0)) }.unwrap();
    let launch = |args: &gemmc_runtime::Args| {
        mock.take_log();
        loaded.launch(&stream, args)?;
        let (Operand::Dense(input), [call]) = (args.params[0], &mock.take_log().0[..]) else {
            panic!("a launch made more than one call");
        };
        let hex = call
            .strip_prefix("hipModuleLaunchKernel 1048576x2048x1 256x1x1 +0 on 0xabc0 ")
            .unwrap();
        let object =
            CodeObject::parse(&source.builds[0].variants[0].steps[0].program.code).unwrap();
        let byte = |at: usize| u64::from_str_radix(&hex[2 * at..2 * at + 2], 16).unwrap();
        let found = object
            .arguments
            .iter()
            .map(|arg| arg.bytes.clone().rfold(0, |bits, at| bits << 8 | byte(at)));
        let [input, result] = [input, args.result].map(|view| view.region().offset);
        assert_eq!(
            found.collect::<Vec<u64>>(),
            [BLOCKS.into(), input, SCALAR.to_bits().into(), result, WIDE]
        );
        Ok(())
    };
    with_args(&device, &[0], 1, launch).unwrap();
}

#[test]
#[ignore = "needs HIP's header"]
fn a_recording_is_a_graph_timed_by_events_and_nothing_leaks() {
    let mock = Mock::compile();
    let device = mock.open(1).unwrap();
    let loaded = Kernel::load(&device, kernel(&GFX942, 1)).unwrap();
    let record = |args: &gemmc_runtime::Args| {
        mock.take_log();
        let mut recording = device.record(|stream| loaded.launch(stream, args))?;
        let captured = ["hipStreamBeginCapture", "hipModuleLaunchKernel", "hipStreamEndCapture"];
        assert_eq!(mock.take_names()[1..], captured);
        assert_eq!(recording.replay()?, Duration::from_millis(250));
        let replayed =
            ["hipEventRecord", "hipGraphLaunch", "hipEventRecord", "hipEventSynchronize"];
        assert_eq!(mock.take_names(), replayed);
        assert!(device.record(|stream| loaded.launch_variant(9, stream, args)).is_err());
        device.stream().synchronize()
    };
    with_args(&device, &[0], 1, record).unwrap();
    drop((loaded, device));
    assert_eq!(mock.take_log().1, 0);
}
