//! Arithmetic.

use super::module::{Id, Module, operands};
use crate::Error;
use gemmc_ir::{Alu, Comparison, Half, Type};
use rspirv::spirv::{Capability, Decoration, GlslStd450Op as Glsl, Op, PackedVectorFormat};

/// Whether `alu` must be expanded, on a device with or without `f16` arithmetic. `last` is its last
/// argument, if that is constant.
pub fn is_lacking(alu: Alu, last: Option<u64>, has_halves: bool) -> bool {
    let moves_half = |pair: u64| matches!(pair & 0x77, 0x10 | 0x32 | 0x54 | 0x76);
    match alu {
        Alu::Dot4 | Alu::AndOr => false,
        Alu::Permute => {
            !(has_halves && last.is_some_and(|it| moves_half(it) && moves_half(it >> 8)))
        }
        Alu::UnpackHalf { half, .. }
        | Alu::PackHalves(half)
        | Alu::PairAdd(half)
        | Alu::PairMul(half)
        | Alu::PairFma(half) => half == Half::BF16 || !has_halves,
        _ => true,
    }
}

/// A permute that moves whole halves. A driver makes one instruction of this shuffle, but several
/// of a shuffle of bytes.
pub fn permute(m: &Module, words: [Id; 2], selector: u32) -> Id {
    let pair = m.vector(m.half(), 2);
    let [low, high] = words.map(|word| m.apply(Op::Bitcast, pair, &[word]));
    let operands = operands![low, high, selector >> 1 & 3, selector >> 9 & 3];
    m.apply(Op::Bitcast, m.uint(), &[m.inst(Op::VectorShuffle, pair, operands)])
}

/// `alu` of `args`, the first of which has type `input`.
pub fn emit(m: &Module, alu: Alu, input: Type, output: Type, args: &[Id]) -> Result<Id, Error> {
    let ty = m.scalar(output);
    let exact = |id| m.decorate(id, Decoration::NoContraction);
    if let Some(op) = core_op(alu, input) {
        let id = m.apply(op, ty, args);
        let rounds = matches!(op, Op::FAdd | Op::FSub | Op::FMul | Op::FDiv);
        return Ok(if rounds { exact(id) } else { id });
    }
    if let Some(op) = extended_op(alu, input) {
        let id = m.glsl(op, ty, args);
        return Ok(if alu == Alu::Fma { exact(id) } else { id });
    }
    let pair = || m.vector(m.half(), 2);
    let pairs = || args.iter().map(|&arg| m.apply(Op::Bitcast, pair(), &[arg])).collect::<Vec<_>>();
    let word = |pair: Id| m.apply(Op::Bitcast, ty, &[pair]);
    Ok(match alu {
        Alu::Widen | Alu::Narrow => args[0],
        Alu::AndOr => {
            m.integer(Op::BitwiseOr, m.integer(Op::BitwiseAnd, args[0], args[1]), args[2])
        }
        Alu::Dot4 => {
            m.extend("SPV_KHR_integer_dot_product");
            m.require(Capability::DotProduct);
            m.require(Capability::DotProductInput4x8BitPacked);
            let format = PackedVectorFormat::PackedVectorFormat4x8Bit;
            m.integer(Op::IAdd, m.inst(Op::SDot, ty, operands![args[1], args[0], format]), args[2])
        }
        Alu::UnpackHalf { high, .. } => {
            let lane =
                m.inst(Op::CompositeExtract, m.half(), operands![pairs()[0], u32::from(high)]);
            exact(m.apply(Op::FConvert, ty, &[lane]))
        }
        Alu::PackHalves(_) => {
            let floats = m.apply(Op::CompositeConstruct, m.vector(m.scalar(Type::F32), 2), args);
            // Otherwise Mesa cancels this against a widening that follows.
            word(exact(m.apply(Op::FConvert, pair(), &[floats])))
        }
        Alu::PairAdd(_) => word(exact(m.apply(Op::FAdd, pair(), &pairs()))),
        Alu::PairMul(_) => word(exact(m.apply(Op::FMul, pair(), &pairs()))),
        Alu::PairFma(_) => word(exact(m.glsl(Glsl::Fma, pair(), &pairs()))),
        _ => return Err(Error::Internal(format!("{alu:?} was not expanded for SPIR-V"))),
    })
}

fn core_op(alu: Alu, input: Type) -> Option<Op> {
    let pick = |how, [eq, ne, lt, le]: [Op; 4]| match how {
        Comparison::Eq => eq,
        Comparison::Ne => ne,
        Comparison::Lt => lt,
        Comparison::Le => le,
    };
    Some(match (alu, input) {
        (Alu::Add, Type::F32) => Op::FAdd,
        (Alu::Sub, Type::F32) => Op::FSub,
        (Alu::Mul, Type::F32) => Op::FMul,
        (Alu::Div, Type::F32) => Op::FDiv,
        (Alu::Add, _) => Op::IAdd,
        (Alu::Sub, _) => Op::ISub,
        (Alu::Mul, _) => Op::IMul,
        (Alu::Div, _) => Op::UDiv,
        (Alu::Rem, _) => Op::UMod,
        (Alu::And, Type::Bool) => Op::LogicalAnd,
        (Alu::Or, Type::Bool) => Op::LogicalOr,
        (Alu::Xor, Type::Bool) => Op::LogicalNotEqual,
        (Alu::And, _) => Op::BitwiseAnd,
        (Alu::Or, _) => Op::BitwiseOr,
        (Alu::Xor, _) => Op::BitwiseXor,
        (Alu::Shl, _) => Op::ShiftLeftLogical,
        (Alu::Shr, _) => Op::ShiftRightLogical,
        (Alu::ShrSigned, _) => Op::ShiftRightArithmetic,
        (Alu::Compare(how), Type::F32) => {
            pick(how, [Op::FOrdEqual, Op::FUnordNotEqual, Op::FOrdLessThan, Op::FOrdLessThanEqual])
        }
        (Alu::Compare(how), _) => {
            pick(how, [Op::IEqual, Op::INotEqual, Op::ULessThan, Op::ULessThanEqual])
        }
        (Alu::CompareSigned(how), _) => {
            pick(how, [Op::IEqual, Op::INotEqual, Op::SLessThan, Op::SLessThanEqual])
        }
        (Alu::Select, _) => Op::Select,
        (Alu::Popcount, _) => Op::BitCount,
        (Alu::Bitcast, _) => Op::Bitcast,
        (Alu::UnsignedToFloat, _) => Op::ConvertUToF,
        (Alu::SignedToFloat, _) => Op::ConvertSToF,
        (Alu::FloatToSigned, _) => Op::ConvertFToS,
        (Alu::Neg, _) => Op::FNegate,
        _ => return None,
    })
}

fn extended_op(alu: Alu, input: Type) -> Option<Glsl> {
    Some(match (alu, input) {
        (Alu::Min, Type::F32) => Glsl::NMin,
        (Alu::Max, Type::F32) => Glsl::NMax,
        (Alu::Min, _) => Glsl::UMin,
        (Alu::Max, _) => Glsl::UMax,
        (Alu::MaxSigned, _) => Glsl::SMax,
        (Alu::Fma, _) => Glsl::Fma,
        (Alu::Abs, _) => Glsl::FAbs,
        (Alu::Sqrt, _) => Glsl::Sqrt,
        (Alu::Exp2, _) => Glsl::Exp2,
        (Alu::Log2, _) => Glsl::Log2,
        _ => return None,
    })
}
