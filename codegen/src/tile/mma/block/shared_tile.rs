//! One step's worth of an operand in shared memory: how it lies there, and which thread brings what.

use gemmc_bundle::Check;
use gemmc_dsl::model::{AXIS_N, DimId, Field};
use gemmc_ir::{Builder, MatrixUnit, Value};

use super::operand::BlockOperand;
use crate::arch::AtomKind;
use crate::index::{Index, gcd};
use crate::lower::problem::{Problem, dim};
use crate::lower::source::Source;
use crate::tile::atom::MmaAtom;
use crate::tile::shared::{SharedAddress, SharedLayout};

/// The longest run of a format's codes that a thread decodes at once. Where its loads are narrow
/// the run is short, so that each load of a warp touches few cache lines.
const LONGEST_RUN: u32 = 32;
const NARROW_RUN: u32 = 8;

#[derive(Clone)]
pub struct SharedTile {
    /// With what `needs` promises of it.
    pub operand: BlockOperand,
    /// Its position among the problem's operands.
    pub index: usize,
    /// It holds the factors of each group of this depth, and not the elements.
    pub group: Option<u32>,
    pub layout: SharedLayout,
    /// Its rows and depth.
    pub size: [u32; 2],
    /// The rows and depth that one thread fetches together.
    pub patch: [u32; 2],
    /// Neighbouring threads take neighbouring rows.
    pub threads_along_rows: bool,
    /// It is copied without passing through registers.
    pub is_copied: bool,
    /// The threads that fetch it.
    pub threads: u32,
    /// K is a multiple of its depth, which spares words their masks.
    pub has_whole_steps: bool,
    /// What fetching by patches rests on.
    pub needs: Vec<Check>,
}

/// What a shared tile is fitted to.
pub struct Fit<'a> {
    pub problem: &'a Problem<'a>,
    pub atom: &'a MmaAtom,
    pub tile: [u32; 3],
    pub threads: u32,
    pub may_copy: bool,
    /// K is a multiple of the tile's depth.
    pub has_whole_steps: bool,
    /// The first operand's rows come from a list.
    pub gathers: bool,
}

impl Fit<'_> {
    /// The dimension along which an operand's rows are neighbours.
    fn row_dim(&self, side: usize) -> Option<DimId> {
        let dims = self.problem.side(side);
        dims.last().copied().filter(|_| side == 1 || !self.gathers)
    }

    pub fn factors(&self, index: usize, operand: &BlockOperand, group: u32) -> SharedTile {
        let size = [self.tile[operand.side], self.tile[2]];
        let share = (size[0] * size[1] / group).div_ceil(self.threads).next_power_of_two();
        let groups = if self.has_whole_steps {
            gcd(share.into(), (size[1] / group).into()) as u32
        } else {
            1
        };
        let layout =
            SharedLayout::new(true, 1, 4 * operand.factors(), [size[0], size[1] / group], Some(16));
        SharedTile {
            operand: operand.clone(),
            index,
            group: Some(group),
            layout,
            size,
            patch: [1, groups * group],
            threads_along_rows: false,
            is_copied: false,
            threads: self.threads,
            has_whole_steps: self.has_whole_steps,
            needs: Vec::new(),
        }
    }

    pub fn elements(&self, index: usize, operand: &BlockOperand) -> SharedTile {
        let size = [self.tile[operand.side], self.tile[2]];
        let last = operand.source.dims.last().copied();
        let is_dense = operand.source.dense_elem().is_some();
        let along_rows =
            is_dense && last == self.row_dim(operand.side) && size[0].is_multiple_of(4);
        let layout = self.layout(operand, size, along_rows);
        let mut shared_tile = SharedTile {
            operand: operand.clone(),
            index,
            group: None,
            patch: [1, operand.unit()],
            layout,
            size,
            threads_along_rows: !is_dense || along_rows,
            is_copied: false,
            threads: self.threads,
            has_whole_steps: self.has_whole_steps,
            needs: Vec::new(),
        };
        match operand.source.dense_elem() {
            Some(elem) if along_rows || last == Some(self.problem.kernel.summed) => {
                self.fit_dense(&mut shared_tile, elem.bytes());
            }
            Some(_) => {}
            None => self.fit_format(&mut shared_tile),
        }
        if shared_tile.patch[1] > 1 {
            shared_tile.needs.push(self.problem.depth_is_multiple_of(shared_tile.patch[1]));
        }
        shared_tile
    }

    fn layout(&self, operand: &BlockOperand, size: [u32; 2], along_rows: bool) -> SharedLayout {
        let bytes = operand.elem.bytes();
        let is_nvidia = self.atom.kind == AtomKind::Mma(MatrixUnit::Nvidia);
        match self.atom.kind {
            AtomKind::Simt => SharedLayout::new(true, 4 / bytes, bytes, size, Some(16)),

            AtomKind::Mma(_) if along_rows && bytes == 4 => {
                SharedLayout::new(true, 1, 4, size, Some(32))
            }
            AtomKind::Mma(_) if is_nvidia => {
                SharedLayout::new(along_rows && bytes == 2, 1, bytes, size, None)
            }
            AtomKind::Mma(_) => SharedLayout::new(false, 1, bytes, size, None),
            // The driver reads such a tile, and takes no swizzle.
            _ => SharedLayout::new(along_rows, 1, bytes, size, Some(16)),
        }
    }

    /// The longest run up to `most` that divides `extent` and leaves no thread idle.
    fn run(&self, shared_tile: &SharedTile, extent: u32, least: u32, most: u32) -> u32 {
        let share =
            (shared_tile.size[0] * shared_tile.size[1]).div_ceil(self.threads).next_power_of_two();
        gcd(extent.into(), share.clamp(least, most.max(least)).into()) as u32
    }

    fn fit_dense(&self, shared_tile: &mut SharedTile, bytes: u32) {
        let (unit, vector) = (shared_tile.operand.unit(), 16 / bytes);
        let axis = usize::from(!shared_tile.threads_along_rows);
        let keeps_order =
            shared_tile.layout.mn_major == (axis == 0) && shared_tile.layout.pack == 1;
        shared_tile.is_copied = self.may_copy
            && keeps_order
            && shared_tile.operand.is_raw()
            && shared_tile.size[axis].is_multiple_of(vector);
        let run = match shared_tile.is_copied {
            true => vector,
            false if axis == 0 && !keeps_order => 4,
            false => self.run(shared_tile, shared_tile.size[axis], unit.max(4 / bytes), vector),
        };
        shared_tile.patch =
            if axis == 1 { [1, run] } else { [run, if keeps_order { 1 } else { unit }] };
        shared_tile.needs.push(shared_tile.operand.source.promise(0, run * bytes));
    }

    /// How runs of `depth` can be aligned in a buffer that is made of lines.
    fn run_alignment(&self, source: &Source, buffer: usize, depth: u32) -> Option<u32> {
        let lines = source.lines(buffer, self.problem.kernel.summed)?;
        Some(gcd(lines.bytes(depth.next_multiple_of(lines.unit_depth))?.into(), 16) as u32)
    }

    fn fit_format(&self, shared_tile: &mut SharedTile) {
        let analysis = shared_tile.operand.source.analysis.clone();
        let (format, holds_codes) = (&analysis.format, analysis.code_buffers());
        let codes = format.fields.iter().filter(|field| holds_codes[field.buffer]);
        let codes = codes.max_by_key(|field| field.dims.len());
        let is_of_rows = |field: &Field, at: usize| {
            field
                .dims
                .get(at)
                .and_then(|dim| dim.axis)
                .is_some_and(|axis| format.root_of(axis) == AXIS_N)
        };
        shared_tile.threads_along_rows = codes.is_some_and(|field| !is_of_rows(field, 0));
        let packed_rows = codes
            .filter(|field| is_of_rows(field, field.dims.len().saturating_sub(1)))
            .map_or(1, |field| 32 / field.elem.bits().next_power_of_two());
        let packed_rows = gcd(packed_rows.min(8).into(), shared_tile.size[0].into()) as u32;
        let rows = shared_tile.operand.source.matrix_dims().map(|(_, [n, _])| n);
        match self.row_dim(shared_tile.operand.side).filter(|&id| Some(id) == rows) {
            Some(rows) if packed_rows > 1 => {
                shared_tile.patch = [packed_rows, shared_tile.operand.unit()];
                let text =
                    format!("{} is a multiple of {packed_rows}", self.problem.kernel.dims[rows]);
                shared_tile
                    .needs
                    .push(Check { holds: dim(rows).is_multiple_of(packed_rows), text });
            }
            _ => {
                let is_narrow = (0..holds_codes.len()).any(|buffer| {
                    let align =
                        self.run_alignment(&shared_tile.operand.source, buffer, LONGEST_RUN);
                    holds_codes[buffer] && align.is_some_and(|align| align < 8)
                });
                let longest = if is_narrow { NARROW_RUN } else { LONGEST_RUN };
                shared_tile.patch[1] = self.run(shared_tile, shared_tile.size[1], 4, longest);
            }
        }
        for buffer in (0..holds_codes.len()).filter(|&buffer| holds_codes[buffer]) {
            let source = &mut shared_tile.operand.source;
            let word = (shared_tile.threads_along_rows
                && shared_tile.patch[0] * shared_tile.patch[1] >= 8)
                .then_some(4);
            let align =
                self.run_alignment(source, buffer, shared_tile.patch[1]).or(word).unwrap_or(1);
            if align > source.buffers[buffer].align {
                shared_tile.needs.push(source.promise(buffer, align));
            }
        }
    }
}

impl SharedTile {
    /// How many patches lie along its rows, and along its depth.
    pub fn patches(&self) -> [u32; 2] {
        [0, 1].map(|axis| self.size[axis] / self.patch[axis])
    }

    /// Whether the elements of a word are neighbouring rows.
    pub fn packs_rows(&self) -> bool {
        self.layout.mn_major && self.layout.pack == 1 && self.layout.bytes < 4
    }

    pub fn place(&self, b: &Builder, base: Value, row: &Index, k: &Index) -> SharedAddress {
        self.layout.place(b, base, row, &k.div_rem(b, self.group.unwrap_or(1)).0)
    }

    /// About how many registers hold what a thread has fetched and not yet stored.
    pub fn fetched_words(&self) -> u32 {
        let elements = self.size[0] * self.size[1];
        let bytes = match (self.group, self.operand.source.dense_elem()) {
            _ if self.is_copied => 0,
            (Some(group), _) => elements / group * self.layout.bytes,
            (None, Some(elem)) => elements * elem.bytes(),
            (None, None) => elements * 3 / 2,
        };
        bytes.div_ceil(4 * self.threads)
    }
}
