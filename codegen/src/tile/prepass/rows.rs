//! The rows of a converted operand: where each is read from, and where it is written.

use gemmc_bundle::Formula;
use gemmc_dsl::model::DimId;
use gemmc_element::Elem;
use gemmc_ir::{Caching, Value};

use crate::decode::Matrix;
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::{Problem, all_hold, dim, product};
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::tile::scheduler::routing::Routing;

pub const PREPASS_THREADS: u32 = 128;
/// What stays in L2 beside a stream of other data.
pub const CACHED_BYTES: u32 = 20 << 20;

/// Elements that a thread takes at a time.
pub const SHORT_PIECE: u32 = 8;
pub const LONG_PIECE: u32 = 16;

pub struct Rows<'a> {
    source: &'a Source,
    routing: Option<&'a Routing>,
    pub summed: DimId,
    /// The result's dimensions before K, with their sizes.
    pub dims: Vec<(DimId, Formula)>,
    pub count: Formula,
}

/// One of them, with its coordinates in the source and in the result.
#[derive(Clone)]
pub struct Row<'l> {
    launch: &'l Launch<'l>,
    source: Source,
    from: Point,
    pub to: Point,
    pub is_read_once: bool,
    /// [`Row::read`] gives a format's codes, and not its values.
    pub reads_codes: bool,
}

impl<'a> Rows<'a> {
    pub fn new(problem: &Problem, source: &'a Source, routing: Option<&'a Routing>) -> Rows<'a> {
        let summed = problem.kernel.summed;
        let sorted = if routing.is_some() { &problem.rows[..] } else { &[] };
        let kept = source.dims.iter().filter(|&id| *id != summed && !sorted.contains(id));
        let position = sorted.last().map(|&last| (last, product(sorted)));
        let dims: Vec<_> = kept.map(|&id| (id, dim(id))).chain(position).collect();
        let count = dims.iter().fold(Formula::Const(1), |count, (_, size)| count * size);
        Rows { source, routing, summed, dims, count }
    }

    pub fn reserve(&self, scratch: &mut Scratch, elem: Elem, row_bytes: Formula) -> Source {
        let result = scratch.tensor(&self.source.name, elem, &self.dims, (self.summed, row_bytes));
        Source { ids: self.source.ids, ..result }
    }

    /// Rows of `depth` elements, with room for a whole last run.
    pub fn reserve_runs(&self, scratch: &mut Scratch, elem: Elem, depth: Formula) -> Source {
        self.reserve(scratch, elem, (depth.round_up(LONG_PIECE) * elem.bits() / 8).round_up(16))
    }

    pub fn locate<'l>(&self, launch: &'l Launch<'l>, flat: Value) -> Row<'l> {
        let (b, source) = (&launch.b, Source { ids: None, ..self.source.clone() });
        let dims: Vec<DimId> = self.dims.iter().map(|(id, _)| *id).collect();
        let (Some(routing), Some((&last, outer))) = (self.routing, dims.split_last()) else {
            let point = launch.unflatten(&dims, &Index::of(flat));
            return Row {
                launch,
                source,
                from: point.clone(),
                to: point,
                is_read_once: true,
                reads_codes: false,
            };
        };
        let positions = launch.word(launch.problem.m());
        let outer = launch.unflatten(outer, &Index::of(b.div(flat, positions)));
        let position = b.rem(flat, positions);
        let row = Index::of(routing.row(launch, position));
        let from = outer.and(&launch.unflatten(&launch.problem.rows, &row));
        Row {
            launch,
            source,
            from,
            to: outer.with(last, Index::of(position)),
            is_read_once: false,
            reads_codes: false,
        }
    }
}

impl Row<'_> {
    /// `count` elements from `k`. Those from `end` on, which is not 0, are zero.
    pub fn read(&self, k: &Index, count: u32, end: Value) -> Vec<Value> {
        let (launch, b) = (self.launch, &self.launch.b);
        let summed = launch.problem.kernel.summed;
        let values: Vec<_> = (0..count).map(|_| b.var(b.float(0.0))).collect();
        let read = |source: &Source, is_whole: bool, caching: Caching| {
            let mut matrix = Matrix::bind(launch, source, &self.from);
            matrix.regions.iter_mut().for_each(|region| region.caching = caching);
            let mut decoder = matrix.decoder();
            for (&value, k) in values.iter().zip((0..count).map(|i| k.clone() + i)) {
                let inside = if is_whole { b.bool(true) } else { b.lt(k.value(b), end) };
                let k = if is_whole { k } else { Index::of(b.min(k.value(b), b.sub(end, 1))) };
                let at = &self.from.with(summed, k);
                let element = if self.reads_codes { decoder.code(at) } else { decoder.value(at) };
                b.set(value, b.select(inside, element, 0.0));
            }
        };
        let mut wide = self.source.clone();
        let aligned = match wide.dense_elem() {
            Some(elem) if wide.dims.last() == Some(&summed) && k.step().is_multiple_of(4) => {
                all_hold(&[wide.promise(0, (count * elem.bytes()).min(16))])
            }
            _ => u32::from(self.reads_codes).into(),
        };
        let is_whole = b.and(launch.holds(aligned), b.le(b.add(k.value(b), count), end));
        // What the cache cannot keep anyway should leave it to what is written, which is read next.
        let passes = self.source.bytes().at_least(CACHED_BYTES)
            * u32::from(self.is_read_once && launch.problem.arch.has.bulk_copy);
        let whole = |caching| read(&wide, true, caching);
        let at_once =
            || b.branch(launch.holds(passes), || whole(Caching::Once), || whole(Caching::Normal));
        b.branch(is_whole, at_once, || read(&self.source, false, Caching::Normal));
        values.into_iter().map(|value| b.get(value)).collect()
    }

    /// A format's scale at `k`.
    pub fn scale(&self, k: &Index) -> Value {
        let at = self.from.with(self.launch.problem.kernel.summed, k.clone());
        Matrix::bind(self.launch, &self.source, &at).decoder().scale(&at)
    }

    /// The byte that a block-scaled MMA takes of it, with any sign.
    pub fn block_scale(&self, k: &Index) -> Value {
        let at = self.from.with(self.launch.problem.kernel.summed, k.clone());
        Matrix::bind(self.launch, &self.source, &at).decoder().block_scales(&[at])
    }

    /// Writes one byte of a tensor of words. `position` counts bytes along K.
    pub fn write_byte(&self, result: &Source, position: Value, byte: Value) {
        let (b, mut result) = (&self.launch.b, result.clone());
        let point = self.to.with(self.launch.problem.kernel.summed, Index::of(b.div(position, 4)));
        result.buffers[0].align = 1;
        let mut matrix = Matrix::bind(self.launch, &result, &point);
        matrix.regions[0].base = b.add(matrix.regions[0].base, b.widen(b.rem(position, 4)));
        matrix.store(&point, &[byte], 1);
    }

    pub fn write(&self, result: &Source, k: &Index, words: &[Value], bytes: u32) {
        let point = self.to.with(self.launch.problem.kernel.summed, k.clone());
        let result = Source { ids: None, ..result.clone() };
        Matrix::bind(self.launch, &result, &point).store(&point, words, bytes);
    }
}
