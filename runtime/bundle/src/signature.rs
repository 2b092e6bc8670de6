//! What a caller must pass. It is the same on every architecture.

use crate::{Check, Formula};
use gemmc_element::Elem;
use serde::{Deserialize, Serialize};

/// A kernel instance's dimensions, parameters and result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    /// The instance's name, such as `linear<q4_k>`.
    pub name: String,
    /// Dimension names. Every size is below 2^31.
    pub dims: Vec<String>,
    /// In the order declared.
    pub params: Vec<Param>,
    /// The result's element type.
    pub result_elem: Elem,
    /// The result's dimensions, as indices into `dims`.
    pub result_dims: Vec<u32>,
    /// The dimension that the products sum over.
    pub summed: u32,
    /// Limits on the dimensions; a launch that breaks one is refused.
    pub checks: Vec<Check>,
}

/// One parameter of a kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Param {
    /// As declared.
    pub name: String,
    /// How its values are stored.
    pub storage: Storage,
    /// Indices into [`Signature::dims`]; none for a scalar.
    pub dims: Vec<u32>,
    /// A kernel may read it before the previous one has ended.
    pub is_const: bool,
    /// Only the epilogue reads it, so it may be the output buffer.
    pub may_alias_result: bool,
}

/// How a parameter's values are stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Storage {
    /// As plain elements.
    Dense(Elem),
    /// `buffers` are the declared ones, also when `repacked`.
    Packed {
        /// The format's name, with its parameters.
        format: String,
        /// In the order declared.
        buffers: Vec<PackedBuffer>,
        /// A launch takes a [`crate::Layout`]'s buffers instead.
        repacked: bool,
    },
}

/// One buffer of a format or a layout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PackedBuffer {
    /// The field's name.
    pub name: String,
    /// Size of the whole buffer, stacked matrices included. It depends only on dimensions.
    pub bytes: Formula,
    /// Its address is a multiple of this many bytes.
    pub align: u32,
}
