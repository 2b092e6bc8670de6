//! Products whose MMA applies each group's scale by itself. A lane gives it a word of scales for one
//! row of A and one column of B, a byte for each group of the k-step.

use gemmc_ir::{Access, MatrixUnit, Space, Value};

use super::multiply::WarpgroupMma;
use super::tiling::WarpgroupTiling;
use crate::arch::{Atom, AtomKind};
use crate::decode::{Blocks, Matrix};
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::pipeline::Stage;
use crate::tile::prepass::quantized::interleaved;
use crate::tile::scheduler::work::WorkTile;
use gemmc_element::Elem;

/// The fastest block-scaled atom that takes all of both sides, with the types that they reach it in.
pub fn atom_for(
    problem: &Problem,
    shape: &WarpgroupTiling,
    sides: [&[Source]; 2],
) -> Option<(Atom, [Elem; 2])> {
    let alike = |side: &[Source]| {
        side[0].blocks().filter(|&first| side.iter().all(|it| it.blocks() == Some(first)))
    };
    let blocks = [alike(sides[0])?, alike(sides[1])?];
    // A routed tile's columns would come from several matrices of B.
    let is_stacked = |it: &Source| it.matrix_dims().is_some_and(|(stack, _)| !stack.is_empty());
    let can_convert =
        |it: &Source| it.scaled_bytes().is_some() && !(shape.routed && is_stacked(it));
    let suits = !shape.is_async() && sides[1].iter().all(can_convert);
    problem.arch.atoms.iter().filter(|_| suits).find_map(|&atom| {
        let AtomKind::Mma(MatrixUnit::BlockScaled { scale, group }) = atom.kind else {
            return None;
        };
        // Every `e2m1` is an `e4m3`.
        let elems = blocks.map(|it| if it.code == Elem::E2M1 { atom.elem } else { it.code });
        let fits = |it: &Blocks| (it.scale, it.group) == (scale, group.into());
        (atom.takes(elems) && blocks.iter().all(fits)).then_some((atom, elems))
    })
}

impl WarpgroupMma<'_> {
    /// For some k-steps from `within` elements into the stage, the scales of this lane's column among
    /// the eight from `column` on. There are none unless the MMA takes them.
    pub(super) fn column_scales(
        &self,
        (stage, b_operand): (Stage, usize),
        [lane, within]: [Value; 2],
        column: u32,
        steps: usize,
    ) -> Vec<Value> {
        let (b, operands) = (&self.launch.b, &self.layout.operands);
        let (Some(group), [(tile, offset)]) =
            (operands.block_group(), &self.layout.factors[b_operand][..])
        else {
            return Vec::new();
        };
        let own = b.add(stage.data, b.mul(interleaved(b, b.div(lane, 4)), 4));
        let past = b.add(b.mul(interleaved(b, b.word(column)), 4), *offset);
        let mut loaded: Option<(Value, Value)> = None;
        let of_step = |step: u32| {
            let depth = b.add(within, step * operands.atom.shape[2]);
            let at = b.add(own, b.add(past, tile.offset_of(b, depth)));
            let known = loaded.filter(|&(last, _)| last == at).map(|(_, word)| word);
            let word = known.unwrap_or_else(|| b.load(Access::aligned(Space::Shared, 4), at)[0]);
            loaded = Some((at, word));
            b.shr(word, b.mul(b.rem(b.div(depth, group), 4), 8))
        };
        (0..steps as u32).map(of_step).collect()
    }

    /// Multiplies a tile's sums by the scales of whole matrices, which the MMA has left out.
    pub fn apply_matrix_scales(&self, work: &WorkTile) {
        let (b, problem) = (&self.launch.b, &self.layout.problem);
        if self.layout.operands.block_group().is_none() {
            return;
        }
        for (sources, mma_rows) in problem.dots.iter().zip(&self.accumulators) {
            let own = |source| {
                Matrix::bind(self.launch, source, &work.batch).decoder().matrix_scale(&work.batch)
            };
            for scale in sources.iter().filter(|it| !it.is_quantized()).filter_map(own) {
                mma_rows.iter().flatten().for_each(|&sum| b.set(sum, b.mul(b.get(sum), scale)));
            }
        }
    }
}
