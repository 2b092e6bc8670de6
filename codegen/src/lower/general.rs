//! A general part, and how it meets the product before it.

use gemmc_dsl::model::{DimId, DimSize, Dims, General, Kernel, ParamId, Product, Target};

/// The most neighbours that a product is asked to keep together.
const MOST_NEIGHBOURS: u32 = 16;

#[derive(Clone, Copy, Debug)]
pub struct GeneralPart<'k> {
    pub kernel: &'k Kernel,
    pub general: &'k General,
    pub target: Target,
}

impl GeneralPart<'_> {
    /// The temporary through which it reads `product`.
    pub fn input_of(&self, product: &Product) -> Option<ParamId> {
        let writer = self
            .kernel
            .parts
            .iter()
            .find(|part| part.product().is_some_and(|it| std::ptr::eq(it, product)))?;
        writer.target.param()
    }

    /// If it writes one element for each of `product`'s, from others nearby along the last
    /// dimension: the length of the aligned runs within which it reads.
    pub fn neighbourhood(&self, product: &Product) -> Option<u32> {
        let (all, general, &last) =
            (&self.kernel.all_dims, self.general, product.result_dims.last()?);
        let (over, rows) = (all.set_of(&product.result_dims), general.rows.unwrap_or(0));
        let written = &self.kernel.output(self.target).dims[usize::from(general.index.is_some())..];
        let mut moved = general.moved.get(&self.input_of(product)?)? & over;
        let (mut digits, mut length) = (finest_digits(all, last), 1u32);
        while moved != 0 {
            let digit = digits.pop()?;
            let DimSize::Const(size) = all.sizes[digit] else { return None };
            (moved, length) = (moved & !(1 << digit), length.checked_mul(size)?);
        }
        let is_elementwise = general.reductions.is_empty() && all.set_of(written) | rows == over;
        (is_elementwise && rows & all.finest(last) == 0 && MOST_NEIGHBOURS.is_multiple_of(length))
            .then_some(length)
    }
}

/// Most significant first.
fn finest_digits(all: &Dims, dim: DimId) -> Vec<DimId> {
    let inner = |digits: &[DimId]| digits.iter().flat_map(|&it| finest_digits(all, it)).collect();
    all.split_of(dim).map_or(vec![dim], |split| inner(&split.digits))
}
