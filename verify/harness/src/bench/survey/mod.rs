//! The survey: products of real models, each with its own types, set beside a floor and llama.cpp.

mod floor;
mod summary;

pub(super) use floor::Floor;
pub(crate) use summary::Ratio;
pub use summary::Summary;

use super::suite::{NT, Product};
use crate::Result;
use crate::roles::Roles;
use gemmc_dsl::Program;
use gemmc_dsl::model::{Kernel, Storage};
use std::sync::LazyLock;

/// The card on which llama.cpp's CUDA kernels were timed, and their version.
const PEER_CARD: &str = "NVIDIA H100 80GB HBM3";
pub(crate) const PEER: &str = "llama.cpp f5e6915";

/// A line of `cases.csv`.
pub(super) struct Case {
    /// Such as `gpt2 qkv`.
    pub layer: String,
    /// Of the activations and the weights, as a parameter's type is written.
    types: [&'static str; 2],
    pub product: Product,
    llama_cpp_us: Option<f64>,
}

pub(super) static CASES: LazyLock<Vec<Case>> = LazyLock::new(|| {
    let lines = include_str!("cases.csv").lines().skip(1);
    lines.map(|line| Case::parse(line).expect("every line is a case")).collect()
});

impl Case {
    fn parse(line: &'static str) -> Option<Case> {
        let [model, role, x, w, m, n, k, peer] = Vec::from_iter(line.split(','))[..] else {
            return None;
        };
        Some(Case {
            layer: format!("{model} {role}"),
            types: [x, w],
            product: Product::new(m.parse().ok()?, n.parse().ok()?, k.parse().ok()?, NT),
            llama_cpp_us: peer.parse().ok(),
        })
    }

    /// Those whose types are the operands' of `kernel`.
    pub fn all_for(kernel: &Kernel) -> impl Iterator<Item = &'static Case> {
        let name = |param: usize| match &kernel.params[param].storage {
            Storage::Dense(elem) => elem.to_string(),
            Storage::Packed { format, repacked } => {
                let name = format.name.split('<').next().unwrap_or_default();
                format!("{}{name}", if *repacked { "repacked " } else { "" })
            }
        };
        let product = kernel.product().filter(|product| product.dots.len() == 1);
        let types = product.map(|product| Roles::of(product).operands.map(name));
        CASES.iter().filter(move |case| types.as_ref().is_some_and(|types| case.types == *types))
    }

    /// llama.cpp's time, which says nothing of another card.
    pub fn llama_cpp_us(&self, card: &str) -> Option<f64> {
        self.llama_cpp_us.filter(|_| card == PEER_CARD)
    }

    fn instance(&self) -> String {
        let [x, w] = self.types;
        match w.strip_prefix("repacked ") {
            Some(w) => format!("linear_repacked<{x}, {w}>"),
            None => format!("linear<{x}, {w}>"),
        }
    }
}

/// The survey's own kernels, and each instance of them that it has cases for.
pub fn program() -> Result<(Program, Vec<Kernel>)> {
    let text = include_str!("kernels.gemm");
    let program = Program::from_text(text).map_err(gemmc_build::Error::from)?;
    let mut specs = Vec::from_iter(CASES.iter().map(Case::instance));
    specs.sort_unstable();
    specs.dedup();
    let kernels = gemmc_build::instances(&program, &specs)?;
    Ok((program, kernels))
}

#[test]
fn every_case_has_one_kernel_and_llama_cpp_counts_only_on_its_card() {
    let kernels = program().unwrap().1;
    let fitting = kernels.iter().map(|kernel| super::Suite::Survey.dims_for(kernel, &[]).len());
    assert_eq!([fitting.sum(), CASES.len()], [340; 2]);
    let timed = |card| CASES.iter().filter_map(|case| case.llama_cpp_us(card)).count();
    assert_eq!([PEER_CARD, "NVIDIA H200"].map(timed), [234, 0]);
}
