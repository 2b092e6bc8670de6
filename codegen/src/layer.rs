//! Lets each part of a kernel be lowered as if it were a kernel of its own, whose temporaries are
//! parameters and whose target is the result. Its variants are then moved into the whole.

use crate::lower::Variant;
use crate::lower::problem::dim;
use gemmc_bundle::{self as bundle, Arg, Check, Formula, Input, Tensor};
use gemmc_dsl::model::{
    DimId, DimSize, Dims, Graph, Kernel, Output, ParamId, Part, Product, Split, Storage, Target,
};
use std::borrow::Cow;

/// The size of a dimension or a digit, from those that a launch passes.
pub fn size(dims: &Dims, id: DimId) -> Formula {
    match dims.sizes[id] {
        DimSize::Launch => dim(id),
        DimSize::Const(size) => size.into(),
        DimSize::First(split) => {
            let split = &dims.splits[split];
            size(dims, split.whole).ceil_div(elements(dims, &split.digits[1..]))
        }
    }
}

pub fn elements(dims: &Dims, ids: &[DimId]) -> Formula {
    ids.iter().fold(Formula::Const(1), |count, &id| count * size(dims, id))
}

/// The need that nothing lies past the end of a split.
pub fn is_exact(dims: &Dims, Split { whole, digits, .. }: &Split) -> Check {
    let names = Vec::from_iter(digits.iter().map(|&digit| &*dims.names[digit]));
    let text = format!("{} is exactly {}", dims.names[*whole], names.join(" * "));
    Check { holds: size(dims, *whole).equals(elements(dims, digits)), text }
}

/// The tensors that a part's launches see. A general part's have no `dot` between them.
pub fn frame<'k>(kernel: &'k Kernel, part: &'k Part) -> Cow<'k, Product> {
    let general = || {
        let Output { elem, dims, .. } = kernel.output(part.target);
        let is_repacked = |&id: &ParamId| {
            matches!(kernel.params[id].storage, Storage::Packed { repacked: true, .. })
        };
        Cow::Owned(Product {
            name: kernel.name.clone(),
            dims: kernel.all_dims.names.clone(),
            params: [&kernel.params[..], &kernel.temporaries].concat(),
            shared: (0..kernel.params.len()).filter(is_repacked).collect(),
            sections: Default::default(),
            result_elem: elem,
            result_dims: dims,
            dots: Vec::new(),
            summed: 0,
            epilogue: Graph { nodes: Vec::new(), root: 0 },
            schedule: kernel.schedule.clone(),
        })
    };
    part.product().map_or_else(general, Cow::Borrowed)
}

/// The frame that decides a parameter's layout.
pub fn reader(kernel: &Kernel, param: ParamId) -> Cow<'_, Product> {
    let reader = kernel.parts.iter().find(|part| part.reads().contains(&param));
    frame(kernel, reader.unwrap_or(&kernel.parts[0]))
}

/// What the names of a part's variants start with.
pub fn prefix(kernel: &Kernel, part: usize) -> String {
    if kernel.parts.len() > 1 { format!("p{}.", part + 1) } else { String::new() }
}

/// The elements in a temporary from the dimension `axis` on. Its rows start at multiples of 16 bytes.
fn span(kernel: &Kernel, id: ParamId, axis: usize) -> Formula {
    let (Output { elem, dims, .. }, all) = (kernel.output(Target::Param(id)), &kernel.all_dims);
    let Some((&last, outer)) = dims[axis..].split_last() else { return Formula::Const(1) };
    elements(all, outer) * size(all, last).round_up(16 / elem.bytes())
}

pub fn parts(kernel: &Kernel) -> Vec<bundle::Part> {
    let part = |part: &Part| {
        let Output { elem, dims, .. } = kernel.output(part.target);
        let temporary_bytes = match part.target {
            Target::Param(id) if id >= kernel.params.len() => span(kernel, id, 0) * elem.bytes(),
            _ => Formula::Const(0),
        };
        bundle::Part { elements: elements(&kernel.all_dims, &dims), temporary_bytes }
    };
    kernel.parts.iter().filter(|_| kernel.product().is_none()).map(part).collect()
}

/// Where a part's tensors are in the whole kernel.
pub struct Placement<'k> {
    pub kernel: &'k Kernel,
    pub part: usize,
}

impl Placement<'_> {
    pub fn variant(&self, mut variant: Variant) -> Variant {
        if self.kernel.product().is_some() {
            return variant;
        }
        variant.rewrite(|formula| formula.substitute(&|input| self.input(input)));
        variant.needs.retain(|need| need.holds != Formula::TRUE);
        variant.steps.iter_mut().flat_map(|step| &mut step.args).for_each(|arg| self.arg(arg));
        Variant { part: self.part as u32, ..variant }
    }

    /// The caller's tensor, or else the temporary.
    fn tensor(&self, own: Tensor) -> Result<Tensor, ParamId> {
        let id = match (own, self.kernel.parts[self.part].target) {
            (Tensor::Param(id), _) => id as usize,
            (Tensor::Result(_), Target::Param(id)) => id,
            (Tensor::Result(_), Target::Result(index)) => return Ok(Tensor::Result(index as u32)),
        };
        if id < self.kernel.params.len() { Ok(Tensor::Param(id as u32)) } else { Err(id) }
    }

    fn arg(&self, arg: &mut Arg) {
        match arg {
            Arg::Buffer { tensor, .. } => match self.tensor(*tensor) {
                Ok(outer) => *tensor = outer,
                Err(id) => {
                    let before =
                        self.kernel.parts.iter().take_while(|it| it.target != Target::Param(id));
                    *arg = Arg::Temporary(before.count() as u32);
                }
            },
            Arg::TensorMap(map) => self.arg(&mut map.base),
            Arg::U32(_)
            | Arg::Wide(_)
            | Arg::Repacked { .. }
            | Arg::Workspace
            | Arg::Scalar(_)
            | Arg::Temporary(_) => {}
        }
    }

    fn input(&self, input: Input) -> Option<Formula> {
        let (kernel, dims) = (self.kernel, &self.kernel.all_dims);
        Some(match input {
            Input::Dim(id) => size(dims, id as usize),
            Input::Stride { tensor, axis } => match self.tensor(tensor) {
                Ok(tensor) => Input::Stride { tensor, axis }.into(),
                Err(id) => {
                    let is_single = size(dims, kernel.tensor(id).dims[axis as usize]).equals(1);
                    is_single.equals(0) * span(kernel, id, axis as usize + 1)
                }
            },
            Input::Alignment { tensor, buffer } => match self.tensor(tensor) {
                Ok(tensor) => Input::Alignment { tensor, buffer }.into(),
                Err(_) => 256.into(),
            },
            Input::Gap { .. }
            | Input::Processors
            | Input::Bandwidth
            | Input::Capability
            | Input::Price(_) => {
                return None;
            }
        })
    }
}
