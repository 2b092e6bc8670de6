//! An invented schedule: one rule, with any of the knobs.

use crate::KERNEL;
use crate::choices::Scope;

pub fn declare(scope: &Scope, has_rows: bool, has_columns: bool) -> String {
    let invariant = scope.chance("invariant", 5).then(|| "batch_invariant = true;".into());
    let rule = scope.chance("rule", 40).then(|| rule(scope, has_rows, has_columns));
    let lines: Vec<String> = invariant.into_iter().chain(rule).collect();
    if lines.is_empty() {
        return String::new();
    }
    format!("\nschedule {KERNEL} {{\n    {}\n}}\n", lines.join("\n    "))
}

fn rule(scope: &Scope, has_rows: bool, has_columns: bool) -> String {
    let knob = |name: &str, percent, values: &[&str]| {
        let value = scope.chance(name, percent).then(|| scope.part(name).pick("value", values))?;
        Some(format!("{name} = {value};"))
    };
    let tile = scope.chance("tile", 60).then(|| {
        let rows = scope.pick("rows", &[16, 8, 1, 4, 32, 64, 128, 2, 48]);
        let columns = scope.pick("columns", &[16, 32, 64, 128, 8, 4, 96]);
        let depth = scope.pick("depth", &[32, 64, 128, 256, 16, 8, 96]);
        format!("tile = [{rows}, {columns}, {depth}];")
    });
    let knobs = [
        tile,
        knob("split_k", 50, &["2", "1", "3", "4", "5", "8", "13"]),
        knob("warps", 25, &["4", "1", "2", "8"]),
        knob("stages", 35, &["2", "0", "1", "3", "4", "5"]),
        knob("cluster", 4, &["1", "2"]),
        knob("unit", 25, &["fma", "matrix", "dot4"]),
    ];
    let knobs: Vec<String> = knobs.into_iter().flatten().collect();
    let few_rows = if has_rows { " when M <= 8" } else { "" };
    let conditions =
        [(8, ""), (4, few_rows), (1, " when N % 8 == 0"), (1, " when K == 256 && N > 3")];
    format!(
        "rule{} {{ {} }}",
        scope.weighted("when", &conditions[..if has_columns { 4 } else { 2 }]),
        knobs.join(" ")
    )
}
