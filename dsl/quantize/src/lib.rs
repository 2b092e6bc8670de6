//! Quantizes weights to any declared format. The search is derived from the declaration, and knows
//! no format by name. The same weights give the same bytes on every machine.
//!
//! ```
//! use gemmc_quantize::{Program, dequantize, pack, quantize, unpack};
//!
//! let text = "format five { split k = [g, j: 16]; q[n, k]: i5; d[n, g]: f16; value = d * q; }";
//! let format = Program::from_text(text)?.format("five")?;
//! let (shape, weights) = ([2, 32], Vec::from_iter((0..64).map(|at| (at as f32).sin())));
//!
//! let (buffers, loss) = quantize(&format, shape, &weights, None)?;
//! assert!(loss.relative() < 0.03);
//! assert!((dequantize(&format, shape, &buffers)?[1] - weights[1]).abs() < 0.05);
//!
//! let mut fields = unpack(&format, shape, &buffers)?;
//! assert_eq!(fields["d"].shape, [2, 2]);
//! fields.get_mut("q").unwrap().values[1] = 0.0;
//! assert_eq!(dequantize(&format, shape, &pack(&format, shape, &fields)?)?[1], 0.0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

mod array;
pub mod checkpoint;
mod fields;
mod levels;
mod matrix;
mod plan;
mod search;
mod window;

pub use fields::{FieldArray, Fields, lengths, pack, unpack};
pub use gemmc_dsl::Program;
pub use gemmc_dsl::model::Format;
pub use gemmc_element::Elem;
pub use matrix::{Loss, Weights, check, dequantize_into, quantize_into};

/// Why weights cannot be quantized, or bytes read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl From<gemmc_checkpoint::Error> for Error {
    fn from(error: gemmc_checkpoint::Error) -> Error {
        Error(error.to_string())
    }
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The bytes of each of `format`'s buffers for the matrix `weights` of `shape`, which is N rows of
/// K, and how near they come. With an `importance` for each column, it is the weighted squared error
/// that is made least. NaN and infinity are refused.
pub fn quantize(
    format: &Format,
    shape: [u64; 2],
    weights: &[f32],
    importance: Option<&[f32]>,
) -> Result<(Vec<Vec<u8>>, Loss)> {
    let bytes = &Vec::from_iter(weights.iter().flat_map(|weight| weight.to_le_bytes()));
    let weights = Weights { shape, elem: Elem::F32, bytes, importance };
    let lengths = lengths(format, shape)?;
    weights.check()?;
    let mut buffers = Vec::from_iter(lengths.into_iter().map(|length| vec![0; length]));
    let mut slices = Vec::from_iter(buffers.iter_mut().map(Vec::as_mut_slice));
    let loss = quantize_into(format, &weights, &mut slices, &|_| ())?;
    Ok((buffers, loss))
}

/// The values of a matrix, by rows, from its buffers.
pub fn dequantize(
    format: &Format,
    shape: [u64; 2],
    buffers: &[impl AsRef<[u8]>],
) -> Result<Vec<f32>> {
    fields::check_lengths(format, shape, buffers)?;
    let (mut bytes, mut values) = (vec![0; 4 * (shape[0] * shape[1]) as usize], Vec::new());
    dequantize_into(format, shape, buffers, (Elem::F32, &mut bytes), &|_| ())?;
    matrix::decode_dense(Elem::F32, &bytes, &mut values);
    Ok(values)
}
