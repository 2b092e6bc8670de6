use crate::console::Console;
use crate::weights::{WeightArgs, Weights, print_table, progress, refusal, shape_text};
use gemmc_harness::files::{Found, matrices_in};
use gemmc_harness::{DimList, Error, Result};
use gemmc_quantize::Elem;
use gemmc_quantize::checkpoint::{Packed, dequantize};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// The .gguf or .safetensors file to write
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// The type of the values
    #[arg(long = "type", value_name = "TYPE", default_value = "f32", value_parser = ["f32", "f16", "bf16"])]
    elem: String,
    /// The format of tensors named NAME.BUFFER, where the file does not state it
    #[arg(long, value_name = "FORMAT")]
    format: Option<String>,
    /// The sizes that their shapes do not give, such as N=64,K=100
    #[arg(long, value_name = "SIZES", requires = "format")]
    dims: Option<DimList>,
    #[command(flatten)]
    weights: WeightArgs,
}

impl Args {
    /// The matrices whose format the file states, and any others in `--format`.
    fn packed(&self, weights: &Weights) -> Result<Vec<Packed>> {
        let (Weights { input, program, .. }, picks) = (weights, |name: &str| weights.picks(name));
        let mut all = Packed::all_in(input, program, &picks).map_err(refusal)?;
        if let Some(name) = &self.format {
            let format = program.format(name).map_err(gemmc_build::Error::from)?;
            let is_new = |name: &str| picks(name) && all.iter().all(|it| it.name != name);
            let dims = self.dims.clone().unwrap_or_default();
            for Found { prefix, shape, buffers } in
                matrices_in(input, (program, &format), &dims, &is_new)?
            {
                let name = if prefix.is_empty() { "weight".into() } else { prefix };
                all.push(Packed { name, format: format.clone(), shape, buffers });
            }
            if all.iter().all(|it| it.format != format) {
                let names = format.buffers.iter().map(|it| format!("NAME.{}", it.name));
                let (path, names) = (input.path().display(), Vec::from_iter(names).join(", "));
                let why =
                    format!("{path} has no matrix in {name}, which would be the tensors {names}");
                return Err(Error::Input(why));
            }
        }
        if all.is_empty() {
            let path = input.path().display();
            return Err(Error::Input(format!("{path} states no tensor's format; give --format")));
        }
        Ok(all)
    }
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let weights = args.weights.open()?;
    let (all, elem) = (args.packed(&weights)?, Elem::from_name(&args.elem).unwrap_or(Elem::F32));
    weights.write(&args.output, None, |file| {
        let out = (weights.container(&args.output), file);
        dequantize(&weights.input, &all, elem, out, &progress(console))
    })?;
    let mut rows = vec![["tensor", "shape", "format"].map(String::from).into()];
    for Packed { name, shape, format, .. } in all {
        if args.weights.json {
            console.print_json(
                &serde_json::json!({"tensor": name, "shape": shape, "format": format.name}),
            );
        }
        rows.push(vec![name, shape_text(&shape), format.name.clone()]);
    }
    if !args.weights.json {
        print_table(console, &rows, |_| false);
    }
    Ok(())
}
