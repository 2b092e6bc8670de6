//! A warp's own piece of shared memory, through which the activations of its next span arrive.
//! They are fetched in memory order, and leave it in the order that the weights want.

use gemmc_element::Elem;
use gemmc_ir::{Access, Alu, Builder, Op, Shuffle, Space, Special, Value};

use super::k_order::Scaling;
use super::multiply::{Fragments, Share, SkinnyMma};
use super::operands::{PIECE, SkinnyOperands};
use super::shape::SkinnyTiling;
use crate::decode::{Decoder, Matrix, Region, Tape};
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::tile::banks::BANKS_BYTES;
use crate::tile::prefetch::Prefetch;
use crate::tile::quantize::{Rounding, quantize_in_warp};
use crate::tile::thread::{quad_and_lane, warp_index};

/// The most words that a lane holds for the next span while it multiplies this one.
const MOST_WORDS_AHEAD: u32 = 16;

/// One token's row: its span as 16-bit or 8-bit floats, then the scales of `quantize`.
///
/// The pieces within each 128 bytes are permuted, so that lanes read different banks. Padding would
/// do that too, but a copy whose two ends lie differently in their lines costs over twice as much.
#[derive(Clone, Copy)]
pub struct Row {
    scales: u32,
    pub pitch: u32,
}

impl Row {
    pub fn new(it: &SkinnyOperands, shape: &SkinnyTiling) -> Row {
        let scales = elem_bytes(it) * shape.span;
        let end = scales + it.quantized.map_or(0, |(_, run)| 4 * shape.span / run);
        Row { scales, pitch: end.next_multiple_of(BANKS_BYTES) }
    }
}

fn elem_bytes(it: &SkinnyOperands) -> u32 {
    if it.widens_late { 1 } else { 2 }
}

/// Where in its row a token's byte lies. It is linear in `byte` under exclusive or.
fn swizzled(b: &Builder, token: Value, byte: Value) -> Value {
    let reversed = [(1, 64), (2, 16), (4, 4)].map(|(bit, factor)| b.mul(b.and(token, bit), factor));
    let line = b.shl(b.shr(byte, 7), 4);
    b.xor(b.xor(byte, line), b.sum(b.word(0), reversed))
}

pub struct ActivationSlab<'a> {
    share: &'a Share<'a>,
    launch: &'a Launch<'a>,
    operands: &'a SkinnyOperands<'a>,
    shape: &'a SkinnyTiling,
    row: Row,
    matrix: Matrix<'a>,
    start: Value,
    /// A row of zeros, for the columns that a lane has no part in.
    zeros: u32,
    /// Where finding a token takes loads or divisions, lane t keeps the halves of token t's offset.
    offsets: Option<[Value; 2]>,
    /// The words of the next span, where they wait in registers.
    held: Prefetch,
}

/// The elements that a lane fetches in one pass, which come to 16 bytes of the slab.
struct Piece {
    /// Its token, which is clamped in `point`.
    token: Value,
    point: Point,
    /// Its place in the span.
    k: Value,
    address: Value,
    is_inside: Value,
}

impl<'a> ActivationSlab<'a> {
    /// Has all threads make the row of zeros, and gives its place. A barrier must follow.
    pub fn zeros(mma: &SkinnyMma) -> u32 {
        let (b, pitch) = (&mma.launch.b, Row::new(mma.operands, mma.shape).pitch);
        let zeros = b.allocate_shared(pitch, BANKS_BYTES);
        if mma.k_order.scaling.groups() > 1 {
            let (thread, threads) = (b.special(Special::ThreadIndex), b.configure(|f| f.threads));
            b.for_range(b.shl(thread, 4), pitch, 16 * threads, |at| {
                b.store(Access::aligned(Space::Shared, 16).at(zeros), at, &[b.word(0); 4]);
            });
        }
        zeros
    }

    /// Warps have so many `bytes` each, from `arena` on. The one token's row may have been `made` in shared memory.
    pub fn new(
        share: &'a Share<'a>,
        (arena, bytes): (u32, Value),
        zeros: u32,
        made: Option<Value>,
    ) -> ActivationSlab<'a> {
        let SkinnyMma { launch, operands, shape, .. } = share.mma;
        let (b, row) = (&launch.b, Row::new(operands, shape));
        let own = b.mul(warp_index(b), bytes);
        let mut matrix = Matrix::bind(launch, &operands.tokens, &share.range.batch);
        made.into_iter().for_each(|row| matrix.regions[0] = Region::shared_line(row, 16));
        let start = b.add(own, arena);
        let is_scattered = operands.problem.rows.len() > 1 || operands.is_grouped;
        let offsets = (is_scattered && made.is_none()).then(|| {
            let token = b.min(b.special(Special::LaneIndex), b.sub(share.range.tokens, 1));
            let offset = matrix.line_offset(0, &share.range.token_point(token));
            [offset, b.shr(b.shr(offset, 16), 16)].map(|half| b.alu(Alu::Narrow, &[half]))
        });
        ActivationSlab {
            share,
            launch,
            operands,
            shape,
            row,
            matrix,
            start,
            zeros,
            offsets,
            held: Prefetch::default(),
        }
    }

    fn piece_length(&self) -> u32 {
        16 / elem_bytes(self.operands)
    }

    fn passes(&self) -> u32 {
        (self.shape.tokens * self.shape.span).div_ceil(32 * self.piece_length())
    }

    fn needs_no_conversion(&self) -> bool {
        let it = self.operands;
        let is_half = it.quantized.is_none() && it.tokens.dense_elem() == Some(it.half.elem());
        (it.widens_late || is_half) && it.problem.before.is_none()
    }

    fn is_held_in_registers(&self) -> bool {
        let bytes = self.operands.tokens.dense_elem().map_or(4, Elem::bytes);
        !self.needs_no_conversion() && self.passes() * PIECE * bytes / 4 <= MOST_WORDS_AHEAD
    }

    fn pieces(&self, span: Value) -> Vec<Piece> {
        // Their addresses are cheap to redo, and would otherwise be held across the main loop.
        let lane = self.launch.b.no_hoist(self.launch.b.special(Special::LaneIndex));
        (0..self.passes()).map(|pass| self.piece(lane, pass, span)).collect()
    }

    fn piece(&self, lane: Value, pass: u32, span: Value) -> Piece {
        let (b, problem) = (&self.launch.b, &self.operands.problem);
        let length = self.piece_length();
        let per_token = self.shape.span / length;
        let (own_token, first_token) = (b.div(lane, per_token), pass * 32 / per_token);
        let token = b.add(own_token, first_token);
        let k = b.mul(b.rem(lane, per_token), length);
        let (mut at, mut is_inside) = (b.add(b.mul(span, self.shape.span), k), b.bool(true));
        if self.shape.ragged {
            let depth = self.launch.word(problem.k());
            (at, is_inside) = (b.min(at, b.sub(depth, length)), b.lt(at, depth));
        }
        // A copy for a token that does not exist is skipped, but a load is made all the same.
        let read = match self.needs_no_conversion() {
            true => token,
            false => b.min(token, b.sub(self.share.range.tokens, 1)),
        };
        let depth = Index::of(b.div(at, length)) * length;
        let point = self.share.range.token_point(read).with(problem.kernel.summed, depth);
        // The passes differ only by constants.
        let within = swizzled(b, own_token, b.mul(k, elem_bytes(self.operands)));
        let own = b.sum(self.start, [b.mul(own_token, self.row.pitch), within]);
        let turned = b.xor(own, swizzled(b, b.word(first_token), b.word(0)));
        Piece { token, point, k, address: b.add(turned, first_token * self.row.pitch), is_inside }
    }

    /// Of a piece that needs no conversion, in its buffer.
    fn offset(&self, piece: &Piece) -> Value {
        let (b, summed) = (&self.launch.b, self.operands.problem.kernel.summed);
        let Some(offsets) = self.offsets else { return self.matrix.line_offset(0, &piece.point) };
        let [low, high] = offsets.map(|it| b.widen(b.shuffle(Shuffle::Index, it, piece.token)));
        let along = b.mul(b.widen(piece.point.at(summed).value(b)), elem_bytes(self.operands));
        b.sum(low, [b.shl(b.shl(high, 16), 16), along])
    }

    /// Starts to fetch a span.
    pub fn request(&mut self, span: Value) {
        let b = &self.launch.b;
        if self.is_held_in_registers() {
            let mut held = std::mem::take(&mut self.held);
            held.load(b, |tape| drop(self.fetch(span, tape)));
            self.held = held;
        }
        if let (true, Space::Buffer(buffer)) =
            (self.needs_no_conversion(), self.matrix.regions[0].space)
        {
            for piece in self.pieces(span) {
                let args =
                    [piece.address, self.offset(&piece), b.select(piece.is_inside, b.word(16), 0)];
                let copy = || b.effect(Op::AsyncCopy { buffer, bytes: 16 }, &args);
                b.when(b.lt(piece.token, self.share.range.tokens), copy);
            }
            b.effect(Op::AsyncCommit, &[]);
        }
    }

    /// A lane's pieces of a span, with their values.
    fn fetch(
        &self,
        span: Value,
        tape: &Tape,
    ) -> (Decoder<'a>, Vec<Piece>, Vec<[Value; PIECE as usize]>) {
        let (b, mut decoder, pieces) =
            (&self.launch.b, self.matrix.decoder().on(tape), self.pieces(span));
        let read = |it: &Piece| self.values(&mut decoder, it).map(|x| b.select(it.is_inside, x, 0));
        let values = pieces.iter().map(read).collect();
        (decoder, pieces, values)
    }

    fn values(&self, decoder: &mut Decoder, piece: &Piece) -> [Value; PIECE as usize] {
        std::array::from_fn(|i| decoder.value(&self.element(piece, i as u32)))
    }

    fn element(&self, piece: &Piece, offset: u32) -> Point {
        let summed = self.operands.problem.kernel.summed;
        piece.point.with(summed, piece.point.at(summed) + offset)
    }

    /// The activations of the span last requested, for each tile of tokens. The slab is then free.
    pub fn receive(&self, span: Value) -> Vec<Fragments> {
        let b = &self.launch.b;
        if self.needs_no_conversion() {
            b.effect(Op::AsyncWait(0), &[]);
        } else if self.is_held_in_registers() {
            self.convert(span, &self.held.take(b).tape());
        } else {
            self.convert(span, &Tape::replaying(Tape::record(|tape| drop(self.fetch(span, tape)))));
        }
        b.effect(Op::SubgroupBarrier, &[]);
        let fragments = (0..self.shape.token_tiles()).map(|tile| self.read(tile)).collect();
        b.effect(Op::SubgroupBarrier, &[]);
        fragments
    }

    fn convert(&self, span: Value, tape: &Tape) {
        let (b, half) = (&self.launch.b, self.operands.half);
        let (mut decoder, pieces, values) = self.fetch(span, tape);
        let or_zero = |piece: &Piece, value: Value| b.select(piece.is_inside, value, 0);
        let quantized = self.operands.quantized.map(|(_, run)| {
            (quantize_in_warp(b, Rounding::of(&self.operands.tokens), run, &values), run)
        });
        for (pass, piece) in pieces.iter().enumerate() {
            let exists = b.lt(piece.token, self.share.range.tokens);
            let words = match &quantized {
                Some((all, run)) => {
                    let (words, scale) = all[pass];
                    let row = b.add(self.start, b.mul(piece.token, self.row.pitch));
                    let at = b.add(row, b.shl(b.div(piece.k, *run), 2));
                    let access = Access::aligned(Space::Shared, 4).at(self.row.scales);
                    let is_first = b.eq(b.rem(piece.k, *run), 0);
                    b.when(b.and(exists, is_first), || b.store(access, at, &[b.bitcast(scale)]));
                    words
                }
                None => [0, 4].map(|first| {
                    let points = [0, 1, 2, 3].map(|i| self.element(piece, first + i));
                    decoder.halves(&points, half).map(|word| or_zero(piece, word))
                }),
            };
            let access = Access::aligned(Space::Shared, 16);
            b.when(exists, || b.store(access, piece.address, words.as_flattened()));
        }
    }

    fn row_of(&self, token: Value) -> Value {
        let b = &self.launch.b;
        b.add(self.start, b.mul(b.min(token, b.sub(self.share.range.tokens, 1)), self.row.pitch))
    }

    fn read(&self, tile: u32) -> Fragments {
        let (b, k_order) = (&self.launch.b, self.share.mma.k_order);
        let first = k_order.lane_start(b, quad_and_lane(b).1).value(b);
        let (token, takes_part) = k_order.column_token(b, tile);
        let token = b.min(token, b.sub(self.share.range.tokens, 1));
        let row = b.select(takes_part, self.row_of(token), self.zeros);
        let size = elem_bytes(self.operands);
        // Its eight variations would otherwise be held across the main loop.
        let base = b.no_hoist(b.add(row, swizzled(b, token, b.mul(first, size))));
        let run_bytes = (size << k_order.lane_bits[0]).min(16) as u8;
        let access =
            Access { base_align: run_bytes, ..Access::aligned(Space::Shared, run_bytes.min(4)) };
        let unit = u32::from(access.bytes);
        let mut loaded = vec![None; (self.shape.span * size / unit) as usize];
        // The word that holds an element, and its first byte there.
        let mut find = |k: u32| {
            let start = b.word(k * size / unit * unit);
            let at = b.constant_of(swizzled(b, b.word(0), start)).unwrap_or(0) as u32;
            let load = || b.load(access.at(at & !0x70), b.xor(base, at & 0x70))[0];
            (*loaded[(k * size / unit) as usize].get_or_insert_with(load), k * size % unit)
        };
        let mut pair = |low: u32, high: u32| {
            let ((low, first), (high, second)) = (find(low), find(high));
            let second = second + if low == high { 0 } else { 4 };
            match size {
                1 => {
                    b.alu(Alu::E4m3ToHalves, &[b.permute(low, high, 0x3200 + second * 16 + first)])
                }
                _ => b.permute(low, high, 0x1010 + first * 0x11 + second * 0x1100),
            }
        };
        let words = k_order.segments.iter().map(|segment| {
            let offsets = segment.steps.iter().copied();
            offsets.map(|[k0, k1, k2, k3]| [pair(k0, k1), pair(k2, k3)]).collect()
        });
        let words = words.collect();
        let scales = self.operands.quantized.map(|(_, run)| {
            let lane = if k_order.scaling == Scaling::QuadSums {
                b.word(0)
            } else {
                b.shl(b.div(first, run), 2)
            };
            let rows = [0, 1].map(|column| {
                b.add(self.row_of(k_order.sum_token(b, quad_and_lane(b).1, tile, column)), lane)
            });
            let scales = k_order.segments.iter().map(|segment| {
                let at = self.row.scales + segment.steps[0][0] / run * 4;
                rows.map(|row| b.bitcast(b.load(Access::aligned(Space::Shared, 4).at(at), row)[0]))
            });
            scales.collect()
        });
        Fragments { words, scales }
    }
}
