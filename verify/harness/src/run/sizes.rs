//! The sizes of a launch's dimensions, from what its tensors say.

use super::refuse;
use crate::fit::only_size;
use crate::{Result, Sizes};
use gemmc_bundle::{Input, PackedBuffer, Param, Signature};

/// The size of each dimension that is known so far, and where it came from.
#[derive(Clone)]
pub(super) struct KnownSizes<'s> {
    signature: &'s Signature,
    known: Vec<Option<(u64, String)>>,
}

impl<'s> KnownSizes<'s> {
    pub fn new(signature: &'s Signature) -> Self {
        KnownSizes { signature, known: vec![None; signature.dims.len() + signature.digits.len()] }
    }

    /// What is known of a parameter's shape.
    pub fn of(&self, param: &Param) -> Vec<Option<u64>> {
        param.dims.iter().map(|&dim| Some(self.known[dim as usize].as_ref()?.0)).collect()
    }

    pub fn set(&mut self, dim: u32, size: u64, origin: &str) -> Result<()> {
        let name = self.signature.dim_name(dim);
        match self.known[dim as usize].get_or_insert_with(|| (size, origin.into())) {
            (known, first) if *known != size => {
                refuse(format!("{name} is {known} in {first}, but {size} in {origin}"))
            }
            _ => Ok(()),
        }
    }

    pub fn set_shape(&mut self, param: &Param, shape: &[u64]) -> Result<()> {
        if shape.len() != param.dims.len() {
            let names: Vec<&str> =
                param.dims.iter().map(|&dim| self.signature.dim_name(dim)).collect();
            let (name, names) = (&param.name, names.join(", "));
            return refuse(format!(
                "`{name}` must have the dimensions [{names}], but its shape is {shape:?}"
            ));
        }
        let origin = format!("the shape of `{}`", param.name);
        param.dims.iter().zip(shape).try_for_each(|(&dim, &size)| self.set(dim, size, &origin))
    }

    pub fn buffer_bytes(&self, buffer: &PackedBuffer, guess: u64) -> u64 {
        let size = |dim: u32| self.known[dim as usize].as_ref().map_or(guess, |known| known.0);
        buffer.bytes.eval(&|input| if let Input::Dim(dim) = input { size(dim) as i64 } else { 0 })
            as u64
    }

    /// Works out a format's one unknown dimension, where just one size gives its buffers' lengths.
    pub fn infer(&mut self, param: &Param, buffers: &[PackedBuffer], wanted: u64) -> Result<()> {
        let unknown: Vec<u32> =
            param.dims.iter().copied().filter(|&dim| self.known[dim as usize].is_none()).collect();
        let [dim] = unknown[..] else { return Ok(()) };
        let total = |guess| {
            buffers
                .iter()
                .map(|buffer| self.buffer_bytes(buffer, guess))
                .fold(0, u64::saturating_add)
        };
        let origin = format!("the length of `{}`", param.name);
        only_size(total, wanted).map_or(Ok(()), |size| self.set(dim, size, &origin))
    }

    /// Once the dimensions are known, works out their digits, and checks those that shapes gave.
    pub fn derive_digits(&mut self) -> Result<()> {
        if self.signature.digits.is_empty() {
            return Ok(());
        }
        let (signature, all) = (self.signature, self.all()?);
        let origin = format!("the split at {}", Sizes::new(&signature.dims, &all));
        (all.len() as u32..self.known.len() as u32)
            .try_for_each(|dim| self.set(dim, signature.size_of(dim, &all), &origin))
    }

    pub fn all(&self) -> Result<Vec<u64>> {
        let sizes = self.known.iter().zip(&self.signature.dims).map(|(known, name)| match known {
            Some((size, _)) => Ok(*size),
            None => refuse(format!(
                "the tensors do not settle the size of {name}; give it with --dims {name}=SIZE"
            )),
        });
        sizes.collect()
    }
}
