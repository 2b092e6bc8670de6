//! Evaluates a format's value over ranges, one case of its axes at a time.

use super::interval::Interval;
use super::length::Length;
use crate::limits;
use crate::model::{AxisId, Binary, Expr, Format, FormatLeaf, NodeId, Size, Type, Unary};

/// What is known of `n` or of `k`.
#[derive(Clone, Copy)]
pub enum Position {
    Unknown,
    /// Its remainder by the period of the axes that matter.
    Phase(u64),
    Exact {
        index: u64,
        extent: u64,
    },
}

/// Which inputs a node depends on.
#[derive(Clone, Copy, Default)]
pub struct Inputs {
    pub data: bool,
    /// N, K or an axis without a size.
    pub shape: bool,
}

pub struct Cases<'a> {
    format: &'a Format,
    pub inputs: Vec<Inputs>,
    /// The axes that `value` computes with, as opposed to those that only index themselves.
    computed_axes: Vec<AxisId>,
    table_ranges: Vec<Interval>,
    /// Whether each node is a quotient that the format's limits keep whole, and so above 0.
    is_whole: Vec<bool>,
    /// Narrows each node to one side of the comparisons made on it.
    pub assumed: Vec<Interval>,
    /// Each node's range in the case last evaluated.
    pub values: Vec<Interval>,
    /// Whether each node is on a branch that the case may take.
    pub live: Vec<bool>,
}

fn range_of(elem: gemmc_element::Elem) -> Interval {
    elem.int_range().map_or(Interval::EITHER, |(min, max)| Interval { min, max })
}

pub fn least_common_multiple(a: u64, b: u64) -> u64 {
    let (mut divisor, mut rest) = (a, b);
    while rest != 0 {
        (divisor, rest) = (rest, divisor % rest);
    }
    (a / divisor).saturating_mul(b)
}

impl<'a> Cases<'a> {
    pub fn new(format: &'a Format) -> Self {
        let nodes = &format.value.nodes;
        let (mut inputs, mut computed_axes) = (Vec::<Inputs>::new(), Vec::new());
        for node in nodes {
            let mut own = Inputs::default();
            match node.expr {
                Expr::Leaf(FormatLeaf::Field { .. }) => own.data = true,
                Expr::Leaf(FormatLeaf::Extent(_)) => own.shape = true,
                Expr::Leaf(FormatLeaf::Axis(axis)) => {
                    own.shape = format.axes[axis].extent.constant().is_none()
                }
                _ => {}
            }
            for (position, operand) in node.expr.operands().enumerate() {
                own.data |= inputs[operand].data;
                own.shape |= inputs[operand].shape && !matches!(node.expr, Expr::Leaf(_));
                if let Expr::Leaf(FormatLeaf::Axis(axis)) = nodes[operand].expr
                    && !indexes_itself(format, &node.expr, position, axis)
                {
                    computed_axes.push(axis);
                }
            }
            inputs.push(own);
        }
        let table_range = |table: &std::sync::Arc<crate::model::Table>| {
            let entries =
                table.entries.iter().map(|&bits| Interval::point(table.elem.decode(bits) as i64));
            entries.fold(Interval::EMPTY, Interval::union)
        };
        let table_ranges = format.tables.iter().map(table_range).collect();
        let (all, live) = (vec![Interval::ALL; nodes.len()], vec![false; nodes.len()]);
        Cases {
            format,
            inputs,
            computed_axes,
            table_ranges,
            is_whole: (0..nodes.len()).map(|id| is_whole(format, id)).collect(),
            assumed: all.clone(),
            values: all,
            live,
        }
    }

    pub fn computes_with(&self, root: AxisId) -> bool {
        self.computed_axes.iter().any(|&axis| self.format.root_of(axis) == root)
    }

    /// After how many values of `root` the sized axes that matter repeat.
    pub fn period(&self, root: AxisId) -> u64 {
        let axes = self.computed_axes.iter().filter(|&&axis| self.format.root_of(axis) == root);
        axes.filter_map(|&axis| self.format.period_of(axis)).fold(1, least_common_multiple)
    }

    /// Evaluates every node. Returns whether the assumptions can hold in this case.
    pub fn evaluate(&mut self, at: [Position; 2]) -> bool {
        let graph = &self.format.value;
        let mut contradicted = Vec::new();
        for id in 0..graph.nodes.len() {
            self.values[id] = self.range(id, at);
            match self.values[id].intersection(self.assumed[id]) {
                narrowed if narrowed.is_empty() => contradicted.push(id),
                narrowed => self.values[id] = narrowed,
            }
        }
        self.live.fill(false);
        self.live[graph.root] = true;
        for id in (0..graph.nodes.len()).rev() {
            if self.live[id] {
                let skipped = self.untaken_operand(id);
                let taken = graph[id]
                    .expr
                    .operands()
                    .enumerate()
                    .filter(|(position, _)| Some(*position) != skipped);
                taken.for_each(|(_, operand)| self.live[operand] = true);
            }
        }
        !contradicted.into_iter().any(|id| self.live[id])
    }

    /// The position of the operand that a known condition makes irrelevant.
    fn untaken_operand(&self, id: NodeId) -> Option<usize> {
        let node = &self.format.value[id];
        match (&node.expr, node.ty) {
            (&Expr::Select(condition, ..), _) => {
                Some(1 + self.values[condition].single()? as usize)
            }
            (&Expr::Binary(op @ (Binary::And | Binary::Or), first, _), Type::Bool) => {
                (self.values[first].single()? == i64::from(op == Binary::Or)).then_some(1)
            }
            _ => None,
        }
    }

    fn range(&self, id: NodeId, at: [Position; 2]) -> Interval {
        let graph = &self.format.value;
        // An operand that leaves a word is refused, now or at launch.
        let operand = |id: NodeId| self.values[id].clamped(Interval::I32.union(Interval::U32));
        match (&graph[id].expr, graph[id].ty) {
            (_, Type::Float) | (Expr::Float(_), _) => Interval::EITHER,
            (&Expr::Bool(value), _) => Interval::point(value.into()),
            (&Expr::Int(value), _) => Interval::point(value),
            (Expr::Leaf(leaf), _) => self.leaf(leaf, at),
            (&Expr::Unary(Unary::Not, a), Type::Bool) => {
                Interval::point(1).binary(Binary::Sub, operand(a))
            }
            (&Expr::Unary(op, a), _) => operand(a).unary(op),
            (&Expr::Binary(_, a, _), _) if graph[a].ty == Type::Float => Interval::EITHER,
            (&Expr::Binary(op, a, b), _) if self.is_whole[id] => {
                operand(a).binary(op, operand(b)).clamped(Interval::new(1, i64::MAX))
            }
            (&Expr::Binary(op, a, b), _) => operand(a).binary(op, operand(b)),
            (&Expr::Select(condition, a, b), _) => match operand(condition).single() {
                Some(taken) => operand(if taken == 1 { a } else { b }),
                None => operand(a).union(operand(b)),
            },
        }
    }

    /// A leaf's range over all cases.
    pub fn whole_range(&self, leaf: &FormatLeaf) -> Interval {
        match *leaf {
            FormatLeaf::Axis(axis) => Interval::new(
                0,
                self.format.axes[axis].extent.eval(limits::EXTENT, limits::EXTENT) as i64 - 1,
            ),
            FormatLeaf::Extent(_) => Interval::new(1, limits::EXTENT as i64),
            FormatLeaf::Field { field, .. } => range_of(self.format.fields[field].elem),
            FormatLeaf::Table { table, .. } => self.table_ranges[table],
        }
    }

    fn leaf(&self, leaf: &FormatLeaf, at: [Position; 2]) -> Interval {
        let format = self.format;
        let known = match *leaf {
            FormatLeaf::Axis(axis) => match at[format.root_of(axis)] {
                Position::Phase(index) if self.computed_axes.contains(&axis) => format
                    .period_of(axis)
                    .map(|period| format.axis_value(axis, [index % period; 2]) as i64),
                Position::Exact { index, .. } => Some(format.axis_value(axis, [index; 2]) as i64),
                _ => None,
            },
            FormatLeaf::Extent(root) => match at[root] {
                Position::Exact { extent, .. } => Some(extent as i64),
                _ => None,
            },
            FormatLeaf::Field { .. } => None,
            FormatLeaf::Table { table, ref indices } => {
                let table = &format.tables[table];
                let flat = indices.iter().zip(&table.shape).try_fold(0, |flat, (&index, &size)| {
                    Some(
                        flat * i64::from(size)
                            + self.values[index].single()?.clamp(0, i64::from(size) - 1),
                    )
                });
                flat.map(|flat| table.elem.decode(table.entries[flat as usize]) as i64)
            }
        };
        known.map_or_else(|| self.whole_range(leaf), Interval::point)
    }
}

fn is_whole(format: &Format, id: NodeId) -> bool {
    let extent = |leaf: &FormatLeaf| match *leaf {
        FormatLeaf::Extent(root) => Some(format.axes[root].extent.clone()),
        _ => None,
    };
    let is_required = |(size, divisor): &(Size, u64)| {
        format.limits.iter().any(|it| it.size == *size && it.multiple.is_multiple_of(*divisor))
    };
    matches!(format.value[id].expr, Expr::Binary(Binary::Div | Binary::Shr, ..))
        && Length::of(&format.value, id, extent).is_some_and(|it| it.exact.iter().all(is_required))
}

/// Whether operand `position` of `expr` is a field's own named axis.
pub fn indexes_itself(
    format: &Format,
    expr: &Expr<FormatLeaf>,
    position: usize,
    axis: AxisId,
) -> bool {
    matches!(*expr, Expr::Leaf(FormatLeaf::Field { field, .. }) if format.fields[field].dims[position].axis == Some(axis))
}
