//! GPTQ v1 as GPTQModel writes it: 0x11111111 is taken from each word of eight zero points, so a
//! zero point of 0 borrows from the next.

use crate::program::{Folder, root};
use crate::rig::floats;
use crate::run::output;
use gemmc_build::{Compiler, VariantFilter};
use gemmc_bundle::RepackedBytes;
use gemmc_dsl::Program;
use gemmc_element::Elem;
use gemmc_harness::data::Bytes;
use gemmc_harness::files::write_safetensors;
use gemmc_runtime::{Args, Device, Kernel, Operand, Repacked};

const SOURCE: &str = "
kernel plain<W>(x: f16[M, K], const w: W[N, K]) -> f32[M, N] { dot(x, w) }
kernel halves<W>(x: f16[M, K], const w: repacked W[N, K]) -> f32[M, N] { dot(x, w) }
kernel unsorted<W>(x: f16[M, K], w: repacked W[N, K]) -> f32[M, N] { dot(x, w) }
";
const N: u64 = 24;
const K: u64 = 256;
/// Borrows that stop at once, that run on through 0 and 1, and that leave the word.
const ZEROS: [u32; N as usize] =
    [8, 8, 0, 8, 8, 8, 8, 0, 0, 1, 1, 0, 15, 15, 0, 0, 15, 0, 0, 1, 14, 1, 0, 15];

struct Matrix {
    group: u64,
    act_order: bool,
}

fn activation(k: u64) -> f64 {
    (k % 3) as f64
}

fn code(n: u64, k: u64) -> u32 {
    ((n * 5 + k * 3 + k / 16) % 16) as u32
}

fn zero(n: u64, group: u64) -> u32 {
    ZEROS[((n + 3 * group) % N) as usize]
}

fn scale(n: u64, group: u64) -> f64 {
    [1.0, 0.5, 2.0][((n + group) % 3) as usize]
}

fn word(nibble: impl Fn(u64) -> u32) -> u32 {
    (0..8).map(|at| nibble(at) << (4 * at)).sum()
}

impl Matrix {
    fn group_of(&self, k: u64) -> u64 {
        (if self.act_order { k * 7 % K } else { k }) / self.group
    }

    /// `qweight`, `qzeros`, `scales`, and `g_idx` if it has act-order.
    fn buffers(&self) -> Vec<Vec<u8>> {
        let groups = K / self.group;
        let codes = (0..K / 8 * N).map(|at| word(|i| code(at % N, at / N * 8 + i)));
        let zeros = (0..groups * N).step_by(8).map(|at| word(|i| zero(at % N + i, at / N)));
        let scales = Bytes::encode(Elem::F16, (0..groups * N).map(|at| scale(at % N, at / N)));
        let mut buffers = vec![
            codes.flat_map(u32::to_le_bytes).collect(),
            zeros.flat_map(|word| word.wrapping_sub(0x1111_1111).to_le_bytes()).collect(),
            scales.pattern().into(),
            (0..K).flat_map(|k| (self.group_of(k) as u32).to_le_bytes()).collect(),
        ];
        buffers.truncate(3 + usize::from(self.act_order));
        buffers
    }

    fn product(&self) -> Vec<f64> {
        let term = |n, k| {
            let group = self.group_of(k);
            activation(k) * (f64::from(code(n, k)) - f64::from(zero(n, group))) * scale(n, group)
        };
        (0..N).map(|n| (0..K).map(|k| term(n, k)).sum()).collect()
    }
}

fn activations() -> Bytes {
    Bytes::encode(Elem::F16, (0..K).map(activation))
}

#[test]
fn a_zero_point_of_0_gives_back_what_it_borrowed() {
    let (folder, matrix) = (Folder::with(SOURCE), Matrix { group: 128, act_order: false });
    let (x, buffers) = (activations(), matrix.buffers());
    let tensors: [(_, _, &[u64], &[u8]); 4] = [
        ("x", Elem::F16, &[1, K], x.pattern()),
        ("w.qweight", Elem::Int(32), &[K / 8, N], &buffers[0]),
        ("w.qzeros", Elem::Int(32), &[K / 128, N / 8], &buffers[1]),
        ("w.scales", Elem::F16, &[K / 128, N], &buffers[2]),
    ];
    write_safetensors(&folder.path("in.safetensors"), &tensors).unwrap();
    let files = "--input in.safetensors --output out.safetensors";
    folder
        .gemmc(&format!("run k.gemm -k plain<gptq_ordered> {files} --device sim:sm_80"))
        .succeeds();
    assert_eq!(output(&folder), matrix.product());
}

/// The files of `tests/repacked` hold [`Matrix::buffers`] as release 0.1.0 repacked them.
#[test]
fn tensors_that_the_first_release_repacked_give_the_right_values() {
    let (program, device) =
        (Program::from_text(SOURCE).unwrap(), Device::open("sim:sm_80").unwrap());
    for (name, group, act_order) in [
        ("halves<gptq_ordered>", 128, false),
        ("halves<gptq_ordered<32>>", 32, false),
        ("halves<gptq<64>>", 64, true),
        ("unsorted<gptq>", 128, true),
    ] {
        let file = format!("tests/repacked/{}.repacked", gemmc_build::file_name(name));
        let matrix = Matrix { group, act_order };
        let buffers = matrix.buffers();
        let views = Vec::from_iter(buffers.iter().map(Vec::as_slice));
        let old = RepackedBytes::from_bytes(&std::fs::read(root().join(file)).unwrap()).unwrap();
        let variants = VariantFilter(vec!["stream-1x*".into(), "*general".into()]);
        let (models, archs) = ([program.instance(name).unwrap()], [&gemmc_codegen::arch::SM_80]);
        let bundle = Compiler { variants, ..Compiler::default() }.bundle(&program, &models, &archs);
        let kernel = Kernel::load(&device, bundle.unwrap().kernels.remove(0)).unwrap();
        assert!(kernel.repack_on_host("w", &[N, K], &views).unwrap() == old, "{name}");

        let dims = &kernel.dims(&[("M", 1), ("N", N), ("K", K)]).unwrap();
        let (x, w) = (device.upload(activations().pattern()), Repacked::upload(&device, &old));
        let (x, w, out) = (x.unwrap(), w.unwrap(), device.alloc(4 * N).unwrap());
        let workspace = device.alloc(kernel.workspace_bytes(&dims[..]).unwrap()).unwrap();
        let params = &[Operand::Dense(x.view()), Operand::Repacked(&w)];
        let args = Args { dims, params, result: out.view(), workspace: Some(workspace.view()) };
        kernel.launch(&device.stream(), &args).unwrap();
        assert_eq!(floats(Elem::F32, &out.to_vec().unwrap()), matrix.product(), "{name}");
    }
}

/// A layout's name stands for its bytes, so one that changes orphans every cached tensor.
#[test]
fn the_standard_formats_keep_the_first_release_s_layouts() {
    let program = Program::from_text(SOURCE).unwrap();
    for line in include_str!("../repacked/layouts.txt").lines() {
        let (layout, format) = line.split_once(' ').unwrap();
        let kernel = program.instance(&format!("halves<{format}>")).unwrap();
        assert_eq!(
            gemmc_codegen::repack::Repacking::of(kernel.product().unwrap(), 1).unwrap().name(),
            layout,
            "{format}"
        );
    }
}
