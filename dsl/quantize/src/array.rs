//! A value for each element of a window, stored once for each run of equal ones.

use std::borrow::Cow;

/// Rows, then columns.
pub type Size = [usize; 2];

#[derive(Clone)]
pub struct Array<T> {
    size: Size,
    /// The rows and the columns that share a value; 0 for all of them.
    steps: Size,
    pub data: Vec<T>,
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

fn counts(size: Size, steps: Size) -> Size {
    [0, 1].map(|side| if steps[side] == 0 { 1 } else { size[side].div_ceil(steps[side]) })
}

impl<T: Copy> Array<T> {
    pub fn constant(size: Size, value: T) -> Array<T> {
        Array { size, steps: [0, 0], data: vec![value] }
    }

    /// One value for each row, if `side` is 0, or for each column.
    pub fn along(size: Size, side: usize, data: Vec<T>) -> Array<T> {
        Array { size, steps: [0, 1].map(|it| usize::from(it == side)), data }
    }

    /// The same values, with the runs along each side found anew.
    pub fn compressed(self) -> Array<T>
    where
        T: PartialEq,
    {
        let [rows, columns] = counts(self.size, self.steps);
        let row = |at: usize| &self.data[at * columns..][..columns];
        let mut merged = [(1..rows).filter(|&at| row(at) != row(at - 1)).fold(0, gcd), 0];
        for row in self.data.chunks(columns) {
            merged[1] = (1..columns).filter(|&at| row[at] != row[at - 1]).fold(merged[1], gcd);
        }
        let [down, across] = merged.map(|step| if step == 0 { usize::MAX } else { step });
        let data = (0..rows).step_by(down).flat_map(|at| row(at).iter().step_by(across).copied());
        let steps = [0, 1].map(|side| self.steps[side] * merged[side]);
        Array { size: self.size, steps, data: data.collect() }
    }

    /// The value at the element with this number, counted by rows.
    pub fn at(&self, element: usize) -> T {
        let place = [element / self.size[1], element % self.size[1]];
        let [row, column] = [0, 1].map(|it| place[it].checked_div(self.steps[it]).unwrap_or(0));
        self.data[row * counts(self.size, self.steps)[1] + column]
    }

    /// The first element that has each stored value.
    pub fn firsts(&self) -> impl Iterator<Item = Size> + use<T> {
        let (steps, [rows, columns]) = (self.steps, counts(self.size, self.steps));
        (0..rows).flat_map(move |row| (0..columns).map(move |it| [row * steps[0], it * steps[1]]))
    }

    /// A value for every element, by rows.
    pub fn full(&self) -> Cow<'_, [T]> {
        self.expanded([1, 1])
    }

    fn expanded(&self, steps: Size) -> Cow<'_, [T]> {
        let (old, new) = (counts(self.size, self.steps), counts(self.size, steps));
        if old == new {
            return Cow::Borrowed(&self.data);
        }
        let repeats = [0, 1].map(|it| match self.steps[it] {
            0 => new[it],
            step => step / steps[it],
        });
        let mut data = Vec::with_capacity(new[0] * new[1] + repeats[1]);
        for (number, row) in self.data.chunks(old[1]).enumerate() {
            let start = data.len();
            match repeats[1] {
                1 => data.extend_from_slice(row),
                times => row.iter().for_each(|&value| data.resize(data.len() + times, value)),
            }
            data.truncate(start + new[1]);
            for _ in 1..repeats[0].min(new[0] - number * repeats[0]) {
                data.extend_from_within(start..start + new[1]);
            }
        }
        Cow::Owned(data)
    }

    #[inline]
    pub fn map<R>(&self, f: impl FnMut(T) -> R) -> Array<R> {
        let data = self.data.iter().copied().map(f).collect();
        Array { size: self.size, steps: self.steps, data }
    }

    #[inline]
    pub fn zip<U: Copy, R>(&self, other: &Array<U>, f: impl Fn(T, U) -> R) -> Array<R> {
        if let [only] = other.data[..] {
            return self.map(|value| f(value, only));
        }
        let steps = [0, 1].map(|side| gcd(self.steps[side], other.steps[side]));
        let (left, right) = (self.expanded(steps), other.expanded(steps));
        let data = left.iter().zip(right.iter()).map(|(&a, &b)| f(a, b)).collect();
        Array { size: self.size, steps, data }
    }
}
