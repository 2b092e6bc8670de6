//! Products on cooperative matrices that are filled in registers, in NVIDIA's lane layout.
//!
//! Four neighbouring lanes share a pair of rows and a token. A product may take K in any order, so
//! each lane feeds the unit its own chunk of both, and nothing passes between lanes.

use super::Place;
use super::block::{Multiplier, Sums};
use super::filler::Fillers;
use super::matrix::{RUN, SUBGROUP, halves};
use super::panel::Panel;
use super::panelled::{Panelled, Partials};
use super::shape::Plan;
use super::stream::Chunk;
use super::words::{load_words, reduce, store_words};
use crate::index::Index;
use crate::lower::launch::Launch;
use crate::lower::mma::{interleaved, multiply_halves};
use gemmc_bundle::Check;
use gemmc_ir::{Half, Value, Var};

/// The lanes that share a row.
pub const QUAD: u32 = 4;
pub const QUADS: u32 = SUBGROUP / QUAD;

pub struct Registers<'p> {
    plan: &'p Plan<'p>,
    /// There is one, since all the `dot`s share their first operand.
    panels: Vec<Panel<'p>>,
}

impl<'p> Registers<'p> {
    pub fn new(plan: &'p Plan<'p>) -> Registers<'p> {
        Registers { plan, panels: Panel::for_dots(plan).0 }
    }

    /// The partial sums of one output that meet in shared memory.
    fn slots(&self) -> u32 {
        self.plan.shape.lanes / QUAD
    }

    /// The bytes of one slot's sums.
    fn slot_bytes(&self) -> u32 {
        4 * self.plan.shape.outputs() * self.plan.problem.dots.len() as u32
    }
}

impl Multiplier for Registers<'_> {
    fn lay_out(&mut self, start: u32, limit: u32, needs: &mut Vec<Check>) -> Option<u32> {
        let used = Panel::lay_out_all(&mut self.panels, start, limit, needs)?;
        Some(used.max(self.slots() * self.slot_bytes())).filter(|&end| end <= limit)
    }

    fn start<'l>(&'l self, launch: &'l Launch, place: &'l Place) -> Box<dyn Sums + 'l> {
        let b = &launch.b;
        b.configure(|function| function.subgroup_size = Some(SUBGROUP));
        let zeros = |_| [(); 4].map(|()| b.var(b.float(0.0)));
        let fillers = Fillers::new(&self.panels, launch, place);
        let sums = self.plan.problem.dots.iter().map(zeros).collect();
        Box::new(Panelled {
            b,
            fillers,
            partials: RegisterSums { registers: self, launch, place, sums },
        })
    }
}

struct RegisterSums<'l> {
    registers: &'l Registers<'l>,
    launch: &'l Launch<'l>,
    place: &'l Place,
    /// By `dot`, and then by the lane's two rows and its two tokens.
    sums: Vec<[Var; 4]>,
}

impl Partials for RegisterSums<'_> {
    fn vars(&self, dot: usize) -> &[Var] {
        &self.sums[dot]
    }

    fn accumulated(&self, dot: usize, step: Value, chunk: &mut Chunk) -> Vec<Value> {
        let (b, shape) = (&self.launch.b, self.registers.plan.shape);
        let panel = &self.registers.panels[0];
        // Quads past the last token repeat the first ones, to no effect.
        let token = Index::below(b.rem(self.place.group, shape.tokens), shape.tokens);
        let start = panel.chunk_start(b, step, self.place.lane);
        let mut sums = self.sums[dot].map(|var| b.get(var));
        for run in (0..shape.depth).step_by(RUN as usize) {
            let tokens = panel.words(b, token.clone(), &(start.clone() + run), RUN / 2);
            for (&four, token) in panel.fours.iter().flatten().zip(tokens.chunks(2)) {
                let rows = [0, 1].map(|row| {
                    let points = chunk.four(row, run, four);
                    halves(self.launch, &mut chunk.decoder, &points)
                });
                sums = multiply_halves(b, Half::F16, &interleaved(rows), token, sums);
            }
        }
        sums.into()
    }

    fn publish(&self) {
        let (b, registers, shape) = (&self.launch.b, self.registers, self.registers.plan.shape);
        let (slot, member) = Index::below(self.place.lane, shape.lanes).div_rem(b, QUAD);
        for own in 0..shape.tokens.min(2) {
            let token = member.clone() * 2 + own;
            let first = token.clone() * shape.block_rows() + Index::below(self.place.group, QUADS);
            b.when(b.lt(token.value(b), shape.tokens), || {
                for (sums, dot) in self.sums.iter().zip(0..) {
                    for row in 0..2 {
                        let output = first.clone() + (dot * shape.outputs() + row * QUADS);
                        let at = slot.clone() * registers.slot_bytes() + output * 4;
                        store_words(b, &at, &[b.bitcast(b.get(sums[(2 * row + own) as usize]))]);
                    }
                }
            });
        }
    }

    fn total(&self, dot: u32, output: Value) -> Value {
        let (b, registers) = (&self.launch.b, self.registers);
        let outputs = registers.plan.shape.outputs();
        let at = (Index::below(output, outputs) + dot * outputs) * 4;
        let partial = |slot: u32| {
            b.bitcast(load_words(b, &(at.clone() + slot * registers.slot_bytes()), 1)[0])
        };
        reduce((0..registers.slots()).map(partial).collect(), |x, y| b.add(x, y))
    }
}
