//! Between a format's bytes and plain arrays of its fields.

use crate::{Error, Result};
use gemmc_dsl::limits;
use gemmc_dsl::model::{Field, Format};
use gemmc_element::Elem;
use std::collections::BTreeMap;

/// The numbers of one field.
#[derive(Clone, Debug, PartialEq)]
pub struct FieldArray {
    /// The axes of the records around it, then its own, as they are declared.
    pub shape: Vec<u64>,
    /// By rows. An `f64` holds every type that a field can have exactly.
    pub values: Vec<f64>,
}

/// Each field of one matrix, by name. Those called `_` are left out.
pub type Fields = BTreeMap<String, FieldArray>;

/// Where a field's numbers lie in a matrix of some shape, in bits.
pub(crate) struct Place {
    pub offset: u64,
    /// The extent and the stride of each dimension.
    pub dims: Vec<(u64, u64)>,
}

impl Place {
    pub fn of(field: &Field, [n, k]: [u64; 2]) -> Place {
        let dims = field.dims.iter().map(|dim| (dim.extent.eval(n, k), dim.stride.eval(n, k)));
        Place { offset: field.offset.eval(n, k), dims: dims.collect() }
    }

    fn shape(&self) -> Vec<u64> {
        self.dims.iter().map(|dim| dim.0).collect()
    }

    /// The first bit of each number, by rows.
    pub fn bits(&self) -> impl Iterator<Item = u64> {
        let (mut indices, mut bit) = (vec![0; self.dims.len()], self.offset);
        (0..self.dims.iter().map(|dim| dim.0).product()).map(move |_: u64| {
            let own = bit;
            for (index, &(extent, stride)) in indices.iter_mut().zip(&self.dims).rev() {
                (*index, bit) = (*index + 1, bit + stride);
                if *index < extent {
                    break;
                }
                (*index, bit) = (0, bit - extent * stride);
            }
            own
        })
    }
}

/// The 32 bits from `bit` on, with zeros past the end.
#[inline]
pub(crate) fn read_bits(bytes: &[u8], bit: u64) -> u32 {
    let rest = &bytes[(bit / 8) as usize..];
    let word = match rest.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    (word >> (bit % 8)) as u32
}

/// Replaces the bits of `mask`, counted from `bit`.
#[inline]
pub(crate) fn write_bits(bytes: &mut [u8], bit: u64, mask: u32, bits: u32) {
    let [mut mask, mut bits] = [mask, bits & mask].map(|it| u64::from(it) << (bit % 8));
    let mut at = (bit / 8) as usize;
    while mask != 0 {
        bytes[at] = bytes[at] & !mask as u8 | bits as u8;
        (mask, bits, at) = (mask >> 8, bits >> 8, at + 1);
    }
}

pub(crate) fn mask_of(field: &Field) -> u32 {
    u32::MAX >> (32 - field.elem.bits())
}

/// The bytes of each of `format`'s buffers for one matrix, or why it cannot have this shape.
pub fn lengths(format: &Format, shape @ [n, k]: [u64; 2]) -> Result<Vec<usize>> {
    let refuse = |why: &str| Error(format!("{} cannot hold {n} x {k}: {why}", format.name));
    if shape.iter().any(|&size| size > limits::EXTENT) {
        return Err(refuse("each size must be below 2^31"));
    }
    if let Some(limit) = format.limits.iter().find(|limit| !limit.holds(n, k)) {
        return Err(refuse(&format!("it requires that {}", limit.message)));
    }
    let bytes = |bits: u64| usize::try_from(bits.div_ceil(8)).ok().filter(|_| bits < 1 << 60);
    let lengths = format.buffers.iter().map(|buffer| bytes(buffer.bits.eval(n, k)));
    lengths.collect::<Option<_>>().ok_or_else(|| refuse("it would not fit in memory"))
}

pub(crate) fn check_lengths(
    format: &Format,
    shape @ [n, k]: [u64; 2],
    buffers: &[impl AsRef<[u8]>],
) -> Result<()> {
    let wanted = lengths(format, shape)?;
    let found = Vec::from_iter(buffers.iter().map(|bytes| bytes.as_ref().len()));
    if wanted == found {
        return Ok(());
    }
    let sizes =
        format.buffers.iter().zip(wanted).map(|(it, size)| format!("{size} in `{}`", it.name));
    let (name, sizes) = (&format.name, Vec::from_iter(sizes).join(", "));
    Err(Error(format!("{n} x {k} of {name} takes bytes: {sizes}; but the buffers have {found:?}")))
}

fn named(format: &Format) -> impl Iterator<Item = &Field> {
    format.fields.iter().filter(|field| field.name != "_")
}

/// The fields of one matrix, from its buffers.
pub fn unpack(format: &Format, shape: [u64; 2], buffers: &[impl AsRef<[u8]>]) -> Result<Fields> {
    check_lengths(format, shape, buffers)?;
    let array = |field: &Field| {
        let (place, bytes) = (Place::of(field, shape), buffers[field.buffer].as_ref());
        let values = place.bits().map(|bit| field.elem.decode(read_bits(bytes, bit))).collect();
        (field.name.clone(), FieldArray { shape: place.shape(), values })
    };
    Ok(named(format).map(array).collect())
}

/// The buffers of one matrix, from its fields. Floats are rounded to nearest, and padding is zero.
/// A number outside its field's range is an error.
pub fn pack(format: &Format, shape: [u64; 2], fields: &Fields) -> Result<Vec<Vec<u8>>> {
    let mut buffers = Vec::from_iter(lengths(format, shape)?.into_iter().map(|it| vec![0; it]));
    if let Some(stray) = fields.keys().find(|name| named(format).all(|it| it.name != **name)) {
        return Err(Error(format!("{} has no field `{stray}`", format.name)));
    }
    for field @ Field { name, elem, .. } in named(format) {
        let refuse = |why: String| Error(format!("the field `{name}` of {} {why}", format.name));
        let array = fields.get(name).ok_or_else(|| refuse("is missing".into()))?;
        let place = Place::of(field, shape);
        let (wanted, count) = (place.shape(), array.values.len());
        if array.shape != wanted || count as u64 != wanted.iter().product::<u64>() {
            let found = &array.shape;
            return Err(refuse(format!("is {wanted:?}, but {count} numbers came as {found:?}")));
        }
        for (bit, &value) in place.bits().zip(&array.values) {
            // `encode` saturates the types of 8 bits, though `e5m2` has an infinity.
            let is_infinite = value.is_infinite() && *elem == Elem::E5M2;
            let bits = elem.encode(value) + u32::from(is_infinite);
            let held = elem.decode(bits);
            // Rounding moves a float by less than half, or takes it to a subnormal or to zero.
            let is_rounded = elem.is_float()
                && (held - value).abs() <= (held.abs() / 2.0).max(elem.decode(1))
                && held.is_finite();
            if held != value && !is_rounded && !(held.is_nan() && value.is_nan()) {
                return Err(refuse(format!("is {elem}, which cannot hold {value}")));
            }
            write_bits(&mut buffers[field.buffer], bit, mask_of(field), bits);
        }
    }
    Ok(buffers)
}
