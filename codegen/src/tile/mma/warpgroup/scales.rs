//! Scales of operands whose codes the tensor core reads from shared memory as they are stored. A lane
//! loads one for a row of A, or the one that all columns of B share, a promotion before it is needed.

use gemmc_ir::{Shuffle, Value, Var};

use super::operands::PROMOTION_K;
use super::stages::StageLayout;
use super::tiling::{WARP_ROWS, WGMMA_M};
use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::source::Source;
use crate::tile::scheduler::work::WorkTile;

#[derive(Clone, Debug)]
pub enum Scales {
    /// Those of a format.
    Declared(Source),
    /// A dense tensor with one for each run of this length, or for each row.
    Computed(Source, Option<u32>),
}

/// By side and operand.
pub type BySide<T> = [Vec<Option<T>>; 2];

/// A lane's scales of one tile.
pub struct ScaleLoader<'a> {
    launch: &'a Launch<'a>,
    next: BySide<(&'a Scales, Point, Var)>,
}

impl Scales {
    /// The aligned run of rows that share them; 0 for all.
    pub fn rows(&self) -> u64 {
        if let Scales::Declared(source) = self { source.analysis.scale_rows() } else { 1 }
    }

    /// The scale of the row at `point` in the `round`-th promotion, or in the last.
    fn load(&self, launch: &Launch, point: &Point, round: Value) -> Value {
        let (b, problem) = (&launch.b, launch.problem);
        let k = Index::of(b.min(round, launch.word((problem.k() - 1) / PROMOTION_K))) * PROMOTION_K;
        let (Scales::Declared(source) | Scales::Computed(source, _)) = self;
        let mut decoder = Matrix::bind(launch, source, point).decoder();
        let at = |k: Index| point.with(problem.kernel.summed, k);
        match *self {
            Scales::Declared(_) => decoder.scale(&at(k)),
            Scales::Computed(_, Some(group)) => decoder.value(&at(k.div_rem(b, group).0)),
            Scales::Computed(_, None) => decoder.value(point),
        }
    }
}

impl<'a> ScaleLoader<'a> {
    /// Starts the loads for the k-tile `first`.
    pub fn new(layout: &'a StageLayout, work: &WorkTile<'a>, lane: Value, first: Value) -> Self {
        let (launch, b, shape) = (work.launch, &work.launch.b, &layout.shape);
        let start = |side: usize, scales: &'a Scales| {
            let mma_row = b.mul(b.rem(b.div(lane, WARP_ROWS), shape.mma_rows), WGMMA_M);
            let row = b.sum(shape.first_row(b), [mma_row, b.rem(lane, WARP_ROWS)]);
            let point = work.point(side, &[Index::of(row), Index::default()][side], 1);
            let loaded = scales.load(launch, &point, b.mul(first, layout.depth / PROMOTION_K));
            (scales, point, b.var(loaded))
        };
        let next = [0, 1].map(|side| {
            let all = layout.operands.scales[side].iter();
            all.map(|scales| Some(start(side, scales.as_ref()?))).collect()
        });
        ScaleLoader { launch, next }
    }

    /// Gives those of the promotion that starts at `k`, and starts to load the next.
    pub fn take(&self, k: &Index) -> BySide<Value> {
        let b = &self.launch.b;
        let take = |&(scales, ref point, var): &(&Scales, Point, Var)| {
            let (now, round) = (b.get(var), k.div_rem(b, PROMOTION_K).0 + 1);
            b.set(var, scales.load(self.launch, point, round.value(b)));
            now
        };
        self.next.each_ref().map(|side| side.iter().map(|it| it.as_ref().map(take)).collect())
    }
}

/// What a thread's two rows of an MMA row are scaled by, given its `own` of a `dot`'s operands.
pub fn of_rows(
    launch: &Launch,
    own: [Option<Value>; 2],
    (lane, mma_row): (Value, u32),
) -> Option<[Value; 2]> {
    let b = &launch.b;
    let both = own.into_iter().flatten().reduce(|x, y| b.mul(x, y))?;
    let holder = |down: u32| b.add(b.div(lane, 4), mma_row * WARP_ROWS + down);
    Some([0, 8].map(|down| own[0].map_or(both, |_| b.shuffle(Shuffle::Index, both, holder(down)))))
}
