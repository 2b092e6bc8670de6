//! Finds from a declaration what there is to choose. The value becomes `scale * code + offset`:
//! the code is what changes most often, and the other two are sums of products of factors.
//!
//! The compiler's analysis has the same form, but it is after runs along K that a kernel can
//! exploit, and evaluates the rest one by one. This one must invert all of the value.

mod facts;
mod terms;
mod tiles;
mod unknown;

pub use terms::Terms;
pub use tiles::plain_tiles;
pub use unknown::{Unknown, deposit, mixed};

use crate::levels::Levels;
use crate::window::{Codebook, Matrix};
use crate::{Error, Result};
use facts::Facts;
use gemmc_dsl::model::{Binary, Expr, Field, Format, FormatLeaf, Node, NodeId, Type};
use gemmc_element::Elem;
use std::cmp::Reverse;
use tiles::Tiles;

/// The most values of a selector. The search is repeated for each.
const MOST_SELECTIONS: u64 = 16;
/// The most bits of a code that means something else at each position, and of one for a vector.
const MOST_GRID_BITS: [u32; 2] = [12, 16];

/// A number that several elements share.
pub struct Factor {
    pub unknown: Unknown,
    /// For each phase.
    pub levels: Vec<Levels>,
    /// Every row shares it, so it is chosen before the tiles are.
    pub is_global: bool,
}

pub struct Plan<'f> {
    pub matrix: Matrix<'f>,
    /// From the coarsest to the finest.
    pub factors: Vec<Factor>,
    pub scale: Terms,
    pub offset: Terms,
    pub code: Unknown,
    /// Whether each element's code is rounded alone, among the same levels.
    pub is_scalar: bool,
    /// It is 1 or -1, multiplies the code, and is shared otherwise than the code.
    pub sign: Option<Unknown>,
    /// A factor that is in no term, but changes what the codes mean.
    pub selector: Option<usize>,
    /// With the entries that a search starts from.
    pub codebooks: Vec<Codebook>,
    /// Whether the code is an entry of a codebook that some rows have to themselves.
    pub has_local_codebook: bool,
    /// Reads that stand in for an axis, each with that axis's node. They are given its value.
    pub orders: Vec<(NodeId, NodeId)>,
    /// Fields of words that are read plus a constant. The sum is chosen, and then this taken off.
    pub biases: Vec<(usize, u32)>,
    /// The reads that tie elements together, so that they must lie in one tile.
    pub shared_reads: Vec<NodeId>,
    pub tiles: Tiles,
}

struct Planner<'f> {
    matrix: Matrix<'f>,
    facts: Vec<Facts>,
    codebooks: Vec<Codebook>,
}

impl Matrix<'_> {
    /// The field that the node `read` reads.
    pub fn field_of(&self, read: NodeId) -> &Field {
        &self.format.fields[self.read(read).map_or(0, |(field, _)| field)]
    }

    /// The error for a format whose `reads` cannot be chosen.
    pub fn refusal(&self, reads: &[NodeId], why: &str) -> Error {
        let mut names = Vec::from_iter(reads.iter().map(|&read| &*self.field_of(read).name));
        names.sort_unstable();
        names.dedup();
        let (format, names) = (&self.format.name, names.join("` and `"));
        Error(format!("cannot derive a quantizer for the field `{names}` of {format}: {why}"))
    }

    /// Makes each read that picks a group, as in `scales[g = g_idx]`, the axis that it replaces.
    fn keep_order(&mut self) -> Vec<(NodeId, NodeId)> {
        let mut orders = Vec::new();
        for id in 0..self.nodes.len() {
            let Some((field, indices)) = self.read(id) else { continue };
            let indices = indices.to_vec();
            for (index, dim) in indices.into_iter().zip(&self.format.fields[field].dims) {
                if let (Some(axis), Some(_)) = (dim.axis, self.read(index)) {
                    orders.push((self.nodes.len(), index));
                    self.nodes.push(self.nodes[index].clone());
                    self.nodes[index].expr = Expr::Leaf(FormatLeaf::Axis(axis));
                }
            }
        }
        orders
    }

    /// Makes each `word.wrapping_add(constant)` a plain read, if nothing else reads the field.
    fn drop_biases(&mut self) -> Vec<(usize, u32)> {
        let mut biases = Vec::new();
        for id in 0..self.nodes.len() {
            let Expr::Binary(Binary::WrappingAdd, word, bias) = self.nodes[id].expr else {
                continue;
            };
            let (Some((field, _)), &Expr::Int(bias)) = (self.read(word), &self.nodes[bias].expr)
            else {
                continue;
            };
            let operands = self.nodes.iter().flat_map(|node| node.expr.operands());
            let uses = operands.filter(|&it| self.read(it).is_some_and(|read| read.0 == field));
            if uses.count() == 1 && self.format.fields[field].elem == Elem::UInt(32) {
                self.nodes[id] = self.nodes[word].clone();
                biases.push((field, bias as u32));
            }
        }
        biases
    }
}

impl<'f> Plan<'f> {
    /// For a matrix that is not empty.
    pub fn new(format: &'f Format, shape: [u64; 2]) -> Result<Plan<'f>> {
        let mut matrix = Matrix::new(format, shape);
        let (orders, biases) = (matrix.keep_order(), matrix.drop_biases());
        let mut planner = Planner { facts: Facts::of(&matrix), matrix, codebooks: Vec::new() };
        planner.find_codebooks()?;
        if !planner.facts[format.value.root].reads_data {
            return Err(Error(format!("the value of {} reads no field", format.name)));
        }
        let terms = planner.expand(format.value.root);
        let Code { code, sign, selector, scale, offset } = planner.code(&terms)?;

        let nodes = Terms([&scale.0[..], &offset.0].concat()).factors().into_iter().chain(selector);
        let mut factors = nodes.map(|node| planner.factor(node)).collect::<Result<Vec<_>>>()?;
        factors.sort_by_key(|Factor { unknown, levels, .. }| {
            (Reverse(planner.facts[unknown.node].area()), levels[0].count())
        });
        let unknowns = factors.iter().map(|factor| &factor.unknown).chain([&code]).chain(&sign);
        planner.require_apart(&Vec::from_iter(unknowns))?;

        let is_vector = code.is_shared(&planner.matrix, true);
        let is_scalar = !is_vector && sign.is_none() && planner.has_one_set(&code, selector)?;
        if !is_scalar && code.bits() > MOST_GRID_BITS[usize::from(is_vector)] {
            return Err(planner.refusal(&code.reads, "its grid is too large to search"));
        }
        let local = planner.codebooks.iter().find(|it| it.read == code.node).filter(|it| {
            planner.place_indices(it.read).any(|index| planner.facts[index].varies_along(0))
        });
        let shared = factors.iter().filter(|it| !it.is_global).map(|it| &it.unknown);
        let shared = shared.chain(is_vector.then_some(&code)).chain(&sign);
        let shared = shared.flat_map(|it| it.reads.iter().copied()).chain(local.map(|it| it.read));
        let shared_reads = Vec::from_iter(shared);
        let tiles = planner.tiles(&shared_reads, local.is_some());

        let number = |node| factors.iter().position(|it| it.unknown.node == node).unwrap_or(0);
        let (scale, offset) = (scale.renamed(number), offset.renamed(number));
        Ok(Plan {
            selector: selector.map(number),
            has_local_codebook: local.is_some(),
            matrix: planner.matrix,
            codebooks: planner.codebooks,
            factors,
            scale,
            offset,
            code,
            is_scalar,
            sign,
            orders,
            biases,
            shared_reads,
            tiles,
        })
    }
}

/// The value, with nodes as the factors of its terms.
struct Code {
    code: Unknown,
    sign: Option<Unknown>,
    selector: Option<NodeId>,
    scale: Terms,
    offset: Terms,
}

impl Planner<'_> {
    fn refusal(&self, reads: &[NodeId], why: &str) -> Error {
        self.matrix.refusal(reads, why)
    }

    fn push(&mut self, expr: Expr<FormatLeaf>) -> NodeId {
        self.matrix.nodes.push(Node { expr, ty: Type::Float });
        self.facts.push(Facts::next(&self.matrix, &self.facts));
        self.facts.len() - 1
    }

    fn is_codebook(&self, id: NodeId) -> bool {
        self.codebooks.iter().any(|codebook| codebook.read == id)
    }

    /// The operands of a node, less the indices that only say where it reads.
    fn value_operands(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        let is_read = self.matrix.read(id).is_some();
        self.matrix.nodes[id]
            .expr
            .operands()
            .filter(move |&it| !is_read || self.facts[it].reads_data)
    }

    /// The indices of a read that follow from an element's position.
    fn place_indices(&self, read: NodeId) -> impl Iterator<Item = NodeId> {
        self.matrix.nodes[read].expr.operands().filter(|&it| !self.facts[it].reads_data)
    }

    /// `node` and those that it is computed from, if they read data, with users before operands.
    /// It stops short of `apart`.
    fn under(&self, node: NodeId, apart: Option<NodeId>) -> Vec<NodeId> {
        let mut is_reached = vec![false; node + 1];
        is_reached[node] = true;
        let visit = |&id: &NodeId| {
            let is_under = is_reached[id] && self.facts[id].reads_data && Some(id) != apart;
            self.value_operands(id).for_each(|operand| is_reached[operand] |= is_under);
            is_under
        };
        (0..=node).rev().filter(visit).collect()
    }

    /// From the finest to the coarsest, and without codebooks.
    fn reads_under(&self, node: NodeId, apart: Option<NodeId>) -> Vec<NodeId> {
        let mut reads = self.under(node, apart);
        reads.retain(|&id| self.matrix.read(id).is_some() && !self.is_codebook(id));
        reads.sort_by_key(|&id| self.facts[id].area());
        reads
    }

    /// The bits of all the numbers that a node reads.
    fn width(&self, node: NodeId) -> u32 {
        self.reads_under(node, None).iter().map(|&it| self.matrix.field_of(it).elem.bits()).sum()
    }

    fn find_codebooks(&mut self) -> Result<()> {
        for read in self.under(self.matrix.format.value.root, None) {
            let Some((field, indices)) = self.matrix.read(read) else { continue };
            let mut picked = (0..indices.len()).filter(|&dim| self.facts[indices[dim]].reads_data);
            let Some(dim) = picked.next() else { continue };
            let (count, elem) =
                (self.matrix.places[field].dims[dim].0, self.matrix.field_of(read).elem);
            let is_list = picked.next().is_none()
                && count <= 1 << 16
                && self.place_indices(read).all(|index| !self.facts[index].varies_along(1));
            if !is_list {
                let why = "stored numbers may index only a list for the matrix, or for some rows";
                return Err(self.refusal(&[read], why));
            }
            // Weights are densest about zero, so the entries start closer together there.
            let (levels, last) = (Levels::stored(elem), (count - 1).max(1) as f64);
            let ([low, high], spread) = (levels.ends(), |x: f64| x * (0.6 + 0.4 * x * x));
            let entry =
                |at: u64| (low + high + (high - low) * spread(2.0 * at as f64 / last - 1.0)) / 2.0;
            let entries = (0..count).map(|at| levels.round(entry(at))).collect();
            self.codebooks.push(Codebook { read, dim, entries });
        }
        Ok(())
    }

    fn factor(&self, node: NodeId) -> Result<Factor> {
        let unknown = self.unknown(node, None)?;
        if unknown.is_shared(&self.matrix, false) {
            return Err(
                self.refusal(&unknown.reads, "one choice of it gives several scales or offsets")
            );
        }
        let levels = unknown.levels(&self.matrix, &self.codebooks, None);
        Ok(Factor { unknown, levels, is_global: !self.facts[node].varies_along(0) })
    }

    /// Takes the finest factors of `terms` as the code.
    fn code(&mut self, terms: &Terms) -> Result<Code> {
        let area = |id: NodeId| self.facts[id].area();
        let mut finest = terms.factors();
        let least = finest.iter().map(|&id| area(id)).min();
        finest.retain(|&id| Some(area(id)) == least);
        let (mut scale, offset) = terms.split(finest[0]);
        for &other in &finest[1..] {
            let (with, without) = scale.split(other);
            if !without.0.is_empty() || offset.has(other) {
                let why = "it adds a second code to each element";
                return Err(self.refusal(&self.reads_under(other, None), why));
            }
            scale = with;
        }
        let mut sign = None;
        if finest.len() > 1 {
            let all = finest.iter().map(|&id| self.coded(id).map(|it| it.0));
            let mut all = all.collect::<Result<Vec<_>>>()?;
            let is_sign = |unknown: &Unknown| {
                let column = |phase| unknown.column(&self.matrix, phase, &self.codebooks, None);
                let is_whole = unknown.reads == self.reads_under(unknown.node, None);
                is_whole
                    && unknown.bits() <= 12
                    && (0..unknown.phases.len()).flat_map(column).all(|value| value.abs() == 1.0)
            };
            if all.iter().any(|unknown| unknown.is_shared(&self.matrix, true))
                && let Some(position) = all.iter().position(is_sign)
            {
                finest.remove(position);
                sign = Some(all.remove(position));
            }
        }
        let product = |product, &id: &NodeId| self.push(Expr::Binary(Binary::Mul, product, id));
        let node = finest[1..].iter().fold(finest[0], product);
        let (code, selector) = self.coded(node)?;
        Ok(Code { code, sign, selector, scale, offset })
    }

    /// A code, and the small number that it reads and that changes less often than its own bits.
    fn coded(&self, node: NodeId) -> Result<(Unknown, Option<NodeId>)> {
        let finest = self.facts[self.reads_under(node, None)[0]].area();
        let is_selector = |&id: &NodeId| {
            self.facts[id].area() > finest
                && self.factor(id).is_ok_and(|Factor { levels, is_global, .. }| {
                    !is_global && levels.iter().all(|it| it.count() <= MOST_SELECTIONS)
                })
        };
        let selector = self.under(node, None).into_iter().find(is_selector);
        Ok((self.unknown(node, selector)?, selector))
    }

    /// Whether the code can take the same values in every phase.
    fn has_one_set(&self, code: &Unknown, selector: Option<NodeId>) -> Result<bool> {
        if code.phases.len() == 1 {
            return Ok(true);
        }
        let choices = match selector {
            Some(node) => selections(&self.factor(node)?),
            None => vec![None],
        };
        Ok(choices.into_iter().all(|choice| {
            let all = code.levels(&self.matrix, &self.codebooks, choice);
            all.iter().all(|levels| levels.list() == all[0].list())
        }))
    }
}

/// Each value of a selector, with its node.
pub fn selections(selector: &Factor) -> Vec<Option<(NodeId, f64)>> {
    let levels = &selector.levels[0];
    let all = std::iter::successors(Some(levels.min), |&level| levels.beside(level, true));
    all.map(|value| Some((selector.unknown.node, value))).collect()
}
