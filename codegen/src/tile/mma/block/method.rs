//! Whether an instruction can do a problem's products within the language's numerics, and how.

use std::sync::Arc;

use gemmc_bundle::Numerics;
use gemmc_dsl::model::{Conversion, Precision};
use gemmc_element::Elem;
use gemmc_ir::Half;

use crate::arch::AtomKind;
use crate::decode::Analysis;
use crate::index::gcd;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::atom::MmaAtom;

#[derive(Clone, Debug)]
pub struct BlockFeed {
    pub atom: MmaAtom,
    /// Exact codes are multiplied, and their sums scaled after this depth. With `None`, values are.
    pub group: Option<u32>,
}

/// The codes of an operand, as the product will find them.
struct Codes {
    analysis: Arc<Analysis>,
    /// The run that shares its factors; 0 for all of K.
    group: u32,
    is_scaled: bool,
}

impl Codes {
    fn of(source: &Source) -> Codes {
        let analysis = source.analysis.clone();
        match source.quantization() {
            Some((elem, group)) => {
                let analysis = Arc::new(Analysis::dense(elem));
                Codes { analysis, group: group.unwrap_or(0), is_scaled: true }
            }
            _ => {
                let is_scaled = analysis.has_scale() || analysis.has_offset();
                Codes { group: analysis.group, is_scaled, analysis }
            }
        }
    }

    fn fit(&self, elem: Elem) -> bool {
        match elem {
            // A shift would have to be taken out of the sums again, which rounds.
            Elem::Int(8) => self.analysis.byte_codes().is_some_and(|codes| codes.shift == 0),
            Elem::E4M3 => self.analysis.fp8_codes().is_some(),
            Elem::F16 => self.analysis.has_exact_codes(Half::F16),
            _ => false,
        }
    }
}

impl BlockFeed {
    /// Every method that suits `problem`, fastest first. The last takes anything.
    pub fn all(problem: &Problem) -> Vec<BlockFeed> {
        let all = MmaAtom::of_warps(problem.arch).into_iter();
        all.filter_map(|atom| BlockFeed::new(problem, atom)).collect()
    }

    fn new(problem: &Problem, atom: MmaAtom) -> Option<BlockFeed> {
        let (elem, depth) = (atom.elem, atom.shape[2]);
        let dots: Vec<[Codes; 2]> =
            problem.dots.iter().map(|dot| dot.each_ref().map(Codes::of)).collect();
        let operands = || dots.iter().flatten();
        let takes_values = match problem.common_precision() {
            _ if elem == Elem::F32 => true,
            Some(Precision::Cast(wanted) | Precision::Half(wanted)) => wanted == elem,
            Some(Precision::Codes) if elem == Elem::F16 => {
                let lacks_codes = |codes: &Codes| !codes.analysis.has_codes();
                // Activations that are quantized to integers are promised the accuracy of f32.
                let is_promised = problem.dots.iter().flatten().any(|source| {
                    matches!(
                        source.conversion,
                        Some(Conversion::Quantize { elem: Elem::Int(8), .. })
                    )
                });
                !is_promised && dots.iter().all(|dot| dot.iter().any(lacks_codes))
                    || operands().all(|codes| !codes.is_scaled && codes.fit(elem))
            }
            _ => false,
        };
        if takes_values {
            return Some(BlockFeed { atom, group: None });
        }
        // A group's operands all wait in registers.
        let longest = if atom.kind == AtomKind::Simt { 8 * depth } else { 4 * depth };
        let group =
            operands().fold(longest.into(), |run, codes| gcd(run, codes.group.into())) as u32;
        let has_two_offsets =
            |dot: &[Codes; 2]| dot.iter().all(|codes| codes.analysis.has_offset());
        let takes_codes = problem.common_precision() == Some(Precision::Codes)
            && atom.kind != AtomKind::Cooperative
            && group >= depth.max(8)
            && operands().all(|codes| codes.fit(elem))
            && !dots.iter().any(has_two_offsets);
        takes_codes.then_some(BlockFeed { atom, group: Some(group) })
    }

    /// The depth that is multiplied at a time.
    pub fn stride(&self) -> u32 {
        self.group.unwrap_or(self.atom.shape[2])
    }

    pub fn numerics(&self, problem: &Problem) -> Numerics {
        let MmaAtom { elem, sum_bits, .. } = self.atom;
        let mut numerics = Numerics {
            truncated_sum_bits: sum_bits,
            promotion_depth: sum_bits.and(self.group),
            ..Numerics::default()
        };
        let Some(half) = Half::of(elem).filter(|_| self.group.is_none()) else { return numerics };
        for dot in &problem.dots {
            let mut roundings = 0;
            for source in dot {
                let own = source.analysis.half_numerics(half);
                roundings += match source.conversion {
                    Some(Conversion::Quantize { .. }) => 1,
                    _ if source.dense_elem().is_some() => 0,
                    _ => own.operand_roundings,
                };
            }
            numerics.operand_roundings = numerics.operand_roundings.max(roundings);
        }
        Numerics { operand_type: (numerics.operand_roundings > 0).then_some(elem), ..numerics }
    }
}

/// How a block's warps share a tile.
#[derive(Clone)]
pub struct BlockTiling {
    pub method: BlockFeed,
    /// Warps down and along the tile, and atoms down and along a warp's share.
    pub warps: [u32; 2],
    pub repeats: [u32; 2],
    pub dots: u32,
}

impl BlockTiling {
    /// Rows and columns.
    pub fn tile(&self) -> [u32; 2] {
        [0, 1].map(|side| self.warps[side] * self.repeats[side] * self.method.atom.shape[side])
    }

    pub fn threads(&self) -> u32 {
        self.warps[0] * self.warps[1] * self.method.atom.lanes
    }

    /// Accumulators of one thread.
    pub fn accumulators(&self) -> u32 {
        self.tile()[0] * self.tile()[1] * self.dots / self.threads()
    }
}
