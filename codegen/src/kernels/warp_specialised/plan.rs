//! A variant's free choices, and all that follows from them: what is staged where, and how shared
//! memory and registers are divided.

use crate::decode::Matrix;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::epilogue::warpgroup::store::TileStore;
use crate::tile::feed::Feed;
use crate::tile::mma::warpgroup::operands::WarpgroupOperands;
use crate::tile::mma::warpgroup::packed::{K_ALIGN, PRODUCERS, PackedOperand, lines_of};
use crate::tile::mma::warpgroup::slices::Slice;
use crate::tile::mma::warpgroup::stages::StageLayout;
use crate::tile::mma::warpgroup::tiling::{WARPGROUP_SIZE, WarpgroupTiling};
use crate::tile::mma::warpgroup::trial::decoding_instructions;
use crate::tile::operand::packed::COPY_BYTES;
use crate::tile::operand::tma::{LINE_BYTES, MMA_K_BYTES};
use crate::tile::pipeline::{BARRIER_BYTES, Pipeline, Release};
use crate::tile::scheduler::routing::Routing;

const MAX_STAGES: u32 = 8;
/// What a tile leaves of shared memory, where L1 is to have more.
const L1_BYTES: u32 = 64 << 10;
/// Lane runs load B less cheaply.
const LEAST_RUN_SAVING: f32 = 0.05;
/// With more instructions for a weight, `ptxas` spills stream-K's state in the widest tile.
const HEAVY_DECODING: f32 = 3.85;
/// With fewer stages of packed tiles than these, a block loses more than it gains by leaving room.
const SHARED_PROCESSOR_STAGES: u32 = 4;

#[derive(Clone)]
pub struct Plan<'p> {
    pub layout: StageLayout<'p>,
    pub tile_pipeline: Pipeline,
    pub packed_pipeline: Option<Pipeline>,
    pub output: TileStore,
    /// Where slices hand over their sums.
    pub sums_offset: u32,
    pub shared_bytes: u32,
    /// Of a producer and of a consumer, where they trade.
    pub registers: Option<[u32; 2]>,
    /// The share of decoding that lane runs save.
    pub run_saving: f32,
}

impl<'p> Plan<'p> {
    /// Takes K in lane runs where a trial shows that to decode faster.
    pub fn with_cheaper_order(problem: &Problem<'p>, shape: WarpgroupTiling) -> Option<Plan<'p>> {
        let plain = Plan::new(problem, shape)?;
        if shape.is_async() || !plain.layout.decodes() || problem.kernel.schedule.batch_invariant {
            return Some(plain);
        }
        let plain_count = decoding_instructions(&plain.layout);
        let runs = Plan::new(problem, WarpgroupTiling { lane_runs: true, ..shape }).map(|runs| {
            Plan { run_saving: 1.0 - decoding_instructions(&runs.layout) / plain_count, ..runs }
        });
        Some(runs.filter(|runs| runs.run_saving > LEAST_RUN_SAVING).unwrap_or(plain))
    }

    /// `None` if the problem or the hardware rules it out.
    fn new(problem: &Problem<'p>, shape: WarpgroupTiling) -> Option<Plan<'p>> {
        let stated = if shape.routed { Routing::grouped(problem)? } else { problem.clone() };
        let problem = if shape.swapped { stated.transposed() } else { stated };
        let operands = WarpgroupOperands::new(&problem, &shape)?;
        let least = operands.depth_of(LINE_BYTES).max(operands.least_depth());
        let depths = match shape.depth {
            Some(depth) => vec![depth],
            None => preferred_depths(&problem, &operands, &shape),
        };
        // Leaving room is not worth shorter k-tiles, nor of use unless the next launch can fetch.
        let can_fetch = operands.a_operands_are_ready() && operands.scratch.before.is_empty();
        let can_fetch = can_fetch || is_between_products(&problem, &shape);
        let tries = if shape.blocks_per_sm > 1 { can_fetch.into() } else { depths.len() };
        let depths = depths.into_iter().filter(|depth| depth.is_multiple_of(least));
        // Packed tiles take less room than wide TMA tiles, since two stages of them will do.
        let tries =
            Vec::from_iter(depths.take(tries).flat_map(|depth| [(depth, true), (depth, false)]));
        problem.arch.shared_bytes_among(shape.blocks_per_sm).into_iter().find_map(|room| {
            let room = room - if shape.leaves_l1() { L1_BYTES } else { 0 };
            tries.iter().find_map(|&tried| {
                Plan::fit(StageLayout::new(&problem, &operands, shape, tried)?, room)
            })
        })
    }

    /// Divides shared memory between the pipelines and the epilogue, and then the registers.
    fn fit(layout: StageLayout<'p>, room: u32) -> Option<Plan<'p>> {
        let StageLayout { problem, shape, operands, stage_bytes, .. } = &layout;
        let (decodes, is_wide) = (layout.decodes(), layout.has_wide_a_operands());
        let mut output = TileStore::new(problem, shape);
        let codebooks: u32 = operands.a_operands.iter().map(Matrix::codebook_bytes).sum();
        let sums_bytes = Slice::bytes(shape, layout.accumulators());
        let room = room.checked_sub(codebooks + sums_bytes + 2 * MAX_STAGES * BARRIER_BYTES)?;
        let per_step = layout.depth / layout.stage_k;
        let stages =
            stage_counts(room.checked_sub(output.bytes())?, *stage_bytes, per_step, shape)?;
        let pipeline_bytes = [0, 1].map(|pipeline| stages[pipeline] * stage_bytes[pipeline]);
        output.place(pipeline_bytes[0], room - pipeline_bytes[0] - pipeline_bytes[1]);
        let starts = [0, pipeline_bytes[0] + output.bytes()];
        let sums_offset = starts[1] + pipeline_bytes[1];
        let barriers = sums_offset + sums_bytes;
        let [tile_pipeline, packed_pipeline] = [0, 1].map(|pipeline| Pipeline {
            data: starts[pipeline],
            barriers: barriers + pipeline as u32 * MAX_STAGES * BARRIER_BYTES,
            stages: stages[pipeline],
            stage_bytes: stage_bytes[pipeline],
            cluster: [shape.cluster, 1][pipeline],
            release: match [layout.has_scale_tiles(), true][pipeline] {
                true => Release::after_loads(problem.arch),
                false if shape.is_async() => Release::Elected,
                false => Release::Met,
            },
        });
        let registers = Registers::new(&layout).filter(|_| !Registers::would_spill(&layout))?;
        // Decoding and promoting have a use for every register.
        let has_spare = !decodes && operands.promotion.is_none();
        output.share(
            problem,
            &tile_pipeline,
            if has_spare { registers.spare } else { 0 },
            !is_wide,
        );
        let is_legal = shape.columns <= 256
            && (operands.elems[0].is_float() || shape.columns.is_multiple_of(16))
            && (shape.blocks_per_sm == 1
                || stages[usize::from(!is_between_products(problem, shape))]
                    >= SHARED_PROCESSOR_STAGES)
            // Where experts have few rows, more warpgroups only hide decoding.
            && (decodes || !shape.routed || shape.groups == 2)
            // With two products to decode they gain nothing even so, and the widest spill.
            && !(shape.routed && shape.groups > 2 && shape.mma_rows as usize * operands.a_operands.len() > 1)
            && (decodes || shape.slices == 1)
            && (shape.has_producers || operands.promotion.is_none() && !shape.uses_tma(problem.arch))
            && !(shape.ping_pong && (decodes || is_wide || shape.groups != 2));
        is_legal.then(|| Plan {
            layout,
            tile_pipeline,
            packed_pipeline: decodes.then_some(packed_pipeline),
            output,
            sums_offset,
            shared_bytes: barriers + 2 * MAX_STAGES * BARRIER_BYTES,
            registers: registers.traded(),
            run_saving: 0.0,
        })
    }

    /// A tile that fills the registers has those for stream-K's state only in a plain product.
    pub fn has_registers_for_stream_k(&self) -> bool {
        let layout = &self.layout;
        !layout.fills_registers()
            || layout.operands.dots.len() == 1
                && !layout.has_mn_major_tma_tiles()
                && (!layout.decodes() || decoding_instructions(layout) <= HEAVY_DECODING)
    }

    /// The side whose TMA tiles have a producer of their own, which need not wait for the launch
    /// before.
    pub fn early_side(&self) -> Option<usize> {
        let operands = &self.layout.operands;
        let ready = [operands.a_operands_are_ready(), operands.b_operands_are_ready()];
        ready
            .into_iter()
            .position(|is_ready| is_ready)
            .filter(|_| self.packed_pipeline.is_none() && self.copying_threads().is_none())
    }

    /// The producers that bring TMA tiles by `cp.async`, where TMA cannot.
    pub fn copying_threads(&self) -> Option<u32> {
        let StageLayout { shape, problem, .. } = &self.layout;
        let others = if self.layout.decodes() && !shape.routed { PRODUCERS } else { 0 };
        let threads = if shape.has_producers { WARPGROUP_SIZE - others } else { shape.threads() };
        (!shape.has_tma_b(problem.arch)).then_some(threads)
    }

    /// Whether A comes by TMA in the stages that B is gathered into.
    pub fn mixes_copies(&self) -> bool {
        let StageLayout { shape, problem, .. } = &self.layout;
        let has_a = self.layout.tma_tiles().any(|(.., side)| side == 0);
        shape.routed && shape.uses_tma(problem.arch) && has_a
    }

    /// Tiles of `f32` leave room for few stages. Once a cluster has relieved L2, what limits them is
    /// how long a copy takes to arrive.
    pub fn waits_on_latency(&self) -> bool {
        self.layout.has_wide_a_operands() && self.layout.shape.cluster > 2
    }
}

/// Whether it is the small tile for batches of activations by activations, as attention has. The
/// launch after it is likely to be a product of weights.
pub fn is_between_products(problem: &Problem, shape: &WarpgroupTiling) -> bool {
    let is_activation = |it: &Source| !it.is_const && it.ids.is_none() && it.dense_elem().is_some();
    shape.groups == 1
        && !problem.batches.is_empty()
        && problem.dots.iter().flatten().all(is_activation)
}

/// How an SM's registers are divided between the roles of a block. Each count is of one thread.
struct Registers {
    /// At launch.
    share: u32,
    producer: u32,
    consumer: u32,
    /// What a consumer has left while it multiplies.
    spare: u32,
}

impl Registers {
    const IN_SM: u32 = 65536;
    /// What a consumer takes for addresses and counters.
    const OVERHEAD: u32 = 28;

    /// `None` unless a consumer can keep its accumulators, two rounds of a decoded A, and B's scales.
    fn new(layout: &StageLayout) -> Option<Registers> {
        let StageLayout { shape, operands, .. } = layout;
        let accumulators =
            shape.mma_rows * operands.dots.len() as u32 + u32::from(operands.promotion.is_some());
        let fragments = shape.mma_rows * operands.a_operands.len() as u32 * layout.round_k
            / operands.depth_of(MMA_K_BYTES);
        let decoding = if layout.decodes() || layout.has_wide_a_operands() {
            (8 * fragments).min(32)
        } else {
            0
        };
        let scales = if layout.has_scale_tiles() { shape.columns / 4 } else { 0 };
        let decoding = if shape.is_async() { decoding } else { 16 + 4 * fragments.min(4) };
        let scales = scales + if operands.loads_scales() { 8 } else { 0 };
        let data = accumulators * shape.columns / 2 + scales + decoding;
        // A producer that computes addresses needs more than one that only starts copies.
        let producer = match layout.decodes() && !layout.has_scale_tiles()
            || !shape.uses_tma(layout.problem.arch)
        {
            _ if shape.routed => 56,
            true if shape.blocks_per_sm > 1 => 32,
            true => 40,
            false => 24,
        };
        let share = Registers::IN_SM / shape.blocks_per_sm / shape.threads() / 8 * 8;
        let traded = (share + share.checked_sub(producer)? / shape.groups / 8 * 8).min(240);
        let consumer = if layout.problem.arch.has.register_trading { traded } else { share };
        Some(Registers {
            share,
            producer,
            consumer,
            spare: consumer.checked_sub(data + Registers::OVERHEAD)?,
        })
    }

    /// Where `ptxas` was seen to spill addresses, which the count above leaves out.
    fn would_spill(layout: &StageLayout) -> bool {
        let StageLayout { shape, operands, .. } = layout;
        let columns = operands.dots.len() as u32 * shape.mma_rows * shape.columns;
        let is_transposed = layout.has_mn_major_tma_tiles();
        let is_unaligned = shape.align < COPY_BYTES;
        if shape.routed && layout.decodes() {
            let decoders = shape.mma_rows * operands.a_operands.len() as u32;
            if decoders > 2 || shape.mma_rows > 1 && shape.is_async() {
                return true;
            }
        }
        if shape.is_async() {
            // Each short group of `f16` codes takes scales of its own for all columns.
            let has_short_groups = operands.feed == Feed::HalfCodes
                && layout.has_scale_tiles()
                && layout.round_k <= K_ALIGN;
            let is_banded = layout.packed_operands().any(PackedOperand::is_banded);
            return is_transposed && is_unaligned && columns > 128
                || has_short_groups && columns > if layout.depth > 128 { 64 } else { 96 }
                || shape.blocks_per_sm > 1 && shape.columns > 16 && is_banded
                || shape.stores_directly && columns > 192;
        }
        let has_sums = layout.factors.iter().any(|factors| factors.len() > 1);
        let is_deep = layout.depth > operands.depth_of(LINE_BYTES) << u32::from(layout.decodes());
        match operands.promotion {
            Some(_) => shape.mma_rows * shape.columns > if has_sums { 32 } else { 48 },
            None if layout.fills_registers() => {
                shape.has_producers
                    || columns > 256
                    || layout.packed_operands().any(PackedOperand::has_mn_major_tiles)
            }
            None if !shape.has_producers => false,
            None => columns > 128 || columns == 128 && is_deep || columns >= 96 && is_transposed,
        }
    }

    /// Of a producer and of a consumer, if they trade.
    fn traded(&self) -> Option<[u32; 2]> {
        (self.consumer > self.share).then_some([self.producer, self.consumer])
    }
}

/// Depths of a k-tile to try, best first. A k-tile holds whole units of every buffer of codes.
fn preferred_depths(
    problem: &Problem,
    operands: &WarpgroupOperands,
    shape: &WarpgroupTiling,
) -> Vec<u32> {
    let line = operands.depth_of(LINE_BYTES);
    let formats = operands.a_operands.iter().filter(|a_operand| a_operand.dense_elem().is_none());
    let units = formats.flat_map(|source| {
        let dims = source.matrix_dims().map_or([0, problem.kernel.summed], |(_, dims)| dims);
        let codes = source.analysis.code_buffers().into_iter().enumerate();
        codes.filter(|(_, holds_codes)| *holds_codes).filter_map(move |(buffer, _)| {
            let (mn_major, lines) = lines_of(source, buffer, dims)?;
            Some(if mn_major { lines.rows } else { lines.unit_depth })
        })
    });
    // Where promotions overlap products, each k-tile ends in one that does not.
    let is_deep = shape.is_narrow()
        || operands.feed == Feed::Fp8
        || operands.promotion.is_some_and(|depth| depth <= K_ALIGN);
    let (unit, wishes) = match (units.max().map(|unit| (unit, is_deep)), shape.is_narrow()) {
        (Some((unit, true)), _) => (unit, [256, 128, 64]),
        (Some((unit, false)), _) => (unit, [128, 64, 64]),
        (None, true) => (1, [2 * line, line, line]),
        (None, false) => (1, [line; 3]),
    };
    let least = line.max(operands.least_depth());
    let whole =
        |wish: u32| (1..=16).map(|n| n * wish.max(least)).find(|depth| depth.is_multiple_of(unit));
    let mut depths: Vec<u32> = wishes.into_iter().filter_map(whole).collect();
    depths.dedup();
    depths
}

/// How many stages of TMA tiles and of packed tiles fit `room`. A k-tile takes `per_step` of the first.
fn stage_counts(
    room: u32,
    bytes: [u32; 2],
    per_step: u32,
    shape: &WarpgroupTiling,
) -> Option<[u32; 2]> {
    let (asked, is_async) = (shape.stages, shape.is_async());
    let fits = |stages: &[u32; 2]| stages[0] * bytes[0] + stages[1] * bytes[1] <= room;
    let least = if (fits(&[3, 2]) || is_async) && shape.slices == 1 { 3 } else { 2 * shape.slices };
    let mut stages = [asked.unwrap_or(least), if bytes[1] > 0 { 2 * shape.slices } else { 0 }];
    if !(2..=MAX_STAGES).contains(&stages[0]) || !fits(&stages) {
        return None;
    }
    loop {
        // Packed tiles come from further away than TMA tiles, so they should reach twice as far ahead.
        let packed_lag = (stages[1].max(1) - 1) * per_step < 2 * (stages[0] - 1)
            && (stages[0] > 3 || per_step <= 2 && stages[0] > 2);
        // But where B is gathered, one loop fills both, and gets no further than the shorter reaches.
        let packed_lag = if shape.routed { stages[1] * per_step < stages[0] } else { packed_lag };
        let order = if packed_lag { [1, 0] } else { [0, 1] };
        let may_grow = [asked.is_none(), bytes[1] > 0];
        let grown = order.into_iter().filter(|&pipeline| may_grow[pipeline]).find_map(|pipeline| {
            let mut grown = stages;
            grown[pipeline] += shape.slices;
            (grown[pipeline] <= MAX_STAGES && fits(&grown)).then_some(grown)
        });
        match grown {
            Some(grown) => stages = grown,
            None => return Some(stages),
        }
    }
}
