//! Lays out one record.
//!
//! In a matrix instruction's first operand, lane `4 * g + t` holds rows `g` and `g + 8`, and the
//! `t`th run of neighbours in every four along K. A field with a number for each element is cut
//! into planes whose widths are powers of two. In each, a lane's numbers fill whole words, 16
//! bytes of them lie together, and the 32 lanes follow one another. Coarser fields come after.

use super::Class;
use super::declared::Tiling;
use crate::decode::Code;
use gemmc_bundle::Coordinate::{self, Depth, Other, Row};
use gemmc_dsl::model::Format;
use gemmc_element::Elem;

pub(super) const ROWS: u32 = 16;

/// A dimension whose index is `coordinate / step % extent`.
#[derive(Clone, Copy)]
pub(super) struct Dim {
    pub coordinate: Coordinate,
    pub step: u32,
    pub extent: u32,
}

/// Some bits of a declared field, as a row-major array in the record.
pub(super) struct Plane {
    pub field: usize,
    pub lowest_bit: u32,
    pub bits: u32,
    pub offset: u32,
    pub dims: Vec<Dim>,
}

pub(super) struct Record {
    pub depth: u32,
    /// For each declared field, `None` if its buffer stays as it is.
    pub tilings: Vec<Option<Tiling>>,
    pub planes: Vec<Plane>,
    /// Most of it is planes in the lanes' order.
    pub follows_lanes: bool,
    pub bits: u32,
}

impl Plane {
    fn size(&self) -> u32 {
        self.dims.iter().fold(self.bits, |size, dim| size * dim.extent)
    }
}

/// How a lane's numbers lie in a word.
#[derive(Clone, Copy, PartialEq)]
enum WordOrder {
    /// As along K. A byte permute looks up, or moves, neighbours.
    Natural,
    /// Each neighbour in its own share of the word, so that one mask takes out a whole run.
    Masked,
    /// Four numbers at the same bit of each byte, where planes are joined four at a time.
    Joined,
}

impl Record {
    pub fn new(format: &Format, code: Code, depth: u32, class: Class) -> Record {
        let tilings = Tiling::of(format, depth);
        let (mut fine, mut coarse) = (Vec::new(), Vec::new());
        for (field, tiling) in tilings.iter().enumerate() {
            let Some(tiling) = tiling else { continue };
            let bits = tiling.bits;
            if !tiling.is_elementwise() || bits > 16 {
                coarse.push(Plane {
                    field,
                    lowest_bit: 0,
                    bits,
                    offset: 0,
                    dims: by_rows(tiling, depth),
                });
                continue;
            }
            for width in [16, 8, 4, 2, 1].into_iter().filter(|width| bits & width != 0) {
                let lowest_bit = bits & !(2 * width - 1);
                fine.push(Plane { field, lowest_bit, bits: width, offset: 0, dims: Vec::new() });
            }
        }
        let order = match (code, class) {
            (Code::Lookup { .. }, _) | (Code::Float(Elem::E2M1), Class::Bytes) => {
                WordOrder::Natural
            }
            (Code::Float(Elem::E2M1), _) => WordOrder::Joined,
            _ if fine.len() > 1 => WordOrder::Joined,
            _ => WordOrder::Masked,
        };
        // Beside larger, coarser fields, such as indices of a codebook, planes go by rows as those do.
        let fine_bits: u32 = fine.iter().map(|plane| plane.bits * ROWS * depth).sum();
        let follows_lanes = fine_bits > coarse.iter().map(Plane::size).sum();
        for plane in &mut fine {
            plane.dims = match &tilings[plane.field] {
                Some(tiling) if !follows_lanes => by_rows(tiling, depth),
                _ => by_lanes(plane.bits, depth, class, order),
            };
        }

        // The most aligned first, so that none needs padding.
        let mut planes: Vec<Plane> = fine.into_iter().chain(coarse).collect();
        planes.sort_by_key(|plane| 7 - plane.size().trailing_zeros().min(7));
        let mut bits = 0;
        for plane in &mut planes {
            plane.offset = bits;
            bits += plane.size();
        }
        Record { depth, tilings, planes, follows_lanes, bits: bits.next_multiple_of(128) }
    }

    /// How many of the declared fields it holds.
    pub fn fields(&self) -> usize {
        self.tilings.iter().flatten().count()
    }

    pub fn wastes_little(&self) -> bool {
        let used: u32 = self.planes.iter().map(Plane::size).sum();
        u64::from(self.bits) * 100 <= u64::from(used) * 102
    }
}

fn dims(all: impl IntoIterator<Item = (Coordinate, u32, u32)>) -> Vec<Dim> {
    let all = all.into_iter().map(|(coordinate, step, extent)| Dim { coordinate, step, extent });
    all.filter(|dim| dim.extent > 1 || dim.coordinate == Other).collect()
}

fn by_lanes(bits: u32, depth: u32, class: Class, order: WordOrder) -> Vec<Dim> {
    let run = class.run();
    // The depth that one word of each of four lanes spans.
    let word = (4 * 32 / bits).max(4 * run);
    let (runs, neighbours) = ((Depth, 4 * run, word / (4 * run)), (Depth, 1, run));
    let in_word = match order {
        _ if bits >= 8 => vec![runs, neighbours],
        WordOrder::Natural => vec![runs, neighbours],
        WordOrder::Joined if class == Class::Halves => {
            vec![neighbours, (Depth, 8, 2), (Depth, 16, word / 16)]
        }
        _ => vec![neighbours, runs],
    };
    let vector = (2 * 4 * 32 / bits).min(depth);
    let outer = [
        (Depth, vector, depth / vector),
        (Row, 1, ROWS / 2),
        (Depth, run, 4),
        (Row, ROWS / 2, 2),
        (Depth, word, vector / word),
    ];
    dims(outer.into_iter().chain(in_word))
}

/// A lane's two rows lie together.
fn by_rows(tiling: &Tiling, depth: u32) -> Vec<Dim> {
    let [rows, cell] = tiling.cell;
    let outer = [
        (Row, rows, ROWS / 2 / rows),
        (Row, ROWS / 2, if rows < ROWS { 2 } else { 1 }),
        (Depth, cell, depth / cell),
    ];
    let mut step: u32 = tiling.within.iter().map(|&(_, extent)| extent).product();
    let within = tiling.within.iter().map(|&(_, extent)| {
        step /= extent;
        (Other, step, extent)
    });
    dims(outer.into_iter().chain(within))
}
