//! Checks a launch against its program.

use crate::port::Window;
use crate::{Argument, Buffer, Fault, FaultKind, Launch, Memory, Program, TensorMap};
use gemmc_ir::{HopperOp, Op, Param, Type};

fn invalid(message: String) -> Fault {
    Fault::new(FaultKind::Invalid, message)
}

/// The buffer behind each argument; an empty one for a scalar.
pub fn windows(program: &Program, memory: &Memory, launch: &Launch) -> Result<Vec<Window>, Fault> {
    let (wanted, given) = (program.params.len(), launch.args.len());
    if wanted != given {
        return Err(invalid(format!("the function takes {wanted} arguments, not {given}")));
    }
    let mut buffers = Vec::new();
    for (index, (param, arg)) in program.params.iter().zip(&launch.args).enumerate() {
        let blame = |why: &str| invalid(format!("argument {index} {why}"));
        let (buffer, writable) = match (*param, arg) {
            (Param::Scalar(ty), &Argument::Scalar(bits)) => {
                if bits >> 32 != 0 && (ty != Type::Wide || program.narrow_addresses) {
                    return Err(blame("does not fit 32 bits"));
                }
                (Buffer::default(), false)
            }
            (Param::Buffer { writable }, &Argument::Buffer(buffer)) => (buffer, writable),
            (Param::TensorMap, Argument::TensorMap(map)) => {
                check_map(map).map_err(|why| blame(&format!("is a tensor map whose {why}")))?;
                (map.buffer, stores_through(program, index))
            }
            _ => return Err(blame(&format!("is not a {param:?}"))),
        };
        memory.check(buffer.address, buffer.bytes)?;
        buffers.push((buffer, writable));
    }
    let is_contended = |own: Buffer| {
        buffers.iter().any(|&(other, writable)| {
            writable
                && own.address < other.address + other.bytes
                && other.address < own.address + own.bytes
        })
    };
    Ok(buffers
        .iter()
        .map(|&(buffer, _)| Window { buffer, is_contended: is_contended(buffer) })
        .collect())
}

fn stores_through(program: &Program, index: usize) -> bool {
    program
        .calls()
        .any(|call| call.inst.op == Op::Hopper(HopperOp::TensorStore { map: index as u32 }))
}

/// The limits of `cuTensorMapEncodeTiled`.
fn check_map(map: &TensorMap) -> Result<(), &'static str> {
    let rank = map.extents.len();
    let line = u64::from(map.tile.first().copied().unwrap_or(0)) * u64::from(map.elem_bytes);
    let rules = [
        ((1..=5).contains(&rank), "rank is not 1 to 5"),
        (map.tile.len() == rank && map.strides.len() + 1 == rank, "lists differ in length"),
        (matches!(map.elem_bytes, 1 | 2 | 4), "elements are not of 1, 2 or 4 bytes"),
        (map.buffer.address.is_multiple_of(16), "address is not a multiple of 16"),
        (map.extents.iter().all(|size| (1..=1 << 32).contains(size)), "extents are not 1 to 2^32"),
        (map.strides.iter().all(|step| step.is_multiple_of(16)), "strides are not multiples of 16"),
        (map.strides.iter().all(|&step| step < 1 << 40), "strides are not below 2^40"),
        (map.tile.iter().all(|side| (1..=256).contains(side)), "tile's sides are not 1 to 256"),
        (line.is_multiple_of(16), "tile's lines are not a multiple of 16 bytes"),
        (matches!(map.swizzle_bytes, 0 | 32 | 64 | 128), "swizzle is not 0, 32, 64 or 128 bytes"),
        ([0, line].contains(&map.swizzle_bytes.into()), "tile's lines are not its swizzle's width"),
    ];
    rules.into_iter().try_for_each(|(holds, why)| if holds { Ok(()) } else { Err(why) })
}

/// The number of blocks, and of lanes in a subgroup.
pub fn geometry(program: &Program, launch: &Launch) -> Result<(u32, u32), Fault> {
    let blocks = scalar(launch, 0) as u32;
    if !blocks.is_multiple_of(program.cluster) {
        return Err(invalid(format!("{blocks} blocks are not clusters of {}", program.cluster)));
    }
    let lanes = program.subgroup_size.unwrap_or(launch.subgroup_size);
    if !lanes.is_power_of_two() || !(4..=128).contains(&lanes) {
        return Err(invalid(format!("subgroup size {lanes} is not a power of two from 4 to 128")));
    }
    Ok((blocks, lanes))
}

/// The bits of a scalar argument, or the address of a buffer.
pub fn scalar(launch: &Launch, index: u32) -> u64 {
    match &launch.args[index as usize] {
        &Argument::Scalar(bits) => bits,
        Argument::Buffer(buffer) | Argument::TensorMap(TensorMap { buffer, .. }) => buffer.address,
    }
}
