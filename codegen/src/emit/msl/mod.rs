//! Prints Metal Shading Language 3.0, or 3.1 where matrices hold `bfloat`.
//!
//! Buffer 0 is a struct of the scalar parameters, in order and naturally aligned. The buffer
//! parameters follow from index 1, and the shared array is threadgroup memory 0. The grid may be
//! folded into two dimensions of any width.

mod expression;
mod naming;
mod statement;

use crate::{Arch, Error};
use gemmc_bundle::{ENTRY_POINT, Feature};
use gemmc_element::Elem;
use gemmc_ir::{Alu, Function, Half, Op, Param, Special, Type};
use statement::Printer;

/// Entries in Metal's buffer argument table.
const MAX_BUFFERS: usize = 31;

const HEADER: &str = "\
#include <metal_stdlib>
using namespace metal;

// Compile without fast math: results rely on each rounding, and on infinities and NaNs.
#pragma METAL fp contract(off)
#if __METAL_VERSION__ >= 320
#pragma METAL fp math_mode(safe)
#endif
";

pub(super) fn emit(function: &Function, arch: &Arch) -> Result<Vec<u8>, Error> {
    check_limits(function, arch)?;
    let function = &gemmc_ir::expand(function, lacks);
    let mut printer = Printer::new(function);
    printer.body()?;
    let mut sections = vec![HEADER.to_owned(), scalars(function)];
    sections.extend(table(&function.constants));
    sections.extend(printer.helpers.iter().map(|&helper| helper.to_owned()));
    sections.push(format!("{} {{\n{}}}\n", signature(function), printer.text));
    Ok(sections.join("\n").into_bytes())
}

pub(super) fn features(function: &Function) -> Vec<Feature> {
    let has_bfloat = function.fragments.iter().any(|fragment| fragment.elem == Elem::BF16);
    Vec::from_iter(
        has_bfloat.then_some(Feature::CooperativeMatrix { shape: [8; 3], input: Elem::BF16 }),
    )
}

fn lacks(alu: Alu) -> bool {
    use Alu::*;
    matches!(
        alu,
        AndOr
            | Reciprocal
            | E4m3ToHalves
            | PackFp8(_)
            | PackHalves(Half::BF16)
            | UnpackHalf { half: Half::BF16, .. }
            | PairAdd(Half::BF16)
            | PairMul(Half::BF16)
            | PairFma(Half::BF16)
    )
}

fn check_limits(function: &Function, arch: &Arch) -> Result<(), Error> {
    let buffers = function.params.iter().filter(|p| matches!(p, Param::Buffer { .. })).count();
    if buffers >= MAX_BUFFERS {
        let message = format!("{buffers} buffers are more than Metal's {}", MAX_BUFFERS - 1);
        return Err(Error::unrealisable(message, "give the kernel fewer tensors"));
    }
    super::check_block(function, arch)
}

fn type_name(ty: Type) -> &'static str {
    match ty {
        Type::Bool => "bool",
        Type::Word => "uint",
        Type::Wide => "ulong",
        Type::F32 => "float",
    }
}

fn scalar_name(index: u32) -> String {
    if index == 0 { "blocks".to_owned() } else { format!("arg{index}") }
}

fn scalars(function: &Function) -> String {
    let fields = function.params.iter().zip(0..).filter_map(|(param, index)| match param {
        Param::Scalar(ty) => Some(format!("    {} {};\n", type_name(*ty), scalar_name(index))),
        _ => None,
    });
    format!("struct Scalars {{\n{}}};\n", fields.collect::<String>())
}

fn table(constants: &[u32]) -> Option<String> {
    let row = |words: &[u32]| {
        let words: Vec<_> = words.iter().map(|word| format!("{word:#010x}u")).collect();
        format!("    {{{}}},\n", words.join(", "))
    };
    let rows: String = constants.chunks(4).map(row).collect();
    (!rows.is_empty()).then(|| format!("constant uint4 tables[] = {{\n{rows}}};\n"))
}

fn signature(function: &Function) -> String {
    let mut params = vec!["constant Scalars& scalars [[buffer(0)]]".to_owned()];
    for (index, param) in function.params.iter().enumerate() {
        if let Param::Buffer { writable } = param {
            let (qualifier, slot) = (if *writable { "" } else { "const " }, params.len());
            params.push(format!("{qualifier}device uchar* buffer{index} [[buffer({slot})]]"));
        }
    }
    if function.shared_bytes > 0 {
        params.push("threadgroup uint4* shared_words [[threadgroup(0)]]".to_owned());
    }
    params.push("uint3 group [[threadgroup_position_in_grid]]".to_owned());
    params.push("uint3 groups [[threadgroups_per_grid]]".to_owned());
    for (special, attribute) in [
        (Special::ThreadIndex, "thread_index_in_threadgroup"),
        (Special::LaneIndex, "thread_index_in_simdgroup"),
        (Special::SubgroupIndex, "simdgroup_index_in_threadgroup"),
        (Special::SubgroupSize, "threads_per_simdgroup"),
    ] {
        let mut used = false;
        function.for_each_inst(|inst| used |= inst.op == Op::Special(special));
        if used {
            params.push(format!("uint {} [[{attribute}]]", expression::special(special)));
        }
    }
    let (threads, shared) = (function.threads, function.shared_bytes.next_multiple_of(16));
    format!(
        "// Dispatch `scalars.blocks` threadgroups of {threads} threads, each with {shared} bytes \
         of threadgroup memory.\n\
         [[max_total_threads_per_threadgroup({threads})]]\n\
         kernel void {ENTRY_POINT}(\n    {}\n)",
        params.join(",\n    ")
    )
}
