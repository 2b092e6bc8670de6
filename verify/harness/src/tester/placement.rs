//! Where a case's tensors lie in memory: as tightly, or as awkwardly, as a variant allows.

use crate::roles::elements;
use gemmc_bundle::{Formula, Input, Tensor};
use gemmc_dsl::model::{DimId, Kernel, ParamId, Storage};

/// Rows of this many elements satisfy any alignment that a variant asks for.
const ROOMY_PITCH: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// Aligned, and contiguous where the variant takes that.
    Tight,
    /// With gaps between rows, and the least alignment that the variant takes. The rows of a format's
    /// matrices are interleaved.
    Loose,
    /// Loose, and the result overwrites an epilogue input where one has its type.
    InPlace,
    /// Every dense input repeats along its first dimension, by a stride of 0. A format's rows have
    /// gaps, as in a slice along K.
    Broadcast,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Place {
    /// For each buffer, the bytes by which it lies past an aligned address.
    pub offsets: Vec<u64>,
    /// A dense tensor's strides in elements, the last one included.
    pub strides: Vec<u64>,
    /// The same in bytes for each buffer of a format; none where it is contiguous.
    pub buffer_strides: Vec<Vec<u64>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Placement {
    pub dims: Vec<u64>,
    /// One for each parameter, then for each result.
    pub(super) places: Vec<Place>,
    pub(super) overwritten: Option<ParamId>,
    /// Overrides the device's number.
    pub processors: Option<u32>,
}

/// A tensor's dimensions, whether it is dense, and the alignment that each buffer must have.
fn describe(kernel: &Kernel, place: usize) -> (&[DimId], bool, Vec<u64>) {
    let Some(param) = kernel.params.get(place) else {
        let result = &kernel.results[place - kernel.params.len()];
        return (&result.dims, true, vec![result.elem.bytes().into()]);
    };
    match &param.storage {
        Storage::Dense(elem) => (&param.dims, true, vec![elem.bytes().into()]),
        Storage::Packed { format, .. } => {
            (&param.dims, false, format.buffers.iter().map(|buffer| buffer.align.into()).collect())
        }
    }
}

/// Strides whose rows are `gap` longer than a multiple of `multiple`.
fn strides(shape: &[u64], multiple: u64, gap: u64, outer_gap: u64) -> Vec<u64> {
    let mut strides = vec![1; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = match axis == shape.len() - 1 {
            true => shape[axis].next_multiple_of(multiple) + gap,
            false => strides[axis] * (shape[axis] + outer_gap),
        };
    }
    strides
}

/// Strides that lay each row of all the matrices side by side, `pitch` apart.
fn interleaved(shape: &[u64], pitch: u64) -> Vec<u64> {
    let stack = &shape[..shape.len() - 2];
    let of_stack = (1..=stack.len()).map(|axis| elements(&stack[axis..]) * pitch);
    of_stack.chain([elements(stack) * pitch, 1]).collect()
}

/// A format's buffer as a tensor of bytes, if it takes strides and its rows are whole bytes.
pub(super) fn byte_shape(
    kernel: &Kernel,
    param: ParamId,
    buffer: usize,
    dims: &[u64],
) -> Option<Vec<u64>> {
    let param = kernel.params.get(param)?;
    let Storage::Packed { format, repacked: false } = &param.storage else { return None };
    let mut shape = kernel.shape(&param.dims, dims);
    let [n, k] = shape.last_chunk_mut()?;
    let bits = format.row_bits(buffer)?.eval(*n, *k);
    *k = bits / 8;
    (bits.is_multiple_of(8) && elements(&shape) > 0).then_some(shape)
}

impl Placement {
    /// Aligned tensors whose rows are padded to a multiple of `pitch` elements.
    fn padded(kernel: &Kernel, dims: &[u64], pitch: u64) -> Placement {
        let place = |index| {
            let (own, is_dense, aligns) = describe(kernel, index);
            let strides =
                strides(&kernel.shape(if is_dense { own } else { &[] }, dims), pitch, 0, 0);
            let buffer_strides = vec![Vec::new(); aligns.len()];
            Place { offsets: vec![0; aligns.len()], strides, buffer_strides }
        };
        let places = (0..kernel.params.len() + kernel.results.len()).map(place).collect();
        Placement { dims: dims.into(), places, overwritten: None, processors: None }
    }

    pub fn contiguous(kernel: &Kernel, dims: &[u64]) -> Placement {
        Placement::padded(kernel, dims, 1)
    }

    /// Moves a parameter's buffers this many bytes past an aligned address.
    pub fn shift(&mut self, param: ParamId, bytes: u64) {
        self.places[param].offsets.fill(bytes);
    }

    /// Sets the stride of a dense parameter's first dimension, in elements.
    pub fn set_pitch(&mut self, param: ParamId, elements: u64) {
        self.places[param].strides[0] = elements;
    }

    /// Makes a parameter that has the result's type and shape the result's own buffer.
    pub fn overwrite(&mut self, param: ParamId) {
        self.overwritten = Some(param);
    }

    /// The placement that breaks the fewest of `conditions`, and how many.
    pub(super) fn easiest(
        kernel: &Kernel,
        dims: &[u64],
        conditions: &[Formula],
    ) -> (Placement, usize) {
        let [tight, roomy] = [1, ROOMY_PITCH].map(|pitch| {
            let placement = Placement::padded(kernel, dims, pitch);
            let broken = placement.broken(kernel, conditions);
            (placement, broken)
        });
        if roomy.1 < tight.1 { roomy } else { tight }
    }

    fn broken(&self, kernel: &Kernel, conditions: &[Formula]) -> usize {
        conditions.iter().filter(|condition| self.eval(kernel, condition) == 0).count()
    }

    pub(super) fn eval(&self, kernel: &Kernel, formula: &Formula) -> i64 {
        formula.eval(&self.input(kernel))
    }

    /// What formulas are told of a launch with this placement.
    pub(super) fn input(&self, kernel: &Kernel) -> impl Fn(Input) -> i64 {
        let index = |tensor| match tensor {
            Tensor::Param(param) => param as usize,
            Tensor::Result(result) => kernel.params.len() + result as usize,
        };
        let size = |dim| kernel.all_dims.size(dim, &self.dims);
        move |input| match input {
            Input::Dim(dim) => size(dim as usize) as i64,
            Input::Bandwidth | Input::Capability | Input::Price(_) => 0,
            Input::Processors => self.processors.unwrap_or(64).into(),
            Input::Stride { tensor, axis } => {
                let own = match tensor {
                    Tensor::Param(param) => &kernel.params[param as usize].dims,
                    Tensor::Result(result) => &kernel.results[result as usize].dims,
                };
                let stride = self.places[index(tensor)].strides.get(axis as usize);
                stride.filter(|_| size(own[axis as usize]) != 1).map_or(0, |&stride| stride as i64)
            }
            Input::Gap { param, buffer, axis } => {
                let [param, buffer, axis] = [param, buffer, axis].map(|it| it as usize);
                let gap = |&given: &u64| {
                    let shape = byte_shape(kernel, param, buffer, &self.dims)?;
                    let contiguous = elements(&shape[axis + 1..]);
                    (shape[axis] > 1).then(|| 8 * (given as i64 - contiguous as i64))
                };
                self.places[param].buffer_strides[buffer].get(axis).and_then(gap).unwrap_or(0)
            }
            Input::Alignment { tensor, buffer } => {
                let storage = kernel.params.get(index(tensor)).map(|param| &param.storage);
                let is_repacked = matches!(storage, Some(Storage::Packed { repacked: true, .. }));
                let offset = self.places[index(tensor)].offsets.get(buffer as usize);
                offset
                    .filter(|_| !is_repacked)
                    .map_or(256, |offset| 1 << offset.trailing_zeros().min(8))
            }
        }
    }

    /// Moves each tensor as near to `style` as `conditions` allow. A loose buffer lies an odd
    /// multiple of its least alignment, or `shift` times that, from an aligned address.
    pub(super) fn restyle(
        &mut self,
        kernel: &Kernel,
        style: Style,
        shift: u64,
        conditions: &[Formula],
    ) {
        for index in 0..self.places.len() {
            let (own, is_dense, aligns) = describe(kernel, index);
            let shape = kernel.shape(if is_dense { own } else { &[] }, &self.dims);
            let is_loose = matches!(style, Style::Loose | Style::InPlace);
            let steps = || (0..8).map(|power| 1u64 << power);
            let gaps = steps().flat_map(|step| match is_loose {
                true => [strides(&shape, 2 * step, step, 1), strides(&shape, 2 * step, step, 0)],
                false => [strides(&shape, step, 0, 0), strides(&shape, step, 0, 0)],
            });
            self.first_legal(kernel, conditions, gaps, |all, strides| {
                all.places[index].strides = strides
            });
            for (buffer, align) in aligns.iter().enumerate().filter(|_| style != Style::Tight) {
                let Some(shape) = byte_shape(kernel, index, buffer, &self.dims) else { continue };
                let spaced = |gap| match is_loose {
                    true => {
                        interleaved(&shape, shape[shape.len() - 1].next_multiple_of(*align) + gap)
                    }
                    false => strides(&shape, *align, gap, 0),
                };
                let gaps = steps().map(|step| spaced(step * align));
                self.first_legal(kernel, conditions, gaps, |all, strides| {
                    all.places[index].buffer_strides[buffer] = strides
                });
            }
            for (buffer, align) in aligns.into_iter().enumerate().filter(|_| is_loose) {
                let offsets = steps().map(|step| step * align * shift);
                self.first_legal(kernel, conditions, offsets, |all, offset| {
                    all.places[index].offsets[buffer] = offset;
                });
            }
            let is_input = kernel.params.get(index).is_some_and(|param| !param.is_mut);
            if style == Style::Broadcast && is_input && shape.len() > 1 {
                self.first_legal(kernel, conditions, [0], |all, zero| {
                    all.places[index].strides[0] = zero
                });
            }
        }
        if style == Style::InPlace {
            self.first_legal(kernel, conditions, overwritable(kernel), |all, param| {
                all.places[param] = all.places[kernel.params.len()].clone();
                all.overwritten = Some(param);
            });
        }
    }

    fn first_legal<T>(
        &mut self,
        kernel: &Kernel,
        conditions: &[Formula],
        choices: impl IntoIterator<Item = T>,
        apply: impl Fn(&mut Placement, T),
    ) {
        let mut tries = choices.into_iter().map(|choice| {
            let mut changed = self.clone();
            apply(&mut changed, choice);
            changed
        });
        if let Some(legal) = tries.find(|changed| changed.broken(kernel, conditions) == 0) {
            *self = legal;
        }
    }

    /// The parameters that have a stride of 0, whose data must therefore repeat.
    pub(super) fn broadcast_params(&self, kernel: &Kernel) -> Vec<ParamId> {
        let repeats = |&param: &ParamId| {
            let shape = kernel.shape(&kernel.params[param].dims, &self.dims);
            self.places[param].strides.first() == Some(&0) && elements(&shape) > 0
        };
        (0..kernel.params.len()).filter(repeats).collect()
    }
}

/// The parameters that have the one result's type, and are read only to make the same element of it.
fn overwritable(kernel: &Kernel) -> impl Iterator<Item = ParamId> {
    (0..kernel.params.len()).filter(move |&index| {
        let (param, [result]) = (&kernel.params[index], &kernel.results[..]) else { return false };
        !param.dims.is_empty()
            && param.dims == result.dims
            && param.storage == Storage::Dense(result.elem)
            && kernel.parts.iter().any(|part| part.reads().contains(&index))
            && kernel.may_alias_result(index)
    })
}
