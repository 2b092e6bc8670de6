//! What a kernel asks of its caller.

use crate::index::MAX_EXTENT;
use crate::lower::problem::{Problem, dim, product};
use crate::lower::source::Source;
use crate::repack::Repacking;
use gemmc_bundle::{Check, Output, PackedBuffer, Param, Signature, Storage};
use gemmc_dsl::model::{self, DimId, EpilogueLeaf, Expr, Kernel};

pub fn signature(kernel: &Kernel) -> Signature {
    Signature {
        name: kernel.name.clone(),
        dims: kernel.dims.clone(),
        params: (0..kernel.params.len()).map(|id| param(kernel, id)).collect(),
        results: vec![Output {
            name: "out".into(),
            elem: kernel.result_elem,
            dims: numbers(&kernel.result_dims),
        }],
        checks: checks(kernel),
    }
}

fn numbers(dims: &[DimId]) -> Vec<u32> {
    dims.iter().map(|&id| id as u32).collect()
}

/// Each tensor that is indexed by ids, with those ids.
fn routes(kernel: &Kernel) -> impl Iterator<Item = [usize; 2]> {
    let operands = kernel.dots.iter().flat_map(|dot| &dot.operands);
    let inputs = kernel.epilogue.nodes.iter().filter_map(|node| match node.expr {
        Expr::Leaf(EpilogueLeaf::Routed { param, ids }) => Some([param, ids]),
        _ => None,
    });
    operands.filter_map(|operand| Some([operand.param, operand.ids?])).chain(inputs)
}

fn param(kernel: &Kernel, id: usize) -> Param {
    let param = &kernel.params[id];
    let storage = match &param.storage {
        model::Storage::Dense(elem) => Storage::Dense(*elem),
        model::Storage::Packed { format, repacked } => {
            let source = Source::param(kernel, id);
            let buffers = format.buffers.iter().enumerate().map(|(index, buffer)| PackedBuffer {
                name: buffer.name.clone(),
                bytes: source.buffer_bytes(index),
                align: buffer.align,
            });
            let (format, buffers) = (format.name.clone(), buffers.collect());
            Storage::Packed { format, buffers, repacked: *repacked }
        }
    };
    let is_operand = kernel.dots.iter().flat_map(|dot| &dot.operands).any(|o| o.param == id);
    Param {
        name: param.name.clone(),
        storage,
        dims: numbers(&param.dims),
        is_const: param.is_const,
        is_mut: false,
        may_alias_result: !is_operand && !routes(kernel).flatten().any(|routed| routed == id),
    }
}

fn checks(kernel: &Kernel) -> Vec<Check> {
    let mut checks = Vec::new();
    for (id, param) in kernel.params.iter().enumerate() {
        if let model::Storage::Packed { format, .. } = &param.storage {
            let source = Source::param(kernel, id);
            checks.extend(format.limits.iter().map(|limit| Check {
                holds: source.size(&limit.size).at_most(limit.max),
                text: format!("{}: {}", param.name, limit.message),
            }));
            checks.extend(Repacking::of(kernel, id).iter().flat_map(|it| it.checks(kernel, id)));
        }
    }
    for [param, _] in routes(kernel) {
        let choices = kernel.params[param].dims[0];
        let text = format!("{} is at least 1, since ids choose along it", kernel.dims[choices]);
        checks.push(Check { holds: dim(choices).at_least(1), text });
    }
    let Problem { rows, columns, batches, .. } = Problem::new(kernel, &crate::arch::SM_75);
    for dims in [rows, columns, batches].into_iter().filter(|dims| dims.len() > 1) {
        let names: Vec<&str> = dims.iter().map(|&id| kernel.dims[id].as_str()).collect();
        let text = format!("{} is below 2^31", names.join(" * "));
        checks.push(Check { holds: product(&dims).at_most(MAX_EXTENT), text });
    }
    checks
}
