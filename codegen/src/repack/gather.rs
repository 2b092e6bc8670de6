//! Products with weights whose columns were sorted by group.
//!
//! The families see ordinary groups, and activations in the workspace. A launch before theirs
//! gathers those into the sorted order. Group numbers are data, though, and may not fill their
//! runs. That launch then computes the whole result by itself, slowly, and theirs do nothing.

use super::Repacking;
use super::sorted::Table;
use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, product};
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::lower::{Step, Variant};
use crate::tile::epilogue::driver::{Epilogue, Run, StandIn};
use gemmc_bundle::{Arg, Formula, Sorting};
use gemmc_dsl::model::DimId;
use gemmc_ir::{
    Access, Alu, Comparison, Function, Inst, Op, Param, Space, Special, Stmt, Type, Value,
};

const THREADS: u32 = 128;

/// Elements that a thread gathers.
const QUAD: u32 = 4;

/// What every variant of such a kernel gains.
pub struct Gather {
    step: Step,
    workspace: Formula,
    tables: Vec<Arg>,
}

/// One `dot`.
struct Term {
    weights: Source,
    sorting: Sorting,
    keys: Arg,
    gathered: Source,
}

impl Gather {
    /// Points the problem at gathered activations, if its weights are sorted.
    pub fn prepare(problem: &mut Problem) -> Option<Gather> {
        let (kernel, mut scratch) = (problem.kernel, Scratch::new(problem));
        let x = problem.dots.first()?.iter().find(|source| source.dense_elem().is_some())?.clone();
        let rows: Vec<DimId> = x.dims.iter().copied().filter(|&id| id != kernel.summed).collect();
        let (mut terms, mut dots) = (Vec::new(), problem.dots.clone());
        for (dot, sources) in kernel.dots.iter().zip(&mut dots) {
            let side = usize::from(sources[0].dense_elem().is_some());
            let conversion = Repacking::of(kernel, dot.operands[side].param)?.conversion;
            let (sorting, weights) = (conversion.sorting?, sources[side].clone());
            let copy = conversion.moves.iter().find(|it| it.places[0].buffer == sorting.keys)?;
            let keys = weights.buffers[copy.places[1].buffer as usize].arg.clone();
            let (elem, sizes) = (x.dense_elem()?, rows.iter().map(|&id| (id, product(&[id]))));
            let row = (kernel.summed, (problem.k() * elem.bytes()).round_up(16));
            sources[1 - side] = scratch.tensor(&x.name, elem, &sizes.collect::<Vec<_>>(), row);
            terms.push(Term { weights, sorting, keys, gathered: sources[1 - side].clone() });
        }
        let step = first_step(problem, &x, &rows, &terms);
        let table = |term: &Term| term.weights.buffers[term.sorting.table as usize].arg.clone();
        (problem.dots, problem.reserved) = (dots, scratch.reserved());
        Some(Gather { step, workspace: scratch.bytes(), tables: terms.iter().map(table).collect() })
    }

    pub fn surround(&self, variant: Variant) -> Variant {
        let guarded = variant.steps.into_iter().map(|step| self.guarded(step));
        let steps = [self.step.clone()].into_iter().chain(guarded).collect();
        // Even an empty sum passes the workspace.
        let workspace = variant.workspace.max(&self.workspace).max(gemmc_bundle::COUNTER_BYTES);
        Variant { steps, workspace, ..variant }
    }

    /// `step`, made to do nothing but wait if any table is irregular.
    fn guarded(&self, mut step: Step) -> Step {
        let function = &mut step.program;
        let then = std::mem::take(&mut function.body);
        let start = define(function, Op::Const(0), &[], Type::Wide);
        let zero = define(function, Op::Const(0), &[], Type::Word);
        let mut irregular = zero;
        for table in &self.tables {
            let param = step.args.iter().position(|arg| arg == table).unwrap_or_else(|| {
                step.args.push(table.clone());
                function.params.push(Param::Buffer { writable: false });
                step.args.len() - 1
            });
            let load = Op::Load(Access::aligned(Space::Buffer(param as u32), 4));
            let flag = define(function, load, &[start], Type::Word);
            irregular = define(function, Op::Alu(Alu::Or), &[irregular, flag], Type::Word);
        }
        let compare = Op::Alu(Alu::Compare(Comparison::Eq));
        let condition = define(function, compare, &[irregular, zero], Type::Bool);
        let wait =
            Inst { op: Op::WaitForPrevious, args: Default::default(), results: Default::default() };
        let otherwise = step.overlaps.then_some(Stmt::Inst(wait)).into_iter().collect();
        function.body.push(Stmt::If { condition, then, otherwise });
        step
    }
}

fn define(function: &mut Function, op: Op, args: &[Value], ty: Type) -> Value {
    let value = Value(function.values.len() as u32);
    function.values.push(ty);
    function.body.push(Stmt::Inst(Inst { op, args: args.into(), results: [value][..].into() }));
    value
}

/// Some blocks take each row of `x`.
fn first_step(problem: &Problem, x: &Source, rows: &[DimId], terms: &[Term]) -> Step {
    let launch = Launch::new(problem, THREADS);
    let b = &launch.b;
    launch.release_next();
    let table = |term: &Term| Table::new(&launch, &term.sorting, &term.weights, term.keys.clone());
    let tables: Vec<Table> = terms.iter().map(table).collect();
    let irregular = tables.iter().fold(b.word(0), |any, table| b.or(any, table.is_irregular()));
    let blocks = problem.k().ceil_div(THREADS * QUAD).max(1);
    let (block, in_row) = (b.special(Special::BlockIndex), launch.word(&blocks));
    let row = launch.unflatten(rows, &Index::of(b.div(block, in_row)));
    let thread = b.add(b.mul(b.rem(block, in_row), THREADS), b.special(Special::ThreadIndex));
    let (k, depth) = (problem.kernel.summed, launch.word(problem.k()));
    let (first, x) = (Index::of(thread) * QUAD, Matrix::bind(&launch, x, &row));
    let gathers = b.and(b.eq(irregular, 0), b.lt(first.value(b), depth));
    let columns = b.or_zeros(gathers, || {
        let position = |i: u32| b.min((first.clone() + i).value(b), b.sub(depth, 1));
        tables.iter().flat_map(|table| (0..QUAD).map(|i| table.column(position(i)))).collect()
    });
    launch.wait_for_previous();

    b.when(gathers, || {
        let (mut decoder, at) = (x.decoder(), row.with(k, first.clone()));
        for (term, columns) in terms.iter().zip(columns.chunks(QUAD as usize)) {
            let bytes = term.gathered.dense_elem().map_or(1, |elem| elem.bytes());
            let points: Vec<Point> = columns.iter().map(|&it| row.with(k, Index::of(it))).collect();
            let words = points.chunks((4 / bytes) as usize).map(|points| decoder.raw(points));
            Matrix::bind(&launch, &term.gathered, &at).store(
                &at,
                &words.collect::<Vec<_>>(),
                QUAD * bytes,
            );
        }
    });
    b.when(b.ne(irregular, 0), || {
        let n = terms[0].weights.dims[0];
        b.for_range(thread, launch.dim(n), b.mul(in_row, THREADS), |column| {
            let point = row.with(n, Index::of(column));
            let sums = terms
                .iter()
                .zip(&tables)
                .map(|(term, table)| sum(&launch, &x, term, table, &point));
            let run = Run::one(point.clone(), b.bool(true), sums.collect());
            Epilogue::new(&launch, 1).finish(&[run], StandIn::Thread);
        });
    });
    launch.clone().finish(product(rows) * blocks)
}

/// One element of a product, taking each code's factors from the run of its own group.
fn sum(launch: &Launch, x: &Matrix, term: &Term, table: &Table, point: &Point) -> Value {
    let (b, k) = (&launch.b, launch.problem.kernel.summed);
    let (weights, sum) = (Matrix::bind(launch, &term.weights, point), b.var(b.float(0.0)));
    b.for_range(0, launch.dim(k), 1, |column| {
        let (mut decoder, at) = (weights.decoder(), |index| point.with(k, index));
        let group = at(Index::of(table.key(column)) * term.sorting.group);
        let code = decoder.code(&at(Index::of(table.position(column))));
        let offset = decoder.offset(&group).unwrap_or(b.float(0.0));
        let weight = b.fma(code, decoder.scale(&group), offset);
        b.set(sum, b.fma(x.decoder().value(&at(Index::of(column))), weight, b.get(sum)));
    });
    b.get(sum)
}
