//! Products on cooperative matrices that are filled in registers, in NVIDIA's lane layout.
//!
//! Four neighbouring lanes share a pair of rows and a token. A product may take K in any order, so
//! each lane feeds the unit its own chunk of both, and nothing passes between lanes.

use super::Place;
use super::block::{Multiplier, Sums};
use super::filler::Fillers;
use super::matrix::{RUN, SUBGROUP, halves};
use super::panel::Panel;
use super::shape::Plan;
use super::stream::Chunk;
use super::words::{load_words, reduce, store_words};
use crate::index::Index;
use crate::lower::launch::Launch;
use gemmc_bundle::Check;
use gemmc_element::Elem;
use gemmc_ir::{Builder, MatrixUnit, Mma, Op, Type, Value, Var};

/// The lanes that share a row.
pub const QUAD: u32 = 4;
pub const QUADS: u32 = SUBGROUP / QUAD;

/// `sums` plus the product of a lane's four words of `f16` rows and two of a column.
pub fn multiply_halves(
    b: &Builder,
    rows: &[Value],
    column: &[Value],
    sums: [Value; 4],
) -> [Value; 4] {
    let mma = Mma { unit: MatrixUnit::Nvidia, shape: [16, 8, 16], a: Elem::F16, b: Elem::F16 };
    let sums = b.inst(Op::Mma(mma), &[rows, column, &sums].concat(), &[Type::F32; 4]);
    [0, 1, 2, 3].map(|i| sums[i])
}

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
        Box::new(RegisterSums {
            registers: self,
            launch,
            place,
            fillers: Fillers::new(&self.panels, launch, place),
            sums: self.plan.problem.dots.iter().map(zeros).collect(),
        })
    }
}

struct RegisterSums<'l> {
    registers: &'l Registers<'l>,
    launch: &'l Launch<'l>,
    place: &'l Place,
    fillers: Fillers<'l>,
    /// By `dot`, and then by the lane's two rows and its two tokens.
    sums: Vec<[Var; 4]>,
}

impl RegisterSums<'_> {
    /// A `dot`'s sums after one more chunk.
    fn accumulated(&self, dot: usize, step: Value, chunk: &mut Chunk) -> [Value; 4] {
        let (b, shape) = (&self.launch.b, self.registers.plan.shape);
        let panel = &self.registers.panels[0];
        // Quads past the last token repeat the first ones, to no effect.
        let token = Index::below(b.rem(self.place.group, shape.tokens), shape.tokens);
        let start = panel.chunk_start(b, step, self.place.lane);
        let mut sums = self.sums[dot].map(|var| b.get(var));
        for run in (0..shape.depth).step_by(RUN as usize) {
            let tokens = panel.words(b, token.clone(), &(start.clone() + run), RUN / 2);
            for (&four, token) in panel.fours.iter().flatten().zip(tokens.chunks(2)) {
                let [upper, lower] = [0, 1].map(|row| {
                    let points = chunk.four(row, run, four);
                    halves(self.launch, &mut chunk.decoder, &points)
                });
                sums = multiply_halves(b, &[upper[0], lower[0], upper[1], lower[1]], token, sums);
            }
        }
        sums
    }
}

impl Sums for RegisterSums<'_> {
    fn rehearse(&self, dot: usize, chunk: &mut Chunk) {
        self.accumulated(dot, self.launch.b.word(0), chunk);
    }

    fn fetch_first(&mut self, step: Value) {
        self.fillers.fetch(step);
    }

    fn fill(&self, step: Value) {
        self.fillers.fill(step);
    }

    fn advance(&mut self, step: Value, steps: Value) {
        self.fillers.advance(step, steps);
    }

    fn multiply(&mut self, step: Value, chunks: &mut [Chunk]) {
        for (dot, chunk) in chunks.iter_mut().enumerate() {
            let sums = self.accumulated(dot, step, chunk);
            self.sums[dot].iter().zip(sums).for_each(|(&var, sum)| self.launch.b.set(var, sum));
        }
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
