//! The operations. Each lists its arguments in order.

use crate::{FragmentOp, HopperOp, Var};
use gemmc_arch::{Arch, AtomKind, MatrixUnit};
use gemmc_element::Elem;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Op {
    /// The bits of a constant of the result's type.
    Const(u64),
    /// A scalar parameter.
    Param(u32),
    /// A `Word`.
    Special(Special),
    Alu(Alu),
    /// The variable's current value.
    Get(Var),
    /// `(value)`.
    Set(Var),
    /// `(offset)`, giving one zero-extended `Word` for 1 or 2 bytes, else one for each 4.
    Load(Access),
    /// `(offset, words..)`. Storing 1 or 2 bytes leaves their neighbours alone.
    Store(Access),
    /// `(offset, amount)`, giving the old word. Relaxed: it orders nothing without a fence.
    AtomicAdd(Space),
    /// The same, and acquires global memory for its lane without the wait that a fence has. NVIDIA only.
    AcquiringAdd(Space),
    /// All threads of the block meet. It orders their shared accesses, and also their global ones
    /// if `global`. Control flow must be uniform.
    Barrier {
        global: bool,
    },
    /// The lanes of a subgroup meet, and their shared accesses are ordered. In a function that only
    /// NVIDIA runs, having tensor maps or its matrix instruction, so are their global ones.
    SubgroupBarrier,
    /// Acquire and release of global memory across the device.
    DeviceFence,
    /// `(value, selector)`: a `Word` or `F32` from another lane. All lanes must be active.
    Shuffle(Shuffle),
    /// `(value)`: the sum of an `F32` over the subgroup, in an order fixed for the device.
    SubgroupSum,
    /// `(a.., b.., c..)`, giving `d..`: `a * b + c` across the subgroup, in the vendor's lane
    /// layout. `a` and `b` are `Word`s; the sums are `F32`s, or `Word`s for integers.
    Mma(Mma),
    /// `(shared offset)`, giving 1, 2 or 4 `Word`s: NVIDIA's `ldmatrix` of 8 x 8 halves.
    LoadMatrix {
        transposed: bool,
    },
    /// `(shared offset, buffer offset, valid bytes)`: NVIDIA's `cp.async` of 4, 8 or 16 `bytes`.
    /// Those past the valid ones are not read, and arrive as zeros.
    AsyncCopy {
        buffer: u32,
        bytes: u8,
    },
    /// Closes a group of this thread's `AsyncCopy`s.
    AsyncCommit,
    /// Waits until at most this many of this thread's groups are pending.
    AsyncWait(u8),
    /// Waits for the previous launch to end. In a function that has this, a thread may touch
    /// only `const` tensors until it, or one that it has synchronised with, has run it.
    WaitForPrevious,
    /// Lets the next launch start early.
    ReleaseNext,
    Fragment(FragmentOp),
    Hopper(HopperOp),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Special {
    ThreadIndex,
    BlockIndex,
    LaneIndex,
    /// The same in all lanes, and known to be by the vendor's compiler.
    SubgroupIndex,
    SubgroupSize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Space {
    /// A buffer parameter. Offsets are `Wide`; in the other spaces they are `Word`s.
    Buffer(u32),
    Shared,
    Constant,
}

/// An access at the offset argument plus `displacement`, which must be aligned to `bytes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Access {
    pub space: Space,
    pub displacement: u32,
    /// 1, 2, 4, 8 or 16.
    pub bytes: u8,
    /// What the address is known to be a multiple of, before `displacement`.
    pub base_align: u8,
    pub caching: Caching,
}

impl Access {
    /// `bytes` at an offset that is a multiple of them.
    pub const fn aligned(space: Space, bytes: u8) -> Access {
        Access { space, displacement: 0, bytes, base_align: bytes, caching: Caching::Normal }
    }

    pub fn at(self, displacement: u32) -> Access {
        Access { displacement, ..self }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Caching {
    #[default]
    Normal,
    /// Nothing writes it while this launch or its predecessor runs, and it is read about once.
    Streamed,
    /// Another block of this launch writes or reads it, so it must bypass an SM's own cache.
    Coherent,
    /// Like `Normal`, but it is read only once, so caches may drop it first.
    Once,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Shuffle {
    /// From lane `own ^ selector`.
    Xor,
    /// From lane `selector`.
    Index,
}

/// A matrix instruction with known lane layouts. `shape` is m, n, k.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mma {
    pub unit: MatrixUnit,
    pub shape: [u8; 3],
    pub a: Elem,
    pub b: Elem,
}

impl Mma {
    pub fn exists_on(&self, arch: &Arch) -> bool {
        let mut atoms = arch.atoms_of(AtomKind::Mma(self.unit));
        atoms.any(|atom| atom.shape == self.shape.map(u32::from) && atom.takes([self.a, self.b]))
    }
}

/// A 16-bit float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Half {
    F16,
    BF16,
}

impl Half {
    pub fn of(elem: Elem) -> Option<Half> {
        match elem {
            Elem::F16 => Some(Half::F16),
            Elem::BF16 => Some(Half::BF16),
            _ => None,
        }
    }

    pub fn elem(self) -> Elem {
        match self {
            Half::F16 => Elem::F16,
            Half::BF16 => Elem::BF16,
        }
    }
}

/// Pure arithmetic with one result; [`crate::evaluate`] defines each. Integers wrap. Floats round
/// to nearest even, keep subnormals, and are never reassociated or contracted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Alu {
    /// `Add`, `Sub` and `Mul` take two `Word`s, two `Wide`s or two `F32`s.
    Add,
    Sub,
    Mul,
    /// Unsigned `Word`s with a non-zero divisor. On `F32`s, within 2.5 units in the last place.
    Div,
    Rem,
    /// Unsigned `Word`s. On `F32`s, a NaN loses to a number.
    Min,
    Max,
    MaxSigned,
    /// `And`, `Or` and `Xor` take two `Word`s or two `Bool`s.
    And,
    Or,
    Xor,
    /// A `Word` or a `Wide`, by a `Word` below 32.
    Shl,
    Shr,
    /// A `Word`, by a `Word` below 32.
    ShrSigned,
    /// Two unsigned `Word`s, or two `F32`s, which only `Ne` holds of if either is NaN.
    Compare(Comparison),
    /// Two signed `Word`s.
    CompareSigned(Comparison),
    /// `(condition, then, otherwise)`, of any type.
    Select,
    /// `(mask, ones, zeros)`: bits of `ones` where `mask` is set, else of `zeros`.
    BitSelect,
    /// `(a, mask, b)`: `a & mask | b`.
    AndOr,
    /// `(low, high, selector)`: byte i of the result is byte `selector >> 4 * i & 7` of the pair.
    /// Bit 3 of each of the selector's four low nibbles must be clear.
    Permute,
    /// `(low, high, amount)`: the low word of the pair shifted right by less than 32.
    FunnelShr,
    Popcount,
    /// `(a, b, sum)`: adds the products of four signed byte lanes.
    Dot4,
    /// `Word` to `Wide`, unsigned.
    Widen,
    /// `Wide` to `Word`.
    Narrow,
    /// `Word` to `F32` or back, keeping the bits.
    Bitcast,
    UnsignedToFloat,
    SignedToFloat,
    /// Toward zero. The value must fit `i32`.
    FloatToSigned,
    /// `(a, b, c)`: `a * b + c`. Vulkan may round twice.
    Fma,
    Abs,
    Neg,
    /// The correctly rounded quotient of two `F32`s.
    DivExact,
    /// `Sqrt`, `Exp2` and `Log2` are the hardware's, within a few units in the last place.
    Sqrt,
    Exp2,
    Log2,
    /// One lane of a `Word`, as an `F32`.
    UnpackHalf {
        half: Half,
        high: bool,
    },
    /// `(low, high)`: two `F32`s, rounded into a `Word`.
    PackHalves(Half),
    /// `PairAdd`, `PairMul` and `PairFma` work on both 16-bit lanes of their `Word`s.
    PairAdd(Half),
    PairMul(Half),
    PairFma(Half),
    /// The two `e4m3` in a `Word`'s low half, as a pair of `f16`.
    E4m3ToHalves,
    /// `(low, high)`: two `F32`s, rounded and saturated into `e4m3` or `e5m2` in the low half.
    PackFp8(Elem),
    /// One over an `F32`, within a few units in the last place. Subnormals may count as zero.
    Reciprocal,
    /// `(a, b, sum)`: adds the products of two `Word`s' `f16` lanes to an `F32`. It may cut its
    /// terms off as the architecture's tensor cores do. Only those that have `dot2` take it.
    Dot2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Comparison {
    Eq,
    Ne,
    Lt,
    Le,
}

impl Op {
    /// Whether it can be dropped when nothing uses its results.
    pub fn is_removable(&self) -> bool {
        self.is_pure()
            || matches!(
                self,
                Op::Get(_)
                    | Op::Load(_)
                    | Op::Shuffle(_)
                    | Op::SubgroupSum
                    | Op::Mma(_)
                    | Op::LoadMatrix { .. }
            )
    }

    /// Whether its result depends on nothing but its arguments and the thread.
    pub fn is_pure(&self) -> bool {
        matches!(self, Op::Const(_) | Op::Param(_) | Op::Special(_) | Op::Alu(_))
    }
}
