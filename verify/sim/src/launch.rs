//! What a launch is given.

use std::ops::Range;

/// One launch of a [`crate::Program`].
#[derive(Clone, Debug)]
pub struct Launch {
    /// One for each parameter of the function. The first is the number of blocks.
    pub args: Vec<Argument>,
    /// A power of two from 4 to 128. A function that fixes its own size ignores it.
    pub subgroup_size: u32,
    /// How its tensor cores add.
    pub rounding: crate::Rounding,
    /// Shuffles the order in which blocks and subgroups run.
    pub seed: u64,
    /// A load may read an aligned word of which only a part lies in its buffer, as on a device
    /// with only 32-bit storage. The other bytes count as unwritten.
    pub reads_whole_words: bool,
    /// Addresses to which undefined data may be stored. It stays undefined there.
    pub scratch: Range<u64>,
    /// It may start before the previous launch has ended, as any function with a
    /// `WaitForPrevious` is taken to.
    pub overlaps: bool,
    /// Loop iterations after which one subgroup counts as running away.
    pub iteration_limit: u64,
}

impl Launch {
    pub fn new(args: Vec<Argument>) -> Launch {
        Launch {
            args,
            subgroup_size: 32,
            rounding: crate::Rounding::Nearest,
            seed: 0,
            reads_whole_words: false,
            scratch: 0..0,
            overlaps: false,
            iteration_limit: 1 << 22,
        }
    }
}

#[derive(Clone, Debug)]
pub enum Argument {
    /// The bits of a `Word`, `Wide` or `F32`.
    Scalar(u64),
    Buffer(Buffer),
    TensorMap(TensorMap),
}

/// A range of [`crate::Memory`], outside which nothing may be touched. Buffers may overlap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Buffer {
    pub address: u64,
    pub bytes: u64,
    /// The previous launch does not write it, so it may be read before `WaitForPrevious`.
    pub constant: bool,
}

/// A tiled view for tensor copies, with dimensions from innermost to outermost.
#[derive(Clone, Debug)]
pub struct TensorMap {
    /// It starts at the first element.
    pub buffer: Buffer,
    pub elem_bytes: u32,
    pub extents: Vec<u64>,
    /// In bytes, for every dimension but the first.
    pub strides: Vec<u64>,
    pub tile: Vec<u32>,
    /// 0 for none, or 32, 64 or 128.
    pub swizzle_bytes: u32,
}
