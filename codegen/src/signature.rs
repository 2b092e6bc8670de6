//! What a kernel asks of its caller.

use crate::index::MAX_EXTENT;

use crate::layer::{self, elements, size};
use crate::lower::general::GeneralPart;
use crate::lower::problem::{Problem, dim, distinct, product};
use crate::lower::source::Source;
use crate::repack::Repacking;
use crate::tile::graph::domain::Domain;
use gemmc_bundle::{Check, Formula, Output, PackedBuffer, Param, Signature, SplitDigit, Storage};
use gemmc_dsl::model::{self, DimId, DimSize, Dims, Kernel, ParamId, Product, Work};

pub fn signature(kernel: &Kernel) -> Signature {
    let dims = &kernel.all_dims;
    let digit = |id: DimId| SplitDigit { name: dims.names[id].clone(), size: size(dims, id) };
    let result = |it: &model::Output| Output {
        name: it.name.clone(),
        elem: it.elem,
        dims: numbers(&it.dims),
    };
    Signature {
        name: kernel.name.clone(),
        dims: kernel.dims.clone(),
        digits: (kernel.dims.len()..dims.names.len()).map(digit).collect(),
        params: (0..kernel.params.len()).map(|id| param(kernel, id)).collect(),
        results: kernel.results.iter().map(result).collect(),
        checks: checks(kernel),
    }
}

fn numbers(dims: &[DimId]) -> Vec<u32> {
    dims.iter().map(|&id| id as u32).collect()
}

fn param(kernel: &Kernel, id: ParamId) -> Param {
    let param = &kernel.params[id];
    let storage = match &param.storage {
        model::Storage::Dense(elem) => Storage::Dense(*elem),
        model::Storage::Packed { format, repacked } => {
            let source = Source::param(&layer::reader(kernel, id), id);
            let buffers = format.buffers.iter().enumerate().map(|(index, buffer)| PackedBuffer {
                name: buffer.name.clone(),
                bytes: source.buffer_bytes(index),
                align: buffer.align,
                row_bits: source.row_bits(index).map(|bits| source.size(bits)),
            });
            let (format, buffers) = (format.name.clone(), buffers.collect());
            Storage::Packed { format, buffers, repacked: *repacked }
        }
    };
    Param {
        name: param.name.clone(),
        storage,
        dims: numbers(&param.dims),
        is_const: param.is_const,
        is_mut: param.is_mut,
        may_alias_result: kernel.may_alias_result(id),
    }
}

fn checks(kernel: &Kernel) -> Vec<Check> {
    let mut checks = split_checks(&kernel.all_dims);
    for (id, param) in kernel.params.iter().enumerate() {
        if let model::Storage::Packed { format, .. } = &param.storage {
            let reader = &layer::reader(kernel, id);
            let source = Source::param(reader, id);
            checks.extend(format.limits.iter().map(|limit| Check {
                holds: match limit.multiple {
                    1 => source.size(&limit.size).at_most(limit.max),
                    multiple => source.size(&limit.size).is_multiple_of(multiple),
                },
                text: format!("{}: {}", param.name, limit.message),
            }));
            checks.extend(Repacking::of(reader, id).iter().flat_map(|it| it.checks(reader, id)));
        }
    }
    for part in &kernel.parts {
        checks.extend(match &part.work {
            Work::Product(product) => product_checks(product),
            Work::General(general) => {
                Domain::new(GeneralPart { kernel, general, target: part.target }).checks()
            }
        });
    }
    checks.retain(|check| check.holds != Formula::TRUE);
    distinct(checks)
}

fn split_checks(dims: &Dims) -> Vec<Check> {
    let mut checks = Vec::new();
    for (index, split) in dims.splits.iter().enumerate() {
        let (whole, covered) = (size(dims, split.whole), elements(dims, &split.digits));
        let rounds_up = dims.sizes[split.digits[0]] == DimSize::First(index);
        if split.is_exact {
            checks.push(layer::is_exact(dims, split));
        } else if !rounds_up || elements(dims, &split.digits[1..]).constant().is_none() {
            let text =
                format!("the digits of {} cover it, and less than 2^32", dims.names[split.whole]);
            checks.push(Check { holds: whole.at_most(&covered) & covered.at_most(u32::MAX), text });
        }
    }
    checks
}

fn product_checks(kernel: &Product) -> Vec<Check> {
    let mut checks = Vec::new();
    for (param, _) in kernel.inputs().filter(|(_, ids)| ids.is_some()) {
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
