//! Cooperative matrices.

use super::Emitter;
use super::module::{Id, operands};
use crate::Error;
use gemmc_element::Elem;
use gemmc_ir::{
    Fragment, FragmentOp, FragmentRole, FragmentType, MatrixUnit, Mma, SharedMatrix, Space, Type,
};
use rspirv::dr::Operand;
use rspirv::spirv::{
    Capability, CooperativeMatrixLayout, CooperativeMatrixOperands, CooperativeMatrixUse,
    FPEncoding, MemoryAccess, Op, Scope,
};

impl Emitter<'_> {
    pub(super) fn type_of_fragment(&self, fragment: Fragment) -> FragmentType {
        self.function.fragments[fragment.0 as usize]
    }

    pub(super) fn component_type(&self, elem: Elem) -> Result<Id, Error> {
        let m = self.m;
        let integer = |bits: u8, signed: u32| {
            if bits == 8 {
                m.require(Capability::Int8);
            }
            m.declare(Op::TypeInt, None, operands![u32::from(bits), signed])
        };
        Ok(match elem {
            Elem::F16 => m.half(),
            // Only loaded and multiplied, since a driver may round a conversion as it likes.
            Elem::BF16 => {
                m.extend("SPV_KHR_bfloat16");
                m.require(Capability::BFloat16TypeKHR);
                m.require(Capability::BFloat16CooperativeMatrixKHR);
                m.declare(Op::TypeFloat, None, operands![16u32, FPEncoding::BFloat16KHR])
            }
            Elem::F32 => m.scalar(Type::F32),
            Elem::Int(bits @ (8 | 32)) => integer(bits, 1),
            Elem::UInt(bits @ (8 | 32)) => integer(bits, 0),
            _ => return Err(Error::Internal(format!("SPIR-V has no matrices of {elem}"))),
        })
    }

    pub(super) fn matrix_type(&self, ty: FragmentType) -> Result<Id, Error> {
        let m = self.m;
        m.extend("SPV_KHR_cooperative_matrix");
        m.require(Capability::CooperativeMatrixKHR);
        let role = match ty.role {
            FragmentRole::A => CooperativeMatrixUse::MatrixAKHR,
            FragmentRole::B => CooperativeMatrixUse::MatrixBKHR,
            FragmentRole::Sum => CooperativeMatrixUse::MatrixAccumulatorKHR,
        };
        let scope = if self.has_tiles { Scope::Workgroup } else { Scope::Subgroup };
        let mut operands = operands![self.component_type(ty.elem)?];
        let shape = [scope as u32, ty.rows, ty.columns, role as u32];
        operands.extend(shape.map(|value| Operand::from(m.word(value))));
        Ok(m.declare(Op::TypeCooperativeMatrixKHR, None, operands))
    }

    /// A fragment's type, and the variable that holds it.
    fn fragment(&mut self, fragment: Fragment) -> Result<(Id, Id), Error> {
        let (m, ty) = (self.m, self.matrix_type(self.type_of_fragment(fragment))?);
        Ok((ty, *self.fragments.entry(fragment.0).or_insert_with(|| m.local(ty))))
    }

    pub(super) fn read_fragment(&mut self, fragment: Fragment) -> Result<Id, Error> {
        let (ty, variable) = self.fragment(fragment)?;
        Ok(self.m.apply(Op::Load, ty, &[variable]))
    }

    pub(super) fn write_fragment(
        &mut self,
        fragment: Fragment,
        op: Op,
        operands: Vec<Operand>,
    ) -> Result<(), Error> {
        let (ty, variable) = self.fragment(fragment)?;
        self.m.effect(Op::Store, operands![variable, self.m.inst(op, ty, operands)]);
        Ok(())
    }

    /// The pointer to a matrix in shared memory, then its layout, stride and memory operands.
    fn shared_matrix(&mut self, offset: Id, matrix: SharedMatrix) -> Vec<Operand> {
        let m = self.m;
        let layout = match matrix.column_major {
            true => CooperativeMatrixLayout::ColumnMajorKHR,
            false => CooperativeMatrixLayout::RowMajorKHR,
        };

        let pointer = self.pointer(self.address(Space::Shared, offset, 16), 16);
        let mut operands = operands![pointer, m.word(layout as u32), m.word(matrix.pitch / 16)];
        operands.extend(self.memory_operands(Space::Shared, MemoryAccess::NONE));
        operands
    }

    /// A product of `f16` matrices that are made of a lane's registers, on a device that has
    /// [`gemmc_bundle::Feature::NvidiaLanes`].
    pub(super) fn mma(&self, mma: Mma, args: &[Id]) -> Result<Vec<Id>, Error> {
        let m = self.m;
        let Mma { unit, shape, a, .. } = mma;
        let (MatrixUnit::Nvidia, [16, 8, 16], Elem::F16, &[a0, a1, a2, a3, b0, b1, ref sums @ ..]) =
            (unit, shape, a, args)
        else {
            return Err(Error::Internal(format!("SPIR-V has no {mma:?}")));
        };
        let halves = |words: &[Id]| {
            let pairs =
                words.iter().map(|&word| m.apply(Op::Bitcast, m.vector(m.half(), 2), &[word]));
            let half =
                |pair: Id, i: u32| m.inst(Op::CompositeExtract, m.half(), operands![pair, i]);
            pairs.flat_map(|pair| [half(pair, 0), half(pair, 1)]).collect::<Vec<_>>()
        };
        let matrix = |role, elem, columns, elements: &[Id]| -> Result<[Id; 2], Error> {
            let ty = self.matrix_type(FragmentType { role, elem, rows: 16, columns })?;
            let insert = |matrix: Id, (&element, index): (&Id, u32)| {
                m.inst(Op::CompositeInsert, ty, operands![element, matrix, index])
            };
            Ok([
                ty,
                elements.iter().zip(0..).fold(m.declare(Op::Undef, Some(ty), Vec::new()), insert),
            ])
        };
        let [_, a] = matrix(FragmentRole::A, Elem::F16, 16, &halves(&[a0, a2, a1, a3]))?;
        let [_, b] = matrix(FragmentRole::B, Elem::F16, 8, &halves(&[b0, b1]))?;
        let [ty, sums] = matrix(FragmentRole::Sum, Elem::F32, 8, sums)?;
        let sums = m.apply(Op::CooperativeMatrixMulAddKHR, ty, &[a, b, sums]);
        let sum = |i: u32| m.inst(Op::CompositeExtract, m.scalar(Type::F32), operands![sums, i]);
        Ok((0..4).map(sum).collect())
    }

    pub(super) fn fragment_op(&mut self, op: &FragmentOp, args: &[Id]) -> Result<(), Error> {
        let m = self.m;
        match *op {
            FragmentOp::Tile(fragment, op) => self.tile_op(fragment, op, args),
            FragmentOp::Zero(fragment) => {
                let component = self.component_type(self.type_of_fragment(fragment).elem)?;
                let zero = m.declare(Op::Constant, Some(component), operands![0u32]);
                self.write_fragment(fragment, Op::CompositeConstruct, operands![zero])
            }
            FragmentOp::Load(fragment, matrix) => {
                let operands = self.shared_matrix(args[0], matrix);
                self.write_fragment(fragment, Op::CooperativeMatrixLoadKHR, operands)
            }
            FragmentOp::Store(fragment, matrix) => {
                let mut operands = self.shared_matrix(args[0], matrix);
                operands.insert(1, self.read_fragment(fragment)?.into());
                m.effect(Op::CooperativeMatrixStoreKHR, operands);
                Ok(())
            }
            FragmentOp::MultiplyAdd { a, b, sum } => {
                type Signs = CooperativeMatrixOperands;
                let flags = [
                    Signs::MATRIX_A_SIGNED_COMPONENTS_KHR,
                    Signs::MATRIX_B_SIGNED_COMPONENTS_KHR,
                    Signs::MATRIX_C_SIGNED_COMPONENTS_KHR
                        | Signs::MATRIX_RESULT_SIGNED_COMPONENTS_KHR,
                ];
                let (mut operands, mut signs) = (Vec::new(), Signs::NONE_KHR);
                for (fragment, flag) in [a, b, sum].into_iter().zip(flags) {
                    operands.push(self.read_fragment(fragment)?.into());
                    signs.set(flag, matches!(self.type_of_fragment(fragment).elem, Elem::Int(_)));
                }
                operands.push(signs.into());
                self.write_fragment(sum, Op::CooperativeMatrixMulAddKHR, operands)
            }
        }
    }
}
