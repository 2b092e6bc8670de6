//! Evaluates the kernel's epilogue for one element.

use std::collections::BTreeMap;

use gemmc_bundle::Check;
use gemmc_dsl::model::{
    Binary, DimId, EpilogueLeaf, Expr, Graph, Node, NodeId, ParamId, Product, Type, Unary,
};
use gemmc_element::Elem;
use gemmc_ir::{Alu, Value};
use rustc_hash::FxHashMap;

use crate::decode::{Decoder, Matrix};
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::source::Source;
use crate::math;

/// Make one for each stretch of straight-line code: it reuses what it has loaded, such as a bias.
/// Every `Point` given to it must lie inside the result.
pub struct Evaluator<'l> {
    launch: &'l Launch<'l>,
    result: Source,
    inputs: BTreeMap<ParamId, Source>,
    decoders: BTreeMap<ParamId, Decoder<'l>>,
    /// Whether an id is in range, by its tensor, the dimension it chooses along, and its place.
    present: FxHashMap<(ParamId, DimId, Vec<Index>), Value>,
}

/// The element being computed.
struct Element<'a> {
    point: &'a Point,
    dots: &'a [Value],
    given: &'a [(ParamId, Value)],
    known: Vec<Option<Value>>,
}

impl<'l> Evaluator<'l> {
    pub fn new(launch: &'l Launch<'l>) -> Evaluator<'l> {
        let kernel = launch.problem.kernel;
        let params = kernel.epilogue.nodes.iter().filter_map(|node| match node.expr {
            Expr::Leaf(EpilogueLeaf::Param(param) | EpilogueLeaf::Routed { param, .. }) => {
                (!kernel.params[param].dims.is_empty()).then_some(param)
            }
            _ => None,
        });
        let inputs = params.map(|param| (param, Source::param(kernel, param))).collect();
        Evaluator {
            launch,
            result: Source::result(kernel),
            inputs,
            decoders: BTreeMap::new(),
            present: FxHashMap::default(),
        }
    }

    /// Allows accesses to runs of `elements` along the result's last dimension, in the result and
    /// in the inputs that end in it too. Gives the needs that this takes.
    pub fn promise_runs(&mut self, elements: u32) -> Vec<Check> {
        let last = self.result.dims.last().copied();
        let sources = self.inputs.values_mut().chain([&mut self.result]);
        let sources =
            sources.filter(|source| source.dims.last().copied() == last && source.has_runs());
        let promise = |source: &mut Source| {
            let bytes = source.dense_elem().map_or(1, Elem::bytes) * elements;
            source.promise(0, bytes.min(16))
        };
        sources.map(promise).collect()
    }

    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// The inputs that are as large as the result, and may be fetched beforehand.
    pub fn whole_inputs(&self) -> impl Iterator<Item = (ParamId, &Source)> {
        self.inputs_always_read().filter(|(_, input)| input.dims == self.result.dims)
    }

    /// The inputs that no id chooses from, unless a scalar may decide not to read them.
    pub fn inputs_always_read(&self) -> impl Iterator<Item = (ParamId, &Source)> {
        let graph = &self.launch.problem.kernel.epilogue;
        let is_scalar = |id: NodeId| matches!(graph[id].expr, Expr::Leaf(EpilogueLeaf::Param(p)) if !self.inputs.contains_key(&p));
        let may_skip = graph.nodes.iter().any(|node| match node.expr {
            Expr::Binary(_, x, y) => node.ty == Type::Bool && (is_scalar(x) || is_scalar(y)),
            _ => false,
        });
        let inputs = self.inputs.iter().map(|(&param, input)| (param, input));
        let is_plain = |param| {
            graph.nodes.iter().any(|node| node.expr == Expr::Leaf(EpilogueLeaf::Param(param)))
        };
        inputs.filter(move |&(param, _)| !may_skip && is_plain(param))
    }

    /// The result at `point` as an `F32`, from the finished sum of each `dot`. The caller may have
    /// fetched the elements of some inputs, and may give for ids a `Bool`: whether they are in range.
    pub fn evaluate(&mut self, point: &Point, dots: &[Value], given: &[(ParamId, Value)]) -> Value {
        let graph = &self.launch.problem.kernel.epilogue;
        let known = vec![None; graph.nodes.len()];
        self.node(&mut Element { point, dots, given, known }, graph.root)
    }

    /// Stores packed results from `point` on, as widely as their alignment allows.
    pub fn store(&self, point: &Point, words: &[Value], count: u32) {
        let bytes = count * self.launch.problem.kernel.result_elem.bytes();
        Matrix::bind(self.launch, &self.result, point).store(point, words, bytes);
    }

    fn node(&mut self, element: &mut Element, id: NodeId) -> Value {
        if let Some(value) = element.known[id] {
            return value;
        }
        let (b, graph) = (&self.launch.b, &self.launch.problem.kernel.epilogue);
        let value = match graph[id].expr {
            Expr::Bool(value) => b.bool(value),
            Expr::Int(value) => b.float(value as f32),
            Expr::Float(value) => b.float(value),
            Expr::Leaf(leaf) => self.leaf(element, leaf),
            Expr::Unary(op, x) => math::unary(b, op, self.node(element, x)),
            Expr::Binary(op, x, y) => match (op, erf_beside_one(graph, [x, y])) {
                (Binary::Add, Some((gain, z))) => {
                    math::one_plus_erf(b, gain, self.node(element, z))
                }
                _ => math::binary(b, op, self.node(element, x), self.node(element, y)),
            },
            Expr::Select(condition, then, otherwise) => {
                let condition = self.node(element, condition);
                let then = self.arm(element, condition, then);
                b.select(condition, then, self.arm(element, b.not(condition), otherwise))
            }
        };
        element.known[id] = Some(value);
        value
    }

    /// An arm that would load something runs only when it is taken.
    fn arm(&mut self, element: &mut Element, taken: Value, id: NodeId) -> Value {
        let (b, graph) = (&self.launch.b, &self.launch.problem.kernel.epilogue);
        if !self.loads(graph, &element.known, id) {
            return self.node(element, id);
        }
        let outer =
            (element.known.clone(), std::mem::take(&mut self.decoders), self.present.clone());
        let value = b.or_zeros(taken, || vec![self.node(element, id)])[0];
        (element.known, self.decoders, self.present) = outer;
        value
    }

    fn loads(&self, graph: &Graph<EpilogueLeaf>, known: &[Option<Value>], root: NodeId) -> bool {
        let mut loads: Vec<bool> = Vec::new();
        for (node, known) in graph.nodes[..=root].iter().zip(known) {
            let needs = match node.expr {
                Expr::Leaf(EpilogueLeaf::Param(param) | EpilogueLeaf::Routed { param, .. }) => {
                    self.inputs.contains_key(&param)
                }
                Expr::Unary(_, x) => loads[x],
                Expr::Binary(_, x, y) => loads[x] || loads[y],
                Expr::Select(x, y, z) => loads[x] || loads[y] || loads[z],
                _ => false,
            };
            loads.push(needs && known.is_none());
        }
        loads[root]
    }

    fn leaf(&mut self, element: &Element, leaf: EpilogueLeaf) -> Value {
        let (launch, point) = (self.launch, element.point);
        let given = |id: ParamId, ty: gemmc_ir::Type| {
            let mut own = element.given.iter().filter(|it| it.0 == id).map(|it| it.1);
            own.find(|&value| launch.b.type_of(value) == ty)
        };
        if let EpilogueLeaf::Param(param) = leaf
            && let Some(value) = given(param, gemmc_ir::Type::F32)
        {
            return value;
        }
        let mut zero_if_absent = |value: Value, source: &Source| {
            let Some(ids) = source.ids else { return value };
            let is_sorted = Matrix::is_sorted(launch, source, point);
            if let Some(in_range) = given(ids, gemmc_ir::Type::Bool).filter(|_| is_sorted) {
                return launch.b.select(in_range, value, 0.0);
            }
            let place = launch.problem.kernel.params[ids].dims.iter().map(|&dim| point.at(dim));
            let load = || {
                Matrix::route(launch, source, point).map_or(launch.b.bool(true), |it| it.in_range)
            };
            let present = self.present.entry((ids, source.dims[0], place.collect()));
            launch.b.select(*present.or_insert_with(load), value, 0.0)
        };
        match leaf {
            EpilogueLeaf::Dot(dot) => {
                launch.problem.dots[dot].iter().fold(element.dots[dot], zero_if_absent)
            }
            EpilogueLeaf::Dim(dim) => launch.b.alu(Alu::UnsignedToFloat, &[launch.dim(dim)]),
            EpilogueLeaf::Param(param) => match self.inputs.get(&param) {
                Some(source) => (self.decoders.entry(param))
                    .or_insert_with(|| Matrix::bind(launch, source, point).decoder())
                    .value(point),
                None => launch.scalar(param),
            },
            EpilogueLeaf::Routed { param, ids } => {
                let source = Source { ids: Some(ids), ..self.inputs[&param].clone() };
                let bind = || Matrix::bind(launch, &source, point).decoder();
                let value = match Matrix::is_sorted(launch, &source, point) {
                    true => self.decoders.entry(param).or_insert_with(bind).value(point),
                    false => bind().value(point),
                };
                zero_if_absent(value, &source)
            }
        }
    }
}

/// What [`epilogue_instructions`] counts for an input that is as large as the result.
pub const LOAD_INSTRUCTIONS: u32 = 14;

/// Roughly what a kernel's epilogue takes for one element, with a load's wait counted in.
pub fn epilogue_instructions(kernel: &Product) -> u32 {
    let cost = |node: &Node<EpilogueLeaf>| match node.expr {
        Expr::Unary(Unary::Sin | Unary::Cos, _) => 48,
        Expr::Unary(Unary::Erf | Unary::Tanh, _) => 16,
        Expr::Unary(Unary::Exp | Unary::Log | Unary::Sqrt, _) | Expr::Binary(Binary::Div, ..) => 6,
        Expr::Leaf(EpilogueLeaf::Param(id)) if kernel.params[id].dims == kernel.result_dims => {
            LOAD_INSTRUCTIONS
        }
        _ => 1,
    };
    kernel.epilogue.nodes.iter().map(cost).sum()
}

/// The `gain` and `z` of `1 + erf(gain * z)`, if those are the terms.
fn erf_beside_one(graph: &Graph<EpilogueLeaf>, [x, y]: [NodeId; 2]) -> Option<(f32, NodeId)> {
    let ((Expr::Float(1.0), &Expr::Unary(Unary::Erf, argument))
    | (&Expr::Unary(Unary::Erf, argument), Expr::Float(1.0))) = (&graph[x].expr, &graph[y].expr)
    else {
        return None;
    };
    let Expr::Binary(Binary::Mul, x, y) = graph[argument].expr else {
        return Some((1.0, argument));
    };
    let scaled = [(x, y), (y, x)].into_iter().find_map(|(factor, z)| match graph[factor].expr {
        Expr::Float(gain @ 0.01..100.0) => Some((gain, z)),
        _ => None,
    });
    scaled.or(Some((1.0, argument)))
}
