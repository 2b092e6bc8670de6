//! The standard formats, on real weights and on awkward ones.

use gemmc_checkpoint::TensorFile;
use gemmc_quantize::{Elem, Format, Program, check, dequantize, pack, quantize, unpack};
use std::path::Path;
use std::sync::{Arc, LazyLock};

const SHAPE: [u64; 2] = [64, 1536];

static WEIGHTS: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let file = TensorFile::open(&root.join("tests/vectors/smollm2-f16.safetensors")).unwrap();
    let halves = file.tensor("weight").unwrap().1.as_chunks().0.iter();
    halves.map(|&half| Elem::F16.decode(u16::from_le_bytes(half).into()) as f32).collect()
});

fn format(name: &str) -> Arc<Format> {
    static STANDARD: LazyLock<Program> = LazyLock::new(|| Program::from_text("").unwrap());
    STANDARD.format(name).unwrap()
}

fn standard() -> impl Iterator<Item = Arc<Format>> {
    Program::standard_format_names().map(format)
}

/// The relative error, measured here and not taken from the quantizer.
fn error(format: &Format, shape: [u64; 2], weights: &[f32]) -> f64 {
    let (buffers, loss) = quantize(format, shape, weights, None)
        .unwrap_or_else(|why| panic!("{} at {shape:?}: {why}", format.name));
    let values = dequantize(format, shape, &buffers).unwrap();
    let norm = |all: Vec<f64>| all.iter().map(|it| it * it).sum::<f64>().sqrt();
    let misses = values.iter().zip(weights).map(|(&a, &b)| f64::from(a) - f64::from(b));
    let missed = norm(misses.collect());
    let error = missed / norm(weights.iter().map(|&it| it.into()).collect());
    let error = if missed == 0.0 { 0.0 } else { error };
    let is_same = error == loss.relative() || (error - loss.relative()).abs() <= 1e-9 * error;
    assert!(is_same, "{}: {error} is reported as {}", format.name, loss.relative());
    error
}

#[test]
fn errors_are_below_those_of_llama_cpp() {
    #[rustfmt::skip]
    let theirs = [
        ("q8_0", 0.00564), ("q6_k", 0.01844), ("q5_k", 0.03735), ("q5_0", 0.04481),
        ("q4_k", 0.07353), ("q4_1", 0.08053), ("q4_0", 0.09007), ("iq4_xs", 0.07936),
        ("iq4_nl", 0.07872), ("mxfp4", 0.11775), ("q3_k", 0.15593), ("iq3_s", 0.17096),
        ("q2_k", 0.30308), ("iq2_xs", 0.30306), ("iq1_s", 0.49811),
    ];
    for (name, theirs) in theirs {
        let ours = error(&format(name), SHAPE, &WEIGHTS);
        assert!(ours < theirs, "{name}: {ours} against {theirs}");
    }
}

#[test]
fn awkward_weights_and_shapes_do_no_harm() {
    let (shape, weights) = ([4, 512], &WEIGHTS[..2048]);
    let changed = |change: &dyn Fn(usize, f32) -> f32| {
        Vec::from_iter(weights.iter().enumerate().map(|(at, &weight)| change(at, weight)))
    };
    for format in standard() {
        let (name, usual) = (&format.name, error(&format, shape, weights));
        assert!(usual < 0.65, "{name}: {usual}");
        assert_eq!(error(&format, shape, &[0.0; 2048]), 0.0, "{name}");
        let like_usual = [
            (shape, changed(&|_, weight| weight * 1000.0)),
            (shape, changed(&|_, weight| weight / 8.0)),
            (shape, changed(&|_, weight| weight.abs())),
            (shape, changed(&|at, weight| if (100..800).contains(&at) { 0.0 } else { weight })),
            ([3, 301], weights[..903].to_vec()),
            ([300, 3], weights[..900].to_vec()),
        ];
        for (case, (shape, weights)) in like_usual.into_iter().enumerate() {
            let own = error(&format, shape, &weights);
            assert!(own < 1.1 * usual, "{name}, case {case}: {own} against {usual}");
        }
        // Past the range of a format's scales, its values saturate or vanish, but stay finite.
        for times in [1e-38, 1e8, 1e38] {
            assert!(error(&format, shape, &changed(&|_, it| it * times)) <= 1.0, "{name}");
        }
        assert_eq!(error(&format, [0, 512], &[]), 0.0);
    }
}

#[test]
fn important_columns_are_rounded_better() {
    let (shape, weights) = ([4, 1536], &WEIGHTS[..4 * 1536]);
    let importance = Vec::from_iter((0..1536).map(|at| if at % 16 == 3 { 1e3 } else { 1.0 }));
    for format in ["q4_0", "q4_k", "iq4_xs", "iq2_xs", "awq", "nvfp4_modelopt"].map(format) {
        let [plain, weighted] = [None, Some(&importance[..])].map(|given| {
            let (buffers, _) = quantize(&format, shape, weights, given).unwrap();
            let values = dequantize(&format, shape, &buffers).unwrap();
            let all = values.iter().zip(weights).zip(importance.iter().cycle());
            all.map(|((value, weight), times)| times * (value - weight).powi(2)).sum::<f32>()
        });
        assert!(weighted < 0.75 * plain, "{}: {weighted} against {plain}", format.name);
    }
}

/// Tools that read these formats take the scales of symmetric codes to be unsigned.
#[test]
fn scales_stay_positive_where_a_sign_gains_nothing() {
    for (name, field) in [("nvfp4_modelopt", "weight_scale"), ("fp8_block", "weight_scale_inv")] {
        let (buffers, _) = quantize(&format(name), SHAPE, &WEIGHTS, None).unwrap();
        let fields = unpack(&format(name), SHAPE, &buffers).unwrap();
        assert!(fields[field].values.iter().all(|&scale| scale > 0.0), "{name}");
    }
}

/// A better search changes the number. Another processor, profile or count of cores must not.
#[test]
fn the_bytes_are_the_same_on_any_machine() {
    for threads in [1, 3] {
        let hash = |hash: u64, format: Arc<Format>| {
            let (buffers, _) = quantize(&format, [40, 512], &WEIGHTS[..40 * 512], None).unwrap();
            let add = |hash: u64, byte: &u8| hash.wrapping_mul(257).wrapping_add((*byte).into());
            buffers.iter().flatten().fold(hash, add)
        };
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        let names = ["q4_0", "q4_k", "mxfp4", "iq2_xs", "iq1_s", "gptq", "bnb", "nvfp4_modelopt"];
        assert_eq!(
            pool.install(|| names.map(format).into_iter().fold(0, hash)),
            3590039307299215544
        );
    }
}

#[test]
fn errors_name_their_cause() {
    fn says<T>(result: gemmc_quantize::Result<T>, cause: &str) {
        let message = result.map(drop).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    let (q4_0, shape, mut weights) = (format("q4_0"), [2, 32], vec![1.0; 64]);
    says(quantize(&q4_0, [3, 32], &weights, None), "are not 3 x 32 weights");
    says(quantize(&q4_0, [1 << 40, 1 << 40], &weights, None), "below 2^31");
    says(quantize(&q4_0, shape, &weights, Some(&[1.0; 31])), "32 columns, but 31 importances");
    says(quantize(&q4_0, shape, &weights, Some(&[-1.0; 32])), "its column 0 is -1");
    says(dequantize(&q4_0, shape, &[[0; 35]]), "36 in `blocks`");

    let mut fields = unpack(&q4_0, shape, &[[0; 36]]).unwrap();
    for (name, value) in [("q", 16.0), ("q", 0.5), ("d", 1e5)] {
        let mut wrong = fields.clone();
        wrong.get_mut(name).unwrap().values[1] = value;
        says(pack(&q4_0, shape, &wrong), &format!("cannot hold {value}"));
    }
    fields.get_mut("d").unwrap().values.pop();
    says(pack(&q4_0, shape, &fields), "`d` of q4_0 is [2, 1]");
    fields.remove("d");
    says(pack(&q4_0, shape, &fields), "`d` of q4_0 is missing");

    for bad in [f32::NAN, f32::NEG_INFINITY] {
        weights[35] = bad;
        says(quantize(&q4_0, shape, &weights, None), &format!("weight at [1, 3] is {bad}"));
    }
    let text =
        "format sum { a[n, k]: u8; b[n, k]: u8; d[n]: f16; e[n]: f16; value = d * a + e * b; }";
    let sum = Program::from_text(text).unwrap().format("sum").unwrap();
    says(check(&sum, shape), "the field `b` of sum");
}
