//! An expression whose value the search chooses, and the stored bits that give it that value.

use super::Planner;
use crate::Result;
use crate::array::Array;
use crate::fields::mask_of;
use crate::levels::Levels;
use crate::window::{Codebook, Matrix, Window};
use gemmc_dsl::model::{Binary, Expr, NodeId, Type, Unary};
use gemmc_element::Elem;
use rustc_hash::FxHashMap;

/// The most bits whose every pattern is tried: an `f16` and a sign.
const MOST_BITS: u32 = 17;
const MOST_PHASES: usize = 1024;
/// The most values that are listed, over all phases.
const MOST_VALUES: u64 = 1 << 21;
/// The rows and columns in which it is checked how elements share bits.
const PROBE: [u64; 2] = [16, 512];

/// The elements for which the expression is the same function of the same bits of its reads.
/// `word >> 4 * e & 15` has a phase for each `e`, and so has `grid[index][e]`.
pub struct Phase {
    first: [u64; 2],
    /// The bits that matter, for each read. A pattern is those bits, with the first read's lowest.
    pub masks: Vec<u32>,
}

pub struct Unknown {
    pub node: NodeId,
    /// From the finest to the coarsest.
    pub reads: Vec<NodeId>,
    /// What it takes from an element's position, other than where it reads.
    inputs: Vec<NodeId>,
    pub phases: Vec<Phase>,
    phase_numbers: FxHashMap<u64, usize>,
}

#[inline]
pub fn mixed(hash: u64, value: u64) -> u64 {
    let product = (hash.rotate_left(29) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (product ^ product >> 32).wrapping_add(1)
}

/// The lowest bits of `pattern`, moved to the places of `mask`, and the rest of it.
#[inline]
pub fn deposit(mut pattern: u32, mut mask: u32) -> (u32, u32) {
    let mut bits = 0;
    while mask != 0 {
        let (start, width) =
            (mask.trailing_zeros(), (mask >> mask.trailing_zeros()).trailing_ones());
        let run = u32::MAX >> (32 - width);
        bits |= (pattern & run) << start;
        (pattern, mask) = (pattern.unbounded_shr(width), mask & !(run << start));
    }
    (bits, pattern)
}

impl Unknown {
    fn phase_hashes(&self, window: &mut Window) -> Array<u64> {
        self.inputs.iter().fold(Array::constant(window.size, 0), |hash, &input| {
            window.value(input).zip(&hash, |value, hash| mixed(hash, value.to_bits()))
        })
    }

    pub fn phases_in(&self, window: &mut Window) -> Array<usize> {
        self.phase_hashes(window).map(|hash| self.phase_numbers[&hash])
    }

    /// For each element, a number that it shares with those that have the same bits.
    pub fn keys_in(&self, window: &mut Window) -> Array<u64> {
        let phases = self.phases_in(window);
        let mut keys = Array::constant(window.size, 0);
        for (position, &read) in self.reads.iter().enumerate() {
            let masks = phases.map(|phase| self.phases[phase].masks[position]).compressed();
            let lowest = window.address(read, None).zip(&masks, |bit, mask| {
                if mask == 0 { 0 } else { 1 + bit + u64::from(mask.trailing_zeros()) }
            });
            keys = lowest.zip(&keys, |own, known| if known == 0 { own } else { known });
        }
        keys
    }

    pub fn bits(&self) -> u32 {
        self.phases.iter().map(Phase::bits).max().unwrap_or(0)
    }

    /// A window in which one element of `phase` has each pattern in turn.
    pub fn patterns<'w>(&self, matrix: &'w Matrix, phase: usize) -> Window<'w> {
        let Phase { first, masks } = &self.phases[phase];
        let mut rest = Vec::from_iter(0..1 << self.phases[phase].bits());
        let mut window = matrix.copies(*first, rest.len());
        for (&read, &mask) in self.reads.iter().zip(masks) {
            let elem = matrix.field_of(read).elem;
            let values = rest.iter_mut().map(|pattern| {
                let bits;
                (bits, *pattern) = deposit(*pattern, mask);
                elem.decode(bits)
            });
            window.set(read, Array::along(window.size, 1, values.collect()));
        }
        window
    }

    /// The value for each pattern. `selector` fixes one of the nodes that it is computed from.
    pub fn column(
        &self,
        matrix: &Matrix,
        phase: usize,
        codebooks: &[Codebook],
        selector: Option<(NodeId, f64)>,
    ) -> Vec<f32> {
        let mut window = self.patterns(matrix, phase);
        window.codebooks = codebooks;
        if let Some((node, value)) = selector {
            window.set(node, Array::constant(window.size, value));
        }
        window.value(self.node).map(|value| value as f32).full().into_owned()
    }

    /// For each phase.
    pub fn levels(
        &self,
        matrix: &Matrix,
        codebooks: &[Codebook],
        selector: Option<(NodeId, f64)>,
    ) -> Vec<Levels> {
        if self.reads == [self.node] {
            return vec![Levels::stored(matrix.field_of(self.node).elem)];
        }
        let column = |phase| self.column(matrix, phase, codebooks, selector).into_iter();
        (0..self.phases.len()).map(|phase| Levels::listed(column(phase))).collect()
    }

    /// Whether elements of different phases share their bits, or any do if `even_alike`.
    pub fn is_shared(&self, matrix: &Matrix, even_alike: bool) -> bool {
        let (mut probe, mut seen) = (probe(matrix), FxHashMap::default());
        let (keys, phases) = (self.keys_in(&mut probe), self.phases_in(&mut probe));
        let both = keys.zip(&phases, |key, phase| (key, phase));
        let is_other = |&(key, phase): &(u64, usize)| {
            seen.insert(key, phase).is_some_and(|other| even_alike || other != phase)
        };
        both.full().iter().any(is_other)
    }
}

impl Phase {
    fn bits(&self) -> u32 {
        self.masks.iter().map(|mask| mask.count_ones()).sum()
    }
}

fn probe<'w>(matrix: &'w Matrix) -> Window<'w> {
    matrix.window([0, 1].map(|side| 0..matrix.shape[side].min(PROBE[side])))
}

impl Planner<'_> {
    /// `selector` is a node under `node` that is chosen apart.
    pub(super) fn unknown(&self, node: NodeId, selector: Option<NodeId>) -> Result<Unknown> {
        let under = self.under(node, selector);
        let operands = under.iter().flat_map(|&id| self.value_operands(id));
        let varies = |&id: &NodeId| !self.facts[id].reads_data && !self.facts[id].is_constant();
        let mut inputs = Vec::from_iter(operands.filter(varies));
        inputs.sort_unstable();
        inputs.dedup();
        let reads = self.reads_under(node, selector);
        let (phases, phase_numbers) = Default::default();
        let mut unknown = Unknown { node, reads, inputs, phases, phase_numbers };
        self.find_phases(&mut unknown, &under)?;
        self.join_phases(&mut unknown);
        let values = (unknown.phases.len() as u64) << unknown.bits().min(32);
        if unknown.reads != [node] && (unknown.bits() > MOST_BITS || values > MOST_VALUES) {
            let why = format!("{} bits give one number, too many to try", unknown.bits());
            return Err(self.refusal(&unknown.reads, &why));
        }
        Ok(unknown)
    }

    fn find_phases(&self, unknown: &mut Unknown, under: &[NodeId]) -> Result<()> {
        let [rows, columns] = [0, 1].map(|side| {
            let varies = unknown.inputs.iter().any(|&id| self.facts[id].varies_along(side));
            if varies { self.matrix.shape[side] } else { 1 }
        });
        let height = ((1 << 16) / columns).max(1);
        for top in (0..rows).step_by(height as usize) {
            let mut window = self.matrix.window([top..rows.min(top + height), 0..columns]);
            let hashes = unknown.phase_hashes(&mut window);
            for ([row, column], &hash) in hashes.firsts().zip(&hashes.data) {
                let next = unknown.phases.len();
                if *unknown.phase_numbers.entry(hash).or_insert(next) == next {
                    let first = [top + row as u64, column as u64];
                    unknown.phases.push(Phase { first, masks: self.masks(unknown, under, first) });
                }
                if next > MOST_PHASES {
                    let why = format!("it is read in more than {MOST_PHASES} ways");
                    return Err(self.refusal(&unknown.reads, &why));
                }
            }
        }
        Ok(())
    }

    /// The bits of each read that the value at `element` can depend on.
    fn masks(&self, unknown: &Unknown, under: &[NodeId], element: [u64; 2]) -> Vec<u32> {
        let mut window = self.matrix.copies(element, 1);
        let mut known =
            |id: NodeId| (!self.facts[id].reads_data).then(|| window.value(id).data[0] as i64);
        let mut needed = vec![0u64; unknown.node + 1];
        needed[unknown.node] = u64::MAX;
        for &id in under {
            let (own, node) = (needed[id], &self.matrix.nodes[id]);
            for (position, operand) in self.value_operands(id).enumerate() {
                let is_natural =
                    matches!(self.matrix.nodes[operand].ty, Type::Int { min: 0.., .. });
                needed[operand] |= match (&node.expr, node.ty) {
                    _ if own == 0 => 0,
                    (&Expr::Select(condition, ..), _) => match known(condition) {
                        _ if position == 0 => u64::MAX,
                        Some(taken) if (taken != 0) != (position == 1) => 0,
                        _ => own,
                    },
                    (Expr::Unary(Unary::FromBits(elem), _), _) => u64::MAX >> (64 - elem.bits()),
                    (&Expr::Binary(op, a, b), Type::Int { .. }) => {
                        let other = known(if position == 0 { b } else { a });
                        needed_of(op, own, position == 0 && is_natural, position == 0, other)
                    }
                    _ => u64::MAX,
                };
            }
        }
        let mask = |&read: &NodeId| {
            let (field, needed) = (self.matrix.field_of(read), needed[read]);
            let sign = u32::from(needed >> field.elem.bits() != 0) << (field.elem.bits() - 1);
            match field.elem {
                // A function of an `f32` is tried at the values of its upper half.
                Elem::F32 if read != unknown.node && needed != 0 => 0xffff_0000,
                Elem::Int(_) => needed as u32 & mask_of(field) | sign,
                _ => needed as u32 & mask_of(field),
            }
        };
        unknown.reads.iter().map(mask).collect()
    }

    /// Phases that need some of the same bits are chosen together, so each takes the other's too.
    fn join_phases(&self, unknown: &mut Unknown) {
        let mut probe = probe(&self.matrix);
        let (phases, mut meetings) = (unknown.phases_in(&mut probe), Vec::new());
        for (position, &read) in unknown.reads.iter().enumerate().filter(|_| phases.data.len() > 1)
        {
            let mut uses = probe.address(read, None).zip(&phases, |bit, phase| (bit, phase)).data;
            uses.sort_unstable();
            let at_one_address = uses.chunk_by(|a, b| a.0 == b.0);
            meetings.extend(at_one_address.map(|uses| {
                let mut phases = Vec::from_iter(uses.iter().map(|it| it.1));
                phases.dedup();
                (position, phases)
            }));
        }
        meetings.sort_unstable();
        meetings.dedup();
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for (position, phases) in &meetings {
                for (&a, &b) in phases.iter().flat_map(|a| phases.iter().map(move |b| (a, b))) {
                    let (own, other) = (&unknown.phases[a].masks, &unknown.phases[b].masks);
                    if own != other && own[*position] & other[*position] != 0 {
                        let both = Vec::from_iter(own.iter().zip(other).map(|(a, b)| a | b));
                        (unknown.phases[a].masks, unknown.phases[b].masks) = (both.clone(), both);
                        has_grown = true;
                    }
                }
            }
        }
    }

    /// Refuses bits that two choices would both set, as the overlapping codes of a trellis do.
    pub(super) fn require_apart(&self, unknowns: &[&Unknown]) -> Result<()> {
        let mut probe = probe(&self.matrix);
        let mut uses = Vec::new();
        for (number, unknown) in unknowns.iter().enumerate() {
            let (keys, phases) = (unknown.keys_in(&mut probe), unknown.phases_in(&mut probe));
            let owners = keys.zip(&phases, |key, phase| (key, phase));
            for (position, &read) in unknown.reads.iter().enumerate() {
                let buffer = self.matrix.field_of(read).buffer;
                let own = probe.address(read, None).zip(&owners, |bit, (key, phase)| {
                    ((buffer, bit), unknown.phases[phase].masks[position], (number, key), read)
                });
                uses.extend(own.data);
            }
        }
        uses.sort_unstable();
        uses.dedup();
        for at_one_address in uses.chunk_by(|a, b| a.0 == b.0) {
            for (position, &(_, mask, owner, read)) in at_one_address.iter().enumerate() {
                if at_one_address[..position].iter().any(|it| it.1 & mask != 0 && it.2 != owner) {
                    return Err(self.refusal(&[read], "numbers that differ share its bits"));
                }
            }
        }
        Ok(())
    }
}

/// The bits of one operand of an integer operator that the bits `own` of the result depend on.
fn needed_of(op: Binary, own: u64, is_natural: bool, is_left: bool, other: Option<i64>) -> u64 {
    let shifted_right = |by: u32| own << by | (own & 1 << 63);
    match (op, other.map(|other| other as u64)) {
        (Binary::And, Some(other)) => own & other,
        (Binary::And | Binary::Or | Binary::Xor, _) => own,
        (Binary::Shl, Some(by @ ..64)) if is_left => own >> by,
        (Binary::Shr, Some(by @ ..64)) if is_left => shifted_right(by as u32),
        (Binary::Div, Some(by)) if is_natural && by.is_power_of_two() => shifted_right(by.ilog2()),
        (Binary::Rem, Some(by)) if is_natural && by.is_power_of_two() => own & (by - 1),
        (
            Binary::Add | Binary::Sub | Binary::Mul | Binary::WrappingAdd | Binary::WrappingMul,
            _,
        ) => u64::MAX >> own.leading_zeros(),
        _ => u64::MAX,
    }
}
