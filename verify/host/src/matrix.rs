//! Matrix instructions. The AMD lane maps are those that AMD's Matrix Instruction Calculator
//! prints, and share nothing with the compiler's or the simulator's.

use crate::intrinsic::Words;
use gemmc_element::Elem;
use std::sync::LazyLock;

/// The bits of an index, lowest first. `l3` is bit 3 of the lane, and `e1` is bit 1 of the
/// element's position among that lane's.
type Bits = &'static str;

/// Rows and columns of A, B and the sums.
type Maps = [[Bits; 2]; 3];

const LANE_16: Bits = "l0 l1 l2 l3";

/// On AMD's units B mirrors A, and the column of a sum is where the row of A is.
const fn amd(row: Bits, k: Bits, sum_row: Bits) -> Maps {
    [[row, k], [k, row], [sum_row, row]]
}

/// By processor, shape and bits in an operand.
const MAPS: [(&str, &str, u32, Maps); 16] = [
    ("gfx11-generic", "16x16x16", 16, amd(LANE_16, "e0 e1 e2 e3", "l4 e0 e1 e2")),
    ("gfx11-generic", "16x16x16", 8, amd(LANE_16, "e0 e1 e2 e3", "l4 e0 e1 e2")),
    ("gfx12-generic", "16x16x16", 16, amd(LANE_16, "e0 e1 l4 e2", "e0 e1 e2 l4")),
    ("gfx12-generic", "16x16x16", 8, amd(LANE_16, "e0 e1 e2 l4", "e0 e1 e2 l4")),
    ("gfx90a", "16x16x4", 32, amd(LANE_16, "l4 l5", "e0 e1 l4 l5")),
    ("gfx90a", "16x16x16", 16, amd(LANE_16, "e0 e1 l4 l5", "e0 e1 l4 l5")),
    ("gfx90a", "16x16x16", 8, amd(LANE_16, "e0 e1 l4 l5", "e0 e1 l4 l5")),
    ("gfx942", "16x16x4", 32, amd(LANE_16, "l4 l5", "e0 e1 l4 l5")),
    ("gfx942", "16x16x16", 16, amd(LANE_16, "e0 e1 l4 l5", "e0 e1 l4 l5")),
    ("gfx942", "16x16x32", 8, amd(LANE_16, "e0 e1 e2 l4 l5", "e0 e1 l4 l5")),
    // The calculator lacks gfx950. Its manual gives each lane a run of K, as CDNA3's does.
    ("gfx950", "16x16x4", 32, amd(LANE_16, "l4 l5", "e0 e1 l4 l5")),
    ("gfx950", "16x16x16", 16, amd(LANE_16, "e0 e1 l4 l5", "e0 e1 l4 l5")),
    ("gfx950", "16x16x32", 16, amd(LANE_16, "e0 e1 e2 l4 l5", "e0 e1 l4 l5")),
    ("gfx950", "16x16x32", 8, amd(LANE_16, "e0 e1 e2 l4 l5", "e0 e1 l4 l5")),
    // Metal promises no layout. This is the one that the shim's loads and stores use.
    ("metal3", "8x8x8", 16, [["l2 l3 l4", "e0 l0 l1"]; 3]),
    ("metal3", "8x8x8", 32, [["l2 l3 l4", "e0 l0 l1"]; 3]),
];

/// A map, enumerated.
struct Placement {
    rows: usize,
    columns: usize,
    per_lane: usize,
    /// The row-major index of each element of each of 64 lanes.
    cells: Vec<usize>,
}

static PLACEMENTS: LazyLock<Vec<[Placement; 3]>> =
    LazyLock::new(|| MAPS.iter().map(|(.., maps)| maps.map(Placement::new)).collect());

impl Placement {
    fn new(map: [Bits; 2]) -> Placement {
        let [rows, columns] = map.map(|bits| 1 << bits.split(' ').count());
        let per_lane = 1 << map.iter().map(|bits| bits.matches('e').count()).sum::<usize>();
        let cell = |slot: usize| {
            let bits = map[1].split(' ').chain(map[0].split(' ')).map(str::as_bytes);
            let source =
                |bit: &[u8]| if bit[0] == b'l' { slot / per_lane } else { slot % per_lane };
            bits.zip(0..).map(|(bit, at)| (source(bit) >> (bit[1] - b'0') & 1) << at).sum()
        };
        Placement { rows, columns, per_lane, cells: (0..64 * per_lane).map(cell).collect() }
    }

    /// The matrix whose elements start at word `*next` of each lane, which moves past them.
    fn gather(
        &self,
        lanes: &[&mut Words],
        next: &mut usize,
        elem: Elem,
    ) -> Result<Vec<f64>, String> {
        let (bits, start) = (elem.bits() as usize, *next);
        let words = self.per_lane * bits / 32;
        *next += words;
        // On gfx11 the upper half of a wave must repeat the lower half's operands.
        let distinct = self.rows * self.columns / self.per_lane;
        let own = |lane: usize| &lanes[lane][start..start + words];
        if let Some(lane) = (distinct..lanes.len()).find(|&lane| own(lane) != own(lane - distinct))
        {
            return Err(format!("lane {lane} does not repeat lane {}'s operand", lane - distinct));
        }
        let mut matrix = vec![0.0; self.rows * self.columns];
        for (lane, cells) in self.cells.chunks(self.per_lane).take(distinct).enumerate() {
            for (element, &cell) in cells.iter().enumerate() {
                matrix[cell] = elem.decode(own(lane)[element * bits / 32] >> (element * bits % 32));
            }
        }
        Ok(matrix)
    }
}

/// One matrix instruction. Its arguments are A, B and the sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Product {
    maps: usize,
    /// `UInt(8)` stands for a byte whose operand follows a word that says whether it is signed.
    operands: [Elem; 2],
}

impl Product {
    pub fn find(arch: &str, shape: &str, operands: [Elem; 2]) -> Option<Product> {
        let key = (arch, shape, operands[0].bits());
        let maps = MAPS.iter().position(|&(arch, shape, bits, _)| (arch, shape, bits) == key)?;
        Some(Product { maps, operands })
    }

    /// Sums are exact until they are rounded once, which no hardware promises.
    pub fn run(self, lanes: &mut [&mut Words]) -> Result<(), String> {
        let [a_place, b_place, sum_place] = &PLACEMENTS[self.maps];
        if lanes.len() * sum_place.per_lane != sum_place.rows * sum_place.columns {
            return Err(format!("only {} lanes reach a matrix instruction", lanes.len()));
        }
        let mut next = 0;
        let mut operand = |place: &Placement, mut elem| {
            if elem == Elem::UInt(8) {
                elem = if lanes[0][next] == 0 { elem } else { Elem::Int(8) };
                next += 1;
            }
            place.gather(lanes, &mut next, elem)
        };
        let (a, b) = (operand(a_place, self.operands[0])?, operand(b_place, self.operands[1])?);
        let is_float = self.operands[0].is_float();
        let sum_elem = if is_float { Elem::F32 } else { Elem::Int(32) };
        let mut sums = sum_place.gather(lanes, &mut next, sum_elem)?;
        for (sums, a) in sums.chunks_mut(sum_place.columns).zip(a.chunks(a_place.columns)) {
            for (a, b) in a.iter().zip(b.chunks(b_place.columns)) {
                sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
            }
        }
        let bits = |sum: f64| if is_float { (sum as f32).to_bits() } else { sum as i64 as u32 };
        for (words, cells) in lanes.iter_mut().zip(sum_place.cells.chunks(sum_place.per_lane)) {
            words.iter_mut().zip(cells).for_each(|(word, &cell)| *word = bits(sums[cell]));
        }
        Ok(())
    }
}
