//! Bundles and cached repacked tensors. A checksum stops any random change, so the input is a list
//! of edits, which are made to real files beneath their checksums and their compression.

#![no_main]

use gemmc_bundle::{Bundle, MAGIC, REPACKED_MAGIC, RepackedBytes};
use gemmc_ir::Function;
use std::sync::LazyLock;

const BUNDLE: &[u8] = include_bytes!("../../tests/versions/0.1.0/k.bundle");
const REPACKED: &[u8] = include_bytes!("../../tests/versions/0.1.0/w.repacked");

/// One build without its programs, and the IR of one of those in each version.
static SMALL: LazyLock<(Bundle, [Vec<u8>; 2])> = LazyLock::new(|| {
    let mut bundle = Bundle::from_bytes(BUNDLE).unwrap();
    bundle.kernels[0].builds.truncate(1);
    let build = &mut bundle.kernels[0].builds[0];
    let old = build.layouts[0].pack[0].program.ir.clone();
    let ir = [Function::from_bytes(&old).unwrap().to_bytes(), old];
    build.programs_mut(|_| true).for_each(|program| *program = Default::default());
    (bundle, ir)
});
static FILE: LazyLock<Vec<u8>> = LazyLock::new(|| SMALL.0.to_bytes().unwrap());

/// Each edit is four bytes: whether to replace, insert or remove, where, and what.
fn edited(bytes: &[u8], edits: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for &[kind, low, high, byte] in edits.as_chunks().0 {
        let Some(at) = usize::from(u16::from_le_bytes([low, high])).checked_rem(bytes.len()) else {
            break;
        };
        match kind % 4 {
            0 => bytes.insert(at, byte),
            1 => drop(bytes.remove(at)),
            _ => bytes[at] = byte,
        }
    }
    bytes
}

/// `file` with what follows its checksum edited, and the checksum made to fit.
fn resealed(file: &[u8], header: usize, edits: &[u8]) -> Vec<u8> {
    let payload = edited(&file[header + 32..], edits);
    [&file[..header], blake3::hash(&payload).as_bytes(), &payload].concat()
}

fn unpack(bundle: &Bundle, tensor: &[u8]) {
    let Ok(tensor) = RepackedBytes::from_bytes(tensor) else { return };
    let builds = bundle.kernels.iter().flat_map(|kernel| &kernel.builds);
    builds.flat_map(|build| &build.layouts).for_each(|layout| drop(layout.unpack_bytes(&tensor)));
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((part, edits)) = input.split_first() else { return };
    let version = usize::from(part / 4 % 2);
    match part % 4 {
        0 => drop(Bundle::from_bytes(&resealed([&FILE, BUNDLE][version], MAGIC.len() + 4, edits))),
        1 => unpack(&SMALL.0, &resealed(REPACKED, REPACKED_MAGIC.len(), edits)),
        2 => drop(
            Function::from_bytes(&edited(&SMALL.1[version], edits)).map(|it| gemmc_ir::verify(&it)),
        ),
        _ => {
            let plain = edited(&postcard::to_stdvec(&SMALL.0).unwrap(), edits);
            let Ok(bundle) = postcard::from_bytes::<Bundle>(&plain) else { return };
            let Ok(file) = bundle.to_bytes() else { return };
            assert_eq!(Bundle::from_bytes(&file).ok().as_ref(), Some(&bundle));
            unpack(&bundle, REPACKED);
        }
    }
});
