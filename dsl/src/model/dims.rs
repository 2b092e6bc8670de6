//! A kernel's dimensions, and the digits that its splits name.

/// An index into [`Dims::names`].
pub type DimId = usize;
/// A bit for each of some dimensions and digits that are not split. A value varies over such a set.
pub type DimSet = u64;

/// Those whose sizes a launch passes come first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dims {
    pub names: Vec<String>,
    pub sizes: Vec<DimSize>,
    pub splits: Vec<Split>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DimSize {
    Launch,
    Const(u32),
    /// It is the first digit of the split with this index, and rounds up.
    First(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Split {
    pub whole: DimId,
    /// Most significant first.
    pub digits: Vec<DimId>,
    /// The digits must cover the whole and no more, so nothing lies past its end.
    pub is_exact: bool,
}

impl Dims {
    pub fn split_of(&self, dim: DimId) -> Option<&Split> {
        self.splits.iter().find(|split| split.whole == dim)
    }

    /// The digits of `dim` that are not split further, or `dim` itself.
    pub fn finest(&self, dim: DimId) -> DimSet {
        self.split_of(dim).map_or(1 << dim, |split| self.set_of(&split.digits))
    }

    pub fn set_of(&self, dims: &[DimId]) -> DimSet {
        dims.iter().fold(0, |set, &dim| set | self.finest(dim))
    }

    /// Whether `set` has the most significant digit of `dim`.
    pub fn has_first(&self, set: DimSet, dim: DimId) -> bool {
        self.split_of(dim).map_or(set >> dim & 1 == 1, |it| self.has_first(set, it.digits[0]))
    }

    /// Whether `outer` is `inner`, or has it among its digits at any depth.
    pub fn contains(&self, outer: DimId, inner: DimId) -> bool {
        let below = |split: &Split| split.digits.iter().any(|&digit| self.contains(digit, inner));
        outer == inner || self.split_of(outer).is_some_and(below)
    }

    /// Whether neighbours along `inner` are neighbours along `outer`.
    pub fn ends_in(&self, outer: DimId, inner: DimId) -> bool {
        let last = self.split_of(outer).and_then(|split| split.digits.last());
        outer == inner || last.is_some_and(|&last| self.ends_in(last, inner))
    }

    /// The size of `dim`, given those that a launch passes.
    pub fn size(&self, dim: DimId, launch: &[u64]) -> u64 {
        match self.sizes[dim] {
            DimSize::Launch => launch[dim],
            DimSize::Const(size) => size.into(),
            DimSize::First(split) => {
                let Split { whole, digits, .. } = &self.splits[split];
                match self.elements(&digits[1..], launch) {
                    0 => 0,
                    rest => self.size(*whole, launch).div_ceil(rest),
                }
            }
        }
    }

    pub fn shape(&self, dims: &[DimId], launch: &[u64]) -> Vec<u64> {
        dims.iter().map(|&dim| self.size(dim, launch)).collect()
    }

    pub fn elements(&self, dims: &[DimId], launch: &[u64]) -> u64 {
        dims.iter().fold(1, |count, &dim| count.saturating_mul(self.size(dim, launch)))
    }

    /// The splits past whose end some points of a value over `set` may lie. The digits that the
    /// value lacks count as 0.
    pub fn ragged(&self, set: DimSet) -> impl Iterator<Item = &Split> {
        let is_ragged = move |(index, split): &(usize, &Split)| {
            let rounds_up = self.sizes[split.digits[0]] == DimSize::First(*index);
            let has_only_first = rounds_up && set & self.set_of(&split.digits[1..]) == 0;
            !split.is_exact && self.has_first(set, split.whole) && !has_only_first
        };
        self.splits.iter().enumerate().filter(is_ragged).map(|(_, split)| split)
    }

    /// Whether a tensor of these dimensions may have elements past the end of a split.
    pub fn is_padded(&self, dims: &[DimId]) -> bool {
        let is_named = |split: &Split| dims.iter().any(|&dim| self.contains(dim, split.whole));
        !self.ragged(self.set_of(dims)).all(is_named)
    }

    /// Few dimensions that together are `set`: those of `preferred` or their digits, then others.
    pub fn cover(&self, mut set: DimSet, preferred: &[DimId]) -> Vec<DimId> {
        let (mut pending, mut cover) = (Vec::from_iter(preferred.iter().rev().copied()), vec![]);
        let wholes = self.splits.iter().map(|split| split.whole);
        let mut others = wholes.chain(0..self.names.len());
        while let Some(dim) = pending.pop().or_else(|| others.next()) {
            if self.finest(dim) & !set == 0 {
                set &= !self.finest(dim);
                cover.push(dim);
            } else if preferred.iter().any(|&outer| self.contains(outer, dim)) {
                pending.extend(self.split_of(dim).iter().flat_map(|it| it.digits.iter().rev()));
            }
        }
        cover
    }

    /// The names of `set`, for a message.
    pub fn names_of(&self, set: DimSet) -> Vec<&str> {
        self.cover(set, &[]).into_iter().map(|dim| &*self.names[dim]).collect()
    }
}
