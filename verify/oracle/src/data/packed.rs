//! Bytes in any declared format. Codes are random bits; what acts as a scale or an index gets a
//! value that keeps the elements finite and of about unit size.

use super::{Bytes, Data, bell, random_sign, wild};
use crate::format::Anatomy;
use crate::roles::{elements, for_each_index, offset_of};
use fastrand::Rng;
use gemmc_dsl::model::{AXIS_K, AXIS_N, AxisId, Expr, Field, Format, NodeId, Unary};
use gemmc_dsl::reference::Decoder;
use gemmc_element::Elem;

/// About how many elements the repeated pattern of a timed tensor has.
const PATTERN_ELEMENTS: u64 = 1 << 18;
/// How often the bits behind one `from_bits` are drawn again before the last draw stands.
const REDRAWS: u32 = 400;

pub(super) struct Filler<'f> {
    anatomy: Anatomy<'f>,
    /// Scales lie near 2 to this power.
    exponent: i32,
}

/// One matrix being filled.
struct Matrix {
    extents: [u64; 2],
    buffers: Vec<Vec<u8>>,
}

impl<'f> Filler<'f> {
    pub fn new(anatomy: Anatomy<'f>) -> Filler<'f> {
        let mut filler = Filler { anatomy, exponent: 0 };
        while filler.exponent > -12 && filler.typical_size() > 2.0 {
            filler.exponent -= 2;
        }
        filler
    }

    fn typical_size(&self) -> f64 {
        let [rows, depth] = [8, 256];
        let matrix = self.matrix([rows, depth], Data::Random, &mut Rng::with_seed(0));
        let mut decoder = Decoder::new(self.anatomy.format, rows, depth);
        let root = self.anatomy.format.value.root;
        let sampled = (0..rows * depth).step_by(17).map(|index| {
            decoder.nodes(index / depth, index % depth, |buffer, at| matrix.byte(buffer, at))[root]
        });
        let sizes: Vec<f64> = sampled.map(f64::abs).collect();
        sizes.iter().sum::<f64>() / sizes.len() as f64
    }

    /// The buffers of a stack of matrices.
    pub fn tensor(&self, shape: &[u64], data: Data, rng: &mut Rng) -> Vec<Bytes> {
        let (stack, matrix) = shape.split_at(shape.len() - 2);
        let (count, [rows, depth]) = (elements(stack), [matrix[0], matrix[1]]);
        // An odd number of eights: whole bytes in every buffer, and no period that a tile shares.
        let few_rows = ((PATTERN_ELEMENTS / depth.max(1) / 8) | 1) * 8;
        let (made, made_rows) = match data {
            Data::Timing if self.anatomy.repeats_along_n() => (count.min(1), rows.min(few_rows)),
            Data::Timing => (count.min(1), rows),
            _ => (count, rows),
        };
        let matrices: Vec<_> =
            (0..made).map(|_| self.matrix([made_rows, depth], data, rng)).collect();
        let buffers = self.anatomy.format.buffers.iter().enumerate();
        let stacked = buffers.map(|(index, buffer)| Bytes {
            pattern: Vec::from_iter(matrices.iter().map(|it| &it.buffers[index][..]))
                .concat()
                .into(),
            length: buffer.bits.eval(rows, depth).div_ceil(8).saturating_mul(count),
        });
        stacked.collect()
    }

    fn matrix(&self, extents: [u64; 2], data: Data, rng: &mut Rng) -> Matrix {
        let format = self.anatomy.format;
        let mut matrix = Matrix::zeroed(format, extents);
        matrix.buffers.iter_mut().for_each(|bytes| rng.fill(bytes));
        for (index, field) in format.fields.iter().enumerate() {
            match self.anatomy.axis_indexed_by(index) {
                Some(axis) => self.fill_indices(&mut matrix, field, axis, rng),
                None => self.fill_values(&mut matrix, index, data, rng),
            }
        }
        for (id, node) in format.value.nodes.iter().enumerate() {
            if let Expr::Unary(Unary::FromBits(elem), _) = node.expr {
                self.redraw_unusable(&mut matrix, id, elem, data, rng);
            }
        }
        matrix
    }

    fn fill_values(&self, matrix: &mut Matrix, index: usize, data: Data, rng: &mut Rng) {
        let field = &self.anatomy.format.fields[index];
        let (elem, is_code) = (field.elem, self.anatomy.is_code(index));
        let any_bits_serve = match elem {
            Elem::Int(bits) => data != Data::Exact || bits <= 4 || is_code,
            _ => !elem.is_float() || elem.bits() < 8,
        };
        if any_bits_serve {
            return;
        }
        let is_divisor = self.anatomy.is_divisor(index);
        // A float that no element reads is a NaN. A repeated pattern has other elements.
        let marks_unused = elem.is_float() && data != Data::Timing;
        let weights = marks_unused.then(|| self.anatomy.position_weights(index)).flatten();
        for_each_slot(field, matrix.extents, |bit, indices| {
            let is_past = |weights: &Vec<[u64; 2]>, side: usize| {
                let first = weights.iter().zip(indices).map(|(weight, at)| weight[side] * at);
                first.sum::<u64>() >= matrix.extents[side]
            };
            let bits = match &weights {
                Some(weights) if is_past(weights, 0) || is_past(weights, 1) => u32::MAX,
                _ if !elem.is_float() => elem.encode(rng.i32(-7..=7).into()),
                _ if is_code => elem.encode(code(elem, data, rng)),
                // A tiny divisor would make huge weights.
                _ if is_divisor => {
                    elem.encode((1.0 / self.scale(elem, data, rng)).clamp(-32768.0, 32768.0))
                }
                _ => elem.encode(self.scale(elem, data, rng)),
            };
            matrix.set(field, bit, bits);
        });
    }

    fn scale(&self, elem: Elem, data: Data, rng: &mut Rng) -> f64 {
        let exponent = self.exponent_for(elem, data);
        let factor = match data {
            Data::Exact => f64::from(rng.u32(1..=2)),
            Data::Ties if elem == Elem::E8M0 && rng.u32(..16) == 0 => return f64::NAN,
            Data::ReadOut if elem != Elem::E8M0 => return wild(exponent, rng),
            Data::ReadOut => 2f64.powi(rng.i32(-12..=2)),
            _ => 0.5 + 1.5 * rng.f64(),
        };
        factor * 2f64.powi(exponent) * random_sign(rng)
    }

    /// It keeps an ordinary scale of a narrow type normal, and a tiny one from being zero.
    fn exponent_for(&self, elem: Elem, data: Data) -> i32 {
        let is_tiny = data == Data::Tiny;
        let exponent = self.exponent - if is_tiny { 14 } else { 0 };
        elem.float_layout().map_or(exponent, |layout| {
            exponent
                .max(2 - layout.bias() - if is_tiny { layout.mantissa_bits as i32 - 1 } else { 0 })
        })
    }

    /// A shuffle of the values that `axis` takes, as a permutation of its root would give.
    fn fill_indices(&self, matrix: &mut Matrix, field: &Field, axis: AxisId, rng: &mut Rng) {
        let [rows, depth] = matrix.extents;
        let mut bits = Vec::new();
        for_each_slot(field, matrix.extents, |bit, _| bits.push(bit));
        rng.shuffle(&mut bits);
        let (root, weight) = self.anatomy.place_of(axis);
        let run = if bits.len() as u64 >= matrix.extents[root] { weight } else { 1 };
        let extent = self.anatomy.format.axes[axis].extent.eval(rows, depth).max(1);
        for (position, bit) in (0u64..).zip(bits) {
            matrix.set(field, bit, field.elem.encode((position / run % extent) as f64));
        }
    }

    /// Draws the fields behind a `from_bits` again wherever it gives an unusable number.
    fn redraw_unusable(
        &self,
        matrix: &mut Matrix,
        id: NodeId,
        elem: Elem,
        data: Data,
        rng: &mut Rng,
    ) {
        let (format, [rows, depth]) = (self.anatomy.format, matrix.extents);
        let typical = 2f64.powi(self.exponent_for(elem, data));
        let is_usable = |value: f64| match (value.abs() / typical, data) {
            _ if self.anatomy.varies[id] => value.abs() <= 448.0,
            (ratio, Data::ReadOut) => ratio <= 4.0,
            (ratio, Data::Exact) if elem.bits() <= 8 => ratio == 1.0 || ratio == 2.0,
            (ratio, _) => (0.5..=2.0).contains(&ratio),
        };
        let reads = self.anatomy.field_reads_under(id);
        let mut decoder = Decoder::new(format, rows, depth);
        let steps = [AXIS_N, AXIS_K].map(|root| self.anatomy.run_length(id, root) as usize);
        for n in (0..rows).step_by(steps[0]) {
            for k in (0..depth).step_by(steps[1]) {
                for _ in 0..REDRAWS {
                    let nodes = decoder.nodes(n, k, |buffer, at| matrix.byte(buffer, at));
                    if is_usable(nodes[id]) {
                        break;
                    }
                    let nodes = nodes.to_vec();
                    for &(field, indices) in &reads {
                        let bit =
                            decoder.bit_of(field, indices.iter().map(|&index| nodes[index] as u64));
                        matrix.set(&format.fields[field], bit, rng.u32(..));
                    }
                }
            }
        }
    }
}

/// A float of 8 bits or more that each element has for itself.
fn code(elem: Elem, data: Data, rng: &mut Rng) -> f64 {
    match data {
        Data::Exact => f64::from(rng.u32(1..=3)) * random_sign(rng),
        Data::ReadOut if elem == Elem::E4M3 => {
            Some(elem.decode(rng.u32(..))).filter(|value| value.is_finite()).unwrap_or(0.0)
        }
        Data::ReadOut => wild(0, rng),
        _ if elem == Elem::E4M3 => 64.0 * bell(rng),
        _ => bell(rng),
    }
}

/// The buffers of the parameter `name`, for [`super::Inputs::from_fn`].
pub(super) fn from_fn(
    format: &Format,
    name: &str,
    shape: &[u64],
    value: &dyn Fn(&str, &[u64]) -> f64,
) -> Vec<Bytes> {
    let (stack, extents) = shape.split_at(shape.len() - 2);
    let (extents, mut buffers) = ([extents[0], extents[1]], vec![Vec::new(); format.buffers.len()]);
    for_each_index(stack, |outer| {
        let mut matrix = Matrix::zeroed(format, extents);
        for field in &format.fields {
            let name = format!("{name}.{}", field.name);
            for_each_slot(field, extents, |bit, indices| {
                matrix.set(field, bit, field.elem.encode(value(&name, &[outer, indices].concat())));
            });
        }
        buffers.iter_mut().zip(matrix.buffers).for_each(|(all, own)| all.extend(own));
    });
    buffers.into_iter().map(Bytes::from).collect()
}

impl Matrix {
    fn zeroed(format: &Format, [rows, depth]: [u64; 2]) -> Matrix {
        let bytes = format.buffers.iter().map(|buffer| buffer.bits.eval(rows, depth).div_ceil(8));
        Matrix { extents: [rows, depth], buffers: bytes.map(|n| vec![0; n as usize]).collect() }
    }

    fn byte(&self, buffer: usize, offset: u64) -> u8 {
        self.buffers[buffer][offset as usize]
    }

    fn set(&mut self, field: &Field, bit: u64, bits: u32) {
        let shift = bit % 8;
        let mask = (u64::MAX >> (64 - field.elem.bits())) << shift;
        let bytes = &mut self.buffers[field.buffer][(bit / 8) as usize..];
        let touched = (shift as u32 + field.elem.bits()).div_ceil(8) as usize;
        for (index, byte) in bytes[..touched].iter_mut().enumerate() {
            let [mask, bits] =
                [mask, u64::from(bits) << shift].map(|all| (all >> (8 * index)) as u8);
            *byte = *byte & !mask | bits & mask;
        }
    }
}

/// Calls `visit` with the first bit and the indices of each of a field's numbers.
fn for_each_slot(field: &Field, [rows, depth]: [u64; 2], mut visit: impl FnMut(u64, &[u64])) {
    let extents: Vec<u64> = field.dims.iter().map(|dim| dim.extent.eval(rows, depth)).collect();
    let strides: Vec<u64> = field.dims.iter().map(|dim| dim.stride.eval(rows, depth)).collect();
    let offset = field.offset.eval(rows, depth);
    for_each_index(&extents, |indices| {
        visit(offset + offset_of(indices, &strides), indices);
    });
}
