//! Runs single steps on the simulator, for this crate's own tests.

use crate::lower::Step;
use gemmc_bundle::{Arg, Formula, Input};
use gemmc_dsl::Program;
use gemmc_dsl::model::{Format, Kernel, Product};
use gemmc_element::Elem;
use gemmc_sim::{Argument, Buffer, Launch, Memory};

/// Formats that reach rules which no standard one does.
const UNUSUAL: &str = "
    format signed5 { split k = [g, j: 16]; q[n, k]: i5; s[n, g]: f16; value = s * q; }
    format signed4 { split k = [g, j: 32]; q[n, k]: i4; s[n, g]: bf16; value = q / s; }
    format wide12 { q[n, k]: u12; s[n]: f32; value = s * (q - 2048); }
    format wide10 { q[n, k]: u10; s[n]: f32; value = s * (512 - q); }
    format float6 { split k = [g, j: 32]; r[n, g] { s: e8m0, q[j]: e3m2 } value = s * q; }
    format float6b { split k = [g, j: 32]; r[n, g] { s: e8m0, q[j]: e2m3 } value = s * q; }
    format float8 { q[n, k]: e5m2; s[n]: f32; value = s * q; }
    format columns { q[k, n]: u3; z[n]: i8; value = q - z; }
    format bytes_zero { split k = [g, j: 32]; q[n, k]: u8; z[n, g]: u8; s[n, g]: f16; value = (q - z) * s; }
    format hashed { q[n, k]: u8; value = (q.wrapping_mul(0x9e3779b9).wrapping_add(0 - k % 3) >> 27) - 16; }
    format squares { q[n, k]: u4; value = q * q - 3; }
    table octave[8]: f16 = [-4.0, -2.0, -1.0, -0.25, 0.25, 1.0, 2.0, 4.0];
    format eight { split k = [g, j: 64]; r[n, g] { q[j]: u3, s: f16 } value = s * octave[q]; }
    format row_table { q[n, k]: u2; t[n]: f16; value = t[n = q]; }
    format own_table { q[n, k]: u2; t[n, 4]: f16; value = t[q]; }
    format magnitudes { split k = [g, j: 32]; r[n, g] { s: f16, m[j]: u2, z[j]: u1 } value = s * m * (1 - 2 * z); }
";

pub const KERNELS: &str = "
    kernel linear<W>(x: f16[M, K], const w: W[N, K]) -> f16[M, N] { dot(x, w) }
    kernel repacked_half<W>(x: f16[M, K], const w: repacked W[N, K]) -> f16[M, N] { dot(x, w) }
    kernel repacked_bytes<W>(x: f32[M, K], const w: repacked W[N, K]) -> f32[M, N] {
        dot(quantize(x, i8, 32), w)
    }
";

/// The instances of one of the kernels above for formats invented from a range of seeds.
/// `GEMMC_TEST_FORMATS` makes the range that long.
pub fn invented(kernel: &str, count: u64) -> Vec<Product> {
    let count = std::env::var("GEMMC_TEST_FORMATS").map_or(count, |count| count.parse().unwrap());
    let instance = |seed| {
        let name = format!("seed{seed}");
        let text = gemmc_generate::format(&gemmc_generate::Choices::new(seed), &name) + KERNELS;
        Program::from_text(&text).unwrap().instance(&format!("{kernel}<{name}>")).unwrap()
    };
    (0..count).map(instance).map(product).collect()
}

/// The instances of one of the kernels above: for every standard format, then the unusual ones.
pub fn kernels(kernel: &str) -> Vec<Kernel> {
    let program = Program::from_text(&[UNUSUAL, KERNELS].concat())
        .unwrap_or_else(|errors| panic!("{errors}"));
    let variations = ["mlx<u2>", "mlx<u3>", "mlx<u5>", "mlx<u6>", "mlx<u8>"];
    let mut names: Vec<&str> = Program::standard_format_names().chain(variations).collect();
    names.extend(program.format_names());
    names.iter().map(|name| program.instance(&format!("{kernel}<{name}>")).unwrap()).collect()
}

pub fn instances(kernel: &str) -> Vec<Product> {
    kernels(kernel).into_iter().map(product).collect()
}

fn product(kernel: Kernel) -> Product {
    kernel.product().unwrap().clone()
}

/// Random buffers for one matrix, whose scales are moderate and whose group numbers are small.
pub fn random_matrix(format: &Format, [n, k]: [u64; 2], seed: u64) -> Vec<Vec<u8>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let sizes = format.buffers.iter().map(|buffer| buffer.bits.eval(n, k).div_ceil(8));
    let mut buffers: Vec<Vec<u8>> = sizes.map(|n| (0..n).map(|_| rng.u8(..)).collect()).collect();
    for field in &format.fields {
        let mut starts = vec![field.offset.eval(n, k)];
        for dim in &field.dims {
            let (extent, stride) = (dim.extent.eval(n, k), dim.stride.eval(n, k));
            starts =
                starts.iter().flat_map(|at| (0..extent).map(move |i| at + i * stride)).collect();
        }
        for start in starts {
            let bits = match field.elem {
                Elem::F32 | Elem::F16 | Elem::BF16 => field.elem.encode(rng.f64() - 0.5),
                Elem::E8M0 => rng.u32(120..130),
                Elem::Int(32) => rng.i32(-1..5) as u32,
                _ => break,
            };
            for bit in 0..u64::from(field.elem.bits()) {
                let (byte, at) =
                    (&mut buffers[field.buffer][(start + bit) as usize / 8], (start + bit) % 8);
                *byte = *byte & !(1 << at) | ((bits >> bit & 1) as u8) << at;
            }
        }
    }
    buffers
}

/// Buffers in simulated memory, by the argument that names them.
pub struct Bench {
    pub dims: Vec<u64>,
    memory: Memory,
    buffers: Vec<(Arg, Buffer)>,
}

impl Bench {
    pub fn new(dims: &[u64]) -> Bench {
        Bench { dims: dims.to_vec(), memory: Memory::new(), buffers: Vec::new() }
    }

    pub fn eval(&self, formula: &Formula) -> u64 {
        let input = |input| match input {
            Input::Dim(dim) => self.dims[dim as usize] as i64,
            Input::Bandwidth | Input::Capability | Input::Price(_) => 0,
            Input::Processors => 4,
            _ => 0,
        };
        formula.eval(&input) as u64
    }

    pub fn set(&mut self, arg: Arg, bytes: &[u8]) {
        let address = self.memory.allocate(bytes.len() as u64).unwrap();
        self.memory.write(address, bytes).unwrap();
        self.buffers.push((arg, Buffer { address, bytes: bytes.len() as u64, constant: false }));
    }

    fn buffer(&self, arg: &Arg) -> Buffer {
        self.buffers.iter().rfind(|(known, _)| known == arg).unwrap().1
    }

    pub fn get(&self, arg: &Arg) -> Vec<u8> {
        let buffer = self.buffer(arg);
        let mut bytes = vec![0; buffer.bytes as usize];
        self.memory.read(buffer.address, &mut bytes).unwrap();
        bytes
    }

    pub fn run_stored(&mut self, step: &gemmc_bundle::Step) -> Result<(), gemmc_sim::Fault> {
        self.run(&step.clone().map(|it| gemmc_ir::Function::from_bytes(&it.ir).unwrap()))
    }

    pub fn run(&mut self, step: &Step) -> Result<(), gemmc_sim::Fault> {
        let args = step.args.iter().map(|arg| match arg {
            Arg::U32(formula) | Arg::Wide(formula) => Argument::Scalar(self.eval(formula)),
            Arg::Repacked { .. } => {
                Argument::Buffer(Buffer { constant: step.overlaps, ..self.buffer(arg) })
            }
            _ => Argument::Buffer(self.buffer(arg)),
        });
        let launch = Launch::new(args.collect());
        gemmc_sim::Program::new(&step.program)?.run(&mut self.memory, &launch)
    }
}
