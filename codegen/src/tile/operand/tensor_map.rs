//! A dense tensor as the TMA sees it: a stack of matrices, each side of which may be
//! several of the kernel's dimensions.

use gemmc_bundle::{Check, Formula, TensorMap};
use gemmc_dsl::model::DimId;
use gemmc_ir::{Op, Value};

use super::packed::{CACHE_LINE_BYTES, COPY_BYTES};
use crate::index::{MAX_EXTENT, Point, gcd};
use crate::lower::launch::Launch;
use crate::lower::problem::{dim, product};
use crate::lower::source::Source;

const MAX_RANK: usize = 5;
const MAX_STRIDE: i64 = (1 << 40) - 16;

#[derive(Clone, Debug)]
pub struct TensorView {
    map: TensorMap,
    /// Each stacking dimension, and 0 if the tensor is broadcast along it or else 1.
    stack: Vec<(DimId, Formula)>,
    /// The bytes that one copy moves, and that its addresses are multiples of.
    unit: u32,
    pub needs: Vec<Check>,
}

impl TensorView {
    /// `None` unless the tensor has all of `inner` and `outer`, and is contiguous along `inner`.
    /// Copies move `tile` elements along those two, and swizzle lines of the tile's length.
    pub fn new(source: &Source, dims: [&[DimId]; 2], tile: [u32; 2]) -> Option<TensorView> {
        TensorView::in_units(source, dims, tile, COPY_BYTES)
    }

    /// The same for rows that are aligned to `unit` bytes. Below 16, only threads can copy them.
    pub fn in_units(
        source: &Source,
        [inner, outer]: [&[DimId]; 2],
        tile: [u32; 2],
        unit: u32,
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
            tile_lines: None,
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
            holds = holds
                & stride.is_multiple_of(unit)
                & stride.at_least(0)
                & stride.at_most(MAX_STRIDE);
            *stride = stride.max(unit);
        }
        let text =
            format!("the rows of {} are evenly spaced, by a multiple of {unit} bytes", source.name);
        let needs = vec![source.address_is_aligned(0, unit), Check { holds, text }];
        (map.extents.len() <= MAX_RANK).then_some(TensorView { map, stack, unit, needs })
    }

    /// The same with other extents for its matrices.
    pub fn sized(mut self, extents: [Formula; 2]) -> TensorView {
        self.map.extents.splice(..2, extents);
        self
    }

    /// The same where so many elements along `inner` share each of its own.
    pub fn packed(mut self, packing: u32) -> TensorView {
        if packing > 1 {
            self.map.extents[0] = &self.map.extents[0] / packing;
        }
        self
    }

    /// The lines of one matrix.
    pub fn lines(&self) -> &Formula {
        &self.map.extents[1]
    }

    /// The same for the tile in which the lines end, whose copies move only those that are there.
    pub fn edge(&self) -> TensorView {
        let tile_lines = Some((self.lines() % self.map.tile[1]).max(1));
        TensorView { map: TensorMap { tile_lines, ..self.map.clone() }, ..self.clone() }
    }

    pub fn unswizzled(mut self) -> TensorView {
        self.map.swizzle_bytes = 0;
        self
    }

    /// What a TMA store and `cp.async` need, since they move a whole unit even at an edge.
    pub fn has_whole_units(&self, name: &str) -> Check {
        let holds = (&self.map.extents[0] * self.map.elem_bytes).is_multiple_of(self.unit);
        Check { holds, text: format!("the rows of {name} are whole units of {} bytes", self.unit) }
    }

    /// Whether most of a tile's lines lie in two of the cache's.
    pub fn straddles_cache_lines(&self) -> Formula {
        self.map.strides[0].is_multiple_of(CACHE_LINE_BYTES).equals(0)
    }

    pub fn rank(&self) -> u32 {
        self.map.extents.len() as u32
    }

    pub fn bind(&self, launch: &Launch) -> u32 {
        launch.tensor_map(self.map.clone())
    }

    /// What TMA would load, by the `cp.async`s of so many `threads`, each with its number. It needs
    /// [`TensorView::has_whole_units`].
    pub fn copy_by_threads(
        &self,
        launch: &Launch,
        to: Value,
        coordinates: &[Value],
        (thread, threads): (Value, u32),
    ) {
        let (b, map, unit) = (&launch.b, &self.map, self.unit);
        let (line_bytes, lines) = (map.tile[0] * map.elem_bytes, map.tile[1]);
        let lanes = (line_bytes / unit).next_power_of_two().min(threads);
        let together = threads / lanes;
        let (line, along) = (b.div(thread, lanes), b.mul(b.rem(thread, lanes), unit));
        let first = b.add(coordinates[1], line);
        let inner = b.add(coordinates[0], b.div(along, map.elem_bytes));
        let [length, count] = [0, 1].map(|side| launch.word(&map.extents[side]));
        let present = b.select(b.lt(inner, length), b.sub(count, b.min(first, count)), 0);
        let outer = [first].into_iter().chain(coordinates[2..].iter().copied()).zip(&map.strides);
        let outer = outer.map(|(at, stride)| b.mul(b.widen(at), launch.wide(stride)));
        let offsets = outer.chain([b.mul(b.widen(inner), map.elem_bytes)]);
        let from = b.var(b.sum(launch.wide(&map.offset), offsets));
        let copy = Op::AsyncCopy { buffer: launch.buffer(map.base.clone()), bytes: unit as u8 };
        let own = b.add(b.mul(line, line_bytes), along);
        let swizzled =
            |at| b.xor(at, b.and(b.shr(at, 3), map.swizzle_bytes.saturating_sub(COPY_BYTES)));
        // Unrolled any further, the addresses would overflow the registers.
        let batch = gcd(lines.into(), (8 * together).into()) as u32;
        let copy_batch = |done: Value| {
            let to = b.add(to, b.mul(done, line_bytes));
            let present = b.sub(present, b.min(present, done));
            for passed in (0..batch).step_by(together as usize) {
                for skip in (0..line_bytes).step_by((lanes * unit) as usize) {
                    // The swizzle repeats every eight lines.
                    let place = swizzled(b.add(own, passed % 8 * line_bytes + skip));
                    let target = b.add(b.add(to, place), passed / 8 * 8 * line_bytes);
                    let is_in_line = b.lt(b.add(inner, skip / map.elem_bytes), length);
                    let exists =
                        b.and(b.or(b.bool(skip == 0), is_in_line), b.lt(b.word(passed), present));
                    let args =
                        [target, b.add(b.get(from), skip), b.select(exists, b.word(unit), 0)];
                    let fits =
                        |own, step: u32, left: u32| b.or(b.bool(step <= left), b.lt(own, left));
                    let is_in_tile = b.and(
                        fits(line, together, batch - passed),
                        fits(along, lanes * unit, line_bytes - skip),
                    );
                    b.when(is_in_tile, || b.effect(copy.clone(), &args));
                }
                let step = b.mul(launch.wide(&map.strides[0]), together.min(batch - passed));
                b.set(from, b.add(b.get(from), step));
            }
        };
        match batch == lines {
            true => copy_batch(b.word(0)),
            false => b.for_range(0, lines, batch, copy_batch),
        }
    }

    /// For a view with no `outer`, whose rows are gathered: it lets a word count their starts in units.
    pub fn gathered(mut self, source: &Source) -> TensorView {
        let spans = self.map.extents[2..].iter().zip(&self.map.strides[1..]);
        let bytes =
            spans.fold(Formula::Const(0), |sum, (count, stride)| sum + (count - 1) * stride);
        let gibibytes = 2 * self.unit;
        let text = format!("{} spans less than {gibibytes} GiB", source.name);
        self.needs.push(Check { holds: (bytes / self.unit).at_most(MAX_EXTENT), text });
        self.needs.push(self.has_whole_units(&source.name));
        self
    }

    /// Where a [`TensorView::gathered`] view has the row at `point`, in units.
    pub fn row_start(&self, launch: &Launch, point: &Point) -> Value {
        let (b, stack) = (&launch.b, self.stack.iter().zip(&self.map.strides[1..]));
        let units = stack.map(|((id, moves), stride)| {
            b.mul(point.at(*id).value(b), launch.word(moves * stride / self.unit))
        });
        b.sum(b.word(0), units)
    }

    /// Copies the unit that is `along` elements into the row at `start`. Past its end, that is zeros.
    pub fn copy_unit(&self, launch: &Launch, to: Value, [start, along]: [Value; 2]) {
        let (b, map) = (&launch.b, &self.map);
        let within = b.add(launch.wide(&map.offset), b.mul(b.widen(along), map.elem_bytes));
        let exists = b.lt(along, launch.word(&map.extents[0]));
        let from = b.add(within, b.mul(b.widen(start), self.unit));
        let copy =
            Op::AsyncCopy { buffer: launch.buffer(map.base.clone()), bytes: self.unit as u8 };
        b.effect(copy, &[to, from, b.select(exists, b.word(self.unit), 0)]);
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
