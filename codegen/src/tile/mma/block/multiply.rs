//! A warp's sums, and the products that it adds to them from staged shared tiles.

use std::ops::Range;

use gemmc_element::Elem;
use gemmc_ir::{
    Alu, Builder, Fragment, FragmentOp, FragmentRole, FragmentType, MatrixUnit, Op, SharedMatrix,
    Special, Type, Value, Var,
};

use super::method::BlockTiling;
use super::operand::BlockOperands;
use super::shared_tile::SharedTile;
use crate::arch::AtomKind;
use crate::index::Index;
use crate::tile::atom::MmaAtom;
use crate::tile::feed::promote;
use crate::tile::shared::SharedAddress;

/// Integer sums that start from this float's bits are floats already, and the `fma` that scales
/// them takes it out again. That is exact where a scale has two bits to spare.
const RAISE: f32 = (3 << 22) as f32;

/// One instruction's worth of sums.
enum BlockAccumulators {
    Registers(Vec<Var>),
    Opaque(Fragment),
}

/// For each operand, the registers of all the warp's rows at one depth.
pub type Loaded = Vec<Vec<Value>>;

pub struct BlockMma<'l> {
    b: &'l Builder,
    pub tiling: &'l BlockTiling,
    operands: &'l BlockOperands,
    shared_tiles: &'l [SharedTile],
    atom: &'l MmaAtom,
    lane: Index,
    /// The warp's row and column among the block's.
    pub position: [Index; 2],
    /// By `dot`, row and column.
    accumulators: Vec<Vec<Vec<BlockAccumulators>>>,
    /// For an opaque unit, by operand and row.
    fragments: Vec<Vec<Fragment>>,
}

impl<'l> BlockMma<'l> {
    pub fn new(
        b: &'l Builder,
        plan: &'l BlockTiling,
        operands: &'l BlockOperands,
        shared_tiles: &'l [SharedTile],
    ) -> BlockMma<'l> {
        let atom = &plan.method.atom;
        let (subgroup, lane) = match atom.kind {
            AtomKind::Simt => {
                Index::below(b.special(Special::ThreadIndex), plan.threads()).div_rem(b, atom.lanes)
            }
            _ => (
                Index::below(b.special(Special::SubgroupIndex), plan.threads() / atom.lanes),
                Index::below(b.special(Special::LaneIndex), atom.lanes),
            ),
        };
        let [m, n, k] = atom.shape;
        let fragment =
            |role, elem, rows, columns| b.add_fragment(FragmentType { role, elem, rows, columns });
        let zeros = |_| match atom.kind {
            AtomKind::Cooperative => {
                let accumulators = fragment(FragmentRole::Sum, Elem::F32, m, n);
                b.effect(Op::Fragment(FragmentOp::Zero(accumulators)), &[]);
                BlockAccumulators::Opaque(accumulators)
            }
            _ => BlockAccumulators::Registers(
                (0..m * n / atom.lanes).map(|_| b.var(b.float(0.0))).collect(),
            ),
        };
        let [down, along] = plan.repeats;
        let of_dot = |_| (0..down).map(|_| (0..along).map(zeros).collect()).collect();
        let opaque = operands.all.iter().filter(|_| atom.kind == AtomKind::Cooperative);
        let fragments = opaque.map(|operand| {
            let (role, rows, columns) =
                [(FragmentRole::A, m, k), (FragmentRole::B, k, n)][operand.side];
            (0..plan.repeats[operand.side])
                .map(|_| fragment(role, operand.elem, rows, columns))
                .collect()
        });
        let (row, column) = subgroup.div_rem(b, plan.warps[1]);
        BlockMma {
            b,
            tiling: plan,
            operands,
            shared_tiles,
            atom,
            lane,
            position: [row, column],
            accumulators: operands.dots.iter().map(of_dot).collect(),
            fragments: fragments.collect(),
        }
    }

    /// Whether [`BlockMma::load`] and [`BlockMma::multiply`] can stand in for
    /// [`BlockMma::step`], so that loads run ahead of their use.
    pub fn loads_apart(&self) -> bool {
        self.atom.kind != AtomKind::Cooperative && self.tiling.method.group.is_none()
    }

    /// The first row or column of the warp's `repeat`-th instruction along a side.
    fn start(&self, side: usize, repeat: u32) -> Index {
        let size = self.atom.shape[side];
        self.position[side].clone() * (self.tiling.repeats[side] * size) + repeat * size
    }

    /// The row and depth of each of a lane's registers of one side.
    pub fn places(&self, side: usize, repeats: Range<u32>) -> Vec<[Index; 2]> {
        let map = &self.atom.operands[side];
        let ([row, word], packing) = (map.origin(self.b, &self.lane), self.atom.packing());
        let of_repeat = |repeat: u32| {
            let (row, word) = (self.start(side, repeat) + row.clone(), word.clone());
            let registers = map.registers().into_iter();
            registers
                .map(move |[down, along]| [row.clone() + down, (word.clone() + along) * packing])
        };
        repeats.flat_map(of_repeat).collect()
    }

    /// The registers of some `repeats` of the shared tile in the stage at `base`, from depth `k`.
    fn read(
        &self,
        shared_tile: &SharedTile,
        base: Value,
        repeats: Range<u32>,
        k: &Index,
    ) -> Vec<Value> {
        let (b, side) = (self.b, shared_tile.operand.side);
        let by_words = shared_tile.layout.mn_major && !shared_tile.packs_rows();
        if self.atom.kind == AtomKind::Mma(MatrixUnit::Nvidia) && !by_words {
            return self.load_matrices(shared_tile, base, repeats, k);
        }
        let places = self.places(side, repeats).into_iter();
        places
            .map(|[row, depth]| shared_tile.place(b, base, &row, &(k.clone() + depth)).load(b))
            .collect()
    }

    /// Each register is a matrix of `ldmatrix`, whose lines eight lanes point to.
    fn load_matrices(
        &self,
        shared_tile: &SharedTile,
        base: Value,
        repeats: Range<u32>,
        k: &Index,
    ) -> Vec<Value> {
        let (b, side, transposed) = (self.b, shared_tile.operand.side, shared_tile.layout.mn_major);
        let (size, packing) = (self.atom.shape[side], self.atom.packing());
        let registers = self.atom.operands[side].registers();
        let corners = repeats.flat_map(|repeat| {
            registers.iter().map(move |[row, word]| [repeat * size + row, word * packing])
        });
        let corners: Vec<[u32; 2]> = corners.collect();
        let (matrix, line) = self.lane.div_rem(b, 8);
        let (pair, odd) = matrix.div_rem(b, 2);
        let (mut words, mut rest) = (Vec::new(), &corners[..]);
        while !rest.is_empty() {
            let count = 1 << rest.len().min(4).ilog2();
            let [row, depth] = [0, 1].map(|axis| {
                let distance =
                    |to: usize| if to < count { rest[to][axis] - rest[0][axis] } else { 0 };
                let line = line.clone() * u32::from(axis == usize::from(transposed));
                odd.clone() * distance(1) + pair.clone() * distance(2) + line + rest[0][axis]
            });
            let place =
                shared_tile.place(b, base, &(self.start(side, 0) + row), &(k.clone() + depth));
            let types = &[Type::Word; 4][..count];
            words.extend(b.inst(Op::LoadMatrix { transposed }, &[place.address(b)], types));
            rest = &rest[count..];
        }
        words
    }

    /// `bases` has the stage of each shared tile.
    pub fn load(&self, bases: &[Value], k: &Index) -> Loaded {
        let shared_tiles = self.shared_tiles.iter().zip(bases);
        let all = |shared_tile: &SharedTile| 0..self.tiling.repeats[shared_tile.operand.side];
        shared_tiles
            .map(|(shared_tile, &base)| self.read(shared_tile, base, all(shared_tile), k))
            .collect()
    }

    fn update(&self, vars: &[Var], change: impl FnOnce(Vec<Value>) -> Vec<Value>) {
        let new = change(vars.iter().map(|&var| self.b.get(var)).collect());
        vars.iter().zip(new).for_each(|(&var, value)| self.b.set(var, value));
    }

    pub fn multiply(&self, loaded: &Loaded) {
        let elems = [self.atom.elem; 2];
        // A lane's own products are ordered one by one, and a tensor core's as wholes.
        let is_own = self.atom.kind == AtomKind::Simt;
        let registers = self.atom.operands.each_ref().map(|map| map.registers().len());
        let [own, words] = if is_own { [registers, [1, 1]] } else { [[1, 1], registers] };
        for (dot, accumulators) in self.operands.dots.iter().zip(&self.accumulators) {
            let [rows, columns] =
                [0, 1].map(|side| loaded[dot[side]].chunks(words[side]).enumerate());
            let mut columns: Vec<_> = columns.collect();
            for (i, row) in rows {
                for &(j, column) in &columns {
                    let BlockAccumulators::Registers(vars) = &accumulators[i / own[0]][j / own[1]]
                    else {
                        continue;
                    };
                    let vars =
                        if is_own { &vars[i % own[0] * own[1] + j % own[1]..][..1] } else { vars };
                    self.update(vars, |accumulators| {
                        self.atom.apply(self.b, elems, [row, column], &accumulators)
                    });
                }
                // Turning back at each row's end lets all neighbours share an operand.
                columns.reverse();
            }
        }
    }

    /// Adds the products of one stride of depth, from `k`.
    pub fn step(&self, bases: &[Value], k: &Index) {
        match (self.atom.kind, self.tiling.method.group) {
            (AtomKind::Cooperative, _) => self.step_opaque(bases, k),
            (_, Some(_)) => {
                (0..self.accumulators.len()).for_each(|dot| self.step_codes(dot, bases, k))
            }
            (_, None) => self.multiply(&self.load(bases, k)),
        }
    }

    fn step_opaque(&self, bases: &[Value], k: &Index) {
        let b = self.b;
        for ((shared_tile, &base), fragments) in
            self.shared_tiles.iter().zip(bases).zip(&self.fragments)
        {
            let side = shared_tile.operand.side;
            let column_major = shared_tile.layout.mn_major == (side == 0);
            let matrix = SharedMatrix { pitch: shared_tile.layout.pitch, column_major };
            for (&fragment, repeat) in fragments.iter().zip(0..) {
                let at = shared_tile.place(b, base, &self.start(side, repeat), k).address(b);
                b.effect(Op::Fragment(FragmentOp::Load(fragment, matrix)), &[at]);
            }
        }
        for (&[first, second], accumulators) in self.operands.dots.iter().zip(&self.accumulators) {
            for (&a, row) in self.fragments[first].iter().zip(accumulators) {
                for (&other, accumulators) in self.fragments[second].iter().zip(row) {
                    if let BlockAccumulators::Opaque(sum) = *accumulators {
                        b.effect(Op::Fragment(FragmentOp::MultiplyAdd { a, b: other, sum }), &[]);
                    }
                }
            }
        }
    }

    /// The codes of one `repeat` of an operand over a group, with what goes with each sum.
    fn read_group(
        &self,
        dot: [usize; 2],
        side: usize,
        repeat: u32,
        bases: &[Value],
        k: &Index,
    ) -> Group {
        let (b, shared_tiles, index) = (self.b, self.shared_tiles, dot[side]);
        let depths = (0..self.tiling.method.stride()).step_by(self.atom.shape[2] as usize);
        let read = |at| {
            self.read(&shared_tiles[index], bases[index], repeat..repeat + 1, &(k.clone() + at))
        };
        let mut group = Group { codes: depths.map(read).collect(), ..Group::default() };

        let mut factors = shared_tiles.iter().zip(bases).skip(self.operands.all.len());
        if let Some((shared_tile, &base)) =
            factors.find(|(shared_tile, _)| shared_tile.index == index)
        {
            let first = self.start(side, repeat)
                + self.atom.accumulators.origin(b, &self.lane)[side].clone();
            group.factors = self.for_each_sum(side, |_, distance| {
                let place = shared_tile.place(b, base, &(first.clone() + distance), k);
                let word =
                    |i| SharedAddress { displacement: place.displacement + 4 * i, ..place }.load(b);
                (0..shared_tile.operand.factors()).map(|i| b.bitcast(word(i))).collect()
            });
        }
        // The other operand's offset multiplies the sum of these codes: their product with ones.
        let other = &shared_tiles[dot[1 - side]].operand;
        if other.factors() == 2 {
            let one = other.elem.encode(1.0);
            let word =
                (0..32).step_by(other.elem.bits() as usize).fold(0, |word, at| word | one << at);
            let ones = vec![b.word(word); self.atom.operands[1 - side].registers().len()];
            let ones = vec![ones; group.codes.len()];
            let pair = if side == 0 { [&group.codes, &ones] } else { [&ones, &group.codes] };
            let totals = self.product(dot, pair, false);
            group.totals = self.for_each_sum(side, |register, _| totals[register]);
        }
        group
    }

    /// A value for each register of sums, made once for each of its rows, or columns.
    fn for_each_sum<T: Clone>(&self, side: usize, make: impl Fn(usize, u32) -> T) -> Vec<T> {
        let registers = self.atom.accumulators.registers();
        let mut made: Vec<T> = Vec::new();
        for (register, place) in registers.iter().enumerate() {
            let earlier = registers[..register].iter().position(|other| other[side] == place[side]);
            made.push(earlier.map_or_else(|| make(register, place[side]), |at| made[at].clone()));
        }
        made
    }

    /// The sums of a group's codes, as `F32`s. If `raised`, they exceed those by [`RAISE`].
    fn product(&self, dot: [usize; 2], codes: [&Vec<Vec<Value>>; 2], raised: bool) -> Vec<Value> {
        let (b, elems) = (self.b, dot.map(|operand| self.operands.all[operand].elem));
        let start = match elems[0].is_float() {
            true => b.float(0.0),
            false => b.word(if raised { RAISE.to_bits() } else { 0 }),
        };
        let start = vec![start; self.atom.accumulators.registers().len()];
        let steps = codes[0].iter().zip(codes[1]);
        let accumulators = steps
            .fold(start, |accumulators, (x, y)| self.atom.apply(b, elems, [x, y], &accumulators));
        let float = |sum| match elems[0].is_float() {
            true => sum,
            false => b.alu(if raised { Alu::Bitcast } else { Alu::SignedToFloat }, &[sum]),
        };
        accumulators.into_iter().map(float).collect()
    }

    /// A group adds `outer scale * (inner scale * product + inner offset * outer total)`.
    fn step_codes(&self, dot: usize, bases: &[Value], k: &Index) {
        let (b, operands) = (self.b, self.operands.dots[dot]);
        let [first, second] = operands.map(|operand| &self.operands.all[operand]);
        let inner_side = usize::from(first.factors() < 2 && second.factors() > 0);
        let raised = self.atom.kind != AtomKind::Simt
            && first.elem == Elem::Int(8)
            && first.factors().min(second.factors()) > 0
            && [first, second][inner_side].has_short_scales();
        let read = |side, repeat| self.read_group(operands, side, repeat, bases, k);
        let columns: Vec<Group> =
            (0..self.tiling.repeats[1]).map(|repeat| read(1, repeat)).collect();
        for (accumulators, repeat) in self.accumulators[dot].iter().zip(0..) {
            let row = read(0, repeat);
            for (accumulators, column) in accumulators.iter().zip(&columns) {
                let BlockAccumulators::Registers(accumulators) = accumulators else { continue };
                let products = self.product(operands, [&row.codes, &column.codes], raised);
                let [inner, outer] = [inner_side, 1 - inner_side].map(|side| [&row, column][side]);
                let add = |(register, sum): (usize, Value)| {
                    let factor =
                        |group: &Group, i: usize| group.factors.get(register)?.get(i).copied();
                    let (product, scale) =
                        (products[register], factor(inner, 0).unwrap_or(b.float(1.0)));
                    let (offset, total) = (factor(inner, 1), outer.totals.get(register).copied());
                    let (product, scale) = match raised {
                        true => (b.fma(product, scale, b.mul(scale, -RAISE)), b.float(1.0)),
                        false => (product, scale),
                    };
                    promote(b, sum, product, (scale, offset), [total, factor(outer, 0)])
                };
                self.update(accumulators, |accumulators| {
                    accumulators.into_iter().enumerate().map(add).collect()
                });
            }
        }
    }

    /// What [`BlockMma::store`] XORs each column's number with. Wide accesses tie registers to
    /// banks, and this puts a sum in another bank than the factor that its `fma` reads with it.
    pub fn column_flip(&self) -> u32 {
        u32::from(self.atom.kind == AtomKind::Simt && self.atom.accumulators.run() > 1)
    }

    /// Stores one instruction's sums as a row-major matrix of `f32`, `at` bytes into shared memory.
    pub fn store(&self, dot: usize, [row, column]: [u32; 2], at: Index, pitch: u32) {
        let b = self.b;
        match &self.accumulators[dot][row as usize][column as usize] {
            BlockAccumulators::Opaque(accumulators) => {
                let matrix = SharedMatrix { pitch, column_major: false };
                b.effect(Op::Fragment(FragmentOp::Store(*accumulators, matrix)), &[at.value(b)]);
            }
            BlockAccumulators::Registers(vars) => {
                let map = &self.atom.accumulators;
                let ([row, column], run) = (map.origin(b, &self.lane), map.run() as usize);
                let first = at + row * pitch + column * 4;
                for (vars, places) in vars.chunks(run).zip(map.registers().chunks(run)) {
                    let word = |i: usize| b.bitcast(b.get(vars[i ^ self.column_flip() as usize]));
                    let words: Vec<Value> = (0..run).map(word).collect();
                    let at = first.clone() + (places[0][0] * pitch + places[0][1] * 4);
                    SharedAddress::of(b, b.word(0), &at).store(b, &words);
                }
            }
        }
    }
}

/// One instruction's rows of an operand, over one group.
#[derive(Default)]
struct Group {
    /// The registers of each instruction along the depth.
    codes: Vec<Vec<Value>>,
    /// For each register of sums, the scale and perhaps the offset; empty if there are none.
    factors: Vec<Vec<Value>>,
    /// For each register of sums, the sum of the codes; empty unless it is needed.
    totals: Vec<Value>,
}
