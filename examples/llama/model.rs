//! The transformer: its memory, and the order of its launches.

use crate::Result;
use crate::kernels::{Call, Kernels};
use crate::weights::{Weight, Weights};
use gemmc::runtime::Recording;
use gemmc::{Buffer, Device, Stream, View, Workspace};
use gemmc_checkpoint::TensorFile;

/// The tokens of a prompt that pass through together.
const BATCH: u64 = 512;
/// Attention covers a multiple of this many positions, so one recording serves so many tokens.
const SPAN: u64 = 256;

/// All that launches read and write.
struct Memory {
    weights: Weights,
    /// Each layer's keys and values.
    caches: Vec<[Buffer; 2]>,
    prompt: u64,
    context: u64,
    /// The whole prompt's, so that the host need not wait between batches.
    prompt_tokens: Buffer,
    prompt_positions: Buffer,
    /// The last that was generated.
    next_token: Buffer,
    next_position: Buffer,
    x: Buffer,
    queries: Buffer,
}

pub struct Model {
    memory: Memory,
    kernels: Kernels,
    workspace: Workspace,
    device: Device,
    /// The tokens in the caches.
    seen: u64,
    /// One token's launches, and the span that they attend to.
    step: Option<(u64, Recording)>,
}

impl Memory {
    fn span(&self, seen: u64) -> u64 {
        seen.next_multiple_of(SPAN).min(self.context)
    }

    /// The launches that take `rows` tokens, the last of `seen`. After the prompt's last token and
    /// each later one, they leave the next in `next_token`.
    fn calls(&self, rows: u64, seen: u64) -> gemmc::Result<Vec<Call<'_>>> {
        let Weights { architecture, sizes, eps, frequency, tensors, .. } = &self.weights;
        let [next, next_position, x, q] =
            [&self.next_token, &self.next_position, &self.x, &self.queries].map(Buffer::view);
        let batch = |list| Buffer::view(list).slice(4 * (seen - rows), 4 * rows);
        let (tokens, position) = match seen <= self.prompt {
            true => (batch(&self.prompt_tokens)?, batch(&self.prompt_positions)?),
            false => (next, next_position),
        };
        let call = |kernel: &str, formats: &[&Weight], rows, tensors, result| {
            let formats = Vec::from_iter(formats.iter().map(|weight| &*weight.format)).join(", ");
            let instance =
                if formats.is_empty() { kernel.into() } else { format!("{kernel}<{formats}>") };
            let sizes =
                sizes.clone().into_iter().chain([("M", rows), ("L", self.span(seen))]).collect();
            Call { instance, sizes, tensors, eps: *eps, result }
        };
        fn view(weight: &Weight) -> View<'_> {
            weight.bytes.view()
        }

        let embedding = &tensors["token_embd"];
        let mut calls = vec![call("embed", &[embedding], rows, vec![view(embedding), tokens], x)];
        for (layer, cache) in self.caches.iter().enumerate() {
            let name = |name: &str| format!("blk.{layer}.{name}");
            let own = |own: &str| &tensors[&name(own)];
            let [keys, values] = cache.each_ref().map(Buffer::view);
            let qkv = ["attn_q", "attn_k", "attn_v"].map(own);
            let ([wq, wk, wv], gain) = (qkv.map(view), view(own("attn_norm")));
            let mut all = vec![x, gain, wq, wk, wv, frequency.view(), position, keys, values];
            all.extend(
                ["attn_q_norm", "attn_k_norm"]
                    .iter()
                    .filter_map(|it| tensors.get(&name(it)))
                    .map(view),
            );
            calls.push(call(&format!("{architecture}_qkv"), &qkv, rows, all, q));

            let w = own("attn_output");
            calls.push(call("attend", &[], rows, vec![q, keys, values, position], q));
            calls.push(call("mix", &[w], rows, vec![x, q, view(w)], x));

            let ffn = ["ffn_gate", "ffn_up", "ffn_down"].map(own);
            let ([gate, up, down], gain) = (ffn.map(view), view(own("ffn_norm")));
            calls.push(call("feed_forward", &ffn, rows, vec![x, gain, gate, up, down], x));
        }
        if seen < self.prompt {
            return Ok(calls);
        }
        let (w, row) = (tensors.get("output").unwrap_or(embedding), 4 * sizes["K"]);
        let last = x.slice((rows - 1) * row, row)?;
        calls.push(call(
            "greedy",
            &[w],
            1,
            vec![last, view(&tensors["output_norm"]), view(w)],
            next,
        ));
        calls.push(call("advance", &[], 1, vec![next_position], next_position));
        Ok(calls)
    }
}

impl Model {
    /// Allocates all that a prompt of these tokens, and `count` after it, will need.
    pub fn load(device: &Device, file: &TensorFile, tokens: &[u32], count: u64) -> Result<Model> {
        let (weights, prompt) = (Weights::load(device, file)?, tokens.len() as u64);
        let (context, rows, known) = (prompt + count, prompt.min(BATCH), weights.sizes["V"]);
        if let Some(token) = tokens.iter().find(|&&token| u64::from(token) >= known) {
            return Err(format!("there is no token {token}: the model has {known}").into());
        }
        let cache = || device.alloc(2 * context * weights.sizes["C"]);
        let memory = Memory {
            caches: (0..weights.layers).map(|_| Ok([cache()?, cache()?])).collect::<Result<_>>()?,
            prompt_tokens: device.upload(bytemuck::cast_slice(tokens))?,
            prompt_positions: device
                .upload(bytemuck::cast_slice(&Vec::from_iter(0..prompt as u32)))?,
            next_token: device.alloc(4)?,
            next_position: device.upload(&(prompt as u32 - 1).to_le_bytes())?,
            x: device.alloc(4 * rows * weights.sizes["K"])?,
            queries: device.alloc(2 * rows * weights.sizes["Q"])?,
            prompt,
            context,
            weights,
        };
        let batches =
            (0..prompt).step_by(BATCH as usize).map(|start| (start, BATCH.min(prompt - start)));
        let steps = (prompt..context).step_by(SPAN as usize).chain([context - 1]);
        let steps = steps.map(|start| (start, 1));
        let passes = batches.chain(steps).map(|(start, rows)| memory.calls(rows, start + rows));
        let calls =
            Vec::from_iter(passes.collect::<gemmc::Result<Vec<_>>>()?.into_iter().flatten());
        let (kernels, mut bytes) = (Kernels::build(device, &calls)?, 0);
        for call in calls {
            bytes = kernels.workspace_bytes(&call)?.max(bytes);
        }
        let (workspace, device) = (Workspace::new(device, bytes)?, device.clone());
        Ok(Model { memory, kernels, workspace, device, seen: 0, step: None })
    }

    fn launch(&self, stream: &Stream, rows: u64) -> gemmc::Result<()> {
        let calls = self.memory.calls(rows, self.seen)?;
        calls.iter().try_for_each(|call| self.kernels.launch(stream, call, self.workspace.view()))
    }

    fn token(&self) -> Result<u32> {
        let mut bytes = [0; 4];
        self.memory.next_token.read(0, &mut bytes)?;
        Ok(u32::from_le_bytes(bytes))
    }

    /// Takes in the prompt, and gives the token that follows it.
    pub fn read_prompt(&mut self) -> Result<u32> {
        while self.seen < self.memory.prompt {
            let rows = BATCH.min(self.memory.prompt - self.seen);
            self.seen += rows;
            self.launch(&self.device.stream(), rows)?;
        }
        self.token()
    }

    /// Takes in the token that it last gave. That and its position are on the device already.
    pub fn step(&mut self) -> Result<u32> {
        self.seen += 1;
        let span = self.memory.span(self.seen);
        let mut recording = match self.step.take() {
            Some((known, recording)) if known == span => recording,
            _ => self.device.record(|stream| self.launch(stream, 1))?,
        };
        recording.replay()?;
        self.step = Some((span, recording));
        self.token()
    }
}
