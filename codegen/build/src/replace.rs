//! Writes files without losing any of the user's: gemmc replaces only what it wrote itself.

use crate::{Error, Result};
use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

/// The file in which a folder lists the hash and the name of each file that gemmc wrote there.
const LIST: &str = ".gemmc.sums";
const LIST_HEADING: &str =
    "# gemmc wrote these files, and replaces them while they are unchanged.\n";

/// Replaces a file by renaming, so that a failure leaves the old one whole.
pub fn write_file(path: &Path, bytes: &[u8]) -> Result<()> {
    gemmc_bundle::write_atomically(path, bytes).map_err(Error::io("write", path))
}

/// Whether two paths reach one file, by whatever links or spelling.
pub fn is_same_file(a: &Path, b: &Path) -> bool {
    #[cfg(unix)]
    let identity = |path: PathBuf| {
        use std::os::unix::fs::MetadataExt;
        fs::metadata(path).map(|metadata| (metadata.dev(), metadata.ino()))
    };
    #[cfg(not(unix))]
    let identity = fs::canonicalize::<PathBuf>;
    let [a, b] = [a, b].map(|path| gemmc_bundle::real_path(path).and_then(identity).ok());
    a.is_some() && a == b
}

/// Whether `path` is a file that starts with `magic`.
pub fn starts_with(path: &Path, magic: &[u8]) -> bool {
    let mut start = vec![0; magic.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == magic
}

/// Refuses a `path` that reaches one of `inputs`, a read-only file, or a file with something in
/// it that `is_own` does not know as `what`, such as "a bundle".
pub fn require_replaceable<'p>(
    path: &Path,
    inputs: impl IntoIterator<Item = &'p Path>,
    what: &str,
    is_own: impl FnOnce(&Path) -> bool,
) -> Result<()> {
    let real = gemmc_bundle::real_path(path).map_err(Error::io("write", path))?;
    let Some(metadata) = fs::metadata(&real).ok().filter(|it| it.is_file() || it.is_dir()) else {
        return Ok(());
    };
    let why = match inputs.into_iter().find(|input| is_same_file(input, &real)) {
        Some(input) => format!("it is the input {}", input.display()),
        None if metadata.is_dir() => "it is a folder".into(),
        None if metadata.permissions().readonly() => "it is read-only".into(),
        None if metadata.len() == 0 || is_own(&real) => return Ok(()),
        None => format!("it is not {what}; remove it, or write elsewhere"),
    };
    Err(Error::Input(format!("will not replace {}: {why}", path.display())))
}

/// A file that takes long to write. Until it is finished it is `NAME.partial`, in plain sight, so
/// that what a killed process leaves is found. The next attempt replaces that, and an error removes it.
pub struct LargeFile<'f> {
    /// Empty at first, and open for reading and writing.
    pub file: File,
    path: PathBuf,
    partial: Option<PathBuf>,
    require: Box<Guard<'f>>,
}

type Guard<'f> = dyn Fn(&Path) -> Result<()> + 'f;

impl<'f> LargeFile<'f> {
    /// Refuses what [`require_replaceable`] does. `is_own` must know an unfinished file too.
    pub fn create(
        path: &Path,
        inputs: &'f [&Path],
        what: &'f str,
        is_own: fn(&Path) -> bool,
    ) -> Result<LargeFile<'f>> {
        let require = move |path: &Path| {
            require_replaceable(path, inputs.iter().copied(), what, is_own)?;
            match fs::metadata(path).is_ok_and(|it| !it.is_file()) {
                true => Err(Error::Input(format!("{} is not a plain file", path.display()))),
                false => Ok(()),
            }
        };
        require(path)?;
        let path = gemmc_bundle::real_path(path).map_err(Error::io("write", path))?;
        let partial = path.with_added_extension("partial");
        require(&partial)?;
        let create = || {
            if partial.is_file() && !partial.is_symlink() {
                if let Err(TryLockError::WouldBlock) = File::open(&partial)?.try_lock() {
                    return Err(io::Error::other("another process is writing it"));
                }
                fs::remove_file(&partial)?;
            }
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::create_new(&partial)
        };
        let file = create().map_err(Error::io("write", &partial))?;
        // Some file systems have no locks, and lose only that check.
        let _ = file.try_lock();
        Ok(LargeFile { file, path, partial: Some(partial), require: Box::new(require) })
    }

    /// Gives it its name, unless a file of the user's has taken that meanwhile.
    pub fn finish(mut self) -> Result<()> {
        let Some(partial) = self.partial.take() else { return Ok(()) };
        let kept = |why| Error::Input(format!("{why}; the new one is {}", partial.display()));
        (self.require)(&self.path).map_err(kept)?;
        let old = fs::metadata(&self.path).ok();
        let renamed = old.map_or(Ok(()), |old| self.file.set_permissions(old.permissions()));
        let renamed = renamed.and_then(|()| fs::rename(&partial, &self.path));
        renamed.map_err(Error::io("write", &self.path)).map_err(kept)
    }
}

impl Drop for LargeFile<'_> {
    fn drop(&mut self) {
        let _ = self.partial.as_ref().map(fs::remove_file);
    }
}

/// A folder that gemmc writes several files to, and that may hold the user's too.
pub struct OutputFolder {
    path: PathBuf,
    listed: BTreeSet<String>,
}

fn line(hash: blake3::Hash, name: &str) -> String {
    format!("{hash}  {name}\n")
}

impl OutputFolder {
    /// It need not exist yet.
    pub fn open(path: &Path) -> Result<OutputFolder> {
        let (list, mut text) = (path.join(LIST), String::new());
        require_replaceable(&list, [], "gemmc's list of files", |real| {
            text = fs::read_to_string(real).unwrap_or_default();
            text.starts_with(LIST_HEADING.trim_end())
        })?;
        let listed = text.lines().skip(1).map(|line| format!("{line}\n")).collect();
        Ok(OutputFolder { path: path.into(), listed })
    }

    /// The list's line for the file `name` as it is now.
    fn line_of(&self, name: &str) -> io::Result<String> {
        let path = gemmc_bundle::real_path(&self.path.join(name))?;
        let file = path.is_file().then(|| File::open(path)).ok_or(io::ErrorKind::NotFound)??;
        Ok(line(blake3::Hasher::new().update_reader(file)?.finalize(), name))
    }

    /// Refuses a file called `name` that gemmc did not write, or that has been changed since.
    pub fn require_replaceable(&self, name: &str) -> Result<()> {
        let is_own = |_: &Path| self.line_of(name).is_ok_and(|line| self.listed.contains(&line));
        require_replaceable(&self.path.join(name), [], "listed as a file that gemmc wrote", is_own)
    }

    /// Writes each name's bytes, unless it must refuse any, and gives the paths.
    pub fn write(mut self, files: &[(String, Vec<u8>)]) -> Result<Vec<PathBuf>> {
        let mut changed = Vec::new();
        for (name, bytes) in files {
            let (old, new) = (self.line_of(name).ok(), line(blake3::hash(bytes), name));
            if old.as_ref() != Some(&new) {
                self.require_replaceable(name)?;
                changed.push((name, bytes, old, new));
            }
        }
        // Until the end the list has both, so an interrupted run leaves only files that it knows.
        self.listed.extend(changed.iter().map(|(.., new)| new.clone()));
        self.save()?;
        for (name, bytes, old, _) in changed {
            write_file(&self.path.join(name), bytes)?;
            old.map(|old| self.listed.remove(&old));
        }
        self.save()?;
        Ok(files.iter().map(|(name, _)| self.path.join(name)).collect())
    }

    fn save(&self) -> Result<()> {
        let lines = [LIST_HEADING].into_iter().chain(self.listed.iter().map(String::as_str));
        write_file(&self.path.join(LIST), String::from_iter(lines).as_bytes())
    }
}
