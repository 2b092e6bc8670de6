use crate::lower::source::Source;
use crate::testing::instances;

#[test]
fn a_format_is_drawn_and_its_decoding_and_slowness_explained() {
    let explanations: Vec<String> = instances("linear")
        .iter()
        .map(|kernel| super::format(&Source::param(kernel, 1).analysis.format))
        .collect();
    let of = |name: &str| {
        explanations.iter().find(|it| it.starts_with(&format!("format {name}:"))).unwrap()
    };
    for (name, expected) in [
        ("q4_0", "format q4_0: 4.5 bits per weight"),
        ("q4_0", "blocks: a record of 18 bytes for 1 x 32 weights"),
        (
            "q4_0",
            "     2  |q k0           |q k16          |q k1           |q k17          |  q[n, b, j, h]: u4",
        ),
        (
            "q4_0",
            "value = scale * (code + zero)\n  code   = q   (an integer from 0 to 15)\n  zero   = -8\n",
        ),
        ("q6_k", "code   = hi << 4 | lo "),
        ("q6_k", "scale  = d * scale   (once for 16 along K)"),
        ("awq", "slow: a row of `qweight` is not one run of bytes along K; `repacked` cures that"),
        ("gptq", "each change within 4 along K; `repacked` cures that for `const` weights of two"),
        (
            "gptq_ordered",
            "zero   = -(qzeros.wrapping_add(286331153) >> 4 * i & 15)   (once for 128",
        ),
        ("wide12", "needs more than 10 bits"),
    ] {
        assert!(of(name).contains(expected), "no `{expected}` in\n{}", of(name));
    }
    assert!(!of("q4_k").contains("slow"));
}

#[test]
fn repacking_is_not_offered_for_codes_that_it_leaves_in_place() {
    let text = "format f { split k = [g, j: 32]; q[k, n]: u4; s[n, g]: f16; value = s * q[k = K - 1 - k]; }";
    let format = gemmc_dsl::Program::from_text(text).unwrap().format("f").unwrap();
    assert!(super::format(&format).ends_with("a row of `q` is not one run of bytes along K"));
}
