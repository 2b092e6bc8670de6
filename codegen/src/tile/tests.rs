use super::atom::MmaAtom;
use super::banks::BANKS_BYTES;
use super::layout::Layout;
use super::shared::{SharedLayout, padded_pitch};
use super::thread::thread_index;
use crate::Arch;
use crate::arch::AtomKind;
use crate::index::Index;
use gemmc_element::Elem;
use gemmc_ir::{Access, Builder, Param, Space, Type, Value};
use gemmc_sim::{Argument, Buffer, Launch, Memory};
use std::path::Path;

/// Small whole numbers, which differ enough that a misplaced element shows.
fn element(side: u32, row: u32, k: u32) -> f64 {
    f64::from((row * 7 + k * 3 + side + row * k / 3) % 9) - 4.0
}

/// A and B loaded by `atom`'s layouts, multiplied in the simulator, and stored row by row.
fn product(atom: &MmaAtom) -> Vec<u32> {
    let (b, [m, n, k]) = (Builder::new(atom.lanes), atom.shape);
    b.configure(|function| function.subgroup_size = Some(atom.lanes));
    let result = Space::Buffer(b.add_param(Param::Buffer { writable: true }));
    let offsets = |layout: Layout, pitch: u32| -> Vec<Value> {
        let [row, column] = layout.origin(&b, &Index::below(thread_index(&b), atom.lanes));
        let first = (row * pitch + column).value(&b);
        let offset = |[row, column]: [u32; 2]| b.mul(b.add(first, row * pitch + column), 4);
        layout.registers().into_iter().map(offset).collect()
    };
    let (each, bits) = (atom.packing(), 32 / atom.packing());
    let stored = if atom.elem == Elem::TF32 { Elem::F32 } else { atom.elem };
    let [x, y] = [0, 1].map(|side| {
        let code = |at: u32| stored.encode(element(side, at / k, at % k)) << (at % each * bits);
        let firsts = (0..atom.shape[side as usize] * k).step_by(each as usize);
        let words: Vec<u32> = firsts.map(|first| (first..first + each).map(code).sum()).collect();
        let access = Access::aligned(Space::Constant, 4).at(b.add_constants(&words));
        let offsets = offsets(atom.operands[side as usize], k / each);
        Vec::from_iter(offsets.into_iter().map(|offset| b.load(access, offset)[0]))
    });
    let places = offsets(atom.accumulators, n);
    let zero = b.constant(if atom.elem.is_float() { Type::F32 } else { Type::Word }, 0);
    let sums = atom.apply(&b, [atom.elem; 2], [&x, &y], &vec![zero; places.len()]);
    for (offset, sum) in places.into_iter().zip(sums) {
        let word = if atom.elem.is_float() { b.bitcast(sum) } else { sum };
        b.store(Access::aligned(result, 4), b.widen(offset), &[word]);
    }

    let (mut memory, mut bytes) = (Memory::new(), vec![0; (4 * m * n) as usize]);
    let address = memory.allocate(bytes.len() as u64).unwrap();
    let buffer = Buffer { address, bytes: bytes.len() as u64, constant: false };
    let launch = Launch::new(vec![Argument::Scalar(1), Argument::Buffer(buffer)]);
    gemmc_sim::Program::new(&b.finish()).unwrap().run(&mut memory, &launch).unwrap();
    memory.read(address, &mut bytes).unwrap();
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

#[test]
fn every_atoms_layouts_agree_with_the_simulators_lane_maps() {
    let atoms = Arch::ALL.into_iter().flat_map(MmaAtom::of_warps);
    let known = atoms.filter(|atom| atom.kind != AtomKind::Cooperative);
    for atom in known.flat_map(|atom| atom.arrangements()) {
        let [m, n, k] = atom.shape;
        let sum_type = if atom.elem.is_float() { Elem::F32 } else { Elem::Int(32) };
        let sum =
            |at: u32| (0..k).map(|k| element(0, at / n, k) * element(1, at % n, k)).sum::<f64>();
        let wanted: Vec<u32> = (0..m * n).map(|at| sum_type.encode(sum(at) + 0.0)).collect();
        assert_eq!(product(&atom), wanted, "{atom:?}");
    }
}

/// Whether eight accesses of 16 bytes take one pass through the banks.
fn is_free_of_conflicts(offsets: [u32; 8]) -> bool {
    let mut banks = offsets.map(|offset| offset % BANKS_BYTES / 16);
    banks.sort();
    banks == [0, 1, 2, 3, 4, 5, 6, 7]
}

#[test]
fn shared_tiles_are_read_and_written_without_bank_conflicts() {
    let b = Builder::new(32);
    let lengths = [16, 32, 48, 64, 96, 128, 160, 256, 384, 512];
    for (length, bytes) in lengths.into_iter().flat_map(|length| [1, 2, 4].map(|it| (length, it))) {
        for mn_major in [false, true] {
            let size = if mn_major { [length / bytes, 16] } else { [16, length / bytes] };
            let layout = SharedLayout::new(mn_major, 1, bytes, size, None);
            let chunk = |line: u32, chunk: u32| {
                let [line, along] = [line, chunk * 16 / bytes].map(Index::constant);
                let [row, k] = if mn_major { [along, line] } else { [line, along] };
                let address = layout.place(&b, b.word(0), &row, &k).address(&b);
                b.constant_of(address).unwrap() as u32
            };
            let chunks = length / 16;
            for first in 0..2 * chunks {
                let ldmatrix =
                    std::array::from_fn(|i| chunk(first / chunks * 8 + i as u32, first % chunks));
                assert!(is_free_of_conflicts(ldmatrix), "{layout:?}");
                let copy = std::array::from_fn(|i| 8 * first + i as u32);
                let copy = copy.map(|at| chunk(at / chunks, at % chunks));
                assert!(layout.pitch > length || is_free_of_conflicts(copy), "{layout:?}");
            }
        }
        let pitch = padded_pitch(length, 16);
        assert!(is_free_of_conflicts(std::array::from_fn(|line| line as u32 * pitch)));
    }
}

/// Each file's text, without its comments.
fn code_under(path: &Path) -> Vec<(String, String)> {
    if path.is_dir() {
        return path.read_dir().unwrap().flat_map(|it| code_under(&it.unwrap().path())).collect();
    }
    let text = std::fs::read_to_string(path).unwrap();
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    vec![(path.display().to_string(), code.collect())]
}

#[test]
fn each_layer_keeps_to_those_below_it() {
    let rules: [(&str, &[&str]); 4] = [
        ("decode", &["crate::tile", "crate::kernels"]),
        ("lower", &["crate::tile", "crate::kernels", "Target::"]),
        ("tile", &["crate::kernels::", "Target::"]),
        ("kernels", &["crate::kernels", "Target::", "LaneIndex", "swizzle", "Evaluator"]),
    ];
    for (layer, forbidden) in rules {
        let files = code_under(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer));
        for (name, code) in files.iter().filter(|(name, _)| !name.ends_with("tests.rs")) {
            assert_eq!(forbidden.iter().find(|word| code.contains(**word)), None, "{name}");
        }
    }
}
