//! Matrices held across a subgroup in a layout that only the driver knows: Vulkan's cooperative
//! matrices and Metal's `simdgroup_matrix`. All lanes run these with the same arguments.

use crate::TileOp;
use gemmc_element::Elem;
use serde::{Deserialize, Serialize};

/// A mutable matrix: an index into [`crate::Function::fragments`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fragment(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FragmentType {
    pub role: FragmentRole,
    pub elem: Elem,
    pub rows: u32,
    pub columns: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FragmentRole {
    /// m x k.
    A,
    /// k x n.
    B,
    /// m x n.
    Sum,
}

/// A matrix in shared memory. Its offset and pitch are multiples of 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SharedMatrix {
    /// Bytes from one row to the next, or from one column to the next if `column_major`.
    pub pitch: u32,
    pub column_major: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FragmentOp {
    Zero(Fragment),
    /// `(shared offset)`.
    Load(Fragment, SharedMatrix),
    /// `(shared offset)`.
    Store(Fragment, SharedMatrix),
    /// `sum += a * b`.
    MultiplyAdd {
        a: Fragment,
        b: Fragment,
        sum: Fragment,
    },
    Tile(Fragment, TileOp),
}
