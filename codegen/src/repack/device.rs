//! The launches that convert a tensor, in either direction.
//!
//! A thread makes one byte. It works back from each of its bits to the coordinates stored there,
//! and from those forward to where the other side has them.

use super::sorted::{self, Table};
use crate::lower::Step;
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, dim, product};
use crate::lower::source::Source;
use gemmc_bundle::{
    Check, Conversion, Coordinate, Digit, Direction, Formula, Input, Move, Placement,
};
use gemmc_ir::{Access, Space, Special, Value};
use std::collections::BTreeSet;

const THREADS: u32 = 128;

/// Eight strides, in bits, must fit a word.
const MAX_STRIDE: u32 = (1 << 29) - 1;

/// The steps that pack, and those that unpack. `sources` are declared and repacked.
pub(super) fn steps(
    problem: &Problem,
    conversion: &Conversion,
    sources: &[Source; 2],
) -> [Vec<Step>; 2] {
    [Direction::Pack, Direction::Unpack].map(|direction| {
        let buffers = 0..direction.sides(sources).1.buffers.len();
        let fill = |buffer| {
            let groups = moves_into(problem, conversion, direction, buffer).into_iter().enumerate();
            groups.map(move |(number, moves)| {
                let launch = Launch::new(problem, THREADS);
                Converter { launch, conversion, sources, direction }.fill(
                    buffer,
                    &moves,
                    number > 0,
                )
            })
        };
        let sorting = conversion.sorting.filter(|_| direction == Direction::Pack);
        let sort = sorting.iter().flat_map(|it| sorted::steps(problem, it, sources));
        sort.chain(buffers.flat_map(fill)).collect()
    })
}

/// The moves that write `buffer`, in groups whose launches bind no more than every device can.
fn moves_into<'c>(
    problem: &Problem,
    conversion: &'c Conversion,
    direction: Direction,
    buffer: usize,
) -> Vec<Vec<&'c Move>> {
    let sides = |it: &'c Move| direction.sides(&it.places);
    let moves = || conversion.moves.iter().filter(|it| sides(it).1.buffer as usize == buffer);
    let read = Vec::from_iter(BTreeSet::from_iter(moves().map(|it| sides(it).0.buffer)));
    // A launch also binds its target, and the table of a sorting.
    let others = 1 + usize::from(conversion.sorting.is_some());
    let group = |some: &[u32]| moves().filter(|it| some.contains(&sides(it).0.buffer)).collect();
    read.chunks(problem.arch.guaranteed_buffers.unwrap_or(usize::MAX) - others).map(group).collect()
}

pub(super) fn checks(conversion: &Conversion, source: &Source) -> Vec<Check> {
    let places = conversion.moves.iter().flat_map(|it| &it.places);
    let strides = places.filter_map(|place| Some(place.digits.first()?.stride.at_most(MAX_STRIDE)));
    let sizes = conversion.bytes.iter().flatten().map(|bytes| bytes.at_most(u32::MAX - THREADS));
    let all = |conditions: Vec<Formula>| {
        let distinct =
            conditions.iter().enumerate().filter(|(i, it)| !conditions[..*i].contains(it));
        distinct.fold(Formula::TRUE, |all, (_, condition)| all & at_launch(condition, source))
    };
    let text = |limit: &str| format!("{} is repacked, so {limit}", source.name);
    vec![
        Check { holds: all(strides.collect()), text: text("16 of its rows take less than 64 MiB") },
        Check {
            holds: all(sizes.collect()),
            text: text("one of its matrices takes less than 4 GiB"),
        },
    ]
}

/// A conversion's formula, in terms of the kernel's dimensions.
fn at_launch(formula: &Formula, source: &Source) -> Formula {
    match formula {
        Formula::Input(Input::Dim(axis)) => {
            dim(source.dims[source.dims.len() - 2 + *axis as usize])
        }
        Formula::Apply(op, args) => {
            at_launch(&args[0], source).apply(*op, at_launch(&args[1], source))
        }
        _ => formula.clone(),
    }
}

struct Converter<'a> {
    launch: Launch<'a>,
    conversion: &'a Conversion,
    sources: &'a [Source; 2],
    direction: Direction,
}

/// A bit of some stored number.
#[derive(Clone, Copy)]
struct Located {
    coordinates: [Value; 3],
    within: Value,
}

impl Converter<'_> {
    fn word(&self, formula: &Formula) -> Value {
        self.launch.word(at_launch(formula, &self.sources[0]))
    }

    /// Writes the bits of `moves` to `buffer`. Its other bits are cleared, unless it `keeps` them.
    fn fill(self, buffer: usize, moves: &[&Move], keeps: bool) -> Step {
        let (b, target) = (&self.launch.b, self.direction.sides(self.sources).1);
        let bytes = target.matrix_bytes(buffer);
        let blocks = bytes.ceil_div(THREADS);
        let (block, in_matrix) = (b.special(Special::BlockIndex), self.launch.word(&blocks));
        let matrix = b.widen(b.div(block, in_matrix));
        let at = b.add(b.mul(b.rem(block, in_matrix), THREADS), b.special(Special::ThreadIndex));
        b.when(b.lt(at, self.launch.word(&bytes)), || {
            let mut byte = self.gather(moves, matrix, at);
            let space =
                Space::Buffer(self.launch.writable_buffer(target.buffers[buffer].arg.clone()));
            let offset = b.add(b.mul(matrix, self.launch.wide(&bytes)), b.widen(at));
            if keeps {
                byte = b.or(byte, b.load(Access::aligned(space, 1), offset)[0]);
            }
            b.store(Access::aligned(space, 1), offset, &[byte]);
        });
        let matrices = product(&target.dims[..target.dims.len() - 2]);
        self.launch.finish(blocks * matrices)
    }

    fn gather(&self, moves: &[&Move], matrix: Value, at: Value) -> Value {
        let (b, source) = (&self.launch.b, self.direction.sides(self.sources).0);
        let (byte, next) = (b.var(b.word(0)), b.var(b.word(0)));
        let header = || {
            let bit = b.get(next);
            (b.lt(bit, 8), bit)
        };
        b.repeat_while(header, |bit| {
            b.set(next, b.add(bit, 1));
            for it in moves {
                let (from, to) = self.direction.sides(&it.places);
                let (is_stored, located) = self.locate(to, at, bit);
                b.when(b.and(is_stored, b.lt(located.within, it.bits)), || {
                    let (exists, offset, first) = self.address(from, &self.reordered(it, located));
                    let rest = b.sub(b.word(it.bits), located.within);
                    let len = b.min(rest, b.sub(b.word(8), first));
                    b.set(next, b.add(bit, len));
                    b.when(exists, || {
                        let buffer = from.buffer as usize;
                        let space =
                            Space::Buffer(self.launch.buffer(source.buffers[buffer].arg.clone()));
                        let start = b.mul(matrix, self.launch.wide(source.matrix_bytes(buffer)));
                        let loaded =
                            b.load(Access::aligned(space, 1), b.add(start, b.widen(offset)))[0];
                        let piece = b.and(b.shr(loaded, first), b.sub(b.shl(b.word(1), len), 1));
                        b.set(byte, b.or(b.get(byte), b.shl(piece, bit)));
                    });
                });
            }
        });
        b.get(byte)
    }

    /// The same bit, with K counted as the side that is read counts it.
    fn reordered(&self, it: &Move, mut located: Located) -> Located {
        let Some(sorting) = self.conversion.sorting.filter(|_| it.is_sorted) else {
            return located;
        };
        let (b, [declared, repacked]) = (&self.launch.b, self.sources);
        let keys = declared.buffers[sorting.keys as usize].arg.clone();
        let table = Table::new(&self.launch, &sorting, repacked, keys);
        let k = &mut located.coordinates[Coordinate::Depth as usize];
        let moved = b.var(*k);
        b.when(b.lt(*k, self.launch.word(self.launch.problem.k())), || match self.direction {
            Direction::Pack => b.set(moved, table.column(*k)),
            Direction::Unpack => b.set(moved, table.position(*k)),
        });
        *k = b.get(moved);
        located
    }

    /// A digit's index from its position, or its position from its index.
    fn counted(&self, digit: &Digit, index: Value) -> Value {
        match digit.is_reversed {
            true => self.launch.b.sub(self.word(&(&digit.extent - 1)), index),
            false => index,
        }
    }

    /// Whether `bit` of byte `at` lies in or just after a number of `place`, and which.
    fn locate(&self, place: &Placement, at: Value, bit: Value) -> (Value, Located) {
        let b = &self.launch.b;
        let (mut is_stored, mut coordinates, mut within) = (b.bool(true), [b.word(0); 3], bit);
        for (position, digit) in place.digits.iter().enumerate() {
            let (stride, mut index) = (self.word(&digit.stride), b.word(0));
            // Eight indices span `stride` bytes, so no bit address need fit a word.
            if position == 0 {
                index = b.shl(b.div(at, stride), 3);
                within = b.add(b.shl(b.rem(at, stride), 3), bit);
            }
            (index, within) = (b.add(index, b.div(within, stride)), b.rem(within, stride));
            if position == 0 {
                is_stored = b.le(b.word(place.offset), within);
                within = b.sub(within, place.offset);
            }
            is_stored = b.and(is_stored, b.lt(index, self.word(&digit.extent)));
            let coordinate = &mut coordinates[digit.coordinate as usize];
            *coordinate = b.add(*coordinate, b.mul(self.counted(digit, index), digit.step));
        }
        (is_stored, Located { coordinates, within })
    }

    /// Whether `place` has that bit, and at which byte and bit.
    fn address(&self, place: &Placement, located: &Located) -> (Value, Value, Value) {
        let b = &self.launch.b;
        let (mut exists, mut bytes) = (b.bool(true), b.word(0));
        let mut bits = b.add(located.within, place.offset);
        for (position, digit) in place.digits.iter().enumerate() {
            let (extent, stride) = (self.word(&digit.extent), self.word(&digit.stride));
            let mut index = b.div(located.coordinates[digit.coordinate as usize], digit.step);
            match place.leads(digit) {
                true => exists = b.and(exists, b.lt(index, extent)),
                false => index = b.rem(index, extent),
            }
            index = self.counted(digit, index);
            if position == 0 {
                (bytes, index) = (b.mul(b.shr(index, 3), stride), b.and(index, 7));
            }
            bits = b.add(bits, b.mul(index, stride));
        }
        (exists, b.add(bytes, b.shr(bits, 3)), b.and(bits, 7))
    }
}
