//! What a tensor's type and shape state, against what a format declares of one buffer.
//!
//! Integers of any width may carry a buffer's bytes, and a tensor of one dimension states nothing
//! but its length. An error completes the sentence "the buffer ...".

use crate::roles::elements;
use gemmc_checkpoint::{Stored, StoredKind};
use gemmc_dsl::model::{Field, Format};
use gemmc_element::Elem;

fn fields(format: &Format, buffer: usize) -> impl Iterator<Item = &Field> {
    format.fields.iter().filter(move |field| field.buffer == buffer)
}

/// The sizes above 1, which are all that say where an element lies.
fn sizes(stored: &Stored) -> Vec<u64> {
    stored.shape.iter().copied().filter(|&size| size != 1).collect()
}

/// The bytes of each buffer, for a tensor of `shape`.
pub(super) fn lengths(format: &Format, shape: &[u64]) -> Vec<u64> {
    let Some((stack, &[n, k])) = shape.split_last_chunk() else { return Vec::new() };
    let matrices = format.buffers.iter().map(|buffer| buffer.bits.eval(n, k).div_ceil(8));
    matrices.map(|bytes| bytes.saturating_mul(elements(stack))).collect()
}

pub(crate) fn check_type(format: &Format, buffer: usize, stored: &Stored) -> Result<(), String> {
    let declared = Vec::from_iter(fields(format, buffer).map(|field| field.elem));
    let is_all = |elem| declared.iter().all(|own| *own == elem);
    // bitsandbytes may keep its codes in a flat tensor of floats.
    let carries_codes =
        sizes(stored).len() < 2 && declared.iter().all(|elem| !elem.is_float() && elem.bits() < 8);
    let fits = match &stored.kind {
        StoredKind::Dense(Elem::Int(8)) => !is_all(Elem::UInt(8)) || sizes(stored).len() < 2,
        &StoredKind::Dense(elem) => !elem.is_float() || is_all(elem) || carries_codes,
        StoredKind::Other(name) => name.starts_with(['i', 'u']),
        // A format of the user's own may describe the same bytes under another name.
        StoredKind::Blocks(name) => super::standard_name(format).is_none_or(|own| own == *name),
        StoredKind::Unknown(_) => false,
    };
    match declared[..] {
        _ if fits => Ok(()),
        [elem] if format.buffers.len() > 1 => {
            Err(format!("must be {elem} in {}, but the tensor is {}", format.name, stored.kind))
        }
        _ => Err(format!("must be {}, but the tensor is {}", format.name, stored.kind)),
    }
}

/// For a tensor of the right length. Each of its strides must be one that the format declares,
/// except that a tensor with the declared rows may group them, or cut them up, as it likes.
pub(crate) fn check_shape(
    format: &Format,
    buffer: usize,
    shape: &[u64],
    stored: &Stored,
) -> Result<(), String> {
    let Some((stack, &[n, k])) = shape.split_last_chunk() else { return Ok(()) };
    if stored.bytes == 0 || matches!(stored.kind, StoredKind::Blocks(_)) {
        return Ok(());
    }
    let total = stored.bytes.saturating_mul(8);
    let strides = |sizes: &[u64]| {
        Vec::from_iter((0..=sizes.len()).map(|outer| total / elements(&sizes[..outer]).max(1)))
    };
    let mut declared = strides(stack);
    let matrix = declared[stack.len()];
    let dims = fields(format, buffer).flat_map(|field| &field.dims);
    declared.extend(dims.map(|dim| dim.stride.eval(n, k)));
    let first = fields(format, buffer).next().map_or(&[][..], |field| &field.dims);
    let mut growing = first.iter().filter(|dim| dim.extent.constant().is_none());
    let row = growing.nth_back(1).map_or(matrix, |dim| dim.stride.eval(n, k)).max(1);

    let sizes = sizes(stored);
    let stated = strides(&sizes[..sizes.len().saturating_sub(1)]);
    let is_free = |stride: u64| stated.contains(&row) && (stride < row || stack.is_empty());
    if stated.iter().all(|&stride| declared.contains(&stride) || is_free(stride)) {
        return Ok(());
    }
    let (name, kind) = (&format.name, &stored.kind);
    let (rows, bits) = (total / row, row);
    let length = if bits % 8 == 0 { format!("{} bytes", bits / 8) } else { format!("{bits} bits") };
    Err(format!(
        "must be {rows} rows of {length} in {name}, but the tensor is {kind} {:?}",
        stored.shape
    ))
}
