//! Groups the tokens of a product with `w[ids]` by the matrix that they choose, and shares the
//! blocks among the groups. With so few rows, each block works that out for itself in less time
//! than a launch that sorted them would take. Ids out of range count as one more matrix.

use super::shape::Shape;
use crate::decode::Matrix;
use crate::index::{Index, MAX_EXTENT};
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, dim};
use gemmc_bundle::{Check, Formula};
use gemmc_dsl::model::DimId;
use gemmc_ir::{Access, Builder, Op, Shuffle, Space, Special, Type, Value};

const MOST_MATRICES: u32 = 1024;
const TALLY_BYTES: u32 = 4 * (MOST_MATRICES + 4);
/// What a block finds out: four words, and then the row of each of its tokens.
const FINDING_BYTES: u32 = 64;
pub const SHARED_BYTES: u32 = TALLY_BYTES + FINDING_BYTES;

/// The dimension that the ids choose along.
pub fn experts(problem: &Problem) -> DimId {
    problem.dots[0][1].dims[0]
}

pub fn need(problem: &Problem) -> Check {
    let holds = dim(experts(problem)).at_most(MOST_MATRICES) & problem.m().at_most(MAX_EXTENT / 2);
    Check { holds, text: format!("at most 2^30 rows choose among {MOST_MATRICES} matrices") }
}

/// The most groups that any ids can make.
pub fn most(problem: &Problem, shape: &Shape) -> Formula {
    (problem.m() / shape.tokens + dim(experts(problem)) + 1).min(problem.m()).max(1)
}

/// A block's work.
pub struct Assignment {
    /// It is in range even where the ids were not.
    pub expert: Value,
    pub tokens: Value,
    /// Which of the blocks that share the group it is, and how many do.
    pub part: Value,
    pub parts: Value,
    /// Where in shared memory the tokens' rows are listed.
    pub rows: u32,
}

struct Grouping<'a> {
    launch: &'a Launch<'a>,
    b: &'a Builder,
    group_tokens: u32,
    /// Where the rows of each matrix are counted.
    tallies: u32,
    finding: u32,
}

/// All threads run this. `block` is one of `blocks`, which are no fewer than [`most`].
pub fn assign(launch: &Launch, shape: &Shape, block: Value, blocks: Value) -> Assignment {
    let b = &launch.b;
    let [tallies, finding] = [TALLY_BYTES, FINDING_BYTES].map(|bytes| b.allocate_shared(bytes, 16));
    let grouping = Grouping { launch, b, group_tokens: shape.tokens, tallies, finding };
    grouping.tally();
    b.when(b.eq(b.special(Special::SubgroupIndex), 0), || grouping.find(block, blocks));
    b.effect(Op::Barrier { global: false }, &[]);
    let words = b.load(Access::aligned(Space::Shared, 16), b.word(finding));
    let [expert, tokens, part, parts] = [0, 1, 2, 3].map(|i| words[i]);
    Assignment { expert, tokens, part, parts, rows: finding + 16 }
}

impl Grouping<'_> {
    fn experts(&self) -> Value {
        self.launch.dim(experts(self.launch.problem))
    }

    fn choice(&self, row: Value) -> Value {
        let problem = self.launch.problem;
        let point = self.launch.unflatten(&problem.rows, &Index::of(row));
        let route = Matrix::route(self.launch, &problem.dots[0][1], &point);
        route.map_or(self.experts(), |it| self.b.select(it.in_range, it.index, self.experts()))
    }

    fn tally(&self) {
        let (launch, b) = (self.launch, self.b);
        let (thread, threads) = (b.special(Special::ThreadIndex), b.configure(|f| f.threads));
        let place = |matrix: Value| b.add(b.shl(matrix, 2), self.tallies);
        b.for_range(thread, b.add(self.experts(), 1), threads, |matrix| {
            b.store(Access::aligned(Space::Shared, 4), place(matrix), &[b.word(0)]);
        });
        b.effect(Op::Barrier { global: false }, &[]);
        launch.wait_for_previous();
        b.for_range(thread, launch.word(launch.problem.m()), threads, |row| {
            let args = [place(self.choice(row)), b.word(1)];
            b.inst(Op::AtomicAdd(Space::Shared), &args, &[Type::Word]);
        });
        b.effect(Op::Barrier { global: false }, &[]);
    }

    /// One warp finds the block's group, and lists its rows.
    fn find(&self, block: Value, blocks: Value) {
        let (b, size) = (self.b, self.group_tokens);
        let word = Access::aligned(Space::Shared, 4);
        let tally = |matrix: Value| b.load(word.at(self.tallies), b.shl(matrix, 2))[0];
        let groups_of = |matrix: Value| b.div(b.add(tally(matrix), size - 1), size);
        let groups = RunningSum::new(b, b.add(self.experts(), 1), &groups_of);

        // The first groups take one each of the blocks that are left over.
        let each = b.div(blocks, b.max(groups.total, 1));
        let larger = b.sub(blocks, b.mul(each, groups.total));
        let is_larger = b.lt(block, b.mul(larger, b.add(each, 1)));
        let parts = b.select(is_larger, b.add(each, 1), each);
        let place = b.select(is_larger, block, b.sub(block, larger));
        let group = b.div(place, parts);

        let found = [b.var(b.word(0)), b.var(b.word(0))];
        groups.for_each(|matrix, before, count| {
            let within = b.sub(group, before);
            for (var, value) in found.into_iter().zip([matrix, b.mul(within, size)]) {
                b.set(var, b.select(b.lt(within, count), value, b.get(var)));
            }
        });
        let [matrix, skipped] = found.map(|var| prefix_and_total(b, b.get(var)).1);

        let is_member = |row: Value| b.select(b.eq(self.choice(row), matrix), b.word(1), 0);
        let members = RunningSum::new(b, self.launch.word(self.launch.problem.m()), &is_member);
        members.for_each(|row, before, count| {
            let token = b.sub(before, skipped);
            let list = || b.store(word.at(self.finding + 16), b.shl(token, 2), &[row]);
            b.when(b.and(b.ne(count, 0), b.lt(token, size)), list);
        });
        let expert = b.min(matrix, b.sub(self.experts(), 1));
        let tokens = b.min(b.sub(members.total, skipped), size);
        let words = [expert, tokens, b.sub(place, b.mul(group, parts)), parts];
        b.when(b.eq(b.special(Special::LaneIndex), 0), || {
            b.store(Access::aligned(Space::Shared, 16), b.word(self.finding), &words);
        });
    }
}

/// A warp's sum over some items, of which each lane has a run.
struct RunningSum<'a> {
    b: &'a Builder,
    amount: &'a dyn Fn(Value) -> Value,
    run: [Value; 2],
    before_run: Value,
    total: Value,
}

impl<'a> RunningSum<'a> {
    fn new(b: &'a Builder, items: Value, amount: &'a dyn Fn(Value) -> Value) -> RunningSum<'a> {
        let length = b.div(b.add(items, 31), 32);
        let first = b.mul(b.special(Special::LaneIndex), length);
        let (end, own) = (b.min(b.add(first, length), items), b.var(b.word(0)));
        b.for_range(first, end, 1, |item| b.set(own, b.add(b.get(own), amount(item))));
        let (before_run, total) = prefix_and_total(b, b.get(own));
        RunningSum { b, amount, run: [first, end], before_run, total }
    }

    /// Gives each of a lane's items, the sum over all before it, and its own amount.
    fn for_each(&self, visit: impl FnOnce(Value, Value, Value)) {
        let (b, before) = (self.b, self.b.var(self.before_run));
        b.for_range(self.run[0], self.run[1], 1, |item| {
            let amount = (self.amount)(item);
            visit(item, b.get(before), amount);
            b.set(before, b.add(b.get(before), amount));
        });
    }
}

/// The sums of `value` over the lanes before this one, and over all.
fn prefix_and_total(b: &Builder, value: Value) -> (Value, Value) {
    let lane = b.special(Special::LaneIndex);
    (0..5).fold((b.word(0), value), |(before, total), bit| {
        let other = b.shuffle(Shuffle::Xor, total, 1 << bit);
        let earlier = b.select(b.ne(b.and(lane, 1 << bit), 0), other, 0);
        (b.add(before, earlier), b.add(total, other))
    })
}
