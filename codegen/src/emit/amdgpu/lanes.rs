//! Exchanges between lanes. Within a row of 16 they are DPP, which stays out of the LDS's crossbar.

use super::kernel::{Kernel, lanes};
use super::llvm::Opcode::{FAdd, Shl, Xor};
use super::llvm::Val;
use crate::tile::thread::reduce_tree;
use gemmc_ir::{Shuffle, Special};

const ROW: u32 = 16;

/// The DPP controls, common to RDNA and CDNA, that in turn fetch from lane `own ^ mask`.
fn controls(mask: u64) -> Option<&'static [u32]> {
    const ROW_HALF_MIRROR: u32 = 0x141;
    const ROW_ROTATE_8: u32 = 0x128;
    // Those below 0x100 name a lane of the quad in each two bits.
    Some(match mask {
        1 => &[0b10_11_00_01],
        2 => &[0b01_00_11_10],
        4 => &[ROW_HALF_MIRROR, 0b00_01_10_11],
        8 => &[ROW_ROTATE_8],
        _ => return None,
    })
}

impl<'c> Kernel<'_, 'c> {
    fn dpp(&self, word: Val<'c>, control: u32) -> Val<'c> {
        let ir = &self.ir;
        let (all_rows, all_banks) = (ir.word(0xf), ir.word(0xf));
        let args = [ir.word(0), word, ir.word(control), all_rows, all_banks, ir.flag(true)];
        ir.call("llvm.amdgcn.update.dpp.i32", ir.i32(), &args)
    }

    /// `word` itself, which LLVM then takes to differ between lanes.
    pub fn in_each_lane(&self, word: Val<'c>) -> Val<'c> {
        self.dpp(word, 0b11_10_01_00)
    }

    pub fn shuffle(&self, how: Shuffle, value: Val<'c>, selector: Val<'c>) -> Val<'c> {
        let (ir, word) = (&self.ir, self.ir.bitcast(value, self.ir.i32()));
        let gather = |lane| {
            ir.call("llvm.amdgcn.ds.bpermute", ir.i32(), &[ir.binary(Shl, lane, ir.word(2)), word])
        };
        let dpp = |word, &control: &u32| self.dpp(word, control);
        let moved = match (how, selector.as_integer().and_then(controls)) {
            (Shuffle::Xor, Some(controls)) => controls.iter().fold(word, dpp),
            (Shuffle::Xor, None) => {
                gather(ir.binary(Xor, self.special(Special::LaneIndex), selector))
            }
            (Shuffle::Index, _) => gather(selector),
        };
        ir.bitcast(moved, value.ty())
    }

    pub fn subgroup_sum(&self, value: Val<'c>) -> Val<'c> {
        let ir = &self.ir;
        let in_row = (0..ROW.ilog2()).fold(value, |sum, bit| {
            ir.binary(FAdd, sum, self.shuffle(Shuffle::Xor, sum, ir.word(1 << bit)))
        });
        let of_row = |first: u32| {
            let args = [ir.bitcast(in_row, ir.i32()), ir.word(first)];
            ir.bitcast(ir.call("llvm.amdgcn.readlane.i32", ir.i32(), &args), ir.f32())
        };
        let rows = (0..lanes(self.arch)).step_by(ROW as usize).map(of_row);
        reduce_tree(rows.collect(), |x, y| ir.binary(FAdd, x, y))
    }
}
