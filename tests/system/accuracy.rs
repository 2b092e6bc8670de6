//! The promise of accuracy, held against rounding each weight once.

use crate::decoding::{Vector, vectors};
use crate::rig::{self, Case};
use gemmc_element::Elem;
use gemmc_harness::data::{Bytes, Data, seeded};
use gemmc_harness::{NamedDevice, Subject};
use std::collections::BTreeMap;

const KINDS: [&str; 3] = ["Gaussian", "one-sided", "outlying"];
const ROWS_OF_A_KIND: usize = 8;

/// Rows of each of [`KINDS`] in turn.
fn activations(elem: Elem, depth: usize) -> Vec<Vec<f64>> {
    let mut rng = seeded(depth);
    let row = |number: usize| {
        let gaussian = |_| (0..12).map(|_| rng.f64()).sum::<f64>() - 6.0;
        let mut row: Vec<f64> = (0..depth).map(gaussian).collect();
        match number / ROWS_OF_A_KIND {
            0 => {}
            1 => row.iter_mut().for_each(|x| *x = x.abs()),
            _ => (0..3).for_each(|_| row[rng.usize(..depth)] *= 1000.0),
        }
        row.into_iter().map(|x| elem.round(x)).collect()
    };
    (0..KINDS.len() * ROWS_OF_A_KIND).map(row).collect()
}

/// The square of what rounding each weight once costs a product, or usually would if that is more.
fn once_rounded(elem: Elem, x: &[f64], w: &[f64]) -> [f64; 2] {
    let layout = elem.float_layout().unwrap();
    let terms = || x.iter().zip(w);
    let unit = |w: f64| {
        let exponent = w.abs().log2().floor().max((1 - layout.bias()).into());
        (exponent - f64::from(layout.mantissa_bits)).exp2()
    };
    let actual: f64 = terms().map(|(x, &w)| x * (elem.round(w) - w)).sum();
    // Equal weights round alike, so their errors add up as one.
    let mut shares = BTreeMap::<u64, f64>::new();
    terms().for_each(|(x, w)| *shares.entry(w.to_bits()).or_default() += x * unit(*w));
    [actual * actual, shares.values().map(|share| share * share / 12.0).sum()]
}

/// The greatest ratio of a variant's error to that of rounding once, on a vector's real weights.
fn worst_ratio(vector: &Vector, spec: &str, elem: Elem, subjects: Vec<Subject>) -> (f64, String) {
    let [n, k] = vector.shape.map(|size| size as usize);
    let (x, case) = (activations(elem, k), Case::with(spec, subjects));
    let mut inputs = case.inputs(&case.sizes(&vector.sizes(x.len()))[0]);
    inputs.params = vec![vec![Bytes::encode(elem, x.concat())], vector.buffers.clone()];
    let mut worst = (0.0, String::new());
    for (who, found) in case.results(inputs) {
        for (kind, name) in KINDS.iter().enumerate() {
            let (mut error, mut once) = (0.0, [0.0; 2]);
            for m in kind * ROWS_OF_A_KIND..(kind + 1) * ROWS_OF_A_KIND {
                for (row, w) in vector.decoded.chunks(k).take(n / 2).enumerate() {
                    let exact: f64 = x[m].iter().zip(w).map(|(x, w)| x * w).sum();
                    error += (found[m * n + row] - exact).powi(2);
                    once.iter_mut().zip(once_rounded(elem, &x[m], w)).for_each(|(a, b)| *a += b);
                }
            }
            let ratio = (error / once[0].max(once[1])).sqrt();
            if ratio.is_nan() || ratio > worst.0 {
                worst = (ratio, format!("{who}, {name} activations"));
            }
        }
    }
    worst
}

fn require_near_one_rounding(
    vector: &Vector,
    kernel: &str,
    elem: Elem,
    compile: impl Fn(&str) -> Vec<Subject>,
) {
    let spec = format!("{kernel}<{elem}, {}>", vector.format);
    let (ratio, who) = worst_ratio(vector, &spec, elem, compile(&spec));
    println!("{ratio:.2} {who}");
    assert!(ratio <= 2.5, "{who}: {ratio} times the error of rounding once");
}

fn hopper() -> [NamedDevice; 1] {
    [NamedDevice::open("sim:sm_90a").unwrap()]
}

#[test]
fn no_rounding_biases_a_whole_group_or_row() {
    for (format, elem) in [("q4_k", Elem::BF16), ("q2_k", Elem::F16), ("bnb_nf4", Elem::BF16)] {
        let vector = vectors().into_iter().find(|vector| vector.format == format).unwrap();
        require_near_one_rounding(&vector, "product", elem, |spec| rig::compile(spec, &hopper()));
    }
}

#[test]
#[ignore = "needs a GPU, or takes a simulator in GEMMC_TEST_DEVICES minutes"]
fn every_variant_of_every_format_is_near_rounding_each_weight_once_on_a_gpu() {
    std::thread::scope(|scope| {
        for vector in vectors() {
            scope.spawn(move || {
                let compile = |spec: &str| rig::try_compile(spec, &rig::fast_devices()).unwrap();
                for (kernel, elem) in
                    ["product", "packed"].map(|it| [(it, Elem::F16), (it, Elem::BF16)]).concat()
                {
                    require_near_one_rounding(&vector, kernel, elem, compile);
                }
            });
        }
    });
}

#[test]
fn results_that_overflow_have_the_same_bits_at_each_launch() {
    let vector = vectors().into_iter().find(|vector| vector.format == "mxfp4_planar").unwrap();
    require_near_one_rounding(&vector, "product", Elem::F16, |spec| rig::compile(spec, &hopper()));
}

#[test]
fn an_outlier_on_weights_of_zero_changes_nothing() {
    let case = |outlier: f64| {
        let small = |k: u64| Elem::F16.round((k as f64 * 0.7).sin() / 20.0);
        Case::on("product<f16, q4_0>", &hopper())
            .vary("x", move |at| if at[1] == 5 { outlier } else { small(at[1]) })
            .vary(
                "w.q",
                |at| if at[1..] == [0, 5, 0] { 8 } else { (at[0] + 3 * at[2] + at[3]) % 16 } as f64,
            )
    };
    let [without, with] = [0.0, 15000.0].map(|outlier| {
        let case = case(outlier);
        case.results(case.inputs(&case.sizes("M=1,N=16,K=256")[0]))
    });
    assert_eq!(with, without);
}

#[test]
fn weights_that_fit_f16_survive_a_scale_that_does_not() {
    let case = Case::of("product<f16, mx_e5m2>").set("w.s", 2f64.powi(-26)).set("w.q", 28672.0);
    case.gives_only("M=3,N=16,K=256", |element| element.depth * 28672.0 * 2f64.powi(-26));
    Case::on("product<f16, fp8_block>", &hopper()).passes("M=3,N=16,K=256", Data::Tiny);
}

#[test]
fn a_long_sum_of_one_constant_stays_within_the_promise() {
    let case = Case::with("plain", rig::affordable(rig::compile("plain", &hopper())));
    let case = case.set("x", 0.1).set("w", 0.7);
    case.results(case.inputs(&case.sizes("M=1,N=4,K=16384")[0]));
}
