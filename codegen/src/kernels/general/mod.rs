//! The launch for a part that has no product: elementwise work, reductions, gathers and stores.

mod kernel;

use crate::cost::{Model, Resources};
use crate::layer::{elements, size};
use crate::lower::Variant;
use crate::lower::general::GeneralPart;
use crate::lower::problem::{Problem, sm_count};
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::plan::Candidate;
use crate::tile::graph::domain::Domain;
use crate::tile::graph::work::TERMS_TOGETHER;
use gemmc_bundle::Formula;
use gemmc_dsl::model::DimId;

/// Neighbours that a thread takes at once, where sizes and alignment allow.
const RUN: u32 = 8;
/// For a thread that reduces for each of them.
const SHORT_RUN: u32 = 4;
const LONG_RUN: u32 = 16;
const THREADS: u32 = 256;
const SMALL_TEAM: u32 = 32;
const LARGE_TEAM: u32 = 1024;

// Nanoseconds on an H200: of a launch, of a trip to the cache, and of a team's meeting.
const LAUNCH_NS: u32 = 1500;
const TRIP_NS: u32 = 300;
const MEETING_NS: u32 = 100;

#[derive(Clone, Copy)]
struct Design {
    threads: u32,
    team: u32,
    run: u32,
}

/// The first has no needs.
pub fn candidates<'p>(problem: &'p Problem<'p>, part: GeneralPart<'p>) -> Vec<Candidate<'p>> {
    let (domain, most) = (Domain::new(part), problem.arch.guaranteed_threads);
    let (threads, reduces) = (THREADS.min(most), !part.general.reductions.is_empty());
    // A sum's order must not depend on the other rows, or on the strides that they bring.
    let is_fixed = part.kernel.schedule.batch_invariant && reduces;
    let decodes = part.general.reads.keys().any(|&id| part.kernel.tensor(id).elem().is_none());
    let designs = match domain.has_teams {
        false if decodes => vec![(1, 1), (1, RUN), (1, LONG_RUN)],
        false => vec![(1, 1), (1, RUN)],
        true if is_fixed => vec![(threads, 1)],
        true => {
            let runs = &[1, RUN, LONG_RUN][..2 + usize::from(reduces)];
            let teams = [threads, SMALL_TEAM].into_iter();
            let large = (domain.inner.is_empty() && reduces).then_some((LARGE_TEAM, RUN));
            let designs = teams.flat_map(|team| runs.iter().map(move |&run| (team, run)));
            designs.chain(large).chain([(1, 1)]).collect()
        }
    };
    let is_of_use = |&(team, run): &(u32, u32)| {
        let longer = |(_, own): &(DimId, u32)| *own > if run == LONG_RUN { RUN } else { 1 };
        team <= most && (run == 1 || domain.runs(run).iter().any(longer))
    };
    let candidate = |(team, run): (u32, u32)| {
        let stem = if domain.has_teams { format!("team-{team}") } else { "each".into() };
        let name = if run > 1 { format!("{stem}-x{run}") } else { stem };
        let (domain, design) = (domain.clone(), Design { threads: threads.max(team), team, run });
        Candidate::new(name, move || Ok(variant(problem, &domain, design)))
    };
    let is_long = |own: &Domain| !is_fixed && own.written_run(SHORT_RUN) > 1;
    let alone = domain.by_elements().filter(is_long).map(|own| {
        let design = Design { threads, team: 1, run: SHORT_RUN };
        Candidate::new(format!("each-x{SHORT_RUN}"), move || Ok(variant(problem, &own, design)))
    });
    designs.into_iter().filter(is_of_use).map(candidate).chain(alone).collect()
}

/// The one variant that shares a launch with other general parts.
pub fn fused<'p>(problem: &'p Problem<'p>, part: GeneralPart<'p>) -> Vec<Candidate<'p>> {
    let (domain, threads) = (Domain::new(part), THREADS.min(problem.arch.guaranteed_threads));
    // What is reduced after a split is a head or a group, and so is short.
    let mut reduced = part.general.reduced(part.kernel);
    let is_digit = |dim| part.kernel.all_dims.splits.iter().any(|it| it.digits.contains(&dim));
    let team = match domain.has_teams {
        true if reduced.any(is_digit) => SMALL_TEAM,
        true => threads,
        false => 1,
    };
    let design = Design { threads, team, run: RUN };
    vec![Candidate::new(format!("each-x{RUN}"), move || Ok(variant(problem, &domain, design)))]
}

fn variant(problem: &Problem, domain: &Domain, design: Design) -> Variant {
    let Design { threads, team, run } = design;
    let (step, needs) = kernel::lower(problem, domain, design);
    let ids = |dims: &[DimId]| dims.iter().map(|&id| id as u32).collect();
    let mut geometry = problem.geometry("general", [1; 3], threads.div_ceil(SMALL_TEAM));
    let ((rows, columns), tile) = match domain.has_teams {
        true => ((&domain.rows[..], &domain.inner[..]), [threads / team, team * run, team * run]),
        false => (domain.rows.split_at(domain.rows.len().saturating_sub(1)), [1, threads * run, 1]),
    };
    (geometry.row_dims, geometry.column_dims) = (ids(rows), ids(columns));
    (geometry.tile, geometry.stages) = (tile, 0);
    Variant {
        needs,
        ..Scratch::new(problem).variant(step, geometry, cost(problem, domain, design))
    }
}

fn cost(problem: &Problem, domain: &Domain, Design { team, run, .. }: Design) -> Formula {
    let Domain { kernel, general, rows, inner, .. } = domain;
    let dims = &kernel.all_dims;
    let lengths = general.reduced(kernel).map(|dim| size(dims, dim)).chain([elements(dims, inner)]);
    let scan = general.index.map(|_| elements(dims, rows).ceil_div(team));
    // With runs, the first turns share one trip to memory.
    let (firsts, passes) = (u32::from(run > 1), general.reductions.len() as u32 + 1);
    let turn = if domain.has_teams { team * run } else { TERMS_TOGETHER };
    let later = lengths.map(|length| (length.ceil_div(turn) - firsts).max(0));
    let later = later.chain(scan).fold(Formula::Const(0), |all, turns| all + turns);
    let meetings = general.reductions.len() as u32 + u32::from(general.index.is_some());
    let meeting = MEETING_NS * (u32::from(team > 1) + u32::from(team > SMALL_TEAM));
    let latency = (&later + firsts) * TRIP_NS + meetings * meeting + passes * run * 4;
    // What a warp takes of its SM. A long run that is read again finds little left in the cache.
    let of_warp = later * (14 + run * run / 4) + firsts * passes * (11 + run * 3 / 2);
    let per_warp = SMALL_TEAM * if domain.has_teams { 1 } else { run };
    let warps = (elements(dims, rows) * team).ceil_div(sm_count() * per_warp);
    let (bytes, work) = (Source::result(problem.kernel).bytes() * 2, latency + warps * of_warp);
    Resources { bytes, work, waiting: LAUNCH_NS.into() }.nanoseconds(problem, Model::General)
}
