//! Hugging Face's `config.json`.

use super::{Experts, Transformer};
use crate::{Error, Result};
use serde_json::Value;
use std::fs::File;
use std::io::Read;
use std::path::Path;

const MAX_BYTES: u64 = 16 << 20;
/// Far above any model, and low enough that no product of sizes overflows.
const MAX_SIZE: u64 = 1 << 24;

impl Transformer {
    /// Reads a Hugging Face `config.json`. Of a multimodal model, it reads the text model.
    pub fn from_config(path: &Path) -> Result<Transformer> {
        let mut text = String::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_string(&mut text));
        let parsed = read.map_err(|why| why.to_string()).and_then(|_| parse(&text));
        parsed.map_err(|why| Error::Input(format!("cannot use {}: {why}", path.display())))
    }
}

fn parse(text: &str) -> Result<Transformer, String> {
    let root: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|why| why.to_string())?;
    let config = root.get("text_config").filter(|inner| inner.is_object()).unwrap_or(&root);
    if config.get("kv_lora_rank").is_some_and(|rank| !rank.is_null()) {
        return Err(
            "its attention is latent (`kv_lora_rank`), whose shapes only its GGUF file gives"
                .into(),
        );
    }
    // Families of models call one size by different names. Zero and null both mean none.
    let optional = |keys: &[&str]| {
        let given = keys.iter().filter_map(|key| Some((key, config.get(key).or(root.get(key))?)));
        let size = given.into_iter().find(|(_, value)| !value.is_null() && **value != 0).map(
            |(key, value)| {
                let size = value.as_u64().filter(|&size| size <= MAX_SIZE);
                size.ok_or(format!("`{key}` must be a whole number up to {MAX_SIZE}, not {value}"))
            },
        );
        size.transpose()
    };
    let required = |keys: &[&str]| optional(keys)?.ok_or(format!("it does not give `{}`", keys[0]));

    let hidden = required(&["hidden_size", "n_embd", "d_model", "n_embed"])?;
    let heads = required(&["num_attention_heads", "n_head", "n_heads", "decoder_attention_heads"])?;
    let has_one_kv_head =
        config["multi_query"] == true && config["new_decoder_architecture"] != true;
    let kv_heads =
        optional(&["num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"])?;
    let head_size = optional(&["head_dim", "kv_channels", "d_kv"])?
        .or(hidden.is_multiple_of(heads).then_some(hidden / heads));
    let inter_size = optional(&[
        "intermediate_size",
        "n_inner",
        "ffn_dim",
        "ffn_hidden_size",
        "decoder_ffn_dim",
        "d_ff",
    ])?;
    let inter_size = inter_size.unwrap_or(4 * hidden);
    let experts = optional(&["num_local_experts", "num_experts", "n_routed_experts"])?
        .filter(|&count| count > 1);
    let experts = experts.map(|count| -> Result<_, String> {
        let inter_size = optional(&["moe_intermediate_size"])?.unwrap_or(inter_size);
        Ok(Experts {
            count,
            taken: required(&["num_experts_per_tok", "experts_per_token"])?,
            inter_size,
        })
    });
    let experts = experts.transpose()?;
    let dense_layers = optional(&["first_k_dense_replace"])?.map(|_| inter_size);
    let beside_experts = optional(&["shared_expert_intermediate_size"])?.or(dense_layers);
    Ok(Transformer {
        hidden,
        heads,
        kv_heads: if has_one_kv_head { 1 } else { kv_heads.unwrap_or(heads) },
        head_size: head_size.ok_or(format!(
            "it does not give `head_dim`, and {heads} heads do not divide {hidden}"
        ))?,
        inter_size: if experts.is_some() { beside_experts } else { Some(inter_size) },
        vocab: required(&["vocab_size", "padded_vocab_size"])?,
        experts,
    })
}
