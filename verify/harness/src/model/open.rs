//! Finds what a path says of a model: its weights' headers where they are at hand, else its config.

use super::config::Config;
use super::{Load, Shape, Transformer, Weight, gguf, roles, safetensors};
use crate::{Error, Result};
use gemmc_build::Observer;
use gemmc_checkpoint::TensorFile;
use gemmc_dsl::Program;
use std::path::Path;

const CONFIG: &str = "config.json";

/// Every matrix that a token is multiplied by, as one of `devices` holds it. A name has no layer
/// number. `program` knows the formats that the weights may be in.
pub fn weights_of(
    path: &Path,
    devices: u64,
    program: &Program,
    observer: &dyn Observer,
) -> Result<Vec<Weight>> {
    let file = TensorFile::open(path)?;
    let fail = |why: String| Error::Input(format!("cannot use {}: {why}", file.path().display()));
    let (matrices, facts) = match file.index.is_gguf {
        true => (gguf::matrices(&file.index), gguf::facts(&file.index)),
        false => {
            let config = file.path().with_file_name(CONFIG);
            let config = config.is_file().then(|| Config::read(&config)).transpose()?;
            let matrices = safetensors::matrices(&file, config.as_ref(), program, observer);
            (matrices.map_err(fail)?, safetensors::facts(config.as_ref()).map_err(fail)?)
        }
    };
    match roles::weights(matrices, &facts, devices).map_err(|why| fail(why.to_string()))? {
        none if none.is_empty() => Err(fail("it holds no weight matrix".into())),
        weights => Ok(weights),
    }
}

fn transformer_of(path: &Path) -> Result<Transformer> {
    Config::read(path)?.transformer().map_err(|why| {
        Error::Input(format!(
            "cannot use {}: {why}\n  = help: give --model the checkpoint itself, as GGUF or \
             safetensors, or give the sizes with --dims",
            path.display()
        ))
    })
}

/// The products of the model at `path`: a checkpoint, a config, or a folder that holds either.
pub fn shapes_of(
    path: &Path,
    load: &Load,
    devices: u64,
    program: &Program,
    observer: &dyn Observer,
) -> Result<Vec<Shape>> {
    let from_headers = |checkpoint: &Path, config: Option<&Path>| {
        let mut shapes = load.shapes(&weights_of(checkpoint, devices, program, observer)?);
        // No header says how the heads attend.
        if let Some(Ok(transformer)) = config.map(transformer_of) {
            shapes.extend(transformer.attention(load, devices)?);
        }
        Ok(shapes)
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let config = match path.join(CONFIG) {
        inside if inside.is_file() => inside,
        _ if path.is_file() && name.ends_with(".json") && !name.ends_with(".index.json") => {
            path.into()
        }
        _ => {
            let is_safetensors = name.contains(".safetensors");
            return from_headers(
                path,
                is_safetensors.then(|| path.with_file_name(CONFIG)).as_deref(),
            );
        }
    };
    let folder = config.ends_with(CONFIG).then(|| config.with_file_name("."));
    match folder.and_then(|it| TensorFile::usual_in(&it)).map(|it| from_headers(&it, Some(&config)))
    {
        Some(Ok(shapes)) => return Ok(shapes),
        Some(Err::<_, Error>(why)) => observer.warning(&format!("{why}; {CONFIG} is read instead")),
        None => {}
    }
    transformer_of(&config)?.shapes(load, devices)
}
