//! The bytes of a bundle file.
//!
//! A file is [`MAGIC`], [`VERSION`] as four little-endian bytes, the BLAKE3 hash of the rest, and
//! its entries. Each target's builds are compressed apart, so a program decodes only those that it
//! may run. Equal bundles give equal bytes.

use crate::wire::{decode, encode};
use crate::{Build, Bundle, Error, Kernel, Pack, Signature, v1, validate};
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::path::Path;

/// The first bytes of every bundle.
pub const MAGIC: &[u8; 8] = b"GEMMCBDL";

/// The version that this release writes. It reads this one and all before it.
pub const VERSION: u32 = 2;

/// The most bytes that a bundle file may have, and one kernel's builds for a target once decoded.
pub const MAX_BYTES: usize = 1 << 30;

/// A bundle whose builds are still compressed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Archive {
    entries: Vec<Entry>,
}

/// A [`Kernel`] whose builds are still compressed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// What a caller must pass.
    pub signature: Signature,
    packs: Vec<Pack>,
    /// The builds of a file of version 1, which has no packs.
    #[serde(skip)]
    pub(crate) old_builds: Vec<v1::CompressedBuild>,
}

impl Entry {
    /// A kernel whose builds are in `packs`.
    pub fn new(signature: Signature, packs: Vec<Pack>) -> Entry {
        Entry { signature, packs, old_builds: Vec::new() }
    }

    /// The architectures that it was built for.
    pub fn archs(&self) -> impl Iterator<Item = &str> {
        let old = self.old_builds.iter().map(|build| &build.arch);
        self.packs.iter().flat_map(|pack| &pack.archs).chain(old).map(String::as_str)
    }

    /// The kernel, with the builds of those architectures that are `wanted`.
    pub fn decode(&self, wanted: impl Fn(&str) -> bool) -> Result<Kernel, Error> {
        let old = self.old_builds.iter().filter(|build| wanted(&build.arch));
        let mut builds: Vec<Build> = old.map(|build| build.migrate()).collect::<Result<_, _>>()?;
        for pack in &self.packs {
            builds.extend(pack.builds(&wanted)?);
        }
        let kernel = Kernel { signature: self.signature.clone(), builds };
        kernel.validate()?;
        Ok(kernel)
    }
}

/// The contents of a file with these entries, which are not of version 1.
pub fn file_of(entries: Vec<Entry>) -> Result<Vec<u8>, Error> {
    let payload = encode(&Archive { entries })?;
    let hash = blake3::hash(&payload);
    Ok([&MAGIC[..], &VERSION.to_le_bytes(), hash.as_bytes(), &payload].concat())
}

impl Archive {
    /// Reads a bundle file.
    pub fn read(path: impl AsRef<Path>) -> Result<Archive, Error> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let file = std::fs::File::open(path);
        file.and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|source| Error::Read { path: path.into(), source })?;
        Archive::from_bytes(&bytes)
    }

    /// Refuses bytes that are cut short, altered, or of a later version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Archive, Error> {
        if bytes.len() > MAX_BYTES {
            return Err(Error::TooLarge);
        }
        let rest = bytes.strip_prefix(MAGIC).ok_or(Error::NotABundle)?;
        let (version, rest) = rest.split_first_chunk().ok_or(Error::Damaged)?;
        let version = u32::from_le_bytes(*version);
        if !(1..=VERSION).contains(&version) {
            return Err(Error::Version(version));
        }
        let (hash, payload) = rest.split_first_chunk::<32>().ok_or(Error::Damaged)?;
        if blake3::hash(payload) != *hash {
            return Err(Error::Damaged);
        }
        let archive = if version == 1 {
            Archive { entries: v1::entries(payload)? }
        } else {
            decode(payload)?
        };
        archive.entries.iter().try_for_each(|entry| validate::signature(&entry.signature))?;
        Ok(archive)
    }

    /// One for each kernel instance.
    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    /// The kernel instance called `name`, such as `linear<q4_k>`. Spaces do not count.
    pub fn entry(&self, name: &str) -> Result<&Entry, Error> {
        let letters = |name: &str| name.split_whitespace().collect::<String>();
        let wanted = letters(name);
        self.entries.iter().find(|entry| letters(&entry.signature.name) == wanted).ok_or_else(
            || {
                let known = self.entries.iter().map(|entry| entry.signature.name.clone()).collect();
                Error::NoKernel { name: name.into(), known }
            },
        )
    }
}

impl Bundle {
    /// Decodes every build of every kernel. [`Archive`] decodes only those asked for.
    pub fn from_bytes(bytes: &[u8]) -> Result<Bundle, Error> {
        let entries = Archive::from_bytes(bytes)?.entries;
        let kernels = entries.iter().map(|entry| entry.decode(|_| true));
        Ok(Bundle { kernels: kernels.collect::<Result<_, _>>()? })
    }

    /// The contents of its file. A bundle that could not be read back is refused.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let entry = |Kernel { signature, builds }: &Kernel| {
            validate::signature(signature)?;
            let packs = Pack::groups(builds).map(|builds| Pack::new(signature, builds));
            Ok(Entry::new(signature.clone(), packs.collect::<Result<_, _>>()?))
        };
        file_of(self.kernels.iter().map(entry).collect::<Result<_, Error>>()?)
    }
}
