//! What the compiler makes of a format, in words.

mod diagram;
mod expression;
mod parts;
#[cfg(test)]
mod tests;

pub use parts::{PartSummary, parts};

use crate::arch::SM_90A;
use crate::decode::{Analysis, Code, Packing, Unpacking, instructions_per_weight};
use crate::lower::problem::Problem;
use crate::repack::Repacking;
use gemmc_dsl::model::{
    Dot, EpilogueLeaf, Expr, Format, Graph, Node, Operand, Param, Precision, Product, Storage, Type,
};
use gemmc_element::Elem;
use gemmc_ir::Half;
use std::sync::Arc;

/// N and K of the matrix for which sizes are given.
const SIDE: u64 = 4096;

/// A format's layout, its size, the decoding derived for it and what would make that slow.
pub fn format(format: &Arc<Format>) -> String {
    let analysis = Analysis::new(format.clone());
    let mut lines =
        vec![format!("format {}: {} bits per weight", format.name, bits_per_weight(format))];
    for buffer in 0..format.buffers.len() {
        lines.push(String::new());
        lines.extend(diagram::buffer(&analysis, buffer));
    }
    lines.push(String::new());
    lines.extend(decoding(&analysis));
    lines.push(String::new());
    lines.extend(costs(format));
    let repacking = Repacking::of(&product(format, true, Precision::Half(Elem::F16)), 1);
    lines.extend(repacking.iter().flat_map(|it| [String::new(), layout(it)]));
    lines.extend(slow(&analysis, repacking.as_ref()).into_iter().map(|why| format!("slow: {why}")));
    lines.join("\n")
}

/// One line about a repacked layout.
pub fn layout(repacking: &Repacking) -> String {
    let (format, name) = (&repacking.format, repacking.name());
    let records = Analysis::new(format.clone()).lines(0).filter(|lines| lines.rows > 1);
    let records = records.map_or("the declared bytes".into(), |it| {
        format!(
            "records of {} bytes for {} rows by {} along K",
            it.unit_bits / 8,
            it.rows,
            it.unit_depth
        )
    });
    let sorted =
        if repacking.conversion.sorting.is_some() { ", with K sorted by group" } else { "" };
    format!("repacked as {name}: {records}{sorted}, {} bits per weight", bits_per_weight(format))
}

/// What a large matrix takes, scales and padding included.
pub fn bits_per_weight(format: &Format) -> f64 {
    let bits: f64 = format.buffers.iter().map(|buffer| buffer.bits.eval(SIDE, SIDE) as f64).sum();
    (bits / (SIDE * SIDE) as f64 * 1e4).round() / 1e4
}

fn decoding(analysis: &Analysis) -> Vec<String> {
    let (form, text) = (analysis.form, |id| expression::text(analysis, id));
    let kind = match analysis.code {
        Code::General => return vec![format!("value = {}", text(analysis.graph.root))],
        Code::Int { min, max } => format!("an integer from {min} to {max}"),
        Code::Float(elem) => format!("an {elem}"),
        Code::Lookup { entries, .. } => format!("one of {entries} entries, found by byte permutes"),
    };
    let mut value = String::from(if form.sign.is_some() {
        "(if sign { -code } else { code })"
    } else {
        "code"
    });
    if form.zero.is_some() {
        value = format!("({value} + zero)");
    }
    let scale = if form.scale.is_some() { "scale * " } else { "" };
    let offset = if form.offset.is_some() { " + offset" } else { "" };
    let mut lines = vec![
        format!("value = {scale}{value}{offset}"),
        format!("  code   = {}   ({kind})", text(form.code)),
    ];
    lines.extend(form.sign.map(|sign| format!("  sign   = {}", text(sign))));
    for (name, id) in [("zero", form.zero), ("scale", form.scale), ("offset", form.offset)] {
        lines.extend(id.map(|id| match analysis.periods[id] {
            0 => format!("  {name:6} = {}", text(id)),
            run => format!("  {name:6} = {}   (once for {run} along K)", text(id)),
        }));
    }
    lines
}

fn costs(format: &Arc<Format>) -> Vec<String> {
    let ways = [
        ("f16 values", Unpacking::Values(Half::F16)),
        ("f16 codes", Unpacking::Codes(Packing::Halves(Half::F16))),
        ("bf16 codes", Unpacking::Codes(Packing::Halves(Half::BF16))),
        ("int8 codes", Unpacking::Codes(Packing::Bytes)),
    ];
    let mut lines = vec![format!(
        "{:32}{:>10}{:>10}",
        format!("instructions per weight, {}", SM_90A.name),
        "in place",
        "repacked"
    )];
    let has_bytes = Analysis::new(format.clone()).byte_codes().is_some();
    for (name, how) in ways {
        let precision = match how {
            Unpacking::Codes(Packing::Bytes) if !has_bytes => continue,
            Unpacking::Codes(Packing::Bytes) => Precision::Codes,
            _ => Precision::Half(Elem::F16),
        };
        let [declared, repacked] = [false, true].map(|repacked| {
            let kernel = product(format, repacked, precision);
            let problem = Problem::new(&kernel, &SM_90A);
            instructions_per_weight(&problem, &problem.dots[0][1], how)
        });
        lines.push(format!("  to {name:27}{declared:10.2}{repacked:10.2}"));
    }
    lines
}

fn slow(analysis: &Analysis, repacking: Option<&Repacking>) -> Vec<String> {
    let mut reasons = Vec::new();
    let repacked = repacking.map(|it| Analysis::new(it.format.clone()));
    // Sorting helps only the kernels that can gather their activations.
    let unsorted =
        Repacking::of(&non_const(&analysis.format), 1).map(|it| Analysis::new(it.format));
    let remedy = |cures: &dyn Fn(&Analysis) -> bool| match [&unsorted, &repacked] {
        [Some(any), _] if cures(any) => "; `repacked` cures that",
        [_, Some(sorted)] if cures(sorted) => {
            "; `repacked` cures that for `const` weights of two dimensions, by activations that \
             are not cast or quantized"
        }
        _ => "",
    };
    if analysis.code == Code::General {
        let part = expression::text(analysis, analysis.varying);
        let cause = match (&analysis.graph[analysis.varying], analysis.is_int(analysis.varying)) {
            (_, true) => "needs more than 10 bits",
            (Node { expr: Expr::Leaf(_) | Expr::Unary(..), .. }, _) => {
                "is neither a float of at most 16 bits nor one of at most 16 entries"
            }
            _ => "has two parts that each change within 4 along K",
        };
        let remedy = remedy(&|it| it.code != Code::General);
        reasons.push(format!("elements are evaluated one by one, since `{part}` {cause}{remedy}"));
    }
    if !analysis.group.is_multiple_of(16) {
        let group = analysis.group;
        reasons.push(format!(
            "factors change after {group} along K, inside a matrix instruction's 16"
        ));
    }
    if let Some(buffer) = scattered_codes(analysis) {
        let remedy = remedy(&|it| scattered_codes(it).is_none());
        reasons.push(format!("a row of `{buffer}` is not one run of bytes along K{remedy}"));
    }
    reasons
}

/// The first buffer of codes in which a row is not one run of bytes.
fn scattered_codes(analysis: &Analysis) -> Option<&str> {
    let mut buffers = analysis.code_buffers().into_iter().enumerate();
    let (index, _) = buffers.find(|&(i, is_fine)| is_fine && analysis.lines(i).is_none())?;
    Some(&analysis.format.buffers[index].name)
}

/// A kernel whose repacked weights cannot be sorted.
fn non_const(format: &Arc<Format>) -> Product {
    let mut kernel = product(format, true, Precision::Half(Elem::F16));
    kernel.params[1].is_const = false;
    kernel
}

/// The plainest kernel that reads `format`.
fn product(format: &Arc<Format>, repacked: bool, precision: Precision) -> Product {
    let param = |storage, dims: [usize; 2]| Param {
        name: String::new(),
        storage,
        dims: dims.into(),
        is_const: true,
        is_mut: false,
    };
    let operands = [0, 1].map(|param| Operand { param, ids: None, conversion: None });
    let root = Node { expr: Expr::Leaf(EpilogueLeaf::Dot(0)), ty: Type::Float };
    let activation = if precision == Precision::Codes { Elem::Int(8) } else { Elem::F16 };
    Product {
        name: String::new(),
        shared: Vec::new(),
        sections: Default::default(),
        dims: ["M", "K", "N"].map(String::from).into(),
        params: vec![
            param(Storage::Dense(activation), [0, 1]),
            param(Storage::Packed { format: format.clone(), repacked }, [2, 1]),
        ],
        result_elem: Elem::F32,
        result_dims: vec![0, 2],
        dots: vec![Dot { operands, precision }],
        summed: 1,
        epilogue: Graph { nodes: vec![root], root: 0 },
        schedule: Default::default(),
    }
}
