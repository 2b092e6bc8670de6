//! Matrices on the device, as the file stores them. A file chooses each one's format, so these
//! launches are untyped.

use crate::Result;
use gemmc::runtime::bundle::Storage;
use gemmc::runtime::{Args, Operand};
use gemmc::{Buffer, Device, Kernel, Tensor, View, Workspace, gemm};
use gemmc_checkpoint::TensorFile;
use std::collections::HashMap;

/// Any other GGUF type needs only its name added to the list.
fn load_kernel(device: &Device, format: &str) -> Result<Kernel> {
    macro_rules! one_of {
        ($($name:ident)*) => {
            match format {
                $(stringify!($name) => gemm! { use "examples/llama/linear.gemm"; linear<$name> }
                    .load(device)?.untyped().clone(),)*
                _ => return Err(format!("this example has no kernel for {format}").into()),
            }
        };
    }
    Ok(one_of!(f16 q4_k q5_0 q6_k q8_0))
}

/// Loads matrices, and each format's kernel once.
pub struct Loader<'f> {
    pub device: &'f Device,
    pub file: &'f TensorFile,
    pub kernels: HashMap<String, Kernel>,
}

impl Loader<'_> {
    pub fn matrix(&mut self, name: &str, rows: usize, columns: usize) -> Result<Matrix> {
        let (stored, bytes) = self.file.tensor(name)?;
        if stored.shape != [rows as u64, columns as u64] || bytes.is_empty() {
            return Err(
                format!("`{name}` has shape {:?}, not [{rows}, {columns}]", stored.shape).into()
            );
        }
        let format = stored.kind.to_string();
        if !self.kernels.contains_key(&format) {
            self.kernels.insert(format.clone(), load_kernel(self.device, &format)?);
        }
        Ok(Matrix {
            kernel: self.kernels[&format].clone(),
            bytes: self.device.upload(bytes)?,
            rows,
            columns,
        })
    }

    pub fn vector(&self, name: &str, length: usize) -> Result<Vec<f32>> {
        let (stored, bytes) = self.file.tensor(name)?;
        if stored.kind.to_string() != "f32" || stored.shape != [length as u64] {
            return Err(format!("`{name}` is not {length} values of f32").into());
        }
        Ok(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
    }
}

#[derive(Clone)]
pub struct Matrix {
    kernel: Kernel,
    bytes: Buffer,
    rows: usize,
    columns: usize,
}

impl Matrix {
    /// Multiplies each row of `x` by the matrix's transpose.
    pub fn apply(&self, x: &[f32]) -> Result<Vec<f32>> {
        let x = Tensor::upload(self.kernel.device(), [x.len() / self.columns, self.columns], x)?;
        self.product(&x, self.bytes.view(), self.rows)
    }

    /// One row's values, which are its product with the identity matrix.
    pub fn row(&self, index: usize, identity: &Tensor<f32>) -> Result<Vec<f32>> {
        if index >= self.rows {
            return Err(format!("there is no token {index}: the model has {}", self.rows).into());
        }
        let row_bytes = self.bytes.bytes() / self.rows as u64;
        self.product(identity, self.bytes.view().slice(index as u64 * row_bytes, row_bytes)?, 1)
    }

    fn product(&self, x: &Tensor<f32>, w: View, n: usize) -> Result<Vec<f32>> {
        let (kernel, device, [m, k]) = (&self.kernel, self.kernel.device(), x.shape());
        let dims = &kernel.dims(&[("M", m as u64), ("N", n as u64), ("K", k as u64)])?;
        let y = Tensor::<f32>::zeros(device, [m, n])?;
        let workspace = Workspace::new(device, kernel.chooser().workspace_bound(dims)?)?;
        let w = match kernel.signature().params[1].storage {
            Storage::Dense(_) => Operand::Dense(w),
            Storage::Packed { .. } => Operand::Packed(&[w]),
        };
        let params = &[Operand::Dense(x.storage().view()), w];
        let (result, workspace) = (y.storage().view(), Some(workspace.view()));
        kernel.launch(&device.stream(), &Args { dims, params, result, workspace })?;
        Ok(y.to_vec()?)
    }
}
