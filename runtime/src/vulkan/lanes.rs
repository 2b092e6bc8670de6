//! Finds out whether the lanes of a cooperative matrix hold what [`Feature::NvidiaLanes`] says.
//!
//! Vulkan leaves that to the driver, so one small product is run and compared.
//!
//! [`Feature::NvidiaLanes`]: gemmc_bundle::Feature::NvidiaLanes

use super::context::Context;
use super::memory::DeviceBuffer;
use super::pipeline::Pipeline;
use crate::Result;
use crate::backend::{Memory, Value};
use gemmc_bundle::{Arg, ENTRY_POINT};
use std::sync::Arc;

const LANES: u32 = 32;
/// Each lane's elements: eight of A, four of B and four sums.
const ELEMENTS: u32 = 16;
const FIRST_OF_B: u32 = 8;
const FIRST_SUM: u32 = 12;

pub fn are_nvidias(context: &Arc<Context>) -> Result<bool> {
    let bytes =
        |floats: Vec<f32>| floats.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>();
    let mut data = bytes(elements(false));
    let buffer = DeviceBuffer::zeroed(context.clone(), data.len() as u64)?;
    // SAFETY: the buffer was made as long as the data.
    unsafe { buffer.write(0, &data)? };
    let code: Vec<u8> = program().into_iter().flat_map(u32::to_le_bytes).collect();
    let pipeline = Pipeline::new(context.clone(), &code, &[Arg::Workspace])?;
    context.submit(|commands| {
        let values = [Value::Buffer(buffer.region())];
        // SAFETY: `submit` has begun the command buffer, and all else is of this device.
        unsafe {
            pipeline.record(commands.buffer, &mut commands.sets, &context.arguments, &values, 1)
        }
    })?;
    // SAFETY: as for the write.
    unsafe { buffer.read(0, &mut data)? };
    Ok(data == bytes(elements(true)))
}

/// All lanes' elements before or `after` the product. They are small integers, so it is exact.
fn elements(after: bool) -> Vec<f32> {
    let entry = |row: u32, column: u32| (1 + (16 * row + column).pow(2) % 61) as f32;
    let sum = |row, column| {
        let products = (0..16).map(|k| entry(row, k) * entry(16 + k, column)).filter(|_| after);
        entry(32 + row, column) + products.sum::<f32>()
    };
    let element = |index: u32| {
        let (lane, own) = (index / ELEMENTS, index % ELEMENTS);
        let (quad, along, half) = (lane / 4, lane % 4 * 2 + own % 2, own / 2 % 2 * 8);
        match own {
            ..FIRST_OF_B => entry(quad + own / 4 * 8, along + half),
            FIRST_OF_B..FIRST_SUM => entry(16 + along + half, quad),
            _ => sum(quad + half, along),
        }
    };
    (0..LANES * ELEMENTS).map(element).collect()
}

/// SPIR-V's numbers for the instructions that the program has.
#[derive(Clone, Copy)]
enum Op {
    Undef = 1,
    Extension = 10,
    MemoryModel = 14,
    EntryPoint = 15,
    ExecutionMode = 16,
    Capability = 17,
    TypeVoid = 19,
    TypeInt = 21,
    TypeFloat = 22,
    TypeArray = 28,
    TypeStruct = 30,
    TypePointer = 32,
    TypeFunction = 33,
    Constant = 43,
    SpecConstant = 50,
    Function = 54,
    FunctionEnd = 56,
    Variable = 59,
    Load = 61,
    Store = 62,
    AccessChain = 65,
    Decorate = 71,
    MemberDecorate = 72,
    CompositeExtract = 81,
    CompositeInsert = 82,
    FConvert = 115,
    Label = 248,
    Return = 253,
    TypeMatrix = 4456,
    MatrixMulAdd = 4459,
}

#[derive(Default)]
struct Words {
    all: Vec<u32>,
    last_id: u32,
}

impl Words {
    fn push(&mut self, op: Op, operands: &[u32]) {
        self.all.push((operands.len() as u32 + 1) << 16 | op as u32);
        self.all.extend(operands);
    }

    /// An instruction with a result, after its type if it has one.
    fn define(&mut self, op: Op, ty: Option<u32>, operands: &[u32]) -> u32 {
        self.last_id += 1;
        self.push(op, &[ty.as_slice(), &[self.last_id], operands].concat());
        self.last_id
    }
}

fn literal(text: &str) -> Vec<u32> {
    let bytes = [text.as_bytes(), &[0; 4]].concat();
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

/// Each lane makes matrices of its own `f32`s in the buffer, and writes its sums back.
fn program() -> Vec<u32> {
    let [input, storage, subgroup_scope] = [1, 12, 3];
    let mut w = Words::default();
    let void = w.define(Op::TypeVoid, None, &[]);
    let uint = w.define(Op::TypeInt, None, &[32, 0]);
    let [half, float] = [16, 32].map(|bits| w.define(Op::TypeFloat, None, &[bits]));
    let numbers: Vec<u32> = (0..=LANES).map(|n| w.define(Op::Constant, Some(uint), &[n])).collect();
    let number = |n: u32| numbers[n as usize];
    let subgroup_size = w.define(Op::SpecConstant, Some(uint), &[LANES]);
    let of_lane = w.define(Op::TypeArray, None, &[float, number(ELEMENTS)]);
    let of_all = w.define(Op::TypeArray, None, &[of_lane, number(LANES)]);
    let block = w.define(Op::TypeStruct, None, &[of_all]);
    let [buffer, lane_index] = [(storage, block), (input, uint)].map(|(class, ty)| {
        let pointer = w.define(Op::TypePointer, None, &[class, ty]);
        w.define(Op::Variable, Some(pointer), &[class])
    });
    let pointer = w.define(Op::TypePointer, None, &[storage, float]);
    let types = [(half, 16, 0), (half, 8, 1), (float, 8, 2)].map(|(component, columns, role)| {
        let [scope, rows, columns, role] = [subgroup_scope, 16, columns, role].map(number);
        w.define(Op::TypeMatrix, None, &[component, scope, rows, columns, role])
    });
    let signature = w.define(Op::TypeFunction, None, &[void]);

    let main = w.define(Op::Function, Some(void), &[0, signature]);
    w.define(Op::Label, None, &[]);
    let lane = w.define(Op::Load, Some(uint), &[lane_index]);
    let place =
        |own| w.define(Op::AccessChain, Some(pointer), &[buffer, number(0), lane, number(own)]);
    let places: Vec<u32> = (0..ELEMENTS).map(place).collect();
    let starts = [0, FIRST_OF_B, FIRST_SUM, ELEMENTS].map(|start| start as usize);
    let matrices = [0, 1, 2].map(|role| {
        let (ty, own) = (Some(types[role]), &places[starts[role]..starts[role + 1]]);
        let blank = w.define(Op::Undef, ty, &[]);
        own.iter().zip(0..).fold(blank, |matrix, (&place, index)| {
            let mut element = w.define(Op::Load, Some(float), &[place]);
            if role < 2 {
                element = w.define(Op::FConvert, Some(half), &[element]);
            }
            w.define(Op::CompositeInsert, ty, &[element, matrix, index])
        })
    });
    let sums = w.define(Op::MatrixMulAdd, Some(types[2]), &matrices);
    for (&place, index) in places[starts[2]..].iter().zip(0..) {
        let sum = w.define(Op::CompositeExtract, Some(float), &[sums, index]);
        w.push(Op::Store, &[place, sum]);
    }
    w.push(Op::Return, &[]);
    w.push(Op::FunctionEnd, &[]);

    let (magic, version) = (0x0723_0203, 0x0001_0500);
    let mut head = Words { all: vec![magic, version, 0, w.last_id + 1, 0], last_id: 0 };
    let [shader, halves, subgroups, memory_model, matrices] = [1, 9, 61, 5345, 6022];
    for capability in [shader, halves, subgroups, memory_model, matrices] {
        head.push(Op::Capability, &[capability]);
    }
    head.push(Op::Extension, &literal("SPV_KHR_cooperative_matrix"));
    let [logical, vulkan, compute, local_size] = [0, 3, 5, 17];
    head.push(Op::MemoryModel, &[logical, vulkan]);
    head.push(
        Op::EntryPoint,
        &[&[compute, main][..], &literal(ENTRY_POINT), &[buffer, lane_index]].concat(),
    );
    head.push(Op::ExecutionMode, &[main, local_size, LANES, 1, 1]);
    let [spec_id, is_block, stride, built_in, binding, set, offset] = [1, 2, 6, 11, 33, 34, 35];
    let subgroup_local_id = 41;
    for decoration in [
        &[subgroup_size, spec_id, 0][..],
        &[of_lane, stride, 4],
        &[of_all, stride, 4 * ELEMENTS],
        &[block, is_block],
        &[buffer, binding, 0],
        &[buffer, set, 0],
        &[lane_index, built_in, subgroup_local_id],
    ] {
        head.push(Op::Decorate, decoration);
    }
    head.push(Op::MemberDecorate, &[block, 0, offset, 0]);
    [head.all, w.all].concat()
}
