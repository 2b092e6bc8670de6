//! A kernel's builds for one target, compressed together.
//!
//! A program that several steps share is stored once. The others are much alike, within an
//! architecture and between them. Their code goes into shorthand, and one LZMA2 stream takes that out.

use crate::shorthand::{Patterns, expand};
use crate::wire::{decode, encode, malformed};
use crate::{Build, Error, MAX_BYTES, Program, Signature, validate};
use gemmc_arch::Arch;
use lzma_rust2::{Lzma2Options, Lzma2Reader, Lzma2Writer};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::collections::BTreeMap;
use std::io::{Read, Write};

/// The strongest of the fast presets. `gemm!` runs it unoptimised.
const PRESET: u32 = 3;

/// How far back a match may lie.
const WINDOW_BYTES: u32 = 4 << 20;

/// Compressed builds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pack {
    pub(crate) archs: Vec<String>,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

#[derive(Default, Serialize, Deserialize)]
struct Contents {
    /// Each with its programs left empty, and the index of each in `programs`.
    builds: Vec<(Build, Vec<u32>)>,
    programs: Vec<Program>,
    /// Those of the shorthand that the programs' code is in.
    patterns: Vec<ByteBuf>,
}

impl Pack {
    /// `builds` in the runs that are packed together: those of one target.
    pub fn groups(builds: &[Build]) -> impl Iterator<Item = &[Build]> {
        let target = |build: &Build| Arch::named(&build.arch).map(|arch| arch.target);
        builds.chunk_by(move |a, b| target(a) == target(b))
    }

    /// Validates and compresses builds of the kernel with this signature.
    pub fn new(signature: &Signature, builds: &[Build]) -> Result<Pack, Error> {
        validate::signature(signature)?;
        let (mut contents, mut known) = (Contents::default(), BTreeMap::new());
        let mut patterns = Patterns::default();
        for build in builds {
            validate::build(signature, build)?;
            let mut build = build.clone();
            let index = |program: &mut Program| {
                *known.entry(std::mem::take(program)).or_insert_with_key(|program| {
                    let [code, native] =
                        [&program.code, &program.native].map(|it| patterns.shorten(it));
                    contents.programs.push(Program { code, native, ir: program.ir.clone() });
                    contents.programs.len() as u32 - 1
                })
            };
            let indices = build.programs_mut(|_| true).map(index).collect();
            contents.builds.push((build, indices));
        }
        contents.patterns = patterns.into_list();
        let (plain, mut options) = (encode(&contents)?, Lzma2Options::with_preset(PRESET));
        options.lzma_options.dict_size = (plain.len() as u32).clamp(1 << 12, WINDOW_BYTES);
        let mut writer = Lzma2Writer::new(Vec::new(), options);
        let bytes = writer.write_all(&plain).and_then(|()| writer.finish()).map_err(malformed)?;
        Ok(Pack { archs: builds.iter().map(|build| build.arch.clone()).collect(), bytes })
    }

    /// The builds of the architectures that are `wanted`, not yet validated.
    pub(crate) fn builds(&self, wanted: impl Fn(&str) -> bool) -> Result<Vec<Build>, Error> {
        if !self.archs.iter().any(|arch| wanted(arch)) {
            return Ok(Vec::new());
        }
        let (reader, mut plain) =
            (Lzma2Reader::new(&self.bytes[..], WINDOW_BYTES, None), Vec::new());
        reader.take(MAX_BYTES as u64).read_to_end(&mut plain).map_err(malformed)?;
        let Contents { builds, programs, patterns } = decode(&plain)?;
        if !builds.iter().map(|(build, _)| &build.arch).eq(&self.archs) {
            return Err(malformed("its builds are mislabelled"));
        }
        let mut room = MAX_BYTES;
        let fill = |(mut build, indices): (Build, Vec<u32>)| {
            let mut stored = indices.iter().map(|&index| programs.get(index as usize));
            for program in build.programs_mut(|_| true) {
                let found =
                    stored.next().flatten().ok_or_else(|| malformed("a step has no program"))?;
                room = room.checked_sub(found.ir.len()).ok_or(Error::TooLarge)?;
                program.ir.clone_from(&found.ir);
                for (code, short) in
                    [(&mut program.code, &found.code), (&mut program.native, &found.native)]
                {
                    *code = expand(short, &patterns, room)
                        .ok_or_else(|| malformed("its code is damaged, or too long"))?;
                    room -= code.len();
                }
            }
            Ok(build)
        };
        builds.into_iter().filter(|(build, _)| wanted(&build.arch)).map(fill).collect()
    }
}
