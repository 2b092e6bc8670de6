//! A file that is laid out first and filled in afterwards, so that no tensor need fit in memory.

use crate::{Metadata, StoredKind, gguf, safetensors};
use memmap2::MmapRaw;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;

/// What a header says of a tensor that is still to be written.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// No two of a file have the same.
    pub name: String,
    /// The type of its elements.
    pub kind: StoredKind,
    /// Outermost first, in elements.
    pub shape: Vec<u64>,
    /// Its length.
    pub bytes: u64,
}

/// A file's first bytes, where each tensor starts after them, and how many bytes follow them.
pub(crate) struct Layout {
    pub header: Vec<u8>,
    pub offsets: Vec<u64>,
    pub bytes: u64,
}

/// A mapped file whose tensors start as zeros.
pub struct Draft {
    map: MmapRaw,
    tensors: Vec<Range<usize>>,
}

impl Draft {
    /// Lays out GGUF or safetensors in `file`, which is empty and open for reading and writing.
    /// Nothing else may touch it meanwhile. Safetensors keep only the metadata that are text.
    pub fn create(
        mut file: &File,
        is_gguf: bool,
        metadata: &Metadata,
        entries: &[Entry],
    ) -> io::Result<Draft> {
        let lay_out = if is_gguf { gguf::lay_out } else { safetensors::lay_out };
        let Layout { header, offsets, bytes } = lay_out(metadata, entries)?;
        file.write_all(&header)?;
        // A full disk is an error here. In a sparse file it would be a signal later.
        let zeros = vec![0; 1 << 16];
        for start in (0..bytes).step_by(zeros.len()) {
            file.write_all(&zeros[..(bytes - start).min(zeros.len() as u64) as usize])?;
        }
        let map = MmapRaw::map_raw(file)?;
        if map.len() as u64 != header.len() as u64 + bytes {
            return Err(io::Error::other("it was not an empty file"));
        }
        let range = |(entry, offset): (&Entry, u64)| {
            let start = header.len() + offset as usize;
            start..start + entry.bytes as usize
        };
        Ok(Draft { map, tensors: entries.iter().zip(offsets).map(range).collect() })
    }

    /// Gives `work` the bytes of some of the entries, and a function that hands the pages touched
    /// so far back to the system, as [`TensorFile::release`](crate::TensorFile::release) does.
    pub fn fill<T>(
        &mut self,
        entries: Range<usize>,
        work: impl FnOnce(Vec<&mut [u8]>, &dyn Fn()) -> T,
    ) -> T {
        let map = &self.map;
        // SAFETY: the ranges lie apart and inside the map, and `self` is borrowed exclusively.
        let bytes = |range: &Range<usize>| unsafe {
            std::slice::from_raw_parts_mut(map.as_mut_ptr().add(range.start), range.len())
        };
        let release = || {
            // SAFETY: the map is shared with its file, so a page that is dropped keeps its bytes.
            #[cfg(target_os = "linux")]
            let _ = unsafe { map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        };
        work(self.tensors[entries].iter().map(bytes).collect(), &release)
    }

    /// Waits until the tensors are in the file.
    pub fn finish(self) -> io::Result<()> {
        self.map.flush()
    }
}
