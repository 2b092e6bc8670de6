//! Groups the tokens of a product with `w[ids]` by the matrix that they choose, and shares the
//! blocks among the groups. With so few rows, each block works that out for itself in less time
//! than a launch that sorted them would take. Ids out of range count as one more matrix.

use gemmc_bundle::{Check, Formula};
use gemmc_ir::{Access, Builder, Op, Shuffle, Space, Special, Type, Value};

use super::routing::{choice, experts};
use crate::index::MAX_EXTENT;
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, dim};

const MOST_GROUP_TOKENS: u32 = 8;
const MOST_LISTS: u32 = 15;
const MOST_MATRICES: u32 = 1024;
const TALLY_BYTES: u32 = 4 * (MOST_MATRICES + 4);
/// For each warp, the row of each token.
const LIST_BYTES: u32 = 4 * MOST_GROUP_TOKENS;
pub const GROUPING_BYTES: u32 = TALLY_BYTES + MOST_LISTS * LIST_BYTES;

pub fn grouping_need(problem: &Problem) -> Check {
    let holds = dim(experts(problem)).at_most(MOST_MATRICES) & problem.m().at_most(MAX_EXTENT / 2);
    Check { holds, text: format!("at most 2^30 rows choose among {MOST_MATRICES} matrices") }
}

/// The most groups that any ids can make.
pub fn most_groups(problem: &Problem, tokens: u32) -> Formula {
    (problem.m() / tokens + dim(experts(problem)) + 1).min(problem.m()).max(1)
}

/// A block's work.
pub struct Assignment {
    /// The id that its tokens have, or the number of matrices for those out of range.
    choice: Value,
    /// Earlier rows with that id, which other groups take.
    skipped: Value,
    lists: u32,
    pub tokens: Value,
    /// Which of the blocks that share the group it is, and how many do.
    pub part: Value,
    pub parts: Value,
}

const WORD: Access = Access::aligned(Space::Shared, 4);

fn matrices(launch: &Launch) -> Value {
    launch.dim(experts(launch.problem))
}

/// Has all threads count the rows of each choice, and gives where the counts are.
fn tally(launch: &Launch) -> u32 {
    let (b, counts) = (&launch.b, launch.b.allocate_shared(TALLY_BYTES, 16));
    let (thread, threads) = (b.special(Special::ThreadIndex), b.configure(|f| f.threads));
    let place = |choice: Value| b.add(b.shl(choice, 2), counts);
    b.for_range(thread, b.add(matrices(launch), 1), threads, |choice| {
        b.store(WORD, place(choice), &[b.word(0)]);
    });
    b.effect(Op::Barrier { global: false }, &[]);
    launch.wait_for_previous();
    b.for_range(thread, launch.word(launch.problem.m()), threads, |row| {
        let args = [place(choice(launch, row)), b.word(1)];
        b.inst(Op::AtomicAdd(Space::Shared), &args, &[Type::Word]);
    });
    b.effect(Op::Barrier { global: false }, &[]);
    counts
}

impl Assignment {
    /// All threads run this, for groups of `size` tokens that so many `warps` list. `block`
    /// is one of `blocks`, which are no fewer than [`most_groups`].
    pub fn new(
        launch: &Launch,
        [size, warps]: [u32; 2],
        block: Value,
        blocks: Value,
    ) -> Assignment {
        let (b, counts) = (&launch.b, tally(launch));
        let rows_of = |choice: Value| b.load(WORD.at(counts), b.shl(choice, 2))[0];
        let groups_of = |choice: Value| b.div(b.add(rows_of(choice), size - 1), size);
        let groups = RunningSum::new(b, b.add(matrices(launch), 1), &groups_of);

        // The first groups take one each of the blocks that are left over.
        let each = b.div(blocks, b.max(groups.total, 1));
        let larger = b.sub(blocks, b.mul(each, groups.total));
        let is_larger = b.lt(block, b.mul(larger, b.add(each, 1)));
        let parts = b.select(is_larger, b.add(each, 1), each);
        let place = b.select(is_larger, block, b.sub(block, larger));
        let group = b.div(place, parts);

        let found = [b.var(b.word(0)), b.var(b.word(0))];
        groups.for_each(|choice, before, count| {
            let within = b.sub(group, before);
            for (var, value) in found.into_iter().zip([choice, b.mul(within, size)]) {
                b.set(var, b.select(b.lt(within, count), value, b.get(var)));
            }
        });
        let [choice, skipped] = found.map(|var| prefix_and_total(b, b.get(var)).1);
        Assignment {
            choice,
            skipped,
            lists: b.allocate_shared(warps * LIST_BYTES, 16),
            tokens: b.min(b.sub(rows_of(choice), skipped), size),
            part: b.sub(place, b.mul(group, parts)),
            parts,
        }
    }

    /// The matrix to read, which is in range even where the ids were not.
    pub fn matrix(&self, launch: &Launch) -> Value {
        launch.b.min(self.choice, launch.b.sub(matrices(launch), 1))
    }

    fn entry(&self, b: &Builder, token: Value) -> Value {
        let own = b.add(b.mul(b.special(Special::SubgroupIndex), LIST_BYTES), self.lists);
        b.add(own, b.shl(token, 2))
    }

    /// Each warp that multiplies runs this, while the first weights are on their way.
    pub fn list_rows(&self, launch: &Launch) {
        let b = &launch.b;
        let is_member = |row: Value| b.select(b.eq(choice(launch, row), self.choice), b.word(1), 0);
        let members = RunningSum::new(b, launch.word(launch.problem.m()), &is_member);
        members.for_each(|row, before, count| {
            let token = b.sub(before, self.skipped);
            let list = || b.store(WORD, self.entry(b, token), &[row]);
            b.when(b.and(b.ne(count, 0), b.lt(token, self.tokens)), list);
        });
        b.effect(Op::SubgroupBarrier, &[]);
    }

    /// The row of one of its tokens, or of the last.
    pub fn row(&self, b: &Builder, token: Value) -> Value {
        b.load(WORD, self.entry(b, b.min(token, b.sub(self.tokens, 1))))[0]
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
