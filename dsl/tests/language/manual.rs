//! The manual's examples check.

use gemmc_dsl::Program;

const PAGES: [&str; 3] = [
    include_str!("../../../docs/language.md"),
    include_str!("../../../docs/layers.md"),
    include_str!("../../../docs/new-format.md"),
];

#[test]
fn each_page_is_a_program() {
    for page in PAGES {
        let blocks = page.split("```gemm").skip(1).map(|rest| rest.split("```").next().unwrap());
        let program = Program::from_text(&blocks.collect::<String>()).unwrap();
        assert!(!program.default_instances().is_empty());
    }
}

#[test]
fn every_standard_format_is_listed() {
    let page = include_str!("../../../docs/formats.md");
    for name in Program::standard_format_names() {
        assert!(["`", "<"].iter().any(|end| page.contains(&format!("`{name}{end}"))), "{name}");
    }
}
