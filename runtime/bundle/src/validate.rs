//! Checks that a kernel's parts fit together, so that its readers can index without checking.

use crate::{
    Arg, Build, Error, Formula, Input, Kernel, Layout, MAX_FORMULA_DEPTH, PackedBuffer, Param,
    Signature, Step, Storage, Tensor, TensorMap, Variant,
};
use gemmc_element::Elem;

/// How many constants, inputs and operators one formula may have.
pub const MAX_FORMULA_TERMS: usize = 1 << 16;

const MAX_PARTS: usize = 1024;

/// `Err` completes the sentence "it has ..".
type Checked = Result<(), &'static str>;

fn ensure(holds: bool, otherwise: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn blame(checked: Checked, part: impl FnOnce() -> String) -> Result<(), Error> {
    checked.map_err(|fault| Error::Malformed(format!("{} has {fault}", part())))
}

impl Kernel {
    /// Checks every index, name and formula. It says nothing about what the programs do.
    pub fn validate(&self) -> Result<(), Error> {
        signature(&self.signature)?;
        self.builds.iter().try_for_each(|each| build(&self.signature, each))
    }
}

pub(crate) fn signature(signature: &Signature) -> Result<(), Error> {
    let scope = Scope { signature, layouts: &[], parts: 0, converting: None };
    blame(scope.signature(), || format!("`{}`", signature.name))
}

pub(crate) fn build(signature: &Signature, build: &Build) -> Result<(), Error> {
    let scope =
        Scope { signature, layouts: &build.layouts, parts: build.parts.len(), converting: None };
    let kernel = || format!("`{}` for {}", signature.name, build.arch);
    blame(plain_name(&build.arch), kernel)?;
    blame(
        scope.formulas(build.parts.iter().flat_map(|it| [&it.elements, &it.temporary_bytes])),
        kernel,
    )?;
    blame(ensure(build.parts.len() <= MAX_PARTS, "more than 1024 parts"), kernel)?;
    for layout in &build.layouts {
        let checked = Scope { converting: Some(layout), ..scope }.layout(layout);
        blame(checked, || format!("layout `{}` of {}", layout.name, kernel()))?;
    }
    let mut names = std::collections::HashSet::new();
    for variant in &build.variants {
        let checked = ensure(names.insert(&variant.name), "a namesake").and(scope.variant(variant));
        blame(checked, || format!("variant `{}` of {}", variant.name, kernel()))?;
    }
    let fits = build.tuned.iter().all(|entry| {
        entry.dims.len() == signature.dims.len() && (entry.variant as usize) < build.variants.len()
    });
    blame(ensure(fits, "a tuned entry that fits no variant"), kernel)
}

fn plain_name(name: &str) -> Checked {
    let plain = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    ensure(!name.is_empty() && name.chars().all(plain), "a name that is not plain")
}

fn elem(elem: Elem) -> Checked {
    ensure(Elem::from_name(&elem.to_string()).is_some(), "an unknown element type")
}

#[derive(Clone, Copy)]
struct Scope<'a> {
    signature: &'a Signature,
    layouts: &'a [Layout],
    parts: usize,
    /// The layout whose conversions are being checked.
    converting: Option<&'a Layout>,
}

impl Scope<'_> {
    fn signature(&self) -> Checked {
        let signature = self.signature;
        let passed = Signature { digits: Vec::new(), ..signature.clone() };
        Scope { signature: &passed, ..*self }
            .formulas(signature.digits.iter().map(|it| &it.size))?;
        for result in &signature.results {
            elem(result.elem)?;
            self.dims(&result.dims)?;
        }
        for param in &signature.params {
            self.dims(&param.dims)?;
            let is_dense = matches!(param.storage, Storage::Dense(_)) && !param.dims.is_empty();
            ensure(
                !param.is_mut || is_dense && !param.is_const,
                "a `mut` parameter that cannot be one",
            )?;
            match &param.storage {
                Storage::Dense(ty) => elem(*ty)?,
                Storage::Packed { buffers, .. } => self.buffers(buffers)?,
            }
        }
        self.formulas(signature.checks.iter().map(|check| &check.holds))
    }

    fn dims(&self, dims: &[u32]) -> Checked {
        let known =
            |&dim: &u32| (dim as usize) < self.signature.dims.len() + self.signature.digits.len();
        ensure(dims.iter().all(known), "an unknown dimension")
    }

    fn buffers(&self, buffers: &[PackedBuffer]) -> Checked {
        let aligned = |buffer: &PackedBuffer| buffer.align.is_power_of_two() && buffer.align <= 256;
        ensure(buffers.iter().all(aligned), "an alignment that is no power of two up to 256")?;
        self.formulas(buffers.iter().flat_map(|it| [&it.bytes].into_iter().chain(&it.row_bits)))
    }

    fn param(&self, index: u32) -> Result<&Param, &'static str> {
        self.signature.params.get(index as usize).ok_or("an unknown parameter")
    }

    fn layout_of(&self, param: u32) -> Option<&Layout> {
        self.converting.into_iter().chain(self.layouts).find(|layout| layout.param == param)
    }

    fn layout(&self, layout: &Layout) -> Checked {
        let repacked =
            matches!(self.param(layout.param)?.storage, Storage::Packed { repacked: true, .. });
        ensure(repacked, "a parameter that is not repacked")?;
        self.buffers(&layout.buffers)?;
        conversion(&layout.conversion)?;
        layout.pack.iter().chain(&layout.unpack).try_for_each(|step| self.step(step))
    }

    fn variant(&self, variant: &Variant) -> Checked {
        plain_name(&variant.name)?;
        let last = variant.part.saturating_add(variant.later_parts);
        ensure((last as usize) < self.parts.max(1), "an unknown part")?;
        self.formulas([&variant.when, &variant.cost, &variant.workspace])?;
        self.formulas(variant.needs.iter().map(|need| &need.holds))?;
        self.dims(&variant.geometry.row_dims)?;
        self.dims(&variant.geometry.column_dims)?;
        variant.numerics.operand_type.map_or(Ok(()), elem)?;
        variant.steps.iter().try_for_each(|step| self.step(step))
    }

    fn step(&self, step: &Step) -> Checked {
        ensure(step.threads > 0 && step.cluster > 0, "an empty block or cluster")?;
        ensure(matches!(step.args.first(), Some(Arg::U32(_))), "no block count as first argument")?;
        self.formulas([&step.blocks])?;
        step.args.iter().try_for_each(|arg| match arg {
            Arg::U32(formula) | Arg::Wide(formula) => self.formulas([formula]),
            Arg::Scalar(param) => {
                ensure(self.param(*param)?.dims.is_empty(), "a tensor as a scalar")
            }
            Arg::TensorMap(map) => self.tensor_map(map),
            address => self.address(address),
        })
    }

    fn address(&self, arg: &Arg) -> Checked {
        let converted = self.converting.map(|layout| layout.param);
        let (buffer, count) = match *arg {
            Arg::Workspace if converted.is_none() => (0, 1),
            Arg::Temporary(part) if converted.is_none() => (part, self.parts),
            Arg::Buffer { tensor: tensor @ Tensor::Result(_), buffer } if converted.is_none() => {
                (buffer, self.rank(tensor).map(|_| 1)?)
            }
            Arg::Repacked { param, buffer } if converted.is_none_or(|own| own == param) => {
                (buffer, self.layout_of(param).map_or(0, |layout| layout.buffers.len()))
            }
            Arg::Buffer { tensor: Tensor::Param(index), buffer }
                if converted.map_or(self.layout_of(index).is_none(), |own| own == index) =>
            {
                let param = self.param(index)?;
                match &param.storage {
                    Storage::Dense(_) => (buffer, param.dims.len().min(1)),
                    Storage::Packed { buffers, .. } => (buffer, buffers.len()),
                }
            }
            _ => (0, 0),
        };
        ensure((buffer as usize) < count, "an argument that names no buffer")
    }

    fn tensor_map(&self, map: &TensorMap) -> Checked {
        let rank = map.tile.len();
        let shaped = rank <= 5 && map.extents.len() == rank && map.strides.len() + 1 == rank;
        let known =
            matches!(map.elem_bytes, 1 | 2 | 4) && matches!(map.swizzle_bytes, 0 | 32 | 64 | 128);
        ensure(shaped && known, "a malformed tensor map")?;
        self.address(&map.base)?;
        self.formulas(&map.tile_lines)?;
        self.formulas(map.extents.iter().chain(&map.strides).chain([&map.offset]))
    }

    fn formulas<'f>(&self, formulas: impl IntoIterator<Item = &'f Formula>) -> Checked {
        formulas.into_iter().try_for_each(|formula| self.formula(formula, 1, &mut 0))
    }

    fn formula(&self, formula: &Formula, depth: usize, terms: &mut usize) -> Checked {
        *terms += 1;
        ensure(depth <= MAX_FORMULA_DEPTH, "a formula that nests more than 256 deep")?;
        ensure(*terms <= MAX_FORMULA_TERMS, "a formula of more than 65536 terms")?;
        match *formula {
            Formula::Apply(_, ref args) => {
                args.iter().try_for_each(|arg| self.formula(arg, depth + 1, terms))
            }
            Formula::Input(Input::Dim(dim)) => self.dims(&[dim]),
            Formula::Input(Input::Stride { tensor, axis }) => {
                ensure((axis as usize) < self.rank(tensor)?, "the stride of an unknown axis")
            }
            Formula::Input(Input::Gap { param, axis, .. }) => ensure(
                (axis as usize) < self.rank(Tensor::Param(param))?,
                "the stride of an unknown axis",
            ),
            Formula::Input(Input::Alignment { tensor, .. }) => self.rank(tensor).map(drop),
            Formula::Const(_)
            | Formula::Input(
                Input::Processors | Input::Bandwidth | Input::Capability | Input::Price(_),
            ) => Ok(()),
        }
    }

    fn rank(&self, tensor: Tensor) -> Result<usize, &'static str> {
        match tensor {
            Tensor::Param(param) => Ok(self.param(param)?.dims.len()),
            Tensor::Result(result) => {
                let result = self.signature.results.get(result as usize);
                Ok(result.ok_or("an unknown result")?.dims.len())
            }
        }
    }
}

fn conversion(conversion: &crate::Conversion) -> Checked {
    let digits = conversion.moves.iter().flat_map(|it| &it.places).flat_map(|place| &place.digits);
    let counts = digits.into_iter().all(|digit| digit.step > 0)
        && conversion.moves.iter().all(|it| (1..=32).contains(&it.bits))
        && conversion.sorting.is_none_or(|sorting| sorting.group > 0);
    ensure(counts, "a conversion that moves nothing")?;
    conversion.sorting.map_or(Ok(()), |sorting| elem(sorting.elem))
}
