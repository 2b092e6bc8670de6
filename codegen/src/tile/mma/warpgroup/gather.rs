//! Fills the stages of a routed product. The rows of B lie anywhere, so a warpgroup gathers them by
//! `cp.async`.

use gemmc_ir::Value;

use super::stages::StageLayout;
use super::tiling::WARPGROUP_SIZE;
use crate::index::Index;
use crate::tile::operand::packed::COPY_BYTES;
use crate::tile::operand::tensor_map::TensorView;
use crate::tile::operand::tma::LINE_BYTES;
use crate::tile::pipeline::Stage;
use crate::tile::scheduler::work::WorkTile;

/// The threads that share a line, and the lines that a warpgroup copies at once.
const CHUNKS: u32 = LINE_BYTES / COPY_BYTES;
const PASS_LINES: u32 = WARPGROUP_SIZE / CHUNKS;

/// What one thread copies of one tile.
pub struct Gather<'a> {
    layout: &'a StageLayout<'a>,
    work: &'a WorkTile<'a>,
    thread: Value,
    /// Where its rows start: for each B, then for each tile of factors, and in those for each pass.
    starts: Vec<Vec<Value>>,
}

impl<'a> Gather<'a> {
    pub fn new(layout: &'a StageLayout, work: &'a WorkTile, thread: Value) -> Gather<'a> {
        let (launch, b) = (work.launch, &work.launch.b);
        let starts = |view: &TensorView, own: Value, step: u32| {
            let point = |first| work.point(1, &(Index::of(own) + first), 1);
            let passes = (0..layout.shape.columns).step_by(step as usize);
            passes.map(|first| view.row_start(launch, &point(first))).collect()
        };
        let line = b.div(thread, CHUNKS);
        let codes = layout.b_operands.iter().map(|(it, _)| starts(&it.view, line, PASS_LINES));
        let factors = layout.factors.iter().flatten();
        let factors = factors.map(|(it, _)| starts(&it.view, thread, WARPGROUP_SIZE));
        Gather { layout, work, thread, starts: codes.chain(factors).collect() }
    }

    /// Starts its share of a stage from `k` on, as far as the tile is multiplied. Rows past the
    /// last repeat it.
    pub fn load(&self, stage: Stage, k: Value) {
        let &Gather { layout, work, thread, .. } = self;
        let (launch, b, shape) = (work.launch, &work.launch.b, &layout.shape);
        let (count, mut starts) = (work.count(1), self.starts.iter());
        let own = [b.div(thread, CHUNKS), b.rem(thread, CHUNKS)];
        for ((tile, offset), starts) in layout.b_operands.iter().zip(&mut starts) {
            for (&start, first) in starts.iter().zip((0..).step_by(PASS_LINES as usize)) {
                let narrower = shape.widths().into_iter().rfind(|&it| it <= first).unwrap_or(0);
                b.when(b.or(b.bool(narrower == 0), b.lt(b.word(narrower), count)), || {
                    let to = (stage, offset + first * LINE_BYTES);
                    tile.gather(launch, to, own, [start, k]);
                });
            }
        }
        for ((tile, offset), starts) in layout.factors.iter().flatten().zip(starts) {
            for (&start, first) in starts.iter().zip((0..).step_by(WARPGROUP_SIZE as usize)) {
                let column = b.add(thread, first);
                b.when(b.lt(column, shape.columns), || {
                    tile.gather(launch, stage.at(b, *offset), column, [start, k])
                });
            }
        }
    }
}
