//! The order in which a tile's factors are chosen.

use super::Codes;
use super::alphabet::FIRST_RUNGS;
use super::factors::Factors;
use super::parts::Classes;
use super::round::Unscale;
use super::site::{Domain, Fit, Member, Site};
use crate::plan::{Plan, mixed, selections};
use rustc_hash::FxHashMap;

pub struct Solver<'s> {
    plan: &'s Plan<'s>,
    factors: Factors<'s>,
    /// The factors that are still to be chosen, from coarse to fine. One that is in both counts
    /// as the scale's.
    of_scale: Vec<usize>,
    of_offset: Vec<usize>,
    /// The offset's finest factor, if each part has its own.
    b: Option<usize>,
    fits: Vec<Fit>,
}

impl<'s> Solver<'s> {
    /// The value of each factor's cells, and how each part is then rounded.
    pub fn solve(
        plan: &'s Plan<'s>,
        codes: &mut Codes<'s>,
        globals: &[Option<FxHashMap<u64, f64>>],
    ) -> (Vec<Vec<f64>>, Vec<Fit>) {
        let (parts, mut factors) = (codes.parts, Factors::new(plan, codes.parts));
        for (number, known) in
            globals.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_ref()?)))
        {
            factors.values[number] =
                parts.cells[number].firsts.iter().map(|it| known[&it.1]).collect();
        }
        if let Some(selector) = plan.selector {
            let values = Vec::from_iter(selections(&plan.factors[selector]).into_iter().flatten());
            (0..parts.all.len())
                .for_each(|it| factors.set(selector, it, values[codes.selected[it]].1));
        }
        let free =
            || (0..globals.len()).filter(|&it| globals[it].is_none() && Some(it) != plan.selector);
        let of_scale = Vec::from_iter(free().filter(|&it| plan.scale.has(it)));
        let of_offset = Vec::from_iter(free().filter(|&it| !plan.scale.has(it)));
        let b =
            of_offset.last().copied().filter(|&it| parts.cells[it].firsts.len() == parts.all.len());
        let fits = vec![Fit::default(); parts.all.len()];
        let mut solver = Solver { plan, factors, of_scale, of_offset, b, fits };
        solver.run(codes);
        (solver.factors.values, solver.fits)
    }

    fn a(&self) -> Option<usize> {
        self.of_scale.last().copied()
    }

    fn run(&mut self, codes: &mut Codes<'s>) {
        let is_coarse = |&&factor: &&usize| ![self.a(), self.b].contains(&Some(factor));
        let coarse =
            Vec::from_iter(self.of_scale.iter().chain(&self.of_offset).filter(is_coarse).copied());
        self.shortlist(codes, false);
        if coarse.is_empty() {
            for factor in [self.a(), self.b].into_iter().flatten() {
                for part in 0..self.fits.len() {
                    self.factors.set(factor, part, self.factors.levels(factor, part).round(0.0));
                }
            }
        } else {
            self.sketch(codes, true);
            if self.b.is_none() && !self.of_offset.is_empty() && self.of_scale.len() > 1 {
                self.sketch(codes, false);
            }
        }
        self.search(codes, coarse.is_empty());
        if !coarse.is_empty() || codes.grid.is_some() {
            self.shortlist(codes, true);
            coarse.iter().for_each(|&factor| self.factors.refit(factor, &mut self.fits));
            self.search(codes, false);
        }
    }

    /// The sign of a part's scale when its free factors are at their tops.
    fn usual_sign(&self, part: usize) -> f64 {
        let value = |factor| match self.of_scale.contains(&factor) {
            true => self.factors.levels(factor, part).top(),
            false => self.factors.get(factor, part),
        };
        let has_both = |&factor: &usize| self.has_both_signs(factor);
        match self.of_scale.iter().any(has_both) {
            true => 1.0,
            false => self.plan.scale.coefficients([None; 2], value)[0].signum(),
        }
    }

    fn has_both_signs(&self, factor: usize) -> bool {
        let levels = &self.plan.factors[factor].levels[0];
        levels.min < 0.0 && levels.max > 0.0
    }

    fn shortlist(&self, codes: &mut Codes<'s>, are_known: bool) {
        let Some(mut grid) = codes.grid.take() else { return };
        let has_own_offset =
            self.of_offset.iter().any(|&it| self.plan.factors[it].levels[0].count() > 4);
        let of_part = |number: usize| {
            let (alphabet, part) = (codes.alphabet(number), codes.part(number));
            let (centre, deviation) = (
                alphabet.ends[0].midpoint(alphabet.ends[1]),
                (alphabet.ends[1] - alphabet.ends[0]) / 2.0,
            );
            let unscale = if are_known {
                Unscale::new(self.fits[number].scale, self.fits[number].offset)
            } else if has_own_offset {
                let scale = self.usual_sign(number) * part.variance.sqrt() / deviation;
                Unscale::new(scale, part.mean - scale * centre)
            } else {
                let ratio = (part.variance + part.mean * part.mean)
                    / (deviation * deviation + centre * centre);
                Unscale::new(self.usual_sign(number) * ratio.sqrt(), 0.0)
            };
            (alphabet, unscale)
        };
        grid.shortlist(codes.parts, of_part, are_known);
        codes.grid = Some(grid);
    }

    /// Makes `site` the parts `members`, with `b` as the factor of the offset that is searched.
    fn fill<'c>(
        &self,
        site: &mut Site<'c>,
        members: &[u32],
        b: Option<usize>,
        domain: impl Fn(usize, usize) -> Domain<'c>,
    ) {
        let (a, factors) = (self.a(), &self.factors);
        site.domain = a.map_or(Domain::Held, |a| domain(a, members[0] as usize));
        site.members.clear();
        site.members.extend(members.iter().map(|&part| part as usize).map(|part| Member {
            part,
            scale: factors.bilinear(&self.plan.scale, part, [a, b]),
            offset: factors.bilinear(&self.plan.offset, part, [a, b]),
            domain: b.map_or(Domain::Held, |b| domain(b, part)),
        }));
    }

    /// Finds the scale, and if `with_offsets` the offset, that each part would like, and chooses
    /// all their factors from that.
    fn sketch(&mut self, codes: &Codes<'s>, with_offsets: bool) {
        let count = self.fits.len();
        self.of_scale.iter().for_each(|&factor| self.factors.values[factor].fill(1.0));
        let key = |part| match self.a() {
            Some(_) => self
                .of_scale
                .iter()
                .fold(0, |key, &it| mixed(key, self.factors.cell(it, part) as u64)),
            None => part as u64,
        };
        let sites = Classes::by((0..count).map(key));
        let b = self.of_offset.last().copied().filter(|_| with_offsets);
        // An offset of one factor for each part is searched among its real levels at once.
        let exact = self.b.filter(|_| self.of_offset.len() == 1);
        let domain = |factor, part| match Some(factor) == exact {
            true => Domain::Among(self.factors.levels(factor, part)),
            false => Domain::Any,
        };
        let flips = self.of_scale.iter().rfind(|&&factor| self.has_both_signs(factor));
        let flips = flips.filter(|_| !codes.alphabets.iter().all(|it| it.is_symmetric));
        let (mut fits, mut site) = (self.fits.clone(), Site::new(codes));
        // Where several sites take their sign from one number, they vote on it first.
        let votes =
            flips.map(|&it| &codes.parts.cells[it].parts).filter(|it| it.len() < sites.len());
        let votes = votes.map(|cells| {
            let mut margins = vec![0.0; cells.len()];
            for members in sites.iter() {
                self.fill(&mut site, members, b, domain);
                for (sign, share) in [(1.0, -0.99), (-1.0, 1.0)] {
                    site.start(0.0, |_| 0.0);
                    site.sweep(sign, 0..FIRST_RUNGS);
                    margins[cells.of_item[members[0] as usize] as usize] += share * site.best.error;
                }
            }
            move |part: usize| margins[cells.of_item[part] as usize].signum()
        });
        for members in sites.iter() {
            let first = members[0] as usize;
            let sign = votes.as_ref().map_or_else(|| self.usual_sign(first), |vote| vote(first));
            let has_choice = flips.is_some() && votes.is_none();
            self.fill(&mut site, members, b, domain);
            site.start(0.0, |_| 0.0);
            site.sweep_all([sign, -sign].into_iter().take(1 + usize::from(has_choice)));
            site.climb();
            members.iter().zip(&site.best.fits).for_each(|(&part, fit)| fits[part as usize] = *fit);
        }
        let weights = codes.parts.all.iter().map(|part| part.weight);
        let scales = fits.iter().zip(weights.clone()).map(|(Fit { scale, sums, .. }, weight)| {
            let mean = if self.of_offset.is_empty() { 0.0 } else { sums.c * sums.c / weight };
            (*scale, (sums.cc - mean).max(0.0) + 1e-9 * weight)
        });
        self.factors.approach(&self.plan.scale, &self.of_scale, &Vec::from_iter(scales));
        if with_offsets {
            let offsets = Vec::from_iter(fits.iter().map(|fit| fit.offset).zip(weights));
            self.factors.approach(&self.plan.offset, &self.of_offset, &offsets);
        }
    }

    /// Improves the finest factors: over their whole range if `is_wide`, or else nearby.
    fn search(&mut self, codes: &Codes<'s>, is_wide: bool) {
        let (a, b, mut site) = (self.a(), self.b, Site::new(codes));
        let singles = a.is_none().then(|| Classes::by(0..self.fits.len() as u64));
        let sites = singles.as_ref().unwrap_or_else(|| &codes.parts.cells[a.unwrap_or(0)].parts);
        for members in sites.iter() {
            let first = members[0] as usize;
            self.fill(&mut site, members, b, |factor, part| {
                Domain::Among(self.factors.levels(factor, part))
            });
            let value =
                |factor: Option<usize>, part| factor.map_or(0.0, |it| self.factors.get(it, part));
            site.start(value(a, first), |part| value(b, part));
            if is_wide {
                let ends = a.map_or([0.0; 2], |a| self.factors.levels(a, first).ends());
                let scales = ends.map(|end| site.members[0].scale.at(end, 0.0));
                let signs =
                    [1.0, -1.0].into_iter().filter(|sign| scales.iter().any(|it| it * sign > 0.0));
                site.sweep_all(signs.take(if codes.alphabet(first).is_symmetric { 1 } else { 2 }));
            }
            site.climb();
            a.into_iter().for_each(|a| self.factors.set(a, first, site.best.a));
            for (&part, fit) in members.iter().zip(&site.best.fits) {
                b.into_iter().for_each(|b| self.factors.set(b, part as usize, fit.b));
                self.fits[part as usize] = *fit;
            }
        }
    }
}
