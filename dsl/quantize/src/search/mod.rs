//! Chooses the numbers of one tile so that its weighted squared error is least.
//!
//! The finest factor of the scale, and that of the offset, are searched together with the codes
//! (`site`). Where coarser factors exist, a first search with those two left continuous says what
//! each part would like, and the coarser ones are chosen to suit that (`factors`).

mod alphabet;
mod factors;
mod grid;
mod parts;
mod round;
mod site;
mod solver;

pub use alphabet::Alphabet;

use crate::array::Array;
use crate::fields::mask_of;
use crate::levels::Levels;
use crate::plan::{Plan, Unknown, deposit};
use crate::window::{Codebook, Window};
use grid::Grid;
use parts::{Part, Parts};
use round::{Sums, Unscale};
use rustc_hash::FxHashMap;
use site::Fit;
use solver::Solver;

/// The rounds of Lloyd's algorithm for a stored codebook.
const LEARNING_ROUNDS: usize = 8;

/// What all tiles have in common.
pub struct Shared {
    /// For each global factor, its values by key, once they are chosen.
    pub globals: Vec<Option<FxHashMap<u64, f64>>>,
    pub codebooks: Vec<Codebook>,
    pub alphabets: Vec<Alphabet>,
}

impl Shared {
    pub fn new(plan: &Plan) -> Shared {
        let (globals, codebooks) = (vec![None; plan.factors.len()], plan.codebooks.clone());
        Shared { globals, alphabets: Alphabet::all(plan, &codebooks), codebooks }
    }
}

/// Rounds the weights of a tile's parts.
struct Codes<'c> {
    parts: &'c Parts,
    alphabets: &'c [Alphabet],
    /// For each part, which alphabet its selector picks.
    selected: Vec<usize>,
    grid: Option<Grid>,
}

impl<'c> Codes<'c> {
    fn part(&self, part: usize) -> &'c Part {
        &self.parts.all[part]
    }

    fn alphabet(&self, part: usize) -> &'c Alphabet {
        &self.alphabets[self.selected[part]]
    }

    /// The weights that [`Alphabet::ends`] stand for.
    fn ends(&self, part: usize) -> [f64; 2] {
        let &Part { low, high, mean, variance, .. } = self.part(part);
        if self.grid.is_some() {
            [mean - variance.sqrt(), mean + variance.sqrt()]
        } else {
            [low, high]
        }
    }

    /// The offset that gives a part's extreme weight the least of evenly spaced codes, or else
    /// that treats both ends alike.
    fn aligned(&self, part: usize, scale: f64) -> f64 {
        let ([least, most], [low, high]) = (self.alphabet(part).ends, self.ends(part));
        let is_even = self.alphabet(part).levels.first().is_some_and(|it| it.step.is_some());
        match is_even && scale.abs() * (most - least) >= high - low {
            true => (if scale > 0.0 { low } else { high }) - scale * least,
            false => (low + high - scale * (least + most)) / 2.0,
        }
    }

    #[inline]
    fn sums(&self, number: usize, scale: f64, offset: f64) -> Sums {
        let (part, Parts { x, w, .. }) = (self.part(number), self.parts);
        match &self.grid {
            _ if scale == 0.0 => {
                let (miss, weight) = (part.mean - offset, part.weight);
                Sums {
                    ee: weight * (part.variance + miss * miss),
                    e: weight * miss,
                    ..Sums::default()
                }
            }
            // Its inverse is no `f32`, so the weights cannot be rounded at it.
            _ if scale.abs() * f64::from(f32::MAX) < 1.0 => {
                Sums { ee: f64::INFINITY, ..Sums::default() }
            }
            Some(grid) => grid.sums(self.parts, number, scale, offset),
            None => {
                let levels = &self.alphabet(number).levels[0];
                round::sums(levels, &x[part.padded()], &w[part.padded()], scale, offset)
            }
        }
    }
}

/// The numbers that were chosen for a tile.
struct Choice {
    /// For each factor, the value of each of its cells.
    values: Vec<Vec<f64>>,
    fits: Vec<Fit>,
    /// For each slot: its code with its sign, the code's pattern and the sign's.
    codes: Vec<(f32, [u32; 2])>,
}

/// The bits of `mask`, counted from `bit` of a buffer, become `bits`.
pub struct Write {
    pub bit: u64,
    pub buffer: u32,
    pub mask: u32,
    pub bits: u32,
}

pub struct Tile<'t> {
    plan: &'t Plan<'t>,
    window: Window<'t>,
    parts: Parts,
}

impl<'t> Tile<'t> {
    /// `weights` and `importance` go by rows.
    pub fn new(
        plan: &'t Plan,
        mut window: Window<'t>,
        weights: &[f32],
        importance: &[f32],
    ) -> Self {
        Tile { parts: Parts::new(plan, &mut window, weights, importance), plan, window }
    }

    /// Chooses what all tiles share, taking this one as a sample of them.
    pub fn settle(&mut self, shared: &mut Shared) {
        if !self.plan.has_local_codebook {
            self.learn(shared);
        }
        let values = self.choose(shared).values;
        for (number, values) in values.into_iter().enumerate() {
            let keys = self.parts.cells[number].firsts.iter().map(|first| first.1);
            shared.globals[number] =
                self.plan.factors[number].is_global.then(|| keys.zip(values).collect());
        }
    }

    /// The tile's bits, and the squared error that they should leave, without importances.
    pub fn quantize(&mut self, shared: &Shared) -> (Vec<Write>, f64) {
        let local = self.plan.has_local_codebook.then(|| {
            let mut local = Shared { globals: shared.globals.clone(), ..Shared::new(self.plan) };
            self.learn(&mut local);
            local
        });
        let shared = local.as_ref().unwrap_or(shared);
        let choice = self.choose(shared);
        let mut error = 0.0;
        for (part, fit) in self.parts.all.iter().zip(&choice.fits) {
            for slot in part.slots.clone() {
                let miss = fit.scale * f64::from(choice.codes[slot].0) + fit.offset
                    - f64::from(self.parts.x[slot]);
                error += miss * miss;
            }
        }
        (self.writes(&choice, &shared.codebooks), error)
    }

    fn choose(&mut self, shared: &Shared) -> Choice {
        let (plan, parts) = (self.plan, &self.parts);
        let grid = (!plan.is_scalar).then(|| Grid::new(plan, &mut self.window, parts));
        let selected = vec![0; parts.all.len()];
        let mut codes = Codes { parts, alphabets: &shared.alphabets, selected, grid };
        if let Some(selector) = plan.selector {
            let cells = &parts.cells[selector].parts;
            let mut best = vec![(f64::INFINITY, 0); cells.len()];
            for alphabet in 0..shared.alphabets.len() {
                codes.selected.fill(alphabet);
                let (_, fits) = Solver::solve(plan, &mut codes, &shared.globals);
                for (members, best) in cells.iter().zip(&mut best) {
                    let error: f64 = members.iter().map(|&part| fits[part as usize].sums.ee).sum();
                    *best = if error < best.0 { (error, alphabet) } else { *best };
                }
            }
            codes.selected = cells.of_item.iter().map(|&cell| best[cell as usize].1).collect();
        }
        let (values, fits) = Solver::solve(plan, &mut codes, &shared.globals);
        let of_part =
            |part: usize| (codes.alphabet(part), Unscale::new(fits[part].scale, fits[part].offset));
        if let Some(grid) = &codes.grid {
            return Choice { codes: grid.choose(parts, of_part), values, fits };
        }
        let phases = plan.code.phases_in(&mut self.window);
        let (phases, mut chosen) = (phases.full(), vec![(0.0, [0; 2]); parts.x.len()]);
        for (number, part) in parts.all.iter().enumerate() {
            let (alphabet, unscale) = of_part(number);
            for slot in part.slots.clone() {
                let levels = &alphabet.levels[phases[parts.elements[slot] as usize]];
                let (code, pattern) = levels.nearest(unscale.of(parts.x[slot]).into());
                chosen[slot] = (code as f32, [pattern, 0]);
            }
        }
        Choice { values, fits, codes: chosen }
    }

    /// If the code is an entry of a stored codebook, fits the entries to the weights.
    fn learn(&mut self, shared: &mut Shared) {
        let plan = self.plan;
        let Some(number) = plan.codebooks.iter().position(|it| it.read == plan.code.node) else {
            return;
        };
        let (Some((_, indices)), None) = (plan.matrix.read(plan.code.node), plan.selector) else {
            return;
        };
        let index = indices[plan.codebooks[number].dim];
        let picked =
            |phase| plan.code.patterns(&plan.matrix, phase).value(index).full().into_owned();
        let picked = Vec::from_iter((0..plan.code.phases.len()).map(picked));
        let levels = Levels::stored(plan.matrix.field_of(plan.code.node).elem);
        if plan.scale.factors().is_empty() && levels.is_wide() {
            let largest =
                self.parts.all.iter().map(|part| part.high.max(-part.low)).fold(0.0, f64::max);
            let times = largest / plan.scale.coefficients([None; 2], |_| 1.0)[0];
            shared.codebooks[number]
                .entries
                .iter_mut()
                .for_each(|it| *it = levels.round(*it * times));
            shared.alphabets = Alphabet::all(plan, &shared.codebooks);
        }
        let phases = plan.code.phases_in(&mut self.window);
        for _ in 0..LEARNING_ROUNDS {
            let (choice, parts) = (self.choose(shared), &self.parts);
            let entries = &mut shared.codebooks[number].entries;
            let mut sums = vec![(0.0, 0.0); entries.len()];
            for (part, &Fit { scale, offset, .. }) in parts.all.iter().zip(&choice.fits) {
                for slot in part.slots.clone() {
                    let (code, [pattern, _]) = choice.codes[slot];
                    let entry =
                        picked[phases.at(parts.elements[slot] as usize)][pattern as usize] as usize;
                    let entry = entry.min(entries.len() - 1);
                    let slope = if f64::from(code) == entries[entry] { scale } else { -scale };
                    let weighted = f64::from(parts.w[slot]) * slope;
                    sums[entry].0 += weighted * (f64::from(parts.x[slot]) - offset);
                    sums[entry].1 += weighted * slope;
                }
            }
            let used = entries.iter_mut().zip(sums).filter(|(_, sums)| sums.1 > 0.0);
            used.for_each(|(entry, (pull, stiffness))| *entry = levels.round(pull / stiffness));
            shared.alphabets = Alphabet::all(plan, &shared.codebooks);
        }
    }

    fn writes(&mut self, choice: &Choice, codebooks: &[Codebook]) -> Vec<Write> {
        let (plan, parts, window, mut writes) =
            (self.plan, &self.parts, &mut self.window, Vec::new());
        for ((factor, cells), values) in plan.factors.iter().zip(&parts.cells).zip(&choice.values) {
            let patterns = cells.firsts.iter().zip(values).map(|(&(element, _, phase), &value)| {
                (element, factor.levels[phase].nearest(value).1)
            });
            write_patterns(plan, window, &factor.unknown, patterns.collect(), &mut writes);
        }
        for (which, unknown) in [&plan.code].into_iter().chain(&plan.sign).enumerate() {
            let patterns = parts
                .slots()
                .map(|slot| (parts.elements[slot] as usize, choice.codes[slot].1[which]));
            write_patterns(plan, window, unknown, patterns.collect(), &mut writes);
        }
        let mut write_all = |read, bits: Array<(u64, f64)>| {
            let field = plan.matrix.field_of(read);
            let (buffer, mask) = (field.buffer as u32, mask_of(field));
            let write = |(bit, value)| Write { bit, buffer, mask, bits: field.elem.encode(value) };
            writes.extend(bits.data.into_iter().map(write));
        };
        for &(read, axis) in &plan.orders {
            write_all(
                read,
                window.address(read, None).zip(&window.value(axis), |bit, it| (bit, it)),
            );
        }
        for &Codebook { read, dim, ref entries } in codebooks {
            let stride =
                plan.matrix.read(read).map_or(0, |it| plan.matrix.places[it.0].dims[dim].1);
            let starts = window.address(read, Some(dim));
            for (entry, &value) in (0..).zip(entries) {
                write_all(read, starts.map(|start| (start + entry * stride, value)));
            }
        }
        writes
    }
}

/// Gives each of some elements its pattern.
fn write_patterns(
    plan: &Plan,
    window: &mut Window,
    unknown: &Unknown,
    mut patterns: Vec<(usize, u32)>,
    writes: &mut Vec<Write>,
) {
    let phases = unknown.phases_in(window);
    let phases = phases.full();
    for (position, &read) in unknown.reads.iter().enumerate() {
        let (addresses, buffer) =
            (window.address(read, None), plan.matrix.field_of(read).buffer as u32);
        let addresses = addresses.full();
        for (element, pattern) in &mut patterns {
            let (mask, bits) = (unknown.phases[phases[*element]].masks[position], *pattern);
            let (bits, rest) = deposit(bits, mask);
            writes.push(Write { bit: addresses[*element], buffer, mask, bits });
            *pattern = rest;
        }
    }
}
