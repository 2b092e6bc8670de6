//! Derives everything about a variant that its request leaves out.

use gemmc_bundle::{Check, Formula};
use gemmc_ir::MatrixUnit;

use crate::Error;
use crate::arch::AtomKind;
use crate::decode::Matrix;
use crate::lower::problem::{Problem, distinct, sm_count};
use crate::lower::scratch::Scratch;
use crate::tile::atom::MmaAtom;
use crate::tile::epilogue::staged::EpilogueTile;
use crate::tile::mma::block::method::{BlockFeed, BlockTiling};
use crate::tile::mma::block::operand::BlockOperands;
use crate::tile::mma::block::shared_tile::{Fit, SharedTile};
use crate::tile::scheduler::routing::Routing;
use crate::tile::scheduler::split_k::{COUNTERS, SplitK};
use crate::tile::scheduler::work::TileGrid;

/// Accumulators that one thread, and one block, can keep in registers.
const MOST_SUMS: u64 = 192;
const MOST_BLOCK_SUMS: u64 = 40 * 1024;

/// Registers that may wait for their loads.
const MOST_FETCHED_WORDS: u32 = 40;

/// Products in the unrolled loop of one step.
const MOST_UNROLLED: u32 = 2048;

const MOST_STAGES: u32 = 16;
const MOST_DEPTH: u32 = 1024;

/// K is cut at multiples of this under `batch_invariant`, whatever the depth of a step.
const INVARIANT_GRANULE: u32 = 256;

/// A derived split leaves each part at least this many steps, and makes at most so many parts.
const LEAST_STEPS: u32 = 4;
const MOST_PARTS: u32 = 16;

/// The last block to arrive adds up tiles of at most this many sums faster than a second launch.
const LARGEST_MEETING: u32 = 2048;

/// Rows of tiles that are walked together.
const RASTER_GROUP: u32 = 8;

#[derive(Clone)]
pub struct Request {
    pub method: BlockFeed,
    /// Rounded up to whole instructions.
    pub tile: [u32; 2],
    /// Halved while it is too much for the registers, or for `room` if `stages` is left open.
    pub depth: Option<u32>,
    pub warps: Option<u32>,
    pub stages: Option<u32>,
    /// Left open, it is chosen at each launch.
    pub split_k: Option<u32>,
    /// The bytes of shared memory to aim for.
    pub room: u32,
    /// It takes any alignment.
    pub is_general: bool,
    /// The problem is [`Routing::grouped`].
    pub is_grouped: bool,
}

pub struct Plan<'p> {
    pub problem: &'p Problem<'p>,
    pub tiling: BlockTiling,
    pub operands: BlockOperands,
    pub grid: TileGrid,
    pub tile: [u32; 3],
    pub stages: u32,
    /// The elements of each operand in order, then the factors of those that have any.
    pub shared_tiles: Vec<SharedTile>,
    pub epilogue_tile: EpilogueTile,
    pub stages_codebooks: bool,
    pub is_general: bool,
    /// It needs K to be whole steps, which spares words their masks.
    pub takes_whole_steps: bool,

    pub split: Option<SplitK>,
    /// The parts of K are multiples of this.
    pub granule: u32,
}

impl<'p> Plan<'p> {
    pub fn new(
        problem: &'p Problem<'p>,
        request: &Request,
        scratch: &mut Scratch,
    ) -> Result<Plan<'p>, Error> {
        let (atom, warps, repeats) = arrange(problem, request)?;
        let method = BlockFeed { atom, ..request.method.clone() };
        let operands = BlockOperands::prepare(problem, &method, scratch);
        let tiling = BlockTiling { method, warps, repeats, dots: problem.dots.len() as u32 };
        let [m, n] = tiling.tile();
        let routing = request.is_grouped.then(|| (0, Routing::new(problem, scratch, m)));
        let grid = TileGrid::clustered(problem, [m, n], 1, routing);
        let mut plan = Plan {
            problem,
            tiling,
            operands,
            grid: TileGrid { group: Some(RASTER_GROUP.into()), ..grid },
            tile: [m, n, 0],
            stages: 0,
            shared_tiles: Vec::new(),
            epilogue_tile: EpilogueTile::default(),
            stages_codebooks: false,
            is_general: request.is_general,
            takes_whole_steps: false,

            split: None,
            granule: 0,
        };
        plan.choose_staging(request)?;
        let room = plan.staged_bytes().max(request.room / 2);
        plan.epilogue_tile = EpilogueTile::fit(&plan.tiling, room);
        let codebooks = plan.operands.all.iter().map(|o| Matrix::codebook_bytes(&o.source)).sum();
        // A tile that has outgrown its room loses nothing by taking more.
        let limits = [request.room, problem.arch.max_shared_bytes].into_iter();
        let spare = limits.filter_map(|limit| limit.checked_sub(plan.shared_bytes())).next();
        plan.stages_codebooks = (1..=spare.unwrap_or(0)).contains(&codebooks);
        plan.choose_split(request, scratch);
        let (asked, limit) = (plan.shared_bytes(), problem.arch.max_shared_bytes);
        if asked > limit {
            let name = problem.arch.name;
            let message =
                format!("a block needs {asked} bytes of shared memory, and {name} has {limit}");
            return Err(Error::unrealisable(message, "lower `stages` or `tile`"));
        }
        Ok(plan)
    }

    fn choose_staging(&mut self, request: &Request) -> Result<(), Error> {
        let atom = &self.tiling.method.atom;
        if request.stages.is_some_and(|stages| stages > MOST_STAGES) {
            return Err(Error::unrealisable(
                format!("there are at most {MOST_STAGES} stages"),
                "lower `stages`",
            ));
        }
        let line_bytes = if atom.kind == AtomKind::Simt { 64 } else { 128 };
        let tuning = &self.problem.arch.tuning;
        let usual = self
            .tiling
            .method
            .group
            .filter(|_| !tuning.deep_groups)
            .map_or(u32::MAX, |group| 2 * group.max(32));
        let least = self.tiling.method.stride().max(4).max(16 / atom.elem.bytes());
        let depth = request.depth.unwrap_or(usual.min(line_bytes / atom.elem.bytes()));
        let depth = depth.min(MOST_DEPTH).next_multiple_of(least);
        let mut depth = match self.problem.kernel.schedule.batch_invariant {
            true => depth.next_power_of_two().min(INVARIANT_GRANULE),
            false => depth,
        };
        if request.stages == Some(0) {
            self.tile[2] = depth;
            return Ok(());
        }
        let [enough, most] = tuning.stages;
        loop {
            let is_last = depth == least;
            let fewest = if is_last { 1 } else { enough };
            let choices = request.stages.map_or(fewest..=most, |stages| stages..=stages);
            for stages in choices.rev() {
                self.stage(depth, stages);
                let has_room = request.stages.is_some() || self.staged_bytes() <= request.room;
                if has_room && (is_last || self.fits_registers()) {
                    return Ok(());
                }
            }
            if is_last {
                return Ok(());
            }
            depth = (depth / 2).next_multiple_of(least);
        }
    }

    fn stage(&mut self, depth: u32, stages: u32) {
        self.tile[2] = depth;
        let decodes = self.operands.all.iter().any(|operand| operand.source.dense_elem().is_none());
        self.takes_whole_steps = !self.is_general && (decodes || depth <= 16);
        let fit = Fit {
            has_whole_steps: self.takes_whole_steps,
            problem: self.problem,
            atom: &self.tiling.method.atom,
            tile: self.tile,
            threads: self.tiling.threads(),
            may_copy: self.problem.arch.has.async_copy && stages > 1,
            gathers: self.grid.routing.is_some(),
        };
        let operands = || self.operands.all.iter().enumerate();
        let elements = operands().map(|(index, operand)| fit.elements(index, operand));
        let scaled = operands().filter(|(_, operand)| operand.factors() > 0);
        let factors =
            scaled.map(|(index, operand)| fit.factors(index, operand, self.tiling.method.stride()));
        self.shared_tiles = elements.chain(factors).collect();
        let copies = self.shared_tiles.iter().any(|shared_tile| shared_tile.is_copied);
        self.stages = if copies { stages } else { stages.min(2) };
    }

    fn fits_registers(&self) -> bool {
        let atom = &self.tiling.method.atom;
        let fetched: u32 =
            self.shared_tiles.iter().map(|shared_tile| shared_tile.fetched_words()).sum();
        let products = match atom.kind {
            AtomKind::Simt => self.tiling.accumulators(),
            _ => {
                4 * self.tiling.repeats[0]
                    * self.tiling.repeats[1]
                    * self.operands.dots.len() as u32
            }
        };
        fetched <= MOST_FETCHED_WORDS && products * (self.tile[2] / atom.shape[2]) <= MOST_UNROLLED
    }

    fn choose_split(&mut self, request: &Request, scratch: &mut Scratch) {
        let is_invariant = self.problem.kernel.schedule.batch_invariant;
        self.granule = if is_invariant { INVARIANT_GRANULE } else { self.tile[2] };
        let (count, in_launch) = match request.split_k {
            Some(1) => return,
            Some(count) => (count.into(), !is_invariant),
            None => {
                let tiles = self.grid.tiles().max(1);
                let to_fill = (sm_count() * self.blocks_per_sm()).min(COUNTERS) / tiles;
                let most = (self.problem.k() / (LEAST_STEPS * self.tile[2])).min(MOST_PARTS);
                (to_fill.min(most).max(1), self.tile[0] * self.tile[1] <= LARGEST_MEETING)
            }
        };
        self.split = Some(SplitK::new(self.problem, scratch, count, in_launch));
    }

    /// Blocks that should fit on an SM, going by their sums and their shared memory.
    pub fn blocks_per_sm(&self) -> u32 {
        let registers = if self.tiling.accumulators() > 32 { 256 } else { 128 };
        let arch = self.problem.arch;
        let memory = if arch.tuning.caps_shared_memory {
            arch.max_shared_bytes
        } else {
            arch.tuning.sm_shared_bytes
        };
        let by_memory = memory / self.shared_bytes();
        (65536 / (registers * self.tiling.threads())).min(by_memory).clamp(1, 4)
    }

    pub fn slots(&self, shared_tile: &SharedTile) -> u32 {
        if shared_tile.is_copied { self.stages } else { self.stages.min(2) }
    }

    fn staged_bytes(&self) -> u32 {
        self.shared_tiles
            .iter()
            .map(|shared_tile| shared_tile.layout.size() * self.slots(shared_tile))
            .sum()
    }

    /// Codebooks aside.
    pub fn shared_bytes(&self) -> u32 {
        self.staged_bytes().max(self.epilogue_tile.bytes() * self.operands.dots.len() as u32)
    }

    /// What the pipelined loop rests on.
    pub fn patch_needs(&self) -> Vec<Check> {
        let whole = self.takes_whole_steps.then(|| self.problem.depth_is_multiple_of(self.tile[2]));
        distinct(
            whole
                .into_iter()
                .chain(self.shared_tiles.iter().flat_map(|shared_tile| shared_tile.needs.clone())),
        )
    }

    pub fn parts(&self) -> Formula {
        self.split.as_ref().map_or(Formula::Const(1), |split| split.count.clone())
    }
}

/// The warps that a tile gets unasked: four, or more if their sums would be too many.
fn derived_warps(request: &Request, accumulators: u64) -> u32 {
    let atom = &request.method.atom;
    let per_lane = match (atom.kind, request.method.group) {
        // Each lane holds a whole row of every operand.
        (AtomKind::Mma(MatrixUnit::Rdna3), Some(_)) => 32,
        _ => 64,
    };
    let per_warp = u64::from(atom.lanes) * per_lane;
    let fewest = (128 / atom.lanes).min((accumulators / 128).max(1) as u32);
    (accumulators.div_ceil(per_warp) as u32).max(fewest).next_power_of_two()
}

/// Shares a tile out among warps and lanes, with the least padding and then the fewest loads.
fn arrange(problem: &Problem, request: &Request) -> Result<(MmaAtom, [u32; 2], [u32; 2]), Error> {
    let (dots, lanes) = (problem.dots.len() as u64, u64::from(request.method.atom.lanes));
    let area = |[m, n]: [u32; 2]| (u64::from(m) * u64::from(n)).saturating_mul(dots);
    let accumulators = area(request.tile);
    if accumulators > MOST_BLOCK_SUMS {
        let message = format!(
            "a tile has {accumulators} sums, and a block's registers hold {MOST_BLOCK_SUMS}"
        );
        return Err(Error::unrealisable(message, "lower `tile`"));
    }
    let count = request.warps.unwrap_or_else(|| derived_warps(request, accumulators));
    let (threads, limit) = (u64::from(count) * lanes, problem.arch.max_threads);
    if threads > limit.into() {
        let message =
            format!("a block needs {threads} threads, and {} has {limit}", problem.arch.name);
        return Err(Error::unrealisable(message, "lower `warps` or `tile`"));
    }
    let grids =
        (1..=count).filter(|down| count.is_multiple_of(*down)).map(|down| [down, count / down]);
    let atoms = request.method.atom.arrangements();
    let choices = grids.flat_map(|warps| {
        atoms.iter().map(move |atom| {
            let repeats =
                [0, 1].map(|side| request.tile[side].div_ceil(warps[side] * atom.shape[side]));
            let share = [0, 1].map(|side| repeats[side] * atom.shape[side]);
            let loads = if atom.kind == AtomKind::Simt { repeats[0] + repeats[1] } else { 0 };
            ((area(share), loads, share[0] + share[1]), (atom, warps, repeats))
        })
    });
    let best = choices.min_by_key(|(merit, _)| *merit);
    match best.filter(|((share, ..), _)| share / lanes <= MOST_SUMS) {
        Some((_, (atom, warps, repeats))) => Ok((*atom, warps, repeats)),
        None => Err(Error::unrealisable(
            format!("a thread would have more than the {MOST_SUMS} sums that its registers hold"),
            "raise `warps` or lower `tile`",
        )),
    }
}
