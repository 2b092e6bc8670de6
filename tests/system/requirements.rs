//! The promises that hold for a whole kind of launch.

use crate::rig::{self, Case, compile, devices, try_compile};
use gemmc_element::Elem;
use gemmc_harness::data::{Bytes, Data};
use gemmc_harness::oracle::Expected;
use gemmc_harness::tester::{self, Coverage, Options};

#[test]
fn every_edge_offset_and_view_is_right() {
    let options = Options { coverage: Coverage::Thorough, ..Options::default() };
    for spec in ["product<f16, q8_0>", "batched<f16>"] {
        let subjects = rig::affordable(compile(spec, &devices(spec)));
        let report = tester::test(&subjects, &options, &());
        assert!(report.failures.is_empty(), "{}", report.failures[0]);
        assert!(report.cases > 20 * subjects.len(), "only {} cases ran", report.cases);
    }
}

#[test]
fn every_number_of_splits_covers_k_once() {
    for processors in [1, 5] {
        Case::of("product<f16, f16, tile = [16, 16, 32], split_k = 1 | 2 | 3 | 4 | 5 | 6>")
            .vary("w", |at| at[1] as f64)
            .placed(move |placement| placement.processors = Some(processors))
            .gives("M=3,N=19,K=1,150", |out| out.depth * (out.depth - 1.0) / 2.0);
    }
}

#[test]
fn each_combination_of_knobs_is_right_or_names_what_to_change() {
    let mut built = 0;
    for (group, tile, rest) in [
        (8, "16, 16, 64", "split_k = 3, stages = 2"),
        (16, "8, 32, 16", "stages = 0, unit = fma"),
        (16, "64, 64, 32", "split_k = 2, stages = 3, unit = matrix"),
        (24, "32, 16, 32", "warps = 2"),
        (16, "1, 1, 1", "warps = 1"),
        (16, "7, 13, 5", "stages = 1"),
        (16, "64, 64, 64", "stages = 60"),
        (16, "16, 16, 16", "warps = 64"),
        (16, "16, 16, 32", "unit = dot4"),
        (16, "64, 64, 64", "cluster = 2"),
    ] {
        let spec = format!("product<f16, autoround<{group}>, tile = [{tile}], {rest}>");
        for device in devices(&spec).chunks(1) {
            match try_compile(&spec, device).map_err(|error| error.to_string()) {
                Ok(subjects) => {
                    let sizes = format!("M=5,N=24,K={}", group * (group + 8));
                    Case::with(&spec, subjects).passes(&sizes, Data::Random);
                    built += 1;
                }
                Err(message) => {
                    let help = message.split_once("help:").unwrap_or_else(|| panic!("{message}")).1;
                    let knobs = ["tile", "stages", "warps", "unit", "cluster"];
                    assert!(knobs.iter().any(|knob| help.contains(knob)), "{message}");
                }
            }
        }
    }
    assert!(built >= 3, "only {built} combinations were built");
}

#[test]
fn activations_past_the_range_of_f16_keep_their_scale() {
    let large = 127.0 * 8192.0;
    let case = Case::of("quantized<q8_0>").set("x", large).set("w.q", -128.0);
    case.gives_only("M=1,20,N=3,K=64", |_| -128.0 * large * 64.0);
}

#[test]
fn activation_functions_are_finite_where_their_values_are() {
    let values = [-1e37, -1e4, -100.0, 0.0, 128.0, 16384.0, 2f64.powi(120)];
    let case = Case::of("activations").vary("x", move |at| values[at[0] as usize]);
    for (who, found) in case.results(case.inputs(&case.sizes("M=7,N=1,K=1")[0])) {
        for (found, value) in found.into_iter().zip(values) {
            let expected = value.max(0.0);
            assert!((found - expected).abs() <= 1e-5 * expected.max(1.0), "{who}: {found}");
        }
    }
}

/// At these depths every element is also held to `3e-5 + 3e-6 * sum|terms|`.
/// Without `fast` devices, which take every shape with every kernel, the kernels share them out.
fn require_speech_tolerance(fast: &[gemmc_harness::NamedDevice]) {
    #[rustfmt::skip]
    const SHAPES: [[u64; 3]; 16] = [
        [1, 1, 1], [3, 7, 4], [7, 31, 2], [7, 32, 1], [9, 33, 4], [65, 65, 1], [5, 1057, 4],
        [1, 1, 5], [7, 31, 5], [63, 32, 63], [65, 33, 67], [69, 96, 71], [7, 1057, 5],
        [9, 256, 31], [65, 1280, 32], [7, 512, 33],
    ];
    for (turn, format) in ["q8_0", "q4_k", "q5_k"].into_iter().enumerate() {
        for (half, kernel) in ["speech", "quantized"].into_iter().enumerate() {
            let spec = format!("{kernel}<{format}>");
            let (case, step) = match fast.is_empty() {
                true => (Case::on(&spec, &devices(&spec)[half..][..1]), 6),
                false => (Case::on(&spec, fast), 1),
            };
            for [n, k, m] in SHAPES.into_iter().skip((2 * turn + half) % step).step_by(step) {
                let dims = case.sizes(&format!("M={m},N={n},K={k}")).remove(0);
                let inputs = case.generated(&dims, Data::Random);
                let expected = Expected::all(&rig::PROGRAM.instance(&spec).unwrap(), &inputs);
                let bias = inputs.params.get(2).map_or(vec![0.0], |it| it[0].elements(Elem::F32));
                for (who, found) in case.results(inputs) {
                    let wanted = expected.products().zip(bias.iter().cycle());
                    for (found, ([product, terms], bias)) in found.into_iter().zip(wanted) {
                        assert!((found - product - bias).abs() <= 3e-5 + 3e-6 * terms, "{who}");
                    }
                }
            }
        }
    }
}

#[test]
fn speech_kernels_keep_their_tolerance_with_garbage_past_k() {
    require_speech_tolerance(&[]);
}

#[test]
#[ignore = "needs a GPU"]
fn speech_kernels_keep_their_tolerance_at_every_shape_on_a_gpu() {
    require_speech_tolerance(&rig::fast_devices());
}

/// Puts the one row of `alone` at several places among other rows, and requires its own bits there
/// from every variant of a device.
fn require_invariance(spec: &str, sizes: &str, row_params: &[usize]) {
    // Two families serve there, which must agree.
    let mut devices = devices(spec);
    devices.push(gemmc_harness::NamedDevice::open("sim:sm_80").unwrap());
    for device in devices.chunks(1) {
        let case = Case::on(spec, device);
        let all = case.sizes(sizes);
        let alone = case.generated(&all[0], Data::Random);
        let expected = case.results(alone.clone()).remove(0).1;
        assert!(expected.iter().any(|&value| value != 0.0));
        for dims in &all {
            let (mut inputs, rows) = (case.generated(dims, Data::Random), dims[0] as usize);
            let places = [0, rows / 2, rows - 1];
            for &param in row_params {
                let row = alone.params[param][0].pattern();
                let mut bytes = inputs.params[param][0].pattern().to_vec();
                places
                    .iter()
                    .for_each(|at| bytes[at * row.len()..][..row.len()].copy_from_slice(row));
                inputs.params[param] = vec![Bytes::from(bytes)];
            }
            for (who, found) in case.results(inputs) {
                for at in places {
                    assert_eq!(found[at * expected.len()..][..expected.len()], expected, "{who}");
                }
            }
        }
    }
}

#[test]
fn an_invariant_rows_bits_depend_on_no_other_row() {
    require_invariance("invariant", "M=1,2,9,65,N=16,K=1024", &[0]);
    require_invariance("invariant_routed", "T=1,9,40,S=2,E=3,N=16,K=256", &[0, 2]);
}
