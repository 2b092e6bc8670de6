//! Rounds vectors of weights to the entries of a grid, with or without signs.
//!
//! Trying every entry at every scale would be too slow. One pass over the grid gives each vector a
//! shortlist, and scales are searched with that.

use super::alphabet::{Alphabet, GRID_LANES, padded};
use super::parts::{Classes, Parts};
use super::round::{Sums, Unscale, terms};
use crate::plan::Plan;
use crate::window::Window;
use std::ops::Range;

const LISTED: usize = GRID_LANES;
type List = [f32; LISTED];

pub struct Grid {
    /// For each part, the slots of each of its vectors.
    vectors: Vec<Vec<Range<usize>>>,
    phases: Vec<usize>,
    /// For each slot, what it would be in each entry on its vector's shortlist.
    values: Vec<List>,
    /// At each vector's first slot, those entries.
    entries: Vec<[u16; LISTED]>,
    signs: Option<Signs>,
}

struct Signs {
    columns: Vec<Vec<f32>>,
    /// The slots that share sign bits, as positions in `slots`.
    cells: Classes,
    slots: Vec<usize>,
    phases: Vec<usize>,
    /// For each slot, -1 if it must take the sign that its weight does not have.
    agreement: Vec<f32>,
}

/// Sets `sums` to the sum of the columns, each after `f`, times its factor.
#[inline(always)]
fn combine(sums: &mut Vec<f32>, columns: &[(&[f32], f32)], f: impl Fn(f32) -> f32) {
    sums.resize(columns[0].0.len(), 0.0);
    for (block, sums) in sums.as_chunks_mut::<LISTED>().0.iter_mut().enumerate() {
        let mut own = [0.0; LISTED];
        for (column, times) in columns {
            let values = &column.as_chunks::<LISTED>().0[block];
            (0..LISTED).for_each(|lane| own[lane] += f(values[lane]) * times);
        }
        *sums = own;
    }
}

/// The position of the first least value. NaN never is.
#[inline(always)]
fn least(values: &[f32]) -> usize {
    let mut lanes = [f32::INFINITY; 4];
    for values in values.as_chunks::<4>().0 {
        (0..4)
            .for_each(|it| lanes[it] = if values[it] < lanes[it] { values[it] } else { lanes[it] });
    }
    let least = lanes.into_iter().fold(f32::INFINITY, |a, b| if b < a { b } else { a });
    let ties =
        |block: &List| (0..LISTED).fold(0u32, |all, it| all | u32::from(block[it] == least) << it);
    let mut blocks = values.as_chunks().0.iter().map(ties).enumerate();
    let first = blocks.find(|(_, ties)| *ties != 0);
    first.map_or(0, |(block, ties)| block * LISTED + ties.trailing_zeros() as usize)
}

/// For each of `N` lanes, the entry that is best when the scale is multiplied by `times`.
#[inline(never)]
fn best_by_lane<const N: usize>(dots: &[f32], norms: &[f32], times: f32) -> [u16; N] {
    let (mut scores, mut blocks, pull) = ([f32::INFINITY; N], [u32::MAX; N], 2.0 / times);
    for (block, (dots, norms)) in
        dots.as_chunks::<N>().0.iter().zip(norms.as_chunks::<N>().0).enumerate()
    {
        for lane in 0..N {
            let score = norms[lane] - pull * dots[lane];
            let is_better = score < scores[lane];
            blocks[lane] = if is_better { block as u32 } else { blocks[lane] };
            scores[lane] = if is_better { score } else { scores[lane] };
        }
    }
    let blocks = std::hint::black_box(blocks);
    std::array::from_fn(|lane| match blocks[lane] {
        u32::MAX => 0,
        block => (block as usize * N + lane) as u16,
    })
}

impl Signs {
    /// For each slot, the sign and the pattern that give its cell the greatest sum of `gain`.
    fn choose(&self, gain: &[f32], mut chosen: impl FnMut(usize, f32, u32)) {
        let (mut columns, mut losses) = (Vec::new(), Vec::new());
        for members in self.cells.iter() {
            let slots = || members.iter().map(|&member| self.slots[member as usize]);
            columns.clear();
            columns.extend(slots().map(|slot| (&self.columns[self.phases[slot]][..], -gain[slot])));
            combine(&mut losses, &columns, |sign| sign);
            let pattern = least(&losses);
            slots()
                .zip(&columns)
                .for_each(|(slot, it)| chosen(slot, it.0[pattern], pattern as u32));
        }
    }
}

impl Grid {
    pub fn new(plan: &Plan, window: &mut Window, parts: &Parts) -> Grid {
        fn by_slot<T: Copy>(parts: &Parts, all: &[T]) -> Vec<T> {
            parts.elements.iter().map(|&element| all[element as usize]).collect()
        }
        let keys = by_slot(parts, &plan.code.keys_in(window).full());
        let vectors = parts.all.iter().map(|part| {
            let mut end = part.slots.start;
            let runs = keys[part.slots.clone()].chunk_by(|a, b| a == b);
            runs.map(|run| {
                end += run.len();
                end - run.len()..end
            })
            .collect()
        });
        let signs = plan.sign.as_ref().map(|sign| {
            let column = |phase| padded(sign.column(&plan.matrix, phase, &plan.codebooks, None));
            let keys = by_slot(parts, &sign.keys_in(window).full());
            Signs {
                columns: (0..sign.phases.len()).map(column).collect(),
                cells: Classes::by(parts.slots().map(|slot| keys[slot])),
                slots: parts.slots().collect(),
                phases: by_slot(parts, &sign.phases_in(window).full()),
                agreement: vec![1.0; keys.len()],
            }
        });
        Grid {
            vectors: vectors.collect(),
            phases: by_slot(parts, &plan.code.phases_in(window).full()),
            values: vec![[0.0; LISTED]; keys.len()],
            entries: vec![[0; LISTED]; keys.len()],
            signs,
        }
    }

    /// Makes the shortlists, given each part's alphabet, scale and offset. Unless the scales
    /// `are_known`, the lists are made to serve others nearby too.
    pub fn shortlist<'a>(
        &mut self,
        parts: &Parts,
        of_part: impl Fn(usize) -> (&'a Alphabet, Unscale),
        are_known: bool,
    ) {
        let mut exact = vec![0.0; parts.x.len()];
        for (number, part) in parts.all.iter().enumerate() {
            let unscale = of_part(number).1;
            part.slots.clone().for_each(|slot| exact[slot] = unscale.of(parts.x[slot]));
        }
        if let Some(signs) = &mut self.signs {
            let gains = Vec::from_iter(exact.iter().zip(&parts.w).map(|(u, w)| w * u * u.abs()));
            let mut agreement = std::mem::take(&mut signs.agreement);
            signs.choose(&gains, |slot, sign, _| {
                agreement[slot] = if sign * exact[slot] < 0.0 { -1.0 } else { 1.0 };
                exact[slot] *= sign;
            });
            signs.agreement = agreement;
        }
        let has_signs = self.signs.is_some();
        let [mut dots, mut norms] = [Vec::new(), Vec::new()];
        let [mut columns, mut normed]: [Vec<(&[f32], f32)>; 2] = Default::default();
        for (number, vectors) in self.vectors.iter().enumerate() {
            let column = |slot: usize| &of_part(number).0.columns[self.phases[slot]][..];
            for slots in vectors {
                columns.clear();
                columns.extend(slots.clone().map(|slot| (column(slot), parts.w[slot])));
                let identity = |&(column, times): &(&[f32], f32)| (column.as_ptr(), times);
                if !columns.iter().map(identity).eq(normed.iter().map(identity)) {
                    combine(&mut norms, &columns, |value| value * value);
                    normed.clone_from(&columns);
                }
                columns.iter_mut().zip(slots.clone()).for_each(|(it, slot)| it.1 *= exact[slot]);
                match has_signs {
                    true => combine(&mut dots, &columns, f32::abs),
                    false => combine(&mut dots, &columns, |value| value),
                }
                let entries = &mut self.entries[slots.start];
                if are_known || dots.len() == LISTED {
                    *entries = best_by_lane(&dots, &norms, 1.0);
                } else {
                    let trials =
                        if has_signs { [0.7, 0.9, 1.1, 1.4] } else { [0.85, 1.2, -0.85, -1.2] };
                    for (list, times) in
                        entries.as_chunks_mut::<{ LISTED / 4 }>().0.iter_mut().zip(trials)
                    {
                        *list = best_by_lane(&dots, &norms, times);
                    }
                }
                for (slot, (column, _)) in slots.clone().zip(&columns) {
                    for (value, &entry) in self.values[slot].iter_mut().zip(&*entries) {
                        let own = column[usize::from(entry)];
                        *value = if has_signs { own.abs() } else { own };
                    }
                }
            }
        }
    }

    /// The sign that a slot's code takes.
    #[inline(always)]
    fn sign(&self, slot: usize, exact: f32) -> f32 {
        self.signs.as_ref().map_or(1.0, |signs| 1f32.copysign(exact) * signs.agreement[slot])
    }

    /// The place on its shortlist of the entry that is nearest to a vector.
    #[inline(always)]
    fn nearest(&self, parts: &Parts, slots: Range<usize>, unscale: Unscale) -> usize {
        let mut errors = [0.0; LISTED];
        for slot in slots {
            let (exact, w, values) = (unscale.of(parts.x[slot]), parts.w[slot], &self.values[slot]);
            let exact = exact * self.sign(slot, exact);
            (0..LISTED)
                .for_each(|it| errors[it] += w * (exact - values[it]) * (exact - values[it]));
        }
        least(&std::hint::black_box(errors))
    }

    pub fn sums(&self, parts: &Parts, part: usize, scale: f64, offset: f64) -> Sums {
        let (unscale, mut sums) = (Unscale::new(scale, offset), Sums::default());
        for slots in &self.vectors[part] {
            let (place, mut own) = (self.nearest(parts, slots.clone(), unscale), [0.0; 5]);
            for slot in slots.clone() {
                let exact = unscale.of(parts.x[slot]);
                let terms =
                    terms(exact, self.sign(slot, exact) * self.values[slot][place], parts.w[slot]);
                (0..5).for_each(|sum| own[sum] += terms[sum]);
            }
            sums.add(own, scale);
        }
        sums
    }

    /// For each slot: its code with its sign, the code's pattern and the sign's.
    pub fn choose<'a>(
        &self,
        parts: &Parts,
        of_part: impl Fn(usize) -> (&'a Alphabet, Unscale),
    ) -> Vec<(f32, [u32; 2])> {
        let (mut chosen, mut gains) =
            (vec![(0.0, [0; 2]); parts.x.len()], vec![0.0; parts.x.len()]);
        for (number, vectors) in self.vectors.iter().enumerate() {
            let (alphabet, unscale) = of_part(number);
            for slots in vectors {
                let entry = self.entries[slots.start][self.nearest(parts, slots.clone(), unscale)];
                for slot in slots.clone() {
                    let code = alphabet.columns[self.phases[slot]][usize::from(entry)];
                    chosen[slot] = (code, [entry.into(), 0]);
                    gains[slot] = parts.w[slot] * code * unscale.of(parts.x[slot]);
                }
            }
        }
        if let Some(signs) = &self.signs {
            signs.choose(&gains, |slot, sign, pattern| {
                chosen[slot].0 *= sign;
                chosen[slot].1[1] = pattern;
            });
        }
        chosen
    }
}
