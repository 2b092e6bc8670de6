//! The launch that multiplies.

use super::unpack::Unpacked;
use super::{GROUP, Method, STRETCH, Shape, is_addressed};
use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::epilogue::Epilogue;

use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use gemmc_bundle::{Check, Step};
use gemmc_dsl::model::{DimId, EpilogueLeaf, Expr};
use gemmc_element::Elem;
use gemmc_ir::{
    Access, Builder, Fragment, FragmentOp, FragmentRole, FragmentType, Op, Space, Special, TileOp,
    Type, Value,
};

/// The run that shares a scale, where decoding it apart from the callback is worth while.
fn factor_group(source: &Source) -> Option<u32> {
    let group = source.analysis.group;
    (source.analysis.has_scale() && matches!(group, 16 | 32 | 64 | 128 | 256)).then_some(group)
}

/// One of the result's two tiled dimensions.
#[derive(Clone, Copy)]
struct Side {
    dim: DimId,
    size: u32,
    /// Where the tile starts, and how many of its first lines belong to the tile before.
    first: Value,
    borrowed: Value,
}

impl Side {
    fn new(launch: &Launch, dim: DimId, size: u32, tile: Value) -> Side {
        let (b, own) = (&launch.b, launch.b.mul(tile, size));
        let first = b.min(own, b.sub(launch.dim(dim), size));
        Side { dim, size, first, borrowed: b.sub(own, first) }
    }

    fn at(self, point: &Point, line: Value) -> Point {
        point.with(self.dim, Index::of(self.first) + Index::below(line, self.size))
    }

    /// As `at`, but no earlier than the tile's own lines.
    fn own(self, b: &Builder, point: &Point, line: Value) -> Point {
        self.at(point, b.max(line, self.borrowed))
    }
}

/// Replaces each element of a tile by `value(line, position, elements)`. The elements are its own,
/// and that of `other`.
fn for_each_element(
    b: &Builder,
    tile: Fragment,
    other: Option<Fragment>,
    value: impl FnOnce(Value, Value, &[Value]) -> Value,
) {
    let op = |op| Op::Fragment(FragmentOp::Tile(tile, op));
    let types = [Type::Bool, Type::Word, Type::Word, Type::F32, Type::F32];
    let next = || {
        let types = &types[..4 + usize::from(other.is_some())];
        let given = b.inst(op(other.map_or(TileOp::Next, TileOp::NextWith)), &[], types);
        (given[0], given)
    };
    b.repeat_while(next, |given| {
        b.effect(op(TileOp::Put), &[value(given[1], given[2], &given[3..])])
    });
}

/// A dense tensor's buffer, the offset of `point`, and the pitch along `dim`.
fn tensor_address(
    launch: &Launch,
    matrix: &Matrix,
    point: &Point,
    dim: DimId,
) -> (u32, [Value; 2]) {
    let source = &matrix.source;
    let strides = source.dims.iter().zip(source.strides.iter().flatten());
    let pitch = strides.filter(|(id, _)| **id == dim).map(|(_, stride)| launch.word(stride)).last();
    let args = [matrix.line_offset(0, point), pitch.unwrap_or(launch.b.word(0))];
    (launch.buffer(source.buffers[0].arg.clone()), args)
}

struct Operand<'l> {
    launch: &'l Launch<'l>,
    matrix: Matrix<'l>,
    batch: Point,
    side: Side,
    tile: Fragment,
    depth: u32,
    is_addressed: bool,
    factors: Option<Factors<'l>>,
}

/// The pairs of factors of a stretch, in shared memory.
struct Factors<'l> {
    /// The run that shares a pair.
    group: u32,
    offset: u32,
    /// Where they come from, if not from the operand's own format.
    unpacked: Option<Matrix<'l>>,
}

impl Operand<'_> {
    fn point(&self, line: Value, k: Index) -> Point {
        self.side.at(&self.batch, line).with(self.launch.problem.kernel.summed, k)
    }

    /// Has the block bring in the factors of the stretch of this `number`.
    fn share_factors(&self, number: Value, threads: u32) {
        let (b, Some(factors)) = (&self.launch.b, &self.factors) else { return };
        b.for_range(b.special(Special::ThreadIndex), self.side.size, threads, |line| {
            let mut decoder = factors.unpacked.as_ref().unwrap_or(&self.matrix).decoder();
            let groups = STRETCH / factors.group;
            let pair = |group: u32| {
                let group = Index::of(number) * groups + group;
                if factors.unpacked.is_some() {
                    return [0, 1].map(|i| decoder.value(&self.point(line, group.clone() * 2 + i)));
                }
                let point = self.point(line, group * factors.group);
                [decoder.scale(&point), decoder.offset(&point).unwrap_or(b.float(0.0))]
            };
            for (pair, group) in (0..groups).map(pair).collect::<Vec<_>>().into_iter().zip(0..) {
                let access = Access::aligned(Space::Shared, 8)
                    .at(factors.offset + 8 * group * self.side.size);
                b.store(access, b.mul(line, 8), &pair.map(|factor| b.bitcast(factor)));
            }
        });
    }

    /// The factors of a line at an element `within` the stretch.
    fn factors_at(&self, line: Value, within: &Index) -> Option<[Value; 2]> {
        let (b, factors, size) = (&self.launch.b, self.factors.as_ref()?, self.side.size);
        let entry = (within.div_rem(b, factors.group).0 * size + Index::below(line, size)) * 8;
        let access = Access::aligned(Space::Shared, 8).at(factors.offset + entry.constant as u32);
        let words = b.load(access, Index { constant: 0, ..entry }.value(b));
        Some([0, 1].map(|i| b.bitcast(words[i])))
    }

    /// Loads the tile that lies `within` the stretch at `start`.
    fn load(&self, start: &Index, within: u32) {
        let b = &self.launch.b;
        if self.is_addressed {
            let corner = self.point(b.word(0), start.clone() + within);
            let (buffer, args) = tensor_address(self.launch, &self.matrix, &corner, self.side.dim);
            return b
                .effect(Op::Fragment(FragmentOp::Tile(self.tile, TileOp::Read { buffer })), &args);
        }
        for_each_element(b, self.tile, None, |line, position, _| {
            let within = Index::below(position, self.depth) + within;
            let point = self.point(line, start.clone() + within.clone());
            let mut decoder = self.matrix.decoder();
            match self.factors_at(line, &within) {
                Some([scale, offset]) => b.fma(decoder.code(&point), scale, offset),
                None => decoder.value(&point),
            }
        });
    }
}

/// The second operand is the matrix unit's A, which is the side that the driver decodes well.
pub fn multiply(
    problem: &Problem,
    shape: Shape,
    sources: &[Unpacked; 2],
    needs: &mut Vec<Check>,
) -> Step {
    let (launch, [m, n, depth]) = (Launch::new(problem, shape.threads), shape.tile);
    let b = &launch.b;
    let tiles = [problem.m().ceil_div(m), problem.n().ceil_div(n)];
    let (block, [down, across]) =
        (b.special(Special::BlockIndex), tiles.each_ref().map(|it| launch.word(it)));
    let rest = b.div(block, down);
    let sides = [
        Side::new(&launch, problem.rows[0], m, b.rem(block, down)),
        Side::new(&launch, problem.columns[0], n, b.rem(rest, across)),
    ];
    let batch = launch.unflatten(&problem.batches, &Index::of(b.div(rest, across)));
    let tile =
        |role, elem, rows, columns| b.add_fragment(FragmentType { role, elem, rows, columns });
    let inputs =
        [tile(FragmentRole::B, Elem::F16, depth, m), tile(FragmentRole::A, Elem::F16, n, depth)];
    let sum = tile(FragmentRole::Sum, Elem::F32, n, m);
    let of_codes = sources[0].factors.as_ref().map(|_| tile(FragmentRole::Sum, Elem::F32, n, m));
    let operands = [0, 1].map(|i| {
        let (Unpacked { elements: source, factors }, side) = (&sources[i], sides[i]);
        let shared = |group| Factors {
            group,
            offset: b.allocate_shared(8 * side.size * STRETCH / group, 16),
            unpacked: factors.as_ref().map(|factors| Matrix::bind(&launch, factors, &batch)),
        };
        Operand {
            launch: &launch,
            matrix: Matrix::bind(&launch, source, &batch),
            batch: batch.clone(),
            side,
            tile: inputs[i],
            depth,
            is_addressed: is_addressed(problem, source, side.dim),
            factors: factors.as_ref().map(|_| GROUP).or(factor_group(source)).map(shared),
        }
    });

    b.effect(Op::Fragment(FragmentOp::Zero(sum)), &[]);

    let stretch = |index: Value| {
        let start = Index::of(index) * STRETCH;
        if operands[1].factors.is_some() {
            b.effect(Op::Barrier { global: false }, &[]);
            operands.iter().for_each(|operand| operand.share_factors(index, shape.threads));
            b.effect(Op::Barrier { global: false }, &[]);
        }
        for within in (0..STRETCH).step_by(depth as usize) {
            operands.iter().for_each(|operand| operand.load(&start, within));
            let add_to = |sum| {
                b.effect(
                    Op::Fragment(FragmentOp::MultiplyAdd { a: inputs[1], b: inputs[0], sum }),
                    &[],
                )
            };
            let Some(of_codes) = of_codes else {
                add_to(sum);
                continue;
            };
            b.effect(Op::Fragment(FragmentOp::Zero(of_codes)), &[]);
            add_to(of_codes);
            add_scaled(&operands, within, sum, of_codes);
        }
    };
    // Where registers allow, the driver overlaps better across two stretches.
    let (count, in_pass) =
        (problem.k() / STRETCH, if shape.method == Method::Values { 2 } else { 1 });
    let whole = launch.word(&count / in_pass * in_pass);
    b.for_range(0, whole, in_pass, |first| (0..in_pass).for_each(|i| stretch(b.add(first, i))));
    if in_pass > 1 {
        b.when(b.lt(whole, launch.word(count)), || stretch(b.pinned(whole)));
    }
    needs.push(finish(&launch, &batch, sides, sum));
    drop(operands);
    launch.finish(problem.batch() * &tiles[0] * &tiles[1])
}

/// Adds to `sum` the group that lies `within` the stretch, given the sums of its codes' products.
fn add_scaled([x, w]: &[Operand; 2], within: u32, sum: Fragment, of_codes: Fragment) {
    let (b, problem, within) = (&x.launch.b, x.launch.problem, Index::constant(within));
    let has_offset = problem.dots[0][1].analysis.has_offset();
    for_each_element(b, sum, Some(of_codes), |row, column, sums| {
        let factors = x.factors_at(row, &within).zip(w.factors_at(column, &within));
        factors.map_or(sums[0], |([x_scale, x_sum], [scale, offset])| {
            let product = b.mul(sums[1], scale);
            b.fma(
                if has_offset { b.fma(x_sum, offset, product) } else { product },
                x_scale,
                sums[0],
            )
        })
    });
}

/// Applies the epilogue and stores the tile. Gives what that needs.
fn finish(launch: &Launch, batch: &Point, [rows, columns]: [Side; 2], sum: Fragment) -> Check {
    let (b, kernel) = (&launch.b, launch.problem.kernel);
    let point = |row, column| columns.own(b, &rows.own(b, batch, row), column);
    if kernel.epilogue[kernel.epilogue.root].expr != Expr::Leaf(EpilogueLeaf::Dot(0)) {
        for_each_element(b, sum, None, |row, column, dot| {
            Epilogue::new(launch).evaluate(&point(row, column), dot)
        });
    }
    let mut result = Source::result(kernel);
    let need = result.promise(0, 16);
    let matrix = Matrix::bind(launch, &result, batch);
    let (buffer, [offset, pitch]) =
        tensor_address(launch, &matrix, &point(b.word(0), b.word(0)), rows.dim);
    let write = FragmentOp::Tile(sum, TileOp::Write { buffer, elem: kernel.result_elem });
    b.effect(Op::Fragment(write), &[offset, pitch, rows.borrowed, columns.borrowed]);
    need
}
