//! What the tester reads from a format's declaration: which parts are codes, which are scales, and
//! how often each changes. It shares nothing with the compiler's own analysis, which it checks.

use gemmc_dsl::model::{
    AXIS_K, AxisId, Binary, Expr, FieldDim, Format, FormatLeaf, NodeId, Type, Unary,
};
use std::collections::BTreeSet;

/// N and K of the matrix at which the numbers of a field are counted.
const SIDE: u64 = 1024;

pub struct Anatomy<'f> {
    pub format: &'f Format,
    /// For each node, the axes that it depends on.
    axes: Vec<BTreeSet<AxisId>>,
    /// For each node, whether it can differ between neighbours along K.
    pub varies: Vec<bool>,
}

impl<'f> Anatomy<'f> {
    pub fn of(format: &'f Format) -> Anatomy<'f> {
        let mut anatomy = Anatomy { format, axes: Vec::new(), varies: Vec::new() };
        for (id, node) in format.value.nodes.iter().enumerate() {
            let inherited = node.expr.operands().flat_map(|id| &anatomy.axes[id]);
            let mut axes: BTreeSet<AxisId> = inherited.copied().collect();
            if let Expr::Leaf(FormatLeaf::Axis(axis)) = node.expr {
                axes.insert(axis);
            }
            anatomy.axes.push(axes);
            anatomy.varies.push(anatomy.run_length(id, AXIS_K) == 1);
        }
        anatomy
    }

    /// The root of an axis, `n` or `k`, and how far one step of the axis moves along it.
    pub fn place_of(&self, axis: AxisId) -> (AxisId, u64) {
        (self.format.root_of(axis), self.format.step_of(axis))
    }

    /// The length along `root` after which the whole declaration repeats.
    pub fn period(&self, root: AxisId) -> u64 {
        self.weights(0..self.format.axes.len(), root).max().unwrap_or(1)
    }

    /// For how many steps along `root` a node stays the same.
    pub fn run_length(&self, id: NodeId, root: AxisId) -> u64 {
        self.weights(self.axes[id].iter().copied(), root).min().unwrap_or(u32::MAX.into())
    }

    fn weights(
        &self,
        axes: impl Iterator<Item = AxisId>,
        root: AxisId,
    ) -> impl Iterator<Item = u64> {
        let places = axes.map(|axis| self.place_of(axis));
        places.filter(move |place| place.0 == root).map(|place| place.1)
    }

    /// Every read of a field: its node, the field and the index nodes.
    fn reads(&self) -> impl Iterator<Item = (NodeId, usize, &'f [NodeId])> {
        let nodes = self.format.value.nodes.iter().enumerate();
        nodes.filter_map(|(id, node)| match &node.expr {
            Expr::Leaf(FormatLeaf::Field { field, indices }) => Some((id, *field, &indices[..])),
            _ => None,
        })
    }

    /// The fields that a node's value is computed from, each with its index nodes.
    pub fn field_reads_under(&self, id: NodeId) -> Vec<(usize, &'f [NodeId])> {
        let mut under = BTreeSet::from([id]);
        for id in (0..=id).rev() {
            let expr = &self.format.value[id].expr;
            if under.contains(&id) && !matches!(expr, Expr::Leaf(FormatLeaf::Field { .. })) {
                under.extend(expr.operands());
            }
        }
        self.reads().filter(|read| under.contains(&read.0)).map(|read| (read.1, read.2)).collect()
    }

    /// Whether a field has a number for each k, or is a codebook that such numbers index.
    pub fn is_code(&self, field: usize) -> bool {
        let dims = &self.format.fields[field].dims;
        if dims.iter().any(FieldDim::is_flat) {
            let numbers = dims.iter().map(|dim| dim.extent.eval(SIDE, SIDE));
            return numbers.fold(1, u64::saturating_mul) >= SIDE * SIDE;
        }
        let is_codebook = dims.iter().all(|dim| dim.axis.is_none())
            && self.reads().any(|(id, read, _)| read == field && self.varies[id]);
        let own_axes = dims.iter().filter_map(|dim| dim.axis);
        is_codebook || self.weights(own_axes, AXIS_K).any(|weight| weight == 1)
    }

    /// Whether something is divided by a field, as by a scale that is stored inverted.
    pub fn is_divisor(&self, field: usize) -> bool {
        self.format.value.nodes.iter().any(|node| match node.expr {
            Expr::Binary(Binary::Div, _, by) => {
                self.field_reads_under(by).iter().any(|it| it.0 == field)
            }
            _ => false,
        })
    }

    /// The named axis that a field's numbers stand in for, as `g_idx` does in `scales[g = g_idx]`.
    pub fn axis_indexed_by(&self, field: usize) -> Option<AxisId> {
        let is_read = |index: NodeId| self.reads().any(|read| (read.0, read.1) == (index, field));
        self.reads().find_map(|(_, indexed, indices)| {
            let mut dims = self.format.fields[indexed].dims.iter().zip(indices);
            dims.find_map(|(dim, &index)| dim.axis.filter(|_| is_read(index)))
        })
    }

    /// How far each of a field's indices moves along N and along K, if the first element that
    /// reads a number lies at the sum of those moves.
    pub fn position_weights(&self, field: usize) -> Option<Vec<[u64; 2]>> {
        let dims = &self.format.fields[field].dims;
        let is_plain = |indices: &[NodeId]| {
            dims.iter().zip(indices).all(|(dim, &index)| {
                let own =
                    |axis| self.format.value[index].expr == Expr::Leaf(FormatLeaf::Axis(axis));
                dim.axis.is_none_or(own)
            })
        };
        let span = |axis: AxisId| {
            let (root, low) = self.place_of(axis);
            let extent = self.format.axes[axis].extent.constant().unwrap_or(u64::MAX);
            (root, low, low.saturating_mul(extent))
        };
        let mut spans: Vec<_> = dims.iter().filter_map(|dim| dim.axis).map(span).collect();
        spans.sort_unstable();
        let are_apart =
            spans.windows(2).all(|pair| pair[0].0 != pair[1].0 || pair[0].2 <= pair[1].1);
        let mut reads = self.reads().filter(|read| read.1 == field);
        let weights = dims.iter().map(|dim| match dim.axis.map(|axis| self.place_of(axis)) {
            Some((AXIS_K, weight)) => [0, weight],
            Some((_, weight)) => [weight, 0],
            None => [0, 0],
        });
        (are_apart && reads.all(|read| is_plain(read.2))).then(|| weights.collect())
    }

    /// Whether every buffer is an array of like records, so that repeating the bytes of a matrix
    /// with few rows gives a valid one with many.
    pub fn repeats_along_n(&self) -> bool {
        let fields = &self.format.fields;
        fields.iter().all(|field| {
            let growing = field.dims.iter().rposition(|dim| dim.extent.constant().is_none());
            let outer = &field.dims[..growing.map_or(0, |last| last + 1)];
            let mut siblings = fields.iter().filter(|other| other.buffer == field.buffer);
            field.offset.constant().is_some() && siblings.all(|other| other.dims.starts_with(outer))
        })
    }

    /// Whether an element is one integer code, with scales and offsets that change more slowly.
    pub fn has_integer_codes(&self) -> bool {
        use Binary::{Add, Mul, Sub};
        let nodes = self.format.value.nodes.iter().zip(&self.varies);
        let varying = nodes.filter(|(node, varies)| **varies && node.ty == Type::Float);
        let sources: Vec<_> = varying
            .map(|(node, _)| &node.expr)
            .filter(|expr| match **expr {
                Expr::Binary(Add | Sub | Mul, a, b) => self.varies[a] && self.varies[b],
                Expr::Unary(Unary::Neg, _) => false,
                _ => true,
            })
            .collect();
        match sources[..] {
            [&Expr::Unary(Unary::ToFloat, code)] => match self.format.value[code].ty {
                Type::Int { min, max } => min >= -128 && max <= 255 && max - min <= 255,
                _ => false,
            },
            _ => false,
        }
    }
}
