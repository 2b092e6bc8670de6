//! Products in which one tensor is larger than 4 GiB, so that an offset which wraps reads or
//! writes the wrong place. The host holds only a pattern of each, and compares samples.

use super::{Finding, Job, Report};
use crate::bench::{Workload, require_memory};
use crate::roles::{Roles, elements};
use crate::subject::Subject;
use crate::{Result, Sizes, watchdog};
use gemmc_build::{Observer, Stage};
use gemmc_dsl::model::{DimId, Kernel, Storage};
use gemmc_runtime::Verdict;

const HUGE_BYTES: u64 = 5 << 30;
const DEEP: u64 = 8192;
const SHALLOW: u64 = 256;
const SHORT: u64 = 128;

/// Tries each loaded variant with huge weights, huge activations and a huge result, at those
/// sizes that it is meant for.
pub fn test_huge(subjects: &[Subject], observer: &dyn Observer) -> Report {
    let (mut report, stage) =
        (Report::default(), Stage::start(observer, "testing", subjects.len()));
    for subject in subjects {
        let mut untried = subject.variants.clone();
        for (name, dims) in cases(&subject.model) {
            let finding = |variant, message: String| Finding {
                case: Some(name.into()),
                dims: Some(Sizes::new(&subject.model.dims, &dims)),
                ..Job { subject, variant }.finding(None, message)
            };
            let variants = serving(subject, &dims);
            match run(subject, &variants, &dims, observer) {
                Ok(faults) => {
                    report.cases += variants.len();
                    untried.retain(|variant| !variants.contains(variant));
                    report.failures.extend(faults.into_iter().map(|(at, why)| finding(at, why)));
                }
                Err(why) => {
                    report.skipped.extend(variants.iter().map(|&at| finding(at, why.to_string())))
                }
            }
        }
        report.variants += subject.variants.len() - untried.len();
        let skip = |variant| Job { subject, variant }.finding(None, "it ran on no huge tensor");
        report.skipped.extend(stage.finished(untried).into_iter().map(skip));
    }
    report
}

fn cases(kernel: &Kernel) -> Vec<(&'static str, Vec<u64>)> {
    let Some(product) = kernel.product() else { return Vec::new() };
    let roles = Roles::of(product);
    let sized = |rows, columns, depth| {
        let mut dims = vec![1; kernel.dims.len()];
        for (ids, size) in [(&roles.rows, rows), (&roles.columns, columns)] {
            ids.iter().take(1).for_each(|&dim| dims[dim] = size);
        }
        dims[roles.summed] = depth;
        dims
    };
    let operand_bytes = |side: usize, dims: &[u64]| {
        let param = &kernel.params[roles.operands[side]];
        let shape = kernel.shape(&param.dims, dims);
        match (&param.storage, &shape[..]) {
            (Storage::Packed { format, .. }, &[.., n, k]) => {
                format.buffers.iter().map(|buffer| buffer.bits.eval(n, k) / 8).max().unwrap_or(0)
            }
            (&Storage::Dense(elem), _) => elements(&shape) * u64::from(elem.bytes()),
            (Storage::Packed { .. }, _) => 0,
        }
    };
    let grown = |mut dims: Vec<u64>, along: &[DimId], bytes: u64| {
        dims[*along.first()?] *= HUGE_BYTES.div_ceil(bytes.max(1));
        Some(dims)
    };
    let (square, tall) = (sized(SHORT, SHORT, DEEP), sized(1 << 15, SHORT, SHALLOW));
    let weights = |rows| grown(sized(rows, SHORT, DEEP), &roles.columns, operand_bytes(1, &square));
    let result_bytes = elements(&kernel.shape(&product.result_dims, &tall))
        * u64::from(product.result_elem.bytes());
    let cases = [
        ("huge-weights-m1", weights(1)),
        ("huge-weights-m16", weights(16)),
        ("huge-weights-m128", weights(SHORT)),
        ("huge-activations", grown(square.clone(), &roles.rows, operand_bytes(0, &square))),
        ("huge-result", grown(tall, &roles.columns, result_bytes)),
    ];
    cases.into_iter().filter_map(|(name, dims)| Some((name, dims?))).collect()
}

fn serving(subject: &Subject, dims: &[u64]) -> Vec<usize> {
    let verdicts = subject.kernel.chooser().explain(dims).unwrap_or_default();
    let serves = |&variant: &usize| {
        !matches!(verdicts.get(variant), None | Some((Verdict::NotMeant | Verdict::Blocked(_), _)))
    };
    subject.variants.iter().copied().filter(serves).collect()
}

/// The variants that went wrong, and how. An error means that the case could not be set up.
fn run(
    subject: &Subject,
    variants: &[usize],
    dims: &[u64],
    observer: &dyn Observer,
) -> Result<Vec<(usize, String)>> {
    if variants.is_empty() {
        return Ok(Vec::new());
    }
    let (model, kernel, device) = (&*subject.model, &subject.kernel, subject.kernel.device());
    let workload = Workload::all(model, &[dims.to_vec()])?.remove(0);
    require_memory(device, workload.memory(subject, 1))?;
    let staged = workload.stage(subject, 1, None)?;
    let check = |variant| {
        workload.poison(&staged)?;
        staged.with_args(0, |args| kernel.launch_variant(variant, &device.stream(), args))?;
        workload.check(subject, variant, &staged)
    };
    let fault = |&variant: &usize| {
        let what = format!("{} {}", model.name, subject.variant(variant).name);
        let outcome = watchdog::watch(device, observer, &what, || check(variant));
        let message =
            outcome.map_or_else(|why| Some(why.to_string()), |wrong| Some(wrong?.to_string()));
        Some((variant, message?))
    };
    Ok(variants.iter().filter_map(fault).collect())
}
