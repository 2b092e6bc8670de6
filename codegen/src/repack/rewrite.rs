//! Writes a record out as a format, and as the moves that fill it.

use super::declared::Tiling;
use super::formula;
use super::record::{Plane, ROWS, Record};
use super::shared::SHARERS;
use gemmc_bundle::{Conversion, Coordinate, Formula, Move, Placement, Sorting};
use gemmc_dsl::model::{
    AXIS_K, AXIS_N, Axis, AxisId, Binary, Buffer, Digit, Expr, Field, FieldDim, Format, FormatLeaf,
    Graph, Node, NodeId, Size, Type, Unary,
};
use gemmc_element::Elem;

struct Rewriter<'a> {
    declared: &'a Format,
    record: &'a Record,
    format: Format,
    moves: Vec<Move>,
    /// The new number of each field that stays as it is.
    kept: Vec<usize>,
}

pub(super) fn rewrite(
    declared: &Format,
    record: &Record,
    sorting: Option<Sorting>,
) -> (Format, Conversion) {
    let mut format = Format { buffers: Vec::new(), fields: Vec::new(), ..declared.clone() };
    format.name = format!("repacked {}", declared.name);
    format.value.nodes.clear();
    let kept = vec![0; declared.fields.len()];
    let mut rewriter = Rewriter { declared, record, format, moves: Vec::new(), kept };
    rewriter.add_records();
    (0..declared.buffers.len()).for_each(|buffer| rewriter.keep(buffer));
    rewriter.add_value();

    let Rewriter { mut format, mut moves, .. } = rewriter;
    let sorting = sorting.map(|it| Sorting { table: format.buffers.len() as u32, ..it });
    if sorting.is_some() {
        format.buffers.push(super::sorted::table_buffer());
        for (it, plane) in moves.iter_mut().zip(&record.planes) {
            it.is_sorted = record.tilings[plane.field].as_ref().is_some_and(Tiling::is_elementwise);
        }
    }
    let bytes = [declared, &format].map(|format| format.buffers.iter().map(bytes).collect());
    (format, Conversion { bytes, moves, sorting })
}

fn bytes(buffer: &Buffer) -> Formula {
    formula(&buffer.bits.clone().ceil_div(8))
}

impl Rewriter<'_> {
    /// The axis `root / divisor % modulus`.
    fn axis(&mut self, parent: AxisId, divisor: u32, modulus: Option<u32>) -> AxisId {
        let (axes, digit) = (&mut self.format.axes, Some(Digit { parent, divisor, modulus }));
        axes.iter().position(|axis| axis.digit == digit).unwrap_or_else(|| {
            let root = &axes[parent];
            let (name, extent) = match modulus {
                Some(modulus) if divisor == 1 => {
                    (format!("{}%{modulus}", root.name), Size::Const(modulus.into()))
                }
                Some(modulus) => {
                    (format!("{}/{divisor}%{modulus}", root.name), Size::Const(modulus.into()))
                }
                None => (
                    format!("{}/{divisor}", root.name),
                    root.extent.clone().ceil_div(divisor.into()),
                ),
            };
            axes.push(Axis { name, digit, extent });
            axes.len() - 1
        })
    }

    fn add_records(&mut self) {
        let record = self.record;
        if record.planes.is_empty() {
            return;
        }
        let line = Size::K.ceil_div(record.depth.into()).times(Size::Const(record.bits.into()));
        let bits = Size::N.ceil_div(ROWS.into()).times(line.clone());
        self.format.buffers.push(Buffer { name: "records".into(), bits, align: 16 });
        record.planes.iter().for_each(|plane| self.add_plane(plane, &line));
    }

    fn add_plane(&mut self, plane: &Plane, line: &Size) {
        let Some(tiling) = &self.record.tilings[plane.field] else { return };
        let mut all = Vec::new();
        let mut stride = u64::from(plane.bits);
        for dim in plane.dims.iter().rev() {
            all.insert(0, (dim.coordinate, dim.step, Some(dim.extent), Size::Const(stride)));
            stride *= u64::from(dim.extent);
        }
        all.insert(
            0,
            (Coordinate::Depth, self.record.depth, None, Size::Const(self.record.bits.into())),
        );
        all.insert(0, (Coordinate::Row, ROWS, None, line.clone()));

        let (mut dims, mut digits) = (Vec::new(), Vec::new());
        for (coordinate, step, modulus, stride) in all {
            let axis = match coordinate {
                Coordinate::Row => Some(self.axis(AXIS_N, step, modulus)),
                Coordinate::Depth => Some(self.axis(AXIS_K, step, modulus)),
                Coordinate::Other => None,
            };
            let numeric = Size::Const(modulus.unwrap_or(1).into());
            let extent = axis.map_or(numeric, |axis| self.format.axes[axis].extent.clone());
            if modulus != Some(1) {
                let (extent, stride) = (formula(&extent), formula(&stride));
                digits.push(gemmc_bundle::Digit {
                    coordinate,
                    step,
                    extent,
                    stride,
                    is_reversed: false,
                });
            }
            dims.push(FieldDim { axis, extent, stride });
        }

        let field = &self.declared.fields[plane.field];
        let (name, elem) = match plane.bits == field.elem.bits() {
            true => (field.name.clone(), field.elem),
            false => (format!("{}_{}", field.name, plane.lowest_bit), Elem::UInt(plane.bits as u8)),
        };
        let offset = Size::Const(plane.offset.into());
        self.format.fields.push(Field { name, buffer: 0, elem, offset, dims });
        let from =
            Placement { offset: tiling.place.offset + plane.lowest_bit, ..tiling.place.clone() };
        let to = Placement { buffer: 0, offset: plane.offset, digits };
        self.moves.push(Move { bits: plane.bits, places: [from, to], is_sorted: false });
    }

    /// Carries a buffer over unchanged, unless the records hold it.
    fn keep(&mut self, buffer: usize) {
        let (declared, new) = (self.declared, self.format.buffers.len());
        let fields = declared.fields.iter().enumerate().filter(|(_, field)| field.buffer == buffer);
        if fields.clone().any(|(id, _)| self.record.tilings[id].is_some()) {
            return;
        }
        self.format.buffers.push(declared.buffers[buffer].clone());
        for (id, field) in fields {
            self.kept[id] = self.format.fields.len();
            self.format.fields.push(Field { buffer: new, ..field.clone() });
        }
        let places = [buffer, new].map(|index| {
            let (coordinate, extent) = (Coordinate::Other, bytes(&declared.buffers[buffer]));
            let digit = gemmc_bundle::Digit {
                coordinate,
                step: 1,
                extent,
                stride: 8.into(),
                is_reversed: false,
            };
            Placement { buffer: index as u32, offset: 0, digits: vec![digit] }
        });
        self.moves.push(Move { bits: 8, places, is_sorted: false });
    }

    fn push(&mut self, expr: Expr<FormatLeaf>, ty: Type) -> NodeId {
        let (nodes, node) = (&mut self.format.value.nodes, Node { expr, ty });
        // Zeros of either sign compare equal.
        let known =
            nodes.iter().position(|known| *known == node && !matches!(node.expr, Expr::Float(_)));
        known.unwrap_or_else(|| {
            nodes.push(node);
            nodes.len() - 1
        })
    }

    fn add_value(&mut self) {
        let mut renamed: Vec<NodeId> = Vec::new();
        for node in &self.declared.value.nodes {
            let id = match node.expr.with_operands(|old| renamed[old]) {
                Expr::Leaf(FormatLeaf::Field { field, indices }) => {
                    self.read(field, indices, node.ty)
                }
                expr => self.push(expr, node.ty),
            };
            renamed.push(id);
        }
        let root = renamed[self.declared.value.root];
        self.format.value = Graph::rooted_at(&self.format.value.nodes, root).0;
    }

    fn read(&mut self, field: usize, indices: Vec<NodeId>, ty: Type) -> NodeId {
        let record = self.record;
        let Some(tiling) = &record.tilings[field] else {
            return self
                .push(Expr::Leaf(FormatLeaf::Field { field: self.kept[field], indices }), ty);
        };
        let within: Vec<NodeId> =
            tiling.within.iter().map(|&(position, _)| indices[position]).collect();
        let planes = record.planes.iter().enumerate().filter(|(_, plane)| plane.field == field);
        let (elem, mut joined) = (self.declared.fields[field].elem, None);
        let unsigned = |bits: u32| Type::Int { min: 0, max: (1 << bits) - 1 };
        // A word that rows share is put together from each one's share.
        let shares = 0..elem.bits() / tiling.bits;
        for (share, (id, plane)) in shares.flat_map(|it| planes.clone().map(move |at| (it, at))) {
            let sharer = (tiling.bits < elem.bits()).then(|| self.axis(AXIS_N, 1, Some(SHARERS)));
            let axes: Vec<AxisId> =
                self.format.fields[id].dims.iter().filter_map(|dim| dim.axis).collect();
            let index = |axis| match Some(axis) == sharer {
                true => self.constant(share),
                false => self.axis_value(axis),
            };
            let mut indices: Vec<NodeId> = axes.into_iter().map(index).collect();
            indices.extend(&within);
            let read = Expr::Leaf(FormatLeaf::Field { field: id, indices });
            if plane.bits == elem.bits() {
                return self.push(read, ty);
            }
            let mut bits = self.push(read, unsigned(plane.bits));
            if let Some(lower) = joined {
                let lowest_bit = share * tiling.bits + plane.lowest_bit;
                let (shift, ty) = (self.constant(lowest_bit), unsigned(lowest_bit + plane.bits));
                bits = self.push(Expr::Binary(Binary::Shl, bits, shift), ty);
                bits = self.push(Expr::Binary(Binary::Or, bits, lower), ty);
            }
            joined = Some(bits);
        }
        match (elem, joined.unwrap_or_default()) {
            (Elem::UInt(_), bits) => bits,
            (_, bits) => self.push(Expr::Unary(Unary::FromBits(elem), bits), ty),
        }
    }

    fn constant(&mut self, value: u32) -> NodeId {
        let value = value.into();
        self.push(Expr::Int(value), Type::Int { min: value, max: value })
    }

    fn axis_value(&mut self, axis: AxisId) -> NodeId {
        let extent = self.format.axes[axis].extent.eval(i32::MAX as u64, i32::MAX as u64);
        self.push(Expr::Leaf(FormatLeaf::Axis(axis)), Type::Int { min: 0, max: extent as i64 - 1 })
    }
}
