//! Where a thread stands in its block's tile.

use gemmc_ir::{Special, Value};

use super::shape::{SimtPlan, SimtTiling, Tier, WeightRoute};
use crate::index::{Index, Point};
use crate::tile::scheduler::work::WorkTile;

pub struct ThreadPlace<'l> {
    pub work: &'l WorkTile<'l>,
    shape: SimtTiling,
    layout: WeightRoute,
    /// Along K, and across it.
    pub lane: Value,
    pub group: Value,
}

impl<'l> ThreadPlace<'l> {
    pub fn new(work: &'l WorkTile, plan: &SimtPlan) -> ThreadPlace<'l> {
        let (b, shape) = (&work.launch.b, plan.shape);
        let thread = b.special(Special::ThreadIndex);
        // Neighbouring threads read neighbouring bytes, but lanes that fold stay together.
        let adjacent = if plan.layout == WeightRoute::Lines && shape.tier < Tier::Matrix {
            shape.lanes
        } else {
            plan.fold
        };
        let (near, rest) = (b.rem(thread, adjacent), b.div(thread, adjacent));
        let far = if adjacent == shape.lanes { b.word(0) } else { b.div(rest, shape.groups) };

        let (lane, group) = (b.add(near, b.mul(far, adjacent)), b.rem(rest, shape.groups));
        ThreadPlace { work, shape, layout: plan.layout, lane, group }
    }

    /// The thread's `own`-th column with the batch, and its number in the block. Where columns
    /// share words, a thread's are known to be an aligned run.
    pub fn own_column(&self, own: u32) -> (Point, Value) {
        let (b, problem, rows) = (&self.work.launch.b, self.work.launch.problem, self.shape.rows);
        let first = b.mul(self.group, rows);
        // Quads that read together then take neighbouring rows, which start in different banks.
        let in_block = match self.shape.tier {
            Tier::Registers => b.add(self.group, own * self.shape.groups),
            _ => b.add(first, own),
        };
        let point = match problem.columns.last() {
            Some(&last) if self.layout == WeightRoute::Columns => {
                let start = self.work.point(1, &Index::of(first), rows);
                start.with(last, start.at(last) + own)
            }
            _ => self.work.point(1, &Index::of(in_block), 1),
        };
        (point, in_block)
    }
}
