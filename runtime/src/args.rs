//! The arguments of a launch, and the facts about them that a bundle's formulas read.

use crate::{DeviceInfo, Repacked, View};
use gemmc_bundle::{Formula, Input, Operator, Signature, Storage, Tensor, ValueCache};

/// The value of one parameter.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// A tensor of plain elements.
    Dense(View<'a>),
    /// A format's buffers, in the order declared. For a `repacked` parameter they are its layout's,
    /// and the caller vouches that they were made by a layout of the same name and version.
    Packed(&'a [View<'a>]),
    /// What [`crate::Kernel::repack`] made.
    Repacked(&'a Repacked),
    /// A parameter with no dimensions.
    Scalar(f32),
}

impl<'a> Operand<'a> {
    pub(crate) fn view(&self, buffer: usize) -> Option<View<'a>> {
        match *self {
            Operand::Dense(view) => (buffer == 0).then_some(view),
            Operand::Packed(views) => views.get(buffer).copied(),
            Operand::Repacked(repacked) => repacked.buffers.get(buffer).map(View::from),
            Operand::Scalar(_) => None,
        }
    }

    pub(crate) fn views(&self) -> impl Iterator<Item = View<'a>> {
        (0..).map_while(|buffer| self.view(buffer))
    }
}

/// Everything that one launch is given.
#[derive(Clone, Copy, Debug)]
pub struct Args<'a, R = View<'a>> {
    /// The size of each of the signature's dimensions.
    pub dims: &'a [u64],
    /// One for each of the signature's parameters.
    pub params: &'a [Operand<'a>],
    /// Where the result goes: a view, or an array or slice with one for each result.
    pub result: R,
    /// Memory aligned to 256 bytes that was zeroed when it was made, and that no launch on another
    /// stream uses meanwhile. [`crate::Kernel::workspace_bytes`] says how much.
    pub workspace: Option<View<'a>>,
}

impl<'a> AsRef<[View<'a>]> for View<'a> {
    fn as_ref(&self) -> &[View<'a>] {
        std::slice::from_ref(self)
    }
}

/// What the choice of a variant depends on: a launch's [`Args`], or only its dimensions, which
/// stand for contiguous and fully aligned tensors.
#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    pub(crate) dims: &'a [u64],
    pub(crate) params: &'a [Operand<'a>],
    pub(crate) results: &'a [View<'a>],
}

impl<'a, 'v: 'a, R: AsRef<[View<'v>]>> From<&'a Args<'v, R>> for Problem<'a> {
    fn from(args: &'a Args<'v, R>) -> Problem<'a> {
        Problem { dims: args.dims, params: args.params, results: args.result.as_ref() }
    }
}

impl<'a> From<&'a [u64]> for Problem<'a> {
    fn from(dims: &'a [u64]) -> Problem<'a> {
        Problem { dims, params: &[], results: &[] }
    }
}

impl<'a> Problem<'a> {
    pub(crate) fn views(&self) -> impl Iterator<Item = View<'a>> {
        self.params.iter().flat_map(Operand::views).chain(self.results.iter().copied())
    }
}

/// A problem on a device: all that a formula can ask.
#[derive(Clone, Copy)]
pub(crate) struct Facts<'a> {
    pub signature: &'a Signature,
    pub problem: Problem<'a>,
    pub device: &'a DeviceInfo,
    pub prices: &'a [u32],
    pub cache: Option<&'a ValueCache>,
}

impl<'a> Facts<'a> {
    /// For work on variants' formulas, which are long. The rest are quicker without a cache.
    pub fn with_cache<T>(&self, work: impl FnOnce(&Facts) -> T) -> T {
        work(&Facts { cache: Some(&ValueCache::default()), ..*self })
    }

    pub fn eval(&self, formula: &Formula) -> i64 {
        formula.eval_cached(&|input| self.input(input), self.cache)
    }

    pub fn size(&self, formula: &Formula) -> u64 {
        self.eval(formula).max(0) as u64
    }

    /// The formula's value where the dimensions decide it, whatever the strides and alignments.
    pub fn by_dims(&self, formula: &Formula) -> Option<i64> {
        match formula {
            Formula::Input(Input::Stride { .. } | Input::Gap { .. } | Input::Alignment { .. }) => {
                None
            }
            Formula::Apply(Operator::Share, _) => {
                let is_open = |input: Input| self.by_dims(&input.into()).is_none();
                (!formula.reads(&is_open)).then(|| self.eval(formula))
            }
            Formula::Apply(op, args) => {
                match (op, self.by_dims(&args[0]), self.by_dims(&args[1])) {
                    (_, Some(a), Some(b)) => Some(op.apply(a, b)),
                    (Operator::And | Operator::Mul, a, b) => a.or(b).filter(|&known| known == 0),
                    _ => None,
                }
            }
            _ => Some(self.eval(formula)),
        }
    }

    pub fn input(&self, input: Input) -> i64 {
        let value = match input {
            Input::Dim(dim) => self.dim(dim),
            Input::Stride { tensor, axis } => self.stride(tensor, axis as usize),
            Input::Gap { param, buffer, axis } => {
                return self.gap(param, buffer, axis as usize).unwrap_or(0);
            }
            Input::Alignment { tensor, buffer } => {
                self.view(tensor, buffer).map_or(256, |view| view.region.alignment()).into()
            }
            Input::Price(index) => self.prices.get(index as usize).map_or(0, |&it| it.into()),
            Input::Processors => self.device.processors.into(),
            Input::Capability => self.device.capability.unwrap_or(0).into(),
            Input::Bandwidth => self.device.bandwidth.unwrap_or(0).into(),
        };
        value.min(i64::MAX as u64) as i64
    }

    pub fn dim(&self, dim: u32) -> u64 {
        self.signature.size_of(dim, self.problem.dims)
    }

    pub fn dims_of(&self, tensor: Tensor) -> &'a [u32] {
        self.signature.dims_of(tensor)
    }

    pub fn view(&self, tensor: Tensor, buffer: u32) -> Option<View<'a>> {
        match tensor {
            Tensor::Param(param) => self.problem.params.get(param as usize)?.view(buffer as usize),
            Tensor::Result(result) => self.problem.results.get(result as usize).copied(),
        }
    }

    pub fn stride(&self, tensor: Tensor, axis: usize) -> u64 {
        let dims = self.dims_of(tensor);
        if self.dim(dims[axis]) == 1 {
            return 0;
        }
        let given = self.view(tensor, 0).and_then(|view| view.strides.get(axis).copied());
        given.unwrap_or_else(|| self.elements(&dims[axis + 1..]))
    }

    /// [`Input::Gap`], where a stride is given and matters.
    fn gap(&self, param: u32, buffer: u32, axis: usize) -> Option<i64> {
        let given = *self.view(Tensor::Param(param), buffer)?.strides.get(axis)?;
        let own = &self.signature.params[param as usize];
        let Storage::Packed { buffers, .. } = &own.storage else { return None };
        let row = self.size(buffers.get(buffer as usize)?.row_bits.as_ref()?);
        let (stack, &[n, _]) = own.dims.split_last_chunk()?;
        let matrix = row.saturating_mul(self.dim(n)).div_ceil(8).saturating_mul(8);
        let inner = stack.get(axis + 1..);
        let contiguous = inner.map_or(row, |inner| matrix.saturating_mul(self.elements(inner)));
        let signed = |bits: u64| bits.min(i64::MAX as u64) as i64;
        (self.dim(own.dims[axis]) > 1).then(|| signed(given.saturating_mul(8)) - signed(contiguous))
    }

    pub fn elements(&self, dims: &[u32]) -> u64 {
        dims.iter().fold(1, |count, &dim| count.saturating_mul(self.dim(dim)))
    }

    /// Bytes in an element of a dense tensor; `None` for a format.
    pub fn elem_bytes(&self, tensor: Tensor) -> Option<u32> {
        self.signature.elem_of(tensor).map(|elem| elem.bytes())
    }

    /// Bytes from a dense tensor's first element to the end of its last.
    pub fn span(&self, tensor: Tensor) -> u64 {
        let dims = self.dims_of(tensor);
        let (elements, elem_bytes) = (self.elements(dims), self.elem_bytes(tensor).unwrap_or(0));
        if elements == 0 || self.view(tensor, 0).is_none_or(|view| view.strides.is_empty()) {
            return elements.saturating_mul(elem_bytes.into());
        }
        let reach = |(axis, &dim)| (self.dim(dim) - 1).saturating_mul(self.stride(tensor, axis));
        let elements = dims.iter().enumerate().map(reach).fold(1, u64::saturating_add);
        elements.saturating_mul(elem_bytes.into())
    }

    /// `M = 1, N = 64`, for a message.
    pub fn describe_dims(&self) -> String {
        let sizes = self.signature.dims.iter().zip(self.problem.dims);
        crate::error::list(sizes.map(|(name, size)| format!("{name} = {size}")))
    }
}
