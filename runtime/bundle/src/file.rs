//! Writing a file so that it is never seen half-written.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, process};

/// Replaces the file at `path` by a rename, so that a failure or an interruption leaves the old
/// one whole. It makes missing folders, follows a symbolic link, and keeps the file's permissions.
/// A device or a pipe is written to in place.
pub fn write_atomically(path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let existing = fs::metadata(&path).ok();
    let path = match &existing {
        Some(metadata) if !metadata.is_file() => return fs::write(path, bytes),
        Some(_) => fs::canonicalize(path)?,
        None => std::path::absolute(path)?,
    };
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let (temporary, mut file) = loop {
        let name = format!(".gemmc-{}-{}", process::id(), WRITES.fetch_add(1, Ordering::Relaxed));
        let temporary = path.with_file_name(name);
        match fs::File::create_new(&temporary) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            file => break (temporary, file?),
        }
    };
    let written = existing.map_or(Ok(()), |metadata| file.set_permissions(metadata.permissions()));
    let written = written.and_then(|()| file.write_all(bytes));
    drop(file);
    written.and_then(|()| fs::rename(&temporary, &path)).inspect_err(|_| {
        let _ = fs::remove_file(&temporary);
    })
}
