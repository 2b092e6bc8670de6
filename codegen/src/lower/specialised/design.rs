//! A variant's free choices, and all that follows from them: what is staged where, and how shared
//! memory and registers are divided.

use super::broadcast::Broadcast;
use super::inputs::Inputs;
use super::operands::{Feed, Operands, holds};
use super::output::Output;
use super::panel::{Factors, LINE_BYTES, Panel, SLICE_BYTES};
use super::registers::Registers;
use super::ring::{BARRIER_BYTES, Ring, STAGE_ALIGN};
use super::strip::{COPIERS, GRAIN, Strips, lines_of};
use super::wide;
use crate::decode::Matrix;
use crate::lower::problem::Problem;
use crate::lower::routing::Routing;
use crate::lower::source::Source;
use gemmc_bundle::Check;
use gemmc_element::Elem;

/// Threads in a subgroup, and in a warpgroup.
pub const LANES: u32 = 32;
pub const GROUP: u32 = 128;
/// Rows of one product instruction.
pub const SLAB: u32 = 64;
const MAX_STAGES: u32 = 8;
/// With fewer stages of strips than these, a block loses more than it gains by leaving room.
const SHARED_PROCESSOR_STAGES: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    /// The second operand of each `dot` is on the left.
    pub swapped: bool,
    /// Warpgroups that multiply, and the slabs of rows that each has.
    pub groups: u32,
    pub slabs: u32,
    pub columns: u32,
    /// Depth of a step, and stages of panels, unless they are to be derived.
    pub depth: Option<u32>,
    pub stages: Option<u32>,
    pub cluster: u32,
    /// The warpgroups take whole tiles in turn, so that one multiplies while the other stores.
    pub alternating: bool,
    /// The columns are grouped by the matrix that their ids choose.
    pub routed: bool,
    /// The most pieces that a tile is cut into along K, unless that is to be weighed at launch.
    pub pieces: Option<u32>,
    /// Blocks that fit on a processor. The second is the next launch's, which fetches its weights.
    pub resident: u32,
}

impl Shape {
    pub const fn new(swapped: bool, groups: u32, slabs: u32, columns: u32) -> Shape {
        Shape {
            swapped,
            groups,
            slabs,
            columns,
            depth: None,
            stages: None,
            cluster: 1,
            alternating: false,
            routed: false,
            pieces: None,
            resident: 1,
        }
    }

    /// Warpgroups that work on one tile.
    pub fn partners(&self) -> u32 {
        if self.alternating { 1 } else { self.groups }
    }

    pub fn rows(&self) -> u32 {
        self.partners() * self.slabs * SLAB
    }

    pub fn threads(&self) -> u32 {
        (self.groups + 1) * GROUP
    }

    /// So few columns that memory, not arithmetic, is the limit.
    pub fn is_narrow(&self) -> bool {
        self.swapped && self.columns <= 64
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Left,
    Right,
}

#[derive(Clone)]
pub enum Left {
    /// With its offset in a stage.
    Panel(Panel, u32),
    /// The same for one of `f32`, which reaches the unit through registers.
    Wide(Panel, u32),
    Strips(Strips),
}

#[derive(Clone)]
pub struct Design<'p> {
    /// Its rows are those of the left operand.
    pub problem: Problem<'p>,
    pub shape: Shape,
    pub operands: Operands,
    pub lefts: Vec<Left>,
    /// With their offsets in a stage.
    pub rights: Vec<(Panel, u32)>,
    pub factors: Vec<Vec<(Factors, u32)>>,
    /// What the copies into one stage of panels come to.
    pub panel_bytes: u32,
    /// Depth of a step, which is one stage of strips, and of one stage of panels.
    pub depth: u32,
    pub panel_depth: u32,
    /// Depth of the products that are started together.
    pub round_depth: u32,
    pub panel_ring: Ring,
    pub strip_ring: Option<Ring>,
    pub output: Output,
    pub inputs: Option<Inputs>,
    pub broadcasts: Vec<Broadcast>,
    pub shared_bytes: u32,
    /// Of a producer and of a consumer, where they trade.
    pub registers: Option<[u32; 2]>,
}

impl<'p> Design<'p> {
    /// `None` if the problem or the hardware rules it out.
    pub fn new(problem: &Problem<'p>, shape: Shape) -> Option<Design<'p>> {
        let stated = if shape.routed { Routing::grouped(problem)? } else { problem.clone() };
        let problem = if shape.swapped { stated.transposed() } else { stated };
        let operands = Operands::new(&problem, &shape)?;
        let least = (LINE_BYTES / operands.elem_bytes()).max(operands.least_depth());
        let depths = match shape.depth {
            Some(depth) => vec![depth],
            None => preferred_depths(&problem, &operands, &shape),
        };
        // Leaving room is not worth shorter steps, nor of use unless the next launch can fetch.
        let can_fetch = operands.lefts_are_ready() && operands.scratch.before.is_empty();
        let tries = if shape.resident > 1 { can_fetch.into() } else { depths.len() };
        let depths = depths.into_iter().filter(|depth| depth.is_multiple_of(least));
        // Strips take less room than wide panels, since two stages of them will do.
        let mut tries = depths.take(tries).flat_map(|depth| [(depth, true), (depth, false)]);
        tries.find_map(|(depth, wide)| Design::with_depth(&problem, &operands, shape, depth, wide))
    }

    fn with_depth(
        problem: &Problem<'p>,
        operands: &Operands,
        shape: Shape,
        depth: u32,
        is_wide: bool,
    ) -> Option<Design<'p>> {
        let (k, line) = (problem.kernel.summed, LINE_BYTES / operands.elem_bytes());
        let held = if is_wide { Elem::F32 } else { operands.elems[0] };
        let left_panel = |source: &Source, depth: u32| {
            let is_plain = holds(source, held) && (source.ids.is_none() || shape.routed);
            Panel::new(source, (&problem.rows, shape.rows()), (k, depth), 1).filter(|_| is_plain)
        };
        let decodes = operands.lefts.iter().any(|left| left_panel(left, line).is_none());
        if is_wide && (decodes || !matches!(operands.feed, Feed::Rounded(Elem::F16 | Elem::BF16))) {
            return None;
        }
        // Stages of about 16 KiB keep a ring long, and its barriers rare.
        let lines = if decodes { 1 << (128 / shape.columns).max(1).ilog2() } else { depth };
        let wanted = (lines * line).max(operands.least_depth());
        let panel_depth = crate::index::gcd(depth.into(), wanted.into()) as u32;

        let (mut panel_bytes, mut strip_bytes) = (0, 0);
        let mut place = |panel: Panel| {
            let offset = panel_bytes;
            panel_bytes += panel.bytes();
            (panel, offset)
        };
        let mut lefts = Vec::new();
        for source in &operands.lefts {
            lefts.push(
                match (left_panel(source, panel_depth).map(&mut place), &problem.rows[..]) {
                    (Some((panel, offset)), _) if is_wide => Left::Wide(panel, offset),
                    (Some((panel, offset)), _) => Left::Panel(panel, offset),
                    (None, &[row]) => {
                        let tile = [shape.rows(), depth];
                        Left::Strips(Strips::new(source, [row, k], tile, &mut strip_bytes)?)
                    }
                    _ => return None,
                },
            );
        }
        let side = (&problem.columns[..], shape.columns);
        let right = |source| Panel::new(source, side, (k, panel_depth), shape.cluster);
        let rights = operands.rights.iter().map(|source| right(&source.codes).map(&mut place));
        let rights = rights.collect::<Option<Vec<_>>>()?;
        let (mut stage_bytes, mut factors) = (panel_bytes, vec![Vec::new(); rights.len()]);
        for (right, factors) in operands.rights.iter().zip(&mut factors) {
            for (position, source) in right.factors.iter().enumerate() {
                let is_operand = position > 0 && operands.offsets_depth.is_some();
                let made = Factors::new(
                    problem,
                    source,
                    right.group,
                    [shape.columns, panel_depth],
                    is_operand,
                )?;
                let (offset, bytes) = (stage_bytes, made.bytes());
                panel_bytes += bytes;
                stage_bytes += bytes.next_multiple_of(Factors::ALIGN);
                factors.push((made, offset));
            }
        }
        let stage_bytes = stage_bytes.next_multiple_of(STAGE_ALIGN);

        let mut output = Output::new(problem, &shape);
        let codebooks: u32 = operands.lefts.iter().map(Matrix::codebook_bytes).sum();
        let room = problem.arch.shared_bytes_among(shape.resident) - 2 * MAX_STAGES * BARRIER_BYTES;
        let room = room.checked_sub(codebooks)?;
        let stages = stage_counts(
            room.checked_sub(output.bytes())?,
            [stage_bytes, strip_bytes],
            depth / panel_depth,
            shape.stages,
        )?;
        let ring_bytes = [stages[0] * stage_bytes, stages[1] * strip_bytes];
        output.place(ring_bytes[0], room - ring_bytes[0] - ring_bytes[1]);
        let strips_start = ring_bytes[0] + output.bytes();
        let barriers = strips_start + ring_bytes[1];
        let panel_ring = Ring {
            data: 0,
            barriers,
            stages: stages[0],
            stage_bytes,
            sharers: shape.cluster,
            is_loaded_from: factors.iter().any(|factors| !factors.is_empty()),
        };
        let inputs = Inputs::new(problem, &shape, output.staging(), &panel_ring);
        let strip_ring = Ring {
            data: strips_start,
            barriers: barriers + MAX_STAGES * BARRIER_BYTES,
            stages: stages[1],
            stage_bytes: strip_bytes,
            sharers: 1,
            is_loaded_from: true,
        };

        let slice_depth = SLICE_BYTES / operands.elem_bytes();
        let decoded = shape.slabs * operands.lefts.len() as u32;
        let round_depth = match operands.drain {
            Some(drain) => drain,
            // One round is decoded while the one before is multiplied, so a step has at least two.
            None if decodes => (slice_depth * if decoded > 1 { 2 } else { 4 }).min(depth / 2),
            None if is_wide => wide::LINE_DEPTH,
            None => panel_depth,
        };
        let sums = shape.slabs * operands.dots.len() as u32 + u32::from(operands.drain.is_some());
        let decoding = if decodes || is_wide { 8 * decoded * round_depth / slice_depth } else { 0 };
        let scales = if panel_ring.is_loaded_from { shape.columns / 4 } else { 0 };
        let data = sums * shape.columns / 2 + scales + decoding.min(32);
        let computes = decodes && !panel_ring.is_loaded_from || shape.routed;
        let registers = Registers::new(&shape, data, computes)?;
        let is_legal = shape.columns <= 256
            && (operands.elems[0].is_float() || shape.columns.is_multiple_of(16))
            && (shape.resident == 1 || stages[1] >= SHARED_PROCESSOR_STAGES)
            && !(shape.alternating && (decodes || is_wide || shape.groups != 2));
        // Decoding and draining have a use for every register.
        let has_spare = output.is_staged() && !decodes && operands.drain.is_none();
        let spare = if has_spare { registers.spare } else { 0 };
        let broadcasts = Broadcast::all(problem, &shape, spare);
        // Where inputs follow a tile through the ring, deferring its stores is slower.
        if !shape.alternating && !is_wide && inputs.is_none() {
            output.defer(spare - broadcasts.iter().map(|input| input.registers).sum::<u32>());
        }
        is_legal.then(|| Design {
            problem: problem.clone(),
            shape,
            operands: operands.clone(),
            lefts,
            rights,
            factors,
            panel_bytes,
            depth,
            panel_depth,
            round_depth,
            panel_ring,
            strip_ring: decodes.then_some(strip_ring),
            output,
            inputs,
            broadcasts,
            shared_bytes: barriers + 2 * MAX_STAGES * BARRIER_BYTES,
            registers: registers.traded(),
        })
    }

    pub fn strips(&self) -> impl Iterator<Item = &Strips> {
        self.lefts.iter().filter_map(|left| match left {
            Left::Strips(strips) => Some(strips),
            Left::Panel(..) | Left::Wide(..) => None,
        })
    }

    pub fn has_wide_lefts(&self) -> bool {
        matches!(self.lefts[0], Left::Wide(..))
    }

    /// Each panel with its offset in a stage.
    pub fn panels(&self) -> impl Iterator<Item = (&Panel, u32, Side)> {
        let lefts = self.lefts.iter().filter_map(|left| match left {
            Left::Panel(panel, offset) | Left::Wide(panel, offset) => {
                Some((panel, *offset, Side::Left))
            }
            Left::Strips(_) => None,
        });
        lefts.chain(self.rights.iter().map(|(panel, offset)| (panel, *offset, Side::Right)))
    }

    /// The side whose panels have a producer of their own, which need not wait for the launch before.
    pub fn early_side(&self) -> Option<Side> {
        let ready = match self.operands.lefts_are_ready() {
            true => Some(Side::Left),
            false => self.operands.rights_are_ready().then_some(Side::Right),
        };
        ready.filter(|_| self.strip_ring.is_none())
    }

    /// Wide panels leave room for few stages. Once a cluster has relieved L2, what limits them is
    /// how long a copy takes to arrive.
    pub fn waits_on_latency(&self) -> bool {
        self.has_wide_lefts() && self.shape.cluster > 2
    }

    /// Arrivals that fill a stage of strips.
    pub fn strip_arrivals(&self) -> u32 {
        let chunks = if self.strips().any(Strips::copies_chunks) { COPIERS } else { 0 };
        chunks + self.strips().map(Strips::bulk_arrivals).sum::<u32>()
    }

    pub fn needs(&self) -> Vec<Check> {
        let mut needs = vec![self.problem.is_not_zero(self.problem.kernel.summed)];
        needs.extend(self.strip_ring.map(|_| self.problem.depth_is_multiple_of(GRAIN)));
        needs.extend(self.panels().flat_map(|(panel, ..)| panel.view.needs.clone()));
        needs.extend(self.factors.iter().flatten().flat_map(|(made, _)| made.view.needs.clone()));
        needs.extend(self.inputs.iter().flat_map(Inputs::needs));
        needs.extend(self.operands.routing.iter().map(Routing::rows_fit));
        needs.extend(self.strips().flat_map(|strips| strips.needs.clone()));
        needs
    }
}

/// Depths of a step to try, best first. A step holds whole units of every buffer of codes.
fn preferred_depths(problem: &Problem, operands: &Operands, shape: &Shape) -> Vec<u32> {
    let line = LINE_BYTES / operands.elem_bytes();
    let formats = operands.lefts.iter().filter(|left| left.dense_elem().is_none());
    let units = formats.flat_map(|source| {
        let dims = source.matrix_dims().map_or([0, problem.kernel.summed], |(_, dims)| dims);
        let codes = source.analysis.code_buffers().into_iter().enumerate();
        codes.filter(|(_, holds_codes)| *holds_codes).filter_map(move |(buffer, _)| {
            let (across, lines) = lines_of(source, buffer, dims)?;
            Some(if across { lines.rows } else { lines.unit_depth })
        })
    });
    // Where drains overlap products, each step ends in one that does not.
    let is_long = shape.is_narrow() || operands.drain.is_some_and(|depth| depth <= GRAIN);
    let (unit, wishes) = match (units.max().map(|unit| (unit, is_long)), shape.is_narrow()) {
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

/// How many stages of panels and of strips fit `room`. A step takes `per_step` of the first.
fn stage_counts(room: u32, bytes: [u32; 2], per_step: u32, asked: Option<u32>) -> Option<[u32; 2]> {
    let fits = |stages: &[u32; 2]| stages[0] * bytes[0] + stages[1] * bytes[1] <= room;
    let mut stages = [asked.unwrap_or(3), if bytes[1] > 0 { 2 } else { 0 }];
    if !(2..=MAX_STAGES).contains(&stages[0]) || !fits(&stages) {
        return None;
    }
    loop {
        // Strips come from further away than panels, so they should reach twice as far ahead.
        let strips_lag = (stages[1].max(1) - 1) * per_step < 2 * (stages[0] - 1)
            && (stages[0] > 3 || per_step <= 2 && stages[0] > 2);
        let order = if strips_lag { [1, 0] } else { [0, 1] };
        let may_grow = [asked.is_none(), bytes[1] > 0];
        let grown = order.into_iter().filter(|&ring| may_grow[ring]).find_map(|ring| {
            let mut grown = stages;
            grown[ring] += 1;
            (grown[ring] <= MAX_STAGES && fits(&grown)).then_some(grown)
        });
        match grown {
            Some(grown) => stages = grown,
            None => return Some(stages),
        }
    }
}
