//! Converting a `repacked` parameter between its declared bytes and the target's layout.

use crate::args::Facts;
use crate::backend::Region;
use crate::error::list;
use crate::{Buffer, Device, Error, Kernel, Operand, Result, View, launch, validate};
use gemmc_bundle::{Arg, Direction, Layout, PackedBuffer, RepackedBytes, Storage};

/// A tensor in the order that the compiler derived for a target. Any kernel whose layout has the
/// same name and version can read it.
#[derive(Clone, Debug)]
pub struct Repacked {
    /// The layout's name.
    pub layout: String,
    /// The layout's version.
    pub version: u32,
    /// The size of each of the parameter's dimensions.
    pub shape: Vec<u64>,
    /// The layout's buffers.
    pub buffers: Vec<Buffer>,
}

impl Repacked {
    /// Puts on `device` a tensor that was repacked on the host, or cached.
    pub fn upload(device: &Device, bytes: &RepackedBytes) -> Result<Repacked> {
        let buffers = bytes.buffers.iter().map(|it| device.upload(it)).collect::<Result<_>>()?;
        let (layout, shape) = (bytes.layout.clone(), bytes.shape.clone());
        Ok(Repacked { layout, version: bytes.version, shape, buffers })
    }

    /// A copy on the host, to cache.
    pub fn download(&self) -> Result<RepackedBytes> {
        let buffers = self.buffers.iter().map(Buffer::to_vec).collect::<Result<_>>()?;
        let (layout, shape) = (self.layout.clone(), self.shape.clone());
        Ok(RepackedBytes { layout, version: self.version, shape, buffers })
    }

    pub(crate) fn require_fit(&self, layout: &Layout, facts: &Facts) -> Result<()> {
        let param = &facts.signature.params[layout.param as usize];
        let shape = || param.dims.iter().map(|&dim| facts.dim(dim));
        if self.layout != layout.name || self.version != layout.version {
            return Err(Error::Kind {
                name: param.name.clone(),
                expected: format!("in layout `{}` version {}", layout.name, layout.version),
                found: format!("`{}` version {}", self.layout, self.version),
            });
        }
        if !shape().eq(self.shape.iter().copied()) {
            let (name, made, used) = (&param.name, list(&self.shape), list(shape()));
            let problem = format!("`{name}` was repacked as [{made}], but is used as [{used}]");
            return Err(Error::Shape { kernel: facts.signature.name.clone(), problem });
        }
        Ok(())
    }
}

impl Kernel {
    /// Converts the declared buffers of the `repacked` parameter called `param`, whose own
    /// dimensions have the sizes in `shape`, and waits for the result.
    pub fn repack(&self, param: &str, shape: &[u64], declared: &[View]) -> Result<Repacked> {
        let index = self.layout_index(param)?;
        let buffers = self.convert(index, Direction::Pack, shape, Operand::Packed(declared))?;
        let Layout { name, version, .. } = &self.build().layouts[index];
        Ok(Repacked { layout: name.clone(), version: *version, shape: shape.to_vec(), buffers })
    }

    /// Like [`repack`](Self::repack), with the same resulting bytes, but on the calling thread.
    pub fn repack_on_host(
        &self,
        param: &str,
        shape: &[u64],
        declared: &[&[u8]],
    ) -> Result<RepackedBytes> {
        Ok(self.build().layouts[self.layout_index(param)?].pack_bytes(shape, declared)?)
    }

    /// The declared buffers that `repacked` was made from.
    pub fn unpack(&self, param: &str, repacked: &Repacked) -> Result<Vec<Buffer>> {
        let index = self.layout_index(param)?;
        self.convert(index, Direction::Unpack, &repacked.shape, Operand::Repacked(repacked))
    }

    fn layout_index(&self, param: &str) -> Result<usize> {
        let name = |layout: &Layout| &self.signature().params[layout.param as usize].name;
        let names = || self.build().layouts.iter().map(name);
        names().position(|name| name == param).ok_or_else(|| Error::NotFound {
            what: "repacked parameter",
            name: param.into(),
            known: list(names()),
        })
    }

    fn convert(
        &self,
        index: usize,
        direction: Direction,
        shape: &[u64],
        source: Operand,
    ) -> Result<Vec<Buffer>> {
        let (device, chooser, layout) =
            (self.device(), self.chooser(), &self.build().layouts[index]);
        let param = &self.signature().params[layout.param as usize];
        validate::count(&param.name, "dimensions", param.dims.len(), shape.len())?;
        let signature = self.signature();
        let mut dims = vec![1; signature.dims.len() + signature.digits.len()];
        param.dims.iter().zip(shape).for_each(|(&dim, &size)| dims[dim as usize] = size);
        let facts = Facts {
            signature,
            problem: dims[..].into(),
            device: chooser.device,
            prices: &[],
            cache: None,
        };
        validate::of_param(&facts, param)?;
        if let Operand::Repacked(repacked) = source {
            repacked.require_fit(layout, &facts)?;
        }

        let declared: &[PackedBuffer] = match &param.storage {
            Storage::Packed { buffers, .. } => buffers,
            Storage::Dense(_) => &[],
        };
        let (steps, from, to) = match direction {
            Direction::Pack => (&layout.pack, declared, &layout.buffers[..]),
            Direction::Unpack => (&layout.unpack, &layout.buffers[..], declared),
        };
        let limit = |step| chooser.block_limit(step).or_else(|| chooser.grid_limit(step, &facts));
        if let Some(obstacle) = steps.iter().find_map(limit) {
            let reason = format!("it {obstacle}");
            return Err(Error::Unsuitable { variant: layout.name.clone(), reason });
        }
        let read = validate::packed(device, &facts, layout.param, from, &source)?;
        let allocate = |buffer: &PackedBuffer| device.alloc(facts.size(&buffer.bytes));
        let made = to.iter().map(allocate).collect::<Result<Vec<_>>>()?;
        let views: Vec<_> = made.iter().map(View::from).collect();
        let written = validate::packed(device, &facts, layout.param, to, &Operand::Packed(&views))?;

        let region = |arg: &Arg| match (arg, direction) {
            (&Arg::Buffer { buffer, .. }, Direction::Pack)
            | (&Arg::Repacked { buffer, .. }, Direction::Unpack) => read[buffer as usize],
            (&Arg::Buffer { buffer, .. } | &Arg::Repacked { buffer, .. }, _) => {
                written[buffer as usize]
            }
            _ => Region::default(),
        };
        let modules =
            self.load_steps(&self.loaded.conversions[index][direction as usize], steps)?;
        // The source may still be on its way, as after a `cudaMemcpy` from pageable memory.
        device.backend().wait()?;
        let stream = device.stream().without_overlap();
        // SAFETY: both sides were checked against the layout, and outlive the wait below.
        unsafe {
            launch::enqueue(
                &stream,
                steps.iter().zip(modules).zip(std::iter::repeat(false)),
                &facts,
                &mut Default::default(),
                &region,
                false,
            )?
        };
        stream.synchronize()?;
        Ok(made)
    }
}
