//! Sliced K: the warpgroups that share a tile's rows take its k-tiles in turn, and add up their
//! sums through shared memory. It gives a small tile more warps, to hide the latency of decoding,
//! with no fix-up through the workspace.

use gemmc_ir::{Access, Builder, HopperOp, Space, Value, Var};

use super::tiling::{WARPGROUP_SIZE, WarpgroupTiling};
use crate::tile::pipeline::{Pipeline, PipelineState};
use crate::tile::scheduler::persistent::TileSegment;
use crate::tile::thread::{issue, thread_index, warp_index};

/// A consumer's slice.
pub struct Slice<'b> {
    b: &'b Builder,
    shape: &'b WarpgroupTiling,
    number: Value,
    /// The k-tiles of others that come before its next.
    behind: Var,
    /// Where the later slices leave their sums.
    offset: u32,
}

impl<'b> Slice<'b> {
    /// Of shared memory, where a thread has so many `accumulators`.
    pub fn bytes(shape: &WarpgroupTiling, accumulators: u32) -> u32 {
        (shape.slices - 1) * shape.partners() * WARPGROUP_SIZE * accumulators * 4
    }

    pub fn new(b: &'b Builder, shape: &'b WarpgroupTiling, offset: u32) -> Slice<'b> {
        let number = b.rem(b.div(warp_index(b), 4 * shape.partners()), shape.slices);
        Slice { b, shape, number, behind: b.var(number), offset }
    }

    /// Each k-tile is one stage, and each stage is always the same slice's.
    pub fn state(&self, pipeline: &Pipeline) -> PipelineState<'b> {
        pipeline.every(self.b, self.shape.slices, self.number)
    }

    /// Its first k-tile in the next segment, which may be past the end.
    pub fn enter(&self, TileSegment { first, end, .. }: &TileSegment) -> Value {
        let (b, slices) = (self.b, self.shape.slices);
        let own = b.add(*first, b.rem(b.get(self.behind), slices));
        b.set(self.behind, b.rem(b.sub(own, *end), slices));
        own
    }

    /// Whether a k-tile is its own, given another that is.
    pub fn has(&self, step: Value, own: Value) -> Value {
        self.b.eq(self.b.rem(self.b.sub(step, own), self.shape.slices), 0)
    }

    /// Adds the later slices' sums to the first's, and says whether this is that one.
    pub fn join(&self, sums: &[Var]) -> Value {
        let (b, shape, is_first) = (self.b, self.shape, self.b.eq(self.number, 0));
        if shape.slices == 1 {
            return is_first;
        }
        let (threads, bytes) = (shape.partners() * WARPGROUP_SIZE, 4 * sums.len() as u32);
        let all = b.word(shape.groups * WARPGROUP_SIZE);
        let meet = || issue(b, HopperOp::NamedBarrier, &[b.word(1), all]);
        let own = b.mul(b.rem(b.no_hoist(thread_index(b)), threads), 16);
        let fours = || sums.chunks(4).zip((self.offset..).step_by(16 * threads as usize));
        let access = |offset: u32| Access::aligned(Space::Shared, 16).at(offset);
        // The first slice may still be reading the sums of the segment before.
        meet();
        b.when(b.not(is_first), || {
            let at = b.add(b.mul(b.sub(self.number, 1), threads * bytes), own);
            for (four, offset) in fours() {
                let words = Vec::from_iter(four.iter().map(|&sum| b.bitcast(b.get(sum))));
                b.store(access(offset), at, &words);
            }
        });
        meet();
        b.when(is_first, || {
            for (slice, (four, offset)) in
                (0..shape.slices - 1).flat_map(|slice| fours().map(move |it| (slice, it)))
            {
                let words = b.load(access(offset + slice * threads * bytes), own);
                for (&sum, word) in four.iter().zip(words) {
                    b.set(sum, b.add(b.get(sum), b.bitcast(word)));
                }
            }
        });
        is_first
    }
}
