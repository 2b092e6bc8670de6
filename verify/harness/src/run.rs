//! One launch on tensors from files. It needs only a signature, so it also serves bundles.

use crate::data::{Bytes, Inputs};
use crate::files::{Stored, StoredKind, TensorFile};
use crate::roles::elements;
use crate::staged::{Argument, Slot, Staged};
use crate::{DimList, Error, Result};
use gemmc_bundle::{Input, PackedBuffer, Param, Signature, Storage};
use gemmc_element::Elem;
use gemmc_runtime::Kernel;

/// The most bytes that a result may have, since the host holds all of it.
const MAX_RESULT_BYTES: u64 = 1 << 36;

/// Where a launch's tensors are.
#[derive(Default)]
pub struct Sources {
    /// Holds tensors named after the parameters, and `w.blocks` for a format's buffers.
    pub input: Option<TensorFile>,
    /// A parameter or one of its buffers, a file, and a tensor's name there. They come first.
    pub args: Vec<(String, TensorFile, String)>,
    /// The sizes that no shape gives.
    pub dims: DimList,
}

fn refuse<T>(message: String) -> Result<T> {
    Err(Error::Input(message))
}

/// The size of each dimension that is known so far, and where it came from.
struct KnownSizes<'s> {
    signature: &'s Signature,
    known: Vec<Option<(u64, String)>>,
}

impl KnownSizes<'_> {
    fn set(&mut self, dim: u32, size: u64, origin: &str) -> Result<()> {
        let name = &self.signature.dims[dim as usize];
        match self.known[dim as usize].get_or_insert_with(|| (size, origin.into())) {
            (known, first) if *known != size => {
                refuse(format!("{name} is {known} in {first}, but {size} in {origin}"))
            }
            _ => Ok(()),
        }
    }

    fn set_shape(&mut self, param: &Param, shape: &[u64]) -> Result<()> {
        if shape.len() != param.dims.len() {
            let names: Vec<&str> =
                param.dims.iter().map(|&dim| &*self.signature.dims[dim as usize]).collect();
            let (name, names) = (&param.name, names.join(", "));
            return refuse(format!(
                "`{name}` must have the dimensions [{names}], but its shape is {shape:?}"
            ));
        }
        let origin = format!("the shape of `{}`", param.name);
        param.dims.iter().zip(shape).try_for_each(|(&dim, &size)| self.set(dim, size, &origin))
    }

    fn buffer_bytes(&self, buffer: &PackedBuffer, guess: u64) -> u64 {
        let size = |dim: u32| self.known[dim as usize].as_ref().map_or(guess, |known| known.0);
        buffer.bytes.eval(&|input| if let Input::Dim(dim) = input { size(dim) as i64 } else { 0 })
            as u64
    }

    /// Works out a format's one unknown dimension, where just one size gives its buffers' lengths.
    fn infer(&mut self, param: &Param, buffers: &[PackedBuffer], found: &[Bytes]) -> Result<()> {
        let unknown: Vec<u32> =
            param.dims.iter().copied().filter(|&dim| self.known[dim as usize].is_none()).collect();
        let [dim] = unknown[..] else { return Ok(()) };
        let total = |guess| {
            buffers
                .iter()
                .map(|buffer| self.buffer_bytes(buffer, guess))
                .fold(0, u64::saturating_add)
        };
        let wanted: u64 = found.iter().map(Bytes::length).sum();
        let (mut low, mut high) = (0, 1 << 31);
        while low < high {
            let middle = (low + high) / 2;
            (low, high) = if total(middle) < wanted { (middle + 1, high) } else { (low, middle) };
        }
        match total(low) == wanted && total(low + 1) > wanted {
            true => self.set(dim, low, &format!("the length of `{}`", param.name)),
            false => Ok(()),
        }
    }

    fn all(&self) -> Result<Vec<u64>> {
        let sizes = self.known.iter().zip(&self.signature.dims).map(|(known, name)| match known {
            Some((size, _)) => Ok(*size),
            None => refuse(format!(
                "the tensors do not settle the size of {name}; give it with --dims {name}=SIZE"
            )),
        });
        sizes.collect()
    }
}

impl Sources {
    /// Reads every parameter, and checks its type and size against `signature`.
    pub fn inputs(&self, signature: &Signature) -> Result<Inputs> {
        self.require_known_args(signature)?;
        self.dims.require_known(&format!("`{}`", signature.name), &signature.dims)?;
        let mut sizes = KnownSizes { signature, known: vec![None; signature.dims.len()] };
        for (dim, name) in (0..).zip(&signature.dims) {
            self.dims
                .sizes_of(name)
                .into_iter()
                .flatten()
                .try_for_each(|&size| sizes.set(dim, size, "--dims"))?;
        }
        let params = signature.params.iter().map(|param| self.read(param, &mut sizes));
        let params = params.collect::<Result<Vec<_>>>()?;
        let packed = || {
            signature.params.iter().zip(&params).filter_map(|(param, found)| match &param.storage {
                Storage::Packed { buffers, .. } => Some((param, buffers, found)),
                Storage::Dense(_) => None,
            })
        };
        packed().try_for_each(|(param, buffers, found)| sizes.infer(param, buffers, found))?;
        let dims = sizes.all()?;
        for (param, buffers, found) in packed() {
            for (buffer, found) in buffers.iter().zip(found) {
                let (needed, found) = (sizes.buffer_bytes(buffer, 0), found.length());
                if needed != found {
                    let (name, dims) = (
                        format!("{}.{}", param.name, buffer.name),
                        crate::Sizes::new(&signature.dims, &dims),
                    );
                    return refuse(format!(
                        "`{name}` must have {needed} bytes at {dims}, but has {found}"
                    ));
                }
            }
        }
        Ok(Inputs { dims, params })
    }

    fn require_known_args(&self, signature: &Signature) -> Result<()> {
        let mut known = Vec::new();
        for param in &signature.params {
            known.push(param.name.clone());
            if let Storage::Packed { buffers, .. } = &param.storage {
                known
                    .extend(buffers.iter().map(|buffer| format!("{}.{}", param.name, buffer.name)));
            }
        }
        for (index, (name, ..)) in self.args.iter().enumerate() {
            if !known.contains(name) {
                return refuse(format!(
                    "`{}` has no parameter `{name}`; it has {}",
                    signature.name,
                    known.join(", ")
                ));
            }
            if self.args[..index].iter().any(|earlier| earlier.0 == *name) {
                return refuse(format!("--arg gives `{name}` twice"));
            }
        }
        Ok(())
    }

    /// The file and the name there of a parameter or buffer.
    fn locate<'s>(&'s self, name: &'s str) -> Result<(&'s TensorFile, &'s str)> {
        let given =
            self.args.iter().find(|arg| arg.0 == name).map(|(_, file, tensor)| (file, &tensor[..]));
        let found = given.or(self.input.as_ref().map(|file| (file, name)));
        found.map_or_else(|| refuse(format!("nothing gives `{name}`: use --input or --arg")), Ok)
    }

    fn read(&self, param: &Param, sizes: &mut KnownSizes) -> Result<Vec<Bytes>> {
        let (format, buffers) = match &param.storage {
            Storage::Packed { format, buffers, .. } => (format, buffers),
            &Storage::Dense(elem) => {
                let (file, name) = self.locate(&param.name)?;
                let (stored, bytes) = file.tensor(name)?;
                return Ok(vec![dense(param, elem, stored, bytes, sizes)?]);
            }
        };
        let whole = self.locate(&param.name).ok();
        let read = |buffer: &PackedBuffer| {
            let own = format!("{}.{}", param.name, buffer.name);
            let (stored, bytes) = match whole.filter(|_| self.args.iter().all(|arg| arg.0 != own)) {
                Some((file, name))
                    if buffers.len() == 1 && file.index.tensors.contains_key(name) =>
                {
                    file.tensor(name)?
                }
                Some((file, "")) => file.tensor(&buffer.name)?,
                Some((file, name)) => file.tensor(&format!("{name}.{}", buffer.name))?,
                None => self.locate(&own).and_then(|(file, name)| file.tensor(name))?,
            };
            if let StoredKind::Blocks(found) = stored.kind {
                // A format of the user's own may describe the same bytes under another name.
                let is_standard =
                    gemmc_dsl::Program::standard_format_names().any(|name| name == format);
                if is_standard && found != format {
                    return refuse(format!(
                        "`{}` must be {format}, but the tensor is {found}",
                        param.name
                    ));
                }
                sizes.set_shape(param, &stored.shape)?;
            }
            Ok(bytes.to_vec().into())
        };
        buffers.iter().map(read).collect()
    }
}

fn dense(
    param: &Param,
    elem: Elem,
    stored: &Stored,
    bytes: &[u8],
    sizes: &mut KnownSizes,
) -> Result<Bytes> {
    let bytes = Bytes::from(bytes.to_vec());
    // Scripts write a scalar in whatever type and with whatever ones in its shape come naturally.
    if param.dims.is_empty() && elements(&stored.shape) == 1 {
        let value = match (&stored.kind, <[u8; 8]>::try_from(bytes.pattern())) {
            (&StoredKind::Dense(found), _) => Some(bytes.element(found, 0)),
            (StoredKind::Other(name), Ok(wide)) if name == "F64" => Some(f64::from_le_bytes(wide)),
            (StoredKind::Other(name), Ok(wide)) if name == "I64" => {
                Some(i64::from_le_bytes(wide) as f64)
            }
            _ => None,
        };
        if let Some(value) = value.filter(|&value| elem.is_float() || elem.round(value) == value) {
            return Ok(Bytes::encode(elem, [value]));
        }
    }
    // numpy has no 8-bit floats and no bf16, so their bits travel as unsigned integers.
    let is_raw = matches!(elem, Elem::BF16 | Elem::E4M3 | Elem::E5M2 | Elem::E8M0)
        && stored.kind == StoredKind::Dense(Elem::UInt(elem.bits() as u8));
    if stored.kind != StoredKind::Dense(elem) && !is_raw {
        return refuse(format!(
            "`{}` must be {elem}, but the tensor is {}",
            param.name, stored.kind
        ));
    }
    sizes.set_shape(param, &stored.shape)?;
    Ok(bytes)
}

/// The shape of a launch's result.
pub fn result_shape(signature: &Signature, dims: &[u64]) -> Vec<u64> {
    signature.result_dims.iter().map(|&dim| dims[dim as usize]).collect()
}

/// Launches a loaded variant on contiguous copies of `inputs`, and gives the result's bytes.
pub fn launch(kernel: &Kernel, variant: usize, inputs: &Inputs) -> Result<Vec<u8>> {
    let (device, signature) = (kernel.device(), kernel.signature());
    let shape = result_shape(signature, &inputs.dims);
    let bytes = elements(&shape).saturating_mul(signature.result_elem.bytes().into());
    if bytes > MAX_RESULT_BYTES {
        return refuse(format!(
            "a result of shape {shape:?} is past the limit of {} GiB",
            MAX_RESULT_BYTES >> 30
        ));
    }
    let stage =
        |param| Argument::stage(kernel, inputs, param, &[], |_, bytes| Slot::upload(device, bytes));
    let workspace =
        kernel.chooser().workspace_bytes(&kernel.build().variants[variant], &inputs.dims[..])?;
    let staged = Staged {
        dims: inputs.dims.clone(),
        params: (0..signature.params.len()).map(stage).collect::<Result<_>>()?,
        result: device.alloc(bytes)?.into(),
        result_strides: Vec::new(),
        workspace: Some(device.alloc(workspace)?.into()),
    };
    staged.with_args(0, |args| kernel.launch_variant(variant, &device.stream(), args))?;
    Ok(staged.result.buffer.to_vec()?)
}
