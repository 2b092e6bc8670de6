//! Compiles one variant of one invented program, and tests it on cases drawn from the same seed.

use crate::data::seeded;
use crate::subject::{is_simulator, suited_to};
use crate::tester::{self, Coverage, Finding};
use crate::{Error, NamedDevice, Result, Subject, is_emulated};
use gemmc_build::{Compiler, Observer};
use gemmc_bundle::{self as bundle, Build};
use gemmc_codegen::{self as codegen, FAMILY_COUNT, Options, Space};
use gemmc_dsl::{Program, model};
use std::cell::RefCell;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, PoisonError};

/// Cases for each program, and for one that has been shrunk.
const CASES: u32 = 2;
pub const MOST_CASES: u32 = 24;

#[derive(Clone, Debug)]
pub struct Failure {
    pub seed: u64,
    /// The program.
    pub text: String,
    pub finding: Finding,
}

impl Failure {
    /// What failures of one cause tend to share: the family, and how the message begins.
    pub fn kind(&self) -> (&str, String) {
        let words = self.finding.message.split([' ', '[']).filter(|word| {
            !word.is_empty() && word.chars().all(|letter| letter.is_alphabetic() || letter == ':')
        });
        let is_wrong = self.finding.message.contains(", but should be ");
        (family_of(&self.finding.variant), words.take(if is_wrong { 0 } else { 7 }).collect())
    }
}

fn family_of(variant: &str) -> &str {
    let own = gemmc_bundle::split_part(variant).1;
    own.split(['-', '.']).next().unwrap_or_default()
}

pub(super) enum Verdict {
    Passed { family: String, cases: usize },
    Refused,
    Failed(Box<Failure>),
}

pub(super) struct Attempt<'a> {
    device: NamedDevice,
    seed: u64,
    cases: u32,
    /// Held while a GPU runs a program, so that a fault is blamed on the right one.
    gpu: &'a Mutex<()>,
    observer: &'a dyn Observer,
}

impl<'a> Attempt<'a> {
    pub fn new(
        devices: &[NamedDevice],
        seed: u64,
        gpu: &'a Mutex<()>,
        observer: &'a dyn Observer,
    ) -> Attempt<'a> {
        let mut rng = seeded((seed, "device"));
        let mut device = devices[rng.usize(..devices.len())].clone();
        if device.name == "sim:vulkan1_2" {
            device.name = format!("{}:{}", device.name, 4 << rng.u32(..6));
        }
        Attempt { device, seed, cases: CASES, gpu, observer }
    }

    pub fn with_more_cases(self) -> Attempt<'a> {
        Attempt { cases: MOST_CASES, ..self }
    }

    pub fn has_lost_device(&self) -> bool {
        self.device.device.stream().synchronize().is_err()
    }

    /// Tries the variant that the seed picks, or the one most like that of `earlier`.
    pub fn run(&self, text: &str, earlier: Option<&Failure>) -> Verdict {
        let mut variant = String::new();
        let like = earlier.map(|failure| &*failure.finding.variant);
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| self.test(text, like, &mut variant)));
        let message = match outcome {
            Ok(Ok(verdict)) => return verdict,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "it panicked".into(),
        };
        let (kernel, device) = (gemmc_generate::KERNEL.into(), self.device.name.clone());
        self.failed(text, Finding { kernel, device, variant, case: None, dims: None, message })
    }

    fn failed(&self, text: &str, finding: Finding) -> Verdict {
        Verdict::Failed(Box::new(Failure { seed: self.seed, text: text.into(), finding }))
    }

    fn test(&self, text: &str, like: Option<&str>, variant: &mut String) -> Result<Verdict> {
        let program = Program::from_text(text).map_err(gemmc_build::Error::from)?;
        let model = Arc::new(program.default_instances()[0].clone());
        for offering in self.families(&model) {
            let Some(build) = self.plan(&model, offering, like, variant)? else { continue };
            let subject = self.load(&model, build, variant)?;
            if !subject.unsupported.is_empty() {
                continue;
            }
            let coverage = Coverage::Drawn { count: self.cases, seed: self.seed };
            let is_gpu = !is_emulated(&self.device.device);
            // The simulator needs no second launch to see a race or a stale workspace.
            let repeats = if is_simulator(&self.device.device) { 1 } else { 2 };
            let options = tester::Options { seed: self.seed, coverage, repeats, case: None };
            let _turn = is_gpu.then(|| self.gpu.lock().unwrap_or_else(PoisonError::into_inner));
            let watcher = StallWatcher { observer: self.observer, seed: self.seed };
            let report = tester::test(std::slice::from_ref(&subject), &options, &watcher);
            let size = |found: &Finding| found.dims.as_ref().map(crate::Sizes::product);
            if let Some(finding) = report.failures.into_iter().min_by_key(size) {
                return Ok(self.failed(text, finding));
            } else if report.cases > 0 {
                let family = subject.variant(subject.variants[0]).geometry.family.clone();
                return Ok(Verdict::Passed { family, cases: report.cases });
            }
        }
        match variant.is_empty() && model.schedule.rules.is_empty() && like.is_none() {
            true => Err(Error::Input("it has no variant".into())),
            false => Ok(Verdict::Refused),
        }
    }

    /// The families whose own variants are tried, in turn; none where there is a rule. The
    /// general one takes what the others leave, and so is seldom first.
    fn families(&self, model: &model::Kernel) -> Vec<Range<usize>> {
        let (mut rng, mut all) = (seeded((self.seed, "family")), Vec::from_iter(0..FAMILY_COUNT));
        let shuffled = FAMILY_COUNT - usize::from(rng.u32(..4) != 0);
        rng.shuffle(&mut all[..shuffled]);
        match model.schedule.rules.is_empty() {
            true => all.into_iter().map(|family| family..family + 1).collect(),
            false => std::iter::once(0..0).collect(),
        }
    }

    /// Lowers one variant, whose name it leaves in `variant`. There is none if the families offer
    /// none, or the target cannot realise the rule.
    fn plan(
        &self,
        model: &model::Kernel,
        offering: Range<usize>,
        like: Option<&str>,
        variant: &mut String,
    ) -> Result<Option<Build>> {
        let variant = RefCell::new(variant);
        let rank = |name: &str| {
            let Some(like) = like else { return Some(seeded((self.seed, name)).u64(..)) };
            let shared = name.bytes().zip(like.bytes()).take_while(|(a, b)| a == b).count();
            let rank = 2 * shared as u64 + u64::from(name == like);
            (family_of(name) == family_of(like)).then_some(rank)
        };
        let pick = |names: &[&str]| {
            let ranked = (0..names.len()).filter_map(|index| Some((rank(names[index])?, index)));
            let best = ranked.max().map(|(_, index)| index);
            Vec::from_iter(best.inspect(|&index| **variant.borrow_mut() = names[index].into()))
        };
        // Listing the wide space takes longer than testing a variant.
        let is_wide = seeded((self.seed, "space")).u32(..5) == 0;
        let space = if is_wide { Space::Wide } else { Space::Default };
        let options = Options { space, ..Options::default() };
        match codegen::plan_picked(model, self.device.arch()?, &options, offering, &pick) {
            Ok(build) => Ok(Some(build).filter(|build| !build.variants.is_empty())),
            Err(codegen::Error::Unrealisable { span: Some(_), .. }) => Ok(None),
            Err(error) => Err(Error::Input(error.to_string())),
        }
    }

    fn load(&self, model: &Arc<model::Kernel>, mut build: Build, name: &str) -> Result<Subject> {
        let signature = codegen::signature(model);
        let device = self.device.device.info();
        let chooser = gemmc_runtime::Chooser { signature: &signature, build: &build, device };
        let index = chooser.find(name)?;
        let runs =
            Vec::from_iter(build.variants.iter().map(|it| chooser.unsupported(it).is_none()));
        if !is_simulator(&self.device.device) && runs[index] {
            let arch = self.device.arch()?;
            let programs = build.programs_mut(|index| runs[index]);
            let compiler = suited_to(std::slice::from_ref(&self.device), Compiler::default());
            compiler.emit(programs.map(|program| (arch, program)).collect())?;
        }
        let compiled = bundle::Kernel { signature, builds: vec![build] };
        Subject::load(model.clone(), compiled, &self.device, &[index])
    }
}

/// Passes on only that a device has stalled, with the seed that did it.
struct StallWatcher<'o> {
    observer: &'o dyn Observer,
    seed: u64,
}

impl Observer for StallWatcher<'_> {
    fn stalled(&self, message: &str) {
        self.observer.stalled(&format!("seed {}: {message}", self.seed));
    }
}
