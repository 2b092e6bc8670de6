//! Tiles of NVIDIA's second cooperative matrix extension, which the driver stages and multiplies.

use gemmc_bundle::Check;
use gemmc_dsl::model::{DimId, EpilogueLeaf, Expr};
use gemmc_element::Elem;
use gemmc_ir::{Access, Builder, Fragment, FragmentOp, Op, Space, Special, TileOp, Type, Value};

use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::epilogue::driver::{Epilogue, Run};
use crate::tile::feed::promote;
use crate::tile::prepass::unpack::{CODE_GROUP, Unpacked};
use crate::tile::scheduler::work::WorkTile;

/// A depth within which the driver overlaps loads with MMAs.
pub const STRETCH: u32 = 256;

/// Whether tensor addressing can load it, as lines along `side`.
pub fn is_addressed(problem: &Problem, source: &Source, side: DimId) -> bool {
    source.dense_elem() == Some(Elem::F16)
        && source.dims.last() == Some(&problem.kernel.summed)
        && source.dims.contains(&side)
}

/// The run that shares a scale, where decoding it apart from the callback is worth while.
fn factor_group(source: &Source) -> Option<u32> {
    let group = source.analysis.group;
    (source.analysis.has_scale() && matches!(group, 16 | 32 | 64 | 128 | 256)).then_some(group)
}

/// One of the result's two tiled dimensions.
#[derive(Clone, Copy)]
pub struct Side {
    dim: DimId,
    size: u32,
    /// Where the tile starts, and how many of its first lines belong to the tile before.
    first: Value,
    borrowed: Value,
}

impl Side {
    /// A tile at an edge moves inward, so that no load is clamped.
    pub fn new(work: &WorkTile, side: usize) -> Side {
        let (launch, b, size) = (work.launch, &work.launch.b, work.grid.tile[side]);
        let (dim, own) = (launch.problem.side(side)[0], work.origin[side].value(b));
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

pub struct Operand<'l> {
    launch: &'l Launch<'l>,
    matrix: Matrix<'l>,
    batch: Point,
    side: Side,
    tile: Fragment,
    depth: u32,
    is_addressed: bool,
    factors: Option<StretchFactors<'l>>,
}

/// The pairs of factors of a stretch, in shared memory.
struct StretchFactors<'l> {
    /// The run that shares a pair.
    group: u32,
    offset: u32,
    /// Where they come from, if not from the operand's own format.
    unpacked: Option<Matrix<'l>>,
}

impl<'l> Operand<'l> {
    /// One side of a work tile, which is loaded into the fragment `tile` in steps of `depth`.
    pub fn new(
        work: &WorkTile<'l>,
        side: usize,
        unpacked: &Unpacked,
        (tile, depth): (Fragment, u32),
    ) -> Operand<'l> {
        let (launch, batch, side) = (work.launch, work.batch.clone(), Side::new(work, side));
        let Unpacked { elements: source, factors } = unpacked;
        let shared = |group| StretchFactors {
            group,
            offset: launch.b.allocate_shared(8 * side.size * STRETCH / group, 16),
            unpacked: factors.as_ref().map(|factors| Matrix::bind(launch, factors, &batch)),
        };
        let factors = factors.as_ref().map(|_| CODE_GROUP).or(factor_group(source)).map(shared);
        let (matrix, is_addressed) =
            (Matrix::bind(launch, source, &batch), is_addressed(launch.problem, source, side.dim));
        Operand { launch, matrix, batch, side, tile, depth, is_addressed, factors }
    }

    pub fn has_factors(&self) -> bool {
        self.factors.is_some()
    }

    fn point(&self, line: Value, k: Index) -> Point {
        self.side.at(&self.batch, line).with(self.launch.problem.kernel.summed, k)
    }

    /// Has the block bring in the factors of the stretch of this `number`.
    pub fn share_factors(&self, number: Value, threads: u32) {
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
    pub fn load(&self, start: &Index, within: u32) {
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

/// Adds to `sum` the group that lies `within` the stretch, given the sums of its codes' products.
pub fn add_scaled([x, w]: &[Operand; 2], within: u32, sum: Fragment, of_codes: Fragment) {
    let (b, problem, within) = (&x.launch.b, x.launch.problem, Index::constant(within));
    let has_offset = problem.dots[0][1].analysis.has_offset();
    for_each_element(b, sum, Some(of_codes), |row, column, sums| {
        let factors = x.factors_at(row, &within).zip(w.factors_at(column, &within));
        factors.map_or(sums[0], |([x_scale, x_sum], [scale, offset])| {
            promote(
                b,
                sums[0],
                sums[1],
                (scale, has_offset.then_some(offset)),
                [Some(x_sum), Some(x_scale)],
            )
        })
    });
}

/// Applies the epilogue and stores the tile. Gives what that needs.
pub fn finish_workgroup(work: &WorkTile, sum: Fragment) -> Check {
    let (launch, batch, [rows, columns]) =
        (work.launch, &work.batch, [0, 1].map(|side| Side::new(work, side)));
    let (b, kernel) = (&launch.b, launch.problem.kernel);
    let point = |row, column| columns.own(b, &rows.own(b, batch, row), column);
    if kernel.epilogue[kernel.epilogue.root].expr != Expr::Leaf(EpilogueLeaf::Dot(0)) {
        for_each_element(b, sum, None, |row, column, dot| {
            Epilogue::new(launch, 1)
                .evaluate(&Run::one(point(row, column), b.bool(true), dot.into()), &[])[0]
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
