//! The bundle file.

use crate::fixture::*;
use crate::{fake, refused};
use gemmc_bundle::*;
use gemmc_runtime::Limits;
use std::cell::Cell;

fn bundle() -> Bundle {
    let mut kernel = kernel(vec![vectorised(), variant("general", M * N * K)]);
    kernel.builds.push(build("vulkan1_2", vec![variant("portable", 1)]));
    Bundle { kernels: vec![kernel] }
}

#[test]
fn a_bundle_reads_back_whole_or_one_build_at_a_time() {
    let bytes = bundle().to_bytes().unwrap();
    assert_eq!(Bundle::from_bytes(&bytes).unwrap(), bundle());

    let (archive, device) = (Archive::from_bytes(&bytes).unwrap(), fake::device(Limits::NONE));
    let load = |name| gemmc_runtime::Kernel::from_archive(&device, &archive, name);
    assert_eq!(*load("scale< bytes >").unwrap().build(), bundle().kernels[0].builds[0]);
    refused(load("scale"), "no kernel `scale`; it has: scale<bytes>");

    let portable = archive.entries()[0].decode(|arch| arch == "vulkan1_2").unwrap();
    refused(
        gemmc_runtime::Kernel::load(&device, portable),
        "built for vulkan1_2, but Fake runs sm_90a",
    );
}

/// A file of one kernel that has no builds, with its signature's encoding edited.
fn edited(from: &[u8], to: &[u8]) -> Result<Archive, Error> {
    let file = file_of(vec![Entry::new(signature(), Vec::new())]).unwrap();
    let (head, mut payload) = (&file[..MAGIC.len() + 4], file[MAGIC.len() + 36..].to_vec());
    let at = payload.windows(from.len()).position(|it| it == from).unwrap();
    payload[at..][..to.len()].copy_from_slice(to);
    Archive::from_bytes(&[head, blake3::hash(&payload).as_bytes(), &payload].concat())
}

#[test]
fn an_unknown_field_is_skipped_a_new_one_may_be_absent_and_an_unknown_kind_is_refused() {
    assert_eq!(edited(b"is_mut", b"future").unwrap().entries()[0].signature, signature());
    refused(edited(b"Dense", b"Later"), "needs a later release: unknown variant `Later`");
}

#[test]
fn a_program_is_stored_once_for_all_its_variants_and_architectures() {
    let mut noise = vec![0; 1 << 16];
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    let mut bundle = bundle();
    bundle.kernels[0].builds[1].arch = "sm_80".into();
    let programs = bundle.kernels[0].builds.iter_mut().flat_map(|it| it.programs_mut(|_| true));
    programs.for_each(|program| program.native = noise.clone());
    let bytes = bundle.to_bytes().unwrap();
    assert!(bytes.len() < 70_000, "{}", bytes.len());
    assert!(Bundle::from_bytes(&bytes).unwrap() == bundle);
}

#[test]
fn every_cut_and_every_flipped_bit_is_refused() {
    let bytes = bundle().to_bytes().unwrap();
    for at in 0..bytes.len() {
        assert!(Archive::from_bytes(&bytes[..at]).is_err(), "cut at {at}");
        for bit in 0..8 {
            let mut altered = bytes.clone();
            altered[at] ^= 1 << bit;
            assert!(Archive::from_bytes(&altered).is_err(), "bit {bit} of byte {at}");
        }
    }
    refused(Archive::from_bytes(&[&bytes[..], &[0]].concat()), "cut short or altered");
    refused(Archive::from_bytes(&[&MAGIC[..], &[9, 0, 0, 0]].concat()), "has version 9");
    refused(Archive::from_bytes(b"kernel linear"), "not a gemmc bundle");
}

#[test]
fn parts_that_do_not_fit_are_neither_written_nor_loaded() {
    type Spoil = fn(&mut Variant);
    let cases: [(Spoil, &str); 7] = [
        (|v| v.cost = Input::Dim(3).into(), "an unknown dimension"),
        (
            |v| v.when = Input::Stride { tensor: Tensor::Result(0), axis: 2 }.into(),
            "an unknown axis",
        ),
        (|v| v.steps[0].args.push(input(3)), "an argument that names no buffer"),
        (|v| v.steps[0].args.push(Arg::Scalar(4)), "an unknown parameter"),
        (|v| v.name = "../x".into(), "a name that is not plain"),
        (|v| v.cost = (0..256).fold(M, |sum, _| sum + N), "nests more than 256 deep"),
        (|v| v.cost = (0..60).fold(M, |sum, _| &sum + &sum), "more than 65536 terms"),
    ];
    for (spoil, message) in cases {
        let mut bundle = bundle();
        spoil(&mut bundle.kernels[0].builds[0].variants[0]);
        refused(bundle.to_bytes(), message);
        let kernel = bundle.kernels.remove(0);
        refused(gemmc_runtime::Kernel::load(&fake::device(Limits::NONE), kernel), message);
    }
}

#[test]
fn a_signature_is_checked_even_where_it_has_no_build() {
    let mut bundle = bundle();
    bundle.kernels[0].builds.clear();
    bundle.kernels[0].signature.results[0].dims[0] = 9;
    refused(bundle.to_bytes(), "an unknown dimension");
}

#[test]
fn a_formula_that_is_too_deep_is_refused_as_it_is_read() {
    let mut signature = signature();
    signature.checks[0].holds = (0..256).fold(M, |sum, _| sum + N);
    let file = file_of(vec![Entry::new(signature, Vec::new())]).unwrap();
    refused(Archive::from_bytes(&file), "nests too deeply");
}

#[test]
fn a_file_is_replaced_whole_and_nothing_is_left_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("new folder/é.bundle");
    write_atomically(&path, b"old").unwrap();
    let mut reader = std::fs::File::open(&path).unwrap();
    write_atomically(&path, b"new").unwrap();
    assert_eq!(std::io::read_to_string(&mut reader).unwrap(), "old");
    assert_eq!(std::fs::read(&path).unwrap(), b"new");
    assert!(write_atomically(path.parent().unwrap(), b"a folder").is_err());
    assert_eq!(std::fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
}

/// As a kernel that is read from a file has it.
fn read_back(cost: &Formula) -> Formula {
    let bytes = Bundle { kernels: vec![kernel(vec![variant("only", cost)])] }.to_bytes().unwrap();
    Bundle::from_bytes(&bytes).unwrap().kernels[0].builds[0].variants[0].cost.clone()
}

#[test]
fn a_part_that_a_formula_repeats_is_worked_out_once() {
    let doubled = (0..12).fold(Formula::from(Input::Dim(0)) + 1, |sum, _| &sum + &sum);
    let reads = Cell::new(0);
    let input = |_| reads.replace(reads.get() + 1) + 2;
    assert_eq!(read_back(&doubled).eval_cached(&input, Some(&ValueCache::default())), 3 << 12);
    assert_eq!(reads.get(), 1);
}

#[test]
fn a_cache_changes_no_value_on_any_share_of_the_processors() {
    use Operator::*;
    let mut random = fastrand::Rng::with_seed(1);
    let input = |input| if input == Input::Processors { 132 } else { 3000 };
    for _ in 0..20 {
        let mut all = vec![Input::Processors.into(), Input::Bandwidth.into(), Formula::Const(7)];
        for _ in 0..60 {
            let op = random.choice([Add, Sub, CeilDiv, Rem, Xor, Max, Share]).unwrap();
            all.push(all[random.usize(..all.len())].apply(op, &all[random.usize(..all.len())]));
        }
        let sum = all.into_iter().fold(Formula::Const(0), |sum, it| sum + it);
        let cached = read_back(&sum).eval_cached(&input, Some(&ValueCache::default()));
        assert_eq!(cached, sum.eval(&input));
    }
}
