//! A whole kernel as it is written, one element of what it writes at a time.

use super::arithmetic::{Arithmetic, Operand};
use super::{Decoder, index_binary, index_unary, read_bits};
use crate::model::{
    DimId, DimSet, Expr, Kernel, NO_INDEX, NodeId, ParamId, Storage, Target, TensorOp, Type, Write,
};
use rustc_hash::FxHashMap;
use std::rc::Rc;

/// A coordinate for each dimension and digit that is not split.
type Point = Vec<u64>;
/// A node, and the position of a point among all that it varies over.
type Key = (NodeId, u128);

/// A byte, by parameter, buffer and offset. A dense tensor or a scalar has one contiguous buffer.
pub type Bytes<'a> = &'a dyn Fn(ParamId, usize, u64) -> u8;

/// Evaluates one launch. It computes only what the elements asked for need, and that once.
pub struct Evaluator<'a, A: Arithmetic> {
    kernel: &'a Kernel,
    arithmetic: &'a A,
    sizes: Vec<u64>,
    bytes: Bytes<'a>,
    is_reused: Vec<bool>,
    known: FxHashMap<Key, A::Number>,
    /// By product and side; `None` where an id is out of range.
    rows: FxHashMap<(usize, Key), Option<Rc<A::Row>>>,
    decoded: FxHashMap<(ParamId, u64), Vec<f64>>,
    /// For each store's index, the last point that names each row; `None` if that is uncertain.
    named: FxHashMap<(NodeId, Target), Option<FxHashMap<u64, Point>>>,
}

impl<'a, A: Arithmetic> Evaluator<'a, A> {
    /// `dims` has the sizes that a launch passes.
    pub fn new(kernel: &'a Kernel, arithmetic: &'a A, dims: &[u64], bytes: Bytes<'a>) -> Self {
        let [mut is_used, mut is_reused] = [(); 2].map(|()| vec![false; kernel.nodes.len()]);
        for (id, node) in kernel.nodes.iter().enumerate() {
            for operand in node.expr.operands() {
                let is_cheap = kernel.nodes[operand].expr.operands().next().is_none();
                let is_again = std::mem::replace(&mut is_used[operand], true);
                is_reused[operand] |=
                    !is_cheap && (is_again || kernel.over[id] & !kernel.over[operand] != 0);
            }
        }
        let (known, rows, decoded, named) = Default::default();
        Evaluator {
            kernel,
            arithmetic,
            sizes: kernel.sizes(dims),
            bytes,
            is_reused,
            known,
            rows,
            decoded,
            named,
        }
    }

    /// All of a result or a `mut` parameter, in row-major order.
    pub fn all(&mut self, target: Target) -> Vec<A::Number> {
        let count = self.elements(&self.kernel.output(target).dims);
        (0..count).map(|position| self.at(target, position)).collect()
    }

    /// The element at a row-major position, before it is rounded to its type.
    pub fn at(&mut self, target: Target, position: u64) -> A::Number {
        let (kernel, dims) = (self.kernel, self.kernel.output(target).dims);
        let mut point = vec![0; self.sizes.len()];
        self.unflatten(&mut point, &dims, position);
        for write in kernel.writes.iter().rev().filter(|write| write.target == target) {
            let mut over = kernel.all_dims.set_of(&dims);
            let mut point = point.clone();
            if let Some(index) = write.index {
                let row = position / self.elements(&dims[1..]);
                point = match self.naming(write, index).map(|points| points.get(&row)) {
                    None => return self.arithmetic.unknown(),
                    Some(None) => continue,
                    Some(Some(naming)) => naming.clone(),
                };
                self.unflatten(&mut point, &dims[1..], position);
                over = kernel.over[index] | kernel.all_dims.set_of(&dims[1..]);
            }
            if self.is_inside(over, &point) {
                return self.node(write.value, &point);
            }
        }
        self.arithmetic.exact(match target {
            Target::Param(param) => self.element(param, position),
            Target::Result(_) => 0.0,
        })
    }

    fn naming(&mut self, write: &Write, index: NodeId) -> Option<&FxHashMap<u64, Point>> {
        if !self.named.contains_key(&(index, write.target)) {
            let over = self.kernel.over[index];
            let (dims, mut points) = (self.kernel.all_dims.cover(over, &[]), FxHashMap::default());
            let is_certain = (0..self.elements(&dims)).all(|position| {
                let mut point = vec![0; self.sizes.len()];
                self.unflatten(&mut point, &dims, position);
                !self.is_inside(over, &point)
                    || self
                        .integer(index, &point)
                        .map(|row| points.insert(row as u64, point))
                        .is_some()
            });
            self.named.insert((index, write.target), is_certain.then_some(points));
        }
        self.named[&(index, write.target)].as_ref()
    }

    fn elements(&self, dims: &[DimId]) -> u64 {
        dims.iter().map(|&dim| self.sizes[dim]).product()
    }

    fn unflatten(&self, point: &mut Point, dims: &[DimId], mut position: u64) {
        for &dim in dims.iter().rev() {
            self.set(point, dim, position % self.sizes[dim]);
            position /= self.sizes[dim];
        }
    }

    fn set(&self, point: &mut Point, dim: DimId, coordinate: u64) {
        match self.kernel.all_dims.split_of(dim) {
            Some(split) => self.unflatten(point, &split.digits, coordinate),
            None => point[dim] = coordinate,
        }
    }

    /// The row-major position along `dims`, with the digits that are not in `over` as 0.
    fn flatten(&self, point: &Point, dims: &[DimId], over: DimSet) -> u64 {
        dims.iter().fold(0, |flat, &dim| flat * self.sizes[dim] + self.get(point, dim, over))
    }

    fn get(&self, point: &Point, dim: DimId, over: DimSet) -> u64 {
        match self.kernel.all_dims.split_of(dim) {
            Some(split) => self.flatten(point, &split.digits, over),
            None => point[dim] * (over >> dim & 1),
        }
    }

    fn is_inside(&self, over: DimSet, point: &Point) -> bool {
        let mut wholes = self.kernel.all_dims.ragged(over).map(|split| split.whole);
        wholes.all(|whole| self.get(point, whole, over) < self.sizes[whole])
    }

    fn key(&self, id: NodeId, over: DimSet, point: &Point) -> Key {
        let dims = (0..self.sizes.len()).filter(|dim| over >> dim & 1 == 1);
        let step = |flat: u128, dim: DimId| {
            flat.wrapping_mul(self.sizes[dim].into()).wrapping_add(point[dim].into())
        };
        (id, dims.fold(0, step))
    }

    fn integer(&mut self, id: NodeId, point: &Point) -> Option<i64> {
        A::certain(self.node(id, point)).map(|value| value as i64)
    }

    fn node(&mut self, id: NodeId, point: &Point) -> A::Number {
        if !self.is_reused[id] {
            return self.compute(id, point);
        }
        let key = self.key(id, self.kernel.over[id], point);
        if let Some(&known) = self.known.get(&key) {
            return known;
        }
        let number = self.compute(id, point);
        self.known.insert(key, number);
        number
    }

    fn compute(&mut self, id: NodeId, point: &Point) -> A::Number {
        let (node, numbers) = (&self.kernel.nodes[id], self.arithmetic);
        let exact =
            |value: Option<i64>| value.map_or(numbers.unknown(), |it| numbers.exact(it as f64));
        match (&node.expr, node.ty) {
            (&Expr::Bool(value), _) => numbers.exact(value.into()),
            (&Expr::Int(value), _) => exact(Some(i32::try_from(value).map_or(NO_INDEX, i64::from))),
            (&Expr::Float(value), _) => numbers.exact(value.into()),
            (&Expr::Unary(op, a), Type::Int { .. }) => {
                exact(self.integer(a, point).map(|a| index_unary(op, a)))
            }
            (&Expr::Binary(op, a, b), Type::Int { .. }) => {
                let both = self.integer(a, point).zip(self.integer(b, point));
                exact(both.map(|(a, b)| index_binary(op, a, b)))
            }
            (&Expr::Unary(op, a), _) => numbers.unary(op, self.node(a, point)),
            (&Expr::Binary(op, a, b), _) => {
                numbers.binary(op, self.node(a, point), self.node(b, point))
            }
            (&Expr::Select(condition, a, b), _) => {
                let [condition, a, b] = [condition, a, b].map(|id| self.node(id, point));
                numbers.select(condition, a, b)
            }
            (Expr::Leaf(leaf), _) => self.leaf(id, leaf.op, &leaf.operands, point),
        }
    }

    fn leaf(&mut self, id: NodeId, op: TensorOp, operands: &[NodeId], point: &Point) -> A::Number {
        let (kernel, numbers) = (self.kernel, self.arithmetic);
        match op {
            TensorOp::Param(param) | TensorOp::Integer(param) => {
                let position = self.flatten(point, &kernel.params[param].dims, !0);
                if kernel.params[param].elem().is_none() {
                    return numbers.decoded(param, position, || self.element(param, position));
                }
                let value = self.element(param, position);
                match op {
                    TensorOp::Param(_) => numbers.exact((value as f32).into()),
                    _ => {
                        numbers.exact(if value > i32::MAX.into() { NO_INDEX as f64 } else { value })
                    }
                }
            }
            TensorOp::Size(dim) => numbers.exact(self.sizes[dim] as f64),
            TensorOp::Index(dim) => numbers.exact(self.get(point, dim, !0) as f64),
            TensorOp::Round(elem) => numbers.round(elem, self.node(operands[0], point)),
            TensorOp::At(dim) => match self.moved(dim, operands, point) {
                Some(Some(point)) => self.node(operands[0], &point),
                Some(None) => numbers.exact(0.0),
                None => numbers.unknown(),
            },
            TensorOp::Reduce(how, dim) => {
                let (over, mut point) =
                    (kernel.over[id] | kernel.all_dims.finest(dim), point.clone());
                let count = self.sizes[dim];
                let term = |coordinate| {
                    self.set(&mut point, dim, coordinate);
                    self.is_inside(over, &point)
                        .then(|| (coordinate, self.node(operands[0], &point)))
                };
                numbers.reduce(how, &Vec::from_iter((0..count).filter_map(term)))
            }
            TensorOp::Dot { summed, .. } => {
                match [0, 1].map(|side| self.row(id, side, summed, point)) {
                    [Some(a), Some(b)] => numbers.dot(id, [&a, &b]),
                    _ => numbers.exact(0.0),
                }
            }
        }
    }

    /// Where brackets read: `None` if that is uncertain, and `Some(None)` if it is out of range.
    fn moved(&mut self, dim: DimId, operands: &[NodeId], point: &Point) -> Option<Option<Point>> {
        let coordinate = u64::try_from(self.integer(operands[1], point)?).ok();
        let Some(coordinate) = coordinate.filter(|&it| it < self.sizes[dim]) else {
            return Some(None);
        };
        let mut point = point.clone();
        self.set(&mut point, dim, coordinate);
        Some(self.is_inside(self.kernel.over[operands[0]], &point).then_some(point))
    }

    fn row(
        &mut self,
        dot: NodeId,
        side: usize,
        summed: DimId,
        point: &Point,
    ) -> Option<Rc<A::Row>> {
        let (kernel, dims) = (self.kernel, &self.kernel.all_dims);
        let mut node = kernel.nodes[dot].expr.operands().nth(side)?;
        let (along, both) = (dims.finest(summed), kernel.over[dot] | dims.finest(summed));
        let ends_early =
            |whole: &DimId| dims.finest(*whole) & along != 0 && !dims.contains(summed, *whole);
        let ending = Vec::from_iter(dims.ragged(both).map(|split| split.whole).filter(ends_early));
        let over = kernel.over[node] | dims.set_of(&ending) & both;
        let key = (side, self.key(dot, over & !along, point));
        if let Some(row) = self.rows.get(&key) {
            return row.clone();
        }
        let mut point = point.clone();
        // An id out of range leaves out the whole row, whatever it would be multiplied by.
        while let Some((TensorOp::At(dim), operands)) = kernel.nodes[node].expr.tensor_op()
            && ending.is_empty()
            && (dims.finest(dim) | kernel.over[operands[1]]) & along == 0
            && let Some(moved) = self.moved(dim, operands, &point)
        {
            (node, point) = (operands[0], moved?);
        }
        let stored = match kernel.nodes[node].expr.tensor_op() {
            Some((TensorOp::Param(param), _)) if ending.is_empty() => {
                let own =
                    kernel.params[param].dims.split_last().filter(|(last, _)| **last == summed);
                own.map(|(_, outer)| (param, self.flatten(&point, outer, !0)))
            }
            _ => None,
        };
        let (numbers, count) = (self.arithmetic, self.sizes[summed]);
        let element = |coordinate| {
            self.set(&mut point, summed, coordinate);
            let is_inside = ending.iter().all(|&it| self.get(&point, it, both) < self.sizes[it]);
            if is_inside { self.node(node, &point) } else { numbers.exact(0.0) }
        };
        let row = numbers.row(Operand { dot, side, stored }, (0..count).map(element));
        self.rows.entry(key).or_insert(Some(row.into())).clone()
    }

    /// The element of a parameter at a row-major position.
    fn element(&mut self, param: ParamId, position: u64) -> f64 {
        let (declared, bytes) = (&self.kernel.params[param], self.bytes);
        let format = match &declared.storage {
            Storage::Packed { format, .. } => format,
            Storage::Dense(elem) => {
                let start = position * u64::from(elem.bits());
                return elem.decode(read_bits(start, elem.bits(), |at| bytes(param, 0, at)));
            }
        };
        let [rows, depth] =
            [2, 1].map(|back| self.sizes[declared.dims[declared.dims.len() - back]]);
        let row = position / depth;
        let decode = || {
            let sizes =
                format.buffers.iter().map(|buffer| buffer.bits.eval(rows, depth).div_ceil(8));
            let starts = Vec::from_iter(sizes.map(|size| size * (row / rows)));
            let byte = |buffer: usize, at| bytes(param, buffer, starts[buffer] + at);
            let mut decoder = Decoder::new(format, rows, depth);
            (0..depth).map(|k| decoder.next_nodes(row % rows, k, byte)[format.value.root]).collect()
        };
        self.decoded.entry((param, row)).or_insert_with(decode)[(position % depth) as usize]
    }
}
