//! Reads version 1, which is postcard and so goes by position. Its types are frozen here. They
//! become today's by passing through the encoding that goes by name.

use crate::wire::{decode, encode, malformed};
use crate::{Build, Entry, Error, MAX_BYTES};
use serde::Deserialize;
use serde::de::DeserializeOwned;

/// One architecture's build, deflated.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub(crate) struct CompressedBuild {
    pub arch: String,
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
}

pub(crate) fn entries(payload: &[u8]) -> Result<Vec<Entry>, Error> {
    let migrate = |(signature, old_builds): (frozen::Signature, Vec<CompressedBuild>)| {
        let mut entry = Entry::new(decode(&encode(&signature.migrated())?)?, Vec::new());
        entry.old_builds = old_builds;
        Ok(entry)
    };
    by_position::<Vec<_>>(payload)?.into_iter().map(migrate).collect()
}

impl CompressedBuild {
    pub fn migrate(&self) -> Result<Build, Error> {
        let bytes = miniz_oxide::inflate::decompress_to_vec_with_limit(&self.bytes, MAX_BYTES);
        let old: frozen::Build = by_position(&bytes.map_err(malformed)?)?;
        let build: Build = decode(&encode(&old)?)?;
        if build.arch != self.arch {
            return Err(malformed(format!("the build for {} is mislabelled", self.arch)));
        }
        Ok(build)
    }
}

fn by_position<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    match postcard::take_from_bytes(bytes).map_err(malformed)? {
        (value, []) => Ok(value),
        _ => Err(malformed("bytes follow its end")),
    }
}

#[rustfmt::skip]
#[allow(clippy::upper_case_acronyms, reason = "the names are the stored ones")]
mod frozen {
    use serde::{Deserialize, Serialize};
    use serde_bytes::ByteBuf;

    macro_rules! stored { ($($item:item)*) => { $(#[derive(Serialize, Deserialize)] $item)* } }

    type Formula = Vec<Term>;

    impl Signature {
        /// With its one result named.
        pub fn migrated(mut self) -> Signature {
            let (elem, dims) = (self.result_elem, self.result_dims.clone());
            self.results.push(Output { name: "out".into(), elem, dims });
            self
        }
    }

    stored! {
        pub struct Signature {
            name: String, dims: Vec<String>, params: Vec<Param>, result_elem: Elem, result_dims: Vec<u32>,
            summed: u32, checks: Vec<Check>, #[serde(skip_deserializing)] results: Vec<Output>,
        }
        struct Output { name: String, elem: Elem, dims: Vec<u32> }
        struct Param { name: String, storage: Storage, dims: Vec<u32>, is_const: bool, may_alias_result: bool }
        enum Storage { Dense(Elem), Packed { format: String, buffers: Vec<PackedBuffer>, repacked: bool } }
        struct PackedBuffer { name: String, bytes: Formula, align: u32 }
        #[derive(Clone, Copy)]
        enum Elem { UInt(u8), Int(u8), F32, TF32, F16, BF16, E4M3, E5M2, E2M1, E2M3, E3M2, E8M0 }
        struct Check { holds: Formula, text: String }
        enum Term { Const(i64), Input(Input), Apply(Operator) }
        enum Input { Dim(u32), Stride { tensor: Tensor, axis: u32 }, Alignment { tensor: Tensor, buffer: u32 }, Processors }
        enum Operator { Add, Sub, Mul, Div, Rem, CeilDiv, Min, Max, And, Or, Xor, Shl, Shr, Eq, Le }
        // The result's index was not stored, and is 0.
        enum Tensor { Param(u32), Result(#[serde(skip_deserializing)] u32) }

        pub struct Build { arch: String, variants: Vec<Variant>, layouts: Vec<Layout>, tuned: Vec<Tuned> }
        struct Tuned { device: String, dims: Vec<u64>, variant: u32 }
        struct Variant {
            name: String, rule: u32, when: Formula, needs: Vec<Check>, features: Vec<Feature>, cost: Formula,
            workspace: Formula, steps: Vec<Step>, geometry: Geometry, numerics: Numerics,
        }
        enum Feature {
            HalfArithmetic, SubgroupArithmetic, SubgroupSize(u32), IntegerDot,
            CooperativeMatrix { shape: [u32; 3], input: Elem }, CooperativeMatrix2, NvidiaLanes,
        }
        struct Step {
            program: Program, blocks: Formula, threads: u32, cluster: u32, shared_bytes: u32, overlaps: bool,
            args: Vec<Arg>,
        }
        struct Program { code: ByteBuf, native: ByteBuf, ir: ByteBuf }
        enum Arg {
            Buffer { tensor: Tensor, buffer: u32 }, Repacked { param: u32, buffer: u32 }, Workspace,
            U32(Formula), Wide(Formula), Scalar(u32), TensorMap(Box<TensorMap>),
        }
        enum Address { Buffer { tensor: Tensor, buffer: u32 }, Repacked { param: u32, buffer: u32 }, Workspace }
        struct TensorMap {
            base: Address, offset: Formula, elem_bytes: u32, extents: Vec<Formula>, strides: Vec<Formula>,
            tile: Vec<u32>, swizzle_bytes: u32,
        }
        struct Geometry {
            family: String, row_dims: Vec<u32>, column_dims: Vec<u32>, tile: [u32; 3], split_k: u32, warps: u32,
            stages: u32, unit: String,
        }
        struct Numerics {
            operand_type: Option<Elem>, operand_roundings: u32, largest_code: u32, code_bias: u32,
            truncated_sum_bits: Option<u32>, promotion_depth: Option<u32>,
        }

        struct Layout {
            param: u32, name: String, version: u32, buffers: Vec<PackedBuffer>, pack: Vec<Step>, unpack: Vec<Step>,
            conversion: Conversion,
        }
        struct Conversion { bytes: [Vec<Formula>; 2], moves: Vec<Move>, sorting: Option<Sorting> }
        struct Move { bits: u32, places: [Placement; 2], is_sorted: bool }
        struct Placement { buffer: u32, offset: u32, digits: Vec<Digit> }
        struct Digit { coordinate: Coordinate, step: u32, extent: Formula, stride: Formula, is_reversed: bool }
        enum Coordinate { Row, Depth, Other }
        struct Sorting { keys: u32, elem: Elem, group: u32, table: u32 }
    }
}
