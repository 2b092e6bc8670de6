//! The standard suites of shapes, and how each fits a kernel.

use super::survey;
use crate::dims::DimList;
use crate::roles::{Extents, Roles};
use crate::{Error, Result};
use gemmc_dsl::model::{DimId, Kernel, Storage};
use std::str::FromStr;

/// (N, K) of the weights of `decode` and `prefill`.
const LAYERS: [(u64, u64); 5] =
    [(17408, 5120), (5120, 8704), (5120, 5120), (4096, 14336), (14336, 4096)];

/// For each operand, whether K is its contiguous dimension.
pub(crate) type Transposes = [bool; 2];
pub(crate) const NN: Transposes = [true, false];
pub(crate) const NT: Transposes = [true, true];
const TN: Transposes = [false, false];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suite {
    Decode,
    Prefill,
    Speech,
    Dense,
    Moe,
    Survey,
}

/// A product that is not yet any kernel's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Product {
    /// When routed, `m` counts tokens.
    pub extents: Extents,
    /// For each operand, whether K is its contiguous dimension.
    pub transposes: [bool; 2],
    /// The experts, and how many of them each token takes.
    pub routing: Option<[u64; 2]>,
}

impl Product {
    pub fn new(m: u64, n: u64, k: u64, transposes: [bool; 2]) -> Product {
        Product { extents: Extents { batch: 1, m, n, k }, transposes, routing: None }
    }

    pub fn batched(self, batch: u64) -> Product {
        Product { extents: Extents { batch, ..self.extents }, ..self }
    }

    /// The sizes of a kernel's dimensions at which it computes this, if it can.
    pub fn dims_for(&self, kernel: &Kernel) -> Option<Vec<u64>> {
        let roles = Roles::of(kernel.product()?);
        let Extents { batch, m, n, k } = self.extents;
        if roles.sums_along_rows != self.transposes
            || roles.experts.is_some() != self.routing.is_some()
        {
            return None;
        }
        let mut dims = vec![1; kernel.dims.len()];
        let mut assign = |ids: &[DimId], size| match ids.first() {
            Some(&outermost) => dims.get_mut(outermost).map(|dim| *dim = size),
            None => (size == 1).then_some(()),
        };
        assign(&[roles.summed], k)?;
        assign(&roles.columns, n)?;
        assign(&roles.batches, batch)?;
        match (self.routing, &roles.rows[..]) {
            (Some([_, taken]), [tokens, slots, ..]) => {
                assign(&[*tokens], m).and(assign(&[*slots], taken))?
            }
            (routing, rows) => assign(rows, m * routing.map_or(1, |[_, taken]| taken))?,
        }
        assign(roles.experts.as_slice(), self.routing.map_or(1, |[experts, _]| experts))?;
        Some(dims)
    }
}

impl FromStr for Suite {
    type Err = String;

    fn from_str(name: &str) -> Result<Suite, String> {
        let found = Suite::ALL.into_iter().find(|(known, _)| *known == name);
        let names = || Suite::ALL.map(|(name, _)| name).join(", ");
        found.map(|(_, suite)| suite).ok_or_else(|| format!("the suites are {}", names()))
    }
}

fn linear(layers: &[(u64, u64)], rows: &[u64]) -> Vec<Product> {
    layers.iter().flat_map(|&(n, k)| rows.iter().map(move |&m| Product::new(m, n, k, NT))).collect()
}

impl Suite {
    pub const ALL: [(&'static str, Suite); 6] = [
        ("decode", Suite::Decode),
        ("prefill", Suite::Prefill),
        ("speech", Suite::Speech),
        ("dense", Suite::Dense),
        ("moe", Suite::Moe),
        ("survey", Suite::Survey),
    ];

    /// Its cases for the types of `kernel`.
    fn products(self, kernel: &Kernel) -> Vec<Product> {
        let Some(product) = kernel.product() else { return Vec::new() };
        let is_eight_bit = product.dots[0].operands.iter().all(|operand| {
            matches!(kernel.params[operand.param].storage, Storage::Dense(elem) if elem.bits() == 8)
        });
        let squares = |transposes| {
            [1024, 2048, 4096, 8192].map(|size| Product::new(size, size, size, transposes))
        };
        match self {
            Suite::Decode => linear(&LAYERS, &[1, 5, 8, 16, 32, 64]),
            Suite::Prefill => linear(&LAYERS, &[512, 4096]),
            Suite::Speech => {
                let layers = linear(&[(1280, 1280), (5120, 1280), (1280, 5120)], &[1, 4, 1500]);
                [layers, linear(&[(51866, 1280)], &[1, 4])].concat()
            }
            Suite::Dense if is_eight_bit => squares(NT).into(),
            Suite::Dense => {
                let tall = linear(&[(1408, 512), (512, 1408), (512, 512), (4096, 512)], &[65536]);
                let others =
                    [Product::new(65536, 1408, 512, NN), Product::new(512, 1408, 65536, TN)];
                [&squares(NN)[..], &tall, &others].concat()
            }
            Suite::Moe => {
                let batched =
                    [(11008, 4096), (128, 256)].map(|(n, k)| Product::new(1, n, k, NN).batched(8));
                let routed = linear(&[(2880, 2880)], &[1, 16, 2048]).into_iter();
                routed
                    .map(|product| Product { routing: Some([32, 4]), ..product })
                    .chain(batched)
                    .collect()
            }
            Suite::Survey => survey::Case::all_for(kernel).map(|case| case.product).collect(),
        }
    }

    /// Whether a kernel that nobody named is of the kind that the suite is about.
    pub fn is_about(self, kernel: &Kernel) -> bool {
        let Some(product) = kernel.product() else { return false };
        let operands =
            || product.dots[0].operands.iter().map(|operand| &kernel.params[operand.param]);
        let is_plain = Roles::of(product).batches.is_empty();
        match self {
            Suite::Decode | Suite::Prefill | Suite::Survey => {
                is_plain && operands().any(|param| param.is_const)
            }
            Suite::Speech => {
                let takes_f32 = operands()
                    .any(|param| param.storage == Storage::Dense(gemmc_element::Elem::F32));
                Suite::Decode.is_about(kernel) && takes_f32
            }
            Suite::Dense => operands().all(|param| matches!(param.storage, Storage::Dense(_))),
            Suite::Moe => true,
        }
    }

    /// The sizes of its cases that fit `kernel` and one of `filters`, if there are any filters.
    /// A filter may also ask for numbers of rows that a suite of layers does not have.
    pub fn dims_for(self, kernel: &Kernel, filters: &[DimList]) -> Vec<Vec<u64>> {
        let all: Vec<_> =
            self.products(kernel).iter().filter_map(|product| product.dims_for(kernel)).collect();
        if filters.is_empty() {
            return all;
        }
        let rows = kernel
            .product()
            .and_then(|product| Roles::of(product).rows.first().copied())
            .filter(|_| !matches!(self, Suite::Dense | Suite::Survey));
        let mut kept = Vec::new();
        for (dims, filter) in
            all.iter().flat_map(|dims| filters.iter().map(move |filter| (dims, filter)))
        {
            let wanted = |dim: usize| filter.sizes_of(&kernel.dims[dim]);
            let has_own = |dim, size: &u64| all.iter().any(|dims| dims[dim] == *size);
            let extra = rows.into_iter().flat_map(|dim| {
                let sizes =
                    wanted(dim).into_iter().flatten().filter(move |size| !has_own(dim, size));
                sizes.map(move |&size| [&dims[..dim], &[size], &dims[dim + 1..]].concat())
            });
            for dims in [dims.clone()].into_iter().chain(extra) {
                let passes = (0..dims.len())
                    .all(|dim| wanted(dim).is_none_or(|sizes| sizes.contains(&dims[dim])));
                if passes && !kept.contains(&dims) {
                    kept.push(dims);
                }
            }
        }
        kept
    }
}

/// The cases to time for one kernel: a suite's, narrowed by `lists`, or else those of `lists`.
pub fn cases_for(
    kernel: &Kernel,
    suite: Option<Suite>,
    lists: &[DimList],
) -> Result<Vec<Vec<u64>>> {
    let cases = match suite {
        Some(suite) => suite.dims_for(kernel, lists),
        None => {
            let grids = lists.iter().map(|list| list.combinations(&kernel.name, &kernel.dims));
            grids.collect::<Result<Vec<_>>>()?.concat()
        }
    };
    match cases.iter().any(|dims| dims.contains(&0)) {
        true => Err(Error::Input("a size of 0 leaves nothing to time".into())),
        false => Ok(cases),
    }
}
