//! NVIDIA's family for products of few rows, where reading the weights is the whole cost.
//!
//! Each block streams its own rows of the weights along all of K, so nothing is added across
//! blocks. On Hopper it keeps to half a processor, and copies into shared memory from before the
//! previous launch has ended. Elsewhere each lane loads its next words while it multiplies.

mod across;
mod banks;
mod block;
mod cost;
mod deal;
mod groups;
mod layout;
mod operands;
mod product;
mod quantize;
mod ring;
mod search;
mod shape;
mod share;
mod slab;
mod stage;
mod sums;
mod warm;

use super::problem::{Problem, dim};
use super::scratch::Scratch;
use crate::Error;
use crate::plan::{Candidate, Family, Space};
use deal::Scaling;
use gemmc_bundle::{Formula, Geometry, NO_RULE, Numerics, Variant};
use gemmc_dsl::model::{Knobs, Unit};
use layout::Layout;
use operands::{Operands, TILE_ROWS};
use search::Ranked;
use shape::{Shape, TILE_TOKENS};
use std::collections::HashMap;
use std::sync::Arc;

const MOST_TOKENS: u32 = 2 * TILE_TOKENS;
const MOST_WARPS: u32 = 15;

pub struct Streaming;

/// Makes candidates, ranking the deals once for all the shapes that share them.
struct Planner<'p> {
    operands: Arc<Operands<'p>>,
    deals: HashMap<(u32, u32, u32, bool), Vec<Ranked>>,
}

impl Family for Streaming {
    fn own<'p>(&self, problem: &'p Problem<'p>, space: Space) -> Vec<Candidate<'p>> {
        let Some(operands) = Operands::of(problem) else { return Vec::new() };
        let grouped = operands.grouped().map(|it| Planner::new(it).offer(&[4, TILE_TOKENS], space));
        let counts: &[u32] = match (operands.problem.rows.is_empty(), space, operands.quantized) {
            (true, ..) => &[1],
            (_, Space::Wide, _) => &[1, 2, 4, 8, 16],
            (.., Some(_)) => &[1, 4, 8],
            _ => &[1, 8],
        };
        let own = Planner::new(operands).offer(counts, space);
        own.into_iter().chain(grouped.into_iter().flatten()).collect()
    }

    fn scheduled<'p>(
        &self,
        problem: &'p Problem<'p>,
        knobs: &Knobs,
        few_rows: bool,
    ) -> Option<Candidate<'p>> {
        let operands = Operands::of(problem).filter(|it| it.problem.rows == problem.rows)?;
        let mut planner = Planner::new(operands);
        let natural = planner.natural(TILE_TOKENS);
        let own_tile = few_rows.then_some([natural.tokens, TILE_ROWS, natural.span]);
        let [tokens, rows, span] = knobs.tile.or(own_tile)?;
        let stages = knobs.stages.unwrap_or(natural.stages);
        let suits = (1..=MOST_TOKENS).contains(&tokens)
            && rows == TILE_ROWS
            && [64, 128, 256].contains(&span)
            && span >= planner.operands.shortest_span()
            && (2..=Shape::MOST_STAGES).contains(&stages)
            && knobs.warps.is_none_or(|warps| (1..=MOST_WARPS).contains(&warps))
            && (knobs.split_k.unwrap_or(1), knobs.cluster.unwrap_or(1)) == (1, 1)
            && knobs.unit.is_none_or(|unit| unit == Unit::Matrix);
        let shape = suits.then_some(Shape { tokens, span, stages, ..natural })?;
        match knobs.warps {
            Some(warps) => planner.candidate(Shape { warps, ..shape }),
            None => planner.first_that_fits(shape),
        }
    }
}

impl<'p> Planner<'p> {
    fn new(operands: Operands<'p>) -> Planner<'p> {
        Planner { operands: Arc::new(operands), deals: HashMap::new() }
    }

    /// The variants for each of these numbers of tokens.
    fn offer(&mut self, counts: &[u32], space: Space) -> Vec<Candidate<'p>> {
        let mut candidates = Vec::new();
        for (&tokens, ragged) in counts.iter().flat_map(|count| [(count, false), (count, true)]) {
            let own = Shape { ragged, ..self.natural(tokens) };
            if ragged && (self.operands.ragged_grain(own.span).is_none() || tokens > TILE_TOKENS) {
                continue;
            }
            match space {
                Space::Default => candidates.extend(self.first_that_fits(own)),
                Space::Wide => candidates.extend(self.neighbours(own)),
            }
        }
        candidates
    }

    fn natural(&self, tokens: u32) -> Shape {
        let it = &self.operands;
        let span = match tokens > TILE_TOKENS {
            true => it.natural_span().min(128).max(it.shortest_span()),
            false => it.natural_span(),
        };
        // With the warp that copies, eight leave a thread 96 registers and seven leave it 128.
        // Blocks of the two kinds cannot share a processor, so the format has no say in this.
        let warps = match it.problem.arch.is_hopper {
            true if tokens <= 2 && it.quantized.is_none() => 8,
            true => 7,
            false => 4,
        };
        Shape { tokens, warps, span, ragged: false, stages: Shape::MOST_STAGES, deal: 0 }
    }

    fn first_that_fits(&mut self, shape: Shape) -> Option<Candidate<'p>> {
        [shape.warps, 6, 5, 3, 2, 1]
            .into_iter()
            .find_map(|warps| self.candidate(Shape { warps, ..shape }))
    }

    /// The shapes that are worth measuring against `own`.
    fn neighbours(&mut self, own: Shape) -> Vec<Candidate<'p>> {
        let mut shapes = vec![
            own,
            Shape { warps: if own.warps == 8 { 7 } else { 8 }, ..own },
            Shape { deal: 1, ..own },
            Shape { span: own.span / 2, ..own },
        ];
        shapes.retain(|shape| {
            (self.operands.shortest_span()..=256).contains(&shape.span)
                && (!shape.ragged || self.operands.ragged_grain(shape.span).is_some())
        });
        shapes.into_iter().filter_map(|shape| self.candidate(shape)).collect()
    }

    fn candidate(&mut self, shape: Shape) -> Option<Candidate<'p>> {
        let it = self.operands.clone();
        let deals =
            self.deals.entry((shape.tokens, shape.span, shape.registers(&it), shape.ragged));
        let ranked = deals.or_insert_with(|| search::deals(&it, &shape)).get(shape.deal)?;
        let layout = Layout::new(&it, &shape, ranked)?;
        let name = shape.name() + if it.is_grouped { "-grouped" } else { "" };
        Some(Candidate::new(name, move || variant(&it, &shape, &layout)))
    }
}

fn variant(it: &Operands, shape: &Shape, layout: &Layout) -> Result<Variant, Error> {
    let problem = &it.problem;
    let is_not_empty = problem.is_not_zero(problem.kernel.summed);
    let depth = [is_not_empty, problem.depth_is_multiple_of(shape.grain(it))];
    let grouping = Vec::from_iter(it.is_grouped.then(|| groups::need(problem)));
    let matrices =
        if it.is_grouped { dim(super::routing::experts(problem)) } else { Formula::Const(1) };
    let (tile, scratch) = ([shape.tokens, TILE_ROWS, shape.span], Scratch::new(problem));
    Ok(Variant {
        name: shape.name(),
        rule: NO_RULE,
        when: problem.m().at_most(matrices * 4 * MOST_TOKENS),
        needs: [&depth[..], &it.needs, &grouping].concat(),
        features: Vec::new(),
        cost: cost::nanoseconds(it, shape, layout),
        workspace: scratch.bytes(),
        steps: scratch.steps(block::lower(it, shape, layout)),
        geometry: Geometry {
            stages: if layout.stage.bytes > 0 { shape.stages } else { 0 },
            unit: "matrix".into(),
            ..problem.geometry("streaming", tile, shape.warps)
        },
        numerics: numerics(it, layout),
    })
}

fn numerics(it: &Operands, layout: &Layout) -> Numerics {
    let (deal, analysis) = (&layout.deal, &it.weights[0].analysis);
    let steps = deal.segments.iter().map(|segment| segment.steps.len() as u32);
    let (rounded, depth) = match deal.scaling {
        Scaling::Weights => (analysis.half_numerics(it.half), 8 * steps.sum::<u32>()),
        sums => (analysis.code_numerics(it.half), 16 / sums.groups() * steps.max().unwrap_or(1)),
    };
    Numerics { truncated_sum_bits: Some(24), drain_depth: Some(depth), ..rounded }
}
