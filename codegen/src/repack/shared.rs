//! Words that hold a nibble for each of eight rows, which wrapping arithmetic decodes together.
//!
//! A record gives each row its nibble, and the value puts the word together again. The layout is
//! then the one that the nibbles would have as a field of their own, and it takes that one's name:
//! a repacked tensor stays valid when a declaration learns that its nibbles carry into each other.

use gemmc_dsl::model::{AXIS_N, Digit, Expr, FieldDim, Format, FormatLeaf, Node, Size, Type};
use gemmc_element::Elem;

/// The rows that share a word.
pub(super) const SHARERS: u32 = 8;
/// The bits of each.
pub(super) const SHARE_BITS: u32 = 32 / SHARERS;

/// Whether `field` is a whole buffer of such words.
pub(super) fn is_shared(format: &Format, field: usize) -> bool {
    let (own, graph) = (&format.fields[field], &format.value);
    let Some(axis) = own.dims.last().and_then(|dim| dim.axis) else { return false };
    let is_own_word = |id| match &graph[id].expr {
        Expr::Leaf(FormatLeaf::Field { field: read, indices }) if *read == field => {
            indices.last().map(|&index| graph[index].expr == Expr::Leaf(FormatLeaf::Axis(axis)))
        }
        _ => None,
    };
    let wraps = |node: &Node<_>| match node.expr {
        Expr::Binary(op, a, b) => op.wraps() && is_own_word(a).or(is_own_word(b)).is_some(),
        _ => false,
    };
    own.elem == Elem::UInt(32)
        && format.axes[axis].digit
            == Some(Digit { parent: AXIS_N, divisor: SHARERS, modulus: None })
        && format.fields.iter().filter(|other| other.buffer == own.buffer).count() == 1
        && (0..graph.nodes.len()).filter_map(is_own_word).all(|is_own| is_own)
        && graph.nodes.iter().any(wraps)
}

/// `format` with each such field declared as nibbles, if it has any. Its value means nothing.
pub(super) fn as_nibbles(format: &Format) -> Option<Format> {
    let shared = Vec::from_iter((0..format.fields.len()).filter(|&id| is_shared(format, id)));
    let mut plain = shared.first().map(|_| format.clone())?;
    let ty = Type::Int { min: 0, max: i32::MAX.into() };
    let mut nodes = vec![Node { expr: Expr::Leaf(FormatLeaf::Axis(AXIS_N)), ty }];
    for node in &format.value.nodes {
        let mut expr = node.expr.with_operands(|id| id + 1);
        if let Expr::Leaf(FormatLeaf::Field { field, indices }) = &mut expr
            && shared.contains(field)
        {
            *indices.last_mut()? = 0;
        }
        nodes.push(Node { expr, ty: node.ty });
    }
    (plain.value.nodes, plain.value.root) = (nodes, format.value.root + 1);
    for id in shared {
        let (field, mut bits) = (&mut plain.fields[id], Size::Const(SHARE_BITS.into()));
        field.elem = Elem::UInt(SHARE_BITS as u8);
        *field.dims.last_mut()? =
            FieldDim { axis: Some(AXIS_N), extent: Size::N, stride: bits.clone() };
        for dim in field.dims.iter_mut().rev() {
            dim.stride = bits.clone();
            bits = dim.extent.clone().times(bits);
        }
        plain.buffers[field.buffer].bits = bits;
    }
    Some(plain)
}
