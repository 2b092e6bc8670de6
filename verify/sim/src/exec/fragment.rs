//! Matrices in an opaque layout. An operand is kept as a [`Packed`], and sums a word each, row by row.

use super::Machine;
use super::subgroup::Subgroup;
use crate::fault::Outcome;
use crate::matrix::{BLOCK, Packed};
use crate::order::WHOLE_SUBGROUP;
use crate::port::{Port, WritablePort};
use crate::program::Call;
use crate::registers::Datum;

use gemmc_ir::{Fragment, FragmentOp, FragmentRole, FragmentType, SharedMatrix};

/// Where the elements of a fragment are kept.
struct Layout {
    ty: FragmentType,
    side: usize,
    words_deep: usize,
    /// The base-two logarithm of the elements in a word.
    packing: u32,
}

impl Layout {
    fn of(ty: FragmentType) -> Layout {
        let [rows, columns] = [ty.rows, ty.columns].map(|count| count as usize);
        let packing = if ty.role == FragmentRole::Sum { 0 } else { (32 / ty.elem.bits()).ilog2() };
        let (side, depth) = match ty.role {
            FragmentRole::A => (rows, columns),
            FragmentRole::B => (columns, rows),
            FragmentRole::Sum => (columns, rows.next_multiple_of(BLOCK)),
        };
        Layout {
            ty,
            side: side.next_multiple_of(BLOCK),
            words_deep: depth.div_ceil(1 << packing),
            packing,
        }
    }

    /// Gives a fragment that was never set its undefined contents.
    fn materialize(&self, packed: &mut Packed) {
        if packed.words.is_empty() {
            packed.reset(self.side, self.words_deep);
            packed.words.fill(!0);
            packed.poison_mut().fill(!0);
        }
    }

    /// Calls `visit` on each run of at most 16 bytes of `matrix`, with its offset and the word and
    /// shift of each of its elements.
    fn for_each_run(
        &self,
        matrix: SharedMatrix,
        mut visit: impl FnMut(u64, &[(usize, u32)]) -> Outcome,
    ) -> Outcome {
        let FragmentType { role, elem, rows, columns } = self.ty;
        let (lines, length) = if matrix.column_major { (columns, rows) } else { (rows, columns) };
        let runs_along_depth = matrix.column_major != (role == FragmentRole::A);
        let (bits, mut places) = (elem.bits(), [(0, 0); 16]);
        for line in 0..lines {
            for start in (0..length).step_by(128 / bits as usize) {
                let places = &mut places[..(length - start).min(128 / bits) as usize];
                for (along, place) in (start..).zip(places.iter_mut()) {
                    let (index, depth) =
                        if runs_along_depth { (line, along) } else { (along, line) };
                    let word = (depth >> self.packing) as usize * self.side + index as usize;
                    *place = (word, (depth & ((1 << self.packing) - 1)) * bits);
                }
                visit(
                    u64::from(line) * u64::from(matrix.pitch) + u64::from(start * bits / 8),
                    places,
                )?;
            }
        }
        Ok(())
    }
}

impl Machine<'_> {
    fn layout(&self, fragment: Fragment) -> Layout {
        Layout::of(self.program.fragments[fragment.0 as usize])
    }

    pub(super) fn fragment(
        &mut self,
        subgroup: &mut Subgroup,
        call: &Call,
        op: &FragmentOp,
    ) -> Outcome {
        subgroup.require_whole(self.lanes)?;
        match *op {
            FragmentOp::Tile(..) => unreachable!("tiles are emulated before a program is decoded"),
            FragmentOp::Zero(fragment) => {
                let layout = self.layout(fragment);
                subgroup.fragments[fragment.0 as usize].reset(layout.side, layout.words_deep);
            }
            FragmentOp::Load(fragment, matrix) | FragmentOp::Store(fragment, matrix) => {
                let (layout, event) = (self.layout(fragment), self.shared.plain(subgroup));
                let start = subgroup.regs.uniform(call.args[0], subgroup.mask)?.into();
                let port = self.shared.port(subgroup.rank, &subgroup.agent, event, call);
                port.check_alignment(start, 16, 0)?;
                let packed = &mut subgroup.fragments[fragment.0 as usize];
                match op {
                    FragmentOp::Load(..) => load(port, start, matrix, &layout, packed)?,
                    _ => store(port, start, matrix, &layout, packed)?,
                }
            }
            FragmentOp::MultiplyAdd { a, b, sum } => {
                let [a, b, sum] = [a, b, sum].map(|fragment| {
                    let (layout, index) = (self.layout(fragment), fragment.0 as usize);
                    layout.materialize(&mut subgroup.fragments[index]);
                    (index, layout.ty.elem)
                });
                let (fragments, multiplier) = (&mut subgroup.fragments, &mut self.multiplier);
                std::mem::swap(&mut multiplier.sums, &mut fragments[sum.0].words);
                multiplier.multiply([&fragments[a.0], &fragments[b.0]], [a.1, b.1]);
                std::mem::swap(&mut multiplier.sums, &mut fragments[sum.0].words);
                self.taint_fragment(&mut fragments[sum.0]);
            }
        }
        Ok(())
    }

    fn taint_fragment(&self, sums: &mut Packed) {
        if !self.multiplier.taint.is_empty() {
            let pairs = sums.poison_mut().iter_mut().zip(&self.multiplier.taint);
            pairs.for_each(|(poison, &taint)| *poison |= if taint != 0.0 { !0 } else { 0 });
        }
    }
}

fn load(
    mut port: impl Port,
    start: u64,
    matrix: SharedMatrix,
    layout: &Layout,
    packed: &mut Packed,
) -> Outcome {
    let (bits, field) = (layout.ty.elem.bits(), u32::MAX >> (32 - layout.ty.elem.bits()));
    packed.reset(layout.side, layout.words_deep);
    layout.for_each_run(matrix, |offset, places| {
        let mut run =
            port.read(start + offset, places.len() * bits as usize / 8, WHOLE_SUBGROUP)?;
        for &(word, shift) in places {
            packed.merge(
                word,
                (run.bits as u32 & field) << shift,
                (run.poison as u32 & field) << shift,
            );
            run = Datum { bits: run.bits >> bits, poison: run.poison >> bits };
        }
        Ok(())
    })
}

fn store(
    mut port: impl WritablePort,
    start: u64,
    matrix: SharedMatrix,
    layout: &Layout,
    packed: &mut Packed,
) -> Outcome {
    let (bits, field) = (layout.ty.elem.bits(), u32::MAX >> (32 - layout.ty.elem.bits()));
    layout.materialize(packed);
    layout.for_each_run(matrix, |offset, places| {
        let join = |words: &[u32]| {
            let element = |&(word, shift): &(usize, u32)| {
                words.get(word).map_or(0, |word| word >> shift & field)
            };
            places.iter().rev().fold(0, |all, place| all << bits | u128::from(element(place)))
        };
        let run = Datum { bits: join(&packed.words), poison: join(&packed.poison) };
        port.write(start + offset, places.len() * bits as usize / 8, WHOLE_SUBGROUP, run)
    })
}
