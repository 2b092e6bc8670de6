//! Matrix instructions, and how they round.

use gemmc_element::Elem::{self, E4M3, E5M2, F32};
use serde::{Deserialize, Serialize};

/// One matrix instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atom {
    pub kind: AtomKind,
    /// An 8-bit float stands for either of them, and so does an 8-bit integer, except on CDNA.
    pub elem: Elem,
    /// M, N and K. Where an instruction takes many sizes, they are multiples of these.
    pub shape: [u32; 3],
    pub lanes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomKind {
    /// Each lane's own `fma`, `dot2` or `dot4`.
    Simt,
    /// A warp's instruction, whose lane layout is known.
    Mma(MatrixUnit),
    /// A warpgroup's, which reads B from shared memory.
    Wgmma,
    /// A cooperative matrix, whose lane layout only the driver knows.
    Cooperative,
    /// One that a device may be found to lay out as `mma.sync` does.
    Probed,
    /// A whole block's, of NVIDIA's second cooperative matrix extension.
    Workgroup,
}

impl Atom {
    pub(crate) const fn new(kind: AtomKind, elem: Elem, shape: [u32; 3], lanes: u32) -> Atom {
        Atom { kind, elem, shape, lanes }
    }

    /// Whether it multiplies operands of these types.
    pub fn takes(&self, [a, b]: [Elem; 2]) -> bool {
        let both = |is: fn(Elem) -> bool| is(a) && is(b);
        match self.elem {
            E4M3 => both(|elem| matches!(elem, E4M3 | E5M2)),
            Elem::Int(8) if self.kind != AtomKind::Mma(MatrixUnit::Cdna3) => {
                both(|elem| matches!(elem, Elem::Int(8) | Elem::UInt(8)))
            }
            elem => [a, b] == [elem; 2],
        }
    }

    /// The bits that it keeps of a sum, if it truncates that.
    pub fn sum_bits(&self) -> Option<u32> {
        match (self.kind, self.elem) {
            (_, F32 | Elem::Int(_)) => None,
            (AtomKind::Wgmma | AtomKind::Mma(MatrixUnit::Nvidia), E4M3) => Some(13),
            _ => Some(23),
        }
    }
}

/// A kind of tensor core, with its own lane layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MatrixUnit {
    /// `mma.sync`, row by column.
    Nvidia,
    /// WMMA on gfx11, wave32.
    Rdna3,
    /// WMMA on gfx12, wave32.
    Rdna4,
    /// MFMA, wave64. Its lanes lie the same on gfx90a, gfx942 and gfx950.
    Cdna3,
    /// `mma.sync` that multiplies each `group` along K by a scale of this type, on both sides.
    BlockScaled { scale: Elem, group: u8 },
}

impl MatrixUnit {
    /// Whether a word of scales for A and one for B follow the operands.
    pub fn takes_scales(self) -> bool {
        matches!(self, MatrixUnit::BlockScaled { .. })
    }
}

/// The way in which a device's tensor cores add float products to an accumulator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rounding {
    /// As `f32` arithmetic does.
    #[default]
    Nearest,
    /// From Turing to Ada: 16 bytes of K at a time are cut off 24 bits below the greatest term.
    Ampere,
    /// From Hopper on: 32 bytes at a time, 25 bits below it.
    Hopper,
    /// Two products at a time. A term whose sign is not the accumulator's comes out one unit too
    /// large, so even small integers give inexact sums.
    Rdna3,
}
