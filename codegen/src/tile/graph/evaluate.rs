//! Evaluates a general part's nodes at a run of places, loading each word once.

use std::collections::BTreeMap;

use gemmc_dsl::model::{DimId, Expr, General, Kernel, NodeId, ParamId, TensorOp, Type};
use gemmc_element::Elem;
use gemmc_ir::{Alu, Value};
use rustc_hash::FxHashMap;

use super::coordinates::{Coordinates, Place};
use super::integer;
use crate::decode::{Decoder, Matrix, Region};
use crate::index::{Index, Point};
use crate::lower::source::Source;
use crate::math::pack;
use crate::{layer, math};

/// Make one for each stretch of straight-line code. Every place given to it must lie inside the
/// value that is asked for.
pub struct Evaluator<'l> {
    context: &'l Context<'l>,
    known: FxHashMap<(NodeId, Vec<Index>), Value>,
    /// By tensor, and by the matrix in its stack.
    decoders: FxHashMap<(ParamId, Vec<Index>), Decoder<'l>>,
    /// The row's reductions so far.
    pub reduced: FxHashMap<NodeId, Value>,
}

/// What all of a launch's evaluators share.
pub struct Context<'l> {
    pub kernel: &'l Kernel,
    pub general: &'l General,
    pub coordinates: Coordinates<'l>,
    pub sources: BTreeMap<ParamId, Source>,
    /// A temporary that lies in shared memory instead.
    pub kept: Option<(ParamId, Region)>,
}

impl<'l> Context<'l> {
    pub fn evaluator(&'l self) -> Evaluator<'l> {
        let (known, decoders, reduced) = Default::default();
        Evaluator { context: self, known, decoders, reduced }
    }

    pub fn bind(&self, id: Option<ParamId>, source: &Source, point: &Point) -> Matrix<'l> {
        let mut matrix = Matrix::bind(self.coordinates.launch, source, point);
        if let Some((_, region)) = self.kept.filter(|it| Some(it.0) == id) {
            matrix.regions[0] = region;
        }
        matrix
    }
}

impl<'l> Evaluator<'l> {
    /// For code in a branch or a loop, which can use what is known so far.
    pub fn branch(&self) -> Evaluator<'l> {
        let (known, reduced) = (self.known.clone(), self.reduced.clone());
        Evaluator { known, reduced, ..self.context.evaluator() }
    }

    /// Loads now what `root` takes at `places` themselves, of the tensors that it `picks`.
    pub fn fetch(&mut self, root: NodeId, places: &[Place], picks: impl Fn(ParamId) -> bool) {
        let Context { kernel, general, .. } = self.context;
        let mut is_reached = vec![false; root + 1];
        is_reached[root] = true;
        for id in (0..=root).rev() {
            match (self.tensor(id), &kernel.nodes[id].expr) {
                _ if !is_reached[id] => {}
                (Some(tensor), _) if picks(tensor) => drop(self.node(id, places)),
                (Some(_), _) => {}
                _ if general.reductions.contains(&id) => {}
                (_, expr) if matches!(expr.tensor_op(), Some((TensorOp::At(_), _))) => {}
                (_, expr) => expr.operands().for_each(|operand| is_reached[operand] = true),
            }
        }
    }

    /// Says what a node is at one place.
    pub fn give(&mut self, id: NodeId, place: &Place, value: Value) {
        let Context { kernel, coordinates, .. } = self.context;
        self.known.insert((id, coordinates.key(place, kernel.over[id])), value);
    }

    /// The tensor that has a node's elements.
    fn tensor(&self, id: NodeId) -> Option<ParamId> {
        match self.context.kernel.nodes[id].expr.tensor_op() {
            Some((TensorOp::Param(param) | TensorOp::Integer(param), _)) => Some(param),
            _ => self.context.general.inputs.get(&id).copied(),
        }
    }

    /// The part's value at `places`, as the words of `elem` that hold them.
    pub fn words(&mut self, elem: Elem, places: &[Place]) -> Vec<Value> {
        let Context { kernel, general, coordinates, .. } = self.context;
        let (b, values) = (&coordinates.launch.b, self.node(general.value, places).into_iter());
        match (kernel.nodes[general.value].ty, elem == Elem::Int(32)) {
            (Type::Float, true) => values.map(|value| integer::nearest(b, value)).collect(),
            (Type::Float, false) => pack(b, elem, &Vec::from_iter(values)),
            (_, true) => values.collect(),
            (_, false) => {
                pack(b, elem, &Vec::from_iter(values.map(|it| b.alu(Alu::SignedToFloat, &[it]))))
            }
        }
    }

    /// One `F32`, `Word` or `Bool` for each place.
    pub fn node(&mut self, id: NodeId, places: &[Place]) -> Vec<Value> {
        let Context { kernel, coordinates, .. } = self.context;
        let keys =
            Vec::from_iter(places.iter().map(|it| (id, coordinates.key(it, kernel.over[id]))));
        let is_new = |&lane: &usize| {
            !self.known.contains_key(&keys[lane]) && !keys[..lane].contains(&keys[lane])
        };
        let lanes = Vec::from_iter((0..places.len()).filter(is_new));
        if !lanes.is_empty() {
            let values =
                self.compute(id, &Vec::from_iter(lanes.iter().map(|&lane| places[lane].clone())));
            self.known.extend(lanes.iter().map(|&lane| keys[lane].clone()).zip(values));
        }
        keys.iter().map(|key| self.known[key]).collect()
    }

    fn compute(&mut self, id: NodeId, places: &[Place]) -> Vec<Value> {
        let Context { kernel, coordinates, .. } = self.context;
        let (launch, b, node) = (coordinates.launch, &coordinates.launch.b, &kernel.nodes[id]);
        let is_integer = |id: NodeId| matches!(kernel.nodes[id].ty, Type::Int { .. });
        if let Some(tensor) = self.tensor(id) {
            return places.iter().map(|place| self.load(tensor, is_integer(id), place)).collect();
        }
        match node.expr.tensor_op() {
            Some((TensorOp::At(dim), operands)) => return self.at(dim, operands, places),
            Some((TensorOp::Reduce(..), _)) => return vec![self.reduced[&id]; places.len()],
            _ => {}
        }
        let operands =
            Vec::from_iter(node.expr.operands().map(|operand| self.node(operand, places)));
        let lane = |(lane, place): (usize, &Place)| {
            let arg = |position: usize| operands[position][lane];
            match node.expr {
                Expr::Bool(value) => b.bool(value),
                Expr::Int(value) => {
                    b.word(i32::try_from(value).map_or(integer::NONE, |it| it as u32))
                }
                Expr::Float(value) => b.float(value),
                Expr::Unary(op, x) if is_integer(x) => integer::unary(b, op, arg(0)),
                Expr::Unary(op, _) => math::unary(b, op, arg(0)),
                Expr::Binary(op, x, _) if is_integer(x) => integer::binary(b, op, arg(0), arg(1)),
                Expr::Binary(op, ..) => math::binary(b, op, arg(0), arg(1)),
                Expr::Select(..) => b.select(arg(0), arg(1), arg(2)),
                Expr::Leaf(ref leaf) => match leaf.op {
                    TensorOp::Size(dim) => launch.word(layer::size(coordinates.dims, dim)),
                    TensorOp::Index(dim) => coordinates.get(place, dim, !0).value(b),
                    TensorOp::Round(elem) => math::round_to(b, elem, arg(0)),
                    op => unreachable!("{op:?} is another part's"),
                },
            }
        };
        places.iter().enumerate().map(lane).collect()
    }

    fn load(&mut self, tensor: ParamId, as_integer: bool, place: &Place) -> Value {
        let context @ Context { coordinates, sources, .. } = self.context;
        let (launch, b) = (coordinates.launch, &coordinates.launch.b);
        let Some(source) = sources.get(&tensor) else {
            let scalar = launch.scalar(tensor);
            return if as_integer { integer::nearest(b, scalar) } else { scalar };
        };
        let point = coordinates.point(place, &source.dims);
        let stack = source.matrix_dims().map_or(&[][..], |(stack, _)| stack);
        let decoder =
            (self.decoders.entry((tensor, stack.iter().map(|&dim| point.at(dim)).collect())))
                .or_insert_with(|| context.bind(Some(tensor), source, &point).decoder());
        match (as_integer, source.dense_elem()) {
            (true, Some(Elem::UInt(32))) => b.min(decoder.integer(&point), integer::NONE),
            (true, _) => decoder.integer(&point),
            (false, _) => decoder.value(&point),
        }
    }

    /// Places that are in range or not together share one branch, and so their loads.
    fn at(&mut self, dim: DimId, operands: &[NodeId], places: &[Place]) -> Vec<Value> {
        let Context { kernel, coordinates, .. } = self.context;
        let (b, dims, value) = (&coordinates.launch.b, coordinates.dims, operands[0]);
        let is_open =
            |whole| dims.finest(whole) & dims.finest(dim) != 0 && !dims.contains(dim, whole);
        let moved = self.node(operands[1], places).into_iter().zip(places).map(|(index, place)| {
            let place =
                coordinates.with(place, dim, coordinates.below(index, &layer::size(dims, dim)));
            let is_inside = coordinates.is_inside(&place, kernel.over[value], is_open);
            (b.and(b.lt(index, coordinates.size(dim)), is_inside), place)
        });
        let zero = if kernel.nodes[value].ty == Type::Float { b.float(0.0) } else { b.word(0) };
        let mut values = Vec::new();
        for group in Vec::from_iter(moved).chunk_by(|first, next| first.0 == next.0) {
            let places = Vec::from_iter(group.iter().map(|(_, place)| place.clone()));
            values.extend(match b.constant_of(group[0].0) {
                Some(0) => vec![zero; places.len()],
                Some(_) => self.node(value, &places),
                None => b.or_zeros(group[0].0, || self.branch().node(value, &places)),
            });
        }
        values
    }
}
