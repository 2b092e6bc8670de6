//! Products in each thread's own registers, against panels of the first operand.

use super::Place;
use super::block::{Multiplier, Sums};
use super::filler::Fillers;
use super::panel::Panel;
use super::panelled::{Panelled, Partials};
use super::product::Product;
use super::shape::Plan;
use super::stream::Chunk;
use super::words::{load_words, reduce, store_words};
use crate::index::Index;
use crate::lower::launch::Launch;
use crate::lower::quantize::across_lanes;
use gemmc_bundle::Check;
use gemmc_ir::{Op, Type, Value, Var};

pub struct Lanes<'p> {
    plan: &'p Plan<'p>,
    panels: Vec<Panel<'p>>,
    panel_of_dot: Vec<usize>,
}

impl<'p> Lanes<'p> {
    pub fn new(plan: &'p Plan<'p>) -> Lanes<'p> {
        let (panels, panel_of_dot) = Panel::for_dots(plan);
        Lanes { plan, panels, panel_of_dot }
    }

    /// The partial sums of one output that meet in shared memory.
    fn slots(&self) -> u32 {
        self.plan.shape.lanes / self.plan.fold
    }

    /// Bytes from one output's partial sums to the next one's, which start in another bank.
    fn partial_pitch(&self) -> u32 {
        if self.slots() < 4 { 4 * self.slots() } else { (4 * self.slots()) | 16 }
    }
}

impl Multiplier for Lanes<'_> {
    fn lay_out(&mut self, start: u32, limit: u32, needs: &mut Vec<Check>) -> Option<u32> {
        let used = Panel::lay_out_all(&mut self.panels, start, limit, needs)?;
        let partials = self.plan.shape.outputs() * self.panel_of_dot.len() as u32;
        Some(used.max(partials * self.partial_pitch())).filter(|&end| end <= limit)
    }

    fn start<'l>(&'l self, launch: &'l Launch, place: &'l Place) -> Box<dyn Sums + 'l> {
        let (b, shape) = (&launch.b, self.plan.shape);
        let zeros = |_| (0..shape.rows * shape.tokens).map(|_| b.var(b.float(0.0))).collect();
        let fillers = Fillers::new(&self.panels, launch, place);
        let sums = self.panel_of_dot.iter().map(zeros).collect();
        Box::new(Panelled { b, fillers, partials: LaneSums { lanes: self, launch, place, sums } })
    }
}

struct LaneSums<'l> {
    lanes: &'l Lanes<'l>,
    launch: &'l Launch<'l>,
    place: &'l Place,
    /// By `dot`, and then by row and by token.
    sums: Vec<Vec<Var>>,
}

impl LaneSums<'_> {
    /// The sum over the lanes that fold together.
    fn folded(&self, sum: Var) -> Value {
        let (b, plan) = (&self.launch.b, self.lanes.plan);
        if plan.problem.arch.subgroup_size == Some(plan.fold) {
            return b.inst(Op::SubgroupSum, &[b.get(sum)], &[Type::F32])[0];
        }
        across_lanes(b, b.get(sum), plan.fold, |x, y| b.add(x, y))
    }
}

impl Partials for LaneSums<'_> {
    fn vars(&self, dot: usize) -> &[Var] {
        &self.sums[dot]
    }

    fn accumulated(&self, dot: usize, step: Value, chunk: &mut Chunk) -> Vec<Value> {
        let (b, plan) = (&self.launch.b, self.lanes.plan);
        let panel = &self.lanes.panels[self.lanes.panel_of_dot[dot]];
        let in_panel = panel.chunk_start(b, step, self.place.lane);
        let mut sums: Vec<Value> = self.sums[dot].iter().map(|&var| b.get(var)).collect();
        Product { b, plan, dot, panel, chunk }.accumulate(&mut sums, &in_panel);
        sums
    }

    fn publish(&self) {
        let (b, lanes, place) = (&self.launch.b, self.lanes, self.place);
        let (shape, fold) = (lanes.plan.shape, lanes.plan.fold);
        let sums: Vec<Value> = self.sums.iter().flatten().map(|&sum| self.folded(sum)).collect();
        b.when(b.eq(b.rem(place.lane, fold), 0), || {
            let slot = Index::below(b.div(place.lane, fold), lanes.slots()) * 4;
            let first_row = Index::below(place.group, shape.groups) * shape.rows;
            for (&sum, index) in sums.iter().zip(0..) {
                let (token, rest) = (index % shape.tokens, index / shape.tokens);
                let (row, dot) = (rest % shape.rows, rest / shape.rows);
                let output =
                    first_row.clone() + (dot * shape.outputs() + token * shape.block_rows() + row);
                store_words(b, &(output * lanes.partial_pitch() + slot.clone()), &[b.bitcast(sum)]);
            }
        });
    }

    fn total(&self, dot: u32, output: Value) -> Value {
        let (b, lanes, outputs) = (&self.launch.b, self.lanes, self.lanes.plan.shape.outputs());
        let at = (Index::below(output, outputs) + dot * outputs) * lanes.partial_pitch();
        let partials = load_words(b, &at, lanes.slots()).into_iter().map(|word| b.bitcast(word));
        reduce(partials.collect(), |x, y| b.add(x, y))
    }
}
