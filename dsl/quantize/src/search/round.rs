//! Rounds a part's weights at one scale and offset, and sums what the search needs to know.

use super::parts::LANES;
use crate::levels::Levels;

/// The weights that are looked up in a small table at once.
const RUN: usize = 32;

/// Sums weighted by importance, of the codes `c` and of the errors `e` that they leave.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub ee: f64,
    pub ec: f64,
    pub cc: f64,
    pub e: f64,
    pub c: f64,
}

/// Takes a weight to the code that would give it exactly. In those units no square overflows.
#[derive(Clone, Copy)]
pub struct Unscale {
    offset: f32,
    inverse: f32,
}

impl Unscale {
    pub fn new(scale: f64, offset: f64) -> Unscale {
        let inverse = if scale == 0.0 { 0.0 } else { (1.0 / scale) as f32 };
        Unscale { offset: offset as f32, inverse: inverse.clamp(f32::MIN, f32::MAX) }
    }

    #[inline(always)]
    pub fn of(self, weight: f32) -> f32 {
        (weight - self.offset) * self.inverse
    }
}

impl Sums {
    /// Adds sums that were taken in the units of codes.
    pub fn add(&mut self, [ee, ec, cc, e, c]: [f32; 5], scale: f64) {
        self.ee += f64::from(ee) * scale * scale;
        self.ec += f64::from(ec) * scale;
        self.cc += f64::from(cc);
        self.e += f64::from(e) * scale;
        self.c += f64::from(c);
    }
}

#[inline(always)]
pub fn terms(exact: f32, code: f32, importance: f32) -> [f32; 5] {
    let (error, weighted) = (exact - code, importance * (exact - code));
    [weighted * error, weighted * code, importance * code * code, weighted, importance * code]
}

type Lanes = [f32; LANES];

/// Unlike `array::map`, this is always inlined.
#[inline(always)]
fn each<T>([a, b, c, d]: [T; LANES], f: impl Fn(T) -> f32) -> Lanes {
    [f(a), f(b), f(c), f(d)]
}

#[inline(always)]
fn totals(
    x: &[f32],
    w: &[f32],
    unscale: Unscale,
    mut round: impl FnMut(Lanes) -> Lanes,
) -> [f32; 5] {
    let mut lanes = [[0.0; LANES]; 5];
    for (x, w) in x.as_chunks::<LANES>().0.iter().zip(w.as_chunks::<LANES>().0) {
        let exact = each(*x, |x| unscale.of(x));
        let codes = round(exact);
        for lane in 0..LANES {
            let terms = terms(exact[lane], codes[lane], w[lane]);
            (0..5).for_each(|sum| lanes[sum][lane] += terms[sum]);
        }
    }
    // Seeing the sums across lanes would make the compiler shuffle them inside the loop.
    let lanes = std::hint::black_box(lanes);
    let total = |sum: usize| (lanes[sum][0] + lanes[sum][2]) + (lanes[sum][1] + lanes[sum][3]);
    [total(0), total(1), total(2), total(3), total(4)]
}

#[inline(always)]
fn sums_by(x: &[f32], w: &[f32], scale: f64, offset: f64, round: impl Fn(Lanes) -> Lanes) -> Sums {
    let (unscale, mut sums) = (Unscale::new(scale, offset), Sums::default());
    for (x, w) in x.chunks(256).zip(w.chunks(256)) {
        sums.add(totals(x, w, unscale, &round), scale);
    }
    sums
}

/// Unlike `f32::clamp`, this is two instructions.
#[inline(always)]
fn within(value: f32, low: f32, high: f32) -> f32 {
    let value = if value > low { value } else { low };
    if value < high { value } else { high }
}

/// For whole lanes of weights `x` and importances `w`.
pub fn sums(levels: &Levels, x: &[f32], w: &[f32], scale: f64, offset: f64) -> Sums {
    let (min, max) = (levels.min as f32, levels.max as f32);
    let layout = levels.elem().and_then(|elem| elem.float_layout());
    match (levels.step.map(|step| step as f32), layout, levels.list()) {
        (Some(step), ..) => {
            // Adding this leaves no fraction.
            const WHOLE: f32 = 12_582_912.0;
            let inverse = 1.0 / step;
            let round = |it| ((within(it, min, max) - min) * inverse + WHOLE - WHOLE) * step + min;
            sums_by(x, w, scale, offset, |exact| each(exact, round))
        }
        (_, Some(layout), _) => {
            let (max, least) =
                (max.min(1e30), f32::from_bits(((128 - layout.bias()) as u32) << 23));
            let round = |it: f32| {
                let size = within(it.abs(), 0.0, max);
                let binade = within(size, least, max).to_bits() & 0x7f80_0000;
                let whole = f32::from_bits(binade + ((23 - layout.mantissa_bits) << 23));
                (size + whole - whole).copysign(it)
            };
            sums_by(x, w, scale, offset, |exact| each(exact, round))
        }
        (.., Some((values, midpoints))) if values.len() <= 16 => {
            // The codes are found first, in a loop that the compiler does vectorise.
            let (unscale, mut sums) = (Unscale::new(scale, offset), Sums::default());
            for (x, w) in x.chunks(RUN).zip(w.chunks(RUN)) {
                let (mut exact, mut bits) = ([0.0; RUN], [min.to_bits(); RUN]);
                exact.iter_mut().zip(x).for_each(|(exact, &x)| *exact = unscale.of(x));
                for (&midpoint, pair) in midpoints.iter().zip(values.windows(2)) {
                    let change = pair[0].to_bits() ^ pair[1].to_bits();
                    (0..RUN)
                        .for_each(|it| bits[it] ^= if exact[it] > midpoint { change } else { 0 });
                }
                let mut codes = bits.as_chunks().0.iter().map(|&bits| each(bits, f32::from_bits));
                sums.add(totals(x, w, unscale, |exact| codes.next().unwrap_or(exact)), scale);
            }
            sums
        }
        _ => sums_by(x, w, scale, offset, |exact| each(exact, |it| levels.round(it.into()) as f32)),
    }
}
