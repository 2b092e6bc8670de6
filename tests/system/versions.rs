//! Each folder of `tests/versions` holds files as one release wrote them. They are never changed,
//! and every later release must open them.

use crate::program::{Folder, root};
use crate::rig::floats;
use gemmc_build::Compiler;
use gemmc_build::tuning::Tuning;
use gemmc_bundle::{Archive, Bundle, RepackedBytes};
use gemmc_dsl::Program;
use gemmc_element::Elem;
use gemmc_harness::data::{Data, Generator, Inputs};
use gemmc_harness::tester::{Placement, Trial};
use gemmc_ir::Function;
use gemmc_runtime::{Args, Device, Kernel, Operand, Repacked, Verdict};
use std::fs;
use std::path::PathBuf;

const SOURCE: &str = "
kernel linear(x: f16[M, K], const w: repacked q4_0[N, K]) -> f32[M, N] { dot(x, w) }
schedule linear { only { tile = [16, 16, 32]; unit = fma; } }
";
const SIZES: [(&str, u64); 3] = [("M", 1), ("N", 3), ("K", 32)];
const DEVICE: &str = "sim:sm_80";

fn releases() -> Vec<PathBuf> {
    let entries = root().join("tests/versions").read_dir().unwrap();
    let folders =
        Vec::from_iter(entries.map(|entry| entry.unwrap().path()).filter(|it| it.is_dir()));
    assert!(!folders.is_empty());
    folders
}

/// Row n holds (n + 1) * (k % 16 - 8), and the activations count up from 0.
fn inputs(dims: &[u64]) -> Inputs {
    let model = Program::from_text(SOURCE).unwrap().instance("linear").unwrap();
    Inputs::from_fn(&model, dims, |name, at| match name {
        "w.d" => at[0] as f64 + 1.0,
        "w.q" => at[2] as f64,
        _ => at[1] as f64,
    })
}

#[track_caller]
fn require_product(kernel: &Kernel, weights: &RepackedBytes) {
    let (device, dims) = (kernel.device(), &kernel.dims(&SIZES).unwrap());
    let x = device.upload(inputs(dims).params[0][0].pattern()).unwrap();
    let (w, out) = (Repacked::upload(device, weights).unwrap(), device.alloc(3 * 4).unwrap());
    let workspace = device.alloc(kernel.workspace_bytes(&dims[..]).unwrap()).unwrap();
    let params = &[Operand::Dense(x.view()), Operand::Repacked(&w)];
    let args = Args { dims, params, result: out.view(), workspace: Some(workspace.view()) };
    kernel.launch(&device.stream(), &args).unwrap();
    assert_eq!(floats(Elem::F32, &out.to_vec().unwrap()), [432.0, 864.0, 1296.0]);
}

fn compiled_now(device: &Device) -> Kernel {
    let (program, archs) = (Program::from_text(SOURCE).unwrap(), [&gemmc_codegen::arch::SM_80]);
    let compiler = Compiler {
        variants: gemmc_build::VariantFilter(vec!["only".into()]),
        ..Compiler::default()
    };
    let mut bundle = compiler.bundle(&program, program.default_instances(), &archs).unwrap();
    Kernel::load(device, bundle.kernels.remove(0)).unwrap()
}

#[test]
fn old_bundles_run_and_old_repacked_tensors_serve_old_and_new_kernels() {
    let device = Device::open(DEVICE).unwrap();
    for folder in releases() {
        let read = |name: &str| fs::read(folder.join(name)).unwrap();
        let bundle = read("k.bundle");
        assert_eq!(Bundle::from_bytes(&bundle).unwrap().kernels[0].builds.len(), 5);
        let old = Kernel::from_archive(&device, &Archive::from_bytes(&bundle).unwrap(), "linear")
            .unwrap();
        let verdicts = old.chooser().explain(&old.dims(&SIZES).unwrap()[..]).unwrap();
        assert!(matches!(verdicts[0].0, Verdict::Tuned(_)));
        let weights = RepackedBytes::from_bytes(&read("w.repacked")).unwrap();
        require_product(&old, &weights);
        require_product(&compiled_now(&device), &weights);
    }
}

/// The file holds a variant of each family that uses tensor cores, copies or fragments.
#[test]
fn every_old_program_runs_in_the_simulator_and_is_written_again_whole() {
    let source = "kernel linear(x: f16[M, K], const w: q4_0[N, K], bias: f32[N]) -> f32[M, N] {
        dot(x, w) + bias
    }";
    let bundle = fs::read(root().join("tests/versions/families-0.1.0.bundle")).unwrap();
    let mut bundle = Bundle::from_bytes(&bundle).unwrap();
    for program in bundle.kernels[0].builds.iter_mut().flat_map(|it| it.programs_mut(|_| true)) {
        let function = Function::from_bytes(&program.ir).unwrap();
        assert_eq!(Function::from_bytes(&function.to_bytes()).unwrap(), function);
    }
    assert_eq!(Bundle::from_bytes(&bundle.to_bytes().unwrap()).unwrap(), bundle);

    let model = Program::from_text(source).unwrap().instance("linear").unwrap();
    let (row, tile) = ([1, 512, 256], [256, 256, 256]);
    for (arch, sizes) in [("sm_90a", [row, row]), ("vulkan1_2", [row, tile])] {
        let device = Device::open(&format!("sim:{arch}")).unwrap();
        let kernel = Kernel::load(&device, bundle.kernels[0].clone()).unwrap();
        assert_eq!(kernel.build().variants.len(), sizes.len());
        for (variant, dims) in sizes.iter().enumerate() {
            let trial = Trial::new(&model, Generator::new(&model).inputs(dims, Data::Exact, 0));
            let outcome = trial.result(&kernel, variant, &Placement::contiguous(&model, dims), 1);
            outcome.unwrap_or_else(|fault| panic!("variant {variant} for {arch}: {fault}"));
        }
    }
}

#[test]
fn old_tuning_files_are_read_whole_and_serve() {
    for folder in releases() {
        let (tuning, damaged) = Tuning::parse(&fs::read(folder.join("k.tuning")).unwrap()).unwrap();
        let [entry] = tuning.entries() else { panic!("{tuning:?}") };
        assert_eq!((&*entry.variant, entry.dims["N"], damaged), ("only", 3, Vec::new()));

        let work = Folder::with(SOURCE);
        fs::copy(folder.join("k.tuning"), work.path("k.tuning")).unwrap();
        let built = work.gemmc("build k.gemm --target sm_80").succeeds();
        let build =
            Bundle::from_bytes(&work.read("k.bundle")).unwrap().kernels.remove(0).builds.remove(0);
        let winners = build.tuned.iter().map(|it| &build.variants[it.variant as usize].name);
        assert_eq!(Vec::from_iter(winners), ["only"], "{}", built.stderr);
    }
}

/// With `GEMMC_RECORD_RELEASE=1` it writes this release's folder, which is done once.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs LLVM, which Rust ships for Linux")]
fn this_releases_files_can_be_recorded() {
    let work = Folder::with(SOURCE);
    let is_kept = std::env::var_os("GEMMC_RECORD_RELEASE").is_some();
    let folder = if is_kept { root().join("tests/versions") } else { work.path("") };
    let folder = folder.join(env!("CARGO_PKG_VERSION"));
    fs::create_dir(&folder).unwrap();
    work.gemmc(&format!("tune k.gemm --device {DEVICE} --dims M=1,N=3,K=32")).succeeds();
    work.gemmc("build k.gemm --target sm_80,sm_90a,gfx942,spirv,msl").succeeds();
    let mut bundle = Bundle::from_bytes(&work.read("k.bundle")).unwrap();
    bundle.kernels[0].builds.iter_mut().for_each(|build| build.variants.truncate(1));

    let kernel = compiled_now(&Device::open(DEVICE).unwrap());
    let declared = inputs(&kernel.dims(&SIZES).unwrap()).params.remove(1);
    let weights = kernel.repack_on_host("w", &[3, 32], &[declared[0].pattern()]).unwrap();
    require_product(&kernel, &weights);
    fs::write(folder.join("k.bundle"), bundle.to_bytes().unwrap()).unwrap();
    fs::write(folder.join("k.tuning"), work.read("k.tuning")).unwrap();
    fs::write(folder.join("w.repacked"), weights.to_bytes()).unwrap();
}
