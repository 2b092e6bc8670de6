//! The differential tester: every variant, against the reference, on cases aimed at it.

mod cases;
mod huge;
mod placement;
mod solve;
mod trial;

pub use cases::{Case, Coverage};
pub use huge::test_huge;
pub use placement::Placement;
pub(crate) use solve::conjuncts;
pub use trial::{Fault, Trial};

use crate::data::{Data, Generator};
use crate::subject::{Subject, arithmetic, is_emulated, is_simulator};
use crate::{Error, Sizes, watchdog};
use gemmc_build::{Observer, Stage};
use gemmc_bundle::Variant;
use gemmc_dsl::model::ParamId;
use rayon::prelude::*;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub seed: u64,
    pub coverage: Coverage,
    /// Only the case of this name.
    pub case: Option<String>,
    /// Launches that must give the same bits; 0 for the usual two.
    pub repeats: u32,
}

/// What a failure or a skip is about.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Finding {
    pub kernel: String,
    pub device: String,
    pub variant: String,
    /// The case's name and sizes; `None` for the variant as a whole.
    pub case: Option<String>,
    pub dims: Option<Sizes>,
    pub message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}, variant {}", self.kernel, self.device, self.variant)?;
        if let (Some(case), Some(dims)) = (&self.case, &self.dims) {
            write!(f, ", case {case} ({dims})")?;
        }
        write!(f, ": {}", self.message)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    /// Variants that ran, or whose programs are the same as those of one that ran.
    pub variants: usize,
    pub cases: usize,
    pub failures: Vec<Finding>,
    pub skipped: Vec<Finding>,
}

#[derive(Clone, Copy)]
struct Job<'s> {
    subject: &'s Subject,
    variant: usize,
}

impl Job<'_> {
    fn finding(&self, case: Option<&Case>, message: impl ToString) -> Finding {
        let model = &self.subject.model;
        Finding {
            kernel: model.name.clone(),
            device: self.subject.device_name.clone(),
            variant: self.subject.variant(self.variant).name.clone(),
            case: case.map(|case| case.name.clone()),
            dims: case.map(|case| Sizes::new(&model.dims, &case.placement.dims)),
            message: message.to_string(),
        }
    }

    /// Whether two architectures' simulators would run just the same thing.
    fn repeats(&self, other: &Job) -> bool {
        let [a, b] = [self, other].map(|job| &job.subject.kernel);
        let behaviour = |variant: &Variant| {
            (variant.workspace.clone(), variant.numerics, variant.needs.clone())
        };
        let [own, others] = [self, other].map(|job| job.subject.variant(job.variant));
        [a, b].iter().all(|kernel| is_simulator(kernel.device()))
            && a.build().arch != b.build().arch
            && own.steps == others.steps
            && behaviour(own) == behaviour(others)
            && a.build().layouts == b.build().layouts
    }
}

/// Cases that share their inputs and reference.
type Groups<'s> = BTreeMap<(Vec<u64>, Data, Vec<ParamId>), Vec<(Job<'s>, Case)>>;

struct Tester<'t> {
    options: &'t Options,
    observer: &'t dyn Observer,
    report: Mutex<Report>,
    /// Held during a launch on a GPU, so that a fault is blamed on the right one. It is true once
    /// the driver has reported one, after which its context is of no use.
    gpu_is_lost: Mutex<bool>,
}

/// Runs every loaded variant of every subject, on all cores.
pub fn test(subjects: &[Subject], options: &Options, observer: &dyn Observer) -> Report {
    let tester =
        Tester { options, observer, report: Mutex::default(), gpu_is_lost: Mutex::default() };
    let kernels: Vec<_> = subjects.chunk_by(|a, b| Arc::ptr_eq(&a.model, &b.model)).collect();
    let groups: Vec<Groups> = kernels.par_iter().map(|subjects| tester.groups(subjects)).collect();
    let total = groups.iter().flat_map(Groups::values).map(Vec::len).sum();
    let stage = Stage::start(observer, "testing", total);
    kernels.par_iter().zip(&groups).for_each(|(subjects, groups)| {
        let model = &*subjects[0].model;
        let generator = Generator::new(model);
        groups.par_iter().for_each(|(_, jobs)| {
            let trial = Trial::of_case(model, &generator, &jobs[0].1, options.seed);
            jobs.par_iter().for_each(|(job, case)| {
                tester.run(&trial, job, case);
                stage.finished(());
            });
        });
    });
    let mut report = tester.report.into_inner().unwrap_or_else(PoisonError::into_inner);
    for findings in [&mut report.failures, &mut report.skipped] {
        findings.sort_by_cached_key(|found| format!("{found:?}"));
    }
    report
}

impl Tester<'_> {
    fn record(&self, change: impl FnOnce(&mut Report)) {
        let mut report = self.report.lock().unwrap_or_else(PoisonError::into_inner);
        let before = report.failures.len();
        change(&mut report);
        // A long run may be cut off before its report.
        if let (0, Some(Finding { kernel, device, variant, .. })) =
            (before, report.failures.first())
        {
            self.observer.warning(&format!("{kernel} on {device} has failed, first in {variant}"));
        }
    }

    fn groups<'s>(&self, subjects: &'s [Subject]) -> Groups<'s> {
        let (mut groups, mut listed) = (Groups::new(), Vec::new());
        for subject in subjects {
            let whole = |(variant, why): &(usize, String)| {
                Job { subject, variant: *variant }.finding(None, why)
            };
            self.record(|report| {
                report.skipped.extend(subject.unsupported.iter().map(whole));
                report.failures.extend(subject.rejected.iter().map(whole));
            });
            for job in subject.variants.iter().map(|&variant| Job { subject, variant }) {
                if listed.iter().any(|other| job.repeats(other)) {
                    self.record(|report| report.variants += 1);
                    continue;
                }
                let cases = self.cases(&job);
                if cases.is_empty() {
                    let finding = job.finding(None, "no case that was asked for meets its needs");
                    self.record(|report| report.skipped.push(finding));
                    continue;
                }
                self.record(|report| report.variants += 1);
                listed.push(job);
                for case in cases {
                    let broadcast = case.placement.broadcast_params(&subject.model);
                    let key = (case.placement.dims.clone(), case.data, broadcast);
                    groups.entry(key).or_default().push((job, case));
                }
            }
        }
        groups
    }

    fn cases(&self, job: &Job) -> Vec<Case> {
        let Subject { model, kernel, .. } = job.subject;
        let variant = job.subject.variant(job.variant);
        let mut cases = Case::list(model, kernel.signature(), variant, &self.options.coverage);
        cases.retain(|case| self.options.case.as_ref().is_none_or(|name| *name == case.name));
        cases
    }

    fn run(&self, trial: &Trial, job: &Job, case: &Case) {
        let (kernel, placement) = (&job.subject.kernel, &case.placement);
        let launch = || trial.launch(kernel, job.variant, placement, self.options.repeats);
        let outcome = if is_emulated(kernel.device()) {
            launch()
        } else {
            let mut is_lost = self.gpu_is_lost.lock().unwrap_or_else(PoisonError::into_inner);
            if *is_lost {
                let finding = job.finding(Some(case), "an earlier fault left the device unusable");
                return self.record(|report| report.skipped.push(finding));
            }
            let Finding { kernel, variant, .. } = job.finding(None, "");
            let what = format!("{kernel} {variant} on case {}", case.name);
            let device = job.subject.kernel.device();
            let outcome = watchdog::watch(device, self.observer, &what, launch);
            *is_lost = outcome.is_err() && device.stream().synchronize().is_err();
            outcome
        };
        if let Err(Error::Runtime(gemmc_runtime::Error::Unsuitable { reason, .. })) = &outcome {
            return self.record(|report| report.skipped.push(job.finding(Some(case), reason)));
        }
        let arithmetic = &arithmetic(kernel, job.variant);
        let verdict = outcome
            .map_err(Fault::from)
            .and_then(|outcome| trial.judge(&outcome, arithmetic, placement));
        self.record(|report| {
            report.cases += 1;
            report.failures.extend(verdict.err().map(|fault| job.finding(Some(case), fault)));
        });
    }
}
