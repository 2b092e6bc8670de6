//! An operand as the main launch finds it, and the words that it is staged as.

use gemmc_element::Elem;
use gemmc_ir::{Half, Value};

use super::method::BlockFeed;
use crate::decode::{Decoder, Matrix, Tape};
use crate::index::{Index, Point};
use crate::lower::launch::Launch;
use crate::lower::problem::Problem;
use crate::lower::scratch::Scratch;
use crate::lower::source::Source;
use crate::math::pack;
use crate::tile::feed::Feed;
use crate::tile::prepass::quantized::quantize_operand;
use crate::{Arch, math};

#[derive(Clone)]
pub struct BlockOperand {
    /// 0 if it has the product's rows, 1 if its columns.
    pub side: usize,
    pub source: Source,
    /// The scales that `quantize` made, with the run that each covers.
    pub scales: Option<(Source, Option<u32>)>,
    /// The type to which its values are rounded.
    cast: Option<Elem>,
    /// The type that the instruction takes it in.
    pub elem: Elem,
    /// Its codes are staged, apart from their factors.
    as_codes: bool,
}

/// The distinct operands of a problem, and the two of each `dot`.
pub struct BlockOperands {
    pub all: Vec<BlockOperand>,
    pub dots: Vec<[usize; 2]>,
}

impl BlockOperands {
    /// Adds the launches that quantize.
    pub fn prepare(problem: &Problem, method: &BlockFeed, scratch: &mut Scratch) -> BlockOperands {
        let (mut all, mut keys) = (Vec::new(), Vec::new());
        let mut find = |side: usize, source: &Source, cast: Option<Elem>| {
            let key = (side, source.clone(), cast);
            keys.iter().position(|known| *known == key).unwrap_or_else(|| {
                let (source, scales) = match quantize_operand(problem, scratch, source, None) {
                    Some(made) => (made.codes, Some((made.scales, made.group))),
                    None => (source.clone(), None),
                };
                let elem = match method.atom.elem {
                    Elem::E4M3 => source.analysis.fp8_codes().unwrap_or(Elem::E4M3),
                    elem => elem,
                };
                all.push(BlockOperand {
                    side,
                    source,
                    scales,
                    cast,
                    elem,
                    as_codes: method.group.is_some(),
                });
                keys.push(key);
                keys.len() - 1
            })
        };
        let dots = problem.dots.iter().enumerate();
        let dots = dots.map(|(i, dot)| [0, 1].map(|side| find(side, &dot[side], problem.cast(i))));
        let dots = dots.collect();
        BlockOperands { all, dots }
    }
}

impl BlockOperand {
    /// Whether it is staged exactly as it is stored.
    pub fn is_raw(&self) -> bool {
        self.source.holds(self.elem)
            && self.cast.is_none_or(|cast| cast == self.elem)
            && (self.as_codes || self.scales.is_none())
    }

    fn feed(&self, arch: &Arch) -> Feed {
        let has_pairs = self.elem == Elem::F16 || arch.has.bf16;
        match (Half::of(self.elem), self.elem) {
            _ if self.is_raw() => Feed::Raw(4 / self.elem.bytes()),
            (Some(_), _) if self.as_codes => Feed::HalfCodes,
            (Some(half), _) if self.scales.is_none() && has_pairs => Feed::Halves(half),
            (_, Elem::E4M3 | Elem::E5M2) => Feed::Fp8,
            (_, Elem::Int(8)) => Feed::Bytes,
            _ => Feed::Rounded(self.elem),
        }
    }

    /// The `f32`s that go with each group of its codes: none, a scale, or a scale and an offset.
    pub fn factors(&self) -> u32 {
        let analysis = &self.source.analysis;
        let has_gain =
            self.elem == Elem::Int(8) && analysis.byte_codes().is_some_and(|c| c.gain != 1.0);
        match self.as_codes {
            true if analysis.has_offset() => 2,
            true => u32::from(analysis.has_scale() || self.scales.is_some() || has_gain),
            false => 0,
        }
    }

    /// Whether its scales are moderate numbers with two bits to spare in an `f32`.
    pub fn has_short_scales(&self) -> bool {
        self.scales.is_none() && self.source.analysis.scale_bits().is_some_and(|bits| bits <= 22)
    }

    /// Elements that are converted together.
    pub fn unit(&self) -> u32 {
        if self.elem.bytes() == 4 { 1 } else { 4 }
    }

    /// `point` has the coordinates of a batch and a row.
    pub fn bind<'l>(&'l self, launch: &'l Launch<'l>, point: &Point) -> Bound<'l> {
        let scales = self.scales.as_ref().map(|(scales, _)| Matrix::bind(launch, scales, point));
        Bound { launch, operand: self, values: Matrix::bind(launch, &self.source, point), scales }
    }
}

/// An operand at one batch.
pub struct Bound<'l> {
    launch: &'l Launch<'l>,
    operand: &'l BlockOperand,
    pub values: Matrix<'l>,
    scales: Option<Matrix<'l>>,
}

impl<'l> Bound<'l> {
    pub fn reader(&self, tape: &Tape) -> Reader<'l> {
        let (values, scales) = (self.values.decoder().on(tape), self.scales.as_ref());
        let scales = scales.map(|scales| scales.decoder().on(tape));
        Reader { launch: self.launch, operand: self.operand, values, scales }
    }
}

/// Lives as long as a [`Decoder`] may.
pub struct Reader<'l> {
    launch: &'l Launch<'l>,
    operand: &'l BlockOperand,
    values: Decoder<'l>,
    scales: Option<Decoder<'l>>,
}

impl Reader<'_> {
    /// The staged words of one [`BlockOperand::unit`] of elements.
    pub fn words(&mut self, points: &[Point]) -> Vec<Value> {
        let (b, operand) = (&self.launch.b, self.operand);
        match operand.feed(self.launch.problem.arch) {
            Feed::Rounded(elem) => {
                let values: Vec<Value> = points.iter().map(|point| self.value(point)).collect();
                pack(b, elem, &values)
            }
            feed => feed.words(b, &mut self.values, points),
        }
    }

    /// The words of a group's [`BlockOperand::factors`].
    pub fn factors(&mut self, point: &Point) -> Vec<Value> {
        let (b, feed) = (&self.launch.b, self.operand.feed(self.launch.problem.arch));
        let (scale, offset) = feed.factors(b, &mut self.values, point);
        let scale = self.scaled(point, scale);
        [scale].into_iter().chain(offset).map(|factor| b.bitcast(factor)).collect()
    }

    fn value(&mut self, point: &Point) -> Value {
        let value = self.values.value(point);
        let value = self.scaled(point, value);
        let cast = self.operand.cast.filter(|&cast| cast != self.operand.elem);
        cast.map_or(value, |cast| math::round_to(&self.launch.b, cast, value))
    }

    /// `x` times the scale that `quantize` gave the element at `point`.
    fn scaled(&mut self, point: &Point, x: Value) -> Value {
        let (b, summed) = (&self.launch.b, self.launch.problem.kernel.summed);
        let (Some(scales), Some((_, run))) = (&mut self.scales, &self.operand.scales) else {
            return x;
        };
        let group = run.map_or(Index::default(), |run| point.at(summed).div_rem(b, run).0);
        b.mul(x, scales.value(&point.with(summed, group)))
    }
}
