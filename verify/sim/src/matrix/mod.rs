//! The product behind every matrix instruction.

mod lane_maps;
mod rounding;
mod scaled;

use gemmc_ir::Rounding;
pub use lane_maps::{LaneMaps, scale_lane};

use crate::arithmetic::narrow::{widen, widen_e4m3};
use gemmc_element::Elem;
use gemmc_ir::Half;
use rounding::Factors;

/// The product works on squares of this side, of which the sides of operands are multiples.
pub const BLOCK: usize = 8;
/// Across the widest instruction.
const MOST_BLOCKS: usize = 256 / BLOCK;

/// An operand as words of consecutive depths: word `w` of row or column `i` is at `w * side + i`.
#[derive(Clone, Default)]
pub struct Packed {
    pub words: Vec<u32>,
    /// Empty if there is none.
    pub poison: Vec<u32>,
    pub side: usize,
}

impl Packed {
    /// Makes it all zeros.
    pub fn reset(&mut self, side: usize, words_deep: usize) {
        self.side = side;
        self.words.clear();
        self.words.resize(side * words_deep, 0);
        self.poison.clear();
    }

    /// Adds bits to a word.
    #[inline(always)]
    pub fn merge(&mut self, at: usize, bits: u32, poison: u32) {
        self.words[at] |= bits;
        if poison != 0 {
            self.poison_mut()[at] |= poison;
        }
    }

    #[inline(always)]
    pub fn poison_mut(&mut self) -> &mut [u32] {
        if self.poison.is_empty() {
            self.poison.resize(self.words.len(), 0);
        }
        &mut self.poison
    }
}

/// Room for one product, kept between them.
#[derive(Default)]
pub struct Multiplier {
    pub rounding: Rounding,
    /// The bits of the accumulators, row by row, which a product adds to.
    pub sums: Vec<u32>,
    /// Integers of 8 bits are exact in these at any depth that an instruction has.
    products: Vec<f32>,
    factors: [Factors; 2],
    used: [Vec<bool>; 2],
    /// Not zero where a product is undefined; empty if none is.
    pub taint: Vec<f32>,
    values: [Vec<f32>; 2],
    marks: [Vec<f32>; 2],
}

impl Multiplier {
    pub fn new(rounding: Rounding) -> Multiplier {
        Multiplier { rounding, ..Multiplier::default() }
    }

    pub fn multiply(&mut self, operands: [&Packed; 2], elems: [Elem; 2]) {
        let sides = operands.map(|operand| operand.side);
        for side in 0..2 {
            unpack(&operands[side].words, elems[side], &mut self.values[side]);
        }
        let is_f32 = elems[0] == Elem::F32 || self.rounding == Rounding::Nearest;
        if is_f32 || !elems[0].is_float() {
            self.add_rounded(sides, elems[0].is_float(), |_| true);
        } else {
            self.add_as_tensor_cores(sides, elems);
        }

        // Poison spreads as a product too: an undefined factor counts unless it is finite and
        // meets a defined zero.
        self.taint.clear();
        for source in (0..2).filter(|&side| !operands[side].poison.is_empty()) {
            for side in 0..2 {
                let (poison, bits) = (&operands[side].poison, elems[side].bits());
                mark(&self.values[side], poison, bits, side == source, &mut self.marks[side]);
            }
            accumulate(&self.marks, sides, &mut self.taint);
        }
    }

    /// Adds the rounded sums of products that are `wanted`.
    fn add_rounded(&mut self, sides: [usize; 2], is_float: bool, wanted: impl Fn(f32) -> bool) {
        self.products.clear();
        accumulate(&self.values, sides, &mut self.products);
        for (sum, &product) in self.sums.iter_mut().zip(&self.products).filter(|it| wanted(*it.1)) {
            *sum = match is_float {
                true => (f32::from_bits(*sum) + product).to_bits(),
                false => sum.wrapping_add(product as i32 as u32),
            };
        }
    }

    fn add_as_tensor_cores(&mut self, sides: [usize; 2], elems: [Elem; 2]) {
        // The bits of each line's greatest magnitude. Most of a small problem's tile is padding.
        let peaks = vectorized!(fn(values: &[f32], peaks: &mut [u32]) {
            for depth in values.chunks_exact(peaks.len()) {
                for (peak, value) in peaks.iter_mut().zip(depth) {
                    *peak = (*peak).max(value.abs().to_bits());
                }
            }
        });
        let mut is_finite = true;
        for (side, together) in [1, BLOCK].into_iter().enumerate() {
            let lines = &mut [0; MOST_BLOCKS * BLOCK][..sides[side]];
            peaks(&self.values[side], lines);
            is_finite &= lines.iter().all(|&peak| f32::from_bits(peak).is_finite());
            self.used[side].clear();
            self.used[side].extend(lines.chunks(together).map(|it| it.iter().any(|&x| x != 0)));
            self.factors[side].set(&self.values[side], elems[side]);
        }
        let (sums, used) = (bytemuck::cast_slice_mut(&mut self.sums), &self.used);
        rounding::add(self.rounding, &self.factors, elems[0], [&used[0], &used[1]], sums);
        if !is_finite {
            self.add_rounded(sides, true, |product| !product.is_finite());
        }
    }
}

/// Gives the first element of every word, then the second, and so on. That reorders the depths of
/// both operands alike.
fn unpack(words: &[u32], elem: Elem, values: &mut Vec<f32>) {
    macro_rules! planes {
        (|$bits:ident| $value:expr) => {
            vectorized!(fn(words: &[u32], shift: u32, plane: &mut [f32]) {
                for (value, word) in plane.iter_mut().zip(words) {
                    let $bits = word >> shift;
                    *value = $value;
                }
            })
        };
    }
    let plane = match elem {
        Elem::F16 => planes!(|bits| widen(Half::F16, bits)),
        Elem::BF16 => planes!(|bits| widen(Half::BF16, bits)),
        Elem::E4M3 => planes!(|bits| widen_e4m3(bits)),
        Elem::E5M2 => planes!(|bits| widen(Half::F16, bits << 8)),
        Elem::TF32 => planes!(|bits| f32::from_bits(bits & !0x1fff)),
        Elem::Int(8) => planes!(|bits| f32::from(bits as i8)),
        Elem::UInt(8) => planes!(|bits| f32::from(bits as u8)),
        _ => planes!(|bits| f32::from_bits(bits)),
    };
    values.resize(words.len() * (32 / elem.bits()) as usize, 0.0);
    for (index, values) in values.chunks_exact_mut(words.len()).enumerate() {
        plane(words, index as u32 * elem.bits(), values);
    }
}

/// For the `source` of poison, 1 where it is finite and NaN where it is not. For the other operand,
/// 1 wherever it is not a defined zero.
fn mark(values: &[f32], poison: &[u32], bits: u32, is_source: bool, marks: &mut Vec<f32>) {
    marks.clear();
    marks.extend(values.iter().map(|&value| if !is_source && value != 0.0 { 1.0 } else { 0.0 }));
    if poison.is_empty() {
        return;
    }
    let plane = vectorized!(fn(marks: &mut [f32], values: &[f32], poison: &[u32], field: u32) {
        for ((mark, value), poison) in marks.iter_mut().zip(values).zip(poison) {
            let tainted = if value.is_finite() { 1.0 } else { f32::NAN };
            *mark = if poison & field != 0 { tainted } else { *mark };
        }
    });
    let planes = marks.chunks_exact_mut(poison.len()).zip(values.chunks_exact(poison.len()));
    for (index, (marks, values)) in planes.enumerate() {
        plane(marks, values, poison, u32::MAX >> (32 - bits) << (index as u32 * bits));
    }
    if !is_source {
        // A NaN here would taint the source's defined elements too.
        marks.iter_mut().for_each(|mark| *mark = mark.min(1.0));
    }
}

/// Adds the product of two operands, each stored depth by depth, to `sums`.
fn accumulate([a, b]: &[Vec<f32>; 2], [rows, columns]: [usize; 2], sums: &mut Vec<f32>) {
    type Eight = [f32; BLOCK];
    let blocks = vectorized!(fn(a: &[Eight], b: &[Eight], high: usize, wide: usize, sums: &mut [Eight]) {
        let depth = a.len() / high;
        // Padding is most of a small problem's tile, and adds nothing to finite factors.
        let mut any = [[0; BLOCK]; MOST_BLOCKS];
        for line in b.chunks_exact(wide) {
            for (any, eight) in any.iter_mut().zip(line) {
                for j in 0..BLOCK {
                    any[j] |= eight[j].to_bits();
                }
            }
        }
        let mut is_finite = true;
        for side in [a, b] {
            for value in side.as_flattened() {
                is_finite &= value.is_finite();
            }
        }
        for row in 0..high {
            if is_finite && (0..depth).all(|k| a[k * high + row] == [0.0; BLOCK]) {
                continue;
            }
            for column in 0..wide {
                if is_finite && any.get(column) == Some(&[0; BLOCK]) {
                    continue;
                }
                let mut block = [[0.0f32; BLOCK]; BLOCK];
                for k in 0..depth {
                    let (a, b) = (&a[k * high + row], b[k * wide + column]);
                    for i in 0..BLOCK {
                        for j in 0..BLOCK {
                            block[i][j] = a[i].mul_add(b[j], block[i][j]);
                        }
                    }
                }
                for (i, line) in block.iter().enumerate() {
                    let sums = &mut sums[(row * BLOCK + i) * wide + column];
                    for j in 0..BLOCK {
                        sums[j] += line[j];
                    }
                }
            }
        }
    });
    sums.resize(rows * columns, 0.0);
    blocks(a.as_chunks().0, b.as_chunks().0, rows / BLOCK, columns / BLOCK, sums.as_chunks_mut().0);
}
