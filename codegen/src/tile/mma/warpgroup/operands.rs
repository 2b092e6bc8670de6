//! Which product instruction serves a problem, and how each operand gets to it.
//!
//! Only the A operand can come from registers, so that is the one whose format may be decoded.
//! A B that the tensor core cannot read as it is goes through the workspace first.

use gemmc_bundle::Numerics;
use gemmc_dsl::model::Precision;
use gemmc_element::Elem;
use gemmc_ir::{Builder, Half, MatrixUnit, Value};

use super::blocks;
use super::packed::K_ALIGN;
use super::scales::{BySide, Scales};
use super::tiling::WarpgroupTiling;
use crate::arch::{Atom, AtomKind};
use crate::decode::Code;
use crate::index::gcd;
use crate::lower::problem::Problem;
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::tile::feed::Feed;
use crate::tile::operand::tma::{MMA_K_BYTES, OFFSETS};
use crate::tile::prepass::cast::cast_operand;
use crate::tile::prepass::quantized::{Arrangement, GroupSums, quantize_arranged};
use crate::tile::scheduler::routing::Routing;

/// The language's limit on the depth of a sum in fp8. It also keeps integer sums exact.
pub const PROMOTION_K: u32 = 128;
#[derive(Clone, Debug)]
pub struct OperandB {
    /// Dense, in the tensor core's type.
    pub codes: Source,
    /// If it was quantized: each group's scale, and then its [`GroupSums`] if an A operand has an
    /// offset.
    pub factors: Vec<Source>,
    /// The depth that a word of them covers; `None` for the whole row.
    pub group: Option<u32>,
}

#[derive(Clone, Debug)]
pub struct WarpgroupOperands {
    /// The distinct operands on each side.
    pub a_operands: Vec<Source>,
    pub b_operands: Vec<OperandB>,
    /// Of the operands whose place above their dense codes have taken.
    pub scales: BySide<Scales>,
    /// For each `dot`, its position in both.
    pub dots: Vec<[usize; 2]>,
    pub atom: Atom,
    pub elems: [Elem; 2],
    pub feed: Feed,
    /// The depth after which the tensor core's accumulators are scaled and added to the true ones.
    pub promotion: Option<u32>,
    /// The depth whose offsets the tensor core multiplies at once by their groups' sums. Without
    /// it, they are added in with each promotion.
    pub offsets_depth: Option<u32>,
    /// With the launches that convert B.
    pub scratch: Scratch,
    pub routing: Option<Routing>,
}

impl WarpgroupOperands {
    pub fn new(problem: &Problem, shape: &WarpgroupTiling) -> Option<WarpgroupOperands> {
        let has_codes = shape.is_async() && problem.common_precision()? == Precision::Codes;
        let apart = has_codes.then(|| WarpgroupOperands::of(problem, shape, true)).flatten();
        apart.or_else(|| WarpgroupOperands::of(problem, shape, false))
    }

    /// Scales are `apart` if consumers load them for codes that need no decoding.
    fn of(problem: &Problem, shape: &WarpgroupTiling, apart: bool) -> Option<WarpgroupOperands> {
        let mut sides = [Vec::new(), Vec::new()];
        let mut position = |side: usize, source: &Source| {
            let known = sides[side].iter().position(|known| known == source);
            known.unwrap_or_else(|| {
                sides[side].push(source.clone());
                sides[side].len() - 1
            })
        };
        let dots = problem.dots.iter().map(|[a, b]| [position(0, a), position(1, b)]).collect();
        let (mut scratch, stated) = (Scratch::new(problem), problem.transposed());
        let routing = shape.routed.then(|| Routing::new(&stated, &mut scratch, shape.columns));
        let scales = match apart {
            true => take_scales(problem, shape, &mut sides, &mut scratch)?,
            false => sides.each_ref().map(|side| vec![None; side.len()]),
        };
        let [a_operands, b_operands] = sides;
        let scaled = blocks::atom_for(problem, shape, [&a_operands, &b_operands]);
        let scaled = scaled.filter(|_| problem.common_precision() == Some(Precision::Codes));
        let (elems, feed, promotion) = match problem.common_precision()? {
            _ if let Some((_, elems)) = scaled => {
                (elems, if elems[0] == Elem::E2M1 { Feed::Raw(8) } else { Feed::Fp8 }, None)
            }
            Precision::Single => return None,
            Precision::Half(elem) => ([elem; 2], Feed::Halves(Half::of(elem)?), None),
            // The tensor cores truncate to `tf32` by themselves.
            Precision::Cast(Elem::TF32) => ([Elem::TF32; 2], Feed::Rounded(Elem::F32), None),
            // As in the other families, a format's value is evaluated in the type that it is cast to.
            Precision::Cast(elem) if a_operands.iter().all(|it| it.dense_elem().is_none()) => {
                ([elem; 2], Feed::Halves(Half::of(elem)?), None)
            }
            Precision::Cast(elem) => ([elem; 2], Feed::Rounded(elem), None),
            Precision::Codes => {
                let has_fp8 = problem.arch.atoms_of(shape.atom).any(|atom| atom.elem == Elem::E4M3);
                code_unit(&a_operands, &b_operands, has_fp8)?
            }
        };
        let suits =
            |atom: &&Atom| atom.takes(elems) && atom.shape[2] * atom.elem.bytes() == MMA_K_BYTES;
        let atom =
            scaled.map(|it| it.0).or(problem.arch.atoms_of(shape.atom).find(suits).copied())?;
        // Weights are never dequantized into memory, which would take the format's point away.
        let by_weights = |weights: &Source| {
            let is_format = weights.dense_elem().is_none() || apart;
            is_format && (shape.swapped || weights.is_const)
        };
        let suits = |b_operand: &Source| {
            let is_activation = b_operand.dense_elem().is_some()
                || !b_operand.is_const && a_operands.iter().all(by_weights);
            let is_scaled = b_operand.is_quantized() || b_operand.dense_elem().is_none();
            let takes_scales = promotion.is_some() || scaled.is_some();
            is_activation && b_operand.ids.is_none() && (takes_scales || !is_scaled)
        };
        if a_operands.iter().any(Source::is_quantized)
            || !b_operands.iter().all(suits)
            || apart && (feed != Feed::Raw(4) || promotion != Some(PROMOTION_K))
        {
            return None;
        }
        let is_grouped = |depth: &u32| {
            a_operands.iter().all(|a_operand| {
                a_operand.analysis.has_offset() && a_operand.analysis.group == *depth
            })
        };
        let offsets_depth = promotion
            .filter(|depth| *depth <= K_ALIGN && is_grouped(depth))
            .map(|depth| OFFSETS * depth);
        let pays = |&depth: &u32| {
            shape.is_async()
                && !shape.is_narrow()
                && !shape.routed
                && shape.depth.is_none_or(|step| step.is_multiple_of(depth))
        };
        let offsets_depth = offsets_depth.filter(pays);
        let arrangement = Arrangement {
            codes: Some(elems[1]).filter(|elem| elem.bits() != 8),
            in_blocks: scaled.is_some(),
            sums: match a_operands.iter().any(|a_operand| a_operand.analysis.has_offset()) {
                true if offsets_depth.is_some() => GroupSums::Split,
                true => GroupSums::LikeScales,
                false => GroupSums::Unwanted,
            },
            factors_along: if shape.routed { &[] } else { &problem.columns },
        };
        let mut convert = |source: &Source| match source.scaled_bytes() {
            Some(_) => {
                let made = quantize_arranged(&stated, &mut scratch, source, arrangement)?;
                let factors = [made.scales].into_iter().chain(made.sums).collect();
                let group =
                    made.group.map(|group| if scaled.is_some() { 4 * group } else { group });
                Some(OperandB { codes: made.codes, factors, group })
            }
            None => {
                let codes = readable(&stated, &mut scratch, source, elems[1], shape.routed);
                Some(OperandB { codes, factors: Vec::new(), group: None })
            }
        };
        let b_operands = b_operands.iter().map(&mut convert).collect::<Option<_>>()?;
        Some(WarpgroupOperands {
            a_operands,
            b_operands,
            scales,
            dots,
            atom,
            elems,
            feed,
            promotion,
            offsets_depth,
            scratch,
            routing,
        })
    }

    pub fn loads_scales(&self) -> bool {
        self.scales.iter().flatten().any(Option::is_some)
    }

    /// Whether the A operand may be fetched before the previous launch has ended.
    pub fn a_operands_are_ready(&self) -> bool {
        self.a_operands.iter().all(Source::is_ready)
    }

    pub fn b_operands_are_ready(&self) -> bool {
        self.b_operands.iter().all(|b_operand| b_operand.codes.is_ready())
    }

    /// What a stage must hold a multiple of, for the sake of scales and offsets.
    pub fn least_depth(&self) -> u32 {
        self.offsets_depth.or(self.promotion).unwrap_or(0)
    }

    /// The elements along K in so many bytes, as the tensor core takes them.
    pub fn depth_of(&self, bytes: u32) -> u32 {
        self.atom.shape[2] * bytes / MMA_K_BYTES
    }

    /// The bytes that so many elements along K take.
    pub fn bytes_of(&self, b: &Builder, depth: Value) -> Value {
        match self.depth_of(1) {
            packing @ 2.. => b.div(depth, packing),
            _ => b.mul(depth, self.elems[0].bytes()),
        }
    }

    /// K must be a multiple of this where A is decoded. A last short k-tile advances by it.
    pub fn grain(&self) -> u32 {
        K_ALIGN.max(self.atom.shape[2])
    }

    /// The depth that shares a scale, if the MMA applies that.
    pub fn block_group(&self) -> Option<u32> {
        let AtomKind::Mma(MatrixUnit::BlockScaled { group, .. }) = self.atom.kind else {
            return None;
        };
        Some(group.into())
    }

    pub fn numerics(&self) -> Numerics {
        let bits = self.atom.sum_bits();
        // The offsets' two parts leave out a term of that size.
        let truncated_sum_bits =
            self.offsets_depth.map_or(bits, |_| Some(bits.unwrap_or(22).min(22)));
        Numerics {
            truncated_sum_bits,
            promotion_depth: self.promotion,
            ..self.feed.numerics(&self.a_operands)
        }
    }
}

/// Puts dense codes in the place of each A, and of each B whose columns share their scales, and gives
/// those. Activations are quantized into an A only beside such a B.
fn take_scales(
    problem: &Problem,
    shape: &WarpgroupTiling,
    sides: &mut [Vec<Source>; 2],
    scratch: &mut Scratch,
) -> Option<BySide<Scales>> {
    let stored = |source: &Source| {
        let suits = source.analysis.group.is_multiple_of(PROMOTION_K)
            && (source.ids.is_none() || shape.routed);
        Some((source.stored_bytes().filter(|_| suits)?, Some(Scales::Declared(source.clone()))))
    };
    let shared = |source: &Source| {
        let is_shared = source.analysis.scale_rows().is_multiple_of(shape.columns.into());
        stored(source).filter(|_| is_shared && !shape.routed)
    };
    let of_b: Option<Vec<_>> = sides[1].iter().map(shared).collect();
    let of_a = |source: &Source| match source.quantization() {
        Some((_, group)) if of_b.is_some() && group.unwrap_or(0).is_multiple_of(PROMOTION_K) => {
            let plain = Arrangement {
                codes: None,
                in_blocks: false,
                sums: GroupSums::Unwanted,
                factors_along: &[],
            };
            let made = quantize_arranged(problem, scratch, source, plain)?;
            Some((made.codes, Some(Scales::Computed(made.scales, group))))
        }
        None if of_b.is_some() && source.dense_elem().is_some() => Some((source.clone(), None)),
        _ => stored(source),
    };
    let of_a: Vec<_> = sides[0].iter().map(of_a).collect::<Option<_>>()?;
    let of_b = of_b.unwrap_or_else(|| sides[1].iter().map(|it| (it.clone(), None)).collect());
    let [(a, a_scales), (b, b_scales)] = [of_a, of_b].map(|side| side.into_iter().unzip());
    *sides = [a, b];
    // A lane has the scale of one row.
    (shape.mma_rows <= 2).then_some([a_scales, b_scales])
}

/// A dense first operand of `stated`, or a copy that the tensor core can read as `elem`.
fn readable(
    stated: &Problem,
    scratch: &mut Scratch,
    source: &Source,
    elem: Elem,
    is_gathered: bool,
) -> Source {
    let runs_along_k = source.dims.last() == Some(&stated.kernel.summed);
    match source.holds(elem) && (runs_along_k || elem.bits() == 16 && !is_gathered) {
        true => source.clone(),
        false => cast_operand(stated, scratch, source, elem, None),
    }
}

/// How to multiply exact codes: in eight bits where the tensor core has a product for them, else in
/// `f16`.
fn code_unit(
    a_operands: &[Source],
    b_operands: &[Source],
    has_fp8: bool,
) -> Option<([Elem; 2], Feed, Option<u32>)> {
    let b_codes = |b_operand: &Source| match b_operand.scaled_bytes() {
        Some((elem, group)) => Some((elem, group.unwrap_or(0))),
        None => b_operand.dense_elem().filter(|elem| elem.bits() == 8).map(|elem| (elem, 0)),
    };
    let b_operands = b_operands.iter().map(b_codes).collect::<Option<Vec<_>>>()?;
    let groups = a_operands
        .iter()
        .map(|a_operand| a_operand.analysis.group)
        .chain(b_operands.iter().map(|r| r.1));
    let promotion = groups.map(u64::from).fold(PROMOTION_K.into(), gcd) as u32;
    let has_offset = a_operands.iter().any(|a_operand| a_operand.analysis.has_offset());
    if promotion < 16 || has_offset && b_operands.iter().any(|&(_, group)| group != promotion) {
        return None;
    }
    let byte_codes = |source: &Source| byte_codes(source, b_operands[0].0.is_float());
    let in_bytes = byte_codes(&a_operands[0]).filter(|&(a_operand, feed)| {
        let pairs = |&(b_operand, _): &(Elem, u32)| {
            b_operand == b_operands[0].0 && b_operand.is_float() == a_operand.is_float()
        };
        let agree = a_operands.iter().all(|other| byte_codes(other) == Some((a_operand, feed)));
        agree
            && (has_fp8 || !a_operand.is_float())
            && promotion >= if a_operand.is_float() { PROMOTION_K } else { 32 }
            && b_operands.iter().all(pairs)
    });
    let fits_halves =
        a_operands.iter().all(|a_operand| a_operand.analysis.has_exact_codes(Half::F16));
    match in_bytes {
        Some((a_operand, feed)) => Some(([a_operand, b_operands[0].0], feed, Some(promotion))),
        None => fits_halves.then_some(([Elem::F16; 2], Feed::HalfCodes, Some(promotion))),
    }
}

/// The 8-bit type that holds an A operand's codes exactly, a float if they are to meet one.
fn byte_codes(source: &Source, meets_float: bool) -> Option<(Elem, Feed)> {
    let analysis = &source.analysis;
    match (source.dense_elem(), analysis.code) {
        (Some(elem), _) => (elem.bits() == 8).then_some((elem, Feed::Raw(4))),
        (_, Code::Float(elem @ (Elem::E4M3 | Elem::E5M2))) if !analysis.has_sign() => {
            Some((elem, Feed::Raw(4)))
        }
        // An offset would leave the few bits of a sum in fp8 to cancel.
        _ if meets_float && !analysis.has_offset() => Some((analysis.fp8_codes()?, Feed::Fp8)),
        _ => analysis.byte_codes().filter(|b| b.shift == 0).map(|_| (Elem::Int(8), Feed::Bytes)),
    }
}
