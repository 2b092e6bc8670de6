//! Coordinates along dimensions and their digits, which stay affine where the digits' sizes are known.

use std::cell::RefCell;

use gemmc_bundle::{Check, Formula};
use gemmc_dsl::model::{DimId, DimSet, Dims};
use gemmc_ir::Value;

use crate::index::{Index, MAX_EXTENT, Point};
use crate::layer::{elements, size};
use crate::lower::launch::Launch;
use crate::tile::thread::divide;

/// A coordinate for each digit. A split dimension keeps its own until one of its digits moves.
#[derive(Clone)]
pub struct Place(Vec<Option<Index>>);

pub struct Coordinates<'l> {
    pub launch: &'l Launch<'l>,
    pub dims: &'l Dims,
    /// Splits are taken to be exact, so that neighbours lie inside them together.
    assumes_exact: bool,
    pub needs: RefCell<Vec<Check>>,
}

impl<'l> Coordinates<'l> {
    pub fn new(launch: &'l Launch<'l>, dims: &'l Dims, assumes_exact: bool) -> Coordinates<'l> {
        Coordinates { launch, dims, assumes_exact, needs: RefCell::default() }
    }

    pub fn origin(&self) -> Place {
        Place(vec![None; self.dims.names.len()])
    }

    pub fn size(&self, dim: DimId) -> Value {
        self.launch.word(size(self.dims, dim))
    }

    /// `value`, which is less than `count`.
    pub fn below(&self, value: Value, count: &Formula) -> Index {
        match self.launch.b.constant_of(value) {
            Some(constant) => Index::constant(constant as u32),
            None => Index::below(value, count.constant().map_or(MAX_EXTENT, |count| count as u32)),
        }
    }

    pub fn with(&self, place: &Place, dim: DimId, index: Index) -> Place {
        let mut place = place.clone();
        for split in self
            .dims
            .splits
            .iter()
            .filter(|it| self.dims.finest(it.whole) & self.dims.finest(dim) != 0)
        {
            place.0[split.whole] = None;
        }
        self.set(&mut place, dim, index);
        place
    }

    fn set(&self, place: &mut Place, dim: DimId, index: Index) {
        if let Some(split) = self.dims.split_of(dim) {
            self.unflatten(place, &split.digits, index.clone());
        }
        place.0[dim] = Some(index);
    }

    fn unflatten(&self, place: &mut Place, dims: &[DimId], mut flat: Index) {
        let Some((&outermost, inner)) = dims.split_first() else { return };
        for &dim in inner.iter().rev() {
            let own;
            (flat, own) = self.divide(&flat, &size(self.dims, dim));
            self.set(place, dim, own);
        }
        self.set(place, outermost, flat);
    }

    fn divide(&self, index: &Index, divisor: &Formula) -> (Index, Index) {
        let b = &self.launch.b;
        if let Some(divisor) = divisor.constant() {
            return index.div_rem(b, divisor as u32);
        }
        let (quotient, remainder) = divide(b, index.value(b), self.launch.word(divisor.max(1)));
        (Index::of(quotient), Index::of(remainder))
    }

    /// The `number`-th run of neighbours along the last of `dims`, which share no digit.
    pub fn run(&self, base: &Place, dims: &[DimId], number: Value, run: u32) -> Vec<Place> {
        let Some((&last, outer)) = dims.split_last() else { return vec![base.clone()] };
        let (mut base, runs) = (base.clone(), size(self.dims, last) / run);
        let mut along = self.below(number, &(elements(self.dims, outer) * &runs));
        if !outer.is_empty() {
            let flat;
            (flat, along) = self.divide(&along, &runs);
            base = outer.iter().fold(base, |place, &dim| self.with(&place, dim, Index::default()));
            self.unflatten(&mut base, outer, flat);
        }
        (0..run).map(|lane| self.with(&base, last, along.clone() * run + lane)).collect()
    }

    /// The coordinate along `dim`, with the digits that are not in `over` as 0.
    pub fn get(&self, place: &Place, dim: DimId, over: DimSet) -> Index {
        let (b, is_whole) = (&self.launch.b, self.dims.finest(dim) & !over == 0);
        if let Some(known) = place.0[dim].clone().filter(|_| is_whole) {
            return known;
        }
        let digits = self.dims.split_of(dim).into_iter().flat_map(|split| &split.digits);
        digits.fold(Index::default(), |high, &digit| {
            let shifted = match size(self.dims, digit).constant() {
                Some(size) => high * size as u32,
                None if high.as_constant() == Some(0) => high,
                None => Index::of(b.mul(high.value(b), self.size(digit))),
            };
            shifted + self.get(place, digit, over)
        })
    }

    pub fn point(&self, place: &Place, dims: &[DimId]) -> Point {
        dims.iter().fold(Point::default(), |point, &dim| point.with(dim, self.get(place, dim, !0)))
    }

    /// What tells apart the places at which a value over `over` may differ.
    pub fn key(&self, place: &Place, over: DimSet) -> Vec<Index> {
        let dims = (0..place.0.len()).filter(|dim| over >> dim & 1 == 1);
        dims.map(|dim| self.get(place, dim, over)).collect()
    }

    /// Whether a place in a value over `over` lies before the ends of the splits that `is_open`
    /// picks by their wholes.
    pub fn is_inside(&self, place: &Place, over: DimSet, is_open: impl Fn(DimId) -> bool) -> Value {
        let (b, dims) = (&self.launch.b, self.dims);
        dims.ragged(over).filter(|split| is_open(split.whole)).fold(b.bool(true), |all, split| {
            if !self.assumes_exact {
                return b.and(
                    b.lt(self.get(place, split.whole, over).value(b), self.size(split.whole)),
                    all,
                );
            }
            self.needs.borrow_mut().push(crate::layer::is_exact(dims, split));
            all
        })
    }
}
