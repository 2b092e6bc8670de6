//! Stamps the crate with a hash of the compiler's sources, so that a cache written by one
//! checkout is never read by another. A published crate has its version instead.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

const SOURCES: [&str; 7] = [
    "codegen/src",
    "codegen/arch/src",
    "codegen/ir/src",
    "dsl/src",
    "dsl/standard",
    "dsl/element/src",
    "runtime/bundle/src",
];

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    println!("cargo::rerun-if-changed=build.rs");
    // Cargo adds this file to a package. In a checkout, a folder that has moved fails the build.
    if !Path::new("Cargo.toml.orig").exists() {
        for name in SOURCES {
            let sources = Path::new("../..").join(name);
            println!("cargo::rerun-if-changed={}", sources.display());
            hash_tree(&sources, &mut hasher)?;
        }
    }
    println!("cargo::rustc-env=GEMMC_SOURCE_STAMP={:016x}", hasher.finish());
    Ok(())
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_file() {
        fs::read(path)?.hash(hasher);
        return Ok(());
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    paths.iter().try_for_each(|path| hash_tree(path, hasher))
}
