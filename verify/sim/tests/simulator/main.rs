//! Small programs with known results, each also with its faults planted one at a time.

mod control;
mod hopper;
mod matrices;
mod memory;
mod ordering;

use gemmc_ir::{
    Access, Builder, Caching, Function, HopperOp, Op, Param, Space, Special, Type, Value,
};
use gemmc_sim::{Argument, Buffer, Fault, FaultKind, Launch, Memory, Program};
use std::ops::Deref;

const INPUT: Space = Space::Buffer(1);
const OUTPUT: Space = Space::Buffer(2);
/// Zeroed words that a launch may write.
const COUNTERS: Space = Space::Buffer(3);

/// A function of those three buffers, with 8 KB of shared memory.
struct Kernel(Builder);

impl Deref for Kernel {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.0
    }
}

fn access(space: Space, bytes: u8) -> Access {
    Access { space, displacement: 0, bytes, base_align: bytes, caching: Caching::Coherent }
}

impl Kernel {
    fn new(threads: u32, subgroup_size: Option<u32>) -> Kernel {
        let builder = Builder::new(threads);
        builder.configure(|function| function.subgroup_size = subgroup_size);
        for writable in [false, true, true] {
            builder.add_param(Param::Buffer { writable });
        }
        builder.allocate_shared(8192, 1024);
        Kernel(builder)
    }

    fn thread(&self) -> Value {
        self.special(Special::ThreadIndex)
    }

    fn block(&self) -> Value {
        self.special(Special::BlockIndex)
    }

    /// The offset of the element `index` of `bytes` bytes.
    fn offset(&self, space: Space, index: Value, bytes: u32) -> Value {
        let offset = self.mul(index, bytes);
        if let Space::Buffer(_) = space { self.widen(offset) } else { offset }
    }

    fn read(&self, space: Space, index: Value) -> Value {
        self.load(access(space, 4), self.offset(space, index, 4))[0]
    }

    fn write(&self, space: Space, index: Value, word: Value) {
        let word = if self.type_of(word) == Type::F32 { self.bitcast(word) } else { word };
        self.store(access(space, 4), self.offset(space, index, 4), &[word]);
    }

    fn barrier(&self) {
        self.effect(Op::Barrier { global: false }, &[]);
    }

    fn hopper(&self, op: HopperOp, args: &[Value]) {
        self.effect(Op::Hopper(op), args);
    }

    /// Copies the first `words` of the input to shared memory.
    fn stage(&self, words: u32) {
        let threads = self.configure(|function| function.threads);
        self.for_range(self.thread(), words, threads, |at| {
            self.write(Space::Shared, at, self.read(INPUT, at));
        });
    }

    fn prepare(self, blocks: u32, input: &[u32], outputs: usize) -> Run {
        let mut memory = Memory::new();
        let mut buffer = |words: usize, is_zeroed: bool| {
            let bytes = 4 * words as u64;
            let address =
                if is_zeroed { memory.allocate_zeroed(bytes) } else { memory.allocate(bytes) };
            Buffer { address: address.unwrap(), bytes, constant: false }
        };
        let buffers = [buffer(input.len(), false), buffer(outputs, false), buffer(256, true)];
        let bytes: Vec<u8> = input.iter().flat_map(|word| word.to_le_bytes()).collect();
        memory.write(buffers[0].address, &bytes).unwrap();
        let args =
            [Argument::Scalar(blocks.into())].into_iter().chain(buffers.map(Argument::Buffer));
        // Every test also takes its function through the form that bundles store.
        let function = Function::from_bytes(&self.0.finish().to_bytes()).unwrap();
        Run { function, memory, launch: Launch::new(args.collect()), output: buffers[1] }
    }

    fn run(self, blocks: u32, input: &[u32], outputs: usize) -> Result<Vec<u32>, FaultKind> {
        self.prepare(blocks, input, outputs).outcome()
    }
}

struct Run {
    function: Function,
    memory: Memory,
    launch: Launch,
    output: Buffer,
}

impl Run {
    fn buffer(&mut self, param: usize) -> &mut Buffer {
        match &mut self.launch.args[param] {
            Argument::Buffer(buffer) => buffer,
            _ => panic!("parameter {param} is not a buffer"),
        }
    }

    fn once(&self, seed: u64) -> Result<Vec<u32>, Fault> {
        let (mut memory, mut bytes) = (self.memory.clone(), vec![0; self.output.bytes as usize]);
        Program::new(&self.function)?.run(&mut memory, &Launch { seed, ..self.launch.clone() })?;
        memory.read(self.output.address, &mut bytes)?;
        Ok(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
    }

    /// The output, which no order of running may change, or the fault of the first order. Every
    /// order must find one.
    fn outcome(&self) -> Result<Vec<u32>, FaultKind> {
        let first = self.once(0);
        for seed in 1..6 {
            let other = self.once(seed);
            assert_eq!(other.as_ref().ok(), first.as_ref().ok(), "{first:?}, then {other:?}");
        }
        first.inspect_err(|fault| println!("{fault}")).map_err(|fault| fault.kind)
    }
}

fn counting(count: u32) -> Vec<u32> {
    (0..count).collect()
}

/// Checks that `program` gives `wanted` with nothing planted, and each fault with its name planted.
#[track_caller]
fn check(
    program: impl Fn(&str) -> Result<Vec<u32>, FaultKind>,
    wanted: Vec<u32>,
    faults: &[(&str, FaultKind)],
) {
    assert_eq!(program(""), Ok(wanted));
    for &(planted, kind) in faults {
        assert_eq!(program(planted).err(), Some(kind), "{planted}");
    }
}
