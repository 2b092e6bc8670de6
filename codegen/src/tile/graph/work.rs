//! A general part's work, in a launch of its own or in a product's. A team takes one row: it
//! computes the row's reductions together, and then shares out its elements.

use gemmc_bundle::Check;
use gemmc_dsl::model::{DimId, NodeId, ParamId, TensorOp};
use gemmc_ir::Value;

use super::coordinates::{Coordinates, Place};
use super::domain::Domain;
use super::evaluate::{Context, Evaluator};
use super::reduce::{self, Partial, Team};
use crate::decode::Region;
use crate::index::{Index, Point};
use crate::layer::elements;
use crate::lower::launch::Launch;
use crate::lower::problem::distinct;
use crate::lower::source::Source;

/// Terms of a thread's own reduction that it has in flight.
pub const TERMS_TOGETHER: u32 = 8;

pub struct GraphWork<'l> {
    domain: Domain<'l>,
    pub context: Context<'l>,
    target: Source,
    run: u32,
    /// Splits are exact and no dimension is empty, so any place in range may be read.
    is_regular: bool,
    needs: Vec<Check>,
}

/// A team and its row.
struct Row<'l> {
    work: &'l GraphWork<'l>,
    team: &'l Team<'l>,
    /// A team past the last row still meets the others at barriers.
    exists: Value,
    place: &'l Place,
}

impl<'l> GraphWork<'l> {
    /// `kept` is a temporary of which the one line in use lies in shared memory, from that address on.
    pub fn new(
        launch: &'l Launch<'l>,
        domain: Domain<'l>,
        run: u32,
        kept: Option<(ParamId, Value)>,
    ) -> GraphWork<'l> {
        let (Domain { kernel, general, .. }, is_regular) = (&domain, run > 1 || kept.is_some());
        let (kernel, general, frame) = (*kernel, *general, launch.problem.kernel);
        let tensors = general.reads.keys().filter(|&&id| !kernel.tensor(id).dims.is_empty());
        let mut context = Context {
            kernel,
            general,
            coordinates: Coordinates::new(launch, &kernel.all_dims, is_regular),
            sources: tensors.map(|&id| (id, Source::stored(frame, id))).collect(),
            kept: kept.map(|(id, base)| (id, Region::shared_line(base, 16))),
        };
        let mut target = match kept.filter(|it| domain.target.param() == Some(it.0)) {
            Some((id, _)) => Source::param(frame, id),
            None => Source::output(&kernel.output(domain.target)),
        };
        let needs = domain.promise_runs(run, context.sources.values_mut().chain([&mut target]));
        GraphWork { domain, context, target, run, is_regular, needs }
    }

    pub fn needs(&self) -> Vec<Check> {
        distinct(self.needs.iter().cloned().chain(self.context.coordinates.needs.take()))
    }

    /// The place of a point, at which the others' coordinates are 0.
    pub fn place(&self, dims: &[DimId], point: &Point) -> Place {
        let coordinates = &self.context.coordinates;
        dims.iter().fold(coordinates.origin(), |at, &dim| coordinates.with(&at, dim, point.at(dim)))
    }

    /// One thread writes a run. If the part has reductions, its splits are exact.
    pub fn elements(&'l self, places: &[Place]) {
        let b = &self.context.coordinates.launch.b;
        let (team, mut evaluator) = (&Team::new(b, 1, &|| ()), self.context.evaluator());
        let mut row = Row { work: self, team, exists: b.bool(true), place: &places[0] };
        for &id in &self.domain.general.reductions {
            self.reduce_each(&mut evaluator, id, places);
        }
        let id = self.domain.general.index.map(|index| row.claim(index));
        self.write(&mut evaluator, (row.exists, id), places);
    }

    /// One thread takes a reduction's terms in order, for each of `places`.
    fn reduce_each(&self, evaluator: &mut Evaluator, id: NodeId, places: &[Place]) {
        let Context { coordinates, kernel, .. } = &self.context;
        let Some((TensorOp::Reduce(how, dim), operands)) = kernel.nodes[id].expr.tensor_op() else {
            return;
        };
        let (b, over) = (&coordinates.launch.b, kernel.over[id] | kernel.all_dims.finest(dim));
        let start = |_| reduce::empty(b, how).map(|value| b.var(value));
        let (partials, count) = (Vec::from_iter(places.iter().map(start)), coordinates.size(dim));
        b.for_range(0, count, TERMS_TOGETHER, |first| {
            let mut own = evaluator.branch();
            for number in (0..TERMS_TOGETHER).map(|past| b.add(first, past)) {
                let at = Index::of(b.min(number, b.sub(count, 1)));
                let moved = places.iter().map(|place| coordinates.with(place, dim, at.clone()));
                let moved = Vec::from_iter(moved);
                coordinates.is_inside(&moved[0], over, |whole| self.may_pass(&[dim], whole));
                for (partial, value) in partials.iter().zip(own.node(operands[0], &moved)) {
                    let so_far = partial.map(|var| b.get(var));
                    let joined = reduce::join(b, how, so_far, reduce::term(b, how, value, number));
                    let kept =
                        |word: usize| b.select(b.lt(number, count), joined[word], so_far[word]);
                    (0..2).for_each(|word| b.set(partial[word], kept(word)));
                }
            }
        });
        for (place, partial) in places.iter().zip(partials) {
            evaluator.give(id, place, reduce::finish(b, how, partial.map(|var| b.get(var))));
        }
    }

    /// All of `team` run this. It calls `wait` before it reads anything that is not `const`.
    pub fn row(&'l self, team: &Team, (place, exists): (&Place, Value), wait: impl FnOnce()) {
        let (Domain { kernel, general, inner, target, .. }, mut evaluator) =
            (&self.domain, self.context.evaluator());
        let (mut row, run) =
            (Row { work: self, team, exists, place }, self.domain.written_run(self.run));
        // What the first turn writes from is fetched beside what the reductions need, and once.
        let first = row.first_turn(inner, run);
        // A member without a turn repeats another's loads, so those must not be of the result's buffer.
        let may_be_written = |id| target.param().is_none() && kernel.may_alias_result(id);
        let mut fetch = |is_const: bool| {
            let picks = |id| kernel.tensor(id).is_const == is_const && !may_be_written(id);
            first.iter().for_each(|places| evaluator.fetch(general.value, places, picks));
        };
        fetch(true);
        wait();
        fetch(false);
        for &id in &general.reductions {
            row.reduce(&mut evaluator, id);
        }
        let id = general.index.map(|index| row.claim(index));
        if let Some(places) = first {
            self.write(&mut evaluator.branch(), (row.has_turn(inner, run), id), &places);
        }
        row.later_turns(inner, run, |places| {
            self.write(&mut evaluator.branch(), (team.b.bool(true), id), places)
        });
    }

    /// Whether the loops over the rows and over `others` can pass the end of a split of `whole`.
    fn may_pass(&self, others: &[DimId], whole: DimId) -> bool {
        let mut dims = self.domain.rows.iter().chain(others);
        !dims.any(|&dim| self.domain.kernel.all_dims.contains(dim, whole))
    }

    /// Past the end of a split, a target that names the whole has no element, and one that names
    /// the digits gets 0.
    fn write(&self, evaluator: &mut Evaluator, (is_own, id): (Value, Option<Value>), at: &[Place]) {
        let (coordinates, Domain { kernel, rows, inner, written, target, .. }) =
            (&self.context.coordinates, &self.domain);
        let (b, dims) = (&coordinates.launch.b, coordinates.dims);
        let is_skipped =
            |whole| id.is_some() || written.iter().any(|&dim| dims.contains(dim, whole));
        let over = dims.set_of(rows) | dims.set_of(inner);
        let [exists, has_value] = [true, false].map(|skips| {
            let is_open = |it| self.may_pass(inner, it) && is_skipped(it) == skips;
            coordinates.is_inside(&at[0], over, is_open)
        });
        let elem = kernel.output(*target).elem;
        // The value then need not wait for the id.
        let early = (self.is_regular && id.is_some()).then(|| evaluator.words(elem, at));
        b.when(b.and(is_own, exists), || {
            let words =
                early.unwrap_or_else(|| b.or_zeros(has_value, || evaluator.words(elem, at)));
            let point = coordinates.point(&at[0], written);
            let first = self.target.dims.first().zip(id);
            let point = first.map_or(point.clone(), |(&dim, id)| point.with(dim, Index::of(id)));

            let matrix = self.context.bind(target.param(), &self.target, &point);
            matrix.store(&point, &words, at.len() as u32 * elem.bytes());
        });
    }
}

impl Row<'_> {
    fn turns(&self, dims: &[DimId], run: u32) -> Value {
        let Coordinates { launch, dims: all, .. } = self.work.context.coordinates;
        launch.b.select(self.exists, launch.word(elements(all, dims) / run), 0)
    }

    fn has_turn(&self, dims: &[DimId], run: u32) -> Value {
        self.team.b.lt(self.team.member, self.turns(dims, run))
    }

    /// A member's first run along `dims`, or any if it has none, where that needs no guard. What
    /// is computed there stays in registers.
    fn first_turn(&self, dims: &[DimId], run: u32) -> Option<Vec<Place>> {
        let (coordinates, b) = (&self.work.context.coordinates, self.team.b);
        let (all, rows) = (coordinates.dims, &self.work.domain.rows);
        self.work.is_regular.then(|| {
            let count = elements(all, dims) / run;
            let names = all.names_of(all.set_of(dims)).join(" * ");
            let is_not_empty =
                Check { holds: count.at_least(1), text: format!("{names} is not 0") };
            coordinates.needs.borrow_mut().push(is_not_empty);
            let number = b.min(self.team.member, coordinates.launch.word(count - 1));
            let places = coordinates.run(self.place, dims, number, run);
            let over = all.set_of(rows) | all.set_of(dims);
            coordinates.is_inside(&places[0], over, |whole| self.work.may_pass(dims, whole));
            places
        })
    }

    /// Deals out the row's other runs along `dims`.
    fn later_turns(&self, dims: &[DimId], run: u32, visit: impl FnOnce(&[Place])) {
        let Team { b, member, size, .. } = *self.team;
        let first = b.add(member, if self.work.is_regular { size } else { 0 });
        b.for_range(first, self.turns(dims, run), size, |number| {
            visit(&self.work.context.coordinates.run(self.place, dims, number, run));
        });
    }

    fn reduce(&self, evaluator: &mut Evaluator, id: NodeId) {
        let (Context { coordinates, kernel, .. }, b) = (&self.work.context, self.team.b);
        let Some((TensorOp::Reduce(how, dim), operands)) = kernel.nodes[id].expr.tensor_op() else {
            return;
        };
        let over = kernel.over[id] | kernel.all_dims.finest(dim);
        let (join, empty) = (|x, y| reduce::join(b, how, x, y), reduce::empty(b, how));
        let add = |evaluator: &mut Evaluator, so_far: Partial, places: &[Place]| {
            let term = |(value, place)| {
                reduce::term(b, how, value, coordinates.get(place, dim, !0).value(b))
            };
            evaluator.node(operands[0], places).into_iter().zip(places).map(term).fold(so_far, join)
        };
        let run = self.work.domain.run_along(dim, self.work.run);
        let partial = empty.map(|value| b.var(value));
        if let Some(places) = self.first_turn(&[dim], run) {
            let (none, has_turn) = (partial.map(|var| b.get(var)), self.has_turn(&[dim], run));
            let own = add(evaluator, none, &places);
            (0..2).for_each(|word| b.set(partial[word], b.select(has_turn, own[word], none[word])));
        }
        self.later_turns(&[dim], run, |places| {
            let is_open = |whole| self.work.may_pass(&[dim], whole);
            b.when(coordinates.is_inside(&places[0], over, is_open), || {
                let joined = add(&mut evaluator.branch(), partial.map(|var| b.get(var)), places);
                partial.into_iter().zip(joined).for_each(|(var, value)| b.set(var, value));
            });
        });
        let total = self.team.combine(partial.map(|var| b.get(var)), join);
        evaluator.reduced.insert(id, reduce::finish(b, how, total));
    }

    /// The row's id along the target's first dimension. It gives up the row if that is out of
    /// range, or a later row's too: two stores of one narrow element could otherwise mix their bits.
    fn claim(&mut self, index: NodeId) -> Value {
        let (GraphWork { context, domain, target, .. }, Team { b, member, size, .. }) =
            (self.work, *self.team);
        let (coordinates, rows) = (&context.coordinates, &domain.rows);
        let id_at = |place: &Place, exists: Value| {
            let (over, is_open) = (context.kernel.over[index], |it| self.work.may_pass(&[], it));
            let exists = b.and(exists, coordinates.is_inside(place, over, is_open));
            let ids =
                b.or_zeros(exists, || context.evaluator().node(index, std::slice::from_ref(place)));
            b.select(exists, ids[0], !0)
        };
        let (id, repeats) = (id_at(self.place, self.exists), b.var(b.word(0)));
        let number = rows.iter().fold(b.word(0), |high, &dim| {
            b.add(b.mul(high, coordinates.size(dim)), coordinates.get(self.place, dim, !0).value(b))
        });
        let count = coordinates.launch.word(elements(coordinates.dims, rows));
        // A thread alone would wait for each id in turn. Past the last row, it reads that one again.
        let together = if size == 1 { TERMS_TOGETHER } else { 1 };
        b.for_range(b.add(b.add(number, member), 1), count, size * together, |first| {
            for past in 0..together {
                let later =
                    if past == 0 { first } else { b.min(b.add(first, past), b.sub(count, 1)) };
                let place = &coordinates.run(&coordinates.origin(), rows, later, 1)[0];
                let is_same = b.eq(id_at(place, b.bool(true)), id);
                b.set(repeats, b.select(is_same, b.word(1), b.get(repeats)));
            }
        });
        let [repeats, _] =
            self.team.combine([b.get(repeats), b.word(0)], |x, y| [b.or(x[0], y[0]), x[1]]);
        self.exists = b.and(b.eq(repeats, 0), b.lt(id, coordinates.size(target.dims[0])));
        id
    }
}
