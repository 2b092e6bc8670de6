//! Each warp's sums for the tiles of a panel, in shared memory, and their way to the result.

use super::deal::quad_and_lane;
use super::share::{Panel, Share};
use crate::index::Index;
use crate::lower::epilogue::Epilogue;
use gemmc_ir::{Access, Op, Shuffle, Space, Special, Value};

/// They lie by tile, warp, `dot`, tile of tokens and lane.
pub struct Sums<'a> {
    pub share: &'a Share<'a>,
    pub start: Value,
}

impl Sums<'_> {
    fn lane_bytes(&self) -> u32 {
        self.share.layout.sums_bytes / 32
    }

    fn dot_bytes(&self) -> u32 {
        self.share.layout.sums_bytes * self.share.shape.token_tiles()
    }

    fn warp_bytes(&self) -> u32 {
        self.dot_bytes() * self.share.operands.weights.len() as u32
    }

    pub fn tile_bytes(&self) -> u32 {
        self.share.shape.warps * self.warp_bytes()
    }

    /// `tile` counts within the panel.
    fn tile_start(&self, tile: Value) -> Value {
        let b = &self.share.launch.b;
        b.add(self.start, b.mul(tile, self.tile_bytes()))
    }

    /// Where a lane's own sums for a tile start.
    pub fn own_start(&self, tile: Value) -> Value {
        let b = &self.share.launch.b;
        let warp = b.mul(b.special(Special::SubgroupIndex), self.warp_bytes());
        let lane = b.mul(b.special(Special::LaneIndex), self.lane_bytes());
        b.sum(self.tile_start(tile), [warp, lane])
    }

    /// From there, an access for each tile of tokens.
    fn accesses(&self, dot: usize) -> Vec<Access> {
        let access = Access::aligned(Space::Shared, self.lane_bytes() as u8);
        let at = |i| access.at(dot as u32 * self.dot_bytes() + i * self.share.layout.sums_bytes);
        (0..self.share.shape.token_tiles()).map(at).collect()
    }

    pub fn clear(&self, panel: Panel) {
        let b = &self.share.launch.b;
        b.for_range(0, b.sub(panel.end, panel.first), 1, |tile| {
            for dot in 0..self.share.operands.weights.len() {
                for access in self.accesses(dot) {
                    let zeros = vec![b.word(0); usize::from(access.bytes) / 4];
                    b.store(access, self.own_start(tile), &zeros);
                }
            }
        });
    }

    /// Has `add` change a lane's four sums for each tile of tokens. With one token only the first
    /// column is kept.
    pub fn update(&self, at: Value, dot: usize, add: impl FnOnce(&mut [[Value; 4]])) {
        let (b, accesses) = (&self.share.launch.b, self.accesses(dot));
        let stride = 16 / self.lane_bytes() as usize;
        let load = |&access: &Access| {
            let words = b.load(access, at);
            [0, 1, 2, 3].map(|i| b.bitcast(words[i / stride]))
        };
        let mut sums: Vec<[Value; 4]> = accesses.iter().map(load).collect();
        add(&mut sums);
        for (&access, sums) in accesses.iter().zip(sums) {
            let words: Vec<_> = sums.iter().step_by(stride).map(|&sum| b.bitcast(sum)).collect();
            b.store(access, at, &words);
        }
    }

    /// Each warp adds up all warps' sums for some tiles, and takes them through the epilogue.
    pub fn finish(&self, panel: Panel) {
        let (share, b) = (self.share, &self.share.launch.b);
        let (deal, warp) = (&share.layout.deal, b.special(Special::SubgroupIndex));
        // What follows from these would otherwise be held in registers from the start.
        let (quad, lane) = (b.pinned(quad_and_lane(b).0), b.pinned(quad_and_lane(b).1));
        let has_own_sums = b.lt(lane, 4 / deal.scaling.groups());
        let columns = self.lane_bytes() / 8;
        b.for_range(warp, b.sub(panel.end, panel.first), share.shape.warps, |in_panel| {
            let tile = b.add(panel.first, in_panel);
            let (last_row, last_token) = (b.sub(share.rows_from(tile), 1), b.sub(share.tokens, 1));
            let mut epilogue = Epilogue::new(share.launch);
            let mut results = Vec::new();
            for token_tile in 0..share.shape.token_tiles() {
                let dots = 0..share.operands.weights.len() as u32;
                let dots: Vec<_> = dots.map(|dot| self.totals(in_panel, dot, token_tile)).collect();
                for i in 0..2 * columns {
                    let row = b.add(quad, i / columns * 8);
                    let token = deal.sum_token(b, lane, token_tile, i % columns);
                    let exists = b.and(b.le(row, last_row), b.le(token, last_token));
                    // Clamping lets the epilogue's loads go out together.
                    let row = Index::of(b.add(share.first_row(tile), b.min(row, last_row)));
                    let point =
                        share.row_point(&row).and(&share.token_point(b.min(token, last_token)));
                    let dots: Vec<_> = dots.iter().map(|sums| sums[i as usize]).collect();
                    results.push((
                        b.and(exists, has_own_sums),
                        epilogue.evaluate(&point, &dots),
                        point,
                    ));
                }
            }
            // An input of the epilogue may be the result itself.
            b.effect(Op::SubgroupBarrier, &[]);
            for (is_stored, value, point) in results {
                b.when(is_stored, || epilogue.store(&point, &[value]));
            }
        });
    }

    /// A lane's sums, added in a fixed order over the warps and, if need be, over its quad.
    fn totals(&self, tile: Value, dot: u32, token_tile: u32) -> Vec<Value> {
        let (b, layout) = (&self.share.launch.b, self.share.layout);
        let at =
            b.add(self.tile_start(tile), b.mul(b.special(Special::LaneIndex), self.lane_bytes()));
        let first = dot * self.dot_bytes() + token_tile * layout.sums_bytes;
        let access = Access::aligned(Space::Shared, self.lane_bytes() as u8);
        let load = |warp| b.load(access.at(first + warp * self.warp_bytes()), at);
        let parts: Vec<_> = (0..self.share.shape.warps).map(load).collect();
        let across = &[1, 2][2 - layout.deal.scaling.groups().ilog2() as usize..];
        let total = |i: usize| {
            let own = parts[1..].iter().map(|part| b.bitcast(part[i]));
            let own = own.fold(b.bitcast(parts[0][i]), |sum, part| b.add(sum, part));
            let own = b.mul(own, layout.deal.gain);
            across
                .iter()
                .fold(own, |sum, &distance| b.add(sum, b.shuffle(Shuffle::Xor, sum, distance)))
        };
        (0..parts[0].len()).map(total).collect()
    }
}
