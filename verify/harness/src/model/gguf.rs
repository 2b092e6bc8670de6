//! The weights of a GGUF file, by llama.cpp's names. Only the header is read.

use super::Weight;
use super::transformer::share;
use crate::files::{Stored, TensorFile};
use crate::{Error, Result};
use std::path::Path;

/// Every matrix that a token is multiplied by, in the file's order, as one of `devices` holds it.
/// A name has no layer number.
pub fn weights_of(path: &Path, devices: u64) -> Result<Vec<Weight>> {
    let index = TensorFile::open(path)?.index;
    let taken = index.integers.iter().find(|(key, _)| key.ends_with(".expert_used_count"));
    let mut tensors: Vec<(&String, &Stored)> = index.tensors.iter().collect();
    tensors.sort_by_key(|(_, stored)| stored.offset);
    // Embeddings are looked up, unless they also give the logits.
    let logits = if index.tensors.contains_key("output.weight") { "output" } else { "token_embd" };
    let mut weights = Vec::new();
    for (full_name, stored) in tensors {
        let Some(name) = full_name.strip_suffix(".weight") else { continue };
        let gives_logits = name == logits;
        let (n, k, routing) = match (&stored.shape[..], taken) {
            _ if stored.shape.contains(&0) => continue,
            _ if !gives_logits
                && ["embd", "norm", "conv"].iter().any(|part| name.contains(part)) =>
            {
                continue;
            }
            (&[n, k], _) => (n, k, None),
            (&[experts, n, k], Some((_, &taken))) if name.ends_with("_exps") => {
                (n, k, Some([experts, taken.max(1)]))
            }
            _ => continue,
        };
        let part = |size| share(&format!("the size of `{full_name}`"), size, devices);
        let (n, k) = match name {
            _ if name.contains("attn_output") || name.contains("ffn_down") => (n, part(k)?),
            _ if name.contains("ffn_gate_inp") => (n, k),
            _ if gives_logits => (n.div_ceil(devices), k),
            _ => (part(n)?, k),
        };
        let name = name
            .strip_prefix("blk.")
            .and_then(|rest| rest.split_once('.'))
            .map_or(name, |(_, own)| own);
        weights.push(Weight {
            name: name.into(),
            n,
            k,
            format: Some(stored.kind.to_string()),
            routing,
            gives_logits,
        });
    }
    if weights.is_empty() {
        return Err(Error::Input(format!("{} holds no weight matrix", path.display())));
    }
    weights.sort_by_key(|weight| weight.gives_logits);
    Ok(weights)
}
