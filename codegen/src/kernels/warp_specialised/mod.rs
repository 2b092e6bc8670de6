//! The warp-specialised family. Persistent blocks walk the tiles; producers fill pipelines in
//! shared memory, and warpgroups multiply from them with `wgmma` or `mma.sync`.

mod cost;
mod kernel;
mod menu;
mod plan;

use gemmc_bundle::{Formula, Geometry};
use gemmc_dsl::model::{Knobs, Precision, Unit};

use crate::arch::AtomKind;
use crate::lower::Variant;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::plan::{Candidate, Family, Space};
use crate::slowness::{Profile, Reason, Rows, objections};
use crate::tile::mma::warpgroup::packed::PackedOperand;
use crate::tile::mma::warpgroup::stages::StageLayout;
use crate::tile::mma::warpgroup::tiling::{WGMMA_M, WarpgroupTiling};
use crate::tile::operand::packed::COPY_BYTES;
use crate::tile::prepass::cast::realigned;
use crate::tile::scheduler::persistent::{Persistent, StreamK};
use crate::tile::scheduler::stream_k::FixUp;
use crate::tile::scheduler::work::TileGrid;
use cost::Times;
use plan::Plan;

pub(crate) struct WarpSpecialised;

impl Family for WarpSpecialised {
    fn profile(&self) -> Profile {
        let has = |arch: &crate::Arch| arch.has.async_copy;
        Profile {
            name: "specialised",
            rows: Rows::Many,
            hardware: Some(("Ampere's `mma.sync` or `wgmma`", has)),
        }
    }

    fn objection(&self, problem: &Problem) -> Option<Reason> {
        let problem = &problem.with_weights_second();
        let fits = |run: Option<u32>| run.unwrap_or(0).is_multiple_of(16);
        objections::true_f32(problem)
            .or_else(|| objections::two_formats_in_a_product(problem))
            .or_else(|| objections::quantized_weights(problem))
            .or_else(|| objections::odd_run(problem, "a multiple of 16", fits))
            .or_else(|| objections::inexact_codes(problem))
            .or_else(|| objections::unmatched_groups(problem))
            .or_else(|| objections::odd_routing(problem))
    }

    fn own<'p>(&self, problem: &'p Problem<'p>, space: Space) -> Vec<Candidate<'p>> {
        let plans =
            menu::menu(problem.arch, space).into_iter().filter_map(|shapes| best(problem, shapes));
        let outer = problem.by_outer_rows().into_iter().flat_map(|problem| {
            let is_wide = |it: &WarpgroupTiling| {
                it.tile().iter().all(|&side| side >= 128) && it.align == COPY_BYTES
            };
            let entries = menu::menu(problem.arch, space).into_iter();
            entries.filter_map(move |shapes| best(&problem, shapes.into_iter().filter(is_wide)))
        });
        let outer = outer
            .filter(menu::is_of_use)
            .map(candidate)
            .map(|it| Candidate { name: it.name.clone() + "-outer", ..it });
        let mut candidates: Vec<Candidate> = Vec::new();
        for found in plans.filter(menu::is_of_use).map(candidate).chain(outer) {
            if candidates.iter().all(|known| known.name != found.name) {
                candidates.push(found);
            }
        }
        candidates.extend(on_copies(problem));
        candidates
    }

    /// Narrow tiles and the widest.
    fn fused<'p>(&self, problem: &'p Problem<'p>) -> Vec<Candidate<'p>> {
        let suits = |it: &WarpgroupTiling| {
            it.swapped
                && !it.routed
                && it.cluster == 1
                && it.align == COPY_BYTES
                && (it.columns <= 64 || it.columns == 256)
                && problem.before.or(problem.after).is_none()
        };

        let entries = menu::menu(problem.arch, Space::Default).into_iter();
        let plans = entries.filter_map(|shapes| best(problem, shapes.into_iter().filter(suits)));
        let plans =
            plans.filter(|it| menu::is_of_use(it) && it.layout.operands.scratch.before.is_empty());
        let shared = |plan: Plan<'p>| Candidate { name: name(&plan, true), ..candidate(plan) };
        plans.map(shared).collect()
    }

    /// Where rules leave `unit` and `split_k` open, 16-bit products add their k-steps as the last
    /// family does.
    fn can_be_invariant(&self, problem: &Problem) -> bool {
        let mut knobs = problem.kernel.schedule.rules.iter().flat_map(|rule| &rule.variants);
        matches!(problem.common_precision(), Some(Precision::Half(_)))
            && knobs.all(|knobs| {
                knobs.unit.is_none() && knobs.split_k.is_none() && knobs.stages != Some(0)
            })
    }

    fn scheduled<'p>(
        &self,
        problem: &'p Problem<'p>,
        knobs: &Knobs,
        few_rows: bool,
    ) -> Option<Candidate<'p>> {
        let [m, n, depth] = knobs.tile.unwrap_or([if few_rows { 8 } else { 128 }, 128, 0]);
        let cluster = knobs.cluster.unwrap_or(1);
        let suits = problem.arch.has_atom(AtomKind::Wgmma)
            && knobs.unit.is_none_or(|unit| unit == Unit::Matrix);
        if !suits || ![1, 2, 4].contains(&cluster) || depth > 1024 {
            return None;
        }
        let sides = [(false, m, n), (true, n, m)].into_iter();
        let splits = sides.flat_map(|side| [2, 3, 1, 4].map(|groups| (side, groups)));
        let shapes = splits.filter_map(|((swapped, rows, columns), groups)| {
            let divides = rows.is_multiple_of(groups * WGMMA_M) && columns.is_multiple_of(8);
            let is_asked = knobs.warps.is_none_or(|warps| warps == 4 * groups);
            (divides && is_asked && rows.max(columns) <= 256).then(|| WarpgroupTiling {
                depth: knobs.tile.map(|_| depth),
                stages: knobs.stages,
                cluster,
                pieces: knobs.split_k,
                ..WarpgroupTiling::new(swapped, groups, rows / groups / WGMMA_M, columns)
            })
        });
        best(problem, shapes).map(candidate)
    }
}

fn candidate(plan: Plan) -> Candidate {
    Candidate::new(name(&plan, false), move || Ok(lower(&plan)))
}

/// Products that share a launch have a name in common, which leaves out what follows the format.
fn name(plan: &Plan, is_shared: bool) -> String {
    let shape = plan.layout.shape;
    let [rows, columns] = shape.tile();
    let [m, n] = if shape.swapped { [columns, rows] } else { [rows, columns] };
    let options = [
        (shape.swapped && !is_shared).then(|| "swap".into()),
        (shape.groups != 2).then(|| format!("w{}", 4 * shape.groups)),
        (shape.slices > 1).then(|| format!("slices{}", shape.slices)),
        shape.stages.map(|stages| format!("s{stages}")),
        (shape.cluster > 1).then(|| format!("c{}", shape.cluster)),
        shape.pieces.map(|pieces| format!("k{pieces}")),
        shape.ping_pong.then(|| "turns".into()),
        (!shape.has_producers).then(|| "unified".into()),
        shape.routed.then(|| "routed".into()),
        (shape.blocks_per_sm > 1).then(|| "half".into()),
        (shape.align < COPY_BYTES).then(|| format!("align{}", shape.align)),
        shape.stores_directly.then(|| "direct".into()),
    ];
    let options: String = options.into_iter().flatten().map(|x: String| format!("-{x}")).collect();
    let atom = if shape.is_async() { "wgmma" } else { "mma" };
    let depth = if is_shared { String::new() } else { format!("x{}", plan.layout.depth) };
    format!("{atom}-{m}x{n}{depth}{options}")
}

/// For rows that are not aligned. Where both operands are read many times, copying them first costs
/// less than fetching them in small pieces.
fn on_copies<'p>(problem: &Problem<'p>) -> Option<Candidate<'p>> {
    let (copies, steps) = realigned(problem)?;
    let plan = best(&copies, menu::for_copies(problem.arch)).filter(menu::is_of_use)?;
    let (found, problem) = (candidate(plan), problem.clone());
    Some(Candidate::new(found.name + "-copied", move || {
        let mut variant = (found.lower)()?;
        variant.steps.splice(..0, steps);
        let copying =
            problem.operand_bytes() * 3 / problem.bandwidth() + 2 * cost::start(problem.arch);
        let is_aligned = |source: &Source| source.clone().promise(0, COPY_BYTES).holds;
        let when =
            problem.dots[0].iter().map(is_aligned).fold(Formula::TRUE, |a, b| a * b).equals(0);
        Ok(Variant { when, cost: variant.cost + copying, ..variant })
    }))
}

fn lower(plan: &Plan) -> Variant {
    let StageLayout { problem, shape, operands, depth, .. } = &plan.layout;
    let stream_k = match shape.pieces {
        _ if shape.ping_pong || shape.routed || problem.kernel.schedule.batch_invariant => {
            StreamK::Never
        }
        _ if !plan.has_registers_for_stream_k() => StreamK::Never,
        Some(1) => StreamK::Never,
        Some(pieces) => StreamK::Pieces(pieces),
        None => StreamK::Weighed,
    };
    let (tile, times) = (shape.tile(), Times::of(plan));
    let routing = operands.routing.clone().map(|routing| (1, routing));
    let grid = TileGrid::clustered(problem, tile, shape.cluster, routing);
    let habits = [plan.waits_on_latency(), shape.blocks_per_sm > 1];
    let scheduler = Persistent::new(problem, (grid, *depth), (stream_k, &times.sharing), habits);
    let mut scratch = operands.scratch.clone();
    let registers = plan.registers.map_or(0, |[_, consumer]| consumer);
    let consumers = [shape.storing_warps(), plan.layout.accumulators(), registers];
    let fix_up = (!matches!(stream_k, StreamK::Never))
        .then(|| FixUp::new(&scheduler, consumers, &mut scratch));

    let launch = Launch::new(problem, shape.threads());
    kernel::build(&launch, plan, &scheduler, fix_up.as_ref());
    let mut needs =
        [plan.layout.needs(), plan.output.needs(&launch), vec![scheduler.need()]].concat();
    needs.extend(fix_up.iter().map(|it| it.need(problem)));
    let stated = if shape.swapped { problem.transposed() } else { problem.clone() };
    let [m, n] = if shape.swapped { [tile[1], tile[0]] } else { tile };
    let geometry = Geometry {
        split_k: shape.pieces.unwrap_or(1),
        stages: plan.tile_pipeline.stages,
        unit: "matrix".into(),
        ..stated.geometry("specialised", [m, n, *depth], 4 * shape.groups)
    };
    let (main, cost) = (launch.finish(scheduler.blocks()), times.total(plan, &scheduler));
    // Where TMA can store the result, the same tile has a faster twin.
    let when = match shape.stores_directly {
        true => {
            (stated.n() * problem.kernel.result_elem.bytes()).is_multiple_of(COPY_BYTES).equals(0)
        }
        false => Formula::TRUE,
    };
    Variant { needs, when, numerics: operands.numerics(), ..scratch.variant(main, geometry, cost) }
}

/// The first shape that the problem allows, preferring one that converts no operand beforehand.
/// That is still better than fetching one twice as wide as the tensor core takes, tile after tile.
fn best<'p>(
    problem: &Problem<'p>,
    shapes: impl IntoIterator<Item = WarpgroupTiling>,
) -> Option<Plan<'p>> {
    let plans = shapes.into_iter().filter_map(|shape| Plan::with_cheaper_order(problem, shape));
    plans.min_by_key(|plan| {
        let is_wide = |packed: &&PackedOperand| {
            packed
                .source
                .dense_elem()
                .is_some_and(|elem| elem.bytes() > plan.layout.operands.elems[0].bytes())
        };
        let wide = plan.layout.packed_operands().filter(is_wide).count()
            + usize::from(plan.layout.has_wide_a_operands());
        plan.layout.operands.scratch.before.len() + 2 * wide
    })
}
