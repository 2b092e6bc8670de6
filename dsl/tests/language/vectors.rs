//! The standard formats against their own libraries' decoders.

use gemmc_dsl::Program;
use gemmc_dsl::reference::Decoder;
use safetensors::SafeTensors;
use std::path::Path;

#[test]
fn every_vector_decodes_as_its_library_does() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/vectors");
    let pairs = std::fs::read_to_string(folder.join("formats.txt")).unwrap();
    let program = Program::from_text("").unwrap();
    for (file, spec) in pairs.lines().map(|line| line.split_once(' ').unwrap()) {
        let bytes = std::fs::read(folder.join(file)).unwrap();
        let roundings = if spec == "nvfp4_modelopt" { 1.0 } else { 0.0 };
        compare(&program, spec, &SafeTensors::deserialize(&bytes).unwrap(), roundings);
    }
    for entry in folder.read_dir().unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        let is_vector = name.ends_with(".safetensors") && !name.starts_with("smollm2");
        assert!(!is_vector || pairs.contains(&name), "{name} has no format");
    }
}

fn compare(program: &Program, spec: &str, tensors: &SafeTensors, roundings: f64) {
    let (format, expected) = (program.format(spec).unwrap(), tensors.tensor("dequant").unwrap());
    let [rows, depth] = [0, 1].map(|axis| expected.shape()[axis] as u64);
    let mut buffers = Vec::new();
    for buffer in &format.buffers {
        let tensor = tensors
            .tensor(&buffer.name)
            .or_else(|_| tensors.tensor(&format!("weight.{}", buffer.name)));
        let bytes = tensor.unwrap().data();
        assert_eq!(
            bytes.len() as u64 * 8,
            buffer.bits.eval(rows, depth),
            "{spec}: {}",
            buffer.name
        );
        buffers.push(bytes);
    }
    let mut decoder = Decoder::new(&format, rows, depth);
    let found = (0..rows).flat_map(|n| decoder.row(n, &buffers));
    for (index, (found, bytes)) in found.zip(expected.data().as_chunks().0).enumerate() {
        let expected = f64::from(f32::from_le_bytes(*bytes));
        let near = (found - expected).abs() <= roundings * f64::from(f32::EPSILON) * expected.abs();
        assert!(found == expected || near, "{spec}[{index}] is {found}, not {expected}");
    }
}
