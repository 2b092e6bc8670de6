//! Generated kernels against decoders that know nothing of the formats' declarations.

use crate::program::root;
use crate::rig::{self, Case, PROGRAM, devices, fast_devices, floats, same};
use gemmc_element::Elem;
use gemmc_harness::data::{Bytes, Inputs};
use gemmc_harness::files::TensorFile;
use gemmc_harness::{NamedDevice, Subject, run};

/// A file of `tests/vectors`: the bytes of a matrix, and what its own library decodes.
pub struct Vector {
    pub format: String,
    pub buffers: Vec<Bytes>,
    pub shape: [u64; 2],
    pub decoded: Vec<f64>,
}

pub fn vectors() -> Vec<Vector> {
    let folder = root().join("tests/vectors");
    let read = |line: &str| {
        let (name, format) = line.split_once(' ').unwrap();
        let file = TensorFile::open(&folder.join(name)).unwrap();
        let tensor = |name: &str| file.tensor(name).or(file.tensor(&format!("weight.{name}")));
        let declared = &PROGRAM.format(format).unwrap().buffers;
        let buffers = declared.iter().map(|it| tensor(&it.name).unwrap().1.to_vec().into());
        let (stored, decoded) = tensor("dequant").unwrap();
        let (shape, decoded) = ([stored.shape[0], stored.shape[1]], floats(Elem::F32, decoded));
        Vector { format: format.into(), buffers: buffers.collect(), shape, decoded }
    };
    std::fs::read_to_string(folder.join("formats.txt")).unwrap().lines().map(read).collect()
}

impl Vector {
    pub fn sizes(&self, rows: usize) -> String {
        format!("M={rows},N={},K={}", self.shape[0], self.shape[1])
    }

    /// Multiplies by one-hot rows for the `columns` given, and compares each element.
    fn read_out(&self, spec: &str, subjects: Vec<Subject>, columns: Vec<u64>, error: f64) {
        let ([n, k], hot) = (self.shape, columns.clone());
        let case =
            Case::with(spec, subjects).vary("x", move |at| (hot[at[0] as usize] == at[1]).into());
        let mut inputs = case.inputs(&case.sizes(&self.sizes(columns.len()))[0]);
        inputs.params[1] = self.buffers.clone();
        let rows = Vec::from_iter(self.decoded.chunks(k as usize));
        let peak = |row: &&[f64]| row.iter().fold(0.0, |peak, value| value.abs().max(peak));
        let peaks = Vec::from_iter(rows.iter().map(peak));
        for (who, found) in case.results(inputs) {
            for (at, found) in found.into_iter().enumerate() {
                let (row, column) = (at % n as usize, columns[at / n as usize]);
                let expected = rows[row][column as usize];
                let is_open = error > 1e-4 && !(1e-2..1e3).contains(&peaks[row]);
                let is_near = (found - expected).abs() <= error * peaks[row];
                assert!(is_open || is_near, "{who}: w[{row}, {column}] is {found}, not {expected}");
            }
        }
    }
}

/// Factoring a scale or an offset out of a sum may round a few times where the library rounds once.
const SINGLE_ERROR: f64 = 4.0 * f32::EPSILON as f64;
/// The same in `f16`, which binds only rows that lie well within its range.
const HALF_ERROR: f64 = 4.0 / 1024.0;

#[test]
fn every_vector_reads_out_as_its_library_decodes_it() {
    for vector in vectors() {
        let (spec, depth) = (format!("product<f32, {}>", vector.format), vector.shape[1]);
        let some = (0..4).map(|at| (depth - 1 + at * 83) % depth).collect();
        let subjects = rig::affordable(rig::compile(&spec, &[devices(&spec).pop().unwrap()]));
        vector.read_out(&spec, subjects, some, SINGLE_ERROR);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_element_of_every_vector_reads_out_on_every_path_on_a_gpu() {
    let devices = fast_devices();
    let paths =
        [("product<f32", SINGLE_ERROR), ("product<f16", HALF_ERROR), ("packed<f16", HALF_ERROR)];
    let jobs = vectors();
    std::thread::scope(|scope| {
        for vector in &jobs {
            scope.spawn(|| {
                for (kernel, error) in paths {
                    let (spec, depth) = (format!("{kernel}, {}>", vector.format), vector.shape[1]);
                    for columns in [(0..depth).collect(), vec![1, depth - 1]] {
                        let subjects =
                            rig::compile_chosen(&spec, &devices, &vector.sizes(columns.len()));
                        vector.read_out(&spec, subjects, columns, error);
                    }
                }
            });
        }
    });
}

/// A small float by the textbook: `special` gives the value of patterns that are no numbers.
fn textbook(bits: u64, [exponent_bits, fraction_bits]: [u32; 2], special: Option<f64>) -> f64 {
    let sign = if bits >> (exponent_bits + fraction_bits) & 1 == 1 { -1.0 } else { 1.0 };
    let exponent = (bits >> fraction_bits) as i32 & ((1 << exponent_bits) - 1);
    let fraction = (bits % (1 << fraction_bits)) as f64 / f64::from(1 << fraction_bits);
    let bias = (1 << (exponent_bits - 1)) - 1;
    let size = (fraction + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) - bias);
    sign * special.unwrap_or(size)
}

/// Row n has the scale whose bits are n, and every code 1. `scale_at` is the buffer that holds
/// them, its pitch in bytes, and the scale's size.
fn require_scales(
    format: &str,
    devices: &[NamedDevice],
    depth: u64,
    [buffer, pitch, size]: [usize; 3],
    scale: impl Fn(u64) -> f64,
) {
    let (spec, count) = (format!("product<f32, {format}>"), 1 << (8 * size));
    let case = Case::with(&spec, Vec::new());
    let mut inputs: Inputs = case.inputs(&case.sizes(&format!("M=1,N={count},K={depth}"))[0]);
    let mut bytes = inputs.params[1][buffer].pattern().to_vec();
    for (bits, row) in (0u32..).zip(bytes.chunks_mut(pitch)) {
        row[..size].copy_from_slice(&bits.to_le_bytes()[..size]);
    }
    inputs.params[1][buffer] = bytes.into();
    for subject in rig::compile(&spec, devices) {
        let chooser = subject.kernel.chooser();
        for &variant in &subject.variants {
            let about = subject.variant(variant);
            if chooser.obstacle(about, &inputs.dims[..]).unwrap().is_some() {
                continue;
            }
            let found = floats(
                Elem::F32,
                &run::launch(&subject.kernel, variant, &inputs).unwrap()[0].bytes,
            );
            for (bits, found) in (0..).zip(found) {
                let expected = f64::from((scale(bits) * depth as f64) as f32);
                // Some devices flush the subnormals of f32, and an infinite scale may meet a zero.
                let is_open = scale(bits).abs() < f32::MIN_POSITIVE.into() && found == 0.0
                    || scale(bits).is_infinite() && found.is_nan();
                let who = (&spec, &subject.device_name, &about.name);
                assert!(is_open || same(found, expected), "{who:?}: {bits:#x} gives {found}");
            }
        }
    }
}

#[test]
fn every_8_bit_scale_decodes() {
    let e4m3 = |bits| textbook(bits, [4, 3], (bits & 127 == 127).then_some(f64::NAN));
    require_scales("nvfp4_modelopt", &devices("e4m3"), 16, [1, 1, 1], e4m3);
    let e8m0 = |bits| if bits == 255 { f64::NAN } else { 2f64.powi(bits as i32 - 127) };
    require_scales("mxfp4_planar", &devices("e8m0"), 32, [1, 1, 1], e8m0);
}

#[test]
#[ignore = "needs a GPU"]
fn every_16_bit_scale_decodes_on_a_gpu() {
    let ieee = |widths: [u32; 2]| {
        move |bits: u64| {
            let past = (bits & 0x7fff).checked_sub(0x7fff >> widths[1] << widths[1]);
            textbook(bits, widths, past.map(|it| if it == 0 { f64::INFINITY } else { f64::NAN }))
        }
    };
    require_scales("q8_0", &fast_devices(), 32, [0, 34, 2], ieee([5, 10]));
}
