//! Finds the declared fields that can be cut into records.

use super::formula;
use super::record::ROWS;
use super::shared::{SHARE_BITS, SHARERS, is_shared};
use gemmc_bundle::{Coordinate, Digit, Placement};
use gemmc_dsl::model::{AXIS_K, AXIS_N, AxisId, Binary, Expr, Format, FormatLeaf, NodeId, Size};

/// A field with more bits than this for each weight is left out, which bounds a record's size.
const MOST_BITS: u64 = 64;

/// A field that has the same numbers for each cell of some rows by some depth.
#[derive(Clone)]
pub(super) struct Tiling {
    pub place: Placement,
    /// The bits of one number, which are a row's share where rows share a word.
    pub bits: u32,
    /// The rows and the depth of a cell.
    pub cell: [u32; 2],
    /// The dimensions that pick among a cell's numbers, with their extents.
    pub within: Vec<(usize, u32)>,
}

impl Tiling {
    /// For each field, its tiling if its whole buffer fits records of `depth`.
    pub fn of(format: &Format, depth: u32) -> Vec<Option<Tiling>> {
        let fits = |tiling: &Tiling| {
            tiling.place.digits.iter().all(|digit| match digit.coordinate {
                Coordinate::Row => ROWS.is_multiple_of(digit.step),
                Coordinate::Depth => depth.is_multiple_of(digit.step),
                Coordinate::Other => true,
            })
        };
        let each: Vec<_> =
            (0..format.fields.len()).map(|id| tiling(format, id).filter(fits)).collect();
        let is_whole = |buffer| {
            format
                .fields
                .iter()
                .zip(&each)
                .all(|(field, it)| field.buffer != buffer || it.is_some())
        };
        let fields = format.fields.iter().zip(&each);
        fields.map(|(field, tiling)| tiling.clone().filter(|_| is_whole(field.buffer))).collect()
    }

    /// Whether it has exactly one number for each element.
    pub fn is_elementwise(&self) -> bool {
        self.cell == [1, 1] && self.within.is_empty()
    }
}

fn tiling(format: &Format, id: usize) -> Option<Tiling> {
    let field = &format.fields[id];
    let (mut digits, mut within, mut others) = (Vec::new(), Vec::new(), 1u32);
    for (position, dim) in field.dims.iter().enumerate().rev() {
        let (coordinate, step, is_reversed) = match followed_axis(format, id, position) {
            Some((axis, is_reversed)) => {
                let is_row = format.root_of(axis) == AXIS_N;
                let coordinate = if is_row { Coordinate::Row } else { Coordinate::Depth };
                (coordinate, u32::try_from(format.step_of(axis)).ok()?, is_reversed)
            }
            None => {
                let (step, extent) = (others, u32::try_from(dim.extent.constant()?).ok()?);
                others = step.checked_mul(extent)?;
                within.insert(0, (position, extent));
                (Coordinate::Other, step, false)
            }
        };
        // The device's conversion takes a stride for a word.
        if dim.stride.grows_with(&Size::N) && dim.stride.grows_with(&Size::K) {
            return None;
        }
        if dim.extent.constant() != Some(1) {
            let (extent, stride) = (formula(&dim.extent), formula(&dim.stride));
            digits.insert(0, Digit { coordinate, step, extent, stride, is_reversed });
        }
    }
    let mut bits = field.elem.bits();
    if is_shared(format, id) {
        let rows = field.dims.last()?.extent.clone().times(Size::Const(SHARERS.into()));
        let (digit, stride) = (digits.last_mut()?, i64::from(SHARE_BITS).into());
        (digit.step, digit.extent, digit.stride, bits) = (1, formula(&rows), stride, SHARE_BITS);
    }
    let cell = [cell(&digits, Coordinate::Row)?, cell(&digits, Coordinate::Depth)?];
    let weights = u64::from(cell[0]) * u64::from(cell[1]);
    if (u64::from(others) * u64::from(bits)).div_ceil(weights) > MOST_BITS {
        return None;
    }
    let offset = u32::try_from(field.offset.constant()?).ok()?;
    let place = Placement { buffer: field.buffer as u32, offset, digits };
    let is_nested = field
        .dims
        .iter()
        .find(|dim| dim.extent.constant() != Some(1))
        .is_some_and(|dim| dim.stride.eval(1, 1) > offset.into());
    is_nested.then_some(Tiling { place, bits, cell, within })
}

/// The least step of a coordinate, if its digits cover it from there up with no gap or overlap.
fn cell(digits: &[Digit], coordinate: Coordinate) -> Option<u32> {
    let mut digits: Vec<&Digit> = digits.iter().filter(|d| d.coordinate == coordinate).collect();
    digits.sort_by_key(|digit| digit.step);
    let meet = |pair: &[&Digit]| {
        pair[0].extent.constant().map(|extent| extent * i64::from(pair[0].step))
            == Some(pair[1].step.into())
    };
    (digits.last()?.extent.constant().is_none() && digits.windows(2).all(meet))
        .then(|| digits[0].step)
}

/// The axis that every read of a field indexes a dimension by, and whether it counts down.
fn followed_axis(format: &Format, field: usize, position: usize) -> Option<(AxisId, bool)> {
    let dim = &format.fields[field].dims[position];
    let mut indices = format.value.nodes.iter().filter_map(|node| match &node.expr {
        Expr::Leaf(FormatLeaf::Field { field: read, indices }) if *read == field => {
            Some(indices[position])
        }
        _ => None,
    });
    let (axis, is_reversed) = match indices.next() {
        Some(first) => as_axis(format, first).filter(|_| indices.all(|index| index == first))?,
        None => (dim.axis?, false),
    };
    let extent = &format.axes[axis].extent;
    let span = extent.constant().map(|extent| extent.saturating_mul(format.step_of(axis)));
    let is_digit = axis <= AXIS_K || format.period_of(axis) == span;
    (is_digit && *extent == dim.extent).then_some((axis, is_reversed))
}

fn as_axis(format: &Format, node: NodeId) -> Option<(AxisId, bool)> {
    match format.value[node].expr {
        Expr::Leaf(FormatLeaf::Axis(axis)) => Some((axis, false)),
        Expr::Binary(Binary::Sub, last, counted) => {
            let (axis, is_reversed) = as_axis(format, counted)?;
            let extent = format.axes[axis].extent.constant()?;
            (format.value[last].expr == Expr::Int(extent as i64 - 1))
                .then_some((axis, !is_reversed))
        }
        _ => None,
    }
}
