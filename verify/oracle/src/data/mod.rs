//! Inputs for any kernel, derived from its declaration.

mod dense;
mod ids;
mod packed;

use crate::format::Anatomy;
use crate::roles::for_each_index;
use fastrand::Rng;
use gemmc_dsl::model::{Kernel, ParamId, Storage};
use gemmc_element::Elem;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

/// A kind of data. Each shows faults that the others hide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Data {
    /// Small integers and power-of-two scales, whose sums need no rounding.
    Exact,
    /// One-hot activations over random codes, with zero, negative and subnormal scales.
    ReadOut,
    /// Values of about unit size.
    Random,
    /// Like `Random`, but a large tensor repeats a short pattern and every id is in range.
    Timing,
    /// Like `Exact`, but activations have more bits, and each row has a size of its own. Sums
    /// then fit no 16-bit type, and reach the whole of an activation function.
    Ranged,
    /// Like `Random`, but what is cast or quantized lies halfway between two codes, or nearly.
    /// The last bit of a run's scale then decides them. A few rows hold an infinity, where they
    /// are quantized or both operands are stored floats. A few scales that are only an exponent
    /// are NaN.
    Ties,
    /// Like `Random`, but half of the rows have one sign, and half of the activations' rows one
    /// value that is thousands of times the rest. An error that a group's weights share then adds
    /// up, and one that is small only beside the scale shows.
    Outliers,
    /// Like `Random`, but weights are so small that their scales underflow `f16`.
    Tiny,
}

/// The contents of one buffer: a pattern, repeated up to a length.
#[derive(Clone, Debug, PartialEq)]
pub struct Bytes {
    pattern: Arc<[u8]>,
    length: u64,
}

impl From<Vec<u8>> for Bytes {
    fn from(pattern: Vec<u8>) -> Bytes {
        Bytes { length: pattern.len() as u64, pattern: pattern.into() }
    }
}

impl Bytes {
    /// `values`, each rounded to `elem`.
    pub fn encode(elem: Elem, values: impl IntoIterator<Item = f64>) -> Bytes {
        let mut bytes = Vec::new();
        for value in values {
            bytes.extend_from_slice(&elem.encode(value).to_le_bytes()[..elem.bytes() as usize]);
        }
        bytes.into()
    }

    /// Values of about unit size for `count` elements, as a short pattern.
    pub fn random(elem: Elem, count: u64) -> Bytes {
        dense::pattern(elem, count, &mut Rng::with_seed(count))
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// All of the bytes, unless they were made for [`Data::Timing`].
    pub fn pattern(&self) -> &[u8] {
        &self.pattern
    }

    #[inline]
    pub fn byte(&self, offset: u64) -> u8 {
        match self.pattern.get(offset as usize) {
            Some(&byte) => byte,
            None => self.pattern[(offset % self.pattern.len() as u64) as usize],
        }
    }

    pub fn read(&self, offset: u64, bytes: &mut [u8]) {
        bytes.iter_mut().zip(offset..).for_each(|(byte, at)| *byte = self.byte(at));
    }

    /// Every value of a dense tensor.
    pub fn elements(&self, elem: Elem) -> Vec<f64> {
        (0..self.length / u64::from(elem.bytes())).map(|at| self.element(elem, at)).collect()
    }

    /// The value of a dense tensor's `index`-th element.
    #[inline]
    pub fn element(&self, elem: Elem, index: u64) -> f64 {
        let size = u64::from(elem.bytes());
        let bytes = (0..size).rev().map(|byte| self.byte(index * size + byte));
        elem.decode(bytes.fold(0, |bits, byte| bits << 8 | u32::from(byte)))
    }
}

/// A launch's arguments on the host.
#[derive(Clone, Debug, PartialEq)]
pub struct Inputs {
    /// The size of each of the kernel's dimensions.
    pub dims: Vec<u64>,
    /// Each parameter's declared buffers. A dense tensor or a scalar has one, and is contiguous.
    pub params: Vec<Vec<Bytes>>,
}

impl Inputs {
    /// Inputs whose every number is `value` of its name and indices. The name is a parameter's,
    /// or `w.d` for a field of a format, whose own indices follow those of the matrix in its stack.
    pub fn from_fn(kernel: &Kernel, dims: &[u64], value: impl Fn(&str, &[u64]) -> f64) -> Inputs {
        let params = kernel.params.iter().map(|param| {
            let shape = kernel.shape(&param.dims, dims);
            match &param.storage {
                Storage::Dense(elem) => {
                    let mut values = Vec::new();
                    for_each_index(&shape, |indices| values.push(value(&param.name, indices)));
                    vec![Bytes::encode(*elem, values)]
                }
                Storage::Packed { format, .. } => {
                    packed::from_fn(format, &param.name, &shape, &value)
                }
            }
        });
        Inputs { dims: dims.into(), params: params.collect() }
    }
}

/// Makes inputs for one kernel.
pub struct Generator<'k> {
    kernel: &'k Kernel,
    fillers: Vec<Option<packed::Filler<'k>>>,
}

impl<'k> Generator<'k> {
    pub fn new(kernel: &'k Kernel) -> Generator<'k> {
        let filler = |storage: &'k Storage| match storage {
            Storage::Packed { format, .. } => Some(packed::Filler::new(Anatomy::of(format))),
            Storage::Dense(_) => None,
        };
        let fillers = kernel.params.iter().map(|param| filler(&param.storage)).collect();
        Generator { kernel, fillers }
    }

    /// A parameter's contents depend only on the seed, the kind of data and its own shape.
    pub fn inputs(&self, dims: &[u64], data: Data, seed: u64) -> Inputs {
        let params = (0..self.fillers.len()).map(|param| self.param(param, dims, data, seed));
        Inputs { dims: dims.to_vec(), params: params.collect() }
    }

    /// The buffers of one parameter of [`Generator::inputs`].
    pub fn param(&self, param: ParamId, dims: &[u64], data: Data, seed: u64) -> Vec<Bytes> {
        let shape = self.kernel.shape(&self.kernel.params[param].dims, dims);
        let mut rng = seeded((seed, param, data, &shape));
        match &self.fillers[param] {
            Some(filler) if data == Data::Ranged => filler.tensor(&shape, Data::Exact, &mut rng),
            Some(filler) => filler.tensor(&shape, data, &mut rng),
            None => vec![dense::tensor(self.kernel, param, dims, data, &mut rng)],
        }
    }
}

pub fn seeded(key: impl Hash) -> Rng {
    Rng::with_seed(rustc_hash::FxBuildHasher.hash_one(key))
}

fn random_sign(rng: &mut Rng) -> f64 {
    if rng.bool() { 1.0 } else { -1.0 }
}

/// Bell-shaped, with unit variance.
fn bell(rng: &mut Rng) -> f64 {
    2.0 * (rng.f64() + rng.f64() + rng.f64() - 1.5)
}

/// Zero, a value that is subnormal in `f16`, or one within a few octaves of 2^`exponent`.
fn wild(exponent: i32, rng: &mut Rng) -> f64 {
    let magnitude = match rng.u32(..8) {
        0 => 0.0,
        1 => f64::from(rng.u32(1..1024)) * 2f64.powi(-24),
        _ => (1.0 + rng.f64()) * 2f64.powi(exponent + rng.i32(-6..=1)),
    };
    magnitude * random_sign(rng)
}
