//! An operand in the workspace: a record for each 16 lines and each group, with K running fastest.
//!
//! A record is two vectors of `f16` codes for each lane, and then the lines' factors. A lane has
//! eight consecutive codes of two lines, since a product may take K in any order.

use gemmc_bundle::{Check, Formula};
use gemmc_element::Elem;
use gemmc_ir::{Access, Builder, Special, Value};

use super::rows::PREPASS_THREADS;
use super::unpack::{CODE_GROUP, group_codes};
use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::scratch::{Scratch, workspace};
use crate::lower::source::Source;
use crate::math::pack;
use crate::tile::layout::Layout;
use crate::tile::thread::{QUAD, WARP_SIZE};

pub const RECORD_LINES: u32 = 16;
/// A lane's accumulators of two records: four neighbouring columns of two rows.
pub const RECORD_ACCUMULATORS: Layout =
    Layout::new([(4, [0, 4]), (8, [1, 0])], [(4, [0, 1]), (2, [8, 0])]);
const VECTOR_BYTES: u32 = 16;
/// Where a record's second vectors start, and its factors.
const SECOND_VECTORS: u32 = WARP_SIZE * VECTOR_BYTES;
const FACTORS: u32 = 2 * SECOND_VECTORS;
pub const RECORD_BYTES: u32 = FACTORS + 2 * 4 * RECORD_LINES;

pub struct Records {
    /// 0 for the product's rows, which are the tensor core's A, and 1 for its columns.
    side: usize,
    source: Source,
    offset: Formula,
    lines: Formula,
    groups: Formula,
}

/// What a lane holds of one record.
pub struct HeldRecord {
    /// For rows, the tensor core's A at each half of the group. For columns, each half of them as
    /// two B.
    pub codes: [Vec<Value>; 2],
    /// As bits, for each line of the lane's sums: the scales, and then the rows' sums of codes or
    /// the columns' offsets.
    pub factors: [Vec<Value>; 2],
}

impl Records {
    /// Adds the launch that writes both operands.
    pub fn arrange(
        problem: &Problem,
        scratch: &mut Scratch,
        needs: &mut Vec<Check>,
    ) -> [Records; 2] {
        let both = [0, 1].map(|side| {
            let mut source = problem.dots[0][side].clone();
            needs.extend(source.promise_runs(problem.kernel.summed, CODE_GROUP));
            let (lines, groups) =
                ([problem.m(), problem.n()][side].clone(), problem.k() / CODE_GROUP);
            let records = Records { side, source, offset: Formula::Const(0), lines, groups };
            Records { offset: scratch.reserve(records.bytes()), ..records }
        });
        let launch = Launch::new(problem, PREPASS_THREADS);
        let (b, subgroups) = (&launch.b, PREPASS_THREADS / WARP_SIZE);
        b.configure(|function| function.subgroup_size = Some(WARP_SIZE));
        let first = b.mul(b.special(Special::BlockIndex), subgroups);
        let task = b.add(first, b.special(Special::SubgroupIndex));
        let [rows, columns] = both.each_ref().map(|it| launch.word(it.count()));
        b.when(b.lt(task, rows), || both[0].write(&launch, b.no_hoist(task)));
        // For a task of the rows, this wraps around.
        let task = b.sub(task, rows);
        b.when(b.lt(task, columns), || both[1].write(&launch, b.no_hoist(task)));
        scratch.before.push(launch.finish((both[0].count() + both[1].count()).ceil_div(subgroups)));
        both
    }

    fn count(&self) -> Formula {
        self.lines.ceil_div(RECORD_LINES) * &self.groups
    }

    pub fn bytes(&self) -> Formula {
        self.count() * RECORD_BYTES
    }

    /// The two lines of a quad. Those of columns give each lane four neighbouring sums.
    fn lines_of(&self, b: &Builder, quad: &Index) -> [Index; 2] {
        if self.side == 0 {
            return [quad.clone(), quad.clone() + RECORD_LINES / 2];
        }
        let (pair, odd) = quad.div_rem(b, 2);
        [0u32, 2].map(|half| pair.clone() * 4 + odd.clone() + half)
    }

    /// Has a warp write a record. Lines past the last repeat it.
    fn write(&self, launch: &Launch, record: Value) {
        let (b, problem, groups) = (&launch.b, launch.problem, launch.word(&self.groups));
        let lane = Index::below(b.special(Special::LaneIndex), WARP_SIZE);
        let (quad, member) = lane.div_rem(b, QUAD);
        let k =
            Index::of(b.rem(record, groups)) * CODE_GROUP + member.clone() * (CODE_GROUP / QUAD);
        let lines = self.lines_of(b, &quad);
        let mut decoder = Matrix::bind(launch, &self.source, &Point::default()).decoder();
        let [(upper, upper_pair), (lower, lower_pair)] = lines.each_ref().map(|line| {
            let line = b.add(b.mul(b.div(record, groups), RECORD_LINES), line.value(b));
            let line = Index::of(b.min(line, launch.word(&self.lines - 1)));
            let line = launch.unflatten(problem.side(self.side), &line);
            let points =
                (0..CODE_GROUP / QUAD).map(|i| line.with(problem.kernel.summed, k.clone() + i));
            let (codes, pair) =
                group_codes(launch, &self.source, &mut decoder, &points.collect::<Vec<_>>());
            (pack(b, Elem::F16, &codes), pair)
        });
        let start = b.add(launch.wide(&self.offset), b.widen(b.mul(record, RECORD_BYTES)));
        let store = |at: Index, words: &[Value]| {
            let access = Access::aligned(workspace(launch), 4 * words.len() as u8);
            b.store(access, b.add(start, b.widen(at.value(b))), words);
        };
        let vectors = match self.side {
            0 => [0, 2].map(|i| vec![upper[i], lower[i], upper[i + 1], lower[i + 1]]),
            _ => [upper, lower],
        };
        for (vector, at) in vectors.iter().zip([0, SECOND_VECTORS]) {
            store(lane.clone() * VECTOR_BYTES + at, vector);
        }
        let factors = [0, 1].map(|i| [upper_pair[i], lower_pair[i]].map(|it| b.bitcast(it)));
        b.when(b.eq(member.value(b), 0), || {
            if self.side == 0 {
                return store(quad * VECTOR_BYTES + FACTORS, factors.as_flattened());
            }
            for (factors, at) in factors.iter().zip([FACTORS, FACTORS + 4 * RECORD_LINES]) {
                lines
                    .iter()
                    .zip(factors)
                    .for_each(|(line, &it)| store(line.clone() * 4 + at, &[it]));
            }
        });
    }

    /// Where the records of the 16 lines of this `number` start, or those of the last lines.
    pub fn start(&self, launch: &Launch, number: Value) -> Value {
        let b = &launch.b;
        let number = b.min(number, launch.word(self.lines.ceil_div(RECORD_LINES) - 1));
        let pitch = launch.word(&self.groups * RECORD_BYTES);
        b.add(launch.wide(&self.offset), b.widen(b.mul(number, pitch)))
    }

    /// Loads the lane's share of the record at `start`.
    pub fn read(&self, launch: &Launch, start: Value) -> HeldRecord {
        let b = &launch.b;
        let lane = Index::below(b.special(Special::LaneIndex), WARP_SIZE);
        let load = |vector: &Index, at: u32, bytes: u8| {
            let access = Access::aligned(workspace(launch), VECTOR_BYTES as u8);
            let offset = b.add(start, b.widen((vector.clone() * VECTOR_BYTES).value(b)));
            b.load(Access { bytes, ..access.at(at) }, offset).to_vec()
        };
        let (quad, member) = lane.div_rem(b, QUAD);
        HeldRecord {
            codes: [0, SECOND_VECTORS].map(|at| load(&lane, at, 16)),
            factors: match self.side {
                0 => [0, 8].map(|at| load(&quad, FACTORS + at, 8)),
                _ => [0, 4 * RECORD_LINES].map(|at| load(&member, FACTORS + at, 16)),
            },
        }
    }
}
