//! A cache of plans and machine code, keyed by content. It only ever saves time: an entry that is
//! missing or damaged is made again, and one that cannot be written is dropped.

use serde::{Serialize, de::DeserializeOwned};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

/// Names this compiler: it changes whenever the language, the IR or code generation does.
pub const COMPILER: &str = concat!("v", env!("CARGO_PKG_VERSION"), "-", env!("GEMMC_SOURCE_STAMP"));
/// How long the entries of another compiler are kept after it last added one.
const KEPT_FOR: Duration = Duration::from_secs(14 * 24 * 3600);

/// The default is no cache.
#[derive(Clone, Debug, Default)]
pub struct Cache {
    folder: Option<PathBuf>,
}

impl Cache {
    /// The cache in `folder`, which is made when first needed.
    pub fn at(folder: &Path) -> Cache {
        let compilers = folder.join("compilers");
        let folder = compilers.join(COMPILER);
        if !folder.exists() {
            remove_old_folders(&compilers);
        }
        Cache { folder: Some(folder) }
    }

    /// The cache in `$GEMMC_CACHE`, else in the user's cache folder.
    pub fn of_user() -> Cache {
        let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let shared = set("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let folder = set("GEMMC_CACHE").or(shared.map(|folder| folder.join("gemmc")));
        folder.map_or_else(Cache::default, |folder| Cache::at(&folder))
    }

    /// What `make` gives, which must depend on nothing but `key` and the compiler.
    pub fn get_or_make<E>(
        &self,
        key: &[&[u8]],
        make: impl FnOnce() -> Result<Vec<u8>, E>,
    ) -> Result<Vec<u8>, E> {
        let Some(folder) = &self.folder else { return make() };
        let path = folder.join(hash(key).to_hex().as_str());
        if let Some(bytes) = read_entry(&path) {
            return Ok(bytes);
        }
        let bytes = make()?;
        write_entry(&path, &bytes);
        Ok(bytes)
    }

    /// The same for a value. Without a cache, neither it nor `key` is encoded.
    pub(crate) fn value<T: Serialize + DeserializeOwned, E>(
        &self,
        key: &impl Serialize,
        make: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        let Some(folder) = &self.folder else { return make() };
        let Ok(key) = postcard::to_stdvec(key) else { return make() };
        let path = folder.join(hash(&[&key]).to_hex().as_str());
        if let Some(value) = read_entry(&path).and_then(|it| postcard::from_bytes(&it).ok()) {
            return Ok(value);
        }
        let value = make()?;
        postcard::to_stdvec(&value).iter().for_each(|bytes| write_entry(&path, bytes));
        Ok(value)
    }
}

pub(crate) fn hash(parts: &[&[u8]]) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
    }
    hasher.finalize()
}

fn write_entry(path: &Path, bytes: &[u8]) {
    let _ = crate::write_file(path, &[bytes, blake3::hash(bytes).as_bytes()].concat());
}

fn read_entry(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = fs::read(path).ok()?;
    let checksum = bytes.split_off(bytes.len().checked_sub(blake3::OUT_LEN)?);
    (blake3::hash(&bytes) == checksum[..]).then_some(bytes)
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// The entries of `folder` that are no links, and whose names pass `is_own`.
fn own_entries(folder: &Path, is_own: fn(&str) -> bool) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter(move |entry| {
        entry.file_type().is_ok_and(|it| !it.is_symlink())
            && entry.file_name().to_str().is_some_and(is_own)
    })
}

/// The cache's folder may be one that the user keeps other things in, so this removes only what
/// has the names that a compiler and its entries have.
fn remove_old_folders(compilers: &Path) {
    let is_compiler = |name: &str| {
        name.rsplit_once('-')
            .is_some_and(|(version, stamp)| version.starts_with('v') && is_hex(stamp, 16))
    };
    let is_entry = |name: &str| is_hex(name, 2 * blake3::OUT_LEN) || name.starts_with(".gemmc-");
    for folder in own_entries(compilers, is_compiler) {
        let age = folder.metadata().and_then(|data| data.modified()).map(|time| time.elapsed());
        if matches!(age, Ok(Ok(age)) if age > KEPT_FOR) {
            own_entries(&folder.path(), is_entry)
                .for_each(|entry| _ = fs::remove_file(entry.path()));
            let _ = fs::remove_dir(folder.path());
        }
    }
}
