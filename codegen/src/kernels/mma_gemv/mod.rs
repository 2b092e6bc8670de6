//! NVIDIA's family for products of few rows, where reading the weights is the whole cost.
//!
//! Each block streams its own rows of the weights along all of K, so nothing is added across
//! blocks. One warp copies them into shared memory. Where launches overlap and an SM has the room,
//! a block keeps to half of it, and copies from before the previous launch has ended.

mod cost;
mod kernel;
mod plan;

use std::sync::Arc;

use crate::lower::Variant;
use gemmc_bundle::{Formula, Geometry, Numerics};
use gemmc_dsl::model::{Knobs, Unit};

use crate::Error;
use crate::arch::{Arch, AtomKind, MatrixUnit};
use crate::lower::problem::{Problem, dim, distinct};
use crate::lower::scratch::Scratch;
use crate::plan::{Candidate, Family, Space};
use crate::slowness::{Profile, Reason, Rows, objections};
use crate::tile::atom::MmaAtom;
use crate::tile::mma::skinny::k_order::Scaling;
use crate::tile::mma::skinny::operands::{SkinnyOperands, TILE_ROWS};
use crate::tile::mma::skinny::search::k_orders;
use crate::tile::mma::skinny::shape::{SkinnyTiling, TILE_TOKENS};
use crate::tile::scheduler::groups::grouping_need;
use crate::tile::scheduler::routing::experts;
use plan::Plan;

const MOST_TOKENS: u32 = 2 * TILE_TOKENS;
const MOST_WARPS: u32 = 15;

pub struct MmaGemv;

/// Makes candidates.
struct Planner<'p> {
    operands: Arc<SkinnyOperands<'p>>,
    /// The launch is to hold other parts too.
    is_shared: bool,
}

impl Family for MmaGemv {
    fn profile(&self) -> Profile {
        let has = |arch: &Arch| {
            MmaAtom::m16n8k16(arch, AtomKind::Mma(MatrixUnit::Nvidia), gemmc_ir::Half::F16)
                .is_some()
        };
        Profile { name: "streaming", rows: Rows::Few, hardware: Some(("Ampere's `mma.sync`", has)) }
    }

    fn objection(&self, problem: &Problem) -> Option<Reason> {
        let problem = &problem.with_weights_second();
        let fits = |run: Option<u32>| {
            run.is_some_and(|it| it.is_power_of_two() && (8..=256).contains(&it))
        };
        objections::true_f32(problem)
            .or_else(|| objections::tf32(problem))
            .or_else(|| objections::two_formats_in_a_product(problem))
            .or_else(|| objections::unlike_products(problem))
            .or_else(|| objections::not_along_k(problem))
            .or_else(|| objections::several_columns(problem))
            .or_else(|| objections::quantized_weights(problem))
            .or_else(|| objections::odd_run(problem, "a power of two from 8 to 256", fits))
            .or_else(|| objections::inexact_codes(problem))
    }

    fn own<'p>(&self, problem: &'p Problem<'p>, space: Space) -> Vec<Candidate<'p>> {
        let Some(operands) = SkinnyOperands::of(problem) else { return Vec::new() };
        let grouped = operands.grouped().map(|it| Planner::new(it).offer(&[4, TILE_TOKENS], space));
        let counts: &[u32] = match (operands.problem.rows.is_empty(), space, operands.quantized) {
            (true, ..) => &[1],
            (_, Space::Wide, _) => &[1, 2, 4, 8, 16],
            (.., Some(_)) => &[1, 4, 8],
            _ => &[1, 2, 8],
        };
        let own = Planner::new(operands).offer(counts, space);
        own.into_iter().chain(grouped.into_iter().flatten()).collect()
    }

    /// Every block would repeat the part before for all of its tokens, so only one token has that.
    fn fused<'p>(&self, problem: &'p Problem<'p>) -> Vec<Candidate<'p>> {
        let Some(operands) = SkinnyOperands::of(problem) else { return Vec::new() };
        let is_single = problem.before.is_some() || operands.problem.rows.is_empty();
        let counts = &[1, TILE_TOKENS][..2 - usize::from(is_single)];
        Planner { is_shared: true, ..Planner::new(operands) }.offer(counts, Space::Default)
    }

    fn scheduled<'p>(
        &self,
        problem: &'p Problem<'p>,
        knobs: &Knobs,
        few_rows: bool,
    ) -> Option<Candidate<'p>> {
        let operands = SkinnyOperands::of(problem).filter(|it| it.problem.rows == problem.rows)?;
        let planner = Planner::new(operands);
        let natural = planner.natural(TILE_TOKENS);
        let own_tile = few_rows.then_some([natural.tokens, TILE_ROWS, natural.span]);
        let [tokens, rows, span] = knobs.tile.or(own_tile)?;
        let stages = knobs.stages.unwrap_or(natural.stages);
        let suits = (1..=MOST_TOKENS).contains(&tokens)
            && rows == TILE_ROWS
            && [64, 128, 256].contains(&span)
            && span >= planner.operands.shortest_span()
            && (2..=SkinnyTiling::MOST_STAGES).contains(&stages)
            && knobs.warps.is_none_or(|warps| (1..=MOST_WARPS).contains(&warps))
            && (knobs.split_k.unwrap_or(1), knobs.cluster.unwrap_or(1)) == (1, 1)
            && knobs.unit.is_none_or(|unit| unit == Unit::Matrix);
        let shape = suits.then_some(SkinnyTiling { tokens, span, stages, ..natural })?;
        match knobs.warps {
            Some(warps) => planner.candidate(SkinnyTiling { warps, ..shape }),
            None => planner.first_that_fits(shape),
        }
    }
}

impl<'p> Planner<'p> {
    fn new(operands: SkinnyOperands<'p>) -> Planner<'p> {
        Planner { operands: Arc::new(operands), is_shared: false }
    }

    /// The variants for each of these numbers of tokens.
    fn offer(&self, counts: &[u32], space: Space) -> Vec<Candidate<'p>> {
        let mut candidates = Vec::new();
        for (&tokens, ragged) in counts.iter().flat_map(|count| [(count, false), (count, true)]) {
            let own = SkinnyTiling { ragged, ..self.natural(tokens) };
            let is_rare = tokens > TILE_TOKENS || tokens == 2 && space == Space::Default;
            let own = match self.operands.ragged_grain(own.span) {
                _ if ragged && is_rare => continue,
                // Where a span cannot end early, a shorter one suits more depths.
                None if ragged && own.span > self.operands.shortest_span() && !self.is_shared => {
                    SkinnyTiling { ragged: false, span: own.span / 2, ..own }
                }
                None if ragged => continue,
                _ => own,
            };
            match space {
                Space::Default => candidates.extend(self.first_that_fits(own)),
                Space::Wide => candidates.extend(self.neighbours(own)),
            }
        }
        candidates
    }

    fn natural(&self, tokens: u32) -> SkinnyTiling {
        let it = &self.operands;
        let span = match tokens > TILE_TOKENS {
            true => it.natural_span().min(128).max(it.shortest_span()),
            false => it.natural_span(),
        };
        // With the warp that copies, eight leave a thread 96 registers and seven leave it 128.
        // Blocks of the two kinds cannot share an SM, so the format has no say in this.
        let is_tight =
            it.problem.arch.has.dependent_launch && (tokens > 2 || it.quantized.is_some());
        let warps = if is_tight { 7 } else { 8 };
        SkinnyTiling {
            tokens,
            warps,
            span,
            ragged: false,
            stages: SkinnyTiling::MOST_STAGES,
            k_order: 0,
        }
    }

    fn first_that_fits(&self, shape: SkinnyTiling) -> Option<Candidate<'p>> {
        [shape.warps, 6, 5, 3, 2, 1]
            .into_iter()
            .find_map(|warps| self.candidate(SkinnyTiling { warps, ..shape }))
    }

    /// The shapes that are worth measuring against `own`.
    fn neighbours(&self, own: SkinnyTiling) -> Vec<Candidate<'p>> {
        let mut shapes = vec![
            own,
            SkinnyTiling { warps: if own.warps == 8 { 7 } else { 8 }, ..own },
            SkinnyTiling { k_order: 1, ..own },
            SkinnyTiling { span: own.span / 2, ..own },
        ];
        let more =
            if self.operands.problem.arch.has.dependent_launch { &[4][..] } else { &[4, 11] };
        shapes.extend(more.iter().map(|&warps| SkinnyTiling { warps, ..own }));
        shapes.retain(|shape| {
            (self.operands.shortest_span()..=256).contains(&shape.span)
                && (!shape.ragged || self.operands.ragged_grain(shape.span).is_some())
        });
        shapes.into_iter().filter_map(|shape| self.candidate(shape)).collect()
    }

    fn candidate(&self, shape: SkinnyTiling) -> Option<Candidate<'p>> {
        let it = self.operands.clone();
        let plan = Plan::new(&it, &shape, k_orders(&it, &shape).get(shape.k_order)?)?;
        let name = shape.name(self.is_shared)
            + if it.is_grouped { "-grouped" } else { "" }
            + if self.is_shared && !plan.is_staged() { "-direct" } else { "" };
        Some(Candidate::new(name, move || variant(&it, &shape, &plan)))
    }
}

fn variant(it: &SkinnyOperands, shape: &SkinnyTiling, plan: &Plan) -> Result<Variant, Error> {
    let problem = &it.problem;
    let is_not_empty = problem.is_not_zero(problem.kernel.summed);
    let depth = [is_not_empty, problem.depth_is_multiple_of(shape.grain(it))];
    let grouping = Vec::from_iter(it.is_grouped.then(|| grouping_need(problem)));
    let matrices = if it.is_grouped { dim(experts(problem)) } else { Formula::Const(1) };
    let (tile, scratch) = ([shape.tokens, TILE_ROWS, shape.span], Scratch::new(problem));
    let geometry = Geometry {
        stages: if plan.is_staged() { shape.stages } else { 0 },
        unit: "matrix".into(),
        ..problem.geometry("streaming", tile, shape.warps)
    };
    let staged = plan.weights.iter().flat_map(|stage| stage.needs.clone());
    let (step, fused) = kernel::lower(it, shape, plan);
    Ok(Variant {
        when: problem.m().at_most(matrices * 4 * MOST_TOKENS),
        needs: distinct(
            [&depth[..], &it.needs, &grouping, &plan.needs, &fused]
                .concat()
                .into_iter()
                .chain(staged),
        ),
        numerics: numerics(it, plan),
        ..scratch.variant(step, geometry, cost::nanoseconds(it, shape, plan))
    })
}

fn numerics(it: &SkinnyOperands, plan: &Plan) -> Numerics {
    let (k_order, analysis) = (&plan.k_order, &it.weights[0].analysis);
    let steps = k_order.segments.iter().map(|segment| segment.steps.len() as u32);
    let (rounded, depth) = match k_order.scaling {
        Scaling::Weights => (analysis.half_numerics(it.half), 8 * steps.sum::<u32>()),
        sums => (analysis.code_numerics(it.half), 16 / sums.groups() * steps.max().unwrap_or(1)),
    };
    Numerics { truncated_sum_bits: Some(24), promotion_depth: Some(depth), ..rounded }
}
