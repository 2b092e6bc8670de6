//! Tiles: fragments that a whole block holds, as in NVIDIA's cooperative matrix 2.
//!
//! In a function that has a [`TileOp`], every fragment is a tile, and all threads run each
//! [`FragmentOp`] with the same arguments. Operands are `f16` and sums `f32`. A tile's *lines* are
//! its rows if it is an A operand, and otherwise its columns.

use crate::rebuild::{self, Rewrite};
use crate::{
    Access, Alu, Builder, Fragment, FragmentOp, FragmentRole, Function, Half, Inst, Op,
    SharedMatrix, Space, Special, Stmt, Type, Value, Var,
};
use gemmc_element::Elem;
use serde::{Deserialize, Serialize};

/// Offsets and pitches are in bytes, and multiples of 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TileOp {
    /// `(offset, pitch)`: loads an operand's lines.
    Read { buffer: u32 },
    /// `(offset, pitch, first line, first position)`: stores the sums from that line and position
    /// on, rounded to `f16` or as `f32`. `offset` is where the first of those goes.
    Write { buffer: u32, elem: Elem },
    /// Gives `(more, line, position in it, element)`. It starts the header of a loop on `more`,
    /// which is a callback: it runs for each element, in any thread and order. The loop ends in
    /// [`TileOp::Put`], has no other effect, and reads no variable from outside. The element is
    /// given only for sums.
    Next,
    /// `(value)`: rounds an `F32` into the callback's element.
    Put,
    /// As [`TileOp::Next`], for sums. It also gives the element of these others, of the same shape.
    NextWith(Fragment),
}

pub fn has_tiles(function: &Function) -> bool {
    let mut found = false;
    function.for_each_inst(|inst| found |= matches!(inst.op, Op::Fragment(FragmentOp::Tile(..))));
    found
}

/// The tile and the [`TileOp::Next`] of a loop with this header, if it is a callback.
pub fn callback_of(header: &[Stmt]) -> Option<(Fragment, &Inst)> {
    match header.first()? {
        Stmt::Inst(
            inst @ Inst {
                op: Op::Fragment(FragmentOp::Tile(tile, TileOp::Next | TileOp::NextWith(_))),
                ..
            },
        ) => Some((*tile, inst)),
        _ => None,
    }
}

/// `function` without tiles, which is what they mean. Their elements pass through more shared
/// memory, and the first subgroup holds them.
///
/// Tiles order no access to the function's own shared memory. So that a checker can hold it to that,
/// only a barrier that is not `global` stands for one of its own.
pub fn emulate_tiles(function: &Function) -> Function {
    let b = rebuild::start(function);
    let size = |index| Lines::of(function, Fragment(index)).bytes();
    let largest = (0..function.fragments.len() as u32).map(size).max().unwrap_or(0);
    let ([scratch, second], counter) =
        ([(); 2].map(|()| b.allocate_shared(largest, 16)), b.declare(Type::Word));
    rebuild::copy(function, &b, &Emulator { b: &b, function, scratch, second, counter });
    b.finish()
}

/// A tile as it lies in the scratch memory.
#[derive(Clone, Copy)]
struct Lines {
    count: u32,
    length: u32,
    role: FragmentRole,
    element_bytes: u32,
}

impl Lines {
    fn of(function: &Function, tile: Fragment) -> Lines {
        let ty = function.fragments[tile.0 as usize];
        let is_a = ty.role == FragmentRole::A;
        let (count, length) = if is_a { (ty.rows, ty.columns) } else { (ty.columns, ty.rows) };
        Lines { count, length, role: ty.role, element_bytes: ty.elem.bytes() }
    }

    fn bytes(self) -> u32 {
        self.count * self.length * self.element_bytes
    }

    fn matrix(self) -> SharedMatrix {
        let column_major = self.role != FragmentRole::A;
        SharedMatrix { pitch: self.length * self.element_bytes, column_major }
    }
}

#[derive(Clone, Copy)]
struct Emulator<'a> {
    b: &'a Builder,
    function: &'a Function,
    scratch: u32,
    /// The scratch memory for the other sums of [`TileOp::NextWith`].
    second: u32,
    /// The element that a callback is at.
    counter: Var,
}

impl Emulator<'_> {
    fn on_second(&self) -> Self {
        Emulator { scratch: self.second, ..*self }
    }

    fn in_first_subgroup(&self, op: FragmentOp, args: &[Value]) {
        let b = self.b;
        b.when(b.eq(b.special(Special::SubgroupIndex), 0), || b.effect(Op::Fragment(op), args));
    }

    /// Moves a tile to or from the scratch memory, between barriers.
    fn exchange(&self, tile: Fragment, op: fn(Fragment, SharedMatrix) -> FragmentOp) {
        let (b, matrix) = (self.b, Lines::of(self.function, tile).matrix());
        b.effect(Op::Barrier { global: true }, &[]);
        self.in_first_subgroup(op(tile, matrix), &[b.word(self.scratch)]);
        b.effect(Op::Barrier { global: true }, &[]);
    }

    fn scratch(&self, bytes: u32) -> Access {
        Access::aligned(Space::Shared, bytes as u8).at(self.scratch)
    }

    fn sum_at(&self, index: Value) -> Value {
        self.b.bitcast(self.b.load(self.scratch(4), self.b.mul(index, 4))[0])
    }

    fn encode(&self, value: Value, bytes: u32) -> Value {
        let b = self.b;
        if bytes == 2 {
            b.alu(Alu::PackHalves(Half::F16), &[value, value])
        } else {
            b.bitcast(value)
        }
    }

    fn read(&self, tile: Fragment, buffer: u32, offset: Value, pitch: Value) {
        let (b, lines) = (self.b, Lines::of(self.function, tile));
        let (first, line_bytes) =
            (b.mul(b.special(Special::ThreadIndex), 16), lines.matrix().pitch);
        b.for_range(first, lines.bytes(), 16 * self.function.threads, |at| {
            let within = b.add(b.mul(b.div(at, line_bytes), pitch), b.rem(at, line_bytes));
            let words =
                b.load(Access::aligned(Space::Buffer(buffer), 16), b.add(offset, b.widen(within)));
            b.store(self.scratch(16), at, &words);
        });
        self.exchange(tile, FragmentOp::Load);
    }

    fn write(&self, tile: Fragment, access: Access, [offset, pitch, top, left]: [Value; 4]) {
        let (b, lines, bytes) = (self.b, Lines::of(self.function, tile), u32::from(access.bytes));
        self.exchange(tile, FragmentOp::Store);
        let thread = b.special(Special::ThreadIndex);
        b.for_range(thread, lines.count * lines.length, self.function.threads, |index| {
            let (row, column) = (b.div(index, lines.length), b.rem(index, lines.length));
            b.when(b.and(b.le(top, row), b.le(left, column)), || {
                let within =
                    b.add(b.mul(b.sub(row, top), pitch), b.mul(b.sub(column, left), bytes));
                let word = self.encode(self.sum_at(index), bytes);
                b.store(access, b.add(offset, b.widen(within)), &[word]);
            });
        });
        b.effect(Op::Barrier { global: true }, &[]);
    }

    fn next(&self, lines: Lines) -> Vec<Value> {
        let (b, index) = (self.b, self.b.get(self.counter));
        let more = b.lt(index, lines.count * lines.length);
        let element = match lines.role {
            FragmentRole::Sum => b.or_zeros(more, || vec![self.sum_at(index)])[0],
            _ => b.float(0.0),
        };
        vec![more, b.div(index, lines.length), b.rem(index, lines.length), element]
    }

    fn put(&self, lines: Lines, value: Value) {
        let (b, index, bytes) = (self.b, self.b.get(self.counter), lines.element_bytes);
        b.store(self.scratch(bytes), b.mul(index, bytes), &[self.encode(value, bytes)]);
        b.set(self.counter, b.add(index, self.function.threads));
    }
}

impl Rewrite for Emulator<'_> {
    fn inst(&self, op: &Op, args: &[Value]) -> Option<Vec<Value>> {
        if *op == (Op::Barrier { global: true }) {
            self.b.effect(Op::Barrier { global: false }, &[]);
        }
        let Op::Fragment(op) = op else { return None };
        match (op, args) {
            (&FragmentOp::Tile(tile, TileOp::Next), _) => {
                return Some(self.next(Lines::of(self.function, tile)));
            }
            (&FragmentOp::Tile(tile, TileOp::NextWith(_)), _) => {
                let lines = Lines::of(self.function, tile);
                let mut given = self.next(lines);
                given.push(self.on_second().next(lines)[3]);
                return Some(given);
            }
            (&FragmentOp::Tile(tile, TileOp::Put), &[value]) => {
                self.put(Lines::of(self.function, tile), value);
            }
            (&FragmentOp::Tile(tile, TileOp::Read { buffer }), &[offset, pitch]) => {
                self.read(tile, buffer, offset, pitch);
            }
            (
                &FragmentOp::Tile(tile, TileOp::Write { buffer, elem }),
                &[offset, pitch, top, left],
            ) => {
                let access = Access::aligned(Space::Buffer(buffer), elem.bytes() as u8);
                self.write(tile, access, [offset, pitch, top, left]);
            }
            _ => self.in_first_subgroup(op.clone(), args),
        }
        Some(Vec::new())
    }

    fn around_loop(&self, header: &[Stmt], build: &dyn Fn()) {
        let Some((tile, next)) = callback_of(header) else { return build() };
        if let Op::Fragment(FragmentOp::Tile(_, TileOp::NextWith(other))) = next.op {
            self.on_second().exchange(other, FragmentOp::Store);
        }
        if Lines::of(self.function, tile).role == FragmentRole::Sum {
            self.exchange(tile, FragmentOp::Store);
        }
        self.b.set(self.counter, self.b.special(Special::ThreadIndex));
        build();
        self.exchange(tile, FragmentOp::Load);
    }
}
