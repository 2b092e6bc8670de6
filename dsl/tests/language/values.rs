//! The reference against hand arithmetic.

use gemmc_dsl::Program;
use gemmc_dsl::reference::{Decoder, Evaluator, Plain, quantize};
use gemmc_element::Elem::{self, E4M3, F32, Int};

fn dense(elem: Elem, values: &[f64]) -> Vec<Vec<u8>> {
    let bytes = |&value: &f64| elem.encode(value).to_le_bytes()[..elem.bytes() as usize].to_vec();
    vec![values.iter().flat_map(bytes).collect()]
}

fn result(text: &str, dims: &[u64], params: &[Vec<Vec<u8>>]) -> Vec<f64> {
    let program = Program::from_text(text).unwrap();
    let kernel = &program.default_instances()[0];
    let byte = |param: usize, buffer: usize, at| params[param][buffer][at as usize];
    let plain = Plain(kernel);
    let mut evaluator = Evaluator::new(kernel, &plain, dims, &byte);
    kernel.written().into_iter().flat_map(|target| evaluator.all(target)).collect()
}

fn row(body: &str, depth: u64, buffers: &[&[u8]]) -> Vec<f64> {
    let format =
        Program::from_text(&format!("format f {{ {body} }}")).unwrap().format("f").unwrap();
    Decoder::new(&format, 1, depth).row(0, buffers)
}

#[test]
fn integers_follow_rust() {
    let values = |value: &str| row(&format!("q[k]: i4; value = {value};"), 2, &[&[0x79]]);
    assert_eq!(values("q / 2"), [-3.0, 3.0]);
    assert_eq!(values("q % 4"), [-3.0, 3.0]);
    assert_eq!(values("q >> 1"), [-4.0, 3.0]);
    assert_eq!(values("!q"), [6.0, -8.0]);
    assert_eq!(values("q / 2.0"), [-3.5, 3.5]);
    assert_eq!(values("q as u4 + (q < 0) as i32"), [10.0, 7.0]);
}

#[test]
fn wrapping_arithmetic_keeps_the_low_32_bits() {
    let values = |value: &str| row(&format!("q[k]: i4; value = {value};"), 2, &[&[0x79]]);
    assert_eq!(values("q.wrapping_add(0)"), [4294967289.0, 7.0]);
    assert_eq!(values("q.wrapping_add(0xffffffff) >> 28"), [15.0, 0.0]);
    assert_eq!(values("q.wrapping_mul(0x9e3779b9)"), [2893786097.0, 1401181199.0]);
    assert_eq!(values("0xffffffff.wrapping_mul(0xffffffff) + q"), [-6.0, 8.0]);
}

#[test]
fn an_index_from_data_is_clamped() {
    let body = "q[k]: i8; t[2]: u8; value = t[q];";
    assert_eq!(row(body, 4, &[&[0x80, 0, 1, 99], &[5, 6]]), [5.0, 5.0, 6.0, 6.0]);
}

#[test]
fn transposes_are_ways_of_writing_the_types() {
    let text = "kernel a(x: f32[K, M], w: f32[K, N], c: f32[N]) -> f32[N, M] { dot(x, w) / K + 1 / 2 * c }";
    let params =
        [&[1.0, 2.0, 3.0, 4.0][..], &[10.0, 100.0], &[2.0]].map(|values| dense(F32, values));
    assert_eq!(result(text, &[2, 2, 1], &params), [156.0, 211.0]);
}

#[test]
fn an_id_out_of_range_selects_zeros() {
    let text = "format f { q[n, k]: u4; value = q; }
        kernel a(x: f32[T, K], w: f[E, N, K], ids: i32[T], b: f32[E, N]) -> f32[T, N] { dot(x, w[ids]) + b[ids] }";
    let ids = dense(Int(32), &[1.0, -1.0, 0.0, 2.0]);
    let params = [dense(F32, &[1.0; 4]), vec![vec![0xf3, 0xf5]], ids, dense(F32, &[10.0, 20.0])];
    assert_eq!(result(text, &[4, 1, 2, 1], &params), [25.0, 0.0, 13.0, 0.0]);
}

#[test]
fn a_scale_is_rounded_up_to_its_type() {
    let quantized = |elem, scale, mut run: [f64; 3]| {
        quantize(&mut run, elem, scale);
        run
    };
    assert_eq!(quantized(Elem::E2M1, F32, [12.0, 5.0, -0.5]), [12.0, 4.0, 0.0]);
    assert_eq!(quantized(Elem::E2M1, Elem::E8M0, [6.5, 2.5, -0.6]), [6.0, 2.0, -1.0]);
    assert_eq!(quantized(Elem::E2M1, E4M3, [6.1, 1.0, 0.0]), [6.75, 1.125, 0.0]);
    assert_eq!(quantized(Int(8), E4M3, [-1e6, 448.0, 1e-3]), [-56896.0, 448.0, 0.0]);
    assert_eq!(quantized(Int(8), E4M3, [0.003, 0.0, 0.0]), [2.0 / 512.0, 0.0, 0.0]);
}

#[test]
fn quantize_rounds_as_specified() {
    let quantized = |elem, mut run: [f64; 3]| {
        quantize(&mut run, elem, Elem::F32);
        run
    };
    assert_eq!(quantized(Int(8), [127.0, 0.5, -2.5]), [127.0, 1.0, -3.0]);
    assert_eq!(quantized(E4M3, [-896.0, 34.0, 38.0]), [-896.0, 32.0, 40.0]);
    assert_eq!(quantized(Int(8), [1e-37, 0.0, -1e-38]), [0.0; 3]);
    assert!(quantized(Int(8), [1.0, f64::INFINITY, 0.0]).iter().all(|x| x.is_nan()));
}

/// Through a format, whose every step rounds to `f32` as a device's does.
#[test]
fn activations_are_finite_wherever_the_true_value_is() {
    let huge = f64::from(f32::MAX);
    let inputs = dense(F32, &[-huge, -1e20, -200.0, 1.0, 200.0, huge, f64::NAN]);
    for (function, at_one) in
        [("relu", 1.0), ("silu", 0.7310586), ("gelu", 0.8413447), ("gelu_tanh", 0.841192)]
    {
        let found = row(&format!("x[k]: f32; value = {function}(x);"), 7, &[&inputs[0]]);
        assert_eq!(
            [&found[..3], &found[4..6]].concat(),
            [0.0, 0.0, 0.0, 200.0, huge],
            "{function}"
        );
        assert!((found[3] - at_one).abs() < 2e-7 && found[6].is_nan(), "{function}");
    }
}
