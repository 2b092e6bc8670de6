use crate::console::Console;
use crate::model::ModelArgs;
use crate::session::{CompileArgs, Session, SourceArgs, open_device};
use gemmc_build::Observer;
use gemmc_build::tuning::{Entry, Tuning};
use gemmc_harness::bench::{Suite, geometric_mean};
use gemmc_harness::model::Shape;
use gemmc_harness::tuner::{self, Request};
use gemmc_harness::{DimList, Error, Result, Sizes, is_emulated};
use serde_json::json;
use std::fs::File;
use std::path::Path;
use std::time::{Duration, SystemTime};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("shapes").required(true).multiple(true).args(["suite", "dims", "model", "heads"]))]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
    /// decode, prefill, speech, dense or moe
    #[arg(long, conflicts_with_all = ["model", "heads"])]
    suite: Option<Suite>,
    /// Sizes, such as M=1,8,N=4096,K=4096; with --suite, a filter; with a model, its values of M
    #[arg(long)]
    dims: Vec<DimList>,
    /// cuda, cuda:ARCH, vulkan, hip or metal [default: the best GPU]
    #[arg(long)]
    device: Option<String>,
    /// Stop after about this many seconds, keeping what is finished
    #[arg(long, value_name = "SECONDS", default_value = "150", value_parser = parse_seconds)]
    budget: Duration,
    /// Print the shapes, and tune nothing
    #[arg(long)]
    list: bool,
    /// One JSON line for each shape
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    how: CompileArgs,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).ok_or("it must be a number of seconds above 0")
}

pub fn execute(args: &Args, console: &Console) -> Result<()> {
    let open = if args.model.is_given() { Session::open_for_model } else { Session::open };
    let mut session =
        open(&args.source, &CompileArgs { untuned: true, ..args.how.clone() }, console)?;
    let shapes = args.model.shapes(&args.dims, &session)?;
    if let Some(shapes) = shapes.as_ref().filter(|_| args.list) {
        shapes.iter().for_each(|shape| {
            args.list_one(&shape.name, shape.dims(), shape.formats.names(), console)
        });
        return Ok(());
    }
    let requests = args.requests(&mut session, shapes.as_deref(), console)?;
    if args.list {
        for Request { kernel, cases } in &requests {
            cases.iter().for_each(|dims| {
                args.list_one(&kernel.name, Sizes::new(&kernel.dims, dims), &[], console)
            });
        }
        return Ok(());
    }
    args.tune(&session, &requests, console)
}

impl Args {
    fn list_one(&self, name: &str, dims: Sizes, formats: &[String], console: &Console) {
        match (self.json, formats.first()) {
            (true, None) => console.print_json(&json!({"name": name, "dims": dims})),
            (true, Some(format)) => {
                console.print_json(&json!({"name": name, "dims": dims, "format": format}))
            }
            (false, _) => {
                console.print(format!("{name:28} {dims} {}", formats.join(" or ")).trim_end())
            }
        }
    }

    fn requests(
        &self,
        session: &mut Session,
        shapes: Option<&[Shape]>,
        console: &Console,
    ) -> Result<Vec<Request>> {
        let Some(shapes) = shapes else {
            session.kernels.retain(|kernel| self.model.has_dtype(kernel));
            let cases = session.keep_fitting(&self.source, self.suite, &self.dims)?;
            let kernels = session.kernels.iter().zip(cases);
            return Ok(kernels
                .map(|(kernel, cases)| Request { kernel: kernel.clone().into(), cases })
                .collect());
        };
        session.add_formats_of(&self.source, shapes);
        session.kernels.retain(|kernel| self.model.has_dtype(kernel));
        if session.kernels.is_empty() && shapes.iter().all(|it| it.formats.names().is_empty()) {
            return Err(Error::Input(
                "the model does not say how its weights are stored; name an instance with --kernel"
                    .into(),
            ));
        }
        let mut requests = Vec::new();
        for kernel in &session.kernels {
            let mut cases: Vec<Vec<u64>> = Vec::new();
            for dims in shapes.iter().filter_map(|shape| shape.dims_for(kernel)) {
                cases.extend((!cases.contains(&dims)).then_some(dims));
            }
            requests.extend(
                (!cases.is_empty()).then(|| Request { kernel: kernel.clone().into(), cases }),
            );
        }
        let is_unserved =
            |shape: &&Shape| session.kernels.iter().all(|kernel| shape.dims_for(kernel).is_none());
        let mut unserved: Vec<&str> =
            shapes.iter().filter(is_unserved).map(|shape| &*shape.name).collect();
        unserved.dedup();
        if requests.is_empty() {
            return Err(Error::Input(
                "none of the kernels computes any of the model's products".into(),
            ));
        }
        if !unserved.is_empty() {
            console.warning(&format!("none of the kernels computes {}", unserved.join(", ")));
        }
        Ok(requests)
    }

    fn tune(&self, session: &Session, requests: &[Request], console: &Console) -> Result<()> {
        let device = open_device(self.device.as_deref())?;
        if is_emulated(&device.device) && self.device.is_none() {
            return Err(Error::Input(
                "there is no GPU to tune for; `gemmc devices` says why".into(),
            ));
        }
        let path = Tuning::path_for(&self.source.file);
        Tuning::read(&path, console)?;
        gemmc_build::require_replaceable(&path, session.paths(), "a tuning file", |_| true)?;
        let mut gains = Vec::new();
        let left = tuner::tune(
            &session.compiler,
            &session.program,
            &device,
            requests,
            self.budget,
            |entry| {
                self.print(&entry, console);
                gains.push(entry.untuned_us / entry.us);
                save(&path, &self.source.file, entry)
            },
        )?;
        if left > 0 {
            console.warning(&format!(
                "the budget ran out with {left} cases left; raise --budget to tune them"
            ));
        }
        let (count, gain) = (gains.len(), 100.0 * (geometric_mean(gains) - 1.0));
        console.note(format!(
            "wrote {}: {count} cases, on which untuned takes {gain:.1}% longer (geometric mean)",
            path.display()
        ));
        Ok(())
    }

    fn print(&self, entry: &Entry, console: &Console) {
        let Entry { kernel, variant, us, untuned_us, .. } = entry;
        let sizes = Sizes(entry.dims.clone().into_iter().collect()).to_string();
        match self.json {
            true => console.print_json(entry),
            false => console.print(format!(
                "{kernel} {sizes:22} {us:8.2} us, untuned {untuned_us:8.2}  {variant}"
            )),
        }
    }
}

/// Reads the file anew each time, so that runs side by side keep each other's entries.
fn save(path: &Path, source: &Path, entry: Entry) -> Result<()> {
    let (is_new, mut tuning) = (!path.exists(), Tuning::read(path, &())?);
    tuning.merge([entry]);
    tuning.save(path)?;
    if is_new {
        // Cargo cannot watch for a file to appear, so this makes it expand `gemm!` again.
        let _ = File::open(source).and_then(|file| file.set_modified(SystemTime::now()));
    }
    Ok(())
}
