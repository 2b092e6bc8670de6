//! Which lane and register holds which element of a matrix instruction.
//!
//! These follow "Matrix Fragments for mma" and "Block Scaling" in NVIDIA's PTX ISA, and the tables that AMD's Matrix
//! Instruction Calculator prints. They share nothing with the compiler's records, so that one
//! mistake cannot confirm itself.

use gemmc_ir::{MatrixUnit, Mma};

/// Each list goes register by register, and within one lane by lane.
pub struct LaneMaps {
    pub lanes: usize,
    pub words_deep: usize,
    /// For `a` and `b`, indices into a [`super::Packed`].
    pub operands: [Vec<u16>; 2],
    /// Indices into the products, row by row.
    pub sums: Vec<u16>,
}

impl LaneMaps {
    pub fn of(mma: Mma) -> LaneMaps {
        let [m, n, k] = mma.shape.map(usize::from);
        let lanes = if mma.unit == MatrixUnit::Cdna3 { 64 } else { 32 };
        let words_deep = k * mma.a.bits() as usize / 32;
        let copies = if mma.unit == MatrixUnit::Rdna3 { 2 } else { 1 };
        let slots = |count: usize| (0..count).map(|slot| (slot / lanes, slot % lanes));
        let operand = |side: usize| {
            let places = slots(copies * side * words_deep)
                .map(|(reg, lane)| operand_place(mma.unit, side, words_deep, reg, lane));
            places.map(|(index, word)| (word * side + index) as u16).collect()
        };
        let sums = slots(m * n).map(|(reg, lane)| sum_place(mma.unit, n, reg, lane));
        let sums = sums.map(|(row, column)| (row * n + column) as u16).collect();
        LaneMaps { lanes, words_deep, operands: [operand(m), operand(n)], sums }
    }
}

/// The lane that gives a block-scaled instruction the scales of a row of `a` or a column of `b`, with
/// thread selectors of 0. It is in the quad that has that line's elements.
pub fn scale_lane(line: usize) -> usize {
    4 * (line % 8) + line / 8
}

/// The row of `a` or column of `b`, and the word along k.
fn operand_place(
    unit: MatrixUnit,
    side: usize,
    words_deep: usize,
    reg: usize,
    lane: usize,
) -> (usize, usize) {
    let (group, in_group) = (lane / 4, lane % 4);
    match unit {
        MatrixUnit::Nvidia | MatrixUnit::BlockScaled { .. } if side == 16 => {
            (group + 8 * (reg % 2), in_group + 4 * (reg / 2))
        }
        MatrixUnit::Nvidia | MatrixUnit::BlockScaled { .. } => (group, in_group + 4 * reg),
        MatrixUnit::Rdna3 => (lane % 16, reg),
        MatrixUnit::Rdna4 => (lane % 16, 4 * (reg / 2) + 2 * (lane / 16) + reg % 2),
        MatrixUnit::Cdna3 => (lane % side, lane / side * (words_deep * side / 64) + reg),
    }
}

/// The row and column.
fn sum_place(unit: MatrixUnit, columns: usize, reg: usize, lane: usize) -> (usize, usize) {
    match unit {
        MatrixUnit::Nvidia | MatrixUnit::BlockScaled { .. } => {
            (lane / 4 + 8 * (reg / 2), 2 * (lane % 4) + reg % 2)
        }
        MatrixUnit::Rdna3 => (2 * reg + lane / 16, lane % 16),
        MatrixUnit::Rdna4 => (8 * (lane / 16) + reg, lane % 16),
        MatrixUnit::Cdna3 => (4 * (lane / columns) + reg, lane % columns),
    }
}
