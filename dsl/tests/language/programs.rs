//! What valid programs mean.

use gemmc_dsl::Program;
use gemmc_dsl::model::{Knobs, Precision, Type};
use gemmc_element::Elem;

pub const TOUR: &str = include_str!("tour.gemm");

#[test]
fn the_tour_lists_its_instances() {
    let program = Program::from_text(TOUR).unwrap();
    let names: Vec<_> = program.default_instances().iter().map(|kernel| &kernel.name).collect();
    assert_eq!(names[..3], ["linear<q4_0>", "linear<q8_0>", "linear<q4_k>"]);
    assert_eq!(names.len(), 11);
    assert_eq!(program.default_instances()[0].doc, "A linear layer.\nWith a bias.");
}

#[test]
fn every_standard_format_checks() {
    let program = Program::from_text("").unwrap();
    for name in Program::standard_format_names() {
        assert_eq!(program.format(name).unwrap().name, name);
    }
}

#[test]
fn instances_have_one_name_however_they_are_written() {
    let program = Program::from_text(TOUR).unwrap();
    for (written, name) in [
        ("linear < W = awq<128> >", "linear<awq>"),
        ("linear<mlx<CODE = u3>>", "linear<mlx<u3>>"),
        ("linear<mlx<u4, 64, bf16>>", "linear<mlx<SCALE = bf16>>"),
        ("linear<gptq_v2<32>>", "linear<gptq_v2<32>>"),
        ("linear<f16>", "linear<f16>"),
    ] {
        assert_eq!(program.instance(written).unwrap().name, name);
        assert_eq!(program.instance(name).unwrap(), program.instance(written).unwrap());
    }
    assert_eq!(program.instances("speech").unwrap().len(), 3);
}

#[test]
fn parameters_give_every_combination() {
    let text = "kernel a<T in [f16, bf16], G in [32, 64]>(x: T[M, K], w: awq<G>[N, K]) -> T[M, N] {
        dot(quantize(x, i8, G), w)
    }";
    let program = Program::from_text(text).unwrap();
    let names: Vec<_> = program.default_instances().iter().map(|kernel| &kernel.name).collect();
    assert_eq!(names, ["a<f16, 32>", "a<f16, 64>", "a<bf16, 32>", "a<bf16, 64>"]);
}

#[test]
fn knobs_replace_the_rules_but_not_batch_invariance() {
    let text = TOUR.replace("schedule linear {", "schedule linear { batch_invariant = true;");
    let program = Program::from_text(&text).unwrap();
    let declared = program.instance("linear<q6_k>").unwrap().schedule;
    assert_eq!(
        declared.rules.iter().map(|rule| rule.variants.len()).collect::<Vec<_>>(),
        [3, 2, 1]
    );
    let custom =
        program.instance("linear<q6_k, tile = [16, 64, 256], split_k = 4>").unwrap().schedule;
    let knobs = Knobs { tile: Some([16, 64, 256]), split_k: Some(4), ..Knobs::default() };
    assert!(
        custom.batch_invariant && custom.rules.len() == 1 && custom.rules[0].variants == [knobs]
    );
}

#[test]
fn the_first_row_that_fits_sets_the_precision() {
    for (x, w, product, precision) in [
        ("f32", "f32", "x as tf32, w", Precision::Cast(Elem::TF32)),
        ("f32", "q4_0", "x, w as bf16", Precision::Cast(Elem::BF16)),
        ("f32", "q4_0", "x, w", Precision::Single),
        ("f16", "bf16", "x, w", Precision::Single),
        ("bf16", "e4m3", "x, w", Precision::Half(Elem::BF16)),
        ("f32", "f16", "quantize(x, i8, K), w", Precision::Half(Elem::F16)),
        ("f32", "q8_0", "quantize(x, i8, 32), w", Precision::Codes),
        ("q8_0", "i8", "x, w", Precision::Codes),
    ] {
        let text =
            format!("kernel a(x: {x}[M, K], w: {w}[N, K]) -> f32[M, N] {{ dot({product}) }}");
        assert_eq!(
            Program::from_text(&text).unwrap().default_instances()[0].product().unwrap().dots[0]
                .precision,
            precision
        );
    }
}

#[test]
fn shadowing_a_standard_item_leaves_the_others_alone() {
    let text = "table iq4_values[1]: u8 = [7]; format gptq { value = iq4_values[0]; }";
    let (program, plain) = (Program::from_text(text).unwrap(), Program::from_text("").unwrap());
    assert_eq!(program.format("gptq").unwrap().tables[0].entries, [7]);
    for name in ["iq4_nl", "gptq_v2"] {
        assert_eq!(program.format(name).unwrap(), plain.format(name).unwrap());
    }
}

#[test]
fn alignment_is_the_widest_field_that_the_record_allows() {
    for (buffer, align) in [
        ("a[n, k]: u4;", 1),
        ("a[n, k]: u24;", 1),
        ("a: f32;", 4),
        ("a[n] { d: f32, e: u16 }", 2),
        ("a[n] { d: f16, e: u8 }", 1),
        ("a[n] { d: f32, q[k]: i8 }", 1),
        ("a[n] { d: f32, q[k]: f16 }", 2),
    ] {
        let program = Program::from_text(&format!("format f {{ {buffer} value = 1; }}")).unwrap();
        assert_eq!(program.format("f").unwrap().buffers[0].align, align, "{buffer}");
    }
}

#[test]
fn ranges_count_only_the_branch_taken() {
    for (value, min, max) in [
        ("if j < 4 { p[j] } else { p[j - 4] >> j }", 0, 255),
        ("if j >= 4 && p[j - 4] > 0 { 1 } else { 2 }", 1, 2),
        ("if q < 8 { q } else { q - 16 }", -8, 7),
        ("if q == 0 { 0 } else { 1 << (q - 1) }", 0, 1 << 14),
        ("if k < 4 { p[k] } else { 0 }", 0, 255),
        ("w >> 4 * j & 15", 0, 15),
        ("w as i8", -128, 127),
        ("p[q]", 0, 255),
    ] {
        let text = format!(
            "format f {{ split k = [b, j: 8]; p[4]: u8; q[k]: u4; w[b]: u32; value = {value}; }}"
        );
        let format = Program::from_text(&text).unwrap().format("f").unwrap();
        assert_eq!(format.value[format.value.root].ty, Type::Int { min, max }, "{value}");
    }
}

#[test]
fn what_grows_with_the_matrix_is_checked_at_launch() {
    let allows = |body: &str, n, k| {
        let format =
            Program::from_text(&format!("format f {{ {body} }}")).unwrap().format("f").unwrap();
        format.limits.iter().all(|limit| limit.holds(n, k))
    };
    assert!(
        allows("value = n * K + k;", 50_000, 50_000)
            && !allows("value = n * K + k;", 70_000, 70_000)
    );
    let bounded = "split k = [a: 4, b: 8]; q[32]: u8; value = q[k];";
    assert!(allows(bounded, 9, 32) && !allows(bounded, 9, 33));
}

/// Tuning files hold a hash of this text, so it may never change.
#[test]
fn an_instance_s_source_is_the_tokens_of_what_it_uses() {
    let text = "
        /// A comment.
        kernel k<W in [own, q4_0]>(x: f16[M, K], w: W[N, K]) -> f16[M, N] { twice(dot(x, w)) }
        kernel other(x: f16[M, K], w: f16[N, K]) -> f16[M, N] { dot(x, w) } // Another.
        schedule k { only { split_k = 2; } }
        fn twice(v) { 2.0*v }
        table t[2]: f16 = [-1, 1];
        format own { split k = [g, j: 8]; /** Codes. */ q[n, k]: u1; value = t[q]; }";
    let program = Program::from_text(text).unwrap();
    let shared = "fn twice ( v ) { 2.0 * v }";
    let kernel = "kernel k < W in > ( x : f16 [ M , K ] , w : W [ N , K ] ) - > f16 [ M , N ] \
        { twice ( dot ( x , w ) ) }\nschedule k { only { split_k = 2 ; } }";
    assert_eq!(program.source_of("k<q4_0>"), format!("k < q4_0 >\n{shared}\n{kernel}"));
    let own = "format own { split k = [ g , j : 8 ] ; q [ n , k ] : u1 ; value = t [ q ] ; }";
    let table = "table t [ 2 ] : f16 = [ - 1 , 1 ] ;";
    assert_eq!(
        program.source_of("k<own>"),
        format!("k < own >\n{shared}\n{own}\n{kernel}\n{table}")
    );
}
