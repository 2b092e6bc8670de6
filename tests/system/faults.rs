//! Faults that other GEMM libraries shipped, each as a small product worked out by hand.

use crate::rig::{Case, affordable, compile, devices, fast_devices};
use gemmc_harness::NamedDevice;
use gemmc_harness::data::Data;

/// The code that stands for 1 where a format subtracts 8.
const ONE: f64 = 9.0;

#[test]
fn the_last_columns_are_written() {
    let sizes = "M=1,N=4,32,33,96,K=1024";
    let case = |spec| Case::with(spec, affordable(compile(spec, &devices(spec))));
    case("product<f16, autoround<32>>").set("w.qweight", ONE).gives(sizes, |_| 1024.0);
    let transposed = case("product<f16, gptq_v2_ordered<32>>");
    transposed.set("w.qzeros", 0.0).gives(sizes, |_| 1024.0);
}

#[test]
fn the_tail_of_k_is_bounded_for_few_rows_and_for_many() {
    Case::of("product<f16, nvfp4_modelopt>").gives("M=1,50,N=32,K=48", |_| 48.0);
}

#[test]
fn k_need_not_be_a_multiple_of_128() {
    for spec in ["product<f16, autoround<64>>", "packed<f16, autoround<64>>"] {
        Case::of(spec).set("w.qweight", ONE).gives("M=3,N=48,K=192", |_| 192.0);
    }
}

#[test]
fn nothing_is_read_past_the_last_row() {
    Case::of("product<f16, q4_0>").set("w.q", ONE).gives("M=1,9,N=3,K=128", |_| 128.0);
}

#[test]
fn a_split_narrower_than_the_tile_keeps_to_itself() {
    Case::of("product<f16, nvfp4_modelopt, tile = [16, 16, 32], split_k = 4>")
        .vary("w.weight_scale", |at| at[1] as f64 + 1.0)
        .gives("M=16,N=16,K=64", |_| 160.0);
}

#[test]
fn a_tile_deeper_than_a_block_uses_each_scale() {
    Case::of("product<e4m3, fp8_block<32>, tile = [16, 16, 64]>")
        .vary("w.weight_scale_inv", |at| [1.0, 8.0][at[1] as usize])
        .gives("M=16,N=16,K=64", |_| 288.0);
}

#[test]
fn sums_pass_the_range_of_f16() {
    for spec in ["product<f16, f16>", "product<f16, q8_0>"] {
        let case = Case::of(spec).set("x", 64.0).set("w", 32.0).set("w.q", 32.0);
        case.gives("M=1,16,N=16,K=64", |_| 131072.0);
    }
}

#[test]
fn an_infinite_weight_stays_infinite() {
    for spec in ["product<f16, f16>", "product<bf16, bf16>"] {
        Case::of(spec).vary("w", |at| if at == [1, 0] { f64::INFINITY } else { 1.0 }).gives(
            "M=1,3,N=16,K=160",
            |out| {
                if out.indices[1] == 1.0 { f64::INFINITY } else { out.depth }
            },
        );
    }
}

#[test]
fn the_greatest_codes_and_scales_do_not_overflow() {
    for (spec, sign) in [("quantized<q4_k>", 1.0), ("quantized<q4_k>", -1.0)] {
        let case = Case::of(spec).set("w.dmin", 0.0).set("w.packed", 255.0).set("w.q", 15.0);
        case.set("x", 127.0 * sign).gives_only("M=1,N=1,K=256", |_| 30723840.0 * sign);
    }
}

#[test]
fn the_least_and_greatest_e8m0_bytes_are_a_number_and_nan() {
    for (scale, expected) in [(2f64.powi(-127), 0.25), (f64::NAN, f64::NAN)] {
        let case = Case::of("product<bf16, mxfp4_planar>").set("x", 2f64.powi(120));
        case.set("w.scales", scale).gives_only("M=1,N=1,K=32", |_| expected);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_routing_pass_takes_more_than_65535_rows_on_a_gpu() {
    Case::on("routed<q8_0>", &fast_devices())
        .vary("ids", |at| at[1] as f64)
        .gives("T=8191,8192,S=8,E=8,N=1,K=32", |_| 32.0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_grid_of_more_than_65535_blocks_is_folded_on_a_gpu() {
    let long = 65535 * 32 + 1;
    for (axis, sizes) in
        [format!("B={long},M=1,N=1"), format!("B=1,M={long},N=1")].iter().enumerate()
    {
        Case::on("batched<f32>", &fast_devices())
            .vary("x", move |at| (at[axis] % 251) as f64)
            .set("w", 2.0)
            .gives_only(&format!("{sizes},K=1"), |out| 2.0 * (out.indices[axis] % 251.0));
    }
    Case::on("batched<f32>", &fast_devices())
        .vary("w", |at| (at[1] % 251) as f64)
        .gives_only(&format!("B=1,M=1,N={long},K=1"), |out| out.indices[2] % 251.0);
}

#[test]
fn odd_strides_and_addresses_work() {
    let awkward = Case::of("product<f16, f16>").placed(|placement| {
        placement.set_pitch(0, 35);
        placement.shift(0, 2);
        placement.shift(1, 2);
    });
    awkward.gives("M=2,N=3,K=33", |_| 33.0);
    Case::of("product<f16, q8_0>").gives("M=2,N=3,K=32", |_| 32.0);
}

#[test]
fn a_dimension_of_size_one_may_have_any_stride() {
    let last_row = Case::of("plain").placed(|placement| {
        placement.set_pitch(0, 512);
        placement.shift(0, 7 * 64 * 4);
    });
    last_row.gives("M=1,N=32,K=64", |_| 64.0);
}

#[test]
fn a_thousand_launches_agree() {
    let case = Case::of("packed<f16, autoround>").launched(1000);
    case.passes("M=16,N=256,K=512", Data::Exact);
}

#[test]
fn no_stage_is_overwritten_before_it_is_read() {
    Case::of("product<f16, f16, tile = [16, 16, 32], stages = 1 | 2 | 3 | 4>")
        .vary("w", |at| (at[1] / 32 + 1) as f64)
        .gives("M=16,N=16,K=32,64,96,128,160,192,224,256,288", |out| {
            let steps = out.depth / 32.0;
            16.0 * steps * (steps + 1.0)
        });
}

#[test]
fn routed_rows_land_in_place_for_any_number_of_processors() {
    let expert = |token: f64| [0.0, 1.0, 3.0][usize::from(token > 0.0) + usize::from(token > 17.0)];
    let spec = "routed<q4_0>";
    for processors in [3, 7, 82] {
        Case::with(spec, affordable(compile(spec, &devices(spec))))
            .vary("w.q", |at| ONE + at[0] as f64)
            .vary("ids", move |at| expert(at[0] as f64))
            .placed(move |placement| placement.processors = Some(processors))
            .gives_only("T=21,S=1,E=4,N=32,K=1024", |out| 1024.0 * (expert(out.indices[0]) + 1.0));
    }
}

#[test]
fn the_epilogue_is_applied_once_after_the_whole_sum() {
    let case = Case::of("biased<bf16, split_k = 1 | 4>").set("bias", -250.0);
    case.gives("M=17,N=17,24,K=256", |_| 6.0);
}

#[test]
fn an_input_in_a_branch_not_taken_does_not_leak() {
    let case = Case::of("accumulate").set("c", f64::NAN).set("beta", 0.0);
    case.gives("M=17,N=17,K=32", |_| 32.0);
}

#[test]
fn the_result_may_overwrite_an_epilogue_input() {
    let case = Case::of("accumulate").set("c", 5.0).placed(|placement| placement.overwrite(2));
    case.gives("M=4,N=4,K=32", |_| 37.0);
}

#[test]
fn an_id_out_of_range_selects_zeros() {
    Case::of("routed<f16>")
        .vary("w", |at| at[0] as f64 + 1.0)
        .vary("ids", |at| [0.0, -1.0, 1.0, 2.0, i32::MAX.into(), i32::MIN.into()][at[0] as usize])
        .gives("T=6,S=1,E=2,N=16,K=128", |out| {
            [128.0, 0.0, 256.0, 0.0, 0.0, 0.0][out.indices[0] as usize]
        });
}

#[test]
fn empty_products_and_experts_have_defined_results() {
    Case::of("biased<f16>").set("bias", 3.0).gives("M=0,4,N=0,4,K=0", |_| 3.0);
    Case::of("batched<f16>").gives("B=0,2,M=2,N=3,K=8", |_| 8.0);
    Case::of("routed<f16>").gives("T=0,2,S=1,E=3,N=4,K=32", |_| 32.0);
}

#[test]
fn one_expert_of_many_may_take_every_token() {
    Case::of("routed<f16>").set("ids", 511.0).gives_only("T=513,S=1,E=512,N=8,K=32", |_| 32.0);
}

#[test]
#[ignore = "needs a GPU"]
fn one_expert_of_many_may_take_thousands_of_tokens_on_a_gpu() {
    let case = Case::on("routed<f16>", &fast_devices()).set("ids", 511.0);
    case.gives("T=4097,S=1,E=512,N=8,K=32", |_| 32.0);
}

#[test]
fn tokens_find_their_experts_among_more_than_a_subgroup_has_lanes() {
    let expert = |token: f64| if token % 3.0 == 0.0 { 40.0 } else { token * 7.0 % 69.0 };
    Case::of("routed<f16>")
        .vary("w", |at| at[0] as f64 + 1.0)
        .vary("ids", move |at| expert(at[0] as f64))
        .gives_only("T=70,S=1,E=69,N=2,K=32", |out| 32.0 * (expert(out.indices[0]) + 1.0));
}

#[test]
fn any_subgroup_size_works() {
    let simulator = |size| NamedDevice::open(&format!("sim:vulkan1_2:{size}")).unwrap();
    Case::on("product<f16, f16>", &[4, 8, 16, 32, 64, 128].map(simulator))
        .vary("x", |at| at[0] as f64 + 1.0)
        .vary("w", |at| at[0] as f64 + 1.0)
        .gives_only("M=45,N=64,K=128", |out| {
            128.0 * (out.indices[0] + 1.0) * (out.indices[1] + 1.0)
        });
}
