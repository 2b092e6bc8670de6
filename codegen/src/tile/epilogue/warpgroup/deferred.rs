//! A tile's last chunks wait in registers, and are stored during the next tile's first k-tiles.
//! Otherwise the tensor core would be idle until staging had room for them.

use gemmc_ir::{Value, Var};

use super::staging::Staging;
use crate::lower::launch::Launch;
use crate::tile::mma::warpgroup::tiling::WGMMA_M;
use crate::tile::scheduler::persistent::{Persistent, TileSegment};

/// The least and the most k-tiles from the store of one chunk to that of the next. Stores that come
/// close together hold up the loads.
const SPACING: [u32; 2] = [2, 4];

pub struct Deferred<'a> {
    launch: &'a Launch<'a>,
    staging: &'a Staging,
    /// The number of the first chunk that waits, and a thread's words of each.
    first: u32,
    words: Vec<Vec<Var>>,
    /// The coordinates of the warp's chunk 0.
    origin: Vec<Var>,
    /// That of this tile's stores, or 0 if nothing waits.
    spacing: Var,
}

impl<'a> Deferred<'a> {
    pub fn new(launch: &'a Launch<'a>, staging: &'a Staging) -> Deferred<'a> {
        let b = &launch.b;
        let zeros = |count: u32| (0..count).map(|_| b.var(b.word(0))).collect();
        Deferred {
            launch,
            staging,
            first: staging.chunks() - staging.deferred,
            words: (0..staging.deferred).map(|_| zeros(staging.chunk_words())).collect(),
            origin: zeros(staging.view.rank()),
            spacing: b.var(b.word(0)),
        }
    }

    /// Decides whether a segment's chunks are to wait. They do if another whole tile follows.
    pub fn plan(&self, work: &Persistent, segment: &TileSegment) {
        if self.words.is_empty() {
            return;
        }
        let (launch, b, count) = (self.launch, &self.launch.b, self.staging.deferred);
        let is_dealt_whole = b.le(launch.word(&work.split_tiles), segment.tile.index);
        let spacing = (&work.steps / (count + 1)).max(SPACING[0]).min(SPACING[1]);
        let spacing = launch.word(spacing * work.steps.at_least(count * SPACING[0]));
        b.set(self.spacing, b.select(b.and(segment.has_next, is_dealt_whole), spacing, b.word(0)));
    }

    /// Stores a chunk of the tile at `origin`, or keeps it.
    pub fn offer(&self, origin: &[Value], number: u32, words: &[Value]) {
        let b = &self.launch.b;
        let Some(kept) = number.checked_sub(self.first) else {
            return self.store(origin, number, words);
        };
        self.words[kept as usize].iter().zip(words).for_each(|(&var, &word)| b.set(var, word));
        self.origin.iter().zip(origin).for_each(|(&var, &at)| b.set(var, at));
        b.when(b.eq(b.get(self.spacing), 0), || self.store(origin, number, words));
    }

    /// Frees the registers of a warp that has no tile to finish.
    pub fn clear(&self) {
        let b = &self.launch.b;
        self.words.iter().flatten().for_each(|&var| b.set(var, b.word(0)));
    }

    pub fn after_step(&self, step: Value) {
        if self.words.is_empty() {
            return;
        }
        let b = &self.launch.b;
        let values = |vars: &[Var]| vars.iter().map(|&var| b.get(var)).collect::<Vec<_>>();
        let spacing = b.get(self.spacing);
        b.when(b.lt(step, b.mul(spacing, self.staging.deferred)), || {
            for (words, kept) in self.words.iter().zip(0..) {
                b.when(b.eq(b.add(step, 1), b.mul(spacing, kept + 1)), || {
                    self.store(&values(&self.origin), self.first + kept, &values(words))
                });
            }
        });
    }

    fn store(&self, origin: &[Value], number: u32, words: &[Value]) {
        let (b, staging) = (&self.launch.b, self.staging);
        let past =
            [number / staging.in_mma_row * WGMMA_M, number % staging.in_mma_row * staging.columns];
        let mut coordinates = origin.to_vec();
        for (at, past) in coordinates.iter_mut().zip(staging.corner(past)) {
            *at = b.add(*at, past);
        }
        staging.store(self.launch, coordinates, number, words);
    }
}
