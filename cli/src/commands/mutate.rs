use crate::console::Console;
use crate::session::{CompileArgs, Session, SourceArgs};
use gemmc_harness::mutation::{self, Fate, Kind, Mutant, Options};
use gemmc_harness::{NamedDevice, Result};
use std::collections::BTreeMap;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// sim:ARCH, or sim for every architecture; may be repeated
    #[arg(long = "device", value_name = "DEVICE", value_delimiter = ',', default_value = "sim")]
    devices: Vec<String>,
    /// Seeds the choice of faults, and the data
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many faults to plant in each variant, one at a time
    #[arg(long, value_name = "COUNT", default_value_t = 18)]
    mutants: usize,
    /// Only this many variants of each family, drawn by the seed
    #[arg(long, value_name = "COUNT")]
    sample: Option<usize>,
    /// Only faults of this kind: barrier, wait, bound, shift, mask, lane, index, lost or narrowed
    #[arg(long = "kind", value_name = "KIND", value_delimiter = ',', value_parser = kind)]
    kinds: Vec<Kind>,
    /// Print one JSON line for each mutant
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    how: CompileArgs,
}

fn kind(name: &str) -> Result<Kind, serde_json::Error> {
    serde_json::from_value(name.into())
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let session = Session::open(&args.source, &args.how, console)?;
    session.require_kernels()?;
    let devices = args.devices.iter().map(|name| NamedDevice::open_each_arch(name));
    let devices = devices.collect::<Result<Vec<_>>>()?.concat();
    let named = args.how.named_variants();
    let Args { seed, mutants, sample, .. } = *args;
    let options = Options { seed, mutants, sample, kinds: args.kinds.clone() };
    let judged = |mutant: &Mutant| {
        let Mutant { kernel, device, variant, step, change, fate, .. } = mutant;
        if args.json {
            console.print_json(mutant);
        } else if *fate == Fate::Survived {
            console.note(format!("SURVIVED {kernel} on {device}, {variant} step {step}: {change}"));
        }
    };
    let mutants =
        mutation::mutate(&session.subjects(&devices, &named)?, &options, console, judged)?;
    if !args.json {
        print_table(&mutants, console);
    }
    Ok(())
}

fn print_table(mutants: &[Mutant], console: &Console) {
    let mut rows: BTreeMap<(u8, String), [usize; 4]> = BTreeMap::new();
    for Mutant { family, kind, fate, .. } in mutants {
        let column = match fate {
            Fate::Caught { quick, .. } => usize::from(!quick),
            Fate::Equivalent { .. } => 2,
            Fate::Survived => 3,
        };
        for row in [(0, family.clone()), (1, format!("{kind:?}").to_lowercase()), (2, "all".into())]
        {
            rows.entry(row).or_default()[column] += 1;
        }
    }
    console.print("                 quick  thorough  equivalent  survived");
    for ((_, name), [quick, thorough, equivalent, survived]) in rows {
        console.print(format!("{name:14}{quick:8}{thorough:10}{equivalent:12}{survived:10}"));
    }
}
