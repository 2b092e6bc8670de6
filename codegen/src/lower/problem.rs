//! A kernel seen as a batch of matrix products on one architecture.

use super::general::GeneralPart;
use super::source::Source;
use crate::Arch;
use crate::arch::Rates;
use gemmc_bundle::{COUNTER_BYTES, Check, Formula, Geometry, Input};
use gemmc_dsl::model::{DimId, Precision, Product, Storage};
use gemmc_element::Elem;
use gemmc_ir::Half;
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Problem<'k> {
    pub kernel: &'k Product,
    pub arch: &'k Arch,
    /// The result's dimensions, outermost first, by the part that they play.
    pub rows: Vec<DimId>,
    pub columns: Vec<DimId>,
    pub batches: Vec<DimId>,
    /// The two operands of each `dot`. No first one varies along `columns`, and no second one
    /// along `rows`.
    pub dots: Vec<[Source; 2]>,
    /// Bytes of scratch that operands already lie in.
    pub reserved: Option<Formula>,
    /// The bytes of the workspace's counters that are its own.
    pub counters: Range<u32>,
    /// The general part that makes an operand, and the one that reads the result, if the launch is to do them too.
    pub before: Option<GeneralPart<'k>>,
    pub after: Option<GeneralPart<'k>>,
}

pub fn dim(dim: DimId) -> Formula {
    Input::Dim(dim as u32).into()
}

pub fn product(dims: &[DimId]) -> Formula {
    dims.iter().fold(Formula::Const(1), |product, &id| product * dim(id))
}

/// Whether all of `checks` hold.
pub fn all_hold(checks: &[Check]) -> Formula {
    checks.iter().map(|check| check.holds.clone()).reduce(|a, b| a & b).unwrap_or(Formula::TRUE)
}

/// `checks` without repeats.
pub fn distinct(checks: impl IntoIterator<Item = Check>) -> Vec<Check> {
    checks.into_iter().fold(Vec::new(), |mut all, check| {
        all.extend((!all.contains(&check)).then_some(check));
        all
    })
}

pub fn sm_count() -> Formula {
    Input::Processors.into()
}

impl<'k> Problem<'k> {
    /// Bytes a nanosecond: the device's own, since one architecture's cards differ several times over.
    pub fn bandwidth(&self) -> Formula {
        let own = Formula::from(Input::Bandwidth);
        own.equals(0).select(self.arch.rates.memory_bytes, &own)
    }

    /// A time at the rates of the device's own architecture, which need not be that of this code.
    pub fn at_rates(&self, time: impl Fn(&Rates) -> u32) -> Formula {
        let (capability, own) = (Formula::from(Input::Capability), time(&self.arch.rates));
        let (mut sum, mut last) = (Formula::from(own), own);
        for arch in self.arch.runs_on() {
            let next = time(&arch.rates);
            sum = sum + capability.at_least(arch.capability) * (i64::from(next) - i64::from(last));
            last = next;
        }
        sum
    }

    pub fn result_bytes(&self) -> Formula {
        self.batch() * self.m() * self.n() * self.kernel.result_elem.bytes()
    }

    /// The same for a trial of decoding, which other architectures then share.
    pub fn on_trial(&self) -> Problem<'k> {
        Problem { arch: self.arch.first_to_decode_alike(), ..self.clone() }
    }

    /// A dimension that picks a whole matrix, by stacking or through `ids`, counts as a batch.
    pub fn new(kernel: &'k Product, arch: &'k Arch) -> Problem<'k> {
        let operands = |side: usize| kernel.dots.iter().map(move |dot| &dot.operands[side]);
        let has = |side, id| operands(side).any(|o| kernel.operand_dims(o).contains(&id));
        let picks_matrix = |id: DimId| {
            operands(0).chain(operands(1)).any(|operand| {
                let param = &kernel.params[operand.param];
                let stacked = matches!(param.storage, Storage::Packed { .. })
                    && param.dims[..param.dims.len() - 2].contains(&id);
                stacked || operand.ids.is_some_and(|ids| kernel.params[ids].dims.contains(&id))
            })
        };
        let (mut rows, mut columns, mut batches) = (Vec::new(), Vec::new(), Vec::new());
        for &id in &kernel.result_dims {
            match (has(0, id), has(1, id), picks_matrix(id)) {
                (true, false, false) => rows.push(id),
                (false, true, false) => columns.push(id),
                _ => batches.push(id),
            }
        }
        let reads_small_tables = !arch.has.byte_permute;
        let source = |operand| Source { reads_small_tables, ..Source::of(kernel, operand) };
        let dots = kernel.dots.iter().map(|dot| dot.operands.each_ref().map(source)).collect();
        Problem {
            kernel,
            arch,
            rows,
            columns,
            batches,
            dots,
            reserved: None,
            counters: 0..COUNTER_BYTES,
            before: None,
            after: None,
        }
    }

    /// The same problem with only its outermost row dimension as rows, and the others as batches, if
    /// a batch lies between them in some tensor. Those rows are never evenly spaced.
    pub fn by_outer_rows(&self) -> Option<Problem<'k>> {
        let (outer, inner) = self.rows.split_first()?;
        let is_interleaved = |dims: &Vec<DimId>| {
            let after = dims.iter().skip_while(|&dim| dim != outer);
            after.skip_while(|dim| !self.batches.contains(dim)).any(|dim| inner.contains(dim))
        };
        let mut tensors = self.dots.iter().map(|[a, _]| &a.dims).chain([&self.kernel.result_dims]);
        let batches = [&self.batches, inner].concat();
        tensors.any(is_interleaved).then(|| Problem { rows: vec![*outer], batches, ..self.clone() })
    }

    /// The same problem with the operands of every `dot` exchanged.
    pub fn transposed(&self) -> Problem<'k> {
        let dots = self.dots.iter().map(|[a, b]| [b.clone(), a.clone()]).collect();
        Problem { rows: self.columns.clone(), columns: self.rows.clone(), dots, ..self.clone() }
    }

    /// The same problem, transposed if only its first operands have a format.
    pub fn with_weights_second(&self) -> Problem<'k> {
        let is_dense = |source: &Source| source.dense_elem().is_some();
        let weights_come_first = self.dots.iter().all(|[a, b]| !is_dense(a) && is_dense(b));
        if weights_come_first { self.transposed() } else { self.clone() }
    }

    pub fn m(&self) -> Formula {
        product(&self.rows)
    }

    pub fn n(&self) -> Formula {
        product(&self.columns)
    }

    pub fn k(&self) -> Formula {
        dim(self.kernel.summed)
    }

    pub fn batch(&self) -> Formula {
        product(&self.batches)
    }

    /// The need that a dimension is not 0.
    pub fn is_not_zero(&self, id: DimId) -> Check {
        Check { holds: dim(id).at_least(1), text: format!("{} is not 0", self.kernel.dims[id]) }
    }

    /// The need that K is a multiple of `multiple`.
    pub fn depth_is_multiple_of(&self, multiple: u32) -> Check {
        let text = format!("{} is a multiple of {multiple}", self.kernel.dims[self.kernel.summed]);
        Check { holds: self.k().is_multiple_of(multiple), text }
    }

    /// The 16-bit type in which every `dot` must multiply, if there is one.
    pub fn half_precision(&self) -> Option<Half> {
        match self.common_precision()? {
            Precision::Cast(elem) | Precision::Half(elem) => Half::of(elem),
            Precision::Single | Precision::Codes => None,
        }
    }

    /// The precision of the `dot`s, if they agree.
    pub fn common_precision(&self) -> Option<Precision> {
        let first = self.kernel.dots[0].precision;
        self.kernel.dots.iter().all(|dot| dot.precision == first).then_some(first)
    }

    /// The type to which both operands of a `dot` must be rounded, if any.
    pub fn cast(&self, dot: usize) -> Option<Elem> {
        match self.kernel.dots[dot].precision {
            Precision::Cast(elem) => Some(elem),
            _ => None,
        }
    }

    pub fn operand_bytes(&self) -> Formula {
        let bytes = self.dots.iter().flatten().map(Source::bytes);
        bytes.fold(Formula::Const(0), |sum, bytes| sum + bytes)
    }

    /// The dimensions of the product's rows for side 0, and of its columns for side 1.
    pub fn side(&self, side: usize) -> &[DimId] {
        [&self.rows, &self.columns][side]
    }

    /// A geometry with one split and one stage, on the `fma` unit.
    pub fn geometry(&self, family: &str, tile: [u32; 3], warps: u32) -> Geometry {
        let ids = |dims: &[DimId]| dims.iter().map(|&id| id as u32).collect();
        Geometry {
            family: family.into(),
            row_dims: ids(&self.rows),
            column_dims: ids(&self.columns),
            tile,
            split_k: 1,
            warps,
            stages: 1,
            unit: "fma".into(),
        }
    }
}
