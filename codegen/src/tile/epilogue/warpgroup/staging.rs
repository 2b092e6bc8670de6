//! How a warp's band of a tile lies in shared memory, a chunk of columns at a time, on its way
//! between registers and the TMA.

use gemmc_bundle::Formula;
use gemmc_element::Elem;
use gemmc_ir::{Access, Alu, Builder, Half, HopperOp, Op, Space, Special, Type, Value};

use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::mma::warpgroup::tiling::{ACCUMULATORS, WARP_ROWS, WarpgroupTiling};
use crate::tile::operand::tensor_map::TensorView;
use crate::tile::operand::tma::LINE_BYTES;
use crate::tile::prepass::rows::CACHED_BYTES;
use crate::tile::thread::{elect, issue};

/// The most that a chunk takes.
pub const CHUNK_BYTES: u32 = WARP_ROWS * LINE_BYTES;

#[derive(Clone)]
pub struct Staging {
    /// Of the result.
    pub view: TensorView,
    /// The result is contiguous along the A operand's rows.
    pub turned: bool,
    pub elem_bytes: u32,
    /// Of one chunk.
    pub columns: u32,
    /// Chunks that a warp has of each MMA row.
    pub in_mma_row: u32,
    mma_rows: u32,
    /// Chunks that a warp has room for, and that it keeps in registers until there is more.
    pub buffers: u32,
    pub deferred: u32,
    pub offset: u32,
}

fn chunked(problem: &Problem, source: &Source, turned: bool, width: u32) -> Option<TensorView> {
    let (rows, columns) = (&problem.rows[..], &problem.columns[..]);
    match turned {
        true => TensorView::new(source, [rows, columns], [WARP_ROWS, width]),
        false => TensorView::new(source, [columns, rows], [width, WARP_ROWS]),
    }
}

/// Whether a layer's result is to leave L2 first: it could not stay, and its activations can.
fn result_passes_through(problem: &Problem) -> Formula {
    let activations = match &problem.dots[0] {
        [weights, activations] | [activations, weights] if weights.is_const => activations,
        _ => return Formula::Const(0),
    };
    Source::result(problem.kernel).bytes().at_least(CACHED_BYTES)
        & activations.bytes().at_most(CACHED_BYTES)
}

impl Staging {
    /// `None` where results are better stored straight from registers, or can only be.
    pub fn new(problem: &Problem, shape: &WarpgroupTiling) -> Option<Staging> {
        let elem_bytes = problem.kernel.result_elem.bytes();
        let staging = |turned: bool| {
            let most = LINE_BYTES / elem_bytes;
            let mut widths = (if turned { 16 } else { most }..=most).rev().step_by(16);
            let columns = widths.find(|&width| shape.columns.is_multiple_of(width))?;
            let mut view = chunked(problem, &Source::result(problem.kernel), turned, columns)?;
            view.needs.push(view.has_whole_units("the result"));
            let (in_mma_row, mma_rows) = (shape.columns / columns, shape.mma_rows);
            Some(Staging {
                view,
                turned,
                elem_bytes,
                columns,
                in_mma_row,
                mma_rows,
                buffers: 2,
                deferred: 0,
                offset: 0,
            })
        };
        let suits = shape.is_async()
            && elem_bytes > 1
            && !shape.is_narrow()
            && !shape.routed
            && !shape.stores_directly;
        staging(false).or_else(|| staging(true)).filter(|_| suits)
    }

    /// The view of a tensor that is shaped like the result.
    pub fn view_of(&self, problem: &Problem, source: &Source) -> Option<TensorView> {
        chunked(problem, source, self.turned, self.columns)
    }

    /// A row and a column, in the order of a view's coordinates.
    pub fn corner<T>(&self, [row, column]: [T; 2]) -> [T; 2] {
        if self.turned { [row, column] } else { [column, row] }
    }

    /// That a warp has of a tile.
    pub fn chunks(&self) -> u32 {
        self.mma_rows * self.in_mma_row
    }

    /// That a thread has of a chunk.
    pub fn chunk_words(&self) -> u32 {
        self.columns / 2 * self.elem_bytes / 4
    }

    /// Stores the chunk of a tile that has `number` before it, from a thread's packed results.
    pub fn store(&self, launch: &Launch, coordinates: Vec<Value>, number: u32, words: &[Value]) {
        let b = &launch.b;
        let own = b.mul(b.special(Special::SubgroupIndex), self.buffers * CHUNK_BYTES);
        let (own, lane) = (b.no_hoist(own), b.no_hoist(b.special(Special::LaneIndex)));
        if number == 0 || number >= self.buffers {
            let pending = if number == 0 { 0 } else { self.buffers as u8 - 1 };
            elect(b, || issue(b, HopperOp::BulkWait(pending), &[]));
            b.effect(Op::SubgroupBarrier, &[]);
        }
        let (buffer, mut rest) = (self.offset + number % self.buffers * CHUNK_BYTES, words);
        for (address, count) in self.accesses(b, (own, buffer), lane) {
            let words = rest.split_off(..count * self.elem_bytes as usize / 4).unwrap_or_default();
            if self.elem_bytes == 2 {
                let args = [&[address], words].concat();
                issue(b, HopperOp::StoreMatrix { transposed: self.turned }, &args);
            } else {
                b.store(Access::aligned(Space::Shared, 4 * count as u8), address, words);
            }
        }
        issue(b, HopperOp::FenceProxy, &[]);
        b.effect(Op::SubgroupBarrier, &[]);
        let streamed = launch.word(result_passes_through(launch.problem));
        elect(b, || {
            let args = [vec![b.add(own, buffer)], coordinates, vec![streamed]].concat();
            issue(b, HopperOp::TensorStore { map: self.view.bind(launch) }, &args);
            issue(b, HopperOp::BulkCommit, &[]);
        });
    }

    /// A thread's elements of the chunk that lies `past` bytes after `own`, as `F32`s.
    pub fn read(
        &self,
        b: &Builder,
        elem: Elem,
        (own, past): (Value, u32),
        lane: Value,
    ) -> Vec<Value> {
        let read = |(address, count): (Value, usize)| -> Vec<Value> {
            let Some(half) = Half::of(elem) else {
                let words = b.load(Access::aligned(Space::Shared, 4 * count as u8), address);
                return words.into_iter().map(|word| b.bitcast(word)).collect();
            };
            let words =
                b.inst(Op::LoadMatrix { transposed: self.turned }, &[address], &[Type::Word; 4]);
            let halves =
                |word| [false, true].map(|high| b.alu(Alu::UnpackHalf { half, high }, &[word]));
            words.into_iter().flat_map(halves).collect()
        };
        self.accesses(b, (own, past), lane).into_iter().flat_map(read).collect()
    }

    /// The address of each of a thread's accesses to a chunk, and how many elements that moves.
    fn accesses(&self, b: &Builder, (own, past): (Value, u32), lane: Value) -> Vec<(Value, usize)> {
        let line_bytes = if self.turned { WARP_ROWS * self.elem_bytes } else { LINE_BYTES };
        // The parts of a position have no bits in common, so they can be swizzled apart.
        let address = |varying: [Value; 2], fixed: [u32; 2]| {
            let [line, along] = if self.turned { [1, 0] } else { [0, 1] };
            let at =
                b.add(b.mul(varying[line], line_bytes), b.mul(varying[along], self.elem_bytes));
            let at = b.xor(at, b.and(b.shr(at, 3), line_bytes - 16));
            let fixed = fixed[line] * line_bytes + fixed[along] * self.elem_bytes;
            let (fixed, low) = (gemmc_ir::swizzled(fixed, line_bytes), 8 * line_bytes - 1);
            b.add(b.add(b.xor(at, fixed & low), own), past + (fixed & !low))
        };
        let (down, beside) = (b.and(lane, 8), b.mul(b.div(lane, 16), 8));
        let (corner, together) = match (self.elem_bytes, self.turned) {
            (2, true) => ([down, b.add(beside, b.rem(lane, 8))], 8),
            (2, false) => ([b.rem(lane, 16), beside], 8),
            (_, turned) => ([b.div(lane, 4), b.mul(b.rem(lane, 4), 2)], if turned { 1 } else { 2 }),
        };
        let firsts = (0..self.columns as usize / 2).step_by(together);
        firsts.map(|index| (address(corner, ACCUMULATORS.offset(index)), together)).collect()
    }
}
