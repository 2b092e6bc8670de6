//! How warpgroups share a tile.

use gemmc_ir::{Builder, Value};

use crate::tile::layout::Layout;
use crate::tile::thread::warp_index;

pub const WARPGROUP_SIZE: u32 = 128;
/// ADecoder of one `wgmma`, and those of them that one warp has.
pub const SLAB: u32 = 64;
pub const BAND: u32 = 16;
/// A warp's accumulators of the widest `wgmma`. A narrower one has the first of them.
pub const ACCUMULATORS: Layout = Layout::nvidia_accumulators(BAND, 256);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WarpgroupTiling {
    /// The second operand of each `dot` is on the left.
    pub swapped: bool,
    /// Warpgroups that multiply, and the slabs of rows that each has.
    pub groups: u32,
    pub slabs: u32,
    pub columns: u32,
    /// Depth of a step, and stages of panels, unless they are to be derived.
    pub depth: Option<u32>,
    pub stages: Option<u32>,
    pub cluster: u32,
    /// The warpgroups take whole tiles in turn, so that one multiplies while the other stores.
    pub alternating: bool,
    /// The columns are grouped by the matrix that their ids choose.
    pub routed: bool,
    /// The most pieces that a tile is cut into along K, unless that is to be weighed at launch.
    pub pieces: Option<u32>,
    /// Blocks that fit on a processor. The second is the next launch's, which fetches its weights.
    pub resident: u32,
}

impl WarpgroupTiling {
    pub const fn new(swapped: bool, groups: u32, slabs: u32, columns: u32) -> WarpgroupTiling {
        WarpgroupTiling {
            swapped,
            groups,
            slabs,
            columns,
            depth: None,
            stages: None,
            cluster: 1,
            alternating: false,
            routed: false,
            pieces: None,
            resident: 1,
        }
    }

    /// Warpgroups that work on one tile.
    pub fn partners(&self) -> u32 {
        if self.alternating { 1 } else { self.groups }
    }

    pub fn rows(&self) -> u32 {
        self.partners() * self.slabs * SLAB
    }

    pub fn threads(&self) -> u32 {
        (self.groups + 1) * WARPGROUP_SIZE
    }

    /// Which of the tile's slabs is this warpgroup's first.
    pub fn first_slab(&self, b: &Builder) -> Value {
        b.mul(if self.partners() == 1 { b.word(0) } else { b.div(warp_index(b), 4) }, self.slabs)
    }

    /// This warp's first row in the tile.
    pub fn first_row(&self, b: &Builder) -> Value {
        b.add(b.mul(self.first_slab(b), SLAB), b.mul(b.rem(warp_index(b), 4), BAND))
    }

    /// So few columns that memory, not arithmetic, is the limit.
    pub fn is_narrow(&self) -> bool {
        self.swapped && self.columns <= 64
    }
}
