//! What a stage of each of the two pipelines holds: one of TMA tiles, and one of packed tiles.

use gemmc_bundle::{Check, Formula};
use gemmc_element::Elem;
use gemmc_ir::Value;

use super::operands::WarpgroupOperands;
use super::packed::{COPIERS, GRAIN, PackedOperand};
use super::tiling::WarpgroupTiling;
use crate::index::gcd;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::tile::feed::Feed;
use crate::tile::operand::tma::{LINE_BYTES, SLICE_BYTES, ScaleTile, TmaTile};
use crate::tile::pipeline::{STAGE_ALIGN, Stage};
use crate::tile::scheduler::routing::Routing;
use crate::tile::scheduler::work::WorkTile;

/// The depth of one line of `f32`, which is read at once.
pub const WIDE_LINE_DEPTH: u32 = LINE_BYTES / 4;

#[derive(Clone)]
pub enum OperandA {
    /// With its offset in a stage.
    TmaTile(TmaTile, u32),
    /// The same for one of `f32`, which reaches the unit through registers.
    Wide(TmaTile, u32),
    PackedOperand(PackedOperand),
}

#[derive(Clone)]
pub struct StageLayout<'p> {
    /// Its rows are those of A.
    pub problem: Problem<'p>,
    pub shape: WarpgroupTiling,
    pub operands: WarpgroupOperands,
    pub lefts: Vec<OperandA>,
    /// With their offsets in a stage.
    pub rights: Vec<(TmaTile, u32)>,
    pub factors: Vec<Vec<(ScaleTile, u32)>>,

    /// Of a stage of TMA tiles, and of one of packed tiles.
    pub stage_bytes: [u32; 2],
    /// Depth of a k-tile, which is one stage of packed tiles, and of one stage of TMA tiles.
    pub depth: u32,
    pub panel_depth: u32,
    /// Depth of the MMAs that are started together.
    pub round_depth: u32,
}

impl<'p> StageLayout<'p> {
    /// A `is_wide` if it is staged as `f32`.
    pub fn new(
        problem: &Problem<'p>,
        operands: &WarpgroupOperands,
        shape: WarpgroupTiling,
        (depth, is_wide): (u32, bool),
    ) -> Option<StageLayout<'p>> {
        let (k, line) = (problem.kernel.summed, LINE_BYTES / operands.elem_bytes());
        let held = if is_wide { Elem::F32 } else { operands.elems[0] };
        let left_panel = |source: &Source, depth: u32| {
            let is_plain = source.holds(held) && (source.ids.is_none() || shape.routed);
            TmaTile::new(source, (&problem.rows, shape.rows()), (k, depth), 1).filter(|_| is_plain)
        };
        let decodes = operands.lefts.iter().any(|left| left_panel(left, line).is_none());
        if is_wide && (decodes || !matches!(operands.feed, Feed::Rounded(Elem::F16 | Elem::BF16))) {
            return None;
        }
        // Stages of about 16 KiB keep a ring long, and its barriers rare.
        let lines = if decodes { 1 << (128 / shape.columns).max(1).ilog2() } else { depth };
        let wanted = (lines * line).max(operands.least_depth());
        let panel_depth = gcd(depth.into(), wanted.into()) as u32;

        let (mut panel_bytes, mut strip_bytes) = (0, 0);
        let mut place = |panel: TmaTile| {
            let offset = panel_bytes;
            panel_bytes += panel.bytes();
            (panel, offset)
        };
        let mut lefts = Vec::new();
        for source in &operands.lefts {
            lefts.push(
                match (left_panel(source, panel_depth).map(&mut place), &problem.rows[..]) {
                    (Some((panel, offset)), _) if is_wide => OperandA::Wide(panel, offset),
                    (Some((panel, offset)), _) => OperandA::TmaTile(panel, offset),
                    (None, &[row]) => {
                        let tile = [shape.rows(), depth];
                        OperandA::PackedOperand(PackedOperand::new(
                            source,
                            [row, k],
                            tile,
                            &mut strip_bytes,
                        )?)
                    }
                    _ => return None,
                },
            );
        }
        let side = (&problem.columns[..], shape.columns);
        let right = |source| TmaTile::new(source, side, (k, panel_depth), shape.cluster);
        let rights = operands.rights.iter().map(|source| right(&source.codes).map(&mut place));
        let rights = rights.collect::<Option<Vec<_>>>()?;
        let (mut stage_bytes, mut factors) = (panel_bytes, vec![Vec::new(); rights.len()]);
        for (right, factors) in operands.rights.iter().zip(&mut factors) {
            for (position, source) in right.factors.iter().enumerate() {
                let is_operand = position > 0 && operands.offsets_depth.is_some();
                let made = ScaleTile::new(
                    problem,
                    source,
                    right.group,
                    [shape.columns, panel_depth],
                    is_operand,
                )?;
                let (offset, bytes) = (stage_bytes, made.bytes());

                stage_bytes += bytes.next_multiple_of(ScaleTile::ALIGN);
                factors.push((made, offset));
            }
        }
        let stage_bytes = stage_bytes.next_multiple_of(STAGE_ALIGN);

        let slice_depth = SLICE_BYTES / operands.elem_bytes();
        let decoded = shape.slabs * operands.lefts.len() as u32;
        let round_depth = match operands.drain {
            Some(drain) => drain,
            // One round is decoded while the one before is multiplied, so a step has at least two.
            None if decodes => (slice_depth * if decoded > 1 { 2 } else { 4 }).min(depth / 2),
            None if is_wide => WIDE_LINE_DEPTH,
            None => panel_depth,
        };
        Some(StageLayout {
            problem: problem.clone(),
            shape,
            operands: operands.clone(),
            lefts,
            rights,
            factors,
            stage_bytes: [stage_bytes, strip_bytes],
            depth,
            panel_depth,
            round_depth,
        })
    }

    pub fn decodes(&self) -> bool {
        self.stage_bytes[1] > 0
    }

    pub fn has_scale_tiles(&self) -> bool {
        self.factors.iter().any(|factors| !factors.is_empty())
    }

    pub fn strips(&self) -> impl Iterator<Item = &PackedOperand> {
        self.lefts.iter().filter_map(|left| match left {
            OperandA::PackedOperand(strips) => Some(strips),
            OperandA::TmaTile(..) | OperandA::Wide(..) => None,
        })
    }

    pub fn has_wide_lefts(&self) -> bool {
        matches!(self.lefts[0], OperandA::Wide(..))
    }

    /// Each panel with its offset in a stage, and its side.
    pub fn panels(&self) -> impl Iterator<Item = (&TmaTile, u32, usize)> {
        let lefts = self.lefts.iter().filter_map(|left| match left {
            OperandA::TmaTile(panel, offset) | OperandA::Wide(panel, offset) => {
                Some((panel, *offset, 0))
            }
            OperandA::PackedOperand(_) => None,
        });
        lefts.chain(self.rights.iter().map(|(panel, offset)| (panel, *offset, 1)))
    }

    /// Arrivals that fill a stage of strips.
    pub fn strip_arrivals(&self) -> u32 {
        let chunks = if self.strips().any(PackedOperand::copies_chunks) { COPIERS } else { 0 };
        chunks + self.strips().map(PackedOperand::bulk_arrivals).sum::<u32>()
    }

    pub fn needs(&self) -> Vec<Check> {
        let mut needs = vec![self.problem.is_not_zero(self.problem.kernel.summed)];
        needs.extend(self.decodes().then(|| self.problem.depth_is_multiple_of(GRAIN)));
        needs.extend(self.panels().flat_map(|(panel, ..)| panel.view.needs.clone()));
        needs.extend(self.factors.iter().flatten().flat_map(|(made, _)| made.view.needs.clone()));
        needs.extend(self.operands.routing.iter().map(Routing::rows_fit));
        needs.extend(self.strips().flat_map(|strips| strips.needs.clone()));
        needs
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
        let panels = || self.panels().filter(|&(.., side)| sides[side]);
        let scales = || self.factors.iter().flatten().filter(|_| has_scales);
        let bytes =
            panels().map(|(panel, ..)| panel.bytes()).chain(scales().map(|(it, _)| it.bytes()));
        stage.expect(b, b.word(bytes.sum()));
        for (panel, offset, side) in panels() {
            let corner = [work.origin[side].value(b), k];
            let load =
                |streamed| panel.load(launch, stage.at(b, offset), corner, &work.batch, streamed);
            b.branch(launch.holds(streamed(side)), || load(true), || load(false));
        }
        for (factors, offset) in scales() {
            factors.load(launch, stage.at(b, *offset), [work.origin[1].value(b), k], &work.batch);
        }
    }
}
