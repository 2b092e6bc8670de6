//! An operand's rows, decoded, with the facts about each element that its error depends on.

use crate::data::Bytes;
use crate::format::Anatomy;
use crate::roles::elements;
use gemmc_dsl::model::{Binary, Conversion, Expr, Precision, Storage, Type, Unary};
use gemmc_dsl::reference::{self, Decoder};
use gemmc_element::Elem;
use std::sync::OnceLock;

/// The grain of zero, which every power of two divides.
const NO_GRAIN: i32 = 500;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Entry {
    pub value: f64,
    /// What the value would be if its offset did not cancel. Sums in `f32` round relative to this.
    pub magnitude: f32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Summary {
    /// The sum and the greatest of the magnitudes.
    pub total: f64,
    pub peak: f64,
    /// Every part of every element is a multiple of 2 to this power.
    pub grain: i32,
    /// The most bits that one element's parts span.
    pub width: i32,
}

pub(super) struct Row {
    pub entries: Vec<Entry>,
    pub summary: Summary,
}

impl Summary {
    pub const ZEROS: Summary = Summary { total: 0.0, peak: 0.0, grain: NO_GRAIN, width: 0 };

    /// Whether evaluating the row in `elem` rounds nothing.
    pub fn is_exact_in(&self, elem: Elem) -> bool {
        elem.float_layout().is_some_and(|layout| {
            let fraction = layout.mantissa_bits as i32;
            self.width <= fraction + 1 && self.grain >= 1 - layout.bias() - fraction
        })
    }
}

impl Row {
    pub fn of(values: impl Iterator<Item = f64>) -> Row {
        let mut row = Row { entries: Vec::new(), summary: Summary::ZEROS };
        values.for_each(|value| row.push(value, Parts::whole(value)));
        row
    }

    fn push(&mut self, value: f64, parts: Parts) {
        let Parts { magnitude, grain } = parts;
        self.entries.push(Entry { value, magnitude: magnitude as f32 });
        let summary = &mut self.summary;
        summary.total += magnitude;
        summary.peak = summary.peak.max(magnitude);
        summary.grain = summary.grain.min(grain);
        summary.width = summary.width.max(exponent(magnitude) + 1 - grain);
    }
}

#[derive(Clone, Copy, Default)]
struct Parts {
    magnitude: f64,

    grain: i32,
}

impl Parts {
    #[inline]
    fn whole(value: f64) -> Parts {
        let low_zeros = (value.to_bits() | 1 << 52).trailing_zeros() as i32;
        let grain = if value == 0.0 { NO_GRAIN } else { exponent(value) - 52 + low_zeros };
        Parts { magnitude: value.abs(), grain }
    }
}

#[inline]
fn exponent(value: f64) -> i32 {
    (value.to_bits() >> 52 & 0x7ff) as i32 - 1023
}

/// What one side of a product is made of, and how it is converted.
pub(super) struct Side<'k> {
    source: Source<'k>,
    pub conversion: Option<Conversion>,
    pub cast: Option<Elem>,
}

enum Source<'k> {
    Dense(Elem),
    Packed(Anatomy<'k>),
}

/// A side that is a parameter. Rows are decoded when first asked for.
pub(super) struct Rows<'k> {
    pub side: Side<'k>,
    buffers: &'k [Bytes],
    shape: Vec<u64>,
    /// Which of the parameter's dimensions is summed.
    axis: usize,
    rows: Vec<OnceLock<Row>>,
}

impl<'k> Side<'k> {
    /// An expression has no `storage`.
    pub fn new(
        storage: Option<&'k Storage>,
        conversion: Option<Conversion>,
        precision: Precision,
    ) -> Self {
        let source = match storage {
            None => Source::Dense(Elem::F32),
            Some(Storage::Dense(elem)) => Source::Dense(*elem),
            Some(Storage::Packed { format, .. }) => Source::Packed(Anatomy::of(format)),
        };
        let cast = if let Precision::Cast(elem) = precision { Some(elem) } else { None };
        Side { source, conversion, cast }
    }

    /// Whether its elements are computed, rather than stored as they are.
    pub fn is_computed(&self) -> bool {
        matches!(self.source, Source::Packed(_))
            || matches!(self.conversion, Some(Conversion::Quantize { .. }))
    }

    /// Whether its codes are multiplied as 8-bit floats.
    pub fn is_fp8(&self) -> bool {
        match (self.conversion, &self.source) {
            (Some(Conversion::Quantize { elem, .. }), _) | (None, &Source::Dense(elem)) => {
                elem.is_float() && elem.bits() <= 8
            }
            _ => false,
        }
    }

    pub fn has_integer_codes(&self) -> bool {
        match (self.conversion, &self.source) {
            (Some(Conversion::Quantize { elem, .. }), _) | (None, &Source::Dense(elem)) => {
                !elem.is_float()
            }
            (None, Source::Packed(anatomy)) => anatomy.has_integer_codes(),
            (Some(Conversion::Cast(_)), _) => false,
        }
    }

    pub fn converted(&self, stored: Row) -> Row {
        let quantize = match self.conversion {
            Some(Conversion::Quantize { elem, group, scale }) => Some((elem, group, scale)),
            _ if self.cast.is_none() => return stored,
            _ => None,
        };
        let mut values: Vec<f64> = stored.entries.iter().map(|entry| entry.value).collect();
        if let Some((elem, group, scale)) = quantize {
            let run = group.map_or(values.len(), |group| group as usize);
            values.chunks_mut(run.max(1)).for_each(|run| reference::quantize(run, elem, scale));
        }
        let mut row = Row { entries: Vec::with_capacity(values.len()), summary: Summary::ZEROS };
        for (value, entry) in values.into_iter().zip(&stored.entries) {
            let rounded = self.cast.map_or(value, |elem| elem.round(value));
            let mut parts = Parts::whole(value);
            if quantize.is_none() {
                parts.magnitude = entry.magnitude.into();
            }
            // A cast to f16 or bf16 of a stored number is prescribed, and so costs nothing.
            if !self.is_computed() && self.cast != Some(Elem::TF32) {
                parts = Parts::whole(rounded);
            }
            row.push(rounded, parts);
        }
        if quantize.is_none() && self.is_computed() {
            row.summary = stored.summary;
        }
        row
    }
}

impl<'k> Rows<'k> {
    pub fn new(side: Side<'k>, buffers: &'k [Bytes], shape: Vec<u64>, axis: usize) -> Rows<'k> {
        let count = elements(&shape[..axis]) * elements(&shape[axis + 1..]);
        Rows { side, buffers, shape, axis, rows: (0..count).map(|_| OnceLock::new()).collect() }
    }

    /// Rows count through the parameter's dimensions without the summed one.
    pub fn row(&self, index: u64) -> &Row {
        self.rows[index as usize].get_or_init(|| self.side.converted(self.stored(index)))
    }

    /// A row before it is converted.
    pub fn stored(&self, index: u64) -> Row {
        let depth = self.shape[self.axis];
        let mut row = Row { entries: Vec::with_capacity(depth as usize), summary: Summary::ZEROS };
        match &self.side.source {
            &Source::Dense(elem) => {
                let stride = elements(&self.shape[self.axis + 1..]);
                let first = index / stride * stride * depth + index % stride;
                for k in 0..depth {
                    let value = self.buffers[0].element(elem, first + k * stride);
                    row.push(value, Parts::whole(value));
                }
            }
            Source::Packed(anatomy) => self.decode(anatomy, index, &mut row),
        }
        row
    }

    fn decode(&self, anatomy: &Anatomy, index: u64, row: &mut Row) {
        let format = anatomy.format;
        let (rows, depth) = (self.shape[self.axis - 1], self.shape[self.axis]);
        let matrix_bytes =
            format.buffers.iter().map(|buffer| buffer.bits.eval(rows, depth).div_ceil(8));
        let starts: Vec<u64> = matrix_bytes.map(|bytes| bytes * (index / rows)).collect();
        let byte = |buffer: usize, at| self.buffers[buffer].byte(starts[buffer] + at);
        let mut decoder = Decoder::new(format, rows, depth);
        let arithmetic = arithmetic_nodes(anatomy);
        let mut parts = vec![Parts::default(); format.value.nodes.len()];
        for k in 0..depth {
            let values = decoder.next_nodes(index % rows, k, byte);
            for &id in &arithmetic {
                parts[id] = parts_of(anatomy, id, values, &parts);
            }
            row.push(values[format.value.root], parts[format.value.root]);
        }
    }
}

/// The nodes that the root reaches through sums and products, in order.
fn arithmetic_nodes(anatomy: &Anatomy) -> Vec<usize> {
    let graph = &anatomy.format.value;
    let mut reached = vec![false; graph.nodes.len()];
    reached[graph.root] = true;
    for id in (0..=graph.root).rev() {
        let operands = match graph[id].expr {
            _ if !reached[id] => continue,
            Expr::Unary(Unary::Neg | Unary::ToFloat, a) => [a, a],
            Expr::Binary(Binary::Add | Binary::Sub | Binary::Mul, a, b) | Expr::Select(_, a, b) => {
                [a, b]
            }
            _ => continue,
        };
        operands.into_iter().for_each(|operand| reached[operand] = true);
    }
    (0..reached.len()).filter(|&id| reached[id]).collect()
}

#[inline]
fn parts_of(anatomy: &Anatomy, id: usize, values: &[f64], parts: &[Parts]) -> Parts {
    let (graph, node) = (&anatomy.format.value, &anatomy.format.value[id]);
    let is_bare = |id: usize| {
        !matches!(graph[id].expr, Expr::Binary(Binary::Add | Binary::Sub | Binary::Mul, ..))
    };
    match node.expr {
        // A constant zero point is part of the code.
        Expr::Binary(Binary::Add | Binary::Sub, a, b)
            if matches!(graph[b].expr, Expr::Int(_)) && is_bare(a) =>
        {
            Parts { grain: 0, ..Parts::whole(values[id]) }
        }
        Expr::Unary(Unary::Neg | Unary::ToFloat, a) => parts[a],
        Expr::Select(condition, a, b) => parts[if values[condition] != 0.0 { a } else { b }],
        Expr::Binary(Binary::Add | Binary::Sub, a, b) => Parts {
            magnitude: parts[a].magnitude + parts[b].magnitude,

            grain: parts[a].grain.min(parts[b].grain),
        },
        Expr::Binary(Binary::Mul, a, b) => Parts {
            magnitude: parts[a].magnitude * parts[b].magnitude,

            grain: (parts[a].grain + parts[b].grain).min(NO_GRAIN),
        },
        _ if node.ty == Type::Float => {
            let parts = Parts::whole(values[id]);
            // A scale is rounded by itself, so an even code does not save its last bits.
            let is_code = anatomy.varies[id] && values[id] != 0.0;
            Parts { grain: if is_code { parts.grain.min(0) } else { parts.grain }, ..parts }
        }
        _ => Parts { grain: 0, ..Parts::whole(values[id]) },
    }
}
