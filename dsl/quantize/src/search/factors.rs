//! Chooses the factors of a scale or an offset so that it comes near a target for each part.
//! Nested scales are themselves quantized weights: the outer one is chosen to suit the inner.

use super::parts::Parts;
use super::site::{Bilinear, Fit};
use crate::levels::Levels;
use crate::plan::{Plan, Terms};

/// How many of an inner factor's levels the extreme target is tried at.
const TRIED_LEVELS: usize = 32;

pub struct Factors<'f> {
    plan: &'f Plan<'f>,
    parts: &'f Parts,
    /// For each factor, the value of each of its cells.
    pub values: Vec<Vec<f64>>,
}

impl<'f> Factors<'f> {
    /// All are 1.
    pub fn new(plan: &'f Plan<'f>, parts: &'f Parts) -> Factors<'f> {
        let values = parts.cells.iter().map(|cells| vec![1.0; cells.firsts.len()]).collect();
        Factors { plan, parts, values }
    }

    pub fn cell(&self, factor: usize, part: usize) -> usize {
        self.parts.cells[factor].parts.of_item[part] as usize
    }

    pub fn levels(&self, factor: usize, part: usize) -> &'f Levels {
        let phase = self.parts.cells[factor].firsts[self.cell(factor, part)].2;
        &self.plan.factors[factor].levels[phase]
    }

    pub fn get(&self, factor: usize, part: usize) -> f64 {
        self.values[factor][self.cell(factor, part)]
    }

    pub fn set(&mut self, factor: usize, part: usize, value: f64) {
        let cell = self.cell(factor, part);
        self.values[factor][cell] = value;
    }

    /// `terms` at one part, as a function of two factors.
    pub fn bilinear(&self, terms: &Terms, part: usize, free: [Option<usize>; 2]) -> Bilinear {
        Bilinear(terms.coefficients(free, |factor| self.get(factor, part)))
    }

    /// Chooses each of `free`, which go from coarse to fine. A target is a value and its importance.
    pub fn approach(&mut self, terms: &Terms, free: &[usize], targets: &[(f64, f64)]) {
        for (position, &factor) in free.iter().enumerate() {
            let finer = &free[position + 1..];
            let partners =
                Vec::from_iter(finer.iter().copied().filter(|&it| terms.multiplies(factor, it)));
            for &other in finer {
                for part in 0..targets.len() {
                    let levels = self.levels(other, part);
                    let [low, high] = levels.ends();
                    let rest =
                        if partners.contains(&other) { levels.top() } else { low.midpoint(high) };
                    self.set(other, part, rest);
                }
            }
            let partner = partners.last().copied();
            for (cell, members) in self.parts.cells[factor].parts.iter().enumerate() {
                let lines = Vec::from_iter(members.iter().map(|&part| {
                    (
                        self.bilinear(terms, part as usize, [Some(factor), partner]),
                        targets[part as usize],
                    )
                }));
                let own = self.levels(factor, members[0] as usize);
                self.values[factor][cell] =
                    match partner.map(|it| self.levels(it, members[0] as usize)) {
                        None => own.round(mean(&lines)),
                        Some(inner) if partners.len() == 1 && !inner.is_wide() => {
                            best_outer(own, inner, &lines)
                        }
                        Some(inner) => own.covering(extreme(&lines, inner.top(), |a| a.abs())),
                    };
            }
        }
    }

    /// Moves one factor to where the error is least for the codes that `fits` were summed with.
    pub fn refit(&mut self, factor: usize, fits: &mut [Fit]) {
        for (cell, members) in self.parts.cells[factor].parts.iter().enumerate() {
            let slopes = |part: usize| {
                [&self.plan.scale, &self.plan.offset]
                    .map(|terms| self.bilinear(terms, part, [Some(factor), None]).per_a(0.0))
            };
            let slopes =
                Vec::from_iter(members.iter().map(|&it| (it as usize, slopes(it as usize))));
            let (mut pull, mut stiffness) = (0.0, 0.0);
            for &(part, [scale, offset]) in &slopes {
                let (sums, weight) = (fits[part].sums, self.parts.all[part].weight);
                pull += scale * sums.ec + offset * sums.e;
                stiffness +=
                    scale * (scale * sums.cc + 2.0 * offset * sums.c) + offset * offset * weight;
            }
            if !(pull / stiffness).is_finite() {
                continue;
            }
            let old = self.values[factor][cell];
            let new = self.levels(factor, slopes[0].0).round(old + pull / stiffness);
            self.values[factor][cell] = new;
            for (part, slopes) in slopes {
                let ([scale, offset], sums) =
                    (slopes.map(|it| it * (new - old)), &mut fits[part].sums);
                sums.ec -= scale * sums.cc + offset * sums.c;
                sums.e -= scale * sums.c + offset * self.parts.all[part].weight;
            }
        }
    }
}

type Line = (Bilinear, (f64, f64));

fn mean(lines: &[Line]) -> f64 {
    let add = |(pull, stiffness), &(line, (target, weight)): &Line| {
        let slope = line.per_a(0.0);
        (pull + weight * slope * (target - line.at(0.0, 0.0)), stiffness + weight * slope * slope)
    };
    let (pull, stiffness) = lines.iter().fold((0.0, 0.0), add);
    pull / stiffness
}

/// Of the outer values that meet some target with the inner one at `level`, the greatest by `key`.
fn extreme(lines: &[Line], level: f64, key: impl Fn(f64) -> f64) -> f64 {
    let needed =
        lines.iter().map(|(line, (target, _))| (target - line.at(0.0, level)) / line.per_a(level));
    needed.filter(|a| a.is_finite()).max_by(|&a, &b| key(a).total_cmp(&key(b))).unwrap_or(0.0)
}

fn best_outer(own: &Levels, inner: &Levels, lines: &[Line]) -> f64 {
    let miss = |a: f64| {
        let squared = |&(line, (target, weight)): &Line| {
            let b = inner.round((target - line.at(a, 0.0)) / line.per_b(a));
            weight * (line.at(a, b) - target) * (line.at(a, b) - target)
        };
        lines.iter().map(squared).sum::<f64>()
    };
    let top = inner.top();
    let first = own.covering(extreme(lines, top, f64::abs));
    let mut best = (miss(first), first);
    // The targets of each sign may set the outer value, unless they are much the smaller.
    let reaches = [1.0, -1.0].map(|sign| extreme(lines, top, |a| sign * a) * top);
    let greatest = reaches[0].abs().max(reaches[1].abs());
    let count = if reaches[0] * reaches[1] < 0.0 && inner.min * inner.max >= 0.0 { 2 } else { 1 };
    let reaches = if reaches[0].abs() == greatest { reaches } else { [reaches[1], reaches[0]] };
    for reach in &reaches[..count] {
        let levels =
            inner.inwards(top > 0.0).take(TRIED_LEVELS).take_while(|level| level / top > 0.0);
        for a in levels.map(|level| own.round(reach / level)) {
            let own = miss(a);
            best = if own < 0.999 * best.0 { (own, a) } else { best };
        }
    }
    best.1
}
