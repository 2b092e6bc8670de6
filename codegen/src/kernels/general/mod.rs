//! The launch for a part that has no product: elementwise work, reductions, gathers and stores.

mod kernel;

use crate::index::{MAX_EXTENT, gcd};
use crate::layer::{elements, size};
use crate::lower::problem::{Problem, sm_count};
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::plan::Candidate;
use crate::tile::graph::reduce::Team;
use gemmc_bundle::{Check, Formula};
use gemmc_dsl::model::{DimId, General, Kernel, Output, Target};

/// Neighbours that a thread takes at once, where sizes and alignment allow.
const RUN: u32 = 8;
const MOST_THREADS: u32 = 256;
const SMALL_TEAM: u32 = 32;

// These only rank a part's variants, and are not fitted to any card.
const LAUNCH_NS: u32 = 2000;
const TURN_NS: u32 = 300;
const ROUND_NS: u32 = 100;
const THREADS_PER_SM: u32 = 1024;

/// How a part's elements are dealt out.
#[derive(Clone)]
pub struct Domain<'k> {
    kernel: &'k Kernel,
    general: &'k General,
    /// What a team takes one of. Where there is nothing to share, a thread takes a run of them.
    rows: Vec<DimId>,
    /// What a team shares of the target.
    inner: Vec<DimId>,
    /// The target's dimensions, less the one that a store's index replaces.
    written: Vec<DimId>,
}

#[derive(Clone, Copy)]
struct Design {
    threads: u32,
    team: u32,
    run: u32,
}

impl<'k> Domain<'k> {
    pub fn new(kernel: &'k Kernel, general: &'k General, target: Target) -> Domain<'k> {
        let (dims, Output { dims: mut written, .. }) = (&kernel.all_dims, kernel.output(target));
        written.drain(..usize::from(general.index.is_some()));
        let (rows, inner) = match general.rows {
            None => (written.clone(), Vec::new()),
            Some(rows) => {
                let order = if general.index.is_some() { &[][..] } else { &written };
                (dims.cover(rows, order), dims.cover(dims.set_of(&written) & !rows, &written))
            }
        };
        Domain { kernel, general, rows, inner, written }
    }

    pub fn checks(&self) -> Vec<Check> {
        let (dims, lists) = (&self.kernel.all_dims, [&self.rows, &self.inner]);
        let check = |own: &Vec<DimId>| {
            let names = Vec::from_iter(own.iter().map(|&dim| &*dims.names[dim]));
            let text = format!("{} is below 2^31", names.join(" * "));
            Check { holds: elements(dims, own).at_most(MAX_EXTENT), text }
        };
        lists.into_iter().filter(|own| own.len() > 1).map(check).collect()
    }

    /// The longest run up to `run` that could divide `dim`.
    fn run_along(&self, dim: DimId, run: u32) -> u32 {
        size(&self.kernel.all_dims, dim)
            .constant()
            .map_or(run, |size| gcd(size as u64, run.into()) as u32)
    }

    /// The dimension along which a thread writes neighbours, if there is one.
    fn written_along(&self) -> Option<DimId> {
        let last = if self.general.rows.is_some() { self.inner.last() } else { self.rows.last() };
        last.copied().filter(|&last| {
            self.written.last().is_some_and(|&it| self.kernel.all_dims.ends_in(it, last))
        })
    }

    /// Each dimension that threads take runs along, with their length.
    fn runs(&self, run: u32) -> Vec<(DimId, u32)> {
        let runs = self
            .general
            .reduced(self.kernel)
            .chain(self.written_along())
            .map(|dim| (dim, self.run_along(dim, run)));
        runs.filter(|&(_, run)| run > 1).collect()
    }

    /// The first has no needs.
    pub fn candidates<'p>(&self, problem: &'p Problem<'p>) -> Vec<Candidate<'p>>
    where
        'k: 'p,
    {
        let threads = MOST_THREADS.min(problem.arch.guaranteed_threads);
        // A sum's order must not depend on the other rows, or on the strides that they bring.
        let is_fixed = self.kernel.schedule.batch_invariant && !self.general.reductions.is_empty();
        let teams = match self.general.rows {
            None => vec![1],
            Some(_) if is_fixed => vec![threads],
            Some(_) => vec![threads, SMALL_TEAM, 1],
        };
        let has_runs = |team| {
            !is_fixed && !self.runs(RUN).is_empty() && (team > 1 || self.general.rows.is_none())
        };
        let designs = teams.into_iter().flat_map(|team| {
            [1, RUN].into_iter().take(1 + usize::from(has_runs(team))).map(move |run| Design {
                threads,
                team,
                run,
            })
        });
        let candidate = |design: Design| {
            let stem = if self.general.rows.is_some() {
                format!("team-{}", design.team)
            } else {
                "each".into()
            };
            let name = if design.run > 1 { format!("{stem}-x{}", design.run) } else { stem };
            let domain = self.clone();
            Candidate::new(name, move || Ok(domain.variant(problem, design)))
        };
        designs.map(candidate).collect()
    }

    fn variant(&self, problem: &Problem, design: Design) -> crate::lower::Variant {
        let Design { threads, team, run } = design;
        let (step, needs) = kernel::lower(problem, self, design);
        let ids = |dims: &[DimId]| dims.iter().map(|&id| id as u32).collect();
        let mut geometry = problem.geometry("general", [1; 3], threads.div_ceil(SMALL_TEAM));
        let (rows, columns) = match self.general.rows {
            Some(_) => (&self.rows[..], &self.inner[..]),
            None => self.rows.split_at(self.rows.len().saturating_sub(1)),
        };
        (geometry.row_dims, geometry.column_dims, geometry.stages) = (ids(rows), ids(columns), 0);
        geometry.tile = match self.general.rows {
            Some(_) => [threads / team, team * run, team * run],
            None => [1, threads * run, 1],
        };
        let variant = Scratch::new(problem).variant(step, geometry, self.cost(problem, design));
        crate::lower::Variant { needs, ..variant }
    }

    fn cost(&self, problem: &Problem, Design { team, run, .. }: Design) -> Formula {
        let dims = &self.kernel.all_dims;
        let lengths = self
            .general
            .reduced(self.kernel)
            .map(|dim| size(dims, dim))
            .chain([elements(dims, &self.inner)]);
        let scan = self.general.index.map(|_| elements(dims, &self.rows).ceil_div(team));
        let turns = lengths.map(|length| length.ceil_div(team * run)).chain(scan);
        let meetings =
            (self.general.reductions.len() + usize::from(self.general.index.is_some())) as u32;
        let latency = turns.fold(Formula::Const(0), |all, turns| all + turns) * TURN_NS
            + meetings * Team::rounds(team) * ROUND_NS;
        let per_thread = if self.general.rows.is_some() { 1 } else { run };
        let waves = (elements(dims, &self.rows) * team)
            .ceil_div(sm_count() * (THREADS_PER_SM * per_thread));
        let bytes = Source::result(problem.kernel).bytes() * 2;
        waves * latency + bytes / problem.bandwidth() + LAUNCH_NS + u32::from(run == 1)
    }
}
