//! Cuts a matrix into tiles that share no number, so that each is quantized alone.

use super::Planner;
use crate::window::Matrix;
use gemmc_dsl::model::NodeId;
use std::ops::Range;

/// A tile of about this many columns and elements stays in a core's cache.
const COLUMNS: u64 = 256;
const ELEMENTS: u64 = 8192;

#[derive(Default)]
pub struct Tiles {
    /// For each read whose numbers are shared, the indices that never fall.
    rising: Vec<Vec<NodeId>>,
    columns: Vec<Range<u64>>,
    rows: u64,
}

impl Planner<'_> {
    /// No two tiles meet in any of the reads `shared`.
    pub(super) fn tiles(&self, shared: &[NodeId], are_lowest: bool) -> Tiles {
        let rising = |&read: &NodeId| {
            self.place_indices(read).filter(|&index| self.facts[index].is_monotone).collect()
        };
        let mut tiles = Tiles { rising: shared.iter().map(rising).collect(), ..Tiles::default() };
        tiles.cut_columns(&self.matrix);
        tiles.rows = if are_lowest { 1 } else { tiles.rows };
        tiles
    }
}

/// Tiles for work in which elements do not meet.
pub fn plain_tiles(matrix: &Matrix) -> Tiles {
    let mut tiles = Tiles::default();
    tiles.cut_columns(matrix);
    tiles
}

impl Tiles {
    fn cut_columns(&mut self, matrix: &Matrix) {
        self.columns = self.cuts(matrix, 1, COLUMNS).collect();
        self.rows = (ELEMENTS / self.columns[0].end).max(1);
    }

    /// By rows.
    pub fn all<'t>(&'t self, matrix: &'t Matrix) -> impl Iterator<Item = [Range<u64>; 2]> {
        let band =
            move |rows: Range<u64>| self.columns.iter().map(move |it| [rows.clone(), it.clone()]);
        self.cuts(matrix, 0, self.rows).flat_map(band)
    }

    /// Ranges of at least `least` along one side.
    fn cuts(&self, matrix: &Matrix, side: usize, least: u64) -> impl Iterator<Item = Range<u64>> {
        let (extent, last) = (matrix.shape[side], matrix.shape.map(|size| size - 1));
        // Whether every read has an index that is greater from `after` on than up to `before`.
        let rises = move |before: u64, after: u64| {
            let (mut end, mut start) = (last, [0, 0]);
            (end[side], start[side]) = (before, after);
            let [mut end, mut start] = [end, start].map(|element| matrix.copies(element, 1));
            let mut rises = |&index: &NodeId| end.value(index).data < start.value(index).data;
            self.rising.iter().all(|indices| indices.iter().any(&mut rises))
        };
        let range_from = move |start: u64| {
            let mut ends = (start + least..extent).take_while(|_| rises(start, extent - 1));
            (start < extent).then(|| start..ends.find(|&end| rises(end - 1, end)).unwrap_or(extent))
        };
        std::iter::successors(range_from(0), move |range| range_from(range.end))
    }
}
