//! Formats that store each column's group, and the sort that makes their groups runs.

use super::declared::Tiling;
use crate::decode::{Analysis, Code, Decoder, Matrix};
use crate::index::{Index, Point};
use crate::lower::Step;
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, dim};
use crate::lower::source::Source;
use gemmc_bundle::{Arg, Formula, SORTING_HEADER_BYTES, Sorting};
use gemmc_dsl::model::{
    AXIS_K, Buffer, DimId, Expr, Format, FormatLeaf, Graph, NodeId, Product, Size, Storage,
};
use gemmc_ir::{Access, Alu, Op, Space, Special, Value};
use std::sync::Arc;

const THREADS: u32 = 128;

/// Whether a kernel can gather its activations into the sorted order: one dense tensor multiplies
/// plain `const` matrices of one shape, and the result has just their dimensions.
pub(super) fn suits(kernel: &Product) -> bool {
    let operands = || kernel.dots.iter().flat_map(|dot| &dot.operands);
    let params = || operands().map(|operand| &kernel.params[operand.param]);
    let (dense, packed): (Vec<_>, Vec<_>) =
        params().partition(|it| matches!(it.storage, Storage::Dense(_)));
    let (Some(x), Some(w)) = (dense.first(), packed.first()) else { return false };
    dense.len() == packed.len()
        && kernel.shared.is_empty()
        && dense.iter().all(|it| it == x)
        && packed.iter().all(|it| it.is_const && it.dims == w.dims && it.storage == w.storage)
        && operands().all(|operand| operand.ids.is_none() && operand.conversion.is_none())
        && kernel
            .dots
            .iter()
            .all(|dot| dot.operands.iter().any(|it| kernel.params[it.param] == **x))
        && w.dims.len() == 2
        && kernel.result_dims.iter().all(|id| x.dims.contains(id) != (*id == w.dims[0]))
}

/// If `format` picks groups by a stored number for each `k`: the format that it equals once those
/// numbers are sorted, provided that they fill their runs. `table` is left 0.
pub(super) fn in_order(format: &Format, depth: u32) -> Option<(Analysis, Sorting)> {
    let nodes = &format.value.nodes;
    let read = |id: NodeId| match &nodes[id].expr {
        Expr::Leaf(FormatLeaf::Field { field, indices }) => Some((*field, &indices[..])),
        _ => None,
    };
    let is_k = |id: NodeId| nodes[id].expr == Expr::Leaf(FormatLeaf::Axis(AXIS_K));
    let key =
        (0..nodes.len()).find(|&id| matches!(read(id), Some((_, &[index])) if is_k(index)))?;
    let keys = &format.fields[read(key)?.0];
    let is_alone = format.buffers[keys.buffer].bits
        == Size::K.times(Size::Const(keys.elem.bits().into()))
        && format.fields.iter().filter(|field| field.buffer == keys.buffer).count() == 1;
    if !is_alone || keys.elem.is_float() || ![8, 16, 32].contains(&keys.elem.bits()) {
        return None;
    }

    // The key must pick one axis of groups, and all else that follows K be one number an element.
    let (tilings, mut group) = (Tiling::of(format, depth), None);
    for id in (0..nodes.len()).filter(|&id| id != key) {
        for (position, operand) in nodes[id].expr.operands().enumerate() {
            if operand == key {
                let axis = format.fields[read(id)?.0].dims[position].axis?;
                (*group.get_or_insert(axis) == axis).then_some(())?;
            } else if matches!(nodes[operand].expr, Expr::Leaf(FormatLeaf::Axis(axis)) if format.root_of(axis) == AXIS_K)
            {
                tilings[read(id)?.0].as_ref().filter(|tiling| tiling.is_elementwise())?;
            }
        }
    }
    let digit =
        format.axes[group?].digit.filter(|it| it.parent == AXIS_K && it.modulus.is_none())?;
    let mut nodes = nodes.clone();
    nodes[key].expr = Expr::Leaf(FormatLeaf::Axis(group?));
    nodes[key].ty =
        gemmc_dsl::model::Type::Int { min: 0, max: i64::from(i32::MAX as u32 / digit.divisor) };
    let value = Graph::rooted_at(&nodes, format.value.root).0;
    let ordered = Analysis::new(Arc::new(Format { value, ..format.clone() }));
    let sorting =
        Sorting { keys: keys.buffer as u32, elem: keys.elem, group: digit.divisor, table: 0 };
    (ordered.code != Code::General && ordered.group == digit.divisor).then_some((ordered, sorting))
}

pub(super) fn table_buffer() -> Buffer {
    let bits =
        Size::K.times(Size::Const(64)).plus(Size::Const(8 * u64::from(SORTING_HEADER_BYTES)));
    Buffer { name: "order".into(), bits, align: 16 }
}

/// A launch's view of a sorting's table and keys.
pub(super) struct Table<'l> {
    launch: &'l Launch<'l>,
    arg: Arg,
    keys: Source,
    group: u32,
}

impl<'l> Table<'l> {
    pub fn new(
        launch: &'l Launch<'l>,
        sorting: &Sorting,
        repacked: &Source,
        keys: Arg,
    ) -> Table<'l> {
        let (k, stride) = ([launch.problem.kernel.summed], vec![sorting.elem.bytes().into()]);
        let keys =
            Source::strided(&repacked.name, sorting.elem, &k, stride, (keys, Formula::Const(0)));
        let arg = repacked.buffers[sorting.table as usize].arg.clone();
        Table { launch, arg, keys, group: sorting.group }
    }

    fn k(&self) -> DimId {
        self.launch.problem.kernel.summed
    }

    fn access(&self, displacement: u32) -> Access {
        Access::aligned(Space::Buffer(self.launch.buffer(self.arg.clone())), 4).at(displacement)
    }

    fn entry(&self, index: Value) -> (Access, Value) {
        (self.access(SORTING_HEADER_BYTES), self.launch.b.shl(self.launch.b.widen(index), 2))
    }

    fn get(&self, index: Value) -> Value {
        let (access, offset) = self.entry(index);
        self.launch.b.load(access, offset)[0]
    }

    /// Whether some group does not fill exactly its own run, as a `Word`.
    pub fn is_irregular(&self) -> Value {
        self.launch.b.load(self.access(0), self.launch.b.wide(0))[0]
    }

    /// The `k` at a sorted position.
    pub fn column(&self, position: Value) -> Value {
        self.get(position)
    }

    pub fn position(&self, k: Value) -> Value {
        self.get(self.launch.b.add(k, self.launch.dim(self.k())))
    }

    /// The group of column `k`.
    pub fn key(&self, k: Value) -> Value {
        let (b, point) = (&self.launch.b, Point::default().with(self.k(), Index::of(k)));
        let mut decoder: Decoder = Matrix::bind(self.launch, &self.keys, &point).decoder();
        let mut key = decoder.integer(&point);
        if matches!(self.keys.dense_elem(), Some(gemmc_element::Elem::Int(_))) {
            key = b.alu(Alu::MaxSigned, &[key, b.word(0)]);
        }
        b.min(key, self.launch.word((dim(self.k()).max(1) - 1) / self.group))
    }
}

/// The two steps that fill the table: a thread counts the columns before its own, and then one
/// block checks the runs.
pub(super) fn steps(
    problem: &Problem,
    sorting: &Sorting,
    [declared, repacked]: &[Source; 2],
) -> [Step; 2] {
    let step = |blocks: Formula, body: &dyn Fn(&Launch, &Table, Value)| {
        let launch = Launch::new(problem, THREADS);
        let table = Table::new(
            &launch,
            sorting,
            repacked,
            declared.buffers[sorting.keys as usize].arg.clone(),
        );
        launch.writable_buffer(table.arg.clone());
        body(&launch, &table, launch.word(problem.k()));
        launch.finish(blocks)
    };
    let rank = step(problem.k().ceil_div(THREADS), &|launch, table, depth| {
        let b = &launch.b;
        let k =
            b.add(b.mul(b.special(Special::BlockIndex), THREADS), b.special(Special::ThreadIndex));
        b.when(b.lt(k, depth), || {
            let (own, count) = (table.key(k), b.var(b.word(0)));
            b.for_range(0, depth, 1, |other| {
                let key = table.key(other);
                let precedes = b.select(b.lt(other, k), b.le(key, own), b.lt(key, own));
                b.set(count, b.add(b.get(count), b.select(precedes, b.word(1), 0)));
            });
            for (index, entry) in [(b.get(count), k), (b.add(k, depth), b.get(count))] {
                let (access, offset) = table.entry(index);
                b.store(access, offset, &[entry]);
            }
        });
    });
    let check = step(Formula::Const(1), &|launch, table, depth| {
        let b = &launch.b;
        let (thread, strays) = (b.special(Special::ThreadIndex), b.var(b.word(0)));
        b.for_range(thread, depth, THREADS, |position| {
            let key = table.key(table.column(position));
            b.set(strays, b.or(b.get(strays), b.xor(key, b.div(position, sorting.group))));
        });
        let shared = Access::aligned(Space::Shared, 4).at(b.allocate_shared(4 * THREADS, 4));
        b.store(shared, b.shl(thread, 2), &[b.get(strays)]);
        b.effect(Op::Barrier { global: false }, &[]);
        b.when(b.eq(thread, 0), || {
            b.for_range(0, 4 * THREADS, 4, |at| {
                b.set(strays, b.or(b.get(strays), b.load(shared, at)[0]))
            });
            for at in (0..SORTING_HEADER_BYTES).step_by(4) {
                let word = if at == 0 { b.min(b.get(strays), 1) } else { b.word(0) };
                b.store(table.access(at), b.wide(0), &[word]);
            }
        });
    });
    [rank, check]
}
