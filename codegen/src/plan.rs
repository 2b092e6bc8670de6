//! Decides which variants a kernel gets on an architecture, and lowers them.

use crate::fuse::Fusion;
use crate::layer::{self, Placement};
use crate::lower::general::GeneralPart;
use crate::lower::problem::{Problem, dim};
use crate::lower::{Variant, stored};
use crate::repack::{self, Gather};
use crate::sections::Sectioned;
use crate::slowness::{Profile, Reason};
use crate::{Arch, Error, Target, bindings, kernels};
use gemmc_bundle::{Build, Formula, NO_RULE, Operator};
use gemmc_dsl::model::{Binary, DimId, Expr, Graph, Kernel, Knobs, Rule, Storage, Unary, Work};
use rayon::prelude::*;
use std::collections::BTreeSet;
use std::ops::Range;

/// The variant of a product that takes any shape.
const GENERAL: &str = "tiled.general";

/// Which of the compiler's own variants to build, beside those of the schedule.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Space {
    /// The few that serve every shape well.
    #[default]
    Default,
    /// Those, and all that are worth measuring.
    Wide,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Options {
    pub space: Space,
    /// Names of variants in the wide space to build whatever `space` is.
    pub keep: Vec<String>,
}

/// A variant that has a name, but has not been lowered yet. Lowering may leave `name` and `rule`
/// as anything.
pub(crate) struct Candidate<'p> {
    pub name: String,
    pub lower: Box<dyn FnOnce() -> Result<Variant, Error> + Send + 'p>,
}

impl<'p> Candidate<'p> {
    pub fn new(name: String, lower: impl FnOnce() -> Result<Variant, Error> + Send + 'p) -> Self {
        Candidate { name, lower: Box::new(lower) }
    }
}

/// A way to organise a product.
pub(crate) trait Family: Sync {
    fn profile(&self) -> Profile;

    /// What in the kernel keeps it out. It is asked only where [`Family::own`] gives nothing.
    fn objection(&self, _: &Problem) -> Option<Reason> {
        None
    }

    /// The variants that it offers unasked; none if it does not suit the problem.
    fn own<'p>(&self, problem: &'p Problem<'p>, space: Space) -> Vec<Candidate<'p>>;

    /// Its realisation of one combination of a rule's knobs, or `None` to leave that to a later
    /// family. `few_rows` says that the rule applies only to products of at most eight rows.
    fn scheduled<'p>(
        &self,
        problem: &'p Problem<'p>,
        knobs: &Knobs,
        few_rows: bool,
    ) -> Option<Candidate<'p>>;

    /// Its variants for a launch that does several parts, with those before and after that the problem
    /// names. Each is one launch. Those of one name have blocks of one size.
    fn fused<'p>(&self, _: &'p Problem<'p>) -> Vec<Candidate<'p>> {
        Vec::new()
    }

    /// Whether it honours `batch_invariant`. Such a kernel is offered to no other family.
    fn can_be_invariant(&self, _: &Problem) -> bool {
        false
    }
}

/// In the order in which they are offered a rule. The last takes anything.
pub(crate) const FAMILIES: &[&dyn Family] = &[
    &kernels::mma_gemv::MmaGemv,
    &kernels::gemv::Gemv,
    &kernels::warp_specialised::WarpSpecialised,
    &kernels::prepacked::Prepacked,
    &kernels::coopmat2::Coopmat2,
    &kernels::multistage::Multistage,
];

/// The last family suits every kernel.
pub const FAMILY_COUNT: usize = FAMILIES.len();

/// Lowers every variant of `kernel` to IR. [`crate::emit()`] then makes each program's code.
pub fn plan(kernel: &Kernel, arch: &Arch, options: &Options) -> Result<Build, Error> {
    plan_named(kernel, arch, options, &|_| true)
}

/// Like [`plan`], but lowers only the variants whose names are `wanted`.
pub fn plan_named(
    kernel: &Kernel,
    arch: &Arch,
    options: &Options,
    wanted: &dyn Fn(&str) -> bool,
) -> Result<Build, Error> {
    let pick = |names: &[&str]| (0..names.len()).filter(|&index| wanted(names[index])).collect();
    plan_picked(kernel, arch, options, 0..FAMILY_COUNT, &pick)
}

/// Like [`plan`], but only the families of these numbers offer their own variants; general parts go
/// with the last. `pick` sees every name, the schedule's first, and gives the positions to lower.
pub fn plan_picked(
    kernel: &Kernel,
    arch: &Arch,
    options: &Options,
    offering: Range<usize>,
    pick: &dyn Fn(&[&str]) -> Vec<usize>,
) -> Result<Build, Error> {
    let frames = Vec::from_iter(kernel.parts.iter().map(|part| layer::frame(kernel, part)));
    let mut problems = Vec::from_iter(frames.iter().map(|frame| Problem::new(frame, arch)));
    let sectioned = Sectioned::all(kernel);
    let sectioned = Vec::from_iter(sectioned.iter().map(|it| (it, it.problem(arch))));
    let gathers = Vec::from_iter(problems.iter_mut().map(Gather::prepare));
    let alone = problems.iter().zip(&gathers).map(|(it, gather)| gather.is_none().then_some(it));
    let fusions = Fusion::all(kernel, &Vec::from_iter(alone));
    let of_part = |part, offering| part_jobs(kernel, part, &problems[part], options, offering);
    let jobs = (0..problems.len()).map(|part| of_part(part, offering.clone()));
    let mut jobs = Vec::from_iter(jobs.collect::<Result<Vec<_>, _>>()?.into_iter().flatten());
    let mut spanning =
        Vec::from_iter(fusions.iter().map(|it| (it.parts.start, it.candidates(offering.clone()))));
    for (both, problem) in &sectioned {
        let own = FAMILIES[offering.clone()].iter().flat_map(|it| it.own(problem, options.space));
        spanning.push((both.part, own.map(|it| both.place(it)).collect()));
    }
    for (part, candidates) in spanning {
        let job = |candidate| Job { part, rule: None, candidate, takes_any: false, copies: false };
        jobs.extend(candidates.into_iter().map(job));
    }
    let picked = pick(&Vec::from_iter(jobs.iter().map(|job| &*job.candidate.name)));

    // A variant of a layer runs beside others for the rest of its parts.
    let parts =
        BTreeSet::from_iter(picked.iter().filter_map(|&position| Some(jobs.get(position)?.part)));
    let is_idle =
        |part| !parts.is_empty() && !parts.contains(&part) && offering == (0..FAMILY_COUNT);
    let mut positions = 0..;
    jobs.retain(|job| positions.next().is_some_and(|it| picked.contains(&it) || is_idle(job.part)));
    for part in (0..problems.len()).filter(|&part| parts.iter().any(|&other| other != part)) {
        let mut fallbacks = of_part(part, FAMILY_COUNT - 1..FAMILY_COUNT)?;
        fallbacks.retain(|it| {
            it.takes_any && jobs.iter().all(|job| job.candidate.name != it.candidate.name)
        });
        jobs.extend(fallbacks);
    }

    let finish = |Job { part, rule, candidate, copies, .. }| {
        let mut variant = realise(candidate, rule)?;
        if let Some(gather) = &gathers[part] {
            variant = gather.surround(variant);
        }
        if copies {
            variant = bindings::with_copies(&problems[part], &kernel.parts[part].reads(), variant);
        }
        if variant.later_parts == 0 {
            variant = Placement { kernel, part }.variant(variant);
        }
        Ok(with_features(variant, arch).map(stored))
    };
    let variants: Vec<_> = jobs.into_par_iter().map(finish).collect();
    let layout = |id| repack::layout(&Problem::new(&layer::reader(kernel, id), arch), id);
    let is_repacked =
        |&id: &usize| matches!(kernel.params[id].storage, Storage::Packed { repacked: true, .. });
    Ok(Build {
        arch: arch.name.into(),
        variants: variants.into_iter().collect::<Result<_, Error>>()?,
        layouts: (0..kernel.params.len()).filter(is_repacked).filter_map(layout).collect(),
        tuned: Vec::new(),
        prices: Vec::new(),
        parts: layer::parts(kernel),
    })
}

struct Job<'p> {
    part: usize,
    rule: Option<Ruled<'p>>,
    candidate: Candidate<'p>,
    /// It is its part's fallback, which takes any shape.
    takes_any: bool,
    /// It reads some inputs from copies in the workspace.
    copies: bool,
}

/// A schedule's rule, and its position.
type Ruled<'p> = (&'p Rule, u32);

fn part_jobs<'p>(
    kernel: &'p Kernel,
    part: usize,
    problem: &'p Problem<'p>,
    options: &Options,
    offering: Range<usize>,
) -> Result<Vec<Job<'p>>, Error> {
    let (own, prefix) = (&kernel.parts[part], layer::prefix(kernel, part));
    let keep = options.keep.iter().filter_map(|name| Some(name.strip_prefix(&prefix)?.into()));
    let options = Options { keep: keep.collect(), ..*options };
    let general = |general| {
        kernels::general::candidates(problem, GeneralPart { kernel, general, target: own.target })
    };
    let (all, fallback) = match &own.work {
        Work::General(_) if !offering.contains(&(FAMILY_COUNT - 1)) => (Vec::new(), None),
        Work::General(it) => (
            Vec::from_iter(general(it).into_iter().map(|it| (None, it))),
            general(it).into_iter().next(),
        ),
        Work::Product(_) => {
            let mut tiled =
                kernels::multistage::Multistage.own(problem, Space::Default).into_iter();
            (candidates(problem, &options, offering)?, tiled.find(|it| it.name == GENERAL))
        }
    };
    let job = |(rule, candidate): (_, Candidate<'p>), takes_any, copies| {
        let candidate = Candidate { name: prefix.clone() + &candidate.name, ..candidate };
        Job { part, rule, candidate, takes_any, copies }
    };
    let is_fallback = |name: &str| fallback.as_ref().is_some_and(|it| it.name == name);
    let each = all.into_iter().map(|it| (is_fallback(&it.1.name), it));
    let mut jobs = Vec::from_iter(each.map(|(takes_any, it)| job(it, takes_any, false)));
    if jobs.iter().any(|job| job.takes_any) && bindings::may_run_out(problem, &own.reads()) {
        let twin = fallback.map(|it| Candidate { name: bindings::twin_of(&it.name), ..it });
        jobs.extend(twin.map(|twin| job((None, twin), true, true)));
    }
    Ok(jobs)
}

/// The variants of a product: the schedule's, and then those that these families offer.
pub(crate) fn candidates<'p>(
    problem: &'p Problem<'p>,
    options: &Options,
    offering: Range<usize>,
) -> Result<Vec<(Option<Ruled<'p>>, Candidate<'p>)>, Error> {
    let schedule = &problem.kernel.schedule;
    let suits =
        |family: &&&dyn Family| family.can_be_invariant(problem) || !schedule.batch_invariant;
    let families: Vec<&dyn Family> = FAMILIES.iter().filter(suits).copied().collect();
    let mut all = Vec::new();
    for (rule, position) in schedule.rules.iter().zip(0..) {
        if applies(rule, problem.arch)? {
            let candidates = scheduled(problem, &families, rule)?;
            all.extend(candidates.into_iter().map(|candidate| (Some((rule, position)), candidate)));
        }
    }
    for family in FAMILIES[offering].iter().filter(suits) {
        all.extend(own(*family, problem, options).into_iter().map(|candidate| (None, candidate)));
    }
    Ok(all)
}

fn own<'p>(family: &dyn Family, problem: &'p Problem<'p>, options: &Options) -> Vec<Candidate<'p>> {
    let mut candidates = family.own(problem, Space::Default);
    if options.space == Space::Wide || !options.keep.is_empty() {
        for candidate in family.own(problem, Space::Wide) {
            let wanted = options.space == Space::Wide || options.keep.contains(&candidate.name);
            if wanted && candidates.iter().all(|known| known.name != candidate.name) {
                candidates.push(candidate);
            }
        }
    }
    candidates
}

fn applies(rule: &Rule, arch: &Arch) -> Result<bool, Error> {
    let Some((name, span)) = &rule.on else { return Ok(true) };
    if Arch::matching(name).is_empty() {
        let known =
            Target::ALL.map(Target::name).into_iter().chain(Arch::ALL.map(|arch| arch.name));
        return Err(Error::Unrealisable {
            message: format!("`{name}` is no target or architecture"),
            help: format!("use one of {}", known.collect::<Vec<_>>().join(", ")),
            span: Some(*span),
        });
    }
    Ok(arch.is_covered_by(name))
}

/// One candidate for each combination of a rule's alternatives. A rule with a single one gives it
/// its own name; otherwise they are numbered from 1.
fn scheduled<'p>(
    problem: &'p Problem<'p>,
    families: &[&dyn Family],
    rule: &Rule,
) -> Result<Vec<Candidate<'p>>, Error> {
    let few_rows = rule.when.as_ref().is_some_and(|when| bounds_rows(when, when.root, problem));
    let stem: String = rule.name.chars().flat_map(portable_name).collect();
    let realisations = rule.variants.iter().zip(1..).map(|(knobs, number)| {
        let found = families.iter().find_map(|family| family.scheduled(problem, knobs, few_rows));
        let candidate = found.ok_or_else(|| Error::Internal("no family takes a rule".into()))?;
        let name = if rule.variants.len() == 1 { stem.clone() } else { format!("{stem}.{number}") };
        Ok(Candidate { name, ..candidate })
    });
    realisations.collect()
}

/// Variants name files, so letters beyond ASCII are spelled by number.
fn portable_name(letter: char) -> Vec<char> {
    if letter.is_ascii() {
        vec![letter]
    } else {
        format!("-{:x}-", letter as u32).chars().collect()
    }
}

/// Whether a condition holds only where a dimension of the rows is at most eight.
fn bounds_rows(when: &Graph<DimId>, node: usize, problem: &Problem) -> bool {
    let Expr::Binary(op, x, y) = when[node].expr else { return false };
    match (op, &when[x].expr, &when[y].expr) {
        (Binary::And, ..) => bounds_rows(when, x, problem) || bounds_rows(when, y, problem),
        (Binary::Le | Binary::Eq, Expr::Leaf(id), Expr::Int(..=8))
        | (Binary::Lt, Expr::Leaf(id), Expr::Int(..=9)) => problem.rows.contains(id),
        _ => false,
    }
}

/// Adds the optional features that a variant's programs turn out to use.
fn with_features(mut variant: Variant, arch: &Arch) -> Variant {
    let may_vary = arch.has.optional_features || arch.has.optional_bf16 || arch.has.fp8_conversion;
    for step in variant.steps.iter().filter(|_| may_vary) {
        for feature in crate::emit::features(&step.program, arch) {
            if !variant.features.contains(&feature) {
                variant.features.push(feature);
            }
        }
    }
    variant
}

fn realise(candidate: Candidate, rule: Option<Ruled>) -> Result<Variant, Error> {
    let name = candidate.name;
    let lowered = (candidate.lower)();
    let Some((rule, position)) = rule else {
        return Ok(Variant { name, rule: NO_RULE, ..lowered? });
    };
    let variant = lowered.map_err(|error| match error {
        Error::Unrealisable { message, help, span } => {
            Error::Unrealisable { message, help, span: span.or(Some(rule.span)) }
        }
        other => other,
    })?;
    let when = rule.when.as_ref().map_or(Formula::TRUE, condition);
    Ok(Variant { name, rule: position, when, ..variant })
}

fn condition(graph: &Graph<DimId>) -> Formula {
    let mut formulas: Vec<Formula> = Vec::new();
    for node in &graph.nodes {
        let is_bool = node.ty == gemmc_dsl::model::Type::Bool;
        let negated = |x: usize| Formula::Const(0) - &formulas[x];
        formulas.push(match node.expr {
            Expr::Bool(value) => Formula::Const(value.into()),
            Expr::Int(value) => Formula::Const(value),
            Expr::Float(value) => Formula::Const(value as i64),
            Expr::Leaf(id) => dim(id),
            Expr::Unary(Unary::Neg, x) => negated(x),
            Expr::Unary(Unary::Not, x) if is_bool => formulas[x].equals(0),
            Expr::Unary(Unary::Not, x) => negated(x) - 1,
            Expr::Unary(Unary::Abs, x) => formulas[x].max(negated(x)),
            Expr::Unary(Unary::Popcount, x) => (0..32)
                .map(|bit| formulas[x].apply(Operator::Shr, bit) & 1)
                .fold(Formula::Const(0), |sum, bit| sum + bit),
            Expr::Unary(_, x) => formulas[x].clone(),
            Expr::Binary(op, x, y) => binary(op, &formulas[x], &formulas[y]),
            Expr::Select(x, y, z) => formulas[x].select(&formulas[y], &formulas[z]),
        });
    }
    formulas.swap_remove(graph.root)
}

fn binary(op: Binary, x: &Formula, y: &Formula) -> Formula {
    let operator = match op {
        // The checker keeps wrapping arithmetic out of conditions.
        Binary::Add | Binary::WrappingAdd => Operator::Add,
        Binary::Sub => Operator::Sub,
        Binary::Mul | Binary::WrappingMul => Operator::Mul,
        Binary::Div => Operator::Div,
        Binary::Rem => Operator::Rem,
        Binary::Shl => Operator::Shl,
        Binary::Shr => Operator::Shr,
        Binary::And => Operator::And,
        Binary::Or => Operator::Or,
        Binary::Xor => Operator::Xor,
        Binary::Min => Operator::Min,
        Binary::Max => Operator::Max,
        Binary::Eq => Operator::Eq,
        Binary::Le => Operator::Le,
        Binary::Ne => return x.equals(y).equals(0),
        Binary::Lt => return x.at_least(y).equals(0),
        Binary::Gt => return x.at_most(y).equals(0),
        Binary::Ge => return x.at_least(y),
    };
    x.apply(operator, y)
}
