use super::{Repacking, layout};
use crate::arch::{SM_80, SM_90A, VULKAN};
use crate::decode::Lines;
use crate::lower::problem::Problem;
use crate::lower::source::Source;
use crate::testing::{Bench, instances, invented, kernels, random_matrix};
use crate::{Arch, plan_named};
use gemmc_bundle::{Arg, RepackError, RepackedBytes, Tensor};
use gemmc_dsl::model::{FieldDim, Format, Product};
use gemmc_dsl::reference::Decoder;
use gemmc_element::Elem;

fn values(format: &Format, [n, k]: [u64; 2], buffers: &[Vec<u8>]) -> Vec<u64> {
    let mut decoder = Decoder::new(format, n, k);
    let all = (0..n).flat_map(|row| decoder.row(row, buffers));
    all.map(|value| if value.is_nan() { !0 } else { value.to_bits() }).collect()
}

/// The device and the host agree, the values stay, and unpacking gives the bytes back.
fn check_conversions(kernel: &Product, arch: &Arch, shape: [u64; 2]) {
    let (name, declared) = (&kernel.name, Source::param(kernel, 1).analysis.format.clone());
    let layout = layout(&Problem::new(kernel, arch), 1).unwrap();
    let mut buffers = random_matrix(&declared, shape, 1);
    for (bytes, buffer) in buffers.iter_mut().zip(&declared.buffers) {
        let spare = buffer.bits.eval(shape[0], shape[1]).wrapping_neg() % 8;
        bytes.last_mut().into_iter().for_each(|last| *last &= 0xff >> spare);
    }
    let views: Vec<&[u8]> = buffers.iter().map(Vec::as_slice).collect();
    let repacked = layout.pack_bytes(&shape, &views).unwrap();
    let format = Repacking::of(kernel, 1).unwrap().format;
    if layout.conversion.sorting.is_none() {
        assert!(
            values(&format, shape, &repacked.buffers) == values(&declared, shape, &buffers),
            "{name}"
        );
    }
    assert!(layout.unpack_bytes(&repacked).unwrap() == buffers, "{name}");

    let declared_arg = |buffer| Arg::Buffer { tensor: Tensor::Param(1), buffer };
    let repacked_arg = |buffer| Arg::Repacked { param: 1, buffer };
    let sides: [(&dyn Fn(u32) -> Arg, _); 2] =
        [(&declared_arg, &buffers), (&repacked_arg, &repacked.buffers)];
    for (steps, from, to) in
        [(&layout.pack, sides[0], sides[1]), (&layout.unpack, sides[1], sides[0])]
    {
        let mut bench = Bench::new(&[1, shape[1], shape[0]]);
        from.1.iter().zip(0..).for_each(|(bytes, i)| bench.set(from.0(i), bytes));
        to.1.iter().zip(0..).for_each(|(bytes, i)| bench.set(to.0(i), &vec![0xa5; bytes.len()]));
        steps.iter().for_each(|step| {
            bench.run_stored(step).unwrap_or_else(|fault| panic!("{name}: {fault}"))
        });
        assert!(to.1.iter().zip(0..).all(|(bytes, i)| bench.get(&to.0(i)) == *bytes), "{name}");
    }
}

#[test]
fn conversions_keep_every_value_and_can_be_undone() {
    instances("repacked_half")
        .iter()
        .for_each(|kernel| check_conversions(kernel, &SM_80, [19, 259]));
    instances("repacked_bytes")
        .iter()
        .for_each(|kernel| check_conversions(kernel, &VULKAN, [9, 131]));
    invented("repacked_half", 30)
        .iter()
        .for_each(|kernel| check_conversions(kernel, &VULKAN, [17, 261]));
}

#[test]
fn a_layout_is_lines_of_aligned_records_and_at_most_3_percent_larger() {
    for kernel in [instances("repacked_half"), instances("repacked_bytes")].concat() {
        let problem = Problem::new(&kernel, &SM_80);
        let sources = [&Source::param(&kernel, 1), &problem.dots[0][1]];
        let [declared, repacked] =
            sources.map(|source| Bench::new(&[1, 4096, 4096]).eval(&source.bytes()));
        assert!(repacked * 100 <= declared * 103, "{}", kernel.name);
        // No record can hold a row's share of bytes that run on from one row into the next.
        if sources[0].analysis.format.fields[0].dims.iter().any(FieldDim::is_flat) {
            assert_eq!(repacked, declared, "{}", kernel.name);
            continue;
        }
        let Lines { rows, unit_bits, .. } = sources[1].lines(0, kernel.summed).unwrap();
        assert_eq!((rows, unit_bits % 128), (16, 0), "{}", kernel.name);
    }
}

#[test]
fn cached_bytes_carry_their_layout_and_are_checked() {
    let kernels = instances("repacked_half");
    let [first, second] = [0, 1].map(|i| layout(&Problem::new(&kernels[i], &SM_80), 1).unwrap());
    let declared = random_matrix(&Source::param(&kernels[0], 1).analysis.format, [6, 128], 0);
    let repacked = first.pack_bytes(&[2, 3, 128], &[&declared[0]]).unwrap();
    let bytes = repacked.to_bytes();
    assert_eq!(RepackedBytes::from_bytes(&bytes).as_ref(), Ok(&repacked));
    assert_eq!(first.unpack_bytes(&repacked).as_ref(), Ok(&declared));
    assert_eq!(RepackedBytes::from_bytes(&bytes[..bytes.len() - 1]), Err(RepackError::Damaged));
    assert!(matches!(second.unpack_bytes(&repacked), Err(RepackError::Layout { .. })));
    assert!(matches!(first.pack_bytes(&[7, 128], &[&declared[0]]), Err(RepackError::Sizes { .. })));
}

#[test]
fn sorted_weights_are_right_whether_or_not_their_groups_fill_runs() {
    let kernel =
        kernels("repacked_half").into_iter().find(|it| it.name.ends_with("<gptq>")).unwrap();
    let (format, [n, k]) =
        (Source::param(kernel.product().unwrap(), 1).analysis.format.clone(), [19, 300]);
    let build =
        plan_named(&kernel, &SM_90A, &Default::default(), &|name| name == "tiled.general").unwrap();
    let (layout, variant) = (&build.layouts[0], &build.variants[0]);
    for is_regular in [false, true] {
        let mut declared = random_matrix(&format, [n, k], 2);
        if is_regular {
            declared[3] =
                (0..k as u32).flat_map(|i| (i * 7 % k as u32 / 128).to_le_bytes()).collect();
        }
        let views: Vec<&[u8]> = declared.iter().map(Vec::as_slice).collect();
        let repacked = layout.pack_bytes(&[n, k], &views).unwrap().buffers;
        assert_eq!(repacked.last().unwrap()[0], u8::from(!is_regular));

        let (mut bench, x) = (Bench::new(&[1, k, n]), |i: u64| (i % 5) as f64 - 2.0);
        let halves = (0..k).flat_map(|i| (Elem::F16.encode(x(i)) as u16).to_le_bytes());
        bench.set(Arg::Buffer { tensor: Tensor::Param(0), buffer: 0 }, &halves.collect::<Vec<_>>());
        repacked
            .iter()
            .zip(0..)
            .for_each(|(it, buffer)| bench.set(Arg::Repacked { param: 1, buffer }, it));
        let result = Arg::Buffer { tensor: Tensor::Result(0), buffer: 0 };
        bench.set(result.clone(), &vec![0xff; 2 * n as usize]);
        bench.set(Arg::Workspace, &vec![0; bench.eval(&variant.workspace) as usize]);
        variant.steps.iter().for_each(|step| bench.run_stored(step).unwrap());
        for (&found, row) in bench.get(&result).as_chunks().0.iter().zip(0..) {
            let weights = Decoder::new(&format, n, k).row(row, &declared);
            let expected: f64 = weights.iter().zip(0..).map(|(weight, i)| weight * x(i)).sum();
            let found = Elem::F16.decode(u16::from_le_bytes(found).into());
            assert!((found - expected).abs() < 0.2, "row {row} is {found}, not {expected}");
        }
    }
}
