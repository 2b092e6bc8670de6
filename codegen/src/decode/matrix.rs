//! A source bound to one launch and one batch: it knows the address of every field.

use super::analysis::Code;
use super::bits::Bits;
use super::evaluate::Decoder;
use super::memory::{Address, Region, Stride};
use crate::index::{Index, Point, gcd};
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::source::{Source, known_multiple};
use gemmc_dsl::model::{Expr, FormatLeaf, Precision, Size, Table};
use gemmc_element::Elem;
use gemmc_ir::{Access, Caching, Space, Special, Value};

/// Made once, outside the loops. Each stretch of straight-line code takes its own [`Decoder`].
#[derive(Clone)]
pub struct Matrix<'l> {
    pub(super) launch: &'l Launch<'l>,
    pub source: Source,
    /// One for each buffer.
    pub regions: Vec<Region>,
    /// For each table, its copy in shared memory.
    shared_tables: Vec<Option<u32>>,
    /// The entries of a small table that the matrix stores once, if they have been loaded.
    pub(super) entries: Option<Vec<Value>>,
    /// The coordinate along the first dimension, where `ids` gave it.
    routed: Option<Index>,
}

/// What `ids` holds at some point.
pub struct Route {
    /// The id, clamped into range.
    pub index: Value,
    pub in_range: Value,
}

impl<'l> Matrix<'l> {
    /// `batch` picks the matrix. For a routed source it holds either the coordinates in `ids`, or
    /// the one along the source's own first dimension.
    pub fn bind(launch: &'l Launch<'l>, source: &Source, batch: &Point) -> Matrix<'l> {
        let is_sorted = Matrix::is_sorted(launch, source, batch);
        let route = Matrix::route(launch, source, batch).filter(|_| !is_sorted);
        let mut matrix = Matrix {
            launch,
            source: source.clone(),
            regions: Vec::new(),
            shared_tables: vec![None; source.analysis.format.tables.len()],
            entries: None,
            routed: route.map(|route| Index::of(route.index)),
        };
        matrix.regions = (0..source.buffers.len()).map(|i| matrix.region(i, batch)).collect();
        matrix
    }

    /// Whether `point` has a routed source's first coordinate, since rows were sorted by its ids.
    pub fn is_sorted(launch: &Launch, source: &Source, point: &Point) -> bool {
        let (Problem { kernel, dots, .. }, first) = (launch.problem, source.dims.first());
        first.is_some_and(|dim| point.has(*dim) && !kernel.result_dims.contains(dim))
            && dots.iter().flatten().all(|it| it.ids.is_none() || it.ids == source.ids)
    }

    /// Loads the id of a routed source.
    pub fn route(launch: &'l Launch<'l>, source: &Source, point: &Point) -> Option<Route> {
        let ids = Source::param(launch.problem.kernel, source.ids?);
        let id = Matrix::bind(launch, &ids, point).decoder().integer(point);
        let (b, count) = (&launch.b, launch.dim(source.dims[0]));
        Some(Route { index: b.min(id, b.sub(count, 1)), in_range: b.lt(id, count) })
    }

    fn region(&self, buffer: usize, batch: &Point) -> Region {
        let (launch, home) = (self.launch, &self.source.buffers[buffer]);
        let b = &launch.b;
        let stack = self.source.matrix_dims().map_or(&[][..], |(stack, _)| stack);
        let steps = (0..stack.len()).map(|axis| {
            let index = b.widen(self.coordinate(batch, axis).value(b));
            b.mul(index, launch.wide(self.source.matrix_stride(buffer, axis)))
        });
        let base = b.sum(launch.wide(&home.offset), steps);
        let region =
            Region::whole(Space::Buffer(launch.buffer(home.arg.clone())), base, home.align);
        Region {
            stride_align: if home.promised { home.align } else { 0 },
            loads_words: !launch.problem.arch.has.short_loads && home.align >= 4,
            ..region
        }
    }

    /// How many of a format's matrices come before the one that `batch` picks, as a `Wide`.
    pub fn position_in_stack(&self, batch: &Point) -> Value {
        let (launch, b) = (self.launch, &self.launch.b);
        let stack = self.source.matrix_dims().map_or(&[][..], |(stack, _)| stack);
        stack.iter().enumerate().fold(b.wide(0), |flat, (axis, &dim)| {
            let index = b.widen(self.coordinate(batch, axis).value(b));
            b.add(b.mul(flat, b.widen(launch.dim(dim))), index)
        })
    }

    /// Marks the buffers of codes as read once, if the source is `const`.
    pub fn streamed(mut self) -> Matrix<'l> {
        for (region, holds_codes) in
            self.regions.iter_mut().zip(self.source.analysis.code_buffers())
        {
            if holds_codes && self.source.is_const {
                region.caching = Caching::Streamed;
            }
        }
        self
    }

    pub fn decoder(&self) -> Decoder<'l> {
        Decoder::new(self.clone())
    }

    pub(super) fn coordinate(&self, point: &Point, axis: usize) -> Index {
        match &self.routed {
            Some(index) if axis == 0 => index.clone(),
            _ => point.at(self.source.dims[axis]),
        }
    }

    /// Offset in its buffer of the line that holds the row at `point`. For a dense tensor it is
    /// the offset of the element at `point`.
    pub fn line_offset(&self, buffer: usize, point: &Point) -> Value {
        let b = &self.launch.b;
        let format = &self.source.analysis.format;
        let field = format.fields.iter().find(|field| field.buffer == buffer);
        let address = match (self.source.analysis.lines(buffer), field) {
            (Some(lines), Some(field)) => {
                let row = self.coordinate(point, self.source.dims.len() - 2);
                let stride = self.stride(buffer, &field.dims[0].stride, true);
                Address::new(b, self.regions[buffer], &[(row.div_rem(b, lines.rows).0, stride)])
            }
            _ => self.dense_address(point),
        };
        b.add(address.bytes, b.wide(address.constant_bits / 8))
    }

    /// Stores `bytes` of `words` into a dense tensor, as widely as their alignment allows.
    pub fn store(&self, point: &Point, words: &[Value], bytes: u32) {
        let (b, address) = (&self.launch.b, self.dense_address(point));
        let start = (address.constant_bits / 8) as u32;
        let width = [start, bytes].into_iter().fold(address.align.into(), |a, n| gcd(a, n.into()));
        let width = width as u32;
        for at in (0..bytes).step_by(width as usize) {
            let part = words[at as usize / 4..][..width.div_ceil(4) as usize].iter();
            let part: Vec<Value> = part.map(|&word| b.shr(word, at % 4 * 8)).collect();
            b.store(address.access(start + at, width), address.bytes, &part);
        }
    }

    pub(super) fn dense_address(&self, point: &Point) -> Address {
        let region = self.regions[0];
        let strides = self.source.strides.iter().flatten().enumerate();
        let parts = strides.filter_map(|(axis, stride)| {
            let stride = match stride.constant() {
                _ if region.is_line && axis + 1 < self.source.dims.len() => return None,
                Some(bytes) => Stride::Bits(bytes as u64 * 8),
                None if region.line_pitch.is_some() => {
                    let pitch = region.line_pitch.filter(|_| axis + 2 == self.source.dims.len())?;
                    Stride::Bits(u64::from(pitch) * 8)
                }
                None => Stride::LaunchBytes {
                    value: self.launch.wide(stride),
                    align: region.stride_align.max(1).into(),
                },
            };
            Some((self.coordinate(point, axis), stride))
        });
        Address::new(&self.launch.b, region, &parts.collect::<Vec<_>>())
    }

    pub(super) fn field_address(&self, field: usize, indices: Vec<Index>) -> Address {
        let field = &self.source.analysis.format.fields[field];
        let region = self.regions[field.buffer];
        let dims = indices.into_iter().zip(&field.dims).skip(region.is_line.into());
        let sizes = dims.map(|(index, dim)| match dim.stride.constant() {
            // Whole bytes apart, since the bits of a whole matrix need not fit a 32-bit address.
            Some(bits) if dim.is_flat() => {
                let in_bytes = 8 / gcd(bits, 8) as u32;
                let (whole, rest) = index.div_rem(&self.launch.b, in_bytes);
                (whole * in_bytes + rest, &dim.stride)
            }
            _ => (index, &dim.stride),
        });
        let parts = sizes.chain([(Index::constant(1), &field.offset)]);
        let mut pitch = region.line_pitch.map(|pitch| Stride::Bits(u64::from(pitch) * 8));
        let parts = parts.enumerate().map(|(at, (index, size))| {
            let is_outermost = at == 0 && !region.is_line;
            (index, pitch.take().unwrap_or_else(|| self.stride(field.buffer, size, is_outermost)))
        });
        Address::new(&self.launch.b, region, &parts.collect::<Vec<_>>())
    }

    /// A launch's own stride is a multiple of the region's alignment, which bounds any address's.
    fn stride(&self, buffer: usize, size: &Size, is_outermost: bool) -> Stride {
        let gap = self.source.buffers[buffer].gaps.last().filter(|_| is_outermost);
        if let (Some(bits), None) = (size.constant(), gap) {
            return Stride::Bits(bits);
        }
        let bits = self.source.size(size) + gap.unwrap_or(&0.into());
        let promised = u64::from(self.regions[buffer].stride_align) * 8;
        let align = gcd(known_multiple(size), 128).max(promised);
        match align % 8 {
            0 => Stride::LaunchBytes { value: self.launch.wide(bits / 8), align: align / 8 },
            _ => Stride::LaunchBits { value: self.launch.wide(bits), align },
        }
    }

    /// `row` is the first index, if that is still slices of words. They can then move straight to
    /// their places in the address.
    pub(super) fn table_address(
        &self,
        table: usize,
        mut indices: Vec<Index>,
        row: Option<Bits>,
    ) -> Address {
        let (b, entries) = (&self.launch.b, &self.source.analysis.format.tables[table]);
        let mut region = match self.shared_tables[table] {
            Some(offset) => Region::whole(Space::Shared, b.word(offset), 16),
            None => Region::whole(Space::Constant, b.word(b.add_constants(&words(entries))), 16),
        };
        let row_bytes = entries.shape.iter().skip(1).product::<u32>() * entry_bits(entries) / 8;
        if let Some(row) = row.filter(|_| row_bytes.is_power_of_two()) {
            region.base = b.add(region.base, row.shl(row_bytes.ilog2()).value(b));
            (region.align, indices[0]) = (row_bytes.min(16), Index::default());
        }
        let mut stride = u64::from(entry_bits(entries));
        let parts = indices.into_iter().zip(&entries.shape).rev().map(|(index, &extent)| {
            let part = (index, Stride::Bits(stride));
            stride *= u64::from(extent);
            part
        });
        Address::new(b, region, &parts.collect::<Vec<_>>())
    }

    /// The tables that are too large or too precise for registers, with their sizes in bytes.
    fn codebooks(source: &Source) -> Vec<(usize, u32)> {
        let analysis = &source.analysis;
        let is_read_by_data = |table: usize| {
            analysis.graph.nodes.iter().zip(&analysis.reads_data).any(|(node, &reads_data)| {
                reads_data
                    && matches!(node.expr, Expr::Leaf(FormatLeaf::Table { table: t, .. }) if t == table)
            })
        };
        let tables = analysis.format.tables.iter().enumerate();
        let large = tables.filter(|(id, table)| {
            let is_large = table.entries.len() > 16 || table.elem.bits() > 16;
            (is_large || source.reads_small_tables) && is_read_by_data(*id)
        });
        large.map(|(id, table)| (id, table_bytes(table))).collect()
    }

    /// The shared memory that [`Matrix::stage_codebooks`] takes.
    pub fn codebook_bytes(source: &Source) -> u32 {
        Matrix::codebooks(source).iter().map(|(_, bytes)| bytes).sum()
    }

    /// Signed bytes become floats by way of their flipped sign bits, which a copy may as well hold.
    fn flips_when_staged(&self, table: usize) -> u32 {
        let (analysis, dots) = (&self.source.analysis, &self.launch.problem.kernel.dots);
        let is_the_code = matches!(analysis.graph[analysis.form.code].expr,
            Expr::Leaf(FormatLeaf::Table { table: read, .. }) if read == table);
        let becomes_floats = dots.iter().all(|dot| dot.precision == Precision::Half(Elem::F16));
        let is_signed = analysis.format.tables[table].elem == Elem::Int(8)
            && matches!(analysis.code, Code::Int { min: ..0, .. });
        if is_the_code && becomes_floats && is_signed { 0x8080_8080 } else { 0 }
    }

    /// Whether the codes are the entries of a table that has been staged.
    pub(super) fn has_staged_codes(&self) -> bool {
        let analysis = &self.source.analysis;
        matches!(analysis.graph[analysis.form.code].expr,
            Expr::Leaf(FormatLeaf::Table { table, .. }) if self.shared_tables[table].is_some())
    }

    /// The bits that are flipped in each word of a table, where it is read.
    pub(super) fn table_flips(&self, table: usize) -> u32 {
        self.shared_tables[table].map_or(0, |_| self.flips_when_staged(table))
    }

    /// Reads the large tables where `other`, of the same source, does.
    pub fn share_codebooks(&mut self, other: &Matrix) {
        self.shared_tables.clone_from(&other.shared_tables);
    }

    /// Has all threads copy the large tables to shared memory, and reads them there from now on.
    /// A barrier must follow. A small table that a `const` matrix stores once goes to registers.
    pub fn stage_codebooks(&mut self) {
        let analysis = &self.source.analysis;
        if let Expr::Leaf(FormatLeaf::Field { .. }) = analysis.graph[analysis.form.code].expr
            && matches!(analysis.code, Code::Lookup { .. })
            && self.source.is_const
            && self.source.dims.len() == 2
        {
            self.entries = Some(self.decoder().table_entries(&Point::default()));
        }
        let b = &self.launch.b;
        let (thread, threads) = (b.special(Special::ThreadIndex), b.configure(|f| f.threads));
        for (table, bytes) in Matrix::codebooks(&self.source) {
            let words = words(&self.source.analysis.format.tables[table]);
            let flips = self.flips_when_staged(table);
            let from = b.add_constants(&Vec::from_iter(words.iter().map(|word| word ^ flips)));
            let to = b.allocate_shared(bytes, 16);
            b.for_range(b.mul(thread, 16), bytes, threads * 16, |at| {
                let words = b.load(Access::aligned(Space::Constant, 16).at(from), at);
                b.store(Access::aligned(Space::Shared, 16).at(to), at, &words);
            });
            self.shared_tables[table] = Some(to);
        }
    }
}

fn entry_bits(table: &Table) -> u32 {
    table.elem.bits().next_power_of_two().max(8)
}

/// What a table takes in memory, with its padding.
fn table_bytes(table: &Table) -> u32 {
    (table.entries.len() as u32 * entry_bits(table) / 8).next_multiple_of(16)
}

/// A table in memory.
fn words(table: &Table) -> Vec<u32> {
    let bits = entry_bits(table);
    let pack = |entries: &[u32]| {
        entries.iter().zip(0..).fold(0, |word, (entry, lane)| word | entry << (lane * bits))
    };
    let mut words: Vec<u32> = table.entries.chunks((32 / bits) as usize).map(pack).collect();
    words.resize(table_bytes(table) as usize / 4, 0);
    words
}
