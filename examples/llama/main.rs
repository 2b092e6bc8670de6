//! An engine to copy: greedy generation from a Llama or Qwen3 GGUF file, all on the device.
//!
//! `cargo run --release --example llama -- MODEL.gguf [--device NAME] [--count N] PROMPT..`
//!
//! It continues the prompt up to the model's end-of-text token. A prompt of nothing but numbers is
//! taken as tokens, and answered in tokens.

mod kernels;
mod model;
mod tokenizer;
mod weights;

use gemmc::Device;
use gemmc_checkpoint::TensorFile;
use model::Model;
use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;
use tokenizer::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "usage: llama MODEL.gguf [--device NAME] [--count N] PROMPT..";

/// A GPU, else a Vulkan driver that runs on the processor, else the simulator.
fn default_device() -> gemmc::Result<Device> {
    let (best, warning) = Device::best_with_warning()?;
    if let Some(Ok(vulkan)) = (best.info().kind == "sim").then(|| Device::open("vulkan")) {
        return Ok(vulkan);
    }
    warning.iter().for_each(|warning| eprintln!("warning: {warning}"));
    Ok(best)
}

/// An engine needs only `Device::open`. The rest runs AMD's and Metal's code on the processor.
fn open_device(name: &str) -> gemmc::Result<Device> {
    gemmc_host::open(name).unwrap_or_else(|| Device::open(name))
}

fn generate() -> Result<()> {
    let mut args = std::env::args().skip(1);
    let file = TensorFile::open(args.next().ok_or(USAGE)?.as_ref())?;
    let (mut device, mut count, mut words) = (None, 32, Vec::new());
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--device" => device = Some(open_device(&args.next().ok_or(USAGE)?)?),
            "--count" => count = args.next().and_then(|it| it.parse::<u32>().ok()).ok_or(USAGE)?,
            _ => words.push(arg),
        }
    }
    let (prompt, tokenizer) = match words.iter().map(|word| word.parse::<u32>()).collect() {
        Ok(tokens) => (tokens, None),
        Err(_) => {
            let tokenizer = Tokenizer::new(&file.index.metadata)?;
            (tokenizer.encode(&words.join(" "))?, Some(tokenizer))
        }
    };
    if prompt.is_empty() || count == 0 {
        return Err(USAGE.into());
    }
    let device = device.map_or_else(default_device, Ok)?;
    eprintln!("loading on {}", device.info().name);
    let mut model = Model::load(&device, &file, &prompt, count.into())?;
    let ends = ["eos", "eot"]
        .map(|end| file.index.metadata.integer(&format!("tokenizer.ggml.{end}_token_id")));

    let (start, mut out) = (Instant::now(), std::io::stdout());
    let (mut token, mut steps) = (model.read_prompt()?, 0);
    let reading = start.elapsed();
    while !ends.contains(&Some(token.into())) {
        match &tokenizer {
            Some(tokenizer) => out.write_all(&tokenizer.decode(token))?,
            None => write!(out, "{token} ")?,
        }
        out.flush()?;
        if steps + 1 == count {
            break;
        }
        (token, steps) = (model.step()?, steps + 1);
    }
    println!();
    let read = prompt.len() as f64 / reading.as_secs_f64();
    let made = f64::from(steps) / (start.elapsed() - reading).as_secs_f64();
    eprintln!("prompt: {read:.1} tokens a second; generation: {made:.1} tokens a second");
    Ok(())
}

fn main() -> ExitCode {
    generate()
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
