//! Fits the cost model's prices to measured times.

use gemmc_bundle::{Formula, Input};
use gemmc_codegen::Arch;
use gemmc_codegen::cost::{self, PRICES};
use serde::Serialize;
use std::collections::BTreeMap;
use std::fmt;

/// A variant that is this much slower than its case's best is never chosen, however it is priced.
const RELEVANT: f64 = 2.0;
/// A choice rests on how a case's estimates compare. Their size counts for this much beside that.
const SIZE_WEIGHT: f64 = 0.2;
/// Keeps a price that the times say little about near where it was.
const INERTIA: f64 = 0.02;

/// One variant's time on one case.
pub struct Sample {
    /// Its estimate in nanoseconds, of which only the prices are open.
    pub cost: Formula,
    pub us: f64,
}

#[derive(Serialize)]
pub struct Fit {
    /// Of the models that were timed.
    pub prices: BTreeMap<String, [u32; 4]>,
    /// With the compiler's own prices and with these: how far estimates are from times, and how
    /// much longer the cheapest variant takes than the fastest. Both are geometric means, less 1.
    pub error: [f64; 2],
    pub loss: [f64; 2],
}

impl Sample {
    /// The logarithm of its estimate over its time.
    fn error(&self, prices: &[f64]) -> f64 {
        let price = |input| match input {
            Input::Price(index) => {
                prices.get(index as usize).map_or(0, |it| it.round().max(1.0) as i64)
            }
            _ => 0,
        };
        (self.cost.eval(&price).max(1) as f64 / 1e3 / self.us).ln()
    }
}

impl Fit {
    /// By least squares of the logarithms, one price at a time in ever finer steps.
    pub fn of(arch: &Arch, mut cases: Vec<Vec<Sample>>) -> Fit {
        let best = |case: &[Sample]| case.iter().map(|it| it.us).fold(f64::INFINITY, f64::min);
        for case in &mut cases {
            let limit = RELEVANT * best(case);
            case.retain(|it| it.us <= limit);
        }
        cases.retain(|case| !case.is_empty());
        let all = || cases.iter().flatten();
        let own = Vec::from_iter(cost::prices(arch).map(f64::from));
        let is_timed =
            |&at: &usize| all().any(|it| it.cost.reads(&|it| it == Input::Price(at as u32)));
        let timed = Vec::from_iter((0..own.len()).filter(is_timed));
        let misfit = |prices: &[f64]| {
            let of_case = |case: &Vec<Sample>| {
                let errors = Vec::from_iter(case.iter().map(|it| it.error(prices)));
                let mean = errors.iter().sum::<f64>() / errors.len() as f64;
                errors.iter().map(|it| (it - mean).powi(2) + SIZE_WEIGHT * mean * mean).sum::<f64>()
            };
            let moved = prices
                .iter()
                .zip(&own)
                .map(|(new, old)| ((new + 100.0) / (old + 100.0)).ln().powi(2));
            cases.iter().map(of_case).sum::<f64>() + INERTIA * moved.sum::<f64>()
        };
        let (mut prices, mut least) = (own.clone(), misfit(&own));
        for step in [200.0, 80.0, 30.0, 10.0].into_iter().flat_map(|step| [step; 8]) {
            for (&at, change) in timed.iter().flat_map(|at| [(at, step), (at, -step)]) {
                let mut tried = prices.clone();
                tried[at] = (tried[at] + change).max(1.0);
                if let found = misfit(&tried)
                    && found < least
                {
                    (prices, least) = (tried, found);
                }
            }
        }
        let mean = |logs: Vec<f64>| (logs.iter().sum::<f64>() / logs.len().max(1) as f64).exp_m1();
        let loss = |case: &Vec<Sample>, prices: &[f64]| {
            let estimate = |it: &Sample| it.error(prices) + it.us.ln();
            let chosen = case.iter().min_by(|a, b| estimate(a).total_cmp(&estimate(b)));
            chosen.map_or(0.0, |it| (it.us / best(case)).ln())
        };
        let model = |&at: &usize| {
            (PRICES[at / 4].0.into(), [0, 1, 2, 3].map(|term| prices[at / 4 * 4 + term] as u32))
        };
        Fit {
            prices: timed.iter().map(model).collect(),
            error: [&own, &prices].map(|by| mean(all().map(|it| it.error(by).abs()).collect())),
            loss: [&own, &prices].map(|by| mean(cases.iter().map(|it| loss(it, by)).collect())),
        }
    }
}

impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Prices | Memory | Work | Overlap | Waiting |\n|---|--:|--:|--:|--:|")?;
        for (model, [memory, work, overlap, waiting]) in &self.prices {
            writeln!(f, "| `{model}` | {memory} | {work} | {overlap} | {waiting} |")?;
        }
        let [error, loss] = [self.error, self.loss].map(|both| both.map(|it| 100.0 * it));
        writeln!(
            f,
            "\nEstimates were {:.1}% off, and with these are {:.1}% off.",
            error[0], error[1]
        )?;
        write!(
            f,
            "Choices lost {:.1}% to the fastest variants, and now lose {:.1}%.",
            loss[0], loss[1]
        )
    }
}

#[test]
fn the_prices_that_made_some_times_are_found_again() {
    let price = |at: u32| Formula::from(Input::Price(at));
    let sample = |[work, waiting]: [u32; 2], first: u32, truth: [f64; 2]| Sample {
        cost: (price(first + 1) * work + price(first + 3) * waiting) / 1000,
        us: (truth[0] * f64::from(work) + truth[1] * f64::from(waiting)) / 1e3,
    };
    let case = |size: u32| {
        vec![sample([size * 900, 2000], 0, [1.5, 1.0]), sample([size * 1000, 5000], 4, [1.0, 0.6])]
    };
    let fit = Fit::of(&gemmc_codegen::arch::SM_75, (1..40).map(case).collect());
    let found = [("stream", 1), ("stream", 3), ("gemv", 1), ("gemv", 3)]
        .map(|(model, term)| fit.prices[model][term]);
    assert!(
        found.iter().zip([1500, 1000, 1000, 600]).all(|(it, truth)| it.abs_diff(truth) <= 80),
        "{fit}"
    );
    assert!(fit.prices.len() == 2 && fit.loss[0] > 0.1 && fit.loss[1] < 0.005, "{fit}");
}
