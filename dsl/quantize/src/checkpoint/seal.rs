//! A hash of a file among its own metadata. A mere mark would survive other tools' edits, and then
//! a file of the user's would pass for one that can be replaced.

use crate::{Error, Result};
use gemmc_checkpoint::{Metadata, TensorFile};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

const KEY: &str = "gemmc.blake3";
/// As long as a hash.
const UNFINISHED: &str = "gemmc-has-not-finished-writing-this-file------------------------";

/// Where `mark` first lies in `file`, and the hash of everything else.
fn hash_without(mut file: &File, mark: &str) -> io::Result<(u64, blake3::Hash)> {
    let mut start = Vec::new();
    file.rewind()?;
    while file.take(start.len().max(1 << 16) as u64).read_to_end(&mut start)? > 0 {
        if let Some(at) = start.windows(UNFINISHED.len()).position(|it| it == mark.as_bytes()) {
            start.drain(at..at + mark.len());
            let hash = blake3::Hasher::new().update(&start).update_reader(file)?.finalize();
            return Ok((at as u64, hash));
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

pub fn reserve(metadata: &mut Metadata) {
    metadata.set(KEY, UNFINISHED.into());
}

pub fn finish(mut file: &File) -> io::Result<()> {
    let (at, hash) = hash_without(file, UNFINISHED)?;
    file.seek(SeekFrom::Start(at))?;
    file.write_all(hash.to_hex().as_bytes())
}

/// The tensors of an interrupted run look valid, but some are still zeros.
pub fn require_finished(input: &TensorFile) -> Result<()> {
    match input.index.metadata.text(KEY) == Some(UNFINISHED) {
        true => Err(Error(format!("{} was never finished", input.path().display()))),
        false => Ok(()),
    }
}

/// Whether this crate wrote the file, and either it is unfinished or nothing has changed it since.
pub fn is_own(path: &Path) -> bool {
    let Ok(TensorFile { index, .. }) = TensorFile::open_partly(path) else { return false };
    index.metadata.text(KEY).filter(|mark| mark.len() == UNFINISHED.len()).is_some_and(|mark| {
        let found = File::open(path).and_then(|file| hash_without(&file, mark));
        found.is_ok_and(|(_, hash)| mark == UNFINISHED || mark == hash.to_hex().as_str())
    })
}
