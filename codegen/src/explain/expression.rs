//! Prints part of a format's value as the language writes it.

use crate::decode::Analysis;
use gemmc_dsl::model::{Binary, Expr, FormatLeaf, NodeId, Unary};

/// Shared subexpressions are printed at each use, so the text must be cut off somewhere.
const MOST_BYTES: usize = 240;

/// Binds tighter than any binary operator.
const PREFIX: u8 = 9;

struct Printer<'a> {
    analysis: &'a Analysis,
    text: String,
}

pub(super) fn text(analysis: &Analysis, id: NodeId) -> String {
    let mut printer = Printer { analysis, text: String::new() };
    printer.node(id, 0);
    let Printer { mut text, .. } = printer;
    if text.len() > MOST_BYTES {
        text.truncate(text.floor_char_boundary(MOST_BYTES));
        text += " ..";
    }
    text
}

fn precedence(op: Binary) -> u8 {
    match op {
        Binary::Mul | Binary::Div | Binary::Rem => 8,
        Binary::Add | Binary::Sub => 7,
        Binary::Shl | Binary::Shr => 6,
        Binary::And => 5,
        Binary::Xor => 4,
        Binary::Or => 3,
        _ => 2,
    }
}

impl Printer<'_> {
    /// In brackets if it binds less tightly than `context`.
    fn node(&mut self, id: NodeId, context: u8) {
        if self.text.len() > MOST_BYTES {
            return;
        }
        let graph = &self.analysis.graph;
        match graph[id].expr {
            Expr::Bool(value) => self.text += &value.to_string(),
            Expr::Int(value) => self.text += &value.to_string(),
            Expr::Float(value) => self.text += &format!("{value:?}"),
            Expr::Leaf(ref leaf) => self.leaf(leaf),
            Expr::Unary(Unary::ToFloat, x) => self.node(x, context),
            Expr::Unary(Unary::Neg, x) => self.join(&[("-", x, PREFIX)], ""),
            Expr::Binary(Binary::Sub, zero, x) if graph[zero].expr == Expr::Int(0) => {
                self.join(&[("-", x, PREFIX)], "");
            }
            Expr::Unary(Unary::Not, x) => self.join(&[("!", x, PREFIX)], ""),
            Expr::Unary(Unary::FromBits(elem), x) => {
                self.join(&[(&format!("{elem}::from_bits("), x, 0)], ")")
            }
            Expr::Unary(op, x) => self.join(&[(&format!("{op:?}(").to_lowercase(), x, 0)], ")"),
            Expr::Binary(op @ (Binary::Min | Binary::Max), x, y) => {
                self.join(&[(&format!("{}(", op.symbol()), x, 0), (", ", y, 0)], ")");
            }
            Expr::Binary(op, x, y) if op.wraps() => {
                self.join(&[("", x, PREFIX), (&format!(".{}(", op.symbol()), y, 0)], ")");
            }
            Expr::Binary(op, x, y) => {
                let own = precedence(op);
                let (open, close) = if own < context { ("(", ")") } else { ("", "") };
                self.join(&[(open, x, own), (&format!(" {} ", op.symbol()), y, own + 1)], close);
            }
            Expr::Select(condition, then, otherwise) => {
                let (open, close) = if context > 0 { ("(if ", " })") } else { ("if ", " }") };
                self.join(
                    &[(open, condition, 0), (" { ", then, 0), (" } else { ", otherwise, 0)],
                    close,
                );
            }
        }
    }

    fn join(&mut self, parts: &[(&str, NodeId, u8)], end: &str) {
        for &(before, id, context) in parts {
            self.text += before;
            self.node(id, context);
        }
        self.text += end;
    }

    fn leaf(&mut self, leaf: &FormatLeaf) {
        let Analysis { format, graph, .. } = self.analysis;
        match leaf {
            FormatLeaf::Axis(axis) => self.text += &format.axes[*axis].name,
            FormatLeaf::Extent(axis) => self.text += &format.axes[*axis].name.to_uppercase(),
            FormatLeaf::Table { table, indices } => {
                self.text += &format.tables[*table].name;
                indices.iter().for_each(|&index| self.join(&[("[", index, 0)], "]"));
            }
            FormatLeaf::Field { field, indices } => {
                self.text += &format.fields[*field].name;
                for (dim, &index) in format.fields[*field].dims.iter().zip(indices) {
                    match dim.axis {
                        Some(axis) if graph[index].expr == Expr::Leaf(FormatLeaf::Axis(axis)) => {}
                        Some(axis) => self
                            .join(&[(&format!("[{} = ", format.axes[axis].name), index, 0)], "]"),
                        None => self.join(&[("[", index, 0)], "]"),
                    }
                }
            }
        }
    }
}
