//! Deals tiles to workers, which are persistent blocks or clusters.
//!
//! Tiles that would leave a last wave part empty come first, and are shared: their steps along K
//! are laid end to end, and each worker takes an equal run. The other tiles are dealt whole.

use super::cost::Times;
use super::design::{Design, Shape, Side};
use super::ring::run;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::prepass::CACHED_BYTES;
use crate::lower::problem::processors;
use crate::lower::routing::{RoutedTile, Routing};
use gemmc_bundle::{Check, Formula};
use gemmc_ir::{HopperOp, Special, Value};

/// The last to finish a tile adds up its pieces alone, so more than these gain nothing.
const MAX_PIECES: u32 = 8;
/// A wave covers this many rows before it moves on along the columns, so that what it reads at
/// once is roughly square and stays in L2.
const BAND_ROWS: u32 = 2048;
/// Nanoseconds that a worker loses by handing over in the middle of a run.
const RUNS_DELAY: u32 = 4000;
/// Nanoseconds from the end of one launch until the blocks of the next but one have their places.
const PLACING: u32 = 3000;

#[derive(Clone)]
pub struct Work {
    routing: Option<Routing>,
    /// Rows of one block, and columns.
    tile: [u32; 2],
    cluster: u32,
    /// Idle blocks make up one for each processor, or two of the next launch would share one.
    fills_device: bool,
    /// Along the rows and the columns of one batch. A cluster's blocks take adjacent rows.
    counts: [Formula; 2],
    /// Of the first count, how many make a band.
    height: Formula,
    batches: Formula,
    pub tiles: Formula,
    pub steps: Formula,
    pub shared_tiles: Formula,
    /// What a shared tile counts as: its steps, or more if runs are to start with tiles.
    span: Formula,
    /// The length of a worker's run.
    pub quota: Formula,
    pub workers: Formula,
    /// Nanoseconds of the busiest worker's steps, with what sharing costs it.
    pub load: Formula,
    /// Tiles of the busiest worker.
    pub waves: Formula,
}

/// How tiles may be shared.
#[derive(Clone, Copy)]
pub enum Sharing {
    Never,
    /// In this many pieces at most, while there are workers to spare.
    Pieces(u32),
    /// Where it pays.
    Weighed,
}

impl Work {
    pub fn new(design: &Design, sharing: Sharing, times: Times) -> Work {
        let Design { problem, shape, depth, operands, .. } = design;
        let (rows, Shape { columns, cluster, .. }, depth) = (shape.rows(), *shape, *depth);
        let routing = operands.routing.clone();
        let across = routing.as_ref().map_or(problem.n().ceil_div(columns), Routing::tiles);
        let counts = [problem.m().ceil_div(rows * cluster), across];
        let tiles = &counts[0] * &counts[1] * problem.batch();
        // Processors come in groups of an even number, which larger clusters cannot fill.
        let usable = if cluster > 2 { processors() - processors() / 11 } else { processors() };
        let (steps, available) = (problem.k().ceil_div(depth), (usable / cluster).max(1));
        let waves = tiles.ceil_div(&available);
        let whole = &waves * &steps * times.step;
        let (limit, handover) = match sharing {
            Sharing::Never => (1, 0),
            Sharing::Pieces(limit) => (limit, 0),
            Sharing::Weighed => (MAX_PIECES, times.handover / 2),
        };
        // Equal pieces keep workers in step along K, so they share what they read.
        let pieces = (&available / &tiles).min(limit).min(&steps).max(1);
        let piece = steps.ceil_div(&pieces);
        let in_pieces = &waves * &piece * times.step + (pieces + 2) * handover;
        // With a full wave beside the leftover tiles, no tile falls into many pieces.
        let leftover = tiles.min(&tiles % &available + &available);
        let shared_steps = (&leftover * &steps).ceil_div(&available);
        // Runs are out of step, so they share only what stays in L2: one side at least. Fetching
        // codes again costs little, but dense panels make a step a third longer.
        let bytes = |side: usize| problem.dots[0][side].bytes();
        let read_again = |side: usize| bytes(side) * counts[1 - side].at_least(2);
        let misses = (read_again(0) + read_again(1)).at_least(CACHED_BYTES);
        let lost = if design.strip_ring.is_some() { 0 } else { times.step / 3 };
        let run = (&tiles * &steps).ceil_div(&available);
        let in_runs = run * times.step
            + misses * &shared_steps * lost
            + (&available / &tiles + 2) * handover
            + RUNS_DELAY;
        let weighed = matches!(sharing, Sharing::Weighed);
        let runs = (&tiles * MAX_PIECES).at_least(&available)
            & bytes(0).min(bytes(1)).at_most(CACHED_BYTES)
            & (&in_runs + 1).at_most(whole.min(&in_pieces))
            & (&steps * &available).at_most(1 << 30)
            & u32::from(weighed);
        let cut = (&in_pieces + 1).at_most(&whole);
        let shared_tiles = runs.select(&leftover, cut * &tiles);
        let quota = runs.select(shared_steps, &piece);
        let span = runs.select(&steps, steps.ceil_div(&piece) * &piece);
        let workers = runs.select(&available, available.min(&tiles * steps.ceil_div(&piece)));
        let load = whole.min(in_pieces).min(runs.select(in_runs, &whole));
        let band = (BAND_ROWS / (rows * cluster)).max(1);
        // One wave reads everything at once, so the tiles that share the wider panels go together.
        let height = match design.waits_on_latency() {
            true => tiles.at_most(&available).select(1, band),
            false => band.into(),
        };
        let tile = [rows, columns];
        Work {
            routing,
            tile,
            cluster,
            fills_device: shape.resident > 1,
            counts,
            height,
            batches: problem.batch(),
            tiles,
            steps,
            shared_tiles,
            span,
            quota,
            workers,
            load,
            waves,
        }
    }

    pub fn blocks(&self) -> Formula {
        if self.fills_device { processors() } else { &self.workers * self.cluster }
    }

    /// The tiles of one batch that read each panel of a side.
    pub fn readers(&self, side: Side) -> &Formula {
        &self.counts[1 - side as usize]
    }

    /// Whether all that read a panel of a side do so at about the same time.
    pub fn reads_at_once(&self, side: Side) -> Formula {
        let [down, across] = &self.counts;
        let together = match side {
            Side::Left => (down.min(&self.height) * across).at_most(&self.workers),
            Side::Right => down.at_most(&self.height),
        };
        together & self.batches.equals(1) & self.shared_tiles.equals(0)
    }

    pub fn need(&self) -> Check {
        Check { holds: self.tiles.at_most(1 << 30), text: "there are at most 2^30 tiles".into() }
    }

    pub fn worker(&self, launch: &Launch) -> Value {
        launch.b.div(launch.b.special(Special::BlockIndex), self.cluster)
    }

    /// Where a worker's run starts and stops among the shared steps, and its first whole tile.
    fn share(&self, launch: &Launch) -> [Value; 3] {
        let (b, worker) = (&launch.b, self.worker(launch));
        let [shared, span, quota] =
            [&self.shared_tiles, &self.span, &self.quota].map(|f| launch.word(f));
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
        let (b, [start, stop, whole]) = (&launch.b, self.share(launch));
        let is_idle = b.and(b.le(stop, start), b.le(launch.word(&self.tiles), whole));
        b.when(is_idle, || run(b, HopperOp::Sleep, &[launch.word((&self.load / 2).min(PLACING))]));
    }

    /// Runs `body` on each of this worker's segments. Every role walks the same ones.
    pub fn for_each(&self, launch: &Launch, body: impl FnOnce(&Segment)) {
        if let Some(routing) = &self.routing {
            return self.for_each_routed(launch, routing, body);
        }
        let (b, [start, stop, whole]) = (&launch.b, self.share(launch));
        let [tiles, steps, span] = [&self.tiles, &self.steps, &self.span].map(|f| launch.word(f));
        let (position, next_whole) = (b.var(start), b.var(whole));
        let header = || {
            let (at, whole) = (b.get(position), b.get(next_whole));
            (b.or(b.lt(at, stop), b.lt(whole, tiles)), (at, whole))
        };
        b.repeat_while(header, |(at, whole)| {
            let [tile, first, end] = [whole, b.word(0), steps].map(|value| b.var(value));
            let take_shared = || {
                let at = b.pinned(at);
                let index = b.div(at, span);
                let origin = b.mul(index, span);
                b.set(tile, index);
                b.set(first, b.sub(at, origin));
                b.set(end, b.min(b.sub(stop, origin), steps));
                b.set(position, b.add(origin, span));
            };
            let take_whole =
                || b.set(next_whole, b.add(whole, b.div(launch.blocks(), self.cluster)));
            b.branch(b.lt(at, stop), take_shared, take_whole);
            let has_next = b.or(b.lt(b.get(position), stop), b.lt(b.get(next_whole), tiles));
            body(&Segment {
                tile: b.get(tile),
                first: b.get(first),
                end: b.get(end),
                has_next,
                routed: None,
            });
        });
    }

    /// Deals the tiles of the routing's entries as if its spare ones were not there.
    fn for_each_routed(&self, launch: &Launch, routing: &Routing, body: impl FnOnce(&Segment)) {
        let b = &launch.b;
        let in_entry = launch.word(&self.counts[0] * launch.problem.batch());
        let next = b.var(self.worker(launch));
        b.for_range(0, launch.word(&self.counts[1]), 1, |entry| {
            let routed = routing.tile(launch, entry);
            b.when(b.ne(routed.count, 0), || {
                let header = || {
                    let tile = b.get(next);
                    (b.lt(tile, in_entry), tile)
                };
                b.repeat_while(header, |tile| {
                    b.set(next, b.add(tile, b.div(launch.blocks(), self.cluster)));
                    let (first, end) = (b.word(0), launch.word(&self.steps));
                    body(&Segment {
                        tile,
                        first,
                        end,
                        has_next: b.bool(true),
                        routed: Some(routed),
                    });
                });
                b.set(next, b.sub(b.get(next), in_entry));
            });
        });
    }

    /// The first and last workers that have a piece of a shared tile.
    pub fn sharers(&self, launch: &Launch, tile: Value) -> [Value; 2] {
        let b = &launch.b;
        let origin = b.mul(tile, launch.word(&self.span));
        let last = b.add(origin, b.sub(launch.word(&self.steps), 1));
        [origin, last].map(|step| b.div(step, launch.word(&self.quota)))
    }

    /// Where this block's part of a tile lies. Its rows may be past the last.
    pub fn place(&self, launch: &Launch, segment: &Segment) -> Place {
        let (b, tile, routed) = (&launch.b, segment.tile, segment.routed.as_ref());
        let down = launch.word(&self.counts[0]);
        let across = if routed.is_some() { b.word(1) } else { launch.word(&self.counts[1]) };
        let divide = |value: Value, divisor: Value| {
            let quotient = b.div(value, divisor);
            (quotient, b.sub(value, b.mul(quotient, divisor)))
        };
        let (batch, tile) = match launch.problem.batches[..] {
            [] => (b.word(0), tile),
            _ => divide(tile, b.mul(down, across)),
        };
        let height = launch.word(&self.height);
        let (band, within) = divide(tile, b.mul(across, height));
        let top = b.mul(band, height);
        let (column, row) = divide(within, b.min(b.sub(down, top), height));
        let rank = b.rem(b.special(Special::BlockIndex), self.cluster);
        let among_readers = [column, b.add(top, row)];
        let row = b.add(b.mul(b.add(top, row), self.cluster), rank);
        let last = || launch.word(launch.problem.m().ceil_div(self.tile[0]) - 1);
        let inner_row = if self.cluster > 1 { b.min(row, last()) } else { row };
        let batch = launch.unflatten(&launch.problem.batches, &Index::of(batch));
        let (column, column_end) = match routed {
            Some(routed) => (Index::of(routed.first), b.add(routed.first, routed.count)),
            None => (Index::of(column) * self.tile[1], launch.word(launch.problem.n())),
        };
        Place {
            inner_row: Index::of(inner_row) * self.tile[0],
            batch: routed.map_or(batch.clone(), |routed| batch.and(&routed.expert)),
            row: Index::of(row) * self.tile[0],
            column,
            column_end,
            among_readers,
        }
    }
}

/// The steps `first..end` of one tile.
pub struct Segment {
    pub tile: Value,
    pub first: Value,
    pub end: Value,
    /// Whether the worker has another.
    pub has_next: Value,
    /// The routing's entry, among whose tiles `tile` then counts.
    routed: Option<RoutedTile>,
}

pub struct Place {
    pub batch: Point,
    pub row: Index,
    /// `row`, or that of the last tile if it is past the matrix.
    pub inner_row: Index,
    pub column: Index,
    /// Columns from this one on are not the tile's to write.
    pub column_end: Value,
    among_readers: [Value; 2],
}

impl Place {
    pub fn first(&self, side: Side) -> &Index {
        if side == Side::Left { &self.row } else { &self.column }
    }

    /// Which of [`Work::readers`] this tile is.
    pub fn among_readers(&self, side: Side) -> Value {
        self.among_readers[side as usize]
    }
}
