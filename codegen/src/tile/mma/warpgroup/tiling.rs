//! How warpgroups share a tile.

use gemmc_ir::{Builder, HopperOp, Value};

use super::packed::PRODUCERS;
use crate::Arch;
use crate::arch::AtomKind;
use crate::tile::layout::Layout;
use crate::tile::operand::packed::COPY_BYTES;
use crate::tile::thread::{issue, warp_index};

pub const WARPGROUP_SIZE: u32 = 128;
/// Rows of one `wgmma`, and those of them that one warp has.
pub const WGMMA_M: u32 = 64;
pub const WARP_ROWS: u32 = 16;
/// A warp's accumulators of the widest `wgmma`. A narrower one has the first of them.
pub const ACCUMULATORS: Layout = Layout::nvidia_accumulators(WARP_ROWS, 256);
/// Each width of a routed tile has a main loop of its own.
const MOST_WIDTHS: u32 = 4;
const WIDTH_GRAIN: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WarpgroupTiling {
    /// The second operand of each `dot` is on the left.
    pub swapped: bool,
    /// Warpgroups that multiply, and the rows of MMAs that each has.
    pub groups: u32,
    pub mma_rows: u32,
    pub columns: u32,
    /// `wgmma`, or a warp's own `mma.sync`.
    pub atom: AtomKind,
    /// One more warpgroup only copies. Without it, the others do between their MMAs.
    pub has_producers: bool,
    /// K is taken in an order that gives each lane a run of 16 to decode, which `mma.sync` allows.
    pub lane_runs: bool,
    /// The bytes that the rows of dense operands are aligned to.
    pub align: u32,
    /// Results go from registers to memory, so their rows need no alignment.
    pub stores_directly: bool,
    /// Depth of a k-tile, and stages of TMA tiles, unless they are to be derived.
    pub depth: Option<u32>,
    pub stages: Option<u32>,
    pub cluster: u32,
    /// The warpgroups take whole tiles in turn, so that one multiplies while the other stores.
    pub ping_pong: bool,
    /// So many warpgroups, a power of two, have the same rows and take the k-tiles in turn.
    pub slices: u32,
    /// The columns are grouped by the matrix that their ids choose.
    pub routed: bool,
    /// The most partial tiles that a tile is cut into along K, unless that is to be weighed at launch.
    pub pieces: Option<u32>,
    /// Blocks that fit on an SM. The second is the next launch's, which fetches its weights.
    pub blocks_per_sm: u32,
}

impl WarpgroupTiling {
    pub const fn new(swapped: bool, groups: u32, mma_rows: u32, columns: u32) -> WarpgroupTiling {
        WarpgroupTiling {
            swapped,
            groups,
            mma_rows,
            columns,

            atom: AtomKind::Wgmma,
            has_producers: true,
            lane_runs: false,
            align: COPY_BYTES,
            stores_directly: false,
            depth: None,
            stages: None,
            cluster: 1,
            ping_pong: false,
            slices: 1,
            routed: false,
            pieces: None,
            blocks_per_sm: 1,
        }
    }

    /// Warpgroups that work on one k-tile.
    pub fn partners(&self) -> u32 {
        if self.ping_pong { 1 } else { self.groups / self.slices }
    }

    /// Warps that store results.
    pub fn storing_warps(&self) -> u32 {
        4 * self.groups / self.slices
    }

    pub fn rows(&self) -> u32 {
        self.partners() * self.mma_rows * WGMMA_M
    }

    pub fn tile(&self) -> [u32; 2] {
        [self.rows(), self.columns]
    }

    /// Whether MMAs run on after they are started, and read shared memory by themselves.
    pub fn is_async(&self) -> bool {
        self.atom == AtomKind::Wgmma
    }

    /// Whether so many `dots` on `mma.sync` take half of the most registers that a thread can have.
    /// The rest hold one k-step of A and B.
    pub fn fills_registers(&self, dots: usize) -> bool {
        !self.is_async() && dots as u32 * self.mma_rows * self.columns >= 256
    }

    /// Otherwise producers copy the dense tiles with `cp.async`.
    pub fn uses_tma(&self, arch: &Arch) -> bool {
        arch.has.bulk_copy && self.align == COPY_BYTES
    }

    /// Copies of under 16 bytes pass through L1, whose size limits how many are in flight. Only the
    /// widest tile has more use for that memory.
    pub fn leaves_l1(&self) -> bool {
        self.is_async() && self.align < COPY_BYTES && self.columns <= 128
    }

    /// Whether the tiles of B come by TMA.
    pub fn has_tma_b(&self, arch: &Arch) -> bool {
        self.uses_tma(arch) && !self.routed
    }

    pub fn threads(&self) -> u32 {
        (self.groups + u32::from(self.has_producers)) * WARPGROUP_SIZE
    }

    /// The threads that copy packed tiles: a block's last.
    pub fn packed_copiers(&self) -> u32 {
        if self.has_producers { PRODUCERS } else { self.threads() }
    }

    /// Which of the tile's MMA rows is this warpgroup's first.
    pub fn first_mma_row(&self, b: &Builder) -> Value {
        let group = b.div(warp_index(b), 4);
        let is_shared = self.partners() < self.groups;
        b.mul(if is_shared { b.rem(group, self.partners()) } else { group }, self.mma_rows)
    }

    /// Runs one of the instructions that order `wgmma`s. Other atoms need none.
    pub(super) fn order(&self, b: &Builder, op: HopperOp) {
        b.when(b.bool(self.is_async()), || issue(b, op, &[]));
    }

    /// This warp's first row in the tile.
    pub fn first_row(&self, b: &Builder) -> Value {
        b.add(b.mul(self.first_mma_row(b), WGMMA_M), b.mul(b.rem(warp_index(b), 4), WARP_ROWS))
    }

    /// The numbers of columns that can be multiplied, least first. A routed tile takes the first that
    /// holds its rows.
    pub fn widths(&self) -> Vec<u32> {
        let step = (self.columns / MOST_WIDTHS / WIDTH_GRAIN).max(1) * WIDTH_GRAIN;
        let count = if self.routed { MOST_WIDTHS.min(self.columns / step) } else { 1 };
        (0..count).rev().map(|less| self.columns - less * step).collect()
    }

    /// So few columns that memory, not arithmetic, is the limit.
    pub fn is_narrow(&self) -> bool {
        self.swapped && self.columns <= 64
    }
}
