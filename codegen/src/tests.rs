//! What holds of every plan.

use crate::arch::{SM_90A, VULKAN};
use crate::testing::{KERNELS, kernels};
use crate::{Arch, plan, plan_named};
use gemmc_bundle::{Feature, Step, Variant};
use gemmc_dsl::Program;
use gemmc_element::Elem;
use std::path::Path;

fn texts_in(folder: &Path) -> String {
    let read = |path: &Path| {
        if path.is_dir() { texts_in(path) } else { std::fs::read_to_string(path).unwrap() }
    };
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| !path.ends_with("functions.gemm")).map(|path| read(&path)).collect()
}

/// `text` with every name spelled backwards after a prefix, which also changes how they sort.
fn renamed(text: &str) -> String {
    let kept = "format table split let value if else n k N K popcount from_bits wrapping_add";
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let words = text.as_bytes().chunk_by(|a, b| is_in_word(a) == is_in_word(b));
    let rename = |word: &str| {
        let is_name = word.starts_with(|first: char| first.is_ascii_alphabetic())
            && Elem::from_name(word).is_none()
            && !kept.split(' ').any(|it| it == word);
        if is_name { format!("my_{}", String::from_iter(word.chars().rev())) } else { word.into() }
    };
    words.map(|word| rename(str::from_utf8(word).unwrap())).collect()
}

#[test]
fn a_renamed_copy_of_each_standard_format_compiles_to_the_same_code() {
    let standard = texts_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../dsl/standard"));
    let program = Program::from_text(&(renamed(&standard) + KERNELS))
        .unwrap_or_else(|errors| panic!("{errors}"));
    let kernels = ["linear", "repacked_half", "repacked_bytes"].into_iter().cycle();
    let settings = kernels.zip(Arch::ALL.into_iter().cycle());
    for (name, (kernel, arch)) in Program::standard_format_names().zip(settings) {
        let [original, copy] = [name.into(), renamed(name)].map(|name: String| {
            let instance = program.instance(&format!("{kernel}<{name}>")).unwrap();
            let mut build = plan(&instance, arch, &Default::default()).unwrap();
            build.layouts.iter_mut().flat_map(|it| &mut it.buffers).for_each(|it| it.name.clear());
            build
        });
        assert!(
            !original.variants.is_empty() && original == copy,
            "{kernel}<{name}> on {}",
            arch.name
        );
    }
}

#[test]
fn every_kernel_has_a_variant_and_conversions_within_vulkans_least_limits() {
    let invent = |seed| {
        let text = gemmc_generate::program(&gemmc_generate::Choices::new(seed));
        let text = text.split("\nschedule").next().unwrap();
        Program::from_text(text).unwrap().default_instances().to_vec()
    };
    let fits =
        |step: &Step| step.threads <= 128 && step.shared_bytes <= 16 * 1024 && step.buffers() <= 4;
    let is_general =
        |name: &str| ["general", "copied", "each", "team"].iter().any(|it| name.contains(it));
    for kernel in kernels("repacked_half").into_iter().chain((0..100).flat_map(invent)) {
        let build = plan_named(&kernel, &VULKAN, &Default::default(), &is_general).unwrap();
        let serves = |it: &Variant| it.features.is_empty() && it.steps.iter().all(fits);
        let is_served =
            |part| build.variants.iter().any(|it| it.part as usize == part && serves(it));
        assert!((0..kernel.parts.len()).all(is_served), "{kernel:?}");
        assert!(
            build.layouts.iter().all(|it| it.pack.iter().chain(&it.unpack).all(fits)),
            "{kernel:?}"
        );
    }
}

#[test]
fn a_variant_names_any_ptx_that_cuda_12_0_lacks() {
    let source = "kernel k(a: u8[M, K], b: i8[N, K]) -> f32[M, N] { dot(a, b) }";
    let program = Program::from_text(source).unwrap();
    let variants =
        plan(&program.default_instances()[0], &SM_90A, &Default::default()).unwrap().variants;
    for variant in &variants {
        for step in &variant.steps {
            let function = gemmc_ir::Function::from_bytes(&step.program.ir).unwrap();
            let ptx = String::from_utf8(crate::emit(&function, &SM_90A).unwrap()).unwrap();
            let version = ptx.lines().find_map(|line| line.strip_prefix(".version ")).unwrap();
            let version = version.replace('.', "").parse().unwrap();
            assert!(version == 80 || variant.features.contains(&Feature::Ptx(version)));
        }
    }
    assert!(variants.iter().any(|it| it.features.contains(&Feature::Ptx(84))));
    assert!(variants.iter().any(|it| it.features.is_empty() && it.needs.is_empty()));
}
