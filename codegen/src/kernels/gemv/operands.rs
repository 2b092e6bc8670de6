//! What a problem's operands allow, whatever the shape.

use gemmc_element::Elem;
use gemmc_ir::Half;

use crate::decode::{Code, Lines};
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::mma::simt::cooperative::Matrices;
use crate::tile::mma::simt::registers::RegisterAtom;
use crate::tile::mma::simt::shape::{LONGEST_PIECE, Tier, WeightRoute, byte_shift, code_buffers};

pub struct Traits {
    pub layout: WeightRoute,
    pub has_byte_codes: bool,
    /// The first operand's values and the second's codes are `f16`s, and the architecture has `dot2`.
    pub has_half_codes: bool,
    /// The choices that there are for [`SimtTiling::prepared`].
    pub prepared: &'static [bool],
}

impl Traits {
    /// `None` if the family cannot serve the problem.
    fn of(problem: &Problem) -> Option<Traits> {
        let serves = |[x, w]: &[Source; 2]| {
            !w.is_quantized()
                && x.quantization().is_none_or(|(_, run)| run.unwrap_or(0).is_multiple_of(4))
        };
        let layout = |[_, w]: &[Source; 2]| {
            let lines = |buffer| w.lines(buffer, problem.kernel.summed);
            match code_buffers(w).all(|buffer| lines(buffer).is_some_and(|lines| lines.rows == 1)) {
                true => WeightRoute::Lines,
                false if w.lane_run.is_some() => WeightRoute::Interleaved,
                false => WeightRoute::Columns,
            }
        };
        let fits_bytes = |source: &Source| {
            let is_looked_up = !matches!(source.analysis.code, Code::Int { .. });
            source.analysis.byte_codes().is_some()
                && (problem.arch.has.byte_permute || !is_looked_up)
        };
        let multiplies_bytes = |(dot, [x, w]): (usize, &[Source; 2])| {
            let x_is_bytes = match x.quantization() {
                Some((elem, _)) => !elem.is_float(),
                None => fits_bytes(x) && !x.analysis.has_offset() && byte_shift(x) == 0,
            };
            x_is_bytes && fits_bytes(w) && problem.cast(dot).is_none()
        };
        let multiplies_pairs = |(dot, [x, w]): (usize, &[Source; 2])| match problem.cast(dot) {
            _ if x.is_quantized() || problem.cast(dot) != problem.cast(0) => false,
            Some(cast) => cast == Elem::F16 && w.dense_elem() == Some(cast),
            None => {
                matches!(x.dense_elem(), Some(Elem::F16 | Elem::E4M3 | Elem::E5M2))
                    && w.analysis.has_exact_codes(Half::F16)
            }
        };
        let runs = || {
            problem
                .dots
                .iter()
                .filter_map(|[x, _]| x.quantization())
                .map(|(_, run)| run.unwrap_or(0))
        };
        let fit_a_thread = runs().all(|run| run > 0 && LONGEST_PIECE.is_multiple_of(run));
        problem.dots.iter().all(serves).then(|| Traits {
            prepared: match (runs().count(), fit_a_thread) {
                (0, _) => &[false],
                (_, true) => &[false, true],
                (_, false) => &[true],
            },
            layout: problem.dots.iter().map(layout).fold(WeightRoute::Lines, WeightRoute::max),
            has_half_codes: problem.arch.has.dot2
                && problem.dots.iter().enumerate().all(multiplies_pairs),
            has_byte_codes: problem.arch.has.dot4
                && problem.dots.iter().enumerate().all(multiplies_bytes),
        })
    }
}

/// A problem with its weights second, and what their formats allow.
pub struct Oriented<'p> {
    pub problem: Problem<'p>,
    pub traits: Traits,
}

impl<'p> Oriented<'p> {
    pub fn new(problem: &Problem<'p>) -> Option<Oriented<'p>> {
        let problem = problem.with_weights_second();
        Some(Oriented { traits: Traits::of(&problem)?, problem })
    }

    pub fn lanes_in_a_warp(&self) -> u32 {
        self.problem.arch.subgroup_size.unwrap_or(32)
    }

    pub fn best_tier(&self) -> Tier {
        match self.traits {
            Traits { has_byte_codes: true, .. } => Tier::Dot4,
            Traits { has_half_codes: true, .. } => Tier::Dot2,
            _ => Tier::Subgroups,
        }
    }

    /// The one that can multiply these operands straight from registers.
    pub fn atom(&self) -> Option<RegisterAtom> {
        let suits = self.traits.layout != WeightRoute::Columns && Matrices::suit(&self.problem);
        RegisterAtom::of(&self.problem).filter(|_| suits)
    }

    pub fn has_wide_weights(&self) -> bool {
        self.problem.dots[0][1].dense_elem().is_some_and(|elem| elem.bits() > 8)
    }

    pub fn lines(&self) -> Option<Lines> {
        let weights = &self.problem.dots[0][1];
        weights.lines(code_buffers(weights).next()?, self.problem.kernel.summed)
    }
}
