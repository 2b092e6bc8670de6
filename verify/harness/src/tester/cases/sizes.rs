//! The sizes of a launch at which one part has the rows, columns and depth that a case aims at.

use super::{Aim, Planner};
use crate::data::seeded;
use gemmc_dsl::model::{DimId, DimSize, Dims, Work};

impl Planner<'_> {
    pub(super) fn dims(&self, aim: &Aim) -> Vec<u64> {
        let (geometry, all) = (&self.variant.geometry, &self.kernel.all_dims);
        let mut sizes = Sizes { all, launch: vec![aim.batch; self.kernel.dims.len()] };
        if self.kernel.product().is_none() {
            sizes.fill(aim);
        }
        let [mut rows, columns, depth] = aim.sizes;
        if let Some(roles) = &self.roles {
            roles.batches.iter().for_each(|&dim| sizes.set(dim, aim.batch));
            // The busiest expert takes over half of the rows.
            if let Some(experts) = roles.experts {
                sizes.set(experts, 3);
                rows *= 2;
            }
        }
        for (ids, size) in [(&geometry.row_dims, rows), (&geometry.column_dims, columns)] {
            let ids: Vec<DimId> = ids.iter().map(|&dim| dim as DimId).collect();
            let Some((&outermost, inner)) = ids.split_first() else { continue };
            inner.iter().for_each(|&dim| sizes.set(dim, if size > 1 { 2 } else { 1 }));
            sizes.set(outermost, size.div_ceil(all.elements(inner, &sizes.launch).max(1)));
        }
        self.summed().into_iter().for_each(|dim| sizes.set(dim, depth));
        sizes.agree();
        sizes.launch
    }

    /// The dimensions that the part sums over or reduces.
    pub(super) fn summed(&self) -> Vec<DimId> {
        match &self.part.work {
            Work::Product(product) => vec![product.summed],
            Work::General(general) => general.reduced(self.kernel).collect(),
        }
    }
}

struct Sizes<'k> {
    all: &'k Dims,
    launch: Vec<u64>,
}

impl Sizes<'_> {
    /// Keeps a layer's other parts small, but gives each split more than one of its first digit,
    /// with the last of them often cut short.
    fn fill(&mut self, aim: &Aim) {
        let rng = &mut seeded((&aim.name, aim.sizes));
        self.launch.fill_with(|| rng.u64(2..=5));
        for split in self.all.splits.iter().rev() {
            let rest = self.all.elements(&split.digits[1..], &self.launch).max(1);
            let size = rest + if rng.bool() { rest } else { rng.u64(1..=rest) };
            if size > self.all.size(split.whole, &self.launch) {
                self.set(split.whole, size);
            }
        }
    }

    /// A digit of a constant size keeps it.
    fn set(&mut self, dim: DimId, size: u64) {
        match self.all.sizes[dim] {
            DimSize::Launch => self.launch[dim] = size,
            DimSize::Const(_) => {}
            DimSize::First(_) if self.all.size(dim, &self.launch) == size => {}
            DimSize::First(split) => {
                let split = &self.all.splits[split];
                self.set(split.whole, size * self.all.elements(&split.digits[1..], &self.launch));
            }
        }
    }

    /// Gives each split whose first digit cannot round up the size that its digits cover.
    fn agree(&mut self) {
        for (index, split) in self.all.splits.iter().enumerate() {
            if split.is_exact || self.all.sizes[split.digits[0]] != DimSize::First(index) {
                self.set(split.whole, self.all.elements(&split.digits, &self.launch));
            }
        }
    }
}
