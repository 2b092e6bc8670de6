//! Conflicts between the banks of shared memory, for loads in which quad g reads row g.

/// Bytes across all banks.
pub const BANKS_BYTES: u32 = 128;
/// A bulk copy is a little faster if its two ends lie alike within these.
pub const SECTOR_BYTES: u32 = 32;

/// One load by a warp.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    /// Where in its row each lane of a quad reads.
    pub offsets: [u32; 4],
    pub bytes: u32,
}

impl Pattern {
    /// Passes through the banks. Wide loads are served a half or a quarter of the warp at a time.
    pub fn wavefronts(&self, pitch: u32) -> u32 {
        let words = self.bytes.div_ceil(4);
        let mut depths = [0; 32];
        for quad in 0..8 / words {
            for (lane, offset) in self.offsets.iter().enumerate() {
                if self.offsets[..lane].iter().all(|earlier| earlier / 4 != offset / 4) {
                    depths[(offset.wrapping_add(quad * pitch) / 4 % 32) as usize] += 1;
                }
            }
        }
        words * depths.into_iter().max().unwrap_or(0)
    }
}

/// The pitch, a multiple of 16 modulo [`BANKS_BYTES`], with the fewest wavefronts, and their number.
/// A pitch of whole sectors is taken instead if it costs at most `allowance` more.
pub fn cheapest_pitch(patterns: &[Pattern], allowance: u32) -> (u32, u32) {
    let best = |step: u32| {
        let total = |pitch| (pitch, patterns.iter().map(|it| it.wavefronts(pitch)).sum::<u32>());
        let pitches = (0..BANKS_BYTES).step_by(step as usize);
        pitches.map(total).min_by_key(|&(_, total)| total).unwrap_or_default()
    };
    let (any, whole) = (best(16), best(SECTOR_BYTES));
    (if whole.1 <= any.1 + allowance { whole.0 } else { any.0 }, any.1)
}

/// The least pitch of at least `bytes` that has the given residue.
pub fn pitch_for(bytes: u32, residue: u32) -> u32 {
    bytes.saturating_sub(residue).next_multiple_of(BANKS_BYTES) + residue
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adjacent_words_want_rows_sixteen_bytes_apart() {
        let pattern = Pattern { offsets: [0, 4, 8, 12], bytes: 4 };
        assert_eq!(pattern.wavefronts(0), 8);
        assert_eq!(cheapest_pitch(&[pattern], 0), (16, 1));
        assert_eq!(cheapest_pitch(&[pattern], 1), (32, 1));
    }

    #[test]
    fn adjacent_vectors_want_rows_half_the_banks_apart() {
        assert_eq!(cheapest_pitch(&[Pattern { offsets: [0, 16, 32, 48], bytes: 16 }], 0), (64, 4));
    }
}
