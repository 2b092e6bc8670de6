//! Sorts a tile's weights into parts, in each of which the scale and the offset are the same.

use crate::array::Array;
use crate::plan::{Plan, Unknown, mixed};
use crate::window::Window;
use rustc_hash::FxHashMap;
use std::ops::Range;

/// Weights are rounded this many at once. Sums keep this order on every machine.
pub const LANES: usize = 4;

/// Items sorted by a key. Classes are numbered as they first appear.
pub struct Classes {
    pub of_item: Vec<u32>,
    starts: Vec<u32>,
    items: Vec<u32>,
}

/// The class of each key.
fn numbered(keys: &Array<u64>) -> Array<u32> {
    let mut numbers = FxHashMap::default();
    keys.map(|key| {
        let next = numbers.len() as u32;
        *numbers.entry(key).or_insert(next)
    })
}

impl Classes {
    pub fn by(keys: impl Iterator<Item = u64>) -> Classes {
        let keys = Vec::from_iter(keys);
        Classes::from_numbers(numbered(&Array::along([1, keys.len()], 1, keys)).data)
    }

    fn from_numbers(of_item: Vec<u32>) -> Classes {
        let mut starts = vec![0; of_item.iter().max().map_or(0, |&last| last as usize + 1) + 1];
        of_item.iter().for_each(|&class| starts[class as usize] += 1);
        (1..starts.len()).for_each(|class| starts[class] += starts[class - 1]);
        let mut items = vec![0; of_item.len()];
        for (item, &class) in of_item.iter().enumerate().rev() {
            starts[class as usize] -= 1;
            items[starts[class as usize] as usize] = item as u32;
        }
        Classes { of_item, starts, items }
    }

    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u32]> {
        self.starts.windows(2).map(|ends| &self.items[ends[0] as usize..ends[1] as usize])
    }
}

pub struct Part {
    /// Its places in [`Parts::x`], after which come copies of no importance up to whole lanes.
    pub slots: Range<usize>,
    pub low: f64,
    pub high: f64,
    /// The sum of its importances, and with them its mean and its variance.
    pub weight: f64,
    pub mean: f64,
    pub variance: f64,
}

impl Part {
    pub fn padded(&self) -> Range<usize> {
        self.slots.start..self.slots.end.next_multiple_of(LANES)
    }
}

/// The numbers of one factor that a tile has.
pub struct Cells {
    /// The parts that share each.
    pub parts: Classes,
    /// One element of each, its key and its phase.
    pub firsts: Vec<(usize, u64, usize)>,
}

pub struct Parts {
    pub all: Vec<Part>,
    /// For each slot: the element, its weight and its importance.
    pub elements: Vec<u32>,
    pub x: Vec<f32>,
    pub w: Vec<f32>,
    /// For each factor.
    pub cells: Vec<Cells>,
}

impl Parts {
    pub fn new(plan: &Plan, window: &mut Window, weights: &[f32], importance: &[f32]) -> Parts {
        let keys = Vec::from_iter(plan.factors.iter().map(|it| it.unknown.keys_in(window)));
        let joint =
            keys.iter().fold(Array::constant(window.size, 0), |all, own| all.zip(own, mixed));
        let classes = Classes::from_numbers(numbered(&joint.compressed()).full().into_owned());
        let vectors = (!plan.is_scalar).then(|| plan.code.keys_in(window).full().into_owned());
        let (all, elements, x, w, cells) = Default::default();
        let mut parts = Parts { all, elements, x, w, cells };
        for members in classes.iter() {
            let start = parts.elements.len();
            parts.elements.extend(members);
            if let Some(vectors) = &vectors {
                parts.elements[start..].sort_by_key(|&element| vectors[element as usize]);
            }
            parts.add(start, weights, importance);
        }
        let cells = |(factor, keys): (&crate::plan::Factor, _)| {
            parts.cells_of(&factor.unknown, keys, window)
        };
        parts.cells = plan.factors.iter().zip(&keys).map(cells).collect();
        parts
    }

    /// Makes a part of the elements from the slot `start` on.
    fn add(&mut self, start: usize, weights: &[f32], importance: &[f32]) {
        let slots = start..self.elements.len();
        self.x.extend(self.elements[start..].iter().map(|&element| weights[element as usize]));
        self.w.extend(self.elements[start..].iter().map(|&element| importance[element as usize]));
        let first = self.x[start];
        let (mut low, mut high, mut moments) = (first, first, [0.0; 3]);
        for (&x, &w) in self.x[start..].iter().zip(&self.w[start..]) {
            (low, high) = (if x < low { x } else { low }, if x > high { x } else { high });
            let (w, x) = (f64::from(w), f64::from(x) - f64::from(first));
            moments = [moments[0] + w, moments[1] + w * x, moments[2] + w * x * x];
        }
        let (weight, shift) = (moments[0], moments[1] / moments[0]);
        let (mean, variance) =
            (f64::from(first) + shift, (moments[2] / weight - shift * shift).max(0.0));
        let part = Part { slots, low: low.into(), high: high.into(), weight, mean, variance };
        self.elements.resize(part.padded().end, self.elements[start]);
        self.x.resize(part.padded().end, first);
        self.w.resize(part.padded().end, 0.0);
        self.all.push(part);
    }

    fn cells_of(&self, unknown: &Unknown, keys: &Array<u64>, window: &mut Window) -> Cells {
        let first = |part: usize| self.elements[self.all[part].slots.start] as usize;
        let parts = Classes::by((0..self.all.len()).map(|part| keys.at(first(part))));
        let phases = unknown.phases_in(window);
        let firsts = parts.iter().map(|members| first(members[0] as usize));
        Cells { firsts: firsts.map(|it| (it, keys.at(it), phases.at(it))).collect(), parts }
    }

    /// The slots that hold weights, in order.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        self.all.iter().flat_map(|part| part.slots.clone())
    }
}
