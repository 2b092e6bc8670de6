//! Evaluates a format's value over a rectangle of a matrix at once, with the reference's results.

use crate::array::{Array, Size};
use crate::fields::{Place, read_bits};
use gemmc_dsl::model::{Binary, Expr, Format, FormatLeaf, Node, NodeId, Type, Unary};
use gemmc_dsl::reference;
use std::ops::Range;
use std::rc::Rc;

/// A format at one shape.
pub struct Matrix<'f> {
    pub format: &'f Format,
    pub shape: [u64; 2],
    /// The format's value, which planning rewrites and adds to.
    pub nodes: Vec<Node<FormatLeaf>>,
    pub places: Vec<Place>,
}

impl<'f> Matrix<'f> {
    pub fn new(format: &'f Format, shape: [u64; 2]) -> Matrix<'f> {
        let places = format.fields.iter().map(|field| Place::of(field, shape)).collect();
        Matrix { format, shape, nodes: format.value.nodes.clone(), places }
    }

    /// The field that a node reads, and its indices.
    pub fn read(&self, id: NodeId) -> Option<(usize, &[NodeId])> {
        match &self.nodes[id].expr {
            Expr::Leaf(FormatLeaf::Field { field, indices }) => Some((*field, indices)),
            _ => None,
        }
    }

    pub fn window(&self, [rows, columns]: [Range<u64>; 2]) -> Window<'_> {
        Window {
            matrix: self,
            origin: [rows.start, columns.start],
            size: [rows.end - rows.start, columns.end - columns.start].map(|it| it as usize),
            moves: true,
            buffers: &[],
            codebooks: &[],
            values: vec![None; self.nodes.len()],
        }
    }

    /// A row of `count` copies of one element, which can each be given other fields.
    pub fn copies(&self, [n, k]: [u64; 2], count: usize) -> Window<'_> {
        Window { moves: false, ..self.window([n..n + 1, k..k + count as u64]) }
    }
}

/// A field that stored numbers index, with the entries that it is taken to have.
#[derive(Clone)]
pub struct Codebook {
    pub read: NodeId,
    /// The dimension that the numbers index.
    pub dim: usize,
    pub entries: Vec<f64>,
}

pub struct Window<'w> {
    matrix: &'w Matrix<'w>,
    pub origin: [u64; 2],
    pub size: Size,
    moves: bool,
    pub buffers: &'w [&'w [u8]],
    pub codebooks: &'w [Codebook],
    values: Vec<Option<Rc<Array<f64>>>>,
}

/// Calls `$apply` with `$op` as a constant, so that each common operator gets its own loop.
macro_rules! specialised {
    ($op:expr, [$($name:ident),*], $apply:ident) => {
        match $op {
            $(Binary::$name => $apply!(Binary::$name),)*
            other => $apply!(other),
        }
    };
}

impl Window<'_> {
    pub fn set(&mut self, id: NodeId, values: Array<f64>) {
        self.values[id] = Some(Rc::new(values));
    }

    pub fn value(&mut self, id: NodeId) -> Rc<Array<f64>> {
        if let Some(known) = &self.values[id] {
            return known.clone();
        }
        let value = Rc::new(self.compute(id));
        self.values[id] = Some(value.clone());
        value
    }

    /// The first bit of the number that a read takes, without the dimension `skipped`.
    pub fn address(&mut self, read: NodeId, skipped: Option<usize>) -> Array<u64> {
        let Some((field, indices)) = self.matrix.read(read) else {
            return Array::constant(self.size, 0);
        };
        let place = &self.matrix.places[field];
        let steps = indices.iter().copied().zip(place.dims.iter().copied()).enumerate();
        self.offset(place.offset, steps.filter(|(dim, _)| Some(*dim) != skipped).map(|it| it.1))
    }

    /// `start`, plus each index, clamped to its extent, times its stride.
    fn offset(
        &mut self,
        start: u64,
        steps: impl Iterator<Item = (NodeId, (u64, u64))>,
    ) -> Array<u64> {
        let mut steps = Vec::from_iter(steps.map(|(index, (extent, stride))| {
            self.value(index)
                .map(|index| (index as i64).clamp(0, extent as i64 - 1) as u64 * stride)
        }));
        steps.sort_by_key(|step| std::cmp::Reverse(step.data.len()));
        let start = Array::constant(self.size, start);
        steps.iter().fold(start, |sum, step| step.zip(&sum, u64::wrapping_add))
    }

    fn compute(&mut self, id: NodeId) -> Array<f64> {
        let Node { expr, ty } = &self.matrix.nodes[id];
        let is_int = matches!(ty, Type::Int { .. });
        match *expr {
            Expr::Bool(value) => Array::constant(self.size, value.into()),
            Expr::Int(value) => Array::constant(self.size, value as f64),
            Expr::Float(value) => Array::constant(self.size, value.into()),
            Expr::Leaf(ref leaf) => self.leaf(id, leaf),
            Expr::Unary(op, a) => self.value(a).map(|a| match op {
                Unary::FromBits(_) => reference::unary(op, a),
                _ if is_int => op.on_int(a as i64).unwrap_or(0) as f64,
                // The system's own functions differ between machines.
                Unary::Exp => rounded(libm::exp(a)),
                Unary::Log => rounded(libm::log(a)),
                Unary::Tanh => rounded(libm::tanh(a)),
                _ => rounded(reference::unary(op, a)),
            }),
            Expr::Binary(op, a, b) => {
                let (a, b) = (self.value(a), self.value(b));
                macro_rules! on_ints {
                    ($op:expr) => {
                        a.zip(&b, |a, b| $op.on_ints(a as i64, b as i64).unwrap_or(0) as f64)
                    };
                }
                macro_rules! on_floats {
                    ($op:expr) => {
                        a.zip(&b, |a, b| rounded(reference::binary($op, a, b)))
                    };
                }
                match is_int {
                    true if op == Binary::Div => on_ints!(op).compressed(),
                    true => specialised!(op, [Add, Sub, Mul, Shl, Shr, And, Or], on_ints),
                    false => specialised!(op, [Add, Sub, Mul], on_floats),
                }
            }
            Expr::Select(condition, a, b) => {
                let arms = self.value(a).zip(&self.value(b), |a, b| [b, a]);
                arms.zip(&self.value(condition), |arms, taken| arms[usize::from(taken != 0.0)])
            }
        }
    }

    fn leaf(&mut self, id: NodeId, leaf: &FormatLeaf) -> Array<f64> {
        let format = self.matrix.format;
        match *leaf {
            FormatLeaf::Extent(side) => Array::constant(self.size, self.matrix.shape[side] as f64),
            FormatLeaf::Axis(axis) => {
                let side = format.root_of(axis);
                let at =
                    |step| format.axis_value(axis, [self.origin[side] + step as u64; 2]) as f64;
                match self.moves {
                    true => Array::along(self.size, side, (0..self.size[side]).map(at).collect())
                        .compressed(),
                    false => Array::constant(self.size, at(0)),
                }
            }
            FormatLeaf::Table { table, ref indices } => {
                let (table, mut stride) = (&format.tables[table], 1);
                let steps = indices.iter().zip(&table.shape).rev().map(|(&index, &extent)| {
                    stride *= u64::from(extent);
                    (index, (extent.into(), stride / u64::from(extent)))
                });
                self.offset(0, steps).map(|at| table.elem.decode(table.entries[at as usize]))
            }
            FormatLeaf::Field { field, ref indices } => {
                if let Some(Codebook { dim, entries, .. }) =
                    self.codebooks.iter().find(|codebook| codebook.read == id)
                {
                    let last = entries.len() - 1;
                    return self.value(indices[*dim]).map(|at| entries[(at as usize).min(last)]);
                }
                let field = &format.fields[field];
                let (elem, bytes) = (field.elem, self.buffers[field.buffer]);
                self.address(id, None).map(|bit| elem.decode(read_bits(bytes, bit)))
            }
        }
    }
}

#[inline]
fn rounded(value: f64) -> f64 {
    f64::from(value as f32)
}
