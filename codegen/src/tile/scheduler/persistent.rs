//! Deals tiles to workers, which are persistent blocks or clusters.
//!
//! Tiles that would leave a last wave part empty come first, and are shared: their k-tiles along K
//! are laid end to end, and each worker takes an equal run. The other tiles are dealt whole.

use gemmc_bundle::{Check, Formula};
use gemmc_ir::{HopperOp, Special, Value};

use super::routing::Routing;
use super::work::{TileGrid, WorkTile};
use crate::arch::PLACING_NANOSECONDS;
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, sm_count};
use crate::tile::prepass::rows::CACHED_BYTES;
use crate::tile::thread::{divide, issue};

/// The last to finish a tile adds up its partial tiles alone, so more than these gain nothing.
const MAX_PIECES: u32 = 8;
/// A wave covers this many rows before it moves on along the columns, so that what it reads at
/// once is roughly square and stays in L2.
const RASTER_ROWS: u32 = 2048;
/// Nanoseconds of any fix-up, and what a worker loses by handing over in the middle of a run.
const FIX_UP: u32 = 600;
const RUNS_DELAY: u32 = 500;

#[derive(Clone)]
pub struct Persistent {
    pub grid: TileGrid,
    /// Idle blocks make up one for each SM, or two of the next launch would share one.
    fills_device: bool,
    pub tiles: Formula,
    pub steps: Formula,
    pub split_tiles: Formula,
    /// Whether workers go on to other tiles after a partial one.
    pub in_runs: Formula,
    /// What a split tile counts as: its k-tiles, or more if runs are to start with tiles.
    span: Formula,
    /// The length of a worker's run.
    pub quota: Formula,
    pub workers: Formula,
    /// Nanoseconds of the busiest worker's k-tiles, and of the fix-up after them.
    pub load: Formula,
    pub fix_up: Formula,
    /// Tiles of the busiest worker.
    pub waves: Formula,
}

/// How tiles may be shared.
#[derive(Clone, Copy)]
pub enum StreamK {
    Never,
    /// In this many partial tiles at most, while there are workers to spare.
    Pieces(u32),
    /// Where it pays.
    Weighed,
}

/// Nanoseconds that decide whether sharing pays.
pub struct StreamKCosts {
    /// Of one k-tile, while all SMs are busy.
    pub step: Formula,
    /// What that takes longer when no other worker fetches the same, and when it misses L2 too.
    pub alone: u32,
    pub miss: u32,
    /// What each partial tile adds to a fix-up.
    pub fix_up: u32,
}

impl Persistent {
    /// A `flat` grid that takes a single wave is walked row by row.
    pub fn new(
        problem: &Problem,
        (mut grid, depth): (TileGrid, u32),
        (stream_k, times): (StreamK, &StreamKCosts),
        [flat, fills_device]: [bool; 2],
    ) -> Persistent {
        let (counts, tiles, cluster) = (grid.counts.clone(), grid.tiles(), grid.cluster);
        // SMs come in groups of an even number, which larger clusters cannot fill.
        let usable = if cluster > 2 { sm_count() - sm_count() / 11 } else { sm_count() };
        let (steps, available) = (problem.k().ceil_div(depth), (usable / cluster).max(1));
        let waves = tiles.ceil_div(&available);
        let weighed = matches!(stream_k, StreamK::Weighed);
        let limit = match stream_k {
            StreamK::Never => 1,
            StreamK::Pieces(limit) => limit,
            StreamK::Weighed => MAX_PIECES,
        };
        let fix_up = |pieces: Formula| ((pieces + 2) * times.fix_up + FIX_UP) * u32::from(weighed);
        // Equal partial tiles keep workers in step along K, so they share what they read.
        let pieces = (&available / &tiles).min(limit).min(&steps).max(1);
        let piece = steps.ceil_div(&pieces);
        // With a full wave beside the leftover tiles, no tile falls into many partial tiles.
        let leftover = tiles.min(&tiles % &available + &available);
        let shared_steps = (&leftover * &steps).ceil_div(&available);
        // Runs are out of step, so they share only what stays in L2: one side at least.
        let bytes = |side: usize| problem.dots[0][side].bytes();
        let read_again = |side: usize| bytes(side) * counts[1 - side].at_least(2);
        let misses = (read_again(0) + read_again(1)).at_least(CACHED_BYTES);

        let run = (&tiles * &steps).ceil_div(&available);
        let out_of_step = &shared_steps * (misses * times.miss + times.alone);
        let after = [fix_up(pieces), fix_up(&available / &tiles + 2) + RUNS_DELAY];
        // Sharing keeps more SMs busy, which slows each, so the k-tiles that it spares count for less.
        let worth = &times.step * 2 / 3;
        let whole = &waves * &steps * &worth;
        let in_pieces = &waves * &piece * &worth + &after[0];
        let by_runs = &run * worth + &out_of_step + &after[1];
        let runs = (&tiles * MAX_PIECES).at_least(&available)
            & bytes(0).min(bytes(1)).at_most(CACHED_BYTES)
            & (&by_runs + 1).at_most(whole.min(&in_pieces))
            & (&steps * &available).at_most(1 << 30)
            & u32::from(weighed);
        let cut = (&in_pieces + 1).at_most(&whole);
        let split_tiles = runs.select(&leftover, &cut * &tiles);
        let quota = runs.select(shared_steps, &piece);
        let span = runs.select(&steps, steps.ceil_div(&piece) * &piece);
        let workers = runs.select(&available, available.min(&tiles * steps.ceil_div(&piece)));
        let most = runs.select(&run, &waves * cut.select(&piece, &steps));
        // Idle SMs speed up the others, so the mean worker counts for a quarter beside the busiest.
        let load = (most * 3 + run) * &times.step / 4 + &runs * out_of_step;
        let fix_up = runs.select(&after[1], cut * &after[0]);
        let height = (RASTER_ROWS / (grid.tile[0] * cluster)).max(1);
        // One wave reads everything at once, so the tiles that share the wider operand go together.
        grid.group =
            Some(if flat { tiles.at_most(&available).select(1, height) } else { height.into() });
        Persistent {
            grid,
            fills_device,
            tiles,
            steps,
            split_tiles,
            in_runs: runs,
            span,
            quota,
            workers,
            load,
            fix_up,
            waves,
        }
    }

    pub fn blocks(&self) -> Formula {
        if self.fills_device { sm_count() } else { &self.workers * self.grid.cluster }
    }

    /// The tiles of one batch that read each TMA tile of a side.
    pub fn readers(&self, side: usize) -> &Formula {
        &self.grid.counts[1 - side]
    }

    /// Whether all that read a TMA tile of a side do so at about the same time.
    pub fn reads_at_once(&self, side: usize) -> Formula {
        let [down, along] = &self.grid.counts;
        let height = self.grid.group.as_ref().unwrap_or(down);
        let together = match side {
            0 => (down.min(height) * along).at_most(&self.workers),
            _ => down.at_most(height),
        };
        together & self.grid.batches.equals(1) & self.split_tiles.equals(0)
    }

    pub fn need(&self) -> Check {
        Check { holds: self.tiles.at_most(1 << 30), text: "there are at most 2^30 tiles".into() }
    }

    pub fn worker(&self, launch: &Launch) -> Value {
        launch.b.div(launch.b.special(Special::BlockIndex), self.grid.cluster)
    }

    /// Where a worker's run starts and stops among the shared k-tiles, and its first whole tile.
    fn share(&self, launch: &Launch, worker: Value) -> [Value; 3] {
        let b = &launch.b;
        let [shared, span, quota] =
            [&self.split_tiles, &self.span, &self.quota].map(|f| launch.word(f));
        let start = b.mul(worker, quota);
        let stop =
            b.select(b.eq(shared, 0), b.word(0), b.min(b.add(start, quota), b.mul(shared, span)));
        [start, stop, b.add(shared, worker)]
    }

    /// Has a block without work stay until the next launch's have been placed.
    pub fn keep_place(&self, launch: &Launch) {
        if !self.fills_device {
            return;
        }
        let (b, [start, stop, whole]) = (&launch.b, self.share(launch, self.worker(launch)));
        let is_idle = b.and(b.le(stop, start), b.le(launch.word(&self.tiles), whole));
        b.when(is_idle, || {
            issue(
                b,
                HopperOp::Sleep,
                &[launch.word(((&self.load + &self.fix_up) / 2).min(PLACING_NANOSECONDS))],
            )
        });
    }

    /// Runs `body` on each of this worker's segments. Every role walks the same ones.
    pub fn for_each<'l>(&'l self, launch: &'l Launch, body: impl FnOnce(&TileSegment<'l>)) {
        if let Some((_, routing)) = &self.grid.routing {
            return self.for_each_routed(launch, routing, body);
        }
        let b = &launch.b;
        let [tiles, steps, span] = [&self.tiles, &self.steps, &self.span].map(|f| launch.word(f));
        // One word holds the place: a shared k-tile, or past all of those, a whole tile.
        let shared = launch.word(&self.split_tiles * &self.span);
        let or_whole = |at: Value, [_, stop, whole]: [Value; 3]| {
            b.select(b.lt(at, stop), at, b.add(shared, whole))
        };
        let (share, last) = (self.share(launch, self.worker(launch)), b.add(shared, tiles));
        let place = b.var(or_whole(share[0], share));
        let header = || {
            let at = b.get(place);
            (b.lt(at, last), at)
        };
        b.repeat_while(header, |at| {
            let [tile, first, end] = [b.sub(at, shared), b.word(0), steps].map(|it| b.var(it));
            let take_shared = || {
                let (at, share) =
                    (b.no_hoist(at), self.share(launch, b.no_hoist(self.worker(launch))));
                let index = b.div(at, span);
                let origin = b.mul(index, span);
                b.set(tile, index);
                b.set(first, b.sub(at, origin));
                b.set(end, b.min(b.sub(share[1], origin), steps));
                b.set(place, or_whole(b.add(origin, span), share));
            };
            let take_whole = || b.set(place, b.add(at, b.div(launch.blocks(), self.grid.cluster)));
            b.branch(b.lt(at, shared), take_shared, take_whole);
            let (tile, first, end) = (b.get(tile), b.get(first), b.get(end));
            let has_next = b.lt(b.get(place), last);
            body(&TileSegment { tile: self.grid.locate(launch, tile, None), first, end, has_next });
        });
    }

    /// Deals the tiles of the routing's entries up to the first spare one. Those whose ids are out
    /// of range have no k-tiles.
    fn for_each_routed<'l>(
        &'l self,
        launch: &'l Launch,
        routing: &Routing,
        body: impl FnOnce(&TileSegment<'l>),
    ) {
        let b = &launch.b;
        let in_entry = launch.word(&self.grid.counts[0] * launch.problem.batch());
        let (next, entries) = (b.var(self.worker(launch)), launch.word(&self.grid.counts[1]));
        let header = || {
            let (entry, tile) = divide(b, b.get(next), in_entry);
            let routed = routing.tile(launch, b.min(entry, b.sub(entries, 1)));
            (b.and(b.lt(entry, entries), b.ne(routed.count, 0)), (routed, tile))
        };
        b.repeat_while(header, |(routed, tile)| {
            b.set(next, b.add(b.get(next), launch.blocks()));
            let end = b.select(routed.has_matrix, launch.word(&self.steps), 0);
            let tile = self.grid.locate(launch, tile, Some(routed));
            body(&TileSegment { tile, first: b.word(0), end, has_next: b.bool(true) });
        });
    }

    /// The first and last workers that have a partial tile of a split tile.
    pub fn sharers(&self, launch: &Launch, tile: Value) -> [Value; 2] {
        let b = &launch.b;
        let origin = b.mul(tile, launch.word(&self.span));
        let last = b.add(origin, b.sub(launch.word(&self.steps), 1));
        [origin, last].map(|step| b.div(step, launch.word(&self.quota)))
    }
}

/// The k-tiles `first..end` of one tile.
pub struct TileSegment<'l> {
    pub tile: WorkTile<'l>,
    pub first: Value,
    pub end: Value,
    /// Whether the worker has another.
    pub has_next: Value,
}
