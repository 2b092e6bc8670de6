//! The split variants. A block has so many rows that reading the tokens costs it little, and where
//! such blocks are too few to fill the device, they share out K.

use super::menu::MOST_TOKENS;
use super::operands::Oriented;
use crate::tile::mma::simt::shape::{SimtTiling, Tier, WeightRoute, loaded_words};

const BLOCK_ROWS: u32 = 64;
const STEP_DEPTH: u32 = 256;
/// The registers that may wait for their loads, if two large blocks are to share an SM.
const MOST_FETCHED_WORDS: u32 = 48;

impl Oriented<'_> {
    /// For each tier and number of tokens, the shapes that fit, best first.
    pub fn split_shapes(&self) -> Vec<Vec<SimtTiling>> {
        let offers: &[(Tier, u32)] = match self.problem.arch.has.optional_features {
            _ if self.problem.rows.is_empty() => &[],
            true => &[
                (Tier::Subgroups, MOST_TOKENS),
                (Tier::Registers, 16),
                (Tier::Registers, 32),
                (Tier::Registers, 64),
            ],
            false => &[(Tier::Registers, 16)],
        };
        let fitting = |&(tier, tokens): &(Tier, u32)| {
            let natural = SimtTiling { split: true, ..self.natural(tier, tokens) };
            let mut shapes =
                if tier == Tier::Registers { self.on_atom(natural) } else { self.by_fma(natural) };
            shapes.retain(|shape| self.fits(shape, self.problem.arch.max_shared_bytes));
            shapes
        };
        offers.iter().map(fitting).collect()
    }

    /// A thread loads a record by itself only if that is whole units of 16 bytes.
    fn has_whole_records(&self) -> bool {
        self.lines().is_some_and(|lines| lines.unit_bits.is_multiple_of(128))
    }

    fn on_atom(&self, natural: SimtTiling) -> Vec<SimtTiling> {
        let Some(atom) = self.atom() else { return Vec::new() };
        let reads_along_rows = atom.sharer_step() == 1;
        let staged = natural.staged && !(reads_along_rows && self.has_whole_records());
        let (rows, depth) = (atom.rows(), if self.has_wide_weights() { 32 } else { 64 });
        let (lanes, groups) = (STEP_DEPTH / depth, BLOCK_ROWS / rows);
        let usual = SimtTiling { rows, depth, lanes, groups, staged, ..natural };
        let tall = SimtTiling { groups: 2 * groups, ..usual };
        // Twice the bytes are in flight, for which only the fewest tokens leave the registers.
        let long = SimtTiling { rows: 2 * rows, lanes: 2 * lanes, groups: groups / 2, ..usual };
        let is_light = || match &self.problem.dots[..] {
            [[_, w]] => long.rows * loaded_words(&self.problem, w, depth) <= MOST_FETCHED_WORDS,
            _ => false,
        };
        match natural.tokens {
            // With nothing to decode, tiles are faster.
            64.. if self.has_wide_weights() => Vec::new(),
            64.. => vec![tall, usual],
            ..32 if reads_along_rows && !staged && is_light() => vec![long, usual],
            _ => vec![usual, tall],
        }
    }

    /// Plain arrays of bytes or more, or a second `dot`, would take too many registers.
    fn by_fma(&self, natural: SimtTiling) -> Vec<SimtTiling> {
        let suits = self.best_tier() == Tier::Subgroups
            && self.problem.dots.len() == 1
            && self.traits.layout != WeightRoute::Columns
            && self.natural(natural.tier, 1).depth >= 32;
        let (rows, depth, staged) = (4, 32, natural.staged && !self.has_whole_records());
        let (lanes, groups) = (STEP_DEPTH / depth, BLOCK_ROWS / rows);
        Vec::from_iter(suits.then_some(SimtTiling {
            rows,
            depth,
            lanes,
            groups,
            staged,
            ..natural
        }))
    }
}
