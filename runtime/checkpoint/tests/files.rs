//! Checkpoints in one piece and in shards, written and read again.

use gemmc_checkpoint::{Array, Elem, Index, Metadata, Named, StoredKind, TensorFile, Value};
use gemmc_checkpoint::{gguf, safetensors};
use std::fs::{self, File};
use std::path::Path;

fn refusal<T>(result: Result<T, gemmc_checkpoint::Error>) -> String {
    result.map(drop).unwrap_err().to_string()
}

fn contents(file: &TensorFile) -> Vec<Named<'_>> {
    let named = |(name, _)| {
        let (stored, bytes) = file.tensor(name).unwrap();
        (name, stored.kind.clone(), &stored.shape[..], bytes)
    };
    file.index.in_order().into_iter().map(named).collect()
}

#[test]
fn a_file_of_another_writer_is_written_again_to_the_byte() {
    let path =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/vectors/smollm2-sample.gguf");
    let (file, mut bytes) = (TensorFile::open(&path).unwrap(), Vec::new());
    gguf::write(&mut bytes, &file.index.metadata, &contents(&file)).unwrap();
    assert!(bytes == fs::read(path).unwrap());
}

#[test]
fn metadata_of_every_type_are_kept_in_order() {
    let array = |items: &[Value]| Value::Array(Array::new(items).unwrap());
    let tokens = ["é".into(), Value::String(vec![0xff])];
    let values = [
        [Value::U8(1), Value::I8(-2), Value::U16(3), Value::I16(-4), Value::U32(5), Value::I32(6)],
        [
            Value::U64(7),
            Value::I64(-8),
            Value::F32(0.5),
            Value::F64(0.1),
            Value::Bool(true),
            "é".into(),
        ],
    ];
    let values = values.concat().into_iter().chain([array(&tokens), array(&[array(&tokens)])]);
    let metadata =
        Metadata(values.zip(('a'..='z').rev()).map(|(it, key)| (key.into(), it)).collect());
    let mut bytes = Vec::new();
    gguf::write(&mut bytes, &metadata, &[]).unwrap();
    let read = Index::parse(&bytes).unwrap().metadata;
    assert_eq!(read, metadata);
    assert_eq!(["u", "y"].map(|key| read.integer(key)), [Some(6), None]);
    assert_eq!((read.float("r"), read.text("o")), (Some(0.5), Some("é")));
    assert!(matches!(read.get("n"), Some(Value::Array(items)) if items.iter().eq(tokens)));
    assert!((0..bytes.len() - 32).all(|end| Index::parse(&bytes[..end]).is_err()));
}

#[test]
fn any_shard_of_a_gguf_file_opens_them_all() {
    let folder = tempfile::tempdir().unwrap();
    let shard = |number: u8| folder.path().join(format!("é-0000{number}-of-00003.gguf"));
    let tensors = [("z", &[1; 34]), ("a", &[2; 34])];
    let tensors =
        tensors.map(|(name, bytes)| (name, StoredKind::Blocks("q8_0"), &[32][..], &bytes[..]));
    for (number, own) in (1..).zip([&[], &tensors[..1], &tensors[1..]]) {
        let pairs = [("split.no", Value::U8(number - 1)), ("split.count", Value::U16(3))];
        let pairs = pairs.into_iter().chain([("split.tensors.count", Value::I32(2))]);
        let metadata = Metadata(pairs.map(|(key, value)| (key.into(), value)).collect());
        gguf::write(&mut File::create(shard(number)).unwrap(), &metadata, own).unwrap();
    }
    for path in [shard(1), shard(3), folder.path().into()] {
        let file = TensorFile::open(&path).unwrap();
        assert_eq!(contents(&file), tensors);
        assert_eq!(file.index.metadata.integer("split.no"), Some(0));
    }
    fs::copy(shard(1), shard(2)).unwrap();
    assert!(refusal(TensorFile::open(&shard(1))).contains("hold 1 tensors, not 2"));
    let renamed = folder.path().join("renamed.gguf");
    fs::rename(shard(2), &renamed).unwrap();
    assert!(refusal(TensorFile::open(&renamed)).contains("one of 3 shards"));
    assert!(refusal(TensorFile::open(&shard(1))).contains("é-00002-of-00003.gguf is missing"));
    let partly = TensorFile::open_partly(&shard(3)).unwrap();
    assert_eq!(contents(&partly), tensors[1..]);
    assert!(refusal(partly.tensor("z")).contains("é-00002-of-00003.gguf is missing"));
}

#[test]
fn an_index_a_shard_or_their_folder_opens_sharded_safetensors() {
    let folder = tempfile::tempdir().unwrap();
    let tensors =
        ["b", "a"].map(|name| (name, StoredKind::Dense(Elem::UInt(8)), &[1][..], name.as_bytes()));
    let [first, second] = [1, 2].map(|number| format!("model-0000{number}-of-00002.safetensors"));
    for (name, own) in [&first, &second].into_iter().zip(tensors.chunks(1)) {
        let bytes = safetensors::encode(&[("format", "pt")], own).unwrap();
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let index =
        format!("\u{feff}{{\r\n\"weight_map\": {{\"b\": \"{first}\", \"a\": \"{second}\"}}}}");
    fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    for name in ["model.safetensors.index.json", &second, "."] {
        let file = TensorFile::open(&folder.path().join(name)).unwrap();
        assert_eq!(contents(&file), tensors);
        assert_eq!(file.index.metadata.text("format"), Some("pt"));
    }
    fs::write(folder.path().join(&first), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    let refusal = refusal(TensorFile::open(folder.path()));
    assert!(refusal.contains(&format!("{first}: it is a Git LFS pointer")), "{refusal}");
}

#[test]
fn the_offset_in_a_quant_state_is_read_as_a_tensor() {
    let vectors = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/vectors");
    let stated = TensorFile::open(&vectors.join("bnb_nf4_nested.safetensors")).unwrap();
    let (folder, mut tensors) = (tempfile::tempdir().unwrap(), contents(&stated));
    tensors.retain(|tensor| tensor.0 != "weight.nested_offset");
    fs::write(folder.path().join("real"), safetensors::encode(&[], &tensors).unwrap()).unwrap();
    let real = TensorFile::open(&folder.path().join("real")).unwrap();
    let [found, wanted] = [&real, &stated].map(|it| it.tensor("weight.nested_offset").unwrap().1);
    assert_eq!((found, contents(&real).len()), (wanted, tensors.len()));
}
