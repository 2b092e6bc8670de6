//! A decoder-only transformer, as one of several devices sees it.

use super::{Formats, Load, Shape, Weight};
use crate::bench::Product;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transformer {
    pub hidden: u64,
    pub heads: u64,
    pub kv_heads: u64,
    pub head_size: u64,
    /// The width of the dense feed-forward layers, if there are any.
    pub inter_size: Option<u64>,
    pub vocab: u64,
    pub experts: Option<Experts>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Experts {
    pub count: u64,
    /// How many each token takes.
    pub taken: u64,
    pub inter_size: u64,
    /// The width of the experts that every token takes, if there are any.
    pub shared_size: Option<u64>,
}

/// One device's part of `size`.
pub(super) fn share(what: &str, size: u64, devices: u64) -> Result<u64> {
    match size.is_multiple_of(devices) {
        true => Ok(size / devices),
        false => Err(Error::Input(format!("--tp {devices} does not divide {what}, {size}"))),
    }
}

impl Transformer {
    /// The query heads and the key-value heads of one device, which repeats a head that is shared.
    fn local_heads(&self, devices: u64) -> Result<[u64; 2]> {
        if !self.heads.is_multiple_of(self.kv_heads) {
            let Transformer { heads, kv_heads, .. } = self;
            return Err(Error::Input(format!(
                "{heads} heads cannot share {kv_heads} key-value heads evenly"
            )));
        }
        let kv_heads = match devices.is_multiple_of(self.kv_heads) {
            true => 1,
            false => share("the number of key-value heads", self.kv_heads, devices)?,
        };
        Ok([share("the number of heads", self.heads, devices)?, kv_heads])
    }

    /// The products on each of `devices`, which split every layer between them.
    pub fn shapes(&self, load: &Load, devices: u64) -> Result<Vec<Shape>> {
        Ok([load.shapes(&self.weights(devices)?), self.attention(load, devices)?].concat())
    }

    /// The products of two activations, whose sizes only some loads give.
    pub(super) fn attention(&self, load: &Load, devices: u64) -> Result<Vec<Shape>> {
        let mut shapes = Vec::new();
        if let &Load::Serving { batch, beam, input_length } = load {
            let [heads, kv_heads] = self.local_heads(devices)?;
            let phases = [
                ("context", batch * heads, input_length),
                ("decode", batch * beam * kv_heads, heads / kv_heads),
            ];
            for (phase, count, rows) in phases {
                let scores =
                    ("scores", Product::new(rows, input_length, self.head_size, [true, true]));
                let values =
                    ("values", Product::new(rows, self.head_size, input_length, [true, false]));
                shapes.extend([scores, values].map(|(name, product)| Shape {
                    name: format!("{phase}.attention_{name}"),
                    product: product.batched(count),
                    formats: Formats::UNKNOWN,
                    has_weight: false,
                }));
            }
        }
        Ok(shapes)
    }

    fn weights(&self, devices: u64) -> Result<Vec<Weight>> {
        let ([heads, kv_heads], hidden) = (self.local_heads(devices)?, self.hidden);
        let weight = |name: &str, n, k, routing| Weight {
            name: name.into(),
            batch: 1,
            n,
            k,
            formats: Formats::UNKNOWN,
            routing,
            gives_logits: false,
        };
        let mut weights = vec![
            weight("qkv", (heads + 2 * kv_heads) * self.head_size, hidden, None),
            weight("attention_output", hidden, heads * self.head_size, None),
        ];
        let shared_size = self.experts.and_then(|experts| experts.shared_size);
        for (name, size) in [("ffn", self.inter_size), ("shared", shared_size)] {
            let Some(size) = size else { continue };
            let size = share("the feed-forward size", size, devices)?;
            weights.extend([
                weight(&format!("{name}_up"), size, hidden, None),
                weight(&format!("{name}_down"), hidden, size, None),
            ]);
        }
        if let Some(Experts { count, taken, inter_size, .. }) = self.experts {
            let (size, routing) =
                (share("the experts' size", inter_size, devices)?, Some([count, taken]));
            weights.push(weight("router", count, hidden, None));
            weights.extend([
                weight("experts_up", size, hidden, routing),
                weight("experts_down", hidden, size, routing),
            ]);
        }
        weights.push(Weight {
            gives_logits: true,
            ..weight("logits", self.vocab.div_ceil(devices), hidden, None)
        });
        Ok(weights)
    }
}
