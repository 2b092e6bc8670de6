//! Which variant serves a launch, and why the others do not. It reads only a build's formulas, so
//! it works before any code has been emitted.

use crate::args::Facts;
use crate::error::list;
use crate::memo::Tape;
use crate::{DeviceInfo, Error, Problem, Result, validate};
use gemmc_bundle::{Arg, Build, COUNTER_BYTES, Feature, Formula, Signature, Step, Tuned, Variant};
use smallvec::SmallVec;
use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

/// Chooses among the variants of one build, for one device.
#[derive(Clone, Copy)]
pub struct Chooser<'a> {
    /// The kernel's signature.
    pub signature: &'a Signature,
    /// Its variants. Methods name one by its index in `build.variants`.
    pub build: &'a Build,
    /// The device.
    pub device: &'a DeviceInfo,
}

/// Why a variant cannot run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Obstacle<'a> {
    /// The device lacks a feature.
    Feature(&'a Feature),
    /// It asks for more of something (its name, the amount) than the device has (the limit).
    Limit(&'static str, u64, u64),
    /// The launch does not give it this.
    Need(&'a str),
}

/// What became of one variant.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict<'a> {
    /// It serves, having the lowest cost in the first rule that applies.
    Cheapest,
    /// It serves, having been measured fastest at these dimensions, the nearest that were tuned.
    Tuned(&'a [u64]),
    /// It could serve, but another of its rule is cheaper or was measured faster.
    Slower,
    /// It could serve, but an earlier rule does.
    LaterRule,
    /// It could run, but is not meant for these sizes.
    NotMeant,
    /// It cannot run.
    Blocked(Obstacle<'a>),
}

impl<'a> Chooser<'a> {
    /// The variant that serves `problem`; for a layer, that of its costliest part.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn choose<'p>(&self, problem: impl Into<Problem<'p>>) -> Result<usize> {
        let facts = self.facts(problem.into())?;
        let chosen = self.sequence(0..0, &facts, &mut Tape::default())?;
        let cost = |&index: &usize| facts.eval(&self.build.variants[index].cost);
        Ok(chosen.into_iter().max_by_key(cost).unwrap_or(0))
    }

    /// The variants that serve the parts that have anything to write, but for those in `forced`.
    #[cfg(feature = "internals")]
    pub fn choose_all<'p>(
        &self,
        forced: Range<u32>,
        problem: impl Into<Problem<'p>>,
    ) -> Result<Vec<usize>> {
        Ok(self.sequence(forced, &self.facts(problem.into())?, &mut Tape::default())?.to_vec())
    }

    pub(crate) fn sequence(
        &self,
        forced: Range<u32>,
        facts: &Facts,
        tape: &mut Tape,
    ) -> Result<SmallVec<[usize; 32]>> {
        let (mut chosen, mut next) = (SmallVec::new(), 0);
        for part in self.busy_parts(facts).filter(|part| !forced.contains(part)) {
            if part >= next {
                let end = if part < forced.start { forced.start } else { self.parts().end };
                let index = tape.choice(|| self.choose_for(part..end, facts))?;
                next = self.build.variants[index].parts().end;
                chosen.push(index);
            }
        }
        Ok(chosen)
    }

    /// In order, the variants that serve any of `sizes`, and for each part the one that asks least.
    pub(crate) fn needed(&self, sizes: &[Vec<u64>]) -> Result<Vec<usize>> {
        let is_open = |(_, it): &(usize, &'a Variant)| {
            it.when == Formula::TRUE && it.later_parts == 0 && self.unsupported(it).is_none()
        };
        let general = |part| {
            Some(self.variants_of(part).filter(is_open).min_by_key(|it| it.1.needs.len())?.0)
        };
        let mut needed = BTreeSet::from_iter(self.parts().filter_map(general));
        for dims in sizes {
            needed.extend(self.sequence(
                0..0,
                &self.facts(dims[..].into())?,
                &mut Tape::default(),
            )?);
        }
        Ok(needed.into_iter().collect())
    }

    fn parts(&self) -> Range<u32> {
        0..self.build.parts.len().max(1) as u32
    }

    /// The parts that have anything to write.
    pub(crate) fn busy_parts(&self, facts: &Facts) -> impl Iterator<Item = u32> {
        let own = |part: u32| self.build.parts.get(part as usize);
        self.parts().filter(move |&part| own(part).is_none_or(|it| facts.eval(&it.elements) != 0))
    }

    /// The bytes of a workspace whose variants use `scratch` of it, and where each temporary lies.
    pub(crate) fn with_temporaries(
        &self,
        scratch: u64,
        facts: &Facts,
    ) -> (u64, SmallVec<[Range<u64>; 32]>) {
        let (mut end, mut places) = (scratch, SmallVec::new());
        for part in &self.build.parts {
            let bytes = facts.size(&part.temporary_bytes);
            let start = if bytes > 0 {
                end.max(COUNTER_BYTES.into()).saturating_add(255) & !255
            } else {
                0
            };
            end = end.max(start.saturating_add(bytes));
            places.push(start..start.saturating_add(bytes));
        }
        (end, places)
    }

    /// Every variant's verdict and estimated nanoseconds, in order.
    #[cfg(feature = "internals")]
    pub fn explain<'p>(&self, problem: impl Into<Problem<'p>>) -> Result<Vec<(Verdict<'a>, u64)>> {
        let facts = self.facts(problem.into())?;
        let (mut winners, end) = (Vec::new(), self.parts().end);
        while let part = winners.len() as u32
            && part < end
        {
            let winner = self.winner(part..end, &facts);
            let next = winner.map_or(part + 1, |(index, _)| self.build.variants[index].parts().end);
            winners.resize(next as usize, winner);
        }
        let explain = |(index, variant): (usize, &'a Variant)| {
            let winner = winners[variant.part as usize];
            let rule = winner.map(|(index, _)| self.build.variants[index].rule);
            let verdict = match (self.obstacle_for(variant, &facts), winner) {
                (Some(obstacle), _) => Verdict::Blocked(obstacle),
                (_, Some((chosen, why))) if chosen == index => why,
                _ if facts.eval(&variant.when) == 0 => Verdict::NotMeant,
                _ if rule == Some(variant.rule) => Verdict::Slower,
                _ => Verdict::LaterRule,
            };
            (verdict, facts.size(&variant.cost))
        };
        Ok(self.build.variants.iter().enumerate().map(explain).collect())
    }

    /// A variant's cost at these dimensions, with only the prices left open.
    #[cfg(feature = "internals")]
    pub fn cost_by_prices(&self, variant: &Variant, dims: &[u64]) -> Result<Formula> {
        let facts = self.facts(dims.into())?;
        let is_known = |input| !matches!(input, gemmc_bundle::Input::Price(_));
        Ok(variant.cost.substitute(&|it| is_known(it).then(|| facts.input(it).into())))
    }

    /// Why the device can never run a variant, if it cannot.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn unsupported(&self, variant: &'a Variant) -> Option<Obstacle<'a>> {
        let has = |feature| self.device.features.as_ref().is_none_or(|all| all.contains(feature));
        let lacking = variant.features.iter().find(|feature| !has(feature));
        let limit = || variant.steps.iter().find_map(|step| self.block_limit(step));
        lacking.map(Obstacle::Feature).or_else(limit)
    }

    /// Why a variant cannot be forced on `problem`, if it cannot.
    #[cfg(feature = "internals")]
    pub fn obstacle<'p>(
        &self,
        variant: &'a Variant,
        problem: impl Into<Problem<'p>>,
    ) -> Result<Option<Obstacle<'a>>> {
        Ok(self.obstacle_for(variant, &self.facts(problem.into())?))
    }

    /// Bytes of workspace that a variant needs for `problem`, with those chosen for other parts.
    #[cfg_attr(feature = "internals", visibility::make(pub))]
    pub(crate) fn workspace_bytes<'p>(
        &self,
        variant: &Variant,
        problem: impl Into<Problem<'p>>,
    ) -> Result<u64> {
        let facts = self.facts(problem.into())?;
        let others = self.sequence(variant.parts(), &facts, &mut Tape::default())?;
        let all = others.iter().map(|&index| &self.build.variants[index]).chain([variant]);
        let scratch = all.map(|variant| facts.size(&variant.workspace)).max();
        Ok(self.with_temporaries(scratch.unwrap_or(0), &facts).0)
    }

    /// Bytes of workspace that are enough at these dimensions, whatever the strides and alignments.
    pub fn workspace_bound(&self, dims: &[u64]) -> Result<u64> {
        let facts = self.facts(dims.into())?;
        let scratch = facts
            .with_cache(|facts| self.parts().map(|part| self.scratch_bound(part, facts)).max());
        Ok(self.with_temporaries(scratch.unwrap_or(0), &facts).0)
    }

    fn variants_of(&self, part: u32) -> impl Iterator<Item = (usize, &'a Variant)> + use<'a> {
        self.build.variants.iter().enumerate().filter(move |(_, variant)| variant.part == part)
    }

    fn scratch_bound(&self, part: u32, facts: &Facts) -> u64 {
        let dims = facts.problem.dims;
        let applies = |variant: &'a Variant| -> Option<bool> {
            let needs = variant.needs.iter().map(|need| &need.holds);
            let known: Vec<_> = needs.chain([&variant.when]).map(|it| facts.by_dims(it)).collect();
            if known.contains(&Some(0)) || self.limit_for(variant, facts).is_some() {
                return Some(false);
            }
            (!known.contains(&None)).then_some(true)
        };
        let alone = self.variants_of(part).map(|it| it.1).filter(|it| it.later_parts == 0);
        let certain = alone.filter(|it| applies(it) == Some(true));
        let fallback =
            certain.map(|it| (it.rule, facts.by_dims(&it.cost).unwrap_or(i64::MAX))).min();
        let (last_rule, highest_cost) = fallback.unwrap_or((u32::MAX, i64::MAX));
        let may_serve = |(index, variant): &(usize, &'a Variant)| {
            let is_tuned = self.tuned_near(dims).any(|(_, it)| it.variant as usize == *index);
            let competes = !is_tuned && variant.later_parts == 0;
            let cost = facts.by_dims(&variant.cost).filter(|_| competes).unwrap_or(i64::MIN);
            applies(variant) != Some(false) && (variant.rule, cost) <= (last_rule, highest_cost)
        };
        let possible = self.variants_of(part).filter(may_serve);
        possible.map(|(_, variant)| facts.size(&variant.workspace)).max().unwrap_or(0)
    }

    /// The index of the variant called `name`.
    #[cfg(feature = "internals")]
    pub fn find(&self, name: &str) -> Result<usize> {
        let names = || self.build.variants.iter().map(|variant| &variant.name);
        let missing =
            || Error::NotFound { what: "variant", name: name.into(), known: list(names()) };
        names().position(|known| known == name).ok_or_else(missing)
    }

    pub(crate) fn facts<'p>(&self, problem: Problem<'p>) -> Result<Facts<'p>>
    where
        'a: 'p,
    {
        let own = self.build.prices.iter().find(|it| it.device == self.device.name);
        let prices = own.map_or(&[][..], |it| &it.values);
        let facts =
            Facts { signature: self.signature, problem, device: self.device, prices, cache: None };
        validate::dims(&facts)?;
        validate::checks(&facts)?;
        Ok(facts)
    }

    fn choose_for(&self, parts: Range<u32>, facts: &Facts) -> Result<usize> {
        let part = parts.start;
        facts.with_cache(|facts| self.winner(parts, facts)).map(|(index, _)| index).ok_or_else(
            || {
                let reason = |variant: &'a Variant| {
                    let verdict = self.obstacle_for(variant, facts).map(Verdict::Blocked);
                    format!("`{}` {}", variant.name, verdict.unwrap_or(Verdict::NotMeant))
                };
                let reasons = list(self.variants_of(part).map(|it| reason(it.1)));
                let kernel = self.signature.name.clone();
                Error::NoVariant { kernel, dims: facts.describe_dims(), reasons }
            },
        )
    }

    /// The variant that serves the first of `parts`, and perhaps more of them.
    fn winner(&self, parts: Range<u32>, facts: &Facts) -> Option<(usize, Verdict<'a>)> {
        let (variants, part) = (&self.build.variants, parts.start);
        let is_meant = |it: &Variant| it.parts().end <= parts.end && facts.eval(&it.when) != 0;
        let can_run = |it: &'a Variant| self.obstacle_for(it, facts).is_none();
        // Variants that end at different parts are weighed with the cheapest way on to the furthest.
        let reach = self.variants_of(part).map(|it| it.1.parts().end).max()?.min(parts.end);
        let (mut onward, mut best) =
            (SmallVec::<[i64; 32]>::from_elem(0, (reach - part) as usize + 1), None);
        for from in (part..reach).rev() {
            let total = |it: &Variant| {
                facts
                    .eval(&it.cost)
                    .saturating_add(onward[(it.parts().end.min(reach) - part) as usize])
            };
            let meant = self.variants_of(from).filter(|(_, variant)| is_meant(variant));
            let mut ranked = SmallVec::<[_; 256]>::from_iter(
                meant.map(|(index, it)| (it.rule, total(it), index)),
            );
            // Looking for an obstacle takes far longer than a cost does, so the cheapest go first.
            ranked.sort_unstable();
            best = ranked.into_iter().find(|&(.., index)| can_run(&variants[index]));
            onward[(from - part) as usize] = best.map_or(i64::MAX, |(_, total, _)| total);
        }
        let (rule, _, cheapest) = best?;

        let nearest = (self.tuned_near(facts.problem.dims))
            .filter(|(_, entry)| {
                let variant = &variants[entry.variant as usize];
                (variant.part, variant.rule) == (part, rule)
                    && is_meant(variant)
                    && can_run(variant)
            })
            .min_by(|a, b| a.0.total_cmp(&b.0));
        Some(match nearest {
            Some((_, entry)) => (entry.variant as usize, Verdict::Tuned(&entry.dims)),
            None => (cheapest, Verdict::Cheapest),
        })
    }

    /// This device's measurements that are within reach, each with its distance.
    fn tuned_near(&self, dims: &[u64]) -> impl Iterator<Item = (f64, &'a Tuned)> {
        let own = self.build.tuned.iter().filter(|entry| entry.device == self.device.name);
        own.map(|entry| (distance(&entry.dims, dims), entry)).filter(|it| it.0 <= TUNED_REACH)
    }

    pub(crate) fn obstacle_for(&self, variant: &'a Variant, facts: &Facts) -> Option<Obstacle<'a>> {
        let unmet = variant.needs.iter().find(|need| facts.eval(&need.holds) == 0);
        self.limit_for(variant, facts).or(unmet.map(|need| Obstacle::Need(&need.text)))
    }

    fn limit_for(&self, variant: &'a Variant, facts: &Facts) -> Option<Obstacle<'a>> {
        let workspace = facts.size(&variant.workspace);
        self.unsupported(variant)
            .or_else(|| over("bytes of workspace", workspace, self.device.limits.buffer_bytes))
            .or_else(|| variant.steps.iter().find_map(|step| self.grid_limit(step, facts)))
    }

    pub(crate) fn block_limit(&self, step: &Step) -> Option<Obstacle<'a>> {
        let limits = &self.device.limits;
        over("threads in a block", step.threads, limits.threads)
            .or_else(|| over("bytes of shared memory", step.shared_bytes, limits.shared_bytes))
            .or_else(|| over("blocks in a cluster", step.cluster, limits.cluster))
            .or_else(|| over("buffers", step.buffers() as u64, limits.buffers))
    }

    pub(crate) fn grid_limit(&self, step: &Step, facts: &Facts) -> Option<Obstacle<'a>> {
        let limits = &self.device.limits;
        let too_wide = |arg: &Arg| match arg {
            Arg::U32(value) => over("as a 32-bit argument", facts.size(value), u32::MAX),
            Arg::Wide(value) if limits.narrow_addresses => {
                over("as an offset", facts.size(value), u32::MAX)
            }
            _ => None,
        };
        over("blocks", facts.size(&step.blocks), limits.blocks)
            .or_else(|| step.args.iter().find_map(too_wide))
    }
}

fn over<'a>(
    what: &'static str,
    used: impl Into<u64>,
    most: impl Into<u64>,
) -> Option<Obstacle<'a>> {
    let (used, most) = (used.into(), most.into());
    (used > most).then_some(Obstacle::Limit(what, used, most))
}

/// A measurement says little about a problem whose sizes differ by more than this factor in all.
const TUNED_REACH: f64 = 8.0;

/// The product over the dimensions of the greater size by the lesser.
fn distance(a: &[u64], b: &[u64]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| a.max(b).max(1) as f64 / a.min(b).max(1) as f64).product()
}

impl fmt::Display for Obstacle<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Obstacle::Feature(Feature::Ptx(version)) => {
                let (major, minor) = (version / 10, version % 10);
                write!(
                    f,
                    "needs PTX {major}.{minor}, and so a driver for CUDA {}.{minor}",
                    major + 4
                )
            }
            Obstacle::Feature(Feature::Family(major)) => {
                write!(f, "needs a card of compute capability {major}.x")
            }
            Obstacle::Feature(feature) => write!(f, "needs {feature:?}, which the device lacks"),
            Obstacle::Limit(what, used, most) => write!(f, "needs {used} {what} (at most {most})"),
            Obstacle::Need(text) => write!(f, "needs that {text}"),
        }
    }
}

impl fmt::Display for Verdict<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Verdict::Cheapest => f.write_str("is chosen: its estimated cost is the lowest"),
            Verdict::Tuned(dims) => write!(f, "is chosen: it was measured fastest at {dims:?}"),
            Verdict::Slower => f.write_str("is expected to be slower"),
            Verdict::LaterRule => f.write_str("comes after a rule that applies"),
            Verdict::NotMeant => f.write_str("is not meant for these sizes"),
            Verdict::Blocked(obstacle) => obstacle.fmt(f),
        }
    }
}
