//! Operations that only sm_90a has. A `barrier` argument is the shared offset of an 8-byte
//! `mbarrier`. A block's rank in its cluster is its index modulo [`crate::Function::cluster`], and
//! a warpgroup is four subgroups, the first with an index that is a multiple of four.
//!
//! Bulk copies, tensor copies and [`Wgmma`] reach shared memory through the *async proxy*. They
//! see what an ordinary store or `AsyncCopy` wrote only if [`HopperOp::FenceProxy`] ran after it,
//! in the writer or in a thread that synchronised with it, and before them.
//!
//! A *swizzle* of `s` bytes moves the byte at shared offset `at` to [`swizzled`]`(at, s)`.

use crate::Var;
use gemmc_element::Elem;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum HopperOp {
    /// `(barrier, arrivals per phase)`.
    BarrierInit,
    /// Makes this thread's `BarrierInit`s visible to TMA and the cluster.
    FenceBarrierInit,
    /// `(barrier)`: arrives, releasing this thread's earlier accesses.
    BarrierArrive,
    /// `(barrier, bytes)`: arrives, and makes the phase also wait for copies of that many bytes.
    BarrierArriveExpect,
    /// `(barrier, parity)`: waits until the phase of that parity is complete, and acquires. A new
    /// barrier counts as having completed a phase of parity 1.
    BarrierWait,
    /// `(shared offset, buffer offset, bytes, barrier)`: `cp.async.bulk`. Both addresses and the
    /// size are multiples of 16. `streamed` data is evicted from L2 first.
    BulkCopy { buffer: u32, streamed: bool },
    /// `(id, threads)`: that many threads, in whole subgroups, meet at barrier 1 to 15.
    NamedBarrier,
    /// `(id, threads)`: counts towards a `NamedBarrier` and releases, but does not wait.
    NamedArrive,
    /// `(barrier)`: arrives once this thread's earlier `AsyncCopy`s have landed, releasing them.
    /// It is one of the phase's expected arrivals.
    AsyncCopyArrive,
    /// `(barrier, rank)`: arrives at the barrier at that offset in a block of the cluster, which
    /// may be this one and must not have ended. It releases this thread's earlier reads.
    BarrierArriveRemote,
    /// Every thread of the cluster runs this, releasing, and then `ClusterWait`. Subgroups run
    /// both whole.
    ClusterArrive,
    /// Waits until all threads of the cluster have arrived, and acquires.
    ClusterWait,
    /// Starts to fetch a tensor map parameter. It has no visible effect.
    PrefetchMap { map: u32 },
    /// `(shared offset, barrier, coordinates..)`, then a mask of ranks if `multicast`: copies one
    /// tile of a tensor map parameter. Coordinates are signed, count elements and go innermost
    /// first; the innermost is a multiple of 16 bytes.
    ///
    /// The tile lands densely, innermost dimension first, under the map's swizzle, at an offset
    /// that is a multiple of 128. Elements outside the extents arrive as zeros, and all of the
    /// tile's bytes count towards the barrier. A multicast does that at the same offsets in each
    /// block of the mask. Bytes may land before their `BarrierArriveExpect`, within its phase.
    TensorLoad { map: u32, multicast: bool, streamed: bool },
    /// `(shared offset, coordinates.., streamed)`: the reverse of `TensorLoad`, which skips elements
    /// outside the extents. It writes 16 bytes at a time, so the innermost extent must be a multiple
    /// of that. It joins this thread's open bulk group. Unless `streamed` is 0, what it writes is
    /// evicted from L2 first.
    TensorStore { map: u32 },
    /// Closes a group of this thread's `TensorStore`s.
    BulkCommit,
    /// Waits until all but this many of this thread's bulk groups have read their source. None may
    /// still be reading when the block ends; their writes finish before the launch does.
    BulkWait(u8),
    /// Orders ordinary shared accesses before later ones of the async proxy.
    FenceProxy,
    /// `(shared offset, words..)`: `stmatrix` of 1, 2 or 4 words, the reverse of `LoadMatrix`.
    StoreMatrix { transposed: bool },
    /// Starts a product across a warpgroup. See [`Wgmma`] for its arguments.
    Wgmma(Box<Wgmma>),
    /// Must come between other uses of sums, or the making of `a` in registers, and a `Wgmma`
    /// that takes them. Products of one shape may follow one another into the same sums without.
    WgmmaFence,
    /// Closes a group of the warpgroup's `Wgmma`s.
    WgmmaCommit,
    /// Waits until at most this many groups are pending. It vouches only for this subgroup's
    /// quarter of each product: its sums, and its reads of both operands.
    WgmmaWait(u8),
    /// `setmaxnreg`: a whole warpgroup goes to `count` registers a thread, a multiple of 8 from 24
    /// to 256. An `increase` waits until others of the block have given up enough.
    SetRegisters { count: u16, increase: bool },
    /// `(offset)`: starts to bring the 128 bytes around it into L2. It has no visible effect.
    Prefetch { buffer: u32 },
    /// `(nanoseconds)`: suspends the thread for about that long. It has no visible effect.
    Sleep,
    /// `(coordinates..)`: starts to bring into L2 the tile that a `TensorLoad` would copy. It has no
    /// visible effect.
    TensorPrefetch { map: u32 },
}

/// `sums = a * b + sums`, where `a` is 64 x k, `b` is k x n, and k is 32 bytes.
///
/// Its arguments are `(a.., b, accumulate)`. An operand in shared memory is one `Word`, its offset
/// **divided by 16**; `a` in registers is four. Where the `Bool` `accumulate` is false, the sums
/// are overwritten, and need not hold anything. All but registers are the same across the warpgroup.
///
/// Subgroup w of the warpgroup has rows 16w to 16w + 15. Its `a` registers are those of `mma.sync`
/// m16n8k16, m16n8k8 or m16n8k32, and `sums[4j..4j + 4]` are that instruction's for columns 8j on.
///
/// Until a `WgmmaWait` has covered it, nothing else may touch the sums or overwrite the shared
/// operands, and the instructions that made `a`'s registers may not run again.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Wgmma {
    /// Both `F16`, both `BF16`, both `TF32` (which ignores the low 13 bits), each `E4M3` or `E5M2`,
    /// or each `Int(8)` or `UInt(8)`.
    pub a: Elem,
    pub b: Elem,
    /// `None` where `a` is in registers.
    pub a_shared: Option<SharedOperand>,
    pub b_shared: SharedOperand,
    /// n / 2 `F32`s, or `Word`s for integers. n is a multiple of 8 up to 256; for integers past
    /// 24, of 16.
    pub sums: Vec<Var>,
}

/// The constant part of a matrix descriptor. See [`SharedOperand::offset_of`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SharedOperand {
    /// 32, 64 or 128, which is also the length of a line.
    pub swizzle_bytes: u32,
    /// Bytes from eight lines to the next eight.
    pub stride_bytes: u32,
    /// `None` where a line runs along k. Otherwise, and only for 16-bit types, it runs along m or
    /// n, and goes on this many bytes after its start.
    pub transposed: Option<u32>,
}

impl SharedOperand {
    /// The shared offset of an element of the operand that starts at byte `start`. `index` is its
    /// row of `a`, or its column of `b`.
    pub fn offset_of(&self, start: u32, index: u32, k: u32, elem_bytes: u32) -> u32 {
        let width = self.swizzle_bytes;
        let (line, along) = match self.transposed {
            None => (index, k * elem_bytes),
            Some(next) => (k, index * elem_bytes / width * next + index * elem_bytes % width),
        };
        swizzled(start + line / 8 * self.stride_bytes + line % 8 * width + along, width)
    }
}

/// Where a swizzle of 0, 32, 64 or 128 bytes puts the byte at shared offset `at`.
pub fn swizzled(at: u32, swizzle_bytes: u32) -> u32 {
    at ^ (at >> 3 & swizzle_bytes.saturating_sub(16))
}

impl HopperOp {
    /// The variables that it reads or writes in place.
    pub fn vars(&self) -> &[Var] {
        match self {
            HopperOp::Wgmma(product) => &product.sums,
            _ => &[],
        }
    }
}
