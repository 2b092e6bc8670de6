//! `gemmc quantize` and `gemmc dequantize`.

use crate::program::Folder;
use gemmc_checkpoint::{Metadata, Named, StoredKind, TensorFile, Value, gguf, safetensors};
use gemmc_element::Elem;
use std::fs::{self, File};

const OWN: &str = "
format own { split k = [g, j: 16]; q[n, k]: i5; d[n, g]: f32; value = d * q; }
kernel linear<W>(x: f32[M, K], const w: W[N, K]) -> f32[M, N] { dot(x, w) }
";
const F32: StoredKind = StoredKind::Dense(Elem::F32);

fn waves(count: usize) -> Vec<f32> {
    (0..count).map(|at| (at as f32).sin()).collect()
}

fn bytes_of(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

fn open(folder: &Folder, name: &str) -> TensorFile {
    TensorFile::open(&folder.path(name)).unwrap()
}

fn floats(file: &TensorFile, name: &str) -> Vec<f32> {
    file.tensor(name).unwrap().1.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect()
}

fn distance(values: &[f32], weights: &[f32]) -> f64 {
    assert_eq!(values.len(), weights.len());
    let misses = values.iter().zip(weights).map(|(a, b)| f64::from(a - b).powi(2));
    (misses.sum::<f64>() / weights.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>()).sqrt()
}

/// Writes the same tensors of waves as `in.safetensors` and `in.gguf`.
fn with_model(shapes: &[(&str, &[u64])]) -> Folder {
    let folder = Folder::with(OWN);
    let bytes = shapes.iter().map(|it| bytes_of(&waves(it.1.iter().product::<u64>() as usize)));
    let bytes = Vec::from_iter(bytes);
    let tensors = shapes.iter().zip(&bytes).map(|(it, bytes)| (it.0, F32, it.1, &bytes[..]));
    let tensors: Vec<Named> = tensors.collect();
    folder.write("in.safetensors", safetensors::encode(&[("format", "pt")], &tensors).unwrap());
    let pairs = [
        ("general.name", "é".into()),
        ("general.file_type", Value::U32(0)),
        ("general.alignment", Value::U32(64)),
    ];
    let metadata = Metadata(pairs.map(|(key, value)| (key.into(), value)).into());
    gguf::write(&mut File::create(folder.path("in.gguf")).unwrap(), &metadata, &tensors).unwrap();
    folder
}

#[test]
fn safetensors_go_through_two_formats_and_back() {
    let shapes: [(&str, &[u64]); 5] = [
        ("é\".w", &[3, 100]),
        ("experts.w", &[2, 8, 256]),
        ("norm", &[7]),
        ("conv", &[4, 4, 1, 1]),
        ("empty", &[0, 32]),
    ];
    let folder = with_model(&shapes);
    let first =
        "quantize --format awq<32> --tensor experts.* --input in.safetensors --output a --json";
    let first = folder.gemmc(first).json();
    let second = folder.gemmc("quantize k.gemm --format own --input a --output b --json").json();
    let of = |name: &str| second.iter().find(|line| line["tensor"] == name).unwrap();
    for (name, why) in [
        ("experts.w.scales", "it is part of a quantized matrix"),
        ("norm", "it is no matrix"),
        ("conv", "it would grow as own"),
    ] {
        assert_eq!(of(name)["kept"], why);
    }
    assert_eq!(first[0]["bits_per_weight"], 4.625);
    let stored = open(&folder, "b").stored("experts.w.scales").unwrap().clone();
    assert_eq!((stored.kind, stored.shape), (StoredKind::Dense(Elem::F16), vec![2, 8, 8]));

    folder.gemmc("dequantize --input b --output c").refuses("own needs the file that declares it");
    folder.write("other.gemm", OWN.replace("d * q", "2 * d * q"));
    folder.gemmc("dequantize other.gemm --input b --output c").refuses("was declared otherwise");
    folder.gemmc("dequantize k.gemm --input b --output c").succeeds();
    let (before, after) = (open(&folder, "in.safetensors"), open(&folder, "c"));
    assert!(before.index.tensors.keys().eq(after.index.tensors.keys()));
    assert_eq!(after.index.metadata.text("format"), Some("pt"));
    assert!(shapes.iter().all(|(name, shape)| after.stored(name).unwrap().shape == *shape));
    assert_eq!(floats(&after, "conv"), waves(16));
    for line in [&first[0], of("é\".w")] {
        let name = line["tensor"].as_str().unwrap();
        let error = distance(&floats(&after, name), &floats(&before, name));
        assert!(error < 0.07 && (error - line["error"].as_f64().unwrap()).abs() < 1e-6, "{line}");
    }
}

#[test]
fn gguf_keeps_its_metadata_and_the_tensors_that_do_not_fit() {
    let shapes: [(&str, &[u64]); 4] = [
        ("blk.0.z.weight", &[2, 4, 256]),
        ("blk.0.norm.weight", &[5]),
        ("blk.0.ffn_gate_inp.weight", &[2, 256]),
        ("blk.0.a.weight", &[4, 96]),
    ];
    let folder = with_model(&shapes);
    let printed = folder.gemmc("quantize --format q4_k --input in.gguf --output a.gguf").succeeds();
    assert!(printed.stdout.contains("whole blocks of 256"), "{}", printed.stdout);
    folder.write("alias.gemm", "format eight = q8_0;");
    folder.gemmc("quantize alias.gemm --format eight --input a.gguf --output b.gguf").succeeds();
    let file = open(&folder, "b.gguf");
    let kinds = file.index.in_order().into_iter().map(|(name, it)| (name, it.kind.to_string()));
    let wanted = shapes.iter().map(|it| it.0).zip(["q4_k", "f32", "f32", "q8_0"].map(String::from));
    assert!(kinds.eq(wanted));
    let metadata = &file.index.metadata;
    assert_eq!(metadata.text("general.name"), Some("é"));
    assert_eq!(metadata.integer("general.file_type"), Some(14));

    folder.gemmc("dequantize --input b.gguf --output c.gguf").succeeds();
    folder.gemmc("dequantize --input b.gguf --keep *.z.* --output c.safetensors").succeeds();
    folder.gemmc("dequantize --input c.safetensors --output d.safetensors").succeeds();
    let [direct, stepwise] = ["c.gguf", "d.safetensors"].map(|name| open(&folder, name));
    for (name, _) in shapes {
        let values = floats(&direct, name);
        assert!(
            distance(&values, &waves(values.len())) < 0.06 && values == floats(&stepwise, name)
        );
    }
    for (args, cause) in [
        ("awq --input in.gguf", "GGUF has no type awq"),
        ("q4_0 --input in.safetensors", "lack the metadata"),
        ("q4_0,q8_0 --input in.gguf", "takes one format"),
        ("q4_0 --input in.gguf --keep blk.1.*", "has no tensor `blk.1.*`"),
        ("q4_k --input in.gguf --tensor *.a.*", "`blk.0.a.weight` is kept because GGUF needs"),
    ] {
        folder.gemmc(&format!("quantize --format {args} --output e.gguf")).refuses(cause);
    }
}

#[test]
fn run_takes_what_quantize_writes() {
    let folder = with_model(&[("x", &[1, 256]), ("w", &[8, 256])]);
    for format in ["own", "q4_k", "gptq", "awq", "bnb", "nvfp4_modelopt", "mxfp4_planar"] {
        let gemmc = |args: String| folder.gemmc(&args).succeeds();
        gemmc(format!(
            "quantize k.gemm --format {format} --keep x --input in.safetensors --output q"
        ));
        gemmc(format!(
            "run k.gemm --kernel linear<{format}> --input q --dims N=8 --device sim:sm_80 --output out"
        ));
        gemmc("dequantize k.gemm --input q --output back".into());
        let (x, w) = (waves(256), floats(&open(&folder, "back"), "w"));
        let sums = w.chunks(256).map(|row| row.iter().zip(&x).map(|(a, b)| a * b).sum());
        assert!(distance(&floats(&open(&folder, "out"), "out"), &Vec::from_iter(sums)) < 1e-5);
    }
}

#[test]
fn other_libraries_checkpoints_decode_as_they_do() {
    let folder = Folder::with("");
    let dequantize = |file: &str, more: &str| {
        folder.copy(&format!("tests/vectors/{file}.safetensors"), file);
        folder.gemmc(&format!("dequantize --input {file} --output out {more}"))
    };
    for (file, format) in [
        ("q4_k", "q4_k"),
        ("awq_int4", "awq"),
        ("gptq_int4_actorder", "gptq"),
        ("ct_int4_sym", "ct_int4_sym"),
        ("mlx_affine3", "mlx<u3>"),
        ("bnb_nf4", "bnb"),
        ("bnb_nf4_nested", "bnb_nested"),
    ] {
        dequantize(file, &format!("--format {format}")).succeeds();
        let out = open(&folder, "out");
        assert!(floats(&out, "weight") == floats(&out, "dequant"), "{file}");
        assert_eq!(out.stored("weight").unwrap().shape, out.stored("dequant").unwrap().shape);
    }
    dequantize("awq_int4", "").refuses("give --format");
    dequantize("awq_int4", "--format gptq_v2_ordered").refuses("does not fit");
    dequantize("awq_int4", "--format q4_0").refuses("NAME.blocks");
    dequantize("gptq_int4_actorder", "--format gptq_ordered").refuses("the tensor `g_idx`");
    dequantize("q4_k", "--format q4_k --type f16").refuses("too large for f16");
}

#[test]
fn formats_are_compared_and_importances_count() {
    let folder = with_model(&[("w", &[2, 4, 128])]);
    let compare = |more: &str| {
        folder.gemmc(&format!("quantize --format q8_0,mlx<u3,32> --input in.gguf --json {more}"))
    };
    let totals = compare("--report plots").json().split_off(2);
    assert_eq!([&totals[0]["bits_per_weight"], &totals[1]["bits_per_weight"]], [4.0, 8.5]);
    assert!(totals[0]["error"].as_f64() > totals[1]["error"].as_f64());
    assert!(folder.text("plots/error.svg").contains(">mlx&lt;"));

    let write = |name: &str, count: u64| {
        let importance = Vec::from_iter((0..count).map(|at| if at % 32 == 0 { 1e6 } else { 1.0 }));
        let tensor = (name, F32, &[count][..], &bytes_of(&importance)[..]);
        folder.write("importance", safetensors::encode(&[], &[tensor]).unwrap());
        compare("--importance importance")
    };
    for (name, count) in [("w", 128), ("w.in_sum2", 256)] {
        let line = write(name, count).json().remove(2);
        let [plain, weighted] = ["error", "weighted_error"].map(|it| line[it].as_f64().unwrap());
        assert!(weighted < plain / 4.0, "{line}");
    }
    write("w", 127).refuses("tensor `w`: it has 128 columns");
    write("v", 128).refuses("has no importance for `w`");
}

#[test]
fn only_an_unchanged_output_is_replaced() {
    let folder = with_model(&[("w", &[2, 32])]);
    let quantize =
        |args: &str| folder.gemmc(&format!("quantize k.gemm --format q8_0 --input {args}"));
    quantize("in.gguf --output out").succeeds();
    let first = folder.read("out");
    quantize("in.gguf --output out").succeeds();
    assert!(folder.read("out") == first);

    let mut weights = waves(64);
    weights[33] = f32::NAN;
    let tensor = ("w", F32, &[2, 32][..], &bytes_of(&weights)[..]);
    folder.write("nan", safetensors::encode(&[], &[tensor]).unwrap());
    quantize("nan --output out").refuses("tensor `w`: its weight at [1, 1] is NaN");
    assert!(folder.read("out") == first && !folder.path("out.partial").exists());

    folder.write("edited", [&first[..], &[0]].concat());
    folder.write("new.partial", "notes");
    let names = ["k.gemm", "in.gguf", "in.safetensors", "edited", "new.partial"];
    let before = names.map(|name| folder.read(name));
    for (output, cause) in [
        ("k.gemm", "the input"),
        ("./in.gguf", "the input"),
        ("in.safetensors", "not a checkpoint as gemmc left it"),
        ("edited", "not a checkpoint as gemmc left it"),
        ("new", "will not replace"),
        (".", "a folder"),
    ] {
        quantize(&format!("in.gguf --output {output}")).refuses(cause);
    }
    assert!(names.map(|name| folder.read(name)) == before);

    fs::copy(folder.path("out"), folder.path("out.partial")).unwrap();
    let busy = File::open(folder.path("out.partial")).unwrap();
    busy.lock().unwrap();
    quantize("in.gguf --output out").refuses("another process is writing it");
    busy.unlock().unwrap();
    quantize("in.gguf --output out").succeeds();
    assert!(!folder.path("out.partial").exists());
}
