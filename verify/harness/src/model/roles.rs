//! What a matrix does in its model, by the names that llama.cpp and transformers give it.

use super::transformer::share;
use super::{Formats, Weight};
use crate::{Error, Result};

/// The last part of the name of a matrix that gives the logits.
const LOGITS: [&str; 6] = ["output", "lm_head", "embed_out", "head", "output_layer", "proj_out"];
/// Parts of the last part of the name of one that is looked up, or applied element by element.
const NO_PRODUCTS: [&str; 12] = [
    "embd",
    "embed",
    "norm",
    "conv",
    "lerp",
    "time_mix_first",
    "rel_b",
    "token_types",
    "tid2eid",
    "compressor_ape",
    "wpe",
    "relative_attention_bias",
];
/// Each group of heads has its own part of these.
const GROUPED: [&str; 3] = ["attn_output_a", "wo_a", "o_a_proj"];

/// How tensor parallelism cuts a matrix.
#[derive(Clone, Copy, PartialEq)]
enum Cut {
    Whole,
    Rows,
    Depth,
    /// By rows, but into no more parts than there are key-value heads.
    KeyValue,
    /// Queries, keys and values in one.
    Fused,
}

#[rustfmt::skip]
const CUTS: [(Cut, &[&str]); 5] = [
    (Cut::Whole, &[
        "ffn_gate_inp", "gate", "router", "layer", "shared_expert_gate", "attn_q_a", "q_a_proj",
        "attn_kv_a_mqa", "kv_a_proj_with_mqa",
    ]),
    (Cut::Rows, &[
        "attn_q", "attn_q_b", "attn_kv_b", "attn_gate", "ffn_up", "ffn_gate", "ffn_gate_up", "q_proj",
        "q_b_proj", "kv_b_proj", "up_proj", "gate_proj", "gate_up_proj", "w1", "w3", "v1", "fc1",
        "c_fc", "fc_in", "dense_h_to_4h", "input_linear", "in_proj_qkvz", "in_proj_ba",
    ]),
    (Cut::Depth, &[
        "attn_output", "ffn_down", "ssm_out", "o_proj", "out_proj", "down_proj", "w2", "wo", "dense",
        "dense_4h_to_h", "c_proj", "fc2", "fc_out", "output_linear",
    ]),
    (Cut::KeyValue, &["attn_k", "attn_v", "k_proj", "v_proj"]),
    (Cut::Fused, &["attn_qkv", "qkv_proj", "query_key_value", "c_attn", "Wqkv", "wqkv", "W_pack"]),
];

/// One matrix of a checkpoint, or a stack of them.
pub(super) struct Matrix {
    /// With its layer's number.
    pub name: String,
    /// How many are stacked, if they are.
    pub count: Option<u64>,
    pub n: u64,
    pub k: u64,
    pub formats: Formats,
}

/// What a checkpoint's metadata or config add to its shapes.
pub(super) struct Facts {
    /// How many experts each token takes.
    pub taken: Option<u64>,
    pub kv_heads: Option<u64>,
    pub output_groups: Option<u64>,
}

pub(super) fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

pub(super) fn is_number(part: &str) -> bool {
    part.parse::<u32>().is_ok()
}

fn gives_logits(name: &str) -> bool {
    LOGITS.contains(&last_part(name)) && !name.split('.').any(is_number)
}

pub(super) fn is_embedding(name: &str) -> bool {
    let last = last_part(name);
    [
        "token_embd",
        "embed_tokens",
        "tok_embeddings",
        "word_embeddings",
        "embeddings",
        "embed_in",
        "embed",
        "wte",
        "shared",
    ]
    .contains(&last)
        && !name.split('.').any(is_number)
}

pub(super) fn is_product(name: &str) -> bool {
    let last = last_part(name);
    let is_projection = last.contains("proj") || ["embed_q", "unembed_out"].contains(&last);
    gives_logits(name)
        || !is_embedding(name) && (is_projection || !NO_PRODUCTS.iter().any(|it| last.contains(it)))
}

fn is_routed(name: &str) -> bool {
    ["exps", "expert", "switch_mlp", "moe"].iter().any(|part| name.contains(part))
}

/// A name without its layer's number and what comes before it.
fn short(name: &str) -> String {
    let parts = Vec::from_iter(name.split('.'));
    let start = parts.iter().position(|part| is_number(part)).map_or(0, |at| at + 1);
    if start < parts.len() { parts[start..].join(".") } else { name.into() }
}

/// Every matrix that a token is multiplied by, the logits last, as one of `devices` holds it.
pub(super) fn weights(matrices: Vec<Matrix>, facts: &Facts, devices: u64) -> Result<Vec<Weight>> {
    // Embeddings are looked up, unless they also give the logits.
    let find = |is_it: fn(&str) -> bool| matrices.iter().position(|it| is_it(&it.name));
    let logits = find(gives_logits).or(find(is_embedding));
    let hidden = logits.map(|at| matrices[at].k);
    let mut weights = Vec::new();
    for (at, Matrix { name, count, n, k, formats }) in matrices.into_iter().enumerate() {
        let gives_logits = Some(at) == logits;
        if !(gives_logits || is_product(&name)) || [count.unwrap_or(1), n, k].contains(&0) {
            continue;
        }
        let unknown =
            |what| Error::Input(format!("nothing says {what}, which `{name}` depends on"));
        let (batch, n, routing) = match count {
            Some(count) if is_routed(&name) => {
                let taken = facts.taken.ok_or_else(|| unknown("how many experts a token takes"))?;
                (1, n, Some([count, taken]))
            }
            None if GROUPED.contains(&last_part(&name)) => {
                let groups = facts.output_groups.filter(|&groups| n.is_multiple_of(groups));
                let groups = groups.ok_or_else(|| unknown("how many groups the heads are in"))?;
                (groups, n / groups, None)
            }
            _ => (count.unwrap_or(1), n, None),
        };
        let whole = Weight { name: short(&name), batch, n, k, formats, routing, gives_logits };
        weights.push(if devices == 1 { whole } else { part(whole, facts, hidden, devices)? });
    }
    weights.sort_by_key(|weight| weight.gives_logits);
    Ok(weights)
}

/// One device's part of a weight.
fn part(whole: Weight, facts: &Facts, hidden: Option<u64>, devices: u64) -> Result<Weight> {
    let Weight { ref name, batch, n, k, .. } = whole;
    let cut_in = |size, parts| share(&format!("the size of `{name}`"), size, parts);
    let last = last_part(name).trim_end_matches("_exps").trim_end_matches("_shexp");
    let kv_heads = facts.kv_heads.unwrap_or(devices);
    let (batch, n, k) = match CUTS.iter().find(|(_, names)| names.contains(&last)).map(|it| it.0) {
        _ if whole.gives_logits => (batch, n.div_ceil(devices), k),
        _ if batch > 1 => (cut_in(batch, devices)?, n, k),
        Some(Cut::Whole) => (batch, n, k),
        // Some models' `w2` is a second projection up.
        Some(Cut::Depth) if last != "w2" || Some(n) == hidden => (batch, n, cut_in(k, devices)?),
        Some(Cut::KeyValue) if devices.is_multiple_of(kv_heads) => (batch, cut_in(n, kv_heads)?, k),
        Some(Cut::KeyValue | Cut::Fused) => {
            share("the number of key-value heads", kv_heads, devices)?;
            (batch, cut_in(n, devices)?, k)
        }
        Some(Cut::Rows | Cut::Depth) => (batch, cut_in(n, devices)?, k),
        None => {
            return Err(Error::Input(format!(
                "it is not known how --tp cuts `{name}`; give one device's sizes with --dims"
            )));
        }
    };
    Ok(Weight { batch, n, k, ..whole })
}
