//! An open checkpoint.

use crate::{Elem, Error, Index, Stored, StoredKind, shards};
use memmap2::Mmap;
use std::fs::File;
use std::path::{Path, PathBuf};

/// How many names an error suggests.
const SUGGESTED: usize = 6;

/// A safetensors or GGUF checkpoint, with all its shards.
pub struct TensorFile {
    path: PathBuf,
    shards: Vec<(PathBuf, Mmap)>,
    absent: Vec<PathBuf>,
    /// The tensors of every shard.
    pub index: Index,
}

fn map(path: &Path) -> Result<Mmap, Error> {
    let file = File::open(path).map_err(|why| Error::reading(path, why))?;
    // SAFETY: the map is only read. As with every mapped model, it must not be rewritten in
    // place while it is open; gemmc's own writes replace files by renaming.
    unsafe { Mmap::map(&file) }.map_err(|why| Error::reading(path, why))
}

impl TensorFile {
    /// Opens a file, any one of its shards, a safetensors index, or a folder that holds one
    /// checkpoint. Only the headers are read.
    pub fn open(path: &Path) -> Result<TensorFile, Error> {
        let file = TensorFile::open_partly(path)?;
        if let Some(absent) = file.absent.first() {
            return Err(Error::reading(path, format!("its shard {} is missing", absent.display())));
        }
        let found = file.index.tensors.len() as u64;
        match file.index.metadata.integer("split.tensors.count") {
            Some(count) if file.shards.len() > 1 && count != found => {
                Err(Error::reading(path, format!("its shards hold {found} tensors, not {count}")))
            }
            _ => Ok(file),
        }
    }

    /// Like [`open`](Self::open), but shards may be missing.
    pub fn open_partly(path: &Path) -> Result<TensorFile, Error> {
        let path = if path.is_dir() { shards::only_in(path)? } else { path.into() };
        let bytes = map(&path)?;
        let paths = match Index::parse(&bytes) {
            Ok(header) => shards::beside(&path, &header)?,
            Err(why) => {
                shards::listed_by(&path, &bytes).ok_or_else(|| Error::reading(&path, why))?
            }
        };
        let (present, absent): (Vec<_>, _) = paths.into_iter().partition(|path| path.exists());
        let mut file = TensorFile { path, shards: Vec::new(), absent, index: Index::default() };
        present.into_iter().try_for_each(|shard| file.add(shard))?;
        let offsets = file.index.tensors.keys().filter_map(|name| file.nested_offset(name));
        for (name, stored) in Vec::from_iter(offsets) {
            file.index.tensors.entry(name).or_insert(stored);
        }
        Ok(file)
    }

    /// The JSON that bitsandbytes keeps beside a tensor of codes.
    fn quant_state(&self, codes: &str) -> Option<serde_json::Value> {
        let names = ["nf4", "fp4"].map(|it| format!("{codes}.quant_state.bitsandbytes__{it}"));
        let name = names.iter().find(|name| self.index.tensors.contains_key(*name))?;
        serde_json::from_slice(self.tensor(name).ok()?.1).ok()
    }

    /// The shape that a tensor of codes had before it was packed, if its `quant_state` says.
    pub fn unpacked_shape(&self, codes: &str) -> Option<Vec<u64>> {
        self.quant_state(codes)?.get("shape")?.as_array()?.iter().map(|it| it.as_u64()).collect()
    }

    fn nested_offset(&self, codes: &str) -> Option<(String, Stored)> {
        let offset = self.quant_state(codes)?.get("nested_offset")?.as_f64()? as f32;
        let stored = Stored::new(Vec::new(), StoredKind::Dense(Elem::F32), 4, 0);
        Some((
            format!("{codes}.nested_offset"),
            Stored { parsed: Some(offset.to_le_bytes()), ..stored },
        ))
    }

    /// The checkpoint in `folder` that is named as transformers names a model's weights.
    pub fn usual_in(folder: &Path) -> Option<PathBuf> {
        shards::usual_in(folder)
    }

    fn add(&mut self, path: PathBuf) -> Result<(), Error> {
        let (bytes, shard) = (map(&path)?, self.shards.len());
        let header = Index::parse(&bytes).map_err(|why| Error::reading(&path, why))?;
        for (name, stored) in header.tensors {
            if let Some(other) = self.index.tensors.get(&name) {
                let other = self.shards[other.shard].0.display();
                return Err(Error::reading(
                    &path,
                    format!("its tensor `{name}` is in {other} too"),
                ));
            }
            self.index.tensors.insert(name, Stored { shard, ..stored });
        }
        if shard == 0 {
            (self.index.metadata, self.index.is_gguf) = (header.metadata, header.is_gguf);
        }
        self.shards.push((path, bytes));
        Ok(())
    }

    /// The file that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every file that it reads.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        [self.path()].into_iter().chain(self.shards.iter().map(|(path, _)| path.as_path()))
    }

    /// On Linux, hands the pages read so far back to the system, so that one pass over a large
    /// file does not count as memory in use. Its tensors stay valid.
    pub fn release(&self) {
        #[cfg(target_os = "linux")]
        for (_, map) in &self.shards {
            // SAFETY: the map is shared with its file, so a page that is dropped keeps its bytes.
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }

    /// What the header says of a tensor. The error lists the names most like `name`.
    pub fn stored(&self, name: &str) -> Result<&Stored, Error> {
        self.index.tensors.get(name).ok_or_else(|| {
            let mut names = Vec::from_iter(self.index.tensors.keys().map(String::as_str));
            names.sort_by_cached_key(|known| unlikeness(known, name));
            if names.len() > SUGGESTED {
                names.splice(SUGGESTED.., [".."]);
            }
            let absent = self.absent.first().map(|it| format!(", and {} is missing", it.display()));
            let (path, names, absent) =
                (self.path.display(), names.join(", "), absent.unwrap_or_default());
            Error(format!("{path} has no tensor `{name}`; it has [{names}]{absent}"))
        })
    }

    /// A tensor's description and bytes.
    pub fn tensor(&self, name: &str) -> Result<(&Stored, &[u8]), Error> {
        let stored = self.stored(name)?;
        if let Some(bytes) = &stored.parsed {
            return Ok((stored, bytes));
        }
        let (path, map) = self
            .shards
            .get(stored.shard)
            .ok_or_else(|| Error(format!("`{name}` is not of this file")))?;
        if let StoredKind::Unknown(_) = stored.kind {
            let kind = &stored.kind;
            return Err(Error::reading(
                path,
                format!("its tensor `{name}` has the unknown {kind}"),
            ));
        }
        let rest = usize::try_from(stored.offset).ok().and_then(|offset| map.get(offset..));
        let bytes = rest.and_then(|rest| rest.get(..usize::try_from(stored.bytes).ok()?));
        let truncated =
            || Error(format!("{} ends before its tensor `{name}` does", path.display()));
        Ok((stored, bytes.ok_or_else(truncated)?))
    }
}

/// How many bytes two names have outside the start and the end that they share.
fn unlikeness(a: &str, b: &str) -> usize {
    let start = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    let [a, b] = [a, b].map(|name| &name.as_bytes()[start..]);
    let end = a.iter().rev().zip(b.iter().rev()).take_while(|(a, b)| a == b).count();
    a.len() + b.len() - 2 * end
}
