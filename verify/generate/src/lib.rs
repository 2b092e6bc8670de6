//! Invents `.gemm` text from a seed, and shrinks it while it keeps some property.
//!
//! ```
//! use gemmc_generate::{Choices, format, program, shrink};
//!
//! let text = format(&Choices::new(7), "invented");
//! gemmc_dsl::Program::from_text(&text)?.format("invented")?;
//!
//! let has_table = |text: &str| text.contains("table");
//! let mut all = (0..).map(Choices::new);
//! let found = all.find(|choices| has_table(&program(choices))).unwrap();
//! assert!(shrink(found, program, has_table).lines().count() < 12);
//! # Ok::<(), gemmc_dsl::Diagnostics>(())
//! ```

mod choices;
mod format;
mod kernel;
mod layer;
mod layout;
mod schedule;

pub use choices::{Choices, shrink};

/// The name of a [`program`]'s one kernel.
pub const KERNEL: &str = "invented";

/// A format called `name`, after the tables that it reads.
pub fn format(choices: &Choices, name: &str) -> String {
    format::declare(&choices.scope(name), name)
}

/// Whether the [`program`] is a layer, and not one product with its epilogue.
pub fn is_layer(choices: &Choices) -> bool {
    choices.scope("layer").chance("chosen", 25)
}

/// A kernel, with its formats and perhaps a schedule. A target may refuse the schedule.
pub fn program(choices: &Choices) -> String {
    let kernel = match is_layer(choices) {
        true => layer::declare(&choices.scope("layer")),
        false => kernel::declare(&choices.scope("kernel")),
    };
    let has_rows = kernel.contains('M');
    let has_columns = kernel.contains(", N]") || kernel.contains("[N,") || !is_layer(choices);
    kernel + &schedule::declare(&choices.scope("schedule"), has_rows, has_columns)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_program_passes_the_checker() {
        for text in (0..400).map(|seed| program(&Choices::new(seed))) {
            if let Err(errors) = gemmc_dsl::Program::from_text(&text) {
                panic!("{text}\n{errors}");
            }
        }
    }

    #[test]
    fn shrinking_keeps_only_what_is_asked_for() {
        let is_wanted = |text: &str| text.contains("w[ids]") && text.contains("split_k");
        let found = (0..).map(Choices::new).find(|choices| is_wanted(&program(choices))).unwrap();
        let wanted = "\
kernel invented(x: f16[M, K], w: f16[E, N, K], ids: i32[M]) -> f32[M, N] {
    dot(x, w[ids])
}

schedule invented {
    rule { split_k = 2; }
}
";
        assert_eq!(shrink(found, program, is_wanted), wanted);
    }
}
