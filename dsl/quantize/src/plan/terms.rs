//! Expands a format's value into a sum of products of expressions that can be chosen apart.

use super::Planner;
use super::facts::constant;
use gemmc_dsl::model::{Binary, Expr, NodeId, Type, Unary};

/// A product that would expand to more terms is left whole.
const MOST_TERMS: usize = 64;

/// Each factor appears at most once in a term, so the sum is linear in each.
#[derive(Clone, Default)]
pub struct Terms(pub Vec<(f64, Vec<usize>)>);

impl Terms {
    fn only(factor: NodeId) -> Terms {
        Terms(vec![(1.0, vec![factor])])
    }

    /// The sums of the terms that have neither of two factors, the first, the second and both,
    /// with `value` giving the others.
    #[inline]
    pub fn coefficients(
        &self,
        [a, b]: [Option<usize>; 2],
        value: impl Fn(usize) -> f64,
    ) -> [f64; 4] {
        let mut sums = [0.0; 4];
        for (times, factors) in &self.0 {
            let (mut product, mut kind) = (*times, 0);
            for &factor in factors {
                match Some(factor) {
                    own if own == a => kind |= 1,
                    own if own == b => kind |= 2,
                    _ => product *= value(factor),
                }
            }
            sums[kind] += product;
        }
        sums
    }

    /// In ascending order.
    pub fn factors(&self) -> Vec<usize> {
        let mut all = Vec::from_iter(self.0.iter().flat_map(|term| term.1.iter().copied()));
        all.sort_unstable();
        all.dedup();
        all
    }

    pub fn has(&self, factor: usize) -> bool {
        self.multiplies(factor, factor)
    }

    /// Whether some term has both factors.
    pub fn multiplies(&self, a: usize, b: usize) -> bool {
        self.0.iter().any(|(_, factors)| factors.contains(&a) && factors.contains(&b))
    }

    /// What `factor` is multiplied by, and the terms that lack it.
    pub fn split(&self, factor: usize) -> (Terms, Terms) {
        let (mut with, without): (Vec<_>, _) =
            self.0.iter().cloned().partition(|term| term.1.contains(&factor));
        with.iter_mut().for_each(|term| term.1.retain(|&id| id != factor));
        (Terms(with), Terms(without))
    }

    pub fn renamed(mut self, name: impl Fn(usize) -> usize) -> Terms {
        self.0.iter_mut().flat_map(|term| &mut term.1).for_each(|id| *id = name(*id));
        self
    }

    fn times(&self, other: &Terms) -> Terms {
        let product = |(a, first): &(f64, Vec<usize>), (b, second): &(f64, Vec<usize>)| {
            (a * b, [&first[..], second].concat())
        };
        Terms(self.0.iter().flat_map(|a| other.0.iter().map(move |b| product(a, b))).collect())
    }

    fn scaled(&self, by: f64) -> Terms {
        self.times(&Terms(vec![(by, Vec::new())]))
    }
}

impl Planner<'_> {
    /// The terms of every node up to `root`. Their factors are nodes.
    pub(super) fn expand(&mut self, root: NodeId) -> Terms {
        let mut known: Vec<Terms> = Vec::new();
        for id in 0..=root {
            let terms = self.terms_of(id, &known).filter(|terms| terms.0.len() <= MOST_TERMS);
            known.push(terms.unwrap_or_else(|| Terms::only(id)));
        }
        known.swap_remove(root)
    }

    fn terms_of(&mut self, id: NodeId, known: &[Terms]) -> Option<Terms> {
        if self.facts[id].is_constant() {
            return Some(Terms(vec![(constant(&self.matrix, id), Vec::new())]));
        }
        let ty = self.matrix.nodes[id].ty;
        let is_positional =
            |id: NodeId| !self.facts[id].reads_data && !self.facts[id].is_constant();
        match self.matrix.nodes[id].expr {
            ref expr if expr.operands().any(is_positional) => None,
            Expr::Unary(Unary::ToFloat, a) => Some(known[a].clone()),
            Expr::Unary(Unary::Neg, a) => Some(known[a].scaled(-1.0)),
            Expr::Binary(op @ (Binary::Add | Binary::Sub), a, b) => {
                let sign = if op == Binary::Sub { -1.0 } else { 1.0 };
                let sum = Terms([known[a].0.clone(), known[b].scaled(sign).0].concat());
                (!self.is_one_number(&sum.factors(), ty)).then_some(sum)
            }
            Expr::Binary(Binary::Mul, a, b) => {
                let is_square = known[a].factors().into_iter().any(|factor| known[b].has(factor));
                (!is_square && !self.share_a_number(a, b)).then(|| known[a].times(&known[b]))
            }
            Expr::Binary(Binary::Div, a, b) if ty == Type::Float => {
                if self.facts[b].is_constant() {
                    return Some(known[a].scaled(1.0 / constant(&self.matrix, b)));
                }
                if self.facts[a].is_constant() || self.share_a_number(a, b) {
                    return None;
                }
                let one = self.push(Expr::Float(1.0));
                Some(known[a].times(&Terms::only(self.push(Expr::Binary(Binary::Div, one, b)))))
            }
            _ => None,
        }
    }

    /// Whether a sum of these factors is better chosen whole, as `q - 8` and `4 * hi + lo` are.
    fn is_one_number(&self, factors: &[NodeId], ty: Type) -> bool {
        let area = |&id: &NodeId| self.facts[id].area();
        let is_small = match (factors, ty) {
            (_, Type::Int { min, max }) => max - min < 1 << 16,
            (&[only], _) => self.matrix.read(only).is_none() || self.width(only) < 16,
            _ => factors.iter().map(|&id| self.width(id)).sum::<u32>() <= 12,
        };
        is_small && factors.iter().map(area).min() == factors.iter().map(area).max()
    }

    /// Whether two nodes read the same number, and together so few bits that all can be tried.
    fn share_a_number(&self, a: NodeId, b: NodeId) -> bool {
        let (first, second) = (self.reads_under(a, None), self.reads_under(b, None));
        first.iter().any(|read| second.contains(read))
            && self.facts[a].area() == self.facts[b].area()
            && self.width(a).max(self.width(b)) <= 16
    }
}
