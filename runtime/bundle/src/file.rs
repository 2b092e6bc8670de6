//! Writing a file so that it is never seen half-written.

use std::io::{self, Write};
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, process};

/// More links than this in one path are a loop.
const MOST_LINKS: u32 = 40;

/// The file that writing to `path` would reach: with links followed, even those to nothing, and
/// with `..` resolved, even after a folder that does not exist yet.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    resolve(&std::path::absolute(path)?, &mut { MOST_LINKS })
}

fn resolve(path: &Path, links_left: &mut u32) -> io::Result<PathBuf> {
    let mut real = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => _ = real.pop(),
            other => real.push(other),
        }
        if let Ok(target) = fs::read_link(&real) {
            *links_left = links_left
                .checked_sub(1)
                .ok_or_else(|| io::Error::other("its links form a loop"))?;
            real.pop();
            real = resolve(&real.join(target), links_left)?;
        }
    }
    Ok(real)
}

/// Replaces the file at `path` by a rename, so that a failure or an interruption leaves the old
/// one whole. It makes missing folders, follows a symbolic link, and keeps the file's permissions.
/// It refuses a read-only file. A device or a pipe is written to in place.
pub fn write_atomically(path: impl AsRef<Path>, bytes: &[u8]) -> io::Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    if fs::metadata(&path).is_ok_and(|metadata| !metadata.is_file()) {
        return fs::write(path, bytes);
    }
    let path = real_path(path.as_ref())?;
    let existing = fs::metadata(&path).ok();
    if existing.as_ref().is_some_and(|it| !it.is_file() || it.permissions().readonly()) {
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, "it is not a writable file"));
    }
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
