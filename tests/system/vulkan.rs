//! Vulkan devices that have no more than the specification promises.

use crate::program::{Folder, SMALL};
use crate::rig::{Case, compile};
use gemmc_bundle::Feature;
use gemmc_harness::NamedDevice;
use gemmc_harness::data::Data;

fn open(name: &str) -> [NamedDevice; 1] {
    [NamedDevice::open(name).unwrap()]
}

/// Only the variants that a device has no way around.
fn general(spec: &str, device: &str) -> Case {
    let mut subjects = compile(spec, &open(device));
    for subject in &mut subjects {
        let variants = &subject.kernel.build().variants;
        subject
            .variants
            .retain(|&at| ["tiled.general", "tiled.copied"].contains(&&*variants[at].name));
    }
    Case::with(spec, subjects)
}

#[test]
fn inputs_that_are_copied_into_the_workspace_may_have_any_stride_and_address() {
    let case = general("gated<f16>", "sim:vulkan1_2").placed(|placement| {
        placement.set_pitch(1, 35);
        placement.shift(1, 2);
        placement.set_pitch(3, 9);
        placement.shift(3, 1);
    });
    case.passes("M=1,3,N=7,K=0,33", Data::Exact);
    general("gated<gptq>", "sim:vulkan1_2").passes("M=2,N=8,K=128", Data::Exact);
}

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn arguments_that_outgrow_the_push_constants_arrive() {
    let case = Case::on("scores", &open("vulkan:validate:baseline")).set("mask", 0.0);
    case.gives_only("B=2,H=2,G=2,M=1,64,N=8,D=64", |_| 8.0);
    case.passes("B=2,H=3,G=2,M=5,N=7,D=16", Data::Random);
}

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn routing_repacking_and_many_buffers_run_on_the_least_device() {
    let device = open("vulkan:validate:baseline");
    let limits = device[0].device.info().limits;
    assert_eq!((limits.threads, limits.buffers, limits.shared_bytes), (128, 4, 16 * 1024));
    Case::on("routed<q4_0>", &device).passes("T=300,S=4,E=5,N=8,K=64", Data::Exact);
    for spec in ["packed<f16, gptq>", "gated<awq>"] {
        Case::on(spec, &device).passes("M=1,20,N=24,K=256", Data::Exact);
    }
}

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn subgroups_serve_without_f16_arithmetic() {
    let spec = "speech<q8_0>";
    let subjects = compile(spec, &open("vulkan:validate:no-f16"));
    let features = || subjects[0].variants.iter().flat_map(|&at| &subjects[0].variant(at).features);
    assert!(features().any(|it| *it == Feature::SubgroupArithmetic));
    assert!(features().all(|it| *it != Feature::HalfArithmetic));
    Case::with(spec, subjects).passes("M=1,N=9,K=256", Data::Random);
}

#[test]
#[ignore = "needs a Vulkan driver and its validation layers"]
fn a_benchmark_runs_where_a_binding_spans_128_mib() {
    let bench = "bench k.gemm --device vulkan:baseline --variant only --dims M=16,N=16,K=16 --json";
    let rows = Folder::with(SMALL).gemmc(bench).json();
    assert!(rows[0]["probe_us"].as_f64() > Some(0.0), "{rows:?}");
}
