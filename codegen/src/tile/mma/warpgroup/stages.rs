//! What a stage of each of the two pipelines holds: one of TMA tiles, and one of packed tiles.

use gemmc_bundle::{Check, Formula};
use gemmc_element::Elem;
use gemmc_ir::Value;

use super::operands::WarpgroupOperands;
use super::packed::{PackedOperand, PackedPosition};
use super::tiling::WarpgroupTiling;
use crate::decode::Matrix;
use crate::index::{Index, gcd};
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::feed::Feed;
use crate::tile::operand::packed::Origin;
use crate::tile::operand::tma::{LINE_BYTES, MMA_K_BYTES, ScaleTile, TmaTile};
use crate::tile::pipeline::{STAGE_ALIGN, Stage};
use crate::tile::scheduler::persistent::TileSegment;
use crate::tile::scheduler::routing::Routing;
use crate::tile::scheduler::work::WorkTile;
use crate::tile::thread::sync_warp;

/// The depth of one line of `f32`, which is read at once.
pub const WIDE_LINE_DEPTH: u32 = LINE_BYTES / 4;

#[derive(Clone, Debug)]
pub enum OperandA {
    /// With its offset in a stage.
    Tma(TmaTile, u32),
    /// The same for one of `f32`, which reaches the tensor core through registers.
    Wide(TmaTile, u32),
    Packed(PackedOperand),
}

#[derive(Clone, Debug)]
pub struct StageLayout<'p> {
    /// Its rows are those of A.
    pub problem: Problem<'p>,
    pub shape: WarpgroupTiling,
    pub operands: WarpgroupOperands,
    pub a_operands: Vec<OperandA>,
    /// With their offsets in a stage.
    pub b_operands: Vec<(TmaTile, u32)>,
    pub factors: Vec<Vec<(ScaleTile, u32)>>,

    /// Of a stage of TMA tiles, and of one of packed tiles.
    pub stage_bytes: [u32; 2],
    /// Depth of a k-tile, which is one stage of packed tiles, and of one stage of TMA tiles.
    pub depth: u32,
    pub stage_k: u32,
    /// Depth of the MMAs that are started together.
    pub round_k: u32,
}

impl<'p> StageLayout<'p> {
    /// A `is_wide` if it is staged as `f32`.
    pub fn new(
        problem: &Problem<'p>,
        operands: &WarpgroupOperands,
        shape: WarpgroupTiling,
        (depth, is_wide): (u32, bool),
    ) -> Option<StageLayout<'p>> {
        let (k, line) = (problem.kernel.summed, operands.depth_of(LINE_BYTES));
        let held = if is_wide { Elem::F32 } else { operands.elems[0] };
        let a_tile = |source: &Source, depth: u32| {
            let is_plain = source.holds(held) && (source.ids.is_none() || shape.routed);
            TmaTile::new(source, (&problem.rows, shape.rows()), (k, depth), [1, shape.align])
                .filter(|_| is_plain)
        };
        let decodes = operands.a_operands.iter().any(|a_operand| a_tile(a_operand, line).is_none());
        if decodes && operands.loads_scales() {
            return None;
        }
        if is_wide
            && (decodes
                || !shape.is_async()
                || !shape.has_tma_b(problem.arch)
                || !matches!(operands.feed, Feed::Rounded(Elem::F16 | Elem::BF16)))
        {
            return None;
        }
        // Stages of about 16 KiB keep a pipeline long, and its barriers rare.
        let lines = if decodes && shape.slices == 1 {
            1 << (128 / shape.columns).max(1).ilog2()
        } else {
            depth
        };
        let wanted = (lines * line).max(operands.least_depth());
        let stage_k = gcd(depth.into(), wanted.into()) as u32;

        let (mut tma_tile_bytes, mut packed_bytes) = (0, 0);
        // The number of activations' rows is anything, and that of the weights' is round.
        let trims = shape.has_tma_b(problem.arch);
        let mut place = |tma_tile: TmaTile, side: usize| {
            let tma_tile = if trims && side == usize::from(shape.swapped) {
                tma_tile.trimmed()
            } else {
                tma_tile
            };
            let offset = tma_tile_bytes;
            tma_tile_bytes += tma_tile.bytes();
            (tma_tile, offset)
        };
        let mut a_operands = Vec::new();
        for source in &operands.a_operands {
            a_operands.push(
                match (a_tile(source, stage_k).map(|it| place(it, 0)), &problem.rows[..]) {
                    (Some((tma_tile, offset)), _) if is_wide => OperandA::Wide(tma_tile, offset),
                    (Some((tma_tile, offset)), _) => OperandA::Tma(tma_tile, offset),
                    (None, &[row]) => {
                        let tile = [shape.rows(), depth];
                        OperandA::Packed(PackedOperand::new(
                            (source, problem.arch),
                            [row, k],
                            tile,
                            &mut packed_bytes,
                        )?)
                    }
                    _ => return None,
                },
            );
        }
        let side = (&problem.columns[..], shape.columns);
        let b_operand = |source| match shape.routed {
            true => TmaTile::gathered(source, shape.columns, (k, stage_k)),
            false => TmaTile::new(source, side, (k, stage_k), [shape.cluster, shape.align]),
        };
        let b_operands = operands
            .b_operands
            .iter()
            .map(|source| b_operand(&source.codes).map(|it| place(it, 1)));
        let b_operands = b_operands.collect::<Option<Vec<_>>>()?;
        let (mut stage_bytes, mut factors) = (tma_tile_bytes, vec![Vec::new(); b_operands.len()]);
        for (b_operand, factors) in operands.b_operands.iter().zip(&mut factors) {
            for (position, source) in b_operand.factors.iter().enumerate() {
                let is_operand = position > 0 && operands.offsets_depth.is_some();
                let made = ScaleTile::new(
                    problem,
                    source,
                    b_operand.group,
                    [shape.columns, stage_k],
                    [is_operand, shape.routed],
                )?;
                let (offset, bytes) = (stage_bytes, made.bytes());

                stage_bytes += bytes.next_multiple_of(ScaleTile::ALIGN);
                factors.push((made, offset));
            }
        }
        let stage_bytes = stage_bytes.next_multiple_of(STAGE_ALIGN);

        let mma_k = operands.depth_of(MMA_K_BYTES);
        let decoded = shape.mma_rows * operands.a_operands.len() as u32;
        // With a loop for each width, `ptxas` has fewer registers to decode into.
        let steps = if decoded > 1 { 2 } else { 4 } / if shape.routed { 2 } else { 1 };
        let round_k = match operands.promotion {
            Some(promotion) => promotion,
            None if shape.fills_registers(operands.dots.len()) => mma_k,
            None if !shape.is_async() => 2 * mma_k,
            // One round is decoded while the one before is multiplied, so a k-tile has at least two.
            None if decodes => (mma_k * steps).min(depth / 2),
            None if is_wide => WIDE_LINE_DEPTH,
            None => stage_k,
        };
        let is_in_rows = |it: &OperandA| matches!(it, OperandA::Packed(it) if !it.is_banded());
        let may_run = operands.promotion.is_none()
            && operands.elems[0].bytes() == 2
            && round_k > mma_k
            && a_operands.iter().all(is_in_rows)
            && b_operands.iter().all(|(tile, _)| tile.is_k_major());
        (may_run || !shape.lane_runs).then(|| StageLayout {
            problem: problem.clone(),
            shape,
            operands: operands.clone(),
            a_operands,
            b_operands,
            factors,
            stage_bytes: [stage_bytes, packed_bytes],
            depth,
            stage_k,
            round_k,
        })
    }

    pub fn decodes(&self) -> bool {
        self.stage_bytes[1] > 0
    }

    /// Of one thread.
    pub fn accumulators(&self) -> u32 {
        self.operands.dots.len() as u32 * self.shape.mma_rows * self.shape.columns / 2
    }

    pub fn fills_registers(&self) -> bool {
        self.shape.fills_registers(self.operands.dots.len())
    }

    pub fn has_mn_major_tma_tiles(&self) -> bool {
        self.tma_tiles().any(|(it, ..)| !it.is_k_major())
    }

    pub fn has_scale_tiles(&self) -> bool {
        self.factors.iter().any(|factors| !factors.is_empty())
    }

    pub fn packed_operands(&self) -> impl Iterator<Item = &PackedOperand> {
        self.a_operands.iter().filter_map(|a_operand| match a_operand {
            OperandA::Packed(packed) => Some(packed),
            OperandA::Tma(..) | OperandA::Wide(..) => None,
        })
    }

    pub fn has_wide_a_operands(&self) -> bool {
        matches!(self.a_operands[0], OperandA::Wide(..))
    }

    /// Each TMA tile with its offset in a stage, and its side.
    pub fn tma_tiles(&self) -> impl Iterator<Item = (&TmaTile, u32, usize)> {
        let a_operands = self.a_operands.iter().filter_map(|a_operand| match a_operand {
            OperandA::Tma(tma_tile, offset) | OperandA::Wide(tma_tile, offset) => {
                Some((tma_tile, *offset, 0))
            }
            OperandA::Packed(_) => None,
        });
        a_operands.chain(self.b_operands.iter().map(|(tma_tile, offset)| (tma_tile, *offset, 1)))
    }

    /// Whether packed tiles may come by `cp.async`.
    pub fn copies_chunks(&self) -> bool {
        self.packed_operands().any(PackedOperand::copies_chunks)
    }

    /// Arrivals that fill a stage of packed tiles.
    pub fn packed_arrivals(&self) -> u32 {
        let chunks = if self.copies_chunks() { self.shape.packed_copiers() } else { 0 };
        chunks + self.packed_operands().map(PackedOperand::bulk_arrivals).sum::<u32>()
    }

    pub fn needs(&self) -> Vec<Check> {
        let mut needs = vec![self.problem.is_not_zero(self.problem.kernel.summed)];
        needs.extend(
            self.decodes().then(|| self.problem.depth_is_multiple_of(self.operands.grain())),
        );
        needs.extend(self.tma_tiles().flat_map(|(tma_tile, ..)| tma_tile.view.needs.clone()));
        needs.extend(self.factors.iter().flatten().flat_map(|(made, _)| made.view.needs.clone()));
        let copied = self.tma_tiles().filter(|_| !self.shape.uses_tma(self.problem.arch));
        needs.extend(copied.map(|(tile, ..)| tile.view.has_whole_units("the operands")));
        needs.extend(self.operands.routing.iter().map(Routing::rows_fit));
        needs.extend(self.packed_operands().flat_map(|packed| packed.needs.clone()));
        needs
    }

    /// Where along K a segment's stages end.
    pub fn end_k(&self, TileSegment { tile, end, .. }: &TileSegment) -> Value {
        let b = &tile.launch.b;
        b.min(b.mul(*end, self.depth), tile.launch.word(self.problem.k()))
    }

    /// Where each packed operand's buffers start, for a tile's batch.
    pub fn origins(&self, WorkTile { launch, batch, .. }: &WorkTile) -> Vec<Vec<Origin>> {
        let bind = |it: &PackedOperand| Matrix::bind(launch, &it.source, batch);
        self.packed_operands().map(|it| it.origins(launch, &bind(it), batch)).collect()
    }

    /// Each `thread` of those that copy packed tiles does its share of a stage.
    pub fn load_packed(
        &self,
        (work, step): (&WorkTile, Value),
        stage: Stage,
        origins: &[Vec<Origin>],
        thread: Value,
    ) {
        let (launch, b, copiers) = (work.launch, &work.launch.b, self.shape.packed_copiers());
        let copier = b.sub(thread, self.shape.threads() - copiers);
        let (row, k) = (work.inner_row(), Index::of(step) * self.depth);
        // A warp's idle lanes would otherwise fall a whole turn of the pipeline behind.
        sync_warp(b);
        for (packed, origins) in self.packed_operands().zip(origins) {
            let at = PackedPosition { corner: [&row, &k], stage, origins };
            packed.load(launch, &at, (copier, copiers), self.shape.is_narrow());
        }
        b.when(b.bool(self.copies_chunks()), || stage.commit_copies(b));
    }

    /// One thread fills a stage with the TMA tiles of some `sides` from `k` on, and with the scales
    /// if those go with them. `streamed` says whether a side is to leave L2 first.
    pub fn load(
        &self,
        (work, k): (&WorkTile, Value),
        stage: Stage,
        (sides, has_scales): ([bool; 2], bool),
        streamed: impl Fn(usize) -> Formula,
    ) {
        let (launch, b) = (work.launch, &work.launch.b);
        let tma_tiles = || self.tma_tiles().filter(|&(.., side)| sides[side]);
        let scales = || self.factors.iter().flatten().filter(|_| has_scales);
        let bytes = tma_tiles()
            .map(|(tma_tile, _, side)| tma_tile.loaded_bytes(launch, work.origin[side].value(b)));
        stage.expect(b, b.sum(b.word(scales().map(|(it, _)| it.bytes()).sum()), bytes));
        for (tma_tile, offset, side) in tma_tiles() {
            let corner = [work.origin[side].value(b), k];
            let load = |streamed| {
                tma_tile.load(launch, stage.at(b, offset), corner, &work.batch, streamed)
            };
            b.branch(launch.holds(streamed(side)), || load(true), || load(false));
        }
        for (factors, offset) in scales() {
            factors.load(
                launch,
                stage.at(b, *offset),
                [work.origin[1].value(b), k],
                &work.batch,
                None,
            );
        }
    }

    /// The same without TMA, for A alone if B is gathered. So many `threads` run this, each with its
    /// number.
    pub fn load_by_threads(
        &self,
        (work, k): (&WorkTile, Value),
        stage: Stage,
        threads: (Value, u32),
    ) {
        let (launch, b, has_b) = (work.launch, &work.launch.b, !self.shape.routed);
        let corner = |side: usize| [work.origin[side].value(b), k];
        for (tile, offset, side) in self.tma_tiles().filter(|&(.., side)| side == 0 || has_b) {
            tile.load_by_threads(launch, stage.at(b, offset), corner(side), &work.batch, threads);
        }
        for (factors, offset) in self.factors.iter().flatten().filter(|_| has_b) {
            factors.load(launch, stage.at(b, *offset), corner(1), &work.batch, Some(threads));
        }
    }
}
