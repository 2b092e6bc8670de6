//! The product behind a block-scaled instruction. Its terms can leave the range of `f32` and come
//! back, so it is worked out in `f64`, and then cut off toward zero.

use super::{Multiplier, Packed};
use gemmc_element::Elem;

impl Multiplier {
    /// `scales` has a word for each row or column, with a byte of `scale` for each `group` of depths.
    pub fn multiply_scaled(
        &mut self,
        (operands, elems): (&[Packed; 2], [Elem; 2]),
        scales: &[Packed; 2],
        (scale, group): (Elem, usize),
    ) {
        let [rows, columns] = [0, 1].map(|side| {
            let (codes, scales, bits) =
                (&operands[side], &scales[side], elems[side].bits() as usize);
            let depth = codes.words.len() / codes.side * 32 / bits;
            let element = |line: usize, k: usize| {
                let code = field(codes, line, k, bits)?;
                // An `e4m3` scale is unsigned, and its top bit must be clear.
                let own = field(scales, line, k / group, 8)
                    .filter(|&it| scale == Elem::E8M0 || it < 128)?;
                Some(elems[side].decode(code) * scale.decode(own))
            };
            let line = |line: usize| (0..depth).map(|k| element(line, k)).collect();
            (0..codes.side).map(line).collect::<Vec<Option<Vec<f64>>>>()
        });
        self.taint.clear();
        let pairs = rows.iter().flat_map(|row| columns.iter().map(move |column| (row, column)));
        for (at, pair) in pairs.enumerate() {
            let (Some(row), Some(column)) = pair else {
                self.taint.resize(self.sums.len(), 0.0);
                self.taint[at] = 1.0;
                continue;
            };
            let products: f64 = row.iter().zip(column).map(|(x, y)| x * y).sum();
            let exact = products + f64::from(f32::from_bits(self.sums[at]));
            let nearest = exact as f32;
            let is_over = nearest.is_finite() && f64::from(nearest).abs() > exact.abs();
            self.sums[at] = nearest.to_bits() - u32::from(is_over);
        }
    }
}

/// The element of so many `bits` at `index` along a line, unless it is undefined.
fn field(packed: &Packed, line: usize, index: usize, bits: usize) -> Option<u32> {
    let at = index * bits / 32 * packed.side + line;
    let cut = |word: u32| word >> (index * bits % 32) & ((1 << bits) - 1);
    packed.poison.get(at).is_none_or(|&poison| cut(poison) == 0).then(|| cut(packed.words[at]))
}
