//! A dense tensor as the TMA sees it: a stack of matrices, each side of which may be
//! several of the kernel's dimensions.

use gemmc_bundle::{Check, Formula, TensorMap};
use gemmc_dsl::model::DimId;
use gemmc_ir::Value;

use crate::index::Point;
use crate::lower::launch::Launch;
use crate::lower::problem::{dim, product};
use crate::lower::source::Source;

const MAX_RANK: usize = 5;
const MAX_STRIDE: i64 = (1 << 40) - 16;

#[derive(Clone)]
pub struct TensorView {
    map: TensorMap,
    /// Each stacking dimension, and 0 if the tensor is broadcast along it or else 1.
    stack: Vec<(DimId, Formula)>,
    pub needs: Vec<Check>,
}

impl TensorView {
    /// `None` unless the tensor has all of `inner` and `outer`, and is contiguous along `inner`.
    /// Copies move `tile` elements along those two, and swizzle lines of the tile's length.
    pub fn new(
        source: &Source,
        [inner, outer]: [&[DimId]; 2],
        tile: [u32; 2],
    ) -> Option<TensorView> {
        let (elem, strides) = (source.dense_elem()?, source.strides.as_ref()?);
        // As at a launch, a dimension of size 1 has a stride of 0.
        let stride = |id: DimId| {
            let stride = &strides[source.dims.iter().position(|&d| d == id)?];
            Some(stride * if stride.constant().is_some() { 1.into() } else { dim(id).at_least(2) })
        };
        stride(*inner.last()?).filter(|stride| stride.constant() == Some(elem.bytes().into()))?;
        let (_, inner_is_even) = flattened(inner, stride)?;
        let (pitch, outer_is_even) = flattened(outer, stride)?;
        let mut holds =
            inner_is_even & outer_is_even & (pitch.at_least(1) | product(outer).equals(1));
        let mut map = TensorMap {
            base: source.buffers[0].arg.clone(),
            offset: source.buffers[0].offset.clone(),
            elem_bytes: elem.bytes(),
            extents: vec![product(inner), product(outer)],
            strides: vec![pitch],
            tile: tile.to_vec(),
            swizzle_bytes: tile[0] * elem.bytes(),
        };
        let mut stack = Vec::new();
        for &id in source.dims.iter().rev().filter(|id| !inner.contains(id) && !outer.contains(id))
        {
            let moves = stride(id)?.at_least(1);
            map.extents.push(moves.select(dim(id), 1));
            map.strides.push(stride(id)?);
            map.tile.push(1);
            stack.push((id, moves));
        }
        for stride in &mut map.strides {
            holds =
                holds & stride.is_multiple_of(16) & stride.at_least(0) & stride.at_most(MAX_STRIDE);
            *stride = stride.max(16);
        }
        let text =
            format!("the rows of {} are evenly spaced, by a multiple of 16 bytes", source.name);
        let needs = vec![source.address_is_aligned(0, 16), Check { holds, text }];
        (map.extents.len() <= MAX_RANK).then_some(TensorView { map, stack, needs })
    }

    /// The same with other extents for its matrices.
    pub fn sized(mut self, extents: [Formula; 2]) -> TensorView {
        self.map.extents.splice(..2, extents);
        self
    }

    pub fn unswizzled(mut self) -> TensorView {
        self.map.swizzle_bytes = 0;
        self
    }

    /// The same with the precondition of a store, which writes 16 bytes at a time even at an edge.
    pub fn stored(mut self) -> TensorView {
        let holds = (&self.map.extents[0] * self.map.elem_bytes).is_multiple_of(16);
        let text = "the result's rows are whole units of 16 bytes".into();
        self.needs.push(Check { holds, text });
        self
    }

    pub fn rank(&self) -> u32 {
        self.map.extents.len() as u32
    }

    pub fn bind(&self, launch: &Launch) -> u32 {
        launch.tensor_map(self.map.clone())
    }

    /// The coordinates of a copy that starts at `corner` of the matrix that `batch` picks.
    pub fn coordinates(&self, launch: &Launch, corner: [Value; 2], batch: &Point) -> Vec<Value> {
        let b = &launch.b;
        let stack =
            self.stack.iter().map(|(id, moves)| b.mul(batch.at(*id).value(b), launch.word(moves)));
        corner.into_iter().chain(stack).collect()
    }
}

/// The one stride of `dims` taken together, and the condition that they have one.
fn flattened(
    dims: &[DimId],
    stride: impl Fn(DimId) -> Option<Formula>,
) -> Option<(Formula, Formula)> {
    let Some((&last, outer)) = dims.split_last() else { return Some((0.into(), Formula::TRUE)) };
    let (mut step, mut even) = (stride(last)?, Formula::TRUE);
    // A dimension of size 1 has no stride of its own.
    for (at, &id) in outer
        .iter()
        .enumerate()
        .rev()
        .filter(|_| stride(last).is_some_and(|s| s.constant().is_none()))
    {
        step = step + product(&dims[at + 1..]).equals(1) * stride(id)?;
    }
    for (at, &id) in outer.iter().enumerate() {
        even = even & (dim(id).equals(1) | stride(id)?.equals(&step * product(&dims[at + 1..])));
    }
    Some((step, even))
}
