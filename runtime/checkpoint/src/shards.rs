//! Finds the files of one checkpoint.

use crate::{Error, Index};
use serde_json::Value;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// What transformers calls a model's weights, in shards and in one piece.
const USUAL_NAMES: [&str; 2] = ["model.safetensors.index.json", "model.safetensors"];

/// The files that a safetensors index names, if `text` is one.
pub(crate) fn listed_by(path: &Path, text: &[u8]) -> Option<Vec<PathBuf>> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let index: Value = serde_json::from_slice(text).ok()?;
    let names = index["weight_map"].as_object()?.values().map(Value::as_str);
    let names: BTreeSet<&str> = names.collect::<Option<_>>()?;
    Some(names.into_iter().map(|name| path.with_file_name(name)).collect())
}

/// All the files of a set that is named like `STEM-00002-of-00003.EXTENSION`.
fn numbered_like(path: &Path) -> Option<Vec<PathBuf>> {
    let (name, extension) = path.file_name()?.to_str()?.rsplit_once('.')?;
    let (rest, count) = name.rsplit_once("-of-")?;
    let (stem, own) = rest.rsplit_once('-')?;
    let (last, number) = (count.parse::<u16>().ok()?, own.parse::<u16>().ok()?);
    let named = |number: u16| {
        let width = own.len();
        path.with_file_name(format!("{stem}-{number:0width$}-of-{count}.{extension}"))
    };
    // Some publishers count from 0, and then either to the count or to one less.
    let first = u16::from(number != 0 && !named(0).exists());
    let last = last.checked_sub(u16::from(first == 0 && !named(last).exists()))?;
    (first..=last).contains(&number).then(|| (first..=last).map(named).collect())
}

/// The files of the checkpoint that the file at `path`, with this header, belongs to.
pub(crate) fn beside(path: &Path, header: &Index) -> Result<Vec<PathBuf>, Error> {
    let (numbered, count) = (numbered_like(path), header.metadata.integer("split.count"));
    match (header.is_gguf, count) {
        (true, Some(count @ 2..)) => {
            numbered.filter(|all| all.len() as u64 == count).ok_or_else(|| {
                let name = format!("NAME-00001-of-{count:05}.gguf");
                Error::reading(
                    path,
                    format!("it is one of {count} shards, but not named like {name}"),
                )
            })
        }
        (true, _) => Ok(vec![path.into()]),
        (false, _) => Ok(numbered.unwrap_or_else(|| vec![path.into()])),
    }
}

/// The file in `folder` that has one of the usual names, or is the first shard of such a one.
pub(crate) fn usual_in(folder: &Path) -> Option<PathBuf> {
    let is_first = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("model-00001-of-"))
    };
    let usual = USUAL_NAMES.map(|name| folder.join(name)).into_iter().find(|path| path.is_file());
    usual.or_else(|| candidates(folder).into_iter().find(is_first))
}

/// A file of the one checkpoint in `folder`.
pub(crate) fn only_in(folder: &Path) -> Result<PathBuf, Error> {
    usual_in(folder).map(Ok).unwrap_or_else(|| match &candidates(folder)[..] {
        [only] => Ok(only.clone()),
        [] => Err(Error::reading(folder, "it holds no GGUF or safetensors file")),
        [first, second, ..] => {
            let (first, second) = (first.display(), second.display());
            Err(Error::reading(folder, format!("name one of its checkpoints, {first} or {second}")))
        }
    })
}

/// The first file of each checkpoint in `folder`.
fn candidates(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let paths =
        paths.filter(|it| it.extension().is_some_and(|it| it == "gguf" || it == "safetensors"));
    let first = |path: PathBuf| numbered_like(&path).map_or(path, |mut all| all.remove(0));
    Vec::from_iter(BTreeSet::from_iter(paths.map(first)))
}
