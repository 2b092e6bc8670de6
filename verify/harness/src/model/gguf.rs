//! The matrices of a GGUF file. Only the headers are read.

use super::Formats;
use super::roles::{Facts, Matrix};
use gemmc_checkpoint::{Index, StoredKind, Value};

pub(super) fn matrices(index: &Index) -> Vec<Matrix> {
    let matrix = |(name, stored): (&str, &gemmc_checkpoint::Stored)| {
        let (count, n, k) = match stored.shape[..] {
            _ if matches!(stored.kind, StoredKind::Dense(elem) if !elem.is_float()) => return None,
            [n, k] => (None, n, k),
            [count, n, k] => (Some(count), n, k),
            _ => return None,
        };
        let formats = Formats::Only(stored.kind.to_string());
        Some(Matrix { name: name.strip_suffix(".weight")?.into(), count, n, k, formats })
    };
    index.in_order().into_iter().filter_map(matrix).collect()
}

pub(super) fn facts(index: &Index) -> Facts {
    // A size may be given for each layer, and is then 0 in layers that lack it.
    let size = |suffix: &str| {
        let (_, value) = index.metadata.0.iter().find(|(key, _)| key.ends_with(suffix))?;
        let size = match value {
            Value::Array(layers) => layers.iter().filter_map(|it| it.integer()).max(),
            one => one.integer(),
        };
        size.filter(|&size| size > 0)
    };
    Facts {
        taken: size(".expert_used_count"),
        kv_heads: size(".attention.head_count_kv").or(size(".attention.head_count")),
        output_groups: size(".attention.output_group_count"),
    }
}
