//! Rules, costs, tuned entries and device limits.

use crate::fixture::*;
use crate::{fake, refused};
use gemmc_bundle::{Build, Feature, Tuned, Variant};
use gemmc_runtime::{Chooser, Kernel, Limits, Obstacle, Verdict};

fn chosen(build: &Build, dims: [u64; 3]) -> &str {
    let chooser = Chooser { signature: &signature(), build, device: &fake::info(Limits::NONE) };
    &build.variants[chooser.choose(&dims[..]).unwrap()].name
}

#[test]
fn the_first_rule_that_applies_serves_and_then_the_lowest_cost() {
    let ruled =
        |name, rule, cost| Variant { rule, when: M.at_most(8 << rule), ..variant(name, cost) };
    let variants = [ruled("b", 1, 1), ruled("a.slow", 0, 9), ruled("a", 0, 8), variant("own", 0)];
    let build = build("sm_90a", variants.to_vec());
    assert_eq!([8, 9, 17].map(|m| chosen(&build, [m, 4, 4])), ["a", "b", "own"]);

    let chooser =
        Chooser { signature: &signature(), build: &build, device: &fake::info(Limits::NONE) };
    let verdicts = |m| chooser.explain(&[m, 4, 4][..]).unwrap();
    use Verdict::*;
    assert_eq!(verdicts(8), [(LaterRule, 1), (Slower, 9), (Cheapest, 8), (LaterRule, 0)]);
    assert_eq!(verdicts(9)[..2], [(Cheapest, 1), (NotMeant, 9)]);
}

#[test]
fn a_tuned_winner_serves_nearby_sizes_of_its_own_device_where_it_is_legal() {
    let mut build = build("sm_90a", vec![variant("model", 1), vectorised(), variant("other", 5)]);
    build.variants[1].cost = 9.into();
    let entry =
        |device: &str, m, variant| Tuned { device: device.into(), dims: vec![m, 8, 128], variant };
    build.tuned = vec![entry("Fake", 16, 1), entry("Fake", 512, 2), entry("Another card", 20, 2)];
    assert_eq!(chosen(&build, [20, 7, 128]), "vectorised");
    assert_eq!(chosen(&build, [100, 8, 128]), "other");
    assert_eq!(chosen(&build, [16, 8, 126]), "model", "the winner needs aligned rows");
    assert_eq!(chosen(&build, [65536, 8, 128]), "model", "nothing was measured near it");
}

#[test]
fn needs_are_checked_against_each_call() {
    let device = fake::device(Limits::NONE);
    let kernel = Kernel::load(&device, kernel(vec![vectorised(), variant("general", 9)])).unwrap();
    let buffers = Buffers::new(&device);
    let call = buffers.call();
    let shifted = |offset| Call { x: call.x.slice(offset, 128).unwrap(), ..call };
    let strided = |strides| Call { x: call.x.with_strides(strides), ..call };
    let one_row = Call { dims: [1, 3, 8], ..strided(&[513]) };
    let calls =
        [call, shifted(4), shifted(16), strided(&[9]), strided(&[12]), strided(&[0]), one_row];
    for _ in 0..2 {
        calls.iter().for_each(|call| call.launch(&kernel).unwrap());
        let fast = fake::launches(&device).into_iter().map(|launch| launch.name == "vectorised");
        assert_eq!(fast.collect::<Vec<_>>(), [true, false, true, false, true, true, true]);
    }
    let forced = shifted(4).with_args(|args| kernel.launch_variant(0, &device.stream(), args));
    refused(forced, "variant `vectorised` cannot run: it needs that rows of x are aligned");
}

#[test]
fn no_launch_passes_a_small_devices_limits() {
    let limits = Limits { threads: 64, shared_bytes: 1024, cluster: 1, blocks: 2, ..Limits::NONE };
    let mut variants =
        ["threads", "shared", "cluster", "helper", "feature"].map(|name| variant(name, 1));
    variants[0].steps[0].threads = 65;
    variants[1].steps[0].shared_bytes = 1025;
    variants[2].steps[0].cluster = 2;
    variants[3].steps.push(gemmc_bundle::Step { blocks: M * 2, ..step("second") });
    variants[4].features.push(Feature::IntegerDot);
    let device = fake::device(limits);
    let kernel =
        Kernel::load(&device, kernel([&variants[..], &[variant("fits", 9)]].concat())).unwrap();
    let buffers = Buffers::new(&device);
    buffers.call().launch(&kernel).unwrap();
    assert_eq!(fake::launches(&device)[0].name, "fits");

    let verdicts = kernel.chooser().explain(&[2, 3, 8][..]).unwrap();
    assert_eq!(verdicts[3].0, Verdict::Blocked(Obstacle::Limit("blocks", 4, 2)));
    refused(kernel.load_variant(4), "needs IntegerDot, which the device lacks");
    refused(
        Call { dims: [3, 3, 8], ..buffers.call() }.launch(&kernel),
        "`fits` needs 3 blocks (at most 2)",
    );
    assert_eq!(fake::launches(&device), []);
}

#[test]
fn the_workspace_bound_covers_exactly_what_some_alignment_would_choose() {
    let using = |bytes: u32, variant| Variant { workspace: bytes.into(), ..variant };
    let variants = [
        using(100, vectorised()),
        using(200, variant("general", 5)),
        using(900, variant("dear", 6)),
    ];
    let mut build = build("sm_90a", variants.to_vec());
    build.tuned.push(Tuned { device: "Fake".into(), dims: vec![512, 8, 8], variant: 2 });
    let chooser =
        Chooser { signature: &signature(), build: &build, device: &fake::info(Limits::NONE) };
    assert_eq!(chooser.choose(&[2, 8, 8][..]).unwrap(), 0);
    assert_eq!([2, 500].map(|m| chooser.workspace_bound(&[m, 8, 8]).unwrap()), [200, 900]);
}
