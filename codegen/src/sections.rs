//! Lets a product take in the part after it, where that reads it only at fixed values of one digit,
//! as `y[P = 0] * y[P = 1]` does. Each value becomes a `dot` of its own, on a section of the weights.

use crate::Arch;
use crate::layer::{Placement, is_exact};
use crate::lower::Variant;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::plan::Candidate;
use gemmc_bundle::Check;
use gemmc_dsl::model::{
    AXIS_N, DimId, DimSize, Dot, EpilogueLeaf, Expr, Format, FormatLeaf, General, Graph, Kernel,
    MOST_DOTS, Node, NodeId, Param, ParamId, Part, Product, Section, Split, Storage, TensorOp,
    Type, Work,
};
use rustc_hash::FxHashMap;

/// One product that does a part and the next.
pub(crate) struct Sectioned<'k> {
    kernel: &'k Kernel,
    pub part: usize,
    split: &'k Split,
    product: Product,
}

struct Maker<'k> {
    kernel: &'k Kernel,
    before: &'k Product,
    general: &'k General,
    whole: DimId,
    /// The digit that brackets fix, and the other.
    digits: [DimId; 2],
    /// All but its parameter, axis and index.
    section: Section,
    made: Product,
    /// By node, whether that is of `before`, and the fixed digit's value.
    known: FxHashMap<(NodeId, bool, Option<u32>), NodeId>,
}

impl<'k> Sectioned<'k> {
    pub fn all(kernel: &'k Kernel) -> Vec<Sectioned<'k>> {
        // Rules and invariance speak of each product by itself.
        let is_scheduled = !kernel.schedule.rules.is_empty() || kernel.schedule.batch_invariant;
        let parts = (0..kernel.parts.len()).filter(|_| !is_scheduled);
        parts.filter_map(|part| Sectioned::new(kernel, part)).collect()
    }

    fn new(kernel: &'k Kernel, part: usize) -> Option<Sectioned<'k>> {
        let (first, all) = (&kernel.parts[part], &kernel.all_dims);
        let next @ Part { work: Work::General(general), .. } = kernel.parts.get(part + 1)? else {
            return None;
        };
        let (before, passed) = (first.product()?, first.target.param()?);
        let moved = *general.moved.get(&passed)?;
        let (split, position) = all.splits.iter().find_map(|split| {
            let position = split.digits.iter().position(|&digit| moved == 1 << digit)?;
            let suits = split.digits.len() == 2 && before.result_dims.contains(&split.whole);
            suits.then_some((split, position))
        })?;
        let (whole, digits) = (split.whole, [position, 1 - position].map(|at| split.digits[at]));
        let DimSize::Const(count) = all.sizes[digits[0]] else { return None };

        let output = kernel.output(next.target);
        let is_kept =
            |&dim: &DimId| output.dims.contains(if dim == whole { &digits[1] } else { &dim });
        let is_last = part + 2 == kernel.parts.len();
        let is_awkward = |id: ParamId| {
            matches!(kernel.tensor(id).storage, Storage::Packed { repacked: true, .. })
                || is_last && kernel.may_alias_result(id)
        };
        let suits = general.index.is_none()
            && general.inputs.len() == 1
            && kernel.parts.iter().filter(|it| it.reads().contains(&passed)).count() == 1
            && !first.reads().into_iter().any(is_awkward)
            && output.elem.is_float()
            && output.dims.len() == before.result_dims.len()
            && before.result_dims.iter().all(is_kept)
            && !all.is_padded(&output.dims);
        let made = Product {
            result_elem: output.elem,
            result_dims: output.dims.clone(),
            dots: Vec::new(),
            epilogue: Graph { nodes: Vec::new(), root: 0 },
            ..suits.then(|| before.clone())?
        };
        let section = Section { of: 0, axis: 0, index: 0, count, is_interleaved: position == 1 };
        let known = FxHashMap::default();
        let mut maker = Maker { kernel, before, general, whole, digits, section, made, known };
        maker.made.epilogue.root = maker.after(general.value, None)?;
        let product = maker.made;
        (product.dots.len() <= MOST_DOTS).then_some(Sectioned { kernel, part, split, product })
    }

    pub fn problem(&'k self, arch: &'k Arch) -> Problem<'k> {
        Problem::new(&self.product, arch)
    }

    /// One of its problem's candidates, as a variant of both parts.
    pub fn place(&'k self, Candidate { name, lower }: Candidate<'k>) -> Candidate<'k> {
        let (kernel, part) = (self.kernel, self.part);
        Candidate::new(format!("p{}-{}.{name}", part + 1, part + 2), move || {
            let mut variant = lower()?;
            variant.needs.extend(self.needs());
            let placed = Placement { kernel, part: part + 1 }.variant(variant);
            Ok(Variant { part: part as u32, later_parts: 1, ..placed })
        })
    }

    fn needs(&self) -> Vec<Check> {
        let wholes = self.product.sections.values().map(|it| Source::param(&self.product, it.of));
        let rows = wholes.flat_map(|whole| whole.rows_are_aligned());
        crate::lower::problem::distinct(rows.chain([is_exact(&self.kernel.all_dims, self.split)]))
    }
}

impl Maker<'_> {
    /// A node of the general part, where the digit is fixed `at` a value.
    fn after(&mut self, id: NodeId, at: Option<u32>) -> Option<NodeId> {
        if self.general.inputs.contains_key(&id) {
            return self.of_product(self.before.epilogue.root, Some(at?));
        }
        let node = &self.kernel.nodes[id];
        match (node.expr.tensor_op(), at) {
            (Some((TensorOp::At(dim), &[value, index])), None) if dim == self.digits[0] => {
                let Expr::Int(index) = self.kernel.nodes[index].expr else { return None };
                let index = u32::try_from(index).ok().filter(|&it| it < self.section.count)?;
                self.after(value, Some(index))
            }
            _ => self.copy((id, false, at), node, Maker::after, |maker, leaf| match leaf.op {
                TensorOp::Param(param) if maker.before.params[param].elem().is_some() => {
                    let own = maker.tensor(param, at)?;
                    let Product { params, result_dims, .. } = &maker.made;
                    let fits = params[own].dims.iter().all(|dim| result_dims.contains(dim));
                    fits.then_some(EpilogueLeaf::Param(own))
                }
                _ => None,
            }),
        }
    }

    /// The same for a node of the product's epilogue.
    fn of_product(&mut self, id: NodeId, at: Option<u32>) -> Option<NodeId> {
        let node = &self.before.epilogue[id];
        self.copy((id, true, at), node, Maker::of_product, |maker, &leaf| {
            Some(match leaf {
                EpilogueLeaf::Dot(dot) => EpilogueLeaf::Dot(maker.dot(dot, at)?),
                EpilogueLeaf::Param(param) => EpilogueLeaf::Param(maker.tensor(param, at)?),
                EpilogueLeaf::Routed { param, ids } => EpilogueLeaf::Routed {
                    param: maker.tensor(param, at)?,
                    ids: maker.tensor(ids, None)?,
                },
                EpilogueLeaf::Dim(_) => leaf,
            })
        })
    }

    fn copy<L>(
        &mut self,
        key: (NodeId, bool, Option<u32>),
        &Node { ref expr, ty }: &Node<L>,
        operand: fn(&mut Self, NodeId, Option<u32>) -> Option<NodeId>,
        leaf: impl FnOnce(&mut Self, &L) -> Option<EpilogueLeaf>,
    ) -> Option<NodeId> {
        if let Some(&known) = self.known.get(&key) {
            return Some(known);
        }
        let mut own = |id: NodeId| operand(self, id, key.2);
        let expr = match *expr {
            // An epilogue has no integers.
            _ if matches!(ty, Type::Int { .. }) => return None,
            Expr::Bool(value) => Expr::Bool(value),
            Expr::Int(value) => Expr::Int(value),
            Expr::Float(value) => Expr::Float(value),
            Expr::Unary(op, x) => Expr::Unary(op, own(x)?),
            Expr::Binary(op, x, y) => Expr::Binary(op, own(x)?, own(y)?),
            Expr::Select(x, y, z) => Expr::Select(own(x)?, own(y)?, own(z)?),
            Expr::Leaf(ref it) => Expr::Leaf(leaf(self, it)?),
        };
        let id = intern(&mut self.made.epilogue.nodes, Node { expr, ty });
        self.known.insert(key, id);
        Some(id)
    }

    fn dot(&mut self, dot: usize, at: Option<u32>) -> Option<usize> {
        let mut own: Dot = self.before.dots[dot].clone();
        for operand in &mut own.operands {
            // Products take the last dimension of an operand to be contiguous.
            let last = self.before.params[operand.param].dims.last();
            let at = at.filter(|_| last != Some(&self.whole) || !self.section.is_interleaved);
            operand.param = self.tensor(operand.param, at)?;
            if let Some(ids) = operand.ids {
                self.tensor(ids, None)?;
            }
        }
        Some(intern(&mut self.made.dots, own))
    }

    /// A tensor that does not vary over the digit, or else its section `at` a value.
    fn tensor(&mut self, id: ParamId, at: Option<u32>) -> Option<ParamId> {
        let (all, whole) = (&self.kernel.all_dims, &self.before.params[id]);
        if all.set_of(&whole.dims) & all.finest(self.digits[0]) == 0 {
            return Some(id);
        }
        let axis = whole.dims.iter().position(|&dim| dim == self.whole)?;
        let is_chosen_along =
            axis == 0 && self.before.inputs().any(|it| it.0 == id && it.1.is_some());
        let suits = match &whole.storage {
            Storage::Dense(_) => true,
            Storage::Packed { format, .. } => axis + 2 == whole.dims.len() && has_free_rows(format),
        };
        let index = at.filter(|_| suits && !is_chosen_along)?;
        let section = Section { of: id, axis, index, ..self.section };
        let Product { params, sections, .. } = &mut self.made;
        if let Some((&known, _)) = sections.iter().find(|(_, it)| **it == section) {
            return Some(known);
        }
        let mut dims = whole.dims.clone();
        dims[axis] = self.digits[1];
        sections.insert(params.len(), section);
        params.push(Param { dims, ..whole.clone() });
        Some(params.len() - 1)
    }
}

fn intern<T: PartialEq>(all: &mut Vec<T>, item: T) -> usize {
    all.iter().position(|known| *known == item).unwrap_or_else(|| {
        all.push(item);
        all.len() - 1
    })
}

/// Whether a row's values follow from its own bytes and from what all rows share, wherever it lies.
fn has_free_rows(format: &Format) -> bool {
    let is_row = |id: NodeId| format.value[id].expr == Expr::Leaf(FormatLeaf::Axis(AXIS_N));
    let keeps_to_its_row = |node: &Node<FormatLeaf>| match &node.expr {
        Expr::Leaf(FormatLeaf::Field { field, indices })
            if format.row_bits(format.fields[*field].buffer).is_some() =>
        {
            is_row(indices[0]) && !indices[1..].iter().copied().any(is_row)
        }
        Expr::Leaf(FormatLeaf::Extent(axis)) => *axis != AXIS_N,
        expr => !expr.operands().any(is_row),
    };
    let mut buffers = format.buffers.iter().enumerate();
    buffers.all(|(at, it)| format.row_bits(at).is_some() || it.bits.constant().is_some())
        && format.axes.iter().all(|axis| axis.digit.is_none_or(|digit| digit.parent != AXIS_N))
        && format.value.nodes.iter().all(keeps_to_its_row)
}
