//! Joins the pieces of a shared tile. Each subgroup leaves its sums in the workspace and counts
//! itself in; the last to do so adds them up in the order of K. None waits for another.

use gemmc_bundle::{Arg, COUNTER_BYTES, Check, Formula};
use gemmc_ir::{Access, Caching, Op, Shuffle, Space, Special, Type, Value, Var};

use super::persistent::{Persistent, TileSegment};
use crate::lower::launch::Launch;
use crate::lower::scratch::Scratch;
use crate::tile::thread::elect;

/// Words that a thread may have in flight while it adds pieces.
const LOADS_AHEAD: usize = 64;

pub struct FixUp<'a> {
    work: &'a Persistent,
    /// Consumer subgroups in a block.
    warps: u32,
    cluster: u32,
    /// WarpgroupAccumulators in a thread.
    sums: u32,
    piece_bytes: u32,
    /// Where its part of the workspace starts.
    start: Formula,
}

impl<'a> FixUp<'a> {
    /// A block has so many consumer `warps`, whose threads have so many `sums` each.
    pub fn new(work: &'a Persistent, [warps, sums]: [u32; 2], scratch: &mut Scratch) -> FixUp<'a> {
        let cluster = work.grid.cluster;
        let piece_bytes = cluster * warps * sums * 128;
        // A worker's pieces are of different tiles, so their sum with it numbers them all.
        let pieces = work.shared_tiles.min(1) * (&work.shared_tiles + &work.workers);
        let start = scratch.reserve(pieces * piece_bytes);
        FixUp { work, warps, cluster, sums, piece_bytes, start }
    }

    pub fn need(&self) -> Check {
        let counters = &self.work.shared_tiles * (self.cluster * self.warps * 4);
        Check {
            holds: counters.at_most(COUNTER_BYTES),
            text: "the workspace has enough counters".into(),
        }
    }

    /// Whether this subgroup now holds its part of the finished tile.
    pub fn join(&self, launch: &Launch, segment: &TileSegment, sums: &[Var]) -> Value {
        let b = &launch.b;
        let length = b.sub(segment.end, segment.first);
        let is_whole = b.eq(length, launch.word(&self.work.steps));
        let finished = b.var(is_whole);
        b.when(b.not(is_whole), || {
            let piece = PartialTile::new(self, launch, b.pinned(segment.tile.index), sums);
            // A long run's first piece of a tile comes last, and can often skip the round trip.
            let is_long = launch.word((&self.work.quota * 2).at_least(&self.work.steps + 2));
            let may_be_last = b.and(b.eq(segment.first, 0), b.ne(is_long, 0));
            b.when(may_be_last, || b.set(finished, piece.others_have_arrived(false)));
            b.when(b.not(b.get(finished)), || {
                piece.publish();
                b.set(finished, piece.others_have_arrived(true));
            });
            b.when(b.get(finished), || piece.gather());
        });
        b.get(finished)
    }
}

/// One subgroup's sums of one piece.
struct PartialTile<'a> {
    launch: &'a Launch<'a>,
    sums: &'a [Var],
    workspace: Space,
    piece_bytes: u32,
    worker: Value,
    sharers: [Value; 2],
    counter: Value,
    /// Offset of this thread's first sums in the piece that worker 0 would have.
    origin: Value,
}

impl<'a> PartialTile<'a> {
    fn new(
        handover: &FixUp,
        launch: &'a Launch<'a>,
        tile: Value,
        sums: &'a [Var],
    ) -> PartialTile<'a> {
        let (b, FixUp { work, warps, cluster, .. }) = (&launch.b, handover);
        let rank = b.rem(b.special(Special::BlockIndex), *cluster);
        let block = b.add(b.mul(tile, *cluster), rank);
        let warp = b.add(b.mul(block, *warps), b.special(Special::SubgroupIndex));
        let lane = b.widen(b.mul(b.special(Special::LaneIndex), 16));
        let origin = b.add(b.mul(b.widen(warp), handover.sums * 128), lane);
        PartialTile {
            launch,
            sums,
            workspace: Space::Buffer(launch.buffer(Arg::Workspace)),
            piece_bytes: handover.piece_bytes,
            worker: work.worker(launch),
            sharers: work.sharers(launch, tile),
            counter: b.widen(b.mul(warp, 4)),
            origin: b.add(origin, launch.wide(&handover.start)),
        }
    }

    fn access(&self, bytes: u8, index: usize) -> Access {
        Access {
            caching: Caching::Coherent,
            ..Access::aligned(self.workspace, bytes).at(index as u32 * 512)
        }
    }

    fn offset(&self, worker: Value) -> Value {
        let b = &self.launch.b;
        b.add(self.origin, b.mul(b.widen(worker), self.piece_bytes))
    }

    fn publish(&self) {
        let b = &self.launch.b;
        for (index, four) in self.sums.chunks(4).enumerate() {
            let words: Vec<Value> = four.iter().map(|&sum| b.bitcast(b.get(sum))).collect();
            b.store(self.access(16, index), self.offset(self.worker), &words);
        }
        b.effect(Op::DeviceFence, &[]);
        b.effect(Op::SubgroupBarrier, &[]);
    }

    fn others_have_arrived(&self, count_in: bool) -> Value {
        let b = &self.launch.b;
        let count = b.or_zeros(b.eq(b.special(Special::LaneIndex), 0), || {
            let args = [self.counter, b.word(count_in.into())];
            b.inst(Op::AtomicAdd(self.workspace), &args, &[Type::Word]).to_vec()
        });
        let count = b.shuffle(Shuffle::Index, count[0], 0);
        b.eq(count, b.sub(self.sharers[1], self.sharers[0]))
    }

    fn gather(&self) {
        let (b, [first, last]) = (&self.launch.b, self.sharers);
        b.effect(Op::SubgroupBarrier, &[]);
        b.effect(Op::DeviceFence, &[]);
        // The first addition commutes, so either of its pieces can stay in registers.
        let stays = b.lt(b.sub(self.worker, first), 2);
        for &sum in self.sums {
            b.set(sum, b.select(stays, b.get(sum), 0.0));
        }
        let together = (LOADS_AHEAD / self.sums.len()).clamp(1, 4) as u32;
        let end = b.select(stays, last, b.add(last, 1));
        b.for_range(first, end, together, |position| {
            let piece = |ahead: u32| {
                let at = b.add(position, ahead);
                let worker = b.select(b.and(stays, b.le(self.worker, at)), b.add(at, 1), at);
                (self.offset(worker), if ahead == 0 { b.bool(true) } else { b.lt(at, end) })
            };
            for (sums, skipped) in self.sums.chunks(LOADS_AHEAD).zip((0..).step_by(LOADS_AHEAD / 4))
            {
                let load = |(offset, exists): (Value, Value)| {
                    let load = |index| b.load(self.access(16, skipped + index), offset).to_vec();
                    let four = |index| b.or_zeros(exists, || load(index));
                    (0..sums.len() / 4).flat_map(four).collect::<Vec<_>>()
                };
                for words in (0..together).map(piece).map(load).collect::<Vec<_>>() {
                    for (&sum, word) in sums.iter().zip(words) {
                        b.set(sum, b.add(b.get(sum), b.bitcast(word)));
                    }
                }
            }
        });
        elect(b, || b.store(self.access(4, 0), self.counter, &[b.word(0)]));
    }
}
