//! Hugging Face's `config.json`. Of a multimodal model, the text model is read.

use super::{Experts, Transformer};
use crate::{Error, Result};
use serde_json::{Map, Value};
use std::fs::File;
use std::io::Read;
use std::path::Path;

const MAX_BYTES: u64 = 16 << 20;
/// Far above any model, and low enough that no product of sizes overflows.
const MAX_SIZE: u64 = 1 << 24;

// Families of models call one size by different names.
const HIDDEN: &[&str] = &["hidden_size", "n_embd", "d_model", "n_embed"];
const HEADS: &[&str] = &["num_attention_heads", "n_head", "n_heads", "decoder_attention_heads"];
const KV_HEADS: &[&str] =
    &["num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num", "kv_n_heads"];
const INTER: &[&str] =
    &["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "decoder_ffn_dim"];
const EXPERTS: &[&str] =
    &["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"];
const TAKEN: &[&str] =
    &["num_experts_per_tok", "experts_per_token", "moe_top_k", "moe_k", "top_k_experts"];

/// Parts of the names of keys that say nothing of any product's shape.
const HARMLESS: [&str; 19] = [
    "architectures",
    "bias",
    "cache",
    "drop",
    "dtype",
    "eps",
    "hidden_act",
    "hidden_layers",
    "init",
    "max_",
    "n_layer",
    "name",
    "pretraining_tp",
    "quantization",
    "rope",
    "sliding",
    "tie_",
    "token_id",
    "version",
];

pub(super) struct Config {
    /// The text model's keys, with those of its attention and feed-forward layers among them.
    keys: Map<String, Value>,
    /// Its family's defaults, if the family is known.
    defaults: Option<Map<String, Value>>,
    /// MLX's bits and group size: for the whole model, and under the name of any layer that differs.
    pub quantization: Value,
}

impl Config {
    pub fn read(path: &Path) -> Result<Config> {
        let mut text = String::new();
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES).read_to_string(&mut text));
        let parsed = read.map_err(|why| why.to_string()).and_then(|_| Config::parse(&text));
        parsed.map_err(|why| Error::Input(format!("cannot use {}: {why}", path.display())))
    }

    fn parse(text: &str) -> Result<Config, String> {
        // Python writes these, which JSON lacks. None is ever a size.
        let text = ["-Infinity", "Infinity", "NaN"]
            .iter()
            .fold(text.trim_start_matches('\u{feff}').to_owned(), |text, it| {
                text.replace(it, "null")
            });
        let root: Map<String, Value> =
            serde_json::from_str(&text).map_err(|why| why.to_string())?;
        let mut keys = root.get("text_config").and_then(Value::as_object).unwrap_or(&root).clone();
        for part in ["attn_config", "ffn_config"] {
            if let Some(Value::Object(inner)) = keys.remove(part) {
                keys.extend(inner.into_iter().filter(|(key, _)| key != "model_type"));
            }
        }
        if let Some(outer) = root.get("model_type") {
            keys.entry("model_type").or_insert(outer.clone());
        }
        let defaults = keys.get("model_type").and_then(Value::as_str).and_then(defaults_of);
        Ok(Config {
            keys,
            defaults,
            quantization: root.get("quantization").cloned().unwrap_or_default(),
        })
    }

    /// The first of `names` that has a value, with it. A default serves where none is present.
    fn get<'n>(&self, names: &[&'n str]) -> Option<(&'n str, &Value)> {
        let is_given = names.iter().any(|name| self.keys.contains_key(*name));
        let keys = if is_given { &self.keys } else { self.defaults.as_ref()? };
        names.iter().find_map(|&name| Some((name, keys.get(name).filter(|it| !it.is_null())?)))
    }

    /// Zero and null both mean none.
    pub fn size(&self, names: &[&str]) -> Result<Option<u64>, String> {
        let Some((name, value)) = self.get(names) else { return Ok(None) };
        let size = value.as_u64().filter(|&size| size <= MAX_SIZE);
        let wrong = || format!("`{name}` must be a whole number up to {MAX_SIZE}, not {value}");
        Ok(Some(size.ok_or_else(wrong)?).filter(|&size| size > 0))
    }

    fn required(&self, names: &[&str]) -> Result<u64, String> {
        self.size(names)?.ok_or(format!("it does not give `{}`", names[0]))
    }

    fn is_set(&self, name: &str) -> bool {
        self.get(&[name]).is_some_and(|(_, value)| *value == true)
    }

    /// How many experts each token takes.
    pub fn taken(&self) -> Result<Option<u64>, String> {
        self.size(TAKEN)
    }

    pub fn kv_heads(&self) -> Result<Option<u64>, String> {
        if self.is_set("multi_query") && !self.is_set("new_decoder_architecture") {
            return Ok(Some(1));
        }
        let shares = self.get(&["multi_query_attention"]).is_none_or(|(_, value)| *value == true);
        Ok(self.size(KV_HEADS)?.filter(|_| shares).or(self.size(HEADS)?))
    }

    /// Refuses a model that may have products which [`Config::transformer`] does not know of.
    fn require_plain(&self) -> Result<(), String> {
        let others = ["head_dim", "vocab_size", "moe_intermediate_size"];
        let known = [HIDDEN, HEADS, KV_HEADS, INTER, EXPERTS, TAKEN, &others].concat();
        let is_unknown = |key: &&String| {
            !known.contains(&key.as_str()) && !HARMLESS.iter().any(|part| key.contains(part))
        };
        match (self.keys.get("model_type"), &self.defaults) {
            (Some(name), None) => {
                return Err(format!("the layers of a {name} model are not known"));
            }
            (None, _) => {
                if let Some(key) = self.keys.keys().find(is_unknown) {
                    return Err(format!("it has no `model_type` to say what `{key}` means"));
                }
            }
            _ => {}
        }
        for (key, usual) in [("word_embed_proj_dim", HIDDEN), ("encoder_ffn_dim", INTER)] {
            if self.size(&[key])?.is_some_and(|size| Ok(Some(size)) != self.size(usual)) {
                return Err(format!("its `{key}` gives it layers of another width"));
            }
        }
        Ok(())
    }

    pub fn transformer(&self) -> Result<Transformer, String> {
        self.require_plain()?;
        let (hidden, heads) = (self.required(HIDDEN)?, self.required(HEADS)?);
        let head_size = self.size(&["head_dim", "kv_channels"])?;
        let head_size = head_size.or(hidden.is_multiple_of(heads).then_some(hidden / heads));
        let inter_size = match (self.size(INTER)?, self.size(&["widening"])?) {
            (None, Some(factor)) => factor * hidden,
            _ => self.required(INTER)? / (1 + u64::from(self.is_set("halved_intermediate_size"))),
        };
        let experts =
            self.size(EXPERTS)?.map(|count| self.experts(count, inter_size)).transpose()?;
        let dense_size = self.size(&["intermediate_size_mlp"])?.unwrap_or(inter_size);
        Ok(Transformer {
            hidden,
            heads,
            kv_heads: self.kv_heads()?.unwrap_or(heads),
            head_size: head_size.ok_or(format!(
                "it does not give `head_dim`, and {heads} heads do not divide {hidden}"
            ))?,
            inter_size: (experts.is_none() || self.has_dense_layers()?).then_some(dense_size),
            vocab: self.required(&["padded_vocab_size", "vocab_size"])?,
            experts,
        })
    }

    fn experts(&self, count: u64, dense_size: u64) -> Result<Experts, String> {
        let inter_size = self.size(&["moe_intermediate_size"])?.unwrap_or(dense_size);
        let shared = self.size(&["n_shared_experts"])?.map(|count| count * inter_size);
        let shared_size = self.size(&["shared_expert_intermediate_size"])?.or(shared);
        Ok(Experts { count, taken: self.required(TAKEN)?, inter_size, shared_size })
    }

    /// Whether a model with experts also has layers without them.
    fn has_dense_layers(&self) -> Result<bool, String> {
        let listed = |name| Some(self.get(&[name])?.1.as_array()?.len() as u64);
        let step = self.size(&["decoder_sparse_step", "interleave_moe_layer_step"])?;
        Ok(match (listed("moe_layers"), self.size(&["num_hidden_layers"])?) {
            (Some(sparse), Some(layers)) => sparse < layers,
            _ => {
                step > Some(1)
                    || listed("mlp_only_layers") > Some(0)
                    || self.size(&["first_k_dense_replace"])?.is_some()
            }
        })
    }
}

/// A multimodal model's type stands for that of its text model.
fn defaults_of(model_type: &str) -> Option<Map<String, Value>> {
    let families = include_str!("families.txt").lines().filter(|line| !line.starts_with('#'));
    let mut words = families.map(|line| line.split(' ')).find(|words| {
        let name = words.clone().next().unwrap_or_default();
        model_type == name || Some(model_type) == name.strip_suffix("_text")
    })?;
    words.next();
    let pair = |word: &str| {
        word.split_once('=').and_then(|(key, it)| Some((key.into(), it.parse().ok()?)))
    };
    words.map(pair).collect()
}
