//! The transformer. Norms and attention run on the host; activations are rows, one a token.

use crate::Result;
use crate::weights::{Loader, Matrix};
use gemmc::{Device, Tensor};
use gemmc_checkpoint::TensorFile;
use std::path::Path;

struct Config {
    width: usize,
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    head_size: usize,
    epsilon: f32,
    /// Radians that each pair of a head's values turns by, from one position to the next.
    frequencies: Vec<f32>,
}

struct Layer {
    attention_norm: Vec<f32>,
    query: Matrix,
    key: Matrix,
    value: Matrix,
    output: Matrix,
    feed_forward_norm: Vec<f32>,
    gate: Matrix,
    up: Matrix,
    down: Matrix,
    /// Those of every token so far.
    keys: Vec<f32>,
    values: Vec<f32>,
}

pub struct Model {
    config: Config,
    embeddings: Matrix,
    identity: Tensor<f32>,
    layers: Vec<Layer>,
    output_norm: Vec<f32>,
    output: Matrix,
    pub end_of_text: Option<usize>,
}

fn integer(file: &TensorFile, key: &str) -> Result<usize> {
    let value = file.index.metadata.integer(key).filter(|value| (1..1 << 20).contains(value));
    Ok(value.ok_or_else(|| format!("not a Llama model: it has no usable `{key}`"))? as usize)
}

impl Config {
    fn read(loader: &Loader) -> Result<Config> {
        let integer = |key: &str| integer(loader.file, &format!("llama.{key}"));
        let float =
            |key: &str| Some(loader.file.index.metadata.float(&format!("llama.{key}"))? as f32);
        let (width, heads) = (integer("embedding_length")?, integer("attention.head_count")?);
        let head_size = integer("attention.key_length").unwrap_or(width / heads);
        let pairs = integer("rope.dimension_count").unwrap_or(head_size) / 2;
        let stretches = match loader.file.index.tensors.contains_key("rope_freqs.weight") {
            true => loader.vector("rope_freqs.weight", pairs)?,
            false => vec![float("rope.scaling.factor").unwrap_or(1.0); pairs],
        };
        let base = float("rope.freq_base").unwrap_or(10000.0);
        let frequency = |pair: usize| base.powf(-(pair as f32) / pairs as f32) / stretches[pair];
        Ok(Config {
            width,
            hidden: integer("feed_forward_length")?,
            heads,
            kv_heads: integer("attention.head_count_kv").unwrap_or(heads),
            head_size,
            epsilon: float("attention.layer_norm_rms_epsilon").unwrap_or(1e-5),
            frequencies: (0..pairs).map(frequency).collect(),
        })
    }

    fn norm(&self, x: &[f32], weights: &[f32]) -> Vec<f32> {
        let rows = x.chunks(self.width).flat_map(|row| {
            let scale = (dot(row, row) / self.width as f32 + self.epsilon).sqrt().recip();
            row.iter().zip(weights).map(move |(x, weight)| x * scale * weight)
        });
        rows.collect()
    }

    /// Turns each head of each row by the row's position, counting from `first`.
    fn rotate(&self, mut x: Vec<f32>, heads: usize, first: usize) -> Vec<f32> {
        for (index, head) in x.chunks_mut(self.head_size).enumerate() {
            for ([a, b], frequency) in head.as_chunks_mut().0.iter_mut().zip(&self.frequencies) {
                let (sin, cos) = ((first + index / heads) as f32 * frequency).sin_cos();
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
        x
    }
}

impl Layer {
    fn load(loader: &mut Loader, config: &Config, index: usize) -> Result<Layer> {
        let name = |part: &str| format!("blk.{index}.{part}.weight");
        let Config { width, hidden, head_size, .. } = *config;
        let (queries, keys) = (config.heads * head_size, config.kv_heads * head_size);
        Ok(Layer {
            attention_norm: loader.vector(&name("attn_norm"), width)?,
            query: loader.matrix(&name("attn_q"), queries, width)?,
            key: loader.matrix(&name("attn_k"), keys, width)?,
            value: loader.matrix(&name("attn_v"), keys, width)?,
            output: loader.matrix(&name("attn_output"), width, queries)?,
            feed_forward_norm: loader.vector(&name("ffn_norm"), width)?,
            gate: loader.matrix(&name("ffn_gate"), hidden, width)?,
            up: loader.matrix(&name("ffn_up"), hidden, width)?,
            down: loader.matrix(&name("ffn_down"), width, hidden)?,
            keys: Vec::new(),
            values: Vec::new(),
        })
    }

    fn attention(&mut self, config: &Config, x: &[f32]) -> Result<Vec<f32>> {
        let Config { heads, kv_heads, head_size, .. } = *config;
        let (x, first) =
            (config.norm(x, &self.attention_norm), self.keys.len() / (kv_heads * head_size));
        let queries = config.rotate(self.query.apply(&x)?, heads, first);
        self.keys.extend(config.rotate(self.key.apply(&x)?, kv_heads, first));
        self.values.extend(self.value.apply(&x)?);

        let mut mixed = vec![0.0; queries.len()];
        for (index, (query, mixed)) in
            queries.chunks(head_size).zip(mixed.chunks_mut(head_size)).enumerate()
        {
            let (position, kv_head) = (first + index / heads, index % heads * kv_heads / heads);
            let seen = |all| {
                <[f32]>::chunks(all, head_size).skip(kv_head).step_by(kv_heads).take(position + 1)
            };
            let scores = seen(&self.keys).map(|key| dot(query, key) / (head_size as f32).sqrt());
            for (share, value) in softmax(scores.collect()).into_iter().zip(seen(&self.values)) {
                add(mixed, share, value);
            }
        }
        self.output.apply(&mixed)
    }

    fn feed_forward(&self, config: &Config, x: &[f32]) -> Result<Vec<f32>> {
        let x = config.norm(x, &self.feed_forward_norm);
        let pairs = self.gate.apply(&x)?.into_iter().zip(self.up.apply(&x)?);
        self.down
            .apply(&pairs.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect::<Vec<_>>())
    }
}

impl Model {
    pub fn load(device: &Device, path: &Path) -> Result<Model> {
        let file = &TensorFile::open(path)?;
        let mut loader = Loader { device, file, kernels: Default::default() };
        let config = Config::read(&loader)?;
        let (width, tokens) = (config.width, file.tensor("token_embd.weight")?.0.shape.first());
        let vocabulary = tokens.map_or(0, |&tokens| tokens as usize);
        let embeddings = loader.matrix("token_embd.weight", vocabulary, width)?;
        let ones = (0..width * width).map(|i| f32::from(i % (width + 1) == 0));
        let layers =
            (0..integer(file, "llama.block_count")?).map(|i| Layer::load(&mut loader, &config, i));
        Ok(Model {
            layers: layers.collect::<Result<_>>()?,
            identity: Tensor::upload(device, [width, width], &ones.collect::<Vec<_>>())?,
            output_norm: loader.vector("output_norm.weight", width)?,
            output: match file.index.tensors.contains_key("output.weight") {
                true => loader.matrix("output.weight", vocabulary, width)?,
                false => embeddings.clone(),
            },
            end_of_text: integer(file, "tokenizer.ggml.eos_token_id").ok(),
            embeddings,
            config,
        })
    }

    /// Appends `tokens` to the text, and gives the logits of the one to follow.
    pub fn feed(&mut self, tokens: &[usize]) -> Result<Vec<f32>> {
        let rows = tokens.iter().map(|&token| self.embeddings.row(token, &self.identity));
        let mut x = rows.collect::<Result<Vec<_>>>()?.concat();
        for layer in &mut self.layers {
            let attended = layer.attention(&self.config, &x)?;
            add(&mut x, 1.0, &attended);
            let fed = layer.feed_forward(&self.config, &x)?;
            add(&mut x, 1.0, &fed);
        }
        self.output.apply(&self.config.norm(&x[x.len() - self.config.width..], &self.output_norm))
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(sums: &mut [f32], scale: f32, terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += scale * term);
}

fn softmax(mut scores: Vec<f32>) -> Vec<f32> {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - highest).exp());
    let total: f32 = scores.iter().sum();
    scores.into_iter().map(|score| score / total).collect()
}
