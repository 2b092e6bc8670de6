//! The values that one stored number, or an expression of a few, can take.

use gemmc_element::Elem;

/// Floats that reach past this are used near 1, where they have room on both sides.
const WIDE: f64 = 60000.0;

#[derive(Clone)]
pub struct Levels {
    kind: Kind,
    pub min: f64,
    pub max: f64,
    /// The distance between neighbours, if it is always the same.
    pub step: Option<f64>,
}

#[derive(Clone)]
enum Kind {
    /// Every finite value of a type.
    Stored(Elem),
    /// In ascending order, each with the least bits that give it.
    Listed { values: Vec<f32>, patterns: Vec<u32>, midpoints: Vec<f32> },
}

impl Levels {
    pub fn stored(elem: Elem) -> Levels {
        let (min, max, step) = match (elem.int_range(), elem.float_layout()) {
            (Some((min, max)), _) => (min as f64, max as f64, Some(1.0)),
            (_, Some(layout)) => {
                let max = elem.decode(layout.max_finite());
                (-max, max, None)
            }
            _ => return Levels::listed((0..1 << elem.bits()).map(|bits| elem.decode(bits) as f32)),
        };
        Levels { kind: Kind::Stored(elem), min, max, step }
    }

    /// From the value of each pattern of bits. With nothing finite among them, it has only 0.
    pub fn listed(by_pattern: impl Iterator<Item = f32>) -> Levels {
        let finite = by_pattern.map(|value| value + 0.0).zip(0..).filter(|it| it.0.is_finite());
        let mut all: Vec<(f32, u32)> = finite.collect();
        all.sort_by(|a, b| a.0.total_cmp(&b.0));
        all.dedup_by_key(|it| it.0);
        all.resize(all.len().max(1), (0.0, 0));
        let (values, patterns): (Vec<f32>, _) = all.into_iter().unzip();
        let midpoints = values.windows(2).map(|pair| pair[0].midpoint(pair[1])).collect();
        let (min, max) = (values[0].into(), values[values.len() - 1].into());
        let mut gaps = values.windows(2).map(|pair| f64::from(pair[1]) - f64::from(pair[0]));
        let step = gaps.next().filter(|&first| gaps.all(|gap| gap == first));
        Levels { kind: Kind::Listed { values, patterns, midpoints }, min, max, step }
    }

    pub fn elem(&self) -> Option<Elem> {
        if let Kind::Stored(elem) = self.kind { Some(elem) } else { None }
    }

    /// The values and the midpoints between them, unless they are all those of a type.
    pub fn list(&self) -> Option<(&[f32], &[f32])> {
        let Kind::Listed { values, midpoints, .. } = &self.kind else { return None };
        Some((values, midpoints))
    }

    pub fn count(&self) -> u64 {
        match &self.kind {
            Kind::Stored(elem) => 1 << elem.bits(),
            Kind::Listed { values, .. } => values.len() as u64,
        }
    }

    /// Whether it reaches far on both sides of 1, as `f16` does.
    pub fn is_wide(&self) -> bool {
        self.max.max(-self.min) > WIDE
            && (f64::MIN_POSITIVE..0.01).contains(&self.round(1e-3).abs())
    }

    /// The least and the greatest value that a search aims for.
    pub fn ends(&self) -> [f64; 2] {
        if self.is_wide() { [-1.0, 1.0].map(|it| self.round(it)) } else { [self.min, self.max] }
    }

    /// The end that is further from zero.
    pub fn top(&self) -> f64 {
        let [low, high] = self.ends();
        if -low > high { low } else { high }
    }

    /// Whether the values mirror each other about `centre`.
    pub fn is_symmetric(&self, centre: f64) -> bool {
        let mirrors = |(&a, &b): (&f32, &f32)| f64::from(a) + f64::from(b) == 2.0 * centre;
        self.min + self.max == 2.0 * centre
            && self.list().is_none_or(|(all, _)| all.iter().zip(all.iter().rev()).all(mirrors))
    }

    /// The nearest value, and its bits.
    #[inline]
    pub fn nearest(&self, value: f64) -> (f64, u32) {
        let value = if value.is_nan() { 0.0 } else { value }.clamp(self.min, self.max);
        match &self.kind {
            Kind::Stored(elem) => {
                let bits = elem.encode(value);
                let value = elem.decode(bits);
                if value == 0.0 { (0.0, 0) } else { (value, bits) }
            }
            Kind::Listed { values, patterns, midpoints } => {
                let at = match self.step {
                    Some(step) => ((value - self.min) / step + 0.5) as usize,
                    None => midpoints.partition_point(|&midpoint| midpoint < value as f32),
                };
                (values[at].into(), patterns[at])
            }
        }
    }

    #[inline]
    pub fn round(&self, value: f64) -> f64 {
        self.nearest(value).0
    }

    /// The neighbour of the level `value`, above it or below.
    pub fn beside(&self, value: f64, is_above: bool) -> Option<f64> {
        if value == if is_above { self.max } else { self.min } {
            return None;
        }
        let direction = if is_above { 1.0 } else { -1.0 };
        Some(match (&self.kind, self.step) {
            (_, Some(step)) => value + direction * step,
            (Kind::Stored(elem), _) if value == 0.0 => direction * elem.decode(1),
            (Kind::Stored(elem), _) => {
                let outward = if is_above == (value > 0.0) { 1 } else { -1 };
                elem.decode(elem.encode(value).wrapping_add_signed(outward)) + 0.0
            }
            (Kind::Listed { values, .. }, _) => {
                let at = values.partition_point(|&level| level < value as f32);
                values[if is_above { at + 1 } else { at - 1 }].into()
            }
        })
    }

    /// The levels from one end inwards.
    pub fn inwards(&self, is_high: bool) -> impl Iterator<Item = f64> {
        let end = self.ends()[usize::from(is_high)];
        std::iter::successors(Some(end), move |&level| self.beside(level, !is_high))
    }

    /// The least level that is as far from zero as `value`, on its side if that has any.
    pub fn covering(&self, value: f64) -> f64 {
        let has_side = if value < 0.0 { self.min < 0.0 } else { self.max > 0.0 };
        let value = if has_side { value } else { -value };
        let level = self.round(value);
        let falls_short = level / value < 1.0 - 1e-6;
        self.beside(level, value > 0.0).filter(|_| falls_short).unwrap_or(level)
    }
}
