//! The arguments that describe a model.

use crate::session::Session;
use gemmc_dsl::model::Kernel;
use gemmc_harness::model::{self, Load, Shape, Transformer};
use gemmc_harness::{DimList, Error, Result};
use std::path::PathBuf;

/// A prompt's length where only the batch is given.
const INPUT_LENGTH: u64 = 512;

fn size() -> clap::builder::RangedU64ValueParser {
    clap::value_parser!(u64).range(1..=1 << 20)
}

#[derive(clap::Args)]
#[command(next_help_heading = "A model")]
#[command(group = clap::ArgGroup::new("description").args(["model", "heads"]))]
pub struct ModelArgs {
    /// A GGUF or safetensors checkpoint, a Hugging Face config.json, or a folder that holds one
    #[arg(long, value_name = "FILE", visible_aliases = ["gguf", "config"])]
    model: Option<PathBuf>,
    /// Attention heads
    #[arg(long, value_parser = size(), requires_all = ["head_size", "inter_size", "vocab"])]
    heads: Option<u64>,
    /// Key-value heads [default: as many as --heads]
    #[arg(long, value_parser = size(), requires = "heads")]
    kv_heads: Option<u64>,
    /// The size of one head
    #[arg(long, value_parser = size(), requires = "heads")]
    head_size: Option<u64>,
    /// The width of the feed-forward layers
    #[arg(long, value_parser = size(), requires = "heads")]
    inter_size: Option<u64>,
    /// The size of the vocabulary
    #[arg(long, value_parser = size(), requires = "heads")]
    vocab: Option<u64>,
    /// Sequences at once [default: every M from 1 to 4096]
    #[arg(long, value_parser = size(), requires = "description", conflicts_with = "dims")]
    batch: Option<u64>,
    /// Beams for each sequence [default: 1]
    #[arg(long, value_parser = size(), requires = "description", conflicts_with = "dims")]
    beam: Option<u64>,
    /// Tokens in a prompt [default: 512]
    #[arg(long, value_parser = size(), requires = "description", conflicts_with = "dims")]
    max_input_len: Option<u64>,
    /// Devices that split each layer between them
    #[arg(long, value_parser = size(), requires = "description")]
    tp: Option<u64>,
    /// Only kernels whose activations have this type
    #[arg(long, value_parser = ["f32", "f16", "bf16", "fp8"])]
    dtype: Option<String>,
}

impl ModelArgs {
    pub fn is_given(&self) -> bool {
        self.model.is_some() || self.heads.is_some()
    }

    /// The model's products, if a model was described.
    pub fn shapes(&self, dims: &[DimList], session: &Session) -> Result<Option<Vec<Shape>>> {
        let devices = self.tp.unwrap_or(1);
        let transformer = match (&self.model, self.heads, self.head_size, self.vocab) {
            (Some(path), ..) => {
                let (program, observer) = (&session.program, session.compiler.observer);
                return model::shapes_of(path, &self.load(dims)?, devices, program, observer)
                    .map(Some);
            }
            (None, Some(heads), Some(head_size), Some(vocab)) => {
                let (hidden, kv_heads, inter_size) =
                    (heads * head_size, self.kv_heads.unwrap_or(heads), self.inter_size);
                Transformer { hidden, heads, kv_heads, head_size, inter_size, vocab, experts: None }
            }
            _ => return Ok(None),
        };
        transformer.shapes(&self.load(dims)?, devices).map(Some)
    }

    fn load(&self, dims: &[DimList]) -> Result<Load> {
        Ok(match (self.batch, self.beam, self.max_input_len) {
            _ if !dims.is_empty() => Load::Rows(rows_of(dims)?),
            (None, None, None) => Load::Any,
            (batch, beam, length) => Load::Serving {
                batch: batch.unwrap_or(1),
                beam: beam.unwrap_or(1),
                input_length: length.unwrap_or(INPUT_LENGTH),
            },
        })
    }

    pub fn has_dtype(&self, kernel: &Kernel) -> bool {
        let Some([activations, _]) = model::operand_types(kernel) else {
            return self.dtype.is_none();
        };
        match self.dtype.as_deref() {
            Some("fp8") => ["e4m3", "e5m2"].contains(&&*activations),
            dtype => dtype.is_none_or(|dtype| dtype == activations),
        }
    }
}

/// The values of M in lists that go with a model, which gives every other size.
pub fn rows_of(dims: &[DimList]) -> Result<Vec<u64>> {
    dims.iter().try_for_each(|list| list.require_known("a model", &["M".into()]))?;
    let rows: Vec<u64> =
        dims.iter().filter_map(|list| list.sizes_of("M")).flatten().copied().collect();
    if rows.contains(&0) { Err(Error::Input("M must be at least 1".into())) } else { Ok(rows) }
}
