use crate::console::Console;
use crate::session::{CompileArgs, Session, SourceArgs};
use gemmc_build::Observer;
use gemmc_codegen::Target;
use gemmc_harness::model::{Load, shapes_of};
use gemmc_harness::{Error, Result};
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// A target (ptx or cuda, amdgpu or hip, spirv or vulkan, msl or metal) or an architecture; may be repeated [default: all]
    #[arg(long = "target", value_name = "TARGET", value_delimiter = ',')]
    targets: Vec<String>,
    /// Build the instances for the formats of a GGUF or safetensors checkpoint's weights
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Where STEM.bundle goes
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// Also leave each variant's code and IR under DIR/STEM.programs
    #[arg(long)]
    emit: bool,
    #[command(flatten)]
    how: CompileArgs,
    /// Add Metal libraries, made by Apple's compiler
    #[arg(long)]
    metallib: bool,
    /// Print what was built as JSON
    #[arg(long)]
    json: bool,
}

fn for_model<'c>(args: &Args, model: &Path, console: &'c Console) -> Result<Session<'c>> {
    let mut session = Session::open_for_model(&args.source, &args.how, console)?;
    let shapes = shapes_of(model, &Load::Rows(vec![1]), 1, &session.program, console)?;
    let formats = BTreeSet::from_iter(shapes.iter().flat_map(|shape| shape.formats.names()));
    if formats.is_empty() {
        return Err(Error::Input("the model does not say how its weights are stored".into()));
    }
    // A kernel that takes one format gets the model's in place of those that it lists.
    let (program, named) = (&session.program, &args.source.kernels);
    let takes_one =
        |stem: &str| formats.iter().any(|it| program.instance(&format!("{stem}<{it}>")).is_ok());
    let is_open =
        |stem: &str| (named.is_empty() || named.iter().any(|it| it == stem)) && takes_one(stem);
    session.kernels.retain(|kernel| !kernel.name.split_once('<').is_some_and(|it| is_open(it.0)));
    session.add_formats_of(&args.source, &shapes);
    Ok(session)
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let mut session = match &args.model {
        Some(model) => for_model(args, model, console)?,
        None => Session::open(&args.source, &args.how, console)?,
    };
    session.compiler.native.extend(args.metallib.then_some(Target::Msl));
    let archs = match args.targets.is_empty() {
        true => gemmc_build::available_architectures(console),
        false => gemmc_build::architectures(&args.targets)?,
    };
    session.require_kernels()?;
    if args.source.kernels.is_empty() && args.model.is_none() {
        warn_of_unbuilt(&session, console);
    }
    let named = |extension| {
        args.out
            .join(args.source.file.file_stem().unwrap_or_default())
            .with_added_extension(extension)
    };
    gemmc_build::require_replaceable(&named("bundle"), session.paths(), "a bundle", |path| {
        gemmc_build::starts_with(path, gemmc_bundle::MAGIC)
    })?;
    let bundle = session.compiler.bundle(&session.program, &session.kernels, &archs)?;
    let bytes = session.compiler.encode(&bundle)?;
    for slow in gemmc_build::slow_kernels(&session.kernels, &archs, &args.targets)? {
        console.warning(&slow.to_string());
    }

    if args.emit {
        gemmc_build::write_programs(&bundle, &named("programs"))?;
    }
    gemmc_build::write_file(&named("bundle"), &bytes)?;
    let builds = bundle.kernels.iter().flat_map(|kernel| &kernel.builds);
    let variants: usize = builds.map(|build| build.variants.len()).sum();
    let archs: Vec<&str> = archs.iter().map(|arch| arch.name).collect();
    if args.json {
        let kernels = Vec::from_iter(bundle.kernels.iter().map(|kernel| &kernel.signature.name));
        console.print_json(&serde_json::json!({
            "bundle": named("bundle").to_string_lossy(), "bytes": bytes.len(), "kernels": kernels,
            "variants": variants, "archs": archs,
        }));
    }
    console.note(format!(
        "wrote {} ({} KiB): {} kernels, {variants} variants, for {}",
        named("bundle").display(),
        bytes.len().div_ceil(1024),
        bundle.kernels.len(),
        archs.join(", ")
    ));
    Ok(())
}

fn warn_of_unbuilt(session: &Session, console: &Console) {
    let tuned = session.compiler.tuning.entries().iter().map(|entry| &entry.kernel);
    for name in BTreeSet::from_iter(tuned) {
        if session.kernels.iter().all(|kernel| kernel.name != *name) {
            console.warning(&format!("`{name}` was tuned, but the file does not list it"));
        }
    }
}
