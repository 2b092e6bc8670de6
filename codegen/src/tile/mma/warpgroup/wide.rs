//! A TMA tile of A of `f32`, which threads round to 16 bits on its way to the tensor core.

use gemmc_element::Elem;
use gemmc_ir::{Access, Builder, Space, Special, Value};

use super::decode::RegisterA;
use super::tiling::{WARP_ROWS, WGMMA_M};
use crate::math::pack;
use crate::tile::atom::interleaved;
use crate::tile::operand::tma::{LINE_BYTES, TmaTile};

/// What the four lanes that share a row read of it together.
const QUAD_BYTES: u32 = 32;

/// Where a thread reads a TMA tile.
pub(super) struct WideReader<'a> {
    pub b: &'a Builder,
    pub tma_tile: &'a TmaTile,
    /// The tensor core's type.
    pub elem: Elem,
    /// Of the TMA tile, in shared memory.
    pub start: Value,
    pub lane: Value,
}

impl WideReader<'_> {
    /// A thread's part of one line of an MMA row, `within` elements into the TMA tile's depth.
    pub fn fragment(&self, mma_row: Value, within: Value) -> RegisterA {
        let (b, lane) = (self.b, self.lane);
        let (row, warp) = (b.div(lane, 4), b.rem(b.special(Special::SubgroupIndex), 4));
        let line = b.sum(row, [b.mul(mma_row, WGMMA_M), b.mul(warp, WARP_ROWS)]);
        // The swizzle gives two neighbouring rows the same banks, so odd ones start halfway along.
        let odd = b.and(row, 1);
        let first = b.add(b.mul(odd, LINE_BYTES / 2), b.mul(b.rem(lane, 4), 8));
        let own = b.add(b.mul(line, LINE_BYTES), b.xor(first, b.mul(row, 16)));
        let start = b.add(self.start, self.tma_tile.offset_of(b, b.mul(within, 4)));
        let [upper, lower] = [0, 8].map(|down| {
            let read = [0, 1, 2, 3].map(|turn| {
                let access = Access::aligned(Space::Shared, 8).at(down * LINE_BYTES);
                let pair = b.load(access, b.add(start, b.xor(own, turn * QUAD_BYTES)));
                pack(b, self.elem, &[b.bitcast(pair[0]), b.bitcast(pair[1])])[0]
            });
            [0, 1, 2, 3].map(|place| b.select(b.eq(odd, 0), read[place], read[place ^ 2]))
        });
        let slice = |at: usize| interleaved([upper, lower].map(|row| [row[at], row[at + 1]]));
        RegisterA {
            scales: Vec::new(),
            words: vec![slice(0), slice(2)],
            factors: [(b.float(1.0), None); 2],
        }
    }
}
