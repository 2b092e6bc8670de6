//! What a launch refuses, and what it tells the device.

use crate::fixture::*;
use crate::{fake, refused};
use gemmc_bundle::{self as bundle, Arg, Layout, PackedBuffer, Storage, Variant};
use gemmc_element::Elem;
use gemmc_runtime::{Args, Device, Kernel, Limits, Operand, View};

fn loaded(limits: Limits, variant: Variant) -> (Device, Kernel, Buffers) {
    let device = fake::device(limits);
    let buffers = Buffers::new(&device);
    (device.clone(), Kernel::load(&device, kernel(vec![variant])).unwrap(), buffers)
}

#[test]
fn misuse_is_a_typed_error_and_launches_nothing() {
    let (device, kernel, buffers) = loaded(Limits::NONE, variant("only", 1));
    let (good, foreign) = (buffers.call(), Buffers::new(&fake::device(Limits::NONE)));
    let cases = [
        (Call { dims: [1 << 31, 3, 8], ..good }, "every dimension is below 2^31"),
        (
            Call { dims: [1, 1, 1 << 21], ..good },
            "K is at most 2^20, but M = 1, N = 1, K = 2097152",
        ),
        (Call { x: good.x.slice(0, 63).unwrap(), ..good }, "`x` needs 64 bytes, but has 63"),
        (Call { w: good.w.slice(0, 23).unwrap(), ..good }, "`w.codes` needs 24 bytes, but has 23"),
        (Call { out: good.out.with_strides(&[62]), ..good }, "`out` needs 260 bytes, but has 256"),
        (
            Call { x: good.x.with_strides(&[1 << 62]), ..good },
            "`x` needs 18446744073709551615 bytes",
        ),
        (Call { x: good.x.with_strides(&[8, 1]), ..good }, "`x` takes 1 strides, but got 2"),
        (
            Call { x: good.x.slice(2, 64).unwrap(), ..good },
            "address of `x` must be a multiple of 4",
        ),
        (Call { w: good.w.slice(1, 64).unwrap(), ..good }, "`w.codes` must be a multiple of 2"),
        (Call { x: foreign.call().x, ..good }, "`x` belongs to another device"),
        (Call { out: good.out.with_strides(&[2]), ..good }, "`out` overlaps itself"),
        (Call { x: good.out, ..good }, "`out` overlaps `x`"),
        (Call { c: good.out.slice(4, 64).unwrap(), ..good }, "`out` overlaps `c`"),
    ];
    cases.iter().for_each(|(call, message)| refused(call.launch(&kernel), message));
    good.with_args(|args| {
        let launch = |args| kernel.launch(&device.stream(), &args);
        refused(launch(Args { dims: &[2, 3], ..*args }), "takes 3 dimensions, but got 2");
        refused(
            launch(Args { params: &args.params[1..], ..*args }),
            "takes 4 parameters, but got 3",
        );
        let dense = [Operand::Dense(good.x); 4];
        refused(launch(Args { params: &dense, ..*args }), "`w` must be the buffers of bytes");
        refused(
            kernel.launch(&foreign.0[0].device().stream(), args),
            "the stream belongs to another",
        );
        refused(kernel.launch_variant(1, &device.stream(), args), "there is no variant `1`");
    });
    assert_eq!(fake::launches(&device), []);
}

#[test]
fn a_result_may_be_an_epilogue_input_or_other_columns_of_an_operand() {
    let (device, kernel, buffers) = loaded(Limits::NONE, variant("only", 1));
    let call = buffers.call();
    Call { c: call.out, ..call }.launch(&kernel).unwrap();
    assert_eq!(fake::launches(&device)[0].buffer_bytes, [64, 24, 24]);

    let wide = call.x.with_strides(&[11]);
    let columns = |first: u64| Call { x: wide, out: wide.slice(4 * first, 128).unwrap(), ..call };
    columns(8).launch(&kernel).unwrap();
    refused(columns(7).launch(&kernel), "`out` overlaps `x`");
    refused(columns(9).launch(&kernel), "`out` overlaps `x`");
}

#[test]
fn only_an_empty_result_launches_nothing() {
    let (device, kernel, buffers) = loaded(Limits::NONE, variant("only", 1));
    for (dims, launches) in [([0, 3, 8], 0), ([2, 0, 8], 0), ([2, 3, 0], 1)] {
        Call { dims, ..buffers.call() }.launch(&kernel).unwrap();
        assert_eq!(fake::launches(&device).len(), launches);
    }
}

#[test]
fn a_workspace_must_be_large_aligned_and_apart() {
    let (device, kernel, buffers) =
        loaded(Limits::NONE, Variant { workspace: M * 100, ..variant("split", 1) });
    let (call, room) = (buffers.call(), device.alloc(1000).unwrap());
    assert_eq!(
        kernel.workspace_bytes(&kernel.dims(&[("K", 8), ("M", 2), ("N", 3)]).unwrap()[..]).unwrap(),
        200
    );
    let with = |offset, bytes| Call { workspace: room.view().slice(offset, bytes).ok(), ..call };
    refused(call.launch(&kernel), "`split` needs a workspace of 200 bytes, but got 0");
    refused(with(0, 199).launch(&kernel), "but got 199");
    refused(with(128, 200).launch(&kernel), "`workspace` must be a multiple of 256");
    refused(
        Call { workspace: Some(call.x), ..call }.launch(&kernel),
        "`workspace` overlaps a tensor",
    );
    with(256, 200).launch(&kernel).unwrap();
}

#[test]
fn offsets_past_32_bits_are_refused_where_addresses_are_narrow() {
    let narrow = Limits { narrow_addresses: true, buffer_bytes: u32::MAX.into(), ..Limits::NONE };
    for limits in [narrow, Limits::NONE] {
        let (device, kernel, buffers) = loaded(limits, variant("only", 1));
        let large = device.alloc(1 << 33).unwrap();
        let launched =
            Call { x: large.view().with_strides(&[1 << 30]), ..buffers.call() }.launch(&kernel);
        if limits == narrow {
            refused(launched, "is 4294967328, but this device allows at most 4294967295");
        } else {
            assert_eq!(fake::launches(&device)[0].buffer_bytes[0], (1 << 32) + 32);
        }
    }
}

#[test]
fn a_constant_is_fetched_early_only_when_nothing_can_be_writing_it() {
    let two_steps = Variant { steps: vec![step("first"), step("second")], ..variant("two", 1) };
    let (device, kernel, buffers) = loaded(Limits::NONE, two_steps);
    let overlaps = |call: Call, stream| {
        call.with_args(|args| kernel.launch(stream, args)).unwrap();
        fake::launches(&device).iter().map(|launch| launch.overlap).collect::<Vec<_>>()
    };
    let (call, stream, in_order) =
        (buffers.call(), device.stream(), device.stream().without_overlap());
    assert_eq!(overlaps(call, &stream), [true, true]);
    assert_eq!(overlaps(call, &in_order), [false, false]);
    assert_eq!(overlaps(Call { w: call.out, out: call.c, ..call }, &stream), [false, true]);

    // SAFETY: it is a live buffer of this device.
    let foreign = unsafe { gemmc_runtime::View::from_raw(call.w.region()) };
    assert_eq!(overlaps(Call { w: foreign, ..call }, &stream), [false, true]);
    assert_eq!(overlaps(Call { w: foreign.settled(), ..call }, &stream), [true, true]);
    assert_eq!(overlaps(call, &stream), [false, true], "its address has been given out");
    assert_eq!(overlaps(Call { w: call.w.settled(), ..call }, &stream), [true, true]);
}

#[test]
fn threads_that_share_a_workspace_enqueue_whole_variants() {
    let steps = vec![step("first"), step("second")];
    let (device, kernel, buffers) =
        loaded(Limits::NONE, Variant { steps, workspace: 256.into(), ..variant("two", 1) });
    let workspace = device.alloc(256).unwrap();
    let call = Call { workspace: Some(workspace.view()), ..buffers.call() };
    let mut recording =
        device.record(|stream| call.with_args(|args| kernel.launch(stream, args))).unwrap();
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..100).for_each(|_| call.launch(&kernel).unwrap()));
        }
        (0..100).for_each(|_| _ = recording.replay().unwrap());
    });
    let names = Vec::from_iter(fake::launches(&device).into_iter().map(|launch| launch.name));
    assert_eq!(names.len(), 2 * 201 + 100);
    assert_eq!(names.concat().replace("firstsecond", ""), "replay".repeat(100));
}

#[test]
fn a_launch_never_loads() {
    let device = fake::device(Limits::NONE);
    let (kernel, buffers) =
        (Kernel::unloaded(&device, kernel(vec![vectorised()])).unwrap(), Buffers::new(&device));
    refused(buffers.call().launch(&kernel), "variant `vectorised` is not loaded");
    kernel.load_variant(0).unwrap();
    buffers.call().launch(&kernel).unwrap();
}

#[test]
fn a_recording_keeps_its_buffers() {
    let (device, kernel, buffers) = loaded(Limits::NONE, variant("only", 1));
    let recording =
        device.record(|stream| buffers.call().with_args(|args| kernel.launch(stream, args)));
    drop(buffers);
    assert_eq!(fake::live_buffers(&device), 4);
    drop(recording.unwrap());
    assert_eq!(fake::live_buffers(&device), 0);
}

/// `w` is repacked into rows of a multiple of 16 bytes.
pub fn repacking() -> bundle::Kernel {
    let (mut source, packed) =
        (kernel(vec![variant("only", 1)]), Arg::Repacked { param: 1, buffer: 0 });
    if let Storage::Packed { repacked, .. } = &mut source.signature.params[1].storage {
        *repacked = true;
    }
    let convert = |name| {
        let args = vec![Arg::U32(N), input(1), packed.clone()];
        vec![bundle::Step { blocks: N, args, ..step(name) }]
    };
    source.builds[0].layouts.push(Layout {
        param: 1,
        name: "padded".into(),
        version: 1,
        buffers: vec![PackedBuffer {
            name: "rows".into(),
            bytes: N * K.round_up(16),
            align: 16,
            row_bits: None,
        }],
        pack: convert("pack"),
        unpack: convert("unpack"),
        conversion: Default::default(),
    });
    source.builds[0].variants[0].steps[0].args[2] = packed;
    source
}

#[test]
fn a_repacked_tensor_remembers_its_layout_and_shape() {
    let device = fake::device(Limits::NONE);
    let (kernel, buffers) = (Kernel::load(&device, repacking()).unwrap(), Buffers::new(&device));
    let call = buffers.call();
    let mut repacked = kernel.repack("w", &[3, 8], &[call.w]).unwrap();
    let launch = |repacked: &_, dims: [u64; 3]| {
        use Operand::*;
        let params = &[Dense(call.x), Repacked(repacked), Dense(call.c), Scalar(1.0)];
        kernel.launch(
            &device.stream(),
            &Args { dims: &dims, params, result: call.out, workspace: None },
        )
    };
    launch(&repacked, [2, 3, 8]).unwrap();
    assert_eq!(kernel.unpack("w", &repacked).unwrap()[0].bytes(), 24);
    let seen: Vec<_> =
        fake::launches(&device).into_iter().map(|it| (it.name, it.buffer_bytes)).collect();
    let expected = [("pack", vec![24, 48]), ("only", vec![64, 48, 24]), ("unpack", vec![24, 48])];
    assert_eq!(seen, expected.map(|(name, bytes)| (name.to_string(), bytes)));

    refused(launch(&repacked, [2, 3, 7]), "`w` was repacked as [3, 8], but is used as [3, 7]");
    repacked.version = 2;
    refused(launch(&repacked, [2, 3, 8]), "must be in layout `padded` version 1");
    refused(kernel.repack("w", &[30, 80], &[call.w]), "`w.codes` needs 2400 bytes");
    refused(kernel.repack("x", &[2, 8], &[call.x]), "no repacked parameter `x`; there are: w");
}

#[test]
fn each_result_and_mut_parameter_is_bound_and_kept_apart() {
    let mut source = kernel(vec![variant("only", 1)]);
    let best = bundle::Output { name: "best".into(), elem: Elem::Int(32), dims: vec![0] };
    source.signature.results.push(best);
    let c = &mut source.signature.params[2];
    (c.is_mut, c.may_alias_result) = (true, false);
    let second = Arg::Buffer { tensor: bundle::Tensor::Result(1), buffer: 0 };
    source.builds[0].variants[0].steps[0].args.push(second);
    let device = fake::device(Limits::NONE);
    let (kernel, buffers) = (Kernel::load(&device, source).unwrap(), Buffers::new(&device));
    let (good, best) = (buffers.call(), device.alloc(8).unwrap());
    let launch = |call: Call, result: &[View]| {
        call.with_args(|&Args { dims, params, workspace, .. }| {
            kernel.launch(&device.stream(), &Args { dims, params, result, workspace })
        })
    };
    refused(good.launch(&kernel), "takes 2 results, but got 1");
    refused(launch(good, &[good.out, good.out]), "`out` overlaps `best`");
    refused(launch(good, &[good.c, best.view()]), "`out` overlaps `c`");
    refused(launch(Call { c: good.x, ..good }, &[good.out, best.view()]), "`c` overlaps `x`");
    launch(good, &[good.out, best.view()]).unwrap();
    assert_eq!(fake::launches(&device)[0].buffer_bytes, [64, 24, 24, 8]);
    let sizes = [vec![64], vec![24], vec![24], vec![], vec![24], vec![8]];
    assert_eq!(kernel.buffer_bytes(&good.dims).unwrap(), sizes);
}

#[test]
fn a_long_launch_on_half_of_every_sm_is_padded_unless_it_follows_its_like() {
    let limits = Limits { shared_bytes: 100_000, ..Limits::NONE };
    for (cost, expected) in [(9000, [1024, 1024, 50_000, 1024]), (1000, [1024; 4])] {
        let (device, kernel, buffers) = loaded(limits, variant("only", cost));
        // The device has four SMs, and each row takes a block.
        for rows in [4, 2, 4, 4] {
            Call { dims: [rows, 1, 2], ..buffers.call() }.launch(&kernel).unwrap();
        }
        let launches = fake::launches(&device);
        assert_eq!(Vec::from_iter(launches.iter().map(|it| it.shared_bytes)), expected);
        assert!(launches.iter().all(|it| it.overlap));
    }
}

#[test]
fn a_first_step_is_left_out_while_the_workspace_holds_what_it_leaves() {
    // What each part's first step leaves, and whether the part uses the workspace.
    let parts = [("a", true), ("", false), ("a", true), ("b", true), ("", true), ("b", true)];
    let of_part = |((leaves, has_scratch), part): ((&str, bool), u32)| {
        let first = bundle::Step { leaves: leaves.into(), ..step(&format!("first{part}")) };
        let workspace = (u32::from(has_scratch) * bundle::COUNTER_BYTES).into();
        let own = variant(&format!("p{}.only", part + 1), 1);
        Variant { steps: vec![first, step("main")], workspace, part, ..own }
    };
    let mut source = kernel(parts.into_iter().zip(0..).map(of_part).collect());
    source.builds[0].parts = vec![bundle::Part { elements: M, temporary_bytes: 0.into() }; 6];
    let device = fake::device(Limits::NONE);
    let (kernel, buffers) = (Kernel::load(&device, source).unwrap(), Buffers::new(&device));
    let workspace = device.alloc(1 << 20).unwrap();
    Call { workspace: Some(workspace.view()), ..buffers.call() }.launch(&kernel).unwrap();
    let seen = fake::launches(&device).into_iter().map(|it| it.name).filter(|it| it != "main");
    assert_eq!(Vec::from_iter(seen), ["first0", "first1", "first3", "first4", "first5"]);
}
