//! The epilogue's inputs that vary along one side of a tile only, such as a bias. They wait in
//! registers while the tile is multiplied, so that storing it need not wait for memory.

use std::ops::Range;

use gemmc_dsl::model::ParamId;
use gemmc_element::Elem;
use gemmc_ir::{Alu, Builder, Half, Shuffle, Special, Value};

use crate::decode::Matrix;
use crate::index::Index;
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::epilogue::evaluate::Evaluator;
use crate::tile::mma::warpgroup::tiling::{ACCUMULATORS, WGMMA_M, WarpgroupTiling};
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::WARP_SIZE;

const MOST_REGISTERS: u32 = 16;
/// Of the spare ones, those that are left to the epilogue.
const KEPT_REGISTERS: u32 = 24;

#[derive(Clone)]
pub struct Broadcast {
    param: ParamId,
    source: Source,
    half: Option<Half>,
    /// Then a warp's lanes hold the columns between them. Otherwise each holds its own rows.
    along_columns: bool,
    pub registers: u32,
}

/// A thread's stored bits of one of them, for one tile.
pub struct Held<'a> {
    input: &'a Broadcast,
    words: Vec<Value>,
}

impl Broadcast {
    /// As many as fit `spare` registers. The epilogue loads the others for itself.
    pub fn all(problem: &Problem, shape: &WarpgroupTiling, spare: u32) -> Vec<Broadcast> {
        let mut spare = spare.saturating_sub(KEPT_REGISTERS).min(MOST_REGISTERS);
        if spare == 0 {
            return Vec::new();
        }
        let launch = Launch::new(problem, shape.threads());
        let epilogue = Evaluator::new(&launch);
        let inputs = epilogue.inputs_always_read().filter_map(|(param, source)| {
            let [down, along_columns] = [&problem.rows, &problem.columns]
                .map(|side| side.iter().any(|dim| source.dims.contains(dim)));
            let half = Half::of(source.dense_elem()?);
            let is_plain = half.is_some() || source.dense_elem() == Some(Elem::F32);
            let registers =
                if along_columns { shape.columns.div_ceil(WARP_SIZE) } else { 2 * shape.mma_rows };
            // One as large as the result may be the result's own buffer.
            let suits =
                is_plain && down != along_columns && source.dims != problem.kernel.result_dims;
            spare = spare.checked_sub(registers).filter(|_| suits)?;
            Some(Broadcast { param, source: source.clone(), half, along_columns, registers })
        });
        inputs.collect()
    }

    /// Starts the loads. Positions past the result repeat its last.
    pub fn load(&self, launch: &Launch, place: &WorkTile, shape: &WarpgroupTiling) -> Held<'_> {
        let (b, problem) = (&launch.b, launch.problem);
        let lane = b.no_hoist(b.special(Special::LaneIndex));
        let row = b.sum(place.origin[0].value(b), [shape.first_row(b), b.div(lane, 4)]);
        let (dims, first, size) = match self.along_columns {
            true => (&problem.columns, b.add(place.origin[1].value(b), lane), problem.n()),
            false => (&problem.rows, row, problem.m()),
        };
        let last = launch.word(size - 1);
        let load = |number: u32| {
            let past = if self.along_columns {
                number * WARP_SIZE
            } else {
                number / 2 * WGMMA_M + number % 2 * 8
            };
            let at = Index::of(b.min(b.add(first, past), last));
            let point = place.batch.and(&launch.unflatten(dims, &at));
            Matrix::bind(launch, &self.source, &point).decoder().raw(&[point])
        };
        Held { input: self, words: (0..self.registers).map(load).collect() }
    }
}

impl Held<'_> {
    /// A thread's element for each of some of its `accumulators` of an MMA row. Whole warps run it.
    pub fn read(
        &self,
        b: &Builder,
        mma_row: u32,
        accumulators: Range<usize>,
    ) -> (ParamId, Vec<Value>) {
        let float = |word: Value| match self.input.half {
            Some(half) => b.alu(Alu::UnpackHalf { half, high: false }, &[word]),
            None => b.bitcast(word),
        };
        let own = b.mul(b.rem(b.no_hoist(b.special(Special::LaneIndex)), 4), 2);
        let of_column = |sum: usize| {
            let beside = ACCUMULATORS.offset(sum)[1];
            let word = self.words[(beside / WARP_SIZE) as usize];
            float(b.shuffle(Shuffle::Index, word, b.add(own, beside % WARP_SIZE)))
        };
        let four = |first: usize| match self.input.along_columns {
            true => [first, first + 1].map(of_column).repeat(2),
            false => [0, 0, 1, 1].map(|row| float(self.words[2 * mma_row as usize + row])).to_vec(),
        };
        (self.input.param, accumulators.step_by(4).flat_map(four).collect())
    }
}
