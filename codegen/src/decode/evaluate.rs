//! Evaluates a format's expressions for one element.

use super::analysis::Analysis;
use super::bits::{Bits, ones};
use super::integer::{self, Int, Repr};
use super::matrix::Matrix;
use super::memory::{Loads, Region, Request, Tape};
use crate::index::{Index, MAX_EXTENT, Point};
use crate::math;
use gemmc_dsl::model::{AxisId, Expr, FormatLeaf, NodeId, Size, Type, Unary};
use gemmc_element::Elem;
use gemmc_ir::{Alu, Builder, Half, Value};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Reads elements of one matrix, loading each word once. So it must not outlive the block in which
/// it was first used, nor a change to what it reads. Every point given to it must lie inside the
/// matrix, or inside the format's last unit along K.
pub struct Decoder<'l> {
    pub(super) b: &'l Builder,
    pub(super) analysis: Arc<Analysis>,
    pub(super) matrix: Matrix<'l>,
    loads: Loads,
    /// Subexpressions that a group shares, by node, row and group.
    shared: FxHashMap<(NodeId, Index, Index), Sym>,
    /// The entries of a small table, by the type that they were converted to.
    pub(super) lookups: FxHashMap<Elem, Vec<Value>>,
}

#[derive(Clone)]
pub(super) enum Sym {
    Int(Int),
    /// An `F32` or a `Bool`.
    Scalar(Value),
}

/// The element being evaluated.
pub(super) struct Element<'p> {
    point: &'p Point,
    axes: Vec<Option<Index>>,
    nodes: Vec<Option<Sym>>,
    /// One of its nodes was given a value, so its others are not those of its group.
    is_supposed: bool,
}

impl<'l> Decoder<'l> {
    pub(super) fn new(matrix: Matrix<'l>) -> Decoder<'l> {
        Decoder {
            b: &matrix.launch.b,
            analysis: matrix.source.analysis.clone(),
            matrix,
            loads: Loads::default(),
            shared: FxHashMap::default(),
            lookups: FxHashMap::default(),
        }
    }

    /// Reads a buffer from somewhere else from now on, such as a line staged in shared memory.
    pub fn set_region(&mut self, buffer: usize, region: Region) {
        self.matrix.regions[buffer] = region;
        self.shared.clear();
    }

    pub(super) fn arch(&self) -> &'l crate::Arch {
        self.matrix.launch.problem.arch
    }

    /// The same, with its loads from buffers on `tape`.
    pub fn on(mut self, tape: &Tape) -> Decoder<'l> {
        self.loads.tape = tape.clone();
        self
    }

    /// The element as an `F32`, exactly as the language defines it.
    pub fn value(&mut self, point: &Point) -> Value {
        self.float_at(point, self.analysis.graph.root)
    }

    /// An element of an integer tensor, as a `Word`.
    pub fn integer(&mut self, point: &Point) -> Value {
        self.int_at(point, self.analysis.graph.root).value(self.b)
    }

    pub(super) fn float_at(&mut self, point: &Point, id: NodeId) -> Value {
        let mut element = self.element(point);
        match self.node(&mut element, id) {
            Sym::Int(int) => int.to_float(self.b),
            Sym::Scalar(value) => value,
        }
    }

    pub(super) fn int_at(&mut self, point: &Point, id: NodeId) -> Int {
        let mut element = self.element(point);
        self.int(&mut element, id)
    }

    /// The encoding of a node that is a read or a `from_bits`. `index` replaces a read's own.
    pub(super) fn stored_at(&mut self, point: &Point, id: NodeId, index: Option<u32>) -> Bits {
        let mut element = self.element(point);
        self.stored(&mut element, id, index)
    }

    fn element<'p>(&self, point: &'p Point) -> Element<'p> {
        let axes = vec![None; self.analysis.format.axes.len()];
        let nodes = vec![None; self.analysis.graph.nodes.len()];
        Element { point, axes, nodes, is_supposed: false }
    }

    fn axis(&self, element: &mut Element, axis: AxisId) -> Index {
        if let Some(index) = &element.axes[axis] {
            return index.clone();
        }
        let index = match self.analysis.format.axes[axis].digit {
            None => self.matrix.coordinate(element.point, self.matrix.source.dims.len() - 2 + axis),
            Some(digit) => {
                let quotient = self.axis(element, digit.parent).div_rem(self.b, digit.divisor).0;
                match digit.modulus {
                    Some(modulus) => quotient.div_rem(self.b, modulus).1,
                    None => quotient,
                }
            }
        };
        element.axes[axis].insert(index).clone()
    }

    fn int(&mut self, element: &mut Element, id: NodeId) -> Int {
        match self.node(element, id) {
            Sym::Int(int) => int,
            Sym::Scalar(value) => Int { repr: Repr::Word(value), min: 0, max: 1 },
        }
    }

    fn scalar(&mut self, element: &mut Element, id: NodeId) -> Value {
        match self.node(element, id) {
            Sym::Int(int) => int.value(self.b),
            Sym::Scalar(value) => value,
        }
    }

    fn node(&mut self, element: &mut Element, id: NodeId) -> Sym {
        if let Some(known) = &element.nodes[id] {
            return known.clone();
        }
        let is_shared =
            self.analysis.is_coarse(id) && self.analysis.reads_data[id] && !element.is_supposed;
        let key = is_shared.then(|| {
            let group = match u32::try_from(self.analysis.periods[id]) {
                Ok(period @ 1..) => self.axis(element, 1).div_rem(self.b, period).0,
                _ => Index::default(),
            };
            (id, self.axis(element, 0), group)
        });
        let known = key.as_ref().and_then(|key| self.shared.get(key).cloned());
        let sym = known.unwrap_or_else(|| {
            let sym = self.either(element, id).unwrap_or_else(|| self.compute(element, id));
            key.map(|key| self.shared.insert(key, sym.clone()));
            sym
        });
        element.nodes[id].insert(sym).clone()
    }

    /// A float that follows from one stored bit is one of two constants.
    fn either(&mut self, element: &mut Element, id: NodeId) -> Option<Sym> {
        let (b, analysis) = (self.b, self.analysis.clone());
        let is_stored_float = analysis.graph[id].ty == Type::Float && analysis.reads_data[id];
        let bit = analysis.sole_bits[id].filter(|_| is_stored_float && !element.is_supposed)?;
        let [clear, set] = [0, 1].map(|value| {
            let mut supposed = Element { is_supposed: true, ..self.element(element.point) };
            let int = Int { repr: Repr::Index(Index::constant(value)), min: 0, max: 1 };
            supposed.nodes[bit] = Some(Sym::Int(int));
            self.scalar(&mut supposed, id)
        });
        let slice = self.int(element, bit).bits(b).and(1).single();
        let masked = slice.map_or(b.word(0), |slice| b.and(slice.word, 1 << slice.from));
        Some(Sym::Scalar(b.select(b.ne(masked, 0), set, clear)))
    }

    fn compute(&mut self, element: &mut Element, id: NodeId) -> Sym {
        let (b, analysis) = (self.b, self.analysis.clone());
        let (min, max) = analysis.range(id);
        let int = |repr: Repr| Sym::Int(Int { repr, min, max });
        match analysis.graph[id].expr {
            Expr::Bool(value) => Sym::Scalar(b.bool(value)),
            Expr::Int(value) => int(Repr::Index(Index::constant(value))),
            Expr::Float(value) => Sym::Scalar(b.float(value)),
            Expr::Leaf(FormatLeaf::Axis(axis)) => int(Repr::Index(self.axis(element, axis))),
            Expr::Leaf(FormatLeaf::Extent(axis)) => {
                int(Repr::Word(self.extent(&analysis.format.axes[axis].extent)))
            }
            Expr::Leaf(_) | Expr::Unary(Unary::FromBits(_), _) => {
                let bits = self.stored(element, id, None);
                match analysis.encoding(id) {
                    Elem::UInt(_) => int(Repr::Bits(bits)),
                    Elem::Int(len) => int(Repr::Word(integer::sign_extended(b, &bits, len.into()))),
                    elem => Sym::Scalar(float_from_bits(b, elem, &bits)),
                }
            }
            Expr::Unary(op, x) if analysis.is_int(x) => {
                let x = self.int(element, x);
                match op {
                    Unary::Neg => int(Repr::Word(b.sub(b.word(0), x.value(b)))),
                    Unary::Not => int(Repr::Word(b.xor(x.value(b), u32::MAX))),
                    Unary::Abs => int(Repr::Word(x.magnitude(b))),
                    Unary::Popcount => int(Repr::Word(b.alu(Alu::Popcount, &[x.value(b)]))),
                    _ => Sym::Scalar(math::unary(b, op, x.to_float(b))),
                }
            }
            Expr::Unary(op, x) => Sym::Scalar(math::unary(b, op, self.scalar(element, x))),
            Expr::Binary(op, x, y) if analysis.is_int(x) => {
                let (x, y) = (self.int(element, x), self.int(element, y));
                match analysis.graph[id].ty {
                    Type::Bool => Sym::Scalar(integer::compare(b, op, &x, &y)),
                    _ => int(integer::arithmetic(b, op, &x, &y)),
                }
            }
            Expr::Binary(op, x, y) => {
                Sym::Scalar(math::binary(b, op, self.scalar(element, x), self.scalar(element, y)))
            }
            Expr::Select(condition, then, otherwise) => {
                let condition = self.scalar(element, condition);
                if let Some(taken) = b.constant_of(condition) {
                    return match self.node(element, if taken != 0 { then } else { otherwise }) {
                        Sym::Int(arm) => int(arm.repr),
                        scalar => scalar,
                    };
                }
                let then = self.scalar(element, then);
                let value = b.select(condition, then, self.scalar(element, otherwise));
                if analysis.is_int(id) { int(Repr::Word(value)) } else { Sym::Scalar(value) }
            }
        }
    }

    fn extent(&self, size: &Size) -> Value {
        self.matrix.launch.word(self.matrix.source.size(size))
    }

    fn stored(&mut self, element: &mut Element, id: NodeId, forced: Option<u32>) -> Bits {
        let (b, analysis) = (self.b, self.analysis.clone());
        let len = analysis.encoding(id).bits();
        let mut index = |decoder: &mut Self, node: NodeId, extent: &Size| match forced {
            Some(index) => {
                Index::constant(u64::from(index).min(extent.eval(1, 1).saturating_sub(1)) as u32)
            }
            None => decoder.index(element, node, extent),
        };
        let (address, indices) = match &analysis.graph[id].expr {
            Expr::Leaf(FormatLeaf::Field { indices, .. })
                if self.matrix.source.strides.is_some() =>
            {
                (self.matrix.dense_address(element.point), indices)
            }
            Expr::Leaf(FormatLeaf::Field { field, indices }) => {
                let dims = indices.iter().zip(&analysis.format.fields[*field].dims);
                let at = dims.map(|(&node, dim)| index(self, node, &dim.extent)).collect();
                (self.matrix.field_address(*field, at), indices)
            }
            Expr::Leaf(FormatLeaf::Table { table, indices }) => {
                let entries = &analysis.format.tables[*table];
                let dims = indices.iter().zip(&entries.shape);
                let at: Vec<Index> = dims
                    .map(|(&node, &size)| index(self, node, &Size::Const(size.into())))
                    .collect();
                let flat = at.iter().zip(&entries.shape).try_fold(0, |flat, (index, &size)| {
                    Some(flat * size as usize + index.as_constant()? as usize)
                });
                if let Some(flat) = flat {
                    return Bits::of(b.word(entries.entries[flat]), 0, len);
                }
                let row = indices
                    .first()
                    .filter(|_| forced.is_none())
                    .map(|&id| self.int(element, id).repr);
                let row = match row {
                    Some(Repr::Bits(bits)) if bits.mask() < entries.shape[0] => Some(bits),
                    _ => None,
                };
                (self.matrix.table_address(*table, at, row), indices)
            }
            Expr::Unary(_, x) => return self.int(element, *x).bits(b).and(ones(len)),
            _ => return self.int(element, id).bits(b),
        };
        let dependent = forced.is_none() && indices.iter().any(|&node| analysis.reads_data[node]);
        let in_run = (1..=8).contains(&analysis.periods[id]);
        let mut bits = self.loads.read(b, &address, Request { len, in_run, dependent });
        if let Expr::Leaf(FormatLeaf::Table { table, .. }) = analysis.graph[id].expr {
            let flips = self.matrix.table_flips(table);
            bits.0.iter_mut().for_each(|slice| slice.word = b.xor(slice.word, flips));
        }
        bits
    }

    /// An index into a dimension of `extent`, clamped unless it is sure to be in range.
    fn index(&mut self, element: &mut Element, node: NodeId, extent: &Size) -> Index {
        let (b, int) = (self.b, self.int(element, node));
        let own_axis = match self.analysis.graph[node].expr {
            Expr::Leaf(FormatLeaf::Axis(axis)) => self.analysis.format.axes[axis].extent == *extent,
            _ => false,
        };
        let count = extent.constant().map(|count| count.min(MAX_EXTENT.into()) as i64);
        match (&int.repr, count) {
            (Repr::Index(index), _) if own_axis => index.clone(),
            (Repr::Index(index), Some(count)) => clamp_affine(b, index, count),
            (Repr::Bits(bits), Some(count)) if i64::from(bits.mask()) < count => {
                Index::below(bits.value(b), bits.mask() + 1)
            }
            _ => {
                let value = match int.min {
                    0.. => int.value(b),
                    _ => b.alu(Alu::MaxSigned, &[int.value(b), b.word(0)]),
                };
                let clamped = b.min(value, b.sub(self.extent(extent), 1));
                Index::below(clamped, count.map_or(MAX_EXTENT, |count| count as u32))
            }
        }
    }
}

/// An index that only the axes decide leaves its range only on a branch that is not taken. Any
/// position will do there, so this keeps its alignment.
fn clamp_affine(b: &Builder, index: &Index, count: i64) -> Index {
    if index.constant >= 0 && index.max() < count {
        return index.clone();
    }
    let step = index.step() as i64;
    if step == 0 || index.constant.rem_euclid(step) >= count {
        return Index::constant(index.constant.clamp(0, count - 1));
    }
    let within = index.constant.rem_euclid(step) as u32;
    let steps = (count - 1 - i64::from(within)) / step + 1;
    let aligned = Index { constant: index.constant - i64::from(within), ..index.clone() };
    let clamped = b.min(b.div(aligned.value(b), step as u32), steps as u32 - 1);
    Index::below(clamped, steps as u32) * step as u32 + within
}

impl Analysis {
    /// The type whose bits a read or a `from_bits` yields.
    pub(super) fn encoding(&self, id: NodeId) -> Elem {
        match self.graph[id].expr {
            Expr::Unary(Unary::FromBits(elem), _) => elem,
            _ => self.stored_elem(id).unwrap_or(Elem::UInt(32)),
        }
    }
}

/// A small float's sign and magnitude moved to their places in `half`, and the power of two by
/// which that falls short of its value. Subnormals land on subnormals, so it is exact.
pub(super) fn widened(elem: Elem, bits: &Bits, half: Half) -> Option<(Bits, f32)> {
    let (from, to) = (elem.float_layout()?, half.elem().float_layout()?);
    let keeps_specials = from.exponent_bits == to.exponent_bits || from.exponent_bits < 4;
    let shift = to.mantissa_bits.checked_sub(from.mantissa_bits).filter(|_| keeps_specials)?;
    let gain = 2f32.powi(to.bias() - from.bias());
    if from.exponent_bits == to.exponent_bits {
        return Some((bits.shl(shift), gain));
    }
    let sign = bits.shr(from.sign_bit()).shl(15);
    Some((bits.and(ones(from.sign_bit())).shl(shift).join(&sign), gain))
}

pub(super) fn float_from_bits(b: &Builder, elem: Elem, bits: &Bits) -> Value {
    let unpack = |half: Half, bits: &Bits| match bits.single() {
        Some(slice) if slice.len == 16 && slice.from % 16 == 0 => {
            b.alu(Alu::UnpackHalf { half, high: slice.from == 16 }, &[slice.word])
        }
        _ => b.alu(Alu::UnpackHalf { half, high: false }, &[bits.value(b)]),
    };
    match (elem, widened(elem, bits, Half::F16)) {
        (_, Some((bits, gain))) => b.mul(unpack(Half::F16, &bits), gain),
        (Elem::BF16, _) => unpack(Half::BF16, bits),
        (Elem::E4M3, _) => {
            let (pair, lane) = match bits.single() {
                Some(s) if s.len == 8 && s.from % 8 == 0 => {
                    (b.shr(s.word, s.from & 16), s.from & 8)
                }
                _ => (bits.value(b), 0),
            };
            unpack(Half::F16, &Bits::of(b.alu(Alu::E4m3ToHalves, &[pair]), lane * 2, 16))
        }
        (Elem::E8M0, _) => {
            // The greatest exponent reads as infinity, which times zero is the NaN that it means.
            let power = b.bitcast(b.max(bits.shl(23).value(b), 1 << 22));
            b.fma(power, 0.0, power)
        }
        _ => b.bitcast(bits.value(b)),
    }
}
