//! A format's `value`, over its axes, fields and tables.

use super::arguments::{self, Arg, Args};
use super::body::{Checker, Scope, Spanned, Value};
use super::builder::{ANY_INT, Numbers};
use super::layout::{self, AxisName};
use super::{Items, names, ranges, require_distinct};
use crate::diagnostic::{Result, counted, error, listed, over_limit};
use crate::model::{AXIS_K, AXIS_N, Expr, Field, Format, FormatLeaf, NodeId, Span, Table, Type};
use crate::syntax::ast::{self, Content, Definition, Name, Term};
use gemmc_element::Elem;
use std::sync::Arc;

/// Checks a format with its defaults, or only its names if it lacks some.
pub fn check_declaration(items: &Items, name: &Name, format: &ast::Format) -> Result<()> {
    require_distinct("parameter", format.generics.iter().map(|generic| &generic.name))?;
    if Elem::from_name(&name.text).is_some() {
        return Err(error(name.span, format!("`{}` is an element type", name.text))
            .help("choose another name"));
    }
    if let Some(second) = format.generics.iter().find_map(|generic| generic.defaults.get(1)) {
        let several = error(second.span(), "a format's parameter has one default");
        return Err(several.help("list the instances in a kernel: `<W in [..]>`"));
    }
    if format.generics.iter().all(|generic| !generic.defaults.is_empty()) {
        return items.format(&Term::Named(name.clone(), Vec::new())).map(drop);
    }
    let Definition::Layout(layout) = &format.definition else { return Ok(()) };
    let mut known = vec!["n", "k", "N", "K"];
    known.extend(format.generics.iter().map(|generic| &*generic.name.text));
    known.extend(layout.splits.iter().flat_map(|split| &split.digits).map(|(name, _)| &*name.text));
    let mut fields: Vec<_> = layout.buffers.iter().collect();
    while let Some(field) = fields.pop() {
        match &field.content {
            Content::Number(_) => known.push(&field.name.text),
            Content::Record(members) => fields.extend(members),
        }
    }
    names::resolve(items, &mut known, &layout.lets, &layout.value)
}

pub fn check(
    items: &Items,
    name: String,
    definition: &Definition,
    args: &Args,
    depth: usize,
) -> Result<Format> {
    let written = match definition {
        Definition::Layout(written) => written,
        Definition::Alias(term) => {
            return match arguments::evaluate(items, term, args, depth)? {
                Arg::Format(original) => Ok(Format { name, ..Format::clone(&original) }),
                other => Err(error(term.span(), format!("`{other}` is not a format"))),
            };
        }
    };
    let layout::Layout { axes, names, buffers, fields, dim_names, limits, .. } =
        layout::check(items, args, written)?;
    let scope =
        Element { axes: &names, fields: &fields, dim_names: &dim_names, tables: Vec::new() };
    let mut body = Checker::new(items, args, scope, Numbers::Mixed);
    body.bind(&written.lets)?;
    let root = body.node(&written.value)?;
    let (mut value, spans) =
        body.graph.finish(body.graph.require_number(root, written.value.span)?);
    if value.nodes.len() > crate::limits::FORMAT_OPERATIONS {
        let what = "operations in a format's value";
        return Err(over_limit(written.value.span, what, crate::limits::FORMAT_OPERATIONS));
    }
    let mut tables = Vec::new();
    for node in &mut value.nodes {
        if let Expr::Leaf(FormatLeaf::Table { table, .. }) = &mut node.expr {
            *table = intern(&mut tables, &body.scope.tables[*table]);
        }
    }
    let mut format = Format { name, axes, buffers, fields, tables, value, limits };
    ranges::check(&mut format, &spans)?;
    Ok(format)
}

fn intern(tables: &mut Vec<Arc<Table>>, table: &Arc<Table>) -> usize {
    tables.iter().position(|known| Arc::ptr_eq(known, table)).unwrap_or_else(|| {
        tables.push(table.clone());
        tables.len() - 1
    })
}

/// The scope of one element's value.
struct Element<'a> {
    axes: &'a [AxisName],
    fields: &'a [Field],
    dim_names: &'a [Vec<Option<usize>>],
    tables: Vec<Arc<Table>>,
}

#[derive(Clone)]
enum Array {
    Field(usize),
    Table(Arc<Table>),
}

/// An array, with the indices given so far.
#[derive(Clone)]
struct Place {
    array: Array,
    indices: Vec<Option<NodeId>>,
}

impl Element<'_> {
    /// The array's name, its element type, and the axis of each dimension that has one.
    fn describe(&self, array: &Array) -> (String, Elem, Vec<Option<usize>>) {
        match array {
            Array::Field(field) => {
                let Field { name, elem, .. } = &self.fields[*field];
                (name.clone(), *elem, self.dim_names[*field].clone())
            }
            Array::Table(table) => (table.name.clone(), table.elem, vec![None; table.shape.len()]),
        }
    }
}

/// The value of one of the scope's `axes` at this element.
fn coordinate(body: &mut Checker<Element>, axis: usize, span: Span) -> Result<NodeId> {
    match body.scope.axes[axis].axis {
        Some(axis) => body.graph.add(Expr::Leaf(FormatLeaf::Axis(axis)), ANY_INT, span),
        None => body.graph.int(0, span),
    }
}

fn takes(name: &str, axes: &[Option<usize>]) -> String {
    let numeric = axes.iter().filter(|axis| axis.is_none()).count();
    format!("`{name}` takes {}", counted(numeric, "index", "indices"))
}

impl Scope for Element<'_> {
    type Leaf = FormatLeaf;
    type Place = Place;

    fn lookup(body: &mut Checker<Self>, name: &str, span: Span) -> Result<Option<Value<Place>>> {
        let Element { axes, fields, .. } = body.scope;
        if let Some(field) = fields.iter().position(|field| field.name == name) {
            let indices = vec![None; fields[field].dims.len()];
            return Ok(Some(Value::Place(Place { array: Array::Field(field), indices })));
        }
        let leaf = match (name, axes.iter().position(|axis| axis.name == name)) {
            (_, Some(axis)) => return coordinate(body, axis, span).map(|id| Some(Value::Node(id))),
            ("N", _) => FormatLeaf::Extent(AXIS_N),
            ("K", _) => FormatLeaf::Extent(AXIS_K),
            _ => return Ok(None),
        };
        Ok(Some(Value::Node(body.graph.add(Expr::Leaf(leaf), ANY_INT, span)?)))
    }

    fn names(&self) -> Vec<String> {
        let fields = self.fields.iter().map(|field| field.name.clone());
        fields.chain(self.axes.iter().map(|axis| axis.name.clone())).collect()
    }

    fn table(check: impl FnOnce() -> Result<Arc<Table>>, _: Span) -> Result<Place> {
        let table = check()?;
        Ok(Place { indices: vec![None; table.shape.len()], array: Array::Table(table) })
    }

    fn index(
        body: &mut Checker<Self>,
        mut place: Place,
        axis: Option<&Name>,
        index: Spanned<Place>,
    ) -> Result<Place> {
        let span = index.1;
        let index = body.read(index)?;
        let (name, _, axes) = body.scope.describe(&place.array);
        let axis_name = |dim: usize| axes[dim].map(|axis| body.scope.axes[axis].name.as_str());
        let named = || (0..axes.len()).filter_map(axis_name);
        let dim = match axis {
            Some(axis) => (0..axes.len())
                .find(|&dim| axis_name(dim) == Some(&axis.text))
                .ok_or_else(|| {
                    let absent = error(axis.span, format!("`{name}` has no axis `{}`", axis.text));
                    if named().count() == 0 {
                        absent
                    } else {
                        absent.help(format!("it has {}", listed(named())))
                    }
                })?,
            None => (0..axes.len())
                .find(|&dim| axes[dim].is_none() && place.indices[dim].is_none())
                .ok_or_else(|| {
                    let extra = error(span, takes(&name, &axes));
                    match named().next_back() {
                        Some(axis) => extra.help(format!(
                            "a named axis indexes itself; `{name}[{axis} = ..]` overrides it"
                        )),
                        None => extra,
                    }
                })?,
        };
        if place.indices[dim].replace(body.graph.require_int(index, span)?).is_some() {
            return Err(error(span, format!("this axis of `{name}` is given twice")));
        }
        Ok(place)
    }

    fn read(body: &mut Checker<Self>, place: Place, span: Span) -> Result<NodeId> {
        let (name, elem, axes) = body.scope.describe(&place.array);
        let mut indices = Vec::new();
        for (given, axis) in place.indices.iter().zip(&axes) {
            indices.push(match (*given, *axis) {
                // Any index is clamped to the only group, so no `g_idx` need be read to find it.
                (Some(index), Some(axis))
                    if body.scope.axes[axis].is_only_0()
                        && !matches!(body.graph.node(index).expr, Expr::Int(_)) =>
                {
                    body.graph.int(0, span)?
                }
                (Some(index), _) => index,
                (None, Some(axis)) => coordinate(body, axis, span)?,
                (None, None) => {
                    let help = "a numeric axis takes an index, one bracket each";
                    return Err(error(span, takes(&name, &axes)).help(help));
                }
            });
        }
        let leaf = match &place.array {
            &Array::Field(field) => FormatLeaf::Field { field, indices },
            Array::Table(table) => {
                FormatLeaf::Table { table: intern(&mut body.scope.tables, table), indices }
            }
        };
        body.graph.add(Expr::Leaf(leaf), if elem.is_float() { Type::Float } else { ANY_INT }, span)
    }
}
