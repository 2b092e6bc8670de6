//! MMA atoms: an architecture's matrix instructions with their layouts. A lane's own `fma`s and
//! dot products are described in the same way, so that one kernel serves them all.

use gemmc_dsl::model::Unit;
use gemmc_element::Elem;
use gemmc_ir::{Alu, Builder, Half, MatrixUnit, Mma, Op, Value};

use super::layout::Layout;
use super::thread::WARP_SIZE;
use crate::Arch;
use crate::arch::{Atom, AtomKind};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MmaAtom {
    pub kind: AtomKind,
    /// M, N and K.
    pub shape: [u32; 3],
    pub lanes: u32,
    /// An 8-bit float stands for either of them.
    pub elem: Elem,
    /// A and B, by row of the operand and word along K. Both may take the words in any one order,
    /// so a lane's are neighbours wherever the hardware would interleave them.
    pub operands: [Layout; 2],
    pub accumulators: Layout,
    /// The bits that it keeps of a sum, if it truncates that.
    pub sum_bits: Option<u32>,
}

impl MmaAtom {
    pub fn new(atom: &Atom) -> MmaAtom {
        let &Atom { kind, elem, shape, lanes } = atom;
        let words = shape[2] * elem.bits() / 32;
        let shared_by = |groups: u32| {
            let lanes = [(16, [1, 0]), (groups, [0, words / groups])];
            [Layout::run_of(lanes, (words / groups, [0, 1])); 2]
        };
        let by_column = |groups, rows| Layout::run_of([(16, [0, 1]), groups], rows);
        let (operands, accumulators) = match kind {
            AtomKind::Mma(MatrixUnit::Nvidia | MatrixUnit::BlockScaled { .. })
            | AtomKind::Probed => (
                [0, 1].map(|side| Layout::nvidia_operand(shape[side], words)),
                Layout::nvidia_accumulators(shape[0], shape[1]),
            ),
            AtomKind::Mma(MatrixUnit::Rdna3) => (
                [Layout::run_of([(16, [1, 0]), (2, [0, 0])], (words, [0, 1])); 2],
                by_column((2, [1, 0]), (8, [2, 0])),
            ),
            AtomKind::Mma(MatrixUnit::Rdna4) => (shared_by(2), by_column((2, [8, 0]), (8, [1, 0]))),
            AtomKind::Mma(MatrixUnit::Cdna3) => (shared_by(4), by_column((4, [4, 0]), (4, [1, 0]))),
            _ => ([Layout::OPAQUE; 2], Layout::OPAQUE),
        };
        MmaAtom { kind, shape, lanes, elem, operands, accumulators, sum_bits: atom.sum_bits() }
    }

    /// A `grid` of lanes, each with `own` rows and columns of accumulators.
    fn simt(elem: Elem, grid: [u32; 2], own: [u32; 2]) -> MmaAtom {
        let lanes = |down, along| [(grid[1], along), (grid[0], down)];
        let shape = [grid[0] * own[0], grid[1] * own[1], 4 / elem.bytes()];
        let atom = Atom { kind: AtomKind::Simt, elem, shape, lanes: grid[0] * grid[1] };
        MmaAtom {
            operands: [
                Layout::run_of(lanes([own[0], 0], [0, 0]), (own[0], [1, 0])),
                Layout::run_of(lanes([0, 0], [own[1], 0]), (own[1], [1, 0])),
            ],
            accumulators: Layout::new(
                lanes([own[0], 0], [0, own[1]]),
                [(own[1], [0, 1]), (own[0], [1, 0])],
            ),
            ..MmaAtom::new(&atom)
        }
    }

    /// All that a warp can load from shared memory and multiply, fastest first. The last is `fma`.
    pub fn of_warps(arch: &Arch) -> Vec<MmaAtom> {
        let is_loaded = |atom: &&Atom| match atom.kind {
            AtomKind::Mma(unit) => !unit.takes_scales(),
            kind => kind == AtomKind::Cooperative,
        };
        let grid = [4, arch.subgroup_size.unwrap_or(WARP_SIZE) / 4];
        let pairs = (arch.has.dot2 && arch.atoms.is_empty()).then_some(Elem::F16);
        let own = [Some(Elem::Int(8)), pairs, Some(Elem::F32)].into_iter().flatten();
        let own = own.map(|elem| MmaAtom::simt(elem, grid, [4, 4]));
        arch.atoms.iter().filter(is_loaded).map(MmaAtom::new).chain(own).collect()
    }

    /// NVIDIA's 16 by 8 by 16 of `half`, if the architecture has it as that `kind`.
    pub fn m16n8k16(arch: &Arch, kind: AtomKind, half: Half) -> Option<MmaAtom> {
        let suits = |atom: &&Atom| (atom.elem, atom.shape) == (half.elem(), [16, 8, 16]);
        arch.atoms_of(kind).find(suits).map(MmaAtom::new)
    }

    /// The shapes that it can take: only its own, unless lanes multiply by themselves.
    pub fn arrangements(&self) -> Vec<MmaAtom> {
        if self.kind != AtomKind::Simt {
            return vec![*self];
        }
        let grids = (0..=self.lanes.ilog2()).map(|bits| [1 << bits, self.lanes >> bits]);
        let owns =
            |grid| [4, 2, 1].into_iter().flat_map(move |m| [4, 2, 1].map(|n| (grid, [m, n])));
        let all = grids.flat_map(owns).map(|(grid, own)| MmaAtom::simt(self.elem, grid, own));
        all.filter(|atom| atom.shape[1] >= 4).collect()
    }

    pub fn unit(&self) -> Unit {
        match self.kind {
            AtomKind::Simt if self.elem == Elem::F32 => Unit::Fma,
            AtomKind::Simt => Unit::Dot4,
            _ => Unit::Matrix,
        }
    }

    /// Elements in a word.
    pub fn packing(&self) -> u32 {
        4 / self.elem.bytes()
    }

    /// `accumulators` plus the product of a lane's registers of A and B, which hold `elems`.
    /// Where the atom takes scales, A's and B's follow the registers of B.
    pub fn apply(
        &self,
        b: &Builder,
        elems: [Elem; 2],
        [first, second]: [&[Value]; 2],
        accumulators: &[Value],
    ) -> Vec<Value> {
        let unit = match self.kind {
            AtomKind::Mma(unit) => unit,
            AtomKind::Probed => MatrixUnit::Nvidia,
            _ => {
                let op = match elems[0] {
                    Elem::F32 => Alu::Fma,
                    Elem::F16 => Alu::Dot2,
                    _ => Alu::Dot4,
                };
                let typed = |word: Value| if op == Alu::Fma { b.bitcast(word) } else { word };
                let pairs = first.iter().flat_map(|&x| second.iter().map(move |&y| (x, y)));
                let add = |((x, y), &sum)| b.alu(op, &[typed(x), typed(y), sum]);
                return pairs.zip(accumulators).map(add).collect();
            }
        };
        let types = vec![b.type_of(accumulators[0]); accumulators.len()];
        let mma = Mma { unit, shape: self.shape.map(|size| size as u8), a: elems[0], b: elems[1] };
        b.inst(Op::Mma(mma), &[first, second, accumulators].concat(), &types).to_vec()
    }

    /// [`MmaAtom::apply`] of [`MmaAtom::m16n8k16`].
    pub fn apply_halves(
        &self,
        b: &Builder,
        operands: [&[Value]; 2],
        sums: [Value; 4],
    ) -> [Value; 4] {
        let sums = self.apply(b, [self.elem; 2], operands, &sums);
        [0, 1, 2, 3].map(|i| sums[i])
    }
}

/// A lane's two words of row g and two of row g + 8, as the registers of NVIDIA's A.
pub fn interleaved([upper, lower]: [[Value; 2]; 2]) -> [Value; 4] {
    [upper[0], lower[0], upper[1], lower[1]]
}
