//! The portable family for products of few rows. It needs no matrix unit.
//!
//! A block owns some rows of the second operand, the weights, and walks them along all of K while
//! the next step's bytes are in flight. The few rows of the first operand, the tokens, are
//! converted or quantized into shared memory on the way, so one launch does everything. A
//! direct variant, for one token, loads both operands in the step that uses them and shares nothing.
//! A split one has up to 64 tokens and many rows, and may walk only a part of K.

mod cost;
mod direct;
mod kernel;
mod menu;
mod operands;
mod shapes;
mod split;

use crate::lower::Variant;
use gemmc_bundle::{Geometry, Numerics};
use gemmc_dsl::model::Knobs;

use crate::Error;
use crate::lower::problem::Problem;
use crate::lower::scratch::Scratch;
use crate::plan::{Candidate, Family, Space};
use crate::slowness::{Profile, Reason, Rows, objections};
use crate::tile::mma::simt::cooperative::Matrices;
use crate::tile::mma::simt::shape::{SimtPlan, SimtTiling, Tier};
use crate::tile::scheduler::split_k::SplitK;
use kernel::Block;
use menu::MOST_TOKENS;
use operands::Oriented;

pub struct Gemv;

impl Family for Gemv {
    fn profile(&self) -> Profile {
        Profile { name: "gemv", rows: Rows::Few, hardware: None }
    }

    fn objection(&self, problem: &Problem) -> Option<Reason> {
        let problem = &problem.with_weights_second();
        objections::quantized_weights(problem).or_else(|| {
            objections::odd_run(problem, "a multiple of 4", |run| {
                run.unwrap_or(0).is_multiple_of(4)
            })
        })
    }

    fn own<'p>(&self, problem: &'p Problem<'p>, space: Space) -> Vec<Candidate<'p>> {
        let Some(oriented) = Oriented::new(problem) else { return Vec::new() };
        let shapes = match space {
            Space::Default => oriented.default_shapes(),
            Space::Wide => oriented.wide_shapes(),
        };
        shapes.into_iter().map(|shape| candidate(problem, shape)).collect()
    }

    fn scheduled<'p>(
        &self,
        problem: &'p Problem<'p>,
        knobs: &Knobs,
        few_rows: bool,
    ) -> Option<Candidate<'p>> {
        let has_few_rows = knobs.tile.map_or(few_rows, |[tokens, ..]| tokens <= MOST_TOKENS);
        let is_one_block = knobs.split_k.unwrap_or(1) == 1 && knobs.cluster.unwrap_or(1) == 1;
        let suits = has_few_rows && is_one_block && knobs.stages.unwrap_or(0) <= 1;
        let oriented =
            Oriented::new(problem).filter(|it| suits && it.problem.rows == problem.rows)?;
        Some(candidate(problem, oriented.scheduled(knobs)?))
    }
}

fn candidate<'p>(problem: &'p Problem<'p>, shape: SimtTiling) -> Candidate<'p> {
    Candidate::new(shape.name(), move || {
        let variant = Oriented::new(problem).and_then(|oriented| oriented.lower(shape));
        variant.ok_or_else(|| Error::Internal(format!("{} no longer fits", shape.name())))
    })
}

impl Oriented<'_> {
    fn lower(&self, shape: SimtTiling) -> Option<Variant> {
        let (problem, mut scratch) = (&self.problem, Scratch::new(&self.problem));
        let mut plan = SimtPlan::new(problem, self.traits.layout, shape);
        if shape.prepared {
            plan.prepare(&mut scratch);
        }
        let limits = [self.shared_limit(), problem.arch.max_shared_bytes];
        let block = limits.into_iter().find_map(|limit| Block::new(&plan, limit))?;
        let tile = [shape.tokens, shape.block_rows(), shape.step_depth()];
        // One token is always faster without these.
        let fewest_tokens: u32 = if shape.tier == Tier::Matrix || shape.split { 2 } else { 0 };
        let split = shape
            .split
            .then(|| SplitK::new(problem, &mut scratch, cost::parts(&plan, &block), true));
        // Where tiles may have no tensor core, many passes over the weights can still beat them.
        let is_large = problem.arch.has.optional_features && shape.tokens >= MOST_TOKENS;
        let most_tokens = shape.tokens.max(MOST_TOKENS) * if is_large { 8 } else { 2 };
        let mut when = problem.m().at_most(most_tokens) & problem.m().at_least(fewest_tokens);
        if self.is_stopgap(shape) {
            when = when & problem.k().is_multiple_of(2 * shape.depth).equals(0);
        }
        let geometry = Geometry {
            stages: shape.staged.into(),
            unit: ["fma", "fma", "dot2", "dot4", "matrix", "matrix"][shape.tier as usize].into(),
            ..problem.geometry("gemv", tile, shape.threads() / self.lanes_in_a_warp())
        };
        Some(Variant {
            when,
            numerics: match shape.tier {
                Tier::Matrix | Tier::Registers => Matrices::numerics(problem),
                Tier::Dot2 => Numerics { truncated_sum_bits: Some(23), ..Numerics::default() },
                _ => Numerics::default(),
            },
            needs: block.needs.clone(),
            ..scratch.variant(block.lower(split.as_ref()), geometry, cost::estimate(&plan, &block))
        })
    }
}
