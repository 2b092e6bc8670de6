//! Which register of which lane holds each element of a fragment.

use gemmc_ir::Builder;

use crate::index::Index;

/// A digit of a lane's or register's number: its radix, and its step along each coordinate.
type Digit = (u32, [u32; 2]);

const NONE: Digit = (1, [0, 0]);

/// A mixed-radix map from a lane and a register to a row and a column. Digits go from the least
/// significant. In an operand the column counts words along K.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    lanes: [Digit; 2],
    registers: [Digit; 3],
}

impl Layout {
    /// That of a cooperative matrix, which only the driver knows.
    pub const OPAQUE: Layout = Layout::new([NONE; 2], [NONE; 2]);

    pub const fn new(lanes: [Digit; 2], [first, second]: [Digit; 2]) -> Layout {
        Layout { lanes, registers: [first, second, NONE] }
    }

    /// Each lane has a run of registers along one digit.
    pub const fn run_of(lanes: [Digit; 2], registers: Digit) -> Layout {
        Layout::new(lanes, [registers, NONE])
    }

    /// An operand of `mma.sync`, or A of `wgmma`.
    pub const fn nvidia_operand(rows: u32, words: u32) -> Layout {
        Layout::new([(4, [0, 1]), (8, [1, 0])], [(rows / 8, [8, 0]), (words / 4, [0, 4])])
    }

    /// A warp's accumulators of `mma.sync` or `wgmma`.
    pub const fn nvidia_accumulators(rows: u32, columns: u32) -> Layout {
        let registers = [(2, [0, 1]), (rows / 8, [8, 0]), (columns / 8, [0, 8])];
        Layout { lanes: [(4, [0, 2]), (8, [1, 0])], registers }
    }

    /// The coordinates of a lane's first register.
    pub(super) fn origin(&self, b: &Builder, lane: &Index) -> [Index; 2] {
        let (mut rest, mut place) = (lane.clone(), [Index::default(), Index::default()]);
        for (radix, steps) in self.lanes {
            let digit;
            (rest, digit) = rest.div_rem(b, radix);
            place = [0, 1].map(|axis| place[axis].clone() + digit.clone() * steps[axis]);
        }
        place
    }

    /// How far a register lies from the first.
    pub fn offset(&self, register: usize) -> [u32; 2] {
        let (mut rest, mut place) = (register as u32, [0, 0]);
        for (radix, [down, along]) in self.registers {
            place = [place[0] + rest % radix * down, place[1] + rest % radix * along];
            rest /= radix;
        }
        place
    }

    /// [`Layout::offset`] of every register.
    pub fn registers(&self) -> Vec<[u32; 2]> {
        let count: u32 = self.registers.iter().map(|(radix, _)| radix).product();
        (0..count as usize).map(|register| self.offset(register)).collect()
    }

    /// How many consecutive registers are neighbours along a row.
    pub fn run(&self) -> u32 {
        let (radix, steps) = self.registers[0];
        if steps == [0, 1] { radix } else { 1 }
    }
}
