//! A team takes one row: it computes the row's reductions together, and then shares out its elements.

use super::{Design, Domain};
use crate::decode::Matrix;
use crate::index::Index;
use crate::layer::{elements, size};
use crate::lower::Step;
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, distinct};
use crate::lower::source::Source;
use crate::tile::graph::coordinates::{Coordinates, Place};
use crate::tile::graph::evaluate::Context;
use crate::tile::graph::reduce::{self, Team};
use crate::tile::thread::{block_index, thread_index};
use gemmc_bundle::Check;
use gemmc_dsl::model::{DimId, NodeId, TensorOp};
use gemmc_ir::Value;

/// A team and its row.
struct Row<'l> {
    domain: &'l Domain<'l>,
    team: Team<'l>,
    run: u32,
    number: Value,
    /// A team past the last row still meets the others at barriers.
    exists: Value,
    place: Place,
}

pub(super) fn lower(problem: &Problem, domain: &Domain, design: Design) -> (Step, Vec<Check>) {
    let (launch, Design { threads, team, run }) = (Launch::new(problem, design.threads), design);
    let (b, Domain { kernel, general, .. }) = (&launch.b, domain.clone());
    launch.wait_for_previous();
    launch.release_next();

    let tensors = general.reads.keys().filter(|&&id| !kernel.tensor(id).dims.is_empty());
    let mut context = Context {
        kernel,
        general,
        coordinates: Coordinates::new(&launch, &kernel.all_dims, run > 1),
        sources: tensors.map(|&id| (id, Source::stored(problem.kernel, id))).collect(),
        reduced: Default::default(),
    };
    let mut target = Source::result(problem.kernel);
    let mut needs = promise_runs(domain, run, context.sources.values_mut().chain([&mut target]));

    let written_run = domain.written_along().map_or(1, |dim| domain.run_along(dim, run));
    let row_run = if general.rows.is_some() { 1 } else { written_run };
    let count = elements(&kernel.all_dims, &domain.rows) / row_run;
    let number = b.add(b.mul(block_index(b), threads / team), b.div(thread_index(b), team));
    let places =
        context.coordinates.run(&context.coordinates.origin(), &domain.rows, number, row_run);
    let (exists, place) = (b.lt(number, launch.word(&count)), places[0].clone());
    let mut row = Row { domain, team: Team::new(b, team), run, number, exists, place };

    for &id in &general.reductions {
        let value = row.reduce(&context, id);
        context.reduced.extend(value.map(|value| (id, value)));
    }
    let id = general.index.map(|index| row.claim(&context, index, target.dims[0]));
    match general.rows {
        Some(_) => row.share(&context, &domain.inner, written_run, |places| {
            row.write(&context, &target, id, places)
        }),
        None => b.when(row.exists, || row.write(&context, &target, id, &places)),
    }
    needs.extend(context.coordinates.needs.take());
    (launch.finish(count.ceil_div(threads / team)), distinct(needs))
}

/// Lets tensors be read and written a run at a time, and gives what that needs.
fn promise_runs<'s>(
    domain: &Domain,
    run: u32,
    tensors: impl Iterator<Item = &'s mut Source>,
) -> Vec<Check> {
    let (dims, runs) = (&domain.kernel.all_dims, domain.runs(run));
    let mut needs = Vec::from_iter(runs.iter().map(|&(dim, run)| Check {
        holds: size(dims, dim).is_multiple_of(run),
        text: format!("{} is a multiple of {run}", dims.names[dim]),
    }));
    for tensor in tensors {
        let Some(&last) = tensor.dims.last() else { continue };
        let along =
            runs.iter().find(|&&(dim, _)| dims.ends_in(last, dim) || dims.ends_in(dim, last));
        needs.extend(
            along
                .into_iter()
                .flat_map(|&(_, run)| tensor.promise_runs(last, domain.run_along(last, run))),
        );
    }
    needs
}

impl Row<'_> {
    /// Whether the loops over the rows and over `others` can pass the end of a split of `whole`.
    fn may_pass(&self, others: &[DimId], whole: DimId) -> bool {
        !self
            .domain
            .rows
            .iter()
            .chain(others)
            .any(|&dim| self.domain.kernel.all_dims.contains(dim, whole))
    }

    /// Deals out the row's runs along `dims` to the team.
    fn share(&self, context: &Context, dims: &[DimId], run: u32, visit: impl FnOnce(&[Place])) {
        let Coordinates { launch, dims: all, .. } = context.coordinates;
        let count = launch.b.select(self.exists, launch.word(elements(all, dims) / run), 0);
        launch.b.for_range(self.team.member, count, self.team.size, |number| {
            visit(&context.coordinates.run(&self.place, dims, number, run));
        });
    }

    fn reduce(&self, context: &Context, id: NodeId) -> Option<Value> {
        let (coordinates, kernel) = (&context.coordinates, context.kernel);
        let (TensorOp::Reduce(how, dim), operands) = kernel.nodes[id].expr.tensor_op()? else {
            return None;
        };
        let (b, over) = (&coordinates.launch.b, kernel.over[id] | kernel.all_dims.finest(dim));
        let join = |x, y| reduce::join(b, how, x, y);
        let partial = reduce::empty(b, how).map(|value| b.var(value));
        self.share(context, &[dim], self.domain.run_along(dim, self.run), |places| {
            b.when(
                coordinates.is_inside(&places[0], over, |whole| self.may_pass(&[dim], whole)),
                || {
                    let terms =
                        context.evaluator().node(operands[0], places).into_iter().zip(places);
                    let term = |(value, place)| {
                        reduce::term(b, how, value, coordinates.get(place, dim, !0).value(b))
                    };
                    let joined = terms.map(term).fold(partial.map(|var| b.get(var)), join);
                    partial.into_iter().zip(joined).for_each(|(var, value)| b.set(var, value));
                },
            );
        });
        Some(reduce::finish(b, how, self.team.combine(partial.map(|var| b.get(var)), join)))
    }

    /// The row's id along `dim`. It gives up the row if that is out of range, or a later row's too:
    /// two stores of one narrow element could otherwise mix their bits.
    fn claim(&mut self, context: &Context, index: NodeId, dim: DimId) -> Value {
        let (coordinates, rows) = (&context.coordinates, &self.domain.rows);
        let (launch, b) = (coordinates.launch, &coordinates.launch.b);
        let id_at = |place: &Place, exists: Value| {
            let is_inside = coordinates
                .is_inside(place, context.kernel.over[index], |it| self.may_pass(&[], it));
            let exists = b.and(exists, is_inside);
            let ids =
                b.or_zeros(exists, || context.evaluator().node(index, std::slice::from_ref(place)));
            b.select(exists, ids[0], !0)
        };
        let (id, repeats) = (id_at(&self.place, self.exists), b.var(b.word(0)));
        let first = b.add(b.add(self.number, self.team.member), 1);
        b.for_range(
            first,
            launch.word(elements(coordinates.dims, rows)),
            self.team.size,
            |later| {
                let other =
                    id_at(&coordinates.run(&coordinates.origin(), rows, later, 1)[0], b.bool(true));
                b.set(repeats, b.select(b.eq(other, id), b.word(1), b.get(repeats)));
            },
        );
        let [repeats, _] =
            self.team.combine([b.get(repeats), b.word(0)], |x, y| [b.or(x[0], y[0]), x[1]]);
        self.exists = b.and(b.eq(repeats, 0), b.lt(id, coordinates.size(dim)));
        id
    }

    /// Past the end of a split, a target that names the whole has no element, and one that names
    /// the digits gets 0.
    fn write(&self, context: &Context, target: &Source, id: Option<Value>, places: &[Place]) {
        let (coordinates, Domain { rows, inner, written, .. }) =
            (&context.coordinates, self.domain);
        let (launch, b, dims) = (coordinates.launch, &coordinates.launch.b, coordinates.dims);
        let is_skipped =
            |whole| id.is_some() || written.iter().any(|&dim| dims.contains(dim, whole));
        let over = dims.set_of(rows) | dims.set_of(inner);
        let [exists, has_value] = [true, false].map(|skips| {
            coordinates.is_inside(&places[0], over, |it| {
                self.may_pass(inner, it) && is_skipped(it) == skips
            })
        });
        let elem = launch.problem.kernel.result_elem;
        b.when(exists, || {
            let words = b.or_zeros(has_value, || context.words(elem, places));
            let point = coordinates.point(&places[0], written);
            let point = id.map_or(point.clone(), |id| point.with(target.dims[0], Index::of(id)));
            Matrix::bind(launch, target, &point).store(
                &point,
                &words,
                places.len() as u32 * elem.bytes(),
            );
        });
    }
}
