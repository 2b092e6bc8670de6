//! Faults that show only across launches, or in memory that the caller lays out.

use crate::rig::{self, Case, PROGRAM, compile, devices, floats};
use gemmc_build::Compiler;
use gemmc_element::Elem;
use gemmc_harness::data::Bytes;
use gemmc_harness::{NamedDevice, Subject, run};
use gemmc_runtime::{Args, Buffer, Device, Error, Kernel, Operand, Stream, cuda};

const SPLIT: &str = "product<f16, f16, split_k = 4>";

fn repeated(elem: Elem, value: f64, count: u64) -> Vec<u8> {
    Bytes::encode(elem, (0..count).map(|_| value)).pattern().into()
}

/// The buffers of a product of `f16` ones by 16 rows of 512.
struct Ones {
    dims: Vec<u64>,
    buffers: [Buffer; 4],
}

impl Ones {
    fn new(kernel: &Kernel, rows: u64) -> Ones {
        let device = kernel.device();
        let dims = kernel.dims(&[("M", rows), ("N", 16), ("K", 512)]).unwrap();
        let workspace = device.alloc(kernel.workspace_bytes(&dims[..]).unwrap());
        let [x, w] = [rows, 16].map(|rows| device.upload(&repeated(Elem::F16, 1.0, rows * 512)));
        let out = device.upload(&repeated(Elem::F32, f64::NAN, rows * 16));
        Ones { dims, buffers: [x, w, out, workspace].map(Result::unwrap) }
    }

    fn launch(&self, kernel: &Kernel, stream: &Stream) -> Result<(), Error> {
        let [x, w, result, workspace] = self.buffers.each_ref().map(Buffer::view);
        let (params, workspace) = (&[x, w].map(Operand::Dense), Some(workspace));
        kernel.launch(stream, &Args { dims: &self.dims, params, result, workspace })
    }
}

#[track_caller]
fn require_all(buffer: &Buffer, expected: f64) {
    let found = floats(Elem::F32, &buffer.to_vec().unwrap());
    assert!(found.iter().all(|&found| rig::same(found, expected)), "{found:?} is not {expected}");
}

#[test]
fn a_recording_runs_only_when_replayed_and_then_on_new_inputs() {
    for Subject { kernel, .. } in compile(SPLIT, &devices(SPLIT)) {
        let ones = Ones::new(&kernel, 1);
        let mut recording = kernel.device().record(|stream| ones.launch(&kernel, stream)).unwrap();
        require_all(&ones.buffers[2], f64::NAN);
        for value in [1.0, 2.0, 3.0] {
            ones.buffers[0].write(0, &repeated(Elem::F16, value, 512)).unwrap();
            recording.replay().unwrap();
            require_all(&ones.buffers[2], 512.0 * value);
        }
    }
}

#[test]
fn a_recording_is_untouched_by_larger_launches_and_touches_nothing_else() {
    for Subject { kernel, .. } in compile(SPLIT, &devices(SPLIT)) {
        let (device, small, large) =
            (kernel.device(), Ones::new(&kernel, 1), Ones::new(&kernel, 64));
        let mut recording = device.record(|stream| small.launch(&kernel, stream)).unwrap();
        large.launch(&kernel, &device.stream()).unwrap();
        require_all(&large.buffers[2], 512.0);
        let (result, bytes) = (small.buffers[2].clone(), small.buffers[3].bytes().max(4));
        drop((small, large));
        let canaries =
            [(); 4].map(|()| device.upload(&repeated(Elem::F32, 7.0, bytes / 4)).unwrap());
        recording.replay().unwrap();
        require_all(&result, 512.0);
        canaries.iter().for_each(|canary| require_all(canary, 7.0));
    }
}

#[test]
fn one_workspace_serves_launches_of_any_size_in_turn() {
    for Subject { kernel, .. } in compile(SPLIT, &devices(SPLIT)) {
        let workspace = Ones::new(&kernel, 40).buffers[3].clone();
        for rows in [40, 1, 17, 3] {
            let mut ones = Ones::new(&kernel, rows);
            ones.buffers[3] = workspace.clone();
            ones.launch(&kernel, &kernel.device().stream()).unwrap();
            require_all(&ones.buffers[2], 512.0);
        }
    }
}

#[test]
fn callers_with_separate_workspaces_do_not_interfere() {
    for Subject { kernel, .. } in &compile(SPLIT, &devices(SPLIT)) {
        let call = |value: f64| {
            let ones = Ones::new(kernel, 1);
            ones.buffers[0].write(0, &repeated(Elem::F16, value, 512)).unwrap();
            for _ in 0..20 {
                ones.launch(kernel, &kernel.device().stream()).unwrap();
                require_all(&ones.buffers[2], 512.0 * value);
            }
        };
        std::thread::scope(|scope| _ = [1.0, 2.0].map(|value| scope.spawn(move || call(value))));
    }
}

#[test]
fn callers_may_share_a_stream_and_a_workspace() {
    // On Vulkan a split is two launches, with the partial sums in the workspace between them.
    let all = [devices(SPLIT), vec![NamedDevice::open("sim:vulkan1_2").unwrap()]].concat();
    for Subject { kernel, .. } in &compile(SPLIT, &all) {
        let workspace = Ones::new(kernel, 1).buffers[3].clone();
        let call = |value: f64| {
            let mut ones = Ones::new(kernel, 1);
            ones.buffers[3] = workspace.clone();
            ones.buffers[0].write(0, &repeated(Elem::F16, value, 512)).unwrap();
            for _ in 0..20 {
                ones.launch(kernel, &kernel.device().stream()).unwrap();
                require_all(&ones.buffers[2], 512.0 * value);
            }
        };
        std::thread::scope(|scope| _ = [1.0, 2.0].map(|value| scope.spawn(move || call(value))));
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn buffers_leave_another_threads_capture_alone_on_a_gpu() {
    let Subject { kernel, .. } = compile(SPLIT, &[NamedDevice::open("cuda").unwrap()]).remove(0);
    let (device, ones) = (kernel.device(), Ones::new(&kernel, 1));
    let meddle = || {
        let other = Ones::new(&kernel, 1);
        other.launch(&kernel, &device.stream()).unwrap();
        require_all(&other.buffers[2], 512.0);
    };
    let record = |stream: &Stream| {
        ones.launch(&kernel, stream)?;
        std::thread::scope(|scope| _ = scope.spawn(meddle));
        ones.launch(&kernel, stream)
    };
    device.record(record).unwrap().replay().unwrap();
    require_all(&ones.buffers[2], 512.0);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn two_cuda_streams_with_separate_workspaces_do_not_interfere_on_a_gpu() {
    // Each device has a stream of its own, in the card's one primary context.
    let others = [(); 2].map(|()| Device::open("cuda").unwrap().stream());
    let card = NamedDevice { name: "adopting".into(), device: Device::open("cuda").unwrap() };
    let Subject { kernel, .. } = compile(SPLIT, &[card]).remove(0);
    let stream = |sign: f64| {
        let raw = cuda::raw_stream(&others[usize::from(sign > 0.0)]).unwrap();
        // SAFETY: it is of the same context, and `others` is dropped last.
        unsafe { cuda::adopt_raw_stream(kernel.device(), raw) }.unwrap()
    };
    let callers = [1.0, -1.0].map(|sign| (sign, Ones::new(&kernel, 1), stream(sign)));
    for round in (1..=20).map(f64::from) {
        for (sign, ones, _) in &callers {
            ones.buffers[0].write(0, &repeated(Elem::F16, sign * round, 512)).unwrap();
        }
        for (_, ones, stream) in callers.iter().cycle().take(100) {
            ones.launch(&kernel, stream).unwrap();
        }
        // A read waits for adopted streams by itself.
        for (sign, ones, _) in &callers {
            require_all(&ones.buffers[2], 512.0 * sign * round);
        }
    }
}

#[test]
fn a_wrong_shape_is_a_typed_error_that_leaves_the_result_alone() {
    for Subject { kernel, .. } in compile(SPLIT, &devices(SPLIT)) {
        let dims = kernel.dims(&[("M", 1), ("N", 16), ("K", 1024)]).unwrap();
        let ones = Ones { dims, ..Ones::new(&kernel, 2) };
        let refused = ones.launch(&kernel, &kernel.device().stream());
        assert!(matches!(&refused, Err(Error::Length { name, .. }) if name == "w"), "{refused:?}");
        require_all(&ones.buffers[2], f64::NAN);
    }
}

/// Launches a variant with a workspace of its own.
fn launch(subject: &Subject, variant: usize, args: Args) -> Result<(), Error> {
    let (kernel, stream) = (&subject.kernel, subject.kernel.device().stream());
    let bytes = kernel.chooser().workspace_bytes(subject.variant(variant), &args)?;
    let workspace = kernel.device().alloc(bytes)?;
    kernel.launch_variant(variant, &stream, &Args { workspace: Some(workspace.view()), ..args })?;
    stream.synchronize()
}

/// Only a device with narrow addresses may refuse every variant.
#[track_caller]
fn require_right_or_refused(
    subject: &Subject,
    expected: &[f64],
    result_of: impl Fn(usize) -> Result<Vec<f64>, Error>,
) {
    let is_narrow = subject.kernel.device().info().limits.narrow_addresses;
    let ran = subject.variants.iter().filter_map(|&variant| match result_of(variant) {
        Ok(found) => Some(found),
        Err(Error::Unsuitable { .. }) => None,
        Err(Error::Limit { .. }) if is_narrow => None,
        Err(error) => panic!("{}: {error}", subject.device_name),
    });
    let ran = Vec::from_iter(ran);
    assert!(ran.iter().all(|found| found == expected), "{ran:?}");
    assert!(is_narrow || !ran.is_empty());
}

/// Three batches whose rows of `x`, `w` or the result lie 2^30 elements apart.
struct FarApart {
    strides: [[u64; 2]; 3],
    buffers: [Buffer; 3],
}

impl FarApart {
    fn new(device: &Device, far: usize) -> Result<FarApart, Error> {
        let strides = [0, 1, 2].map(|tensor| [if tensor == far { 1 << 30 } else { 32 }, 32]);
        let [x, w, out] = strides.map(|[stride, _]| device.alloc(2 * (2 * stride + 32)));
        Ok(FarApart { strides, buffers: [x?, w?, out?] })
    }

    fn launch(&self, subject: &Subject, variant: usize) -> Result<Vec<f64>, Error> {
        let (FarApart { strides, buffers }, kernel) = (self, &subject.kernel);
        let place = |tensor: usize, batch: u64| 2 * batch * strides[tensor][0];
        for batch in 0..3 {
            for (tensor, value) in [1.0, 2.0, f64::NAN].into_iter().enumerate() {
                let row = repeated(Elem::F16, batch as f64 + value, 32);
                buffers[tensor].write(place(tensor, batch), &row)?;
            }
        }
        let dims = &kernel.dims(&[("B", 3), ("M", 1), ("N", 1), ("K", 32)])?;
        let [x, w, result] = [0, 1, 2].map(|at| buffers[at].view().with_strides(&strides[at]));
        let params = &[x, w].map(Operand::Dense);
        launch(subject, variant, Args { dims, params, result, workspace: None })?;
        let mut found = [[0; 2]; 3];
        (0..).zip(&mut found).try_for_each(|(batch, to)| buffers[2].read(place(2, batch), to))?;
        Ok(floats(Elem::F16, found.as_flattened()))
    }
}

#[test]
fn offsets_past_32_bits_are_right_or_refused() {
    for subject in compile("batched<f16>", &devices("batched<f16>")) {
        let device = subject.kernel.device();
        let is_narrow = device.info().limits.narrow_addresses;
        for far in 0..3 {
            let tensors = match FarApart::new(device, far) {
                Err(Error::Limit { .. }) if is_narrow => continue,
                tensors => tensors.unwrap(),
            };
            require_right_or_refused(&subject, &[64.0, 192.0, 384.0], |at| {
                tensors.launch(&subject, at)
            });
        }
    }
}

#[test]
fn experts_past_32_bits_are_right_or_refused() {
    for subject in compile("routed<f16>", &devices("routed<f16>")) {
        let (kernel, strides) = (&subject.kernel, [1 << 30, 32]);
        let (device, is_narrow) = (kernel.device(), kernel.device().info().limits.narrow_addresses);
        let w = match device.alloc(2 * (2 * strides[0] + 32)) {
            Err(Error::Limit { .. }) if is_narrow => continue,
            w => w.unwrap(),
        };
        for expert in 0..3 {
            let row = repeated(Elem::F16, expert as f64 + 1.0, 32);
            w.write(2 * expert * strides[0], &row).unwrap();
        }
        let x = device.upload(&repeated(Elem::F16, 1.0, 3 * 32)).unwrap();
        let ids = device.upload(&[2, 0, 1].map(i32::to_le_bytes).concat()).unwrap();
        let dims = &kernel.dims(&[("T", 3), ("S", 1), ("E", 3), ("N", 1), ("K", 32)]).unwrap();
        let params = &[x.view(), w.view().with_strides(&strides), ids.view()].map(Operand::Dense);
        require_right_or_refused(&subject, &[96.0, 32.0, 64.0], |variant| {
            let out = device.upload(&repeated(Elem::F32, f64::NAN, 3))?;
            launch(&subject, variant, Args { dims, params, result: out.view(), workspace: None })?;
            Ok(floats(Elem::F32, &out.to_vec()?))
        });
    }
}

#[test]
fn an_older_architectures_build_brings_its_own_geometry() {
    let spec = "product<f16, q4_0>";
    let case = Case::with(spec, Vec::new()).set("w.q", 9.0);
    let inputs = case.inputs(&case.sizes("M=1,N=16,K=256")[0]);
    let (model, archs) = (PROGRAM.instance(spec).unwrap(), [&gemmc_codegen::arch::SM_75]);
    let old = Compiler::default().bundle(&PROGRAM, &[model], &archs).unwrap().kernels.remove(0);
    let all = devices(spec).into_iter().map(|named| named.device);
    for device in all.chain(Device::open("sim")) {
        match Kernel::load(&device, old.clone()) {
            Ok(kernel) => {
                let variant = kernel.chooser().choose(&inputs.dims[..]).unwrap();
                let found = run::launch(&kernel, variant, &inputs).unwrap();
                assert_eq!(floats(Elem::F32, &found[0].bytes), [256.0; 16]);
            }
            Err(error) => {
                assert!(!device.info().archs.contains(&"sm_75".into()), "{error}");
                let error = error.to_string();
                assert!(error.contains("sm_75") && error.contains(device.arch()), "{error}");
            }
        }
    }
}
