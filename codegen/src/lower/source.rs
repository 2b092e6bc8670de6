//! Where a tensor's values come from: its format, its buffers, and what is promised about them.
//! A dense tensor is a format of one field, so the families need not tell the two apart.

use super::problem::{dim, product};
use crate::decode::{Analysis, Blocks, Code, Lines};
use crate::index::gcd;
use crate::repack::Repacking;
use gemmc_bundle::{Arg, Check, Formula, Input, Tensor};
use gemmc_dsl::model::{
    Conversion, DimId, Format, Operand, Output, ParamId, Product, Section, Size, Storage,
};
use gemmc_element::Elem;
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Source {
    /// For messages.
    pub name: String,
    pub analysis: Arc<Analysis>,
    /// Its own dimensions. A format's last two are its `n` and `k`.
    pub dims: Vec<DimId>,
    /// For a dense tensor, the bytes from one element to the next along each of `dims`.
    pub strides: Option<Vec<Formula>>,
    pub buffers: Vec<Home>,
    /// The tensor that picks along the first of `dims`.
    pub ids: Option<ParamId>,
    /// Not applied by the decoder.
    pub conversion: Option<Conversion>,
    pub is_const: bool,
    /// For a repacked source: four lanes take turns along K at runs this long, 2 or 4, and what
    /// one of them takes of a row lies in whole words.
    pub lane_run: Option<u32>,
    /// Even a table that registers could hold is read from memory, as no permutation can look it up.
    pub reads_small_tables: bool,
    /// The tensor that it is a section of.
    pub whole: Option<Arc<Source>>,
}

/// One buffer of a source.
#[derive(Clone, Debug, PartialEq)]
pub struct Home {
    pub arg: Arg,
    /// Bytes from the argument's address to the first element.
    pub offset: Formula,
    /// Bytes that its address is sure to be a multiple of.
    pub align: u32,
    /// `align` also divides its size and every stride that depends on the launch.
    pub promised: bool,
    /// For a buffer of a format that takes strides, the [`Input::Gap`] of each dimension but the last.
    pub gaps: Vec<Formula>,
}

/// Sources are equal when they hold the same values.
impl PartialEq for Source {
    fn eq(&self, other: &Source) -> bool {
        (&self.buffers, self.ids, self.conversion) == (&other.buffers, other.ids, other.conversion)
    }
}

/// A format's size for a matrix with these dimensions.
pub fn size_formula(size: &Size, [n, k]: [DimId; 2]) -> Formula {
    match size {
        Size::Const(value) => (*value).into(),
        Size::N => dim(n),
        Size::K => dim(k),
        Size::Add(a, b) => size_formula(a, [n, k]) + size_formula(b, [n, k]),
        Size::Mul(a, b) => size_formula(a, [n, k]) * size_formula(b, [n, k]),
        Size::CeilDiv(a, divisor) => size_formula(a, [n, k]).ceil_div(*divisor),
    }
}

/// What a size is a multiple of, whatever N and K are.
pub fn known_multiple(size: &Size) -> u64 {
    match size {
        Size::Const(value) => *value,
        Size::Add(a, b) => gcd(known_multiple(a), known_multiple(b)),
        Size::Mul(a, b) => known_multiple(a).checked_mul(known_multiple(b)).unwrap_or(1),
        Size::N | Size::K | Size::CeilDiv(..) => 1,
    }
}

impl Source {
    pub fn of(kernel: &Product, operand: &Operand) -> Source {
        let (ids, conversion) = (operand.ids, operand.conversion);
        Source { ids, conversion, ..Source::stored(kernel, operand.param) }
    }

    /// A tensor parameter, as a launch is given it.
    pub fn stored(kernel: &Product, id: ParamId) -> Source {
        Repacking::of(kernel, id)
            .map_or_else(|| Source::param(kernel, id), |it| it.source(kernel, id))
    }

    /// A tensor parameter, as declared.
    pub fn param(kernel: &Product, id: ParamId) -> Source {
        let (param, tensor) = (&kernel.params[id], Tensor::Param(id as u32));
        if let Some(section) = kernel.sections.get(&id) {
            return Source::param(kernel, section.of).section(section, &param.dims);
        }
        let source = match &param.storage {
            Storage::Dense(elem) => Source::dense(&param.name, tensor, *elem, &param.dims),
            Storage::Packed { format, repacked } => {
                let home = |buffer| (Arg::Buffer { tensor, buffer }, Formula::Const(0));
                let mut source = Source::packed(&param.name, format, &param.dims, home);
                for (home, buffer) in source.buffers.iter_mut().zip(0..) {
                    if !repacked && format.row_bits(buffer as usize).is_some() {
                        let gap = |axis| Input::Gap { param: id as u32, buffer, axis }.into();
                        home.gaps = (0..param.dims.len() as u32 - 1).map(gap).collect();
                    }
                }
                source
            }
        };
        Source { is_const: param.is_const, ..source }
    }

    /// A format's needs [`Source::rows_are_aligned`].
    fn section(
        self,
        &Section { axis, index, count, is_interleaved, .. }: &Section,
        dims: &[DimId],
    ) -> Source {
        let (first, step) = match is_interleaved {
            true => (Formula::from(index), count),
            false => (dim(dims[axis]) * index, 1),
        };
        let mut own = Source { dims: dims.to_vec(), ..self.clone() };
        if let Some(strides) = &mut own.strides {
            own.buffers[0].offset = &first * &strides[axis];
            strides[axis] = &strides[axis] * step;
        }
        for buffer in 0..self.buffers.len() {
            let Some(row) = self.row_bits(buffer).map(|bits| self.size(bits)) else { continue };
            let pitch = &row + self.gap(buffer, axis);
            let others = self.matrix_bytes(buffer) - own.matrix_bytes(buffer);
            let of_stack =
                |at: usize| self.gap(buffer, at) + product(&dims[at + 1..axis]) * &others * 8;
            own.buffers[buffer].gaps =
                (0..axis).map(of_stack).chain([&pitch * step - row]).collect();
            own.buffers[buffer].offset = &first * pitch / 8;
        }
        Source { whole: Some(self.into()), ..own }
    }

    /// The needs that each of a format's rows is as well aligned as its first.
    pub fn rows_are_aligned(&self) -> Vec<Check> {
        let need = |(buffer, home): (usize, &Home)| {
            let pitch = self.size(self.row_bits(buffer)?) + home.gaps.last()?;
            let text =
                format!("the rows of {} start at multiples of {} bytes", self.name, home.align);
            Some(Check { holds: pitch.is_multiple_of(8 * home.align), text })
        };
        self.buffers.iter().enumerate().filter_map(need).collect()
    }

    /// Whether a dense tensor's elements are neighbours along its last dimension.
    pub fn has_runs(&self) -> bool {
        let last = self.strides.as_ref().and_then(|strides| strides.last()?.constant());
        last == self.dense_elem().map(|elem| elem.bytes().into())
    }

    pub fn result(kernel: &Product) -> Source {
        Source::dense("the result", Tensor::Result(0), kernel.result_elem, &kernel.result_dims)
    }

    /// What a general part writes.
    pub fn output(Output { elem, dims, .. }: &Output) -> Source {
        Source::dense("the result", Tensor::Result(0), *elem, dims)
    }

    fn dense(name: &str, tensor: Tensor, elem: Elem, dims: &[DimId]) -> Source {
        let stride = |axis: usize| match axis + 1 == dims.len() {
            true => elem.bytes().into(),
            false => Formula::from(Input::Stride { tensor, axis: axis as u32 }) * elem.bytes(),
        };
        let home = (Arg::Buffer { tensor, buffer: 0 }, Formula::Const(0));
        Source::strided(name, elem, dims, (0..dims.len()).map(stride).collect(), home)
    }

    /// A dense tensor anywhere, with strides in bytes.
    pub fn strided(
        name: &str,
        elem: Elem,
        dims: &[DimId],
        strides: Vec<Formula>,
        (arg, offset): (Arg, Formula),
    ) -> Source {
        Source {
            name: name.into(),
            analysis: Arc::new(Analysis::dense(elem)),
            dims: dims.to_vec(),
            strides: Some(strides),
            buffers: vec![Home {
                arg,
                offset,
                align: elem.bytes(),
                promised: true,
                gaps: Vec::new(),
            }],
            ids: None,
            conversion: None,
            is_const: false,
            lane_run: None,
            reads_small_tables: false,
            whole: None,
        }
    }

    /// Stacked matrices of `format`, whose buffers lie where `home` says.
    pub fn packed(
        name: &str,
        format: &Arc<Format>,
        dims: &[DimId],
        home: impl Fn(u32) -> (Arg, Formula),
    ) -> Source {
        let buffers = format.buffers.iter().zip(0..).map(|(buffer, index)| {
            let (arg, offset) = home(index);
            let align = gcd(u64::from(buffer.align) * 8, known_multiple(&buffer.bits)).div_ceil(8);
            Home { arg, offset, align: align as u32, promised: false, gaps: Vec::new() }
        });
        Source {
            name: name.into(),
            analysis: Arc::new(Analysis::new(format.clone())),
            dims: dims.to_vec(),
            strides: None,
            buffers: buffers.collect(),
            ids: None,
            conversion: None,
            is_const: false,
            lane_run: None,
            reads_small_tables: false,
            whole: None,
        }
    }

    pub fn is_quantized(&self) -> bool {
        matches!(self.conversion, Some(Conversion::Quantize { .. }))
    }

    /// The type of its codes as a tensor core takes them, and the run that shares a scale: `None` for the whole row.
    pub fn quantization(&self) -> Option<(Elem, Option<u32>)> {
        match self.conversion? {
            // Every `e2m1` is an `e4m3`.
            Conversion::Quantize { elem: Elem::E2M1, group, .. } => Some((Elem::E4M3, group)),
            Conversion::Quantize { elem, group, .. } => Some((elem, group)),
            Conversion::Cast(_) => None,
        }
    }

    /// The same for a format too, if it is scaled codes that fit a byte.
    pub fn scaled_bytes(&self) -> Option<(Elem, Option<u32>)> {
        let analysis = &self.analysis;
        if self.strides.is_some() || self.conversion.is_some() {
            return self.quantization();
        }
        let elem = match analysis.code {
            _ if analysis.has_offset() => return None,
            Code::Float(Elem::E4M3 | Elem::E2M1) => Elem::E4M3,
            _ => analysis.byte_codes().filter(|it| it.shift == 0).map(|_| Elem::Int(8))?,
        };
        Some((elem, Some(analysis.group).filter(|&group| group > 0)))
    }

    /// Its codes and scales, if a block-scaled MMA might take them.
    pub fn blocks(&self) -> Option<Blocks> {
        match self.conversion {
            Some(Conversion::Quantize { elem, group, scale }) => {
                Some(Blocks { code: elem, scale, group: group? })
            }
            Some(Conversion::Cast(_)) => None,
            None => self.analysis.blocks(),
        }
    }

    /// A format's codes as a dense tensor, if they are stored as one and need only scaling.
    pub fn stored_bytes(&self) -> Option<Source> {
        let (stack, _) = self.matrix_dims().filter(|_| self.conversion.is_none())?;
        let field = self.analysis.plain_byte_field()?;
        let (home, gap) = (&self.buffers[field.buffer], self.gap(field.buffer, stack.len()));
        let outer = (0..stack.len()).map(|axis| self.matrix_stride(field.buffer, axis));
        let strides =
            outer.chain([(self.size(&field.dims[0].stride) + gap) / 8, 1.into()]).collect();
        let home = (home.arg.clone(), home.offset.clone());
        let codes = Source::strided(&self.name, field.elem, &self.dims, strides, home);
        Some(Source { ids: self.ids, is_const: self.is_const, ..codes })
    }

    /// Whether a tensor core can read its bytes as `elem`.
    pub fn holds(&self, elem: Elem) -> bool {
        self.dense_elem() == Some(if elem == Elem::TF32 { Elem::F32 } else { elem })
    }

    /// Whether it may be fetched before the previous launch has ended.
    pub fn is_ready(&self) -> bool {
        self.is_const && self.ids.is_none()
    }

    /// The element type of a dense tensor.
    pub fn dense_elem(&self) -> Option<Elem> {
        self.strides.as_ref().map(|_| self.analysis.format.fields[0].elem)
    }

    /// A format's `n` and `k`, and the dimensions that stack its matrices.
    pub fn matrix_dims(&self) -> Option<(&[DimId], [DimId; 2])> {
        let (stack, matrix) = self.dims.split_last_chunk().filter(|_| self.strides.is_none())?;
        Some((stack, *matrix))
    }

    /// One of its format's sizes, at launch.
    pub fn size(&self, size: &Size) -> Formula {
        size_formula(size, self.matrix_dims().map_or([0, 0], |(_, matrix)| matrix))
    }

    /// Bytes of one matrix in a format's buffer.
    pub fn matrix_bytes(&self, buffer: usize) -> Formula {
        self.size(&self.analysis.format.buffers[buffer].bits).ceil_div(8)
    }

    /// The size of a row of a format's buffer, if that takes strides.
    pub fn row_bits(&self, buffer: usize) -> Option<&Size> {
        self.analysis.format.row_bits(buffer).filter(|_| !self.buffers[buffer].gaps.is_empty())
    }

    /// What a launch adds to the bits from one of a format's rows, or matrices, to the next.
    pub fn gap(&self, buffer: usize, axis: usize) -> Formula {
        self.buffers[buffer].gaps.get(axis).cloned().unwrap_or(0.into())
    }

    /// Bytes from one of a format's matrices to the next, along a dimension that stacks them.
    pub fn matrix_stride(&self, buffer: usize, axis: usize) -> Formula {
        let inner = &self.dims[axis + 1..self.dims.len() - 2];
        product(inner) * self.matrix_bytes(buffer) + self.gap(buffer, axis) / 8
    }

    /// Bytes from the start of a format's buffer to its end.
    pub fn span(&self, buffer: usize) -> Formula {
        let gaps = self.dims.iter().zip(&self.buffers[buffer].gaps);
        gaps.fold(self.buffer_bytes(buffer), |span, (&id, gap)| span + (dim(id) - 1) * gap / 8)
    }

    /// Bytes of values in a buffer, gaps between strided rows aside.
    pub fn buffer_bytes(&self, buffer: usize) -> Formula {
        let stack = self.matrix_dims().map_or(&self.dims[..], |(stack, _)| stack);
        product(stack) * self.matrix_bytes(buffer)
    }

    /// About what one value takes.
    pub fn eighths_of_bits(&self) -> u32 {
        let buffers = self.analysis.format.buffers.iter();
        let of_format = || (buffers.map(|it| it.bits.eval(256, 256)).sum::<u64>() >> 13) as u32;
        self.dense_elem().map_or_else(of_format, |elem| 8 * elem.bits())
    }

    pub fn bytes(&self) -> Formula {
        (0..self.buffers.len()).fold(Formula::Const(0), |sum, i| sum + self.buffer_bytes(i))
    }

    /// How a buffer runs along the dimension `k`, if it is made of contiguous lines.
    pub fn lines(&self, buffer: usize, k: DimId) -> Option<Lines> {
        match self.dense_elem() {
            Some(elem) => (self.dims.last() == Some(&k)).then(|| Lines::dense(elem)),
            None => self.analysis.lines(buffer),
        }
    }

    /// Bytes in one line of a buffer that has [`Source::lines`].
    pub fn line_bytes(&self, lines: &Lines, k: DimId) -> Formula {
        (dim(k).ceil_div(lines.unit_depth) * lines.unit_bits).ceil_div(8)
    }

    /// Lets the decoder load up to `align` bytes at once from a buffer. That takes a need: its
    /// address, its size and the strides that depend on the launch are all multiples of `align`.
    pub fn promise(&mut self, buffer: usize, align: u32) -> Check {
        let bits: Vec<Formula> = match &self.strides {
            Some(strides) => {
                let (inner, outer) = (self.dims.iter().zip(strides))
                    .partition::<Vec<_>, _>(|(_, stride)| stride.constant().is_some());
                let runs = inner.into_iter().map(|(&id, stride)| dim(id) * stride * 8);
                runs.chain(outer.into_iter().map(|(_, stride)| stride * 8)).collect()
            }
            None => {
                let format = &self.analysis.format;
                let fields = format.fields.iter().filter(|field| field.buffer == buffer);
                let sizes = fields.flat_map(|field| {
                    field.dims.iter().map(|dim| &dim.stride).chain([&field.offset])
                });
                let sizes = sizes.filter(|size| size.constant().is_none());
                let sizes =
                    sizes.chain(self.row_bits(buffer)).chain([&format.buffers[buffer].bits]);
                sizes.map(|size| self.size(size)).chain(self.buffers[buffer].gaps.clone()).collect()
            }
        };
        let mut check = self.address_is_aligned(buffer, align);
        for (position, size) in bits.iter().enumerate() {
            if !bits[..position].contains(size) {
                check.holds = check.holds & size.is_multiple_of(align * 8);
            }
        }
        check.text = format!("{} and its rows are aligned to {align} bytes", self.name);
        let home = &mut self.buffers[buffer];
        (home.align, home.promised) = (align, true);
        check
    }

    /// Lets runs of `depth` along the dimension `k` be loaded as widely as their layout allows.
    pub fn promise_runs(&mut self, k: DimId, depth: u32) -> Vec<Check> {
        let buffers = self.buffers.len();
        let promise = |buffer| {
            let align = self.lines(buffer, k)?.align(depth)?;
            (align > self.buffers[buffer].align).then(|| self.promise(buffer, align))
        };
        (0..buffers).filter_map(promise).collect()
    }

    /// The need that a buffer starts at a multiple of `align`.
    pub fn address_is_aligned(&self, buffer: usize, align: u32) -> Check {
        let home = &self.buffers[buffer];
        let address: Formula = match home.arg {
            Arg::Buffer { tensor, buffer } => Input::Alignment { tensor, buffer }.into(),
            Arg::Repacked { param, buffer } => {
                Input::Alignment { tensor: Tensor::Param(param), buffer }.into()
            }
            _ => Formula::Const(0),
        };
        let holds = (address | &home.offset).is_multiple_of(align);
        Check { holds, text: format!("{} is aligned to {align} bytes", self.name) }
    }
}
