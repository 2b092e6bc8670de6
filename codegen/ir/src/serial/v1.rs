//! Reads version 1, which is postcard and so goes by position. Its types are frozen here. They
//! become today's by passing through the encoding that goes by name.

use super::{ReadError, damaged, decode, require_shallow};
use crate::{Block, Function, Inst, Stmt, Value};
use frozen::Token;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) fn read(bytes: &[u8]) -> Result<Function, ReadError> {
    let ((head, tokens), rest): ((frozen::Function, Vec<Token>), _) =
        postcard::take_from_bytes(bytes).map_err(damaged)?;
    let mut tokens = tokens.into_iter();
    let body = nest(&mut tokens, 0)?;
    if !rest.is_empty() || tokens.next().is_some() {
        return Err(damaged("something follows its end"));
    }
    Ok(Function { values: by_name(&head.values)?, body, ..by_name(&head)? })
}

fn by_name<T: DeserializeOwned>(old: &impl Serialize) -> Result<T, ReadError> {
    decode(&rmp_serde::to_vec_named(old).map_err(damaged)?)
}

fn nest(tokens: &mut std::vec::IntoIter<Token>, depth: usize) -> Result<Block, ReadError> {
    require_shallow(depth)?;
    let values = |numbers: Vec<u32>| numbers.into_iter().map(Value).collect();
    let mut block = Block::new();
    loop {
        let token = tokens.next().ok_or_else(|| damaged("a block has no end"))?;
        let mut inner = || nest(tokens, depth + 1);
        block.push(match token {
            Token::Inst(op, args, results) => {
                Stmt::Inst(Inst { op: by_name(&op)?, args: values(args), results: values(results) })
            }
            Token::If(it) => Stmt::If { condition: Value(it), then: inner()?, otherwise: inner()? },
            Token::Loop(it) => {
                Stmt::Loop { header: inner()?, condition: Value(it), body: inner()? }
            }
            Token::End => return Ok(block),
        });
    }
}

#[rustfmt::skip]
#[allow(dead_code, clippy::upper_case_acronyms, reason = "every position must be read")]
mod frozen {
    use serde::{Deserialize, Serialize};

    macro_rules! stored { ($($item:item)*) => { $(#[derive(Serialize, Deserialize)] $item)* } }

    stored! {
        pub struct Function {
            params: Vec<Param>, threads: u32, subgroup_size: Option<u32>, cluster: u32, blocks_per_sm: u32,
            shared_bytes: u32, narrow_addresses: bool, constants: Vec<u32>, pub values: Vec<Type>,
            vars: Vec<Type>, fragments: Vec<FragmentType>, body: [u8; 1],
        }
        pub enum Token { Inst(Op, Vec<u32>, Vec<u32>), If(u32), Loop(u32), End }
        pub enum Type { Bool, Word, Wide, F32 }
        pub enum Param { Scalar(Type), Buffer { writable: bool }, TensorMap }
        pub enum Elem { UInt(u8), Int(u8), F32, TF32, F16, BF16, E4M3, E5M2, E2M1, E2M3, E3M2, E8M0 }
        pub enum Op {
            Const(u64), Param(u32), Special(Special), Alu(Alu), Get(u32), Set(u32), Load(Access), Store(Access),
            AtomicAdd(Space), Barrier { global: bool }, SubgroupBarrier, DeviceFence, Shuffle(Shuffle),
            SubgroupSum, Mma(Mma), LoadMatrix { transposed: bool }, AsyncCopy { buffer: u32, bytes: u8 },
            AsyncCommit, AsyncWait(u8), WaitForPrevious, ReleaseNext, Fragment(FragmentOp), Hopper(HopperOp),
        }
        pub enum Special { ThreadIndex, BlockIndex, LaneIndex, SubgroupIndex, SubgroupSize }
        pub enum Space { Buffer(u32), Shared, Constant }
        pub struct Access { space: Space, displacement: u32, bytes: u8, base_align: u8, caching: Caching }
        pub enum Caching { Normal, Streamed, Coherent, Once }
        pub enum Shuffle { Xor, Index }
        pub struct Mma { unit: MatrixUnit, shape: [u8; 3], a: Elem, b: Elem }
        pub enum MatrixUnit { Nvidia, Rdna3, Rdna4, Cdna3 }
        pub enum Half { F16, BF16 }
        pub enum Alu {
            Add, Sub, Mul, Div, Rem, Min, Max, MinSigned, MaxSigned, And, Or, Xor, Shl, Shr, ShrSigned,
            Compare(Comparison), CompareSigned(Comparison), Select, BitSelect, AndOr, Permute, FunnelShr, Popcount,
            // Whether its first operand is signed, which it always was.
            Dot4(#[serde(skip_serializing)] bool),
            Widen, Narrow, Bitcast, UnsignedToFloat, SignedToFloat, FloatToSigned, Fma, Abs, Neg, DivExact, Sqrt,
            Exp2, Log2, UnpackHalf { half: Half, high: bool }, PackHalves(Half), PairAdd(Half), PairMul(Half),
            PairFma(Half), E4m3ToHalves, PackFp8(Elem),
        }
        pub enum Comparison { Eq, Ne, Lt, Le }
        pub struct FragmentType { role: FragmentRole, elem: Elem, rows: u32, columns: u32 }
        pub enum FragmentRole { A, B, Sum }
        pub struct SharedMatrix { pitch: u32, column_major: bool }
        pub enum FragmentOp {
            Zero(u32), Load(u32, SharedMatrix), Store(u32, SharedMatrix), MultiplyAdd { a: u32, b: u32, sum: u32 },
            Tile(u32, TileOp),
        }
        pub enum TileOp { Read { buffer: u32 }, Write { buffer: u32, elem: Elem }, Next, Put, NextWith(u32) }
        pub enum HopperOp {
            BarrierInit, FenceBarrierInit, BarrierArrive, BarrierArriveExpect, BarrierWait,
            BulkCopy { buffer: u32, streamed: bool }, NamedBarrier, NamedArrive, AsyncCopyArrive,
            BarrierArriveRemote, ClusterArrive, ClusterWait, StoreRemote, PrefetchMap { map: u32 },
            TensorLoad { map: u32, multicast: bool, streamed: bool }, TensorStore { map: u32 }, BulkCommit,
            BulkWait(u8), FenceProxy, StoreMatrix { transposed: bool }, Wgmma(Box<Wgmma>), WgmmaFence,
            WgmmaCommit, WgmmaWait(u8), SetRegisters { count: u16, increase: bool }, Prefetch { buffer: u32 },
            Sleep, TensorPrefetch { map: u32 },
        }
        pub struct Wgmma { a: Elem, b: Elem, a_shared: Option<SharedOperand>, b_shared: SharedOperand, sums: Vec<u32> }
        pub struct SharedOperand { swizzle_bytes: u32, stride_bytes: u32, transposed: Option<u32> }
    }
}
