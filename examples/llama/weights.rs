//! A model's settings, and its tensors on the device as the file stores them.

use crate::Result;
use gemmc::{Buffer, Device};
use gemmc_checkpoint::TensorFile;
use std::collections::BTreeMap;

pub struct Weight {
    /// A format's name, or an element type's.
    pub format: String,
    pub bytes: Buffer,
}

pub struct Weights {
    /// `llama` or `qwen3`.
    pub architecture: String,
    pub layers: u64,
    /// By the names of llama.gemm.
    pub sizes: BTreeMap<&'static str, u64>,
    pub eps: f32,
    /// Radians that each pair of a head's values turns by, from one position to the next.
    pub frequency: Buffer,
    /// By the file's names, less `.weight`.
    pub tensors: BTreeMap<String, Weight>,
}

/// Each layer's tensors, with a letter for each dimension. Only Qwen3 has the last two.
const LAYER: [(&str, &str); 11] = [
    ("attn_norm", "K"),
    ("attn_q", "QK"),
    ("attn_k", "CK"),
    ("attn_v", "CK"),
    ("attn_output", "KQ"),
    ("ffn_norm", "K"),
    ("ffn_gate", "FK"),
    ("ffn_up", "FK"),
    ("ffn_down", "KF"),
    ("attn_q_norm", "D"),
    ("attn_k_norm", "D"),
];

impl Weights {
    pub fn load(device: &Device, file: &TensorFile) -> Result<Weights> {
        let (metadata, stored) = (&file.index.metadata, &file.index.tensors);
        let architecture = metadata.text("general.architecture").unwrap_or("unknown");
        let per_layer = match architecture {
            "llama" => &LAYER[..9],
            "qwen3" => &LAYER[..],
            other => {
                return Err(format!("the architecture is `{other}`, not `llama` or `qwen3`").into());
            }
        };
        let key = |name: &str| format!("{architecture}.{name}");
        let integer = |name| {
            let value = metadata.integer(&key(name)).filter(|value| (1..1 << 20).contains(value));
            value.ok_or_else(|| format!("the model has no usable `{}`", key(name)))
        };
        let (width, heads) = (integer("embedding_length")?, integer("attention.head_count")?);
        let groups = integer("attention.head_count_kv").unwrap_or(heads);
        let head = integer("attention.key_length").unwrap_or(width / heads);
        let vocabulary = file.tensor("token_embd.weight")?.0.shape.first().copied().unwrap_or(0);
        let sizes = BTreeMap::from([
            ("K", width),
            ("F", integer("feed_forward_length")?),
            ("V", vocabulary),
            ("Q", heads * head),
            ("C", groups * head),
            ("G", groups),
            ("R", heads / groups),
            ("D", head),
            ("I", head / 2),
        ]);

        let layers = integer("block_count")?;
        let optional = [("output", "VK"), ("rope_freqs", "I")].into_iter();
        let outer = [("token_embd", "VK"), ("output_norm", "K")].into_iter();
        let outer =
            outer.chain(optional.filter(|it| stored.contains_key(&format!("{}.weight", it.0))));
        let inner = (0..layers).flat_map(|layer| {
            per_layer.iter().map(move |it| (format!("blk.{layer}.{}", it.0), it.1))
        });
        let mut tensors = BTreeMap::new();
        for (name, dims) in outer.map(|it| (it.0.to_string(), it.1)).chain(inner) {
            let (tensor, bytes) = file.tensor(&format!("{name}.weight"))?;
            let shape = Vec::from_iter(dims.matches(char::is_uppercase).map(|dim| sizes[dim]));
            let format = tensor.kind.to_string();
            if tensor.shape != shape || shape.len() == 1 && format != "f32" {
                return Err(format!(
                    "`{name}` is {format}{:?}, where {shape:?} is needed",
                    tensor.shape
                )
                .into());
            }
            tensors.insert(name, Weight { format, bytes: device.upload(bytes)? });
        }
        if let Some(name) =
            stored.keys().find(|it| !tensors.contains_key(it.trim_end_matches(".weight")))
        {
            return Err(format!(
                "this engine has no use for `{name}`, and would be wrong without it"
            )
            .into());
        }

        let stretch = match metadata.text(&key("rope.scaling.type")).unwrap_or("linear") {
            "none" => 1.0,
            "linear" => metadata.float(&key("rope.scaling.factor")).unwrap_or(1.0),
            other => {
                return Err(format!("this engine has no `{other}` scaling of positions").into());
            }
        };
        if integer("rope.dimension_count").is_ok_and(|turned| turned != head) {
            return Err("this engine turns whole heads, and the model only part of each".into());
        }
        let (base, pairs) =
            (metadata.float(&key("rope.freq_base")).unwrap_or(10000.0), head as usize / 2);
        let stretches = match tensors.get("rope_freqs") {
            Some(weight) => weight
                .bytes
                .to_vec()?
                .as_chunks()
                .0
                .iter()
                .map(|&it| f32::from_le_bytes(it))
                .collect(),
            None => vec![1f32; pairs],
        };
        let frequency = |pair: usize| {
            (base.powf(-(pair as f64) / pairs as f64) / stretch) as f32 / stretches[pair]
        };
        Ok(Weights {
            architecture: architecture.into(),
            eps: metadata.float(&key("attention.layer_norm_rms_epsilon")).unwrap_or(1e-5) as f32,
            frequency: device
                .upload(bytemuck::cast_slice(&Vec::from_iter((0..pairs).map(frequency))))?,
            layers,
            sizes,
            tensors,
        })
    }
}
