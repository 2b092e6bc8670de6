//! A kernel's body: its statements, and what names, brackets and reductions mean in it.

use super::arguments::Args;
use super::body::{Builtin, Checker, Scope, Spanned, Value};
use super::builder::{ANY_INT, Numbers};
use super::kernel::Signature;
use super::{Items, dot, integer};
use crate::diagnostic::{Result, error, listed, over_limit};
use crate::limits;
use crate::model::{
    Conversion, DimId, DimSet, Expr, Node, NodeId, ParamId, Reduction, Span, Target, TensorLeaf,
    TensorOp, Type, Write,
};
use crate::syntax::ast::{self, Name, Statement};
use gemmc_element::Elem;
use rustc_hash::FxHashMap;

pub struct Body {
    pub nodes: Vec<Node<TensorLeaf>>,
    pub over: Vec<DimSet>,
    pub writes: Vec<Write>,
    /// What `let` calls some nodes.
    pub names: FxHashMap<NodeId, String>,
    /// Where a chain of operations first passes the limit.
    pub too_deep: Option<Span>,
}

pub struct Tensors<'a> {
    pub signature: &'a Signature,
    /// For the nodes so far: what each varies over, and the longest chain that ends in it.
    facts: Vec<(DimSet, usize)>,
    /// Each float as an integer, if it is one.
    pub integers: FxHashMap<NodeId, Option<NodeId>>,
    sums: usize,
}

pub type KernelChecker<'a, 's> = Checker<'a, Tensors<'s>>;

#[derive(Clone)]
pub enum Place {
    Dim(DimId),
    Tensor(Tensor),
}

/// A value on its way to being an operand.
#[derive(Clone)]
pub struct Tensor {
    pub node: NodeId,
    /// The parameter whose elements it has, in their own type.
    pub param: Option<ParamId>,
    pub conversion: Option<Conversion>,
    /// The dimension that `quantize` was given for its group.
    pub whole_row: Option<(DimId, Span)>,
}

pub fn body(
    items: &Items,
    args: &Args,
    signature: &Signature,
    kernel: &ast::Kernel,
) -> Result<Body> {
    let scope = Tensors { signature, facts: Vec::new(), integers: FxHashMap::default(), sums: 0 };
    let mut body = Checker::new(items, args, scope, Numbers::Floats);
    let (mut writes, mut names) = (Vec::new(), FxHashMap::default());
    for statement in &kernel.statements {
        match statement {
            Statement::Split(_) => {}
            Statement::Let(binding @ ast::Let { name, .. }) => {
                body.bind(std::slice::from_ref(binding))?;
                if let Value::Node(node) | Value::Place(Place::Tensor(Tensor { node, .. })) =
                    body.name(&name.text, name.span)?
                {
                    names.entry(node).or_insert_with(|| name.text.clone());
                }
            }
            Statement::Store { target, .. } if writes.len() == limits::PARAMETERS => {
                return Err(over_limit(target.span, "stores in one kernel", limits::PARAMETERS));
            }
            Statement::Store { target, index, value } => {
                writes.push(body.store(target, index, value)?)
            }
        }
    }
    for (index, (result, value)) in signature.results.iter().zip(&kernel.values).enumerate() {
        let over = signature.dims.set_of(&result.dims);
        let value = body.written(value, result.elem, (over, "the result"))?;
        writes.push(Write { target: Target::Result(index), value, index: None });
    }
    for (id, ast::Param { name, .. }) in kernel.params.iter().enumerate().filter(|it| it.1.is_mut) {
        if writes.iter().all(|write| write.target != Target::Param(id)) {
            let unused = error(name.span, format!("nothing is stored to `{}`", name.text));
            return Err(unused.help(format!("write `{}[ids] = ..;`, or remove `mut`", name.text)));
        }
    }
    if let (true, Some(first)) = (writes.is_empty(), kernel.params.first()) {
        return Err(error(first.name.span, "this kernel has no result and no `mut` parameter"));
    }
    let nodes = body.graph.nodes().to_vec();
    let over = (0..nodes.len()).map(|id| body.over(id)).collect();
    let too_deep = (0..nodes.len()).find(|&id| body.depth(id) > limits::EXPRESSION_DEPTH);
    Ok(Body { nodes, over, writes, names, too_deep: too_deep.map(|id| body.graph.span(id)) })
}

impl Scope for Tensors<'_> {
    type Leaf = TensorLeaf;
    type Place = Place;

    fn lookup(body: &mut Checker<Self>, name: &str, span: Span) -> Result<Option<Value<Place>>> {
        let Signature { params, dims, .. } = body.scope.signature;
        let Some(param) = params.iter().position(|param| param.name == name) else {
            let dim = dims.names.iter().position(|dim| dim == name);
            return Ok(dim.map(|dim| Value::Place(Place::Dim(dim))));
        };
        if params[param].is_mut {
            return Err(error(span, format!("`{name}` is `mut`, so the kernel cannot read it"))
                .help("read it in a later kernel"));
        }
        let node = body.leaf(TensorOp::Param(param), &[], Type::Float, span)?;
        let tensor = Tensor { node, param: Some(param), conversion: None, whole_row: None };
        Ok(Some(Value::Place(Place::Tensor(tensor))))
    }

    fn names(&self) -> Vec<String> {
        let params = self.signature.params.iter().map(|param| param.name.clone());
        params.chain(self.signature.dims.names.iter().cloned()).collect()
    }

    fn read(body: &mut Checker<Self>, place: Place, span: Span) -> Result<NodeId> {
        let id = match place {
            Place::Dim(dim) => body.leaf(TensorOp::Size(dim), &[], ANY_INT, span)?,
            Place::Tensor(Tensor { node, conversion: None, .. }) => node,
            Place::Tensor(Tensor { node, conversion: Some(Conversion::Cast(elem)), .. }) => {
                body.leaf(TensorOp::Round(elem), &[node], Type::Float, span)?
            }
            Place::Tensor(_) => {
                return Err(error(span, "only an operand of `dot` can be quantized"));
            }
        };
        Self::named(body, id, span)
    }

    fn named(body: &mut Checker<Self>, id: NodeId, span: Span) -> Result<NodeId> {
        match (body.graph.numbers, body.graph.node(id).ty) {
            (Numbers::Coordinates, Type::Float) => Ok(integer::of(body, id, span)?.unwrap_or(id)),
            (Numbers::Floats, Type::Int { .. }) => body.graph.as_float(id, span),
            _ => Ok(id),
        }
    }

    fn subscript(
        body: &mut Checker<Self>,
        base: Spanned<Place>,
        axis: Option<&Name>,
        index: &ast::Expr,
    ) -> Result<Value<Place>> {
        let (span, mut tensor) = (base.1, body.tensor(base)?);
        let Signature { params, dims, .. } = body.scope.signature;
        let dim = match (axis, body.graph.node(tensor.node).expr.tensor_op()) {
            (Some(name), _) => {
                let value = (body.name(&name.text, name.span)?, name.span);
                body.dimension_of(tensor.node, &value)?
            }
            (None, Some((TensorOp::Param(param), _))) if !params[param].dims.is_empty() => {
                params[param].dims[0]
            }
            _ => {
                return Err(error(
                    span,
                    "only a tensor parameter has a first dimension to replace",
                )
                .help("name the dimension, as in `v[D = i]`"));
            }
        };
        if matches!(tensor.conversion, Some(Conversion::Quantize { .. })) {
            return Err(error(span, "a tensor is indexed before `quantize`"));
        }
        if dims.finest(dim) & !body.over(tensor.node) != 0 {
            let message = format!("this has only some digits of `{}`", dims.names[dim]);
            return Err(error(span, message).help("index those one at a time"));
        }
        let operands = [tensor.node, body.coordinate(index)?];
        let ty = if body.graph.node(tensor.node).ty == Type::Float { Type::Float } else { ANY_INT };
        tensor.node = body.leaf(TensorOp::At(dim), &operands, ty, span.to(index.span))?;
        Ok(Value::Place(Place::Tensor(tensor)))
    }

    fn cast(
        body: &mut Checker<Self>,
        value: &Spanned<Place>,
        elem: Elem,
        span: Span,
    ) -> Result<Option<Place>> {
        let is_bool = matches!(value.0, Value::Node(id) if body.graph.node(id).ty == Type::Bool);
        if elem == Elem::F32 || is_bool {
            return Ok(None);
        }
        dot::cast(body, value, elem, span).map(|tensor| Some(Place::Tensor(tensor)))
    }

    fn call(
        body: &mut Checker<Self>,
        (_, builtin): (&Name, Builtin),
        arguments: &[ast::Expr],
        span: Span,
    ) -> Result<Value<Place>> {
        let outer = std::mem::replace(&mut body.graph.numbers, Numbers::Floats);
        let arguments = body.values(arguments)?;
        let value = match builtin {
            Builtin::Quantize => Value::Place(Place::Tensor(dot::quantize(body, &arguments)?)),
            Builtin::Reduce(how) => Value::Node(body.reduce(how, &arguments, span)?),
            Builtin::Index => {
                let op = TensorOp::Index(dimension(&arguments[0])?);
                Value::Node(body.leaf(op, &[], ANY_INT, span)?)
            }
            _ => Value::Node(dot::dot(body, &arguments, span)?),
        };
        body.graph.numbers = outer;
        match value {
            Value::Node(id) => Self::named(body, id, span).map(Value::Node),
            other => Ok(other),
        }
    }
}

pub fn dimension((value, span): &Spanned<Place>) -> Result<DimId> {
    match value {
        Value::Place(Place::Dim(dim)) => Ok(*dim),
        _ => Err(error(*span, "expected the name of a dimension")),
    }
}

impl KernelChecker<'_, '_> {
    pub fn leaf(
        &mut self,
        op: TensorOp,
        operands: &[NodeId],
        ty: Type,
        span: Span,
    ) -> Result<NodeId> {
        let known = self.graph.nodes().len();
        let id =
            self.graph.add(Expr::Leaf(TensorLeaf { op, operands: operands.into() }), ty, span)?;
        self.scope.sums +=
            usize::from(id == known && matches!(op, TensorOp::Dot { .. } | TensorOp::Reduce(..)));
        if self.scope.sums > limits::SUMS {
            return Err(over_limit(span, "products and reductions in one kernel", limits::SUMS));
        }
        Ok(id)
    }

    /// What a node varies over.
    pub fn over(&mut self, id: NodeId) -> DimSet {
        self.facts(id).0
    }

    pub fn depth(&mut self, id: NodeId) -> usize {
        self.facts(id).1
    }

    fn facts(&mut self, id: NodeId) -> (DimSet, usize) {
        let (Signature { params, dims, .. }, facts) = (self.scope.signature, &mut self.scope.facts);
        for Node { expr, .. } in &self.graph.nodes()[facts.len()..] {
            let all = expr.operands().fold(0, |set, operand| set | facts[operand].0);
            let over = match expr.tensor_op() {
                Some((TensorOp::Param(id) | TensorOp::Integer(id), _)) => {
                    dims.set_of(&params[id].dims)
                }
                Some((TensorOp::Index(dim), _)) => dims.finest(dim),
                Some((TensorOp::At(dim), &[value, index])) => {
                    facts[value].0 & !dims.finest(dim) | facts[index].0
                }
                Some((TensorOp::Reduce(_, dim) | TensorOp::Dot { summed: dim, .. }, _)) => {
                    all & !dims.finest(dim)
                }
                _ => all,
            };
            let depth = expr.operands().map(|operand| facts[operand].1 + 1).max().unwrap_or(0);
            facts.push((over, depth));
        }
        facts[id]
    }

    /// Any number, as a tensor.
    pub fn tensor(&mut self, (value, span): Spanned<Place>) -> Result<Tensor> {
        if let Value::Place(Place::Tensor(tensor)) = value {
            return Ok(tensor);
        }
        let node = self.read((value, span))?;
        let node = self.graph.require_number(node, span)?;
        Ok(Tensor { node, param: None, conversion: None, whole_row: None })
    }

    /// The dimension that `named` is, which `node` must vary along.
    pub fn dimension_of(&mut self, node: NodeId, named: &Spanned<Place>) -> Result<DimId> {
        let (dim, over, dims) = (dimension(named)?, self.over(node), &self.scope.signature.dims);
        if over & dims.finest(dim) != 0 {
            return Ok(dim);
        }
        let lacking = error(named.1, format!("the value has no dimension `{}`", dims.names[dim]));
        Err(if over == 0 {
            lacking
        } else {
            lacking.help(format!("it has {}", listed(dims.names_of(over))))
        })
    }

    fn reduce(
        &mut self,
        how: Reduction,
        arguments: &[Spanned<Place>],
        span: Span,
    ) -> Result<NodeId> {
        let value = self.read(arguments[0].clone())?;
        let value = self.graph.as_float(value, arguments[0].1)?;
        let op = TensorOp::Reduce(how, self.dimension_of(value, &arguments[1])?);
        self.leaf(op, &[value], if how == Reduction::ArgMax { ANY_INT } else { Type::Float }, span)
    }

    fn coordinate(&mut self, index: &ast::Expr) -> Result<NodeId> {
        let outer = std::mem::replace(&mut self.graph.numbers, Numbers::Coordinates);
        let id = self.node(index)?;
        let id = self.graph.require_int(id, index.span)?;
        self.graph.numbers = outer;
        Ok(id)
    }

    /// The value to write to a tensor of `elem` that has the dimensions `over`.
    fn written(
        &mut self,
        value: &ast::Expr,
        elem: Elem,
        (over, name): (DimSet, &str),
    ) -> Result<NodeId> {
        let id = self.node(value)?;
        let id = self.graph.require_number(id, value.span)?;
        let (extra, dims) = (self.over(id) & !over, &self.scope.signature.dims);
        if let [dim, ..] = dims.names_of(extra)[..] {
            let message = format!("this has the dimension `{dim}`, which {name} lacks");
            let help = format!("add it to the type, or take it out, as with `sum(.., {dim})`");
            return Err(error(value.span, message).help(help));
        }
        let exact = if elem.is_float() { None } else { integer::copied(self, id, value.span)? };
        Ok(exact.unwrap_or(id))
    }

    fn store(&mut self, target: &Name, index: &ast::Expr, value: &ast::Expr) -> Result<Write> {
        let (Signature { params, dims, .. }, name) = (self.scope.signature, &target.text);
        let Some(id) = params.iter().position(|param| param.name == *name && param.is_mut) else {
            let stray = error(target.span, format!("`{name}` is not a `mut` parameter"));
            return Err(stray.help(format!("declare it as `mut {name}: ..`")));
        };
        let (row, ids) = (dims.set_of(&params[id].dims[1..]), self.coordinate(index)?);
        if let [twice, ..] = dims.names_of(self.over(ids) & row)[..] {
            let message = format!("indexing would give `{name}` the dimension `{twice}` twice");
            return Err(error(index.span, message));
        }
        let (over, elem) = (row | self.over(ids), params[id].elem().unwrap_or(Elem::F32));
        let value = self.written(value, elem, (over, &format!("`{name}[..]`")))?;
        Ok(Write { target: Target::Param(id), value, index: Some(ids) })
    }
}
