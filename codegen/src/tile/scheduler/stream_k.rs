//! Joins the partial tiles of a split tile. Each warp leaves its accumulators in the workspace and
//! counts itself in; the last to do so adds them up in a fixed order. One of them first looks a few
//! times whether the others have arrived, to spare itself that. None waits for longer.

use gemmc_bundle::{Arg, Check, Formula};
use gemmc_ir::{Access, Caching, Op, Shuffle, Space, Special, Type, Value, Var};

use super::persistent::{Persistent, TileSegment};
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::scratch::Scratch;
use crate::tile::thread::elect;

/// Words that a thread may have in flight while it adds partial tiles.
const LOADS_AHEAD: usize = 64;
/// Each takes a trip to L2.
const MOST_LOOKS: u32 = 12;
/// With fewer, looking takes longer than one SM does to add up a whole tile.
const SPREAD_ACCUMULATORS: u32 = 64;

pub struct FixUp<'a> {
    work: &'a Persistent,
    /// Consumer warps in a block.
    warps: u32,
    cluster: u32,
    /// Accumulators in a thread.
    accumulators: u32,
    has_spare_registers: bool,
    piece_bytes: u32,
    /// Where its part of the workspace starts.
    start: Formula,
}

impl<'a> FixUp<'a> {
    /// A block has so many consumer `warps`, whose threads have so many `accumulators` and `registers` each.
    pub fn new(
        work: &'a Persistent,
        [warps, accumulators, registers]: [u32; 3],
        scratch: &mut Scratch,
    ) -> FixUp<'a> {
        let cluster = work.grid.cluster;
        let piece_bytes = cluster * warps * accumulators * 128;
        // A worker's partial tiles are of different tiles, so their sum with it numbers them all.
        let pieces = work.split_tiles.min(1) * (&work.split_tiles + &work.workers);
        let start = scratch.reserve(pieces * piece_bytes);
        let has_spare_registers = registers >= accumulators + 2 * LOADS_AHEAD as u32 + 32;
        FixUp { work, warps, cluster, accumulators, has_spare_registers, piece_bytes, start }
    }

    pub fn need(&self, problem: &Problem) -> Check {
        let counters = &self.work.split_tiles * (self.cluster * self.warps * 4);
        Check {
            holds: counters.at_most(problem.counters.len() as u32),
            text: "the workspace has enough counters".into(),
        }
    }

    /// Whether each worker starts the sums of other warps, so that all SMs share in adding up.
    fn is_spread(&self) -> Formula {
        self.work.in_runs.equals(0) * u32::from(self.accumulators >= SPREAD_ACCUMULATORS)
    }

    /// Whether this warp now holds its part of the finished tile.
    pub fn join(&self, launch: &Launch, segment: &TileSegment, accumulators: &[Var]) -> Value {
        let b = &launch.b;
        let length = b.sub(segment.end, segment.first);
        let is_whole = b.eq(length, launch.word(&self.work.steps));
        let finished = b.var(is_whole);
        b.when(b.not(is_whole), || {
            let piece =
                PartialTile::new(self, launch, b.no_hoist(segment.tile.index), accumulators);
            // A long run's first partial tile comes last, and can often skip the round trip.
            let is_long = (&self.work.quota * 2).at_least(&self.work.steps + 2);
            let looks = launch.word((self.is_spread() * MOST_LOOKS).max(is_long));
            let looks = b.var(b.select(b.eq(piece.turn, 0), looks, 0));
            let goes_on = || (b.and(b.ne(b.get(looks), 0), b.not(b.get(finished))), ());
            b.repeat_while(goes_on, |()| {
                b.set(looks, b.sub(b.get(looks), 1));
                b.set(finished, piece.others_have_arrived(false));
            });
            b.when(b.not(b.get(finished)), || {
                piece.publish();
                b.set(finished, piece.others_have_arrived(true));
            });
            b.when(b.get(finished), || piece.gather());
        });
        b.get(finished)
    }
}

/// One warp's accumulators of one partial tile.
struct PartialTile<'a> {
    launch: &'a Launch<'a>,
    accumulators: &'a [Var],
    workspace: Space,
    piece_bytes: u32,
    ahead: usize,
    worker: Value,
    /// The first worker that has a partial tile, and how many have.
    first: Value,
    pieces: Value,
    /// The partial tile that the sum starts with, and this one's turn in it.
    start: Value,
    turn: Value,
    counter: Value,
    /// Offset of this thread's first accumulators in the partial tile that worker 0 would have.
    origin: Value,
}

impl<'a> PartialTile<'a> {
    fn new(
        fix_up: &FixUp,
        launch: &'a Launch<'a>,
        tile: Value,
        accumulators: &'a [Var],
    ) -> PartialTile<'a> {
        let (b, FixUp { work, warps, cluster, .. }) = (&launch.b, fix_up);
        let rank = b.rem(b.special(Special::BlockIndex), *cluster);
        let block = b.add(b.mul(tile, *cluster), rank);
        let warp = b.add(b.mul(block, *warps), b.special(Special::SubgroupIndex));
        let lane = b.widen(b.mul(b.special(Special::LaneIndex), 16));
        let origin = b.add(b.mul(b.widen(warp), fix_up.accumulators * 128), lane);
        let ([first, last], worker) = (work.sharers(launch, tile), work.worker(launch));
        let pieces = b.add(b.sub(last, first), 1);
        // Unlike a select, multiplying by 0 or 1 holds no predicate across the main loop.
        let own = b.no_hoist(b.special(Special::SubgroupIndex));
        let start = b.rem(b.mul(own, launch.word(fix_up.is_spread())), pieces);
        let turn = b.sub(b.sub(worker, first), start);
        PartialTile {
            launch,
            accumulators,
            workspace: Space::Buffer(launch.buffer(Arg::Workspace)),
            piece_bytes: fix_up.piece_bytes,
            ahead: if fix_up.has_spare_registers { 2 * LOADS_AHEAD } else { LOADS_AHEAD },
            worker,
            first,
            pieces,
            start,
            turn: b.min(turn, b.add(turn, pieces)),
            counter: b.widen(b.add(b.mul(warp, 4), launch.problem.counters.start)),
            origin: b.add(origin, launch.wide(&fix_up.start)),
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
        for (index, four) in self.accumulators.chunks(4).enumerate() {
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
            b.inst(Op::AcquiringAdd(self.workspace), &args, &[Type::Word]).to_vec()
        });
        let count = b.shuffle(Shuffle::Index, count[0], 0);
        b.eq(count, b.sub(self.pieces, 1))
    }

    fn gather(&self) {
        let b = &self.launch.b;
        b.effect(Op::SubgroupBarrier, &[]);
        elect(b, || b.store(self.access(4, 0), self.counter, &[b.word(0)]));
        // The first addition commutes, so either of its partial tiles can stay in registers.
        let stays = b.lt(self.turn, 2);
        for &sum in self.accumulators {
            b.set(sum, b.select(stays, b.get(sum), 0.0));
        }
        let together = (self.ahead / self.accumulators.len()).clamp(1, 4) as u32;
        let end = b.select(stays, b.sub(self.pieces, 1), self.pieces);
        b.for_range(0, end, together, |position| {
            let piece = |ahead: u32| {
                let at = b.add(position, ahead);
                let turn = b.select(b.and(stays, b.le(self.turn, at)), b.add(at, 1), at);
                let number = b.add(turn, self.start);
                let worker = b.add(self.first, b.min(number, b.sub(number, self.pieces)));
                (self.offset(worker), if ahead == 0 { b.bool(true) } else { b.lt(at, end) })
            };
            for (accumulators, skipped) in
                self.accumulators.chunks(LOADS_AHEAD).zip((0..).step_by(LOADS_AHEAD / 4))
            {
                let load = |(offset, exists): (Value, Value)| {
                    let load = |index| b.load(self.access(16, skipped + index), offset).to_vec();
                    let four = |index| b.or_zeros(exists, || load(index));
                    (0..accumulators.len() / 4).flat_map(four).collect::<Vec<_>>()
                };
                for words in (0..together).map(piece).map(load).collect::<Vec<_>>() {
                    for (&sum, word) in accumulators.iter().zip(words) {
                        b.set(sum, b.add(b.get(sum), b.bitcast(word)));
                    }
                }
            }
        });
    }
}
