//! Checks an expression into a graph. A [`Scope`] says what names and indexing mean where it stands.

use super::arguments::{Arg, Args};
use super::builder::{Builder, Numbers};
use super::{Items, names};
use crate::diagnostic::{Result, error, over_limit};
use crate::limits;
use crate::model::{self, Binary, Leaf, NodeId, Reduction, Span, Table, Type, Unary};
use crate::syntax::ast::{Body, Expr, ExprKind, Function, Item, Kind, Let, Name};
use gemmc_element::Elem;
use std::convert::Infallible;
use std::hash::Hash;
use std::sync::Arc;

#[derive(Clone, Copy)]
pub enum Builtin {
    Unary(Unary),
    Binary(Binary),
    Dot,
    Quantize,
    Reduce(Reduction),
    Index,
}

/// Each built-in function, and how many arguments it takes. `dot` may take one more.
pub const BUILTINS: &[(&str, Builtin, usize)] = &[
    ("abs", Builtin::Unary(Unary::Abs), 1),
    ("popcount", Builtin::Unary(Unary::Popcount), 1),
    ("exp", Builtin::Unary(Unary::Exp), 1),
    ("log", Builtin::Unary(Unary::Log), 1),
    ("tanh", Builtin::Unary(Unary::Tanh), 1),
    ("erf", Builtin::Unary(Unary::Erf), 1),
    ("sqrt", Builtin::Unary(Unary::Sqrt), 1),
    ("sin", Builtin::Unary(Unary::Sin), 1),
    ("cos", Builtin::Unary(Unary::Cos), 1),
    ("min", Builtin::Binary(Binary::Min), 2),
    ("max", Builtin::Binary(Binary::Max), 2),
    ("wrapping_add", Builtin::Binary(Binary::WrappingAdd), 2),
    ("wrapping_mul", Builtin::Binary(Binary::WrappingMul), 2),
    ("dot", Builtin::Dot, 2),
    ("quantize", Builtin::Quantize, 3),
    ("sum", Builtin::Reduce(Reduction::Sum), 2),
    ("mean", Builtin::Reduce(Reduction::Mean), 2),
    ("amax", Builtin::Reduce(Reduction::Max), 2),
    ("argmax", Builtin::Reduce(Reduction::ArgMax), 2),
    ("index", Builtin::Index, 1),
];

#[derive(Clone)]
pub enum Value<P> {
    Node(NodeId),
    Type(Elem),
    /// Something that may yet be indexed, converted or multiplied.
    Place(P),
}

pub type Spanned<P> = (Value<P>, Span);

pub trait Scope: Sized {
    type Leaf: Leaf + Eq + Hash;
    type Place: Clone;

    fn lookup(
        body: &mut Checker<Self>,
        name: &str,
        span: Span,
    ) -> Result<Option<Value<Self::Place>>>;

    fn names(&self) -> Vec<String>;

    /// The number that a place holds.
    fn read(body: &mut Checker<Self>, place: Self::Place, span: Span) -> Result<NodeId>;

    fn table(_check: impl FnOnce() -> Result<Arc<Table>>, span: Span) -> Result<Self::Place> {
        Err(error(span, "only a format's value can read a table"))
    }

    fn index(
        _: &mut Checker<Self>,
        place: Self::Place,
        _axis: Option<&Name>,
        _index: Spanned<Self::Place>,
    ) -> Result<Self::Place> {
        Ok(place)
    }

    /// `base[index]` or `base[axis = index]`.
    fn subscript(
        body: &mut Checker<Self>,
        (base, span): Spanned<Self::Place>,
        axis: Option<&Name>,
        index: &Expr,
    ) -> Result<Value<Self::Place>> {
        let Value::Place(place) = base else {
            return Err(error(span, "this is a single value, which takes no index"));
        };
        let index = (body.value(index)?, index.span);
        Self::index(body, place, axis, index).map(Value::Place)
    }

    /// The number that a name gives where it is used.
    fn named(_: &mut Checker<Self>, id: NodeId, _: Span) -> Result<NodeId> {
        Ok(id)
    }

    /// `value as elem`, where that is not arithmetic.
    fn cast(
        _: &mut Checker<Self>,
        _value: &Spanned<Self::Place>,
        _: Elem,
        _: Span,
    ) -> Result<Option<Self::Place>> {
        Ok(None)
    }

    /// A call of a function of whole tensors, such as `dot`.
    fn call(
        _: &mut Checker<Self>,
        (name, _): (&Name, Builtin),
        _arguments: &[Expr],
        span: Span,
    ) -> Result<Value<Self::Place>> {
        Err(error(span, format!("only a kernel can use `{}`", name.text)))
    }
}

pub struct Checker<'a, S: Scope> {
    pub scope: S,
    pub graph: Builder<S::Leaf>,
    items: &'a Items,
    args: &'a Args,
    locals: Vec<(String, Value<S::Place>)>,
    /// The functions being inlined. Inside one, only its own names are in scope.
    calls: Vec<Span>,
    depth: usize,
    steps: usize,
}

impl<'a, S: Scope> Checker<'a, S> {
    pub fn new(items: &'a Items, args: &'a Args, scope: S, numbers: Numbers) -> Self {
        let graph = Builder::new(numbers);
        Checker {
            scope,
            graph,
            items,
            args,
            locals: Vec::new(),
            calls: Vec::new(),
            depth: 0,
            steps: 0,
        }
    }

    pub fn node(&mut self, expr: &Expr) -> Result<NodeId> {
        let value = self.value(expr)?;
        self.read((value, expr.span))
    }

    pub fn read(&mut self, (value, span): Spanned<S::Place>) -> Result<NodeId> {
        match value {
            Value::Node(id) => Ok(id),
            Value::Place(place) => S::read(self, place, span),
            Value::Type(elem) => {
                Err(error(span, format!("expected a value, found the type `{elem}`")))
            }
        }
    }

    pub fn bind(&mut self, lets: &[Let]) -> Result<()> {
        for Let { name, value } in lets {
            if self.locals.len() == limits::OPERATIONS {
                return Err(over_limit(name.span, "`let`s in one body", limits::OPERATIONS));
            }
            let value = self.value(value)?;
            self.locals.push((name.text.clone(), value));
        }
        Ok(())
    }

    fn operand(&mut self, expr: &Expr) -> Result<(NodeId, Span)> {
        Ok((self.node(expr)?, expr.span))
    }

    fn condition(&mut self, expr: &Expr) -> Result<(NodeId, Span)> {
        let id = self.node(expr)?;
        Ok((self.graph.require_bool(id, expr.span)?, expr.span))
    }

    pub fn value(&mut self, expr: &Expr) -> Result<Value<S::Place>> {
        self.steps += 1;
        if self.steps > limits::INLINING_STEPS {
            return Err(over_limit(
                expr.span,
                "subexpressions once functions are inlined",
                limits::INLINING_STEPS,
            ));
        }
        if self.depth > limits::EXPRESSION_DEPTH {
            return Err(over_limit(
                expr.span,
                "nested operators and calls",
                limits::EXPRESSION_DEPTH,
            ));
        }
        self.depth += 1;
        let value = match &expr.kind {
            ExprKind::Name(name) => self.name(name, expr.span).and_then(|value| match value {
                Value::Node(id) => S::named(self, id, expr.span).map(Value::Node),
                other => Ok(other),
            }),
            ExprKind::Cast(operand, ty) => self.cast(operand, ty, expr.span),
            ExprKind::Call(name, arguments) => self.call(name, arguments, expr.span),
            ExprKind::Index(operands, axis) => self.index(operands, axis.as_ref()),
            ExprKind::Block(lets, result) => self.block(lets, result),
            _ => self.arithmetic(expr).map(Value::Node),
        };
        self.depth -= 1;
        value
    }

    fn arithmetic(&mut self, expr: &Expr) -> Result<NodeId> {
        let span = expr.span;
        match &expr.kind {
            ExprKind::Bool(value) => self.graph.bool(*value, span),
            ExprKind::Int(value) => self.graph.int(*value, span),
            ExprKind::Float(value) => self.graph.float(*value, span),
            ExprKind::Unary(op, operand) => {
                let operand = self.operand(operand)?;
                self.graph.unary(*op, operand, span)
            }
            ExprKind::FromBits(ty, bits) => {
                let (elem, bits) = (self.elem(ty)?, self.operand(bits)?);
                self.graph.unary(Unary::FromBits(elem), bits, span)
            }
            ExprKind::Binary(op, operands) => {
                let operands = [self.operand(&operands[0])?, self.operand(&operands[1])?];
                self.graph.binary(*op, operands, span)
            }
            ExprKind::Logical(op, operands) => {
                let operands = [self.condition(&operands[0])?, self.condition(&operands[1])?];
                self.graph.binary(*op, operands, span)
            }
            ExprKind::If(parts) => {
                let (condition, _) = self.condition(&parts[0])?;
                let arms = [self.operand(&parts[1])?, self.operand(&parts[2])?];
                self.graph.select(condition, arms, span)
            }
            _ => self.node(expr),
        }
    }

    fn block(&mut self, lets: &[Let], result: &Expr) -> Result<Value<S::Place>> {
        let outer = self.locals.len();
        self.bind(lets)?;
        let value = self.value(result);
        self.locals.truncate(outer);
        value
    }

    fn local(&self, name: &str) -> Option<&Value<S::Place>> {
        self.locals.iter().rev().find(|(known, _)| known == name).map(|(_, value)| value)
    }

    pub fn name(&mut self, name: &str, span: Span) -> Result<Value<S::Place>> {
        if let Some(value) = self.local(name) {
            return Ok(value.clone());
        }
        let mut known = Vec::new();
        if self.calls.is_empty() {
            if let Some(value) = S::lookup(self, name, span)? {
                return Ok(value);
            }
            match self.args.get(name) {
                Some(Arg::Int(value)) => return self.graph.int(*value, span).map(Value::Node),
                Some(Arg::Extent(extent)) => {
                    let misplaced = || error(span, format!("`{extent}` has no value here"));
                    return S::lookup(self, extent, span)?.ok_or_else(misplaced);
                }
                Some(Arg::Elem(elem)) => return Ok(Value::Type(*elem)),
                Some(Arg::Format(_)) => {
                    return Err(error(span, "expected a value, found a format"));
                }
                None => known.extend(self.scope.names().into_iter().chain(self.args.names())),
            }
        }
        if let Some(Item { name, body: Body::Table(table), .. }) =
            self.items.find(Kind::Table, name, span.file)?
        {
            return S::table(|| self.items.table(name, table), span).map(Value::Place);
        }
        Elem::from_name(name).map(Value::Type).ok_or_else(|| {
            known.extend(self.locals.iter().map(|(name, _)| name.clone()));
            names::unknown_value(self.items, name, span, known)
        })
    }

    fn elem(&self, ty: &Name) -> Result<Elem> {
        match self.local(&ty.text) {
            Some(Value::Type(elem)) => Ok(*elem),
            _ if self.calls.is_empty() => self.args.elem(ty),
            _ => Args::default().elem(ty),
        }
    }

    fn cast(&mut self, operand: &Expr, ty: &Name, span: Span) -> Result<Value<S::Place>> {
        let (value, elem) = ((self.value(operand)?, operand.span), self.elem(ty)?);
        if let Some(place) = S::cast(self, &value, elem, span)? {
            return Ok(Value::Place(place));
        }
        let mut id = self.read(value)?;
        if self.graph.node(id).ty == Type::Bool {
            let arms = [(self.graph.int(1, span)?, span), (self.graph.int(0, span)?, span)];
            id = self.graph.select(id, arms, span)?;
            if !elem.is_float() {
                return Ok(Value::Node(id));
            }
        }
        match (elem, self.graph.node(id).ty) {
            (Elem::F32, _) => self.graph.as_float(id, span),
            // As in Rust, an integer keeps its low bits.
            (Elem::Int(_) | Elem::UInt(_), Type::Int { .. })
                if self.graph.numbers == Numbers::Mixed =>
            {
                self.graph.unary(Unary::FromBits(elem), (id, operand.span), span)
            }
            _ => Err(error(span, format!("cannot convert this to `{elem}`"))
                .help("arithmetic is in `f32`; only a kernel rounds by a cast")),
        }
        .map(Value::Node)
    }

    fn index(&mut self, [base, index]: &[Expr; 2], axis: Option<&Name>) -> Result<Value<S::Place>> {
        let base = (self.value(base)?, base.span);
        S::subscript(self, base, axis, index)
    }

    fn call(&mut self, name: &Name, arguments: &[Expr], span: Span) -> Result<Value<S::Place>> {
        let callee = names::callee(self.items, name, arguments.len(), span)?;
        let mut operand = |index: usize| self.operand(&arguments[index]);
        match callee {
            names::Callee::Declared(declared, function) => {
                let values = self.values(arguments)?;
                self.inline(declared, function, values, span)
            }
            names::Callee::Builtin(Builtin::Unary(op)) => {
                let operand = operand(0)?;
                self.graph.unary(op, operand, span).map(Value::Node)
            }
            names::Callee::Builtin(Builtin::Binary(op)) => {
                let operands = [operand(0)?, operand(1)?];
                self.graph.binary(op, operands, span).map(Value::Node)
            }
            names::Callee::Builtin(builtin) => S::call(self, (name, builtin), arguments, span),
        }
    }

    pub fn values(&mut self, exprs: &[Expr]) -> Result<Vec<Spanned<S::Place>>> {
        exprs.iter().map(|expr| Ok((self.value(expr)?, expr.span))).collect()
    }

    fn inline(
        &mut self,
        name: &Name,
        function: &Function,
        arguments: Vec<Spanned<S::Place>>,
        span: Span,
    ) -> Result<Value<S::Place>> {
        if self.calls.contains(&name.span) {
            let recursive = error(span, format!("`{}` calls itself", name.text));
            return Err(recursive.help("functions are inlined, so they cannot recurse"));
        }
        let params = function.params.iter().zip(arguments);
        let params = params.map(|(name, (value, _))| (name.text.clone(), value)).collect();
        let callers = std::mem::replace(&mut self.locals, params);
        self.calls.push(name.span);
        let value = self.value(&function.body);
        self.calls.pop();
        self.locals = callers;
        let outermost = self.calls.is_empty();
        value.map_err(|e| {
            if outermost { e.note(span, format!("in this call of `{}`", name.text)) } else { e }
        })
    }
}

/// The scope of sizes and conditions, which has these dimensions and no more.
pub struct Dimensions<'a>(pub &'a [String]);

impl Scope for Dimensions<'_> {
    type Leaf = model::DimId;
    type Place = Infallible;

    fn lookup(
        body: &mut Checker<Self>,
        name: &str,
        span: Span,
    ) -> Result<Option<Value<Infallible>>> {
        let Some(dim) = body.scope.0.iter().position(|dim| dim == name) else { return Ok(None) };
        let ty = Type::Int { min: 0, max: limits::EXTENT as i64 };
        Ok(Some(Value::Node(body.graph.add(model::Expr::Leaf(dim), ty, span)?)))
    }

    fn names(&self) -> Vec<String> {
        self.0.to_vec()
    }

    fn read(_: &mut Checker<Self>, place: Infallible, _: Span) -> Result<NodeId> {
        match place {}
    }
}

/// The value of a size or knob, from `least` up. `variables` are names that it must not depend on.
pub fn constant(
    items: &Items,
    args: &Args,
    variables: &[String],
    expr: &Expr,
    least: u32,
) -> Result<u32> {
    let mut body = Checker::new(items, args, Dimensions(variables), Numbers::Integers);
    let id = body.node(expr)?;
    let model::Expr::Int(value) = body.graph.node(body.graph.require_int(id, expr.span)?).expr
    else {
        return Err(error(expr.span, "expected a constant"));
    };
    if value < least.into() || value > limits::EXTENT as i64 {
        let range = format!("from {least} to {}", limits::EXTENT);
        return Err(error(expr.span, format!("expected a number {range}, found {value}")));
    }
    Ok(value as u32)
}
