//! The bytes of a bundle file.
//!
//! A file is [`MAGIC`], [`VERSION`] as four little-endian bytes, the BLAKE3 hash of the rest, and
//! an [`Archive`] in postcard. Each build is deflated by itself, so a program decodes only the one
//! that it runs. Equal bundles give equal bytes.

use crate::{Build, Bundle, Error, Kernel, Signature, validate};
use miniz_oxide::{deflate, inflate};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::Read;
use std::path::Path;

/// The first bytes of every bundle.
pub const MAGIC: &[u8; 8] = b"GEMMCBDL";

/// The version that this release writes. It reads this one and all before it.
pub const VERSION: u32 = 1;

/// The most bytes that a bundle file may have, and one build once inflated.
pub const MAX_BYTES: usize = 1 << 30;

const DEFLATE_LEVEL: u8 = 4;

/// A bundle whose builds are still compressed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Archive {
    /// One for each kernel instance.
    pub entries: Vec<Entry>,
}

/// A [`Kernel`] whose builds are still compressed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// What a caller must pass.
    pub signature: Signature,
    /// One for each architecture.
    pub builds: Vec<CompressedBuild>,
}

/// A deflated [`Build`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CompressedBuild {
    arch: String,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

impl CompressedBuild {
    /// Validates and compresses a build of the kernel with this signature.
    pub fn new(signature: &Signature, build: &Build) -> Result<CompressedBuild, Error> {
        validate::signature(signature)?;
        validate::build(signature, build)?;
        let bytes = deflate::compress_to_vec(&encode(build)?, DEFLATE_LEVEL);
        Ok(CompressedBuild { arch: build.arch.clone(), bytes })
    }

    /// The architecture that it is for.
    pub fn arch(&self) -> &str {
        &self.arch
    }

    fn inflate(&self) -> Result<Build, Error> {
        let bytes = inflate::decompress_to_vec_with_limit(&self.bytes, MAX_BYTES);
        let build: Build = decode(&bytes.map_err(|why| Error::Malformed(why.to_string()))?)?;
        if build.arch != self.arch {
            return Err(Error::Malformed(format!("the build for {} is mislabelled", self.arch)));
        }
        Ok(build)
    }
}

impl Entry {
    /// The kernel, with the builds of those architectures that are `wanted`.
    pub fn decode(&self, wanted: impl Fn(&str) -> bool) -> Result<Kernel, Error> {
        let builds = self.builds.iter().filter(|build| wanted(&build.arch));
        let builds = builds.map(CompressedBuild::inflate).collect::<Result<_, _>>()?;
        let kernel = Kernel { signature: self.signature.clone(), builds };
        kernel.validate()?;
        Ok(kernel)
    }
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
        if version != VERSION {
            return Err(Error::Version(version));
        }
        let (hash, payload) = rest.split_first_chunk::<32>().ok_or(Error::Damaged)?;
        if blake3::hash(payload) != *hash {
            return Err(Error::Damaged);
        }
        let archive: Archive = decode(payload)?;
        archive.entries.iter().try_for_each(|entry| validate::signature(&entry.signature))?;
        Ok(archive)
    }

    /// The contents of its file.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let payload = encode(self)?;
        let hash = blake3::hash(&payload);
        Ok([&MAGIC[..], &VERSION.to_le_bytes(), hash.as_bytes(), &payload].concat())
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
            let builds = builds.iter().map(|build| CompressedBuild::new(signature, build));
            Ok(Entry { signature: signature.clone(), builds: builds.collect::<Result<_, _>>()? })
        };
        let entries = self.kernels.iter().map(entry).collect::<Result<_, Error>>()?;
        Archive { entries }.to_bytes()
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>, Error> {
    let bytes = postcard::to_stdvec(value).map_err(|why| Error::Malformed(why.to_string()))?;
    let header_room = 64;
    if bytes.len() + header_room > MAX_BYTES { Err(Error::TooLarge) } else { Ok(bytes) }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        Ok(_) => Err(Error::Malformed("bytes follow its end".into())),
        Err(why) => Err(Error::Malformed(why.to_string())),
    }
}
