//! A format's axes, and where its fields lie.

use super::arguments::Args;
use super::body::{self, Checker, Dimensions};
use super::builder::Numbers;
use super::length::Length;
use super::{Items, declared_twice};
use crate::diagnostic::{Result, error, over_limit};
use crate::limits;
use crate::model::{AXIS_K, Axis, AxisId, Buffer, Digit, Expr, Field, FieldDim, Size, SizeLimit};
use crate::syntax::ast::{self, Content, ExprKind, Name, Split};

/// The most bits that the constant sizes of one buffer may multiply to.
const BUFFER_BITS: u64 = 1 << 40;

/// What `n`, `k` or a digit stands for.
pub struct AxisName {
    pub name: String,
    /// A digit of size `K` is `k` itself. Those before it are always 0, and have none.
    pub axis: Option<AxisId>,
    extent: Size,
}

impl AxisName {
    pub fn is_only_0(&self) -> bool {
        self.axis.is_none() && self.extent == Size::Const(1)
    }
}

pub struct Layout<'a> {
    items: &'a Items,
    args: &'a Args,
    pub axes: Vec<Axis>,
    pub names: Vec<AxisName>,
    pub buffers: Vec<Buffer>,
    pub fields: Vec<Field>,
    /// For each dimension of each field, its index in `names`, unless it is numeric.
    pub dim_names: Vec<Vec<Option<usize>>>,
    pub limits: Vec<SizeLimit>,
    /// The digits and the number-typed fields, which share their names.
    declared: Vec<(&'static str, &'a Name)>,
    records: usize,
}

pub fn check<'a>(items: &'a Items, args: &'a Args, written: &'a ast::Layout) -> Result<Layout<'a>> {
    let root = |name: &str, extent| Axis { name: name.into(), digit: None, extent };
    let axes = vec![root("n", Size::N), root("k", Size::K)];
    let name =
        |(id, Axis { name, extent, .. }): (AxisId, Axis)| AxisName { name, axis: Some(id), extent };
    let names = axes.iter().cloned().enumerate().map(name).collect();
    let (buffers, fields, dim_names, limits, declared, records) = Default::default();
    let mut layout =
        Layout { items, args, axes, names, buffers, fields, dim_names, limits, declared, records };
    written.splits.iter().try_for_each(|split| layout.split(split))?;
    super::require_distinct("buffer", written.buffers.iter().map(|buffer| &buffer.name))?;
    written.buffers.iter().try_for_each(|buffer| layout.buffer(buffer))?;
    Ok(layout)
}

impl<'a> Layout<'a> {
    fn axis(&self, name: &str) -> Option<usize> {
        self.names.iter().position(|known| known.name == name)
    }

    fn axis_names(&self) -> impl Iterator<Item = String> {
        self.names.iter().map(|known| known.name.clone())
    }

    /// `N`, `K`, and the axes' names, which no size may depend on.
    fn variables(&self) -> Vec<String> {
        ["N".into(), "K".into()].into_iter().chain(self.axis_names()).collect()
    }

    fn size(&self, expr: &ast::Expr) -> Result<u32> {
        body::constant(self.items, self.args, &self.variables(), expr, 1)
    }

    /// A size that may depend on `N` and `K`.
    fn length(&self, expr: &ast::Expr) -> Result<Length> {
        let variables = self.variables();
        let mut body =
            Checker::new(self.items, self.args, Dimensions(&variables), Numbers::Integers);
        let root = body.node(expr)?;
        let (graph, _) = body.graph.finish(body.graph.require_int(root, expr.span)?);
        if let Expr::Int(_) = graph[graph.root].expr {
            return Ok(Length { size: Size::Const(self.size(expr)?.into()), exact: Vec::new() });
        }
        let extent = |&variable: &usize| [Size::N, Size::K].get(variable).cloned();
        Length::of(&graph, graph.root, extent).ok_or_else(|| {
            error(expr.span, "expected a constant, or a length that grows with `N` or `K`").help(
                format!(
                    "a length adds and multiplies them, and divides by constants, in up to {} \
                     terms: `(N * K + 63) / 64`",
                    limits::LENGTH_TERMS
                ),
            )
        })
    }

    fn declare(&mut self, what: &'static str, name: &'a Name) -> Result<()> {
        let Name { text, span } = name;
        if ["n", "k", "N", "K"].contains(&text.as_str()) || self.args.get(text).is_some() {
            let owner =
                if self.args.get(text).is_some() { "a parameter" } else { "the matrix's shape" };
            return Err(error(*span, format!("the name `{text}` belongs to {owner}"))
                .help("choose another"));
        }
        match self.declared.iter().find(|(_, known)| known.text == *text && text != "_") {
            Some(&(kind, first)) if kind == what => Err(declared_twice(what, first, name)),
            Some((_, first)) => Err(error(*span, format!("`{text}` is both a field and an axis"))
                .note(first.span, "the axis is declared here")),
            None => {
                self.declared.push((what, name));
                Ok(())
            }
        }
    }

    fn split(&mut self, Split { axis, digits }: &'a Split) -> Result<()> {
        let parent = self.axis(&axis.text).ok_or_else(|| {
            error(axis.span, format!("cannot find axis `{}`", axis.text))
                .help("split `n`, `k`, or a digit of an earlier split")
                .suggest(&axis.text, self.axis_names())
        })?;
        let Some(parent) = self.names[parent].axis else {
            return Err(error(
                axis.span,
                format!("`{}` is always 0, so it has no digits", axis.text),
            ));
        };
        let Some(((first, first_size), rest)) = digits.split_first() else {
            return Err(error(axis.span, "a split needs digits").help("such as `[b, j: 32]`"));
        };
        if self.names.len() + digits.len() > limits::AXES {
            return Err(over_limit(axis.span, "axes in one format", limits::AXES));
        }
        let mut sizes = Vec::new();
        for (position, (name, size)) in digits.iter().enumerate() {
            let size = match size {
                Some(size) => size,
                None if position == 0 => continue,
                None => {
                    return Err(error(name.span, "only a split's first digit may have no size")
                        .help(format!("give it one, as in `{}: 32`", name.text)));
                }
            };
            match self.length(size)?.size {
                Size::Const(size) => sizes.extend((position > 0).then_some(size as u32)),
                whole
                    if parent <= AXIS_K
                        && whole == self.axes[parent].extent
                        && position == rest.len() =>
                {
                    return self.whole_split(parent, digits);
                }
                _ => {
                    let message =
                        "a digit's size is a constant, or the whole axis in the last digit";
                    return Err(error(size.span, message).help(
                        "write `split k = [g, j: K]`, or give a field a length of its own, as in `q[N / 2, k]`",
                    ));
                }
            }
        }
        let block = sizes.iter().fold(1u64, |block, &size| block.saturating_mul(size.into()));
        if block.saturating_mul(self.step(parent)) > limits::EXTENT {
            return Err(over_limit(axis.span, "elements in one block", limits::EXTENT));
        }
        let extent = match first_size {
            Some(size) => self.sized_first_digit(parent, block, size)?,
            None => self.axes[parent].extent.clone().ceil_div(block),
        };
        let mut divisor = block as u32;
        self.digit(first, Digit { parent, divisor, modulus: None }, extent)?;
        for ((name, _), size) in rest.iter().zip(sizes) {
            divisor /= size;
            self.digit(
                name,
                Digit { parent, divisor, modulus: Some(size) },
                Size::Const(size.into()),
            )?;
        }
        Ok(())
    }

    /// A split of `n` or `k` whose last digit is all of it.
    fn whole_split(&mut self, root: AxisId, digits: &'a [(Name, Option<ast::Expr>)]) -> Result<()> {
        for (position, (name, size)) in digits.iter().enumerate() {
            let extent =
                size.as_ref().map_or(Ok(Size::Const(1)), |it| self.length(it).map(|it| it.size))?;
            let axis = (position + 1 == digits.len()).then_some(root);
            self.declare("axis", name)?;
            self.names.push(AxisName { name: name.text.clone(), axis, extent });
        }
        Ok(())
    }

    /// How far `n` or `k` moves when this axis moves by one.
    fn step(&self, axis: AxisId) -> u64 {
        self.axes[axis].digit.map_or(1, |digit| u64::from(digit.divisor) * self.step(digit.parent))
    }

    /// A split whose digits all have sizes must match a sized axis, and bounds any other.
    fn sized_first_digit(&mut self, parent: AxisId, block: u64, size: &ast::Expr) -> Result<Size> {
        let first = u64::from(self.size(size)?);
        let (Axis { name, extent, .. }, total) = (&self.axes[parent], first * block);
        match extent.constant() {
            Some(extent) if extent != total => {
                let message = format!("the digits cover {total} values, but `{name}` has {extent}");
                return Err(
                    error(size.span, message).help("the first digit's size may be left out")
                );
            }
            Some(_) => {}
            None => {
                let message = format!(
                    "`{name}` has at most the {total} values that the format's split covers"
                );
                self.limits.push(SizeLimit::at_most(extent.clone(), total, message));
            }
        }
        Ok(Size::Const(first))
    }

    fn digit(&mut self, name: &'a Name, digit: Digit, extent: Size) -> Result<()> {
        self.declare("axis", name)?;
        let (name, axis) = (name.text.clone(), Some(self.axes.len()));
        self.names.push(AxisName { name: name.clone(), axis, extent: extent.clone() });
        self.axes.push(Axis { name, digit: Some(digit), extent });
        Ok(())
    }

    fn buffer(&mut self, field: &'a ast::Field) -> Result<()> {
        let first = self.fields.len();
        let (bits, record_bits) = self.field(field)?;
        if bits.eval(1, 1) > BUFFER_BITS {
            return Err(over_limit(field.name.span, "bits in one block", BUFFER_BITS));
        }
        let whole_bytes =
            self.fields[first..].iter().map(|field| field.elem.bits()).filter(|bits| bits % 8 == 0);
        let widest = whole_bytes.map(u32::trailing_zeros).max().unwrap_or(0);
        let align = 1 << widest.min(factors_of_two(&record_bits)).saturating_sub(3);
        self.buffers.push(Buffer { name: field.name.text.clone(), bits, align });
        Ok(())
    }

    /// Lays `field` out from bit 0. Returns the bits of all of it, and of one element.
    fn field(&mut self, field: &'a ast::Field) -> Result<(Size, Size)> {
        let first = self.fields.len();
        if first + self.records == limits::FIELDS {
            return Err(over_limit(field.name.span, "fields in one format", limits::FIELDS));
        }
        let element = match &field.content {
            Content::Number(ty) => {
                self.declare("field", &field.name)?;
                let (name, elem) = (field.name.text.clone(), self.args.stored_elem(ty)?);
                let (buffer, offset) = (self.buffers.len(), Size::Const(0));
                self.fields.push(Field { name, buffer, elem, offset, dims: Vec::new() });
                self.dim_names.push(Vec::new());
                Size::Const(elem.bits().into())
            }
            Content::Record(members) => self.record(members)?,
        };
        let mut stride = element.clone();
        for expr in field.dims.iter().rev() {
            let (named, extent) = self.dimension(expr)?;
            let axis = named.and_then(|named| self.names[named].axis);
            for (Field { name, dims, .. }, names) in
                self.fields.iter_mut().zip(&mut self.dim_names).skip(first)
            {
                let is_repeated = axis.is_some() && dims.iter().any(|dim| dim.axis == axis);
                if is_repeated || named.is_some() && names.contains(&named) {
                    return Err(error(expr.span, format!("`{name}` has this axis twice")));
                }
                if dims.len() == limits::DIMENSIONS {
                    return Err(over_limit(expr.span, "axes of one field", limits::DIMENSIONS));
                }
                dims.insert(0, FieldDim { axis, extent: extent.clone(), stride: stride.clone() });
                names.insert(0, named);
            }
            stride = extent.times(stride);
        }
        Ok((stride, element))
    }

    fn record(&mut self, members: &'a [ast::Field]) -> Result<Size> {
        self.records += 1;
        let mut size = Size::Const(0);
        for member in members {
            let first = self.fields.len();
            let (bits, _) = self.field(member)?;
            for field in &mut self.fields[first..] {
                field.offset = size.clone().plus(field.offset.clone());
            }
            size = size.plus(bits);
        }
        Ok(size)
    }

    /// Its index in `names`, unless it is numeric, and its extent.
    fn dimension(&mut self, expr: &ast::Expr) -> Result<(Option<usize>, Size)> {
        if let ExprKind::Name(name) = &expr.kind
            && !["N", "K"].contains(&name.as_str())
            && self.args.get(name).is_none()
        {
            let axis = self.axis(name).ok_or_else(|| {
                error(expr.span, format!("cannot find axis `{name}`"))
                    .help("a field's axes are `n`, `k`, the digits of a `split`, or lengths")
                    .suggest(name, self.axis_names().chain(self.args.names()))
            })?;
            return Ok((Some(axis), self.names[axis].extent.clone()));
        }
        let Length { size, exact } = self.length(expr)?;
        if size.eval(1, 1) > limits::EXTENT {
            return Err(over_limit(expr.span, "numbers along one axis", limits::EXTENT));
        }
        let whole = exact.into_iter().map(|(size, multiple)| {
            let message = format!("the format's {size} is a multiple of {multiple}");
            SizeLimit { size, max: u64::MAX, multiple, message }
        });
        let short = (size.eval(limits::EXTENT, limits::EXTENT) > limits::EXTENT).then(|| {
            let message = format!("the format's length {size} is below 2^31");
            SizeLimit::at_most(size.clone(), limits::EXTENT, message)
        });
        for limit in whole.chain(short) {
            if !self.limits.contains(&limit) {
                self.limits.push(limit);
            }
        }
        Ok((None, size))
    }
}

/// How many times 2 divides a size, at every shape.
fn factors_of_two(size: &Size) -> u32 {
    match size {
        Size::Const(value) => value.trailing_zeros(),
        Size::Add(a, b) => factors_of_two(a).min(factors_of_two(b)),
        Size::Mul(a, b) => factors_of_two(a) + factors_of_two(b),
        Size::N | Size::K | Size::CeilDiv(..) => 0,
    }
}
