//! Files as people save them, and files that use each other.

use crate::programs::TOUR;
use gemmc_dsl::{Diagnostics, Program};
use std::path::Path;

fn parse(files: &[(&str, &str)]) -> Result<Program, Diagnostics> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("lib")).unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    Program::open(&folder.path().join(files[0].0))
}

fn as_saved_on_windows(text: &str) -> String {
    format!("\u{feff}/* déjà vu 行列 */{}", text.replace('\n', "\r\n").replace("    ", "\t"))
}

#[test]
fn line_ends_marks_tabs_and_accents_change_nothing() {
    let instances = |text: &str| {
        let mut kernels = parse(&[("a.gemm", text)]).unwrap().default_instances().to_vec();
        for rule in kernels.iter_mut().flat_map(|kernel| &mut kernel.schedule.rules) {
            (rule.span, rule.on) = Default::default();
        }
        // Each product has a copy of the schedule.
        let parts = kernels.iter_mut().flat_map(|kernel| &mut kernel.parts);
        for work in parts.map(|part| &mut part.work) {
            if let gemmc_dsl::model::Work::Product(product) = work {
                product.schedule.rules.clear();
            }
        }
        kernels
    };
    assert_eq!(instances(&as_saved_on_windows(TOUR)), instances(TOUR));
}

#[test]
fn an_error_after_accents_points_at_its_token() {
    let errors =
        Program::from_text(&as_saved_on_windows("\nfn f(é) {\n    é + oops\n}")).err().unwrap();
    assert!(errors.to_string().contains("<text>:3:6"), "{errors}");
    let errors = Program::from_text("// é\nfn f(é) { é § }").err().unwrap();
    assert!(errors.to_string().contains("`§`\n --> <text>:2:13"), "{errors}");
}

#[test]
fn a_file_is_used_once_and_relative_to_its_user() {
    let program = parse(&[
        ("a.gemm", "use \"lib/b.gemm\"; use \"./lib/c.gemm\"; format a { value = b(1) + c(1); }"),
        ("lib/b.gemm", "use \"c.gemm\"; use \"../a.gemm\"; fn b(x) { c(x) }"),
        ("lib/c.gemm", "use \"../lib/c.gemm\"; fn c(x) { x }"),
    ]);
    assert_eq!(program.unwrap().sources().len(), 3);
}

#[test]
fn a_used_file_does_not_see_its_user() {
    let errors =
        parse(&[("a.gemm", "use \"b.gemm\"; fn a(x) { x }"), ("b.gemm", "fn b(x) { a(x) }")]);
    let printed = errors.err().unwrap().to_string();
    assert!(printed.contains("b.gemm:1:11") && printed.contains("does not `use`"), "{printed}");
}

#[test]
fn an_unreadable_file_is_named() {
    let missing = Program::open(Path::new("no/such.gemm")).err().unwrap().to_string();
    assert!(missing.starts_with("error: cannot read `no/such.gemm`"), "{missing}");
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"// caf\xe9").unwrap();
    assert!(Program::open(file.path()).err().unwrap().to_string().contains("utf-8"));
}
