//! Tests the compiler on programs invented from seeds, and shrinks those that fail.

mod attempt;

pub use attempt::{Failure, MOST_CASES};

use crate::NamedDevice;
use attempt::{Attempt, Verdict};
use gemmc_build::{Observer, Stage};
use gemmc_generate::Choices;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// Of this many seeds for each program asked for, enough have a schedule that can be realised.
const SEEDS_PER_PROGRAM: u64 = 32;

#[derive(Clone, Debug)]
pub struct Options {
    pub first_seed: u64,
    /// How many programs are to run. Those that the target refuses do not count.
    pub programs: usize,
    /// No program starts after this long.
    pub time_limit: Option<Duration>,
    /// Passes over the seeds of plain products.
    pub only_layers: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The programs that passed, by the family of their variant.
    pub passed: BTreeMap<String, usize>,
    /// Those with a schedule that the target cannot realise, or no variant that the device runs.
    pub refused: usize,
    pub cases: usize,
    /// In the order of their seeds.
    pub failures: Vec<Failure>,
    /// The first seed that was not tried.
    pub next_seed: u64,
}

/// The text of the program that `seed` stands for.
pub fn program(seed: u64) -> String {
    gemmc_generate::program(&Choices::new(seed))
}

/// Runs one variant of each program, on one of `devices`, which its seed picks.
pub fn stress(devices: &[NamedDevice], options: &Options, observer: &dyn Observer) -> Report {
    let (stage, start) = (Stage::start(observer, "programs", options.programs), Instant::now());
    let (report, gpu) = (Mutex::new(Report::default()), Mutex::new(()));
    let (tried, is_lost) = (AtomicU64::new(0), AtomicBool::new(false));
    let is_over = || {
        is_lost.load(Relaxed)
            || options.time_limit.is_some_and(|limit| start.elapsed() > limit)
            || tried.load(Relaxed) / SEEDS_PER_PROGRAM >= options.programs as u64
    };
    let run_one = || {
        while !is_over() {
            let seed = options.first_seed.wrapping_add(tried.fetch_add(1, Relaxed));
            if options.only_layers && !gemmc_generate::is_layer(&Choices::new(seed)) {
                continue;
            }
            let attempt = Attempt::new(devices, seed, &gpu, observer);
            let verdict = attempt.run(&program(seed), None);
            let mut report = report.lock().unwrap_or_else(PoisonError::into_inner);
            match verdict {
                Verdict::Refused => {
                    report.refused += 1;
                    continue;
                }
                Verdict::Passed { family, cases } => {
                    *report.passed.entry(family).or_default() += 1;
                    report.cases += cases;
                }
                Verdict::Failed(failure) => {
                    is_lost.fetch_or(attempt.has_lost_device(), Relaxed);
                    report.failures.push(*failure);
                }
            }
            return stage.finished(());
        }
    };
    on_all_cores(options.programs, run_one);
    let mut report = report.into_inner().unwrap_or_else(PoisonError::into_inner);
    report.next_seed = options.first_seed.wrapping_add(tried.into_inner());
    report.failures.sort_by_key(|failure| failure.seed);
    report
}

/// Calls `work` `count` times. It uses threads of its own, because a pool's thread that holds the
/// GPU could take up a job that waits for it.
fn on_all_cores(count: usize, work: impl Fn() + Sync) {
    let started = AtomicU64::new(0);
    std::thread::scope(|scope| {
        for _ in 0..rayon::current_num_threads() {
            scope.spawn(|| {
                while started.fetch_add(1, Relaxed) < count as u64 {
                    work();
                }
            });
        }
    });
}

/// The plainest program, and the smallest case, that fails as `failure` does.
pub fn shrink(devices: &[NamedDevice], failure: &Failure, observer: &dyn Observer) -> Failure {
    let (gpu, mut smallest) = (Mutex::new(()), failure.clone());
    let attempt = Attempt::new(devices, failure.seed, &gpu, observer);
    let mut fails_alike = |attempt: &Attempt, text: &str| match attempt.run(text, Some(failure)) {
        Verdict::Failed(found) if found.kind() == failure.kind() => {
            smallest = *found;
            true
        }
        _ => false,
    };
    if !attempt.has_lost_device() {
        let choices = Choices::new(failure.seed);
        let text = gemmc_generate::shrink(choices, gemmc_generate::program, |text| {
            fails_alike(&attempt, text)
        });
        fails_alike(&attempt.with_more_cases(), &text);
    }
    smallest
}
