//! `gemmc run` on checkpoints: a file is read as what it says that it is, or refused.

use crate::program::{Folder, Outcome, root};
use crate::rig::floats;
use crate::run::output;
use gemmc_checkpoint::{Metadata, Named, StoredKind, TensorFile, gguf, safetensors};
use gemmc_dsl::Program;
use gemmc_element::Elem;
use gemmc_harness::data::Bytes;
use gemmc_harness::files::write_safetensors;
use gemmc_harness::run::Sources;

const SOURCE: &str = "
kernel k<W>(x: f32[M, K], const w: W[N, K]) -> f32[M, N] { dot(x, w) }
format renamed = q4_0;
format own { split k = [b, j: 32]; blocks[n, b] { d: f16, q[j]: u4 } value = d * q; }
";
const BYTES: StoredKind = StoredKind::Dense(Elem::UInt(8));

/// A folder with `x.safetensors`, whose one row picks the second of `depth` columns.
fn folder(depth: u64) -> Folder {
    let (folder, x) =
        (Folder::with(SOURCE), Bytes::encode(Elem::F32, (0..depth).map(|k| (k == 1).into())));
    write_safetensors(&folder.path("x.safetensors"), &[("x", Elem::F32, &[1, depth], x.pattern())])
        .unwrap();
    folder
}

fn vector(name: &str) -> TensorFile {
    TensorFile::open(&root().join(format!("tests/vectors/{name}.safetensors"))).unwrap()
}

fn tensors(file: &TensorFile) -> Vec<Named<'_>> {
    let named = |(name, _)| {
        let (stored, bytes) = file.tensor(name).unwrap();
        (name, stored.kind.clone(), &stored.shape[..], bytes)
    };
    file.index.in_order().into_iter().map(named).collect()
}

fn save(folder: &Folder, name: &str, tensors: &[Named]) {
    let mut bytes = Vec::new();
    match name.ends_with(".gguf") {
        true => gguf::write(&mut bytes, &Metadata::default(), tensors).unwrap(),
        false => bytes = safetensors::encode(&[], tensors).unwrap(),
    }
    folder.write(name, bytes);
}

/// Reads the parameters of `k<format>`, with `w` from `file:prefix`, and gives the refusal if any.
fn refusal(folder: &Folder, format: &str, file: TensorFile, prefix: &str) -> String {
    let (program, input) = (Program::from_text(SOURCE).unwrap(), folder.path("x.safetensors"));
    let signature = gemmc_codegen::signature(&program.instance(&format!("k<{format}>")).unwrap());
    let (input, args) = (TensorFile::open(&input).ok(), vec![("w".into(), file, prefix.into())]);
    let read = Sources { input, args, ..Sources::default() }.inputs(&signature, Some(&program));
    read.err().map(|error| error.to_string()).unwrap_or_default()
}

fn refusal_of(
    folder: &Folder,
    format: &str,
    name: &str,
    tensors: &[Named],
    prefix: &str,
) -> String {
    save(folder, name, tensors);
    refusal(folder, format, TensorFile::open(&folder.path(name)).unwrap(), prefix)
}

#[track_caller]
fn require_all(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "not all of {parts:?} are in `{text}`");
}

fn run(folder: &Folder, source: &str, format: &str, place: &str) -> Outcome {
    let files = format!("--input x.safetensors --arg w={place} --output out.safetensors");
    folder.gemmc(&format!(
        "run {source} -k k<{format}> {files} --device sim:sm_75 --variant *general"
    ))
}

/// The second column of the matrix, as its own library decodes it.
fn column(file: &TensorFile) -> Vec<f64> {
    floats(Elem::F32, file.tensor("dequant").unwrap().1).chunks(512).map(|row| row[1]).collect()
}

#[test]
fn every_vector_is_taken_as_its_own_format_as_it_is_and_as_flat_bytes() {
    let pairs = std::fs::read_to_string(root().join("tests/vectors/formats.txt"));
    for (name, format) in
        pairs.unwrap().lines().map(|line| line.split_once(".safetensors ").unwrap())
    {
        let file = vector(name);
        let folder = folder(file.tensor("dequant").unwrap().0.shape[1]);
        assert_eq!(refusal(&folder, format, vector(name), ""), "", "{name}");
        let (all, lengths) =
            (tensors(&file), tensors(&file).into_iter().map(|it| [it.3.len() as u64]));
        let lengths = Vec::from_iter(lengths);
        let flat = Vec::from_iter(
            all.iter().zip(&lengths).map(|(it, length)| (it.0, BYTES, &length[..], it.3)),
        );
        assert_eq!(refusal_of(&folder, format, "flat.safetensors", &flat, ""), "", "{name}");
    }
}

#[test]
fn a_checkpoint_of_another_format_is_refused_with_the_one_that_fits() {
    let folder = folder(512);
    for (name, format, cause, fitting) in [
        ("gptq_int4_actorder", "awq", "i32", "`gptq` or `gptq_v2` would"),
        ("gptq_int4_actorder", "autoround", "32 rows of 256 bytes", "`gptq` or `gptq_v2` would"),
        ("gptq_int4_actorder", "gptq_ordered", "`g_idx`", "`gptq` or `gptq_v2` would"),
        ("gptq_int4_sym", "autoround", "[64, 32]", "`gptq_ordered`"),
        ("gptq_int4_sym", "gptq<32>", "", "`gptq` or"),
        ("awq_int4", "gptq_ordered", "[512, 4]", "`awq` would"),
        ("awq_int4", "gptq", "no tensor `g_idx`", "`awq` would"),
        ("bnb_nf4", "bnb_fp4", "`weight.quant_map`", "`bnb` or `bnb_flat` or `bnb_nf4` would"),
        ("mlx_affine4", "mlx<u8, 32>", "", "`mlx` would"),
        ("mlx_affine3", "mlx", "", "`mlx<u3>` would"),
        ("ct_int4_sym", "ct_int4_sym<SCALE = f16>", "the tensor is bf16", "`ct_int4_sym` would"),
        ("ct_int4_asym", "ct_int4_sym", "`weight_zero_point`", "`ct_int4_asym` would"),
        ("ct_fp8", "ct_fp8_tensor", "", "`ct_fp8` would"),
        ("gptq_int8_actorder", "gptq", "", "`gptq_int8` would"),
        ("fp8_e4m3_block128", "nvfp4_modelopt", "the tensor is e4m3", "`fp8_block` would"),
        ("mxfp4_gptoss", "mxfp4", "", "`mxfp4_planar` would"),
        ("q4_k", "q8_0", "", "`q4_k`"),
    ] {
        require_all(&refusal(&folder, format, vector(name), ""), &[cause, fitting]);
    }
}

#[test]
fn scales_of_another_type_are_refused_by_a_source_and_by_a_bundle() {
    let folder = folder(512);
    folder.copy("tests/vectors/mlx_affine4_bf16.safetensors", "w.safetensors");
    folder.gemmc("build k.gemm -k k<mlx> --target sm_75 --variant *general").succeeds();
    for source in ["k.gemm", "k.bundle"] {
        run(&folder, source, "mlx", "w.safetensors:")
            .says("`w.scales` must be f16 in mlx, but the tensor is bf16")
            .refuses("`mlx<SCALE = bf16>` would fit");
    }
    run(&folder, "k.gemm", "mlx<SCALE=bf16>", "w.safetensors:").succeeds();
    let real_rows = output(&folder).into_iter().zip(column(&vector("mlx_affine4_bf16"))).take(8);
    real_rows
        .for_each(|(found, decoded)| assert!((found - decoded).abs() < 1e-6, "{found} {decoded}"));
}

#[test]
fn zero_points_that_no_format_declares_are_not_passed_over() {
    let (folder, file) = (folder(512), vector("ct_int4_sym"));
    for (zeros, cause) in
        [([0; 64], ""), (std::array::from_fn(|at| at as u8), "`weight_zero_point`")]
    {
        let extra =
            ("weight_zero_point", StoredKind::Dense(Elem::Int(8)), &[16, 4][..], &zeros[..]);
        let all = [tensors(&file), vec![extra]].concat();
        let refusal = refusal_of(&folder, "ct_int4_sym", "w.safetensors", &all, "");
        assert!(refusal.contains(cause) && refusal.is_empty() == cause.is_empty(), "{refusal}");
    }
}

#[test]
fn a_gguf_tensor_is_of_the_type_that_its_header_gives() {
    let (folder, bytes) = (folder(256), [0; 36 * 512]);
    let of = |format, kind, length: usize| {
        refusal_of(
            &folder,
            format,
            "w.gguf",
            &[("w.weight", kind, &[36, 256], &bytes[..length])],
            "w.weight",
        )
    };
    let halves = of("q4_k", StoredKind::Dense(Elem::F16), bytes.len());
    require_all(&halves, &["`w` must be q4_k, but the tensor is f16", "`f16` would fit"]);
    let codebook = |format| of(format, StoredKind::Blocks("iq4_nl"), 36 * 144);
    for format in ["q4_0", "renamed", "f16"] {
        require_all(&codebook(format), &["the tensor is iq4_nl", "`iq4_nl` would fit"]);
    }
    assert_eq!(codebook("own"), "");

    let mut file = folder.read("w.gguf");
    let at = file.windows(8).position(|name| name == b"w.weight").unwrap() + 8 + 4 + 16;
    file[at] = 31;
    folder.write("w.gguf", file);
    run(&folder, "k.gemm", "q4_k", "w.gguf:w.weight").refuses("unknown GGUF type 31");
}

#[test]
fn a_matrix_is_read_across_shards_and_a_mistake_is_named_as_it_was_typed() {
    let (folder, file) = (folder(512), vector("awq_int4"));
    let names = Vec::from_iter(tensors(&file).iter().map(|it| format!("layers.0.up.{}", it.0)));
    let all = Vec::from_iter(
        tensors(&file).into_iter().zip(&names).map(|(it, name)| (&name[..], it.1, it.2, it.3)),
    );
    let shards = [1, 2].map(|number| format!("model-0000{number}-of-00002.safetensors"));
    shards.iter().zip(all.chunks(3)).for_each(|(name, own)| save(&folder, name, own));
    let map = serde_json::Map::from_iter(
        (0..5).map(|at| (names[at].clone(), shards[at / 3].clone().into())),
    );
    folder
        .write("model.safetensors.index.json", serde_json::json!({"weight_map": map}).to_string());
    for place in
        ["model.safetensors.index.json:layers.0.up", &format!("{}:layers.0.up.qweight", shards[1])]
    {
        run(&folder, "k.gemm", "awq", place).succeeds();
        assert_eq!(output(&folder)[..16], column(&file)[..16]);
    }
    run(&folder, "k.gemm", "q4_k", ".:layers.0.pu")
        .says("no tensor `layers.0.pu`;")
        .refuses("layers.0.up.");
    folder.write(&shards[0], "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n");
    run(&folder, "k.gemm", "awq", ".:layers.0.up").refuses("a Git LFS pointer");
}
