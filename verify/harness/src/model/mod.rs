//! From a model's description to the products that running it takes.

mod config;
mod gguf;
mod open;
mod roles;
mod safetensors;
mod transformer;

pub use open::{shapes_of, weights_of};
pub use transformer::{Experts, Transformer};

use crate::Sizes;
use crate::bench::Product;
use crate::roles::Roles;
use gemmc_dsl::model::{Kernel, Storage};
use gemmc_element::Elem;

/// Numbers of rows for a model whose batches are not known. Any other is within reach of one.
const LADDER: [u64; 12] = [1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096];
/// Logits are computed for one token of each sequence, so never for more rows than this.
const MOST_SEQUENCES: u64 = 256;

/// The formats or element types of a weight.
#[derive(Clone, Debug, PartialEq)]
pub enum Formats {
    /// Only a kernel for this one computes it.
    Only(String),
    /// It is stored in one of these, but an engine may convert it to any other.
    Any(Vec<String>),
}

impl Formats {
    pub const UNKNOWN: Formats = Formats::Any(Vec::new());

    pub fn names(&self) -> &[String] {
        match self {
            Formats::Only(name) => std::slice::from_ref(name),
            Formats::Any(names) => names,
        }
    }
}

/// One weight matrix, or a stack of them.
#[derive(Clone, Debug, PartialEq)]
pub struct Weight {
    pub name: String,
    /// The heads that each have a matrix of their own.
    pub batch: u64,
    pub n: u64,
    pub k: u64,
    pub formats: Formats,
    /// The experts, and how many of them each token takes.
    pub routing: Option<[u64; 2]>,
    pub gives_logits: bool,
}

/// How many tokens go through the model at once.
#[derive(Clone, Debug, PartialEq)]
pub enum Load {
    /// `batch` prompts of `input_length` tokens, each continued in `beam` ways.
    Serving { batch: u64, beam: u64, input_length: u64 },
    /// Each of these numbers.
    Rows(Vec<u64>),
    /// From 1 to 4096.
    Any,
}

/// A product that a model needs.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub name: String,
    pub product: Product,
    pub formats: Formats,
    /// Its second operand is a weight, and not an activation.
    pub has_weight: bool,
}

impl Weight {
    pub fn shape(&self, rows: u64) -> Shape {
        let product = Product {
            routing: self.routing,
            ..Product::new(rows, self.n, self.k, [true, true]).batched(self.batch)
        };
        Shape { name: self.name.clone(), product, formats: self.formats.clone(), has_weight: true }
    }
}

impl Load {
    /// The products of `weights`, each once.
    pub fn shapes(&self, weights: &[Weight]) -> Vec<Shape> {
        let mut shapes: Vec<Shape> = Vec::new();
        for weight in weights {
            let rows = match self {
                &Load::Serving { batch, beam, input_length } => {
                    let context =
                        (!weight.gives_logits).then_some(("context.", batch * input_length));
                    context.into_iter().chain([("decode.", batch * beam)]).collect()
                }
                Load::Rows(rows) => rows.iter().map(|&rows| ("", rows)).collect(),
                Load::Any => {
                    let rows = LADDER
                        .into_iter()
                        .filter(|&rows| !weight.gives_logits || rows <= MOST_SEQUENCES);
                    Vec::from_iter(rows.map(|rows| ("", rows)))
                }
            };
            for (phase, rows) in rows {
                let shape = Shape { name: format!("{phase}{}", weight.name), ..weight.shape(rows) };
                if !shapes.contains(&shape) {
                    shapes.push(shape);
                }
            }
        }
        shapes
    }
}

impl Shape {
    /// Its sizes under their usual names.
    pub fn dims(&self) -> Sizes {
        let (extents, routing) = (self.product.extents, self.product.routing);
        let batch = (extents.batch > 1).then_some(("B", extents.batch));
        let routing =
            routing.into_iter().flat_map(|[experts, taken]| [("E", experts), ("S", taken)]);
        let all = batch
            .into_iter()
            .chain([("M", extents.m), ("N", extents.n), ("K", extents.k)])
            .chain(routing);
        Sizes(all.map(|(name, size)| (name.into(), size)).collect())
    }

    /// The sizes at which `kernel` computes it, if that is a kernel for such operands.
    pub fn dims_for(&self, kernel: &Kernel) -> Option<Vec<u64>> {
        let [_, second] = operand_types(kernel)?;
        let is_dense = Elem::from_name(&second).is_some();
        let is_batched = !Roles::of(kernel.product()?).batches.is_empty();
        let suits = !matches!(&self.formats, Formats::Only(format) if *format != second)
            && if self.has_weight {
                is_batched == (self.product.extents.batch > 1)
            } else {
                is_dense
            };
        suits.then(|| self.product.dims_for(kernel)).flatten()
    }
}

/// The format or element type of a kernel's activations, and of its weights. A layer has none.
pub fn operand_types(kernel: &Kernel) -> Option<[String; 2]> {
    Some(Roles::of(kernel.product()?).operands.map(|param| match &kernel.params[param].storage {
        Storage::Dense(elem) => elem.to_string(),
        Storage::Packed { format, .. } => format.name.clone(),
    }))
}
