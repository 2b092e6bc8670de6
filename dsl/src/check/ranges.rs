//! Finds the range of each integer in a format's value, and refuses what cannot be exact.

use super::cases::{Cases, Position, indexes_itself, least_common_multiple};
use super::interval::Interval;
use crate::diagnostic::{Result, error};
use crate::limits;
use crate::model::{
    AXIS_K, AXIS_N, Binary, Expr, Format, FormatLeaf, NodeId, Size, SizeLimit, Span, Type, Unary,
};

/// The most terms in a bound that a launch checks.
const BOUND_TERMS: usize = 64;

/// Gives each integer node its type, and adds the limits that a launch must check.
pub fn check(format: &mut Format, spans: &[Span]) -> Result<()> {
    let mut cases = Cases::new(format);
    let budget = (limits::ENUMERATION_STEPS / format.value.nodes.len() as u64).max(1);
    let mut ranges = enumerate(format, &mut cases, budget, spans)?;
    cases.assumed.fill(Interval::ALL);
    check_indices(format, &mut cases, budget, spans)?;
    let mut bounds = Vec::new();
    let mut launch_limits = Vec::new();
    for (id, node) in format.value.nodes.iter().enumerate() {
        match &node.expr {
            Expr::Leaf(leaf) => ranges[id] = cases.whole_range(leaf),
            &Expr::Int(value) if Interval::point(value).fits_a_word() => {
                ranges[id] = Interval::point(value)
            }
            _ if ranges[id].is_empty() => ranges[id] = Interval::point(0),
            _ => {}
        }
        bounds.push(bound(format, id, &ranges, &bounds, cases.inputs[id].shape));
        if matches!(node.ty, Type::Int { .. }) && !ranges[id].fits_a_word() {
            let word = if ranges[id].min < 0 { Interval::I32 } else { Interval::U32 };
            launch_limits.push(launch_limit(ranges[id], &bounds[id], word, spans[id])?);
            ranges[id] = ranges[id].clamped(word);
        }
    }
    format.limits.extend(launch_limits);
    for (node, Interval { min, max }) in format.value.nodes.iter_mut().zip(ranges) {
        if matches!(node.ty, Type::Int { .. }) {
            node.ty = Type::Int { min, max };
        }
    }
    Ok(())
}

fn launch_limit(
    range: Interval,
    bound: &Option<Size>,
    word: Interval,
    span: Span,
) -> Result<SizeLimit> {
    let max = word.max as u64;
    match bound {
        Some(size) if size.constant().is_none() && size.eval(1, 1) <= max => {
            let message =
                format!("{size}, which bounds an integer in the format's value, fits 32 bits");
            Ok(SizeLimit::at_most(size.clone(), max, message))
        }
        _ => Err(error(
            span,
            format!(
                "this ranges over {}..={}, which fits neither `i32` nor `u32`",
                range.min, range.max
            ),
        )
        .help("mask it first, or compute in floats")),
    }
}

/// Each node's range over the cases that take its branch.
fn enumerate(
    format: &Format,
    cases: &mut Cases,
    budget: u64,
    spans: &[Span],
) -> Result<Vec<Interval>> {
    let mut count = 1u64;
    let mut afford = |choices: u64| {
        (count.saturating_mul(choices) <= budget).then(|| count *= choices).is_some()
    };
    let [k_period, n_period] =
        [AXIS_K, AXIS_N].map(|root| Some(cases.period(root)).filter(|&period| afford(period)));
    let mut pivots = pivots(format, cases);
    pivots.retain(|(_, pieces)| afford(pieces.len() as u64));
    let mut ranges = vec![Interval::EMPTY; format.value.nodes.len()];
    for mut case in 0..count {
        let mut choose = |choices: u64| {
            let choice = case % choices;
            case /= choices;
            choice
        };
        let at = [n_period, k_period]
            .map(|period| period.map_or(Position::Unknown, |p| Position::Phase(choose(p))));
        for (node, pieces) in &pivots {
            cases.assumed[*node] = pieces[choose(pieces.len() as u64) as usize];
        }
        if cases.evaluate(at) {
            for id in (0..ranges.len()).filter(|&id| cases.live[id]) {
                ranges[id] = ranges[id].union(cases.values[id]);
                check_right_operand(format, cases, id, spans[id])?;
            }
        }
    }
    Ok(ranges)
}

/// The integers that enumerating the axes leaves open and that are compared with constants, each
/// with the pieces that those constants cut it into.
fn pivots(format: &Format, cases: &Cases) -> Vec<(NodeId, Vec<Interval>)> {
    let mut cuts = std::collections::BTreeMap::<NodeId, Vec<i64>>::new();
    for node in &format.value.nodes {
        let Expr::Binary(op, a, b) = node.expr else { continue };
        for (varying, constant) in [(a, b), (b, a)] {
            let open = cases.inputs[varying].data || cases.inputs[varying].shape;
            if let Expr::Int(value) = format.value[constant].expr
                && op.is_comparison()
                && open
            {
                cuts.entry(varying).or_default().extend([value, value.saturating_add(1)]);
            }
        }
    }
    let pieces = |(node, mut starts): (NodeId, Vec<i64>)| {
        starts.extend([Interval::ALL.min, Interval::ALL.max + 1]);
        starts.sort_unstable();
        starts.dedup();
        (node, starts.windows(2).map(|pair| Interval::new(pair[0], pair[1] - 1)).collect())
    };
    cuts.into_iter().map(pieces).collect()
}

fn check_right_operand(format: &Format, cases: &Cases, id: NodeId, span: Span) -> Result<()> {
    let node = &format.value[id];
    let (&Expr::Binary(op, _, right), Type::Int { .. }) = (&node.expr, node.ty) else {
        return Ok(());
    };
    let right = cases.values[right];
    match op {
        Binary::Div | Binary::Rem if Interval::point(0).within(right) => {
            Err(error(span, "this can divide by zero").help("guard it with `if`, or divide floats"))
        }
        Binary::Shl | Binary::Shr if !right.within(Interval::new(0, 31)) => {
            let bits = if right.min < 0 { right.min } else { right.max };
            Err(error(span, format!("this can shift by {bits} bits"))
                .help("a shift is from 0 to 31 bits"))
        }
        _ => Ok(()),
    }
}

/// Looks for an element whose axes alone put an index out of range: among all those of a small
/// matrix with a ragged edge, and the last of a huge one.
fn check_indices(format: &Format, cases: &mut Cases, budget: u64, spans: &[Span]) -> Result<()> {
    let positions = |root: usize| {
        let most = greatest_extent(format, root);
        let period = cases.period(root).min(budget);
        let count = if cases.computes_with(root) { period } else { 1 };
        let own = format.limits.iter().filter(|it| it.size.grows_with(&format.axes[root].extent));
        let multiple = own.map(|limit| limit.multiple).fold(1, least_common_multiple).min(most);
        let [small, huge] =
            [2 * period + 1, (1 << 24) + 1].map(|size| size.next_multiple_of(multiple).min(most));
        let last = (multiple > 1).then_some(small - 1);
        let first = (0..(2 * count + 1).min(small)).chain(last).map(|index| (index, small));
        first
            .chain((huge.saturating_sub(count)..huge).map(|index| (index, huge)))
            .collect::<Vec<_>>()
    };
    let (rows, columns) = (positions(AXIS_N), positions(AXIS_K));
    let elements = rows.iter().flat_map(|&row| columns.iter().map(move |&column| [row, column]));
    for element in elements.take(budget as usize) {
        cases.evaluate(element.map(|(index, extent)| Position::Exact { index, extent }));
        let live = || (0..spans.len()).filter(|&id| cases.live[id]);
        // No launch has a shape that breaks a limit, or at which `n * K + k` leaves a word.
        let overflows = |id: NodeId| cases.inputs[id].shape && !cases.values[id].fits_a_word();
        if format.limits.iter().all(|it| it.holds(element[0].1, element[1].1))
            && !live().any(overflows)
        {
            live().try_for_each(|id| check_read(format, cases, id, element, spans[id]))?;
        }
    }
    Ok(())
}

/// The greatest extent of `n` or `k` that the splits cover.
fn greatest_extent(format: &Format, root: usize) -> u64 {
    let bounded = (0..format.axes.len()).filter(|&axis| {
        let first_of_unsized = |digit: crate::model::Digit| {
            digit.modulus.is_none() && format.period_of(digit.parent).is_none()
        };
        format.root_of(axis) == root && format.axes[axis].digit.is_some_and(first_of_unsized)
    });
    bounded.filter_map(|axis| format.period_of(axis)).fold(limits::EXTENT, u64::min)
}

fn check_read(
    format: &Format,
    cases: &Cases,
    id: NodeId,
    at: [(u64, u64); 2],
    span: Span,
) -> Result<()> {
    let expr = &format.value[id].expr;
    for (position, operand) in expr.operands().enumerate() {
        let (name, extent) = match *expr {
            Expr::Leaf(FormatLeaf::Field { field, .. }) => {
                let field = &format.fields[field];
                (&field.name, field.dims[position].extent.eval(at[0].1, at[1].1))
            }
            Expr::Leaf(FormatLeaf::Table { table, .. }) => {
                (&format.tables[table].name, format.tables[table].shape[position].into())
            }
            _ => return Ok(()),
        };
        let own = matches!(format.value[operand].expr, Expr::Leaf(FormatLeaf::Axis(axis)) if indexes_itself(format, expr, position, axis));
        let index = cases.values[operand].single().filter(|_| !own && !cases.inputs[operand].data);
        if let Some(index) = index.filter(|&index| index < 0 || index as u64 >= extent) {
            let outside = error(
                span,
                format!("index {index} is out of range: this axis of `{name}` has size {extent}"),
            );
            return Err(outside.help(format!("it happens at n = {}, k = {}", at[0].0, at[1].0)));
        }
    }
    Ok(())
}

/// A bound on a node's magnitude in terms of N and K, given those of the nodes before it.
fn bound(
    format: &Format,
    id: NodeId,
    ranges: &[Interval],
    bounds: &[Option<Size>],
    grows: bool,
) -> Option<Size> {
    let fixed = Size::Const(ranges[id].magnitude() as u64);
    if !grows {
        return Some(fixed);
    }
    let of = |id: NodeId| bounds[id].clone();
    let size = match format.value[id].expr {
        Expr::Leaf(FormatLeaf::Axis(axis) | FormatLeaf::Extent(axis)) => {
            format.axes[axis].extent.clone()
        }
        Expr::Unary(Unary::Neg | Unary::Abs, a) => of(a)?,
        Expr::Unary(Unary::Not, a) => of(a)?.plus(Size::Const(1)),
        Expr::Binary(Binary::Add | Binary::Sub | Binary::Max, a, b) | Expr::Select(_, a, b) => {
            of(a)?.plus(of(b)?)
        }
        Expr::Binary(Binary::Or | Binary::Xor, a, b) if ranges[id].min >= 0 => of(a)?.plus(of(b)?),
        Expr::Binary(Binary::Mul, a, b) => of(a)?.times(of(b)?),
        Expr::Binary(Binary::Shl, a, b) => {
            of(a)?.times(Size::Const(1 << ranges[b].max.clamp(0, 31)))
        }
        Expr::Binary(Binary::Shr, a, b) => of(a)?.ceil_div(1 << ranges[b].min.clamp(0, 31)),
        Expr::Binary(Binary::Div, a, b) => of(a)?.ceil_div(ranges[b].min.max(1) as u64),
        Expr::Binary(Binary::Rem, _, b) => of(b)?,
        Expr::Binary(Binary::Min, a, b) if ranges[id].min >= 0 => {
            of(if ranges[a].max < ranges[b].max { a } else { b })?
        }
        _ => fixed,
    };
    (terms(&size) <= BOUND_TERMS).then_some(size)
}

fn terms(size: &Size) -> usize {
    match size {
        Size::Add(a, b) | Size::Mul(a, b) => terms(a) + terms(b),
        Size::CeilDiv(a, _) => terms(a) + 1,
        Size::Const(_) | Size::N | Size::K => 1,
    }
}
