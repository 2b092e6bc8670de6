use crate::console::Console;
use crate::session::{CompileArgs, Session, SourceArgs};
use gemmc_bundle::{Step, Variant};
use gemmc_codegen::{Arch, Target};
use gemmc_harness::{Error, Result};
use gemmc_host::{CodeObject, Listing};
use std::collections::BTreeMap;

const HEADINGS: &str =
    "threads VGPRs SGPRs    LDS scratch waves waits  loop per weight  multiplies by";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// One of AMD's architectures, such as gfx1100; may be repeated
    #[arg(long = "target", value_name = "ARCH", value_delimiter = ',', default_value = "amdgpu")]
    targets: Vec<String>,
    /// Print the instructions too, with a bar beside those of the main loop
    #[arg(long, conflicts_with = "json")]
    assembly: bool,
    /// One JSON line for each variant
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    how: CompileArgs,
}

/// Of the launch that does a variant's products.
#[derive(serde::Serialize)]
struct Figures<'b> {
    kernel: &'b str,
    arch: &'b str,
    variant: &'b str,
    unit: &'b str,
    launches: usize,
    threads: u32,
    vgprs: u32,
    sgprs: u32,
    lds_bytes: u32,
    /// The most of any of its launches.
    scratch_bytes: u32,
    waves_per_simd: f32,
    full_waits: u32,
    /// Whether its main loop loads anything as non-temporal.
    streams: bool,
    main_loop: BTreeMap<String, u32>,
    instructions_per_weight: f32,
    #[serde(skip)]
    listing: Listing,
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let archs = gemmc_build::architectures(&args.targets)?;
    if let Some(other) = archs.iter().find(|arch| arch.target != Target::Amdgpu) {
        let name = other.name;
        return Err(Error::Input(format!(
            "only AMD's machine code can be inspected; `gemmc build --emit` writes the code for {name}"
        )));
    }
    let session = Session::open(&args.source, &args.how, console)?;
    session.require_kernels()?;
    let bundle = session.compiler.bundle(&session.program, &session.kernels, &archs)?;
    for kernel in &bundle.kernels {
        let name = &kernel.signature.name;
        let model = session.kernels.iter().find(|model| model.name == *name);

        for build in &kernel.builds {
            let title = format!("{name} on {}", build.arch);
            let names = build.variants.iter().map(|variant| variant.name.len() + 2);
            let width = names.fold(title.chars().count(), usize::max);
            if !args.json {
                console.print(format!("{title:width$} {HEADINGS}"));
            }
            for variant in &build.variants {
                let product = model.and_then(|model| model.parts[variant.part as usize].product());
                let dots = product.map_or(1, |product| product.dots.len() as u32);
                let figures = Figures::of(name, &build.arch, variant, dots);
                args.print(&figures.map_err(Error::Input)?, width - 2, console);
            }
        }
    }
    Ok(())
}

impl<'b> Figures<'b> {
    fn of(
        kernel: &'b str,
        arch: &'b str,
        variant: &'b Variant,
        dots: u32,
    ) -> Result<Figures<'b>, String> {
        let record = Arch::named(arch).ok_or(format!("{arch} is unknown"))?;
        let read = |step: &'b Step| {
            let object = CodeObject::parse(&step.program.code)?;
            Ok((object.listing()?, object))
        };
        let steps = variant.steps.iter().map(read).collect::<Result<Vec<_>, String>>()?;
        let scratch_bytes = steps.iter().map(|(_, object)| object.scratch_bytes).fold(0, u32::max);
        // A helper launch may be the longer, but has no loop of products.
        let main = steps
            .into_iter()
            .max_by_key(|(it, object)| (it.product().is_some(), object.code.len()));
        let (listing, object) = main.ok_or(format!("{} launches nothing", variant.name))?;
        let main_loop = listing.main_loop();
        let [_, columns, depth] = variant.geometry.tile;
        let is_unstaged = variant.geometry.family == "tiled" && variant.geometry.stages == 0;
        let weights = dots * columns * if is_unstaged { 1 } else { depth };
        let instructions = main_loop.values().sum::<u32>() * object.threads;
        Ok(Figures {
            kernel,
            arch,
            variant: &variant.name,
            unit: &variant.geometry.unit,
            launches: variant.steps.len(),
            threads: object.threads,
            vgprs: object.vector_registers,
            sgprs: object.scalar_registers,
            lds_bytes: object.shared_bytes,
            scratch_bytes,
            waves_per_simd: object.occupancy(record),
            full_waits: listing.full_waits(),
            streams: listing.streams(),
            main_loop,
            instructions_per_weight: instructions as f32 / weights as f32,
            listing,
        })
    }
}

impl Args {
    fn print(&self, figures: &Figures, width: usize, console: &Console) {
        if self.json {
            return console.print_json(figures);
        }
        let Figures { variant, threads, vgprs, sgprs, lds_bytes, scratch_bytes, .. } = figures;
        console.print(format!(
            "  {variant:width$} {threads:7} {vgprs:5} {sgprs:5} {lds_bytes:6} {scratch_bytes:7} {:5} {:5} {:5} {:10.1}  {}",
            figures.waves_per_simd,
            figures.full_waits,
            figures.main_loop.values().sum::<u32>(),
            figures.instructions_per_weight,
            figures.listing.product().unwrap_or_default(),
        ));
        let Listing { instructions, in_main_loop } = &figures.listing;
        for (instruction, &is_inside) in instructions.iter().zip(in_main_loop) {
            if self.assembly {
                let bar = if is_inside { '|' } else { ' ' };
                console.print(format!("    {:6x} {bar} {}", instruction.offset, instruction.text));
            }
        }
    }
}
