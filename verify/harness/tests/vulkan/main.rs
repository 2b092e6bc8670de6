//! The SPIR-V emitter and the Vulkan runtime, on whatever Vulkan driver is installed.

mod engine;
mod operations;
mod stingy;

use gemmc_bundle::{Arg, Formula, Program, Signature, Step};
use gemmc_codegen::arch::VULKAN;
use gemmc_ir::{Access, Builder, Caching, Param, Space, Special, Value};
use gemmc_runtime::backend::{self, Launch, Module, Queue, Region};
use gemmc_runtime::{Device, Error};

const INPUT: Space = Space::Buffer(1);
const OUTPUT: Space = Space::Buffer(2);

/// The device under the validation layers, with these further options.
fn open(options: &str) -> Device {
    Device::open(&format!("vulkan:validate{options}")).unwrap()
}

/// A function of an input and an output buffer, with each thread's index in the grid.
fn builder(threads: u32) -> (Builder, Value) {
    let b = Builder::new(threads);
    b.configure(|function| function.narrow_addresses = true);
    b.add_param(Param::Buffer { writable: false });
    b.add_param(Param::Buffer { writable: true });
    let block = b.mul(b.special(Special::BlockIndex), threads);
    let index = b.add(block, b.special(Special::ThreadIndex));
    (b, index)
}

fn access(space: Space, bytes: u8) -> Access {
    Access { space, displacement: 0, bytes, base_align: bytes, caching: Caching::Normal }
}

/// Where element `index` of `bytes` bytes starts.
fn offset(b: &Builder, space: Space, bytes: u8, index: Value) -> Value {
    let offset = b.mul(index, u32::from(bytes));
    if matches!(space, Space::Buffer(_)) { b.widen(offset) } else { offset }
}

fn load(b: &Builder, space: Space, bytes: u8, index: Value) -> Vec<Value> {
    b.load(access(space, bytes), offset(b, space, bytes, index)).to_vec()
}

fn store(b: &Builder, space: Space, bytes: u8, index: Value, words: &[Value]) {
    b.store(access(space, bytes), offset(b, space, bytes, index), words);
}

struct Loaded {
    step: Step,
    module: Box<dyn Module>,
}

impl Loaded {
    fn new(device: &Device, b: Builder) -> Loaded {
        let function = b.finish();
        gemmc_ir::verify(&function).unwrap();
        let code = gemmc_codegen::emit(&function, &VULKAN).unwrap();
        let step = Step {
            program: Program { code, ..Program::default() },
            blocks: Formula::TRUE,
            threads: function.threads,
            cluster: 1,
            shared_bytes: function.shared_bytes,
            overlaps: false,
            leaves: String::new(),
            args: vec![Arg::U32(Formula::TRUE), Arg::Workspace, Arg::Workspace],
        };
        Loaded { module: device.backend().load(VULKAN.name, &step).unwrap(), step }
    }

    fn launch(&self, queue: &dyn Queue, blocks: u32, [input, output]: [Region; 2]) {
        use backend::Value::{Buffer, U32};
        let values = &[U32(blocks), Buffer(input), Buffer(output)];
        let (module, step) = (&*self.module, &self.step);
        let signature = &Signature {
            name: "test".into(),
            dims: Vec::new(),
            params: Vec::new(),
            results: Vec::new(),
            digits: Vec::new(),
            checks: Vec::new(),
        };
        let (shared_bytes, overlap, is_first) = (step.shared_bytes, false, true);
        let launch =
            Launch { module, step, blocks, shared_bytes, values, overlap, is_first, signature };
        // SAFETY: every test waits for its launches before it drops their buffers.
        unsafe { queue.launch(&launch) }.unwrap();
    }
}

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

fn run(device: &Device, b: Builder, blocks: u32, input: &[u32], outputs: usize) -> Vec<u32> {
    let buffers =
        [device.upload(&bytes(input)), device.alloc(4 * outputs as u64)].map(Result::unwrap);
    let regions = buffers.each_ref().map(|buffer| buffer.view().region());
    Loaded::new(device, b).launch(&*device.backend().queue(), blocks, regions);
    words(&buffers[1].to_vec().unwrap())
}

fn refusal(name: &str) -> String {
    match Device::open(name) {
        Err(Error::Unavailable { reason, .. }) => reason,
        other => panic!("{name} gave {other:?}"),
    }
}

#[test]
fn an_unknown_option_is_named() {
    assert!(refusal("vulkan:fast").contains("`fast` is neither"));
}

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn a_missing_device_is_named() {
    assert!(refusal("vulkan:99").starts_with("there is no device 99"));
}
