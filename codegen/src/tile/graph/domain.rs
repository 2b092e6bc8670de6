//! How a general part's elements are dealt out.

use crate::index::{MAX_EXTENT, gcd};
use crate::layer::{elements, size};
use crate::lower::general::GeneralPart;
use crate::lower::source::Source;
use gemmc_bundle::Check;
use gemmc_dsl::model::{DimId, General, Kernel, Output, Target};

#[derive(Clone)]
pub struct Domain<'k> {
    pub kernel: &'k Kernel,
    pub general: &'k General,
    pub target: Target,
    /// Otherwise there is nothing to share, and a thread takes a run of `rows`.
    pub has_teams: bool,
    /// What a team takes one of.
    pub rows: Vec<DimId>,
    /// What a team shares of the target.
    pub inner: Vec<DimId>,
    /// The target's dimensions, less the one that a store's index replaces.
    pub written: Vec<DimId>,
}

impl<'k> Domain<'k> {
    pub fn new(GeneralPart { kernel, general, target }: GeneralPart<'k>) -> Domain<'k> {
        let (dims, Output { dims: mut written, .. }) = (&kernel.all_dims, kernel.output(target));
        written.drain(..usize::from(general.index.is_some()));
        let (rows, inner) = match general.rows {
            None => (written.clone(), Vec::new()),
            Some(rows) => {
                let order = if general.index.is_some() { &[][..] } else { &written };
                (dims.cover(rows, order), dims.cover(dims.set_of(&written) & !rows, &written))
            }
        };
        Domain { kernel, general, target, has_teams: general.rows.is_some(), rows, inner, written }
    }

    /// The same with a team for each line of the target, which its reductions must leave.
    pub fn by_lines(self) -> Domain<'k> {
        let (rows, inner) = self.written.split_at(self.written.len() - 1);
        Domain { has_teams: true, rows: rows.into(), inner: inner.into(), ..self }
    }

    /// The same with no teams, if each element has reductions of its own, and neighbouring elements
    /// read neighbours.
    pub fn by_elements(&self) -> Option<Domain<'k>> {
        let (all, own) = (&self.kernel.all_dims, Domain { has_teams: false, ..self.clone() });
        let along = all.finest(own.written_along()?);
        let mut tensors = self.general.reads.keys().map(|&id| &self.kernel.tensor(id).dims);
        let is_in_step = |dims: &Vec<DimId>| {
            dims.split_last().is_none_or(|(_, outer)| all.set_of(outer) & along == 0)
        };
        let suits = self.has_teams && self.inner.is_empty() && self.general.index.is_none();
        (suits && tensors.all(is_in_step)).then_some(own)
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
    pub fn run_along(&self, dim: DimId, run: u32) -> u32 {
        size(&self.kernel.all_dims, dim)
            .constant()
            .map_or(run, |size| gcd(size as u64, run.into()) as u32)
    }

    /// The dimension along which a thread writes neighbours, if there is one.
    fn written_along(&self) -> Option<DimId> {
        let last = if self.has_teams { self.inner.last() } else { self.rows.last() };
        last.copied().filter(|&last| {
            self.written.last().is_some_and(|&it| self.kernel.all_dims.ends_in(it, last))
        })
    }

    /// The neighbours that a thread writes at once.
    pub fn written_run(&self, run: u32) -> u32 {
        self.written_along().map_or(1, |dim| self.run_along(dim, run))
    }

    /// Each dimension that threads take runs along, with their length.
    pub fn runs(&self, run: u32) -> Vec<(DimId, u32)> {
        let shared = self.general.reduced(self.kernel).filter(|_| self.has_teams);
        let dims = shared.chain(self.written_along());
        dims.map(|dim| (dim, self.run_along(dim, run))).filter(|&(_, run)| run > 1).collect()
    }

    /// Lets tensors be read and written a run at a time, and gives what that needs.
    pub fn promise_runs<'s>(
        &self,
        run: u32,
        tensors: impl Iterator<Item = &'s mut Source>,
    ) -> Vec<Check> {
        let (dims, runs) = (&self.kernel.all_dims, self.runs(run));
        let mut needs = Vec::from_iter(runs.iter().map(|&(dim, run)| Check {
            holds: size(dims, dim).is_multiple_of(run),
            text: format!("{} is a multiple of {run}", dims.names[dim]),
        }));
        for tensor in tensors {
            let Some(&last) = tensor.dims.last() else { continue };
            let along =
                runs.iter().find(|&&(dim, _)| dims.ends_in(last, dim) || dims.ends_in(dim, last));
            // A run along the last digit but one takes in a short last one, such as that of pairs.
            let outer = dims.split_of(last).and_then(|split| split.digits.last_chunk());
            let across = outer.and_then(|&[before, inner]| {
                let is_short = size(dims, inner).constant().is_some_and(|size| size <= 4);
                runs.iter().find(|&&(dim, _)| dim == before && is_short)
            });
            let along = along.or(across);
            let promise = |&(_, run)| tensor.promise_runs(last, self.run_along(last, run));
            needs.extend(along.into_iter().flat_map(promise));
        }
        needs
    }
}
