//! Dense tensors and scalars, filled according to what the kernel does with them.

use super::{Bytes, Data, bell, random_sign, wild};
use crate::roles::elements;
use fastrand::Rng;
use gemmc_dsl::model::{
    Binary, Conversion, Expr, Kernel, Operand, ParamId, Precision, Product, Storage, Unary,
};
use gemmc_dsl::reference;
use gemmc_element::Elem;

/// A prime, so that no two rows of a repeated tensor are alike.
const PATTERN_ELEMENTS: u64 = 65_521;

pub(super) fn tensor(
    kernel: &Kernel,
    param: ParamId,
    dims: &[u64],
    data: Data,
    rng: &mut Rng,
) -> Bytes {
    let Storage::Dense(elem) = kernel.params[param].storage else { return Vec::new().into() };
    let shape = kernel.shape(&kernel.params[param].dims, dims);
    let count = elements(&shape);
    if let Some(ids) = super::ids::values(kernel, param, dims, data, rng) {
        return Bytes::encode(elem, ids.into_iter().map(|id| id as f64));
    }
    let operand = kernel.products().find_map(|product| {
        let mut operands = product.dots.iter().flat_map(|dot| &dot.operands);
        Some((product, operands.find(|operand| operand.param == param)?))
    });
    let is_layers_own = operand.is_none() && kernel.product().is_none();
    let values: Vec<f64> = match (data, operand) {
        _ if is_layers_own && must_be_positive(kernel, param) => {
            (0..count).map(|_| factor(elem, rng).abs() + 1.0).collect()
        }
        // Mostly these are positions, which are compared with coordinates.
        _ if is_layers_own && elem.bits() > 8 && !elem.is_float() => {
            (0..count).map(|_| f64::from(rng.u32(..256) >> rng.u32(..7))).collect()
        }
        (Data::Timing, _) => return pattern(elem, count, rng),
        (Data::Random, _) | (Data::Ties | Data::Outliers | Data::Tiny, None) => {
            (0..count).map(|_| random(elem, rng)).collect()
        }
        (_, None) => (0..count).map(|_| factor(elem, rng)).collect(),
        (_, Some((product, operand))) => operand_values(product, operand, elem, &shape, data, rng),
    };
    Bytes::encode(elem, values)
}

/// Whether it is a term of what the kernel takes a logarithm or a root of, as a norm's `eps` is.
/// A negative one would make all else NaN, which hides faults and is faster to multiply.
fn must_be_positive(kernel: &Kernel, param: ParamId) -> bool {
    let mut is_term = Vec::<bool>::new();
    kernel.nodes.iter().enumerate().any(|(id, node)| {
        is_term.push(match node.expr {
            Expr::Binary(Binary::Add, x, y) => is_term[x] || is_term[y],
            _ => kernel.source(id) == Some(param),
        });
        matches!(node.expr, Expr::Unary(Unary::Log | Unary::Sqrt, of) if is_term[of])
    })
}

pub(super) fn pattern(elem: Elem, count: u64, rng: &mut Rng) -> Bytes {
    let values = (0..count.min(PATTERN_ELEMENTS)).map(|_| random(elem, rng));
    Bytes { length: count.saturating_mul(elem.bytes().into()), ..Bytes::encode(elem, values) }
}

fn random(elem: Elem, rng: &mut Rng) -> f64 {
    match elem.int_range() {
        Some((min, max)) => rng.i64(min.max(-128)..=max.min(255)) as f64,
        None => bell(rng),
    }
}

/// An epilogue's input: exact, and never a zero that would hide the product.
fn factor(elem: Elem, rng: &mut Rng) -> f64 {
    match elem {
        Elem::UInt(_) => rng.u32(1..=3).into(),
        _ => f64::from(rng.u32(1..=3)) * random_sign(rng),
    }
}

/// An integer of four significant bits, below 128.
fn four_bits(elem: Elem, rng: &mut Rng) -> f64 {
    let value = f64::from(rng.u32(1..16) << rng.u32(..4));
    if matches!(elem, Elem::UInt(_)) { value } else { value * random_sign(rng) }
}

/// Below 3, and exact in `elem`, `f16` and `tf32`, whose last bits it uses.
fn eleven_bits(elem: Elem, rng: &mut Rng) -> f64 {
    elem.round(f64::from(rng.u32(1024..1536)) / 512.0) * random_sign(rng)
}

/// A power of two that keeps such numbers within `elem`. Half of the activations' rows give
/// sums near 1, and large rows on both sides give sums past the range of `f16`.
fn row_size(elem: Elem, is_activation: bool, rng: &mut Rng) -> f64 {
    let Some(layout) = elem.float_layout() else { return 1.0 };
    let (exponent, bits) = match (is_activation, rng.bool()) {
        (true, true) => (rng.i32(-12..=-7), 7),
        (true, false) => (rng.i32(-6..=7), 7),
        (false, true) => (0, 2),
        (false, false) => (rng.i32(0..=7), 2),
    };
    2f64.powi(exponent.clamp(1 - layout.bias(), layout.bias() + 1 - bits))
}

fn operand_values(
    kernel: &Product,
    operand: &Operand,
    elem: Elem,
    shape: &[u64],
    data: Data,
    rng: &mut Rng,
) -> Vec<f64> {
    let own_dims = &kernel.params[operand.param].dims;
    let axis = own_dims.iter().position(|&dim| dim == kernel.summed).unwrap_or(0);
    let (depth, stride) = (shape[axis] as usize, elements(&shape[axis + 1..]) as usize);
    let is_activation = is_activation(kernel, operand.param);
    let is_quantized = matches!(operand.conversion, Some(Conversion::Quantize { .. }));
    let cast = kernel.dots.iter().find_map(|dot| match dot.precision {
        Precision::Cast(cast) => cast.float_layout().map(|layout| layout.mantissa_bits),
        _ => None,
    });
    let mut values = vec![0.0; elements(shape) as usize];
    for start in (0..values.len()).filter(|index| index / stride % depth == 0) {
        let mut row = vec![0.0; depth];
        match data {
            Data::ReadOut if is_activation => {
                row[if start == 0 { depth - 1 } else { rng.usize(..depth) }] = 1.0
            }
            Data::ReadOut if elem.is_float() => row.fill_with(|| wild(0, rng)),
            Data::Ranged if elem.is_float() && !is_quantized && rng.u32(..4) == 0 => {
                row.fill_with(|| eleven_bits(elem, rng) * if is_activation { 32.0 } else { 1.0 })
            }
            Data::Ranged if is_activation => row.fill_with(|| four_bits(elem, rng)),
            Data::Exact | Data::Ranged => row.fill_with(|| factor(elem, rng)),
            _ => row.fill_with(|| elem.round(random(elem, rng))),
        }
        if data == Data::Outliers && rng.bool() {
            row.iter_mut().for_each(|value| *value = elem.round(value.abs()));
        }
        if data == Data::Outliers && is_activation && (start == 0 || rng.bool()) {
            row[rng.usize(..depth)] = elem.round(4000.0);
        }
        if let Some(Conversion::Quantize { elem: code, group, scale }) = operand.conversion {
            let greatest = code.round(1e9);
            for run in row.chunks_mut(group.map_or(depth, |group| group as usize).max(1)) {
                match data {
                    // A run whose greatest value is the greatest code has a scale of 1.
                    Data::Exact | Data::Ranged => {
                        run[rng.usize(..run.len())] = greatest.copysign(factor(elem, rng))
                    }
                    Data::Ties => move_to_ties(run, code, scale),
                    _ => {}
                }
            }
        }
        if let (Data::Ties, Elem::F32, Some(cast)) = (data, elem, cast) {
            row.iter_mut().for_each(|value| *value = tie_past(*value, cast));
        }
        if data == Data::Ties && is_quantized && elem.bits() >= 16 && rng.u32(..8) == 0 {
            row[rng.usize(..depth)] = f64::INFINITY;
        }
        // A load past the end of K is likely to be clamped to the last element, or sent to the first.
        if data == Data::Ties && multiplies_stored_floats(kernel) && rng.u32(..4) == 0 {
            row[if rng.bool() { 0 } else { depth - 1 }] = f64::INFINITY;
        }
        let size = match data {
            Data::Ranged => row_size(elem, is_activation, rng),
            Data::Tiny if is_activation && elem.is_float() => 64.0,
            _ => 1.0,
        };
        row.iter().enumerate().for_each(|(k, value)| values[start + k * stride] = size * value);
    }
    values
}

/// Whether every operand is of a type that has infinities, and reaches its product unscaled.
fn multiplies_stored_floats(kernel: &Product) -> bool {
    kernel.dots.iter().flat_map(|dot| &dot.operands).all(|operand| {
        let storage = &kernel.params[operand.param].storage;
        matches!(storage, Storage::Dense(Elem::F32 | Elem::F16 | Elem::BF16 | Elem::E5M2))
            && !matches!(operand.conversion, Some(Conversion::Quantize { .. }))
    })
}

/// Halfway between two numbers that have so many bits of mantissa.
fn tie_past(value: f64, mantissa_bits: u32) -> f64 {
    let half = 1 << (f64::MANTISSA_DIGITS - 2 - mantissa_bits);
    if value == 0.0 { value } else { f64::from_bits(value.to_bits() & !(half - 1) | half) }
}

/// Moves all but the greatest values to halfway between their code and the next.
fn move_to_ties(run: &mut [f64], code: Elem, scale: Elem) {
    let largest = run.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    let step = reference::rounded_up(largest / code.round(1e9), scale);
    for value in run.iter_mut().filter(|value| value.abs() < 0.8 * largest) {
        let bits = code.encode(value.abs() / step);
        *value = (step * (code.decode(bits) + code.decode(bits + 1)) / 2.0).copysign(*value);
    }
}

/// Whether `param` is the first dense operand of some product.
fn is_activation(kernel: &Product, param: ParamId) -> bool {
    let is_dense = |&param: &ParamId| matches!(kernel.params[param].storage, Storage::Dense(_));
    let mut pairs = kernel.dots.iter().map(|dot| dot.operands.each_ref().map(|side| side.param));
    pairs.any(|pair| pair.into_iter().find(is_dense) == Some(param))
}

#[test]
fn a_norms_eps_is_positive_in_all_data() {
    let text = "kernel normed(x: f32[M, K], const gain: f32[K], const w: q4_k[N, K], eps: f32) -> f16[M, N] {
        dot((rms_norm(x, K, eps) * gain) as f16, w)
    }";
    let kernel = gemmc_dsl::Program::from_text(text).unwrap().instance("normed").unwrap();
    let generator = super::Generator::new(&kernel);
    for (data, seed) in [Data::Timing, Data::Random, Data::Exact].iter().cycle().zip(0..30) {
        let eps = generator.param(3, &[1, 256, 1], *data, seed)[0].element(Elem::F32, 0);
        assert!(eps > 0.0, "{data:?} gives {eps}");
    }
}
