//! Searches for one number of the scale, `a`, together with a number `b` of the offset for each
//! part that shares it. Everything else is held, and every error is the true one.

use super::Codes;
use super::alphabet::FIRST_RUNGS;
use super::round::Sums;
use crate::levels::Levels;
use std::ops::Range;

/// Levels closer together than this share of the scale are as good as continuous.
const FINE: f64 = 0.2;
/// Numbers with more levels than this gain nothing from trying a neighbour.
const FEW: u64 = 1 << 10;
const CLIMBS: usize = 6;

#[derive(Clone, Copy)]
pub enum Domain<'l> {
    Held,
    Any,
    Among(&'l Levels),
}

impl Domain<'_> {
    #[inline]
    fn round(self, value: f64) -> f64 {
        if let Domain::Among(levels) = self { levels.round(value) } else { value }
    }

    fn neighbours(self, value: f64) -> impl Iterator<Item = f64> {
        let levels = if let Domain::Among(levels) = self { Some(levels) } else { None };
        let beside = move |is_above| levels.filter(|it| it.count() <= FEW)?.beside(value, is_above);
        [false, true].into_iter().filter_map(beside)
    }
}

/// A value that is linear in each of two numbers: the coefficients of 1, `a`, `b` and `a * b`.
#[derive(Clone, Copy)]
pub struct Bilinear(pub [f64; 4]);

impl Bilinear {
    #[inline]
    pub fn at(self, a: f64, b: f64) -> f64 {
        self.0[0] + self.0[1] * a + self.per_b(a) * b
    }

    #[inline]
    pub fn per_a(self, b: f64) -> f64 {
        self.0[1] + self.0[3] * b
    }

    #[inline]
    pub fn per_b(self, a: f64) -> f64 {
        self.0[2] + self.0[3] * a
    }
}

pub struct Member<'l> {
    pub part: usize,
    pub scale: Bilinear,
    pub offset: Bilinear,
    pub domain: Domain<'l>,
}

/// How one part is rounded.
#[derive(Clone, Copy, Default)]
pub struct Fit {
    pub b: f64,
    pub scale: f64,
    pub offset: f64,
    pub sums: Sums,
    /// Whether the offset can follow a small change of the scale.
    pub is_loose: bool,
}

#[derive(Default)]
pub struct Trial {
    pub a: f64,
    pub fits: Vec<Fit>,
    pub error: f64,
}

enum Aim {
    Offset(f64),
    Keep(Fit),
}

pub struct Site<'s> {
    codes: &'s Codes<'s>,
    pub domain: Domain<'s>,
    pub members: Vec<Member<'s>>,
    pub best: Trial,
    spare: Vec<Trial>,
}

impl<'s> Site<'s> {
    pub fn new(codes: &'s Codes<'s>) -> Site<'s> {
        let (members, best, spare) = Default::default();
        Site { codes, domain: Domain::Held, members, best, spare }
    }

    /// Starts from `a`, and from each member's `b`.
    pub fn start(&mut self, a: f64, b: impl Fn(usize) -> f64) {
        let aim = |member: &Member, _, _| {
            let (b, is_loose) = (b(member.part), !matches!(member.domain, Domain::Held));
            Aim::Keep(Fit { b, is_loose, ..Fit::default() })
        };
        let trial = self.attempt(a, aim);
        self.spare.push(std::mem::replace(&mut self.best, trial));
    }

    fn fit(&self, member: &Member, a: f64, b: f64, is_loose: bool) -> Fit {
        let (scale, offset) = (member.scale.at(a, 0.0), member.offset.at(a, b));
        Fit { b, scale, offset, sums: self.codes.sums(member.part, scale, offset), is_loose }
    }

    fn fit_near(&self, member: &Member, a: f64, offset: f64) -> Fit {
        let slope = member.offset.per_b(a);
        let exact = if slope == 0.0 { 0.0 } else { (offset - member.offset.at(a, 0.0)) / slope };
        let Domain::Among(levels) = member.domain else { return self.fit(member, a, exact, true) };
        let b = levels.round(exact);
        if levels.count() > FEW {
            return self.fit(member, a, b, true);
        }
        let Some(other) = levels.beside(b, exact > b) else { return self.fit(member, a, b, false) };
        let is_loose = ((other - b) * slope).abs() < FINE * member.scale.at(a, 0.0).abs();
        let first = self.fit(member, a, b, is_loose);
        let second = (!is_loose).then(|| self.fit(member, a, other, false));
        second.filter(|second| second.sums.ee < first.sums.ee).unwrap_or(first)
    }

    /// `aim` takes a member, its position and its new scale.
    fn attempt(&mut self, a: f64, aim: impl Fn(&Member, usize, f64) -> Aim) -> Trial {
        let mut trial = self.spare.pop().unwrap_or_default();
        trial.fits.clear();
        trial.fits.extend(self.members.iter().enumerate().map(|(position, member)| {
            match aim(member, position, member.scale.at(a, 0.0)) {
                Aim::Offset(offset) => self.fit_near(member, a, offset),
                Aim::Keep(Fit { b, is_loose, .. }) => self.fit(member, a, b, is_loose),
            }
        }));
        let error: f64 = trial.fits.iter().map(|fit| fit.sums.ee).sum();
        (trial.a, trial.error) = (a, if error.is_nan() { f64::INFINITY } else { error });
        trial
    }

    /// Keeps a trial if it is the best so far, and says whether it was.
    fn consider(&mut self, mut trial: Trial) -> bool {
        let is_better = trial.error < self.best.error;
        if is_better {
            std::mem::swap(&mut self.best, &mut trial);
        }
        self.spare.push(trial);
        is_better
    }

    /// The `a` that is best for a trial's codes, and the error that it would leave.
    fn least_squares(&self, trial: &Trial) -> (f64, f64) {
        let (mut pull, mut stiffness, mut error) = (0.0, 0.0, trial.error);
        for (member, Fit { b, sums, is_loose, .. }) in self.members.iter().zip(&trial.fits) {
            let (weight, per_a) = (self.codes.part(member.part).weight, member.scale.per_a(0.0));
            let shift = if *is_loose { -per_a * sums.c / weight } else { member.offset.per_a(*b) };
            pull += per_a * sums.ec + shift * sums.e;
            stiffness += per_a * (per_a * sums.cc + 2.0 * shift * sums.c) + shift * shift * weight;
            error -= if *is_loose { sums.e * sums.e / weight } else { 0.0 };
        }
        match self.domain {
            Domain::Held => (trial.a, error),
            _ if stiffness > 0.0 => (trial.a + pull / stiffness, error - pull * pull / stiffness),
            _ => (trial.a, error),
        }
    }

    /// Tries `a` with the offsets that suit the codes of `from`.
    fn follow(&mut self, from: &Trial, a: f64) -> Trial {
        let codes = self.codes;
        self.attempt(a, |member, position, scale| match from.fits[position] {
            fit @ Fit { is_loose: false, .. } => Aim::Keep(fit),
            Fit { sums, scale: old, offset, .. } => Aim::Offset(
                offset + (sums.e - (scale - old) * sums.c) / codes.part(member.part).weight,
            ),
        })
    }

    fn follow_best(&mut self, a: f64) -> bool {
        let best = std::mem::take(&mut self.best);
        let trial = self.follow(&best, a);
        self.best = best;
        self.consider(trial)
    }

    /// The size of the scale, of this sign, that spreads a member's weights over one rung.
    fn needed(&self, member: &Member, rung: usize, sign: f64) -> f64 {
        let alphabet = self.codes.alphabet(member.part);
        let (reach, ends, [low, high]) =
            (alphabet.rungs[rung], alphabet.ends, self.codes.ends(member.part));
        let (per_a, base) = (member.scale.per_a(0.0), member.scale.at(0.0, 0.0));
        let mut b = 0.0;
        if !matches!(member.domain, Domain::Held) {
            let span = match self.codes.grid {
                Some(_) => reach[1] - reach[0],
                None => (reach[1] - ends[0]).max((ends[1] - ends[0]) / 3.0),
            };
            let size = (high - low).max(1e-6 * high.abs()) / span;
            let a = (sign * size - base) / per_a;
            b = (self.codes.aligned(member.part, sign * size) - member.offset.at(a, 0.0))
                / member.offset.per_b(a);
            match member.domain {
                Domain::Among(levels) if b < levels.min || b > levels.max => b = levels.round(b),
                _ => return size,
            }
        }
        // The offset is now `tied * scale + fixed`.
        let tied = member.offset.per_a(b) / per_a;
        let fixed = member.offset.at(0.0, b) - tied * base;
        let weights =
            if sign > 0.0 { [low - fixed, high - fixed] } else { [fixed - high, fixed - low] };
        let size = |(side, outward): (usize, f64)| {
            let end = outward * (ends[side] + tied);
            let reach = (outward * (reach[side] + tied)).max(end / 3.0);
            if end > 0.0 { outward * weights[side] / reach } else { 0.0 }
        };
        [(0, -1.0), (1, 1.0)].into_iter().map(size).fold(0.0, f64::max)
    }

    /// Tries some of the rungs, with a scale of this sign.
    pub fn sweep(&mut self, sign: f64, rungs: Range<usize>) {
        let mut last = f64::NAN;
        let is_held = matches!(self.domain, Domain::Held);
        let count = if is_held { 1 } else { self.codes.alphabets[0].rungs.len() };
        for rung in rungs.start..rungs.end.min(count) {
            let exact = self.members.iter().map(|member| {
                let size = self.needed(member, rung, sign);
                (sign * size - member.scale.at(0.0, 0.0)) / member.scale.per_a(0.0)
            });
            let exact = exact.filter(|a| a.is_finite()).max_by(|a, b| a.abs().total_cmp(&b.abs()));
            let a = exact.filter(|_| !is_held).map_or(self.best.a, |a| self.domain.round(a));
            if std::mem::replace(&mut last, a) == a {
                continue;
            }
            let codes = self.codes;
            let aim = |member: &Member, _, scale| match member.domain {
                Domain::Held => Aim::Keep(Fit::default()),
                _ => Aim::Offset(codes.aligned(member.part, scale)),
            };
            let trial = self.attempt(a, aim);
            let (exact, error) = self.least_squares(&trial);
            if error < self.best.error {
                let next = self.domain.round(exact);
                if next != a || trial.fits.iter().any(|fit| fit.is_loose) {
                    let followed = self.follow(&trial, next);
                    self.consider(followed);
                }
            }
            self.consider(trial);
        }
    }

    /// Tries all the rungs, with whichever of `signs` does best on the first ones.
    pub fn sweep_all(&mut self, signs: impl Iterator<Item = f64>) {
        let mut best = None;
        for sign in signs {
            let before = self.best.error;
            self.sweep(sign, 0..FIRST_RUNGS);
            best = if self.best.error < before { Some(sign) } else { best.or(Some(sign)) };
        }
        best.into_iter().for_each(|sign| self.sweep(sign, FIRST_RUNGS..usize::MAX));
    }

    /// Improves the best trial by least squares, and by the neighbours of its numbers.
    pub fn climb(&mut self) {
        let mut left = f64::NAN;
        for _ in 0..CLIMBS {
            let (exact, error) = self.least_squares(&self.best);
            let (before, start) = (self.best.error, self.best.a);
            let next = self.domain.round(exact);
            if error < 0.999 * before
                && (next != start || self.best.fits.iter().any(|it| it.is_loose))
            {
                self.follow_best(next);
            }
            for a in self.domain.neighbours(self.best.a) {
                if a != left {
                    self.follow_best(a);
                }
            }
            // Among many weights the extreme ones are better clipped than the rungs reach.
            if !matches!(self.domain, Domain::Held) && self.is_large() {
                while self.follow_best(self.domain.round(0.92 * self.best.a)) {}
            }
            for (position, member) in self.members.iter().enumerate() {
                for b in member.domain.neighbours(self.best.fits[position].b) {
                    let old = self.best.fits[position];
                    let fit = self.fit(member, self.best.a, b, old.is_loose);
                    if fit.sums.ee < old.sums.ee {
                        self.best.error += fit.sums.ee - old.sums.ee;
                        self.best.fits[position] = fit;
                    }
                }
            }
            if self.best.error >= 0.999 * before {
                break;
            }
            left = start;
        }
    }

    fn is_large(&self) -> bool {
        self.members.iter().map(|it| self.codes.part(it.part).slots.len()).sum::<usize>() >= 64
    }
}
